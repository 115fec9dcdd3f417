"""Whole models on a target with a scratchpad."""

import ctypes
import random
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.devices import needs
from tests.harness import assert_close, build, source_of
from tests.random_graphs.case import model_of
from tests.random_graphs.check import mismatch
from tests.random_graphs.generator import generate
from tests.scratchpads import run_checked, with_scratchpad
from tests.slicing_models import Conv, convolutions, feeds
from tilewright.hardware.target import CopyRoutines

CHAIN = convolutions((1, 16, 20, 20), [Conv(16, 3, pads=1), Conv(32), Conv(16, 3, pads=1)])
MANUAL = (Path(__file__).parents[2] / "docs" / "scratchpads.md").read_text()


def agrees(model):
    inputs = feeds(model)
    found = run_checked(model, inputs)
    for name, wanted in model.evaluate(inputs).items():
        assert_close(found[name], wanted)


@pytest.mark.parametrize("first", range(0, 32, 4))
@pytest.mark.tools
def test_random_graphs_on_random_small_scratchpads(first):
    draw, cases = random.Random(first), [generate(seed) for seed in range(first, first + 4)]
    target = with_scratchpad(int(2 ** draw.uniform(7, 15)), draw.choice(["host", "generic"]))
    model = build(model_of(*cases), target, schedule=draw.choice(["auto", "auto", "blocks"]))
    results = run_checked(model, {name: x for case in cases for name, x in case.feeds().items()})
    assert [mismatch(case, results) for case in cases] == [None] * 4
    assert model.report["predicted"]["dma_bytes"] > 0


def test_tensors_that_fit_never_leave_the_scratchpad():
    model = build(CHAIN, with_scratchpad(1 << 20))
    agrees(model)
    workspace, scratchpad, _ = model.report["memories"]
    assert (workspace["used_bytes"], scratchpad["name"], scratchpad["size"]) == (0, "SRAM", 1 << 20)
    assert model.report["ram_bytes"] == scratchpad["used_bytes"] == model.interface.workspace_bytes
    header = model.project.files[f"{model.interface.name}.h"].decode()
    assert f"_SCRATCHPAD_BYTES {scratchpad['used_bytes']}\n" in header


def test_the_next_layers_weights_arrive_during_this_one():
    entry = source_of(build(CHAIN, with_scratchpad(1 << 20))).split("int run(")[1]
    order = re.findall(r"weights\.(conv\d)\.kernel\), \d+|(wait)_for_copies|  (conv\d)\(", entry)
    assert " ".join(map("".join, order)) == "conv1 conv0 wait conv2 conv1 wait conv2"


def test_a_limit_on_ram_includes_the_scratchpad():
    free = build(CHAIN, with_scratchpad(1 << 20)).report["ram_bytes"]
    model = build(CHAIN, with_scratchpad(1 << 20), max_ram=free - 1)
    assert 0 < model.report["memories"][1]["used_bytes"] <= model.report["ram_bytes"] < free
    agrees(model)


def test_under_a_limit_within_the_scratchpad_a_model_needs_no_workspace():
    source = convolutions((1, 4, 24, 24), [Conv(32), Conv(32, 3, 2, 1, groups=32), Conv(8), Conv(48), Conv(4)])
    model = build(source, with_scratchpad(1 << 16), max_ram=40_000)
    assert model.report["memories"][0]["used_bytes"] == 0 and model.report["ram_bytes"] <= 40_000
    assert "slide" in model.schedule and "stage(" in model.schedule
    agrees(model)


@needs("hexagon-v66")
def test_hexagon_quantizes_ties_and_their_neighbours_as_floats_would():
    scales, zeros = np.float32([0.018658448, 1, 1 - 2**-24, 3e-7, 1e20]), [-14, 0, 127, -128, 5]
    halves = (np.arange(-300, 300) + 0.5).astype(np.float32)[:, None] * scales
    near = (halves.view(np.int32)[..., None] + np.arange(-2, 3, dtype=np.int32)).view(np.float32)
    x = np.concatenate([near.ravel(), np.float32([0, -0.0, 1e-42, np.inf, -np.inf, 3e38, np.nan])])
    results = ", ".join(f"int8[{x.size}] y{n}" for n in range(len(scales)))
    nodes = " ".join(f"y{n} = QuantizeLinear(x, s{n}, z{n})" for n in range(len(scales)))
    source = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 19]> net (float[{x.size}] x) => ({results}) {{ {nodes} }}'
    )
    for n, (scale, zero) in enumerate(zip(scales, zeros, strict=True)):
        source.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(scale), f"s{n}"))
        source.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(zero, np.int8), f"z{n}"))
    model = build(source, "hexagon-v66")
    assert model.schedule.count("quantize_f32") >= 4
    for found, scale, zero in zip(model.run({"x": x}).values(), scales, zeros, strict=True):
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(found, np.nan_to_num(np.clip(np.rint(x / scale) + zero, -128, 127)))


