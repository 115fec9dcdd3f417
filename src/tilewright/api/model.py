"""The compiled model that `tilewright.compile` returns."""

from __future__ import annotations

import functools
import itertools
import json
import os
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.api.arrays import conform_all
from tilewright.codegen.interface import Interface
from tilewright.codegen.project import Project, generate_project
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array
from tilewright.graph.evaluator import evaluate
from tilewright.pipeline import Compilation, Options
from tilewright.report.summary import Report, summarize
from tilewright.toolchain.compilers import find_compiler
from tilewright.toolchain.files import write_project
from tilewright.toolchain.native import NativeModel, build_library, check_runs_here
from tilewright.tree.interpreter import run_program
from tilewright.tree.printer import format_function


class CompiledModel:
    """A model or loop nest as C++. It is built and loaded at its first run, and any number of threads may run it."""

    def __init__(
        self,
        compilation: Compilation,
        interface: Interface,
        options: Options,
        cxx: str | None,
        frozen: Mapping[str, Any],
    ) -> None:
        self._compilation, self._interface, self._options, self._cxx = compilation, interface, options, cxx
        self._frozen = dict(frozen)
        self._declared = [(port.name, port.dtype.numpy, port.shape) for port in interface.inputs]
        self._loaded: dict[bool, NativeModel] = {}
        self._lock = threading.RLock()

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, computed by the generated C++."""
        return self._results((self._loaded.get(False) or self._load()).run(self._arguments(inputs)))

    def evaluate(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs from NumPy, without a C++ compiler. For integer models they equal those of `run` bit for bit."""
        arrays, graph = self._arguments(inputs), self._compilation.graph
        results = evaluate(graph, arrays) if graph else run_program(self._compilation.program, arrays)
        return self._results([np.array(result) for result in results])

    def profile(self, inputs: Mapping[str, Any], seconds: float = 0.3, layers: bool = False) -> dict[str, Any]:
        """Measures runs for about `seconds`, and gives the median as `seconds`. `layers` adds each layer's median."""
        arrays, native = self._arguments(inputs), self._load()

        def timed() -> float:
            start = time.perf_counter()
            native.run(arrays)
            return time.perf_counter() - start

        times = _repeat(timed, seconds)
        result: dict[str, Any] = {
            "seconds": statistics.median(times),
            "fastest_seconds": min(times),
            "runs": len(times),
        }
        if layers:
            medians = np.median(_repeat(lambda: self._layer_seconds(arrays), seconds), axis=0)
            records = zip(self._compilation.layers, medians.tolist(), strict=True)
            result["layers"] = [{"name": record.name, "seconds": median} for record, median in records]
        return result

    @functools.cached_property
    def report(self) -> Report:
        """What `report.json` holds."""
        compilation, options = self._compilation, self._options
        summary = summarize(compilation.program, compilation.layers, self._interface, options.target, options.threads)
        return {**summary, **compilation.findings}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the C++ project. An earlier output of ours in `folder` is replaced, and other files are kept."""
        write_project(Path(folder), self._files())

    def _files(self) -> dict[str, bytes]:
        from tilewright.report.html import render_page

        trees = {function.name: format_function(function) for function in self._compilation.program.functions}
        page = render_page(self.report, self._project.source.functions, trees)
        reports = {"report.json": json.dumps(self.report, indent=1) + "\n", "report.html": page}
        return {**self._project.files, **{name: text.encode(errors="replace") for name, text in reports.items()}}

    @functools.cached_property
    def _project(self) -> Project:
        return generate_project(self._compilation.program, self._interface, self._options.target)

    def _load(self, probes: bool = False) -> NativeModel:
        with self._lock:
            if probes not in self._loaded:
                target = self._options.target
                check_runs_here(target)
                program = self._compilation.program
                project = generate_project(program, self._interface, target, probes) if probes else self._project
                self._loaded[probes] = NativeModel(project, build_library(project, target, find_compiler(self._cxx)))
            return self._loaded[probes]

    def _layer_seconds(self, arrays: list[Array]) -> Array:
        seconds = np.zeros(len(self._compilation.layers))
        with self._lock:
            probed = self._load(probes=True)
            probed.probe(seconds)
            probed.run(arrays)
        return seconds

    def _arguments(self, inputs: Mapping[str, Any]) -> list[Array]:
        if self._compilation.graph is None:
            return self._nest_arguments(inputs)
        # Tiny models run in microseconds, so arrays that are already right are passed on with the least work.
        if type(inputs) is dict and len(inputs) == len(self._declared):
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
        return conform_all(self._interface.inputs, self._without_frozen(inputs))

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
        arrays = conform_all(self._interface.inputs, self._without_frozen(inputs), may_round=False)
        written = {port.name for port in self._interface.outputs}
        given = [(name, value) for name, value in inputs.items() if isinstance(value, np.ndarray)]
        for (first, a), (second, b) in itertools.combinations(given, 2):
            if written & {first, second} and np.may_share_memory(a, b) and np.shares_memory(a, b):
                what = f"the inputs {first!r} and {second!r} overlap in memory, and the function writes to one of them"
                raise TilewrightError(what, remedy="Pass a copy of one.")
        return arrays

    def _results(self, arrays: list[Array]) -> dict[str, Array]:
        graph = self._compilation.graph
        if graph and graph.counts:
            for count in graph.counts:
                arrays[count.output] = arrays[count.output].take(range(int(arrays[count.count])), count.axis)
            arrays = arrays[: min(count.count for count in graph.counts)]
        return {port.name: array for port, array in zip(self._interface.outputs, arrays, strict=False)}

    def __repr__(self) -> str:
        return f"<CompiledModel {self._interface.name} for {self._options.target.name}>"


def _repeat(measure: Callable[[], Any], seconds: float) -> list[Any]:
    """Three results or more, after one run to warm up."""
    measure()
    deadline, results = time.perf_counter() + seconds, [measure() for _ in range(3)]
    while time.perf_counter() < deadline:
        results.append(measure())
    return results
