"""Checks a user's choice among fixed names."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from tilewright.core.diagnostics import TilewrightError, suggest

Name = TypeVar("Name", bound=str)


def choice(option: str, value: object, choices: Iterable[Name], docs: str = "") -> Name:
    """Returns the name as `choices` spells it. Letter case does not matter, and `_` may stand for `-`."""
    by_spelling = {_spelling(name): name for name in choices}
    if isinstance(value, str) and _spelling(value) in by_spelling:
        return by_spelling[_spelling(value)]
    remedy = suggest(str(value), by_spelling.values())
    raise TilewrightError(f"{option} cannot be {value!r:.80}", remedy=remedy, docs=docs)


def _spelling(name: str) -> str:
    return name.strip().lower().replace("_", "-")
