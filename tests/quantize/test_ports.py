"""Integer inputs and outputs, and the scales and zero points that the header gives for them."""

from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.harness import build

DIGITS = Path(__file__).parents[2] / "examples" / "digits"


def test_the_header_has_the_grids_of_a_model_with_integer_ports():
    model = build(
        """<ir_version: 10, opset_import: ["": 21]>
        net (uint8[2,3] x, int8[6] plain) => (int8[6] y, int8[6] same)
        <float a = {0.25}, uint8 za = {130}, float b = {0.001}, int8 zb = {-7}, int64[1] flat = {6}> {
            row = Reshape (x, flat)
            real = DequantizeLinear (row, a, za)
            y = QuantizeLinear (real, b, zb)
            same = Neg (plain)
        }""",
        name="model",
    )
    lines = [line.split()[1:3] for line in model.project.files["model.h"].decode().splitlines()]
    grids = {line[0]: line[1] for line in lines if line[1:] and line[0].endswith(("_SCALE", "_ZERO_POINT"))}
    assert grids == {
        "MODEL_INPUT_0_SCALE": "0.25f",
        "MODEL_INPUT_0_ZERO_POINT": "130",
        "MODEL_OUTPUT_0_SCALE": "0.001f",
        "MODEL_OUTPUT_0_ZERO_POINT": "(-7)",
    }


@pytest.mark.parametrize(
    ("precision", "dtype"), [("int8", "int8"), pytest.param("fx16", "int16", marks=pytest.mark.tools)]
)
def test_quantization_can_leave_integer_inputs_and_outputs(precision, dtype):
    path, samples = DIGITS / "digits.onnx", DIGITS / "samples.npz"
    model = tw.compile(path, quantize=precision, calibration=samples, integer_io=True)
    (given,), (result,) = model.report["inputs"], model.report["outputs"]
    assert (given["dtype"], result["dtype"], model.report["float_ops"]) == (dtype, dtype, 0)
    image, limits = np.load(samples)["image"][:1], np.iinfo(dtype)
    steps = np.clip(np.rint(image / given["scale"]) + given["zero_point"], limits.min, limits.max).astype(dtype)
    values = (model.evaluate({"image": steps})["probabilities"].astype(int) - result["zero_point"]) * result["scale"]
    np.testing.assert_allclose(values, tw.compile(path).evaluate({"image": image})["probabilities"], atol=0.02)
