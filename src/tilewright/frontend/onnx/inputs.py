"""Gives each input of a model a shape or a constant value, from `--shape`, `--dim` and `--const`."""

from __future__ import annotations

import numbers
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

from onnx import GraphProto, ValueInfoProto

from tilewright.core.axis_order import axis_order_remedy, matches
from tilewright.core.diagnostics import Problem, TilewrightError, notice, sample, suggest
from tilewright.core.dtypes import Shape
from tilewright.core.intervals import Interval
from tilewright.core.sizes import Size, size, whole
from tilewright.frontend.builder import SizeNames
from tilewright.frontend.frozen import frozen_input
from tilewright.frontend.limits import MAX_ELEMENTS, check_shape
from tilewright.frontend.onnx.operands import Operand, Unknown
from tilewright.frontend.onnx.structure import stored_tensors
from tilewright.frontend.onnx.tensors import constant, dtype_of
from tilewright.frontend.problems import BadPin, Symptom, located, unknown_inputs
from tilewright.graph.nodes import TensorType, Value

DOCS = "docs/models.md#pinning-shapes"
_PIN_REMEDY = (
    "Give a whole number that is not negative, or a range from the least to the most, such as 1..512 or (1, 512)."
)
_USE_SHAPE = "The inputs have no named dimensions: use --shape."

Declared = tuple[int | str, ...]
"""Extents, or names for them. A dimension with neither is the empty name."""
Pin = int | Interval
"""An extent, or the least and the most that it can be."""


@dataclass(frozen=True, slots=True)
class Unpinned(Symptom):
    """An input whose open dimensions are `symbols`."""

    symbols: tuple[str, ...] = ()


def declared_shape(info: ValueInfoProto) -> Declared | None:
    if not info.type.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else ("" if dim.dim_param in ("?", "-1", "None") else dim.dim_param)
        for dim in info.type.tensor_type.shape.dim
    )


def _dimension_names(infos: Iterable[ValueInfoProto]) -> list[str]:
    return list(dict.fromkeys(x for info in infos for x in declared_shape(info) or () if isinstance(x, str) and x))


def format_declared(shape: Declared) -> str:
    return "x".join(str(extent) or "?" for extent in shape) or "scalar"


def fits(declared: Declared | None, shape: Sequence[Any]) -> bool:
    return declared is None or matches(tuple(shape), declared)


def is_range(pin: object) -> TypeGuard[Interval]:
    return isinstance(pin, tuple) and len(pin) == 2 and all(map(_is_extent, pin)) and pin[0] <= pin[1] <= MAX_ELEMENTS


def unused_sizes(graph: GraphProto, names: SizeNames) -> list[Problem]:
    """A range may be for a size that depends on data, so its name can be judged only once the model has been read."""
    declared = _dimension_names(graph.input)
    unknown = [name for name in names.ranges if name not in names.used and name not in declared]
    known = [*declared, *sorted(names.used)]
    found = [(f"the model has no dimension named {x!r}", suggest(x, known) or _USE_SHAPE) for x in unknown]
    for name in (x for x in names.typical if x not in names.used):
        found.append((f"{name!r} has a typical size, but is not a dimension with a range", suggest(name, names.used)))
    return [BadPin(what, "", remedy, DOCS) for what, remedy in found]


def bind_inputs(
    graph: GraphProto,
    shapes: Mapping[str, Sequence[Pin]],
    dims: Mapping[str, Pin],
    consts: Mapping[str, Any],
    names: SizeNames,
) -> tuple[dict[str, Operand], list[Problem]]:
    """What each input stands for, in the model's order. One that has a stored value is left out unless pinned."""
    pinned, stored = {*shapes, *consts}, stored_tensors(graph)
    infos = {info.name: info for info in graph.input if info.name not in stored or info.name in pinned}
    if frozen := [info.name for info in graph.input if info.name not in infos]:
        notice(
            f"Inputs that have a default are frozen: {sample(frozen, 3)}. To keep one an input of the generated code, "
            "give its --shape."
        )
    problems = _unknown_names(graph, infos, shapes, dims, consts)
    symbols = {name: int(extent) for name, extent in dims.items() if _is_extent(extent)}
    for name in filter(names.ranges.__contains__, _dimension_names(infos.values())):
        symbols[name] = size(names.new(name, *names.ranges[name]))
    bound: dict[str, Operand] = {}

    def bind(name: str) -> None:
        try:
            bound[name] = _bind(infos[name], shapes, consts, symbols, names)
        except TilewrightError as error:
            bound[name] = Unknown()
            problems.extend(located(error.problems, f"input {name!r}", DOCS))

    # Pinned inputs go first, since they settle names that the others share.
    for name in filter(pinned.__contains__, infos):
        bind(name)
    others = [info for name, info in infos.items() if name not in pinned]
    _default_leading(others, symbols)
    for info in others:
        bind(info.name)
    problems = [*_once_for_each_dimension(problems), *_overridden_dimensions(infos, bound, dims)]
    return {name: bound[name] for name in infos}, problems


