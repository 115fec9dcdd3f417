"""A random case for each operator in each of its types. A case adds nodes to a graph, and returns their results."""

import itertools
import math

import numpy as np
from flatbuffers import flexbuffers

from tests.frontend.tflite.models import Graph

CASES = {}
"""By operator and type. The type `hybrid` is float32 with int8 weights."""
REAL = "float32 int8 int16"
MOVED = f"{REAL} int32"
_MANY = (3, 1001)
"""The shape for a function of one operand. A factor that is off in its last bit changes few results."""


def case(names, types):
    def register(function):
        CASES.update(dict.fromkeys(itertools.product(names.split(), types.split()), function))
        return function

    return register


def add_case(g, name, dtype):
    g.label = f"{name}_{dtype}".lower()
    return g.output(CASES[name, dtype](g, name, dtype))


def _activation(g):
    return g.pick(0, 0, 1, 2, 3)


def _broadcast_pair(g):
    shape = g.shape(most=9)
    other = tuple(g.pick(n, n, 1) for n in shape)[g.integer(0, len(shape) - 1) :]
    return (shape, *g.pick((shape, shape), (shape, other), (other, shape)))


@case("ADD MUL", MOVED)
@case("SUB", REAL)
def arithmetic(g, name, dtype):
    shape, *shapes = _broadcast_pair(g)
    operands = [g.input(x, dtype, g.grid(dtype, g.pick(1, 4, 4))) for x in shapes]
    result = g.result(shape, dtype, g.pick(3, 8))
    return g.add(name, operands, result, name.title(), fusedActivationFunction=_activation(g))


@case("DIV", "float32 int8 int32")
def divide(g, name, dtype):
    shape, first, second = _broadcast_pair(g)
    _, zero = grid = g.grid(dtype)
    # With a larger divisor, TFLite Micro shifts an int32 by 32 or more, which C++ leaves undefined.
    ends = g.pick({"low": zero + 1, "high": zero + 30}, {"low": zero - 30, "high": zero - 1})
    operands = [g.input(first, dtype), g.input(second, dtype, grid, **ends)]
    return g.add(name, operands, g.result(shape, dtype), "Div", fusedActivationFunction=_activation(g))


@case("SQUARED_DIFFERENCE", MOVED)
def squared_difference(g, name, dtype):
    shape, *shapes = _broadcast_pair(g)
    return g.add(
        name,
        [g.input(x, dtype, low=-100, high=100) if dtype == "int32" else g.input(x, dtype) for x in shapes],
        g.result(shape, dtype, 40),
    )


@case("MAXIMUM MINIMUM", f"{MOVED} int64")
@case("LOGICAL_AND LOGICAL_OR", "bool")
def on_one_grid(g, name, dtype):
    (shape, *shapes), grid = _broadcast_pair(g), g.grid(dtype)
    return g.add(name, [g.input(x, dtype, grid) for x in shapes], g.tensor(shape, dtype, grid))


@case("FLOOR_DIV FLOOR_MOD", "float32")
def floor_division(g, name, dtype):
    shape, first, second = _broadcast_pair(g)
    return g.add(
        name,
        [g.input(first, dtype), g.input(second, dtype, **g.pick({"low": 0.3}, {"high": -0.3}))],
        g.result(shape, dtype),
    )


@case("EQUAL NOT_EQUAL", "bool")
@case("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", "float32 int8 int32 int64")
def comparison(g, name, dtype):
    shape, *shapes = _broadcast_pair(g)
    operands = [g.input(x, dtype, (g.grid(dtype)[0], 0), -3, 3) for x in shapes]
    return g.add(name, operands, g.result(shape, "bool"))


@case("SELECT_V2", REAL)
def select(g, name, dtype):
    (shape, first, second), grid = _broadcast_pair(g), g.grid(dtype)
    operands = [g.input(first, "bool"), g.input(second, dtype, grid), g.input(shape, dtype, grid)]
    return g.add(name, operands, g.tensor(shape, dtype, grid))


@case("ADD_N", "float32 int8")
def add_many(g, name, dtype):
    shape, grid = g.shape(), g.grid(dtype)
    return g.add(name, [g.input(shape, dtype, grid) for _ in range(g.integer(2, 4))], g.result(shape, dtype, 12))


