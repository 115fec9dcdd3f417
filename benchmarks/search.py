"""How fast the search is, and how near its mappings come to the lower bound.

python -m benchmarks.search [NAME...]
"""

import sys
import tempfile
import time
from pathlib import Path

from benchmarks.fidelity import DATA
from benchmarks.models import MODELS
from tilewright.api.studies import Pins, goal_for, load_study, machine_for, solve
from tilewright.choose.mapper.bounds import lower_bound

PRODUCT = """\
version: 1
workload:
  dimensions: {m: 1024, n: 1024, k: 1024}
  statements: ["C[m, n] += A[m, k] * B[k, n]"]
"""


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
    yield "attention-softmax", lambda: [attention / "attention-fused.yaml", attention / "edge.yaml"], None
    yield "conv-chain", lambda: [chain / "prob/prob.yaml", chain / "macro.yaml", chain / "arch/edge.yaml"], None


def main(names):
    print("| Workload | Search, s | Candidates | A second | Cycles | Over the bound | Units busy | Groups |")
    print("|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, paths, target in cases(Path(folder)):
            if names and not any(wanted in name for wanted in names):
                continue
            study = load_study([str(path) for path in paths()], target, Pins(), with_mapping=False)
            machine, start = machine_for(study.target, 1), time.perf_counter()
            mapped = solve(study, machine, goal_for(study))
            seconds, result = time.perf_counter() - start, mapped.simulation
            distance = result.cycles / lower_bound(study.workload, machine).cycles
            print(
                f"| {name} | {seconds:.2f} | {mapped.candidates:,} | {mapped.candidates / seconds:,.0f} "
                f"| {result.cycles:,} | {distance:.2f} | {result.utilization:.0%} | {len(result.phases)} |"
            )


if __name__ == "__main__":
    main(sys.argv[1:])
