"""The kept schedule of a loop nest: it replays, it can be edited, and an illegal edit is refused at its line."""

import numpy as np
import pytest

import tilewright as tw
from benchmarks.nests import kernels
from tests.harness import source_of
from tilewright.choose.nest import schedule_nest
from tilewright.choose.polyhedral import automatic
from tilewright.frontend.nest import import_nest
from tilewright.hardware.load import load_target
from tilewright.steps.schedule import Section
from tilewright.tree.interpreter import run_function
from tilewright.tree.printer import format_tree
from tilewright.tree.verifier import verify_function

TARGET = load_target("x86-64-v3")

STENCIL = """\
reschedule():
  transform('i = 2 * t + i', of='S0')
  transform('i = 2 * t + i + 1', of='S1')
  tile(t=2, i=8)
  loops('t_tile, i_tile, t'):
    loops('i', of='S0')
    loops('i', of='S1')
"""
FACTORS = """\
reschedule():
  transform('j = k + 1', of='S0')
  tile(i=6, j=8, k=5)
  loops('i_tile, j_tile, k_tile'):
    product(of='S1', rows=3, vectors=2, lanes=2):
      loops('k'):
        loops('i', of='S0')
        loops('i, j', of='S1', lanes=4)
"""


def named_like_ours(C, A, B):
    for row in range(C.shape[0]):
        for column in range(C.shape[1]):
            for lane in range(A.shape[1]):
                C[row, column] += A[row, lane] * B[lane, column]


def arguments(kernel):
    rng = np.random.default_rng(0)
    if kernel is kernels.jacobi_1d:
        return {"u": rng.random(30), "v": rng.random(30), "steps": 5}
    names = kernel.__code__.co_varnames[: kernel.__code__.co_argcount]
    return {name: rng.random((19, 19)) + 19 * np.eye(19) for name in names}


def scheduled(kernel, text):
    """The loops as text, once they are seen to give Python's bits."""
    expected = arguments(kernel)
    function = schedule_nest(import_nest(kernel, expected), TARGET, 2, text, "exact").function
    verify_function(function)
    actual = run_function(function, expected)
    kernel(**expected)
    for name, values in expected.items():
        np.testing.assert_array_equal(actual[name], values)
    return format_tree(function.body)


@pytest.mark.parametrize(("kernel", "threads"), [(kernels.lu, 2), (kernels.alignment, 1)])
def test_the_kept_schedule_replays_to_the_same_cpp_without_the_scheduler(kernel, threads, monkeypatch):
    words = {"score": np.zeros((500, 500), np.int32), "a": np.zeros(499, np.uint8), "b": np.zeros(499, np.uint8)}
    options = {"inputs": {"A": np.zeros((500, 500))} if kernel is kernels.lu else words, "threads": threads}
    model = tw.compile(kernel, target="x86-64-v3", **options)
    assert "reschedule():" in str(model.schedule)
    monkeypatch.delattr(automatic, "solve")
    assert source_of(tw.compile(kernel, target="x86-64-v3", schedule=str(model.schedule), **options)) == source_of(
        model
    )


def test_the_tiles_of_a_very_long_loop_can_be_read_back():
    def double(a):
        for i in range(a.shape[0]):
            a[i] = a[i] * 2

    function = import_nest(double, {"a": np.broadcast_to(np.float32(0), (10**8,))})
    chosen = schedule_nest(function, TARGET, 2, "auto", "exact")
    text = str(tw.Schedule.of([Section(steps=chosen.steps)]))
    assert "threads='i_tile'" in text and schedule_nest(function, TARGET, 2, text, "exact").function == chosen.function


@pytest.mark.parametrize(
    ("kernel", "text", "expected"),
    [
        (kernels.jacobi_1d, STENCIL.replace("i=8", "i=11"), "11 * i_tile"),
        (kernels.jacobi_1d, STENCIL.replace("'i', of='S0'", "'i', of='S0', lanes=2"), "on lanes"),
        (
            kernels.jacobi_1d,
            STENCIL.replace("'t_tile, i_tile, t'", "'front = t_tile + i_tile, t_tile, t', threads='t_tile'"),
            "on cores",
        ),
        (kernels.jacobi_1d, "reschedule():\n  loops('t'):\n    loops('i', of='S0', when='i > 9')", "i in 10..29"),
        (kernels.lu, FACTORS, "sum: f64[3x2x2]"),
        (kernels.lu, FACTORS.replace("rows=3, vectors=2", "rows=4, vectors=3"), "sum: f64[4x3x2]"),
        (kernels.lu, FACTORS + "unroll('k', 2, of='S1')", "2 * k + k_inner"),
        (
            named_like_ours,
            "reschedule():\n  tile(lane=16777216)\n  loops('lane_tile'):\n    product(rows=2, lanes=4)",
            "A_rows: f64[2x19]\n  buffer B_columns: f64[5x19x4]",
        ),
    ],
)
def test_an_edit_is_obeyed(kernel, text, expected):
    assert expected in scheduled(kernel, text)


