"""Complex numbers as pairs of floats, with the formulas that Python and NumPy use."""

from __future__ import annotations

import cmath
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, Expr, apply, cast, select
from tilewright.frontend.nest import values
from tilewright.frontend.nest.failures import Demand
from tilewright.frontend.nest.values import Refusal, Value, both, either, typed

MAX_MULTIPLIED_POWER = 8


@dataclass(frozen=True, slots=True)
class Complex:
    real: Expr
    imag: Expr
    weak: bool = False
    """Whether it is Python's `complex`, and not one of NumPy's."""


Number = Value | Complex


def number(value: object) -> Number:
    if not isinstance(value, complex | np.complexfloating):
        return values.number(value)
    dtype = part_type(np.asarray(value).dtype)
    return Complex(Const(float(value.real), dtype), Const(float(value.imag), dtype), not isinstance(value, np.generic))


def part_type(dtype: np.dtype[np.generic]) -> DType:
    """The type of an array's elements, or of their parts if they are complex."""
    return values.element_type(np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype)


def from_parts(real: Value, imag: Value) -> Complex:
    first, second = in_one_type([real, imag])
    return Complex(first.real, second.real, first.weak)


def in_one_type(numbers: Sequence[Number]) -> list[Complex]:
    parts = [typed(x.real, x.weak) if isinstance(x, Complex) else x for x in numbers]
    strong = [case.expr.dtype.numpy for part in parts for case in part.cases if not case.weak]
    dtype = part_type(np.result_type(*strong, 1j))
    imags = (cast(x.imag, dtype) if isinstance(x, Complex) else Const(0, dtype) for x in numbers)
    return [Complex(values.convert(x, dtype), imag, not strong) for x, imag in zip(parts, imags, strict=True)]


def is_zero(z: Complex) -> Expr:
    return both(apply("eq", z.real, 0), apply("eq", z.imag, 0))


def truth(number: Number) -> Expr:
    return values.negation(is_zero(number)) if isinstance(number, Complex) else values.truth(number)


def conditional(condition: Expr, then: Number, otherwise: Number) -> Number:
    if isinstance(then, Value) and isinstance(otherwise, Value):
        return values.conditional(condition, then, otherwise)
    return _select(condition, *in_one_type([then, otherwise]))


def operate(function: str, numbers: Sequence[Number]) -> Number:
    """Applies an operator, or a function of the same name in `cmath` or NumPy."""
    if function not in _FORMULAS:
        raise Refusal(f"`{function}` is not supported on complex numbers")
    return _FORMULAS[function](*in_one_type(numbers))


def demands(function: str, numbers: Sequence[Number]) -> Iterator[Demand]:
    first, *_, last = 2 * in_one_type(numbers)
    if last.weak and function == "div":
        yield Demand(values.negation(is_zero(last)), "divides by zero")
    elif last.weak and function == "pow" and not _whole_exponent(last):
        is_pole = both(is_zero(first), either(last.real < 0, apply("ne", last.imag, 0)))
        yield Demand(values.negation(is_pole), "raises zero to a negative power")


def name_in_cmath(function: object) -> str:
    """The name under which `operate` knows a function of `cmath`, or nothing."""
    return next((name for name in _FORMULAS if getattr(cmath, name, name) is function), "")


def _select(condition: Expr, a: Complex, b: Complex) -> Complex:
    return Complex(select(condition, a.real, b.real), select(condition, a.imag, b.imag), a.weak)


def _product(a: Complex, b: Complex) -> Complex:
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real, a.weak)


def _quotient(a: Complex, b: Complex) -> Complex:
    """Smith's method. Python divides by the denominator, and NumPy multiplies by its reciprocal."""

    def scaled(real: Expr, imag: Expr, by: Expr) -> Complex:
        return Complex(real / by, imag / by, True) if a.weak else Complex(real * (1 / by), imag * (1 / by))

    flat, steep = b.imag / b.real, b.real / b.imag
    result = _select(
        apply("abs", b.real) >= apply("abs", b.imag),
        scaled(a.real + a.imag * flat, a.imag - a.real * flat, b.real + b.imag * flat),
        scaled(a.real * steep + a.imag, a.imag * steep - a.real, b.real * steep + b.imag),
    )
    return result if a.weak else _select(is_zero(b), Complex(a.real / 0.0, a.imag / 0.0), result)


def _whole_exponent(z: Complex) -> int:
    """The exponent if it is a small positive integer, and otherwise 0."""
    if not (isinstance(z.real, Const) and isinstance(z.imag, Const)) or z.imag.value:
        return 0
    return int(z.real.value) if z.real.value in range(1, MAX_MULTIPLIED_POWER + 1) else 0


def _power(base: Complex, exponent: Complex) -> Complex:
    if whole := _whole_exponent(exponent):
        squares = [base]
        while len(squares) < whole.bit_length():
            squares.append(_product(squares[-1], squares[-1]))
        return functools.reduce(_product, (square for bit, square in enumerate(squares) if whole >> bit & 1))
    dtype = base.real.dtype
    of_zero = Complex(cast(is_zero(exponent), dtype), Const(0, dtype), base.weak)
    return _select(is_zero(base), of_zero, _exp(_product(exponent, _log(base))))


def _length(z: Complex) -> Expr:
    return apply("hypot", z.real, z.imag)


def _rect(length: Expr, angle: Expr, weak: bool) -> Complex:
    return Complex(length * apply("cos", angle), length * apply("sin", angle), weak)


def _exp(z: Complex) -> Complex:
    return _rect(apply("exp", z.real), z.imag, z.weak)


def _log(z: Complex) -> Complex:
    return Complex(apply("log", _length(z)), apply("atan2", z.imag, z.real), z.weak)


def _sqrt(z: Complex) -> Complex:
    larger = apply("sqrt", apply("abs", z.real) / 2 + _length(z) / 2)
    smaller = select(is_zero(z), 0, apply("abs", z.imag) / (2 * larger))
    imag = apply("copysign", select(z.real >= 0, smaller, larger), z.imag)
    return Complex(select(z.real >= 0, larger, smaller), imag, z.weak)


def _sin(z: Complex) -> Complex:
    x, y = z.real, z.imag
    return Complex(apply("sin", x) * apply("cosh", y), apply("cos", x) * apply("sinh", y), z.weak)


def _cos(z: Complex) -> Complex:
    x, y = z.real, z.imag
    return Complex(apply("cos", x) * apply("cosh", y), -apply("sin", x) * apply("sinh", y), z.weak)


def _equal(a: Complex, b: Complex) -> Expr:
    return both(apply("eq", a.real, b.real), apply("eq", a.imag, b.imag))


_FORMULAS: dict[str, Callable[..., Number]] = {
    "add": lambda a, b: Complex(a.real + b.real, a.imag + b.imag, a.weak),
    "sub": lambda a, b: Complex(a.real - b.real, a.imag - b.imag, a.weak),
    "mul": _product,
    "div": _quotient,
    "pow": _power,
    "neg": lambda z: Complex(-z.real, -z.imag, z.weak),
    "abs": lambda z: typed(_length(z), z.weak),
    "eq": lambda a, b: typed(_equal(a, b), a.weak),
    "ne": lambda a, b: typed(values.negation(_equal(a, b)), a.weak),
    "conjugate": lambda z: replace(z, imag=-z.imag),
    "phase": lambda z: typed(apply("atan2", z.imag, z.real), z.weak),
    "rect": lambda length, angle: _rect(length.real, angle.real, length.weak),
    "exp": _exp,
    "log": _log,
    "sqrt": _sqrt,
    "sin": _sin,
    "cos": _cos,
}
