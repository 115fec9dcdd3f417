"""Finds the loop nests inside a region that cannot be analysed whole, as if the user had put pragmas around each.

for (t = 0; t < steps; t++) {
  for (i ...) for (j ...) b[i][j] = ...a...;     // a region
  swap = a, a = b, b = swap;
}
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator

from tilewright.frontend.c.clang import Syntax, descendants, parts, place
from tilewright.frontend.c.regions import LOOPS, Region

_TEXT_OR_COMMENT = re.compile(rb""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|(/\*.*?\*/|//(?:\\\r?\n|[^\n])*)""", re.S)
_DIRECTIVE = re.compile(rb"(?m)^[ \t]*#(?:\\\r?\n|[^\n])*")
_REST_OF_LINE = re.compile(rb"[ \t\r]*\n|")
_CONTROL = (*LOOPS, "IfStmt")


def inner_regions(region: Region) -> list[Region]:
    """The outermost nests of two or more `for` loops in a function's body, or inside a nest that this has found."""
    if len(region.statements) > 1:
        return list(_nests(region, parts(region.function)[-1]))
    if not region.statements or _has_directive(region, region.inner[0], region.statements[0]):
        return []
    return list(_nests(region, region.statements[0]))


def _nests(region: Region, node: Syntax) -> Iterator[Region]:
    if node.get("kind") in _CONTROL:
        for child in parts(node):
            yield from _nests(region, child)
    if node.get("kind") != "CompoundStmt" or not _is_written_out(region, node):
        return
    starts = [*map(place, parts(node)), place(node, "end")]
    ends = [place(node), *(place(x, "end") for x in parts(node))]
    cuts = [_cut(region, end, start) for end, start in zip(ends, starts, strict=True)]
    for statement, (begin, end) in zip(parts(node), itertools.pairwise(cuts), strict=True):
        if not begin or sum(x.get("kind") == "ForStmt" for x in descendants(statement)) < 2:
            continue
        if statement["kind"] == "ForStmt" and end:
            line = place(statement)["line"]
            yield Region(region.source, region.function, (statement,), line, (begin, end), (begin, end), False)
        elif not _has_directive(region, begin, statement):
            yield from _nests(region, statement)


def _is_written_out(region: Region, block: Syntax) -> bool:
    return all(x.get("file") == region.source.path for x in block["range"].values())


def _has_directive(region: Region, begin: int, statement: Syntax) -> bool:
    """A pragma before a statement, such as OpenMP's, may restrict what the statement holds."""
    return b"#" in _blanked(region.source.text)[0][begin : place(statement)["offset"]]


def _cut(region: Region, last: Syntax, following: Syntax) -> int | None:
    """The place between one statement's last token and the next one's first, unless a macro spans it.

    Pragmas and comments go with the statement after them.
    """
    if not last.get("file") == following.get("file") == region.source.path:
        return None
    code = _blanked(region.source.text)[1]
    end = len(code[: following["offset"]].rstrip())
    rest = _REST_OF_LINE.match(code, end)
    return rest.end() if rest and last["offset"] < end and code[end - 1] in b";{}" else None


@functools.lru_cache(maxsize=1)
def _blanked(text: bytes) -> tuple[bytes, bytes]:
    """The file with spaces for its comments, and with spaces for its directives too."""
    plain = _TEXT_OR_COMMENT.sub(lambda found: b" " * len(found[0]) if found[1] else found[0], text)
    return plain, _DIRECTIVE.sub(lambda found: b" " * len(found[0]), plain)
