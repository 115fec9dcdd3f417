"""A model's own threads, and one model that is run from several of the caller's threads at once."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from benchmarks.application import C_COMPILERS, WARNINGS, execute
from tests.project.support import eventually, mixed_model, require

PRODUCT = """<ir_version: 10, opset_import: ["": 21]>
    net (float[192, 192] x) => (float[192, 192] y) { y = MatMul(x, x) }"""
ONES = {"x": np.ones((192, 192), np.float32)}

HOST = r"""
#include <assert.h>
#include <dirent.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "net.h"

_Alignas(NET_WORKSPACE_ALIGN) static char workspace[NET_WORKSPACE_BYTES + 1];
static float x[NET_INPUT_0_ELEMENTS], y[NET_OUTPUT_0_ELEMENTS];

static int threads(void) {
  int count = -2;
  DIR* folder = opendir("/proc/self/task");
  while (readdir(folder)) ++count;
  closedir(folder);
  return count;
}

// A thread that has been joined can stay listed for a moment.
static void expect_threads(int count) {
  for (int tries = 0; tries < 5000 && threads() != count; ++tries) usleep(1000);
  assert(threads() == count);
}

static void run(void* library) {
  const void* inputs[] = {x};
  void* outputs[] = {y};
  for (int i = 0; i < NET_INPUT_0_ELEMENTS; ++i) x[i] = 1, y[i] = 0;
  assert(((__typeof__(net_run)*)dlsym(library, "net_run"))(inputs, outputs, workspace) == TW_OK);
  for (int i = 0; i < NET_OUTPUT_0_ELEMENTS; ++i) assert(y[i] == 192);
}

static void in_a_child(void* library) {
  if (!fork()) {
    if (library) run(library), expect_threads(3);
    exit(0);
  }
  int status;
  wait(&status);
  assert(status == 0);
}

int main(int argc, char** argv) {
  for (int round = 0; round < 5; ++round) {
    void* library = dlopen(argv[argc - 1], RTLD_NOW);
    run(library);
    expect_threads(3);
    in_a_child(library);
    ((__typeof__(net_stop_threads)*)dlsym(library, "net_stop_threads"))();
    expect_threads(1);
    run(library);
    expect_threads(3);
    dlclose(library);
    expect_threads(1);
    assert(!dlopen(argv[argc - 1], RTLD_NOW | RTLD_NOLOAD));
    in_a_child(NULL);
  }
}
"""


def product(threads, name="net"):
    return tw.compile(onnx.parser.parse_model(PRODUCT), threads=threads, name=name)


def threads_and_libraries():
    mapped = Path("/proc/self/maps").read_text().splitlines()
    return set(os.listdir("/proc/self/task")), {x.split()[-1] for x in mapped if os.environ["TILEWRIGHT_CACHE"] in x}


@pytest.mark.parametrize("compiler", C_COMPILERS)
def test_the_pool_stops_on_request_and_on_unloading_and_starts_anew_after_a_fork(compiler, tmp_path):
    require(compiler, C_COMPILERS[compiler])
    product(3).save(tmp_path)
    (tmp_path / "host.c").write_text(HOST)
    execute(
        compiler,
        "-std=c++17",
        "-O1",
        *WARNINGS,
        "-Wno-psabi",
        "-shared",
        "-fPIC",
        "-pthread",
        '-DTW_SYSTEM_ROOT="/nowhere"',  # Or a CPU quota would change the number of threads.
        tmp_path / "net.cpp",
        "-o",
        tmp_path / "net.so",
    )
    execute(C_COMPILERS[compiler], tmp_path / "host.c", "-ldl", "-o", tmp_path / "host")
    execute(tmp_path / "host", tmp_path / "net.so")


def test_a_collected_model_leaves_no_thread_and_no_library():
    gc.collect()
    before = threads_and_libraries()
    first, second = product(3, "collected"), product(3, "collected")
    for model in (first, second):
        model.run(ONES)
    added = [now - then for now, then in zip(threads_and_libraries(), before, strict=True)]
    assert len(added[0]) <= 2 and len(added[1]) == 1  # Other models may have started the pool's threads.
    del model, second
    gc.collect()
    assert (first.run(ONES)["y"] == 192).all()  # They shared the library.
    del first
    gc.collect()
    assert eventually(lambda: all(now <= then for now, then in zip(threads_and_libraries(), before, strict=True)))


@pytest.mark.parametrize("threads", [1, 2])
def test_concurrent_runs_give_the_results_of_runs_in_turn(threads):
    source, inputs = mixed_model()
    model = tw.compile(source, inputs=inputs, threads=threads)
    images = np.random.default_rng(1).standard_normal((100, *inputs["input"].shape), np.float32)

    def run(image):
        return model.run({"input": image})["output"]

    in_turn = [run(image).copy() for image in images]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(run, images)), in_turn)
