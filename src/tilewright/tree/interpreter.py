"""Runs a tree one statement at a time and counts its accesses: a check on the C++ and on the cost model.

It honours layouts, offsets and aliases, checks every subscript, and starts local buffers with junk. A copy fills its
target with junk when it starts and moves the data only at its wait, so that a missing wait changes the result.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.diagnostics import TilewrightError, VerificationError
from tilewright.core.dtypes import Array
from tilewright.core.scalar import Expr, Holds, Load, Position
from tilewright.core.sizes import Derived, at_sizes, is_fixed
from tilewright.tree.nodes import (
    Assign,
    Block,
    Buffer,
    Call,
    Extern,
    Function,
    Leave,
    Loop,
    Node,
    Program,
    Require,
    Scope,
    SetSize,
    StartCopy,
    Tile,
    WaitForCopies,
)
from tilewright.tree.traversal import local_buffers

Observer = Callable[[Node, str, tuple[int, ...], bool, Mapping[str, int]], None]
"""Sees each access: its node, the buffer, the subscripts, whether it writes, and the loop variables."""

_JUNK = 0xFF


class Interpreter:
    def __init__(self, functions: Sequence[Function] = (), observer: Observer | None = None) -> None:
        self.reads: Counter[str] = Counter()
        self.writes: Counter[str] = Counter()
        self.copied_bytes = 0
        self.sizes: dict[str, int] = {}
        """The value of each run-time dimension."""
        self._copies: defaultdict[int, list[tuple[Array, Array, Array, Array]]] = defaultdict(list)
        self._functions = {function.name: function for function in functions}
        self._observer = observer
        self._arenas: dict[str, Array] = {}

    def call(self, function: Function, memory: Sequence[Array]) -> None:
        """Runs `function` on the flat, stored contents of its parameters."""
        frame = _Frame(self)
        self._reserve(local_buffers(function.body))
        for parameter, stored in zip(function.parameters, memory, strict=True):
            frame.bind(self.sized(parameter), stored.view(np.uint8))
        frame.variables.update({x: int(frame.memory[x][0]) for x, _ in function.symbols if x in frame.memory})
        frame.run(function.body)

    def _reserve(self, buffers: Sequence[Buffer]) -> None:
        """Makes one array for each level whose buffers have been given offsets."""
        for level in {buffer.level for buffer in buffers if buffer.offset is not None}:
            size = max(b.offset + b.bytes for b in buffers if b.offset is not None and b.level == level)
            self._arenas.setdefault(level, np.full(size, _JUNK, np.uint8))

    def sized(self, buffer: Buffer) -> Buffer:
        """The buffer with the values of its run-time extents."""
        if is_fixed(buffer.shape):
            return buffer
        return replace(buffer, shape=tuple(max(extent, 0) for extent in at_sizes(buffer.shape, self.sizes)))

    def allocate(self, buffer: Buffer) -> Array:
        if buffer.offset is None:
            return np.full(buffer.bytes, _JUNK, np.uint8)
        return self._arenas[buffer.level][buffer.offset :]


class _Leaving(Exception):
    """Its argument is the label of the block that is left."""


class _Variables(dict[str, int]):
    """Loop variables, and behind them the run-time sizes."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.sizes = sizes

    def __missing__(self, name: str) -> int:
        return int(name.evaluate(self.sizes)) if isinstance(name, Derived) else self.sizes[name]


