"""A nest gives Python's result, or stops with an error at its line. Python itself is the oracle."""

import itertools
import math

import numpy as np
import pytest

import tilewright as tw
from benchmarks.nests.cases import CASES
from tests.devices import on
from tilewright.frontend.nest import import_nest, load_nest
from tilewright.tree.interpreter import run_function
from tilewright.tree.printer import format_tree

PYTHON_ERRORS = (ArithmeticError, ValueError, TypeError)
INTEGERS = [0, -1, 3, 64, 300, 2**31, 2**62 + 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 3.0, 300.5, 710.0, 1e300, -math.inf, math.nan]


def written(tmp_path, body, parameters="a, b, out"):
    path = tmp_path / "nest.py"
    lines = "".join(f"  {line}\n" for line in body.splitlines())
    path.write_text(f"import math\nimport numpy as np\ndef f({parameters}):\n{lines}")
    return load_nest(str(path))


def in_python(function, inputs):
    """The arguments after the call, or None if Python raises."""
    arguments = {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in inputs.items()}
    try:
        with np.errstate(all="ignore"):
            function(**arguments)
    except PYTHON_ERRORS:
        return None
    return arguments


def compare(source, function, inputs, line, allowed="$^"):
    """`allowed` matches the errors that may stand in for a result that Python has."""
    expected = in_python(source.reference(), inputs)
    if expected is None:
        with pytest.raises(tw.TilewrightError, match=f"^nest.py:{line}: "):
            run_function(function, inputs)
        return
    try:
        actual = run_function(function, inputs)["out"]
    except tw.TilewrightError as error:
        assert pytest.ExceptionInfo.from_exception(error).match(f"^nest.py:{line}: .*({allowed})"), inputs
    else:
        np.testing.assert_allclose(actual, expected["out"], rtol=1e-15 if actual.dtype.kind == "f" else 0)


def on_pairs(tmp_path, statement, numbers, dtype, out, allowed="$^"):
    source = written(tmp_path, f"x = a[0]\ny = b[0]\n{statement}")
    inputs = {"a": np.zeros(1, dtype), "b": np.zeros(1, dtype), "out": np.zeros(1, out)}
    function = import_nest(source, inputs)
    for x, y in itertools.product(numbers, numbers if "y" in statement else [0]):
        compare(source, function, {**inputs, "a": np.array([x], dtype), "b": np.array([y], dtype)}, 6, allowed)


@pytest.mark.parametrize(
    "expression",
    [
        *(f"int(x) {operator} int(y)" for operator in ("+", "-", "*", "//", "%", ">>")),
        *("-int(x)", "abs(int(x))", "int(x) ** 3", "int(x) << (int(y) % 99 - 9)", "x // y", "x % y", "x * y"),
        *("x ** (y % 5 - 1)", "np.int8(x) + int(y)", "np.int8(int(x))", "np.int8(x)", "int(np.uint64(x))"),
        *("math.floor(x)", "math.ceil(int(x))", "round(x)"),
        *("int(y) and int(x) % int(y)", "int(x) % int(y) if y != 0 else 7", "(int(x) * int(y) + 1) & 0xFFFF"),
    ],
)
def test_integers(expression, tmp_path):
    """The int64 array refuses, in Python too, whatever outgrows 64 bits."""
    on_pairs(tmp_path, f"out[0] = {expression}", INTEGERS, np.int64, np.int64)


@pytest.mark.parametrize("expression", ["int(x) / int(y)", "int(x) > float(y)", "np.uint64(x) == int(y)"])
def test_integers_are_not_rounded_behind_the_users_back(expression, tmp_path):
    numbers = [0, 3, 2**53, 2**53 + 1]
    on_pairs(tmp_path, f"out[0] = {expression}", numbers, np.int64, np.float64, "exactly")


@pytest.mark.parametrize(
    "expression",
    [
        *(f"float(x) {operator} float(y)" for operator in ("/", "//", "%", "**")),
        *("x / y", "x ** y", "np.sqrt(x)", "np.log(x)", "float(x) ** 2", "math.sqrt(x) if x >= 0 else 0.0"),
        *(f"math.{name}(x, y)" for name in ("pow", "fmod", "log", "hypot", "atan2")),
        *(f"math.{name}(x)" for name in ("sqrt", "log", "log2", "log10", "log1p", "exp", "exp2", "expm1")),
        *(f"math.{name}(x)" for name in ("sin", "tan", "asin", "acos", "acosh", "atanh", "sinh", "cosh", "tanh")),
        *("int(x)", "round(x)", "math.floor(x)", "math.ceil(x)"),
    ],
)
def test_floats(expression, tmp_path):
    allowed = "outgrows 64 bits" if expression.startswith(("int", "round", "math.floor", "math.ceil")) else "$^"
    on_pairs(tmp_path, f"out[0] = {expression}", FLOATS, np.float64, np.float64, allowed)


