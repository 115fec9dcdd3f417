"""Asks isl for affine schedules (Pluto's algorithm or Feautrier's), and reads them as trees of bands."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import islpy as isl

from tilewright.core.affine import Symbol
from tilewright.core.diagnostics import notice
from tilewright.steps.polyhedral.model import union
from tilewright.steps.polyhedral.subnest import Subnest
from tilewright.steps.polyhedral.units import Band, Row, Unit
from tilewright.steps.schedule import Automatic
from tilewright.tree.polyhedra import Space

TIME_LIMIT = 3.0
"""Seconds of processor time, for all the nests of one function."""
_FAR = 1 << 62
_PATIENCE = 8
"""How many times as long that may take by the clock."""


def solve(groups: Sequence[Subnest], how: Automatic) -> list[tuple[Band, ...] | None]:
    """A schedule for each group, or None where isl finds none in time."""
    request = {
        "feautrier": how.algorithm == "feautrier",
        "parallelism": how.objective == "parallelism",
        "problems": list(map(_problem, groups)),
    }
    answers, trouble = _ask({**request, "seconds": TIME_LIMIT})
    if trouble:
        outcome = (
            "using the best schedule that it had found" if len(answers) == len(groups) else "keeping the loops' order"
        )
        notice(f"the polyhedral scheduler {trouble}; {outcome}")
    return [_read(isl.Schedule(answers[n]).get_root(), g.units) if n in answers else None for n, g in enumerate(groups)]


def _ask(request: Mapping[str, object]) -> tuple[dict[int, str], str]:
    """The schedules by their problems' numbers, and what went wrong if anything did."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("solver_process.py"))]
    environment = {**os.environ, "PYTHONPATH": str(Path(isl.__file__).parents[1])}
    text, stopped = json.dumps(request).encode(), f"was stopped at its limit of {TIME_LIMIT:g} s"
    try:
        done = subprocess.run(command, input=text, capture_output=True, timeout=_PATIENCE * TIME_LIMIT, env=environment)
        output, trouble = done.stdout, f"ended with status {done.returncode}" if done.returncode else ""
        if -done.returncode == getattr(signal, "SIGVTALRM", None):
            trouble = stopped
    except subprocess.TimeoutExpired as expired:
        output, trouble = expired.stdout or b"", stopped
    except OSError as error:
        output, trouble = b"", f"could not be started ({error.strerror})"
    return dict(json.loads(line) for line in output.splitlines(keepends=True) if line.endswith(b"\n")), trouble


def _problem(group: Subnest) -> dict[str, object]:
    """Large constant bounds can keep isl busy for ever, so the first attempts leave them out of the dependences."""
    units, domain, exact = group.units, group.points, group.dependences
    boxes = union(_box(unit).identity() for unit in units).domain()
    attempts = [exact.gist_domain(known).gist_range(known) for known in (boxes, domain)] + [exact]
    domain, attempts = _unbounded(domain, units[0]), [_unbounded(x, units[0]) for x in attempts]
    depth = max(sum(unit.extent(loop.name) > 1 for loop in unit.loops) for unit in units)
    return {"domain": str(domain), "depth": depth, "attempts": list(dict.fromkeys(map(str, attempts)))}


def _unbounded(points: Any, unit: Unit) -> Any:
    """The set or map without the upper limits of the run-time sizes."""
    limits = tuple(
        (x, (-high, high) if isinstance(x, Symbol) else (-_FAR, _FAR)) for x, (_, high) in unit.space.symbols
    )
    has_sizes = any(isinstance(name, Symbol) for name, _ in limits)
    return points.gist_params(Space(limits).context()) if has_sizes else points


def _box(unit: Unit) -> Any:
    """The faces of the domain that bound one loop alone."""
    hull = unit.domain.remove_divs().simple_hull()
    box = isl.Set.universe(unit.domain.get_space())
    for constraint, axes in ((c, range(len(unit.loops))) for c in hull.get_constraints()):
        if sum(constraint.involves_dims(isl.dim_type.set, axis, 1) for axis in axes) <= 1:
            box = box.add_constraint(constraint)
    for axis in (n for n, loop in enumerate(unit.loops) if not unit.is_open(loop.name)):
        box = box.lower_bound_val(isl.dim_type.set, axis, unit.domain.dim_min_val(axis))
        box = box.upper_bound_val(isl.dim_type.set, axis, unit.domain.dim_max_val(axis))
    return box


def _read(node: Any, units: Sequence[Unit]) -> tuple[Band, ...]:
    if node.get_type() == isl.schedule_node_type.filter:
        kept = node.filter_get_filter()
        units = [unit for unit in units if not kept.extract_set(unit.domain.get_space()).is_empty()]
    if not node.n_children():
        return (Band(tuple(units), ()),)
    inner = tuple(band for position in range(node.n_children()) for band in _read(node.child(position), units))
    if node.get_type() != isl.schedule_node_type.band:
        return inner
    partial = node.band_get_partial_schedule()
    rows = tuple(_row(partial.get_union_pw_aff(member), units) for member in range(node.band_n_member()))
    if node.band_get_permutable():
        return (Band(tuple(units), rows, inner),)
    for row in reversed(rows):
        inner = (Band(tuple(units), (row,), inner),)
    return inner


def _row(values: Any, units: Sequence[Unit]) -> Row:
    pieces: list[Any] = []
    values.foreach_pw_aff(pieces.append)
    by_name = {piece.get_domain_space().get_tuple_name(isl.dim_type.set): piece for piece in pieces}
    return {unit: unit.space.from_isl(by_name[unit.name].get_pieces()[0][1]) for unit in units}
