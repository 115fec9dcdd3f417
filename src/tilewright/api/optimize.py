"""`tilewright.optimize_c`: rewrites the regions of a C file, and leaves the rest of it as it is."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tilewright
from tilewright.api.request import nest_options
from tilewright.api.sources import split_function
from tilewright.codegen.c_dialect import library_for
from tilewright.codegen.c_entry import PrintedNest, print_nest
from tilewright.codegen.spelling import comment
from tilewright.core.diagnostics import Problem, TilewrightError, notice, suggest
from tilewright.core.names import Namer
from tilewright.core.progress import tracked
from tilewright.frontend.c.clang import CFile, Unsupported, read_c
from tilewright.frontend.c.inner_regions import inner_regions
from tilewright.frontend.c.regions import Region, marked_regions, only_function, whole_body
from tilewright.frontend.c.sized import sized_nest
from tilewright.pipeline import Options, lower_nest
from tilewright.tree import traversal
from tilewright.tree.nodes import CORES, LANES, FloatMode, Function, Scope, Tile
from tilewright.tree.polyhedra import limited_effort

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"

_OPENING = """\
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wshadow"
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#pragma GCC diagnostic ignored "-Wpsabi"
#pragma GCC diagnostic ignored "-Wpedantic"
#pragma GCC push_options
#ifdef __OPTIMIZE__
#pragma GCC optimize("O3", "no-predictive-commoning", "no-loop-interchange", "no-loop-unroll-and-jam", "no-peel-loops")
#pragma GCC optimize("no-tree-loop-distribute-patterns")
#endif
#pragma GCC optimize("fp-contract={contraction}", "no-math-errno")
#endif"""

_CLOSING = """\
#ifndef __clang__
#pragma GCC pop_options
#endif
#pragma GCC diagnostic pop
"""


@dataclass(frozen=True, slots=True)
class RegionOutcome:
    function: str
    where: str
    changes: tuple[str, ...] = ()
    """What was done to its loops."""
    planned_for: Mapping[str, int] | None = None
    """The typical value of each size in its bounds and subscripts."""
    schedule: str = ""
    reason: Problem | None = None
    """Why it was left as it was, if it was."""


@dataclass(frozen=True, slots=True)
class OptimizedFile:
    text: bytes
    regions: tuple[RegionOutcome, ...]
    headers: tuple[str, ...]
    """The user's files that were read."""


def optimize_c(
    source: str | os.PathLike[str],
    target: Any = "host",
    threads: int = 1,
    float_mode: FloatMode | None = None,
    *,
    defines: Mapping[str, object] | None = None,
    include_dirs: Sequence[str | os.PathLike[str]] = (),
    typical: Mapping[str, int] | None = None,
) -> OptimizedFile:
    """`source` is `file.c`, for its regions between `#pragma scop` and `#pragma endscop`, or `file.c:function`."""
    options, sizes = nest_options(target, threads, float_mode, typical)
    path, name = split_function(source)
    file = read_c(path, defines, include_dirs)
    regions = marked_regions(file, name) or [whole_body(file, name or only_function(file), after_declarations=True)]
    fresh = Namer([*re.findall(r"\w+", file.text.decode(errors="replace")), *file.reserved, *file.functions])
    outcomes, printed = [], []
    for region in tracked(regions, "Optimizing"):
        for part, outcome, nest in _whole_or_parts(region, options, sizes, fresh):
            outcomes.append(outcome)
            printed += [(part, nest)] if nest else []
    known = {name for outcome in outcomes for name in outcome.planned_for or ()}
    for name in (name for name in sizes if name not in known and len(printed) == len(outcomes)):
        raise TilewrightError(f"no region has a size {name!r}", "--typical", suggest(name, sorted(known)))
    for region, _ in printed if options.threads == 1 else ():
        if re.search(rb"(?m)^\s*#\s*pragma\s+omp\s+parallel", region.text):
            notice(f"{region.origin}: these loops used OpenMP, and the new ones use one thread. Pass --threads N.")
    return OptimizedFile(
        _rewritten(file, printed, options) if printed else file.text, tuple(outcomes), tuple(sorted(file.headers))
    )


