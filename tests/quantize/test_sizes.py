"""Quantized models with run-time sizes, at sizes that calibration never saw."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import tilewright as tw
from tests.harness import assert_close, build, run_guarded
from tilewright.cli import main

HEAD = '<ir_version: 10, opset_import: ["" : 19]> g '
IMAGES = """(float[1, 3, h, w] x) => (float[1, 8, 1, 1] y) {
    c = Conv <pads = [1, 1, 1, 1]> (x, kernel)
    r = Relu (c)
    y = GlobalAveragePool (r)
}"""
TOKENS = """(float[n, 16] x) => (float[n, 16] attended, float[1, 16] total, float[16] mean, float[n, 16] normal)
<int64[1] first = {0}, float[16] ones = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1}> {
    q = MatMul (x, matrix)
    k = Transpose (x)
    scores = MatMul (q, k)
    weights = Softmax (scores)
    attended = MatMul (weights, x)
    total = ReduceSum (x, first)
    mean = ReduceMean <keepdims = 0> (q, first)
    normal = LayerNormalization <axis = 0> (x, ones)
}"""


def parse(text):
    model, generator = onnx.parser.parse_model(HEAD + text), np.random.default_rng(0)
    for name, shape, scale in (("kernel", (8, 3, 3, 3), 0.3), ("matrix", (16, 16), 0.05)):
        if name in text:
            values = scale * generator.standard_normal(shape, np.float32)
            model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def sample(*shape, seed=0):
    return {"x": np.random.default_rng(seed).random(shape, np.float32)}


def reference(model, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.03), ("fx16", 0.002)])
def test_sums_means_and_softmax_hold_from_one_token_to_the_most(precision, tolerance):
    source, calibration = parse(TOKENS), [sample(10 + seed, 16, seed=seed) for seed in range(6)]
    model = build(source, dims={"n": (1, 600)}, quantize=precision, calibration=calibration)
    assert model.report["float_ops"] == 0
    for tokens in (1, 2, 97, 600):
        results = run_guarded(model, feed := sample(tokens, 16))
        for (name, found), wanted in zip(results.items(), reference(source, feed), strict=True):
            assert_close(found, wanted, tolerance)
            np.testing.assert_array_equal(found, model.evaluate(feed)[name])


def test_a_sum_of_the_largest_values_at_the_largest_size_does_not_overflow():
    text = "(float[n] x) => (float[1] y) { y = ReduceMean (x) }"
    model = build(parse(text), dims={"n": (1, 300_000)}, quantize="fx16", calibration=[sample(50)])
    for count in (1, 300_000):
        assert_close(model.evaluate({"x": np.full(count, 0.99, np.float32)})["y"], np.float32([0.99]), 1e-3)


def test_a_written_model_keeps_its_dimensions_and_compiles_to_integers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(source := parse(IMAGES), "net.onnx")
    np.savez("samples.npz", **sample(6, 3, 9, 12))
    with pytest.raises(SystemExit) as ending:
        main(
            [
                "quantize",
                "net.onnx",
                "--dim",
                "h=2..90",
                "--dim",
                "w=2..90",
                "--calibration",
                "samples.npz",
                "-o",
                "q.onnx",
            ]
        )
    written = onnx.load("q.onnx")
    assert ending.value.code == 0 and written.graph.input[0] == source.graph.input[0]
    model = build(written, dims={"h": (2, 90), "w": (2, 90)})
    assert model.report["float_ops"] == 0
    for shape in ((2, 2), (90, 90), (7, 33)):
        found = run_guarded(model, feed := sample(1, 3, *shape))["y"]
        assert_close(found, reference(written, feed)[0], 0.01)
        assert_close(found, reference(source, feed)[0], 0.05)


def test_both_zero_points_count_in_a_product_whose_depth_is_a_size():
    text = """(int8[4, n] a, int8[n, 5] b) => (int8[4, 5] y)
    <float s = {0.02}, float t = {0.25}, int8 za = {-20}, int8 zb = {33}, int8 z = {0}> {
        y = QLinearMatMul (a, s, za, b, s, zb, t, z)
    }"""
    model, generator = build(source := parse(text), dims={"n": (1, 300)}), np.random.default_rng(0)
    assert model.report["float_ops"] == 0
    for n in (1, 37, 300):
        feed = {name: generator.integers(-128, 128, shape, np.int8) for name, shape in (("a", (4, n)), ("b", (n, 5)))}
        assert np.abs(run_guarded(model, feed)["y"].astype(int) - reference(source, feed)[0]).max() <= 1


def test_a_sample_outside_the_range_is_refused():
    with pytest.raises(tw.TilewrightError, match="40 for the dimension 'w', which is outside its range of 2 to 30"):
        build(parse(IMAGES), dims={"h": (2, 30), "w": (2, 30)}, quantize="int8", calibration=[sample(1, 3, 5, 40)])