@pytest.mark.parametrize("out", [np.int8, np.int32, np.int64, np.uint8, np.uint32, np.uint64])
def test_stores(out, tmp_path):
    for value in ("x", "int(x)"):
        on_pairs(tmp_path, f"out[0] = {value}", [*INTEGERS, 127, 128, -128, -129, 255, 256], np.int64, out)
    edges = [127.9, 128, 255.9, 256, -0.9, 2.0**31, 300.5]
    on_pairs(tmp_path, "out[0] = float(x)", [*edges, -128.9, -129, -(2.0**31), 1e19, 1e30, math.nan], np.float32, out)
    # NumPy leaves the cast of a float beyond int32 to the processor.
    on_pairs(tmp_path, "out[0] = x", edges, np.float32, out, "does not fit in uint8")


def exponential_series(out):
    n, total = 1, 0.0
    for i in range(1, 30):
        n *= i
        total += 10.0**i / n
    out[0] = total


def doubled(a, out):
    for i in range(len(a)):
        out[i] = int(a[i]) * 2


def quotients(a, b, out):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            if a[i, j] != 7:
                out[i, j] = int(a[i, j]) // int(b[i, j])


def raises_at(function, offset, message):
    line = function.__code__.co_firstlineno + offset
    return pytest.raises(tw.TilewrightError, match=f"^test_checks.py:{line}: .*{message}")


def test_a_factorial_that_outgrows_64_bits_stops_at_its_line():
    model = tw.compile(exponential_series, inputs=(inputs := {"out": np.zeros(1)}))
    for run in (model.run, model.evaluate):
        with raises_at(exponential_series, 3, "`n \\*= i` outgrows 64 bits"):
            run(inputs)


@pytest.mark.parametrize("schedule", ["auto", "vectorize('i', 8)"])
def test_a_value_that_its_array_cannot_hold_stops_in_any_lane(schedule):
    inputs = {"a": np.arange(21, dtype=np.uint8), "out": np.zeros(21, np.uint8)}
    model = tw.compile(doubled, inputs=inputs, schedule=schedule)
    np.testing.assert_array_equal(model.run(inputs)["out"], inputs["a"] * 2)
    for place in range(21):
        with raises_at(doubled, 2, "does not fit in uint8"):
            model.run({**inputs, "a": np.where(np.arange(21) == place, np.uint8(200), inputs["a"])})


def divide_by_zero(size, **options):
    a, b = np.random.default_rng(0).integers(8, 99, (2, size, size + 3), np.int32)
    a[1, 2], b[1, 2] = 7, 0
    inputs = {"a": a, "b": b, "out": np.zeros_like(a)}
    model = tw.compile(quotients, inputs=inputs, **options)
    np.testing.assert_array_equal(model.run(inputs)["out"], in_python(quotients, inputs)["out"])
    b[-1, -1] = 0
    with raises_at(quotients, 4, "divides by zero"):
        model.run(inputs)
    return model


def test_a_division_by_zero_in_another_thread_is_reported(tmp_path):
    divide_by_zero(40, threads=2, schedule="parallel('i').vectorize('j', 8)").save(tmp_path)
    assert "parallel_for" in (tmp_path / "quotients.cpp").read_text()
    assert "`int(a[i, j]) // int(b[i, j])` divides by zero" in (tmp_path / "quotients.h").read_text()


@on("cortex-m4")
def test_a_division_by_zero_on_a_simulator_is_reported(target):
    divide_by_zero(5, target=target)


def test_a_failure_counts_though_its_result_is_not_used(tmp_path):
    inputs = {"a": np.ones(4, np.int32), "b": np.array([1, 1, 0, 1], np.int32), "out": np.zeros(4)}
    written(tmp_path, "for i in range(4):\n  unused = 1 / int(b[i])\n  out[i] = a[i]")
    with pytest.raises(tw.TilewrightError, match=r"^nest.py:5: .*divides by zero"):
        tw.compile(tmp_path / "nest.py", inputs=inputs).run(inputs)


