"""Counts what each level of a machine holds and moves while a tree runs.

A level's tile of a tensor is what one instance touches under the outermost node that is at that level or deeper. The
next level out that holds the tensor serves it. `docs/simulation.md` gives the rules.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tilewright.cost.outline import Outline, Use, divided_level, functions_of, label_of
from tilewright.cost.sparsity import Computes, Effect, SparseStatement
from tilewright.cost.tally import Swept, UnitLoops, iterations, tally
from tilewright.cost.timing import Computation, Group, Holder, Loads, Stage, Stream, word_bytes
from tilewright.cost.uses import (
    by_tensor,
    crosses,
    empties,
    first_touches,
    instance_count,
    sharing_names,
    slots,
    spatial_names,
    step_count,
)
from tilewright.cost.walk import Links, advances, is_regular, links
from tilewright.hardware.machine import Machine
from tilewright.tree.nodes import Buffer, Scope


@dataclass(frozen=True, slots=True)
class Rules:
    counting: Literal["exact", "timeloop"] = "exact"
    roofline: bool = False
    """Whether cycles are just the largest of the arithmetic's and each level's, as in Timeloop."""
    fills_zeros: bool = False
    """Whether the first tile of a sum counts as a fill, as in Timeloop v3."""
    walks: bool = False
    """Whether overlaps, and transfers between neighbouring units, are those that Timeloop's walk finds."""
    unlinked: tuple[tuple[str, str], ...] = ()
    """The levels whose arrays pass a tensor to no neighbour, each with that tensor."""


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
    sparse: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """For all instances: the dense, gated and skipped words, the bits of metadata, and the words that are coded."""
    fragments: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """For each action, the words by which compressed tiles fall short of whole accesses."""
    carried: dict[bool, float] = field(default_factory=lambda: defaultdict(float))
    """The bytes over one instance's ports, by whether they are written."""


@dataclass(frozen=True, slots=True)
class Held:
    """The bytes that one instance of a level holds at its fullest, by tensor, and the node at which it does."""

    tiles: tuple[tuple[str, float], ...] = ()
    where: str = ""
    metadata: float = 0
    """The bytes in a store of its own."""

    @property
    def bytes(self) -> float:
        return sum(size for _, size in self.tiles)

    def __add__(self, other: Held) -> Held:
        return Held(self.tiles + other.tiles, self.where or other.where, self.metadata + other.metadata)


