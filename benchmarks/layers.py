"""On one thread: each model's share of the core's peak, and the cost model's error against measured layer times.

The peak is a loop of float multiply-adds on registers, timed in turn with the model. It also gives the clock by which
predicted cycles become seconds. The share counts executed multiply-adds, so Winograd earns nothing by skipping some.
The error is the sum over the layers of |predicted - measured|, over the sum of the measured times. The worst layer is
the ratio furthest from 1 among the layers that take over 3% of the time. The last column compares the report's own
seconds, which also depend on the target's clock. All times are those of the fastest round.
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
from benchmarks.models import Unavailable, select
from benchmarks.models.catalogue import add_selection
from benchmarks.models.shipped import SHIPPED
from benchmarks.nests.orders import ORDERS
from benchmarks.table import print_heading, print_row
from benchmarks.timing import ROUNDS
from tilewright.hardware.load import load_target

COLUMNS = ["Peak GFLOP/s", "Share", "Predicted/real", "Layer error", "Worst layer", "In seconds"]
STEPS = 300_000
UNIT = load_target("host").vector
ORDER_SIZE = 512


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


def measure(compiled: tw.CompiledModel, inputs: dict, peak: Callable[[], float], seconds: float) -> list[str]:
    rates, rounds, report = [], [], compiled.report
    for _ in range(ROUNDS):
        rounds.append([x["seconds"] for x in compiled.profile(inputs, seconds / ROUNDS, layers=True)["layers"]])
        rates.append(np.median([peak() for _ in range(10)]))
    measured, rate = np.min(rounds, axis=0), max(rates)
    clock = rate / report["roofline"]["macs_per_cycle"]
    predicted = np.array([layer["predicted"]["cycles"] for layer in report["layers"]]) / clock
    ratios = (predicted / np.maximum(measured, 1e-12))[measured > 0.03 * measured.sum()]
    return [
        f"{2e-9 * rate:.0f}",
        f"{report['executed_macs'] / measured.sum() / rate:.0%}",
        f"{predicted.sum() / measured.sum():.2f}",
        f"{np.abs(predicted - measured).sum() / measured.sum():.0%}",
        f"{max(ratios, key=lambda ratio: max(ratio, 1 / ratio)):.2f}" if len(ratios) else "-",
        f"{report['predicted']['seconds'] / measured.sum():.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layers", description=__doc__)
    add_selection(parser, default="suite")
    parser.add_argument("--shipped", action="store_true", help="also five models from packages, which pip downloads")
    parser.add_argument("--orders", action="store_true", help="also a 512^3 product in six loop orders, as written")
    parser.add_argument("--target", default="host", help="such as the output of `tilewright targets host --measure`")
    parser.add_argument("--seconds", type=float, default=1.0, help="timed for each model (default: 1)")
    options = parser.parse_args()
    print_heading("1 thread", COLUMNS)
    with tempfile.TemporaryDirectory() as folder:
        peak = build_peak(Path(folder))
        for model in [*select(options.models), *(SHIPPED if options.shipped else ())]:
            try:
                inputs = model.inputs()
                compiled = tw.compile(model.path(), options.target, inputs, consts=dict(model.consts))
                print_row(model.name, measure(compiled, inputs, peak, options.seconds))
            except Unavailable as reason:
                print(f"{model.name}: {reason}", file=sys.stderr)
        matrices = dict(
            zip("abc", np.random.default_rng(0).random((3, ORDER_SIZE, ORDER_SIZE), np.float32), strict=True)
        )
        for order in ORDERS if options.orders else ():
            compiled = tw.compile(order, options.target, matrices, schedule="none")
            print_row(f"product, {order.__name__}", measure(compiled, matrices, peak, options.seconds))


if __name__ == "__main__":
    main()
