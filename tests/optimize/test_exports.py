"""Whole layers, node for node as exporters write them, and real models."""

import onnx
import pytest

from tests.optimize.graphs import kinds, run
from tilewright.frontend.onnx.importer import import_model
from tilewright.pipeline import optimize

LAYERS = {
    "Keras's layer normalization, as a batch normalization in training": (
        """(float[2, 5, 8] x, float[8] gain, float[8] bias) => (float[2, 5, 8] y)
        <int64[4] rows = {1, 10, 8, 1}, int64[3] back = {2, 5, 8}, int64[3] units = {0, 2, 3}, float count = {8},
         float[10] ones = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1}, float[10] zeros = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0}> {
            folded = Reshape(x, rows)
            kept = ReduceMean<axes = [0, 2, 3]>(folded)
            mean = Squeeze(kept, units)
            centered = Sub(folded, kept)
            squares = ReduceSumSquare<axes = [0, 2, 3], keepdims = 0>(centered)
            variance = Div(squares, count)
            normal = BatchNormalization<epsilon = 0.001>(folded, ones, zeros, mean, variance)
            unfolded = Reshape(normal, back)
            scaled = Mul(unfolded, gain)
            y = Add(scaled, bias)
        }""",
        "Normalize Elementwise",
    ),
    "Keras's layer normalization, with means as pools": (
        """(float[2, 5, 8] x, float[8] gain, float[8] bias) => (float[2, 5, 8] y) <float epsilon = {0.001}> {
            mean = GlobalAveragePool(x)
            centered = Sub(x, mean)
            square = Mul(centered, centered)
            variance = GlobalAveragePool(square)
            safe = Add(variance, epsilon)
            root = Sqrt(safe)
            inverse = Reciprocal(root)
            scale = Mul(inverse, gain)
            moved = Mul(mean, scale)
            shift = Sub(bias, moved)
            scaled = Mul(x, scale)
            y = Add(scaled, shift)
        }""",
        "Normalize Elementwise",
    ),
    "a mean that is put back along the wrong axis": (
        """(float[8, 8] x) => (float[8, 8] y) <float epsilon = {0.001}> {
            square = Mul(x, x)
            variance = ReduceMean<axes = [1], keepdims = 0>(square)
            safe = Add(variance, epsilon)
            root = Sqrt(safe)
            y = Div(x, root)
        }""",
        "Elementwise Reduce Elementwise Elementwise",
    ),
    "Paddle's hard-swish": (
        """(float[4, 8] x) => (float[4, 8] y) <float three = {3}, float zero = {0}, float six = {6}> {
            moved = Add(x, three)
            gate = Clip(moved, zero, six)
            product = Mul(x, gate)
            y = Div(product, six)
        }""",
        "Elementwise",
    ),
    "attention over joined batch and head axes": (
        """(float[3, 5, 4] q, float[3, 5, 4] k, float[3, 5, 4] v, float[1, 1, 5, 5] mask) => (float[3, 5, 4] y)
        <int64[4] split = {1, 3, 5, 5}, int64[3] joined = {3, 5, 5}> {
            turned = Transpose<perm = [0, 2, 1]>(k)
            scores = MatMul(q, turned)
            by_head = Reshape(scores, split)
            masked = Add(by_head, mask)
            flat = Reshape(masked, joined)
            weights = Softmax(flat)
            y = MatMul(weights, v)
        }""",
        "Attention",
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    text, expected = LAYERS[name]
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 15]> layer {text}')
    assert [kind for kind in kinds(run(import_model(model))).split() if kind != "Reshape"] == expected.split()


@pytest.mark.parametrize("name", ["resnet8", "vww_mobilenet"])
def test_only_the_input_of_a_tensorflow_model_is_transposed(data, name):
    first, *layers = kinds(optimize(import_model(data / "models" / f"{name}.onnx"))).split()
    assert first == "Transpose"
    body = layers[: layers.index("Reduce")]
    assert body == ["Conv", "Elementwise"] * (len(body) // 2)
