"""The Pareto front of a sweep, and its plot as SVG."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

from tilewright.report.terminal import format_count

_WIDTH, _HEIGHT = 720, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 84, 130, 56, 52
_FRONT, _OTHER, _GRID, _INK, _CAPTION = "#0b62b8", "#9aa3ad", "#e4e7eb", "#1f2933", "#52606d"
_MOST_LABELS = 24
"""Of more points, only those on the front are labelled."""


class Dot(NamedTuple):
    x: float
    y: float
    label: str
    description: str


def front(dots: Sequence[Dot]) -> list[Dot]:
    """Those that no other beats in one coordinate and matches in the other, from left to right."""
    best: list[Dot] = []
    for dot in sorted(dots):
        if not best or dot.y < best[-1].y or dot[:2] == best[-1][:2]:
            best.append(dot)
    return best


class _Scale:
    """Logarithmic where the values span a wide range."""

    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        self.is_logarithmic = min(values) > 0 and max(values) > 12 * min(values)
        low, high = self._position(min(values)), self._position(max(values))
        margin = 0.07 * (high - low) or 0.1 * abs(high) or 1
        self._low, self._high, self._start, self._end = low - margin, high + margin, start, end

    def _position(self, value: float) -> float:
        return math.log10(value) if self.is_logarithmic else value

    def __call__(self, value: float) -> float:
        share = (self._position(value) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self) -> list[float]:
        if self.is_logarithmic:
            digits = (1, 2, 5) if self._high - self._low < 3 else (1,)
            values = [x * 10.0**power for power in range(math.floor(self._low), math.ceil(self._high)) for x in digits]
            return [value for value in values if self._low <= math.log10(value) <= self._high]
        rough = (self._high - self._low) / 6
        step = next(x for digit in (1, 2, 5, 10) if (x := digit * 10.0 ** math.floor(math.log10(rough))) >= rough)
        return [step * n for n in range(max(0, math.ceil(self._low / step)), math.floor(self._high / step) + 1)]


def _clean(text: str) -> str:
    return escape("".join(c if c.isprintable() else "?" for c in text))


def _text(x: float, y: float, text: str, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" {more}>{_clean(text)}</text>'


def _labelled(ticks: Sequence[float]) -> list[tuple[float, str]]:
    short = [format_count(tick) for tick in ticks]
    return list(zip(ticks, short if len(set(short)) == len(short) else [f"{x:.9g}" for x in ticks], strict=True))


def _panel(title: str, dots: Sequence[Dot], x_name: str, y_name: str, legend: str) -> Iterator[str]:
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM
    yield _text(_LEFT, 24, title[-60:], "start", 'font-size="15" font-weight="bold"')
    if not dots:
        yield _text(_WIDTH / 2, _HEIGHT / 2, "No point has a result.")
        return
    caption = "Blue is the Pareto front." + f" Labels: {legend[:70]}" * bool(legend)
    yield _text(_LEFT, 43, caption, "start", f'fill="{_CAPTION}"')
    x, y = _Scale([dot.x for dot in dots], _LEFT, right), _Scale([dot.y for dot in dots], bottom, _TOP)
    for tick, label in _labelled(x.ticks()):
        yield f'<path d="M{x(tick)} {_TOP}V{bottom}" stroke="{_GRID}"/>{_text(x(tick), bottom + 18, label)}'
    for tick, label in _labelled(y.ticks()):
        yield f'<path d="M{_LEFT} {y(tick)}H{right}" stroke="{_GRID}"/>{_text(_LEFT - 8, y(tick) + 4, label, "end")}'
    yield f'<path d="M{_LEFT} {_TOP}V{bottom}H{right}" fill="none" stroke="{_OTHER}"/>'
    yield _text((_LEFT + right) / 2, bottom + 40, x_name + " (logarithmic)" * x.is_logarithmic)
    yield _text(-(_TOP + bottom) / 2, 18, y_name + " (logarithmic)" * y.is_logarithmic, more='transform="rotate(-90)"')
    best = front(dots)
    stairs = "".join(f"H{x(dot.x)}V{y(dot.y)}" for dot in best[1:])
    yield f'<path d="M{x(best[0].x)} {y(best[0].y)}{stairs}" fill="none" stroke="{_FRONT}" stroke-width="1.5"/>'
    for group, radius, colour in ((sorted(set(dots) - set(best)), 3.5, _OTHER), (best, 5, _FRONT)):
        for dot in group:
            tip = _clean(f"{dot.description}: {x_name} {dot.x:g}, {y_name} {dot.y:g}")
            yield f'<circle cx="{x(dot.x)}" cy="{y(dot.y)}" r="{radius}" fill="{colour}"><title>{tip}</title></circle>'
    taken: list[tuple[float, float, float]] = []
    for dot in dict.fromkeys([*best, *(sorted(dots) if len(dots) <= _MOST_LABELS else ())]):
        label, left, line = dot.label[-24:], x(dot.x) + 8, y(dot.y) - 8
        end = left + 7 * len(label)
        if all(end < start or left > stop or abs(line - other) >= 14 for start, stop, other in taken):
            yield _text(left, line, label, "start", f'fill="{_FRONT if dot in best else _CAPTION}"')
            taken.append((left, end, line))


def draw_fronts(panels: Mapping[str, Sequence[Dot]], x_name: str, y_name: str, legend: str) -> str:
    """A panel for each workload, one under another. `legend` says what the labels list."""
    size = f'width="{_WIDTH}" height="{_HEIGHT * len(panels)}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="{_INK}">',
        f'<rect {size} fill="white"/>',
    ]
    for position, (title, dots) in enumerate(panels.items()):
        lines += [
            f'<g transform="translate(0 {_HEIGHT * position})">',
            *_panel(title, dots, x_name, y_name, legend),
            "</g>",
        ]
    return "\n".join([*lines, "</svg>\n"])
