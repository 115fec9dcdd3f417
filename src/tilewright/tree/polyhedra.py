"""Loops, guards and subscripts as isl's integer sets and maps, and back.

isl cannot parse every name that a user can write, so it sees symbols as `p0, p1, ...` and loops as `v0, v1, ...`.
Importing this module imports islpy, which is slow: import it only where a nest needs it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import islpy as isl

from tilewright.core.affine import Affine, Atom, FloorDiv, Max, Min, Mod, affine, format_sum, total, var
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import DType
from tilewright.core.intervals import Interval
from tilewright.core.scalar import Apply, Const, Expr, Holds, Select, apply, holds
from tilewright.tree.nodes import Loop

# islpy has no usable type stubs. These say what is meant.
IslSet = Any
IslMap = Any

MAX_OPERATIONS = 30_000_000
"""isl's own count of its work, which is the same on every machine. This many take about ten seconds."""


class TooIntricate(TilewrightError):
    """isl has used up its allowance."""


@contextlib.contextmanager
def limited_effort(task: str, operations: int = MAX_OPERATIONS) -> Iterator[None]:
    """Operations on integer sets can take exponential time. Past the limit, this raises `TooIntricate`."""
    context = isl.DEFAULT_CONTEXT
    context.reset_operations()
    context.set_max_operations(operations)
    try:
        yield
    except isl.Error:
        try:
            isl.Set("{ [0] }")
        except isl.Error:
            remedy = "Use fewer steps, or simpler bounds and subscripts."
            raise TooIntricate(f"{task} passes the limit of {operations:,} set operations", remedy=remedy) from None
        raise
    finally:
        context.set_max_operations(0)


