"""Counts what each level of a machine holds and moves while a tree runs.

A level's tile of a tensor is what one instance touches under the outermost node that is at that level or deeper. The
next level out that holds the tensor serves it. `docs/simulation.md` gives the rules.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tilewright.cost.outline import Outline, Use, divided_level, functions_of, label_of
from tilewright.cost.tally import Swept, UnitLoops, extents, iterations, tally
from tilewright.cost.timing import Computation, Group, Holder, Loads, Stage, Stream, word_bytes
from tilewright.hardware.machine import Machine
from tilewright.tree.nodes import Buffer, Scope


@dataclass(frozen=True, slots=True)
class Rules:
    counting: Literal["exact", "timeloop"] = "exact"
    roofline: bool = False
    """Whether cycles are just the largest of the arithmetic's and each level's, as in Timeloop."""
    fills_zeros: bool = False
    """Whether the first tile of a sum counts as a fill, as in Timeloop v3."""


@dataclass(slots=True)
class Entry:
    """One tensor at one level, in words. The counts are for all instances, and `mean` has them for one."""

    tensor: Buffer
    total: dict[str, int] = field(default_factory=lambda: dict.fromkeys(("reads", "fills", "updates"), 0))
    mean: dict[str, float] = field(default_factory=lambda: dict.fromkeys(("reads", "fills", "updates"), 0))
    capacity: int = 0
    instances: int = 0
    reasons: list[str] = field(default_factory=list)
    by_statement: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))


@dataclass(frozen=True, slots=True)
class Held:
    """The bytes that one instance of a level holds at its fullest, by tensor, and the node at which it does."""

    tiles: tuple[tuple[str, float], ...] = ()
    where: str = ""

    @property
    def bytes(self) -> float:
        return sum(size for _, size in self.tiles)

    def __add__(self, other: Held) -> Held:
        return Held(self.tiles + other.tiles, self.where or other.where)


class LevelCounts:
    """The counts of one tree: `entries` by level and tensor, `held` by level, and `stage` to be timed."""

    def __init__(self, root: Outline, machine: Machine, rules: Rules) -> None:
        self._machine, self._rules = machine, rules
        self._boxes = rules.counting == "timeloop"
        self.entries: dict[tuple[int, str], Entry] = {}
        self.computes: dict[str, int] = defaultdict(int)
        self._forwarded: set[Use] = set()
        self.stage, self.held = self._visit(root, 0, ())
        local = {b.name for site in root.walk() if isinstance(site.node, Scope) for b in site.node.buffers}
        for name, uses in _by_tensor(root.uses).items():
            self._entry(0, uses[0])
            if name not in local:
                home = uses[0].levels[0]
                self.held[home] += Held(((name, self._at_home(uses, home)),), root.where)

    def _entry(self, level: int, use: Use) -> Entry:
        return self.entries.setdefault((level, use.tensor.name), Entry(use.tensor))

    def _bytes(self, level: int, use: Use, words: float) -> float:
        return words * word_bytes(self._machine.levels[level], use.tensor)

    def _count(self, level: int, use: Use, action: str, words: int, loads: Loads, reason: str) -> None:
        instances = _instances(use.loops, level)
        entry = self._entry(level, use)
        entry.instances = max(entry.instances, instances)
        if words > 0:
            entry.total[action] += words
            entry.by_statement[use.statement][action] += words
            entry.mean[action] += words / instances
            entry.reasons.append(f"{words:,} {action} for {use.statement}: {reason}")
            port = level, action != "reads"
            loads[port] = loads.get(port, 0) + self._bytes(level, use, words / instances)

    def _visit(self, site: Outline, entered: int, scopes: tuple[Outline, ...]) -> tuple[Stage, list[Held]]:
        """`entered` is the deepest level whose tiles are already fixed by a node outside this one."""
        depth = len(self._machine.levels)
        if isinstance(site.node, Scope):
            stage, held = self._visit_scope(site, scopes)
        elif site.children:
            stage, held = self._visit(site.children[0], site.level, scopes)
        else:
            stage, held = self._work(site), [Held()] * depth
        for level in reversed(range(entered + 1, min(site.level + 1, depth))):
            streams, restarts = [], 1
            for uses in _slots(site, level):
                stream, words = self._stream(uses, site, level, scopes)
                copies = 2 if self._machine.levels[level].double_buffered else 1
                held[level] = (
                    Held(((uses[0].tensor.name, copies * self._bytes(level, uses[0], words)),), site.where)
                    + held[level]
                )
                streams.append(stream)
                if not uses[0].written:
                    restarts = max(restarts, _steps(site.loops[: uses[0].declared]))
            fetched = [use for use in site.uses if use in self._forwarded and use.levels[0] == level]
            streams += [self._forward(use) for use in fetched]
            stage = Holder(level, streams, _steps(site.loops), stage, restarts) if streams else stage
        return stage, held

    def _work(self, site: Outline) -> Computation:
        self.computes[label_of(site.node)] += iterations(site.loops).total
        streams = []
        for use in site.uses:
            loads: Loads = {}
            spread, merged = _spatial(use.loops), _merged(use, use.loops, use.levels[-1])
            words = tally(use.loops, [Swept(use.subscripts, ())], spread, merged).total
            reason = f"one for each of {iterations(site.loops).total:,} statements"
            self._serve([use], use.levels[-1], words, iterations(site.loops).total, loads, reason)
            streams.append(Stream(loads))
        return Computation(
            iterations(site.loops, True).total * self._machine.cycles_of(functions_of(site.node)), streams
        )

    def _serve(self, uses: Sequence[Use], parent: int, words: int, wanted: int, loads: Loads, reason: str) -> None:
        """Counts at `parent` the `words` that carry the `wanted` ones to the instances inside it."""
        if words != wanted:
            reason += f", with {wanted / max(words, 1):.3g} instances sharing each"
        use = uses[0]
        if not use.written:
            self._count(parent, use, "reads", words, loads, reason)
        elif use.accumulated:
            fresh = _first_touches(use, parent)
            self._count(parent, use, "reads", words - fresh, loads, f"{reason}, less {fresh:,} sums that start there")
        if any(use.written for use in uses):
            self._count(parent, use, "updates", words, loads, reason)

    def _stream(self, uses: Sequence[Use], site: Outline, level: int, scopes: Sequence[Outline]) -> tuple[Stream, int]:
        use, outer = uses[0], site.loops
        parent = use.levels[use.levels.index(level) - 1]
        reset = max([use.declared, *(len(scope.loops) for scope in scopes if _empties(scope, use.tensor.name))])
        arrivals, largest, reason = self._arrivals(uses, outer, reset, frozenset())
        merged = _merged(use, outer, parent)
        served = self._arrivals(uses, outer, reset, merged)[0] if merged else arrivals
        loads: Loads = {}
        if not use.written or (use.accumulated and self._rules.fills_zeros):
            self._count(level, use, "fills", arrivals, loads, reason)
        else:
            fresh = _first_touches(use, level) if use.accumulated else arrivals
            self._count(level, use, "fills", arrivals - fresh, loads, f"{reason}, less {fresh:,} sums that start here")
        name = self._machine.levels[level].name
        self._serve(
            uses, parent, served, arrivals, loads, f"the {arrivals:,} words that pass through {name} ({reason})"
        )
        entry = self._entry(level, use)
        entry.capacity = max(entry.capacity, largest)
        moving = {name for index in use.subscripts for name in index.variables}
        last = max([reset, *(p + 1 for p, loop in enumerate(outer) if loop.name in moving and not loop.binding)])
        return Stream(loads, _steps(outer[:last]), self._machine.levels[parent].latency), largest

    def _arrivals(
        self, uses: Sequence[Use], outer: UnitLoops, reset: int, merged: frozenset[str]
    ) -> tuple[int, int, str]:
        """The words that the tiles bring in, the size of the largest tile, and how that comes about."""
        reaches = [Swept(use.subscripts, use.loops[len(outer) :]) for use in uses]
        sums = tally(outer, reaches, _spatial(outer), merged, self._boxes)
        kept = sums.kept
        if self._boxes and len(kept) > 1:
            kept = (*tally(outer, reaches, _spatial(outer), merged, True, whole=True).kept[:-1], kept[-1])
        steps = [(position, loop) for position, loop in enumerate(outer) if not loop.binding]
        credits = [(loop, words) for (position, loop), words in zip(steps, kept, strict=True) if position >= reset]
        reason = f"{iterations(outer).total:,} tiles of up to {sums.largest:,} make {sums.total:,}"
        reason += "".join(f", less {words:,} kept as {loop.name} advances" for loop, words in credits if words)
        return sums.total - sum(words for _, words in credits), sums.largest, reason

    def _visit_scope(self, site: Outline, scopes: tuple[Outline, ...]) -> tuple[Stage, list[Held]]:
        scope, depth = site.node, len(self._machine.levels)
        assert isinstance(scope, Scope)
        divided = divided_level(site, self._machine) if scope.timing != "sequence" else depth
        by_tensor = _by_tensor(site.uses)
        local = [by_tensor[buffer.name] for buffer in scope.buffers if buffer.name in by_tensor]
        for uses in local:
            self._forwarded.update(use for use in uses if not use.written and _crosses(use, uses, divided))
        visited = [self._visit(child, site.level, (*scopes, site)) for child in site.children]
        parts = [held for _, held in visited]
        in_turn = scope.timing == "sequence" and scope.storage == "handed"
        for uses in local:
            home = uses[0].levels[0]
            tile = Held(((uses[0].tensor.name, self._at_home(uses, home) * uses[0].tensor.copies),), site.where)
            users = [p for p, child in enumerate(site.children) if any(use in uses for use in child.uses)]
            if not in_turn:
                users = users[:1] if home < divided else users[-1:]
            for position in range(users[0], users[-1] + 1):
                parts[position][home] += tile
        held = [
            max((part[level] for part in parts), key=lambda part: part.bytes, default=Held())
            if in_turn or level >= divided
            else sum((part[level] for part in parts), Held(where=site.where))
            for level in range(depth)
        ]
        return Group(scope.timing, [x for x, _ in visited], _steps(site.loops), scope.synchronized, divided), held

    def _at_home(self, uses: Sequence[Use], home: int) -> float:
        """The bytes of a tensor in one instance of the level that it never leaves."""
        words = 0
        for statement in {use.loops for use in uses}:
            own = [use for use in uses if use.loops == statement and len(use.subscripts) == len(uses[0].subscripts)]
            outer = statement[: uses[0].declared]
            spread = {loop.name for loop in statement if loop.binding and (loop.level < home or loop in outer)}
            reaches = [Swept(use.subscripts, statement[len(outer) :]) for use in own]
            if reaches:
                side_by_side = _instances(outer, len(self._machine.levels)) // _instances(outer, home)
                words = max(words, tally(outer, reaches, spread, boxes=self._boxes).largest * side_by_side)
        entry = self._entry(home, uses[0])
        entry.capacity = max(entry.capacity, words)
        return self._bytes(home, uses[0], words)

    def _forward(self, use: Use) -> Stream:
        loads: Loads = {}
        words, home = _first_touches(use, use.levels[0]), use.levels[0]
        reason = "it is passed between instances, since it is made and used on different ones"
        self._count(home, use, "reads", words, loads, reason)
        self._count(home, use, "fills", words, loads, reason)
        return Stream(loads, _steps(use.loops[: use.declared]))


def _by_tensor(uses: Sequence[Use]) -> dict[str, list[Use]]:
    found: dict[str, list[Use]] = {}
    for use in uses:
        found.setdefault(use.tensor.name, []).append(use)
    return found


def _slots(site: Outline, level: int) -> list[list[Use]]:
    """The uses that share each tile: those of one tensor that move alike with the outer loops."""
    slots: dict[object, list[Use]] = {}
    for use in site.uses:
        if level in use.levels[1:]:
            strides = tuple(tuple(index.coefficient(loop.name) for loop in site.loops) for index in use.subscripts)
            slots.setdefault((use.tensor.name, use.levels[: use.levels.index(level)], strides), []).append(use)
    return list(slots.values())


def _spatial(loops: UnitLoops) -> frozenset[str]:
    return frozenset(loop.name for loop in loops if loop.binding)


def _merged(use: Use, outer: UnitLoops, parent: int) -> frozenset[str]:
    return use.shareable.intersection(loop.name for loop in outer if loop.level >= parent)


def _steps(loops: UnitLoops) -> int:
    return max(1, iterations(loops, True).total)


def _instances(loops: UnitLoops, level: int) -> int:
    """How many instances of `level` the loops keep busy."""
    last = max((p + 1 for p, loop in enumerate(loops) if loop.binding and loop.level < level), default=0)
    return max(1, iterations(loops[:last]).instances)


def _empties(scope: Outline, tensor: str) -> bool:
    """Whether a tile under `scope` is lost between its iterations: handed on, or out of date."""
    assert isinstance(scope.node, Scope)
    if len(scope.children) > 1 and scope.node.storage == "handed":
        return True
    users = [child for child in scope.children if any(use.tensor.name == tensor for use in child.uses)]
    return len(users) > 1 and any(use.written and use.tensor.name == tensor for use in scope.uses)


def _first_touches(use: Use, level: int) -> int:
    """The distinct elements that each instance of `level` touches, summed over the instances."""
    outer, inner = use.loops[: use.declared], use.loops[use.declared :]
    spread = {loop.name for loop in use.loops if loop.binding and (loop.level < level or loop in outer)}
    if _is_injective(use, inner):
        # Counting the iterations gives the same, and does not have to list the gaps that other instances fill.
        moving = {name for index in use.subscripts for name in index.variables}
        counted = tuple(loop for loop in inner if loop.name in moving)
        if all(x.start.variables | x.stop.variables <= moving | {y.name for y in outer} for x in counted):
            rest = tuple(loop for loop in inner if loop.name not in moving)
            return tally((*outer, *counted), [Swept((), rest)], spread).total
    return tally(outer, [Swept(use.subscripts, inner)], spread).total


def _is_injective(use: Use, inner: UnitLoops) -> bool:
    ranges, names = extents(use.loops), {loop.name for loop in inner}
    for index in use.subscripts:
        spanned = 1
        for stride, name in sorted((abs(c), str(name)) for name, c in index.terms if name in names):
            if stride < spanned:
                return False
            spanned += stride * (ranges[name][1] - ranges[name][0])
    return True


def _crosses(reader: Use, uses: Sequence[Use], divided: int) -> bool:
    """Whether a tensor that stays at one level is read on other instances of it than those that wrote it."""
    home = reader.levels[0]

    def placement(use: Use) -> list[object]:
        ranges = extents(use.loops)
        return [
            (loop.level, loop.binding, ranges[loop.name], [index.coefficient(loop.name) for index in use.subscripts])
            for loop in use.loops[use.declared :]
            if loop.binding and loop.level < home
        ]

    if home >= divided:
        return True
    return any(
        placement(use) != placement(reader)
        or bool(placement(use) and _first_touches(use, home) != _first_touches(reader, home))
        for use in uses
        if use.written
    )
