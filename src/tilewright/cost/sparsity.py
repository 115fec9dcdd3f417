"""Turns a statement's dense counts into those of hardware that exploits zeros, as Sparseloop does.

A format leaves out the accesses to a tensor's own zeros. Gating and skipping leave out those that would meet another
tensor's zeros, and all that follows from them further in. The counts are expected values.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.core.scalar import Apply, Cast, Const, Expr, Holds, Load, Select
from tilewright.cost.dimensions import Direction, Factor, Footprint, factored, sizes_of
from tilewright.cost.formats import Stored, Tiers, stored, tiers_of
from tilewright.cost.outline import Outline, Use
from tilewright.cost.timing import word_bytes
from tilewright.hardware.machine import ROLES, Machine, role_of
from tilewright.hardware.sparsity import ACTIONS, CODING, STATES, Sparsity
from tilewright.hardware.target import Arithmetic, Memory
from tilewright.tree.nodes import Assign


@dataclass(frozen=True, slots=True)
class Effect:
    """What zeros do to one use of a tensor at one level."""

    tile: Stored | None = None
    """None if the level has no format for it."""
    is_compressed: bool = False
    active: float = 1
    """The share of the instances that are sent a tile. The counts are for one of those."""
    before: float = 0
    """The share of the accesses that a level further out has already left out."""
    saved: float = 0
    """The share of the rest that this level leaves out."""
    state: str = ""
    """`gated_` or `skipped_`."""
    sent_ranks: int = 0
    """How many of the inner ranks of metadata go with each access."""

    def split(self, action: str, words: float, is_sum: bool) -> Mapping[str, float]:
        """Divides one instance's dense `words` among the states. Metadata is in bits."""
        counts = defaultdict(float, {f"dense_{action}": words})
        saved, left = 0 if action == "fills" else self.saved, words
        if self.tile:
            left -= math.floor(left * (1 - min(1, self.tile.nonzeros / self.active / self.tile.elements)))
            for rank, entries, bits in self.tile.metadata:
                moved = math.ceil(entries / self.active * (words / self.tile.elements) * (1 - 1e-12))
                moved -= math.floor(moved * self.before)
                spared = math.floor(moved * saved) if rank < self.sent_ranks else 0
                counts[f"metadata_{action}"] += (moved - spared) * bits
                counts[f"{self.state}metadata_{action}"] += spared * bits
        left -= math.floor(left * self.before)
        # Rounding a sum's spared reads up keeps them from outnumbering its updates.
        spared = math.ceil(min(left, left * saved)) if is_sum and action == "reads" else math.floor(left * saved)
        counts[action] += max(0, left - spared)
        counts[f"{self.state}{action}"] += spared
        return counts


class Computes(NamedTuple):
    dense: int
    done: int
    gated: int = 0
    skipped: int = 0
    """Those that the arithmetic itself skips. It never sees the rest."""

    def energy(self, unit: Arithmetic) -> float:
        return self.done * (unit.energy or 0) + self.gated * unit.gated_energy + self.skipped * unit.skipped_energy


def multiplied(value: Expr) -> set[str]:
    """The tensors whose zeros make `value` zero. An integer's zero point counts as its zero."""
    match value:
        case Load(buffer):
            return {buffer}
        case Apply("mul", parts):
            return {name for part in parts for name in multiplied(part)}
        case Cast(inner) | Select(Holds(), inner, Const()):
            return multiplied(inner)
        case Apply("sub" | "add", (inner, Const())) if not value.dtype.is_float:
            return multiplied(inner)
    return set()


def is_called(name: str, tensor: str, roles: Mapping[str, str]) -> bool:
    """Whether a target's `name` stands for one of a statement's tensors, which have `roles`."""
    if name in roles:
        return name == tensor
    return name.lower() == (tensor.lower() if tensor.lower() in ROLES else roles[tensor])


