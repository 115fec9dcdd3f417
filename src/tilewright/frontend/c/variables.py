"""What the translation of a region knows of its variables, and what it notes about their accesses."""

from __future__ import annotations

import keyword
from collections.abc import Mapping
from dataclasses import dataclass, field

from tilewright.core.affine import Affine
from tilewright.core.dtypes import DType, Number
from tilewright.core.names import Namer
from tilewright.core.scalar import Expr
from tilewright.frontend.c.clang import Syntax
from tilewright.frontend.c.types import CType
from tilewright.frontend.c.values import Polynomial, Value
from tilewright.tree.nodes import Loop

INT = CType(DType.I32, "int", (), False, False, True)
LONG_SIZE = 16
"""A named constant of at least this value is taken for a size, which another build may change."""


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    """Its name in the tree."""
    text: str
    """The C that gives it just before the region."""
    type: CType
    declaration: Syntax = field(default_factory=dict, repr=False)
    """It is empty for a macro, for the length of a row, and for a product of sizes."""
    typical: int | None = None
    factors: tuple[str, ...] = ()
    """The sizes of which it is the product."""


@dataclass(frozen=True, slots=True)
class Pointer:
    """An element or a row of an array: the subscripts of the outer axes, and last the offset along one more."""

    array: Variable
    subscripts: tuple[Value, ...]


@dataclass(frozen=True, slots=True)
class Place:
    """The loops and conditions around a piece of code."""

    loops: tuple[Loop, ...] = ()
    guards: tuple[Expr, ...] = ()
    tests: tuple[str, ...] = ()
    """The ids of those of the conditions that depend on data."""


@dataclass(frozen=True, slots=True)
class Touch:
    array: Variable
    subscripts: tuple[Value, ...]
    indices: tuple[Affine | Expr, ...]
    """The subscripts as the tree has them."""
    is_write: bool
    place: Place
    node: Syntax


@dataclass(frozen=True, slots=True)
class Need:
    """The tree means what the C does only if `value` is at least zero throughout `place`."""

    value: Affine
    place: Place
    node: Syntax = field(compare=False)
    what: str = field(compare=False)


@dataclass(frozen=True, slots=True)
class Rows:
    """How a flattened array is read as one with several axes."""

    extents: tuple[Affine, ...]
    """The extents of all axes but the first."""
    indices: Mapping[tuple[Polynomial, Place], tuple[Affine, ...]]


@dataclass(slots=True)
class Findings:
    """What one translation finds out for the next."""

    pins: Mapping[str, Number] = field(default_factory=dict)
    """The scalars that are constants, by their names in C."""
    macros: set[str] = field(default_factory=set)
    """The macros that are sizes at run time."""
    sizes: set[str] | None = None
    """The integers that bounds and subscripts name. At first, any may be one."""
    rows: dict[str, Rows] = field(default_factory=dict)
    protecting: set[str] = field(default_factory=set)
    """The ids of the conditions on data without which an access might be out of bounds."""


def namer() -> Namer:
    """Schedules name loops and sizes in Python's syntax."""
    return Namer(keyword.kwlist)
