"""Finds NVIDIA's compiler and a GPU, and runs a project for a GPU: on the device, or else on the emulator."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.codegen.cuda.interface import CUDA_ERROR
from tilewright.codegen.project import Project
from tilewright.core.contents import Contents, fingerprint
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array
from tilewright.hardware.target import Target
from tilewright.toolchain.cache import cached, digest
from tilewright.toolchain.compilers import BuildError, Compiler
from tilewright.toolchain.files import write_files
from tilewright.toolchain.runner import runtime_file
from tilewright.tree.launches.forms import DOCS

RUNNER = "tw_runner.cu"
_CAPABILITY_ATTRIBUTES = (75, 76)
_EXTRAS_VERSION = 13000
_OLD_DRIVER, _LAUNCH_FAILURE = 35, 719


def find_nvcc(target: Target) -> Compiler:
    """The one in the target file, or else that of the `cuda` extra, unless the driver is too old for that one."""
    named = target.toolchain.compiler if target.toolchain else ()
    package = importlib.util.find_spec("nvidia")
    wheels = [os.path.join(x, "cu13", "bin") for x in (package and package.submodule_search_locations) or ()]
    system = [os.environ.get("PATH", ""), os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")]
    folders = [*system, *wheels] if 0 < driver_version() < _EXTRAS_VERSION else [*wheels, *system]
    program = shutil.which(named[0]) if named else shutil.which("nvcc", path=os.pathsep.join(folders))
    if program is None:
        remedy = "Correct 'compiler' in the target file." if named else 'Run `pip install "tilewright[cuda]"`.'
        raise TilewrightError(f"NVIDIA's compiler {named[0] if named else 'nvcc'} was not found", "", remedy, DOCS)
    return Compiler((os.path.abspath(program), *named[1:]), is_zig=False)


def _run_nvcc(project: Project, target: Target, arguments: Sequence[str], folder: Path) -> str:
    """Runs it in a folder that has the project's files, and gives what it said."""
    assert target.gpu
    nvcc = find_nvcc(target).command
    flags = ["-std=c++17", "-O2", f"-arch=sm_{target.gpu.capability}", "-Werror=cross-execution-space-call"]
    command = [*nvcc, *flags, *project.flags, f"-L{Path(nvcc[0]).parents[1] / 'lib'}", *arguments]
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise TilewrightError(f"the compiler cannot be run: {error.strerror}", nvcc[0]) from None
    if result.returncode:
        said = (result.stderr or result.stdout).strip().splitlines()[:30]
        remedy = "It needs g++ as its host compiler. If it is about generated code, please report this."
        raise BuildError("\n".join([f"nvcc failed with status {result.returncode}:", *said]), "", remedy, DOCS)
    return result.stdout + result.stderr


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def driver_version() -> int:
    """The latest CUDA that the driver supports, such as 12040 for 12.4, or 0 if there is no driver."""
    version = ctypes.c_int()
    return version.value if (driver := _driver()) and not driver.cuDriverGetVersion(ctypes.byref(version)) else 0


def device_capability() -> int | str:
    """The first GPU's compute capability, such as 80, or else why there is none."""
    if not (driver := _driver()):
        return "NVIDIA's driver is not installed"
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    error = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0)
    for value, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES, strict=True):
        error = error or driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
    return f"NVIDIA's driver finds no GPU (error {error})" if error else 10 * major.value + minor.value


def why_emulated(target: Target) -> str:
    """It is empty if the code can run on this machine's GPU."""
    assert target.gpu
    if os.environ.get("TILEWRIGHT_EMULATE"):
        return "TILEWRIGHT_EMULATE is set"
    if isinstance(found := device_capability(), str):
        return found
    is_older = found < target.gpu.capability
    return (
        f"the GPU has compute capability {found / 10}, under the target's {target.gpu.capability / 10}"
        if is_older
        else ""
    )


def _sources(project: Project) -> dict[str, Contents]:
    return {path: contents for path, contents in project.files.items() if path.endswith((".h", ".cu"))}


def compile_source(project: Project, target: Target, flags: Sequence[str]) -> tuple[bytes, str]:
    """The one file that nvcc makes of `NAME.cu` with these flags, and what it said."""
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        write_files(Path(folder), _sources(project))
        said = _run_nvcc(project, target, [*flags, f"{project.interface.name}.cu", "-o", "result.o"], Path(folder))
        return Path(folder, "result.o").read_bytes(), said


def _runner_files(project: Project) -> dict[str, Contents]:
    name = project.interface.name
    head = f'#define TW_MODEL_SOURCE "{name}.cu"\n#define TW_MODEL_RUN {name}_run\n'
    head += f"#define TW_MODEL_WAITS {project.interface.macro}_RUN_WAITS\n"
    return {**_sources(project), RUNNER: head.encode() + runtime_file("gpu_runner.cu")}


def _key(files: Mapping[str, Contents], compiler: Compiler, flags: Sequence[str]) -> str:
    return digest([compiler.identity, *flags, *files, *map(fingerprint, files.values())])


def build_for_device(project: Project, target: Target) -> Path:
    assert target.gpu
    files, flags = _runner_files(project), ["-shared", "-Xcompiler=-fPIC", RUNNER, "-o", "model.so"]

    def build(folder: Path) -> Path:
        project.announce_build()
        write_files(folder, files)
        _run_nvcc(project, target, flags, folder)
        return folder / "model.so"

    return cached(_key(files, find_nvcc(target), [*flags, *project.flags, str(target.gpu.capability)]), ".so", build)


