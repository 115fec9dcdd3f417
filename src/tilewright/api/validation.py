"""Compares compiled code with a reference: what `tilewright validate` does."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from tilewright.api import mapped
from tilewright.api.comparison import Comparison, Rounding, compare
from tilewright.api.graphs import import_graph
from tilewright.api.integer_ports import IntegerPorts
from tilewright.api.layer_results import layer_results, layer_tensors
from tilewright.api.model import CompiledModel
from tilewright.api.references import Reference, nest_reference, onnx_reference, quantized_tensors
from tilewright.api.request import Request
from tilewright.api.sizes import labelled, trial_sizes
from tilewright.api.sources import MODELS, Kind
from tilewright.api.tflite_references import LITERT, TFLITE_REFERENCES, tflite_reference
from tilewright.api.trial_inputs import Sample, trial_inputs
from tilewright.core.choices import choice
from tilewright.core.diagnostics import TilewrightError, notice
from tilewright.core.dtypes import Array, DType
from tilewright.frontend.tflite.reader import read_tflite
from tilewright.graph.state import first_state
from tilewright.quantize.samples import Calibration, samples_for

REFERENCES = ("auto", "onnx", "onnxruntime")
DEFAULT_SAMPLES = 3
SIZED_SAMPLES = 6
"""For a model with run-time sizes: the smallest, the largest, and four between."""
_SURVEY_RUNS = 9
_SURVEY_NOISE = 0.25
"""The share by which the survey changes each float input, at most."""
_Oracle = tuple[str, Reference, Callable[[str, np.dtype[Any]], Rounding]]
"""The reference's name, the reference, and a function that says how a tensor of some type was rounded."""


@dataclass(frozen=True, slots=True)
class Settings:
    reference: str = "auto"
    tolerance: float | None = None
    layers: bool = False

    @staticmethod
    def checked(kind: Kind, reference: str, tolerance: float | None, layers: bool) -> Settings:
        reference = choice("--reference", reference, TFLITE_REFERENCES if kind is Kind.TFLITE else REFERENCES)
        if tolerance is not None and not 0 <= tolerance < math.inf:
            raise TilewrightError(f"--tolerance cannot be {tolerance}", remedy="Give a share, such as 0.001.")
        for flag, is_given in (("--reference", reference != "auto"), ("--layers", layers)):
            if is_given and kind not in MODELS:
                raise TilewrightError(f"{flag} does not apply to {kind.value}", remedy="Leave it out.")
        return Settings(reference, tolerance, layers)


@dataclass(frozen=True, slots=True)
class Validation:
    reference: str
    samples: int
    origin: str
    """Where the samples came from: `random`, `calibration`, or the empty string for the user's own."""
    outputs: list[Comparison]
    layers: list[Comparison]
    sizes: list[dict[str, int]]
    """The run-time sizes of each sample, if the model has any."""

    @property
    def differs(self) -> bool:
        return any(output.error > output.tolerance for output in self.outputs)

    @property
    def passed(self) -> bool:
        return all(output.passed for output in self.outputs) and any(output.compared for output in self.outputs)

    @property
    def tolerance(self) -> float:
        return max((output.tolerance for output in self.outputs), default=0.0)


def validate(
    request: Request,
    model: CompiledModel,
    samples: Sequence[Sample],
    settings: Settings,
    calibration: Calibration | None = None,
) -> Validation:
    """Without `samples`, it takes the first of `calibration`, or else draws some."""
    title, reference, rounding_of = _reference(request, model, settings)
    names = [port.name for port in model.interface.outputs]

    graph, interface = model.compilation.graph, model.interface
    integers = IntegerPorts.of(model)

    def expect(sample: Sample, carried: Sample | None = None) -> dict[str, Array]:
        if graph and graph.state and not carried:
            carried = first_state(graph, model.arguments(sample))
        sample = model.nest.typed(sample) if model.nest else sample
        given = {**integers.to_floats(sample), **request.consts, **(carried or {})}
        found = {name: np.asarray(x) for name, x in reference(given).items()}
        return found | {name: found[name][..., -1:, :] for name in request.last_row}

    origin, sizing = "", model.interface.sizes
    if not samples and calibration is not None and graph:
        # Random inputs would lie outside the calibrated ranges.
        first = itertools.islice(samples_for(integers.taking_floats(graph), calibration), DEFAULT_SAMPLES)
        ports = [port.name for port in interface.inputs]
        samples, origin = [integers.to_integers(dict(zip(ports, x, strict=False))) for x in first], "calibration"
    elif not samples:
        sizes = trial_sizes(model.interface, SIZED_SAMPLES) if sizing else []
        samples = trial_inputs(
            model, DEFAULT_SAMPLES, lambda x: {k: v for k, v in expect(x).items() if k in names}, sizes
        )
        origin = "random"
    outputs: dict[tuple[str, str], list[tuple[Array, Array]]] = defaultdict(list)
    layers: dict[tuple[str, str], list[tuple[Array, Array]]] = defaultdict(list)
    # The samples are one session, unless they were made up with sizes that do not follow each other.
    session = model.session() if interface.state and not (origin and sizing) else None
    # A library's lesser targets are checked too, as far as this machine or a simulator can run them.
    lesser = model.for_each_target[model.for_each_target.index(model.running) + 1 :]
    others = [x.session() if session else x for x in lesser]
    carried, tried = Sample(), list[dict[str, int]]()
    for sample in samples:
        if sizing:
            memory = session.memory if session else None
            tried.append(labelled(sizing, interface.size_values(model.arguments(sample, memory), memory)))
        results, expected = integers.to_floats((session or model).run(sample)), expect(sample, carried)
        also = (integers.to_floats(x.run(sample)).items() for x in others)
        for name, array in itertools.chain(results.items(), *also):
            outputs[name, name].append((array, expected[name]))
        for layer, tensor, array in layer_results(model, sample, expected) if settings.layers and not carried else ():
            array = _in_order_of(array, expected[tensor], request.kind) if tensor in expected else array
            if tensor in expected and (array.shape, array.dtype) == (expected[tensor].shape, expected[tensor].dtype):
                layers[layer, tensor].append((array, expected[tensor]))
        if session and graph:
            pairs = zip(graph.inputs[-graph.state :], graph.output_names[-graph.state :], strict=True)
            carried = {x.name: expected[output] for x, output in pairs}
    survey = functools.cache(lambda: _survey(expect, samples))

    def judged(name: str, tensor: str, pairs: Sequence[tuple[Array, Array]]) -> Comparison:
        rounding = rounding_of(tensor, pairs[0][0].dtype)
        return compare(name, pairs, rounding, settings.tolerance, lambda: [x[tensor] for x in survey()])

    by_output, by_layer = ([judged(*key, pairs) for key, pairs in table.items()] for table in (outputs, layers))
    result = Validation(title, len(samples), origin, by_output, by_layer, tried)
    if result.differs and model.project.is_random:
        notice("The model draws random numbers, and the reference draws others. Set its noise to zero, with --const.")
    return result


