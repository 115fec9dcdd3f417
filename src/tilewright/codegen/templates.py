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

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.codegen.expressions import Context
from tilewright.codegen.spelling import wrap_line
from tilewright.codegen.variables import is_used
from tilewright.codegen.vectors import width_for
from tilewright.codegen.versions import Parameter, Template, Version, common_template, generality, is_guarded
from tilewright.core.affine import affine, var
from tilewright.core.names import Namer
from tilewright.tree.nodes import Call, Node, Scope
from tilewright.tree.traversal import map_children, walk

SHORT_BODY = 2
"""A body of no more lines than this is easier to read twice."""

Block = Callable[[Scope, Context, str, bool], list[str]]
"""Prints the contents of a scope at an indent. The flag says whether the versions inside it may share bodies too."""

_OPERATION = re.compile(r"(tw::(?!(?:min|max|size|blend|div_down|wrap)\b)\w+|\bVec\b)(<[\w, ]*>)?")
_MASKED = re.compile(r"tw::load<\w+>\((\w+)(?:\[[^\]]*\])*,|tw::(blend)")


def share_bodies(
    children: Sequence[Node], context: Context, indent: str, namer: Namer, block: Block
) -> tuple[dict[int, list[str]], tuple[Node, ...]]:
    """The lambdas, by the position of the child that each precedes, and the children with calls of them as bodies."""
    definitions: dict[int, list[str]] = {}
    calls: dict[int, Node] = {}

    @functools.cache
    def printed(version: Version) -> list[str]:
        site = replace(context, ranges={**version.ranges, **context.ranges})
        guard = version.holder.guard if isinstance(version.holder, Scope) else None
        return block(version.body, site.under(guard), indent, False)

    for _, run in itertools.groupby(enumerate(children), lambda pair: is_guarded(pair[1])):
        positions = {Version.under(x, context.ranges): p for p, x in run if isinstance(x, Scope) and is_guarded(x)}
        for first in sorted(positions, key=generality, reverse=True) if len(positions) > 1 else ():
            left = [x for x in positions if not any(id(node) in calls for node in walk(x.holder))]
            if first not in left:
                continue
            group, template = _group(first, [x for x in left if x is not first], context, printed)
            if template is None or len(printed(group[0])) <= SHORT_BODY:
                continue
            name, (parameters, inside) = namer.local("tile"), _with_widths(template.parameters, context)
            body = block(template.body, inside, indent, True)
            if _is_as_fast(body, list(map(printed, group)), parameters, context):
                used = [x for x in parameters if is_used(context.name(x.name), body)]
                start = min(positions[version] for version in left)
                definitions.setdefault(start, []).extend(_definition(name, used, body, context, indent))
                for number, version in enumerate(group):
                    site = replace(context, ranges=version.ranges)
                    calls[id(version.holder)] = version.holding(_call(name, used, number, site))

    def with_calls(node: Node) -> Node:
        return calls.get(id(node)) or (map_children(node, with_calls) if isinstance(node, Scope) else node)

    return definitions, tuple(map(with_calls, children) if calls else children)


def _group(
    first: Version, others: Sequence[Version], context: Context, printed: Callable[[Version], list[str]]
) -> tuple[list[Version], Template | None]:
    """The versions that can share a body with `first`. One that cannot may hold some that can."""
    group, template, pending = [first], None, list(others)
    while pending:
        other = pending.pop(0)
        wider = common_template([*group, other], context.ranges)
        if wider and _operations(printed(other), False) == _operations(printed(first), False):
            group, template = [*group, other], wider
        else:
            pending[:0] = other.parts()
    return group, template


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
    # No buffer has this key, and a tile inside another gets one of its own.
    size = context.name(" size" + " " * sum(name.endswith(" ") for name in context.ranges))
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
