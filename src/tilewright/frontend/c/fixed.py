"""A region as a function of arrays with fixed shapes, as the commands that write C++ need it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import islpy as isl
import numpy as np

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine
from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.core.dtypes import DType, Number, Shape, format_shape
from tilewright.core.scalar import Checked, Expr, Load
from tilewright.frontend.c.clang import DOCS, CFile, Unsupported, descendants, named, parts
from tilewright.frontend.c.extents import failing_sizes, reach, within_rows
from tilewright.frontend.c.importer import Translation, translate
from tilewright.frontend.c.regions import Region, assigned, marked_regions, whole_body
from tilewright.frontend.c.sized import local_extents, size_ranges
from tilewright.frontend.c.statements import MAX_LISTED
from tilewright.frontend.c.types import extent_value
from tilewright.frontend.c.typical import extents_of
from tilewright.frontend.c.variables import Need, Variable
from tilewright.tree import traversal
from tilewright.tree.nodes import Assign, Buffer, Function, Node, Require, sequence
from tilewright.tree.polyhedra import Space, axis_range, limited_effort

MAX_ELEMENTS = (1 << 31) - 1


@dataclass(frozen=True, slots=True)
class FixedNest:
    function: Function
    translation: Translation
    pins: Mapping[str, Number]
    """The scalars that have become constants."""
    shapes: Mapping[str, Shape]
    """The shape in which the caller has each array. That of a flattened array differs from its parameter's."""

    @property
    def results(self) -> set[str]:
        """The scalars that it gives and does not take."""
        read = traversal.read_buffers(self.function.body)
        scalars = {buffer.name for buffer in self.function.parameters if not buffer.shape}
        return (scalars & traversal.written_buffers(self.function.body)) - read


def region_of(source: CFile, name: str) -> Region:
    """The body of the named function, or else the one marked region, with the declarations that only it needs."""
    regions = [whole_body(source, name)] if name else marked_regions(source)
    if len(regions) != 1:
        remedy = f"Name a function as {source.path}:function, or mark one region with #pragma scop and #pragma endscop."
        raise TilewrightError(f"has {len(regions) or 'no'} marked regions", source.path, remedy, DOCS)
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
            return translate(region, pins, flat)
    except Unsupported as error:
        raise region.source.refusal(error) from None


def fixed_nest(
    region: Region, inputs: Mapping[str, Any], consts: Mapping[str, Any], given_shapes: Mapping[str, Shape]
) -> FixedNest:
    """An integer that sizes an array is frozen to its example. Others stay arguments, unless they are in `consts`."""
    values = {name: np.asarray(value) for name, value in {**inputs, **consts}.items()}
    for name in (name for name, value in values.items() if value.dtype.kind not in "biuf" or value.itemsize > 8):
        raise TilewrightError("is not a number or an array of numbers", f"input {name!r}")
    numbers = {name: value.item() for name, value in values.items() if not value.ndim}
    shapes = {**given_shapes, **{name: value.shape for name, value in values.items() if value.ndim}}
    pins = {name: number for name, number in numbers.items() if name in consts}
    first = _translated(region, pins)
    known = {*parameter_names(region), *first.updated}
    for name in (name for name in (*values, *shapes) if name not in known):
        raise TilewrightError(f"{region.name} has no variable {name!r}", region.origin, suggest(name, sorted(known)))
    for name in _sizing(first):
        shown = (shapes[x.name][axis] for x, axis in _sized_by(first, name) if len(shapes.get(x.name, ())) > axis)
        if (value := numbers.get(name, next(shown, None))) is not None:
            pins[name] = value
    _check_pins(first, pins)
    translation = _translated(region, pins)
    lengths = {x: math.prod(y.offset for y in translation.row_lengths(x)) for x in translation.touches}
    if flat := [x.text for x, n in lengths.items() if n > 1 and math.prod(shapes.get(x.name, (n,))) % n]:
        translation = _translated(region, pins, flat)
    try:
        with limited_effort("checking the subscripts"):
            nest = _bound(translation, pins, shapes)
    except Unsupported as error:
        raise region.source.refusal(error) from None
    used = {*pins, *(buffer.name for buffer in nest.function.parameters)}
    unused = (Buffer(name, DType.of(x.dtype), x.shape) for name, x in values.items() if name not in used)
    return replace(nest, function=replace(nest.function, parameters=(*nest.function.parameters, *unused)))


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


def _sized_by(translation: Translation, name: str) -> Iterator[tuple[Variable, int]]:
    """The axes whose extent is just this integer."""
    for array in translation.touches:
        for axis, text in enumerate(extents_of(translation, array)):
            if [extent_value(text, {name: n}) for n in (1, 2)] == [1, 2]:
                yield array, axis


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


