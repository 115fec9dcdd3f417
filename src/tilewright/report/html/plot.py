"""What the charts share: scales, a frame with labelled axes, and marks that link to a layer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.report.html.markup import Content, Markup, element
from tilewright.report.numbers import Format, count

WIDTH = 1100
LEFT, RIGHT, TOP, BOTTOM = 84, 24, 12, 44
LETTER_WIDTH, LINE_HEIGHT = 7, 15


@dataclass(frozen=True, slots=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    logarithmic: bool = False

    def share(self, value: float) -> float:
        """How far along the axis a value is, from 0 to 1."""
        if self.logarithmic:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def _round_step(least: float) -> float:
    """The first of 1, 2 and 5 times a power of ten that is at least `least`."""
    decade = 10.0 ** math.floor(math.log10(least))
    return next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= least)


def linear(title: str, high: float, write: Format = count, binary: bool = False) -> Axis:
    """An axis from zero, with at most 8 steps of a round whole number, or of a power of two if `binary`."""
    high = max(high, 1)
    least = max(high / 8, 1)
    step = 2 ** math.ceil(math.log2(least)) if binary else round(_round_step(least))
    return Axis(title, 0, high, [(tick, write(tick)) for tick in range(0, int(high) + 1, step)])


def fitted(title: str, values: Sequence[float]) -> Axis:
    """An axis that just holds the values. It is logarithmic where they span a wide range."""
    low, high = min(values), max(values)
    is_wide = low > 0 and high > 12 * low
    if is_wide:
        margin = (high / low) ** 0.07
        low, high = low / margin, high * margin
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
        ticks = [digit * 10.0**power for power in powers for digit in ((1, 2, 5) if high < 1000 * low else (1,))]
    else:
        margin = 0.07 * (high - low) or 0.1 * abs(high) or 1
        low, high = low - margin, high + margin
        step = _round_step((high - low) / 6)
        ticks = [step * n for n in range(max(0, math.ceil(low / step)), math.floor(high / step) + 1)]
    ticks = [tick for tick in ticks if low <= tick <= high]
    are_distinct = len(set(map(count, ticks))) == len(ticks)
    labelled = [(tick, count(tick) if are_distinct else f"{tick:.9g}") for tick in ticks]
    return Axis(f"{title} (logarithmic)" if is_wide else title, low, high, labelled, is_wide)


def logarithmic(title: str, values: Sequence[float]) -> Axis:
    """The whole decades that hold these positive values, with some room at each end."""
    low, high = math.floor(math.log10(min(values) / 1.2)), math.ceil(math.log10(max(values) * 1.2))
    ticks = [(10.0**power, count(10.0**power)) for power in range(low, high + 1)]
    return Axis(title, 10.0**low, 10.0**high, ticks, logarithmic=True)


@dataclass(frozen=True, slots=True)
class Plot:
    across: Axis
    up: Axis
    height: int = 380
    right: int = WIDTH - RIGHT
    top: int = TOP
    """`right` and `top` are where the axes end, in pixels."""

    def x(self, value: float) -> float:
        return LEFT + self.across.share(value) * (self.right - LEFT)

    def y(self, value: float) -> float:
        return self.top + (1 - self.up.share(value)) * (self.height - self.top - BOTTOM)

    def box(self, left: float, right: float, bottom: float, top: float, hint: str, style: str) -> Markup:
        """A rectangle in the axes' units, never too thin to see."""
        width, height = max(self.x(right) - self.x(left), 0.5), max(self.y(bottom) - self.y(top), 0.5)
        outlined = " outlined" if min(width, height) > 4 else ""
        return element(
            "rect",
            element("title", hint),
            x=self.x(left),
            y=self.y(bottom) - height,
            width=width,
            height=height,
            class_=style + outlined,
        )

    def label(self, left: float, right: float, bottom: float, top: float, text: str) -> Markup | None:
        """The text in the corner of a box, if it fits."""
        fits = (
            self.x(right) - self.x(left) > LETTER_WIDTH * (len(text) + 1) and self.y(bottom) - self.y(top) > LINE_HEIGHT
        )
        return element("text", text, x=self.x(left) + 4, y=self.y(top) + 12, class_="label") if fits else None

    def line(self, start: tuple[float, float], end: tuple[float, float], style: str) -> Markup:
        return element(
            "line", x1=self.x(start[0]), y1=self.y(start[1]), x2=self.x(end[0]), y2=self.y(end[1]), class_=style
        )

    def frame(self) -> list[Markup]:
        """The grid, the ticks and the titles of the axes."""
        across, up = self.across, self.up
        middle, base = (LEFT + self.right) / 2, self.height - BOTTOM
        return [
            *(self.line((tick, up.low), (tick, up.high), "grid") for tick, _ in across.ticks),
            *(self.line((across.low, tick), (across.high, tick), "grid") for tick, _ in up.ticks),
            *(element("text", text, x=self.x(tick), y=base + 16, text_anchor="middle") for tick, text in across.ticks),
            *(element("text", text, x=LEFT - 6, y=self.y(tick) + 4, text_anchor="end") for tick, text in up.ticks),
            element("text", across.title, x=middle, y=self.height - 6, text_anchor="middle"),
            element(
                "text", up.title, transform=f"translate(12 {(self.top + base) / 2}) rotate(-90)", text_anchor="middle"
            ),
        ]

    def draw(self, description: str, *marks: Content) -> Markup:
        return element(
            "svg", self.frame(), marks, viewBox=f"0 0 {WIDTH} {self.height}", role="group", aria_label=description
        )


def to_layer(index: int, *content: Content) -> Markup:
    return element("a", content, href=f"#layer-{index}")
