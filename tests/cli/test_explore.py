import csv
import itertools
import json
import math
import os
import socket
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import onnx.parser
import pytest

import tilewright
from tests.project.support import eventually
from tilewright.api.sweep import runners
from tilewright.api.sweep.folder import FIGURES, Folder
from tilewright.api.sweep.points import evaluate_point
from tilewright.hardware.load import load_target
from tilewright.report import numbers

WORKLOAD = """\
version: 1
workload:
  dimensions: {m: 64, n: 48, k: 40}
  statements: ["C[m, n] += A[m, k] * B[k, n]"]
"""
SWEEP = (
    "--target=eyeriss",
    "--effort=0.1",
    "--vary=global_buffer.size=2,1KiB,8 KiB",
    "--vary=global_buffer.fanout.x=2,14",
)


@pytest.fixture
def explore(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(tilewright.__file__).parents[1]))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "=a&b.yaml").write_text(WORKLOAD)

    def run(folder, *options):
        status, _, errors = cli("explore", "=a&b.yaml", *SWEEP, "-o", folder, *options)
        assert status == 0, errors
        return (tmp_path / folder / "results.csv").read_text(), errors

    return run


def after_recording(monkeypatch, count, action):
    """Calls `action` once, when `count` points have been recorded."""
    record, recorded = Folder.record, []

    def counting(*arguments):
        record(*arguments)
        recorded.append(1)
        if len(recorded) == count:
            action()

    monkeypatch.setattr(Folder, "record", counting)


def test_a_sweep_keeps_its_failures_and_can_be_reproduced(explore, cli, tmp_path):
    rows = list(csv.DictReader(explore("out")[0].splitlines()))
    assert [bool(row["error"]) for row in rows] == [True, True, False, False, False, False]
    assert "capacity of global_buffer" in rows[0]["error"] and rows[0]["workload"] == "'=a&b.yaml"
    costs = [(int(row["units"]), int(row["cycles"])) for row in rows[2:]]
    beaten = [any(x <= a and y <= b and (x, y) != (a, b) for x, y in costs) for a, b in costs]
    assert [row["pareto"] == "false" for row in rows[2:]] == beaten
    assert len(ElementTree.parse(tmp_path / "out/pareto.svg").findall(".//{*}circle")) == 4
    files = (f"out/points/{rows[-1]['point']}.{kind}.yaml" for kind in ("target", "mapping"))
    assert json.loads(cli("simulate", *files, "--json")[1])["cycles"] == costs[-1][1]


def test_targets_are_compared_on_a_model_with_weights(explore, cli, tmp_path):
    model = """<ir_version: 9, opset_import: ["": 18]>
        net (float[8, 2] x) => (float[8, 3] y) <float[2, 3] w = {1, 2, 3, 4, 5, 6}> { y = MatMul(x, w) }"""
    onnx.save(onnx.parser.parse_model(model), tmp_path / "net.onnx")
    (tmp_path / "slow.yaml").write_text(cli("targets", "eyeriss")[1].replace("bandwidth: 8", "bandwidth: 1"))
    both = ("net.onnx", "--effort=0.1", "--json", "--target=eyeriss", "--target=slow.yaml")
    fast, slow = json.loads(cli("explore", *both)[1])["points"]
    assert [(x["target"], x["pareto"]) for x in (fast, slow)] == [("eyeriss", True), ("slow.yaml", False)]
    (group,) = json.loads(cli("map", *both[:-1])[1])["groups"]
    assert (group["cycles"], group["main_memory_bytes"]) == (fast["cycles"], fast["main_memory_bytes"])
    assert group["operators"] == ["MatMul"]
    assert "use `tilewright explore`" in cli("map", *both)[2]


