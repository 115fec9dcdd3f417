"""Turns a mapping into the tree, and checks on the way that it covers every iteration and keeps every dependence.

    temporal DRAM {m: by 4}             for m1 in 0..3:
      scope                               buffer T[6]
        temporal L1 {p: 6}, op T          for p1 in 0..min(6, 12 - 4 * m1): T[p1] = ...
        temporal L1 {m: 4, r: 3}, op O    for m2 in 0..min(4, 10 - 4 * m1), r1 in 0..3: O[4 * m1 + m2] += T[m2 + r1]

A loop above a scope cuts the statements whose results leave it. The others compute what those need, halo included.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.intervals import Interval, simplify
from tilewright.core.names import identifier
from tilewright.core.scalar import Expr, Load
from tilewright.frontend.mapping.fusion import DOCS, declared_tensors, demands, follows_readers, home_level, respelled
from tilewright.frontend.mapping.nodes import OpSpec, ScopeSpec, Spec, Split, TileSpec, operations, tiles_to, walk
from tilewright.frontend.mapping.windows import Window, enclosing, image
from tilewright.frontend.mapping.workload import Statement, Workload
from tilewright.hardware.machine import Machine
from tilewright.tree.formula import identity
from tilewright.tree.nodes import Assign, Buffer, Function, Loop, Node, Scope, Tile, nest, sequence
from tilewright.tree.traversal import map_loads

Windows = Mapping[str, Window]


@dataclass(frozen=True, slots=True)
class Built:
    function: Function
    mapping: Spec
    """The same mapping in its plainest form: no loop of one iteration, and a factor wherever the parts are equal."""


@dataclass(frozen=True, slots=True)
class _Place:
    windows: Mapping[str, Windows]
    """For each statement that the loops here cut. Any other follows its readers."""
    level: int | None = None
    ranges: Mapping[str, Interval] = field(default_factory=dict)
    origins: Mapping[str, tuple[Affine, ...]] = field(default_factory=dict)
    """For each local tensor, the subscripts of its first element."""
    started: frozenset[str] = frozenset()


def build(workload: Workload, mapping: Spec, machine: Machine | None) -> Built:
    """Without a machine, levels are not checked and the tree names none."""
    mapping = respelled(mapping, workload)
    leading = [x for x in workload.statements if not follows_readers(x, workload)]
    place = _Place({x.name: {name: Window.whole(extent) for name, extent in x.axes} for x in leading})
    builder = _Builder(workload, machine)
    body, plain = builder.visit(mapping, place)
    names = dict.fromkeys((*workload.inputs, *workload.constants, *workload.outputs))
    unread = [workload.tensors[x] for x in workload.writers if x not in names and x not in builder.declared]
    if unread:
        body = (
            replace(body, buffers=(*body.buffers, *unread))
            if isinstance(body, Scope)
            else Scope((body,), tuple(unread))
        )
    return Built(Function(identifier(workload.name), tuple(workload.tensors[name] for name in names), body), plain)


class _Builder:
    def __init__(self, workload: Workload, machine: Machine | None) -> None:
        self._workload, self._machine = workload, machine
        self.declared: set[str] = set()

    def visit(self, spec: Spec, place: _Place) -> tuple[Node, Spec]:
        inside = set(operations(spec))
        place = replace(place, windows={name: x for name, x in place.windows.items() if name in inside})
        match spec:
            case TileSpec():
                return self._tile(spec, place)
            case ScopeSpec():
                return self._scope(spec, place)
        return self._operation(spec, place), spec

    def _name(self, dimension: str, ranges: Mapping[str, Interval]) -> str:
        stem = identifier(dimension, "i")
        stem += "_" * stem[-1].isdigit()
        count = 1
        while f"{stem}{count}" in ranges or f"{stem}{count}" in self._workload.tensors:
            count += 1
        return f"{stem}{count}"

    def _level(self, spec: TileSpec, place: _Place) -> tuple[int, str]:
        if self._machine is None:
            return 0, ""
        level = self._machine.level(spec.level, spec.where)
        if level < (place.level or 0):
            outer = self._machine.levels[place.level or 0].name
            raise TilewrightError(f"this tile of {spec.level} is inside one of {outer}, a deeper level", spec.where)
        return level, self._machine.levels[level].name

    def _tile(self, spec: TileSpec, place: _Place) -> tuple[Node, Spec]:
        level, level_name = self._level(spec, place)
        windows, ranges = {name: dict(own) for name, own in place.windows.items()}, dict(place.ranges)
        loops, plain, starting = [], [], {}
        for position, split in enumerate(spec.splits):
            dimension = split.dimension
            cut = [name for name in operations(spec) if dimension in windows.get(name, ())]
            window = windows[cut[-1]][dimension] if cut else Window.whole(1)
            if not cut:
                self._check_whole(split, spec)
            size = self._size(split, window.length, spec, position, cut[-1]) if cut else 1
            if size >= window.length:
                continue
            for name in windows:
                if windows[name].get(dimension) != window:
                    why = "covers another range of it" if name in cut else "has no such dimension"
                    remedy = f"Move the loop below the scope, or {name} out of it."
                    raise TilewrightError(
                        f"the loop over {dimension} is around {name}, which {why}", spec.where, remedy
                    )
            loop, inside = window.cut(self._name(dimension, ranges), size, ranges, split.binding)
            trips = -(-window.length // size)
            ranges[loop.name] = 0, trips - 1
            loops.append(loop)
            even = window.length % size == 0
            plain.append(Split(dimension, trips if even else None, None if even else size, split.binding))
            for name in cut:
                windows[name][dimension] = inside
                if dimension in self._workload.by_name[name].reduced and name not in place.started:
                    starting[name] = self._start(self._workload.by_name[name], place)
        started = place.started | starting.keys()
        body, inner = self.visit(spec.body, _Place(windows, level, ranges, place.origins, started))
        tile = Tile(tuple(loops), body, level_name, note=spec.where, bypass=spec.bypass, multicast=spec.multicast)
        matters = plain or spec.bypass or (not spec.spatial and any(isinstance(x, ScopeSpec) for x in walk(spec)))
        outer = replace(spec, level=level_name or spec.level, splits=tuple(plain), body=inner) if matters else inner
        return sequence(*starting.values(), tile), outer

    def _check_whole(self, split: Split, spec: TileSpec) -> None:
        """A loop over a dimension that only a fused producer has must leave it in one piece."""
        owner = next(x for name in operations(spec) if split.dimension in (x := self._workload.by_name[name]).extents)
        parts = -(-owner.extents[split.dimension] // split.size) if split.size else split.factor
        if parts != 1:
            reader = self._workload.readers[owner.target.buffer][0].name
            raise TilewrightError(
                f"the loop over {split.dimension} breaks the dependence of {reader} on {owner.target.buffer}: it "
                f"would run after each of {parts} parts of {owner.name}, and not after all of them",
                spec.where,
                f"Move the loop below the scope, into the tiles of {owner.name}.",
                DOCS,
            )

    def _size(self, split: Split, length: int, spec: TileSpec, position: int, statement: str) -> int:
        """A factor's parts are as long as the product of the factors inside it, as in Timeloop."""
        if split.size is not None:
            return split.size
        if not isinstance(split.factor, int):
            raise TilewrightError(f"the factor of {split.dimension} is unknown", spec.where, "Run 'map' to find it.")
        later = [*spec.splits[position + 1 :], *(x for tile in tiles_to(spec.body, statement) for x in tile.splits)]
        inner = [x.factor for x in later if x.dimension == split.dimension]
        known = [factor for factor in inner if isinstance(factor, int)]
        size = math.prod(known) if len(known) == len(inner) else -(-length // split.factor)
        if -(-length // size) != split.factor:
            raise self._coverage(statement, split.dimension, size * split.factor, length, spec.where)
        return size

    def _coverage(self, statement: str, dimension: str, covered: int, length: int, where: str) -> TilewrightError:
        gap = f"{length - covered:,} too few" if covered < length else f"{covered - length:,} too many"
        return TilewrightError(
            f"from here inward, the loops over {dimension} cover {covered:,} iterations and {statement} has "
            f"{length:,}: {gap}",
            where,
            "Change a factor. Only the last part of a dimension may be short.",
            DOCS,
        )

    def _windows(self, statement: Statement, place: _Place) -> Windows:
        if statement.name in place.windows:
            return place.windows[statement.name]
        return self._needed(statement, self._workload.readers[statement.target.buffer], place)

    def _needed(self, statement: Statement, readers: list[Statement], place: _Place) -> Windows:
        windows = {name: Window.whole(extent) for name, extent in statement.axes}
        if place.ranges:
            theirs = {reader: self._windows(reader, place) for reader in readers}
            for name, _, read in demands(statement, self._workload, readers):
                parts = [image(index, theirs[reader]) for reader, index in read]
                windows[name] = enclosing(parts, statement.extents[name], place.ranges)
        return windows

    def _scope(self, spec: ScopeSpec, place: _Place) -> tuple[Node, Spec]:
        workload = self._workload
        child_of = {name: position for position, child in enumerate(spec.children) for name in operations(child)}
        self._check_order(spec, child_of, place)
        tensors = declared_tensors(spec, workload)
        if stray := [name for name, _ in spec.holds if name not in tensors]:
            what = f"this scope cannot hold {stray[0]}, which does not pass between its children alone"
            raise TilewrightError(what, spec.where, docs=DOCS)
        windows, origins, buffers = dict(place.windows), dict(place.origins), list[Buffer]()
        for tensor in reversed(tensors):
            writer, buffer = workload.writers[tensor][0], workload.tensors[tensor]
            if writer.name not in windows:
                own = windows[writer.name] = self._windows(writer, replace(place, windows=windows))
                axes = {axis: own[name] for name, axis, _ in demands(writer, workload) if own[name].base.terms}
                origins[tensor] = tuple(axes[p].base if p in axes else affine(0) for p in range(len(buffer.shape)))
                buffer = replace(
                    buffer, shape=tuple(axes[p].length if p in axes else n for p, n in enumerate(buffer.shape))
                )
            buffers.insert(0, self._placed(buffer, spec, child_of, place))
        self.declared.update(tensors)
        parts = [self.visit(child, replace(place, windows=windows, origins=origins)) for child in spec.children]
        timing = spec.timing if len(parts) > 1 else "sequence"
        children = tuple(node for node, _ in parts)
        scope = Scope(
            children, tuple(buffers), None, timing, spec.storage, note=spec.where, synchronized=spec.synchronized
        )
        main = self._machine.levels[0].name if self._machine and place.level is None else ""
        holds = tuple((x.name, x.level) for x in buffers if x.level != main) if self._machine else spec.holds
        return scope, replace(spec, children=tuple(plain for _, plain in parts), holds=holds)

    def _placed(self, buffer: Buffer, spec: ScopeSpec, child_of: Mapping[str, int], place: _Place) -> Buffer:
        if self._machine is None:
            return buffer
        workload = self._workload
        home = home_level(spec, buffer.name, place.level, workload, self._machine)
        stages = [child_of[x.name] for x in (*workload.writers[buffer.name], *workload.readers[buffer.name])]
        # A pipeline has an iteration in each stage, and each needs its own copy.
        copies = max(stages) - min(stages) + 1 if spec.timing == "pipeline" and place.ranges else 1
        return replace(buffer, level=self._machine.levels[home].name, copies=copies)

    def _check_order(self, spec: ScopeSpec, child_of: Mapping[str, int], place: _Place) -> None:
        for name, position in child_of.items():
            writer = self._workload.by_name[name]
            tensor = writer.target.buffer
            readers = [x for x in self._workload.readers[tensor] if child_of.get(x.name, position) != position]
            for reader in readers:
                broken = f"this scope breaks the dependence of {reader.name} on {tensor}"
                if spec.timing == "parallel":
                    what = f"{broken}: it runs at the same time as {name}, which writes that"
                    raise TilewrightError(what, spec.where, "Make the scope sequential or pipelined.", DOCS)
                if child_of[reader.name] < position:
                    what = f"{broken}: it runs before {name}, which writes that"
                    raise TilewrightError(what, spec.where, f"Put {name} first.", DOCS)
                if name in place.windows:
                    needed = self._needed(writer, [reader], place)
                    for dimension, window in place.windows[name].items():
                        if not window.contains(needed[dimension], place.ranges):
                            raise TilewrightError(
                                f"{broken}: it needs {needed[dimension].length:,} iterations of {dimension} from "
                                f"{name}, which has done another {window.length:,} by then",
                                spec.where,
                                f"Move the loops over {dimension} below the scope.",
                                DOCS,
                            )

    def _local(self, load: Load, place: _Place) -> Load:
        origin = place.origins.get(load.buffer, (affine(0),) * len(load.indices))
        indices = (
            simplify(index - first, place.ranges) if isinstance(index, Affine) else index
            for index, first in zip(load.indices, origin, strict=True)
        )
        return replace(load, indices=tuple(indices))

    def _assign(self, statement: Statement, value: Expr, combiner: str, place: _Place, names: list[str]) -> Node:
        """The assignment, inside loops over whatever is left of the dimensions in `names`."""
        windows, ranges, loops = dict(place.windows[statement.name]), dict(place.ranges), list[Loop]()
        for name in names:
            if (window := windows[name]).length > 1 or window.lows or window.highs:
                loop, windows[name] = window.cut(self._name(name, ranges), 1, ranges)
                ranges[loop.name] = 0, window.length - 1
                loops.append(loop)
        values = {name: window.base for name, window in windows.items()}
        target = scalar.substitute(statement.target, values)
        assert isinstance(target, Load)
        assign = Assign(
            target,
            scalar.substitute(value, values),
            combiner,
            statement.name,
            (),
            statement.float_mode,
            statement.origin,
        )
        if value is statement.value:
            assign = replace(assign, instance=tuple(values.values()))
        inside = replace(place, ranges=ranges)
        return nest(loops, map_loads(assign, lambda load: self._local(load, inside)))

    def _start(self, statement: Statement, place: _Place) -> Node:
        names = [name for name, _ in statement.axes if name in scalar.variables(statement.target)]
        return self._assign(statement, identity(statement.combiner, statement.target.dtype), "", place, names)

    def _operation(self, spec: OpSpec, place: _Place) -> Node:
        statement = self._workload.by_name[spec.name]
        if statement.fixed is not None:
            return statement.fixed
        for name, window in place.windows[spec.name].items():
            if window.length > 1:
                raise self._coverage(spec.name, name, 1, window.length, spec.where)
        step = self._assign(statement, statement.value, statement.combiner, place, list(statement.extents))
        return (
            sequence(self._start(statement, place), step)
            if statement.combiner and spec.name not in place.started
            else step
        )
