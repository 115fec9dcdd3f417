"""The syntax tree of a user's function and the outer names that it sees, from a live function or from a file.

A file is parsed and never run. Its imports of `math` and `numpy`, and its numeric constants, are read from the text.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import copy
import inspect
import math
import operator
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.core.diagnostics import Origin, TilewrightError, suggest

DOCS = "docs/loop-nests.md"
MAX_FILE_BYTES = 4 << 20
MAX_SYNTAX_DEPTH = 160
"""Of statements and expressions inside each other. A sum of n terms is n deep."""

_MODULES = {"math": math, "numpy": np}
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


@dataclass(frozen=True, slots=True)
class NestSource:
    definition: ast.FunctionDef
    file: str
    outer: Mapping[str, object]
    """The globals and closure variables that are known."""

    def __post_init__(self) -> None:
        pending: list[tuple[ast.AST, int]] = [(self.definition, 0)]
        while pending:
            node, depth = pending.pop()
            if depth > MAX_SYNTAX_DEPTH and hasattr(node, "lineno"):
                what = f"the code nests deeper than the limit of {MAX_SYNTAX_DEPTH} operations"
                raise TilewrightError(what, self.origin(node), "Break the expression up with scalars.")
            pending += [(child, depth + 1) for child in ast.iter_child_nodes(node)]

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def parameters(self) -> dict[str, ast.arg]:
        arguments = self.definition.args
        return {argument.arg: argument for argument in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)}

    def origin(self, node: ast.AST) -> Origin:
        return Origin(file=self.file, line=getattr(node, "lineno", self.definition.lineno))

    def reference(self) -> Callable[..., object]:
        """The function alone as Python, taking its arguments by name. Call it only once `import_nest` accepts it."""
        definition = copy.deepcopy(self.definition)
        definition.decorator_list, definition.returns = [], None
        definition.args = ast.arguments([], [ast.arg(name) for name in self.parameters], None, [], [], None, [])
        namespace: dict[str, Any] = dict(self.outer)
        exec(compile(ast.fix_missing_locations(ast.Module([definition], [])), self.file, "exec"), namespace)
        function: Callable[..., object] = namespace[self.name]
        return function


def source_of(function: Callable[..., object]) -> NestSource:
    name = getattr(function, "__name__", repr(function))
    if not inspect.isfunction(function) or name == "<lambda>" or hasattr(function, "__wrapped__"):
        raise TilewrightError(f"{name} is not a plain function", remedy="Define it with `def`, without a decorator.")
    code = function.__code__
    try:
        lines, _ = inspect.findsource(function)
    except (OSError, TypeError):
        remedy = "Define it in a file or a notebook cell, not through `exec` or standard input."
        raise TilewrightError(f"the source of {name} cannot be found", remedy=remedy, docs=DOCS) from None
    outer = dict(function.__globals__)
    for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            outer[variable] = cell.cell_contents
    for node in ast.walk(_parse("".join(lines), code.co_filename)):
        if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
            continue
        if min([node.lineno, *(part.lineno for part in node.decorator_list)]) == code.co_firstlineno:
            return NestSource(node, code.co_filename, outer)
    raise TilewrightError(f"{name} is not in its file as it was imported", code.co_filename, "Import it again.")


def is_nest_path(text: str) -> bool:
    """Whether a model's path names a Python file, with or without `:function`."""
    return re.search(r"\.py(:[^:/\\]*)?$", text, re.IGNORECASE) is not None


def load_nest(text: str) -> NestSource:
    """Reads `file.py:function`. The function may be left out if the file has only one."""
    file, name = (text, "") if text.lower().endswith(".py") or ":" not in text else text.rsplit(":", 1)
    try:
        with Path(file).open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise TilewrightError(f"cannot be read: {getattr(error, 'strerror', error)}", file) from None
    if len(content) > MAX_FILE_BYTES:
        raise TilewrightError(f"is larger than the limit of {MAX_FILE_BYTES >> 20} MiB for a Python file", file)
    module = _parse(content, file)
    functions = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    if not name and len(functions) == 1:
        (name,) = functions
    if name not in functions:
        what = f"has no function {name!r}" if name else "needs the name of a function, as in file.py:function"
        raise TilewrightError(what, file, suggest(name, functions))
    if functions[name].decorator_list:
        where = Origin(file=file, line=functions[name].lineno)
        raise TilewrightError(f"{name} has a decorator, which could change what it does", where, "Remove it.")
    return NestSource(functions[name], file, _module_names(module))


def _parse(content: str | bytes, file: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(content, file)
    except SyntaxError as error:
        if depth := {"too many levels of indentation": 100, "too many nested parentheses": 200}.get(error.msg):
            raise TilewrightError(f"nests deeper than Python's limit of {depth}", f"{file}:{error.lineno}") from None
        raise TilewrightError(f"is not valid Python: {error.msg}", Origin(file=file, line=error.lineno or 0)) from None
    except ValueError as error:
        raise TilewrightError(f"is not valid Python: {error}", file) from None
    except (RecursionError, MemoryError):
        raise TilewrightError(f"nests deeper than the limit of {MAX_SYNTAX_DEPTH} operations", file) from None


class Unknown:
    """What an outer name holds if only running the file would tell."""


def _module_names(module: ast.Module) -> dict[str, object]:
    names: dict[str, object] = {}
    for statement in module.body:
        found: dict[str, object] = {name: Unknown() for name in _bound_names(statement)}
        match statement:
            case ast.Import(aliases):
                found |= {a.asname or a.name: _MODULES[a.name] for a in aliases if a.name in _MODULES}
            case ast.ImportFrom(str(origin), aliases, 0) if origin in _MODULES:
                members = vars(_MODULES[origin])
                found |= {a.asname or a.name: members[a.name] for a in aliases if a.name in members}
                if aliases[0].name == "*":
                    found |= {name: members[name] for name in members.get("__all__", members) if name in members}
            case ast.Assign([target], value) | ast.AnnAssign(target, ast.expr() as value):
                with contextlib.suppress(ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
                    found |= _unpack(target, _constant(value, names))
        names |= found
    return names


def _bound_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [
            statement.name,
            *(n for node in ast.walk(statement) if isinstance(node, ast.Global) for n in node.names),
        ]
    parts = list(ast.walk(statement))
    stored = [node.id for node in parts if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)]
    return stored + [node.asname or node.name for node in parts if isinstance(node, ast.alias)]


def _unpack(target: ast.expr, value: Any) -> dict[str, object]:
    if isinstance(target, ast.Tuple):
        return {k: v for pair in zip(target.elts, value, strict=True) for k, v in _unpack(*pair).items()}
    return {target.id: value} if isinstance(target, ast.Name) else {}


def _constant(node: ast.expr, names: Mapping[str, object]) -> Any:
    match node:
        case ast.Constant(bool() | int() | float() as value):
            return value
        case ast.Name(name):
            return names[name] if name in names else vars(builtins)[name]
        case ast.Tuple(items):
            return tuple(_constant(item, names) for item in items)
        case ast.Attribute(owner, name) if (module := _constant(owner, names)) is math or module is np:
            return vars(module)[name]
        case ast.UnaryOp(op, operand):
            return _ARITHMETIC[type(op)](_number(operand, names))
        case ast.BinOp(left, op, right):
            a, b = _number(left, names), _number(right, names)
            if not isinstance(op, ast.Pow | ast.LShift) or abs(b) <= 1024:
                return _ARITHMETIC[type(op)](a, b)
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
