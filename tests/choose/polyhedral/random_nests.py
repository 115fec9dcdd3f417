"""Seeded random nests and schedules, and a judge of legality that only enumerates iterations."""

import dataclasses
import itertools
import random
from collections import defaultdict

import numpy as np

from tilewright.core import scalar
from tilewright.frontend.nest import load_nest
from tilewright.hardware.load import load_target
from tilewright.hardware.target import Vector
from tilewright.steps.polyhedral.legality import Original
from tilewright.steps.schedule import Schedule
from tilewright.tree import traversal
from tilewright.tree.interpreter import Interpreter, run_function
from tilewright.tree.nodes import Assign, Scope, Tile

TARGET = load_target("x86-64-v3")
TINY = dataclasses.replace(
    TARGET,
    memories=(
        TARGET.memories[0],
        *(dataclasses.replace(cache, size=size) for cache, size in zip(TARGET.caches[-2:], (512, 128), strict=True)),
    ),
    vector=Vector(16, 12, 1),
)
"""Its caches are so small that small nests are tiled."""

SIZE = 64
ARRAYS = {"A": 2, "B": 2, "x": 1, "y": 1}


def random_source(rng: random.Random, extent: int = 5, locals_too: bool = True) -> str:
    """Imperfect nests with triangular, downward and stepped loops, conditions and scalars."""

    def subscript(loops, axis):
        usual = loops[max(len(loops) - 2 + axis, 0)] if loops else "0"
        name = rng.choice([usual] * 5 + [*loops, " + ".join(loops[-2:]) or "1"])
        return f"{name} + {rng.choice([2, 2, 2, 1, 3])}"

    def element(loops):
        name = rng.choice([*ARRAYS, "A", "B"])
        return f"{name}[{', '.join(subscript(loops, axis + 2 - ARRAYS[name]) for axis in range(ARRAYS[name]))}]"

    def value(loops, scalars):
        a, b, c = (rng.choice([element(loops)] * 3 + scalars) for _ in range(3))
        return rng.choice([f"{a} * 0.5 + {b}", f"{a} - {b} * {c} / 8", f"max({a}, {b}) - 0.1", f"{a} * 0.3", "0.7"])

    def bounds(loops):
        outer = rng.choice(loops) if loops else "2"
        choices = [f"{extent}"] * 4 + [f"1, {extent + 1}", f"{extent}, 0, -1", f"0, {extent + 2}, 2", "n"]
        return rng.choice([*choices, f"{outer} + 1", f"{outer}, {extent}", f"{extent}, {outer}, -2"])

    def block(loops, scalars):
        lines = []
        for _ in range(rng.choice([1, 1, 1, 2] if len(loops) != 1 else [1, 1, 2])):
            kind = rng.random()
            if len(loops) < 3 and kind < (1, 0.85, 0.3)[len(loops)]:
                name = "ijk"[len(loops)]
                lines += [f"for {name} in range({bounds(loops)}):", *indent(block([*loops, name], scalars))]
            elif kind > 0.9 and locals_too and len(scalars) < 2:
                name = f"s{len(scalars)}"
                lines += [f"{name} = {value(loops, scalars)}", *block(loops, [*scalars, name])]
                lines.append(f"{element(loops)} = {name} * 0.9")
            else:
                target = rng.choice([element(loops)] * 2 + scalars)
                statement = f"{target} {rng.choice(['=', '=', '+=', '-='])} {value(loops, scalars)}"
                tests = [f"{loops[-1]} > {loops[0]} - 1", f"{loops[-1]} % 2 == 0", f"{element(loops)} > 0"]
                lines += [f"if {rng.choice(tests)}:", f"  {statement}"] if rng.random() < 0.2 else [statement]
        return lines

    def indent(lines):
        return [f"  {line}" for line in lines]

    return "\n".join(["def nest(A, B, x, y, n: int):", *indent(block([], [])), "  x[0] += 1", ""])


