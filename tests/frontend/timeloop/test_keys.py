"""Every key that changes Timeloop's result is used or refused."""

import json

import pytest

FILE = """
architecture:
  version: 0.3
  subtree:
    - name: chip
      local:
        - {name: Store, class: SRAM, attributes: {depth: 256, datawidth: 8, %(store)s}}
        %(network)s
        - {name: "Unit[0..3]", class: intmac, attributes: {datawidth: 8, %(unit)s}}
problem:
  shape:
    name: matvec
    dimensions: [I, J]
    data-spaces:
      - {name: Mat, projection: [[[I]], [[J]]]}
      - {name: Vec, projection: [[[J]]]}
      - {name: Res, projection: [[[I]]], read-write: true}
  instance: {I: 8, J: 4, densities: {Mat: {distribution: fixed-structured, density: 0.25}}}
%(section)s:
  - {target: Store, type: temporal, %(temporal)s}
  - {target: Store, type: spatial, %(spatial)s}
%(rest)s
"""


@pytest.fixture
def study(cli, tmp_path):
    def run(command="simulate", *options, **parts):
        parts = dict.fromkeys(("store", "network", "unit", "temporal", "spatial", "rest"), "") | parts
        parts["section"] = "mapping" if command == "simulate" else "constraints"
        if command == "simulate":
            parts["temporal"] = "factors: I=2 J=4, " + parts["temporal"]
            parts["spatial"] = "factors: I=4, " + parts["spatial"]
        (tmp_path / "study.yaml").write_text(FILE % parts)
        status, printed, errors = cli(command, tmp_path / "study.yaml", "--json", *options)
        return errors if status else json.loads(printed)

    return run


def energies(*names):
    return f"ERT: {{tables: [{', '.join(f'{{name: {x}, actions: [{{name: leak, energy: 1}}]}}' for x in names)}]}}"


def saving(entry, level="Store"):
    return f"sparse_optimizations: {{targets: [{{name: {level}, action-optimization: [{entry}]}}]}}"


EITHER = "{target: Mat, condition-on: [Vec]}, {target: Vec, condition-on: [Mat]}"


@pytest.mark.parametrize(
    ("parts", "key"),
    [
        ({"rest": saving("{type: skipping-spatial, target: Vec, condition-on: [Mat]}")}, "skipping-spatial"),
        ({"rest": saving(f"{{type: skipping, options: [{EITHER}]}}")}, "options"),
        ({"rest": saving("{type: gating, target: Vex, condition-on: [Mat]}", "Stor")}, "'Stor'"),
        ({"store": "read_bandwith: 1"}, "read_bandwidth"),
        ({"store": "per_dataspace_bandwidth_consumption_scale: {Mat: 1 / 2}"}, "consumption_scale"),
        ({"store": "network-fill-latency: 3"}, "network_fill_latency"),
        ({"store": "network_drain_latency: 3"}, "network_drain_latency"),
        ({"store": "reduction_supported: false"}, "reduction_supported"),
        ({"store": "min-utilization: 0.5"}, "min_utilization"),
        ({"store": "addr-gen-energy: 0.1"}, "addr_gen_energy"),
        ({"store": "power_gated_at: chip", "rest": energies("Store", "Unit")}, "power_gated_at"),
        ({"network": "- {name: Bus, class: XY_NoC}", "rest": energies("Bus")}, "network Bus"),
        ({"rest": energies("Stor", "Unit")}, "'Stor'"),
        ({"temporal": "no_reuse: [Vec]"}, "no_reuse"),
        ({"temporal": "rmw_first_update: [Res]"}, "rmw_first_update"),
        ({"spatial": "no_multicast_no_reduction: [Vec]"}, "no_multicast_no_reduction"),
        ({"rest": "  - {target: Store, type: skew, modulo: 4}"}, "skew"),
        ({"rest": "globals: {environment_variables: {TIMELOOP_ENABLE_FIRST_READ_ELISION: 0}}"}, "READ_ELISION"),
    ],
)
def test_what_is_not_modelled_is_refused(study, parts, key):
    errors = study(**parts)
    assert key in errors and "study.yaml:" in errors


def test_defaults_and_other_tools_attributes_change_nothing(study):
    harmless = {
        "store": "network_fill_latency: 0, reduction_supported: true, metadata_storage_depth: 64, "
        "real_depth: 3, power_gated_at: Store, "
        "per_dataspace_bandwidth_consumption_scale: {Mat: 1}",
        "unit": "dac_datawidth: 1, width_a: 8, num_instances: 2",
        "spatial": "no_link_transfer: [], no_reuse: []",
        "rest": "sparse_optimizations: {targets: [{name: Store, action_optimization: []}]}\n"
        "mapper: {optimization_metric: last_level_accesses, max_temporal_loops_in_a_mapping: 2}",
    }
    assert study(**harmless) == study() and study()["cycles"] == 8


def test_multicast_is_turned_off(study):
    reads = [
        study(spatial=spatial)["levels"]["Store"]["tensors"]["Vec"]["reads"]
        for spatial in ("", "no_link_transfer: [Vec]", "no_multicast_no_reduction: ['*']", "no_reuse: ['*']")
    ]
    assert reads == [4, 8, 16, 32]


def test_energies_among_the_attributes_are_used(study):
    found = study(store="vector-access-energy: 2", unit="energy: 10")
    counts = found["levels"]["Store"]["tensors"].values()
    assert found["energy_pj"] == 32 * 10 + 2 * sum(x["reads"] + x["fills"] + x["updates"] for x in counts)


def test_the_search_obeys_the_files(study):
    assert study("map")["cycles"] == 8
    assert study("map", temporal="default_min_factor: 4")["cycles"] == 16
    assert study("map", spatial="no_iteration_over_dataspaces: [Mat]")["cycles"] == 32
    asks = {"unit": "energy: 1", "rest": "mapper: {optimization-metrics: [energy, delay]}"}
    assert study("map", **asks)["objective"] == "energy"
    assert study("map", "--objective", "EDP", **asks)["objective"] == "edp"
    assert "last_level_accesses" in study("map", rest="mapper: {optimization_metric: last-level-accesses}")
    assert "maximize_dims" in study("map", spatial="maximize_dims: [[I]]")
    assert "utilization" in study("map", rest="  - {target: Store, type: utilization, min: 0.9}")
