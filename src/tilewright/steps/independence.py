"""A quick, conservative test that a loop's iterations touch different elements of whatever it writes.

It settles the rectangular nests of networks in microseconds. Where it cannot tell, users' nests go on to isl.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from tilewright.core.affine import Affine, atom_variables, linear, total
from tilewright.core.intervals import Ranges, interval, simplify
from tilewright.tree.nodes import Assign, Buffer, Call, Extern, Loop, Node, Require, may_reorder
from tilewright.tree.regions import Access, accesses, ranges_inside
from tilewright.tree.traversal import local_buffers, walk


def shared_writes(body: Node, loops: Sequence[Loop] = ()) -> dict[str, list[Access]]:
    """All accesses to the buffers that `body` writes and does not declare."""
    own = {buffer.name for buffer in local_buffers(body)}
    touched: dict[str, list[Access]] = defaultdict(list)
    for access in accesses(body, tuple(loops)):
        if access.element.buffer not in own:
            touched[access.element.buffer].append(access)
    return {name: found for name, found in touched.items() if any(access.is_write for access in found)}


def is_reduction(touched: Sequence[Access]) -> bool:
    """Whether the accesses are only those of one reduction step, whose order may change."""
    node = touched[0].node
    if not isinstance(node, Assign) or len(touched) != 2 or touched[1].node is not node or not node.combiner:
        return False
    return may_reorder(node.float_mode) or not node.target.dtype.is_float or node.combiner in ("min", "max")


def is_elementwise(touched: Sequence[Access]) -> bool:
    """Whether one injective statement, or copies of it, touches only the element that it writes."""
    owners = {
        x.node.label if isinstance(x.node, Assign) and x.node.injective and x.element == x.node.target else None
        for x in touched
    }
    return len(owners) == 1 and None not in owners


def carried_by(
    name: str,
    loops: Sequence[Loop],
    body: Node,
    ranges: Ranges,
    buffers: Mapping[str, Buffer],
    reductions: bool = False,
) -> str | None:
    """What may carry a dependence across the loop `name`, however `loops` are ordered around `body`.

    With `reductions`, a sum whose order may change does not count.
    """
    if any(isinstance(node, Call | Extern | Require) for node in walk(body)):
        return f"the loop {name} holds a call or a check"
    low, high = ranges_inside(loops, ranges)[name]
    if low >= high or next(loop for loop in loops if loop.name == name).extent == 1:
        return None
    for buffer, touched in shared_writes(body, loops).items():
        if is_elementwise(touched) or (reductions and is_reduction(touched)):
            continue
        if not _separates(name, touched, buffers[buffer], ranges):
            return f"iterations of {name} may touch the same element of {buffer}"
    return None


def _separates(name: str, touched: Sequence[Access], buffer: Buffer, ranges: Ranges) -> bool:
    inside = [ranges_inside(access.loops, ranges) for access in touched]
    for keys in zip(
        *(_keys(access, buffer, known) for access, known in zip(touched, inside, strict=True)), strict=True
    ):
        if _tells_apart(name, keys, inside, ranges):
            return True
    return False


def _keys(access: Access, buffer: Buffer, ranges: Ranges) -> Iterator[Affine]:
    """Numbers that are equal for accesses to one element: each subscript, and the offset within each inner axis."""
    indices = [index if isinstance(index, Affine) else None for index in access.element.indices]
    yield from (simplify(index or Affine(), ranges) for index in indices)
    layout = buffer.stored
    for start in range(len(layout.shape) - 1):
        located = list(zip(layout.locate(access.element.indices), layout.strides, strict=True))[start:]
        whole = all(isinstance(index, Affine) for index, _ in located)
        yield simplify(total(i * step for i, step in located if whole and isinstance(i, Affine)), ranges)


def _tells_apart(name: str, keys: Sequence[Affine], inside: Sequence[Ranges], outer: Ranges) -> bool:
    """Whether the loop is one digit of the key: what varies below it cannot reach it, nor it what varies above."""
    steps = {key.coefficient(name) for key in keys}
    step = abs(steps.pop() or 0) if len(steps) == 1 else 0
    if not step:
        return False
    fixed, spans, period = set(), [], 0
    for key, ranges in zip(keys, inside, strict=True):
        moving = [term for term in key.terms if term[0] != name and not atom_variables(term[0]) <= outer.keys()]
        fixed.add(tuple(term for term in key.terms if term[0] != name and term not in moving))
        spans.append(interval(linear((term for term in moving if abs(term[1]) <= step), key.offset), ranges))
        period = math.gcd(period, *(c for _, c in moving if abs(c) > step))
    below = max(high for _, high in spans) - min(low for low, _ in spans)
    low, high = inside[0][name]
    return len(fixed) == 1 and below < step and (period == 0 or step * (high - low) + below < period)
