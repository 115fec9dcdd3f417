"""The automatic scheduler on known kernels: the bits that Python gives, and the shape of code that makes them fast."""

import logging

import numpy as np
import pytest

from benchmarks.nests import kernels
from benchmarks.nests.cases import CASES
from tests.choose.polyhedral.random_nests import TINY, races
from tests.harness import compile_and_run
from tilewright.choose import nest
from tilewright.choose.nest import schedule_nest
from tilewright.choose.polyhedral import automatic, sharing, solver
from tilewright.frontend.nest import import_nest
from tilewright.hardware.load import load_target
from tilewright.steps.schedule import Schedule
from tilewright.tree import traversal
from tilewright.tree.interpreter import run_function
from tilewright.tree.nodes import CORES, LANES, Scope
from tilewright.tree.printer import format_function
from tilewright.tree.verifier import verify_function

TARGET = load_target("x86-64-v3")
BY_NAME = {case.name: case for case in CASES}


def triangular_product(B, A):
    for i in range(B.shape[0]):
        for j in range(B.shape[1]):
            for k in range(i + 1, B.shape[0]):
                B[i, j] += A[k, i] * B[k, j]


def back_substitution(X, U):
    for i in range(X.shape[0] - 1, -1, -1):
        for j in range(X.shape[1]):
            for k in range(X.shape[0] - 1, i, -1):
                X[i, j] -= U[i, k] * X[k, j] / 16
            X[i, j] /= U[i, i] + 1


def scaled_product(C, A):
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            total = 0.0
            for k in range(A.shape[0]):
                total += A[k, i] * A[j, k]
            C[i, j] = 0.5 * total + 0.25 * C[i, j]


def shortest_two_hops(D, W):
    for i in range(D.shape[0]):
        for j in range(D.shape[1]):
            for k in range(2, W.shape[0]):
                D[i, j] = min(D[i, j], W[i, k] + W[k, j])


def batched(C, A):
    for b in range(2):
        for i in range(9):
            for j in range(C.shape[1]):
                for k in range(A.shape[0]):
                    C[9 * b + i, j] += A[i + b, k] * A[k, j]


def padded_filter(out, image):
    for y in range(out.shape[0]):
        for x in range(out.shape[1]):
            total = 0.0
            for r in range(-1, 2):
                for s in range(-1, 2):
                    if 0 <= y + r < out.shape[0] and 0 <= x + s < out.shape[1]:
                        total += image[y + r, x + s] * image[r + 1, s + 1]
            out[y, x] = total


def transposed(out, A):
    for i in range(A.shape[0]):
        for j in range(A.shape[1]):
            if A[i, j] > 0.3:
                out[j, i] = A[i, j]


def normal_equations(out, A):
    partial = np.zeros(A.shape[0])
    for i in range(A.shape[0]):
        for j in range(A.shape[1]):
            partial[i] += A[i, j] * out[0, j]
        for j in range(A.shape[1]):
            out[1, j] += A[i, j] * partial[i]


def folding(best, score):
    for i in range(best.shape[0] - 1, -1, -1):
        for j in range(i + 1, best.shape[0]):
            best[i, j] = max(best[i, j], best[i, j - 1] + score[i, j])
            for k in range(i + 1, j):
                best[i, j] = max(best[i, j], best[i, k] + best[k + 1, j])


def rows_in_place(A, row):
    for i in range(A.shape[0]):
        for j in range(A.shape[1]):
            row[0, j] = 0
            for k in range(A.shape[1]):
                row[0, j] += A[i, k] * (j - k)
        for j in range(A.shape[1]):
            A[i, j] = row[0, j] / 64


def tridiagonal(x, p):
    for i in range(x.shape[0]):
        for j in range(1, x.shape[1]):
            p[i, j] = x[j, i] / (p[i, j - 1] + 2)
        for j in range(x.shape[1] - 2, -1, -1):
            x[j, i] = p[i, j] * x[j + 1, i]


OTHERS = [
    *(folding, rows_in_place, tridiagonal),
    *(triangular_product, back_substitution, scaled_product, shortest_two_hops),
    *(batched, padded_filter, transposed, normal_equations),
]


