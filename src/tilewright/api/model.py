"""The compiled model that `tilewright.compile` returns."""

from __future__ import annotations

import functools
import json
import math
import numbers
import os
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.api.arrays import conform_all
from tilewright.api.defaults import Defaults
from tilewright.api.measurements import counts, latency, layer_latencies, seconds_of
from tilewright.api.nest_arguments import NestArguments
from tilewright.api.session import Session
from tilewright.api.sizes import check_sizes, labelled, reported_sizes
from tilewright.api.targets import common_interface, own_interface
from tilewright.api.weights import LARGE_WEIGHTS, check_linkable
from tilewright.codegen.interface import Interface
from tilewright.codegen.project import Part, Project, generate_project
from tilewright.codegen.weights import DIGEST_BYTES, weights_file_bytes
from tilewright.core.choices import choice
from tilewright.core.contents import Contents
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array
from tilewright.core.sizes import assuming
from tilewright.graph.evaluator import evaluate
from tilewright.graph.ops.random import seeded
from tilewright.graph.state import first_state
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Toolchain
from tilewright.pipeline import Compilation, Options
from tilewright.report.sizes import describe_sizes
from tilewright.report.summary import Report, summarize
from tilewright.toolchain.compilers import BuildError, Compiler, compiler_for, find_compiler
from tilewright.toolchain.files import write_project
from tilewright.toolchain.footprint import measure_footprint
from tilewright.toolchain.images import raw_image
from tilewright.toolchain.native import NativeModel, build_library, needs_simulator, runs_here
from tilewright.toolchain.programs import build_assembly, build_program, program_name
from tilewright.toolchain.simulator import SimulatedModel, check_simulator, simulated_model
from tilewright.toolchain.weights import mapped_weights, packed_weights
from tilewright.tree.interpreter import run_program
from tilewright.tree.nodes import SetSize
from tilewright.tree.printer import format_function
from tilewright.tree.traversal import walk

EMITS = ("cpp", "asm", "bin")


