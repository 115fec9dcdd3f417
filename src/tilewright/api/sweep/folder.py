"""A sweep's folder: a journal with a line for each finished point, and the table and the plot made from it."""

from __future__ import annotations

import contextlib
import csv
import io
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.api.sweep.points import DOCS, Point, Result
from tilewright.core.diagnostics import TilewrightError
from tilewright.hardware.load import target_text
from tilewright.toolchain.files import write_atomically

JOURNAL, TABLE, PLOT, POINTS = "journal.jsonl", "results.csv", "pareto.svg", "points"
FIGURES = (
    "cycles",
    "lower_bound_cycles",
    "seconds",
    "energy_pj",
    "edp",
    "utilization",
    "main_memory_bytes",
    "bottleneck",
)
_HEADER = {"format": "tilewright sweep", "format_version": 1}


class Folder:
    """`results` has the points that are done, by their keys, and starts with those of earlier runs."""

    def __init__(self, path: Path) -> None:
        self.path, self.results = path, dict[str, Result]()
        try:
            path.mkdir(parents=True, exist_ok=True)
            if (path / JOURNAL).exists():
                self._resume()
            elif taken := [name for name in (TABLE, PLOT, POINTS) if os.path.lexists(path / name)]:
                raise TilewrightError(
                    "this is not from a sweep of ours", path / taken[0], "Choose another folder.", DOCS
                )
            else:
                write_atomically(path / JOURNAL, f"{json.dumps(_HEADER)}\n".encode())
            (path / POINTS).mkdir(exist_ok=True)
        except OSError as error:
            raise TilewrightError(f"cannot be used: {error.strerror}", path, "Choose another folder.") from None

    def _resume(self) -> None:
        header, *lines = (self.path / JOURNAL).read_bytes().split(b"\n")
        if header.strip() != json.dumps(_HEADER).encode():
            what = f"this is not the journal of a sweep in version {_HEADER['format_version']}"
            raise TilewrightError(what, self.path / JOURNAL, "Choose another folder.", DOCS)
        for line in lines:
            # An interruption may have cut a line short. That point is simply run again.
            with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
                entry = json.loads(line)
                if isinstance(entry["result"], dict) and (
                    "error" in entry["result"] or set(FIGURES) <= entry["result"].keys()
                ):
                    self.results[entry["key"]] = entry["result"]

    def record(self, key: str, point: Point, result: Result) -> None:
        self.results[key] = result = dict(result)
        write_atomically(self.path / POINTS / f"{key}.target.yaml", target_text(point.study.target).encode())
        if mapping := result.pop("mapping", None):
            write_atomically(self.path / POINTS / f"{key}.mapping.yaml", mapping.encode(errors="replace"))
        if not result.get("transient"):
            try:
                with (self.path / JOURNAL).open("a") as journal:
                    journal.write(f"\n{json.dumps({'key': key, 'result': result})}")
            except OSError as error:
                raise TilewrightError(f"cannot be written: {error.strerror}", self.path / JOURNAL) from None

    def write(self, rows: Sequence[Mapping[str, Any]], plot: str) -> None:
        text = io.StringIO()
        table = [list(rows[0]), *(row.values() for row in rows)]
        csv.writer(text).writerows(map(_cell, row) for row in table)
        write_atomically(self.path / TABLE, text.getvalue().encode(errors="replace"))
        write_atomically(self.path / PLOT, plot.encode(errors="replace"))


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, bool):
        return str(value).lower()
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
