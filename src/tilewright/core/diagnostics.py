"""Where things came from, and the errors and notices that point there."""

from __future__ import annotations

import contextlib
import difflib
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

log = logging.getLogger("tilewright")
"""Notices are logged as warnings, and progress on long work as information."""


@dataclass(frozen=True, slots=True)
class Origin:
    """A node of the user's model (`name` and `operator`) or a line of their file."""

    name: str = ""
    operator: str = ""
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        if self.file:
            return f"{self.file}:{self.line}" if self.line else self.file
        return f"node {self.name!r} ({self.operator})" if self.operator else self.name


Origins = tuple[Origin, ...]


def merge_origins(*groups: Iterable[Origin]) -> Origins:
    return tuple(dict.fromkeys(origin for group in groups for origin in group))


@dataclass(frozen=True, slots=True)
class Problem:
    """What is wrong with the user's input, where, and what to do about it."""

    what: str
    where: str = ""
    remedy: str = ""
    docs: str = ""

    def __str__(self) -> str:
        head = f"{self.where}: {self.what}" if self.where else self.what
        # An installed package has no docs folder, so the reader is given the command that prints the section.
        section = self.docs.removeprefix("docs/").replace(".md", "")
        tail = " ".join(part for part in (self.remedy, f"See `tilewright docs {section}`." if section else "") if part)
        return f"{head}\n  {tail}" if tail else head


class TilewrightError(Exception):
    """Bad input or usage. `problems` lists everything that was found."""

    def __init__(self, what: str | Sequence[Problem], where: object = "", remedy: str = "", docs: str = "") -> None:
        self.problems = (Problem(what, str(where), remedy, docs),) if isinstance(what, str) else tuple(what)
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class VerificationError(Exception):
    """A graph or tree breaks its own rules: a fault in the pass that made it, not in the user's input."""


def notice(message: str) -> None:
    """Tells the user about a choice that was made for them."""
    log.warning("%s", message)


@contextlib.contextmanager
def without_notices() -> Iterator[None]:
    """For reading again what the user has already been told about."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def progress(message: str) -> None:
    log.info("%s", message)


def printable(text: str) -> str:
    """Users' names may hold anything, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def sample(items: Sequence[object], most: int = 8) -> str:
    """The first few of the user's names or values, quoted, and how many more there are."""
    shown = ", ".join(map(repr, items[:most]))
    return f"{shown} and {len(items) - most} more" if len(items) > most else shown


def closest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` may be a mistyping of."""
    by_lower = {choice.lower(): choice for choice in choices}
    return next((by_lower[close] for close in difflib.get_close_matches(word.lower(), by_lower, n=1)), None)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A remedy for a mistyped name: the nearest valid spelling, or else the valid ones."""
    listed = list({choice.lower(): choice for choice in choices}.values())
    if (near := closest(word, listed)) is not None:
        return f"Did you mean {near!r}?"
    return f"Choose from {sample(listed, 24)}." if listed else ""
