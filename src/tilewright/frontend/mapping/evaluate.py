"""Computes a workload with NumPy, with no mapping: the reference for code that was built from one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.dtypes import Array
from tilewright.core.scalar import Expr, Load
from tilewright.graph.ops.reductions import COMBINERS
from tilewright.kernel.workload import Workload, WorkloadStatement
from tilewright.tree.formula import identity

_AT_ONCE = 1 << 20


def evaluate_workload(workload: Workload, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """The statements may hold only loads and arithmetic, as those from files do."""
    names = {before: output for output, before in workload.updated.items()}
    arrays = {x: np.asarray(inputs[names.get(x, x)], workload.tensors[x].dtype.numpy) for x in workload.inputs}
    for statement in workload.statements:
        tensor = workload.tensors[statement.target.buffer]
        start = identity(statement.combiner, tensor.dtype).value if statement.combiner else 0
        arrays[tensor.name] = np.full(tensor.shape, start, tensor.dtype.numpy)
        extents = [extent for _, extent in statement.axes]
        walked = next(p for p in range(len(extents) + 1) if math.prod(extents[p:]) <= _AT_ONCE or p + 1 >= len(extents))
        grid = np.indices(extents[walked:], sparse=True)
        for outer in itertools.product(*map(range, extents[:walked])):
            _run(statement, dict(zip(statement.extents, (*outer, *grid), strict=True)), extents[walked:], arrays)
    return {name: arrays[name] for name in workload.outputs}


def _run(
    statement: WorkloadStatement, values: Mapping[str, Any], shape: list[int], arrays: Mapping[str, Array]
) -> None:
    def subscripts(load: Expr) -> tuple[Any, ...]:
        assert isinstance(load, Load)
        return tuple(index.evaluate(values) for index in load.indices if isinstance(index, Affine))

    result = scalar.evaluate(statement.value, lambda load: arrays[getattr(load, "buffer", "")][subscripts(load)])
    target = arrays[statement.target.buffer]
    at = np.broadcast_to(np.ravel_multi_index(subscripts(statement.target), target.shape) if target.ndim else 0, shape)
    if statement.combiner:
        COMBINERS[statement.combiner].at(target.reshape(-1), at.reshape(-1), np.broadcast_to(result, shape).reshape(-1))
    else:
        target.reshape(-1)[at] = result
