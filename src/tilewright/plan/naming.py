"""Names and describes layers and their operands, from the user's model."""

from __future__ import annotations

import re
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.diagnostics import Origin, Origins, merge_origins
from tilewright.core.dtypes import format_shape
from tilewright.core.functions import FUNCTIONS
from tilewright.core.names import Namer, identifier
from tilewright.core.scalar import Apply, Cast, Load
from tilewright.graph.nodes import Node
from tilewright.graph.ops.composites import Group
from tilewright.graph.ops.reductions import Contract, Reduce
from tilewright.graph.ops.windows import Conv, Pool
from tilewright.plan.layers import Layer, Plan, all_layers, map_layers
from tilewright.tree.nodes import Tile
from tilewright.tree.traversal import local_buffers, walk

_COMBINED = {"add": "sum", "mul": "product", "max": "maximum", "min": "minimum"}
_CONSTANT_ROLES = {"add": "bias", "sub": "offset", "mul": "scale", "mul_high": "multiplier"}
_KERAS_MODEL = re.compile(r"(model|functional|sequential|StatefulPartitionedCall)(_\d+)?")
_TENSORFLOW_OPERATION = re.compile(r"(Conv2D|depthwise|BiasAdd|AvgPool|MaxPool|FusedBatchNormV3)\d*(_prequant)?")


def origins(layer: Layer) -> Origins:
    return merge_origins(*(node.origin for node in layer.nodes))


def _main_nodes(layer: Layer) -> list[Node]:
    own = [node for node in layer.nodes if isinstance(node.op, Conv | Pool | Contract | Reduce)]
    if layer.group and all(node.origin == layer.group.origin for node in own):
        return [layer.group]
    return own or list(layer.nodes[-1:])


def _own_name(origin: Origin) -> str:
    """TensorFlow puts the names of the nodes that it has fused into this one ahead of its own, each with a `;`."""
    return origin.name.split(";")[-1]


def _short_name(origin: Origin) -> str:
    """`/layer1/layer1.0/conv2/Conv` gives `layer1_0_conv2`, and `model/conv2d_5/BiasAdd/resource` gives `conv2d_5`."""
    parts = [part for part in _own_name(origin).split("/") if part]
    while len(parts) > 2 and _KERAS_MODEL.fullmatch(parts[0]):
        parts.pop(0)
    parts = parts[: next((p for p, x in enumerate(parts) if p and _TENSORFLOW_OPERATION.fullmatch(x)), len(parts))]
    parts = [part for part, after in zip(parts, [*parts[1:], ""], strict=False) if not after.startswith(f"{part}.")]
    if len(parts) > 1 and origin.operator in ("Conv", "Gemm", "MatMul") and parts[-1] == origin.operator:
        parts.pop()
    return identifier("_".join(parts), origin.operator.lower() or "layer")


def layer_name(layer: Layer) -> str:
    if not layer.nodes:
        return "copy" if layer.read_storage() else "fill"
    return _node_name(_main_nodes(layer)[0])


def name_layers(plan: Plan) -> Plan:
    """Gives each layer a name of its own."""
    wanted = {layer: layer_name(layer) for layer in all_layers(plan.items)}
    # The second layer of the node `conv` must not take the name of the node `conv_2`.
    namer, first = Namer(wanted.values()), {name: layer for layer, name in reversed(wanted.items())}
    names = {layer: name if first[name] is layer else namer(name) for layer, name in wanted.items()}
    return map_layers(plan, lambda layer: replace(layer, names=(names[layer],)))


def part_names(layer: Layer) -> list[str]:
    """Of each convolution, product or pool that the layer holds."""
    return [_node_name(node) for node in _main_nodes(layer)] or [layer_name(layer)]


def _node_name(node: Node) -> str:
    kind = type(node.op).__name__
    named = next((x for x in node.origin if kind in x.operator or x.operator in ("MatMul", "Gemm")), None)
    named = named or next(iter(node.origin), None)
    return _short_name(named) if named else re.sub(r"(?<=.)([A-Z])", r"_\1", kind).lower()


def _kind(node: Node) -> str:
    match node.op:
        case Conv(window, groups):
            depthwise = groups > 1 and node.inputs[1].shape[1] == 1
            return f"{'depthwise ' * depthwise}convolution {window}" + f" in {groups} groups" * (
                groups > 1 and not depthwise
            )
        case Pool(window, combiner):
            return f"{_COMBINED[combiner]} over windows {window}"
        case Contract(left, right, result):
            return f"product {left},{right}->{result}"
        case Reduce(combiner, axes):
            return f"{_COMBINED[combiner]} along axes {list(axes)}"
        case Group(name=name):
            return name
    return type(node.op).__name__.lower()


def describe(layer: Layer) -> str:
    """What the layer computes, such as `convolution 3x3, 1x64x56x56 -> 1x64x56x56`."""
    written = {stage.output for stage in layer.stages} | set(layer.outputs)
    inputs = [view for name, view in layer.views.items() if name not in written and view.constant is None]
    shapes = [", ".join(format_shape(view.buffer.shape) for view in inputs[:4]) or "in place"]
    shapes.append(", ".join(format_shape(layer.views[name].buffer.shape) for name in layer.outputs))
    return f"{', then '.join(map(_kind, _main_nodes(layer))) or layer_name(layer)}: {' -> '.join(shapes)}"


def describe_origins(sources: Origins) -> str:
    shown = [(x.file and str(x)) or f"{_own_name(x)} ({x.operator})".strip() for x in sources[:12]]
    return " + ".join(shown) + f" + {len(sources) - 12} more" * (len(sources) > 12)


def operand_names(layer: Layer) -> dict[str, str]:
    """A name for each buffer within its function: `input`, `kernel`, `bias`, `output` and so on."""
    axes = (
        axis for stage in layer.stages for axis in stage.formula.axes + getattr(stage.formula.reduction, "axes", ())
    )
    taken = {name for name, _ in axes} | {"sum", "product", "largest", "least"}
    if layer.procedure is not None:
        taken |= {buffer.name for buffer in local_buffers(layer.procedure)}
        taken |= {loop.name for node in walk(layer.procedure) if isinstance(node, Tile) for loop in node.loops}
    uses: dict[str, str] = {}
    for stage in layer.stages:
        for part in scalar.walk(stage.formula.value):
            if isinstance(part, Apply):
                roles = FUNCTIONS[part.function].settings or (_CONSTANT_ROLES.get(part.function, ""),) * len(part.args)
                read = (x.value if isinstance(x, Cast) and FUNCTIONS[part.function].settings else x for x in part.args)
                uses.update({x.buffer: role for x, role in zip(read, roles, strict=True) if isinstance(x, Load)})
    produced = {stage.output: stage for stage in layer.stages}

    def role(name: str) -> str:
        view, given = layer.views[name], layer.roles.get(name, "")
        if name in layer.outputs:
            return "output"
        if name in produced:
            op = produced[name].op
            if layer.group and view.tensor != "part":
                return identifier(view.tensor)
            return (
                "filtered"
                if isinstance(op, Conv) and op.groups > 1
                else "features"
                if isinstance(op, Conv)
                else "partial"
            )
        if view.constant is None:
            return {"left": "input", "right": "other", "": "residual"}.get(given, given)
        if given in ("", "input"):
            return uses.get(name) or "values"
        return "weight" if given in ("left", "right") else given

    namer = Namer(taken)
    return {name: namer(role(name)) for name in layer.views}
