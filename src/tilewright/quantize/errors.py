"""Measures what quantization cost: at the outputs, and at each tensor that is rounded."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.core.diagnostics import notice
from tilewright.core.dtypes import Array, DType, convert
from tilewright.graph.evaluator import evaluate
from tilewright.graph.nodes import Graph, Value
from tilewright.quantize.noise import Noise, noise_by_part
from tilewright.quantize.scaled import Grid

_WORST = 5
_POOR_DB = 15


@dataclass(frozen=True, slots=True)
class Rounded:
    """A tensor of the float graph, and what holds it in the quantized one."""

    layer: str
    exact: Value
    held: Value
    grid: Grid | None
    """None stands for a float32 sum of bfloat16 products."""
    read_by: tuple[str, ...] = ()
    """The layers whose precision decides its format."""

    @property
    def format(self) -> str:
        if (grid := self.grid) is None:
            return "bf16"
        if grid.is_uniform and grid.zero_point == 0 and (power := math.log2(abs(grid.scale))).is_integer():
            return f"fx{grid.dtype.bits} Q{-int(power)}"
        return grid.dtype.value + ("" if grid.is_uniform else " per channel")

    def nearest(self, reals: Array) -> Array:
        """Returns the nearest real values that the format has."""
        if self.grid is None:
            return convert(convert(reals, DType.BF16), DType.F32)
        return self.grid.reals(self.grid.nearest(np.nan_to_num(reals)))


def output_snr_db(expected: Sequence[Sequence[Array]], quantized: Graph, samples: Sequence[Sequence[Array]]) -> float:
    """The ratio of the worst part of any float output, given the float model's outputs for each sample."""
    results = [evaluate(quantized, sample) for sample in samples]
    outputs = list(zip(zip(*expected, strict=True), zip(*results, strict=True), strict=False))
    floats = [(exact, result) for exact, result in outputs if exact[0].dtype.kind == "f"]
    return min(part.snr_db for exact, result in floats or outputs for part in noise_by_part(exact, result))


def watched(
    graph: Graph, sample: Sequence[Array], values: Iterable[Value]
) -> tuple[list[Array], dict[Value, list[Array]]]:
    seen: dict[Value, list[Array]] = {value: [] for value in values}
    return evaluate(graph, sample, lambda value, array: seen.get(value, []).append(array)), seen


def error_report(
    exact: Graph, quantized: Graph, tensors: Sequence[Rounded], samples: Sequence[Sequence[Array]]
) -> dict[str, Any]:
    """`snr_db` counts all the error up to a tensor, and `rounding_snr_db` only that of its own grid."""
    names = exact.output_names or [value.name for value in exact.outputs]
    outputs: list[tuple[list[Array], list[Array]]] = [([], []) for _ in names]
    total: dict[Rounded, Noise] = defaultdict(Noise)
    own: dict[Rounded, Noise] = defaultdict(Noise)
    counts = {tensor: np.zeros(2) for tensor in tensors}
    for sample in samples:
        wanted, reals = watched(exact, sample, (tensor.exact for tensor in tensors))
        results, steps = watched(quantized, sample, (tensor.held for tensor in tensors))
        for (references, approximations), reference, result in zip(outputs, wanted, results, strict=False):
            references.append(reference)
            approximations.append(result)
        for tensor in tensors:
            grid = tensor.grid
            for real, held in zip(reals[tensor.exact], steps[tensor.held], strict=False):
                if real.shape != held.shape:
                    continue  # Its extent depends on data, and rounding has changed it.
                total[tensor].add(real, grid.reals(held) if grid else held)
                own[tensor].add(real, nearest := tensor.nearest(real))
                saturated = (np.abs(nearest - real) > np.abs(grid.scale)).sum() if grid else 0
                counts[tensor] += np.array([saturated, real.size])
    parts = [noise_by_part(references, approximations) for references, approximations in outputs]
    for value, (references, _), noises in zip(exact.outputs, outputs, parts, strict=False):
        for tensor in (x for x in tensors if x.exact is value and len(noises) > 1):
            nearest_values = list(map(tensor.nearest, references))
            total[tensor], own[tensor] = _worst(noises), _worst(noise_by_part(references, nearest_values))
    layers: list[dict[str, Any]] = [
        {
            "name": tensor.layer,
            "tensor": tensor.exact.name,
            "format": tensor.format,
            "snr_db": round(total[tensor].snr_db, 2),
            "rounding_snr_db": round(own[tensor].snr_db, 2),
            "saturated": float(counts[tensor][0] / counts[tensor][1]),
            "read_by": list(tensor.read_by),
        }
        for tensor in tensors
        if counts[tensor][1]
    ]
    return {
        "measured_samples": len(samples),
        "outputs": list(map(_output_entry, names, parts)) if samples else [],
        "layers": layers,
        "worst": [layer["name"] for layer in sorted(layers, key=lambda layer: layer["rounding_snr_db"])[:_WORST]],
    }


def _worst(parts: Sequence[Noise]) -> Noise:
    return min(parts, key=lambda part: part.snr_db)


def _output_entry(name: str, parts: Sequence[Noise]) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": name, "snr_db": round(_worst(parts).snr_db, 2)}
    if len(parts) > 1:
        entry["parts"] = [{"largest": x.largest, "elements": x.elements, "snr_db": round(x.snr_db, 2)} for x in parts]
    return entry


def worst_output_db(report: Mapping[str, Any], exact: Graph) -> float:
    """The ratio of the worst float output in an error report, or of the worst output if none is a float."""
    pairs = list(zip(report["outputs"], exact.outputs, strict=False))
    return float(min(x["snr_db"] for x, _ in [pair for pair in pairs if pair[1].dtype.is_float] or pairs))


def announce_poor_outputs(report: Mapping[str, Any], exact: Graph) -> None:
    for output, value in zip(report["outputs"], exact.outputs, strict=False):
        if value.dtype.is_float and output["snr_db"] < _POOR_DB:
            ratio = f"a signal-to-noise ratio of only {output['snr_db']:.1f} dB"
            remedy = "See the error report, or set a budget with --min-snr."
            notice(f"The quantized output {output['name']!r} has {ratio}. {remedy}")
