"""Runs points on local processes or on a Dask cluster, and gives each result as it arrives."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import signal
from collections.abc import Generator, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any

from tilewright.api.sweep.points import DOCS, Point, Result, evaluate_point
from tilewright.core.diagnostics import TilewrightError, log, progress

CONNECT_SECONDS = 10

Results = Generator[tuple[str, Result], None, None]


def _work(point: Point, pipe: Connection) -> None:
    # The parent is told of an interrupt too, and ends its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    log.setLevel(logging.ERROR)
    result = evaluate_point(point)
    with contextlib.suppress(OSError):
        pipe.send(result)


def run_locally(points: Mapping[str, Point], jobs: int) -> Results:
    """Each point has a process of its own, so that one that is killed takes no other with it."""
    context: Any = multiprocessing.get_context("spawn")
    if "forkserver" in multiprocessing.get_all_start_methods():
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
    waiting, running = list(points)[::-1], dict[Any, tuple[str, Any]]()
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                key, (ours, theirs) = waiting.pop(), context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(points[key], theirs), daemon=True)
                process.start()
                theirs.close()
                running[ours] = key, process
            for pipe in wait(list(running)):
                yield _collect(pipe, *running.pop(pipe))
    finally:
        for _, process in running.values():
            process.kill()
            process.join()


def _collect(pipe: Any, key: str, process: Any) -> tuple[str, Result]:
    result = None
    with pipe, contextlib.suppress(EOFError, OSError):
        result = pipe.recv()
    process.join()
    return key, result or {"error": f"its process ended with status {process.exitcode}", "transient": True}


def run_on_cluster(points: Mapping[str, Point], address: str) -> Results:
    """Dask gives the points of a worker that stops to another."""
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise TilewrightError("Dask is not installed", "--scheduler", "Install tilewright[cluster].", DOCS) from None
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        remedy = "Give the address that `dask scheduler` printed."
        raise TilewrightError(f"cannot reach a scheduler at {address}: {error}", "--scheduler", remedy, DOCS) from None
    with client:
        if not client.nthreads():
            progress("The cluster has no worker yet. Waiting for one")
        keys = {client.submit(evaluate_point, point, pure=False): key for key, point in points.items()}
        for future in as_completed(list(keys), loop=client.loop):
            if future.cancelled():
                remedy = "Run the same command again, to go on from here."
                raise TilewrightError(f"the scheduler at {address} is lost", "--scheduler", remedy, DOCS)
            try:
                result = future.result()
            except Exception as error:  # whatever a worker raised
                result = {"error": f"{type(error).__name__}: {error}", "transient": True}
            yield keys.pop(future), result
            future.release()
