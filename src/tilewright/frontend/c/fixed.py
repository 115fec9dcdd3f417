"""A region as a function of arrays with fixed shapes, as the commands that write C++ need it."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import islpy as isl
import numpy as np

from tilewright.core import scalar
from tilewright.core.affine import Affine, var
from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.core.dtypes import DType, Number, Shape
from tilewright.core.scalar import Checked, Expr, Load
from tilewright.core.sizes import Dimension, is_fixed, size
from tilewright.frontend.c.clang import DOCS, CFile, Unsupported, descendants, named, parts
from tilewright.frontend.c.extents import failing_sizes, within_rows
from tilewright.frontend.c.importer import Translation, translate
from tilewright.frontend.c.regions import Region, assigned, marked_regions, only_function, whole_body
from tilewright.frontend.c.shapes import MAX_ELEMENTS, extents_for, sized_by
from tilewright.frontend.c.sized import local_extents, size_ranges, with_sizes
from tilewright.frontend.c.statements import MAX_LISTED
from tilewright.frontend.c.typical import extents_of
from tilewright.frontend.c.variables import Need
from tilewright.tree import traversal
from tilewright.tree.nodes import Assign, Buffer, Function, Node, Require, sequence
from tilewright.tree.polyhedra import Space, axis_range, limited_effort


@dataclass(frozen=True, slots=True)
class FixedNest:
    function: Function
    translation: Translation
    pins: Mapping[str, Number]
    """The scalars that have become constants."""
    shapes: Mapping[str, Shape]
    """The shape in which the caller has each array. That of a flattened array differs from its parameter's."""
    sizes: tuple[Dimension, ...]
    """The extents that a run reads from its arrays."""

    @property
    def results(self) -> set[str]:
        """The scalars that it gives and does not take."""
        read = traversal.read_buffers(self.function.body)
        scalars = {buffer.name for buffer in self.function.parameters if not buffer.shape}
        return (scalars & traversal.written_buffers(self.function.body)) - read


def region_of(source: CFile, name: str) -> Region:
    """The body of the named function, or else the one marked region, with the declarations that only it needs."""
    regions = ([] if name else marked_regions(source)) or [whole_body(source, name or only_function(source))]
    if len(regions) != 1:
        remedy = f"Name a function as {source.path}:function, or mark one region with #pragma scop and #pragma endscop."
        raise TilewrightError(f"has {len(regions)} marked regions", source.path, remedy, DOCS)
    (region,) = regions
    used = dict.fromkeys(named(node) for node in descendants(*region.statements) if node.get("kind") == "DeclRefExpr")
    own = [source.declarations[key] for key in used if key not in region.declared and _is_own(region, key)]
    return replace(region, statements=({"kind": "DeclStmt", "inner": own}, *region.statements))


def _is_own(region: Region, key: str) -> bool:
    """Whether the variable's declaration says all that there is to know of its value at the start of the region."""
    declaration = region.source.declarations.get(key, {})
    first = list(descendants(*parts(declaration)))
    if declaration.get("kind") != "VarDecl" or "*" in declaration["type"]["qualType"] or len(first) > 2 * MAX_LISTED:
        return False
    if any(node.get("kind") in ("DeclRefExpr", "StringLiteral") for node in first):
        return False
    if "const" in declaration["type"]["qualType"] and "init" in declaration:
        return True
    if "[" in declaration["type"].get("desugaredQualType", declaration["type"]["qualType"]):
        return not region.is_exposed(key) and not region.is_named_outside(key)
    is_result = key in assigned(*region.statements) and region.is_live_after(key)
    return not (region.is_exposed(key) or region.is_changed_outside(key) or is_result)


def parameter_names(region: Region) -> list[str]:
    """The names that `inputs` and `consts` may have."""
    nodes = [*parts(region.function), *(x.get("referencedDecl", {}) for x in descendants(*region.statements))]
    outer = (x for x in nodes if x.get("kind", "").endswith("VarDecl") and x["id"] not in region.declared)
    return list(dict.fromkeys(x["name"] for x in outer if "name" in x))


def _translated(region: Region, pins: Mapping[str, Number], flat: Sequence[str] = ()) -> Translation:
    try:
        with limited_effort("checking the subscripts"):
            translation = translate(region, pins, flat)
        for array in (array for array in translation.touches if array.type.is_table):
            remedy = "Declare it as an array of two axes, or use `tilewright optimize`."
            raise Unsupported(array.declaration, f"{array.text} holds pointers to rows", remedy)
        return translation
    except Unsupported as error:
        raise region.source.refusal(error) from None


