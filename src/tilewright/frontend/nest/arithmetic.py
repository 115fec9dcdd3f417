"""Operators and scalar functions on whatever they are given: real numbers, complex numbers or whole arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tilewright.core.affine import affine
from tilewright.core.dtypes import DType
from tilewright.core.functions import FUNCTIONS
from tilewright.core.scalar import Const, apply, cast, holds, select
from tilewright.frontend.nest import calls, complexes, failures, values
from tilewright.frontend.nest.arrays import Array, as_expression
from tilewright.frontend.nest.broadcasting import broadcast
from tilewright.frontend.nest.complexes import Complex, Number
from tilewright.frontend.nest.emitter import Emitter
from tilewright.frontend.nest.operators import OPERATORS, Operator, operate
from tilewright.frontend.nest.storage import simple
from tilewright.frontend.nest.values import Refusal, Value, typed
from tilewright.frontend.nest.variables import Meaning

_LONG_PART = 16
"""The formulas of complex numbers repeat their operands, so a part with more operations than this gets a scalar."""


def as_number(emitter: Emitter, meaning: Meaning) -> Number:
    if isinstance(meaning, Array) and not meaning.shape:
        return meaning.element
    if isinstance(meaning, Array):
        raise emitter.refusal("has an array where one number is needed", "Give it subscripts.")
    if not isinstance(meaning, Value | Complex):
        raise emitter.refusal("has something that is not a number")
    return meaning


def as_real(emitter: Emitter, meaning: Meaning) -> Value:
    if isinstance(number := as_number(emitter, meaning), Complex):
        raise emitter.refusal("needs a real number", "Take the .real or the abs() of a complex one.")
    return number


def has_arrays(operands: Sequence[Meaning]) -> bool:
    return any(isinstance(operand, Array) and operand.shape for operand in operands)


def elementwise(emitter: Emitter, build: Callable[..., Number], operands: Sequence[Meaning]) -> Meaning:
    """Applies `build` to numbers, or to each element of the arrays among them."""
    if not has_arrays(operands):
        return build(*(as_number(emitter, operand) for operand in operands))
    held = [x if has_arrays([x]) else simple(emitter, as_number(emitter, x)) for x in operands]
    arrays = broadcast(emitter, [x for x in held if isinstance(x, Array)])
    elements, outside = iter(arrays), emitter.pending
    emitter.pending = replace(outside, outer_guards=len(emitter.place.guards), entries=[])
    try:
        numbers = (next(elements).element if isinstance(x, Array) else x for x in held)
        first, *rest = Array.computing(build(*numbers), ()).parts
        return Array((emitter.pending.around(first), *rest), arrays[0].shape)
    finally:
        emitter.pending = outside


def operation(emitter: Emitter, op: Operator | str, *operands: Meaning) -> Meaning:
    operator, is_array = OPERATORS[op] if isinstance(op, str) else op, has_arrays(operands)

    def build(*numbers: Number) -> Number:
        reals = [number for number in numbers if isinstance(number, Value)]
        if len(reals) < len(numbers):
            return _on_complex(emitter, operator, numbers, is_array)
        if is_array and operator.function == "pow" and (power := _array_power(*reals)):
            return power
        if FUNCTIONS[operator.function].predicate and (mixed := _mixed_signs(operator, *reals)):
            return mixed
        result = operate(operator, *reals)
        if operator.function == "mod" and result.index is None and (wrapped := _wrapped(emitter, result, *reals)):
            return wrapped
        emitter.demand(failures.of_operation(operator, reals, result))
        return result

    return elementwise(emitter, build, operands)


def _on_complex(emitter: Emitter, operator: Operator, numbers: Sequence[Number], is_array: bool) -> Number:
    if not is_array and operator.function not in ("add", "sub", "neg"):
        numbers = [_shortened(emitter, number) for number in numbers]
    if operator.python is None:
        numbers = [replace(z, weak=False) for z in complexes.in_one_type(numbers)]
    emitter.demand(complexes.demands(operator.function, numbers))
    return complexes.operate(operator.function, numbers)


def _shortened(emitter: Emitter, number: Number) -> Number:
    parts = [number.real, number.imag] if isinstance(number, Complex) else [case.expr for case in number.cases]
    return number if all(values.is_smaller(part, _LONG_PART) for part in parts) else simple(emitter, number)


def _mixed_signs(operator: Operator, a: Value, b: Value) -> Value | None:
    """Compares a uint64 with a signed integer of NumPy's, which have no type in common."""
    types = [[case.expr.dtype for case in value.cases if not case.weak] for value in (a, b)]
    for unsigned, other in ((0, 1), (1, 0)):
        if types[unsigned] == [DType.U64] and any(dtype.kind == "i" for dtype in types[other]):
            signed = values.convert((a, b)[other], DType.I64)
            if_negative = bool(operator.ufunc(*((0, -1) if other else (-1, 0))))
            wrapped = apply(operator.function, *(values.convert(value, DType.U64) for value in (a, b)))
            return typed(select(signed < 0, Const(if_negative, DType.BOOL), wrapped))
    return None


