"""Custom operators as compiled code, with the manual's examples."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.frontend.custom_models import X, model, running_sum
from tests.harness import build, run_guarded, source_of

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "custom-operators.md").read_text()

REVERSE = """
namespace dsp {
template <class T>
static void reverse(const T* x, T* y, int64_t* count, T* scratch, int64_t size) {
  for (int64_t i = 0; i < size; ++i) scratch[i] = x[size - 1 - i];
  for (int64_t i = 0; i < size; ++i) y[i] = scratch[i];
  *count = size;
}
}
"""


def reverse(**changes):
    fields = {
        "domain": "my",
        "outputs": lambda x: [x, ((), np.int64)],
        "source": REVERSE,
        "symbol": "dsp::reverse",
        "scratch": lambda x: x,
        "arguments": lambda x: np.prod(x.shape, dtype=np.int64),
    }
    return tw.CustomOp("Reverse", **fields | changes)


def test_one_template_serves_views_constants_other_types_and_empty_tensors():
    nodes = """
        turned = Transpose(x)                 y, n = my.Reverse(turned)
        whole = Cast<to = 6>(x)               i, j = my.Reverse(whole)
        c = Constant<value_floats = [1., 2.]>()   d, e = my.Reverse(c)
        none = Constant<value = float[0] {}>()    f, zero = my.Reverse(none)
    """
    compiled = build(
        model(nodes, "float[3, 2] y, int32[2, 3] i, float[2] d, int64 n, int64 zero"), custom_ops=[reverse()]
    )
    results = {name: array.tolist() for name, array in run_guarded(compiled, {"x": X}).items()}
    assert results == {"y": np.flip(X.T).tolist(), "i": np.flip(X).tolist(), "d": [2, 1], "n": 6, "zero": 0}
    assert source_of(compiled).count("namespace dsp") == 1


def test_tensors_are_row_major_between_convolutions():
    source = """<ir_version: 10, opset_import: ["": 21, "my": 1]>
        g (float[1, 16, 4, 4] x, float[16, 16, 1, 1] w) => (float[1, 16, 4, 4] y) {
            a = Conv(x, w)  b, n = my.Reverse(a)  y = Conv(b, w)
        }"""
    random = np.random.default_rng(0)
    x, w = (random.integers(-3, 4, shape).astype(np.float32) for shape in ((1, 16, 4, 4), (16, 16, 1, 1)))
    middle = np.roll(np.einsum("kc,nchw->nkhw", w[..., 0, 0], x), -1)
    rotate = reverse(source=REVERSE.replace("size - 1 - i", "(i + 1) % size"))
    found = run_guarded(build(source, consts={"w": w}, custom_ops=[rotate]), {"x": x})["y"]
    np.testing.assert_array_equal(found, np.einsum("kc,nchw->nkhw", w[..., 0, 0], middle))


def test_scratch_is_planned_and_shared():
    large = reverse(scratch=lambda x: ((10_000,), x.dtype))
    compiled = build(model("a, m = my.Reverse(x) y, n = my.Reverse(a)"), custom_ops=[large])
    assert 40_000 <= compiled.report["ram_bytes"] < 41_000


def test_a_nest_replaces_a_built_in_operator_also_inside_a_branch():
    relu = tw.CustomOp("Relu", attributes={"factor": 2.0}, outputs=lambda x: x, body=running_sum)
    nodes = """
        top = ReduceMax<keepdims = 0>(x)  flag = Cast<to = 9>(top)  first = Relu(x)
        y = If(flag) <then_branch = a () => (float[2, 3] p) { p = Relu(first) },
                      else_branch = b () => (float[2, 3] q) { q = Neg(first) }>
    """
    found = run_guarded(build(model(nodes), custom_ops=[relu]), {"x": X})["y"]
    np.testing.assert_array_equal(found, 4 * X.cumsum(1).cumsum(1))


def test_faulty_cpp_is_reported_with_the_compilers_words():
    compiled = build(
        model("y, n = my.Reverse(x)"), custom_ops=[reverse(source=REVERSE.replace("scratch[i];", "typo;"))]
    )
    with pytest.raises(tw.TilewrightError, match="typo"):
        compiled.run({"x": X})


def test_the_manuals_python(tmp_path):
    script = tmp_path / "manual.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)))
    assert {"compiled", "BLOCK_DC"} <= runpy.run_path(str(script)).keys()


def test_the_manuals_application_hears_the_keys(tmp_path, monkeypatch, cli):
    shutil.copytree(ROOT / "examples" / "custom_operator", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    (commands,) = re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)
    for program, *arguments in map(shlex.split, re.split(r"\n|&&", commands.strip())):
        if program == "tilewright":
            status, output, errors = cli(*arguments)
            assert status == 0, output + errors
        else:
            command = [sys.executable if program == "python" else program, *arguments]
            output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert output == "555*0199#\n"
