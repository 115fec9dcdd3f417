"""Compares the cost model with Timeloop's own output, and with cycles measured on the RTL of a fused accelerator.

python -m benchmarks.fidelity
"""

import csv
import json
import os
import re
from pathlib import Path

from tilewright.api.studies import rules_for
from tilewright.choose.mapper.build import build
from tilewright.cost.simulate import simulate
from tilewright.frontend.study import read_study
from tilewright.hardware.machine import Machine

DATA = Path(os.environ.get("TILEWRIGHT_DATA", "../shared/data"))


def simulate_files(paths, counting=None, **dimensions):
    study = read_study(paths, dimensions=dimensions)
    machine = Machine.of(study.target)
    return simulate(build(study.workload, study.mapping, machine).function, machine, rules_for(study, counting))


def timeloop_inputs(case):
    """The files that Timeloop was given. Three cases have their architecture and problem only in its expanded copy."""
    expanded = case / "parsed-processed-input.yaml"
    paths = [path for path in sorted(case.glob("*.yaml")) if path != expanded]
    if case.parent.name == "v4" and case.name.startswith(("04", "design")):
        paths = [expanded, *(path for path in paths if path.name.endswith(("map.yaml", "ERT.yaml")))]
    return paths if any(case.glob("*.map.yaml")) else [*paths, *case.glob("*.map.txt")]


def compare_timeloop(case):
    """Our counts and Timeloop's, and the largest relative error in the energy of a tensor at a level."""
    expected, result = json.loads((case / "expected.json").read_text()), simulate_files(timeloop_inputs(case))
    ours, theirs = {"": (result.cycles, result.computes)}, {"": (expected["cycles"], expected["computes"])}
    energies = {}
    for level in result.levels:
        for name, cost in level.tensors.items():
            ours[level.memory.name, name] = cost.reads, cost.fills, cost.updates, cost.capacity, cost.instances
            energies[level.memory.name, name] = cost.energy
    error = 0
    for level, stats in expected["levels"].items():
        for name, cost in stats["tensors"].items():
            keys = ("reads", "fills", "updates", "utilized_capacity", "utilized_instances")
            theirs[level, name] = tuple(cost[key] for key in keys)
            error = max(error, abs(energies.get((level, name), 0) / cost["energy_pJ"] - 1))
    return ours, theirs, error


def compare_sparse(case, expanded=True):
    """Our counts and those in Timeloop's printed statistics, and the relative errors in the energy and the area."""
    inputs = ["parsed-processed-input.yaml"] if expanded else ["arch.yaml", "problem.yaml"]
    result = simulate_files([*(case / name for name in inputs), *case.glob("timeloop-*.yaml")])
    text = next(case.glob("*.stats.txt")).read_text()
    # A case without any optimization is printed with shorter labels, and has no gated or skipped counts.
    text = text.replace("  Computes (total)", "  Actual Computes (total)").replace("  Scalar ", "  Actual scalar ")
    text = text.replace("Utilized capacity", "Max utilized data storage capacity")

    def figure(label, part):
        found = re.search(rf"{re.escape(label)}\s*[:=]\s*([\d.]+)", part)
        return float(found[1]) if found else 0

    summary, (_, unit, *levels) = (
        text.partition("Summary Stats")[2],
        re.split(r"\n=== ", text.partition("\nNetworks")[0]),
    )
    ours = {"": (result.cycles, result.computes)}
    theirs = {"": (figure("Cycles", summary), figure("Actual Computes (total)", unit))}
    area = figure("Area (total)", unit)
    for part in levels:
        level = next(x for x in result.levels if x.memory.name == part.split()[0])
        area += figure(" Area", part) * figure(" Instances", part)
        _, *tensors = re.split(r"\n    (\w+):\n", part)
        for name, stats in zip(tensors[::2], tensors[1::2], strict=True):
            cost, states = level.tensors[name], {"Actual": "", "Gated": "gated_", "Skipped": "skipped_"}
            counts = {"reads": cost.reads, "fills": cost.fills, "updates": cost.updates, **cost.sparse}
            keys = [(state, action) for state in states for action in ("reads", "fills", "updates")]
            ours[level.memory.name, name] = [cost.capacity, *(counts.get(states[x] + y, 0) for x, y in keys)]
            labels = ["Max utilized data storage capacity", *(f"{x} scalar {y} (per-instance)" for x, y in keys)]
            theirs[level.memory.name, name] = [figure(label, stats) for label in labels]
    energy = figure("Total", summary) * figure("Computes", summary) / 1000
    return ours, theirs, abs(result.energy / energy - 1), abs(result.machine.area * 1e6 / area - 1)


def compare_rtl(folder):
    """For each measured row: the relative error in cycles, and our main-memory words beside the measured ones."""
    paths = [folder / "arch/arch.yaml", folder / "prob/prob.yaml", folder / "map/map.yaml"]
    for text in csv.DictReader((folder / "rtl.csv").read_text().splitlines()):
        row = {key: int(value) for key, value in text.items()}
        m, k, n, passes = row["micro_M1"], row["micro_K1"], row["micro_N2"], row["K2"] // row["micro_K2"]
        macros = {"M": row["M1"], "K": row["K1"], "L": row["N1"], "N": row["N2"], "SX": 16, "SY": 16}
        macros |= {"MO": row["M1"] // m, "MM": m // 16, "KO": row["K1"] // k, "KM": k // 16, "NO": row["N2"] // n}
        macros |= {"LO": passes, "LM": row["micro_K2"] // 16, "LI": row["N1"] // passes, "NI": n}
        result = simulate_files(paths, **macros)
        main = result.levels[0].tensors.values()
        words = sum(cost.reads for cost in main), sum(cost.updates for cost in main)
        yield result.cycles / row["cycles"] - 1, words, (row["mem_to_buf"] // 16, row["buf_to_mem"] // 16)


def main():
    print("| Reference | Cases | Counts equal | Error |\n|---|---|---|---|")
    for version in ("v3", "v4"):
        cases = [compare_timeloop(case) for case in sorted((DATA / "timeloop" / version).iterdir())]
        equal, worst = sum(ours == theirs for ours, theirs, _ in cases), max(error for _, _, error in cases)
        print(f"| Timeloop {version} | {len(cases)} | {equal} | storage energy: {worst:.2%} at worst |")
    cases = [compare_sparse(case) for case in sorted((DATA / "timeloop/sparse").iterdir())]
    equal, worst = sum(ours == theirs for ours, theirs, *_ in cases), max(error for _, _, error, _ in cases)
    print(f"| Sparseloop | {len(cases)} | {equal} | energy: {worst:.2%} at worst |")
    rows = list(compare_rtl(DATA / "tileflow/rtl-fused-2mm"))
    errors, equal = [abs(error) for error, _, _ in rows], sum(ours == theirs for _, ours, theirs in rows)
    mean = sum(errors) / len(rows)
    print(f"| RTL | {len(rows)} | {equal} | cycles: {mean:.2%} on average, {max(errors):.2%} at worst |")


if __name__ == "__main__":
    main()
