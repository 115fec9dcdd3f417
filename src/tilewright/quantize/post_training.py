"""Post-training quantization: from a float graph and samples to an integer graph and its error report."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.core.diagnostics import TilewrightError, notice
from tilewright.graph.evaluator import evaluate
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.control import all_graphs, all_nodes
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.indexing import Gather
from tilewright.optimize.rewriter import everywhere
from tilewright.quantize import small_values
from tilewright.quantize.budget import SENSITIVITY_SAMPLES, widen
from tilewright.quantize.calibrate import calibrate
from tilewright.quantize.convert import Trace, convert
from tilewright.quantize.errors import Rounded, announce_poor_outputs, error_report, output_snr_db, worst_output_db
from tilewright.quantize.growth import growing_tensors
from tilewright.quantize.masks import shrink_masks
from tilewright.quantize.moves import moved_inputs
from tilewright.quantize.options import QuantizeOptions
from tilewright.quantize.placement import Placement, Storage, choose_grids, place, product_of
from tilewright.quantize.ports import float_ports
from tilewright.quantize.precisions import Precision
from tilewright.quantize.prepare import split_operations
from tilewright.quantize.recipe import Recipe
from tilewright.quantize.samples import DOCS, Calibration
from tilewright.quantize.signs import make_signed


def layer_name(node: Node) -> str:
    return node.origin[0].name if node.origin else node.outputs[0].name


def _is_layer(node: Node) -> bool:
    """Whether the node has operands or weights in a precision of its own."""
    return _is_table(node) or product_of(node) is not None


def _is_table(node: Node) -> bool:
    return isinstance(node.op, Gather) and node.inputs[0].constant is not None and node.output.dtype.is_float


def _detailed(graph: Graph, placement: Placement, precisions: Mapping[Node, Precision]) -> dict[Value, int | None]:
    """The tensors that may be rounded to 8 bits, and their channel axes."""
    bytewise = (node for node in all_nodes(graph) if product_of(node) and precisions[node].dtype.bits == 8)
    found: dict[Value, int | None] = dict.fromkeys(value for node in bytewise for value in node.inputs)
    for value, storage in (*placement.stored.items(), *placement.operands.items()):
        if storage.precision.dtype.bits == 8 and not storage.follows:
            found[value] = storage.axis
    return found


def quantize_after_training(
    graph: Graph, options: QuantizeOptions, calibration: Calibration | None
) -> tuple[Graph, dict[str, Any]]:
    if calibration is None:
        remedy = "Pass --calibration samples.npz (in Python, `calibration`), with inputs like those in use."
        raise TilewrightError(f"{options.precision.value} needs calibration samples", "", remedy, DOCS)
    unfused = {node.output for node in all_nodes(graph) if isinstance(node.op, Elementwise)}
    graph = shrink_masks(everywhere(split_operations)(make_signed(graph)))
    nodes = list(all_nodes(graph))
    options.check_names(origin.name for node in nodes for origin in node.origin)
    fixed = {node: found for node in nodes if (found := options.override(origin.name for origin in node.origin))}
    growing = growing_tensors(graph)
    # Eight bits cannot span an operand at all sizes.
    spanning = {
        x: options.precision.between_layers for x in nodes if product_of(x) and not growing.isdisjoint(x.inputs)
    }
    precisions = dict.fromkeys(nodes, options.precision) | spanning | fixed
    calibrated = calibrate(graph, calibration, _detailed(graph, place(graph, precisions, unfused, growing), precisions))

    def recipe_with(changes: Mapping[Node, Precision]) -> Recipe:
        chosen = precisions | dict(changes)
        if changes:
            # What lies between the layers is at least as wide as the narrowest of them.
            least = min((chosen[x] for x in nodes if _is_layer(x)), key=lambda x: x.rank, default=options.precision)
            chosen |= {x: least for x in nodes if not _is_layer(x) and x not in fixed and least is Precision.FX32}
        placement, statistics = place(graph, chosen, unfused, growing), calibrated.statistics
        stored, operands = (choose_grids(x, statistics, options.method) for x in (placement.stored, placement.operands))
        if options.integer_io:
            ports = (x for x in float_ports(graph) if x in statistics)
            stored |= choose_grids(dict.fromkeys(ports, Storage(options.precision)), statistics, options.method)
        integer = {node for node in nodes if chosen[node] is not Precision.FLOAT}
        return Recipe(integer, stored, operands, chosen, statistics, options.method)

    def snr_db(changes: Mapping[Node, Precision], count: int | None = None) -> float:
        return output_snr_db(expected()[:count], convert(graph, recipe_with(changes))[0], samples[:count])

    def build(changes: Mapping[Node, Precision]) -> tuple[Graph, Trace, list[Rounded], dict[str, Any]]:
        quantized, trace = convert(graph, recipe_with(changes))
        tensors = [
            Rounded(origin[0].name if origin else x.name, x, integers, grid, _names(readers.get(x, ())))
            for x, (integers, grid, origin) in trace.rounded.items()
        ]
        return quantized, trace, tensors, error_report(graph, quantized, tensors, samples)

    def raised(precision: Precision, tensors: Sequence[Rounded]) -> dict[Node, Precision]:
        """What reads the tensors decides their format. A table is rounded by the node that looks it up."""
        makers = [producers[x.exact] for x in tensors if x.exact in producers]
        around = [*(node for x in tensors for node in readers.get(x.exact, ())), *filter(_is_table, makers)]
        return {x: precision for x in around if x not in fixed and precisions[x].rank < precision.rank}

    samples, readers = calibrated.samples, _readers(graph)
    producers = {value: node for node in nodes for value in node.outputs}
    expected = functools.cache(lambda: [evaluate(graph, sample) for sample in samples])
    widened: dict[Node, Precision] = {}
    quantized, trace, tensors, errors = build(widened)
    if worst_output_db(errors, graph) < small_values.POOR_DB:
        wider = (Precision.FX16, Precision.FX32)

        def snr_db_at(precision: Precision, spared: Sequence[Rounded]) -> float:
            return snr_db(raised(precision, spared), small_values.SAMPLES)

        remedies = [functools.partial(snr_db_at, precision) for precision in wider]
        chosen, spared = small_values.choose_spared(small_values.lossy_tensors(graph, tensors, samples), remedies)
        widened = raised(wider[chosen], spared)
    if options.min_snr_db is not None:
        recipe, kept, few = recipe_with(widened), widened, slice(SENSITIVITY_SAMPLES)
        widened = kept | widen(
            {node: kept.get(node, precisions[node]) for node in nodes if _is_layer(node) and node not in fixed},
            lambda node: output_snr_db(expected()[few], convert(graph, _only(graph, recipe, node))[0], samples[few]),
            lambda changes: snr_db(kept | dict(changes)),
            options.min_snr_db,
        )
    if widened:
        quantized, trace, _, errors = build(widened)
    announce_poor_outputs(errors, graph)
    return quantized, {
        "precision": options.precision.value,
        "method": options.method,
        "calibration_samples": calibrated.count,
        **errors,
        "widened": {layer_name(node): precision.value for node, precision in widened.items()},
        "left_in_float": _left_in_float(trace),
    }


def _only(graph: Graph, recipe: Recipe, layer: Node) -> Recipe:
    """Quantizes one layer and its operands. One inside a branch or a loop takes the whole of that along."""
    nodes = {layer}
    for node in graph.nodes:
        if layer in (inner := set(all_nodes(replace(graph, nodes=(node,))))):
            nodes |= inner
    return replace(recipe, nodes=nodes, grids={x: recipe.grids[x] for x in layer.inputs if x in recipe.grids})


def _readers(graph: Graph) -> dict[Value, dict[Node, None]]:
    """For each tensor, the nodes that read it, looking through those that only move its elements."""
    readers: dict[Value, dict[Node, None]] = {}
    for node in (node for part in all_graphs(graph) for node in reversed(part.nodes)):
        for value in node.inputs:
            later = readers.get(node.outputs[0], {}) if value in moved_inputs(node) else {}
            readers.setdefault(value, {}).update(later or {node: None})
    return readers


def _names(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(layer_name, nodes)))


def _left_in_float(trace: Trace) -> list[dict[str, str]]:
    refused = list(dict.fromkeys((layer_name(node), reason) for node, reason in trace.refused))
    if refused:
        more = f" So do {len(refused) - 1} more nodes: see the report." if len(refused) > 1 else ""
        notice(f"Node {refused[0][0]!r} stays in floating point: {refused[0][1]}.{more}")
    return [{"name": name, "reason": reason} for name, reason in refused]
