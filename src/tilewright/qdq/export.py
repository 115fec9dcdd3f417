"""Calibrates a float ONNX model, writes it as a QDQ model, and measures that one's error."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnx import GraphProto, ModelProto

from tilewright.core.diagnostics import TilewrightError
from tilewright.frontend.onnx.reader import Source, read_model
from tilewright.graph.evaluator import evaluate
from tilewright.graph.nodes import Graph, Value
from tilewright.graph.ops.quantized import Conversion
from tilewright.optimize.composites import expand_composites
from tilewright.optimize.constants import fold_constants
from tilewright.qdq.editing import self_contained, with_outputs
from tilewright.qdq.layers import Layer, find_layers, is_activation, moved_together, readers_of, tensors_of_interest
from tilewright.qdq.writer import Quantized, write_qdq
from tilewright.quantize import small_values
from tilewright.quantize.budget import SENSITIVITY_SAMPLES, widen
from tilewright.quantize.calibrate import calibrate
from tilewright.quantize.errors import Rounded, announce_poor_outputs, error_report, output_snr_db, worst_output_db
from tilewright.quantize.options import QuantizeOptions
from tilewright.quantize.passes import lower_quantized
from tilewright.quantize.precisions import DOCS, Precision
from tilewright.quantize.ranges import activation_grid
from tilewright.quantize.samples import Calibration
from tilewright.quantize.scaled import Grid

_PER_CHANNEL_OPSET, _INT16_OPSET = 13, 21


def export_qdq(
    source: Source,
    options: QuantizeOptions,
    calibration: Calibration,
    load: Callable[[Source], Graph],
    optimize: Callable[[Graph], Graph],
) -> tuple[ModelProto, dict[str, Any]]:
    """The QDQ model and its error report. `load` imports a model with the user's shapes and constants."""
    original, path = read_model(source)
    load(source)
    if any("Quantize" in node.op_type or node.op_type.startswith("QLinear") for node in original.graph.node):
        raise TilewrightError("the model is already quantized", path or "", "Compile it as it is.", DOCS)
    needs_16_bits = options.min_snr_db is not None or Precision.FX16 in options.overrides.values()
    model = self_contained(original, path, _INT16_OPSET if needs_16_bits else _PER_CHANNEL_OPSET)
    own_outputs = len(model.graph.output)
    watched = load(with_outputs(model, tensors_of_interest(model.graph)))
    watched = fold_constants(expand_composites(watched, lambda node: isinstance(node.op, Conversion)))
    values = {x.name: x for x in watched.inputs} | dict(zip(watched.output_names, watched.outputs, strict=True))
    exact = replace(watched, outputs=watched.outputs[:own_outputs], output_names=watched.output_names[:own_outputs])
    layers = find_layers(model.graph, values)
    if not layers:
        remedy = "`tilewright compile --quantize int8` also quantizes other operators, and those inside If and Loop."
        raise TilewrightError("the model's main graph has no float32 convolution or product", path or "", remedy, DOCS)
    names = {layer: [model.graph.node[place].name for place in layer.nodes] for layer in layers}
    options.check_names(name for listed in names.values() for name in listed)
    fixed = {layer: found for layer in layers if (found := options.override(names[layer]))}
    precisions = dict.fromkeys(layers, options.precision) | fixed
    calibrated = calibrate(exact, calibration, {x: None for x in values.values() if is_activation(x)})

    @functools.cache
    def grid_of(name: str, precision: Precision) -> Grid:
        return activation_grid(calibrated.statistics[values[name]], precision, options.method)

    def written(changes: Mapping[Layer, Precision], spared: Collection[str]) -> tuple[ModelProto, Quantized]:
        chosen = precisions | dict(changes)
        return write_qdq(model, values, chosen, spared, grid_of, lambda x: calibrated.statistics[values[x]].mean)

    def as_compiled(quantized: ModelProto) -> Graph:
        return lower_quantized(optimize(load(quantized)))

    def snr_db(changes: Mapping[Layer, Precision], spared: Collection[str], count: int | None = None) -> float:
        return output_snr_db(expected()[:count], as_compiled(written(changes, spared)[0]), samples[:count])

    def build(
        changes: Mapping[Layer, Precision], spared: Collection[str]
    ) -> tuple[ModelProto, dict[Rounded, str], dict[str, Any]]:
        result, quantized = written(changes, spared)
        graph = as_compiled(with_outputs(result, (integers for integers, _ in quantized.values())))
        tensors = _rounded(model.graph, layers, values, quantized, graph)
        return result, tensors, error_report(exact, graph, list(tensors), samples)

    def without_grids(lossy: Sequence[Rounded]) -> tuple[dict[Layer, Precision], set[str]]:
        """The layers and the tensors that stay in float if these do. Weights with one scale lose small results too."""
        spared = moved_together(model.graph, values, [tensors[x] for x in lossy])
        around = (x for x in layers if spared & {*x.operands} or (x.axis is None and x.finished in spared))
        return {layer: Precision.FX32 for layer in around if layer not in fixed}, spared

    samples = calibrated.samples
    expected = functools.cache(lambda: [evaluate(exact, sample) for sample in samples])
    widened, spared = dict[Layer, Precision](), set[str]()
    result, tensors, errors = build(widened, spared)
    if worst_output_db(errors, exact) < small_values.POOR_DB:
        remedies = [lambda lossy: snr_db(*without_grids(lossy), small_values.SAMPLES)]
        _, lossy = small_values.choose_spared(small_values.lossy_tensors(exact, list(tensors), samples), remedies)
        widened, spared = without_grids(lossy)
    if options.min_snr_db is not None:
        kept = widened
        widened = kept | widen(
            {layer: precisions[layer] for layer in layers if layer not in fixed and layer not in kept},
            lambda layer: snr_db({x: Precision.FLOAT for x in layers if x is not layer}, spared, SENSITIVITY_SAMPLES),
            lambda changes: snr_db(kept | dict(changes), spared),
            options.min_snr_db,
        )
    if widened or spared:
        result, _, errors = build(widened, spared)
    announce_poor_outputs(errors, exact)
    return result, {
        "precision": options.precision.value,
        "method": options.method,
        "calibration_samples": calibrated.count,
        **errors,
        "widened": {layer.name: "float" if x is Precision.FX32 else x.value for layer, x in widened.items()},
        "unrounded": sorted(spared),
    }


def _rounded(
    source: GraphProto, layers: Sequence[Layer], values: Mapping[str, Value], quantized: Quantized, graph: Graph
) -> dict[Rounded, str]:
    """Each tensor that is quantized, with its name in the float model. `graph` has their integers as outputs."""
    outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
    makers = {name: node.name for node in source.node for name in node.output} | {x.finished: x.name for x in layers}
    readers = {name: [source.node[p].name for p in places if p >= 0] for name, places in readers_of(source).items()}
    return {
        Rounded(makers.get(name, name), values[name], outputs[integers], grid, tuple(readers.get(name, ()))): name
        for name, (integers, grid) in quantized.items()
    }
