"""Python statements to tree nodes, in one pass over the function.

What a loop's body does to a variable is not known when its first line is translated, nor is it known which of a
scalar's slots will be read. A pass adds what it learns to `Facts`, and is repeated until it learns nothing.
"""

from __future__ import annotations

import ast
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, var
from tilewright.core.diagnostics import Problem
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Apply, Const, Expr, Load
from tilewright.frontend.nest import failures, values, variables
from tilewright.frontend.nest.arguments import check_shape
from tilewright.frontend.nest.calls import cheaper, converted
from tilewright.frontend.nest.expressions import FUNCTION_OF, Evaluator, UnsetRead
from tilewright.frontend.nest.operators import fits
from tilewright.frontend.nest.pending import PendingChecks
from tilewright.frontend.nest.proofs import CheckName
from tilewright.frontend.nest.source import NestSource
from tilewright.frontend.nest.values import Refusal, Value
from tilewright.frontend.nest.variables import Meaning, Scalar, State, Static, Unusable, View
from tilewright.tree.formula import axes_for
from tilewright.tree.nodes import Assign, Buffer, FloatMode, Loop, Node, Scope, Tile, nest
from tilewright.tree.regions import bounds
from tilewright.tree.traversal import written_buffers

MAX_LOOP_DEPTH = 16
MAX_EXPRESSION_SIZE = 20_000

_ALLOCATORS = {np.empty: 0, np.zeros: 0, np.ones: 1, np.empty_like: 0, np.zeros_like: 0, np.ones_like: 1}
_REMEDIES: dict[type, str] = {
    ast.While: "Use `for ... in range(...)` with an `if` inside.",
    ast.Break: "Keep a flag in a scalar, and test it with `if`.",
    ast.Continue: "Write `if condition: continue` directly in the loop's body.",
    ast.Return: "Write results into an array that is a parameter.",
}


@dataclass(slots=True)
class Facts:
    slots: set[str] = field(default_factory=set)
    """Those that something reads."""
    loop_heads: dict[ast.For, State] = field(default_factory=dict)


