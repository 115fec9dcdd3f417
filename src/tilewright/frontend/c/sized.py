"""A region as a function of its run-time sizes, with what the code around it must pass and test."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import islpy as isl

from tilewright.codegen.c_entry import CallSite, Reach
from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, maximum, var
from tilewright.core.dtypes import Shape
from tilewright.core.intervals import Ranges, interval
from tilewright.core.scalar import Const, Expr, Holds, Position
from tilewright.core.sizes import Dimension, size
from tilewright.frontend.c.assumptions import assumptions, check_directives
from tilewright.frontend.c.clang import Unsupported
from tilewright.frontend.c.extents import failing_sizes, reach, sizes_reaching, within_rows
from tilewright.frontend.c.importer import Translation, translate
from tilewright.frontend.c.regions import Region
from tilewright.frontend.c.typical import lengthens, typical_sizes
from tilewright.frontend.c.variables import LONG_SIZE, Need, Variable
from tilewright.tree import traversal
from tilewright.tree.nodes import Buffer, Function, Loop, Node, Tile
from tilewright.tree.polyhedra import Space
from tilewright.tree.regions import ranges_inside

_LONGEST = (1 << 31) - 1
_SMALLEST_LIMIT = 1 << 10


def sized_nest(region: Region, typical: Mapping[str, int]) -> tuple[Function, CallSite]:
    """Raises `Unsupported` for a region that must stay as it is."""
    region.check_shape()
    check_directives(region)
    translation = translate(region, None)
    if not any(isinstance(node, Tile) for node in traversal.walk(translation.body)):
        where = {"range": {"begin": {"line": region.line}}}
        raise translation.notes.uncounted or Unsupported(where, "it has no loop with an effect")
    return _Binder(translation, typical).bound()


def with_sizes(body: Node, sizes: Mapping[str, Dimension]) -> Node:
    """The tree with run-time sizes in place of these integers, in its indices and in its values."""
    body = traversal.substitute(body, {name: var(x) for name, x in sizes.items()})
    return traversal.map_loads(body, lambda x: Position(var(sizes[x.buffer]), x.dtype) if x.buffer in sizes else x)


def size_ranges(translation: Translation, names: set[str]) -> dict[str, tuple[int, int]]:
    """The widest ranges at which the loops' 32 bits hold every index, with room for skews."""
    nodes = list(_in_loops(translation))
    depth = max((len(loops) for loops, _ in nodes), default=0)
    most = _LONGEST >> (0, 0, 3, 6)[min(depth, 3)]
    every = {loop for loops, _ in nodes for loop in loops}
    counts = {
        x
        for x in names
        if translation.notes.scalars[x].type.dtype.kind == "u" or any(lengthens(x, loop) > 0 for loop in every)
    }
    counts |= {
        x for array in translation.touches for length in translation.row_lengths(array) for x in length.variables
    }
    limit = (most + 1) // 2
    while limit >= _SMALLEST_LIMIT:
        ranges = {name: (0 if name in counts else -limit, limit) for name in sorted(names)}
        if all(max(map(abs, interval(x, ranges_inside(loops, ranges)))) <= 2 * most - limit for loops, x in nodes):
            return ranges
        limit //= 2
    raise Unsupported(translation.region.function, "a bound or a subscript can pass the limit of 32 bits")


def _in_loops(translation: Translation) -> Iterator[tuple[tuple[Loop, ...], Affine]]:
    """Each bound, subscript and condition of the tree, with the loops around it."""
    pending: list[tuple[tuple[Loop, ...], Node]] = [((), translation.body)]
    while pending:
        loops, node = pending.pop()
        if isinstance(node, Tile):
            loops += node.loops
            yield from ((loops, bound) for loop in node.loops for bound in (loop.start, loop.stop))
        yield from ((loops, x) for expr in traversal.expressions(node) for x in scalar.indices_of(expr))
        pending += [(loops, child) for child in traversal.children(node)]


