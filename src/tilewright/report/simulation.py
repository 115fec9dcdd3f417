"""What `simulate` and `map` print: as JSON, and as tables."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from tilewright.choose.mapper.bounds import Bound
from tilewright.cost.simulate import Simulation
from tilewright.hardware.sparsity import ACTIONS
from tilewright.report.terminal import format_seconds, format_table

FORMAT_VERSION = 1
MOST_TENSORS = 12
"""With more, the text gives each level's totals."""


def describe_simulation(name: str, simulation: Simulation, bound: Bound, explain: bool = False) -> dict[str, Any]:
    target, levels, areas = simulation.machine.target, {}, simulation.machine.areas
    copied = [phase.dma_bytes for phase in simulation.phases if phase.dma_bytes is not None]

    def watts(picojoules: float | None, cycles: int) -> float | None:
        return (
            picojoules * 1e-12 * target.frequency / cycles
            if picojoules is not None and target.frequency and cycles
            else None
        )

    for level, area in zip(simulation.levels, areas, strict=False):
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
            "area_mm2": area,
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


def format_energy(picojoules: float | None) -> str:
    if picojoules is None:
        return ""
    units = (("J", 1e12), ("mJ", 1e9), ("uJ", 1e6), ("nJ", 1e3))
    unit, scale = next((pair for pair in units if picojoules >= pair[1]), ("pJ", 1))
    return f"{picojoules / scale:.4g} {unit}"


def format_power(watts: float | None) -> str:
    return "" if watts is None else f"{watts:.3g} W" if watts >= 1 else f"{watts * 1e3:.3g} mW"


def format_area(square_millimetres: float | None) -> str:
    return "" if square_millimetres is None else f"{square_millimetres:.4g} mm2"


def _sparse_table(counts: Sequence[tuple[str, str, Mapping[str, Any]]]) -> str:
    """The reads, fills and updates together, for the tensors that lose any to zeros or have metadata."""
    keys, rows = ("dense_{}", "{}", "gated_{}", "skipped_{}", "metadata_{}_bits"), []
    for level, name, cost in counts:
        dense, moved, *rest = (sum(cost.get(key.format(action), 0) for action in ACTIONS) for key in keys)
        if dense > moved or any(rest):
            rows.append((level, name, *(f"{count:,}" for count in (dense, moved, *rest))))
    header = ("level", "tensor", "dense words", "moved", "gated", "skipped", "metadata bits")
    return format_table(header, rows, range(2, 7)) if rows else ""


def format_simulation(report: Mapping[str, Any]) -> str:
    arithmetic, levels = report["arithmetic"], report["levels"]
    time = f" ({format_seconds(report['seconds'])})" if report["seconds"] else ""
    distance = report["cycles"] / max(report["lower_bound_cycles"], 1)
    bound, busy = report["lower_bound_cycles"], report["utilization"]
    lines = [
        f"{report['name']} on {report['target']}, predicted with {report['counting']} counting",
        f"  cycles       {report['cycles']:,}{time}, {distance:.2f} times the lower bound of {bound:,}",
        f"  computes     {report['computes']:,}, on {arithmetic['units']:,} units that are {busy:.1%} busy",
        f"  bottleneck   {report['bottleneck']}",
    ]
    if (gated := report.get("gated_computes", 0)) + (skipped := report.get("skipped_computes", 0)):
        lines.insert(3, f"  zeros        {gated:,} more computes are gated, and {skipped:,} skipped")
    if report["energy_pj"] is not None:
        energy, least = format_energy(report["energy_pj"]), format_energy(report["lower_bound_energy_pj"])
        lines.append(f"  energy       {energy}, against a lower bound of {least}")
    figures = {"power": format_power(report["power_w"]), "area": format_area(report["area_mm2"])}
    figures["copies"] = f"{report['dma_bytes']:,} bytes" if report["dma_bytes"] else ""
    lines += [f"  {label:13}{figure}" for label, figure in figures.items() if figure]
    rows = [
        (
            name,
            f"{x['instances']:,}",
            f"{x['occupied_bytes']:,}",
            f"{x['size_bytes']:,}" if x["size_bytes"] else "",
            f"{x['moved_bytes']:,}",
            f"{x['cycles']:,}" if x["cycles"] else "",
            format_energy(x["energy_pj"]),
            format_area(x["area_mm2"]),
        )
        for name, x in levels.items()
        if x["tensors"]
    ]
    rows.append(
        (
            arithmetic["name"],
            f"{arithmetic['units']:,}",
            "",
            "",
            "",
            f"{arithmetic['cycles']:,}",
            format_energy(arithmetic["energy_pj"]),
            format_area(arithmetic["area_mm2"]),
        )
    )
    header = (
        "level",
        "instances",
        "bytes held",
        "size",
        "bytes moved",
        "busy cycles",
        "" if report["energy_pj"] is None else "energy",
        "" if report["area_mm2"] is None else "area",
    )
    parts = ["\n".join(lines), format_table(header, rows, range(1, 8))]
    counts = [(level, name, cost) for level, x in levels.items() for name, cost in x["tensors"].items()]
    if len({name for _, name, _ in counts}) <= MOST_TENSORS:
        keys = ("reads", "fills", "updates", "utilized_capacity", "utilized_instances")
        table = [(level, name, *(f"{cost[key]:,}" for key in keys)) for level, name, cost in counts]
        headings = ("level", "tensor", "reads", "fills", "updates", "capacity", "instances")
        parts.append(f"Words for one instance:\n{format_table(headings, table, range(2, 7))}")
        if sparse := _sparse_table(counts):
            parts.append(f"What zeros change, for one instance:\n{sparse}")
    if len(report["groups"]) > 1:
        groups = [
            (
                " + ".join(x["statements"]),
                " + ".join(x["operators"]),
                *(f"{x[key]:,}" for key in ("computes", "main_memory_bytes", "cycles")),
                format_energy(x["energy_pj"]),
                format_power(x["power_w"]),
                x["bottleneck"],
            )
            for x in report["groups"]
        ]
        optional = {"operators": "operators", "energy_pj": "energy", "power_w": "power"}
        operators, energy, power = (
            label if any(x[key] for x in report["groups"]) else "" for key, label in optional.items()
        )
        columns = ("group", operators, "computes", f"{next(iter(levels))} bytes", "cycles", energy, power, "bottleneck")
        parts.append(format_table(columns, groups, range(2, 7)))
    for level, name, cost in counts:
        if cost.get("explanation"):
            parts.append(
                "\n  ".join(
                    [f"{name} in {level}, for all {cost['utilized_instances']:,} instance(s):", *cost["explanation"]]
                )
            )
    return "\n\n".join(parts)
