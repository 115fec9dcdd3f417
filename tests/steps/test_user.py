"""`tw.Schedule`: each step's effect, and what a refusal says."""

import numpy as np
import pytest

import tilewright as tw
from tests.harness import build, compile_and_run, source_of
from tilewright.choose.nest import schedule_nest
from tilewright.frontend.nest import import_nest
from tilewright.hardware.load import load_target
from tilewright.steps.schedule import Schedule
from tilewright.tree.interpreter import run_function
from tilewright.tree.printer import format_tree
from tilewright.tree.verifier import verify_function

TARGET = load_target("x86-64-v3")


def seidel(A, B):
    for t in range(4):  # noqa: B007
        for i in range(1, 11):
            for j in range(1, 11):
                A[i, j] = (A[i - 1, j + 1] + A[i, j - 1] + A[i + 1, j]) / 3


def two_passes(A, B):
    for i in range(12):
        B[0, i] = A[0, i] * 2
    for j in range(11):
        A[1, j] = B[0, j] + B[0, j + 1]


def triangle(A, B):
    for i in range(12):
        for j in range(i + 1):
            A[i, j] += B[j, i]


def row_sums(A, B):
    for i in range(12):
        total = 0.0
        for j in range(12):
            total += A[i, j]
        B[0, i] = total


def blur(A, B):
    across = np.empty((12, 11), A.dtype)
    for y in range(12):
        for x in range(11):
            across[y, x] = A[y, x] + A[y, x + 1]
    for i in range(11):
        for j in range(11):
            B[i, j] = across[i, j] + across[i + 1, j]


def countdown(A, B):
    for _ in range(12):
        if A[0, 0] > 0:
            A[0, 0] -= 0.25


def arguments():
    return dict(zip("AB", np.random.default_rng(0).random((2, 12, 12), np.float32), strict=True))


def scheduled(kernel, steps, mode="exact"):
    """The loops as text, once they are seen to compute what Python does."""
    expected = arguments()
    function = schedule_nest(import_nest(kernel, expected), TARGET, 2, steps, mode).function
    verify_function(function)
    actual = run_function(function, expected)
    kernel(**expected)
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=1e-6 * (mode == "fast"))
    return format_tree(function.body)


@pytest.mark.parametrize(
    ("kernel", "steps", "expected"),
    [
        (triangle, "reorder('j', 'i')", "j in 0..12, i in j..12"),
        (triangle, "tile(i=4, j=4)", "i_tile in 0..3, j_tile in 0..i_tile + 1, i in 4 * i_tile..4 * i_tile + 4"),
        (triangle, "split('i', 5).parallel('i_outer')", "i_outer in 0..3 on cores"),
        (triangle, "reverse('j')", "j in i..-1 by -1"),
        (triangle, "scale('i', 2)", "i in 0..24 by 2"),
        (triangle, "unroll('j', 2)", "j_inner in 0..2 unrolled"),
        (triangle, "tile(i=4, j=4).stage('B', 'j_tile', layout='d1, d0', memory='L1')", "f32[4x4] as (d1, d0)"),
        (triangle, "stage('A', 'i', memory='registers').vectorize('j')", "A_staged: f32[1x12] in registers"),
        (seidel, "skew('j', 'i').reorder('j', 'i')", "j in 2..21, i in max(1, j - 10)..min(11, j)"),
        (seidel, "reverse('i').reverse('i')", "i in 1..11"),
        (two_passes, "shift('j', 1).fuse('i', 'S0', 'S1')", "scope if i - 1 >= 0"),
        (two_passes, "shift('j', 1).fuse('i', 'S0', 'S1').tile(i=4).distribute('i')", "i in max(1, 4 * i_tile).."),
        (row_sums, "distribute('i').reorder('j', 'i', of='S1')", "total[i] += A[i, j]"),
        (row_sums, "vectorize('i', 4)", "j in 0..12, i_lane in 0..4 on lanes"),
        (blur, "split('i', 4).compute_at('across', 'i_outer')", "across: f32[5x11]"),
    ],
)
def test_steps(kernel, steps, expected):
    assert expected in scheduled(kernel, steps)


def test_a_refusal_names_the_statements_the_array_and_two_iterations():
    with pytest.raises(tw.TilewrightError) as caught:
        scheduled(seidel, Schedule().shift("t", 1).reorder("j", "i").unroll("i"))
    message = str(caught.value)
    assert message.startswith("step 2, reorder('j', 'i'): is illegal: it breaks a flow dependence on A")
    assert "S0(t=0, i=1, j=2) writes A[1, 2], which S0(t=0, i=2, j=1) then reads" in message
    assert f"test_user.py:{seidel.__code__.co_firstlineno + 4}" in message


