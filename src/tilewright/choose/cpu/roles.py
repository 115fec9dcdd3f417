"""The role of each loop in one stage's nest, as the steps so far have left it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.choose.cpu.estimate import Operand
from tilewright.core import scalar
from tilewright.core.affine import Affine, var
from tilewright.core.intervals import Ranges, interval, simplify
from tilewright.core.scalar import Expr, Load
from tilewright.core.sizes import symbols_of, usual
from tilewright.hardware.machine import Machine
from tilewright.kernel.reads import position_variables
from tilewright.steps.binding import Bind
from tilewright.steps.loops import Collapse, PeelLast, Split, trip_count
from tilewright.steps.ordering import Reorder
from tilewright.steps.scheduled import Scheduled
from tilewright.steps.step import Step, labels
from tilewright.tree.nodes import LANES, REGISTERS, Assign, Buffer, Loop, Node, Scope, Tile
from tilewright.tree.regions import ranges_inside, stride
from tilewright.tree.traversal import children, declarations, leaves

LANE = "lane"
FEW_VECTORS = 4
"""In a ragged block no longer than this, counting the lanes of every vector would cost as much as the work."""


@dataclass(frozen=True, slots=True)
class LoopRoles:
    scheduled: Scheduled
    label: str
    loops: tuple[Loop, ...]
    """The stage's own loops over its output."""
    steps: tuple[Loop, ...]
    """The loops of its reduction."""
    update: Assign | None
    store: Assign
    ranges: Ranges
    buffers: Mapping[str, Buffer]
    repeats: int
    """The iterations of the loops around it, which it shares with other stages."""
    fixed: tuple[str, ...] = ()
    """The loops that count as around it, even if it has them to itself."""

    def then(self, *steps: Step) -> LoopRoles:
        roles = classify(self.scheduled.then(*steps), self.label, self.fixed) if steps else self
        assert roles
        return roles

    def extent(self, loop: Loop) -> int:
        return loop.extent if loop.extent is not None else max(0, interval(trip_count(loop), self.ranges)[1])

    @property
    def extents(self) -> dict[str, int]:
        return {loop.name: self.extent(loop) for loop in self.loops + self.steps}

    @property
    def usual_extents(self) -> dict[str, int]:
        """Those that follow run-time sizes, at the usual sizes, which are often far below the largest."""
        loops = [loop for loop in self.loops + self.steps if symbols_of([loop.stop])]
        ranges = dict(self.ranges)
        ranges.update((x, (usual(x), usual(x))) for x in symbols_of(loop.stop for loop in loops))
        return {loop.name: max(1, interval(trip_count(loop), ranges)[1]) for loop in loops}

    def tensor_loads(self, expr: Expr) -> list[Load]:
        return [load for load in dict.fromkeys(scalar.loads(expr)) if self.buffers[load.buffer].level != REGISTERS]

    def is_constant(self, load: Load) -> bool:
        return self.buffers[load.buffer].constant

    def stride(self, load: Load, name: str) -> int | None:
        return stride(load, self.buffers[load.buffer], name, self.ranges)

    def operand(self, load: Load, machine: Machine, written: bool = False) -> Operand:
        """For the cost model. An axis that is indexed by digits of a collapsed loop stands for that loop."""
        buffer, own = self.buffers[load.buffer], self.extents
        indices: list[Affine] = []
        for index in buffer.stored.locate(load.indices):
            used = (index.variables if isinstance(index, Affine) else scalar.variables(index)) & own.keys()
            if isinstance(index, Affine) and all(index.coefficient(name) is not None for name in used):
                indices += [sum((var(name) * (index.coefficient(name) or 0) for name in used), Affine())] * bool(used)
            else:
                indices += [var(name) for name in sorted(used) if var(name) not in indices]
        constant = buffer.constant
        level = machine.weights_level() if constant and self.repeats == 1 else ""
        return Operand.of(load.buffer, indices or [Affine()], buffer.dtype.size, written, constant, level)


