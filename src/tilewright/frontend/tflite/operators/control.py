"""Control flow, and resource variables. A body takes and gives, after its own tensors, the variables that it uses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright.core.dtypes import DType
from tilewright.core.scalar import select
from tilewright.frontend.tflite.registry import TfliteNode, operator
from tilewright.frontend.tflite.tensors import Tensor
from tilewright.frontend.tflite.variables import Frame
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Graph, Value, expect, live_nodes
from tilewright.graph.ops.control import COUNTER, Branch, Repeat


@operator("VAR_HANDLE")
def variable_handle(b: Builder, node: TfliteNode) -> Tensor:
    name = "/".join(filter(None, (node.option("container", ""), node.option("shared_name", ""))))
    return Tensor(b.constant(False), variable=name or "variable")


@operator("READ_VARIABLE")
def read(b: Builder, node: TfliteNode, handle: Tensor) -> Value:
    held = node.frame.after.get(handle.variable)
    return node.frame.read_variable(handle.variable, node.output.holding(held) if held else node.output)


@operator("ASSIGN_VARIABLE", data=1)
def assign(b: Builder, node: TfliteNode, handle: Tensor, x: Tensor) -> list[Value]:
    node.frame.write_variable(handle.variable, x)
    return []


@operator("CALL_ONCE")
def call_once(b: Builder, node: TfliteNode) -> list[Value]:
    """What the subgraph assigns takes the place of a variable until a flag in the state says that a run is over."""
    number, frame = node.option("init_subgraph_index"), node.frame
    first = Frame(frame.builder, frame.before, dict(frame.after))
    node.call(number, first, [])
    for variable, value in first.after.items():
        held = frame.after.setdefault(variable, frame.before[variable])
        is_zero = value.constant is not None and not any(value.constant.tobytes())
        if value is not held and not (is_zero and held is frame.before[variable]):
            frame.write(flag := f"has run subgraph {number}", b.constant(True))
            frame.write(variable, b.map(select, frame.before[flag], held, value))
    return []


def _flag(b: Builder, condition: Sequence[Tensor]) -> Value:
    expect([(x.dtype, x.value.type.size) for x in condition] == [(DType.BOOL, 1)], "its condition must be one bool")
    return b.reshape(condition[0].value, ())


def _parameters(arguments: Sequence[Tensor]) -> list[Tensor]:
    return [x.holding(Value(x.value.name, x.value.type)) for x in arguments]


def _body(frame: Frame, inputs: Sequence[Value], outputs: Sequence[Value], variables: Mapping[str, Value]) -> Graph:
    after = [frame.read(variable, like) for variable, like in variables.items()]
    results = (*outputs, *after)
    return Graph(
        (*inputs, *map(frame.before.__getitem__, variables)), live_nodes(frame.builder.nodes, results), results
    )


def _call(
    b: Builder, node: TfliteNode, op: Branch | Repeat, inputs: Sequence[Value], variables: Mapping[str, Value]
) -> list[Value]:
    results = b.add_many(op, *inputs, *(node.frame.read(variable, like) for variable, like in variables.items()))
    own = len(results) - len(variables)
    for variable, value in zip(variables, results[own:], strict=True):
        node.frame.write(variable, value)
    return list(results[:own])


@operator("IF")
def branch(b: Builder, node: TfliteNode, condition: Tensor, *arguments: Tensor) -> list[Value]:
    sides = [(Frame(), _parameters(arguments), node.option(f"{side}_subgraph_index")) for side in ("then", "else")]
    results = [node.call(number, frame, parameters) for frame, parameters, number in sides]
    variables = sides[0][0].before | sides[1][0].before
    bodies = (
        _body(frame, [x.value for x in parameters], [x.value for x in outputs], variables)
        for (frame, parameters, _), outputs in zip(sides, results, strict=True)
    )
    return _call(b, node, Branch(*bodies), [_flag(b, [condition]), *(x.value for x in arguments)], variables)


@operator("WHILE")
def loop(b: Builder, node: TfliteNode, *arguments: Tensor) -> list[Tensor]:
    test, frame, parameters = node.option("cond_subgraph_index"), Frame(), _parameters(arguments)
    first = _flag(b, node.call(test, node.frame, arguments))
    results = node.call(node.option("body_subgraph_index"), frame, parameters)
    again, variables = _flag(frame.builder, node.call(test, frame, results)), dict(frame.before)
    inputs, outputs = [x.value for x in parameters], [x.value for x in results]
    op = Repeat(
        _body(frame, [Value("step", COUNTER), *inputs], [again, *outputs], variables),
        len(inputs) + len(variables),
        None,
    )
    expect(len(inputs) == len(outputs), f"its body takes {len(inputs)} tensors, but gives {len(outputs)}")
    values = _call(b, node, op, [first, *(x.value for x in arguments)], variables)[1:]
    return [x.holding(value) for x, value in zip(arguments, values, strict=True)]
