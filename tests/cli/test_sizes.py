"""Every command, on a model with run-time sizes."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tilewright.api.model import CompiledModel
from tilewright.cli import main

TEXT = """<ir_version: 10, opset_import: ["" : 18]>
    net (int64[batch, tokens] ids, float[batch, tokens] gain) => (float[batch, tokens, 24] each, float[batch, 24] mean)
    <int64[1] one = {1}, int64[1] two = {2}> {
        rows = Gather (table, ids)
        gains = Unsqueeze (gain, two)
        scaled = Mul (rows, gains)
        inner = MatMul (scaled, first)
        hidden = Relu (inner)
        each = MatMul (hidden, second)
        mean = ReduceMean <keepdims = 0> (each, one)
    }"""
RANGES = ("--dim", "batch=1..2", "--dim", "tokens=1..70")


def sample(batch, tokens, seed=0):
    generator = np.random.default_rng(seed)
    return {"ids": generator.integers(0, 50, (batch, tokens)), "gain": generator.random((batch, tokens), np.float32)}


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    model, generator = onnx.parser.parse_model(TEXT), np.random.default_rng(0)
    for name, shape in {"table": (50, 16), "first": (16, 40), "second": (40, 24)}.items():
        model.graph.initializer.append(numpy_helper.from_array(generator.standard_normal(shape, np.float32), name))
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "net.onnx")
    (tmp_path / "samples").mkdir()
    for number, tokens in enumerate((9, 30, 17, 5)):
        np.savez(f"samples/{number}.npz", **sample(1 + number % 2, tokens, number))

    def run(command, *arguments, status=0, ranges=RANGES):
        with pytest.raises(SystemExit) as ending:
            main([command, "net.onnx", *ranges, *arguments])
        out, err = capsys.readouterr()
        assert ending.value.code == status, out + err
        return err if status == 2 else json.loads(out) if "--json" in arguments else out

    return run


def test_validate_tries_both_ends_and_sizes_between_for_each_layer(cli):
    result = cli("validate", "--layers", "--json")
    assert result["sizes"][:2] == [{"batch": 1, "tokens": 1}, {"batch": 2, "tokens": 70}]
    assert len({x["tokens"] for x in result["sizes"]}) >= 4
    assert len(result["layers"]) >= 2 and all(layer["passed"] and layer["compared"] for layer in result["layers"])


def test_validate_names_the_sizes_at_which_a_result_differs(cli, monkeypatch):
    run = CompiledModel.run

    def wrong_at_one_token(self, inputs):
        return {name: x + (inputs["ids"].shape[1] == 1) for name, x in run(self, inputs).items()}

    monkeypatch.setattr(CompiledModel, "run", wrong_at_one_token)
    assert "with batch=1, tokens=1" in cli("validate", status=1)


def test_bench_measures_and_predicts_at_the_size_that_it_is_given(cli):
    small, large = (cli("bench", *size, "--seconds", "0", "--json") for size in (("--size", "tokens=3"), ()))
    assert (small["sizes"], large["sizes"]) == ({"batch": 2, "tokens": 3}, {"batch": 2, "tokens": 70})
    assert 4 * small["predicted"]["cycles"] < large["predicted"]["cycles"]
    assert "at batch=2, tokens=30" in cli("bench", "--input", "samples/1.npz", "--seconds", "0", "--html", "x.html")
    assert "outside its range of 1 to 70" in cli("bench", "--size", "tokens=71", status=2)
    assert "Did you mean 'tokens'" in cli("bench", "--size", "token=7", status=2)


def test_run_takes_its_sizes_from_the_file(cli):
    outputs = cli("run", "--input", "samples/1.npz", "-o", "out.npz", "--json")["outputs"]
    assert outputs["each"]["shape"] == [2, 30, 24]
    np.savez("long.npz", **sample(1, 71))
    assert "1 to 70" in cli("run", "--input", "long.npz", status=2)


def test_the_report_gives_cost_and_memory_as_the_sizes_change(cli, tmp_path):
    summary = cli("compile", "-o", "out", "--typical", "tokens=20", "--dump-ir", "passes")
    report = json.loads((tmp_path / "out/report.json").read_text())
    points = report["sizes"]["points"]
    assert "batch x tokens x 24" in summary and "tokens: 1 to 70" in summary
    assert "As the sizes change" in (tmp_path / "out/report.html").read_text()
    assert {"batch": 2, "tokens": 20} in [x["sizes"] for x in points] and report["macs"] == 2 * 20 * 40 * (16 + 24)
    assert [x["macs"] for x in points] == [np.prod([*x["sizes"].values()]) * 40 * (16 + 24) for x in points]
    assert 3 * points[0]["ram_bytes"] < points[-1]["ram_bytes"] == report["ram_bytes"]
    assert 4 * points[0]["predicted"]["cycles"] < points[-1]["predicted"]["cycles"]


def test_check_lists_the_ranges_and_names_an_open_dimension_once(cli):
    assert cli("check", "--json")["sizes"] == {"batch": [1, 2], "tokens": [1, 70]}
    (problem,) = cli("check", "--json", ranges=(), status=1)["problems"]
    assert "1..512" in problem["remedy"]


def test_a_limit_on_ram_holds_at_the_largest_sizes(cli):
    assert "limit" in cli("compile", "-o", "out", "--max-ram", "1KiB", status=2)
    assert cli("validate", "--max-ram", "1MiB", "--json")["passed"]


def test_tuning_takes_ranges(cli):
    assert cli("compile", "-o", "out", "--tune", "0.01", "--json")["sizes"]


@pytest.mark.parametrize("command", ["map", "simulate", "explore"])
def test_a_mapping_is_for_one_size(cli, command):
    assert "one size" in cli(command, "--target", "eyeriss", status=2)


def test_validate_draws_a_mask_and_compares_the_layers_that_it_sizes(cli):
    text = """<ir_version: 10, opset_import: ["" : 18]> net (float[8, 4] x, bool[8] keep) => (float[4] y)
        <int64[1] first = {0}> {
            rows = Compress <axis = 0> (x, keep)
            shares = Softmax <axis = 0> (rows)
            scaled = Mul (shares, rows)
            y = ReduceSum <keepdims = 0> (scaled, first)
        }"""
    onnx.save(onnx.parser.parse_model(text), "net.onnx")
    layers = cli("validate", "--layers", "--json", ranges=())["layers"]
    assert all(layer["passed"] for layer in layers) and any(12 < layer["values"] < 3 * 32 for layer in layers)
    assert cli("check", "--quantize", "int8", "--json", ranges=())["passed"]


def test_a_range_past_the_table_of_positions_gets_a_notice(tmp_path, capsys):
    text = """<ir_version: 10, opset_import: ["" : 18]> net (float[tokens] x) => (float[tokens] y)
        <float[3] table = {1, 2, 3}, int64[1] zero = {0}> { n = Shape (x) p = Slice (table, zero, n) y = Add (x, p) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "net.onnx")
    for most, count in ((3, 0), (9, 1)):
        with pytest.raises(SystemExit):
            main(["check", str(tmp_path / "net.onnx"), f"--dim=tokens=1..{most}", "--target=generic"])
        assert capsys.readouterr().err.count("The most that it takes is 3") == count
