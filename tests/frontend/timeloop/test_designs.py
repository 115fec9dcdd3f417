"""Four more of Timeloop's public examples, restated here, against the counts that Timeloop printed for them."""

import json

import pytest

from benchmarks.fidelity import simulate_files
from tilewright import TilewrightError
from tilewright.api.sweep.settings import Variants
from tilewright.frontend.study import target_from

CONVOLUTION = {"Weights": ["C", "M", "R", "S"], "Inputs": ["N", "C", "R+P", "S+Q"], "Outputs": ["N", "M", "Q", "P"]}


@pytest.fixture
def simulate(tmp_path):
    """A level is its name, instances, attributes, loops (outermost first), spatial loops, and what it keeps."""

    def run(spaces, levels, units, stride=1, densities=None, **more):
        def axis(text):
            return [[name, "stride"] if position else [name] for position, name in enumerate(text.split("+"))]

        extents, mapping = {x: 1 for axes in spaces.values() for text in axes for x in text.split("+")}, []
        for name, _, _, temporal, spatial, kept in levels:
            mapping.append({"target": name, "type": "bypass", "bypass": [x for x in spaces if x[0] not in kept]})
            for kind, loops in (("temporal", temporal), ("spatial", spatial)):
                order = [loop[0] for loop in reversed(loops.split())]
                mapping += [{"target": name, "type": kind, "factors": loops, "permutation": order}] if loops else []
                for loop in loops.split():
                    extents[loop[0]] *= int(loop[1:])
        listed = [{"name": x, "projection": [*map(axis, y)], "read_write": x[0] in "OZ"} for x, y in spaces.items()]
        shape = {"dimensions": list(extents), "coefficients": [{"name": "stride"}], "data_spaces": listed}
        local = [{"name": f"{x[0]}[1..{x[1]}]", "class": "storage", "attributes": x[2]} for x in levels]
        study = {
            "architecture": {"version": 0.4, "local": [*local, {"name": f"mac[1..{units}]", "class": "intmac"}]},
            "problem": {"shape": shape, "instance": {**extents, "stride": stride, "densities": densities}},
            "mapping": mapping,
        }
        (tmp_path / "study.yaml").write_text(json.dumps(study | more, indent=1))
        result = simulate_files([tmp_path / "study.yaml"])
        return result.cycles, {(x.memory.name, name[0]): y for x in result.levels for name, y in x.tensors.items()}

    return run


def counts(costs):
    return {key: (cost.reads, cost.fills, cost.updates) for key, cost in costs.items()}


def test_units_without_registers_share_an_input_through_their_links(simulate):
    levels = [("DRAM", 1, {}, "C2 N32 M2 Q4 P128", "", "WIO"), ("buffer", 1, {}, "C64 Q32 M8", "M8", "WIO")]
    cycles, costs = simulate(CONVOLUTION, levels, 8)
    assert cycles == 1073741824
    assert [counts(costs)["buffer", name] for name in "WIO"] == [
        (8589934592, 524288, 0),
        (134217728, 134217728, 0),
        (8522825728, 67108864, 8589934592),
    ]


def test_a_chiplet_with_clustered_registers(simulate):
    levels = [
        ("DRAM", 1, {}, "Q28", "", "WIO"),
        ("Global", 1, {}, "P4", "M4 C3", "IO"),
        ("Inputs", 16, {}, "Q4", "M4", "I"),
        ("Weights", 64, {}, "R3 P4 S3", "", "W"),
        ("Sums", 64, {}, "M2 P7", "", "O"),
        ("Registers", 256, {"width": 512, "datawidth": 8, "cluster_size": 64}, "", "", "W"),
    ]
    table = [{"name": "Registers", "actions": [{"name": "read", "energy": 1}]}]
    cycles, costs = simulate(CONVOLUTION, levels, 256, stride=2, ERT={"tables": table})
    expected = {
        ("Global", "I"): (170100, 151875, 0),
        ("Global", "O"): (802816, 0, 1204224),
        ("Inputs", "I"): (225792, 56700, 0),
        ("Weights", "W"): (32256, 18, 0),
        ("Sums", "O"): (200704, 50176, 225792),
        ("Registers", "W"): (225792, 32256, 0),
    }
    assert cycles == 225792 and counts(costs).items() >= expected.items()
    # The 48 busy registers lie in four clusters, each of which pays for one register's accesses.
    assert costs["Registers", "W"].energy == pytest.approx(4 * (225792 + 32256))


METADATA = {"datawidth": 8, "metadata_storage_width": 4, "metadata_datawidth": 4}


