"""The names and comments that a layer has in the C++, the schedule and the report."""

import onnx

from tests.harness import build, source_of

TWO_CONVOLUTIONS = """
<ir_version: 8, opset_import: ["" : 17]>
net (float[1,3,9,7] x, float[4,3,1,1] a, float[5,4,1,1] b) => (float[] z) { y = Conv (x, a)  z = Conv (y, b) }
"""


def named(*names):
    model = onnx.parser.parse_model(TWO_CONVOLUTIONS)
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    return build(model, "x86-64-v3", schedule="none")


def test_a_layer_from_keras_has_the_name_that_it_had_there():
    model = named("model/relu/Relu;model/conv2d/Conv2D1_prequant", "model/conv2d_5/BiasAdd/ReadVariableOp/resource1")
    assert [layer["name"] for layer in model.report["layers"]] == ["conv2d", "conv2d_5"]
    assert "model/relu/Relu" not in source_of(model)


def test_the_comment_gives_the_stored_shapes_with_their_axes():
    assert "// Stored as input[c: 3][h: 9][w: 7], kernel[k: 4][c: 3], output[" in source_of(named("first", "second"))
