"""What an innermost loop costs: whether it has vector code, how it strides, and what each iteration waits for.

The figures are rough. They only have to rank the orders of one nest.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.core import scalar
from tilewright.core.affine import Max, Min, atom_variables, var
from tilewright.core.functions import FUNCTIONS
from tilewright.core.scalar import Apply, Expr, Holds, Load
from tilewright.hardware.target import Target
from tilewright.steps.polyhedral.commuting import operands_of
from tilewright.steps.polyhedral.fronts import as_stores
from tilewright.steps.polyhedral.products import CACHE_LINE
from tilewright.steps.polyhedral.subnest import Direction, slope
from tilewright.steps.polyhedral.units import Unit
from tilewright.tree import traversal
from tilewright.tree.nodes import Assign, Buffer, Loop, Node

_CACHE_WAY = 4096
"""Addresses this far apart share a set of the nearest cache."""
WAVE = 8
"""Iterations in an unrolled innermost loop across rows: enough independent chains to hide each other's latency."""
_SCALAR_ISSUE = 4
"""Scalar operations a cycle."""
_DIVISION = 4.5
"""Cycles between two divisions of floats, whether of scalars or of vectors."""
_LOOP_START = 6
"""Cycles to enter and leave a loop."""


def stride(element: Load, buffer: Buffer, move: Direction) -> int:
    """How many elements one move passes. An irregular stride counts as 2."""
    step = slope(buffer.stored.address(element.indices), move)
    return 2 if step is None or scalar.children(element) else step


