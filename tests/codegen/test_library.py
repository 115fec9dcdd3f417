"""The compute library against NumPy, in vector code and in scalar code, with both families of compiler."""

import shutil

import numpy as np
import pytest

from tests.harness import build, run_guarded
from tests.layers import Net
from tilewright.core.dtypes import DType, convert
from tilewright.core.functions import FUNCTIONS

ways = pytest.mark.parametrize(("target", "cxx"), [("host", None), ("generic", None), ("host", "g++")])

RELATIVE = {"exp": 2e-7, "tanh": 3e-7, "erf": 3e-7, "sigmoid": 3e-7, "silu": 3e-7}
SCALED_ABSOLUTE = {"gelu": 5e-7, "gelu_tanh": 5e-7, "hard_swish": 2e-7}


def computed(net, results, arrays, target, cxx):
    if cxx and not shutil.which(cxx):
        pytest.skip(f"{cxx} is not installed")
    model = build(net.graph(net.inputs, results), target, cxx=cxx)
    return list(run_guarded(model, {value.name: x for value, x in zip(net.inputs, arrays, strict=True)}).values())


@ways
def test_activations_keep_their_stated_error_bounds(target, cxx):
    magnitudes = np.concatenate([np.linspace(0, 10, 100_001), np.geomspace(1e-30, 80, 50_000)])
    x = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    net, names = Net(), [*RELATIVE, *SCALED_ABSOLUTE]
    value = net.input(x.size)
    for name, actual in zip(
        names, computed(net, [net.apply(name, value) for name in names], [x], target, cxx), strict=True
    ):
        with np.errstate(over="ignore"):
            exact = FUNCTIONS[name].evaluate(x)
        allowed = (
            RELATIVE[name] * np.abs(exact) if name in RELATIVE else SCALED_ABSOLUTE[name] * np.maximum(1, np.abs(x))
        )
        assert (np.abs(actual - exact) <= allowed).all(), name


@ways
def test_activations_at_the_ends_of_the_range(target, cxx):
    x = np.array([np.nan, np.inf, -np.inf, 3e38, -3e38, 89, -200, 0.0], np.float32)
    net, names = Net(), [*RELATIVE, "gelu"]
    value = net.input(x.size)
    for name, actual in zip(
        names, computed(net, [net.apply(name, value) for name in names], [x], target, cxx), strict=True
    ):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(actual, FUNCTIONS[name].evaluate(x).astype(np.float32), rtol=1e-6, err_msg=name)


@ways
@pytest.mark.parametrize("dtype", [DType.I8, DType.U16, DType.I32, DType.I64], ids=str)
def test_integer_arithmetic_is_defined_for_every_input(dtype, target, cxx):
    edges = np.array(
        [dtype.lowest, dtype.highest, 0, 1, 2, 7, dtype.bits - 1, dtype.bits, *[-1, -7] * dtype.is_signed], dtype.numpy
    )
    a, b = (x.ravel() for x in np.meshgrid(edges, edges))
    net, names = Net(), ["add", "mul", "div", "floor_div", "mod", "fmod", "pow", "shift_left", "shift_right", "min"]
    left, right = net.input(a.size, dtype=dtype), net.input(b.size, dtype=dtype)
    results = computed(net, [net.apply(name, left, right) for name in names], [a, b], target, cxx)
    for name, actual in zip(names, results, strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(actual, FUNCTIONS[name].evaluate(a, b), err_msg=name)


@ways
def test_conversions_from_float_saturate_and_round_as_the_evaluator_does(target, cxx):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        ties = (halves[:-1].astype(np.float32) + halves[1:]) / 2
        x = np.concatenate([ties, np.float32([2**31, -(2**31), 2**63, -3e38, 255.9, -0.9, 65519.9, 65520])])
    net = Net()
    wide, narrow = net.input(x.size), net.input(halves.size, dtype=DType.F16)
    types = [DType.F16, DType.I8, DType.U8, DType.I32, DType.U32, DType.I64, DType.BOOL]
    *results, widened = computed(
        net, [*(net.cast(wide, t) for t in types), net.cast(narrow, DType.F32)], [x, halves], target, cxx
    )
    np.testing.assert_array_equal(widened, convert(halves, DType.F32))
    for dtype, actual in zip(types, results, strict=True):
        np.testing.assert_array_equal(actual, convert(x, dtype), err_msg=str(dtype))


@ways
def test_nan_wins_minimum_and_maximum(target, cxx):
    x = np.ones((37, 37), np.float32)
    np.fill_diagonal(x[:-1], np.nan)
    net = Net()
    value = net.input(*x.shape)
    reduced = [net.reduce(how, value, [axis], keep=False) for how in ("min", "max") for axis in (0, 1)]
    for actual in computed(net, reduced, [x], target, cxx):
        np.testing.assert_array_equal(actual, [np.nan] * 36 + [1])
