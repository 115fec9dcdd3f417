"""The expected counts of sparse hardware, against counts on real tensors and counts by hand."""

import itertools
import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tilewright.core.density import Density
from tilewright.core.documents import format_document, parse_document
from tilewright.frontend.study import read_study
from tilewright.hardware.target_file import describe_target, read_target

EXAMPLES = Path(__file__).parents[2] / "examples/sparsity"
M, N, K = 96, 96, 48
WORKLOAD = """
version: 1
workload:
  dimensions: {m: 96, n: 96, k: 48}
  type: int32
  statements: [{product: "C[m, n] += A[m, k] * B[k, n]"}]
  densities: {%s}
mapping:
  - {temporal: DRAM, loops: {m: 48, n: 96, k: 12}}
  - {temporal: buffer, loops: {m: 2, k: 4}}
  - op: product
"""
TARGET = """
version: 1
name: test
memories:
  - {name: DRAM, read_energy: 100, %s}
  - {name: buffer, read_energy: 1, %s}
arithmetic: {energy: 10, %s}
"""


@pytest.fixture
def simulate(cli, tmp_path):
    def run(densities, outer="", inner="", unit="", *options):
        (tmp_path / "work.yaml").write_text(WORKLOAD % densities)
        (tmp_path / "target.yaml").write_text(TARGET % (outer, inner, unit))
        status, printed, errors = cli("simulate", tmp_path / "work.yaml", tmp_path / "target.yaml", "--json", *options)
        return errors if status else json.loads(printed)

    return run


def tensors(result, level):
    return result["levels"][level]["tensors"]


def scattered(shape, share, seed):
    size = np.prod(shape)
    return (np.random.default_rng(seed).permutation(size) < size * share).reshape(shape)


def test_skipping_agrees_with_a_run_on_random_tensors(simulate):
    result = simulate(
        "A: 0.125, B: 0.5", "sparsity: {skip: {B: A}}", "sparsity: {skip: {B: A, C: [A, B]}}", "gates: true"
    )
    runs = []
    for seed in range(20):
        a, b = scattered((M, K), 0.125, seed), scattered((K, N), 0.5, seed + 100)
        # A tile of B is fetched for each n, unless the 2 x 4 tile of A that it would meet is empty.
        fetched = a.reshape(48, 2, 12, 4).any((1, 3)).sum() * N * 4
        runs.append((fetched, fetched, a.sum() * N, (a.astype(int) @ b).sum(), (a.astype(int) @ ~b).sum()))
    outer, inner = tensors(result, "DRAM"), tensors(result, "buffer")
    ours = outer["B"]["reads"], inner["B"]["fills"], inner["B"]["reads"], result["computes"], result["gated_computes"]
    assert ours == pytest.approx(np.mean(runs, 0), rel=0.01)
    assert inner["C"]["updates"] == result["computes"] and result["cycles"] == M * N * K // 8


def test_gating_keeps_the_cycles_and_the_ports_busy(simulate):
    gated, skipped = (
        simulate("A: 0.25", "", f"read_bandwidth: 4, sparsity: {{{x}: {{B: A}}}}") for x in ("gate", "skip")
    )
    dense = simulate("A: 0.25", "", "read_bandwidth: 4")
    assert gated["cycles"] == dense["cycles"] > skipped["cycles"]
    assert gated["energy_pj"] == skipped["energy_pj"] == dense["energy_pj"] - 0.75 * M * N * K * (10 + 1)
    assert (gated["gated_computes"], skipped["skipped_computes"]) == (0.75 * M * N * K,) * 2


