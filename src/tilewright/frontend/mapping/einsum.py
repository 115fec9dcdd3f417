"""Reads a workload from lines such as `C[m, l] += A[m, k] * B[k, l]`. They are parsed, and never run."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, var
from tilewright.core.diagnostics import Origin, TilewrightError, suggest
from tilewright.core.dtypes import DType
from tilewright.core.functions import FUNCTIONS
from tilewright.core.intervals import interval
from tilewright.core.scalar import Const, Expr, Load
from tilewright.frontend.mapping.versions import assemble
from tilewright.kernel.workload import Workload, WorkloadStatement, spelled
from tilewright.tree.nodes import Buffer

MAX_LINE = 2000
MAX_NESTING = 100
MAX_SUBSCRIPT = 2**48
DOCS = "docs/mappings.md"

_LINE = re.compile(r"\s*(?:([\w.-]+)\s*:)?\s*(\w+\s*\[[^\]]*\])\s*(\+|\*|max|min|)=(.+)", re.DOTALL)
_COMBINERS = {"": "", "+": "add", "*": "mul", "max": "max", "min": "min"}
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}


@dataclass(frozen=True, slots=True)
class Line:
    text: str
    where: str
    name: str = ""


def read_einsum(
    name: str,
    lines: Sequence[Line],
    dimensions: Mapping[str, int],
    default: DType = DType.F32,
    types: Mapping[str, DType] | None = None,
    outputs: Sequence[str] = (),
    where: str = "",
) -> Workload:
    """Each tensor is as large as its subscripts reach. Without `outputs`, they are the tensors that nothing reads."""
    statements = [_Parser(line, dimensions, default, types or {}).statement() for line in lines]
    tensors = infer_tensors(statements)
    for tensor in types or ():
        if tensor not in tensors:
            raise TilewrightError(f"there is no tensor named {tensor!r}", where, suggest(tensor, tensors))
    unread: dict[str, None] = {}
    for statement in statements:
        for load in statement.loads:
            unread.pop(load.buffer, None)
        unread[statement.target.buffer] = None
    written = {statement.target.buffer: None for statement in statements}
    wanted = [spelled(tensor, written, "written tensor", where) for tensor in outputs] or unread
    workload = assemble(name, statements, tensors, wanted)
    return replace(workload, outputs=tuple(dict.fromkeys((*workload.outputs, *workload.updated))))


def infer_tensors(statements: Sequence[WorkloadStatement]) -> dict[str, Buffer]:
    tensors: dict[str, Buffer] = {}
    for statement in statements:
        where, ranges = statement.origin[0], {name: (0, extent - 1) for name, extent in statement.axes}
        for load in (*statement.loads, statement.target):
            reach = [interval(index, ranges) for index in load.indices if isinstance(index, Affine)]
            if any(low < 0 for low, _ in reach):
                raise TilewrightError(f"a subscript of {load} can be negative", where, "Add an offset to it.")
            if any(high > MAX_SUBSCRIPT for _, high in reach):
                raise TilewrightError(f"a subscript of {load} is over the limit of 2**48", where)
            shape = tensors[load.buffer].shape if load.buffer in tensors else (1,) * len(reach)
            if len(shape) != len(reach):
                raise TilewrightError(f"{load.buffer} has {len(reach)} axes here and {len(shape)} before", where)
            shape = tuple(max(extent, high + 1) for extent, (_, high) in zip(shape, reach, strict=True))
            tensors[load.buffer] = Buffer(load.buffer, load.dtype, shape)
    return tensors


def parse_expression(text: str, where: str) -> ast.expr:
    if len(text) > MAX_LINE:
        raise TilewrightError(f"this is over the limit of {MAX_LINE:,} characters", where)
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise TilewrightError(f"cannot read {text.strip()[:80]!r} as an expression", where) from None
    layer: list[ast.AST] = [tree]
    for _ in range(MAX_NESTING):
        layer = [child for node in layer for child in ast.iter_child_nodes(node)]
    if layer:
        raise TilewrightError(f"the nesting of this expression is over the limit of {MAX_NESTING}", where)
    return tree


class _Parser:
    def __init__(self, line: Line, dimensions: Mapping[str, int], default: DType, types: Mapping[str, DType]) -> None:
        self._line, self._dimensions, self._default, self._types = line, dimensions, default, types
        self._used: dict[str, int] = {}

    def _error(self, what: str, remedy: str = "") -> TilewrightError:
        return TilewrightError(what, self._line.where, remedy, DOCS)

    def statement(self) -> WorkloadStatement:
        if not (match := _LINE.fullmatch(self._line.text)):
            raise self._error(f"cannot read {self._line.text[:80]!r}", "Write it like 'C[m, n] += A[m, k] * B[k, n]'.")
        target = self._load(parse_expression(match[2], self._line.where))
        try:
            value = self._value(parse_expression(match[4], self._line.where), target.dtype)
        except (TypeError, OverflowError) as error:
            raise self._error(str(error)) from None
        name, origin = self._line.name or match[1] or "", (Origin(file=self._line.where),)
        return WorkloadStatement(name, tuple(self._used.items()), target, value, _COMBINERS[match[3]], origin=origin)

    def _load(self, node: ast.expr) -> Load:
        if not isinstance(node, ast.Subscript) or not isinstance(node.value, ast.Name):
            raise self._error(f"{ast.unparse(node)!r} is not an element of a tensor")
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        return Load(node.value.id, tuple(map(self._index, parts)), self._types.get(node.value.id, self._default))

    def _index(self, node: ast.expr) -> Affine:
        match node:
            case ast.Constant(int(value)):
                return affine(value)
            case ast.Name(written):
                name = spelled(written, self._dimensions, "dimension", self._line.where)
                self._used[name] = self._dimensions[name]
                return var(name)
            case ast.UnaryOp(ast.USub(), operand):
                return -self._index(operand)
            case ast.BinOp(left, ast.Add() | ast.Sub() as operator, right):
                return self._index(left) + self._index(right) * (1 if isinstance(operator, ast.Add) else -1)
            case ast.BinOp(left, ast.Mult(), right):
                first, second = self._index(left), self._index(right)
                if not (first.terms and second.terms):
                    return first * second.offset if first.terms else second * first.offset
        raise self._error(f"{ast.unparse(node)!r} is not a sum of dimensions with whole coefficients")

    def _value(self, node: ast.expr, dtype: DType) -> Expr:
        match node:
            case ast.Constant(int(value) | float(value)):
                if not dtype.is_float and value != int(value):
                    raise self._error(f"{value} is not a value of {dtype.value}")
                return Const(value, dtype)
            case ast.Subscript():
                return scalar.cast(self._load(node), dtype)
            case ast.UnaryOp(ast.USub(), operand):
                return -self._value(operand, dtype)
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return scalar.apply(_OPERATORS[type(operator)], self._value(left, dtype), self._value(right, dtype))
            case ast.Call(ast.Name(written), arguments, []):
                known = {name: row for name, row in FUNCTIONS.items() if not row.predicate}
                function = spelled(written, known, "function", self._line.where)
                return scalar.apply(function, *(self._value(argument, dtype) for argument in arguments))
        raise self._error(f"{ast.unparse(node)[:80]!r} is not a number, an element, arithmetic or a function of those")
