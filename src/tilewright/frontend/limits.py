"""How large and how deeply nested a model may be."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import format_shape
from tilewright.core.sizes import bound, surely

MAX_FILE_BYTES = 2**31 - 1
"""Protocol Buffers' own limit. Larger models keep their weights in external files."""
MAX_ELEMENTS = 2**31 - 1
MAX_RANK = 16
MAX_NODES = 500_000
"""Counted with functions expanded and loops unrolled."""
MAX_NESTING = 30
MAX_UNROLLED = 1024
MAX_ALL_UNROLLED = 8192
"""The iterations of all loops together, since loops inside each other multiply."""
MAX_SEQUENCE = 50_000
MAX_TABLE = 2**26
"""Entries in a table that the importer computes, such as a Fourier basis or the coordinates of a resized axis."""

DOCS = "docs/models.md#limits"


class ExhaustedError(Exception):
    """A limit on the whole model was passed. This ends the import, which would otherwise look for more problems."""

    def __init__(self, what: str, limit: int, unit: str) -> None:
        self.problems = over_limit(what, limit, unit).problems


def over_limit(what: str, limit: int, unit: str, remedy: str = "") -> TilewrightError:
    return TilewrightError(f"{what} is over the limit of {limit:,} {unit}", remedy=remedy, docs=DOCS)


def check_size(shape: Sequence[int]) -> None:
    # Extents of zero count as one, since loops and strides are still made from the others.
    if math.prod(max(bound(extent), 1) for extent in shape) > MAX_ELEMENTS:
        what = f"a tensor of shape {format_shape(tuple(shape))}"
        raise over_limit(what, MAX_ELEMENTS, "elements", "Use smaller shapes.")


def check_shape(shape: Sequence[int]) -> None:
    if len(shape) > MAX_RANK:
        raise over_limit(f"a tensor with {len(shape)} axes", MAX_RANK, "axes")
    if any(surely(extent < 0) for extent in shape):
        raise TilewrightError(f"the shape {list(shape)} has a negative extent", docs="docs/models.md#invalid-nodes")
    check_size(shape)


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise over_limit(f"a model of {count:,} nodes", MAX_NODES, "nodes", "Compile it in parts.")


def check_table(entries: int) -> None:
    if bound(entries) > MAX_TABLE:
        raise over_limit(f"a table of {bound(entries):,} entries", MAX_TABLE, "entries", "Use smaller shapes.")