def _whole_or_parts(
    region: Region, options: Options, typical: Mapping[str, int], fresh: Namer
) -> list[tuple[Region, RegionOutcome, PrintedNest | None]]:
    """Where a function without pragmas cannot be optimized whole, the nests inside it are tried."""
    outcome, nest = _optimized(region, options, typical, fresh)
    if outcome.reason is None or region.is_marked:
        return [(region, outcome, nest)]
    found = [x for part in inner_regions(region) for x in _whole_or_parts(part, options, typical, fresh)]
    # A nest without sizes may be tiny, and then the call would cost more than it gains.
    found = [(part, result, code) for part, result, code in found if result.reason or result.planned_for]
    if not any(code for _, _, code in found):
        return [(region, outcome, None)]
    around = f"the code around these loops is left as it was ({outcome.reason.where}: {outcome.reason.what})"
    return [
        (part, replace(result, changes=tuple(dict.fromkeys((*result.changes, around)))) if code else result, code)
        for part, result, code in found
    ]


def _optimized(
    region: Region, options: Options, typical: Mapping[str, int], fresh: Namer
) -> tuple[RegionOutcome, PrintedNest | None]:
    try:
        with limited_effort("checking the subscripts"):
            function, site = sized_nest(region, typical)
        lowered = lower_nest(function, options)
    except (Unsupported, TilewrightError) as error:
        refusal = region.source.refusal(error) if isinstance(error, Unsupported) else error
        return RegionOutcome(region.name, str(region.origin), reason=refusal.problems[0]), None
    titles = fresh(f"{region.name}_loops"), fresh(f"{region.name}_optimized")
    planned = {site.texts[x]: x.typical for x in site.sizes if x in dict(function.symbols)}
    outcome = RegionOutcome(region.name, str(region.origin), tuple(_changes(lowered)), planned, lowered.note)
    return outcome, print_nest(lowered, site, titles, region.source.reserved, options.float_mode == "exact")


def _changes(function: Function) -> Iterator[str]:
    nodes = list(traversal.walk(function.body))
    loops = [loop for node in nodes if isinstance(node, Tile) for loop in node.loops]
    yield "reordered the loops" if "reschedule" in function.note else "kept the order of the loops"
    yield from (f"tiled by {sizes}" for sizes in dict.fromkeys(re.findall(r"tile\((.*)\)", function.note)))
    yield from dict.fromkeys(node.note for node in nodes if isinstance(node, Tile | Scope) and node.note)
    if widths := sorted({loop.extent for loop in loops if loop.binding == LANES and loop.extent}):
        yield f"vectors of {' and '.join(map(str, widths))}"
    if counts := [loop.extent for loop in loops if loop.binding == CORES]:
        yield f"{counts[0]} threads, if it is built with -fopenmp"


def _rewritten(file: CFile, printed: Sequence[tuple[Region, PrintedNest]], options: Options) -> bytes:
    ending = b"\r\n" if b"\r\n" in file.text.partition(b"\n")[0] + b"\n" else b"\n"

    def encoded(*lines: str) -> bytes:
        return "".join(f"{line}\n" for line in lines).encode().replace(b"\n", ending)

    position = len(_BYTE_ORDER_MARK) if file.text.startswith(_BYTE_ORDER_MARK) else 0
    present, calls = file.text.decode(errors="replace"), "\n".join(x for _, nest in printed for x in nest.call)
    banner = f"Optimized by Tilewright {tilewright.__version__} for {options.describe()}."
    head = [*comment(f"{banner} The new loops are at the end of the file."), *library_for(calls, present)]
    pieces = [file.text[:position], encoded(*head, *(nest.prototype for _, nest in printed), "")]
    for region, nest in printed:
        indent = re.findall(rb"(?m)^([ \t]*)[^\s#]", region.text + b"x")[0].decode()
        starts_line = file.text.endswith(b"\n", 0, region.outer[0])
        call = encoded(*([] if starts_line else [""]), *(indent + line for line in nest.call))
        original = region.text if region.is_marked else re.sub(rb"\A[ \t]*\r?\n", b"", region.text)
        pieces += [file.text[position : region.outer[0]], call, original, encoded(indent + "}")]
        position = region.outer[1]
    definitions = [nest.definitions for _, nest in printed]
    opening = _OPENING.format(contraction="off" if options.float_mode == "exact" else "fast")
    tail = [opening, *library_for("\n".join(definitions), present + calls), *definitions, _CLOSING.strip()]
    title = comment("The optimized loops. Each region above keeps its own code, for the calls that these do not cover.")
    return b"".join([*pieces, file.text[position:], encoded("", "", *title, "\n\n".join(tail))])
