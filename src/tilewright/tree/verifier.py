"""Checks that a tree is well formed: names are bound, types agree, and no subscript is always out of bounds."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.core import scalar
from tilewright.core.affine import Affine, Symbol, var
from tilewright.core.diagnostics import VerificationError
from tilewright.core.dtypes import DType
from tilewright.core.intervals import Ranges, interval
from tilewright.core.scalar import Expr, Load, Operand
from tilewright.core.sizes import bound, is_fixed
from tilewright.tree.blocks import exits
from tilewright.tree.nodes import (
    COPY_CHANNELS,
    COPY_STRIDES,
    Assign,
    Buffer,
    Call,
    Function,
    Loop,
    Node,
    Program,
    Require,
    Scope,
    StartCopy,
    Tile,
    WaitForCopies,
)
from tilewright.tree.regions import loop_interval
from tilewright.tree.traversal import children, expressions, walk, written_buffers

Around = tuple[Loop | Expr, ...]
"""The loops and the guards around a node, outermost first."""


def verify_program(program: Program) -> None:
    functions = {function.name: function for function in program.functions}
    _expect(len(functions) == len(program.functions), "two functions have one name")
    for function in (*program.functions, program.entry):
        verify_function(function, functions)
    declared = {buffer.name: buffer for buffer in program.entry.parameters}
    _expect(
        declared.keys() == {*program.inputs, *program.outputs, *program.state, *program.constants},
        "the entry's parameters differ",
    )
    for name, values in program.constants.items():
        _expect(values.nbytes == declared[name].bytes, f"the constant {name} does not fill its buffer")
    written = {name: written_buffers(function.body) for name, function in functions.items()}
    read_only = {*program.inputs, *program.constants}
    for call in walk(program.entry.body):
        if isinstance(call, Call):
            for parameter, argument in zip(functions[call.function].parameters, call.arguments, strict=True):
                if parameter.name in written[call.function]:
                    _expect(argument not in read_only, f"{call.function} writes {argument}, which is read-only")
                    _expect(call.arguments.count(argument) == 1, f"{call.function} is given {argument} twice")


def verify_function(function: Function, functions: Mapping[str, Function] | None = None) -> None:
    buffers = {buffer.name: buffer for buffer in function.parameters}
    try:
        _expect(len(buffers) == len(function.parameters), "two parameters have one name")
        for name, _ in function.symbols:
            is_given = isinstance(name, Symbol) or (name in buffers and buffers[name].dtype.is_integer)
            _expect(is_given, f"the symbol {name} is no size or integer parameter")
        _verify(function.body, buffers, dict(function.symbols), (), functions or {})
        _expect(not exits(function.body), "it leaves a block that it is not in")
        _expect(not _unfinished_channels(function.body), "a copy is started and never waited for")
    except VerificationError as error:
        raise VerificationError(f"in {function.name}: {error}") from None


def _unfinished_channels(body: Node) -> set[int]:
    """The channels that have a start and no wait. Whether a wait comes in time shows in the interpreter."""
    started = {node.channel for node in walk(body) if isinstance(node, StartCopy)}
    return started - {node.channel for node in walk(body) if isinstance(node, WaitForCopies)}


def _expect(condition: bool, message: str) -> None:
    if not condition:
        raise VerificationError(message)


def _verify(
    node: Node, buffers: dict[str, Buffer], ranges: Ranges, around: Around, functions: Mapping[str, Function]
) -> None:
    for expr in expressions(node):
        for index in scalar.indices_of(expr):
            _verify_index(index, ranges)
        for part in scalar.walk(expr):
            _expect(not isinstance(part, Operand), "an operand of the graph is left in the tree")
            if isinstance(part, Load):
                _verify_element(part, buffers)
    match node:
        case Tile(loops):
            ranges = dict(ranges)
            for loop in loops:
                _expect(loop.name not in ranges and loop.name not in buffers, f"the loop {loop.name} hides a name")
                _expect(loop.step != 0, f"the loop {loop.name} has a step of zero")
                _verify_index(loop.start, ranges)
                _verify_index(loop.stop, ranges)
                ranges[loop.name] = loop_interval(loop, ranges)
            around = (*around, *loops)
        case Scope(parts, declared, guard, timing):
            _expect(guard is None or guard.dtype is DType.BOOL, f"the guard {guard} is not bool")
            _expect(timing == "sequence" or len(parts) > 1, f"a {timing} scope needs two children or more")
            around = around if guard is None else (*around, guard)
            buffers = dict(buffers) if declared else buffers
            for buffer in declared:
                _expect(buffer.name not in buffers and buffer.name not in ranges, f"{buffer.name} hides a name")
                buffers[buffer.name] = buffer
        case Assign(target, value):
            _expect(target.dtype is value.dtype, f"{target} is {target.dtype} and is assigned {value.dtype}")
            _verify_reach(target, buffers[target.buffer], ranges, around)
        case Require(condition):
            _expect(condition.dtype is DType.BOOL, f"the condition {condition} is not bool")
        case Call(function, arguments):
            _expect(function in functions, f"{function} is not defined")
            _expect(len(arguments) == len(functions[function].parameters), f"{function} has other parameters")
            for parameter, argument in zip(functions[function].parameters, arguments, strict=True):
                _expect(argument in buffers, f"{argument} is not declared")
                _expect(parameter.bytes <= buffers[argument].bytes, f"{argument} is too small for {function}")
        case StartCopy(target, source, _, strides, channel):
            _expect(target.dtype is source.dtype, f"{target} is {target.dtype} and is copied from {source.dtype}")
            _expect(len(strides) <= COPY_STRIDES, f"the copy to {target} has more than rows and planes")
            _expect(0 <= channel < COPY_CHANNELS, f"there is no channel {channel}")
            _verify_reach(target, buffers[target.buffer], ranges, around)
            _verify_reach(source, buffers[source.buffer], ranges, around)
    for child in children(node):
        _verify(child, buffers, ranges, around, functions)


def _verify_index(index: Affine, ranges: Ranges) -> None:
    if not all(isinstance(name, Symbol) for name in index.variables - ranges.keys()):
        raise VerificationError(f"{index} uses a variable that no loop binds")


def _verify_element(element: Load, buffers: Mapping[str, Buffer]) -> None:
    buffer = buffers.get(element.buffer)
    if buffer is None:
        raise VerificationError(f"{element.buffer} is not declared")
    if buffer.dtype is not element.dtype or len(buffer.shape) != len(element.indices):
        raise VerificationError(f"{element} does not match its buffer, {buffer.dtype}{list(buffer.shape)}")


def _verify_reach(element: Load, buffer: Buffer, ranges: Ranges, around: Around) -> None:
    if any(low > high for low, high in ranges.values()):
        return
    for axis, (index, extent) in enumerate(zip(element.indices, buffer.shape, strict=True)):
        if isinstance(index, Affine):
            low, high = interval(index, ranges)
            # A pointer from C, whose rows are not counted, may lead into the middle of an array.
            is_below = high < 0 and (axis > 0 or is_fixed([extent]))
            if (is_below or low >= bound(extent)) and _is_reached(around, ranges):
                raise VerificationError(f"{element} is never within {list(buffer.shape)}")


def _is_reached(around: Around, ranges: Ranges) -> bool:
    """A nest's array need not have room for a store that never runs, and a guard that reads data may never hold."""
    from tilewright.tree.polyhedra import Space  # This imports islpy.

    used = (x.start.variables | x.stop.variables if isinstance(x, Loop) else scalar.variables(x) for x in around)
    symbols = frozenset[str]().union(*used) - {x.name for x in around if isinstance(x, Loop)}
    space = Space(tuple((name, interval(var(name), ranges)) for name in sorted(symbols)))
    for part in around:
        space = space.inside(part) if isinstance(part, Loop) else space.where(part)
    return space.exact and not space.points().is_empty()
