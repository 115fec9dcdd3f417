"""What is known about each Python variable at a point of the function, and where a scalar is stored.

A scalar has a *slot* for each type that it is read as, and each assignment fills them all. One more slot, its tag,
says which type it really has. Most scalars are read as one type, and so end up as one plain variable.

The entries of a tuple `t` are the variables `t.0`, `t.1` and so on, and a complex number `z` also has `z.imag`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, Expr, Load, apply
from tilewright.frontend.nest import values
from tilewright.frontend.nest.arrays import Array
from tilewright.frontend.nest.complexes import Complex
from tilewright.frontend.nest.values import Case, Kind, Value

MAX_CHOICES = 16
IMAG, DOUBT = ".imag", ".?"
"""The endings of a variable's imaginary part, and of the entry which says that it may not be set."""
_KINDS = [Kind(dtype, weak) for dtype in DType for weak in (False, True)]
_SMALL_FORMULA = 24


@dataclass(frozen=True, slots=True)
class Scalar:
    known: Mapping[Kind, Case | None]
    """For each type that it can have, its value if that is a constant, a parameter or a formula of indices."""


@dataclass(frozen=True, slots=True)
class Choice:
    """The arrays that a variable may name. All choices of a state are alike in length, and are made together: after a
    swap under a condition, `a` is `(A, B)` and `b` is `(B, A)`."""

    options: tuple[Array, ...]


@dataclass(frozen=True, slots=True)
class Pack:
    """A tuple, or a named tuple."""

    kind: type
    length: int


@dataclass(frozen=True, slots=True)
class Unusable:
    reason: str


@dataclass(frozen=True, slots=True)
class Static:
    """What is known at compile time and is no number: a module, a function, a type, a text or None."""

    value: object


Meaning = Value | Complex | Array | Static | tuple["Meaning", ...]
"""What an expression gives."""
Binding = Scalar | Array | Choice | Pack | Static | Unusable
State = dict[str, Binding]

ENDED: State = {"": Static(None)}
"""The state after a `break`, `continue`, `return` or `raise`."""
_REAL = Scalar({values.FLOAT: Case(Const(0, DType.F64), True)})


def spread(arguments: tuple[Meaning, ...]) -> tuple[Meaning, ...]:
    """The numbers of a call that may give them one by one or as one tuple, as `reshape` may."""
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], tuple) else arguments


def root(name: str) -> str:
    return name.partition(".")[0]


def without(state: State, name: str) -> State:
    return {key: bound for key, bound in state.items() if key != name and not key.startswith(f"{name}.")}


def binding(value: Value, parameters: Collection[str]) -> Scalar:
    """`parameters` are the buffers of scalar parameters, which never change."""

    def known(case: Case) -> Case | None:
        expr = case.expr
        is_plain = case.index is not None or isinstance(expr, Const)
        if not is_plain and (isinstance(expr, Load) or (expr.dtype is DType.I64 and value.only)):
            is_small = values.is_smaller(expr, _SMALL_FORMULA)
            is_plain = is_small and all(x.buffer in parameters for x in scalar.loads(expr))
        return replace(case, when=values.TRUE) if is_plain else None

    return Scalar({case.kind: known(case) for case in value.cases})


def join(*states: State) -> State:
    """What is known where several paths meet."""
    joined = ENDED
    for state in states:
        joined = state if joined is ENDED else joined if state is ENDED else _join_two(joined, state)
    return joined


def _join_two(a: State, b: State) -> State:
    joined: State = {}
    columns: dict[str, tuple[Array, ...]] = {}
    counts = _choice_count(a), _choice_count(b)
    for name in a | b:
        x, y = (
            side.get(name, _REAL if name.endswith(IMAG) and name[: -len(IMAG)] in side else None) for side in (a, b)
        )
        if (x is None or y is None) and name == root(name):
            joined[name + DOUBT] = Static(None)
        first, second = x or y, y or x
        assert first and second
        if isinstance(first, Array | Choice) and isinstance(second, Array | Choice):
            some = _options(first, 1)[0]
            columns[name] = _options(first if x else some, counts[0]) + _options(second if y else some, counts[1])
        else:
            joined[name] = _join_bindings(first, second)
    return joined | _from_columns(columns)


