"""Describes the machine that we run on, from what its system tells about it.

Sizes and features are read. Bandwidths, latencies and issue rates cannot be. Those by which tiles are chosen are
typical of the vector width, and those that only predictions use are typical of the processor's family.
"""

from __future__ import annotations

import platform
import re
from dataclasses import dataclass, replace
from pathlib import Path

from tilewright.hardware.cores import usable_cores
from tilewright.hardware.target import OUT_OF_ORDER, Memory, Target, Toolchain, Vector

_V2 = {"cx16", "lahf_lm", "popcnt", "sse4_1", "sse4_2", "ssse3"}
_V3 = _V2 | {"avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

_USUAL_CACHES = {1: (32 << 10, False), 2: (512 << 10, False), 3: (8 << 20, True)}
_USUAL_FREQUENCY = 3e9
_LEAST_SHARE = 8 << 20


@dataclass(frozen=True, slots=True)
class _Family:
    """What is typical of a line of cores, from their makers' optimization guides and published measurements."""

    slots: int
    vector_units: float
    """The vector instructions in a cycle, of a mix of products and others."""
    unit_bytes: int
    """The width of those units. A wider vector takes several turns."""
    streams: tuple[float, float, float]
    """The bytes a cycle that one core gets from L2, L3 and main memory."""
    latencies: tuple[int, int, int]
    misses: float
    boost: float = 1
    """The clock of a busy core over its base clock."""


_ZEN_2 = _Family(5, 3.3, 32, (28, 18, 5), (12, 40, 380), 8, 1.3)
_ZEN_3 = _Family(6, 3.3, 32, (28, 19, 5), (13, 48, 400), 10, 1.35)
_ZEN_5 = _Family(8, 3.3, 64, (48, 24, 7), (14, 50, 450), 12, 1.4)
_INTEL_RING = _Family(4, 3, 32, (24, 13, 4.5), (14, 45, 280), 8, 1.2)
# In Intel's large servers, the last cache is a slow mesh, and only two units take 64-byte vectors.
_INTEL_MESH = _Family(5, 2, 64, (36, 7, 3.8), (15, 90, 360), 10, 1.2)
_OTHER = _Family(4, 3, 64, (24, 16, 4), (14, 45, 300), 8)


def detect_host(root: Path = Path("/"), machine: str = "", cores: int = 0) -> Target:
    """`root` is where /proc and /sys are. What cannot be found out is taken from the least machine of the family."""
    info = _read(listing) if (listing := root / "proc/cpuinfo").exists() else _described_by_archspec()
    listed = re.findall(r"^(?:flags|Features)\s*:(.*)$", info, re.MULTILINE)
    features = set.intersection(*(set(line.split()) for line in listed)) if listed else set()
    match (machine or platform.machine()).lower():
        case "x86_64" | "amd64":
            vector, toolchain = _x86_64(features)
        case "aarch64" | "arm64":
            vector, toolchain = _aarch64(features)
        case _:
            vector, toolchain = Vector(), Toolchain()
    cores = cores or usable_cores(root)
    processor = root / "sys/devices/system/cpu/cpu0"
    family = _family(info, vector)
    memories = _memories(_caches(processor) or _USUAL_CACHES, vector, cores, family)
    if "hypervisor" in features and (last := memories[1]).instances == 1 and last.size:
        # The machine's other guests evict lines, too.
        usable = min(max(_LEAST_SHARE, last.size / 3), 3 * _LEAST_SHARE, last.size) / last.size
        memories = (memories[0], replace(last, usable=round(usable, 2)), *memories[2:])
    issue = replace(
        OUT_OF_ORDER,
        slots=family.slots,
        vector=max(family.vector_units, vector.multiply_adds),
        scalar=min(4, family.slots - 1),
        flexible_accesses=vector.bytes == 64,
        turns=max(1, vector.bytes // family.unit_bytes),
        misses=family.misses,
    )
    frequency, description = _frequency(processor, info, family.boost), "This machine, as detected."
    return Target("host", memories, vector, cores, frequency, toolchain, description=description, issue=issue)


def _described_by_archspec() -> str:
    """The processor of a system without /proc, such as Windows or macOS, in the words of /proc/cpuinfo."""
    from archspec.cpu import TARGETS
    from archspec.cpu.detect import detected_info

    # The nearest known model would hide features: a virtual machine often lacks one that the model is known by.
    found = detected_info()
    if found.vendor == "Apple":  # macOS names the chip and lists no features. The M1 is the least of them.
        found = TARGETS[found.name if TARGETS[found.name].features else "m1"]
    return f"vendor_id : {found.vendor}\nflags : {' '.join(found.features)}"


def _family(info: str, vector: Vector) -> _Family:
    number = re.search(r"^cpu family\s*: *(\d+)", info, re.MULTILINE)
    if "AuthenticAMD" in info and number and int(number[1]) >= 0x17:
        return _ZEN_2 if int(number[1]) < 0x19 else _ZEN_3 if int(number[1]) == 0x19 else _ZEN_5  # Zen 4 is 0x19 too
    if "GenuineIntel" in info:
        return _INTEL_MESH if vector.bytes == 64 else _INTEL_RING
    return _OTHER


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _x86_64(features: set[str]) -> tuple[Vector, Toolchain]:
    instructions = {"dot_i16_i16"}
    instructions.add("fma" if features >= _V3 else "transpose_32")
    if features >= _V4:
        # Without the change of preference, Clang splits each 64-byte vector in two. Loads are rated below their peak
        # of 2, which they miss while lines stream in: with it, tiles are chosen that measure 10% slower on Ice Lake.
        vector, cpu, dot = Vector(64, 32, 2, loads=1.25), "x86_64_v4-prefer_256_bit", "avx512_vnni"
        flags = ["-march=x86-64-v4", "-mprefer-vector-width=512"]
    elif features >= _V3:
        vector, cpu, dot, flags = Vector(32, 16, 2), "x86_64_v3", "avx_vnni", ["-march=x86-64-v3"]
    elif features >= _V2:
        vector, cpu, dot, flags = Vector(16, 16, 1), "x86_64_v2", "", ["-march=x86-64-v2"]
    else:
        vector, cpu, dot, flags = Vector(16, 16, 1), "x86_64", "", ["-march=x86-64"]
    if dot in features:
        instructions.add("dot_u8_i8")
        cpu += f"+{dot.replace('_', '')}"
        flags.append(f"-m{dot.replace('_', '')}")
    if features >= _V4 and "avx512_bf16" in features:
        instructions.add("dot_bf16")
        cpu += "+avx512bf16"
        flags.append("-mavx512bf16")
    return replace(vector, instructions=frozenset(instructions)), Toolchain("x86_64", cpu, tuple(flags))


def _aarch64(features: set[str]) -> tuple[Vector, Toolchain]:
    if "asimddp" not in features:
        return Vector(16, 32, 2, instructions=frozenset({"fma", "dot_i8_i8_pairs"})), Toolchain("aarch64", "generic")
    instructions, extensions = {"fma", "dot_i8_i8"}, "+dotprod"
    if "bf16" in features:
        instructions, extensions = instructions | {"dot_bf16"}, f"{extensions}+bf16"
    vector = Vector(16, 32, 4 if "i8mm" in features else 2, instructions=frozenset(instructions))
    return vector, Toolchain("aarch64", f"generic{extensions}", (f"-march=armv8.2-a{extensions}",))


def _caches(processor: Path) -> dict[int, tuple[int, bool]]:
    """The size of each level of data cache, and whether other cores share it."""
    siblings = _read(processor / "topology/thread_siblings_list") or "0"
    found = {}
    for folder in sorted(processor.glob("cache/index*")):
        level, size = _read(folder / "level"), re.fullmatch(r"([1-9]\d*)([KM]?)", _read(folder / "size"))
        if level in ("1", "2", "3") and size and _read(folder / "type") != "Instruction":
            shared = level == "3" or _read(folder / "shared_cpu_list") not in ("", "0", siblings)
            found[int(level)] = int(size[1]) << {"": 0, "K": 10, "M": 20}[size[2]], shared and level != "1"
    return found if 1 in found else {}


def _memories(caches: dict[int, tuple[int, bool]], vector: Vector, cores: int, family: _Family) -> tuple[Memory, ...]:
    width = max(vector.bytes, 8)
    rates = {1: (vector.loads * width, width), 2: (max(width * 3 // 4, 24), 16), 3: (16, 12)}
    latencies, streams = (4, *family.latencies), (rates[1][0], *family.streams)
    levels = [Memory("DRAM", "main", None, 4, 4, latencies[3], access_bytes=64, sustained=streams[3] / 4)]
    for level, (size, shared) in sorted(caches.items(), reverse=True):
        cache = Memory(f"L{level}", "cache", size, *rates[level], latencies[level - 1], 1 if shared else cores)
        levels.append(replace(cache, access_bytes=64, sustained=round(streams[level - 1] / rates[level][0], 2)))
    return tuple(levels)


def _frequency(processor: Path, info: str, boost: float) -> float:
    """From a rated figure, never the present one, so that two runs describe the machine alike."""
    if (kilohertz := _read(processor / "cpufreq/cpuinfo_max_freq")).isdigit() and int(kilohertz) >= 100_000:
        return round(int(kilohertz) / 1e5) * 1e8
    if rated := re.search(r"^model name.*@ *(\d+\.\d+) *GHz", info, re.MULTILINE):
        return round(float(rated[1]) * boost * 10) * 1e8 or _USUAL_FREQUENCY
    # On x86 this is twice the base clock, in megahertz. Arm spells the key in capitals and gives a timer's rate.
    if bogomips := re.search(r"^bogomips\s*: *(\d{4,})", info, re.MULTILINE):
        return round(int(bogomips[1]) * boost / 200) * 1e8
    return _USUAL_FREQUENCY
