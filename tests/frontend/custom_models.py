"""A model and a body for the tests of custom operators."""

import numpy as np
import onnx

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def model(nodes, outputs="float[2, 3] y"):
    header = '<ir_version: 10, opset_import: ["": 21, "my": 1]>'
    return onnx.parser.parse_model(f"{header} g (float[2, 3] x) => ({outputs}) {{ {nodes} }}")


def running_sum(x, y, factor):
    for output in range(x.shape[0]):
        input0 = np.float32(0)
        for j in range(x.shape[1]):
            input0 += factor * x[output, j]
            y[output, j] += input0