class SparseStatement:
    """The `effects` for each use of one statement and each level that holds it, and what is left to compute."""

    def __init__(self, site: Outline, machine: Machine, as_timeloop: bool) -> None:
        self._machine, self._as_timeloop = machine, as_timeloop
        self._factors, self._operands = factored(site.uses)
        node, read = site.node, [use.tensor.name for use in site.uses if not use.written]
        written = next((use.tensor.name for use in site.uses if use.written), "")
        self._roles = {use.tensor.name: role_of(use.tensor.name, written, read) for use in site.uses}
        product = multiplied(node.value) if isinstance(node, Assign) and node.combiner == "add" else set()
        self._multiplied = [x for x in self._operands if x.use.tensor.name in product and not x.use.written]
        self._absent: dict[tuple[Use, bool], float] = {}
        """For an operand, the share of the computes that its zeros keep from the arithmetic, by skipping or not."""
        self.effects: dict[tuple[Use, int], Effect] = {}
        for operand in self._operands:
            self._follow(operand)

    def _is(self, name: str, operand: Footprint) -> bool:
        return is_called(name, operand.use.tensor.name, self._roles)

    def _follow(self, operand: Footprint) -> None:
        use, depth = operand.use, len(self._machine.levels)
        children = dict(zip(use.levels, (*use.levels[1:], depth), strict=True))
        tiles: dict[int, tuple[Stored, bool]] = {}
        tiers: dict[int, Tiers] = {depth: []}
        inside = {loop.name for loop in use.loops[use.declared :]}
        for level in reversed(use.levels):
            memory = self._machine.levels[level]
            sparsity = memory.sparsity or Sparsity()
            form = next((x for x in sparsity.formats if self._is(x.tensor, operand)), None)
            loops = [x for x in self._factors if x.level >= level and x.name in inside and operand.moves_with(x)]
            tiers[level] = tiers_of(form, loops, tiers[children[level]])
            if form:
                words = self._access_words(level, use)
                tile = stored(operand, form, tiers[level], sparsity.metadata_bits, words, self._as_timeloop)
                tiles[level] = tile, form.compresses
        before, parent = 0.0, -1
        for level, child in children.items():
            chance, state = self._saving(operand, level, child)
            held, is_compressed = tiles.get(level, (None, False))
            # Timeloop gives the counts of an instance that has any work, where its parent can tell.
            active = 1 - held.empty if self._as_timeloop and held and parent in tiles and held.empty < 1 else 1
            saved, sent = _of_the_rest(chance, before), len(tiers[child] or tiers[level])
            self.effects[use, level] = Effect(held, is_compressed, active, before, saved, state, sent)
            before, parent = max(before, chance), level

    def _access_words(self, level: int, use: Use) -> float:
        memory = self._machine.levels[level]
        return max(1, (memory.access_bytes or 0) / word_bytes(memory, use.tensor))

    def _saving(self, operand: Footprint, level: int, child: int) -> tuple[float, str]:
        """The share of the accesses that `level` leaves out, and how. It also acts for the levels that are bypassed."""
        offered = [x for y in self._machine.levels[level:child] if y.sparsity for x in y.sparsity.savings]
        best, skips, empties = 0.0, False, dict[Use, float]()
        for saving in (x for x in offered if self._multiplied and self._is(x.tensor, operand)):
            others = (x for x in self._operands if x is not operand and (x in self._multiplied or x.use.written))
            conditions = [x for x in others if any(self._is(name, x) for name in saving.conditions)]
            chances = {x.use: self._meets_only_zeros(operand, x, level, child) for x in conditions}
            if (chance := 1 - math.prod(1 - x for x in chances.values())) > best:
                best, skips, empties = chance, saving.skips, chances
        for use, chance in () if operand.use.written else empties.items():
            self._absent[use, skips] = max(self._absent.get((use, skips), 0), chance)
        return best, "skipped_" if skips else "gated_"

    def _meets_only_zeros(self, operand: Footprint, condition: Footprint, level: int, child: int) -> float:
        """The probability that all of `condition` is zero that one access to `operand` at `level` is used with."""
        factors, depth = [x for x in self._factors if x.level >= level], len(self._machine.levels)
        between = [x for x in factors if x.level < child]
        is_scalar = child == depth and not self._machine.arrays[-1]
        if child == depth:
            # The arithmetic keeps nothing, so an access serves only the units that share it.
            served = [x for x in between if x.is_spatial]
            sizes = sizes_of(served)
            stepping = next((x for x in served if operand.moves_with(x) and x.level == depth - 1), None)
        else:
            # The tile stays in the child until a temporal loop moves it, and serves every instance that shares it.
            moving = next((p for p, x in enumerate(between) if operand.moves_with(x) and not x.is_spatial), None)
            served = [x for p, x in enumerate(between) if x.is_spatial or moving is None or p <= moving]
            sizes = sizes_of([*served, *(x for x in factors if x.level >= child)])
            stepping = next((x for x in served if operand.moves_with(x)), None)
        both = [x for x in served if operand.moves_with(x) and condition.moves_with(x)]
        both = [] if self._as_timeloop and is_scalar else both
        outside = served[served.index(both[0]) + 1 :] if both and stepping and stepping.is_spatial else []
        if self._as_timeloop and any(map(condition.moves_with, outside)):
            # Timeloop gives up where the condition would have to be walked against the order of its ranks.
            return 0
        words = math.prod(operand.tile(sizes_of(x for x in factors if x.level >= child)))
        innermost = next((x for x in between if not self._as_timeloop or x.level == depth - 1), None)
        along = stepping or (innermost if child == depth else None)
        return condition.empty(_widened(sizes, both, along, math.ceil(self._access_words(level, operand.use) / words)))

    def computes(self, total: int) -> Computes:
        arithmetic, left, gated = self._machine.target.arithmetic, total, 0
        nonzero, marked = [], []
        for operand in self._multiplied:
            skipping, gating = (self._absent.get((operand.use, skips), 0.0) for skips in (True, False))
            left -= math.floor(left * skipping)
            idle = math.floor(left * _of_the_rest(gating, skipping))
            left, gated = left - idle, gated + idle
            present = 1 - round(max(skipping, gating), 6)
            nonzero.append(min(1, round(operand.density.fraction, 6) / present) if present else 1)
            marked.append(self.effects[operand.use, operand.use.levels[-1]].tile is not None)
        # A zero that has metadata never arrives, so the arithmetic can skip it. Any other it can only gate.
        arrived = math.prod(share for share, is_marked in zip(nonzero, marked, strict=True) if is_marked)
        nothing = math.prod(1 - share for share in nonzero) if len(marked) > 1 and all(marked) else 0
        unmatched = max(0, 1 - arrived - nothing)
        skipped = math.floor(left * unmatched) if arithmetic.skips else 0
        zeros = max(0, arrived - math.prod(nonzero)) + (0 if arithmetic.skips else unmatched)
        idle = math.floor(left * zeros) if arithmetic.gates else 0
        # In Timeloop, a unit that cannot gate spends no cycle on an operand that a level has gated.
        gated = 0 if self._as_timeloop and not arithmetic.gates else gated
        return Computes(total, left - skipped - idle - math.floor(left * nothing), gated + idle, skipped)


