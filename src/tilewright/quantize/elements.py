"""Gives the integer form of one scalar operation on floats."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilewright.core import scalar
from tilewright.core.dtypes import Array, DType
from tilewright.core.functions import FUNCTIONS
from tilewright.core.scalar import Apply, Cast, Const, Expr, Operand, Select
from tilewright.core.sizes import Size
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.sizes import Positions, Sizes
from tilewright.quantize import arithmetic, functions
from tilewright.quantize.requantize import integers
from tilewright.quantize.scaled import EVERYTHING, Lookup, NoIntegerForm, Range, Scaled, with_headroom

_CHEAP = frozenset({"add", "sub", "mul", "neg", "abs", "min", "max", "hard_swish"})
"""Computing these is faster than reading a table, which no vector unit does well."""


def is_linear(node_expr: Expr, constant: Sequence[bool]) -> bool:
    """Whether a split expression only scales, adds or clamps. `constant` says which operands are constants."""
    if isinstance(node_expr, Cast):
        return node_expr.dtype.is_float and node_expr.value.dtype.is_float
    if not isinstance(node_expr, Apply):
        return False
    known = [not isinstance(x, Operand) or constant[x.position] for x in node_expr.args]
    name = node_expr.function
    return name in ("add", "sub", "neg", "min", "max") or (name == "mul" and any(known)) or (name == "div" and known[1])


def _as_lookup(x: Value | Scaled | Lookup) -> Lookup | None:
    if isinstance(x, Scaled) and len(x.terms) == 1 and x.offset.ndim == 0 and not x.is_constant:
        (term,) = x.terms
        if term.value.dtype.bits == 8 and term.scale.ndim == 0 and term.value.shape == x.shape:
            steps = np.arange(256) + int(term.value.dtype.lowest)
            return Lookup(term.value, np.clip(steps * term.scale + x.offset, *x.clamp))
    return x if isinstance(x, Lookup) else None


def tabulate(op: Elementwise, inputs: Sequence[Value | Scaled | Lookup]) -> Lookup | None:
    """A costly function of one 8-bit tensor is a table, and so is whatever is then computed from it alone."""
    expr = op.expr
    if not isinstance(expr, Apply | Cast) or not expr.dtype.is_float:
        return None
    scalars = {p: x.values() for p, x in enumerate(inputs) if isinstance(x, Scaled) and x.is_constant and not x.shape}
    lookups = {p: _as_lookup(x) for p, x in enumerate(inputs) if p not in scalars}
    sources = {x.source if x else None for x in lookups.values()}
    if len(sources) != 1 or (source := sources.pop()) is None:
        return None
    cheap = is_linear(expr, [p in scalars for p in range(len(inputs))]) or (
        isinstance(expr, Apply) and expr.function in _CHEAP
    )
    if cheap and not any(isinstance(x, Lookup) for x in inputs):
        return None
    tables = scalars | {p: x.table for p, x in lookups.items() if x}

    def leaf(part: Expr) -> Array:
        assert isinstance(part, Operand | Const)
        return tables[part.position] if isinstance(part, Operand) else np.asarray(part.value, np.float64)

    args = [leaf(child) for child in scalar.children(expr)]
    with np.errstate(all="ignore"):
        return Lookup(source, FUNCTIONS[expr.function].evaluate(*args) if isinstance(expr, Apply) else args[0])


def whole_numbers(builder: Builder, op: Sizes | Positions) -> Scaled:
    """They are held exactly, within bounds that follow from the ranges of the sizes."""
    entries = op.entries if isinstance(op, Sizes) else (0, op.shape[op.axis] - 1)
    ends = [end for entry in entries for end in ((entry.low, entry.high) if isinstance(entry, Size) else (entry,))]
    if max(map(abs, ends)) >= 2**31:
        raise NoIntegerForm("its sizes do not fit 32 bits")
    return Scaled.of(builder.add(replace(op, dtype=DType.I32)), 1, int(min(ends)), int(max(ends)))


def convert_element(builder: Builder, expr: Expr, args: Sequence[Scaled | Value], seen: Range | None) -> Scaled | Value:
    """`args` are the children of `expr`, and `seen` is the calibrated range of its result."""
    # A result that calibration saw only as zero is taken to be of the order of one.
    expected = with_headroom((-1, 1) if seen == (0, 0) else seen)
    match expr, *args:
        case Operand() | Const(), _:
            return args[0]
        case Cast(), Value() as whole:
            return arithmetic.from_whole(builder, whole, expected)
        case Cast(dtype=DType.BOOL), Scaled() as x:
            return arithmetic.compare(builder, "ne", x, Scaled.constant(0.0))
        case Cast(dtype=dtype), Scaled() as x:
            if dtype.is_float:
                return x
            inside = x.clamped(float(dtype.lowest), float(dtype.highest))
            return builder.cast(integers(arithmetic.to_whole(builder, inside, "trunc")), dtype)
        case Select(), Value() as condition, Scaled() as a, Scaled() as b:
            return arithmetic.choose(builder, condition, a, b)
        case Apply(function=name), Scaled() as x:
            return functions.unary(builder, name, x, expected)
        case Apply(function=name), Scaled() as a, Scaled() as b:
            return _binary(builder, name, a, b, expected)
    raise NoIntegerForm("the operation has no integer form")


def _binary(builder: Builder, name: str, a: Scaled, b: Scaled, expected: Range = EVERYTHING) -> Scaled | Value:
    match name:
        case "add":
            return arithmetic.add(builder, a, b)
        case "sub":
            return arithmetic.subtract(builder, a, b)
        case "mul":
            return arithmetic.multiply(builder, a, b)
        case "div":
            return arithmetic.divide(builder, a, b, expected)
        case "min" | "max":
            return arithmetic.extreme(builder, name, a, b)
        case "pow":
            return functions.power(builder, a, b, expected)
        case "hypot":
            return functions.hypot(builder, a, b)
    if FUNCTIONS[name].predicate:
        return arithmetic.compare(builder, name, a, b)
    raise NoIntegerForm(f"{name} has no integer form")
