"""Times PolyBench at the LARGE size through `tilewright optimize`, in `fused` mode, against GCC, Clang and Polly.

The sides take turns, and each side's least time counts. A peer is stopped once it is slower than another.
"""

import argparse
import concurrent.futures
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.polybench.dumps import SIZES, check_dumps
from benchmarks.polybench.suite import CLANG, CUBIC_SETUP, fingerprint, kernels, timed
from benchmarks.table import milliseconds, print_row

FLAGS = ["-O3", "-march=native", "-ffp-contract=fast", "-DPOLYBENCH_TIME"]
PEERS = {"GCC": ["gcc"], "Clang": [CLANG], "Polly": [CLANG, "-mllvm", "-polly"]}
KEPT = Path.home() / ".cache" / "tilewright-nests" / "polybench"
MOST_ROUNDS = 9


def build_sides(kernel, folder, options):
    """The program of each side, and the processor seconds from the source to our program for one thread."""
    programs, seconds = {}, {}
    for threads in dict.fromkeys((1, options.threads)):
        start = sum(os.times()[:4])
        command = [options.compiler, *FLAGS, *(["-fopenmp"] if threads > 1 else [])]
        text = CUBIC_SETUP.sub(b"", kernel.optimized(threads, "fused"))
        programs[threads] = kernel.build(text, command, folder / f"{kernel.name}-{threads}")
        seconds[threads] = sum(os.times()[:4]) - start
    for name, command in () if options.reuse and (KEPT / kernel.name).exists() else PEERS.items():
        text = CUBIC_SETUP.sub(b"", kernel.path.read_bytes())
        programs[name] = kernel.build(text, [*command, *FLAGS], folder / f"{kernel.name}-{name}")
    return programs, seconds[1]


def measure(kernel, programs, folder, seconds):
    """Each side's least time, which is None for a peer that was always stopped, and the results of GCC and of ours."""
    times, spent, results = {side: [] for side in programs}, dict.fromkeys(programs, 0.0), {}
    for turn in range(MOST_ROUNDS):
        for side in (side for side in programs if spent[side] < seconds):
            best = min((x for peer in PEERS for x in times.get(peer, ())), default=None)
            limit = 1.05 * best + 0.05 if best and side in PEERS else None
            path, start = (
                folder / "results" if not turn and side not in ("Clang", "Polly") else None,
                time.perf_counter(),
            )
            found, sizes = timed(programs[side], FIRST_ARRAY=kernel.first_array(folder), RESULTS=path, LIMIT=limit)
            spent[side] += time.perf_counter() - start
            times[side] += [found] if found else []
            results |= {side: fingerprint(kernel, path, sizes)} if path else {}
    return {side: min(values, default=None) for side, values in times.items()}, results


def agrees(kernel, actual, expected):
    """The sides may differ in which multiply-adds they fuse."""
    tolerance = {np.int32: 0, np.float32: 1e-5, np.float64: 1e-9}[kernel.dtype]
    return all(
        np.allclose(a, b, tolerance, tolerance * np.nanmax(b), equal_nan=True)
        for a, b in zip(actual, expected, strict=True)
    )


def is_identical_unfused(kernel, folder, options):
    """For a kernel that magnifies the rounding of a fused multiply-add, as durbin does between GCC's own builds."""
    command, found = [options.compiler, *FLAGS, "-ffp-contract=off", "-fopenmp"], []
    for text in (kernel.path.read_bytes(), *(kernel.optimized(n, "exact") for n in {1, options.threads})):
        program = kernel.build(CUBIC_SETUP.sub(b"", text), command, folder / "unfused")
        _, sizes = timed(program, FIRST_ARRAY=kernel.first_array(folder), RESULTS=folder / "results")
        found.append(fingerprint(kernel, folder / "results", sizes))
    return all(x == found[0] for x in found)


def compare(chosen, folder, options):
    heads = [*(f"{name} ms" for name in (*PEERS, "Ours")), "vs best", "Compile s"]
    heads += [f"{options.threads} threads ms", "vs one"] if options.threads > 1 else []
    with concurrent.futures.ProcessPoolExecutor(options.jobs) as pool:
        built = list(pool.map(build_sides, chosen, [folder] * len(chosen), [options] * len(chosen)))
    print_row("Kernel", [*heads, "Results"])
    print_row("---", ["---:"] * (len(heads) + 1))
    KEPT.mkdir(parents=True, exist_ok=True)
    gains, scalings, passed = [], [], True
    for kernel, (programs, seconds) in zip(chosen, built, strict=True):
        times, results = measure(kernel, programs, folder, options.seconds)
        if "GCC" in times:
            (KEPT / kernel.name).write_text(json.dumps([{name: times[name] for name in PEERS}, results["GCC"]]))
        peers, expected = json.loads((KEPT / kernel.name).read_text())
        gains.append(min(filter(None, peers.values())) / times[1])
        scalings.append(times[1] / times[options.threads])
        is_right = all(agrees(kernel, results[threads], expected) for threads in (1, options.threads))
        cells = [
            *(milliseconds(x) if x else "slower" for x in (*peers.values(), times[1])),
            f"{gains[-1]:.2f}",
            f"{seconds:.1f}",
        ]
        cells += [milliseconds(times[options.threads]), f"{scalings[-1]:.2f}"] if options.threads > 1 else []
        verdict = "agree" if is_right else "same unfused" if is_identical_unfused(kernel, folder, options) else "DIFFER"
        print_row(kernel.name, [*cells, verdict])
        passed &= verdict != "DIFFER"
    means = [*[""] * 4, f"{statistics.geometric_mean(gains):.2f}", ""]
    print_row(
        "geometric mean",
        [*means, *(["", f"{statistics.geometric_mean(scalings):.2f}"] if options.threads > 1 else []), ""],
    )
    return passed


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.polybench", description=__doc__)
    parser.add_argument("kernels", nargs="*", help="such as gemm or jacobi-2d (default: all)")
    data = Path(os.environ.get("TILEWRIGHT_DATA", ".")) / "polybench"
    parser.add_argument(
        "--source", type=Path, default=data, help="PolyBench/C 4.2.1 (default: $TILEWRIGHT_DATA/polybench)"
    )
    parser.add_argument("--threads", type=int, default=2, help="for the last columns; 1 leaves them out")
    parser.add_argument("--compiler", default="gcc", help="builds our side")
    parser.add_argument("--seconds", type=float, default=0.4, help="a side is run again until it has taken this long")
    parser.add_argument("--jobs", type=int, default=2, help="builds at a time")
    parser.add_argument("--reuse", action="store_true", help="take the peers' times and results from the last run")
    parser.add_argument(
        "--dumps", nargs="*", choices=SIZES, help="time nothing, and compare the dumps at these sizes, or at all"
    )
    parser.add_argument("--dump-compilers", nargs="+", default=["gcc", "clang"], help="for --dumps")
    options = parser.parse_args()
    if not (found := kernels(options.source)):
        parser.error(f"{options.source} does not hold PolyBench")
    if unknown := set(options.kernels) - {kernel.name for kernel in found}:
        parser.error(f"no kernel is called {min(unknown)}")
    chosen = [kernel for kernel in found if kernel.name in options.kernels or not options.kernels]
    with tempfile.TemporaryDirectory() as folder:
        if options.dumps is None:
            passed = compare(chosen, Path(folder), options)
        else:
            passed = check_dumps(
                chosen, Path(folder), options.threads, options.dumps or list(SIZES), options.dump_compilers
            )
    raise SystemExit(0 if passed else 1)


if __name__ == "__main__":
    main()
