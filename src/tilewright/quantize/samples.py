"""Fits calibration samples to a model's inputs, one at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array, convert
from tilewright.core.sizes import Size, bound, open_shape
from tilewright.graph.evaluator import evaluate
from tilewright.graph.nodes import Graph, Value
from tilewright.graph.state import first_state
from tilewright.quantize.masks import cut_sample, mask_inputs
from tilewright.samples.columns import (
    Column,
    Declared,
    Samples,
    by_input,
    column_of,
    common_count,
    read_sets,
    require_all,
)
from tilewright.samples.files import Stack

Calibration = Samples

DOCS = "docs/quantization.md#calibration-data"


def _refusal(what: str, where: str, remedy: str = "") -> TilewrightError:
    return TilewrightError(what, where, remedy, DOCS)


def samples_for(graph: Graph, calibration: Calibration) -> Iterator[list[Array]]:
    """With state, the samples are one session. One whose sizes do not follow from the state starts a new one."""
    inputs = graph.inputs[: len(graph.inputs) - graph.state]
    state: list[Array] | None = None
    for sample in read_samples(calibration, inputs, mask_inputs(graph)):
        if not graph.state:
            yield sample
            continue
        results = None
        if state is not None and _fit_together([*sample, *state], graph.inputs):
            with contextlib.suppress(TilewrightError):
                results = evaluate(graph, [*sample, *state])
        if results is None or state is None:
            state = list(first_state(graph, sample).values())
            results = evaluate(graph, [*sample, *state])
        yield [*sample, *state]
        state = results[-graph.state :]


def _fit_together(arrays: Sequence[Array], inputs: Sequence[Value]) -> bool:
    try:
        _check_sizes(arrays, inputs, "")
    except TilewrightError:
        return False
    return True


def read_samples(
    calibration: Calibration, inputs: Sequence[Value], masks: Collection[Value] = ()
) -> Iterator[list[Array]]:
    """Yields each sample as an array for each of `inputs`. Raises `TilewrightError` if there is none."""
    declared, total = Declared({value.name: open_shape(value.shape) for value in inputs}), 0
    lone = inputs[0].name if len(inputs) == 1 else None
    for where, arrays in read_sets(calibration, declared.shapes):
        found = by_input(arrays, declared, lone, where)
        require_all(found, declared, arrays, where)
        columns = {value.name: _column(value, found[value.name]()) for value in inputs}
        total += common_count({name: column.count for name, column in columns.items()}, where)
        for sample in zip(*columns.values(), strict=True) if inputs else [()]:
            _check_sizes(sample, inputs, where)
            pairs = zip(sample, inputs, strict=True)
            yield [_checked(cut_sample(convert(x, y.dtype)) if y in masks else x, y, where) for x, y in pairs]
    if not total:
        raise _refusal("there are no calibration samples", "", "Give at least one; an iterator can be read only once.")


def _column(value: Value, stack: Stack) -> Column:
    """An array that is longer than the first axis can be is cut into pieces of the largest size."""
    wanted = open_shape(value.shape)
    if wanted[:1] == (None,) and len(stack.shape) == value.rank and stack.shape[0] > bound(value.shape[0]):
        wanted = (bound(value.shape[0]), *wanted[1:])
    return column_of(value.name, stack, wanted)


def _check_sizes(sample: Sequence[Array], inputs: Sequence[Value], where: str) -> None:
    seen: dict[Size, int] = {}
    for array, value in zip(sample, inputs, strict=True):
        for extent, given in zip(value.shape, array.shape, strict=True):
            if isinstance(extent, Size):
                what = f"a sample of {value.name!r} has {given} for the dimension {str(extent)!r}"
                if not extent.low <= given <= extent.high:
                    what += f", which is outside its range of {extent.low} to {extent.high}"
                    raise _refusal(what, where, "Resize it, or give a wider range.")
                if seen.setdefault(extent, given) != given:
                    raise _refusal(f"{what}, but another input has {seen[extent]}", where, "Give both the same size.")


def _checked(array: Array, value: Value, where: str) -> Array:
    converted = convert(array, value.dtype)
    if not np.isfinite(converted if value.dtype.is_float else array).all():
        raise _refusal(f"a sample of {value.name!r} holds NaN or infinity", where, "Remove or repair that sample.")
    if not value.dtype.is_float and (converted != array).any():
        raise _refusal(f"a sample of {value.name!r} cannot be held in {value.dtype}, the input's type", where)
    return converted
