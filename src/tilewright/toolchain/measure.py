"""Measures the processor that we run on, with the small loops of `measure.cpp`.

Each figure is the best of many short runs, so other work on the machine disturbs it little. For a processor that
cannot run Tilewright, measure the keys of the target file by hand in the same ways:

    frequency               A chain of integer additions, one a cycle.
    vector.multiply_adds    Multiply-adds on twelve sums of 16 bytes.
    vector.latency          Multiply-adds on one sum.
    vector.loads            The loads in a cycle, in a loop in which every fourth load streams from L2.
    issue.turns             The time of a multiply-add on a whole vector, over that on 16 bytes.
    issue.loads             The loads in a cycle, in a loop that reads the first cache.
    issue.misses            A level's latency, over the time of a load in twelve independent chains.
    issue.page_walk         The cycles that those loads gain when each is on its own page, of four times `issue.pages`.
    issue.mispredict        Twice the cycles that a branch gains when it follows random bits.
    a level's bandwidths    Passes over a block that fits the level and not the next one in.
    a level's latency       A chain of loads through that block, in random order.
    a level's usable        The share of a cache that still holds its lines after a pause of some milliseconds.
    fork                    The cycles that a parallel loop takes beyond the work of one thread.
    saturating_cores        The bandwidth of main memory for all cores together, over that for one.
    crossing_slowdown       The time to exchange a block between cores, over the time to read it from the shared cache.
    copy_start              A loop of asynchronous copies of one byte, less their latency. This module does not time it.
"""

from __future__ import annotations

import ctypes
import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.codegen.project import library_headers
from tilewright.core.diagnostics import TilewrightError, notice
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Memory, Target
from tilewright.toolchain.cache import cached, digest
from tilewright.toolchain.compilers import LIBRARY_SUFFIX, compiler_for
from tilewright.toolchain.files import write_files
from tilewright.toolchain.native import aligned_bytes

LINE, PAGE = 64, 4096
MOST_THREADS = 8
MOST_BYTES = 512 << 20
RUN_SECONDS = 0.001
CHAINS = 12
"""How many rings `independent_load` follows at once, and how many sums `multiply_add` has."""
LOADS_A_STREAMED_ONE = 4
FORKED_CYCLES = 8000
PAUSE_CYCLES = 15_000_000
WARMED_BYTES = 16 << 20


class Probes:
    """The loops, built for a target. Each probe takes about `seconds`."""

    def __init__(self, target: Target, seconds: float = 0.08) -> None:
        if not target.toolchain or not target.vector.bytes:
            raise TilewrightError("only x86-64 and AArch64 processors can be measured", remedy="Edit a target file.")
        self.seconds, self.threads = seconds, min(max(target.cores, 2), MOST_THREADS)
        compiler, source = compiler_for(target.toolchain), Path(__file__).with_suffix(".cpp")
        files = {**library_headers(["threads.h", "vector.h"]), source.name: source.read_bytes()}
        flags = ["-std=c++17", "-O2", "-g0", "-ffp-contract=fast", "-fno-exceptions", "-fPIC", "-I."]
        flags += [f"-DTW_VECTOR_BYTES={target.vector.bytes}", f"-DTW_THREADS={self.threads}"]
        flags += compiler.target_flags(target.toolchain)

        def build(folder: Path) -> Path:
            write_files(folder, files)
            return compiler.link_library(flags, [source.name], folder)

        key = digest([compiler.identity, *flags, *files.values()])
        self._library = ctypes.CDLL(str(cached(key, LIBRARY_SUFFIX, build)))
        self.frequency = 1 / self.step_seconds("clock_cycle")

    def cycles(self, name: str, data: Any = None, count: int = 0) -> float:
        return self.step_seconds(name, data, count) * self.frequency

    def reread_cycles(self, data: Any, size: int) -> float:
        """The time to read bytes again after a pause, such as lies between two uses of a model's weights."""
        times = []
        for _ in range(6):
            self._run("clock_cycle", PAUSE_CYCLES)
            times.append(self._run("read_pass", 1, data, size))
        return min(times) * self.frequency

    def _run(self, name: str, steps: int, data: Any = None, count: int = 0) -> float:
        probe = getattr(self._library, name)
        probe.argtypes, probe.restype = [ctypes.c_long, ctypes.c_void_p, ctypes.c_long], None
        address, start = None if data is None else data.ctypes.data, time.perf_counter()
        probe(steps, address, count)
        return time.perf_counter() - start

    def step_seconds(self, name: str, data: Any = None, count: int = 0) -> float:
        def run(steps: int) -> float:
            if name.endswith("_load") and data.nbytes < WARMED_BYTES:  # A ring is followed too slowly to stay cached.
                self._run("read_pass", 2, data, data.nbytes)
            return self._run(name, steps, data, count)

        steps = 1
        while min(run(steps), run(steps)) < RUN_SECONDS:
            steps *= 3
        deadline, times = time.perf_counter() + self.seconds, [run(steps)]
        while time.perf_counter() < deadline:
            times.append(run(steps))
        return min(times) / steps


def measure_host(host: Target, seconds: float = 0.08) -> Target:
    """`host` with what can be measured in place of what is typical of its family."""
    probes = Probes(host, seconds)
    frequency = round(probes.frequency / 1e7) * 1e7
    measured = replace(host, description="This machine, as measured.", frequency=frequency)
    measured = _with_core(_with_memories(measured, probes), probes)
    return _with_threads(measured, probes) if host.cores > 1 else measured


