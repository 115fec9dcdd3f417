"""Random convolution mappings in Timeloop's files, against its walk carried out on sets of points."""

import itertools
import json
import math
import random

import pytest

from benchmarks.fidelity import simulate_files

LEVELS = ("DRAM", "Buffer", "Registers")
AXES = {
    "Weights": [{"K": 1}, {"C": 1}, {"R": 1}],
    "Inputs": [{"C": 1}, {"P": "stride", "R": "dilation"}],
    "Outputs": [{"K": 1}, {"P": 1}],
}
FANOUT, BANDWIDTH = 128, 3


def random_case(rng):
    """The loops as (level, is spatial, dimension, factor), outermost first; the bypassed pairs; the coefficients."""
    loops, array = [], rng.choice((0, 1, 2))
    for level, spatial in itertools.product(range(3), (False, True)):
        chance = 0.4 if not spatial or level == array else 0
        loops += [(level, spatial, x, rng.choice((2, 2, 3))) for x in rng.sample("KCPR", 4) if rng.random() < chance]
    bypassed = {(level, tensor) for level in (1, 2) for tensor in AXES if rng.random() < 0.2}
    return loops, bypassed, {"stride": rng.choice((1, 1, 2)), "dilation": rng.choice((1, 1, 2)), 1: 1}


def timeloop_files(loops, bypassed, coefficients, version):
    def level(name, kind, instances):
        attributes = {"instances": instances, "word-bits": 8, "read_bandwidth": BANDWIDTH, "write_bandwidth": BANDWIDTH}
        return {"name": name, "class": kind, "attributes": attributes}

    def space(tensor):
        axes = [[[x] if c == 1 else [x, c] for x, c in axis.items()] for axis in AXES[tensor]]
        return {"name": tensor, "projection": axes, "read-write": tensor == "Outputs"}

    parts = [level(name, "storage", FANOUT**position) for position, name in enumerate(LEVELS)]
    named = {name: coefficients[name] for name in ("stride", "dilation")}
    shape = {
        "dimensions": list("KCPR"),
        "coefficients": [{"name": x} for x in named],
        "data-spaces": [*map(space, AXES)],
    }
    extents = {x: math.prod(factor for _, _, name, factor in loops if name == x) for x in "KCPR"}
    mapping = [{"target": LEVELS[at], "type": "bypass", "bypass": [tensor]} for at, tensor in bypassed]
    for (at, spatial), own in itertools.groupby(loops, lambda loop: loop[:2]):
        factors = {name: factor for _, _, name, factor in own}
        text, order = " ".join(f"{x}={n}" for x, n in factors.items()), "".join(reversed(factors))
        kind = "spatial" if spatial else "temporal"
        mapping.append({"target": LEVELS[at], "type": kind, "factors": text, "permutation": order})
    return {
        "architecture": {"version": version, "local": [*parts, level("MAC", "intmac", FANOUT**3)]},
        "problem": {"shape": shape, "instance": extents | named},
        "mapping": mapping or [{"target": "DRAM", "type": "temporal"}],
    }


