"""The one reader of samples, for `--input` and for calibration. It gives each input its arrays, run by run."""

from __future__ import annotations

import difflib
import functools
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tilewright.core.axis_order import axis_order_remedy, matches
from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.core.dtypes import Array, Shape, format_shape
from tilewright.samples.files import DOCS, Arrays, Stack, open_samples

Samples = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any]
"""A file, a folder, a dict of arrays by input name, the only input's array, or any iterable of those."""
Arrangement = Literal["one", "stacked", "joined"]
"""An array is one run's input, or many along a new first axis, or many along the input's own first axis."""

_POSITIONAL = re.compile(r"(?:arr|input)_([0-9]+)")


@dataclass(frozen=True, slots=True)
class Declared:
    """The inputs of a model."""

    shapes: Mapping[str, Sequence[int | None] | None]
    """None stands for an extent, or a rank, that is free."""
    optional: Collection[str] = ()
    """The inputs that have a default or are frozen."""

    @property
    def required(self) -> list[str]:
        return [name for name in self.shapes if name not in self.optional]


@dataclass(frozen=True, slots=True)
class Column:
    """The values of one input for consecutive runs."""

    stack: Stack
    shape: Shape
    count: int
    arrangement: Arrangement

    def __iter__(self) -> Iterator[Array]:
        return self.stack.pieces(self.shape, self.count)

    @property
    def is_ragged(self) -> bool:
        """Whether the array ends within a batch."""
        return math.prod(self.shape) * self.count > math.prod(self.stack.shape)


def read_sets(samples: Samples, names: Collection[str]) -> Iterator[tuple[str, Arrays]]:
    """Yields each set of arrays that belong together, with its place."""
    if isinstance(samples, str | os.PathLike):
        yield from open_samples(Path(samples), names)
        return
    if not isinstance(samples, Iterable):
        remedy = "Give a file, a folder, or an iterable of dicts of arrays."
        raise TilewrightError(f"the samples cannot be {type(samples).__name__}", "", remedy, DOCS)
    for number, item in enumerate([samples] if isinstance(samples, Mapping | np.ndarray) else samples):
        where = f"sample {number}"
        if isinstance(item, str | os.PathLike):
            yield from open_samples(Path(item), names)
        elif isinstance(item, Mapping):
            yield where, {str(name): functools.partial(Stack, where, array) for name, array in item.items()}
        elif len(names) == 1:
            yield where, {"": functools.partial(Stack, where, item)}
        else:
            remedy = "Give a dict of arrays by input name."
            raise TilewrightError(f"it is {type(item).__name__}, not a dict", where, remedy, DOCS)


def by_input(arrays: Arrays, declared: Declared, lone: str | None, where: str) -> Arrays:
    """Keeps the arrays that are for an input, under its name. A lone array of another name is for the input `lone`."""
    found = {name: array for name, array in arrays.items() if name in declared.shapes}
    others = [name for name in arrays if name not in found]
    if len(arrays) == 1 and others and lone is not None:
        return {lone: arrays[others[0]]}
    # `numpy.savez(path, a, b)` and ONNX's test data number their arrays.
    numbers = {int(match[1]): name for name in others if (match := _POSITIONAL.fullmatch(name))}
    required = declared.required
    if numbers and sorted(numbers) == [number for number, name in enumerate(required) if name not in found]:
        return found | {required[number]: arrays[name] for number, name in numbers.items()}
    for name in others:
        if near := difflib.get_close_matches(name, [x for x in declared.optional if x not in found], 1, 0.75):
            raise TilewrightError(f"the model has no input {name!r}", where, suggest(name, near), DOCS)
    return found


def require_all(found: Collection[str], declared: Declared, held: Iterable[str], where: str) -> None:
    if missing := [name for name in declared.required if name not in found]:
        listed = ", ".join(map(repr, list(held)[:8])) or "nothing"
        what = f"there are no samples of the input {', '.join(map(repr, missing))}; it holds {listed}"
        raise TilewrightError(what, where, "Name each array after its input.", DOCS)


def column_of(name: str, stack: Stack, wanted: Sequence[int | None] | None) -> Column:
    if stack.dtype.kind not in "biuf":
        what = f"the samples of {name!r} are {stack.dtype}, not numbers"
        raise TilewrightError(what, stack.where, "Save one array of real numbers.", DOCS)
    given = stack.shape
    if wanted is None or matches(given, wanted):
        return Column(stack, given, 1, "one")
    if wanted and wanted[0] in (1, None) and matches(given, wanted[1:]):
        return Column(stack, (1, *given), 1, "one")
    # A file with no data can still claim billions of empty samples.
    if given and (0 not in given or not given[0]):
        if matches(given[1:], wanted):
            return Column(stack, given[1:], given[0], "stacked")
        if wanted and (batch := wanted[0]) and given[0] > batch and matches(given[1:], wanted[1:]):
            return Column(stack, (batch, *given[1:]), -(-given[0] // batch), "joined")
    shown = "x".join("N" if extent is None else str(extent) for extent in wanted) or "a scalar"
    what = f"the samples of {name!r} are {format_shape(given)}, but the model takes {shown}"
    remedy = axis_order_remedy(given, wanted) or f"Give {shown}, or many of those along a new first axis."
    raise TilewrightError(what, stack.where, remedy, DOCS)


def common_count(counts: Mapping[str, int], where: str) -> int:
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{count} of {name!r}" for name, count in counts.items())
        what = f"the inputs have different numbers of samples: {listed}"
        raise TilewrightError(what, where, "Give each as many.", DOCS)
    return min(counts.values(), default=1)
