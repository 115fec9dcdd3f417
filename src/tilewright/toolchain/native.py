"""Builds a project as a shared library, and runs it in this process."""

from __future__ import annotations

import _ctypes
import ctypes
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.codegen.interface import WORKSPACE_ALIGN
from tilewright.codegen.project import Project
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array
from tilewright.hardware.instructions import INSTRUCTIONS
from tilewright.hardware.load import load_target
from tilewright.hardware.target import Target, Toolchain
from tilewright.toolchain.cache import cached
from tilewright.toolchain.compilers import LIBRARY_SUFFIX, Compiler, unit_toolchain
from tilewright.toolchain.files import write_files
from tilewright.toolchain.keys import build_key
from tilewright.toolchain.loading import load_library, unloadable
from tilewright.toolchain.runner import WASM

Inspect = ctypes.CFUNCTYPE(None, ctypes.c_int)


class _Probe(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_void_p), ("inspect", Inspect), ("last", ctypes.c_double))


class _Context(ctypes.Structure):
    """This is `tw_context` of the generated code."""

    _POINTERS = ("workspace", "scratchpad", "parallel_for", "copy_start", "copy_wait", "user", "copied_bytes")
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS),
        ("seed", ctypes.c_uint64),
        ("weights", ctypes.c_void_p),
        ("weights_bytes", ctypes.c_size_t),
    )


def runs_here(target: Target) -> bool:
    """Whether this processor has every instruction that code for the target may use."""
    wanted, host = target.toolchain or Toolchain(), load_target("host")
    assert host.toolchain
    return not wanted.architecture or (
        wanted.architecture == host.toolchain.architecture
        and target.vector.bytes <= host.vector.bytes
        and all(INSTRUCTIONS[name].is_among(host.vector.instructions) for name in target.vector.instructions)
    )


def needs_simulator(target: Target) -> bool:
    """A simulator that the target names is used, unless it is QEMU standing in for the processor that we run on."""
    toolchain = target.toolchain or Toolchain()
    emulates_host = toolchain.simulator[:1] == (f"qemu-{toolchain.architecture}",) and not toolchain.compiler
    if toolchain.architecture == WASM:
        return True
    if toolchain.simulator and not (emulates_host and runs_here(target)):
        return True
    if not runs_here(target):
        remedy = "Run it with --target host, or name a simulator in the target file."
        raise TilewrightError(f"code for {target.name} cannot run on this processor", remedy=remedy)
    return False


def build_library(project: Project, target: Target, compiler: Compiler) -> Path:
    toolchain = replace(target.toolchain or Toolchain(), triple="")

    def flags(unit: str) -> list[str]:
        own = compiler.target_flags(unit_toolchain(project, unit, toolchain))
        return ["-std=c++17", "-O2", "-g0", *project.flags, *own, "-fPIC", "-I."]

    def build(folder: Path) -> Path:
        project.announce_build()
        write_files(folder, project.build_files)
        sources = [compiler.compile(flags(x), x, folder) if x in project.target_units else x for x in project.units]
        return compiler.link_library(common, sources, folder, project.threaded)

    common = flags(project.units[0])
    return cached(build_key(project, project.build_files, common, toolchain, compiler), LIBRARY_SUFFIX, build)


def aligned_bytes(size: int, alignment: int = WORKSPACE_ALIGN) -> Array:
    memory = np.empty(size + alignment, np.uint8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + size]


def _address(array: Any) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # several times cheaper than `array.ctypes`
    except (TypeError, ValueError):  # read-only or empty
        return int(array.ctypes.data)


def _unload(stop_threads: int, handle: int) -> None:
    # The loader keeps some libraries for good, such as those with a custom operator's thread-local variables.
    ctypes.CFUNCTYPE(None)(stop_threads)()
    if sys.platform == "win32":
        _ctypes.FreeLibrary(handle)
    else:
        _ctypes.dlclose(handle)


