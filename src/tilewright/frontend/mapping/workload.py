"""What a mapping maps: statements over boxes of iterations, in which each element of a tensor gets one value."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.diagnostics import Origins, TilewrightError, suggest
from tilewright.core.dtypes import Array
from tilewright.core.scalar import Expr, Load
from tilewright.hardware.machine import role_of
from tilewright.tree.formula import Axes
from tilewright.tree.nodes import Buffer, FloatMode, Node
from tilewright.tree.traversal import local_buffers, reads, walk

MAX_DIMENSIONS = 24
MAX_ITERATIONS = 2**62


@dataclass(frozen=True, eq=False)
class Statement:
    """`target = value` at every point of `axes`, or the reduction of `value` into `target` by `combiner`."""

    name: str
    axes: Axes
    target: Load
    value: Expr
    combiner: str = ""
    float_mode: FloatMode = "fast"
    origin: Origins = ()
    fixed: Node | None = None
    """For what has no box of iterations, such as a running sum: the loops that write the target, run as they are."""

    def __post_init__(self) -> None:
        where = self.origin[0] if self.origin else ""
        subject = self.name or f"the statement that writes {self.target.buffer}"
        if len(self.axes) > MAX_DIMENSIONS:
            raise TilewrightError(f"{subject} is over the limit of {MAX_DIMENSIONS} dimensions", where)
        if self.points > MAX_ITERATIONS:
            raise TilewrightError(f"{subject} is over the limit of 2**62 iterations", where)

    @functools.cached_property
    def extents(self) -> dict[str, int]:
        return dict(self.axes)

    @property
    def points(self) -> int:
        return math.prod(extent for _, extent in self.axes)

    @functools.cached_property
    def loads(self) -> tuple[Load, ...]:
        if self.fixed is None:
            return tuple(dict.fromkeys(scalar.loads(self.value)))
        own = {self.target.buffer, *(buffer.name for buffer in local_buffers(self.fixed))}
        return tuple(dict.fromkeys(x for node in walk(self.fixed) for x in reads(node) if x.buffer not in own))

    @functools.cached_property
    def reduced(self) -> frozenset[str]:
        """The dimensions along which one element of the target is written again."""
        kept: set[str] = set()
        for index in self.target.indices:
            assert isinstance(index, Affine)
            spanned = 1
            for stride, name in sorted((abs(c), str(name)) for name, c in index.terms):
                if stride < spanned and self.extents[name] > 1:
                    break
                spanned += stride * (self.extents[name] - 1)
            else:
                kept |= index.variables
        return frozenset(name for name, extent in self.axes if name not in kept and extent > 1)

    def role(self, tensor: str) -> str:
        return role_of(tensor, self.target.buffer, (load.buffer for load in self.loads))


@dataclass(frozen=True, eq=False)
class Workload:
    name: str
    statements: tuple[Statement, ...]
    """In an order in which they can run."""
    tensors: Mapping[str, Buffer]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, Array] = field(default_factory=dict)
    updated: Mapping[str, str] = field(default_factory=dict)
    """For each output that the caller also fills, the input that stands for what it held before."""

    @functools.cached_property
    def by_name(self) -> dict[str, Statement]:
        return {statement.name: statement for statement in self.statements}

    @functools.cached_property
    def writers(self) -> dict[str, list[Statement]]:
        """Several statements may each write a part of a tensor, as those of a concatenation do."""
        found: dict[str, list[Statement]] = {}
        for statement in self.statements:
            found.setdefault(statement.target.buffer, []).append(statement)
        return found

    @functools.cached_property
    def readers(self) -> dict[str, list[Statement]]:
        found: dict[str, list[Statement]] = {name: [] for name in self.tensors}
        for statement in self.statements:
            for name in dict.fromkeys(load.buffer for load in statement.loads):
                found[name].append(statement)
        return found

    def is_internal(self, tensor: str) -> bool:
        return tensor in self.writers and tensor not in self.outputs

    def statement(self, name: str, where: str) -> Statement:
        return self.by_name[spelled(name, self.by_name, "statement", where)]

    def with_float_mode(self, mode: FloatMode) -> Workload:
        return replace(self, statements=tuple(replace(x, float_mode=mode) for x in self.statements))

    def part(self, statements: tuple[Statement, ...]) -> Workload:
        """Some of the statements, as a workload whose outputs are what the others need."""
        written = dict.fromkeys(x.target.buffer for x in statements)
        read = dict.fromkeys(load.buffer for x in statements for load in x.loads)
        outputs = tuple(
            name
            for name in written
            if name in self.outputs
            or not self.readers[name]
            or any(user not in statements for user in (*self.readers[name], *self.writers[name]))
        )
        tensors = {name: self.tensors[name] for name in (*read, *written)}
        return Workload(self.name, statements, tensors, tuple(name for name in read if name not in written), outputs)


def spelled(name: str, known: Mapping[str, object], what: str, where: str) -> str:
    """`name` as `known` has it. Letter case may differ if that leaves one choice."""
    if name in known:
        return name
    alike = [other for other in known if other.lower() == name.lower()]
    if len(alike) != 1:
        raise TilewrightError(f"there is no {what} named {name!r}", where, suggest(name, known))
    return alike[0]
