"""Python's objects in a nest: what outer names hold, attributes, tuples, and which function a call means."""

from __future__ import annotations

import ast
import functools
import inspect
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.affine import affine
from tilewright.frontend.nest import (
    array_calls,
    array_makers,
    arrays,
    complexes,
    iteration,
    joining,
    library,
    reductions,
    searches,
    values,
)
from tilewright.frontend.nest.arithmetic import as_number, operation, part_of, scalar_call
from tilewright.frontend.nest.arrays import Array, as_expression, as_value
from tilewright.frontend.nest.complexes import Complex
from tilewright.frontend.nest.emitter import Emitter
from tilewright.frontend.nest.module_names import Unknown
from tilewright.frontend.nest.operators import BY_SYNTAX
from tilewright.frontend.nest.source import plain_function
from tilewright.frontend.nest.subscripts import Slice, integer, position_in
from tilewright.frontend.nest.values import Refusal, Value
from tilewright.frontend.nest.variables import Meaning, Static

MAX_ENTRIES = 1024
_METHODS = array_makers.METHODS | array_calls.METHODS | reductions.METHODS | searches.METHODS
_FUNCTIONS = array_makers.FUNCTIONS | array_calls.FUNCTIONS | joining.FUNCTIONS
_FUNCTIONS |= reductions.FUNCTIONS | searches.FUNCTIONS | iteration.FUNCTIONS


@dataclass(frozen=True, slots=True)
class _Method:
    name: str
    owner: Meaning


def from_python(emitter: Emitter, found: object, name: str) -> Meaning:
    """The meaning of an object that is known at compile time."""
    if isinstance(found, int | float | complex | np.number | np.bool_):
        return complexes.number(found)
    if isinstance(found, tuple | list):
        if len(found) > MAX_ENTRIES:
            raise Refusal(f"{name} has more than the limit of {MAX_ENTRIES} entries", "Make it a NumPy array.")
        items = [from_python(emitter, item, name) for item in found]
        return tuple.__new__(type(found) if isinstance(found, tuple) else tuple, items)
    if isinstance(found, Unknown):
        raise Refusal(f"{name} {found.reason}, and the file is not run", found.remedy)
    return emitter.arguments.outer_array(name, found) if isinstance(found, np.ndarray) else Static(found)


def attribute(emitter: Emitter, owner: Meaning, name: str) -> Meaning:
    match owner, name:
        case Array(shape=shape), "shape":
            return tuple(map(as_value, shape))
        case Array(shape=shape), "size" | "ndim":
            return as_value(arrays.product(shape) if name == "size" else affine(len(shape)))
        case Array() as array, "dtype":
            return Static(array.dtype)
        case Array() as array, "T":
            return array.transposed(range(len(array.shape))[::-1])
        case Array() | Value() | Complex(), "real" | "imag":
            return part_of(emitter, owner, name)
        case Array() | Value() | Complex(), _ if name in _METHODS:
            return Static(_Method(name, owner))
        case tuple(), _ if name in (fields := getattr(owner, "_fields", ())):
            return owner[fields.index(name)]
        case Static(np.dtype() | np.finfo() | np.iinfo() as described), _ if hasattr(described, name):
            return from_python(emitter, getattr(described, name), name)
        case Static(holder), _ if name in getattr(holder, "__dict__", ()) and not isinstance(holder, ast.AST):
            return from_python(emitter, vars(holder)[name], name)
    remedy = "Fill an array that is large enough, and take a slice of it." if name == "append" else ""
    raise emitter.refusal(remedy=remedy)


def entry(emitter: Emitter, owner: Meaning, parts: Sequence[Meaning]) -> Meaning:
    """A subscript of a tuple."""
    if not isinstance(owner, tuple) or len(parts) != 1:
        raise emitter.refusal("subscripts something that is not an array or a tuple")
    if isinstance(parts[0], Static) and isinstance(ends := parts[0].value, Slice):
        given = (ends.start, ends.stop, ends.step)
        if any(x is not None and x.constant is None for x in given) or (ends.step and not ends.step.constant):
            raise Refusal(f"the slice of a tuple in `{emitter.text}` is not constant")
        return owner[slice(*(None if x is None else int(x.constant or 0) for x in given))]
    value = integer(emitter, parts[0], "subscript")
    if isinstance(number := value.constant, int) or not owner:
        if not isinstance(number, int) or not -len(owner) <= number < len(owner):
            raise emitter.refusal(f"has no such entry: the tuple has {len(owner)}")
        return owner[number]
    return iteration.picked(emitter, owner, as_expression(position_in(emitter, value, affine(len(owner)))))


