"""What a function costs on a GPU: for each launch, its occupancy, its instructions, and its traffic in whole sectors.

Nothing here has been fitted to a device. The figures follow from the rates in the target file.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilewright.core import scalar
from tilewright.core.checks import has_checks
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Apply, Expr, Load
from tilewright.cost.iterations import Iterations
from tilewright.cost.processor import Accuracy, Cost
from tilewright.hardware.target import Target
from tilewright.tree.launches.forms import (
    ACROSS_THREADS,
    ASYNC_COPY,
    TENSOR_CORES,
    VECTOR_BYTES,
    WARP,
    is_launch,
    is_thread_loop,
    shared_offsets,
    threads_of,
)
from tilewright.tree.launches.loads import Conditions, each_load, evaluated, loaded_ahead, repeated_parts, written_out
from tilewright.tree.launches.lowering import lower_launches
from tilewright.tree.nodes import (
    PRIVATE,
    REGISTERS,
    SHARED,
    Assign,
    Barrier,
    Block,
    Buffer,
    Extern,
    Function,
    Leave,
    Loop,
    Node,
    Scope,
    Tile,
)
from tilewright.tree.traversal import children, expressions, local_buffers, walk, written_buffers

SECTOR = 32
"""The bytes that the cache moves at once."""
OTHER_REGISTERS = 32
"""What a thread needs beside its arrays, for addresses and values on their way."""
MAX_REGISTERS = 255
SCHEDULERS = 4
BUSY_WARPS = 8
"""With fewer warps than this, a multiprocessor waits for the results of its own instructions."""
LOADS_IN_FLIGHT = 4
RESERVED_SHARED_BYTES = 1024


@dataclass(slots=True)
class LaunchWork:
    """One launch. Its counts are for all of its blocks together."""

    blocks: float
    threads: int
    registers: int
    shared_bytes: int
    instructions: float = 0
    """Each is counted once for a whole warp."""
    operations: float = 0
    """Operations on floats, of which one on doubles counts twice."""
    tensor_macs: float = 0
    """Multiply-adds on tensor cores, of which one on float32 counts twice."""
    shared_traffic: float = 0
    sector_bytes: float = 0
    """Global traffic, with each warp's accesses rounded up to whole sectors."""
    global_bytes: float = 0
    """What the threads read and write in global memory."""
    accuracy: Accuracy = Accuracy.EXACT
    distinct_bytes: float = 0
    round_trips: float = 1
    """How often, one after the other, a thread waits for global memory."""
    times: float = field(default=1, kw_only=True)


