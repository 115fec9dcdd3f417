"""The steps that slice a layer, written by hand. The interpreter runs the lowered program."""

import pytest
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from tests.harness import assert_close, build
from tests.scratchpads import with_scratchpad
from tests.slicing_models import Conv, convolutions, feeds
from tilewright.tree.interpreter import run_program
from tilewright.tree.printer import format_program

SOURCE = convolutions((1, 4, 7, 5), [Conv(3, 3, pads=1)])
ROWS = "split('h', 3, 'ho', 'h')\nreorder('ho', 'k')\n"
INPUT = "stage('input', 'ho', memory='SRAM', name='rows', fill=True, copies={})\n"
OUTPUT = "stage('output', 'ho', memory='SRAM', name='results', copies={})\n"
INPUT_BYTES, OUTPUT_BYTES = (4 + 5 + 2) * 5 * 4 * 4, 7 * 5 * 3 * 4


def checked(steps, source=SOURCE, **options):
    model = build(source, with_scratchpad(4096), schedule=tw.Schedule(steps), **options)
    inputs = feeds(model)
    assert_close(*run_program(model.compilation.program, [inputs["x"]]), *ReferenceEvaluator(source).run(None, inputs))
    return model


@pytest.mark.parametrize("copies", [1, 2])
def test_a_window_arrives_with_its_padding_and_results_only_leave(copies):
    model = checked(ROWS + INPUT.format(copies) + OUTPUT.format(copies))
    assert model.report["predicted"]["dma_bytes"] == INPUT_BYTES + OUTPUT_BYTES
    assert " else 0" not in format_program(model.compilation.program)
    assert " else 0" in format_program(checked(ROWS).compilation.program)


@pytest.mark.parametrize(
    ("steps", "copied"),
    [("{}split('rows_2', 2)", OUTPUT_BYTES), ("parallel('ho')\n{}", 0)],
    ids=["ragged loops", "threads"],
)
def test_the_core_makes_a_copy_that_the_engine_cannot(steps, copied):
    model = checked(ROWS + steps.format(INPUT.format(1) + OUTPUT.format(1)), threads=2)
    assert model.report["predicted"]["dma_bytes"] == copied


def test_a_sum_runs_in_parts_outside_its_results():
    steps = "split('c', 3, 'co', 'c')\nhoist_sum('co', ('h', 'w', 'k'), 'partial')\n"
    assert "partial" in checked(steps).schedule
    with pytest.raises(tw.TilewrightError, match="must be added in their order"):
        checked(steps, float_mode="exact")
    with pytest.raises(tw.TilewrightError, match="directly inside those loops"):
        checked(steps.replace("'w', ", ""))


def test_an_inlined_copy_is_gone():
    assert checked("copy_operand('input', 'padded', of='output')\ninline('padded')\n").report["ram_bytes"] == 0


def test_only_a_dead_array_lends_its_bytes():
    staging = "stage('input', name='a')\nstage('output', name='b')\noverlay('b', 'a')\n"
    with pytest.raises(tw.TilewrightError, match="a lives through all iterations"):
        checked(staging)
    pair = convolutions((1, 8, 4, 4), [Conv(8), Conv(8)])
    apart, shared = (
        checked("layer conv0 + conv1:\n" + x, pair) for x in (staging[: staging.index("overlay")], staging)
    )
    assert apart.report["ram_bytes"] - shared.report["ram_bytes"] == 8 * 4 * 4 * 4
