"""Exact counting against the interpreter: it runs the tree, and plain sets replay what each level would hold."""

import itertools
import random
from collections import Counter, defaultdict

import numpy as np
import pytest

from tilewright.choose.mapper.build import build
from tilewright.core.affine import var
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, Load, holds, select, walk
from tilewright.cost.points import Points
from tilewright.cost.simulate import simulate
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Memory, Target
from tilewright.kernel.mapping import LoopSpec, OpSpec, ScopeSpec, TileSpec
from tilewright.kernel.workload import Workload, WorkloadStatement
from tilewright.tree.interpreter import Interpreter, run_function
from tilewright.tree.nodes import Assign, Buffer, Scope, Tile
from tilewright.tree.traversal import declarations
from tilewright.tree.verifier import verify_function

LEVELS = ("DRAM", "L1", "L0")
MACHINE = Machine.of(Target("test", tuple(Memory(name, "scratchpad", fanout=(64, 1)) for name in LEVELS)))


def random_chain(rng):
    """One-dimensional convolutions, with strides, dilations and padding, and NumPy's result for them."""
    length, channels = rng.randint(9, 17), rng.randint(1, 3)
    data = np.random.default_rng(rng.getrandbits(32))
    arrays = {"t0": data.integers(-3, 4, (channels, length)).astype(np.float32)}
    tensors, statements, current = {"t0": Buffer("t0", DType.F32, (channels, length))}, [], arrays["t0"]
    for layer in range(rng.randint(1, 3)):
        filters, taps, stride, dilation = rng.randint(1, 3), rng.randint(1, 3), rng.choice((1, 1, 2)), rng.randint(1, 2)
        pad = rng.randint(0, taps - 1) if layer else 0
        count = (length + 2 * pad - dilation * (taps - 1) - 1) // stride + 1
        if count < 2:
            break
        source, weights, result = f"t{layer}", f"w{layer}", f"t{layer + 1}"
        arrays[weights] = data.integers(-2, 3, (filters, channels, taps)).astype(np.float32)
        tensors[weights] = Buffer(weights, DType.F32, (filters, channels, taps))
        tensors[result] = Buffer(result, DType.F32, (filters, count))
        at = var("p") * stride + var("r") * dilation - pad
        pixel = Load(source, (var("c"), at), DType.F32)
        pixel = select(holds(at, length - 1 - at), pixel, 0) if pad else pixel
        value = pixel * tensors[weights].at(var("k"), var("c"), var("r"))
        axes = (("k", filters), ("p", count), ("c", channels), ("r", taps))
        statements.append(WorkloadStatement(result, axes, tensors[result].at(var("k"), var("p")), value, "add"))
        padded = np.pad(current, ((0, 0), (pad, pad)))
        current = sum(arrays[weights][:, :, r] @ padded[:, r * dilation :: stride][:, :count] for r in range(taps))
        length, channels = count, filters
    return Workload("chain", tuple(statements), tensors, tuple(arrays), (statements[-1].name,)), arrays, current


def random_mapping(rng, workload):
    def tiles(levels, dimensions, body, tensors, finish):
        spec = body
        for level in reversed(levels):
            # The window's taps stay temporal: diagonals have a test of their own.
            spread = [
                LoopSpec(x, size=rng.randint(1, 4), binding="x") for x in dimensions if x != "r" and rng.random() < 0.3
            ]
            sizes = [LoopSpec(x, size=rng.randint(1, 6)) for x in rng.sample(dimensions, len(dimensions))]
            if finish and level == LEVELS[-1]:
                spec = TileSpec(
                    level, tuple(LoopSpec(x, size=1) for x in rng.sample(dimensions, len(dimensions))), spec
                )
            bypass = tuple(x for x in tensors if level != "DRAM" and rng.random() < 0.2)
            spec = TileSpec(level, tuple(sizes), TileSpec(level, tuple(spread), spec, True), bypass=bypass)
        return spec

    if len(workload.statements) == 1:
        return tiles(LEVELS, list("kpcr"), OpSpec("t1"), list(workload.tensors), True)
    depth = rng.randint(0, 2)
    start = rng.choice((depth, max(depth - 1, 0)))
    children = tuple(
        tiles(LEVELS[start:], list("kpcr"), OpSpec(x.name), [load.buffer for load in x.loads], True)
        for x in workload.statements
    )
    holds = tuple((x.name, LEVELS[max(depth - 1, 0)]) for x in workload.statements[:-1])
    scope = ScopeSpec(children, storage=rng.choice(("handed", "shared")), holds=holds)
    return tiles(LEVELS[:depth], rng.choice((list("p"), list("kp"), list("kpc"))), scope, [], False)


def paths(node, above=()):
    if isinstance(node, Assign):
        yield id(node), above
    for child in (node.body,) if isinstance(node, Tile) else node.children if isinstance(node, Scope) else ():
        yield from paths(child, (*above, node))