def resident_blocks(work: LaunchWork, target: Target) -> int:
    """How many blocks a multiprocessor holds at once, by its threads, its registers and its shared memory."""
    assert target.gpu
    gpu, threads = target.gpu, -(-work.threads // WARP) * WARP
    shared = (gpu.block_shared_bytes + RESERVED_SHARED_BYTES) // (work.shared_bytes + RESERVED_SHARED_BYTES)
    return min(
        gpu.resident_blocks, gpu.resident_threads // threads, gpu.registers // (work.registers * threads), shared
    )


def launch_cost(work: LaunchWork, target: Target) -> Cost:
    assert target.gpu
    gpu, (main, *others) = target.gpu, target.memories
    cache = next((x for x in others if x.kind == "cache"), main)
    shared = next((x for x in others if x.kind == "scratchpad"), None)
    blocks = max(work.blocks, 1)
    own = math.ceil(blocks / gpu.multiprocessors)
    resident = min(max(resident_blocks(work, target), 1), own)
    share, busy = own / blocks, min(resident * math.ceil(work.threads / WARP) / BUSY_WARPS, 1) ** 0.5
    arithmetic = max(work.operations / gpu.lanes, work.tensor_macs / max(gpu.tensor_macs, 1))
    limits = {
        "arithmetic": share * arithmetic / busy,
        "issue": share * work.instructions / SCHEDULERS / busy,
        shared.name if shared else "shared": share * work.shared_traffic / ((shared and shared.bandwidth) or 128),
        cache.name: work.sector_bytes / (cache.bandwidth or math.inf) * max(gpu.multiprocessors * share / 2, 1),
        main.name: work.distinct_bytes / (main.bandwidth or math.inf),
        "latency": math.ceil(own / resident) * work.round_trips * main.latency,
    }
    name = max(limits, key=limits.__getitem__)
    cycles = (limits[name] + gpu.launch) * work.times
    computing = round(max(limits["arithmetic"], limits["issue"]) * work.times)
    bottleneck = {name if limits[name] > gpu.launch else "launch": cycles}
    moved = round(work.global_bytes * work.times)
    return Cost(round(cycles), computing, limits=bottleneck, global_bytes=moved, accuracy=work.accuracy)


def gpu_cost(function: Function, target: Target) -> Cost:
    return sum((launch_cost(work, target) for work in launches_of(function, target)), Cost())


def launches_of(function: Function, target: Target) -> list[LaunchWork]:
    """The work of each kernel at the typical sizes. One that is not launched there has `times` 0."""
    assert target.gpu
    function = lower_launches(function, target.gpu)
    buffers = {buffer.name: buffer for buffer in function.parameters if buffer.name not in dict(function.symbols)}
    return list(_on_host(function.body, (), (), buffers, Iterations.of(function)))


def _on_host(
    node: Node, loops: tuple[Loop, ...], guards: Conditions, buffers: dict[str, Buffer], iterations: Iterations
) -> Iterator[LaunchWork]:
    if isinstance(node, Tile) and is_launch(node):
        yield _Tally(node, iterations).finished(loops, guards, buffers)
        return
    if isinstance(node, Scope):
        buffers = buffers | {buffer.name: buffer for buffer in node.buffers}
        guards = guards if node.guard is None else (*guards, node.guard)
    for child in children(node):
        yield from _on_host(child, loops + node.loops if isinstance(node, Tile) else loops, guards, buffers, iterations)


def _accesses(node: Node, memory: Container[str], written: Container[str]) -> list[tuple[Load, Conditions]]:
    """The reads and then the write of the node itself, each with the conditions under which it is made."""
    match node:
        case Assign():
            update = written_out(node)
            stores = [(node.target, ())] * (2 if update.combiner else 1)
            return [*_reads(memory, update.value, node.target), *stores]
        case Block():
            return [x for index in node.indices for x in _reads(memory, index.value)]
        case Extern():
            # A routine works through pointers. What it touches is not counted, but for the start of each input.
            passed = [x for x in node.reads if x.buffer not in written]
            subscripts = (index for x in (*node.reads, *node.writes) if x not in passed for index in scalar.children(x))
            return list(each_load([*passed, *subscripts, *node.scalars]))
    return list(each_load(expressions(node)))


def _reads(memory: Container[str], value: Expr, *targets: Expr) -> Iterator[tuple[Load, Conditions]]:
    shared = [] if has_checks(value) else repeated_parts(value)
    named = dict.fromkeys([*loaded_ahead(memory, value, *targets), *shared])
    for part in named:
        yield from each_load([part], named.keys() - {part})
    yield from each_load(evaluated(value, *targets), named)


class _Tally:
    """Adds up what one launch does, on average over the times that the host makes it."""

    def __init__(self, launch: Tile, iterations: Iterations) -> None:
        self.launch, self.iterations, self.written = launch, iterations, written_buffers(launch)
        threads, arrays, nodes = threads_of(launch), local_buffers(launch), list(walk(launch))
        own = sum(x.bytes // (threads if x.level == PRIVATE else 1) for x in arrays if x.level in (PRIVATE, REGISTERS))
        registers = min(OTHER_REGISTERS + own // 4, MAX_REGISTERS)
        self.work = LaunchWork(0, threads, registers, shared_offsets(launch)[1])
        if any(isinstance(x, Block) and x.repeats for x in nodes):
            self.work.accuracy = Accuracy.ESTIMATE  # Its body is counted once.
        elif any(isinstance(x, Leave) for x in nodes):
            self.work.accuracy = Accuracy.BOUND
        self.is_staged = any(isinstance(x, Tile) and x.instruction == ASYNC_COPY for x in nodes)
        self.touched: dict[Buffer, float] = {}

    def finished(self, loops: tuple[Loop, ...], guards: Conditions, buffers: dict[str, Buffer]) -> LaunchWork:
        work, (blocks, accuracy) = self.work, self.iterations.count(loops + self.launch.loops, guards)
        work.times, work.accuracy = self.iterations.count(loops, guards)[0], max(work.accuracy, accuracy)
        if blocks and work.times:
            work.blocks = blocks / work.times
            self._visit(self.launch.body, loops + self.launch.loops, guards, buffers, "")
        work.distinct_bytes = sum(min(buffer.bytes, moved) for buffer, moved in self.touched.items())
        return work

    def _count(self, loops: Sequence[Loop], guards: Sequence[Expr]) -> tuple[float, Accuracy]:
        """Every thread runs what lies outside the threads' loops."""
        count, accuracy = self.iterations.count(loops, guards)
        return count * (1 if any(map(is_thread_loop, loops)) else self.work.threads) / self.work.times, accuracy

    def _visit(
        self, node: Node, loops: tuple[Loop, ...], guards: Conditions, buffers: dict[str, Buffer], how: str
    ) -> None:
        if isinstance(node, Tile):
            self._visit(node.body, loops + node.loops, guards, buffers, node.instruction or how)
            return
        if isinstance(node, Barrier) and self.is_staged:
            self.work.round_trips += self._count(loops, guards)[0] / self.work.threads / self.work.blocks
        elif expressions(node):
            self._statement(node, loops, guards, buffers, how)
        if isinstance(node, Scope):
            buffers = buffers | {buffer.name: buffer for buffer in node.buffers}
            guards = guards if node.guard is None else (*guards, node.guard)
        for child in children(node):
            self._visit(child, loops, guards, buffers, how)

    def _statement(
        self, node: Node, loops: tuple[Loop, ...], guards: Conditions, buffers: dict[str, Buffer], how: str
    ) -> None:
        work, (count, accuracy) = self.work, self._count(loops, guards)
        if isinstance(node, Assign) and how in TENSOR_CORES:
            size, (rows, _, columns, _, _) = 32 // TENSOR_CORES[how], (loop.extent or 1 for loop in loops[-5:])
            loaded = count * size * (1 / (16 * rows) + 1 / (8 * columns))
            work.tensor_macs += count * size / 2
            work.shared_traffic += loaded
            work.instructions += count / (16 * 8 * TENSOR_CORES[how]) + loaded / WARP / (
                VECTOR_BYTES if size == 2 else 4
            )
            return
        if isinstance(node, Assign):
            steps: float = scalar.instruction_count(node.value) + (bool(node.combiner) and not _is_product(node.value))
            steps += 4 * math.log2(work.threads) if how == ACROSS_THREADS else 0
            if how != ASYNC_COPY:
                work.instructions += count * steps / WARP
                work.operations += count * steps * {DType.F32: 1, DType.F64: 2}.get(node.target.dtype.arithmetic, 0)
        run = (loops[-1].extent or 1) if how == ASYNC_COPY else 1
        memory = {name for name, buffer in buffers.items() if buffer.level not in (REGISTERS, PRIVATE)}
        accesses = [x for x in _accesses(node, memory, self.written) if x[0].buffer in memory]
        stored = node.target if isinstance(node, Assign) else None
        reads = Counter[Load | None](element for element, _ in accesses) - Counter([stored])
        if any(map(has_checks, expressions(node))) and max(reads.values(), default=0) > 1:
            accuracy = max(accuracy, Accuracy.BOUND)  # The checks may share a variable with the value.
        for element, conditions in accesses:
            made, known = self._count(loops, (*guards, *conditions)) if conditions else (count, accuracy)
            buffer, size = buffers[element.buffer], element.dtype.size
            if buffer.level == SHARED:
                # The compiler joins the reads of an unrolled tile into vectors.
                joined = VECTOR_BYTES / size if loops[-1].unroll else run
                work.shared_traffic += made * size / (2 if loops[-1].unroll else 1)
                work.instructions += made / WARP / joined
                continue
            work.global_bytes += made * size
            work.accuracy = max(work.accuracy, accuracy, known)
            work.sector_bytes += made / run / WARP * SECTOR * self._sectors(element, buffer, loops)
            work.instructions += made / WARP / run * (2 + len(element.indices))
            self.touched[buffer] = self.touched.get(buffer, 0) + made * size
            if how != ASYNC_COPY and element != stored:
                work.round_trips = max(work.round_trips, made / work.threads / work.blocks / LOADS_IN_FLIGHT)

    def _sectors(self, element: Load, buffer: Buffer, loops: Sequence[Loop]) -> int:
        """How many the first warp touches, at the start of every other loop."""
        lanes, values = min(self.work.threads, WARP), dict[str, object](self.iterations.values)
        for loop in loops:
            values[loop.name] = np.arange(lanes) if is_thread_loop(loop) else loop.start.evaluate(values)
        address = buffer.stored.address(element.indices).evaluate(values) * element.dtype.size
        moving = (scalar.variables(index) for index in scalar.children(element))
        scattered = any(np.ptp(np.asarray(values[name])) for names in moving for name in names)
        sectors = np.unique(np.asarray(address) // SECTOR).size
        return (max(sectors, lanes // 2) if scattered else sectors) * WARP // lanes


def _is_product(value: Expr) -> bool:
    return isinstance(value, Apply) and value.function == "mul"
