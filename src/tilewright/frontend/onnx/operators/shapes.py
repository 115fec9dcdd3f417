"""Operators that read shapes, or give the same elements in another shape or order."""

from __future__ import annotations

import math

from tilewright.core.dtypes import DType, format_shape
from tilewright.core.scalar import apply
from tilewright.core.sizes import possibly, same
from tilewright.frontend.builder import stretched
from tilewright.frontend.limits import check_shape
from tilewright.frontend.onnx.measuring import extents
from tilewright.frontend.onnx.node import OnnxNode, listed, normal_axes, single
from tilewright.frontend.onnx.operands import Operand
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.elementwise import broadcast_shapes
from tilewright.graph.ops.indexing import Check


@operator("Identity", any_operand=True)
def identity(b: Builder, node: OnnxNode, x: Operand) -> Operand:
    return x


@operator("Dropout")
def dropout(
    b: Builder, node: OnnxNode, x: Value, ratio: Value | None = None, training: Value | None = None
) -> list[Value]:
    if training:
        rate = single(b, ratio or b.constant(0.5), "the ratio")
        inert = b.map(lambda on, rate: ~on | apply("eq", rate, 0), single(b, training, "training_mode"), rate)
        message = "Dropout in training mode is random, which is not supported: export the model for inference"
        if inert.constant is None:
            x = b.add(Check(message), x, inert)
        else:
            expect(bool(inert.constant), message)
    return [x, b.broadcast(b.constant(1, DType.BOOL if node.opset >= 10 else x.dtype), x.shape)]


@operator("Shape", widened=True)
def shape_of(b: Builder, node: OnnxNode, x: Value) -> Value:
    return b.constant(x.shape[node.integer("start", 0) : node.integer("end", x.rank)], DType.I64)


@operator("Size", widened=True)
def size_of(b: Builder, node: OnnxNode, x: Value) -> Value:
    return b.constant(x.type.size, DType.I64)


@operator("Reshape")
def reshape(b: Builder, node: OnnxNode, x: Value, shape: Value) -> Value:
    wanted = extents(b, shape, "the new shape")
    mismatch = f"{format_shape(x.shape)} cannot be reshaped to {list(wanted)}"
    new = list(wanted)
    if not node.flag("allowzero"):
        expect(0 not in wanted[x.rank :], mismatch)
        new = [extent or x.shape[axis] for axis, extent in enumerate(wanted)]
    if -1 in new:
        rest = -math.prod(new)
        expect(new.count(-1) == 1 and possibly(rest > 0), mismatch)
        new[new.index(-1)] = x.type.size // rest
        expect(same(math.prod(new), x.type.size), mismatch)
    return b.reshape(x, new)


@operator("Flatten")
def flatten(b: Builder, node: OnnxNode, x: Value) -> Value:
    axis = node.integer("axis")
    expect(-x.rank <= axis <= x.rank, f"there is no axis {axis} in a tensor with {x.rank} axes")
    return b.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def squeeze(b: Builder, node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    # Without axes, a run-time size that can be 1 leaves the rank undecided.
    dropped = normal_axes(listed(node, "axes", axes) or [p for p, n in enumerate(x.shape) if same(n, 1)], x.rank)
    for axis in dropped:
        expect(same(x.shape[axis], 1), f"the axes {list(dropped)} do not all have an extent of one")
        x = b.part(x, axis, 0, 1)
    return b.reshape(x, (extent for axis, extent in enumerate(x.shape) if axis not in dropped))


@operator("Unsqueeze")
def unsqueeze(b: Builder, node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
    given = listed(node, "axes", axes) or ()
    added, kept = normal_axes(given, x.rank + len(given)), iter(x.shape)
    return b.reshape(x, [1 if axis in added else next(kept) for axis in range(x.rank + len(added))])


@operator("Transpose")
def transpose(b: Builder, node: OnnxNode, x: Value) -> Value:
    return b.transpose(x, node.integers("perm", reversed(range(x.rank))))


@operator("Expand")
def expand(b: Builder, node: OnnxNode, x: Value, shape: Value) -> Value:
    wanted = extents(b, shape, "the new shape")
    check_shape(wanted)
    # The new shape is broadcast against the input too.
    x, wanted = stretched(b, x, [wanted]), stretched(b, b.full(wanted, True, DType.BOOL), [x.shape]).shape
    return b.broadcast(x, broadcast_shapes([x.shape, wanted]))


@operator("Tile")
def tile(b: Builder, node: OnnxNode, x: Value, repeats: Value) -> Value:
    counts = extents(b, repeats, "the repeats")
    expect(len(counts) == x.rank and all(possibly(n >= 0) for n in counts), f"the repeats {list(counts)} do not fit")
    pairs = list(zip(counts, x.shape, strict=True))
    if all(1 in pair for pair in pairs):
        return b.broadcast(x, map(math.prod, pairs))
    spaced = b.reshape(x, [n for count, extent in pairs for n in ((extent,) if count == 1 else (1, extent))])
    repeated = b.broadcast(
        spaced, [n for count, extent in pairs for n in ((extent,) if count == 1 else (count, extent))]
    )
    return b.reshape(repeated, map(math.prod, pairs))


def _block_size(node: OnnxNode, x: Value) -> int:
    size = node.integer("blocksize")
    expect(x.rank == 4 and size > 0, "it takes a tensor with 4 axes and a positive block size")
    return size


@operator("DepthToSpace")
def depth_to_space(b: Builder, node: OnnxNode, x: Value) -> Value:
    size = _block_size(node, x)
    batch, channels, height, width = x.shape[0], x.shape[1] // size**2, *x.shape[2:]
    if node.choice("mode", "DCR", "CRD") == "DCR":
        blocks = b.transpose(b.reshape(x, (batch, size, size, channels, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        blocks = b.transpose(b.reshape(x, (batch, channels, size, size, height, width)), (0, 1, 4, 2, 5, 3))
    return b.reshape(blocks, (batch, channels, height * size, width * size))


@operator("SpaceToDepth")
def space_to_depth(b: Builder, node: OnnxNode, x: Value) -> Value:
    size = _block_size(node, x)
    batch, channels, height, width = *x.shape[:2], x.shape[2] // size, x.shape[3] // size
    order = node.lookup("mode", {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = b.transpose(b.reshape(x, (batch, channels, height, size, width, size)), order)
    return b.reshape(blocks, (batch, channels * size**2, height, width))
