"""Moves scalar expressions between elementwise nodes, each of which numbers its operands in its own way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import numpy.typing as npt

from tilewright.core import scalar
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, Operand
from tilewright.graph.nodes import Value

MAX_EXPRESSION_SIZE = 100
"""Expressions are trees, so a part that is used twice is held twice. No pass grows one beyond this many parts."""


def size(expr: Expr) -> int:
    return sum(1 for _ in scalar.walk(expr))


def keeps_precision(numbers: npt.ArrayLike, dtype: DType) -> bool:
    """Whether constants that a rewrite derived can be rounded to a float type without overflow or underflow.

    Those that are zero, infinite or NaN already stay what they are.
    """
    sizes, limits = np.abs(np.asarray(numbers, np.float64)), np.finfo(dtype.numpy)
    return not (((sizes > 0) & (sizes < float(limits.tiny))) | ((sizes > float(limits.max)) & (sizes < np.inf))).any()


def operand_uses(expr: Expr) -> Counter[int]:
    """How often each operand appears, by position."""
    return Counter(part.position for part in scalar.walk(expr) if isinstance(part, Operand))


def map_operands(expr: Expr, change: Callable[[int], Expr]) -> Expr:
    return scalar.rewrite(expr, lambda part: change(part.position) if isinstance(part, Operand) else part)


def exchange(expr: Expr, old: Expr, new: Expr) -> Expr:
    return scalar.rewrite(expr, lambda part: new if part == old else part)


class Operands:
    """The operands of an expression that is being built, numbered in the order of their first use."""

    def __init__(self, values: Iterable[Value] = ()) -> None:
        self.values = list(values)

    def __call__(self, value: Value) -> Operand:
        if value not in self.values:
            self.values.append(value)
        return Operand(self.values.index(value), value.dtype)

    def adopt(self, expr: Expr, inputs: Sequence[Value]) -> Expr:
        """Renumbers `expr`, which is written over `inputs`."""
        return map_operands(expr, lambda position: self(inputs[position]))
