"""What is folded into a layer, and the one elementwise node that is left to finish it."""

import itertools

import numpy as np
import pytest

from tests.optimize.graphs import Sketch, declines, formula, kinds, run, window
from tilewright.core.dtypes import DType
from tilewright.core.scalar import apply
from tilewright.graph.ops.composites import Attention, Normalize, Softmax
from tilewright.graph.ops.windows import Conv, Pool, Window
from tilewright.optimize.composites import expand_composites
from tilewright.optimize.expressions import MAX_EXPRESSION_SIZE, size
from tilewright.optimize.fusion import fuse_elementwise
from tilewright.optimize.padding import fold_padding
from tilewright.optimize.weights import fold_scales

AROUND = [(0, 0), (0, 0), (0, 1), (1, 2)]


def relu(s, x):
    return s.map(lambda x: apply("max", x, 0), x)


def batch_norm(s, x, *shape):
    return s.map(lambda x, mean, scale, bias: (x - mean) * scale + bias, x, *(s.weights(*shape) for _ in range(3)))


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_batch_normalization_folds_into_a_convolution(groups):
    s = Sketch()
    biased = s.apply("add", s.conv(s.input(2, 4, 5, 5), 8, 3, groups=groups), s.weights(8, 1, 1))
    y = relu(s, batch_norm(s, biased, 8, 1, 1))
    graph = run(s.finish(y))
    assert kinds(graph) == "Conv Elementwise" and formula(graph) == "max(x0 + x1, 0.0)"
    assert graph.outputs == (y,)
    assert [origin.name for node in graph.nodes for origin in node.origin] == ["n0", "n1", "n2", "n3"]


@pytest.mark.parametrize("weights_first", [False, True])
def test_scales_and_shifts_fold_into_either_side_of_a_product(weights_first):
    s = Sketch()
    y = s.matmul(s.weights(3, 4), s.input(4, 3)) if weights_first else s.matmul(s.input(3, 4), s.weights(4, 3))
    shape = (3, 1) if weights_first else (3,)
    y = s.map(lambda y, c: 1 - (0.5 * y + 3 * c) / 7, y, s.weights(*shape))
    assert formula(run(s.finish(batch_norm(s, y, *shape)))) == "x0 + x1"


def test_a_scale_alone_leaves_only_the_layer():
    s = Sketch()
    graph = run(s.finish(s.apply("mul", s.conv(s.input(1, 2, 3, 3), 4), s.weights(4, 1, 1))))
    assert kinds(graph) == "Conv" and len(graph.nodes[0].origin) == 2


@pytest.mark.parametrize(
    "finish",
    [
        lambda s, y: [s.apply("mul", y, s.weights(3))],  # along the width
        lambda s, y: [s.apply("mul", y, s.input(4, 1, 1))],
        lambda s, y: [s.apply("mul", y, s.weights(4, 1, 1)), y],
        lambda s, y: [s.map(lambda y: 2 * y + apply("exp", y), y)],
        lambda s, y: [s.map(lambda y: 2 / y, y)],
        lambda s, y: [s.map(lambda y: y * np.inf, y)],
        lambda s, y: [s.map(lambda y: apply("max", y, 0) * -2, y)],
    ],
)
def test_scales_that_the_weights_cannot_take_stay(finish):
    s = Sketch()
    assert declines(s.finish(*finish(s, s.conv(s.input(1, 2, 3, 3), 4))), fold_scales)


@pytest.mark.parametrize("dtype", [DType.I32, DType.F16])
def test_scales_stay_where_rounding_must_not_move(dtype):
    s = Sketch()
    assert declines(s.finish(s.map(lambda y: y / 3, s.conv(s.input(1, 2, 3, 3, dtype=dtype), 4))), fold_scales)


def test_large_shared_weights_are_not_copied():
    s = Sketch()
    weights = s.weights(300, 300)
    assert declines(s.finish(s.map(lambda y: y * 3, s.matmul(s.matmul(s.input(300), weights), weights))), fold_scales)


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (lambda s, x: s.conv(s.pad(x, AROUND), 2, 3, 1), "Conv"),
        (lambda s, x: s.conv(s.pad(x, AROUND, 1), 2, 3), "Pad Conv"),
        (lambda s, x: s.conv(s.pad(x, [(0, 0), (1, 0), (1, 1), (1, 1)]), 2, 3), "Pad Conv"),
        (lambda s, x: s.add(Pool(window(3), "add"), s.pad(x, AROUND)), "Pool"),
        (lambda s, x: s.add(Pool(window(3), "max"), s.pad(x, AROUND, -np.inf)), "Pool"),
        (lambda s, x: s.add(Pool(window(3), "max"), s.pad(x, AROUND)), "Pad Pool"),
        (lambda s, x: s.add(Pool(window(3), "max"), s.pad(relu(s, x), AROUND)), "Elementwise Pool"),
        (lambda s, x: s.add(Pool(window(2), "max"), s.pad(relu(s, x), AROUND)), "Elementwise Pad Pool"),
    ],
)
def test_padding_folds_only_where_the_window_pads_with_the_same(layer, expected):
    s = Sketch()
    assert kinds(run(s.finish(layer(s, s.input(1, 2, 4, 4))), fold_padding)) == expected


