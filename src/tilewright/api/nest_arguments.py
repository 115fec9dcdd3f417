"""Checks that a compiled nest computes, for the arguments of a run, what Python would.

Types decide a nest's arithmetic: with an int8 `a`, `a[i] * k` wraps for `k=2` and does not for `k=2.0`. So an argument
cannot be converted just because its value survives.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array
from tilewright.frontend.nest import NestSource, import_nest, scalar_types
from tilewright.frontend.nest.arguments import as_parts
from tilewright.frontend.nest.source import DOCS, source_of
from tilewright.tree.nodes import FloatMode, Function

_Scalars = tuple[tuple[str, type, Any], ...]
"""Each has a name, the type that it is taken as, and a value. None stands for the value of its example."""


class NestArguments:
    """Holds the types that a nest was compiled for."""

    complex_ports: Collection[str] = ()

    def __init__(
        self,
        source: Callable[..., object] | NestSource,
        examples: Mapping[str, Any],
        consts: Mapping[str, Any],
        float_mode: FloatMode,
        complex_ports: Collection[str] = (),
    ) -> None:
        source = source if isinstance(source, NestSource) else source_of(source)
        self.source, self.complex_ports = source, complex_ports
        self.scalar_types = scalar_types(source, examples, consts)
        """For each scalar parameter, its class, such as `float` or `np.int32`."""
        given = {**examples, **consts}
        self._dtypes = {x: y.dtype for x, y in given.items() if x not in self.scalar_types and hasattr(y, "dtype")}
        # Stand-ins keep the user's arrays from staying in memory.
        blanks = {name: np.broadcast_to(x.type(0), given[name].shape) for name, x in self._dtypes.items()}
        scalars = {name: value for name, value in given.items() if name not in blanks}
        frozen = {name: value for name, value in (scalars | blanks).items() if name in consts}

        @functools.lru_cache(256)
        def tree(changed: _Scalars, as_consts: bool) -> Function | None:
            try:
                values = {name: kind(scalars.get(name, 0) if x is None else x) for name, kind, x in changed}
                fixed = {name: value for name, value in values.items() if as_consts or name in frozen}
                return import_nest(source, scalars | blanks | values, frozen | fixed, float_mode)
            except (TilewrightError, OverflowError, ValueError):
                return None

        self._tree: Callable[[_Scalars, bool], Function | None] = tree

    def typed(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Gives the scalars the types that the nest was compiled for, where they came as arrays."""
        return {name: self.scalar_types[name](x) if name in self.scalar_types else x for name, x in inputs.items()}

    def as_ports(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """The inputs as the code takes them, with a last axis for the parts of complex numbers."""
        if not self.complex_ports or not isinstance(inputs, Mapping):
            return inputs
        parts = {x: np.asarray(inputs[x]) for x in self.complex_ports if x in inputs}
        numbers = {name: x for name, x in parts.items() if x.dtype.kind in "biufc"}
        return {**inputs, **{name: as_parts(x.astype(np.result_type(x, 1j))) for name, x in numbers.items()}}

    def from_ports(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        return {
            name: x.view(f"c{2 * x.itemsize}")[..., 0] if name in self.complex_ports else x
            for name, x in outputs.items()
        }

    def check(self, inputs: Mapping[str, Any], written: Collection[str]) -> None:
        """`inputs` have the right names and shapes, and values that the compiled types can hold."""
        _check_overlap(inputs, written)
        for name in self._dtypes.keys() & inputs.keys():
            if (given := np.asarray(inputs[name]).dtype).name != (wanted := self._dtypes[name]).name:
                what = f"is {given.name}, and the nest was compiled for {wanted.name}, which computes differently"
                remedy = f"Convert it to {wanted.name}, or compile again with an example of {given.name}."
                raise TilewrightError(what, f"input {name!r}", remedy, DOCS)
        scalars = {name: _scalar(inputs[name]) for name in self.scalar_types if name in inputs}
        changed = {name: value for name, value in scalars.items() if type(value) is not self.scalar_types[name]}
        if changed and not self._is_harmless(changed):
            name = next((x for x in changed if not self._is_harmless({x: changed[x]})), next(iter(changed)))
            own, other = _spelled(type(changed[name])), _spelled(self.scalar_types[name])
            what = f"has the type {own}, and the nest was compiled for {other}, which computes differently"
            remedy = f"Pass {other}({name}), or compile again with an example of this type."
            raise TilewrightError(what, f"input {name!r}", remedy, DOCS)

    def _is_harmless(self, changed: Mapping[str, Any]) -> bool:
        """Whether both types give one tree: for every value, or else with these values as constants."""
        if self._tree((), False) == self._tree(tuple((name, type(x), None) for name, x in changed.items()), False):
            return True
        as_given = tuple((name, type(value), value) for name, value in changed.items())
        as_compiled = tuple((name, self.scalar_types[name], value) for name, value in changed.items())
        return self._tree(as_given, True) == self._tree(as_compiled, True)


def _scalar(value: Any) -> Any:
    """A subclass of a Python number, such as an enumeration's member, computes as that number."""
    if isinstance(value, np.ndarray | np.generic):
        return value[()] if isinstance(value, np.ndarray) else value
    kinds: tuple[Any, ...] = bool, int, float, complex
    return next((kind(value) for kind in kinds if isinstance(value, kind)), np.asarray(value)[()])


def _spelled(kind: type) -> str:
    return f"np.{kind.__name__}" if issubclass(kind, np.generic) else kind.__name__


def _check_overlap(inputs: Mapping[str, Any], written: Collection[str]) -> None:
    given = [(name, value) for name, value in inputs.items() if isinstance(value, np.ndarray)]
    for (first, a), (second, b) in itertools.combinations(given, 2):
        if (first in written or second in written) and np.may_share_memory(a, b) and np.shares_memory(a, b):
            what = f"the inputs {first!r} and {second!r} overlap in memory, and the function writes to one of them"
            raise TilewrightError(what, remedy="Pass a copy of one.")
