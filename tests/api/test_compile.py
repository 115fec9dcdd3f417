"""`tw.compile`, the model that it returns, and the commands around them."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.harness import source_of

DIGITS = Path(__file__).parents[2] / "examples" / "digits" / "digits.onnx"
SCALE = """
<ir_version: 8, opset_import: ["": 17]>
scale (float[2,3] x, int32[3] n) => (float[2,3] y) { factor = Cast<to=1>(n)  y = Mul(x, factor) }
"""
X, N = np.arange(6, dtype=np.float32).reshape(2, 3), np.int32([1, 2, 3])


@pytest.fixture(scope="module")
def model():
    return tw.compile(onnx.parser.parse_model(SCALE))


@pytest.fixture
def path(tmp_path):
    onnx.save(onnx.parser.parse_model(SCALE), tmp_path / "d\u00e9j\u00e0 vu.onnx")
    return tmp_path / "d\u00e9j\u00e0 vu.onnx"


@pytest.mark.parametrize(
    "x",
    [
        X,
        np.asfortranarray(X),
        X.astype(">f4"),
        X.astype(np.float64),
        X.astype(np.int64),
        X.tolist(),
        np.repeat(X, 2, 1)[:, ::2],
    ],
    ids=["plain", "fortran", "big-endian", "double", "integer", "list", "strided"],
)
def test_inputs_are_converted_where_that_is_safe(model, x):
    for run in (model.run, model.evaluate):
        np.testing.assert_array_equal(run({"x": x, "n": [1, 2, 3]})["y"], X * N.astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X}, "input 'n': is missing"),
        ({"x": X, "n": N, "X1": X}, "input 'X1': the model has no such input"),
        ({"x": X.T, "n": N}, "shape 3x2, and the model was compiled for 2x3"),
        ({"x": X, "n": N + 0.5}, "int32 cannot hold"),
        ({"x": X, "n": N.astype(np.int64) << 40}, "int32 cannot hold"),
        ({"x": X.astype(np.float64) * 1e300, "n": N}, "float32 cannot hold"),
        ({"x": X.astype(complex), "n": N}, "not an array of real numbers"),
        ([X, N], "not a dict"),
    ],
)
def test_wrong_inputs_are_refused(model, inputs, message):
    with pytest.raises(tw.TilewrightError, match=message):
        model.run(inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 0}, "threads is 0"),
        ({"threads": 10**6}, "limit"),
        ({"float_mode": "fats"}, "Did you mean 'fast'"),
        ({"schedule": "atuo"}, "Did you mean 'auto'"),
        ({"schedule": 3}, "is not a schedule"),
        ({"target": "eyeriss"}, "no toolchain"),
        ({"name": "my model"}, "such as 'my_model'"),
        ({"inputs": [X]}, "not a dict"),
        ({"max_ram": "1KiB"}, "whole number"),
        ({"tune": 1}, "tuning=PATH"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(tw.TilewrightError, match=message):
        tw.compile(onnx.parser.parse_model(SCALE), **options)


def test_a_frozen_input_may_be_passed_only_with_its_value():
    frozen = tw.compile(onnx.parser.parse_model(SCALE), consts={"n": N})
    np.testing.assert_array_equal(frozen.run({"x": X})["y"], frozen.run({"x": X, "n": N})["y"])
    with pytest.raises(tw.TilewrightError, match="frozen to another value"):
        frozen.run({"x": X, "n": N + 1})


def test_a_frozen_float_may_be_passed_in_the_models_type():
    values = np.array([[0.1, np.nan, 3]] * 2)
    frozen = tw.compile(onnx.parser.parse_model(SCALE), consts={"x": values})
    assert frozen.evaluate({"x": np.float32(values), "n": N})["y"][0, 0] == np.float32(0.1)


@pytest.mark.parametrize("path", [None, 3, "", "a\0b"])
def test_what_is_no_path_is_refused(model, path):
    for use in (model.save, model.load_weights):
        with pytest.raises(tw.TilewrightError, match="Give a path"):
            use(path)


def test_every_pass_is_dumped(tmp_path):
    tw.compile(DIGITS, dump_ir=tmp_path)
    dumps = {file.stem.split("-")[1]: file.read_text() for file in sorted(tmp_path.iterdir())}
    assert "Conv<" in dumps["import"] and "on lanes" not in dumps["fuse_layers"]
    assert "on lanes" in dumps["schedule"] and " at 0" in dumps["allocate"]


def test_run_reads_each_kind_of_file(cli, path, tmp_path):
    np.savez(tmp_path / "both.npz", x=np.asfortranarray(X), n=N.astype(np.int64), labels=[1])
    np.save(tmp_path / "x.npy", X)
    (tmp_path / "n.pb").write_bytes(onnx.numpy_helper.from_array(N).SerializeToString())
    for files in (["both.npz"], ["x.npy", "n.pb"]):
        inputs = [word for name in files for word in ("--input", tmp_path / name)]
        assert cli("run", path, *inputs, "--output", tmp_path / "out.npz")[0] == 0
        np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y"], X * N)


def test_run_takes_many_samples(cli, path, tmp_path):
    np.savez(tmp_path / "in.npz", x=[X, 2 * X], n=[N, N])
    assert cli("run", path, "--input", tmp_path / "in.npz", "-o", tmp_path / "out.npz")[0] == 0
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y"], [X * N, 2 * X * N])


def test_a_pickled_input_is_not_loaded(cli, path, tmp_path):
    np.savez(tmp_path / "in.npz", x=np.array([{}], object), n=N)
    status, _, errors = cli("run", path, "--input", tmp_path / "in.npz")
    assert status == 2 and "are object, not numbers" in errors


@pytest.mark.parametrize("reference", ["onnx", "onnxruntime"])
def test_validate_compares_outputs_and_layers(cli, reference):
    status, output, _ = cli("validate", DIGITS, "--reference", reference, "--layers", "--json")
    result = json.loads(output)
    assert status == 0 and result["passed"] and len(result["layers"]) >= 3
    assert 0 < max(layer["error"] for layer in result["layers"]) < 1e-4


def test_validate_fails_beyond_its_tolerance(cli):
    status, output, _ = cli("validate", DIGITS, "--tolerance", "0")
    assert status == 1 and "differs" in output


def test_bench_gives_a_time_for_each_layer(cli):
    status, output, _ = cli("bench", DIGITS, "--layers", "--seconds", "0", "--json")
    names = [layer["name"] for layer in tw.compile(DIGITS).report["layers"]]
    assert status == 0 and [layer["name"] for layer in json.loads(output)["layers"]] == names


def test_a_tuning_record_is_made_and_then_followed(tmp_path):
    copy = Path(shutil.copy(DIGITS, tmp_path))
    untuned = tw.compile(copy)
    tw.compile(copy, tune=0.01)
    record = json.loads(copy.with_suffix(".tuning.json").read_text())
    assert record["format_version"] == 1 and record["layers"]
    built = tw.compile(copy).compilation.tunable.values()
    for key, entry in record["layers"].items():
        predicted = next(layer.variants for layer in built if layer.key == key)
        slowest = max(predicted, key=predicted.get)
        entry.update(rows=slowest.rows, width=slowest.width, winograd=list(slowest.winograd))
    copy.with_suffix(".tuning.json").write_text("\ufeff" + json.dumps(record))
    tuned = tw.compile(copy)
    assert source_of(tuned) != source_of(untuned)
    sample = {x["name"]: np.ones(x["shape"], np.float32) for x in tuned.report["inputs"]}
    np.testing.assert_allclose(*tuned.run(sample).values(), *untuned.run(sample).values(), atol=1e-5)


def test_a_candidate_that_is_too_quick_for_the_clock_does_not_win(tmp_path, monkeypatch):
    def seconds(model, arrays):
        return np.full(len(model.compilation.layers), 0 if model.options.tuned else 1e-8)

    monkeypatch.setattr(tw.CompiledModel, "layer_seconds", seconds)
    tw.compile(DIGITS, tune=0.01, tuning=tmp_path / "record.json")
    assert {x["measured_speedup"] for x in json.loads((tmp_path / "record.json").read_text())["layers"].values()} == {1}


@pytest.mark.parametrize(
    ("text", "message"), [("{", "not a tuning record"), ('{"format_version": 9, "layers": {}}', "version 9")]
)
def test_a_damaged_tuning_record_is_refused_and_kept(tmp_path, text, message):
    (tmp_path / "record.json").write_text(text)
    with pytest.raises(tw.TilewrightError, match=message):
        tw.compile(DIGITS, tuning=tmp_path / "record.json", tune=1)
    assert (tmp_path / "record.json").read_text() == text
