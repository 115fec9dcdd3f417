"""Weights that are given at run time, and compiling without several copies of them in memory."""

import logging
import shutil
import subprocess
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest

import tilewright as tw
from benchmarks.application import C_COMPILERS, execute
from tests.project.support import adder, environment, require, tilewright
from tilewright.api import build as build_module
from tilewright.api import weights as weights_module

ZEROS = {"x": np.zeros(4, np.float32)}

CALLER = """
#include <stdio.h>
#include "net.h"
#include "tilewright/weights_file.h"

int main(int argc, char** argv) {
  float x[4] = {0}, y[4];
  const void* inputs[] = {x};
  void* outputs[] = {y};
  tw_context context = {0}, shifted;
  printf("%d", net_run(inputs, outputs, 0));
  if (argc < 2 || tw_open_weights(&context, argv[1]) != 0) return 1;
  shifted = context;
  shifted.weights = (const char*)context.weights + 4;
  printf(" %d", net_run_with(inputs, outputs, &shifted));
  printf(" %d", net_run_with(inputs, outputs, &context));
  tw_close_weights(&context);
  printf(" %g", y[3]);
  return 0;
}
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A project in a folder with a space in its name, and weights files that are wrong for it."""
    folder = tmp_path_factory.mktemp("external") / "my models"
    for name, addends in {"net": (1, 2, 3, 4), "retrained": (5, 6, 7, 8)}.items():
        tw.compile(adder(*addends), "generic", name="net", external_weights=True).save(folder / name)
    whole = (folder / "net" / "net_weights.bin").read_bytes()
    shutil.copy(folder / "retrained" / "net_weights.bin", folder / "other.bin")
    for name, data in {"short.bin": whole[:-1], "empty.bin": b"", "long.bin": whole + whole}.items():
        (folder / name).write_bytes(data)
    return folder


def test_the_example_maps_its_weights_and_refuses_others(saved, tmp_path):
    require("cmake", "g++")
    execute("cmake", "-S", saved / "net", "-B", tmp_path, "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror")
    execute("cmake", "--build", tmp_path)
    assert execute(tmp_path / "net_example").strip() == "output 0: 1 2 3 4"
    for name in ("other.bin", "short.bin", "empty.bin", "long.bin", "missing.bin"):
        settings = environment(NET_WEIGHTS=saved / name)
        done = subprocess.run([tmp_path / "net_example"], env=settings, capture_output=True, text=True)
        assert done.returncode in (1, 2) and not done.stdout and name in done.stderr
        assert ("status -1" in done.stderr) == (name != "missing.bin")


@pytest.mark.parametrize(("compiler", "flags"), list(zip(C_COMPILERS, [[], ["-U__unix__"]], strict=True)))
def test_c_callers_map_or_read_the_file(saved, tmp_path, compiler, flags):
    require(compiler)
    (tmp_path / "caller.c").write_text(CALLER)
    strict = ["-Wall", "-Wextra", "-Werror", "-I", saved / "net"]
    execute(
        C_COMPILERS[compiler], "-std=c99", *strict, *flags, "-c", tmp_path / "caller.c", "-o", tmp_path / "caller.o"
    )
    units = [saved / "net" / "net.cpp", saved / "net" / "net_weights.cpp"]
    execute(compiler, "-std=c++17", *strict, *units, tmp_path / "caller.o", "-o", tmp_path / "caller")
    assert execute(tmp_path / "caller", saved / "net" / "net_weights.bin") == "1 1 0 4"