def _join_bindings(a: Binding, b: Binding) -> Binding:
    if isinstance(a, Scalar) and isinstance(b, Scalar):
        kinds = [*a.known, *b.known]
        return Scalar({k: x if (x := a.known.get(k, b.known.get(k))) == b.known.get(k, x) else None for k in kinds})
    if isinstance(a, Unusable) or a == b:
        return a
    return b if isinstance(b, Unusable) else Unusable("is not the same kind of thing on every path to here")


def _choice_count(state: State) -> int:
    return next((len(bound.options) for bound in state.values() if isinstance(bound, Choice)), 1)


def _options(bound: Array | Choice, count: int) -> tuple[Array, ...]:
    return bound.options if isinstance(bound, Choice) else (bound,) * count


def _from_columns(columns: Mapping[str, Sequence[Array]]) -> State:
    fixed: State = {name: column[0] for name, column in columns.items() if all(x == column[0] for x in column)}
    names = [name for name in columns if name not in fixed]
    rows = list(dict.fromkeys(zip(*(columns[name] for name in names), strict=True)))
    if len(rows) > MAX_CHOICES:
        reason = f"and other variables may name more than the limit of {MAX_CHOICES} combinations of arrays"
        return fixed | dict.fromkeys(names, Unusable(reason))
    return fixed | {name: Choice(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)}


def choices(state: State, roots: Collection[str]) -> list[dict[str, Array]]:
    """The combinations of arrays that these variables may name, as far as they differ."""
    columns = {name: x.options for name, x in state.items() if isinstance(x, Choice) and root(name) in roots}
    return [dict(zip(columns, row, strict=True)) for row in dict.fromkeys(zip(*columns.values(), strict=True))]


def chosen(state: State, combination: Mapping[str, Array]) -> State:
    """The state in which one of `choices` has been made."""
    columns = {name: bound.options for name, bound in state.items() if isinstance(bound, Choice)}
    rows = [n for n in range(_choice_count(state)) if all(columns[x][n] == y for x, y in combination.items())]
    return state | _from_columns({name: [column[n] for n in rows] for name, column in columns.items()})


def arrays_in(bindings: Iterable[Binding]) -> Iterator[Array]:
    for bound in bindings:
        yield from _options(bound, 1) if isinstance(bound, Array | Choice) else ()


def dependencies(array: Array) -> set[str]:
    """The indices and the scalars in its formulas."""
    indices = (*map(scalar.variables, array.parts), *(extent.variables for extent in array.shape))
    return {load.buffer for load in array.loads if not load.indices}.union(*indices)


def forget(state: State, is_gone: Callable[[str], bool]) -> State:
    """The state without what it says in terms of indices that are out of scope, or of scalars that have changed."""

    def is_stale(case: Case | None) -> bool:
        names = () if case is None else case.index.variables if case.index else scalar.variables(case.expr)
        return any(map(is_gone, names))

    def changed(bound: Binding) -> Binding:
        if isinstance(bound, Scalar) and any(map(is_stale, bound.known.values())):
            return Scalar({kind: None if is_stale(case) else case for kind, case in bound.known.items()})
        if any(is_gone(name) for array in arrays_in([bound]) for name in dependencies(array)):
            return Unusable("is an array whose place or size was computed inside a loop or a branch that has ended")
        return bound

    return state if state is ENDED else {name: changed(bound) for name, bound in state.items()}


def slot(variable: str, dtype: DType) -> Load:
    # No Python name holds a colon. Slots get their final names once it is known which are needed.
    return Load(f"{variable}:{dtype}", (), dtype)


def array_tag(variable: str) -> Load:
    """It holds the number of the array that the variable names."""
    return Load(f"{variable}_array:tag", (), DType.I32)


def set_flag(variable: str) -> Load:
    return Load(f"{variable}_is_set:tag", (), DType.BOOL)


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
