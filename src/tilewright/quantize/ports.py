"""The conversions at a model's inputs and outputs, and what the integers of a quantized input or output mean."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tilewright.core.diagnostics import notice
from tilewright.core.scalar import Cast, Operand
from tilewright.graph.nodes import Graph, Node, Quantization, Value, live_nodes
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.quantized import Conversion, Dequantize, Quantize
from tilewright.quantize.moves import VIEWS
from tilewright.quantize.scaled import constant_grid


def _only_moves(node: Node) -> bool:
    if isinstance(node.op, Elementwise):
        expr = node.op.expr
        is_cast = isinstance(expr, Cast) and isinstance(expr.value, Operand)
        return is_cast and expr.dtype.is_float and node.inputs[0].dtype.is_float
    return isinstance(node.op, VIEWS)


def _way_back(producers: Mapping[Value, Node], value: Value) -> tuple[list[Node], Value]:
    """Returns the nodes that only move elements on their way to `value`, and the value that they start from."""
    steps = []
    while value in producers and _only_moves(producers[value]):
        steps.append(producers[value])
        value = producers[value].inputs[0]
    return steps, value


def edge_nodes(graph: Graph) -> set[Node]:
    """Returns the Quantize of each input and the Dequantize of each output, with any change of shape on the way."""
    producers, edges = graph.producers(), set[Node]()
    for node in graph.nodes:
        if isinstance(node.op, Quantize) and constant_grid(node):
            steps, source = _way_back(producers, node.inputs[0])
            edges.update([node, *steps] if source in graph.inputs else [])
    for value in graph.outputs:
        steps, source = _way_back(producers, value)
        last = producers.get(source)
        if last and isinstance(last.op, Dequantize) and constant_grid(last):
            edges.update([last, *steps])
    return edges


def _one_grid(node: Node | None, kind: type[Conversion]) -> Quantization | None:
    """Returns the scale and zero point of a conversion of this kind, if it has one of each."""
    grid = constant_grid(node) if node and isinstance(node.op, kind) else None
    return Quantization((float(grid.scale),), (int(grid.zero_point),)) if grid and grid.is_uniform else None


def with_grids(graph: Graph) -> Graph:
    """Records the grid of each input that the model dequantizes in one way, and of each output that it quantizes."""
    producers, taken = graph.producers(), dict[Value, set[Quantization | None]]()
    for node in graph.nodes:
        if isinstance(node.op, Dequantize):
            taken.setdefault(_way_back(producers, node.inputs[0])[1], set()).add(_one_grid(node, Dequantize))
    found = {x.name: taken[x].pop() for x in graph.inputs if len(taken.get(x, ())) == 1}
    for name, value in zip(graph.output_names, graph.outputs, strict=False):
        found[name] = _one_grid(producers.get(_way_back(producers, value)[1]), Quantize)
    return replace(graph, grids={**{name: grid for name, grid in found.items() if grid}, **graph.grids})


def float_ports(graph: Graph) -> list[Value]:
    """Returns the float inputs and outputs that the caller sees, which leaves out the state."""
    ports = (x for values in (graph.inputs, graph.outputs) for x in values[: len(values) - graph.state])
    return [x for x in ports if x.dtype.is_float]


def to_integer_ports(graph: Graph) -> tuple[Graph, list[dict[str, object]]]:
    """Drops the conversion of each input and output of a graph that has just been quantized, and describes those."""
    producers, consumers, wanted = graph.producers(), graph.consumers(), float_ports(graph)
    inputs, outputs, grids = list(graph.inputs), list(graph.outputs), dict(graph.grids)
    given: dict[Value, Value] = {}
    for place, value in enumerate(graph.inputs):
        reader = consumers[value][0] if len(consumers[value]) == 1 else None
        if value in wanted and value not in outputs and reader and (grid := _one_grid(reader, Quantize)):
            given[reader.output] = inputs[place] = Value(value.name, reader.output.type)
            grids[value.name] = grid
    for place, (name, value) in enumerate(
        zip(graph.output_names, graph.outputs[: len(outputs) - graph.state], strict=False)
    ):
        steps, source = _way_back(producers, value)
        is_cast = all(isinstance(step.op, Elementwise) for step in steps)
        if is_cast and (grid := _one_grid(producers.get(source), Dequantize)):
            outputs[place], grids[name] = given.get(integers := producers[source].inputs[0], integers), grid
    kept = (x for x in graph.nodes if given.keys().isdisjoint(x.outputs))
    nodes = [replace(x, inputs=tuple(given.get(value, value) for value in x.inputs)) for x in kept]
    result = replace(graph, inputs=tuple(inputs), nodes=live_nodes(nodes, outputs), outputs=tuple(outputs), grids=grids)
    named = {x.name: x for x in inputs} | dict(zip(graph.output_names, outputs, strict=False))
    for name in (name for name, x in named.items() if x in float_ports(result)):
        notice(f"{name!r} stays {named[name].dtype.value}, since it is not quantized with one scale.")
    return result, [
        {"name": name, "dtype": named[name].dtype.value, "scale": grid.scale[0], "zero_point": grid.zero_point[0]}
        for name, grid in grids.items()
        if name not in graph.grids
    ]
