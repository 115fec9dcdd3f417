"""What one pass over a function learns for the next, and what it leaves for `safety` to check."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field, replace

from tilewright.core.affine import Affine
from tilewright.core.diagnostics import Origin
from tilewright.core.scalar import Expr
from tilewright.frontend.nest.proofs import CheckName
from tilewright.frontend.nest.source import NestSource
from tilewright.frontend.nest.variables import State
from tilewright.tree.nodes import Buffer, Loop

Site = Hashable
"""A place in the source, with the calls that lead there. It is the same in every pass."""


@dataclass(slots=True)
class Facts:
    general: frozenset[Site] = frozenset()
    """The sites whose assumptions do not hold, and which therefore get the general form."""
    wanted: Collection[CheckName] | None = None
    """The checks of arithmetic to make. None asks for all of them."""
    slots: set[str] = field(default_factory=set)
    """The slots that something reads."""
    marked: set[Site] = field(default_factory=set)
    """The expressions that turned out to need statements ahead of them."""
    loop_heads: dict[Hashable, State] = field(default_factory=dict)
    numbers: dict[Hashable, int] = field(default_factory=dict)
    buffers: dict[Hashable, Buffer] = field(default_factory=dict)
    sources: dict[object, NestSource] = field(default_factory=dict)
    in_subscripts: dict[object, set[str]] = field(default_factory=dict)
    results: dict[str, Hashable] = field(default_factory=dict)
    """What all the `return` statements have in common."""

    def number(self, key: Hashable) -> int:
        return self.numbers.setdefault(key, len(self.numbers))

    def summary(self) -> object:
        """It stays the same over a pass that learns nothing."""
        return len(self.slots), len(self.marked), dict(self.loop_heads), dict(self.results)

    def with_general(self, sites: Collection[Site]) -> Facts:
        return replace(self, general=self.general | frozenset(sites), loop_heads={}, results={})


@dataclass(frozen=True, slots=True)
class Place:
    """Where something happens: inside which loops, under which conditions, and when."""

    loops: tuple[Loop, ...] = ()
    """An index that comes from data counts as a loop over all the values that it can have."""
    guards: tuple[Expr, ...] = ()
    order: tuple[int, ...] = (0,)
    """The number of each enclosing loop's statement, and then of this one."""
    origin: Origin = field(default_factory=Origin)
    is_irregular: bool = False
    """Whether data decide how far the loops run."""


@dataclass(frozen=True, slots=True)
class Assumption:
    """An affine condition under which a site has a simple form, such as that a subscript is not negative."""

    site: Site
    place: Place
    condition: Expr
    what: str = ""
    """What is wrong if it fails. It is empty where the general form is just as good."""
    remedy: str = ""
    index: Affine | None = None
    """The subscript to show in the message."""
    is_error: bool = False
    """Whether Python raises an error if it fails."""


@dataclass(slots=True)
class Observations:
    assumptions: list[Assumption] = field(default_factory=list)
    doubtful_reads: list[tuple[Site, Place, str]] = field(default_factory=list)
    assignments: list[tuple[Place, str]] = field(default_factory=list)
    alike: list[tuple[Affine, Affine]] = field(default_factory=list)
    """The extents that are assumed to be equal."""
    digits: dict[Expr, Affine] = field(default_factory=dict)
    """The subscripts such as `i * n + j` that need no check, each with the number of rows."""
