"""Tensors that share an array give the same results as tensors that are copied."""

import numpy as np
import pytest

from tests.harness import assert_close, build, source_of
from tests.layers import Net, host_with
from tilewright.api.layer_results import layer_results
from tilewright.core.dtypes import DType
from tilewright.core.scalar import apply, cast
from tilewright.graph.evaluator import evaluate
from tilewright.graph.ops.composites import Normalize
from tilewright.graph.ops.windows import Pool, Window
from tilewright.tree.interpreter import run_program

AVX2 = host_with(like="x86-64-v3")


def kinds(model):
    return [layer.description.split(":")[0].split()[0] for layer in model.compilation.layers]


def interpreted(net, *outputs, target=AVX2, **options):
    """Compiles, and compares the lowered program with NumPy without building it."""
    graph = net.graph(net.inputs, outputs)
    model, arrays = build(graph, target, **options), [net.values(x.shape, x.dtype) for x in net.inputs]
    for actual, expected in zip(run_program(model.compilation.program, arrays), evaluate(graph, arrays), strict=True):
        assert_close(actual, expected)
    return model


def split_block(net):
    """Half of a tensor goes through a convolution, and is joined with the whole. That is joined once more."""
    x = net.conv(net.input(1, 3, 9, 11), 20)
    first, second = net.slice(x, 1, 0, 10), net.slice(x, 1, 10, 20)
    inner = net.concat([first, second, net.apply("add", net.conv(second, 10), second)], 1)
    return net.conv(net.concat([inner, net.conv(inner, 9, 1)], 1), 8, stride=2)


@pytest.mark.parametrize("threads", [1, 2])
def test_parts_are_written_and_read_in_place(threads):
    net = Net()
    model = net.check(split_block(net), target=AVX2, threads=threads)
    # A part that is computed from another part of the same array is still copied.
    assert kinds(model) == ["convolution", "convolution", "concat", "convolution", "concat", "convolution"]
    assert [x.description.count("x9x11") for x in model.compilation.layers if "concat" in x.description] == [2, 2]
    again = build(model.compilation.graph, AVX2, threads=threads, schedule=model.schedule)
    assert source_of(again) == source_of(model)


def test_branches_need_no_concatenation():
    net = Net()
    x = net.conv(net.input(1, 3, 6, 7), 16)
    joined = net.concat([net.conv(x, 8, 1), net.conv(x, 9), net.conv(net.slice(x, 1, 8, 16), 24)], 1)
    assert kinds(net.check(net.conv(joined, 8), target=AVX2)) == ["convolution"] * 5


def test_integer_parts_are_read_in_groups():
    net = Net()

    def narrow(x, filters, kernel):
        return net.map(lambda y: cast(apply("shift_right", y, 9), DType.I8), net.conv(x, filters, kernel))

    x = narrow(net.input(1, 3, 6, 7, dtype=DType.I8), 22, 3)
    first = narrow(net.slice(x, 1, 9, 22), 11, 1)
    joined = net.concat([first, narrow(x, 9, 3)], 1)
    assert "concat" not in kinds(net.check(net.conv(joined, 8), net.conv(first, 8, 1), net.conv(first, 11, groups=11)))


def test_a_limit_on_memory_keeps_the_arrays_apart():
    net = Net()
    x = net.input(4, 16)
    graph = net.graph(net.inputs, [net.concat([net.apply("exp", x), net.apply("neg", x)], 1)])
    assert "concat" in kinds(build(graph, AVX2, max_ram=1 << 20)) and "concat" not in kinds(build(graph, AVX2))


def test_parts_that_cannot_be_in_place_are_copied():
    net = Net()
    x = net.input(2, 16)
    twice, narrow, result = net.apply("exp", x), net.reduce("add", x, [1]), net.apply("tanh", x)
    cut = net.slice(twice, 1, 4, 14)
    joined = net.concat([twice, x, narrow, cut, twice, result, net.weights(2, 8)], 1)
    model = interpreted(
        net, joined, result, net.concat([twice, net.apply("neg", x)], 0), net.reshape(joined, [2 * joined.shape[1]])
    )
    assert kinds(model).count("concat") == 2


