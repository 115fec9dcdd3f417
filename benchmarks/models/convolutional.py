"""Convolutional networks: the ResNets with timm's trained weights, and two with seeded random weights."""

import numpy as np
import onnx

from benchmarks.models import samples
from benchmarks.models.network import Network, Tensor
from benchmarks.models.storage import hub_file


def resnet(depth: int) -> onnx.ModelProto:
    from safetensors.numpy import load_file

    trained = load_file(hub_file(f"timm/resnet{depth}.a1_in1k", "model.safetensors"))
    return resnet_in(Network(f"resnet{depth}", np.zeros((1, 3, 224, 224), np.float32), trained), depth)


def resnet_in(net: Network, depth: int) -> onnx.ModelProto:
    blocks, bottleneck = {18: ((2, 2, 2, 2), False), 50: ((3, 4, 6, 3), True)}[depth]
    x = net.node("act1", "Relu", net.batch_norm("bn1", net.convolution("conv1", net.input, 64, 7, stride=2)))
    x = net.node("maxpool", "MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    for stage, count in enumerate(blocks):
        for index in range(count):
            stride = 2 if stage and not index else 1
            x = _residual_block(net, f"layer{stage + 1}.{index}", x, 64 << stage, stride, bottleneck)
    return net.finish(_classifier(net, "fc", x))


def _residual_block(net: Network, path: str, x: Tensor, width: int, stride: int, bottleneck: bool) -> Tensor:
    layers = (
        [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)] if bottleneck else [(width, 3, stride), (width, 3, 1)]
    )
    y = x
    for number, (channels, size, step) in enumerate(layers, 1):
        y = net.batch_norm(
            f"{path}.bn{number}", net.convolution(f"{path}.conv{number}", y, channels, size, stride=step)
        )
        if number < len(layers):
            y = net.node(f"{path}.act{number}", "Relu", y)
    if x.shape != y.shape:
        x = net.convolution(f"{path}.downsample.0", x, y.shape[1], 1, stride=stride)
        x = net.batch_norm(f"{path}.downsample.1", x)
    return net.node(f"{path}.act{len(layers)}", "Relu", net.node(path, "Add", y, x))


def _classifier(net: Network, path: str, x: Tensor) -> Tensor:
    pooled = net.node("global_pool", "GlobalAveragePool", x)
    return net.linear(path, net.node("global_pool", "Flatten", pooled, axis=1), 1000)


def mobilenet_v2() -> onnx.ModelProto:
    """MobileNetV2 at width 1.0 (Sandler et al., 2018), with random weights."""
    net = Network("mobilenetv2", samples.imagenet(4, np.random.default_rng(0)))
    x = _unit(net, "features.0", net.input, 32, 3, "Relu6", stride=2)
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    blocks = [
        (expansion, channels, 1 if repeat else stride)
        for expansion, channels, count, stride in stages
        for repeat in range(count)
    ]
    for number, (expansion, channels, stride) in enumerate(blocks, 1):
        x = _inverted_block(net, f"features.{number}", x, expansion * x.shape[1], channels, 3, stride, "Relu6")
    return net.finish(_classifier(net, "classifier", _unit(net, "features.18", x, 1280, 1, "Relu6")))


def segmenter() -> onnx.ModelProto:
    """An encoder in the manner of MobileNetV3 and a decoder with skip connections, with random weights.

    No channel count is a multiple of 8, so every vector loop over channels has a remainder.
    """
    net = Network("segmenter", samples.imagenet(4, np.random.default_rng(0), 256))
    x = _unit(net, "stem", net.input, 18, 3, "HardSwish", stride=2)
    skips = []
    for stage, (hidden, channels, size, count) in enumerate(
        [(54, 22, 3, 2), (90, 36, 5, 2), (180, 60, 5, 3), (300, 100, 5, 2)]
    ):
        skips.append(x)
        for index in range(count):
            activation = "HardSwish" if stage else "Relu"
            path = f"encoder.{stage}.{index}"
            x = _inverted_block(net, path, x, hidden, channels, size, 1 if index else 2, activation, excite=stage > 0)
    for stage, (channels, mode) in enumerate([(76, "nearest"), (44, "linear"), (28, "transposed"), (14, "linear")]):
        path = f"decoder.{stage}"
        if mode == "transposed":
            x = net.transposed_convolution(f"{path}.up", x, channels, 4)
        else:
            x = _upsample(net, f"{path}.up", x, mode)
        x = net.node(path, "Concat", x, skips.pop(), axis=1)
        x = _unit(net, f"{path}.conv", x, channels, 3, "HardSwish")
    return net.finish(net.transposed_convolution("head", x, 3, 2))


def _upsample(net: Network, path: str, x: Tensor, mode: str) -> Tensor:
    coordinates = "asymmetric" if mode == "nearest" else "half_pixel"
    return net.node(
        path,
        "Resize",
        x,
        None,
        [1.0, 1.0, 2.0, 2.0],
        mode=mode,
        coordinate_transformation_mode=coordinates,
        nearest_mode="floor",
    )


def _unit(net: Network, path: str, x: Tensor, channels: int, size: int, activation: str, **window: int) -> Tensor:
    """Convolution, BatchNorm and activation."""
    x = net.batch_norm(f"{path}.bn", net.convolution(f"{path}.conv", x, channels, size, **window))
    if activation == "Relu6":
        return net.node(f"{path}.act", "Clip", x, 0.0, 6.0)
    return net.node(f"{path}.act", activation, x)


def _inverted_block(
    net: Network,
    path: str,
    x: Tensor,
    hidden: int,
    channels: int,
    size: int,
    stride: int,
    activation: str,
    excite: bool = False,
) -> Tensor:
    y = x if hidden == x.shape[1] else _unit(net, f"{path}.expand", x, hidden, 1, activation)
    y = _unit(net, f"{path}.depthwise", y, hidden, size, activation, stride=stride, groups=hidden)
    if excite:
        y = _squeeze_and_excite(net, f"{path}.se", y)
    y = net.convolution(f"{path}.project.conv", y, channels, 1)
    if x.shape != y.shape:
        return net.batch_norm(f"{path}.project.bn", y)
    return net.node(path, "Add", x, net.batch_norm(f"{path}.project.bn", y, gain=0.5))


def _squeeze_and_excite(net: Network, path: str, x: Tensor) -> Tensor:
    channels = x.shape[1]
    gate = net.convolution(f"{path}.fc1", net.node(path, "GlobalAveragePool", x), channels // 4, 1, bias=True)
    gate = net.convolution(f"{path}.fc2", net.node(path, "Relu", gate), channels, 1, bias=True)
    return net.node(path, "Mul", net.node(path, "HardSigmoid", gate, alpha=1 / 6), x)
