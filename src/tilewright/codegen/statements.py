"""Prints the nodes of a tree as C++ statements."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from tilewright.codegen.assignments import scalar_assign, vector_assign
from tilewright.codegen.checks import (
    SHARED_STATUS,
    Failure,
    check_lines,
    deferred_check,
    gains_from_fours,
    heap_lines,
    requirement,
)
from tilewright.codegen.control import INDENT, Jumps, block_lines
from tilewright.codegen.copies import copy_statement
from tilewright.codegen.cortex_m import saves_flash, scalar_lanes
from tilewright.codegen.expressions import (
    ATOM,
    Context,
    element,
    expression,
)
from tilewright.codegen.instructions import instruction_call
from tilewright.codegen.spelling import comment, wrap_line
from tilewright.codegen.templates import share_bodies
from tilewright.codegen.variables import is_used, name_indices, used_definitions
from tilewright.codegen.vectors import lanes_of, vector_arrays
from tilewright.core import scalar
from tilewright.core.affine import Affine, Max, Min
from tilewright.core.checks import checks_of, without_checks
from tilewright.core.names import Namer
from tilewright.core.scalar import Expr, Holds, Load
from tilewright.tree.blocks import has_blocks
from tilewright.tree.nodes import (
    CORES,
    LANES,
    Assign,
    Barrier,
    Block,
    Buffer,
    Call,
    Extern,
    Leave,
    Loop,
    Node,
    Prefetch,
    Require,
    Scope,
    SetSize,
    StartCopy,
    Tile,
    WaitForCopies,
)
from tilewright.tree.regions import loop_interval
from tilewright.tree.traversal import can_fail, leaves, read_buffers, walk, written_buffers

SHORT_LOOP = 128
LONG_BOUND = 32
"""A loop bound with a minimum or maximum, of more characters than this, gets a name."""


def _fails_in_threads(node: Node) -> bool:
    return isinstance(node, Tile) and any(loop.binding == CORES for loop in node.loops) and can_fail(node)


@dataclass(frozen=True, slots=True)
class StatementPrinter:
    namer: Namer
    status: Callable[[Require], int]
    call: Callable[[Call, Context], list[str]] | None = None
    """Prints a call of a layer, which only the entry function has."""
    shares_bodies: bool = True
    """Whether the versions of a tile are printed as calls of one body."""
    jumps: Jumps = field(default_factory=Jumps)
    failure: Failure = field(default_factory=Failure)

    def function_body(self, body: Node, context: Context) -> Iterator[str]:
        """The lines between a function's braces, with the return of its status if it can fail."""
        if any(map(_fails_in_threads, walk(body))):
            yield f"{INDENT}tw::Checks {SHARED_STATUS};"
        yield from self.lines(body, context, INDENT, True)
        if can_fail(body):
            yield f"{INDENT}return TW_OK;"

    def lines(self, node: Node, context: Context, indent: str, own_block: bool = False) -> Iterator[str]:
        """`own_block` says that the node is alone between braces, so its variables need no more."""
        match node:
            case Tile():
                yield from comment(node.note, indent)
                yield from self._loops(node, node.loops, context, indent)
            case Scope():
                yield from self._scope(node, context, indent, own_block)
            case Block():
                yield from self._data_block(node, context, indent, own_block)
            case _:
                yield from (part for line in self._leaf(node, context) for part in wrap_line(indent + line))

    def _leaf(self, node: Node, context: Context) -> list[str]:
        match node:
            case Assign():
                return self._assign(node, context)
            case Leave():
                return [self.jumps.statement(node)]
            case Call() if self.call:
                return self.call(node, context)
            case Call(tile, arguments):  # Within a layer, only the shared body of a tile is called.
                return [f"{tile}({', '.join(arguments)});"]
            case Extern(routine, sources, targets, scalars):
                context.headers.update(filter(None, [routine.header]))
                pointers = [f"&{element(load, context)}" for load in (*sources, *targets)]
                rest = [
                    *(expression(x, context).text for x in scalars),
                    *(["context"] if routine.takes_context else []),
                ]
                return [f"{routine.symbol}({', '.join(pointers + rest)});"]
            case Require(condition):
                return [f"if (!{expression(condition, context).within(ATOM)}) return {self.status(node)};"]
            case SetSize(size, value):
                return [f"{context.name(size)} = {expression(value, context).text};"]
            case Prefetch(load, ahead):
                return [f"{context.dialect.library}prefetch({element(load, context)}, {context.index(ahead)});"]
            case StartCopy() | WaitForCopies():
                return [copy_statement(node, context)]
        raise TypeError(f"cannot print {node!r}")

    def _loops(self, tile: Tile, loops: Sequence[Loop], context: Context, indent: str) -> Iterator[str]:
        if tile.instruction and loops == tile.loops and (call := instruction_call(tile, context)):
            yield from wrap_line(indent + call)
            return
        loop, rest = loops[0], loops[1:]
        inside = replace(context, ranges={**context.ranges, loop.name: loop_interval(loop, context.ranges)})
        if not rest and (lanes := lanes_of(loop, tile.body, context.buffers, inside.ranges)):
            name = ""
            if len(count := context.index(lanes.count)) > LONG_BOUND // 2 and isinstance(tile.body, Assign):
                inside = replace(inside, named_count=(name := self.namer.local("count")))
            body = list(self.lines(tile.body, replace(inside, lanes=lanes), indent))
            # A statement that touches only registers does not use the count.
            if name and is_used(name, body):
                yield from wrap_line(f"{indent}const int {name} = {count};")
            yield from body
            return
        if loop.binding == CORES:
            context.headers.add("threads.h")
            opening, closing = context.dialect.parallel_loop(context.name(loop.name), loop.extent or 1)
            yield indent + opening
            yield from replace(self, failure=Failure(in_thread=True))._body(tile, rest, inside, indent + INDENT)
            yield indent + closing
            if can_fail(tile):
                yield f"{indent}if ({SHARED_STATUS}.status()) return {SHARED_STATUS}.status();"
            return
        bounds = []
        for bound, suffix in ((loop.start, "start"), (loop.stop, "stop")):
            text = context.index(bound)
            if len(text) > LONG_BOUND and any(isinstance(atom, Min | Max) for atom, _ in bound.terms):
                name = self.namer.local(f"{context.name(loop.name)}_{suffix}")
                yield from wrap_line(f"{indent}const {context.dialect.index} {name} = {text};")
                text = name
            bounds.append(text)
        condition = ""
        if not rest and (flag := _while_flag(loop, tile.body)):
            assert isinstance(tile.body, Scope)
            condition, tile = f" && {element(flag, context)}", replace(tile, body=replace(tile.body, guard=None))
        name = context.name(loop.name)
        advance = {1: f"++{name}", -1: f"--{name}"}.get(loop.step, f"{name} {'+-'[loop.step < 0]}= {abs(loop.step)}")
        if bounds == ["0", "2"] and not loop.unroll and saves_flash(tile.body):
            bounds[1] = "tw::two()"
        test = f"{name} {'<>'[loop.step < 0]} {bounds[1]}{condition}"
        pragma = "TW_UNROLL " if loop.unroll else "TW_ROLLED " if _steps_a_tile(loop, rest, tile.body) else ""
        if not pragma and not rest and gains_from_fours(loop, tile.body, context):
            context.headers.update(["checks.h"] if (pragma := context.dialect.in_fours) else [])
        elif not pragma and len(rest) == 1 and rest[0].binding and loop.extent is None and _is_short_stencil(tile.body):
            pragma = context.dialect.stencil_in_fours
        head = f"{indent}{pragma}for ({context.dialect.index} {name} = {bounds[0]}; {test}; {advance})"
        printer, deferred = replace(self, jumps=self.jumps.in_loop(tile)), None if rest else deferred_check(tile.body)
        if deferred:
            printer = replace(printer, failure=Failure(flag=self.namer("failed")))
            yield f"{indent}int {printer.failure.flag} = 0;"
        body = list(printer._body(tile, rest, inside, indent + INDENT))
        if (
            len(body) == 1
            and len(head) + len(body[0].strip()) < 100
            and body[0].endswith(";")
            and "for (" not in body[0]
        ):
            yield f"{head} {body[0].strip()}"
        else:
            yield from (f"{head} {{", *body, f"{indent}}}")
        if deferred:
            yield indent + self.failure.when(printer.failure.flag, self.status(requirement(deferred)))

    def _data_block(self, block: Block, context: Context, indent: str, own_block: bool) -> Iterator[str]:
        def lines(node: Node, jumps: Jumps, indent: str, own_block: bool) -> Iterator[str]:
            return replace(self, jumps=jumps).lines(node, context, indent, own_block)

        if not block.indices:
            label = self.namer(f"after_{block.label}") if block.label else ""
            yield from block_lines(block, label, self.jumps, context, indent, lines)
            return
        inner = indent if own_block else indent + INDENT
        printed = list(self._data_block(replace(block, indices=()), context, inner, True))
        for index in reversed(block.indices):
            checks, known = self._checks([index.value], context)
            name, value = context.name(index.name), expression(without_checks(index.value), known).text
            unused = "" if is_used(name, printed) else context.dialect.unused
            kind = context.dialect.index
            own = [*checks, f"{unused}const {kind} {name} = ({kind})({value});"]
            printed[:0] = (part for line in own for part in wrap_line(inner + line))
        yield from printed if own_block else (f"{indent}{{", *printed, f"{indent}}}")

    def _checks(self, exprs: Sequence[Expr], context: Context) -> tuple[list[str], Context]:
        """The lines before a statement whose value is the first of `exprs`, and the context for that value."""
        checks = list(dict.fromkeys(check for expr in exprs for check in checks_of(expr)))
        value = without_checks(exprs[0]) if checks else exprs[0]
        return check_lines(checks, value, context, self.namer.local, self.status, self.failure)

    def _body(self, tile: Tile, rest: Sequence[Loop], context: Context, indent: str) -> Iterator[str]:
        with self.namer.block():
            named, context = name_indices(tile.loops[-len(rest) - 1].name, rest, tile.body, context, self.namer.local)
            body = list(
                self._loops(tile, rest, context, indent) if rest else self.lines(tile.body, context, indent, True)
            )
        yield from (indent + line for line in used_definitions(named, body))
        yield from body

    def _scope(self, scope: Scope, context: Context, indent: str, own_block: bool) -> Iterator[str]:
        yield from comment(scope.note, indent)
        if scope.guard is not None:
            yield from wrap_line(f"{indent}if ({expression(scope.guard, context).text}) {{")
        elif scope.buffers and not own_block and not context.handles:
            yield f"{indent}{{"
        else:
            yield from self._contents(scope, context, indent)
            return
        yield from self._contents(scope, context, indent + INDENT)
        yield f"{indent}}}"

    def _contents(self, scope: Scope, context: Context, indent: str) -> Iterator[str]:
        context = context.under(scope.guard)
        if scope.buffers and not context.handles:
            buffers = {**context.buffers, **{buffer.name: buffer for buffer in scope.buffers}}
            arrays = vector_arrays(scope, buffers, context.ranges)
            context = replace(context, buffers=buffers, vector_arrays={**context.vector_arrays, **arrays})
            if in_scalars := scalar_lanes(scope, arrays):
                context.headers.add("dot_cortex_m.h")
                context = replace(context, scalar_lanes=context.scalar_lanes | in_scalars)
            used = read_buffers(scope)
            for buffer in scope.buffers:
                if buffer.is_on_heap:
                    yield from (
                        indent + line
                        for line in heap_lines(buffer, context, self.namer.local, self.status, self.failure)
                    )
                    continue
                unused = "" if buffer.name in used else context.dialect.unused
                yield f"{indent}{unused}{_declaration(buffer, scope, context)};"
        previous: Node | None = None
        pending: list[str] = []
        definitions: dict[int, list[str]] = {}
        children = scope.children
        if self.shares_bodies and not context.handles and not _may_jump(children):
            definitions, children = share_bodies(children, context, indent, self.namer, self._block)
        for position, child in enumerate(children):
            if pending and isinstance(child, Scope) and _is_else(previous, child) and position not in definitions:
                pending[-1] += " else {"
                pending += [*self._contents(child, context, indent + INDENT), f"{indent}}}"]
                previous = None  # An `else` cannot have one of its own.
            else:
                yield from (*pending, *definitions.get(position, ()))
                pending = list(self.lines(child, context, indent, len(scope.children) == 1 and not scope.buffers))
                previous = child
        yield from pending

    def _block(self, scope: Scope, context: Context, indent: str, shares_bodies: bool) -> list[str]:
        """The lines of a scope that stands between braces at `indent`."""
        with self.namer.block():
            return list(replace(self, shares_bodies=shares_bodies)._contents(scope, context, indent + INDENT))

    def _assign(self, node: Assign, context: Context) -> list[str]:
        lines, context = self._checks([node.value, node.target], context)
        if can_fail(node):
            node = replace(
                node, target=replace(node.target, indices=_unchecked(node.target)), value=without_checks(node.value)
            )
        return [*lines, vector_assign(node, context) if context.lanes else scalar_assign(node, context)]


