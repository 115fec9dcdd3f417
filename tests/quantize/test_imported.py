"""Models that arrive quantized: they become integer code, within one step of ONNX's reference."""

import json

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.harness import build, run_guarded
from tests.quantize.models import (
    RandomQdq,
    cut_at_quantizers,
    normal,
    onnx_runtime,
    optimized,
    parse,
    reference,
    steps_apart,
)
from tests.quantize.soundness import evaluate_soundly, recorded_terms
from tilewright.core.dtypes import DType
from tilewright.graph.evaluator import evaluate
from tilewright.graph.ops.reductions import Contract
from tilewright.graph.ops.windows import Conv
from tilewright.pipeline import optimize
from tilewright.quantize.passes import float_ops, lower_quantized

TINY = ["resnet8_int8", "kws_dscnn_int8", "vww_mobilenet_int8", "ad_autoencoder_int8"]


def int8s(seed, *shape):
    return np.random.default_rng(seed).integers(-128, 128, shape, np.int8)


def lowered(model):
    return optimize(lower_quantized(optimized(model)))


def kernels(graph):
    return [tuple(x.dtype for x in node.inputs) for node in graph.nodes if isinstance(node.op, Conv | Contract)]


def assert_layers_within_one_step(model, inputs):
    cut, feeds, expected = cut_at_quantizers(model, inputs)
    with recorded_terms() as terms:
        graph = lower_quantized(optimized(cut))
    assert float_ops(graph) == 0
    results = evaluate_soundly(graph, [feeds[x.name] for x in graph.inputs], terms)
    for (name, wanted), result in zip(expected.items(), results, strict=True):
        assert steps_apart(wanted, result) <= 1, name
    return np.mean(np.concatenate([(a != b).reshape(-1) for a, b in zip(expected.values(), results, strict=True)]))


def run_as_simulated(model, inputs, **options):
    compiled = build(model, inputs=inputs, **options)
    results = run_guarded(compiled, inputs)
    for name, simulated in compiled.evaluate(inputs).items():
        np.testing.assert_array_equal(results[name], simulated, strict=True)
    return compiled, list(results.values())


def tiny_model(data, name):
    model = onnx.load(data / "models" / f"{name}.onnx")
    (source,) = model.graph.input
    return model, {source.name: int8s(0, 1, *(d.dim_value for d in source.type.tensor_type.shape.dim[1:]))}


@pytest.mark.parametrize("name", TINY)
def test_tiny_models_compile_to_the_simulators_bits_without_floats(data, name):
    compiled, _ = run_as_simulated(*tiny_model(data, name))
    assert compiled.report["float_ops"] == 0


@pytest.mark.parametrize("name", TINY)
def test_each_layer_of_the_tiny_models_is_within_one_step(data, name):
    model, inputs = tiny_model(data, name)
    model.opset_import[0].version = 21  # The reference has no older DequantizeLinear.
    assert assert_layers_within_one_step(model, inputs) < 0.002


@pytest.mark.parametrize("seed", range(60))
def test_each_layer_of_a_random_model_is_within_one_step(seed):
    case = RandomQdq(seed)
    assert_layers_within_one_step(case.model(), case.inputs)


@pytest.mark.parametrize("seed", range(4, 12))
def test_random_models_compile_to_the_simulators_bits(seed):
    case = RandomQdq(seed)
    compiled, _ = run_as_simulated(case.model(), case.inputs, target=("host", "generic")[seed % 4 == 3])
    assert compiled.report["float_ops"] == 0


CONVOLUTION = """(int8[1,2,4,4] x) => (int8[1,3,4,4] y)
<float xs = {0.05}, int8 xz = {-70}, float ys = {0.06}, int8 yz = {3}> {
    real = DequantizeLinear(x, xs, xz)
    kernel = DequantizeLinear<axis = 0>(w, ws)
    sum = Conv<pads = [1, 1, 1, 1]>(real, kernel, bias)
    y = QuantizeLinear(sum, ys, yz)
}"""


def test_a_bias_of_5_survives_a_weight_scale_of_1e_minus_9():
    model = parse(CONVOLUTION, w=int8s(1, 3, 2, 3, 3), ws=np.float32([1e-9, 1e-9, 2e-3]), bias=np.float32([5, -5, 5]))
    inputs = {"x": int8s(2, 1, 2, 4, 4)}
    compiled, (y,) = run_as_simulated(model, inputs)
    assert compiled.report["float_ops"] == 0
    assert (y[0, 0] == 86).all() and (y[0, 1] == -80).all()
    assert steps_apart(y, reference(model, inputs)[0]) <= 1