def random_product(rng: random.Random, extent: int = 12, locals_too: bool = True) -> str:
    """Products of matrices and vectors: triangular, downward, in place, and with work on each finished element."""
    order, lines = rng.sample("ijk", 3) if rng.random() < 0.4 else list("ijk"), []
    for depth, name in enumerate(order):
        outer = rng.choice(order[:depth] or ["1"])
        low, high = rng.choice(
            [("0", extent), ("1", "n"), ("0", outer), ("0", outer), (f"{outer} + 1", extent)][: 5 if depth else 2]
        )
        values = f"range({low}, {high})"
        lines.append(f"{'  ' * depth}for {name} in {f'reversed({values})' if rng.random() < 0.2 else values}:")
    target = rng.choice(["A[i, j]", "A[i, j]", "A[j, i + 1]", "x[i]"])
    left, right = (f"{rng.choice('ABB')}[{rng.choice([f'{x}, k', f'k, {x}', f'{x}, k + 1'])}]" for x in "ij")
    right = rng.choice([right, right, right, "x[k]", f"{right} * y[k]"])
    update = rng.choice(["{0} += {1} * {2} / 16", "{0} -= 0.1 * {1} * {2}", "{0} = min({0}, {1} + {2})"])
    lines.append("      " + update.format(target, left, right))
    if order[-1] == "k" and rng.random() < 0.5:
        lines.append(f"    {target} *= {rng.choice(['0.5', 'A[j, j] / 4'])}")
    return "\n".join(["def nest(A, B, x, y, n: int):", *(f"  {line}" for line in lines), ""])


def random_filter(rng: random.Random, extent: int = 12, locals_too: bool = True) -> str:
    """Filters of one or two axes: causal, mirrored, strided, in place, and summed in a scalar."""
    width = rng.choice([extent, 2 * extent + 1, "n + 9"])
    taps = rng.choice(["range(8)", "range(1, 10)", "range(9, 0, -1)", "range(n)", "range(min(j + 1, 9))"])
    loops = ["i in range(2)", f"j in range({rng.choice('03')}, {width})", f"k in {taps}"]
    loops[2:2] = ["r in range(8)"] * (is_square := rng.random() < 0.4)
    row, column = (
        rng.choice(["i + r" if is_square else "i", "k"]),
        rng.choice(["j + k", "j + 11 - k", "2 * j + k", "j"]),
    )
    term, target = f"{rng.choice('BBBA')}[{row}, {column}] * x[k] / 8", rng.choice(["A[i, j]", "A[i + 20, j + 1]"])
    lines = [f"{'  ' * depth}for {loop}:" for depth, loop in enumerate(loops)]
    if locals_too and rng.random() < 0.5:
        lines = [*lines[:2], "    s = y[j]", *lines[2:], f"{'  ' * len(loops)}s += {term}", f"    {target} = s"]
    else:
        lines.append(f"{'  ' * len(loops)}{target} += {term}")
    return "\n".join(["def nest(A, B, x, y, n: int):", *(f"  {line}" for line in lines), ""])


def random_recurrence(rng: random.Random, extent: int = 12, locals_too: bool = True) -> str:
    """Dynamic programs and recursive filters: each element comes from some of its neighbours, old and new."""
    rows, columns = (
        rng.choice([f"range(2, {2 * extent})"] * 3 + ["range(2, n + 8)", "range(20, 1, -1)"]) for _ in "ij"
    )
    reach = rng.choice([[-2, -1, -1, -1, 0, 0, 1]] * 3 + [[0]])
    a, b, c = (f"A[i + {rng.choice(reach)}, j + {rng.choice([-2, -1, -1, 0, 0, 1])}]" for _ in range(3))
    first = f"{a} + (0.5 if x[i] > y[j] else B[i, j])"
    lines = [f"s = {first}"] if locals_too and rng.random() < 0.5 else []
    lines.append(f"A[i, j] = min(A[i, j - 1] * 0.9 + 0.1, {'s' if lines else first}) * 0.7 + max({b}, {c}) / 4")
    if rng.random() < 0.4:
        lines.insert(len(lines) - 1, f"B[i, j] = max(B[i - {rng.choice('01')}, j - 1] - 0.1, A[i, j - 1] - 0.3)")
        lines[-1] += " + B[i, j] / 8"
    head = ["def nest(A, B, x, y, n: int):", f"  for i in {rows}:", f"    for j in {columns}:"]
    return "\n".join([*head, *(f"      {line}" for line in lines), ""])


def random_nest(rng, path, extent=5, locals_too=True, writer=random_source):
    """The nest's source, and arguments for it."""
    path.write_text(writer(rng, extent, locals_too))
    numbers = np.random.default_rng(rng.randrange(1 << 32))
    arrays = {name: numbers.standard_normal((SIZE,) * rank).astype(np.float32) for name, rank in ARRAYS.items()}
    return load_nest(str(path)), {**arrays, "n": extent}


