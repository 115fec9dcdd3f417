"""What each parameter of a nest is: an array, a scalar given at run time, or a constant."""

from __future__ import annotations

import ast
import inspect
import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from tilewright.core import scalar
from tilewright.core.affine import Affine, var
from tilewright.core.choices import choice
from tilewright.core.diagnostics import Problem, TilewrightError, notice, suggest
from tilewright.core.dtypes import PORT_TYPES, DType, Shape
from tilewright.core.dtypes import Array as Values
from tilewright.core.intervals import Interval
from tilewright.core.names import Namer
from tilewright.core.scalar import Apply, Const, Expr, Position
from tilewright.core.sizes import Dimension
from tilewright.frontend.nest import complexes, values
from tilewright.frontend.nest.arrays import Array
from tilewright.frontend.nest.complexes import Complex
from tilewright.frontend.nest.source import DOCS, NestSource, plain_function, source_of
from tilewright.frontend.nest.values import Case, Kind, Refusal, Value
from tilewright.frontend.nest.variables import Meaning, Static
from tilewright.tree.nodes import Buffer

MAX_ELEMENTS = (1 << 31) - 1
MAX_SYMBOL = 1 << 24
"""The limit of a run-time integer that no larger array bounds. It leaves room to skew a loop within 32 bits."""
OPEN_LIMIT = 1 << 30
_OPEN_LIMITS = (OPEN_LIMIT, OPEN_LIMIT, 1 << 28, 1 << 26)
DERIVING: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floor_div": lambda a, b: b and a // b,
    "mod": lambda a, b: b and a % b,
}
"""The operations that may make a size of others. A division by zero is reported where the function has it."""
_TAKE_EXTENTS = ("empty", "zeros", "ones", "full", "eye", "identity", "arange", "reshape", "ndindex", "roll")


@dataclass(slots=True)
class Arguments:
    is_open: bool = False
    """Whether the extents of arrays are symbols too, as under `tw.jit`."""
    buffers: dict[str, Buffer] = field(default_factory=dict)
    """The parameters of the tree function."""
    meanings: dict[str, Meaning] = field(default_factory=dict)
    """What each parameter of the Python function stands for."""
    scalars: set[str] = field(default_factory=set)
    """The buffers that hold scalar parameters."""
    symbols: dict[str, Interval] = field(default_factory=dict)
    """The run-time integers that may be used in bounds and subscripts."""
    examples: dict[str, int] = field(default_factory=dict)
    """The values that the symbols are known to take in some run."""
    formulas: dict[Expr, Dimension] = field(default_factory=dict)
    """The symbols that follow from others."""
    outer_arrays: dict[int, Array] = field(default_factory=dict)
    """The arrays that global names hold, by their `id`."""
    tables: dict[str, Values] = field(default_factory=dict)
    """The values of those arrays by buffer, if they are compiled in as constants."""

    def limits(self, depth: int, names: Collection[str]) -> dict[str, Interval] | None:
        """The ranges that leave room within 32 bits to skew loops of this depth over `names`, if the examples fit."""
        limit = _OPEN_LIMITS[min(depth, len(_OPEN_LIMITS) - 1)]
        if any(abs(value) > (limit if name in names else OPEN_LIMIT) for name, value in self.examples.items()):
            return None
        return self.symbols | {
            x: (max(low, -limit), min(high, limit)) for x, (low, high) in self.symbols.items() if x in names
        }

    def derived(self, expr: Expr) -> Affine | None:
        """A symbol for an integer that follows from open sizes, such as `n * m`. The caller computes its value."""
        parts = (x for x in scalar.walk(expr) if not isinstance(x, Position | Const))
        is_plain = all(isinstance(x, Apply) and x.function in DERIVING and x.dtype is DType.I64 for x in parts)
        if not self.is_open or not is_plain or not scalar.variables(expr) <= self.examples.keys():
            return None
        if expr not in self.formulas:
            sizes: dict[str, int] = {name: name.typical for name in self.examples if isinstance(name, Dimension)}
            value, typical = (_exact_value(expr, x) for x in (self.examples, sizes))
            if abs(value) > OPEN_LIMIT:
                return None
            name = Dimension(f"size_{len(self.formulas)}_", -OPEN_LIMIT, OPEN_LIMIT, max(1, min(typical, OPEN_LIMIT)))
            self.formulas[expr], self.symbols[name], self.examples[name] = name, (name.low, name.high), value
        return var(self.formulas[expr])

    def add(self, name: str, dtype: DType, shape: Shape) -> Buffer:
        name = Namer(self.buffers)(name)
        return self.buffers.setdefault(name, Buffer(name, dtype, shape))

    def add_array(self, name: str, dtype: np.dtype[np.generic], shape: Shape) -> Array:
        is_complex = dtype.kind == "c"
        buffer = self.add(name, complexes.part_type(dtype), (*shape, 2) if is_complex else shape)
        return Array.of(buffer, shape, is_complex)

    def outer_array(self, name: str, found: Values) -> Array:
        if id(found) not in self.outer_arrays:
            if self.is_open:
                raise Refusal(f"{name} is an array that cannot be followed from here", "Pass it as a parameter.")
            check_shape(name, found.shape)
            array = self.add_array(Namer(self.meanings)(name), found.dtype, found.shape)
            self.outer_arrays[id(found)], self.tables[array.buffer] = array, as_parts(found).copy()
        return self.outer_arrays[id(found)]


