"""If and Scan. What is known at compile time is folded, and the rest is a `Branch` or a `Repeat`."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.core.diagnostics import Problem, TilewrightError
from tilewright.core.sizes import bound
from tilewright.frontend.bodies import OpenBody, add_branch, for_each, nested, row_at
from tilewright.frontend.onnx.measuring import with_counts, without_counts
from tilewright.frontend.onnx.node import NotConstantError, OnnxNode, normal_axis, single, unsupported
from tilewright.frontend.onnx.operands import Operand
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect, expect_same


def tensors(operands: Sequence[Operand | None], role: str) -> list[Value]:
    values = [operand for operand in operands if isinstance(operand, Value)]
    if len(values) != len(operands):
        raise unsupported(f"{role} that is not a plain tensor")
    return values


@operator("If")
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
    if len(then) != len(node.outputs) or [(x.dtype, x.rank) for x in then] != [(x.dtype, x.rank) for x in otherwise]:
        raise NotConstantError(condition, "the condition of branches whose results differ in rank")
    # An extent that depends on the branch leaves it as a count, beside a tensor that has room for either.
    varying = {
        (slot, axis): max(map(bound, pair))
        for slot, results in enumerate(zip(then, otherwise, strict=True))
        for axis, pair in enumerate(zip(*(x.shape for x in results), strict=True))
        if pair[0] != pair[1]
    }
    bodies = (
        OpenBody.of(x, [], with_counts(x, side, varying)) for x, side in zip(builders, (then, otherwise), strict=True)
    )
    return without_counts(b, add_branch(b, flag, *bodies), varying, node.outputs)


@operator("Scan")
def scan(b: Builder, node: OnnxNode, *operands: Value | None) -> Sequence[Value]:
    if node.opset >= 9:
        return _scan(b, node, tensors(operands, "an input"))
    if operands[0] is not None:
        raise unsupported("sequence_lens", "Export the model with opset 9 or later.")
    batches = tensors(operands[1:], "an input")
    for x in batches:
        expect_same(x.shape[:1], batches[0].shape[:1], "the inputs differ in their batch size")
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
    length, *others = (x.shape[axis] for x, axis, _ in sources)
    expect_same(tuple(others), (length,) * len(others), "the scanned inputs differ in length")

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
