"""The blocked form of a slice: activations in `NHWC8h8w32c`, kernels in `OIHW8i32o4i`, and one block at a time.

for h_block, w_block, k_block:
    ... the 8 x 8 x 32 results of one block, over co, r, s and c ...
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import var
from tilewright.core.dtypes import Shape
from tilewright.graph.ops.windows import Conv, Pool
from tilewright.hardware.target import Target
from tilewright.kernel.kernel import Kernel, KernelStage
from tilewright.steps.binding import Unroll
from tilewright.steps.scheduled import Scheduled
from tilewright.steps.slicing.nesting import Recipe, nest_slices
from tilewright.steps.slicing.windows import cut_kernel, may_be_ragged
from tilewright.steps.step import find_sites
from tilewright.tree.layout import Layout, axis
from tilewright.tree.nodes import Buffer, Function

BLOCK = (1, 32, 8, 8)
"""Along the batch, the channels, the height and the width."""

UNROLLED_TAPS = 3

_N, _C, _H, _W = map(axis, range(4))


def activation_layout(shape: Shape) -> Layout:
    """`NHWC8h8w32c`."""
    counts = [math.ceil(extent / block) for extent, block in zip(shape, BLOCK, strict=True)]
    indices = (_N, _H // 8, _W // 8, _C // 32, _H % 8, _W % 8, _C % 32)
    return Layout(indices, (counts[0], counts[2], counts[3], counts[1], 8, 8, 32))


def kernel_layout(shape: Shape) -> Layout:
    """`OIHW8i32o4i`."""
    indices = (_N // 32, _C // 32, _H, _W, _C % 32 // 4, _N % 32, _C % 4)
    return Layout(indices, (math.ceil(shape[0] / 32), math.ceil(shape[1] / 32), *shape[2:], 8, 32, 4))


def image_axes(kernel: Kernel) -> tuple[str, ...] | None:
    """The last stage's loops over the batch, channels, height and width, if it is a convolution or pool of images."""
    stage = kernel.stages[-1]
    names = tuple(index.variable or "" for index in stage.formula.indices)
    if not isinstance(stage.op, Conv | Pool) or len(names) != 4 or len(stage.formula.axes) != 4:
        return None
    return names if all(may_be_ragged(kernel, name) for name in names) else None


def is_activation(tensor: Buffer) -> bool:
    """Whether it is an image with channels enough to be worth a block."""
    return len(tensor.shape) == 4 and tensor.shape[1] >= 16 and tensor.shape[2] * tensor.shape[3] > 1


def must_be_blocked(tensor: Buffer) -> bool:
    """Whether a blocked slice needs a copy of it, even if it is in the scratchpad."""
    return is_activation(tensor) and tensor.layout != activation_layout(tensor.shape)


def cache_layout(shape: Shape, needed: Shape) -> tuple[Layout, Shape]:
    """For a window of whole blocks of results, and the part of it that is filled.

    Results past the edge of the image may reach for a further block of columns. They are dropped, so that block is
    folded onto the first rather than stored.
    """
    layout, kept = activation_layout(shape), math.ceil(needed[3] / 8)
    if kept == layout.shape[2]:
        return layout, shape
    indices, stored = list(layout.indices), list(layout.shape)
    indices[2], stored[2] = indices[2] % kept, kept
    return Layout(tuple(indices), tuple(stored)), (*shape[:3], 8 * kept)


def block_by_block(kernel: Kernel, names: tuple[str, ...], target: Target, recipe: Recipe) -> Scheduled:
    """Schedules a slice of whole blocks."""
    (stage,), (_, channels, height, width) = kernel.stages, names
    assert stage.formula.reduction
    # Where a block's sums are one vector, two blocks are computed together, so that each input serves twice.
    is_narrow = _is_dense(stage) and target.vector.lanes(stage.formula.reduction.term.dtype) == 32
    depth = 64 if is_narrow and dict(stage.formula.axes)[channels] % 64 == 0 else 32
    piece = cut_kernel(kernel, ((height, 8), (width, 8), (channels, depth)), "block", compact=False)

    def one_block(block: Kernel) -> Scheduled:
        scheduled = recipe(_with_channel_blocks(block))
        function = _with_fixed_columns(scheduled.function, block)
        return replace(scheduled, tree=replace(function, parameters=tuple(map(_in_blocks, function.parameters))))

    return Scheduled(nest_slices(kernel, piece, {}, one_block), target)


def _is_dense(stage: KernelStage) -> bool:
    return isinstance(stage.op, Conv) and stage.op.groups == 1


def _in_blocks(parameter: Buffer) -> Buffer:
    """Weights that a recipe has packed in panels of 64 output channels, as two blocks of 32."""
    narrowed = {_N // 64: _N // 32, _N % 64: _N % 32}
    if not parameter.layout or not narrowed.keys() <= set(parameter.layout.indices):
        return parameter
    return replace(parameter, layout=Layout.of(parameter.shape, [narrowed.get(i, i) for i in parameter.layout.indices]))


def _with_fixed_columns(function: Function, block: Kernel) -> Function:
    """Unrolls a short row of the window, so that which block of columns a tap falls in is known at compile time."""
    (stage,) = block.stages
    assert stage.formula.reduction
    name, extent = stage.formula.reduction.axes[1]
    is_short = 1 < extent <= UNROLLED_TAPS and find_sites(function, name, stage.label)
    return Unroll(name, of=stage.label).rewrite(function) if is_short else function


def _with_channel_blocks(kernel: Kernel) -> Kernel:
    """With the sum over channels as one over blocks and one inside them, so that both have constant strides."""
    (stage,) = kernel.stages
    reduction = stage.formula.reduction
    if not reduction or not _is_dense(stage):
        return kernel
    *taps, (name, depth) = reduction.axes
    if depth > 32 and depth % 32 == 0:
        term = scalar.substitute(reduction.term, {name: var(f"{name}o") * 32 + var(name)})
        reduction = replace(reduction, axes=((f"{name}o", depth // 32), *taps, (name, 32)), term=term)
    kernels = {load.buffer for load in scalar.loads(reduction.term)} & kernel.constants
    parameters = (replace(x, layout=kernel_layout(x.shape)) if x.name in kernels else x for x in kernel.parameters)
    stages = (replace(stage, formula=replace(stage.formula, reduction=reduction)),)
    return replace(kernel, parameters=tuple(parameters), stages=stages)
