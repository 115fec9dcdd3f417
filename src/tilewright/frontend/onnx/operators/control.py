"""If, Loop and Scan. What is known at compile time is folded, and the rest is a `Branch` or a `Repeat`."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.core.diagnostics import Problem, TilewrightError
from tilewright.core.dtypes import DType
from tilewright.frontend.onnx.bodies import (
    OpenBody,
    add_branch,
    add_repeat,
    for_each,
    loop_inputs,
    nested,
    row_at,
    static_trips,
)
from tilewright.frontend.onnx.limits import MAX_ELEMENTS, MAX_UNROLLED, over_limit
from tilewright.frontend.onnx.node import (
    NotConstantError,
    OnnxNode,
    RunTimeShape,
    Subgraph,
    known,
    known_integer,
    normal_axis,
    single,
    unsupported,
)
from tilewright.frontend.onnx.operands import Counted, Operand
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect

_MOST_COUNTED_TRIPS = 20_000


def tensors(operands: Sequence[Operand | None], role: str) -> list[Value]:
    values = [operand for operand in operands if isinstance(operand, Value)]
    if len(values) != len(operands):
        raise unsupported(f"{role} that is not a plain tensor of a fixed size")
    return values


def _scalar(b: Builder, operand: Operand, role: str, dtype: DType) -> Value:
    value = single(b, tensors([operand], role)[0], role)
    expect(value.dtype is dtype, f"{role} must be {dtype}, not {value.dtype}")
    return value


@operator("If", note="With a condition known only at run time, both branches must give tensors of the same shapes.")
def if_(b: Builder, node: OnnxNode, condition: Value) -> Sequence[Operand]:
    flag, graphs = single(b, condition, "the condition"), [node.subgraph("then_branch"), node.subgraph("else_branch")]
    expect(all(len(graph.outputs) == len(node.outputs) for graph in graphs), "a branch has another number of outputs")
    if flag.constant is not None:
        return graphs[0 if flag.constant else 1].inline(b, [])
    builders = [nested(b), nested(b)]
    outcomes: list[list[Operand]] = []
    problems: list[Problem] = []
    for graph, inner in zip(graphs, builders, strict=True):
        try:
            outcomes.append(graph.inline(inner, []))
        except TilewrightError as error:
            problems += error.problems
    if len(outcomes) == 1:
        # The branch may be meant for other shapes, as in a model for two sample rates.
        raise NotConstantError(condition, "the condition, to leave out the branch with problems,", problems)
    if not outcomes:
        raise TilewrightError(problems)
    then, otherwise = ([x for x in outcome if isinstance(x, Value)] for outcome in outcomes)
    if len(then) != len(node.outputs) or [x.type for x in then] != [x.type for x in otherwise]:
        raise NotConstantError(condition, "the condition of branches whose results differ in shape")
    return add_branch(b, flag, OpenBody.of(builders[0], [], then), OpenBody.of(builders[1], [], otherwise))


@operator("Loop", any_operand=True, note="Stacked results need a constant trip count. Shapes that change are unrolled.")
def loop(
    b: Builder, node: OnnxNode, trips: Operand | None = None, condition: Operand | None = None, *state: Operand
) -> Sequence[Operand]:
    body = node.subgraph("body")
    expect(len(body.outputs) > max(len(state), len(node.outputs)), "its body has too few outputs")
    limit = _scalar(b, trips, "the trip count", DType.I64) if trips else None
    flag = _scalar(b, condition or b.constant(True), "the condition", DType.BOOL)
    # A loop with only a trip count ignores the condition that its body computes.
    heeded = condition is not None or trips is None
    try:
        rolled = _rolled(b, body, limit, flag, heeded, state)
    except TilewrightError as error:
        if not error.problems or not all(isinstance(problem, RunTimeShape) for problem in error.problems):
            raise
        rolled = None
    return _unrolled(b, body, limit, flag, heeded, state) if rolled is None else rolled


def _rolled(
    b: Builder, body: Subgraph, limit: Value | None, flag: Value, heeded: bool, state: Sequence[Operand]
) -> Sequence[Operand] | None:
    """The loop as one `Repeat`, or None if its shapes are not the same in each iteration."""
    carried = [operand for operand in state if isinstance(operand, Value)]
    if len(carried) != len(state):
        return None
    inner, inputs, always = nested(b), loop_inputs(carried), b.constant(True)
    more, *results = body.inline(inner, [inputs[0], always, *inputs[1:]])
    outputs = [result for result in results if isinstance(result, Value)]
    if len(outputs) != len(results) or [x.type for x in outputs[: len(carried)]] != [x.type for x in carried]:
        return None
    again, rows = _scalar(inner, more, "the condition", DType.BOOL) if heeded else always, outputs[len(carried) :]
    bound = None
    if limit and (rows or limit.constant is not None):
        bound = max(known_integer(limit, "the trip count of a loop that stacks results"), 0)
    elif limit:
        flag = b.map(lambda flag, limit: flag & (limit > 0), flag, limit)
        again = inner.map(lambda again, i, limit: again & (i + 1 < limit), again, inputs[0], limit)
    if rows and flag.constant is not None and flag.constant and again.constant is None:
        # A while loop over a counter stacks a fixed number of rows.
        last = DType.I64.highest if bound is None else bound - 1
        limited = inner.map(lambda again, i: again & (i < last), again, inputs[0])
        if trips := static_trips(OpenBody.of(inner, inputs, [limited, *outputs]), carried, _MOST_COUNTED_TRIPS):
            bound, again = trips if bound is None else min(trips, bound), always
    complete = all(x.constant is not None and x.constant for x in (flag, again))
    if bound is None or bound > MAX_ELEMENTS:  # Exporters write a while loop with the largest integer as its limit.
        expect(not complete, "the loop never ends")
        if rows:
            return None
        bound = None
    if bound == 0:
        return [*carried, *(b.broadcast(b.constant(0, row.dtype), (0, *row.shape)) for row in rows)]
    count, *finals = add_repeat(b, flag, carried, OpenBody.of(inner, inputs, [again, *outputs]), bound)
    return [*finals[: len(carried)], *(x if complete else Counted(x, 0, count) for x in finals[len(carried) :])]


def _unrolled(
    b: Builder, body: Subgraph, limit: Value | None, flag: Value, heeded: bool, state: Sequence[Operand]
) -> Sequence[Operand]:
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
        rows.append([b.reshape(row, (1, *row.shape)) for row in tensors(results[len(state) :], "a stacked result")])
    if not rows and len(body.outputs) > 1 + len(state):
        raise unsupported("a loop that stacks results of an unknown shape and never runs")
    return [*state, *(b.concat(column, 0) for column in zip(*rows, strict=True))]


@operator("Scan", note="In opset 8, without sequence_lens.")
def scan(b: Builder, node: OnnxNode, *operands: Value | None) -> Sequence[Value]:
    if node.opset >= 9:
        return _scan(b, node, tensors(operands, "an input"))
    if operands[0] is not None:
        raise unsupported("sequence_lens", "Export the model with opset 9 or later.")
    batches = tensors(operands[1:], "an input")
    expect(len({x.shape[0] for x in batches}) == 1, "the inputs differ in their batch size")
    return for_each(b, batches[0].shape[0], [], lambda b, i, _: _scan(b, node, [row_at(b, x, i) for x in batches]))


def _scan(b: Builder, node: OnnxNode, operands: Sequence[Value]) -> Sequence[Value]:
    body, scanned = node.subgraph("body"), node.integer("num_scan_inputs")
    carried, stacked = len(operands) - scanned, len(body.outputs) - len(operands) + scanned
    expect(scanned > 0 and carried >= 0 and stacked >= 0, "num_scan_inputs does not fit the inputs and the body")
    axes = node.integers("scan_input_axes", [0] * scanned)
    backward = node.integers("directions" if node.opset < 9 else "scan_input_directions", [0] * scanned)
    sources = [
        (x, normal_axis(axis, x.rank), back) for x, axis, back in zip(operands[carried:], axes, backward, strict=True)
    ]
    length, *others = {x.shape[axis] for x, axis, _ in sources}
    expect(not others, "the scanned inputs differ in length")

    def step(b: Builder, i: Value, state: Sequence[Value]) -> Sequence[Value]:
        from_end = b.map(lambda i: length - 1 - i, i)
        rows = [row_at(b, x, from_end if back else i, axis) for x, axis, back in sources]
        return tensors(body.inline(b, [*state, *rows]), "a result")

    results = list(for_each(b, length, operands[:carried], step))
    placement = (node.integers(f"scan_output_{name}", [0] * stacked) for name in ("axes", "directions"))
    for p, axis, back in zip(range(carried, len(results)), *placement, strict=True):
        order = list(range(1, results[p].rank))
        order.insert(normal_axis(axis, results[p].rank), 0)
        results[p] = b.transpose(b.slice(results[p], 0, None, None, -1 if back else 1), order)
    return results
