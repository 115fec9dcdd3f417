"""Steps that say how a loop runs: unrolled, on vector lanes, on threads, or as one instruction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, var
from tilewright.core.diagnostics import suggest
from tilewright.core.dtypes import DType
from tilewright.core.intervals import interval
from tilewright.core.names import Namer
from tilewright.core.scalar import Apply, Cast, Const, Holds, Load, Select
from tilewright.hardware.instructions import INSTRUCTIONS, NARROW, Instruction
from tilewright.hardware.machine import BINDINGS
from tilewright.hardware.target import Target
from tilewright.kernel.directive import MAX_UNROLL, Count, Name, ScheduleError, target_instruction
from tilewright.kernel.reads import quantization_of, reads_of
from tilewright.steps.gpu_threads import check_gpu
from tilewright.steps.loops import Peel, Sink, Split, first_conflict, trip_count
from tilewright.steps.step import Site, Step, change_loops, find_sites, fresh_name
from tilewright.tree.formula import identity
from tilewright.tree.launches.forms import GPU_BINDINGS
from tilewright.tree.nodes import (
    CONCURRENT,
    CORES,
    LANES,
    REGISTERS,
    Assign,
    Buffer,
    Function,
    Loop,
    Node,
    Scope,
    Tile,
    may_reorder,
    nest,
)
from tilewright.tree.regions import accesses, ranges_inside


@dataclass(frozen=True)
class Unroll(Step):
    """Unrolls `factor` iterations at a time, or by default the whole loop."""

    loop: Name
    factor: Count | None = None
    of: Name = ""

    def expand(self, function: Function, target: Target) -> Sequence[Step]:
        if self.factor is None:
            return (self,)
        inner = fresh_name(function, f"{self.loop}_inner")
        return Split(self.loop, self.factor, self.loop, inner, self.of), Peel(inner, self.of), Unroll(inner, of=self.of)

    def rewrite(self, function: Function) -> Function:
        def unrolled(site: Site) -> Node:
            _check_short(site, "unrolling", "Give a factor.")
            return site.with_loops(replace(site.loop, unroll=True))

        return change_loops(function, self.loop, self.of, unrolled)


def _check_short(site: Site, purpose: str, remedy: str) -> None:
    if interval(trip_count(site.loop), ranges_inside(site.before, site.ranges))[1] > MAX_UNROLL:
        what = f"{site.loop.name} can run more often than the limit of {MAX_UNROLL} for {purpose}"
        raise ScheduleError(what, remedy=remedy)


@dataclass(frozen=True)
class Bind(Step):
    """Runs a loop's iterations at the same time: on `lanes` of a vector, on `cores`, or along an array's `x` or `y`.

    A GPU has `blocks`, `warps` and `threads`.
    """

    loop: Name
    to: str
    of: Name = ""

    def expand(self, function: Function, target: Target) -> Sequence[Step]:
        if self.to in GPU_BINDINGS:
            check_gpu(target)
        return (self,)

    def rewrite(self, function: Function) -> Function:
        def bound(site: Site) -> Node:
            if self.to == LANES:
                _check_short(site, "a vector", "Split it first, or use vectorize.")
            return site.with_loops(replace(site.loop, binding=self.to))

        if self.to not in (known := BINDINGS + GPU_BINDINGS):
            raise ScheduleError(f"a loop cannot be bound to {self.to!r}", remedy=suggest(self.to, known))
        return change_loops(function, self.loop, self.of, bound)

    def conflict(self, function: Function) -> str | None:
        """Lanes can add into one element, and so can an array's units. Threads cannot."""
        return first_conflict(function, self.loop, self.of, reductions=self.to not in CONCURRENT)


@dataclass(frozen=True)
class Parallel(Step):
    """Shares a loop's iterations among the threads."""

    loop: Name
    of: Name = ""

    def expand(self, function: Function, target: Target) -> Sequence[Step]:
        return (Bind(self.loop, CORES, self.of),)


@dataclass(frozen=True)
class Vectorize(Step):
    """Runs `lanes` iterations at once, by default as many as the target's vectors hold.

    It splits the loop, binds the inner part to lanes, and moves that part inside everything that the loop holds.
    """

    loop: Name
    lanes: Count | None = None
    of: Name = ""

    def expand(self, function: Function, target: Target) -> Sequence[Step]:
        loop, of = self.loop, self.of
        types = (access.element.dtype for site in find_sites(function, loop, of) for access in accesses(site.tile))
        width = self.lanes or max(2, min(map(target.vector.lanes, types), default=2))
        lane = fresh_name(function, f"{loop}_lane")
        return Split(loop, width, loop, lane, of), Bind(lane, LANES, of), Peel(lane, of), Sink(lane)


@dataclass(frozen=True)
class Tensorize(Step):
    """Makes `loops` the innermost around each statement that `instruction` can compute, and prints them as its call.

    for part: for lane: sum[lane] += x[part] * w[lane, part]      =>      dot_u8_i8(sum, x, w)
    """

    instruction: Name
    loops: tuple[Name, ...]
    of: Name = ""

    def expand(self, function: Function, target: Target) -> Sequence[Step]:
        target_instruction(self.instruction, target)
        return (self,)

    def rewrite(self, function: Function) -> Function:
        def tensorized(site: Site) -> Node:
            by_name = {loop.name: loop for loop in site.tile.loops}
            inner = tuple(by_name[name] for name in self.loops if name in by_name)
            outer = tuple(loop for loop in site.tile.loops if loop not in inner)
            bounds = (bound for loop in outer for bound in (loop.start, loop.stop))
            is_free = len(inner) == len(self.loops) and all(x.variables.isdisjoint(self.loops) for x in bounds)
            if not is_free or not _computes(INSTRUCTIONS[self.instruction], inner, site.tile.body):
                return site.tile
            return site.around(outer, Tile(inner, site.tile.body, instruction=self.instruction))

        result = change_loops(function, self.loops[-1], self.of, tensorized) if self.loops else function
        if result == function:
            what = f"{self.instruction} cannot compute any statement whose innermost loops are {', '.join(self.loops)}"
            raise ScheduleError(what, remedy="Leave the step out, or undo the change to the steps before it.")
        return result


