"""Runs graphs with ranges under AddressSanitizer, with each tensor and the workspace in a block of its exact size."""

import subprocess
import tempfile
import traceback
from pathlib import Path

import numpy as np

from tests.random_graphs.case import model_of
from tests.random_graphs.check import compiled_with, mismatch
from tests.random_graphs.generator import settings_for
from tilewright.core.diagnostics import TilewrightError
from tilewright.frontend.onnx.importer import import_model
from tilewright.graph.evaluator import evaluate
from tilewright.toolchain.files import write_files

DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"

static void* block(size_t bytes, size_t alignment) {
  void* memory = nullptr;
  if (posix_memalign(&memory, alignment, bytes)) exit(3);
  return memset(memory, 0xff, bytes);
}

// Each run is the bytes of every tensor, and then the inputs, of which the sizes are the last.
int main() {
  uint64_t bytes[NET_INPUTS + NET_OUTPUTS];
  while (fread(bytes, sizeof bytes, 1, stdin)) {
    void* tensors[NET_INPUTS + NET_OUTPUTS];
    for (int i = 0; i < NET_INPUTS + NET_OUTPUTS; ++i) {
      tensors[i] = block(bytes[i], sizeof(void*));
      if (i < NET_INPUTS && fread(tensors[i], 1, bytes[i], stdin) != bytes[i]) return 3;
    }
#ifdef HAS_SIZES
    const size_t needed = net_workspace_bytes(static_cast<const net_sizes*>(tensors[NET_INPUTS - 1]));
#else
    const size_t needed = NET_WORKSPACE_BYTES;
#endif
    void* workspace = block(needed, NET_WORKSPACE_ALIGN);
    if (const int status = net_run(tensors, tensors + NET_INPUTS, workspace)) {
      fprintf(stderr, "status %d\n", status);
      return 1;
    }
    for (int i = NET_INPUTS; i < NET_INPUTS + NET_OUTPUTS; ++i) fwrite(tensors[i], 1, bytes[i], stdout);
    for (void* tensor : tensors) free(tensor);
    free(workspace);
  }
  net_stop_threads();
}
"""


def _execute(command, folder, given=b""):
    done = subprocess.run(command, cwd=folder, input=given, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[:3000]
    return done.stdout


def run_sanitized(model, feeds):
    """The outputs for each of `feeds`. The model is named `net`."""
    project, interface = model.project, model.interface
    given, outputs = b"", []
    for feed in feeds:
        arrays, shapes = interface.call_shapes(model.arguments(feed))
        outputs.append(
            [np.empty(shape, port.dtype.numpy) for shape, port in zip(shapes, interface.outputs, strict=True)]
        )
        given += np.array([x.nbytes for x in (*arrays, *outputs[-1])], np.uint64).tobytes()
        given += b"".join(x.tobytes() for x in arrays)
    flags = [*project.flags, *model.options.target.toolchain.flags, *(["-DHAS_SIZES"] if interface.sizes else [])]
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), {**project.files, "driver.cpp": DRIVER.encode()})
        build = ["clang++", "-std=c++17", "-O0", "-fsanitize=address", "-pthread", "-I.", *flags]
        _execute([*build, "driver.cpp", *project.units, "-o", "driver"], folder)
        written = _execute(["./driver"], folder, given)
    start = 0
    for array in (x for run in outputs for x in run):
        array[...] = np.frombuffer(written, array.dtype, array.size, start).reshape(array.shape)
        start += array.nbytes
    return list(map(model.results, outputs))


def refusal(case):
    """The error with which the importer refuses a case or one of its trials, or None."""
    try:
        graph = import_model(model_of(case), dims=case.ranges())
        for trial in range(case.trials):
            evaluate(graph, [case.feeds(trial)[value.name] for value in graph.inputs])
    except TilewrightError as error:
        return str(error)
    return None


def fault_with_ranges(*cases, settings=None, run=run_sanitized):
    """What goes wrong in any trial when the cases are compiled side by side, or None."""
    ranges = {name: limits for case in cases for name, limits in case.ranges().items()}
    feeds = [{k: x for case in cases for k, x in case.feeds(trial).items()} for trial in range(cases[0].trials)]
    try:
        model = compiled_with(model_of(*cases), settings or settings_for(cases[0].seed), dims=ranges, name="net")
        results = run(model, feeds)
    except Exception:
        return traceback.format_exc()
    faults = ((trial, mismatch(case, found, trial)) for trial, found in enumerate(results) for case in cases)
    return next((f"in trial {trial}, {fault}" for trial, fault in faults if fault), None)
