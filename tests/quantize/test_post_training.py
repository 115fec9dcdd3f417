"""Float models quantized from samples: accuracy against ONNX's reference, soundness, and the options."""

import logging
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.harness import build, run_guarded
from tests.quantize.models import normal, onnx_runtime, optimized, parse, reference, sentence, snr_db, transformer
from tests.quantize.soundness import evaluate_soundly, recorded_terms
from tests.random_graphs.case import model_of
from tests.random_graphs.generator import generate
from tilewright.graph.evaluator import evaluate
from tilewright.graph.verifier import verify_graph
from tilewright.pipeline import optimize
from tilewright.quantize import ranges
from tilewright.quantize.functions import TABLE_ERROR
from tilewright.quantize.options import QuantizeOptions
from tilewright.quantize.passes import float_ops, quantize

DIGITS = Path(__file__).parents[2] / "examples" / "digits"
PRECISIONS = ["int8", "fx8", "fx16", "fx32"]


def quantized(model, precision, calibration, **options):
    """The first output as a function of the inputs, the graph and the report. Every run is checked for overflow."""
    with recorded_terms() as terms:
        graph, report = quantize(optimized(model), QuantizeOptions.checked(precision, **options), calibration)
    verify_graph(graph)
    return lambda inputs: evaluate_soundly(graph, [inputs[x.name] for x in graph.inputs], terms)[0], graph, report


def assert_compiles_to_the_same_bits(model, inputs, **options):
    compiled = build(model, inputs=inputs, **options)
    results = run_guarded(compiled, inputs)
    for name, simulated in compiled.evaluate(inputs).items():
        np.testing.assert_array_equal(results[name], simulated, strict=True)
    assert compiled.report["float_ops"] == 0
    return compiled, results


@pytest.mark.parametrize("precision", ["int8", "fx8"])
def test_the_demo_model_loses_at_most_one_point(precision):
    from sklearn.datasets import load_digits

    held_out, labels = np.load(DIGITS / "samples.npz")["image"], np.load(DIGITS / "labels.npy")
    unseen, images = {x.tobytes() for x in held_out}, (load_digits().images[:, None] / 16).astype(np.float32)
    calibration = {"image": np.stack([x for x in images if x.tobytes() not in unseen][:200])}
    inputs, path = {"image": held_out}, DIGITS / "digits.onnx"
    _, results = assert_compiles_to_the_same_bits(path, inputs, quantize=precision, calibration=[calibration])
    exact = tw.compile(path, inputs=inputs).evaluate(inputs)["probabilities"]
    assert results["probabilities"].dtype == np.float32
    assert (results["probabilities"].argmax(1) == labels).mean() >= (exact.argmax(1) == labels).mean() - 0.01


@pytest.mark.parametrize(("precision", "least"), [("int8", 25), ("fx16", 60), ("fx32", 100)])
def test_a_residual_network_keeps_its_signal(data, precision, least):
    model = onnx.load(data / "models" / "resnet8.onnx")
    model.graph.output[0].name = model.graph.node[-1].input[0]  # The logits.
    *calibration, inputs = [{"input_1": 128 + normal(seed, 1, 32, 32, 3, scale=40)} for seed in range(5)]
    _, results = assert_compiles_to_the_same_bits(model, inputs, quantize=precision, calibration=iter(calibration))
    assert snr_db(onnx_runtime(model, inputs)[0], *results.values()) >= least


@pytest.mark.parametrize(
    ("body", "low", "high", "bound"),
    [
        ("y = Sigmoid(x)", -40, 40, 2e-6),
        ("y = Tanh(x)", -10, 10, 2e-6),
        ("y = Erf(x)", -6, 6, 2e-6),
        ("y = Gelu(x)", -10, 10, 2e-6),
        ('y = Gelu<approximate = "tanh">(x)', -10, 10, 2e-6),
        ("y = HardSwish(x)", -10, 10, 2e-6),
        ("y = Mish(x)", -10, 10, 2e-6),
        ("y = Softplus(x)", -10, 10, 2e-6),
        ("y = Elu(x)", -10, 30, 2e-6),
        ("y = Selu(x)", -10, 30, 2e-6),
        ("y = Celu(x)", -10, 30, 2e-6),
        ("y = Exp(x)", -10, 5, 2e-6),
        ("y = Log(x)", 0.1, 10, 2e-6),
        ("y = Sqrt(x)", 0.01, 10, 2e-6),
        ("y = Reciprocal(x)", 0.1, 10, 2e-6),
        ("y = Softmax(x)", -10, 10, 2e-6),
        ("y = LogSoftmax(x)", -10, 10, 2e-6),
        ("y = LayerNormalization(x, ones)", -10, 30, 2e-6),
        ("y = Floor(x)", -10, 10, 0),
        ("y = Round(x)", -10, 10, 0),
        ("y = Sin(x)", -4, 4, TABLE_ERROR),
        ("y = Atan(x)", -10, 10, TABLE_ERROR),
    ],
)
def test_error_bounds_of_operations_in_32_bits(body, low, high, bound):
    model = parse(f"(float[64,64] x) => (float[64,64] y) {{ {body} }}", ones=np.ones(64, np.float32))
    x = np.random.default_rng(0).uniform(low, high, (64, 64))
    inputs = {"x": (np.rint(x * 1024) / 1024).astype(np.float32)}
    run, graph, _ = quantized(model, "fx32", [inputs])
    (exact,) = reference(model, inputs)
    assert float_ops(graph) == 0
    assert np.abs(run(inputs) - exact).max() <= bound * np.abs(exact).max()
    for factor in (-1e6, 0, 1e6):
        assert np.isfinite(run({"x": inputs["x"] * np.float32(factor)})).all()


