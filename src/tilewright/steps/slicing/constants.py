"""Stores a constant slice by slice, each as the slice's own schedule wants it, so that one copy fetches one slice."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewright.core.dtypes import Array
from tilewright.kernel.kernel import Derived
from tilewright.steps.slicing.windows import Window
from tilewright.tree.nodes import Buffer, Loop


def stacked(window: Window, loops: Sequence[Loop], parameter: Buffer, derived: Derived | None) -> Derived:
    """An axis for each of `loops`, and then the stored array of `parameter`, which one window gives."""

    def compute(values: Array) -> Array:
        counts = tuple(loop.extent or 0 for loop in loops)
        stack = np.empty(counts + parameter.stored.shape, parameter.dtype.numpy)
        for point in np.ndindex(counts):
            part = _contents(window, values, dict(zip((loop.name for loop in loops), point, strict=True)))
            stack[point] = parameter.stored.pack(derived.compute(part) if derived else part)
        return stack

    return Derived(window.source.name, compute)


def _contents(window: Window, values: Array, point: dict[str, int]) -> Array:
    part = np.full(window.shape, window.fill.value if window.fill else 0, values.dtype)
    near, far = [], []
    for origin, count, step, extent in zip(window.origin, window.shape, window.steps, values.shape, strict=True):
        first = origin.evaluate(point)
        start, stop = max(0, -(first // step)), min(count, -((first - extent) // step))
        if start >= stop:
            return part
        near.append(slice(start, stop))
        far.append(slice(first + start * step, first + (stop - 1) * step + 1, step))
    part[tuple(near)] = values[tuple(far)]
    return part
