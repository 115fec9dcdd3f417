"""Rewrites and decompositions keep each element of a result, also near the ends of a type's range."""

import math

import numpy as np
import pytest

from tests.frontend.onnx.models import parse
from tests.frontend.onnx.node_cases import run_together
from tilewright.frontend.onnx.importer import import_model

F16, F32, F64 = np.float16, np.float32, np.float64
ROOT_TWO = float(F32(2**0.5))
EXPONENTS = F32([-80, -87, -87.5, -90, -95, -103, -105, -200, 0])

CASES = {
    "log of softmax": ("p = Softmax(x) y = Log(p)", F32([0, -90]), {}, [0, -90]),
    "log of exp": ("p = Exp(x) y = Log(p)", F32([-90] * 9), {}, [-90] * 9),
    "log of sigmoid": ("p = Sigmoid(x) y = Log(p)", F32([-90] * 9), {}, [-90] * 9),
    "subnormal powers": ("y = Exp(x)", EXPONENTS, {}, np.exp(F64(EXPONENTS)).astype(F32)),
    "log of softplus": ("p = Softplus(x) y = Log(p)", F32([-90]), {}, [-90]),
    "float16 over a small power of two": ("y = Div(x, c)", F16([0, 2**-10]), {"c": F16(2**-20)}, [0, 1024]),
    "weights that would underflow": (
        "p = MatMul(x, w) y = Mul(p, c)",
        F32([[1e30, 1]]),
        {"w": F32([[1e-30], [0]]), "c": F32(1e-20)},
        [[1e-20]],
    ),
    "a scale that would underflow": (
        "p = MatMul(x, w) q = Mul(p, c) y = Mul(q, c)",
        F32([[1e10, 0]]),
        {"w": F32([[1e20], [1e20]]), "c": F32(1e-25)},
        [[1e-20]],
    ),
    "rounding by a shift": (
        "p = MatMul(x, w) q = Add(p, c) y = Sub(q, c)",
        F32([[1.25, 1]]),
        {"w": F32([[1], [1]]), "c": F32(12582912)},
        [[2]],
    ),
    "an input close to a large mean": (
        "y = BatchNormalization<epsilon = 0.0>(x, one, zero, mean, variance)",
        F32([[1e6 + 0.5], [1e6]]),
        {"one": F32([1]), "zero": F32([0]), "mean": F32([1e6]), "variance": F32([9])},
        [[0.5 / 3], [0]],
    ),
    "large queries and keys that are scaled first": (
        "q = Mul(x, c) t = Transpose(x) k = Mul(t, c) s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v)",
        F32([[2e19, 0], [0, 2e19]]),
        {"c": F32(0.35), "v": F32([[1, 2], [3, 4]])},
        [[1, 2], [3, 4]],
    ),
    "a masked row beside large values": (
        """t = Transpose(x) s = MatMul(x, t) m = Add(s, mask) p = Softmax(m) n = IsNaN(p) g = Where(n, zero, p)
        y = MatMul(g, v)""",
        F32([[1, 0], [0, 1]]),
        {"mask": F32([[0, -np.inf], [-np.inf, -np.inf]]), "zero": F32(0), "v": F32([[3e38, 1], [3e38, 1]])},
        [[3e38, 1], [0, 0]],
    ),
    "factors of an activation": (
        "g = Sigmoid(x) s = Mul(x, g) t = Mul(s, c) y = Mul(t, c)",
        F32([2e-30, 0]),
        {"c": F32(1e25)},
        [1e20, 0],
    ),
    "float64 with a float32 constant": (
        "d = Div(x, root) e = Erf(d) g = Add(e, one) p = Mul(x, g) y = Mul(p, half)",
        F64([-2]),
        {"root": F64(ROOT_TWO), "one": F64(1), "half": F64(0.5)},
        [-(1 + math.erf(-2 / ROOT_TWO))],
    ),
    "local response of a large value": (
        "y = LRN<size = 1, alpha = 1.0>(x)",
        F32([[[[1e16]]]]),
        {},
        [[[[1e-8]]]],
    ),
    "a float16 product that is scaled down": (
        "y = Gemm<alpha = 0.0625>(x, w, c)",
        np.full((4, 2), 256, F16),
        {"w": np.full((2, 16), 256, F16), "c": F16([8])},
        np.full((4, 16), 8200),
    ),
    "a float16 sum within Einsum": (
        'y = Einsum<equation = "i,j->j">(x, w)',
        F16([60000, 60000]),
        {"w": F16([0.25])},
        [30000],
    ),
}


@pytest.fixture(scope="module")
def results():
    runs = []
    for text, x, weights, _ in CASES.values():
        kind = {2: "float16", 4: "float", 8: "double"}[x.itemsize]
        model = parse(f"({kind}{list(x.shape)} x) => (y) {{ {text} }}", **weights)
        runs.append((import_model(model), {"x": x}))
    return dict(zip(CASES, run_together(runs), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_each_element_is_that_of_the_formula(results, name):
    (actual,) = results[name]
    np.testing.assert_allclose(actual, CASES[name][3], rtol=1e-13 if actual.dtype == F64 else 2e-6, atol=2e-45)
