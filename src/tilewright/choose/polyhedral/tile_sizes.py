"""Tile sizes for a band, from the target's caches. A size of 1 leaves a loop outside, and None leaves it whole."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.choose.polyhedral.contraction import Contraction
from tilewright.choose.polyhedral.register_tile import RegisterTile
from tilewright.choose.polyhedral.units import Row, Unit
from tilewright.core import scalar
from tilewright.hardware.target import Target

Sizes = dict[str, int | None]
"""By the name of the loop that a row stands for."""

TIME_STEPS = 16
"""A tile of this many steps cuts the traffic from outside the cache to where it no longer shows."""
_WIDEST = 384
"""Rows or columns in a tile of a product, above which packing its operands no longer shows."""
_STREAMS = 8
"""Rows of an array that can be read side by side, with each still fetched ahead."""


@dataclass(frozen=True, slots=True)
class Caches:
    near: int
    far: int
    """The largest one that a core has to itself, or else the second."""
    bandwidth: float
    """Bytes a cycle from beyond that."""

    @staticmethod
    def of(target: Target) -> Caches | None:
        levels = [memory for memory in reversed(target.caches) if memory.size][:2]
        if not levels:
            return None
        beyond = target.memories[max(0, target.memories.index(levels[-1]) - 1)]
        return Caches(levels[0].size or 0, levels[-1].size or 0, beyond.read_bandwidth or beyond.bandwidth or 8)


def loops_for(unit: Unit, rows: Sequence[Row]) -> list[str | None]:
    """Which of the unit's loops each row stands for: the innermost that it brings in. A tile's stands for none."""
    names: list[str | None] = []
    for row in rows:
        new = [name for name in unit.space.variables if row[unit].coefficient(name) and name not in names]
        names.append(new[-1] if new else None)
    return names


def footprint(
    units: Sequence[Unit], rows: Sequence[Row], spans: Sequence[int | None], without: int | None = None
) -> int:
    """The bytes touched while each row takes `spans` values. With `without`, only what that row does not move."""
    arrays: dict[str, int] = {}
    for unit in units:
        names = loops_for(unit, rows)
        for element in (access.element for access in unit.accesses):
            used = scalar.variables(element)
            if without is None or names[without] not in used:
                lengths = (
                    min(n or math.inf, unit.extent(x)) for x, n in zip(names, spans, strict=True) if x and x in used
                )
                inner = (unit.extent(name) for name in unit.space.variables if name in used and name not in names)
                size = int(math.prod(lengths) * math.prod(inner)) * element.dtype.size
                arrays[element.buffer] = max(arrays.get(element.buffer, 0), size)
    return sum(arrays.values())


def even(extent: int, wanted: int, multiple: int = 1) -> int | None:
    """About `wanted`, but such that the last tile is not much smaller than the others."""
    count = -(-extent // max(wanted, multiple))
    return None if count == 1 else -(-extent // count // multiple) * multiple


def for_product(
    contraction: Contraction, shape: RegisterTile, caches: Caches | None, has_rest: bool
) -> Mapping[str, int | None]:
    """A panel of columns stays in the nearest cache, and the packed rows stream from the next."""
    unit, size = contraction.unit, contraction.statement.target.dtype.size
    sizes: Sizes = dict.fromkeys(unit.space.variables, 1)
    if not contraction.columns:
        return sizes | {contraction.rows: shape.rows, contraction.depth: None}
    # Without a cache, the packed operands only cost memory.
    caches = caches or Caches(2048, 2048, 1)
    if not contraction.rows:
        loads = scalar.loads(contraction.statement.value)
        crosses = any(contraction.depth in scalar.variables(replace(x, indices=x.indices[:-1])) for x in loads)
        depth = _STREAMS if crosses else caches.near // 4 // size
        return sizes | {
            contraction.columns: shape.columns,
            contraction.depth: even(unit.extent(contraction.depth), depth),
        }
    depth = max(4, caches.near // 2 // (shape.columns * size))
    side = max(1, min(_WIDEST, caches.far // (depth * size)))
    sizes[contraction.depth] = even(unit.extent(contraction.depth), depth)
    for name, width in ((contraction.rows, shape.rows), (contraction.columns, shape.columns)):
        sizes[name] = even(unit.extent(name), side, width)
        if has_rest:
            # The work that is left to ordinary loops grows with the tile, and the packing shrinks with it.
            balanced = (1.4 if contraction.is_transposed else 2) * math.sqrt(unit.extent(name))
            sizes[name] = width * max(1, round(min(side, balanced) / width))
    return sizes
