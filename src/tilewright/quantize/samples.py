"""Fits calibration samples to a model's inputs, one at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array, convert
from tilewright.core.sizes import open_shape
from tilewright.frontend.samples import Declared, Samples, by_input, column_of, common_count, read_sets, require_all
from tilewright.graph.nodes import Value

Calibration = Samples

DOCS = "docs/quantization.md#calibration-data"


def _refusal(what: str, where: str, remedy: str = "") -> TilewrightError:
    return TilewrightError(what, where, remedy, DOCS)


def read_samples(calibration: Calibration, inputs: Sequence[Value]) -> Iterator[list[Array]]:
    """Yields each sample as an array for each of `inputs`. Raises `TilewrightError` if there is none."""
    declared, total = Declared({value.name: open_shape(value.shape) for value in inputs}), 0
    lone = inputs[0].name if len(inputs) == 1 else None
    for where, arrays in read_sets(calibration, declared.shapes):
        found = by_input(arrays, declared, lone, where)
        require_all(found, declared, arrays, where)
        columns = {value.name: column_of(value.name, found[value.name](), open_shape(value.shape)) for value in inputs}
        total += common_count({name: column.count for name, column in columns.items()}, where)
        for sample in zip(*columns.values(), strict=True) if inputs else [()]:
            yield [_checked(array, value, where) for array, value in zip(sample, inputs, strict=True)]
    if not total:
        raise _refusal("there are no calibration samples", "", "Give at least one; an iterator can be read only once.")


def _checked(array: Array, value: Value, where: str) -> Array:
    converted = convert(array, value.dtype)
    if not np.isfinite(converted if value.dtype.is_float else array).all():
        raise _refusal(f"a sample of {value.name!r} holds NaN or infinity", where, "Remove or repair that sample.")
    if not value.dtype.is_float and (converted != array).any():
        raise _refusal(f"a sample of {value.name!r} cannot be held in {value.dtype}, the input's type", where)
    return converted
