"""Random chains of int8 layers give NumPy's bits on every Cortex-M, with their tensors written over each other."""

from dataclasses import replace

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from tests.devices import needs
from tests.harness import assert_close, build, source_of
from tests.layers import Net
from tilewright.core.dtypes import DType
from tilewright.core.functions import FUNCTIONS
from tilewright.core.scalar import apply, cast, select
from tilewright.graph.evaluator import evaluate
from tilewright.graph.ops.index_maps import Transpose
from tilewright.graph.ops.reductions import Contract
from tilewright.hardware.load import load_target
from tilewright.toolchain.compilers import find_compiler
from tilewright.toolchain.footprint import stack_depth
from tilewright.toolchain.programs import unit_flags
from tilewright.tree.interpreter import run_program

GCC = "arm-none-eabi-g++ -Wall -Wextra -Werror"


def layer(net, x, filters, **window):
    """A convolution whose results use the whole range of a byte."""
    sums = net.conv(x, filters, **window)
    depth = x.shape[1] // window.get("groups", 1) * window.get("kernel", 3) ** (x.rank - 2)
    multiplier = net.constant((net.random.uniform(0.5, 1, (filters, *[1] * (x.rank - 2))) * 2**31).astype(np.int32))
    shift = 13 + round(np.log2(depth) / 2)

    def byte(total, m):
        return cast(apply("min", apply("max", apply("requantize", total, 8, m, 1 << 12, shift), -128), 127), DType.I8)

    return net.map(byte, sums, multiplier)


def image(net, height, width, channels):
    return net.add(Transpose((0, 3, 1, 2)), net.input(1, height, width, channels, dtype=DType.I8))


def random_chain(seed, layers=6):
    net = Net(seed)
    pick = lambda *options: options[net.random.integers(len(options))]  # noqa: E731
    x = image(net, pick(9, 14, 21), pick(5, 12, 13), pick(1, 3, 8))
    for _ in range(layers):
        channels, window = x.shape[1], {"kernel": pick(1, 2, 3, 3, 3, 5), "stride": pick(1, 1, 1, 1, 2)}
        window |= {"dilation": pick(1, 1, 1, 2)}
        if channels > 1 and pick(True, False):
            y = layer(net, x, channels, groups=channels, **window)
        else:
            y = layer(net, x, pick(6, 8, 16, 20, 32, 144), **window)
        x = net.map(lambda a, b: apply("bit_xor", a, b), x, y) if y.shape == x.shape and pick(True, False) else y
    return net, net.graph(net.inputs, [x])


def check(net, graph, target, run=lambda model, feeds: model.run(feeds).values(), **options):
    feeds = {value.name: net.values(value.shape, value.dtype) for value in net.inputs}
    model = build(graph, target, **options)
    for actual, expected in zip(run(model, feeds), evaluate(graph, list(feeds.values())), strict=True):
        assert_close(actual, expected)
    return model


@needs("cortex-m4")
@pytest.mark.parametrize(("target", "seed"), [("cortex-m4", 0), ("cortex-m55", 1)])
def test_a_random_chain_is_exact(target, seed):
    check(*random_chain(seed), target)


@pytest.mark.tools
@pytest.mark.parametrize(
    ("target", "cxx", "seed"),
    [
        ("cortex-m0plus", GCC, 2),
        ("cortex-m4", GCC, 3),
        ("cortex-m7", None, 4),
        ("cortex-m33", GCC, 5),
        ("cortex-m55", GCC, 6),
        ("cortex-m55", GCC, 7),
    ],
)
def test_a_random_chain_is_exact_on_each_core_and_with_gcc(target, cxx, seed):
    check(*random_chain(seed), target, cxx=cxx)


def separable(net):
    x = layer(net, image(net, 24, 6, 4), 16, kernel=1)
    for _ in range(2):
        x = layer(net, layer(net, x, 16, groups=16), 16, kernel=1)
    return net.graph(net.inputs, [layer(net, x, 4, kernel=1)])


def test_a_microcontroller_keeps_one_tensor_and_a_few_rows():
    net, tensor = Net(), 24 * 6 * 16
    graph = separable(net)
    model = check(net, graph, "cortex-m4", lambda model, x: run_program(model.compilation.program, [*x.values()]))
    assert model.report["ram_bytes"] < 1.8 * tensor
    assert "tw::Overlaid" in source_of(model) and "tw::window_i8<" in source_of(model)
    board = load_target("cortex-m4")
    with_system = replace(board, toolchain=replace(board.toolchain, flash=None))
    assert build(graph, with_system).report["ram_bytes"] > 2 * tensor


def test_a_residual_is_stored_as_bytes():
    net = Net()
    x = image(net, 8, 8, 16)
    shortcut, sums = layer(net, x, 16, kernel=1), net.conv(layer(net, x, 16), 16)
    total = net.map(lambda a, b: cast(apply("shift_right", a, 12) + cast(b, DType.I32), DType.I8), sums, shortcut)
    report = build(net.graph(net.inputs, [layer(net, total, 4, kernel=1)]), "cortex-m4").report
    assert max(buffer["bytes"] for buffer in report["buffers"]) < 4 * 8 * 8 * 16


