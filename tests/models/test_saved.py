"""A transformer, a CNN and an LSTM, in each form that ONNX Runtime's optimizers and quantizers save."""

from collections import Counter

import onnx
import pytest

import tilewright as tw
from benchmarks.agreement import relative_error
from benchmarks.models import saved, sequence
from benchmarks.optimized import FORMS, samples_for
from tests.frontend.onnx.node_cases import run_together
from tilewright.frontend.onnx.importer import import_model
from tilewright.graph.evaluator import evaluate
from tilewright.graph.ops.control import all_nodes
from tilewright.graph.ops.reductions import Contract
from tilewright.graph.ops.windows import Conv
from tilewright.pipeline import optimize
from tilewright.quantize.passes import lower_quantized

MODELS = {
    "transformer": lambda: sequence.text_encoder(tokens=8, width=16, heads=2, blocks=1),
    "cnn": lambda: saved.classifier(size=16, width=4),
    "lstm": lambda: sequence.tagger(steps=5, features=6, width=8),
}
WRITES = {
    ("transformer", "extended"): {"SkipLayerNormalization", "BiasGelu", "FusedMatMul"},
    ("transformer", "transformers"): {"Attention"},
    ("transformer", "dynamic_extended"): {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"},
    ("transformer", "transformers_dynamic"): {"QAttention"},
    ("transformer", "qoperator"): {"QLinearSoftmax", "QLinearMatMul"},
    ("cnn", "extended"): {"FusedConv", "FusedGemm"},
    ("cnn", "dynamic"): {"ConvInteger"},
    ("cnn", "qoperator"): {"QLinearConcat", "QLinearAveragePool", "QGemm"},
    ("lstm", "dynamic"): {"DynamicQuantizeLSTM"},
}
"""What a file must hold for its test to mean something."""
CASES = [(name, form) for name in MODELS for form in FORMS if name == "transformer" or "transformers" not in form]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """For each model, its file and samples of its input."""
    folder, found = tmp_path_factory.mktemp("saved"), {}
    for name, build in MODELS.items():
        model = build()
        onnx.save(model, folder / f"{name}.onnx")
        found[name] = folder / f"{name}.onnx", samples_for(model)
    return found


def imported(path, inputs):
    return import_model(path, shapes={name: x.shape for name, x in inputs.items()})


def assert_agrees(results, path, form, inputs):
    """A quantized result may be a few of its 255 steps off, where a value was rounded to the other side."""
    expected = saved.session(path).run(None, inputs)
    assert relative_error(results, expected) <= (1e-5 if form in saved.FLOAT_FORMS else 2e-2), path.name


@pytest.mark.parametrize(("name", "form"), CASES)
def test_each_form_agrees_and_keeps_the_layers_of_the_plain_file(plain, name, form):
    source, samples = plain[name]
    path, inputs = saved.saved_as(form, source, samples), samples[0]
    assert WRITES.get((name, form), set()) <= {node.op_type for node in onnx.load(path).graph.node}
    graph = optimize(lower_quantized(optimize(imported(path, inputs))))
    assert_agrees(evaluate(graph, list(inputs.values())), path, form, inputs)

    def layers(graph):
        kinds = Counter(type(node.op).__name__ for node in all_nodes(graph))
        return [
            kinds[kind] for kind in ("Conv", "Contract", "Attention", "Softmax", "Normalize", "Transpose", "Repeat")
        ]

    if form in saved.FLOAT_FORMS:
        assert layers(graph) == layers(optimize(imported(source, inputs)))
    elif name != "lstm" or "dynamic" in form:  # The static quantizer leaves an LSTM in floating point.
        assert all(node.op.accumulator for node in all_nodes(graph) if isinstance(node.op, Conv | Contract))


@pytest.mark.tools
def test_compiled_forms_agree(plain):
    chosen = [("transformer", "transformers_dynamic"), ("cnn", "qoperator"), ("lstm", "dynamic_extended")]
    files = [(saved.saved_as(form, *plain[name]), form, plain[name][1][0]) for name, form in chosen]
    results = run_together([(imported(path, inputs), inputs) for path, _, inputs in files])
    for result, file in zip(results, files, strict=True):
        assert_agrees(result, *file)


def test_a_file_for_one_processor_gets_a_remedy_that_works(plain):
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 17, "com.microsoft.nchwc": 1]> g (float[1,8,2,2] x) => (y) {
        blocked = com.microsoft.nchwc.ReorderInput(x)
        y = com.microsoft.nchwc.ReorderOutput<channels = 8>(blocked) }"""
    )
    with pytest.raises(tw.TilewrightError, match="ORT_ENABLE_EXTENDED"):
        import_model(model)
    source, samples = plain["cnn"]
    assert imported(saved.saved_as("extended", source, samples), samples[0]).outputs[0].shape == (1, 10)
