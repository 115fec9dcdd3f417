"""Gives a QDQ model integer inputs and outputs, so that a small device need not hold them as floats.

float x -> Q -> DQ -> ... -> Q -> DQ -> float y      =>      int8 x -> DQ -> ... -> Q -> int8 y
"""

from __future__ import annotations

from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, numpy_helper

from tilewright.core.diagnostics import notice
from tilewright.frontend.onnx.structure import names_read
from tilewright.qdq.editing import remove_unused, replace_all


def to_integer_ports(model: ModelProto) -> list[dict[str, Any]]:
    """Changes `model`, and gives the name, type, scale and zero point of each input and output that it changed."""
    graph, changed = model.graph, []
    for port in (*graph.input, *graph.output):
        if port.type.tensor_type.elem_type != TensorProto.FLOAT:
            continue
        if conversion := _conversion(graph, port.name):
            changed.append(_take_integers(graph, port, conversion))
        else:
            notice(f"{port.name!r} stays float32, since it is not quantized or other nodes read it too.")
    remove_unused(graph)
    return changed


def _conversion(graph: GraphProto, name: str) -> NodeProto | None:
    """The node that stands between the port and its integers, if no other needs its floats."""
    users = [node for node in graph.node if name in (*names_read(node), *node.output)]
    is_input, is_output = (any(port.name == name for port in ports) for ports in (graph.input, graph.output))
    wanted = "QuantizeLinear" if is_input else "DequantizeLinear"
    return users[0] if [node.op_type for node in users] == [wanted] and is_input != is_output else None


def _take_integers(graph: GraphProto, port: ValueInfoProto, conversion: NodeProto) -> dict[str, Any]:
    integers = conversion.output[0] if conversion.input[0] == port.name else conversion.input[0]
    scale, zero_point = (next(x for x in graph.initializer if x.name == name) for name in conversion.input[1:])
    graph.node.remove(conversion)
    for names in (field for node in graph.node for field in (node.input, node.output)):
        replace_all(names, (port.name if name == integers else name for name in names))
    replace_all(graph.value_info, (x for x in graph.value_info if x.name != port.name))
    port.type.tensor_type.elem_type = zero_point.data_type
    zero = numpy_helper.to_array(zero_point)
    return {
        "name": port.name,
        "dtype": zero.dtype.name,
        "scale": float(numpy_helper.to_array(scale)),
        "zero_point": int(zero),
    }
