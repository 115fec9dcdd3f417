"""Winograd's minimal filtering, as a rewrite of a convolution."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tilewright.core.dtypes import format_shape
from tilewright.hardware.target import Target
from tilewright.kernel.directive import Count, Rewrite, ScheduleError
from tilewright.kernel.kernel import Derived, Kernel
from tilewright.rewrite.winograd.filtering import kernel_transform
from tilewright.rewrite.winograd.nests import plain_nests
from tilewright.rewrite.winograd.problem import winograd_problems


@dataclass(frozen=True)
class Winograd(Rewrite):
    """Rewrites a convolution as three nests, for patches of `outputs` results along each axis.

        spectrum[p, e, c] = B' input[patch p, c] B            e runs over the points of a patch
        products[p, e, k] = sum over c of spectrum[p, e, c] * (G kernel[k, c] G')[e]
        output[patch p, k] = epilogue(A' products[p, :, k] A)

    For a 3x3 kernel, patches of 4x4 take a quarter of the multiplications and four times the weights. On 8-bit operands
    the result is exact, but the weights widen to 16 bits. Both need `fast`, so that one option keeps weights small.
    """

    outputs: tuple[Count, ...]

    def apply(self, kernel: Kernel, target: Target) -> Kernel:
        problem = next((x for x in winograd_problems(kernel, target) if x.outputs == self.outputs), None)
        if problem is None:
            loose = winograd_problems(replace(kernel, float_mode="fastest"), target)
            if kernel.float_mode == "fast" and any(x.outputs == self.outputs for x in loose):
                what = "these patches would let an output depend on inputs outside its own window"
                raise ScheduleError(what, remedy="Use 2 along each axis, or pass --float-mode fastest.")
            remedy = "It needs a dense convolution with constant weights, and the float mode fast."
            raise ScheduleError("this layer has no Winograd form with such patches", remedy=remedy)
        name, taps = problem.kernel.name, format_shape(tuple(x.taps for x in problem.filters))
        transform = kernel_transform(problem.filters, problem.dot.group if problem.dot else 0)
        return replace(
            Kernel.of(plain_nests(problem)),
            derived=((name, Derived(name, transform)),),
            notes=(f"{'exact ' if problem.dot else ''}Winograd F({format_shape(self.outputs)}, {taps})",),
            executed_macs=math.prod(problem.extents.values()),
        )
