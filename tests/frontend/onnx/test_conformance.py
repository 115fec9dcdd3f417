"""ONNX's node tests at their own tolerances: all through the NumPy evaluator, and under `conformance` through C++."""

import dataclasses

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from tests.frontend.onnx.node_cases import EXCEPTIONS, numeric_cases, passing_cases, trimmed
from tests.harness import build, run_guarded
from tilewright import backend
from tilewright.graph.evaluator import evaluate
from tilewright.graph.nodes import Graph
from tilewright.graph.verifier import verify_graph

BATCHES = 48


def test_the_imported_graphs_give_the_expected_results():
    assert len(passing_cases()) > 0.98 * len(numeric_cases()) > 1800
    for case in passing_cases():
        graph = case.graph()
        verify_graph(graph)
        case.check(trimmed(graph, evaluate(graph, [case.inputs[value.name] for value in graph.inputs])))


def test_the_listed_cases_are_refused():
    for name, words in EXCEPTIONS["refused"].items():
        case = numeric_cases()[name]
        with pytest.raises(tw.TilewrightError, match=words):
            backend.run_model(case.model, case.inputs)


@pytest.mark.parametrize("group", ["reference_fails", "noisy_expectation"])
def test_the_cases_listed_apart_miss_only_by_rounding(group):
    for name, allowance in EXCEPTIONS[group].items():
        case = numeric_cases()[name]
        results = evaluate(case.graph(), list(case.inputs.values())[:1])
        case.check(results, allowance)
        with pytest.raises(AssertionError):
            case.check(results)
        if group == "reference_fails":
            with pytest.raises(AssertionError), np.errstate(all="ignore"):
                case.check(ReferenceEvaluator(case.model).run(None, case.inputs))


def run_together(cases):
    """Starting the C++ compiler costs more than a small case does, so the cases are compiled as one graph."""
    graphs = [case.graph() for case in cases]
    feeds = [case.inputs[value.name] for case, graph in zip(cases, graphs, strict=True) for value in graph.inputs]
    inputs = {
        value: dataclasses.replace(value, name=f"x{p}") for p, value in enumerate(x for g in graphs for x in g.inputs)
    }

    def renamed(values):
        return tuple(inputs.get(value, value) for value in values)

    nodes = tuple(dataclasses.replace(node, inputs=renamed(node.inputs)) for graph in graphs for node in graph.nodes)
    outputs = renamed(value for graph in graphs for value in graph.outputs)
    model = build(Graph(tuple(inputs.values()), nodes, outputs, tuple(f"y{p}" for p in range(len(outputs)))))
    results = iter(run_guarded(model, {f"x{p}": feed for p, feed in enumerate(feeds)}).values())
    return [trimmed(graph, [next(results) for _ in graph.outputs]) for graph in graphs]


def failures(cases):
    try:
        results = run_together(cases)
    except Exception as error:
        if len(cases) == 1:
            return [f"{cases[0].name}: {type(error).__name__}: {str(error)[:600]}"]
        half = len(cases) // 2
        return failures(cases[:half]) + failures(cases[half:]) or [f"only together: {error!r}"]
    found = []
    for case, outputs in zip(cases, results, strict=True):
        try:
            case.check(outputs)
        except AssertionError as error:
            found.append(f"{case.name}: {str(error)[:600]}")
    return found


@pytest.mark.conformance
@pytest.mark.parametrize("batch", range(BATCHES))
def test_the_compiled_code_gives_the_expected_results(batch):
    cases = passing_cases()
    found = failures(cases[batch * len(cases) // BATCHES : (batch + 1) * len(cases) // BATCHES])
    assert not found, "\n".join(found)
