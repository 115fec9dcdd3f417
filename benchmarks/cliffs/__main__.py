"""Draws layers and short chains, and lists those that are slow: on one thread, and once their results are checked.

A case is listed if it is slower than ONNX Runtime, far from its predicted time, or left with plain loops. Several cases
share one build, whose layers are timed. ONNX Runtime has a session for each, and runs them in the same order, so that
both sides find their caches in the same state. Times are the least of all rounds.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

import tilewright as tw
from benchmarks.agreement import relative_error
from benchmarks.cliffs.case import Case, model_of, number_in
from benchmarks.cliffs.families import FAMILIES, draw
from benchmarks.peers import Inference, onnx_runtime_of
from tilewright.toolchain.native import aligned_bytes
from tilewright.tree.nodes import LANES, Tile
from tilewright.tree.traversal import walk

LEAST_SECONDS = 50e-6
"""In a shorter case, calling ONNX Runtime from Python is much of its time."""
LEAST_RATIO = 0.9
PREDICTION_FACTOR = 3


@dataclass
class Result:
    case: Case
    error: float
    peer_seconds: float
    layers: list[dict] = field(default_factory=list)
    """The report's entries, each with its `seconds`, the `expected` ones, and `plain` if no loop runs on vectors."""

    @property
    def seconds(self) -> float:
        return sum(layer["seconds"] for layer in self.layers)

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds

    @property
    def is_wrong(self) -> bool:
        return self.error > self.case.tolerance

    def findings(self) -> Iterator[str]:
        if self.is_wrong:
            yield f"WRONG by {self.error:.2g}"
        if self.seconds > LEAST_SECONDS:
            predicted = sum(layer["expected"] for layer in self.layers) / self.seconds
            if self.ratio < LEAST_RATIO:
                yield "slow"
            if max(predicted, 1 / predicted) > PREDICTION_FACTOR:
                yield f"predicted at {predicted:.2f} of its time"
            if any(layer["plain"] and layer["seconds"] > self.seconds / 4 for layer in self.layers):
                yield "plain loops"


def _seconds(call: Inference) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(cases: Sequence[Case], target: str, rounds: int) -> list[Result]:
    feeds = {name: values for case in cases for name, values in case.feeds.items()}
    model = tw.compile(model_of(cases), target)
    arrays = model.arguments(feeds)
    native, workspace = model.native(probes=True), aligned_bytes(model.interface.workspace_bytes)
    outputs = model.results(buffers := native.run(arrays))

    def layer_seconds() -> np.ndarray:
        """The outputs stay where they are, as ONNX Runtime's do. New ones would have to be paged in."""
        native.probe(seconds := np.zeros(len(model.compilation.layers)))
        native.run_into(arrays, buffers, workspace.ctypes.data)
        return seconds

    peers = [onnx_runtime_of(model_of([case]).SerializeToString(), case.feeds) for case in cases]
    errors = [relative_error(map(outputs.get, x.outputs), peer()) for x, peer in zip(cases, peers, strict=True)]
    ours, theirs = zip(*((layer_seconds(), list(map(_seconds, peers))) for _ in range(rounds)), strict=True)
    results = {x.number: Result(x, *rest) for x, *rest in zip(cases, errors, np.min(theirs, axis=0), strict=True)}
    vectorized = {
        function.name
        for function in model.compilation.program.functions
        for node in walk(function.body)
        if isinstance(node, Tile) and (node.instruction or any(loop.binding == LANES for loop in node.loops))
    }
    number, cycle = cases[-1].number, model.report["predicted"]["seconds"] / model.report["predicted"]["cycles"]
    # A layer without nodes is a copy for the layer after it.
    for layer, seconds in reversed(list(zip(model.report["layers"], np.min(ours, axis=0), strict=True))):
        number = next((number_in(node["name"]) for node in layer["nodes"]), number)
        added = {"seconds": seconds, "expected": layer["predicted"]["cycles"] * cycle}
        results[number].layers.insert(0, {**layer, **added, "plain": layer["function"] not in vectorized})
    return list(results.values())


def show(result: Result, findings: Sequence[str]) -> None:
    case = result.case
    times = f"{1e6 * result.seconds:.0f} us, {result.ratio:.2f} times ONNX Runtime"
    print(f"{case.number} {case.family}: {'; '.join([times, *findings])}. {case}", flush=True)
    for layer in result.layers if findings else ():
        if layer["seconds"] > result.seconds / 10:
            print(f"    {1e6 * layer['seconds']:6.0f} us  {layer['description']} | {layer['schedule']}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cliffs", description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int, metavar="NUMBER", help="only these cases, with their layers")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100, help="how many cases to draw (default: 100)")
    parser.add_argument("--family", nargs="+", choices=FAMILIES, metavar="NAME", help=f"of {', '.join(FAMILIES)}")
    parser.add_argument("--together", type=int, default=13, help="the cases in one build (default: 13)")
    parser.add_argument("--rounds", type=int, default=15, help="the timed runs of each case (default: 15)")
    parser.add_argument("--target", default="host")
    options = parser.parse_args()
    names, wanted = list(FAMILIES), options.family or FAMILIES
    drawn = (number for number in range(options.count * len(names)) if names[number % len(names)] in wanted)
    numbers, ratios, listed, wrong = options.numbers or list(drawn)[: options.count], [], 0, 0
    for start in range(0, len(numbers), options.together):
        cases = [draw(options.seed, number) for number in numbers[start : start + options.together]]
        for result in measure(cases, options.target, options.rounds):
            findings = list(result.findings())
            ratios += [result.ratio] if result.seconds > LEAST_SECONDS else []
            listed, wrong = listed + bool(findings), wrong + result.is_wrong
            if findings or options.numbers:
                show(result, findings or ["no finding"])
    print(f"\n{listed} of {len(numbers)} cases have findings, and {wrong} are wrong.")
    if ratios:
        slow, mean = sum(ratio < LEAST_RATIO for ratio in ratios), statistics.geometric_mean(ratios)
        print(
            f"Of the {len(ratios)} that take over {1e6 * LEAST_SECONDS:.0f} us, {slow} are under {LEAST_RATIO}", end=""
        )
        print(f" times ONNX Runtime. The geometric mean is {mean:.2f}, and the least {min(ratios):.2f}.")
    sys.exit(1 if wrong else 0)


if __name__ == "__main__":
    main()
