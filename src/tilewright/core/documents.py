"""Reads YAML into plain values that remember their lines, so that any later error can point at one.

Only the parser's events are used: no tag ever constructs an object.
"""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from tilewright.core.diagnostics import TilewrightError

MAX_BYTES = 8 << 20
MAX_DEPTH = 200
MAX_VALUES = 200_000
"""Counted with every alias expanded."""

_INTEGER = re.compile(r"[-+]?\d+(_\d+)*|0x[0-9a-fA-F]+", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_FENCE = re.compile(r"^```\w* *$", re.MULTILINE)
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}

Tagged = Callable[[str, str, str], Any]
"""Gives the value of a word with a tag, such as `!include base.yaml`, from the tag, the word and its place."""


class Table(dict[str, Any]):
    """A YAML mapping. `where` is its own place, and `places` has that of each key."""

    def __init__(self, where: str = "", tag: str = "") -> None:
        super().__init__()
        self.where, self.tag = where, tag
        self.places: dict[str, str] = {}

    def put(self, key: str, value: Any, where: str) -> None:
        self[key], self.places[key] = value, where

    def at(self, key: str) -> str:
        return self.places.get(key, self.where)


class Items(list[Any]):
    """A YAML sequence, with the place of each item."""

    def __init__(self, where: str = "", tag: str = "") -> None:
        super().__init__()
        self.where, self.tag = where, tag
        self.places: list[str] = []


def read_text(path: str | os.PathLike[str]) -> str:
    file = Path(path)
    try:
        if file.exists() and not file.is_file():
            raise TilewrightError("this is not a regular file", file)
        with file.open("rb") as stream:
            raw = stream.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise TilewrightError(f"cannot read it: {getattr(error, 'strerror', None) or error}", file) from None
    if len(raw) > MAX_BYTES:
        raise TilewrightError(f"the file is over the limit of {MAX_BYTES >> 20} MiB", file)
    try:
        return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeError as error:
        line = raw.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise TilewrightError("this is not text in UTF-8 or UTF-16", f"{file}:{line}", "Save it as UTF-8.") from None


def as_typed(text: str) -> str:
    """Blanks the no-break spaces and the code fence that text from a web page brings. No character moves."""
    return _FENCE.sub(lambda fence: " " * len(fence[0]), text.replace("\xa0", " "))


def _events(text: str) -> Iterator[Any]:
    """A quoted string keeps its no-break spaces. Elsewhere they are spaces."""
    for event in YAML(typ="safe", pure=True).parse(as_typed(text)):
        if isinstance(event, events.ScalarEvent) and event.style in ("'", '"'):
            written = text[event.start_mark.index : event.end_mark.index]
            if "\xa0" in written:
                quoted = written[written.index(event.style) :]
                event.value = YAML(typ="safe", pure=True).load(quoted)
        yield event


def read_document(path: str | os.PathLike[str]) -> Table:
    return parse_document(read_text(path), os.fspath(path))


def parse_document(text: str, file: str, places: Sequence[str] = (), tagged: Tagged | None = None) -> Table:
    """`places` says where each line came from, if the text was put together from several files."""

    def place(line: int) -> str:
        return places[min(line, len(places) - 1)] if places else f"{file}:{line + 1}"

    # Each line and each comma brings a value. Counting them is much quicker than parsing.
    if sum(1 + line.count(",") for line in re.findall(r"^ *([^#\s][^#\n]*)", text, re.MULTILINE)) > MAX_VALUES:
        raise TilewrightError(f"the file is over the limit of {MAX_VALUES:,} values", file)
    try:
        documents = _Builder(_events(text), place, tagged).documents()
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        remedy = "Indent with spaces." if "\\t" in str(error.problem) else ""
        where = place(mark.line) if mark else file
        raise TilewrightError(f"this is not valid YAML: {error.problem or error.context}", where, remedy) from None
    except (YAMLError, AssertionError, ValueError, OverflowError) as error:
        raise TilewrightError(f"this is not valid YAML: {str(error).splitlines()[0]}", file) from None
    if not documents:
        raise TilewrightError("the file is empty", file)
    if len(documents) > 1:
        raise TilewrightError("the file holds more than one YAML document", file, "Remove the '---' between them.")
    if not isinstance(documents[0], Table):
        raise TilewrightError("expected keys and values, such as 'version: 1'", f"{file}:1")
    return documents[0]


