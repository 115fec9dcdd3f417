"""Runs the float model on the samples and gathers the statistics of its tensors."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tilewright.core.diagnostics import TilewrightError, notice, progress
from tilewright.core.dtypes import Array
from tilewright.graph.nodes import Graph, Value
from tilewright.graph.ops.control import all_graphs, count_macs
from tilewright.quantize.probes import evaluate_watched
from tilewright.quantize.samples import DOCS, Calibration, read_samples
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


def calibrate(graph: Graph, calibration: Calibration, detailed: Mapping[Value, int | None]) -> Calibrated:
    """Every float tensor gets its range, and each of `detailed` also a mean and a histogram along the axis given."""
    values = (x for part in all_graphs(graph) for x in (*part.inputs, *(y for n in part.nodes for y in n.outputs)))
    statistics = {x: Statistics(x in detailed, detailed.get(x)) for x in values if x.dtype.is_float}

    def observe(value: Value, array: Array) -> None:
        if value in statistics:
            statistics[value].add(array)

    affordable = (
        _MEASURING_MACS // (count_macs(graph.nodes) + 1),
        _MEASURING_BYTES // (sum(x.type.bytes for x in graph.inputs) + 1),
    )
    kept: list[list[Array]] = []
    count, reported = 0, time.monotonic()
    for count, sample in enumerate(read_samples(calibration, graph.inputs), 1):
        for position, result in enumerate(evaluate_watched(graph, sample, observe)):
            if np.isnan(result).any():
                name = graph.output_names[position] if graph.output_names else graph.outputs[position].name
                remedy = "Check that sample, and that the model's weights are finite."
                raise TilewrightError(
                    f"the float model gives NaN in {name!r}", f"calibration sample {count - 1}", remedy, DOCS
                )
        if len(kept) < min(max(min(affordable), 4), 64):
            kept.append(sample)
        if time.monotonic() - reported > 5:
            progress(f"Calibrated on {count} samples so far")
            reported = time.monotonic()
    for value in graph.inputs:
        if value in statistics and statistics[value].range == (0, 0):
            notice(
                f"The input {value.name!r} is zero in every calibration sample, so it is taken to range from -1 to 1."
            )
    return Calibrated(statistics, kept, count)