@case("CUMSUM", "float32 int8")
def cumulative_sum(g, name, dtype):
    x = g.input(g.shape(), dtype)
    axis = g.constant(g.integer(-len(x.shape), len(x.shape) - 1))
    return g.add(name, [x, axis], g.result(x.shape, dtype, 12), "Cumsum", exclusive=g.pick(0, 1), reverse=g.pick(0, 1))


@case("CEIL COS EXP FLOOR LOG NEG ROUND SIN SQRT SQUARE", "float32")
@case("LOGICAL_NOT", "bool")
@case("ELU HARD_SWISH", "float32 int8")
@case("ABS RELU RELU6 LEAKY_RELU", REAL)
def function(g, name, dtype):
    x = g.input(_MANY, dtype, g.grid(dtype, g.pick(1, 4, 12)), low=0.01 if name in ("LOG", "SQRT") else None)
    result = g.pick(g.like(x), g.result(x.shape, dtype))
    return g.add(
        name,
        [x],
        result,
        *(["LeakyRelu"] if name == "LEAKY_RELU" else []),
        **({"alpha": g.rng.uniform(0.01, 1.2)} if name == "LEAKY_RELU" else {}),
    )


@case("RSQRT", REAL)
def reciprocal_root(g, name, dtype):
    grid = g.grid(dtype)
    x = g.input(_MANY, dtype, grid, low=0.01 if dtype == "float32" else grid[1], high=g.pick(None, 100))
    return g.add(name, [x], g.result(x.shape, dtype, g.pick(4, 50)))


@case("LOGISTIC TANH", REAL)
def sigmoid(g, name, dtype):
    grid = g.grid(dtype, g.pick(1, 6, 30))
    grid = g.pick(grid, grid, (2.0**-12, 0), (2.0**-11, 0)) if dtype == "int16" else grid
    unit = {"int8": (1 / 128, 0) if name == "TANH" else (1 / 256, -128), "int16": (2.0**-15, 0)}.get(dtype, (None, 0))
    return g.add(name, [g.input(_MANY, dtype, grid)], g.tensor(_MANY, dtype, unit))


@case("PRELU", REAL)
def parametric_relu(g, name, dtype):
    x, slopes = g.input(g.shape(4), dtype), "int8" if dtype == "int16" else dtype
    alpha = g.constant(g.values((1, 1, x.shape[3]), slopes), slopes, g.grid(slopes, 1))
    return g.add(name, [x, alpha], g.result(x.shape, dtype))


@case("SOFTMAX", f"{REAL} int8_int16")
def softmax(g, name, dtype):
    first, last = dtype.split("_")[0], dtype.split("_")[-1]
    x = g.input((*g.shape(g.integer(0, 2)), g.integer(1, 40)), first, g.grid(first, g.pick(1, 6, 30)))
    grid = {"int8": (1 / 256, -128), "int16": (2.0**-15, 0), "int8_int16": (2.0**-16, -32768)}.get(dtype, (None, 0))
    return g.add(name, [x], g.tensor(x.shape, last, grid), "Softmax", beta=g.pick(1.0, 0.6))


@case("LOG_SOFTMAX L2_NORMALIZATION", "float32 int8")
def normalization(g, name, dtype):
    x = g.input((*g.shape(g.integer(1, 2)), g.integer(1, 40)), dtype, g.grid(dtype, g.pick(1, 6, 30)))
    if name == "LOG_SOFTMAX":
        return g.add(name, [x], g.tensor(x.shape, dtype, (1 / 16, 127) if x.scale else (None, 0)))
    return g.add(name, [x], g.tensor(x.shape, dtype, (1 / 128, 0) if x.scale else (None, 0)), "L2Norm")


@case("QUANTIZE", "float32_int8 float32_int16 int8_int8 int8_int16 int8_int32 int16_int8 int16_int16 int16_int32")
@case("QUANTIZE", "int32_int8 int32_int16 uint8_int8 int8_uint8")
@case("DEQUANTIZE", "int8_float32 int16_float32 uint8_float32")
def conversion(g, name, dtype):
    def grid(dtype):
        scale, zero = g.grid({"uint8": "int8", "int32": "int16"}.get(dtype, dtype))
        return scale, zero + 128 if dtype == "uint8" else zero

    first, last = dtype.split("_")
    return g.add(name, [g.input(_MANY, first, grid(first))], g.tensor(_MANY, last, grid(last)))


