"""A user's operator, as outside C++ or as a loop nest. Its buffers are planned like any others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

from tilewright.core.affine import var
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array
from tilewright.core.names import Namer
from tilewright.core.scalar import Const, Load
from tilewright.graph.nodes import Procedural, TensorType, expect
from tilewright.graph.ops.routines import on_flat_arrays
from tilewright.tree import traversal
from tilewright.tree.formula import Formula, axes_for
from tilewright.tree.nodes import Buffer, Extern, Function, Node, Routine, Scope, Tile

DOCS = "docs/custom-operators.md"


@dataclass(frozen=True)
class Custom(Procedural):
    """Its types were settled by the user's rules, for one node."""

    name: str
    inputs: tuple[TensorType, ...] = field(repr=False)
    outputs: tuple[TensorType, ...] = field(repr=False)
    reference: Callable[..., Sequence[Array]] | None = field(repr=False)

    # The body is what the user asked to run, and the reference is only a check on it.
    folds: ClassVar[bool] = False

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        expect(inputs == self.inputs, f"{self.name} takes {', '.join(map(str, self.inputs))}")
        return self.outputs

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        if self.reference is None:
            remedy = "Give its CustomOp a `reference`."
            raise TilewrightError(f"the custom operator {self.name} has no NumPy reference", "", remedy, DOCS)
        return tuple(self.reference(*inputs))


@dataclass(frozen=True)
class CustomCall(Custom):
    """Calls `name(inputs..., outputs..., scratch..., arguments...)`, with a pointer for each dense tensor."""

    source: str = field(repr=False)
    scratch: tuple[TensorType, ...] = field(repr=False)
    arguments: tuple[Const, ...] = field(repr=False)

    def needs_row_major(self) -> bool:
        return True

    def statements(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Node:
        namer = Namer(buffer.name for buffer in (*inputs, *outputs))
        local: list[Buffer] = []

        def start(buffer: Buffer, is_local: bool = False) -> Load:
            # A tensor without elements has no address, so its pointer is to one element that nobody reads.
            if is_local or not buffer.bytes:
                buffer = Buffer(namer(buffer.name), buffer.dtype, buffer.shape if buffer.bytes else (1,))
                local.append(buffer)
            return buffer.at(*[0] * len(buffer.shape))

        reads = tuple(map(start, inputs))
        writes = (*map(start, outputs), *(start(Buffer("scratch", x.dtype, x.shape), True) for x in self.scratch))
        routine = Routine(f"::{self.name}", source=self.source, reference=partial(on_flat_arrays, self, self.inputs))
        return Scope((Extern(routine, reads, writes, self.arguments),), tuple(local))


@dataclass(frozen=True)
class CustomNest(Custom):
    """Runs a loop nest whose parameters are the inputs and then the outputs, which start as zeros."""

    function: Function = field(repr=False)

    def roles(self, count: int) -> tuple[str, ...]:
        return tuple(parameter.name for parameter in self.function.parameters[:count])

    def statements(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Node:
        given, body = (*inputs, *outputs), self.function.body
        namer = Namer(buffer.name for buffer in given)
        tiles = (node for node in traversal.walk(body) if isinstance(node, Tile))
        loops = {name: namer(name) for name in dict.fromkeys(loop.name for tile in tiles for loop in tile.loops)}
        names = {name: namer(name) for name in dict.fromkeys(x.name for x in traversal.local_buffers(body))}
        names |= {old.name: new.name for old, new in zip(self.function.parameters, given, strict=True)}

        def rename_loops(node: Node) -> Node:
            if isinstance(node, Tile):
                return replace(node, loops=tuple(replace(loop, name=loops[loop.name]) for loop in node.loops))
            return node

        body = traversal.substitute(body, {old: var(new) for old, new in loops.items()})
        body = traversal.rename_buffers(traversal.rewrite(body, rename_loops), names)
        zeros = []
        for output in outputs:
            free = Namer(buffer.name for buffer in given)
            axes = [(free(name), extent) for name, extent in axes_for(output.shape)]
            zeros.append(Formula.of(axes, Const(0, output.dtype)).nest(output))
        return Scope((*zeros, body))