def _unchecked(element: Load) -> tuple[Affine | Expr, ...]:
    return tuple(without_checks(index) if isinstance(index, Expr) else index for index in element.indices)


def _may_jump(children: Sequence[Node]) -> bool:
    """Whether the versions of a tile may leave early, which they could not do from inside a lambda."""
    versions = [child for child in children if isinstance(child, Scope) and child.guard is not None]
    return len(versions) > 1 and any(can_fail(version) or has_blocks(version) for version in versions)


def _while_flag(loop: Loop, body: Node) -> Load | None:
    """The guard around a whole loop body, if it is one flag: once that is false, no later iteration can set it."""
    guard = body.guard if isinstance(body, Scope) else None
    return guard if isinstance(guard, Load) and loop.name not in scalar.variables(guard) else None


def _steps_a_tile(loop: Loop, rest: Sequence[Loop], body: Node) -> bool:
    """Whether a short loop runs over a register tile. A compiler that unrolled it too would run out of registers."""
    if saves_flash(body):
        return True
    operations = list(leaves(body, tuple(rest)))
    if any(isinstance(op, Barrier) for op, _ in operations):  # It steps through the tiles in a GPU's shared memory.
        return True
    statements = [(op, loops) for op, loops in operations if isinstance(op, Assign)]
    reduces = bool(statements and statements[-1][0].combiner)
    reduces &= all(loops and all(x.unroll or x.binding for x in loops[:-1]) for _, loops in statements)
    return reduces and any(x.unroll for _, loops in statements for x in loops) and (loop.extent or 0) <= SHORT_LOOP


