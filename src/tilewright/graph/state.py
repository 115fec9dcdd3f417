"""State: inputs whose values are outputs of the run before, such as a recurrent layer's memory or a cache of keys."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.core.affine import affine, var
from tilewright.core.diagnostics import Problem, TilewrightError, suggest
from tilewright.core.dtypes import Array, Shape
from tilewright.core.sizes import Dimension, Size, at_sizes, bound, sizes_in
from tilewright.graph.nodes import Graph, Value, dimensions_in
from tilewright.graph.ops.index_maps import Concat
from tilewright.graph.ops.sizes import Expect

DOCS = "docs/state.md"


@dataclass(frozen=True, slots=True)
class Growth:
    """A dimension of the state that starts at 0, and that each run changes."""

    length: Dimension
    after: int
    """What it is once the run is over."""
    capacity: int


def automatic_pairs(inputs: Iterable[str], outputs: Collection[str]) -> dict[str, str]:
    """The caches of a decoder, by the names that exporters give them."""
    names = {name: re.sub(r"^past(_key_values)?", "present", name) for name in inputs}
    if pairs := {name: output for name, output in names.items() if output != name and output in outputs}:
        return pairs
    what = "the model has no inputs past_key_values.* with outputs present.*"
    raise TilewrightError(what, "--state auto", "Name each pair, as in --state INPUT=OUTPUT.", DOCS)


def with_state(graph: Graph, pairs: Mapping[str, str]) -> Graph:
    """The graph with these inputs, and their outputs, moved to the end as its state."""
    inputs, problems = {x.name: x for x in graph.inputs}, list[Problem]()
    results = graph.output_names[: len(graph.outputs) - len(graph.counts)]
    for name, output in pairs.items():
        if name not in inputs:
            problems.append(Problem(f"the model has no input {name!r}", "--state", suggest(name, inputs), DOCS))
        elif output not in results:
            problems.append(Problem(f"the model has no output {output!r}", "--state", suggest(output, results), DOCS))
        elif list(pairs.values()).count(output) > 1:
            problems.append(Problem(f"the output {output!r} is in two pairs", "--state", "Keep one.", DOCS))
        else:
            problems += _misfits(graph, inputs[name], results.index(output))
    if problems:
        raise TilewrightError(list(dict.fromkeys(problems)))
    moved = [results.index(output) for output in pairs.values()]
    order = [*(p for p in range(len(graph.outputs)) if p not in moved), *moved]
    graph = replace(
        graph,
        inputs=(*(x for x in graph.inputs if x.name not in pairs), *(inputs[name] for name in pairs)),
        outputs=tuple(graph.outputs[p] for p in order),
        output_names=tuple(graph.output_names[p] for p in order),
        counts=tuple(replace(x, output=order.index(x.output), count=order.index(x.count)) for x in graph.counts),
        labels=tuple(replace(x, output=order.index(x.output)) for x in graph.labels),
        state=len(pairs),
    )
    _check_dimensions(graph)
    return graph


def _misfits(graph: Graph, before: Value, position: int) -> list[Problem]:
    after, where = graph.outputs[position], f"the state {before.name!r}"
    what = f"it is {before.type}, but the output {graph.output_names[position]!r} is {after.type}"
    if position in [x.output for x in graph.counts] + [x.output for x in graph.labels]:
        return [Problem("its output is text, or has a size that depends on data", where, "Pass it by hand.", DOCS)]
    if before.dtype is not after.dtype or before.rank != after.rank:
        return [Problem(what, where, "Pair an input with an output of the same type.", DOCS)]
    if any(old != new and not isinstance(old, Size) for old, new in zip(before.shape, after.shape, strict=True)):
        remedy = "If it grows, give that dimension a range from 0, as in --dim past_sequence_length=0..2047."
        return [Problem(what, where, remedy, DOCS)]
    return []


def _check_dimensions(graph: Graph) -> None:
    changes: dict[int, set[int]] = {}
    for before, after in state_pairs(graph):
        for old, new in zip(before.shape, after.shape, strict=True):
            if isinstance(old, Size):
                changes.setdefault(old, set()).add(new)
    given = set(sizes_in(tuple(x.shape for x in graph.inputs[: -graph.state])))
    for old, new_ones in changes.items():
        assert isinstance(old, Size)
        if len(new_ones) > 1:
            what, remedy = f"changes to both {' and '.join(sorted(map(str, new_ones)))}", "Name the dimensions apart."
        elif new_ones == {old} and old not in given:
            what = "never changes, and no other input has it"
            remedy = f"Give it one size, as in --dim {old}={old.high}."
        elif new_ones != {old} and old.low:
            what, remedy = f"starts at 0, but its range starts at {old.low}", f"Pass --dim {old}=0..{old.high}."
        else:
            continue
        raise TilewrightError(f"the dimension {str(old)!r} of the state {what}", "--state", remedy, DOCS)


def state_pairs(graph: Graph) -> list[tuple[Value, Value]]:
    return [(graph.inputs[-p], graph.outputs[-p]) for p in range(graph.state, 0, -1)]


def first_state(graph: Graph, arrays: Sequence[Array]) -> dict[str, Array]:
    """What the inputs that are state hold in the first run of a session, which has these other inputs."""
    sizes = graph.sizes_of(arrays) | {growth.length: 0 for growth in growths(graph)}
    return {x.name: np.zeros(at_sizes(x.shape, sizes), x.dtype.numpy) for x, _ in state_pairs(graph)}


def growths(graph: Graph) -> list[Growth]:
    """A capacity is the most that the graph lets a length become, which another dimension may limit."""
    found = {}
    conditions = [x.op.condition for x in graph.nodes if isinstance(x.op, Expect) and x.op.is_known_at_entry]
    zeros = {condition.value for condition in conditions if condition.is_equality}
    for before, after in state_pairs(graph):
        for old, new in zip(before.shape, after.shape, strict=True):
            if old != new and isinstance(old, Size) and isinstance(name := old.affine.variable, Dimension):
                gaps = {x: affine(new) - var(x) for x in graph.dimensions if x != name}
                limits = [x.high for x, gap in gaps.items() if zeros & {gap, -gap}]
                found[name] = Growth(name, new, min([bound(new), *limits]))
    return list(found.values())


def held_dimensions(graph: Graph) -> list[Dimension]:
    """Returns the dimensions of the state that stay as they are in the first run, such as a batch."""
    lengths = {x.length for x in growths(graph)}
    return [name for name in dimensions_in(tuple(x.shape for x, _ in state_pairs(graph))) if name not in lengths]


def stored_shape(before: Value, capacities: Mapping[str, int]) -> Shape:
    """The shape that a tensor of the state is stored with."""
    return tuple(capacities.get(n.affine.variable or "", n.high) if isinstance(n, Size) else n for n in before.shape)


def appended(graph: Graph) -> Collection[Value]:
    """The inputs of the state to which a run only adds entries. Those can stay where they are."""
    producers = graph.producers()

    def only_adds(before: Value, after: Value) -> bool:
        node = producers.get(after)
        joins = node is not None and isinstance(node.op, Concat) and node.inputs[0] is before
        return bool(node and joins and node.inputs.count(before) == graph.outputs.count(after) == 1)

    return {before for before, after in state_pairs(graph) if before not in graph.outputs and only_adds(before, after)}
