"""Compiles, builds and runs a chain of matrix products with over 2 GiB of weights, and checks it against NumPy.

The peak is that of the resident set of `tilewright compile`, which counts the pages of any file that it maps.
"""

import argparse
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

import tilewright as tw
from benchmarks.application import execute

WIDTH = 4096


def write_model(folder, layers, x):
    """Returns the result for `x`. Each layer has the same matrix, with its rows in another order."""
    matrix = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)
    nodes, stored = [], []
    with open(folder / "large.data", "wb") as file:
        for layer in range(layers):
            tensor = TensorProto(name=f"w{layer}", dims=matrix.shape, data_type=TensorProto.FLOAT)
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": "large.data", "offset": file.tell(), "length": matrix.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(weights := np.roll(matrix, layer, 0))
            x = x @ weights
            nodes.append(helper.make_node("MatMul", [f"x{layer}", tensor.name], [f"x{layer + 1}"]))
            stored.append(tensor)
    ports = [[helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, x.shape)] for n in (0, layers)]
    graph = helper.make_graph(nodes, "large", *ports, stored)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), folder / "large.onnx")
    return x


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=34, help="each has 64 MiB of weights")
    layers, x = parser.parse_args().layers, np.random.default_rng(1).standard_normal((1, WIDTH), np.float32)
    with tempfile.TemporaryDirectory() as name:
        expected = write_model(folder := Path(name), layers, x)
        execute(sys.executable, "-m", "tilewright", "compile", folder / "large.onnx", "-o", folder / "project")
        size, peak = layers * 4 * WIDTH**2, 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        print(f"Weights of {size >> 20:,} MiB compile with a peak of {peak >> 20:,} MiB: {peak / size:.2f} times.")
        execute("cmake", "-S", folder / "project", "-B", folder / "build")
        execute("cmake", "--build", folder / "build")
        x.tofile(folder / "input")
        printed = np.array(execute(folder / "build" / "large_example", folder / "input").split()[2:], float)
        (result,) = tw.compile(folder / "large.onnx").run({"x0": x}).values()
    errors = np.abs(printed - expected[0, : len(printed)]).max(), np.abs(result - expected).max()
    print("The largest error is {:.1e} in what the program prints, and {:.1e} in Python.".format(*errors))
    if not max(errors) < 1e-3 * np.abs(expected).max():
        raise SystemExit("The results are wrong.")


if __name__ == "__main__":
    main()
