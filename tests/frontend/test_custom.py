"""Custom operators: their rules, their place in the graph and the tree, and what is refused."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.frontend.custom_models import X, model, running_sum
from tests.graph.single import interpreted
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import DType
from tilewright.frontend.custom import CustomOp, custom_importers, load_custom_ops, reference_operators
from tilewright.frontend.custom_source import read_source
from tilewright.frontend.onnx.importer import import_model
from tilewright.graph.evaluator import evaluate
from tilewright.pipeline import optimize


def scale(**changes):
    fields = {
        "domain": "my",
        "attributes": {"factor": 2.0},
        "outputs": lambda x: x,
        "source": "static void Scale(const float*, float*) {}",
        "reference": lambda x, factor: x * factor,
    }
    return CustomOp("Scale", **fields | changes)


def imported(source, *ops):
    return optimize(import_model(source, custom=custom_importers(ops)))


def overwrite(x, y):
    for i in range(2):
        x[i, 0] = y[i, 0]


@pytest.mark.parametrize(
    ("op", "node", "expected"),
    [
        (scale(), "my.Scale(x)", 2 * X),
        (scale(scratch=lambda x: [x, ((0,), "int8")]), "my.Scale<factor = 3.0>(x)", 3 * X),
        (scale(source="", reference=None, body=running_sum), "my.Scale<factor = 0.5>(x)", X.cumsum(1) / 2),
        (CustomOp("Softmax", outputs=lambda x: x, source="Softmax", reference=np.negative), "Softmax(x)", -X),
    ],
)
def test_the_evaluator_the_tree_and_the_onnx_reference_agree(op, node, expected):
    source = model(f"y = {node}")
    graph = imported(source, op)
    np.testing.assert_array_equal(evaluate(graph, [X])[0], expected, strict=True)
    np.testing.assert_array_equal(interpreted(graph.nodes[0].op, [X]), expected, strict=True)
    (found,) = ReferenceEvaluator(source, new_ops=reference_operators([op])).run(None, {"x": X})
    np.testing.assert_array_equal(found, expected, strict=True)


def test_rules_see_constants_skipped_inputs_and_plain_attributes():
    seen = {}

    def outputs(x, skipped, count, **attributes):
        seen.update(attributes, x=x.value, skipped=skipped)
        return [((count.value,), x.dtype), ((), "int64")]

    op = scale(
        outputs=outputs,
        attributes=dict.fromkeys(["mode", "sizes", "table"]),
        arguments=lambda *_: [1, 0.5, True, np.float64(2), np.uint8(3)],
    )
    nodes = """count = Constant<value_int = 5>()
               y, n = my.Scale<mode = "up", sizes = [1, 2], table = float[1] {7}>(x, "", count)"""
    (node,) = imported(model(nodes, "float[5] y, int64 n"), op).nodes
    assert seen == {"x": None, "skipped": None, "mode": "up", "sizes": (1, 2), "table": np.float32([7])}
    assert [value.shape for value in (*node.inputs, *node.outputs)] == [(2, 3), (), (5,), ()]
    assert [x.dtype for x in node.op.arguments] == [DType.I64, DType.F32, DType.BOOL, DType.F64, DType.U8]


def test_the_reference_never_stands_in_for_the_body():
    graph = imported(model("c = Constant<value_floats = [1., 2., 3.]>() s = my.Scale(c) y = Add(x, s)"), scale())
    assert len(graph.nodes) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"outputs": lambda x: x.shape}, r"`outputs` must give \(shape, dtype\)"),
        ({"outputs": lambda x: ((2, -3), "float32")}, "an extent is negative"),
        ({"outputs": lambda x: ((2, 1.5), "float32")}, "`outputs` must give"),
        ({"outputs": lambda x: (x.shape, complex)}, "complex128"),
        ({"outputs": lambda x: []}, "no output"),
        ({"outputs": lambda x: ((2**40, 2**20), "int8")}, "limit"),
        ({"scratch": lambda x: ((2**40, 2**20), "int8")}, "limit"),
        ({"outputs": lambda x: x.shape[7]}, r"`outputs` failed with IndexError.*test_custom.py:\d+"),
        ({"outputs": lambda: None}, "`outputs` failed with TypeError"),
        ({"arguments": lambda x: ["text"]}, "`arguments` must give numbers"),
        ({"arguments": lambda x: 2**70}, "`arguments` must give numbers"),
        ({"attributes": {"Factor": 1}}, "does not list 'factor'.*Did you mean 'Factor'"),
        ({"attributes": {"factor": 1, "gain": None}}, "needs the attribute 'gain'"),
        ({"source": "", "body": overwrite}, "writes one of its inputs"),
        ({"source": "", "body": lambda x: None}, r"takes \(x\), not 1 input"),
        ({"reference": None}, "no NumPy reference"),
        ({"reference": lambda x: x.T}, r"gave the shapes \[\[3, 2\]\], not \[\[2, 3\]\]"),
        ({"reference": lambda x: x.fill(0)}, "read-only"),
    ],
)
def test_a_faulty_rule_is_reported_at_its_node(changes, message):
    with pytest.raises(TilewrightError, match=rf"\(Scale\).*{message}"):
        evaluate(imported(model("y = my.Scale<factor = 3.0>(x)"), scale(**changes)), [X])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"symbol": "Scale(); int x"}, "not the name of a C\\+\\+ function"),
        ({"source": "scale.cpp"}, "does not mention Scale"),
        ({"source": ""}, "either `source`"),
        ({"body": running_sum}, "either `source`"),
        ({"outputs": (2, 3)}, "must be a function"),
        ({"attributes": ["factor"]}, "must map each name"),
    ],
)
def test_a_faulty_definition_is_refused_at_once(changes, message):
    with pytest.raises(TilewrightError, match=message):
        scale(**changes)


def test_source_is_read_from_a_path(tmp_path):
    with pytest.raises(TilewrightError, match="cannot be read"):
        scale(source=tmp_path / "scale.cpp")
    (tmp_path / "scale.cpp").write_bytes(b"\xef\xbb\xbfvoid Scale();\r\n")
    assert read_source(scale(source=tmp_path / "scale.cpp").source) == "void Scale();\n"


@pytest.mark.parametrize(("ops", "message"), [([scale(), scale()], "defined twice"), (["Scale"], "not a custom")])
def test_a_faulty_list_is_refused(ops, message):
    with pytest.raises(TilewrightError, match=message):
        custom_importers(ops)


def test_a_file_gives_each_of_its_operators_once(tmp_path):
    (tmp_path / "ops.py").write_text(
        "from tilewright.frontend.custom import CustomOp\n"
        "OPS = [CustomOp(name, outputs=id, source=name) for name in 'AB']\n"
        "FIRST = OPS[0]\n",
        encoding="utf-8-sig",
    )
    assert [op.name for op in load_custom_ops(tmp_path / "ops.py")] == ["A", "B"]


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "no such file"), ("x = 1", "no custom operator"), ("def", "SyntaxError"), ("\n1 / 0", r"ops.py:2")],
)
def test_a_faulty_file_is_refused(tmp_path, text, message):
    if text:
        (tmp_path / "ops.py").write_text(text)
    with pytest.raises(TilewrightError, match=message):
        load_custom_ops(tmp_path / "ops.py")
