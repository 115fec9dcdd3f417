"""Latency against ONNX Runtime and OpenVINO, from interleaved runs in one process, after checking the results.

A ratio is the faster peer's median over Tilewright's: above 1, Tilewright is faster.
The exit status is 1 if a model fails to compile or gives a wrong result.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import tilewright as tw
from benchmarks import peers
from benchmarks.agreement import relative_error, tolerance
from benchmarks.models import GROUPS, Model, Unavailable, select
from benchmarks.models.catalogue import add_selection
from benchmarks.models.shipped import HELD_OUT, SHIPPED
from benchmarks.table import milliseconds, print_heading, print_row
from benchmarks.timing import interleaved_medians

OURS = "Tilewright"
SINGLY = "At batch 1"
FROM_PACKAGES = {"shipped": SHIPPED, "held_out": HELD_OUT}


class WrongResult(Exception):
    """Tilewright's results differ from the reference, so its time means nothing."""


@dataclass(frozen=True)
class Measurement:
    seconds: dict[str, float]
    error: float
    compile_seconds: float
    macs: int

    @property
    def ratio(self) -> float:
        return min(seconds for name, seconds in self.seconds.items() if name in peers.PEERS) / self.seconds[OURS]


def measure(model: Model, threads: int, rivals: list[str], options: argparse.Namespace) -> Measurement:
    if options.batch > 1 and not model.takes_batches:
        raise Unavailable("its batch size is fixed")
    path, inputs = model.path(), model.inputs(options.batch)
    start = time.perf_counter()
    compiled = tw.compile(path, target=options.target, inputs=inputs, consts=dict(model.consts), threads=threads)
    results = compiled.run(inputs)
    compile_seconds = time.perf_counter() - start

    expected = peers.reference(path, model.with_consts(inputs))
    error = relative_error(results.values(), expected)
    if error > tolerance(model.quantized):
        raise WrongResult(f"differs from ONNX Runtime by {error:.1e} of the largest output")

    sides = {OURS: lambda: compiled.run(inputs)}
    if options.batch > 1:
        item = model.inputs()
        single = tw.compile(path, target=options.target, inputs=item, consts=dict(model.consts), threads=threads)
        sides[SINGLY] = lambda: [single.run(item) for _ in range(options.batch)]
    for name in rivals:
        try:
            sides[name] = peers.PEERS[name](model, inputs, threads)
        except Unavailable as reason:
            print(f"{model.name}: {reason}", file=sys.stderr)
            continue
        if (difference := relative_error(sides[name](), expected)) > tolerance(model.quantized):
            print(f"{model.name}: {name} is off by {difference:.1e} of the largest output", file=sys.stderr)
    return Measurement(interleaved_medians(sides, options.seconds), error, compile_seconds, compiled.report["macs"])


def print_table(models: list[Model], threads: int, options: argparse.Namespace) -> bool:
    """Measure the models, a row at a time, and say whether all of them ran and were right."""
    rivals = [name for name in peers.PEERS if name != "ncnn" or options.ncnn]
    sides = [OURS, *([SINGLY] if options.batch > 1 else []), *rivals]
    columns = [*sides, "Ratio", "GFLOP/s", "Error", *(["Compile s"] if options.cold else [])]
    print_heading(f"{threads} thread{'s' * (threads > 1)}, batch {options.batch}, median ms for each item", columns)
    ratios, passed = {}, True
    for model in models:
        try:
            result = measure(model, threads, rivals, options)
        except (Unavailable, WrongResult, tw.TilewrightError) as reason:
            print(f"{model.name}: {reason}", file=sys.stderr)
            print_row(model.name, ["skipped" if isinstance(reason, Unavailable) else "FAILED"])
            passed &= isinstance(reason, Unavailable)
            continue
        ratios[model.name] = result.ratio
        each = {name: seconds / options.batch for name, seconds in result.seconds.items()}
        cells = [milliseconds(each.get(name)) for name in sides]
        cells += [f"{result.ratio:.2f}", f"{2e-9 * result.macs / result.seconds[OURS]:.1f}", f"{result.error:.0e}"]
        cells += [f"{result.compile_seconds:.1f}"] if options.cold else []
        print_row(model.name, cells)
    _print_means(ratios)
    return passed


def _print_means(ratios: dict[str, float]) -> None:
    """A mean for each group that was measured in full, or else one for whatever was."""
    known = GROUPS | {name: tuple(model.name for model in models) for name, models in FROM_PACKAGES.items()}
    groups = {name: members for name, members in known.items() if set(members) <= ratios.keys()}
    print()
    for name, members in (groups or {"these models": tuple(ratios)}).items():
        if len(members) > 1:
            lowest = min(members, key=ratios.__getitem__)
            mean = statistics.geometric_mean(ratios[member] for member in members)
            print(f"Geometric mean of {name}: {mean:.2f}; lowest: {lowest}, {ratios[lowest]:.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add_selection(parser, default="suite", others=FROM_PACKAGES)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="a table for each (default: 1 2)")
    parser.add_argument("--seconds", type=float, default=1.0, help="timed for each side of a model (default: 1)")
    parser.add_argument("--batch", type=int, default=1, help="items in a call (default: 1)")
    parser.add_argument("--target", default="host", help="a target that runs on this machine (default: host)")
    parser.add_argument("--cold", action="store_true", help="compile with an empty cache, and show how long it takes")
    parser.add_argument("--ncnn", action="store_true", help="also time ncnn, converted by pnnx")
    options = parser.parse_args()
    models = [x for name in options.models for x in FROM_PACKAGES.get(name) or select([name])]
    models = list({model.name: model for model in models}.values())
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, TILEWRIGHT_CACHE=empty) if options.cold else nullcontext(),
    ):
        passed = [print_table(models, threads, options) for threads in options.threads]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
