"""Each operator in each of its types, on seeded random cases, against TFLite Micro."""

from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.devices import on
from tests.frontend.tflite.cases import CASES, add_case
from tests.frontend.tflite.models import Graph, run_litert, run_micro
from tests.harness import assert_close, run_guarded
from tilewright.frontend.tflite.importer import import_tflite
from tilewright.frontend.tflite.registry import built_in_operators
from tilewright.graph.evaluator import evaluate
from tilewright.graph.state import first_state

RUNS = 3
ON_LITERT = [(name, dtype) for name, dtype in CASES if dtype == "hybrid" or name == "SPACE_TO_BATCH_ND"]
"""TFLite Micro refuses hybrid models, and pads that operator's input with a value that it never sets."""


def expected_of(g, samples, on_litert=False):
    return (run_litert if on_litert else run_micro)(g.contents(), samples)


def assert_same(g, results, expected):
    for name, got, wanted in zip(g.outputs, results, expected, strict=True):
        try:
            assert_close(got, wanted)
        except AssertionError as error:
            raise AssertionError(f"{name} differs") from error


@pytest.mark.parametrize(
    ("name", "dtype"),
    [key if key in ON_LITERT else pytest.param(*key, marks=pytest.mark.x86_64) for key in CASES],
)
def test_the_graph_computes_what_the_runtime_does(name, dtype, tmp_path):
    g = Graph(seed=0)
    for _ in range(4):
        add_case(g, name, dtype)
    graph, samples = import_tflite(g.save(tmp_path / "case.tflite")), [g.sample() for _ in range(RUNS)]
    state = list(first_state(graph, []).values())
    for sample, expected in zip(samples, expected_of(g, samples, (name, dtype) in ON_LITERT), strict=True):
        results = evaluate(graph, [*sample.values(), *state])
        state = results[len(expected) :]
        assert_same(g, results[: len(expected)], expected)


def compiled_cases(keys, seed, path, target="host", on_litert=False, **options):
    """One model holds all the cases, so that one build serves them."""
    g = Graph(seed)
    for key in keys:
        add_case(g, *key)
    model, samples = tw.compile(g.save(path), target, **options), [g.sample() for _ in range(RUNS)]
    runner = model.session() if model.interface.state else model
    for sample, expected in zip(samples, expected_of(g, samples, on_litert), strict=True):
        assert_same(g, runner.run(sample).values(), expected)
    return model, samples[0]


@pytest.mark.x86_64
@pytest.mark.tools
@pytest.mark.parametrize("part", range(4))
def test_the_code_computes_what_tflite_micro_does(part, tmp_path):
    compiled_cases([key for key in CASES if key not in ON_LITERT][part::4], 1, tmp_path / "cases.tflite")


@pytest.mark.tools
def test_hybrid_code_computes_what_litert_does(tmp_path):
    compiled_cases(ON_LITERT, 1, tmp_path / "cases.tflite", on_litert=True)


ROUNDING_CASES = [
    *((name, "int8") for name in ["CONV_2D", "DEPTHWISE_CONV_2D", "ADD", "MUL", "DIV", "SOFTMAX", "AVERAGE_POOL_2D"]),
    *((name, "int16") for name in ["FULLY_CONNECTED", "ADD", "SOFTMAX", "TANH"]),
    ("QUANTIZE", "float32_int8"),
]
"""Between them, these use every rounding routine."""


@pytest.mark.x86_64
@pytest.mark.tools
@on("cortex-m0plus", "cortex-m4", "cortex-m55")
def test_a_microcontroller_gives_the_same_bits(target, tmp_path):
    compiled_cases(ROUNDING_CASES, 2, tmp_path / "cases.tflite", target)


def test_the_code_gives_the_bits_of_evaluate(tmp_path):
    g = Graph(seed=3)
    for key in ROUNDING_CASES:
        add_case(g, *key)
    model, sample = tw.compile(g.save(tmp_path / "cases.tflite")), g.sample()
    assert_same(g, run_guarded(model, sample).values(), model.evaluate(sample).values())


@pytest.mark.x86_64
@pytest.mark.parametrize("name", ["ADD", "SUB"])
@pytest.mark.parametrize(
    ("scales", "is_short"), [((0.05, 0.031, 0.07), False), ((0.5, 0.25, 1.0), True), ((0.002, 0.9, 0.11), True)]
)
def test_every_pair_of_bytes_is_summed_as_tflite_micro_does(name, scales, is_short, tmp_path):
    """With the first scales, many sums are so near a tie that no short form rounds them all alike."""
    g, every = Graph(), np.arange(-128, 128, dtype=np.int8)
    x, y = g.input((256, 1), "int8", (scales[0], 7)), g.input((256,), "int8", (scales[1], -128))
    g.output(g.add(name, [x, y], g.tensor((256, 256), "int8", (scales[2], 3)), name.title()))
    graph, sample = import_tflite(g.save(tmp_path / "sum.tflite")), {x.name: every[:, None], y.name: every}
    assert_same(g, evaluate(graph, list(sample.values())), expected_of(g, [sample])[0])
    assert ("rescale" not in str(graph.nodes[-1].op.expr)) == is_short


@pytest.mark.x86_64
@pytest.mark.parametrize("name", ["FULLY_CONNECTED", "CONV_2D", "ABS", "RELU", "LEAKY_RELU"])
def test_factors_are_computed_in_double_precision(name, tmp_path):
    """A factor from float32 arithmetic changes about one int16 result in ten thousand."""
    g, scales = Graph(), np.float32([1.2345e-4, 0.0071, 1.3579e-4]).tolist()
    x = g.input((1, 300, 300, 1), "int16", (scales[0], 0))
    weights = g.constant(np.full((1, 1) if name == "FULLY_CONNECTED" else (1, 1, 1, 1), 113), "int8", (scales[1], 0))
    layer = [x, weights, g.constant([5], grid=(scales[0] * scales[1], 0))]
    operands, options, fields = {
        "FULLY_CONNECTED": (layer, "FullyConnected", {"keepNumDims": True}),
        "CONV_2D": (layer, "Conv2D", {"strideH": 1, "strideW": 1}),
        "LEAKY_RELU": ([x], "LeakyRelu", {"alpha": 0.3}),
    }.get(name, ([x], None, {}))
    g.output(g.add(name, operands, g.tensor(x.shape, "int16", (scales[2], 0)), options, **fields))
    graph, sample = import_tflite(g.save(tmp_path / "layer.tflite")), g.sample()
    assert_same(g, evaluate(graph, list(sample.values())), expected_of(g, [sample])[0])


def test_every_operator_has_cases_and_is_in_the_manual():
    manual = (Path(__file__).parents[3] / "docs" / "tflite.md").read_text().partition("## Operators")[2]
    assert {name for name, _ in CASES} == set(built_in_operators())
    assert [name for name in built_in_operators() if f"`{name}`" not in manual] == []
