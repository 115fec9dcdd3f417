"""Times each kernel, compiled with no hints in `fused` mode, against GCC, Clang and Polly on the same loops in C."""

import argparse
import ctypes
import functools
import hashlib
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks.nests.cases import CASES
from benchmarks.table import milliseconds, print_row
from benchmarks.timing import wait_until_idle
from tilewright.toolchain.native import aligned_bytes

SOURCE = Path(__file__).with_name("peers.c")
CACHE = Path.home() / ".cache" / "tilewright-nests"
CLANG = next(filter(shutil.which, ("clang-19", "clang")), "clang")
PEERS = {
    "GCC": ("gcc", "-O3", "-march=native"),
    "Clang": (CLANG, "-O3", "-march=native"),
    "Polly": (CLANG, "-O3", "-march=native", "-mllvm", "-polly"),
}
MIN_ROUNDS = 3


@functools.cache
def version(compiler):
    return subprocess.run([compiler, "--version"], capture_output=True, text=True, check=True).stdout


def peer(command, case, size):
    """A call of the C kernel, which is built once and kept."""
    command = [*command, "-shared", "-fPIC", f"-DKERNEL_{case.name}", f"-DN={size}", str(SOURCE), "-lm"]
    key = hashlib.sha256(repr((command, version(command[0]), SOURCE.read_text())).encode()).hexdigest()[:24]
    if not (library := CACHE / f"{key}.so").exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            subprocess.run([*command, "-o", f"{folder}/kernel.so"], check=True)
            Path(folder, "kernel.so").replace(library)
    kernel = ctypes.CDLL(str(library)).kernel

    def to_c(value):
        if isinstance(value, np.ndarray):
            return ctypes.c_void_p(value.ctypes.data)
        return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int(value)

    return lambda arguments: functools.partial(kernel, *map(to_c, arguments.values()))


def ours(case, arguments, threads):
    """A call of the generated code, in place like the C, and the seconds from Python source to loaded library."""
    start = time.perf_counter()
    model = tw.compile(case.kernel, inputs=arguments, float_mode="fused", threads=threads)
    native, interface = model.native(), model.interface
    seconds, workspace = time.perf_counter() - start, aligned_bytes(interface.workspace_bytes)

    def bind(arguments):
        inputs = [np.asarray(arguments[port.name]) for port in interface.inputs]
        outputs = [arguments[port.name] for port in interface.outputs]
        return lambda: native.run_into(inputs, outputs, workspace.ctypes.data)

    return bind, seconds


def measure(sides, given, seconds):
    """Each side's median time. They take turns on the same arrays, which are reset before every call."""
    arguments = {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in given.items()}
    arrays = [name for name, value in given.items() if isinstance(value, np.ndarray)]
    calls, times, expected = {name: bind(arguments) for name, bind in sides.items()}, {name: [] for name in sides}, None
    deadline = time.perf_counter() + seconds
    while len(times["GCC"]) <= MIN_ROUNDS or time.perf_counter() < deadline:
        for name, call in calls.items():
            for array in arrays:
                arguments[array][...] = given[array]
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
            if len(times[name]) == 1:
                expected = expected or {array: arguments[array].copy() for array in arrays}
                check(name, arguments, expected)
        if "threads" in sides:
            wait_until_idle(0.002)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def check(side, actual, expected):
    """The sides differ only in which multiply-adds they fuse."""
    for name, values in expected.items():
        tolerance = 1000 * np.finfo(values.dtype).eps * np.abs(values).max() if values.dtype.kind == "f" else 0
        # A threshold can fall the other way for a value within rounding of it.
        wrong = np.count_nonzero(~(np.abs(actual[name] - values) <= tolerance))
        if wrong > (values.size // 100_000 if values.dtype == np.float32 else 0):
            raise SystemExit(f"{side} differs from GCC in {wrong} elements of {name}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.nests", description=__doc__)
    parser.add_argument("kernels", nargs="*", help=f"of {', '.join(case.name for case in CASES)} (default: all)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the bytes of each kernel's arrays")
    parser.add_argument("--threads", type=int, default=2, help="for the last column; 1 leaves it out")
    parser.add_argument("--seconds", type=float, default=1, help="spent timing each kernel")
    options = parser.parse_args()
    if unknown := set(options.kernels) - {case.name for case in CASES}:
        parser.error(f"no kernel is called {min(unknown)}")
    heads = ["Size", *(f"{name} ms" for name in (*PEERS, "Ours")), "vs best", "vs GCC", "vs Polly", "Compile s"]
    heads += [f"{options.threads} threads ms", "vs best"] * (options.threads > 1)
    print_row("Kernel", heads)
    print_row("---", ["---:"] * len(heads))
    table = []
    for case in (case for case in CASES if case.name in options.kernels or not options.kernels):
        size = case.scaled(options.scale)
        arguments = case.arguments(size)
        sides = {name: peer(command, case, size) for name, command in PEERS.items()}
        sides["ours"], compiling = ours(case, arguments, 1)
        if options.threads > 1:
            sides["threads"], _ = ours(case, arguments, options.threads)
        times = measure(sides, arguments, options.seconds)
        best = min(times["GCC"], times["Clang"])
        ratios = [other / times["ours"] for other in (best, times["GCC"], times["Polly"])]
        cells = [str(size), *(milliseconds(times[name]) for name in (*PEERS, "ours"))]
        cells += [*(f"{ratio:.2f}" for ratio in ratios), f"{compiling:.1f}"]
        if options.threads > 1:
            ratios.append(best / times["threads"])
            cells += [milliseconds(times["threads"]), f"{ratios[-1]:.2f}"]
        print_row(case.name, cells)
        table.append(ratios)
    means = [f"{statistics.geometric_mean(column):.2f}" for column in zip(*table, strict=True)]
    print_row("geometric mean", [*[""] * 5, *means[:3], "", *(["", means[3]] if options.threads > 1 else [])])
    print("\nCompile times include the C++ compiler only if TILEWRIGHT_CACHE names an empty folder.")


if __name__ == "__main__":
    main()
