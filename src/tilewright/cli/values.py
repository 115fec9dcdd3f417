"""Reads the values of options as people type them."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tilewright.core.diagnostics import TilewrightError

T = TypeVar("T")


def assignments(flag: str, texts: Sequence[str] | None, example: str, parse: Callable[[str], Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for text in texts or ():
        name, _, value = text.rpartition("=")
        try:
            if not name:
                raise ValueError
            parsed = parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError):
            raise TilewrightError(f"cannot read {text!r}", flag, f"Write it as {flag} {example}.") from None
        if found.setdefault(name, parsed) != parsed:
            raise TilewrightError(f"gives {name!r} two different values", flag, "Keep one.")
    return found


def macro_values(texts: Sequence[str] | None) -> dict[str, str | None]:
    """As for a C compiler, the last `-D` of a name counts."""
    return {name: value if sign else None for name, sign, value in (text.partition("=") for text in texts or ())}


def quantity(flag: str, text: str | None, parse: Callable[[str], T]) -> T | None:
    """Reads a number with a unit, such as 256KiB."""
    try:
        return None if text is None else parse(text)
    except TilewrightError as error:
        raise TilewrightError([dataclasses.replace(x, where=flag) for x in error.problems]) from None


def parse_extent(text: str) -> Any:
    """A number, or a range such as 1..512 as a pair."""
    ends = tuple(map(int, re.split(r"\.{2,3}|\u2026", text)))
    if len(ends) > 2:
        raise ValueError
    return ends if len(ends) == 2 else ends[0]


def parse_shape(text: str) -> tuple[Any, ...]:
    bare = text.strip("[]() ").lower()
    if "-" in bare:
        raise ValueError
    return () if bare in ("", "scalar") else tuple(map(parse_extent, re.split(r"[x,\u00d7]", bare.rstrip(","))))


def parse_literal(text: str) -> Any:
    return text.lower() == "true" if text.lower() in ("true", "false") else ast.literal_eval(text)
