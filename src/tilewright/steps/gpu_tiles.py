"""Steps that make whole tiles of a product, and keep its operands in a GPU's shared memory and registers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, var
from tilewright.core.checks import has_checks
from tilewright.core.intervals import Ranges, interval
from tilewright.core.scalar import Apply, Cast, Const, Expr, Holds, Load, Select, holds, select
from tilewright.hardware.target import Target
from tilewright.kernel.directive import Count, Extent, Name, ScheduleError, Size
from tilewright.kernel.reads import reads_of, replaced
from tilewright.steps.gpu_threads import GpuStep, check_gpu
from tilewright.steps.step import Site, Step, change_loops, fresh_name
from tilewright.tree.launches.forms import constraints_of, early_ends, guarded, most_trips, only_statement, spacing
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import REGISTERS, Assign, Buffer, Function, Loop, Node, Scope, Tile, may_reorder, nest
from tilewright.tree.regions import ranges_inside
from tilewright.tree.traversal import (
    children,
    declarations,
    reads,
    rewrite,
    written_buffers,
)


@dataclass(frozen=True)
class PadLoop(Step):
    """Runs `size` iterations of a loop that may have fewer, with a guard around each statement.

    for i in 0..min(64, 100 - 64 * io): S      =>      for i in 0..64: if 64 * io + i < 100: S
    """

    loop: Name
    size: Size
    of: Name = ""

    def rewrite(self, function: Function) -> Function:
        return change_loops(function, self.loop, self.of, self._padded)

    def _padded(self, site: Site) -> Node:
        loop, ranges = site.loop, ranges_inside(site.before, site.ranges)
        if loop.start != Affine() or loop.step != 1 or most_trips(loop, ranges) > self.size:
            raise ScheduleError(f"{loop.name} does not count from 0 to at most {self.size}", remedy="Split it first.")
        guard = holds(*early_ends(loop, self.size, ranges))

        def rule(node: Node) -> Node:
            if isinstance(node, Scope) and node.guard is not None and scalar.loads(node.guard):
                raise ScheduleError(f"a condition inside {loop.name} reads memory, which the new iterations may not")
            return node if isinstance(node, Tile | Scope) else guarded(guard, node)

        tile = site.with_loops(replace(loop, stop=affine(self.size)))
        return replace(tile, body=rewrite(tile.body, rule))


@dataclass(frozen=True)
class StageOperand(GpuStep):
    """In each iteration of `loop`, copies what a product reads of `array` into a buffer with an axis for each loop.

        for m, n, k: sum[m, n] += x[m / 7, m % 7 + k] * ...      =>      for m, k: tile[m, k] = x[m / 7, m % 7 + k]
                                                                         for m, n, k: sum[m, n] += tile[m, k] * ...

    Unlike `stage`, it follows the loops and not the array's axes, so it also unfolds a convolution's windows. The
    buffer has zeros where a guard skips the product. Its rows are `padding` elements longer, which keeps the threads
    that read down a column in different banks. With two `copies`, the next tile arrives while this one is in use.
    """

    array: Name
    loop: Name
    name: Name
    of: Name = ""
    memory: str = "shared"
    copies: Count = 1
    padding: Extent = 0

    def expand(self, function: Function, target: Target) -> Sequence[Step]:
        check_gpu(target)
        memories = [*(x.name for x in target.memories if x.kind == "scratchpad"), REGISTERS]
        if self.memory not in memories or self.copies > 2:
            raise ScheduleError(f"a buffer has 1 or 2 copies, in {' or '.join(memories)}")
        if fresh_name(function, self.name) != self.name:
            raise ScheduleError(f"the name {self.name!r} is already in use", remedy="Choose another.")
        return (self,)

    def rewrite(self, function: Function) -> Function:
        return change_loops(function, self.loop, self.of, self._staged)

    def _staged(self, site: Site) -> Node:
        whole = nest(site.after, site.tile.body)
        scope = whole if isinstance(whole, Scope) and whole.guard is None and whole.children else Scope((whole,))
        *copies, product = scope.children
        loops, inner = (product.loops, product.body) if isinstance(product, Tile) else ((), product)
        if not (found := only_statement(inner)) or not all(loop.extent and loop.start == Affine() for loop in loops):
            raise ScheduleError(f"{self.loop} does not end with one statement in whole tiles", remedy="Use pad_loop.")
        tests, update = found
        read = next((x for x in reads_of(update.value) if x.load.buffer == self.array), None)
        if read is None or self.array in written_buffers(scope) or scalar.children(read.load):
            raise ScheduleError(f"{self.array} is not an operand that {self.loop} reads at known places")
        if _is_conditional(update.value, read.whole):
            raise ScheduleError(f"{self.array} is read only under a condition")
        ranges = ranges_inside((*site.before, site.loop, *loops), site.ranges)
        own = [replace(loop, binding="") for loop in loops if loop.name in scalar.variables(read.whole)]
        own.sort(key=lambda loop: -spacing(read.load, site.buffers[self.array], loop.name, ranges))
        others = {loop.name for loop in loops} - {loop.name for loop in own}
        if any(x.variables & others and x.variables & {loop.name for loop in own} for x in tests):
            raise ScheduleError(f"a guard ties the elements of {self.array} to other loops")
        shape = tuple(loop.stop.offset for loop in own)
        stored = replace(Layout.ordered(shape), shape=(*shape[:-1], *(n + self.padding for n in shape[-1:])))
        buffer = Buffer(self.name, read.load.dtype, shape, stored if self.padding else None, self.memory, self.copies)
        element, zero = buffer.at(*(var(loop.name) for loop in own)), Const(0, buffer.dtype)
        # A buffer has a value for every iteration, so its readers need no guard of their own.
        needed = [] if _is_within(read.load, site.buffers, ranges) else [x for x in tests if not x.variables & others]
        value = select(holds(*needed), read.whole, zero)
        if read.guard and read.fill == zero:
            value = select(holds(*needed, *read.guard.constraints), read.load, zero)
        copy = nest(own, Assign(element, value, label=self.name, injective=True))
        reader = guarded(holds(*tests), replace(update, value=replaced(update.value, read.whole, element)))
        body = Scope((*copies, copy, nest(loops, reader)), (*scope.buffers, buffer))
        return site.around((*site.before, site.loop), body)


def _is_conditional(expr: Expr, read: Expr) -> bool:
    choices = (x for x in scalar.walk(expr) if isinstance(x, Select) and x != read)
    return any(part == read for x in choices for side in (x.then, x.otherwise) for part in scalar.walk(side))


def _is_within(load: Load, buffers: Mapping[str, Buffer], ranges: Ranges) -> bool:
    """Whether it is an element of an array on the chip, in every iteration."""
    buffer = buffers[load.buffer]
    ends = (interval(x, ranges) if isinstance(x, Affine) else (-1, 0) for x in load.indices)
    return bool(buffer.level) and all(0 <= low <= high < n for (low, high), n in zip(ends, buffer.shape, strict=True))


@dataclass(frozen=True)
class DropGuards(GpuStep):
    """Lets the statements `of` that touch only staged tiles and registers run in the iterations that `pad_loop` added.

    Either no result depends on those, or they add a product of two zeros to a sum whose order is free.
    """

    of: Name

    def rewrite(self, function: Function) -> Function:
        # Several stages may each declare a `sum`, so what is known of a name comes from the scope last entered.
        buffers, depths, homes = dict(declarations(function)), dict[str, int](), dict[str, Node]()

        def is_needed(test: Affine, update: Assign, loops: tuple[Loop, ...]) -> bool:
            ranges, target = ranges_inside(loops, dict(function.symbols)), update.target
            operands = [x for x in reads(update) if scalar.variables(x) & test.variables]
            if not all(_is_within(x, buffers, ranges) for x in (target, *operands)):
                return True
            found = list(_with_tests(homes[target.buffer], ()))
            inner = test.variables & {loop.name for loop in loops[depths[target.buffer] :]}
            if inner <= {x.variable for x in target.indices if isinstance(x, Affine)}:
                uses = ((y, tests) for x, tests in found for y in reads(x) if y.buffer == target.buffer)
                return any(element != target or test not in tests for element, tests in uses)
            return not _adds_zero(update, test, [x for x, _ in found if isinstance(x, Assign)])

        def visit(node: Node, loops: tuple[Loop, ...]) -> Node:
            if isinstance(node, Tile):
                return replace(node, body=visit(node.body, loops + node.loops))
            if not isinstance(node, Scope):
                return node
            buffers.update((x.name, x) for x in node.buffers)
            for x in (x for x in node.buffers if x.level == REGISTERS):
                depths[x.name], homes[x.name] = len(loops), node
            if (single := only_statement(node)) is None:
                return replace(node, children=tuple(visit(child, loops) for child in node.children))
            tests, update = single
            if update.label != self.of or update.target.buffer not in depths or has_checks(update.value):
                return node
            return guarded(holds(*(x for x in tests if is_needed(x, update, loops))), update)

        return replace(function, body=visit(function.body, ()))


def _with_tests(node: Node, tests: tuple[Affine, ...]) -> Iterator[tuple[Node, tuple[Affine, ...]]]:
    """Every node, with the constraints of the guards around it."""
    yield node, tests
    for child in children(node):
        yield from _with_tests(child, tests + constraints_of(node.guard) if isinstance(node, Scope) else tests)


def _adds_zero(update: Assign, test: Affine, statements: Sequence[Assign]) -> bool:
    """Whether it adds a product of two tiles, both of which were given zeros where the test fails."""

    def is_zero(factor: Expr) -> bool:
        element = factor.value if isinstance(factor, Cast) else factor
        match [x for x in statements if isinstance(element, Load) and x.target.buffer == element.buffer]:
            case [Assign(target, Select(Holds(constraints), _, fill), "")]:
                return target == element and test in constraints and fill == Const(0, fill.dtype)
        return False

    is_free = may_reorder(update.float_mode) or not update.target.dtype.is_float
    is_product = isinstance(update.value, Apply) and update.value.function == "mul" and update.combiner == "add"
    return is_free and is_product and all(map(is_zero, scalar.children(update.value)))