@case("CAST", "float32_int32 float32_int16 int8_float32 int16_int32 int32_int8 int32_uint32 uint32_int32 bool_float32")
def cast(g, name, dtype):
    (first, last), shape = dtype.split("_"), g.shape()
    return g.add(name, [g.input(shape, first, (None, 0), low=0 if first == "uint32" else None)], g.tensor(shape, last))


def _parameters(g, x, dtype, shape, axis, depth, per_channel=True, biases=("int64",)):
    """The weights and the bias of a layer whose results stay near the range of its input."""
    channels, reach = shape[axis], 2 / math.sqrt(depth)
    if dtype == "float32":
        weights = g.constant(g.values(shape, dtype, -reach, reach), dtype)
    else:
        scale = (g.rng.uniform(0.1, 2, channels if per_channel else 1) * reach / 127).astype(np.float32)
        weights = g.constant(g.values(shape, "int8", -127), "int8", (scale, 0), axis if per_channel else 0)
    if x.scale is None:
        return weights, g.constant(g.values(channels, "float32", -1, 1), "float32")
    steps = np.rint(g.rng.uniform(-1, 1, channels) / (x.scale * weights.scale))
    return weights, g.constant(steps, "int32" if dtype == "int8" else g.pick(*biases), (x.scale * weights.scale, 0))


def _activations(dtype):
    return "float32" if dtype == "hybrid" else dtype


