"""Models of different names share an output folder, and all of them build."""

import json

import pytest

import tilewright as tw
from benchmarks.application import execute
from tests.project.support import adder, contents, require
from tilewright.toolchain.files import write_project

ADDENDS = {"a": (1, 2), "b": (3, 4, 5), "c": (6, 7)}


def save(folder, name, *addends):
    tw.compile(adder(*(addends or ADDENDS[name])), "generic", name=name).save(folder)


def examples(folder, *names):
    require("cmake", "g++")
    execute("cmake", "-S", folder, "-B", folder.with_name("build"))
    execute("cmake", "--build", folder.with_name("build"))
    return [execute(folder.with_name("build") / f"{name}_example").strip() for name in names]


def test_each_model_keeps_its_files_and_builds(tmp_path):
    out = tmp_path / "out"
    for name in "abc":
        save(out, name)
    save(out, "a", 8, 9)
    assert examples(out, "a", "b", "c") == ["output 0: 8 9", "output 0: 3 4 5", "output 0: 6 7"]
    reports = {path.name: json.loads(path.read_text())["name"] for path in out.glob("*report.json")}
    assert reports == {"a.report.json": "a", "b.report.json": "b", "c.report.json": "c", "report.json": "a"}
    assert not list(out.rglob("*.edited*"))


def test_a_folder_of_version_0_1_0_takes_a_second_model_though_its_library_differs(tmp_path):
    out = tmp_path / "out"
    save(out, "a")
    files = contents(out)
    del files[".tilewright.json"]
    files["tilewright/arithmetic.h"] += b"#define ONLY_IN_THE_OLD_LIBRARY 1\n"
    files["a.cpp"] += b"static_assert(ONLY_IN_THE_OLD_LIBRARY);\n"
    write_project(out, files)
    manifest = json.loads((out / ".tilewright.json").read_text())
    (out / ".tilewright.json").write_text(json.dumps({"format_version": 1, "files": manifest["files"]}))
    save(out, "b")
    assert examples(out, "a", "b") == ["output 0: 1 2", "output 0: 3 4 5"]
    save(out, "a")
    assert not list(out.glob("tilewright/a/*")) and not list(out.rglob("*.edited*"))


def test_an_edited_example_stays_with_its_model(tmp_path):
    save(tmp_path, "a")
    (tmp_path / "main.cpp").write_text("mine")
    (tmp_path / "report.html").chmod(0o600)
    save(tmp_path, "b")
    assert (tmp_path / "a.main.cpp").read_text() == "mine"
    assert (tmp_path / "a.report.html").stat().st_mode & 0o777 == 0o600
    save(tmp_path, "a")
    assert (tmp_path / "a.main.cpp.edited").read_text() == "mine"


def test_a_model_whose_files_were_deleted_leaves_the_folder(tmp_path):
    save(tmp_path / "alone", "b")
    for name in "ba":
        save(tmp_path / "out", name)
    for path in (tmp_path / "out").glob("a[._]*"):
        path.unlink()
    save(tmp_path / "out", "b")
    assert contents(tmp_path / "out") == contents(tmp_path / "alone")


@pytest.mark.parametrize("name", ["a_weights", "a_example", "A"])
def test_a_name_that_clashes_with_another_models_is_refused(name, tmp_path):
    save(tmp_path, "a")
    before = contents(tmp_path)
    with pytest.raises(tw.TilewrightError, match="holds the model a,"):
        save(tmp_path, name, 1, 2)
    assert contents(tmp_path) == before
