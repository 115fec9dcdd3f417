"""Turns a graph into layers, deciding which tensors are stored and which are computed where they are used.

    %a = Conv(%x, @w);  %b = Elementwise<max(x0 + x1, 0)>(%a, @bias);  %c = Reshape(%b)

is one layer that stores `b`, and `c` is a view of it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tilewright.core.scalar import Const, Expr, Load
from tilewright.core.sizes import bound, is_fixed
from tilewright.graph.nodes import Formulaic, Graph, Node, Operation, Procedural, Value
from tilewright.graph.ops.control import Branch, Repeat
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.index_maps import Concat, Reshape, Slice, Transpose
from tilewright.graph.ops.reductions import Contract
from tilewright.graph.ops.sizes import Expect, Measure
from tilewright.graph.ops.windows import Conv, Pool
from tilewright.kernel.kernel import KernelStage
from tilewright.kernel.rows import append_row, is_dense
from tilewright.plan import addressing, layouts
from tilewright.plan.expansion import expand_in_groups
from tilewright.plan.inlining import attach_epilogue, can_inline, inline, is_index_map
from tilewright.plan.layers import Conditional, Item, Layer, Repetition, SizeStep, View
from tilewright.plan.layouts import Order
from tilewright.plan.storage import Storage
from tilewright.tree.formula import Formula, axes_for, subscripts
from tilewright.tree.nodes import Buffer

MOST_PARTS = 16
"""A concatenation of more parts becomes several layers, since each step of a schedule visits its whole layer."""


@dataclass(frozen=True, slots=True)
class Deferred:
    """A value that has a formula and no storage yet."""

    formula: Formula
    nodes: tuple[Node, ...]
    op: Operation | None
    group: Node | None
    roles: Mapping[str, str]


def _is_broadcast(operand: Buffer, result: Value) -> bool:
    """Whether it has fewer long axes than the result, and so says little about the result's order."""
    return sum(extent != 1 for extent in operand.shape) < sum(extent != 1 for extent in result.shape)


