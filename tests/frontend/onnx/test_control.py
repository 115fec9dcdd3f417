import numpy as np
import pytest

import tilewright as tw
from tests.frontend.onnx.models import assert_agrees, evaluated, floats, kinds, parse, problems_of
from tilewright.frontend.onnx.importer import import_model

BRANCH = """(float[3] x, bool flag) => (float[] y) {
    doubled = Add (x, x)
    y = If (flag) <
        then_branch = yes () => (float[] a) { a = Mul (doubled, x) },
        else_branch = no () => (float[] b) { b = %s }
    >
}"""

WHILE = """(float[3] x, int64 most) => (float[] y, float[] history) {
    go = Constant <value = bool {1}> ()
    y, history = Loop (most, go, x) <body = body (int64 i, bool on, float[] v) => (bool more, float[] w, float[] row) {
        w = Add (v, x)
        row = Mul (w, w)
        total = ReduceSum <keepdims = 0> (row)
        limit = Constant <value = float {100}> ()
        more = Less (total, limit)
    }>
}"""


@pytest.mark.parametrize("flag", [False, True])
def test_a_branch_reads_outer_values(flag):
    assert_agrees(parse(BRANCH % "Identity (x)"), {"x": floats(3), "flag": flag}, compiled=True)


def test_a_known_condition_leaves_only_its_branch():
    graph = import_model(parse(BRANCH % "NoSuchOperator (x)"), consts={"flag": True})
    assert kinds(graph) == ["Elementwise", "Elementwise"]


@pytest.mark.parametrize("flag", [False, True])
def test_branches_may_give_two_shapes(flag):
    assert_agrees(parse(BRANCH % "Concat <axis = 0> (x, x)"), {"x": floats(3), "flag": flag}, compiled=True)


def test_a_loop_that_ends_early_counts_its_rows():
    model, x = parse(WHILE), np.float32([1, 0.5, 1])
    assert "--const most=VALUE" in problems_of(model)[0]
    results = tw.compile(model, consts={"most": 50}).run({"x": x})
    np.testing.assert_array_equal(results["history"], np.outer(range(2, 8), x) ** 2)
    np.testing.assert_array_equal(results["y"], 7 * x)


@pytest.mark.parametrize("most", [-1, 0, 2, 2**63 - 1])
def test_without_stacked_results_the_trip_count_is_data(most):
    model = parse(WHILE.replace(", float[] history", "").replace("y, history", "y").replace(", float[] row", ""))
    assert_agrees(model, {"x": np.float32([1, 0.5, 1]), "most": most}, compiled=most == 2)


@pytest.mark.parametrize("most", [3, 5, 2**63 - 1])
def test_a_while_loop_over_a_counter_stacks_a_fixed_number_of_rows(most):
    text = """(float[5,2] x) => (float[] y) {
        end, rows = Loop (most, go, zero) <body = f (int64 i, bool on, int64 t) => (bool more, int64 u, float[] row) {
            row = Gather (x, t)
            u = Add (t, one)
            more = Less (u, five)
        }>
        y = Softmax <axis = 0> (rows)
    }"""
    model = parse(text, most=most, go=True, zero=0, one=1, five=5)
    assert kinds(import_model(model)) == ["Repeat", "Softmax"]
    assert_agrees(model, {"x": floats(5, 2)})


def test_a_sliding_slice_keeps_the_loop_rolled():
    text = """(float[40,3] x, float[2,3] start) => (float[] y) {
        y = Loop (trips, "", start) <body = body (int64 i, bool on, float[] v) => (bool more, float[] w) {
            more = Identity (on)
            first = Unsqueeze (i, axes)
            last = Add (first, width)
            part = Slice (x, first, last, axes)
            w = Add (v, part)
        }>
    }"""
    inputs = {"x": floats(40, 3), "start": floats(2, 3)}
    model = parse(text, trips=39, axes=[0], width=[2])
    assert kinds(import_model(model)) == ["Repeat"]
    assert_agrees(model, inputs, compiled=True)


def test_a_loop_whose_shapes_change_is_unrolled_up_to_a_limit():
    text = """(float[1] x) => (float[] y) {
        y = Loop (trips, "", x) <body = body (int64 i, bool on, float[] v) => (bool more, float[] w) {
            more = Identity (on)
            total = ReduceSum (v)
            w = Concat <axis = 0> (v, total)
        }>
    }"""
    assert_agrees(parse(text, trips=5), {"x": floats(1)})
    assert "limit of 1,024" in problems_of(parse(text, trips=10**12))[0]


def test_a_list_that_a_loop_appends_to():
    model = parse(
        """(float[3,2] x) => (float[] y) {
        rows = SplitToSequence <keepdims = 0> (x)
        count = SequenceLength (rows)
        empty = SequenceEmpty ()
        list = Loop (count, "", empty) <body = f (int64 i, bool on, seq(float[]) old) => (bool more, seq(float[]) new) {
            more = Identity (on)
            row = SequenceAt (rows, i)
            squared = Mul (row, row)
            new = SequenceInsert (old, squared)
        }>
        mapped = SequenceMap (list) <body = each (float[] item) => (float[] result) { result = Neg (item) }>
        shorter = SequenceErase (mapped)
        y = ConcatFromSequence <axis = 1, new_axis = 1> (shorter)
    }"""
    )
    assert_agrees(model, {"x": floats(3, 2)})


def test_scan_with_axes_and_directions():
    model = parse(
        """(float[2] start, float[2,5] a, float[5,2] b) => (float[] last, float[] rows) {
        last, rows = Scan (start, a, b) <
            num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [0, 1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = body (float[2] state, float[2] p, float[2] q) => (float[2] next, float[2] row) {
                product = Mul (state, p)
                next = Add (product, q)
                row = Neg (next)
            }
        >
    }"""
    )
    assert_agrees(model, {"start": floats(2), "a": floats(2, 5), "b": floats(5, 2)}, compiled=True)


def test_local_functions_with_attributes_defaults_and_absent_inputs():
    model = parse(
        """(float[4] x) => (float[] y) {
            low = Constant <value = float {-0.05}> ()
            a = my.Outer <slope = 0.5> (x)
            y = my.Leak (a, low)
        }
        <domain: "my", opset_import: ["": 21, "my": 1]>
        Outer <slope> (v) => (w) { w = my.Leak <alpha: float = @slope> (v) }
        <domain: "my", opset_import: ["": 21]>
        Leak <alpha: float = 0.25> (v, low) => (w) {
            leaked = LeakyRelu <alpha: float = @alpha> (v)
            w = Clip (leaked, low)
        }"""
    )
    (y,) = evaluated(model, {"x": np.float32([-8, -0.25, 0, 3])})
    np.testing.assert_array_equal(y, np.float32([-0.05, -0.03125, 0, 3]))