class LevelCounts:
    """The counts of one tree: `entries` by level and tensor, `held` by level, and `stage` to be timed."""

    def __init__(self, root: Outline, machine: Machine, rules: Rules) -> None:
        self._root, self._machine, self._rules = root, machine, rules
        self._boxes = rules.counting == "timeloop"
        self.entries: dict[tuple[int, str], Entry] = {}
        self.computes: dict[str, list[Computes]] = defaultdict(list)
        self._effects: dict[tuple[Use, int], Effect] = {}
        self._forwarded: set[Use] = set()
        self.stage, self.held = self._visit(root, 0, ())
        local = {b.name for site in root.walk() if isinstance(site.node, Scope) for b in site.node.buffers}
        for name, uses in by_tensor(root.uses).items():
            self._entry(0, uses[0])
            if name not in local:
                home = uses[0].levels[0]
                self.held[home] += self._held(home, uses[0], self._at_home(uses, home, True), 1, root.where)

    def _entry(self, level: int, use: Use) -> Entry:
        return self.entries.setdefault((level, use.tensor.name), Entry(use.tensor))

    def _bytes(self, level: int, use: Use, words: float) -> float:
        return words * word_bytes(self._machine.levels[level], use.tensor)

    def _held(self, level: int, use: Use, words: int, copies: int, where: str) -> Held:
        """The room that a tile of `words` elements takes."""
        effect, metadata, entry = self._effects.get((use, level)), 0.0, self._entry(level, use)
        if effect and effect.tile:
            share = words / effect.tile.elements
            words, metadata = math.ceil(effect.tile.room * share), effect.tile.metadata_room * share * copies
        entry.capacity = max(entry.capacity, words)
        size, sparsity = copies * self._bytes(level, use, words), self._machine.levels[level].sparsity
        if sparsity and sparsity.metadata_size is not None:
            return Held(((use.tensor.name, size),), where, metadata)
        return Held(((use.tensor.name, size + metadata),), where)

    def _count(self, level: int, use: Use, action: str, words: int, loads: Loads, reason: str) -> int:
        """`words` is for dense tensors. Returns those that really move."""
        instances = instance_count(use.loops, level)
        entry = self._entry(level, use)
        entry.instances = max(entry.instances, instances)
        if words <= 0:
            return 0
        each = words / instances
        carried = self._bytes(level, use, each)
        if effect := self._effects.get((use, level)):
            counts, active = effect.split(action, each, use.accumulated), instances * effect.active
            for key in counts.keys() - {action}:
                entry.sparse[key] += counts[key] * (instances if key.startswith("dense") else active)
            dense, each, words = words, counts[action], round(counts[action] * active)
            entry.fragments[action] += words * (effect.tile.fragmentation - 1 if effect.tile else 0)
            carried = self._carried(level, use, action, counts)
            reason += f", which is {dense:,} before zeros are left out" if words != dense else ""
        entry.total[action] += words
        entry.mean[action] += each
        entry.by_statement[use.statement][action] += words
        entry.reasons.append(f"{words:,} {action} for {use.statement}: {reason}")
        port = level, action != "reads"
        loads[port] = loads.get(port, 0) + carried
        entry.carried[port[1]] += carried
        return words

    def _carried(self, level: int, use: Use, action: str, counts: Mapping[str, float]) -> float:
        """The bytes that take a port's time: those that are gated too, and whole words of metadata."""
        words, bits = (counts.get(key, 0) + counts.get(f"gated_{key}", 0) for key in (action, f"metadata_{action}"))
        return self._bytes(level, use, words + bits // self._bytes(level, use, 8))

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
            for uses in slots(site, level):
                stream, words = self._stream(uses, site, level, scopes)
                copies = 2 if self._machine.levels[level].double_buffered else 1
                held[level] = self._held(level, uses[0], words, copies, site.where) + held[level]
                streams.append(stream)
                if not uses[0].written:
                    restarts = max(restarts, step_count(site.loops[: uses[0].declared]))
            fetched = [use for use in site.uses if use in self._forwarded and use.levels[0] == level]
            streams += [self._forward(use) for use in fetched]
            stage = Holder(level, streams, step_count(site.loops), stage, restarts) if streams else stage
        return stage, held

    def _work(self, site: Outline) -> Computation:
        total = iterations(site.loops).total
        computes = Computes(total, total)
        if self._machine.target.exploits_zeros and site.uses:
            statement = SparseStatement(site, self._machine, self._boxes)
            computes = statement.computes(total)
            self._effects |= statement.effects
        self.computes[label_of(site.node)].append(computes)
        streams = []
        for use in site.uses:
            loads: Loads = {}
            spread, merged = spatial_names(use.loops), sharing_names(use, use.loops, use.levels[-1])
            words = tally(use.loops, [Swept(use.subscripts, ())], spread, merged).total
            self._serve([use], len(self._machine.levels), words, total, loads, f"one for each of {total:,} statements")
            streams.append(Stream(loads))
        cycles = iterations(site.loops, True).total * self._machine.cycles_of(functions_of(site.node))
        return Computation(cycles * ((computes.done + computes.gated) / max(total, 1)), streams)

    def _serve(self, uses: Sequence[Use], child: int, words: int, wanted: int, loads: Loads, reason: str) -> int:
        """Counts the `words` that carry the `wanted` ones to `child`, at the level outside it. Returns the updates."""
        use = uses[0]
        parent = max(level for level in use.levels if level < child)
        if words != wanted:
            reason += f", with {wanted / max(words, 1):.3g} instances sharing each"
        linked = round(words * math.prod(self._links(use, level).served for level in range(parent, child)))
        if linked != words:
            words, reason = linked, f"{reason}, less {words - linked:,} that units take from their neighbours"
        if not use.written:
            self._count(parent, use, "reads", words, loads, reason)
        elif use.accumulated:
            fresh = first_touches(use, parent)
            self._count(parent, use, "reads", words - fresh, loads, f"{reason}, less {fresh:,} sums that start there")
        return self._count(parent, use, "updates", words, loads, reason) if any(x.written for x in uses) else 0

    def _links(self, use: Use, level: int) -> Links:
        is_linked = (
            self._rules.walks and (self._machine.levels[level].name, use.tensor.name) not in self._rules.unlinked
        )
        return links(use, level, self._machine) if is_linked else Links()

    def _stream(self, uses: Sequence[Use], site: Outline, level: int, scopes: Sequence[Outline]) -> tuple[Stream, int]:
        use, outer = uses[0], site.loops
        parent = use.levels[use.levels.index(level) - 1]
        reset = max([use.declared, *(len(scope.loops) for scope in scopes if empties(scope, use.tensor.name))])
        arrivals, largest, reason = self._arrivals(uses, outer, reset, frozenset())
        merged = sharing_names(use, outer, parent)
        served = self._arrivals(uses, outer, reset, merged)[0] if merged else arrivals
        loads: Loads = {}
        fills, why = arrivals, reason
        if use.written and not (use.accumulated and self._rules.fills_zeros):
            fresh = first_touches(use, level) if use.accumulated else arrivals
            fills, why = arrivals - fresh, f"{reason}, less {fresh:,} sums that start here"
        if passed := self._links(use, level - 1).passed:
            # Timeloop divides what one array passes on among the instances of every array.
            arrays, instances = instance_count(use.loops, level - 1), instance_count(use.loops, level)
            self._count(level, use, "reads", passed // instances * instances, loads, "it passes them to a neighbour")
            fills += passed // instances * instances - passed * arrays
        filled = self._count(level, use, "fills", fills, loads, why)
        name = self._machine.levels[level].name
        reason = f"the {arrivals:,} words that pass through {name} ({reason})"
        updated = self._serve(uses, level, served, arrivals, loads, reason)
        if (use, level) in self._effects:
            inside, outside = (self._effects[use, x].is_compressed for x in (level, parent))
            if outside and not inside:
                self._entry(level, use).sparse["decompressed"] += filled
                self._entry(level, use).sparse["compressed"] += updated
        moving = {name for index in use.subscripts for name in index.variables}
        last = max([reset, *(p + 1 for p, loop in enumerate(outer) if loop.name in moving and not loop.binding)])
        return Stream(loads, step_count(outer[:last]), self._machine.levels[parent].latency), largest

    def _arrivals(
        self, uses: Sequence[Use], outer: UnitLoops, reset: int, merged: frozenset[str]
    ) -> tuple[int, int, str]:
        """The words that the tiles bring in, the size of the largest tile, and how that comes about."""
        reaches = [Swept(use.subscripts, use.loops[len(outer) :]) for use in uses]
        sums = tally(outer, reaches, spatial_names(outer), merged, self._boxes)
        kept = sums.kept
        if self._rules.walks and len(uses) == 1 and is_regular(uses[0]):
            sequences = sums.total // max(1, sums.largest * step_count(outer))
            kept = tuple(sequences * x.times * x.kept for x in advances(uses[0], len(outer)))
        elif self._boxes and len(kept) > 1:
            kept = (*tally(outer, reaches, spatial_names(outer), merged, True, whole=True).kept[:-1], kept[-1])
        steps = [(position, loop) for position, loop in enumerate(outer) if not loop.binding]
        credits = [(loop, words) for (position, loop), words in zip(steps, kept, strict=True) if position >= reset]
        reason = f"{iterations(outer).total:,} tiles of up to {sums.largest:,} make {sums.total:,}"
        reason += "".join(f", less {words:,} kept as {loop.name} advances" for loop, words in credits if words)
        return sums.total - sum(words for _, words in credits), sums.largest, reason

    def _visit_scope(self, site: Outline, scopes: tuple[Outline, ...]) -> tuple[Stage, list[Held]]:
        scope, depth = site.node, len(self._machine.levels)
        assert isinstance(scope, Scope)
        divided = divided_level(site, self._machine) if scope.timing != "sequence" else depth
        named = by_tensor(site.uses)
        local = [named[buffer.name] for buffer in scope.buffers if buffer.name in named]
        for uses in local:
            self._forwarded.update(use for use in uses if not use.written and crosses(use, uses, divided))
        visited = [self._visit(child, site.level, (*scopes, site)) for child in site.children]
        parts = [held for _, held in visited]
        in_turn, is_root = scope.timing == "sequence" and scope.storage == "handed", site is self._root
        for uses in local:
            home = uses[0].levels[0]
            tile = self._held(home, uses[0], self._at_home(uses, home, is_root), uses[0].tensor.copies, site.where)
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
        return Group(scope.timing, [x for x, _ in visited], step_count(site.loops), scope.synchronized, divided), held

    def _at_home(self, uses: Sequence[Use], home: int, is_root: bool) -> int:
        """The elements of a tensor in one instance of the level that it never leaves."""
        if is_root and home and self._machine.levels[home].instances == 1:
            # A tensor that stays on chip between groups is stored whole, and without its readers' padding.
            return math.prod(uses[0].tensor.shape)
        words = 0
        for statement in {use.loops for use in uses}:
            own = [use for use in uses if use.loops == statement and len(use.subscripts) == len(uses[0].subscripts)]
            outer = statement[: uses[0].declared]
            spread = {loop.name for loop in statement if loop.binding and (loop.level < home or loop in outer)}
            reaches = [Swept(use.subscripts, statement[len(outer) :]) for use in own]
            if reaches:
                side_by_side = instance_count(outer, len(self._machine.levels)) // instance_count(outer, home)
                words = max(words, tally(outer, reaches, spread, boxes=self._boxes).largest * side_by_side)
        return words

    def _forward(self, use: Use) -> Stream:
        loads: Loads = {}
        words, home = first_touches(use, use.levels[0]), use.levels[0]
        reason = "it is passed between instances, since it is made and used on different ones"
        self._count(home, use, "reads", words, loads, reason)
        self._count(home, use, "fills", words, loads, reason)
        return Stream(loads, step_count(use.loops[: use.declared]))