def _array_power(base: Value, exponent: Value) -> Value | None:
    """NumPy's shortcuts for an array's power, which its scalars do not take."""
    if not base.only or not base.only.expr.dtype.is_float or not exponent.only or not exponent.only.weak:
        return None
    x = base.only.expr
    shortcuts = {2: lambda: x * x, 1: lambda: x, 0.5: lambda: apply("sqrt", x), -1: lambda: 1 / x}
    return typed(shortcuts[exponent.constant]()) if exponent.constant in shortcuts else None


def _wrapped(emitter: Emitter, result: Value, dividend: Value, divisor: Value) -> Value | None:
    """`(i + 1) % n` without a division, where it goes round at most once. The scheduler peels off its ends."""
    x, n = dividend.index, divisor.index
    if x is None or n is None or not result.only or result.only.expr.dtype is not DType.I64:
        return None
    if not emitter.assume("remainder", holds(n - 1, x + n, 2 * n - 1 - x)):
        return None
    value = as_expression(x)
    if emitter.bounds(n - 1 - x)[0] < 0:
        value = select(holds(n - 1 - x), value, as_expression(x - n))
    if emitter.bounds(x)[0] < 0:
        value = select(holds(x), value, as_expression(x + n))
    return typed(value, result.only.weak, x if value == as_expression(x) else None)


def scalar_call(emitter: Emitter, function: object, name: str, operands: Sequence[Meaning]) -> Meaning:
    """A call of a function of Python's own, of `math` or `cmath`, of a ufunc or of one of NumPy's scalar types."""
    if (operator := calls.operator_of(function)) and len(operands) == operator.ufunc.nin:
        return operation(emitter, operator, *operands)
    if isinstance(function, type) and issubclass(function, np.number | np.bool_) and has_arrays(operands):
        if isinstance(first := operands[0], Array) and first.dtype == function:
            return first
        return elementwise(emitter, lambda x: cast_element(x, np.dtype(function)), [first])
    makes_complex, own = function in (complex, np.complex64, np.complex128), complexes.name_in_cmath(function)
    if not makes_complex and not own:
        calls.rule_for(function, name)  # An unknown function is refused ahead of its operands.
    numbers = [as_number(emitter, operand) for operand in operands]
    if makes_complex and len(numbers) in (1, 2):
        dtype = DType.F32 if function is np.complex64 else DType.F64
        z, *imag = complexes.in_one_type(numbers)
        return Complex(cast(z.real, dtype), cast(imag[0].real if imag else z.imag, dtype), function is complex)
    if own and len(numbers) == (2 if own == "rect" else 1):
        alike = complexes.in_one_type([_shortened(emitter, number) for number in numbers])
        return complexes.operate(own, [Complex(cast(z.real, DType.F64), cast(z.imag, DType.F64), True) for z in alike])
    if function is bool and len(numbers) == 1:
        return typed(complexes.truth(numbers[0]), True)
    reals = [calls.as_taken(function, as_real(emitter, number)) for number in numbers]
    result = calls.call(function, name, reals)
    emitter.demand(failures.of_call(function, reals, result))
    return result


def cast_element(number: Number, dtype: np.dtype[np.generic]) -> Number:
    """The number as `astype` converts it."""
    part = complexes.part_type(dtype)
    if isinstance(number, Value):
        real = calls.converted(number, part, is_store=False)
        return Complex(real, Const(0, part)) if dtype.kind == "c" else typed(real)
    if dtype.kind != "c":
        raise Refusal(f"complex numbers are converted to {dtype}", "Take their .real, or their abs().")
    return Complex(cast(number.real, part), cast(number.imag, part))


def part_of(emitter: Emitter, meaning: Meaning, name: str) -> Meaning:
    """The `real` or `imag` of a number or an array."""
    if isinstance(meaning, Array) and meaning.is_complex:
        base = meaning.base and (*meaning.base, (affine(0), affine(2)))
        return replace(meaning, parts=(meaning.parts[name == "imag"],), base=base)

    def build(number: Number) -> Number:
        if isinstance(number, Complex):
            return typed(number.imag if name == "imag" else number.real, number.weak)
        only = values.single(number)
        return typed(Const(0, only.expr.dtype), only.weak)

    is_real = isinstance(meaning, Value | Array)
    return meaning if is_real and name == "real" else elementwise(emitter, build, [meaning])