@pytest.mark.tools
def test_float_vectors_are_right_in_every_lane_with_gcc_for_helium():
    net = Net()
    x, y = net.input(64), net.input(64)
    rows = [row for row in FUNCTIONS.values() if "f" in row.vector and "half" not in row.name and not row.case_of]
    outputs = [net.map(lambda *a, row=row: cast(apply(row.name, *a[: row.arity]), DType.F32), x, y) for row in rows]
    outputs += [
        net.map(lambda a, b: select(apply("and", apply("lt", a, b), apply("gt", a, 0.0)), a, b), x, y),
        net.map(lambda a, b: select(apply("or", apply("ne", a, a), apply("not", apply("le", a, b))), 1 + a, b), x, y),
        net.map(lambda a: cast(apply("round", a / 0.02) + 3.0, DType.I8), x),
        net.map(lambda a: cast(a * 1e9, DType.I32), x),
    ]
    graph, feeds = net.graph(net.inputs, outputs), [net.values((64,)) for _ in "xy"]
    feeds[0][1:40:5] = np.nan, np.inf, -np.inf, -0.0, 100, -100, 0.01, 0.03
    feeds[1][2:22:5] = np.nan, np.inf, 0, feeds[0][17]
    results = build(graph, "cortex-m55", cxx=GCC).run({"x0": feeds[0], "x1": feeds[1]})
    names = [*(row.name for row in rows), "and", "or", "quantize", "truncate"]
    for name, actual, expected in zip(names, results.values(), evaluate(graph, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-5 * (actual.dtype.kind == "f"), 1e-6, err_msg=name)


@pytest.mark.parametrize("cxx", [None, pytest.param("arm-none-eabi-g++", marks=pytest.mark.tools)])
def test_the_report_has_the_flash_and_the_stack_that_the_compiler_states(cxx, tmp_path):
    model = build(separable(Net()), "cortex-m55", cxx=cxx)
    model.save(tmp_path)
    board, compiler = model.options.target.toolchain, find_compiler(cxx)
    usage = ["-Xclang", "-stack-usage-file", "-Xclang", str(tmp_path / "model.su")] if compiler.is_zig else []
    compiler.run(
        [*unit_flags(model.project, board, compiler), "-fstack-usage", *usage, "-c", "model.cpp", "-o", "model.o"],
        tmp_path,
    )
    frames = {
        line.split("\t")[0]: int(line.split("\t")[1]) for line in (tmp_path / "model.su").read_text().splitlines()
    }
    callers = sum(size for name, size in frames.items() if "run" in name or "pad_row" in name)
    assert max(frames.values()) < model.report["stack_bytes"] <= max(frames.values()) + callers
    with (tmp_path / "model.o").open("rb") as file:
        code = sum(x["sh_size"] for x in ELFFile(file).iter_sections() if x.name.startswith((".text", ".rodata")))
    weights = (tmp_path / "model_weights.bin").stat().st_size
    assert model.report["flash_bytes"] == pytest.approx(code + weights, abs=32)


def test_the_stack_is_that_of_the_deepest_chain_of_calls():
    def function(name, *lines):
        return "\n\t".join([f"\t.type {name}, %function\n{name}:", ".fnstart", *lines, ".fnend\n"])

    leaf = function("leaf", ".save {r4, r5, lr}", ".vsave {d8-d11}", ".pad #100", "bl memcpy", "bne .L3", "bx lr")
    top = function("top", ".save {r4-r7, lr}", "bl leaf", "b.w other")
    assert stack_depth(leaf + function("other", ".pad #8") + top) == (20 + 12 + 32 + 100, ["memcpy"])
    assert stack_depth(function("again", "bl again"))[0] is None


@pytest.mark.tools
@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m55"])
def test_layers_that_slide_through_line_buffers_keep_their_dot_products(target):
    net = Net()
    x = layer(net, layer(net, image(net, 40, 8, 3), 16), 16, groups=16)
    model = check(net, net.graph(net.inputs, [layer(net, x, 4)]), target, cxx=GCC, max_ram=2000)
    assert "line buffers" in source_of(model) and "int part" not in source_of(model)


def test_layers_that_differ_only_in_their_rounding_share_a_function():
    net = Net()
    x = net.input(1, 32, dtype=DType.I8)
    for multiplier, shift in ((2**30, 14), (2**30 + 12345, 15)):
        sums = net.add(Contract("mk", "kn", "mn", DType.I32), x, net.weights(32, 32, dtype=DType.I8))
        x = net.map(lambda y, m=multiplier, s=shift: cast(apply("requantize", y, 8, m, 5, s), DType.I8), sums)
    graph = net.graph(net.inputs, [x])
    model = check(net, graph, "cortex-m4", lambda model, x: run_program(model.compilation.program, [*x.values()]))
    assert len(model.compilation.layers) == 2 and len(model.compilation.program.functions) == 1
