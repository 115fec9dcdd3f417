"""Functions as people write them give Python's results: in the interpreter, as a compiled model, and under tw.jit."""

import copy
import inspect
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.frontend.nest.functions import CASES, arguments, assert_agree, assert_same
from tilewright.frontend.nest.results import named_results

FIXED = [name for name, (*_, only_jit) in CASES.items() if not only_jit]


def compare_model(name, size, how, **options):
    function, _, tolerance, _ = CASES[name]
    bound = inspect.signature(function).bind(*arguments(name, size))
    bound.apply_defaults()
    model = tw.compile(function, inputs=bound.arguments, **options)
    expected = copy.deepcopy(bound.arguments)
    expected |= named_results(function(**expected))
    actual = getattr(model, how)(bound.arguments)
    assert actual
    assert_same(list(actual.values()), [expected[port] for port in actual], tolerance)
    return model


@pytest.mark.parametrize("name", FIXED)
def test_the_tree_gives_pythons_results(name):
    compare_model(name, 7, "evaluate", schedule="none")


@pytest.mark.tools
@pytest.mark.parametrize("name", ["relax", "julia", "sparse_times_dense", "diffuse"])
def test_a_scheduled_model_gives_pythons_results_and_replays(name):
    model = compare_model(name, 60, "run", threads=2)
    assert model.report["predicted"]["cycles"] > 0
    again = compare_model(name, 60, "run", threads=2, schedule=model.schedule)
    assert again.project.source.functions == model.project.source.functions


@pytest.mark.tools
@pytest.mark.parametrize("name", CASES)
def test_one_version_under_jit_serves_every_size(name):
    function, _, tolerance, _ = CASES[name]
    compiled = tw.jit(function)
    for size in (7, 4, 12, 33):
        assert_agree(compiled, function, arguments(name, size), tolerance)
    assert len(compiled.sources) == 1


def repeated_product(A, B, C, limit):
    while C[0, 0] < limit:
        for i in range(len(A)):
            for j in range(len(A)):
                for k in range(len(A)):
                    C[i, j] += A[i, k] * B[k, j]


def test_a_nest_inside_a_while_is_scheduled_and_can_be_directed():
    inputs = {name: np.ones((64, 64)) for name in "ABC"} | {"limit": 100.0}
    assert "inside('S0'):\n    reschedule():" in tw.compile(repeated_product, inputs=inputs).schedule
    small = {name: np.ones((5, 5)) for name in "ABC"} | {"limit": 8.0}
    directed = tw.compile(repeated_product, inputs=small, schedule="inside('S0'):\n  reorder('k', 'i', 'j')")
    assert (directed.evaluate(small)["C"] == 11).all()
    with pytest.raises(tw.TilewrightError, match="under control that depends on data"):
        tw.compile(repeated_product, inputs=small, schedule="reorder('k', 'i', 'j')")


def test_loops_around_a_while_are_checked_and_shared_among_threads():
    def halvings(a, out, carried):
        for i in range(1, len(a)):
            x, n = a[i] + (out[i - 1] if carried else 0), 0
            while x > 1:
                x, n = x / 2, n + 1
            out[i] = n

    inputs = {"a": np.arange(9.0), "out": np.zeros(9)}
    model = tw.compile(halvings, inputs=inputs, consts={"carried": False}, threads=2, schedule="parallel('i')")
    assert "parallel_for" in model.project.source.text
    with pytest.raises(tw.TilewrightError, match="flow dependence on out"):
        tw.compile(halvings, inputs=inputs, consts={"carried": True}, threads=2, schedule="parallel('i')")


def test_helpers_in_a_file_are_read_and_not_run(tmp_path):
    lines = [
        "import tilewright as tw",
        "def twice(x, by=2):",
        "  return by * x",
        "@tw.jit",
        "def f(a):",
        "  return twice(a[::-1])",
    ]
    (path := tmp_path / "nest.py").write_text("\n".join([*lines, "raise SystemExit"]))
    model = tw.compile(f"{path}:f", inputs=(inputs := {"a": np.arange(3.0)}))
    assert model.evaluate(inputs)["return"].tolist() == [4, 2, 0] == model.nest.source.reference()(**inputs).tolist()


@pytest.mark.tools
def test_the_manuals_examples_run(tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "loop-nests.md").read_text()
    (path := tmp_path / "example.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    names = runpy.run_path(str(path))
    assert_same(names["x"], names["solve"](names["L"], names["b"]))
