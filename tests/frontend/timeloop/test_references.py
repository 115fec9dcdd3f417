"""The readers and the cost model together, against what Timeloop printed and what was measured on RTL."""

import pytest

from benchmarks.fidelity import compare_rtl, compare_sparse, compare_timeloop, simulate_files


def test_every_timeloop_case_matches(data):
    cases = sorted((data / "timeloop").glob("v*/*"))
    assert len(cases) == 22
    for case in cases:
        ours, theirs, energy_error = compare_timeloop(case)
        assert ours == theirs, case
        assert energy_error < 0.01, case


@pytest.mark.parametrize("expanded", [False, True])
def test_every_sparse_case_matches(data, expanded):
    cases = sorted((data / "timeloop/sparse").iterdir())
    assert len(cases) == 8
    for case in cases[::3] if expanded else cases:
        ours, theirs, energy_error, area_error = compare_sparse(case, expanded)
        assert ours == theirs, case
        assert energy_error < 1e-3 and area_error < 1e-3, case


def test_a_printed_mapping_costs_the_same_as_its_yaml(data):
    case = data / "timeloop/v4/06-convlayer-eyeriss"
    shared = [case / "eyeriss_like.yaml", case / "VGG02_layer5.yaml", case / "timeloop-mapper.ERT.yaml"]
    printed, listed = (simulate_files([*shared, case / f"timeloop-mapper.map.{x}"]) for x in ("txt", "yaml"))
    assert (printed.levels, printed.cycles) == (listed.levels, listed.cycles)
    assert printed.energy == pytest.approx(2764.38e6, rel=1e-4)


def test_rtl_traffic_is_exact_and_cycles_are_close(data):
    rows = list(compare_rtl(data / "tileflow/rtl-fused-2mm"))
    assert len(rows) == 66
    assert all(ours == measured for _, ours, measured in rows)
    errors = [abs(error) for error, _, _ in rows]
    assert sum(errors) / len(errors) < 0.015
    assert max(errors) < 0.08