def random_step(rng, schedule: Schedule, function, kinds=None) -> Schedule:
    """One more step, on loops that `function` has."""
    nests = [(op.label, [x.name for x in loops]) for op, loops in traversal.leaves(function.body) if loops]
    label, loops = rng.choice(nests or [("S0", ["i"])])
    position, of = rng.randrange(len(loops)), rng.choice(["", label])
    loop, band = loops[position], loops[max(0, min(position, len(loops) - 2)) :][: rng.choice([2, 2, 3])]
    steps = {
        "split": lambda: schedule.split(loop, rng.randint(2, 4), of=of),
        "tile": lambda: schedule.tile({name: rng.randint(2, 3) for name in band}, of=label),
        "reorder": lambda: schedule.reorder(*band[1:], band[0], of=label),
        "reverse": lambda: schedule.reverse(loop, of=of),
        "skew": lambda: schedule.skew(band[-1], band[0], rng.choice([1, 2, -1]), of=label),
        "scale": lambda: schedule.scale(loop, 2, of=of),
        "shift": lambda: schedule.shift(loop, rng.choice([-1, 1, 2]), of=of),
        "fuse": lambda: schedule.fuse(loop, label, rng.choice(nests)[0] if nests else label),
        "distribute": lambda: schedule.distribute(loop, of=of),
        "parallel": lambda: schedule.parallel(loop, of=of),
        "vectorize": lambda: schedule.vectorize(loops[-1], 4, of=label),
        "unroll": lambda: schedule.unroll(loop, 2, of=of),
        "stage": lambda: schedule.stage(rng.choice("AB"), loop, layout=rng.choice(["", "d1, d0"]), of=label),
    }
    return steps[rng.choice(kinds or [*steps, "fuse", "reorder", "tile"])]()


def python_results(source, arguments):
    copies = {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in arguments.items()}
    with np.errstate(all="ignore"):
        source.reference()(**copies)
    return {name: copies[name] for name in ARRAYS}


def assert_same_bits(actual, expected, context=""):
    for name in actual.keys() & expected.keys():
        same = (actual[name].view(np.uint32) == expected[name].view(np.uint32)) | np.isnan(
            actual[name] + expected[name]
        )
        assert same.all() and (np.isnan(actual[name]) == np.isnan(expected[name])).all(), f"{name} differs: {context}"


def executions(function, n):
    """Each statement's iteration as it runs: its identity, the spatial loops around it, and what it touches.

    Conditions on data are taken to hold, as the dependences must allow for that.
    """

    def run(node, values, spatial, reads):
        match node:
            case Tile((loop, *rest), body):
                for value in range(loop.start.evaluate(values), loop.stop.evaluate(values), loop.step):
                    inside = (*spatial, (id(node), loop.name, value, bool(loop.binding)))
                    inner = rests.setdefault(id(node), Tile(tuple(rest), body) if rest else body)
                    yield from run(inner, {**values, loop.name: value}, inside, reads)
            case Scope(children, _, guard):
                loaded = traversal.reads(node)
                if guard is None or loaded or holds(guard, values):
                    for child in children:
                        yield from run(child, values, spatial, reads + loaded)
            case Assign():
                touches = [(x, False) for x in reads + traversal.reads(node)] + [(node.target, True)]
                elements = [((x.buffer, *(i.evaluate(values) for i in x.indices)), w) for x, w in touches]
                yield (node.label, tuple(index.evaluate(values) for index in node.instance)), spatial, elements

    def holds(guard, values):
        return scalar.evaluate(guard, lambda x: all(c.evaluate(values) >= 0 for c in x.constraints))

    rests = {}
    return list(run(function.body, {"n": n}, (), []))


def broken_pairs(original, scheduled, n):
    """The pairs of iterations that touch one element, one by writing, and are swapped or run at the same time."""
    after = {key: (time, loops) for time, (key, loops, _) in enumerate(executions(scheduled, n))}
    before, users, broken = executions(original, n), defaultdict(list), set()
    assert sorted(after) == sorted(key for key, _, _ in before), "the steps lost or repeated an iteration"
    for key, _, elements in before:
        for element, is_write in elements:
            users[element].append((key, is_write))
    for element, accesses in users.items():
        for (a, a_writes), (b, b_writes) in itertools.combinations(accesses, 2):
            if a != b and (a_writes or b_writes):
                parting = next(((x, y) for x, y in zip(after[a][1], after[b][1], strict=False) if x != y), None)
                races = parting and parting[0][:2] == parting[1][:2] and parting[0][3]
                if races or after[a][0] > after[b][0]:
                    broken.add((element[0], a, b))
    return broken


def interpreted(function, arguments):
    return run_function(function, arguments, Interpreter())


def races(function):
    """What is wrong with the function's own spatial loops, if anything is."""
    return Original(function).race()
