"""The examples of the manual on loop nests run, and print what it shows. So do the commands."""

import json
import re
import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


def run_examples(page):
    Path("examples.py").write_text("\n".join(blocks(page, "python")))
    return runpy.run_path("examples.py")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_manual():
    assert run_examples("loop-nests.md")["x"].shape == (300,)


def test_the_page_on_schedules(capsys):
    names = run_examples("nest-schedules.md")
    printed, source = capsys.readouterr().out, Path("smooth/smooth.cpp").read_text()
    assert all(block in printed for block in blocks("nest-schedules.md", "text"))
    assert all(line.strip() in source for line in "".join(blocks("nest-schedules.md", "cpp")).splitlines())
    assert names["C"].shape == (70, 70)
    assert names["picture"] == (DOCS / "images" / "skewed-tiles.svg").read_text(encoding="utf-8")


@pytest.fixture
def nest():
    Path("sweep.py").write_text(
        "def sweep(A):\n  for i in range(1, 6):\n    for j in range(7):\n      for k in range(i):\n"
        "        A[i, j] += A[k, j + 1]\n"
    )
    return "sweep.py:sweep", "--shape", "A=6x8"


def test_the_dependences_command(cli, nest):
    status, out, _ = cli("dependences", *nest, "--json")
    found = json.loads(out)
    assert status == 0 and found["statements"][0]["line"] == 5
    (flow,) = (entry for entry in found["dependences"] if entry["kind"] == "flow")
    assert flow["loops"] == ["i", "j", "k"] and [0, 0, 1] in flow["distances"] and [4, -1, 1] in flow["distances"]
    assert cli("dependences", "model.onnx")[0] == 2


def test_the_picture_command(cli, nest):
    steps = "skew('j', 'i').tile(i=3, j=4)"
    assert cli("picture", *nest, "-o", "out.svg", "--schedule", steps, "--at", "k=0")[0] == 0
    assert len(ElementTree.parse("out.svg").findall("{*}circle")) == 2 * 5 * 7 + 1
    assert cli("picture", *nest, "-o", "out.svg", "--axes", "k,i")[0] == 0
    for flags, message in [(("--axes", "i,q"), "no loop 'q'"), (("--at", "k=99"), "no iteration")]:
        status, _, error = cli("picture", *nest, "-o", "bad.svg", *flags)
        assert status == 2 and message in error and not Path("bad.svg").exists()


def test_a_schedule_on_the_command_line(cli, nest):
    assert cli("compile", *nest, "-o", "out", "--schedule", "parallel('j')", "--threads", "2")[0] == 0
    status, _, error = cli("compile", *nest, "-o", "out", "--schedule", "reorder('j', 'i')")
    assert status == 2 and "It is legal after skew('j', 'i', 1)" in error
