"""Decides which layers run with subnormal floats flushed to zero. Only the float modes `fast` and `fastest` allow it.

A sum of products is flushed, since that is where subnormals take time. What `exp` and sigmoid give is kept on its way
to an output or a logarithm: `log(softmax(x))` must be -90 and not minus infinity. A layer without a sum of products
also keeps what a logarithm, root, quotient or comparison will read.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from tilewright.core import scalar
from tilewright.core.dtypes import Array, DType
from tilewright.core.functions import FUNCTIONS
from tilewright.core.scalar import Apply, Cast, Const, Expr, Load
from tilewright.tree.constants import PackedOnDemand
from tilewright.tree.nodes import Assign, Call, Extern, Function, Program, may_reorder
from tilewright.tree.traversal import local_buffers, walk, written_buffers

_UNDERFLOWING = ("exp", "exp_to_one", "sigmoid")
_MAGNIFYING = ("log", "log2", "log10", "sqrt", "pow", "python_pow", "div", "floor", "ceil", "mod", "fmod", "atan2")


def _is_sum_of_products(statement: Assign) -> bool:
    """A sum of squares is not one: a norm is its root."""
    parts = scalar.walk(statement.value) if statement.combiner == "add" and statement.value.dtype is DType.F32 else ()
    return any(isinstance(x, Apply) and x.function == "mul" and x.args[0] != x.args[1] for x in parts)


def _magnifies(part: Expr) -> bool:
    if isinstance(part, Apply) and part.args[0].dtype.is_float:
        return part.function in _MAGNIFYING or FUNCTIONS[part.function].predicate
    return isinstance(part, Cast) and part.value.dtype.is_float and part.dtype in (DType.BOOL, DType.F64)


def _may_be_tiny(expr: Expr, tiny: Collection[str]) -> bool:
    """Whether the value can be a subnormal result of `exp` or sigmoid, given the buffers that can hold one."""
    match expr:
        case Load():
            return expr.buffer in tiny
        case Apply("div", (dividend, _)):
            return _may_be_tiny(dividend, tiny)
        case Apply(function) if function in (*_UNDERFLOWING, "log"):
            return function != "log"
    return any(_may_be_tiny(child, tiny) for child in scalar.children(expr))


class _Layer:
    def __init__(self, function: Function) -> None:
        nodes = list(walk(function.body))
        statements = [node for node in nodes if isinstance(node, Assign)]
        self.parameters = [buffer.name for buffer in function.parameters[: len(function.parameters) - function.scratch]]
        self.accumulators = {buffer.name for buffer in local_buffers(function.body)}
        self.written = written_buffers(function.body)
        self.steps = [statement for statement in statements if not _is_sum_of_products(statement)]
        self.has_products = len(self.steps) < len(statements)
        self.parts = [part for statement in self.steps for part in scalar.walk(statement.value)]
        is_outside = any(isinstance(node, Extern) for node in nodes)
        self.magnifies = is_outside or any(map(_magnifies, self.parts))
        operands = (x for part in self.parts if isinstance(part, Apply | Cast) for x in scalar.children(part))
        types = {x.dtype for x in operands} | {x.value.dtype for x in statements if x.combiner}
        self.computes = is_outside or bool(types & {DType.F32, DType.F64})
        is_fast = any(x.label for x in statements) and all(may_reorder(x.float_mode) for x in statements)
        self.may_flush = is_fast and not is_outside and DType.F64 not in types

    def follow(self, given: Collection[str]) -> tuple[set[str], bool]:
        """The buffers that can hold a tiny value afterwards, and whether one reaches a result or a logarithm."""
        tiny, in_logarithm = set(given), False
        if not tiny and not any(isinstance(x, Apply) and x.function in _UNDERFLOWING for x in self.parts):
            return tiny, False
        for step in 2 * self.steps:
            logarithms = (x for x in scalar.walk(step.value) if isinstance(x, Apply) and x.function == "log")
            in_logarithm |= any(_may_be_tiny(x.args[0], tiny) for x in logarithms)
            if _may_be_tiny(step.value, tiny):
                tiny.add(step.target.buffer)
            elif isinstance(step.value, Const) and not step.combiner and step.target.buffer in self.accumulators:
                tiny.discard(step.target.buffer)  # The stages of a layer reuse the name.
        return tiny, in_logarithm or any(name in tiny and name in self.written for name in self.parameters)


def _calls(program: Program) -> list[tuple[_Layer, dict[str, str]]]:
    """Each call's layer, with its arguments by parameter."""
    layers = {function.name: _Layer(function) for function in program.functions}
    calls = ((layers[node.function], node) for node in walk(program.entry.body) if isinstance(node, Call))
    return [(layer, dict(zip(layer.parameters, call.arguments, strict=False))) for layer, call in calls]


def _modes(calls: list[tuple[_Layer, dict[str, str]]]) -> list[str]:
    tiny, magnified, keeps = set[str](), set[str](), set[int]()
    for position, (layer, arguments) in 2 * list(enumerate(calls)):  # A loop's state comes round again.
        inside, passes_on = layer.follow([name for name, argument in arguments.items() if argument in tiny])
        tiny.update(argument for name, argument in arguments.items() if name in inside)
        if passes_on:
            keeps.add(position)
    for position, (layer, arguments) in 2 * list(enumerate(calls))[::-1]:
        is_read = any(argument in magnified for name, argument in arguments.items() if name in layer.written)
        if not layer.has_products and (layer.magnifies or is_read):
            keeps.add(position)
            magnified.update(arguments.values())
    return [
        "" if not layer.computes else "flush" if layer.may_flush and position not in keeps else "keep"
        for position, (layer, _) in enumerate(calls)
    ]


def denormal_modes(program: Program) -> list[str]:
    """For each call in order: `flush`, `keep`, or nothing where it makes no difference."""
    return _modes(_calls(program))


def without_denormal_weights(program: Program) -> Program:
    """A layer that keeps its own subnormal results still must not be slowed down by subnormal weights."""
    calls = _calls(program)
    weights, others = set[str](), set[str]()
    for (layer, arguments), mode in zip(calls, _modes(calls), strict=True):
        factors = set(_factors(layer, arguments))
        weights |= factors if mode == "keep" else set()
        others |= set(arguments.values()) - factors

    def stored(name: str) -> Array:
        values, tiny = program.constants[name], np.finfo(np.float32).tiny
        if name not in weights or name in others or values.dtype != np.float32:
            return values
        is_subnormal = (values < tiny) & (values > -tiny)
        return np.where(is_subnormal, np.float32(0), values) if values[is_subnormal].any() else values

    return replace(program, constants=PackedOnDemand({x: functools.partial(stored, x) for x in program.constants}))


def _factors(layer: _Layer, arguments: Mapping[str, str]) -> Iterator[str]:
    """The arguments that only sums of products read."""
    elsewhere = {part.buffer for part in layer.parts if isinstance(part, Load)}
    if layer.may_flush and layer.has_products:
        yield from (argument for name, argument in arguments.items() if name not in elsewhere)
