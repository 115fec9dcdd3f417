"""What the compiler knows about a machine. Passes read these fields, and never the target's name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tilewright.core.dtypes import DType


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
    instances: int = 1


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
    """Load instructions started in a cycle."""
    instructions: frozenset[str] = frozenset()
    """Optional instructions that recipes may use, such as `dot_u8_i8`."""

    def lanes(self, dtype: DType) -> int:
        return max(1, self.bytes // dtype.size)


@dataclass(frozen=True, slots=True)
class Toolchain:
    """How to build for the target."""

    architecture: str = ""
    """`x86_64`, `aarch64` and so on. Empty builds for any machine."""
    cpu: str = ""
    """The `-mcpu` of the default compiler."""
    flags: tuple[str, ...] = ()
    """What GCC and Clang need in order to use the same instructions."""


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
