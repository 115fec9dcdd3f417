"""Results as text: JSON, tables and the cells of a CSV file. The command line imports this before it starts."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tilewright.core.diagnostics import printable

CELL_WIDTH = 60


def format_json(value: Any) -> str:
    """Strict JSON: a figure that is not finite becomes null."""

    def finite(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {key: finite(item) for key, item in part.items()}
        if isinstance(part, list | tuple):
            return [finite(item) for item in part]
        return None if isinstance(part, float) and not math.isfinite(part) else part

    return json.dumps(finite(value), indent=1)


def csv_text(text: str) -> str:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def shortened(text: str) -> str:
    shown = printable(text).replace("\n", "\\n")
    return shown if len(shown) <= CELL_WIDTH else f"{shown[: CELL_WIDTH - 3]}..."


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], numbers: Iterable[int] = ()) -> str:
    """The columns in `numbers` are aligned right."""
    cells, right = [list(header), *([shortened(text) for text in row] for row in rows)], set(numbers)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        (text.rjust(widths[n]) if n in right else text.ljust(widths[n]) for n, text in enumerate(row)) for row in cells
    )
    return "\n".join("  ".join(line).rstrip() for line in lines)
