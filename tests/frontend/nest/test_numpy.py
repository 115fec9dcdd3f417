"""NumPy's functions at their edges: which give views and which copies, result types, and wrong calls."""

import numpy as np
import pytest

from tests.frontend.nest.functions import assert_same
from tilewright.core.diagnostics import TilewrightError
from tilewright.frontend.nest import import_nest, load_nest
from tilewright.tree.interpreter import run_function

ARRAYS = {"A": np.arange(24.0).reshape(4, 6), "Z": np.arange(6.0).reshape(2, 3) * (1 + 1j), "k": np.array([1])}
SOURCES = [
    *("A", "A.T", "A[1:3]", "A[:, :3]", "A[:, ::2]", "A[::2]", "A[::-1, ::-1]", "A[:, 1]", "A[k[0]]", "A[1:2, :4]"),
    *("A[:, None]", "A.reshape(2, 12)", "A.reshape(2, 12).T", "A[:, :4].reshape(2, 2, 4)[0]", "Z.real", "np.diag(A)"),
]
USES = [
    "{}.ravel()",
    "{}.reshape(-1)",
    "{}.reshape(2, -1)",
    "np.ascontiguousarray({})",
    "+{}",
    "{}.conj()",
    "{}.clip(None, None)",
]


def nest(tmp_path, lines):
    (path := tmp_path / "nest.py").write_text("import numpy as np\ndef f(A, Z, k):\n  " + "\n  ".join(lines))
    return load_nest(str(path))


def results(f):
    expected = f.reference()(**{name: array.copy() for name, array in ARRAYS.items()})
    actual = run_function(import_nest(f, ARRAYS), ARRAYS | {"Z": ARRAYS["Z"].view(float)})
    return expected, [actual[f"return_{number}"] for number in range(len(expected))]


@pytest.mark.parametrize("source", SOURCES)
def test_later_stores_are_seen_as_in_numpy(tmp_path, source):
    names = [f"x{number}" for number in range(len(USES))]
    lines = [f"{name} = {use.format(source)}" for name, use in zip(names, USES, strict=True)]
    f = nest(tmp_path, [*lines, "A[:] = -1", "Z[:] = -1", f"return {'.copy(), '.join(names)}.copy()"])
    for use, expected, actual in zip(USES, *results(f), strict=True):
        np.testing.assert_array_equal(actual, expected, use)


@pytest.mark.parametrize(
    "lines",
    [
        ["return np.linspace(np.uint8(k[0] * 200), np.uint8(3), 3), np.linspace(np.float32(A[0, 1]), 2, 3)"],
        ["return np.var(A[0, :2], ddof=3), np.std(A[0], ddof=k[0])"],
        ["return np.square(A > 3), np.round(A > 3), np.angle(np.int16(k)), np.radians(np.int16(k) * 0)"],
        ["x = np.float64(A)", "np.sign(A - 5, out=A)", "return x.copy(), np.ascontiguousarray(2.0)"],
        ["y = np.array([1, np.inf, 2])", "return np.interp(np.arange(5) / 2, np.arange(3), y), np.where(True, k, 0.5)"],
        ["return np.median(A[0, 1:4] * 5e307), np.mean(np.float16(A * 2000))"],
        ["for _ in np.ndindex(()): A[0, 0] += 1", "return A[0, 0], 1"],
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_results_are_numpys(tmp_path, lines):
    expected, actual = results(nest(tmp_path, lines))
    assert_same(actual, expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("np.diag(A)[0] += 1", "a diagonal is written"),
        ("return np.logical_and(A)", "given 1 argument"),
        ("return np.isnan()", "given 0 argument"),
        ("return np.searchsorted(A[0], 1, 'rihgt')", "'left' or 'right'"),
    ],
)
def test_what_numpy_refuses_is_refused(tmp_path, line, message):
    with pytest.raises(TilewrightError, match=rf"nest\.py:3: .*{message}"):
        import_nest(nest(tmp_path, [line]), ARRAYS)