def test_indices_past_32_bits_are_exact():
    def scattered(a, out):
        for i in range(len(a)):
            out[i] = i * 99_989 + a[i * 49_999 % len(a)] + (1 if i * 70_000 > 2_200_000_000 else 0)

    inputs = {"a": np.arange(100_003), "out": np.zeros(100_003, np.int64)}
    actual = tw.compile(scattered, inputs=inputs).run(inputs)["out"]
    np.testing.assert_array_equal(actual, in_python(scattered, inputs)["out"])


def test_a_loop_bound_past_32_bits_is_refused(tmp_path):
    source = written(tmp_path, "for t in range(1000 * n):\n  out[0] += 1", "out, n")
    assert import_nest(source, {"out": np.zeros(1)}).symbols[0][1][1] == 2**31 // 1000


def test_the_lesser_of_two_indices_keeps_its_own_type(tmp_path):
    source = written(tmp_path, "for i in range(6):\n  k = min(i, n)\n  out[i] = a[k] * k", "a, n, out")
    inputs = {"a": np.full(6, 100, np.int8), "n": np.int64(3), "out": np.zeros(6, np.int64)}
    compare(source, import_nest(source, inputs), inputs, 0)


@pytest.mark.parametrize(
    "body",
    [
        "s = 0\nfor i in range(9):\n  s += int(a[i]) * (i + 1)\nout[0] = s / 9 > 1",
        "n = 0\nfor i in range(9):\n  if b[i] > 0:\n    n += 1\n  out[i] = n",
        "for i in range(9):\n  out[i] = max(0, min(int(a[i]) * 3, 255))",
        "for i in range(9):\n  out[i] = int(min(255.0, max(0.0, float(b[i]))))",
        "for i in range(9):\n  v = int(a[i])\n  if v > 255:\n    v = 255\n  elif v < 0:\n    v = 0\n  out[i] = v",
        "for i in range(9):\n  d = int(a[i])\n  if d != 0:\n    b[i] = 1 / d",
        "for i in range(9):\n  b[i] = math.sqrt(b[i] * b[i] + 1) + math.exp(-abs(b[i])) + 1 / (i + 1)",
        "for i in range(9):\n  if b[i] > 0:\n    b[i] = math.log(b[i])",
        "h = 1\nfor i in range(9):\n  h = (h * 31 + int(a[i])) % 1000003\n  a[i] = h",
    ],
)
def test_what_ranges_prove_has_no_check(body, tmp_path):
    inputs = {"a": np.zeros(9, np.int32), "b": np.zeros(9, np.float32), "out": np.zeros(9, np.uint8)}
    assert "checked" not in format_tree(import_nest(written(tmp_path, body), inputs).body)


@pytest.mark.parametrize(
    ("body", "line"),
    [
        ("n = 0\nfor i in range(16):\n  for j in range(16):\n    n += 1\n    out[0] = n", 8),
        ("n = 3\nfor i in range(9):\n  b[i] = 1 / n\n  n -= 1", 6),
        ("d = int(a[0]) + 1\nif d != 0:\n  d -= 1\n  b[0] = 1 / d", 7),
        ("a[0] = 1\nif a[0] > 0:\n  for i in range(2):\n    b[0] = 1 / int(a[0])\n    a[0] = 0", 7),
        ("x, y = 1, 1\nfor i in range(20):\n  out[0] = x\n  x, y = y, x + y", 6),
        ("for i in range(9):\n  out[i] = int(max(float(b[i] / b[i]), 0.0) > 5) + int(min(float(b[i] / b[i]), 1.0))", 5),
        ("x = float(b[0] / b[0])\nif not (x < 0 or x > 9):\n  out[0] = x", 6),
        ("for i in range(9):\n  if 1 / int(a[i]) > 1:\n    out[i] = 1", 5),
    ],
)
def test_what_ranges_cannot_prove_is_checked(body, line, tmp_path):
    inputs = {"a": np.zeros(9, np.int32), "b": np.zeros(9, np.float32), "out": np.zeros(9, np.uint8)}
    source = written(tmp_path, body)
    assert in_python(source.reference(), inputs) is None
    compare(source, import_nest(source, inputs), inputs, line)


def test_of_the_benchmarks_only_a_square_root_is_checked():
    trees = {x.name: format_tree(import_nest(x.kernel, x.arguments(20), float_mode="fused").body) for x in CASES}
    assert {name: tree.count("checked") for name, tree in trees.items() if "checked" in tree} == {"cholesky": 1}