def _working_sets(host: Target) -> list[int]:
    """For each level, a size that it holds easily and that the level inside it does not."""
    caches = [cache.size or 0 for cache in host.caches]
    inner = [min(outer // 2, 3 * size) for outer, size in zip(caches, [*caches[1:], caches[-1]], strict=True)]
    return [size // PAGE * PAGE for size in (min(MOST_BYTES, max(4 * caches[0], 128 << 20)), *inner)]


def _with_memories(host: Target, probes: Probes) -> Target:
    levels, sizes = list[Memory](), _working_sets(host)
    data = _aligned(sizes[0])
    for memory, size in zip(host.memories, sizes, strict=True):
        read, write = (_rounded(size / probes.cycles(name, data, size)) for name in ("read_pass", "write_pass"))
        latency = round(probes.cycles("dependent_load", *_ring(size, LINE)))
        levels.append(replace(memory, read_bandwidth=read, write_bandwidth=write, latency=latency, sustained=1))
    # The last cache is usable up to the size whose time, after a pause, is halfway to that of main memory.
    halfway, whole = sum(0.5 / (level.read_bandwidth or 1) for level in levels[:2]), min(levels[1].size or 0, sizes[0])
    tried = [size for share in (8, 6, 4, 3, 2, 1.5, 1) if (size := int(whole / share)) > sizes[1]]
    held = [size for size in tried if probes.reread_cycles(data, size) < halfway * size]
    levels[1] = replace(levels[1], usable=_rounded(max([sizes[1], *held]) / (levels[1].size or whole)))
    return replace(host, memories=tuple(levels))


def _with_core(host: Target, probes: Probes) -> Target:
    unit, issue, sizes = host.vector, Machine(host).issue, _working_sets(host)
    narrow = probes.cycles("narrow_multiply_add")
    turns = max(1, round(probes.cycles("multiply_add") / narrow))
    latency, units = max(1, round(probes.cycles("dependent_multiply_add"))), max(1, round(1 / narrow))
    if units * latency >= CHAINS:  # The loop has too few sums to keep more units busy.
        units = max(units, round(unit.multiply_adds))
    loads = max(1, round((host.memories[-1].read_bandwidth or 0) * turns / unit.bytes))
    streamed = sizes[-2] / unit.bytes * LOADS_A_STREAMED_ONE * turns
    streaming = _rounded(min(loads, streamed / probes.cycles("mixed_pass", _aligned(sizes[-2]), sizes[-2])))
    scattered = probes.cycles("independent_load", *_ring(sizes[1], LINE))
    # These two rings have as many lines, and differ only in their pages.
    spread, dense = (probes.cycles("independent_load", *_ring(4 * issue.pages * gap, gap)) for gap in (PAGE, LINE))
    coins = np.random.default_rng(0).integers(0, 2, 1 << 18, np.uint8)
    mispredict = 2 * (probes.cycles("branch", coins, coins.size) - probes.cycles("branch", coins * 0, coins.size))
    issue = replace(
        issue,
        loads=loads,
        turns=turns,
        misses=_rounded(min(CHAINS, max(1, host.memories[1].latency / scattered))),
        page_walk=round(max(0, spread - dense)),
        mispredict=round(max(0, mispredict)),
    )
    return replace(host, vector=replace(unit, multiply_adds=units, latency=latency, loads=streaming), issue=issue)


def _with_threads(host: Target, probes: Probes) -> Target:
    sizes, (main, shared) = _working_sets(host), (level.read_bandwidth or 1 for level in host.memories[:2])
    fork = max(1, probes.cycles("parallel_wait", None, FORKED_CYCLES) - FORKED_CYCLES)
    if fork > 0.8 * FORKED_CYCLES:  # The tasks ran one after the other.
        notice("The other cores are busy, so the figures for threads are typical ones. Measure on an idle machine.")
        return host
    together = sizes[0] / probes.cycles("parallel_read_pass", _aligned(sizes[0]), sizes[0]) / main
    if together > 0.8 * probes.threads:  # These threads do not saturate main memory, so more might.
        together = max(together, host.saturating_cores)
    size = sizes[-2] * probes.threads
    crossing = (probes.cycles("exchange", _aligned(size), size) / 2 - fork) / sizes[-2] * shared
    figures = _rounded(max(1, together)), _rounded(max(1, crossing))
    return replace(host, fork=round(_rounded(fork)), saturating_cores=figures[0], crossing_slowdown=figures[1])


def _aligned(size: int) -> Any:
    """Bytes that start with a page, all of which have been written."""
    data = aligned_bytes(size, PAGE)
    data.fill(1)
    return data


def _ring(size: int, gap: int) -> tuple[Any, int]:
    """`size` bytes of indices, one in every `gap` bytes, that lead through each other in a random order."""
    random, count = np.random.default_rng(0), size // 4
    places = random.permutation(size // gap) * (gap // 4) + random.integers(0, gap // LINE, size // gap) * (LINE // 4)
    ring = _aligned(size + PAGE).view(np.uint32)
    ring[places] = np.roll(places, -1)
    ring[count : count + CHAINS] = places[:: len(places) // CHAINS][:CHAINS]
    return ring, count


def _rounded(value: float) -> float:
    """Keeps two significant digits."""
    return round(value, 1 - math.floor(math.log10(value)))
