"""The memory that Python lends to a model that takes its weights at run time."""

from __future__ import annotations

import mmap
from pathlib import Path

import numpy as np

from tilewright.codegen.weights import DIGEST_BYTES, WEIGHTS_DOCS, WeightsFile
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array
from tilewright.toolchain.native import aligned_bytes

_HUGE_PAGE = 2 << 20


def packed_weights(weights: WeightsFile) -> Array:
    memory, end = aligned_bytes(len(weights), _HUGE_PAGE), 0
    for piece in weights.pieces():
        memory[end : (end := end + len(piece))] = np.frombuffer(piece, np.uint8)
    return memory


def mapped_weights(weights: WeightsFile, path: Path) -> Array:
    """The file at `path`, which must be a copy of `weights`."""

    def refusal(what: str, remedy: str) -> TilewrightError:
        return TilewrightError(what, path, remedy, WEIGHTS_DOCS)

    again = "Use the file that was saved with this model and these options, or save the model again."
    try:
        if not path.is_file():
            raise refusal("there is no such file", "Name the file that ends in _weights.bin.")
        if (size := path.stat().st_size) != len(weights):
            cause = "is cut short, or belongs" if size < len(weights) else "belongs"
            raise refusal(
                f"the weights file {cause} to another build: it has {size:,} bytes, not {len(weights):,}", again
            )
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    except OSError as error:
        raise refusal(f"the weights file cannot be read: {error.strerror}", "Check its permissions.") from None
    if memory[-DIGEST_BYTES:] != weights.stamp:
        raise refusal("the weights file belongs to another build", again)
    return np.frombuffer(memory, np.uint8)
