"""`compile -o` writes a whole project or nothing, and destroys no file that it did not write."""

import resource
import shutil

import pytest

import tilewright as tw
from tests.project.support import DIGITS, contents, environment, tilewright


@pytest.fixture(scope="module")
def digits():
    return tw.compile(DIGITS)


def test_the_command_and_the_library_write_the_same_bytes_every_time(digits, tmp_path):
    digits.save(tmp_path / "library")
    for seed in (1, 2):
        done = tilewright("compile", DIGITS, "-o", tmp_path / str(seed), env=environment(PYTHONHASHSEED=seed))
        assert done.returncode == 0, done.stderr
        assert contents(tmp_path / str(seed)) == contents(tmp_path / "library")
    promised = {"digits.h", "digits.cpp", "main.cpp", "CMakeLists.txt", "report.json", "report.html"}
    assert promised <= contents(tmp_path / "library").keys()


def test_another_model_replaces_ours_and_keeps_other_files(digits, tmp_path):
    other = tw.compile(shutil.copy(DIGITS, tmp_path / "other.onnx"))
    other.save(tmp_path / "alone")
    out = tmp_path / "out"
    digits.save(out)
    foreign = [
        out / "notes.txt",
        out / "digits_test.cpp",
        *(path / "mine.h" for path in out.rglob("*") if path.is_dir()),
    ]
    for path in foreign:
        path.write_bytes(b"mine")
    other.save(out)
    assert contents(out) == contents(tmp_path / "alone") | {str(path.relative_to(out)): b"mine" for path in foreign}


@pytest.mark.parametrize("name", ["main.cpp", "CMakeLists.txt", "digits.h", "report.json"])
def test_a_users_file_with_one_of_our_names_is_refused(digits, name, tmp_path):
    (tmp_path / name).write_bytes(b"mine")
    with pytest.raises(tw.TilewrightError, match=name):
        digits.save(tmp_path)
    assert contents(tmp_path) == {name: b"mine"}


def test_a_file_in_place_of_the_folder_is_refused(digits, tmp_path):
    (tmp_path / "out").write_bytes(b"mine")
    for folder in ("out", "out/below"):
        with pytest.raises(tw.TilewrightError, match="out"):
            digits.save(tmp_path / folder)
    assert contents(tmp_path) == {"out": b"mine"}


@pytest.mark.parametrize("earlier", [False, True], ids=["a new folder", "an earlier output"])
def test_a_full_disk_leaves_the_folder_as_it_was(digits, earlier, tmp_path):
    def no_room_for_the_weights():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    if earlier:
        digits.save(tmp_path / "out")
    before = contents(tmp_path), sorted(tmp_path.rglob("*"))
    arguments = ["compile", DIGITS, "--name", "other", "-o", tmp_path / "out"]
    done = tilewright(*arguments, preexec_fn=no_room_for_the_weights, env=environment(PYTHONDONTWRITEBYTECODE=1))
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    assert (contents(tmp_path), sorted(tmp_path.rglob("*"))) == before
