"""The ways in which a convolution can be cut into patches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, total, var
from tilewright.core.dtypes import DType, Shape
from tilewright.core.intervals import simplify
from tilewright.core.scalar import Const, cast
from tilewright.core.sizes import bound, smaller
from tilewright.graph.ops.windows import Conv
from tilewright.hardware.instructions import INSTRUCTIONS, Instruction
from tilewright.hardware.target import Target
from tilewright.kernel.kernel import Kernel
from tilewright.kernel.reads import reads_of
from tilewright.rewrite.winograd.filtering import MAX_POINTS, AxisFilter, Filter, SplitFilter, is_exact
from tilewright.tree.formula import ranges_of
from tilewright.tree.nodes import Buffer, may_reorder

MIN_CHANNELS = 8
MOST_TAPS, MOST_POINTS = 24, 81
"""Along an axis, and in a patch. The transforms are unrolled, so these limit the size of the code."""
_PAIRS = INSTRUCTIONS["dot_i16_i16"]


@dataclass(frozen=True, slots=True)
class WinogradProblem:
    layer: Kernel
    input: Buffer
    kernel: Buffer
    output: Buffer
    filters: tuple[AxisFilter, ...]
    """For each spatial axis."""
    pads: Shape
    dilations: Shape
    """A patch's outputs and inputs lie this far apart, so that as many patches are interleaved."""
    fill: Const
    dot: Instruction | None
    """The instruction that multiplies integers."""

    @property
    def spectrum_type(self) -> DType:
        return self.dot.input if self.dot else DType.F32

    @property
    def sum_type(self) -> DType:
        return DType.I32 if self.dot else DType.F32

    @property
    def outputs(self) -> Shape:
        return tuple(x.outputs for x in self.filters)

    @property
    def points(self) -> Shape:
        return tuple(x.points for x in self.filters)

    @property
    def grid(self) -> Shape:
        """Patches along the batch and each spatial axis."""
        axes = zip(self.output.shape[2:], self.outputs, self.dilations, strict=True)
        return self.output.shape[0], *itertools.starmap(_patches, axes)

    @property
    def extents(self) -> dict[str, int]:
        return {
            "p": math.prod(self.grid),
            "e": math.prod(self.points),
            "k": self.kernel.shape[0],
            "c": self.kernel.shape[1],
        }

    def corner(self) -> list[Affine]:
        """The batch entry of patch `p`, and its first output along each axis."""
        grid = self.grid
        digits, rest = list[Affine](), var("p")
        for extent in grid[:0:-1]:
            digits, rest = [rest % extent, *digits], rest // extent
        ranges = ranges_of((("p", math.prod(grid)),))
        digits = [simplify(digit, ranges) for digit in (affine(0) if grid[0] == 1 else rest, *digits)]
        axes = zip(digits[1:], self.outputs, self.dilations, strict=True)
        return [digits[0], *(digit + digit // gap * gap * (size - 1) for digit, size, gap in axes)]

    def point(self, index: Sequence[Affine]) -> Affine:
        return total(i * math.prod(self.points[n + 1 :]) for n, i in enumerate(index))


def _patches(extent: int, size: int, gap: int) -> int:
    """How many patches of `size` outputs that lie `gap` apart cover an axis."""
    if gap == 1:
        return -(-extent // size)
    return extent // (size * gap) * gap + smaller(extent % (size * gap), gap)


def winograd_problems(layer: Kernel, target: Target) -> Iterator[WinogradProblem]:
    stage = layer.stages[0]
    op, reduction = stage.op, stage.formula.reduction
    if (
        len(layer.stages) > 1
        or not isinstance(op, Conv)
        or not may_reorder(layer.float_mode)
        or not reduction
        or layer.derived
    ):
        return
    window, buffers, reads = op.window, layer.buffers, reads_of(reduction.term)
    if op.groups > 1 or len(window.kernel) > 3 or len(reads) != 2:
        return
    if any(stride > 1 and gap > 1 for stride, gap in zip(window.strides, window.dilations, strict=True)):
        return
    data, kernel = (buffers[read.load.buffer] for read in reads)
    dtype, channels = reduction.term.dtype, kernel.shape[1]
    whole = dtype is DType.I32
    if whole:
        suits = _PAIRS.name in target.vector.instructions and channels % _PAIRS.group == 0
    else:
        suits = {data.dtype, kernel.dtype} == {DType.F32}
    if (
        not suits
        or reduction.term != cast(reads[0].whole, dtype) * cast(reads[1].whole, dtype)
        or not kernel.constant
        or any(load.buffer == kernel.name for load in scalar.loads(stage.formula.value))
        or min(kernel.shape[:2]) < MIN_CHANNELS
        or not 1 < max(window.kernel) <= MOST_TAPS
    ):
        return
    output, pads = buffers[stage.output], tuple(before for before, _ in window.pads)
    # With two outputs along an axis, neither uses a point that holds the other's outermost input. With more, inputs
    # outside an output's window are added and cancelled, which in float leaves their rounding error, or their NaN.
    most = MAX_POINTS if whole or layer.float_mode == "fastest" else 2
    axes = zip(window.kernel, window.strides, output.shape[2:], strict=True)
    choices = [_axis_filters(taps, stride, min(most, max(bound(extent), 2)), whole) for taps, stride, extent in axes]
    fill, dot = reads[0].fill or Const(0, data.dtype), _PAIRS if whole else None
    gaps = tuple(gap if taps > 1 else 1 for gap, taps in zip(window.dilations, window.kernel, strict=True))
    for filters in itertools.product(*choices):
        simple = [one for one in filters if isinstance(one, Filter)]
        if whole and not is_exact(simple, data.dtype, kernel.dtype, channels):
            continue
        points, outputs = math.prod(one.points for one in filters), math.prod(one.outputs for one in filters)
        if points <= MOST_POINTS and points < outputs * math.prod(window.kernel):
            yield WinogradProblem(layer, data, kernel, output, filters, pads, gaps, fill, dot)


def _axis_filters(taps: int, stride: int, most: int, whole: bool) -> Sequence[AxisFilter]:
    """The filters for one axis that give up to `most` outputs."""
    if stride == 1 and taps < MAX_POINTS:
        return [
            Filter(count, taps, whole)
            for count in (range(2, min(MAX_POINTS - taps + 1, most) + 1) if taps > 1 else [1])
        ]
    found = (SplitFilter(count, taps, stride) for count in ((2, 4) if taps > stride else (1,)) if count <= most)
    return [] if whole else [one for one in found if all(piece.points <= MAX_POINTS for _, piece in one.pieces)]
