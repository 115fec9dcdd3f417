"""The integer routines: their error bounds against real arithmetic, and the C++ against the simulator."""

import ctypes
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright
from tilewright.core.fixed_point import ROUTINES

EVALUATE = {name: evaluate for name, _, evaluate, _ in ROUTINES}
HIGHEST = 2**31 - 1


def integers(seed, count=1 << 16):
    """Every magnitude, with the powers of two and their neighbours."""
    random = np.random.default_rng(seed)
    edges = [sign * 2**power + step for sign in (1, -1) for power in range(32) for step in (-1, 0, 1)]
    values = random.integers(-(2**31), 2**31, count) >> random.choice([0, 0, 0, 1, 2, 3, *range(32)], count)
    values[: len(edges)] = edges
    return random.permutation(np.clip(values, -(2**31), HIGHEST)).astype(np.int32)


def test_mul_high_is_exact():
    a, b = integers(0, 4096), integers(1, 4096)
    assert EVALUATE["mul_high"](a, b).tolist() == [x * y // 2**32 for x, y in zip(a.tolist(), b.tolist(), strict=True)]


def test_requantize_rounds_once():
    x, multiplier, offset = integers(0, 4096) >> 9, integers(1, 4096), integers(2, 4096) >> 2
    rows = zip(x.tolist(), multiplier.tolist(), offset.tolist(), strict=True)
    exact = [(x * multiplier * 2**9 + offset * 2**32) // 2**46 for x, multiplier, offset in rows]
    assert EVALUATE["requantize"](x, np.int32(9), multiplier, offset, np.int32(14)).tolist() == exact


@pytest.mark.parametrize(
    ("name", "exact", "bits", "bound"),
    [
        ("fixed_exp2", lambda x: np.exp2(np.minimum(x / 2**26, 0)), 30, 5e-9),
        ("fixed_log2", lambda x: np.log2(np.maximum(x, 1)), 26, 6e-8),
        ("fixed_sigmoid", lambda x: 1 / (1 + np.exp(-x / 2**26)), 30, 2e-8),
        ("fixed_normal_cdf", np.vectorize(lambda x: math.erfc(-x / 2**26 / math.sqrt(2)) / 2), 30, 2e-7),
    ],
)
def test_absolute_error_bounds(name, exact, bits, bound):
    x = integers(2)
    assert np.abs(EVALUATE[name](x) / 2**bits - exact(x.astype(np.float64))).max() <= bound


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("fixed_divide", lambda a, b: a / np.where(b == 0, 1, b)),
        ("fixed_rsqrt", lambda x: 1 / np.sqrt(np.maximum(x, 1))),
        ("fixed_sqrt", lambda x: np.sqrt(np.maximum(x, 0))),
    ],
)
def test_relative_error_bounds(name, exact):
    args = [integers(3), integers(4)][: 2 if name == "fixed_divide" else 1]
    bits = np.random.default_rng(5).integers(-40, 70, args[0].size).astype(np.int32)
    wanted = np.clip(exact(*(x.astype(np.float64) for x in args)) * 2.0**bits, -HIGHEST, HIGHEST)
    assert (np.abs(EVALUATE[name](*args, bits) - wanted) <= 0.5 + 2e-8 * np.abs(wanted)).all()


@pytest.mark.parametrize(
    "compiler",
    [
        [sys.executable, "-m", "ziglang", "c++", "-mcpu=native", "-nostdlib"],
        ["g++", "-march=native", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"],
    ],
    ids=["clang", "gcc"],
)
def test_cpp_gives_the_same_bits_for_scalars_and_vectors(compiler, tmp_path):
    widths = (1, 4, 8, 16)
    lines = ["#include <tilewright/fixed_point.h>", "typedef int32_t T1;"]
    lines += [f"typedef int32_t T{n} __attribute__((vector_size({4 * n})));" for n in widths[1:]]
    for name, arity, _, _ in ROUTINES:
        for n in widths:
            call = f"tw::{name}({', '.join(f'x[{p}]' for p in range(arity))})"
            lines.append(f"""extern "C" void {name}_{n}(const int32_t* in, int32_t* out, int count) {{
              for (int i = 0; i < count; i += {n}) {{
                T{n} x[5];
                for (int p = 0; p < 5; ++p) __builtin_memcpy(&x[p], in + p * count + i, sizeof x[p]);
                const T{n} y = {call};
                __builtin_memcpy(out + i, &y, sizeof y);
              }}
            }}""")
    (tmp_path / "routines.cpp").write_text("\n".join(lines))
    include = Path(tilewright.__file__).resolve().parent / "codegen" / "include"
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-Wno-psabi", f"-I{include}"]
    subprocess.run([*compiler, *flags, "routines.cpp", "-o", "routines.so"], cwd=tmp_path, check=True)
    library = ctypes.CDLL(str(tmp_path / "routines.so"))
    for name, arity, evaluate, _ in ROUTINES:
        args = np.stack([integers(seed) for seed in range(6, 11)])
        if name in ("fixed_divide", "fixed_rsqrt", "fixed_sqrt"):
            args[arity - 1, 1000:] = args[arity - 1, 1000:] % 110 - 40
        for n in widths:
            result = np.zeros_like(args[0])
            library[f"{name}_{n}"](args.ctypes, result.ctypes, result.size)
            np.testing.assert_array_equal(result, evaluate(*args[:arity]), f"{name} on {n} lane(s)")
