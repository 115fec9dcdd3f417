"""Builds the packed form of a matrix of quantized weights, from a model's file or from the compiler's own rounding."""

from __future__ import annotations

import math

import numpy as np

from tilewright.core.dtypes import Array
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value
from tilewright.graph.ops.packed import NIBBLES, Unpack, pack_nibbles

LEAST_BLOCK = 4
"""With shorter blocks, the scales would take about as much room as float32 weights."""


def is_exact_in(values: Array, dtype: type[np.generic]) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.array_equal(values.astype(dtype), values))


def packed_matrix(b: Builder, q: Array, scale: Array, zero: Array | None, block: int, name: str) -> Value:
    """`(q - zero) * scale` in float32. `q` is `[rows, columns]` of int8 or uint8, with rows in blocks of `block`.

    The scale and the zero point have a row for each block. Weights that span at most 16 values take four bits.
    """
    rows, least, most = len(q), int(q.min(initial=0)), int(q.max(initial=0))
    if (whole := math.gcd(rows, block)) < min(block, rows):
        # The last block is short, so all are cut to a length that divides both.
        places = np.arange(0, rows, whole) // block
        scale, zero = scale[places], None if zero is None else zero[places]
    block = rows if block >= rows else whole
    zero = np.zeros(scale.shape, np.float32) if zero is None else zero.astype(np.float32)
    if block < LEAST_BLOCK:
        floats = (q.astype(np.float32) - zero.repeat(block, 0)) * scale.astype(np.float32).repeat(block, 0)
        return b.constant(floats, name=name)
    if most - least < 16 and block % NIBBLES == 0:
        stored, zero = pack_nibbles(q - q.dtype.type(least)), zero - least
    elif q.dtype == np.uint8:
        stored, zero = (q ^ np.uint8(128)).view(np.int8), zero - 128
    else:
        stored = q
    arrays = {name: stored, f"{name}_scale": scale.astype(np.float16 if is_exact_in(scale, np.float16) else np.float32)}
    if zero.any():
        arrays[f"{name}_zero"] = zero.astype(np.int8) if is_exact_in(zero, np.int8) else zero
    return b.add(Unpack(block), *(b.constant(np.ascontiguousarray(x), name=key) for key, x in arrays.items()))