class Translator(Evaluator):
    def __init__(
        self, source: NestSource, state: State, facts: Facts, mode: FloatMode, wanted: Collection[CheckName] | None
    ) -> None:
        super().__init__(source, dict(state), wanted)
        self.facts = facts
        self.mode = mode
        self.problems: list[Problem] = []
        self.arrays: list[Buffer] = []
        self._numbers = itertools.count()
        self._counters: list[str] = []

    def translate(self) -> list[Node]:
        """The function's body, after the copies of scalar parameters that it changes."""
        self.place = replace(self.place, origin=self.source.origin(self.source.definition))
        nodes: list[Node] = []
        for name, bound in self.state.items():
            if isinstance(bound, Scalar):
                nodes += self._store(variables.stores(name, variables.read(name, bound), self.facts.slots))
        return nodes + self._block(self.source.definition.body)

    def _block(self, statements: Sequence[ast.stmt], ends_iteration: bool = False) -> list[Node]:
        nodes: list[Node] = []
        enclosing = self.pending
        for position, statement in enumerate(statements):
            self.pending = PendingChecks(enclosing.wanted, len(self.place.guards))
            order = (*self.place.order[:-1], next(self._numbers))
            self.place = replace(self.place, order=order, origin=self.source.origin(statement))
            try:
                match statement:
                    case ast.If(test, [*then, ast.Continue()], otherwise) if ends_iteration:
                        rest = [*otherwise, *statements[position + 1 :]]
                        nodes += self._after_checks(self._if(test, then, rest, True))
                        break
                    case _:
                        nodes += self._after_checks(self._statement(statement))
            except Refusal as refusal:
                refusal.line = refusal.line or statement.lineno
                found = self.unset_reads if isinstance(refusal, UnsetRead) else self.problems
                found.append(self.problem(refusal))
        self.pending = enclosing
        return nodes

    def _after_checks(self, nodes: list[Node]) -> list[Node]:
        """Puts a statement's checks into its first assignment, or else into one of their own."""
        if not self.pending.entries:
            return nodes
        if not nodes or not isinstance(nodes[0], Assign):
            unread = Load(f"checked:{next(self._numbers)}", (), DType.BOOL)
            origin = (self.pending.entries[0].origin,)
            nodes = [Assign(unread, values.TRUE, label="check", float_mode=self.mode, origin=origin), *nodes]
        first = nodes[0]
        assert isinstance(first, Assign)
        value = scalar.rewrite(self.pending.around(first.value), lambda part: cheaper(part, self.mode))
        return [replace(first, value=value), *nodes[1:]]

    def _statement(self, statement: ast.stmt) -> list[Node]:
        match statement:
            case ast.Pass() | ast.Expr(ast.Constant()) | ast.AnnAssign(value=None):
                return []
            case ast.For(ast.Name(name), orelse=[]):
                return self._for(statement, name)
            case ast.For():
                raise Refusal("a loop must be `for name in range(...)`, with one variable and no `else`")
            case ast.If(test, then, otherwise):
                return self._if(test, then, otherwise)
            case ast.Assign([ast.Name(name)], ast.Call() as made) if self._allocator(made):
                return self._allocate(name, made)
            case ast.Assign(targets, value):
                meaning = self.meaning(value)
                return self._assign([pair for target in targets for pair in _unpack(target, meaning)], value)
            case ast.AnnAssign(target, ast.expr() as value):
                return self._assign([(target, self.meaning(value))], value)
            case ast.AugAssign(target, op, value) if type(op) in FUNCTION_OF:
                if isinstance(target, ast.Name) and isinstance(self.state.get(target.id), View):
                    raise Refusal(f"{target.id} is an array, not one element", "Give it subscripts, or [()].")
                return self._assign([(target, self.operation(statement, op, target, value))], value)
            case ast.Assert(test):
                if self.condition(test) != values.TRUE:
                    raise Refusal("the assertion is false, or not known at compile time")
                return []
            case ast.Return(value) if statement is self.source.definition.body[-1] and self._returns_nothing_new(value):
                return []
        text = ast.unparse(statement).splitlines()[0]
        raise Refusal(f"`{text}` is not supported in a nest", _REMEDIES.get(type(statement), ""))

    def _returns_nothing_new(self, node: ast.expr | None) -> bool:
        if node is None or (isinstance(node, ast.Constant) and node.value is None):
            return True
        meaning = self.meaning(node)
        parts = meaning if isinstance(meaning, tuple) else (meaning,)
        return all(isinstance(part, View) and not part.indices and part.buffer not in self.arrays for part in parts)

    def _for(self, statement: ast.For, name: str) -> list[Node]:
        if name in self._counters:
            raise Refusal(f"{name} is already the variable of an outer loop", "Rename one of them.")
        if len(self._counters) == MAX_LOOP_DEPTH:
            raise Refusal(f"loops nest deeper than the limit of {MAX_LOOP_DEPTH}")
        taken = {*self.source.parameters, *(loop.name for loop in self.place.loops)}
        variable = next(candidate for n in itertools.count() if (candidate := name + "_" * n) not in taken)
        loop = Loop(variable, *self._range(statement.iter))
        before, outside = self.state, self.place
        self.seen.loops.append((outside, loop))
        ended = {name: Unusable("is the variable of a loop that has ended")}
        head = variables.join(before, self.facts.loop_heads.get(statement, before))
        self.state = head | {name: variables.binding(values.position(var(variable)))}
        self.place = replace(outside, loops=(*outside.loops, loop), order=(*outside.order, 0))
        self._counters.append(name)
        body = self._block(statement.body, ends_iteration=True)
        self._counters.pop()
        after = variables.forget(self.state, variable) | ended
        self.facts.loop_heads[statement] = variables.join(head, after)
        always_runs = bounds((loop.stop - loop.start) * (1 if loop.step > 0 else -1), outside.loops)[0] > 0
        self.state, self.place = after if always_runs else variables.join(before, after), outside
        return [Tile((loop,), Scope(tuple(body)))]

    def _range(self, node: ast.expr) -> tuple[Affine, Affine, int]:
        match node:
            case ast.Call(callee, [inner], []) if self._is(callee, reversed):
                start, stop, step = self._range(inner)
                sign = 1 if step > 0 else -1
                return start + ((stop - start) * sign - 1) // abs(step) * step, start - sign, -step
            case ast.Call(callee, [stop_node], []) if self._is(callee, range):
                return affine(0), self.index(stop_node, "bound"), 1
            case ast.Call(callee, [start_node, stop_node, *rest], []) if self._is(callee, range) and len(rest) < 2:
                if (step := self.constant_index(rest[0], "step") if rest else 1) == 0:
                    raise Refusal("the step of a range is zero")
                return self.index(start_node, "bound"), self.index(stop_node, "bound"), step
        raise Refusal(f"a loop over {ast.unparse(node)} is not supported", "Loop over range(...), and use subscripts.")

    def _is(self, node: ast.expr, known: object) -> bool:
        meaning = self.meaning(node)
        return isinstance(meaning, Static) and meaning.value is known

    def _if(
        self, test: ast.expr, then: Sequence[ast.stmt], otherwise: Sequence[ast.stmt], ends_iteration: bool = False
    ) -> list[Node]:
        condition, place, before = self.condition(test), self.place, self.state
        if isinstance(condition, Const):
            return self._block(then if condition.value else otherwise, ends_iteration)
        condition = _checked(condition)
        sides, states = [], []
        for guard, statements in ((condition, then), (values.negation(condition), otherwise)):
            self.state = dict(before)
            with self.under(guard):
                sides.append(self._block(statements, ends_iteration))
            states.append(self.state)
        self.state, self.place = variables.join(*states), place
        is_data = bool(scalar.loads(condition))
        match sides:
            case [[Assign() as a], [Assign() as b]] if a.target == b.target and (is_data or not a.target.indices):
                return self._store([(a.target, scalar.select(condition, _whole(a), _whole(b)))])
            case [[Assign()] as only, []]:
                return [Scope(tuple(only), guard=condition)]
        # A schedule may test a guard again for each statement under it, so they must not change what it reads.
        first: list[Node] = []
        if {load.buffer for load in scalar.loads(condition)} & written_buffers(Scope((*sides[0], *sides[1]))):
            first, condition = self._hold("condition", condition)
        guards = (condition, values.negation(condition))
        return first + [Scope(tuple(side), guard=guard) for side, guard in zip(sides, guards, strict=True) if side]

    def _hold(self, name: str, expr: Expr) -> tuple[list[Node], Expr]:
        """Computes `expr` now, into a new scalar."""
        held = Load(f"{name}:{next(self._numbers)}", (), expr.dtype)
        return self._store([(held, expr)]), held

    def _assign(self, pairs: Sequence[tuple[ast.expr, Meaning]], source: ast.expr) -> list[Node]:
        """All the values are computed before any of the targets changes."""
        stores: list[tuple[Load, Expr]] = []
        for target, meaning in pairs:
            if isinstance(target, ast.Subscript):
                element, value = self.element(target), self.as_value(meaning, source)
                _check_range(value, element.dtype)
                demands = failures.of_conversion(value, element.dtype, is_store=True)
                self.demand(target, (replace(x, otherwise=f"is given a value that {x.otherwise}") for x in demands))
                stores.append((element, converted(value, element.dtype, is_store=True)))
            elif not isinstance(target, ast.Name):
                raise Refusal(f"{ast.unparse(target)} cannot be assigned in a nest")
            elif target.id in self._counters:
                raise Refusal(f"{target.id} is a loop's variable, and cannot be assigned", "Use another name.")
            elif isinstance(meaning, Value):
                stores += variables.stores(target.id, meaning, self.facts.slots)
                self.state = self.state | {target.id: variables.binding(meaning)}
                self.seen.assignments.append((self.place, target.id))
            elif not _is_static(meaning):
                raise Refusal(f"{target.id} would hold a tuple of computed values", "Use a scalar for each.")
            else:
                self.state = self.state | {target.id: meaning}
        first: list[Node] = []
        for position, (element, expr) in enumerate(stores[1:], 1):
            if {load.buffer for load in scalar.loads(_checked(expr))} & {
                early.buffer for early, _ in stores[:position]
            }:
                nodes, held = self._hold(f"next_{element.buffer.partition(':')[0]}", expr)
                first, stores[position] = first + nodes, (element, held)
        return first + self._store(stores)

    def _store(self, stores: Sequence[tuple[Load, Expr]]) -> list[Node]:
        nodes: list[Node] = []
        for target, expr in stores:
            value, combiner = scalar.rewrite(_checked(expr), lambda part: cheaper(part, self.mode)), ""
            match value:
                case Apply("add" | "mul" | "min" | "max" as function, (left, right)) if left == target:
                    value, combiner = right, function
            nodes.append(Assign(target, value, combiner, float_mode=self.mode, origin=(self.place.origin,)))
        return nodes

    def _allocator(self, node: ast.Call) -> object:
        return next((known for known in _ALLOCATORS if self._is(node.func, known)), None)

    def _allocate(self, name: str, node: ast.Call) -> list[Node]:
        """`np.zeros` and its kin. `np.empty` is cleared too, so that no result depends on the workspace."""
        allocator = self._allocator(node)
        given = dict(zip(("shape", "dtype"), node.args, strict=False)) | {k.arg or "": k.value for k in node.keywords}
        if "shape" not in given or len(node.args) > 2 or given.keys() - {"shape", "dtype"}:
            raise Refusal(f"{ast.unparse(node.func)} may be given a shape and a dtype, and nothing else")
        like, dtype = self.meaning(given["shape"]), DType.F64
        if isinstance(like, View) and ast.unparse(node.func).endswith("_like"):
            shape, dtype = like.shape, like.buffer.dtype
        else:
            extents = [
                p.constant if isinstance(p, Value) else None for p in (like if isinstance(like, tuple) else [like])
            ]
            shape = tuple(extent for extent in extents if isinstance(extent, int) and extent >= 0)
            if len(shape) != len(extents):
                raise Refusal(f"the shape of {name} is not made of constant sizes", "Put its parameters in consts.")
        if "dtype" in given:
            dtype = _dtype(self.meaning(given["dtype"]), given["dtype"])
        check_shape(name, shape)
        self.arrays.append(buffer := Buffer(f"{name}:{next(self._numbers)}", dtype, shape))
        self.state = self.state | {name: View(buffer)}
        taken = {*self.source.parameters, *(loop.name for loop in self.place.loops)}
        free = (f"{axis}{'_' * n}" for n in itertools.count() for axis, _ in axes_for((0,) * 8))
        loops = [
            Loop.over(axis, extent) for extent, axis in zip(shape, (x for x in free if x not in taken), strict=False)
        ]
        fill = next(value for known, value in _ALLOCATORS.items() if known is allocator)
        (clear,) = self._store([(buffer.at(*(var(loop.name) for loop in loops)), Const(fill, dtype))])
        assert isinstance(clear, Assign)
        return [nest(loops, replace(clear, label=f"clear_{name}"))] if math.prod(shape) else []


