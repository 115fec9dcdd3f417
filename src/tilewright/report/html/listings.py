"""The sections that are text: each function's C++ and mapping tree, beside the nodes that it came from."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tilewright.report.html.figures import Record
from tilewright.report.html.markup import Content, Markup, Section, element

# Each has one group for comments and one for keywords.
_CPP = re.compile(
    r"(//.*|^\s*#.*)|\b(for|if|else|while|return|static|const|constexpr|void|int|float|double|bool|auto)\b", re.M
)
_TREE = re.compile(r"(^\s*#.*)|^\s*\b(function|parameter|symbol|scope|tile|buffer|call|require|prefetch)\b", re.M)

OPEN_AT_FIRST = 3
"""With at most this many listings, they start unfolded."""


def code(report: Record, sources: Mapping[str, str], trees: Mapping[str, str]) -> Section | None:
    callers: dict[str, list[tuple[int, Record]]] = defaultdict(list)
    for index, layer in enumerate(report.get("layers") or []):
        callers[layer.get("function") or layer.get("name") or f"layer {index}"].append((index, layer))
    functions = list(dict.fromkeys([*callers, *sources, *trees]))
    if not functions:
        return None
    listings = [
        _listing(name, callers[name], sources.get(name), trees.get(name), unfolded=len(functions) <= OPEN_AT_FIRST)
        for name in functions
    ]
    if sources:
        explanation = "Each function's C++ and the mapping tree that it was printed from. Identical layers share one."
        return Section("Code", explanation, listings)
    return Section("Mapping", "", listings)


def _listing(
    name: str, layers: Sequence[tuple[int, Record]], source: str | None, tree: str | None, unfolded: bool
) -> Markup:
    note = layers[0][1].get("description") or "" if layers else ""
    if len(layers) > 1:
        note = f"{len(layers)} layers{': ' if note else ''}{note}"
    origins = element("aside", (_origins(index, layer) for index, layer in layers)) if layers else None
    texts = [
        [element("h4", title), element("pre", _highlight(text, pattern))]
        for title, text, pattern in (("C++", source, _CPP), ("Mapping tree", tree, _TREE))
        if text
    ]
    return element(
        "details",
        element("summary", element("code", name), " ", element("small", note)),
        element("div", origins, element("div", texts), class_="listing"),
        open="" if unfolded else None,
    )


def _origins(index: int, layer: Record) -> Markup:
    def describe(node: Record) -> Content:
        if node.get("file"):
            return f"{node['file']}:{node.get('line')}"
        return [element("b", node.get("operator")), " ", node.get("name")]

    nodes = element("ul", (element("li", describe(node)) for node in layer.get("nodes") or []))
    return element("div", element("h4", f"Layer {index}: {layer.get('name')}"), nodes, id=f"layer-{index}")


@functools.cache
def _keyword(word: str) -> Markup:
    return element("b", word)


def _highlight(text: str, pattern: re.Pattern[str]) -> Content:
    parts: list[Content] = []
    position = 0
    for found in pattern.finditer(text):
        group = 1 if found[1] else 2
        parts += [text[position : found.start(group)], element("i", found[1]) if group == 1 else _keyword(found[2])]
        position = found.end()
    return [parts, text[position:]]