def _window(g, extents, kernel, dilations=(1, 1)):
    """The options of a window, and the extents of its result."""
    strides, reach = g.shape(2, 3), [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    is_valid = all(r <= n for r, n in zip(reach, extents, strict=True)) and g.pick(0, 1)
    counts = [(n - r) // s + 1 if is_valid else -(-n // s) for n, r, s in zip(extents, reach, strides, strict=True)]
    options = {"padding": int(is_valid), "strideH": strides[0], "strideW": strides[1]}
    return {**options, "fusedActivationFunction": _activation(g)}, counts


@case("CONV_2D DEPTHWISE_CONV_2D", f"{REAL} hybrid")
def convolution(g, name, dtype):
    groups, depth, members = g.pick(1, 1, 2) if dtype != "hybrid" else 1, g.integer(1, 9), g.integer(1, 9)
    if name != "CONV_2D":
        groups, depth, members = g.integer(2, 12), 1, g.pick(1, 1, 2)
    x = g.input((g.pick(1, 2), *g.shape(2, 9), groups * depth), _activations(dtype))
    kernel, dilations, channels = g.shape(2, 3), g.pick((1, 1), (1, 1), g.shape(2, 3)), groups * members
    options, counts = _window(g, x.shape[1:3], kernel, dilations)
    options |= {"dilationHFactor": dilations[0], "dilationWFactor": dilations[1]}
    result, count = g.result((x.shape[0], *counts, channels), x.dtype), math.prod(kernel) * depth
    if name == "CONV_2D":
        operands = _parameters(g, x, dtype, (channels, *kernel, depth), 0, count, g.pick(1, 1, 0), ("int32", "int64"))
        return g.add(name, [x, *operands[: 2 if dtype == "hybrid" else g.pick(2, 2, 1)]], result, "Conv2D", **options)
    operands = _parameters(g, x, dtype, (1, *kernel, channels), 3, count, dtype == "hybrid" or g.pick(1, 1, 0))
    return g.add(name, [x, *operands], result, "DepthwiseConv2D", depthMultiplier=members, **options)


@case("TRANSPOSE_CONV", REAL)
def transposed_convolution(g, name, dtype):
    shape, kernel, depth = (g.pick(1, 2), *g.shape(2, 9), g.integer(1, 6)), g.shape(2, 4), g.integer(1, 6)
    options, counts = _window(g, shape[1:3], kernel)
    x = g.input((shape[0], *counts, depth), dtype)
    weights, bias = _parameters(g, x, dtype, (shape[3], *kernel, depth), 0, depth * 2)
    operands = [g.constant(shape), weights, x, bias][: g.pick(4, 4, 3)]
    return g.add(name, operands, g.result(shape, dtype), "TransposeConv", **options)


@case("FULLY_CONNECTED", f"{REAL} hybrid")
def fully_connected(g, name, dtype):
    depth, units, keeps = g.integer(1, 70), g.integer(1, 40), g.pick(0, 1)
    x = g.input((*g.shape(g.integer(1, 2), 4), depth), _activations(dtype))
    weights, bias = _parameters(g, x, dtype, (units, depth), 0, depth, g.pick(0, 1), ("int32", "int64"))
    result = g.result((*x.shape[:-1], units) if keeps else (math.prod(x.shape[:-1]), units), x.dtype)
    options = {"fusedActivationFunction": _activation(g), "asymmetricQuantizeInputs": g.pick(0, 1)}
    return g.add(name, [x, weights, g.pick(bias, bias, None)], result, "FullyConnected", keepNumDims=keeps, **options)


@case("CONV_2D FULLY_CONNECTED", "int4")
def four_bit_weights(g, name, dtype):
    x, units = g.input((1, 1, 1, g.integer(1, 9)), "int8"), g.integer(1, 9)
    shape = (units, 1, 1, x.shape[3]) if name == "CONV_2D" else (units, x.shape[3])
    weights = g.tensor(shape, "int8", (0.1, 0), g.values(-(-math.prod(shape) // 2), "int8"), element_type="INT4")
    if name == "CONV_2D":
        return g.add(name, [x, weights], g.result((1, 1, 1, units), "int8"), "Conv2D", strideH=1, strideW=1)
    return g.add(name, [x, weights, None], g.result((1, units), "int8"), "FullyConnected")


@case("BATCH_MATMUL", f"{REAL} hybrid")
def batch_matmul(g, name, dtype):
    (rows, depth, columns), swaps, batch = g.shape(3, 9), (g.pick(0, 1), g.pick(0, 1)), g.shape(g.integer(0, 2), 3)
    batch = batch[:1] if dtype == "hybrid" else batch  # LiteRT mixes up the rows' scales with more axes.
    batches = g.pick((batch, batch), (batch, ()), ((), batch), (batch, (1, *batch[1:]) if batch else ()))
    x = g.input((*batches[0], *(rows, depth)[:: 1 - 2 * swaps[0]]), _activations(dtype))
    shape = (*batches[1], *(depth, columns)[:: 1 - 2 * swaps[1]])
    if dtype == "hybrid":
        y = g.constant(g.values(shape, "int8", -127), "int8", (0.01, 0))
    else:
        y = g.input(shape, dtype) if g.pick(0, 1) else g.constant(g.values(shape, dtype), dtype, g.grid(dtype))
    result = g.result((*batch, rows, columns), x.dtype, 30)
    return g.add(name, [x, y], result, "BatchMatMul", adjX=swaps[0], adjY=swaps[1], asymmetricQuantizeInputs=1)


@case("AVERAGE_POOL_2D MAX_POOL_2D", REAL)
@case("L2_POOL_2D", "float32")
def pool(g, name, dtype):
    x = g.input(g.shape(4, 9), dtype)
    kernel = g.pick(g.shape(2, 4), g.shape(2, 4), x.shape[1:3])
    options, counts = _window(g, x.shape[1:3], kernel)
    result = g.like(x, (x.shape[0], *counts, x.shape[3]))
    return g.add(name, [x], result, "Pool2D", filterHeight=kernel[0], filterWidth=kernel[1], **options)


@case("MEAN SUM", REAL)
@case("REDUCE_MAX REDUCE_MIN", "float32 int8")
@case("REDUCE_ALL", "bool")
def reduction(g, name, dtype):
    x, keeps = g.input(g.shape(g.pick(2, 3, 4, 4)), dtype), g.pick(0, 1)
    rank = len(x.shape)
    axes = [1, 2] if rank == 4 and g.pick(0, 1) else g.rng.permutation(rank)[: g.integer(1, rank - 1)] - g.pick(0, rank)
    shape = np.zeros(x.shape).sum(tuple(axes), keepdims=bool(keeps)).shape
    result = g.like(x, shape) if name.startswith("REDUCE") or g.pick(0, 0, 1) else g.result(shape, dtype, g.pick(2, 12))
    return g.add(name, [x, g.constant(axes)], result, "Reducer", keepDims=keeps)


@case("ARG_MAX ARG_MIN", "float32 int8")
def place_of_extreme(g, name, dtype):
    x = g.input(g.shape(g.integer(2, 4)), dtype, low=-3, high=3)
    axis = g.integer(0, len(x.shape) - 1)
    result = g.tensor(x.shape[:axis] + x.shape[axis + 1 :], "int32")
    return g.add(name, [x, g.constant([axis])], result, name.title().replace("_", ""), outputType=2)


@case("RESIZE_BILINEAR", "float32 int8")
@case("RESIZE_NEAREST_NEIGHBOR", REAL)
def resize(g, name, dtype):
    x, size, (corners, centres) = g.input(g.shape(4), dtype), g.shape(2, 13), g.pick((0, 0), (1, 0), (0, 1))
    result, options = g.like(x, (x.shape[0], *size, x.shape[3])), name.title().replace("_", "")
    return g.add(name, [x, g.constant(size)], result, options, alignCorners=corners, halfPixelCenters=centres)


@case("RESHAPE SQUEEZE TRANSPOSE", REAL)
@case("RESHAPE", "int32 int64 bool")
@case("EXPAND_DIMS REVERSE_V2 BROADCAST_TO", REAL)
def rearrangement(g, name, dtype):
    x = g.input(g.shape(g.integer(2, 4), 4), dtype)
    rank = len(x.shape)
    axis, order = g.integer(0, rank - 1), g.rng.permutation(rank)
    if name == "SQUEEZE":
        axes = [p for p, n in enumerate(x.shape) if n == 1][: g.pick(1, rank)]
        return g.add(
            name, [x], g.like(x, np.squeeze(np.zeros(x.shape), tuple(axes)).shape), "Squeeze", squeezeDims=axes
        )
    larger = (2, *(3 if n == 1 else n for n in x.shape))
    operand, shape = {
        "RESHAPE": ([-1, x.shape[0]], (math.prod(x.shape[1:]), x.shape[0])),
        "TRANSPOSE": (order, [x.shape[p] for p in order]),
        "EXPAND_DIMS": (axis, (*x.shape[:axis], 1, *x.shape[axis:])),
        "REVERSE_V2": ([axis, axis + 1][: rank - axis], x.shape),
        "BROADCAST_TO": (larger, larger),
    }[name]
    return g.add(name, [x, g.constant(operand)], g.like(x, shape))


@case("SHAPE", MOVED)
@case("ZEROS_LIKE", "float32 int8 int32 int64")
@case("FILL", "float32 int8 int32")
def from_a_shape(g, name, dtype):
    shape = g.shape()
    x = g.input(() if name == "FILL" else shape, dtype)
    if name == "SHAPE":
        return g.add(name, [x], g.tensor([len(shape)], "int32"), "Shape", outType=2)
    return g.add(name, [g.constant(shape), x] if name == "FILL" else [x], g.like(x, shape))


@case("BROADCAST_ARGS", "int32 int64")
def broadcast_arguments(g, name, dtype):
    shape, *shapes = _broadcast_pair(g)
    return g.add(name, [g.constant(x, dtype) for x in shapes], g.tensor([len(shape)], dtype))


@case("CONCATENATION", f"{MOVED} int64 bool")
@case("PACK", f"{MOVED} int64")
def join(g, name, dtype):
    shape, grid, count = g.shape(g.integer(1, 3)), g.grid(dtype), g.integer(2, 4)
    axis = g.integer(0, len(shape) - 1)
    if name == "PACK":
        result = g.tensor((*shape[:axis], count, *shape[axis:]), dtype, grid)
        return g.add(
            name, [g.input(shape, dtype, grid) for _ in range(count)], result, "Pack", axis=axis, valuesCount=count
        )
    sizes = g.shape(count)
    parts = [g.input((*shape[:axis], size, *shape[axis + 1 :]), dtype, grid) for size in sizes]
    result = g.tensor((*shape[:axis], sum(sizes), *shape[axis + 1 :]), dtype, grid)
    return g.add(name, parts, result, "Concatenation", axis=axis - g.pick(0, len(shape)))


@case("SPLIT SPLIT_V", MOVED)
@case("UNPACK", MOVED)
def split(g, name, dtype):
    shape, count = g.shape(g.integer(2, 4)), g.integer(2, 3)
    axis = g.integer(0, len(shape) - 1)
    sizes = {"SPLIT": [shape[axis]] * count, "SPLIT_V": list(g.shape(count)), "UNPACK": [1] * count}[name]
    x = g.input((*shape[:axis], sum(sizes), *shape[axis + 1 :]), dtype)
    parts = [g.like(x, (*shape[:axis], *([] if name == "UNPACK" else [n]), *shape[axis + 1 :])) for n in sizes]
    if name == "UNPACK":
        return g.add(name, [x], parts, "Unpack", axis=axis, num=count)
    if name == "SPLIT":
        return g.add(name, [g.constant(axis), x], parts, "Split", numSplits=count)
    return g.add(name, [x, g.constant([-1, *sizes[1:]]), g.constant(axis)], parts, "SplitV", numSplits=count)


@case("PAD PADV2", MOVED)
@case("MIRROR_PAD", "float32 int8")
def pad(g, name, dtype):
    x, mode = g.input(g.shape(g.integer(2, 4)), dtype), g.pick(0, 1)
    pads = [[g.integer(0, min(n - 1 + mode, 2)) for _ in "ab"] for n in x.shape]
    result = g.like(x, [n + sum(pair) for n, pair in zip(x.shape, pads, strict=True)])
    if name == "MIRROR_PAD":
        return g.add(name, [x, g.constant(pads)], result, "MirrorPad", mode=mode)
    grid = x.scale, x.zero
    fillers = (
        [] if name == "PAD" else [g.input([1], dtype, grid) if mode else g.constant(g.values(1, dtype), dtype, grid)]
    )
    return g.add(name, [x, g.constant(pads), *fillers], result)


@case("SPACE_TO_DEPTH DEPTH_TO_SPACE", "float32 int8")
def shuffle_pixels(g, name, dtype):
    (batch, height, width, channels), block = g.shape(4, 3), g.integer(1, 3)
    shapes = (batch, height * block, width * block, channels), (batch, height, width, channels * block**2)
    first, last = shapes if name == "SPACE_TO_DEPTH" else shapes[::-1]
    x = g.input(first, dtype)
    return g.add(name, [x], g.like(x, last), name.title().replace("_", ""), blockSize=block)


@case("SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND", "float32 int8")
def shuffle_batches(g, name, dtype):
    count = g.pick(1, 2, 2)
    (batch, channels), blocks, coarse = g.shape(2, 3), g.shape(count, 3), [g.integer(3, 4) for _ in range(count)]
    pads = [[g.integer(0, 1), g.integer(0, 1)] for _ in blocks]
    fine = [n * block - sum(pair) for n, block, pair in zip(coarse, blocks, pads, strict=True)]
    shapes = (batch, *fine, channels), (batch * math.prod(blocks), *coarse, channels)
    first, last = shapes if name == "SPACE_TO_BATCH_ND" else shapes[::-1]
    x = g.input(first, dtype)
    return g.add(name, [x, g.constant(blocks), g.constant(pads)], g.like(x, last))


@case("SLICE", f"{MOVED} bool")
def slice_box(g, name, dtype):
    x = g.input(g.shape(), dtype)
    firsts = [g.integer(0, n - 1) for n in x.shape]
    sizes = [g.integer(1, n - first) for n, first in zip(x.shape, firsts, strict=True)]
    if g.pick(0, 1):
        start = g.input([len(sizes)], "int32", low=0, high=min(np.subtract(x.shape, sizes)))
        return g.add(name, [x, start, g.constant(sizes)], g.like(x, sizes))
    given = [-1 if first + size == n else size for n, first, size in zip(x.shape, firsts, sizes, strict=True)]
    return g.add(name, [x, g.constant(firsts), g.constant(given)], g.like(x, sizes))


@case("STRIDED_SLICE", f"{MOVED} bool")
def strided_slice(g, name, dtype):
    x, entries, index = g.input(g.shape(g.integer(2, 4)), dtype), [], []
    masks = dict.fromkeys(("beginMask", "endMask", "shrinkAxisMask"), 0)
    for axis, n in enumerate(x.shape):
        first, last = sorted(g.integer(0, n - 1) for _ in "ab")
        step, flags = g.pick(1, 1, 2, -1, -2), [g.pick(0, 0, 1), g.pick(0, 0, 1), 0]
        first, last = (first, last + 1) if step > 0 else (last - n, first - 1 - n)
        if axis and step == 1 and g.pick(0, 0, 1):
            last, flags = first + 1, [0, 0, 1]
        entries.append((first, last, step))
        index.append(first if flags[2] else slice(None if flags[0] else first, None if flags[1] else last, step))
        masks = {key: mask | flag << axis for (key, mask), flag in zip(masks.items(), flags, strict=True)}
    result = g.like(x, np.zeros(x.shape)[tuple(index)].shape)
    return g.add(name, [x, *map(g.constant, zip(*entries, strict=True))], result, "StridedSlice", **masks)


@case("GATHER", "float32 int8")
def gather(g, name, dtype):
    x = g.input(g.shape(g.integer(1, 3)), dtype)
    axis = g.integer(0, len(x.shape) - 1)
    shared, own = g.integer(0, axis), g.shape(g.integer(1, 2), 3)
    indices = g.input((*x.shape[:shared], *own), "int32", low=0, high=x.shape[axis] - 1)
    result = g.like(x, (*x.shape[:axis], *own, *x.shape[axis + 1 :]))
    return g.add(name, [x, indices], result, "Gather", axis=axis, batchDims=shared)


@case("GATHER_ND", "float32 int8")
def gather_points(g, name, dtype):
    x, outer = g.input(g.shape(), dtype), g.shape(g.integer(1, 2), 3)
    depth = g.integer(1, len(x.shape))
    indices = g.input((*outer, depth), "int32", low=0, high=min(x.shape[:depth]) - 1)
    return g.add(name, [x, indices], g.like(x, (*outer, *x.shape[depth:])))


@case("EMBEDDING_LOOKUP", "float32 int8 hybrid")
def embedding_lookup(g, name, dtype):
    shape, stored = g.shape(g.integer(2, 3)), "float32" if dtype == "float32" else "int8"
    table = g.constant(g.values(shape, stored), stored, (g.grid(stored)[0], 0))
    indices = g.input(g.shape(1), "int32", low=0, high=shape[0] - 1)
    rows = (*indices.shape, *shape[1:])
    return g.add(name, [indices, table], g.like(table, rows) if dtype == "int8" else g.tensor(rows, "float32"))


@case("DYNAMIC_UPDATE_SLICE", MOVED)
def update_slice(g, name, dtype):
    x = g.input(g.shape(), dtype)
    update = g.input([g.integer(1, n) for n in x.shape], dtype, (x.scale, x.zero))
    return g.add(name, [x, update, g.input([len(x.shape)], "int32", low=-1, high=6)], g.like(x))


@case("SVDF", "float32 int8 int8_int16 hybrid")
def svdf(g, name, dtype):
    (units, memory, depth), rank = g.shape(3, 9), g.integer(1, 2)
    first, kept = _activations(dtype.split("_")[0]), _activations(dtype.split("_")[-1])
    x = g.input((g.pick(1, 2), depth), first)
    features, _ = _parameters(g, x, dtype.split("_")[0], (units * rank, depth), 0, depth, per_channel=False)
    stored = "int8" if dtype == "hybrid" else kept
    times = g.constant(g.values((units * rank, memory), stored), stored, (g.grid(stored, 0.3)[0], 0))
    state = g.tensor(
        (x.shape[0], units * rank * memory), kept, g.grid(kept, 40 if kept == "int16" else 4), variable=True
    )
    bias = (
        g.constant(g.values(units, "int32", -999, 999), grid=(state.scale * times.scale, 0))
        if x.scale
        else g.constant(g.values(units, first), first)
    )
    options = {"rank": rank, "fusedActivationFunction": 1 if x.scale else g.pick(0, 1)}
    return g.add(name, [x, features, times, bias, state], g.result((x.shape[0], units), first), "SVDF", **options)


@case("UNIDIRECTIONAL_SEQUENCE_LSTM", f"{REAL} hybrid")
def lstm(g, name, dtype):
    (size, depth), batch, length, time_major = g.shape(2, 12), g.pick(1, 2), g.pick(1, 3, 4), g.pick(0, 1)
    lead = (length, batch) if time_major else (batch, length)
    x = g.input((*lead, depth), _activations(dtype))
    hidden = g.tensor((batch, size), x.dtype, g.grid(x.dtype, 1), variable=True)
    cell = g.tensor(
        (batch, size), *(("int16", (2.0 ** -g.integer(9, 15), 0)) if x.scale else (x.dtype,)), variable=True
    )
    weights, biases = zip(*(_parameters(g, x, dtype, (size, depth), 0, depth, False) for _ in range(4)), strict=True)
    recurrent = [_parameters(g, hidden, dtype, (size, size), 0, size, False)[0] for _ in range(4)]
    operands = [x, *weights, *recurrent, None, None, None, *biases, None, None, hidden, cell, *[None] * 4]
    options = {"fusedActivationFunction": 4, "cellClip": g.pick(0.0, 1.0, 10.0), "timeMajor": time_major}
    result = g.like(hidden, (*lead, size))
    return g.add(name, operands, result, "UnidirectionalSequenceLSTM", asymmetricQuantizeInputs=g.pick(0, 1), **options)


@case("TFLite_Detection_PostProcess", "float32")
def detect(g, name, dtype):
    """Enough boxes survive, since TFLite Micro leaves the rows past the count unwritten."""
    count, known, most = 60, g.integer(1, 4), g.integer(1, 8)
    anchors = np.hstack([g.rng.random((count, 2)), g.rng.uniform(0.1, 0.3, (count, 2))])
    inputs = [g.input((1, count, 4), dtype), g.input((1, count, known + g.pick(0, 1)), dtype, low=0, high=1)]
    options = {"max_detections": most, "max_classes_per_detection": 1, "num_classes": known}
    options |= {"use_regular_nms": bool(g.pick(0, 1)), "detections_per_class": 9, "nms_iou_threshold": 0.2}
    options |= {"nms_score_threshold": 0.2, "y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 6.0}
    results = [g.tensor(shape, dtype) for shape in ((1, most, 4), (1, most), (1, most), (1,))]
    return g.add(name, [*inputs, g.constant(anchors, dtype)], results, custom=flexbuffers.Dumps(options))


def _handle(g, name):
    return g.add(
        "VAR_HANDLE", [], g.tensor((), "int32", element_type="RESOURCE"), "VarHandle", container="", sharedName=name
    )


def _doubled(g, x):
    return g.add("ADD", [x, x], g.like(x), "Add")


@case("VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE CALL_ONCE", REAL)
def delay(g, name, dtype):
    """The result is the input of the run before, as in a streaming convolution."""
    x = g.input(g.shape(), dtype)
    start = Graph(parent=g)
    first = g.pick(g.values(x.shape, dtype), np.full(x.shape, x.zero))
    start.add("ASSIGN_VARIABLE", [_handle(start, x.name), start.constant(first, dtype, (x.scale, x.zero))], [])
    g.add("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=start.number)
    handle = _handle(g, x.name)
    result = _doubled(g, g.add("READ_VARIABLE", [handle], g.like(x)))
    g.add("ASSIGN_VARIABLE", [handle, x], [])
    return result


@case("IF", REAL)
def branch(g, name, dtype):
    """One side gives what a variable held, and then writes it."""
    x, (then, otherwise) = g.input(g.shape(), dtype), (Graph(parent=g) for _ in "ab")
    start = Graph(parent=g)
    start.add(
        "ASSIGN_VARIABLE",
        [_handle(start, x.name), start.constant(g.values(x.shape, dtype), dtype, (x.scale, x.zero))],
        [],
    )
    g.add("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=start.number)
    given, handle = then.input(x.shape, dtype, (x.scale, x.zero)), _handle(then, x.name)
    then.output(then.add("READ_VARIABLE", [handle], then.like(x))).add("ASSIGN_VARIABLE", [handle, given], [])
    otherwise.output(_doubled(otherwise, otherwise.input(x.shape, dtype, (x.scale, x.zero))))
    return g.add(
        name,
        [g.input([1], "bool"), x],
        g.like(x),
        "If",
        thenSubgraphIndex=then.number,
        elseSubgraphIndex=otherwise.number,
    )


@case("WHILE", REAL)
def loop(g, name, dtype):
    count, x = g.input([1], "int32", low=0, high=3), g.input(g.shape(), dtype, g.grid(dtype), -20, 20)
    test, body = Graph(parent=g), Graph(parent=g)
    (left, _), (before, value) = (
        (part.input([1], "int32"), part.input(x.shape, dtype, (x.scale, x.zero))) for part in (test, body)
    )
    test.output(test.add("GREATER", [left, test.constant([0])], test.tensor([1], "bool")))
    body.output([body.add("ADD", [before, body.constant([-1])], body.like(count), "Add"), _doubled(body, value)])
    return g.add(
        name,
        [count, x],
        [g.like(count), g.like(x)],
        "While",
        condSubgraphIndex=test.number,
        bodySubgraphIndex=body.number,
    )
