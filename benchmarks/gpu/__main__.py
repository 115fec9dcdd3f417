"""Checks the CUDA code's results, and then times it against PyTorch on the first GPU. It downloads nothing.

Inputs stay on the device. Our side is timed as replays of a CUDA graph, and PyTorch both eagerly and as such replays.
PyTorch uses TF32 only where we do. PolyBench is also timed on one core. A ratio is PyTorch's time over ours.
"""

import argparse
import importlib.util
import os
from functools import partial
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks.gpu.cases import MODELS, polybench
from benchmarks.polybench.suite import kernels
from benchmarks.table import milliseconds, print_heading, print_row
from tilewright.hardware.load import load_target
from tilewright.toolchain.cuda import device_capability, why_emulated

COLUMNS = ["Error", "Ours ms", "Predicted ms", "Eager ms", "vs eager", "Graph ms", "vs graph", "One core ms"]


def error_of(found, wanted):
    """The largest error, as a share of its array's largest element. It is NaN if a result is."""
    pairs = ((found[name].astype(np.float64), np.asarray(x, np.float64)) for name, x in wanted.items())
    return float(np.max([np.abs(x - y).max() / (np.abs(y).max() or 1) for x, y in pairs]))


def row(case, is_timed):
    """The cells, and whether the results are right."""
    from benchmarks.gpu import timing

    found, errors = case.compiled.run(case.inputs), []
    if processor := case.on_processor and case.on_processor():
        errors.append(error_of(found, processor.run(case.inputs)))
    if case.peer:
        timing.configure(tf32=False)
        tensors = timing.tensors({**case.weights, **case.inputs}, "cuda" if is_timed else "cpu")
        errors.append(error_of(found, {name: x.cpu().numpy() for name, x in case.peer(tensors).items()}))
    if not (error := np.max(errors)) <= case.tolerance:
        return [f"WRONG {error:.0e}", *["-"] * (len(COLUMNS) - 1)], False
    ours = eager = graph = core = None
    if is_timed:
        ours = case.compiled.profile(case.inputs, timing.SECONDS)["seconds"]
        core = processor and processor.profile(case.inputs, timing.SECONDS)["seconds"]
    if is_timed and case.peer:
        timing.configure(tf32=case.compiled.options.float_mode == "fastest")
        eager, graph = (x(partial(case.peer, tensors)) for x in (timing.eager_seconds, timing.graph_seconds))
    theirs = (cell for x in (eager, graph) for cell in (milliseconds(x), f"{x / ours:.2f}" if x else "-"))
    predicted = case.compiled.report["predicted"]["seconds"]
    return [f"{error:.0e}", milliseconds(ours), milliseconds(predicted), *theirs, milliseconds(core)], True


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"{', '.join(MODELS)}, or a kernel of PolyBench (default: all)")
    data = Path(os.environ.get("TILEWRIGHT_DATA", ".")) / "polybench"
    parser.add_argument(
        "--polybench", type=Path, default=data, help="PolyBench/C 4.2.1 (default: $TILEWRIGHT_DATA/polybench)"
    )
    parser.add_argument(
        "--target",
        choices=("cuda-sm80", "cuda-sm90"),
        help="default: cuda-sm90 if the GPU can run it, and else cuda-sm80",
    )
    parser.add_argument("--small", action="store_true", help="only check, at sizes that the emulator can run")
    options = parser.parse_args()
    capability = device_capability()
    target = options.target or ("cuda-sm90" if isinstance(capability, int) and capability >= 90 else "cuda-sm80")
    if (reason := why_emulated(load_target(target))) and not options.small:
        parser.exit(2, f"There is no GPU to time, because {reason}. --small checks the results on the emulator.\n")
    if not importlib.util.find_spec("torch"):
        parser.exit(2, "This needs PyTorch: pip install torch\n")
    if not options.small and not importlib.import_module("torch").cuda.is_available():
        parser.exit(2, "PyTorch cannot use the GPU. Install a build of it for CUDA that suits the driver.\n")
    builders = MODELS | {x.name: partial(polybench, x) for x in kernels(options.polybench)}
    if builders == MODELS:
        print(f"{options.polybench} does not hold PolyBench, which is left out. --polybench names its folder.")
    if unknown := set(options.cases) - set(builders):
        parser.error(f"no case is called {min(unknown)}")
    print_heading(f"{target}, {'emulated' if reason else f'on compute capability {capability / 10}'}", COLUMNS)
    passed = True
    for name in options.cases or builders:
        try:
            cells, is_right = row(builders[name](partial(tw.compile, target=target), options.small), not options.small)
        except (tw.TilewrightError, RuntimeError) as error:  # PyTorch raises the second for CUDA's errors.
            cells, is_right = [f"FAILED: {' '.join(str(error).split())}"], False
        print_row(name, cells)
        passed &= is_right
    raise SystemExit(0 if passed else 1)


if __name__ == "__main__":
    main()