class BlockPlanner:
    """Plans one graph, whose inputs are in `inputs` and whose outputs must end up in `results`."""

    def __init__(self, model: Storage, graph: Graph, inputs: Sequence[View], results: Sequence[View]) -> None:
        self.model = model
        self.graph, self.groups = expand_in_groups(graph)
        self.consumers, self.wanted = self.graph.consumers(), layouts.demands(self.graph)
        self.stored: dict[Value, View] = dict(zip(self.graph.inputs, inputs, strict=True))
        self.reordered: dict[tuple[Value, Order], View] = {}
        self.deferred: dict[Value, Deferred] = {}
        self.results = list(zip(self.graph.outputs, results, strict=True))
        self.destination = dict(reversed(self.results))
        self.homes = addressing.find_homes(self.graph, self.consumers, self.destination)
        self.parts = addressing.find_parts(self.graph, self.consumers) if model.shares_arrays else {}
        self.in_place: dict[Value, addressing.Part] = {}
        self.planar: set[Node] = set()
        self.wholes: dict[Value, View] = {}
        self.emitted: list[Item] = []

    def items(self) -> tuple[Item, ...]:
        for node in self.graph.nodes:
            match node.op:
                case Branch():
                    self._branch(node, node.op)
                case Repeat():
                    self._repeat(node, node.op)
                case Concat():
                    self._concat(node, node.op)
                case Expect() | Measure():
                    self.emitted.append(SizeStep(node, *map(self._writable, node.inputs)))
                case Reshape() if not node.op.is_affine(node.inputs[0].shape):
                    self._regroup(node)
                case Procedural():
                    self._procedure(node, node.op)
                case Formulaic():
                    self._formula(node, node.op)
        for value, result in self.results:
            if self._store(value) is not result:
                self.copy(self._store(value), result)
        return tuple(self.emitted)

    def _formula(self, node: Node, op: Formulaic) -> None:
        value = node.output
        inlined = {x: self.deferred[x] for x in node.inputs if x in self.deferred and self._inlines(x, node)}
        # One reduction can take an epilogue. The last of the widest type does, and the others are stored.
        reductions = sorted((x for x in inlined if inlined[x].formula.reduction), key=lambda x: x.dtype.size)
        for other in reductions[:-1]:
            del inlined[other]
        if not inlined and (view := self._as_view(node)):
            result = self.destination.get(value, view)
            if (result.storage, result.buffer.layout) == (view.storage, view.buffer.layout):
                self.stored[value] = result
                return
        buffers = [
            Buffer(f"inlined_{node.inputs.index(x)}", x.dtype, x.shape)
            if x in inlined
            else self._operand(node, x).buffer
            for x in node.inputs
        ]
        names = {x: buffer.name for x, buffer in zip(node.inputs, buffers, strict=True)}
        pointwise = {names[x]: deferred.formula for x, deferred in inlined.items() if not deferred.formula.reduction}
        formula = inline(op.formula(buffers, value.type), pointwise)
        anchor: Operation | None = op if formula.reduction else None
        roles = dict(zip(names.values(), op.roles(len(node.inputs)), strict=False))
        if reductions:
            producer = inlined[reductions[-1]]
            formula, anchor = attach_epilogue(producer.formula, names[reductions[-1]], formula), producer.op
            roles = {}
        for deferred in inlined.values():
            roles.update(deferred.roles)
        nodes = tuple(dict.fromkeys((*(part for deferred in inlined.values() for part in deferred.nodes), node)))
        group = self.groups.get(node) or next((x.group for x in inlined.values() if x.group), None)
        readers = self.consumers[value]
        if isinstance(formula.value, Load) and is_index_map(formula) and value not in self.destination:
            source = self.model.views[formula.value.buffer]
            may_share = self.model.shares_arrays and source.constant is None and readers
            if may_share and (buffer := addressing.repeated(source.buffer, formula, readers)):
                self.stored[value] = self.model.box(buffer, source.storage, value.name)
                return
        self._defer(value, Deferred(formula, nodes, anchor, group, roles))

    def _defer(self, value: Value, deferred: Deferred) -> None:
        """Leaves the value for its readers to compute, or stores it now."""
        self.deferred[value], readers = deferred, self.consumers[value]
        shared = len(readers) > 1 and not is_index_map(deferred.formula)
        if value in self.destination or shared or not any(self._inlines(value, reader) for reader in readers):
            self._store(value)

    def _operand(self, node: Node, value: Value) -> View:
        order = layouts.wanted_by(node, value)
        in_planes = layouts.stays_in_planes(node, self.wanted.get(node.output))
        if order and value in self.stored and (in_planes or not layouts.is_worth_a_copy(node)):
            # Its rows serve as well as its channels, if they are contiguous.
            stored = self.stored[value]
            if layouts.has_order(stored.buffer, layouts.row_major(value.rank)) and (value, order) not in self.reordered:
                self.planar.update([node] if in_planes else [])
                return stored
        return self._store(value, order)

    def _inlines(self, value: Value, consumer: Node) -> bool:
        deferred = self.deferred[value]
        if deferred.group is not self.groups.get(consumer) and (deferred.group or consumer in self.groups):
            # Of the work around a composite, only an elementwise tail joins it, and an index map on its input.
            tail = isinstance(consumer.op, Elementwise) and consumer not in self.groups
            if not (tail and consumer.output.shape == value.shape) and not is_index_map(deferred.formula):
                return False
        return can_inline(deferred.formula, value, consumer)

    def _as_view(self, node: Node) -> View | None:
        if not isinstance(node.op, Reshape | Transpose | Slice) or node.inputs[0].constant is not None:
            return None
        if isinstance(node.op, Slice):
            return self._as_box(node, node.op)
        source = self._store(node.inputs[0])
        if not addressing.is_whole(source.buffer):
            return None
        order: Order | None = layouts.order_of(source.buffer)
        assert order is not None
        if isinstance(node.op, Transpose):
            order = tuple(node.op.permutation.index(axis) for axis in order)
        else:
            order = layouts.reshaped_order(source.buffer.shape, order, node.op.shape)
        return None if order is None else self.model.like(node.output, order, source.storage)

    def _as_box(self, node: Node, op: Slice) -> View | None:
        """Other readers than windows take a slice into their formulas."""
        readers = self.consumers[node.output]
        has_window = any(isinstance(x.op, Conv | Pool) for x in readers)
        if not (self.model.shares_arrays and has_window and addressing.reads_boxes(readers) and set(op.steps) == {1}):
            return None
        if not is_fixed(node.inputs[0].shape + op.starts + op.shape):
            return None
        source = self._store(node.inputs[0])
        box = addressing.box_of(source.buffer, op.starts, op.shape)
        return self.model.box(box, source.storage, node.output.name) if box else None

    def _store(self, value: Value, order: Order | None = None) -> View:
        """The value in memory, in `order` if that is given."""
        if value.constant is not None:
            return self.model.constant(value)
        if value not in self.stored:
            deferred = self.deferred.pop(value)
            read = self._storage_read(deferred.formula)
            self.stored[value] = view = self._place(value, order or self._order(value, deferred), read)
            stage = KernelStage("", view.buffer.name, deferred.formula, deferred.op)
            self._emit([stage], deferred.nodes, deferred.group, deferred.roles)
        view = self.stored[value]
        if order is None or layouts.has_order(view.buffer, order):
            return view
        if (value, order) not in self.reordered:
            self.reordered[value, order] = self.model.like(value, order)
            self.copy(view, self.reordered[value, order])
        return self.reordered[value, order]

    def _storage_read(self, formula: Formula) -> set[str]:
        return {self.model.views[load.buffer].storage for load in KernelStage("", "", formula).loads()}

    def _new(self, value: Value, order: Order | None) -> View:
        if value in self.destination:
            return self.destination[value]
        storage, needed = self.homes.get(value, ("", ()))
        fits = layouts.layout_for(value.shape, order or ()) == layouts.layout_for(value.shape, needed)
        return self.model.like(value, order, storage if fits else "")

    def _place(self, value: Value, order: Order | None, read: Collection[str] = ()) -> View:
        """A new view for the value: within a concatenation of which it is a part, if that has the same order.

        `read` is the storage that its layer reads. A function never writes an array that it has under another name too.
        """
        order = order or layouts.row_major(value.rank)
        if value in self.parts and value not in self.destination and self.parts[value].whole not in self.stored:
            whole = self._whole(self.parts[value].whole, order)
            box = addressing.box_of(whole.buffer, self.parts[value].starts, value.shape)
            if box and layouts.has_order(box, order) and whole.storage not in read:
                self.in_place[value] = self.parts[value]
                return self.model.box(box, whole.storage, value.name)
        return self._new(value, order)

    def _whole(self, joined: Value, order: Order) -> View:
        """The place of a concatenation. The first of its parts to be stored gives the order, unless a reader does."""
        if joined not in self.wholes:
            self.wholes[joined] = self._place(joined, self.wanted.get(joined, order))
        return self.wholes[joined]

    def _order(self, value: Value, deferred: Deferred) -> Order | None:
        wanted = self.wanted.get(value)
        if isinstance(deferred.op, Conv | Pool):
            is_planar = layouts.is_planar(value) or not self.planar.isdisjoint(deferred.nodes)
            return wanted if is_planar else layouts.channels_last(value.rank)
        if isinstance(deferred.op, Contract):
            # Vectors run along the weights' own axis, which therefore stays contiguous.
            op, order = deferred.op, wanted or layouts.row_major(value.rank)
            node = next(node for node in deferred.nodes if node.op is op)
            weights, other = (op.left, op.right) if node.inputs[0].constant is not None else (op.right, op.left)
            own = [p for p in order if op.result[p] in weights and op.result[p] not in other and value.shape[p] != 1]
            return (*(p for p in order if p not in own[-1:]), *own[-1:])
        if wanted and is_index_map(deferred.formula):
            return wanted
        views = {load.buffer: self.model.views[load.buffer] for load in KernelStage("", "", deferred.formula).loads()}
        if wanted and all(x.constant is not None or _is_broadcast(x.buffer, value) for x in views.values()):
            return wanted
        constants = frozenset(name for name, view in views.items() if view.constant is not None)
        buffers = {name: view.buffer for name, view in views.items()}
        return layouts.following(deferred.formula, value.shape, buffers, constants) or wanted

    def _emit(
        self,
        stages: Sequence[KernelStage],
        nodes: tuple[Node, ...] = (),
        group: Node | None = None,
        roles: Mapping[str, str] | None = None,
    ) -> None:
        names = [name for stage in stages for name in (*(load.buffer for load in stage.loads()), stage.output)]
        views = {name: self.model.views[name] for name in names}
        if views[stages[-1].output].buffer.bytes:
            self.emitted.append(Layer(tuple(stages), views, (stages[-1].output,), nodes, None, group, roles or {}))

    def _assign(self, target: View, value: Expr) -> None:
        self._emit([KernelStage("", target.buffer.name, Formula.of(axes_for(target.buffer.shape), value))])

    def copy(self, source: View, target: View) -> None:
        self._assign(target, source.buffer.at(*subscripts(axes_for(source.buffer.shape))))

    def _concat(self, node: Node, op: Concat) -> None:
        maps = {x: self.deferred[x].formula for x in node.inputs if x in self.deferred and self._inlines(x, node)}
        views = {x: self._store(x) for x in node.inputs if x not in maps}
        largest = views.get(max(node.inputs, key=lambda x: bound(x.type.size)))
        order = layouts.order_of(largest.buffer) if largest else layouts.row_major(node.output.rank)
        self.stored[node.output] = view = self._whole(node.output, order)
        parts, buffers, producers = addressing.parts_of(node), list[Buffer](), dict[str, Formula]()
        if (first_part := node.inputs[0]) in self.graph.inputs and self.stored[first_part].storage == view.storage:
            self.in_place[first_part] = parts[0][1]  # State that is appended to.
        for position, (x, part) in enumerate(parts):
            if x in maps and view.storage not in self._storage_read(maps[x]):
                buffers.append(Buffer(f"inlined_{position}", x.dtype, x.shape))
                producers[buffers[-1].name] = maps[x]
            else:
                is_in_the_way = self._store(x).storage == view.storage and self.in_place.get(x) != part
                buffers.append((self._writable(x) if is_in_the_way else self._store(x)).buffer)
        pairs = zip((pair for pair in parts if 0 not in pair[0].shape), op.parts(buffers), strict=True)
        copies = [inline(copy, producers) for (x, part), copy in pairs if self.in_place.get(x) != part]
        for first in range(0, len(copies), MOST_PARTS):
            # Only after the last of these layers does the array hold the user's tensor.
            target = view if first + MOST_PARTS >= len(copies) else self.model.box(view.buffer, view.storage)
            self._emit([KernelStage("", target.buffer.name, x) for x in copies[first : first + MOST_PARTS]], (node,))

    def _procedure(self, node: Node, op: Procedural) -> None:
        sources = [self._store(x, layouts.row_major(x.rank) if op.needs_row_major() else None) for x in node.inputs]
        targets = results = [self._new(value, None) for value in node.outputs]
        self.stored.update(zip(node.outputs, targets, strict=True))
        if op.needs_row_major():
            sources = list(map(self._packed, sources))
            targets = [x if is_dense(x.buffer.shape) else self._sibling(x) for x in results]
        views = {view.buffer.name: view for view in (*sources, *targets)}
        roles = dict(zip((view.buffer.name for view in sources), op.roles(len(sources)), strict=False))
        body = op.statements([view.buffer for view in sources], [view.buffer for view in targets])
        self.emitted.append(Layer((), views, tuple(view.buffer.name for view in targets), (node,), body, None, roles))
        self.emitted += [self.model.unpacking(a, b) for a, b in zip(targets, results, strict=True) if a is not b]

    def _sibling(self, view: View) -> View:
        return self.model.view(view.buffer.dtype, view.buffer.shape)

    def _packed(self, view: View) -> View:
        """A row-major tensor without gaps, as outside code takes it."""
        if is_dense(view.buffer.shape):
            return view
        self.emitted.append(self.model.packing(view, packed := self._sibling(view)))
        return packed

    def _regroup(self, node: Node) -> None:
        """A reshape in which a run-time size is a stride goes by way of the packed elements."""
        (value,), result = node.inputs, self._new(node.output, None)
        self.stored[node.output] = result
        if is_dense(value.shape):
            self.emitted.append(
                self.model.unpacking(self._store(value, layouts.row_major(value.rank)), result, (node,))
            )
        elif is_dense(result.buffer.shape) and result.buffer.bytes >= value.type.bytes and not result.buffer.layout:
            self.emitted.append(self.model.packing(self._store(value), result, (node,)))
        else:
            self.emitted.append(self.model.unpacking(self._packed(self._store(value)), result, (node,)))

    def _writable(self, value: Value) -> View:
        view = self.model.like(value)
        self.copy(self._store(value), view)
        return view

    def _branch(self, node: Node, op: Branch) -> None:
        flag, inputs = self._writable(node.inputs[0]), [self._store(value) for value in node.inputs[1:]]
        results = [self._new(value, None) for value in node.outputs]
        self.stored.update(zip(node.outputs, results, strict=True))
        then, otherwise = (BlockPlanner(self.model, body, inputs, results).items() for body in op.bodies())
        self.emitted.append(Conditional(flag, then, otherwise))

    def _repeat(self, node: Node, op: Repeat) -> None:
        state = [self._writable(value) for value in node.inputs[: 1 + op.carried]]
        invariant = [self._store(value) for value in node.inputs[1 + op.carried :]]
        count = self.model.like(node.outputs[0])
        stacks = [self._new(value, None) for value in node.outputs[1 + op.carried :]]
        for view in (count, *stacks):
            self._assign(view, Const(0, view.buffer.dtype))
        self.stored.update(zip(node.outputs, (count, *state[1:], *stacks), strict=True))
        # An iteration reads the old state throughout, so its results are moved into place at its end.
        results = [self.model.like(value) for value in op.body.outputs]
        body = BlockPlanner(self.model, op.body, [count, *state[1:], *invariant], results)
        body.items()
        for result, view in zip(results, state, strict=False):
            body.copy(result, view)
        for row, stack in zip(results[len(state) :], stacks, strict=True):
            body._append_row(row, stack, count)
        body._assign(count, count.buffer.at() + 1)
        self.emitted.append(Repetition(state[0], op.bound, tuple(body.emitted)))

    def _append_row(self, row: View, stack: View, count: View) -> None:
        views = {view.buffer.name: view for view in (row, count, stack)}
        roles = {row.buffer.name: "row", count.buffer.name: "iteration"}
        if stack.buffer.bytes:
            body = append_row(row.buffer, stack.buffer, count.buffer)
            self.emitted.append(Layer((), views, (stack.buffer.name,), (), body, None, roles))
