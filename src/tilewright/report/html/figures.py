"""Numbers from the report, and how they are written for people: three digits and a unit."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.report.html.markup import Cell, meter

Record = Mapping[str, Any]
"""The report, or a part of it. Any key may be absent or None."""

Format = Callable[[float], str]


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


def _scaled(value: float, step: int, units: Sequence[str]) -> str:
    power = 0
    while abs(value) >= step - 0.5 and power < len(units) - 1:
        value, power = value / step, power + 1
    digits = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{digits} {units[power]}".rstrip()


def count(value: float) -> str:
    return _scaled(value, 1000, ("", "k", "M", "G", "T", "P"))


def exact(value: float) -> str:
    return f"{value:,.0f}"


def size(value: float) -> str:
    return _scaled(value, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, 1000, ("ns", "µs", "ms", "s"))


def energy(picojoules: float) -> str:
    return _scaled(picojoules, 1000, ("pJ", "nJ", "µJ", "mJ", "J"))


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 or share == 0 else f"{share:.1%}" if share >= 0.001 else "<0.1%"
