"""The nodes of the tree: scopes hold buffers, tiles hold loops, and operations are the leaves."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from tilewright.core.affine import Affine, Symbol, affine
from tilewright.core.density import Density
from tilewright.core.diagnostics import Origins
from tilewright.core.dtypes import Array, DType, Shape
from tilewright.core.intervals import Interval
from tilewright.core.scalar import Expr, Load, apply
from tilewright.core.sizes import Dimension, dimensions_of, largest_shape
from tilewright.tree.layout import Layout, axis

REGISTERS = "registers"
"""The level of small local buffers, which are printed as C++ variables. The empty level is main memory."""

CORES = "cores"
LANES = "lanes"
BLOCKS, WARPS, THREADS = "blocks", "warps", "threads"
CONCURRENT = (CORES, BLOCKS, WARPS, THREADS)
"""The bindings whose iterations cannot add into one element."""
SHARED, PRIVATE = "shared memory", "private registers"
"""The levels of a block's buffers once a kernel for a GPU is lowered. A private one's first axis is the thread."""

COPY = "copy"
"""The instruction of a tile that only moves elements, and is to be run by the copy engine."""

FloatMode = Literal["exact", "fused", "fast", "fastest"]
"""What may change a float result. `exact` allows nothing, `fused` fuses multiply-adds, and `fast` also reorders and
rewrites sums. `fastest` also lets the rounding of an output depend on inputs near those that its formula reads."""


def may_reorder(mode: FloatMode) -> bool:
    return mode in ("fast", "fastest")


@dataclass(frozen=True, slots=True)
class Buffer:
    """An array. Statements refer to it by name, with subscripts over `shape` whatever the layout."""

    name: str
    dtype: DType
    shape: Shape
    """In a kernel an extent may be a run-time size. In a function it is that size's bound."""
    layout: Layout | None = None
    """None is row-major."""
    level: str = ""
    copies: int = 1
    """2 for a double buffer."""
    offset: int | None = None
    """Its place in the memory of its level, in bytes, once it has been allocated."""
    constant: bool = False
    """Whether it is a parameter that is known at compile time, which a schedule may store in any layout."""
    precision: Literal["operand", "sum", "wide"] = "operand"
    """What an accelerator's `word_bits` and `sum_bits` make of its elements: see `cost.timing.word_bytes`."""
    density: Density | None = None
    """The share of its elements that are not zero, for hardware that exploits zeros. None is all of them."""

    @property
    def stored(self) -> Layout:
        return self.layout or Layout.ordered(self.shape)

    @property
    def order(self) -> list[int]:
        """Its axes as they are stored, outermost first. A blocked axis counts where its last part is."""
        parts = [int(name[1:]) for index in self.stored.indices for name in sorted(index.variables)]
        return list(dict.fromkeys(reversed([*range(len(self.shape)), *parts])))[::-1]

    @property
    def is_blocked(self) -> bool:
        return len(self.stored.shape) > len(self.shape)

    @property
    def bytes(self) -> int:
        return (
            math.prod(self.layout.shape if self.layout else largest_shape(self.shape)) * self.dtype.size * self.copies
        )

    @property
    def is_on_heap(self) -> bool:
        """Whether its shape depends on data, so that its memory cannot be set aside before the run."""
        return any(size.measured for size in dimensions_of(map(affine, self.shape)))

    def stacked(self, count: int) -> Buffer:
        """Gives `count` of these along a new first axis, each in this layout."""
        shifted = {f"d{position}": axis(position + 1) for position in range(len(self.shape))}
        indices = (axis(0), *(index.substitute(shifted) for index in self.stored.indices))
        return replace(self, shape=(count, *self.shape), layout=Layout(indices, (count, *self.stored.shape)))

    def at(self, *indices: Affine | Expr | int) -> Load:
        return Load(self.name, tuple(i if isinstance(i, Expr) else affine(i) for i in indices), self.dtype)


