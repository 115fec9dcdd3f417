"""Runs generated code on the host with a scratchpad of its own, and a copy engine that finishes as late as it may."""

import ctypes
import functools
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from tests.harness import GUARD, GUARD_BYTE, _guarded, run_guarded
from tilewright.codegen.project import library_headers
from tilewright.hardware.load import load_target
from tilewright.hardware.target import Memory

ENGINE = """
#include "tilewright/checked_copies.h"
static tw_checked_copies engine;
typedef int Run(const void* const*, void* const*, const tw_context*);
int run_checked(Run* run, const void* const* in, void* const* out, void* workspace, void* scratchpad, uint64_t* bytes) {
  tw_context context = {0};
  context.workspace = workspace, context.scratchpad = scratchpad, context.copied_bytes = bytes;
  engine.pending = engine.faults = 0;
  tw_use_checked_copies(&context, &engine);
  const int status = run(in, out, &context);
  return status ? status : tw_checked_copies_passed(&engine) ? 0 : -1;
}
"""


def with_scratchpad(size, base="host"):
    """The target, with a scratchpad in place of its caches."""
    main = Memory("DRAM", "main", read_bandwidth=8, write_bandwidth=8, latency=50, access_bytes=32)
    return replace(load_target(base), memories=(main, Memory("SRAM", "scratchpad", size, 64, 64, 1)))


@functools.cache
def _engine():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for path, text in {**library_headers(["checked_copies.h"]), "engine.c": ENGINE.encode()}.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_bytes(text)
        flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-nostdlib", "engine.c", "-lc"]
        subprocess.run([sys.executable, "-m", "ziglang", "cc", *flags, "-o", "engine.so"], cwd=folder, check=True)
        return ctypes.CDLL(str(folder / "engine.so"))


def run_checked(model, inputs):
    """The outputs. They must be those of the plain entry point, and the bytes copied those that were predicted."""
    interface, arrays = model.interface, model.arguments(inputs)
    outputs = [np.empty(port.shape, port.dtype.numpy) for port in interface.outputs]
    workspace = _guarded(interface.workspace_bytes - interface.scratchpad_bytes, 0xFF)
    scratchpad, copied = _guarded(interface.scratchpad_bytes, 0xFF), ctypes.c_uint64()
    status = _engine().run_checked(
        model.native()._library[f"{interface.name}_run_with"],
        *((ctypes.c_void_p * len(tensors))(*(x.ctypes.data for x in tensors)) for tensors in (arrays, outputs)),
        *(ctypes.c_void_p(memory.ctypes.data + GUARD) for memory in (workspace, scratchpad)),
        ctypes.byref(copied),
    )
    assert status == 0
    for memory in (workspace, scratchpad):
        assert (memory[:GUARD] == GUARD_BYTE).all() and (memory[-GUARD:] == GUARD_BYTE).all(), "wrote out of bounds"
    assert copied.value == model.report["predicted"]["dma_bytes"]
    assert all(x["used_bytes"] <= (x["size"] or np.inf) for x in model.report["memories"])
    results, plain = model.results(outputs), run_guarded(model, inputs)
    assert all(results[name].tobytes() == plain[name].tobytes() for name in plain), "depends on when copies finish"
    return results
