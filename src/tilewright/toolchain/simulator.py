"""Runs a built program on the target's instruction-set simulator, and reads what it measured."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import io
import math
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilewright.codegen.project import Project
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array
from tilewright.hardware.target import Toolchain
from tilewright.toolchain.wasm import TICK, WasmProgram, runtime

TIME_LIMIT = 600.0
"""Seconds for one run, unless TILEWRIGHT_TIME_LIMIT gives another number."""

_MEASUREMENT = re.compile(r"^tilewright (layer|status) (\d+) count (\d+) copied (\d+)\r?$", re.MULTILINE)


class Count(NamedTuple):
    packets: int
    """A core that issues one instruction at a time has one in each packet. It is zero if nothing counts them."""
    dma_bytes: int


class Dump(NamedTuple):
    """Memory to be read when a layer ends. The memories are the inputs, the outputs, the workspace, the scratchpad."""

    layer: int
    memory: int
    offset: int
    bytes: int


@dataclass(frozen=True, slots=True)
class Simulation:
    outputs: list[Array]
    total: Count
    layers: dict[int, Count]
    """The count of each layer that ran, by its number."""
    dumps: dict[Dump, bytes]
    """The contents of each dump whose layer ran."""
    seconds: float
    """The time that the simulator took, which says nothing about the device."""


def missing_simulator(toolchain: Toolchain) -> str:
    """Why the simulator cannot be started, and what to do. Empty if it can."""
    program = toolchain.simulator[0]
    if shutil.which(program):
        return ""
    if not (name := Path(program).name).startswith("qemu-"):
        return f"the simulator {program!r} was not found"
    system = "qemu-system-arm" if name.endswith(("arm", "aarch64")) else "qemu-system-misc"
    package = system if name.startswith("qemu-system") else "qemu-user"
    return f"the simulator {program} was not found: install the Debian package {package}"


def check_simulator(toolchain: Toolchain) -> None:
    if not toolchain.simulator:
        runtime()
    elif reason := missing_simulator(toolchain):
        remedy = "`compile` needs no simulator, and `evaluate` computes the results without one."
        raise TilewrightError(reason, remedy=remedy, docs="docs/devices.md#simulators")


def time_limit() -> float:
    text = os.environ.get("TILEWRIGHT_TIME_LIMIT", "").strip()
    try:
        seconds = float(text or TIME_LIMIT)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise TilewrightError(f"is {text!r}", "TILEWRIGHT_TIME_LIMIT", "Give seconds, up to the limit of a million.")
    return seconds


@dataclass(frozen=True, slots=True)
class SimulatedModel:
    """Any number of threads may run it at once."""

    project: Project
    simulator: str
    execute: Callable[[bytes], tuple[int, bytes, str]]
    """Runs the program on this input, and gives its exit status, its output and its log."""
    tick: float = 0
    """The seconds in one step of the program's count, if that is of time and not of packets."""

    def run(self, inputs: Sequence[Array], seed: int = 0, state: Array | None = None) -> list[Array]:
        return self.simulate(inputs, seed=seed, state=state).outputs

    def simulate(
        self, inputs: Sequence[Array], dumps: Sequence[Dump] = (), seed: int = 0, state: Array | None = None
    ) -> Simulation:
        """`dumps` are in the order of their layers. A layer in a loop is read after its first turn."""
        interface = self.project.interface
        inputs, shapes = interface.call_shapes(inputs, state)
        # The program reads and writes each tensor with the room that it has for the largest sizes.
        rooms = [*(port.bytes for port in interface.inputs), 0]
        tensors = (array.tobytes().ljust(room, b"\0") for array, room in zip(inputs, rooms, strict=False))
        key = struct.pack("<Q", seed) if self.project.is_random else b""
        state = interface.state.new() if state is None else state
        given = b"".join([*tensors, key, state.tobytes(), *(struct.pack("<iIII", *dump) for dump in dumps)])
        start = time.perf_counter()
        status, written, log = self.execute(given)
        seconds, total, layers = time.perf_counter() - start, None, dict[int, Count]()
        for kind, number, packets, copied in _MEASUREMENT.findall(log):
            if kind == "status":
                self.project.check_status(ctypes.c_int32(int(number)).value)
                total = Count(int(packets), int(copied))
            else:
                before = layers.get(int(number), Count(0, 0))
                layers[int(number)] = Count(before.packets + int(packets), before.dma_bytes + int(copied))
        ports = interface.outputs
        if total is None or status or len(written) < sum(port.bytes for port in ports) + state.size:
            raise _failure(self.simulator, status, log)
        outputs, end = [], len(written) - state.size
        state[:] = np.frombuffer(written[end:], np.uint8)
        for port, shape in zip(ports[::-1], shapes[::-1], strict=True):
            end -= port.bytes
            outputs.append(np.ndarray(shape, port.dtype.numpy, written[end : end + port.bytes]).copy())
        dumped, stream = {}, io.BytesIO(written[:end])
        for dump in dumps:
            if dump.layer in layers:
                dumped[dump] = stream.read(dump.bytes)
        return Simulation(outputs[::-1], total, layers, dumped, seconds)


def simulated_model(project: Project, program: Path, toolchain: Toolchain) -> SimulatedModel:
    if toolchain.simulator:
        return SimulatedModel(
            project, toolchain.simulator[0], functools.partial(_execute, [*toolchain.simulator, str(program)])
        )
    return SimulatedModel(project, "wasmtime", WasmProgram(program).execute, TICK)


def _execute(command: list[str], given: bytes) -> tuple[int, bytes, str]:
    limit = time_limit()
    # Files, since QEMU makes its pipes non-blocking.
    with tempfile.TemporaryDirectory(prefix="tilewright-run-") as name:
        folder = Path(name)
        (folder / "input").write_bytes(given)
        program = os.path.abspath(shutil.which(command[0]) or command[0])
        with (
            open(folder / "input", "rb") as source,
            open(folder / "output", "wb") as output,
            open(folder / "log", "wb") as log,
        ):
            try:
                process = subprocess.Popen(
                    [program, *command[1:]], stdin=source, stdout=output, stderr=log, start_new_session=True
                )
            except OSError as error:
                raise TilewrightError(f"the simulator cannot be run: {error.strerror}", command[0]) from None
        try:
            _forbid_core_dump(process.pid)
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            raise TilewrightError(
                f"the simulator was stopped at its time limit of {limit:g} s",
                remedy="Quantize the model, which simulates far faster, or set TILEWRIGHT_TIME_LIMIT to more seconds.",
            ) from None
        finally:
            if process.poll() is None:
                if sys.platform == "win32":
                    process.kill()
                else:
                    os.killpg(process.pid, signal.SIGKILL)  # with whatever a wrapper script has started
                process.wait()
        return status, (folder / "output").read_bytes(), (folder / "log").read_bytes().decode(errors="replace")


def _forbid_core_dump(process: int) -> None:
    """QEMU would leave one of a faulting program in the user's folder."""
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(OSError):
            resource.prlimit(process, resource.RLIMIT_CORE, (0, 0))


def _failure(simulator: str, status: int, log: str) -> TilewrightError:
    said = [line for line in log.splitlines() if not _MEASUREMENT.match(line)][-10:]
    ending = f"was ended by signal {-status}" if status < 0 else f"ended with status {status}"
    return TilewrightError(
        "\n".join([f"the program {ending} before it gave its results", *said]),
        Path(simulator).name,
        "Check the simulator and the memories in the target file. For a built-in target, please report this.",
    )
