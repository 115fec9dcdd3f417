"""Python's operators on scalars, with the promotion of NumPy 2. NumPy itself is asked for the types."""

from __future__ import annotations

import ast
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.core import scalar
from tilewright.core.affine import Affine, maximum, minimum
from tilewright.core.dtypes import DType
from tilewright.core.functions import FUNCTIONS
from tilewright.core.scalar import Const, Expr, apply, cast, holds, select
from tilewright.frontend.nest import values
from tilewright.frontend.nest.values import Case, Kind, Refusal, Value, convert, typed
from tilewright.frontend.nest.wide_indices import MAX_INDEX, parts_beyond


@dataclass(frozen=True, slots=True)
class Operator:
    function: str
    """A row of `FUNCTIONS`."""
    ufunc: np.ufunc
    python: Callable[..., Any] | None = None
    """None for a function of NumPy's, whose result is never a Python number."""
    syntax: type[ast.AST] | None = None


OPERATORS = {
    row.function: row
    for row in (
        Operator("add", np.add, operator.add, ast.Add),
        Operator("sub", np.subtract, operator.sub, ast.Sub),
        Operator("mul", np.multiply, operator.mul, ast.Mult),
        Operator("div", np.true_divide, operator.truediv, ast.Div),
        Operator("floor_div", np.floor_divide, operator.floordiv, ast.FloorDiv),
        Operator("mod", np.remainder, operator.mod, ast.Mod),
        Operator("pow", np.power, operator.pow, ast.Pow),
        Operator("neg", np.negative, operator.neg, ast.USub),
        Operator("abs", np.absolute, abs),
        Operator("bit_and", np.bitwise_and, operator.and_, ast.BitAnd),
        Operator("bit_or", np.bitwise_or, operator.or_, ast.BitOr),
        Operator("bit_xor", np.bitwise_xor, operator.xor, ast.BitXor),
        Operator("bit_not", np.invert, operator.invert, ast.Invert),
        Operator("shift_left", np.left_shift, operator.lshift, ast.LShift),
        Operator("shift_right", np.right_shift, operator.rshift, ast.RShift),
        Operator("eq", np.equal, operator.eq, ast.Eq),
        Operator("ne", np.not_equal, operator.ne, ast.NotEq),
        Operator("lt", np.less, operator.lt, ast.Lt),
        Operator("le", np.less_equal, operator.le, ast.LtE),
        Operator("gt", np.greater, operator.gt, ast.Gt),
        Operator("ge", np.greater_equal, operator.ge, ast.GtE),
    )
}
BY_SYNTAX = {row.syntax: row for row in OPERATORS.values()}
_ON_BOOLS = {"add": "or", "mul": "and", "bit_and": "and", "bit_or": "or", "bit_xor": "ne", "bit_not": "not"}


def operate(op: Operator, *operands: Value) -> Value:
    combinations = list(itertools.product(*(operand.cases for operand in operands)))
    if len(combinations) == 1:
        return Value((_on_cases(op, combinations[0]),))
    signatures = [signature(op, cases) for cases in combinations]
    if len(set(signatures)) == 1 and any(operand.index is None for operand in operands):
        dtype, kind = signatures[0]
        return typed(_compute(op.function, [convert(operand, dtype) for operand in operands]), kind.weak)
    results = [
        replace(_on_cases(op, cases), when=functools.reduce(values.both, (case.when for case in cases)))
        for cases in combinations
    ]
    gathered = values.gather(results)
    # Where Python's own arithmetic is in NumPy's type, or on constants and gives the same, NumPy's serves for all.
    if len(strong := {signature for signature in signatures if not signature[1].weak}) == 1:
        ((dtype, kind),) = strong
        if all(
            (own[0], own[1].dtype) == (dtype, kind.dtype) or _agrees(op, cases, dtype, cast(result.expr, kind.dtype))
            for cases, result, own in zip(combinations, results, signatures, strict=True)
        ):
            return Value(gathered, _compute(op.function, [convert(operand, dtype) for operand in operands]))
    return Value(gathered)