@pytest.mark.parametrize(("pads", "expected"), [(0, "Conv"), (1, "Pad Conv")])
def test_a_quantized_convolution_pads_with_the_zero_point(pads, expected):
    s = Sketch()
    y = s.conv(s.pad(s.input(1, 2, 4, 4, dtype=DType.I8), AROUND, -5), 2, 3, pads, accumulator=DType.I32)
    assert kinds(run(s.finish(y), fold_padding)) == expected


@pytest.mark.parametrize(("extent", "stride", "kernel"), [(1, 1, 1), (2, 2, 2), (2, 1, 3)])
def test_taps_that_meet_only_padding_go(extent, stride, kernel):
    s = Sketch()
    y = s.add(Conv(window(3, 1, stride)), s.input(1, 2, extent, extent), s.weights(4, 2, 3, 3))
    assert run(s.finish(y), fold_padding).nodes[0].op.window.kernel == (kernel, kernel)


def test_dropping_taps_is_right_for_every_small_window():
    for extent, taps, stride, step, before, after in itertools.product(*[range(1, 4)] * 4, range(5), range(4)):
        if (taps - 1) * step < extent + before + after:
            s, op = Sketch(), Conv(Window((taps,), (stride,), (step,), ((before, after),)))
            x, kernel = s.input(1, 1, extent, dtype=DType.I32), s.weights(1, 1, taps, dtype=DType.I32)
            run(s.finish(s.add(op, x, kernel)), fold_padding)


def test_taps_stay_where_padding_adds_to_the_sum():
    s = Sketch()
    assert declines(s.finish(s.conv(s.input(1, 2, 1, 1, dtype=DType.I32), 2, 3, 1, pad_value=3)), fold_padding)


def test_bias_residual_and_activation_become_one_node():
    s = Sketch()
    x = s.input(1, 4, 3, 3)
    graph = run(s.finish(relu(s, s.apply("add", s.apply("add", s.conv(x, 4), s.weights(4, 1, 1)), x))))
    assert kinds(graph) == "Conv Elementwise" and formula(graph) == "max((x0 + x1) + x2, 0.0)"


def test_two_layers_that_meet_each_keep_their_own_bias():
    s = Sketch()
    x = s.input(1, 4, 3, 3)
    main, skip = s.conv(x, 4), s.conv(x, 4)
    y = relu(s, s.apply("add", *(s.apply("add", y, s.weights(4, 1, 1)) for y in (main, skip))))
    assert kinds(run(s.finish(y))) == "Conv Elementwise Conv Elementwise"


def test_a_diamond_fuses():
    s = Sketch()
    x = s.apply("exp", s.input(4))
    graph = run(s.finish(s.apply("mul", s.apply("tanh", x), s.apply("neg", x))), fuse_elementwise)
    assert formula(graph) == "tanh(exp(x0)) * neg(exp(x0))"


def test_work_is_not_repeated_for_a_second_user_or_a_larger_shape():
    s = Sketch()
    shared, returned, small = (s.apply("exp", s.input(4)) for _ in range(3))
    outputs = [s.apply("neg", shared), s.apply("abs", shared), returned, s.apply("neg", returned)]
    assert declines(s.finish(*outputs, s.apply("mul", small, s.input(9, 4))), fuse_elementwise)


def test_repeated_diamonds_do_not_explode():
    s = Sketch()
    x = s.input(4)
    for _ in range(60):
        x = s.apply("sub", s.apply("tanh", x), x)
    sizes = [size(node.op.expr) for node in run(s.finish(x)).nodes]
    assert max(sizes) <= MAX_EXPRESSION_SIZE and len(sizes) <= 15


def test_composites_expand_on_request():
    s = Sketch()
    x = s.add(Normalize((1,), 1e-5), s.add(Softmax(0, log=True), s.input(3, 4)))
    graph = s.finish(s.add(Attention(0.5), x, x, s.add(Softmax(1), x), s.input(3)))
    assert set(kinds(run(graph, expand_composites)).split()) == {"Reduce", "Elementwise", "Contract"}
    assert kinds(expand_composites(graph, lambda node: isinstance(node.op, Attention))).count("Softmax") == 2
