"""Finds PolyBench's kernels, and builds and runs them."""

import os
import re
import shutil
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tilewright as tw

CLANG = next(filter(shutil.which, ("clang-19", "clang")), "clang")
HARNESS = Path(__file__).with_name("harness.c")
CUBIC_SETUP = re.compile(rb"/\* Make the matrix positive semi-definite.*?POLYBENCH_FREE_ARRAY\(B\);", re.DOTALL)
"""Three solvers multiply their matrix by its transpose in plain loops, which takes longer than they do."""


@dataclass(frozen=True)
class Kernel:
    path: Path
    utilities: Path

    @property
    def name(self):
        return self.path.stem

    @property
    def includes(self):
        return [f"-I{self.utilities}", f"-I{self.path.parent}"]

    @property
    def dtype(self):
        header = self.path.with_suffix(".h").read_text()
        return {"INT": np.int32, "FLOAT": np.float32, "DOUBLE": np.float64}[
            re.search(r"define DATA_TYPE_IS_(\w+)", header)[1]
        ]

    def optimized(self, threads, float_mode):
        result = tw.optimize_c(self.path, threads=threads, float_mode=float_mode, include_dirs=[self.utilities])
        if reason := result.regions[0].reason:
            raise SystemExit(f"{self.name} is left as it was: {reason}")
        return result.text

    def build(self, text, command, program, runtime=HARNESS):
        source = program.with_name(f"{program.name}.c")
        source.write_bytes(text)
        subprocess.run([*command, *self.includes, source, runtime, "-lm", "-o", program], check=True)
        return program

    def first_array(self, folder):
        """A file with what the cubic setup gives at the LARGE size, if the kernel has that."""
        if not CUBIC_SETUP.search(self.path.read_bytes()):
            return None
        if not (path := folder / "positive-definite.bin").exists():
            lower = np.tril(1 - np.arange(2000) / 2000 + np.zeros((2000, 1)), -1) + np.eye(2000)
            (lower @ lower.T).tofile(path)
        return path


def kernels(root):
    return [
        Kernel(path, root / "utilities")
        for path in sorted(root.rglob("*.c"), key=lambda x: x.stem)
        if path.parent.name == path.stem
    ]


def timed(program, **settings):
    """The kernel's seconds and the bytes of each array, or None if it was stopped at its limit."""
    environment = {**os.environ, **{name: str(value) for name, value in settings.items() if value is not None}}
    done = subprocess.run([program], env=environment, capture_output=True, text=True)
    if done.returncode == -signal.SIGALRM:
        return None, []
    done.check_returncode()
    seconds, *sizes = done.stdout.split()
    return float(seconds), list(map(int, sizes))


def _well_conditioned(kernel, arrays):
    """gramschmidt's matrix has a low rank, so its later columns are rounding errors scaled up. Q times R is not."""
    if kernel.name != "gramschmidt":
        return arrays
    _, r, q = (x.reshape(-1, 1200) for x in arrays)
    return q @ r, r[:100], q[:, :100]


def fingerprint(kernel, path, sizes):
    """For each array, the sums of its magnitudes in 512 parts, with weights that tell neighbours apart."""
    found, dtype = [], np.dtype(kernel.dtype)
    with open(path, "rb") as file:
        arrays = (np.frombuffer(file.read(size), dtype, size // dtype.itemsize) for size in sizes)
        for values in _well_conditioned(kernel, arrays):
            weighted = np.abs(values).ravel() * np.resize(np.linspace(1, 2, 61), values.size)
            found.append([float(part.sum()) for part in np.array_split(weighted, 512)])
    path.unlink()
    return found
