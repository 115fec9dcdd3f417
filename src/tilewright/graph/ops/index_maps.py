"""Operations that only move elements: reshape, transpose, slice, broadcast, pad and concatenate."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.core.affine import Affine, affine, total
from tilewright.core.dtypes import Array, Number, Shape, format_shape
from tilewright.core.intervals import simplify
from tilewright.core.scalar import Const, Expr, holds, select
from tilewright.core.sizes import is_fixed, possibly, same, surely
from tilewright.graph.nodes import Formulaic, Procedural, TensorType, expect, expect_same
from tilewright.graph.ops.elementwise import broadcast_load, expect_broadcast
from tilewright.tree.formula import Formula, axes_for, ranges_of, subscripts
from tilewright.tree.nodes import Buffer, Node, Scope

Pads = tuple[tuple[int, int], ...]
"""For each axis, the cells before and after."""


def padded_load(buffer: Buffer, index: Sequence[Affine], padded: Sequence[tuple[bool, bool]], fill: Number) -> Expr:
    """The element, or `fill` where the subscripts run over an edge that `padded` marks."""
    inside = [i for i, (before, _) in zip(index, padded, strict=True) if before]
    inside += [n - 1 - i for i, n, (_, after) in zip(index, buffer.shape, padded, strict=True) if after]
    return select(holds(*inside), buffer.at(*index), Const(fill, buffer.dtype))


def reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new axes that hold the same elements, leaving out axes of one."""
    sources = [position for position, extent in enumerate(old) if extent != 1]
    targets = [position for position, extent in enumerate(new) if extent != 1]
    if not is_fixed(old + new):
        return _sized_groups(old, new, sources, targets)
    groups = []
    while sources and targets:
        left, right = [sources.pop(0)], [targets.pop(0)]
        while difference := math.prod(old[p] for p in left) - math.prod(new[p] for p in right):
            (left if difference < 0 else right).append((sources if difference < 0 else targets).pop(0))
        groups.append((left, right))
    return groups


def _sized_groups(old: Shape, new: Shape, sources: list[int], targets: list[int]) -> list[tuple[list[int], list[int]]]:
    """Runs are cut off at both ends while their products are the same expression. What is left is one run."""
    for side in (1, -1):
        lefts = itertools.accumulate((old[p] for p in sources[::side][:-1]), operator.mul)
        rights = list(itertools.accumulate((new[p] for p in targets[::side][:-1]), operator.mul))
        for count, product in enumerate(lefts, 1):
            if product in rights:
                a, b = side * count, side * (rights.index(product) + 1)
                first = _sized_groups(old, new, sources[:a], targets[:b])
                return first + _sized_groups(old, new, sources[a:], targets[b:])
    return [(sources, targets)] if sources and targets else []


