"""The long run: `python -m tests.combinations --seed 0 --count 1000`."""

import argparse
import gc
import logging
import os
import re
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from pebble import ProcessPool

from tests.combinations.check import check, draw

PATIENCE = 600
"""Seconds."""


def check_in_worker(seed):
    """Verifying the tree after every pass takes a tenth of the time, so only some draws do it."""
    os.environ["TILEWRIGHT_VERIFY"] = "" if seed % 3 else "1"
    return check(seed)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.combinations", description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", help="only these draws")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    logging.getLogger("tilewright").setLevel(logging.ERROR)
    gc.set_threshold(100_000)
    seeds, failed = arguments.seeds or range(arguments.seed, arguments.seed + arguments.count), 0
    refusals = Counter()
    with tempfile.TemporaryDirectory() as cache, ProcessPool(arguments.jobs, max_tasks=250) as pool:
        os.environ.setdefault("TILEWRIGHT_CACHE", cache)
        for seed, future in [(seed, pool.schedule(check_in_worker, [seed], timeout=PATIENCE)) for seed in seeds]:
            try:
                refusals[re.sub(r"\d+", "N", future.result().partition("\n")[0])] += 1
            except Exception as error:
                kind, source, options = draw(seed, Path(cache))
                print(f"FAILED seed {seed}: {kind}, {source.options.get('dims')}, {options}")
                print(getattr(error, "traceback", None) or traceback.format_exc(), flush=True)
                failed += 1
    print(*(f"{count:5} refused: {text}" for text, count in refusals.most_common() if text), sep="\n")
    print(f"Of {len(seeds)} draws, {refusals['']} work, {refusals.total() - refusals['']} are refused, {failed} fail.")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
