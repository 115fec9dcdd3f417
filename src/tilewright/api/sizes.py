"""Checks the run-time sizes of a run, and chooses sizes for the runs that are given none."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.api.session import check_state
from tilewright.codegen.interface import Interface
from tilewright.codegen.sizes import Sizing
from tilewright.core.affine import affine
from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.core.dtypes import Array
from tilewright.core.sizes import Condition, Dimension, Size, dimensions_of
from tilewright.graph.nodes import Graph
from tilewright.graph.ops.sizes import Expect

DOCS = "docs/sizes.md"
_REACH = 1 << 16


def sizing_of(graph: Graph, workspace: int) -> Sizing:
    checks = (x for x in graph.nodes if isinstance(x.op, Expect) and x.op.is_known_at_entry)
    conditions: dict[Condition, str] = {}
    for node in checks:
        assert isinstance(node.op, Expect)
        conditions.setdefault(
            node.op.condition, f"{node.origin[0]}: {node.op.message}" if node.origin else node.op.message
        )
    return Sizing(tuple(graph.dimensions), tuple(conditions.items()), affine(workspace))


def check_sizes(interface: Interface, arrays: Sequence[Array], state: Array | None = None) -> None:
    """For inputs that have the right rank and fixed extents."""
    if interface.state:
        check_state(interface, arrays, state)
    found = {name: (length, "state") for name, length in interface.state.lengths(state).items()}
    for port, array in zip(interface.inputs, arrays, strict=True):
        for extent, given in zip(port.shape, array.shape, strict=True):
            if not isinstance(extent, Size):
                continue
            name = extent.affine.variable
            assert isinstance(name, Dimension)
            first, source = found.setdefault(name, (given, port.name))
            limits = f"{name.low} to {name.high}"
            if given != first:
                what = f"has {given} for the dimension {name.label!r} ({limits}), but input {source!r} has {first}"
                raise TilewrightError(what, f"input {port.name!r}", "Give both the same size.", DOCS)
            if not name.low <= given <= name.high:
                what = f"has {given} for the dimension {name.label!r}, which is outside its range of {limits}"
                raise TilewrightError(what, f"input {port.name!r}", "Resize it, or compile for a wider range.", DOCS)
    sizes: dict[str, int] = {name: found[name][0] for name in interface.sizes.dimensions}
    for condition, reason in interface.sizes.conditions:
        if not condition.holds(sizes):
            given_sizes = " and ".join(
                f"{x.label} is {sizes[x]} ({x.low} to {x.high})" for x in dimensions_of([condition.value])
            )
            raise TilewrightError(f"{reason} when {given_sizes}", remedy=f"The model needs {condition}.", docs=DOCS)


def named_sizes(sizing: Sizing, given: Mapping[str, int], option: str) -> dict[str, int]:
    """The typical sizes, but for those that the user has given by name."""
    by_label = {x.label: x for x in sizing.dimensions}
    for label, value in given.items():
        if (name := by_label.get(label)) is None:
            remedy = suggest(label, by_label) or "Give it a range with --dim."
            raise TilewrightError(f"{label!r} is not a dimension with a range", option, remedy, DOCS)
        if not name.low <= value <= name.high:
            raise TilewrightError(
                f"{label!r} is {value}, outside its range of {name.low} to {name.high}", option, "", DOCS
            )
    wanted: dict[str, int] = {x: given.get(x.label, x.typical) for x in sizing.dimensions}
    return nearest_valid(sizing, wanted, [by_label[label] for label in given]) or wanted


def nearest_valid(sizing: Sizing, wanted: Mapping[str, int], fixed: Sequence[str] = ()) -> dict[str, int] | None:
    """Sizes near `wanted` that the model takes. Each condition that fails is met by moving one dimension."""
    sizes = dict(wanted)
    for _ in range(4 * len(sizing.conditions) + 1):
        failing = [condition for condition, _ in sizing.conditions if not condition.holds(sizes)]
        if not failing:
            return sizes
        best: tuple[int, int, str, int] | None = None
        for name in (x for x in dimensions_of([failing[0].value]) if x not in fixed):
            values = np.arange(max(name.low, sizes[name] - _REACH), min(name.high, sizes[name] + _REACH) + 1)
            met = [
                np.broadcast_to(condition.holds_for({**sizes, name: values}), values.shape)
                for condition, _ in sizing.conditions
            ]
            broken = np.where(failing[0].holds_for({**sizes, name: values}), len(met) - np.sum(met, 0), len(met) + 1)
            place = np.lexsort((np.abs(values - sizes[name]), broken))[0]
            move = int(broken[place]), abs(int(values[place]) - sizes[name]), str(name), int(values[place])
            best = move if best is None else min(best, move)
        if best is None or best[0] > len(sizing.conditions):
            return None
        sizes[best[2]] = best[3]
    return None


def trial_sizes(sizing: Sizing, count: int) -> list[dict[str, int]]:
    """The smallest sizes, the largest, and then awkward ones between: odd, and just past a power of two."""
    generator, dimensions = np.random.default_rng(0), sizing.dimensions

    def awkward(name: Dimension, turn: int) -> int:
        drawn = round(math.exp(generator.uniform(math.log(name.low + 1), math.log(name.high + 1))) - 1)
        return min(max(drawn | 1 if turn % 2 else (1 << max(drawn.bit_length() - 1, 0)) + 1, name.low), name.high)

    ends: list[dict[str, int]] = [{x: x.low for x in dimensions}, {x: x.high for x in dimensions}]
    between = (dict[str, int]((x, awkward(x, turn)) for x in dimensions) for turn in range(4 * count))
    valid = (nearest_valid(sizing, wanted) for wanted in itertools.chain(ends, between))
    distinct = {tuple(sizes.values()): sizes for sizes in valid if sizes is not None}
    if not distinct:
        needs = " and ".join(str(condition) for condition, _ in sizing.conditions)
        raise TilewrightError(
            f"no sizes were found for which {needs}", remedy="Widen the ranges, or give --input.", docs=DOCS
        )
    return list(itertools.islice(itertools.cycle(distinct.values()), count))