def _shape(translation: Translation, array: Variable, pins: Mapping[str, Number], given: Shape | None) -> Shape:
    """The shape of an array's parameter, from the caller's, from its declaration, or from what the region touches."""
    known = {name: int(value) for name, value in pins.items() if math.isfinite(value)}
    declared, rows = (
        [extent_value(text, known) for text in extents_of(translation, array)],
        translation.row_lengths(array),
    )
    inner = [*(x.constant for x in rows), *declared[1:]]
    ends = reach(translation.touches[array], 0, {})
    if given is not None and not rows and len(declared) > 1 and len(given) == len(declared):
        inner = [own if own is not None else x for own, x in zip(inner, given[1:], strict=True)]
    row = math.prod(x or 0 for x in inner)
    count = math.prod(given) if given is not None else declared[0] and declared[0] * (1 if rows else row)
    if count is None and ends and not ends[1].terms:
        count = max(ends[1].offset + 1, 0) * row
    if count is None or None in inner:
        names = sorted({x for value in (*rows, *(ends or ())) for x in value.variables} - pins.keys())
        remedy = f"Give its sizes, as in --const {names[0]}=1000, " if names else ""
        remedy = f"{remedy}{'or pass' if remedy else 'Pass'} an example, or --shape {array.name}=ROWSxCOLUMNS."
        raise Unsupported(array.declaration, f"the shape of {array.text} is not known", remedy)
    shape = (count // row if row else 0, *(x or 0 for x in inner))
    if given is not None and len(declared) > 1 and tuple(given[1:]) != shape[1:]:
        what = f"{array.text} has rows of {format_shape(shape[1:])}, and is given the shape {format_shape(given)}"
        raise Unsupported(array.declaration, what, "Correct the shape or the sizes.")
    if not 0 <= math.prod(shape) <= MAX_ELEMENTS or min(shape) < 0:
        raise Unsupported(array.declaration, f"{array.text} is not within the limit of {MAX_ELEMENTS} elements")
    return shape


def _bound(translation: Translation, pins: Mapping[str, Number], given: Mapping[str, Shape]) -> FixedNest:
    notes, needs, shapes = translation.notes, list(translation.notes.needs), dict[str, Shape]()
    for array, touches in translation.touches.items():
        if translation.is_local(array):
            extents = local_extents(translation, array, {})
            if unknown := sorted({name for extent in extents for name in extent.variables}):
                raise Unsupported(
                    array.declaration, f"the shape of {array.text} is not known", f"Pass --const {unknown[0]}=N."
                )
            shapes[array.name] = tuple(extent.offset for extent in extents)
        else:
            shapes[array.name] = _shape(translation, array, pins, given.get(array.name))
        needs += [need for touch in touches for need in within_rows(touch, list(map(affine, shapes[array.name])))]
    names = traversal.free_variables(translation.body) & notes.scalars.keys()
    for variable in (notes.scalars[name] for name in sorted(names) if notes.scalars[name].factors):
        what = f"a bound or a subscript multiplies {' and '.join(variable.factors)}"
        raise Unsupported(translation.region.function, what, f"Pass --const {variable.factors[0]}=N.")
    symbols, tests = _valid_sizes(translation, needs, size_ranges(translation, names))
    body = traversal.rewrite(translation.body, functools.partial(_with_checks, shapes=shapes, translation=translation))
    outer = [array for array in translation.touches if not translation.is_local(array)]
    parameters = [*translation.scalars(body), *(Buffer(x.name, x.type.dtype, shapes[x.name]) for x in outer)]
    order = [x.get("name") for x in parts(translation.region.function)]
    parameters.sort(key=lambda x: order.index(x.name) if x.name in order else len(order))
    if not traversal.written_buffers(body) & {x.name for x in parameters}:
        raise Unsupported(
            translation.region.function, f"{translation.region.name} writes none of its arrays, and returns nothing"
        )
    function = translation.function(parameters, sequence(*tests, body), shapes)
    ports = {
        x.name: given.get(x.name, (math.prod(shapes[x.name]),) if translation.row_lengths(x) else shapes[x.name])
        for x in outer
    }
    return FixedNest(replace(function, symbols=symbols), translation, pins, ports)


def _valid_sizes(
    translation: Translation, needs: Sequence[Need], ranges: Mapping[str, tuple[int, int]]
) -> tuple[tuple[tuple[str, tuple[int, int]], ...], list[Require]]:
    """The range of each run-time integer in which the accesses are in bounds, and tests for what ranges cannot say."""
    narrowed, tests = dict(ranges), dict[Expr, Require]()
    for need in {(x.value, x.place): x for x in needs}.values():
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
