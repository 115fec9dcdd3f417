"""Prints one lowered function of the tree as a C++ function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from tilewright.codegen.control import INDENT
from tilewright.codegen.dialect import WIDE_CPP
from tilewright.codegen.expressions import Context
from tilewright.codegen.interface import WORKSPACE_ALIGN
from tilewright.codegen.sizes import size_text
from tilewright.codegen.spelling import RESERVED, comment, cpp_name, cpp_type, wrap_line
from tilewright.codegen.statements import StatementPrinter
from tilewright.core.affine import Symbol, affine
from tilewright.core.names import Namer
from tilewright.core.sizes import Dimension, dimensions_of, is_fixed
from tilewright.tree.copies import uses_copies
from tilewright.tree.nodes import CORES, Assign, Buffer, Extern, Function, Require, Tile
from tilewright.tree.traversal import can_fail, local_buffers, read_buffers, size_symbols, walk, writes, written_buffers

FUSED = """\
// Multiply-adds are fused, whatever the compiler's flags.
#if defined(__clang__)
#pragma clang fp contract(fast)
#else
#pragma GCC optimize("fp-contract=fast")
#endif"""

EXACT = """\
// Every float operation is rounded on its own, whatever the compiler's flags.
#if defined(__clang__)
#pragma float_control(precise, on)
#pragma clang fp contract(off)
#else
#pragma GCC optimize("fp-contract=off")
#endif"""


def cpp_names(reserved: Iterable[str]) -> tuple[Callable[[str], str], Namer]:
    """A function that gives the C++ name for each name of the tree, and the namer for further variables."""
    namer = Namer([*RESERVED, *reserved])
    own = functools.cache(lambda name: namer(cpp_name(name.label if isinstance(name, Symbol) else name)))
    return lambda name: size_text(name, own), namer


def dimensions_of_function(function: Function) -> list[Dimension]:
    """The run-time sizes that a function takes, after its buffers."""
    strides = (extent for buffer in function.parameters for extent in buffer.shape[1:])
    local = (extent for buffer in local_buffers(function.body) for extent in buffer.shape)
    given = [size for size in dimensions_of(map(affine, local)) if not size.measured]
    return dimensions_of([*map(affine, (*size_symbols(function.body), *given)), *map(affine, strides)])


def needs_context(function: Function) -> bool:
    loops = (loop for node in walk(function.body) if isinstance(node, Tile) for loop in node.loops)
    in_routine = any(isinstance(node, Extern) and node.routine.takes_context for node in walk(function.body))
    return in_routine or any(loop.binding == CORES for loop in loops) or uses_copies(function.body)


def array_extents(buffer: Buffer) -> list[int]:
    return [max(extent, 1) for extent in buffer.stored.shape if extent != 1]


def print_function(
    function: Function,
    title: str,
    headers: set[str],
    status: Callable[[Require], int],
    reserved: Iterable[str] = (),
    unpadded: Collection[str] = (),
    aligned: Sequence[str] = (),
    overlaid: Collection[str] = (),
) -> str:
    """The function, named `title`. The headers that it needs are added to `headers`, and `status` numbers its checks.

    An array with run-time extents is passed as a pointer. The arrays in `unpadded` may end before their shapes do,
    and those in `overlaid` may share bytes with each other.
    """
    name, namer = cpp_names(reserved)
    written, read = written_buffers(function.body), read_buffers(function.body)
    symbols = dict(function.symbols) | {x: (x.low, x.high) for x in size_symbols(function.body)}
    sizes = [f"int {name(x)}" for x in dimensions_of_function(function)]
    buffers = {buffer.name: buffer for buffer in function.parameters}
    computed = {x.buffer for node in walk(function.body) if isinstance(node, Assign | Extern) for x in writes(node)}
    context = Context(name, headers, buffers, symbols, frozenset(buffers.keys() - computed - set(unpadded)))
    if any(isinstance(x, Dimension) for x, _ in function.symbols) or not all(
        is_fixed(x.shape) for x in buffers.values()
    ):
        context = replace(context, dialect=WIDE_CPP)
    parameters, opening = [], []
    for position, buffer in enumerate(function.parameters):
        unused = "" if buffer.name in written or buffer.name in read else "[[maybe_unused]] "
        own, element = name(buffer.name), cpp_type(buffer.dtype)
        if is_fixed(buffer.shape):
            kind = "In" if buffer.name not in written else "InOut" if buffer.name in read else "Out"
            kind = "Scratch" if position >= len(function.parameters) - function.scratch else kind
            if buffer.name in overlaid:
                kind, element = "tw::Overlaid", element if buffer.name in written else f"const {element}"
            parameters.append(f"{unused}{kind}<{', '.join([element, *map(str, array_extents(buffer))])}> {own}")
            continue
        pointer = name(f" {buffer.name}_data") if buffer.shape[1:] else own
        parameters.append(f"{unused}{'' if buffer.name in written else 'const '}{element}* __restrict {pointer}")
        if extents := ", ".join(context.index(affine(extent)) for extent in buffer.shape[1:]):
            opening += wrap_line(f"{INDENT}{unused}const auto {own} = tw::rows({pointer}, {extents});")
    parameters += sizes
    if needs_context(function):
        parameters.append("const tw_context& context")
    if aligned:
        opening += wrap_line(f"{INDENT}tw::assume_aligned<{WORKSPACE_ALIGN}>({', '.join(map(name, aligned))});")
    body = StatementPrinter(namer, status).function_body(function.body, context)
    head = f"TW_LAYER {'int' if can_fail(function.body) else 'void'} {title}({', '.join(parameters)}) {{"
    return "\n".join([*comment(function.note), *wrap_line(head), *opening, *body, "}"])
