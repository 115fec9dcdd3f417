"""The keys of a target file."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.records import Record, checked
from tilewright.hardware import units
from tilewright.hardware.scaling import Law
from tilewright.hardware.sparsity_file import SparsitySection

MAX_LEVELS = 16
MAX_EXPONENT = 4


def _words(value: Any) -> Any:
    """A command or a list of flags may be written on one line."""
    return shlex.split(value) if isinstance(value, str) else value


def parse_law(value: object) -> Law:
    """Reads an exponent, or a table such as `{128 KiB: 41.8, 2 MiB: 199}`."""

    def number(written: object) -> float:
        quantity = units.number_and_unit(written)
        return quantity[0] if quantity and not quantity[1] else -1

    if not isinstance(value, Mapping):
        if not 0 <= number(value) <= MAX_EXPONENT:
            remedy = "Write an exponent such as 0.5, or figures by size such as {128 KiB: 42, 2 MiB: 199}."
            raise TilewrightError(f"{str(value)[:40]!r} is not an exponent from 0 to {MAX_EXPONENT}", remedy=remedy)
        return number(value)
    table = {units.read_size(size)[0]: number(figure) for size, figure in value.items()}
    if len(table) < max(2, len(value)) or not all(1e-12 <= figure <= 1e12 for figure in table.values()):
        raise TilewrightError("a law needs two different sizes or more, each with a positive number that has no unit")
    return tuple(sorted(table.items()))


_QUANTITY = WithJsonSchema({"type": ["number", "string"]})
Size = Annotated[Any, BeforeValidator(checked(units.read_size)), _QUANTITY]
Bandwidth = Annotated[Any, BeforeValidator(checked(units.parse_bandwidth)), _QUANTITY]
Energy = Annotated[Any, BeforeValidator(checked(units.parse_action_energy)), _QUANTITY]
Leakage = Annotated[Any, BeforeValidator(checked(units.parse_energy)), _QUANTITY]
Area = Annotated[Any, BeforeValidator(checked(units.parse_area)), _QUANTITY]
SizeLaw = Annotated[Any, BeforeValidator(checked(parse_law)), WithJsonSchema({"type": ["number", "object"]})]
Frequency = Annotated[Any, BeforeValidator(checked(units.parse_frequency)), _QUANTITY]
BlockSide = Annotated[int, Field(ge=1, le=256, strict=True)]
Words = Annotated[list[str], BeforeValidator(_words, json_schema_input_type=list[str] | str)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
Count = Annotated[int, Field(ge=1, le=1 << 20, strict=True)]
Cycles = Annotated[int, Field(ge=0, le=1 << 40, strict=True)]
Rate = Annotated[float, Field(ge=1e-6, le=1 << 20, strict=True)]
Symbol = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*(::[A-Za-z_][A-Za-z0-9_]*)*$")]


class FanoutSection(Record):
    x: Count = 1
    y: Count = 1


class ScalingSection(Record):
    """How figures follow a size that a sweep changes. Each is an exponent, or a table of figures by size."""

    energy: SizeLaw = None
    area: SizeLaw = None
    leakage: SizeLaw = None


class MemorySection(Record):
    name: Name
    kind: Literal["main", "cache", "scratchpad", "registers"] | None = None
    """By default, the first level is main memory and the others are scratchpads."""
    size: Size = None
    """The size of one instance. Omit it for no limit."""
    read_bandwidth: Bandwidth = None
    """The bandwidth of one instance, in bytes a cycle or with a unit such as GB/s."""
    write_bandwidth: Bandwidth = None
    bandwidth: Bandwidth = None
    """The bandwidth of a port that reads and writes share."""
    latency: Cycles = 0
    """Cycles from asking this level for a tile until its first word arrives."""
    per_core: bool = False
    """Whether each core has its own."""
    fanout: FanoutSection | None = None
    """The array of next levels, or of arithmetic units, that one instance feeds."""
    multicast: bool = True
    """Whether that array can send one read to many units, and add up what they send back."""
    keeps: list[Name] | None = None
    """The only tensors that it holds: names, or inputs, weights and outputs."""
    word_bits: Count | None = None
    """The width of an element here. A sum that is wider than its operands keeps its own."""
    sum_bits: Count | None = None
    """The width of a sum here, whatever its type."""
    access_size: Size = None
    """What one access moves. By default, one element."""
    double_buffered: bool = False
    """Whether each tile takes twice its size."""
    overlapped: bool = True
    """Whether it is filled and drained while the levels inside it work."""
    read_energy: Energy = None
    """The energy of one access, in picojoules."""
    write_energy: Energy = None
    update_energy: Energy = None
    leakage: Leakage = None
    """The energy that one instance leaks in one cycle."""
    power_gated: bool = False
    """Whether the instances that a mapping leaves idle do not leak."""
    cluster: Count = 1
    """How many instances share one wide RAM. If any of them is busy, all pay the energy of its accesses."""
    sparsity: SparsitySection | None = None
    """The formats that leave zeros out, and the accesses that zeros save."""
    area: Area = None
    """The area of one instance, in square millimetres."""
    scaling: ScalingSection | None = None
    block: tuple[BlockSide, BlockSide, BlockSide] = (8, 8, 32)
    """For a scratchpad: the rows, columns and channels of one block of an image, where a schedule asks for blocks."""
    sustained: Rate = 1
    """What one core gets from a long stream of reads, as a multiple of read_bandwidth. Only predictions use it."""
    usable: Annotated[float, Field(gt=0, le=1, strict=True)] = 1
    """The share of a cache that other programs leave to this one. Only predictions use it."""


class VectorSection(Record):
    bytes: Annotated[int, Field(ge=0, le=1024, strict=True)] = 0
    registers: Annotated[int, Field(ge=4, le=256, strict=True)] = 16
    multiply_adds: Rate = 1
    """Instructions started in a cycle."""
    latency: Count = 4
    """Cycles from one multiply-add to the next on the same accumulator."""
    loads: Rate = 2
    """The loads in a cycle that a register tile may count on while its operands stream in."""
    instructions: list[str] = Field(default=[])
    widest_lane: Literal[1, 2, 4, 8] = 8
    """In bytes."""
    floats: bool = True
    """Whether vectors can hold floating-point numbers."""


class ArithmeticSection(Record):
    name: Name = "mac"
    cycles: Rate = 1
    """From the start of one statement to the start of the next."""
    function_cycles: dict[str, Rate] = Field(default={})
    """The same, for statements that apply a slower function, such as exp."""
    energy: Energy = None
    """The energy of one statement."""
    gates: bool = False
    """Whether it idles for a cycle when an operand of a product is zero."""
    skips: bool = False
    """Whether it spends no cycle when the metadata of an operand says that it is zero."""
    gated_energy: Energy = None
    skipped_energy: Energy = None
    area: Area = None
    """The area of one unit, in square millimetres."""


Overhead = Annotated[float, Field(ge=0, le=1 << 20, strict=True)]


class IssueSection(Record):
    slots: Rate = 1
    """Instructions in a cycle, of all kinds."""
    vector: Rate = 1
    """Vector instructions in a cycle. On an in-order core, where each needs the result of one before it."""
    scalar: Rate = 1
    """The same, for scalar instructions."""
    vector_accesses: Rate = 1
    """Loads and stores of vectors in a cycle. An out-of-order core does that many stores, and its loads beside them."""
    flexible_accesses: bool = False
    """Whether one load or store moves any part of a vector at any address, and widens or narrows its lanes."""
    loop: Overhead = 2
    """Cycles to enter and leave a loop."""
    iteration: Overhead = 2
    """Cycles that each iteration adds."""
    branch: Overhead = 2
    call: Overhead = 10
    window: Annotated[int, Field(ge=0, le=1 << 20, strict=True)] = 0
    """How many instructions the core looks ahead. It is 0 for an in-order core."""
    loads: Rate = 2
    """The loads in a cycle, from the first cache."""
    turns: Rate = 1
    """How many turns of a unit one whole vector takes: 2 if the units are half as wide as the registers."""
    mispredict: Overhead = 0
    """The cycles that are lost on a branch that was not foreseen."""
    misses: Rate = 1
    """How many lines the core fetches at a time when no prefetcher foresees them."""
    pages: Count = 2048
    """How many pages of 4 KiB the largest TLB translates."""
    page_walk: Overhead = 0
    """The cycles that an access to any other page adds."""


class CopiesSection(Record):
    header: Annotated[str, Field(pattern=r'^[^"<>\\\x00-\x1f]+$')]
    start: Symbol
    wait: Symbol
    folder: Annotated[str, Field(pattern=r"^[^\x00-\x1f]*$")] = "."
    """Where the header is, from the folder of this file."""


class RegionSection(Record):
    origin: Annotated[int, Field(ge=0, lt=1 << 32, strict=True)]
    size: Size


class ToolchainSection(Record):
    architecture: str = ""
    cpu: str = ""
    """The -mcpu of the default compiler."""
    flags: Words = Field(default=[])
    """What GCC and Clang need in order to use the same instructions."""
    triple: str = ""
    """The -target of the default compiler."""
    extra_flags: Words = Field(default=[])
    """Passed to whichever compiler is used."""
    compiler: Words = Field(default=[])
    """The command of your own compiler."""
    simulator: Words = Field(default=[])
    """The command that runs a binary."""
    copies: CopiesSection | None = None
    """Your board's routines for asynchronous copies."""
    flash: RegionSection | None = None
    """Where a microcontroller's program starts."""
    ram: RegionSection | None = None
    external_flash: RegionSection | None = None
    """For weights that do not fit the flash."""


