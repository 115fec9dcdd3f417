"""Windows and macOS, as far as a Linux machine can tell: cross builds, Wine, and Python without POSIX."""

import os
import shutil
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from benchmarks.application import WARNINGS, execute
from tests.frontend.onnx.models import onnx_runtime
from tests.harness import assert_close
from tests.project.support import DIGITS, dense_model, environment, require
from tilewright.hardware.families import load_targets

MINGW = "x86_64-w64-mingw32-"

PROGRAM = r"""
#include <stdio.h>
#include <windows.h>
#include <tlhelp32.h>

#include "real.h"
#include "whole.h"

_Alignas(REAL_WORKSPACE_ALIGN) static char workspace[REAL_WORKSPACE_BYTES + WHOLE_WORKSPACE_BYTES];
static float x[REAL_INPUT_0_ELEMENTS], y[2][REAL_OUTPUT_0_ELEMENTS];

static int threads(void) {
  THREADENTRY32 entry = {.dwSize = sizeof entry};
  const HANDLE all = CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0);
  int count = 0;
  for (int more = Thread32First(all, &entry); more; more = Thread32Next(all, &entry)) {
    count += entry.th32OwnerProcessID == GetCurrentProcessId();
  }
  return count;
}

int main(void) {
  const void* inputs[] = {x};
  void *first[] = {y[0]}, *second[] = {y[1]};
  const int before = threads();
  if (fread(x, sizeof x, 1, fopen("input", "rb")) != 1) return 1;
  for (int round = 0; round < 6; ++round) {
    if (round == 3) real_stop_threads();
    if (real_run(inputs, first, workspace) || whole_run(inputs, second, workspace)) return 2;
    Sleep(2);
  }
  printf("%s %d", real_target(), threads() - before);
  return fwrite(y, sizeof y, 1, fopen("output", "wb")) != 1;
}
"""
BUILD = "cmake_minimum_required(VERSION 3.16)\nproject(both CXX)\nadd_subdirectory(real)\nadd_subdirectory(whole)\n"


def both_models(targets):
    """A float model with threads and an int8 one, which take the same input."""
    (source, inputs, _), options = dense_model(), dense_model(quantized=True)[2]
    real = tw.compile(source, targets, threads=2, name="real")
    whole = tw.compile(source, targets, threads=2, name="whole", **options)
    assert real.project.threaded
    return real, whole, inputs, onnx_runtime(source).run(None, inputs)[0]


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    require("wine", "wineserver")
    settings = {"WINEPREFIX": str(tmp_path_factory.mktemp("wine")), "WINEDEBUG": "-all"}
    settings = os.environ | settings | {"WINEDLLOVERRIDES": "mscoree=;mshtml=;winemenubuilder.exe="}

    def run(program):
        # Wine's own services would hold a pipe open, and they write to standard error at any time.
        output, log = program.with_suffix(".output"), program.with_suffix(".log")
        with output.open("w") as stdout, log.open("w") as stderr:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            done = subprocess.run(["wine", program], cwd=program.parent, env=settings, timeout=600, **streams)
        assert done.returncode == 0, log.read_text()
        return output.read_text().splitlines()[-1]

    yield run
    subprocess.run(["wineserver", "--kill"], env=settings, check=False)


def clang_cl(folder):
    """The settings for Clang's driver that stands in for MSVC's. The library needs no header of Windows."""
    require("clang", "llvm-ar")
    (folder / "clang-cl").symlink_to(shutil.which("clang"))
    archiver = Path(shutil.which("llvm-ar")).resolve().with_name("llvm-lib")
    return [
        f"-DCMAKE_CXX_COMPILER={folder / 'clang-cl'}",
        f"-DCMAKE_AR={archiver}",
        # MinGW's linker has neither the stack checks nor the libraries that MSVC's would add.
        "-DCMAKE_CXX_FLAGS=--target=x86_64-pc-windows-msvc /W4 /WX /GS- /Zl /Gs100000",
        "-DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY",
        "-DCMAKE_BUILD_TYPE=Debug",
    ]


