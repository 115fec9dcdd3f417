"""Distinct, stable identifiers made from users' text."""

from __future__ import annotations

import contextlib
import re
import unicodedata
from collections.abc import Iterable, Iterator

MAX_LENGTH = 56


def identifier(text: str, fallback: str = "value") -> str:
    """ASCII letters, digits and single underscores, starting with a letter."""
    plain = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    words = re.findall(r"[A-Za-z0-9]+", plain)
    # Exporters build names as paths, whose end says the most.
    while len(words) > 1 and len("_".join(words)) > MAX_LENGTH:
        words.pop(0)
    name = "_".join(words)[:MAX_LENGTH]
    if not name:
        return fallback
    return f"{fallback}_{name}" if name[0].isdigit() else name


class Namer:
    """Hands out names that differ from each other and from the reserved ones."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = set(reserved)
        self._next: dict[str, int] = {}
        self._locals: list[tuple[str, str]] = []

    def __call__(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._next[wanted] = self._next.get(wanted, 1) + 1
            name = f"{wanted}_{self._next[wanted]}"
        self._taken.add(name)
        return name

    def local(self, wanted: str) -> str:
        """A name that is free again once the enclosing `block` ends."""
        self._locals.append((wanted, name := self(wanted)))
        return name

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        outer = len(self._locals)
        yield
        while len(self._locals) > outer:
            wanted, name = self._locals.pop()
            self._taken.remove(name)
            self._next.pop(wanted, None)