def _agrees(op: Operator, cases: Sequence[Case], dtype: DType, expected: Expr) -> bool:
    if not all(isinstance(case.expr, Const) for case in cases):
        return False
    computed = _compute(op.function, [cast(case.expr, dtype) for case in cases])
    return Const(scalar.evaluate(computed, lambda leaf: None).item(), computed.dtype) == expected


def signature(op: Operator, cases: Sequence[Case]) -> tuple[DType, Kind]:
    """The type in which the operands meet, and that of the result."""
    weak = op.python is not None and all(case.weak for case in cases)
    logical = op.function in ("bit_and", "bit_or", "bit_xor")
    given: list[Any] = [case.expr.dtype.numpy for case in cases]
    if weak and not logical:
        given = [np.dtype(np.int64) if dtype.kind == "b" else dtype for dtype in given]
    elif not all(case.weak for case in cases):
        given = [{values.INT: int, values.FLOAT: float}.get(c.kind, c.expr.dtype.numpy) for c in cases]
    try:
        *taken, result = (DType.of(dtype) for dtype in op.ufunc.resolve_dtypes((*given, None)))
    except (TypeError, ValueError):
        names = " and ".join(case.expr.dtype.value for case in cases)
        raise Refusal(f"{op.ufunc.__name__} is not defined on {names}") from None
    dtype = taken[0]
    if len(set(taken)) > 1:
        raise Refusal("uint64 is compared with a signed integer", "Convert one of them.")
    if dtype.is_integer:
        unsure = [case.expr for case in cases if case.kind == values.INT and not fits(case.expr, dtype)]
        if unsure and result is DType.BOOL:
            # NumPy compares with a Python integer by value, even if the other type cannot hold it.
            dtype = DType.F64 if dtype is DType.U64 else DType.I64
        elif outside := [expr for expr in unsure if isinstance(expr, Const)]:
            raise Refusal(f"{outside[0]} does not fit in {dtype.value}", "Convert the other operand to a wider type.")
    is_negative = isinstance(last := cases[-1].expr, Const) and last.value < 0
    if op.function == "pow" and Kind(result, weak) == values.INT and is_negative:
        return DType.F64, values.FLOAT
    return dtype, Kind(result, weak)


def fits(expr: Expr, dtype: DType) -> bool:
    """Whether an integer is known to be in the range of `dtype`."""
    return dtype.lowest <= expr.value <= dtype.highest if isinstance(expr, Const) else expr.dtype is dtype


def _on_cases(op: Operator, cases: Sequence[Case]) -> Case:
    dtype, kind = signature(op, cases)
    if all(isinstance(case.expr, Const) for case in cases) and (folded := _fold(op, cases)) is not None:
        return folded
    indices = [case.index for case in cases if case.index is not None]
    # Narrower integers may wrap where an index would not.
    if len(indices) == len(cases) and dtype in (DType.I32, DType.I64):
        found = _on_indices(op.function, *indices)
        if isinstance(found, Affine) and _stays_in_64_bits(found):
            return Case(cast(values.position(found).cases[0].expr, dtype), kind.weak, found)
        if isinstance(found, Expr) and all(map(_stays_in_64_bits, scalar.indices_of(found))):
            return Case(found, kind.weak)
    return Case(_compute(op.function, [convert(typed(case.expr), dtype) for case in cases]), kind.weak)


def _stays_in_64_bits(index: Affine) -> bool:
    ranges = dict.fromkeys(index.variables, (-MAX_INDEX, MAX_INDEX))
    return next(parts_beyond(index, ranges, limit=int(DType.I64.highest)), None) is None


def _fold(op: Operator, cases: Sequence[Case]) -> Case | None:
    operands: list[Any] = [values.python_value(case) for case in cases]
    if op.function in ("pow", "shift_left") and abs(operands[1]) > 4096:
        return None
    try:
        with np.errstate(all="ignore"):
            return values.number((op.python or op.ufunc)(*operands)).cases[0]
    except (ArithmeticError, ValueError):
        return None


