"""Runs int8 models on the simulators: whether they give the host's bits, and their counts beside the predictions."""

import argparse

import numpy as np
import onnx

import tilewright as tw
from benchmarks.models.catalogue import add_selection, select


def convolution(channels: int = 64, size: int = 56, dtype: type = np.int8) -> onnx.ModelProto:
    """A padded 3x3 convolution with a bias and a scale for each channel, between tensors of bytes in NCHW."""
    random = np.random.default_rng(0)
    constants = {
        "x_scale": np.float32(0.02),
        "x_zero": dtype(3),
        "w": random.integers(-127, 128, (channels, channels, 3, 3)).astype(np.int8),
        "w_scale": random.uniform(0.001, 0.002, channels).astype(np.float32),
        "w_zero": np.zeros(channels, np.int8),
        "y_scale": np.float32(0.1),
        "y_zero": dtype(5),
        "bias": random.integers(-5000, 5000, channels).astype(np.int32),
    }
    tensor = f"{np.dtype(dtype).name}[1, {channels}, {size}, {size}]"
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        convolution ({tensor} x) => ({tensor} y) {{ y = QLinearConv<pads = [1, 1, 1, 1]>(x, {", ".join(constants)}) }}""")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model
