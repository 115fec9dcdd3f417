"""A model may have the name of a system header, a system library, a C function or a word of CMake's."""

import onnx
import pytest

import tilewright as tw
from benchmarks.application import C_COMPILERS, WARNINGS, execute
from tests.project.support import adder, require
from tilewright.codegen.naming import namespace_name

NAMES = ["m", "signal", "float", "memory", "strings", "alarm", "debug"]
SYSTEM_FIRST = """
#include <float.h>
#include <memory.h>
#include <string.h>
#include <sys/wait.h>
#include <signal.h>
#include <unistd.h>
"""
USES = """
int main(void) {
  float x[2] = {FLT_MIN, 0}, y[2];
  const void* inputs[] = {x};
  void* outputs[] = {y};
  memset(x, 0, sizeof x);
  signal(SIGALRM, SIG_IGN);
  alarm(0);
  return strcasecmp("a", "A") %s;
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    for number, name in enumerate(NAMES):
        onnx.save(adder(number, 0.5), folder / f"{name}.onnx")
        tw.compile(folder / f"{name}.onnx", "generic").save(folder / "out")
    return folder


def test_they_build_with_cmake(folder):
    require("cmake", "g++")
    execute("cmake", "-S", folder / "out", "-B", folder / "build", f"-DCMAKE_CXX_FLAGS={' '.join(WARNINGS)}")
    execute("cmake", "--build", folder / "build")
    for number, name in enumerate(NAMES):
        assert execute(folder / "build" / f"{name}_example").strip() == f"output 0: {number} 0.5"
        assert (folder / "build" / f"lib{name}.a").is_file()


@pytest.mark.parametrize("language", ["c", "c++"])
@pytest.mark.parametrize("compiler", C_COMPILERS)
def test_an_application_has_both_the_models_and_the_systems_headers(folder, compiler, language, tmp_path):
    require(compiler)
    ours = "".join(f'#include "{name}.h"\n' for name in NAMES)
    uses = USES % "".join(f" + {name}_run(inputs, outputs, 0)" for name in NAMES)
    library = "#include <cfloat>\n#include <csignal>\n" if language == "c++" else ""
    for text in (SYSTEM_FIRST + library + ours + uses, ours + library + SYSTEM_FIRST + uses):
        (tmp_path / "app").write_text(text)
        execute(compiler, *WARNINGS, "-pedantic", f"-I{folder}/out", "-fsyntax-only", "-x", language, tmp_path / "app")


def test_only_a_name_of_the_c_library_changes_as_a_namespace():
    assert all(namespace_name(name) == f"{name}_" for name in ("alarm", "tm", "environ", "isnan", "y0", "gamma"))
    assert all(namespace_name(name) == name for name in ("f", "m", "x", "model", "memory", "search", "data"))
