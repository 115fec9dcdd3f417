"""Each recipe is chosen where it should be, and its C++ agrees with NumPy."""

import math
import re

import numpy as np
import pytest

from tests.harness import build, run_guarded, source_of
from tests.layers import Net, host_with, schedules
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Load, evaluate
from tilewright.graph.evaluator import evaluate as evaluate_graph
from tilewright.graph.ops.composites import Attention, Normalize, Softmax
from tilewright.graph.ops.windows import Conv, Window
from tilewright.hardware.load import load_target
from tilewright.rewrite.winograd.filtering import Filter, kernel_transform

UNITS = {
    "host": load_target("host"),
    "sixteen narrow registers": host_with(bytes=16, registers=16),
    "no vectors": load_target("generic"),
}
units = pytest.mark.parametrize("target", UNITS.values(), ids=UNITS)


@pytest.mark.parametrize(
    "one", [Filter(2, 3), Filter(3, 3), Filter(4, 3), Filter(2, 5), Filter(5, 2), Filter(1, 1)], ids=str
)
def test_minimal_filtering_is_a_correlation(one):
    random = np.random.default_rng(0)
    data, kernel = random.standard_normal(one.points), random.standard_normal(one.taps)

    def transformed(values, inverse):
        names = [Load(str(n), (), DType.F64) for n in range(len(values))]
        return np.array([evaluate(row, lambda x: values[int(x.buffer)]) for row in one.transform(names, inverse)])

    weights = kernel_transform((one,))(kernel.reshape(1, 1, -1)).ravel()
    np.testing.assert_allclose(
        transformed(transformed(data, False) * weights, True), np.correlate(data, kernel), atol=1e-5
    )


@units
@pytest.mark.parametrize("threads", [1, 3])
def test_winograd_on_ragged_sizes(target, threads):
    net = Net()
    x = net.input(2, 40, 19, 22)
    model = net.check(net.conv(net.conv(x, 40), 37, pad=0), target=target, threads=threads)
    if target.caches:
        assert sum("Winograd" in schedule for schedule in schedules(model)) == 2
        assert model.report["executed_macs"] < model.report["macs"] / 1.5


@pytest.mark.parametrize("float_mode", ["exact", "fused"])
def test_winograd_needs_permission_to_change_the_rounding(float_mode):
    net = Net()
    model = net.check(net.conv(net.input(1, 32, 16, 16), 32), float_mode=float_mode)
    assert model.report["executed_macs"] == model.report["macs"]


PAIRS = host_with(bytes=16, registers=16, instructions=frozenset({"dot_i16_i16"}))


@pytest.mark.parametrize("threads", [1, 3])
def test_integer_winograd_is_exact_on_ragged_sizes(threads):
    net = Net()
    inputs = [net.input(*shape, dtype=DType.I8) for shape in [(2, 42, 19, 22), (1, 64, 150), (1, 33, 16, 16)]]
    model = net.check(*(net.conv(x, 37) for x in inputs), target=PAIRS, threads=threads)
    assert sum("exact Winograd" in schedule for schedule in schedules(model)) == 2, "33 channels make no pairs"


@pytest.mark.parametrize(("dtype", "channels"), [(DType.I8, 226), (DType.I8, 228), (DType.U8, 114), (DType.U8, 116)])
def test_integer_winograd_is_exact_at_the_limit_of_its_range(dtype, channels):
    net = Net()
    kernel = np.full((16, channels, 3, 3), -128, np.int8)
    kernel[1::2] = 127
    window = Window((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)))
    y = net.add(Conv(window, 1, DType.I32), net.input(2, channels, 16, 16, dtype=dtype), net.constant(kernel))
    x = np.full((2, channels, 16, 16), dtype.lowest or dtype.highest, dtype.numpy)
    # These signs give the transformed input its largest value.
    signs = np.resize([-1, -1, 1, 1], 16)
    x[1] = np.where(np.outer(signs, signs) > 0, dtype.lowest, dtype.highest)
    graph = net.graph(net.inputs, [y])
    model = build(graph, PAIRS)
    np.testing.assert_array_equal(*run_guarded(model, {"x0": x}).values(), *evaluate_graph(graph, [x]))
    (schedule,) = (text for text in schedules(model) if "exact Winograd" in text)
    assert ("F(4x4" in schedule) == (channels in (226, 114))


@units
def test_direct_convolutions_of_every_kind(target):
    net = Net()
    image, line, volume = net.input(1, 3, 17, 23), net.input(2, 5, 41), net.input(1, 2, 5, 6, 7)
    stem = net.conv(image, 22, kernel=5, stride=2)
    kinds = [
        net.conv(stem, 22, groups=22),
        net.conv(stem, 44, groups=22, stride=2),
        net.conv(stem, 38, groups=2, dilation=2),
    ]
    others = [
        net.conv(stem, 1, kernel=1),
        net.pool(stem),
        net.pool(stem, "add"),
        net.conv(line, 9, stride=3),
        net.conv(volume, 4),
    ]
    net.check(*kinds, *others, target=target)


@units
def test_products_in_every_orientation(target):
    net = Net()
    a, b, v = net.input(3, 13, 70), net.input(3, 29, 70), net.input(70)
    net.check(
        net.matmul(a, net.weights(70, 45)),
        net.matmul(net.weights(21, 13), a),
        net.contract("bmk,bnk->bmn", a, b),
        net.contract("bmk,bnk->nmb", a, b),
        net.matmul(a, v),
        net.matmul(v, net.weights(70, 130)),
        target=target,
    )


@units
def test_reductions_along_every_axis(target):
    net = Net()
    x, long = net.input(5, 19, 37), net.input(3, 256)
    results = [net.reduce(how, x, axes) for how in ("add", "max") for axes in ([0], [1], [2], [1, 2], [0, 2])]
    net.check(*results, net.reduce("min", long, [1]), target=target)


