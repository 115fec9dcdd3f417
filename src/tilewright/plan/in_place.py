"""Lets a layer write its result over an operand that it is the last to read, element by element.

y[i] = max(sum + x[i], 0), the last use of x      =>      x[i] = max(sum + x[i], 0)
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.intervals import simplify
from tilewright.core.scalar import Expr, Load
from tilewright.plan.layers import (
    Item,
    Layer,
    Plan,
    SizeStep,
    View,
    all_layers,
    map_blocks,
    storage_used,
)
from tilewright.plan.layouts import same_storage_order
from tilewright.tree.formula import ranges_of


def update_in_place(plan: Plan) -> Plan:
    # Storage that the caller owns, or that several layers write (as around branches and loops), stays where it is.
    writers = Counter(layer.views[name].storage for layer in all_layers(plan.items) for name in layer.outputs)
    writers.update(view.storage for view in plan.callers)
    moved: dict[str, str] = {}

    def in_block(items: tuple[Item, ...]) -> tuple[Item, ...]:
        last_use = {storage: position for position, item in enumerate(items) for storage in storage_used(item)}
        written_here: set[str] = set()
        result = []
        for position, item in enumerate(items):
            if isinstance(item, Layer):
                dying = {storage for storage in storage_used(item) & written_here if last_use[storage] == position}
                targets = {item.views[name].storage for name in item.outputs}
                own = {storage for storage in targets if writers[storage] == 1}
                written_here |= own
                if own and (source := _overwritable(item, dying)):
                    moved[item.views[item.outputs[0]].storage] = moved.get(source.storage, source.storage)
                    item = _overwrite(item, source)
            result.append(item)
        return tuple(result)

    def relocate(view: View) -> View:
        return replace(view, storage=moved[view.storage]) if view.storage in moved else view

    def relocated(item: Item) -> Item:
        if isinstance(item, Layer):
            return replace(item, views={name: relocate(view) for name, view in item.views.items()})
        if isinstance(item, SizeStep):
            return replace(item, source=item.source and relocate(item.source))
        return replace(item, flag=relocate(item.flag)) if isinstance(item.flag, View) else item

    return replace(plan, items=map_blocks(map_blocks(plan.items, in_block), lambda items: tuple(map(relocated, items))))


def _overwritable(layer: Layer, dying: set[str]) -> View | None:
    if len(layer.stages) != 1:
        return None
    (stage,) = layer.stages
    formula, output = stage.formula, layer.views[stage.output].buffer
    ranges = ranges_of(formula.axes)
    own_element = tuple(simplify(index, ranges) for index in formula.indices)
    reduced = {load.buffer for load in scalar.loads(formula.reduction.term)} if formula.reduction else set()
    aliases = Counter(view.storage for view in layer.views.values())
    for name, view in layer.views.items():
        if view.storage not in dying or name in reduced or aliases[view.storage] > 1:
            continue
        reads = (scalar.map_indices(x, lambda i: simplify(i, ranges)) for x in stage.loads() if x.buffer == name)
        elementwise = all(read == Load(name, own_element, output.dtype) for read in reads)
        if elementwise and same_storage_order(view.buffer, output):
            return view
    return None


def _overwrite(layer: Layer, source: View) -> Layer:
    (stage,) = layer.stages

    def rule(part: Expr) -> Expr:
        overwritten = isinstance(part, Load) and part.buffer == source.buffer.name
        return Load(stage.output, stage.formula.indices, part.dtype) if overwritten else part

    formula = replace(stage.formula, value=scalar.rewrite(stage.formula.value, rule))
    views = {name: view for name, view in layer.views.items() if view is not source}
    return replace(layer, stages=(replace(stage, formula=formula),), views=views)
