"""Serves the inputs of an ONNX model that have a default.

They are frozen when the model is compiled, since old exports list every weight as an input. A run that gives one
another value goes to a variant of the model that is compiled for it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from tilewright.api.arrays import as_array
from tilewright.core.dtypes import Array

KEPT_VARIANTS = 8


class HasDefaults(Protocol):
    @property
    def defaults(self) -> Defaults[Any] | None: ...


Model = TypeVar("Model", bound=HasDefaults)


class Defaults(Generic[Model]):
    def __init__(
        self,
        values: Mapping[str, Array],
        frozen: Mapping[str, Array],
        shapes: Mapping[str, tuple[int, ...]],
        recompile: Callable[[Mapping[str, Array]], Model],
    ) -> None:
        """`frozen` has the inputs that were frozen to another value, and `shapes` has those that stayed inputs."""
        self._values, self._frozen, self._shapes, self._recompile = values, frozen, shapes, recompile
        self._variants: list[Model] = []
        self._lock = threading.Lock()

    def resolve(self, model: Model, inputs: Any) -> tuple[Model, Any]:
        """Returns the model to run and the inputs for it."""
        if not isinstance(inputs, Mapping):
            return model, inputs
        given = {name: as_array(name, value) for name, value in inputs.items() if name in self._values}
        if not (given or self._frozen or self._shapes):
            return model, inputs
        if not self._serves(given):
            with self._lock:
                serving = (x for x in self._variants if x.defaults and x.defaults._serves(given))
                if (variant := next(serving, None)) is None:
                    variant = self._recompile(given)
                    self._variants = [variant, *self._variants[: KEPT_VARIANTS - 1]]
            model = variant
        assert model.defaults
        kept = {name: given.get(name, self._values[name]) for name in model.defaults._shapes}
        return model, {**{name: value for name, value in inputs.items() if name not in given}, **kept}

    def _serves(self, given: Mapping[str, Array]) -> bool:
        for name in (*given, *self._frozen, *self._shapes):
            wanted = given.get(name, self._values[name])
            if name in self._shapes:
                if wanted.shape != self._shapes[name]:
                    return False
            elif not np.array_equal(wanted, self._frozen.get(name, self._values[name]), equal_nan=True):
                return False
        return True
