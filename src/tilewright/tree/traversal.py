"""Walking and rebuilding trees."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, Symbol
from tilewright.core.checks import has_checks
from tilewright.core.scalar import Expr, Load, Position
from tilewright.core.sizes import is_fixed, largest_shape
from tilewright.tree.nodes import (
    Assign,
    Block,
    Buffer,
    Call,
    Extern,
    Function,
    Loop,
    Node,
    Op,
    Prefetch,
    Require,
    Scope,
    SetSize,
    StartCopy,
    Tile,
)


def children(node: Node) -> tuple[Node, ...]:
    if isinstance(node, (Tile, Block)):
        return (node.body,)
    return node.children if isinstance(node, Scope) else ()


def map_children(node: Node, change: Callable[[Node], Node]) -> Node:
    if isinstance(node, (Tile, Block)):
        return replace(node, body=change(node.body))
    return replace(node, children=tuple(map(change, node.children))) if isinstance(node, Scope) else node


def walk(node: Node) -> Iterator[Node]:
    """Every node, in program order, parents first."""
    pending = [node]
    while pending:
        yield (current := pending.pop())
        pending += children(current)[::-1]


def rewrite(node: Node, rule: Callable[[Node], Node]) -> Node:
    """Applies `rule` to every node, children first."""
    return rule(map_children(node, lambda child: rewrite(child, rule)))


def leaves(node: Node, loops: tuple[Loop, ...] = ()) -> Iterator[tuple[Op, tuple[Loop, ...]]]:
    """Every operation with the loops around it, outermost first."""
    if isinstance(node, Tile):
        yield from leaves(node.body, loops + node.loops)
    elif isinstance(node, Scope | Block):
        for child in children(node):
            yield from leaves(child, loops)
    else:
        yield node, loops


def expressions(node: Node) -> tuple[Expr, ...]:
    """The expressions that the node itself holds, not its children's."""
    match node:
        case Assign():
            return node.target, node.value
        case Tile():
            return ()
        case Scope():
            return () if node.guard is None else (node.guard,)
        case Extern():
            return *node.reads, *node.writes, *node.scalars
        case Require():
            return (node.condition,)
        case SetSize():
            return (node.value,)
        case Prefetch():
            return (node.element,)
        case StartCopy():
            return node.target, node.source, Position(node.run), *(Position(stride.count) for stride in node.strides)
        case Block():
            return tuple(index.value for index in node.indices)
    return ()


def writes(node: Node) -> tuple[Load, ...]:
    """What the node itself writes. What a `Call` writes is known from its function."""
    if isinstance(node, (Assign, StartCopy)):
        return (node.target,)
    return node.writes if isinstance(node, Extern) else ()


def reads(node: Node) -> list[Load]:
    """What the node itself reads, which includes the target of a reduction step."""
    match node:
        case Assign():
            sources = [node.value, *((node.target,) if node.combiner else scalar.children(node.target))]
        case Extern():
            sources = [*node.reads, *node.scalars, *(part for out in node.writes for part in scalar.children(out))]
        case Prefetch():
            sources = []
        case StartCopy():
            sources = [node.source]
        case _:
            sources = list(expressions(node))
    return [load for source in sources for load in scalar.loads(source)]


def written_buffers(node: Node) -> set[str]:
    return {load.buffer for part in walk(node) for load in writes(part)}


def read_buffers(node: Node) -> set[str]:
    return {load.buffer for part in walk(node) for load in reads(part)}


def free_variables(node: Node) -> set[str]:
    """The variables that the subtree uses and does not bind."""
    used = {name for expr in expressions(node) for name in scalar.variables(expr)}.union(
        *map(free_variables, children(node))
    )
    for loop in reversed(node.loops) if isinstance(node, Tile) else ():
        used = used - {loop.name} | loop.start.variables | loop.stop.variables
    return used - {index.name for index in node.indices} if isinstance(node, Block) else used


def size_symbols(node: Node) -> list[Symbol]:
    """The run-time sizes that the subtree names."""
    return sorted(name for name in free_variables(node) if isinstance(name, Symbol))


