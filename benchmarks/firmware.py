"""Counts the instructions, RAM and flash of MLPerf Tiny's models on simulated Cortex-Ms, beside CMSIS-NN's."""

import argparse
import statistics
import sys

import numpy as np

import tilewright as tw
from benchmarks.models.storage import data_file
from benchmarks.table import print_heading, print_row

MODELS = ("kws_ref_model", "vww_96_int8", "pretrainedResnet_quant", "ad01_int8")
COMPILERS = {"Clang": None, "GCC": "arm-none-eabi-g++"}
CMSIS_NN = {
    "cortex-m4": ((7.42, 16.3), (23.42, 74.8), (28.61, 51.5), (0.570, 0.8)),
    "cortex-m55": ((1.73, 20.5), (6.23, 78.2), (4.60, 51.5), (0.060, 0.8)),
}
"""Millions of instructions and kB of RAM for each model. They were measured once, as `docs/devices.md` describes."""
COLUMNS = ("Instructions", "Predicted", "CMSIS-NN's", "RAM", "CMSIS-NN's", "Flash", "Stack", "Same bits")


def measure(name: str, target: str, cxx: str | None, peer: tuple[float, float] | None) -> tuple[int, bool]:
    """Prints a row. Gives the instructions, and whether the simulator's results are those of `evaluate`."""
    model = tw.compile(data_file(f"{name}.tflite", "tflite"), target, cxx=cxx)
    (port,), report = model.interface.inputs, model.report
    inputs = {port.name: np.random.default_rng(0).integers(-128, 128, port.shape, np.int8)}
    agrees = all(map(np.array_equal, model.run(inputs).values(), model.evaluate(inputs).values()))
    count, ram = model.profile(inputs)["packets"], report["ram_bytes"] + sum(x.bytes for x in model.interface.ports)
    cells = [f"{count:,}", f"{report['predicted']['compute_cycles'] / count - 1:+.0%}", f"{peer[0]} M" if peer else "-"]
    cells += [f"{ram:,}", f"{peer[1]} kB" if peer else "-", f"{report['flash_bytes']:,}", f"{report['stack_bytes']:,}"]
    print_row(name, [*cells, "yes" if agrees else "NO"])
    return count, agrees


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.firmware", description=__doc__)
    parser.add_argument("--target", action="append", help=f"may be repeated (default: {', '.join(CMSIS_NN)})")
    parser.add_argument("--compiler", action="append", choices=list(COMPILERS), help="may be repeated (default: both)")
    arguments, agreed = parser.parse_args(), True
    for target in arguments.target or CMSIS_NN:
        peers = CMSIS_NN.get(target) or [None] * len(MODELS)
        for compiler in arguments.compiler or COMPILERS:
            print_heading(f"{target} with {compiler}, on QEMU. RAM has the inputs and outputs.", COLUMNS)
            rows = [measure(name, target, COMPILERS[compiler], peer) for name, peer in zip(MODELS, peers, strict=True)]
            agreed &= all(agrees for _, agrees in rows)
            if ratios := [peer[0] * 1e6 / count for peer, (count, _) in zip(peers, rows, strict=True) if peer]:
                print(f"\nCMSIS-NN takes {statistics.geometric_mean(ratios):.2f} times as many, as a geometric mean.")
    return int(not agreed)


if __name__ == "__main__":
    sys.exit(main())
