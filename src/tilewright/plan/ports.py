"""Plans a whole model around the memory that its caller owns: the inputs, the outputs and the state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.core.sizes import Condition, is_fixed
from tilewright.graph.nodes import Graph, Value
from tilewright.graph.ops.sizes import Expect
from tilewright.graph.state import appended, growths, state_pairs, stored_shape
from tilewright.kernel.rows import is_dense
from tilewright.plan.fusion import BlockPlanner
from tilewright.plan.layers import Conditional, Item, Plan, View
from tilewright.plan.storage import Storage
from tilewright.tree.layout import Layout


def fuse_layers(
    graph: Graph,
    shares_arrays: bool = False,
    version: tuple[Condition, Graph] | None = None,
    panels: Mapping[Value, Layout] | None = None,
) -> Plan:
    """With `shares_arrays`, the parts of a concatenation and slices may be boxes within a larger array.

    `version` is another graph for the same results, which runs where its condition holds.
    """
    model, capacities = Storage(shares_arrays, panels=panels or {}), {str(x.length): x.capacity for x in growths(graph)}
    inputs, outputs = (tuple(map(model.like, x[: len(x) - graph.state])) for x in (graph.inputs, graph.outputs))
    state = []
    for before, _ in state_pairs(graph):
        view = model.like(before)
        room = Layout.ordered(stored_shape(before, capacities))
        state.append(replace(view, buffer=replace(view.buffer, layout=None if is_fixed(before.shape) else room)))
    plan = Plan(inputs, outputs, (), tuple(state))
    items = _run(model, graph, plan)
    return replace(plan, items=(Conditional(version[0], _run(model, version[1], plan), items),) if version else items)


def _run(model: Storage, graph: Graph, plan: Plan) -> tuple[Item, ...]:
    def seen_as(views: Sequence[View], values: Sequence[Value]) -> list[View]:
        """The same memory with this graph's shapes."""
        pairs = zip(views, values, strict=False)
        return [
            model.box(replace(view.buffer, shape=x.shape), view.storage, view.tensor or x.name) for view, x in pairs
        ]

    inputs, outputs = seen_as(plan.inputs, graph.inputs), seen_as(plan.outputs, graph.outputs)
    # The caller's tensors are dense, and ours have room for the largest sizes in each row.
    read, written = (
        [x if is_dense(x.buffer.shape) else model.like(value) for x, value in zip(views, values, strict=False)]
        for views, values in ((inputs, graph.inputs), (outputs, graph.outputs))
    )
    used = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
    unpacked = zip(inputs, read, graph.inputs, strict=False)
    first = [model.unpacking(a, b) for a, b, value in unpacked if a is not b and value in used]
    last = [model.packing(a, b) for a, b in zip(written, outputs, strict=True) if a is not b]
    # New state that replaces the old is moved into place last, so that a run that fails leaves the state as it was.
    old, new = graph.inputs[len(inputs) :], graph.outputs[len(outputs) :]
    homes, stays = seen_as(plan.state, new), appended(graph)
    results = [home if before in stays else model.like(x) for home, before, x in zip(homes, old, new, strict=True)]
    # The sizes that the caller gives are checked before the run starts.
    nodes = tuple(x for x in graph.nodes if not (isinstance(x.op, Expect) and x.op.is_known_at_entry))
    planner = BlockPlanner(model, replace(graph, nodes=nodes), read + seen_as(plan.state, old), written + results)
    planner.items()
    planner.emitted += last
    for result, home in zip(results, homes, strict=True):
        if result is not home:
            planner.copy(result, home)
    return (*first, *planner.emitted)
