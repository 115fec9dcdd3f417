"""The types of C that a nest may use, from the names that Clang gives them."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.core.dtypes import DType
from tilewright.frontend.c.clang import CFile, Syntax, Unsupported

NUMBERS = {
    "_Bool": DType.BOOL,
    "bool": DType.BOOL,
    "float": DType.F32,
    "double": DType.F64,
    "signed char": DType.I8,
    "short": DType.I16,
    "int": DType.I32,
    "long": DType.I64,
    "long long": DType.I64,
    "unsigned char": DType.U8,
    "unsigned short": DType.U16,
    "unsigned int": DType.U32,
    "unsigned long": DType.U64,
    "unsigned long long": DType.U64,
}
_QUALIFIERS = re.compile(r"\b(const|static|_*restrict_*)\b")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv}


@dataclass(frozen=True, slots=True)
class CType:
    """A number, an array of numbers or of pointers to them, or a pointer to any of these."""

    dtype: DType
    spelled: str
    """The type of the numbers, without qualifiers and typedefs."""
    extents: tuple[str, ...]
    """The text of each extent. That of the axis which a pointer steps along is empty."""
    is_pointer: bool
    is_restrict: bool
    is_const: bool
    is_table: bool = False
    """Whether it is an array of pointers to rows of numbers, or points to one."""


def type_of(node: Syntax, source: CFile, key: str = "type") -> CType:
    written = node[key].get("desugaredQualType", node[key]["qualType"])
    text, declarators, is_const = written, [], False
    while found := re.fullmatch(r"([\w ]*?) *([*(\[].*)?", text):
        base = _QUALIFIERS.sub("", found[1]).strip()
        is_const |= "const" in found[1].split()
        # In one declarator, `*[8]` is an array of pointers.
        declarators.append(re.sub(r"^\*\s*(\[.*\])$", r"\1*", _QUALIFIERS.sub("", found[2] or "").strip()))
        if base in NUMBERS or base == "char" or source.typedefs.get(base, base) == base:
            break
        text = source.typedefs[base]
    shape = "".join(declarators)
    table = re.fullmatch(r"(\*|\[[^\[\]]*\]) *\*", shape)
    axes = re.fullmatch(r"(\* *|\(\* *\))?((?:\[[^\[\]]*\])*)", f"{table[1]}[]" if table else shape)
    if not found or not axes or (base not in NUMBERS and base != "char"):
        remedy = "Use numbers, arrays of them, one pointer to either, or pointers to rows."
        raise Unsupported(node, f"the type `{node[key]['qualType']}` is not supported", remedy)
    is_pointer = bool(axes[1])
    extents = (*([""] if is_pointer else []), *(x.strip() for x in re.findall(r"\[([^\]]*)\]", axes[2])))
    dtype = NUMBERS.get(base, DType.U8 if "__CHAR_UNSIGNED__" in source.reserved else DType.I8)
    is_restrict = is_pointer and not table and "restrict" in written.partition("*")[2].partition(")")[0]
    return CType(dtype, base.replace("bool", "_Bool"), extents, is_pointer, is_restrict, is_const, bool(table))


def extent_value(text: str, known: Mapping[str, int]) -> int | None:
    """The value of a declared extent such as `n + 2`, if it is plain arithmetic on known names."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return known[name]
            case ast.BinOp(left, op, right):
                return int(_OPERATORS[type(op)](value(left), value(right)))
        raise KeyError

    try:
        return value(ast.parse(_QUALIFIERS.sub("", text).strip(), mode="eval").body)
    except (KeyError, SyntaxError, ValueError, ZeroDivisionError):
        return None
