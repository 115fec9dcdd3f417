"""What the compiler knows about a machine. Passes read these fields, and never the target's name."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

from tilewright.core.dtypes import DType
from tilewright.hardware.scaling import Scaling
from tilewright.hardware.sparsity import Sparsity

MAX_ALIGNMENT = 128
"""What the workspace and the scratchpad themselves are aligned to."""


@dataclass(frozen=True, slots=True)
class Memory:
    """One level of the hierarchy."""

    name: str
    kind: Literal["main", "cache", "scratchpad", "registers"]
    size: int | None = None
    """Bytes in one instance. None is unlimited."""
    read_bandwidth: float | None = None
    """Bytes a cycle, for one instance. None is unlimited."""
    write_bandwidth: float | None = None
    latency: int = 0
    """Cycles from asking this level for a tile until its first word arrives."""
    instances: int = 1
    bandwidth: float | None = None
    """Bytes a cycle of a port that reads and writes share. None is unlimited."""
    fanout: tuple[int, int] = (1, 1)
    """The x and y extents of the array, of whatever comes next, that one instance feeds."""
    keeps: tuple[str, ...] | None = None
    """The tensors that it can hold, by name or as `inputs`, `weights` and `outputs`. None is all."""
    word_bits: int | None = None
    """The width of an element here, except of a sum that is wider than its operands. None takes the type's own."""
    access_bytes: float | None = None
    """What one access moves: a cache line, or a row of a RAM. None is one element."""
    double_buffered: bool = False
    """Whether each tile takes twice its size, so that the next one arrives while this one is used."""
    overlapped: bool = True
    """Whether it can be filled and drained while the levels inside it work."""
    read_energy: float | None = None
    """Picojoules an access."""
    write_energy: float | None = None
    update_energy: float | None = None
    leakage: float = 0
    """Picojoules a cycle, for one instance."""
    multicast: bool = True
    """Whether its array can send one read to many units, and add up what they send back."""
    sustained: float = 1
    """What one core gets from a long stream of reads, as a multiple of `read_bandwidth`. Only predictions use it."""
    usable: float = 1
    """The share of a cache that other programs leave to this one. Only predictions use it."""
    block: tuple[int, int, int] = (8, 8, 32)
    """The rows, columns and channels of one block of an image, where a scratchpad holds images in blocks."""
    sum_bits: int | None = None
    """The width of a sum here, whatever its type."""
    area: float | None = None
    """Square millimetres, for one instance."""
    scaling: Scaling = field(default_factory=Scaling)
    power_gated: bool = False
    """Whether the instances that a mapping leaves idle do not leak."""
    cluster: int = 1
    """How many instances share one wide RAM. If any of them is busy, all pay the energy of its accesses."""
    sparsity: Sparsity | None = None


@dataclass(frozen=True, slots=True)
class Arithmetic:
    """The unit at each point of the innermost array. It executes one statement at a time."""

    name: str = "mac"
    cycles: float = 1
    """From the start of one statement to the start of the next."""
    function_cycles: tuple[tuple[str, float], ...] = ()
    """The same, for statements that apply a slower function, such as `exp` or `div`."""
    energy: float | None = None
    """Picojoules a statement."""
    area: float | None = None
    """Square millimetres, for one unit."""
    gates: bool = False
    """Whether it idles for a cycle when an operand of a product is zero."""
    skips: bool = False
    """Whether it spends no cycle when the metadata of an operand says that it is zero."""
    gated_energy: float = 0
    skipped_energy: float = 0


