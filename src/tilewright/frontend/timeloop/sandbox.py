"""Jinja's sandbox, narrowed so that a template also takes bounded time and memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from jinja2 import StrictUndefined, Undefined, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

TEMPLATE = "<template>"
"""The file name of a template's frames in a traceback."""
_FILTERS = ("default", "d", "int", "float", "string", "lower", "upper", "trim", "length", "abs", "min", "max", "list")
"""None of these makes a value much larger."""
_STEP = 32
"""A use of a value, or an iteration, costs as much as this many characters."""
_MAX_BITS = 256


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return isinstance(obj, LoopContext) and not callable(value) and super().is_safe_attribute(obj, attr, value)

    def is_safe_callable(self, obj: Any) -> bool:
        return isinstance(obj, Macro) or any(obj is known for known in self.globals.values())

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if not all(isinstance(x, int | float | Undefined) for x in (left, right)):
            raise SecurityError(f"{operator} is only for numbers")
        if abs(left) >= 2**_MAX_BITS or (operator == "**" and abs(right) > _MAX_BITS):
            raise SecurityError(f"a number is over the limit of {_MAX_BITS} bits")
        return super().call_binop(context, operator, left, right)


class _Metered(NodeTransformer):
    """Passes each variable, constant, piece of text and sequence of a loop through the filter `spend`."""

    def __init__(self, mark: Callable[[int], str]) -> None:
        self._mark = mark

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _spent(node.iter)
        elif isinstance(node, nodes.TemplateData):
            first, *rest = node.data.split("\n")
            marked = (self._mark(line) + text for line, text in enumerate(rest, node.lineno + 1))
            return _spent(nodes.Const("\n".join([first, *marked]), lineno=node.lineno))
        elif isinstance(node, nodes.Const) or (isinstance(node, nodes.Name) and node.ctx == "load"):
            return _spent(node)
        return node


def _spent(node: Any) -> nodes.Filter:
    return nodes.Filter(node, "spend", [], [], None, None, lineno=node.lineno)


def render(
    text: str,
    variables: Mapping[str, Any],
    functions: Mapping[str, Callable[..., Any]],
    spend: Callable[[int], None],
    mark: Callable[[int], str],
) -> str:
    """`spend` is told of the characters that are handled, and may raise. Each line starts with its `mark`."""

    @pass_context
    def metered(_: Context, value: Any) -> Any:
        items = len(value) if isinstance(value, str | list | tuple | dict | range) else 0
        spend(_STEP + (items if isinstance(value, str) else _STEP * items + len(repr(value))))
        return value

    sandbox = _Sandbox(undefined=StrictUndefined, optimized=False, keep_trailing_newline=True)
    sandbox.filters = {name: sandbox.filters[name] for name in _FILTERS} | {"spend": metered}
    sandbox.globals = {"range": sandbox.globals["range"], **functions}
    tree = _Metered(mark).visit(sandbox.parse(text))
    tree.set_environment(sandbox)
    return mark(1) + sandbox.from_string(tree).render(variables)
