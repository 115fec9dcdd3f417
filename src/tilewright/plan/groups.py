"""Joins neighbouring layers into groups that are scheduled as one, so that what passes between them stays small."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tilewright.graph.nodes import Node
from tilewright.plan.layers import Item, Layer, Plan, all_layers, map_blocks


def storage_users(plan: Plan) -> Counter[str]:
    """How many layers use each storage. The caller counts as one more for inputs and outputs."""
    users = Counter(
        storage for layer in all_layers(plan.items) for storage in {v.storage for v in layer.views.values()}
    )
    users.update(view.storage for view in plan.callers)
    return users


def join(layers: Sequence[Layer], users: Counter[str]) -> Layer | None:
    """One layer for all of them, if only the last one's result is seen from outside, and each by one view."""
    views = {name: view for layer in layers for name, view in layer.views.items()}
    inside = Counter(storage for layer in layers for storage in {view.storage for view in layer.views.values()})
    aliases = Counter(view.storage for view in views.values())
    # One part of a concatenation may be computed from another, but not within one function.
    if aliases[layers[-1].views[layers[-1].outputs[0]].storage] > 1:
        return None
    for layer in layers[:-1]:
        storage = layer.views[layer.outputs[0]].storage
        if inside[storage] != users[storage] or aliases[storage] > 1:
            return None
    return replace(
        layers[-1],
        stages=tuple(stage for layer in layers for stage in layer.stages),
        views=views,
        names=tuple(name for layer in layers for name in layer.names),
        nodes=tuple(dict.fromkeys(node for layer in layers for node in layer.nodes)),
        roles={name: role for layer in reversed(layers) for name, role in layer.roles.items()},
    )


def _weights_last(items: Sequence[Item]) -> list[Item]:
    """Moves each stage that only widens weights down to the next stage of its group, past the layers in between."""
    ordered: list[Item] = []
    waiting: dict[Node, list[Layer]] = {}
    last = {item.group: item for item in items if isinstance(item, Layer)}
    for item in items:
        if not isinstance(item, Layer) or not item.group:
            ordered.append(item)
        elif item is not last[item.group] and all(
            view.constant is not None for name, view in item.views.items() if name not in item.outputs
        ):
            waiting.setdefault(item.group, []).append(item)
        else:
            ordered += [*waiting.pop(item.group, ()), item]
    return ordered


def group_composites(plan: Plan) -> Plan:
    """Makes one layer of the stages of each softmax, normalization and attention."""
    users = storage_users(plan)

    def in_block(items: tuple[Item, ...]) -> tuple[Item, ...]:
        grouped: list[Item] = []
        for group, run in itertools.groupby(_weights_last(items), lambda x: x.group if isinstance(x, Layer) else None):
            members = list(run)
            joined = join([item for item in members if isinstance(item, Layer)], users) if group else None
            grouped += [joined] if joined else members
        return tuple(grouped)

    return replace(plan, items=map_blocks(plan.items, in_block))
