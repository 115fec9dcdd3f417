"""What a level of memory does about zeros: the formats that leave them out, and the accesses that it saves.

A tensor is named as in `keeps`: by its own name, or as `inputs`, `weights` or `outputs`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Encoding = Literal["plain", "offsets", "coordinates", "run_length", "bitmask", "flags"]
COMPRESSING = ("coordinates", "run_length", "bitmask")
"""The other encodings keep a place for every element."""

ACTIONS = ("reads", "fills", "updates")
STATES = ("", "gated_", "skipped_")
CODING = ("compressed", "decompressed")
COSTED = (*(f"{x}{y}{z}" for x in STATES for y in ("", "metadata_") for z in ACTIONS if x or y), *CODING)
"""What may have an energy, beside the plain accesses."""


@dataclass(frozen=True, slots=True)
class FormatRank:
    """One tier of a format. Compressed sparse rows are `offsets` over `coordinates`."""

    encoding: Encoding
    dimensions: tuple[tuple[str, ...], ...] = ()
    """Neighbouring loops over the dimensions of one of these groups share the rank. Without any, it takes one loop."""
    bits: int | None = None
    """The width of a coordinate, a run's length or a flag."""
    pointer_bits: int | None = None
    """The width of a pointer into the next rank."""


@dataclass(frozen=True, slots=True)
class Format:
    tensor: str
    ranks: tuple[FormatRank, ...]
    """Outermost first."""
    inner_first: bool = False
    """Whether loops are given to ranks from the innermost outward."""

    @property
    def compresses(self) -> bool:
        return any(rank.encoding in COMPRESSING for rank in self.ranks)


@dataclass(frozen=True, slots=True)
class Saving:
    """An access to `tensor` is left out if the part of a `conditions` tensor that it would meet is all zeros."""

    tensor: str
    conditions: tuple[str, ...]
    skips: bool
    """A skipped access takes no time. A gated one only saves energy."""


@dataclass(frozen=True, slots=True)
class Sparsity:
    formats: tuple[Format, ...] = ()
    savings: tuple[Saving, ...] = ()
    metadata_bits: int | None = None
    """The default width of an entry of metadata. None is as many bits as its values need."""
    metadata_size: int | None = None
    """The bytes of a store of its own for metadata. With None, it takes room from the data."""
    metadata_access_bits: int | None = None
    """What one access to that store moves. With None, metadata costs what as many bits of data do."""
    energies: tuple[tuple[str, float], ...] = ()
    """Picojoules an access, for names in `COSTED`."""

    @property
    def tensors(self) -> tuple[str, ...]:
        saved = (name for saving in self.savings for name in (saving.tensor, *saving.conditions))
        return tuple(dict.fromkeys((*(x.tensor for x in self.formats), *saved)))
