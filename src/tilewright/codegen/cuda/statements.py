"""Prints the statements of a kernel: what one thread runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.codegen.checks import Failure
from tilewright.codegen.control import INDENT
from tilewright.codegen.dialect import Dialect
from tilewright.codegen.expressions import ATOM, Code, Context, element, expression
from tilewright.codegen.spelling import cpp_type, wrap_line
from tilewright.codegen.statements import StatementPrinter
from tilewright.codegen.variables import name_indices, used_definitions
from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.scalar import Apply, Const, Expr, Load
from tilewright.tree.launches.copies import copied
from tilewright.tree.launches.forms import (
    ACROSS_THREADS,
    ASYNC_COPY,
    NAMED,
    TENSOR_CORES,
    is_thread_loop,
    is_thread_nest,
)
from tilewright.tree.launches.fragments import factors_of
from tilewright.tree.launches.loads import evaluated, loaded_ahead, written_out
from tilewright.tree.nodes import Assign, Barrier, Loop, Node, Require, Scope, SetSize, Tile, WaitForCopies, nest
from tilewright.tree.regions import loop_interval
from tilewright.tree.simplify import simplify_expression


class _Cuda(Dialect):
    def symbol(self, call: Apply) -> str:
        return "" if _may_overflow(call) else super().symbol(call)

    def function(self, call: Apply, arguments: Sequence[str], is_vector: bool) -> str:
        if _may_overflow(call):
            return f"gpu::wrapping_{call.function}<{cpp_type(call.dtype)}>({', '.join(arguments)})"
        return super().function(call, arguments, is_vector)


def _may_overflow(call: Apply) -> bool:
    """C++ computes narrower integers as int, and the arithmetic of subscripts stays in range."""
    is_wide = call.dtype.kind == "i" and call.dtype.size >= 4
    return is_wide and call.function in ("add", "sub", "mul", "neg") and bool(scalar.loads(call))


CUDA = _Cuda()


@dataclass(frozen=True, slots=True)
class DeviceFailure(Failure):
    goes_on: bool = False
    """Whether the thread must not end, because others will wait for it."""

    def when(self, condition: str, status: int) -> str:
        return (
            f"if ({condition}) control.note({status});"
            if self.goes_on
            else f"if ({condition}) return control.stop({status});"
        )


@dataclass(frozen=True, slots=True)
class KernelPrinter(StatementPrinter):
    shares_bodies: bool = False
    thread: str = ""
    """The variable of the threads' loops."""
    memory: Mapping[str, bool] = field(default_factory=dict)
    """The arrays in global and shared memory, each with whether the kernel writes it."""
    words: Mapping[str, int] = field(default_factory=dict)
    """The place among the control words of each size that depends on data."""

    def lines(self, node: Node, context: Context, indent: str, own_block: bool = False) -> Iterator[str]:
        if isinstance(node, Tile) and node.instruction == NAMED:
            yield from self._named(node, context, indent, own_block)
        elif isinstance(node, Tile) and (lines := self._instruction(node, context)):
            yield from (part for line in lines for part in wrap_line(indent + line))
        elif isinstance(node, Tile) and is_thread_nest(node):
            yield from self.lines(nest(node.loops[1:], node.body), context, indent, own_block)
        elif isinstance(node, Scope) and node.guard is not None:
            guard = expression(node.guard, self._as_values([node.guard], context))
            yield from StatementPrinter.lines(self, node, replace(context, named={node.guard: guard}), indent)
        else:
            yield from StatementPrinter.lines(self, node, context, indent, own_block)

    def _loops(self, tile: Tile, loops: Sequence[Loop], context: Context, indent: str) -> Iterator[str]:
        if is_thread_loop(loops[0]):
            return self.lines(nest(loops[1:], tile.body), context, indent, True)
        return StatementPrinter._loops(self, replace(tile, instruction=""), loops, context, indent)

    def _named(self, tile: Tile, context: Context, indent: str, own_block: bool) -> Iterator[str]:
        inner, definitions = indent if own_block else indent + INDENT, {}
        outer_names = context.named_indices
        with self.namer.block():
            for loop in tile.loops:
                name = context.name(loop.name)
                definitions[name] = f"const int {name} = {context.index(loop.start)};"
                context = replace(context, ranges={**context.ranges, loop.name: loop_interval(loop, context.ranges)})
                named, context = name_indices(loop.name, (), tile.body, context, self.namer.local)
                definitions |= named
            body = list(self.lines(tile.body, context, inner, True))
        lines = [*(inner + line for line in used_definitions(definitions, body)), *body]
        if own_block:
            yield from lines
        elif lines == body:
            yield from self.lines(tile.body, replace(context, named_indices=outer_names), indent)
        else:
            yield from (f"{indent}{{", *lines, f"{indent}}}")

    def _instruction(self, tile: Tile, context: Context) -> list[str]:
        """The call that runs the whole tile, if there is one."""
        if not isinstance(statement := tile.body, Assign):
            return []
        if tile.instruction == ACROSS_THREADS:
            first, second = (Load(name, (), statement.target.dtype) for name in (" a", " b"))
            operands = replace(context, named={first: Code("a"), second: Code("b")})
            combined = expression(scalar.apply(statement.combiner, first, second), operands).text
            kind, own = cpp_type(statement.target.dtype), expression(statement.value, context).text
            combine = f"[](auto a, auto b) {{ return {combined}; }}"
            call = f"gpu::across_threads<{tile.loops[0].extent}, {kind}>({own}, {combine})"
            return self._assign(replace(statement, value=first), replace(context, named={first: Code(call)}))
        if tile.instruction == ASYNC_COPY and (found := copied(statement.value)):
            condition, source, target = (_at_start(x, tile, context) for x in (*found, statement.target))
            assert isinstance(source, Load) and isinstance(target, Load)
            count, place = tile.loops[0].extent, element(target, context)
            copy = f"gpu::copy_async<{count}>({place}, {element(source, context)});"
            if condition == Const(True, condition.dtype):
                return [copy]
            otherwise = f"{INDENT}gpu::clear<{count}>({place});"
            return [f"if ({expression(condition, context).text}) {{", INDENT + copy, "} else {", otherwise, "}"]
        return [_tensor_product(tile, statement, self.thread, context)] if tile.instruction in TENSOR_CORES else []

    def _leaf(self, node: Node, context: Context) -> list[str]:
        match node:
            case Barrier():
                return ["__syncthreads();"]
            case WaitForCopies():
                return ["gpu::wait_for_copies();"]
            case Require(condition):
                test = expression(condition, self._as_values([condition], context)).within(ATOM)
                return [f"if (!{test}) return control.stop({self.status(node)});"]
            case SetSize(size, value):
                return [f"control[{self.words[size]}] = {expression(value, self._as_values([value], context)).text};"]
        return StatementPrinter._leaf(self, node, context)

    def _assign(self, node: Assign, context: Context) -> list[str]:
        return StatementPrinter._assign(self, written_out(node), context)

    def _checks(self, exprs: Sequence[Expr], context: Context) -> tuple[list[str], Context]:
        named: dict[Expr, Code] = {x: code for x, code in context.named.items() if isinstance(x, Load)}
        lines, context = [], replace(context, named=named)
        for load in loaded_ahead(self.memory, *exprs):
            name, text = (
                self.namer.local(f"{context.name(load.buffer)}_value"),
                element(load, self._as_values([load], context)),
            )
            lines.append(f"const {cpp_type(load.dtype)} {name} = {text};")
            named[load] = Code(name)
        checks, context = StatementPrinter._checks(self, exprs, self._as_values(evaluated(*exprs), context))
        return [*lines, *checks], context

    def _as_values(self, exprs: Sequence[Expr], context: Context) -> Context:
        """Converts each element of a written array that a template would take, since the emulator's is an object."""
        named: dict[Expr, Code] = {x: code for x, code in context.named.items() if isinstance(x, Load)}
        context = replace(context, named=named)
        for parent in reversed([part for expr in exprs for part in scalar.walk(expr)]):
            is_operator = isinstance(parent, Apply) and bool(context.dialect.symbol(parent))
            for load in (x for x in scalar.children(parent) if isinstance(x, Load) and self.memory.get(x.buffer)):
                if not is_operator and not isinstance(parent, Load) and load not in named:
                    named[load] = Code(f"{cpp_type(load.dtype)}({element(load, context)})")
        return context


def _at_start(expr: Expr, tile: Tile, context: Context, more: Sequence[str] = ()) -> Expr:
    zeros = dict.fromkeys((*(loop.name for loop in tile.loops), *more), Affine())
    return simplify_expression(scalar.substitute(expr, zeros), context.ranges)


def _tensor_product(tile: Tile, update: Assign, thread: str, context: Context) -> str:
    """The library works out each lane's place by itself, so it is given that of the warp's first lane."""
    context.headers.add("gpu_tensor_cores.h")
    (_, half, _, pair, k), strides, corners = tile.loops, [], []
    for load, (across, steps) in zip(factors_of(tile), ((half, 8), (pair, 1)), strict=True):
        address = context.buffers[load.buffer].stored.address(load.indices)
        strides += [(address.coefficient(across.name) or 0) // steps, address.coefficient(k.name)]
        corner = _at_start(load, tile, context, [thread])
        assert isinstance(corner, Load)
        corners.append(element(corner, context))
    settings = ", ".join(map(str, [cpp_type(factors_of(tile)[0].dtype), k.extent, *strides]))
    return f"gpu::multiply_tiles<{settings}>({context.name(update.target.buffer)}, {', '.join(corners)});"