def fixed_nest(
    region: Region,
    inputs: Mapping[str, Any],
    consts: Mapping[str, Any],
    given_shapes: Mapping[str, Shape],
    ranged: Mapping[str, Dimension] = MappingProxyType({}),
) -> FixedNest:
    """An integer that sizes an array is frozen to its example, unless it is `ranged`. Others stay arguments."""
    values = {name: np.asarray(value) for name, value in {**inputs, **consts}.items()}
    for name in (name for name, value in values.items() if value.dtype.kind not in "biuf" or value.itemsize > 8):
        raise TilewrightError("is not a number or an array of numbers", f"input {name!r}")
    numbers = {name: value.item() for name, value in values.items() if not value.ndim}
    shapes = {**given_shapes, **{name: value.shape for name, value in values.items() if value.ndim}}
    pins = {name: number for name, number in numbers.items() if name in consts}
    first = _translated(region, pins)
    known = {*parameter_names(region), *first.updated}
    for name in (name for name in (*values, *shapes, *ranged) if name not in known):
        raise TilewrightError(f"{region.name} has no variable {name!r}", region.origin, suggest(name, sorted(known)))
    for name in (name for name in _sizing(first) if name not in ranged):
        shown = (shapes[x.name][axis] for x, axis in sized_by(first, name) if len(shapes.get(x.name, ())) > axis)
        if (value := numbers.get(name, next(shown, None))) is not None:
            pins[name] = value
    _check_pins(first, {**pins, **{name: x.high for name, x in ranged.items()}})
    for name in ranged.keys() & pins.keys():
        raise TilewrightError(f"{name} is both a constant and a range", "--dim", "Keep one.")
    translation = _translated(region, pins)
    lengths = {x: math.prod(y.offset for y in translation.row_lengths(x)) for x in translation.touches}
    if flat := [x.text for x, n in lengths.items() if n > 1 and math.prod(shapes.get(x.name, (n,))) % n]:
        translation = _translated(region, pins, flat)
    try:
        with limited_effort("checking the subscripts"):
            nest = _bound(translation, pins, ranged, shapes)
    except Unsupported as error:
        raise region.source.refusal(error) from None
    used = {*pins, *(buffer.name for buffer in nest.function.parameters)}
    unused = [Buffer(name, DType.of(x.dtype), x.shape) for name, x in values.items() if name not in used]
    tests = [
        Require(
            scalar.apply("eq", x.at(), scalar.number(size(ranged[x.name]), x.dtype)),
            f"{x.name} must be the arrays' extent",
        )
        for x in unused
        if ranged.get(x.name) in nest.sizes and not x.shape
    ]
    parameters, body = (*nest.function.parameters, *unused), sequence(*tests, nest.function.body)
    return replace(nest, function=replace(nest.function, parameters=parameters, body=body))


def _sizing(translation: Translation) -> list[str]:
    """The integers on which the layout of an array depends."""
    scalars = translation.notes.scalars
    names = {x for array in translation.touches for length in translation.row_lengths(array) for x in length.variables}
    names |= {factor for variable in scalars.values() for factor in variable.factors}
    for array in translation.touches:
        words = " ".join(extents_of(translation, array)).translate(str.maketrans("+-*/()", "      ")).split()
        names |= set(words) & set(parameter_names(translation.region))
        if translation.is_local(array):
            names |= {
                x
                for length in local_extents(translation, array, {})
                for x in length.variables
                if not array.type.extents[0].isdigit()
            }
    return sorted(name for name in names if not (name in scalars and scalars[name].factors))


def _check_pins(translation: Translation, pins: Mapping[str, Number]) -> None:
    for key, variable in translation.notes.variables.items():
        value, dtype = pins.get(variable.text), variable.type.dtype
        if value is None or key in translation.region.declared:
            continue
        if variable.type.extents or key in translation.notes.changed:
            what = f"{variable.text} is an array, or is changed, so it cannot be a constant"
            raise TilewrightError(what, translation.region.origin, "Pass it as an input.")
        if not dtype.is_float and not (dtype.lowest <= value <= dtype.highest and value == int(value)):
            raise TilewrightError(
                f"{variable.text} is {variable.type.spelled}, which cannot hold {value}", translation.region.origin
            )