def test_a_step_after_the_automatic_ones_reaches_every_copy_of_a_statement(monkeypatch):
    monkeypatch.setattr(automatic, "MIN_GAIN", 0)
    monkeypatch.setattr(automatic, "MIN_CYCLES", 0)
    # The loop over j is cut around j == k, so the statement has a copy on each side.
    assert scheduled(kernels.floyd_warshall, "auto").count(" by 4") == 2
    assert scheduled(kernels.floyd_warshall, tw.Schedule().automatic().reverse("j", of="S0")).count(" by -4") == 2
    with pytest.raises(tw.TilewrightError, match=r"step 2, reverse\('t'\): is illegal: it breaks an output dependence"):
        scheduled(kernels.jacobi_1d, tw.Schedule().automatic().reverse("t"))


def test_an_illegal_edit_is_refused_with_its_line_and_two_iterations():
    with pytest.raises(tw.TilewrightError) as caught:
        scheduled(kernels.jacobi_1d, STENCIL.replace("2 * t + i + 1", "2 * t + i"))
    message = str(caught.value)
    assert message.startswith("line 5, loops('t_tile, i_tile, t'): is illegal: it breaks a flow dependence on v")
    assert "S0(t=0, i=8) writes v[8], which S1(t=0, i=7) then reads" in message


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (STENCIL, "i_tile, t'", "i_tile, t', threads='i_tile'", "(?s)line 5.*loop i_tile runs them at the same time"),
        (STENCIL, "    loops('i', of='S0')\n", "", "(?s)line 6.*flow dependence on v.*the other way round"),
        (STENCIL, "i_tile, t'", "i_tile, t', fronts=True", "a front of t runs them"),
        (STENCIL, "i_tile, t'", "j_tile, t'", "line 5.*there is no 'j_tile' for S0"),
        (STENCIL, "i_tile, t'", "i_tile, t + i'", "name a sum"),
        (STENCIL, "i_tile, t'", "i_tile', threads='t'", "has no loop 't'"),
        (STENCIL, "2 * t + i'", "t * i'", "line 2.*cannot read"),
        (STENCIL, "2 * t + i'", "4096 * t'", "limit of 32 bits"),
        (STENCIL, "'i', of='S1'", "'i', of='S0'", "line 7.*no iteration of a statement 'S0' is left"),
        (STENCIL, "'i', of='S1'", "'i', of='S1', when='i'", "cannot read the condition"),
        (STENCIL, "tile(t=2, i=8)", "tile(t=2, k=8)", "line 4.*no loop 'k'"),
        (STENCIL, "tile(t=2, i=8)", "reverse('i')", "line 4.*cannot stand inside"),
        (STENCIL, "loops('i', of='S0')", "product(of='S0')", "no part of S0 is a plain product"),
        (STENCIL, "reschedule():\n", "", "line 1.*only stand inside reschedule"),
        (FACTORS, "loops('k'):", "loops('k', lanes=2):", "at the same time, on lanes"),
        (FACTORS, "'i, j'", "'i'", "innermost loop of one statement"),
        (FACTORS, "rows=3", "rows=200", "limit of 256 vectors"),
    ],
)
def test_refusals(text, old, new, message):
    with pytest.raises(tw.TilewrightError, match=message):
        scheduled(kernels.lu if text is FACTORS else kernels.jacobi_1d, text.replace(old, new))


def best_products(A, B):
    for i in range(A.shape[0] - 1):
        for j in range(i):
            for k in range(i):
                A[i, j] = max(A[i, j], A[i + 1, k] * B[k, j])


@pytest.mark.parametrize("option", ["threads='k'", "lanes=4"])
def test_updates_that_commute_may_be_reordered_but_not_run_at_once(option):
    function = import_nest(best_products, {name: np.zeros((40, 40), np.int32) for name in "AB"})
    assert schedule_nest(function, TARGET, 2, "reschedule():\n  loops('i, back = -k, j', threads='j')", "exact")
    with pytest.raises(tw.TilewrightError, match="at the same time"):
        schedule_nest(function, TARGET, 2, f"reschedule():\n  loops('i, j, k', {option})", "exact")
