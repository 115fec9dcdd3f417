"""All passes together, on random graphs of the operations that they rewrite."""

import math
import re
from pathlib import Path

import numpy as np
import pytest

from tests.optimize.graphs import Sketch, run, window
from tilewright.core.dtypes import DType
from tilewright.core.scalar import apply
from tilewright.graph.ops.composites import Normalize, Softmax
from tilewright.graph.ops.control import count_macs
from tilewright.graph.ops.windows import Pool
from tilewright.optimize.passes import PASSES


def _reshaped(shape, random):
    primes = [p for n in shape for p in (2, 3, 5, 7) for k in range(1, 8) if n % p**k == 0]
    primes += [math.prod(shape) // math.prod(primes)]
    extents = [1] * random.integers(1, 5)
    for prime in primes:
        extents[random.integers(len(extents))] *= prime
    return extents


def _step(s, values):
    random = s.random
    x = values[-1] if random.random() < 0.75 else values[random.integers(len(values))]
    axis = int(random.integers(x.rank))
    partial = [n if random.random() < 0.4 else 1 for n in x.shape][random.integers(x.rank) :]
    arithmetic = str(random.choice(["add", "sub", "mul", "max"]))
    match random.integers(16):
        case 0 | 1:
            return s.transpose(x, random.permutation(x.rank))
        case 2 | 3:
            return s.reshape(x, _reshaped(x.shape, random))
        case 4 | 5:
            return s.apply(arithmetic, *(x, s.weights(*partial, dtype=x.dtype))[:: random.choice([1, -1])])
        case 6 | 7:
            others = [y for y in values if y.type.size == x.type.size]
            return s.apply(arithmetic, x, s.reshape(others[random.integers(len(others))], x.shape))
        case 8:
            return s.apply(arithmetic, x, s.broadcast(s.input(*partial, dtype=x.dtype), x.shape))
        case 9:
            return s.matmul(x, s.weights(x.shape[-1], random.integers(1, 5), dtype=x.dtype))
        case 10 if x.rank == 4:
            padded = s.pad(x, [(0, 0), (0, 0), (1, 0), (0, 1)], int(random.integers(2)))
            return s.conv(padded, 4, 2) if random.random() < 0.6 else s.add(Pool(window(2), "max"), padded)
        case 11:
            return s.apply("sub", x, s.reduce(str(random.choice(["add", "max"])), x, [axis]))
        case 12:
            return s.slice(
                x, axis, *[(x.shape[axis] // 2, None, 1), (None, None, -1), (0, None, 2)][random.integers(3)]
            )
        case 13 if x.type.size < 500:
            return s.concat([x, s.apply("neg", x)], axis)
        case 14 if x.dtype.is_float:
            return s.add(Softmax(axis) if random.random() < 0.5 else Normalize((axis,), 0.5), x)
    return s.map(lambda x: x * apply("sigmoid", x) if x.dtype.is_float else x * 1 + 2, x)


@pytest.mark.parametrize("dtype", [DType.F64, DType.I32])
@pytest.mark.parametrize("seed", range(60))
def test_every_pass_keeps_the_results_and_can_run_again(seed, dtype):
    s = Sketch(seed)
    values = [s.input(*map(int, s.random.choice([1, 2, 3, 4, 6], 4)), dtype=dtype)]
    for _ in range(16):
        values.append(_step(s, values))
    graph = s.finish(values[-1], values[s.random.integers(len(values))])
    assert count_macs(run(run(graph)).nodes) <= count_macs(graph.nodes)


def test_outputs_may_be_inputs_constants_and_repeats():
    s = Sketch()
    x = s.input(2, 3)
    y = s.apply("exp", s.map(lambda x: x * 1, x))
    graph = run(s.finish(s.map(lambda x: x * 1, x), y, s.apply("exp", x), s.constant(np.ones(2))))
    assert graph.outputs[0] is x and graph.outputs[1] is graph.outputs[2] is y


def test_the_manual_lists_the_passes_and_its_example_works():
    manual = (Path(__file__).parents[2] / "docs" / "graph-passes.md").read_text()
    assert re.findall(r"^\| `(\w+)`", manual, re.MULTILINE) == list(dict.fromkeys(x.__name__ for x in PASSES))
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], example := {})
    s = Sketch()
    y = s.reduce("max", s.reduce("max", s.input(2, 3, 4), [0]), [2])
    assert [node.op.axes for node in run(s.finish(y), example["merge_maxima"]).nodes] == [(0, 2)]
