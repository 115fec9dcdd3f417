import numpy as np
import pytest

import tilewright as tw
from benchmarks.nests import kernels
from benchmarks.nests.cases import CASES
from tests.gpu.checks import assert_agrees, normal, traffic
from tests.harness import assert_close, source_of


@pytest.mark.parametrize(
    "case",
    [x if x.name in ("gauss_seidel", "gemm", "lu") else pytest.param(x, marks=pytest.mark.tools) for x in CASES],
    ids=[x.name for x in CASES],
)
def test_nests_agree_with_python_and_use_many_threads(case):
    arguments = case.arguments({1: 200, 2: 34, 3: 8}[case.axes])
    model = tw.compile(case.kernel, "cuda-sm80", arguments)
    found = model.run(arguments)
    case.kernel(**arguments)
    for name, array in found.items():
        assert_close(array, arguments[name], 1e-6)
    assert "threadIdx" in source_of(model)
    assert traffic(model) == ("estimate" if any(type(x) is int for x in arguments.values()) else "exact")


def test_floyd_warshall_is_cut_at_its_pivot_and_needs_no_wavefront():
    arguments = {"distance": np.ones((300, 300), np.int32)}
    model = tw.compile(kernels.floyd_warshall, "cuda-sm80", arguments)
    assert "cut_at('j', 'k')" in model.schedule
    assert model.report["predicted"]["cycles"] < 10 * 300 * 2 * model.options.target.gpu.launch
    assert source_of(tw.compile(kernels.floyd_warshall, "cuda-sm80", arguments, schedule=model.schedule)) == source_of(
        model
    )


def blur(y, x):
    for i in range(y.shape[0]):
        y[i] = x[i] + x[i + 1] + x[i + 2]


STAGED = (
    "split('i', 64, 'block', 'i')\nbind('block', 'blocks')\nbind('i', 'threads')\nstage('x', 'block', memory='shared')"
)


def test_a_users_staging_gets_a_cooperative_copy_and_a_barrier():
    arguments = {"y": normal(200), "x": normal(202)}
    model = tw.compile(blur, "cuda-sm80", arguments, schedule=STAGED)
    assert_agrees(model, arguments, 0)
    assert source_of(model).count("__syncthreads") == 1
    assert traffic(model) == "exact" and model.device().global_bytes < 3 * 202 * 4


@pytest.mark.parametrize(
    ("target", "schedule", "message"),
    [
        ("cuda-sm80", "bind('i', 'threads')", "a block would have 40,000 threads, over the limit of 1,024"),
        (
            "cuda-sm80",
            STAGED.replace("64", "30000").replace("bind('i', 'threads')", "spread('i', 64)"),
            "takes 120008 bytes, over the limit of 101376 for shared",
        ),
        ("host", "bind('i', 'blocks')", "is for a GPU"),
    ],
)
def test_a_schedule_that_the_device_cannot_run_is_refused(target, schedule, message):
    with pytest.raises(tw.TilewrightError, match=message):
        tw.compile(blur, target, {"y": normal(40000), "x": normal(40002)}, schedule=schedule)


def smooth(y, x):
    for i in range(y.shape[0]):
        for j in range(y.shape[1]):
            for r in range(3):
                for s in range(3):
                    y[i, j] += x[i + r, j + s]


def test_a_stencil_reads_its_tile_and_halo_from_shared_memory():
    arguments = {"y": normal(150, 203), "x": normal(152, 205)}
    model = tw.compile(smooth, "cuda-sm80", arguments)
    found = model.run(arguments)["y"]
    smooth(**arguments)
    np.testing.assert_array_equal(found, arguments["y"])
    assert "gpu::shared<" in source_of(model)
    assert traffic(model) == "exact" and model.device().global_bytes < 4 * found.nbytes


def norms(rows, whole, a):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            rows[i] = a[i, j] * a[i, j] + rows[i]
    for j in range(a.shape[1]):
        whole[0] += a[0, j]


def test_sums_use_shuffles_only_if_their_order_is_free():
    arguments = {"rows": normal(5), "whole": normal(1), "a": normal(5, 700)}
    assert "across_threads" not in source_of(tw.compile(norms, "cuda-sm80", arguments))
    model = tw.compile(norms, "cuda-sm80", arguments, float_mode="fast")
    found = model.run(arguments)
    norms(**arguments)
    for name, array in found.items():
        assert_close(array, arguments[name], 1e-5)
    assert source_of(model).count("across_threads") == 2 and traffic(model) == "exact"


def running_sum(x):
    for i in range(1, x.shape[0]):
        x[i] += x[i - 1]


def test_dependent_iterations_cannot_be_threads():
    with pytest.raises(tw.TilewrightError, match="depend"):
        tw.compile(running_sum, "cuda-sm80", {"x": normal(64)}, schedule="bind('i', 'threads')")


def sparse_product(y, starts, columns, values, x):
    for i in range(y.shape[0]):
        for k in range(starts[i], starts[i + 1]):
            y[i] += values[k] * x[columns[k]]


def test_a_subscript_from_data_is_checked_before_it_is_used():
    arguments = {"y": normal(200), "starts": 2 * np.arange(201), "columns": np.arange(400) % 7}
    arguments |= {"values": normal(400), "x": normal(7)}
    model = tw.compile(sparse_product, "cuda-sm80", arguments)
    for name in ("starts", "columns"):
        with pytest.raises(tw.TilewrightError, match="` is out of bounds on axis 0"):
            model.run({**arguments, name: 2 * arguments[name]})
    assert_agrees(model, arguments)


def test_a_searched_mapping_compiles(cli, tmp_path):
    workload = "{version: 1, workload: {dimensions: {m: 64, n: 64, k: 32}, statements: ['C[m,n] += A[m,k] * B[k,n]']}}"
    (tmp_path / "product.yaml").write_text(workload)
    assert (
        cli("map", tmp_path / "product.yaml", "--target", "cuda-sm80", "--effort", 0.1, "-o", tmp_path / "found.yaml")[
            0
        ]
        == 0
    )
    model, a, b = tw.compile(tmp_path / "found.yaml", "cuda-sm80"), normal(64, 32), normal(32, 64)
    assert_close(model.run({"A": a, "B": b})["C"], a @ b)
    assert "blockIdx" in source_of(model) and "threadIdx" in source_of(model)
