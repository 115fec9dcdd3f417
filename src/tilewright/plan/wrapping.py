"""Makes a whole program of one tree function, such as a user's loop nest.

A parameter that it reads is an input, and one that it writes is an output. One that it changes in place, or writes
only in part, is both: the output starts as a copy of the input.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Mapping
from dataclasses import replace

from tilewright.core.affine import Symbol, affine
from tilewright.core.dtypes import Array, DType
from tilewright.core.names import Namer
from tilewright.core.scalar import Const, Expr, Load, number
from tilewright.core.sizes import is_fixed
from tilewright.cost.blocks import count_macs
from tilewright.plan.assembly import LayerRecord
from tilewright.tree.nodes import Buffer, Call, Extern, Function, Node, Program, Require, Routine, Scope
from tilewright.tree.traversal import written_buffers


def _copy(source: Array, target: Array, size: int) -> None:
    count = size // target.itemsize
    target[:count] = source[:count]


_COPY = Routine("tw::copy_unless_same", reference=_copy)


def _start(buffer: Buffer) -> Load:
    return buffer.at(*[affine(0)] * len(buffer.shape))


def _bytes(buffer: Buffer) -> Expr:
    if is_fixed(buffer.shape):
        return Const(buffer.bytes, DType.I64)
    return functools.reduce(operator.mul, (number(x, DType.I64) for x in (buffer.dtype.size, *buffer.shape)))


def wrap_function(
    function: Function, constants: Mapping[str, Array], overwritten: Collection[str] = ()
) -> tuple[Program, dict[str, str]]:
    """The program, and for each output that is also an input, the name of that input.

    `overwritten` names the parameters whose earlier contents do not matter, which are only outputs.
    """
    written = written_buffers(function.body)
    namer = Namer(buffer.name for buffer in function.parameters)
    inputs = [buffer for buffer in function.parameters if buffer.name not in overwritten]
    results = {
        buffer.name: buffer if buffer.name in overwritten else replace(buffer, name=namer(f"{buffer.name}_out"))
        for buffer in function.parameters
        if buffer.name in written
    }
    steps: list[Node] = []
    for buffer in inputs:
        if limits := dict(function.symbols).get(buffer.name):
            low, high = max(limits[0], int(buffer.dtype.lowest)), min(limits[1], int(buffer.dtype.highest))
            steps.append(
                Require((buffer.at() >= low) & (buffer.at() <= high), f"{buffer.name} must be from {low} to {high}")
            )
        if buffer.name in results and buffer.bytes:
            steps.append(Extern(_COPY, (_start(buffer),), (_start(results[buffer.name]),), (_bytes(buffer),)))
    steps.append(Call(function.name, tuple(results.get(x.name, x).name for x in function.parameters), function.origin))
    entry = Function("run", (*inputs, *results.values()), Scope(tuple(steps)))
    given = tuple(buffer.name for buffer in inputs if buffer.name not in constants)
    program = Program(entry, (function,), given, tuple(x.name for x in results.values()), dict(constants))
    return program, {result.name: name for name, result in results.items() if name not in overwritten}


def _counted(name: str, low: int, high: int) -> str:
    return f"{name.label} = {name.typical}" if isinstance(name, Symbol) else f"{name} = {min(max(1, low), high)}"


def record_of(function: Function) -> LayerRecord:
    """For the report. `function` is as it was written."""
    description = "loop nest" + "".join(f", counted for {_counted(name, a, b)}" for name, (a, b) in function.symbols)
    traffic = sum(buffer.bytes for buffer in function.parameters)
    name, macs = function.name, count_macs(function)
    return LayerRecord(name, name, description, function.origin, macs, macs, "", 0, traffic)
