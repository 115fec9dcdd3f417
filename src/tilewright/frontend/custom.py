"""Custom operators: the user's C++ or loop nest for an operator that we do not know, or in place of one that we do."""

from __future__ import annotations

import functools
import inspect
import operator
import os
import re
import runpy
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.core.dtypes import Array, DType, Shape
from tilewright.core.scalar import Const
from tilewright.frontend.custom_source import read_source
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import OperandError, TensorType, Value, expect
from tilewright.graph.ops.custom import DOCS, Custom, CustomCall, CustomNest
from tilewright.tree.nodes import Function
from tilewright.tree.traversal import written_buffers

if TYPE_CHECKING:
    from tilewright.frontend.onnx.node import OnnxNode

_SYMBOL = re.compile(r"[A-Za-z_]\w*(::[A-Za-z_]\w*)*(<[\w\s,:-]*>)?", re.ASCII)


class Tensor(NamedTuple):
    """What a rule knows of an input. `value` is None unless the input is a constant."""

    shape: Shape
    dtype: np.dtype[Any]
    value: Array | None


@dataclass(frozen=True, eq=False)
class CustomOp:
    """An operator of a model that is computed by your own C++ function (`source`) or loop nest (`body`).

    The C++ is called as `symbol(inputs..., outputs..., scratch..., arguments...)`, with a pointer to each dense
    row-major tensor. The rules `outputs`, `scratch` and `arguments` run at compile time. They take the node's inputs,
    each with `shape`, `dtype` and `value` (None unless constant), and by keyword those attributes that they name.
    """

    name: str
    """The node's `op_type` in ONNX, or the operator's name in a .tflite file."""
    _: KW_ONLY
    outputs: Callable[..., Any]
    """The shape rule: gives `(shape, dtype)`, or an input that the output is like, or a list of these."""
    source: str | os.PathLike[str] = ""
    """C++ that defines the function: its text, or a `Path` to it."""
    body: Callable[..., object] | None = None
    """Or a Python loop nest that takes the inputs, then the outputs (as zeros), then attributes by name."""
    domain: str = ""
    symbol: str = ""
    """The function's name, if that is not `name`."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """The attributes that a node may have, each with its default, or with None if it is required."""
    arguments: Callable[..., Any] | None = None
    """Gives the numbers that follow the pointers: an int is `int64_t`, a float `float`, a NumPy scalar its own type."""
    scratch: Callable[..., Any] | None = None
    """Gives the temporary buffers, as `outputs` gives the results."""
    reference: Callable[..., Any] | None = None
    """Computes the outputs from NumPy arrays, for `evaluate` and `validate`."""

    def __post_init__(self) -> None:
        def require(condition: bool, what: str) -> None:
            if not condition:
                raise TilewrightError(what, f"custom operator {self.name!r}", docs=DOCS)

        texts = (self.name, self.domain, self.symbol)
        require(all(isinstance(text, str) for text in texts), "`name`, `domain` and `symbol` must be strings")
        require(callable(self.outputs), "`outputs` must be a function")
        for rule in ("body", "arguments", "scratch", "reference"):
            require(getattr(self, rule) is None or callable(getattr(self, rule)), f"`{rule}` must be a function")
        require(isinstance(self.attributes, Mapping), "`attributes` must map each name to its default")
        require(bool(self.source) != bool(self.body), "give either `source` (C++) or `body` (a loop nest)")
        if self.body:
            require(not (self.symbol or self.arguments or self.scratch), "a `body` has no symbol, arguments or scratch")
            return
        symbol = self.symbol or self.name
        require(bool(_SYMBOL.fullmatch(symbol)), f"{symbol!r} is not the name of a C++ function: give `symbol`")
        require(isinstance(self.source, str | os.PathLike), "`source` must be C++ text or a Path")
        if isinstance(self.source, os.PathLike):
            object.__setattr__(self, "source", Path(self.source).absolute())
        function = symbol.split("<")[0].split("::")[-1]
        require(function in _source(self), f"the source does not mention {function}: give C++ text, or a Path to it")


def _source(op: CustomOp) -> str:
    """A file is read anew for each compile, since it may have been edited."""
    try:
        return op.source if isinstance(op.source, str) else read_source(Path(op.source))
    except (OSError, UnicodeError) as error:
        raise TilewrightError(
            f"its source cannot be read: {error}", f"custom operator {op.name!r}", docs=DOCS
        ) from None


def load_custom_ops(path: str | os.PathLike[str]) -> list[CustomOp]:
    """Runs a Python file, and returns the custom operators that it holds in global variables, alone or in lists."""
    if not Path(path).is_file():
        raise TilewrightError("there is no such file", path, "Give a Python file that defines CustomOp objects.", DOCS)
    try:
        variables = runpy.run_path(os.fspath(path), run_name="tilewright_custom_ops")
    except TilewrightError:
        raise
    except (Exception, SystemExit) as error:
        raise TilewrightError(f"running it failed with {_described(error)}", path, docs=DOCS) from error
    held = (x for value in variables.values() for x in (value if isinstance(value, list | tuple) else [value]))
    found = list(dict.fromkeys(op for op in held if isinstance(op, CustomOp)))
    if not found:
        raise TilewrightError("it defines no custom operator", path, "Assign a CustomOp to a global variable.", DOCS)
    return found


def custom_importers(custom_ops: Iterable[CustomOp]) -> dict[str, Callable[..., tuple[Value, ...]]]:
    """The `custom` table of the ONNX importer."""
    from tilewright.frontend.onnx.registry import qualified

    def importer(op: CustomOp, builder: Builder, node: OnnxNode, *inputs: Value | None) -> tuple[Value, ...]:
        return import_custom(op, builder, node.attributes, inputs)

    return {qualified(*key): functools.partial(importer, op) for key, op in _indexed(custom_ops).items()}


def by_name(custom_ops: Iterable[CustomOp]) -> dict[str, CustomOp]:
    """Returns the operators for a format that has no domains."""
    return {name: op for (_, name), op in _indexed(custom_ops).items()}


def reference_operators(custom_ops: Iterable[CustomOp]) -> list[Any]:
    """The `new_ops` with which `onnx.reference` runs the NumPy references."""
    from onnx.reference.op_run import OpRun

    def implementation(domain: str, op: CustomOp) -> type:
        def run(node: Any, *arrays: Array | None, **attributes: Any) -> tuple[Array, ...]:
            # The evaluator adds the defaults of the built-in operator, which the rules were not given.
            settings = _settings(op, {x.name: attributes[x.name] for x in node.onnx_node.attribute})
            tensors = [None if x is None else Tensor(x.shape, x.dtype, _read_only(x)) for x in arrays]
            types = _types(_call(op, "outputs", tensors, settings), "outputs")
            return tuple(_reference(op, arrays, settings, types))

        return type(op.name, (OpRun,), {"op_domain": domain, "_run": run})

    return [implementation(domain, op) for (domain, _), op in _indexed(custom_ops).items() if op.reference or op.body]


def _indexed(custom_ops: Iterable[CustomOp]) -> dict[tuple[str, str], CustomOp]:
    """By domain and name, with ONNX's own domain spelled as the empty string."""
    table: dict[tuple[str, str], CustomOp] = {}
    for op in custom_ops if isinstance(custom_ops, Iterable) else [custom_ops]:
        if not isinstance(op, CustomOp):
            remedy = "Pass a list of tilewright.CustomOp."
            raise TilewrightError(f"{op!r} is not a custom operator", "custom_ops", remedy, DOCS)
        if table.setdefault(("" if op.domain == "ai.onnx" else op.domain, op.name), op) is not op:
            raise TilewrightError("it is defined twice", f"custom operator {op.name!r}", "Keep one definition.", DOCS)
    return table