def test_normalization_keeps_quiet_rows():
    model = parse(
        "(float[3,96] x) => (float[3,96] y) { y = LayerNormalization<epsilon = 1e-12>(x, g) }", g=normal(1, 96)
    )
    inputs = {"x": normal(2, 3, 96) * np.float32([[100], [0.1], [0]])}
    y, (exact,) = quantized(model, "fx32", [inputs])[0](inputs), reference(model, inputs)
    assert snr_db(exact[1], y[1]) > 70 and not y[2].any()


def test_a_magnitude_keeps_its_small_values():
    model = parse("""(float[256] a, float[256] b) => (float[256] y) {
        aa = Mul(a, a)  bb = Mul(b, b)  sum = Add(aa, bb)  y = Sqrt(sum)
    }""")
    inputs = {name: normal(seed, 256) * np.geomspace(1e-3, 10, 256, dtype=np.float32) for seed, name in enumerate("ab")}
    np.testing.assert_allclose(quantized(model, "fx32", [inputs])[0](inputs), np.hypot(*inputs.values()), atol=1e-5)


@pytest.mark.parametrize(("precision", "least"), [("int8", 30), ("fx16", 65), ("fx32", 90)])
def test_a_masked_transformer_needs_no_float(precision, least):
    # No sample hides a token, and the mask must work all the same.
    calibration, inputs = [sentence(seed, 12) for seed in range(16)], sentence(99, 7)
    _, results = assert_compiles_to_the_same_bits(transformer(), inputs, quantize=precision, calibration=calibration)
    assert snr_db(reference(transformer(), inputs)[0], results["y"]) >= least


@pytest.mark.parametrize("hidden", [-1e9, -3.4e38, -np.inf])
def test_a_mask_that_is_an_input_does_not_drown_the_scores(hidden):
    model = parse("""(float[6,16] x, float[6] mask) => (float[6,16] y) {
        t = Transpose(x)  products = MatMul(x, t)  scores = Add(products, mask)  p = Softmax(scores)  y = MatMul(p, x)
    }""")
    samples = [
        {"x": normal(n, 6, 16, scale=0.4), "mask": np.where(np.arange(6) > n, hidden, 0).astype(np.float32)}
        for n in range(6)
    ]
    found = tw.compile(model, quantize="int8", calibration=samples).evaluate(samples[3])["y"]
    assert snr_db(reference(model, samples[3])[0], found) >= 30


@pytest.mark.parametrize(
    ("cell", "gates", "precision", "least"), [("LSTM", 4, "int8", 25), ("GRU", 3, "fx16", 65), ("RNN", 1, "fx32", 100)]
)
def test_recurrent_cells_need_no_float(cell, gates, precision, least):
    model = parse(
        f"""(float[20,1,6] x) => (float[20,2,1,8] y) {{
            y = {cell}<hidden_size = 8, direction = "bidirectional">(x, w, r, b)
        }}""",
        w=normal(1, 2, 8 * gates, 6, scale=0.3),
        r=normal(2, 2, 8 * gates, 8, scale=0.3),
        b=normal(3, 2, 16 * gates, scale=0.3),
    )
    *calibration, inputs = [{"x": normal(seed, 20, 1, 6)} for seed in range(7)]
    _, results = assert_compiles_to_the_same_bits(model, inputs, quantize=precision, calibration=calibration)
    assert snr_db(onnx_runtime(model, inputs)[0], results["y"]) >= least


