"""Reads a file that may be a Jinja template, and the files that it includes.

A template runs in Jinja's sandbox. It can call only the functions here, read only YAML files and other templates, and
do a bounded amount of work. Each line of the result remembers the file and line that it came from.
"""

from __future__ import annotations

import glob
import os
import re
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.documents import Items, Table, parse_document, parse_scalar, read_text
from tilewright.frontend.timeloop.keys import DOCS

MAX_FILES = 1000
MAX_DEPTH = 16
MAX_CHARACTERS = 8 << 20
"""The limit for all the included files and all the values that a template handles, together."""
_SUFFIXES = (".yaml", ".yml", ".jinja", ".jinja2", ".j2")
_OURS = re.compile(r"^(memories|workload|target) *:|^version *: *1 *$", re.MULTILINE | re.IGNORECASE)
_MARK = re.compile("\x01(\\d+):(\\d+)\x02")
"""Stands where a line of a template starts, with the number of the file and of the line."""


def load_document(text: str, path: str, defines: Mapping[str, object] | None = None) -> Table:
    """`defines` are the variables of a template."""
    variables = {name: parse_scalar(str(value)) for name, value in (defines or {}).items()}
    return _Loader(variables).document(text, (path,), ())


def is_template(text: str) -> bool:
    """Our own files never are, whatever their comments and strings hold."""
    return ("{{" in text or "{%" in text) and not _OURS.search(text)


