"""The long run. Each model is compiled and run in a process of its own, so that a crash or a hang is one failure."""

import argparse
import itertools
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

from tests.random_graphs.case import model_of
from tests.random_graphs.check import fault_in, minimize, mismatch, second_opinion
from tests.random_graphs.generator import BATCH, generate, settings_for
from tests.random_graphs.ranges import generate_with_ranges
from tests.random_graphs.sanitized import fault_with_ranges, refusal

PATIENCE = 900
"""Seconds."""


def isolated(*cases, opinions=()):
    def fault():
        return fault_with_ranges(*cases) if cases[0].trials > 1 else fault_in(*cases, opinions=opinions)

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWRIGHT_CACHE"] = cache
        child = context.Process(target=lambda: sender.send(fault()))
        child.start()
        sender.close()
        try:
            return receiver.recv() if receiver.poll(PATIENCE) else f"no result after {PATIENCE} seconds"
        except EOFError:
            child.join()
            return f"the process ended with status {child.exitcode}"
        finally:
            child.kill()
            child.join()


def report(cases, fault, folder):
    model, seeds = model_of(*cases), "_".join(str(case.seed) for case in cases)
    print(f"FAILED seed {seeds}, {settings_for(cases[0].seed)}:\n{fault}")
    if len(cases) == 1:
        print(onnx.printer.to_text(model.graph).split("\n")[0][:500])
        print(*(onnx.printer.to_text(node).strip() for node in model.graph.node), sep="\n", flush=True)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(model, folder / f"seed_{seeds}.onnx")
        np.savez(folder / f"seed_{seeds}.npz", **{name: x for case in cases for name, x in case.feeds().items()})


def run_batch(seeds, folder, tally):
    cases, opinions = list(map(generate, seeds)), []
    for case in cases:
        opinion = second_opinion(case)
        if dispute := opinion and mismatch(case, opinion):
            print(f"Seed {case.seed}: ONNX Runtime disagrees with onnx.reference: {dispute}")
        tally["disputed by ONNX Runtime" if dispute else "with both oracles" if opinion else "with one oracle"] += 1
        opinions.append(None if dispute else opinion)
    run_cases(cases, opinions, folder, tally)


def run_batch_with_ranges(seeds, folder, tally):
    cases = []
    for case in map(generate_with_ranges, seeds):
        if reason := refusal(case):
            print(f"Seed {case.seed} is refused: {reason}")
        else:
            cases.append(case)
        tally["refused" if reason else "compared"] += 1
    if cases:
        run_cases(cases, [None] * len(cases), folder, tally)


def run_cases(cases, opinions, folder, tally):
    if not (together := isolated(*cases, opinions=opinions)):
        return
    alone = [(case, isolated(case, opinions=[opinion])) for case, opinion in zip(cases, opinions, strict=True)]
    for case, fault in alone:
        if fault:
            small = minimize(case, isolated)
            report([small], fault if small is case else isolated(small), folder)
            tally["failed"] += 1
    if not any(fault for _, fault in alone):
        report(cases, together, folder)
        tally["failed"] += 1


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.random_graphs", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--failures", type=Path, help="a folder for each failing model and its inputs")
    parser.add_argument("--ranges", action="store_true", help="graphs with run-time sizes, under AddressSanitizer")
    arguments = parser.parse_args()
    os.environ.setdefault("TILEWRIGHT_VERIFY", "1")
    tally = Counter(failed=0)
    for _, batch in itertools.groupby(range(arguments.seed, arguments.seed + arguments.count), lambda x: x // BATCH):
        (run_batch_with_ranges if arguments.ranges else run_batch)(seeds := list(batch), arguments.failures, tally)
        if (seeds[-1] + 1) % 100 == 0 or seeds[-1] + 1 == arguments.seed + arguments.count:
            counts = ", ".join(f"{count} {what}" for what, count in tally.items())
            print(f"Seeds {arguments.seed} to {seeds[-1]}: {counts}", flush=True)
    return int(tally["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
