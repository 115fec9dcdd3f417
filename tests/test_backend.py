import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontend.onnx.models import floats, parse
from tests.frontend.onnx.node_cases import numeric_cases
from tilewright import backend
from tilewright.toolchain.native import NativeModel


@pytest.fixture
def native_runs(monkeypatch):
    """For each call of compiled code, the library and the shapes of its inputs."""
    runs, run = [], NativeModel.run
    monkeypatch.setattr(
        NativeModel, "run", lambda self, xs, *rest: runs.append((self, [x.shape for x in xs])) or run(self, xs, *rest)
    )
    return runs


@pytest.mark.parametrize(
    "name",
    [
        "add_bcast",
        "loop11",
        "unique_not_sorted_without_axis",
        "reduce_sum_empty_set",
        "top_k",
        "resize_upsample_scales_nearest",
    ],
)
def test_node_cases(name):
    case = numeric_cases()[name]
    case.check(backend.prepare(case.model, "CPU", rtol=1e-3).run(list(case.inputs.values())))


def test_only_the_inputs_that_decide_shapes_are_frozen(native_runs):
    text = "(float[N] x, int64[2] shape, int64[1] i) => (float[] y) { a = Reshape (x, shape)  y = Gather (a, i) }"
    prepared = backend.prepare(parse(text))
    for size, shape, index in ((6, [2, 3], 0), (6, [2, 3], 1), (6, [3, 2], 1), (8, [2, -1], 1), (6, [2, 3], -1)):
        x = floats(size, seed=len(native_runs))
        outputs = prepared.run({"x": x, "shape": np.array(shape), "i": np.array([index])})
        np.testing.assert_array_equal(outputs["y"], x.reshape(shape)[[index]])
        assert native_runs[-1][1] == [(size,), (1,)]
    assert len({library for library, _ in native_runs}) == 3


def test_data_is_never_frozen():
    text = "(float[2,3] x) => (float[] y) { shape = ArgMax <keepdims = 0> (x)  y = ConstantOfShape (shape) }"
    with pytest.raises(tw.TilewrightError, match="the shape depends on data"):
        backend.run_model(parse(text), floats(2, 3))


def test_a_short_list_of_floats_is_data():
    text = "(float[3] x) => (float[] y) { shape = ArgMax (x)  y = ConstantOfShape (shape) }"
    with pytest.raises(tw.TilewrightError, match="the shape depends on data"):
        backend.run_model(parse(text), floats(3))


def test_run_node():
    (y,) = backend.run_node(
        onnx.helper.make_node("Clip", ["x", "", "high"], ["y"]), [np.float32([1, 5]), np.float32(2)]
    )
    assert y.tolist() == [1, 2]


def test_refusals():
    model = parse("(float[2] x) => (float[] y) { y = Relu (x) }")
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA")
    assert backend.is_compatible(model)
    assert not backend.is_compatible(parse("(float[2] x) => (float[] y) { y = my.Unknown (x) }"))
    for inputs, words in (
        ([], "takes 1 inputs"),
        ({}, "is missing"),
        ([floats(3)], "declares 2"),
        (["text"], "not an array"),
    ):
        with pytest.raises(tw.TilewrightError, match=words):
            backend.run_model(model, inputs)
