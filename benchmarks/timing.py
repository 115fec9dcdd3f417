"""Timing that is fair on a shared machine: the sides take turns, so that a slow spell falls on them all."""

import statistics
import time
from collections.abc import Callable, Mapping

ROUNDS = 5


def interleaved_medians(sides: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """The median seconds that a call of each side takes, from about `seconds` of calls each."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(ROUNDS):
        for name, call in sides.items():
            wait_until_idle()
            call()  # Untimed: it wakes the side's threads and brings its weights back into the cache.
            deadline = time.perf_counter() + seconds / ROUNDS
            end = 0.0
            while end < deadline:
                start = time.perf_counter()
                call()
                end = time.perf_counter()
                times[name].append(end - start)
    return {name: statistics.median(values) for name, values in times.items()}


def wait_until_idle(interval: float = 0.01, patience: float = 0.5) -> None:
    """Let the last side's threads go to sleep: they spin for a while after a call, and would slow the next side."""
    for _ in range(round(patience / interval)):
        before = time.process_time()
        time.sleep(interval)
        if time.process_time() - before < interval / 10:
            return
