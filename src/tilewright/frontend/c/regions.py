"""Finds the regions of a file, and what the code around each needs from it."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.core.diagnostics import Origin, TilewrightError, sample, suggest
from tilewright.frontend.c.clang import DOCS, CFile, Syntax, Unsupported, bare, descendants, named, parts, place

LOOPS = ("ForStmt", "WhileStmt", "DoStmt")


@dataclass(frozen=True)
class Region:
    """Statements that follow each other in one block of a function."""

    source: CFile
    function: Syntax
    statements: tuple[Syntax, ...]
    line: int
    outer: tuple[int, int]
    """The bytes of the file that it takes, with its pragmas."""
    inner: tuple[int, int]
    is_marked: bool

    @property
    def name(self) -> str:
        return str(self.function["name"])

    @property
    def origin(self) -> Origin:
        return Origin(file=self.source.path, line=self.line)

    @property
    def text(self) -> bytes:
        return self.source.text[slice(*self.inner)]

    @functools.cached_property
    def declared(self) -> set[str]:
        return {node["id"] for node in descendants(*self.statements) if node.get("kind") == "VarDecl"}

    @functools.cached_property
    def _outside(self) -> list[Syntax]:
        inside = {id(node) for node in descendants(*self.statements)}
        return [node for node in descendants(self.function) if id(node) not in inside]

    def is_named_outside(self, variable: str) -> bool:
        return any(node.get("referencedDecl", {}).get("id") == variable for node in self._outside)

    def is_changed_outside(self, variable: str) -> bool:
        return variable in assigned(*(node for node in self._outside if "opcode" in node))

    def is_exposed(self, variable: str) -> bool:
        """Whether a pointer or another function may reach the variable."""
        declaration = self.source.declarations[variable]
        if "storageClass" in declaration and declaration["storageClass"] not in ("register", "auto"):
            return True
        if not any(node.get("id") == variable for node in descendants(self.function)):
            return True
        return any(
            x.get("opcode") == "&" and len(parts(x)) == 1 and named(parts(x)[0]) == variable for x in self._outside
        )

    def first_value(self, variable: str) -> int | None:
        """The number that a local integer is declared with, if it surely still has it when the region starts."""
        declaration = self.source.declarations[variable]
        value = bare(parts(declaration)[0]) if "init" in declaration else {}
        is_number = value.get("kind") == "IntegerLiteral" and value["type"]["qualType"] == "int"
        if not is_number or "spellingLoc" in value["range"]["begin"]:
            return None
        is_repeated = any(x["kind"] in LOOPS for x in _path(self.function, self.statements[-1])[:-1])
        is_repeated |= any(x.get("kind") == "LabelStmt" for x in self._outside)
        if is_repeated or self.is_exposed(variable) or self.is_changed_outside(variable):
            return None
        return int(value["value"])

    def is_live_after(self, variable: str) -> bool:
        """Whether the value that the region leaves in a scalar may be read."""
        if self.is_exposed(variable):
            return True
        if any(node.get("kind") in ("GotoStmt", "IndirectGotoStmt", "SwitchStmt") for node in self._outside):
            return self.is_named_outside(variable) or bool(_reads_first(self.statements, variable))
        path = _path(self.function, self.statements[-1])
        for outer, inner in itertools.pairwise(path):
            children = parts(outer)
            if outer["kind"] == "CompoundStmt":
                following = children[[id(child) for child in children].index(id(inner)) + 1 :]
                if _reads_first(following, variable):
                    return True
            elif outer["kind"] in LOOPS and any(_reads_first([child], variable) for child in children):
                return True
        return False

    def check_shape(self) -> None:
        """Raises unless other code can be put around the statements without changing the program."""
        for node in descendants(self.function):
            if node.get("kind", "").endswith("Stmt") and "offset" in place(node):
                begin, end = place(node)["offset"], place(node, "end").get("offset", 0)
                holds = begin < self.inner[0] and self.inner[1] <= end
                cuts = not holds and any(begin < edge <= end for edge in self.inner)
                if cuts or (holds and node["kind"] == "CompoundStmt" and place(node)["file"] != self.source.path):
                    raise Unsupported(node, "a pragma stands inside this statement", "Put both in the same braces.")
        for variable in filter(self.is_named_outside, self.declared):
            declaration = self.source.declarations[variable]
            what = f"{declaration['name']} is declared in the region and used after it"
            raise Unsupported(declaration, what, "Declare it before the region.")


def assigned(*nodes: Syntax) -> set[str]:
    """The ids of the variables that the code assigns."""
    changes = (
        node
        for node in descendants(*nodes)
        if node.get("opcode") in ("=", "++", "--") or node.get("kind") == "CompoundAssignOperator"
    )
    return {named(parts(node)[0]) for node in changes} - {""}


def _path(node: Syntax, wanted: Syntax) -> list[Syntax]:
    if node is wanted:
        return [node]
    return next(([node, *found] for child in parts(node) if (found := _path(child, wanted))), [])


def _reads_first(statements: Sequence[Syntax], variable: str) -> bool | None:
    """True if the statements may read the variable's value, False if they surely replace it, and otherwise None."""

    def mentions(node: Syntax) -> bool:
        return any(x.get("referencedDecl", {}).get("id") == variable for x in descendants(node))

    for node in filter(mentions, statements):
        children, kind = parts(node), node["kind"]
        if node.get("opcode") == "=" and named(children[0]) == variable:
            return mentions(children[1])
        if kind == "CompoundStmt" or node.get("opcode") == ",":
            found = _reads_first(children, variable)
        elif kind == "ForStmt" and (found := _reads_first(children[:1], variable)) is not None:
            return found
        else:
            is_control = kind in ("IfStmt", *LOOPS)
            found = not is_control or any(_reads_first([child], variable) for child in children) or None
        if found is not None:
            return found
    return None


