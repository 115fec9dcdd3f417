"""A model file is read without its large tensors, which must come out as Protocol Buffers reads them."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontend.onnx.models import evaluated, floats, onnx_runtime, parse
from tilewright.frontend.onnx.reader import read_model
from tilewright.frontend.onnx.tensors import read_tensor

WIDTH = 9001


def nested_model():
    """It has a large tensor as an initializer, in a Constant, and in each branch of an If."""
    model = parse(
        f"""(float[{WIDTH}] x, bool c) => (float[{WIDTH}] y) {{
        k = Constant<value = float {{0}}>() s = Sum(x, w, k)
        y = If(c)<then_branch = t () => (float[{WIDTH}] a) {{ a = Add(s, u) }},
                  else_branch = e () => (float[{WIDTH}] b) {{ b = Mul(s, v) }}> }}""",
        w=floats(WIDTH),
    )
    model.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(floats(WIDTH, seed=1)))
    for branch, name in zip(model.graph.node[2].attribute, "uv", strict=True):
        branch.g.initializer.append(onnx.numpy_helper.from_array(floats(WIDTH, seed=ord(name)), name))
    return model


def test_large_tensors_are_read_from_where_they_are(tmp_path):
    onnx.save(model := nested_model(), path := tmp_path / "odd\\name.onnx")
    assert read_model(path).model.ByteSize() < 2000
    for flag in (True, False):
        inputs = {"x": floats(WIDTH, seed=2), "c": np.array(flag)}
        np.testing.assert_allclose(evaluated(path, inputs)[0], onnx_runtime(model).run(None, inputs)[0], atol=1e-5)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.bfloat16, np.bool_, np.int64])
def test_each_kind_of_element_keeps_its_values(tmp_path, dtype):
    values = np.random.default_rng(0).integers(-8, 8, (5, WIDTH)).astype(dtype)
    onnx.save(parse("(float[1] x) => (float[1] y) { y = Neg(x) }", w=values), tmp_path / "model.onnx")
    model, path = read_model(tmp_path / "model.onnx")
    read = read_tensor(model.graph.initializer[0], path, "w")
    assert not model.graph.initializer[0].raw_data
    assert np.array_equal(getattr(read, "value", read).constant, values.astype(np.float32))


def test_a_file_that_ends_within_a_tensor_is_refused(tmp_path):
    (tmp_path / "model.onnx").write_bytes(nested_model().SerializeToString()[:-5000])
    with pytest.raises(tw.TilewrightError, match="truncated"):
        read_model(tmp_path / "model.onnx")
