"""Forests of 500 trees from scikit-learn against ONNX Runtime, on one thread: `python -m benchmarks.forest`.

The compile time runs from the ONNX file to the first result, with an empty cache of models. Each timed call gets
another row, as in a service: a repeated row would let the processor learn its branches.
"""

import argparse
import itertools
import logging
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from skl2onnx import to_onnx
from sklearn import datasets, ensemble

import tilewright as tw
from benchmarks.table import print_heading, print_row
from benchmarks.timing import interleaved_medians

TREES = 500
BATCH = 1000


def forests(samples: int) -> dict[str, tuple[onnx.ModelProto, np.ndarray]]:
    """Each fitted model, and rows that it has not seen."""
    x, classes = datasets.make_classification(samples + BATCH, 20, n_informative=10, n_classes=3, random_state=0)
    x = x.astype(np.float32)
    amounts = x[:, 0] * x[:, 1] + classes
    estimators = {
        "forest, 3 classes": (ensemble.RandomForestClassifier(TREES, random_state=0), classes),
        "forest, depth 6": (ensemble.RandomForestClassifier(TREES, max_depth=6, random_state=0), classes),
        "forest, regression": (ensemble.RandomForestRegressor(TREES, max_features="sqrt", random_state=0), amounts),
        "boosting, depth 3": (ensemble.GradientBoostingRegressor(n_estimators=TREES, random_state=0), amounts),
    }
    models = {}
    for name, (estimator, y) in estimators.items():
        estimator.fit(x[BATCH:], y[BATCH:])
        # Without the map, which would only slow ONNX Runtime down.
        models[name] = to_onnx(estimator, x[:1], options={"zipmap": False} if y is classes else None), x[:BATCH]
    return models


def measure(path: Path, rows: np.ndarray, seconds: float) -> list[str]:
    start = time.perf_counter()
    single = tw.compile(path, inputs={"X": rows[:1]})
    single.run({"X": rows[:1]})
    compile_seconds = time.perf_counter() - start

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, batched = onnxruntime.InferenceSession(path, options), tw.compile(path, inputs={"X": rows})
    for ours, theirs in zip(batched.run({"X": rows}).values(), session.run(None, {"X": rows}), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)

    feeds = itertools.cycle([{"X": row[None]} for row in rows])
    cells = [f"{compile_seconds:.1f}"]
    for model, feed in (
        (single, feeds),
        (single, itertools.repeat(next(feeds))),
        (batched, itertools.repeat({"X": rows})),
    ):
        sides = {
            "ours": lambda model=model, feed=feed: model.run(next(feed)),
            "theirs": lambda feed=feed: session.run(None, next(feed)),
        }
        cells.append(" / ".join(f"{1e6 * median:,.1f}" for median in interleaved_medians(sides, seconds).values()))
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2000, help="the rows to fit on, which decide the trees' size")
    parser.add_argument("--seconds", type=float, default=0.3, help="how long each side is timed")
    arguments = parser.parse_args()
    logging.getLogger("tilewright").setLevel(logging.ERROR)
    columns = ["Nodes", "Compile, s", "One row", "The same row", f"{BATCH:,} rows"]
    print_heading("Microseconds for a call from Python: Tilewright / ONNX Runtime", columns)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILEWRIGHT_CACHE"] = str(Path(folder) / "cache")
        for name, (model, rows) in forests(arguments.samples).items():
            onnx.save(model, path := Path(folder) / "forest.onnx")
            nodes = sum(len(x.ints) for node in model.graph.node for x in node.attribute if x.name == "nodes_nodeids")
            print_row(name, [f"{nodes:,}", *measure(path, rows, arguments.seconds)])


if __name__ == "__main__":
    main()
