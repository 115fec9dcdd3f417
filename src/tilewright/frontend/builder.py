"""The builder that the importers of models use."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tilewright.core.affine import Affine
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import DType, Shape
from tilewright.core.intervals import Interval
from tilewright.core.names import Namer, identifier
from tilewright.core.scalar import Expr
from tilewright.core.sizes import Dimension, Size, possibly, same, smaller
from tilewright.frontend.limits import check_size, check_table
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Node, Operation, Value, checked_at_run_time, expect
from tilewright.graph.ops.control import Control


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

    def positions(self, extent: int, axis: int = 0, rank: int = 1, dtype: DType = DType.I64) -> Value:
        check_table(extent)
        return super().positions(extent, axis, rank, dtype)

    def map(self, function: Callable[..., Expr], *inputs: Value) -> Value:
        return super().map(function, *(stretched(self, x, [other.shape for other in inputs]) for x in inputs))

    def contract(self, equation: str, left: Value, right: Value, accumulator: DType | None = None) -> Value:
        first, second, result = equation.replace("->", ",").split(",")

        def fitted(x: Value, labels: str, other: Value, other_labels: str) -> Value:
            extents = dict(zip(other_labels, other.shape, strict=True))
            return stretched(self, x, [tuple(extents.get(label, 1) if label in result else 1 for label in labels)])

        operands = fitted(left, first, right, second), fitted(right, second, left, first)
        return super().contract(equation, *operands, accumulator)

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


def stretched(b: Builder, x: Value, shapes: Sequence[Shape]) -> Value:
    """Broadcasts each run-time extent of `x` that may be 1 against an extent in `shapes` that cannot be.

    Core operations broadcast only a fixed extent of 1. Here `x[n]` against `[4]` becomes `x[min(i, n - 1)]`.
    """
    for axis in range(-x.rank, 0):
        own, others = x.shape[axis], (shape[axis] for shape in shapes if len(shape) >= -axis)
        if (extent := next((other for other in others if _may_stretch(own, other)), None)) is not None:
            with checked_at_run_time(b.require):
                fits = same(smaller(abs(own - 1), abs(own - extent)), 0)
                expect(fits, f"the extents {own} and {extent} do not broadcast")
            x = b.take(x, b.apply("min", b.positions(extent), b.constant(own - 1, DType.I64)), axis % x.rank)
    return x


def _may_stretch(own: int, other: int) -> bool:
    if not isinstance(own, Size) or not possibly(same(own, 1)) or possibly(same(other, 1)):
        return False
    # Computed sizes that meet are meant to be equal, as are a decoder's `past + new` and `total`. A gather would only
    # slow such a model, and hide from later passes that one size limits the other.
    return not isinstance(other, Size) or all(isinstance(x.affine.variable, Dimension) for x in (own, other))
