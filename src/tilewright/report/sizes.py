"""The part of `report.json` that says how cost and memory change with the run-time sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.codegen.interface import Interface
from tilewright.core.sizes import Dimension, assuming, at_sizes
from tilewright.cost.model import cost
from tilewright.graph.nodes import Graph
from tilewright.graph.ops.control import count_macs
from tilewright.hardware.machine import Machine
from tilewright.tree.nodes import Program, SetSize
from tilewright.tree.traversal import walk


def describe_sizes(
    graph: Graph, program: Program, interface: Interface, machine: Machine, points: Sequence[Mapping[str, int]]
) -> dict[str, Any]:
    measured = dict.fromkeys(node.size for node in walk(program.entry.body) if isinstance(node, SetSize))
    dimensions = [
        {"name": x.label, "low": x.low, "high": x.high, "typical": x.typical, "depends_on_data": x.measured}
        for x in (*interface.sizes.dimensions, *measured)
        if isinstance(x, Dimension)
    ]
    return {
        "dimensions": dimensions,
        "conditions": [str(condition) for condition, _ in interface.sizes.conditions],
        "points": [_point(graph, program, interface, machine, sizes) for sizes in points],
    }


def _point(
    graph: Graph, program: Program, interface: Interface, machine: Machine, sizes: Mapping[str, int]
) -> dict[str, Any]:
    with assuming(sizes):
        macs, cycles = count_macs(graph.nodes), cost(program, machine).cycles
    return {
        "sizes": {x.label: sizes[x] for x in interface.sizes.dimensions},
        "macs": macs,
        "ram_bytes": interface.sizes.class_of(sizes).bytes,
        "tensor_bytes": sum(math.prod(at_sizes(x.shape, sizes)) * x.dtype.size for x in interface.ports),
        "predicted": {
            "cycles": cycles,
            "seconds": cycles / machine.target.frequency if machine.target.frequency else None,
        },
    }