def _bound(
    translation: Translation, pins: Mapping[str, Number], ranged: Mapping[str, Dimension], given: Mapping[str, Shape]
) -> FixedNest:
    notes, needs = translation.notes, list(translation.notes.needs)
    extents = {x: extents_for(translation, x, pins, ranged, given.get(x.name)) for x in translation.touches}
    outer = [array for array in translation.touches if not translation.is_local(array)]
    sizes = {name: x for name, x in ranged.items() if any(var(name) in extents[array] for array in outer)}
    for array, own in extents.items():
        needs += [need for touch in translation.touches[array] for need in within_rows(touch, own)]
        for name in (name for extent in own for name in extent.variables - sizes.keys()):
            raise Unsupported(array.declaration, f"{name} is the extent of no parameter", f"Pass --const {name}=N.")
    values = {name: var(dimension) for name, dimension in sizes.items()}
    shapes = {array.name: tuple(size(x.substitute(values)) for x in own) for array, own in extents.items()}
    names = traversal.free_variables(translation.body) & notes.scalars.keys()
    for variable in (notes.scalars[name] for name in sorted(names) if notes.scalars[name].factors):
        what = f"a bound or a subscript multiplies {' and '.join(variable.factors)}"
        raise Unsupported(translation.region.function, what, f"Pass --const {variable.factors[0]}=N.")
    ranges = size_ranges(translation, names)
    for name, dimension in ranged.items():
        low, high = ranges.get(name, (0, MAX_ELEMENTS))
        if not low <= dimension.low <= dimension.high <= high:
            raise Unsupported(translation.region.function, f"the range of {name} passes the limit of {low} to {high}")
    ranges |= {name: (x.low, x.high) for name, x in ranged.items() if name in names or name in sizes}
    symbols, tests = _valid_sizes(translation, needs, ranges)
    for name in (name for name, limits in symbols if name in sizes and limits != ranges[name]):
        low, high = dict(symbols)[name]
        what = f"the subscripts are in bounds only for {name} from {low} to {high}"
        raise Unsupported(translation.region.function, what, f"Pass --dim {name}={low}..{high}.")
    body = traversal.rewrite(translation.body, functools.partial(_with_checks, shapes=shapes, translation=translation))
    body = with_sizes(sequence(*tests, body), sizes)
    parameters = [*translation.scalars(body), *(Buffer(x.name, x.type.dtype, shapes[x.name]) for x in outer)]
    order = [x.get("name") for x in parts(translation.region.function)]
    parameters.sort(key=lambda x: order.index(x.name) if x.name in order else len(order))
    if not traversal.written_buffers(body) & {x.name for x in parameters}:
        raise Unsupported(
            translation.region.function, f"{translation.region.name} writes none of its arrays, and returns nothing"
        )
    function = translation.function(parameters, body, shapes)
    ports = {
        x.name: given.get(x.name, (math.prod(shapes[x.name]),) if translation.row_lengths(x) else shapes[x.name])
        for x in outer
        if is_fixed(shapes[x.name])
    }
    symbols = tuple((sizes.get(name, name), limits) for name, limits in symbols)
    return FixedNest(replace(function, symbols=symbols), translation, pins, ports, tuple(sizes.values()))


def _valid_sizes(
    translation: Translation, needs: Sequence[Need], ranges: Mapping[str, tuple[int, int]]
) -> tuple[tuple[tuple[str, tuple[int, int]], ...], list[Require]]:
    """The range of each run-time integer in which the accesses are in bounds, and tests for what ranges cannot say."""
    narrowed, tests = dict(ranges), dict[Expr, Require]()
    for need in dict.fromkeys(needs):
        if (found := failing_sizes(need, narrowed)) is None:
            continue
        space, fails = found
        outside, runs = Space(space.symbols), space.points().params()
        if runs.is_subset(fails):
            raise Unsupported(need.node, need.what, "Correct the loop's bounds, or the sizes.")
        valid = (outside.context() - fails).coalesce()
        box = isl.Set.from_params(valid).move_dims(isl.dim_type.set, 0, isl.dim_type.param, 0, len(space.symbols))
        narrowed |= {name: axis_range(box, axis) for axis, (name, _) in enumerate(space.symbols) if name in ranges}
        allowed = Space(tuple((name, narrowed.get(name, limits)) for name, limits in space.symbols)).context()
        if not allowed.is_subset(valid) and dict(space.symbols).keys() <= ranges.keys():
            condition = outside.guard(isl.Set.from_params(valid.gist(allowed)))
            origin = translation.notes.store(Load("", (), DType.BOOL), condition, need.node).origin
            tests.setdefault(condition, Require(condition, f"with these arguments, {need.what}", origin))
    return tuple(narrowed.items()), list(tests.values())


def _with_checks(node: Node, shapes: Mapping[str, Shape], translation: Translation) -> Node:
    """A subscript that is not affine is tested when it is used."""
    origin = node.origin[0] if isinstance(node, Assign) else translation.region.origin

    def checked(part: Expr) -> Expr:
        if not isinstance(part, Load) or not scalar.children(part):
            return part
        message, indices = f"a subscript of {part.buffer} is out of bounds", list[Affine | Expr]()
        for index, extent in zip(part.indices, shapes[part.buffer], strict=True):
            if isinstance(index, Expr):
                index = Checked((index >= 0) & (index < extent), index, index.dtype, message, origin)
            indices.append(index)
        return replace(part, indices=tuple(indices))

    return traversal.map_own_expressions(node, lambda expr: scalar.rewrite(expr, checked))
