"""Reads the index expressions that a schedule holds as text, such as `2 * t + i` or `d1 // 16`."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from tilewright.core.affine import Affine, affine, maximum, minimum
from tilewright.core.diagnostics import suggest
from tilewright.kernel.directive import ScheduleError


def parse_indices(text: str, names: Mapping[str, Affine], where: str) -> tuple[Affine, ...]:
    """Reads a list with commas. `names` has the value of each name, and `where` ends a message, as in "for S0"."""

    def index(node: ast.expr) -> Affine:
        match node:
            case ast.Name(name) if name not in names:
                raise ScheduleError(f"there is no {name!r} {where}", remedy=suggest(name, names))
            case ast.Name(name):
                return names[name]
            case ast.Constant(int(value)) if value < 1 << 31:
                return affine(value)
            case ast.Call(ast.Name("min" | "max" as function), [_, _, *_] as parts, []):
                return (minimum if function == "min" else maximum)(*map(index, parts))
            case ast.UnaryOp(ast.USub(), operand):
                return -index(operand)
            case ast.BinOp(left, op, right):
                match op, (a := index(left)).constant, (b := index(right)).constant:
                    case ast.Add() | ast.Sub(), _, _:
                        return a + b if isinstance(op, ast.Add) else a - b
                    case (ast.Mult(), int(), _) | (ast.Mult(), _, int()):
                        return b * a.offset if b.terms else a * b.offset
                    case ast.FloorDiv() | ast.Mod(), _, int(divisor):
                        return a % divisor if isinstance(op, ast.Mod) else a // divisor
        raise ValueError

    try:
        whole = ast.parse(text.strip(), mode="eval").body
        return tuple(map(index, whole.elts if isinstance(whole, ast.Tuple) else [whole]))
    except (MemoryError, RecursionError, SyntaxError, ValueError):
        remedy = "Write a sum of names and whole numbers of 32 bits, with *, // or % by a number."
        raise ScheduleError(f"cannot read {text.strip()!r:.200} {where}", remedy=remedy) from None
