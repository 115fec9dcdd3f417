"""Steps that add a layer with a reduction, or a block of them. Each takes a `Draw` and the tensor to go on from."""

import math

import numpy as np

from tests.random_graphs.case import require
from tests.random_graphs.pointwise import activation

MAX_MULTIPLY_ADDS = 12_000_000


def _is_float(x):
    return x.dtype.kind == "f"


def _window(draw, x, dilates=True, overhangs=False):
    rank = x.rank - 2
    if draw.chance(0.5):
        size, stride = draw.choice([(1, 1), (1, 1), (3, 1), (3, 1), (3, 1), (3, 2), (1, 2), (2, 2), (5, 1)])
        kernel, strides, dilations = [size] * rank, [stride] * rank, [1] * rank
        pads = [draw.choice([0, (size - 1) // 2, (size - 1) // 2])] * 2 * rank
    else:
        kernel, strides = (
            [draw.choice(choices) for _ in range(rank)] for choices in ([1, 2, 3, 3, 4, 5, 7], [1, 1, 2, 3])
        )
        dilations = [draw.choice([1, 1, 2, 3]) if dilates else 1 for _ in range(rank)]
        pads = [draw.randrange(k + overhangs) for k in kernel * 2]
    for axis, extent in enumerate(x.shape[2:]):
        require((kernel[axis] - 1) * dilations[axis] < extent + pads[axis] + pads[axis + rank])
    return {"kernel_shape": kernel, "strides": strides, "pads": pads} | ({"dilations": dilations} if dilates else {})


def _groups(draw, channels):
    return draw.choice([1, 1, 1, channels, draw.choice([n for n in range(1, channels + 1) if channels % n == 0])])


def _convolve(draw, x, filters, groups, window):
    shape = (filters, x.shape[1] // groups, *window["kernel_shape"])
    require(math.prod(shape) * x.array.size // x.shape[1] < MAX_MULTIPLY_ADDS and groups * x.shape[0] < 200)
    bias = [draw.weights([filters], x.dtype)] * draw.chance(0.7)
    return draw.add(
        "Conv", x, draw.weights(shape, x.dtype, math.prod(shape[1:]) ** -0.5), *bias, group=groups, **window
    )


def convolution(draw, x):
    require(x.rank >= 3 and _is_float(x))
    groups = _groups(draw, x.shape[1])
    each = draw.choice([1, 1, 1, 2]) if 1 < groups == x.shape[1] else max(draw.channels() // groups, 1)
    y = _convolve(draw, x, groups * each, groups, _window(draw, x, overhangs=True))
    y = batch_normalization(draw, y) if draw.chance(0.25) else y
    return activation(draw, y) if draw.chance(0.5) else y


def residual_block(draw, x):
    require(x.rank == 4 and _is_float(x))
    y = x
    for filters in [draw.channels()] * draw.chance(0.6) + [x.shape[1]]:
        size, groups = draw.choice([1, 3, 3]), filters if filters == y.shape[1] and draw.chance(0.3) else 1
        y = y if y is x else activation(draw, y)
        y = _convolve(draw, y, filters, groups, {"kernel_shape": [size] * 2, "pads": [size // 2] * 4})
    return activation(draw, draw.add("Add", *draw.sample([x, y], 2)))


def squeeze_and_excite(draw, x):
    require(x.rank == 4 and _is_float(x))
    gate = _convolve(draw, draw.add("GlobalAveragePool", x), x.shape[1], 1, {"kernel_shape": [1, 1]})
    return draw.add("Mul", x, draw.add("Sigmoid", gate))


def transposed_convolution(draw, x):
    require(x.rank in (3, 4) and x.dtype == np.float32 and x.array.size < 800)
    window, filters = _window(draw, x), draw.choice([1, 3, 8, 16])
    for axis, extent in enumerate(x.shape[2:]):
        reach = (window["kernel_shape"][axis] - 1) * window["dilations"][axis]
        require((extent - 1) * window["strides"][axis] + reach >= sum(window["pads"][axis :: x.rank - 2]))
    require(math.prod(window["kernel_shape"]) * filters * x.array.size // x.shape[1] < 8000)
    kernel = draw.weights((x.shape[1], filters, *window["kernel_shape"]), x.dtype, x.shape[1] ** -0.5)
    return draw.add("ConvTranspose", x, kernel, *[draw.weights([filters], x.dtype)] * draw.chance(0.5), **window)


def pooling(draw, x):
    # The reference pools one element at a time, in Python.
    require(x.rank >= 3 and _is_float(x))
    if draw.chance(0.2):
        require(x.rank == 4)
        return draw.add(draw.choice(["GlobalAveragePool", "GlobalMaxPool"]), x)
    window = _window(draw, x, dilates=False)
    require(x.array.size < 2500 * math.prod(window["strides"]))
    if draw.chance(0.5):
        return draw.add("AveragePool", x, count_include_pad=draw.randrange(2), **window)
    require(max(window["strides"]) > 1 or not any(window["pads"]))  # The reference misplaces these pads.
    return draw.add("MaxPool", x, **window)


def product(draw, x):
    require(x.rank >= 1 and (_is_float(x) or (x.dtype in (np.int32, np.int64) and np.abs(x.array).max() < 1000)))
    depth, columns = x.shape[-1], draw.channels()
    if x.rank == 2 and _is_float(x) and draw.chance(0.6):
        flips = {"transA": draw.randrange(2), "transB": draw.randrange(2)}
        rows, depth = x.shape[:: -1 if flips["transA"] else 1]
        weights = draw.weights((depth, columns)[:: -1 if flips["transB"] else 1], x.dtype, depth**-0.5)
        bias = draw.weights(draw.choice([(columns,), (1,), (rows, 1), (rows, columns)]), x.dtype)
        return draw.add("Gemm", x, weights, bias, alpha=draw.choice([1.0, 0.5]), beta=draw.choice([1.0, -2.0]), **flips)
    batch = [n if draw.chance(0.7) else 1 for n in x.shape[:-2]] if draw.chance(0.3) else []
    if x.rank > 1 and draw.chance(0.2):
        return draw.add("MatMul", draw.weights((*batch, columns, x.shape[-2]), x.dtype, x.shape[-2] ** -0.5), x)
    other = draw.input if draw.chance(0.3) else draw.weights
    y = draw.add("MatMul", x, other((depth,) if draw.chance(0.08) else (*batch, depth, columns), x.dtype, depth**-0.5))
    y = draw.add("Add", y, draw.weights(y.shape[-1:], x.dtype)) if draw.chance(0.6) else y
    return activation(draw, y) if _is_float(y) and draw.chance(0.4) else y


def einsum(draw, x):
    require(1 <= x.rank <= 4 and x.dtype == np.float32)
    left, extents = "abcd"[: x.rank], dict(zip("abcd", x.shape, strict=False)) | {"e": draw.randint(1, 20)}
    right = draw.sample([*draw.sample(left, draw.randint(1, min(x.rank, 2))), "e"], draw.randint(1, 2))
    labels = sorted({*left, *right})
    result = draw.sample(labels, draw.randint(max(len(labels) - 2, 0), len(labels)))
    scale = math.prod(extents[label] for label in labels if label not in result) ** -0.5
    other = draw.weights([extents[label] for label in right], x.dtype, scale)
    return draw.add("Einsum", x, other, equation=f"{left},{''.join(right)}->{''.join(result)}")


def integer_layer(draw, x):
    require(x.dtype == np.uint8 and x.rank >= 2)
    zero_point, filters = draw.constant(draw.randrange(20), np.uint8), draw.channels()
    if x.rank != 4:
        return draw.add("MatMulInteger", x, draw.weights((x.shape[-1], filters), np.uint8), zero_point)
    window = _window(draw, x)
    require(math.prod(window["kernel_shape"]) * filters * x.array.size < MAX_MULTIPLY_ADDS // 10)
    require(x.shape[0] * filters * math.prod(x.shape[2:]) < 3000)
    kernel = draw.weights((filters, x.shape[1], *window["kernel_shape"]), np.uint8)
    return draw.add("ConvInteger", x, kernel, zero_point, **window)


def batch_normalization(draw, x):
    # Before opset 14 the reference takes the default momentum as a request to train.
    require(x.rank >= 2 and _is_float(x) and draw.case.opset >= 14)
    scale, bias, mean = (draw.weights(x.shape[1:2], x.dtype) for _ in range(3))
    return draw.add("BatchNormalization", x, scale, bias, mean, draw.positive(x.shape[1:2], x.dtype))


def normalization(draw, x):
    require(x.rank >= 1 and x.dtype == np.float32)
    kind, axis = draw.randrange(3), draw.axis(x) if draw.chance(0.3) else -1
    # A large epsilon keeps a row of nearly equal elements from magnifying their rounding.
    if kind == 0 and x.rank >= 3:
        return draw.add(
            "InstanceNormalization", x, *(draw.weights(x.shape[1:2], x.dtype) for _ in range(2)), epsilon=0.05
        )
    if kind == 1 and draw.case.opset >= 17:
        affine = (draw.weights(x.shape[axis:], x.dtype) for _ in range(2))
        return draw.add("LayerNormalization", x, *affine, axis=axis, epsilon=0.05)
    centered = draw.add("Sub", x, _reduce(draw, "ReduceMean", x, [axis])) if draw.chance(0.7) else x
    variance = _reduce(draw, "ReduceMean", draw.add("Pow", centered, draw.constant(2, x.dtype)), [axis])
    y = draw.add("Div", centered, draw.add("Sqrt", draw.add("Add", variance, draw.constant(0.05, x.dtype))))
    return draw.add("Mul", y, draw.weights(x.shape[-1:], x.dtype))


def softmax(draw, x):
    require(x.rank >= 1 and _is_float(x) and np.abs(x.array).max() < (4 if x.dtype == np.float16 else 30))
    return draw.add(draw.choice(["Softmax", "Softmax", "LogSoftmax"]), x, axis=draw.axis(x) if draw.chance(0.5) else -1)


def attention(draw, x):
    require(x.rank >= 2 and x.dtype == np.float32 and np.abs(x.array).max() < 8)
    count, heads = draw.channels(), x.shape[:-2]
    keys = x if draw.chance(0.3) else draw.input((*heads, count, x.shape[-1]), x.dtype)
    scores = draw.add("MatMul", x, draw.add("Transpose", keys, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]))
    scores = draw.add("Div", scores, draw.constant(x.shape[-1] ** 0.5, x.dtype))
    scores = draw.add("Add", scores, draw.partner(scores)) if draw.chance(0.5) else scores
    values = draw.input((*heads, scores.shape[-1], draw.channels()), x.dtype)
    require(scores.shape[:-2] == heads)
    return draw.add("MatMul", draw.add("Softmax", scores, axis=-1), values)


def _reduce(draw, operator, x, axes, keep=1):
    if draw.case.opset >= 18 or operator == "ReduceSum":
        return draw.add(operator, x, draw.constant(axes), keepdims=keep)
    return draw.add(operator, x, axes=axes, keepdims=keep)


def reduction(draw, x):
    require(x.rank >= 1 and (_is_float(x) or x.dtype in (np.int32, np.int64)))
    axes = draw.sample(range(x.rank), draw.randint(1, x.rank) if draw.chance(0.5) else 1)
    # A long sum can cancel, and leave less than the rounding of its terms.
    sums = ["ReduceSum", "ReduceL1"] * (math.prod(x.shape[a] for a in axes) < 100 and x.dtype != np.float16)
    means = ["ReduceMean", "ReduceMean", "ReduceL2", "ReduceLogSumExp"] * (x.dtype in (np.float32, np.float64))
    if draw.chance(0.15) and sums:
        flags = {"exclusive": draw.randrange(2), "reverse": draw.randrange(2)}
        return draw.add("CumSum", x, draw.constant(axes[0]), **flags)
    return _reduce(draw, draw.choice(["ReduceMax", "ReduceMin", *sums, *means]), x, axes, draw.randrange(2))


def ranking(draw, x):
    require(x.rank >= 1 and not x.tolerance and x.dtype in (np.float32, np.int32))
    axis = draw.axis(x)
    if draw.chance(0.5):
        return draw.add(draw.choice(["ArgMax", "ArgMin"]), x, axis=axis, keepdims=draw.randrange(2))
    count = draw.constant([draw.randint(1, x.shape[axis])])
    return draw.add("TopK", x, count, results=2, axis=axis, largest=draw.randrange(2))[0]