def function_named(source: CFile, name: str) -> Syntax:
    own = {key: x for key, x in source.functions.items() if place(parts(x)[-1])["file"] == source.path}
    if name not in own:
        raise TilewrightError(f"defines no function {name!r}", source.path, suggest(name, own))
    return own[name]


def only_function(source: CFile) -> str:
    """The one function of a file without marked regions that has loops. Beside others, `main` does not count."""
    own = (name for name, x in source.functions.items() if place(parts(x)[-1])["file"] == source.path)
    names = [name for name in own if any(x.get("kind") in LOOPS for x in descendants(source.functions[name]))]
    if len(kept := [name for name in names if name != "main"] or names) != 1:
        what = f"has no marked region, and {f'loops in {sample(kept)}' if kept else 'no function with a loop'}"
        remedy = f"Name a function as {source.path}:function, or put #pragma scop and #pragma endscop around the loops."
        raise TilewrightError(what, source.path, remedy, DOCS)
    return kept[0]


def whole_body(source: CFile, name: str, after_declarations: bool = False) -> Region:
    """The body of a function as a region. It may leave out the declarations that it starts with."""
    function = function_named(source, name)
    body = parts(function)[-1]
    statements, begin, end = parts(body), place(body)["offset"] + 1, place(body, "end")["offset"]
    while after_declarations and statements and statements[0]["kind"] == "DeclStmt":
        if "expansionLoc" in statements[0]["range"]["end"]:
            break
        begin = place(statements.pop(0), "end")["offset"] + 1
    if any("expansionLoc" in location for location in body["range"].values()):
        raise TilewrightError(f"a macro writes the braces of {name}", source.origin(function), "Write them out.")
    return Region(source, function, tuple(statements), place(function)["line"], (begin, end), (begin, end), False)


def marked_regions(source: CFile, name: str = "") -> list[Region]:
    """The regions between `#pragma scop` and `#pragma endscop`, in the file or in one function."""
    starts = [0, 0, *itertools.accumulate(map(len, source.text.splitlines(keepends=True)))]
    regions = []
    for first, last in _pragma_pairs(source):
        inner = starts[first + 1], starts[last]
        functions = [x for x in source.functions.values() if _holds(parts(x)[-1], source, inner)]
        if not functions:
            where = Origin(file=source.path, line=first)
            raise TilewrightError("this region is not inside one function", where, "Move its pragmas.", DOCS)
        block = [x for x in descendants(functions[0]) if x.get("kind") == "CompoundStmt" and _holds(x, source, inner)][
            -1
        ]
        statements = tuple(x for x in parts(block) if inner[0] <= place(x).get("offset", -1) < inner[1])
        regions.append(Region(source, functions[0], statements, first, (starts[first], starts[last + 1]), inner, True))
    return [region for region in regions if name in ("", region.name)]


def _holds(node: Syntax, source: CFile, span: tuple[int, int]) -> bool:
    begin, end = place(node), place(node, "end")
    return begin.get("file") == source.path and begin["offset"] < span[0] and span[1] <= end["offset"]


def _pragma_pairs(source: CFile) -> Iterator[tuple[int, int]]:
    lines, opened = source.text.splitlines(), 0
    for line, text in sorted(source.expanded.items()):
        if not (pragma := re.fullmatch(r"\s*#\s*pragma\s+(scop|endscop)\s*", text)):
            continue
        where, written = Origin(file=source.path, line=line), lines[line - 1] if 0 < line <= len(lines) else b""
        if not re.fullmatch(rb"\s*#\s*pragma\s+(end)?scop\s*(//.*[^\\]|//|/\*.*\*/\s*)?", written):
            raise TilewrightError(f"#pragma {pragma[1]} must be a line by itself, in a file without #line", where)
        if bool(opened) == (pragma[1] == "scop"):
            what = "a region starts inside another" if opened else "this ends a region that has not started"
            raise TilewrightError(what, where, "Pair each #pragma scop with a #pragma endscop.")
        if opened:
            yield opened, line
        opened = 0 if opened else line
    if opened:
        raise TilewrightError("this region has no end", Origin(file=source.path, line=opened), "Add #pragma endscop.")


def declared_extents(region: Region, declaration: Syntax) -> list[str]:
    """The extents that a parameter was written with. Clang's tree has lost the first, which C ignores."""
    lines = range(place(declaration)["line"], place(parts(region.function)[-1])["line"] + 1)
    text = " ".join(region.source.expanded.get(line, "") for line in lines)
    found = re.search(rf"\b{re.escape(declaration['name'])}\s*((\[[^\[\]]*\]\s*)+)", text)
    return re.findall(r"\[([^\]]*)\]", found[1]) if found else []


def passed_values(region: Region, parameter: Syntax) -> Iterator[int]:
    """The numbers that calls in the file pass for a parameter, directly or as the first value of a variable."""
    position = [id(x) for x in parts(region.function)].index(id(parameter)) + 1
    for call in (x for x in descendants(*region.source.functions.values()) if x.get("kind") == "CallExpr"):
        if bare(parts(call)[0]).get("referencedDecl", {}).get("name") == region.name and position < len(parts(call)):
            argument = bare(parts(call)[position])
            argument = bare(next(iter(parts(region.source.declarations.get(named(argument), {}))), argument))
            if argument["kind"] == "IntegerLiteral":
                yield int(argument["value"])
