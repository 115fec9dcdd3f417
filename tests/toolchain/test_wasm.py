"""WebAssembly, run under Wasmtime."""

import sys

import numpy as np
import pytest

import tilewright as tw
from tests.frontend.onnx.models import onnx_runtime, parse
from tests.harness import assert_close
from tests.project.support import adder, dense_model, mixed_model


def test_integers_give_the_simulators_bits_with_the_dot_instruction():
    source, inputs, options = dense_model(8, quantized=True)
    model = tw.compile(source, "wasm32", name="model", **options)
    assert model.run(inputs)["y"].tobytes() == model.evaluate(inputs)["y"].tobytes()
    assert b"i32x4.dot_i16x8_s" in model.built_files("asm")["model.s"]
    measured = model.profile(inputs, 0, layers=True)
    assert measured["layers"][0]["seconds"] > 0 and measured["seconds"] < 1


def test_a_failed_run_leaves_the_next_one_right():
    model = tw.compile(parse("(float[4] x, int64[2] i) => (float[2] y) { y = Gather(x, i) }"), "wasm32")
    x = np.arange(4, dtype=np.float32)
    for _ in range(2):
        assert model.run({"x": x, "i": np.array([3, 1])})["y"].tolist() == [3, 1]
        with pytest.raises(tw.TilewrightError, match="outside the range"):
            model.run({"x": x, "i": np.array([1, 9])})


def test_without_the_runtime_it_compiles_and_says_how_to_run(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "wasmtime", None)
    model = tw.compile(adder(1, 2), "wasm32", name="net")
    model.save(tmp_path, "bin")
    assert (tmp_path / "net.wasm").read_bytes().startswith(b"\0asm")
    with pytest.raises(tw.TilewrightError, match=r"tilewright\[wasm\]"):
        model.run({"x": np.zeros(2, np.float32)})


@pytest.mark.tools
def test_many_kinds_of_layer():
    source, inputs = mixed_model()
    result = tw.compile(source, "wasm32", inputs, threads=2).run(inputs)["output"]
    assert_close(result, onnx_runtime(source).run(None, inputs)[0])


@pytest.mark.tools
def test_validating_each_layer(cli, data):
    status, printed, error = cli("validate", data / "models/resnet8.onnx", "--target", "wasm32", "--layers")
    assert status == 0, printed + error
