"""A product that `map` has mapped for this machine, against the default schedule and against its own prediction.

python -m benchmarks.mapped [SIZE]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import tilewright as tw
from tilewright.api.studies import Pins, goal_for, load_study, machine_for, solve
from tilewright.frontend.mapping.file import format_mapping

ROUNDS = 40


def product(size, weights):
    square = f"float[{size}, {size}]"
    inputs = f"{square} a" if weights is not None else f"{square} a, {square} b"
    head = '<ir_version: 9, opset_import: ["": 18]>'
    model = onnx.parser.parse_model(f"{head} product ({inputs}) => ({square} c) {{ c = MatMul(a, b) }}")
    if weights is not None:
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "b"))
    return model


def seconds(model, inputs):
    start = time.perf_counter()
    model.run(inputs)
    return time.perf_counter() - start


def main(size=512):
    a, b = np.random.default_rng(0).normal(size=(2, size, size)).astype(np.float32)
    print("| Second operand | Default, ms | Mapped, ms | Over the default | Predicted, ms | Over the prediction |")
    print("|---|---|---|---|---|---|")
    for name, weights, inputs in (("constant", b, {"a": a}), ("input", None, {"a": a, "b": b})):
        with tempfile.TemporaryDirectory() as folder:
            path, saved = Path(folder) / "product.onnx", Path(folder) / "mapping.yaml"
            onnx.save(product(size, weights), path)
            study = load_study([str(path)], "host", Pins())
            found = solve(study, machine_for(study.target, 1), goal_for(study))
            saved.write_text(format_mapping(found.mapping))
            models = tw.compile(path), tw.compile(path, schedule=saved)
        np.testing.assert_allclose(models[1].run(inputs)["c"], a @ b, atol=1e-3)
        default, mapped = np.min([[seconds(model, inputs) for model in models] for _ in range(ROUNDS)], 0) * 1e3
        predicted = found.simulation.cycles / study.target.frequency * 1e3
        ratios = f"{mapped / default:.2f} | {predicted:.2f} | {mapped / predicted:.2f}"
        print(f"| {name} | {default:.2f} | {mapped:.2f} | {ratios} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
