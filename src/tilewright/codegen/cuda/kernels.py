"""Prints a lowered function as its kernels, and as a function of the host that launches them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.codegen.control import INDENT
from tilewright.codegen.cuda.statements import CUDA, DeviceFailure, KernelPrinter
from tilewright.codegen.expressions import ATOM, Context, expression
from tilewright.codegen.functions import cpp_names
from tilewright.codegen.spelling import comment, cpp_type, wrap_line
from tilewright.codegen.statements import StatementPrinter
from tilewright.codegen.variables import is_used, name_indices, used_definitions
from tilewright.core import scalar
from tilewright.core.affine import Affine, affine
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.scalar import Load
from tilewright.core.sizes import Dimension, dimensions_of
from tilewright.tree.launches.forms import (
    DOCS,
    VECTOR_BYTES,
    cooperates,
    is_launch,
    is_thread_loop,
    launches_in,
    shared_offsets,
    threads_of,
)
from tilewright.tree.nodes import (
    PRIVATE,
    REGISTERS,
    SHARED,
    Block,
    Buffer,
    Extern,
    Function,
    Node,
    Require,
    Scope,
    SetSize,
    Tile,
)
from tilewright.tree.regions import ranges_inside
from tilewright.tree.traversal import (
    can_fail,
    expressions,
    free_variables,
    local_buffers,
    map_loads,
    read_buffers,
    rewrite,
    size_symbols,
    walk,
    written_buffers,
)

OWN_NAMES = ("gpu", "queue", "control", "stream", "inputs", "outputs", "sizes", "blockIdx", "threadIdx")


@dataclass(frozen=True, slots=True)
class Surroundings:
    """What the functions of one program share."""

    headers: set[str]
    status: Callable[[Require], int]
    global_name: Callable[[str], str]
    words: dict[str, int]
    """The place among the control words of each size that depends on data, and of each branch's flag."""


def host_sizes(node: Node) -> list[Dimension]:
    return [x for x in dimensions_of(map(affine, size_symbols(node))) if not x.measured]


def print_layer(function: Function, around: Surroundings, is_gated: bool | None) -> str:
    """`is_gated` says whether a branch may skip it. With None, not even a failed check does."""
    launches = list(launches_in(function.body))
    suffixes = [f"_kernel_{n + 1}" for n in range(len(launches))] if len(launches) > 1 else ["_kernel"]
    titles = {id(x): around.global_name(f" {function.name}{y}") for x, y in zip(launches, suffixes, strict=False)}
    name, namer = cpp_names([*OWN_NAMES, *titles.values()])
    symbols = dict(function.symbols)
    buffers = {x.name: x for x in function.parameters}
    stops = any(map(can_fail, launches))
    kernels: list[str] = []

    def launched(launch: Tile, context: Context) -> str:
        may_skip = is_gated is not None and (is_gated or stops or _needs_valid_data(launch))
        printer = KernelPrinter(
            namer, around.status, failure=DeviceFailure(goes_on=cooperates(launch)), words=around.words
        )
        lines, arguments = _kernel(launch, titles[id(launch)], symbols, may_skip, printer, context)
        kernels.extend([*lines, ""])
        extents = [context.index(loop.stop) for loop in launch.loops if loop.extent != 1] or ["1"]
        blocks = extents[0] if len(extents) == 1 and extents[0].isdigit() else f"gpu::blocks({', '.join(extents)})"
        grid = ", ".join(map(str, filter(None, [blocks, threads_of(launch), shared_offsets(launch)[1]])))
        return f"queue.launch({', '.join([titles[id(launch)], f'{{{grid}}}', *arguments])});"

    context = Context(name, around.headers, buffers, symbols, dialect=CUDA)
    body = list(_HostPrinter(namer, around.status, launched=launched).lines(function.body, context, INDENT, True))
    written = written_buffers(function.body)
    declared = {"queue": "gpu::Queue&"} | {
        name(x.name): cpp_type(x.dtype) if x.name in symbols else "void*" if x.name in written else "const void*"
        for x in function.parameters
    }
    declared |= {name(x): "int" for x in host_sizes(function.body)}
    parameters = (f"{kind} {x}" if is_used(x, body) else kind for x, kind in declared.items())
    head = f"void {around.global_name(f' {function.name}')}({', '.join(parameters)}) {{"
    return "\n".join([*comment(function.note), *kernels, *wrap_line(head), *body, "}"])