class CompiledModel:
    """A model or loop nest as C++. It is built and loaded at its first run, and any number of threads may run it."""

    def __init__(
        self,
        compilation: Compilation,
        interface: Interface,
        options: Options,
        cxx: str | None,
        frozen: Mapping[str, Any],
        nest: NestArguments | None = None,
    ) -> None:
        self.compilation, self.interface, self.options, self._cxx = compilation, interface, options, cxx
        self._frozen, self.nest = dict(frozen), nest
        self._parts = [Part(compilation.program, interface, options.target)]
        for lesser, target in zip(compilation.lesser, options.lesser_targets, strict=True):
            self._parts.append(
                Part(lesser.program, own_interface(interface, lesser.program, compilation.graph), target)
            )
        if compilation.lesser:
            self.interface = common_interface([part.interface for part in self._parts])
        self.defaults: Defaults[CompiledModel] | None = None
        self._declared = [(port.name, port.dtype.numpy, port.shape) for port in interface.inputs]
        self._loaded: dict[bool, NativeModel] = {}
        self._weights: Array | None = None
        self._toolchain = options.target.toolchain or Toolchain()
        self.lock = threading.RLock()

    def run(self, inputs: Mapping[str, Any], seed: int = 0) -> dict[str, Array]:
        """The outputs by name, computed by the generated C++: natively, or on the target's simulator.

        `seed` decides the random numbers that a model draws.
        """
        return self._run(inputs, seed, None)

    def _run(self, inputs: Mapping[str, Any], seed: int, state: Array | None) -> dict[str, Array]:
        model, inputs = self.defaults.resolve(self, inputs) if self.defaults else (self, inputs)
        if state is not None and model.interface.state != self.interface.state:
            remedy = "Compile with that input's shape, or freeze it with `consts`."
            raise TilewrightError(
                "an input with a default would change how the session's state is stored", remedy=remedy
            )
        return model.results(model._execute(model.arguments(inputs, state), _checked_seed(seed), state))

    def _execute(self, arrays: list[Array], seed: int, state: Array | None) -> list[Array]:
        return (self._loaded.get(False) or self.simulated or self.native()).run(arrays, seed, state)

    @property
    def for_each_target(self) -> list[CompiledModel]:
        """The library's code for each of its targets, as models of their own, with the best first."""
        return self._separate if self.compilation.lesser else [self]

    @functools.cached_property
    def _separate(self) -> list[CompiledModel]:
        models = []
        for built, part in zip((self.compilation, *self.compilation.lesser), self._parts, strict=True):
            alone = replace(
                self.compilation, program=built.program, layers=built.layers, schedule=built.schedule, lesser=()
            )
            options = self.options.alone(part.target)
            models.append(CompiledModel(alone, part.interface, options, self._cxx, self._frozen, self.nest))
            models[-1].defaults = self.defaults
        return models

    @property
    def running(self) -> CompiledModel:
        """The model for the target whose code a run takes here."""
        models = self.for_each_target
        return next((x for x in models if runs_here(x.options.target)), models[0])

    def session(self) -> Session:
        """A stream of runs with its own state. `run` on the model itself is the first run of a new session."""
        if not self.interface.state:
            raise TilewrightError("the model has no state", remedy="Compile it with `state`.", docs="docs/state.md")
        return Session(self._run, self.interface.state)

    def evaluate(self, inputs: Mapping[str, Any], seed: int = 0) -> dict[str, Array]:
        """The outputs from NumPy, without a C++ compiler. For integer models they equal those of `run` bit for bit."""
        model, inputs = self.defaults.resolve(self, inputs) if self.defaults else (self, inputs)
        arrays, graph = model.arguments(inputs), model.compilation.graph
        arrays = [*arrays, *first_state(graph, arrays).values()] if graph and graph.state else arrays
        sizes = {} if graph else model.interface.size_values(arrays)
        with seeded(_checked_seed(seed)):
            results = evaluate(graph, arrays) if graph else run_program(model.compilation.program, arrays, sizes)
        if not graph:
            results = list(map(np.reshape, results, model.interface.call_shapes(arrays)[1]))
        return model.results([np.array(result) for result in results])

    def profile(self, inputs: Mapping[str, Any], seconds: float = 0.3, layers: bool = False) -> dict[str, Any]:
        """Measures runs for about `seconds`, and gives the median as `seconds`. `layers` adds each layer's median.

        A simulator runs once, and gives `packets` and `dma_bytes`, in all and for each of the `layers`.
        """
        if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not 0 <= float(seconds) < math.inf:
            raise TilewrightError(f"seconds is {seconds!r}", remedy="Give a number, zero or more.")
        model, inputs = self.defaults.resolve(self, inputs) if self.defaults else (self, inputs)
        return model._measure(model.arguments(inputs), seconds, layers)

    def _measure(self, arrays: list[Array], seconds: float, layers: bool) -> dict[str, Any]:
        simulated, names = self.simulated, [record.name for record in self.compilation.layers]
        if simulated and not simulated.tick:
            return counts(names, simulated.simulate(arrays))
        if simulated:
            result = latency(lambda: simulated.simulate(arrays).total.packets * simulated.tick, seconds)
        else:
            native = self.native()
            result = latency(lambda: seconds_of(lambda: native.run(arrays)), seconds)
            if self.interface.scratchpad_bytes:
                result["dma_bytes"] = native.copied_bytes(arrays)
        if layers:
            result["layers"] = layer_latencies(names, lambda: self.layer_seconds(arrays), seconds)
        return result

    @functools.cached_property
    def report(self) -> Report:
        """What `report.json` holds."""
        compilation, options = self.compilation, self.options
        summary = summarize(compilation.program, compilation.layers, self.interface, options.target, options.threads)
        graph, program = compilation.graph, compilation.program
        if graph and (self.interface.sizes or any(isinstance(x, SetSize) for x in walk(program.entry.body))):
            machine, points = Machine(options.target, options.threads), reported_sizes(self.interface.sizes)
            summary["sizes"] = describe_sizes(graph, program, self.interface, machine, points)
        if compilation.lesser:
            own = [model.report for model in self.for_each_target]
            summary["ram_bytes"] = self.interface.workspace_bytes
            summary["targets"] = [{key: x[key] for key in ("target", "ram_bytes", "predicted")} for x in own]
        return {**summary, **self._footprint(), **compilation.findings}

    def _footprint(self) -> Report:
        """For a microcontroller. Unless `cxx` is given, none of the target file's commands and flags are used."""
        if not self._toolchain.flash or self._toolchain.architecture != "arm":
            return {}
        if self._cxx:
            return measure_footprint(self.project, self._toolchain, self._compiler)
        plain = replace(self._toolchain, flags=(), extra_flags=(), copies=None)
        try:
            return measure_footprint(self.project, plain, find_compiler()) if plain.triple else {}
        except BuildError:  # as when a custom operator includes a header of the firmware
            return {"flash_bytes": None, "stack_bytes": None}

    def report_at(self, sizes: Mapping[str, int]) -> Report:
        """The report, with the work and the predictions for these run-time sizes in place of the typical ones."""
        compilation, options = self.compilation, self.options
        with assuming(sizes):
            summary = summarize(
                compilation.program, compilation.layers, self.interface, options.target, options.threads
            )
        described = self.report.get("sizes", {"dimensions": [], "points": []})
        given = labelled(self.interface.sizes, sizes)
        dimensions = [{**x, "typical": given.get(x["name"], x["typical"])} for x in described["dimensions"]]
        changed = {key: summary[key] for key in ("macs", "executed_macs", "predicted", "layers")}
        return {**self.report, **changed, "sizes": {**described, "dimensions": dimensions}}

    @property
    def schedule(self) -> str:
        """The steps that made this build, layer by layer, as text. Pass it as `schedule`, as it is or edited."""
        return str(self.compilation.schedule)

    def save(self, folder: str | os.PathLike[str], emit: str = "cpp") -> None:
        """Writes the C++ project. An earlier output of ours in `folder` is replaced, and other files are kept.

        `emit="asm"` adds the assembly, and `emit="bin"` adds that and a program.
        """
        emit = choice("what to emit", emit, EMITS)
        program = program_name(self.interface.name, self._toolchain)
        write_project(Path(folder), {**self._files(), **self.built_files(emit)}, [program])

    def load_weights(self, path: str | os.PathLike[str]) -> None:
        """Makes later runs read the weights from the file that `save` wrote. It is mapped, so processes share it."""
        if not isinstance(path, str | os.PathLike):
            raise TilewrightError(f"the weights file is {path!r:.60}", remedy="Give a path.")
        if self.project.weights is None or needs_simulator(self.running.options.target):
            what = "runs on a simulator, with its weights linked in" if self.project.weights else "has no weights"
            raise TilewrightError(f"the model {what}", remedy="Leave out `load_weights`.")
        with self.lock:
            self._weights, self._loaded = mapped_weights(self.project.weights, Path(path)), {}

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

    def page(self, measured: Mapping[str, Any] | None = None, report: Report | None = None) -> str:
        from tilewright.report.html import render_page

        trees = {function.name: format_function(function) for function in self.compilation.program.functions}
        return render_page(report or self.report, self.project.source.functions, trees, measured)

    def _files(self) -> dict[str, Contents]:
        reports = {"report.json": json.dumps(self.report, indent=1) + "\n", "report.html": self.page()}
        units = self.project.interface.dispatch.units(self.interface.name)
        for unit, model in zip(units, self.for_each_target, strict=True):
            reports[f"{unit.removesuffix('.cpp')}.schedule"] = model.schedule
        return {**self.project.files, **{name: text.encode(errors="replace") for name, text in reports.items()}}

    @functools.cached_property
    def project(self) -> Project:
        return generate_project(self.interface, self._parts)

    @property
    def _compiler(self) -> Compiler:
        return compiler_for(self._toolchain, self._cxx)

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
        """None if the code runs natively. Probes cost a simulator nothing, so one build serves every purpose."""
        if not needs_simulator(self.running.options.target):
            return None
        check_simulator(self._toolchain)
        check_linkable(weights_file_bytes(self.compilation.program), "Run it with --target host, or use `evaluate`.")
        project = self._project_to_run(probes=True, external_weights=False)
        program = build_program(project, self._toolchain, self._compiler)
        return simulated_model(project, program, self._toolchain)

    def layer_seconds(self, arrays: list[Array]) -> Array:
        seconds = np.zeros(len(self.compilation.layers))
        if self.simulated:
            for number, count in self.simulated.simulate(arrays).layers.items():
                seconds[number] = count.packets * self.simulated.tick
            return seconds
        with self.lock:
            probed = self.running.native(probes=True)
            probed.probe(seconds)
            probed.run(arrays)
        return seconds

    def arguments(self, inputs: Mapping[str, Any], state: Array | None = None) -> list[Array]:
        if self.compilation.graph is None:
            return self._nest_arguments(inputs)
        # Tiny models run in microseconds, so arrays that are already right are passed on with the least work.
        if type(inputs) is dict and len(inputs) == len(self._declared) and not self.interface.sizes:
            arrays = []
            for name, dtype, shape in self._declared:
                array = inputs.get(name)
                if (
                    type(array) is not np.ndarray
                    or array.dtype != dtype
                    or array.shape != shape
                    or not array.flags.carray
                ):
                    break
                arrays.append(array)
            else:
                return arrays
        if self.defaults:
            inputs = self.defaults.resolve(self, inputs)[1]
        arrays = conform_all(self.interface.inputs, self._without_frozen(inputs))
        if self.interface.sizes:
            check_sizes(self.interface, arrays, state)
        return arrays

    def _without_frozen(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """An input that was frozen may still be passed, with the value that it was frozen to."""
        if not isinstance(inputs, Mapping):
            return inputs
        for name in self._frozen.keys() & inputs.keys():
            if not np.array_equal(np.ravel(inputs[name]), np.ravel(self._frozen[name])):
                raise TilewrightError(
                    "was frozen to another value", f"input {name!r}", "Leave it out, or compile again."
                )
        return {name: value for name, value in inputs.items() if name not in self._frozen}

    def _nest_arguments(self, inputs: Mapping[str, Any]) -> list[Array]:
        given = self.nest.as_ports(inputs) if self.nest else inputs
        arrays = conform_all(self.interface.inputs, self._without_frozen(given), may_round=False)
        if self.interface.sizes:
            check_sizes(self.interface, arrays)
        if self.nest:
            self.nest.check(inputs, {port.name for port in self.interface.outputs})
        return arrays

    def results(self, arrays: list[Array]) -> dict[str, Array]:
        graph = self.compilation.graph
        if graph and graph.counts:
            for count in graph.counts:
                arrays[count.output] = arrays[count.output].take(np.arange(int(arrays[count.count])), count.axis)
            arrays = arrays[: min(count.count for count in graph.counts)]
        for labels in graph.labels if graph else ():
            arrays[labels.output] = np.asarray(np.array(labels.names)[arrays[labels.output]])
        named = {port.name: array for port, array in zip(self.interface.outputs, arrays, strict=False)}
        return self.nest.from_ports(named) if self.nest else named

    def __repr__(self) -> str:
        return f"<CompiledModel {self.interface.name} for {', '.join(x.name for x in self.options.targets)}>"


def _checked_seed(seed: Any) -> int:
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= int(seed) < 1 << 64:
        raise TilewrightError(f"the seed is {seed!r:.60}", remedy="Give a whole number from 0 to 2**64 - 1.")
    return int(seed)