def suits_tensor_cores(instruction: Instruction, update: Assign) -> bool:
    """Whether it adds a product of the instruction's type, in a float mode that allows how the instruction rounds."""
    is_product = isinstance(update.value, Apply) and update.value.function == "mul" and update.combiner == "add"
    factors = [x.value if isinstance(x, Cast) else x for x in scalar.children(update.value)]
    are_reads = all([read.whole for read in reads_of(x)] == [x] and x.dtype is instruction.input for x in factors)
    is_allowed = update.float_mode == "fastest" if instruction.input is DType.F32 else may_reorder(update.float_mode)
    return is_product and are_reads and is_allowed and update.target.dtype is instruction.accumulator


def _computes(instruction: Instruction, loops: Sequence[Loop], statement: Node) -> bool:
    """Whether the statement and its loops have the instruction's form. In each form, any order of loops is legal."""
    *others, last = loops
    is_serial = not last.binding and last.start == Affine() and last.step == 1
    match instruction.kind, statement:
        case "dot", Assign(_, Apply("mul", (Cast(Load() as x), Cast(Load() as w)), instruction.accumulator), "add"):
            # With scalar accumulators it takes a whole tile, and a run of groups.
            is_tile = all(x.extent and x.start == Affine() and x.step == 1 and x.binding != CORES for x in others)
            fits = is_tile if instruction.scalar_registers else [loop.binding for loop in others] == [LANES]
            has_types = x.dtype is instruction.input and w.dtype in instruction.weights
            is_group = is_serial and last.extent == instruction.group
            return has_types and is_group and fits
        case "window", Assign(
            _, Apply("mul", (Cast(Load(dtype=DType.I8)), Cast(Load(dtype=DType.I8))), DType.I32), "add"
        ):
            is_tile = [loop.binding for loop in loops] in (["", "", ""], ["", "", "", LANES])
            return is_tile and all(x.extent and x.start == Affine() and x.step == 1 for x in loops)
        case "pad", Assign(target, Select(Holds(), Load() as source, Const()), ""):
            is_plain = all(not x.binding and x.step == 1 for x in loops) and statement.injective
            return is_plain and len(loops) <= 2 and source.dtype.size == 1 and source.buffer != target.buffer
        case "mma", Assign():
            return len(others) == 4 and is_serial and suits_tensor_cores(instruction, statement)
        case "sum", Assign(_, Cast(Load(dtype=DType.I8), DType.I32), "add"):
            return not others and is_serial and (last.extent or 1) % 4 == 0
        case "widening", Assign(_, Apply("mul", (Cast(a), Cast(b)), DType.I32), "add"):
            return not others and last.binding == LANES and a.dtype in NARROW and b.dtype in NARROW
        case "quantize", Assign(_, value, ""):
            return not others and not last.binding and last.step == 1 and quantization_of(value) is not None
        case "transpose", Assign(target, Load() as source, ""):
            is_plain = len(others) == 1 and is_serial and not others[0].binding and statement.injective
            return is_plain and source.dtype.size == instruction.input.size and source.buffer != target.buffer
    return False


@dataclass(frozen=True)
class SplitAccumulator(Step):
    """Gives each iteration of the innermost loops of a reduction, from `loop` inward, an accumulator of its own.

    for o: for l: sum += x[16 * o + l]      =>      for o: for l: partial[l] += x[16 * o + l]
                                                    for l: sum += partial[l]
    """

    loop: Name
    of: Name = ""

    def rewrite(self, function: Function) -> Function:
        return change_loops(function, self.loop, self.of, self._split)

    def conflict(self, function: Function) -> str | None:
        return first_conflict(function, self.loop, self.of, reductions=True)

    def _split(self, site: Site) -> Node:
        update, spread = site.tile.body, (site.loop, *site.after)
        names = {loop.name for loop in site.tile.loops}
        if not isinstance(update, Assign) or not update.combiner or names & scalar.variables(update.target):
            raise ScheduleError(f"the loops around {self.loop} are not those of a reduction into one element")
        ranges = ranges_inside(site.tile.loops, site.ranges)
        loops = [Loop.over(loop.name, ranges[loop.name][1] + 1) for loop in spread]
        name = Namer(site.buffers)(f"partial_{update.target.buffer}")
        partial = Buffer(name, update.target.dtype, tuple(loop.extent or 0 for loop in loops), level=REGISTERS)
        own, first = (
            partial.at(*(var(loop.name) for loop in loops)),
            partial.at(*[0] * (len(loops) - 1), var(loops[-1].name)),
        )

        def step(target: Load, value: scalar.Expr, combiner: str = update.combiner) -> Assign:
            return replace(update, target=target, value=value, combiner=combiner, instance=())

        nodes = [nest(loops, step(own, identity(update.combiner, own.dtype), ""))]
        nodes.append(replace(site.tile, body=replace(update, target=own)))
        if len(loops) > 2:
            raise ScheduleError(f"at most one loop may be inside {self.loop}")
        if len(loops) == 2:
            nodes.append(Tile((replace(loops[0], start=affine(1)), loops[1]), step(first, own)))
        return Scope((*nodes, Tile((loops[-1],), step(update.target, first))), (partial,))
