"""Results whose size depends on data are right."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontend.onnx.models import (
    assert_agrees,
    assert_all_agree,
    evaluated,
    floats,
    onnx_runtime,
    parse,
    problems_of,
)
from tests.harness import assert_close, build, run_guarded
from tilewright.frontend.onnx.importer import import_model

WEIGHTS = {
    "zero": np.float32(0),
    "i0": [0],
    "i1": [1],
    "i3": [3],
    "s0": 0,
    "s1": 1,
    "last": -1,
    "flat": [-1],
    "pairs": [-1, 2],
    "copy": [0, 2, 2],
    "copy_axes": [0, 1],
    "w": floats(4, 3),
}


def selecting(statements):
    """`rows` are the rows of x whose score is positive, and `at` their indices."""
    return parse(
        f"""(float[6,4] x, float[6] score) => (float[] y) {{
            keep = Greater (score, zero)
            found = NonZero (keep)
            at = Squeeze (found, i0)
            rows = Gather (x, at)
            {statements}
        }}""",
        **WEIGHTS,
    )


CARRIED = [
    "y = Exp (rows)",
    "places = Transpose (found)  y = GatherND (x, places)",
    "places = Transpose (found)  new = Exp (rows)  y = ScatterND (x, places, new)",
    "same = Compress <axis = 0> (x, keep)  y = Mul (rows, same)",
    "a = Exp (rows)  y = ReduceSum (a, i0)",
    "a = Exp (rows)  y = ReduceMean (a, i0)",
    "a = Sigmoid (rows)  y = ReduceProd (a, i0)",
    "a = Abs (rows)  b = Neg (a)  y = ReduceMax (b)",
    "a = Exp (rows)  y = ReduceMin (a, i0)",
    "y = ReduceLogSumExp (rows, i0)",
    "y = ReduceL2 <keepdims = 0> (rows, i1)",
    "a = ArgMin <axis = 0> (rows)  y = Cast <to = 1> (a)",
    "y = Softmax (rows)",
    "y = MatMul (rows, w)",
    "y = Concat <axis = 1> (rows, rows)",
    "y = Concat <axis = 0> (rows, x, rows)",
    "y = Slice (rows, i1, i3, i0)",
    "y = Slice (rows, i1, i3, i1)",
    "a, y = Split <axis = 1, num_outputs = 2> (rows)",
    "y = Gather <axis = 1> (rows, s1)",
    "y = Gather (rows, last)",
    "y = Reshape (rows, pairs)",
    "y = Reshape (rows, copy)",
    "y = Flatten <axis = 0> (rows)",
    "a = Unsqueeze (rows, i0)  y = Transpose (a)",
    "a = Shape (rows)  y = Cast <to = 1> (a)",
    "a = Size (rows)  y = Cast <to = 1> (a)",
    "n = Shape <end = 1> (rows)  shape = Concat <axis = 0> (n, i1, flat)  y = Reshape (rows, shape)",
    "a = Shape (rows)  width = Gather (a, i1)  shape = Concat <axis = 0> (width, flat)  y = Reshape (x, shape)",
    "y, i = TopK <axis = 0> (rows, i1)",
    "y, i = TopK <axis = 0, largest = 0> (rows, i1)",
    "n = Shape <end = 1> (rows)  k = Min (n, i3)  y, i = TopK <axis = 0> (rows, k)",
    "a = Unsqueeze (last, copy_axes)  y = GatherND (rows, a)",
    "a = Shape (rows)  y = ConstantOfShape (a)",
    "a = Shape (rows)  b = Expand (zero, a)  places = Transpose (found)  y = ScatterND (x, places, b)",
    "a = Cast <to = 7> (keep)  n = ReduceSum (a)  y = Slice (x, i1, n, i0)",
    "n = Size (at)  a = Range (s1, n, s1)  y = Gather (rows, a)",
    "a = Slice (rows, i0, i3)  n = Shape <end = 1> (a)  m = Sub (i3, n)  p = Concat <axis = 0> (i0, i1, m, i0)"
    "  b = Pad (a, p)  y = Softmax <axis = 0> (b)",
    "a = Greater (rows, zero)  b = NonZero (a)  y = Cast <to = 1> (b)",
]


@pytest.mark.parametrize("statements", CARRIED)
def test_the_count_is_carried(statements):
    for score in ([-1, 1, -1, -1, -1, -1], [1, -1, 1, 1, -1, 1], [1] * 6):
        assert_agrees(selecting(statements), {"x": floats(6, 4), "score": np.float32(score)})


def test_the_count_is_carried_in_compiled_code():
    inputs = {"x": floats(6, 4), "score": np.float32([-1, -1, 1, 1, -1, 1])}
    assert_all_agree([(selecting(statements), inputs) for statements in CARRIED], compiled=len(CARRIED))


def test_any_operator_takes_a_size_that_depends_on_data():
    uses = [
        "y = Softmax <axis = 0> (rows)",
        "y = CumSum <reverse = 1> (rows, s0)",
        "y = Slice (rows, flat, i3, i0)",
        "a = Transpose (rows)  y = Reshape (a, flat)",
        "a = Transpose (rows)  y = MatMul (a, rows)",
        "n = Shape <end = 1> (rows)  a = Concat <axis = 0> (n, n)  y = ConstantOfShape (a)",
    ]
    inputs = {"x": floats(6, 4), "score": np.float32([1, -1, 1, -1, -1, 1])}
    assert_all_agree([(selecting(statements), inputs) for statements in uses])


def test_sizes_that_must_agree_are_checked_in_the_run():
    model, x = tw.compile(selecting("y = Add (rows, x)")), floats(6, 4)
    assert_close(model.run({"x": x, "score": np.ones(6, np.float32)})["y"], x + x)
    assert_close(model.run({"x": x, "score": np.float32([-1, -1, 1, -1, -1, -1])})["y"], x[2] + x)
    with pytest.raises(tw.TilewrightError, match="do not broadcast"):
        model.run({"x": x, "score": np.float32([1, 1, 1, -1, 1, 1])})


def test_a_rank_cannot_depend_on_data():
    (problem,) = problems_of(selecting("y = Squeeze (rows)"))
    assert "node 'y'" in problem and "needs a fixed extent" in problem


def test_nothing_selected():
    inputs = {"x": floats(6, 4), "score": -np.ones(6, np.float32)}
    needing_a_row = ("ArgMin", "last", "TopK", "ReduceMean", "flat")
    for statements in CARRIED:
        if not any(word in statements for word in needing_a_row):
            assert_agrees(selecting(statements), inputs)
    with pytest.raises(tw.TilewrightError, match="index 0 is outside"):
        evaluated(selecting("y = Gather (rows, s0)"), inputs)


def test_counts_follow_the_outputs():
    graph = import_model(selecting("y = Exp (rows)"))
    assert graph.output_names == ("y", "y_count") and [value.shape for value in graph.outputs] == [(6, 4), ()]


def test_the_end_of_a_detector():
    model = parse(
        """(float[1,50,4] boxes, float[1,3,50] scores) => (float[] detections) {
            kept = NonMaxSuppression (boxes, scores, most, overlap, threshold)
            box = Gather <axis = 1> (kept, image_and_box)
            corners = GatherND (boxes, box)
            confidence = GatherND (scores, kept)
            column = Unsqueeze (confidence, one)
            category = Gather <axis = 1> (kept, one)
            label = Cast <to = 1> (category)
            detections = Concat <axis = 1> (corners, column, label)
        }""",
        most=[10],
        overlap=np.float32([0.3]),
        threshold=np.float32([1]),
        image_and_box=[0, 2],
        one=[1],
    )
    compiled, session = build(model), onnx_runtime(model)
    for scale in (0, 0.6, 3):
        inputs = {"boxes": floats(1, 50, 4), "scores": floats(1, 3, 50) * scale}
        assert_close(run_guarded(compiled, inputs)["detections"], session.run(None, inputs)[0])
