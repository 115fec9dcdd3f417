"""How large and how deeply nested a model may be, and a builder that holds the importer to it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tilewright.core.affine import Affine
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import format_shape
from tilewright.core.intervals import Interval
from tilewright.core.names import Namer, identifier
from tilewright.core.sizes import Dimension, bound, surely
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Node, Operation, Value, checked_at_run_time, expect
from tilewright.graph.ops.control import Control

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


@dataclass(slots=True)
class SizeNames:
    """The user's ranges and typical values, by name, and the run-time dimensions that have been made so far."""

    ranges: Mapping[str, Interval] = field(default_factory=dict)
    typical: Mapping[str, int] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    namer: Namer = field(default_factory=Namer)

    def new(self, name: str, low: int, high: int, measured: bool = False, usual: int | None = None) -> Dimension:
        self.used.add(name)
        usual = self.typical.get(name, usual)
        if usual is not None and not low <= usual <= high:
            what = f"the typical size {usual} of {name!r} is outside its range of {low} to {high}"
            raise TilewrightError(what, remedy="Choose one within the range.", docs="docs/sizes.md#the-typical-size")
        return Dimension(self.namer(identifier(name, "size") if measured else name), low, high, usual, measured)


class BoundedBuilder(Builder):
    """Refuses a result that is too large before any memory is spent on it, and remembers what made each value."""

    def __init__(self, names: SizeNames | None = None) -> None:
        super().__init__()
        self.producers: dict[Value, Node] = {}
        self.names = names or SizeNames()
        self.measured: Mapping[Affine, int] = {}
        """The size that each number has been measured as. A nested builder adds to a copy."""
        self.iterations: tuple[Value, ...] = ()
        """The counter of each loop whose body this builds."""
        self.draws: Counter[str] = Counter()
        """How often the node with each output has drawn random numbers."""

    def add_many(self, op: Operation, *inputs: Value) -> tuple[Value, ...]:
        with checked_at_run_time(self.require):
            types = op.infer(*(value.type for value in inputs))
            for result in types:
                check_size(result.shape)
                for extent in result.shape:
                    expect(extent >= 0, "an extent of its result is negative")
        if isinstance(op, Control):
            # A loop over constants may never end, so it is not run at compile time.
            results = tuple(Value(self.name, result) for result in types)
            self.nodes.append(Node(op, inputs, results, self.origin))
        else:
            results = self.add_typed(op, inputs, types)
        if self.nodes and results == self.nodes[-1].outputs:
            self.producers.update(dict.fromkeys(results, self.nodes[-1]))
        return results
