"""The tree as text, for `--dump-ir` and for messages."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.core.dtypes import format_shape
from tilewright.tree.nodes import (
    Assign,
    Barrier,
    Block,
    Buffer,
    Call,
    Extern,
    Function,
    Leave,
    Loop,
    Node,
    Prefetch,
    Program,
    Require,
    Scope,
    SetSize,
    StartCopy,
    Tile,
    WaitForCopies,
)


def format_buffer(buffer: Buffer) -> str:
    parts = [f"{buffer.name}: {buffer.dtype}[{format_shape(buffer.shape)}]"]
    if buffer.layout:
        parts.append(f"as {buffer.layout}")
    if buffer.level:
        parts.append(f"in {buffer.level}")
    if buffer.copies > 1:
        parts.append(f"x{buffer.copies}")
    if buffer.offset is not None:
        parts.append(f"at {buffer.offset}")
    return " ".join(parts)


def format_loop(loop: Loop) -> str:
    step = f" by {loop.step}" if loop.step != 1 else ""
    binding = f" on {loop.binding}" if loop.binding else ""
    return f"{loop.name} in {loop.start}..{loop.stop}{step}{binding}{' unrolled' if loop.unroll else ''}"


def _lines(node: Node, depth: int) -> Iterator[str]:
    indent = "  " * depth
    match node:
        case Tile(loops, body, level, instruction):
            where = f" @{level}" if level else ""
            how = f" as {instruction}" if instruction else ""
            yield f"{indent}tile{where} {', '.join(map(format_loop, loops))}{how}:"
            yield from _lines(body, depth + 1)
        case Scope(children, buffers, guard, timing, storage, level):
            traits = [f"@{level}" if level else "", timing if timing != "sequence" else ""]
            traits += [storage if storage != "shared" else "", f"if {guard}" if guard is not None else ""]
            yield f"{indent}{' '.join(['scope', *filter(None, traits)])}:"
            yield from (f"{indent}  buffer {format_buffer(buffer)}" for buffer in buffers)
            for child in children:
                yield from _lines(child, depth + 1)
        case Block(body, label, is_loop, indices):
            words = ["repeat" if is_loop else "block", label, ", ".join(f"{x.name} = {x.value}" for x in indices)]
            yield f"{indent}{' '.join(filter(None, words))}:"
            yield from _lines(body, depth + 1)
        case Leave(label):
            yield f"{indent}leave {label}"
        case Assign(target, value, combiner):
            yield f"{indent}{target} {'+' if combiner == 'add' else combiner}= {value}"
        case Call(function, arguments):
            yield f"{indent}call {function}({', '.join(arguments)})"
        case Extern(routine, sources, targets, scalars):
            yield f"{indent}{', '.join(map(str, targets))} = {routine.symbol}({', '.join(map(str, sources + scalars))})"
        case SetSize(size, value):
            yield f"{indent}{size} = {value}"
        case Require(condition, message):
            yield f"{indent}require {condition} else {message!r}"
        case Prefetch(element, ahead):
            yield f"{indent}prefetch {element} + {ahead}"
        case StartCopy(target, source, run, strides, channel):
            repeats = "".join(f" x {x.count} (by {x.target} from {x.source})" for x in strides)
            yield f"{indent}start on {channel}: {target} <- {source}, {run}{repeats}"
        case WaitForCopies(channel):
            yield f"{indent}wait on {channel}"
        case Barrier():
            yield f"{indent}barrier"


def format_tree(node: Node) -> str:
    return "\n".join(_lines(node, 0))


def format_function(function: Function) -> str:
    lines = [f"# {line}" for line in function.note.splitlines()]
    lines.append(f"function {function.name}:")
    lines += [f"  parameter {format_buffer(buffer)}" for buffer in function.parameters]
    lines += [f"  symbol {name} in {low}..{high + 1}" for name, (low, high) in function.symbols]
    return "\n".join([*lines, *_lines(function.body, 1)])


def format_program(program: Program) -> str:
    return "\n\n".join(map(format_function, (*program.functions, program.entry))) + "\n"
