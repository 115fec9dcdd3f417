"""Gives a tensor a new name each time that it is written again, so that no statement overwrites what another reads.

C[m, l] += A[m, k] * B[k, l]      C_1[m, l] += A[m, k] * B[k, l]
C[m, l] = exp(C[m, l])            C[m, l] = exp(C_1[m, l])
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.names import Namer
from tilewright.core.scalar import Const, Expr, Load
from tilewright.kernel.workload import Workload, WorkloadStatement
from tilewright.tree.formula import identity
from tilewright.tree.nodes import Buffer


def assemble(
    name: str,
    statements: Sequence[WorkloadStatement],
    tensors: Mapping[str, Buffer],
    outputs: Collection[str],
    filled: Collection[str] = (),
) -> Workload:
    """A reduction adds to what its target held, if the caller `filled` it or an earlier statement wrote it."""
    tensors, namer = dict(tensors), Namer(tensors)
    steps = _separated(statements, tensors, namer, set(filled))
    last = {statement.target.buffer: position for position, statement in enumerate(steps)}
    current: dict[str, str] = {}
    updated: dict[str, str] = {}

    def version(tensor: str, suffix: str) -> str:
        fresh = namer(f"{tensor}_{suffix}")
        tensors[fresh] = replace(tensors[tensor], name=fresh)
        return fresh

    def renamed(part: Expr) -> Expr:
        if not isinstance(part, Load) or part.buffer not in last:
            return part
        if part.buffer not in current:
            current[part.buffer] = updated[part.buffer] = version(part.buffer, "before")
        return replace(part, buffer=current[part.buffer])

    result, names = [], Namer()
    for position, statement in enumerate(steps):
        where, tensor = statement.origin[0] if statement.origin else "", statement.target.buffer
        value = scalar.rewrite(statement.value, renamed)
        if statement.reduced and not statement.combiner:
            what = f"this writes an element of {tensor} again for each {min(statement.reduced)}"
            raise TilewrightError(what, where, "To sum over a dimension, write '+='.")
        if not _covers(statement, tensors[tensor]):
            reused = any(tensor in (x.target.buffer, *(y.buffer for y in x.loads)) for x in steps[position + 1 :])
            if reused or tensor not in filled or current.get(tensor) != updated.get(tensor):
                what = f"this writes only a part of {tensor}, of shape {list(tensors[tensor].shape)}"
                raise TilewrightError(what, where, "Let the statement's dimensions span all of it that is used.")
        count = sum(x.target.buffer == tensor for x in steps[: position + 1])
        current[tensor] = tensor if last[tensor] == position else version(tensor, str(count))
        target = replace(statement.target, buffer=current[tensor])
        result.append(replace(statement, name=names(statement.name or target.buffer), target=target, value=value))
    written = {statement.target.buffer for statement in result}
    given = {load.buffer for statement in result for load in statement.loads}.union(filled) - written
    inputs = tuple(tensor for tensor in tensors if tensor in given)
    return Workload(name, tuple(result), tensors, inputs, tuple(x for x in tensors if x in outputs), updated=updated)


def _separated(
    statements: Sequence[WorkloadStatement], tensors: dict[str, Buffer], namer: Namer, filled: set[str]
) -> list[WorkloadStatement]:
    """The statements, with every reduction starting from its identity."""
    steps: list[WorkloadStatement] = []
    for statement in statements:
        tensor = statement.target.buffer
        touching = [x for x in steps if tensor in (x.target.buffer, *(load.buffer for load in x.loads))]
        if not statement.combiner or tensor not in filled:
            steps.append(statement)
        elif touching and _clears(touching[-1], statement, tensors[tensor]):
            steps.remove(touching[-1])
            steps.append(statement)
        else:
            part = replace(statement.target, buffer=namer(f"{tensor}_{statement.combiner}"))
            tensors[part.buffer] = replace(tensors[tensor], name=part.buffer)
            axes = tuple(axis for axis in statement.axes if axis[0] in scalar.variables(part))
            combined = scalar.apply(statement.combiner, statement.target, part)
            steps += [
                replace(statement, target=part),
                replace(statement, name="", axes=axes, value=combined, combiner=""),
            ]
        filled.add(tensor)
    return steps


def _clears(earlier: WorkloadStatement, reduction: WorkloadStatement, tensor: Buffer) -> bool:
    start = identity(reduction.combiner, reduction.target.dtype)
    is_start = isinstance(earlier.value, Const) and earlier.value == start and not earlier.combiner
    return is_start and earlier.target.buffer == tensor.name and _covers(earlier, tensor) and _covers(reduction, tensor)


def _covers(statement: WorkloadStatement, tensor: Buffer) -> bool:
    indices = [index for index in statement.target.indices if isinstance(index, Affine)]
    if sum(len(index.terms) for index in indices) != len(scalar.variables(statement.target)):
        return math.prod(tensor.shape) == 1
    for index, extent in zip(indices, tensor.shape, strict=True):
        spanned = 1
        for stride, name in sorted((abs(c), str(name)) for name, c in index.terms):
            if stride > spanned and statement.extents[name] > 1:
                return False
            spanned += stride * (statement.extents[name] - 1)
        if spanned != extent:
            return False
    return True
