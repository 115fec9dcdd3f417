"""Files that version 0.1.0 wrote still open whole. They are in the folder of that name, as it left them."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.harness import assert_close

DIGITS = Path(__file__).parents[2] / "examples" / "digits" / "digits.onnx"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("0.1.0"), tmp_path / "stored"))


def simulated(cli, *arguments):
    status, printed, error = cli("simulate", *arguments, "--json")
    assert status == 0, error
    return json.loads(printed)


def test_a_target_and_the_mapping_of_a_model(cli):
    report = simulated(cli, DIGITS, "mapping.yaml", "--dim", "batch=1", "--target", "target.yaml")
    assert (report["computes"], report["arithmetic"]["units"]) == (314_419, 256)
    assert report["levels"]["DRAM"]["moved_bytes"] == 11_150


def test_a_workload_with_its_mapping_compiles():
    model = tw.compile("workload.yaml")
    feed = {x["name"]: np.random.default_rng(0).random(x["shape"], np.float32) for x in model.report["inputs"]}
    assert_close(*model.run(feed).values(), *tw.compile("workload.yaml", schedule="none").run(feed).values())


def test_a_tuning_record_finds_its_layers():
    model = tw.compile(DIGITS, "x86-64-v3", dims={"batch": 1}, tuning="tuning.json")
    keys = {layer.key for layer in model.compilation.tunable.values()}
    assert keys >= json.loads(Path("tuning.json").read_text())["layers"].keys()


def test_a_sweep_goes_on_from_its_folder(cli):
    def results():
        with open("sweep/results.csv", newline="") as table:
            return {row["global_buffer.fanout.x"]: row for row in csv.DictReader(table)}

    before, points = results(), {path: path.read_bytes() for path in Path("sweep/points").iterdir()}
    options = "--from-scratch", "--effort", "0.05", "--vary", "global_buffer.fanout.x=4,7,14"
    assert cli("explore", "workload.yaml", *options, "-o", "sweep")[0] == 0
    assert results().keys() == {"4", "7", "14"} and {path: path.read_bytes() for path in points} == points
    assert all(row.keys() <= results()[key].keys() for key, row in before.items())
    for mapping in (path for path in points if path.name.endswith(".mapping.yaml")):
        assert simulated(cli, mapping, "--target", str(mapping).replace(".mapping", ".target"))["cycles"] > 0
