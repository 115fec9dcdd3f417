"""The cycles that an in-order core needs to issue a lowered function, if no access stalls: on a VLIW, its packets.

The loops are counted as they stand, with their ragged ends and guards. Each iteration of a loop that is not unrolled is
one block of instructions, which takes as long as its scarcest resource. `cost/nest.py` ranks the candidates for a
layer with the same resources; this counts the one that was built, with its staging, padding and copies.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, FloorDiv, Mod, total
from tilewright.core.functions import FUNCTIONS
from tilewright.core.intervals import interval
from tilewright.core.scalar import Apply, Cast, Expr, Holds, Load, Select
from tilewright.cost.copies import START_CYCLES
from tilewright.hardware.target import Issue, Target
from tilewright.tree.nodes import LANES, REGISTERS, Assign, Function, Loop, Node, Scope, StartCopy, Tile
from tilewright.tree.traversal import declarations, walk

SATURATING_CAST = 8
"""Instructions to turn a float into an integer, with its tests."""
SUBSCRIPT_DIVISION = 14
"""Cycles for an address whose subscript is divided by other than a power of two, as in a line buffer."""
SAMPLES = 48
"""A longer loop whose iterations differ is costed from this many of them."""
WORD = 8
"""Bytes in the widest scalar register."""
UNPACKED = {"dot_i8_i8_scalar": 2}
"""The micro-kernels that take several instructions, and as many to unpack each operand for them."""


@dataclass(slots=True)
class _Block:
    """The instructions of one iteration, and the cycles of the loops inside it."""

    multiply_adds: float = 0
    """Into independent accumulators, so they fill their slots."""
    accesses: float = 0
    vector_accesses: float = 0
    """Of those."""
    vector: float = 0
    """Other vector instructions, which mostly wait for each other."""
    scalar: float = 0
    inner: float = 0

    def cycles(self, target: Target, issue: Issue) -> float:
        unit = target.vector
        # The multipliers work beside the other vector units, but not perfectly.
        arithmetic = ((self.multiply_adds / unit.multiply_adds) ** 1.5 + (self.vector / issue.vector) ** 1.5) ** (2 / 3)
        everything = (self.multiply_adds + self.accesses + self.vector + self.scalar) / issue.slots
        memory = max(self.accesses / unit.loads, self.vector_accesses / issue.vector_accesses)
        return float(max(arithmetic, memory, self.scalar / issue.scalar, everything)) + self.inner


@dataclass(frozen=True, slots=True)
class _Place:
    """Where a statement is in its block."""

    values: Mapping[str, int]
    """Of the loops around it. Those that do not steer anything are at their start."""
    loop: str = ""
    """The one whose iteration the block is. What does not vary with it is computed outside."""
    unrolled: Mapping[str, range] = field(default_factory=dict)
    lane: str = ""
    lanes: int = 1
    group: int = 1
    """The terms that a micro-kernel takes at once."""
    instruction: str = ""


def count_packets(function: Function, target: Target) -> float:
    """A branch on data counts as taken, and a number of trips that is known only in the run as its largest."""
    counter, block = _Counter(function, target), _Block()
    counter.add(function.body, _Place({name: high for name, (_, high) in function.symbols}), block)
    return block.cycles(target, counter.issue) + counter.issue.call


def _steering(node: Node) -> frozenset[str]:
    """The variables that bounds and guards inside `node` depend on."""
    names: set[str] = set()
    for part in walk(node):
        if isinstance(part, Tile):
            names.update(*((x.stop - x.start).variables for x in part.loops if x.binding != LANES))
        elif isinstance(part, Scope) and isinstance(part.guard, Holds):
            names |= scalar.variables(part.guard)
    return frozenset(names)


class _Counter:
    def __init__(self, function: Function, target: Target) -> None:
        self.target, self.issue, self.buffers = target, target.issue or Issue(), declarations(function)
        self.slow = dict(target.arithmetic.function_cycles)
        self.ranges = dict(function.symbols)
        self.steering: dict[int, frozenset[str]] = {}
        self.known: dict[tuple[object, ...], float] = {}

    def add(self, node: Node, place: _Place, block: _Block) -> None:
        match node:
            case Tile((_, _), Assign(value=Load()), instruction=instruction) if instruction:
                self._add_transpose(node, place, block)
            case Tile():
                self._add_loops(node, node.loops, place, block)
            case Scope(children, _, guard):
                block.inner += self.issue.branch * (guard is not None and not place.unrolled)
                if not isinstance(guard, Holds) or all(x.evaluate(place.values) >= 0 for x in guard.constraints):
                    for child in children:
                        self.add(child, place, block)
            case Assign():
                self._add_statement(node, place, block)
            case StartCopy():
                block.inner += START_CYCLES

    def _add_transpose(self, tile: Tile, place: _Place, block: _Block) -> None:
        """The long rows are moved, and shuffled once for each bit of their number. Short rows may lie apart."""
        assert isinstance(tile.body, Assign) and isinstance(tile.body.value, Load)
        short, long = ((loop.stop - loop.start).evaluate(place.values) for loop in tile.loops)
        bits = (short - 1).bit_length()
        steps = [self._address(x).coefficient(tile.loops[1].name) for x in (tile.body.target, tile.body.value)]
        moves = short if short == 1 << bits and short in steps else long
        block.vector += 2 * bits * 2**bits + 4 * short + 5 * moves

    def _address(self, element: Load) -> Affine:
        pairs = zip(element.indices, self.buffers[element.buffer].stored.strides, strict=True)
        return total(index * stride for index, stride in pairs if isinstance(index, Affine))

    def _add_loops(self, tile: Tile, loops: Sequence[Loop], place: _Place, block: _Block) -> None:
        if not loops:
            return self.add(tile.body, place, block)
        loop, rest = loops[0], loops[1:]
        trips = range(loop.start.evaluate(place.values), loop.stop.evaluate(place.values), loop.step)
        if not trips:
            return None
        self.ranges[loop.name] = trips[0], trips[-1]
        inside = replace(place, values={**place.values, loop.name: trips[0]}, instruction=tile.instruction)
        if loop.binding == LANES:
            inside = replace(inside, lane=loop.name, lanes=len(trips))
        elif tile.instruction:
            inside = replace(inside, group=len(trips))
        elif loop.unroll:
            inside = replace(inside, unrolled={**place.unrolled, loop.name: trips})
        else:
            copies = math.prod(map(len, place.unrolled.values()))
            block.inner += copies * self._loop_cycles(tile, loops, trips, place.values)
            return None
        return self._add_loops(tile, rest, inside, block)

    def _loop_cycles(self, tile: Tile, loops: Sequence[Loop], trips: range, values: Mapping[str, int]) -> float:
        if id(tile) not in self.steering:
            self.steering[id(tile)] = _steering(tile)
        steering, name = self.steering[id(tile)], loops[0].name
        key = (id(tile), len(loops), trips, *(values.get(x) for x in sorted(steering)))
        if key not in self.known:
            sampled = trips[:: math.ceil(len(trips) / SAMPLES) | 1] if name in steering else trips[:1]
            cycles = 0.0
            for value in sampled:
                self._add_loops(tile, loops[1:], _Place({**values, name: value}, name), block := _Block())
                cycles += max(1, block.cycles(self.target, self.issue)) + self.issue.iteration
            self.known[key] = self.issue.loop + cycles * len(trips) / len(sampled)
        return self.known[key]

    def _add_statement(self, statement: Assign, place: _Place, block: _Block) -> None:
        value, target = statement.value, statement.target
        copies, parts = math.prod(map(len, place.unrolled.values())), [value]
        if place.instruction and not isinstance(value, Apply):  # a sum of bytes
            words = math.ceil(place.group / WORD)
            block.accesses, block.scalar = block.accesses + copies * words, block.scalar + copies * (words + 1)
            return
        if statement.combiner == "add" and isinstance(value, Apply) and value.function == "mul":
            block.multiply_adds += copies * self._multiply_add(value, place)
            parts = list(scalar.loads(value) if place.group > 1 else value.args)
            block.scalar += UNPACKED.get(place.instruction, 0) * sum(_distinct(x, place) for x in scalar.loads(value))
        elif statement.combiner:
            self._add_instructions(copies, bool(place.lane), block)
        elif isinstance(value, scalar.Const) and self.buffers[target.buffer].level == REGISTERS:
            self._add_instructions(copies / 2, bool(place.lane), block)
        for part in dict.fromkeys(x for expr in parts for x in scalar.walk(expr)):
            self._add_part(part, place, block)
        self._add_access(target, copies, place, block, stores=True)
        indices = (index for load in (target, *scalar.loads(value)) for index in load.indices)
        atoms = {atom for index in indices if isinstance(index, Affine) for atom, _ in index.terms}
        divided = (x for x in atoms if isinstance(x, FloorDiv | Mod) and place.loop in x.value.variables)
        block.inner += SUBSCRIPT_DIVISION * sum(x.divisor.bit_count() > 1 for x in divided)

    def _multiply_add(self, product: Apply, place: _Place) -> float:
        """The slots that it takes."""
        if product.dtype.is_float:
            return 1 if "fma" in self.target.vector.instructions else 2
        if place.group > 1 or not place.lane:
            return UNPACKED.get(place.instruction, 1)
        # Wide integer lanes need all multipliers, and two vectors an addition of their own.
        return max(self.target.vector.multiply_adds, sum(place.lane in scalar.variables(x) for x in product.args))

    def _add_instructions(self, count: float, vector: bool, block: _Block) -> None:
        if vector:
            block.vector += count
        else:
            block.scalar += count

    def _add_part(self, part: Expr, place: _Place, block: _Block) -> None:
        used = scalar.variables(part)
        loads = set(scalar.loads(part))
        in_registers = any(self.buffers[load.buffer].level == REGISTERS for load in loads)
        if place.loop and place.loop not in used and not in_registers:
            return
        copies = math.prod(len(trips) for name, trips in place.unrolled.items() if name in used)
        if len(loads) == 1:
            copies = min(copies, _distinct(next(iter(loads)), place))
        vector = place.lane in used
        match part:
            case Load():
                self._add_access(part, copies, place, block)
            case Apply(function):
                count = self.slow.get(function, FUNCTIONS[function].cost)
                if vector and self.target.vector.lanes(part.args[0].dtype) > 1:
                    block.vector += copies * count * (2 if function == "mul" else 1)
                elif function in self.slow:
                    block.inner += copies * count * (place.lanes if vector else 1)
                else:
                    block.scalar += copies * count * (place.lanes if vector else 1)
            case Cast(value, dtype) if vector and self.issue.flexible_accesses:
                block.vector += copies * (value.dtype.is_float != dtype.is_float)
            case Cast(value, dtype) if vector:
                block.vector += copies * max(1, math.log2(dtype.size / value.dtype.size))
            case Cast(value, dtype) if value.dtype.is_float or dtype.is_float:
                block.scalar += copies * (SATURATING_CAST if value.dtype.is_float else 1)
            case Select(condition) if not isinstance(condition, Holds):
                self._add_instructions(copies, vector, block)
            case Holds(constraints):
                block.inner += self._tests(constraints, place) * (place.lanes if vector else 1) * self.issue.branch

    def _tests(self, constraints: Sequence[Affine], place: _Place) -> int:
        """How many different ones the unrolled copies make of them, without those that always hold or never."""
        tests = set[Affine]()
        for constraint in constraints:
            names = [name for name in place.unrolled if name in constraint.variables]
            for point in itertools.product(*(place.unrolled[name] for name in names)):
                tests.add(constraint.substitute({x: Affine() + n for x, n in zip(names, point, strict=True)}))
        ranges = {name: self.ranges.get(name, (value, value)) for name, value in place.values.items()}
        return sum(low < 0 <= high for low, high in (interval(test, ranges) for test in tests))

    def _add_access(self, element: Load, copies: float, place: _Place, block: _Block, stores: bool = False) -> None:
        buffer = self.buffers[element.buffer]
        if buffer.level == REGISTERS:
            return
        address = self._address(element)
        if place.lane not in scalar.variables(element):
            block.accesses += copies
            return
        size = (1 << (place.lanes - 1).bit_length()) * place.group * buffer.dtype.size
        contiguous = address.coefficient(place.lane) == place.group and not scalar.children(element)
        if contiguous and self.issue.flexible_accesses:
            block.accesses += copies
            return
        if not contiguous or size < WORD:
            block.accesses += copies * place.lanes
            block.vector += copies * place.lanes * (size >= WORD)
            return
        others = (c for atom, c in address.terms if abs(c) > place.group or (place.group == 1 and atom != place.lane))
        aligned = math.gcd(address.offset, *others) * buffer.dtype.size % size == 0 and (
            buffer.level or place.group > 1
        )
        block.accesses += copies * (1 if aligned else 2)
        block.vector_accesses += copies * (1 if aligned else 2)
        # A part of a vector is turned into place, and stored under a mask.
        if size < self.target.vector.bytes or place.lanes & (place.lanes - 1):
            block.vector += copies * ((3 if aligned else 5) if stores else 1)


def _distinct(load: Load, place: _Place) -> int:
    """How many different elements the unrolled copies of `load` read."""
    count = 1
    for index in load.indices:
        names = [x for x in place.unrolled if x in scalar.variables(Load("", (index,), load.dtype))]
        points: Iterator[tuple[int, ...]] = itertools.product(*(place.unrolled[name] for name in names))
        if isinstance(index, Affine) and len(names) > 1:
            count *= len({index.evaluate({**place.values, **dict(zip(names, x, strict=True))}) for x in points})
        else:
            count *= math.prod(len(place.unrolled[name]) for name in names)
    return count
