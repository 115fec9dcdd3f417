"""Merging and sinking views, and ordering nodes."""

import itertools

import pytest

from tests.optimize.graphs import Sketch, declines, kinds, run
from tilewright.core.scalar import apply
from tilewright.graph.ops.composites import Attention, Normalize, Softmax
from tilewright.graph.ops.control import count_macs
from tilewright.optimize.contractions import fold_transposes
from tilewright.optimize.narrowing import narrow_to_slices
from tilewright.optimize.ordering import order_for_memory
from tilewright.optimize.sinking import sink_views
from tilewright.optimize.views import merge_views

TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def test_a_transpose_between_reshapes_becomes_one_transpose():
    s = Sketch()
    y = s.reshape(s.transpose(s.reshape(s.input(2, 3, 4, 5), (6, 4, 5)), (0, 2, 1)), (2, 3, 5, 4))
    assert [node.op.permutation for node in run(s.finish(y), merge_views).nodes] == [(0, 1, 3, 2)]


def test_a_transpose_of_unit_axes_is_a_reshape():
    s = Sketch()
    assert kinds(run(s.finish(s.transpose(s.input(1, 8, 1, 1), TO_LAST)), merge_views)) == "Reshape"


def test_transposes_that_cut_across_each_other_stay():
    s = Sketch()
    y = s.transpose(s.reshape(s.transpose(s.input(2, 3), (1, 0)), (2, 3)), (1, 0))
    assert declines(s.finish(y), merge_views)


@pytest.mark.parametrize("middle", [(4, 6, 1), (2, 2, 6), (1, 3, 8), (12, 1, 2)])
def test_any_run_of_views_keeps_its_elements_and_never_grows(middle):
    for first, second in itertools.product(itertools.permutations(range(3)), repeat=2):
        s = Sketch()
        y = s.reshape(s.transpose(s.reshape(s.transpose(s.input(2, 3, 4), first), middle), second), (6, 1, 4))
        assert len(run(s.finish(y), merge_views).nodes) <= len(s.nodes)


def test_no_transpose_is_left_between_channels_last_layers():
    s = Sketch()

    def layer(x):
        y = s.transpose(s.conv(s.transpose(x, TO_FIRST), 4, 3, 1), TO_LAST)
        return s.apply("add", y, s.weights(4))

    first = s.map(lambda x: x * apply("sigmoid", x), layer(s.input(1, 5, 6, 3)))
    joined = s.concat([s.apply("add", layer(first), first), first], 3)
    y = s.reduce("add", layer(s.slice(s.pad(joined, [(0, 0), (0, 1), (0, 1), (0, 0)]), 3, 1, 7)), [1, 2], keep=False)
    assert kinds(run(s.finish(y))) == (
        "Transpose Conv Elementwise Conv Elementwise Concat Pad Slice Conv Elementwise Reduce Reshape"
    )


def test_bias_and_residual_move_before_a_reshape_to_meet_their_product():
    s = Sketch()
    x = s.input(2, 3, 8)
    product = s.reshape(s.matmul(s.reshape(x, (6, 8)), s.weights(8, 8)), (2, 3, 8))
    graph = run(s.finish(s.apply("add", s.apply("add", product, s.weights(8)), x)))
    assert kinds(graph) == "Reshape Contract Elementwise Reshape"


def test_a_bias_for_each_head_moves_before_the_split_into_heads():
    s = Sketch()
    heads = s.reshape(s.matmul(s.input(5, 8), s.weights(8, 12)), (5, 3, 4))
    assert kinds(run(s.finish(s.apply("add", heads, s.weights(3, 1))), sink_views)) == "Contract Elementwise Reshape"


