"""A sweep's folder: a journal with a line for each finished point, and the table, plot and page made from it.

The journal also has the digest of each file that we wrote, which tells those from the ones that the user has edited.
"""

from __future__ import annotations

import contextlib
import csv
import io
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.api.sweep.points import DOCS, Point, Result
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.documents import read_document
from tilewright.frontend.mapping.file import read_contents
from tilewright.hardware.load import target_text
from tilewright.kernel.mapping import Spec
from tilewright.report.terminal import csv_text
from tilewright.toolchain.cache import digest
from tilewright.toolchain.files import locked_folder, place_for_edited, report_edited, unwritable, write_atomically

JOURNAL, TABLE, PLOT, PAGE, POINTS = "journal.jsonl", "results.csv", "pareto.svg", "sweep.html", "points"
FIGURES = (
    "cycles",
    "lower_bound_cycles",
    "seconds",
    "energy_pj",
    "edp",
    "power_w",
    "utilization",
    "main_memory_bytes",
    "bottleneck",
)
_HEADER = {"format": "tilewright sweep", "format_version": 1}


class Folder:
    """`results` has the points that are done, by their keys, and starts with those of earlier runs."""

    def __init__(self, path: Path) -> None:
        self.path, self.results = path, dict[str, Result]()
        self._written: set[tuple[str, str]] = set()
        self._read = 0
        try:
            with locked_folder(path):
                if (path / JOURNAL).exists():
                    self._check_header()
                    self._catch_up()
                elif taken := [name for name in (TABLE, PLOT, PAGE, POINTS) if os.path.lexists(path / name)]:
                    what = "this is not from a sweep of ours"
                    raise TilewrightError(what, path / taken[0], "Choose another folder.", DOCS)
                else:
                    write_atomically(path / JOURNAL, f"{json.dumps(_HEADER)}\n")
                (path / POINTS).mkdir(exist_ok=True)
        except OSError as error:
            raise TilewrightError(f"cannot be used: {error.strerror}", path, "Choose another folder.") from None

    def _check_header(self) -> None:
        if (self.path / JOURNAL).read_bytes().split(b"\n")[0].strip() != json.dumps(_HEADER).encode():
            what = f"this is not the journal of a sweep in version {_HEADER['format_version']}"
            raise TilewrightError(what, self.path / JOURNAL, "Choose another folder.", DOCS)

    def _catch_up(self) -> None:
        """Reads what the journal has gained, which another sweep into this folder may have added."""
        with (self.path / JOURNAL).open("rb") as journal:
            journal.seek(self._read)
            lines, self._read = journal.read().split(b"\n"), journal.tell()
        for line in lines:
            # An interruption may have cut a line short. That point is simply run again.
            with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
                entry = json.loads(line)
                if "wrote" in entry:
                    self._written.update(entry["wrote"].items())
                elif (figures := entry["result"].keys()) >= {"error"} or figures >= set(FIGURES):
                    self.results[entry["key"]] = entry["result"]

    def record(self, key: str, point: Point, result: Result) -> None:
        result = dict(result)
        files = {f"{POINTS}/{key}.target.yaml": target_text(point.study.target)}
        if mapping := result.pop("mapping", None):
            files[f"{POINTS}/{key}.mapping.yaml"] = mapping
        self._save(files, None if result.get("transient") else {"key": key, "result": result})
        # Saving reads the journal, which may have an earlier result for this point.
        self.results[key] = result

    def mapping(self, key: str) -> Spec | None:
        """The one that a finished point has saved, unless its file is gone or spoilt."""
        with contextlib.suppress(TilewrightError):
            return read_contents(read_document(self.path / POINTS / f"{key}.mapping.yaml")).mapping
        return None

    def write(self, rows: Sequence[Mapping[str, Any]], plot: str, page: str) -> None:
        text = io.StringIO()
        table = [list(rows[0]), *(row.values() for row in rows)]
        csv.writer(text).writerows(map(_cell, row) for row in table)
        self._save({TABLE: text.getvalue(), PLOT: plot, PAGE: page})

    def _save(self, texts: Mapping[str, str], entry: Mapping[str, Any] | None = None) -> None:
        """Writes files, and then the journal's `entry`. A file that we did not write is kept under another name."""
        files = {name: text.encode(errors="replace") for name, text in texts.items()}
        try:
            with locked_folder(self.path):
                digests = {name: digest([contents]) for name, contents in files.items()}
                self._catch_up()
                if not self._written.issuperset(digests.items()):
                    self._append({"wrote": digests})
                    self._written.update(digests.items())
                for name, contents in files.items():
                    path = self.path / name
                    if path.is_file() and (name, digest([path.read_bytes()])) not in self._written:
                        shutil.copy2(path, place := place_for_edited(path))
                        report_edited(path, place)
                    write_atomically(path, contents)
                if entry:
                    self._append(entry)
        except OSError as error:
            raise unwritable(self.path, error) from None

    def _append(self, entry: Mapping[str, Any]) -> None:
        with (self.path / JOURNAL).open("a") as journal:
            journal.write(f"\n{json.dumps(entry)}")


def _cell(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return csv_text(value) if isinstance(value, str) else value