def _of_the_rest(share: float, gone: float) -> float:
    """`share` of the whole includes `gone`. This is what it takes of what that leaves."""
    return 0 if share <= gone else 1 - (1 - share) / (1 - gone) if gone else share


def _widened(
    sizes: Mapping[Direction, int], both: Sequence[Factor], along: Factor | None, tiles: int
) -> dict[Direction, int]:
    """The iterations for one access, which moves `tiles` of the child's tiles at once.

    Each step of a loop in `both` has an access of its own. Neighbouring tiles come from those loops, or from `along`.
    """
    widened = dict(sizes)
    for factor in both:
        widened[factor.dimension] = widened[factor.dimension] // factor.trips * tiles
        tiles = 1
    if along:
        widened[along.dimension] = widened.get(along.dimension, 1) * tiles
    return widened


def sparse_energy(memory: Memory, word: float, counts: Mapping[str, float]) -> float:
    """Picojoules for one instance: for its metadata, its coding, and the accesses that it gates or skips."""
    sparsity, access = memory.sparsity or Sparsity(), memory.access_bytes or word
    energies, write = dict(sparsity.energies), _first(memory.write_energy, memory.read_energy)
    if sparsity.metadata_access_bits is None:
        plain = (memory.read_energy or 0, write, _first(memory.update_energy, write))
        energies |= {f"metadata_{action}": energy for action, energy in zip(ACTIONS, plain, strict=True)}
    widths = {"": max(1, access / word), "metadata_": sparsity.metadata_access_bits or 8 * access}
    keys = {f"{state}{kind}{action}": widths[kind] for state in STATES for kind in widths for action in ACTIONS}
    keys |= dict.fromkeys(CODING, 1)
    return sum(math.ceil(counts.get(key, 0) / width - 1e-9) * energies.get(key, 0) for key, width in keys.items())


def _first(energy: float | None, otherwise: float | None) -> float:
    return (otherwise or 0) if energy is None else energy