def _once_for_each_dimension(problems: Sequence[Problem]) -> Iterator[Problem]:
    """An input with no open dimension but those of earlier ones has the same cause, and their remedies pin it too."""
    causes: dict[str, str] = {}
    for problem in problems:
        if isinstance(problem, Unpinned):
            is_known = all(symbol and symbol in causes for symbol in problem.symbols)
            yield replace(problem, cause=causes[problem.symbols[0]] if is_known else problem.where)
            causes = dict.fromkeys(problem.symbols, problem.where) | causes
        else:
            yield problem


def _overridden_dimensions(
    infos: Mapping[str, ValueInfoProto], bound: Mapping[str, Operand], dims: Mapping[str, Pin]
) -> Iterator[Problem]:
    """A size for a named dimension would have no effect if each input that has it was given another."""
    for symbol, pin in dims.items():
        users = [name for name, info in infos.items() if symbol in (declared_shape(info) or ())]
        values = {name: value for name in users if isinstance(value := bound[name], Value)}
        taken = [
            (name, extent)
            for name, value in values.items()
            for declared, extent in zip(declared_shape(infos[name]) or (), value.shape, strict=True)
            if declared == symbol
        ]
        is_valid = len(values) == len(users) and (_is_extent(pin) or is_range(pin))
        if taken and is_valid and all(_as_pin(n) != _as_pin(pin) for _, n in taken):
            other = f"input {taken[0][0]!r} has {_format_pin(taken[0][1])} there"
            what = f"the dimension {symbol!r} is given as {_format_pin(pin)}, but {other}"
            yield BadPin(what, "", "Make them agree, or leave one of them out.", DOCS)


def _as_pin(extent: Pin) -> Pin:
    if isinstance(extent, Size):
        return extent.low, extent.high
    return extent[0] if is_range(extent) and extent[0] == extent[1] else extent


def format_pins(pins: Sequence[Pin]) -> str:
    return "x".join(map(_format_pin, pins)) or "scalar"


def _format_pin(extent: Pin) -> str:
    return "..".join(map(str, pin)) if isinstance(pin := _as_pin(extent), tuple) else str(pin)


def _is_extent(extent: object) -> TypeGuard[int]:
    return isinstance(extent, numbers.Integral) and int(extent) >= 0


def _unknown_names(
    graph: GraphProto,
    infos: Mapping[str, ValueInfoProto],
    shapes: Mapping[str, Sequence[Pin]],
    dims: Mapping[str, Pin],
    consts: Mapping[str, Any],
) -> list[Problem]:
    symbols, problems = _dimension_names(infos.values()), unknown_inputs([*shapes, *consts], infos, DOCS)
    for name, extent in dims.items():
        if is_range(extent):
            continue
        if name not in symbols:
            remedy = suggest(str(name), symbols) or _USE_SHAPE
            problems.append(BadPin(f"no input has a dimension named {name!r}", "", remedy, DOCS))
        elif not _is_extent(extent):
            problems.append(BadPin(f"the dimension {name!r} cannot be {extent!r}", "", _PIN_REMEDY, DOCS))
    if len({info.name for info in graph.input}) != len(graph.input):
        problems.append(Problem("two inputs have one name", "", "Rename one.", "docs/models.md#graph-structure"))
    return problems


def _default_leading(infos: Sequence[ValueInfoProto], symbols: dict[str, int]) -> None:
    open_inputs: dict[str, list[str]] = {}
    for info in infos:
        leading = (declared_shape(info) or (0,))[0]
        if isinstance(leading, str) and leading not in symbols:
            open_inputs.setdefault(leading, []).append(info.name)
    for leading, names in open_inputs.items():
        flag = f"--dim {shlex.quote(f'{leading}=N')}" if leading else "--shape"
        inputs = f"input{'s' if len(names) > 1 else ''} {sample(names, 3)}"
        notice(f"The leading dimension of {inputs} is not pinned, so it is 1. Change it with {flag}.")
        if leading:
            symbols[leading] = 1


