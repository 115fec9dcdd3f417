"""Sees the rows in an array that is subscripted flat, as `a[i * n + j]`, where only the run knows `n`.

If `0 <= j < n` and `0 <= i < len(a) // n`, the subscript needs no check. If all the subscripts of an array have that
form, it becomes the matrix `a[i, j]`, whose dependences the scheduler can find.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, total
from tilewright.core.scalar import Apply, Const, Expr, Load, Position, apply, holds
from tilewright.core.sizes import size
from tilewright.frontend.nest.arrays import as_expression, product
from tilewright.frontend.nest.emitter import Emitter
from tilewright.tree import traversal
from tilewright.tree.nodes import Buffer, Function

_Term = list[Affine]
"""The factors of a product."""


def flat_position(emitter: Emitter, expr: Expr, extent: Affine) -> Expr | None:
    """The subscript without a check, if it is made of digits that are each within their range."""
    terms = _terms(expr) if emitter.arguments.is_open else None
    indices, strides = (terms and _digits(emitter, terms)) or ([], [])
    rows = strides and emitter.arguments.derived(
        apply("floor_div", as_expression(extent), as_expression(product(strides)))
    )
    if not rows:
        return None
    limits = (x for index, end in zip(indices, [rows, *strides], strict=True) for x in (index, end - 1 - index))
    if not emitter.assume(f"digits {extent}", holds(*limits)):
        return None
    joined: Expr = Position(indices[0])
    for index, stride in zip(indices[1:], strides, strict=True):
        joined = joined * Position(stride) + Position(index)
    emitter.seen.digits[joined] = rows
    return joined


def _terms(expr: Expr) -> list[_Term] | None:
    match expr:
        case Position(index):
            return [[index]]
        case Const(value):
            return [[affine(int(value))]]
        case Apply("add" | "sub" | "mul" as function, (left, right)):
            if (a := _terms(left)) and (b := _terms(right)):
                if function == "mul":
                    return [x + y for x in a for y in b]
                return a + (b if function == "add" else [[affine(-1), *y] for y in b])
    return None


def _digits(emitter: Emitter, terms: Sequence[_Term]) -> tuple[list[Affine], list[Affine]] | None:
    """The subscripts of the axes, and the extents of all but the first."""
    scaled = [([x for x in term if x.terms], product([x for x in term if not x.terms])) for term in terms]
    plain = total((factors[0] if factors else affine(1)) * c.offset for factors, c in scaled if len(factors) < 2)  # type: ignore[union-attr]
    products = [term for term, (factors, _) in zip(terms, scaled, strict=True) if len(factors) > 1]
    if not products:
        return [plain], []
    shared = (x for x in reversed(products[0]) if x.terms and all(x in term for term in products))
    if (stride := next((x for x in shared if x.variables <= emitter.arguments.symbols.keys()), None)) is None:
        return None
    # A neighbouring row may be written as `k + n` or `k - n`.
    shifts = (c for c in (1, -1) if (plain - stride * c).variables.isdisjoint(stride.variables))
    shift = next((c for c in shifts if emitter.bounds(plain - stride * c)[0] >= 0), 0)
    rest = [term[: term.index(stride)] + term[term.index(stride) + 1 :] for term in products]
    outer = _digits(emitter, [*rest, [affine(shift)]])
    return outer and ([*outer[0], plain - stride * shift], [*outer[1], stride])


def with_rows(function: Function, digits: Mapping[Expr, Affine], names: Collection[str]) -> Function:
    """Gives axes to those of the named parameters that are only subscripted by `digits`, all with the same extents.

    `digits` has the number of rows for each.
    """
    found: dict[str, set[tuple[Affine, ...]]] = {}
    for node in traversal.walk(function.body):
        for load in (*traversal.reads(node), *traversal.writes(node)):
            flat = load.indices[0] if len(load.indices) == 1 else None
            shape = (digits[flat], *list(_parts(flat))[1::2]) if isinstance(flat, Expr) and flat in digits else ()
            found.setdefault(load.buffer, set()).add(shape)
    shapes = {
        name: forms.pop() for name, forms in found.items() if name in names and len(forms) == 1 and () not in forms
    }

    def split(load: Load) -> Load:
        return replace(load, indices=tuple(_parts(load.indices[0]))[::2]) if load.buffer in shapes else load

    def widened(buffer: Buffer) -> Buffer:
        return replace(buffer, shape=tuple(map(size, shapes[buffer.name]))) if buffer.name in shapes else buffer

    body = traversal.map_loads(function.body, split) if shapes else function.body
    return replace(function, parameters=tuple(map(widened, function.parameters)), body=body)


def _parts(joined: Affine | Expr) -> Iterator[Affine]:
    """The first subscript, and then each extent with its subscript."""
    assert isinstance(joined, Expr)
    return scalar.indices_of(joined)
