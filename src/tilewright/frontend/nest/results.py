"""What a compiled nest returns becomes further outputs, named `return`, or `return_0` and so on for a tuple."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.core.dtypes import Shape
from tilewright.frontend.nest import complexes, storage
from tilewright.frontend.nest.arrays import Array
from tilewright.frontend.nest.emitter import Emitter
from tilewright.frontend.nest.values import Refusal
from tilewright.frontend.nest.variables import Meaning, Static
from tilewright.tree.nodes import Buffer

_USE_JIT = "A compiled model has outputs of fixed shapes. Use tw.jit."


@dataclass(frozen=True, slots=True)
class Result:
    dtype: np.dtype[Any]
    shape: Shape
    whole: Buffer | None
    """The buffer that every `return` gives, which then needs no copy."""


def named_results(value: Any, name: str = "return") -> Iterator[tuple[str, Any]]:
    if isinstance(value, tuple):
        for number, part in enumerate(value):
            yield from named_results(part, f"{name}_{number}")
    elif value is not None and not isinstance(value, Static):
        yield name, value


def deliver_to_ports(emitter: Emitter, meaning: Meaning) -> None:
    given, known = dict(named_results(meaning)), emitter.facts.results
    if known.setdefault("", tuple(given)) != tuple(given):
        raise Refusal("the function does not return the same number of values on every path", _USE_JIT)
    for name, item in given.items():
        array = item if isinstance(item, Array) else Array.computing(item, ())
        if any(extent.terms for extent in array.shape):
            raise Refusal("the shape of what is returned is not constant", _USE_JIT)
        shape, whole = tuple(extent.offset for extent in array.shape), storage.whole_buffer(emitter, array)
        is_taken = whole and (whole.shape[: len(shape)] != shape or emitter.outputs.get(whole, name) != name)
        is_table = whole and whole.name in emitter.arguments.tables
        result = Result(array.dtype, shape, None if is_taken or is_table else whole)
        if isinstance(earlier := known.get(name), Result) and earlier != result:
            if earlier.shape != shape:
                raise Refusal("the function returns arrays of different shapes", _USE_JIT)
            result = replace(result, dtype=np.result_type(earlier.dtype, result.dtype), whole=None)
        known[name] = result
        if result.whole is None:
            port = Buffer(name, complexes.part_type(result.dtype), (*shape, 2) if result.dtype.kind == "c" else shape)
            emitter.outputs[port] = name
            storage.fill(emitter, Array.of(port, shape, result.dtype.kind == "c"), array)
        elif result.whole.name not in emitter.arguments.buffers:
            emitter.outputs[result.whole] = name