def _reference(request: Request, model: CompiledModel, settings: Settings) -> _Oracle:
    steps, quantized = set[str](), set[str]()
    if request.kind is Kind.NEST:
        assert model.nest
        if model.nest.complex_ports:
            remedy = "Compare `run` with the function itself in Python."
            raise TilewrightError("a nest with complex inputs or outputs cannot be validated", remedy=remedy)
        title, reference = "Python", nest_reference(model.nest.source)
    elif request.kind is Kind.C:
        from tilewright.api.c_nests import CArguments  # This imports islpy.

        assert isinstance(model.nest, CArguments)
        title, reference = "the C code", model.nest.reference()
    elif request.kind is Kind.TFLITE:
        return _tflite_reference(request, model, settings)
    elif request.kind is Kind.WORKLOAD:
        title, reference = "NumPy", mapped.file_reference(request.source, request.dims)
    else:
        source = onnx.load(os.fspath(request.source), format="protobuf")
        tensors = layer_tensors(model) if settings.layers else []
        title, reference = onnx_reference(source, settings.reference, request.custom_ops, tensors)
        steps, quantized = quantized_tensors(source.graph)
    graph = model.compilation.graph
    has_halves = graph and any(x.dtype is DType.F16 for node in graph.nodes for x in node.outputs)

    def rounding_of(tensor: str, dtype: np.dtype[Any]) -> Rounding:
        if dtype.kind != "f":
            return Rounding.QUANTIZED if tensor in steps and dtype.kind in "iu" else Rounding.NONE
        if request.options.quantize or request.options.weights or tensor in quantized:
            return Rounding.QUANTIZED
        return Rounding.HALF if dtype == np.float16 or has_halves else Rounding.FLOAT

    return title, reference, rounding_of


def _tflite_reference(request: Request, model: CompiledModel, settings: Settings) -> _Oracle:
    shapes = {port.name: port.shape for port in model.interface.inputs}
    file, graph = read_tflite(request.source), import_graph(replace(request, shapes=shapes, rounding="double"))
    tensors = layer_tensors(model) if settings.layers else []
    title, reference = tflite_reference(file, graph, request.consts, settings.reference, tensors)
    # LiteRT rounds some integers in another way, and float work before a rounding may move its result by a step.
    departs = title == LITERT or request.rounding == "single" or model.compilation.findings["float_ops"]
    has_scales = any(x.quantization for part in file.subgraphs for x in part.tensors)
    is_rounded = request.options.quantize or request.options.weights or (has_scales and departs)

    def rounding_of(tensor: str, dtype: np.dtype[Any]) -> Rounding:
        if is_rounded and (dtype.kind == "f" or dtype.itemsize < 4 or tensor in graph.grids) and dtype.kind != "b":
            return Rounding.QUANTIZED
        return Rounding.FLOAT if dtype.kind == "f" else Rounding.NONE

    return title, reference, rounding_of


def _in_order_of(array: Array, expected: Array, kind: Kind) -> Array:
    """A convolution in a .tflite file has its channels last, and in the graph first. Its shape may fit both ways."""
    if kind is not Kind.TFLITE or array.ndim != 4 or (moved := array.transpose(0, 2, 3, 1)).shape != expected.shape:
        return array
    fitting = (x for x in (moved, array) if x.shape == expected.shape)
    return min(fitting, key=lambda x: np.abs(x.astype(np.float64) - expected).sum())


def _survey(expect: Callable[[Sample], Mapping[str, Array]], samples: Sequence[Sample]) -> list[Mapping[str, Array]]:
    """The reference's results for inputs near the samples: floats are scaled a little, and integers are shuffled."""
    generator, results = np.random.default_rng(0), []

    def near(value: Any) -> Any:
        if not isinstance(value, np.ndarray) or not value.ndim:
            return value
        if value.dtype.kind != "f":
            return generator.permuted(value, axis=int(np.argmax(value.shape)))
        with np.errstate(over="ignore"):
            return (value * generator.uniform(1 - _SURVEY_NOISE, 1 + _SURVEY_NOISE, value.shape)).astype(value.dtype)

    for sample in itertools.islice(itertools.cycle(samples), _SURVEY_RUNS):
        try:
            results.append(expect({name: near(value) for name, value in sample.items()}))
        except TilewrightError:
            continue  # The model need not accept inputs that the user did not give.
    return results