@units
@pytest.mark.parametrize("threads", [1, 2])
def test_composites_are_one_function_each(target, threads):
    net = Net()
    q, k, v, mask = net.input(4, 90, 20), net.input(4, 150, 20), net.input(4, 150, 12), net.input(90, 150)
    attended = net.add(Attention(0.2), q, k, v, mask)
    model = net.check(
        attended, net.add(Softmax(1), k), net.add(Normalize((2,), 1e-5), k), target=target, threads=threads
    )
    assert len(model.report["layers"]) == 3
    assert model.report["ram_bytes"] < 4 * 90 * 150 * 4, "the scores of all heads are never held at once"


@pytest.mark.parametrize("threads", [1, 2])
def test_attention_with_narrow_heads_runs_along_its_queries(threads):
    net = Net()
    q, k, v, mask = net.input(2, 3, 75, 9), net.input(2, 3, 70, 9), net.input(2, 3, 70, 5), net.input(2, 1, 1, 70)
    target = UNITS["sixteen narrow registers"]
    model = net.check(net.add(Attention(0.3), q, k, v, mask), target=target, threads=threads)
    assert "8 m in registers" in schedules(model)[0]


@pytest.mark.parametrize("instructions", [["dot_u8_i8", "dot_i16_i16"], ["dot_i8_i8"], ["dot_i16_i16"], []], ids=str)
def test_integer_kernels_are_exact_on_full_range_data(instructions):
    net = Net()
    image, wide, rows, other = (
        net.input(*shape, dtype=DType.I8) for shape in [(1, 3, 11, 13), (1, 22, 6, 9), (9, 35), (18, 35)]
    )
    results = [
        net.conv(image, 20, stride=2),
        net.conv(wide, 33),
        net.conv(wide, 22, groups=22),
        net.conv(wide, 34, groups=2),
    ]
    results += [
        net.matmul(rows, net.weights(35, 50, dtype=DType.I8), DType.I32),
        net.contract("mk,nk->mn", rows, other, DType.I32),
    ]
    model = net.check(*results, target=host_with(instructions=frozenset(instructions)))
    used = [name for name in ("dot_u8_i8", "dot_i8_i8", "dot_i16_i16") if f"tw::{name}(" in source_of(model)]
    assert used == instructions


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("instruction", ["dot_u8_i8", "dot_i16_i16"])
def test_a_1x1_layer_stages_its_pixels_in_vectors_a_block_at_a_time(instruction, threads):
    net = Net()
    pointwise = net.conv(net.input(1, 24, 56, 55, dtype=DType.I8), 16, kernel=1)
    target = host_with(like="x86-64-v3", instructions=frozenset({instruction}))
    model = net.check(net.pool(pointwise), target=target, threads=threads)
    shape, body = re.search(r"Scratch<u?int\d+_t, ([\d, ]+)> staged(.*?)\n}", source_of(model), re.DOTALL).groups()
    assert math.prod(map(int, shape.split(","))) < 24 * 56 * 55 / 2
    assert "int lane = 0" not in body and " % " not in body


@pytest.mark.parametrize("dtype", [DType.I8, DType.U8])
def test_depthwise_integers_are_multiplied_as_pairs(dtype):
    net, window = Net(), Window((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)))
    x, kernel = net.input(1, 40, 7, 9, dtype=dtype), net.weights(40, 1, 3, 3, dtype=dtype)
    model = net.check(net.add(Conv(window, 40, DType.I32, 7), x, kernel), target=PAIRS)
    assert "tw::multiply_add_i16(" in source_of(model)


@pytest.mark.parametrize(("float_mode", "threads"), [("fast", 1), ("fast", 2), ("fused", 1)])
def test_a_sum_whose_panels_crowd_the_cache_is_cut_into_parts(float_mode, threads):
    net = Net()
    results = [
        net.transpose(net.conv(net.input(1, 200, 14, 17), 70, stride=3), (0, 2, 3, 1)),
        net.transpose(net.conv(net.transpose(net.input(1, 3, 5, 1503), (0, 3, 1, 2)), 21, kernel=1), (0, 2, 3, 1)),
        net.matmul(net.input(2, 7, 3000), net.weights(3000, 37)),
        net.transpose(net.matmul(net.weights(29, 1600), net.input(1600, 9)), (1, 0)),
    ]
    target = host_with(1 << 17, bytes=16, registers=16)
    model = net.check(*results, target=target, float_mode=float_mode, threads=threads)
    assert sum("partial_sums" in schedule for schedule in schedules(model)) == (4 if float_mode == "fast" else 0)


def test_only_weights_from_beyond_the_cache_are_prefetched():
    def source(cache):
        net = Net()
        return source_of(net.check(net.matmul(net.input(30, 200), net.weights(200, 300)), target=host_with(cache)))

    assert "tw::prefetch(" in source(1 << 17)
    assert "tw::prefetch(" not in source(1 << 23)


def test_winograd_weights_are_stored_in_the_order_of_their_loops():
    net = Net()
    source = source_of(net.check(net.conv(net.input(1, 64, 16, 16), 256), target=host_with(bytes=16, registers=16)))
    assert "Winograd" in source
    assert re.search(r"\w*kernel\w*\[ks\]\[e\]\[c\]", source), (
        "what lies after a panel is read next, so it is prefetched"
    )


def test_threads_are_used_only_where_they_pay():
    def source(size):
        net = Net()
        return source_of(net.check(net.conv(net.input(1, 32, size, size), 64, stride=2), target=target, threads=2))

    target = host_with(like="x86-64-v3")
    assert "parallel_for" in source(64)
    assert "parallel_for" not in source(4)
