"""Building, verifying, printing and evaluating whole graphs."""

from dataclasses import replace

import numpy as np
import pytest

from tests.optimize.graphs import Sketch
from tilewright.core.diagnostics import TilewrightError, VerificationError
from tilewright.core.dtypes import DType
from tilewright.graph.evaluator import evaluate
from tilewright.graph.ops.control import Repeat
from tilewright.graph.ops.index_maps import Reshape
from tilewright.graph.printer import format_graph
from tilewright.graph.verifier import verify_graph


@pytest.mark.parametrize(
    ("left", "right"), [((3,), (3,)), ((3,), (2, 3, 4)), ((2, 4, 3), (3,)), ((2, 1, 4, 3), (5, 3, 1)), ((1, 1), (1, 1))]
)
def test_matmul_is_numpys(left, right):
    s = Sketch()
    graph = s.finish(s.matmul(s.input(*left, dtype=DType.I64), s.input(*right, dtype=DType.I64)))
    arrays = [s.random.integers(-9, 9, shape) for shape in (left, right)]
    np.testing.assert_array_equal(evaluate(graph, arrays)[0], np.matmul(*arrays), strict=True)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_take_is_numpys_and_checks_its_indices(axis):
    s = Sketch()
    table = s.weights(3, 3, 3)
    graph = s.finish(s.take(table, s.checked_indices(s.input(2, 2, dtype=DType.I32), 3), axis))
    indices = np.array([[0, -1], [2, -3]], np.int32)
    np.testing.assert_array_equal(evaluate(graph, [indices])[0], np.take(table.constant, indices, axis), strict=True)
    with pytest.raises(TilewrightError, match=r"node 'n\d' \(Check\): an index is outside the range -3 to 2"):
        evaluate(graph, [indices + 1])


def test_the_builder_folds_constants_unless_they_grow_large():
    s = Sketch()
    assert s.apply("exp", s.weights(300, 300)).constant is not None
    assert s.broadcast(s.weights(300), (300, 300)).constant is None


def test_a_loop_stops_on_its_flag_and_leaves_zeros():
    body, s = Sketch(), Sketch()
    body.input(dtype=DType.I64)
    doubled = body.map(lambda x: 2 * x, body.input())
    loop = Repeat(body.finish(body.map(lambda x: x < 5, doubled), doubled, doubled), carried=1, bound=5)
    count, last, stack = evaluate(s.finish(*s.add_many(loop, s.constant(True), s.input())), [np.float32(1)])
    assert (count, last, stack.tolist()) == (3, 8, [2, 4, 8, 0, 0])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda nodes: nodes[::-1], "used before it is defined"),
        (lambda nodes: nodes + nodes[-1:], "defined twice"),
        (lambda nodes: (nodes[0], replace(nodes[1], op=Reshape((3, 2)))), "gives f32"),
    ],
)
def test_the_verifier_finds_broken_graphs(spoil, message):
    s = Sketch()
    graph = s.finish(s.reshape(s.apply("exp", s.input(6)), (2, 3)))
    verify_graph(graph)
    with pytest.raises(VerificationError, match=message):
        verify_graph(replace(graph, nodes=spoil(graph.nodes)))


def test_a_graph_prints_with_types_and_origins():
    s = Sketch()
    graph = s.finish(s.map(lambda x, y: x * y + 1, s.input(2, 2), s.constant([1, 2], DType.F32)))
    assert format_graph(graph).splitlines() == [
        "graph(%input0: f32[2x2]):",
        "  %n0: f32[2x2] = Elementwise<expr=(x0 * x1) + 1.0>(%input0, [1.0, 2.0])  # 'n0'",
        "  return %n0",
    ]
