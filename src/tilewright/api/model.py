"""The compiled model that `tilewright.compile` returns."""

from __future__ import annotations

import functools
import math
import numbers
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.api.arrays import conform_all, without_frozen
from tilewright.api.build import Build
from tilewright.api.defaults import Defaults
from tilewright.api.measurements import counts, latency, layer_latencies, seconds_of
from tilewright.api.nest_arguments import NestArguments
from tilewright.api.session import Session
from tilewright.api.sizes import check_sizes, labelled, reported_sizes
from tilewright.api.values import checked_path, whole_number
from tilewright.codegen.interface import Interface
from tilewright.core.choices import choice
from tilewright.core.contents import Contents
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array
from tilewright.core.sizes import assuming
from tilewright.graph.evaluator import evaluate
from tilewright.graph.ops.random import seeded
from tilewright.graph.state import first_state
from tilewright.hardware.machine import Machine
from tilewright.pipeline import Compilation, Options
from tilewright.report.sizes import describe_sizes
from tilewright.report.summary import Report, summarize
from tilewright.report.terminal import format_json
from tilewright.toolchain.files import write_project
from tilewright.toolchain.programs import program_name
from tilewright.tree.interpreter import run_program
from tilewright.tree.nodes import SetSize
from tilewright.tree.printer import format_function
from tilewright.tree.traversal import walk

EMITS = ("cpp", "asm", "bin")


class CompiledModel(Build):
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
        super().__init__(compilation, interface, options, cxx)
        self._frozen, self.nest = dict(frozen), nest
        self.defaults: Defaults[CompiledModel] | None = None
        self._declared = [(port.name, port.dtype.numpy, port.shape) for port in interface.inputs]

    def run(self, inputs: Mapping[str, Any], seed: int = 0) -> dict[str, Array]:
        """The outputs by name, computed by the generated C++: natively, or on the target's simulator.

        `seed` decides the random numbers that a model draws.
        """
        return self._run(inputs, seed, None)

    def _run(self, inputs: Mapping[str, Any], seed: int, state: Array | None) -> dict[str, Array]:
        model, inputs = self._serving(inputs)
        if state is not None and model.interface.state != self.interface.state:
            what = "an input with a default would change how the session's state is stored"
            raise TilewrightError(what, remedy="Compile with that input's shape, or freeze it with `consts`.")
        return model.results(model._execute(model.arguments(inputs, state), _checked_seed(seed), state))

    def _serving(self, inputs: Mapping[str, Any]) -> tuple[CompiledModel, Mapping[str, Any]]:
        """The model to run and its inputs. It is another model if the inputs replace a default."""
        return self.defaults.resolve(self, inputs) if self.defaults else (self, inputs)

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
        return self.for_each_target[self.options.targets.index(self._running_target)]

    def session(self) -> Session:
        """A stream of runs with its own state. `run` on the model itself is the first run of a new session."""
        if not self.interface.state:
            raise TilewrightError("the model has no state", remedy="Compile it with `state`.", docs="docs/state.md")
        return Session(self._run, self.interface.state)

    def evaluate(self, inputs: Mapping[str, Any], seed: int = 0) -> dict[str, Array]:
        """The outputs from NumPy, without a C++ compiler. For integer models they equal those of `run` bit for bit."""
        model, inputs = self._serving(inputs)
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
        model, inputs = self._serving(inputs)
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
        compilation, summary = self.compilation, self._summary()
        graph, program = compilation.graph, compilation.program
        if graph and (self.interface.sizes or any(isinstance(x, SetSize) for x in walk(program.entry.body))):
            machine, points = Machine(self.options.target, self.options.threads), reported_sizes(self.interface.sizes)
            summary["sizes"] = describe_sizes(graph, program, self.interface, machine, points)
        if compilation.lesser:
            own = [model.report for model in self.for_each_target]
            summary["ram_bytes"] = self.interface.workspace_bytes
            summary["targets"] = [{key: x[key] for key in ("target", "ram_bytes", "predicted")} for x in own]
        return {**summary, **self._footprint(), **compilation.findings}

    def _summary(self) -> Report:
        compilation, options = self.compilation, self.options
        return summarize(compilation.program, compilation.layers, self.interface, options.target, options.threads)

    def report_at(self, sizes: Mapping[str, int]) -> Report:
        """The report, with the work and the predictions for these run-time sizes in place of the typical ones."""
        with assuming(sizes):
            summary = self._summary()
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
        folder, emit = checked_path("the output folder", folder), choice("what to emit", emit, EMITS)
        program = program_name(self.interface.name, self._toolchain)
        write_project(folder, {**self._files(), **self.built_files(emit)}, [program])

    def page(self, measured: Mapping[str, Any] | None = None, report: Report | None = None) -> str:
        from tilewright.report.html import render_page

        trees = {function.name: format_function(function) for function in self.compilation.program.functions}
        return render_page(report or self.report, self.project.source.functions, trees, measured)

    def _files(self) -> dict[str, Contents]:
        reports = {"report.json": format_json(self.report) + "\n", "report.html": self.page()}
        units = self.project.interface.dispatch.units(self.interface.name)
        for unit, model in zip(units, self.for_each_target, strict=True):
            reports[f"{unit.removesuffix('.cpp')}.schedule"] = model.schedule
        return {**self.project.files, **{name: text.encode(errors="replace") for name, text in reports.items()}}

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
        """The inputs as the generated code takes them."""
        is_model = self.compilation.graph is not None
        # Tiny models run in microseconds, so arrays that are already right are passed on with the least work.
        if is_model and type(inputs) is dict and len(inputs) == len(self._declared) and not self.interface.sizes:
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
        given = self.nest.as_ports(inputs) if self.nest else self._serving(inputs)[1]
        arrays = conform_all(self.interface.inputs, without_frozen(given, self._frozen, is_model), may_round=is_model)
        if self.interface.sizes:
            check_sizes(self.interface, arrays, state)
        if self.nest:
            self.nest.check(inputs, {port.name for port in self.interface.outputs})
        return arrays

    def results(self, arrays: list[Array]) -> dict[str, Array]:
        """The outputs of the generated code as the caller gets them."""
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
    return whole_number("the seed", seed, 0, 2**64 - 1)
