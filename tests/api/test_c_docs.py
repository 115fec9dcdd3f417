"""The example of docs/c-nests.md gives what the page shows."""

import re
import shlex
from pathlib import Path

import pytest

from tilewright.cli import main

PAGE = (Path(__file__).parents[2] / "docs" / "c-nests.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    source, excerpt = blocks("c")
    Path("smooth.c").write_text(source)
    for line in re.findall(r"^tilewright (.*)", "".join(blocks("sh")), re.MULTILINE):
        with pytest.raises(SystemExit) as stopped:
            main(shlex.split(line))
        assert stopped.value.code == 0
    assert blocks("text")[0] in capsys.readouterr().out
    assert excerpt in Path("fast.c").read_text()
