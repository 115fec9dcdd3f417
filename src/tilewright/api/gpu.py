"""A model that was compiled for a GPU. It runs on the device if there is one, and else on the emulator."""

from __future__ import annotations

import functools
import math
import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from tilewright.api.model import CompiledModel
from tilewright.api.nest_arguments import NestArguments
from tilewright.codegen.cuda.interface import control_bytes
from tilewright.codegen.cuda.kernels import OWN_NAMES
from tilewright.codegen.cuda.project import generate_cuda_project
from tilewright.codegen.cuda.source import control_words
from tilewright.codegen.interface import WORKSPACE_ALIGN, Interface
from tilewright.codegen.project import Project
from tilewright.core.diagnostics import TilewrightError, notice
from tilewright.core.dtypes import Array
from tilewright.core.names import Namer
from tilewright.cost.gpu import launches_of, resident_blocks
from tilewright.lower.allocate import workspace_of
from tilewright.pipeline import Compilation, Options
from tilewright.report.summary import Report
from tilewright.toolchain.compilers import find_compiler
from tilewright.toolchain.cuda import DeviceModel, build_for_device, build_for_emulator, run_nvcc, why_emulated
from tilewright.toolchain.files import write_files
from tilewright.toolchain.weights import mapped_weights, packed_weights
from tilewright.tree.launches.forms import DOCS, host_inputs

LEAST_RUNS, MOST_RUNS = 3, 10_000


class GpuModel(CompiledModel):
    def __init__(
        self,
        compilation: Compilation,
        interface: Interface,
        options: Options,
        cxx: str | None,
        frozen: Mapping[str, Any],
        nest: NestArguments | None = None,
    ) -> None:
        size = workspace_of(compilation.program).bytes
        if control := control_bytes(control_words(compilation.program)):
            size = -(-size // WORKSPACE_ALIGN) * WORKSPACE_ALIGN + control
        namer = Namer([*OWN_NAMES, *(port.symbol for port in interface.ports)])
        inputs, outputs = (
            tuple(replace(x, symbol=namer(x.symbol)) if x.symbol in OWN_NAMES else x for x in ports)
            for ports in (interface.inputs, interface.outputs)
        )
        sizes = replace(interface.sizes, classes=tuple(replace(x, bytes=size) for x in interface.sizes.classes[-1:]))
        banner = interface.banner.replace(" and one thread", "")
        interface = replace(interface, banner=banner, inputs=inputs, outputs=outputs, workspace_bytes=size, sizes=sizes)
        super().__init__(compilation, interface, options, cxx, frozen, nest)
        self._device: DeviceModel | None = None
        self.project  # noqa: B018  # An operator without a form for the GPU is refused now, and not at the first run.

    @functools.cached_property
    def project(self) -> Project:
        return generate_cuda_project(self.compilation.program, self.interface, self.options.target)

    @functools.cached_property
    def emulated(self) -> str:
        """Why runs are emulated on the processor. It is empty if they use the GPU."""
        return why_emulated(self.options.target)

    def device(self) -> DeviceModel:
        with self.lock:
            if self._device is None:
                if self.emulated:
                    notice(f"The CUDA code is emulated on the processor, because {self.emulated}.")
                    library = build_for_emulator(self.project, find_compiler(self._cxx))
                else:
                    library = build_for_device(self.project, self.options.target)
                weights = self._weights
                if weights is None and self.project.weights:
                    weights = packed_weights(self.project.weights)
                self._device = DeviceModel(self.project, library, host_inputs(self.compilation.program), weights)
            return self._device

    def _run(self, inputs: Mapping[str, Any], seed: int, state: Array | None) -> dict[str, Array]:
        model, inputs = self.defaults.resolve(self, inputs) if self.defaults else (self, inputs)
        assert isinstance(model, GpuModel)
        arrays = model.arguments(inputs)
        return model.results(model.device().run(arrays))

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

    @functools.cached_property
    def simulated(self) -> None:
        return None

    def load_weights(self, path: str | os.PathLike[str]) -> None:
        if self.project.weights is None or not isinstance(path, str | os.PathLike):
            return super().load_weights(path)
        with self.lock:
            self._weights, self._device = mapped_weights(self.project.weights, Path(path)), None

    def built_files(self, emit: str) -> dict[str, bytes]:
        """`asm` gives the PTX, and `bin` also the machine code."""
        kinds = {"cpp": (), "asm": ("ptx",), "bin": ("ptx", "cubin")}[emit]
        name, sources = self.interface.name, {x: y for x, y in self.project.files.items() if x.endswith((".h", ".cu"))}
        with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
            write_files(Path(folder), sources if kinds else {})
            for kind in kinds:
                run_nvcc(self.project, self.options.target, [f"--{kind}", f"{name}.cu"], Path(folder))
            return {f"{name}.{kind}": Path(folder, f"{name}.{kind}").read_bytes() for kind in kinds}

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