def test_a_convolution_pads_with_the_zero_point():
    model = parse(CONVOLUTION, w=int8s(1, 3, 2, 3, 3), ws=np.float32([2e-3] * 3), bias=np.float32([0, 0, 0]))
    _, (y,) = run_as_simulated(model, {"x": np.full((1, 2, 4, 4), -70, np.int8)})
    assert (y == 3).all()


def max_pool(scale, dtype="int8", zero_point=5):
    return parse(f"""({dtype}[1,1,4,4] x) => ({dtype}[1,1,4,4] y)
    <float s = {{{scale}}}, {dtype} z = {{{zero_point}}}> {{
        real = DequantizeLinear(x, s, z)
        pooled = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(real)
        y = QuantizeLinear(pooled, s, z)
    }}""")


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_max_pool_pads_with_the_lowest_value(dtype):
    x = np.full((1, 1, 4, 4), np.iinfo(dtype).min, dtype)
    _, (y,) = run_as_simulated(max_pool(0.1, dtype), {"x": x})
    np.testing.assert_array_equal(y, x)


def test_a_negative_scale_around_max_pool_gives_the_least_integer():
    x = int8s(3, 1, 1, 4, 4)
    compiled, (y,) = run_as_simulated(max_pool(-0.1), {"x": x})
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x[0, 0], 1, constant_values=127), (3, 3))
    np.testing.assert_array_equal(y[0, 0], windows.min((2, 3)))
    assert compiled.report["float_ops"] == 0


def test_a_sum_that_could_overflow_is_widened():
    model = parse(
        """(int8[1,140000] x) => (int8[1,2] y) <float s = {1}, float ys = {2e7}, int8 z = {0}> {
            a = DequantizeLinear(x, s)
            b = DequantizeLinear(w, s)
            sum = MatMul(a, b)
            y = QuantizeLinear(sum, ys, z)
        }""",
        w=np.full((140000, 2), -128, np.int8),
    )
    _, (y,) = run_as_simulated(model, {"x": np.full((1, 140000), -128, np.int8)})
    assert y.tolist() == [[115, 115]]


def test_an_island_that_fixed_point_cannot_follow_stays_in_float():
    model = parse("""(int8[64,8] x) => (int8[64,8] y)
    <float s = {0.3}, float ys = {0.3}, int8 z = {0}, int64[1] axes = {1}> {
        real = DequantizeLinear(x, s, z)
        powers = Exp(real)
        total = ReduceSum(powers, axes)
        grown = Add(powers, total)
        logarithm = Log(grown)
        y = QuantizeLinear(logarithm, ys, z)
    }""")
    graph, x = lowered(model), int8s(4, 64, 8)
    assert float_ops(graph) > 0
    assert steps_apart(evaluate(graph, [x])[0], reference(model, {"x": x})[0]) <= 1


def test_quantized_weights_of_a_float_model_are_folded(data):
    graph = lowered(onnx.load(data / "models" / "kws_dscnn.onnx"))
    assert set(kernels(graph)) == {(DType.F32, DType.F32)}
    assert all(any(x.constant is None for x in node.inputs) for node in graph.nodes)


@pytest.mark.parametrize(("operand", "tolerance"), [("rounded", 0.1), ("x", 0.001)])
def test_validate_allows_for_rounding_only_if_the_model_rounds_its_activations(cli, tmp_path, operand, tolerance):
    text = f"""(float[3,16] x) => (float[3,5] y) <float s = {{0.03}}, int8 z = {{5}}> {{
        q = QuantizeLinear(x, s, z)
        rounded = DequantizeLinear(q, s, z)
        b = DequantizeLinear(w, s)
        y = MatMul({operand}, b)
    }}"""
    onnx.save(parse(text, w=int8s(5, 16, 5)), tmp_path / "model.onnx")
    status, output, _ = cli("validate", tmp_path / "model.onnx", "--json")
    assert status == 0 and json.loads(output)["tolerance"] == tolerance


def test_a_product_with_a_float_result_is_still_an_integer_kernel():
    model = parse(
        """(float[3,16] x) => (float[3,5] y) <float s = {0.03}, uint8 z = {120}> {
            q = QuantizeLinear(x, s, z)
            a = DequantizeLinear(q, s, z)
            b = DequantizeLinear(w, s)
            y = Gemm<transB = 1, alpha = 0.5>(a, b, bias)
        }""",
        w=int8s(5, 5, 16),
        bias=normal(6, 5),
    )
    graph, x = lowered(model), normal(7, 3, 16)
    assert kernels(graph) == [(DType.I8, DType.I8)]
    np.testing.assert_allclose(evaluate(graph, [x])[0], reference(model, {"x": x})[0], atol=1e-5)


