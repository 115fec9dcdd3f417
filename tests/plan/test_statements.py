"""A model's statements, dimensions and tensors have the names that saved mappings use."""

import onnx.parser

from tilewright.frontend.onnx.importer import import_model
from tilewright.plan.statements import graph_workload

MODEL = """
<ir_version: 9, opset_import: ["": 18]>
net (float16[4, 6] left, float16[5, 6] right) => (float16[4, 10] joined, float16[4, 6] left) {
    turned = Transpose(right)
    scores = MatMul(left, turned)
    active = Relu(scores)
    other = Sigmoid(active)
    joined = Concat<axis = 1>(active, other)
}
"""


def test_the_names_are_those_of_the_first_release():
    workload = graph_workload(import_model(onnx.parser.parse_model(MODEL)))
    found = [(x.name, "".join(x.extents), x.target.buffer, [y.buffer for y in x.loads]) for x in workload.statements]
    assert found == [
        ("scores", "mnk", "scores_sum", ["left", "right"]),
        ("active", "ij", "active", ["scores_sum"]),
        ("joined", "ij", "joined", ["active"]),
        ("joined_2", "ij", "joined", ["active"]),
        ("copy", "ij", "left_out", ["left"]),
    ]
    assert workload.outputs == ("joined", "left_out")
