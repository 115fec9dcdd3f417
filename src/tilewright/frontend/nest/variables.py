"""What is known about each Python variable at a point of the function, and where a scalar is stored.

A scalar has a *slot* for each type that it is read as, and each assignment fills them all. One more slot, its tag,
says which type it really has. Most scalars are read as one type, and so end up as one plain variable.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from tilewright.core.affine import Affine
from tilewright.core.dtypes import DType, Shape
from tilewright.core.scalar import Const, Expr, Load, apply
from tilewright.frontend.nest import values
from tilewright.frontend.nest.values import Case, Kind, Value
from tilewright.tree.nodes import Buffer

_KINDS = [Kind(dtype, weak) for dtype in DType for weak in (False, True)]


@dataclass(frozen=True, slots=True)
class View:
    """An array, or the part of one that some leading subscripts select."""

    buffer: Buffer
    indices: tuple[Affine, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.buffer.shape[len(self.indices) :]


@dataclass(frozen=True, slots=True)
class Scalar:
    known: Mapping[Kind, Case | None]
    """For each type that it can have, its value if that is a constant, an index or a parameter."""
    surely_set: bool = True


@dataclass(frozen=True, slots=True)
class Unusable:
    reason: str


@dataclass(frozen=True, slots=True)
class Static:
    """A module, a function or a type."""

    value: object


Meaning = Value | View | Static | tuple["Meaning", ...]
"""What an expression gives."""
Binding = Scalar | View | Static | Unusable | tuple[Meaning, ...]
State = dict[str, Binding]


def binding(value: Value) -> Scalar:
    def known(case: Case) -> Case | None:
        return replace(case, when=values.TRUE) if case.index is not None or isinstance(case.expr, Const) else None

    return Scalar({case.kind: known(case) for case in value.cases})


def join(a: State, b: State) -> State:
    """What is known where two paths meet."""
    return {name: _join(a.get(name), b.get(name)) for name in a | b}


def _join(a: Binding | None, b: Binding | None) -> Binding:
    if isinstance(a, Scalar) and isinstance(b, Scalar):
        kinds = [*a.known, *b.known]
        known = {k: x if (x := a.known.get(k, b.known.get(k))) == b.known.get(k, x) else None for k in kinds}
        return Scalar(known, a.surely_set and b.surely_set)
    for one, other in ((a, b), (b, a)):
        if isinstance(one, Scalar) and other is None:
            return replace(one, surely_set=False)
        if isinstance(one, Unusable):
            return one
    return a if a is not None and a == b else Unusable("does not name the same array or tuple on every path to here")


def forget(state: State, loop: str) -> State:
    """The state without what it says in terms of a loop that has moved on."""

    def changed(bound: Binding) -> Binding:
        if isinstance(bound, Scalar):
            return replace(bound, known={kind: None if _uses(c, loop) else c for kind, c in bound.known.items()})
        if isinstance(bound, tuple) or (isinstance(bound, View) and any(loop in i.variables for i in bound.indices)):
            return bound if _is_fixed(bound, loop) else Unusable("was set in an earlier iteration of a loop")
        return bound

    return {name: changed(bound) for name, bound in state.items()}


def _uses(case: Case | None, loop: str) -> bool:
    return case is not None and case.index is not None and loop in case.index.variables


def _is_fixed(meaning: Meaning, loop: str) -> bool:
    if isinstance(meaning, tuple):
        return all(_is_fixed(part, loop) for part in meaning)
    if isinstance(meaning, View):
        return not any(loop in index.variables for index in meaning.indices)
    return isinstance(meaning, Static) or not any(_uses(case, loop) for case in meaning.cases)


def slot(variable: str, dtype: DType) -> Load:
    # No Python name holds a colon. Slots get their final names once it is known which are needed.
    return Load(f"{variable}:{dtype}", (), dtype)


def _tag(variable: str) -> Load:
    return Load(f"{variable}_type:tag", (), DType.U8)


def read(variable: str, bound: Scalar) -> Value:
    cases = [known or Case(slot(variable, kind.dtype), kind.weak) for kind, known in bound.known.items()]
    if len(cases) == 1:
        return Value(tuple(cases))
    tagged = tuple(replace(case, when=apply("eq", _tag(variable), _KINDS.index(case.kind))) for case in cases)
    dtype = values.merged_type(bound.known)
    return Value(tagged, slot(variable, dtype) if dtype else None)


def stores(variable: str, value: Value, needed: Collection[str]) -> list[tuple[Load, Expr]]:
    """What `variable = value` puts in each slot that is `needed`."""
    found = [(slot(variable, d), values.convert(value, d)) for d in DType if slot(variable, d).buffer in needed]
    if _tag(variable).buffer in needed:
        codes = (Case(Const(_KINDS.index(case.kind), DType.U8), when=case.when) for case in value.cases)
        found.append((_tag(variable), values.convert(Value(tuple(codes)), DType.U8)))
    return found
