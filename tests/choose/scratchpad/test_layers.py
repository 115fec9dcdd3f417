"""Each kind of layer in slices, against ONNX's reference, with copies that finish as late as they may."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tests.harness import assert_close, build
from tests.scratchpads import run_checked, with_scratchpad
from tests.slicing_models import Conv, convolutions, feeds


def text(signature, body):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> net {signature} {{ {body} }}')


def checked(source, size, **options):
    """The first line of each layer's schedule, once the results are right."""
    model = build(source, with_scratchpad(size), **options)
    inputs = feeds(model)
    for found, wanted in zip(
        run_checked(model, inputs).values(), ReferenceEvaluator(source).run(None, inputs), strict=True
    ):
        assert_close(found, wanted)
    return [layer["schedule"].split("\n")[0] for layer in model.report["layers"]]


@pytest.mark.parametrize("schedule", ["auto", "blocks"])
def test_convolutions_with_halos_strides_padding_and_ragged_edges(schedule):
    layers = [Conv(40, 3, pads=1), Conv(40, 3, pads=2, dilation=2, groups=40), Conv(18, 5, 2, 2), Conv(12, 3, groups=3)]
    schedules = checked(
        convolutions((2, 3, 23, 13), [*layers, Conv(7, 1, 2)]),
        400_000 if schedule == "blocks" else 9000,
        schedule=schedule,
    )
    assert all("slices of" in line for line in schedules[:3])
    assert all(("blocks of 8 x 8 x 32" in line) == (schedule == "blocks") for line in schedules[:3])


def test_weights_that_do_not_fit_are_cut_along_the_reduction():
    schedule = checked(convolutions((1, 96, 5, 5), [Conv(16, 3, pads=1)]), 3000)[0]
    assert " c in SRAM" in schedule


def test_an_exact_sum_is_never_cut():
    source = text("(float[2, 3000] x) => (float[2, 1] y)", "axes = Constant<value_ints = [1]>() y = ReduceSum(x, axes)")
    assert "slices of" in checked(source, 2000)[0]
    assert "slice" not in checked(source, 2000, float_mode="exact")[0]


@pytest.mark.parametrize(
    ("signature", "body"),
    [
        ("(float[3, 37, 50] a, float[3, 50, 29] b) => (float[3, 37, 29] y)", "y = MatMul(a, b)"),
        (
            "(float[1, 12, 31, 17] x) => (float[1, 12, 16, 9] y)",
            "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)",
        ),
        ("(float[61, 1, 19] a, float[7, 19] b) => (float[61, 7, 19] y)", "s = Add(a, b) y = Tanh(s)"),
        ("(float[67, 45] x) => (float[67, 45] y)", "y = Softmax(x)"),
        ("(float[53, 40] x, float[40] g) => (float[53, 40] y)", "y = LayerNormalization(x, g)"),
        ("(float[41, 23] a, float[41, 30] b) => (float[41, 53] y)", "y = Concat<axis = 1>(a, b)"),
        ("(float[9, 37, 11] x) => (float[11, 9, 37] y)", "y = Transpose<perm = [2, 0, 1]>(x)"),
        (
            "(float[1, 4, 19, 9] x) => (float[1, 4, 38, 18] y)",
            """s = Constant<value_floats = [1., 1., 2., 2.]>()
            y = Resize<nearest_mode = "floor", coordinate_transformation_mode = "asymmetric">(x, , s)""",
        ),
    ],
    ids=["product", "pool", "broadcast", "softmax", "normalization", "concat", "transpose", "upsampling"],
)
def test_other_layers(signature, body):
    assert all("slices of" in line for line in checked(text(signature, body), 3000))


def test_a_large_table_stays_in_main_memory():
    source = text("(float[500, 8] table, int64[12] rows) => (float[12, 8] y)", "y = Gather(table, rows)")
    model = build(source, with_scratchpad(64_000))
    inputs = {**feeds(model), "rows": np.arange(12) * 41}
    assert_close(run_checked(model, inputs)["y"], inputs["table"][inputs["rows"]])
    assert 12 * 8 * 4 <= model.report["predicted"]["dma_bytes"] < inputs["table"].nbytes / 4


def test_what_cannot_fit_runs_from_main_memory():
    assert not any("slice" in line for line in checked(convolutions((1, 8, 6, 6), [Conv(8, 3, pads=1)]), 4))


def test_threads_share_each_slice():
    model = build(convolutions((1, 64, 48, 48), [Conv(128, 3, pads=1)]), with_scratchpad(1 << 20), threads=2)
    assert any("slices of" in x["schedule"] and "on threads" in x["schedule"] for x in model.report["layers"])
    inputs = feeds(model)
    assert_close(run_checked(model, inputs)["y"], model.evaluate(inputs)["y"])


def test_a_ragged_last_slice_does_no_extra_work():
    report = build(
        convolutions((1, 32, 12, 8), [Conv(32)]), with_scratchpad(1 << 16), schedule="blocks:h_split=1"
    ).report
    assert report["executed_macs"] == report["macs"] and "2 slices of 8 h" in report["layers"][0]["schedule"]
