"""ONNX's node tests at their own tolerances: all through the NumPy evaluator, and under `conformance` through C++."""

import functools
import warnings

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from tests.frontend.onnx.node_cases import EXCEPTIONS, Case, numeric_cases, passing_cases, run_together, trimmed
from tilewright import backend
from tilewright.frontend.onnx.schemas import signature_of
from tilewright.frontend.onnx.tensors import ELEMENT_TYPES, type_name
from tilewright.graph.evaluator import evaluate
from tilewright.graph.verifier import verify_graph

BATCHES = 48
TYPE_BATCHES = 12
NOT_RETYPED = ("If", "Loop", "Scan", "BitCast", "GridSample")
"""Their attributes name types, or the reference truncates their weights to the integer type."""


@pytest.mark.tools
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


def failures(cases):
    try:
        results = run_together([(case.graph(), case.inputs) for case in cases])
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


def in_other_types(case):
    """The case with its first input, and those that share its type, in each type that the schema allows."""
    (node,), opset = case.model.graph.node, case.model.opset_import[0].version
    signature = signature_of("", node.op_type, opset)
    first = signature.parameter(0)
    names = {name for p, name in enumerate(node.input) if signature.parameter(p).type_variable == first.type_variable}
    for dtype, code in ELEMENT_TYPES.items():
        if f"tensor({type_name(code)})" not in first.types or case.inputs[node.input[0]].dtype == dtype.numpy:
            continue
        model, inputs = onnx.ModelProto.FromString(case.model.SerializeToString()), dict(case.inputs)
        for info in model.graph.input:
            if info.name in names:
                info.type.tensor_type.elem_type = code
                x = np.float64(inputs[info.name])
                # Small whole numbers, and no zero, so that no result is undefined in any type.
                whole = np.nan_to_num(np.abs(x) * 3, posinf=0) // 1 % 5 + (dtype.numpy.kind != "b")
                inputs[info.name] = np.asarray(
                    whole * np.where(dtype.is_signed & (x < 0), -1, 1) if not dtype.is_float else x, dtype.numpy
                )
        for info in model.graph.output:
            info.ClearField("type")
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                outputs = [np.asarray(x) for x in ReferenceEvaluator(model).run(None, inputs)]
        except Exception:  # The reference lacks this type.
            continue
        outputs = [
            x.astype(dtype.numpy) if node.op_type.startswith("Reduce") else x for x in outputs
        ]  # NumPy widens sums.
        scale = max(np.abs(np.float64(x[np.isfinite(x)])).max(initial=1) for x in outputs)
        tolerance = scale * (4e-3 if dtype.size == 2 else 1e-5)
        yield Case(f"{case.name} in {dtype}", model, inputs, outputs, 0, tolerance)


@functools.cache
def cases_in_other_types():
    """From the first small case of each operator."""
    chosen = {}
    for case in passing_cases():
        (node, *others), sizes = case.model.graph.node, [x.size for x in case.inputs.values()]
        if not others and sizes and 0 < min(sizes) <= max(sizes) < 500 and node.op_type not in NOT_RETYPED:
            chosen.setdefault(node.op_type, case)
    return [variant for case in chosen.values() for variant in in_other_types(case)]


@pytest.mark.conformance
@pytest.mark.parametrize("batch", range(TYPE_BATCHES))
def test_each_operator_in_each_element_type_against_the_reference(batch):
    found = failures(cases_in_other_types()[batch::TYPE_BATCHES])
    assert not found, "\n".join(found)
