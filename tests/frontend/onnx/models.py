"""Small models for tests, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tilewright as tw
from tests.frontend.onnx.node_cases import run_together, trimmed
from tests.harness import assert_close, compile_and_run
from tilewright.frontend.onnx.importer import import_model
from tilewright.graph.evaluator import evaluate
from tilewright.graph.verifier import verify_graph

IR_VERSION = 10


def parse(text, opset=21, **weights):
    """`text` is ONNX's text format from the graph's signature on."""
    model = onnx.parser.parse_model(f'<ir_version: {IR_VERSION}, opset_import: ["": {opset}, "my": 1]> model {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def one_node(op_type, inputs, constants=(), outputs=1, opset=21, **attributes):
    """The model and its inputs. An operand may be None, and those at the positions `constants` are weights."""
    helper, names = onnx.helper, ["" if x is None else f"x{p}" for p, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    weights = [onnx.numpy_helper.from_array(arrays.pop(names[p]), names[p]) for p in constants if names[p]]
    results = [f"y{p}" for p in range(outputs)]
    declared = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in arrays.items()
    ]
    node = helper.make_node(op_type, names, results, **attributes)
    graph = helper.make_graph([node], "graph", declared, [onnx.ValueInfoProto(name=name) for name in results], weights)
    return helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", opset)]), arrays


def calls(depth, width, last="Relu"):
    """Functions that each call the next one `width` times."""
    text = "(float[2] x) => (float[] y) { y = my.F0 (x) }"
    for level in range(depth):
        callee = f"my.F{level + 1}" if level + 1 < depth else last
        body = " ".join(f"v{p + 1} = {callee} (v{p})" for p in range(width))
        text += f'<domain: "my", opset_import: ["": 21, "my": 1]> F{level} (v0) => (v{width}) {{ {body} }}'
    return parse(text)


def nested_branches(depth):
    model = parse("(float[2] x, bool flag) => (float[] y) {}")
    graph = model.graph
    for _ in range(depth):
        node = graph.node.add(op_type="If", input=["flag"], output=["y"])
        node.attribute.add(name="else_branch", type=onnx.AttributeProto.GRAPH).g.output.add(name="x")
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name="y")
    graph.node.add(op_type="Relu", input=["x"], output=["y"])
    return model


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def onnx_runtime(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(
        model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options
    )


def evaluated(model, inputs):
    graph = import_model(model, shapes={name: np.shape(x) for name, x in inputs.items()})
    verify_graph(graph)
    return trimmed(graph, evaluate(graph, [np.asarray(inputs[value.name]) for value in graph.inputs]))


def assert_agrees(model, inputs, compiled=False, tolerance=1e-5, oracle=onnx_runtime):
    inputs = {name: np.asarray(x) for name, x in inputs.items()}
    results = list(compile_and_run(model, inputs).values()) if compiled else evaluated(model, inputs)
    for actual, expected in zip(results, oracle(model).run(None, inputs), strict=True):
        assert_close(actual, expected, tolerance)
    return results


def assert_all_agree(trials, compiled=12, tolerance=1e-5):
    """For pairs of a model and its inputs: all of them evaluated, and the first few compiled."""
    expected = [assert_agrees(model, inputs, tolerance=tolerance) for model, inputs in trials]
    results = run_together([(import_model(model), inputs) for model, inputs in trials[:compiled]])
    for actual, wanted in zip(results, expected, strict=False):
        for pair in zip(actual, wanted, strict=True):
            assert_close(*pair, 1e-4)


def problems_of(model, **pins):
    with pytest.raises(tw.TilewrightError) as refusal:
        import_model(model, **pins)
    assert refusal.value.problems
    return [str(problem) for problem in refusal.value.problems]


def kinds(graph):
    return [type(node.op).__name__ for node in graph.nodes]
