"""The macros and types that a region's translation rests on, as conditions that another build of the file can test."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from tilewright.frontend.c.clang import Macro, Unsupported, descendants, place
from tilewright.frontend.c.importer import Translation
from tilewright.frontend.c.regions import Region
from tilewright.frontend.c.types import NUMBERS

_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*")
_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_HARMLESS = re.compile(
    r"pragma\s+(?!omp\b|STDC\b|acc\b|p\w+_macro|scop|endscop)|pragma\s+omp\s+(parallel\s+for|simd)\b"
)


def check_directives(region: Region) -> None:
    """Raises if the preprocessor or OpenMP could give the region a meaning that was not read."""
    text = _COMMENT.sub(lambda found: "\n" * found[0].count("\n"), region.text.decode(errors="replace"))
    first = region.source.text.count(b"\n", 0, region.inner[0]) + 1
    for line, directive in enumerate(text.split("\n"), first):
        if (found := re.match(r"\s*#\s*(.*)", directive)) and not _HARMLESS.match(found[1]):
            where = {"range": {"begin": {"file": region.source.path, "line": line}}}
            raise Unsupported(where, f"the directive #{found[1].strip()} is inside the region", "Move it outside.")


def assumptions(translation: Translation) -> list[str]:
    region, notes = translation.region, translation.notes
    source, macros = region.source, region.source.macros_at(region.line)
    nodes = list(descendants(*region.statements, *notes.helpers.values()))
    spans = [(place(x), place(x, "end")) for x in notes.helpers.values()]
    texts = [region.text, *(source.text[a["offset"] : b["offset"]] for a, b in spans if a["file"] == source.path)]
    names = _reached(_COMMENT.sub(" ", b" ".join(texts).decode(errors="replace")), macros)
    # A macro may be named and then dropped by another, so its number counts only if that is in the tree.
    lines = {
        (x["file"], x["line"]) for node in nodes if (x := node.get("range", {}).get("begin", {}).get("spellingLoc"))
    }
    has_arrays = any(map(translation.is_local, translation.touches))
    found = list(notes.assumed)
    for name, macro in macros.items():
        body = macro.body or ""
        is_used = (macro.file, macro.line) in lines or (name in names and (has_arrays or _NAME.search(body)))
        if is_used and name not in notes.findings.macros and _is_number(name, macros):
            found.append(f"({name}) == ({body})" if re.search(r"[^\w.]", body) else f"({name}) == {body}")
        elif name in names and not macro.takes_arguments and body in NUMBERS:
            found.append(_same_type(name, body))
    for key, variable in notes.variables.items():
        declaration = variable.declaration
        is_named = (
            variable.type.spelled not in declaration["type"]["qualType"]
            or "expansionLoc" in declaration["range"]["begin"]
        )
        if is_named and key not in region.declared:
            found.append(_same_type(variable.text + "[0]" * len(variable.type.extents), variable.type.spelled))
    local = {x["name"] for x in descendants(region.function) if x.get("kind", "").endswith("VarDecl")}
    spelled = {word for node in nodes for word in _NAME.findall(node.get("type", {}).get("qualType", ""))}
    found += [
        _same_type(x, source.typedefs[x]) for x in sorted(names & spelled - local) if source.typedefs.get(x) in NUMBERS
    ]
    return list(dict.fromkeys(found))


def _same_type(text: str, spelled: str) -> str:
    return f"TW_HAS_TYPE({text}, {spelled})"


def _reached(text: str, macros: Mapping[str, Macro]) -> set[str]:
    """The names in the text, and in the macros that it names."""
    found, pending = set[str](), [text]
    while pending:
        new = set(_NAME.findall(pending.pop())) - found
        found |= new
        pending += [macros[name].body or "" for name in new & macros.keys()]
    return found


def _is_number(name: str, macros: Mapping[str, Macro]) -> bool:
    def bodies() -> Iterator[str | None]:
        for part in _reached(name, macros):
            yield macros[part].body if part in macros and not macros[part].takes_arguments else None

    return all(body and re.fullmatch(r"[\w.+\-*/%<>() ]*[\w.)]", body) and body != name for body in bodies())
