"""Each device's own integer kernels give NumPy's bits on full-range data, and are really in its code."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from benchmarks.devices import convolution
from tests.devices import needs, on
from tests.harness import assert_close, build, source_of
from tests.layers import Net
from tests.scratchpads import run_checked
from tilewright.core.dtypes import DType
from tilewright.core.functions import FUNCTIONS
from tilewright.core.scalar import Const, apply, cast, select
from tilewright.graph.evaluator import evaluate
from tilewright.graph.ops.reductions import Contract
from tilewright.hardware.load import load_target

I8, I16, I32, F32 = DType.I8, DType.I16, DType.I32, DType.F32
HEXAGON = load_target("hexagon-v66")
INSTRUCTIONS = {
    "aarch64": ("sdot", "smax"),
    "riscv64": ("vwmacc", "vmulh", "vmax"),
    "hexagon-v66": ("vrmpy", "vmpyie", "vmpyo", "vmax", "vshuff", "vdeal"),
    "cortex-m4": ("smlad", "sxtb16"),
    "cortex-m55": ("vmlava.s8", "vmulh.s32", "vmax.s8"),
}


def requantized(net, sums):
    multiplier = net.constant(net.random.integers(1 << 29, 1 << 31, (sums.shape[1], 1, 1), np.int32))

    def byte(x, m):
        return cast(apply("min", apply("max", apply("requantize", x, 8, m, 1 << 15, 16), -128), 127), I8)

    return net.map(byte, sums, multiplier)


def network(net):
    """Channels that fill no vector and no group, strides, groups, and NCHW at both ends."""
    x = requantized(net, net.conv(net.input(1, 3, 13, 11, dtype=I8), 20, stride=2))
    depthwise = requantized(net, net.conv(x, 20, groups=20))
    total = net.map(lambda a, b: cast(apply("shift_right", cast(a, I32) + cast(b, I32), 1), I8), x, depthwise)
    grouped = requantized(net, net.conv(net.pool(total), 6, kernel=1, groups=2))
    wide = requantized(net, net.conv(net.input(1, 32, 3, 5, dtype=I8), 40))
    product = net.add(Contract("mk", "kn", "mn", I32), net.input(3, 70, dtype=I8), net.weights(70, 10, dtype=I8))
    return grouped, wide, product


def check(net, outputs, target, run=lambda model, feeds: model.run(feeds), **options):
    graph = net.graph(net.inputs, outputs)
    feeds = {value.name: net.values(value.shape, value.dtype) for value in net.inputs}
    model = build(graph, target, **options)
    for actual, expected in zip(run(model, feeds).values(), evaluate(graph, list(feeds.values())), strict=True):
        assert_close(actual, expected)
    return model


@on()
def test_integer_layers_use_the_devices_instructions(target):
    model = check(net := Net(), network(net), target)
    assembly = model.built_files("asm")["model.s"].decode()
    assert [name for name in INSTRUCTIONS[target] if name not in assembly] == []


@needs("hexagon-v66")
def test_hvx_without_a_scratchpad_copies_unaligned_inputs():
    net = Net()
    product = net.add(Contract("mk", "kn", "mn", I32), net.input(5, 64, dtype=I8), net.weights(64, 32, dtype=I8))
    both_computed = net.add(Contract("mk", "kn", "mn", I32), net.input(6, 9, dtype=I8), net.input(9, 33, dtype=I8))
    line = net.conv(net.input(2, 1, 30, dtype=I8), 8, kernel=5, stride=3)
    model = check(net, (product, both_computed, line), replace(HEXAGON, memories=HEXAGON.memories[:1]))
    assert "tw::dot_i8_u8<4>(sum[m], staged" in source_of(model) and "tw::dot_i8_i8(" in source_of(model)


@pytest.mark.parametrize("name", ["hexagon-v66", "cortex-m55"])
def test_a_devices_code_is_portable(name):
    target = replace(load_target(name), toolchain=load_target("generic").toolchain)
    check(net := Net(1), network(net), target, run_checked, cxx="g++ -Wall -Wextra -Werror")


@on("cortex-m4", "cortex-m55")
def test_the_code_builds_where_int32_t_is_a_long_as_with_gcc_for_arm(target):
    board, net = load_target(target), Net()
    types = ("-U__INT32_TYPE__", "-D__INT32_TYPE__=long", "-U__UINT32_TYPE__", "-D__UINT32_TYPE__=unsigned long")
    x = net.input(9, dtype=I32)
    names = [name for name, row in FUNCTIONS.items() if "i" in row.kinds and not row.symbol]
    outputs = [net.map(lambda a, name=name: apply(name, a, *[3] * (FUNCTIONS[name].arity - 1)), x) for name in names]
    outputs.append(net.map(lambda a: apply("fixed_log2", select(apply("lt", a, 0), Const(5, I32), Const(9, I32))), x))
    check(net, outputs, replace(board, toolchain=replace(board.toolchain, extra_flags=types)))


@needs("hexagon-v66")
def test_a_convolution_keeps_the_multipliers_busy_as_predicted():
    inputs = {"x": np.random.default_rng(0).integers(-128, 128, (1, 64, 32, 32), np.int8)}
    model = tw.compile(convolution(64, 32), "hexagon-v66")
    assert_close(model.run(inputs)["y"], model.evaluate(inputs)["y"])
    counted, predicted = model.profile(inputs), model.report["predicted"]
    assert model.report["macs"] / counted["packets"] >= 160
    assert model.report["roofline"]["integer_macs_per_cycle"] == 256
    assert predicted["compute_cycles"] == pytest.approx(counted["packets"], rel=0.15)
    assert predicted["dma_bytes"] == counted["dma_bytes"] > 0


@on()
def test_keyword_spotting_gives_the_hosts_bits(data, target):
    inputs = {"input_1": np.random.default_rng(0).integers(-128, 128, (1, 49, 10, 1), np.int8)}
    model = tw.compile(data / "models" / "kws_dscnn_int8.onnx", target, inputs)
    for actual, expected in zip(model.run(inputs).values(), model.evaluate(inputs).values(), strict=True):
        assert_close(actual, expected)
    assert model.report["weights_bytes"] < 28_000  # 22,016 weights, and a multiplier and an offset for each channel
    if model.options.target.issue:
        assert model.report["predicted"]["compute_cycles"] == pytest.approx(model.profile(inputs)["packets"], rel=0.15)


def patch_and_add(a, b):
    for i in range(6):
        a[i, 1] = b[i, 7]
        for j in range(8):
            b[i, j] = a[i, j] + a[i, j + 1]


@needs("hexagon-v66")
def test_a_vector_sees_scalar_stores_to_a_local_array_shorter_than_a_line():
    arrays = {"a": np.arange(54, dtype=np.int32).reshape(6, 9), "b": -np.arange(48, dtype=np.int32).reshape(6, 8)}
    schedule = tw.Schedule().stage("a", "i", memory="registers").vectorize("j", 8)
    results = tw.compile(patch_and_add, HEXAGON, inputs=arrays, schedule=schedule).run(arrays)
    patch_and_add(**arrays)
    np.testing.assert_array_equal(results["b"], arrays["b"])


def shifted_product(a, b):
    for i in range(a.shape[0]):
        b[i] = (a[i] * b[i]) >> 7


@on("hexagon-v66")
def test_a_product_wraps_before_it_is_shifted(target):
    a, b = np.random.default_rng(0).integers(-(2**31), 2**31, (2, 64), np.int32)
    found = tw.compile(shifted_product, target, inputs={"a": a, "b": b}).run({"a": a, "b": b})["b"]
    np.testing.assert_array_equal(found, a * b >> 7)


@on("cortex-m55")
def test_a_scale_that_is_a_power_of_two_survives_heliums_fixed_point_conversion(target):
    net = Net()
    outputs = [
        net.map(lambda x, bits=bits: cast(x, F32) * 2.0**-bits, net.input(9, 203, dtype=dtype))
        for dtype, bits in ((I8, 4), (I16, 8), (I32, 16))
    ]
    check(net, outputs, load_target(target))
