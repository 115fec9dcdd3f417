"""The target file: its schema, and its translation to and from a `Target`."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema

from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.core.functions import FUNCTIONS
from tilewright.hardware import units
from tilewright.hardware.documents import Table
from tilewright.hardware.records import Record, check_version, checked, place, validate
from tilewright.hardware.target import Arithmetic, CopyRoutines, Issue, Memory, Region, Target, Toolchain, Vector

VERSION = 1
DOCS = "docs/targets.md"
MAX_LEVELS = 16

INSTRUCTIONS = (
    "fma",
    "dot_u8_i8",
    "dot_i8_i8",
    "dot_i16_i16",
    "dot_i8_u8",
    "dot_i8_i8_scalar",
    "dot_i8_i8_across",
    "widening_i16",
    "transpose_i8",
)
"""What `Vector.instructions` may hold. A recipe that needs another one adds it here."""


def _words(value: Any) -> Any:
    """A command or a list of flags may be written on one line."""
    return shlex.split(value) if isinstance(value, str) else value


_QUANTITY = WithJsonSchema({"type": ["number", "string"]})
Size = Annotated[Any, BeforeValidator(checked(units.read_size)), _QUANTITY]
Bandwidth = Annotated[Any, BeforeValidator(checked(units.parse_bandwidth)), _QUANTITY]
Energy = Annotated[Any, BeforeValidator(checked(units.parse_energy)), _QUANTITY]
Frequency = Annotated[Any, BeforeValidator(checked(units.parse_frequency)), _QUANTITY]
Words = Annotated[list[str], BeforeValidator(_words, json_schema_input_type=list[str] | str)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
Count = Annotated[int, Field(ge=1, le=1 << 20, strict=True)]
Cycles = Annotated[int, Field(ge=0, le=1 << 40, strict=True)]
Rate = Annotated[float, Field(ge=1e-6, le=1 << 20, strict=True)]
Symbol = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*(::[A-Za-z_][A-Za-z0-9_]*)*$")]


class FanoutSection(Record):
    x: Count = 1
    y: Count = 1


class MemorySection(Record):
    name: Name
    kind: Literal["main", "cache", "scratchpad", "registers"] | None = None
    """By default, the first level is main memory and the others are scratchpads."""
    size: Size = None
    """Of one instance. Omit it for no limit."""
    read_bandwidth: Bandwidth = None
    """Of one instance, in bytes a cycle or with a unit such as GB/s."""
    write_bandwidth: Bandwidth = None
    bandwidth: Bandwidth = None
    """Of a port that reads and writes share."""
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
    """The width of an element here, whatever its type."""
    access_size: Size = None
    """What one access moves. By default, one element."""
    double_buffered: bool = False
    """Whether each tile takes twice its size."""
    overlapped: bool = True
    """Whether it is filled and drained while the levels inside it work."""
    read_energy: Energy = None
    """Of one access, in picojoules."""
    write_energy: Energy = None
    update_energy: Energy = None
    leakage: Energy = None
    """Of one instance in one cycle."""


class VectorSection(Record):
    bytes: Annotated[int, Field(ge=0, le=1024, strict=True)] = 0
    registers: Annotated[int, Field(ge=4, le=256, strict=True)] = 16
    multiply_adds: Rate = 1
    """Instructions started in a cycle."""
    latency: Count = 4
    """Cycles from one multiply-add to the next on the same accumulator."""
    loads: Rate = 2
    """Instructions started in a cycle."""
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
    """Of one statement."""


Overhead = Annotated[float, Field(ge=0, le=1 << 20, strict=True)]


class IssueSection(Record):
    slots: Rate = 1
    """Instructions in a cycle, of all kinds."""
    vector: Rate = 1
    """Vector instructions in a cycle, where each needs the result of one before it."""
    scalar: Rate = 1
    """The same, for scalar instructions."""
    vector_accesses: Rate = 1
    """Loads and stores of vectors in a cycle."""
    flexible_accesses: bool = False
    """Whether one load or store moves any part of a vector at any address, and widens or narrows its lanes."""
    loop: Overhead = 2
    """Cycles to enter and leave a loop."""
    iteration: Overhead = 2
    """Cycles that each iteration adds."""
    branch: Overhead = 2
    call: Overhead = 10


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
    word_bits: Count | None = None
    """The default of every level's word_bits."""
    memories: list[MemorySection] = Field(min_length=1, max_length=MAX_LEVELS)
    """Outermost first."""
    arithmetic: ArithmeticSection | None = None
    vector: VectorSection | None = None
    issue: IssueSection | None = None
    """For an in-order core, whose cycles are predicted by counting instructions."""
    toolchain: ToolchainSection | None = None
    """Omit it for a machine that is only simulated."""


def read_target(document: Table) -> Target:
    check_version(document, "target file", VERSION)
    file = validate(TargetFile, document, DOCS)
    frequency = _optional(units.parse_frequency, file.frequency)
    return Target(
        file.name,
        _memories(file, frequency, document),
        _vector(file.vector or VectorSection(), document),
        file.cores,
        frequency,
        _toolchain(file.toolchain, document) if file.toolchain else None,
        _arithmetic(file.arithmetic or ArithmeticSection(), document),
        file.startup,
        file.description.strip(),
        file.barrier,
        issue=Issue(**file.issue.model_dump()) if file.issue else None,
    )


def _optional(parse: Callable[[object], Any], value: object) -> Any:
    return None if value is None else parse(value)