@pytest.mark.parametrize(
    ("kernel", "step", "repair"),
    [
        (seidel, "tile(i=4, j=4)", "skew('j', 'i', 1)"),
        (seidel, "tile(t=2, i=4, j=4)", "skew('j', 't', 1).skew('j', 'i', 1).skew('i', 't', 1)"),
        (seidel, "parallel('i')", "skew('j', 'i', 2).reorder('j', 'i')"),
        (two_passes, "fuse('i', 'S0', 'S1')", "shift('j', 1, of='S1')"),
    ],
)
def test_the_suggested_repair_works(kernel, step, repair):
    with pytest.raises(tw.TilewrightError) as caught:
        scheduled(kernel, step)
    assert caught.value.problems[0].remedy == f"It is legal after {repair}."
    scheduled(kernel, f"{repair}.{step}")


def test_a_refusal_finds_its_two_iterations_where_a_part_of_the_dependence_is_empty():
    def sweeps(x, A, n: int):
        for j in range(1, n):
            for i in range(j):
                for k in range(1, n):
                    x[i] += A[i, k + 1] * x[k]

    function = import_nest(sweeps, {"x": np.zeros(64), "A": np.zeros((64, 64)), "n": 9})
    with pytest.raises(tw.TilewrightError, match=r"S0\(j=1, i=0, k=1\) writes x\[0\].*with n=3"):
        schedule_nest(function, TARGET, 2, "parallel('j')", "exact")


def test_only_fast_mode_reorders_a_sum():
    for step in ("reverse('j')", "vectorize('j')"):
        with pytest.raises(tw.TilewrightError, match="dependence on total"):
            scheduled(row_sums, step, "fused")
        scheduled(row_sums, step, "fast")
    with pytest.raises(tw.TilewrightError, match="at the same time, on cores"):
        scheduled(row_sums, "parallel('j')", "fast")


@pytest.mark.parametrize(
    ("kernel", "steps", "message"),
    [
        (triangle, "reverse('k')", "step 1, .* no loop 'k'"),
        (triangle, "reverse('i', of='S7')", "no statement 'S7'"),
        (triangle, "skew('i', 'j')", "not a loop around i"),
        (triangle, "tile(i=0)", "size of i is 0"),
        (triangle, "tile(i=2).tile(i=2)", "already in use"),
        (triangle, "tyle(i=2)", "Did you mean 'tile'"),
        (triangle, "reverse()", "missing a required argument"),
        (triangle, "reverse(open('x'))", "cannot read"),
        (triangle, "reverse('i').automatic()", "Put it first"),
        (triangle, "automatic('pulto')", "Did you mean 'pluto'"),
        (triangle, "stage('B', layout='d0 // 2, d1')", "place of its own"),
        (triangle, "stage('B', layout='d0 * d1')", "cannot read .* in the layout of"),
        (triangle, "stage('B', memory='L9')", "no memory 'L9'"),
        (triangle, "stage('B', memory='registers')", "limit of 512"),
        (triangle, "compute_at('B', 'i')", "is a parameter"),
        (row_sums, "reorder('j', 'i')", "First distribute i"),
        (two_passes, "reorder('j', 'i')", "not inside one another"),
        (countdown, "distribute('_')", "once for all of loop _"),
        (seidel, "vectorize('j')", "at the same time, on lanes"),
        (triangle, ["reverse"], "not a schedule"),
    ],
)
def test_refusals(kernel, steps, message):
    with pytest.raises(tw.TilewrightError, match=message):
        scheduled(kernel, steps)


def diagonals(A, B):
    for i in range(6):
        for j in range(6):
            A[0, i + j] += B[i, j]


@pytest.mark.parametrize(
    ("kernel", "text"),
    [(diagonals, "parallel('j').reorder('j', 'i')"), (seidel, "bind('t', 'cores').collapse('t', 'i', 'both')")],
)
def test_the_quick_test_does_not_let_a_later_step_put_a_dependence_on_threads(kernel, text):
    first, second = Schedule(text).sections[0].steps
    function = first.expand(plain := import_nest(kernel, arguments(), None, "fast"), TARGET)[0].rewrite(plain)
    assert "may touch the same element of A" in second.conflict(function)


def test_a_schedule_is_a_value_that_reads_back_from_its_text():
    base = Schedule().skew("j", "i", 2, of="S0")
    longer = base.tile(i=4, j=np.int64(8)).stage("A", "j_tile", layout="d1, d0").vectorize("j", 4)
    assert Schedule(str(longer)) == longer != base
    assert repr(base) == "Schedule().skew('j', 'i', 2, of='S0')"


def test_the_cpp_gives_the_schedule_and_pythons_bits():
    schedule = Schedule().skew("j", "t").skew("j", "i").skew("i", "t").tile(t=2, i=4, j=4)
    expected = arguments()
    actual = compile_and_run(seidel, expected, schedule=schedule)
    seidel(**expected)
    np.testing.assert_array_equal(actual["A"], expected["A"])
    text = source_of(build(seidel, inputs=expected, schedule=schedule))
    assert "tile(t=2, i=4, j=4)" in text and "A[i][j] = (A[i - 1][j + 1]" in text
