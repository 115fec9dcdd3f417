"""Draws a slice of a nest's iterations as SVG: as written, and below that as scheduled, with its tiles."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tilewright.report.html.markup import Markup, element
from tilewright.report.svg import INK, clean, document, text

if TYPE_CHECKING:
    from tilewright.choose.polyhedral.slices import IterationSlice

CELL, MARGIN, LINE = 30, 48, 18
"""In pixels: between neighbouring iterations, left of the first, and between lines of text."""
MAX_CELLS = 48
"""A wider panel is squeezed."""

_FAINT = "#7b8794"
_ARROWS = {"flow": "#1d5fbf", "anti": "#d9822b", "output": "#8a4fbf"}
_STATEMENTS = (INK, "#c2255c", "#0b7a5b", "#8a6d00")
_TILES = ("#d6e6fa", "#fde6c8", "#d5f0dc", "#f3dcef", "#faf3c0", "#e2e2ea", "#d2f0f2")

Position = tuple[float, float]


def draw_slice(view: IterationSlice, name: str, schedule: str) -> str:
    held = ", ".join(f"{variable} = {value}" for variable, value in view.fixed.items())
    parts, width, top = [], 560.0, 0.0
    panels = (
        (f"{name} as written{f', at {held}' if held else ''}", [point.before for point in view.points], False),
        (f"Scheduled: {schedule}", [point.after for point in view.points], True),
    )
    for title, coordinates, tiled in panels:
        # A long schedule is broken between its steps.
        for line in textwrap.wrap(title.replace(", ", ",\N{NO-BREAK SPACE}").replace(").", ") ."), 68):
            top += LINE
            parts.append(text(12, top + 6, line.replace(") .", ")."), font_size=13, font_weight="bold"))
        drawn, (right, top) = _panel(view, coordinates, tiled, top + 2.5 * LINE + CELL / 2)
        parts, width = parts + drawn, max(width, right)
    parts += _legend(view, top + LINE)
    heading = element("title", clean(f"The iterations of {name}, before and after scheduling"))
    return document(width, top + 2 * LINE, 11, heading, parts)


def _panel(
    view: IterationSlice, coordinates: Sequence[tuple[int, int]], tiled: bool, top: float
) -> tuple[list[Markup], Position]:
    """The drawing, and its lower right corner."""
    labels = _labels(view)
    rows, columns = (range(min(values), max(values) + 1) for values in zip(*coordinates, strict=True))
    across = CELL * min(1, MAX_CELLS / len(columns))
    down = (CELL + 14 * (len(labels) - 1)) * min(1, MAX_CELLS / len(rows))
    band = down / len(labels)

    def place(row: int, column: int, label: str) -> Position:
        return MARGIN + (column - columns[0]) * across, top + (row - rows[0]) * down + labels.index(label) * band

    positions = [place(*at, point.label) for at, point in zip(coordinates, view.points, strict=True)]
    tiles = sorted({point.tile for point in view.points if point.tile and tiled})
    parts, numbers = [], []
    for number, tile in enumerate(tiles):
        inside = [at for at, point in zip(positions, view.points, strict=True) if point.tile == tile]
        cells = "".join(f"M{x - across / 2:g} {y - band / 2:g}h{across:g}v{band:g}h{-across:g}z" for x, y in inside)
        parts.append(element("path", d=cells, fill=_TILES[number % len(_TILES)]))
        x, y = min(inside, key=lambda at: at[::-1])
        numbers.append(text(x - across / 2 + 1, y - band / 2 + 9, str(number + 1), font_size=10, font_weight="bold"))
    parts += [_arrow(positions[source], positions[sink], kind) for kind, source, sink in _arrows(view)]
    parts += [_dot(*at, labels.index(point.label)) for at, point in zip(positions, view.points, strict=True)]
    faint = {"fill": _FAINT, "text_anchor": "middle"}
    for column in columns[:: math.ceil(24 / across)]:
        parts.append(text(place(rows[0], column, labels[0])[0], top - band / 2 - 4, str(column), **faint))
    for row in rows[:: math.ceil(14 / down)]:
        parts.append(text(MARGIN - 28, place(row, columns[0], labels[0])[1] + 4, str(row), **faint))
    parts.append(text(12, top - band / 2 - 18, f"{view.axes[0]} down, {view.axes[1]} across", fill=_FAINT))
    return parts + numbers, (MARGIN + len(columns) * across, top + len(rows) * down - band / 2)


def _labels(view: IterationSlice) -> list[str]:
    return list(dict.fromkeys(point.label for point in view.points))


def _dot(x: float, y: float, statement: int) -> Markup:
    return element("circle", cx=x, cy=y, r=3, fill=_STATEMENTS[statement % len(_STATEMENTS)])


def _arrows(view: IterationSlice) -> list[tuple[str, int, int]]:
    """One between two points at most, and none that a pair of others implies."""
    first = {(source, sink): kind for kind, source, sink in reversed(view.arrows)}
    following = {
        source: {sink for _, sink in pairs} for source, pairs in itertools.groupby(sorted(first), lambda x: x[0])
    }
    return [
        (kind, source, sink)
        for (source, sink), kind in first.items()
        if kind == "flow" or not any(sink in following.get(middle, ()) for middle in following[source])
    ]


def _arrow(start: Position, end: Position, kind: str) -> Markup:
    length = math.dist(start, end) or 1
    dx, dy = ((b - a) / length for a, b in zip(start, end, strict=True))

    def back(distance: float, aside: float = 0) -> str:
        return f"{end[0] - dx * distance - dy * aside:.1f} {end[1] - dy * distance + dx * aside:.1f}"

    path = f"M{back(length - 4)}L{back(4)}M{back(9, 2)}L{back(4)}L{back(9, -2)}"
    return element("path", d=path, fill="none", stroke=_ARROWS[kind], stroke_width=0.9)


def _legend(view: IterationSlice, y: float) -> Iterator[Markup]:
    x = 16.0
    for number, label in enumerate(_labels(view)):
        yield _dot(x, y - 4, number)
        yield text(x + 8, y, label)
        x += 24 + 7 * len(label)
    for kind in (kind for kind in _ARROWS if any(arrow[0] == kind for arrow in _arrows(view))):
        yield _arrow((x - 6, y - 4), (x + 24, y - 4), kind)
        yield text(x + 24, y, kind)
        x += 42 + 6 * len(kind)
    if any(point.tile for point in view.points):
        yield text(x, y, "Tiles are numbered in the order that they run.")
