"""Turns the local buffers of functions into parameters, so that they are planned in the workspace like any tensor.

function conv(x, y):                   function conv(x, y, rows): ...
    buffer rows[3, 58]       =>        function run:
    ...                                    buffer conv_rows[3, 58]
                                           call conv(x, y, conv_rows)
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.core.names import Namer
from tilewright.core.sizes import is_fixed
from tilewright.tree.nodes import PRIVATE, REGISTERS, SHARED, Buffer, Call, Function, Node, Program, Scope, Tile
from tilewright.tree.traversal import declarations, rename_buffers, rewrite, walk

STACK_LIMIT = 4096
"""The most bytes of one buffer that may be a C++ local."""


def lives_in_registers(buffer: Buffer) -> bool:
    """A buffer in a GPU's shared memory counts too, since that is no part of the workspace either."""
    if buffer.level in (SHARED, PRIVATE):
        return True
    return buffer.level == REGISTERS and is_fixed(buffer.shape) and buffer.bytes <= STACK_LIMIT


def _stays(buffer: Buffer) -> bool:
    return lives_in_registers(buffer) or buffer.is_on_heap


def hoist_scratch(program: Program) -> Program:
    hoisted = {function.name: with_scratch_parameters(function) for function in program.functions}
    namer = Namer([*declarations(program.entry), *hoisted])

    def pass_scratch(node: Node) -> Node:
        if not isinstance(node, Call):
            return node
        wanted = hoisted[node.function].parameters[len(node.arguments) :]
        buffers = tuple(replace(buffer, name=namer(buffer.name)) for buffer in wanted)
        call = replace(node, arguments=(*node.arguments, *(buffer.name for buffer in buffers)))
        return Scope((call,), buffers) if buffers else call

    entry = replace(program.entry, body=rewrite(program.entry.body, pass_scratch))
    return replace(program, entry=entry, functions=tuple(hoisted.values()))


def with_scratch_parameters(function: Function) -> Function:
    loops = (loop.name for node in walk(function.body) if isinstance(node, Tile) for loop in node.loops)
    namer = Namer([*declarations(function), *loops])
    scratch: dict[str, Buffer] = {}
    scopes = (node for node in walk(function.body) if isinstance(node, Scope))
    staying = {buffer.name for scope in scopes for buffer in scope.buffers if _stays(buffer)}

    def rule(node: Node) -> Node:
        if not isinstance(node, Scope) or all(map(_stays, node.buffers)):
            return node
        renamed: dict[str, str] = {}
        for buffer in node.buffers:
            if _stays(buffer):
                continue
            moved = replace(buffer, level="" if buffer.level == REGISTERS else buffer.level, constant=False)
            # Siblings in sequence may declare one name. They share the memory if they agree on its shape.
            if buffer.name in staying or scratch.setdefault(buffer.name, moved) != moved:
                renamed[buffer.name] = namer(buffer.name)
                scratch[renamed[buffer.name]] = replace(moved, name=renamed[buffer.name])
        kept = replace(node, buffers=tuple(filter(_stays, node.buffers)))
        return rename_buffers(kept, renamed) if renamed else kept

    body = rewrite(function.body, rule)
    return replace(function, parameters=(*function.parameters, *scratch.values()), body=body, scratch=len(scratch))
