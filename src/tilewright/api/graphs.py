"""Imports a model of either format as a graph."""

from __future__ import annotations

from typing import Any

from tilewright.api.request import Request
from tilewright.api.sources import Kind
from tilewright.core.diagnostics import notice
from tilewright.frontend.custom import custom_importers
from tilewright.frontend.onnx.importer import import_model
from tilewright.frontend.tflite.importer import import_tflite
from tilewright.graph.nodes import Graph
from tilewright.graph.state import automatic_pairs, with_state
from tilewright.graph.valid_sizes import conditions_on, nearest_valid
from tilewright.optimize.narrowing import last_rows


def import_graph(request: Request) -> Graph:
    pins: dict[str, Any] = {"shapes": request.shapes, "consts": request.consts}
    if request.kind is Kind.TFLITE:
        pins |= {"rounding": request.rounding, "is_requantized": bool(request.options.quantize)}
        return import_tflite(request.source, **pins, custom_ops=request.custom_ops)
    custom = custom_importers(request.custom_ops)
    graph = import_model(request.source, **pins, dims=request.dims, typical=request.typical, custom=custom)
    _mention_refused_sizes(graph)
    return graph


def with_requested_ports(graph: Graph, request: Request) -> Graph:
    """Applies `state` and `last_row`."""
    if pairs := request.state:
        inputs = (x.name for x in graph.inputs)
        graph = with_state(graph, automatic_pairs(inputs, graph.output_names) if isinstance(pairs, str) else pairs)
    return last_rows(graph, request.last_row)


def _mention_refused_sizes(graph: Graph) -> None:
    """A range may go past what the model takes, as past the rows of its table of positions."""
    for name in graph.dimensions:
        nearest = nearest_valid(conditions_on(graph, [name]), {name: name.high})
        if nearest and nearest[name] != name.high:
            notice(f"The model does not take {name.label}={name.high}. The most that it takes is {nearest[name]}.")
