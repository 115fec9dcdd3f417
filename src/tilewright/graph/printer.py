"""The graph as text, for `--dump-ir`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from tilewright.core.names import Namer, identifier
from tilewright.graph.nodes import Graph, Operation, Value
from tilewright.graph.ops.control import Control


def format_operation(op: Operation) -> str:
    shown = (
        f"{field.name}={value}"
        for field in dataclasses.fields(op)
        if field.repr and (value := getattr(op, field.name)) != field.default and not isinstance(value, Graph)
    )
    return f"{type(op).__name__}<{', '.join(shown)}>".removesuffix("<>")


def _lines(graph: Graph, indent: str, namer: Namer) -> Iterator[str]:
    names: dict[Value, str] = {}

    def name(value: Value) -> str:
        if value not in names:
            names[value] = namer(identifier(value.name))
        if value.constant is None:
            return f"%{names[value]}"
        return str(value.constant.tolist()) if value.type.size <= 4 else f"@{names[value]}: {value.type}"

    yield f"{indent}graph({', '.join(f'{name(value)}: {value.type}' for value in graph.inputs)}):"
    for node in graph.nodes:
        operands = ", ".join(map(name, node.inputs))
        results = ", ".join(f"{name(value)}: {value.type}" for value in node.outputs)
        origin = f"  # {', '.join(repr(source.name) for source in node.origin)}" if node.origin else ""
        yield f"{indent}  {results} = {format_operation(node.op)}({operands}){origin}"
        for body in node.op.bodies() if isinstance(node.op, Control) else ():
            yield from _lines(body, indent + "    ", namer)
    yield f"{indent}  return {', '.join(map(name, graph.outputs))}"


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph, "", Namer())) + "\n"
