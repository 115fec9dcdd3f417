"""Reads the result of each layer from the memory of the running code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.api.model import CompiledModel
from tilewright.core.dtypes import Array
from tilewright.toolchain.native import aligned_bytes
from tilewright.toolchain.simulator import Dump


def layer_tensors(model: CompiledModel) -> list[str]:
    return [view.tensor for layer in model.compilation.layers for view in layer.results]


def layer_results(model: CompiledModel, inputs: Mapping[str, Any]) -> list[tuple[str, str, Array]]:
    """Each layer's name, its tensor's name and its values, as the running code left them in memory."""
    views = [(number, layer, view) for number, layer in enumerate(model.compilation.layers) for view in layer.results]
    ports = model.interface.ports
    places = {port.buffer: (number, 0) for number, port in enumerate(ports)}
    for entry in model.report["buffers"]:
        places[entry["name"]] = len(ports) + (entry["memory"] != "workspace"), entry["offset"]
    dumps = [Dump(number, *places[view.storage], view.buffer.bytes) for number, _, view in views]
    arrays = model.arguments(inputs)
    contents = model.simulated.simulate(arrays, dumps).dumps if model.simulated else _dump(model, arrays, dumps)
    return [
        (layer.name, view.tensor, x.stored.unpack(np.frombuffer(contents[dump], x.dtype.numpy), x.shape))
        for (_, layer, view), dump in zip(views, dumps, strict=True)
        if dump in contents and (x := view.buffer)
    ]


def _dump(model: CompiledModel, arrays: list[Array], dumps: Sequence[Dump]) -> dict[Dump, bytes]:
    outputs = [np.empty(port.shape, port.dtype.numpy) for port in model.interface.outputs]
    workspace = aligned_bytes(model.interface.workspace_bytes)
    memories, found = [x.reshape(-1).view(np.uint8) for x in (*arrays, *outputs, workspace)], {}

    def inspect(number: int) -> None:
        for dump in dumps:
            if dump.layer == number and dump.memory < len(memories):
                found[dump] = memories[dump.memory][dump.offset : dump.offset + dump.bytes].tobytes()

    with model.lock:
        native = model.native(probes=True)
        native.probe(inspect=inspect)
        native.run_into(arrays, outputs, workspace.ctypes.data)
    return found
