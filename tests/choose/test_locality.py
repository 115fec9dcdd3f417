"""By default, an output depends only on the inputs that its formula reads."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import tilewright as tw
from tests.harness import build
from tests.layers import Net, host_with, schedules
from tests.scratchpads import with_scratchpad
from tilewright.core.scalar import apply

AVX2 = host_with(like="x86-64-v3")


def model_of(nodes, inputs, constants):
    """Each node is `(operator, operands, result, attributes)`. The results whose names start with y are outputs."""
    graph = helper.make_graph(
        [helper.make_node(kind, operands, [result], **attributes) for kind, operands, result, attributes in nodes],
        "layers",
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in inputs.items()],
        [helper.make_empty_tensor_value_info(result) for _, _, result, _ in nodes if result.startswith("y")],
        [numpy_helper.from_array(np.float32(values), name) for name, values in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)


def random_layer(random, kind, rank):
    """An operator with its attributes, the shape of its input, and that of its weights."""
    channels, filters = random.choice([16, 24, 33], 2).tolist() if rank < 3 else (9, 8)
    is_plain = kind == "Conv" and random.random() < 0.7
    kernel = random.integers(1, (8, 6, 4)[rank - 1], rank).tolist()
    strides, dilations = ([1] * rank if is_plain else random.integers(1, 3, rank).tolist() for _ in range(2))
    extents = [
        (taps - 1) * gap + int(random.integers(3, (60, 16, 5)[rank - 1]))
        for taps, gap in zip(kernel, dilations, strict=True)
    ]
    window = {"kernel_shape": kernel, "strides": strides, "pads": [int(random.integers(taps)) for taps in kernel * 2]}
    shape = (int(random.integers(1, 3)), channels, *extents)
    match kind:
        case "MatMul":
            return {}, (*extents, channels), (channels, filters)
        case "Conv":
            groups = 1 if is_plain or random.random() < 0.5 else channels
            weights = (filters if groups == 1 else channels, channels // groups, *kernel)
            return {**window, "dilations": dilations, "group": groups}, shape, weights
        case "ConvTranspose":
            return {**window, "pads": [0] * 2 * rank, "dilations": dilations}, shape, (channels, filters, *kernel)
    return window, shape, None


@pytest.mark.parametrize(("seed", "target"), [(0, "host"), (1, AVX2), (2, with_scratchpad(24_000))])
@pytest.mark.tools
def test_a_planted_nan_or_huge_value_changes_no_output_that_does_not_read_it(seed, target):
    random, nodes, inputs, constants = np.random.default_rng(seed), [], {}, {}
    kinds = [
        (kind, rank) for kind in ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "MatMul") for rank in (1, 2, 3)
    ]
    for n, (kind, rank) in enumerate(
        [*kinds[seed::3], *[("Conv", 1), ("Conv", 2), ("Conv", 2)], *kinds[(seed + 1) % 3 :: 3]]
    ):
        attributes, inputs[f"x{n}"], weights = random_layer(random, kind, rank)
        constants.update(
            {f"w{n}": random.uniform(0.5, 1.5, weights) * random.choice([-1, 1], weights)} if weights else {}
        )
        nodes.append((kind, [f"x{n}", f"w{n}"][: 2 if weights else 1], f"y{n}", attributes))
    model = tw.compile(model_of(nodes, inputs, constants), target)
    # With positive weights, ONNX Runtime's response to a single 1 among zeros shows which outputs read it.
    positive = model_of(nodes, inputs, {name: abs(values) for name, values in constants.items()})
    oracle = onnxruntime.InferenceSession(positive.SerializeToString())
    feeds = {name: random.random(shape, np.float32) for name, shape in inputs.items()}
    clean = model.run(feeds)
    for poison in [np.nan, 1e30] * 10:
        spots = {name: np.arange(x.size).reshape(x.shape) == random.integers(x.size) for name, x in feeds.items()}
        results = model.run({name: np.where(spots[name], np.float32(poison), x) for name, x in feeds.items()})
        reads = oracle.run(None, {name: spot.astype(np.float32) for name, spot in spots.items()})
        for (name, result), read, node in zip(results.items(), reads, nodes, strict=True):
            np.testing.assert_array_equal(result[read == 0], clean[name][read == 0], err_msg=str(node))
    assert any(("slice" if seed == 2 else "Winograd") in x for x in schedules(model))


def convolved(x, weights, *after, **constants):
    nodes = [("Conv", ["x", "w"], "t" if after else "y", {"pads": [1] * 4}), *after]
    return tw.compile(model_of(nodes, {"x": x.shape}, {"w": weights, **constants}), AVX2).run({"x": x})["y"]


def test_a_hot_pixel_a_mask_and_the_root_of_a_sum_of_squares():
    random = np.random.default_rng(0)
    block, weights = np.zeros((1, 32, 32, 32), np.float32), random.random((32, 32, 3, 3))
    block[..., 7:16, 10:21] = 1
    assert convolved(block, np.ones_like(weights), ("Greater", ["t", "zero"], "y", {}), zero=0).sum() == 4576
    squares = (random.normal(0, 10, block.shape).astype(np.float32) * block) ** 2
    roots = convolved(squares, weights, ("Add", ["t", "tiny"], "u", {}), ("Sqrt", ["u"], "y", {}), tiny=1e-6)
    assert not np.isnan(roots).any()
    image = random.random((2, *block.shape[1:]), np.float32)
    image[1] = image[0]
    image[1, 5, 13, 14] = 65_535
    clean, hot = convolved(image, weights - 0.5)
    hot[:, 12:15, 13:16] = clean[:, 12:15, 13:16]
    np.testing.assert_array_equal(hot, clean)


def patches(after, **options):
    net = Net()
    y = after(net, net.conv(net.input(1, 64, 24, 24), 64))
    model = build(net.graph(net.inputs, y if isinstance(y, list) else [y]), AVX2, **options)
    return next(schedule for schedule in schedules(model) if schedule).split(",")[0]


def pooled(net, x):
    return net.reduce("add", x, [2, 3])


@pytest.mark.parametrize(
    ("after", "is_large"),
    [
        (lambda net, x: x, False),
        (pooled, True),
        (lambda net, x: pooled(net, net.pool(net.conv(x, 8))), True),
        (lambda net, x: [pooled(net, x), net.conv(x, 8, kernel=1)], False),
        (lambda net, x: net.reduce("add", x, [3]), False),
        (lambda net, x: pooled(net, net.conv(x, 8, kernel=1, stride=2)), False),
        (lambda net, x: pooled(net, net.map(lambda x: apply("sqrt", x), x)), False),
        (lambda net, x: net.map(lambda x: x > 0, pooled(net, x)), False),
    ],
)
def test_large_patches_need_a_gentle_path_to_a_pool_over_the_whole_image(after, is_large):
    assert patches(after) == ("Winograd F(4x4" if is_large else "Winograd F(2x2")


def test_large_patches_are_given_on_request_but_not_to_a_schedule_or_a_tuning_record(tmp_path):
    weights, record = np.ones((64, 64, 3, 3)), tmp_path / "record.json"
    source = model_of([("Conv", ["x", "w"], "y", {"pads": [1] * 4})], {"x": (1, 64, 24, 24)}, {"w": weights})
    record.write_text('{"format_version": 1, "layers": {}}')
    fastest = tw.compile(source, AVX2, float_mode="fastest", tuning=record)
    assert "winograd((4, 4))" in fastest.schedule
    with pytest.raises(tw.TilewrightError, match="outside its own window"):
        tw.compile(source, AVX2, schedule=fastest.schedule)
    key, variants = next(x for x in fastest.compilation.tunable.values() if len(x.variants) > 4)
    best = min(variants, key=variants.get)
    entry = {"rows": best.rows, "width": best.width, "winograd": best.winograd}
    record.write_text(json.dumps({"format_version": 1, "layers": {key: entry}}))
    assert "winograd((2, 2))" in tw.compile(source, AVX2, tuning=record).schedule
