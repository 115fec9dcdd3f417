"""Decides which loops are printed as vector code, and which local buffers as arrays of vectors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, total, var
from tilewright.core.checks import has_checks
from tilewright.core.dtypes import DType
from tilewright.core.intervals import Ranges, interval
from tilewright.core.scalar import Load
from tilewright.core.sizes import Derived, is_fixed
from tilewright.tree.nodes import LANES, Assign, Buffer, Loop, Node, Scope, Tile
from tilewright.tree.regions import loop_interval
from tilewright.tree.traversal import children, reads, writes

MAX_LANES = 256


@dataclass(frozen=True, slots=True)
class Lanes:
    """A loop that runs as one vector operation."""

    name: str
    width: int
    count: Affine
    """How many lanes are in use."""

    @property
    def full(self) -> bool:
        return self.count.constant == self.width


def stride(element: Load, buffer: Buffer, name: str) -> int | None:
    """The elements between neighbouring lanes, or None if that is not constant."""
    if any(name in scalar.variables(index) for index in scalar.children(element)):
        return None
    if not is_fixed(buffer.shape):
        return _stride_at_run_time(element, buffer, name)
    pairs = zip(element.indices, buffer.stored.strides, strict=True)
    varying = (index * step for index, step in pairs if isinstance(index, Affine) and name in index.variables)
    return total(varying).coefficient(name)


def _stride_at_run_time(element: Load, buffer: Buffer, name: str) -> int | None:
    """The stride may be a size, but not a product of sizes."""
    steps = [index.coefficient(name) if isinstance(index, Affine) else 0 for index in element.indices]
    found = sum(step * math.prod(buffer.shape[axis + 1 :]) for axis, step in enumerate(steps) if step)
    return None if None in steps or any(isinstance(x, Derived) for x in affine(found).variables) else found


def lanes_of(loop: Loop, body: Node, buffers: Mapping[str, Buffer], ranges: Ranges) -> Lanes | None:
    """None if the loop is not bound to lanes, or if its body has no vector form. It then runs in order."""
    bound = interval(loop.stop, ranges)[1]
    if loop.binding != LANES or loop.start != Affine() or loop.step != 1 or not 2 <= bound <= MAX_LANES:
        return None
    if not _has_vector_form(body, loop.name, buffers):
        return None
    return Lanes(loop.name, width_for(bound), loop.stop)


def width_for(count: int) -> int:
    """The narrowest vector that has `count` lanes."""
    return 1 << (count - 1).bit_length()


def _has_vector_form(node: Node, name: str, buffers: Mapping[str, Buffer]) -> bool:
    match node:
        case Scope(parts, declared, guard):
            uniform = not declared and (guard is None or name not in scalar.variables(guard))
            return uniform and all(_has_vector_form(part, name, buffers) for part in parts)
        case Assign() if any(map(has_checks, (*reads(node), *writes(node)))):
            return False  # A lane that is not chosen would follow a subscript that no check has seen.
        case Assign(target, _, combiner) if target.dtype is not DType.BOOL:
            step = stride(target, buffers[target.buffer], name)
            reduces_lanes = bool(combiner) and target.dtype is target.dtype.arithmetic
            return step is not None and (step != 0 or reduces_lanes)
    return False


def vector_arrays(scope: Scope, buffers: Mapping[str, Buffer], ranges: Ranges) -> dict[str, tuple[Lanes, bool]]:
    """The buffers of `scope` whose last axis is only ever indexed by lanes of one width.

    Each comes with such lanes, and with whether its loops differ in their counts, so that unused lanes must be kept.
    """
    uses: dict[str, list[Lanes | None]] = {buffer.name: [] for buffer in scope.buffers}
    for element, lanes in _elements(scope, buffers, ranges, None):
        if element.buffer in uses:
            others = Load(element.buffer, element.indices[:-1], element.dtype)
            fits = lanes and element.indices[-1:] == (var(lanes.name),) and lanes.name not in scalar.variables(others)
            uses[element.buffer].append(lanes if fits and element.dtype is not DType.BOOL else None)
    found = {}
    for name, used in uses.items():
        widths = {lanes.width if lanes else 0 for lanes in used}
        if len(widths) == 1 and 0 not in widths:
            found[name] = next(filter(None, used)), len({lanes.count for lanes in used if lanes}) > 1
    return found


def _elements(
    node: Node, buffers: Mapping[str, Buffer], ranges: Ranges, lanes: Lanes | None
) -> Iterator[tuple[Load, Lanes | None]]:
    yield from ((element, lanes) for element in (*reads(node), *writes(node)))
    if isinstance(node, Scope):
        buffers = {**buffers, **{buffer.name: buffer for buffer in node.buffers}}
    if isinstance(node, Tile):
        inside = dict(ranges)
        for loop in node.loops:
            inside[loop.name] = loop_interval(loop, inside)
        loop = next((x for x in node.loops if node.instruction and x.binding == LANES), node.loops[-1])
        ranges, lanes = inside, lanes_of(loop, node.body, buffers, inside)
    for child in children(node):
        yield from _elements(child, buffers, ranges, lanes)
