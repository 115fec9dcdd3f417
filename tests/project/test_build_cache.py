"""Builds that fail, are interrupted or run at the same time leave nothing corrupt in the cache."""

import os
import signal
import subprocess

import numpy as np
import pytest

import tilewright as tw
from benchmarks.peers import reference
from tests.project.support import COMMAND, DIGITS, digit, environment, require
from tilewright.toolchain.cache import cache_folder, zig_cache_folder

# Stands in for the user's compiler. While TROUBLE is set, it writes half a file and then does that.
COMPILER = """#!/bin/sh
for word in "$@"; do
    if [ "$previous" = -o ]; then
        if [ -n "$TROUBLE" ]; then
            echo half > "$word"
            eval "$TROUBLE"
        fi
    fi
    previous=$word
done
exec g++ "$@"
"""


class User:
    """Runs the demo model from the command line, with a cache and a compiler of their own."""

    def __init__(self, folder):
        self.folder = folder
        self.compiler = folder / "compiler"
        self.compiler.write_text(COMPILER)
        self.compiler.chmod(0o755)
        np.savez(folder / "in.npz", **digit())

    def start(self, output="out.npz", trouble=""):
        return subprocess.Popen(
            [*COMMAND, "run", DIGITS, "--cxx", self.compiler, "--input", "in.npz", "--output", output],
            cwd=self.folder,
            env=environment(TILEWRIGHT_CACHE=self.folder / "cache", TROUBLE=trouble),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def check_failed(self, process):
        _, errors = process.communicate(timeout=300)
        assert process.returncode != 0 and "Traceback" not in errors, errors
        assert not (self.folder / "out.npz").exists()
        return errors

    def check_succeeded(self, process, output="out.npz"):
        _, errors = process.communicate(timeout=300)
        assert process.returncode == 0, errors
        (expected,) = reference(DIGITS, digit())
        np.testing.assert_allclose(np.load(self.folder / output)["probabilities"], expected, atol=1e-5)


@pytest.fixture
def user(tmp_path):
    require("g++")
    return User(tmp_path)


def test_a_missing_compiler_is_named(user):
    user.compiler.unlink()
    process = user.start()
    assert str(user.compiler) in user.check_failed(process)
    assert process.returncode == 2


def test_a_failing_compiler_is_quoted_and_its_output_is_not_kept(user):
    process = user.start(trouble="echo 'the licence has expired' >&2; exit 1")
    assert "the licence has expired" in user.check_failed(process)
    assert process.returncode == 2
    user.check_succeeded(user.start())


def test_a_compiler_that_writes_nothing_is_blamed():
    with pytest.raises(tw.TilewrightError, match="the compiler reported success"):
        tw.compile(DIGITS, schedule="none", cxx="true").run(digit())


def test_zigs_cache_moves_into_ours_when_the_home_folder_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert zig_cache_folder() == tmp_path / "zig"
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert zig_cache_folder() == cache_folder() / "zig"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_a_build_that_is_stopped_midway_is_done_again(user, how):
    os.mkfifo(user.folder / "started")
    process = user.start(trouble=f"echo > '{user.folder}/started'; exec sleep 200")
    subprocess.run(["cat", user.folder / "started"], capture_output=True, timeout=200, check=True)
    os.killpg(process.pid, how)
    user.check_failed(process)
    user.check_succeeded(user.start())


def test_two_builds_share_the_cache_and_a_third_finds_their_work(user):
    processes = {output: user.start(output) for output in ("first.npz", "second.npz")}
    for output, process in processes.items():
        user.check_succeeded(process, output)
    user.check_succeeded(user.start(trouble="exit 1"))
