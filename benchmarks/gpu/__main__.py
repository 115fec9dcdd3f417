"""Checks the CUDA code's results, and then times it against PyTorch on the first GPU. It downloads nothing.

Both sides are timed as replays of a CUDA graph, with their inputs on the device. PolyBench is also timed on one core.
"""

import argparse
import importlib.util
import os
from functools import partial
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks.gpu import peers
from benchmarks.gpu.cases import MODELS, polybench
from benchmarks.polybench.suite import kernels
from benchmarks.table import milliseconds, print_heading, print_row
from tilewright.hardware.load import load_target
from tilewright.toolchain.cuda import device_capability, why_emulated

COLUMNS = ["Error", "Ours ms", "Predicted ms", "PyTorch ms", "vs PyTorch", "One core ms"]


def error_of(found, wanted):
    """The largest error, as a share of its array's largest element. It is NaN if a result is."""
    pairs = ((found[name].astype(np.float64), np.asarray(x, np.float64)) for name, x in wanted.items())
    return float(np.max([np.abs(x - y).max() / (np.abs(y).max() or 1) for x, y in pairs]))


def row(case, is_timed):
    """The cells, and whether the results are right."""
    found, errors = case.compiled.run(case.inputs), []
    if processor := case.on_processor and case.on_processor():
        errors.append(error_of(found, processor.run(case.inputs)))
    if case.peer:
        peers.allow_tf32(False)
        tensors = peers.tensors({**case.weights, **case.inputs}, "cuda" if is_timed else "cpu")
        errors.append(error_of(found, {name: x.cpu().numpy() for name, x in case.peer(tensors).items()}))
    if not (error := np.max(errors)) <= case.tolerance:
        return [f"WRONG {error:.0e}", *["-"] * (len(COLUMNS) - 1)], False
    ours = theirs = core = None
    if is_timed:
        ours = case.compiled.profile(case.inputs)["seconds"]
        theirs = case.peer and peers.seconds(case.peer, tensors, case.compiled.options.float_mode == "fastest")
        core = processor and processor.profile(case.inputs)["seconds"]
    times = map(milliseconds, (ours, case.compiled.report["predicted"]["seconds"], theirs))
    return [f"{error:.0e}", *times, f"{theirs / ours:.2f}" if theirs else "-", milliseconds(core)], True


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"{', '.join(MODELS)}, or a kernel of PolyBench (default: all)")
    data = Path(os.environ.get("TILEWRIGHT_DATA", ".")) / "polybench"
    parser.add_argument(
        "--polybench", type=Path, default=data, help="PolyBench/C 4.2.1 (default: $TILEWRIGHT_DATA/polybench)"
    )
    parser.add_argument("--target", help="default: cuda-sm90 if the GPU can run it, and else cuda-sm80")
    parser.add_argument("--small", action="store_true", help="only check, at sizes that the emulator can run")
    options = parser.parse_args()
    capability = device_capability()
    target = options.target or ("cuda-sm90" if isinstance(capability, int) and capability >= 90 else "cuda-sm80")
    if (reason := why_emulated(load_target(target))) and not options.small:
        parser.exit(2, f"There is no GPU to time, because {reason}. --small checks the results on the emulator.\n")
    if not importlib.util.find_spec("torch"):
        parser.exit(2, "This needs PyTorch: pip install torch\n")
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
        except tw.TilewrightError as error:
            cells, is_right = [f"FAILED: {error}"], False
        print_row(name, cells)
        passed &= is_right
    raise SystemExit(0 if passed else 1)


if __name__ == "__main__":
    main()
