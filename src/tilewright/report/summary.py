"""The contents of `report.json`. Its keys are described in `docs/report.md`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.choose.cpu.dots import DOTS
from tilewright.codegen.interface import Interface, Port
from tilewright.codegen.weights import weights_file_bytes
from tilewright.core import scalar
from tilewright.core.diagnostics import Origin
from tilewright.core.dtypes import DType
from tilewright.cost.copies import START_CYCLES, copy_cycles, scratchpad_of
from tilewright.cost.packets import count_packets
from tilewright.hardware.target import Target, Toolchain, Vector
from tilewright.kernel.kernel import Scheduled
from tilewright.lower.allocate import workspace_of
from tilewright.plan.assembly import LayerRecord
from tilewright.tree.copies import Traffic, copies_by_call
from tilewright.tree.nodes import Call, Function, Program
from tilewright.tree.traversal import expressions, leaves, walk

FORMAT_VERSION = 1

Report = dict[str, Any]


def _port(port: Port) -> Report:
    return {"name": port.name, "dtype": port.dtype.value, "shape": list(port.shape)}


def _origin(origin: Origin) -> Report:
    return (
        {"file": origin.file, "line": origin.line}
        if origin.file
        else {"name": origin.name, "operator": origin.operator}
    )


def _predicted(chosen: Scheduled, traffic: Traffic, target: Target, packets: float | None) -> Report:
    issuing = traffic.copies * START_CYCLES
    copying = copy_cycles(target.memories[0], traffic.bytes, traffic.runs, traffic.copies) if traffic.copies else 0
    compute = chosen.compute_cycles + issuing if packets is None else packets
    return {
        "cycles": round(compute + chosen.cycles - chosen.compute_cycles),
        "compute_cycles": round(compute),
        "copy_cycles": round(copying),
        "dma_bytes": traffic.bytes,
        "bottleneck": chosen.bottleneck,
    }


def _layer(record: LayerRecord, traffic: Traffic, target: Target, packets: Mapping[str, float]) -> Report:
    chosen = record.schedule
    return {
        "name": record.name,
        "function": record.function,
        "description": record.description,
        "schedule": chosen.description,
        "nodes": [_origin(origin) for origin in record.origin],
        "macs": record.macs,
        "executed_macs": record.macs if chosen.executed_macs is None else chosen.executed_macs,
        "weights_bytes": record.weights_bytes,
        "traffic_bytes": record.traffic_bytes,
        "predicted": _predicted(chosen, traffic, target, packets.get(record.function)),
    }


def _integer_peak(unit: Vector) -> float:
    """Multiply-adds a cycle on 8-bit operands."""
    lanes = unit.lanes(DType.I32)
    dots = (dot for dot in DOTS if dot.name in unit.instructions)
    return unit.multiply_adds * max(
        [lanes, *(x.group * (1 if x.scalar_registers else lanes) / x.instructions for x in dots)]
    )


def float_statements(function: Function) -> int:
    """How many statements compute in floating point."""
    parts = (scalar.walk(expr) for node in walk(function.body) for expr in expressions(node)[-1:])
    return sum(any(isinstance(x, scalar.Apply) and x.args[0].dtype.is_float for x in statement) for statement in parts)


def summarize(
    program: Program, records: Sequence[LayerRecord], interface: Interface, target: Target, threads: int
) -> Report:
    workspace, weights = workspace_of(program), weights_file_bytes(program)
    packets = {x.name: count_packets(x, target) for x in program.functions if target.issue}
    layers = [_layer(*pair, target, packets) for pair in zip(records, copies_by_call(program), strict=True)]
    in_main = workspace.bytes - workspace.scratchpad_bytes
    memories = [{"name": "workspace", "used_bytes": in_main, "size": target.memories[0].size}]
    if scratchpad := scratchpad_of(target):
        memories.append({"name": scratchpad.name, "used_bytes": workspace.scratchpad_bytes, "size": scratchpad.size})
    board = target.toolchain or Toolchain()
    flash = sum(region.size for region in (board.flash, board.external_flash) if region)
    cycles = sum(layer["predicted"]["cycles"] for layer in layers)
    limits: Counter[str] = Counter()
    for layer in layers:
        limits[layer["predicted"]["bottleneck"]] += layer["predicted"]["cycles"]
    # Lifetimes count all operations of the entry, of which only the calls are layers.
    calls_before = [0]
    for op, _ in leaves(program.entry.body):
        calls_before.append(calls_before[-1] + isinstance(op, Call))
    return {
        "format_version": FORMAT_VERSION,
        "name": interface.name,
        "target": target.name,
        "threads": threads,
        "inputs": [_port(port) for port in interface.inputs],
        "outputs": [_port(port) for port in interface.outputs],
        "macs": sum(layer["macs"] for layer in layers),
        "executed_macs": sum(layer["executed_macs"] for layer in layers),
        "weights_bytes": weights,
        "ram_bytes": workspace.bytes,
        "ram_lower_bound_bytes": workspace.lower_bound,
        "float_ops": sum(map(float_statements, program.functions)),
        "predicted": {
            "cycles": cycles,
            "seconds": cycles / target.frequency if target.frequency else None,
            **{key: sum(x["predicted"][key] for x in layers) for key in ("compute_cycles", "copy_cycles", "dma_bytes")},
            "bottleneck": max(limits, key=limits.__getitem__, default=""),
        },
        "memories": [*memories, {"name": "weights", "used_bytes": weights, "size": flash or None}],
        "roofline": {
            "macs_per_cycle": threads * target.vector.multiply_adds * target.vector.lanes(DType.F32),
            "integer_macs_per_cycle": threads * _integer_peak(target.vector),
            "bytes_per_cycle": target.memories[0].read_bandwidth,
        },
        "layers": layers,
        "buffers": [
            {
                "name": buffer.name,
                "memory": buffer.level or "workspace",
                "offset": buffer.offset,
                "bytes": buffer.bytes,
                "first": calls_before[lifetime.first],
                "last": max(calls_before[lifetime.first], calls_before[lifetime.last + 1] - 1),
            }
            for buffer, lifetime in workspace.buffers
        ],
    }
