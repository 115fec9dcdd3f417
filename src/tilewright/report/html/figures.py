"""Reads figures from the report, and makes the cells of tables from them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from tilewright.report.html.markup import Cell, meter
from tilewright.report.numbers import Format, percent

Record = Mapping[str, Any]
"""The report, or a part of it. Any key may be absent or None."""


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
