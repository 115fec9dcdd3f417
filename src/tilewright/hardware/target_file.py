"""Translates a target file to and from a `Target`."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from tilewright.core.diagnostics import TilewrightError, suggest
from tilewright.core.documents import Table
from tilewright.core.functions import FUNCTIONS
from tilewright.core.records import check_version, place, validate
from tilewright.hardware import units
from tilewright.hardware.instructions import INSTRUCTIONS
from tilewright.hardware.scaling import Scaling
from tilewright.hardware.sparsity_file import describe_sparsity, read_sparsity
from tilewright.hardware.target import (
    AddressRange,
    Arithmetic,
    CopyRoutines,
    Gpu,
    Issue,
    Memory,
    Target,
    Toolchain,
    Vector,
)
from tilewright.hardware.target_schema import (
    ArithmeticSection,
    FanoutSection,
    GpuSection,
    RegionSection,
    TargetFile,
    ToolchainSection,
    VectorSection,
    parse_law,
)

VERSION = 1
DOCS = "docs/targets.md"

_OVERHEADS = ("fork", "saturating_cores", "crossing_slowdown", "copy_start")


def read_target(document: Table) -> Target:
    check_version(document, "target file", VERSION)
    file = validate(TargetFile, document, DOCS)
    frequency = _optional(units.parse_frequency, file.frequency)
    memories = _memories(file, frequency, document)
    return Target(
        file.name,
        memories,
        _vector(file.vector or VectorSection(), document),
        file.cores,
        frequency,
        _toolchain(file.toolchain, document) if file.toolchain else None,
        _arithmetic(file.arithmetic or ArithmeticSection(), document),
        file.startup,
        file.description.strip(),
        file.barrier,
        issue=Issue(**file.issue.model_dump()) if file.issue else None,
        gpu=_gpu(file.gpu, memories, document) if file.gpu else None,
        **{key: getattr(file, key) for key in _OVERHEADS},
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
        rates: dict[str, Any] = {
            key: _bytes_a_cycle(getattr(level, key), frequency, place(document, "memories", position, key))
            for key in ("read_bandwidth", "write_bandwidth", "bandwidth")
        }
        fanout = level.fanout or FanoutSection()
        laws = {key: law for section in (file.scaling, level.scaling) for key, law in section or () if law is not None}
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
                power_gated=level.power_gated,
                cluster=level.cluster,
                sparsity=read_sparsity(level.sparsity, place(document, "memories", position, "sparsity")),
                multicast=level.multicast,
                sustained=level.sustained,
                usable=level.usable,
                block=level.block,
                sum_bits=level.sum_bits or file.sum_bits,
                area=_optional(units.parse_area, level.area),
                scaling=Scaling(**{key: parse_law(law) for key, law in laws.items()}),
                **rates,
            )
        )
        instances *= fanout.x * fanout.y
        if instances > 1 << 30:
            raise TilewrightError("the arrays are over the limit of 2**30 units", where)
    return tuple(memories)


def _gpu(section: GpuSection, memories: tuple[Memory, ...], document: Table) -> Gpu:
    shared = [memory for memory in memories if memory.kind == "scratchpad"]
    if len(shared) != 1 or not shared[0].size:
        remedy = "Give it one level for shared memory, as `tilewright targets cuda-sm80` shows."
        raise TilewrightError("a GPU needs just one scratchpad, with a size", place(document, "gpu"), remedy)
    (x, y), size = shared[0].fanout, shared[0].size
    return Gpu(**section.model_dump(), multiprocessors=shared[0].instances, lanes=x * y, block_shared_bytes=size)


def _bytes_a_cycle(bandwidth: object, frequency: float | None, where: str) -> float | None:
    if bandwidth is None:
        return None
    amount, per_second = units.parse_bandwidth(bandwidth)
    if per_second:
        if not frequency:
            remedy = "Add one, such as 'frequency: 1 GHz', or give bytes a cycle."
            raise TilewrightError("a bandwidth per second needs a frequency", where, remedy)
        return amount / frequency
    if frequency and amount >= frequency >= 1e6 and units.number_and_unit(bandwidth) == (amount, ""):
        remedy = f"Write '{amount / 1e9:g} GB/s' if it is for a second, or leave it out for no limit."
        raise TilewrightError(f"the bandwidth {bandwidth} needs a unit", where, remedy)
    return amount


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
    energy, area = _optional(units.parse_energy, section.energy), _optional(units.parse_area, section.area)
    gated, skipped = (_optional(units.parse_energy, x) or 0 for x in (section.gated_energy, section.skipped_energy))
    return Arithmetic(section.name, section.cycles, slow, energy, area, section.gates, section.skips, gated, skipped)


def _toolchain(section: ToolchainSection, document: Table) -> Toolchain:
    fields: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in section}
    spelling = section.architecture.lower().replace("-", "_")
    fields["architecture"] = {"amd64": "x86_64", "arm64": "aarch64"}.get(spelling, spelling)
    if copies := section.copies:
        folder = os.path.join(os.path.dirname(document.where.rpartition(":")[0]), copies.folder)
        fields["copies"] = CopyRoutines(copies.header, copies.start, copies.wait, os.path.abspath(folder))
    regions = {key: value for key, value in section if isinstance(value, RegionSection)}
    fields |= {key: AddressRange(x.origin, _optional(units.parse_size, x.size) or 0) for key, x in regions.items()}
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
        if memory.sparsity:
            level["sparsity"] = describe_sparsity(memory.sparsity)
        if "block" in level:
            level["block"] = list(memory.block)
        if "scaling" in level:
            laws = _changed(memory.scaling, Scaling()).items()
            level["scaling"] = {
                key: {f"{x} B": y for x, y in law} if isinstance(law, tuple) else law for key, law in laws
            }
        if "fanout" in level:
            level["fanout"] = dict(zip("xy", memory.fanout, strict=True))
        instances *= memory.fanout[0] * memory.fanout[1]
        levels.append(level)
    file = {"version": VERSION, "name": target.name}
    file |= {
        key: getattr(target, key) for key in ("description", "frequency", "startup", "barrier") if getattr(target, key)
    }
    if target.frequency:
        file["frequency"] = units.format_frequency(target.frequency)
    usual = Target("", ())
    file |= {key: getattr(target, key) for key in _OVERHEADS if getattr(target, key) != getattr(usual, key)}
    file |= {"cores": target.cores, "memories": levels}
    if arithmetic := _changed(target.arithmetic, Arithmetic()):
        file["arithmetic"] = {k: dict(v) if k == "function_cycles" else v for k, v in arithmetic.items()}
    if target.vector != Vector():
        file["vector"] = {**asdict(target.vector), "instructions": sorted(target.vector.instructions)}
    if target.issue:
        file["issue"] = asdict(target.issue)
    if target.gpu:
        file["gpu"] = {key: getattr(target.gpu, key) for key in GpuSection.model_fields}
    if target.toolchain:
        file["toolchain"] = _changed(target.toolchain, Toolchain())
    return file
