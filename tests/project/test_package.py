"""`tilewright_add_model`, and installing a generated project as a package."""

import json
import os
import shutil
import sys

import onnx
import pytest

import tilewright as tw
from benchmarks.application import execute
from tests.project.support import ROOT, adder, require

pytestmark = pytest.mark.tools
PACKAGE = [f"-DTilewright_DIR={ROOT / 'src/tilewright/cmake'}", f"-DTILEWRIGHT_COMMAND={sys.executable};-m;tilewright"]

PRINTS_SUM = """
#include <stdio.h>

#include "net.h"

int main(void) {
  const float x[NET_INPUT_0_ELEMENTS] = {10, 20};
  float y[NET_OUTPUT_0_ELEMENTS];
  const void* inputs[] = {x};
  void* outputs[] = {y};
  return net_run(inputs, outputs, NULL) || printf("%g %g", y[0], y[1]) < 0;
}
"""


@pytest.fixture(autouse=True)
def this_checkout(monkeypatch):
    require("cmake", "ninja", "g++")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "src"))


def application(folder, rules):
    folder.mkdir(exist_ok=True)
    (folder / "app.c").write_text(PRINTS_SUM)
    head = "cmake_minimum_required(VERSION 3.16)\nproject(app C)\nadd_executable(app app.c)\n"
    (folder / "CMakeLists.txt").write_text(head + rules)


def built(folder):
    """Builds, and gives the names of the objects and stamps that this wrote."""

    def times():
        return {
            path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.suffix == ".o" or path.name == "stamp"
        }

    before = times()
    execute("cmake", "--build", folder)
    return {x.parent.name if x.name == "stamp" else x.name for x, time in times().items() if before.get(x) != time}


def test_the_example_builds_installs_and_rebuilds_only_what_changed(tmp_path):
    source, build, prefix = tmp_path / "my sources/two_models", tmp_path / "build", tmp_path / "installed"
    for name in ("two_models", "digits"):
        shutil.copytree(ROOT / "examples" / name, source.with_name(name))
    execute(
        "cmake", "-S", source, "-B", build, "-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", *PACKAGE
    )
    assert {"digits.tilewright", "shrink.tilewright", "digits.cpp.o"} <= built(build)
    assert built(build) == set()
    commands = json.loads((build / "compile_commands.json").read_text())
    assert all(("-O2" in x["command"].split()) == (".tilewright" in x["file"]) for x in commands)

    model = onnx.load(source / "shrink.onnx")
    model.graph.initializer[0].float_data[0] = 250
    onnx.save(model, source / "shrink.onnx")
    again = built(build)
    assert "shrink.tilewright" in again and len(again) > 1 and not any("digit" in name for name in again)

    execute("cmake", "--install", build, "--prefix", prefix)
    shutil.rmtree(build)
    assert execute(prefix / "bin/read_digit").startswith("1, read by the code for ")
    execute("cmake", "-S", source / "user", "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    execute("cmake", "--build", build)
    assert execute(build / "user") == execute(prefix / "bin/read_digit")


def test_new_weights_new_options_and_a_broken_model_with_ninja(tmp_path):
    rules = "find_package(Tilewright 0.1 REQUIRED)\ntilewright_add_model(net model.onnx SHARED TARGETS generic {})\n"
    rules += "target_link_libraries(app net)"
    application(tmp_path, rules.format(""))
    text = '<ir_version: 10, opset_import: ["": 21]> g (float[2] x) => (float[2] y) {{ y = {}(x) }}'
    onnx.save(onnx.parser.parse_model(text.format("Neg")), tmp_path / "model.onnx")
    build = tmp_path / "build"
    execute("cmake", "-S", tmp_path, "-B", build, "-GNinja", *PACKAGE)
    assert built(build) and execute(build / "app") == "-10 -20"
    assert "no work to do" in execute("cmake", "--build", build)
    for addends, printed in (((1, 2), "11 22"), ((3, 4), "13 24")):
        onnx.save(adder(*addends), tmp_path / "model.onnx")
        changed = built(build)
        assert execute(build / "app") == printed
    assert changed == {"net.tilewright", "weights.cpp.o"}

    application(tmp_path, rules.format("OPTIONS --threads 2"))
    assert "net.cpp.o" in built(build)
    onnx.save(onnx.parser.parse_model(text.format("Negg")), tmp_path / "model.onnx")
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"error: .*Negg"):
            built(build)
    application(tmp_path, rules.format("aarch64 x86-64"))
    with pytest.raises(RuntimeError, match="cannot share a library: they are for different architectures"):
        built(build)


@pytest.mark.parametrize("shared", ["OFF", "ON"])
def test_a_generated_project_installs_a_package(shared, tmp_path):
    tw.compile(adder(1, 2), name="net").save(tmp_path / "net")
    settings = [f"-DBUILD_SHARED_LIBS={shared}", "-DCMAKE_CXX_VISIBILITY_PRESET=hidden", "-GNinja"]
    execute("cmake", "-S", tmp_path / "net", "-B", tmp_path / "net/build", *settings)
    execute("cmake", "--build", tmp_path / "net/build")
    execute("cmake", "--install", tmp_path / "net/build", "--prefix", tmp_path / "first")
    shutil.rmtree(tmp_path / "net")
    os.rename(tmp_path / "first", prefix := tmp_path / "moved")
    assert list(prefix.glob("lib*/libnet.so" if shared == "ON" else "lib*/libnet.a"))
    application(tmp_path / "app", "find_package(net REQUIRED)\ntarget_link_libraries(app net::net)")
    execute("cmake", "-S", tmp_path / "app", "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}", "-GNinja")
    assert built(tmp_path / "build") and execute(tmp_path / "build/app") == "11 22"


def test_an_included_project_has_no_example_and_can_be_left_unoptimized(tmp_path):
    own = "add_library(own INTERFACE)\ntarget_link_libraries(net PUBLIC own)\n"
    application(tmp_path, f"enable_language(CXX)\nadd_subdirectory(net)\n{own}target_link_libraries(app net::net)")
    tw.compile(adder(1, 2), name="net").save(tmp_path / "net")
    settings = ["-DCMAKE_BUILD_TYPE=Debug", "-DTILEWRIGHT_DEBUG_LAYERS=ON", "-GNinja"]
    execute("cmake", "-S", tmp_path, "-B", tmp_path / "build", *settings)
    assert built(tmp_path / "build") == {"app.c.o", "net.cpp.o", "net_weights.cpp.o"}
    assert "-O2" not in (tmp_path / "build/build.ninja").read_text()
    assert "libnet.a" in execute("cmake", "--install", tmp_path / "build", "--prefix", tmp_path / "installed")
    assert execute(tmp_path / "build/app") == "11 22"