def test_python_maps_a_saved_file_and_says_what_is_wrong_with_others(saved):
    model = tw.compile(adder(1, 2, 3, 4), "generic", name="net", external_weights=True)
    assert model.run(ZEROS)["y"].tolist() == [1, 2, 3, 4]
    faults = {"other": "belongs to another build", "short": "cut short", "empty": "cut short", "missing": "no such"}
    for name, message in faults.items():
        with pytest.raises(tw.TilewrightError, match=f"{name}.bin.*{message}"):
            model.load_weights(saved / f"{name}.bin")
    model.load_weights(path := saved / "net" / "net_weights.bin")
    with open("/proc/self/maps") as maps:
        assert str(path) in maps.read()
    assert model.run(ZEROS)["y"].tolist() == [1, 2, 3, 4]
    assert model.profile(ZEROS, seconds=0, layers=True)["layers"]


def test_a_program_from_the_command_line_finds_its_weights(tmp_path):
    onnx.save(adder(1, 2, 3, 4), tmp_path / "net.onnx")
    done = tilewright("compile", tmp_path / "net.onnx", "-o", tmp_path / "out", "--external-weights", "--emit", "bin")
    assert done.returncode == 0, done.stderr
    ran = subprocess.run(["./net.elf"], cwd=tmp_path / "out", input=b"", capture_output=True, check=True)
    assert np.frombuffer(ran.stdout, np.float32).tolist() == [1, 2, 3, 4]
    with pytest.raises(tw.TilewrightError, match="cannot open a weights file"):
        tw.compile(adder(1, 2), "cortex-m4", external_weights=True).save(tmp_path / "board", emit="bin")


def test_weights_that_cannot_be_linked_are_external_by_default(monkeypatch, caplog):
    monkeypatch.setattr(weights_module, "LINK_LIMIT", 200)
    monkeypatch.setattr(weights_module, "LARGE_WEIGHTS", 100)
    assert not tw.compile(adder(1, 2)).interface.external_weights
    with caplog.at_level(logging.INFO):
        assert tw.compile(adder(*range(64))).interface.external_weights
    assert "too large to link in" in caplog.text
    with pytest.raises(tw.TilewrightError, match="over the limit"):
        tw.compile(adder(*range(64)), external_weights=False)


def products(layers, width, seed=0, dtype=np.float32):
    random = np.random.default_rng(seed)
    steps = "\n".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(layers))
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        products (float[4, {width}] x0) => (float[4, {width}] x{layers}) {{ {steps} }}""")
    weights = [random.standard_normal((width, width), np.float32) / np.float32(width**0.5) for _ in range(layers)]
    weights = [w.astype(dtype).astype(np.float32) for w in weights]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, f"w{n}") for n, w in enumerate(weights))
    return model, weights


def test_large_weights_stay_out_of_the_build_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(build_module, "LARGE_WEIGHTS", 1 << 20)
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    (model, (weights,)), x = products(1, 700), np.ones((4, 700), np.float32)
    np.testing.assert_allclose(tw.compile(model).run({"x0": x})["x1"], x @ weights, atol=1e-4)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.so")) < weights.nbytes / 10


@pytest.mark.parametrize(("external_data", "dtype"), [(False, ml_dtypes.bfloat16), (True, np.float32)])
def test_compiling_holds_the_weights_once(tmp_path, external_data, dtype):
    model, weights = products(16, 1024, dtype=dtype)
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=external_data)
    tw.compile(products(1, 64)[0]).save(tmp_path / "imports")
    tracemalloc.start()
    try:
        compiled = tw.compile(tmp_path / "net.onnx")
        compiled.save(tmp_path / "out")
        compiled.save(tmp_path / "out")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.4 * sum(w.nbytes for w in weights)


def test_a_compiled_model_keeps_its_weights_when_its_file_is_exported_again(tmp_path):
    (model, (weights,)), x = products(1, 100), np.ones((4, 100), np.float32)
    onnx.save(model, tmp_path / "net.onnx")
    compiled = tw.compile(tmp_path / "net.onnx")
    onnx.save(products(1, 100, seed=1)[0], tmp_path / "net.onnx")
    np.testing.assert_allclose(compiled.evaluate({"x0": x})["x1"], x @ weights, atol=1e-4)