@dataclass(frozen=True, slots=True)
class Loop:
    """`for name in range(start, stop, step)`."""

    name: str
    start: Affine
    stop: Affine
    step: int = 1
    binding: str = ""
    """Empty for a temporal loop. A spatial one is bound to `CORES`, to `LANES`, or to an axis of the target's array."""
    unroll: bool = False

    @staticmethod
    def over(name: str, stop: Affine | int, binding: str = "") -> Loop:
        return Loop(name, affine(0), affine(stop), binding=binding)

    @property
    def extent(self) -> int | None:
        """The number of iterations, if that is constant."""
        if self.stop.terms != self.start.terms:
            return None
        return len(range(self.start.offset, self.stop.offset, self.step))


@dataclass(frozen=True, slots=True)
class Tile:
    """Loops at one memory level, outermost first."""

    loops: tuple[Loop, ...]
    body: Node
    level: str = ""
    instruction: str = ""
    """If set, the printer calls this micro-kernel for the whole subtree. Analyses still read the loops."""
    note: str = ""
    """Printed as a comment."""
    bypass: tuple[str, ...] = ()
    """Buffers that this tile's level does not hold."""
    multicast: bool = True
    """Whether instances that need the same tile share one read of it."""


@dataclass(frozen=True, slots=True)
class Scope:
    """Children, with the buffers that live while they run. A buffer's contents are undefined on entry."""

    children: tuple[Node, ...]
    buffers: tuple[Buffer, ...] = ()
    guard: Expr | None = None
    """The children run only if this holds."""
    timing: Literal["sequence", "parallel", "pipeline"] = "sequence"
    """How the hardware overlaps the children. Running them in order always gives the right result."""
    storage: Literal["handed", "shared"] = "shared"
    """Whether the children use the level's memory in turn, or all hold their tiles together."""
    level: str = ""
    note: str = ""
    synchronized: bool = True
    """Whether parallel or pipelined children wait for each other after every iteration."""


@dataclass(frozen=True, slots=True)
class DataIndex:
    """A variable of affine expressions whose value comes from data. The value is known to be in the name's range."""

    name: Dimension
    value: Expr


@dataclass(frozen=True, slots=True)
class Block:
    """Control that depends on data. A schedule moves a block as a whole, and orders the nests inside it separately.

    `while c: s` is a block that repeats, and that starts by leaving unless `c` holds. `break` leaves a block around its
    loop, and `continue` one around the loop's body.
    """

    body: Node
    label: str = ""
    """What a `Leave` calls it."""
    repeats: bool = False
    """Whether the body runs again and again, until it is left."""
    indices: tuple[DataIndex, ...] = ()
    """They are computed in order, before the body."""


@dataclass(frozen=True, slots=True)
class Leave:
    """Goes on after the enclosing block that has this label."""

    label: str


@dataclass(frozen=True, slots=True)
class Assign:
    """`target = value`, or `target = combiner(target, value)` for a step of a reduction."""

    target: Load
    value: Expr
    combiner: str = ""
    """A scalar function that is associative and commutative, up to float rounding."""
    label: str = ""
    """Names the statement in schedules and messages."""
    instance: tuple[Affine, ...] = ()
    """The iteration of the original nest that this executes, in terms of the present loops."""
    float_mode: FloatMode = "fast"
    origin: Origins = field(default=(), compare=False)
    injective: bool = False
    """Whether no two executions write one element, by construction. Reshaping the loops keeps that true."""

    @property
    def result(self) -> Expr:
        """What is stored: the value, combined with the target if this is a step of a reduction."""
        return apply(self.combiner, self.target, self.value) if self.combiner else self.value


@dataclass(frozen=True, slots=True)
class Call:
    """Runs another function of the program. Each parameter sees its argument's bytes with its own shape and layout."""

    function: str
    arguments: tuple[str, ...]
    origin: Origins = field(default=(), compare=False)