def optimized(name, formats, skipped=()):
    spaces = [{"name": x, "ranks": [{"format": rank} for rank in ranks.split()]} for x, ranks in formats.items()]
    actions = [{"type": "skipping", "target": x, "condition_on": y} for x, y in dict(skipped).items()]
    return {"name": name, "representation_format": {"data_spaces": spaces}, "action_optimization": actions}


def test_a_tiled_product_of_two_compressed_matrices(simulate):
    levels = [("Backing", 1, METADATA | {"width": 32}, "N4", "", "ABZ"), ("Buffer", 1, METADATA, "K8 N2 M8", "", "BZ")]
    targets = [
        optimized("Backing", {"A": "UOP CP", "B": "UOP UOP CP"}),
        optimized("Buffer", {"A": "UOP CP", "B": "UOP CP"}, {"A": ["B"], "B": ["A"], "Z": ["A", "B"]}),
    ]
    spaces, densities = {"A": ["M", "K"], "B": ["N", "K"], "Z": ["M", "N"]}, {"A": 0.25, "B": 0.5}
    cycles, costs = simulate(spaces, levels, 1, densities=densities, sparse_optimizations={"targets": targets})
    keys = ("Backing", "A"), ("Backing", "B"), ("Buffer", "B"), ("Buffer", "Z")
    assert cycles == 64 and [counts(costs)[x] for x in keys] == [(64, 0, 0), (32, 0, 0), (64, 32, 0), (56, 0, 64)]
    assert [costs[x].sparse["metadata_reads"] / 4 for x in keys[:3]] == [36 + 64, 5 + 36 + 32, 72 + 64]


def test_compressed_weights_over_an_array(simulate):
    levels = [("Backing", 1, METADATA | {"width": 32}, "M4", "M4", "WIO"), ("Buffer", 4, METADATA, "Q9 S3", "", "IO")]
    skipped = {"Inputs": ["Weights"], "Outputs": ["Weights"]}
    targets = [optimized("Backing", {"Weights": "UOP UOP RLE"}), optimized("Buffer", {}, skipped)]
    cycles, costs = simulate(
        CONVOLUTION, levels, 4, densities={"Weights": 0.4333}, sparse_optimizations={"targets": targets}
    )
    keys = ("Backing", "W"), ("Buffer", "I"), ("Buffer", "O")
    assert cycles == 47 and [counts(costs)[x] for x in keys] == [(188, 0, 0), (47, 11, 0), (31, 0, 47)]
    assert costs["Backing", "W"].sparse["metadata_reads"] / 4 == 45 + 180 + 188


ARRAY = """architecture:
  version: 0.4
  nodes:
  - !Component {name: DRAM, class: DRAM, attributes: {width: 8, datawidth: 8}}
  - !Container {name: PE, spatial: {meshX: 4}, constraints: {spatial: {factors: [P=1]}}}
  - !Component
    name: spad
    class: SRAM
    attributes: {depth: 64, width: 8, datawidth: 8}
    constraints: {dataspace: {keep: [Weights], bypass: [Inputs]}}
  - !Component {name: mac, class: intmac}
"""


def test_an_architecture_becomes_a_target_for_other_workloads(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "arch.yaml").write_text(ARRAY)
    workload = {"dimensions": {"m": 8, "n": 8, "k": 8}, "statements": ["C[m, n] += A[m, k] * B[k, n]"]}
    (tmp_path / "work.yaml").write_text(json.dumps({"version": 1, "workload": workload}))
    status, _, errors = cli("map", "work.yaml", "arch.yaml")
    assert status == 2 and "arch.yaml:5" in errors and "tilewright targets ARCHITECTURE.yaml" in errors
    _, text, errors = cli("targets", "arch.yaml")
    assert "arch.yaml:5" in errors and "left out" in errors
    (tmp_path / "mine.yaml").write_text(text)
    result = json.loads(cli("map", "work.yaml", "--target=mine.yaml", "--effort=0.1", "--json")[1])
    assert result["cycles"] == 8 * 8 * 8 // 4 and "A" not in result["levels"]["spad"]["tensors"]


def test_a_sweep_takes_the_mesh_of_an_array_by_its_own_name(tmp_path):
    (path := tmp_path / "arch.yaml").write_text(ARRAY)
    variants = Variants(target_from([str(path)]), None)
    assert variants.target({"PE.meshY": "3"}).memories[1].fanout == (4, 3)
    with pytest.raises(TilewrightError, match="Vary a level's size"):
        variants.target({"spad.depth": "3"})
