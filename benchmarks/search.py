"""How fast the search is, and how near its mappings come to the lower bound.

python -m benchmarks.search [NAME...]
"""

import sys
import tempfile
import time
from pathlib import Path

import onnx

from benchmarks.fidelity import DATA
from benchmarks.models import MODELS
from benchmarks.models.attention import bert_block
from tilewright.api.studies import Pins, goal_for, load_study, machine_for, solve
from tilewright.choose.mapper.bounds import lower_bound

PRODUCT = """\
version: 1
workload:
  dimensions: {m: 1024, n: 1024, k: 1024}
  statements: ["C[m, n] += A[m, k] * B[k, n]"]
"""
NPU = """\
version: 1
name: npu
description: Four arrays of 32 x 32 multipliers for 8 bits, each with 128 KiB, behind 2 MiB that they share.
frequency: 1 GHz
word_bits: 8
barrier: 20
memories:
  - {name: DRAM, latency: 120, bandwidth: 32, access_size: 32, read_energy: 1300}
  - {name: L2, size: 2 MiB, latency: 10, read_bandwidth: 256, write_bandwidth: 256, access_size: 32,
     read_energy: 100, area: 3.44, double_buffered: true, fanout: {x: 4}}
  - {name: L1, size: 128 KiB, read_bandwidth: 128, write_bandwidth: 128, access_size: 32,
     read_energy: 25, area: 0.24, double_buffered: true, fanout: {x: 32, y: 32}}
  - {name: regs, kind: registers, size: 16, read_energy: 0.05, area: 30 um2}
arithmetic: {energy: 0.25, area: 200 um2, function_cycles: {exp: 8, div: 4}}
"""


def bert(folder):
    onnx.save(bert_block(), folder / "bert.onnx")
    return folder / "bert.onnx"


def cases(folder):
    product, attention, chain = (
        folder / "product.yaml",
        DATA / "tileflow/attention-softmax",
        DATA / "tileflow/conv-chain",
    )
    product.write_text(PRODUCT)
    for target in ("eyeriss", "systolic-npu", "gpu"):
        yield f"product/{target}", lambda: [product], target
    for target in ("eyeriss", "systolic-npu"):
        yield f"resnet18/{target}", lambda: [MODELS["resnet18"].path()], target
    for size in (2, 8):
        (folder / "npu.yaml").write_text(NPU.replace("size: 2 MiB", f"size: {size} MiB"))
        yield f"bert/npu, {size} MiB", lambda: [bert(folder)], folder / "npu.yaml"
    yield "attention-softmax", lambda: [attention / "attention-fused.yaml", attention / "edge.yaml"], None
    yield "conv-chain", lambda: [chain / "prob/prob.yaml", chain / "macro.yaml", chain / "arch/edge.yaml"], None


def main(names):
    print("| Workload | Search, s | Candidates | Cycles | Over the bound | Main memory, MB | Groups |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, paths, target in cases(Path(folder)):
            if names and not any(wanted in name for wanted in names):
                continue
            study = load_study([str(path) for path in paths()], target, Pins(), with_mapping=False)
            machine, start = machine_for(study.target, 1), time.process_time()
            mapped = solve(study, machine, goal_for(study))
            seconds, result = time.process_time() - start, mapped.simulation
            distance = result.cycles / lower_bound(study.workload, machine).cycles
            print(
                f"| {name} | {seconds:.2f} | {mapped.candidates:,} "
                f"| {result.cycles:,} | {distance:.2f} "
                f"| {result.levels[0].moved_bytes / 1e6:.1f} | {len(result.phases)} |"
            )


if __name__ == "__main__":
    main(sys.argv[1:])
