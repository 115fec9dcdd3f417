import csv
import json
import os
import socket
from pathlib import Path
from xml.etree import ElementTree

import onnx.parser
import pytest

import tilewright
from tilewright.api.sweep import runners
from tilewright.api.sweep.folder import Folder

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


def test_a_cluster_gives_the_local_result_when_a_worker_stops(explore, monkeypatch):
    from distributed import LocalCluster

    expected, loopback = explore("local")[0], "127.0.0.1:0"
    options = {
        "dashboard_address": loopback,
        "worker_dashboard_address": loopback,
        "scheduler_kwargs": {"dashboard": False},
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", **options) as cluster:
        nanny = cluster.workers[0]
        after_recording(monkeypatch, 1, lambda: cluster.sync(nanny.close, timeout=5))
        assert explore("cluster", "--scheduler", cluster.scheduler_address)[0] == expected
        assert len(cluster.scheduler.workers) == 1


def test_bad_sweeps_are_refused(explore, cli, tmp_path, monkeypatch):
    def errors(*options):
        status, _, text = cli("explore", "=a&b.yaml", "--target=eyeriss", *options)
        assert status == 2
        return text

    assert "Did you mean 'global_buffer'" in errors("--vary=global_bufer.size=1")
    assert "Did you mean 'size'" in errors("--vary=global_buffer.sise=1")
    assert "Did you mean 'KiB'" in errors("--vary=global_buffer.size=1KiiB")
    assert "Did you mean 'cycles'" in errors("--axes=units,cycels")
    assert not (tmp_path / "sweep").exists()
    (tmp_path / "results.csv").write_text("mine")
    assert "not from a sweep of ours" in errors("-o", ".")
    assert (tmp_path / "results.csv").read_text() == "mine"
    monkeypatch.setattr(runners, "CONNECT_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "cannot reach a scheduler" in errors("--scheduler", f"tcp://127.0.0.1:{closed.getsockname()[1]}")
