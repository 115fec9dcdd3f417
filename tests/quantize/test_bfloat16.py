"""`--quantize bf16`, against products of operands that ml_dtypes has rounded."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from benchmarks.application import execute
from tests.harness import assert_close, build, run_guarded, source_of
from tests.layers import Net, host_with
from tests.project.support import require
from tilewright.core.dtypes import DType
from tilewright.hardware.load import load_target

TEXT = """
<ir_version: 9, opset_import: ["" : 20]>
net (float[1,6,7,9] x, float[13,40] rows) => (float[] y, float[] z) {
  [conv] a = Conv<pads = [1, 1, 1, 1]>(x, kernel)  y = Relu(a)  [product] z = MatMul(rows, weight)
}
"""
RANDOM = np.random.default_rng(0)
WEIGHTS = {"kernel": RANDOM.standard_normal((21, 6, 3, 3), "f"), "weight": RANDOM.standard_normal((40, 35), "f")}
INPUTS = {"x": RANDOM.standard_normal((1, 6, 7, 9), "f"), "rows": RANDOM.standard_normal((13, 40), "f")}


def network(weights=WEIGHTS):
    model = onnx.parser.parse_model(TEXT)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def rounded(arrays):
    return {name: x.astype(ml_dtypes.bfloat16).astype(np.float32) for name, x in arrays.items()}


def assert_right(model):
    expected = ReferenceEvaluator(network(rounded(WEIGHTS))).run(None, rounded(INPUTS))
    for actual, wanted in zip(model.run(INPUTS).values(), expected, strict=True):
        assert_close(actual, wanted, 1e-6)


@pytest.mark.parametrize("instructions", [{"fma"}, {"fma", "dot_bf16"}])
def test_the_sums_are_those_of_the_rounded_operands(instructions):
    model = build(network(), host_with(instructions=frozenset(instructions)), quantize="bf16")
    assert source_of(model).count("tw::dot_bf16(") >= 2 or "dot_bf16" not in instructions
    run_guarded(model, INPUTS)
    assert_right(model)


def test_arms_bfdot_under_qemu():
    require("qemu-aarch64")
    arm = load_target("aarch64")
    vector = replace(arm.vector, instructions=arm.vector.instructions | {"dot_bf16"})
    toolchain = replace(arm.toolchain, cpu="generic+dotprod+bf16", flags=("-march=armv8.2-a+dotprod+bf16",))
    model = build(network(), replace(arm, vector=vector, toolchain=toolchain), quantize="bf16")
    assert "tw::dot_bf16(" in source_of(model)
    assert_right(model)


@pytest.mark.parametrize(
    ("flags", "instruction"),
    [
        (["--target=x86_64-linux-gnu", "-march=x86-64-v4", "-mavx512bf16"], "vdpbf16ps"),
        (["--target=aarch64-linux-gnu", "-march=armv8.2-a+bf16"], "bfdot"),
    ],
)
def test_the_instruction_is_in_the_machine_code(flags, instruction, tmp_path):
    require("clang++")
    lanes = host_with(instructions=frozenset({"fma", "dot_bf16"}), bytes=64 if instruction == "vdpbf16ps" else 16)
    build(network(), lanes, quantize="bf16", name="net").save(tmp_path)
    assert instruction in execute(
        "clang++", *flags, "-std=c++17", "-O1", "-ffreestanding", "-S", "-o-", tmp_path / "net.cpp"
    )


@pytest.mark.parametrize("target", ["host", "generic"])
def test_conversions_round_as_ml_dtypes_does(target):
    upper = np.arange(1 << 16, dtype=np.uint32) << 16
    x = np.concatenate([upper + low for low in (0, 0x7FFF, 0x8000, 0x8001)]).view(np.float32)
    net = Net()
    result = net.cast(net.cast(net.input(x.size), DType.BF16), DType.F32)
    (actual,) = run_guarded(build(net.graph(net.inputs, [result]), target), {"x0": x}).values()
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(actual, rounded({"x": x})["x"])


def test_the_error_report_needs_no_samples_and_uses_those_that_are_given():
    report = build(network(), quantize="bf16").report["quantization"]
    assert [layer["name"] for layer in report["layers"]] == ["conv", "product"]
    assert all(45 < entry["snr_db"] < 60 for entry in (*report["outputs"], *report["layers"]))
    report = build(network(), quantize="bf16", calibration=[INPUTS], precisions={"conv": "float"}).report[
        "quantization"
    ]
    exact = INPUTS["rows"] @ WEIGHTS["weight"]
    noise = rounded(INPUTS)["rows"] @ rounded(WEIGHTS)["weight"] - exact
    assert [layer["name"] for layer in report["layers"]] == ["product"]
    assert report["outputs"][1]["snr_db"] == pytest.approx(10 * np.log10((exact**2).sum() / (noise**2).sum()), abs=0.1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"quantize": "bf16", "precisions": {"conv": "int8"}}, "int8 cannot be mixed with bf16"),
        ({"quantize": "int8", "precisions": {"conv": "bf16"}}, "bf16 cannot be mixed with int8"),
        ({"quantize": "bf16", "min_snr_db": 30}, "no error budget"),
    ],
)
def test_what_does_not_go_with_it_is_refused(options, words):
    with pytest.raises(tw.TilewrightError, match=words):
        build(network(), **options)