def test_blocked_weights_run_as_integers():
    model = parse(
        """(int8[3,32] x) => (int8[3,4] y) <float s = {0.03}, float ys = {0.2}, int8 z = {1}> {
            a = DequantizeLinear(x, s, z)
            b = DequantizeLinear<axis = 0, block_size = 8>(w, ws)
            sum = MatMul(a, b)
            y = QuantizeLinear(sum, ys, z)
        }""",
        w=int8s(8, 32, 4),
        ws=np.abs(normal(9, 4, 4, scale=0.01)),
    )
    assert_layers_within_one_step(model, {"x": int8s(10, 3, 32)})


@pytest.mark.parametrize("weight_type", [np.int8, np.uint8])
def test_dynamic_quantization_multiplies_int8(weight_type):
    model = parse(
        """(float[2,5,24] x) => (int32[2,5,7] sum, float scale) {
            q, scale, zero = DynamicQuantizeLinear(x)
            sum = MatMulInteger(q, w, zero, wz)
        }""",
        w=int8s(11, 24, 7).view(weight_type),
        wz=int8s(12, 7).view(weight_type),
    )
    inputs = {"x": normal(13, 2, 5, 24)}
    assert set(kernels(lowered(model))) == {(DType.I8, DType.I8)}
    _, results = run_as_simulated(model, inputs, float_mode="exact")
    for result, wanted in zip(results, reference(model, inputs), strict=True):
        np.testing.assert_array_equal(result, wanted)


def test_conv_integer_pads_with_a_zero_point_that_is_an_input():
    model = parse("""(uint8[1,4,5,5] x, uint8[6,2,3,3] w, uint8 xz, uint8 wz) => (int32[1,6,5,4] y) {
        y = ConvInteger<group = 2, pads = [1, 0, 1, 1]>(x, w, xz, wz)
    }""")
    arrays = int8s(14, 1, 4, 5, 5), int8s(15, 6, 2, 3, 3), np.array(77, np.int8), np.array(-9, np.int8)
    inputs = {name: x.view(np.uint8) for name, x in zip(("x", "w", "xz", "wz"), arrays, strict=True)}
    np.testing.assert_array_equal(run_as_simulated(model, inputs)[1][0], onnx_runtime(model, inputs)[0])


def test_onnx_runtimes_qlinear_form_runs_as_integers(tmp_path):
    from onnxruntime import quantization

    model = parse(
        """(float[1,4,6,6] x) => (float[1,5] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, kernel, bias)
            b = LeakyRelu<alpha = 0.1>(a)
            c = Add(b, x)
            d = Sigmoid(c)
            e = Mul(c, d)
            f = Concat<axis = 1>(e, b)
            g = AveragePool<kernel_shape = [2, 2]>(f)
            h = GlobalAveragePool(g)
            i = Flatten(h)
            j = Gemm<transB = 1>(i, dense, shift)
            k = MatMul(j, last)
            y = Softmax(k)
        }""",
        opset=17,
        kernel=normal(1, 4, 4, 3, 3, scale=0.3),
        bias=normal(2, 4),
        dense=normal(3, 6, 8, scale=0.3),
        shift=normal(4, 6, scale=0.3),
        last=normal(5, 6, 5, scale=0.3),
    )
    samples = iter([{"x": normal(seed, 1, 4, 6, 6)} for seed in range(8)])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    # Unsigned weights keep ONNX Runtime's own sums from saturating.
    types = dict.fromkeys(("activation_type", "weight_type"), quantization.QuantType.QUInt8)
    quantization.quantize_static(model, tmp_path / "q.onnx", Reader(), quantization.QuantFormat.QOperator, **types)
    quantized, inputs = onnx.load(tmp_path / "q.onnx"), {"x": normal(0, 1, 4, 6, 6)}
    assert {"QLinearConv", "QLinearMatMul", "QLinearAdd", "QGemm", "QLinearSoftmax"} <= {
        x.op_type for x in quantized.graph.node
    }
    compiled, (y,) = run_as_simulated(quantized, inputs)
    assert compiled.report["float_ops"] == 0
    np.testing.assert_allclose(y, onnx_runtime(quantized, inputs)[0], atol=2 / 256)


@pytest.mark.parametrize(
    ("scale", "message"), [(np.float32(0), "zero"), (np.float32("nan"), "NaN"), (np.float32([1, 2]), "each of the 3")]
)
def test_a_bad_scale_is_refused_at_its_node(scale, message):
    model = parse("(float[2,3] x) => (uint8[2,3] y) { [quantizer] y = QuantizeLinear(x, s) }", s=scale)
    with pytest.raises(tw.TilewrightError, match=f"quantizer.*{message}"):
        tw.compile(model)
