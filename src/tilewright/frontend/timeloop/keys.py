"""Typed access to the keys of Timeloop's and TileFlow's files, whose dialects spell them in several ways."""

from __future__ import annotations

import ast
import contextlib
import math
import operator
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tilewright.core.diagnostics import TilewrightError, closest, suggest
from tilewright.core.documents import Items, Table
from tilewright.core.records import normal
from tilewright.frontend.mapping.einsum import parse_expression
from tilewright.kernel.workload import spelled

DOCS = "docs/timeloop.md"
LARGEST = 2**48
Factor = tuple[str, str, int | None]
"""The relation `=`, `<=` or `>=`, the factor as written, and the count of its last pass if that is given."""

_ARITHMETIC: Mapping[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in ("ceil", "floor", "log", "log2", "log10", "sqrt", "pow")},
    "min": min,
    "max": max,
    "abs": abs,
    "int": int,
    "float": float,
    "round": lambda value: round(value),
}


def section(value: Any, where: str, what: str, known: Collection[str] | None = None) -> Table:
    """The table with its keys in lower case and with underscores, and without the empty ones.

    Timeloop passes over any key with `ignore` in its name, so files keep their anchors under those.
    """
    if value is None:
        return Table(where)
    if not isinstance(value, Table):
        raise TilewrightError(f"{what} needs keys and values, not {str(value)[:40]!r}", where, docs=DOCS)
    table = Table(value.where, value.tag)
    for key, part in ((key, part) for key, part in value.items() if "ignore" not in key):
        if known is not None and normal(key) not in known:
            raise TilewrightError(f"unknown key {key!r} in {what}", value.at(key), suggest(normal(key), known), DOCS)
        if part is not None:
            table.put(normal(key), part, value.at(key))
    return table


def subsection(table: Table, key: str, known: Collection[str] | None = None, what: str = "") -> Table:
    return section(table.get(key), table.at(key), what or repr(key), known)


def required(table: Table, key: str, what: str) -> Any:
    if key not in table:
        raise TilewrightError(f"{what} has no {key!r}", table.where, "Add it.", DOCS)
    return table[key]


def entries(value: Any, where: str, what: str) -> list[tuple[Any, str]]:
    """The items of a list, each with its place."""
    if value is None:
        return []
    if not isinstance(value, Items):
        raise TilewrightError(f"{what} must be a list", where, docs=DOCS)
    return list(zip(value, value.places, strict=True))


def items_of(table: Table, key: str) -> list[tuple[Any, str]]:
    return entries(table.get(key), table.at(key), repr(key))


def names(value: Any) -> list[str]:
    """The names in a list, or in text with spaces or commas between them."""
    if isinstance(value, list):
        return [str(item) for item in value]
    return [] if value is None else re.findall(r"[^\s,]+", str(value))


def listed_names(table: Table, key: str, known: Mapping[str, object], what: str = "data space") -> list[str]:
    """The names under a key, as `known` spells them."""
    return [spelled(name, known, what, table.at(key)) for name in names(table.get(key))]


def number(value: Any, where: str, what: str, variables: Mapping[str, Any], pending: tuple[str, ...] = ()) -> float:
    """A number, or arithmetic on numbers and `variables`."""

    def evaluate(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(constant) | float(constant)):
                return constant
            case ast.UnaryOp(ast.USub(), operand):
                return -evaluate(operand)
            case ast.Name(name) if name in variables and name not in pending and len(pending) < 8:
                return number(variables[name], where, what, variables, (*pending, name))
            case ast.Name(name) if name not in variables and name.lower() in variables:
                return evaluate(ast.Name(name.lower()))
            case ast.Name(name):
                near = closest(name, set(variables) - set(pending))
                remedy = f"Did you mean {near!r}?" if near else f"Define it under 'macro', or pass --dim {name}=NUMBER."
                raise TilewrightError(f"{what} is {name!r}, which has no value", where, remedy, DOCS)
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in _ARITHMETIC:
                return _ARITHMETIC[type(sign)](evaluate(left), evaluate(right))
            case ast.IfExp(test, then, otherwise):
                return evaluate(then if evaluate(test) else otherwise)
            case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
                with contextlib.suppress(TypeError):
                    return _FUNCTIONS[name](*map(evaluate, arguments))
        raise TilewrightError(f"{what} must be a number, not {str(value)[:40]!r}", where, docs=DOCS)

    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise TilewrightError(f"{what} must be a number, not {str(value)[:40]!r}", where, docs=DOCS)
    try:
        result = float(evaluate(parse_expression(value, where)) if isinstance(value, str) else value)
    except (ArithmeticError, ValueError):
        result = math.inf
    if not abs(result) <= LARGEST:
        raise TilewrightError(f"{what} is over the limit of 2**48", where)
    return result


def count(value: Any, where: str, what: str, variables: Mapping[str, Any], least: int = 1) -> int:
    result = number(value, where, what, variables)
    if result != int(result) or result < least:
        raise TilewrightError(f"{what} must be a whole number from {least} up, not {result:g}", where, docs=DOCS)
    return int(result)


def permutation(tile: Table, dimensions: Mapping[str, object]) -> list[str]:
    """The dimensions that a tile's `permutation` lists, innermost first. Names may be run together, as in `PRKC`."""
    words, where = names(tile.get("permutation")), tile.at("permutation")
    pattern = "|".join([*map(re.escape, sorted(dimensions, key=len, reverse=True)), "."])
    order = [spelled(name, dimensions, "dimension", where) for word in words for name in re.findall(pattern, word)]
    if repeated := [name for name in order if order.count(name) > 1]:
        raise TilewrightError(f"the permutation lists {repeated[0]} twice", where, docs=DOCS)
    return order


def factors(tile: Table, dimensions: Mapping[str, object], key: str = "factors") -> dict[str, Factor]:
    value, where = tile.get(key), tile.at(key)
    if isinstance(value, Mapping):
        value = [f"{name}={factor}" for name, factor in value.items()]
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value or "")
    found: dict[str, Factor] = {}
    for item in re.split(r"\s*,\s*(?!\d)|\s+", re.sub(r"\s*(<=|>=|==?)\s*", r"\1", text.strip())):
        match = re.fullmatch(r"(\w+?)(<=|>=|==?)(-?\d{1,15}|[A-Za-z_]\w*|\?)(?:,(\d{1,15}))?", item, re.ASCII)
        match = match or re.fullmatch(r"([A-Za-z_]+)()(\d{1,15})(?:,(\d{1,15}))?", item, re.ASCII)
        if item and not match:
            raise TilewrightError(f"cannot read the factor {item[:40]!r}", where, "Write it like 'P=16'.", DOCS)
        if match:
            name = spelled(match[1], dimensions, "dimension", where)
            if name in found:
                raise TilewrightError(f"the factors list {name} twice", where, docs=DOCS)
            found[name] = match[2] if match[2] in ("<=", ">=") else "=", match[3], int(match[4]) if match[4] else None
    return found