def with_bounded_buffers(function: Function) -> Function:
    """The function with room for the largest sizes in each buffer. Only its loops then follow the actual sizes."""

    def bounded(buffers: tuple[Buffer, ...]) -> tuple[Buffer, ...]:
        return tuple(x if is_fixed(x.shape) else replace(x, shape=largest_shape(x.shape)) for x in buffers)

    def rule(node: Node) -> Node:
        return replace(node, buffers=bounded(node.buffers)) if isinstance(node, Scope) and node.buffers else node

    return replace(function, parameters=bounded(function.parameters), body=rewrite(function.body, rule))


def local_buffers(node: Node) -> list[Buffer]:
    return [buffer for part in walk(node) if isinstance(part, Scope) for buffer in part.buffers]


def declarations(function: Function) -> dict[str, Buffer]:
    """Parameters and local buffers by name. Sibling scopes may repeat a name; the last one is given."""
    return {buffer.name: buffer for buffer in (*function.parameters, *local_buffers(function.body))}


def map_own_expressions(node: Node, change: Callable[[Expr], Expr]) -> Node:
    """Applies `change` to the expressions that the node itself holds. It must turn a target into a `Load`."""
    if not expressions(node):
        return node

    def element(load: Load) -> Load:
        changed = change(load)
        assert isinstance(changed, Load)
        return changed

    def count(index: Affine) -> Affine:
        changed = change(Position(index))
        assert isinstance(changed, Position)
        return changed.index

    match node:
        case Assign():
            return replace(node, target=element(node.target), value=change(node.value))
        case Extern():
            sources, targets = tuple(map(element, node.reads)), tuple(map(element, node.writes))
            return replace(node, reads=sources, writes=targets, scalars=tuple(map(change, node.scalars)))
        case Require():
            return replace(node, condition=change(node.condition))
        case SetSize():
            return replace(node, value=change(node.value))
        case Prefetch():
            return Prefetch(element(node.element), count(node.ahead))
        case StartCopy():
            strides = tuple(replace(stride, count=count(stride.count)) for stride in node.strides)
            return StartCopy(element(node.target), element(node.source), count(node.run), strides, node.channel)
        case Scope(guard=Expr() as guard):
            return replace(node, guard=change(guard))
        case Block():
            return replace(node, indices=tuple(replace(x, value=change(x.value)) for x in node.indices))
    return node


def map_loads(node: Node, change: Callable[[Load], Expr]) -> Node:
    """Applies `change` to every element that the subtree reads or writes."""

    def in_expression(expr: Expr) -> Expr:
        return scalar.rewrite(expr, lambda part: change(part) if isinstance(part, Load) else part)

    return rewrite(node, lambda part: map_own_expressions(part, in_expression))


def substitute(node: Node, values: Mapping[str, Affine]) -> Node:
    """Replaces variables in every bound, subscript and guard of the subtree."""

    def rule(part: Node) -> Node:
        if isinstance(part, Tile):
            loops = (replace(x, start=x.start.substitute(values), stop=x.stop.substitute(values)) for x in part.loops)
            return replace(part, loops=tuple(loops))
        if isinstance(part, Assign) and part.instance:
            part = replace(part, instance=tuple(index.substitute(values) for index in part.instance))
        return map_own_expressions(part, lambda expr: scalar.substitute(expr, values))

    return rewrite(node, rule)


def rename_buffers(node: Node, names: Mapping[str, str]) -> Node:
    def rule(part: Node) -> Node:
        if isinstance(part, Scope):
            return replace(part, buffers=tuple(replace(b, name=names.get(b.name, b.name)) for b in part.buffers))
        if isinstance(part, Call):
            return replace(part, arguments=tuple(names.get(name, name) for name in part.arguments))
        return part

    return rewrite(map_loads(node, lambda load: replace(load, buffer=names.get(load.buffer, load.buffer))), rule)


def can_fail(node: Node) -> bool:
    """Whether a check in the subtree can end the run with an error."""
    if any(isinstance(part, Require) or any(map(has_checks, expressions(part))) for part in walk(node)):
        return True
    return any(isinstance(x, Block) and any(b.is_on_heap for b in local_buffers(x)) for x in walk(node))