class _Frame:
    def __init__(self, interpreter: Interpreter) -> None:
        self.interpreter = interpreter
        self.buffers: dict[str, tuple[Buffer, Affine]] = {}
        self.memory: dict[str, Array] = {}
        self.variables = _Variables(interpreter.sizes)

    def bind(self, buffer: Buffer, raw: Array) -> None:
        if raw.size < buffer.bytes:
            raise VerificationError(f"{buffer.name} needs {buffer.bytes} bytes and is given {raw.size}")
        layout = buffer.stored
        address = sum((i * stride for i, stride in zip(layout.indices, layout.strides, strict=True)), Affine())
        self.buffers[buffer.name] = buffer, address
        self.memory[buffer.name] = raw[: buffer.bytes].view(buffer.dtype.numpy)

    def run(self, node: Node) -> None:
        match node:
            case Tile(loops, body):
                self._iterate(loops, body)
            case Scope(children, buffers, guard) if guard is None or self._value(guard, node):
                for buffer in map(self.interpreter.sized, buffers):
                    self.bind(buffer, self.interpreter.allocate(buffer))
                for child in children:
                    self.run(child)
            case Block():
                self._run_block(node)
            case Leave(label):
                raise _Leaving(label)
            case Assign(target):
                result = self._value(node.result, node)
                self.memory[target.buffer][self._access(target, node, True)] = result
            case Call(function, arguments):
                self.interpreter.call(self.interpreter._functions[function], [self.memory[a] for a in arguments])
            case Extern(routine, sources, targets, scalars):
                if not callable(routine.reference):
                    raise TilewrightError(f"{routine.symbol} has no NumPy reference, so it cannot be interpreted")
                arrays = [self.memory[x.buffer][self._locate(x, node)[1] :] for x in sources + targets]
                routine.reference(*arrays, *(self._value(value, node) for value in scalars))
            case Require(condition, message) if not self._value(condition, node):
                raise TilewrightError(message, node.origin[0] if node.origin else "")
            case SetSize(size, value):
                self.interpreter.sizes[size] = int(self._value(value, node))
            case StartCopy():
                self._start_copy(node)
            case WaitForCopies(channel):
                for to, to_offsets, origin, offsets in self.interpreter._copies.pop(channel, ()):
                    to[to_offsets] = origin[offsets]

    def _run_block(self, block: Block) -> None:
        for index in block.indices:
            self.interpreter.sizes[index.name] = int(self._value(index.value, block))
        try:
            self.run(block.body)
            while block.repeats:
                self.run(block.body)
        except _Leaving as leaving:
            if leaving.args != (block.label,):
                raise

    def _start_copy(self, copy: StartCopy) -> None:
        run, *counts = (x.evaluate(self.variables) for x in (copy.run, *(stride.count for stride in copy.strides)))
        if min(run, *counts, 1) < 1:
            raise VerificationError(f"the copy to {copy.target} is empty")

        def side(first: Load, steps: Sequence[int]) -> tuple[Array, Array]:
            memory, offsets = self.memory[first.buffer], self._locate(first, copy)[1] + np.arange(run)
            for count, step in zip(counts, steps, strict=True):
                offsets = np.add.outer(np.arange(count) * step, offsets)
            if offsets.min() < 0 or offsets.max() >= memory.size:
                raise VerificationError(f"the copy from {copy.source} to {copy.target} leaves {first.buffer}")
            return memory, offsets

        to, offsets = side(copy.target, [stride.target for stride in copy.strides])
        self.interpreter._copies[copy.channel].append(
            (to, offsets, *side(copy.source, [x.source for x in copy.strides]))
        )
        self.interpreter.copied_bytes += offsets.size * to.itemsize
        to[offsets] = np.full(to.itemsize, _JUNK, np.uint8).view(to.dtype)[0]

    def _iterate(self, loops: Sequence[Loop], body: Node) -> None:
        if not loops:
            self.run(body)
            return
        loop = loops[0]
        for value in range(loop.start.evaluate(self.variables), loop.stop.evaluate(self.variables), loop.step):
            self.variables[loop.name] = value
            self._iterate(loops[1:], body)
        self.variables.pop(loop.name, None)

    def _value(self, expr: Expr, node: Node) -> Any:
        def leaf(part: Expr) -> Any:
            match part:
                case Load():
                    return self.memory[part.buffer][self._access(part, node, False)]
                case Position(index, dtype):
                    return dtype.numpy.type(index.evaluate(self.variables))
                case Holds(constraints):
                    return np.bool_(all(constraint.evaluate(self.variables) >= 0 for constraint in constraints))
            raise VerificationError(f"{part} has no meaning in a tree")

        return scalar.evaluate(expr, leaf)

    def _locate(self, element: Load, node: Node) -> tuple[tuple[int, ...], int]:
        buffer, address = self.buffers[element.buffer]
        indices = tuple(
            int(i.evaluate(self.variables) if isinstance(i, Affine) else self._value(i, node)) for i in element.indices
        )
        if not all(0 <= index < extent for index, extent in zip(indices, buffer.shape, strict=True)):
            raise VerificationError(f"{element} is out of bounds: {indices} in {buffer.shape}")
        return indices, address.evaluate({f"d{position}": index for position, index in enumerate(indices)})

    def _access(self, element: Load, node: Node, is_write: bool) -> int:
        indices, address = self._locate(element, node)
        (self.interpreter.writes if is_write else self.interpreter.reads)[element.buffer] += 1
        if self.interpreter._observer:
            self.interpreter._observer(node, element.buffer, indices, is_write, self.variables)
        return address


def run_function(
    function: Function, arrays: Mapping[str, Any], interpreter: Interpreter | None = None
) -> dict[str, Array]:
    """Every parameter's final value, by name. Those not in `arrays` start as junk, and `arrays` is not changed."""
    interpreter = interpreter or Interpreter()
    parameters = list(map(interpreter.sized, function.parameters))
    memory = [
        buffer.stored.pack(np.array(arrays[buffer.name], buffer.dtype.numpy).reshape(buffer.shape)).reshape(-1)
        if buffer.name in arrays
        else np.full(buffer.bytes, _JUNK, np.uint8).view(buffer.dtype.numpy)
        for buffer in parameters
    ]
    interpreter.call(function, memory)
    return {b.name: b.stored.unpack(stored, b.shape) for b, stored in zip(parameters, memory, strict=True)}


def run_program(program: Program, inputs: Sequence[Array], sizes: Mapping[str, int] | None = None) -> list[Array]:
    """With run-time `sizes`, the elements of each tensor are at the start of an array of its largest shape."""
    arrays = {**program.constants, **dict(zip(program.inputs, inputs, strict=True))}
    interpreter = Interpreter(program.functions)
    interpreter.sizes.update(sizes or {})
    results = run_function(program.entry, arrays, interpreter)
    return [results[name] for name in program.outputs]
