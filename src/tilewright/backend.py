"""Tilewright as an `onnx.backend` backend.

    outputs = tilewright.backend.prepare(model).run(inputs)

A model is compiled for the shapes that it is run with. An input whose values decide a shape, such as the shape of a
Reshape, is frozen to them, if it is a scalar, a short list of integers, or the scales of a Resize. Every other input is
an argument of the compiled code.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from tilewright.api.arrays import as_array
from tilewright.api.compiler import compile
from tilewright.api.model import CompiledModel
from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.core.dtypes import Array
from tilewright.frontend.limits import MAX_RANK
from tilewright.frontend.onnx.inputs import declared_shape
from tilewright.frontend.onnx.node import RunTimeShape
from tilewright.frontend.onnx.reader import read_model

__all__ = ["TilewrightBackend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

T = TypeVar("T")

_KEPT_VARIANTS = 32
_COMPILE_OPTIONS = ("target", "threads", "schedule", "float_mode", "custom_ops", "cxx")
_RUNNER_OPTIONS = ("rtol", "atol", "opset_version")
"""ONNX's test runner and `run_node` pass these to `prepare` too."""


def _is_setting(name: str, array: Array, graph: onnx.GraphProto) -> bool:
    """Whether an input may be frozen. Floats and long lists are data, even where a shape is computed from them."""
    if array.ndim > 1 or array.size > 2 * MAX_RANK:
        return False
    scales = (node.input[1:] for node in graph.node if node.op_type in ("Resize", "Upsample"))
    return array.size == 1 or array.dtype.kind != "f" or any(name in operands for operands in scales)


def _specialized(
    graph: onnx.GraphProto, arrays: Mapping[str, Array], attempt: Callable[[dict[str, Array]], T]
) -> tuple[T, tuple[str, ...]]:
    """Calls `attempt` with more and more inputs frozen until no shape is open, and names those inputs."""
    frozen: dict[str, Array] = {}
    while True:
        try:
            return attempt(frozen), tuple(frozen)
        except TilewrightError as error:
            names = [name for problem in error.problems if isinstance(problem, RunTimeShape) for name in problem.inputs]
            if not names or not all(_is_setting(name, arrays[name], graph) for name in names):
                raise
            frozen.update({name: arrays[name].copy() for name in names})


class PreparedModel(BackendRep):
    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._model, self._options = model, options
        stored = {tensor.name for tensor in model.graph.initializer}
        stored |= {sparse.values.name for sparse in model.graph.sparse_initializer}
        self._inputs = [info for info in model.graph.input if info.name not in stored]
        self._outputs = [info.name for info in model.graph.output]
        self._results = namedtupledict("Outputs", self._outputs)
        self._variants: list[tuple[Mapping[str, Any], Mapping[str, bytes], CompiledModel]] = []
        self._compile_if_static()

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` are a dict by name, a list in the model's order, or the only input."""
        if kwargs:
            raise TilewrightError(f"run has no option {next(iter(kwargs))!r}", remedy="Pass options to `prepare`.")
        arrays = self._by_name(inputs)
        shapes = {name: array.shape for name, array in arrays.items()}
        for pinned, frozen, compiled in self._variants:  # noqa: B007
            if pinned == shapes and all(_contents(arrays[name]) == contents for name, contents in frozen.items()):
                break
        else:
            compiled, names = _specialized(self._model.graph, arrays, lambda consts: self._compile(arrays, consts))
            variant = shapes, {name: _contents(arrays[name]) for name in names}, compiled
            self._variants = [variant, *self._variants[: _KEPT_VARIANTS - 1]]
        results = compiled.run(arrays)
        outputs: tuple[Any, ...] = self._results(*(results[name] for name in self._outputs))
        return outputs

    def _compile(self, arrays: Mapping[str, Array], consts: Mapping[str, Array]) -> CompiledModel:
        return compile(self._model, inputs=arrays, consts=consts, **self._options)

    def _compile_if_static(self) -> None:
        """So that a model that cannot be compiled is refused when it is prepared."""
        shapes = {info.name: declared_shape(info) for info in self._inputs}
        if all(shape is not None and all(isinstance(n, int) for n in shape) for shape in shapes.values()):
            try:
                self._variants.append((shapes, {}, self._compile({}, {})))
            except TilewrightError as error:
                if not any(isinstance(problem, RunTimeShape) and problem.inputs for problem in error.problems):
                    raise

    def _by_name(self, inputs: Any) -> dict[str, Array]:
        names = [info.name for info in self._inputs]
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) != len(names):
                raise TilewrightError(f"the model takes {len(names)} inputs ({', '.join(names)}), not {len(given)}")
            inputs = dict(zip(names, given, strict=True))
        if missing := [name for name in names if name not in inputs]:
            raise TilewrightError("is missing", f"input {missing[0]!r}", "Pass an array for each input.")
        for info in self._inputs:
            if not info.type.HasField("tensor_type") or info.type.tensor_type.elem_type == onnx.TensorProto.STRING:
                self._compile({}, {})  # The importer says best why the type is refused.
        return {name: as_array(name, _unwrapped(value)) for name, value in inputs.items()}


def _unwrapped(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _contents(array: Array) -> bytes:
    return array.dtype.str.encode() + array.tobytes()


class TilewrightBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.upper() in ("CPU", "CPU:0")

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """False only for a model that is known to be refused before its inputs are seen."""
        try:
            cls.prepare(model, device, **kwargs)
        except TilewrightError:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """Takes `target`, `threads`, `schedule`, `float_mode`, `custom_ops` and `cxx`, as `tilewright.compile` does."""
        if not cls.supports_device(device):
            raise TilewrightError(f"the device {device!r} is not supported", remedy="Use 'CPU'.")
        if not isinstance(model, onnx.ModelProto):
            raise TilewrightError(f"the model is {type(model).__name__}", remedy="Pass what onnx.load returns.")
        for key in kwargs.keys() - {*_COMPILE_OPTIONS, *_RUNNER_OPTIONS}:
            raise TilewrightError(f"the backend has no option {key!r}", remedy=suggest(key, _COMPILE_OPTIONS))
        return PreparedModel(read_model(model)[0], {key: kwargs[key] for key in _COMPILE_OPTIONS if key in kwargs})

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node, in the opset `opset_version` or else the newest."""
        names = [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=False))
        arrays = {name: as_array(name, _unwrapped(value)) for name, value in given.items()}
        helper = onnx.helper
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        graph = helper.make_graph([node], "node", declared, [onnx.ValueInfoProto(name=x) for x in node.output if x])
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device, **kwargs).run(arrays)


is_compatible = TilewrightBackend.is_compatible
prepare = TilewrightBackend.prepare
run_model = TilewrightBackend.run_model
run_node = TilewrightBackend.run_node
supports_device = TilewrightBackend.supports_device
