"""The generated project, built by plain CMake with the user's compiler and called from C."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from benchmarks.agreement import relative_error
from benchmarks.application import C_COMPILERS, WARNINGS, build_library, call, execute, link_caller
from benchmarks.peers import reference
from tests.project.support import DIGITS, ROOT, digit, mixed_model, require

pytestmark = pytest.mark.tools

# Compilers call these of their own accord, even in freestanding code.
COMPILER_SYMBOLS = {"memcpy", "memmove", "memset", "_GLOBAL_OFFSET_TABLE_", "__stack_chk_fail", "__stack_chk_guard"}
# The C library says through these what the processor has.
PROCESSOR_SYMBOLS = {"__x86_get_cpuid_feature_leaf", "getauxval"}


@dataclass
class Project:
    folder: Path
    inputs: dict
    expected: list

    def check(self, library, compiler, flags=()):
        program = link_caller(self.folder, "mixed", library, compiler, flags)
        assert relative_error(call(program, self.inputs.values(), self.expected).outputs, self.expected) < 1e-4


def generate(parent, **options):
    model, inputs = mixed_model()
    onnx.save(model, parent / "mixed.onnx")
    folder = parent / "the modèle"
    tw.compile(parent / "mixed.onnx", inputs=inputs, **options).save(folder)
    return Project(folder, inputs, reference(parent / "mixed.onnx", inputs))


@pytest.fixture(params=C_COMPILERS)
def compiler(request):
    require("cmake", "nm", request.param, C_COMPILERS[request.param])
    return request.param


def test_the_library_is_right_and_needs_no_runtime(compiler, tmp_path):
    project = generate(tmp_path)
    library = build_library(project.folder, "mixed", tmp_path / "build", compiler)
    project.check(library, compiler)

    symbols = [line.split()[:2] for line in execute("nm", "--portability", library).splitlines() if " " in line]
    defined = {name for name, kind in symbols if kind != "U"}
    assert {name for name, kind in symbols if kind == "U"} - defined <= COMPILER_SYMBOLS | PROCESSOR_SYMBOLS
    assert [name for name, kind in symbols if kind in "BbDdCu"] == []
    for source in project.folder.rglob("*"):
        if source.suffix in (".h", ".cpp"):
            assert all(name.endswith(".h") for name in re.findall(r"#\s*include <(.*)>", source.read_text()))

    (example,) = (path for path in library.parent.glob("mixed*") if path.is_file() and os.access(path, os.X_OK))
    assert "output" in execute(example)


@pytest.mark.parametrize(("sanitizers", "threads"), [("address,undefined", 2), ("thread", 3)])
def test_sanitizers_find_nothing(compiler, sanitizers, threads, tmp_path):
    project = generate(tmp_path, threads=threads)
    flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    library = build_library(project.folder, "mixed", tmp_path / "build", compiler, flags)
    assert "pthread_create" in execute("nm", library)
    project.check(library, compiler, flags)


APPLICATION = """
#include <stdio.h>

#include "digits.h"
#include "mixed.h"

static union {
  digits::Workspace first;
  mixed::Workspace second;
} workspace;
static float image[DIGITS_INPUT_0_ELEMENTS], input[MIXED_INPUT_0_ELEMENTS], results[10 + 7];

int main(int, char** argv) {
  FILE* file = fopen(argv[1], "rb");
  if (fread(image, sizeof image, 1, file) + fread(input, sizeof input, 1, file) != 2) return 1;
  for (int round = 0; round < 2; ++round) {
    if (digits::run(image, results, &workspace) || mixed::run(input, results + 10, &workspace)) return 1;
    for (float result : results) printf("%.9g ", result);
  }
}
"""
APPLICATION_BUILD = """
cmake_minimum_required(VERSION 3.16)
project(application CXX)
add_subdirectory(digits)
add_subdirectory("the modèle" mixed)
add_executable(application application.cpp)
target_link_libraries(application digits mixed)
"""


def test_two_models_link_into_one_application_and_share_a_workspace(compiler, tmp_path):
    mixed = generate(tmp_path, threads=2)
    tw.compile(DIGITS, target="generic", inputs=digit()).save(tmp_path / "digits")
    (tmp_path / "application.cpp").write_text(APPLICATION)
    (tmp_path / "CMakeLists.txt").write_text(APPLICATION_BUILD, encoding="utf-8")
    (tmp_path / "inputs").write_bytes(digit()["image"].tobytes() + mixed.inputs["input"].tobytes())
    # The application's own flags must not spoil the models. Clang's link-time optimization needs a linker's plug-in.
    flags = [*WARNINGS, "-ffast-math", *["-flto"] * (compiler == "g++")]
    settings = [f"-DCMAKE_CXX_COMPILER={compiler}", f"-DCMAKE_CXX_FLAGS={' '.join(flags)}"]
    execute("cmake", "-S", tmp_path, "-B", tmp_path / "build", *settings)
    execute("cmake", "--build", tmp_path / "build", "--target", "application")

    results = np.array(execute(tmp_path / "build" / "application", tmp_path / "inputs").split(), float)
    expected = np.hstack([*reference(DIGITS, digit()), *mixed.expected] * 2)[0]
    np.testing.assert_allclose(results, expected, atol=1e-5)


def test_the_manuals_application(tmp_path):
    require("cmake", "g++")
    page = (ROOT / "docs" / "generated-code.md").read_text(encoding="utf-8")
    tw.compile(DIGITS, target="generic", schedule="none").save(tmp_path / "app/digits")
    for text, name in re.findall(r"```\w+\n((?:#|//) (app/\S+)\n.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text)
    execute("cmake", "-S", tmp_path / "app", "-B", tmp_path / "build", "-DCMAKE_CXX_COMPILER=g++")
    execute("cmake", "--build", tmp_path / "build", "--target", "app")
    assert f"prints `{execute(tmp_path / 'build/app').strip()}`" in page