def _unpack(target: ast.expr, meaning: Meaning) -> list[tuple[ast.expr, Meaning]]:
    if not isinstance(target, ast.Tuple | ast.List):
        return [(target, meaning)]
    if not isinstance(meaning, tuple) or len(meaning) != len(target.elts):
        raise Refusal(f"{ast.unparse(target)} needs {len(target.elts)} values")
    return [pair for part, item in zip(target.elts, meaning, strict=True) for pair in _unpack(part, item)]


def _is_static(meaning: Meaning) -> bool:
    if isinstance(meaning, Value):
        return meaning.index is not None or meaning.constant is not None
    return not isinstance(meaning, tuple) or all(map(_is_static, meaning))


def _dtype(meaning: Meaning, node: ast.expr) -> DType:
    if isinstance(meaning, Static) and isinstance(meaning.value, type | str | np.dtype):
        try:
            return values.element_type(np.dtype(meaning.value))
        except (SyntaxError, TypeError, ValueError):
            pass
    raise Refusal(f"{ast.unparse(node)} is not an element type")


def _check_range(value: Value, dtype: DType) -> None:
    for case in value.cases:
        if dtype.is_integer and case.kind == values.INT and isinstance(case.expr, Const) and not fits(case.expr, dtype):
            raise Refusal(f"{case.expr} does not fit in {dtype.value}")


def _checked(expr: Expr) -> Expr:
    if next(itertools.islice(scalar.walk(expr), MAX_EXPRESSION_SIZE, None), None) is not None:
        remedy = "Break it up with scalars, and give the operands of min and max one type."
        raise Refusal(f"the expression grows past the limit of {MAX_EXPRESSION_SIZE} operations", remedy)
    return expr


def _whole(statement: Assign) -> Expr:
    return (
        scalar.apply(statement.combiner, statement.target, statement.value) if statement.combiner else statement.value
    )