def _is_short_stencil(body: Node) -> bool:
    if not isinstance(body, Assign) or body.combiner or scalar.instruction_count(body.value) > 3:
        return False
    reads = set(scalar.loads(body.value))
    return len({load.buffer for load in reads}) < len(reads)


def _is_else(previous: Node | None, scope: Scope) -> bool:
    if not isinstance(previous, Scope) or previous.guard is None or scope.note:
        return False
    match previous.guard, scope.guard:
        case Holds((first,)), Holds((second,)):
            return first + second == Affine((), -1)
        case condition, scalar.Apply("not", (negated,)):
            changed = written_buffers(previous) & {load.buffer for load in scalar.loads(condition)}
            return condition == negated and not changed
    return False


def _declaration(buffer: Buffer, scope: Scope, context: Context) -> str:
    dialect = context.dialect
    kind, shape = dialect.type(buffer.dtype), buffer.shape
    if buffer.name in context.vector_arrays:
        lanes, blended = context.vector_arrays[buffer.name]
        kind, shape, zeroed = dialect.vector_type(buffer.dtype, context.width(lanes)), shape[:-1], blended
        kind = f"tw::ScalarLanes<{context.width(lanes)}>" if buffer.name in context.scalar_lanes else kind
    else:
        # Compilers cannot always see that a value set under a condition is only read under it.
        first = scope.children[0]
        zeroed = not (isinstance(first, Assign) and first.target.buffer == buffer.name)
        in_lanes = (op for op, loops in leaves(scope) if loops and loops[-1].binding == LANES)
        if shape and any(buffer.name in read_buffers(op) | written_buffers(op) for op in in_lanes):
            kind = dialect.for_vectors + kind
    extents = "".join(f"[{max(n, 1)}]" for n in shape)
    return f"{kind} {context.name(buffer.name)}{extents}{dialect.zeroed if zeroed else ''}"