@dataclass(frozen=True, slots=True)
class Estimator:
    target: Target
    buffers: Mapping[str, Buffer]

    @property
    def round_trip(self) -> float:
        """The cycles that an iteration waits when several statements feed each other through memory."""
        return 2 * self.target.vector.latency

    def cycles(self, unit: Unit, move: Direction | None, carried: bool, trips: float, vector: bool = True) -> float:
        """The cycles of one iteration of a loop of `trips`, with the data in cache."""
        touched = {(a.element, a.is_write): _repeats(a.loops) for a in unit.accesses}
        strides = {key: abs(stride(key[0], self.buffers[key[0].buffer], move or {})) for key in touched}
        moving = sum(count for key, count in touched.items() if strides[key])
        scattered = sum(count for key, count in touched.items() if strides[key] > 1)
        if trips == WAVE and sum(map(bool, (move or {}).values())) > 1 and self.has_vector_fronts(unit):
            written = {element.buffer for element, is_write in touched if is_write}
            scattered -= sum(
                x.buffer in written and not is_write and strides[x, is_write] > 1 for x, is_write in touched
            )
        statements = [(node, loops) for node, loops in traversal.leaves(unit.node) if isinstance(node, Assign)]
        work = sum((scalar.instruction_count(x.value) + bool(x.combiner)) * _repeats(loops) for x, loops in statements)
        ports = self.target.vector.loads
        divisions = sum(_divisions(x.value) * _repeats(loops) for x, loops in statements)
        serial = max(moving / ports, (moving + work + 1) / _SCALAR_ISSUE, divisions * _DIVISION)
        # A stride of a line or more keeps a line busy for each access.
        serial += 0.25 * len({key[0].buffer for key, step in strides.items() if step * key[0].dtype.size >= CACHE_LINE})
        if move is None:
            return serial
        if carried and not all(_has_vector_sum(node, move) for node, _ in statements):
            return max(serial, self._chain([node for node, _ in statements], move)) + _LOOP_START / trips
        lanes = min(self.target.vector.lanes(key[0].dtype) for key in touched) if touched and vector else 1
        parallel = (moving + work) / ports / min(lanes, trips) + scattered
        return min(serial, parallel) + (0 if trips == WAVE else _LOOP_START / trips)

    def crowds_a_set(self, unit: Unit, move: Direction) -> bool:
        """Whether the lines of neighbouring iterations share a set of the cache, as under rows of a power of two."""
        elements = (access.element for access in unit.accesses)
        steps = (abs(stride(x, self.buffers[x.buffer], move)) * x.dtype.size for x in elements)
        return any(step > CACHE_LINE and min(step % _CACHE_WAY, -step % _CACHE_WAY) < CACHE_LINE for step in steps)

    def has_vector_fronts(self, unit: Unit) -> bool:
        """Whether a wavefront of the unit fits one vector, and is more than a sliver of it."""
        parts = (part for store in as_stores(unit.node) for part in scalar.walk(store.value))
        vector = self.target.vector
        return min((vector.lanes(part.dtype) for part in parts), default=1) >= WAVE and vector.bytes <= CACHE_LINE

    def own_lanes(self, node: Node, move: Direction, trips: int) -> int:
        """The width of vector to write a loop that carries nothing in, or 1 to leave that to the C++ compiler.

        Compilers do well with plain loops, which are easier to read, unless the array that is written is read
        elsewhere too: then they test for overlap at run time, or give up. They do not align the stores of a
        stencil either, nor gather the rows of a strip to share a division.
        """
        if not isinstance(node, Assign):
            return 1
        loads = scalar.loads(node.value)
        steps = [stride(element, self.buffers[element.buffer], move) for element in (node.target, *loads)]
        in_place = any(load.buffer == node.target.buffer and load != node.target for load in loads)
        is_plain = steps[0] == 1 and set(steps) <= {0, 1} and (in_place or (trips > WAVE and is_stencil(node)))
        if not is_plain and not (trips == WAVE and _divisions(node.value) and sum(map(bool, move.values())) == 1):
            return 1
        return min(
            trips if trips == WAVE else CACHE_LINE,
            *(self.target.vector.lanes(part.dtype) for part in scalar.walk(node.value)),
        )

    def streamed(self, unit: Unit, move: Direction | None, tiled: bool = False) -> float:
        """The bytes that one iteration brings into the cache. In a tile, the rest of a line is used before it goes."""
        arrays: dict[tuple[str, bool], float] = {}
        for access in unit.accesses:
            element = access.element
            step = abs(stride(element, self.buffers[element.buffer], move or {})) * element.dtype.size
            key = element.buffer, access.is_write
            arrays[key] = max(arrays.get(key, 0), min(step, element.dtype.size if tiled else CACHE_LINE))
        return sum(arrays.values())

    def _chain(self, statements: Sequence[Assign], move: Direction) -> float:
        """The latency from a result to the next one that needs it."""
        targets = {statement.target for statement in statements}
        behind = {name: var(name) - step for name, step in move.items()}
        ready: dict[Expr, float] = {scalar.substitute(target, behind): 0 for target in targets if target.indices}
        ready |= {target: 0 for target in targets if not target.indices and len(statements) == 1}
        longest = 0.0
        for statement in statements:
            value = statement.value
            whole = scalar.apply(statement.combiner, statement.target, value) if statement.combiner else value
            ready[statement.target] = self._latency(whole, ready)
            longest = max(longest, ready[statement.target])
        return longest

    def _latency(self, expr: Expr, ready: Mapping[Expr, float]) -> float:
        if isinstance(expr, Load):
            return ready.get(expr, -math.inf)
        inputs = max((self._latency(child, ready) for child in scalar.children(expr)), default=-math.inf)
        if not isinstance(expr, Apply):
            return inputs + 1
        if expr.args[0].dtype.is_float:
            return inputs + max(self.target.vector.latency, 1.5 * FUNCTIONS[expr.function].cost - 1)
        if expr.function in ("min", "max"):
            # Each is a comparison and a move. Compilers reorder a run of them, and may put the late operand first.
            run = operands_of(expr, expr.function)
            return max(self._latency(operand, ready) for operand in run) + 2 * (len(run) - 1)
        return inputs + max(1, 1.5 * FUNCTIONS[expr.function].cost - 1)


def _divisions(expr: Expr) -> int:
    parts = set(scalar.walk(expr))
    return sum(isinstance(x, Apply) and x.function == "div" and x.dtype.is_float for x in parts)


def is_stencil(node: Node) -> bool:
    """Whether it is a store that reads several elements of one array."""
    arrays = [load.buffer for load in set(scalar.loads(node.value)) if load.indices] if isinstance(node, Assign) else []
    return len(set(arrays)) < len(arrays)


def _repeats(loops: Sequence[Loop]) -> int:
    return math.prod(loop.extent or 1 for loop in loops)


def _has_vector_sum(statement: Assign, move: Direction) -> bool:
    """Whether C++ compilers reorder this reduction by themselves, as they do for integers."""
    stays = not any(move.get(name) for name in scalar.variables(statement.target))
    return stays and bool(statement.combiner) and not statement.target.dtype.is_float


def has_conditions(unit: Unit, move: Direction) -> bool:
    """Whether a test or a clamp changes along the loop."""
    moving = {name for name, step in move.items() if step}
    for node in traversal.walk(unit.node):
        for expr in traversal.expressions(node):
            if any(isinstance(part, Holds) and scalar.variables(part) & moving for part in scalar.walk(expr)):
                return True
            for index in scalar.indices_of(expr):
                if any(isinstance(atom, Min | Max) and atom_variables(atom) & moving for atom, _ in index.terms):
                    return True
    return False
