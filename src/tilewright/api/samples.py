"""Gathers the runs that the files of `--input` hold."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.core.diagnostics import TilewrightError, notice, suggest
from tilewright.core.dtypes import Array
from tilewright.samples.columns import (
    Arrangement,
    Column,
    Declared,
    by_input,
    column_of,
    common_count,
    read_sets,
    require_all,
)
from tilewright.samples.files import DOCS, Arrays


@dataclass(frozen=True, slots=True)
class Runs:
    samples: list[dict[str, Array]]
    cut: tuple[str, ...] = ()
    """The inputs whose arrays were longer along the first axis than the model takes."""
    stacked: tuple[str, ...] = ()
    """The inputs whose arrays had one more axis than the model takes."""

    @property
    def arrangement(self) -> Arrangement:
        return "joined" if self.cut else "stacked" if self.stacked or len(self.samples) > 1 else "one"


def read_runs(files: Sequence[str], declared: Declared) -> Runs:
    """Each of `files` is a path or `NAME=PATH`. More files for the same input give more samples."""
    columns: dict[str, list[Column]] = {}
    turns = dict.fromkeys(declared.required, 0)
    held: dict[str, None] = {}
    for text in files:
        named, path = _name_and_path(text, declared)
        # A lone array is for the first input that has had the fewest files.
        lone = named or min(turns, key=turns.__getitem__, default=None)
        fed: set[str] = set()
        for where, arrays in read_sets(path, [named] if named else declared.shapes):
            found = _only(named, arrays, where) if named else by_input(arrays, declared, lone, where)
            held |= dict.fromkeys(name for name, array in arrays.items() if array not in found.values())
            if not found:
                remedy = suggest(next(iter(arrays), ""), declared.shapes)
                raise TilewrightError(
                    f"no array here is for an input: it holds {list(arrays)[:8]}", where, remedy, DOCS
                )
            for name, array in found.items():
                columns.setdefault(name, []).append(_whole(name, column_of(name, array(), declared.shapes[name])))
            fed |= found.keys()
        turns = {name: turn + 1 if name in fed else turn for name, turn in turns.items()}
    require_all(columns, declared, [*columns, *held], ", ".join(files))
    if held:
        notice(f"The model has no input named {', '.join(map(repr, held))}, so that is not used.")
    return _runs(columns, declared, ", ".join(files))


def _runs(columns: dict[str, list[Column]], declared: Declared, where: str) -> Runs:
    values = {name: [np.array(x) for column in listed for x in column] for name, listed in columns.items()}
    # One value in place of a default serves every run.
    shared = {name: x[0] for name, x in values.items() if name in declared.optional and len(x) == 1}
    count = common_count({name: len(x) for name, x in values.items() if name not in shared}, where)
    if not count:
        raise TilewrightError("there are no samples", where, "Give at least one.", DOCS)
    cut, stacked = (
        tuple(name for name, listed in columns.items() if any(column.arrangement == how for column in listed))
        for how in ("joined", "stacked")
    )
    samples = [{name: shared[name] if name in shared else values[name][n] for name in values} for n in range(count)]
    return Runs(samples, cut, stacked)


def _name_and_path(text: str, declared: Declared) -> tuple[str | None, str]:
    for name in sorted(declared.shapes, key=len, reverse=True):
        if text.startswith(f"{name}="):
            return name, text.removeprefix(f"{name}=")
    name, _, path = text.partition("=")
    if not os.path.exists(text) and os.path.exists(path):
        raise TilewrightError(f"the model has no input {name!r}", "--input", suggest(name, declared.shapes), DOCS)
    return None, text


def _only(name: str, arrays: Arrays, where: str) -> Arrays:
    if name not in arrays and len(arrays) != 1:
        what = f"it holds {len(arrays)} arrays, and none is named {name!r}"
        raise TilewrightError(what, where, "Save that array alone, or under the input's name.", DOCS)
    return {name: arrays.get(name) or next(iter(arrays.values()))}


def _whole(name: str, column: Column) -> Column:
    if column.is_ragged:
        what = f"{name!r} has {column.stack.shape[0]} along its first axis, and the model takes {column.shape[0]}"
        raise TilewrightError(what, column.stack.where, "Compile for that length, or give whole batches.", DOCS)
    return column
