"""Loop: as one `Repeat` if its shapes stay the same or grow, and unrolled if they change in a way that is known."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Apply
from tilewright.core.scalar import Operand as Element
from tilewright.core.sizes import Undecided, bound, larger, smaller
from tilewright.frontend.bodies import OpenBody, add_repeat, adopt, loop_body, nested, static_trips
from tilewright.frontend.limits import MAX_ELEMENTS, MAX_UNROLLED, over_limit
from tilewright.frontend.onnx.measuring import Capacities, given_range, measure, with_counts, without_counts
from tilewright.frontend.onnx.node import (
    NotConstantError,
    OnnxNode,
    RunTimeShape,
    Subgraph,
    known,
    known_integer,
    single,
    unsupported,
)
from tilewright.frontend.onnx.operands import Operand
from tilewright.frontend.onnx.operators.control import tensors
from tilewright.frontend.onnx.registry import operator
from tilewright.frontend.onnx.symbolic import bounds, entries, known_entry
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, dimensions_in, expect
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.index_maps import Reshape
from tilewright.graph.ops.sizes import Measure

_MOST_COUNTED_TRIPS = 20_000
_BOTH = Elementwise(Apply("and", (Element(0, DType.BOOL), Element(1, DType.BOOL)), DType.BOOL))


@dataclass(frozen=True, slots=True)
class LoopParts:
    body: Subgraph
    limit: Value | None
    flag: Value
    heeded: bool
    """Whether the condition that the body computes counts. A loop with only a trip count ignores it."""
    state: Sequence[Operand]
    names: Sequence[str]
    """One for each result, by which the user can bound it."""

    @property
    def open_end(self) -> Value:
        """What to blame for a loop without a bound."""
        return self.limit if self.limit and self.limit.constant is None else self.flag


def _scalar(b: Builder, operand: Operand, role: str, dtype: DType) -> Value:
    value = single(b, tensors([operand], role)[0], role)
    expect(value.dtype is dtype, f"{role} must be {dtype}, not {value.dtype}")
    return value


@operator("Loop", any_operand=True)
def loop(
    b: Builder, node: OnnxNode, trips: Operand | None = None, condition: Operand | None = None, *state: Operand
) -> Sequence[Operand]:
    body = node.subgraph("body")
    expect(len(body.outputs) > max(len(state), len(node.outputs)), "its body has too few outputs")
    limit = _scalar(b, trips, "the trip count", DType.I64) if trips else None
    flag = _scalar(b, condition or b.constant(True), "the condition", DType.BOOL)
    names = [outer or inner for outer, inner in itertools.zip_longest(node.outputs, body.outputs[1:])]
    parts = LoopParts(body, limit, flag, condition is not None or trips is None, state, names)
    refusals: list[Exception] = []
    for way in (_rolled, _unrolled, _growing):
        trial = nested(b)
        try:
            results = way(trial, parts)
        except (NotConstantError, Undecided) as error:
            refusals.append(error)
        except TilewrightError as error:
            if way is not _rolled or not error.problems or not all(isinstance(x, RunTimeShape) for x in error.problems):
                raise
            refusals.append(error)
        else:
            if results is not None:
                adopt(b, trial)
                return results
    # A bound is the lighter remedy, where one would do.
    raise next((x for x in refusals if isinstance(x, NotConstantError) and x.dimension), refusals[-1])


def _growing(b: Builder, parts: LoopParts) -> Sequence[Operand] | None:
    """The loop as one `Repeat` whose state has room to grow, as much in each iteration as in the first."""
    carried = [x for x in parts.state if isinstance(x, Value)]
    if len(carried) != len(parts.state):
        return None
    inner, inputs = loop_body(b, carried)
    after = parts.body.inline(inner, [inputs[0], b.constant(True), *inputs[1:]])[1:]
    trips = int(bounds(b, parts.limit)[1]) if parts.limit else MAX_ELEMENTS
    capacities = {}
    for slot, (old, new) in enumerate(zip(carried, after, strict=False)):
        if not isinstance(new, Value) or new.rank != old.rank:
            return None
        for axis in (p for p in range(old.rank) if old.shape[p] != new.shape[p]):
            most = bound(old.shape[axis]) + max(trips, 0) * max(bound(new.shape[axis] - old.shape[axis]), 0)
            capacities[slot, axis] = min(most, (given_range(b, parts.names[slot]) or (0, most))[1])
            if capacities[slot, axis] >= MAX_ELEMENTS:
                raise NotConstantError(parts.open_end, "the size of a result that grows", dimension=parts.names[slot])
    return _rolled(b, parts, capacities) if capacities else None


def _rolled(b: Builder, parts: LoopParts, capacities: Capacities | None = None) -> Sequence[Operand] | None:
    """The loop as one `Repeat`, or None if an extent that has no capacity is not the same in each iteration."""
    state, capacities = [operand for operand in parts.state if isinstance(operand, Value)], capacities or {}
    if len(state) != len(parts.state):
        return None
    carried = with_counts(b, state, capacities)
    (inner, inputs), always = loop_body(b, carried), b.constant(True)
    seen = without_counts(inner, inputs[1:], capacities, parts.names)
    more, *results = parts.body.inline(inner, [inputs[0], always, *seen])
    values = [result for result in results if isinstance(result, Value)]
    if len(values) != len(results) or [x.rank for x in values[: len(state)]] != [x.rank for x in state]:
        return None
    kept, rows = with_counts(inner, values[: len(state)], capacities), values[len(state) :]
    own = {node.op.dimension for node in inner.nodes if isinstance(node.op, Measure)}
    used = dimensions_in(tuple(row.shape for row in rows))
    if [x.type for x in kept] != [x.type for x in carried] or own.intersection(used):
        return None
    flag, again = parts.flag, _scalar(inner, more, "the condition", DType.BOOL) if parts.heeded else always
    most = _known_trips(b, parts.limit)
    if parts.limit and known_entry(entries(b, parts.limit)[0]) is None:
        flag = b.map(lambda flag, limit: flag & (limit > 0), flag, parts.limit)
        again = inner.map(lambda again, i, limit: again & (i + 1 < limit), again, inputs[0], parts.limit)
        most = most if rows else None
    if rows and again.constant is None:
        most, is_exact = _counted_trips(inner, inputs, [again, *kept], carried, most)
        again = always if is_exact and flag.constant is not None else again
    complete = all(x.constant is not None and x.constant for x in (flag, again))
    expect(most is not None or not complete, "the loop never ends")
    names = parts.names[len(state) :]
    if not complete and (given := [limits[1] for name in names if (limits := given_range(b, name))]):
        # One more iteration than the bound allows shows that the result would outgrow it.
        most = min(given) + 1 if most is None else smaller(most, min(given) + 1)
    if most is None and rows:
        raise NotConstantError(parts.open_end, "the number of rows that the loop stacks", dimension=names[0])
    if most == 0:
        return [*state, *(b.full((0, *row.shape), 0, row.dtype) for row in rows)]
    count, *finals = add_repeat(b, flag, carried, OpenBody.of(inner, inputs, [again, *kept, *rows]), most)
    stacks = finals[len(carried) :]
    if stacks and most is not None and not complete:
        name = min(names, key=lambda name: (given_range(b, name) or (0, MAX_ELEMENTS))[1])
        ran = measure(b, count, name, (0, bound(most)))
        stacks = [b.part(stack, 0, 0, ran) for stack in stacks]
    return [*without_counts(b, finals[: len(carried)], capacities, parts.names), *stacks]


def _known_trips(b: Builder, limit: Value | None) -> int | None:
    """The trip count, or the most that it can be. Exporters give a while loop the largest integer as its limit."""
    if limit is None or (most := int(bounds(b, limit)[1])) > MAX_ELEMENTS:
        return None
    exact = known_entry(entries(b, limit)[0])
    return larger(most if exact is None else exact, 0)


def _counted_trips(
    inner: Builder, inputs: Sequence[Value], outputs: Sequence[Value], carried: Sequence[Value], most: int | None
) -> tuple[int | None, bool]:
    """A bound on the iterations from the parts of the condition that only count, and whether it is always reached."""
    producers = {node.outputs[0]: node for node in inner.nodes}

    def parts_of(condition: Value) -> Iterator[Value]:
        yield condition
        if (node := producers.get(condition)) and (node.op == _BOTH or isinstance(node.op, Reshape)):
            yield from (part for operand in node.inputs for part in parts_of(operand))

    last = DType.I64.highest if most is None else bound(most) - 1
    for part in parts_of(outputs[0]):
        limited = inner.map(lambda again, i: again & (i < last), inner.reshape(part, ()), inputs[0])
        if trips := static_trips(OpenBody.of(inner, inputs, [limited, *outputs[1:]]), carried, _MOST_COUNTED_TRIPS):
            most = trips if most is None else smaller(most, trips)
            if part is outputs[0]:
                return most, True
    return most, False


def _unrolled(b: Builder, parts: LoopParts) -> Sequence[Operand]:
    body, limit, flag, heeded, state = parts.body, parts.limit, parts.flag, parts.heeded, parts.state
    which = "of a loop whose shapes change, or whose stacked results have no bound,"
    trips = known_integer(limit, f"the trip count {which}") if limit else None
    rows: list[list[Value]] = []
    while (trips is None or len(rows) < trips) and known(flag, f"the condition {which}"):
        if len(rows) == MAX_UNROLLED:
            remedy = "Keep the shapes the same in each iteration, so that the loop need not be unrolled."
            raise over_limit("this loop", MAX_UNROLLED, "unrolled iterations", remedy)
        more, *results = body.inline(b, [b.constant(len(rows), DType.I64), b.constant(True), *state])
        flag = _scalar(b, more, "the condition", DType.BOOL) if heeded else flag
        state = results[: len(state)]
        rows.append(tensors(results[len(state) :], "a stacked result"))
    if not rows and len(body.outputs) > 1 + len(state):
        raise unsupported("a loop that stacks results of an unknown shape and never runs")
    return [*state, *(b.stack(column, 0) for column in zip(*rows, strict=True))]