def _bind(
    info: ValueInfoProto,
    shapes: Mapping[str, Sequence[Pin]],
    consts: Mapping[str, Any],
    symbols: dict[str, int],
    names: SizeNames,
) -> Value:
    if not info.type.HasField("tensor_type"):
        kind = (info.type.WhichOneof("value") or "").removesuffix("_type").replace("_", " ")
        what = f"an input of the kind {kind!r} is not supported" if kind else "it has no type"
        raise TilewrightError(what, remedy="Export the model with tensors as inputs.", docs="docs/models.md#sequences")
    dtype, declared = dtype_of(info.type.tensor_type.elem_type), declared_shape(info)
    array = frozen_input(consts[info.name], dtype, declared) if info.name in consts else None
    if array is not None or info.name in shapes:
        shape = _pinned(info.name, declared, shapes[info.name] if array is None else array.shape, symbols, names)
    else:
        shape = _resolved(info.name, declared, symbols)
    check_shape(shape)
    return Value(info.name, TensorType(dtype, shape)) if array is None else constant(info.name, array)


def _pinned(
    name: str, declared: Declared | None, given: Sequence[Pin], symbols: dict[str, int], names: SizeNames
) -> Shape:
    if not all(_is_extent(pin) or is_range(pin) for pin in given):
        raise TilewrightError(f"{list(given)} is not a shape", remedy=f"For each axis: {_PIN_REMEDY.lower()}")
    pins = tuple(map(_as_pin, given))
    if declared is not None and not fits(declared, pins):
        what = f"it is given the shape {format_pins(pins)}, but the model declares {format_declared(declared)}"
        raise TilewrightError(what, remedy=_shape_remedy(declared, tuple(x[1] if is_range(x) else x for x in pins)))  # type: ignore[misc]
    shape: list[int] = []
    for axis, pin in enumerate(pins):
        symbol = str(declared[axis]) if declared and isinstance(declared[axis], str) else ""
        # Exporters reuse a name for extents that differ, so a whole shape overrides a name and does not clash with it.
        has_same_range = symbol in symbols and _as_pin(symbols[symbol]) == pin
        if not isinstance(pin, tuple):
            shape.append(int(pin))
        elif has_same_range and (symbol in names.ranges or symbols[symbol] not in shape):
            shape.append(symbols[symbol])
        else:
            shape.append(size(names.new(symbol if symbol and symbol not in symbols else f"{name}_{axis}", *pin)))
        if symbol:
            symbols.setdefault(symbol, shape[-1])
    return tuple(shape)


def _shape_remedy(declared: Declared, shape: Shape) -> str:
    if len(shape) != len(declared):
        return f"Give it {len(declared)} axes, not {len(shape)}."
    return axis_order_remedy(shape, declared) or "Keep the fixed dimensions, or export the model with them dynamic."


def _resolved(name: str, declared: Declared | None, symbols: Mapping[str, int]) -> Shape:
    if declared is None:
        example = shlex.quote(f"{name}=1x3x224x224")
        raise TilewrightError("the model does not declare its shape", remedy=f"Pass it, as in --shape {example}.")
    extents = [symbols.get(extent, extent) if isinstance(extent, str) else extent for extent in declared]
    if extents[:1] == [""]:
        extents[0] = 1
    if not (unpinned := [extent for extent in extents if isinstance(extent, str)]):
        return tuple(map(whole, extents))
    pattern = "x".join("N" if isinstance(extent, str) else _format_pin(extent) for extent in extents)
    flags = f"--shape {shlex.quote(f'{name}={pattern}')}"
    if all(unpinned):
        flags += " or " + " ".join(f"--dim {shlex.quote(f'{symbol}=N')}" for symbol in dict.fromkeys(unpinned))
    what = f"its shape {format_declared(tuple(extents))} has a dimension that is not pinned"
    remedy = (
        f"Pass {flags}, with a size for N, or a range such as 1..512 (in Python, `dims` or an example in `inputs`)."
    )
    raise TilewrightError([Unpinned(what, "", remedy, symbols=tuple(unpinned))])
