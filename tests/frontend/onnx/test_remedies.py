"""One cause is one problem, and doing what its remedy says makes the model compile."""

import json
import re
import shlex

import numpy as np
import onnx
import pytest

from tests.frontend.onnx.models import assert_agrees, floats, parse, problems_of
from tilewright.frontend.onnx.importer import import_model
from tilewright.frontend.onnx.registry import built_in_operators


def chain(call, count, inputs="float[2] t0"):
    nodes = " ".join(f"t{n + 1} = {call.format(f't{n}')}" for n in range(count))
    return parse(f"({inputs}) => (float[] t{count}) {{ {nodes} }}")


def test_many_nodes_of_one_unsupported_operator_are_one_problem():
    model = chain("my.Odd ({})", 211)
    (problem,) = problems_of(model)
    assert len(problem) < 500 and all(words in problem for words in ("node 't1'", "node 't2'", "211 places"))
    model.graph.node[100].op_type = "Other"
    assert len(problems_of(model)) == 2
    assert import_model(model, custom=dict.fromkeys(["Odd", "Other"], lambda b, node, x: x)).outputs


@pytest.mark.parametrize(
    "call", ["MatMul (x, x)", "Add (x, n)", "Relu <slope = 1.0> (x)", "Reshape (x, n)", "Add (x, absent)"]
)
def test_other_causes_that_repeat(call):
    outputs, nodes = zip(*((f"float[] y{n}", f"y{n} = {call}") for n in range(30)), strict=True)
    (problem,) = problems_of(parse(f"(float[2,3] x, int64[1] n) => ({', '.join(outputs)}) {{ {' '.join(nodes)} }}"))
    assert "30 places" in problem


def test_one_missing_file_of_weights_is_one_problem(tmp_path):
    model = parse("(float[400] x) => (float[] y) { y = Sum (x, a, b, c) }", **dict.fromkeys("abc", floats(400)))
    (tmp_path / "data").mkdir()
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, location="data/weights.bin")
    (tmp_path / "data/weights.bin").rename(tmp_path / "elsewhere")
    (problem,) = problems_of(tmp_path / "net.onnx")
    (tmp_path / "elsewhere").rename(re.search(r"Put it at (.*)\. See", problem)[1])
    assert import_model(tmp_path / "net.onnx").outputs


def remedies(cli, path, *flags):
    return [problem["remedy"] for problem in json.loads(cli("check", path, "--json", *flags)[1])["problems"]]


@pytest.mark.parametrize("flag", ["--shape", "--dim"])
def test_each_open_dimension_is_reported_once_and_its_flags_pin_it(cli, tmp_path, flag):
    caches = [f"past{n}" for n in range(20)]
    inputs = ", ".join(["float[b,seq] a", "float[b,seq] mask", *(f"float[b,past] {name}" for name in caches)])
    model = parse(f"({inputs}) => (float[] y) {{ y = Concat <axis = 1> (a, mask, {', '.join(caches)}) }}")
    model.graph.input[0].name = model.graph.node[0].input[0] = "it's x=1:0"
    for info in model.graph.input[2:]:
        info.type.tensor_type.shape.dim[1].dim_param = "past + 1"
    onnx.save(model, path := tmp_path / "net.onnx")
    given = [shlex.split(remedy.split(", with")[0]) for remedy in remedies(cli, path)]
    assert len(given) == 2
    assert remedies(cli, path, *(f"{flag}={words[words.index(flag) + 1][:-1]}5" for words in given)) == []


def test_const_is_offered_for_a_setting_and_not_for_the_data(cli, tmp_path):
    onnx.save(chain("Reshape ({}, n)", 1, "float[6] t0, int64[2] n"), path := tmp_path / "net.onnx")
    assert "--const n=VALUE" in remedies(cli, path)[0] and remedies(cli, path, "--const", "n=2,3") == []
    model = parse("(float[99] x) => (float[] y) { n = ArgMax (x)  y = Tile (x, n) }")
    assert "--const" not in problems_of(model)[0]


def test_the_opset_that_a_remedy_names_has_the_operator():
    text = "(float[2] x) => (float[] y) { y = Mish (x) }"
    assert "opset 18 or later" in problems_of(parse(text, 13))[0] and import_model(parse(text, 18))
    assert "custom operator" in problems_of(parse("(float[2] x) => (float[] y) { y = ImageDecoder (x) }"))[0]


def test_an_old_opset_can_be_converted():
    model = parse("(float[2] x) => (float[2] y) { y = Add (x, x) }", 6)
    assert "convert_version" in problems_of(model)[0]
    assert import_model(onnx.version_converter.convert_version(model, 13))


def test_a_part_of_a_definition_is_blamed_on_the_operator_that_can_be_supplied(monkeypatch):
    for name in ("Bernoulli", "RandomUniformLike"):
        monkeypatch.delitem(built_in_operators(), name)
    model = parse("(float[2] x) => (float[] y) { y = Bernoulli (x) }")
    assert "the operator 'Bernoulli' is not supported" in problems_of(model)[0]
    assert import_model(model, custom={"Bernoulli": lambda b, node, x: x})


def test_the_transpose_that_a_remedy_gives_fits():
    model = chain("Relu ({})", 1, "float[n,3,8,6] t0")
    assert ".transpose(0, 3, 1, 2)" in problems_of(model, shapes={"t0": (1, 8, 6, 3)})[0]
    assert import_model(model, shapes={"t0": np.zeros((1, 8, 6, 3)).transpose(0, 3, 1, 2).shape})


def test_a_dimension_that_no_input_would_take_is_refused():
    model = parse("(float[n,2] a, float[n,2] b) => (float[] y) { y = Concat <axis = 0> (a, b) }")
    assert import_model(model, dims={"n": 1}, shapes={"a": (4, 2)}).outputs[0].shape == (5, 2)
    assert "given as 1, but input 'a' has 4" in problems_of(model, dims={"n": 1}, shapes={"a": (4, 2), "b": (3, 2)})[0]


def test_layer_normalization_needs_no_newer_opset():
    model = parse("(float[3,4] x) => (float[] y) { y = LayerNormalization (x, g, g) }", 14, g=floats(4))
    assert_agrees(model, {"x": floats(3, 4)})


def test_an_input_with_a_default_keeps_it():
    model = parse("(float[2] x, float[2] gain) => (float[] y) { y = Mul (x, gain) }", gain=floats(2))
    for shapes, count in (({}, 1), ({"gain": (2,)}, 2)):
        graph = import_model(model, shapes=shapes)
        assert len(graph.inputs) == count
        assert [(x.name, x.constant.tolist()) for x in graph.defaults] == [("gain", floats(2).tolist())]
