"""Transformers with seeded random weights: one for pictures and one for speech."""

import numpy as np
import onnx

from benchmarks.models.network import Network, Tensor


def vision_transformer(size: int = 224) -> onnx.ModelProto:
    """The shape of DeiT-Tiny: 197 tokens of 192 features, 3 heads and 12 blocks."""
    width = 192
    net = Network("vit", np.zeros((1, 3, size, size), np.float32))
    x = net.convolution("patch_embed.proj", net.input, width, 16, stride=16, padding=0, bias=True)
    x = net.node("patch_embed", "Transpose", net.node("patch_embed", "Reshape", x, [0, width, -1]), perm=[0, 2, 1])
    batch = net.node("", "Shape", net.input, end=1)
    token = net.parameter("cls_token", net.random.standard_normal((1, 1, width)))
    token = net.node("", "Expand", token, net.node("", "Concat", batch, [1, 1], axis=0))
    x = _encoder(net, net.node("", "Concat", token, x, axis=1), blocks=12, heads=3)
    return net.finish(net.linear("head", net.node("", "Gather", x, 0, axis=1), 1000))


def speech_encoder(frames: int = 1200) -> onnx.ModelProto:
    """Twelve seconds of an 80-band spectrogram: 1-D convolutions, then attention over 600 steps."""
    width = 144
    net = Network("speech", np.zeros((1, 80, frames), np.float32))
    x = net.gelu("act1", net.convolution("conv1", net.input, width, 3, bias=True))
    x = net.gelu("act2", net.convolution("conv2", x, width, 3, stride=2, bias=True))
    for index, dilation in enumerate((1, 2)):
        path = f"context.{index}"
        y = net.convolution(f"{path}.depthwise", x, width, 15, groups=width, dilation=dilation, bias=True)
        y = net.node(path, "Mul", y, net.node(path, "Sigmoid", y))
        x = net.node(path, "Add", x, net.convolution(f"{path}.pointwise", y, width, 1, bias=True))
    return net.finish(_encoder(net, net.node("", "Transpose", x, perm=[0, 2, 1]), blocks=3, heads=4))


def bert_block(tokens: int = 512, width: int = 768, heads: int = 12) -> onnx.ModelProto:
    """One block of BERT-base, which normalizes after each sum."""
    net = Network("bert", np.zeros((1, tokens, width), np.float32))
    x = net.layer_norm("norm1", net.node("", "Add", net.input, _attention(net, "attn", net.input, heads)))
    y = net.linear("fc2", net.gelu("act", net.linear("fc1", x, 4 * width)), width)
    return net.finish(net.layer_norm("norm2", net.node("", "Add", x, y)))


def _encoder(net: Network, x: Tensor, blocks: int, heads: int) -> Tensor:
    _, length, width = x.shape
    x = net.node("", "Add", x, net.parameter("pos_embed", net.random.normal(0.0, 0.2, (1, length, width))))
    for index in range(blocks):
        path = f"blocks.{index}"
        x = net.node(path, "Add", x, _attention(net, f"{path}.attn", net.layer_norm(f"{path}.norm1", x), heads))
        y = net.linear(f"{path}.mlp.fc1", net.layer_norm(f"{path}.norm2", x), 4 * width)
        x = net.node(path, "Add", x, net.linear(f"{path}.mlp.fc2", net.gelu(f"{path}.mlp.act", y), width))
    return net.layer_norm("norm", x)


def _attention(net: Network, path: str, x: Tensor, heads: int) -> Tensor:
    _, length, width = x.shape

    def project(name: str, order: list[int]) -> Tensor:
        split = net.node(path, "Reshape", net.linear(f"{path}.{name}", x, width), [-1, length, heads, width // heads])
        return net.node(path, "Transpose", split, perm=order)

    query, key, value = project("query", [0, 2, 1, 3]), project("key", [0, 2, 3, 1]), project("value", [0, 2, 1, 3])
    scores = net.node(path, "Mul", net.node(path, "MatMul", query, key), (width // heads) ** -0.5)
    mixed = net.node(path, "MatMul", net.node(path, "Softmax", scores, axis=-1), value)
    joined = net.node(path, "Reshape", net.node(path, "Transpose", mixed, perm=[0, 2, 1, 3]), [-1, length, width])
    return net.linear(f"{path}.proj", joined, width)
