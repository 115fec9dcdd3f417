"""Lets code that `--integer-io` gave integer inputs and outputs be compared with the float model that it came from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.api.model import CompiledModel
from tilewright.core.dtypes import DType
from tilewright.graph.nodes import Graph, TensorType, Value
from tilewright.quantize.scaled import Grid


@dataclass(frozen=True, slots=True)
class IntegerPorts:
    grids: Mapping[str, Grid]
    """The grid of each input and output that the model has as floats, and the code as integers."""

    @staticmethod
    def of(model: CompiledModel) -> IntegerPorts:
        report: Any = model.compilation.findings.get("quantization", {})
        ports = report.get("integer_io", ())
        return IntegerPorts({x["name"]: Grid.of(DType(x["dtype"]), x["scale"], x["zero_point"]) for x in ports})

    def to_floats(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        reals = {name: x.reals(np.asarray(arrays[name])) for name, x in self.grids.items() if name in arrays}
        return {**arrays, **{name: values.astype(np.float32) for name, values in reals.items()}}

    def to_integers(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        return {**arrays, **{name: x.nearest(arrays[name]) for name, x in self.grids.items() if name in arrays}}

    def taking_floats(self, graph: Graph) -> Graph:
        """Returns a graph that is only good for reading calibration samples, which stay floats."""
        inputs = (Value(x.name, TensorType(DType.F32, x.shape)) if x.name in self.grids else x for x in graph.inputs)
        return replace(graph, inputs=tuple(inputs)[: len(graph.inputs) - graph.state], state=0) if self.grids else graph
