"""The contents of `report.json`. Its keys are described in `docs/report.md`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.codegen.interface import Interface, Port
from tilewright.codegen.weights import weights_file_bytes
from tilewright.core import scalar
from tilewright.core.diagnostics import Origin
from tilewright.core.dtypes import DType
from tilewright.core.sizes import is_fixed, largest_shape, typical
from tilewright.cost.copies import scratchpad_of
from tilewright.cost.model import call_costs
from tilewright.cost.processor import Cost
from tilewright.hardware.instructions import offered
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Target, Toolchain, Vector
from tilewright.lower.allocate import workspace_of
from tilewright.plan.assembly import LayerRecord
from tilewright.tree.nodes import Call, Program
from tilewright.tree.traversal import expressions, leaves

FORMAT_VERSION = 1

Report = dict[str, Any]


def _port(port: Port) -> Report:
    extents = {} if is_fixed(port.shape) else {"extents": list(map(str, port.shape))}
    grid = {"scale": port.grid.scale[0], "zero_point": port.grid.zero_point[0]} if port.grid else {}
    return {"name": port.name, "dtype": port.dtype.value, "shape": list(largest_shape(port.shape)), **extents, **grid}


def _origin(origin: Origin) -> Report:
    if origin.file:
        return {"file": origin.file, "line": origin.line}
    return {"name": origin.name, "operator": origin.operator}


def _predicted(cost: Cost) -> Report:
    keys = ("cycles", "compute_cycles", "copy_cycles", "dma_bytes", "bottleneck")
    traffic = {"global_bytes": cost.global_bytes, "global_bytes_accuracy": cost.accuracy.name.lower()}
    return {key: getattr(cost, key) for key in keys} | (traffic if cost.global_bytes or cost.accuracy else {})


def _layer(record: LayerRecord, cost: Cost) -> Report:
    return {
        "name": record.name,
        "function": record.function,
        "description": record.description,
        "schedule": record.schedule,
        "nodes": [_origin(origin) for origin in record.origin],
        "macs": typical(record.macs),
        "executed_macs": typical(record.executed_macs),
        "weights_bytes": record.weights_bytes,
        "traffic_bytes": record.traffic_bytes,
        "predicted": _predicted(cost),
    }


def _integer_peak(unit: Vector) -> float:
    """Multiply-adds a cycle on 8-bit operands."""
    lanes = unit.lanes(DType.I32)
    integer = (x for x in offered(unit.instructions, "dot") if x.accumulator.is_integer)
    dots = (x.group * (1 if x.scalar_registers else lanes) / x.slots for x in integer)
    return unit.multiply_adds * max([lanes, *dots])


def _float_statements(program: Program) -> int:
    """The `float_ops` of a loop nest, whose operations are its statements. A model's are counted in its graph."""
    operations = (op for function in program.functions for op, _ in leaves(function.body))
    return sum(any(x.dtype.is_float for expr in expressions(op) for x in scalar.walk(expr)) for op in operations)


def summarize(
    program: Program, records: Sequence[LayerRecord], interface: Interface, target: Target, threads: int
) -> Report:
    workspace, weights = workspace_of(program), weights_file_bytes(program)
    machine = Machine(target, threads)
    costs = call_costs(program, machine)
    layers, total = [_layer(*pair) for pair in zip(records, costs, strict=True)], sum(costs, Cost())
    in_main = workspace.bytes - workspace.scratchpad_bytes
    memories = [{"name": "workspace", "used_bytes": in_main, "size": target.memories[0].size}]
    if scratchpad := scratchpad_of(target):
        memories.append({"name": scratchpad.name, "used_bytes": workspace.scratchpad_bytes, "size": scratchpad.size})
    board = target.toolchain or Toolchain()
    flash = sum(region.size for region in (board.flash, board.external_flash) if region)
    units = threads / machine.issue.turns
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
        **({"state_bytes": interface.state.bytes} if interface.state else {}),
        "ram_lower_bound_bytes": workspace.lower_bound,
        "float_ops": _float_statements(program),
        "predicted": {**_predicted(total), "seconds": total.cycles / target.frequency if target.frequency else None},
        "memories": [*memories, {"name": "weights", "used_bytes": weights, "size": flash or None}],
        "roofline": {
            "macs_per_cycle": units * target.vector.multiply_adds * target.vector.lanes(DType.F32),
            "integer_macs_per_cycle": units * _integer_peak(target.vector),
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
