"""Random edits of kept schedules. Each must be refused at its line, or leave the result as it was.

`python -m tests.edits FIRST LAST` tries those seeds, and with `--compile` runs the C++ in place of the interpreter.
"""

import difflib
import functools
import random
import re
import sys
import traceback

import numpy as np

import tilewright as tw
from tests.harness import assert_close, build, run_guarded
from tests.layers import Net, host_with
from tests.scratchpads import with_scratchpad
from tilewright.core.dtypes import DType
from tilewright.graph.evaluator import evaluate
from tilewright.graph.ops.composites import Attention, Softmax
from tilewright.tree.interpreter import run_program

SMALL = host_with(1 << 12, like="x86-64-v3", bytes=16)
DOTS = host_with(like="x86-64-v3", bytes=16, instructions=frozenset({"dot_u8_i8", "dot_i16_i16"}))
ADDED = (
    "parallel({0}, of={2})", "vectorize({0}, of={2})", "unroll({0}, 2)", "reverse({0})", "reorder({0}, {1}, of={2})",
    "bind({0}, 'lanes')", "stage({3}, {0}, of={2})", "compute_at({3}, {0})", "distribute({0})", "split({0}, 3)",
    "collapse({0}, {1}, 'both')", "skew({1}, {0})", "fuse({0}, {2}, {3})", "split_accumulator({0})", "sink({0})",
    "interleave({0})",
)  # fmt: skip


def _convolutions(net):
    return net.pool(net.conv(net.conv(net.input(1, 3, 7, 6), 6), 6, groups=6)), SMALL, {"threads": 2}


def _winograd(net):
    return net.conv(net.input(1, 16, 6, 5), 12), host_with(like="x86-64-v3", bytes=16), {}


def _attention(net):
    q, k, v = (net.input(2, n, 5) for n in (6, 7, 7))
    return net.add(Softmax(2), net.add(Attention(0.3), q, k, v)), SMALL, {}


def _integers(net):
    return net.conv(net.input(1, 6, 4, 5, dtype=DType.I8), 10, stride=2), DOTS, {}


def _sliced(net):
    return net.conv(net.conv(net.input(1, 4, 8, 5), 8), 5, kernel=1), with_scratchpad(1500), {}


def _line_buffers(net):
    x = net.conv(net.conv(net.input(1, 2, 12, 5), 8, kernel=1), 8, groups=8)
    return net.conv(x, 2, kernel=1), SMALL, {"max_ram": 2400}


@functools.cache
def case(number):
    net = Net()
    result, target, options = (_convolutions, _winograd, _attention, _integers, _sliced, _line_buffers)[number % 6](net)
    graph, feeds = net.graph(net.inputs, [result]), {x.name: net.values(x.shape, x.dtype) for x in net.inputs}
    schedule = build(graph, target, **options).schedule
    return graph, target, {"threads": options.get("threads", 1)}, schedule, feeds, evaluate(graph, list(feeds.values()))


def edited(text, rng):
    lines = text.splitlines()
    steps = [n for n, line in enumerate(lines) if line.startswith(" ")]
    n, other = rng.choice(steps), rng.choice(steps)
    names = re.findall(r"'\w+'", "".join(lines[max(0, n - 6) : n + 6]))
    labels = [*re.findall(r"of=('\w+')", text), "'input'", "'kernel'"]
    match rng.randrange(7):
        case 0:
            del lines[n]
        case 1:
            lines.insert(min(n + 1, len(lines) - 1), lines.pop(n))
        case 2:
            lines.insert(n, re.match(r" *", lines[n])[0] + lines[other].strip().rstrip(":"))
        case 3 if found := list(re.finditer(r"'\w+'", lines[n])):
            lines[n] = _replaced(lines[n], rng.choice(found), rng.choice(names))
        case 4 | 5:
            step = rng.choice(ADDED).format(*rng.choices(names, k=2), *rng.choices(labels, k=2))
            lines.insert(n + 1, re.match(r" *", lines[n])[0] + step)
        case _:
            n = rng.choice([n for n in steps if re.search(r"\b\d+\b", lines[n])])
            number = rng.choice(list(re.finditer(r"\b\d+\b", lines[n])))
            lines[n] = _replaced(lines[n], number, rng.choice([0, 1, 2, 3, 5, 2 * int(number[0]), int(number[0]) + 1]))
    return "\n".join(lines)


def _replaced(line, found, new):
    return f"{line[: found.start()]}{new}{line[found.end() :]}"


def outcome(seed, compiled=False):
    """Whether the edit was `refused` or `obeyed`. A wrong result or any other exception is raised."""
    graph, target, options, schedule, feeds, expected = case(seed % 6)
    try:
        model = build(graph, target, schedule=tw.Schedule(edited(schedule, random.Random(seed))), **options)
    except tw.TilewrightError as error:
        assert re.match(r"line \d+", str(error)), error
        return "refused"
    inputs = list(feeds.values())
    results = run_guarded(model, feeds).values() if compiled else run_program(model.compilation.program, inputs)
    assert_close(*results, *expected)
    return "obeyed"


if __name__ == "__main__":
    outcomes = []
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            outcomes.append(outcome(seed, "--compile" in sys.argv))
        except Exception:
            before = case(seed % 6)[3].splitlines()
            after = edited(case(seed % 6)[3], random.Random(seed)).splitlines()
            changes = [line for line in difflib.unified_diff(before, after, n=0) if line[:2] in ("+ ", "- ")]
            print(f"seed {seed}:", *changes, traceback.format_exc(limit=-2)[-700:], sep="\n")
    print(dict(zip(*np.unique(outcomes, return_counts=True), strict=True)))
