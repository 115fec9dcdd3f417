"""Models of sequences with seeded random weights, in the forms that ONNX Runtime's optimizers look for."""

import numpy as np
import onnx

from benchmarks.models.network import Network, Tensor

VOCABULARY = 1000


def token_ids(random: np.random.Generator, tokens: int) -> np.ndarray:
    """One sequence, of which the last quarter is padding."""
    ids = random.integers(1, VOCABULARY, (1, tokens))
    ids[:, tokens - tokens // 4 :] = 0
    return ids


def text_encoder(tokens: int = 128, width: int = 384, heads: int = 12, blocks: int = 4) -> onnx.ModelProto:
    """BERT as PyTorch exports it: embeddings, a padding mask, and a normalization after each residual sum."""
    net = Network("bert", token_ids(np.random.default_rng(0), tokens))
    words = net.parameter("word_embeddings", net.random.standard_normal((VOCABULARY, width)))
    places = net.parameter("position_embeddings", net.random.standard_normal((1, tokens, width)))
    x = net.layer_norm("embeddings", net.node("", "Add", net.node("", "Gather", words, net.input), places))
    mask = net.node("mask", "Sign", net.input)
    mask = net.node("mask", "Unsqueeze", net.node("mask", "Unsqueeze", mask, [1]), [2])
    mask = net.node("mask", "Sub", 1.0, net.node("mask", "Cast", mask, to=onnx.TensorProto.FLOAT))
    mask = net.node("mask", "Mul", mask, -10000.0)
    for index in range(blocks):
        path = f"layer.{index}"
        x = net.layer_norm(f"{path}.norm1", net.node(path, "Add", _attention(net, f"{path}.attn", x, mask, heads), x))
        y = net.linear(f"{path}.fc2", net.gelu(f"{path}.act", net.linear(f"{path}.fc1", x, 4 * width)), width)
        x = net.layer_norm(f"{path}.norm2", net.node(path, "Add", y, x))
    return net.finish(x)


def _attention(net: Network, path: str, x: Tensor, mask: Tensor, heads: int) -> Tensor:
    width = x.shape[-1]

    def project(name: str, order: list[int]) -> Tensor:
        split = net.node(path, "Reshape", net.linear(f"{path}.{name}", x, width), [0, 0, heads, width // heads])
        return net.node(path, "Transpose", split, perm=order)

    query, key, value = project("query", [0, 2, 1, 3]), project("key", [0, 2, 3, 1]), project("value", [0, 2, 1, 3])
    scores = net.node(path, "Div", net.node(path, "MatMul", query, key), (width // heads) ** 0.5)
    weights = net.node(path, "Softmax", net.node(path, "Add", scores, mask), axis=3)
    mixed = net.node(path, "Transpose", net.node(path, "MatMul", weights, value), perm=[0, 2, 1, 3])
    return net.linear(f"{path}.proj", net.node(path, "Reshape", mixed, [0, 0, width]), width)


def tagger(steps: int = 64, features: int = 128, width: int = 256) -> onnx.ModelProto:
    """A projection, two bidirectional LSTM layers, and 40 scores for each step."""
    net = Network("lstm", np.zeros((1, steps, features), np.float32))
    x = net.node("", "Transpose", net.node("", "Relu", net.linear("project", net.input, width)), perm=[1, 0, 2])
    for index in range(2):
        path, depth = f"lstm.{index}", x.shape[-1]
        weights = [
            net.parameter(f"{path}.{name}", net.random.standard_normal((2, 4 * width, size)) / size**0.5)
            for name, size in (("W", depth), ("R", width))
        ]
        bias = net.parameter(f"{path}.B", net.random.normal(0.0, 0.1, (2, 8 * width)))
        x = net.node(path, "LSTM", x, *weights, bias, direction="bidirectional", hidden_size=width)
        x = net.node(path, "Reshape", net.node(path, "Transpose", x, perm=[0, 2, 1, 3]), [0, 0, 2 * width])
    return net.finish(net.linear("head", net.node("", "Transpose", x, perm=[1, 0, 2]), 40))