@pytest.mark.tools
@pytest.mark.x86_64
@pytest.mark.parametrize("compiler", ["MinGW", "clang-cl"])
def test_windows_builds_pass_under_wine(compiler, wine, tmp_path):
    require("cmake", "ninja", f"{MINGW}g++")
    real, whole, inputs, expected = both_models("x86-64-any" if compiler == "clang-cl" else ["x86-64-v3", "x86-64"])
    for model in (real, whole):
        model.save(tmp_path / model.interface.name)
    (tmp_path / "CMakeLists.txt").write_text(BUILD)
    (tmp_path / "program.c").write_text(PROGRAM)
    inputs["x"].tofile(tmp_path / "input")
    mingw = [f"-DCMAKE_CXX_COMPILER={MINGW}g++", f"-DCMAKE_CXX_FLAGS={' '.join(WARNINGS)}", "-DBUILD_SHARED_LIBS=ON"]
    settings = [*(mingw if compiler == "MinGW" else clang_cl(tmp_path)), f"-DCMAKE_RUNTIME_OUTPUT_DIRECTORY={tmp_path}"]
    execute("cmake", "-S", tmp_path, "-B", tmp_path / "build", "-GNinja", "-DCMAKE_SYSTEM_NAME=Windows", *settings)
    execute("cmake", "--build", tmp_path / "build")
    libraries = [*tmp_path.glob("build/*/*.dll.a"), *tmp_path.glob("build/*/*.lib")]
    folders = [f"-I{tmp_path / name}" for name in ("real", "whole")]
    execute(f"{MINGW}gcc", *folders, tmp_path / "program.c", *libraries, "-o", tmp_path / "program.exe")

    chosen, workers = wine(tmp_path / "program.exe").split()
    assert chosen == real.running.options.target.name
    # Each DLL has a pool of its own, and static libraries have one between them.
    assert int(workers) == (1 + whole.project.threaded if compiler == "MinGW" else 1)
    results = np.fromfile(tmp_path / "output", np.float32).reshape(2, *expected.shape)
    assert_close(results[0], expected)
    assert results[1].tobytes() == whole.evaluate(inputs)["y"].tobytes()


@pytest.mark.tools
@pytest.mark.parametrize(("family", "processor"), [("aarch64-any", 0x100000C), ("x86-64-v3", 0x1000007)])
def test_programs_link_for_macos(family, processor):
    targets = load_targets(family)
    triple = f"{targets[0].toolchain.architecture}-macos"
    for model in both_models([replace(x, toolchain=replace(x.toolchain, triple=triple)) for x in targets])[:2]:
        program = model.built_files("bin")[model.interface.name]
        assert struct.unpack_from("<II4xI", program) == (0xFEEDFACF, processor, 2)  # a Mach-O executable
        assert b"".join(model.project.weights.pieces()) in program


WITHOUT_POSIX = """
import importlib, os, pkgutil, sys
import numpy, onnx, subprocess

sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios", "islpy"]))
for name in ("geteuid", "chown", "killpg", "sched_getaffinity"):
    delattr(os, name)
import tilewright as tw

for module in pkgutil.walk_packages(tw.__path__, "tilewright.", onerror=lambda name: None):
    try:
        module.name.endswith("__main__") or importlib.import_module(module.name)
    except ImportError as error:
        assert error.name == "islpy", module.name
model = tw.compile(sys.argv[1], "x86-64-any", threads=2)
model.save(sys.argv[2])
model.save(sys.argv[2])
try:
    tw.compile(sys.argv[3] + ":clear", shapes={"a": (4,)})
except tw.TilewrightError as error:
    print(error)
"""


def test_models_compile_without_posix_modules_and_without_islpy(tmp_path):
    (tmp_path / "nest.py").write_text("def clear(a):\n    for i in range(4):\n        a[i] = 0\n")
    command = [sys.executable, "-c", WITHOUT_POSIX, DIGITS, tmp_path / "out", tmp_path / "nest.py"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0 and "pip install islpy" in done.stdout, done.stderr
    assert (tmp_path / "out/digits.x86-64.cpp").is_file()
