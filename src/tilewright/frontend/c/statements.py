"""Translates C's statements to a tree."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath

from tilewright.core import scalar
from tilewright.core.affine import var
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Apply, Const, Expr, Load, Position
from tilewright.frontend.c.clang import Syntax, Unsupported, bare, descendants, named, parts
from tilewright.frontend.c.expressions import Expressions
from tilewright.frontend.c.regions import LOOPS
from tilewright.frontend.c.values import Polynomial, Value, chosen, constant, converted
from tilewright.frontend.c.variables import Pointer, Variable
from tilewright.frontend.nest.values import negation
from tilewright.tree.nodes import Assign, Buffer, Loop, Node, Scope, Tile
from tilewright.tree.traversal import written_buffers

MAX_LISTED = 256
"""The most elements of a local array that has a list of values."""
RESULT = "return:"
"""The local scalar that takes what the function returns."""

_NAMES = {"GotoStmt": "goto", "SwitchStmt": "switch", "ReturnStmt": "return", "ContinueStmt": "continue"}
_NAMES |= {"LabelStmt": "a label"}


class Statements(Expressions, ABC):
    @abstractmethod
    def loop(self, node: Syntax) -> list[Node]: ...

    @abstractmethod
    def leave(self, node: Syntax) -> list[Node]:
        """Translates `break`."""

    def block(self, statements: Sequence[Syntax], is_loop_body: bool = False) -> list[Node]:
        nodes: list[Node] = []
        for position, node in enumerate(statements):
            children, rest = parts(node), statements[position + 1 :]
            if is_loop_body and node["kind"] == "IfStmt" and len(children) == 2 and _skips(children[1]):
                then = parts(children[1])[:-1] if children[1]["kind"] == "CompoundStmt" else []
                return [*nodes, *self._branch(children[0], then, rest, is_loop_body)]
            if node["kind"] == "DeclStmt":
                for number, declaration in enumerate(children):
                    nodes += self._declaration(declaration)
                    array = self.variable(declaration["id"])
                    if array.type.extents and not array.type.is_pointer:
                        following = [{**node, "inner": children[number + 1 :]}, *rest]
                        inside = [*self._first_values(array), *self.block(following, is_loop_body)]
                        return [*nodes, Scope(tuple(inside), (Buffer(array.name, array.type.dtype, ()),))]
            else:
                nodes += self._statement(node)
        return nodes

    def _statement(self, node: Syntax) -> list[Node]:
        children = parts(node)
        match node.get("kind", "NullStmt"), node.get("opcode"):
            case "NullStmt", _:
                return []
            case ("CompoundStmt" | "ParenExpr" | "AttributedStmt", _) | (_, ","):
                return self.block(children)
            case kind, _ if kind in LOOPS:
                return self.loop(node)
            case "BreakStmt", _:
                return self.leave(node)
            case "IfStmt", _:
                return self._branch(children[0], children[1:2], children[2:])
            case "ReturnStmt", _ if not self.region.is_marked and node is self.region.statements[-1]:
                values = [self.value(child).expr for child in children]
                return [self.store(Load(RESULT, (), value.dtype), value, node) for value in values]
            case ("CompoundAssignOperator", _) | (_, "=" | "++" | "--"):
                return self._assignment(node)[0]
            case "CStyleCastExpr", _ if node["castKind"] == "ToVoid" and named(children[0]):
                return []
            case kind, _ if kind.endswith("Stmt"):
                raise Unsupported(node, f"{_NAMES.get(kind, kind)} is not supported here")
        self.value(node)
        return []

    def store(self, target: Load, value: Expr, node: Syntax) -> Assign:
        origin, combiner = self.source.origin(node), ""
        match value:
            case Apply("add" | "mul" as name, (first, rest)) if first == target and node["kind"].startswith("Compound"):
                value, combiner = rest, name
        return Assign(target, value, combiner, origin=(replace(origin, file=PurePath(origin.file).name),))

    def _declaration(self, node: Syntax) -> list[Node]:
        if node["kind"] != "VarDecl":
            raise Unsupported(node, "only variables can be declared in a region", "Move this out of it.")
        kind = self.variable(node["id"]).type
        if node.get("storageClass") in ("static", "extern") and not (kind.is_const and "init" in node):
            raise Unsupported(node, f"{node['name']} is {node['storageClass']}", "Declare it before the region.")
        if kind.is_table and not kind.is_pointer:
            raise Unsupported(node, f"{node['name']} is an array of pointers", "Declare it before the region.")
        if "init" not in node or (kind.extents and not kind.is_pointer):
            return []
        if kind.is_pointer:
            return self._point(node["id"], parts(node)[0])
        return self.set(node["id"], self.value(parts(node)[0]), node)

    def _first_values(self, array: Variable) -> Iterator[Node]:
        """The stores of a local array's list of values. What the list leaves out is zero."""
        if "init" not in (node := array.declaration):
            return
        if not all(extent.isdigit() for extent in array.type.extents):
            raise Unsupported(node, f"the extents of {array.text} are not known")
        given = dict(self._listed(parts(node)[0], ()))
        if len(given) > MAX_LISTED:
            raise Unsupported(node, f"{array.text} passes the limit of {MAX_LISTED} values", "Declare it outside.")
        if len(given) < math.prod(map(int, array.type.extents)):
            outer = self.place
            loops = tuple(Loop.over(self.loop_name(f"axis{n}"), int(x)) for n, x in enumerate(array.type.extents))
            self.place = replace(outer, loops=outer.loops + loops)
            every = tuple(Value(Position(var(x.name)), Polynomial.of(var(x.name))) for x in loops)
            yield Tile(
                loops, self.store(self.element(Pointer(array, every), node, True), Const(0, array.type.dtype), node)
            )
            self.place = outer
        for position, value in given.items():
            pointer = Pointer(array, tuple(constant(n, DType.I32) for n in position))
            yield self.store(self.element(pointer, node, True), value, node)

    def _listed(self, node: Syntax, position: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Expr]]:
        if node["kind"] == "InitListExpr":
            for number, item in enumerate(node["array_filler"][1:] if "array_filler" in node else parts(node)):
                yield from self._listed(item, (*position, number))
        elif node["kind"] != "ImplicitValueInitExpr":
            yield position, self.value(node).expr

    def _point(self, key: str, node: Syntax) -> list[Node]:
        pointer = self.pointer(node)
        if key not in self.region.declared and self.region.is_live_after(key):
            raise Unsupported(node, "this changes a pointer that is used after the region", "Use another variable.")
        if any(value.index is None for value in pointer.subscripts):
            raise Unsupported(node, "the offset of this pointer depends on data", "Use a subscript instead.")
        offsets = (replace(x, expr=x.index.expr) for x in pointer.subscripts if x.index is not None)
        self.rely_on((need for value in pointer.subscripts for need in value.needs), node)
        self.known[key] = replace(pointer, subscripts=tuple(offsets))
        return []

    def set(self, key: str, value: Value, node: Syntax) -> list[Node]:
        slot = self.slot(key)
        self.known.pop(key, None)
        if value.index is not None:
            self.known[key] = value if isinstance(value.expr, Const) else replace(value, expr=slot)
        return [self.store(slot, value.expr, node)]

    def _assignment(self, node: Syntax) -> tuple[list[Node], Value]:
        """The stores, and the value that they leave."""
        (target, *given), symbol, before = parts(node), node["opcode"], list[Node]()
        key = named(target)
        if self.type(target).extents:
            if symbol != "=" or not key:
                raise Unsupported(node, "this moves a pointer", "Use subscripts instead.")
            return self._point(key, given[0]), constant(0, DType.I32)
        dtype = self.dtype(target)
        if symbol != "=":
            wide = self.dtype(node, "computeLHSType") if given else dtype if dtype.size >= 4 else DType.I32
            operand = self.value(given[0]) if given else constant(1, wide)
            result = self.binary(symbol[:-1], converted(self.value(target), wide), converted(operand, wide))
        elif bare(given[0]).get("opcode") == "=":
            before, result = self._assignment(bare(given[0]))
        else:
            result = self.value(given[0])
        result = converted(result, dtype)
        if key:
            return [*before, *self.set(key, result, node)], Value(self.slot(key))
        element = self.element(self.address(target), target, is_write=True)
        if any(load.buffer == element.buffer for index in scalar.children(element) for load in scalar.loads(index)):
            kept = Load(f"value:{node['id']}", (), dtype)
            return [*before, self.store(kept, result.expr, node), self.store(element, kept, node)], Value(kept)
        return [*before, self.store(element, result.expr, node)], Value(element)

    def _branch(
        self, test: Syntax, then: Sequence[Syntax], otherwise: Sequence[Syntax], is_loop_body: bool = False
    ) -> list[Node]:
        condition, before = self.condition(test), self.known
        if isinstance(condition, Const):
            return self.block(then if condition.value else otherwise, is_loop_body)
        bodies, ends = [], []
        for side, holding in ((then, condition), (otherwise, negation(condition))):
            self.known = dict(before)
            with self.under(holding, test):
                bodies.append(tuple(self.block(side, is_loop_body)))
            ends.append(self.known)
        self.known = {key: value for key, value in ends[0].items() if ends[1].get(key) == value}
        for key in ends[0].keys() & ends[1].keys() - self.known.keys():
            a, b = (end[key] for end in ends)
            if isinstance(a, Value) and isinstance(b, Value) and (merged := chosen(condition, a, b)).index is not None:
                self.known[key] = replace(merged, expr=self.slot(key))
        nodes: list[Node] = []
        changes = written_buffers(Scope(bodies[0] + bodies[1])) & {load.buffer for load in scalar.loads(condition)}
        if changes and [*map(type, bodies[0]), *bodies[1]] != [Assign]:
            nodes.append(self.store(flag := Load(f"condition:{test['id']}", (), DType.BOOL), condition, test))
            condition = flag
        condition = self.protected(condition, test)
        guards = condition, negation(condition)
        return [*nodes, *(Scope(body, guard=guard) for body, guard in zip(bodies, guards, strict=True) if body)]


def _skips(node: Syntax) -> bool:
    """Whether the statement ends in `continue`, and has no other."""
    last = parts(node)[-1] if node["kind"] == "CompoundStmt" and parts(node) else node
    return last["kind"] == "ContinueStmt" and sum(x.get("kind") == "ContinueStmt" for x in descendants(node)) == 1
