"""What a nest may not hold is refused at its line, and run-time integers get the ranges that keep it safe."""

import numpy as np
import pytest

from tilewright.core.diagnostics import TilewrightError
from tilewright.frontend.nest import example_inputs, import_nest, load_nest
from tilewright.tree.interpreter import run_function

A = np.zeros((8, 8), np.float32)


def imported(tmp_path, body, **inputs):
    path = tmp_path / "nest.py"
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    path.write_text(f"def f(A, n, m):\n  for i in range(8):\n{lines}import numpy as np")
    return import_nest(load_nest(f"{path}:f"), {"A": A, **inputs})


@pytest.mark.parametrize(
    ("body", "line", "message"),
    [
        ("A[i, i / 2] = 0", 3, "not an integer"),
        ("A[0, 0] = 1\nA[i, i + 1] = 0", 4, "out of bounds .* at i=7, where the subscript is 8"),
        ("A[i, -9] = 0", 3, "out of bounds"),
        ("A[i, 1:] = A[0]", 3, "shapes do not match: an axis of 7 meets one of 8"),
        ("A[i] = np.zeros(n)", 3, "not made of constant sizes"),
        ("A[i, 0] = f(A, n, m)", 3, "calls itself"),
        ("A[i, 0] = 1j", 3, "complex number is stored"),
        ("s = [0]\ns[0] = 1", 4, "cannot be assigned"),
        ("try:\n  pass\nfinally:\n  pass", 3, "`try:` is not supported"),
        ("if A[i, 0]:\n  return 1", 1, "same number of values"),
        ("for t in range(n):\n  A[i - 1, 0] = 0", 4, "negative .* at n=1, i=0, t=0"),
        ("A[i, 0] = s\ns = 1", 3, "s can be read before it is set at i=0"),
        ("if A[i, 0] > 0:\n  s = 1\nA[i, 1] = s", 5, "before it is set"),
        ("s += 1\nA[i, 0] = s", 3, "before it is set"),
        ("A[i, 0, 0] = 0", 3, "3 subscripts for 2 axes"),
        ("A[i, 0] = A[i, 1][A[i] > 0].sum()", 3, "a mask to a single number"),
        ("A[i, 0] = (1 +\n  hash(i))", 4, "hash cannot be called"),
        ("A[i, 0] = nn", 3, "not defined\n  Did you mean 'n'"),
        ("A[i, 0] = 1 << 70", 3, "limit"),
        ("A[i, 0] = " + "+".join("i" * 300), 3, "limit"),
    ],
)
def test_refusals(tmp_path, body, line, message):
    with pytest.raises(TilewrightError, match=f"nest.py:{line}: .*{message}"):
        imported(tmp_path, body)


def test_every_problem_is_listed(tmp_path):
    with pytest.raises(TilewrightError) as caught:
        imported(tmp_path, "A[i / 2, 0] = 0\nprint(i)\nA[0, 0] = [1]")
    assert [problem.where[-1] for problem in caught.value.problems] == ["3", "4", "5"]


def test_symbols_get_the_range_that_is_safe(tmp_path):
    function = imported(tmp_path, "for j in range(n):\n  A[m, j] = 1")
    assert dict(function.symbols) == {"n": (-(1 << 24), 8), "m": (-(1 << 24), 1 << 24)}
    assert run_function(function, {"A": A, "n": 3, "m": 7})["A"].sum() == 3
    with pytest.raises(TilewrightError, match=r"nest\.py:4: with these arguments, A\[m, j\] is out of bounds"):
        run_function(function, {"A": A, "n": 3, "m": 8})
    with pytest.raises(TilewrightError, match=r"out of bounds .* at n=9"):
        imported(tmp_path, "for j in range(n):\n  A[i, j] = 1", n=9)


def test_arguments_are_checked(tmp_path):
    with pytest.raises(TilewrightError, match="--shape A="):
        imported(tmp_path, "A[i, 0] = 1", A=None)
    with pytest.raises(TilewrightError, match="object is not supported"):
        imported(tmp_path, "A[i, 0] = 1", A=A.astype(object))
    with pytest.raises(TilewrightError, match="no parameter 'a'\n  Did you mean 'A'"):
        imported(tmp_path, "A[i, 0] = 1", a=A)
    with pytest.raises(TilewrightError, match="writes none"):
        imported(tmp_path, "s = A[i, 0]")
    with pytest.raises(TilewrightError, match="not a plain function"):
        import_nest(abs)


def test_a_file_is_read_and_not_run(tmp_path):
    path = tmp_path / "my nésts.PY"
    lines = [
        "from math import sqrt",
        "N, M = 2 * 2, 3",
        "raise SystemExit",
        "def f(A, gain):",
        "  A[N, M] = sqrt(gain)",
    ]
    path.write_bytes(b"\xef\xbb\xbf" + "\r\n".join(lines).encode())
    function = import_nest(load_nest(f"{path}:f"), example_inputs({"A": (5, 5)}, {"A": "Float64"}))
    assert run_function(function, {"A": np.zeros((5, 5)), "gain": 9.0})["A"][4, 3] == 3
    with pytest.raises(TilewrightError, match="no function 'g'"):
        load_nest(f"{path}:g")
    with pytest.raises(TilewrightError, match="cannot be read"):
        load_nest(f"{tmp_path}/missing.py:f")


def test_long_chains_stay_quick(tmp_path):
    branches = "".join(f"elif A[i, 0] < {n}:\n  s = {n}\n  A[i, 1] = s * m\n" for n in range(60))
    function = imported(tmp_path, f"if n:\n  s = m\n{branches}else:\n  s = 0\nA[i, 2] = s" + " + A[i, 3]" * 140)
    assert run_function(function, {"A": A + 4.5, "n": 0, "m": 2})["A"][0, :3].tolist() == [4.5, 10, 635]
