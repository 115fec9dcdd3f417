"""The calls that the pipeline makes. Each takes an optimized graph, and its result is optimized again."""

from __future__ import annotations

from typing import Any

from tilewright.core.diagnostics import TilewrightError
from tilewright.graph.nodes import Graph
from tilewright.graph.ops.control import Control, all_nodes
from tilewright.graph.ops.quantized import Conversion, Dequantize
from tilewright.optimize.composites import expand_composites
from tilewright.optimize.rewriter import everywhere
from tilewright.quantize.bfloat16 import to_bfloat16
from tilewright.quantize.convert import convert
from tilewright.quantize.islands import island_recipe
from tilewright.quantize.options import QuantizeOptions
from tilewright.quantize.ports import edge_nodes, to_integer_ports
from tilewright.quantize.post_training import quantize_after_training
from tilewright.quantize.precisions import Precision
from tilewright.quantize.prepare import split_operations, touches_floats
from tilewright.quantize.samples import DOCS, Calibration
from tilewright.quantize.signs import make_signed


def lower_quantized(graph: Graph) -> Graph:
    """Turns what the model itself quantized into integer code. Other graphs are returned as they are."""
    if not any(isinstance(node.op, Conversion) for node in all_nodes(graph)):
        return graph

    @everywhere
    def to_integers(part: Graph) -> Graph:
        if not any(isinstance(node.op, Dequantize) and node.inputs[0].constant is None for node in part.nodes):
            return part
        part = split_operations(part, everything=False)
        return convert(part, island_recipe(part))[0]

    return expand_conversions(to_integers(make_signed(graph)))


def quantize(graph: Graph, options: QuantizeOptions, calibration: Calibration | None) -> tuple[Graph, dict[str, Any]]:
    """Turns the whole graph into integer code or bfloat16, in place of `lower_quantized`, with the error report."""
    if options.precision is Precision.BF16:
        return to_bfloat16(lower_quantized(graph), options, calibration)
    if calibration is None and is_quantized(graph):
        remedy = "Leave out --quantize. To quantize it anew, with any parts in floating point, add --calibration FILE."
        raise TilewrightError("the model is already quantized", "--quantize", remedy, DOCS)
    quantized, report = quantize_after_training(graph, options, calibration)
    if options.integer_io:
        quantized, report["integer_io"] = to_integer_ports(quantized)
    return expand_conversions(quantized), report


def is_quantized(graph: Graph) -> bool:
    """Whether the model has quantized tensors other than its weights."""
    conversions = (node for node in all_nodes(graph) if isinstance(node.op, Conversion))
    return bool(graph.grids) or any(node.inputs[0].constant is None for node in conversions)


def float_ops(graph: Graph) -> int:
    """The nodes that work on floats, other than to convert an input or an output of the model."""
    edges = edge_nodes(graph)
    return sum(touches_floats(x) and x not in edges and not isinstance(x.op, Control) for x in all_nodes(graph))


def expand_conversions(graph: Graph) -> Graph:
    """Expands all conversions but those of inputs and outputs, which must not be fused into an integer layer."""
    edges = edge_nodes(graph)
    return expand_composites(graph, lambda node: isinstance(node.op, Conversion) and node not in edges)