@dataclass
class _Loader:
    variables: Mapping[str, Any]
    files: list[str] = field(default_factory=list)
    included: list[Any] = field(default_factory=list)
    searches: int = 0
    characters: int = 0

    def document(self, text: str, chain: tuple[str, ...], folders: tuple[str, ...]) -> Table:
        """`chain` is the file, after those that include it."""

        def tagged(tag: str, value: str, where: str) -> Any:
            if tag == "!include_loaded" and value.isdecimal() and int(value[:9]) < len(self.included):
                return self.included[int(value[:9])]
            if tag == "!includedir":
                return self._all(self._find(os.path.join(value, "*.yaml"), chain, folders, where), "", chain, folders)
            if tag == "!include":
                return self._one(self._find(value.rstrip(","), chain, folders, where), "", chain, folders, where)
            return value

        if not is_template(text):
            return parse_document(text, chain[-1], tagged=tagged)
        lines, places = self._expand(text, chain, folders).split("\n"), [f"{chain[-1]}:1"]
        for line in lines:
            # An included file's first line follows the mark of the line that includes it.
            marks = [(int(x), y) for x, y in _MARK.findall(line) if int(x) < len(self.files)]
            places.append(f"{self.files[marks[-1][0]]}:{marks[-1][1]}" if marks else places[-1])
        return parse_document("\n".join(_MARK.sub("", line) for line in lines), chain[-1], places[1:], tagged)

    def _spend(self, characters: int, where: str = "") -> None:
        self.characters += characters
        if self.characters > MAX_CHARACTERS:
            raise TilewrightError("with what it includes and computes, this is over the limit of 8 MiB", where)

    def _find(self, pattern: str, chain: tuple[str, ...], folders: tuple[str, ...], where: str = "") -> list[str]:
        """The YAML files that a name or a pattern stands for, in the first folder that has any."""
        for folder in (os.path.dirname(chain[-1]), *folders):
            self.searches += 1
            if self.searches > MAX_FILES:
                raise TilewrightError(f"this is over the limit of {MAX_FILES:,} included files", where)
            if os.path.isfile(path := os.path.join(folder, pattern)):
                return [path]
            # Only the last part may be a pattern, so that no search walks a whole disk.
            parent, name = os.path.split(path)
            if found := sorted(glob.glob(os.path.join(glob.escape(parent), name))):
                self.searches += len(found)
                return found
        return []

    def _read(self, path: str, chain: tuple[str, ...], where: str = "") -> str:
        if not all(name.lower().endswith(_SUFFIXES) for name in (path, os.path.realpath(path))):
            what = f"{path} is not a YAML file or a template, so it cannot be included"
            raise TilewrightError(what, where, f"Its name must end in one of {', '.join(_SUFFIXES)}.", DOCS)
        if os.path.realpath(path) in map(os.path.realpath, chain):
            raise TilewrightError(f"{path} includes itself", where)
        if len(chain) > MAX_DEPTH:
            raise TilewrightError(f"the includes are over the limit of {MAX_DEPTH} levels", where)
        text = read_text(path)
        # Parsing is slow, so a file counts for more than its size.
        self._spend(8 * len(text), where)
        return text

    def _all(self, paths: list[str], keys: str, chain: tuple[str, ...], folders: tuple[str, ...]) -> Items:
        found = Items(chain[-1])
        for path in paths:
            found.append(self._one([path], keys, chain, folders))
            found.places.append(path)
        return found

    def _one(
        self, paths: list[str], keys: str, chain: tuple[str, ...], folders: tuple[str, ...], where: str = ""
    ) -> Any:
        """The value under `keys`, such as `problem.shape`, in the one file of `paths`."""
        if len(paths) != 1:
            raise TilewrightError(f"{len(paths) or 'no'} files have the name that is included here", where, docs=DOCS)
        value: Any = self.document(self._read(paths[0], chain, where), (*chain, paths[0]), folders)
        for key in filter(None, keys.split(".")):
            if not isinstance(value, Table) or key not in value:
                raise TilewrightError(f"{paths[0]} has no {keys!r}", where, docs=DOCS)
            value = value[key]
        return value

    def _expand(self, text: str, chain: tuple[str, ...], inherited: tuple[str, ...]) -> str:
        from jinja2 import TemplateSyntaxError, UndefinedError

        from tilewright.frontend.timeloop.sandbox import TEMPLATE, render

        path, folders, number = chain[-1], list(inherited), len(self.files)
        self.files.append(path)

        def find(pattern: object) -> list[str]:
            if not (found := self._find(str(pattern), chain, tuple(folders))):
                remedy = f"It is looked for in {', '.join(x or '.' for x in (os.path.dirname(path), *folders))}."
                raise TilewrightError(f"there is no file {str(pattern)[:200]!r} to include", remedy=remedy)
            return found

        def placeholder(value: Any) -> str:
            self.included.append(value)
            return f"!include_loaded {len(self.included) - 1}"

        def include_text(pattern: object) -> str:
            return "\n".join(self._expand(self._read(x, chain), (*chain, x), tuple(folders)) for x in find(pattern))

        def add_to_path(folder: object) -> str:
            folders.append(os.path.join(os.path.dirname(path), str(folder)))
            return ""

        functions: dict[str, Callable[..., Any]] = {
            "cwd": lambda: os.path.dirname(os.path.abspath(path)),
            "add_to_path": add_to_path,
            "find_path": lambda name: os.path.abspath(find(name)[0]),
            "path_exists": lambda name: bool(self._find(str(name), chain, tuple(folders))),
            "include": lambda name, keys="": placeholder(self._one(find(name), str(keys), chain, tuple(folders))),
            "include_all": lambda name, keys="": placeholder(self._all(find(name), str(keys), chain, tuple(folders))),
            "include_text": include_text,
        }
        try:
            return render(text, self.variables, functions, self._spend, lambda line: f"\x01{number}:{line}\x02")
        except TemplateSyntaxError as error:
            raise TilewrightError(f"this is not a valid template: {error.message}", f"{path}:{error.lineno}") from None
        except Exception as error:
            # A template is a program, and can fail in any way that Python can.
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == TEMPLATE]
            where = f"{path}:{lines[-1]}" if lines else path
            if isinstance(error, TilewrightError):
                (first, *_) = error.problems
                raise TilewrightError(first.what, first.where or where, first.remedy, first.docs) from None
            remedy = "Give a variable with -D NAME=VALUE." if isinstance(error, UndefinedError) else ""
            raise TilewrightError(f"the template fails: {str(error)[:200]}", where, remedy, DOCS) from None
