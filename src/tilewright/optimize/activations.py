"""Recognizes activations that were written out, and names them, so that each gets its own vector code.

    x * 0.5 * (1 + erf(x / 1.4142135))       ->       gelu(x)

Each is a value times a gate on that value: GELU with erf or with tanh, SiLU and hard-swish.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from tilewright.core import scalar
from tilewright.core.scalar import Apply, Const, Expr, apply
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.optimize.expressions import exchange, keeps_precision
from tilewright.optimize.polynomials import ONE, Polynomial, expand, factors, is_close, monomial, power
from tilewright.optimize.rewriter import Rewriter, everywhere, rewrite

_GATES = frozenset({"erf", "tanh", "sigmoid", "min", "max"})


@everywhere
def recognize_activations(graph: Graph) -> Graph:
    return rewrite(graph, _name)


def _name(rewriter: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, Elementwise) or (expr := _named(node.op.expr)) == node.op.expr:
        return None
    return rewriter.elementwise(expr, node.inputs, node.output.shape)


@functools.lru_cache(maxsize=1024)
def _named(expr: Expr) -> Expr:
    # Parents come first, so that a product is seen with all its constant factors.
    for part in scalar.walk(expr):
        if (named := _product(part)) is not part:
            return _named(exchange(expr, part, named))
    return expr


def _product(expr: Expr) -> Expr:
    if not expr.dtype.is_float or not _operands(expr):
        return expr
    if not any(isinstance(part, Apply) and part.function in _GATES for part in scalar.walk(expr)):
        return expr
    for x in _subproducts(expr):
        parts = list(_flattened(expr, x))
        if x not in parts:
            continue
        parts.remove(x)
        for position, gate in enumerate(parts):
            if found := _gate(gate, x):
                name, scale = found
                result = apply(name, x)
                for other in parts[:position] + parts[position + 1 :]:
                    if isinstance(other, Const):
                        scale *= other.value
                    else:
                        result *= other
                if keeps_precision(scale, x.dtype):
                    return result if is_close({ONE: scale}, {ONE: 1}, x.dtype) else result * scale
    return expr


def _operands(expr: Expr) -> tuple[Expr, ...]:
    """The two factors, if this is a product."""
    match expr:
        case Apply("mul", args):
            return args
        case Apply("div", (left, Const(value, dtype))) if 0 < abs(value) < math.inf and keeps_precision(
            1 / value, dtype
        ):
            return left, Const(1 / value, dtype)
    return ()


def _subproducts(expr: Expr) -> Iterator[Expr]:
    for part in _operands(expr):
        if not isinstance(part, Const):
            yield part
            yield from _subproducts(part)


def _flattened(expr: Expr, whole: Expr) -> Iterator[Expr]:
    if expr == whole or not _operands(expr):
        yield expr
    else:
        for part in _operands(expr):
            yield from _flattened(part, whole)


def _gate(gate: Expr, x: Expr) -> tuple[str, float] | None:
    """`(name, scale)` such that `x * gate` is `scale * name(x)`."""
    terms = expand(gate, [x])
    match factors(terms):
        case [Apply(function, args) as call] if scale := terms.get(monomial(call)):
            pass
        case _:
            return None
    if function in ("erf", "tanh") and is_close(terms, {ONE: scale, monomial(call): scale}, x.dtype):
        inner, slope = expand(args[0], [x]), math.sqrt(2 / math.pi)
        if function == "erf" and is_close(inner, {monomial(x): math.sqrt(0.5)}, x.dtype):
            return "gelu", 2 * scale
        if function == "tanh" and is_close(inner, {monomial(x): slope, power(x, 3): slope * 0.044715}, x.dtype):
            return "gelu_tanh", 2 * scale
    if len(terms) == 1 and function == "sigmoid" and args[0] == x:
        return "silu", scale
    if len(terms) == 1 and (clamp := _clamp(call, x)):
        inner, top = clamp
        if is_close(inner, {monomial(x): top / 6, ONE: top / 2}, x.dtype):
            return "hard_swish", scale * top
    return None


def _clamp(expr: Expr, x: Expr) -> tuple[Polynomial, float] | None:
    """`(value, top)` if `expr` keeps `value` between zero and `top`."""
    bounds: dict[str, float] = {}
    for _ in range(2):
        match expr:
            case Apply("min" | "max" as side, (Const(bound), inner) | (inner, Const(bound))):
                bounds[side], expr = bound, inner
    return (expand(expr, [x]), bounds["min"]) if bounds.get("max") == 0 and bounds.get("min", 0) > 0 else None
