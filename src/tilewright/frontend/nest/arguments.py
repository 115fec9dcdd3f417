"""What each parameter of a nest is: an array, a scalar given at run time, or a constant."""

from __future__ import annotations

import ast
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tilewright.core.affine import var
from tilewright.core.choices import choice
from tilewright.core.diagnostics import Problem, TilewrightError, notice, suggest
from tilewright.core.dtypes import PORT_TYPES, DType, Shape
from tilewright.frontend.nest import values
from tilewright.frontend.nest.source import DOCS, NestSource
from tilewright.frontend.nest.values import Case, Kind, Refusal
from tilewright.frontend.nest.variables import Scalar, State, View, binding
from tilewright.tree.nodes import Buffer

MAX_ELEMENTS = (1 << 31) - 1


@dataclass(slots=True)
class Arguments:
    parameters: list[Buffer] = field(default_factory=list)
    state: State = field(default_factory=dict)
    integers: dict[str, int | None] = field(default_factory=dict)
    """The run-time integers that may be used in bounds and subscripts, with their example values."""


def check_shape(name: str, shape: Shape) -> None:
    if math.prod(shape) > MAX_ELEMENTS or max(shape, default=0) > MAX_ELEMENTS:
        raise Refusal(f"{name} is larger than the limit of {MAX_ELEMENTS} elements")


def example_inputs(shapes: Mapping[str, Shape], dtypes: Mapping[str, str] | None = None) -> dict[str, object]:
    """Stand-ins, which take no memory, for what `--shape` and `--dtype` describe. A type alone makes a scalar."""
    types = {dtype.value: dtype for dtype in PORT_TYPES} | {str(dtype): dtype for dtype in PORT_TYPES}
    dtypes = {name: choice(f"--dtype {name}", text, list(types)) for name, text in (dtypes or {}).items()}
    if untyped := [name for name in shapes if name not in dtypes]:
        notice(f"taking {', '.join(untyped)} as float32; pass --dtype {untyped[0]}=TYPE for another type")
    examples: dict[str, object] = {name: types[text].numpy.type(0) for name, text in dtypes.items()}
    for name, shape in shapes.items():
        try:
            check_shape(name, shape)
        except Refusal as refusal:
            raise TilewrightError(refusal.what, f"--shape {name}") from None
        examples[name] = np.broadcast_to(types[dtypes.get(name, "float32")].numpy.type(0), shape)
    return examples


def bind_arguments(source: NestSource, inputs: Mapping[str, object], consts: Mapping[str, object]) -> Arguments:
    where = str(source.origin(source.definition))
    problems = [
        Problem(f"{source.name} has no parameter {name!r}", where, suggest(str(name), source.parameters))
        for name in {**inputs, **consts}
        if name not in source.parameters
    ]
    if source.definition.args.vararg or source.definition.args.kwarg:
        problems.append(Problem("a nest cannot take *args or **kwargs", where, "Name each parameter.", DOCS))
    arguments, in_indices = Arguments(), _names_in_indices(source)
    for name in source.parameters:
        try:
            given = consts.get(name, inputs.get(name))
            if name in consts and np.ndim(given) == 0:  # type: ignore[arg-type]
                arguments.state[name] = binding(values.number(given[()] if isinstance(given, np.ndarray) else given))
            elif isinstance(given, np.ndarray) and (given.ndim or _is_array(source, name)):
                check_shape(name, given.shape)
                arguments.parameters.append(Buffer(name, values.element_type(given.dtype), given.shape))
                arguments.state[name] = View(arguments.parameters[-1])
            else:
                _bind_scalar(arguments, source, name, given, name in in_indices)
        except Refusal as refusal:
            problems.append(Problem(f"parameter {name}: {refusal.what}", where, refusal.remedy, DOCS))
    if problems:
        raise TilewrightError(problems)
    return arguments


def scalar_types(source: NestSource, inputs: Mapping[str, object], consts: Mapping[str, object]) -> dict[str, type]:
    """The class that each scalar parameter is taken to have, such as `float` or `np.int32`."""
    state = bind_arguments(source, inputs, consts).state
    kinds = {name: next(iter(bound.known)) for name, bound in state.items() if isinstance(bound, Scalar)}
    python: dict[Kind, type] = {values.INT: int, values.FLOAT: float, values.BOOL: bool}
    return {name: python.get(kind, kind.dtype.numpy.type) for name, kind in kinds.items()}


def _bind_scalar(arguments: Arguments, source: NestSource, name: str, given: object, in_indices: bool) -> None:
    given = given[()] if isinstance(given, np.ndarray) else given
    if _is_array(source, name):
        what = "its shape and type are not known" if given is None else f"a {type(given).__name__} is not a NumPy array"
        raise Refusal(what, f"Pass an example array in `inputs`, or --shape {name}=ROWSxCOLUMNS.")
    kind = _declared_kind(source, name, in_indices) if given is None else values.number(given).cases[0].kind
    arguments.parameters.append(buffer := Buffer(name, kind.dtype, ()))
    is_index = in_indices and kind.dtype.is_integer
    if is_index:
        arguments.integers[name] = int(given) if isinstance(given, int | np.integer) and given else None
    arguments.state[name] = Scalar({kind: Case(buffer.at(), kind.weak, var(name) if is_index else None)})


def _is_array(source: NestSource, name: str) -> bool:
    for node in ast.walk(source.definition):
        match node:
            case ast.Subscript(ast.Name(found)) | ast.Attribute(ast.Name(found), "shape") if found == name:
                return True
    return False


def _declared_kind(source: NestSource, name: str, in_indices: bool) -> Kind:
    """Without an example: as annotated, or as its default, or else int if it bounds or subscripts, or else float."""
    annotation = source.parameters[name].annotation
    named = {"int": values.INT, "float": values.FLOAT, "bool": values.BOOL}
    if isinstance(annotation, ast.Name) and annotation.id in named:
        return named[annotation.id]
    if isinstance(annotation, ast.Attribute) and annotation.attr in {dtype.value for dtype in PORT_TYPES}:
        return Kind(DType(annotation.attr))
    given = source.definition.args
    defaults = [*zip([*given.posonlyargs, *given.args][::-1], given.defaults[::-1], strict=False)]
    for parameter, default in (*defaults, *zip(given.kwonlyargs, given.kw_defaults, strict=True)):
        if parameter.arg == name and isinstance(default, ast.Constant) and type(default.value).__name__ in named:
            return named[type(default.value).__name__]
    return values.INT if in_indices else values.FLOAT


def _names_in_indices(source: NestSource) -> set[str]:
    """The names that reach a bound or a subscript, directly or through scalars."""

    def names(node: ast.AST) -> set[str]:
        return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}

    nodes = [node for statement in source.definition.body for node in ast.walk(statement)]
    found = set().union(*(names(n.iter) for n in nodes if isinstance(n, ast.For)))
    found |= set().union(*(names(n.slice) for n in nodes if isinstance(n, ast.Subscript)))
    flows = [
        (names(target), names(node.value))
        for node in nodes
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value is not None
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
        if not any(isinstance(part, ast.Subscript) for part in ast.walk(target))
    ]
    while more := set().union(*(sources for targets, sources in flows if targets & found)) - found:
        found |= more
    return found
