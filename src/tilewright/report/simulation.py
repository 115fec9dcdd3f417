"""What `simulate` and `map` print: as JSON, and as tables."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from tilewright.choose.mapper.bounds import Bound
from tilewright.cost.simulate import Simulation
from tilewright.hardware.sparsity import ACTIONS
from tilewright.report.numbers import Format, area, duration, energy, power
from tilewright.report.terminal import format_table

Record = Mapping[str, Any]
FORMAT_VERSION = 1
MOST_TENSORS = 12
"""With more, the text gives each level's totals."""


def describe_simulation(name: str, simulation: Simulation, bound: Bound, explain: bool = False) -> dict[str, Any]:
    target, levels, areas = simulation.machine.target, {}, simulation.machine.areas
    copied = [phase.dma_bytes for phase in simulation.phases if phase.dma_bytes is not None]

    def watts(picojoules: float | None, cycles: int) -> float | None:
        if picojoules is None or not target.frequency or not cycles:
            return None
        return picojoules * 1e-12 * target.frequency / cycles

    for level, level_area in zip(simulation.levels, areas, strict=False):
        tensors = {
            tensor: {
                "reads": cost.reads,
                "fills": cost.fills,
                "updates": cost.updates,
                "utilized_capacity": cost.capacity,
                "utilized_instances": cost.instances,
                **{f"total_{action}": count for action, count in cost.totals.items()},
                **{f"{key}_bits" if "metadata" in key else key: count for key, count in cost.sparse.items()},
                "energy_pj": cost.energy,
                **({"explanation": list(cost.reasons)} if explain else {}),
            }
            for tensor, cost in level.tensors.items()
        }
        levels[level.memory.name] = {
            "instances": level.memory.instances,
            "size_bytes": level.memory.size,
            "occupied_bytes": level.occupied_bytes,
            "moved_bytes": math.ceil(level.moved_bytes),
            "cycles": level.cycles,
            "energy_pj": level.energy,
            "area_mm2": level_area,
            "tensors": tensors,
        }
    return {
        "format_version": FORMAT_VERSION,
        "name": name,
        "target": target.name,
        "counting": simulation.rules.counting,
        "cycles": simulation.cycles,
        "seconds": simulation.cycles / target.frequency if target.frequency else None,
        "lower_bound_cycles": math.ceil(bound.cycles * (1 - 1e-12)) + target.startup,
        "computes": simulation.computes,
        "gated_computes": simulation.gated_computes,
        "skipped_computes": simulation.skipped_computes,
        "utilization": simulation.utilization,
        "bottleneck": simulation.bottleneck,
        "energy_pj": simulation.energy,
        "lower_bound_energy_pj": None if simulation.energy is None else bound.energy,
        "leakage_energy_pj": None if simulation.energy is None else simulation.leakage_energy,
        "power_w": watts(simulation.energy, simulation.cycles),
        "area_mm2": simulation.machine.area,
        "dma_bytes": sum(copied) if copied else None,
        "arithmetic": {
            "name": target.arithmetic.name,
            "units": simulation.machine.units,
            "cycles": simulation.arithmetic_cycles,
            "energy_pj": simulation.arithmetic_energy,
            "area_mm2": areas[-1],
        },
        "levels": levels,
        "groups": [
            asdict(phase)
            | {"statements": list(phase.statements), "operators": list(phase.operators)}
            | {"power_w": watts(phase.energy_pj, phase.cycles)}
            for phase in simulation.phases
        ],
    }


def format_simulation(report: Record) -> str:
    counts = [(level, name, cost) for level, x in report["levels"].items() for name, cost in x["tensors"].items()]
    parts = [_totals(report), _level_table(report)]
    if len({name for _, name, _ in counts}) <= MOST_TENSORS:
        keys = ("reads", "fills", "updates", "utilized_capacity", "utilized_instances")
        table = [(level, name, *(f"{cost[key]:,}" for key in keys)) for level, name, cost in counts]
        headings = ("level", "tensor", "reads", "fills", "updates", "capacity", "instances")
        parts.append(f"Words for one instance:\n{format_table(headings, table, range(2, 7))}")
        if sparse := _sparse_table(counts):
            parts.append(f"What zeros change, for one instance:\n{sparse}")
    if len(report["groups"]) > 1:
        parts.append(_group_table(report["groups"], next(iter(report["levels"]))))
    for level, name, cost in counts:
        if cost.get("explanation"):
            title = f"{name} in {level}, for all {cost['utilized_instances']:,} instance(s):"
            parts.append("\n  ".join([title, *cost["explanation"]]))
    return "\n\n".join(parts)


