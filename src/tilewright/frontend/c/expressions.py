"""Translates C's expressions. Clang has already made every conversion explicit."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, maximum
from tilewright.core.dtypes import DType
from tilewright.core.functions import C_LIBRARY
from tilewright.core.scalar import Const, Expr, apply, holds
from tilewright.frontend.c.clang import Syntax, Unsupported, bare, descendants, parts
from tilewright.frontend.c.names import Names
from tilewright.frontend.c.values import Polynomial, Value, chosen, constant, converted, indexed, plus
from tilewright.frontend.c.variables import Pointer
from tilewright.frontend.nest.values import both, either, negation
from tilewright.tree.polyhedra import is_affine
from tilewright.tree.regions import bounds

MAX_CALL_DEPTH = 8
MAX_PARTS = 4000
"""The most operations in one expression, once its helper functions are written out."""

_RING = {"+": ("add", operator.add), "-": ("sub", operator.sub), "*": ("mul", operator.mul)}
_OTHERS = {
    "/": "div",
    "%": "fmod",
    "&": "bit_and",
    "|": "bit_or",
    "^": "bit_xor",
    "<<": "shift_left",
    ">>": "shift_right",
}
_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_LIBRARY = {
    **{name: f"c_{name}" for name in C_LIBRARY},
    **{name: name for name in ("sqrt", "floor", "ceil", "fmod", "log2", "log10", "atan2", "hypot", "copysign")},
    **dict.fromkeys(("fabs", "abs", "labs", "llabs"), "abs"),
    **dict.fromkeys(("rint", "nearbyint"), "round"),
}
_CONSTANTS = {"inf": math.inf, "huge_val": math.inf, "nan": math.nan}
_CONVERSIONS = ("Integral", "Floating", "NoOp", "LValueToRValue")


class Expressions(Names):
    def value(self, node: Syntax) -> Value:
        children = parts(node)
        match node["kind"]:
            case "ParenExpr" | "ConstantExpr":
                return self.value(children[0])
            case "IntegerLiteral" | "CharacterLiteral":
                return self.macro_size(node) or converted(constant(int(node["value"]), DType.U64), self.dtype(node))
            case "FloatingLiteral":
                return constant(float(node["value"]), self.dtype(node))
            case "ImplicitCastExpr" | "CStyleCastExpr" if node["castKind"].startswith(_CONVERSIONS):
                return converted(self.value(children[0]), self.dtype(node))
            case "DeclRefExpr":
                self.dtype(node)
                return self.read(node)
            case "ArraySubscriptExpr" | "UnaryOperator" if node.get("opcode", "*") == "*":
                self.dtype(node)
                return Value(self.element(self.address(node), node, is_write=False))
            case "UnaryOperator" if node["opcode"] in ("+", "-", "~", "__extension__"):
                return self._unary(node["opcode"], self.value(children[0]))
            case "UnaryOperator" | "BinaryOperator" if node["opcode"] in ("!", "&&", "||", *_COMPARISONS):
                return indexed(scalar.cast(self.condition(node), DType.I32), None)
            case "BinaryOperator" if node["opcode"] in (*_RING, *_OTHERS):
                return self.binary(node["opcode"], *map(self.value, children))
            case "ConditionalOperator":
                return self._choice(children[0], children[1:2], children[2:])
            case "CallExpr":
                return self._call(node)
            case "UnaryExprOrTypeTraitExpr" if node["name"] == "sizeof":
                measured = self.dtype(node, "argType") if "argType" in node else self.dtype(children[0])
                return constant(measured.size, self.dtype(node))
            case "UnaryOperator" | "BinaryOperator" | "CompoundAssignOperator" if node["opcode"] != "&":
                raise Unsupported(
                    node, f"`{node['opcode']}` is inside an expression", "Make it a statement of its own."
                )
            case "MemberExpr":
                remedy = "Copy it to a variable before the region."
                raise Unsupported(node, f"the member `{node.get('name')}` of a structure is not supported", remedy)
        raise Unsupported(node, f"this kind of expression ({node.get('castKind', node['kind'])}) is not supported")

    def _unary(self, symbol: str, value: Value) -> Value:
        if symbol == "~":
            return indexed(~value.expr, None)
        if symbol != "-":
            return value
        if isinstance(value.expr, Const) and value.dtype.is_float:
            return constant(-value.expr.value, value.dtype)
        return indexed(-value.expr, None if value.index is None else Polynomial() - value.index, *value.needs)

    def binary(self, symbol: str, a: Value, b: Value) -> Value:
        if symbol in _RING:
            name, combine = _RING[symbol]
            index = None if a.index is None or b.index is None else combine(a.index, b.index)
            return indexed(apply(name, a.expr, b.expr), index, *a.needs, *b.needs)
        if b.index is not None and a.dtype.is_integer:
            self.want_constant(b.index)
        expr = apply(_OTHERS[symbol], a.expr, scalar.cast(b.expr, a.dtype))
        number = b.expr.value if isinstance(b.expr, Const) else -1
        if a.index is None or number < 0 or (symbol in ("<<", ">>") and number > 30):
            return indexed(expr, None)
        if symbol == "<<":
            return indexed(expr, a.index * Polynomial.of(1 << int(number)), *a.needs)
        divisor = int(1 << int(number) if symbol == ">>" else number + 1 if symbol == "&" else number)
        dividend = self.as_affine(a.index)
        if dividend is None or not divisor or symbol in ("|", "^") or (symbol == "&" and divisor & (divisor - 1)):
            return indexed(expr, None)
        quotient, needs = dividend // divisor, a.needs
        if symbol in ("/", "%"):
            if bounds(dividend, self.place.loops, dict.fromkeys(self.scalars, (1000, 1000)))[0] >= 0:
                needs = (*needs, a.index)
            else:
                quotient = maximum(dividend, 0) // divisor - maximum(-dividend, 0) // divisor
        remainder = dividend % divisor if quotient == dividend // divisor else dividend - quotient * divisor
        return indexed(expr, Polynomial.of(quotient if symbol in ("/", ">>") else remainder), *needs)

    def condition(self, node: Syntax) -> Expr:
        while node["kind"] == "ParenExpr":
            node = parts(node)[0]
        children = parts(node)
        match node.get("opcode"):
            case "!":
                return negation(self.condition(children[0]))
            case "&&" | "||" as symbol:
                first = self.condition(children[0])
                with self.under(first if symbol == "&&" else negation(first), children[0]):
                    second = self.condition(children[1])
                if not any(load.indices for load in scalar.loads(second)):
                    return (both if symbol == "&&" else either)(first, second)
                first, settled = self.protected(first, children[0]), Const(symbol == "||", DType.BOOL)
                return scalar.select(first, *((second, settled) if symbol == "&&" else (settled, second)))
            case symbol if symbol in _COMPARISONS:
                return self._compare(symbol, self.value(children[0]), self.value(children[1]), node)
        value = self.value(node)
        if value.dtype is DType.BOOL:
            return value.expr
        return self._compare("!=", value, constant(0, value.dtype), node)

    def _compare(self, symbol: str, a: Value, b: Value, node: Syntax) -> Expr:
        gap = None if a.index is None or b.index is None else self.as_affine(a.index - b.index)
        sizes = self.findings.sizes
        if gap is None or not (sizes is None or gap.variables <= sizes or gap.variables & self.loop_names):
            if (
                isinstance(a.expr, scalar.Cast)
                and a.expr.value.dtype is DType.BOOL
                and symbol == "!="
                and b.affine == Affine()
            ):
                return a.expr.value
            return indexed(apply(_COMPARISONS[symbol], a.expr, b.expr), None).expr
        self.rely_on((*a.needs, *b.needs), node)
        tests = {"<": [-gap - 1], "<=": [-gap], ">": [gap - 1], ">=": [gap], "==": [gap, -gap]}
        return holds(*tests[symbol]) if symbol in tests else negation(holds(gap, -gap))

    @contextlib.contextmanager
    def under(self, condition: Expr, node: Syntax) -> Iterator[None]:
        outer = self.place
        tests = outer.tests if is_affine(condition) else (*outer.tests, node["id"])
        self.place = replace(outer, guards=(*outer.guards, condition), tests=tests)
        yield
        self.place = outer

    def protected(self, condition: Expr, node: Syntax) -> Expr:
        return apply("protects", condition) if node["id"] in self.findings.protecting else condition

    def _choice(self, test: Syntax, then: Sequence[Syntax], otherwise: Sequence[Syntax]) -> Value:
        condition, sides = self.condition(test), []
        for side, holding in ((then, condition), (otherwise, negation(condition))):
            if holding != Const(False, DType.BOOL):
                with self.under(holding, test):
                    sides.append(self._result(side, test))
        return chosen(self.protected(condition, test), sides[0], sides[-1])

    def _result(self, statements: Sequence[Syntax], node: Syntax) -> Value:
        """The value of an expression, or what the statements of a helper function return."""
        first, *rest = statements or [{"kind": "Stmt", "range": node["range"]}]
        children = parts(first)
        match first["kind"]:
            case "CompoundStmt":
                return self._result([*children, *rest], first)
            case "ReturnStmt" if children:
                return self.value(children[0])
            case "IfStmt":
                return self._choice(children[0], [children[1], *rest], [*children[2:], *rest])
            case "DeclStmt" if all("init" in x and "storageClass" not in x for x in children):
                for declaration in children:
                    self.dtype(declaration)
                    self.arguments = {**self.arguments, declaration["id"]: self.value(parts(declaration)[0])}
                return self._result(rest, first)
            case kind if not kind.endswith("Stmt") and not rest:
                return self.value(first)
        remedy = "A helper function may hold only declarations with a value, `if` and `return`."
        raise Unsupported(first, "this statement of a helper function is not supported", remedy)

    def _call(self, node: Syntax) -> Value:
        callee, *given = parts(node)
        declaration = bare(callee).get("referencedDecl", {})
        name = declaration.get("name", "") if declaration.get("kind") == "FunctionDecl" else ""
        if helper := self.source.functions.get(name):
            return self._inlined(helper, node)
        plain = name.removeprefix("__builtin_")
        for known in (plain, plain.removesuffix("f")):
            if known in _CONSTANTS and plain != name:
                return constant(_CONSTANTS[known], self.dtype(node))
            if known in _LIBRARY:
                values = [self.value(argument) for argument in given]
                with contextlib.suppress(TypeError):
                    result = apply(_LIBRARY[known], *(value.expr for value in values))
                    if result.dtype is self.dtype(node):
                        own = values[0].affine
                        index = None if own is None else Polynomial.of(maximum(own, -own))
                        return indexed(result, index, *values[0].needs)
        remedy = "Only the functions of math.h, and short functions of numbers that this file defines, can be called."
        raise Unsupported(node, f"the call of {name or 'a pointer'} is not supported", remedy)

    def _inlined(self, helper: Syntax, node: Syntax) -> Value:
        *parameters, body = parts(helper)
        if len(self.calls) >= MAX_CALL_DEPTH or len(parameters) != len(parts(node)) - 1:
            raise Unsupported(node, f"the call of {helper['name']} is recursive, or does not match its parameters")
        pairs = zip(parameters, parts(node)[1:], strict=True)
        given = {x["id"]: converted(self.value(argument), self.dtype(x)) for x, argument in pairs}
        self.helpers[helper["name"]] = helper
        outer, self.arguments, self.calls = self.arguments, given, (*self.calls, helper["name"])
        self.work += sum(1 for _ in descendants(body))
        if self.work > 50 * MAX_PARTS:
            raise Unsupported(node, "the calls of helper functions pass the limit of size")
        result = self._result([body], node)
        self.arguments, self.calls = outer, self.calls[:-1]
        if any(count > MAX_PARTS for count, _ in enumerate(scalar.walk(result.expr))):
            raise Unsupported(node, f"this expression passes the limit of {MAX_PARTS} operations")
        return result

    def pointer(self, node: Syntax) -> Pointer:
        """The value of an expression whose type is a pointer."""
        children = parts(node)
        match node["kind"], node.get("castKind", node.get("opcode")):
            case ("ParenExpr", _) | (_, "NoOp"):
                return self.pointer(children[0])
            case _, "ArrayToPointerDecay" | "LValueToRValue" if bare(node)["kind"] == "DeclRefExpr":
                return self.pointer_named(bare(node))
            case _, "ArrayToPointerDecay" | "LValueToRValue":
                row = self.address(children[0])
                return replace(row, subscripts=(*row.subscripts, constant(0, DType.I32)))
            case "UnaryOperator", "&":
                return self.address(children[0])
            case "BinaryOperator", "+" | "-" as symbol:
                return self._moved(children, 1 if symbol == "+" else -1)
        for part in descendants(node):
            if part.get("kind") == "DeclRefExpr" and "(" not in part["type"]["qualType"]:
                self.type(part)
        if bare(node)["kind"] in ("MemberExpr", "CallExpr"):
            self.value(bare(node))
        remedy = "Use subscripts on an array, or on a pointer that does not change."
        raise Unsupported(node, "it is not known which array this pointer points into", remedy)

    def address(self, node: Syntax) -> Pointer:
        """Where an element or a row is."""
        match node["kind"], node.get("opcode"):
            case "ParenExpr", _:
                return self.address(parts(node)[0])
            case "ArraySubscriptExpr", _:
                return self._moved(parts(node), 1)
            case "UnaryOperator", "*":
                return self.pointer(parts(node)[0])
            case "MemberExpr", _:
                self.value(node)
        raise Unsupported(node, "the address of this is not supported", "Use subscripts on an array.")

    def _moved(self, operands: Sequence[Syntax], sign: int) -> Pointer:
        base, offset = operands if self.type(operands[0]).extents else operands[::-1]
        pointer = self.pointer(base)
        last = plus(pointer.subscripts[-1], self.value(offset), sign)
        return replace(pointer, subscripts=(*pointer.subscripts[:-1], last))
