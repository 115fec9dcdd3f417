"""Turns runs into the figures that `CompiledModel.profile` gives."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.core.dtypes import Array
from tilewright.toolchain.simulator import Simulation


def seconds_of(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def latency(timed: Callable[[], float], seconds: float) -> dict[str, Any]:
    times = _repeat(timed, seconds)
    return {"seconds": statistics.median(times), "fastest_seconds": min(times), "runs": len(times)}


def layer_latencies(names: Sequence[str], timed: Callable[[], Array], seconds: float) -> list[dict[str, Any]]:
    medians = np.median(_repeat(timed, seconds), axis=0).tolist()
    return [{"name": name, "seconds": median} for name, median in zip(names, medians, strict=True)]


def counts(names: Sequence[str], run: Simulation) -> dict[str, Any]:
    def counted(packets: int = 0, dma_bytes: int = 0) -> dict[str, int | None]:
        return {"packets": packets if run.total.packets else None, "dma_bytes": dma_bytes}

    layers = [{"name": name, **counted(*run.layers.get(number, ()))} for number, name in enumerate(names)]
    return {**counted(*run.total), "simulator_seconds": run.seconds, "layers": layers}


def _repeat(measure: Callable[[], Any], seconds: float) -> list[Any]:
    """Three results or more, after one run to warm up."""
    measure()
    deadline, results = time.perf_counter() + seconds, [measure() for _ in range(3)]
    while time.perf_counter() < deadline:
        results.append(measure())
    return results
