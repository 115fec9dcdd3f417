"""Assignments to variables, elements, slices and masks, and the branches that choose between arrays."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilewright.core import scalar
from tilewright.core.affine import affine
from tilewright.core.scalar import Const, Expr, apply
from tilewright.frontend.nest import array_calls, array_makers, library, reductions, storage, values, variables
from tilewright.frontend.nest.arithmetic import as_number, as_real, has_arrays
from tilewright.frontend.nest.arrays import Array
from tilewright.frontend.nest.broadcasting import broadcast_onto, same_extent
from tilewright.frontend.nest.expressions import Evaluator, Undecided, stored_names
from tilewright.frontend.nest.subscripts import subscript
from tilewright.frontend.nest.values import Refusal
from tilewright.frontend.nest.variables import Meaning, Static
from tilewright.tree.blocks import exits, outline
from tilewright.tree.nodes import Assign, Block, Leave, Node, Scope, Tile
from tilewright.tree.traversal import written_buffers


def mentioned(nodes: Iterable[ast.AST]) -> set[str]:
    return {part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)}


class Assigner(Evaluator):
    def branch(
        self, condition: Expr, then: Callable[[], object], otherwise: Callable[[], object], is_apart: bool = False
    ) -> None:
        """With `is_apart`, the loops on each side are scheduled by themselves, so that none tests the condition."""
        if isinstance(condition, Const):
            (then if condition.value else otherwise)()
            return
        condition, before = self.tested(condition), self.state
        sides, states = [], []
        for guard, write in ((condition, then), (values.negation(condition), otherwise)):
            self.state = dict(before)
            sides.append(self.collect(write, guard))
            states.append(self.state)
        self.state = variables.join(*states)
        is_data = bool(scalar.loads(condition))
        if is_data and (is_apart or self.arguments.is_open):
            sides = list(map(_apart, sides))
        self._emit_sides(condition, sides, is_data)
        for side, guard in zip(sides, (values.negation(condition), condition), strict=True):
            if side and isinstance(side[-1], Leave):
                self.place = replace(self.place, guards=(*self.place.guards, guard))

    def _emit_sides(self, condition: Expr, sides: Sequence[Sequence[Node]], is_data: bool) -> None:
        match sides:
            case [[Assign() as a], [Assign() as b]] if a.target == b.target and (is_data or not a.target.indices):
                if not scalar.children(a.target):
                    return self.emit(self.assignment(a.target, scalar.select(condition, a.result, b.result)))
            case [[Assign()] as only, []]:
                return self.emit(Scope(tuple(only), guard=condition))
        # A schedule may test a guard again for each statement under it, so they must not change what it reads.
        if {load.buffer for load in scalar.loads(condition)} & written_buffers(Scope((*sides[0], *sides[1]))):
            condition = self.hold("condition", condition)
        guards = (condition, values.negation(condition))
        return self.emit(*(Scope(tuple(side), guard=guard) for side, guard in zip(sides, guards, strict=True) if side))

    def split(self, roots: Collection[str], write: Callable[[], object]) -> None:
        """Calls `write` under a test for each combination of arrays that these variables may name."""

        def among(combinations: Sequence[Mapping[str, Array]], before: variables.State) -> None:
            def first() -> None:
                self.state = variables.chosen(before, combinations[0])
                write()

            if len(combinations) == 1:
                return first()
            # Only as many variables are tested as it takes to tell the first combination from the others.
            others, test = combinations[1:], values.TRUE
            for name, array in combinations[0].items():
                if any(other[name] != array for other in others):
                    test = values.both(test, apply("eq", variables.array_tag(name), self.facts.number(array)))
                    others = [other for other in others if other[name] == array]
            return self.branch(test, first, lambda: among(combinations[1:], before), is_apart=True)

        if combinations := variables.choices(self.state, roots):
            among(combinations, self.state)
        else:
            write()

    def decided(self, meaning: Meaning, use: Callable[[Meaning], object]) -> None:
        """Calls `use` with the meaning, or with each of the arrays that it may be."""
        if isinstance(meaning, Static) and isinstance(held := meaning.value, Undecided):
            self.split([held.name], lambda: use(self.taken(held.name)))
        else:
            use(meaning)

    def keys(self, names: Iterable[str]) -> set[str]:
        return {name + self.frame.suffix for name in names}

    def assignment_statement(self, targets: Sequence[ast.expr], value: ast.expr) -> None:
        if len(targets) == 1 and isinstance(target := targets[0], ast.Subscript):
            source, place = self.in_order([lambda: self.meaning(value), lambda: self._place(target)])
            with self.at(target):
                return self.store(self._write(place, source))
        if len(targets) == 1 and isinstance(targets[0], ast.Name):
            self.target_name = targets[0].id
        # An array that is about to lose its name need not keep its buffer from being used again.
        for name in self.keys(stored_names(targets) - mentioned([value])):
            if not isinstance(self.state.get(name), variables.Scalar | None) and not self.frame.enclosing:
                self.state = variables.without(self.state, name)
        return self.decided(self.meaning(value, may_be_undecided=True), functools.partial(self.assign, targets))

    def assign(self, targets: Sequence[ast.expr], meaning: Meaning) -> None:
        """All the values are computed before any of the targets changes."""
        meaning = storage.materialized(self, meaning) if len(targets) > 1 else meaning
        pairs = [pair for target in targets for pair in self._unpack(target, meaning)]
        if len(pairs) > 1:
            pairs = [(target, storage.materialized(self, item)) for target, item in pairs]
        stores: storage.Stores = []
        while pairs:
            (target, item), *pairs = pairs
            if isinstance(target, ast.Name):
                name = target.id + self.frame.suffix
                stores += storage.bind(self, name, storage.in_place_of(self, name, item))
                continue
            if not isinstance(target, ast.Subscript | ast.Attribute):
                raise Refusal(f"{ast.unparse(target)} cannot be assigned in a nest")
            place = self._place(target)
            if has_arrays([place]) or isinstance(place, tuple):
                item = storage.settled(self, item) if stores else item
                pairs = [(later, storage.settled(self, value)) for later, value in pairs]
                self.store(stores)
                stores = []
            with self.at(target):
                stores += self._write(place, item)
        self.store(stores)

    def _unpack(self, target: ast.expr, meaning: Meaning) -> list[tuple[ast.expr, Meaning]]:
        if not isinstance(target, ast.Tuple | ast.List):
            return [(target, meaning)]
        count = len(target.elts)
        if isinstance(meaning, Array) and meaning.shape:
            same_extent(self, meaning.shape[0], affine(count))
            rows = (meaning.row(affine(number)) for number in range(count))
            meaning = tuple(row if row.shape else row.element for row in rows)
        if not isinstance(meaning, tuple) or len(meaning) != count:
            raise Refusal(f"{ast.unparse(target)} needs {count} values")
        return [pair for part, item in zip(target.elts, meaning, strict=True) for pair in self._unpack(part, item)]

    def _place(self, target: ast.Subscript | ast.Attribute) -> Meaning:
        """The elements that are assigned to, or an array and a mask."""
        with self.at(target):
            owner, parts = self.operands_of(target) if isinstance(target, ast.Subscript) else (self.meaning(target), ())
            if not isinstance(owner, Array) or not owner.is_stored:
                remedy = "Make it a NumPy array." if isinstance(owner, tuple) else ""
                raise Refusal(f"{self.text} cannot be assigned in a nest", remedy)
            if mask := array_calls.mask_among(parts):
                return owner, mask
            place = subscript(self, owner, parts)
            return storage.with_held_subscripts(self, place) if place.shape and place.is_stored else place

    def _write(self, place: Meaning, source: Meaning) -> storage.Stores:
        """Stores into many elements at once, or gives the stores of one."""
        source = array_makers.from_entries(self, source) if isinstance(source, tuple) else source
        given = source if isinstance(source, Array) and source.shape else as_number(self, source)
        match place:
            case Array(shape=()) if not isinstance(given, Array):
                return storage.element_stores(self, place, given)
            case Array(shape=()):
                raise Refusal(f"{self.text} is one element, and is given several")
            case Array():
                storage.fill(self, place, given)
            case (Array() as owner, Array() as mask) if isinstance(given, Array):
                self._scatter(owner, mask, given)
            case (Array() as owner, Array() as mask) if not isinstance(given, Array):
                stored = storage.element_stores(self, owner, storage.simple(self, given))
                shape = [same_extent(self, *pair) for pair in zip(owner.shape, mask.shape, strict=False)]
                if len(mask.shape) > len(owner.shape):
                    raise Refusal(f"the mask in `{self.text}` has more axes than the array")
                whole = replace(owner, shape=(*shape, *owner.shape[len(shape) :]))
                parts = (scalar.select(mask.parts[0], value, part) for part, value in stored)
                storage.fill(self, whole, Array(tuple(parts), whole.shape))
        return []

    def _scatter(self, owner: Array, mask: Array, source: Array) -> None:
        owner, mask = array_calls.masked(self, owner, storage.copied(self, mask))
        count = values.convert(as_real(self, reductions.count_nonzero(self, mask)), values.INT.dtype)
        chosen = replace(owner, shape=(self.data_index("count", count, affine(0), mask.shape[0]), *owner.shape[1:]))
        _, source = broadcast_onto(self, chosen, storage.copied(self, source))
        self.inline(library.scatter_chosen, [owner, mask, source])

    def update_statement(self, target: ast.expr, op: ast.operator, value: ast.expr) -> None:
        """`target op= value`, which changes an array in place."""
        found: list[Meaning] = []

        def place() -> Meaning:
            found.append(
                self._place(target) if isinstance(target, ast.Subscript | ast.Attribute) else self.meaning(target)
            )
            return found[0]

        def current() -> Meaning:
            match found[0]:
                case Array(shape=()) as element:
                    return element.element
                case (Array() as owner, Array() as mask) if not isinstance(target, ast.Name):
                    return array_calls.compress(self, owner, mask)
            return found[0]

        where, old, given = self.in_order([place, current, lambda: self.meaning(value)])
        new = self.binary(op, target, old, given)
        if isinstance(old, Array) and isinstance(new, Array) and not np.can_cast(new.dtype, old.dtype, "same_kind"):
            raise self.refusal(f"would put {new.dtype} into an array of {old.dtype}, which NumPy refuses")
        if isinstance(target, ast.Name) and not isinstance(where, Array):
            return self.assign([target], new)
        with self.at(target):
            return self.store(self._write(where, new))


def _apart(nodes: list[Node]) -> list[Node]:
    whole = Scope(tuple(nodes))
    return [Block(whole)] if any(isinstance(node, Tile) for node in outline(whole)) and not exits(whole) else nodes
