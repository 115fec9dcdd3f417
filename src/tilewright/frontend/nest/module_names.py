"""What the names of a Python file hold, as far as its text tells without running it."""

from __future__ import annotations

import ast
import builtins
import cmath
import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.frontend.nest.operators import BY_SYNTAX

_MODULES = {"math": math, "cmath": cmath, "numpy": np}
_OFTEN_REPLACED = ("min", "max", "abs", "round", "pow")
"""The built-in functions that libraries export their own versions of."""
_NAMESPACES = ("globals", "vars", "locals", "exec", "eval", "setattr")


@dataclass(frozen=True, slots=True)
class Unknown:
    """What an outer name holds if only running the file would tell."""

    reason: str = "is not a plain number"
    remedy: str = "Write it in place, or as a parameter."


def module_names(module: ast.Module) -> dict[str, object]:
    """What each name holds once the whole file has run. For a function that is its definition."""
    names: dict[str, object] = {}
    # A function may be called at any time, so what it can change is never known.
    shared = {name for node in ast.walk(module) if isinstance(node, ast.Global) for name in node.names}
    for statement in module.body:
        if hidden := _hidden_change(statement):
            names |= dict.fromkeys([*names, *_OFTEN_REPLACED], hidden)
        found: dict[str, object] = dict.fromkeys(bound_names(statement), Unknown())
        match statement:
            case ast.Import(aliases):
                found |= {a.asname or a.name: _MODULES[a.name] for a in aliases if a.name in _MODULES}
            case ast.ImportFrom(str(origin), aliases, 0) if origin in _MODULES:
                members = vars(_MODULES[origin])
                found |= {a.asname or a.name: members[a.name] for a in aliases if a.name in members}
                if aliases[0].name == "*":
                    found |= {name: members[name] for name in members.get("__all__", members) if name in members}
            case ast.FunctionDef() if not is_decorated(statement):
                found[statement.name] = statement
            case ast.Assign([target], value) | ast.AnnAssign(target, ast.expr() as value):
                with contextlib.suppress(ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
                    found |= _unpack(target, _constant(value, names))
        names |= found | dict.fromkeys(shared, Unknown("is declared `global` in a function"))
    return names


def is_decorated(definition: ast.FunctionDef) -> bool:
    """Whether it has a decorator that could change what it does. Those that only compile it do not."""
    names = (ast.unparse(x.func if isinstance(x, ast.Call) else x) for x in definition.decorator_list)
    return any(name.rpartition(".")[2] not in ("jit", "njit") for name in names)


def _at_top_level(node: ast.AST) -> Iterator[ast.AST]:
    """The node and its parts, without what is inside functions and classes."""
    yield node
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from _at_top_level(child)


def _hidden_change(statement: ast.stmt) -> Unknown | None:
    """Why the statement may set names that it does not spell out."""
    if isinstance(statement, ast.ImportFrom) and not statement.level and statement.module in _MODULES:
        return None
    for node in _at_top_level(statement):
        match node:
            case ast.ImportFrom(names=[ast.alias("*")]):
                reason = f"may be replaced by `{ast.unparse(node)}` on line {node.lineno}"
                return Unknown(reason, "Import the names that you need one by one.")
            case ast.Call(ast.Name(name), arguments) if name in _NAMESPACES and not (name == "vars" and arguments):
                return Unknown(f"may be replaced through `{name}` on line {node.lineno}")
    return None


def bound_names(statement: ast.stmt) -> Iterator[str]:
    """The names that a statement at the top of a file may set, delete, or change an attribute of."""
    for node in _at_top_level(statement):
        match node:
            case ast.Name(name, ast.Store() | ast.Del()) | ast.Attribute(ast.Name(name), _, ast.Store() | ast.Del()):
                yield name
            case ast.alias(name, alias):
                yield alias or name
            case _ if isinstance(own := getattr(node, "name", None), str):
                yield own


def _unpack(target: ast.expr, value: Any) -> dict[str, object]:
    if isinstance(target, ast.Tuple):
        return {k: v for pair in zip(target.elts, value, strict=True) for k, v in _unpack(*pair).items()}
    return {target.id: value} if isinstance(target, ast.Name) else {}


def _constant(node: ast.expr, names: Mapping[str, object]) -> Any:
    match node:
        case ast.Constant(bool() | int() | float() | complex() as value):
            return value
        case ast.Name(name):
            return names[name] if name in names else vars(builtins)[name]
        case ast.Tuple(items):
            return tuple(_constant(item, names) for item in items)
        case ast.Attribute(owner, name) if (module := _constant(owner, names)) in _MODULES.values():
            return vars(module)[name]
        case ast.UnaryOp(ast.UAdd(), operand):
            return +_number(operand, names)
        case ast.UnaryOp(op, operand) if python := BY_SYNTAX[type(op)].python:
            return python(_number(operand, names))
        case ast.BinOp(left, op, right) if python := BY_SYNTAX[type(op)].python:
            a, b = _number(left, names), _number(right, names)
            if not isinstance(op, ast.Pow | ast.LShift) or abs(b) <= 1024:
                return python(a, b)
        case ast.Call(callee, [argument], []):
            function = _constant(callee, names)
            is_number_type = isinstance(function, type) and issubclass(function, np.number | float | int)
            if is_number_type or any(function is known for known in (math.sqrt, math.exp, math.log)):
                return function(argument.value if isinstance(argument, ast.Constant) else _number(argument, names))
    raise ValueError("not a constant")


def _number(node: ast.expr, names: Mapping[str, object]) -> Any:
    value = _constant(node, names)
    if not isinstance(value, int | float | np.number) or (isinstance(value, int) and value.bit_length() > 1024):
        raise ValueError("not a number")
    return value
