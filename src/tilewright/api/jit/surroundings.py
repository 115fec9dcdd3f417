"""All that a function's result depends on besides its arguments: its code, its helpers, and the outer names they read.

It is found from the bytecode without translating, so it may be more than the function needs, but never less.
"""

from __future__ import annotations

import copy
import dis
import inspect
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

ABSENT = object()
_FIXED_PACKAGES = ("builtins", "math", "cmath", "numpy", "numba")
"""Their contents are taken never to change."""
_PLAIN = (bool, int, float, complex, str, type(None), np.generic, np.dtype)


class Surroundings:
    def __init__(self, roots: Sequence[object]) -> None:
        self.roots = list(roots)
        self.names: list[tuple[Mapping[str, object], str, object]] = []
        """Each name that is read, with where it is and what it holds."""
        self.attributes: list[tuple[object, str, object]] = []
        """The same for closures' cells, and for the code and the defaults of functions."""
        self.lists: list[tuple[list[object], list[object]]] = []
        """Each list, with a copy."""
        self.arrays: list[tuple[str, np.ndarray[Any, Any]]] = []
        """These are passed in like arguments, so changes to their elements are seen."""
        self.classes: dict[str, type] = {}
        self._numbers: dict[int, int] = {}
        self.words: set[str] = set()
        """The names of globals and attributes in the function and its helpers."""
        self._holders: list[tuple[int, Mapping[str, object], set[str]]] = []
        self._lines: list[str] = []
        for root in roots:
            self._lines.append(self.describe(root, "function"))
        while self._follow_attributes():
            pass
        self.text = "\n".join(self._lines)
        """It is equal in two processes only if they would compile the same code."""

    def is_current(self, roots: Sequence[object] | None = None) -> bool:
        return (
            (roots is None or self.roots == list(roots))
            and all(holder.get(name, ABSENT) is value for holder, name, value in self.names)
            and all(getattr(holder, name) is value for holder, name, value in self.attributes)
            and all(now == then for now, then in self.lists)
        )

    def describe(self, value: object, name: str) -> str:
        value = getattr(value, "py_func", value) if callable(value) else value
        if isinstance(value, _PLAIN):
            return f"{type(value).__name__} {value!r}"
        if isinstance(value, tuple | list):
            if isinstance(value, list):
                if not _holds_only_numbers(value):
                    return "list"  # The translation refuses it.
                self.lists.append((value, copy.deepcopy(value)))
            return f"{getattr(value, '_fields', '')}({', '.join(self.describe(item, name) for item in value)})"
        if id(value) not in self._numbers:
            self._numbers[id(value)] = number = len(self._numbers)
            self._lines.append(f"{number}: {self._contents(value, name, number)}")
        return f"#{self._numbers[id(value)]}"

    def _contents(self, value: Any, name: str, number: int) -> str:
        if isinstance(value, np.ndarray):
            if type(value) in (np.ndarray, np.memmap) and value.dtype.kind in "biufc" and value.dtype.isnative:
                self.arrays.append((name, value))
            return f"array {value.dtype.str} {value.ndim}"
        home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
        title = f"{home} {getattr(value, '__qualname__', getattr(value, '__name__', type(value).__qualname__))}"
        if isinstance(value, type):
            self.classes[title] = value
        if isinstance(value, np.finfo | np.iinfo):
            return f"{title} {value.dtype}"
        if str(home).partition(".")[0] in _FIXED_PACKAGES:
            return title
        if isinstance(value, FunctionType):
            return self._function(value)
        if hasattr(value, "__dict__"):
            self._holders.append((number, vars(value), set()))
        return title

    def _function(self, function: FunctionType) -> str:
        codes = list(_nested(function.__code__))
        self.words.update(name for code in codes for name in code.co_names)
        self.attributes += [(function, x, getattr(function, x)) for x in ("__code__", "__defaults__", "__kwdefaults__")]
        parts = [function.__code__.co_filename, *map(_code_text, codes)]
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        # The defaults of the function that is called are its arguments.
        if function is not self.roots[0]:
            parts += [self.describe(x.default, x.name) for x in parameters if x.default is not x.empty]
        steps = (step for code in codes for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
        for name in dict.fromkeys(step.argval for step in steps if step.argval.isidentifier()):
            parts.append(self._name(function.__globals__, name))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if cell != type(cell)():
                self.attributes.append((cell, "cell_contents", cell.cell_contents))
                parts.append(self.describe(cell.cell_contents, name))
        return " ".join(parts)

    def _name(self, holder: Mapping[str, object], name: str) -> str:
        self.names.append((holder, name, value := holder.get(name, ABSENT)))
        return f"{name}={'' if value is ABSENT else self.describe(value, name)}"

    def _follow_attributes(self) -> bool:
        """Looks up every name that some code uses in every module and object so far. Says whether any was new."""
        count = len(self._lines)
        for number, holder, done in list(self._holders):
            for name in sorted(self.words.intersection(holder) - done):
                done.add(name)
                self._lines.append(f"{number}.{self._name(holder, name)}")
        return len(self._lines) > count


def _holds_only_numbers(value: object) -> bool:
    return all(map(_holds_only_numbers, value)) if isinstance(value, list | tuple) else isinstance(value, _PLAIN)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _code_text(code: CodeType) -> str:
    """The lines are part of it, since errors name them."""
    constants = [
        sorted(map(repr, x)) if isinstance(x, frozenset) else x for x in code.co_consts if not isinstance(x, CodeType)
    ]
    names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return repr((code.co_code, constants, names, code.co_argcount, code.co_kwonlyargcount, list(code.co_lines())))
