"""The generated project of a model, and the libraries and programs that are built from it on demand."""

from __future__ import annotations

import functools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tilewright.api.targets import common_interface, own_interface
from tilewright.api.values import checked_path
from tilewright.api.weights import LARGE_WEIGHTS, check_linkable
from tilewright.codegen.interface import Interface
from tilewright.codegen.project import Part, Project, generate_project
from tilewright.codegen.weights import DIGEST_BYTES, weights_file_bytes
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array
from tilewright.hardware.target import Target, Toolchain
from tilewright.pipeline import Compilation, Options
from tilewright.report.summary import Report
from tilewright.toolchain.compilers import BuildError, Compiler, compiler_for, find_compiler
from tilewright.toolchain.footprint import measure_footprint
from tilewright.toolchain.images import raw_image
from tilewright.toolchain.native import NativeModel, build_library, needs_simulator, runs_here
from tilewright.toolchain.programs import build_assembly, build_program, program_name
from tilewright.toolchain.simulator import SimulatedModel, check_simulator, simulated_model
from tilewright.toolchain.weights import mapped_weights, packed_weights


class Build:
    """`CompiledModel` adds the inputs and outputs of runs, and the report."""

    def __init__(self, compilation: Compilation, interface: Interface, options: Options, cxx: str | None) -> None:
        self.compilation, self.options, self._cxx = compilation, options, cxx
        self._parts = [Part(compilation.program, interface, options.target)]
        for lesser, target in zip(compilation.lesser, options.lesser_targets, strict=True):
            own = own_interface(interface, lesser.program, compilation.graph)
            self._parts.append(Part(lesser.program, own, target))
        self.interface = common_interface([part.interface for part in self._parts]) if compilation.lesser else interface
        self._toolchain = options.target.toolchain or Toolchain()
        self._loaded: dict[bool, NativeModel] = {}
        """By whether the library has probes."""
        self._weights: Array | None = None
        self.lock = threading.RLock()

    @functools.cached_property
    def project(self) -> Project:
        return generate_project(self.interface, self._parts)

    @property
    def _compiler(self) -> Compiler:
        return compiler_for(self._toolchain, self._cxx)

    @property
    def _running_target(self) -> Target:
        """The target whose code a run takes here."""
        return next(filter(runs_here, self.options.targets), self.options.target)

    def _project_to_run(self, probes: bool, external_weights: bool) -> Project:
        interface = replace(self.interface, external_weights=external_weights)
        if external_weights:
            stamp = bytes(DIGEST_BYTES) if self._weights is None else self._weights[-DIGEST_BYTES:].tobytes()
            return generate_project(interface, self._parts, probes, stamp)
        is_same = not probes and not self.interface.external_weights
        return self.project if is_same else generate_project(interface, self._parts, probes)

    def native(self, probes: bool = False) -> NativeModel:
        with self.lock:
            if probes not in self._loaded:
                is_large = weights_file_bytes(self.compilation.program) >= LARGE_WEIGHTS
                is_external = self.interface.external_weights or is_large or self._weights is not None
                project = self._project_to_run(probes, is_external)
                with ThreadPoolExecutor(1) as beside_compiler:
                    weights = project.weights if is_external and self._weights is None else None
                    packing = beside_compiler.submit(packed_weights, weights) if weights else None
                    library = build_library(project, self.options.target, self._compiler)
                    self._weights = packing.result() if packing else self._weights
                self._loaded[probes] = NativeModel(project, library, self._weights)
            return self._loaded[probes]

    @functools.cached_property
    def simulated(self) -> SimulatedModel | None:
        """It is None if the code runs natively. Probes cost a simulator nothing, so one build serves every purpose."""
        if not needs_simulator(self._running_target):
            return None
        check_simulator(self._toolchain)
        check_linkable(weights_file_bytes(self.compilation.program), "Run it with --target host, or use `evaluate`.")
        project = self._project_to_run(probes=True, external_weights=False)
        program = build_program(project, self._toolchain, self._compiler)
        return simulated_model(project, program, self._toolchain)

    def load_weights(self, path: str | os.PathLike[str]) -> None:
        """Makes later runs read the weights from the file that `save` wrote. It is mapped, so processes share it."""
        path = checked_path("the weights file", path)
        if self.project.weights is None or needs_simulator(self._running_target):
            what = "runs on a simulator, with its weights linked in" if self.project.weights else "has no weights"
            raise TilewrightError(f"the model {what}", remedy="Leave out `load_weights`.")
        with self.lock:
            self._weights, self._loaded = mapped_weights(self.project.weights, path), {}

    def built_files(self, emit: str) -> dict[str, bytes]:
        name, toolchain, files = self.interface.name, self._toolchain, {}
        if emit != "cpp":
            for unit in self.project.interface.dispatch.units(name):
                files[f"{unit.removesuffix('.cpp')}.s"] = build_assembly(self.project, unit, toolchain, self._compiler)
        if emit == "bin":
            elf = build_program(self.project, toolchain, self._compiler).read_bytes()
            files[program_name(name, toolchain)] = elf
            regions = {f"{name}.bin": toolchain.flash, f"{name}_external.bin": toolchain.external_flash}
            files |= {path: image for path, region in regions.items() if region and (image := raw_image(elf, region))}
        return files

    def _footprint(self) -> Report:
        """A microcontroller's flash and stack. Without `cxx`, the target file's commands and flags are not used."""
        if not self._toolchain.flash or self._toolchain.architecture != "arm":
            return {}
        if self._cxx:
            return measure_footprint(self.project, self._toolchain, self._compiler)
        plain = replace(self._toolchain, flags=(), extra_flags=(), copies=None)
        try:
            return measure_footprint(self.project, plain, find_compiler()) if plain.triple else {}
        except BuildError:  # as when a custom operator includes a header of the firmware
            return {"flash_bytes": None, "stack_bytes": None}
