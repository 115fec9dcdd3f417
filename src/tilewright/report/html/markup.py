"""HTML and SVG elements. Any plain string is escaped, so a name from the user's model can never become markup."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import htpy
from markupsafe import Markup

__all__ = ["Cell", "Content", "Markup", "Section", "element", "meter", "table"]

Content: TypeAlias = "str | Iterable[Content] | None"


def element(tag: str, *content: Content, **attributes: str | float | None) -> Markup:
    """`class_` stands for `class`, and `data_value` for `data-value`. An attribute that is None is left out."""
    written = {name: f"{round(x, 2):g}" if isinstance(x, float) else x for name, x in attributes.items()}
    return Markup(htpy.Element(tag)(**written)[content])


@dataclass(frozen=True, slots=True)
class Section:
    title: str
    explanation: str
    body: Content


@dataclass(frozen=True, slots=True)
class Cell:
    content: Content
    value: float | None = None
    """What a numeric column sorts by."""


def table(headings: Sequence[str], rows: Sequence[Sequence[Cell | None]]) -> Markup:
    """A table that sorts by any column. A column with no cell in it is left out."""
    shown = [index for index in range(len(headings)) if any(row[index] for row in rows)]
    kinds = {
        index: "number" if any((cell := row[index]) and cell.value is not None for row in rows) else None
        for index in shown
    }

    def data(cell: Cell | None, kind: str | None) -> Markup:
        value = None if cell is None or cell.value is None else repr(cell.value)
        return element("td", cell.content if cell else None, class_=kind, data_value=value)

    head = element("tr", (element("th", element("button", headings[index]), class_=kinds[index]) for index in shown))
    body = (element("tr", (data(row[index], kinds[index]) for index in shown)) for row in rows)
    return element("div", element("table", element("thead", head), element("tbody", body)), class_="scroll")


def meter(share: float) -> Markup:
    """A bar that is filled to `share` of its width."""
    return element("span", element("i", style=f"width:{min(max(share, 0), 1):.1%}"), class_="meter")
