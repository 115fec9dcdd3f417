"""Makes a program of a plan: a scheduled function for each distinct layer, its weights, and the list of calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.core import scalar
from tilewright.core.diagnostics import Origins
from tilewright.core.dtypes import Array
from tilewright.core.names import Namer, identifier
from tilewright.core.scalar import Expr, Load
from tilewright.hardware.target import Target
from tilewright.kernel.kernel import Kernel, KernelStage, Scheduled
from tilewright.plan import naming
from tilewright.plan.estimates import estimated
from tilewright.plan.layers import Conditional, Item, Layer, Plan, View
from tilewright.tree.nodes import Buffer, Call, FloatMode, Function, Loop, Node, Program, Scope, Tile
from tilewright.tree.traversal import rename_buffers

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
    schedule: Scheduled
    weights_bytes: int
    traffic_bytes: int
    results: tuple[View, ...] = ()
    """With the names of the program's buffers as their storage."""


def renamed_stage(stage: KernelStage, names: Mapping[str, str]) -> KernelStage:
    def rename(expr: Expr) -> Expr:
        return scalar.rewrite(
            expr, lambda x: replace(x, buffer=names.get(x.buffer, x.buffer)) if isinstance(x, Load) else x
        )

    formula = stage.formula
    reduction = formula.reduction and replace(formula.reduction, term=rename(formula.reduction.term))
    formula = replace(formula, value=rename(formula.value), reduction=reduction)
    return replace(stage, output=names.get(stage.output, stage.output), formula=formula)


def group_of(layer: Layer, float_mode: FloatMode) -> tuple[Kernel, dict[str, View]]:
    """The layer under its own operand names, which is the same for all layers that compute alike."""
    names = naming.operand_names(layer)
    inner = {stage.output for stage in layer.stages} - set(layer.outputs)
    ordered = sorted(layer.views, key=lambda name: name in layer.outputs)
    buffers = {
        name: replace(layer.views[name].buffer, name=names[name], constant=layer.views[name].constant is not None)
        for name in ordered
    }
    labels = Namer()
    stages = (renamed_stage(stage, names) for stage in layer.stages)
    group = Kernel(
        tuple(buffer for name, buffer in buffers.items() if name not in inner),
        tuple(replace(stage, label=labels(stage.output)) for stage in stages),
        tuple(buffer for name, buffer in buffers.items() if name in inner),
        float_mode,
        layer.frugal,
    )
    return group, {names[name]: view for name, view in layer.views.items()}


def layer_macs(layer: Layer) -> int:
    return sum(node.op.macs(*(value.type for value in node.inputs)) for node in layer.nodes)


class _Assembler:
    def __init__(
        self, plan: Plan, schedule: Callable[[Kernel], Scheduled], target: Target, float_mode: FloatMode
    ) -> None:
        self.schedule, self.target, self.float_mode = schedule, target, float_mode
        self.namer, self.layer_namer = Namer(), Namer()
        self.storage = {
            view.storage: replace(view.buffer, name=self.namer(identifier(view.tensor, kind)))
            for kind, views in (("input", plan.inputs), ("output", plan.outputs))
            for view in views
        }
        self.weights: dict[object, Buffer] = {}
        self.constants: dict[str, Array] = {}
        self.functions: dict[object, tuple[Scheduled, list[LayerRecord]]] = {}
        self.records: list[LayerRecord] = []

    def block(self, items: Sequence[Item], times: int = 1) -> tuple[Node, ...]:
        """`times` is how often the items run at most. A loop without a bound counts once."""
        nodes: list[Node] = []
        for item in items:
            if isinstance(item, Layer):
                nodes.append(self.call(item, times))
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

    def call(self, layer: Layer, times: int) -> Call:
        name = self.layer_namer(naming.layer_name(layer))
        group, views = group_of(layer, self.float_mode)
        body = layer.procedure and rename_buffers(layer.procedure, {v.buffer.name: role for role, v in views.items()})
        if (group, body) not in self.functions:
            procedure = body and Function("", group.parameters, body)
            chosen = estimated(procedure, procedure, self.target) if procedure else self.schedule(group)
            self.functions[group, body] = replace(chosen, function=replace(chosen.function, name=name)), []
        scheduled, users = self.functions[group, body]
        arguments, weights = [], 0
        for parameter in scheduled.function.parameters:
            derived = scheduled.derived.get(parameter.name)
            view = views[derived.source if derived else parameter.name]
            if view.constant is None:
                if view.storage not in self.storage:
                    self.storage[view.storage] = replace(view.buffer, name=self.namer(f"{name}_out"))
                arguments.append(self.storage[view.storage].name)
                continue
            key = view.storage, replace(parameter, name=""), derived
            if key not in self.weights:
                stored = parameter.stored.pack(derived.compute(view.constant) if derived else view.constant)
                self.weights[key] = Buffer(self.namer(f"{name}_{parameter.name}"), parameter.dtype, stored.shape)
                self.constants[self.weights[key].name] = stored
            arguments.append(self.weights[key].name)
            weights += parameter.bytes
        outputs = (layer.views[output] for output in layer.outputs)
        record = LayerRecord(
            name,
            scheduled.function.name,
            naming.describe(layer),
            naming.origins(layer),
            layer_macs(layer) * times,
            _repeated(scheduled, times),
            weights,
            sum(parameter.bytes for parameter in scheduled.function.parameters),
            tuple(replace(view, storage=self.storage[view.storage].name) for view in outputs),
        )
        users.append(record)
        self.records.append(record)
        return Call(scheduled.function.name, tuple(arguments), record.origin)


def _repeated(once: Scheduled, times: int) -> Scheduled:
    macs = once.executed_macs and once.executed_macs * times
    return replace(once, cycles=once.cycles * times, compute_cycles=once.compute_cycles * times, executed_macs=macs)


def _documented(scheduled: Scheduled, users: Sequence[LayerRecord]) -> Function:
    first = users[0]
    lines = [naming.describe_origins(first.origin), first.description, scheduled.description]
    if len(users) > 1:
        others = [record.name for record in users[1 : 1 + LISTED_USERS]]
        more = len(users) - 1 - len(others)
        lines.append(f"Also runs {', '.join(others)}{f' and {more} more' * bool(more)}.")
    return replace(scheduled.function, note="\n".join(filter(None, lines)), origin=first.origin)


def assemble(
    plan: Plan, schedule: Callable[[Kernel], Scheduled], target: Target, float_mode: FloatMode
) -> tuple[Program, tuple[LayerRecord, ...]]:
    assembler = _Assembler(plan, schedule, target, float_mode)
    inputs, outputs = ([assembler.storage[view.storage] for view in views] for views in (plan.inputs, plan.outputs))
    calls = assembler.block(plan.items)
    tensors = tuple(assembler.storage.values())[len(inputs) + len(outputs) :]
    entry = Function("run", (*inputs, *outputs, *assembler.weights.values()), Scope(calls, tensors))
    functions = tuple(_documented(*shared) for shared in assembler.functions.values())
    names = tuple(buffer.name for buffer in inputs), tuple(buffer.name for buffer in outputs)
    return Program(entry, functions, *names, assembler.constants), tuple(assembler.records)