class NativeModel:
    """A loaded model. Any number of threads may run it at once. The threads and its library go when it is collected."""

    def __init__(self, project: Project, library: Path, weights: Array | None = None) -> None:
        """`weights` are the contents of the weights file, if the code takes them at run time."""
        interface, self._weights = project.interface, weights
        self._library = load_library(library)
        try:
            self._entry = self._library[f"{interface.name}_run"]
            self._entry_with = self._library[f"{interface.name}_run_with"]
            stop_threads = ctypes.c_char.in_dll(self._library, f"{interface.name}_stop_threads")
        except (AttributeError, ValueError) as error:
            raise unloadable(error) from None
        weakref.finalize(self._library, _unload, ctypes.addressof(stop_threads), self._library._handle).atexit = False
        self._entry.argtypes = (ctypes.c_void_p,) * 3
        self._check_status = project.check_status
        self._results = [(port.shape, port.dtype.numpy) for port in interface.outputs]
        self._call_shapes = interface.call_shapes if interface.sizes else None
        self._inputs = ctypes.c_void_p * (len(interface.inputs) + bool(interface.sizes))
        self._outputs = ctypes.c_void_p * (len(interface.outputs) + bool(interface.state))
        self._new_state = interface.state.new if interface.state else None
        self._workspace_bytes = interface.workspace_bytes
        self._idle: list[tuple[Array, int]] = []

    def tensors(self, inputs: Sequence[Array], state: Array | None = None) -> tuple[Sequence[Array], list[Array]]:
        """The inputs as `run_into` takes them, which is with any run-time sizes, and new outputs, with any state."""
        if self._call_shapes is None:
            outputs = [np.empty(shape, dtype) for shape, dtype in self._results]
        else:
            inputs, shapes = self._call_shapes(inputs, state)
            outputs = [np.empty(shape, dtype) for shape, (_, dtype) in zip(shapes, self._results, strict=True)]
        if self._new_state:
            outputs.append(self._new_state() if state is None else state)
        return inputs, outputs

    def run(self, inputs: Sequence[Array], seed: int = 0, state: Array | None = None) -> list[Array]:
        """The inputs must be dense, and of the declared types and shapes."""
        inputs, outputs = self.tensors(inputs, state)
        try:
            workspace = self._idle.pop()
        except IndexError:
            memory = aligned_bytes(self._workspace_bytes)
            workspace = memory, memory.ctypes.data
        try:
            self.run_into(inputs, outputs, workspace[1], seed)
        finally:
            self._idle.append(workspace)
        return outputs

    def run_into(self, inputs: Sequence[Array], outputs: Sequence[Array], workspace: int, seed: int = 0) -> None:
        given, results = self._inputs(*map(_address, inputs)), self._outputs(*map(_address, outputs))
        if seed or self._weights is not None:
            status = self._entry_with(given, results, ctypes.byref(self._context(workspace=workspace, seed=seed)))
        else:
            status = self._entry(given, results, workspace)
        if status:
            self._check_status(status)

    def _context(self, **fields: int) -> _Context:
        if self._weights is None:
            return _Context(**fields)
        return _Context(weights=self._weights.ctypes.data, weights_bytes=self._weights.size, **fields)

    def copied_bytes(self, inputs: Sequence[Array]) -> int:
        """The bytes that one run copies to and from the scratchpad."""
        (inputs, outputs), workspace = self.tensors(inputs), aligned_bytes(self._workspace_bytes)
        copied = ctypes.c_uint64()
        context = self._context(workspace=workspace.ctypes.data, copied_bytes=ctypes.addressof(copied))
        tensors = self._inputs(*map(_address, inputs)), self._outputs(*map(_address, outputs))
        self._check_status(self._entry_with(*tensors, ctypes.byref(context)))
        return copied.value

    def probe(self, seconds: Array | None = None, inspect: Callable[[int], None] | None = None) -> None:
        """For a build with probes: where later runs add each layer's time, and what they call after each layer."""
        self._probed = seconds, Inspect(inspect) if inspect else Inspect()
        state = _Probe.in_dll(self._library, "tw_probe")
        state.seconds, state.inspect = None if seconds is None else seconds.ctypes.data, self._probed[1]