def classify(scheduled: Scheduled, label: str, fixed: tuple[str, ...] = ()) -> LoopRoles | None:
    """None if the stage has no iterations."""
    function = scheduled.function
    node: Node = function.body
    outer: list[Loop] = []
    if label not in labels(node):
        return None
    while labels(node) != {label} or (isinstance(node, Scope) and len(node.children) == 1):
        outer += node.loops if isinstance(node, Tile) else ()
        node = next(child for child in children(node) if label in labels(child))
    own = node.loops if isinstance(node, Tile) else ()
    statements = [(op, loops[len(own) :]) for op, loops in leaves(node) if isinstance(op, Assign)]
    update, steps = next(((op, loops) for op, loops in statements if op.combiner), (None, ()))
    outer += (loop for loop in own if loop.name in fixed)
    own, store = tuple(loop for loop in own if loop.name not in fixed), statements[-1][0]
    ranges = ranges_inside((*outer, *own, *steps), dict(function.symbols))
    repeats = math.prod(interval(trip_count(loop), ranges)[1] for loop in outer)
    return LoopRoles(scheduled, label, own, steps, update, store, ranges, declarations(function), repeats, fixed)


def can_collapse(roles: LoopRoles, outer: Loop, inner: Loop, loads: Iterable[Load], exprs: Iterable[Expr]) -> bool:
    """Whether every access walks straight on from the end of `inner` into the next iteration of `outer`."""
    if not inner.extent or outer.start.terms or {outer.name, inner.name} & position_variables(exprs):
        return False
    strides = ((roles.stride(load, outer.name), roles.stride(load, inner.name)) for load in loads)
    return all(near is not None and far == near * inner.extent for far, near in strides)


def storage_order(roles: LoopRoles, load: Load, loops: Iterable[Loop]) -> list[Loop]:
    """`loops`, with the one that walks `load` in the smallest steps last. A loop of at most one iteration is first."""
    located = roles.buffers[load.buffer].stored.locate(load.indices)
    uses = [simplify(i, roles.ranges).variables if isinstance(i, Affine) else scalar.variables(i) for i in located]

    def depth(loop: Loop) -> tuple[int, int]:
        if roles.extent(loop) <= 1:
            return -1, 0
        axis = max((position for position, names in enumerate(uses) if loop.name in names), default=len(uses))
        return axis, -abs(roles.stride(load, loop.name) or 0)

    return sorted(loops, key=depth)


def ordering(roles: LoopRoles, names: Sequence[str]) -> list[Step]:
    """The step that puts these loops in this order, unless they are in it."""
    present = [loop.name for loop in roles.loops + roles.steps if loop.name in names]
    return [] if present == list(names) else [Reorder(tuple(names), roles.label)]


def on_lanes(loop: str, lanes: int, label: str) -> list[Step]:
    return [Split(loop, lanes, loop, LANE, label), Bind(LANE, LANES, label)] if lanes > 1 else []


def masking_last(scheduled: Scheduled, loop: str, label: str, vectors: float) -> Scheduled:
    """Where a loop runs over many vectors and has a ragged end, only the last vector keeps its mask."""
    is_worth_code = vectors > FEW_VECTORS and scheduled.target.caches
    return (is_worth_code and scheduled.attempt(PeelLast(loop, label))) or scheduled


def collapsing(
    roles: LoopRoles, loops: list[Loop], loads: list[Load], exprs: list[Expr], ragged: bool = True
) -> list[Step]:
    """Orders `loops` as given, and joins the neighbours that can be joined. Without `ragged`, only constant ones."""
    steps = ordering(roles, [loop.name for loop in loops])
    name = loops[-1].name if loops else ""
    for outer, inner in reversed(list(itertools.pairwise(loops))):
        if (ragged or outer.extent) and can_collapse(roles, outer, inner, loads, exprs):
            steps.append(Collapse(outer.name, name, outer.name + name, roles.label))
            name = outer.name + name
        else:
            name = outer.name
    return steps
