"""The scalar functions that expressions can apply: one row each.

A function is printed as its `symbol`, or else as `tw::<name>` from its `header` in the compute library.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.core import random, rounding
from tilewright.core.byte_products import dot_bytes, dot_nibbles
from tilewright.core.fixed_point import ROUTINES


@dataclass(frozen=True, slots=True)
class ScalarFunction:
    """All arguments have one type, which is the result's unless this is a `predicate`."""

    name: str
    arity: int
    kinds: str
    """The types that it takes, as NumPy's kind letters: b(ool), i(nteger), u(nsigned), f(loat)."""
    evaluate: Callable[..., Any]
    symbol: str = ""
    predicate: bool = False
    vector: str = ""
    """The kinds for which it has vector code. Others are computed lane by lane."""
    cost: int = 1
    """Roughly, the instructions that it takes."""
    header: str = "arithmetic.h"
    settings: tuple[str, ...] = ()
    """By position, the names under which constant arguments are printed. The others have the empty name."""
    case_of: str = ""
    """The function that it computes for some arguments. A target file gives the cycles of that one."""


def _divide(a: Any, b: Any) -> Any:
    if np.asarray(a).dtype.kind == "f":
        return np.divide(a, b)
    return np.floor_divide(a - np.fmod(a, b), b)


def _power(a: Any, b: Any) -> Any:
    if np.asarray(a).dtype.kind != "i":
        return np.power(a, b)
    # A negative power truncates to 0, unless the base is 1 or -1.
    return np.where(b >= 0, np.power(a, np.maximum(b, 0)), np.where(np.abs(a) == 1, np.power(a, b & 1), 0))


def _python_power(a: Any, b: Any) -> Any:
    """`**` on NumPy's scalars, which calls the C library. On arrays it takes shortcuts that round differently."""
    pairs = np.broadcast(a, b)
    return np.reshape([x**y for x, y in pairs], pairs.shape)


def _in_double(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: function(np.asarray(x, np.float64))


_erf = np.vectorize(math.erf, otypes=[np.float64])
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _of_math(function: Callable[[float], float]) -> Callable[[Any], Any]:
    """The function for arrays. It is infinite where `math` raises an error."""

    def total(x: float) -> float:
        try:
            return function(x)
        except (OverflowError, ValueError):
            return math.inf

    return np.vectorize(total, otypes=[np.float64])


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _gelu_tanh(x: Any) -> Any:
    return x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def _activation(name: str, evaluate: Callable[[Any], Any], cost: int) -> ScalarFunction:
    return ScalarFunction(name, 1, "f", _in_double(evaluate), vector="f", cost=cost, header="activations.h")


def _elementary(name: str, evaluate: Callable[[Any], Any], cost: int) -> ScalarFunction:
    return ScalarFunction(name, 1, "f", _in_double(evaluate), vector="f", cost=cost, header="elementary.h")


def _libm(name: str, evaluate: Callable[..., Any], arity: int = 1) -> ScalarFunction:
    return ScalarFunction(name, arity, "f", evaluate, cost=40, header="libm.h")


def _fits(name: str, exact: Callable[[int, int], int], cost: int = 1) -> ScalarFunction:
    """Whether the integer operation `name` gives its true result, without wrapping."""

    def evaluate(a: Any, b: Any) -> Any:
        limits, pairs = np.iinfo(np.asarray(a).dtype), np.broadcast(a, b)
        return np.reshape([limits.min <= exact(int(x), int(y)) <= limits.max for x, y in pairs], pairs.shape)

    return ScalarFunction(f"{name}_fits", 2, "i", evaluate, predicate=True, cost=cost, header="checks.h")


C_LIBRARY: dict[str, Any] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log1p", "cbrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    "pow": np.power,
    "fmin": np.fmin,
    "fmax": np.fmax,
    "trunc": np.trunc,
    "erf": np.frompyfunc(math.erf, 1, 1),
    "erfc": np.frompyfunc(math.erfc, 1, 1),
    "round": np.frompyfunc(lambda x: np.trunc(x) + np.trunc(2 * np.modf(x)[0]), 1, 1),
}
"""Each of these has a row `c_<name>`, which calls the C library for floats as well, as a nest in C does."""

