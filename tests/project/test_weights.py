"""A program runs with the weights and the float rules that its code was compiled for, or does not run."""

import shutil

import pytest

import tilewright as tw
from benchmarks.application import C_COMPILERS, execute
from tests.project.support import adder, contents, require

MAKEFILE = """
program: main.o net.o net_weights.o
\t$(CXX) $^ -o $@
%.o: net/%.cpp
\t$(CXX) -std=c++17 -MMD -Inet -c $< -o $@
-include *.d
"""


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """The folders of a model, of the same one retrained, and of one with other code."""
    folder = tmp_path_factory.mktemp("versions")
    for name, addends in {"old": (1, 2, 3, 4), "new": (5, 6, 7, 8), "other": (1, 2, 3)}.items():
        tw.compile(adder(*addends), "generic", name="net").save(folder / name)
    return folder


@pytest.fixture(params=C_COMPILERS)
def make(request, versions, tmp_path):
    """Builds and runs the application in `tmp_path`, which has been built once with the old model."""
    require("make", request.param)
    shutil.copytree(versions / "old", tmp_path / "net")
    (tmp_path / "Makefile").write_text(MAKEFILE)

    def run():
        execute("make", "-C", tmp_path, f"CXX={request.param}")
        return execute(tmp_path / "program").strip()

    assert run() == "output 0: 1 2 3 4"
    return run


def test_a_plain_makefile_takes_new_weights_and_refuses_a_mixture(make, versions, tmp_path):
    shutil.copy(versions / "old" / "net_weights.bin", tmp_path)  # a stray file, where the assembler looks first
    old = contents(versions / "old")
    changed = {name: data for name, data in contents(versions / "new").items() if data != old[name]}
    assert changed.keys() == {"net_weights.bin", "net_weights.cpp", ".tilewright.json"}
    for name, data in changed.items():
        (tmp_path / "net" / name).write_bytes(data)
    assert make() == "output 0: 5 6 7 8"

    shutil.copy(versions / "old" / "net_weights.cpp", tmp_path / "net")
    with pytest.raises(RuntimeError, match="the run failed with status -1"):
        make()

    for name in ("net_weights.bin", "net_weights.cpp"):
        shutil.copy(versions / "other" / name, tmp_path / "net")
    with pytest.raises(RuntimeError, match=r"undefined .*has_weights_for_"):
        make()


def test_cmake_refuses_a_weights_file_of_another_compile(versions, tmp_path):
    require("cmake", "g++")
    shutil.copytree(versions / "old", tmp_path / "net")
    execute("cmake", "-S", tmp_path / "net", "-B", tmp_path / "build")
    shutil.copy(versions / "new" / "net_weights.bin", tmp_path / "net")
    with pytest.raises(RuntimeError, match=r"different\s+compiles"):
        execute("cmake", "--build", tmp_path / "build")
    shutil.copy(versions / "new" / "net_weights.cpp", tmp_path / "net")
    execute("cmake", "--build", tmp_path / "build")
    assert execute(tmp_path / "build" / "net_example").strip() == "output 0: 5 6 7 8"


@pytest.mark.parametrize("flag", ["-Ofast", "-ffinite-math-only"])
@pytest.mark.parametrize("compiler", C_COMPILERS)
def test_flags_that_change_float_results_stop_the_build(versions, compiler, flag):
    require(compiler)
    command = [compiler, "-std=c++17", "-fsyntax-only", versions / "old" / "net.cpp", flag]
    with pytest.raises(RuntimeError, match="Add -fno-fast-math"):
        execute(*command)
    execute(*command, "-fno-fast-math")
