"""The manual's links lead somewhere, and it names every command and option."""

import inspect
import re
from pathlib import Path
from typing import get_args

import pytest
import typer

import tilewright as tw
from tilewright.cli import build_app
from tilewright.tree.nodes import FloatMode

ROOT = Path(__file__).parents[1]
PAGES = sorted(
    [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/*.md"), *ROOT.glob("examples/*/*.md")]
)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def exists(reference, folder, page=None):
    path, _, anchor = reference.partition("#")
    target = folder / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]*`", "code", prose(page)))
    assert [link for link in links if not exists(link, page.parent, page)] == []


def test_the_pages_that_errors_point_to_exist():
    sources = (path.read_text() for path in ROOT.glob("src/**/*.py"))
    references = {found for text in sources for found in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", text)}
    assert references and sorted(x for x in references if not exists(x, ROOT)) == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


def test_every_command_option_and_argument_is_described():
    manual = "".join(page.read_text() for page in PAGES)
    commands = typer.main.get_command(build_app()).commands
    words = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", manual))
    # An option is described under one of its spellings, and a switch under the one that changes the default.
    options = [x.opts + x.secondary_opts for command in commands.values() for x in command.params]
    assert [flags for flags in options if flags[0].startswith("-") and not words.intersection(flags)] == []
    listed = (ROOT / "docs" / "command-line.md").read_text()
    assert [name for name in commands if not re.search(rf"`{name}[ `]", listed)] == []
    reference = (ROOT / "docs" / "python.md").read_text()
    assert [x for x in [*inspect.signature(tw.compile).parameters, *tw.__all__] if f"`{x}`" not in reference] == []


def test_the_readme_shows_code_that_is_generated():
    shown = re.search(r"```cpp\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert " ".join(shown.split()) in " ".join((ROOT / "examples/digits/generated/digits.cpp").read_text().split())


def test_the_python_example_runs(monkeypatch):
    monkeypatch.chdir(ROOT)
    scope = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)[1], scope)
    assert scope["model"].run({"image": scope["image"]})["probabilities"].sum() == pytest.approx(1)


def test_the_command_prints_every_section_that_an_error_points_to(cli):
    sources = (path.read_text() for path in ROOT.glob("src/**/*.py"))
    for page, anchor in {x for text in sources for x in re.findall(r"docs/([\w-]+)\.md(#[\w-]+)?", text)}:
        status, printed, _ = cli("docs", page + anchor)
        assert status == 0 and printed.startswith("##" if anchor else "# "), page + anchor
    assert "## Output files" not in cli("docs", "command-line#samples")[1]
    assert "command-line" in cli("docs")[1] and "Did you mean 'targets'" in cli("docs", "tagrets")[2]


def test_the_help_names_every_float_mode(cli):
    assert "|".join(get_args(FloatMode)) in cli("compile", "--help")[1]
