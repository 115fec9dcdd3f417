"""Lets layers that differ only in the constants of their rounding share one function, which saves flash.

    %a = Elementwise<requantize(x0, 12, 1442659867, x1, 16)>(%sum, @offset)
    %b = Elementwise<requantize(x0, 12, 2013265920, x1, 16)>(%sum_2, @offset_2)

both become `requantize(x0, 12, x2, x1, 16)`, each with its multiplier as a constant operand.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from tilewright.core import scalar
from tilewright.core.dtypes import DType
from tilewright.core.functions import FUNCTIONS
from tilewright.core.scalar import Apply, Const, Operand
from tilewright.graph.nodes import Graph, Node, TensorType, Value
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.reductions import Contract
from tilewright.graph.ops.windows import Conv
from tilewright.kernel.reads import replaced


def share_settings(graph: Graph) -> Graph:
    producers = {node.output: node for node in graph.nodes if isinstance(node.op, Conv | Contract)}
    alike: dict[Hashable, list[tuple[Node, Apply]]] = defaultdict(list)
    for node in graph.nodes:
        layers = tuple((x.op, *(y.type for y in x.inputs)) for value in node.inputs if (x := producers.get(value)))
        if not layers or not isinstance(node.op, Elementwise):
            continue
        for call in [x for x in scalar.walk(node.op.expr) if isinstance(x, Apply) and x.function == "requantize"][:1]:
            blank = replace(call, args=tuple(Const(0, x.dtype) if isinstance(x, Const) else x for x in call.args))
            alike[layers, replaced(node.op.expr, call, blank), *(x.type for x in node.inputs)].append((node, call))
    changed: dict[Node, Node] = {}
    for group in alike.values():
        columns = zip(*(call.args for _, call in group), strict=True)
        if differing := [position for position, values in enumerate(columns) if len(set(values)) > 1]:
            changed |= {node: _with_operands(node, call, differing) for node, call in group}
    return replace(graph, nodes=tuple(changed.get(node, node) for node in graph.nodes))


def _with_operands(node: Node, call: Apply, positions: list[int]) -> Node:
    assert isinstance(node.op, Elementwise)
    args, inputs = list(call.args), list(node.inputs)
    for position in positions:
        constant, role = args[position], FUNCTIONS[call.function].settings[position]
        assert isinstance(constant, Const)
        args[position] = Operand(len(inputs), DType.I32)
        inputs.append(Value(role, TensorType(DType.I32, ()), np.array(constant.value, np.int32)))
    expr = replaced(node.op.expr, call, replace(call, args=tuple(args)))
    return replace(node, op=Elementwise(expr), inputs=tuple(inputs))