@dataclass(frozen=True, slots=True)
class Space:
    """The iterations of some loops, under some guards, for every value of a function's symbols."""

    symbols: tuple[tuple[str, Interval], ...] = ()
    variables: tuple[str, ...] = ()
    constraints: tuple[str, ...] = ()
    exact: bool = True
    """It is false under a guard that depends on data: then only some of these iterations run."""

    def inside(self, *loops: Loop) -> Space:
        space = self
        for loop in loops:
            space = replace(space, variables=(*space.variables, loop.name))
            sign = 1 if loop.step > 0 else -1
            done, left = (var(loop.name) - loop.start) * sign, (loop.stop - var(loop.name)) * sign - 1
            added = [space.at_least_zero(done), space.at_least_zero(left)]
            if abs(loop.step) > 1:
                added.append(f"({space.text(done)}) mod {abs(loop.step)} = 0")
            space = replace(space, constraints=(*space.constraints, *added))
        return space

    def where(self, guard: Expr) -> Space:
        """The part in which `guard` may hold."""
        constraints = (*self.constraints, self._may(guard, True))
        return replace(self, constraints=constraints, exact=self.exact and is_affine(guard))

    def _may(self, guard: Expr, outcome: bool) -> str:
        match guard:
            case Const(value):
                return "true" if bool(value) == outcome else "false"
            case Holds(constraints) if outcome:
                return f"({' and '.join(map(self.at_least_zero, constraints))})"
            case Holds(constraints):
                return f"({' or '.join(self.at_least_zero(-constraint - 1) for constraint in constraints)})"
            case Apply("not", (inner,)):
                return self._may(inner, not outcome)
            case Apply("and" | "or" as name, parts):
                word = " and " if (name == "and") == outcome else " or "
                return f"({word.join(self._may(part, outcome) for part in parts)})"
            case Select(condition, then, otherwise):
                sides = ((True, then), (False, otherwise))
                return f"({' or '.join(f'({self._may(condition, c)} and {self._may(x, outcome)})' for c, x in sides)})"
        return "true"

    def at_least_zero(self, value: Affine) -> str:
        # Left to isl, `i >= max(a, b)` would become two pieces instead of two constraints.
        for atom, c in value.terms:
            if isinstance(atom, Min | Max):
                rest = value - affine(atom) * c
                word = " and " if isinstance(atom, Min) == (c > 0) else " or "
                return f"({word.join(self.at_least_zero(rest + part * c) for part in atom.values)})"
        return f"{self.text(value)} >= 0"

    def text(self, value: Affine) -> str:
        return format_sum([(self._atom(atom), c) for atom, c in value.terms], value.offset)

    def _atom(self, atom: Atom) -> str:
        match atom:
            case str() if atom in self.variables:
                return f"v{self.variables.index(atom)}"
            case str():
                return f"p{[name for name, _ in self.symbols].index(atom)}"
            case FloorDiv(value, divisor):
                return f"floor(({self.text(value)})/{divisor})"
            case Mod(value, divisor):
                return f"(({self.text(value)}) mod {divisor})"
            case Min(values) | Max(values):
                return f"({'min' if isinstance(atom, Min) else 'max'}({', '.join(map(self.text, values))}))"

    def _head(self, name: str) -> str:
        parameters = ", ".join(f"p{position}" for position in range(len(self.symbols)))
        return f"[{parameters}] -> {{ {name}[{', '.join(f'v{position}' for position in range(len(self.variables)))}]"

    def context(self) -> IslSet:
        """The values that the symbols can take."""
        return Space(self.symbols).points().params()

    def points(self, name: str = "") -> IslSet:
        ranges = [f"{low} <= p{position} <= {high}" for position, (_, (low, high)) in enumerate(self.symbols)]
        return isl.Set(f"{self._head(name)} : {' and '.join([*ranges, *self.constraints]) or 'true'} }}").coalesce()

    def mapping(self, values: Iterable[Affine], source: str = "", target: str = "") -> IslMap:
        """The map from every point, inside the bounds or not, to `values`."""
        texts = [self.text(value) for value in values]
        outputs = [f"o{position}" for position in range(len(texts))]
        equations = " and ".join(f"{output} = {text}" for output, text in zip(outputs, texts, strict=True))
        return isl.Map(f"{self._head(source)} -> {target}[{', '.join(outputs)}] : {equations or 'true'} }}")

    def from_isl(self, value: Any) -> Affine:
        """Converts an `isl.Aff` over these variables. A rational one is rounded down."""
        denominator: int = value.get_denominator_val().to_python()
        value = value.scale_val(denominator)
        kind = isl.dim_type
        terms = [affine(value.get_constant_val().to_python())]
        for dimension in (kind.param, kind.in_, kind.div):
            for position in range(value.dim(dimension)):
                if c := value.get_coefficient_val(dimension, position).to_python():
                    terms.append(self._from_dimension(value, dimension, position) * c)
        return total(terms) // denominator

    def _from_dimension(self, value: Any, dimension: Any, position: int) -> Affine:
        if dimension == isl.dim_type.div:
            return self.from_isl(value.get_div(position))
        if dimension == isl.dim_type.param:
            return var(self.symbols[int(value.get_dim_name(dimension, position)[1:])][0])
        return var(self.variables[position])

    def inequalities(self, piece: Any) -> list[Affine]:
        """What is at least zero in an `isl.BasicSet` whose divisions are explicit."""
        found = []
        for constraint in piece.get_constraints():
            value = self.from_isl(constraint.get_aff())
            found += [value, -value] if constraint.is_equality() else [value]
        return found

    def guard(self, points: IslSet) -> Expr:
        """The condition that holds at exactly `points`."""
        pieces = [holds(*self.inequalities(piece)) for piece in points.compute_divs().coalesce().get_basic_sets()]
        return functools.reduce(lambda a, b: apply("or", a, b), pieces) if pieces else Const(False, DType.BOOL)


def is_affine(guard: Expr) -> bool:
    """Whether the guard depends on loops and symbols alone."""
    if isinstance(guard, Apply) and guard.function in ("and", "or", "not"):
        return all(map(is_affine, guard.args))
    return isinstance(guard, Holds | Const)


def axis_range(points: IslSet, axis: int) -> Interval:
    """The least and the greatest value along an axis of a set that is bounded and not empty."""
    # isl counts an empty piece of a union as the value 0, so each piece is asked by itself.
    pieces = [isl.Set.from_basic_set(piece) for piece in points.get_basic_sets() if not piece.is_empty()]
    return min(x.dim_min_val(axis).to_python() for x in pieces), max(x.dim_max_val(axis).to_python() for x in pieces)


def first_point(points: IslSet) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The symbols and the coordinates of one point of a set, as small and as early as can be."""
    kind = isl.dim_type
    count = points.dim(kind.param)
    flat = points.flatten().move_dims(kind.set, 0, kind.param, 0, count)
    values = []
    for position in range(flat.dim(kind.set)):
        if position < count and not (natural := flat.lower_bound_val(kind.set, position, 0)).is_empty():
            flat = natural
        values.append(axis_range(flat, position)[0])
        flat = flat.fix_val(kind.set, position, values[-1])
    return tuple(values[:count]), tuple(values[count:])


def format_point(names: Sequence[str], values: Sequence[int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in zip(names, values, strict=True))
