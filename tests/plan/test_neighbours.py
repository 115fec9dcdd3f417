"""Work that moves between neighbouring layers gives the same results in fewer passes."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontend.onnx.models import floats, onnx_runtime, parse
from tests.harness import assert_close, run_guarded
from tests.layers import host_with

AVX2 = host_with(like="x86-64-v3")


def layers_of(text, x, threads=1, **weights):
    source = parse(text, **weights)
    model = tw.compile(source, AVX2, inputs={"x": x}, threads=threads)
    for actual, expected in zip(
        run_guarded(model, {"x": x}).values(), onnx_runtime(source).run(None, {"x": x}), strict=True
    ):
        assert_close(actual, expected)
    return [layer["description"] for layer in model.report["layers"]]


def passes_over(layers, shape):
    return sum(shape in layer.split("->")[1] for layer in layers)


@pytest.mark.parametrize(("batch", "stored"), [(1, 1), (2, 2)])
def test_a_gate_scales_the_weights_of_one_image(batch, stored):
    text = f"""(float[{batch}, 3, 13, 14] x) => (float[{batch}, 20, 13, 14] y) {{
        a = Conv(x, u)  mean = GlobalAveragePool(a)  gate = Sigmoid(mean)  gated = Mul(gate, a)  y = Conv(gated, v)
    }}"""
    layers = layers_of(text, floats(batch, 3, 13, 14), u=floats(24, 3, 1, 1), v=floats(20, 24, 1, 1))
    assert passes_over(layers, "x24x13x14") == stored and not any(x.startswith("copy: 20") for x in layers)


def test_narrow_convolutions_of_one_input_are_one():
    text = """(float[1, 32, 9, 9] x) => (float[1, 4, 9, 9] box, float[1, 1, 9, 9] score, float[1, 4, 7, 7] other) {
        box = Conv<pads = [1, 1, 1, 1]>(x, u, bias)  logit = Conv<pads = [1, 1, 1, 1]>(x, v)  score = Sigmoid(logit)
        other = Conv(x, u)
    }"""
    layers = layers_of(text, floats(1, 32, 9, 9), u=floats(4, 32, 3, 3), v=floats(1, 32, 3, 3), bias=floats(4))
    assert sum(x.startswith("convolution") for x in layers) == 2 and passes_over(layers, "1x5x9x9") == 1


def test_narrow_products_of_one_input_are_one():
    text = "(float[7, 64] x) => (float[7, 3] a, float[7, 5] b) { a = MatMul(x, u)  b = MatMul(x, v) }"
    layers = layers_of(text, floats(7, 64), u=floats(64, 3), v=floats(64, 5))
    assert sum(x.startswith("product") for x in layers) == 1


@pytest.mark.parametrize(("kernel", "threads"), [(3, 1), (5, 2)])
def test_a_convolution_reads_an_enlarged_image_from_the_small_one(kernel, threads):
    text = f"""(float[1, 3, 7, 6] x) => (float[1, 16, 14, 18] y) {{
        a = Conv(x, u)  large = Resize(a, , scales)  y = Conv<pads = {[kernel // 2] * 4}>(large, v)
    }}"""
    weights = {"u": floats(24, 3, 1, 1), "v": floats(16, 24, kernel, kernel), "scales": np.float32([1, 1, 2, 3])}
    assert passes_over(layers_of(text, floats(1, 3, 7, 6), threads, **weights), "1x24x14x18") == 0


@pytest.mark.parametrize("mode", ["reflect", "edge"])
def test_an_image_is_written_within_its_border(mode):
    text = f"""(float[1, 3, 7, 6] x) => (float[1, 16, 7, 6] y) {{
        a = Conv(x, u)  wide = Pad<mode = "{mode}">(a, pads)  y = Conv(wide, v)
    }}"""
    weights = {"u": floats(24, 3, 1, 1), "v": floats(16, 24, 3, 3), "pads": np.array([0, 0, 1, 1] * 2)}
    copies = [x.split("->")[0] for x in layers_of(text, floats(1, 3, 7, 6), **weights) if x.startswith("concat")]
    assert len(copies) == 2 and not any("x7x6" in x or "x9x6" in x for x in copies)