def import_custom(
    op: CustomOp, builder: Builder, attributes: Mapping[str, Any], inputs: Sequence[Value | None]
) -> tuple[Value, ...]:
    try:
        return builder.add_many(_operation(op, inputs, _settings(op, attributes)), *filter(None, inputs))
    except OperandError as error:
        raise TilewrightError(str(error), docs=DOCS) from error


def _operation(op: CustomOp, inputs: Sequence[Value | None], settings: Mapping[str, Any]) -> Custom:
    tensors = [x and Tensor(x.shape, x.dtype.numpy, _read_only(x.constant)) for x in inputs]

    def ask(rule: str) -> Any:
        return _call(op, rule, tensors, settings) if getattr(op, rule) else []

    taken, outputs = tuple(value.type for value in inputs if value), _types(ask("outputs"), "outputs")
    expect(bool(outputs), "the custom operator's `outputs` gave no output")

    def reference(*arrays: Array) -> list[Array]:
        given = iter(arrays)
        return _reference(op, [next(given) if x else None for x in inputs], settings, outputs)

    if op.body:
        return CustomNest(op.name, taken, outputs, reference, _nest(op.body, taken, outputs, settings))
    scratch, numbers = _types(ask("scratch"), "scratch"), _numbers(ask("arguments"))
    check = reference if op.reference else None
    return CustomCall(op.symbol or op.name, taken, outputs, check, _source(op), scratch, numbers)


