"""The kernel that a layer computes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.names import Namer
from tilewright.core.scalar import Expr, Load
from tilewright.kernel.kernel import Kernel, KernelStage
from tilewright.plan import naming
from tilewright.plan.layers import Layer, View
from tilewright.tree.nodes import FloatMode, Function
from tilewright.tree.traversal import rename_buffers


def _renamed(stage: KernelStage, names: Mapping[str, str]) -> KernelStage:
    def rename(expr: Expr) -> Expr:
        return scalar.rewrite(
            expr, lambda x: replace(x, buffer=names.get(x.buffer, x.buffer)) if isinstance(x, Load) else x
        )

    formula = stage.formula
    reduction = formula.reduction and replace(formula.reduction, term=rename(formula.reduction.term))
    formula = replace(formula, value=rename(formula.value), reduction=reduction)
    return replace(stage, output=names.get(stage.output, stage.output), formula=formula)


def kernel_of(layer: Layer, float_mode: FloatMode) -> tuple[Kernel, dict[str, View]]:
    """The layer under its own operand names, which is the same for all layers that compute alike."""
    names = naming.operand_names(layer)
    inner = {stage.output for stage in layer.stages} - set(layer.outputs)
    ordered = sorted(layer.views, key=lambda name: name in layer.outputs)
    buffers = {
        name: replace(layer.views[name].buffer, name=names[name], constant=layer.views[name].constant is not None)
        for name in ordered
    }
    parameters = tuple(buffer for name, buffer in buffers.items() if name not in inner)
    views = {names[name]: view for name, view in layer.views.items()}
    if layer.procedure is not None:
        body = rename_buffers(layer.procedure, {view.buffer.name: role for role, view in views.items()})
        return Kernel.of(Function("layer", parameters, body)), views
    labels, stages = Namer(), (_renamed(stage, names) for stage in layer.stages)
    kernel = Kernel(
        parameters,
        tuple(replace(stage, label=labels(stage.output)) for stage in stages),
        tuple(buffer for name, buffer in buffers.items() if name in inner),
        "fastest" if float_mode == "fast" and layer.pooled else float_mode,
        layer.low_memory,
    )
    return kernel, views


def layer_macs(layer: Layer) -> int:
    return sum(node.op.macs(*(value.type for value in node.inputs)) for node in layer.nodes)
