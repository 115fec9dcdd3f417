"""What a tree costs on a machine: counts, capacity, cycles and energy."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.core.diagnostics import Problem
from tilewright.cost.blocks import blocks_of
from tilewright.cost.limits import array_problems, capacity_problems
from tilewright.cost.outline import outline
from tilewright.cost.processor import processor_cost
from tilewright.cost.sparsity import sparse_energy
from tilewright.cost.timing import Group, Timed, access_energy, leakage, level_cycles, time_phases, word_bytes
from tilewright.cost.traffic import Entry, Held, LevelCounts, Rules
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Memory
from tilewright.tree.nodes import REGISTERS, Assign, Function, Scope, Tile
from tilewright.tree.traversal import declarations, walk


@dataclass(frozen=True, slots=True)
class TensorCost:
    """In words, for one instance. Where tiles do not divide, instances differ, and these are the mean rounded up."""

    reads: int
    fills: int
    updates: int
    capacity: int
    instances: int
    totals: Mapping[str, int]
    """The same three counts, for all instances and exact."""
    energy: float | None
    reasons: tuple[str, ...]
    sparse: Mapping[str, int] = field(default_factory=dict)
    """Where the target exploits zeros: the dense, gated and skipped words, and the bits of metadata."""


@dataclass(frozen=True, slots=True)
class LevelCost:
    memory: Memory
    tensors: Mapping[str, TensorCost]
    occupied_bytes: int
    cycles: int
    """For which its ports are busy."""
    moved_bytes: float
    energy: float | None


@dataclass(frozen=True, slots=True)
class Phase:
    """Statements that are fused, and run after those before them have finished."""

    statements: tuple[str, ...]
    operators: tuple[str, ...]
    """Those of the model that they came from."""
    cycles: int
    computes: int
    main_memory_bytes: int
    bottleneck: str
    energy_pj: float | None = None
    dma_bytes: int | None = None
    """On a processor, what the copy engine moves in the compiled code."""


@dataclass(frozen=True, slots=True)
class Simulation:
    machine: Machine
    rules: Rules
    cycles: int
    arithmetic_cycles: int
    computes: int
    utilization: float
    """The share of the arithmetic units' cycles that do work."""
    energy: float | None
    """Picojoules."""
    arithmetic_energy: float | None
    leakage_energy: float
    bottleneck: str
    levels: tuple[LevelCost, ...]
    phases: tuple[Phase, ...]
    capacity_problems: tuple[Problem, ...]
    array_problems: tuple[Problem, ...]
    gated_computes: int = 0
    skipped_computes: int = 0
    """These are not among the `computes`. The skipped ones include those whose operands never arrive."""

    @property
    def problems(self) -> tuple[Problem, ...]:
        return self.enforced(frozenset())

    def enforced(self, unchecked: frozenset[str]) -> tuple[Problem, ...]:
        """The problems that make a mapping illegal when the checks `spatial` or `mem` are turned off."""
        arrays = () if "spatial" in unchecked else self.array_problems
        return arrays + (() if "mem" in unchecked else self.capacity_problems)


def simulate(
    function: Function, machine: Machine, rules: Rules | None = None, constants: Collection[str] = ()
) -> Simulation:
    """A tree that does not fit is costed all the same, with its `problems`. `constants` is as for `cost`."""
    rules = rules or Rules()
    is_mapping = any(isinstance(node, Tile) and node.level for node in walk(function.body))
    if machine.is_processor and not is_mapping and not rules.roofline:
        return _simulate_caches(function, machine, rules, constants)
    return _simulate_levels(function, machine, rules)


