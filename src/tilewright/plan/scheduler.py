"""Chooses the schedules of one model's kernels, each distinct one once."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tilewright.choose.candidate import Candidate, Variant
from tilewright.choose.cpu.choice import choose_for_cpu
from tilewright.choose.cpu.direct import least_scratch
from tilewright.choose.gpu.choice import choose_for_gpu
from tilewright.core.dtypes import DType
from tilewright.core.sizes import bound, is_fixed, typical
from tilewright.hardware.machine import Machine
from tilewright.hardware.target import Target
from tilewright.kernel.kernel import Kernel
from tilewright.plan.in_place import update_in_place
from tilewright.plan.kernels import kernel_of, layer_macs
from tilewright.plan.layers import Layer, Plan, all_layers
from tilewright.steps.scheduled import Scheduled
from tilewright.tree.nodes import CORES, REGISTERS, FloatMode, Tile
from tilewright.tree.traversal import local_buffers, walk

SMALL_MODEL = 4_000_000
"""Vector multiply-adds."""
THREAD_MARGIN = 0.9


def tuning_key(kernel: Kernel, machine: Machine) -> str:
    """A digest of what decides a layer's time and no more, so that records outlive changes of names and of printing."""
    target, threads, unit = machine.target, machine.threads, machine.target.vector
    facts = [
        [threads, unit.bytes, unit.registers, sorted(unit.instructions), [cache.size for cache in target.caches]],
        sorted([x.dtype.value, x.stored.shape, x.name in kernel.constants] for x in kernel.parameters),
        [[n if is_fixed([n]) else [bound(n), typical(n)] for _, n in x.formula.all_axes] for x in kernel.stages],
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


class Tunable(NamedTuple):
    key: str
    """It names the computation and the machine in a tuning record."""
    variants: Mapping[Variant, float]
    """The best few candidates, with their estimated cycles."""


class Scheduler:
    """With `plain`, layers keep their loops as written. `tuned` has the variants of a tuning record, by key."""

    def __init__(
        self, machine: Machine, float_mode: FloatMode, plain: bool = False, tuned: Mapping[str, Variant] | None = None
    ) -> None:
        self.machine, self.float_mode, self.plain, self.tuned = machine, float_mode, plain, tuned
        self._chosen: dict[Kernel, Candidate] = {}
        self._lead: Scheduler | None = None

    def for_plan(self, plan: Plan) -> Scheduler:
        """This scheduler, or one for a single thread if the plan is a small model that gains too little from more.

        In such a model only some layers would be shared out, and their tensors would pass from core to core.
        """
        layers = [layer for layer in all_layers(plan.items) if layer.stages]
        if self.machine.threads == 1 or sum(typical(layer_macs(x)) for x in layers) > SMALL_MODEL * self.machine.lanes(
            DType.F32
        ):
            return self
        alone = self.on(replace(self.machine, threads=1))
        tensors = sum(view.buffer.bytes for layer in layers for view in layer.views.values() if view.constant is None)
        shared = sum(self.layer(layer).cycles for layer in layers) + self.machine.crossing_cycles(tensors / 2)
        return self if shared < THREAD_MARGIN * sum(alone.layer(layer).cycles for layer in layers) else alone

    def on(self, machine: Machine) -> Scheduler:
        return Scheduler(machine, self.float_mode, self.plain, self.tuned)

    def follower(self, target: Target) -> Scheduler:
        """The scheduler for a lesser target of the same library. It stores the weights as this one does."""
        follower = self.on(replace(self.machine, target=target, lead=self.machine.target))
        follower._lead = self
        return follower

    def kernel(self, kernel: Kernel) -> Candidate:
        if self.machine.target.gpu and not self.plain:
            if kernel not in self._chosen:
                self._chosen[kernel] = choose_for_gpu(kernel, self.machine)
            return self._chosen[kernel]
        if self.plain or not kernel.stages:
            return Candidate(Scheduled(kernel, self.machine.target))
        if kernel not in self._chosen:
            variant = self.tuned.get(tuning_key(kernel, self.machine)) if self.tuned else None
            lead = self._lead.kernel(kernel) if self._lead else None
            self._chosen[kernel] = choose_for_cpu(kernel, self.machine, variant, lead)
        return self._chosen[kernel]

    def layer(self, layer: Layer) -> Candidate:
        return self.kernel(kernel_of(layer, self.float_mode)[0])

    def tunable(self, plan: Plan) -> dict[str, Tunable]:
        """What tuning may choose from, by the name of the layer."""
        layers = all_layers(update_in_place(plan).items) if self.tuned is not None else ()
        kernels = {layer.names[0]: kernel_of(layer, self.float_mode)[0] for layer in layers if layer.stages}
        return {name: Tunable(tuning_key(x, self.machine), self.kernel(x).variants) for name, x in kernels.items()}

    def scratch(self, layer: Layer) -> float:
        """The bytes of a layer's working memory. They are infinite if it is `low_memory` and cannot be fused."""
        if layer.low_memory:
            return math.inf if self.plain else least_scratch(kernel_of(layer, self.float_mode)[0], self.machine)
        body = self.layer(layer).scheduled.function.body
        threaded = any(loop.binding == CORES for node in walk(body) if isinstance(node, Tile) for loop in node.loops)
        size = sum(x.bytes for x in local_buffers(body) if x.level != REGISTERS)
        return size * self.machine.threads if threaded else size
