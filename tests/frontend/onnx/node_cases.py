"""ONNX's numeric node tests, and the list of those that are not expected to pass."""

import functools
import tomllib
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from tests.harness import build, run_guarded
from tilewright.backend import _specialized
from tilewright.frontend.onnx.importer import import_model
from tilewright.frontend.onnx.tensors import ELEMENT_TYPES
from tilewright.graph.nodes import Graph
from tilewright.graph.ops.sizes import Measure

EXCEPTIONS = tomllib.loads(Path(__file__).with_name("node_exceptions.toml").read_text())
RANDOM = ("Bernoulli", "Multinomial", "Random", "ImageDecoder")


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: dict
    outputs: list
    rtol: float
    atol: float

    def graph(self):
        """Imported as the backend does it, with only the inputs that decide shapes frozen."""
        shapes = {name: array.shape for name, array in self.inputs.items()}
        return _specialized(
            self.model.graph, self.inputs, lambda consts: import_model(self.model, shapes=shapes, consts=consts)
        )[0]

    def check(self, results, atol=0):
        for actual, expected in zip(results, self.outputs, strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), self.name
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, self.rtol, max(self.atol, atol), err_msg=self.name)
            else:
                np.testing.assert_array_equal(actual, expected, err_msg=self.name)


def trimmed(graph, results):
    """The model's own outputs, cut to their counts."""
    outputs = list(results[: len(results) - len(graph.counts)])
    for count in graph.counts:
        outputs[count.output] = outputs[count.output].take(range(results[count.count]), count.axis)
    return outputs


def _run_alone(graph, inputs):
    return list(run_guarded(build(graph), {value.name: inputs[value.name] for value in graph.inputs}).values())


def run_together(runs):
    """The outputs for pairs of a graph and its inputs, compiled as one: starting the compiler costs more than each."""
    # Two graphs may give one name to different sizes, so those that measure any are compiled apart.
    apart = [any(isinstance(node.op, Measure) for node in graph.nodes) for graph, _ in runs]
    if any(apart):
        together = iter(run_together([run for run, alone in zip(runs, apart, strict=True) if not alone]))
        return [_run_alone(*run) if alone else next(together) for run, alone in zip(runs, apart, strict=True)]
    if not runs:
        return []
    graphs = [graph for graph, _ in runs]
    feeds = {value: inputs[value.name] for graph, inputs in runs for value in graph.inputs}
    inputs = {value: replace(value, name=f"x{p}") for p, value in enumerate(feeds)}

    def renamed(values):
        return tuple(inputs.get(value, value) for value in values)

    nodes = tuple(replace(node, inputs=renamed(node.inputs)) for graph in graphs for node in graph.nodes)
    outputs = renamed(value for graph in graphs for value in graph.outputs)
    model = build(Graph(tuple(inputs.values()), nodes, outputs, tuple(f"y{p}" for p in range(len(outputs)))))
    results = iter(run_guarded(model, {inputs[value].name: feed for value, feed in feeds.items()}).values())
    return [trimmed(graph, [next(results) for _ in graph.outputs]) for graph in graphs]


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _is_numeric(graph):
    tensors = all(x.type.tensor_type.elem_type in ELEMENT_TYPES.values() for x in (*graph.input, *graph.output))
    return tensors and not any(node.domain or node.op_type.startswith(RANDOM) for node in graph.node)


@functools.cache
def numeric_cases():
    """By name: those of the default domain that are not random, with only bool, integer and IEEE float tensors."""
    np.random.seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loaded = load_model_tests(kind="node")
    cases = {}
    for test in sorted(loaded, key=lambda test: test.name):
        if _is_numeric(test.model.graph):
            ((inputs, outputs),) = test.data_sets
            named = {info.name: _array(value) for info, value in zip(test.model.graph.input, inputs, strict=True)}
            name = test.name.removeprefix("test_")
            cases[name] = Case(name, test.model, named, list(map(_array, outputs)), test.rtol, test.atol)
    return cases


def passing_cases():
    listed = {name for group in EXCEPTIONS.values() for name in group}
    return [case for name, case in numeric_cases().items() if name not in listed]
