"""The tree of a nest, interpreted, gives the bits that Python gives."""

import itertools
import math

import numpy as np
import pytest

from tests.harness import compile_and_run
from tilewright.frontend.nest import import_nest, load_nest
from tilewright.tree.interpreter import run_function
from tilewright.tree.printer import format_tree
from tilewright.tree.traversal import local_buffers
from tilewright.tree.verifier import verify_function

SCALE = 0.3


def sample(dtype, *shape, seed=0):
    rng = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind == "f":
        return (rng.standard_normal(shape) * 3).astype(dtype)
    return rng.integers(0 if np.dtype(dtype).kind in "ub" else -9, 2 if dtype is bool else 10, shape).astype(dtype)


def agree(nest, consts=None, **inputs):
    function = import_nest(nest, inputs, consts)
    verify_function(function)
    actual = run_function(function, inputs)
    expected = {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in inputs.items()}
    with np.errstate(all="ignore"):
        (nest if callable(nest) else nest.reference())(**expected, **(consts or {}))
    for name, value in expected.items():
        if isinstance(value, np.ndarray):
            np.testing.assert_array_equal(actual[name], value, strict=True)
            assert np.array_equal(np.signbit(actual[name]) & (value == 0), np.signbit(value) & (value == 0))
    return function


def loops_of_every_shape(A, x, steps):
    n, m = A.shape
    for _ in range(steps):
        for i in reversed(range(1, n, 2)):
            row = A[i]
            for j in range(min(i + 2, m) - 1, max(0, i - 3), -2):
                if j == 2:
                    continue
                row[j] += A[i - 1][j // 2] * x[(i + j) % len(x)] * SCALE
            x[i] = i / 3


def accumulators(A, y, z):
    for i in range(A.shape[0]):
        total = 0.0
        for j in range(i):
            total += A[i, j]
        y[i] = total
    for i in range(A.shape[0]):
        total = 0.1
        for j in range(i):
            total = total * 0.7 + A[i, j]
        z[i] = total * 0.3


def conditions(a, b):
    for i in range(len(a)):
        if i > 0 and a[i - 1] > 0:
            a[i - 1] = -1
            b[i] += 1
        elif 2 <= i < 5 or not b[i]:
            b[i] = a[i + 1] if i + 1 < len(a) else 7
        else:
            a[i], b[i] = b[i], a[i]


def carried(a, b, gain):
    count, best = 0, -math.inf
    for i in range(len(a)):
        if i > 0:
            b[i] = previous * gain  # noqa: F821
        previous = a[i]  # noqa: F841
        best = max(best, a[i])
        gain *= 0.9
        if a[i] > 0:
            count += 1
    b[0] = best / max(count, 1)


def set_in_the_first_iteration(a, b):
    for i in range(len(a)):
        if i == 0 or a[i] > best:  # noqa: F821
            best = a[i]
        least = a[i] if i == 0 else min(least, a[i])  # noqa: F821
        if a[i] > 1:
            high, low = a[i], least
        elif a[i] < -1:
            high, low = best, a[i]
        else:
            high = low = b[i]
        b[i] = high - low


def local_array(a, out):
    doubled = np.zeros((len(a) + 1,), dtype=a.dtype)
    for i in range(len(a)):
        doubled[i] = 2 * a[i]
    for i in range(len(a)):
        out[i] = doubled[i] + doubled[i + 1]
    return out


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32])
def test_nests(dtype):
    agree(loops_of_every_shape, A=sample(dtype, 8, 7), x=sample(dtype, 9), steps=2)
    agree(loops_of_every_shape, {"steps": 2}, A=sample(dtype, 7, 9), x=sample(np.float32, 9))
    agree(accumulators, A=sample(dtype, 6, 6), y=sample(dtype, 6), z=sample(np.float64, 6))
    agree(conditions, a=sample(dtype, 30), b=sample(dtype, 30, seed=1))
    agree(carried, a=sample(dtype, 9), b=sample(np.float64, 9), gain=1.1)
    agree(carried, a=sample(dtype, 9), b=sample(np.float64, 9), gain=np.float32(1.1))
    agree(set_in_the_first_iteration, a=sample(dtype, 20), b=sample(dtype, 20, seed=1))
    agree(local_array, a=sample(dtype, 5), out=sample(dtype, 5, seed=1))


