"""Runs the commands in the pages on targets, mappings, simulation, search and sweeps."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["targets", "mappings", "simulation", "search", "sweeps"])
def test_the_commands_of_a_page_work(page, cli, tmp_path, monkeypatch):
    text, output = (ROOT / f"docs/{page}.md").read_text(), ""
    shutil.copytree(ROOT / "examples/mappings", tmp_path / "examples/mappings")
    monkeypatch.chdir(tmp_path)
    for kind, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if kind == "yaml":
            (tmp_path / block.split()[1]).write_text(block)
        elif kind == "text":
            assert output.startswith(block)
        for line in block.splitlines() if kind == "sh" else ():
            status, output, errors = cli(*shlex.split(line, comments=True)[1:])
            assert status == 0, errors
    assert output