def test_a_branch_that_no_sample_took_is_still_integer_code():
    model = parse(
        """(float[2,8] x, bool flag) => (float[2,8] y) {
            y = If(flag) <
                then_branch = first () => (float[2,8] a) { a = Relu(x) },
                else_branch = second () => (float[2,8] c) { b = MatMul(x, w)  c = Tanh(b) }
            >
        }""",
        w=normal(1, 8, 8, scale=0.3),
    )
    run, graph, _ = quantized(model, "fx16", [{"x": normal(2, 2, 8), "flag": np.array(True)}])
    inputs = {"x": normal(3, 2, 8), "flag": np.array(False)}
    assert float_ops(graph) == 0 and snr_db(reference(model, inputs)[0], run(inputs)) > 60


@pytest.mark.parametrize("seed", range(48))
def test_random_graphs_never_overflow(seed):
    case, precision = generate(seed), PRECISIONS[seed % 4]
    model, inputs = model_of(case), case.feeds()
    run, graph, report = quantized(model, precision, [inputs])
    assert bool(float_ops(optimize(graph))) <= bool(report["left_in_float"])
    least = {"int8": 15, "fx8": 8, "fx16": 35, "fx32": 55}[precision]
    exact = evaluate(original := optimized(model), [inputs[x.name] for x in original.inputs])[0]
    assert not exact.any() or snr_db(exact, run(inputs)) >= least
    run({name: x * x.dtype.type(-50) if x.dtype.kind == "f" else x for name, x in inputs.items()})


def network(first=None, bias=None):
    return parse(
        """(float[8,32] x) => (float[8,4] y) {
            [first] a = Gemm(x, w1, b1)  b = Relu(a)
            [second] c = MatMul(b, w2)  d = Relu(c)
            [third] y = MatMul(d, w3)
        }""",
        w1=normal(1, 32, 32, scale=0.2) if first is None else first,
        b1=normal(2, 32) if bias is None else bias,
        w2=normal(3, 32, 32, scale=0.2),
        w3=normal(4, 32, 4, scale=0.2),
    )


SAMPLES = [{"x": normal(seed, 8, 32)} for seed in range(10, 26)]


def formats(report):
    return [layer["format"].split()[0] for layer in report["layers"]]


def test_the_report_measures_each_layer_and_the_output():
    run, _, report = quantized(network(), "int8", SAMPLES)
    assert [(x["name"], x["read_by"]) for x in report["layers"]] == [
        ("x", ["first"]),
        ("first", ["second"]),
        ("second", ["third"]),
    ]
    assert report["calibration_samples"] == report["measured_samples"] == 16
    exact, results = ([compute(x) for x in SAMPLES] for compute in (lambda x: reference(network(), x)[0], run))
    assert report["outputs"] == [{"name": "y", "snr_db": pytest.approx(snr_db(exact, results), abs=0.01)}]
    assert all(30 < x["snr_db"] <= x["rounding_snr_db"] + 0.01 for x in report["layers"])
    assert report["worst"][0] == min(report["layers"], key=lambda x: x["rounding_snr_db"])["name"]


def test_methods_differ_in_what_they_clip():
    model = parse("(float[4096,64] x) => (float[4096,4] y) { y = MatMul(x, w) }", w=normal(1, 64, 4))
    x = np.random.default_rng(0).laplace(size=(4096, 64)).astype(np.float32)
    x[0, 0] = 40
    layers = {
        m: quantized(model, "int8", [x], method=m)[2]["layers"][0] for m in ("min-max", "percentile", "least-error")
    }
    assert layers["min-max"]["saturated"] == 0 < layers["percentile"]["saturated"] <= 2e-5
    assert layers["least-error"]["snr_db"] > layers["min-max"]["snr_db"]


def test_bias_correction_removes_the_mean_error_of_the_weights():
    weights = np.full((64, 1), 0.0139, np.float32)
    weights[0] = 1.27  # Sets a step of 0.01, to which the others round down by 0.0039.
    model = parse("(float[256,64] x) => (float[256,1] y) { y = MatMul(x, w) }", w=weights)
    first, second = ({"x": 1 + normal(seed, 256, 64, scale=0.1)} for seed in (0, 1))
    assert abs((quantized(model, "int8", [first])[0](second) - second["x"] @ weights).mean()) < 0.005


def test_uneven_channels_are_balanced_against_the_weights(monkeypatch):
    loudness = np.geomspace(0.1, 10, 32, dtype=np.float32)
    model = parse(
        "(float[8,32] x) => (float[8,4] y) { a = MatMul(x, w1)  y = MatMul(a, w2) }",
        w1=normal(1, 32, 32) * loudness,
        w2=normal(2, 32, 4) / loudness[:, None],
    )
    report = quantized(model, "int8", SAMPLES)[2]
    monkeypatch.setattr(ranges, "_QUIET", 1)  # Every channel counts as loud.
    unbalanced = quantized(model, "int8", SAMPLES, overrides={"*": "int8"})[2]
    assert [x["layers"][1]["format"] for x in (report, unbalanced)] == ["int8 per channel", "int8"]
    assert report["outputs"][0]["snr_db"] > unbalanced["outputs"][0]["snr_db"] + 10


