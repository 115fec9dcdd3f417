"""The blocked form of a slice, such as activations in `NHWC8h8w32c` and kernels in `OIHW8i32o4i`.

for h_block, w_block, k_block:
    ... the 8 x 8 x 32 results of one block, over co, r, s and c ...
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.dtypes import Shape
from tilewright.graph.ops.windows import Conv, Pool
from tilewright.hardware.target import Memory
from tilewright.kernel.kernel import Kernel, KernelStage
from tilewright.rewrite.input_sums import GROUP
from tilewright.steps.binding import Unroll
from tilewright.steps.layouts import Relayout
from tilewright.steps.loops import Split
from tilewright.steps.ordering import Reorder
from tilewright.steps.scheduled import Scheduled
from tilewright.steps.step import Step, find_sites
from tilewright.tree.layout import Layout, axis
from tilewright.tree.nodes import Assign, Buffer
from tilewright.tree.traversal import declarations, walk

UNROLLED_TAPS = 3


def activation_layout(shape: Shape, memory: Memory) -> Layout:
    height, width, depth = memory.block
    n, c, h, w = map(axis, range(4))
    counts = [math.ceil(extent / size) for extent, size in zip(shape, (1, depth, height, width), strict=True)]
    indices = (n, h // height, w // width, c // depth, h % height, w % width, c % depth)
    return Layout(indices, (counts[0], counts[2], counts[3], counts[1], height, width, depth))


def image_axes(stage: KernelStage) -> tuple[str, ...] | None:
    """The loops over the batch, channels, height and width, if the stage is a convolution or pool of images."""
    names = tuple(index.variable or "" for index in stage.formula.indices)
    is_plain = all(names) and not any(scalar.children(load) for load in stage.loads())
    return (
        names if isinstance(stage.op, Conv | Pool) and is_plain and len(names) == len(stage.formula.axes) == 4 else None
    )


def is_activation(tensor: Buffer, memory: Memory) -> bool:
    """Whether it is an image with channels enough to be worth a block."""
    is_image = len(tensor.shape) == 4 and not tensor.constant and tensor.shape[2] * tensor.shape[3] > 1
    return is_image and 2 * tensor.shape[1] >= memory.block[2]


def with_channels_last(kernel: Kernel, memory: Memory) -> Kernel:
    """The kernel as a block sees its images, whatever their layout outside the scratchpad."""
    parameters = (
        replace(x, layout=Layout.ordered(x.shape, (0, 2, 3, 1))) if is_activation(x, memory) else x
        for x in kernel.parameters
    )
    return replace(kernel, parameters=tuple(parameters))


def _is_dense(stage: KernelStage) -> bool:
    return isinstance(stage.op, Conv) and stage.op.groups == 1


def _channel_sum(stage: KernelStage, depth: int) -> tuple[str, int, int]:
    """A dense convolution's loop over its input channels, its extent, and its iterations in one block."""
    assert stage.formula.reduction
    axes = dict(stage.formula.reduction.axes)
    group = axes.pop(GROUP, 1)
    name = "c" if "c" in axes else list(axes)[-1]
    return name, axes[name], max(1, depth // group)


def block_steps(scheduled: Scheduled, sizes: dict[str, int], memory: Memory) -> tuple[list[Step], tuple[str, ...]]:
    """The steps that run a slice of `sizes` block by block, and the loops over the blocks."""
    *feeds, stage = scheduled.kernel.stages
    (_, channels, height, width), label, depth = image_axes(stage) or (), stage.label, memory.block[2]
    assert stage.formula.reduction
    # Where a block's sums are one vector, two blocks are computed together, so that each input serves twice.
    is_narrow = _is_dense(stage) and scheduled.target.vector.lanes(stage.formula.reduction.term.dtype) == depth
    deep = 2 * depth if is_narrow and sizes[channels] % (2 * depth) == 0 else depth
    cuts = {x: n for x, n in zip((height, width, channels), (*memory.block[:2], deep), strict=True) if n < sizes[x]}
    steps: list[Step] = [Split(name, size, f"{name}_block", name, label) for name, size in cuts.items()]
    loops = tuple(f"{name}_block" for name in cuts)
    if loops:
        steps.append(Reorder((*loops, *(x for x in (height, width, channels) if sizes[x] > 1)), label))
    # Cut at the blocks of channels, a sum has constant strides.
    name, extent, block = _channel_sum(stage, depth)
    if _is_dense(stage) and extent > block and extent % block == 0:
        steps.append(Split(name, block, f"{name}o", name, label))
        taps = (x for x, n in stage.formula.reduction.axes if n > 1 and x not in (name, GROUP))
        steps.append(Reorder((f"{name}o", *taps, *([name] if block > 1 else [])), label))
    for feed in (feed for feed in feeds if dict(feed.formula.all_axes).get(GROUP, 0) > depth):
        steps.append(Split(GROUP, depth, f"{GROUP}_block", GROUP, feed.label))
    return steps, loops


def finishing_steps(scheduled: Scheduled, memory: Memory) -> Iterator[Step]:
    """The steps after the register tiles: weights in blocks, and the short row of a window unrolled.

    Which block of columns a tap falls in is then known at compile time.
    """
    stage, function, depth = scheduled.kernel.stages[-1], scheduled.function, memory.block[2]
    assert stage.formula.reduction
    if 1 < dict(stage.formula.reduction.axes).get("s", 0) <= UNROLLED_TAPS and find_sites(function, "s", stage.label):
        yield Unroll("s", of=stage.label)
    updates = (x for x in walk(function.body) if isinstance(x, Assign) and x.combiner and x.label == stage.label)
    name, _, block = _channel_sum(stage, depth)
    for load in scalar.loads(next(updates).value) if _is_dense(stage) else ():
        buffer = declarations(function)[load.buffer]
        uses = [index.variables if isinstance(index, Affine) else set() for index in load.indices]
        summed, grouped = ([axis(p) for p, names in enumerate(uses) if x in names] for x in (name, GROUP))
        if buffer.constant and len(summed) == 1 and summed != [axis(0)]:
            taps = (axis(p) for p in range(1, len(uses)) if axis(p) not in summed + grouped)
            indices = (axis(0) // depth, summed[0] // block, *taps, summed[0] % block, axis(0) % depth, *grouped)
            shape = list(Layout.of(buffer.shape, indices).shape)
            shape[-1 - len(grouped)] = depth
            yield Relayout.to(buffer, Layout(indices, tuple(shape)))