def test_a_plain_accumulator_is_one_private_variable():
    def row_sums(A, y):
        for i in range(4):
            s = 0
            for j in range(i):
                s += A[i, j]
            y[i] = max(s, 0.0) + max(y[i], 0.0) * 0.5

    function = agree(row_sums, A=sample(np.float32, 4, 4), y=sample(np.float32, 4))
    assert [buffer.name for buffer in local_buffers(function.body.body)] == ["s"]
    assert "f64" not in format_tree(function.body)


EXPRESSIONS = [
    *("x + y * 0.1", "x * 3 - i", "x / y", "x // y", "x % y", "x ** 2", "abs(x) + 1", "(x < y) + (x >= 300)"),
    *(
        "min(x, y) * 0.1",
        "max(x, 0.3) * 0.1",
        "max(0, x, y) + 1",
        "min(max(x, 1), 5) / 3",
        "(x if x > y else 0.7) * 1.1",
    ),
    *("x and y", "x or 2.5", "not x", "int(x) * 0.1", "float(x) * y", "round(float(x) / 2)", "math.floor(x) // 2"),
    *("math.sqrt(abs(x)) * y", "np.sqrt(abs(x))", "np.float32(x) * 0.1", "np.maximum(x, y)", "(i - 3) // 2 * x / 7"),
    *("(i * i) % 3 + (i > 2)", "1 if math.isnan(x) else i / 7"),
]
TYPES = [np.float32, np.float64, np.int16, np.int64]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_promotion(expression, tmp_path):
    path = tmp_path / "nest.py"
    path.write_text(
        "import math\nimport numpy as np\ndef f(a, b, out):\n  for i in range(12):\n"
        f"    x = a[i]\n    y = b[i]\n    out[i] = {expression}\n"
    )
    for first, second in [*itertools.combinations_with_replacement(TYPES, 2), (np.int8, np.uint8), (np.float16, bool)]:
        agree(load_nest(str(path)), a=sample(first, 12), b=sample(second, 12, seed=1), out=np.zeros(12))


def test_min_and_max_treat_nan_and_zero_as_python_does():
    def extremes(a, out):
        for i in range(len(a)):
            for j in range(len(a)):
                out[0, i, j] = min(a[i], a[j])
                out[1, i, j] = max(a[i], a[j])

    agree(extremes, a=np.array([np.nan, 0.0, -0.0, 1, -np.inf], np.float32), out=np.zeros((2, 5, 5), np.float32))


def test_a_power_is_the_c_librarys_and_not_a_product():
    def squares(a, out):
        for i in range(len(a)):
            out[i] = a[i] ** 2

    for dtype in (np.float32, np.float64):
        a = sample(dtype, 20_000)
        expected = np.array([x**2 for x in a])
        np.testing.assert_array_equal(compile_and_run(squares, {"a": a, "out": a * 0})["out"], expected, strict=True)
        assert "a[i] * a[i]" in format_tree(import_nest(squares, {"a": a, "out": a}, float_mode="fused").body)


def test_math_functions_are_within_the_stated_error(tmp_path):
    names = [
        "exp",
        "expm1",
        "exp2",
        "log",
        "log2",
        "log10",
        "log1p",
        "cbrt",
        "erf",
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "atanh",
    ]
    lines = [f"    out[{row}, i] = math.{name}(a[i])" for row, name in enumerate(names)]
    (path := tmp_path / "nest.py").write_text(
        "\n".join(["import math\ndef f(a, out):\n  for i in range(200):", *lines])
    )
    a = np.random.default_rng(0).random(200)
    actual = compile_and_run(str(path), {"a": a, "out": np.zeros((len(names), 200))})["out"]
    np.testing.assert_array_max_ulp(actual, np.array([list(map(getattr(math, name), a)) for name in names]), 4)


def test_bits():
    def mix(a, flags, seed):
        for i in range(len(a)):
            a[i] = ((a[i] << 3) ^ (a[i] >> 1) | (i & 3)) + ~a[i] + seed % 7
            flags[i] = flags[i] ^ (a[i] > 9) & ~flags[0]

    function = agree(mix, a=sample(np.uint8, 9), flags=sample(bool, 9), seed=1 << 40)
    assert not function.symbols
