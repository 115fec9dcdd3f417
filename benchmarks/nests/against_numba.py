"""Times the same Python functions under `tw.jit` and under `numba.njit`, both with their defaults and on one thread."""

import argparse
import statistics
import time
import timeit
import types

import numba
import numpy as np

import tilewright as tw
from benchmarks.nests.cases import CASES
from benchmarks.nests.everyday import EVERYDAY
from benchmarks.table import milliseconds, print_row

MIN_ROUNDS = 3


def with_numba(function):
    """Numba wants each helper compiled too."""
    names = dict(function.__globals__)
    helpers = (name for name in function.__code__.co_names if isinstance(names.get(name), types.FunctionType))
    names |= {name: with_numba(names[name]) for name in helpers}
    return numba.njit(types.FunctionType(function.__code__, names))


def measure(sides, given, seconds):
    """Each side's shortest time, and that of its first call. They take turns on arrays that are reset every time."""
    arguments = [value.copy() if isinstance(value, np.ndarray) else value for value in given]
    times, expected, deadline = [[] for _ in sides], None, None
    while len(times[0]) <= MIN_ROUNDS or time.perf_counter() < deadline:
        for side, taken in zip(sides, times, strict=True):
            for array, value in zip(arguments, given, strict=True):
                if isinstance(array, np.ndarray):
                    array[...] = value
            start = time.perf_counter()
            result = side(*arguments)
            taken.append(time.perf_counter() - start)
            if len(taken) == 1:
                outcome = [np.array(value) for value in (*arguments, 0 if result is None else result)]
                # Numba computes float32 times a Python float in double, which NumPy does not.
                for actual, other in zip(outcome, expected := expected or outcome, strict=True):
                    differing = np.count_nonzero(
                        ~np.isclose(actual, other, 1e-4 if actual.dtype == np.float32 else 1e-12, 0)
                    )
                    if differing > (actual.size // 1000 if actual.dtype == np.float32 else 0):
                        raise SystemExit(f"{side.__name__} differs from Numba in {differing} elements")
            del result
        deadline = deadline or time.perf_counter() + seconds
    return [min(taken[1:]) for taken in times], [taken[0] for taken in times]


def main():
    groups = {"nests": CASES, "everyday functions": EVERYDAY}
    names = [case.name for cases in groups.values() for case in cases]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.nests.against_numba", description=__doc__)
    parser.add_argument("kernels", nargs="*", help=f"of {', '.join(names)} (default: all)")
    parser.add_argument("--seconds", type=float, default=0.5, help="spent timing each kernel")
    options = parser.parse_args()
    if unknown := set(options.kernels) - set(names):
        parser.error(f"no kernel is called {min(unknown)}")
    print_row(
        "Kernel", heads := ["Size", "Numba ms", "Ours ms", "vs Numba", "Numba's first call s", "Our first call s"]
    )
    print_row("---", ["---:"] * len(heads))
    for title, cases in groups.items():
        ratios = []
        for case in (case for case in cases if case.name in options.kernels or not options.kernels):
            sides = with_numba(case.kernel), tw.jit(case.kernel)
            times, firsts = measure(sides, list(case.arguments(case.size).values()), options.seconds)
            ratios.append(times[0] / times[1])
            print_row(
                case.name,
                [str(case.size), *map(milliseconds, times), f"{ratios[-1]:.2f}", *(f"{x:.1f}" for x in firsts)],
            )
        if ratios:
            print_row(
                f"geometric mean of the {title}", ["", "", "", f"{statistics.geometric_mean(ratios):.2f}", "", ""]
            )
    x = np.ones(4)
    for name, side in (("Numba", with_numba(EVERYDAY[0].kernel)), ("Ours", tw.jit(EVERYDAY[0].kernel))):
        shortest = min(timeit.repeat(lambda side=side: side(x, x), number=2000, repeat=9))
        print(f"\n{name}: {shortest / 2000 * 1e6:.2f} microseconds for a call on two arrays of 4 elements", end="")
    print("\n\nOur first call includes compiling only if TILEWRIGHT_CACHE names an empty folder.")


if __name__ == "__main__":
    main()
