"""Small values survive beside large ones, and the error report judges them on their own scale."""

import json

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.quantize.models import normal, onnx_runtime, parse, snr_db
from tilewright.quantize.noise import noise_by_part

HEAD = """a = MatMul(x, wa)
    b = MatMul(x, wb)
    unit = Sigmoid(a)
    boxes = Mul(unit, size)
    scores = Sigmoid(b)
    both = Concat<axis = -1>(boxes, scores)"""


def detector(tail, shape, size=640):
    sizes = np.float32([size] * 4 + [1] * 2)
    return parse(
        f"(float[1,20,8] x) => (float[{shape}] y) {{ {HEAD}\n{tail} }}",
        wa=normal(0, 8, 4, scale=0.5),
        wb=normal(1, 8, 2, scale=0.5),
        size=np.float32(size),
        sizes=sizes,
        flat=np.int64([1, 120]),
        wc=normal(2, 8, 6) * sizes,
        wd=normal(3, 6, 6) / sizes[:, None],
    )


MODELS = {
    "concatenated": detector("y = Identity(both)", "1,20,6"),
    "and flattened": detector("y = Reshape(both, flat)", "1,120"),
    "one product": detector("y = MatMul(x, wc)", "1,20,6"),
    "read by a product": detector("y = MatMul(both, wd)", "1,20,6"),
    "too far apart for 16 bits": detector("y = MatMul(both, wd)", "1,20,6", 1e5),
}
SAMPLES, HELD_OUT = {"x": normal(4, 16, 20, 8)}, {"x": normal(5, 1, 20, 8)}


def assert_small_values_survive(model, run, report):
    def worst(samples):
        feeds = [{"x": x[None]} for x in samples["x"]]
        expected, actual = (
            np.reshape(x, (-1, 6)) for x in ([onnx_runtime(model, x)[0] for x in feeds], [*map(run, feeds)])
        )
        return min(snr_db(expected[:, part], actual[:, part]) for part in (slice(4), slice(4, 6)))

    (output,) = report["outputs"]
    assert worst(HELD_OUT) > 24 and output["snr_db"] > 24
    if all("wd" not in node.input for node in model.graph.node):
        assert len(output["parts"]) == 2 and output["snr_db"] == pytest.approx(worst(SAMPLES), abs=2)


@pytest.mark.parametrize("name", MODELS)
def test_in_a_qdq_model(name, cli, tmp_path):
    onnx.save(MODELS[name], source := tmp_path / "model.onnx")
    np.savez(samples := tmp_path / "samples.npz", **SAMPLES)
    status, output, _ = cli("quantize", source, "--calibration", samples, "-o", tmp_path / "out.onnx", "--json")
    report, written = json.loads(output), onnx.load(tmp_path / "out.onnx")
    assert status == 0 and report["unrounded"]
    assert sum(node.op_type == "QuantizeLinear" for node in written.graph.node) >= 1
    assert_small_values_survive(MODELS[name], lambda x: onnx_runtime(written, x)[0], report)


@pytest.mark.parametrize("name", MODELS)
def test_in_compiled_code(name):
    model = tw.compile(MODELS[name], quantize="int8", calibration=SAMPLES)
    assert model.report["float_ops"] == 0
    assert_small_values_survive(MODELS[name], lambda x: model.evaluate(x)["y"], model.report["quantization"])


def test_a_precision_that_the_user_chose_stays(caplog):
    model = tw.compile(MODELS["read by a product"], quantize="int8", calibration=SAMPLES, precisions={"*": "int8"})
    report = model.report["quantization"]
    assert not report["widened"] and report["outputs"][0]["snr_db"] < 15 and "signal-to-noise" in caplog.text


def test_scores_of_zero_beside_right_boxes_have_no_signal():
    exact = [np.concatenate([640 * x[:, :4], x[:, 4:]], 1) for x in np.random.default_rng(0).random((4, 20, 6))]
    boxes, scores = noise_by_part(exact, [x * [1, 1, 1, 1, 0, 0] for x in exact])
    assert (boxes.elements, boxes.snr_db, scores.elements, scores.snr_db) == (80, 200, 40, 0)


def test_logits_and_probabilities_are_one_part():
    logits = normal(0, 16, 1, 1000, scale=0.2) + normal(1, 1000, scale=3)
    for exact in (logits, np.exp(logits) / np.exp(logits).sum(-1, keepdims=True), np.maximum(logits, 0)):
        assert len(noise_by_part(list(exact), list(exact))) == 1
