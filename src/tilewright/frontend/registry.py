"""A table of a model format's operators, which the modules of one package fill as they are imported."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, Generic, TypeVar

Entry = TypeVar("Entry")
Importer = TypeVar("Importer", bound=Callable[..., Any])


class OperatorTable(Generic[Entry]):
    def __init__(self, package: ModuleType, entry: Callable[..., Entry]) -> None:
        self._package, self._entry, self._entries = package, entry, dict[str, Entry]()
        self.load = functools.cache(self._load)

    def register(self, *names: str, **traits: Any) -> Callable[[Importer], Importer]:
        """Decorates the importer of these operators. `traits` are the other fields of their entry."""

        def add(function: Importer) -> Importer:
            self._entries.update(dict.fromkeys(names, self._entry(function, **traits)))
            return function

        return add

    def _load(self) -> Mapping[str, Entry]:
        for module in pkgutil.iter_modules(self._package.__path__):
            importlib.import_module(f"{self._package.__name__}.{module.name}")
        return self._entries