def _simulate_caches(function: Function, machine: Machine, rules: Rules, constants: Collection[str]) -> Simulation:
    """For a processor's own loops, which name no levels: its caches decide what they hold."""
    cost, fetches = processor_cost(function, machine, constants)
    statements = [x for x in blocks_of(function).all_operations() if isinstance(x.node, Assign)]
    computes, buffers = round(sum(x.count for x in statements)), declarations(function).values()
    held = [Held(tuple((x.name, x.bytes) for x in buffers if x.level == y.name != REGISTERS)) for y in machine.levels]
    levels = []
    for memory, part in zip(machine.levels, held, strict=True):
        own = [fetch for fetch in fetches if fetch.level.name == memory.name]
        moved = sum(x.bytes * (2 if x.reference.written else 1) for x in own)
        moved += cost.dma_bytes if memory.kind in ("main", "scratchpad") else 0
        levels.append(LevelCost(memory, {}, math.ceil(part.bytes), round(sum(x.cycles for x in own)), moved, None))
    phase = Phase((function.name,), (), cost.cycles, computes, math.ceil(levels[0].moved_bytes), cost.bottleneck)
    utilization = computes * machine.statement_cycles / machine.units / max(cost.cycles, 1)
    figures = cost.cycles, cost.compute_cycles, computes, utilization, None, None, 0, cost.bottleneck
    return Simulation(machine, rules, *figures, tuple(levels), (phase,), tuple(capacity_problems(held, machine)), ())


def _simulate_levels(function: Function, machine: Machine, rules: Rules) -> Simulation:
    root = outline(function, machine)
    traffic = LevelCounts(root, machine, rules)
    is_phased = isinstance(root.node, Scope) and root.node.timing == "sequence" and not root.level
    parts = traffic.stage.children if is_phased and isinstance(traffic.stage, Group) else [traffic.stage]
    timed = time_phases(parts, machine, rules.roofline)
    if rules.walks and len(traffic.computes) == len(timed) == 1:
        timed = [timed[0]._replace(cycles=_throttled(traffic, machine, timed[0].arithmetic))]
    phases = []
    for site, part in zip(root.children if is_phased else [root], timed, strict=True):
        names = tuple(dict.fromkeys(use.statement for use in site.uses))
        computes = sum(x.done for name in names for x in traffic.computes[name])
        origins = (x for leaf in site.walk() if isinstance(leaf.node, Assign) for x in leaf.node.origin)
        operators = tuple(dict.fromkeys(origin.operator for origin in origins if origin.operator))
        moved = math.ceil(sum(amount for (level, _), amount in part.loads.items() if not level))
        phases.append(Phase(names, operators, whole_cycles(part.cycles), computes, moved, _bottleneck(part, machine)))
    cycles = sum(phase.cycles for phase in phases) + machine.target.startup
    limited: Counter[str] = Counter()
    for phase in phases:
        limited[phase.bottleneck] += phase.cycles
    busy = [level_cycles(machine, part.loads) for part in timed]
    levels = []
    for position, memory in enumerate(machine.levels):
        entries = {name: entry for (level, name), entry in traffic.entries.items() if level == position}
        tensors = {name: _tensor_cost(entry, memory) for name, entry in entries.items()}
        levels.append(
            LevelCost(
                memory,
                tensors,
                math.ceil(traffic.held[position].bytes),
                whole_cycles(sum(part.get(position, 0) for part in busy)),
                sum(_moved_bytes(entry, memory) for entry in entries.values()),
                None if memory.read_energy is None else sum(cost.energy or 0 for cost in tensors.values()),
            )
        )
    arithmetic, counted = machine.target.arithmetic, [x for own in traffic.computes.values() for x in own]
    computes, gated = sum(x.done for x in counted), sum(x.gated for x in counted)
    computing = {name: sum(x.energy(arithmetic) for x in own) for name, own in traffic.computes.items()}
    arithmetic_energy = None if arithmetic.energy is None else sum(computing.values())
    used = {p: max([1, *(cost.instances for cost in level.tensors.values())]) for p, level in enumerate(levels)}
    leaked = float(leakage(machine, cycles, used))
    energy = sum(level.energy or 0 for level in levels) + (arithmetic_energy or 0) + leaked
    if machine.has_energy:
        spent = _energy_by_statement(traffic, levels, computing)
        phases = [
            replace(x, energy_pj=sum(spent[name] for name in x.statements) + float(leakage(machine, x.cycles, used)))
            for x in phases
        ]
    return Simulation(
        machine,
        rules,
        cycles,
        whole_cycles(sum(part.arithmetic for part in timed)),
        computes,
        computes * machine.statement_cycles / machine.units / max(cycles, 1),
        energy if machine.has_energy else None,
        arithmetic_energy,
        leaked,
        max(limited, key=limited.__getitem__, default=arithmetic.name),
        tuple(levels),
        tuple(phases),
        tuple(capacity_problems(traffic.held, machine)),
        tuple(array_problems(root, machine)),
        gated,
        sum(x.dense for x in counted) - computes - gated,
    )


