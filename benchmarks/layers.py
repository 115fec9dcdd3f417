"""On one thread: each model's share of the core's peak, and the cost model's error against measured layer times.

The peak is a loop of float multiply-adds on registers, timed in turn with the model. It also gives the clock by which
predicted cycles become seconds. The share counts executed multiply-adds, so Winograd earns nothing by skipping some.
The error is the sum over the layers of |predicted - measured|, over the sum of the measured times.
"""

import argparse
import ctypes
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks.application import execute
from benchmarks.models import Model, Unavailable, select
from benchmarks.models.catalogue import add_selection
from benchmarks.table import print_heading, print_row
from benchmarks.timing import ROUNDS
from tilewright.core.dtypes import DType
from tilewright.hardware.load import load_target

COLUMNS = ["Peak GFLOP/s", "Share", "Predicted/real", "Layer error"]
STEPS = 300_000
UNIT = load_target("host").vector


def build_peak(folder: Path) -> Callable[[], float]:
    """A function that measures the multiply-adds in a second."""
    macros = [f"-DVECTOR_BYTES={UNIT.bytes}", f"-DVECTOR_REGISTERS={UNIT.registers}"]
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", *macros]
    execute("gcc", *flags, Path(__file__).with_name("peak.c"), "-o", folder / "peak.so")
    loop, sink = ctypes.CDLL(str(folder / "peak.so")).multiply_adds, (ctypes.c_float * 1024)()
    loop.argtypes, loop.restype = [ctypes.c_long, ctypes.c_float, ctypes.c_void_p], ctypes.c_long

    def rate() -> float:
        start = time.perf_counter()
        return loop(STEPS, 0.5, sink) / (time.perf_counter() - start)

    return rate


def measure(model: Model, peak: Callable[[], float], seconds: float) -> list[str]:
    inputs = model.inputs()
    compiled = tw.compile(model.path(), inputs=inputs, consts=dict(model.consts))
    rates, rounds = [], []
    for _ in range(ROUNDS):
        rounds.append([x["seconds"] for x in compiled.profile(inputs, seconds / ROUNDS, layers=True)["layers"]])
        rates += [peak() for _ in range(10)]
    measured, rate = np.median(rounds, axis=0), np.median(rates)
    clock = rate / UNIT.lanes(DType.F32) / UNIT.multiply_adds
    predicted = np.array([layer["predicted"]["cycles"] for layer in compiled.report["layers"]]) / clock
    return [
        f"{2e-9 * rate:.0f}",
        f"{compiled.report['executed_macs'] / measured.sum() / rate:.0%}",
        f"{predicted.sum() / measured.sum():.2f}",
        f"{np.abs(predicted - measured).sum() / measured.sum():.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layers", description=__doc__)
    add_selection(parser, default="suite")
    parser.add_argument("--seconds", type=float, default=1.0, help="timed for each model (default: 1)")
    options = parser.parse_args()
    print_heading("1 thread", COLUMNS)
    with tempfile.TemporaryDirectory() as folder:
        peak = build_peak(Path(folder))
        for model in select(options.models):
            try:
                print_row(model.name, measure(model, peak, options.seconds))
            except Unavailable as reason:
                print(f"{model.name}: {reason}", file=sys.stderr)


if __name__ == "__main__":
    main()