class _Binder:
    def __init__(self, translation: Translation, given: Mapping[str, int]) -> None:
        self.translation, self.notes, self.region = translation, translation.notes, translation.region
        indices = [x for array in translation.touches for x in translation.row_lengths(array)]
        indices += [need.value for need in self.notes.needs]
        places = {x.place for x in self.notes.needs} | {x.place for x in self.notes.touches}
        indices += [x for place in places for loop in place.loops for x in (loop.start, loop.stop)]
        indices += [x for place in places for guard in place.guards for x in scalar.indices_of(guard)]
        indices += [x for touch in self.notes.touches for x in touch.indices if isinstance(x, Affine)]
        names = traversal.free_variables(translation.body).union(*(x.variables for x in indices))
        names &= self.notes.scalars.keys()
        self.ranges: dict[str, tuple[int, int]] = size_ranges(translation, names)
        self.typical = typical_sizes(translation, names, given)
        pitches = {
            x for array in translation.touches for length in translation.row_lengths(array) for x in length.variables
        }
        self.typical |= {x: max(self.typical.values()) for x in pitches if self.typical[x] == 1}
        self.sizes: dict[str, Dimension] = {}
        self.texts: dict[str, str] = {}
        self.assumed = assumptions(translation)
        for name, (low, high) in list(self.ranges.items()):
            variable = self.notes.scalars[name]
            factors = " * ".join(self.notes.scalars[x].text for x in variable.factors)
            self._add_size(name, low, high, self.typical[name], variable.text or f"(long long){factors}")
        self._rows: dict[str, str] = {}
        self._conditions: list[Expr] = []

    def _add_size(self, name: str, low: int, high: int, typical: int, text: str) -> None:
        self.sizes[name] = Dimension(name, low, high, min(typical, high))
        self.ranges[name], self.typical[name], self.texts[self.sizes[name]] = (low, high), typical, text

    def _sized(self, value: Affine) -> Affine:
        return value.substitute({name: var(dimension) for name, dimension in self.sizes.items()})

    def _typical_length(self, array: Variable, axis: int) -> int:
        ends = reach(self.translation.touches[array], axis, self.ranges)
        return max(int(ends[1].evaluate(self.typical)) + 1, 1) if ends else LONG_SIZE**2

    def _inner_extents(self, array: Variable) -> list[Affine]:
        """The length of a row is passed at run time, unless it is short."""
        extents = list(self.translation.row_lengths(array))
        for axis, text in enumerate(array.type.extents[1:], 1):
            row = array.text + "[0]" * axis
            measured = f"TW_LENGTH({row})"
            if text.isdigit() and int(text) < LONG_SIZE:
                self.assumed.append(f"{measured} == {text}")
                extents.append(affine(int(text)))
                continue
            if text.isdigit() or text not in self._rows:
                self._rows[text] = self.notes.fresh(f"{array.name}_extent{axis}")
                length = int(text) if text.isdigit() else self._typical_length(array, axis)
                self._add_size(self._rows[text], 1, _LONGEST, length, measured)
            else:
                self.assumed.append(f"{measured} == {self.texts[self.sizes[self._rows[text]]]}")
            extents.append(var(self._rows[text]))
        return extents

    def _table(self, array: Variable) -> tuple[Buffer, Reach]:
        """An array of pointers to rows. The test at entry reads them, which it may only where the region does."""
        touches = self.translation.touches[array]
        rows, columns = (reach(touches, axis, self.ranges) for axis in (0, 1))
        if not rows or not columns:
            node = next(x.node for x in touches if not all(isinstance(index, Affine) for index in x.indices))
            raise Unsupported(node, f"a subscript of {array.text} is not affine, so its rows may overlap")
        space, sizes = sizes_reaching(touches, rows, self.ranges)
        if sizes.is_empty():
            raise Unsupported(touches[0].node, f"it is not certain which rows of {array.text} exist")
        self._conditions += self._tests(space.guard(isl.Set.from_params(sizes.gist(space.context()))))
        names = (self.notes.fresh(f"{array.name}_{axis}") for axis in ("rows", "columns"))
        shape = tuple(size(Dimension(x, 0, _LONGEST, self._typical_length(array, n))) for n, x in enumerate(names))
        first, stop, left, right = map(self._sized, (rows[0], rows[1] + 1, columns[0], columns[1] + 1))
        is_written = any(touch.is_write for touch in touches)
        return Buffer(array.name, array.type.dtype, shape), Reach(array.name, first, stop, is_written, (left, right))

    def bound(self) -> tuple[Function, CallSite]:
        translation, needs = self.translation, list(self.notes.needs)
        arrays, shapes, reaches = list[Buffer](), dict[str, Shape](), dict[Variable, Reach | None]()
        for array, touches in translation.touches.items():
            if array.type.is_table:
                table, reaches[array] = self._table(array)
                arrays.append(table)
                continue
            if translation.is_local(array):
                extents = local_extents(translation, array, self.ranges)
                shapes[array.name], inner = tuple(size(self._sized(x)) for x in extents), extents[1:]
            else:
                inner = self._inner_extents(array)
                rows = Dimension(self.notes.fresh(f"{array.name}_rows"), 0, _LONGEST, self._typical_length(array, 0))
                arrays.append(
                    Buffer(array.name, array.type.dtype, (size(rows), *(size(self._sized(x)) for x in inner)))
                )
                ends, is_written = reach(touches, 0, self.ranges), any(touch.is_write for touch in touches)
                reaches[array] = ends and Reach(array.name, self._sized(ends[0]), self._sized(ends[1] + 1), is_written)
            needs += [need for touch in touches for need in within_rows(touch, [None, *inner])]
        body = with_sizes(translation.body, self.sizes)
        scalars, written = translation.scalars(body), traversal.written_buffers(body)
        function = translation.function([*scalars, *arrays], body, shapes)
        function = replace(function, symbols=tuple((x, (x.low, x.high)) for x in traversal.size_symbols(body)))
        variables = {**self.notes.scalars, **translation.updated, **{x.name: x for x in reaches}}
        for buffer in (x for x in function.parameters if x != translation.result):
            variable, is_pointer = variables[buffer.name], not buffer.shape and buffer.name in written
            if is_pointer and variable.declaration.get("storageClass") == "register":
                raise Unsupported(variable.declaration, f"{variable.text} is a register variable", "Remove `register`.")
            prefix = "&" if is_pointer else "(const void*)" if variable.type.is_table else ""
            self.texts[buffer.name] = prefix + variable.text
        types = {name: variable.type.spelled for name, variable in variables.items()}
        checked = [*filter(None, reaches.values()), *self._exposed_scalars()]
        self._check_unbounded(reaches)
        met = (test for need in dict.fromkeys(needs) for test in self._met(need))
        conditions = tuple(x for x in dict.fromkeys((*met, *self._conditions)) if not isinstance(x, Const))
        result = translation.result.name if translation.result else ""
        returns = not self.region.is_marked and self.region.statements[-1]["kind"] == "ReturnStmt"
        sizes = tuple(self.sizes.values())
        return function, CallSite(
            sizes, self.texts, types, tuple(self.assumed), conditions, tuple(checked), returns, result
        )

    def _exposed_scalars(self) -> Iterator[Reach]:
        """A pointer may lead to a global scalar, or to one whose address has been taken."""
        for key, variable in self.notes.variables.items():
            if not variable.type.extents and key not in self.region.declared and self.region.is_exposed(key):
                name = self.notes.fresh(f"{variable.name}_address")
                self.texts[name] = f"&{variable.text}"
                yield Reach(name, affine(0), affine(variable.type.dtype.size), key in self.notes.changed)

    def _check_unbounded(self, reaches: Mapping[Variable, Reach | None]) -> None:
        """Where a subscript depends on data, only C's own rules can show that two arrays do not overlap."""
        touches, region = self.translation.touches, self.region
        written = {x for x in reaches if any(touch.is_write for touch in touches[x])}
        exposed = [
            x
            for key, x in self.notes.variables.items()
            if not x.type.extents and key not in region.declared and region.is_exposed(key)
        ]
        written |= {x for x in exposed if x.declaration["id"] in self.notes.changed}

        def is_own(x: Variable) -> bool:
            is_given = x.declaration["kind"] == "ParmVarDecl" and not region.is_changed_outside(x.declaration["id"])
            return is_given or not x.type.is_pointer

        for a, b in itertools.product([x for x in reaches if reaches[x] is None], [*reaches, *exposed]):
            first, second = a.type.dtype, b.type.dtype
            differ = (first.size, first.is_float) != (second.size, second.is_float) and 1 not in (
                first.size,
                second.size,
            )
            restricted = (a.type.is_restrict or b.type.is_restrict) and is_own(a) and is_own(b)
            if (
                a is not b
                and {a, b} & written
                and (a.type.is_pointer or b.type.is_pointer or b.type.is_table)
                and not (differ or restricted)
            ):
                node = next(x.node for x in touches[a] if not isinstance(x.indices[0], Affine))
                what = f"a subscript of {a.text} is not affine, so an overlap with {b.text} cannot be ruled out"
                raise Unsupported(
                    node, what, f"Add `restrict` to the parameter {(a if a.type.is_pointer else b).text!r}."
                )

    def _met(self, need: Need) -> list[Expr]:
        """The conditions on the sizes under which a need is met wherever its place runs."""
        if (found := failing_sizes(need, self.ranges)) is None:
            return []
        space, fails = found
        runs = space.points().params().coalesce()
        condition = Space(space.symbols).guard(isl.Set.from_params((runs - fails).gist(runs)))
        if isinstance(condition, Const):
            raise Unsupported(need.node, f"{need.what}, whatever the sizes")
        return self._tests(condition)

    def _tests(self, condition: Expr) -> list[Expr]:
        condition = scalar.map_indices(condition, self._sized)
        return list(map(scalar.holds, condition.constraints)) if isinstance(condition, Holds) else [condition]


def local_extents(translation: Translation, array: Variable, ranges: Ranges) -> list[Affine]:
    """An array of variable length gets as much as the region touches of it."""
    lengths = translation.row_lengths(array)
    if not lengths and all(text.isdigit() for text in array.type.extents):
        return [affine(int(text)) for text in array.type.extents]
    extents = []
    for axis in range(len(array.type.extents)):
        if (ends := reach(translation.touches[array], axis, ranges)) is None:
            what = f"a subscript of the variable-length array {array.text} is not affine"
            raise Unsupported(array.declaration, what, "Declare it before the region.")
        extents.append(maximum(ends[1] + 1, 1))
    return [*extents, *lengths]