def _exact_value(expr: Expr, sizes: Mapping[str, int]) -> int:
    if isinstance(expr, Apply):
        return DERIVING[expr.function](*(_exact_value(operand, sizes) for operand in expr.args))
    assert isinstance(expr, Position | Const)
    return int(expr.index.evaluate(sizes) if isinstance(expr, Position) else expr.value)


def as_parts(array: Values) -> Values:
    """The array as its buffer holds it, with a last axis for the parts of complex numbers."""
    return np.stack([array.real, array.imag], axis=-1) if array.dtype.kind == "c" else array


def check_shape(name: str, shape: Shape) -> None:
    if math.prod(shape) > MAX_ELEMENTS or max(shape, default=0) > MAX_ELEMENTS:
        raise Refusal(f"{name} is larger than the limit of {MAX_ELEMENTS} elements")


def example_inputs(shapes: Mapping[str, Shape], dtypes: Mapping[str, str] | None = None) -> dict[str, object]:
    """Stand-ins, which take no memory, for what `--shape` and `--dtype` describe. A type alone makes a scalar."""
    types = {name: dtype.numpy for dtype in PORT_TYPES for name in (dtype.value, str(dtype))}
    types |= {name: np.dtype(name) for name in ("complex64", "complex128")}
    dtypes = {name: choice(f"--dtype {name}", text, list(types)) for name, text in (dtypes or {}).items()}
    if untyped := [name for name in shapes if name not in dtypes]:
        notice(f"taking {', '.join(untyped)} as float32; pass --dtype {untyped[0]}=TYPE for another type")
    examples: dict[str, object] = {name: types[text].type(0) for name, text in dtypes.items()}
    for name, shape in shapes.items():
        try:
            check_shape(name, shape)
        except Refusal as refusal:
            raise TilewrightError(refusal.what, f"--shape {name}") from None
        examples[name] = np.broadcast_to(types[dtypes.get(name, "float32")].type(0), shape)
    return examples


def bind_arguments(source: NestSource, inputs: Mapping[str, object], consts: Mapping[str, object]) -> Arguments:
    """The arguments of a nest whose arrays have the shapes of their examples."""
    where = str(source.origin(source.definition))
    problems = [
        Problem(f"{source.name} has no parameter {name!r}", where, suggest(str(name), source.parameters))
        for name in {**inputs, **consts}
        if name not in source.parameters
    ]
    arguments, in_indices = Arguments(), names_in_indices(source)
    examples = [x for x in (*inputs.values(), *consts.values()) if isinstance(x, np.ndarray)]
    limit = max([MAX_SYMBOL, *(extent for array in examples for extent in array.shape)])
    for name in source.parameters:
        try:
            given, default = consts.get(name, inputs.get(name)), source.written_defaults.get(name)
            if name in consts and not isinstance(given, list | tuple) and not getattr(given, "ndim", 0):
                meaning: Meaning = complexes.number(given[()] if isinstance(given, np.ndarray) else given)
            elif isinstance(given, np.ndarray) and (given.ndim or _is_array(source, name)):
                check_shape(name, given.shape)
                meaning = arguments.add_array(name, given.dtype, given.shape)
            elif given is None and isinstance(default, ast.Constant) and isinstance(default.value, str | None):
                meaning = Static(default.value)
            else:
                meaning = _scalar(arguments, source, name, given, limit if name in in_indices else 0)
            arguments.meanings[name] = meaning
        except Refusal as refusal:
            problems.append(Problem(f"parameter {name}: {refusal.what}", where, refusal.remedy, DOCS))
    if problems:
        raise TilewrightError(problems)
    return arguments


def scalar_types(source: NestSource, inputs: Mapping[str, object], consts: Mapping[str, object]) -> dict[str, type]:
    """The class that each scalar parameter is taken to have, such as `float` or `np.int32`."""
    meanings = bind_arguments(source, inputs, consts).meanings
    return {name: class_of(meaning) for name, meaning in meanings.items() if isinstance(meaning, Value | Complex)}


