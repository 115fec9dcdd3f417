"""Turns each `return` into stores to outputs, and into the Python expression that makes its result of them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from tilewright.api.jit.binding import Binding
from tilewright.core import scalar
from tilewright.core.affine import Affine, affine
from tilewright.core.dtypes import DType
from tilewright.core.names import Namer
from tilewright.core.scalar import Const, Expr
from tilewright.frontend.nest import storage, values
from tilewright.frontend.nest.arguments import class_of
from tilewright.frontend.nest.arrays import Array, as_expression, trips
from tilewright.frontend.nest.complexes import Complex
from tilewright.frontend.nest.emitter import Emitter
from tilewright.frontend.nest.values import Case, Refusal, Value
from tilewright.frontend.nest.variables import Meaning, Static
from tilewright.tree.nodes import Block, Buffer, Extern, Routine, Scope

_KEEP = Routine("tw::keep", "heap.h")


@dataclass(slots=True)
class Returns:
    """In an outcome, output `n` is `results.rn` if it is a number and `rn` if it is an array."""

    binding: Binding
    outcomes: list[str] = field(default_factory=list)
    selector: str = ""
    """The output that holds the number of the outcome."""
    dtypes: dict[int, str] = field(default_factory=dict)
    """The NumPy type of each output that is an array."""
    _emitter: Emitter | None = None
    _kept: set[Buffer] = field(default_factory=set)

    def __call__(self, emitter: Emitter, meaning: Meaning) -> None:
        if emitter is not self._emitter:
            self._emitter, self.outcomes, self.dtypes = emitter, [], {}
        self._kept.clear()
        text = self._text(emitter, storage.materialized(emitter, meaning), "return")
        if text not in self.outcomes:
            self.outcomes.append(text)
        # The output starts as zero, so the first outcome needs no store.
        if number := self.outcomes.index(text):
            self.selector = self._number(emitter, "outcome", Const(number, DType.I64))

    def in_python(self, extent: Affine) -> str:
        return re.sub(r"\$\w+", lambda name: self.binding.sizes[name[0]].python, str(extent))

    def _output(self, emitter: Emitter, buffer: Buffer, name: str) -> int:
        emitter.outputs.setdefault(buffer, Namer([*emitter.arguments.buffers, *emitter.outputs.values()])(name))
        return list(emitter.outputs).index(buffer)

    def _number(self, emitter: Emitter, place: str, expr: Expr) -> str:
        dtype = DType.F64 if expr.dtype.is_float else DType.U64 if expr.dtype is DType.U64 else DType.I64
        buffer = Buffer(f"{place}:{dtype}:result", dtype, ())
        emitter.store([(buffer.at(), scalar.cast(expr, dtype))])
        return f"results.r{self._output(emitter, buffer, 'result')}"

    def _text(self, emitter: Emitter, meaning: Meaning, place: str) -> str:
        match meaning:
            case tuple():
                return f"({''.join(self._text(emitter, x, f'{place}_{n}') + ', ' for n, x in enumerate(meaning))})"
            case Static(None | str() as constant):
                return repr(constant)
            case Complex(real, imag):
                parts = (self._number(emitter, f"{place}_{name}", x) for name, x in (("real", real), ("imag", imag)))
                return f"{_spelled(class_of(meaning))}(complex({', '.join(parts)}))"
            case Value():
                return self._real(emitter, meaning, place)
            case Array():
                return self._array(emitter, meaning, place)
        raise Refusal("the function returns something that is not a number, an array or a tuple of those")

    def _real(self, emitter: Emitter, value: Value, place: str) -> str:
        """A sum that starts as `0.0` is returned in its NumPy type, also if nothing was added to it."""
        one = values.single(value)
        is_one = all(
            x.expr.dtype is one.expr.dtype or (x.weak and _is_exact(x.expr, one.expr.dtype)) for x in value.cases
        )
        if value.only or (is_one and not one.weak):
            return f"{_spelled(class_of(value))}({self._number(emitter, place, one.expr)})"
        codes = (Case(Const(n, DType.I64), when=case.when) for n, case in enumerate(value.cases))
        code = self._number(emitter, f"{place}_type", values.convert(Value(tuple(codes)), DType.I64))
        texts = []
        for number, case in enumerate(value.cases):
            only = values.typed(values.choose(case.when, case.expr, Const(0, case.expr.dtype)), case.weak)
            texts.append(self._real(emitter, only, f"{place}_as_{number}"))
        return f"({', '.join(texts)})[{code}]"

    def _array(self, emitter: Emitter, array: Array, place: str) -> str:
        if array in self.binding.wholes:
            return f"x{self.binding.wholes[array]}"
        buffer = storage.whole_buffer(emitter, array)
        if buffer is None or buffer.name in emitter.arguments.buffers or (buffer.is_on_heap and buffer in self._kept):
            return self._array(emitter, storage.copied(emitter, array), place)
        room = tuple(map(affine, buffer.shape[: len(array.shape)]))
        if buffer.is_on_heap:
            address, start = (Buffer(f"{place}_{x}:result", DType.I64, ()) for x in ("address", "start"))
            extents: list[str] = []
            stores = emitter.collect(lambda: extents.extend(self._extents(emitter, f"{place}_room", room)))
            keep = Extern(_KEEP, (buffer.at(*[0] * len(buffer.shape)),), (address.at(), start.at()))
            # The scheduler takes outside code only as part of a block.
            emitter.emit(Block(Scope((*stores, keep))))
            self._kept.add(buffer)
            given = ", ".join(f"results.r{self._output(emitter, x, 'result')}" for x in (address, start))
            whole = f"adopt({given}, ({', '.join(extents)},), {array.dtype.name!r})"
        else:
            self.dtypes[number := self._output(emitter, buffer, buffer.name.partition(":")[0] + "_out")] = (
                array.dtype.name
            )
            whole = f"r{number}"
        ends = (
            []
            if list(map(trips, room)) == list(map(trips, array.shape))
            else self._extents(emitter, place, array.shape)
        )
        return f"{whole}[{', '.join(f':{end}' for end in ends)}]" if ends else whole

    def _extents(self, emitter: Emitter, place: str, shape: tuple[Affine, ...]) -> list[str]:
        return [self._number(emitter, f"{place}_extent_{n}", as_expression(extent)) for n, extent in enumerate(shape)]


def _spelled(kind: type) -> str:
    return f"np.{kind.__name__}" if kind.__module__ == "numpy" else kind.__name__


def _is_exact(expr: Expr, dtype: DType) -> bool:
    return (
        isinstance(expr, Const) and isinstance(stored := scalar.cast(expr, dtype), Const) and stored.value == expr.value
    )
