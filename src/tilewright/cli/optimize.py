"""`tilewright optimize`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tilewright.cli.files import check_destinations, write
from tilewright.cli.options import Defines, IncludeDirs, Json
from tilewright.cli.values import assignments, macro_values
from tilewright.core.diagnostics import printable
from tilewright.report.terminal import format_json

if TYPE_CHECKING:
    from tilewright.api.optimize import RegionOutcome


def command(
    source: Annotated[str, Argument(metavar="FILE.c[:function]", help="Its marked regions, or a function's body.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.c", help="Where to write the new file.")],
    define: Defines = None,
    include: IncludeDirs = None,
    target: Annotated[str, Option(metavar="NAME|FILE", help="See `tilewright targets`.")] = "host",
    threads: Annotated[int, Option(metavar="N", help="OpenMP threads for each region.")] = 1,
    float_mode: Annotated[str, Option(metavar="exact|fused", help="What may change a float result.")] = "exact",
    typical: Annotated[list[str] | None, Option(metavar="NAME=N", help="The value of a size to be fastest at.")] = None,
    as_json: Json = False,
) -> None:
    """Rewrite the loops of a C file as faster C, with the same signatures."""
    from tilewright.api.optimize import optimize_c

    check_destinations([output], [source, target])
    given: dict[str, Any] = {"defines": macro_values(define), "include_dirs": include or (), "float_mode": float_mode}
    result = optimize_c(source, target, threads, typical=assignments("--typical", typical, "n=1000", int), **given)
    check_destinations([output], result.headers)
    write(output, result.text)
    if as_json:
        regions = [{**dataclasses.asdict(region), "optimized": region.reason is None} for region in result.regions]
        print(format_json({"format_version": 1, "regions": regions}))
    else:
        print(printable("\n".join([*(line for x in result.regions for line in _lines(x)), f"Written to {output}"])))


def _lines(region: RegionOutcome) -> Iterator[str]:
    if region.reason:
        yield f"{region.where}: {region.function} is left as it was"
        yield from (f"  {line}" for line in str(region.reason).splitlines())
        return
    sizes = ", ".join(f"{name}={value}" for name, value in (region.planned_for or {}).items())
    yield f"{region.where}: {region.function} is optimized{f' for any size, and planned for {sizes}' if sizes else ''}"
    yield from (f"  {change}" for change in region.changes)
