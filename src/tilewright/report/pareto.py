"""The Pareto front of a sweep, and its plot as SVG."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from tilewright.report.html.markup import Content, Markup, element
from tilewright.report.html.plot import LEFT, LETTER_WIDTH, LINE_HEIGHT, Plot, fitted
from tilewright.report.svg import clean, document, text

_WIDTH, _HEIGHT = 720, 400
_RIGHT, _TOP = 130, 56
_FRONT, _OTHER, _GRID, _CAPTION = "#0b62b8", "#9aa3ad", "#e4e7eb", "#52606d"
_MOST_LABELS = 24
"""A plot with more points than this labels only those on the front, and none if those are over a third as many."""


class Dot(NamedTuple):
    x: float
    y: float
    label: str
    description: str
    key: str = ""
    """The name of its point."""


def front(dots: Sequence[Dot]) -> list[Dot]:
    """The points that no other beats in one coordinate and matches in the other, from left to right."""
    best: list[Dot] = []
    for dot in sorted(dots):
        if not best or dot.y < best[-1].y or dot[:2] == best[-1][:2]:
            best.append(dot)
    return best


def _panel(
    title: str, dots: Sequence[Dot], x_name: str, y_name: str, legend: str, linked: Collection[str] = ()
) -> Iterator[Content]:
    yield text(LEFT, 24, title[-60:], font_size=15, font_weight="bold")
    if not dots:
        yield text(_WIDTH / 2, _HEIGHT / 2, "No point has a result.", text_anchor="middle")
        return
    best = front(dots)
    labelled = [*best, *sorted(dots)] if len(dots) <= _MOST_LABELS else best if 3 * len(best) <= _MOST_LABELS else []
    key = f" Labels: {legend[:70]}" if legend and labelled else ""
    yield text(LEFT, 43, f"Blue is the Pareto front.{key}", fill=_CAPTION)
    across, up = fitted(clean(x_name), [dot.x for dot in dots]), fitted(clean(y_name), [dot.y for dot in dots])
    plot = Plot(across, up, _HEIGHT, _WIDTH - _RIGHT, _TOP)
    yield plot.frame()
    stairs = "".join(f"H{plot.x(dot.x):.1f}V{plot.y(dot.y):.1f}" for dot in best[1:])
    start = f"M{plot.x(best[0].x):.1f} {plot.y(best[0].y):.1f}"
    yield element("path", d=start + stairs, fill="none", stroke=_FRONT, stroke_width=1.5)
    for group, radius, colour in ((sorted(set(dots) - set(best)), 3.5, _OTHER), (best, 5, _FRONT)):
        for dot in group:
            tip = element("title", clean(f"{dot.description}: {x_name} {dot.x:g}, {y_name} {dot.y:g}"))
            mark = element("circle", tip, cx=plot.x(dot.x), cy=plot.y(dot.y), r=radius, fill=colour)
            yield element("a", mark, href=f"#point-{dot.key}") if dot.key in linked else mark
    taken: list[tuple[float, float, float]] = []
    for dot in dict.fromkeys(labelled):
        label, left, line = dot.label[-24:], plot.x(dot.x) + 8, plot.y(dot.y) - 8
        end = left + LETTER_WIDTH * len(label)
        if all(end < first or left > last or abs(line - other) >= LINE_HEIGHT for first, last, other in taken):
            yield text(left, line, label, fill=_FRONT if dot in best else _CAPTION)
            taken.append((left, end, line))


def draw_panel(
    title: str, dots: Sequence[Dot], x_name: str, y_name: str, legend: str, linked: Collection[str]
) -> Markup:
    """One workload's plot for a web page, on which the points `linked` have details."""
    marks = _panel(title, dots, x_name, y_name, legend, linked)
    return element("svg", marks, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", style=f"max-width:{_WIDTH}px", role="group")


def draw_fronts(panels: Mapping[str, Sequence[Dot]], x_name: str, y_name: str, legend: str) -> str:
    """A panel for each workload, one under another. `legend` says what the labels list."""
    drawn = (
        element("g", _panel(title, dots, x_name, y_name, legend), transform=f"translate(0 {_HEIGHT * position})")
        for position, (title, dots) in enumerate(panels.items())
    )
    return document(_WIDTH, _HEIGHT * len(panels), 12, element("style", f".grid {{ stroke: {_GRID}; }}"), drawn)