@dataclass(frozen=True, slots=True)
class Routine:
    """Outside C++: a data-dependent algorithm from the compute library, or a user's operator."""

    symbol: str
    """What is called, with any template arguments."""
    header: str = ""
    """A header of the compute library that declares it."""
    source: str = ""
    """Or C++ text that defines it."""
    reference: object = field(default=None, compare=False)
    """For the interpreter: a callable that takes the arguments as flat arrays and numbers, and fills the outputs."""
    instructions: int = 0
    """Roughly how many a call takes. With 0, the cost model assumes a few for each element of its operands."""
    takes_context: bool = False
    """Whether its last argument is the run's `tw_context`."""


@dataclass(frozen=True, slots=True)
class Extern:
    """Calls `routine(&reads..., &writes..., scalars...)`, which may touch any part of those row-major buffers."""

    routine: Routine
    reads: tuple[Load, ...]
    writes: tuple[Load, ...]
    scalars: tuple[Expr, ...] = ()
    origin: Origins = field(default=(), compare=False)


@dataclass(frozen=True, slots=True)
class Require:
    """Ends the run with an error status unless `condition` holds."""

    condition: Expr
    message: str
    origin: Origins = field(default=(), compare=False)


@dataclass(frozen=True, slots=True)
class SetSize:
    """In the entry: gives a size that depends on data its value, which is known to be in its range.

    Run-time sizes are not passed like buffers: any function may name one, in any affine expression.
    """

    size: Symbol
    value: Expr


@dataclass(frozen=True, slots=True)
class Prefetch:
    """A hint that what is stored `ahead` elements after `element` will be read soon. It may be out of bounds."""

    element: Load
    ahead: Affine = field(default_factory=Affine)


@dataclass(frozen=True, slots=True)
class Stride:
    """`count` repetitions of what is inside it in a copy, each that many stored elements on from the last."""

    count: Affine
    target: int
    source: int


@dataclass(frozen=True, slots=True)
class StartCopy:
    """Starts to copy runs of `run` stored elements, the first of them from `source` on to `target` on.

    Until the next wait on its channel, what it writes must not be touched, nor what it reads be written.
    """

    target: Load
    source: Load
    run: Affine
    strides: tuple[Stride, ...] = ()
    """Rows, and then planes. Every count is positive."""
    channel: int = 0


@dataclass(frozen=True, slots=True)
class WaitForCopies:
    """Waits for all copies that were started on `channel`, of which there may be none."""

    channel: int = 0


@dataclass(frozen=True, slots=True)
class Barrier:
    """The threads of a GPU's block wait here for each other. Lowering derives it, and no step writes one."""


COPY_CHANNELS = 8
COPY_STRIDES = 2

Op = Assign | Call | Extern | Leave | Require | SetSize | Prefetch | StartCopy | WaitForCopies | Barrier
Node = Scope | Tile | Block | Op


@dataclass(frozen=True, slots=True)
class Function:
    """No parameter that the body writes overlaps another."""

    name: str
    parameters: tuple[Buffer, ...]
    body: Node
    symbols: tuple[tuple[str, Interval], ...] = ()
    """Integer parameters without axes that bounds and subscripts use by name, each with the range it stays in."""
    note: str = field(default="", compare=False)
    origin: Origins = field(default=(), compare=False)
    scratch: int = 0
    """How many parameters, at the end, are only working memory."""


@dataclass(frozen=True, slots=True)
class Program:
    """`entry` has the inputs, the outputs and the constants as its parameters, and calls `functions`."""

    entry: Function
    functions: tuple[Function, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, Array]
    """The values of the constant parameters, in their stored layouts."""
    state: tuple[str, ...] = field(default=(), kw_only=True)
    """The parameters that it updates, and that keep their contents between runs."""
    alignment: int = field(default=128, kw_only=True)
    """The most that a constant is aligned to."""
    shared_roles: frozenset[str] = field(default=frozenset(), kw_only=True)
    """If programs for other targets have the same constants: the names of all their functions' parameters."""


def nest(loops: Iterable[Loop], body: Node) -> Node:
    """`body` inside `loops`, of which there may be none."""
    ordered = tuple(loops)
    return Tile(ordered, body) if ordered else body


def sequence(*children: Node) -> Node:
    return children[0] if len(children) == 1 else Scope(children)