@pytest.mark.parametrize(
    ("ranks", "bits"),
    [
        ("bitmask", 8),
        ("coordinates", 2 * 3),
        ("[offsets, coordinates]", 3 * 4 + 2 * 2),
        ("[{encoding: run_length, bits: 5}]", 2 * 5),
        ("[coordinates, bitmask]", 2 * (1 + 4) + 2 * 4),
    ],
)
def test_a_format_stores_the_nonzeros_and_its_metadata(simulate, ranks, bits):
    """The buffer's tile of A is 2 x 4, and each row has one nonzero."""
    result = simulate("A: {density: 0.25, distribution: structured}", "", f"sparsity: {{formats: {{inputs: {ranks}}}}}")
    held, tiles = tensors(result, "buffer")["A"], 48 * 96 * 12
    assert (held["utilized_capacity"], held["fills"], held["metadata_fills_bits"]) == (2, 2 * tiles, bits * tiles)
    assert result["levels"]["buffer"]["occupied_bytes"] == 4 * (2 + 4 + 2) + -(-bits // 8)


def test_a_compressed_tile_fits_where_a_dense_one_does_not(simulate):
    densities, level = "A: {density: 0.25, distribution: structured}", "size: 40, sparsity: {formats: {A: bitmask}%s}"
    assert "capacity of buffer" in simulate(densities, "", "size: 40")
    assert "capacity of buffer" in simulate("A: 0.25", "", level % "")
    assert simulate(densities, "", level % "")["cycles"] == M * N * K
    assert "metadata in buffer" in simulate(
        densities, "", level.replace("bitmask", "[offsets, bitmask]") % ", metadata_size: 1"
    )


def test_the_arithmetic_skips_only_what_has_metadata(simulate):
    result = simulate("A: 0.25, B: 0.5", "", "sparsity: {formats: {A: bitmask}}", "gates: true, skips: true")
    shares = [result[key] / (M * N * K) for key in ("computes", "gated_computes", "skipped_computes", "cycles")]
    assert shares == [0.125, 0.125, 0.75, 0.25]
    assert result["lower_bound_cycles"] <= result["cycles"] and result["lower_bound_energy_pj"] <= result["energy_pj"]


@pytest.mark.parametrize(("band", "tile"), [(0, (1, 1)), (1, (2, 4)), (5, (6, 3)), (30, (4, 4))])
def test_a_band_gives_each_tile_its_own_nonzeros(band, tile):
    rows, columns = np.indices((24, 12))
    counts = (abs(rows - columns) <= band).reshape(24 // tile[0], tile[0], 12 // tile[1], tile[1]).sum((1, 3))
    density = Density.banded(band, 24, 12)
    assert density.fraction == pytest.approx(counts.sum() / (24 * 12))
    assert (density.empty((24, 12), tile), density.most((24, 12), tile)) == pytest.approx(
        (np.mean(counts == 0), counts.max())
    )


def test_uniform_nonzeros_are_hypergeometric():
    placed = [sum(x < 3 for x in chosen) for chosen in itertools.combinations(range(10), 4)]
    assert dict(Density(0.4).chances((10,), (3,))) == pytest.approx(dict(enumerate(np.bincount(placed) / len(placed))))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (["A: 1.5"], "from 0 to 1"),
        (["Z: 0.5"], "no tensor named 'Z'"),
        (["A: {density: 0.5, band: 2}"], "banded"),
        (["A: 0.5", "sparsity: {skip: {weigths: inputs}}"], "'weights'"),
        (["A: 0.5", "sparsity: {formats: {A: bitmap}}"], "'bitmask'"),
        (["A: 0.5", "sparsity: {energies: {metadata_reads: 1}}"], "metadata_access_bits"),
        (["A: 0.5", "", "", "", "--density", "A=half"], "A=0.25"),
        (["A: 0.5", "", "", "", "--samples", "inputs.npz"], "--samples"),
    ],
)
def test_mistakes_are_named(simulate, parts, message):
    assert message in simulate(*parts)


def test_a_tensor_of_zeros_needs_no_work(simulate):
    result = simulate("A: 0", "sparsity: {formats: {A: bitmask}}", "sparsity: {formats: {A: bitmask}, skip: {B: A}}")
    assert result["computes"] == tensors(result, "DRAM")["A"]["reads"] == 0


def test_timeloops_sparse_architecture_is_a_target_of_ours(data):
    case = data / "timeloop/sparse/04.2.3-eyeriss-like-onchip-compression"
    target = read_study([case / "arch.yaml", case / "problem.yaml", *case.glob("*RT.yaml")]).target
    again = read_target(parse_document(format_document(describe_target(target)), "saved.yaml"))
    assert [x.sparsity for x in again.memories] == [x.sparsity for x in target.memories]


def test_the_search_uses_the_zeros(cli, tmp_path):
    files = EXAMPLES / "product.yaml", "--target", EXAMPLES / "accelerator.yaml", "--json"
    found = json.loads(cli("map", *files, "-o", tmp_path / "found.yaml")[1])
    again = json.loads(cli("simulate", tmp_path / "found.yaml", *files[1:])[1])
    assert found["lower_bound_cycles"] <= found["cycles"] == again["cycles"] < 0.3 * 256 * 256 * 512 / 64


def test_a_models_densities_come_from_its_weights_and_samples(cli, tmp_path):
    rng, shape = np.random.default_rng(0), (16, 16)
    first, second = ((rng.normal(size=shape) * scattered(shape, x, 1)).astype(np.float32) for x in (0.5, 0.25))
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        net (float[8, 16] x) => (float[8, 16] y) {
            t = MatMul(x, first) hidden = Relu(t) y = MatMul(hidden, second) }""")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (first, second), ("first", "second")))
    onnx.save(model, tmp_path / "net.onnx")
    np.savez(tmp_path / "samples.npz", x=(x := rng.normal(size=(5, 8, 16)).astype(np.float32)))
    (tmp_path / "target.yaml").write_text(TARGET % ("", "", "gates: true"))
    files = tmp_path / "net.onnx", "--target", tmp_path / "target.yaml", "--json"
    cli("map", *files, "--effort", "0.1", "-o", tmp_path / "found.yaml")

    def products(*options):
        return json.loads(cli("simulate", *files, tmp_path / "found.yaml", *options)[1])["computes"] - 8 * 16

    assert products() == 2048 * (0.5 + 0.25)
    active = np.mean(x @ first > 0)
    assert products("--samples", tmp_path / "samples.npz") == pytest.approx(2048 * (0.5 + 0.25 * active), abs=1)
    assert products("--density", "weights=0.125", "--density", "second=1") == 2048 * (0.125 + 1)