def by_the_rules(loops, bypassed, coefficients, version):
    steps = [math.prod(x[3] for x in loops[p + 1 :] if x[2] == loop[2]) for p, loop in enumerate(loops)]

    def offsets(tensor, chosen):
        """The corner of the tile in each iteration of the chosen loops, with that iteration."""
        for values in itertools.product(*(range(loops[p][3]) for p in chosen)):
            moves = [(loops[p][2], steps[p] * value) for p, value in zip(chosen, values, strict=True)]
            yield values, tuple(sum(coefficients.get(a.get(x), 0) * n for x, n in moves) for a in AXES[tensor])

    def where(wanted):
        return [p for p, (level, spatial, _, _) in enumerate(loops) if wanted(level, spatial)]

    def box(tensor, level):
        *_, (_, corner) = offsets(tensor, where(lambda at, _: at >= level))
        return [last + 1 for last in corner]

    def walk(tensor, level):
        """Two iterations of each loop: how many each step stands for, and the points that it brings to the level."""
        outer, sides = where(lambda at, spatial: at < level and not spatial), box(tensor, level)
        before, last, stride = set(), None, None
        for values, corner in (x for x in offsets(tensor, outer) if max(x[0], default=0) < 2):
            tile = set(itertools.product(*(range(a, a + n) for a, n in zip(corner, sides, strict=True))))
            move = last and tuple(a - b for a, b in zip(corner, last, strict=True))
            is_steady = level < 3 and stride in (None, move)
            weight = math.prod(loops[p][3] - 1 for p, value in zip(outer, values, strict=True) if value)
            yield weight, tile - before if is_steady else tile
            before, last, stride = tile, corner, move if is_steady else None

    def traffic(tensor, level):
        return sum(weight * len(points) for weight, points in walk(tensor, level))

    def row(tensor, level):
        """For the row of units under a level: the accesses, and the words that come from it and from neighbours."""
        units = [corner for _, corner in offsets(tensor, where(lambda at, spatial: spatial and at == level))]
        accesses = delivered = passed = 0
        before = [None] * len(units)
        for weight, points in walk(tensor, level + 1):
            wanted = [frozenset(tuple(map(sum, zip(x, unit, strict=True))) for x in points) for unit in units]
            left = [x for p, x in enumerate(wanted) if x not in (*before[max(p - 1, 0) : p], *before[p + 1 : p + 2])]
            left, words, before = left if len(set(left)) < len(set(wanted)) else wanted, weight * len(points), wanted
            accesses, delivered = accesses + words * len(set(left)), delivered + words * len(left)
            passed += words * (len(units) - len(left))
        return len(units), accesses, delivered, passed

    counts, cycles = {}, math.prod(factor for _, spatial, _, factor in loops if not spatial)
    for tensor in AXES:
        holders = [level for level in range(4) if (level, tensor) not in bypassed]
        for level, child in itertools.pairwise(holders):
            accesses = traffic(tensor, child)
            for at in reversed(range(level, child)):
                units, sent, delivered, _ = row(tensor, at)
                accesses = sent if at == child - 1 else accesses * units * sent / delivered
            accesses, size = round(accesses), math.prod(box(tensor, level))
            units, _, _, passed = row(tensor, level - 1) if level else (1, 0, 0, 0)
            fills = math.ceil(traffic(tensor, level) - passed / units + passed // units) if level else 0
            counts[LEVELS[level], tensor] = accesses + passed // units, fills, 0, size
            if tensor == "Outputs":
                own = where(lambda at, spatial, level=level: not spatial or at >= level)
                distinct = len({corner for _, corner in offsets(tensor, own)})
                fills -= distinct * (level > 0 and version == 0.4)
                counts[LEVELS[level], tensor] = accesses + passed // units - distinct, fills, accesses, size
    for name in LEVELS:
        own = [count for (level, _), count in counts.items() if level == name]
        ports = sum(x[0] for x in own), sum(x[1] + x[2] for x in own)
        cycles = max(cycles, math.ceil(max(ports) / BANDWIDTH))
    return counts, cycles


@pytest.mark.parametrize("version", [0.3, 0.4])
def test_random_mappings_follow_the_rules(version, tmp_path):
    rng = random.Random(version)
    for _ in range(15):
        case = random_case(rng)
        (path := tmp_path / "case.yaml").write_text(json.dumps(timeloop_files(*case, version)))
        result = simulate_files([path])
        counts = {
            (level.memory.name, name): (cost.reads, cost.fills, cost.updates, cost.capacity)
            for level in result.levels
            for name, cost in level.tensors.items()
        }
        expected, cycles = by_the_rules(*case, version)
        assert counts == expected, case
        assert cycles - 1 <= result.cycles <= cycles + 1, case
