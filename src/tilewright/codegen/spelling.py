"""How types, numbers, names, comments and index expressions are written in C++."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Callable, Mapping

from tilewright.core.affine import Affine, Atom, FloorDiv, Max, Min, Mod, affine, format_sum
from tilewright.core.dtypes import DType, convert
from tilewright.core.intervals import Ranges, interval
from tilewright.core.names import identifier
from tilewright.core.scalar import Const

WIDTH = 120

_SPECIAL_TYPES = {DType.BOOL: "bool", DType.F32: "float", DType.F64: "double"}
_SPECIAL_TYPES |= dict.fromkeys((DType.F16, DType.BF16), "uint16_t")

_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class co_await
co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype default delete do
double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable namespace
new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
return short signed sizeof static static_assert static_cast struct switch template this thread_local throw true try
typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while xor xor_eq
"""
_MACROS = "assert errno i386 linux offsetof sched_priority stderr stdin stdout unix"
_OURS = """
In InOut Out Scratch Vec Weights Workspace context denormals extents keep_awake run scratchpad status tw tw_context
weights workspace
"""
RESERVED = frozenset(f"{_KEYWORDS} {_MACROS} {_OURS}".split())


def cpp_type(dtype: DType) -> str:
    return _SPECIAL_TYPES.get(dtype, f"{dtype.value}_t")


def cpp_name(text: str, fallback: str = "value") -> str:
    """An identifier that no keyword, standard type or macro has. Macros are capitals, of three letters or more."""
    name = identifier(text, fallback)
    clashes = name in RESERVED or name.endswith("_t") or re.fullmatch(r"[A-Z][A-Z0-9_]{2,}", name)
    return f"{name}_" if clashes else name


def literal(constant: Const) -> str:
    value, dtype = constant.value, constant.dtype
    if dtype is DType.BOOL:
        return "true" if value else "false"
    if dtype is not dtype.arithmetic:
        return f"uint16_t{{{int(convert(value, dtype).view('uint16')):#06x}}}"
    if dtype.is_float:
        if math.isfinite(value):
            return str(dtype.numpy.type(value)) + ("f" if dtype is DType.F32 else "")
        name = "tw::not_a_number" if math.isnan(value) else "tw::infinity"
        return ("-" if value < 0 else "") + (name if dtype is DType.F32 else f"double{{{name}}}")
    if dtype.is_signed and dtype.bits >= 32 and value == dtype.lowest:
        return f"tw::lowest<{cpp_type(dtype)}>"
    return str(value) if dtype is DType.I32 else f"{cpp_type(dtype)}{{{value}{'u' * (value > DType.I64.highest)}}}"


def string_literal(text: str) -> str:
    """Users' text as a C string of its UTF-8 bytes. Question marks are escaped because two can start a trigraph."""
    pieces = (
        f"\\{chr(byte)}" if byte in b'"\\?' else chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    )
    return f'"{"".join(pieces)}"'


def comment_text(text: str) -> str:
    """Users' text as one line of printable ASCII that cannot end a comment, start one or continue it."""
    escaped = "".join(c if " " <= c <= "~" and c != "\\" else f"<U+{ord(c):04X}>" for c in text)
    return escaped.replace("*/", "* /").replace("/*", "/ *").replace("??", "? ?")


class _CommentWrapper(textwrap.TextWrapper):
    """Breaks at the spaces that are outside brackets, and in a node's long name after its `/` and `;`."""

    wordsep_re = re.compile(r"(\s+(?![^\[\]]{0,40}\])|(?<=[/;])(?=\w))")


def comment(text: str, indent: str = "") -> list[str]:
    """Line comments, one paragraph for each line of `text`."""
    width = WIDTH - len(indent) - 3
    lines = (
        line
        for paragraph in text.split("\n")
        for line in _CommentWrapper(width, subsequent_indent="  ").wrap(comment_text(paragraph))
    )
    return [f"{indent}// {line}" for line in lines]


def index_text(
    index: Affine, ranges: Ranges, name: Callable[[str], str], named: Mapping[Atom, str], library: str = "tw::"
) -> str:
    """`named` has the parts that are already in variables."""

    def whole(value: Affine) -> str:
        alone = len(value.terms) == 1 and value.terms[0][1] == 1
        return format_sum([(atom_text(atom, alone or c == 1), c) for atom, c in value.terms], value.offset)

    def atom_text(atom: Atom, bare: bool) -> str:
        if atom in named:
            return named[atom]
        match atom:
            case str():
                return name(atom)
            case FloorDiv(value, number) | Mod(value, number):
                divisor = whole(affine(number))
                divisor = divisor if divisor.isidentifier() or divisor.isdigit() else f"({divisor})"
                if interval(value, ranges)[0] < 0:
                    function = "div_down" if isinstance(atom, FloorDiv) else "wrap"
                    return f"{library}{function}({whole(value)}, {divisor})"
                operand = whole(value) if whole(value).isidentifier() else f"({whole(value)})"
                text = f"{operand} {'/' if isinstance(atom, FloorDiv) else '%'} {divisor}"
                return text if bare else f"({text})"
            case Min(values) | Max(values):
                text = whole(values[-1])
                for value in reversed(values[:-1]):
                    text = f"{library}{'min' if isinstance(atom, Min) else 'max'}({whole(value)}, {text})"
                return text

    return whole(index)


def wrap_line(line: str) -> list[str]:
    """Breaks a long line after its shallowest commas and operators."""
    indent = " " * (len(line) - len(line.lstrip()) + 4)
    lines: list[str] = []
    depth = 0
    while len(line) > WIDTH and '"' not in line and not line.lstrip().startswith("//"):
        breaks, level, brackets = [], depth, 0
        for position, character in enumerate(line[:WIDTH]):
            level += (character in "({") - (character in ")}")
            brackets += (character == "[") - (character == "]")
            after_operator = re.search(r"(,| [-+*/?:=]| [-+*]=| &&| \|\|)$", line[max(0, position - 3) : position])
            in_template = re.search(r"\w<[\w ,:]*$", line[:position])
            if character == " " and after_operator and not brackets and not in_template and position > len(indent):
                in_sum = after_operator[0].strip() in ("+", "-", "*", "/")
                breaks.append((level * 24 + (16 if in_sum else 0) - position, position, level))
        if not breaks:
            break
        _, position, depth = min(breaks)
        lines.append(line[:position])
        line = indent + line[position + 1 :]
    return [*lines, line]