def test_a_slice_of_a_part_is_not_taken_for_a_part():
    net = Net()
    whole = net.conv(net.input(1, 2, 3, 3), 16, 1)
    cut = net.slice(whole, 1, 8, 16)
    interpreted(net, net.conv(net.concat([cut, whole], 1), 4, 1), net.conv(cut, 4, 1))


@pytest.mark.parametrize("target", [AVX2, "hexagon-v66", "cortex-m55"], ids=["avx2", "hexagon", "cortex-m"])
def test_a_wide_concatenation_is_cut_into_layers(target):
    net = Net()
    x = net.input(2, 40, 4)
    joined = net.concat([net.slice(x, 1, 39 - n, 40 - n) for n in range(40)], 1)
    assert kinds(interpreted(net, net.apply("neg", joined), target=target)).count("concat") == 3


def test_each_layers_result_is_read_from_its_own_part():
    net = Net()
    x = net.input(3, 8)
    parts = [net.named(net.apply(function, x), function) for function in ("neg", "abs")]
    model, values = net.check(net.concat(parts, 1), target=AVX2), net.values((3, 8))
    found = {tensor: array for _, tensor, array in layer_results(model, {"x0": values})}
    assert np.array_equal(found["neg"], -values) and np.array_equal(found["abs"], abs(values))


def test_group_normalization_keeps_the_layout_and_large_pools_are_separated():
    net = Net()
    x = net.conv(net.input(2, 3, 7, 9), 12)
    groups = net.add(Normalize((2,), 1e-5), net.reshape(x, (2, 4, 189)))
    x = net.reshape(net.apply("mul", groups, net.weights(4, 1)), x.shape)
    y = net.add(Pool(Window((5, 7), (1, 1), (1, 2), ((2, 1), (6, 6))), "max"), x)
    model = net.check(net.conv(y, 8), target=AVX2)
    assert not {"normalize", "copy", "reshape"} & set(kinds(model))
    assert kinds(model).count("maximum") == 2


def random_joins(seed):
    """A graph that cuts, joins and views small images, in which every tensor may have several readers."""
    net = Net(seed)
    made, pick = [net.input(1, 8, 2, 2)], lambda choices: choices[net.random.integers(len(choices))]

    def joined(x):
        axis = pick([0, 1, 1, 1, 2])
        fitting = [y for y in made if np.array_equal(np.delete(x.shape, axis), np.delete(y.shape, axis))]
        return net.concat([pick(fitting[-4:]) for _ in range(pick([1, 2]))] + [x], axis)

    def cut(x):
        start = pick(range(0, x.shape[1], 4))
        return net.slice(x, 1, start, start + pick([8, 16]))

    operations = [
        joined,
        joined,
        cut,
        lambda x: net.conv(x, 8, 1),
        lambda x: net.add(Pool(Window((2, 1), (1, 1), (1, 1), ((1, 0), (0, 0))), "max"), x),
        lambda x: net.map(lambda a, b: a - b * 0.5, x, pick([y for y in made if y.shape == x.shape])),
        lambda x: net.transpose(x, (0, 1, 3, 2)),
    ]
    for _ in range(12):
        made.append(pick(operations)(pick([x for x in made if x.type.size <= 128][-3:])))
    views = [lambda x: x, lambda x: net.transpose(x, (0, 2, 3, 1)), lambda x: net.reshape(x, [x.type.size])]
    return net, [pick(views)(x) for x in (made[-1], made[-2], pick(made))]


@pytest.mark.parametrize("seed", range(12))
def test_random_joins_and_cuts(seed):
    net, outputs = random_joins(seed)
    interpreted(net, *outputs, schedule="none")
