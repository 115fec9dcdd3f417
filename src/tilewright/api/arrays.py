"""Checks the arrays that a caller passes, and brings them to the form that the generated code reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.codegen.interface import Port
from tilewright.core.axis_order import axis_order_remedy, matches
from tilewright.core.diagnostics import Problem, TilewrightError, suggest
from tilewright.core.dtypes import Array, format_shape
from tilewright.core.sizes import open_shape


def as_array(name: str, value: Any) -> Array:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        given = array.dtype if isinstance(value, np.ndarray) else type(value).__name__
        what = f"is {given}, not an array of real numbers"
        raise TilewrightError(what, f"input {name!r}", "Pass a NumPy array.")
    return array


def conform(port: Port, value: Any, may_round: bool = True) -> Array:
    """A dense array of the port's type and shape. Floats may be rounded to the model's; no other value may change."""
    array, where = as_array(port.name, value), f"input {port.name!r}"
    if array.shape != port.shape and not matches(array.shape, open_shape(port.shape)):
        what = f"has the shape {format_shape(array.shape)}, and the model was compiled for {format_shape(port.shape)}"
        remedy = axis_order_remedy(array.shape, open_shape(port.shape)) or "Reshape it, or compile for this shape."
        raise TilewrightError(what, where, remedy)
    if array.dtype == port.dtype.numpy:
        return np.require(array, requirements=["C", "A"])
    with np.errstate(all="ignore"):
        converted = array.astype(port.dtype.numpy, order="C")
        if may_round and array.dtype.kind == "f" and port.dtype.is_float:
            kept = np.array_equal(np.isinf(converted), np.isinf(array))
        else:
            kept = np.array_equal(converted.astype(array.dtype), array, equal_nan=array.dtype.kind == "f")
            kept = kept and np.array_equal(converted < 0, array < 0)
    if not kept:
        what = f"is {array.dtype}, with values that the model's {port.dtype.value} cannot hold"
        remedy = f"Convert it to {port.dtype.value} yourself."
        if port.grid and array.dtype.kind == "f":
            scale, zero, limits = port.grid.scale[0], port.grid.zero_point[0], np.iinfo(port.dtype.numpy)
            shift = f"- {-zero}" if zero < 0 else f"+ {zero}"
            remedy = f"It is quantized, so pass np.clip(np.round(x / {scale:.9g}) {shift}, {limits.min}, {limits.max})."
        raise TilewrightError(what, where, remedy)
    return converted


def without_frozen(inputs: Any, frozen: Mapping[str, Any], may_round: bool) -> Any:
    """An input that was frozen may still be passed, with the value that it was frozen to."""
    if not isinstance(inputs, Mapping):
        return inputs
    for name in frozen.keys() & inputs.keys():
        given, known = np.ravel(inputs[name]), np.ravel(frozen[name])
        are_floats = given.dtype.kind == known.dtype.kind == "f"
        if are_floats and may_round:  # A value that was typed as 0.1 is the float32 0.1 of a file.
            known = known.astype(given.dtype)
        if not np.array_equal(given, known, equal_nan=are_floats):
            raise TilewrightError("was frozen to another value", f"input {name!r}", "Leave it out, or compile again.")
    return {name: value for name, value in inputs.items() if name not in frozen}


def conform_all(ports: Sequence[Port], given: Any, may_round: bool = True) -> list[Array]:
    """One array for each port, from a mapping by name."""
    names = [port.name for port in ports]
    if not isinstance(given, Mapping):
        example = ", ".join(f"{name!r}: array" for name in names)
        raise TilewrightError(f"the inputs are {type(given).__name__}, not a dict", remedy=f"Pass {{{example}}}.")
    problems = [
        Problem("the model has no such input", f"input {x!r}", suggest(str(x), names)) for x in given if x not in names
    ]
    arrays = []
    for port in ports:
        if port.name not in given:
            remedy = f"Pass an array of {port.dtype.value}, {format_shape(port.shape)}."
            problems.append(Problem("is missing", f"input {port.name!r}", remedy))
            continue
        try:
            arrays.append(conform(port, given[port.name], may_round))
        except TilewrightError as error:
            problems += error.problems
    if problems:
        raise TilewrightError(problems)
    return arrays