class GpuSection(Record):
    capability: Annotated[int, Field(ge=80, le=999, strict=True)]
    """The compute capability, times ten."""
    tensor_macs: Annotated[int, Field(ge=0, le=1 << 20, strict=True)] = 0
    """The multiply-adds on float16 in a cycle of one multiprocessor's tensor cores."""
    registers: Count = 65536
    """The registers of one multiprocessor."""
    resident_threads: Count = 2048
    """The most threads that one multiprocessor holds."""
    resident_blocks: Count = 32
    """The most blocks that one multiprocessor holds."""
    launch: Cycles = 3000
    """The cycles between one kernel and the next."""


class TargetFile(Record):
    """A machine, for Tilewright."""

    version: Literal[1]
    name: Name
    description: str = ""
    frequency: Frequency = None
    cores: Annotated[int, Field(ge=1, le=4096, strict=True)] = 1
    startup: Cycles = 0
    """Cycles from launching a workload until its first request for data."""
    barrier: Cycles = 0
    """Cycles for the children of a parallel or pipelined scope to wait for each other."""
    fork: Overhead = 2500
    """The cycles to hand a loop to waiting threads and join them."""
    saturating_cores: Annotated[float, Field(ge=1, le=4096, strict=True)] = 4
    """How many cores saturate a level that they share."""
    crossing_slowdown: Rate = 4
    """How many times slower than from the shared cache a core reads what another core has just written."""
    copy_start: Overhead = 24
    """The core's own cycles to describe an asynchronous copy, start it and wait for it."""
    word_bits: Count | None = None
    """The default of every level's word_bits."""
    sum_bits: Count | None = None
    """The default of every level's sum_bits."""
    scaling: ScalingSection | None = None
    """The default of every level's scaling."""
    memories: list[MemorySection] = Field(min_length=1, max_length=MAX_LEVELS)
    """Outermost first."""
    arithmetic: ArithmeticSection | None = None
    vector: VectorSection | None = None
    issue: IssueSection | None = None
    """How a core issues instructions. By default it is out of order if there are caches, and else in order."""
    gpu: GpuSection | None = None
    """With this, the generated code is CUDA."""
    toolchain: ToolchainSection | None = None
    """Omit it for a machine that is only simulated."""
