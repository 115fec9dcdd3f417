"""Chooses the parts of subscripts and expressions that get a variable, so that statements stay short."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tilewright.codegen.expressions import Code, Context, expression
from tilewright.codegen.spelling import literal
from tilewright.core import scalar
from tilewright.core.affine import Affine, Atom, FloorDiv, Min, Mod, affine, atom_variables
from tilewright.core.functions import FUNCTIONS
from tilewright.core.scalar import Apply, Cast, Const, Expr, Holds, Select
from tilewright.core.sizes import is_fixed
from tilewright.tree.nodes import LANES, Loop, Node, Tile
from tilewright.tree.traversal import expressions, walk

LONG_EXPRESSION = 96
"""Characters."""

Fresh = Callable[[str], str]


def _atoms(index: Affine) -> Iterator[Atom]:
    for atom, _ in index.terms:
        if isinstance(atom, FloorDiv | Mod):
            yield from _atoms(atom.value)
            yield atom


def name_indices(
    name: str, loops: Iterable[Loop], body: Node, context: Context, fresh: Fresh
) -> tuple[dict[str, str], Context]:
    """Variables, at the top of the loop `name`, for the divisions and lane counts that become known there."""
    nodes = list(walk(body))
    inner = [*loops, *(loop for node in nodes if isinstance(node, Tile) for loop in node.loops)]
    indices = (index for node in nodes for expr in expressions(node) for index in scalar.indices_of(expr))
    uses = Counter(atom for index in indices for atom in _atoms(index))
    if not any(loop.unroll for loop in inner):
        counts = (
            atom for loop in inner if loop.binding == LANES for atom, _ in loop.stop.terms if isinstance(atom, Min)
        )
        accesses = sum(len(scalar.loads(expr)) for node in nodes for expr in expressions(node))
        uses.update(dict.fromkeys(counts, accesses - 2))
    lines = {}
    for atom, count in uses.items():
        known = name in atom_variables(atom) and atom_variables(atom) <= context.ranges.keys()
        if known and (count > 1 or (inner and not isinstance(atom, Min) and len(str(atom)) > 12)):
            kind = "div" if isinstance(atom, FloorDiv) else "mod"
            wanted = "lanes"
            if isinstance(atom, FloorDiv | Mod):
                wanted = f"{context.name(name)}_{kind}" + (f"_{atom.divisor}" if is_fixed([atom.divisor]) else "")
            variable = fresh(wanted)
            lines[variable] = f"const {context.dialect.index} {variable} = {context.index(affine(atom))};"
            context = replace(context, named_indices={**context.named_indices, atom: variable})
    return lines, context


def is_used(variable: str, lines: Iterable[str]) -> bool:
    word = re.compile(rf"\b{variable}\b")
    return any(word.search(line.partition("//")[0]) for line in lines if variable in line)


def used_definitions(definitions: Mapping[str, str], body: Sequence[str]) -> list[str]:
    """Leaves out the variables that the printed body turned out not to need, about which a compiler would warn."""
    kept: list[str] = []
    for variable, line in reversed(list(definitions.items())):
        if is_used(variable, [*kept, *body]):
            kept.insert(0, line)
    return kept


def name_values(expr: Expr, context: Context, fresh: Fresh) -> tuple[list[str], Context]:
    """Variables for the subexpressions that are used twice, and for the largest parts of long ones."""
    uses: Counter[Expr] = Counter()
    order: list[Expr] = []

    def visit(part: Expr) -> None:
        uses[part] += 1
        if uses[part] == 1:
            for child in scalar.children(part):
                visit(child)
            order.append(part)

    visit(expr)
    safe, named = set(_unconditional(expr)), dict(context.named)
    lines, settings = _name_settings(order, fresh)
    context = replace(context, named=named, named_settings=settings)

    def can_name(part: Expr) -> bool:
        movable = part in safe or all(load in safe for load in scalar.loads(part))
        return isinstance(part, Apply | Cast | Select) and part not in named and movable

    def define(part: Expr, wanted: str = "x") -> None:
        code, variable = expression(part, context), fresh(wanted)
        lines.append(f"{context.dialect.variable_type(part.dtype, code.is_vector)} {variable} = {code.text};")
        named[part] = Code(variable, code.is_vector)

    for part in order:
        is_guard = isinstance(part, Holds) and part not in named and not context.varies(part)
        if is_guard and len(expression(part, context).text) > LONG_EXPRESSION // 2:
            define(part, "inside")
        candidates = [
            child for child in scalar.children(part) if can_name(child) and scalar.instruction_count(child) > 1
        ]
        if candidates and len(expression(part, context).text) > LONG_EXPRESSION:
            longest = max(candidates, key=lambda child: len(expression(child, context).text))
            if len(expression(longest, context).text) > LONG_EXPRESSION // 2:
                define(longest)
        if uses[part] > 1 and can_name(part):
            define(part)
    return lines, context


def _name_settings(parts: Iterable[Expr], fresh: Fresh) -> tuple[list[str], dict[tuple[str, Expr], str]]:
    """Names the constants that say how a function works, such as the shift of `requantize`. All are int32."""
    calls = (part for part in parts if isinstance(part, Apply))
    pairs = (pair for call in calls for pair in zip(FUNCTIONS[call.function].settings, call.args, strict=False))
    names = {(role, x): fresh(role) for role, x in dict.fromkeys(pairs) if role and isinstance(x, Const)}
    definitions = ", ".join(f"{name} = {literal(x)}" for (_, x), name in names.items())
    return [f"constexpr int32_t {definitions};"] if names else [], dict(names.items())


def _unconditional(expr: Expr) -> Iterator[Expr]:
    yield expr
    for child in (expr.condition,) if isinstance(expr, Select) else scalar.children(expr):
        yield from _unconditional(child)
