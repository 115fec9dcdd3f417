"""The windows of convolutions and pools. A file has images as `[batch, height, width, channels]`."""

from __future__ import annotations

from tilewright.core.dtypes import Shape
from tilewright.frontend.decompositions import channels_first
from tilewright.frontend.limits import check_shape
from tilewright.frontend.tflite.registry import TfliteNode
from tilewright.frontend.tflite.tensors import Tensor
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import expect
from tilewright.graph.ops.windows import Window

_SAME, _VALID = 0, 1


def as_image(b: Builder, x: Tensor) -> Tensor:
    x.expect_rank(4)
    return x.holding(channels_first(b, x.value))


def window_of(node: TfliteNode, kernel: Shape, extents: Shape) -> Window:
    """Returns the node's window over an image with these spatial extents."""
    strides = node.option("stride_h"), node.option("stride_w")
    dilations = node.option("dilation_h_factor", 1), node.option("dilation_w_factor", 1)
    expect(min(*kernel, *strides, *dilations) > 0, "the kernel, the strides and the dilations must be positive")
    expect(node.option("padding") in (_SAME, _VALID), f"the padding number {node.option('padding')} is unknown")
    window = Window(kernel, strides, dilations, ((0, 0), (0, 0)))
    if node.option("padding") == _SAME:
        window = window.with_same_pads(extents)
        check_shape([extent + sum(pad) for extent, pad in zip(extents, window.pads, strict=True)])
    return window
