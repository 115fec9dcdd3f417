"""Constant folding, algebra, common subexpressions and dead code."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pytest

from tests.optimize.graphs import Sketch, declines, formula, kinds, run, window
from tilewright.core import scalar
from tilewright.core.dtypes import DType, convert
from tilewright.core.functions import FUNCTIONS
from tilewright.core.scalar import Operand, apply, cast, select
from tilewright.graph.nodes import Count, Node, Operation, Value
from tilewright.graph.ops.control import Branch, Repeat
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.index_maps import Broadcast, Transpose
from tilewright.graph.ops.indexing import Check
from tilewright.graph.ops.windows import Pool
from tilewright.optimize.algebra import simplify_algebra
from tilewright.optimize.common import share_common_subexpressions
from tilewright.optimize.constants import fold_constants
from tilewright.optimize.dead_code import remove_dead_code
from tilewright.optimize.identities import simplify_expression
from tilewright.pipeline import optimize

SPECIAL = np.array([0.0, -0.0, 1, -1, 2.5, -300.5, 70000, 3e9, 2**53 + 2, 1e-42, np.inf, -np.inf, np.nan])


@dataclass(frozen=True)
class Opaque(Operation):
    folds: ClassVar[bool] = False

    def infer(self, *inputs):
        return inputs

    def evaluate(self, *inputs):
        return inputs


def unfolded(s, op, *inputs):
    """Adds a node without the folding that the builder does by itself."""
    s.nodes.append(Node(op, inputs, tuple(Value("kept", x) for x in op.infer(*(x.type for x in inputs)))))
    return s.nodes[-1].output


def body(function, *shapes):
    s = Sketch()
    return replace(s.finish(function(s, *(s.input(*shape) for shape in shapes))), output_names=())


def test_constants_fold_and_keep_their_names():
    s = Sketch()
    graph = run(
        s.finish(s.apply("add", s.input(3, 2), unfolded(s, Transpose((1, 0)), s.weights(2, 3)))), fold_constants
    )
    assert kinds(graph) == "Elementwise" and graph.nodes[0].inputs[1].name == "kept"


def test_a_huge_constant_is_not_made():
    s = Sketch()
    assert declines(s.finish(unfolded(s, Broadcast((1000, 1000)), s.weights(1000))), fold_constants)


def test_an_operation_that_does_not_fold_is_left_alone_by_every_pass():
    s = Sketch()
    weights = s.weights(3)
    assert kinds(run(s.finish(s.add(Opaque(), weights), s.add(Opaque(), weights)))) == "Opaque Opaque"


def test_a_check_that_fails_is_left_to_run_time():
    s = Sketch()
    graph = s.finish(unfolded(s, Check("never reached"), s.weights(2), s.constant([False, True])))
    assert kinds(optimize(graph)) == "Check"


@pytest.mark.parametrize(("flag", "expected"), [(True, "exp(x0)"), (False, "neg(x0)")])
def test_a_branch_on_a_constant_becomes_one_side(flag, expected):
    s = Sketch()
    branch = Branch(*(body(lambda s, x, name=name: s.apply(name, x), (4,)) for name in ("exp", "neg")))
    graph = run(s.finish(s.add(branch, s.constant(flag), s.add(branch, s.constant(flag), s.input(4)))), fold_constants)
    assert kinds(graph) == "Elementwise Elementwise" and formula(graph) == expected


def test_passes_reach_into_branches_and_drop_what_they_do_not_read():
    s = Sketch()
    side = body(lambda s, x, _: s.apply("exp", s.apply("neg", x)), (4,), (4,))
    graph = run(s.finish(s.add(Branch(side, side), s.input(dtype=DType.BOOL), s.input(4), s.apply("exp", s.input(4)))))
    assert kinds(graph) == "Branch" and formula(graph.nodes[0].op.then) == "exp(neg(x0))"


def test_passes_reach_into_loops():
    inner, s = Sketch(), Sketch()
    inner.input(dtype=DType.I64)
    step = inner.finish(inner.constant(True), inner.apply("tanh", inner.apply("neg", inner.input(4))))
    graph = run(s.finish(*s.add_many(Repeat(step, 1, 3), s.constant(True), s.input(4))))
    assert kinds(graph.nodes[0].op.body) == "Elementwise"


def test_counts_survive():
    s = Sketch()
    graph = replace(s.finish(s.apply("exp", s.input(4)), s.input(dtype=DType.I64)), counts=(Count(0, 0, 1),))
    assert run(graph).counts == graph.counts


X, N = Operand(0, DType.F32), Operand(0, DType.I32)


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        ((1 * X - 0) / 1 + -0.0, "x0"),
        (X / 4, "x0 * 0.25"),
        (apply("pow", X, 2), "x0 * x0"),
        (apply("neg", -X), "x0"),
        (scalar.clamp(X, -np.inf, np.inf), "x0"),
        (apply("max", apply("max", X, 0), 2), "max(x0, 2.0)"),
        (select(~(X < 0), X, 1), "1.0 if (x0 < 0.0) else x0"),
        (cast(cast(X, DType.F64), DType.F32), "x0"),
        (N * 0, "0"),
        (N - N, "0"),
        (N + 3 + -3, "x0"),
    ],
)
def test_identities(expr, expected):
    assert str(simplify_expression(expr)) == expected


@pytest.mark.parametrize("expr", [X * 0, X - X, X / X, X + 0, X / 3, X + 1 + 2, cast(cast(X, DType.F16), DType.F32)])
def test_what_holds_only_for_real_numbers_is_not_applied(expr):
    assert simplify_expression(expr) == expr


def assert_same_bits(expr, values):
    wanted, found = (
        np.broadcast_to(scalar.evaluate(x, lambda _: values), values.shape) for x in (expr, simplify_expression(expr))
    )
    assert [repr(x) for x in found] == [repr(x) for x in wanted], str(expr)


@pytest.mark.parametrize("dtype", [DType.F32, DType.F16, DType.I8, DType.U32, DType.BOOL])
def test_identities_with_a_constant_keep_every_bit(dtype):
    x = Operand(0, dtype)
    numbers = convert([0.0, -0.0, 1, -1, 2, 0.5, dtype.lowest, dtype.highest], dtype).tolist()
    for name, function in FUNCTIONS.items():
        if (
            function.arity == 2
            and dtype.numpy.kind in function.kinds
            and function.header not in ("fixed_point.h", "random.h")
        ):
            for number in numbers:
                for expr in (apply(name, x, number), apply(name, number, x), apply(name, x, x)):
                    assert_same_bits(expr, convert(SPECIAL, dtype))


@pytest.mark.parametrize("source", DType)
def test_casts_in_a_row_keep_every_bit(source):
    values = np.concatenate([convert(SPECIAL, source), np.array([source.lowest, source.highest], source.numpy)])
    for middle in DType:
        for target in DType:
            assert_same_bits(cast(cast(Operand(0, source), middle), target), values)


def test_broadcasts_before_elementwise_work_go():
    s = Sketch()
    rows = s.constant(np.tile(np.arange(5, dtype=np.float32), (4, 1)))
    y = s.map(
        lambda x, a, b, c: x * a + b * c,
        s.input(4, 5),
        s.broadcast(s.input(4, 1), (4, 5)),
        rows,
        s.constant(np.full(5, 2, np.float32)),
    )
    graph = run(s.finish(y), simplify_algebra)
    assert [value.shape for value in graph.nodes[0].inputs] == [(4, 5), (4, 1), (1, 5)]


def test_a_broadcast_that_gives_the_shape_moves_to_the_end():
    s = Sketch()
    graph = run(s.finish(s.apply("exp", s.broadcast(s.input(5), (4, 5)))), simplify_algebra)
    assert kinds(graph) == "Elementwise Broadcast"


def test_slices_compose_and_reach_into_a_concatenation():
    s = Sketch()
    joined = s.concat([s.input(3), s.concat([s.input(8), s.input(2)], 0)], 0)
    graph = run(s.finish(s.slice(s.slice(joined, 0, 1, None), 0, 8, 1, -2)), simplify_algebra)
    assert kinds(graph) == "Slice" and graph.nodes[0].inputs[0].shape == (8,)


def test_index_maps_that_only_look_like_copies_stay():
    s = Sketch()
    x = s.input(1, 1, 4, 4)
    across = s.slice(s.concat([x, x], 3), 3, 2, 6)
    padded = s.pad(s.pad(x, [(0, 0)] * 3 + [(1, 1)], 1), [(0, 0)] * 3 + [(1, 1)], 0)
    graph = s.finish(s.slice(x, 3, None, None, -1), across, padded, s.add(Pool(window(3, 1), "max"), x))
    assert declines(graph, simplify_algebra)


def test_equal_work_is_shared_and_remembers_both_origins():
    s = Sketch()
    x = s.input(4)
    a, b = (s.apply("exp", s.apply("add", x, s.constant([1, 2, 3, 4], DType.F32))) for _ in range(2))
    graph = run(s.finish(a, b), share_common_subexpressions)
    assert [[origin.name for origin in node.origin] for node in graph.nodes] == [["n0", "n2"], ["n1", "n3"]]


def test_work_that_is_shared_many_times_keeps_only_its_first_origins():
    s = Sketch()
    x = s.input(4)
    (node,) = run(s.finish(*(s.apply("exp", x) for _ in range(300))), share_common_subexpressions).nodes
    assert [origin.name for origin in node.origin] == [f"n{number}" for number in range(100)]


def test_work_that_differs_in_a_zero_is_not_shared():
    s = Sketch()
    x = s.input(4)
    graph = s.finish(s.pad(x, [(1, 1)], 0.0), s.pad(x, [(1, 1)], -0.0))
    assert declines(graph, share_common_subexpressions)


def test_dead_nodes_and_unused_operands_go():
    s = Sketch()
    x = s.input(4)
    s.apply("tanh", x)
    graph = run(s.finish(s.add(Elementwise(Operand(1, DType.F32) + 1), s.apply("exp", x), x)), remove_dead_code)
    assert kinds(graph) == "Elementwise" and formula(graph) == "x0 + 1.0"


def test_an_unused_operand_still_gives_its_shape():
    s = Sketch()
    graph = run(s.finish(s.add(Elementwise(X + 1), s.input(4), s.input(3, 4))), remove_dead_code)
    assert kinds(graph) == "Elementwise Broadcast"