def _shown(write: Format, value: float | None) -> str:
    return "" if value is None else write(value)


def _totals(report: Record) -> str:
    cycles, bound, units = report["cycles"], report["lower_bound_cycles"], report["arithmetic"]["units"]
    time = f" ({duration(report['seconds'])})" if report["seconds"] else ""
    gated, skipped, spent = report["gated_computes"], report["skipped_computes"], _shown(energy, report["energy_pj"])
    figures = {
        "cycles": f"{cycles:,}{time}, {cycles / max(bound, 1):.2f} times the lower bound of {bound:,}",
        "computes": f"{report['computes']:,}, on {units:,} units that are {report['utilization']:.1%} busy",
        "zeros": f"{gated:,} more computes are gated, and {skipped:,} skipped" if gated or skipped else "",
        "bottleneck": report["bottleneck"],
        "energy": spent and f"{spent}, against a lower bound of {_shown(energy, report['lower_bound_energy_pj'])}",
        "power": _shown(power, report["power_w"]),
        "area": _shown(area, report["area_mm2"]),
        "copies": f"{report['dma_bytes']:,} bytes" if report["dma_bytes"] else "",
    }
    title = f"{report['name']} on {report['target']}, predicted with {report['counting']} counting"
    return "\n".join([title, *(f"  {label:13}{figure}" for label, figure in figures.items() if figure)])


def _level_table(report: Record) -> str:
    def row(name: str, part: Record, *counts: int | None) -> list[str]:
        costs = _shown(energy, part["energy_pj"]), _shown(area, part["area_mm2"])
        return [name, *(_shown("{:,}".format, count) for count in counts), *costs]

    rows = [
        row(name, x, x["instances"], x["occupied_bytes"], x["size_bytes"], x["moved_bytes"], x["cycles"] or None)
        for name, x in report["levels"].items()
        if x["tensors"]
    ]
    arithmetic = report["arithmetic"]
    rows.append(row(arithmetic["name"], arithmetic, arithmetic["units"], None, None, None, arithmetic["cycles"]))
    optional = ("" if report[key] is None else label for key, label in (("energy_pj", "energy"), ("area_mm2", "area")))
    header = ("level", "instances", "bytes held", "size", "bytes moved", "busy cycles", *optional)
    return format_table(header, rows, range(1, 8))


def _group_table(groups: Sequence[Record], main_memory: str) -> str:
    rows = [
        (
            " + ".join(x["statements"]),
            " + ".join(x["operators"]),
            *(f"{x[key]:,}" for key in ("computes", "main_memory_bytes", "cycles")),
            _shown(energy, x["energy_pj"]),
            _shown(power, x["power_w"]),
            x["bottleneck"],
        )
        for x in groups
    ]
    optional = {"operators": "operators", "energy_pj": "energy", "power_w": "power"}
    operators, *costs = (label if any(x[key] for x in groups) else "" for key, label in optional.items())
    header = ("group", operators, "computes", f"{main_memory} bytes", "cycles", *costs, "bottleneck")
    return format_table(header, rows, range(2, 7))


def _sparse_table(counts: Sequence[tuple[str, str, Record]]) -> str:
    """The reads, fills and updates together, for the tensors that lose any to zeros or have metadata."""
    keys, rows = ("dense_{}", "{}", "gated_{}", "skipped_{}", "metadata_{}_bits"), []
    for level, name, cost in counts:
        dense, moved, *rest = (sum(cost.get(key.format(action), 0) for action in ACTIONS) for key in keys)
        if dense > moved or any(rest):
            rows.append((level, name, *(f"{count:,}" for count in (dense, moved, *rest))))
    header = ("level", "tensor", "dense words", "moved", "gated", "skipped", "metadata bits")
    return format_table(header, rows, range(2, 7)) if rows else ""