def test_layers_in_branches_copy_nothing():
    source = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 19]>
        net (float[40, 9] x, bool flag) => (float[40, 9] y) {
            a = Exp(x)
            b = If(flag) <then_branch = t () => (float[40, 9] p) { p = Softmax(a) },
                          else_branch = e () => (float[40, 9] q) { q = Neg(a) }>
            y = Softmax(b)
        }""")
    model = build(source, with_scratchpad(2000))
    for flag in (False, True):
        inputs = {**feeds(model), "flag": np.array(flag)}
        assert_close(run_checked(model, inputs)["y"], model.evaluate(inputs)["y"])


@pytest.mark.parametrize(("size", "staged"), [(4096, 2), (500, 1), (100, 0)])
def test_a_custom_operator_gets_its_operands_in_the_scratchpad(size, staged):
    text = "static void twice(const float* x, float* y) { for (int i = 0; i < 96; ++i) y[i] = 2 * x[i]; }"
    twice = tw.CustomOp("Twice", domain="my", outputs=lambda x: x, source=text, symbol="twice")
    source = '<ir_version: 9, opset_import: ["": 19, "my": 1]> net (float[96] x) => (float[96] y) { y = my.Twice(x) }'
    model = build(source, with_scratchpad(size), custom_ops=[twice])
    inputs = feeds(model)
    assert_close(run_checked(model, inputs)["y"], 2 * inputs["x"])
    assert model.report["predicted"]["dma_bytes"] == staged * 96 * 4


def test_a_board_s_own_routines_do_the_copies(tmp_path):
    (tmp_path / "board.h").write_text("""
        #include "tilewright/checked_copies.h"
        static tw_checked_copies engine;
        extern "C" { __attribute__((visibility("default"))) size_t board_bytes; }
        static void board_start(int channel, const tw_copy* copy) {
          board_bytes += copy->bytes * copy->rows * copy->planes;
          tw_checked_start(&engine, channel, copy);
        }
        static void board_wait(int channel) { tw_checked_wait(&engine, channel); }
    """)
    target, routines = with_scratchpad(12_000), CopyRoutines("board.h", "board_start", "board_wait")
    toolchain = replace(target.toolchain, copies=routines, extra_flags=(f"-I{tmp_path}",))
    model = build(CHAIN, replace(target, toolchain=toolchain))
    inputs = feeds(model)
    assert_close(model.run(inputs)["y"], model.evaluate(inputs)["y"])
    counted = ctypes.c_size_t.in_dll(model.native()._library, "board_bytes")
    assert counted.value == model.report["predicted"]["dma_bytes"] > 0


@needs("hexagon-v66")
@pytest.mark.parametrize("schedule", ["auto", "blocks"])
def test_each_layer_copies_what_was_predicted_on_the_simulator(schedule):
    source = convolutions((1, 32, 70, 60), [Conv(64, 3, pads=1), Conv(64, 3, 2, 1, groups=64), Conv(40)], True)
    model = build(source, "hexagon-v66", schedule=schedule)
    inputs = feeds(model)
    assert_close(model.run(inputs)["y"], model.evaluate(inputs)["y"])
    measured = [layer["dma_bytes"] for layer in model.profile(inputs, layers=True)["layers"]]
    assert measured == [layer["predicted"]["dma_bytes"] for layer in model.report["layers"]]


def test_the_manual_s_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(CHAIN, "net.onnx")
    Path("board.yaml").write_text(re.search(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1])
    agrees(tw.compile("net.onnx", "board.yaml"))
    for example in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL):
        exec(example, {})
