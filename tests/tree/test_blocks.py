"""Blocks run alike in the interpreter and in C++, and a schedule keeps them whole."""

import numpy as np

from tilewright.api.compiler import from_function
from tilewright.core.affine import var
from tilewright.core.dtypes import DType
from tilewright.core.sizes import Dimension
from tilewright.hardware.load import load_target
from tilewright.pipeline import Options
from tilewright.tree.labels import label_statements
from tilewright.tree.nodes import Assign, Block, Buffer, DataIndex, Function, Leave, Loop, Scope, Tile


def test_loops_that_data_end_or_bound():
    a, b = Buffer("a", DType.I64, (6,)), Buffer("b", DType.I64, (6, 9))
    i, j, stop = var("i"), var("j"), Dimension("stop", 0, 9, measured=True)
    halve = Scope((Scope((Leave("small"),), guard=a.at(i) < 9), Assign(a.at(i), a.at(i) / 2)))
    mark = Scope((Scope((Leave("rows"),), guard=b.at(i, j) > 0), Assign(b.at(i, j), a.at(i))))
    row = Block(Tile((Loop.over("j", var(stop)),), mark), indices=(DataIndex(stop, a.at(i)),))
    body = Block(Tile((Loop.over("i", 6),), Scope((Block(halve, "small", repeats=True), row))), "rows")
    model = from_function(label_statements(Function("f", (a, b), body)), Options(load_target("host"), verify=True))
    inputs = {"a": np.array([40, 3, 0, 17, 99, 50]), "b": np.zeros((6, 9), np.int64)}
    inputs["b"][3, 2] = 1
    for results in (model.evaluate(inputs), model.run(inputs)):
        assert results["a"].tolist() == [5, 3, 0, 8, 99, 50]
        assert results["b"].sum(axis=1).tolist() == [25, 9, 0, 17, 0, 0]
    assert "while (" in model.project.source.text
    assert model.report["predicted"]["cycles"] > 0