@dataclass(frozen=True, slots=True)
class Vector:
    """The vector unit of one core. A core without one has `bytes` 0, and describes its scalar registers."""

    bytes: int = 0
    registers: int = 16
    multiply_adds: float = 1
    """Multiply-add instructions started in a cycle."""
    latency: int = 4
    """Cycles from one multiply-add to the next on the same accumulator."""
    loads: float = 2
    """The loads in a cycle that a register tile may count on while its operands stream in."""
    instructions: frozenset[str] = frozenset()
    """Optional instructions that recipes may use, such as `dot_u8_i8`."""
    widest_lane: int = 8
    """In bytes."""
    floats: bool = True
    """Whether vectors can hold floating-point numbers."""

    def lanes(self, dtype: DType) -> int:
        held = dtype.size <= self.widest_lane and (self.floats or not dtype.is_float)
        return max(1, self.bytes // dtype.size) if held else 1


@dataclass(frozen=True, slots=True)
class Issue:
    """How a core issues compiled code. The defaults describe a simple in-order core."""

    slots: float = 1
    """Instructions in a cycle, of all kinds."""
    vector: float = 1
    """Vector instructions in a cycle. On an in-order core, where each needs the result of one before it."""
    scalar: float = 1
    """The same, for scalar instructions."""
    vector_accesses: float = 1
    """Loads and stores of vectors in a cycle. An out-of-order core does that many stores, and `loads` beside them."""
    flexible_accesses: bool = False
    """Whether one load or store moves any part of a vector at any address, and widens or narrows its lanes."""
    loop: float = 2
    """Cycles to enter and leave a loop."""
    iteration: float = 2
    """Cycles that each iteration adds."""
    branch: float = 2
    call: float = 10
    window: int = 0
    """How many instructions it looks ahead to find one that is ready. It is 0 for an in-order core."""
    loads: float = 2
    """The loads in a cycle of an out-of-order core, from its first cache."""
    turns: float = 1
    """How many turns of a unit one whole vector takes: 2 if the units are half as wide as the registers."""
    mispredict: float = 0
    """The cycles that are lost on a branch that was not foreseen."""
    misses: float = 1
    """How many lines it fetches at a time when no prefetcher foresees them."""
    pages: int = 2048
    """How many pages of 4 KiB its largest TLB translates."""
    page_walk: float = 0
    """The cycles that an access to any other page adds."""


OUT_OF_ORDER = Issue(
    slots=4, vector=3, scalar=3, loop=2, iteration=1, branch=0.5, call=30, window=128, mispredict=16, misses=8,
    page_walk=12,
)  # fmt: skip
"""A typical out-of-order core."""


@dataclass(frozen=True, slots=True)
class CopyRoutines:
    """A board's own functions for asynchronous copies."""

    header: str
    start: str
    wait: str
    folder: str = ""
    """Where the header is looked for first."""


@dataclass(frozen=True, slots=True)
class AddressRange:
    """A range of addresses on a board without an operating system."""

    origin: int
    size: int


@dataclass(frozen=True, slots=True)
class Toolchain:
    """How to build for the target."""

    architecture: str = ""
    """`x86_64`, `aarch64` and so on. Empty builds for any machine."""
    cpu: str = ""
    """The `-mcpu` of the default compiler."""
    flags: tuple[str, ...] = ()
    """What GCC and Clang need in order to use the same instructions."""
    triple: str = ""
    """The `-target` of the default compiler. Empty is the machine that it runs on."""
    extra_flags: tuple[str, ...] = ()
    """Passed to whichever compiler is used."""
    compiler: tuple[str, ...] = ()
    """The command of the user's own compiler. Empty is the default one."""
    simulator: tuple[str, ...] = ()
    """The command that runs a binary, whose path is appended. Empty runs it natively."""
    copies: CopyRoutines | None = None
    flash: AddressRange | None = None
    """Where a microcontroller's program starts. None if an operating system loads it."""
    ram: AddressRange | None = None
    external_flash: AddressRange | None = None
    """For weights that do not fit `flash`."""


@dataclass(frozen=True, slots=True)
class Gpu:
    """An NVIDIA GPU. The last three fields repeat what the target's memories say."""

    capability: int
    """The compute capability, times ten."""
    tensor_macs: int = 0
    """The multiply-adds on float16 in a cycle of one multiprocessor's tensor cores."""
    registers: int = 65536
    resident_threads: int = 2048
    resident_blocks: int = 32
    """These three are the most that one multiprocessor holds."""
    launch: int = 3000
    """The cycles between one kernel and the next."""
    multiprocessors: int = 1
    lanes: int = 1
    block_shared_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    memories: tuple[Memory, ...]
    """Outermost first."""
    vector: Vector = Vector()
    cores: int = 1
    frequency: float | None = None
    """Cycles a second."""
    toolchain: Toolchain | None = None
    """None for a machine that can only be simulated."""
    arithmetic: Arithmetic = Arithmetic()
    startup: int = 0
    """Cycles from launching a workload until its first request for data."""
    description: str = ""
    barrier: int = 0
    """Cycles for the children of a parallel or pipelined scope to wait for each other."""
    issue: Issue | None = None
    """None stands for `OUT_OF_ORDER` if there are caches, and else for a simple in-order core."""
    fork: float = 2500
    """The cycles to hand a loop to waiting threads and join them."""
    saturating_cores: float = 4
    """The bandwidths are what one core can draw. This many cores saturate a level that they share."""
    crossing_slowdown: float = 4
    """How many times slower than from the shared cache a core reads what another core has just written."""
    copy_start: float = 24
    """The core's own cycles to describe an asynchronous copy, start it and wait for it."""
    gpu: Gpu | None = None

    @property
    def units(self) -> int:
        """How many arithmetic units its arrays have in all."""
        return math.prod(x * y for x, y in (memory.fanout for memory in self.memories))

    @property
    def exploits_zeros(self) -> bool:
        return self.arithmetic.gates or self.arithmetic.skips or any(memory.sparsity for memory in self.memories)

    @property
    def caches(self) -> tuple[Memory, ...]:
        """Outermost first."""
        return tuple(memory for memory in self.memories if memory.kind == "cache")
