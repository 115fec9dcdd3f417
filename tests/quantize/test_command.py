"""`tilewright quantize`, whose models ONNX Runtime must run too."""

import json

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.project.support import DIGITS
from tests.quantize.models import normal, onnx_runtime, parse, snr_db


@pytest.fixture
def quantize(cli, tmp_path):
    def run(model, samples, *options):
        onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=256)
        np.savez(tmp_path / "samples.npz", **samples)
        arguments = tmp_path / "model.onnx", "--calibration", tmp_path / "samples.npz", "-o", tmp_path / "out.onnx"
        status, output, errors = cli("quantize", *arguments, "--json", *options)
        assert status == 0, errors
        written = onnx.load(tmp_path / "out.onnx", load_external_data=False)
        onnx.checker.check_model(written, full_check=True)
        return written, json.loads(output)

    return run


def network(scale=0.2):
    return parse(
        """(float[n,4,8,8] x) => (float[n,5] y) {
            [first] a = Conv<pads = [1, 1, 1, 1]>(x, w1)
            b = BatchNormalization(a, gain, shift, mean, variance)
            c = Relu(b)
            [second] d = Conv<pads = [1, 1, 1, 1], group = 2>(c, w2, five)
            e = Add(d, x)
            f = Relu(e)
            g = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(f)
            h = Flatten(g)
            [third] i = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(h, w3, b3)
            [fourth] j = MatMul(i, w4)
            y = Add(j, b4)
        }""",
        opset=12,
        **{name: normal(seed, 4, scale=0.3) for seed, name in enumerate(("gain", "shift", "mean"))},
        variance=np.float32([0.5, 1, 2, 3]),
        five=np.float32([5, 5, 0.1, -0.1]),
        w1=normal(3, 4, 4, 3, 3, scale=0.2),
        w2=normal(4, 4, 2, 3, 3, scale=scale),
        w3=normal(5, 6, 64, scale=0.2),
        b3=normal(6, 6),
        w4=normal(7, 6, 5),
        b4=normal(8, 5),
    )


SAMPLES, HELD_OUT = {"x": normal(10, 32, 4, 8, 8)}, {"x": normal(11, 7, 4, 8, 8)}


@pytest.mark.parametrize("scale", [0.2, 1e-7, 0], ids=["ordinary", "weight scale of 1e-9", "zero weights"])
def test_the_model_is_standard_qdq_and_keeps_its_batch_axis(quantize, scale):
    written, report = quantize(network(scale), SAMPLES)
    operators = [node.op_type for node in written.graph.node]
    assert "BatchNormalization" not in operators and {node.domain for node in written.graph.node} == {""}
    producers = {node.output[0]: node.op_type for node in written.graph.node}
    products = [node for node in written.graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]
    assert {producers[name] for node in products for name in node.input} == {"DequantizeLinear"}
    (exact,), (theirs,) = onnx_runtime(network(scale), HELD_OUT), onnx_runtime(written, HELD_OUT)
    compiled = tw.compile(written, inputs=HELD_OUT)
    assert snr_db(exact, theirs) > 30 and snr_db(theirs, compiled.evaluate(HELD_OUT)["y"]) > 45
    assert compiled.report["float_ops"] == 0
    measured = snr_db(*(onnx_runtime(model, SAMPLES)[0] for model in (network(scale), written)))
    assert report["outputs"] == [{"name": "y", "snr_db": pytest.approx(measured, abs=0.3)}]


def test_a_model_of_opset_8_with_computed_weights(quantize, data):
    model, samples = onnx.load(data / "models" / "mnist.onnx"), {"Input3": np.abs(normal(0, 8, 1, 28, 28))}
    inputs = {"Input3": samples["Input3"][:1]}
    (exact,) = onnx_runtime(model, inputs)
    assert snr_db(exact, onnx_runtime(quantize(model, samples)[0], inputs)[0]) > 28


def test_overrides_and_the_budget(quantize, tmp_path):
    written, report = quantize(network(), SAMPLES, "--precision", "second=fx16", "--precision", "fourth=float")
    assert any(layer["format"].startswith("fx16") for layer in report["layers"])
    assert "w4" in {tensor.name for tensor in written.graph.initializer}
    assert snr_db(onnx_runtime(network(), HELD_OUT)[0], onnx_runtime(written, HELD_OUT)[0]) > 30
    written, report = quantize(network(), SAMPLES, "--min-snr", "50", "--report", tmp_path / "report.json")
    assert report["widened"] and report == json.loads((tmp_path / "report.json").read_text())
    assert snr_db(onnx_runtime(network(), SAMPLES)[0], onnx_runtime(written, SAMPLES)[0]) >= 49.5


