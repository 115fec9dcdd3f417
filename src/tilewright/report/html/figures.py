"""Numbers from the report, and how they are written for people: three digits and a unit."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from tilewright.report.html.markup import Cell, meter
from tilewright.report.terminal import format_bytes, format_count, format_scaled

Record = Mapping[str, Any]
"""The report, or a part of it. Any key may be absent or None."""

Format = Callable[[float], str]
count, size = format_count, format_bytes


def figure(record: Record, *path: str) -> float | None:
    """The finite number at a path of keys, if there is one."""
    value: Any = record
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def number_cell(value: float | None, write: Format) -> Cell | None:
    return None if value is None else Cell(write(value), value)


def share_cell(part: float | None, whole: float | None) -> Cell | None:
    return Cell([percent(part / whole), meter(part / whole)], part / whole) if part and whole else None


def text_cell(text: str | None) -> Cell | None:
    return Cell(text) if text else None


def exact(value: float) -> str:
    return f"{value:,.0f}"


def duration(seconds: float) -> str:
    return format_scaled(seconds * 1e9, 1000, ("ns", "µs", "ms", "s"))


def energy(picojoules: float) -> str:
    return format_scaled(picojoules, 1000, ("pJ", "nJ", "µJ", "mJ", "J"))


def power(watts: float) -> str:
    return format_scaled(watts * 1e6, 1000, ("µW", "mW", "W"))


def area(square_millimetres: float) -> str:
    return f"{square_millimetres:.3g} mm²" if square_millimetres < 1000 else f"{square_millimetres:,.0f} mm²"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 or share == 0 else f"{share:.1%}" if share >= 0.001 else "<0.1%"