def small_arguments(kernel, size):
    if case := BY_NAME.get(kernel.__name__):
        return case.arguments({1: 8 * size, 2: size, 3: size // 2}[case.axes])
    names = kernel.__code__.co_varnames[:2]
    values = np.random.default_rng(0).random((2, size, size))
    return dict(zip(names, (values * 99).astype(np.int32) if kernel is folding else values, strict=True))


def assert_as_python(kernel, arguments, actual):
    expected = {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in arguments.items()}
    kernel(**expected)
    for name in (name for name in actual if isinstance(expected[name], np.ndarray)):
        np.testing.assert_array_equal(actual[name], expected[name], strict=True)


@pytest.fixture
def eager(monkeypatch, caplog):
    """Every plan is taken, however small the nest, and none may be refused."""
    monkeypatch.setattr(automatic, "MIN_GAIN", 0)
    monkeypatch.setattr(automatic, "MIN_CYCLES", 0)
    monkeypatch.setattr(sharing, "MIN_PARALLEL_CYCLES", 0)
    yield
    assert not any("refused" in record.getMessage() for record in caplog.get_records("call"))


@pytest.mark.parametrize("kernel", [*(case.kernel for case in CASES), *OTHERS])
@pytest.mark.tools
def test_small_tiles_on_two_threads_give_pythons_bits(kernel, eager):
    arguments = small_arguments(kernel, 19)
    scheduled = schedule_nest(import_nest(kernel, arguments), TINY, 2, "auto", "exact").function
    verify_function(scheduled)
    assert races(scheduled) is None
    assert_as_python(kernel, arguments, run_function(scheduled, arguments))


@pytest.mark.parametrize(
    "kernel", [kernels.gauss_seidel, kernels.lu, kernels.syrk, kernels.floyd_warshall, kernels.alignment]
)
def test_the_cpp_gives_pythons_bits(kernel, eager):
    arguments = small_arguments(kernel, 53)
    assert_as_python(kernel, arguments, compile_and_run(kernel, arguments, threads=2))


def test_a_register_tile_stops_at_the_last_row_that_has_a_term(eager):
    def suffix_sums(out, B):
        for i in range(11):
            for k in range(i + 1, 11):
                for j in range(out.shape[1]):
                    out[i, j] += B[j, k]

    arguments = small_arguments(suffix_sums, 40)
    scheduled = schedule_nest(import_nest(suffix_sums, arguments), TINY, 1, "auto", "exact").function
    assert_as_python(suffix_sums, arguments, run_function(scheduled, arguments))


def full_size(name, threads=1, schedule="auto"):
    case = BY_NAME[name]
    return schedule_nest(
        import_nest(case.kernel, case.arguments(case.size)), TARGET, threads, schedule, "fused"
    ).function


def loops_of(function):
    return [
        [loop.name + f"@{loop.binding}" * bool(loop.binding) for loop in x] for _, x in traversal.leaves(function.body)
    ]


def test_a_stencil_is_tiled_in_time_with_the_users_subscripts_and_no_test():
    function = full_size("jacobi_2d")
    assert [names[:2] + names[-4:-1] for names in loops_of(function)] == [["t_tile", "i_tile", "t", "i", "j"]] * 2
    assert not any(isinstance(node, Scope) and node.guard is not None for node in traversal.walk(function.body))
    assert "v[i, j + lane] = " in format_function(function)


def test_threads_start_a_stencils_diamonds_at_once_and_a_recurrences_tiles_in_turn():
    function = full_size("jacobi_2d", 2)
    assert loops_of(function)[0][:2] == ["front", f"i_tile@{CORES}"] and "i_back = 2 * t - i" in function.note
    assert loops_of(full_size("gauss_seidel", 2))[0][:2] == ["front", f"t_tile@{CORES}"]


def test_a_recurrence_gets_a_wavefront_innermost():
    assert {tuple(names[-2:]) for names in loops_of(full_size("gauss_seidel"))} == {("wave", "i")}


@pytest.mark.parametrize(("name", "threads"), [("two_products", 1), ("cholesky", 1), ("lu", 2), ("syrk", 2)])
def test_products_get_register_tiles(name, threads):
    assert any(names[-4:] == ["k", "row", "vector", f"lane@{LANES}"] for names in loops_of(full_size(name, threads)))


def scheduled_loops(kernel, *shapes, dtype=np.float32):
    arguments = dict(zip(kernel.__code__.co_varnames, (np.zeros(shape, dtype) for shape in shapes), strict=False))
    return loops_of(schedule_nest(import_nest(kernel, arguments), TARGET, 1, "auto", "exact").function)


def wide_filter(out, image, taps):
    for y in range(out.shape[0]):
        for x in range(out.shape[1]):
            total = 0.0
            for r in range(taps.shape[0]):
                for s in range(taps.shape[1]):
                    total += image[y + r, x + s] * taps[r, s]
            out[y, x] = total


def test_a_filter_sums_neighbouring_outputs_in_vectors():
    found = scheduled_loops(wide_filter, (300, 300), (308, 308), (9, 9))
    assert ["y", "r", "x_tile", "s", "vector", f"lane@{LANES}"] in found


def test_recurrences_along_rows_are_interleaved():
    def smooth(y, x):
        for c in range(y.shape[0]):
            for n in range(1, y.shape[1]):
                y[c, n] = x[c, n] + 0.5 * y[c, n - 1]

    assert scheduled_loops(smooth, (32, 9000), (32, 9000)) == [["c_tile", "n", "c"]]


def test_recurrences_in_scalars_are_interleaved_too():
    def smooth(y, x):
        for c in range(y.shape[0]):
            last = np.float32(0)
            for n in range(y.shape[1]):
                y[c, n] = x[c, n] + last * last
                last = y[c, n]

    assert ["c_tile", "n", "c"] in scheduled_loops(smooth, (320, 900), (320, 900))


def test_a_strip_of_rows_goes_through_both_sweeps_of_a_solver():
    def implicit(x, p):
        for _ in range(50):
            for i in range(x.shape[0]):
                for j in range(1, x.shape[1]):
                    p[i, j] = x[j, i] / (p[i, j - 1] + 2)
                for j in range(x.shape[1] - 2, -1, -1):
                    x[j, i] = p[i, j] * x[j + 1, i]

    function = import_nest(implicit, small_arguments(implicit, 900))
    assert schedule_nest(function, TARGET, 1, "auto", "exact").function.note.count("i_tile") == 1


def test_a_wavefront_over_rows_of_a_power_of_two_spreads_over_the_cache(eager):
    def relax(u):
        for i in range(1, 17):
            for j in range(1, 100):
                u[i, j] = 0.5 * (u[i - 1, j] + u[i, j - 1])

    arguments = {"u": np.random.default_rng(0).random((17, 512))}
    scheduled = schedule_nest(import_nest(relax, arguments), TARGET, 1, "auto", "exact").function
    assert "u[i, wave - 9 * i] = " in format_function(scheduled)
    assert_as_python(relax, arguments, run_function(scheduled, arguments))


def test_a_dynamic_program_keeps_its_fronts_in_vectors():
    assert ["i_tile", "wave", f"lane@{LANES}"] in loops_of(full_size("alignment"))


def test_a_front_is_not_a_sliver_of_a_wide_vector(eager):
    function = import_nest(kernels.alignment, small_arguments(kernels.alignment, 40))
    scheduled = schedule_nest(function, load_target("hexagon-v66"), 1, "auto", "exact").function
    assert ["i_tile", "wave", f"lane@{LANES}"] not in loops_of(scheduled)


def test_a_stencil_keeps_short_rows_whole():
    assert loops_of(full_size("heat_3d"))[0][:-1] == ["t_tile", "i_tile", "j_tile", "t", "i", "j", "k"]


@pytest.mark.parametrize(("start", "is_held"), [(1, True), (0, False)])
def test_an_element_stays_in_a_scalar_unless_the_loop_reads_it_by_another_name(start, is_held):
    def accumulate(a, first):
        for i in range(a.shape[0]):
            for j in range(i + first, a.shape[0]):
                a[i] += a[j]

    function = import_nest(accumulate, {"a": np.zeros(9)}, {"first": start})
    assert ("sum += a[j]" in format_function(schedule_nest(function, TARGET, 1, "auto", "exact").function)) == is_held


@pytest.mark.parametrize(
    ("kernel", "size", "expected"),
    [(folding, 900, "product(of='S1'"), (rows_in_place, 200, "row_own")],
)
def test_tables_and_temporaries_get_vector_code(kernel, size, expected):
    function = schedule_nest(import_nest(kernel, small_arguments(kernel, size)), TARGET, 1, "auto", "exact").function
    assert expected in format_function(function)


def test_clamps_leave_the_inner_loop():
    assert "image[y, lane + x - 1] + image[y, lane + x + 1]" in format_function(full_size("unsharp_mask"))


def test_without_a_gain_the_order_is_kept():
    def add(a, b):
        for i in range(a.shape[0]):
            for j in range(a.shape[1]):
                a[i, j] += b[i, j]

    function = import_nest(add, {"a": np.zeros((1000, 1000)), "b": np.zeros((1000, 1000))})
    assert schedule_nest(function, TARGET, 1, "auto", "exact").function == function


def test_the_objective_and_the_algorithm_can_be_chosen():
    def sweep(a):
        for i in range(1, 400):
            for j in range(399):
                a[i, j] = a[i - 1, j + 1] * 0.5

    function = import_nest(sweep, {"a": np.zeros((400, 400))})
    for options, outer in ((("pluto", "parallelism"), "j = i + j"), (("feautrier",), "loops('i, j'")):
        scheduled = schedule_nest(function, TARGET, 2, Schedule().automatic(*options), "exact")
        assert outer in scheduled.function.note
        assert loops_of(scheduled.function)[0][0].endswith(CORES) == ("parallelism" in options)


@pytest.mark.parametrize(("module", "limit"), [(solver, "TIME_LIMIT"), (nest, "AUTOMATIC_OPERATIONS")])
def test_a_scheduler_that_runs_too_long_is_stopped(module, limit, monkeypatch, caplog):
    monkeypatch.setattr(module, limit, 0.001 if module is solver else 20_000)
    with caplog.at_level(logging.WARNING, "tilewright"):
        assert full_size("jacobi_2d") == full_size("jacobi_2d", schedule="none")
    assert "limit" in caplog.text and "keeping the loops' order" in caplog.text