def compare(emitter: Emitter, op: ast.cmpop, left: Meaning, right: Meaning) -> Meaning:
    if isinstance(op, ast.In | ast.NotIn) and isinstance(right, tuple):
        tests = (complexes.truth(as_number(emitter, compare(emitter, ast.Eq(), left, item))) for item in right)
        found = functools.reduce(values.either, tests, values.FALSE)
    elif isinstance(left, tuple) and isinstance(right, tuple) and isinstance(op, ast.Eq | ast.NotEq):
        pairs = (compare(emitter, ast.Eq(), a, b) for a, b in zip(left, right, strict=False))
        tests = (complexes.truth(as_number(emitter, test)) for test in pairs)
        found = functools.reduce(values.both, tests, values.TRUE if len(left) == len(right) else values.FALSE)
    elif isinstance(op, ast.Is | ast.IsNot | ast.Eq | ast.NotEq) and Static in (type(left), type(right)):
        is_same = operator.is_ if isinstance(op, ast.Is | ast.IsNot) else operator.eq
        is_alike = isinstance(left, Static) and isinstance(right, Static) and is_same(left.value, right.value)
        found = values.TRUE if is_alike else values.FALSE
    elif type(op) in BY_SYNTAX:
        return operation(emitter, BY_SYNTAX[type(op)], left, right)
    else:
        raise emitter.refusal()
    return values.typed(values.negation(found) if isinstance(op, ast.NotIn | ast.NotEq | ast.IsNot) else found, True)


def call(emitter: Emitter, function: Any, name: str, given: Sequence[Meaning], named: Mapping[str, Meaning]) -> Meaning:
    if isinstance(function, _Method):
        return _checked_call(_METHODS[function.name], name, emitter, [function.owner, *given], named)
    if isinstance(function, np.ufunc) and [*named, *["out"] * (len(given) - function.nin)] == ["out"]:
        result = call(emitter, function, name, given[: function.nin], {})
        return array_makers.copy_to(emitter, named["out"] if named else given[-1], result)
    if isinstance(function, np.ufunc) and len(given) != function.nin:
        raise Refusal(f"{name} is given {len(given)} argument(s), and a nest may give it {function.nin}")
    if handler := next((handler for known, handler in _FUNCTIONS.items() if known is function), None):
        return _checked_call(handler, name, emitter, given, named)
    is_numpy_scalar = len(given) == 2 and isinstance(given[0], Value) and not any(x.weak for x in given[0].cases)
    if function is round and is_numpy_scalar:
        return call(emitter, np.round, name, given, named)
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    if package == "numba" and getattr(function, "__name__", "") == "prange":
        return call(emitter, range, name, given, named)
    if isinstance(function, ast.FunctionDef) or (inspect.isfunction(plain_function(function)) and package != "numpy"):
        return emitter.inline(function, given, named)
    match given:
        case _ if named:
            raise emitter.refusal()
        case [Array(shape=(extent, *_))] if function is len:
            return as_value(extent)
        case [tuple(items)] if function is len:
            return values.number(len(items))
        case [Static(str(text))] if function is float and text.lstrip("+-").lower() in ("inf", "infinity", "nan"):
            return values.number(float(text))
        case [Static()] if function is np.finfo or function is np.iinfo or function is np.dtype:
            return _described(function, array_makers.as_dtype(given[0]))
        case [tuple(items)] if function is min or function is max:
            return items[0] if len(items) == 1 else scalar_call(emitter, function, name, items)
        case [Array(shape=(_,)) as array] if function is min or function is max:
            return reductions.extreme(function)(emitter, array)
        case [Value(), Value()] if function is math.gcd:
            return emitter.inline(library.common_divisor, [integer(emitter, x, "operand") for x in given])
        case [first, second] if function is divmod:
            return operation(emitter, "floor_div", first, second), operation(emitter, "mod", first, second)
    return scalar_call(emitter, function, name, given)


def _described(function: Any, dtype: np.dtype[Any]) -> Static:
    try:
        return Static(function(dtype))
    except ValueError:
        raise Refusal(f"{function.__name__} does not describe {dtype}") from None


def _checked_call(
    handler: array_makers.Handler, name: str, emitter: Emitter, given: Sequence[Meaning], named: Mapping[str, Meaning]
) -> Meaning:
    signature = inspect.signature(handler)
    try:
        signature.bind(emitter, *given, **named)
    except TypeError:
        taken = ", ".join(list(signature.parameters)[1:])
        raise emitter.refusal(remedy=f"Here {name} takes {taken}.") from None
    return handler(emitter, *given, **named)