_SETTINGS = {
    "requantize": ("", "lift", "multiplier", "offset", "shift"),
    "rescale": ("", "multiplier", "shift"),
    "rescale_ties_up": ("", "multiplier", "shift"),
    "fixed_divide": ("", "", "fraction_bits"),
    "fixed_rsqrt": ("", "fraction_bits"),
    "fixed_sqrt": ("", "fraction_bits"),
}

_ROWS = (
    # Integers wrap. Division by zero gives zero, and a shift by the width or more shifts everything out.
    ScalarFunction("add", 2, "iuf", np.add, "+", vector="iuf"),
    ScalarFunction("sub", 2, "iuf", np.subtract, "-", vector="iuf"),
    ScalarFunction("mul", 2, "iuf", np.multiply, "*", vector="iuf"),
    ScalarFunction("div", 2, "iuf", _divide, "/", vector="f", cost=8),  # integers truncate
    ScalarFunction("floor_div", 2, "iu", np.floor_divide, cost=20),
    ScalarFunction("mod", 2, "iuf", np.mod, cost=20, header="libm.h"),  # has the divisor's sign
    ScalarFunction("fmod", 2, "iuf", np.fmod, cost=20, header="libm.h"),  # has the dividend's sign
    ScalarFunction("pow", 2, "iuf", _power, vector="f", cost=100, header="elementary.h"),
    ScalarFunction("neg", 1, "iuf", np.negative, "-", vector="iuf"),
    ScalarFunction("abs", 1, "iuf", np.abs, vector="iuf"),
    ScalarFunction("min", 2, "biuf", np.minimum, vector="iuf"),  # NaN wins
    ScalarFunction("max", 2, "biuf", np.maximum, vector="iuf"),
    ScalarFunction("clamp", 3, "i", lambda x, low, high: np.minimum(np.maximum(x, low), high), vector="i", cost=2),
    ScalarFunction("lesser", 2, "iuf", lambda a, b: np.where(b < a, b, a), vector="iuf"),  # Python's min and max
    ScalarFunction("greater", 2, "iuf", lambda a, b: np.where(b > a, b, a), vector="iuf"),
    ScalarFunction("bit_and", 2, "iu", np.bitwise_and, "&", vector="iu"),
    ScalarFunction("bit_or", 2, "iu", np.bitwise_or, "|", vector="iu"),
    ScalarFunction("bit_xor", 2, "iu", np.bitwise_xor, "^", vector="iu"),
    ScalarFunction("bit_not", 1, "iu", np.invert, "~", vector="iu"),
    ScalarFunction("shift_left", 2, "iu", np.left_shift, vector="iu"),
    ScalarFunction("shift_right", 2, "iu", np.right_shift, vector="iu"),
    # The two bfloat16 numbers that the bits of a float32 hold.
    ScalarFunction("low_half", 1, "f", lambda x: (np.asarray(x).view(np.uint32) << 16).view(np.float32), vector="f"),
    ScalarFunction(
        "high_half", 1, "f", lambda x: (np.asarray(x).view(np.uint32) >> 16 << 16).view(np.float32), vector="f"
    ),
    ScalarFunction("dot_bytes", 3, "i", dot_bytes, vector="i", cost=3, header="byte_products.h"),
    ScalarFunction("dot_nibbles", 4, "i", dot_nibbles, vector="i", cost=5, header="byte_products.h"),
    ScalarFunction("nibble_total", 1, "i", np.asarray, vector="i", header="byte_products.h"),  # ends four dot_nibbles
    ScalarFunction("eq", 2, "biuf", np.equal, "==", predicate=True, vector="iuf"),
    ScalarFunction("ne", 2, "biuf", np.not_equal, "!=", predicate=True, vector="iuf"),
    ScalarFunction("lt", 2, "iuf", np.less, "<", predicate=True, vector="iuf"),
    ScalarFunction("le", 2, "iuf", np.less_equal, "<=", predicate=True, vector="iuf"),
    ScalarFunction("gt", 2, "iuf", np.greater, ">", predicate=True, vector="iuf"),
    ScalarFunction("ge", 2, "iuf", np.greater_equal, ">=", predicate=True, vector="iuf"),
    _fits("add", operator.add),
    _fits("sub", operator.sub),
    _fits("mul", operator.mul),
    _fits("shift_left", lambda x, count: x << min(max(count, 0), 64), cost=3),
    _fits("pow", lambda base, exponent: base ** min(max(exponent, 0), 64), cost=60),
    # Whether Python takes a subscript for an axis of some extent, and the position that it then stands for.
    ScalarFunction("is_subscript", 2, "i", lambda i, n: (-n <= i) & (i < n), predicate=True, header="checks.h"),
    ScalarFunction("within", 2, "i", lambda i, n: np.clip(i, -n, n), header="checks.h"),
    ScalarFunction("from_either_end", 2, "i", lambda i, n: np.where((i < 0) | (i >= n), i + n, i), header="checks.h"),
    ScalarFunction("and", 2, "b", np.logical_and, "&&", vector="b"),
    ScalarFunction("or", 2, "b", np.logical_or, "||", vector="b"),
    ScalarFunction("not", 1, "b", np.logical_not, "!", vector="b"),
    ScalarFunction("protects", 1, "b", np.asarray, cost=0),  # a condition on data that keeps an access in bounds
    ScalarFunction("floor", 1, "f", np.floor, vector="f", cost=2),
    ScalarFunction("ceil", 1, "f", np.ceil, vector="f", cost=2),
    ScalarFunction("round", 1, "f", np.rint, vector="f", cost=2),  # ties go to even
    ScalarFunction("sqrt", 1, "f", np.sqrt, vector="f", cost=10),
    ScalarFunction("opaque", 1, "f", np.asarray, cost=0),  # the value, which the C++ compiler cannot see
    _activation("exp", np.exp, 14),
    replace(_activation("exp_to_one", np.exp, 9), case_of="exp"),  # for arguments that are not positive
    _activation("tanh", np.tanh, 26),
    _activation("erf", _erf, 42),
    _activation("sigmoid", _sigmoid, 18),
    _activation("silu", lambda x: x * _sigmoid(x), 23),
    _activation("gelu", lambda x: 0.5 * x * _erfc(-x / math.sqrt(2)), 25),
    _activation("gelu_tanh", _gelu_tanh, 26),
    _activation("hard_swish", lambda x: x * np.clip(x / 6 + 0.5, 0, 1), 4),
    _elementary("log", np.log, 24),
    _elementary("log1p", np.log1p, 36),
    _elementary("expm1", np.expm1, 22),
    _elementary("sin", np.sin, 38),
    _elementary("cos", np.cos, 38),
    _elementary("tan", np.tan, 80),
    _elementary("asin", np.arcsin, 42),
    _elementary("acos", np.arccos, 48),
    _elementary("atan", np.arctan, 26),
    _elementary("sinh", np.sinh, 38),
    _elementary("cosh", np.cosh, 30),
    _elementary("asinh", np.arcsinh, 60),
    _elementary("acosh", np.arccosh, 54),
    _elementary("atanh", np.arctanh, 48),
    _libm("log2", np.log2),
    _libm("log10", np.log10),
    _libm("erfc", _erfc),
    _libm("tgamma", _of_math(math.gamma)),
    _libm("lgamma", _of_math(math.lgamma)),
    _libm("atan2", np.arctan2, 2),
    _libm("hypot", np.hypot, 2),
    # A number that compares with the third argument as `hypot` of the first two does, and is quicker to find.
    ScalarFunction("hypot_against", 3, "f", lambda x, y, _: np.hypot(x, y), cost=5, header="libm.h"),
    _libm("copysign", np.copysign, 2),
    _libm("python_pow", _python_power, 2),
    *(_libm(f"c_{name}", evaluate, evaluate.nin) for name, evaluate in C_LIBRARY.items()),
    *(
        ScalarFunction(
            name, arity, "i", evaluate, vector="i", cost=cost, header=header, settings=_SETTINGS.get(name, ())
        )
        for header, rows in (
            ("fixed_point.h", ROUTINES),
            ("random.h", random.ROUTINES),
            ("rounding.h", rounding.ROUTINES),
        )
        for name, arity, evaluate, cost in rows
    ),
)

FUNCTIONS: dict[str, ScalarFunction] = {row.name: row for row in _ROWS}
