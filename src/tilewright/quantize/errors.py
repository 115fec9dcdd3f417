"""Measures what quantization cost: at the outputs, and at each tensor that is rounded."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.diagnostics import notice
from tilewright.core.dtypes import Array
from tilewright.graph.evaluator import evaluate
from tilewright.graph.nodes import Graph, Value
from tilewright.quantize.probes import evaluate_watched
from tilewright.quantize.scaled import Grid

EXACT_DB = 200.0
"""Stands for no noise at all, since JSON has no infinity."""
_WORST = 5
_POOR_DB = 15


@dataclass(slots=True)
class Noise:
    """Sums over samples."""

    signal: float = 0.0
    noise: float = 0.0

    def add(self, exact: Array, approximate: Array) -> None:
        reference = np.asarray(exact, np.float64)
        finite = np.isfinite(reference)
        if not finite.all():
            reference, approximate = reference[finite], np.broadcast_to(approximate, finite.shape)[finite]
        error = reference - approximate
        self.signal += float(np.vdot(reference, reference))
        self.noise += float(np.vdot(error, error))

    @property
    def snr_db(self) -> float:
        if self.noise == 0:
            return EXACT_DB
        if self.signal == 0 or not math.isfinite(self.noise):
            return -EXACT_DB
        return min(max(10 * math.log10(self.signal / self.noise), -EXACT_DB), EXACT_DB)


@dataclass(frozen=True, slots=True)
class Rounded:
    """A tensor of the float graph, and its integers in the quantized one."""

    layer: str
    exact: Value
    integers: Value
    grid: Grid
    read_by: tuple[str, ...]
    """The layers whose precision decides its format."""


def describe(grid: Grid) -> str:
    if grid.is_uniform and grid.zero_point == 0 and (power := math.log2(abs(grid.scale))).is_integer():
        return f"fx{grid.dtype.bits} Q{-int(power)}"
    return grid.dtype.value + ("" if grid.is_uniform else " per channel")


def output_snr_db(expected: Sequence[Sequence[Array]], quantized: Graph, samples: Sequence[Sequence[Array]]) -> float:
    """Of the worst float output, given the float model's outputs for each sample."""
    noises = [Noise() for _ in quantized.outputs]
    for sample, wanted in zip(samples, expected, strict=True):
        for noise, exact, result in zip(noises, wanted, evaluate(quantized, sample), strict=False):
            noise.add(exact, result)
    floats = [noise for noise, value in zip(noises, quantized.outputs, strict=True) if value.dtype.is_float]
    return min(noise.snr_db for noise in floats or noises)


def _watched(
    graph: Graph, sample: Sequence[Array], values: Iterable[Value]
) -> tuple[list[Array], dict[Value, list[Array]]]:
    seen: dict[Value, list[Array]] = {value: [] for value in values}
    return evaluate_watched(graph, sample, lambda value, array: seen.get(value, []).append(array)), seen


def error_report(
    exact: Graph, quantized: Graph, tensors: Sequence[Rounded], samples: Sequence[Sequence[Array]]
) -> dict[str, Any]:
    """`snr_db` counts all the error up to a tensor, and `rounding_snr_db` only that of its own grid."""
    outputs = [Noise() for _ in exact.output_names or exact.outputs]
    total: dict[Rounded, Noise] = defaultdict(Noise)
    own: dict[Rounded, Noise] = defaultdict(Noise)
    counts = {tensor: np.zeros(2) for tensor in tensors}
    for sample in samples:
        wanted, reals = _watched(exact, sample, (tensor.exact for tensor in tensors))
        results, steps = _watched(quantized, sample, (tensor.integers for tensor in tensors))
        for noise, reference, result in zip(outputs, wanted, results, strict=False):
            noise.add(reference, result)
        for tensor in tensors:
            for real, integers in zip(reals[tensor.exact], steps[tensor.integers], strict=False):
                nearest = tensor.grid.reals(tensor.grid.nearest(np.nan_to_num(real)))
                total[tensor].add(real, tensor.grid.reals(integers))
                own[tensor].add(real, nearest)
                counts[tensor] += np.array([(np.abs(nearest - real) > np.abs(tensor.grid.scale)).sum(), real.size])
    layers: list[dict[str, Any]] = [
        {
            "name": tensor.layer,
            "tensor": tensor.exact.name,
            "format": describe(tensor.grid),
            "snr_db": round(total[tensor].snr_db, 2),
            "rounding_snr_db": round(own[tensor].snr_db, 2),
            "saturated": float(counts[tensor][0] / counts[tensor][1]),
            "read_by": list(tensor.read_by),
        }
        for tensor in tensors
        if counts[tensor][1]
    ]
    names = exact.output_names or [value.name for value in exact.outputs]
    for name, noise, value in zip(names, outputs, exact.outputs, strict=False):
        if value.dtype.is_float and noise.snr_db < _POOR_DB:
            ratio = f"a signal-to-noise ratio of only {noise.snr_db:.1f} dB"
            notice(f"The quantized output {name!r} has {ratio}. See the error report, or set a budget with --min-snr.")
    return {
        "measured_samples": len(samples),
        "outputs": [{"name": name, "snr_db": round(x.snr_db, 2)} for name, x in zip(names, outputs, strict=True)],
        "layers": layers,
        "worst": [layer["name"] for layer in sorted(layers, key=lambda layer: layer["rounding_snr_db"])[:_WORST]],
    }
