"""The printer's spellings for GNU C, which GCC and Clang build, and the macros that they use."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path

from tilewright.codegen.dialect import Dialect
from tilewright.codegen.spelling import literal
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Apply, Const

_TYPES = {
    DType.BOOL: "_Bool",
    DType.F32: "float",
    DType.F64: "double",
    DType.I8: "signed char",
    DType.I16: "short",
    DType.I32: "int",
    DType.I64: "long long",
    DType.U8: "unsigned char",
    DType.U16: "unsigned short",
    DType.U32: "unsigned",
    DType.U64: "unsigned long long",
}
_SUFFIXES = {DType.I32: "", DType.U32: "u", DType.I64: "LL", DType.U64: "ULL"}
_OPERATORS = {"shift_left": "<<", "shift_right": ">>", "div": "/", "fmod": "%"}
_CHOICES = {"min": "lesser", "max": "greater", "lesser": "lesser", "greater": "greater"}
_BUILTINS = {"abs": "fabs", "round": "rint"}
_LIBRARY = Path(__file__).with_name("c_library.h")


class C(Dialect):
    library = "tw_"
    index = "long"
    unused = "__attribute__((unused)) "
    zeroed = " = {0}"
    for_vectors = ""
    in_fours = ""
    stencil_in_fours = '_Pragma("GCC unroll 4") '

    def type(self, dtype: DType) -> str:
        return _TYPES[dtype]

    def vector_type(self, dtype: DType, width: str) -> str:
        return f"tw_{dtype}x{width}"

    def variable_type(self, dtype: DType, is_vector: bool) -> str:
        return "TW_AUTO" if is_vector else f"const {self.type(dtype)}"

    def literal(self, constant: Const) -> str:
        value, dtype = constant.value, constant.dtype
        if dtype.is_float:
            name = f"__builtin_{'nan' if math.isnan(value) else 'inf'}{'f' if dtype is DType.F32 else ''}"
            special = f'{name}("")' if math.isnan(value) else f"{'-' if value < 0 else ''}{name}()"
            return literal(constant) if math.isfinite(value) else special
        if dtype not in _SUFFIXES:
            return f"({self.type(dtype)}){int(value)}"
        is_lowest = dtype.is_signed and value == dtype.lowest
        return f"({value + 1}{_SUFFIXES[dtype]} - 1)" if is_lowest else f"{value}{_SUFFIXES[dtype]}"

    def zeros(self, dtype: DType, width: str) -> str:
        return f"({self.vector_type(dtype, width)}){{0}}"

    def cast(self, dtype: DType, value: str) -> str:
        return f"({self.type(dtype)}){value if re.fullmatch(_SIMPLE, value) else f'({value})'}"

    def convert(self, name: str, dtype: DType, width: str, value: str) -> str:
        return f"tw_convert({self.vector_type(dtype, width)}, {value})" if width else self.cast(dtype, value)

    def vector(self, name: str, dtype: DType, width: str, arguments: str) -> str:
        return f"tw_{name}({self.vector_type(dtype, width)}, {arguments})"

    def store(self, dtype: DType, width: str, arguments: str) -> str:
        return self.vector("store", dtype, width, arguments)

    def gather(self, dtype: DType, width: str, lane: str, value: str, count: str) -> str:
        return f"tw_gather({self.vector_type(dtype, width)}, {lane}, {value})"

    def has_vector_form(self, call: Apply) -> bool:
        is_known = self.symbol(call) or call.function in _CHOICES
        return bool(is_known) and call.args[0].dtype is not DType.BOOL and super().has_vector_form(call)

    def symbol(self, call: Apply) -> str:
        # A division may be computed ahead of its condition, or in a lane that is not used, and must not trap there.
        is_safe = call.function.startswith("shift") or (isinstance(last := call.args[-1], Const) and last.value > 0)
        if call.function in _OPERATORS and call.dtype.is_integer:
            return _OPERATORS[call.function] if is_safe else ""
        return super().symbol(call)

    def function(self, call: Apply, arguments: Sequence[str], is_vector: bool) -> str:
        name, dtype = call.function, call.args[0].dtype
        if name in _CHOICES:
            name = f"tw_{_CHOICES[name]}{'_lanes' if is_vector else ''}"
        elif dtype.is_integer:
            name = f"tw_{name}"
        else:
            name = f"__builtin_{_BUILTINS.get(name, name.removeprefix('c_'))}{'f' if dtype is DType.F32 else ''}"
        return f"{name}({', '.join(arguments)})"

    def mixes_scalars(self, function: str) -> bool:
        return False

    def parallel_loop(self, name: str, count: int) -> tuple[str, str]:
        return f"TW_THREADS({count}) for (long {name} = 0; {name} < {count}; ++{name}) {{", "}"


_SIMPLE = r"\w+(\[[^\[\]]*\])*"


def library_for(code: str, present: str) -> list[str]:
    """The vector types and the paragraphs of the library that `code` uses, but for those that are `present`."""
    paragraphs = _LIBRARY.read_text().strip().split("\n\n")[1:]
    defined = {re.findall(r"(?:#define|static inline [\w*]+|}) (\w+)", text)[0]: text for text in paragraphs}
    wanted, pending = set[str](), [code]
    while pending:
        names = set(re.findall(r"\b(?:tw|TW)_\w+", pending.pop())) - wanted
        wanted |= names
        pending += [defined[name] for name in names & defined.keys()]
    wanted -= set(re.findall(r"\b(?:tw|TW)_\w+", present))
    types = [
        f"typedef {kind} {name} __attribute__((vector_size({int(found[1]) * dtype.size}), aligned({dtype.size})"
        f"{'' if dtype.is_float else ', may_alias'}));"
        for name in sorted(wanted)
        for dtype, kind in _TYPES.items()
        if (found := re.fullmatch(rf"tw_{dtype}x(\d+)", name))
    ]
    return [*filter(None, ["\n".join(types)]), *(text for name, text in defined.items() if name in wanted)]
