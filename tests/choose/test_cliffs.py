"""Awkward shapes get the schedule that suits them, and the benchmark that hunts for such shapes works."""

import re

import numpy as np
import pytest

from benchmarks.cliffs.__main__ import measure
from benchmarks.cliffs.families import FAMILIES, draw
from tests.harness import build, source_of
from tests.layers import Net, host_with, schedules
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Load, evaluate
from tilewright.rewrite.winograd.filtering import SplitFilter
from tilewright.tree.nodes import Assign
from tilewright.tree.traversal import leaves

AVX2 = host_with(like="x86-64-v3")


def channels_last(net, batch, channels, *sides):
    return net.transpose(net.input(batch, *sides, channels), (0, len(sides) + 1, *range(1, len(sides) + 1)))


def planned(net, *outputs, target=AVX2):
    return build(net.graph(net.inputs, outputs), target)


def tile_loops(model):
    """For each step of a reduction, the loops from the first unrolled one inward."""
    for function in model.compilation.program.functions:
        for op, loops in leaves(function.body):
            if isinstance(op, Assign) and op.combiner and any(loop.unroll for loop in loops):
                yield loops[next(p for p, loop in enumerate(loops) if loop.unroll) :]


def test_a_line_buffers_guard_is_outside_the_register_tile():
    net = Net()
    model = net.check(net.pool(net.conv(net.input(1, 3, 40, 60), 16)), target=host_with(1 << 16, like="x86-64-v3"))
    assert "line buffers" in schedules(model)[0]
    assert all(loop.unroll or loop.binding for loops in tile_loops(model) for loop in loops)


@pytest.mark.parametrize(("channels", "side", "filters"), [(96, 52, 48), (24, 32, 144), (40, 26, 24)])
def test_register_tiles_have_constant_extents_in_ragged_blocks(channels, side, filters):
    net = Net()
    model = planned(net, net.reduce("max", net.conv(channels_last(net, 1, channels, side, side), filters, 1), [2, 3]))
    assert all(loop.extent for loops in tile_loops(model) for loop in loops)


def test_few_results_keep_a_partial_sum_in_each_lane():
    net = Net()
    grouped = net.conv(channels_last(net, 1, 64, 19, 23), 4, groups=4)
    model = net.check(grouped, net.matmul(net.input(301, 128), net.weights(128, 2)), target=AVX2)
    assert sum("partial_sums" in schedule for schedule in schedules(model)) == 2
    assert source_of(build(model.compilation.graph, AVX2, schedule=model.schedule)) == source_of(model)


def test_packed_weights_are_not_taken_for_gathers_when_rivals_are_compared():
    net = Net()
    spectrum = net.conv(net.input(1, 1, 16000), 258, 256, stride=64, pad=0)
    assert schedules(planned(net, spectrum)) == ["tiles of 6 w x 16 k in registers"]


def test_windows_test_for_padding_only_in_the_tiles_at_the_edges():
    net = Net()
    y = net.conv(channels_last(net, 1, 16, 101), 16, 9, groups=16, dilation=2)
    model = net.check(net.transpose(y, (0, 2, 1)), target=AVX2)
    assert len(model.report["layers"]) == 1, "the result is written where its transpose belongs"
    assert "partition(" in model.schedule
    assert re.search(r"sum\[w\]\S* \+= tw::load", source_of(model))


def test_planes_are_not_transposed_for_a_layer_that_reads_them_only_a_few_times():
    net = Net()
    few, pointwise = net.conv(net.input(1, 20, 9, 33), 2), net.conv(net.input(1, 20, 9, 33), 24, 1)
    model = net.check(few, pointwise, net.conv(net.input(1, 3, 9, 33), 3, groups=3), target=AVX2)
    assert len(model.report["layers"]) == 3


@pytest.mark.parametrize("dtype", [DType.F32, DType.I8])
def test_winograd_with_dilation(dtype):
    net = Net()
    shapes = [((1, 32, 19, 22), 2), ((1, 32, 23, 17), 3), ((2, 64, 150), 5)]
    results = [net.conv(net.input(*shape, dtype=dtype), 48, dilation=gap) for shape, gap in shapes]
    target = host_with(bytes=16, registers=16, instructions=frozenset({"dot_i16_i16"}))
    assert sum("Winograd" in schedule for schedule in schedules(net.check(*results, target=target))) >= 2


@pytest.mark.parametrize("float_mode", ["fast", "fastest"])
def test_winograd_with_strides_long_kernels_and_three_axes(float_mode):
    net = Net()
    results = [
        net.conv(net.input(1, 64, 21, 18), 96, stride=2),
        net.conv(net.input(2, 64, 101), 64, 11, dilation=3),
        net.conv(net.input(1, 64, 200), 96, 10, stride=3),
        net.conv(net.input(1, 32, 5, 6, 7), 32),
    ]
    model = net.check(*results, target=AVX2, float_mode=float_mode)
    assert sum("Winograd" in schedule for schedule in schedules(model)) == 4


@pytest.mark.parametrize(("taps", "stride"), [(3, 2), (5, 2), (7, 1), (11, 1), (10, 3), (4, 4)])
def test_no_output_of_a_split_filter_meets_an_input_outside_its_window(taps, stride):
    one = SplitFilter(2, taps, stride)
    kernel, data = np.arange(1.0, taps + 1), np.random.default_rng(0).standard_normal(one.inputs)

    def transformed(values, inverse):
        names = [Load(str(n), (), DType.F64) for n in range(len(values))]
        return np.array([evaluate(row, lambda x: values[int(x.buffer)]) for row in one.transform(names, inverse)])

    for position in range(one.inputs):
        marked = np.where(np.arange(one.inputs) == position, np.nan, data)
        found = transformed(transformed(marked, False) * (one.kernel_matrix() @ kernel), True)
        np.testing.assert_allclose(found, np.correlate(marked, kernel)[::stride], atol=1e-9)


def test_a_case_depends_only_on_its_seed_and_number():
    for number in range(len(FAMILIES)):
        first, again = draw(7, number), draw(7, number)
        assert first.nodes == again.nodes and all(np.array_equal(first.feeds[x], again.feeds[x]) for x in first.feeds)
    assert str(draw(7, 0)) != str(draw(8, 0))


def test_the_hunt_gives_each_case_its_own_layers():
    cases = [draw(0, list(FAMILIES).index(name)) for name in ("few_rows", "reduction")]
    product, reduction = measure(cases, "host", rounds=1)
    assert not product.is_wrong and not reduction.is_wrong
    assert [layer["macs"] > 0 for layer in product.layers] == [True]
    assert reduction.layers and not any(layer["macs"] for layer in reduction.layers)