def build_for_emulator(project: Project, compiler: Compiler) -> Path:
    # A fortified longjmp refuses to go from one stack to another.
    flags = ["-std=c++17", "-O1", "-g0", "-w", "-fPIC", "-fno-exceptions", "-fno-rtti", "-ffp-contract=off"]
    flags += [
        "-fno-strict-aliasing",
        "-fno-threadsafe-statics",
        "-DTW_EMULATE",
        "-U_FORTIFY_SOURCE",
        "-D_XOPEN_SOURCE=600",
    ]
    flags += ["-nostdlib"] if compiler.is_zig and sys.platform == "linux" else []
    flags += ["-shared", "tw_runner.cpp", "-lc", "-lm", "-o", "model.so"]
    files = _runner_files(project)
    files["tw_runner.cpp"] = files.pop(RUNNER)

    def build(folder: Path) -> Path:
        project.announce_build()
        write_files(folder, files)
        compiler.run(flags, folder)
        return folder / "model.so"

    return cached(_key(files, compiler, flags), ".so", build)


_libraries = threading.RLock()
"""Models of the same code share one library, and so one emulator."""


class DeviceModel:
    """A loaded model, with its weights and a workspace on the device or in the emulator. Runs take turns."""

    def __init__(self, project: Project, library: Path, on_host: Collection[str], weights: Array | None) -> None:
        self._project, interface = project, project.interface
        try:
            self._library = ctypes.CDLL(str(library))
        except OSError as error:
            raise TilewrightError(f"the built model cannot be loaded: {error}", docs=DOCS) from None
        self._library.tw_error_text.restype = ctypes.c_char_p
        self._is_emulated = hasattr(self._library, "tw_global_bytes")
        self.global_bytes = 0
        """What the threads of the last run read and wrote in global memory. Only the emulator counts it."""
        self._on_host = {number for number, port in enumerate(interface.inputs) if port.buffer in on_host}
        self._on_host.add(len(interface.inputs))
        lasting = contextlib.ExitStack()
        weakref.finalize(self, lasting.close).atexit = False
        with _libraries:
            self._workspace = self._allocated(lasting, interface.workspace_bytes)
            self._weights = self._allocated(lasting, 0 if weights is None else weights.size)
            if weights is not None:
                self._call(f"{interface.name}_upload_weights", self._weights, _pointer(weights), _size(weights), None)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        name = self._project.interface.name
        with self._on_device(inputs) as (arguments, results):
            before = self._counted_bytes()
            self._call(f"{name}_run", *arguments, None)
            self.global_bytes = self._counted_bytes() - before
            self._call(f"{name}_finish", self._workspace, None)
            for result, memory in zip(results, arguments[1], strict=True):
                self._call("tw_move", _pointer(result), ctypes.c_void_p(memory), _size(result), 0)
        return results

    def seconds(self, inputs: Sequence[Array], count: int) -> Array:
        """The device's time for each of `count` replays of a CUDA graph. The emulator has no such function."""
        milliseconds = np.zeros(count, np.float32)
        with self._on_device(inputs) as (arguments, _):
            self._call("tw_time", *arguments, count, _pointer(milliseconds))
        return milliseconds.astype(np.float64) / 1000

    def _counted_bytes(self) -> int:
        if not self._is_emulated:
            return 0
        self._library.tw_global_bytes.restype = ctypes.c_uint64
        return int(self._library.tw_global_bytes())

    @contextlib.contextmanager
    def _on_device(self, inputs: Sequence[Array]) -> Iterator[tuple[tuple[Any, ...], list[Array]]]:
        """The entry's arguments, with each tensor in an allocation of its exact size, and arrays for the results."""
        interface = self._project.interface
        given, shapes = interface.call_shapes(inputs)
        results = [np.empty(shape, port.dtype.numpy) for shape, port in zip(shapes, interface.outputs, strict=True)]
        with _libraries, contextlib.ExitStack() as memories:
            sources = [_pointer(x) if n in self._on_host else self._uploaded(memories, x) for n, x in enumerate(given)]
            targets = [self._allocated(memories, x.nbytes) for x in results]
            lists = ((ctypes.c_void_p * len(x))(*x) for x in (sources, targets))
            yield (*lists, self._workspace, self._weights), results

    def _uploaded(self, owner: contextlib.ExitStack, array: Array) -> ctypes.c_void_p:
        memory = self._allocated(owner, array.nbytes)
        self._call("tw_move", memory, _pointer(array), _size(array), 1)
        return memory

    def _allocated(self, owner: contextlib.ExitStack, size: int) -> ctypes.c_void_p:
        memory = ctypes.c_void_p()
        self._call("tw_allocate", ctypes.byref(memory), ctypes.c_size_t(size))
        owner.callback(_free, self._library, memory)
        return memory

    def _call(self, function: str, *arguments: object) -> None:
        status = self._library[function](*arguments)
        if status >= CUDA_ERROR:
            self._project.check_status(status)
            return
        text, error = self._library.tw_error_text(status).decode(errors="replace"), CUDA_ERROR - status
        if error == _LAUNCH_FAILURE and self._is_emulated:
            remedy = "If the schedule is the automatic one, please report this."
            raise TilewrightError(f"the emulator stopped at {text}", f"{self._project.interface.name}.cu", remedy, DOCS)
        older = "Install a driver for this nvcc (580 or later for CUDA 13), or put an nvcc for this driver on PATH."
        remedy = older if error == _OLD_DRIVER else ""
        raise TilewrightError(f"CUDA error {error}: {text}", remedy=remedy, docs=DOCS)


def _free(library: ctypes.CDLL, memory: ctypes.c_void_p) -> None:
    with _libraries:
        library.tw_free(memory)


def _pointer(array: Array) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


def _size(array: Array) -> ctypes.c_size_t:
    return ctypes.c_size_t(array.nbytes)
