"""The constants of a program. Each is packed only when it is read, so a model's weights are not in memory twice."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from tilewright.core.dtypes import Array


class PackedOnDemand(Mapping[str, Array]):
    """Packs a constant anew each time that it is looked up. Its type and size are those of the entry's parameter."""

    def __init__(self, packers: Mapping[str, Callable[[], Array]]) -> None:
        self._packers = packers

    def __getitem__(self, name: str) -> Array:
        return self._packers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._packers

    def __iter__(self) -> Iterator[str]:
        return iter(self._packers)

    def __len__(self) -> int:
        return len(self._packers)
