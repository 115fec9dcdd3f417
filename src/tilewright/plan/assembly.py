"""Makes a program of a plan: a scheduled function for each distinct layer, its weights, and the list of calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright.core.diagnostics import Origins
from tilewright.core.dtypes import Array, DType
from tilewright.core.names import Namer, identifier
from tilewright.core.scalar import cast, holds
from tilewright.core.sizes import Condition, dimensions_of
from tilewright.graph.ops.sizes import Expect, Measure
from tilewright.kernel.kernel import Derived, Kernel
from tilewright.plan import naming
from tilewright.plan.kernels import kernel_of, layer_macs
from tilewright.plan.layers import Conditional, Item, Layer, Plan, SizeStep, View
from tilewright.plan.stored_shapes import describe_storage
from tilewright.steps.describe import describe_schedule
from tilewright.steps.scheduled import Scheduled
from tilewright.tree.constants import PackedOnDemand
from tilewright.tree.layout import Layout
from tilewright.tree.nodes import Buffer, Call, FloatMode, Function, Loop, Node, Program, Require, Scope, SetSize, Tile
from tilewright.tree.traversal import with_bounded_buffers

UNBOUNDED_ITERATIONS = 2**31 - 1
LISTED_USERS = 8


@dataclass(frozen=True, slots=True)
class LayerRecord:
    """What reports and per-layer checks need to know about one call."""

    name: str
    function: str
    description: str
    origin: Origins
    macs: int
    executed_macs: int
    """Both may be run-time sizes."""
    schedule: str
    """What its schedule does, in a sentence."""
    weights_bytes: int
    traffic_bytes: int
    results: tuple[View, ...] = ()
    """With the names of the program's buffers as their storage."""


Build = Callable[[Layer, Kernel], Scheduled]


class _Assembler:
    def __init__(self, plan: Plan, build: Build, float_mode: FloatMode) -> None:
        self.build, self.float_mode, self.namer = build, float_mode, Namer()
        self.storage = {
            view.storage: replace(view.buffer, name=self.namer(identifier(view.tensor, kind)))
            for kind, views in (("input", plan.inputs), ("output", plan.outputs), ("state", plan.state))
            for view in views
        }
        self.weights: dict[object, Buffer] = {}
        self.constants: dict[str, Callable[[], Array]] = {}
        self.functions: dict[tuple[Kernel, object], tuple[Scheduled, str, list[LayerRecord]]] = {}
        self.records: list[LayerRecord] = []

    def block(self, items: Sequence[Item], times: int = 1) -> tuple[Node, ...]:
        """`times` is how often the items run at most. A loop without a bound counts once."""
        nodes: list[Node] = []
        for item in items:
            if isinstance(item, Layer):
                nodes.append(self.call(item, times))
                continue
            if isinstance(item, SizeStep):
                nodes += self.size_step(item)
                continue
            if isinstance(item.flag, Condition):
                # The figures of a report are for the typical sizes, at which only one side runs.
                assert isinstance(item, Conditional)
                is_taken = item.flag.holds({x: x.typical for x in dimensions_of([item.flag.value])})
                nodes += [
                    Scope(self.block(item.then, times if is_taken else 0), guard=holds(item.flag.value)),
                    Scope(self.block(item.otherwise, 0 if is_taken else times), guard=holds(-1 - item.flag.value)),
                ]
                continue
            # The flag may have taken over the storage of a tensor with axes of one.
            stored = self.storage[item.flag.storage]
            flag = stored.at(*[0] * len(stored.shape))
            if isinstance(item, Conditional):
                nodes += [
                    Scope(self.block(item.then, times), guard=flag),
                    Scope(self.block(item.otherwise, times), guard=~flag),
                ]
            else:
                loop = Loop.over(self.namer("step"), UNBOUNDED_ITERATIONS if item.bound is None else item.bound)
                nodes.append(Tile((loop,), Scope(self.block(item.body, times * (item.bound or 1)), guard=flag)))
        return tuple(nodes)

    def size_step(self, step: SizeStep) -> list[Node]:
        op, origin = step.node.op, step.node.origin
        if isinstance(op, Expect):
            value = op.condition.value
            return [Require(holds(value, *[-value] * op.condition.is_equality), op.message, origin)]
        assert isinstance(op, Measure) and step.source
        stored = self.storage[step.source.storage]
        count, name = stored.at(*[0] * len(stored.shape)), op.dimension
        fits = Require((count >= name.low) & (count <= name.high), op.message, origin)
        return [fits, SetSize(name, cast(count, DType.I32))]

    def call(self, layer: Layer, times: int) -> Call:
        name, (kernel, views) = layer.names[0], kernel_of(layer, self.float_mode)
        built = self.build(layer, kernel)
        if (key := (kernel, built.steps)) not in self.functions:
            self.functions[key] = built, describe_schedule(built), []
        scheduled, description, users = self.functions[key]
        arguments, weights, derivations = [], 0, dict(scheduled.kernel.derived)
        for parameter in scheduled.function.parameters:
            derived = derivations.get(parameter.name)
            view = views[derived.source if derived else parameter.name]
            if view.constant is None:
                if view.storage not in self.storage:
                    self.storage[view.storage] = replace(view.buffer, name=self.namer(f"{name}_out"))
                arguments.append(self.storage[view.storage].name)
                continue
            stored_as = view.storage, replace(parameter, name=""), derived and (derived.recipe or derived)
            if stored_as not in self.weights:
                stored = parameter.stored
                self.weights[stored_as] = Buffer(self.namer(f"{name}_{parameter.name}"), parameter.dtype, stored.shape)
                self.constants[self.weights[stored_as].name] = functools.partial(_pack, stored, derived, view.constant)
            arguments.append(self.weights[stored_as].name)
            weights += parameter.bytes
        outputs = (layer.views[output] for output in layer.outputs)
        record = LayerRecord(
            name,
            users[0].name if users else name,
            naming.describe(layer),
            naming.origins(layer),
            layer_macs(layer) * times,
            (scheduled.kernel.executed_macs or layer_macs(layer)) * times,
            description,
            weights,
            sum(parameter.bytes for parameter in scheduled.function.parameters),
            tuple(replace(view, storage=self.storage[view.storage].name) for view in outputs),
        )
        users.append(record)
        self.records.append(record)
        return Call(record.function, tuple(arguments), record.origin)