def _on_indices(function: str, a: Affine, b: Affine | None = None) -> Affine | Expr | None:
    if b is None:
        return {"neg": -a, "abs": maximum(a, -a), "bit_not": -a - 1}.get(function)
    match function, b.constant:
        case "add", _:
            return a + b
        case "sub", _:
            return a - b
        case "mul", int(factor):
            return a * factor
        case "mul", _ if a.constant is not None:
            return b * a.constant
        case "floor_div", int(divisor) if divisor:
            return a // divisor if divisor > 0 else -a // -divisor
        case "mod", int(divisor) if divisor:
            return a % divisor if divisor > 0 else -(-a % -divisor)
        case "shift_left", int(bits) if 0 <= bits < 31:
            return a * (1 << bits)
        case "shift_right", int(bits) if 0 <= bits < 31:
            return a // (1 << bits)
        case "bit_and", int(mask) if 0 <= mask < 1 << 30 and not mask & (mask + 1):
            return a % (mask + 1)
        case "eq", _:
            return holds(a - b, b - a)
        case "ne", _:
            return values.negation(holds(a - b, b - a))
        case (("lt" | "le" | "gt" | "ge"), _):
            return holds({"lt": b - a - 1, "le": b - a, "gt": a - b - 1, "ge": a - b}[function])
    return None


def _compute(function: str, operands: Sequence[Expr]) -> Expr:
    dtype = operands[0].dtype
    if dtype is DType.BOOL and function in _ON_BOOLS:
        return apply(_ON_BOOLS[function], *operands)
    if dtype.numpy.kind not in FUNCTIONS[function].kinds:
        if function == "floor_div":
            return cast(_float_floor_div(*(cast(operand, dtype.arithmetic) for operand in operands)), dtype)
        if function in ("floor", "ceil", "round", "abs"):
            return operands[0]
        return apply(function, *(cast(operand, DType.U8) for operand in operands))
    if function == "pow" and dtype.is_integer and operands[1] == Const(2, dtype):
        return operands[0] * operands[0]
    return apply("python_pow" if function == "pow" and dtype.is_float else function, *operands)


def _float_floor_div(a: Expr, b: Expr) -> Expr:
    """Not `floor(a / b)`, which is one too many where the quotient rounds up to a whole number."""
    remainder = apply("fmod", a, b)
    quotient = (a - remainder) / b
    quotient = select(apply("ne", remainder, 0) & apply("ne", b < 0, remainder < 0), quotient - 1, quotient)
    whole = apply("floor", quotient)
    nearest = select(quotient - whole > 0.5, whole + 1, whole)
    return select(apply("eq", b, 0), a / b, select(apply("eq", quotient, 0), apply("copysign", 0, a / b), nearest))


def extreme(function: str, a: Value, b: Value) -> Value:
    """Python's `min` or `max`, which keeps the first operand, and its type, unless the second beats it."""
    comparison = OPERATORS["lt" if function == "min" else "gt"]
    result = values.conditional(values.truth(operate(comparison, b, a)), b, a)
    if a.index is not None and b.index is not None:
        index = (minimum if function == "min" else maximum)(a.index, b.index)
        # It may be a Python integer on one path and an int64 on the other, but it is the same index on both.
        if {case.expr.dtype for case in result.cases} == {DType.I64}:
            expr = values.position(index).cases[0].expr
            return Value(tuple(replace(case, expr=expr, index=index) for case in result.cases))
        if result.only:
            return Value((replace(result.only, index=index),))
    whole = result.only.expr if result.only else result.merged
    if whole is None or isinstance(whole, Const) or whole.dtype is DType.BOOL:
        return result
    for pair in itertools.product(a.cases, b.cases):
        if signature(comparison, pair)[0] is not whole.dtype and not all(_is_exact(c, whole.dtype) for c in pair):
            return result
    if whole.dtype.is_float:
        function = "lesser" if function == "min" else "greater"
    direct = apply(function, convert(a, whole.dtype), convert(b, whole.dtype))
    return typed(direct, result.only.weak) if result.only else Value(result.cases, direct)


def _is_exact(case: Case, dtype: DType) -> bool:
    return isinstance(narrow := cast(case.expr, dtype), Const) and narrow.value == values.python_value(case)