def test_fixed_point_formats_leave_headroom_where_the_width_allows():
    model = parse("(float[1,2] x) => (float[1,1] y) { y = MatMul(x, w) }", w=normal(1, 2, 1))
    found = [quantized(model, p, [np.float32([[3, -1]])])[2]["layers"][0]["format"] for p in ("fx8", "fx16", "fx32")]
    assert found == ["fx8 Q5", "fx16 Q12", "fx32 Q25"]


def test_overrides_change_only_their_layers():
    _, graph, report = quantized(network(), "int8", SAMPLES, overrides={"sec*": "fx16"})
    assert formats(report) == ["int8", "fx16", "int8"] and float_ops(graph) == 0
    _, graph, report = quantized(network(), "int8", SAMPLES, overrides={"third": "float"})
    assert float_ops(graph) > 0 and report["outputs"][0]["snr_db"] > 30


def test_the_budget_widens_the_most_sensitive_layer_first():
    weights = normal(1, 32, 32, scale=0.2)
    weights[0] = 20  # It meets an input that is always zero, and leaves the other weights few steps.
    samples = [{"x": sample["x"] * (np.arange(32) > 0)} for sample in SAMPLES]
    assert quantized(network(weights), "int8", samples)[2]["outputs"][0]["snr_db"] < 25
    report = quantized(network(weights), "int8", samples, min_snr_db=30)[2]
    assert report["widened"] == {"first": "fx16"} and report["outputs"][0]["snr_db"] >= 30
    report = quantized(network(weights), "int8", samples, min_snr_db=100)[2]
    assert set(report["widened"].values()) == {"fx32"} and report["outputs"][0]["snr_db"] >= 100
    with pytest.raises(tw.TilewrightError, match="cannot be met"):
        quantized(network(weights), "int8", samples, min_snr_db=190)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("scale", [0, 1e-9])
def test_a_bias_of_5_survives_tiny_weights(precision, scale):
    model = network(normal(1, 32, 32, scale=scale), np.full(32, 5, np.float32))
    assert snr_db(reference(model, SAMPLES[0])[0], quantized(model, precision, SAMPLES)[0](SAMPLES[0])) > 25


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("value", [0, 3, -1e-20])
def test_constant_samples_give_a_sound_scale(precision, value, caplog):
    inputs = {"x": np.full((8, 32), value, np.float32)}
    with caplog.at_level(logging.WARNING, "tilewright"):
        run = quantized(network(), precision, [inputs])[0]
    assert snr_db(reference(network(), inputs)[0], run(inputs)) > 25
    assert ("zero in every calibration sample" in caplog.text) == (value == 0)


def test_an_operation_without_an_integer_form_is_named():
    model = parse("(float[4,3,3] x) => (float[4] y) { a = Tanh(x)  [det] b = Det(a)  y = Sigmoid(b) }")
    inputs = {"x": normal(0, 4, 3, 3)}
    run, graph, report = quantized(model, "fx16", [inputs])
    assert [x["name"] for x in report["left_in_float"]] == ["det"] and float_ops(graph) > 0
    assert snr_db(reference(model, inputs)[0], run(inputs)) > 60


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int4"}, "not a precision"),
        ({"quantize": "float"}, "not a quantized format"),
        ({"calibration": None}, "needs calibration samples"),
        ({"calibration_method": "minmax"}, "Did you mean 'min-max'"),
        ({"precisions": {"secnd": "fx16"}}, "Did you mean 'second'"),
        ({"precisions": {"second": "int16"}}, "not a precision"),
        ({"precisions": ["second"]}, "must be a dict"),
        ({"min_snr_db": float("nan")}, "error budget"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(tw.TilewrightError, match=message):
        tw.compile(network(), **{"quantize": "int8", "calibration": SAMPLES, **options})


def test_weights_with_nan_are_refused():
    with pytest.raises(tw.TilewrightError, match="gives NaN in 'y'"):
        tw.compile(network(np.full((32, 32), np.nan, np.float32)), quantize="int8", calibration=SAMPLES)


def test_the_manuals_example_runs(monkeypatch):
    monkeypatch.chdir(DIGITS.parents[1])
    (example,) = re.findall(r"```python\n(.*?)```", Path("docs/quantization.md").read_text(), re.DOTALL)
    exec(example, names := {})
    assert names["model"].report["quantization"]["outputs"][0]["snr_db"] > 25
