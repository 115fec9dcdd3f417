"""Turns work and traffic into cycles and energy.

Every quantity may be a number or an array with an entry for each candidate, so the search and the simulator time a
mapping by the same rules. All are totals over the whole run, for one instance.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Memory
from tilewright.tree.nodes import Buffer

Amount = Any
Loads = dict[tuple[int, bool], Amount]
"""Bytes by level, and by whether they are written to it."""


@dataclass(frozen=True, slots=True)
class Stream:
    """The tiles of one tensor, on their way to one level and back."""

    loads: Loads
    transfers: Amount = 1
    latency: Amount = 0


@dataclass(frozen=True, slots=True)
class Computation:
    """A statement on the arithmetic units."""

    cycles: Amount
    streams: Sequence[Stream]


@dataclass(frozen=True, slots=True)
class Holder:
    """A level holds a tile of each stream while `body` runs, which it does `steps` times."""

    level: int
    streams: Sequence[Stream]
    steps: Amount
    body: Stage
    restarts: Amount = 1
    """How often it must wait for a first tile that another statement has only just written."""


@dataclass(frozen=True, slots=True)
class Group:
    """The children of a scope that runs `steps` times."""

    timing: str
    children: Sequence[Stage]
    steps: Amount
    synchronized: bool
    divided: int
    """From this level inward, children that run at the same time have instances of their own."""


Stage = Computation | Holder | Group


class Timed(NamedTuple):
    cycles: Amount
    arithmetic: Amount
    """The cycles if no transfer took any."""
    loads: Loads
    ramp: Amount
    """More cycles, to fill and drain the transfers that otherwise overlap the work."""
    step: Amount = 0
    """For a `Holder`, the cycles of the work on one set of its tiles."""


def largest(values: Iterable[Amount]) -> Amount:
    return functools.reduce(np.maximum, values, 0.0)


def level_cycles(machine: Machine, loads: Loads) -> dict[int, Amount]:
    """For each level with a bandwidth, how long its ports are busy."""
    cycles = {}
    for level in sorted({level for level, _ in loads}):
        memory, read, written = machine.levels[level], loads.get((level, False), 0), loads.get((level, True), 0)
        ports = [
            amount / rate for amount, rate in ((read, memory.read_bandwidth), (written, memory.write_bandwidth)) if rate
        ]
        if memory.bandwidth:
            ports.append((read + written) / memory.bandwidth)
        if ports:
            cycles[level] = functools.reduce(np.maximum, ports)
    return cycles


def _busy(machine: Machine, loads: Loads) -> Amount:
    return largest(level_cycles(machine, loads).values())


def _summed(parts: Iterable[Mapping[tuple[int, bool], Amount]]) -> Loads:
    loads: Loads = {}
    for part in parts:
        for port, amount in part.items():
            loads[port] = loads[port] + amount if port in loads else amount
    return loads


def time_phases(parts: Sequence[Stage], machine: Machine, roofline: bool) -> list[Timed]:
    """The time of each of `parts`, which starts when the one before it has finished and so has its own ramp."""
    timed = [_time(part, machine, roofline) for part in parts]
    return [part._replace(cycles=part.cycles + part.ramp) for part in timed]


def _time(stage: Stage, machine: Machine, roofline: bool) -> Timed:
    match stage:
        case Computation(cycles, streams):
            timed = Timed(cycles, cycles, _summed(stream.loads for stream in streams), 0)
        case Holder():
            inner = _time(stage.body, machine, roofline)
            loads = _summed([inner.loads, *(stream.loads for stream in stage.streams)])
            stalls, ramp = (0, 0) if roofline else _stalls(stage, inner.cycles, machine)
            cycles = inner.cycles + stalls + (stage.restarts - 1) * ramp
            timed = Timed(cycles, inner.arithmetic, loads, inner.ramp + ramp, inner.cycles / stage.steps)
        case Group():
            children = [_time(child, machine, roofline) for child in stage.children]
            timed = _time_group(stage, children, machine)
            if stage.timing == "sequence" and not roofline and np.any(stage.steps > 1):
                timed = timed._replace(cycles=timed.cycles - _fetched_early(stage, children, machine))
    return timed._replace(cycles=np.maximum(timed.cycles, _busy(machine, timed.loads)))


def _stalls(holder: Holder, inner: Amount, machine: Machine) -> tuple[Amount, Amount]:
    """The cycles that the body waits for its tiles in the steady state, and at the two ends of the run.

    A level fetches one step ahead, so a fetch hides behind one step's work and no more. A tensor that moves rarely
    moves only on steps when the more frequent ones do. Nothing waits for a write-back, unless it takes the port that
    the fetches need.
    """
    overlapped, streams = machine.levels[holder.level].overlapped, holder.streams
    step = inner / holder.steps if overlapped else 0
    bursts = [{port: amount / stream.transfers for port, amount in stream.loads.items()} for stream in streams]
    every = _summed(bursts)
    drained = {port: amount for port, amount in every.items() if _is_write_back(port, holder)}
    posted = {port for port in drained if overlapped and not machine.levels[port[0]].bandwidth}
    stalls: Amount = 0
    for position, stream in enumerate(streams):
        along = [other.transfers >= stream.transfers for other in streams]
        rarer = largest(
            other.transfers * (other.transfers <= stream.transfers if index < position else ~np.asarray(along[index]))
            for index, other in enumerate(streams)
            if index != position
        )
        loads = _summed(
            {port: x * moves for port, x in burst.items() if port not in posted}
            for burst, moves in zip(bursts, along, strict=True)
        )
        latency = largest(other.latency * moves for other, moves in zip(streams, along, strict=True))
        stalls = stalls + (stream.transfers - rarer) * np.maximum(0, _busy(machine, loads) + latency - step)
    if not overlapped:
        return stalls, 0
    first = _busy(machine, {port: amount for port, amount in every.items() if port not in drained})
    first = first + largest(stream.latency for stream in streams)
    return stalls, np.minimum(step, first) + _busy(machine, drained)


def _is_write_back(port: tuple[int, bool], holder: Holder) -> bool:
    return port[1] and port[0] < holder.level


def _fetched_early(group: Group, children: Sequence[Timed], machine: Machine) -> Amount:
    """The stalls that a repeated sequence saves, since a child's first tiles arrive during the step before them.

    That step belongs to the child before it, and may be longer than its own.
    """
    saved: Amount = 0
    for position, (holder, child) in enumerate(zip(group.children, children, strict=True)):
        before = group.children[position - 1]
        if not (isinstance(holder, Holder) and isinstance(before, Holder) and holder.level == before.level):
            continue
        # A tile that the child before it writes cannot be fetched early.
        is_early = (holder.restarts == 1) * machine.levels[holder.level].overlapped
        shares = ((stream.loads, (stream.transfers >= group.steps) / stream.transfers) for stream in holder.streams)
        first = _summed(
            {port: x * share for port, x in loads.items() if not _is_write_back(port, holder)}
            for loads, share in shares
        )
        hidden = np.minimum(_busy(machine, first), children[position - 1].step)
        saved = saved + is_early * np.maximum(0, hidden - child.step)
    return saved * (group.steps - 1)


def _time_group(group: Group, children: Sequence[Timed], machine: Machine) -> Timed:
    ramp = largest(child.ramp for child in children)
    loads = _summed(child.loads for child in children)
    if group.timing == "sequence":
        return Timed(sum(x.cycles for x in children), sum(x.arithmetic for x in children), loads, ramp)
    for port in loads:
        if port[0] >= group.divided:
            loads[port] = largest(child.loads.get(port, 0) for child in children)
    cycles, rounds = largest(child.cycles for child in children), group.steps
    if group.timing == "pipeline":
        # The first iteration passes through the stages before the slowest, and the last through those after it.
        cycles = cycles + (sum(child.cycles for child in children) - cycles) / group.steps
        rounds = rounds + len(children) - 1
    cycles = cycles + machine.target.barrier * (rounds if group.synchronized else 1)
    return Timed(cycles, largest(child.arithmetic for child in children), loads, ramp)


def word_bytes(memory: Memory, tensor: Buffer) -> float:
    """The size of an element in a level. `word_bits` does not narrow a sum that is wider than its operands."""
    if memory.sum_bits and tensor.precision != "operand":
        return memory.sum_bits / 8
    word = memory.word_bits / 8 if memory.word_bits else tensor.dtype.size
    return max(word, tensor.dtype.size) if tensor.precision == "wide" else word


def access_energy(memory: Memory, tensor: Buffer, reads: Amount, fills: Amount, updates: Amount) -> Amount:
    """Picojoules for one instance, which makes whole accesses."""
    word = word_bytes(memory, tensor)
    write = memory.read_energy if memory.write_energy is None else memory.write_energy
    update = write if memory.update_energy is None else memory.update_energy
    words = max(1, (memory.access_bytes or word) / word)
    actions = (reads, memory.read_energy), (fills, write), (updates, update)
    return sum(np.ceil(count / words - 1e-9) * energy for count, energy in actions if energy)


def leakage(machine: Machine, cycles: Amount, used: Mapping[int, int] | None = None) -> Amount:
    """`used` has the instances that a mapping keeps busy at each level. The least is one."""
    counts = ((used or {}).get(p, 1) if x.power_gated else x.instances for p, x in enumerate(machine.levels))
    return cycles * sum(level.leakage * count for level, count in zip(machine.levels, counts, strict=True))
