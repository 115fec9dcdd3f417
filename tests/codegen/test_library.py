"""The compute library against NumPy, in vector code and in scalar code, with both families of compiler."""

import shutil
import subprocess

import numpy as np
import pytest

from tests.harness import build, run_guarded, source_of
from tests.layers import Net
from tilewright.codegen.project import library_headers
from tilewright.core.dtypes import DType, convert
from tilewright.core.functions import FUNCTIONS
from tilewright.graph.ops.selection import Rank
from tilewright.toolchain.files import write_files

ways = pytest.mark.parametrize(("target", "cxx"), [("host", None), ("generic", None), ("host", "g++")])

RELATIVE = {"exp": 2e-7, "tanh": 3e-7, "erf": 3e-7, "sigmoid": 3e-7, "silu": 3e-7}
SCALED_ABSOLUTE = {"gelu": 5e-7, "gelu_tanh": 5e-7, "hard_swish": 2e-7}


def computed(net, results, arrays, target, cxx, **options):
    if cxx and not shutil.which(cxx):
        pytest.skip(f"{cxx} is not installed")
    model = build(net.graph(net.inputs, results), target, cxx=cxx, **options)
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


ELEMENTARY = {"log": 2e-7, "sin": 2e-7, "cos": 2e-7, "log1p": 3e-7, "expm1": 3e-7, "atan": 3e-7}
ELEMENTARY |= dict.fromkeys(["tan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh"], 4e-7)
SPECIAL = np.float32([0, 1, 0.5, 2, 3, 2.5, 1e-45, 1e-40, 2**23 + 1, 2**24, 1e30, 3.4e38, np.inf, np.nan])


def assert_within(actual, exact, relative, name):
    """Also demands the infinities, NaNs and signs of zero. A subnormal result may be off by one step."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(np.float32)
        close = np.abs(actual - exact) <= np.maximum(relative * np.abs(exact), 2.0**-149)
    right = np.where(np.isnan(exact), np.isnan(actual), np.where(np.isinf(rounded), actual == rounded, close))
    right &= np.isnan(exact) | (np.signbit(actual) == np.signbit(exact))
    assert right.all(), (name, np.flatnonzero(~right)[:5], actual[~right][:5], exact[~right][:5])


@ways
def test_the_exponential_of_a_softmax_keeps_its_error_bound_down_to_zero(target, cxx):
    x = -np.concatenate([np.linspace(0, 110, 100_001), np.geomspace(1e-30, 1, 5_000), SPECIAL]).astype(np.float32)
    net = Net()
    (actual,) = computed(net, [net.apply("exp_to_one", net.input(x.size))], [x], target, cxx)
    assert_within(actual, np.exp(x.astype(np.float64)), 2e-7, "exp_to_one")


@ways
def test_elementary_functions_keep_their_stated_error_bounds(target, cxx):
    every_size = np.random.default_rng(0).integers(0, 0x7F800000, 40_000, np.uint32).view(np.float32)
    near_zeros = np.pi / 2 * np.random.default_rng(1).integers(1, 2_000_000, 10_000)
    near_one = 1 + np.arange(-500, 500) * 2.0**-23
    parts = [np.linspace(0, 8, 40_001), np.linspace(8, 90, 10_001), every_size, near_zeros, near_one, SPECIAL]
    x = np.concatenate([*parts, *(-part for part in parts)]).astype(np.float32)
    net = Net()
    value = net.input(x.size)
    results = computed(net, [net.apply(name, value) for name in ELEMENTARY], [x], target, cxx, float_mode="fused")
    for (name, relative), actual in zip(ELEMENTARY.items(), results, strict=True):
        with np.errstate(all="ignore"):
            exact = getattr(np, name.replace("a", "arc", 1) if name[0] == "a" else name)(x.astype(np.float64))
        assert_within(actual, exact, relative, name)


@ways
def test_powers_keep_their_stated_error_bound_and_are_exact_where_they_can_be(target, cxx):
    random, edges = np.random.default_rng(0), np.concatenate([SPECIAL, -SPECIAL])
    bases = np.exp(random.standard_normal(50_000) * np.geomspace(1e-6, 20, 50_000)).astype(np.float32)
    with np.errstate(divide="ignore"):
        exponents = random.uniform(-110, 95, bases.size) / np.log(bases)
    whole = [x.ravel() for x in np.meshgrid(np.arange(-15, 16), np.arange(7))]
    pairs = zip(whole, (x.ravel() for x in np.meshgrid(edges, edges)), (bases, exponents), strict=True)
    x, y = (np.concatenate(parts).astype(np.float32) for parts in pairs)
    net = Net()
    (actual,) = computed(net, [net.apply("pow", net.input(x.size), net.input(y.size))], [x, y], target, cxx)
    with np.errstate(all="ignore"):
        assert_within(actual, np.power(x.astype(np.float64), y.astype(np.float64)), 7e-8, "pow")
    np.testing.assert_array_equal(actual[: whole[0].size], whole[0] ** whole[1])


@ways
def test_transposes_of_words(target, cxx):
    net, shapes = Net(), [(4, 7), (9, 8), (131, 5), (21, 139), (130, 257)]
    values = [net.input(2, *shape, dtype=DType.I32 if shape[0] == 9 else DType.F32) for shape in shapes]
    arrays = [net.values(value.shape, value.dtype) for value in values]
    results = computed(net, [net.transpose(value, (0, 2, 1)) for value in values], arrays, target, cxx)
    for actual, array in zip(results, arrays, strict=True):
        np.testing.assert_array_equal(actual, array.transpose(0, 2, 1))
    assert "tw::transpose(" in source_of(build(net.graph(values, [net.transpose(values[-1], (0, 2, 1))]), "aarch64"))


@pytest.mark.parametrize("descending", [False, True])
def test_selection_orders_ties_zeros_and_nan_as_a_stable_sort_does(descending):
    net, types, results, arrays = Net(), [DType.F32, DType.I8, DType.U16, DType.I32, DType.U32], [], []
    for dtype in types:
        keys = net.values((4, 300, 1), dtype)
        edges = [dtype.lowest, dtype.highest, 0, *([-0.0, np.nan, -np.nan] if dtype.is_float else [])]
        keys[1, ::3, 0] = net.random.choice(np.array(edges, dtype.numpy), 100)
        keys[2], keys[3] = np.sort(keys[2], axis=0), keys[3, 0]
        value = net.input(*keys.shape, dtype=dtype)
        results += [net.add(Rank(count, descending), value) for count in (1, 37, 300)]
        arrays.append(keys)
    expected = [Rank(count, descending).evaluate(keys)[0] for keys in arrays for count in (1, 37, 300)]
    for actual, order in zip(computed(net, results, arrays, "host", None), expected, strict=True):
        np.testing.assert_array_equal(actual, order)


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


@pytest.mark.parametrize("cxx", ["g++", "clang++"])
def test_vectors_wider_than_the_targets_build_without_a_warning(cxx, tmp_path):
    if not shutil.which(cxx):
        pytest.skip(f"{cxx} is not installed")
    write_files(tmp_path, library_headers(["elementary.h"]))
    body = "void f(float* x) { tw::store(*x, tw::cos(tw::load<8>(*x))); }"
    (tmp_path / "unit.cpp").write_text(f'#include "tilewright/elementary.h"\n{body}\n')
    subprocess.run([cxx, "-std=c++17", "-Wall", "-Wextra", "-Werror", "-c", "unit.cpp"], cwd=tmp_path, check=True)
