"""Convolution, and the window attributes that it shares with pooling."""

from __future__ import annotations

from dataclasses import replace

from tilewright.core.dtypes import Shape, format_shape
from tilewright.frontend.limits import check_size
from tilewright.frontend.onnx.node import OnnxNode, along
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect, expect_same
from tilewright.graph.ops.windows import Conv, Window


def written_window(node: OnnxNode, kernel: Shape) -> Window:
    """The node's strides, dilations and explicit pads."""
    rank = len(kernel)
    strides, dilations = (node.integers(name, ()) or (1,) * rank for name in ("strides", "dilations"))
    pads = node.integers("pads", ()) or (0,) * 2 * rank
    fits = rank > 0 and len(strides) == len(dilations) == rank and len(pads) == 2 * rank
    expect(fits, f"the strides, dilations or pads do not fit a kernel of {format_shape(kernel)}")
    expect(min(kernel + strides + dilations) > 0, "kernel, strides and dilations must be positive")
    expect(min(pads) >= 0, "a pad is negative")
    return Window(kernel, strides, dilations, tuple(zip(pads[:rank], pads[rank:], strict=True)))


def auto_pad(node: OnnxNode) -> str:
    return node.choice("auto_pad", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", "") or "NOTSET"


def window_of(node: OnnxNode, shape: Shape, kernel: Shape) -> Window:
    """How `kernel` slides over an input of `shape`, which is `[batch, channels, *spatial]`, with `auto_pad` settled."""
    expect(len(shape) == len(kernel) + 2, f"a kernel of {format_shape(kernel)} does not fit {format_shape(shape)}")
    window, mode = written_window(node, kernel), auto_pad(node)
    if mode == "VALID":
        window = replace(window, pads=((0, 0),) * len(kernel))
    elif mode != "NOTSET":
        window = window.with_same_pads(shape[2:], odd_after=mode == "SAME_UPPER")
    check_size([*shape[:2], *(n + sum(pad) for n, pad in zip(shape[2:], window.pads, strict=True))])
    return window


def conv_window(node: OnnxNode, x: Value, kernel: Value) -> Window:
    """The window of a Conv, a ConvInteger or a QLinearConv."""
    stated = node.integers("kernel_shape", ()) or kernel.shape[2:]
    expect(stated == kernel.shape[2:], f"kernel_shape is {format_shape(stated)}, but the kernel is {kernel.type}")
    return window_of(node, x.shape, stated)


def add_channel_bias(b: Builder, x: Value, bias: Value | None) -> Value:
    if bias is None:
        return x
    expect_same(bias.shape, x.shape[1:2], f"the bias {bias.type} does not fit {x.shape[1]} channels")
    return b.apply("add", x, along(b, bias, 1, x.rank))


@operator("Conv")
def conv(b: Builder, node: OnnxNode, x: Value, kernel: Value, bias: Value | None = None) -> Value:
    return add_channel_bias(b, b.add(Conv(conv_window(node, x, kernel), node.integer("group")), x, kernel), bias)
