"""A tree as the cost model reads it: every node with its level and outer loops, and every access beneath it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, range_length, var
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.names import Namer
from tilewright.core.scalar import Apply, Const
from tilewright.cost.subscripts import linearized
from tilewright.cost.tally import UnitLoop, UnitLoops
from tilewright.hardware.machine import Machine, role_of
from tilewright.tree.formula import identity
from tilewright.tree.nodes import REGISTERS, Assign, Buffer, Call, Extern, Function, Node, Prefetch, Scope, Tile
from tilewright.tree.traversal import expressions, walk


@dataclass(frozen=True, slots=True, eq=False)
class Use:
    """One statement's access to one element of a tensor."""

    tensor: Buffer
    statement: str
    subscripts: tuple[Affine, ...]
    written: bool
    accumulated: bool
    loops: UnitLoops
    levels: tuple[int, ...]
    """Those that hold the tensor for it, outermost first. The first is the tensor's home."""
    declared: int
    """How many of the loops are outside the tensor's scope, so that each of their iterations has a new one."""
    shareable: frozenset[str]
    """The spatial loops that can multicast it, or sum it."""


@dataclass(frozen=True, slots=True, eq=False)
class Outline:
    node: Node
    level: int
    """A statement is one past the last level."""
    loops: UnitLoops
    """Those outside the node."""
    children: tuple[Outline, ...]
    uses: tuple[Use, ...]
    own: UnitLoops = ()
    """A tile's loops."""

    def walk(self) -> Iterator[Outline]:
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def where(self) -> str:
        """The place of the node in the mapping's file, or else of the statement beneath it."""
        if isinstance(self.node, Tile | Scope) and self.node.note:
            return self.node.note
        return f"statement {self.uses[0].statement}" if self.uses else ""


@dataclass(frozen=True, slots=True)
class _Context:
    tensors: Mapping[str, tuple[Buffer, int, int]]
    """With each one's home and the depth of its declaration."""
    level: int = 0
    loops: UnitLoops = ()
    values: Mapping[str, Affine] = field(default_factory=dict)
    bypassed: frozenset[tuple[int, str]] = frozenset()
    shareable: frozenset[str] = frozenset()


def outline(function: Function, machine: Machine) -> Outline:
    """Statements that only set an accumulator to zero are left out: hardware starts a sum for nothing."""
    if function.symbols:
        raise TilewrightError(
            f"the cost of {function.name} depends on {function.symbols[0][0]}, known only at run time"
        )
    starts = {
        (node.target.buffer, identity(node.combiner, node.target.dtype))
        for node in walk(function.body)
        if isinstance(node, Assign) and node.combiner
    }

    def visit(node: Node, context: _Context, names: Namer) -> Outline | None:
        match node:
            case Tile():
                return visit_tile(node, context, names)
            case Scope():
                return visit_scope(node, context, names)
            case Call() | Extern():
                raise TilewrightError("outside code cannot be costed", node.origin[0] if node.origin else function.name)
            case Prefetch():
                return None
            case Assign(target, Const() as value, "") if (target.buffer, value) in starts:
                return None
        return Outline(node, len(machine.levels), context.loops, (), _uses(node, context, machine))

    def visit_tile(tile: Tile, context: _Context, names: Namer) -> Outline | None:
        level = max(context.level, machine.level(tile.level, tile.note) if tile.level else 0)
        values, own = dict(context.values), []
        for loop in tile.loops:
            start, stop, name = loop.start.substitute(values), loop.stop.substitute(values), names(loop.name)
            values[loop.name] = var(name)
            if loop.extent == 1 and all(isinstance(atom, str) for atom, _ in start.terms):
                values[loop.name] = start
                continue
            if loop.step != 1 or all(isinstance(atom, str) for atom, _ in start.terms):
                values[loop.name] = start + var(name) * loop.step
                start, stop = affine(0), range_length(start, stop, loop.step)
            own.append(UnitLoop(name, start, stop, level, loop.binding))
        bypassed = context.bypassed | {(level, tensor) for tensor in tile.bypass}
        shares = tile.multicast and machine.levels[level].multicast
        shareable = context.shareable | {loop.name for loop in own if loop.binding and shares}
        body = visit(
            tile.body, _Context(context.tensors, level, (*context.loops, *own), values, bypassed, shareable), names
        )
        return body and Outline(tile, level, context.loops, (body,), body.uses, tuple(own))

    def visit_scope(scope: Scope, context: _Context, names: Namer) -> Outline | None:
        level = max(context.level, machine.level(scope.level, scope.note) if scope.level else 0)
        tensors = dict(context.tensors)
        for buffer in scope.buffers:
            tensors[buffer.name] = buffer, max(level, home_of(buffer, machine)), len(context.loops)
        inside = replace(context, tensors=tensors, level=level)
        # Children that share no loop and no level are counted apart, so their loops may have the same names.
        is_apart = not context.loops and not level
        children = tuple(filter(None, (visit(x, inside, Namer() if is_apart else names) for x in scope.children)))
        if len(children) == 1 and not scope.buffers and not scope.level:
            return children[0]
        uses = tuple(use for child in children for use in child.uses)
        return Outline(scope, level, context.loops, children, uses) if children else None

    parameters = {buffer.name: (buffer, home_of(buffer, machine), 0) for buffer in function.parameters}
    root = visit(function.body, _Context(parameters), Namer())
    return root or Outline(Scope(()), 0, (), (), ())


def home_of(buffer: Buffer, machine: Machine) -> int:
    if buffer.level == REGISTERS and machine.find(REGISTERS) is None:
        return len(machine.levels) - 1
    return machine.level(buffer.level) if buffer.level else 0


def _uses(node: Node, context: _Context, machine: Machine) -> tuple[Use, ...]:
    target = node.target if isinstance(node, Assign) else None
    sources = [node.value, *scalar.children(node.target)] if isinstance(node, Assign) else expressions(node)
    read = list(dict.fromkeys(load for source in sources for load in scalar.loads(source)))
    uses = []
    for load, written in [*((load, False) for load in read), *([(target, True)] if target else [])]:
        buffer, home, declared = context.tensors[load.buffer]
        role = role_of(buffer.name, target.buffer if target else "", (x.buffer for x in read))
        inner = [
            level
            for level in range(home + 1, len(machine.levels))
            if machine.can_keep(level, buffer.name, role) and (level, buffer.name) not in context.bypassed
        ]
        indices = [
            index.substitute(context.values) if isinstance(index, Affine) else scalar.substitute(index, context.values)
            for index in load.indices
        ]
        uses.append(
            Use(
                buffer,
                label_of(node),
                linearized(indices),
                written,
                written and isinstance(node, Assign) and bool(node.combiner),
                context.loops,
                (home, *inner),
                declared,
                context.shareable.difference(loop.name for loop in context.loops[:declared]),
            )
        )
    return tuple(uses)


def label_of(node: Node) -> str:
    return node.label or node.target.buffer if isinstance(node, Assign) else "check"


def functions_of(node: Node) -> set[str]:
    return {part.function for expr in expressions(node) for part in scalar.walk(expr) if isinstance(part, Apply)}


def divided_level(site: Outline, machine: Machine) -> int:
    """The first level of which each child of a parallel or pipelined scope has its own instances."""
    spatial = [loop.level for part in site.walk() for loop in part.own if loop.binding]
    arrays = [level for level in range(site.level, len(machine.levels)) if machine.arrays[level]]
    return min(spatial or arrays, default=site.level) + 1
