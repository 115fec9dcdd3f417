import numpy as np
import onnx
import pytest

from tests.frontend.onnx.models import evaluated, floats, kinds, parse, problems_of
from tilewright.frontend.onnx.importer import import_model

PAIR = parse("(float[batch,time] a, float[batch,time] b) => (float[] y) { y = Add (a, b) }")


def input_shapes(model, **pins):
    return [value.shape for value in import_model(model, **pins).inputs]


def test_a_leading_dimension_becomes_one_with_a_notice(caplog):
    assert input_shapes(PAIR, dims={"time": 7}) == [(1, 7), (1, 7)]
    assert caplog.text.count("--dim batch=N") == 1


def test_any_other_dimension_shows_the_flag():
    assert "--shape a=1xN or --dim time=N" in problems_of(PAIR)[0]


def test_a_shape_settles_the_names_that_other_inputs_share():
    assert input_shapes(PAIR, shapes={"b": (4, 5)}) == [(4, 5), (4, 5)]


@pytest.mark.parametrize(
    ("pins", "words"),
    [
        ({"shapes": {"A": (1, 2)}}, "Did you mean 'a'?"),
        ({"dims": {"tme": 2}}, "Did you mean 'time'?"),
        ({"dims": {"time": -2}}, "cannot be -2"),
        ({"shapes": {"a": (1, 2, 3)}}, "declares batchxtime"),
        ({"consts": {"a": "text"}}, "not a number"),
        ({"consts": {"a": [[1e300]]}}, "cannot be held in f32"),
    ],
)
def test_a_bad_pin(pins, words):
    assert words in problems_of(PAIR, **pins)[0]


def test_shape_arithmetic_folds_once_its_inputs_are_pinned():
    model = parse(
        """(float[N,6] x, int64[1] parts) => (float[] y) {
            shape = Shape (x)
            rows = Gather (shape, first)
            new_shape = Concat <axis = 0> (rows, parts, rest)
            y = Reshape (x, new_shape)
        }""",
        first=[0],
        rest=[-1],
    )
    assert "--const parts=VALUE" in problems_of(model)[0]
    assert "cannot be held in i64" in problems_of(model, consts={"parts": 1.5})[0]
    graph = import_model(model, dims={"N": 5}, consts={"parts": 2})
    assert kinds(graph) == ["Reshape"] and graph.outputs[0].shape == (5, 2, 3) and len(graph.inputs) == 1


def test_values_and_nodes_keep_the_names_of_the_model():
    model = parse(
        "(float[2,3] x) => (float[] y) { [dense] a = Gemm (x, w, c)  y = Relu (a) }", w=floats(3, 4), c=floats(4)
    )
    graph = import_model(model)
    assert [(node.origin[0].name, node.output.name) for node in graph.nodes] == [
        ("dense", "a.part"),
        ("dense", "a"),
        ("y", "y"),
    ]


def test_a_custom_importer_goes_before_the_built_in_one():
    model = parse("(float[2] x) => (float[] y) { a = Relu (x)  y = my.Scale <by = 3.0> (a) }")
    custom = {
        "Relu": lambda b, node, x: b.apply("abs", x),
        "my::Scale": lambda b, node, x: b.map(lambda x: x * node.number("by"), x),
    }
    assert import_model(model, consts={"x": [-1, 2]}, custom=custom).outputs[0].constant.tolist() == [3, 6]


def test_weights_of_narrow_types_and_sparse_weights():
    model = parse("(float[3] x) => (float[] y) { a = Cast <to = 1> (narrow)  y = Sum (x, a, sparse) }")
    model.graph.initializer.append(onnx.helper.make_tensor("narrow", onnx.TensorProto.BFLOAT16, [3], [1.5, -2, 256]))
    parts = onnx.numpy_helper.from_array(np.float32([7]), "sparse"), onnx.numpy_helper.from_array(np.int64([1]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [3]))
    assert evaluated(model, {"x": np.zeros(3, np.float32)})[0].tolist() == [1.5, 5, 256]
