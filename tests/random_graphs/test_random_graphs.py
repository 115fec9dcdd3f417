"""The quick batch, and checks that the generator and the comparison can be trusted."""

import onnx
import pytest

from tests.devices import on
from tests.frontend.onnx.node_cases import trimmed
from tests.random_graphs.case import model_of
from tests.random_graphs.check import fault_in, minimize, mismatch, second_opinion
from tests.random_graphs.generator import BATCH, Settings, generate
from tests.random_graphs.ranges import generate_with_ranges
from tests.random_graphs.sanitized import fault_with_ranges
from tilewright.frontend.onnx.importer import import_model
from tilewright.graph.evaluator import evaluate
from tilewright.pipeline import optimize


@pytest.mark.parametrize("first", range(0, 6 * BATCH, BATCH))
def test_compiled_graphs_agree_with_both_oracles(first):
    cases = [generate(seed) for seed in range(first, first + BATCH)]
    assert fault_in(*cases, opinions=list(map(second_opinion, cases))) is None


@pytest.mark.parametrize("seed", [2750, 20030, 20632, 30060, 30290])
def test_graphs_that_once_failed(seed):
    assert fault_in(generate(seed)) is None


@pytest.mark.parametrize("first", range(100, 400, 100))
def test_graphs_are_valid_and_survive_the_passes(first):
    for case in map(generate, range(first, first + 100)):
        onnx.checker.check_model(model := model_of(case), full_check=True)
        graph = optimize(import_model(model))
        results = evaluate(graph, [case.feeds()[value.name] for value in graph.inputs])
        assert mismatch(case, dict(zip(graph.output_names, results, strict=True))) is None


def test_a_seed_always_gives_the_same_model():
    assert model_of(generate(7)) == model_of(generate(7)) != model_of(generate(8))


def test_one_wrong_element_is_found():
    for case in map(generate, range(20)):
        results = {x.name: x.array.copy() for x in case.outputs()}
        assert mismatch(case, results) is None
        last = results[case.outputs()[-1].name]
        last.flat[-1] = not last.flat[-1] if last.dtype.kind != "f" else last.flat[-1] + 0.05 * (1 + abs(last).max())
        assert "differs in 1 of" in mismatch(case, results)


def test_a_failure_is_cut_down_to_a_valid_model_of_its_cause():
    case = max(map(generate, range(20)), key=lambda case: len(case.nodes))
    cause = case.nodes[len(case.nodes) // 2]
    small = minimize(case, lambda part: cause in part.nodes)
    assert small.nodes == [cause]
    onnx.checker.check_model(model_of(small), full_check=True)


@pytest.mark.parametrize("first", [0, BATCH])
def test_graphs_with_ranges_agree_on_buffers_of_their_exact_size(first):
    cases = [generate_with_ranges(seed) for seed in range(first, first + BATCH // 2)]
    assert all(1 <= len(case.ranges()) <= 3 for case in cases)
    assert fault_with_ranges(*cases) is None


@on("cortex-m55")
def test_graphs_with_ranges_agree_on_a_device(target):
    def run(model, feeds):
        return list(map(model.run, feeds))

    cases = [generate_with_ranges(seed) for seed in range(20, 24)]
    assert fault_with_ranges(*cases, settings=Settings(cases[0].opset, target, 1, "ample"), run=run) is None


def test_graphs_with_ranges_survive_the_passes():
    for case in map(generate_with_ranges, [*range(30, 70), 177]):
        graph = optimize(import_model(model_of(case), dims=case.ranges()))
        for trial in range(case.trials):
            results = evaluate(graph, [case.feeds(trial)[value.name] for value in graph.inputs])
            assert mismatch(case, dict(zip(graph.output_names, trimmed(graph, results), strict=False)), trial) is None