def _memories(file: TargetFile, frequency: float | None, document: Table) -> tuple[Memory, ...]:
    memories: list[Memory] = []
    instances = 1
    for position, level in enumerate(file.memories):
        where = place(document, "memories", position)
        if any(level.name.lower() == earlier.name.lower() for earlier in memories):
            raise TilewrightError(f"two levels are named {level.name!r}", where, "Rename one.")
        kind = level.kind or ("scratchpad" if position else "main")
        if (kind == "main") != (position == 0):
            raise TilewrightError("main memory must be the first level, and only that", where, docs=DOCS)
        if kind == "cache" and level.size is None:
            raise TilewrightError(f"the cache {level.name} has no size", where, "Add one, such as 'size: 32 KiB'.")
        if not position and level.keeps is not None:
            raise TilewrightError("main memory holds every tensor", where, "Remove 'keeps'.")
        rates: dict[str, Any] = {}
        for key in ("read_bandwidth", "write_bandwidth", "bandwidth"):
            amount, per_second = _optional(units.parse_bandwidth, getattr(level, key)) or (None, False)
            if per_second and not frequency:
                remedy = "Add one, such as 'frequency: 1 GHz', or give bytes a cycle."
                raise TilewrightError(
                    "a bandwidth per second needs a frequency", place(document, "memories", position, key), remedy
                )
            rates[key] = amount / frequency if per_second and amount and frequency else amount
        fanout = level.fanout or FanoutSection()
        memories.append(
            Memory(
                level.name,
                kind,
                _optional(units.parse_size, level.size),
                latency=level.latency,
                instances=instances * (file.cores if level.per_core else 1),
                fanout=(fanout.x, fanout.y),
                keeps=None if level.keeps is None else tuple(level.keeps),
                word_bits=level.word_bits or file.word_bits,
                access_bytes=_optional(units.parse_size, level.access_size),
                double_buffered=level.double_buffered,
                overlapped=level.overlapped,
                read_energy=_optional(units.parse_energy, level.read_energy),
                write_energy=_optional(units.parse_energy, level.write_energy),
                update_energy=_optional(units.parse_energy, level.update_energy),
                leakage=_optional(units.parse_energy, level.leakage) or 0,
                multicast=level.multicast,
                **rates,
            )
        )
        instances *= fanout.x * fanout.y
        if instances > 1 << 30:
            raise TilewrightError("the arrays are over the limit of 2**30 units", where)
    return tuple(memories)


def _vector(section: VectorSection, document: Table) -> Vector:
    if section.bytes & (section.bytes - 1):
        where = place(document, "vector", "bytes")
        raise TilewrightError(f"a vector of {section.bytes} bytes is not a power of two", where)
    for position, name in enumerate(section.instructions):
        if name.lower() not in INSTRUCTIONS:
            where = place(document, "vector", "instructions", position)
            raise TilewrightError(f"unknown instruction {name!r}", where, suggest(name, INSTRUCTIONS))
    return Vector(**{**section.model_dump(), "instructions": frozenset(map(str.lower, section.instructions))})


def _arithmetic(section: ArithmeticSection, document: Table) -> Arithmetic:
    for name in section.function_cycles:
        if name.lower() not in FUNCTIONS:
            where = place(document, "arithmetic", "function_cycles", name)
            raise TilewrightError(f"unknown function {name!r}", where, suggest(name, FUNCTIONS))
    slow = tuple((name.lower(), cycles) for name, cycles in section.function_cycles.items())
    return Arithmetic(section.name, section.cycles, slow, _optional(units.parse_energy, section.energy))


def _toolchain(section: ToolchainSection, document: Table) -> Toolchain:
    fields: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in section}
    spelling = section.architecture.lower().replace("-", "_")
    fields["architecture"] = {"amd64": "x86_64", "arm64": "aarch64"}.get(spelling, spelling)
    if copies := section.copies:
        folder = os.path.join(os.path.dirname(document.where.rpartition(":")[0]), copies.folder)
        fields["copies"] = CopyRoutines(copies.header, copies.start, copies.wait, os.path.abspath(folder))
    regions = {key: value for key, value in section if isinstance(value, RegionSection)}
    fields |= {key: Region(x.origin, _optional(units.parse_size, x.size) or 0) for key, x in regions.items()}
    return Toolchain(**fields)


def _changed(value: Any, default: Any) -> dict[str, Any]:
    usual = asdict(default)
    return {key: field for key, field in asdict(value).items() if field != usual[key]}


def describe_target(target: Target) -> dict[str, Any]:
    """The keys and values of a file that `read_target` turns back into `target`."""
    levels, instances = [], 1
    for memory in target.memories:
        level = {"name": memory.name, "kind": memory.kind, **_changed(memory, Memory(memory.name, memory.kind))}
        if level.pop("instances", 1) != instances:
            level["per_core"] = True
        if memory.size:
            level["size"] = units.format_size(memory.size)
        if "access_bytes" in level:
            level["access_size"] = level.pop("access_bytes")
        if "fanout" in level:
            level["fanout"] = dict(zip("xy", memory.fanout, strict=True))
        instances *= memory.fanout[0] * memory.fanout[1]
        levels.append(level)
    file = {"version": VERSION, "name": target.name}
    file |= {
        key: getattr(target, key) for key in ("description", "frequency", "startup", "barrier") if getattr(target, key)
    }
    if target.frequency and target.frequency % 1e6 == 0:
        file["frequency"] = f"{int(target.frequency // 1e6)} MHz"
    file |= {"cores": target.cores, "memories": levels}
    if arithmetic := _changed(target.arithmetic, Arithmetic()):
        file["arithmetic"] = {k: dict(v) if k == "function_cycles" else v for k, v in arithmetic.items()}
    if target.vector != Vector():
        file["vector"] = {**asdict(target.vector), "instructions": sorted(target.vector.instructions)}
    if target.issue:
        file["issue"] = asdict(target.issue)
    if target.toolchain:
        file["toolchain"] = _changed(target.toolchain, Toolchain())
    return file