def parse_scalar(text: str) -> Any:
    """What an unquoted YAML word means."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if len(text) <= 64 and _INTEGER.fullmatch(text):
        return int(text, 16 if "x" in text else 10)
    return float(text) if len(text) <= 64 and _FLOAT.fullmatch(text) else text


class _Builder:
    def __init__(self, stream: Iterator[Any], place: Callable[[int], str], tagged: Tagged | None) -> None:
        self._stream, self._place, self._tagged = stream, place, tagged
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._count = self._deepest = 0

    def documents(self) -> Sequence[Any]:
        found = (self._value(event, 0) for event in self._stream if isinstance(event, events.NodeEvent))
        return [document for document in found if document is not None]

    def _where(self, event: Any) -> str:
        return self._place(event.start_mark.line)

    def _spend(self, values: int, depth: int, where: str) -> None:
        self._count += values
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise TilewrightError(f"the nesting is over the limit of {MAX_DEPTH} levels", where)
        if self._count > MAX_VALUES:
            raise TilewrightError(f"with its aliases expanded, this is over the limit of {MAX_VALUES:,} values", where)

    def _charge(self, value: Any, depth: int, where: str) -> None:
        """A value from another file counts towards this one's limits."""
        self._spend(1, depth, where)
        for part in value.values() if isinstance(value, Table) else value if isinstance(value, Items) else ():
            self._charge(part, depth + 1, where)

    def _value(self, event: Any, depth: int) -> Any:
        where = self._where(event)
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise TilewrightError(f"the alias *{event.anchor} has no finished anchor before it", where)
            value, size, height = self._anchors[event.anchor]
            self._spend(size, depth + height, where)
            return value
        count, deepest, self._deepest = self._count, self._deepest, depth
        self._spend(1, depth, where)
        if isinstance(event, events.ScalarEvent) and self._tagged and str(event.tag).startswith("!include"):
            value = self._tagged(str(event.tag), event.value, where)
            self._charge(value, depth, where)
        elif isinstance(event, events.ScalarEvent):
            value = event.value if event.style else parse_scalar(event.value)
        elif isinstance(event, events.SequenceStartEvent):
            value = Items(where, str(event.tag or ""))
            while not isinstance(item := next(self._stream), events.SequenceEndEvent):
                value.append(self._value(item, depth + 1))
                value.places.append(self._where(item))
        else:
            value = self._table(Table(where, str(event.tag or "")), depth)
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - count, self._deepest - depth
        self._deepest = max(self._deepest, deepest)
        return value

    def _table(self, table: Table, depth: int) -> Table:
        merged: list[tuple[Any, bool]] = []
        while not isinstance(event := next(self._stream), events.MappingEndEvent):
            where = self._where(event)
            if not isinstance(event, events.ScalarEvent):
                raise TilewrightError("a key must be a plain word", where)
            key, value = event.value, self._value(next(self._stream), depth + 1)
            if key in ("<<", "<<<"):
                merged += [(x, key == "<<<") for x in (value if isinstance(value, Items) else [value])]
            elif key in table and table[key] != value:
                raise TilewrightError(f"{key!r} is given twice, first at {table.at(key)}", where, "Remove one.")
            else:
                table.put(key, value, where)
        for source, is_deep in merged:
            if not isinstance(source, Table):
                raise TilewrightError("only keys and values can be merged with '<<'", table.where)
            table = _merged(table, source, is_deep)
        return table


def _merged(own: Table, base: Table, is_deep: bool) -> Table:
    """Timeloop's `<<<` is deep: it also merges the tables and joins the lists that both have, unless `!nomerge`."""
    table = Table(own.where, own.tag)
    for key, value in own.items():
        other = base.get(key) if is_deep and getattr(value, "tag", "") != "!nomerge" else None
        if isinstance(value, Table) and isinstance(other, Table):
            value = _merged(value, other, True)
        elif isinstance(value, Items) and isinstance(other, Items):
            joined = Items(value.where)
            joined[:], joined.places = value + other, value.places + other.places
            value = joined
        table.put(key, value, own.at(key))
    for key in (key for key in base if key not in own):
        table.put(key, base[key], base.at(key))
    return table


def format_document(values: Mapping[str, Any]) -> str:
    """YAML text, with the keys in their order and each short collection of plain values on one line."""

    def styled(value: Any) -> Any:
        if not isinstance(value, Mapping | list | tuple):
            return value
        node: Any
        if isinstance(value, Mapping):
            node, parts = CommentedMap((key, styled(part)) for key, part in value.items()), list(value.values())
        else:
            node, parts = CommentedSeq(map(styled, value)), list(value)
        if not any(isinstance(part, Mapping | list | tuple) for part in parts) and len(str(value)) < 80:
            node.fa.set_flow_style()
        return node

    writer, text = YAML(), io.StringIO()
    writer.indent(mapping=2, sequence=4, offset=2)
    writer.width = 4096
    writer.dump(CommentedMap((key, styled(value)) for key, value in values.items()), text)
    return text.getvalue()