def _pack(layout: Layout, derived: Derived | None, values: Array) -> Array:
    return layout.pack(derived.compute(values) if derived else values)


def _documented(kernel: Kernel, scheduled: Scheduled, description: str, users: Sequence[LayerRecord]) -> Function:
    first, others = users[0], [record.name for record in users[1:]]
    storage = describe_storage(scheduled.function.parameters, kernel, scheduled.kernel)
    lines = [naming.describe_origins(first.origin), first.description, storage and f"Stored as {storage}."]
    lines.append(description and f"Schedule: {description}.")
    if others:
        more = f" and {len(others) - LISTED_USERS} more" if len(others) > LISTED_USERS else ""
        lines.append(f"Also runs {', '.join(others[:LISTED_USERS])}{more}.")
    return replace(scheduled.function, name=first.name, note="\n".join(filter(None, lines)), origin=first.origin)


def assemble(plan: Plan, build: Build, float_mode: FloatMode) -> tuple[Program, tuple[LayerRecord, ...]]:
    assembler = _Assembler(plan, build, float_mode)
    groups = [[assembler.storage[view.storage] for view in x] for x in (plan.inputs, plan.outputs, plan.state)]
    callers = [buffer for group in groups for buffer in group]
    calls = assembler.block(plan.items)
    tensors = tuple(assembler.storage.values())[len(callers) :]
    entry = Function("run", (*callers, *assembler.weights.values()), Scope(calls, tensors))
    entry = with_bounded_buffers(entry)
    functions = tuple(_documented(kernel, *shared) for (kernel, _), shared in assembler.functions.items())
    inputs, outputs, state = (tuple(buffer.name for buffer in group) for group in groups)
    return Program(entry, functions, inputs, outputs, PackedOnDemand(assembler.constants), state=state), tuple(
        assembler.records
    )
