"""What a chooser gives: a schedule, and how it ranks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilewright.steps.scheduled import Scheduled


@dataclass(frozen=True, slots=True)
class Variant:
    """The choices for a layer that tuning may overrule. The rest of its schedule follows from them."""

    rows: int
    width: int
    """The register tile is `rows` by `width`."""
    winograd: tuple[int, ...] = ()
    """The outputs of a patch along each axis. Empty is the direct form."""


@dataclass(frozen=True, slots=True)
class Candidate:
    scheduled: Scheduled
    cycles: float = 0
    """A quick estimate, which ranks candidates and is never reported."""
    variants: Mapping[Variant, float] = field(default_factory=dict)
    """The best few alternatives, with their estimates."""
    axis: str = ""
    """The loop that its vectors run along, if that is a rival of the usual choice."""
