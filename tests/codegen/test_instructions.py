"""A tensorized subtree is right whether it is printed as its instruction or as its loops."""

import pytest

from tests.harness import source_of
from tests.layers import Net, host_with
from tilewright.codegen import statements
from tilewright.core.dtypes import DType
from tilewright.graph.ops.reductions import Contract


@pytest.mark.parametrize("has_instruction", [True, False])
def test_a_ragged_product_of_bytes(has_instruction, monkeypatch):
    if not has_instruction:
        monkeypatch.setattr(statements, "instruction_call", lambda *_: None)
    net = Net()
    operands = net.input(1, 1280, dtype=DType.I8), net.weights(1280, 1000, dtype=DType.I8)
    model = net.check(net.add(Contract("mk", "kn", "mn", DType.I32), *operands), target=host_with(like="x86-64-v3"))
    assert "dot_i16_i16" in model.report["layers"][0]["schedule"]
    assert ("[lane] +=" in source_of(model)) != has_instruction