def test_masked_scores_and_the_residual_stream_are_left_in_float(quantize):
    model = parse(
        """(float[1,6,16] x, float[1,1,6] mask) => (float[1,6,16] y) {
            q = MatMul(x, w)  t = Transpose<perm = [0, 2, 1]>(x)  products = MatMul(q, t)
            scores = Add(products, mask)  weights = Softmax(scores)  mixed = MatMul(weights, x)
            moved = MatMul(left, mixed)  sum = Add(moved, x)  y = LayerNormalization(sum, gain)
        }""",
        w=normal(0, 16, 16, scale=0.1),
        left=normal(1, 6, 6, scale=0.3),
        gain=normal(2, 16),
    )
    samples = {"x": normal(3, 16, 6, 16), "mask": np.tile(np.float32([0, 0, 0, 0, -3e38, -3e38]), (16, 1, 1))}
    inputs = {name: x[:1] for name, x in samples.items()}
    (exact,) = onnx_runtime(model, inputs)
    assert snr_db(exact, onnx_runtime(quantize(model, samples)[0], inputs)[0]) > 30


@pytest.mark.parametrize(
    ("model", "samples", "output", "message"),
    [
        ("model.onnx", "absent.npz", "out.onnx", "no such file"),
        ("model.onnx", "small.npz", "out.onnx", "the model takes 1x4x8x8"),
        ("model.onnx", "samples.npz", "model.onnx", "one of the inputs"),
        ("model.onnx", "samples.npz", "absent/out.onnx", "existing folder"),
        ("relu.onnx", "samples.npz", "out.onnx", "no float32 convolution or product"),
        ("quantized.onnx", "samples.npz", "out.onnx", "already quantized"),
        ("nest.py:f", "samples.npz", "out.onnx", "loop nest"),
    ],
)
def test_bad_input_writes_nothing(cli, tmp_path, monkeypatch, model, samples, output, message):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "model.onnx")
    onnx.save(parse("(float[2] x) => (float[2] y) { y = Relu(x) }"), "relu.onnx")
    onnx.save(parse("(float[2] x) => (uint8[2] y) <float s = {1}> { y = QuantizeLinear(x, s) }"), "quantized.onnx")
    np.savez("samples.npz", **SAMPLES)
    np.savez("small.npz", x=np.zeros((3, 4, 8)))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, printed, errors = cli("quantize", model, "--calibration", samples, "-o", output)
    assert (status, printed) == (2, "") and message in errors
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_integer_inputs_and_outputs_give_the_same_results(quantize):
    with_floats, _ = quantize(network(), SAMPLES)
    written, report = quantize(network(), SAMPLES, "--integer-io")
    x, y = report["integer_io"]
    given = np.clip(np.rint(HELD_OUT["x"] / np.float32(x["scale"])) + x["zero_point"], -128, 127).astype(np.int8)
    model = tw.compile(written, inputs={"x": given})
    found = model.evaluate({"x": given})["y"]
    assert found.dtype == np.int8 and model.report["float_ops"] == 0
    expected = tw.compile(with_floats, inputs=HELD_OUT).evaluate(HELD_OUT)["y"]
    np.testing.assert_array_equal((found.astype(np.float32) - y["zero_point"]) * np.float32(y["scale"]), expected)


def test_ports_that_the_model_needs_as_floats_stay_so(quantize):
    text = "(float[n,6] x) => (float[n,5] a, float[n,5] y) { a = MatMul(x, w) b = MatMul(a, v) y = Softmax(b) }"
    written, report = quantize(
        parse(text, w=normal(0, 6, 5), v=normal(1, 5, 5)), {"x": normal(2, 9, 6)}, "--integer-io"
    )
    assert [port["name"] for port in report["integer_io"]] == ["x", "y"]
    assert written.graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT


def test_validate_tries_the_calibration_samples_when_given_no_input(cli):
    options = "--quantize", "int8", "--calibration", DIGITS.with_name("samples.npz")
    status, out, _ = cli("validate", DIGITS, *options)
    assert status == 0 and "on 3 calibration samples" in out
