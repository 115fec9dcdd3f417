"""Reads the assembly of quantized models, and finds floating point only in the conversions of inputs and outputs."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from benchmarks.models import MODELS
from tests.quantize.models import sentence, transformer

DIGITS = Path(__file__).parents[2] / "examples" / "digits"

# Without a floating-point unit, every float operation is a call into the compiler's library or libm.
SOFT_FLOAT = r"\s(__aeabi_(c?[fdh]\w+|u?[il]2[fd])|__\w+[sdh]f\d?|(exp|log|sqrt|rint|round\w*|nearbyint)f?)$"
# x86 also moves and shuffles integers with instructions that are named for floats. Those compute nothing.
X86_FLOAT = r"^\s+(v?(add|sub|mul|div|sqrt|min|max|round|rcp|rsqrt|u?comi|cmp\w*)[sp][sd]|v?cvt\w+|vfn?m\w+|f\w+)\b"
MACHINES = {
    "cortex-m3": ("generic", ["-target", "thumb-freestanding-eabi", "-mcpu=cortex_m3", "-ffreestanding"], SOFT_FLOAT),
    "x86-64-v3": ("x86-64-v3", ["-target", "x86_64-linux-gnu", "-mcpu=x86_64_v3"], X86_FLOAT),
}


def functions_with_floats(source, machine, folder, **options):
    """Their symbols, and the model's report."""
    target, flags, pattern = MACHINES[machine]
    model = tw.compile(source, target, name="net", **options)
    model.save(folder)
    command = [sys.executable, "-m", "ziglang", "c++", "-std=c++17", "-O2", "-g0", "-nostdlib", "-fno-exceptions"]
    subprocess.run(
        [*command, *flags, "-S", "-I.", "net.cpp", "-o", "net.s"], cwd=folder, check=True, capture_output=True
    )
    _, *parts = re.split(r"^([A-Za-z_]\w*):", (folder / "net.s").read_text(), flags=re.MULTILINE)
    assert "net_run" in parts
    bodies = zip(parts[::2], parts[1::2], strict=True)
    return [symbol for symbol, body in bodies if re.search(pattern, body, re.MULTILINE)], model.report


def assert_only_the_ends(symbols, report):
    ends = [layer["function"] for layer in (report["layers"][0], report["layers"][-1])]
    assert all(layer["macs"] == 0 for layer in (report["layers"][0], report["layers"][-1]))
    assert len(symbols) == 2 and all(any(f"{len(name)}{name}E" in symbol for symbol in symbols) for name in ends)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("name", ["resnet8_int8", "kws_dscnn_int8", "vww_mobilenet_int8", "ad_autoencoder_int8"])
def test_the_tiny_models_have_none_at_all(data, name, machine, tmp_path):
    assert functions_with_floats(data / "models" / f"{name}.onnx", machine, tmp_path)[0] == []


@pytest.mark.parametrize(
    ("machine", "precision"), [("x86-64-v3", "int8"), ("cortex-m3", "fx16"), ("x86-64-v3", "fx32")]
)
def test_a_float_model_keeps_only_its_two_conversions(machine, precision, tmp_path):
    options = {"quantize": precision, "calibration": np.load(DIGITS / "samples.npz")["image"][:8]}
    assert_only_the_ends(*functions_with_floats(DIGITS / "digits.onnx", machine, tmp_path, **options))


@pytest.mark.large
@pytest.mark.parametrize("precision", ["int8", "fx16", "fx32"])
def test_resnet18_keeps_only_its_two_conversions(precision, tmp_path):
    resnet = MODELS["resnet18"]
    options = {"inputs": resnet.inputs(), "quantize": precision, "calibration": [resnet.inputs()]}
    assert_only_the_ends(*functions_with_floats(resnet.path(), "x86-64-v3", tmp_path, **options))


def test_a_transformer_keeps_only_the_conversion_of_its_output(tmp_path):
    options = {"quantize": "int8", "calibration": [sentence(0, 9)]}
    (symbol,), report = functions_with_floats(transformer(), "cortex-m3", tmp_path, **options)
    assert report["layers"][-1]["function"] in symbol