def test_a_view_stays_where_moving_it_would_only_add_another():
    s = Sketch()
    transposed = s.apply("add", s.transpose(s.input(3, 4), (1, 0)), s.input(4, 3))
    split = s.apply("add", s.reshape(s.input(12), (3, 4)), s.input(4))
    widened = s.apply("add", s.reshape(s.input(4), (4, 1)), s.input(4, 3))
    assert declines(s.finish(transposed, split, widened), sink_views)


@pytest.mark.parametrize("op", [Softmax(3), Normalize((1, 3), 1e-5)])
def test_transposes_cancel_around_a_composite_but_one_alone_stays(op):
    s = Sketch()
    middle = s.add(op, s.transpose(s.input(2, 3, 4, 5), TO_LAST))
    assert declines(s.finish(middle), sink_views)
    assert kinds(run(s.finish(s.transpose(middle, TO_FIRST)), sink_views)) == type(op).__name__


def test_transposes_fold_into_a_product():
    s = Sketch()
    y = s.matmul(s.transpose(s.input(4, 2, 3), (1, 2, 0)), s.transpose(s.input(5, 4), (1, 0)))
    assert kinds(run(s.finish(s.transpose(y, (2, 0, 1))), fold_transposes)) == "Contract"


def test_a_product_is_not_computed_twice_to_save_a_transpose():
    s = Sketch()
    y = s.matmul(s.input(3, 4), s.input(4, 5))
    assert declines(s.finish(y, s.transpose(y, (1, 0))), fold_transposes)


def test_each_wide_result_is_narrowed_before_the_next_is_made():
    s = Sketch()
    x = s.input(4)
    wide = [s.matmul(x, s.weights(4, 100)) for _ in range(5)]
    graph = s.finish(s.concat([s.matmul(y, s.weights(100, 1)) for y in wide], 0))
    assert [node.output.type.size for node in run(graph, order_for_memory).nodes] == [100, 1] * 5 + [5]


def test_an_order_that_is_as_good_as_any_is_kept():
    s = Sketch()
    x = s.input(4)
    first, second = s.apply("exp", x), s.apply("neg", x)
    assert declines(s.finish(s.concat([second, first], 0)), order_for_memory)


def test_views_that_cannot_merge_do_not_pile_up():
    s = Sketch()
    x = s.input(4, 6)
    for _ in range(20):
        x = s.apply("tanh", s.reshape(s.transpose(x, (1, 0)), (4, 6)))
    assert "Transpose Reshape " * 3 not in kinds(run(s.finish(x), sink_views))


@pytest.mark.parametrize("mask", [(6,), (6, 6), (2, 1, 6)])
def test_a_block_is_computed_only_for_the_token_that_is_read(mask):
    s = Sketch()
    x = s.input(6, 8)
    heads = (s.transpose(s.reshape(s.matmul(x, s.weights(8, 8)), (6, 2, 4)), (1, 0, 2)) for _ in range(3))
    mixed = s.add(Attention(0.5), *heads, s.input(*mask))
    x = s.apply("add", x, s.reshape(s.transpose(mixed, (1, 0, 2)), (6, 8)))
    y = s.apply("add", x, s.matmul(s.add(Normalize((1,), 0.1), x), s.weights(8, 8)))
    keys_and_values, one_token = 2 * 6 * 64, 2 * 64 + 2 * 6 * 8
    assert count_macs(run(s.finish(s.slice(y, 0, 4, 5))).nodes) == keys_and_values + one_token


def test_a_result_stays_whole_if_more_than_one_part_of_it_is_needed():
    s = Sketch()
    halves, returned = (s.apply("exp", s.input(4, 6)) for _ in range(2))
    rows, flat = s.add(Softmax(1), s.input(4, 6)), s.reshape(s.input(4, 6), (24,))
    parts = [s.slice(halves, 1, 0, 3), s.slice(halves, 1, 3, 6), returned, s.slice(returned, 0, 0, 1)]
    assert declines(s.finish(*parts, s.slice(rows, 1, 0, 2), s.slice(flat, 0, 2, 9)), narrow_to_slices)
