"""Use a generated project as an application does: build it with CMake, link it into a C program, and run that."""

import subprocess
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

CALLER = Path(__file__).with_name("caller.c")
C_COMPILERS = {"g++": "gcc", "clang++": "clang"}
WARNINGS = ("-Wall", "-Wextra", "-Werror")
TIME_LIMIT = 300


def execute(*command: object) -> str:
    """A command's output. If it fails, the error holds all that it printed."""
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, timeout=TIME_LIMIT, check=False
    )
    if done.returncode:
        raise RuntimeError(f"{command[0]} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def build_library(project: Path, name: str, build: Path, compiler: str, flags: Sequence[str] = ()) -> Path:
    """Build by plain CMake, with no build type, and give the static library."""
    settings = [f"-DCMAKE_CXX_COMPILER={compiler}", f"-DCMAKE_CXX_FLAGS={' '.join([*WARNINGS, *flags])}"]
    execute("cmake", "-S", project, "-B", build, *settings)
    execute("cmake", "--build", build)
    return build / f"lib{name}.a"


def link_caller(project: Path, name: str, library: Path, compiler: str, sanitizers: Sequence[str] = ()) -> Path:
    """Link with the C compiler, which brings in no C++ runtime, unless there are sanitizers: they need it."""
    program = library.with_name("caller")
    macros = [f'-DHEADER="{name}.h"', f"-DRUN={name}_run"]
    macros += [f"-D{part}={name.upper()}_WORKSPACE_{part}" for part in ("BYTES", "ALIGN")]
    options = ["-std=c99", "-O2", "-pedantic", *WARNINGS, *sanitizers, *macros, f"-I{project}"]
    execute(C_COMPILERS[compiler], *options, "-c", CALLER, "-o", program.with_suffix(".o"))
    linker = compiler if sanitizers else C_COMPILERS[compiler]
    execute(linker, *sanitizers, program.with_suffix(".o"), library, "-lm", "-pthread", "-o", program)
    return program


@dataclass(frozen=True)
class Outcome:
    outputs: list[np.ndarray]
    call_seconds: list[float]
    first_seconds: float
    """From the request to start the process until it had its first result."""
    peak_bytes: int


def call(
    program: Path,
    inputs: Iterable[np.ndarray],
    like: Iterable[np.ndarray],
    calls: int = 2,
    emulator: Sequence[str] = (),
) -> Outcome:
    """Run the C program. `like` gives the shapes and types of the outputs."""
    given, blank = list(inputs), [np.zeros_like(output) for output in like]
    files = [program.with_name(f"tensor{index}.bin") for index in range(len(given) + len(blank))]
    for file, tensor in zip(files, given + blank, strict=True):
        file.write_bytes(tensor.tobytes())
    launched = time.clock_gettime(time.CLOCK_MONOTONIC)
    *clock, peak = execute(*emulator, program, calls, len(given), *files).split()
    starts, ends = np.array(clock, float).reshape(-1, 2).T
    if any(file.read_bytes() != tensor.tobytes() for file, tensor in zip(files, given, strict=False)):
        raise RuntimeError("the model wrote to an input")
    outputs = [np.fromfile(file, x.dtype).reshape(x.shape) for file, x in zip(files[len(given) :], blank, strict=True)]
    return Outcome(outputs, list(ends - starts), ends[0] - launched, int(peak))
