"""The models of one program share a pool of threads, which keeps to a container's CPU quota."""

import gc
import os

import onnx

import tilewright as tw
from benchmarks.application import WARNINGS, execute
from tests.project.support import require
from tilewright.toolchain.files import write_files

PRODUCT = """<ir_version: 10, opset_import: ["": 21]>
    net (float[192, 192] x) => (float[192, 192] y) { y = MatMul(x, x) }"""

# It loads the two libraries itself, and unloads the first while the second is running.
PROGRAM = r"""
#include <assert.h>
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "a.h"
#include "b.h"

typedef __typeof__(a_run) Run;
_Alignas(128) static char workspace[A_WORKSPACE_BYTES + B_WORKSPACE_BYTES + 1];
static float x[A_INPUT_0_ELEMENTS], y[A_OUTPUT_0_ELEMENTS];

static void run(Run* model) {
  const void* inputs[] = {x};
  void* outputs[] = {y};
  for (int i = 0; i < A_INPUT_0_ELEMENTS; ++i) x[i] = 1, y[i] = 0;
  assert(model(inputs, outputs, workspace) == TW_OK);
  for (int i = 0; i < A_OUTPUT_0_ELEMENTS; ++i) assert(y[i] == 192);
}

static void print_threads(void) {
  int count = -2;
  for (DIR* folder = opendir("/proc/self/task"); readdir(folder);) ++count;
  printf("%d ", count);
}

static void* keep_running(void* model) {
  for (int round = 0; round < 20; ++round) run((Run*)model);
  return NULL;
}

int main(int argc, char** argv) {
  assert(argc == 3);
  void *second = dlopen(argv[2], RTLD_NOW | RTLD_GLOBAL), *first = dlopen(argv[1], RTLD_NOW);
  Run *const a = (Run*)dlsym(first, "a_run"), *const b = (Run*)dlsym(second, "b_run");
  run(a), print_threads();
  run(b), run(a), print_threads();
  pthread_t other;
  pthread_create(&other, NULL, keep_running, (void*)b);
  dlclose(first);
  assert(!dlopen(argv[1], RTLD_NOW | RTLD_NOLOAD));
  pthread_join(other, NULL);
  run(b);
}
"""


def test_two_libraries_have_the_threads_of_the_larger_one_within_the_quota(tmp_path, monkeypatch):
    require("g++", "gcc")
    monkeypatch.chdir(tmp_path)
    for name, threads in (("a", 2), ("b", 5)):
        tw.compile(onnx.parser.parse_model(PRODUCT), "generic", threads=threads, name=name).save(tmp_path)
        flags = ["-std=c++17", "-O1", *WARNINGS, "-shared", "-fPIC", "-pthread", '-DTW_SYSTEM_ROOT="."']
        execute("g++", *flags, f"{name}.cpp", "-o", f"{name}.so")
    (tmp_path / "program.c").write_text(PROGRAM)
    execute("gcc", "program.c", "-ldl", "-pthread", "-o", "program")
    for quota, threads in (("max", "2 5"), ("300000", "2 3"), ("50000", "1 1")):
        write_files(tmp_path, {"sys/fs/cgroup/cpu.max": f"{quota} 100000\n".encode()})
        assert execute("./program", "./a.so", "./b.so").strip() == threads


def test_models_in_python_share_it_too():
    models = [tw.compile(onnx.parser.parse_model(PRODUCT), threads=2, name=name) for name in ("one", "two")]
    gc.collect()  # An earlier test's model stops the pool's threads when it is collected.
    counts = []
    for model in models:
        assert model.project.threaded and (model.run({"x": [[1.0] * 192] * 192})["y"] == 192).all()
        counts.append(len(os.listdir("/proc/self/task")))
    assert counts[1] <= counts[0]
