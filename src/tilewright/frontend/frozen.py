"""Checks the value to which the user freezes an input of a model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.core.axis_order import matches
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array, DType, convert


def frozen_input(given: Any, dtype: DType, declared: Sequence[int | str] | None) -> Array:
    """Returns the value of `--const` in the input's type. A name in `declared` stands for an open extent."""
    try:
        array = np.asarray(given)
    except ValueError:
        raise TilewrightError("its constant value is not a rectangular array of numbers") from None
    if array.dtype.kind not in "biuf":
        raise TilewrightError(f"the constant {given!r:.60} is not a number or an array of numbers")
    converted = np.array(convert(array, dtype))
    if not (
        np.array_equal(np.isfinite(converted), np.isfinite(array)) if dtype.is_float else (converted == array).all()
    ):
        raise TilewrightError(f"the constant {given!r:.60} cannot be held in {dtype}, which is the input's type")
    if declared is not None and array.ndim <= 1 and not matches(array.shape, declared):
        # A command line gives a number or a flat list.
        shape = tuple(1 if isinstance(extent, str) else extent for extent in declared)
        return converted.reshape(shape) if math.prod(shape) == array.size else converted
    return converted
