"""Runs the float model on the samples and gathers the statistics of its tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tilewright.core.diagnostics import TilewrightError, notice
from tilewright.core.dtypes import Array
from tilewright.core.progress import tracked
from tilewright.core.sizes import open_shape
from tilewright.graph.evaluator import evaluate
from tilewright.graph.nodes import Graph, Value
from tilewright.graph.ops.composites import Attention
from tilewright.graph.ops.control import Repeat, all_graphs, all_nodes, count_macs
from tilewright.quantize.growth import at_either_end, growing_tensors
from tilewright.quantize.samples import DOCS, Calibration, samples_for
from tilewright.quantize.statistics import Statistics

_MEASURING_MACS = 10**10
_MEASURING_BYTES = 1 << 26
"""Errors are measured on the first samples: from 4 to 64 of them, as far as this much work and memory allow."""


@dataclass(frozen=True, slots=True)
class Calibrated:
    statistics: Mapping[Value, Statistics]
    samples: list[list[Array]]
    """The first few, for measuring errors."""
    count: int


def _open_axes(value: Value) -> tuple[int, ...]:
    return tuple(axis for axis, extent in enumerate(open_shape(value.shape)) if extent is None)


def calibrate(graph: Graph, calibration: Calibration, detailed: Mapping[Value, int | None]) -> Calibrated:
    """Every float tensor gets its range, and each of `detailed` also a mean and a histogram along the axis given."""
    values = (x for part in all_graphs(graph) for x in (*part.inputs, *(y for n in part.nodes for y in n.outputs)))
    growing = growing_tensors(graph)
    statistics = {
        x: Statistics(x in detailed and x not in growing, detailed.get(x), _open_axes(x))
        for x in values
        if x.dtype.is_float
    }

    def observe(value: Value, array: Array, in_histogram: bool = True, in_mean: bool = True) -> None:
        if value in statistics:
            statistics[value].add(array, in_histogram, in_mean)

    affordable = (
        _MEASURING_MACS // (count_macs(graph.nodes) + 1),
        _MEASURING_BYTES // (sum(x.type.bytes for x in graph.inputs) + 1),
    )
    kept: list[list[Array]] = []
    count = 0
    for count, sample in enumerate(tracked(samples_for(graph, calibration), "Calibrating"), 1):
        for position, result in enumerate(evaluate(graph, sample, observe)):
            if np.isnan(result).any():
                name = graph.output_names[position] if graph.output_names else graph.outputs[position].name
                remedy = "Check that sample, and that the model's weights are finite."
                raise TilewrightError(
                    f"the float model gives NaN in {name!r}", f"calibration sample {count - 1}", remedy, DOCS
                )
        if len(kept) < min(max(min(affordable), 4), 64):
            kept.append(sample)
    if growing or any(isinstance(node.op, Repeat | Attention) for node in all_nodes(graph)):
        for sample, is_small in at_either_end(graph, kept):
            # The model need not accept a sample that the user did not give.
            with contextlib.suppress(TilewrightError):
                evaluate(graph, sample, functools.partial(observe, in_histogram=is_small, in_mean=False))
    for value in graph.inputs:
        if value in statistics and statistics[value].range == (0, 0):
            notice(
                f"The input {value.name!r} is zero in every calibration sample, so it is taken to range from -1 to 1."
            )
    return Calibrated(statistics, kept, count)
