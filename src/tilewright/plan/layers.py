"""A planned model: layers in the order in which they run, over named storage."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilewright.core.dtypes import Array
from tilewright.core.sizes import Condition, sizes_in
from tilewright.graph.nodes import Node
from tilewright.kernel.kernel import KernelStage
from tilewright.tree import nodes as tree
from tilewright.tree.nodes import Buffer


@dataclass(frozen=True, slots=True, eq=False)
class View:
    """A tensor in memory. Reshapes and transposes of it are other views of the same storage."""

    buffer: Buffer
    storage: str
    constant: Array | None = None
    tensor: str = ""
    """The user's name for it."""


@dataclass(frozen=True, slots=True, eq=False)
class Layer:
    """What one call computes: either stages, which are scheduled, or a procedure, which runs as written."""

    stages: tuple[KernelStage, ...]
    views: Mapping[str, View]
    """Everything that it reads or writes, by buffer name."""
    outputs: tuple[str, ...]
    """The buffers that it writes and that others may read."""
    nodes: tuple[Node, ...] = ()
    procedure: tree.Node | None = None
    group: Node | None = None
    """The composite operation that it is a part of."""
    roles: Mapping[str, str] = field(default_factory=dict)
    """What to call a buffer in the generated function."""
    low_memory: int = 0
    """How hard to save working memory: see `Kernel`."""

    names: tuple[str, ...] = ()
    """What a schedule calls it. A layer that joins several has all their names, and its function has the first."""
    pooled: bool = False
    """Whether its result only reaches the outputs through a pool over the whole image: see `plan/pooling.py`."""

    @property
    def has_sizes(self) -> bool:
        """Whether it depends on a run-time size."""
        return any(sizes_in((*(x.buffer.shape for x in self.views.values()), *(node.op for node in self.nodes))))

    def read_storage(self) -> set[str]:
        if self.procedure is not None:
            return {view.storage for name, view in self.views.items() if name not in self.outputs}
        return {self.views[load.buffer].storage for stage in self.stages for load in stage.loads()}


@dataclass(frozen=True, slots=True, eq=False)
class Conditional:
    flag: View | Condition
    then: tuple[Item, ...]
    otherwise: tuple[Item, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Repetition:
    """Runs `body` while `flag` holds, at most `bound` times."""

    flag: View
    bound: int | None
    body: tuple[Item, ...]


@dataclass(frozen=True, slots=True, eq=False)
class SizeStep:
    """Checks the run-time sizes, or reads one from `source`."""

    node: Node
    source: View | None = None


Item = Layer | Conditional | Repetition | SizeStep


@dataclass(frozen=True, slots=True)
class Plan:
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    items: tuple[Item, ...]
    state: tuple[View, ...] = ()
    """The tensors that last from one run to the next."""

    @property
    def callers(self) -> tuple[View, ...]:
        """Those in memory that the caller owns."""
        return self.inputs + self.outputs + self.state


def all_layers(items: Sequence[Item]) -> Iterator[Layer]:
    for item in items:
        if isinstance(item, Layer):
            yield item
        elif not isinstance(item, SizeStep):
            yield from all_layers(item.body if isinstance(item, Repetition) else item.then + item.otherwise)


def storage_used(item: Item) -> set[str]:
    if isinstance(item, Layer):
        return {view.storage for view in item.views.values()}
    if isinstance(item, SizeStep):
        return {item.source.storage} if item.source else set()
    inner = item.body if isinstance(item, Repetition) else item.then + item.otherwise
    return set([item.flag.storage] if isinstance(item.flag, View) else []).union(*map(storage_used, inner))


def map_blocks(items: Sequence[Item], change: Callable[[tuple[Item, ...]], tuple[Item, ...]]) -> tuple[Item, ...]:
    """Applies `change` to this sequence of items and to every nested one, innermost first."""

    def inside(item: Item) -> Item:
        match item:
            case Conditional():
                return replace(item, then=map_blocks(item.then, change), otherwise=map_blocks(item.otherwise, change))
            case Repetition():
                return replace(item, body=map_blocks(item.body, change))
        return item

    return change(tuple(map(inside, items)))


def map_layers(plan: Plan, change: Callable[[Layer], Layer]) -> Plan:
    def in_block(items: tuple[Item, ...]) -> tuple[Item, ...]:
        return tuple(change(item) if isinstance(item, Layer) else item for item in items)

    return replace(plan, items=map_blocks(plan.items, in_block))


def constant_bytes(plan: Plan) -> int:
    views = {view.storage: view for layer in all_layers(plan.items) for view in layer.views.values()}
    return sum(view.buffer.bytes for view in views.values() if view.constant is not None)
