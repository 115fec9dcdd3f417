"""The generated project as a program of its own, built by plain CMake and called from C.

It shows the program's latency beside that of the same model inside Python, its peak memory beside the bytes of its
weights, workspace, inputs and outputs, and the time from launch to its first result beside the time that each peer
takes only to load the model (with the peer's library already imported).
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import tilewright as tw
from benchmarks import application, peers
from benchmarks.agreement import relative_error, tolerance
from benchmarks.models import Model, Unavailable, select
from benchmarks.models.catalogue import add_selection
from benchmarks.table import milliseconds, print_heading, print_row
from benchmarks.timing import ROUNDS, wait_until_idle

COLUMNS = ["In Python ms", "From C ms", "Tensors MB", "Peak MB", "First ms", "ORT load ms", "OV load ms"]


def measure(model: Model, compiler: str, threads: int, seconds: float, folder: Path) -> list[str]:
    inputs = model.inputs()
    compiled = tw.compile(model.path(), inputs=inputs, consts=dict(model.consts), threads=threads)
    compiled.save(folder / "project")
    name = compiled.report["name"]
    library = application.build_library(folder / "project", name, folder / "build", compiler)
    program = application.link_caller(folder / "project", name, library, compiler)

    expected = peers.reference(model.path(), model.with_consts(inputs))
    trial = application.call(program, inputs.values(), expected)
    if (error := relative_error(trial.outputs, expected)) > tolerance(model.quantized):
        raise RuntimeError(f"{model.name} differs from ONNX Runtime by {error:.1e} of the largest output")

    calls = max(5, round(seconds / ROUNDS / trial.call_seconds[-1]))
    inside, outside, first = [], [], []
    for _ in range(ROUNDS):
        inside += [_seconds(lambda: compiled.run(inputs)) for _ in range(calls)][2:]
        wait_until_idle()
        outside += application.call(program, inputs.values(), expected, calls).call_seconds[2:]
        first.append(application.call(program, inputs.values(), expected, 1).first_seconds)

    tensors = compiled.report["weights_bytes"] + compiled.report["ram_bytes"]
    tensors += sum(tensor.nbytes for tensor in [*inputs.values(), *expected])
    return [
        milliseconds(statistics.median(inside)),
        milliseconds(statistics.median(outside)),
        f"{tensors / 1e6:.1f}",
        f"{trial.peak_bytes / 1e6:.1f}",
        milliseconds(statistics.median(first)),
        *(
            milliseconds(_load_seconds(lambda peer=peer: peer(model, inputs, threads)))
            for peer in (peers.onnx_runtime, peers.openvino)
        ),
    ]


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _load_seconds(load: Callable[[], object]) -> float | None:
    try:
        return statistics.median(_seconds(load) for _ in range(3))
    except Unavailable:
        return None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.standalone", description=__doc__)
    add_selection(parser, default="resnet18")
    compilers = list(application.C_COMPILERS)
    parser.add_argument(
        "--cxx", nargs="+", choices=compilers, default=compilers, help="a table for each (default: both)"
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1.0, help="timed for each side of a model (default: 1)")
    options = parser.parse_args()
    for compiler in options.cxx:
        print_heading(f"Built with {compiler}, {options.threads} thread{'s' * (options.threads > 1)}", COLUMNS)
        for model in select(options.models):
            with tempfile.TemporaryDirectory() as folder:
                try:
                    print_row(model.name, measure(model, compiler, options.threads, options.seconds, Path(folder)))
                except Unavailable as reason:
                    print(f"{model.name}: {reason}", file=sys.stderr)


if __name__ == "__main__":
    main()