def class_of(number: Value | Complex) -> type:
    if isinstance(number, Complex):
        return complex if number.weak else np.complex64 if number.real.dtype is DType.F32 else np.complex128
    kind = values.single(number).kind
    python: dict[Kind, type] = {values.INT: int, values.FLOAT: float, values.BOOL: bool}
    return python.get(kind, kind.dtype.numpy.type)


def _scalar(arguments: Arguments, source: NestSource, name: str, given: object, limit: int) -> Meaning:
    """The meaning of a scalar parameter. With a `limit`, an integer becomes a symbol."""
    given = given[()] if isinstance(given, np.ndarray) else given
    if _is_array(source, name):
        what = "its shape and type are not known" if given is None else f"a {type(given).__name__} is not a NumPy array"
        raise Refusal(what, f"Pass an example array in `inputs`, or --shape {name}=ROWSxCOLUMNS.")
    example = None if given is None else complexes.number(given)
    arguments.scalars.add(name)
    if isinstance(example, Complex):
        buffer = arguments.add(name, example.real.dtype, (2,))
        return Complex(buffer.at(0), buffer.at(1), example.weak)
    kind = example.cases[0].kind if example else _declared_kind(source, name, bool(limit))
    buffer, is_index = arguments.add(name, kind.dtype, ()), bool(limit) and kind.dtype.is_integer
    if is_index:
        arguments.symbols[name] = max(-limit, int(kind.dtype.lowest)), min(limit, int(kind.dtype.highest))
        if isinstance(given, int | np.integer) and given:
            arguments.examples[name] = int(given)
    return Value((Case(buffer.at(), kind.weak, var(name) if is_index else None),))


def _is_array(source: NestSource, name: str) -> bool:
    for node in ast.walk(source.definition):
        match node:
            case ast.Subscript(ast.Name(found)) | ast.Attribute(ast.Name(found), "shape") if found == name:
                return True
    return False


def _declared_kind(source: NestSource, name: str, in_indices: bool) -> Kind:
    """The type of a scalar with no example: its annotation or default, else int if it is in indices, else float."""
    annotation, default = source.parameters[name].annotation, source.written_defaults.get(name)
    named = {"int": values.INT, "float": values.FLOAT, "bool": values.BOOL}
    if isinstance(annotation, ast.Name) and annotation.id in named:
        return named[annotation.id]
    if isinstance(annotation, ast.Attribute) and annotation.attr in {dtype.value for dtype in PORT_TYPES}:
        return Kind(DType(annotation.attr))
    if isinstance(default, ast.Constant) and type(default.value).__name__ in named:
        return named[type(default.value).__name__]
    return values.INT if in_indices else values.FLOAT


def helper_source(function: object, caller: NestSource) -> NestSource | None:
    """The source of a function that the user wrote. One of a file that is not run is given as its definition."""
    if isinstance(function, ast.FunctionDef):
        return NestSource(function, caller.file, caller.outer)
    return source_of(plain) if inspect.isfunction(plain := plain_function(function)) else None


def names_in_indices(source: NestSource, with_loops: bool = True, callers: tuple[str, ...] = ()) -> set[str]:
    """The names that reach a subscript, a shape or a loop's bound: directly, through scalars or through helpers."""
    nodes = [node for statement in source.definition.body for node in ast.walk(statement)]
    found = {name for node in nodes if isinstance(node, ast.Subscript) for name in _integer_names(node.slice)}
    found |= {name for node in nodes if with_loops and isinstance(node, ast.For) for name in _integer_names(node.iter)}
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if isinstance(call.func, ast.Attribute) and call.func.attr in _TAKE_EXTENTS:
            found.update(*map(_integer_names, call.args[:1] if call.func.attr == "full" else call.args))
        elif isinstance(call.func, ast.Name) and call.func.id not in callers and (helper := _helper(call.func, source)):
            passed = dict(zip(helper.parameters, call.args, strict=False)) | {x.arg: x.value for x in call.keywords}
            inner = names_in_indices(helper, with_loops, (*callers, call.func.id))
            found.update(*(_integer_names(node) for name, node in passed.items() if name in inner))
    flows = [
        (set(_integer_names(target)), set(_integer_names(node.value)))
        for node in nodes
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value is not None
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
        if not any(isinstance(part, ast.Subscript) for part in ast.walk(target))
    ]
    while more := set().union(*(sources for targets, sources in flows if targets & found)) - found:
        found |= more
    return found


def _helper(name: ast.Name, caller: NestSource) -> NestSource | None:
    try:
        return helper_source(caller.outer.get(name.id), caller)
    except TilewrightError:
        return None  # Its call is refused when it is translated.


def _integer_names(node: ast.AST) -> Iterator[str]:
    """The names in an expression, without those of quotients, which are floats."""
    if isinstance(node, ast.Name):
        yield node.id
    elif not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div)):
        for child in ast.iter_child_nodes(node):
            yield from _integer_names(child)
