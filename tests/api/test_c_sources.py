"""A C file as the source of each command."""

import json

import numpy as np
import pytest

import tilewright as tw
from tilewright.cli import main

SOURCE = """\
#include <math.h>
#include "sizes.h"

void product(int n, int m, real alpha, real C[n][m], const real *A, const real B[n][m]) {
  for (int i = 0; i < n; i++)
    for (int j = 0; j < m; j++)
      for (int k = 0; k < n; k++) C[i][j] += alpha * A[i * n + k] * B[k][j];
}

float smooth(int n, float u[N], const unsigned char weight[N]) {
  const float taps[3] = {0.25f, 0.5f};
  float total = 0;
  int i;
#pragma scop
  for (i = 1; i < n - 1; i++) {
    u[i] = taps[0] * u[i - 1] + taps[1] * u[i] + taps[2] + expf(u[i + 1]) + (weight[i] - 200) / 3;
    total += u[i];
  }
#pragma endscop
  return total;
}

void count(int n, const int *values, int *counts) {
  for (int i = 0; i < n; i++) counts[values[i]]++;
}

void waits(int n, double *a) {
  for (int i = 0; i < n; i++)
    switch (n) { case 1: a[i] /= 2; }
}

int halves(int n, double a[n]) {
  int i = 0, steps = 0;
  while (i < n) {
    if (a[i] < 0) break;
    while (a[steps % 3] > 1 && a[i] > 1) a[i] /= 2, steps++;
    i++;
  }
  return 100 * i + steps;
}

void clears(int n, double **rows) {
  for (int i = 0; i < n; i++) rows[i][0] = 0;
}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "include").mkdir()
    (tmp_path / "include" / "sizes.h").write_text("typedef double real;\n#ifndef N\n#define N 40\n#endif\n")
    (tmp_path / "loops.c").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)


def command(capsys, *words):
    with pytest.raises(SystemExit) as stopped:
        main([*words, "-I", "include"])
    output = capsys.readouterr()
    return stopped.value.code, output.out + output.err


def test_a_function_with_variable_length_and_flattened_arrays_runs():
    generator = np.random.default_rng(0)
    A, B = generator.integers(9, size=(2, 20, 20)) * 1.0
    inputs = {"n": 20, "m": 7, "alpha": 2.0, "C": np.ones((20, 7)), "A": A.ravel(), "B": B[:, :7].copy()}
    model = tw.compile("loops.c:product", inputs=inputs, include_dirs=["include"])
    for run in (model.run, model.evaluate):
        assert np.array_equal(run(inputs)["C"], 1 + 2 * A @ B[:, :7])
    with pytest.raises(tw.TilewrightError, match="overlap"):
        model.run({**inputs, "B": inputs["C"]})


def test_one_build_takes_every_size_in_its_ranges(capsys):
    model = tw.compile("loops.c:product", dims={"n": (1, 300), "m": (0, 500)}, include_dirs=["include"])
    for n, m in ((1, 0), (3, 2), (277, 131)):
        A, B = (np.random.default_rng(0).integers(9, size=(n, columns)) * 1.0 for columns in (n, m))
        for run in (model.run, model.evaluate) if m == 2 else (model.run,):
            assert np.array_equal(run({"alpha": 2.0, "C": np.ones((n, m)), "A": A, "B": B})["C"], 1 + 2 * A @ B)
    with pytest.raises(tw.TilewrightError, match="outside its range"):
        model.run({"alpha": 2.0, "C": np.ones((1, 501)), "A": np.ones((1, 1)), "B": np.ones((1, 501))})
    ranges = ("loops.c:product", "--dim", "n=1..9", "--dim", "m=5", "--schedule", "none")
    assert "Sizes tried: n=1; n=9" in command(capsys, "validate", *ranges, "--tolerance", "0")[1]
    assert "Measured at n=4" in command(capsys, "bench", *ranges, "--size", "n=4", "--seconds", "0")[1]
    assert command(capsys, "compile", *ranges, "-o", "out")[0] == 0


@pytest.mark.parametrize("source", ["loops.c", "loops.c:smooth"])
def test_validate_compares_with_the_c_code(source, capsys):
    status, text = command(capsys, "validate", source, "-DN=24", "--tolerance", "0", "--json")
    assert status == 0, text
    assert {x["name"] for x in json.loads(text)["outputs"]} == {"u", "total" if source == "loops.c" else "result"}


def test_a_size_stays_an_argument_within_the_declared_extents():
    model = tw.compile("loops.c:smooth", defines={"N": 5}, include_dirs=["include"])
    inputs = {"u": np.zeros(5, np.float32), "weight": np.full(5, 195, np.uint8)}
    assert model.evaluate({**inputs, "n": 3})["u"].tolist() == [0, 0, 0, 0, 0]
    with pytest.raises(tw.TilewrightError, match="n must be from 0 to 5"):
        model.evaluate({**inputs, "n": 6})


def test_a_subscript_from_data_is_checked():
    inputs = {"n": 3, "values": np.int32([0, 2, 2]), "counts": np.zeros(3, np.int32)}
    model = tw.compile("loops.c:count", inputs=inputs, include_dirs=["include"])
    assert model.run(inputs)["counts"].tolist() == [1, 0, 2]
    with pytest.raises(tw.TilewrightError, match="a subscript of counts is out of bounds"):
        model.run({**inputs, "values": np.int32([0, 1 << 30, 2])})


def test_loops_that_end_on_data():
    model = tw.compile("loops.c:halves", inputs={"n": 4, "a": np.zeros(4)}, include_dirs=["include"])
    result = model.run({"a": np.array([0.5, 8, -1, 9])})
    assert result["result"] == 200 and result["a"].tolist() == [0.5, 8, -1, 9]
    result = model.run({"a": np.array([4.0, 3, 3, 9])})
    assert result["result"] == 403 and result["a"].tolist() == [1, 1.5, 3, 9]


@pytest.mark.parametrize(
    ("words", "status", "expected"),
    [
        ("compile loops.c:product -o out --const n=8 --const m=9", 0, "Written to out"),
        ("compile loops.c:product -o out", 2, "loops.c:4: the shape of"),
        ("check loops.c:waits", 1, "loops.c:29: switch is not supported"),
        ("check loops.c:clears --const n=4", 1, "rows holds pointers to rows"),
        ("check loops.c:produce", 2, "Did you mean 'product'?"),
        ("dependences loops.c:product --const n=8 --const m=9", 0, "(0, 0, 1)"),
        ("picture loops.c:product --const n=8 --const m=9 -o order.svg", 0, ""),
        ("map loops.c:product --const n=8 --const m=8 --const alpha=1 --target eyeriss --effort 0.05", 0, "cycles"),
        ("optimize loops.c -o loops.c", 2, "this is one of the inputs"),
        ("optimize loops.c -o include/sizes.h", 2, "this is one of the inputs"),
        ("optimize loops.c:waits -o new.c", 0, "waits is left as it was\n  loops.c:29: switch is not supported"),
        ("optimize loops.c:product -o new.c --typical n=300", 0, "elements of C stay in registers"),
        ("optimize loops.c:product -o new.c --typical k=300", 2, "no region has a size 'k'"),
        ("check model.onnx", 2, "-I (include_dirs= in Python) does not apply"),
    ],
)
def test_commands(words, status, expected, capsys):
    actual, text = command(capsys, *words.split())
    assert expected in text and actual == status
