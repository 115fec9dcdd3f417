"""Gives each reader an input of the usual size, one ten times as large, and one past its limit, under a cap on memory.

It fails if time or memory grows faster than the input, or if a refusal is slow or does not name the limit.
"""

import argparse
import logging
import os
import resource
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import onnx
from pebble import ProcessPool

import tilewright as tw
from tests.frontend.onnx.models import parse
from tests.frontend.tflite.models import Graph
from tests.fuzz import models, texts
from tests.fuzz.soak import cap_memory
from tilewright.api.c_nests import c_function
from tilewright.api.studies import Pins, load_study
from tilewright.frontend.nest import import_nest, load_nest
from tilewright.hardware.load import load_target, target_text

GROWTH = 15
"""For ten times the input. The rest is for the noise of a shared machine."""
FLOOR = np.array([0.05, 8])
"""Seconds and MiB, below which a figure is mostly noise."""
SECONDS_TO_REFUSE = 10


def _chain(count):
    model = parse("(float[4, 8] v0) => (float[] y) {}", w=np.eye(8, dtype=np.float32))
    for n in range(count):
        inputs, result = [f"v{n}", "w"][: 2 - n % 2], f"v{n + 1}" if n + 1 < count else "y"
        model.graph.node.add(op_type="Tanh" if n % 2 else "MatMul", input=inputs, output=[result])
    return model


def onnx_nodes(folder, count):
    onnx.save(_chain(count), folder / "net.onnx")
    return lambda: tw.compile(folder / "net.onnx").project


def onnx_weights(folder, megabytes):
    if megabytes < 2048:
        weights = np.ones((1024, 256 * megabytes), np.float32)
        onnx.save(parse("(float[1, 1024] x) => (float[] y) { y = MatMul(x, w) }", w=weights), folder / "net.onnx")
    else:
        (folder / "net.onnx").touch()
        os.truncate(folder / "net.onnx", megabytes << 20)
    return lambda: tw.compile(folder / "net.onnx").save(folder / "out")


def tflite_operators(folder, count):
    g = Graph(0)
    x = g.input((1, 8), "float32")
    weights = g.constant(np.eye(8), "float32")
    for _ in range(count):
        x = g.add("FULLY_CONNECTED", [x, weights, None], g.like(x), "FullyConnected")
    g.output(x).save(folder / "net.tflite")
    return lambda: tw.compile(folder / "net.tflite").project


def samples(folder, count):
    with zipfile.ZipFile(folder / "input", "w", zipfile.ZIP_DEFLATED) as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": True, "shape": (count, 2, 3)})
        file.write(bytes(min(24 * count, 1 << 24)))
    return lambda: models.read_calibration(folder)


def python_statements(folder, count):
    loops = (f"    for i in range(64):\n        a[{n + 1}, i] = a[{n}, i] * 2 + 1\n" for n in range(count))
    (folder / "nest.py").write_text("def f(a):\n" + "".join(loops))
    return lambda: import_nest(load_nest(str(folder / "nest.py")), {"a": np.zeros((count + 1, 64))})


def c_statements(folder, count):
    loops = (f"  for (int i = 0; i < 64; i++) a[{n + 1}][i] = a[{n}][i] * 2 + 1;\n" for n in range(count))
    (folder / "nest.c").write_text(f"void f(double a[{count + 1}][64]) {{\n{''.join(loops)}}}\n")
    return lambda: c_function(folder / "nest.c", {}, {}, {}, [])


def schedule_steps(folder, count):
    (folder / "net.schedule").write_text("reorder('n', 'm')\nreorder('m', 'n')\n" * (count // 2))
    return lambda: tw.compile(_chain(1), schedule=folder / "net.schedule").project


def target_lines(folder, count):
    (folder / "target.yaml").write_text(
        "# A note on how the figures below were measured.\n" * count + target_text("eyeriss")
    )
    return lambda: load_target(folder / "target.yaml")


def workload_statements(folder, count):
    statements = (f"    - s{n}: T{n + 1}[m, n] += T{n}[m, k] * W{n}[k, n]\n" for n in range(count))
    head = "version: 1\ntarget: eyeriss\nworkload:\n  dimensions: {m: 8, n: 8, k: 8}\n  statements:\n"
    (folder / "study.yaml").write_text(head + "".join(statements))
    return lambda: load_study([str(folder / "study.yaml")], None, Pins())


def timeloop_includes(folder, count):
    for path in (texts.SEEDS / "timeloop-v3").glob("*.yaml"):
        (folder / path.name).write_text(path.read_text())
    with (folder / "study.yaml").open("a") as file:
        file.write("variables:\n" + "".join(f"  v{n}: !include part{n}.yaml\n" for n in range(count)))
    for n in range(count):
        (folder / f"part{n}.yaml").write_text(f"number: {n}\n")
    return lambda: load_study([str(folder / x) for x in ("architecture.yaml", "study.yaml")], None, Pins())


JOBS = {
    onnx_nodes: (100, 500_001),
    onnx_weights: (20, 2049),
    tflite_operators: (100, 20_001),
    samples: (10_000, 10**9),
    python_statements: (20, 2001),
    c_statements: (20, 2001),
    schedule_steps: (40, 502),
    target_lines: (1000, 200_000),
    workload_statements: (20, 100_001),
    timeloop_includes: (20, 1001),
}
"""Each has its usual size and one past its limit."""


def _usage():
    own, compiler = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
    return own.ru_utime + own.ru_stime + compiler.ru_utime + compiler.ru_stime


def _mebibytes(key):
    return int(Path("/proc/self/status").read_text().split(key)[1].split()[0]) / 1024


def measure(make, size):
    """The seconds of CPU and the growth of the peak in MiB, with the refusal if there is one."""
    with tempfile.TemporaryDirectory() as warm, tempfile.TemporaryDirectory() as folder:
        make(Path(warm), 2)()  # Imports are not counted.
        job, refusal = make(Path(folder), size), ""
        cap_memory()
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        before = np.array([_usage(), _mebibytes("VmRSS:")])
        try:
            job()
        except tw.TilewrightError as error:
            refusal = error.problems[0].what
        return np.array([_usage(), _mebibytes("VmHWM:")]) - before, refusal


def main():
    jobs = {make.__name__: make for make in JOBS}
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.growth", description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"some of {', '.join(jobs)}")
    logging.disable()
    failures = 0
    with ProcessPool(1, max_tasks=1) as pool:
        for name in parser.parse_args().jobs or jobs:
            usual, excessive = JOBS[jobs[name]]
            runs = (
                pool.schedule(measure, [jobs[name], n], timeout=300).result() for n in (usual, 10 * usual, excessive)
            )
            (small, first), (large, second), (past, refusal) = runs
            is_linear = not first and not second and (large <= GROWTH * np.maximum(small, FLOOR)).all()
            failures += (failed := not is_linear or past[0] > SECONDS_TO_REFUSE or "limit" not in refusal)
            figures = "; ".join(f"{seconds:.2f} s, {memory:.0f} MiB" for seconds, memory in (small, large, past))
            print("FAILED" if failed else "ok", f"{name}: {figures}: {first or second or refusal}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