def test_an_interrupted_sweep_resumes(explore, cli, tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    expected = explore("whole")[0]
    after_recording(monkeypatch, 3, interrupt)
    assert cli("explore", "=a&b.yaml", *SWEEP, "-o", "out")[0] != 0
    assert (tmp_path / "out/results.csv").read_text().count("not run yet") == 3
    with (tmp_path / "out/journal.jsonl").open("a") as journal:
        journal.write('\n{"key": "cut sho')
    table, errors = explore("out")
    assert table == expected and "3 of 6 points are already done" in errors
    (tmp_path / "=a&b.yaml").write_text(WORKLOAD.replace("64", "4"))
    assert "already done" not in explore("out")[1]


class Fatal:
    """Ends the process that receives it."""

    def __reduce__(self):
        return os._exit, (9,)


def test_a_process_that_dies_loses_only_its_point(explore, monkeypatch):
    def run_with_a_death(points, jobs):
        return runners.run_locally({**points, next(iter(points)): Fatal()}, jobs)

    with monkeypatch.context() as patch:
        patch.setattr("tilewright.api.sweep.run.run_locally", run_with_a_death)
        assert explore("out")[0].count("its process ended with status 9") == 1
    table, errors = explore("out")
    assert "its process ended" not in table and "5 of 6 points are already done" in errors


@pytest.mark.tools
def test_a_cluster_gives_the_local_result_when_a_worker_stops(explore, monkeypatch):
    from distributed import LocalCluster

    expected, loopback = explore("local")[0], "127.0.0.1:0"
    searched = explore("local search", "--budget=5")[0]
    options = {
        "dashboard_address": loopback,
        "worker_dashboard_address": loopback,
        "scheduler_kwargs": {"dashboard": False},
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", **options) as cluster:
        nanny = cluster.workers[0]
        after_recording(monkeypatch, 1, lambda: cluster.sync(nanny.close, timeout=60))
        assert explore("cluster", "--scheduler", cluster.scheduler_address)[0] == expected
        assert eventually(lambda: len(cluster.scheduler.workers) == 1)
        assert explore("cluster search", "--budget=5", "--scheduler", cluster.scheduler_address)[0] == searched


@pytest.fixture
def in_process(explore, cli, monkeypatch):
    """Runs a sweep whose points `evaluate` maps in this process, and gives its rows."""

    def run(*options, evaluate=evaluate_point):
        def run_here(points, jobs):
            yield from ((key, evaluate(point)) for key, point in points.items())

        monkeypatch.setattr("tilewright.api.sweep.run.run_locally", run_here)
        status, output, errors = cli("explore", "=a&b.yaml", "--effort=0.1", "--json", *options)
        assert status == 0, errors
        return json.loads(output)["points"]

    return run


@pytest.mark.parametrize(
    ("law", "growth"),
    [("", 4**0.54), ("scaling: {energy: 1}", 4), ("scaling: {energy: {64 KiB: 1, 256 KiB: 4, 1 MiB: 9}}", 3)],
)
def test_energy_and_area_follow_the_size_by_the_targets_law(law, growth, in_process, cli, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"{cli('targets', 'eyeriss')[1]}\n{law}")
    small, large = in_process("--target=mine.yaml", "--vary=global_buffer.size=128,512KiB")
    before, after = (load_target(f"sweep/points/{x['point']}.target.yaml").memories[1] for x in (small, large))
    assert before == load_target("mine.yaml").memories[1]
    assert (after.read_energy, after.write_energy) == pytest.approx((74.144 * growth, 75.215 * growth))
    assert large["area_mm2"] - small["area_mm2"] == pytest.approx(1.162549 * (4**0.96 - 1))
    assert large["energy_pj"] > small["energy_pj"]
    assert large["power_w"] == pytest.approx(large["energy_pj"] * 1e-12 / large["seconds"])


def test_a_figure_that_is_varied_is_not_scaled_and_designs_over_the_area_are_left_out(in_process):
    varied = "--vary=global_buffer.size=8,512,1024KiB", "--vary=global_buffer.read_energy=74.144"
    rows = in_process("--target=eyeriss", *varied, "--max-area=6 mm²")
    assert [row["global_buffer.size"] for row in rows] == ["8KiB", "512KiB"]
    assert load_target(f"sweep/points/{rows[1]['point']}.target.yaml").memories[1].read_energy == 74.144


def test_more_of_a_resource_never_gives_a_worse_point(in_process, cli):
    def unlucky(point):
        """The search of the largest design maps it as if it had one column of units."""
        if point.study.mapping or list(point.settings.values()) != ["14", "16"]:
            return evaluate_point(point)
        main, buffer, *others = point.study.target.memories
        target = replace(point.study.target, memories=(main, replace(buffer, fanout=(1, 12)), *others))
        return evaluate_point(replace(point, study=replace(point.study, target=target)))

    varied = "--target=eyeriss", "--vary=global_buffer.fanout.x=4,14", "--vary=DRAM.bandwidth=8,16"
    rows = in_process(*varied, evaluate=unlucky)
    least, wider, larger, most = (row["cycles"] for row in rows)
    assert most <= min(wider, larger) and max(wider, larger) <= least
    files = (f"sweep/points/{rows[-1]['point']}.{kind}.yaml" for kind in ("target", "mapping"))
    assert json.loads(cli("simulate", *files, "--json")[1])["cycles"] == most
    assert in_process(*varied) == rows


@pytest.mark.tools
def test_a_fifth_of_500_designs_finds_the_best_within_the_area(in_process, monkeypatch):
    def cycles(x, y, kibibytes):
        """A bumpy slope, whose lowest point within the area is on neither edge."""
        return round(1e6 / (x * y) * (1 + 0.05 * math.sin(7 * x + 3 * y)) + 4e4 / kibibytes**0.5)

    def area(x, y, kibibytes):
        return x * y * 5668.54e-6 + 1.162549 * (kibibytes / 128) ** 0.96

    def evaluate(point):
        buffer = point.study.target.memories[1]
        return dict.fromkeys(FIGURES) | {"cycles": cycles(*buffer.fanout, buffer.size // 1024)}

    monkeypatch.setattr(Folder, "_save", lambda *_: None)
    sides, sizes = range(2, 21, 2), (16, 32, 64, 128, 256)
    listed = ",".join(map(str, sides))
    varied = [f"--vary=global_buffer.fanout.{axis}={listed}" for axis in "xy"]
    varied.append(f"--vary=global_buffer.size={','.join(map(str, sizes))}KiB")
    rows = in_process("--target=eyeriss", *varied, "--budget=100", "--max-area=2", evaluate=evaluate)
    best = min(cycles(*design) for design in itertools.product(sides, sides, sizes) if area(*design) <= 2)
    assert len({row["point"] for row in rows}) == len(rows) == 100
    assert all(row["area_mm2"] <= 2 for row in rows)
    assert min(row["cycles"] for row in rows) <= 1.02 * best


def test_the_page_says_where_each_points_cycles_and_energy_go(in_process, tmp_path):
    rows = in_process(*SWEEP)
    page = (tmp_path / "sweep/sweep.html").read_text()
    assert "=a&amp;b.yaml" in page and "=a&b.yaml" not in page and "capacity of global_buffer" in page
    for row in rows[2:]:
        details = page.split(f'id="point-{row["point"]}"')[1].split("</details>")[0]
        assert page.count(f'href="#point-{row["point"]}"') == 2
        assert f"{row['cycles']:,} cycles" in details and "weight_spad" in details
        assert f"<title>{row['bottleneck']}: {numbers.count(row['cycles'])}</title>" in page


def test_bad_sweeps_are_refused(explore, cli, tmp_path, monkeypatch):
    def errors(*options):
        status, _, text = cli("explore", "=a&b.yaml", "--target=eyeriss", *options)
        assert status == 2
        return text

    assert "Did you mean 'global_buffer'" in errors("--vary=global_bufer.size=1")
    assert "Did you mean 'size'" in errors("--vary=global_buffer.sise=1")
    assert "Did you mean 'KiB'" in errors("--vary=global_buffer.size=1KiiB")
    assert "Did you mean 'cycles'" in errors("--axes=units,cycels")
    assert "The smallest takes 2.115 mm2" in errors("--max-area=2mm2")
    assert "The smallest takes 0.9" in errors("--max-area=.5", "--budget=1", "--vary=global_buffer.size=8KiB,2KiB,1KiB")
    assert "gpu has no figures for area" in errors("--target=gpu", "--max-area=9")
    assert "gpu has no figures for area" in errors("--target=gpu", "--axes=area_mm2,cycles")
    assert "--max-area: 'mm' is not a unit of an area" in errors("--max-area=9mm")
    assert "--budget is 0" in errors("--budget=0")
    assert "not an exponent" in errors("--vary=global_buffer.scaling.energy=-1")
    assert not (tmp_path / "sweep").exists()
    (tmp_path / "results.csv").write_text("mine")
    assert "not from a sweep of ours" in errors("-o", ".")
    assert (tmp_path / "results.csv").read_text() == "mine"
    monkeypatch.setattr(runners, "CONNECT_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "cannot reach a scheduler" in errors("--scheduler", f"tcp://127.0.0.1:{closed.getsockname()[1]}")
