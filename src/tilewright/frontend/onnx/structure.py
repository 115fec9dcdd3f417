"""The structure of an ONNX graph: the order in which its nodes can run, its cycles, and its size once expanded."""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import onnx
from onnx import AttributeProto, GraphProto, NodeProto

from tilewright.core.diagnostics import Origin, Problem, TilewrightError
from tilewright.frontend.limits import MAX_NESTING, check_node_count, over_limit

DOCS = "docs/models.md#graph-structure"
_REMEDY = "Export the model again, or repair the graph."

FunctionKey = tuple[str, str, str]


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def function_key(node: NodeProto) -> FunctionKey:
    return domain_of(node.domain), node.op_type, node.overload


def origin_of(node: NodeProto, prefix: str = "") -> Origin:
    """Many exporters leave nodes unnamed. Such a node goes by the name of its result."""
    return Origin(prefix + (node.name or next(filter(None, node.output), "")), node.op_type or "?")


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH)


def stored_tensors(graph: GraphProto) -> dict[str, onnx.TensorProto | onnx.SparseTensorProto]:
    return {x.name: x for x in graph.initializer} | {x.values.name: x for x in graph.sparse_initializer}


def given_names(graph: GraphProto) -> set[str]:
    """Returns the names that a graph has before any node runs."""
    return {*(value.name for value in graph.input), *stored_tensors(graph)}


def names_read(node: NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs read from outside."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = given_names(graph).union(*(inner.output for inner in graph.node))
        read = [name for inner in graph.node for name in names_read(inner)] + [value.name for value in graph.output]
        names += [name for name in read if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def running_order(
    nodes: Sequence[NodeProto], given: Container[str], results: Iterable[str]
) -> tuple[list[NodeProto], list[Problem]]:
    """The nodes that `results` depend on, as near to their written order as possible. Nodes in a cycle come last."""
    problems: list[Problem] = []
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers or name in given:
                problems.append(Problem(f"the tensor {name!r} is defined twice", str(origin_of(node)), _REMEDY, DOCS))
            else:
                producers[name] = position

    needs: dict[int, set[int]] = {}
    pending = [producers[name] for name in results if name in producers]
    while pending:
        if (position := pending.pop()) not in needs:
            needs[position] = {producers[name] for name in names_read(nodes[position]) if name in producers}
            pending += needs[position]

    readers: dict[int, list[int]] = {position: [] for position in needs}
    for position, sources in needs.items():
        for source in sources:
            readers[source].append(position)
    ready = sorted(position for position, sources in needs.items() if not sources)
    order = []
    while ready:
        order.append(position := heapq.heappop(ready))
        for reader in readers[position]:
            needs[reader].remove(position)
            if not needs[reader]:
                heapq.heappush(ready, reader)
    stuck = sorted(position for position, sources in needs.items() if sources)
    problems += _cycles(nodes, stuck, needs)
    return [nodes[position] for position in order + stuck], problems


def _cycles(nodes: Sequence[NodeProto], stuck: Sequence[int], needs: Mapping[int, set[int]]) -> Iterator[Problem]:
    seen: set[int] = set()
    for position in stuck:
        path = []
        while position not in seen:
            seen.add(position)
            path.append(position)
            position = min(needs[position])
        if position in path:
            cycle = [position, *reversed(path[path.index(position) :])]
            names = [repr(origin_of(nodes[member]).name) for member in cycle]
            shown = " -> ".join(names if len(names) <= 8 else [*names[:6], "...", names[-1]])
            yield Problem(f"the graph has a cycle: {shown}", str(origin_of(nodes[position])), _REMEDY, DOCS)


def check_expansion(graph: GraphProto, functions: Mapping[FunctionKey, onnx.FunctionProto]) -> None:
    """Refuses recursion, and functions that multiply into too many nodes, without expanding any."""
    sizes: dict[FunctionKey, int] = {}

    def size(nodes: Sequence[NodeProto], callers: tuple[FunctionKey, ...], depth: int) -> int:
        if depth > MAX_NESTING:
            raise over_limit("the nesting of graphs and functions", MAX_NESTING, "levels")
        count = len(nodes)
        for node in nodes:
            count += sum(size(body.node, callers, depth + 1) for body in subgraphs(node))
            if (key := function_key(node)) in callers:
                raise TilewrightError(f"the function {node.op_type!r} calls itself", origin_of(node), _REMEDY, DOCS)
            if key in functions and key not in sizes:
                sizes[key] = size(functions[key].node, (*callers, key), depth + 1)
            count += sizes.get(key, 0)
        return count

    check_node_count(size(graph.node, (), 0))


def without_inputs(nodes: Sequence[NodeProto], absent: set[str]) -> Sequence[NodeProto]:
    """A function's nodes for a call that leaves out the inputs `absent`."""
    if not absent:
        return nodes
    copies = list(GraphProto(node=nodes).node)
    pending = list(copies)
    while pending:
        node = pending.pop()
        node.input[:] = ["" if name in absent else name for name in node.input]
        pending += [inner for body in subgraphs(node) for inner in body.node]
    return copies


def attributes_of(node: NodeProto, arguments: Mapping[str, AttributeProto]) -> dict[str, AttributeProto]:
    """An attribute that refers to one of the enclosing function takes its value, or is dropped if that is absent."""
    found = {}
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            found[attribute.name] = attribute
        elif attribute.ref_attr_name in arguments:
            found[attribute.name] = AttributeProto()
            found[attribute.name].CopyFrom(arguments[attribute.ref_attr_name])
            found[attribute.name].name = attribute.name
    return found


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in owner.opset_import}
