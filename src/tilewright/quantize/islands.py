"""Decides which float operations of an already quantized model become integer code. It needs no calibration.

An island is a connected run of float operations that start at Dequantize nodes. Those of its nodes that lead to a
Quantize, or to a product of quantized operands, are converted. Sums, clamps and such products are exact to a small
fraction of a step. The error of anything else depends on ranges that can only be bounded loosely here, so its island
is tried on seeded inputs first, and stays in floating point unless every result is within one step.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array, DType, Shape
from tilewright.core.sizes import at_sizes, usual
from tilewright.graph.evaluator import evaluate
from tilewright.graph.nodes import Graph, Node, Value, dimensions_in, live_nodes
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.quantized import Dequantize, Quantize
from tilewright.graph.ops.reductions import Accumulate, Contract, Reduce
from tilewright.graph.ops.sizes import Sizes
from tilewright.graph.ops.windows import Conv, Pool
from tilewright.graph.valid_sizes import conditions_on, nearest_valid
from tilewright.quantize.convert import convert
from tilewright.quantize.elements import is_linear
from tilewright.quantize.moves import moved_inputs
from tilewright.quantize.prepare import touches_floats
from tilewright.quantize.recipe import Recipe
from tilewright.quantize.scaled import Grid, NoIntegerForm, constant_grid

_SPREADS = (1, 1 / 8, 1 / 64)
"""Trial inputs lie within these shares of their range around the zero point."""
_TRIAL_ELEMENTS = 4096
"""A small island gets more trials, to see about this many elements at each spread."""


def _floats(node: Node) -> list[Value]:
    return [x for x in node.inputs if x.dtype.is_float and x.constant is None]


def island_recipe(graph: Graph) -> Recipe:
    reached: set[Value] = set()
    """Computed from Dequantize nodes and constants alone."""
    quantized: set[Value] = set()
    """Still the elements that a Dequantize gave."""
    weights: set[Value] = set()
    for node in graph.nodes:
        dequantizes, floats = isinstance(node.op, Dequantize), _floats(node)
        if isinstance(node.op, Sizes):
            reached.update(node.outputs)
        elif constant_grid(node) if dequantizes else floats and reached.issuperset(floats):
            reached.update(node.outputs)
            if dequantizes or ((moved := moved_inputs(node)) and quantized.issuperset(moved)):
                quantized.update(node.outputs)
            if all(x.constant is not None or x in weights for x in node.inputs):
                weights.update(node.outputs)

    def is_kernel(node: Node) -> bool:
        return isinstance(node.op, Conv | Contract) and quantized.issuperset(node.inputs)

    wanted: set[Value] = set()
    nodes: list[Node] = []
    for node in reversed(graph.nodes):
        ends = is_kernel(node) or (isinstance(node.op, Quantize) and constant_grid(node) is not None)
        if touches_floats(node) and node.outputs[0] in reached and (ends or not wanted.isdisjoint(node.outputs)):
            nodes.append(node)
            wanted.update(node.inputs if not isinstance(node.op, Dequantize) else ())
    nodes.reverse()

    def is_exact(node: Node) -> bool:
        if isinstance(node.op, Elementwise):
            return is_linear(node.op.expr, [x.constant is not None or x in weights for x in node.inputs])
        sums = isinstance(node.op, Reduce | Pool | Accumulate) and node.op.combiner == "add"
        return sums or is_kernel(node) or isinstance(node.op, Quantize | Dequantize) or bool(moved_inputs(node))

    grids = _final_grids(graph)
    chosen = set(nodes)
    for island in _islands(nodes):
        if not all(map(is_exact, island)) and not _within_one_step(island, grids, graph):
            kept = set(live_nodes(island, (node.output for node in island if is_kernel(node))))
            chosen -= {node for node in island if node not in kept and not isinstance(node.op, Dequantize)}
    return Recipe(chosen, {value: grid for node in chosen for value in node.outputs if (grid := grids.get(value))})


def _final_grids(graph: Graph) -> dict[Value, Grid]:
    """The tensors that are only moved on their way to one Quantize. Rounding them at once gives the same integers."""
    consumers = graph.consumers()
    grids: dict[Value, Grid] = {}

    def asked(node: Node, value: Value) -> Grid | None:
        if isinstance(node.op, Quantize):
            grid = constant_grid(node)
            return grid if grid and grid.is_uniform and grid.scale > 0 else None
        return grids.get(node.outputs[0]) if value in moved_inputs(node) else None

    for node in reversed(graph.nodes):
        for value in node.outputs:
            first, *others = [asked(user, value) for user in consumers[value]] or [None]
            if first and value not in graph.outputs and all(x and x.same_as(first) for x in others):
                grids[value] = first
    return grids


def _islands(nodes: Sequence[Node]) -> list[list[Node]]:
    """The connected parts, each in order. They may share a Dequantize."""
    producers = {value: node for node in nodes for value in node.outputs if not isinstance(node.op, Quantize)}
    leaders = {node: node for node in nodes}

    def leader(node: Node) -> Node:
        while leaders[node] is not node:
            leaders[node] = leaders[leaders[node]]
            node = leaders[node]
        return node

    inner = [node for node in nodes if not isinstance(node.op, Dequantize)]
    for node in inner:
        for source in (producers[x] for x in node.inputs if x in producers):
            if not isinstance(source.op, Dequantize):
                leaders[leader(source)] = leader(node)
    found: dict[Node, dict[Node, None]] = {}
    for node in inner:
        sources = (producers[x] for x in node.inputs if x in producers)
        found.setdefault(leader(node), {}).update(dict.fromkeys([*sources, node]))
    return [list(members) for members in found.values()]


def _within_one_step(island: Sequence[Node], grids: dict[Value, Grid], whole: Graph) -> bool:
    # Each Quantize is judged on its own, so what reads it gets trial inputs too.
    island = [replace(x, outputs=(replace(x.output),)) if isinstance(x.op, Quantize) else x for x in island]
    made = {value for node in island for value in node.outputs}
    inputs = tuple(dict.fromkeys(x for node in island for x in node.inputs if x.constant is None and x not in made))
    graph = Graph(inputs, tuple(island), tuple(node.output for node in island if isinstance(node.op, Quantize)))
    sources = {node.inputs[0]: constant_grid(node) for node in island if isinstance(node.op, Dequantize)}
    random = np.random.default_rng(0)

    def trial(value: Value, spread: float, shape: Shape) -> Array:
        if not (grid := sources.get(value)):
            # Zero is the one index that is always valid.
            return random.integers(0, 2 if value.dtype is DType.BOOL else 1, shape).astype(value.dtype.numpy)
        steps = random.integers(*grid.limits, shape, endpoint=True) - grid.zero_point
        return np.asarray(np.rint(steps * spread) + grid.zero_point).astype(value.dtype.numpy)

    rounds = min(-(-_TRIAL_ELEMENTS // max([1, *(x.type.capacity for x in inputs)])), 16)
    sizings = _trial_sizes(graph, whole)
    try:
        converted, trace = convert(graph, Recipe(set(island), {x: grids[x] for x in made if x in grids}))
        for sizes, spread in () if trace.refused else itertools.product(sizings, _SPREADS * rounds):
            arrays = [trial(value, spread, at_sizes(value.shape, sizes)) for value in inputs]
            pairs = zip(evaluate(graph, arrays, sizes=sizes), evaluate(converted, arrays, sizes=sizes), strict=True)
            if any(np.abs(a.astype(np.int64) - b).max(initial=0) > 1 for a, b in pairs):
                return False
    except (TilewrightError, NoIntegerForm):
        return False
    return bool(sizings) and not trace.refused


def _trial_sizes(island: Graph, whole: Graph) -> list[dict[str, int]]:
    """The smallest sizes, where a mean is least exact, and usual ones."""
    parts = tuple((x.op, *(value.shape for value in (*x.inputs, *x.outputs))) for x in island.nodes)
    if not (dimensions := dimensions_in(parts)):
        return [{}]
    smallest: dict[str, int] = {x: max(x.low, 1) for x in dimensions}
    middle: dict[str, int] = {x: max(usual(x), x.low) for x in dimensions}
    return [sizes for end in (smallest, middle) if (sizes := nearest_valid(conditions_on(whole, dimensions), end))]
