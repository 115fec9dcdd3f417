"""The syntax tree of a user's function and the outer names that it sees, from a live function or from a file.

A file is parsed and never run. Its imports of `math` and `numpy`, and its numeric constants, are read from the text.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import dis
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

from tilewright.core.diagnostics import Origin, TilewrightError, suggest
from tilewright.frontend.nest.module_names import bound_names, is_decorated, module_names

DOCS = "docs/loop-nests.md"
MAX_FILE_BYTES = 4 << 20
MAX_SYNTAX_DEPTH = 160
"""How deep statements and expressions may nest. A sum of n terms is n deep."""


@dataclass(frozen=True, slots=True)
class NestSource:
    definition: ast.FunctionDef
    file: str
    outer: Mapping[str, object]
    """The globals and closure variables that are known."""
    defaults: Mapping[str, object] = field(default_factory=dict)
    """The defaults of a live function's parameters, as they were when it was defined."""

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

    @property
    def written_defaults(self) -> dict[str, ast.expr]:
        given = self.definition.args
        last = zip([*given.posonlyargs, *given.args][::-1], given.defaults[::-1], strict=False)
        return {
            x.arg: default for x, default in (*last, *zip(given.kwonlyargs, given.kw_defaults, strict=True)) if default
        }

    def origin(self, node: ast.AST) -> Origin:
        return Origin(file=self.file, line=getattr(node, "lineno", self.definition.lineno))

    def reference(self) -> Callable[..., object]:
        """The function alone as Python, taking its arguments by name. Call it only once `import_nest` accepts it."""
        definition = copy.deepcopy(self.definition)
        definition.decorator_list, definition.returns = [], None
        definition.args = ast.arguments([], [ast.arg(name) for name in self.parameters], None, [], [], None, [])
        namespace: dict[str, Any] = dict(self.outer)
        helpers = [copy.deepcopy(x) for x in _helpers(definition, self.outer, {self.name})]
        for helper in helpers:
            helper.decorator_list, helper.returns = [], None
            for parameter in (x for x in ast.walk(helper.args) if isinstance(x, ast.arg)):
                parameter.annotation = None
        exec(compile(ast.fix_missing_locations(ast.Module([*helpers, definition], [])), self.file, "exec"), namespace)
        function: Callable[..., object] = namespace[self.name]
        return function


def _helpers(definition: ast.FunctionDef, outer: Mapping[str, object], seen: set[str]) -> Iterator[ast.FunctionDef]:
    """The functions of a file that the definition names, directly or through each other."""
    for name in (node.id for node in ast.walk(definition) if isinstance(node, ast.Name)):
        if name not in seen and isinstance(helper := outer.get(name), ast.FunctionDef):
            seen.add(name)
            yield from (*_helpers(helper, outer, seen), helper)


def as_definition(node: ast.Lambda) -> ast.FunctionDef:
    body: list[ast.stmt] = [ast.copy_location(ast.Return(node.body), node)]
    return ast.copy_location(ast.FunctionDef(name="anonymous", args=node.args, body=body, decorator_list=[]), node)  # type: ignore[call-overload,no-any-return,unused-ignore]


def plain_function(function: Any) -> Any:
    """The Python function behind one that `tw.jit` or Numba compiles."""
    return getattr(function, "py_func", function)


def source_of(function: Callable[..., object]) -> NestSource:
    function = plain_function(function)
    name = getattr(function, "__name__", repr(function))
    if not inspect.isfunction(function) or hasattr(function, "__wrapped__"):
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
    module = _parse("".join(lines), code.co_filename)
    parameters = inspect.signature(function).parameters.values()
    defaults = {x.name: x.default for x in parameters if x.default is not x.empty}
    for node in ast.walk(module):
        if isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
            node = as_definition(node)
        elif not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
            continue
        if min([node.lineno, *(part.lineno for part in node.decorator_list)]) == code.co_firstlineno:
            source = NestSource(node, code.co_filename, outer, defaults)
            if _is_compiled_from(code, node):
                return source
    raise TilewrightError(f"{name} is not in its file as it was imported", code.co_filename, "Import it again.")


def _is_compiled_from(code: CodeType, definition: ast.FunctionDef) -> bool:
    """Whether the text still has the function's names, numbers and operators. The file may have been edited since."""
    # Test runners rewrite assertions, and a nest's own assertions change no result.
    assertions = [node for node in ast.walk(definition) if isinstance(node, ast.Assert)]
    skipped = {line for node in assertions for line in range(node.lineno, (node.end_lineno or 0) + 1)}
    named = {*dis.hasconst, *dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hascompare}

    def words(compiled: CodeType) -> list[str]:
        found = []
        for step in dis.get_instructions(compiled):
            if not step.positions or step.positions.lineno in (None, *skipped):
                continue
            if step.opname == "BINARY_OP" or step.opname.startswith("UNARY_"):
                found.append(f"{step.opname} {step.argrepr}")
            elif step.opcode in named:
                parts = step.argval if isinstance(step.argval, tuple) else [step.argval]
                found += [repr(part) for part in parts if isinstance(part, str | int | float)]
        return found

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            alone = compile(ast.Module([definition], []), code.co_filename, "exec", dont_inherit=True)
        except SyntaxError:
            return True  # It has `nonlocal`, which the translation refuses with a better message.
    fresh = next(x for x in alone.co_consts if isinstance(x, CodeType) and x.co_name == definition.name)
    return words(fresh) == words(code)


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
    if is_decorated(functions[name]):
        where = Origin(file=file, line=functions[name].lineno)
        raise TilewrightError(f"{name} has a decorator, which could change what it does", where, "Remove it.")
    for later in module.body[module.body.index(functions[name]) + 1 :]:
        if name in bound_names(later):
            where = Origin(file=file, line=later.lineno)
            raise TilewrightError(f"{name} may be replaced here", where, "Give the other one a name of its own.")
    return NestSource(functions[name], file, module_names(module))


@functools.lru_cache(maxsize=8)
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
