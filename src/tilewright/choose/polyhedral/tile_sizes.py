"""Tile sizes for a band, from the target's caches. A size of 1 leaves a loop outside, and None leaves it whole."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.choose.cpu.estimate import Cut, Nest, Operand
from tilewright.core import scalar
from tilewright.core.affine import var
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Target
from tilewright.steps.affine_loops import Product
from tilewright.steps.polyhedral.contraction import Contraction
from tilewright.steps.polyhedral.units import Unit

Sizes = dict[str, int | None]
"""Tile sizes, by the name of the loop that a row stands for."""

TIME_STEPS = 16
"""A tile of this many steps cuts the traffic from outside the cache to where it no longer shows."""
_WIDEST, _TALLEST, _DEEPEST = 256, 1024, 256
"""The columns, rows and terms in a tile of a product, above which packing and the loads of its sums no longer show."""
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


def tile_bytes(
    units: Sequence[Unit],
    lengths: Callable[[Unit], Mapping[str, int | None]] = lambda unit: {},
    still: Callable[[Unit], str] = lambda unit: "",
) -> int:
    """The bytes touched while each loop runs for its length, or whole. An array that `still` moves is left out."""
    arrays: dict[str, int] = {}
    for unit in units:
        sizes, moving = lengths(unit), still(unit)
        for element in (access.element for access in unit.accesses):
            if moving not in (used := scalar.variables(element)):
                count = math.prod(min(sizes.get(x) or unit.extent(x), unit.extent(x)) for x in used if x in unit.box)
                arrays[element.buffer] = max(arrays.get(element.buffer, 0), count * element.dtype.size)
    return sum(arrays.values())


def register_tile(contraction: Contraction, target: Target) -> Product:
    """The line that says how many running sums stay in registers."""
    vector, label = target.vector, contraction.statement.label
    chains = max(2, min(round(vector.latency * vector.multiply_adds), vector.registers // 2))
    if not contraction.columns:
        return Product(label, rows=chains)
    lanes, extent = vector.lanes(contraction.statement.target.dtype), contraction.unit.extent(contraction.columns)
    if not contraction.rows:
        lanes = min(lanes, *(vector.lanes(part.dtype) for part in scalar.walk(contraction.statement.value)))
        return Product(label, 1, max(1, min(chains, extent // lanes)), lanes)
    rows, vectors = _matrix_tile(target, contraction.statement.target.dtype.size, lanes, -(-extent // lanes))
    # Each further operand of the columns takes registers, and so does a product that is not added at once.
    operands = {
        x
        for x in scalar.loads(contraction.statement.value)
        if scalar.variables(x) >= {contraction.columns, contraction.depth}
    }
    while (
        rows > 1 and len(operands) > 1 and (rows + len(operands) + 1) * vectors + 2 * len(operands) > vector.registers
    ):
        rows -= 1
    return Product(label, rows, vectors, lanes, prefetch=bool(target.caches))


def _matrix_tile(target: Target, size: int, lanes: int, most_vectors: int) -> tuple[int, int]:
    """The rows and vectors that the models' estimate ranks best, for packed operands and no ragged edge."""
    i, j, k = map(var, "ijk")
    packed = [Operand.of(name, axes, size, packed=True) for name, axes in (("rows", (i, k)), ("columns", (k, j)))]
    nest = Nest(
        target, {"i": 840, "j": 840 * lanes, "k": 256}, [*packed, Operand.of("sums", (i, j), size, True)], lanes
    )
    tiles = itertools.product(range(8, 0, -1), sorted({min(vectors, most_vectors) for vectors in (1, 2, 4)}))
    found = {x: nest.estimate([Cut("j", x[1] * lanes), Cut("i", x[0]), Cut("k", 1)], "j") for x in tiles}
    return min(found, key=lambda x: (max(found[x].registers, Machine(target).tile_registers), found[x].compute_cycles))


def even(extent: int, wanted: int, multiple: int = 1) -> int | None:
    """About `wanted`, but such that the last tile is not much smaller than the others."""
    count = -(-extent // max(wanted, multiple))
    return None if count == 1 else -(-extent // count // multiple) * multiple


def _bounded(unit: Unit, loop: str, wanted: int, multiple: int = 1) -> int | None:
    """As `even`, but a loop that can grow at run time is always cut."""
    size = even(unit.extent(loop), wanted, multiple)
    return size or (max(wanted // multiple, 1) * multiple if unit.is_open(loop) else None)


def for_product(
    contraction: Contraction, shape: Product, caches: Caches | None, ragged: Collection[str], threads: int
) -> Mapping[str, int | None]:
    """A strip of rows stays in the nearest cache, and the packed columns stream from the next.

    Along the loops in `ragged`, a part of each tile is left to ordinary loops.
    """
    unit, size = contraction.unit, contraction.statement.target.dtype.size
    sizes: Sizes = dict.fromkeys(unit.space.variables, 1)
    width = shape.vectors * shape.lanes
    if not contraction.columns:
        return sizes | {contraction.rows: shape.rows, contraction.depth: None}
    # Without a cache, the packed operands only cost memory.
    caches = caches or Caches(2048, 2048, 1)
    if not contraction.rows:
        loads = scalar.loads(contraction.statement.value)
        crosses = any(contraction.depth in scalar.variables(replace(x, indices=x.indices[:-1])) for x in loads)
        depth = _STREAMS if crosses else caches.near // 4 // size
        return sizes | {
            contraction.columns: width,
            contraction.depth: even(unit.extent(contraction.depth), depth),
        }
    depth = max(4, min(_DEEPEST, caches.near // 2 // (shape.rows * size)))
    sizes[contraction.depth] = _bounded(unit, contraction.depth, depth)
    widest = max(1, min(_WIDEST, caches.far // 2 // (depth * size)))
    tallest = min(_TALLEST // min(threads, 2), 8 * widest)
    for name, multiple, side in ((contraction.rows, shape.rows, tallest), (contraction.columns, width, widest)):
        sizes[name] = _bounded(unit, name, side, multiple)
        if name in ragged:
            # The work that is left to ordinary loops grows with the tile, and the packing shrinks with it.
            balanced = (1.4 if contraction.is_transposed else 2) * math.sqrt(unit.extent(name))
            sizes[name] = multiple * max(1, round(min(widest, balanced) / multiple))
    return sizes
