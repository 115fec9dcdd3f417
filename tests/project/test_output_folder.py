"""`compile -o` writes a whole project or nothing, and destroys no file that it did not write."""

import os
import resource
import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tilewright as tw
from tests.project.support import DIGITS, contents, environment, tilewright
from tilewright.toolchain.files import write_atomically, write_project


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


def test_a_model_of_the_same_name_replaces_ours_and_keeps_other_files(digits, tmp_path):
    other = tw.compile(DIGITS, schedule="none")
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


OLD = {"old.cpp": b"1", "main.cpp": b"2", "library/both.h": b"3"}
NEW = {"new.cpp": b"4", "main.cpp": b"5", "library/both.h": b"6"}


@pytest.mark.parametrize("moves", range(len(OLD) + len(NEW)))
def test_a_compile_that_is_stopped_as_it_replaces_the_files(moves, tmp_path, monkeypatch):
    out, killed, move, made = tmp_path / "out", tmp_path / "killed", shutil.move, []
    write_project(tmp_path / "fresh", NEW)
    write_project(out, OLD)
    before = contents(out)

    def stop(*paths):
        made.append(paths)
        if len(made) == moves + 1:
            shutil.copytree(out, killed)  # what SIGKILL would leave
            raise KeyboardInterrupt
        move(*paths)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "move", stop)
        write_project(out, NEW)
    assert contents(out) == before

    left = {name: data for name, data in contents(killed).items() if not name.startswith(".")}.items()
    assert left <= OLD.items() or left <= NEW.items()
    write_project(killed, NEW)
    assert contents(killed) == contents(tmp_path / "fresh")


def test_a_file_of_ours_that_the_user_changed_is_kept(tmp_path, caplog):
    write_project(tmp_path, OLD)
    for text in (b"mine", b"mine again"):
        (tmp_path / "main.cpp").write_bytes(text)
        write_project(tmp_path, NEW)
    visible = {name: data for name, data in contents(tmp_path).items() if not name.startswith(".")}
    assert visible == NEW | {"main.cpp.edited": b"mine", "main.cpp.edited1": b"mine again"}
    assert len(caplog.messages) == 2 and "main.cpp.edited" in caplog.messages[0]


def test_a_pipe_or_a_link_is_written_through_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    (tmp_path / "link").symlink_to("file")
    for name in ("pipe", "link"):
        write_atomically(tmp_path / name, b"result")
    assert os.read(reader, 100) == (tmp_path / "file").read_bytes() == b"result"
    assert stat.S_ISFIFO((tmp_path / "pipe").stat().st_mode) and (tmp_path / "link").is_symlink()
    os.close(reader)


def test_unchanged_files_are_left_untouched(tmp_path):
    write_project(tmp_path, OLD)
    for path in tmp_path.rglob("*"):
        os.utime(path, (0, 0))
    write_project(tmp_path, OLD)
    assert [name for name in contents(tmp_path) if (tmp_path / name).stat().st_mtime] == []
    write_project(tmp_path, OLD | {"main.cpp": b"7"})
    assert [name for name in OLD if (tmp_path / name).stat().st_mtime] == ["main.cpp"]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o755])
def test_a_replaced_file_keeps_its_mode(mode, tmp_path):
    write_project(tmp_path, OLD)
    (tmp_path / "result").write_bytes(b"old")
    for name in ("main.cpp", "result"):
        (tmp_path / name).chmod(mode)
    write_project(tmp_path, NEW)
    write_atomically(tmp_path / "result", b"new")
    assert [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("main.cpp", "result")] == [mode, mode]


def test_compiles_into_one_folder_take_turns(tmp_path, monkeypatch):
    def slow_move(*paths, move=shutil.move):
        time.sleep(0.002)
        move(*paths)

    monkeypatch.setattr(shutil, "move", slow_move)
    projects = [dict.fromkeys(["net.h", "net.cpp", "net_weights.bin"], b"%d" % number) for number in range(8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda files: write_project(tmp_path / "new" / "out", files), projects))
    written = contents(tmp_path / "new" / "out")
    del written[".tilewright.json"]
    assert written in projects


def test_a_write_protected_file_is_not_replaced(tmp_path, monkeypatch):
    (tmp_path / "result").write_bytes(b"mine")
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # Modes do not bind root, who may run this test.
    with pytest.raises(tw.TilewrightError, match="write-protected"):
        write_atomically(tmp_path / "result", b"new")
    assert contents(tmp_path) == {"result": b"mine"}
