"""Reads the result of each layer from the memory of the running code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.api.model import CompiledModel
from tilewright.core.dtypes import Array, Shape
from tilewright.core.sizes import at_sizes, bound
from tilewright.frontend.onnx.measuring import is_measured
from tilewright.lower.allocate import workspace_of
from tilewright.plan.layers import View
from tilewright.toolchain.native import aligned_bytes
from tilewright.toolchain.simulator import Dump


def layer_tensors(model: CompiledModel) -> list[str]:
    return [view.tensor for layer in model.compilation.layers for view in layer.results]


def layer_results(
    model: CompiledModel, inputs: Mapping[str, Any], like: Mapping[str, Array] | None = None
) -> list[tuple[str, str, Array]]:
    """Each layer's name, its tensor's name and its values, as the running code left them in memory.

    A tensor whose shape depends on data takes that of the array with its name in `like`, or else is left out.
    So is a tensor that is stored in the state.
    """
    model = model.running
    interface, arrays = model.interface, model.arguments(inputs)
    sizes = interface.size_values(arrays)
    views = [
        (number, layer, view, shape)
        for number, layer in enumerate(model.compilation.layers)
        for view in layer.results
        if view.storage not in model.compilation.program.state
        and (shape := _actual_shape(view, sizes, like or {})) is not None
    ]
    # The sizes are passed as one more input.
    memories = [*(x.buffer for x in interface.inputs), *([""] if sizes else []), *(x.buffer for x in interface.outputs)]
    memories += [""] if interface.state else []
    places = {name: (number, 0) for number, name in enumerate(memories)}
    moved = interface.sizes.class_of(sizes).offsets if sizes else {}
    for buffer, _ in workspace_of(model.compilation.program).buffers:
        places[buffer.name] = len(memories) + bool(buffer.level), moved.get(buffer.name, buffer.offset or 0)
    dumps = [Dump(number, *places[view.storage], view.buffer.bytes) for number, _, view, _ in views]
    contents = model.simulated.simulate(arrays, dumps).dumps if model.simulated else _dump(model, arrays, dumps)
    return [
        (layer.name, view.tensor, x.stored.unpack(np.frombuffer(contents[dump], x.dtype.numpy), shape))
        for (_, layer, view, shape), dump in zip(views, dumps, strict=True)
        if dump in contents and (x := view.buffer)
    ]


def _actual_shape(view: View, sizes: Mapping[str, int], like: Mapping[str, Array]) -> Shape | None:
    shape = view.buffer.shape
    if not any(map(is_measured, shape)):
        return at_sizes(shape, sizes)
    given = np.shape(like.get(view.tensor, ()))
    if len(given) != len(shape):
        return None
    pairs = zip(given, shape, strict=True)
    return tuple(min(n, bound(own)) if is_measured(own) else at_sizes(own, sizes) for n, own in pairs)


def _dump(model: CompiledModel, inputs: list[Array], dumps: Sequence[Dump]) -> dict[Dump, bytes]:
    native = model.native(probes=True)
    arrays, outputs = native.tensors(inputs)
    workspace = aligned_bytes(model.interface.workspace_bytes)
    memories, found = [x.reshape(-1).view(np.uint8) for x in (*arrays, *outputs, workspace)], {}

    def inspect(number: int) -> None:
        for dump in dumps:
            if dump.layer == number and dump.memory < len(memories):
                found[dump] = memories[dump.memory][dump.offset : dump.offset + dump.bytes].tobytes()

    with model.lock:
        native.probe(inspect=inspect)
        native.run_into(arrays, outputs, workspace.ctypes.data)
    return found
