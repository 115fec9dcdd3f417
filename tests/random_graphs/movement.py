"""Steps that only move elements."""

import math

import numpy as np

from tests.random_graphs.case import require


def transpose(draw, x):
    require(x.rank >= 2)
    usual = x.rank == 4 and draw.chance(0.5)
    return draw.add(
        "Transpose",
        x,
        perm=draw.choice([[0, 2, 3, 1], [0, 3, 1, 2], [0, 2, 1, 3]]) if usual else draw.sample(range(x.rank), x.rank),
    )


def reshape(draw, x):
    shape, axis = list(x.shape), draw.randint(0, x.rank)
    match draw.randrange(6):
        case 0:
            return draw.add("Flatten", x, axis=axis) if x.rank else x
        case 1:
            return draw.add("Unsqueeze", x, draw.constant([axis]))
        case 2 if 1 in shape:
            return draw.add("Squeeze", x, draw.constant([shape.index(1)]))
        case 3 if axis + 1 < x.rank:
            shape[axis : axis + 2] = [-1]
        case 4 if axis < x.rank:
            shape[axis : axis + 1] = [_divisor(draw, shape[axis]), -1]
        case _:
            shape = []
            for _ in range(draw.randint(0, 3)):
                shape.append(_divisor(draw, x.array.size // math.prod(shape)))
            shape.append(-1)
    return draw.add("Reshape", x, draw.constant(shape))


def _divisor(draw, number):
    return draw.choice([n for n in range(1, min(number, 200) + 1) if number % n == 0])


def slicing(draw, x):
    require(x.rank >= 1)
    axes = draw.sample(range(x.rank), draw.randint(1, min(x.rank, 2)))
    bounds = []
    for axis in axes:
        first, last = sorted(draw.randrange(x.shape[axis]) for _ in range(2))
        step = draw.choice([1, 1, 1, 2, 3, -1, -2])
        bounds.append((first, last + 1, axis, step) if step > 0 else (last, first - 1 - x.shape[axis], axis, step))
    return draw.add("Slice", x, *map(draw.constant, zip(*bounds, strict=True)))


def concatenation(draw, x):
    require(x.rank >= 1)
    axis = 1 if x.rank == 4 and draw.chance(0.6) else draw.randrange(x.rank)

    def fits(y):
        return (y.dtype, y.rank, y.shape[:axis], y.shape[axis + 1 :]) == (
            x.dtype,
            x.rank,
            x.shape[:axis],
            x.shape[axis + 1 :],
        )

    def part():
        shape = (*x.shape[:axis], draw.choice([1, 3, 8, 16]), *x.shape[axis + 1 :])
        return draw.choice([draw.input, draw.weights])(shape, x.dtype) if draw.chance(0.4) else draw.earlier(fits) or x

    parts = [x, *(part() for _ in range(draw.randint(1, 2)))]
    return draw.add("Concat", *draw.sample(parts, len(parts)), axis=axis)


def split(draw, x):
    require(x.rank >= 1 and x.shape[axis := draw.axis(x)] > 1)
    first = draw.choice([x.shape[axis] // 2, draw.randrange(1, x.shape[axis])])
    return draw.choice(draw.add("Split", x, draw.constant([first, x.shape[axis] - first]), results=2, axis=axis))


def padding(draw, x):
    require(x.rank >= 1 and x.dtype.kind != "b")
    mode, skipped = (
        draw.choice(["constant", "constant", "edge", "reflect"]),
        2 if x.rank > 2 and draw.chance(0.7) else 0,
    )
    pads = [draw.randrange(min(n, 3)) if axis >= skipped else 0 for _ in range(2) for axis, n in enumerate(x.shape)]
    fill = [draw.constant(draw.choice([0, 3]), x.dtype)] * (mode == "constant")
    return draw.add("Pad", x, draw.constant(pads), *fill, mode=mode)


def gather(draw, x):
    require(x.rank >= 1)
    axis = draw.axis(x)
    shape = draw.choice([(), (draw.randint(1, 9),), (2, 3)])
    indices = np.reshape([draw.randrange(-x.shape[axis], x.shape[axis]) for _ in range(math.prod(shape))], shape)
    chosen = draw.case.tensor(indices.astype(draw.choice([np.int32, np.int64])), is_constant=draw.chance(0.5))
    return draw.add("Gather", x, chosen, axis=axis)


def repetition(draw, x):
    require(x.rank >= 1)
    if draw.chance(0.5):
        return draw.add("Tile", x, draw.constant([draw.choice([1, 1, 2, 3]) for _ in x.shape]))
    return draw.add(
        "Expand", x, draw.constant([draw.randint(1, 5) if n == 1 else 1 for n in (1, *x.shape)][draw.randrange(2) :])
    )


def resampling(draw, x):
    require(x.rank == 4 and x.dtype == np.float32)
    if x.shape[1] % 4 == 0 and draw.chance(0.4):
        return draw.add("DepthToSpace", x, blocksize=2, mode=draw.choice(["DCR", "CRD"]))
    if x.shape[2] % 2 == x.shape[3] % 2 == 0 and draw.chance(0.4):
        return draw.add("SpaceToDepth", x, blocksize=2)
    require(x.array.size < 1500)
    scales = draw.constant([1, 1, draw.choice([1, 2, 2, 3]), 2], np.float32)
    origin = draw.choice(["half_pixel", "asymmetric"])
    mode = draw.choice([{"mode": "linear"}, {"mode": "nearest", "nearest_mode": "floor"}])
    return draw.add("Resize", x, None, scales, coordinate_transformation_mode=origin, **mode)
