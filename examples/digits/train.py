"""Train the demo's model on scikit-learn's handwritten digits, and write it beside this file.

    convolution 1 -> 16, Relu, convolution 16 -> 32, Relu, 2x2 max pool, dense 512 -> 10, Softmax

Training is plain NumPy, channels last. The ONNX file is channels first, as exporters write it.
"""

from pathlib import Path

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import load_digits

HELD_OUT = 200
EPOCHS = 20
BATCH = 32
LEARNING_RATE = 3e-3

SHAPES = {"conv1": (3, 3, 1, 16), "conv2": (3, 3, 16, 32), "fc": (4, 4, 32, 10)}

GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
digits (float[batch, 1, 8, 8] image) => (float[batch, 10] probabilities) {
    [conv1] edges = Conv <pads = [1, 1, 1, 1]> (image, conv1_weight, conv1_bias)
    [relu1] strokes = Relu (edges)
    [conv2] curves = Conv <pads = [1, 1, 1, 1]> (strokes, conv2_weight, conv2_bias)
    [relu2] shapes = Relu (curves)
    [pool] pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (shapes)
    [flatten] features = Flatten (pooled)
    [fc] scores = Gemm <transB = 1> (features, fc_weight, fc_bias)
    [softmax] probabilities = Softmax (scores)
}
"""

Parameters = dict[str, np.ndarray]


def windows(x: np.ndarray) -> np.ndarray:
    """The zero-padded 3x3 window around each pixel: item, row, column, window row, window column, channel."""
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    return np.moveaxis(sliding_window_view(padded, (3, 3), axis=(1, 2)), 3, -1)


def forward(parameters: Parameters, images: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each layer's activations; the last are the probabilities."""

    def layer(name: str, x: np.ndarray) -> np.ndarray:
        return np.tensordot(x, parameters[f"{name}_weight"], 3) + parameters[f"{name}_bias"]

    strokes = np.maximum(layer("conv1", windows(images)), 0)
    shapes = np.maximum(layer("conv2", windows(strokes)), 0)
    pooled = shapes.reshape(-1, 4, 2, 4, 2, 32).max(axis=(2, 4))
    scores = layer("fc", pooled)
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return strokes, shapes, pooled, odds / odds.sum(axis=1, keepdims=True)


def gradients(parameters: Parameters, images: np.ndarray, labels: np.ndarray) -> Parameters:
    """The gradient of the mean cross-entropy, by backpropagation."""
    strokes, shapes, pooled, probabilities = forward(parameters, images)

    def spread(x: np.ndarray) -> np.ndarray:
        return x.repeat(2, axis=1).repeat(2, axis=2)

    by_scores = (probabilities - np.eye(10)[labels]) / len(labels)
    by_pooled = np.tensordot(by_scores, parameters["fc_weight"], (1, 3))
    by_curves = spread(by_pooled) * (shapes == spread(pooled)) * (shapes > 0)
    mirrored = parameters["conv2_weight"][::-1, ::-1].swapaxes(2, 3)
    by_edges = np.tensordot(windows(by_curves), mirrored, 3) * (strokes > 0)

    result = {}
    for name, operand, slope in [
        ("conv1", windows(images), by_edges),
        ("conv2", windows(strokes), by_curves),
        ("fc", pooled, by_scores),
    ]:
        summed = tuple(range(slope.ndim - 1))
        result[f"{name}_weight"] = np.tensordot(operand, slope, (summed, summed))
        result[f"{name}_bias"] = slope.sum(axis=summed)
    return result


def train(images: np.ndarray, labels: np.ndarray, random: np.random.Generator) -> Parameters:
    """Adam, with a learning rate that falls to zero."""
    parameters = {}
    for name, shape in SHAPES.items():
        parameters[f"{name}_weight"] = random.standard_normal(shape) * np.sqrt(2 / np.prod(shape[:-1]))
        parameters[f"{name}_bias"] = np.zeros(shape[-1])
    mean = dict.fromkeys(parameters, 0.0)
    square = dict.fromkeys(parameters, 0.0)
    batches = [
        batch for _ in range(EPOCHS) for batch in np.array_split(random.permutation(len(labels)), len(labels) // BATCH)
    ]
    for step, batch in enumerate(batches, 1):
        rate = LEARNING_RATE * (1 - step / len(batches)) * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        for name, gradient in gradients(parameters, images[batch], labels[batch]).items():
            mean[name] = 0.9 * mean[name] + 0.1 * gradient
            square[name] = 0.999 * square[name] + 0.001 * gradient**2
            parameters[name] -= rate * mean[name] / (np.sqrt(square[name]) + 1e-8)
    return parameters


def to_onnx(parameters: Parameters) -> onnx.ModelProto:
    model = onnx.parser.parse_model(GRAPH)
    for name, value in parameters.items():
        if value.ndim == 4:
            value = value.transpose(3, 2, 0, 1)
        if name == "fc_weight":
            value = value.reshape(10, -1)
        model.graph.initializer.append(onnx.numpy_helper.from_array(value.astype(np.float32), name))
    onnx.checker.check_model(model, full_check=True)
    return model


def main() -> None:
    random = np.random.default_rng(0)
    digits = load_digits()
    images, labels = digits.images[..., np.newaxis] / 16, digits.target
    held_out, training = np.split(random.permutation(len(labels)), [HELD_OUT])
    parameters = train(images[training], labels[training], random)
    guesses = forward(parameters, images[held_out])[-1].argmax(axis=1)
    print(f"{(guesses == labels[held_out]).sum()} of {HELD_OUT} held-out digits are right")

    folder = Path(__file__).parent
    onnx.save(to_onnx(parameters), folder / "digits.onnx")
    np.savez_compressed(folder / "samples.npz", image=images[held_out].transpose(0, 3, 1, 2).astype(np.float32))
    np.save(folder / "labels.npy", labels[held_out].astype(np.uint8))


if __name__ == "__main__":
    main()
