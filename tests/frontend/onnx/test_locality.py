"""An output depends only on the inputs that its formula reads, and what fits its type is computed without overflow."""

import numpy as np
import pytest

from tests.frontend.onnx.models import assert_agrees, evaluated, floats, one_node, onnx_runtime
from tests.frontend.onnx.node_cases import run_together
from tests.harness import assert_close, compile_and_run
from tilewright.frontend.onnx.importer import import_model


def planted(x, *place):
    x = x.copy()
    x[place] = np.nan
    return x


@pytest.mark.parametrize("float_mode", ["exact", "fast"])
def test_one_nan_reaches_only_its_own_window_of_a_transposed_convolution(float_mode):
    x = planted(floats(1, 32, 8, 8), 0, 3, 4, 4)
    model, inputs = one_node("ConvTranspose", [x, floats(32, 8, 3, 3), floats(8)], [1, 2], strides=[2, 2])
    y = compile_and_run(model, inputs, float_mode=float_mode)["y0"]
    assert np.isnan(y).sum() == 72
    assert_close(y, onnx_runtime(model).run(None, inputs)[0])


@pytest.mark.parametrize("poisoned", ["input", "weight", "run-time weight"])
def test_random_transposed_convolutions_have_the_nans_of_onnx_runtime(poisoned):
    random = np.random.default_rng(0)
    for trial in range(40):
        rank, groups = random.integers(1, 4), int(random.integers(1, 3))
        kernel, strides, dilations, extents = random.integers(1, [[5], [5], [4], [4]], (4, rank)).tolist()
        operands = [
            floats(2, 2 * groups, *(n + 2 for n in extents)),
            floats(2 * groups, 2, *kernel),
            floats(2 * groups),
        ]
        victim = int(poisoned != "input")
        operands[victim] = planted(operands[victim], *random.integers(operands[victim].shape))
        attributes = {
            "strides": strides,
            "dilations": dilations,
            "pads": random.integers(0, 2, 2 * rank).tolist(),
            "output_padding": random.integers(strides).tolist(),
        }
        constants = [2] if poisoned == "run-time weight" else [1, 2]
        assert_agrees(*one_node("ConvTranspose", operands, constants, group=groups, **attributes), compiled=trial == 1)


def resize(sizes, **attributes):
    return "Resize", [None, None, np.array([1, 1, *sizes])], [3], attributes


READERS = [
    resize([4, 3], mode="linear", antialias=1),
    resize([4, 3], mode="cubic", antialias=1, exclude_outside=1),
    resize([17, 3], mode="linear", coordinate_transformation_mode="align_corners"),
    resize([3, 17], mode="cubic", coordinate_transformation_mode="align_corners"),
    resize([18, 12], mode="linear"),
    ("RoiAlign", [np.float32([[-9, 2, 3, 6], [4, 6, 20, 20]]), np.array([0, 0])], [], {"output_width": 4}),
    ("GridSample", [1.5 * floats(1, 3, 3, 2)], [], {}),
    ("AveragePool", [], [], {"kernel_shape": [2, 2], "strides": [3, 3], "pads": [1, 0, 1, 0], "ceil_mode": 1}),
    ("LpPool", [], [], {"kernel_shape": [2, 2], "dilations": [2, 3]}),
    ("Trilu", [], [], {}),
]


def test_a_nan_reaches_only_the_outputs_that_a_number_would_change():
    """Each of 81 channels has one cell set. ONNX Runtime shows which outputs read it."""
    impulses, trials, expected = np.eye(81, dtype=np.float32).reshape(1, 81, 9, 9), [], []
    for op_type, others, constants, attributes in READERS:
        others = [*others[:2], others[2] * [1, 81, 1, 1]] if op_type == "Resize" else others
        model, inputs = one_node(op_type, [impulses, *others], constants, **attributes)
        expected.append(np.abs(onnx_runtime(model).run(None, inputs)[0]) > 1e-6)
        inputs["x0"] = np.where(impulses, np.nan, impulses)
        np.testing.assert_array_equal(np.isnan(evaluated(model, inputs)[0]), expected[-1], f"{op_type} {attributes}")
        trials.append((import_model(model), inputs))
    for (y,), reads in zip(run_together(trials), expected, strict=True):
        np.testing.assert_array_equal(np.isnan(y), reads)


def test_the_mean_of_integers_is_exact_where_their_sum_overflows():
    trials, expected = [], []
    for dtype in (np.int32, np.uint32, np.int64, np.uint64):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        rows = [[2**30] * 4, [high] * 4, [low] * 4, [low, low, low, low + 1], [high, high, low, 2], [low, high, 0, 0]]
        model, inputs = one_node("ReduceMean", [np.array(rows, dtype), np.array([1])], [1], keepdims=0)
        expected.append([sum(row) // 4 if sum(row) >= 0 else -(-sum(row) // 4) for row in rows])
        assert evaluated(model, inputs)[0].tolist() == expected[-1]
        trials.append((import_model(model), inputs))
    assert [y.tolist() for (y,) in run_together(trials)] == expected


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("size", [(1, 2, 5, 6), (3, 1, 1, 49), (1, 1, 2, 3, 4), (2, 1, 3, 1, 2)])
def test_affine_grid(size, aligned):
    theta = floats(size[0], len(size) - 2, len(size) - 1)
    trial = one_node("AffineGrid", [theta, np.array(size)], [1], align_corners=aligned)
    assert_agrees(*trial, compiled=size == (1, 2, 5, 6) and not aligned)
