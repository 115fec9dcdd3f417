"""Dot products of the bytes or nibbles that 32-bit words hold, for `byte_products.h`."""

from __future__ import annotations

from typing import Any

import numpy as np


def _bytes_of(words: Any) -> Any:
    return np.asarray(words, np.int32)[..., None] << np.array([24, 16, 8, 0], np.int32) >> 24


def dot_bytes(total: Any, weights: Any, inputs: Any) -> Any:
    """Adds four products of signed bytes. No input is -128."""
    return total + (_bytes_of(weights) * _bytes_of(inputs)).sum(-1, np.int32)


def dot_nibbles(total: Any, weights: Any, low_inputs: Any, high_inputs: Any) -> Any:
    """Adds eight products of a nibble and a signed byte: the low nibble of each byte of `weights`, then the high."""
    mask = np.int32(0x0F0F0F0F)
    return dot_bytes(dot_bytes(total, weights & mask, low_inputs), weights >> 4 & mask, high_inputs)