def replay(function, arrays):
    """The totals by level, tensor and action, and the results."""
    above, buffers, events = dict(paths(function.body)), declarations(function), []

    def observe(node, buffer, indices, is_write, variables):
        if is_write and not isinstance(node.value, Const):
            events.append((node, dict(variables)))

    results = run_function(function, arrays, Interpreter(observer=observe))
    # For each statement, tensor and level: instance -> step -> elements. `asked` groups what a multicast serves.
    held, asked, summed = (
        defaultdict(lambda: defaultdict(dict)),
        defaultdict(lambda: defaultdict(dict)),
        defaultdict(set),
    )
    for node, variables in events:
        path = above[id(node)]
        for load in (node.target, *loads_of(node.value)):
            name, element = load.buffer, tuple(index.evaluate(variables) for index in load.indices)
            home = LEVELS.index(buffers[name].level or "DRAM")
            bypassed = {x.level for x in path if isinstance(x, Tile) and name in x.bypass}
            chain = [home, *(level for level in range(home + 1, 3) if LEVELS[level] not in bypassed), 3]
            declared = next((p for p, x in enumerate(path) if isinstance(x, Scope) and buffers[name] in x.buffers), 0)
            life = values(path[:declared], variables, lambda loop, level: True)
            moving = set().union(*(index.variables for index in load.indices))
            for level in chain[:-1] if load is node.target else ():
                instance = values(path, variables, lambda loop, at, level=level: loop.binding and at < level)
                summed[name, level].add((life, instance, element))
            for parent, level in itertools.pairwise(chain):
                depth = next((p for p, x in enumerate(path) if x.level in LEVELS[level:]), len(path))
                outer = path[:depth]
                handed = [p for p, x in enumerate(outer) if isinstance(x, Scope) and x.storage == "handed"]
                era = values(outer[: max([declared, *handed])], variables, lambda loop, at: not loop.binding)
                step = era, values(outer, variables, lambda loop, at: not loop.binding)
                instance = values(outer, variables, lambda loop, at: loop.binding)
                group = values(
                    outer,
                    variables,
                    lambda x, at, parent=parent, moving=moving: x.binding and (at < parent or x.name in moving),
                )
                key = id(node), name, load is node.target, parent, level
                held[key][instance].setdefault(step, set()).add(element)
                asked[key][tuple(x for x in life if x[0] in dict(instance)), group].setdefault(step, set()).add(element)
    totals = Counter()
    for key in held:
        _, name, written, parent, level = key
        arrivals, served = (sum(new_elements(steps, level) for steps in tiles[key].values()) for tiles in (held, asked))
        if level < 3:
            totals[LEVELS[level], name, "fills"] += arrivals - (len(summed[name, level]) if written else 0)
        totals[LEVELS[parent], name, "reads"] += served - (len(summed[name, parent]) if written else 0)
        totals[LEVELS[parent], name, "updates"] += served * written
    return +totals, len(events), results


def loads_of(value):
    return [part for part in walk(value) if isinstance(part, Load)]


def values(nodes, variables, wanted):
    tiles = [node for node in nodes if isinstance(node, Tile) and node.level]
    return tuple(
        (x.name, variables[x.name]) for tile in tiles for x in tile.loops if wanted(x, LEVELS.index(tile.level))
    )


def new_elements(steps, level):
    total, previous, last_era = 0, set(), None
    for (era, _), tile in sorted(steps.items()):
        total += len(tile - previous if era == last_era and level < 3 else tile)
        previous, last_era = tile, era
    return total


def counted(simulation):
    return +Counter(
        {
            (level.memory.name, name, action): count
            for level in simulation.levels
            for name, tensor in level.tensors.items()
            for action, count in tensor.totals.items()
        }
    )


@pytest.mark.parametrize("seed", range(100))
def test_random_trees_are_counted_exactly(seed):
    rng = random.Random(seed)
    workload, arrays, expected = random_chain(rng)
    built = build(workload, random_mapping(rng, workload), MACHINE)
    verify_function(built.function)
    totals, computes, results = replay(built.function, arrays)
    np.testing.assert_array_equal(results[workload.outputs[0]], expected)
    simulation = simulate(built.function, MACHINE)
    assert (counted(simulation), simulation.computes) == (totals, computes)
    again = simulate(build(workload, built.mapping, MACHINE).function, MACHINE)
    assert (counted(again), again.cycles) == (totals, simulation.cycles)


def test_strided_sets_agree_with_plain_ones():
    rng = random.Random(0)

    def sample():
        start = rng.randint(-9, 9)
        points, plain = Points.at(start), {start}
        for _ in range(rng.randint(0, 3)):
            stride, count = rng.randint(-7, 7), rng.randint(1, 9)
            points, plain = points.swept(stride, count), {x + stride * i for x in plain for i in range(count)}
        return points, plain

    for _ in range(1500):
        (left, a), (right, b) = sample(), sample()
        assert (left.size, left.common(right.shifted(3))) == (len(a), len(a & {x + 3 for x in b}))
        assert left.union(right).hull().size == max(a | b) - min(a | b) + 1
