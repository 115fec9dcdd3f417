"""What a mapping maps: statements over boxes of iterations, in which each element of a tensor gets one value."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, var
from tilewright.core.diagnostics import Origins, TilewrightError, suggest
from tilewright.core.dtypes import Array
from tilewright.core.names import Namer, identifier
from tilewright.core.scalar import Expr, Load
from tilewright.hardware.machine import role_of
from tilewright.kernel.kernel import Kernel
from tilewright.tree.formula import Axes, axes_for, identity, subscripts
from tilewright.tree.nodes import Assign, Buffer, Function, Loop, Node, Scope, nest
from tilewright.tree.traversal import local_buffers, reads, rewrite, walk

MAX_DIMENSIONS = 24
MAX_ITERATIONS = 2**62
START = " start"
"""Ends the label of the assignment that starts a statement's sums."""


@dataclass(frozen=True, eq=False)
class WorkloadStatement:
    """`target = value` at every point of `axes`, or the reduction of `value` into `target` by `combiner`."""

    name: str
    axes: Axes
    target: Load
    value: Expr
    combiner: str = ""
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

    def nest(self, names: Mapping[str, str]) -> Node:
        """The plain loops, called by `names`: over the result, and inside those a sum's start and its steps."""
        if self.fixed is not None:
            return rewrite(self.fixed, lambda x: replace(x, label=self.name) if isinstance(x, Assign) else x)

        def over(dimensions: Iterable[str], body: Node) -> Node:
            return nest((Loop.over(names[x], n) for x, n in self.axes if x in dimensions and n > 1), body)

        point = {name: var(names[name]) if extent > 1 else affine(0) for name, extent in self.axes}
        target, value = (scalar.substitute(expr, point) for expr in (self.target, self.value))
        assert isinstance(target, Load)
        kept, overlapping = self.extents.keys() - self.reduced, self.reduced & scalar.variables(self.target)
        step = Assign(target, value, self.combiner, self.name, origin=self.origin, injective=not self.reduced)
        if not self.combiner:
            return over(kept, step)
        zero = identity(self.combiner, target.dtype)
        start = Assign(target, zero, label=self.name + START, origin=self.origin, injective=not overlapping)
        return over(kept, Scope((over(overlapping, start), over(self.reduced, step))))


@dataclass(frozen=True, eq=False)
class Workload:
    name: str
    statements: tuple[WorkloadStatement, ...]
    """In an order in which they can run."""
    tensors: Mapping[str, Buffer]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, Array] = field(default_factory=dict)
    updated: Mapping[str, str] = field(default_factory=dict)
    """For each output that the caller also fills, the input that stands for what it held before."""

    def __post_init__(self) -> None:
        """Marks the sums. Where a product widens its operands, every tensor of its type is wide, as a bias is."""
        sums = {x.target.buffer: x for x in self.statements if x.combiner == "add" and x.loads}
        widened = {name for name, x in sums.items() if all(y.dtype.size < x.target.dtype.size for y in x.loads)}
        types = {sums[name].target.dtype for name in widened if len(sums[name].loads) > 1}
        tensors = dict(self.tensors)
        for name, tensor in self.tensors.items():
            if name in widened or tensor.dtype in types:
                tensors[name] = replace(tensor, precision="wide")
            elif name in sums and tensor.precision == "operand":
                tensors[name] = replace(tensor, precision="sum")
        object.__setattr__(self, "tensors", tensors)

    @functools.cached_property
    def by_name(self) -> dict[str, WorkloadStatement]:
        return {statement.name: statement for statement in self.statements}

    @functools.cached_property
    def writers(self) -> dict[str, list[WorkloadStatement]]:
        """Several statements may each write a part of a tensor, as those of a concatenation do."""
        found: dict[str, list[WorkloadStatement]] = {}
        for statement in self.statements:
            found.setdefault(statement.target.buffer, []).append(statement)
        return found

    @functools.cached_property
    def readers(self) -> dict[str, list[WorkloadStatement]]:
        found: dict[str, list[WorkloadStatement]] = {name: [] for name in self.tensors}
        for statement in self.statements:
            for name in dict.fromkeys(load.buffer for load in statement.loads):
                found[name].append(statement)
        return found

    def is_internal(self, tensor: str) -> bool:
        return tensor in self.writers and tensor not in self.outputs

    def statement(self, name: str, where: str) -> WorkloadStatement:
        """Finds it also where a schedule has made its name an identifier."""
        known = self.by_name.get(name) or self.by_name.get(identifier(name))
        return known or self.by_name[spelled(name, self.by_name, "statement", where)]

    @functools.cached_property
    def loop_names(self) -> dict[str, str]:
        namer, dimensions = Namer(self.tensors), dict.fromkeys(x for y in self.statements for x in y.extents)
        return {name: namer(identifier(name, "i")) for name in dimensions}

    @functools.cached_property
    def kernel(self) -> Kernel:
        """One nest for each statement. Steps may reorder its sums, as a mapping does."""
        return Kernel.of(self.function([statement.nest(self.loop_names) for statement in self.statements]))

    def function(
        self, parts: Iterable[Node], storage: Literal["handed", "shared"] = "shared", note: str = ""
    ) -> Function:
        """Runs the parts in turn, and declares the tensors that are neither the caller's nor a part's own."""
        body, names = Scope(tuple(parts)), dict.fromkeys((*self.inputs, *self.constants, *self.outputs))
        declared = {*names, *(buffer.name for buffer in local_buffers(body))}
        inner = tuple(self.tensors[name] for name in self.writers if name not in declared)
        parameters = tuple(replace(self.tensors[name], constant=name in self.constants) for name in names)
        if len(body.children) == 1 and not inner:
            return Function(identifier(self.name), parameters, body.children[0])
        return Function(identifier(self.name), parameters, replace(body, buffers=inner, storage=storage, note=note))

    def holding(self, levels: Mapping[str, str]) -> Workload:
        """The same workload, in which these tensors stay whole at these levels and never reach main memory."""
        tensors = {name: replace(x, level=levels[name]) if name in levels else x for name, x in self.tensors.items()}
        return replace(self, tensors=tensors) if levels else self

    def saving(self) -> Iterator[Workload]:
        """For each output that the caller also fills, the copy that saves what it held before."""
        for output, before in self.updated.items():
            axes = axes_for(self.tensors[output].shape)
            source, copy = (self.tensors[name].at(*subscripts(axes)) for name in (output, before))
            tensors = {name: self.tensors[name] for name in (output, before)}
            yield Workload(self.name, (WorkloadStatement(before, axes, copy, source),), tensors, (output,), (before,))

    def part(self, statements: tuple[WorkloadStatement, ...]) -> Workload:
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
        inputs = tuple(name for name in read if name not in written)
        constants = {name: self.constants[name] for name in inputs if name in self.constants}
        return Workload(self.name, statements, tensors, inputs, outputs, constants)


def spelled(name: str, known: Mapping[str, object], what: str, where: str) -> str:
    """`name` as `known` has it. Letter case may differ if that leaves one choice."""
    if name in known:
        return name
    alike = [other for other in known if other.lower() == name.lower()]
    if len(alike) != 1:
        raise TilewrightError(f"there is no {what} named {name!r}", where, suggest(name, known))
    return alike[0]
