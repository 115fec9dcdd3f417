"""A mapping as it is written: how loops cut each dimension, before their bounds are worked out.

Every reader produces this and the search fills it in. `choose.mapper.translate` writes it as steps.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

FREE = "?"
"""A factor that is left to the search, and tied to no other."""
MAX_NESTING = 64


@dataclass(frozen=True, slots=True)
class LoopSpec:
    """A loop that cuts what is left of `dimension` into `factor` parts, or into parts of `size`."""

    dimension: str
    factor: int | str | None = None
    """A name is an unknown, which has one value wherever it is used."""
    size: int | None = None
    binding: str = ""


@dataclass(frozen=True, slots=True)
class TileSpec:
    level: str
    splits: tuple[LoopSpec, ...]
    """Outermost first."""
    body: Spec
    spatial: bool = False
    bypass: tuple[str, ...] = ()
    multicast: bool = True
    where: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class ScopeSpec:
    children: tuple[Spec, ...]
    timing: Literal["sequence", "parallel", "pipeline"] = "sequence"
    storage: Literal["handed", "shared"] = "handed"
    synchronized: bool = True
    holds: tuple[tuple[str, str], ...] = ()
    """The level at which each tensor that passes between the children stays, where that is not left to be inferred."""
    where: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class OpSpec:
    name: str
    where: str = field(default="", compare=False)


Spec = TileSpec | ScopeSpec | OpSpec


@dataclass(frozen=True, slots=True)
class Constraint:
    """What the search must respect at one level. A factor's bounds are both included, and (0, 0) means all of it."""

    level: str
    temporal: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    spatial: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    innermost: tuple[str, ...] = ()
    """The last loops of the temporal tile, outermost first."""
    axes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For an axis of the level's array, the only dimensions that may be bound to it."""
    keep: tuple[str, ...] = ()
    bypass: tuple[str, ...] = ()
    where: str = field(default="", compare=False)
    stationary: str = ""
    """The role of the tensor that stays in the levels inside, in every product."""


def children(spec: Spec) -> tuple[Spec, ...]:
    return (spec.body,) if isinstance(spec, TileSpec) else spec.children if isinstance(spec, ScopeSpec) else ()


def walk(spec: Spec) -> Iterator[Spec]:
    pending = [spec]
    while pending:
        yield (current := pending.pop())
        pending += reversed(children(current))


def operations(spec: Spec) -> list[str]:
    return [part.name for part in walk(spec) if isinstance(part, OpSpec)]


def tiles_to(spec: Spec, name: str) -> list[TileSpec]:
    """The tiles on the way from `spec` to an operation."""
    tiles = []
    while not isinstance(spec, OpSpec):
        if isinstance(spec, TileSpec):
            tiles.append(spec)
        options = children(spec)
        spec = options[0] if len(options) == 1 else next(child for child in options if name in operations(child))
    return tiles


def has_unknowns(spec: Spec) -> bool:
    return any(isinstance(x.factor, str) for part in walk(spec) if isinstance(part, TileSpec) for x in part.splits)