def _nest(
    body: Callable[..., object],
    inputs: Sequence[TensorType],
    outputs: Sequence[TensorType],
    settings: Mapping[str, Any],
) -> Function:
    from tilewright.frontend.nest import import_nest

    parameters = inspect.signature(body).parameters
    names = [name for name in parameters if name not in settings]
    counts = f"{len(inputs)} input(s) and {len(outputs)} output(s)"
    expect(len(names) == len(inputs) + len(outputs), f"the `body` takes ({', '.join(names)}), not {counts}")
    examples = {
        name: np.broadcast_to(x.dtype.numpy.type(0), x.shape)
        for name, x in zip(names, (*inputs, *outputs), strict=True)
    }
    consts = {name: value for name, value in settings.items() if name in parameters}
    expect(all(isinstance(x, int | float) for x in consts.values()), "an attribute of a `body` must be one number")
    function = import_nest(body, examples, consts)
    expect(written_buffers(function.body).isdisjoint(names[: len(inputs)]), "the `body` writes one of its inputs")
    expect(len(function.parameters) == len(names), "the `body` returns a value, or reads a global array")
    expect(not function.symbols, "a bound or a subscript of the `body` is a scalar input: make that an attribute")
    return function


def _settings(op: CustomOp, attributes: Mapping[str, Any]) -> dict[str, Any]:
    # An attribute that the C++ never hears of could change what the node means.
    for name in sorted(attributes.keys() - op.attributes.keys()):
        hint = suggest(name, op.attributes)
        raise OperandError(f"the custom operator does not list {name!r} in its `attributes`. {hint}".strip())
    settings = {**op.attributes, **{name: _plain(value) for name, value in attributes.items()}}
    for name, value in settings.items():
        expect(value is not None, f"the custom operator needs the attribute {name!r}")
    return settings


def _plain(attribute: Any) -> Any:
    """An attribute as the importer or the reference evaluator gives it, in the form that the rules see."""
    match attribute:
        case list() | tuple():
            return tuple(map(_plain, attribute))
        case np.generic():
            return attribute.item()
        case Value():
            return _read_only(attribute.constant)
    return attribute


def _read_only(values: Array | None) -> Array | None:
    return None if values is None else np.broadcast_to(values, values.shape)


def _call(op: CustomOp, rule: str, inputs: Sequence[Any], settings: Mapping[str, Any]) -> Any:
    function = getattr(op, rule)
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # Some functions that are written in C do not say what they take.
        parameters = inspect.Signature().parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    try:
        return function(*inputs, **{name: x for name, x in settings.items() if takes_all or name in parameters})
    except Exception as error:
        raise OperandError(f"the custom operator's `{rule}` failed with {_described(error)}") from error


def _reference(
    op: CustomOp, arrays: Sequence[Array | None], settings: Mapping[str, Any], outputs: Sequence[TensorType]
) -> list[Array]:
    inputs = [_read_only(x) for x in arrays]
    try:
        if op.reference:
            given = _call(op, "reference", inputs, settings)
        else:  # Called as Python, a nest is its own reference.
            given = [np.zeros(x.shape, x.dtype.numpy) for x in outputs]
            _call(op, "body", [*(x for x in inputs if x is not None), *given], settings)
    except OperandError as error:
        raise TilewrightError(str(error), docs=DOCS) from error
    results = [np.asarray(result) for result in (given if isinstance(given, list | tuple) else [given])]
    found, wanted = [list(x.shape) for x in results], [list(x.shape) for x in outputs]
    if found != wanted:
        raise TilewrightError(f"the custom operator's `reference` gave the shapes {found}, not {wanted}", docs=DOCS)
    return [result.astype(x.dtype.numpy) for result, x in zip(results, outputs, strict=True)]


def _described(error: BaseException) -> str:
    """The error with the last line of the user's own code that it passed."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if not frame.filename.startswith("<")]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    return f"{type(error).__name__}: {error}" + (f" (at {own[-1].filename}:{own[-1].lineno})" if own else "")


def _types(given: Any, rule: str) -> tuple[TensorType, ...]:
    from tilewright.frontend.limits import check_shape

    def is_one(entry: Any) -> bool:
        is_pair = isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[1], str | type | np.dtype)
        return is_pair or isinstance(entry, Tensor)

    wanted = f"the custom operator's `{rule}` must give (shape, dtype) or a list of these, not {given!r}"
    entries = [given] if is_one(given) else given
    expect(isinstance(entries, list | tuple) and all(map(is_one, entries)), wanted)
    try:
        types = tuple(TensorType(DType.of(entry[1]), tuple(map(operator.index, entry[0]))) for entry in entries)
    except (TypeError, ValueError) as error:
        raise OperandError(f"{wanted}: {error}") from None
    expect(all(extent >= 0 for x in types for extent in x.shape), f"{wanted}: an extent is negative")
    for x in types:
        check_shape(x.shape)
    return types


def _numbers(given: Any) -> tuple[Const, ...]:
    numbers = []
    for number in given if isinstance(given, list | tuple) else [given]:
        fits = isinstance(number, float | np.bool_ | np.integer | np.float32) or (
            isinstance(number, int) and -(2**63) <= number < 2**63
        )
        expect(fits, f"the custom operator's `arguments` must give numbers, not {number!r}")
        array = np.asarray(number, np.float32 if type(number) is float else None)
        numbers.append(Const(array.item(), DType.of(array.dtype)))
    return tuple(numbers)
