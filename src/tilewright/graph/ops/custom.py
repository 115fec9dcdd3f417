"""A user's operator: outside C++ with known result types, whose buffers are planned like any others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array
from tilewright.core.names import Namer
from tilewright.core.scalar import Const, Load
from tilewright.graph.nodes import Procedural, TensorType, expect
from tilewright.tree.nodes import Buffer, Extern, Node, Routine, Scope

DOCS = "docs/custom-operators.md"


@dataclass(frozen=True)
class Custom(Procedural):
    """Calls `symbol(inputs..., outputs..., scratch..., arguments...)`, with a pointer for each dense tensor."""

    symbol: str
    source: str = field(repr=False)
    inputs: tuple[TensorType, ...] = field(repr=False)
    outputs: tuple[TensorType, ...] = field(repr=False)
    scratch: tuple[TensorType, ...] = field(repr=False)
    arguments: tuple[Const, ...] = field(repr=False)
    reference: Callable[..., Sequence[Array]] | None = field(default=None, repr=False)

    # The C++ is what the user asked to run, and the reference is only a check on it.
    folds: ClassVar[bool] = False

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        expect(inputs == self.inputs, f"{self.symbol} takes {', '.join(map(str, self.inputs))}")
        return self.outputs

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        if self.reference is None:
            remedy = "Give its CustomOp a `reference`."
            raise TilewrightError(f"the custom operator {self.symbol} has no NumPy reference", "", remedy, DOCS)
        return tuple(self.reference(*inputs))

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
        routine = Routine(f"::{self.symbol}", source=self.source, reference=self._on_flat_arrays)
        return Scope((Extern(routine, reads, writes, self.arguments),), tuple(local))

    def _on_flat_arrays(self, *arrays: Any) -> None:
        inputs = (flat[: x.size].reshape(x.shape) for flat, x in zip(arrays, self.inputs, strict=False))
        for flat, result in zip(arrays[len(self.inputs) :], self.evaluate(*inputs), strict=False):
            flat[: result.size] = result.reshape(-1)
