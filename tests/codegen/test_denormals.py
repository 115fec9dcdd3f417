"""Under `fast`, sums of products flush subnormals on every thread, and no thread is left in that mode."""

import re

import numpy as np
import onnx
import pytest

from benchmarks.application import execute
from tests.harness import build, source_of
from tests.project.support import require

TINY = np.float32(1e-40)


def model_of(body, rows=2, target="host", weights=1.0, width=64, **options):
    text = f'<ir_version: 9, opset_import: ["" : 20]> net (float[{rows},{width}] x) => (float[] y) {{ {body} }}'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((width, width), weights, np.float32), "w"))
    return build(model, target, name="net", **options)


def filled(value, rows=2, width=64):
    return {"x": np.full((rows, width), value, np.float32)}


@pytest.mark.parametrize(
    ("mode", "threads", "flushes"), [("fast", 1, True), ("fast", 2, True), ("fused", 2, False), ("exact", 1, False)]
)
def test_only_the_fast_modes_flush_and_the_caller_keeps_its_own_mode(mode, threads, flushes):
    model = model_of("y = MatMul(x, w)", 512, width=192, float_mode=mode, threads=threads)
    assert ("parallel_for" in source_of(model)) == (threads > 1)
    for _ in range(5):
        np.testing.assert_array_equal(model.run(filled(TINY, 512, 192))["y"], 0 if flushes else 192 * TINY)
        assert (TINY * np.float32(2)).view(np.uint32) == 2 * TINY.view(np.uint32)


def test_what_a_logarithm_or_a_root_reads_is_kept():
    model = model_of("p = MatMul(x, w) s = Sigmoid(p) t = ReduceMax(s) y = Log(t)")
    np.testing.assert_allclose(model.run(filled(-90 / 64))["y"], -90, rtol=1e-5)
    model = model_of("y = ReduceL2(x)")
    np.testing.assert_allclose(model.run(filled(1e-20))["y"], 1e-20 * 128**0.5, rtol=1e-4)


def test_a_layer_that_keeps_its_results_has_no_subnormal_weights():
    model = model_of("p = MatMul(x, w) y = Sigmoid(p)", weights=TINY)
    assert "denormals.flush" not in source_of(model)
    np.testing.assert_array_equal(model.run(filled(1e38))["y"], 0.5)


def test_attention_flushes_its_tiny_probabilities():
    body = "t = Transpose(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x)"
    calls = source_of(model_of(body, 32)).partition("int run(")[2]
    assert re.findall(r"denormals\.(\w+)", calls)[-1] == "flush"


OWN_THREADS = """
#include <pthread.h>
#include <stdio.h>
#include "net.h"

volatile float tiny = 1e-40f;
int flushed_outside;
void look() { flushed_outside += tiny * 2 == 0; }

struct Job { void (*task)(void*, int); void* closure; int index; };
void* work(void* job) {
  look();
  static_cast<Job*>(job)->task(static_cast<Job*>(job)->closure, static_cast<Job*>(job)->index);
  look();
  return nullptr;
}
void parallel_for(void*, int count, void (*task)(void*, int), void* closure) {
  for (int i = 0; i < count; ++i) {
    Job job{task, closure, i};
    pthread_t thread;
    pthread_create(&thread, nullptr, work, &job);
    pthread_join(thread, nullptr);
  }
  look();
}

float x[512 * 192], y[512 * 192];
net::Workspace workspace;
int main() {
  for (float& value : x) value = tiny;
  tw_context context{};
  context.workspace = &workspace;
  context.parallel_for = parallel_for;
  const int status = net::run(x, y, context);
  look();
  int kept = 0;
  for (float value : y) kept += value != 0;
  printf("%d %d %d", status, kept, flushed_outside);
}
"""


def test_the_callers_own_threads_flush_only_while_they_run_a_task(tmp_path):
    require("g++")
    model_of("y = MatMul(x, w)", 512, width=192, threads=2).save(tmp_path)
    (tmp_path / "own.cpp").write_text(OWN_THREADS)
    units = [tmp_path / name for name in ("own.cpp", "net.cpp", "net_weights.cpp")]
    execute(
        "g++",
        "-std=c++17",
        "-O1",
        "-Wno-psabi",
        "-pthread",
        f"-I{tmp_path}",
        f"-Wa,-I{tmp_path}",
        *units,
        "-o",
        tmp_path / "own",
    )
    assert execute(tmp_path / "own") == "0 0 0"


def test_aarch64_flushes_and_converts_halves():
    require("qemu-aarch64")
    body = "p = MatMul(x, w) h = Cast<to = 10>(p) g = Add(h, h) f = Cast<to = 1>(g) y = Concat<axis = 0>(p, f)"
    x = np.stack([np.full(64, TINY), np.full(64, np.float32(0.1))])
    y = model_of(body, target="aarch64").run({"x": x})["y"]
    np.testing.assert_array_equal(y[[0, 2]], 0)
    np.testing.assert_array_equal(y[3], 2 * np.float16(y[1]))
