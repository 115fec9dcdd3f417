"""What recipes need to know about the machine, and about one stage's nest as it now stands in the tree."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tilewright.core import scalar
from tilewright.core.affine import Affine, var
from tilewright.core.intervals import Ranges, interval, simplify
from tilewright.core.scalar import Expr, Holds, Load, Position
from tilewright.cost.nest import Estimate, Operand
from tilewright.hardware.machine import Machine
from tilewright.kernel.kernel import Variant
from tilewright.steps.loops import Collapse, Reorder, trip_count
from tilewright.steps.step import Step, apply_steps, labels
from tilewright.tree.nodes import REGISTERS, Assign, Buffer, Function, Loop, Node, Scope, Tile
from tilewright.tree.regions import ranges_inside
from tilewright.tree.traversal import children, declarations, leaves

LANE = "lane"


@dataclass(frozen=True, slots=True)
class Cost:
    """Predicted cycles."""

    cycles: float = 0
    compute: float = 0
    limits: Mapping[str, float] = field(default_factory=dict)

    @staticmethod
    def of(estimate: Estimate) -> Cost:
        return Cost(estimate.cycles, estimate.compute_cycles, {estimate.bottleneck: estimate.cycles})

    def __add__(self, other: Cost) -> Cost:
        limits = {
            name: self.limits.get(name, 0) + other.limits.get(name, 0) for name in {**self.limits, **other.limits}
        }
        return Cost(self.cycles + other.cycles, self.compute + other.compute, limits)

    def __mul__(self, times: float) -> Cost:
        return Cost(self.cycles * times, self.compute * times, {name: x * times for name, x in self.limits.items()})

    @property
    def bottleneck(self) -> str:
        return max(self.limits, key=self.limits.__getitem__, default="")


@dataclass(frozen=True, slots=True)
class Outcome:
    """A function after a recipe, with the cost of one execution of the stage's own loops."""

    function: Function
    cost: Cost
    description: str = ""
    variants: Mapping[Variant, float] = field(default_factory=dict)
    """The best few register tiles, with their cycles relative to the best."""


@dataclass(frozen=True, slots=True)
class Anatomy:
    label: str
    loops: tuple[Loop, ...]
    """The stage's own loops over its output."""
    steps: tuple[Loop, ...]
    """Those of its reduction."""
    update: Assign | None
    store: Assign
    ranges: Ranges
    buffers: Mapping[str, Buffer]
    repeats: int
    """The iterations of the loops around it, which it shares with other stages."""

    def extent(self, loop: Loop) -> int:
        return max(0, interval(trip_count(loop), self.ranges)[1])

    @property
    def extents(self) -> dict[str, int]:
        return {loop.name: self.extent(loop) for loop in self.loops + self.steps}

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


def stride(load: Load, buffer: Buffer, name: str, ranges: Ranges) -> int | None:
    """The elements between the accesses of neighbouring iterations, or None if that is not constant."""
    if any(name in scalar.variables(index) for index in scalar.children(load)):
        return None
    return simplify(buffer.stored.address(load.indices), ranges).coefficient(name)


def position_variables(exprs: Iterable[Expr]) -> frozenset[str]:
    """The loops whose values the expressions test or compute with."""
    parts = (part for expr in exprs for part in scalar.walk(expr) if isinstance(part, Holds | Position))
    return frozenset().union(*map(scalar.variables, parts))


def dissect(function: Function, label: str) -> Anatomy | None:
    """None if the stage has no iterations."""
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
    ranges = ranges_inside((*outer, *own, *steps), dict(function.symbols))
    repeats = math.prod(interval(trip_count(loop), ranges)[1] for loop in outer)
    return Anatomy(label, own, steps, update, statements[-1][0], ranges, declarations(function), repeats)


def can_collapse(anatomy: Anatomy, outer: Loop, inner: Loop, loads: Iterable[Load], exprs: Iterable[Expr]) -> bool:
    """Whether every access walks straight on from the end of `inner` into the next iteration of `outer`."""
    if not inner.extent or outer.start.terms or {outer.name, inner.name} & position_variables(exprs):
        return False
    strides = ((anatomy.stride(load, outer.name), anatomy.stride(load, inner.name)) for load in loads)
    return all(near is not None and far == near * inner.extent for far, near in strides)


def storage_order(anatomy: Anatomy, load: Load, loops: Iterable[Loop]) -> list[Loop]:
    """`loops`, with the one that walks `load` in the smallest steps last."""
    located = anatomy.buffers[load.buffer].stored.locate(load.indices)
    uses = [simplify(i, anatomy.ranges).variables if isinstance(i, Affine) else scalar.variables(i) for i in located]

    def depth(loop: Loop) -> tuple[int, int]:
        axis = max((position for position, names in enumerate(uses) if loop.name in names), default=len(uses))
        return axis, -abs(anatomy.stride(load, loop.name) or 0)

    return sorted(loops, key=depth)


def apply(function: Function, label: str, steps: Iterable[Step]) -> tuple[Function, Anatomy]:
    function = apply_steps(function, steps)
    anatomy = dissect(function, label)
    assert anatomy
    return function, anatomy


def collapsing(
    anatomy: Anatomy, loops: list[Loop], loads: list[Load], exprs: list[Expr], ragged: bool = True
) -> list[Step]:
    """Orders `loops` as given, and joins the neighbours that can be joined. Without `ragged`, only constant ones."""
    steps: list[Step] = [Reorder(tuple(loop.name for loop in loops), anatomy.label)] if len(loops) > 1 else []
    name = loops[-1].name if loops else ""
    for outer, inner in reversed(list(itertools.pairwise(loops))):
        if (ragged or outer.extent) and can_collapse(anatomy, outer, inner, loads, exprs):
            steps.append(Collapse(outer.name, name, outer.name + name, anatomy.label))
            name = outer.name + name
        else:
            name = outer.name
    return steps
