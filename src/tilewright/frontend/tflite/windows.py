"""The windows of convolutions and pools. A file has images as `[batch, height, width, channels]`."""

from __future__ import annotations

from tilewright.core.dtypes import Shape
from tilewright.frontend.limits import check_shape
from tilewright.frontend.tflite.registry import TfliteNode
from tilewright.frontend.tflite.tensors import Tensor
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.windows import Window

_SAME, _VALID = 0, 1


def channels_first(b: Builder, x: Tensor) -> Tensor:
    """The transposes between neighbouring layers cancel, and planning stores the channels last again."""
    x.expect_rank(4)
    return x.holding(b.transpose(x.value, (0, 3, 1, 2)))


def channels_last(b: Builder, x: Value) -> Value:
    return b.transpose(x, (0, 2, 3, 1))


def window_of(node: TfliteNode, kernel: Shape, extents: Shape) -> Window:
    """Returns the node's window over an image with these spatial extents."""
    strides = node.option("stride_h"), node.option("stride_w")
    dilations = node.option("dilation_h_factor", 1), node.option("dilation_w_factor", 1)
    expect(min(*kernel, *strides, *dilations) > 0, "the kernel, the strides and the dilations must be positive")
    expect(node.option("padding") in (_SAME, _VALID), f"the padding number {node.option('padding')} is unknown")
    window = Window(kernel, strides, dilations, ((0, 0), (0, 0)))
    if node.option("padding") == _VALID:
        return window
    axes = zip(extents, strides, window.reach(), strict=True)
    totals = [max((-(-extent // stride) - 1) * stride + reach - extent, 0) for extent, stride, reach in axes]
    check_shape([extent + total for extent, total in zip(extents, totals, strict=True)])
    return Window(kernel, strides, dilations, tuple((total // 2, total - total // 2) for total in totals))
