"""Makes a workload of a graph: a statement for each reduction, and one for each run of elementwise operations.

%t = Conv(%x, %w)                   conv[n, k, h, w] += x[n, c, h + r, w + s] * w[k, c, r, s]
%u = Add(%t, %bias)         =>      relu[n, k, h, w] = max(conv[n, k, h, w] + bias[k], 0)
%y = Relu(%u)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.density import Density
from tilewright.core.diagnostics import Problem, TilewrightError, merge_origins
from tilewright.core.dtypes import Array
from tilewright.core.intervals import simplify
from tilewright.core.names import Namer, identifier
from tilewright.core.scalar import Load
from tilewright.core.sizes import dimensions_of, sizes_in
from tilewright.graph.nodes import Formulaic, Graph, Node, Procedural, Value
from tilewright.graph.ops.composites import Composite
from tilewright.graph.ops.index_maps import Concat
from tilewright.kernel.reads import replaced
from tilewright.kernel.workload import Workload, WorkloadStatement
from tilewright.optimize.composites import expand_composites
from tilewright.plan.inlining import expression_size, inline, is_index_map
from tilewright.tree.formula import Formula, axes_for, subscripts
from tilewright.tree.nodes import Buffer, Extern
from tilewright.tree.traversal import walk

_LARGEST_EXPRESSION = 200
_LOOP_NAMES = (*"abcdefghijklmnopqrstuvwxyz", *(f"i{p}" for p in range(32)), "running", "sum")


def graph_workload(
    graph: Graph, name: str = "model", measure: Callable[[Graph], Mapping[Value, Density]] | None = None
) -> Workload:
    """`measure` gives the densities of the values of the graph, once its composites are expanded."""
    if sizes := list(sizes_in(tuple(x.shape for node in graph.nodes for x in (*node.inputs, *node.outputs)))):
        names = " and ".join(x.label for x in dimensions_of(size.affine for size in sizes))
        what = f"a mapping is for fixed sizes, and this model's depend on {names}"
        raise TilewrightError(
            what, remedy="Give each one size, or use the automatic schedule.", docs="docs/sizes.md#limits"
        )
    while any(isinstance(node.op, Composite) for node in graph.nodes):
        graph = expand_composites(graph)
    namer, labels, tensors, constants = Namer(_LOOP_NAMES), Namer(), dict[str, Buffer](), dict[str, Array]()
    buffers: dict[Value, Buffer] = {}
    densities = measure(graph) if measure else {}

    def declare(wanted: str, like: Value | Buffer) -> Buffer:
        density = densities.get(like) if isinstance(like, Value) else None
        buffer = Buffer(namer(identifier(wanted, "tensor")), like.dtype, like.shape, density=density)
        return tensors.setdefault(buffer.name, buffer)

    def buffer_of(value: Value) -> Buffer:
        if value not in buffers:
            buffers[value] = declare(value.name, value)
            constants.update({} if value.constant is None else {buffers[value].name: value.constant})
        return buffers[value]

    def lowered(node: Node) -> Iterator[WorkloadStatement]:
        inputs, output = [buffer_of(value) for value in node.inputs], buffer_of(node.output)
        label = identifier((node.origin[0].name if node.origin else "") or output.name, "layer")
        plain = WorkloadStatement(
            label, (), output.at(*[0] * len(output.shape)), scalar.Const(0, output.dtype), "", node.origin
        )
        formulas: Sequence[Formula] = ()
        if isinstance(node.op, Formulaic | Concat):
            formulas = (
                node.op.parts(inputs) if isinstance(node.op, Concat) else [node.op.formula(inputs, node.output.type)]
            )
        elif isinstance(node.op, Procedural):
            yield replace(plain, fixed=node.op.statements(inputs, [output]))
        for formula in formulas:
            target, value, reduction = output.at(*formula.indices), formula.value, formula.reduction
            if reduction:
                is_final = value == reduction.result
                partial = (
                    target
                    if is_final
                    else declare(f"{output.name}_sum", replace(output, dtype=reduction.term.dtype)).at(*formula.indices)
                )
                yield replace(
                    plain,
                    axes=formula.axes + reduction.axes,
                    target=partial,
                    value=reduction.term,
                    combiner=reduction.combiner,
                )
                value = replaced(value, reduction.result, partial)
            if value != target:
                yield replace(plain, axes=formula.axes, target=target, value=value)

    if problems := [
        Problem(f"this cannot be mapped: {why}", _where(node), docs="docs/mappings.md")
        for node in graph.nodes
        if (why := _obstacle(node))
    ]:
        raise TilewrightError(problems)
    inputs = tuple(buffer_of(value).name for value in graph.inputs)
    statements = [statement for node in graph.nodes for statement in lowered(node)]
    outputs: list[str] = []
    for value in graph.outputs:
        source = buffer_of(value)
        if source.name in (*outputs, *inputs, *constants):
            axes, copy = axes_for(source.shape), declare(f"{source.name}_out", source)
            statements.append(WorkloadStatement("copy", axes, copy.at(*subscripts(axes)), source.at(*subscripts(axes))))
            source = copy
        outputs.append(source.name)
    statements = [
        replace(x, name=labels(x.name))
        for x in _inlined([_tidied(x) for x in statements if x.points], tensors, outputs)
    ]
    if not statements:
        raise TilewrightError("the model computes nothing, so there is nothing to map")
    used = {*inputs, *outputs, *(load.buffer for x in statements for load in (*x.loads, x.target))}
    tensors, constants = (
        {x: tensors[x] for x in tensors if x in used},
        {x: constants[x] for x in constants if x in used},
    )
    return Workload(name, tuple(statements), tensors, inputs, tuple(outputs), constants)


def _where(node: Node) -> str:
    return str(node.origin[0]) if node.origin else type(node.op).__name__


def _obstacle(node: Node) -> str:
    if not isinstance(node.op, Formulaic | Procedural):
        return "what it runs depends on the data. Pin its condition with --const, or map its body as a model"
    if not isinstance(node.op, Concat) and not all(math.prod(value.shape) for value in (*node.inputs, *node.outputs)):
        return "it has an empty tensor"
    if isinstance(node.op, Procedural):
        inputs, outputs = (
            [Buffer(f"t{id(x)}", x.dtype, x.shape) for x in side] for side in (node.inputs, node.outputs)
        )
        if len(outputs) != 1 or any(isinstance(part, Extern) for part in walk(node.op.statements(inputs, outputs))):
            return "it is an algorithm whose loops depend on the data"
    return ""


def _tidied(statement: WorkloadStatement) -> WorkloadStatement:
    """Without dimensions of one, and with its subscripts simplified."""
    ranges = {name: (0, extent - 1) for name, extent in statement.axes}
    target, value = (scalar.map_indices(x, lambda i: simplify(i, ranges)) for x in (statement.target, statement.value))
    assert isinstance(target, Load)
    return replace(statement, axes=tuple(axis for axis in statement.axes if axis[1] > 1), target=target, value=value)


def _inlined(
    statements: list[WorkloadStatement], tensors: Mapping[str, Buffer], outputs: Sequence[str]
) -> list[WorkloadStatement]:
    """Puts an index map into all its readers, and an elementwise statement into an elementwise one that follows it."""
    whole = Workload("", tuple(statements), tensors, (), ())
    current, readers = {statement: statement for statement in statements}, whole.readers
    for original in statements:
        source, tensor = current[original], original.target.buffer
        users = [current[user] for user in readers[tensor]]
        reads = [load for user in users for load in user.loads if load.buffer == tensor]
        is_simple = all(isinstance(x, Affine) and (x.variable or not x.terms) for x in source.target.indices)
        if tensor in outputs or source.combiner or source.fixed or len(whole.writers[tensor]) > 1 or not is_simple:
            continue
        if any(user.fixed for user in users) or not all(isinstance(x, Affine) for load in reads for x in load.indices):
            continue
        is_view = is_index_map(Formula.of((), source.value))
        is_small = sum(expression_size(x.value) for x in (source, *users)) <= _LARGEST_EXPRESSION
        if is_view or (len(reads) == 1 and is_small and not users[0].combiner and users[0].points <= source.points):
            for user in readers[tensor]:
                current[user] = _absorbed(current[user], source)
            del current[original]
    return list(current.values())


def _absorbed(reader: WorkloadStatement, source: WorkloadStatement) -> WorkloadStatement:
    axes = [(index.variable or "", 1) for index in scalar.indices_of(source.target)]
    producers = {source.target.buffer: Formula.of(axes, source.value)}
    value = inline(Formula.of(reader.axes, reader.value), producers).value
    origin = reader.origin if isinstance(source.value, Load) else merge_origins(source.origin, reader.origin)
    return _tidied(replace(reader, value=value, origin=origin))
