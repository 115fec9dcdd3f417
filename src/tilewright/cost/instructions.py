"""The machine instructions that the C++ compiler makes of one operation, by the resource that each of them uses.

Unrolled copies share their loads, and a value that a loop does not change is computed outside it. Strided vectors and
calls of the C library go lane by lane.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.core import scalar
from tilewright.core.affine import Affine, FloorDiv, Mod, linear
from tilewright.core.dtypes import DType
from tilewright.core.functions import FUNCTIONS
from tilewright.core.intervals import interval
from tilewright.core.scalar import Apply, Cast, Const, Expr, Holds, Load, Select
from tilewright.core.sizes import is_fixed
from tilewright.cost.blocks import CodeBlock, Element, Executed
from tilewright.cost.subscripts import distinct, linear_subscripts
from tilewright.hardware.instructions import INSTRUCTIONS, MOVE_CYCLES, ROW_CYCLES, Instruction
from tilewright.hardware.machine import Machine
from tilewright.tree.nodes import COPY, REGISTERS, Assign, Extern, Prefetch, Require, Scope, StartCopy

SATURATING_CAST = 8
"""The instructions that turn a float into an integer, with its tests."""
HALF_CAST = 10
"""The instructions to convert to or from float16, on a core that has none for it."""
SUBSCRIPT_DIVISION = 14
"""The instructions for an address whose subscript is divided by other than a power of two, as in a line buffer."""
ROUTINE_STEP = 12
"""The instructions that an outside routine is taken to spend on each element of its operands."""
TILE_START = 4
"""The instructions that give a microcontroller's micro-kernel its addresses."""
GROUP_LOOP = 0.1
"""What the loop over the groups of such a kernel adds, as a share of a dot product's `slots`."""
MISPREDICTED = 0.25
"""The share of the branches on data that are taken to be mispredicted."""
WORD = 8
"""The bytes in the widest scalar register."""
LINE = 64
WITHOUT_VECTORS = (DType.BOOL,)


@dataclass(slots=True)
class Mix:
    """Numbers of instructions."""

    multiply_adds: float = 0
    vector: float = 0
    """The other instructions of the vector unit, which on an out-of-order core also computes scalar floats."""
    scalar: float = 0
    loads: float = 0
    stores: float = 0
    vector_accesses: float = 0
    """Those of the loads and stores that move vectors."""
    branches: float = 0
    serial: float = 0
    """The cycles in which nothing else is issued."""

    @property
    def total(self) -> float:
        return self.multiply_adds + self.vector + self.scalar + self.loads + self.stores


class _Value(NamedTuple):
    """A subexpression that has been counted."""

    number: int
    names: frozenset[str]
    """The loops on which it depends."""
    loads: tuple[Load, ...]
    """The first two elements that it reads."""


