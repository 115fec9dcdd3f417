"""A model that was compiled for a GPU. It runs on the device if there is one, and else on the emulator."""

from __future__ import annotations

import functools
import math
from typing import Any, NoReturn

import numpy as np

from tilewright.api.model import CompiledModel
from tilewright.codegen.cuda.project import generate_cuda_project
from tilewright.codegen.project import Project
from tilewright.core.diagnostics import TilewrightError, notice
from tilewright.core.dtypes import Array
from tilewright.cost.gpu import launches_of, resident_blocks
from tilewright.report.summary import Report
from tilewright.toolchain.compilers import find_compiler
from tilewright.toolchain.cuda import DeviceModel, build_for_device, build_for_emulator, compile_source, why_emulated
from tilewright.toolchain.weights import packed_weights
from tilewright.tree.launches.forms import DOCS, host_inputs

LEAST_RUNS, MOST_RUNS = 3, 10_000


class GpuModel(CompiledModel):
    _device: tuple[Array | None, DeviceModel] | None = None
    """With the loaded weights that it was made for."""

    @functools.cached_property
    def project(self) -> Project:
        return generate_cuda_project(self.compilation.program, self.interface, self.options.target)

    @functools.cached_property
    def emulated(self) -> str:
        """Why runs are emulated on the processor. It is empty if they use the GPU."""
        return why_emulated(self.options.target)

    def device(self) -> DeviceModel:
        with self.lock:
            if self._device is None or self._device[0] is not self._weights:
                if self.emulated:
                    notice(f"The CUDA code is emulated on the processor, because {self.emulated}.")
                    library = build_for_emulator(self.project, find_compiler(self._cxx))
                else:
                    library = build_for_device(self.project, self.options.target)
                weights = self._weights
                if weights is None and self.project.weights:
                    weights = packed_weights(self.project.weights)
                on_host = host_inputs(self.compilation.program)
                self._device = self._weights, DeviceModel(self.project, library, on_host, weights)
            return self._device[1]

    def _execute(self, arrays: list[Array], seed: int, state: Array | None) -> list[Array]:
        return self.device().run(arrays)

    def _measure(self, arrays: list[Array], seconds: float, layers: bool) -> dict[str, Any]:
        if self.emulated:
            what = f"there is no GPU to time the code on, because {self.emulated}"
            remedy = "The emulator's time would say nothing. The report has a prediction."
            raise TilewrightError(what, remedy=remedy, docs=DOCS)
        if layers:
            self.native()
        device = self.device()
        device.run(arrays)
        count = math.ceil(seconds / max(float(device.seconds(arrays, LEAST_RUNS).min()), 1e-6))
        times = device.seconds(arrays, min(max(count, LEAST_RUNS), MOST_RUNS))
        return {"seconds": float(np.median(times)), "fastest_seconds": float(times.min()), "runs": len(times)}

    def native(self, probes: bool = False) -> NoReturn:
        what = "the layers of a model for a GPU cannot be timed or compared one by one"
        raise TilewrightError(what, remedy="Leave out --layers and --html.", docs=DOCS)

    def built_files(self, emit: str) -> dict[str, bytes]:
        """`asm` gives the PTX, and `bin` also the machine code."""
        kinds = {"cpp": (), "asm": ("ptx",), "bin": ("ptx", "cubin")}[emit]
        built = {kind: compile_source(self.project, self.options.target, [f"--{kind}"])[0] for kind in kinds}
        return {f"{self.interface.name}.{kind}": contents for kind, contents in built.items()}

    @functools.cached_property
    def report(self) -> Report:
        report, target = super().report, self.options.target
        assert target.gpu
        kernels = {
            function.name: [
                {
                    "blocks": round(work.blocks),
                    "threads": work.threads,
                    "shared_bytes": work.shared_bytes,
                    "occupancy": resident_blocks(work, target) * work.threads / target.gpu.resident_threads,
                }
                for work in launches_of(function, target)
                if work.times
            ]
            for function in self.compilation.program.functions
        }
        peak = target.gpu.multiprocessors * target.gpu.lanes
        roofline = {
            "macs_per_cycle": peak,
            "integer_macs_per_cycle": peak,
            "bytes_per_cycle": target.memories[0].bandwidth,
        }
        layers = [{**layer, "kernels": kernels[layer["function"]]} for layer in report["layers"]]
        return {**report, "ram_bytes": self.interface.workspace_bytes, "roofline": roofline, "layers": layers}
