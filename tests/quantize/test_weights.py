"""Matrices that are stored in 4, 8 or 16 bits."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.decoder import DIMS, advance, decoder, expected_logits, feed
from tests.devices import on
from tests.frontend.onnx.models import floats, one_node, onnx_runtime, parse
from tests.harness import assert_close, run_guarded

LEAST_SNR = {"f16": 70, "bf16": 52, "int8": 46, "int4": 21}
BITS = {"f16": 16, "bf16": 16, "int8": 8.75, "int4": 4.75}


def integers(low, high, *shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def product(weights, rows="rows"):
    depth, width = weights.shape
    return parse(f"(float[{rows}, {depth}] x) => (float[{rows}, {width}] y) {{ y = MatMul(x, w) }}", w=weights)


def contributed(op_type, inputs, constants, **attributes):
    model, arrays = one_node(op_type, inputs, constants, domain="com.microsoft", **attributes)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model, arrays


def assert_agrees_and_is_small(source, inputs, most_bytes):
    model = tw.compile(source, inputs=inputs)
    assert_close(*run_guarded(model, inputs).values(), *onnx_runtime(source).run(None, inputs))
    assert model.report["weights_bytes"] <= most_bytes


@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize("weights", BITS)
def test_a_compressed_product_computes_with_the_weights_that_it_reports(weights, rows):
    matrix, x = floats(96, 80), floats(rows, 96)
    model = tw.compile(product(matrix, rows), weights=weights)
    y = run_guarded(model, {"x": x})["y"]
    assert_close(y, model.evaluate({"x": x})["y"], 1e-5)
    snr = 10 * np.log10(np.square(x @ matrix).sum() / np.square(y - x @ matrix).sum())
    (layer,) = model.report["quantization"]["layers"]
    assert layer["snr_db"] >= LEAST_SNR[weights] and abs(snr - layer["snr_db"]) < 2
    # The last panel is padded, to 32 columns at most. A product of one row also has a factor for each of its inputs.
    assert model.report["weights_bytes"] <= 96 * 96 * BITS[weights] / 8 + 256 + (96 * 4 if rows == 1 else 0)


@on("aarch64", "cortex-m4")
def test_packed_weights_on_other_processors(target):
    model, x = tw.compile(product(floats(64, 37), 2), target, weights="int4"), {"x": floats(2, 64)}
    assert_close(model.run(x)["y"], model.evaluate(x)["y"], 1e-5)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_float32_that_16_bits_hold_is_stored_in_them(dtype):
    matrix = floats(256, 288).astype(dtype).astype(np.float32)
    assert_agrees_and_is_small(product(matrix, 3), {"x": floats(3, 256)}, 2 * matrix.size + 256)


@pytest.mark.parametrize(
    ("bits", "depth", "has_zeros", "rows"), [(4, 96, True, 1), (4, 80, False, 9), (8, 64, True, 2)]
)
def test_matmul_n_bits(bits, depth, has_zeros, rows):
    width, blocks = 64, -(-depth // 32)
    q = integers(0, 256, width, blocks, 4 * bits)
    zeros = [integers(0, 256, width, -(-blocks * bits // 8))] if has_zeros else []
    operands = [floats(rows, depth), q, floats(width, blocks), *zeros]
    attributes = {"K": depth, "N": width, "bits": bits, "block_size": 32}
    source, inputs = contributed("MatMulNBits", operands, range(1, len(operands)), **attributes)
    assert_agrees_and_is_small(source, inputs, 1.5 * q.size)


def test_gather_block_quantized():
    q, indices = integers(0, 256, 50, 32), np.array([[3, 49, -2]])
    source, inputs = contributed("GatherBlockQuantized", [q, indices, floats(50, 2)], [0, 2], block_size=32)
    assert_agrees_and_is_small(source, inputs, 1.5 * q.size)


@pytest.mark.parametrize(
    ("dtype", "attributes", "scales", "bits"),
    [(ml_dtypes.int4, "axis = 0, block_size = 32", (2, 96), 4), (np.int8, "axis = 1", (96,), 8)],
)
def test_dequantized_weights_stay_small(dtype, attributes, scales, bits):
    text = f"(float[2, 64] x) => (float[2, 96] y) {{ w = DequantizeLinear<{attributes}>(q, s) y = MatMul(x, w) }}"
    source = parse(text, q=integers(-8, 8, 64, 96, dtype=dtype), s=floats(*scales))
    assert_agrees_and_is_small(source, {"x": floats(2, 64)}, 1.5 * 64 * 96 * bits / 8)


def test_a_prompt_and_single_steps_share_the_packed_weights():
    model, tokens = tw.compile(decoder(), state="auto", dims=DIMS, weights="int8"), list(range(30, 39))
    session = model.session()
    logits = np.concatenate([advance(session, tokens[:7]), advance(session, tokens[7:8]), advance(session, tokens[8:])])
    assert_close(logits, model.evaluate(feed(tokens))["logits"][0])
    assert_close(logits, expected_logits(tokens), 0.02)
    matrices = [x for x in decoder().graph.initializer if x.name.endswith("_weight") or x.name == "table"]
    assert model.report["weights_bytes"] < 1.2 * sum(np.prod(x.dims) for x in matrices)


def test_a_model_without_matrices_is_an_error():
    with pytest.raises(tw.TilewrightError, match="no float32 matrix"):
        tw.compile(product(floats(4, 4), 1), weights="int8")


def rounded_rows(x):
    blocks = x.reshape(-1, 32).astype(np.float64)
    step = np.abs(blocks).max(1, keepdims=True) / 127
    return (np.rint(blocks / np.where(step, step, 1)) * step).reshape(x.shape)


@pytest.mark.parametrize("target", ["host", "generic"])
@pytest.mark.parametrize(("bits", "block", "rows"), [(4, 32, 1), (4, 64, 11), (8, 32, 7)])
def test_a_file_that_asks_for_8_bit_activations_gets_them(bits, block, rows, target):
    depth, width, x = 128, 40, floats(rows, 128)
    q = integers(0, 256, width, depth // block, block * bits // 8)
    # The largest sums that a block can have, and a block without a scale.
    q[0], q[1], x[0, :32], x[0, 32:64], x[0, 64:96] = 255, 0, 3, -3, 0
    operands, attributes = [x, q, floats(width, depth // block)], {"K": depth, "N": width, "bits": bits}
    source, inputs = contributed("MatMulNBits", operands, [1, 2], block_size=block, accuracy_level=4, **attributes)
    in_float = contributed("MatMulNBits", operands, [1, 2], block_size=block, **attributes)[0]
    (name,) = inputs
    (expected,) = onnx_runtime(in_float).run(None, {name: rounded_rows(x).astype(np.float32)})
    model = tw.compile(source, target, inputs=inputs)
    assert_close(*run_guarded(model, inputs).values(), expected, 2e-5)
    assert_close(*model.evaluate(inputs).values(), expected, 2e-5)
    assert ("byte_products.h" in model.project.source.text) == (target == "host")


@on("aarch64")
@pytest.mark.parametrize("weights", ["int4", "int8"])
def test_rounded_activations_on_other_processors(target, weights):
    model, x = tw.compile(product(floats(64, 37), 5), target, weights=weights, quantize="int8"), {"x": floats(5, 64)}
    assert_close(model.run(x)["y"], model.evaluate(x)["y"], 1e-5)


def test_a_rounded_row_that_is_not_finite_spoils_only_its_own_results():
    model, x = tw.compile(product(floats(64, 48), 3), weights="int4", quantize="int8"), floats(3, 64)
    x[0, 5], x[1, 40] = np.nan, np.inf
    assert np.isfinite(model.run({"x": x})["y"]).sum(1).tolist() == [0, 0, 48]


def test_a_decoder_with_rounded_activations_stores_its_tied_table_once():
    model = tw.compile(decoder(), state="auto", dims=DIMS, weights="int8", quantize="int8")
    session, tokens = model.session(), list(range(30, 38))
    logits = np.concatenate([advance(session, tokens[:7]), advance(session, tokens[7:])])
    assert_close(logits, expected_logits(tokens), 0.03)
    matrices = [x for x in decoder().graph.initializer if x.name.endswith("_weight") or x.name == "table"]
    assert model.report["weights_bytes"] < 1.2 * sum(np.prod(x.dims) for x in matrices)


def test_only_integer_weights_go_with_rounded_activations():
    with pytest.raises(tw.TilewrightError, match="only with int8 or int4"):
        tw.compile(product(floats(64, 64), 1), weights="f16", quantize="int8")
