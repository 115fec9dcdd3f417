"""Layouts as a schedule writes them, and the step that changes one."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace

import numpy as np

from tilewright.core.affine import Affine
from tilewright.core.dtypes import Shape
from tilewright.kernel.directive import Extent, Name, ScheduleError
from tilewright.steps.indices import parse_indices
from tilewright.steps.step import Step, declared
from tilewright.tree.layout import Layout, axis
from tilewright.tree.nodes import Assign, Buffer, Function, Prefetch, Scope
from tilewright.tree.regions import accesses
from tilewright.tree.traversal import rewrite

MAX_CHECKED = 1 << 26
"""The most elements along axes that a layout mixes, as in `d0 + d1`."""


@dataclass(frozen=True)
class Relayout(Step):
    """Stores a local buffer or a constant in another layout, such as panels of 16: `"d1 // 16, d0, d1 % 16"`.

    `shape` is that of the stored array, where it has padding.
    """

    array: Name
    layout: str
    shape: tuple[Extent, ...] | None = None

    @staticmethod
    def to(buffer: Buffer, layout: Layout) -> Relayout:
        is_padded = layout != Layout.of(buffer.shape, layout.indices)
        return Relayout(buffer.name, format_layout(layout), layout.shape if is_padded else None)

    def rewrite(self, function: Function) -> Function:
        buffer = declared(function, self.array)
        if buffer in function.parameters and not buffer.constant:
            raise ScheduleError(f"{self.array} is shared with the caller, who decides its layout", remedy="Stage it.")
        layout = read_layout(self.layout, buffer, self.shape)
        for access in accesses(function.body):
            if access.element.buffer == self.array and not isinstance(access.node, Assign | Prefetch):
                raise ScheduleError(f"{self.array} is given to outside code, which needs it row-major")
            if access.element.buffer == self.array and not layout.can_locate(access.element.indices):
                raise ScheduleError(f"an axis of {self.array} is chosen by data, so it cannot be cut into blocks")

        def changed(buffers: tuple[Buffer, ...]) -> tuple[Buffer, ...]:
            return tuple(replace(x, layout=layout) if x.name == self.array else x for x in buffers)

        body = rewrite(function.body, lambda x: replace(x, buffers=changed(x.buffers)) if isinstance(x, Scope) else x)
        return replace(function, parameters=changed(function.parameters), body=body)


def format_layout(layout: Layout) -> str:
    parts = (str(index) for index in layout.indices)
    return (
        ", ".join(re.sub(r"^\((d\d+ (?://|%) \d+|\([^()]*\) (?://|%) \d+)\)$", r"\1", part) for part in parts) or "()"
    )


def read_layout(text: str, buffer: Buffer, shape: Shape | None = None) -> Layout:
    """The layout for `buffer`, which must give each element a place of its own. It has at least `shape`."""
    axes = {f"d{position}": axis(position) for position in range(len(buffer.shape))}
    layout = Layout.of(buffer.shape, parse_indices(text, axes, f"in the layout of {buffer.name}"))
    if shape is not None and len(shape) != len(layout.shape):
        raise ScheduleError(f"the layout has {len(layout.shape)} axes, and its shape has {len(shape)}")
    layout = replace(layout, shape=tuple(map(max, layout.shape, shape or layout.shape)))
    if layout.size > 256 * math.prod(buffer.shape) + (1 << 16):
        raise ScheduleError(f"the layout {layout} is over the limit of 256 times the size of {buffer.name}")
    if math.prod(buffer.shape) and not _is_injective(layout, buffer.shape):
        what = f"the layout {layout} does not give each element of {buffer.name} a place of its own"
        raise ScheduleError(what, remedy="Use every axis, and pair each // with its %.")
    return layout


def _is_injective(layout: Layout, shape: Shape) -> bool:
    """Tries each set of axes that meet in a subscript by itself. Nearly always, that is each single axis."""
    sets = [frozenset({f"d{position}"}) for position in range(len(shape))]
    for index in layout.indices:
        sets = [
            *(x for x in sets if not x & index.variables),
            index.variables.union(*(x for x in sets if x & index.variables)),
        ]
    for names in sets:
        extents = [shape[int(name[1:])] for name in sorted(names)]
        own = [(x, step) for x, step in zip(layout.indices, layout.strides, strict=True) if x.variables <= names]
        if len(names) == 1 and any(x.variable for x, _ in own) and all(x.variable or x == Affine() for x, _ in own):
            continue
        if math.prod(extents) > MAX_CHECKED:
            raise ScheduleError(f"the layout {layout} mixes axes of more than the limit of {MAX_CHECKED} elements")
        grid = dict(zip(sorted(names), np.indices(extents, sparse=True), strict=True))
        places = [np.asarray(x.evaluate(grid)) for x, _ in own]
        address = sum((place * step for place, (_, step) in zip(places, own, strict=True)), np.zeros(extents, np.int64))
        if any(place.min() < 0 for place in places) or np.unique(address).size < address.size:
            return False
    return True
