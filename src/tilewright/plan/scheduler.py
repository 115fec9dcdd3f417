"""Schedules the layers of one model, each distinct one once."""

from __future__ import annotations

import copy
import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import replace

from tilewright.choose.cpu.choice import least_scratch, schedule_group
from tilewright.core.diagnostics import notice
from tilewright.core.dtypes import DType
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Target
from tilewright.kernel.kernel import Kernel, Scheduled, Variant
from tilewright.plan.assembly import group_of, layer_macs
from tilewright.plan.layers import Layer, Plan, all_layers, constant_bytes
from tilewright.steps.step import ScheduleError
from tilewright.tree.nodes import CORES, REGISTERS, FloatMode, Tile
from tilewright.tree.traversal import local_buffers, walk

SMALL_MODEL = 4_000_000
"""Vector multiply-adds."""
THREAD_MARGIN = 0.9


def as_written(group: Kernel) -> Scheduled:
    return Scheduled(group.plain())


def _key(group: Kernel, target: Target, threads: int) -> str:
    """Of what decides a layer's time and no more, so that records outlive changes of names and of printing."""
    unit = target.vector
    facts = [
        [threads, unit.bytes, unit.registers, sorted(unit.instructions), [cache.size for cache in target.caches]],
        sorted([x.dtype.value, x.stored.shape, x.name in group.constants] for x in group.parameters),
        [
            [n for _, n in x.formula.axes + (x.formula.reduction.axes if x.formula.reduction else ())]
            for x in group.stages
        ],
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


class Scheduler:
    """With `plain`, layers keep their loops as written. With `strict`, a recipe's refused step is an error.

    `tuned` has the variants of a tuning record. With it, each result also carries its key in such a record.
    """

    def __init__(
        self,
        target: Target,
        threads: int,
        float_mode: FloatMode,
        plan: Plan,
        plain: bool = False,
        strict: bool = False,
        tuned: Mapping[str, Variant] | None = None,
    ) -> None:
        self.tuned = tuned
        self.target, self.threads, self.float_mode, self.plain, self.strict = target, threads, float_mode, plain, strict
        self.weights_bytes: float = constant_bytes(plan)
        self._known: dict[Kernel, Scheduled] = {}
        if threads > 1 and not plain and not self._gains_from_threads(plan):
            self.threads, self._known = 1, {}

    def _gains_from_threads(self, plan: Plan) -> bool:
        """In a small model, only some layers would be shared out, and their tensors would pass from core to core."""
        layers = [layer for layer in all_layers(plan.items) if layer.stages]
        if sum(layer_macs(layer) for layer in layers) > SMALL_MODEL * self.target.vector.lanes(DType.F32):
            return True
        alone = Scheduler(self.target, 1, self.float_mode, plan, strict=self.strict)
        tensors = sum(view.buffer.bytes for layer in layers for view in layer.views.values() if view.constant is None)
        shared = sum(self.layer(layer).cycles for layer in layers) + Machine(self.target).crossing_cycles(tensors / 2)
        return shared < THREAD_MARGIN * sum(alone.layer(layer).cycles for layer in layers)

    def on(self, target: Target) -> Scheduler:
        """The same choices, for a machine whose weights are in its outermost memory."""
        other = copy.copy(self)
        other.target, other.weights_bytes, other._known = target, math.inf, {}
        return other

    def group(self, group: Kernel) -> Scheduled:
        if group not in self._known:
            self._known[group] = as_written(group) if self.plain else self._schedule(group)
        return self._known[group]

    def layer(self, layer: Layer) -> Scheduled:
        return self.group(group_of(layer, self.float_mode)[0])

    def scratch(self, layer: Layer) -> float:
        """Bytes of working memory. Infinite if the layer is frugal and its stages cannot be fused."""
        if layer.frugal:
            return (
                math.inf
                if self.plain
                else least_scratch(group_of(layer, self.float_mode)[0], self.target, self.threads)
            )
        body = self.layer(layer).function.body
        threaded = any(loop.binding == CORES for node in walk(body) if isinstance(node, Tile) for loop in node.loops)
        return sum(x.bytes for x in local_buffers(body) if x.level != REGISTERS) * (self.threads if threaded else 1)

    def _schedule(self, group: Kernel) -> Scheduled:
        try:
            key = "" if self.tuned is None else _key(group, self.target, self.threads)
            variant = self.tuned.get(key) if self.tuned else None
            return replace(schedule_group(group, self.target, self.threads, self.weights_bytes, variant), key=key)
        except ScheduleError as error:
            if self.strict:
                raise
            notice(f"A layer keeps its plain, slower loops, since a step of its schedule was refused: {error}")
            return as_written(group)
