"""Joins the outputs of several runs as their inputs were arranged. An array is cut into runs only along a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.api.model import CompiledModel
from tilewright.api.samples import Runs
from tilewright.api.sources import Kind, kind_of
from tilewright.core.diagnostics import TilewrightError, without_notices
from tilewright.core.dtypes import Array, Shape
from tilewright.frontend.onnx.importer import import_model
from tilewright.frontend.onnx.reader import read_model
from tilewright.graph.batches import NotABatchError, batch_places
from tilewright.optimize.composites import expand_composites
from tilewright.samples.files import DOCS


def run_all(
    model: CompiledModel, source: str, runs: Runs, consts: Mapping[str, Any], seed: int = 0
) -> dict[str, Array]:
    """The first run has `seed`, and each later one the next number. With state, the runs are one session."""
    axes = _batch_axes(model, source, runs, consts) if runs.cut else None
    runner = model.session() if model.interface.state else model
    outputs = [runner.run(sample, (seed + number) % (1 << 64)) for number, sample in enumerate(runs.samples)]
    if runs.arrangement == "one":
        return outputs[0]
    if any(output[name].shape != first.shape for output in outputs for name, first in outputs[0].items()):
        raise TilewrightError("the samples give outputs of different sizes", remedy="Run them one at a time.")

    def joined(name: str, parts: Sequence[Array]) -> Array:
        if axes is not None:
            return parts[0] if (axis := axes[name]) is None else np.concatenate(parts, axis)
        return np.concatenate(parts) if runs.cut and parts[0].ndim else np.stack(parts)

    return {name: joined(name, [output[name] for output in outputs]) for name in outputs[0]}


def _batch_axes(
    model: CompiledModel, source: str, runs: Runs, consts: Mapping[str, Any]
) -> dict[str, int | None] | None:
    """Returns the axis of the batch in each output, or None where the model takes one sample at a time."""
    shapes = {name: runs.samples[0][name].shape for name in runs.cut}
    name, graph = runs.cut[0], model.compilation.graph
    size, sizes = shapes[name][0], {shape[0] for shape in shapes.values()}

    def refusal(reason: str) -> TilewrightError:
        what = f"the model takes {size} along the first axis and is given more, but {reason}"
        remedy = f"Compile for the whole length. For separate runs, stack them on a new first axis: Nx{size}x..."
        return TilewrightError(what, f"input {name!r}", remedy, DOCS)

    if graph is None or len(sizes) > 1 or runs.stacked or (graph.state and size > 1):
        raise refusal("that axis is not known to be a batch")
    try:
        if size == 1:
            _refute_with_two(source, shapes, consts)
            return None
        places = batch_places(expand_composites(graph), runs.cut, size)
    except NotABatchError as error:
        node = error.node.origin[0] if error.node.origin else "an operation"
        reason = "does not treat its entries separately" if error.is_certain else "may not treat its entries separately"
        raise refusal(f"that axis is not a batch: {node} {reason}") from None
    axes = {}
    for port, place in zip(model.interface.outputs, places, strict=True):
        axes[port.name] = place.axis if place else None
        if place and port.shape[place.axis] != size * place.step:
            raise refusal(f"the output {port.name!r} interleaves that axis with another")
    return axes


def _refute_with_two(source: str, shapes: Mapping[str, Shape], consts: Mapping[str, Any]) -> None:
    """Raises if the model would mix two entries, as one that takes a single time step does.

    An axis of extent one leaves no trace in the graph. A model that cannot take two is made for one sample at a time.
    """
    if kind_of(source) is not Kind.ONNX:
        return
    model = (file := read_model(source)).model
    for info in model.graph.input:
        if info.name in shapes:
            info.type.tensor_type.ClearField("shape")
    for info in (*model.graph.output, *model.graph.value_info):
        info.type.tensor_type.ClearField("shape")
    doubled = {name: (2, *shape[1:]) for name, shape in shapes.items()}
    try:
        with without_notices():
            graph = import_model(file, shapes=doubled, consts=consts)
        batch_places(expand_composites(graph), shapes, 2)
    except TilewrightError:
        return
    except NotABatchError as error:
        if error.is_certain:
            raise
