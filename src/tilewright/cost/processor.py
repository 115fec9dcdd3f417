"""What a function costs on a processor: the issue of its instructions, the stalls for its caches, and its copies."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from tilewright.cost.blocks import CodeBlock, Executed, blocks_of
from tilewright.cost.caches import Fetch, fetches, stalls
from tilewright.cost.copies import copy_cycles
from tilewright.cost.issue import issue_cycles
from tilewright.hardware.machine import Machine
from tilewright.tree.copies import count_copies
from tilewright.tree.nodes import Function, StartCopy, WaitForCopies


class Accuracy(IntEnum):
    """How a predicted count relates to that of a run. A sum has the largest of its terms'."""

    EXACT = 0
    BOUND = 1
    """No run counts more, whatever its data."""
    ESTIMATE = 2


@dataclass(frozen=True, slots=True)
class Cost:
    cycles: int = 0
    compute_cycles: int = 0
    """The cycles of the busiest core, if no access waited for memory."""
    copy_cycles: int = 0
    """The cycles for which the copy engine is busy."""
    dma_bytes: int = 0
    limits: Mapping[str, float] = field(default_factory=dict)
    """The cycles by what limits them: `arithmetic`, `loads`, `issue`, `latency`, `threads`, or a level of memory."""
    global_bytes: int = 0
    """What a GPU's threads read and write in global memory."""
    accuracy: Accuracy = Accuracy.EXACT
    """It applies to `global_bytes`."""

    @property
    def bottleneck(self) -> str:
        return max(self.limits, key=self.limits.__getitem__, default="")

    def __add__(self, other: Cost) -> Cost:
        return Cost(
            self.cycles + other.cycles,
            self.compute_cycles + other.compute_cycles,
            self.copy_cycles + other.copy_cycles,
            self.dma_bytes + other.dma_bytes,
            dict(Counter(self.limits) + Counter(other.limits)),
            self.global_bytes + other.global_bytes,
            max(self.accuracy, other.accuracy),
        )

    def __mul__(self, times: int) -> Cost:
        limits = {name: cycles * times for name, cycles in self.limits.items()}
        cycles, computing, copying = self.cycles * times, self.compute_cycles * times, self.copy_cycles * times
        return Cost(
            cycles, computing, copying, self.dma_bytes * times, limits, self.global_bytes * times, self.accuracy
        )


def processor_cost(function: Function, machine: Machine, constants: Collection[str] = ()) -> tuple[Cost, list[Fetch]]:
    """The cost, and the lines that the busiest core fetches."""
    target, root = machine.target, blocks_of(function, machine.threads)
    blocks = list(root.walk())
    limits = {block: issue_cycles(block, machine) for block in blocks}
    own = {block: sum(limits[block].values()) for block in blocks}
    found = fetches(root, machine, constants)
    busy = {block: sum(own[inner] for inner in block.walk()) for block in blocks}
    waits, total = stalls(found, busy, machine), dict[str, float]()
    for block in blocks:
        forks = {"threads": block.entries * target.fork} if block.threads > 1 else {}
        parts = {**limits[block], **waits[block], **forks}
        own[block], waiting = sum(parts.values()), sum(waits[block].values())
        name = max(waits[block], key=waits[block].__getitem__) if waiting > own[block] / 2 else ""
        name = name or max({**limits[block], **forks}, key=parts.__getitem__)
        total[name] = total.get(name, 0) + own[block]
    copies, cycles, copying = count_copies(function.body), sum(own.values()), 0.0
    if copies.copies:
        copying = copy_cycles(target.memories[0], copies.bytes, copies.runs, copies.copies)
        timeline = _Timeline(machine, own)
        timeline.run(root, 1)
        if timeline.now - cycles > cycles / 2:
            total = {target.memories[0].name: timeline.now}
        cycles = max(cycles, timeline.now)
    return Cost(round(cycles), round(busy[root]), round(copying), copies.bytes, total), found


class _Timeline:
    """Plays the starts of copies and the waits for them, with the mean duration of each piece of work between."""

    def __init__(self, machine: Machine, own: Mapping[CodeBlock, float]) -> None:
        self.memory, self.own = machine.target.memories[0], own
        self.now = self.engine = 0.0
        self.done: dict[int, float] = {}

    def run(self, block: CodeBlock, share: float) -> None:
        """Plays one iteration, or a `share` of one if a guard often skips the block."""
        for part in block.parts:
            scale = share / block.iterations
            if isinstance(part, CodeBlock):
                self._run_loop(part, part.iterations * scale)
            elif isinstance(part.node, StartCopy):
                self.engine = max(self.engine, self.now) + self._duration(part.node, part) * part.count * scale
                self.done[part.node.channel] = self.engine
            elif isinstance(part.node, WaitForCopies):
                self.now += max(0, self.done.get(part.node.channel, 0) - self.now) * min(1, part.count * scale)
        self.now += self.own[block] * share / block.iterations

    def _run_loop(self, block: CodeBlock, trips: float) -> None:
        if not any(isinstance(x.node, StartCopy | WaitForCopies) for x in block.all_operations()):
            self.now += sum(self.own[inner] for inner in block.walk()) * trips / block.iterations
            return
        # After two iterations the loop is in its steady state, and the others take as long as the last.
        played = min(2, math.ceil(trips))
        for _ in range(played):
            before, engine, done = self.now, self.engine, dict(self.done)
            self.run(block, min(1, trips / played))
        rest = max(0, trips - played)
        shift = rest * (self.now - before)
        queued = max(shift, rest * (self.engine - max(engine, before))) if self.engine > engine else 0
        self.done = {channel: x + (queued if x != done.get(channel) else 0) for channel, x in self.done.items()}
        self.now, self.engine = self.now + shift, self.engine + queued

    def _duration(self, copy: StartCopy, executed: Executed) -> float:
        middle = {x.loop.name: sum(x.values) // 2 for x in executed.loops}
        runs = math.prod(max(1, stride.count.evaluate(middle)) for stride in copy.strides)
        return copy_cycles(self.memory, runs * max(1, copy.run.evaluate(middle)) * copy.target.dtype.size, runs)
