"""Prints scalar expressions as C++, or as vector code inside a loop that is bound to lanes.

Whatever has no vector form is computed lane by lane, so every expression can be printed in a vector loop.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from tilewright.codegen.dialect import CPP, Dialect
from tilewright.codegen.spelling import cpp_type, index_text
from tilewright.codegen.vectors import Lanes, stride
from tilewright.core import scalar
from tilewright.core.affine import Affine, Atom, linear
from tilewright.core.dtypes import DType
from tilewright.core.functions import FUNCTIONS
from tilewright.core.intervals import Ranges, interval, simplify
from tilewright.core.scalar import Apply, Cast, Checked, Const, Expr, Holds, Load, Position, Select
from tilewright.core.sizes import surely
from tilewright.tree.nodes import Buffer

ATOM, UNARY, PRODUCT, SUM, COMPARISON, CHOICE = range(6)
"""How loosely a piece of code binds. Logic and bit operators count as comparisons, so they get parentheses."""

_LOOSENESS = {"*": PRODUCT, "/": PRODUCT, "+": SUM, "-": SUM}
_STORED_AS_BITS = {DType.F16: "half", DType.BF16: "bfloat16"}
"""The floats that C++ lacks, by their names in the compute library."""


@dataclass(frozen=True, slots=True)
class Code:
    text: str
    is_vector: bool = False
    looseness: int = ATOM

    def within(self, looseness: int) -> str:
        return self.text if self.looseness <= looseness else f"({self.text})"


@dataclass(frozen=True, slots=True)
class Context:
    """What is known at a point in a function."""

    name: Callable[[str], str]
    headers: set[str]
    """Collects the library headers that the printed code needs."""
    buffers: Mapping[str, Buffer]
    ranges: Ranges
    read_only: frozenset[str] = frozenset()
    handles: bool = False
    """Whether buffers are flat `tw::Tensor`s, as in the entry function."""
    vector_arrays: Mapping[str, tuple[Lanes, bool]] = field(default_factory=dict)
    scalar_lanes: frozenset[str] = frozenset()
    """The arrays of vectors whose lanes are each in a scalar register."""
    guards: tuple[Expr, ...] = ()
    """The conditions of the scopes around this point. They do not narrow `ranges`."""
    lanes: Lanes | None = None
    named_count: str = ""
    """The variable that holds the number of lanes in use, if one does."""
    named: Mapping[Expr, Code] = field(default_factory=dict)
    """Subexpressions that are already in variables."""
    named_indices: Mapping[Atom, str] = field(default_factory=dict)
    named_settings: Mapping[tuple[str, Expr], str] = field(default_factory=dict)
    """Constant arguments that have a name, by what they are to their function and by their value."""

    named_widths: Mapping[Affine, str] = field(default_factory=dict)
    """In a tile whose versions have vectors of several widths: the width that goes with a count of lanes."""
    dialect: Dialect = CPP

    def under(self, guard: Expr | None) -> Context:
        return self if guard is None else replace(self, guards=(*self.guards, guard))

    def width(self, lanes: Lanes | None = None) -> str:
        lanes = lanes or self.lanes
        assert lanes
        return self.named_widths.get(lanes.count) or str(lanes.width)

    @property
    def is_partial(self) -> bool:
        """Whether this is vector code that may leave some lanes unused."""
        if self.lanes is None or self.lanes.full:
            return False
        return self.lanes.count not in self.named_widths or self.width() != self.index(self.lanes.count)

    def index(self, index: Affine) -> str:
        return index_text(index, self.ranges, self.name, self.named_indices, self.dialect.library)

    def varies(self, expr: Expr) -> bool:
        return self.lanes is not None and self.lanes.name in scalar.variables(expr)

    def count(self) -> str:
        """The last argument of a vector function that may touch only some lanes."""
        return f", {self.named_count or self.index(self.lanes.count)}" if self.lanes and self.is_partial else ""


def element(load: Load, context: Context) -> str:
    """One element, as an lvalue."""
    indices = load.indices
    if context.handles:
        indices = (context.buffers[load.buffer].stored.address(indices),)
    parts = (context.index(i) if isinstance(i, Affine) else expression(i, context).text for i in indices)
    return context.name(load.buffer) + "".join(f"[{part}]" for part in parts)


def first_lane(load: Load, context: Context) -> str:
    """The element of lane 0, or the whole vector of an array of vectors."""
    assert context.lanes
    zero = {context.lanes.name: Affine()}
    first = scalar.map_indices(load, lambda index: simplify(index.substitute(zero), context.ranges))
    assert isinstance(first, Load)
    if load.buffer in context.vector_arrays:
        first = replace(first, indices=first.indices[:-1])
    return element(first, replace(context, lanes=None))


def as_vector(code: Code, dtype: DType, context: Context) -> Code:
    assert context.lanes
    return code if code.is_vector else Code(context.dialect.vector("splat", dtype, context.width(), code.text), True)


def expression(expr: Expr, context: Context) -> Code:
    if context.named and expr in context.named:
        return context.named[expr]
    if isinstance(expr, Checked):
        return expression(expr.value, context)  # Its statement makes the check first.
    if context.lanes and not context.varies(expr):
        return expression(expr, replace(context, lanes=None))
    if context.lanes and not _has_vector_form(expr, context):
        return _lane_by_lane(expr, context)
    match expr:
        case Const():
            text = context.dialect.literal(expr)
            return Code(text, looseness=UNARY if text.startswith("-") else ATOM)
        case Load():
            return _vector_load(expr, context) if context.lanes else Code(element(expr, context))
        case Position(index, dtype):
            return Code(context.dialect.cast(dtype, context.index(index)))
        case Holds(constraints):
            tests = (
                _constraint(c, context, -c in constraints)
                for n, c in enumerate(constraints)
                if -c not in constraints[:n]
            )
            return Code(" && ".join(tests), looseness=COMPARISON)
        case Apply("protects", (condition,)):
            return expression(condition, context)
        case Apply():
            return _apply(expr, context)
        case Cast():
            return _cast(expr, context)
        case Select():
            return _select(expr, context)
    raise TypeError(f"cannot print {expr!r}")


def _has_vector_form(expr: Expr, context: Context) -> bool:
    assert context.lanes
    match expr:
        case Load():
            contiguous = stride(expr, context.buffers[expr.buffer], context.lanes.name) == 1
            return expr.buffer in context.vector_arrays or (contiguous and expr.dtype is not DType.BOOL)
        case Apply():
            return context.dialect.has_vector_form(expr)
        case Cast(value, dtype):
            return (value.dtype, dtype) != (DType.F64, DType.F16)
        case Select(condition):
            # A guard on the lane's own subscript protects loads that the other lanes must not make.
            guards = any(map(context.varies, scalar.guards_in(condition)))
            return not guards and expr.dtype is not DType.BOOL
    return False


def _lane_by_lane(expr: Expr, context: Context) -> Code:
    assert context.lanes
    lane = context.name(context.lanes.name)

    def element(vector: str, dtype: DType) -> Code:
        # A lane of a mask is -1 where it is true, which must not be converted as a number.
        return Code(context.dialect.cast(dtype, f"{vector}[{lane}]") if dtype is DType.BOOL else f"{vector}[{lane}]")

    known = {x: element(code.within(ATOM), x.dtype) if code.is_vector else code for x, code in context.named.items()}
    for load in scalar.loads(expr):
        if load.buffer in context.vector_arrays:
            known[load] = element(first_lane(load, context), load.dtype)
    inner = expression(expr, replace(context, lanes=None, named=known))
    value = f"{inner.within(ATOM)} ? -1 : 0" if expr.dtype is DType.BOOL else inner.text
    result = DType.I32 if expr.dtype is DType.BOOL else expr.dtype
    return Code(context.dialect.gather(result, context.width(), lane, value, context.count()), True)


def _vector_load(load: Load, context: Context) -> Code:
    assert context.lanes
    first = first_lane(load, context)
    if load.buffer in context.vector_arrays:
        return Code(f"{first}.joined()" if load.buffer in context.scalar_lanes else first, True)
    count = "" if _reads_padding(load, context) else context.count()
    return Code(context.dialect.vector("load", load.dtype, context.width(), first + count), True)


def _reads_padding(load: Load, context: Context) -> bool:
    """Whether a whole vector stays within the row of an array that nothing writes, as for packed weights."""
    assert context.lanes
    last = load.indices[-1]
    if load.buffer not in context.read_only or not isinstance(last, Affine):
        return False
    reach = interval(last, {**context.ranges, context.lanes.name: (0, context.lanes.width - 1)})[1]
    return surely(reach < context.buffers[load.buffer].shape[-1])


def _constraint(constraint: Affine, context: Context, equality: bool) -> str:
    above = linear(term for term in constraint.terms if term[1] > 0)
    below = above - constraint
    if above.terms or equality:
        return f"{context.index(above)} {'==' if equality else '>='} {context.index(below)}"
    return f"{context.index(below - below.offset)} < {1 - below.offset}"


def _apply(expr: Apply, context: Context) -> Code:
    function, dtype = FUNCTIONS[expr.function], expr.args[0].dtype
    match expr:
        case Apply("add", (first, Const(value))) if dtype.lowest < value < 0:
            return _apply(replace(expr, function="sub", args=(first, Const(-value, dtype))), context)
    args = [
        Code(name) if (name := context.named_settings.get((role, arg))) else expression(arg, context)
        for role, arg in zip(function.settings or itertools.repeat(""), expr.args, strict=False)
    ]
    is_vector = any(arg.is_vector for arg in args)
    context.headers.add(function.header)
    if is_vector and dtype is DType.BOOL:
        args.sort(key=lambda arg: not arg.is_vector)
        if expr.function == "not":
            return Code(f"~{args[0].within(ATOM)}", True, UNARY)
        return Code(f"tw::{'both' if expr.function == 'and' else 'either'}({args[0].text}, {args[1].text})", True)
    if not (symbol := context.dialect.symbol(expr)):
        if is_vector and not context.dialect.mixes_scalars(expr.function):
            args = [as_vector(arg, dtype, context) for arg in args]
        elif is_vector and expr.function == "requantize":
            args[0] = as_vector(args[0], dtype, context)
        return Code(context.dialect.function(expr, [arg.text for arg in args], is_vector), is_vector)
    if len(args) == 1:
        code = Code(symbol + args[0].within(ATOM), is_vector, UNARY)
    else:
        looseness = _LOOSENESS.get(symbol, COMPARISON)
        bitwise = symbol in ("&", "|", "^", ">>", "<<", "%")
        left = args[0].within(UNARY if bitwise else min(looseness, SUM))
        if function.predicate and is_vector and dtype is DType.F32 and context.dialect is CPP:
            left = f"tw::compared({as_vector(args[0], dtype, context).text})"
        code = Code(f"{left} {symbol} {args[1].within(UNARY if bitwise else looseness - 1)}", is_vector, looseness)
    # C++ computes narrow scalars as int.
    promoted = not is_vector and expr.dtype.is_integer and expr.dtype.size < 4
    return Code(context.dialect.cast(expr.dtype, code.text)) if promoted else code


def _cast(expr: Cast, context: Context) -> Code:
    source, target, value = expr.value.dtype, expr.dtype, expression(expr.value, context)
    if source in _STORED_AS_BITS:
        context.headers.add(f"{_STORED_AS_BITS[source]}.h")
        source, value = DType.F32, Code(f"tw::from_{_STORED_AS_BITS[source]}({value.text})", value.is_vector)
    if target in _STORED_AS_BITS:
        context.headers.add(f"{_STORED_AS_BITS[target]}.h")
        # As in NumPy, only a double becomes a float16 without first becoming a float.
        if source is not DType.F32 and (source, target) != (DType.F64, DType.F16):
            value = _cast(Cast(expr.value, DType.F32), context)
        return Code(f"tw::to_{_STORED_AS_BITS[target]}({value.text})", value.is_vector)
    if source is target:
        return value
    if target is DType.BOOL:
        return Code(f"{value.within(SUM)} != {context.dialect.literal(Const(0, source))}", value.is_vector, COMPARISON)
    width = context.width() if value.is_vector else ""
    if source.is_float and target.is_integer:
        return Code(context.dialect.convert("truncate", target, width, value.text), value.is_vector)
    if not value.is_vector:
        return Code(context.dialect.cast(target, value.text))
    widens = source.is_integer and target.is_integer and source.size < target.size and context.dialect is CPP
    is_loaded = widens and value.text.startswith("tw::load<")
    if is_loaded and isinstance(load := expr.value, Load) and (not context.count() or _reads_padding(load, context)):
        return Code(f"tw::load_as<{cpp_type(target)}, {width}>({first_lane(load, context)})", True)
    lanes = f"-{value.within(ATOM)}" if source is DType.BOOL else value.text
    return Code(context.dialect.convert("convert", target, width, lanes), True)


def _select(expr: Select, context: Context) -> Code:
    condition, *sides = (expression(part, context) for part in (expr.condition, expr.then, expr.otherwise))
    is_vector = condition.is_vector or any(side.is_vector for side in sides)
    then, otherwise = (as_vector(side, expr.dtype, context) for side in sides) if is_vector else sides
    if condition.is_vector:
        return Code(f"{context.dialect.library}select({condition.text}, {then.text}, {otherwise.text})", True)
    return Code(f"{condition.within(COMPARISON)} ? {then.within(COMPARISON)} : {otherwise.text}", is_vector, CHOICE)