class Translation:
    """Adds the instructions of all executions of one operation to `mix`.

    `lanes` is more than 1 if the C++ compiler turns the block's own loop into vectors of that many.
    """

    def __init__(self, executed: Executed, block: CodeBlock, machine: Machine, mix: Mix, lanes: int = 1) -> None:
        self.executed, self.mix, self.element = executed, mix, executed.element
        self.target, self.unit, self.issue = machine.target, machine.target.vector, machine.issue
        self.slow = dict(machine.target.arithmetic.function_cycles)
        self.depth = len(block.loops)
        inside = executed.loops[self.depth :]
        self.loop = block.loops[-1].loop.name if block.loops else ""
        self.hoisted = 1 / max(1, block.loops[-1].mean) if block.loops else 1
        self.unrolled = {x.loop.name: x for x in inside if x.kind == "unrolled"}
        self.rolled = {x.loop.name for x in executed.loops if x.kind == "rolled"}
        self.group = math.prod(x.most for x in inside if x.kind == "group")
        self.count, self.lane, self.lanes, self.ragged = executed.issued, "", 1, 0.0
        if vector := next((x for x in inside if x.kind == "lanes"), None):
            self.lane, self.lanes, self.ragged = vector.loop.name, vector.most, vector.short
        elif lanes > 1:
            self.count, self.lane, self.lanes = self.count * vector_share(block, lanes), self.loop, lanes
        self.counts_at_run_time = bool(vector and vector.short and self.rolled & vector.loop.stop.variables)
        # An out-of-order core divides beside its other work. Copies of a loop of one iteration share a quotient.
        self.division = SUBSCRIPT_DIVISION / (2 * self.issue.slots) if self.issue.window else SUBSCRIPT_DIVISION
        if not self.issue.window and block.loops and block.loops[-1].most == 1:
            self.division /= math.prod(x.most for x in block.loops if x.kind == "unrolled")
        self.width = 1 << (self.lanes - 1).bit_length()
        self.fuses, self.by_lane, self.shares_loads = False, False, True
        self.seen: dict[object, _Value] = {}

    def add(self) -> None:
        node, mix, instruction = self.executed.node, self.mix, self.executed.instruction
        match node:
            case Assign() if instruction == COPY:
                pass
            case Assign() if instruction and (row := INSTRUCTIONS[instruction]).kind == "quantize":
                mix.vector += self.count * math.ceil(self.group / row.group) * row.slots
            case Assign() if instruction and INSTRUCTIONS[instruction].kind == "pad":
                mix.scalar += self.count * (ROW_CYCLES + MOVE_CYCLES * self.group / max(self.unit.bytes, 4))
            case Assign() if instruction and INSTRUCTIONS[instruction].kind == "window":
                self._add_window(node)
            case Assign() if instruction and (row := INSTRUCTIONS[instruction]).scalar_registers:
                self._add_scalar_dots(node, row)
            case Assign(value=Load()) if instruction:
                self._add_transpose(node)
            case Assign(value=value) if instruction and not isinstance(value, Apply):  # a sum of bytes
                words = math.ceil(self.group / WORD)
                mix.loads += self.count * words
                mix.scalar += self.count * (words + 1)
            case Assign():
                self._add_guarded(node)
            case Scope(guard=Expr() as condition) | Require(condition):
                tested = self._add_part(condition)
                if tested.loads:
                    mix.branches += self.count
                    varies = isinstance(node, Scope) and self.loop in tested.names
                    mix.serial += self.count * self.issue.mispredict * MISPREDICTED if varies else 0
            case Prefetch():
                mix.loads += self.count
                mix.scalar += self.count
            case StartCopy():
                mix.serial += self.count * self.target.copy_start
            case Extern(routine, sources, targets):
                elements = sum(math.prod(self.element(x).buffer.shape) for x in (*sources, *targets))
                mix.scalar += self.count * (routine.instructions or elements * ROUTINE_STEP)

    def _add_scalar_dots(self, update: Assign, dot: Instruction) -> None:
        """Each group of each operand is loaded and unpacked once for a whole tile."""
        *loops, _ = (x for x in self.executed.loops[self.depth :] if x.kind in ("group", "lanes"))

        def times(load: Load | None = None) -> float:
            return self.count * math.prod(x.mean for x in loops if not load or x.loop.name in self.element(load).names)

        operands = sum(map(times, scalar.loads(update.value)))
        self.mix.loads += operands
        self.mix.multiply_adds += times() * max(dot.unpacks, 1)
        self.mix.scalar += operands * dot.unpacks + self.count * TILE_START
        self.mix.scalar += times() * GROUP_LOOP * dot.slots

    def _add_window(self, update: Assign) -> None:
        """Each column of the inputs and of the weights is loaded once. A scalar core packs its rows in pairs."""
        rows, taps, results = [x for x in self.executed.loops if x.kind == "group"][-3:]
        x = self.element(scalar.loads(update.value)[0])
        step = (x.stride(results.loop.name) or 1) // (x.stride(taps.loop.name) or 1)
        shares = not self.lane or results.most + taps.most + 2 <= self.unit.registers
        columns = (results.mean - 1) * (min(step, taps.most) if shares else taps.most) + 2 * taps.most
        self.mix.loads += self.count * columns * rows.most
        self.mix.scalar += self.count * (TILE_START + (0 if self.lane else columns * (rows.most // 2)))
        products = 2 * rows.most if self.lane else math.ceil(rows.most / 2)
        self.mix.multiply_adds += self.count * results.mean * taps.most * products

    def _add_transpose(self, copy: Assign) -> None:
        """The long rows are moved, and shuffled once for each bit of their number. Short rows may lie apart."""
        assert isinstance(copy.value, Load)
        short, long = self.executed.loops[-2:]
        if copy.value.dtype.size > 1:  # Words are turned in squares, with a pass for each bit of the side.
            side = 8 if min(short.most, self.unit.lanes(copy.value.dtype)) >= 8 else 4
            vectors = self.count * math.ceil(short.mean / side) * math.ceil(long.mean / side) * side
            self.mix.loads += vectors
            self.mix.stores += vectors
            self.mix.vector_accesses += 2 * vectors
            self.mix.vector += vectors * math.log2(side)
            return
        bits = (short.most - 1).bit_length()
        steps = [self.element(x).stride(long.loop.name) for x in (copy.target, copy.value)]
        moves = short.mean if short.most == 1 << bits and short.most in steps else long.mean
        self.mix.vector += self.count * (2 * bits * 2**bits + 4 * short.mean + 5 * moves)

    def _add_guarded(self, statement: Assign) -> None:
        """A load that stands in for padding tests its subscripts. Each vector that does so is behind its own branch.

        It shares no load with the other unrolled copies, nor on a VLIW any packet.
        """
        constraints = (x for part in self.executed.parts if isinstance(part, Holds) for x in part.constraints)
        share = min(1, sum(self._tests(x)[1] for x in constraints)) if self.lanes > 1 and self.unrolled else 0
        mix, self.shares_loads = self.mix, not share
        # A loop that runs once or not at all is a test, which unrolled copies share.
        optional = sum(x.most == 1 and x.loop.extent is None for x in self.executed.loops[self.depth :])
        mix.branches += self.count * share + optional * self._times({self.loop})
        if share and self.issue.slots > 1 and not self.issue.window:
            self.mix = Mix()
        self._add_statement(statement)
        if self.mix is not mix:
            mix.serial += self.mix.serial + self.mix.total
            mix.branches += self.mix.branches + self.count * share

    def _add_statement(self, statement: Assign) -> None:
        value, target, vector = statement.value, statement.target, bool(self.lane)
        self.fuses = "fma" in self.unit.instructions and statement.float_mode != "exact"
        self.by_lane = vector and target.dtype in WITHOUT_VECTORS
        parts: Sequence[Expr] = [value]
        if statement.combiner == "add" and isinstance(value, Apply) and value.function == "mul":
            self._add_multiply_add(value)
            parts = scalar.loads(value) if self.group > 1 else value.args
        elif statement.combiner:
            self._add_function(statement.combiner, (target, value), self.count, vector)
        elif isinstance(value, Const) and self._in_register(self.element(target)):
            self._add_simple(self.count / 2, vector, target.dtype)
        for part in parts:
            self._add_part(part, vector)
        names = self.element(target).names.union(*(self._add_part(index).names for index in scalar.children(target)))
        # What a loop only adds to stays in a register until the loop ends.
        is_local = self.element(target).buffer.level == REGISTERS
        count = self._times(names, target) if statement.combiner and not is_local else self.count
        if statement.combiner:
            self._add_access(target, count)
        self._add_access(target, count, stores=True)
        if vector and self.lane not in names:
            self._add_simple(2 * math.log2(self.width) * (count if self.lane == self.loop else self.count), True)
        indices = (index for element in self.executed.elements.values() for index in element.load.indices)
        for atom in {atom for index in indices if isinstance(index, Affine) for atom, _ in index.terms}:
            if not isinstance(atom, FloorDiv | Mod) or self.loop not in atom.value.variables:
                continue
            if not is_fixed([atom.divisor]) or atom.divisor.bit_count() > 1:
                self.mix.serial += self._times({self.loop}) * self.division

    def _times(self, names: frozenset[str] | set[str], load: Load | None = None) -> float:
        """How often a value is computed that depends on `names`. Unrolled copies share it, and so do iterations."""
        count = self.count / math.prod(max(1, x.mean) for name, x in self.unrolled.items() if name not in names)
        if self.loop and self.loop not in names:
            count *= self.hoisted * (self.lanes if self.lane == self.loop else 1)
        if load and self.shares_loads and len(used := names & self.unrolled.keys()) > 1:
            sizes = {name: x.most for name, x in self.unrolled.items()}
            axes = (tuple(x for x in axis if x[0] in used) for axis in linear_subscripts(load.indices))
            count *= min(1, math.prod(distinct(axis, sizes) for axis in axes) / math.prod(sizes[x] for x in used))
        return count

    def _units(self, dtype: DType, vector: bool) -> float:
        """The turns of a unit that one instruction takes: more than 1 if it is wider than the unit."""
        return max(1, self.width * dtype.size * self.issue.turns / (self.unit.bytes or math.inf)) if vector else 1

    def _add_simple(self, count: float, vector: bool, dtype: DType = DType.I8) -> None:
        if vector or (dtype.is_float and self.issue.window):
            self.mix.vector += count * self._units(dtype, vector)
        else:
            self.mix.scalar += count

    def _add_multiply_add(self, product: Apply) -> None:
        vector, instruction = bool(self.lane), INSTRUCTIONS.get(self.executed.instruction)
        count, additions = self.count * self._units(product.dtype, vector), 0.0
        if self.by_lane:
            count = self.count * self.lanes
        if product.dtype.is_float:
            additions = 0 if self.fuses else count
        elif self.issue.window:
            # The instructions that add products of bytes also add those of pairs in one step.
            additions = 0 if instruction and {"dot_u8_i8", "dot_i8_i8"} & self.unit.instructions else count
            count *= 2 if vector and not instruction else 1
            narrow = [x for x in scalar.loads(product) if self.group * x.dtype.size < 4 and self.group > 1]
            additions += sum(self._times(self.element(x).names, x) for x in narrow)
        elif vector and self.group == 1:
            # Wide integer lanes need all multipliers, and two vectors an addition of their own.
            count *= max(self.unit.multiply_adds, sum(self.lane in scalar.variables(x) for x in product.args))
        self.mix.multiply_adds += count if self.issue.window else count + additions
        self.mix.vector += additions if self.issue.window else 0

    def _add_function(self, function: str, args: Sequence[Expr], count: float, vector: bool) -> None:
        row, dtype = FUNCTIONS[function], args[0].dtype
        function = row.case_of or function
        size = self.slow.get(function, row.cost)
        if dtype.is_float and function in ("min", "max") and not any(isinstance(x, Const) for x in args):
            size = 3  # It must pass a NaN on.
        if function in ("add", "sub") and dtype.is_float and self.fuses and any(map(_is_product, args)):
            return
        in_library = row.header == "libm.h" or (row.header in ("activations.h", "elementary.h") and dtype is DType.F64)
        if vector and (self.by_lane or in_library or dtype.numpy.kind not in row.vector or self.unit.lanes(dtype) == 1):
            count, vector = count * self.lanes, False
            self.mix.vector += count if self.issue.window else 0
        if in_library or (function in self.slow and not vector):
            self.mix.serial += count * (size if function in self.slow else max(size, 40) / min(self.issue.scalar, 3))
        elif self.issue.window and dtype.is_float and (function == "mul" or size > 3):
            self.mix.multiply_adds += count * size * self._units(dtype, vector)
        else:
            self._add_simple(count * size * (2 if vector and function == "mul" else 1), vector, dtype)

    def _add_part(self, part: Expr, in_vector: bool = False) -> _Value:
        """Counts a subexpression, unless an equal one has been counted."""
        outer = self.by_lane
        if isinstance(part, Select) and isinstance(part.condition, Holds):
            self.by_lane |= self.lane in scalar.variables(part.condition)
        inner = [self._add_part(x, in_vector and not isinstance(part, Load)) for x in scalar.children(part)]
        key: object = part
        if isinstance(part, Load):
            names, loads = self.element(part).names, (part, *(load for x in inner for load in x.loads))
            if self.element(part).buffer.level == REGISTERS:
                names |= {self.loop, *self.unrolled}
        elif inner:
            key = part.function if isinstance(part, Apply) else part.dtype, *[x.number for x in inner]
            names, loads = frozenset().union(*[x.names for x in inner]), sum([x.loads for x in inner], ())
        else:
            names, loads = frozenset() if isinstance(part, Const) else scalar.variables(part), ()
        fresh = _Value(len(self.seen), names, loads[:2])
        if (value := self.seen.setdefault(key, fresh)) is fresh and not isinstance(part, Const):
            self._add_value(part, value, in_vector)
        self.by_lane = outer
        return value

    def _add_value(self, part: Expr, value: _Value, in_vector: bool) -> None:
        count = self._times(value.names, value.loads[0] if len(value.loads) == 1 else None)
        vector = self.lane in value.names and self.lanes > 1
        match part:
            case Load():
                self._add_access(part, count)
                if in_vector and not vector and self.issue.window and part.dtype.size * self.group < 4:
                    self.mix.vector += 2 * count  # Only whole words are broadcast as they are loaded.
            case Apply(function, args):
                self._add_function(function, args, count, vector)
            case Cast(source, dtype):
                self._add_cast(source.dtype, dtype, count, vector)
            case Select(condition) if not isinstance(condition, Holds):
                self._add_simple(count, vector, part.dtype)
            case Holds(constraints):
                tests = sum(self._tests(x)[0] * (self.lanes if self.lane in x.variables else 1) for x in constraints)
                self.mix.branches += self._times({self.loop}) * tests

    def _add_cast(self, source: DType, target: DType, count: float, vector: bool) -> None:
        wider = max(source, target, key=lambda dtype: dtype.size)
        if DType.F16 in (source, target):
            self._add_simple(count * (2 if self.issue.window else HALF_CAST), vector, DType.F32)
        elif vector and self.issue.window:
            steps = SATURATING_CAST if source.is_float and target.is_integer else 1
            self._add_simple(count * (steps + max(0, math.log2(source.size / target.size))), True, wider)
        elif vector and self.issue.flexible_accesses:
            self.mix.vector += count if source.is_float != target.is_float else 0
        elif vector:
            self.mix.vector += count * max(1, math.log2(target.size / source.size))
        elif source.is_float or target.is_float:
            # A narrow type is clamped while it is a float, which takes fewer tests.
            saturating = SATURATING_CAST if target.size >= 4 else SATURATING_CAST / 2
            self.mix.scalar += count * (saturating if source.is_float and target.is_integer else 1)

    def _tests(self, constraint: Affine) -> tuple[int, float]:
        """How many different tests the unrolled copies make at run time, and the share of the copies that make one."""
        terms = [(c, self.unrolled[str(name)]) for name, c in constraint.terms if name in self.unrolled]
        ranges = {x.loop.name: x.values for x in self.executed.loops}
        low, high = interval(constraint - linear((x.loop.name, c) for c, x in terms), ranges)
        steps = ([c * n for n in range(x.values[0], x.values[1] + 1)] for c, x in terms)
        offsets = [sum(point) for point in itertools.product(*steps)]
        undecided = [offset for offset in offsets if low + offset < 0 <= high + offset]
        return len(set(undecided)), len(undecided) / len(offsets)

    def _in_register(self, element: Element) -> bool:
        """A small local array is on the stack if a loop of the machine code steps through it."""
        return element.buffer.level == REGISTERS and self.rolled.isdisjoint(element.names)

    def _add_access(self, load: Load, count: float, stores: bool = False) -> None:
        if self._in_register(element := self.element(load)):
            # What the registers cannot hold of a local array is on the stack. The compiler needs two for itself.
            size = element.buffer.bytes / max(self.unit.bytes, load.dtype.size) if self.issue.window else 0
            spilled = count * max(0, 1 - (self.unit.registers - 2) / size) if size else 0
            self.mix.stores += spilled if stores else 0
            self.mix.loads += 0 if stores else spilled
            return
        moves, shuffles, vector = self._moves(element, stores)
        self.mix.stores += count * moves if stores else 0
        self.mix.loads += 0 if stores else count * moves
        self.mix.vector_accesses += count * moves if vector else 0
        self.mix.vector += count * shuffles
        self.mix.branches += count if vector and self.counts_at_run_time and self.issue.window else 0

    def _moves(self, element: Element, stores: bool) -> tuple[float, float, bool]:
        """The loads or stores of one access, the vector instructions around them, and whether they move vectors."""
        if self.lane not in element.names:
            return 1, 0, False
        dtype = element.load.dtype
        size = self.width * self.group * dtype.size
        contiguous = element.stride(self.lane) == self.group and dtype not in WITHOUT_VECTORS
        if self.by_lane or not contiguous:
            return self.lanes, self.lanes if size >= WORD else 0, False
        start = element.address
        others = (c for atom, c in start.terms if abs(c) > self.group or (self.group == 1 and atom != self.lane))
        aligned = math.gcd(start.offset, *others) * dtype.size % size == 0
        partial = 1 if self.lanes < self.width else self.ragged
        if self.issue.window:
            # A load that straddles two lines counts twice, and a store four times.
            straddles = 0 if aligned else min(1, size / LINE) * (3 if stores else 1)
            moves = max(1, size * self.issue.turns / (self.unit.bytes or size)) + straddles
            # Without masks, part of a vector is stored lane by lane.
            by_lanes = partial * self.lanes / 2 if stores and not self.issue.flexible_accesses else 0
            return moves + by_lanes, by_lanes + (partial if self.counts_at_run_time else 0), True
        if self.issue.flexible_accesses:
            return 1, 0, False
        if size < WORD:
            return self.lanes, 0, False
        aligned = aligned and bool(element.buffer.level or self.group > 1)
        # A part of a vector is turned into place, and stored under a mask.
        partial = 1 if size < self.unit.bytes else partial
        return 1 if aligned else 2, partial * ((3 if aligned else 5) if stores else 1), True


def _is_product(expr: Expr) -> bool:
    return isinstance(expr, Apply) and expr.function == "mul"


def vector_share(block: CodeBlock, lanes: int) -> float:
    """The share of its iterations that a vectorized loop keeps: whole vectors, and the rest one by one."""
    trips = block.loops[-1]
    rest = trips.most % lanes if not trips.short else (lanes - 1) / 2
    return min(1, ((trips.mean - rest) / lanes + rest) / trips.mean)
