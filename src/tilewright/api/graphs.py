"""Imports a model of either format as a graph."""

from __future__ import annotations

from typing import Any

from tilewright.api.request import Request
from tilewright.api.sources import Kind
from tilewright.frontend.custom import custom_importers
from tilewright.frontend.onnx.importer import import_model
from tilewright.frontend.tflite.importer import import_tflite
from tilewright.graph.nodes import Graph


def import_graph(request: Request) -> Graph:
    pins: dict[str, Any] = {"shapes": request.shapes, "consts": request.consts}
    if request.kind is Kind.TFLITE:
        return import_tflite(request.source, **pins, custom_ops=request.custom_ops, rounding=request.rounding)
    custom = custom_importers(request.custom_ops)
    return import_model(request.source, **pins, dims=request.dims, typical=request.typical, custom=custom)
