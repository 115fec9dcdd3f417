"""Builds that fail, are interrupted or run at the same time leave nothing corrupt in the cache.

The cache is private, and gives no build whose inputs have changed.
"""

import os
import signal
import subprocess

import numpy as np
import pytest

import tilewright as tw
from benchmarks.application import execute
from benchmarks.peers import reference
from tests.project.support import COMMAND, DIGITS, adder, digit, environment, require
from tilewright.toolchain.cache import cache_folder, zig_cache_folder

pytestmark = pytest.mark.tools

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
            # A test run that a shell started in the background ignores SIGINT, and would pass that on.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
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


def test_the_cache_is_private_even_if_it_was_open_before(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    (tmp_path / "builds").mkdir()
    (tmp_path / "builds").chmod(0o777)
    tw.compile(adder(1, 2)).run({"x": np.zeros(2, np.float32)})
    (library,) = tmp_path.glob("builds/*.so")
    assert not (library.stat().st_mode | library.parent.stat().st_mode) & 0o077


def test_a_cache_that_belongs_to_another_user_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(tw.TilewrightError, match="belongs to another user"):
        tw.compile(adder(1, 2)).run({"x": np.zeros(2, np.float32)})


def gain_operator(source):
    return tw.CustomOp("Add", symbol="gain", outputs=lambda x, w: x, source=source)


def gain_of(operator, **options):
    return tw.compile(adder(1), custom_ops=[operator], **options).run({"x": np.ones(1, np.float32)})["y"][0]


GAIN = "static void gain(const float* x, const float*, float* y) { *y = *x * GAIN; }"


@pytest.mark.parametrize("how", ["absolute path", "CPATH", "-include", "beside the source"])
def test_a_changed_header_of_a_custom_operator_is_built_anew(how, tmp_path, monkeypatch):
    require("g++")
    (tmp_path / "outer.h").write_text('#pragma once\n#include "inner.h"\nstatic const float GAIN = INNER;\n')
    (tmp_path / "inner.h").write_text("")
    (tmp_path / "gain.cpp").write_text(f'#include "outer.h"\n#include "outer.h"  // twice\n{GAIN}')
    sources = {
        "absolute path": f'#include "{tmp_path}/outer.h"\n{GAIN}',
        "CPATH": f"#include <outer.h>\n{GAIN}",
        "-include": GAIN,
        "beside the source": tmp_path / "gain.cpp",
    }
    if how == "CPATH":
        monkeypatch.setenv("CPATH", str(tmp_path))
    operator, cxx = gain_operator(sources[how]), f"g++ -include {tmp_path}/outer.h" if how == "-include" else None
    for gain in (2, 3):
        (tmp_path / "inner.h").write_text(f"#define INNER {gain}\n")
        assert gain_of(operator, cxx=cxx) == gain


def test_a_changed_library_that_the_flags_name_is_linked_anew(tmp_path):
    require("g++", "ar")
    operator = gain_operator(f"extern float GAIN;\n{GAIN}")
    for gain in (2, 3):
        (tmp_path / "gain.cpp").write_text(f"float GAIN = {gain};")
        execute("g++", "-c", "-fPIC", tmp_path / "gain.cpp", "-o", tmp_path / "gain.o")
        execute("ar", "r", tmp_path / "libgain.a", tmp_path / "gain.o")
        assert gain_of(operator, cxx=f"g++ -L{tmp_path} -Wl,-u,GAIN -lgain") == gain
