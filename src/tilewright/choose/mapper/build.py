"""Builds a mapping's tree and costs it. Each group of fused statements is a kernel with its own steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright.choose.mapper.fusion import held_tensors, respelled
from tilewright.choose.mapper.translate import Translator
from tilewright.cost.processor import Cost
from tilewright.cost.simulate import Simulation, simulate
from tilewright.cost.traffic import Rules
from tilewright.hardware.machine import Machine
from tilewright.kernel.mapping import ScopeSpec, Spec, operations
from tilewright.kernel.workload import Workload
from tilewright.tree.nodes import Function

CodeCosts = Callable[[Workload, Spec, Machine], Sequence[Cost]]
"""Compiles a plain, legal mapping for a processor, and gives the cost of each call."""


@dataclass(frozen=True, slots=True)
class Built:
    function: Function
    """The tree in which each level holds its tiles without any copy being written out."""
    mapping: Spec
    """The same mapping in its plainest form."""


def groups_of(workload: Workload, mapping: Spec) -> list[tuple[Workload, Spec]]:
    """The parts of a mapping that run one after the other, each as one function."""
    specs = mapping.children if isinstance(mapping, ScopeSpec) and mapping.timing == "sequence" else (mapping,)
    return [(workload.part(tuple(workload.by_name[name] for name in operations(x))), x) for x in specs]


def resident_tensors(workload: Workload, mapping: Spec, machine: Machine) -> dict[str, str]:
    """The level of each tensor that stays on chip from one group to another."""
    is_list = isinstance(mapping, ScopeSpec) and mapping.timing == "sequence" and mapping.holds
    return held_tensors(mapping, None, workload, machine) if isinstance(mapping, ScopeSpec) and is_list else {}


def build(workload: Workload, mapping: Spec, machine: Machine) -> Built:
    mapping, parts = respelled(mapping, workload), []
    workload = workload.holding(resident_tensors(workload, mapping, machine))
    for group, spec in groups_of(workload, mapping):
        translator = Translator(group, machine.target, machine)
        plain = translator.translate(spec)
        parts.append(Built(translator.scheduled.function, plain))
    return joined(workload, parts, mapping if isinstance(mapping, ScopeSpec) and len(parts) > 1 else None)


def joined(workload: Workload, parts: Sequence[Built], scope: ScopeSpec | None = None) -> Built:
    """The groups one after the other, under `scope` if the mapping has one for that."""
    holds = tuple((name, x.level) for name, x in workload.tensors.items() if x.level and workload.is_internal(name))
    scope = replace(scope or ScopeSpec(()), children=tuple(part.mapping for part in parts), holds=holds)
    function = workload.function([part.function.body for part in parts], scope.storage, scope.where)
    return Built(function, scope if len(parts) > 1 else parts[0].mapping)


def simulate_mapping(
    workload: Workload, built: Built, machine: Machine, rules: Rules, code_costs: CodeCosts | None
) -> Simulation:
    """The levels give the traffic. On a processor, the cycles are those of the code that the mapping compiles to."""
    if not machine.is_processor or rules.roofline or code_costs is None:
        return simulate(built.function, machine, rules)
    counted = replace(simulate(built.function, machine, replace(rules, roofline=True)), rules=rules)
    if counted.problems:
        return counted
    costs = code_costs(workload, built.mapping, machine)
    whole, pairs = sum(costs, Cost()), zip(counted.phases, costs[-len(counted.phases) :], strict=False)
    phases = tuple(replace(x, cycles=y.cycles, bottleneck=y.bottleneck, dma_bytes=y.dma_bytes) for x, y in pairs)
    busy = counted.utilization * counted.cycles / max(whole.cycles, 1)
    return replace(counted, cycles=whole.cycles, utilization=busy, bottleneck=whole.bottleneck, phases=phases)
