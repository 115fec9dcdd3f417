"""Plans smaller workspaces for runs with smaller sizes.

Each class of sizes halves the limits of the one before. A tensor keeps its strides, so it then needs only the bytes up
to the last row that any layer can touch, and those are packed again.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.core import scalar
from tilewright.core.affine import Affine, Symbol
from tilewright.core.intervals import UNBOUNDED, Interval, Ranges, interval
from tilewright.core.scalar import Apply, Const, Expr, Load, Position
from tilewright.core.sizes import Derived, Dimension, symbols_of
from tilewright.hardware.target import MAX_ALIGNMENT
from tilewright.lower.allocate import block_of, workspace_of
from tilewright.tree.nodes import Assign, Buffer, Call, Function, Prefetch, Program
from tilewright.tree.packing import Reservation, extent, pack
from tilewright.tree.regions import ranges_inside
from tilewright.tree.traversal import expressions, leaves, size_symbols, walk

_HALVINGS = 5
_WORTHWHILE = 0.8
"""A class is kept if it needs at most this share of the next larger one's workspace."""
_MOST_LANES = 128
"""A vector may be loaded whole where only its first lanes are used."""


@dataclass(frozen=True, slots=True)
class SizeClass:
    limits: Mapping[str, int]
    """The most that each dimension can be."""
    offsets: Mapping[str, int]
    """The offset of each tensor in the workspace, by its name."""
    bytes: int


def size_classes(program: Program, dimensions: Sequence[Dimension]) -> tuple[SizeClass, ...]:
    """The smallest first. The last is what `allocate` has planned, and serves every size."""
    workspace = workspace_of(program)
    placed = {buffer.name: buffer.offset or 0 for buffer, _ in workspace.buffers}
    classes = [SizeClass({x: x.high for x in dimensions}, placed, workspace.bytes)]
    for halvings in range(1, _HALVINGS + 1) if dimensions and placed and not workspace.scratchpad_bytes else ():
        ranges: dict[str, Interval] = {x: (x.low, max(x.low, -(-x.high >> halvings))) for x in dimensions}
        used = _used_bytes(program, ranges)
        blocks = [
            Reservation(
                min(used.get(x.name, x.bytes), x.bytes), lifetime, block_of(x, lifetime, MAX_ALIGNMENT).alignment
            )
            for x, lifetime in workspace.buffers
        ]
        offsets = pack(blocks)
        if 0 < (needed := extent(blocks, offsets)) <= _WORTHWHILE * classes[-1].bytes:
            limits = {name: high for name, (_, high) in ranges.items()}
            classes.append(SizeClass(limits, dict(zip(placed, offsets, strict=True)), needed))
    return tuple(reversed(classes))


def _used_bytes(program: Program, ranges: Ranges) -> dict[str, int]:
    """For each buffer that is only passed to layers: how far from its start they can reach."""
    reaches = {function.name: _reaches(function, ranges) for function in program.functions}
    used: dict[str, int] = {}
    for call in (node for node in walk(program.entry.body) if isinstance(node, Call)):
        for argument, reach in zip(call.arguments, reaches[call.function], strict=True):
            used[argument] = max(used.get(argument, 0), reach)
    own = {x.buffer for node in walk(program.entry.body) for expr in expressions(node) for x in scalar.loads(expr)}
    return {name: reach for name, reach in used.items() if name not in own}


def _reaches(function: Function, dimensions: Ranges) -> list[int]:
    """The bytes that the function can touch of each parameter."""
    buffers = {buffer.name: buffer for buffer in function.parameters}
    sizes = dict(function.symbols)
    sizes.update((x, _range(x, dimensions)) for x in size_symbols(function.body))
    reach = dict.fromkeys(buffers, 0)
    for node, loops in leaves(function.body):
        if isinstance(node, Assign):
            ranges = ranges_inside(loops, sizes)
            for load in (x for expr in expressions(node) for x in scalar.loads(expr) if x.buffer in buffers):
                reach[load.buffer] = max(reach[load.buffer], _reach(buffers[load.buffer], load, ranges))
    others = (node for node in walk(function.body) if not isinstance(node, Assign | Prefetch))
    whole = {x.buffer for node in others for expr in expressions(node) for x in scalar.loads(expr)}
    return [x.bytes if x.name in whole or x.copies > 1 else reach[x.name] for x in function.parameters]


def _reach(buffer: Buffer, load: Load, ranges: Ranges) -> int:
    last = 0
    for axis, (index, length) in enumerate(zip(load.indices, buffer.shape, strict=True)):
        most = interval(index, ranges)[1] if isinstance(index, Affine) else _magnitude(index, ranges)
        most += _MOST_LANES if axis == len(buffer.shape) - 1 else 0
        last = last * length + max(min(most, length - 1), 0)
    return (last + 1) * buffer.dtype.size


def _magnitude(index: Expr, ranges: Ranges) -> int:
    """A bound on a subscript that is not affine. Those of a dense tensor multiply by run-time sizes."""
    match index:
        case Position(value):
            return max(map(abs, interval(value, ranges)))
        case Const(int(number)):
            return abs(number)
        case Apply("add" | "mul" as function, args):
            parts = [_magnitude(arg, ranges) for arg in args]
            return sum(parts) if function == "add" else math.prod(parts)
    return UNBOUNDED


def _range(symbol: Symbol, dimensions: Ranges) -> Interval:
    if not isinstance(symbol, Derived):
        return dimensions.get(symbol, (symbol.low, symbol.high))
    ranges: dict[str, Interval] = {x: _range(x, dimensions) for x in symbols_of(symbol.parts)}
    reaches = [max(map(abs, interval(part, ranges))) for part in symbol.parts]
    return symbol.low, min(reaches[0] if symbol.is_quotient else math.prod(reaches), symbol.high)
