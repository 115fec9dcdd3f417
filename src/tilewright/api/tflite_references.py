"""The references that code compiled from a .tflite file is compared with."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from tilewright.api.references import Reference
from tilewright.core.diagnostics import TilewrightError, notice
from tilewright.core.dtypes import Array
from tilewright.frontend.tflite.importer import port_records
from tilewright.frontend.tflite.reader import TfliteFile
from tilewright.graph.evaluator import evaluate
from tilewright.graph.nodes import Graph

_ARENA_BYTES = 1 << 20
"""TFLite Micro gets this much memory, and more for each tensor."""
_DOCS = "docs/tflite.md#validation"


class _Runtime(Protocol):
    def reset(self) -> None: ...

    def run(self, inputs: Sequence[Array]) -> list[Array]: ...

    def tensor(self, number: int) -> Array: ...


class _Micro:
    def __init__(self, file: TfliteFile, shapes: Sequence[tuple[int, ...]], keeps_tensors: bool) -> None:
        from tflite_micro.python.tflite_micro import runtime

        graph = file.subgraphs[0]
        if list(shapes) != [graph.tensors[number].shape for number in graph.inputs]:
            raise ValueError("it takes only the shapes that the file declares")
        elements = sum(np.prod(x.shape, dtype=int) + 64 for part in file.subgraphs for x in part.tensors)
        mode = runtime.InterpreterConfig["kPreserveAllTensors" if keeps_tensors else "kAllocationRecording"]
        self.outputs, arena = len(graph.outputs), _ARENA_BYTES + 16 * int(elements)
        self.start = functools.partial(runtime.Interpreter.from_bytes, file.contents, None, arena, mode)
        self.reset()

    def reset(self) -> None:
        self.interpreter = self.start()

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        for number, array in enumerate(inputs):
            self.interpreter.set_input(array, number)
        self.interpreter.invoke()
        return [np.array(self.interpreter.get_output(number)) for number in range(self.outputs)]

    def tensor(self, number: int) -> Array:
        return np.array(self.interpreter.GetTensor(number, 0)["tensor_data"])


class _LiteRT:
    def __init__(self, file: TfliteFile, shapes: Sequence[tuple[int, ...]], keeps_tensors: bool) -> None:
        self.file, self.shapes, self.keeps_tensors = file, shapes, keeps_tensors
        self.reset()

    def reset(self) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        self.interpreter = Interpreter(
            model_content=self.file.contents,
            experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
            experimental_preserve_all_tensors=self.keeps_tensors,
        )
        for number, shape in zip(self.file.subgraphs[0].inputs, self.shapes, strict=True):
            self.interpreter.resize_tensor_input(number, shape)
        self.interpreter.allocate_tensors()

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        for number, array in zip(self.file.subgraphs[0].inputs, inputs, strict=True):
            self.interpreter.set_tensor(number, array)
        self.interpreter.invoke()
        return list(map(self.tensor, self.file.subgraphs[0].outputs))

    def tensor(self, number: int) -> Array:
        return np.array(self.interpreter.get_tensor(number))


MICRO, LITERT, NUMPY = "TFLite Micro", "LiteRT", "Tilewright's NumPy evaluation of the file"
_RUNTIMES: Mapping[str, tuple[str, str, Callable[..., _Runtime]]] = {
    "tflite-micro": (MICRO, "tflite_micro", _Micro),
    "litert": (LITERT, "ai_edge_litert", _LiteRT),
}
"""By its name for `--reference`: each runtime's title, its module and its class."""
TFLITE_REFERENCES = ("auto", *_RUNTIMES, "numpy")


def tflite_reference(
    file: TfliteFile, graph: Graph, consts: Mapping[str, Any], kind: str, tensors: Sequence[str] = ()
) -> tuple[str, Reference]:
    """Returns the reference's title, and a function that gives the outputs and those of `tensors` that it has.

    `graph` is the file as imported. `auto` takes the first runtime that is installed and runs the model.
    """
    faults = []
    for name, (title, module, runtime) in _RUNTIMES.items():
        if kind not in ("auto", name):
            continue
        if importlib.util.find_spec(module) is None:
            faults.append(f"{title} is not installed")
            continue
        try:
            return title, _session(title, runtime, file, graph, consts, tensors)
        except TilewrightError as error:
            faults.append(error.problems[0].what)
    if kind in _RUNTIMES:
        raise TilewrightError(faults[0], "", "Install tilewright[tflite], or try another --reference.", _DOCS)
    if faults:
        install = " Install tilewright[tflite] to check both." if faults[-1].endswith("not installed") else ""
        why = "; ".join(faults)
        notice(f"{why}. So the reference is {NUMPY}, which checks the compiler but not the reader.{install}")
    return NUMPY, lambda inputs: _evaluated(graph, inputs)


def _evaluated(graph: Graph, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    arrays = [np.asarray(inputs[x.name], x.dtype.numpy).reshape(x.shape) for x in graph.inputs]
    return dict(zip(graph.output_names, evaluate(graph, arrays), strict=True))


@contextlib.contextmanager
def _failing_as(title: str) -> Iterator[None]:
    """A runtime prints why it failed from its C++, and may raise anything."""
    with tempfile.TemporaryFile() as printed:
        saved = os.dup(2)
        os.dup2(printed.fileno(), 2)
        try:
            yield
        except Exception as error:
            printed.seek(0)
            reason = (printed.read().decode(errors="replace").strip() or str(error)).partition("\n")[0]
            raise TilewrightError(f"{title} cannot run the model ({reason})", "", "Try another --reference.") from None
        finally:
            os.dup2(saved, 2)
            os.close(saved)


def _session(
    title: str,
    start: Callable[..., _Runtime],
    file: TfliteFile,
    graph: Graph,
    consts: Mapping[str, Any],
    tensors: Sequence[str],
) -> Reference:
    """A runtime keeps its state to itself. So the state outputs are ones, and state inputs of zero restart it."""
    given, wanted = port_records(file)
    main, own = file.subgraphs[0], len(graph.inputs) - graph.state
    shapes = {name: record.shape for name, record in given.items()} | {x.name: x.shape for x in graph.inputs[:own]}
    produced = {main.name_of(number): number for x in main.operators for number in x.outputs}
    inner = {name: produced[name] for name in tensors if name in produced}
    with _failing_as(title):
        runtime = start(file, list(shapes.values()), bool(inner))

    def run(inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        with _failing_as(title):
            if graph.state and not np.any(inputs[graph.inputs[-1].name]):
                runtime.reset()
            arrays = [np.array(inputs[name], x.element_type.lower()).reshape(shapes[name]) for name, x in given.items()]
            results = dict(zip(wanted, runtime.run(arrays), strict=True))
            state = {name: np.ones(()) for name in graph.output_names[len(wanted) :]}
            return {**{name: runtime.tensor(number) for name, number in inner.items()}, **results, **state}

    # TFLite Micro finds some types that it lacks only when it runs.
    run({**{x.name: np.ones(x.shape) for x in graph.inputs[:own]}, **consts, **{x.name: 0 for x in graph.inputs[own:]}})
    return run
