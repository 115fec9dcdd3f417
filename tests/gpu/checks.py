"""Small models, and what the emulator and NVIDIA's tools say about them."""

import re
import subprocess
from pathlib import Path

import numpy as np
import onnx

from tests.harness import assert_close
from tilewright.toolchain.cuda import compile_source, find_nvcc

TARGETS = ("cuda-sm80", "cuda-sm90")


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def onnx_model(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def product(m, n, k, dtype=np.float32):
    kind = {np.float16: "float16", np.float32: "float"}[dtype]
    return onnx_model(f"g ({kind}[{m},{k}] a, {kind}[{k},{n}] b) => ({kind}[{m},{n}] c) {{ c = MatMul(a, b) }}")


def assert_agrees(model, inputs, tolerance=1e-4):
    found = model.run(inputs)
    for name, wanted in model.evaluate(inputs).items():
        assert_close(found[name], wanted, max(tolerance, 2e-3) if wanted.dtype == np.float16 else tolerance)


def traffic(model):
    """Asserts that the emulator's count for the last run is what the report says of it, and gives that word."""
    counted, predicted = model.device().global_bytes, model.report["predicted"]
    accuracy, figure = predicted.get("global_bytes_accuracy", "exact"), predicted.get("global_bytes", 0)
    holds = {"exact": counted == figure, "bound": counted <= figure, "estimate": True}[accuracy]
    assert holds, f"the emulator counts {counted:,} bytes, and the report has {figure:,} ({accuracy})"
    return accuracy


def build(model):
    """The object file. It is an error if nvcc warns, or if a kernel spills registers."""
    flags = ["-c", "-Xptxas=-warn-spills", "-Xcompiler=-Wall,-Wextra"]
    contents, said = compile_source(model.project, model.options.target, flags)
    assert not said, said
    return contents


def opcodes(model, folder):
    (folder / "model.o").write_bytes(build(model))
    dump = [Path(find_nvcc(model.options.target).command[0]).with_name("cuobjdump"), "-sass", folder / "model.o"]
    listing = subprocess.run(dump, capture_output=True, text=True, check=True).stdout
    return re.findall(r"\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", listing)