def check_routines(function: Function) -> None:
    """Refuses what has no form for a GPU."""
    if any(x.is_on_heap for block in walk(function.body) if isinstance(block, Block) for x in local_buffers(block)):
        what = "a local array whose shape depends on data has no form for a GPU"
        raise TilewrightError(what, function.name, "Give the array a fixed shape, or compile for a processor.", DOCS)
    for node in (x for x in walk(function.body) if isinstance(x, Extern)):
        if node.routine.source or node.routine.takes_context:
            kind = "a custom operator in C++" if node.routine.source else "an operator that draws random numbers"
            where = str(function.origin[0]) if function.origin else function.name
            remedy = "Take it out of the model, or compile for a processor."
            raise TilewrightError(f"{kind} has no form for a GPU", where, remedy, DOCS)


def _needs_valid_data(launch: Tile) -> bool:
    """Whether it could go out of bounds after a check has failed."""
    loads = (x for node in walk(launch) for expr in expressions(node) for x in scalar.loads(expr))
    has_routine = any(isinstance(node, Extern | SetSize) for node in walk(launch))
    is_chosen = any(scalar.loads(index) for load in loads for index in scalar.children(load))
    return has_routine or is_chosen or any(x.measured for x in dimensions_of(map(affine, size_symbols(launch))))


@dataclass(frozen=True, slots=True)
class _HostPrinter(StatementPrinter):
    shares_bodies: bool = False
    launched: Callable[[Tile, Context], str] | None = None

    def lines(self, node: Node, context: Context, indent: str, own_block: bool = False) -> Iterator[str]:
        if isinstance(node, Tile) and is_launch(node) and self.launched:
            yield from wrap_line(indent + self.launched(node, context))
        elif isinstance(node, Require):
            test = expression(node.condition, context).within(ATOM)
            yield from wrap_line(f"{indent}if (!{test}) return queue.fail({self.status(node)});")
        else:
            yield from StatementPrinter.lines(self, node, context, indent, own_block)


