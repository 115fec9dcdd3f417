"""A long list of layers is printed in parts, which still share their tensors and pass on a failed check."""

import numpy as np
import pytest

import tilewright as tw
from tests.harness import assert_close, build, run_guarded, source_of
from tilewright.codegen import source

MODEL = """<ir_version: 10, opset_import: ["": 21]>
g (float[4, 4] x, int64[4] rows, bool flag) => (float[4, 4] y) {
    a = MatMul(x, x)  b = Softmax(a)  c = Gather(b, rows)
    d = If(flag) <then_branch = t () => (float[4, 4] p) { p = MatMul(c, a) },
                  else_branch = e () => (float[4, 4] q) { q = Neg(c) }>
    y = MatMul(d, a)
}"""


@pytest.mark.parametrize("steps", [1, 3])
def test_parts_compute_what_the_whole_does(monkeypatch, steps):
    monkeypatch.setattr(source, "STEPS_IN_A_PART", steps)
    model = build(MODEL)
    assert source_of(model).count("[&]() TW_LAYER") > 1
    inputs = {"x": np.random.default_rng(0).random((4, 4), np.float32), "rows": np.array([3, 0, -1, 1])}
    for flag in (True, False):
        inputs["flag"] = np.array(flag)
        assert_close(run_guarded(model, inputs)["y"], model.evaluate(inputs)["y"])
    with pytest.raises(tw.TilewrightError, match="outside the range"):
        model.run({**inputs, "rows": np.array([0, 0, 0, 4])})
