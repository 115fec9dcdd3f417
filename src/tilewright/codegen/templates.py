"""Prints the versions of a tile as one lambda, which is compiled in place for each of them.

const auto tile = [&](auto size) TW_TILE {
  constexpr int w_count = size[0];
  ...
};
if (wo < 6) {
  tile(tw::size<5>);
} else {
  tile(tw::size<2>);
}
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.codegen.expressions import Context
from tilewright.codegen.spelling import wrap_line
from tilewright.codegen.variables import is_used
from tilewright.codegen.vectors import width_for
from tilewright.codegen.versions import Parameter, common_template, generality
from tilewright.core.affine import affine, var
from tilewright.core.names import Namer
from tilewright.core.scalar import Holds
from tilewright.tree.nodes import Call, Node, Scope

SHORT_BODY = 2
"""A body of no more lines than this is easier to read twice."""

Block = Callable[[Scope, Context, str, bool], list[str]]
"""Prints the contents of a scope at an indent. The flag says whether the versions inside it may share bodies too."""

_OPERATION = re.compile(r"(tw::(?!min\b|max\b|size\b|blend\b)\w+|\bVec\b)(<[\w, ]*>)?")
_MASKED = re.compile(r"tw::load<\w+>\((\w+)(?:\[[^\]]*\])*,|tw::(blend)")


def share_bodies(
    children: Sequence[Node], context: Context, indent: str, namer: Namer, block: Block
) -> tuple[dict[int, list[str]], tuple[Node, ...]]:
    """The lambdas, by the position of the child that each precedes, and the children with calls of them as bodies."""
    definitions, result = {}, list(children)
    guarded = {p: x for p, x in enumerate(children) if isinstance(x, Scope) and isinstance(x.guard, Holds)}
    for _, run in itertools.groupby(range(len(children)), guarded.__contains__):
        if len(left := [position for position in run if position in guarded]) < 2:
            continue
        left.sort(key=lambda position: generality(guarded[position]), reverse=True)
        printed = {position: block(guarded[position], context, indent, False) for position in left}
        while left:
            group, template = [left.pop(0)], None
            for other in list(left) if len(printed[group[0]]) > SHORT_BODY else ():
                if _operations(printed[other], False) == _operations(printed[group[0]], False) and (
                    wider := common_template([guarded[p] for p in (*group, other)], context.ranges)
                ):
                    group, template = [*group, other], wider
                    left.remove(other)
            if template is None:
                continue
            name, (parameters, inside) = namer.local("tile"), _with_widths(template.parameters, context)
            body = block(template.body, inside, indent, True)
            if _is_as_fast(body, [printed[position] for position in group], parameters, context):
                used = [x for x in parameters if is_used(context.name(x.name), body)]
                definitions[min(group)] = _definition(name, used, body, context, indent)
                for version, position in enumerate(group):
                    call = _call(name, used, version, context)
                    result[position] = Scope((call,), guard=guarded[position].guard, note=guarded[position].note)
    return definitions, tuple(result)


def _with_widths(parameters: Sequence[Parameter], context: Context) -> tuple[list[Parameter], Context]:
    """The parameters, with one more wherever a version's vectors are narrower, and the context of the shared body."""
    every, widths = list(parameters), dict(context.named_widths)
    for count in (x for x in parameters if x.kind == "lanes" and _is_constant(x)):
        values = tuple(affine(width_for(value.offset)) for value in count.values)
        if len(set(values)) > 1:
            if values != count.values:
                every.append(replace(count, name=count.name.replace("lanes", "width"), values=values))
            widths[var(count.name)] = context.name((count if values == count.values else every[-1]).name)
    ranges = {**context.ranges, **{x.name: x.range for x in parameters}}
    return every, replace(context, ranges=ranges, named_widths=widths)


def _operations(lines: Sequence[str], with_arguments: bool = True) -> set[str]:
    """The types and functions of the library that the lines use, with or without their template arguments."""
    return {name + arguments if with_arguments else name for name, arguments in _OPERATION.findall(" ".join(lines))}


def _is_as_fast(
    body: Sequence[str], versions: Sequence[Sequence[str]], parameters: Sequence[Parameter], context: Context
) -> bool:
    """Less is known about the subscripts of the shared body. That must not have cost it an instruction or a mask."""
    for version, lines in enumerate(versions):
        text = " ".join(body)
        for parameter in parameters:
            text = re.sub(rf"\b{context.name(parameter.name)}>", f"{parameter.values[version]}>", text)
        if _operations([text]) != _operations(lines):
            return False
    masked = {found for lines in versions for found in _MASKED.findall(" ".join(lines))}
    return set(_MASKED.findall(" ".join(body))) <= masked


def _is_constant(parameter: Parameter) -> bool:
    return parameter.kind != "shift" and not any(value.terms for value in parameter.values)


def _definition(
    name: str, parameters: Sequence[Parameter], body: Sequence[str], context: Context, indent: str
) -> list[str]:
    # GCC ignores the pragma of a loop whose bound has a deduced type, so each extent is first made an int.
    size = context.name(" size")  # a key that no buffer has
    sizes = [f"{context.name(x.name)} = {size}[{p}]" for p, x in enumerate(filter(_is_constant, parameters))]
    declared = [f"auto {size}"] if sizes else []
    declared += [f"int {context.name(x.name)}" for x in parameters if not _is_constant(x)]
    lines = wrap_line(f"{indent}const auto {name} = [&]({', '.join(declared)}) TW_TILE {{")
    if sizes:
        lines += wrap_line(f"{indent}  constexpr int {', '.join(sizes)};")
    return [*lines, *body, f"{indent}}};"]


def _call(name: str, parameters: Sequence[Parameter], version: int, context: Context) -> Call:
    sizes = ", ".join(str(x.values[version]) for x in parameters if _is_constant(x))
    others = [context.index(x.values[version]) for x in parameters if not _is_constant(x)]
    return Call(name, (f"tw::size<{sizes}>", *others) if sizes else tuple(others))