def _kernel(
    launch: Tile, title: str, symbols: Mapping[str, object], may_skip: bool, printer: KernelPrinter, context: Context
) -> tuple[list[str], list[str]]:
    """The lines of the kernel, and the arguments that the host passes."""
    name, (offsets, _), threads = context.name, shared_offsets(launch), threads_of(launch)
    written, read, free = written_buffers(launch), read_buffers(launch), free_variables(launch)
    arrays = [_with_an_axis(x) for x in context.buffers.values() if x.name in written | read and x.name not in symbols]
    shared = [_with_an_axis(x) for x in local_buffers(launch) if x.level == SHARED]
    memory = {x.name: x.name in written or x.level == SHARED for x in (*arrays, *shared)}
    every = [loop for x in walk(launch) if isinstance(x, Tile) for loop in x.loops if is_thread_loop(loop)][:1]
    printer, body = (
        replace(printer, memory=memory, thread=every[0].name if every else ""),
        _of_one_thread(launch, memory),
    )
    measured = [x for x in dimensions_of(map(affine, size_symbols(launch))) if x.measured]
    definitions = {name(x): f"const int {name(x)} = control[{printer.words[x]}];" for x in measured}
    definitions |= _block_numbers(launch, replace(context, named_indices={})) | {
        name(x.name): f"const int {name(x.name)} = threadIdx.x;" for x in every
    }
    for x in shared:
        definitions[name(x.name)] = f"const auto {name(x.name)} = gpu::shared<{_array(x)}>({offsets[x.name]});"
    buffers = {**context.buffers, **{x.name: x for x in (*arrays, *shared)}}
    inside = replace(context, buffers=buffers, named_indices={})
    with printer.namer.block():
        for loop in (*launch.loops, *every):
            inside = replace(inside, ranges=ranges_inside([loop], inside.ranges))
            named, inside = name_indices(loop.name, (), body, inside, printer.namer.local)
            definitions |= named
        lines = list(printer.lines(body, inside, INDENT, True))
    opening = ["if (control.skips()) return;"] if may_skip else []
    if any(x.level == PRIVATE and x.shape[1:] for x in local_buffers(launch)):  # Each thread has a tile of results.
        results = (name(x.name) for x in arrays if x.name in written and x.bytes >= VECTOR_BYTES)
        opening += [f"{x} = gpu::aligned({x});" for x in results]
    lines = [
        *(x for line in (*opening, *used_definitions(definitions, lines)) for x in wrap_line(INDENT + line)),
        *lines,
    ]
    parameters = {"queue.control": "gpu::Control control"} if is_used("control", lines) else {}
    for x in arrays:
        kind = "In" if x.name not in written else "InOut" if x.name in read else "Out"
        parameters[name(x.name)] = f"{kind}<{_array(x)}> {name(x.name)}"
    scalars = {
        x: cpp_type(context.buffers[x].dtype) if x in symbols else "int" for x in context.ranges if x in free | read
    }
    scalars |= dict.fromkeys(host_sizes(launch), "int")
    parameters |= {name(x): f"{kind} {name(x)}" for x, kind in scalars.items() if is_used(name(x), lines)}
    # Without the 1, which says that one resident block is enough, ptxas spills a register or two to fit another.
    head = f"__global__ void __launch_bounds__({threads}, 1) {title}({', '.join(parameters.values())}) {{"
    return [*wrap_line(head), *lines, "}"], list(parameters)


def _array(buffer: Buffer) -> str:
    return ", ".join([cpp_type(buffer.dtype), *(str(max(extent, 1)) for extent in buffer.shape)])


def _with_an_axis(buffer: Buffer) -> Buffer:
    return buffer if buffer.shape else replace(buffer, shape=(1,))


def _block_numbers(launch: Tile, context: Context) -> dict[str, str]:
    """The grid has one axis, whose digits are the loops on blocks."""
    loops, rest, found = [loop for loop in launch.loops if loop.extent != 1], "blockIdx.x", {}
    for loop in reversed(loops):
        name, extent = context.name(loop.name), context.index(loop.stop)
        extent = extent if extent.isidentifier() or extent.isdigit() else f"({extent})"
        found[name] = f"const int {name} = {rest}{'' if loop is loops[0] else f' % {extent}'};"
        rest += f" / {extent}"
    return dict(reversed(found.items()))


def _of_one_thread(launch: Tile, memory: Mapping[str, bool]) -> Node:
    """The body with one thread's part of each private buffer, no shared buffers, and a subscript on scalars."""
    private = {buffer.name for buffer in local_buffers(launch) if buffer.level == PRIVATE}

    def element(load: Load) -> Load:
        if load.buffer in private:
            return replace(load, indices=load.indices[1:])
        return replace(load, indices=(Affine(),)) if load.buffer in memory and not load.indices else load

    def declared(buffers: Sequence[Buffer]) -> Iterator[Buffer]:
        for x in (x for x in buffers if x.level != SHARED):
            yield replace(x, shape=x.shape[1:], level=REGISTERS) if x.level == PRIVATE else x

    def rule(node: Node) -> Node:
        return replace(node, buffers=tuple(declared(node.buffers))) if isinstance(node, Scope) else node

    return rewrite(map_loads(launch.body, element), rule)
