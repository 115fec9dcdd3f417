"""Checks the run-time sizes of a run, and chooses sizes for the runs that are given none."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.api.session import check_state
from tilewright.codegen.interface import Interface
from tilewright.codegen.sizes import Sizing
from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.core.dtypes import Array
from tilewright.core.sizes import Condition, Dimension, Size, dimensions_of, format_sizes
from tilewright.graph.nodes import Graph
from tilewright.graph.ops.sizes import Expect
from tilewright.graph.valid_sizes import nearest_valid
from tilewright.lower.size_classes import size_classes
from tilewright.tree.nodes import Program

DOCS = "docs/sizes.md"


def sizing_of(graph: Graph, program: Program) -> Sizing:
    checks = (x for x in graph.nodes if isinstance(x.op, Expect) and x.op.is_known_at_entry)
    conditions: dict[Condition, str] = {}
    for node in checks:
        assert isinstance(node.op, Expect)
        conditions.setdefault(
            node.op.condition, f"{node.origin[0]}: {node.op.message}" if node.origin else node.op.message
        )
    # A session's workspace must serve each length that its state can reach.
    classes = size_classes(program, () if graph.state else graph.dimensions)
    return Sizing(tuple(graph.dimensions), tuple(conditions.items()), classes)


def outside_range(port: str, dimension: str, given: int, low: int, high: int) -> TilewrightError:
    what = f"has {given} for the dimension {dimension!r}, which is outside its range of {low} to {high}"
    return TilewrightError(what, f"input {port!r}", "Resize it, or compile for a wider range.", DOCS)


def check_sizes(interface: Interface, arrays: Sequence[Array], state: Array | None = None) -> None:
    """The inputs must have the right rank and fixed extents."""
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
                raise outside_range(port.name, name.label, given, name.low, name.high)
    sizes: dict[str, int] = {name: found[name][0] for name in interface.sizes.dimensions}
    for condition, reason in interface.sizes.conditions:
        if not condition.holds(sizes):
            given_sizes = " and ".join(
                f"{x.label} is {sizes[x]} ({x.low} to {x.high})" for x in dimensions_of([condition.value])
            )
            raise TilewrightError(f"{reason} when {given_sizes}", remedy=f"The model needs {condition}.", docs=DOCS)


def named_sizes(interface: Interface, given: Mapping[str, int], option: str) -> dict[str, int]:
    """The typical sizes, but for those that the user has given by name."""
    sizing, empty = interface.sizes, interface.state.lengths(None)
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
    for name in (x for x in sizing.dimensions if x in empty and given.get(x.label)):
        raise TilewrightError(f"{name.label!r} is the length of the state, which starts empty", option, "Leave it out.")
    found = nearest_valid(sizing.required, wanted | empty, [*empty, *(by_label[label] for label in given)])
    if found is None:
        broken = " and ".join(str(condition) for condition, _ in sizing.conditions if not condition.holds(wanted))
        what = f"the model does not take {format_sizes(labelled(sizing, wanted))}"
        raise TilewrightError(what, option, f"It needs {broken}.", DOCS)
    return found


def labelled(sizing: Sizing, sizes: Mapping[str, int]) -> dict[str, int]:
    """Gives the sizes the names that the user knows them by."""
    return {x.label: sizes[x] for x in sizing.dimensions}


def reported_sizes(sizing: Sizing) -> list[dict[str, int]]:
    """From the smallest sizes to the largest in equal ratios, and the typical ones."""
    steps = [
        {x: max(round(max(x.low, 1) ** (1 - share) * x.high**share), x.low) for x in sizing.dimensions}
        for share in (1 / 3, 2 / 3, 1)
    ]
    named = ({x: x.low for x in sizing.dimensions}, {x: x.typical for x in sizing.dimensions})
    valid = (nearest_valid(sizing.required, dict[str, int](wanted.items())) for wanted in (*named, *steps))
    distinct = {tuple(sizes.values()): sizes for sizes in valid if sizes}
    return [distinct[key] for key in sorted(distinct, key=lambda key: (math.prod(key), key))]


def trial_sizes(interface: Interface, count: int) -> list[dict[str, int]]:
    """The smallest sizes, the largest, and then awkward ones between: odd, and just past a power of two."""
    sizing, empty = interface.sizes, interface.state.lengths(None)
    generator, dimensions = np.random.default_rng(0), sizing.dimensions

    def awkward(name: Dimension, turn: int) -> int:
        drawn = round(math.exp(generator.uniform(math.log(name.low + 1), math.log(name.high + 1))) - 1)
        return min(max(drawn | 1 if turn % 2 else (1 << max(drawn.bit_length() - 1, 0)) + 1, name.low), name.high)

    ends: list[dict[str, int]] = [{x: x.low for x in dimensions}, {x: x.high for x in dimensions}]
    between = (dict[str, int]((x, awkward(x, turn)) for x in dimensions) for turn in range(4 * count))
    valid = (nearest_valid(sizing.required, wanted | empty, list(empty)) for wanted in itertools.chain(ends, between))
    distinct = {tuple(sizes.values()): sizes for sizes in valid if sizes is not None}
    if not distinct:
        needs = " and ".join(str(condition) for condition, _ in sizing.conditions)
        raise TilewrightError(
            f"no sizes were found for which {needs}", remedy="Widen the ranges, or give --input.", docs=DOCS
        )
    return list(itertools.islice(itertools.cycle(distinct.values()), count))
