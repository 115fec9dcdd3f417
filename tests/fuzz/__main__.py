import argparse
import logging
import os
import sys
import warnings
from pathlib import Path

os.environ.setdefault("TILEWRIGHT_VERIFY", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from tests.fuzz.readers import READERS
from tests.fuzz.soak import soak


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description="Feeds damaged files to the readers.")
    parser.add_argument("readers", nargs="*", metavar="READER", help=f"some of {', '.join(READERS)}")
    parser.add_argument("--seconds", type=float, default=60, help="of CPU time, shared among the readers")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--findings", type=Path, default=Path("build/fuzz"), help="where failing cases are kept")
    parser.add_argument("--replay", type=Path, metavar="FINDING", help="read a kept case again")
    options = parser.parse_args()
    if unknown := set(options.readers) - set(READERS):
        parser.error(f"there is no reader named {unknown.pop()}")
    if options.replay:
        READERS[options.replay.name.partition(".")[0]].read(options.replay / "case")
        return 0
    logging.disable()
    warnings.simplefilter("ignore")
    names, found = options.readers or list(READERS), False
    for name in names:
        tally = soak(name, options.seed, options.seconds / len(names), options.findings)
        counts = f"{tally.seconds:.0f} s, {tally.cases} cases, {tally.accepted} accepted"
        print(f"{name}: {counts}, {len(tally.findings)} findings", *sorted(tally.findings), sep="\n  ", flush=True)
        found |= bool(tally.findings)
    return int(found)


sys.exit(main())
