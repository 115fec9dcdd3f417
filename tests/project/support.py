"""What the tests of the whole product share: a model with many kinds of layer, and the command line."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

from benchmarks.models.network import Network

ROOT = Path(__file__).resolve().parents[2]
DIGITS = ROOT / "examples" / "digits" / "digits.onnx"
COMMAND = [sys.executable, "-m", "tilewright"]


def mixed_model(seed=0):
    """A model and its inputs. No size divides evenly, and it has enough work to be given threads."""
    image = np.random.default_rng(0).standard_normal((1, 3, 125, 118), np.float32)
    net = Network("mixed", image)
    net.random = np.random.default_rng(seed)
    x = net.node("stem", "Relu", net.batch_norm("stem.norm", net.convolution("stem", net.input, 44, 3, stride=2)))
    x = net.node("block", "Relu", net.node("block", "Add", x, net.convolution("block", x, 44, 3, bias=True)))
    x = net.node("pool", "MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    x = net.node("depthwise", "HardSwish", net.convolution("depthwise", x, 44, 5, groups=44))
    x = net.node("mean", "GlobalAveragePool", net.gelu("pointwise", net.convolution("pointwise", x, 21, 1)))
    x = net.linear("head", net.layer_norm("head.norm", net.node("head", "Flatten", x)), 7)
    return net.finish(net.node("head", "Softmax", x)), {"input": image}


def adder(*addends):
    """A model that builds in a moment. It adds its weights to `x`."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        adder (float[{len(addends)}] x) => (float[{len(addends)}] y) {{ y = Add(x, w) }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(addends, np.float32), "w"))
    return model


def digit():
    return {"image": np.load(DIGITS.with_name("samples.npz"))["image"][:1]}


def require(*programs):
    for program in programs:
        if shutil.which(program) is None:
            pytest.skip(f"needs {program} on the PATH")


def eventually(condition):
    """Whether it holds within a minute. This is for what another thread or process finishes on its own."""
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def environment(**settings):
    """For a process that imports this checkout, from any working folder."""
    return os.environ | {"PYTHONPATH": str(ROOT / "src")} | {name: str(value) for name, value in settings.items()}


def tilewright(*arguments, **options):
    options.setdefault("env", environment())
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def contents(folder):
    """Every file under a folder, with its bytes."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def dense_model(rows=192, quantized=False, seed=0):
    """Two layers with weights, and their inputs. With the default rows, it has enough work to be given threads."""
    random = np.random.default_rng(seed)
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        dense (float[{rows}, 160] x) => (float[{rows}, 40] y) {{
            a = MatMul(x, first)  b = Relu(a)  y = MatMul(b, second) }}""")
    for name, shape in (("first", (160, 208)), ("second", (208, 40))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal(shape, np.float32), name))
    inputs = {"x": random.standard_normal((rows if isinstance(rows, int) else 8, 160), np.float32)}
    return model, inputs, {"quantize": "int8", "calibration": [inputs]} if quantized else {}