@dataclass(frozen=True)
class Reshape(Formulaic):
    shape: Shape

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        for fits in (*(extent >= 0 for extent in self.shape), same(math.prod(self.shape), inputs[0].size)):
            if fits is not True:
                expect(fits, f"{format_shape(inputs[0].shape)} cannot be reshaped to {format_shape(self.shape)}")
        return (TensorType(inputs[0].dtype, self.shape),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        return (inputs[0].reshape(self.shape),)

    def is_affine(self, old: Shape) -> bool:
        """Whether it has a formula, which takes that no run-time size is a stride among the axes that it regroups."""
        groups = reshape_groups(old, self.shape) if 0 not in old + self.shape else []
        return all(is_fixed([*(old[p] for p in a[1:]), *(self.shape[p] for p in b[1:])]) for a, b in groups)

    def formula(self, inputs: Sequence[Buffer], output: TensorType) -> Formula:
        axes, old = axes_for(self.shape), inputs[0].shape
        new_index, index, ranges = subscripts(axes), [affine(0)] * len(old), ranges_of(axes)
        for sources, targets in reshape_groups(old, self.shape) if output.size else []:
            flat = total(new_index[p] * math.prod(self.shape[q] for q in targets if q > p) for p in targets)
            for p in sources:
                digit = flat // math.prod(old[q] for q in sources if q > p)
                index[p] = simplify(digit if p == sources[0] else digit % old[p], ranges)
        return Formula.of(axes, inputs[0].at(*index))


@dataclass(frozen=True)
class Transpose(Formulaic):
    permutation: tuple[int, ...]

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        shape = inputs[0].shape
        valid = sorted(self.permutation) == list(range(len(shape)))
        expect(valid, f"{list(self.permutation)} is no permutation of the axes of {format_shape(shape)}")
        return (TensorType(inputs[0].dtype, tuple(shape[p] for p in self.permutation)),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        return (inputs[0].transpose(self.permutation),)

    def formula(self, inputs: Sequence[Buffer], output: TensorType) -> Formula:
        axes = axes_for(output.shape)
        return Formula.of(axes, inputs[0].at(*(subscripts(axes)[self.permutation.index(p)] for p in range(len(axes)))))


@dataclass(frozen=True)
class Slice(Formulaic):
    """`output[i] = input[starts + steps * i]`, on every axis."""

    starts: tuple[int, ...]
    steps: tuple[int, ...]
    shape: Shape

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        for start, step, count, extent in zip(self.starts, self.steps, self.shape, inputs[0].shape, strict=True):
            ends = (start, start + step * (count - 1)) if surely(count > 0) else ()
            inside = all(possibly(end >= 0) and possibly(end < extent) for end in ends)
            expect(inside and step != 0, f"the slice leaves {format_shape(inputs[0].shape)}")
        return (TensorType(inputs[0].dtype, self.shape),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        tails = inputs[0][tuple(slice(a, None, step) for a, step in zip(self.starts, self.steps, strict=True))]
        return (tails[tuple(slice(count) for count in self.shape)],)

    def formula(self, inputs: Sequence[Buffer], output: TensorType) -> Formula:
        axes = axes_for(self.shape)
        index = (i * step + start for i, start, step in zip(subscripts(axes), self.starts, self.steps, strict=True))
        return Formula.of(axes, inputs[0].at(*index))


@dataclass(frozen=True)
class Broadcast(Formulaic):
    shape: Shape

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        mismatch = f"{format_shape(inputs[0].shape)} does not broadcast to {format_shape(self.shape)}"
        expect_broadcast([inputs[0].shape], self.shape, mismatch)
        return (TensorType(inputs[0].dtype, self.shape),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        return (np.broadcast_to(inputs[0], self.shape),)

    def formula(self, inputs: Sequence[Buffer], output: TensorType) -> Formula:
        axes = axes_for(self.shape)
        return Formula.of(axes, broadcast_load(inputs[0], subscripts(axes)))


@dataclass(frozen=True)
class Pad(Formulaic):
    """Surrounds the input with a constant."""

    pads: Pads
    value: Number = 0

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        expect(len(self.pads) == len(inputs[0].shape), f"{len(self.pads)} pairs of pads do not fit {inputs[0]}")
        for amount in itertools.chain(*self.pads):
            expect(amount >= 0, "a pad is negative")
        shape = tuple(n + sum(pad) for n, pad in zip(inputs[0].shape, self.pads, strict=True))
        return (TensorType(inputs[0].dtype, shape),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        return (np.pad(inputs[0], self.pads, constant_values=self.value) if self.pads else inputs[0],)

    def formula(self, inputs: Sequence[Buffer], output: TensorType) -> Formula:
        axes = axes_for(output.shape)
        if 0 in inputs[0].shape:
            return Formula.of(axes, Const(self.value, output.dtype))
        index = [i - before for i, (before, _) in zip(subscripts(axes), self.pads, strict=True)]
        return Formula.of(axes, padded_load(inputs[0], index, [(a != 0, b != 0) for a, b in self.pads], self.value))


@dataclass(frozen=True)
class Concat(Procedural):
    axis: int

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        expect(all(0 <= self.axis < len(x.shape) for x in inputs), f"an input has no axis {self.axis}")
        first, *others = dict.fromkeys((x.dtype, x.shape[: self.axis] + x.shape[self.axis + 1 :]) for x in inputs)
        for dtype, shape in others:
            mismatch = f"{' and '.join(map(str, inputs))} cannot be joined along axis {self.axis}"
            expect(dtype is first[0], mismatch)
            expect_same(shape, first[1], mismatch)
        joined = sum(x.shape[self.axis] for x in inputs)
        return (TensorType(first[0], (*first[1][: self.axis], joined, *first[1][self.axis :])),)

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        return (np.concatenate(inputs, self.axis),)

    def parts(self, inputs: Sequence[Buffer]) -> list[Formula]:
        """The copy of each input that has elements."""
        copies, start = [], 0
        for buffer in inputs:
            axes = axes_for(buffer.shape)
            target = tuple(i + start if p == self.axis else i for p, i in enumerate(subscripts(axes)))
            if 0 not in buffer.shape:
                copies.append(replace(Formula.of(axes, buffer.at(*subscripts(axes))), indices=target))
            start += buffer.shape[self.axis]
        return copies

    def statements(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Node:
        return Scope(tuple(part.nest(outputs[0]) for part in self.parts(inputs)))