def _throttled(traffic: LevelCounts, machine: Machine, arithmetic: float) -> int:
    """Timeloop's cycles. It slows the arithmetic by each port's demand, and its rounding error can add a cycle."""
    cycles, slowdown = whole_cycles(arithmetic), 1.0
    for position, memory in enumerate(machine.levels):
        entries = [entry for (level, _), entry in traffic.entries.items() if level == position]
        read, written = (sum(x.carried[port] / max(cycles, 1) for x in entries) for port in (False, True))
        ports = (memory.read_bandwidth, read), (memory.write_bandwidth, written), (memory.bandwidth, read + written)
        slowdown = min([slowdown, *(rate / demand for rate, demand in ports if rate and demand > rate * (1 + 1e-12))])
    return math.ceil(max(cycles, 1) / slowdown)


def _energy_by_statement(
    traffic: LevelCounts, levels: Sequence[LevelCost], computing: Mapping[str, float]
) -> dict[str, float]:
    """The statements that use a tensor share its energy at each level, as their accesses do."""
    spent = defaultdict(float, computing)
    for (level, name), entry in traffic.entries.items():
        weights = {
            statement: float(access_energy(levels[level].memory, entry.tensor, x["reads"], x["fills"], x["updates"]))
            for statement, x in entry.by_statement.items()
        }
        for statement, weight in weights.items():
            spent[statement] += (levels[level].tensors[name].energy or 0) * weight / (sum(weights.values()) or 1)
    return spent


def whole_cycles(cycles: float) -> int:
    """Rounds up, but not for the error of floating point."""
    nearest = round(float(cycles))
    return nearest if math.isclose(cycles, nearest, rel_tol=1e-12) else math.ceil(cycles)


def _bottleneck(part: Timed, machine: Machine) -> str:
    limits = {machine.target.arithmetic.name: part.arithmetic}
    limits |= {machine.levels[level].name: cycles for level, cycles in level_cycles(machine, part.loads).items()}
    return max(limits, key=limits.__getitem__)


def _moved_bytes(entry: Entry, memory: Memory) -> float:
    metadata = sum(entry.sparse.get(f"metadata_{action}", 0) for action in entry.total) / 8
    return sum(entry.total.values()) * word_bytes(memory, entry.tensor) + metadata


def _tensor_cost(entry: Entry, memory: Memory) -> TensorCost:
    instances = max(entry.instances, 1)
    counts = [
        -(-total // instances)
        if math.isclose(total / instances, entry.mean[action])
        else whole_cycles(entry.mean[action])
        for action, total in entry.total.items()
    ]
    shares = (total / instances for total in entry.total.values())
    energy = float(access_energy(memory, entry.tensor, *shares)) * instances
    sparse = {key: amount / instances for key, amount in entry.sparse.items()}
    if sparse:
        energy += sparse_energy(memory, word_bytes(memory, entry.tensor), sparse) * instances
        for action, words in entry.fragments.items():
            alone = (entry.total[action] / instances if x == action else 0 for x in entry.total)
            energy += (
                float(access_energy(memory, entry.tensor, *alone)) * instances * words / max(entry.total[action], 1)
            )
    energy *= max(1, min(memory.cluster, memory.instances / instances))
    reads, fills, updates = counts
    return TensorCost(
        reads,
        fills,
        updates,
        entry.capacity,
        entry.instances,
        entry.total,
        None if memory.read_energy is None else energy,
        tuple(entry.reasons),
        {key: whole_cycles(amount) for key, amount in sorted(sparse.items()) if amount},
    )
