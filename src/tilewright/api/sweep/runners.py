"""Runs points on local processes or on a Dask cluster, and gives each result as it arrives."""

from __future__ import annotations

import concurrent.futures
import logging
import multiprocessing
import pickle
import sys
from collections.abc import Generator, Mapping
from typing import Any

from tilewright.api.sweep.points import DOCS, Point, Result, evaluate_point, transient
from tilewright.core.diagnostics import TilewrightError, log, notice

CONNECT_SECONDS = 10

Results = Generator[tuple[str, Result], None, None]


def _quiet() -> None:
    log.setLevel(logging.ERROR)


def _evaluate(pickled: bytes) -> Result:
    """Unpickling is part of the task, since a worker that dies before its task has begun breaks the whole pool."""
    return evaluate_point(pickle.loads(pickled))


def run_locally(points: Mapping[str, Point], jobs: int) -> Results:
    """A worker that is killed fails only its own point."""
    from pebble import ProcessExpired, ProcessPool

    if not points:
        return
    # Windows cannot fork.
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    if sys.platform != "win32":
        context.set_forkserver_preload([__name__])
    pool: Any = ProcessPool(min(jobs, len(points)), initializer=_quiet, context=context)
    try:
        keys = {pool.schedule(_evaluate, [pickle.dumps(point)]): key for key, point in points.items()}
        for future in concurrent.futures.as_completed(keys):
            try:
                result = future.result()
            except ProcessExpired as error:
                result = transient(f"its process ended with status {error.exitcode}")
            except Exception as error:  # whatever a worker raised
                result = transient(error)
            yield keys[future], result
    finally:
        pool.stop()
        pool.join()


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
            notice("The cluster has no worker yet. Waiting for one")
        keys = {client.submit(evaluate_point, point, pure=False): key for key, point in points.items()}
        for future in as_completed(list(keys), loop=client.loop):
            if future.cancelled():
                remedy = "Run the same command again, to go on from here."
                raise TilewrightError(f"the scheduler at {address} is lost", "--scheduler", remedy, DOCS)
            try:
                result = future.result()
            except Exception as error:  # whatever a worker raised
                result = transient(error)
            yield keys.pop(future), result
            future.release()
