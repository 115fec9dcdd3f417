"""Makes a workload of a graph's layers: a statement for each of their stages.

The layers are planned as for compiling, except that whatever a mapping chooses is left open. So no tensor has a layout
or a second name, and a reduction shares its stage with nothing.

%t = Conv(%x, %w)                   conv[n, k, h, w] += x[n, c, h + r, w + s] * w[k, c, r, s]
%u = Add(%t, %bias)         =>      relu[n, k, h, w] = max(conv[n, k, h, w] + bias[k], 0)
%y = Relu(%u)
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from tilewright.core import scalar
from tilewright.core.affine import Affine
from tilewright.core.density import Density
from tilewright.core.diagnostics import Problem, TilewrightError, merge_origins
from tilewright.core.dtypes import DType
from tilewright.core.intervals import simplify
from tilewright.core.names import Namer, identifier
from tilewright.core.scalar import Const, Load
from tilewright.core.sizes import dimensions_of, sizes_in
from tilewright.graph.nodes import Formulaic, Graph, Node, Procedural, Value
from tilewright.graph.ops.composites import Composite
from tilewright.graph.ops.index_maps import Broadcast, Concat, Reshape, Slice, Transpose
from tilewright.kernel.kernel import KernelStage
from tilewright.kernel.reads import replaced
from tilewright.kernel.workload import Workload, WorkloadStatement
from tilewright.optimize.composites import expand_composites
from tilewright.plan.fusion import BlockPlanner, Deferred
from tilewright.plan.inlining import expression_size, is_index_map
from tilewright.plan.layers import Layer, View, all_layers
from tilewright.plan.layouts import Order
from tilewright.plan.storage import Storage
from tilewright.tree.formula import Formula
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
    obstacles = [(why, _where(node)) for node in graph.nodes if (why := _obstacle(node))]
    if obstacles:
        raise TilewrightError(
            [Problem(f"this cannot be mapped: {x}", at, docs="docs/mappings.md") for x, at in obstacles]
        )
    model, labels = _Tensors(graph, measure(graph) if measure else {}), Namer()
    layers = all_layers(_StatementPlanner(model, graph).items())
    statements = tuple(replace(x, name=labels(x.name)) for layer in layers for x in _statements(layer) if x.points)
    if not statements:
        raise TilewrightError("the model computes nothing, so there is nothing to map")
    inputs, outputs = (tuple(view.storage for view in side) for side in (model.inputs, model.outputs))
    used = {*inputs, *outputs, *(load.buffer for x in statements for load in (*x.loads, x.target))}
    views = {tensor: view for tensor, view in model.views.items() if tensor in used}
    constants = {tensor: view.constant for tensor, view in views.items() if view.constant is not None}
    return Workload(name, statements, {x: view.buffer for x, view in views.items()}, inputs, outputs, constants)


class _Tensors(Storage):
    """Row-major tensors under the names that mapping files use. A value has its name whether or not it is stored."""

    def __init__(self, graph: Graph, densities: Mapping[Value, Density]) -> None:
        super().__init__(namer=Namer(_LOOP_NAMES))
        values = (*graph.inputs, *(x for node in graph.nodes for x in (*node.inputs, *node.outputs)), *graph.outputs)
        self._own = {x: self.declare(x.name, x.dtype, x, densities.get(x)) for x in dict.fromkeys(values)}
        self.inputs, self.outputs = [self._own[value] for value in graph.inputs], list[View]()
        for value in graph.outputs:
            view = self._own[value]
            needs_copy = view in (*self.inputs, *self.outputs) or value.constant is not None
            self.outputs.append(self.declare(f"{view.storage}_out", value.dtype, value) if needs_copy else view)

    def declare(self, wanted: str, dtype: DType, like: Value, density: Density | None = None) -> View:
        name = self.namer(identifier(wanted, "tensor"))
        return self.views.setdefault(name, View(Buffer(name, dtype, like.shape, density=density), name))

    def like(self, value: Value, order: Order | None = None, storage: str = "") -> View:
        return self._own[value]


class _StatementPlanner(BlockPlanner):
    """Puts an index map into all its readers, and an elementwise formula into an elementwise one that follows it."""

    model: _Tensors

    def __init__(self, model: _Tensors, graph: Graph) -> None:
        super().__init__(model, graph, model.inputs, model.outputs)
        self._absorbed = Counter[Node]()

    def _as_view(self, node: Node) -> None:
        return None

    def _store(self, value: Value, order: Order | None = None) -> View:
        return super()._store(value)

    def _inlines(self, value: Value, consumer: Node) -> bool:
        return True

    def _defer(self, value: Value, deferred: Deferred) -> None:
        formula = deferred.formula
        if (reduction := formula.reduction) and formula.value != reduction.result:
            sums = self.model.declare(f"{self.model.like(value).storage}_sum", reduction.term.dtype, value).buffer
            self._emit([KernelStage("", sums.name, replace(formula, value=reduction.result))], deferred.nodes)
            rest = replaced(formula.value, reduction.result, sums.at(*formula.indices))
            formula = Formula(formula.axes, formula.indices, rest)
            deferred = replace(deferred, formula=formula, nodes=deferred.nodes[-1:], op=None)
        if self._is_inlined(value, formula):
            axes = (
                (index.variable or f"unit {p}", n)
                for p, (index, n) in enumerate(zip(formula.indices, value.shape, strict=True))
            )
            self.deferred[value] = replace(deferred, formula=Formula.of(tuple(axes), formula.value))
            self._absorbed.update(dict.fromkeys(self.consumers[value], expression_size(formula.value) - 1))
        else:
            self.deferred[value] = deferred
            self._store(value)

    def _is_inlined(self, value: Value, formula: Formula) -> bool:
        readers = self.consumers[value]
        if (
            value in self.destination
            or formula.reduction
            or not all(x.variable or not x.terms for x in formula.indices)
        ):
            return False
        if not readers or not all(isinstance(node.op, Formulaic | Concat) for node in readers):
            return False
        name = self.model.like(value).storage
        users = ((node, KernelStage("", "", user)) for node in readers for user in self._formulas(node))
        reads = [
            (node, x.formula, load) for node, x in users for load in dict.fromkeys(x.loads()) if load.buffer == name
        ]
        if not all(isinstance(index, Affine) for _, _, load in reads for index in load.indices):
            return False
        if is_index_map(formula) or len(reads) != 1:
            return is_index_map(formula)
        ((node, user, _),) = reads
        size = expression_size(formula.value) + expression_size(user.value) + self._absorbed[node]
        return (
            not user.reduction and size <= _LARGEST_EXPRESSION and math.prod(user.extents.values()) <= value.type.size
        )

    def _formulas(self, node: Node) -> list[Formula]:
        operands = [self.model.like(value).buffer for value in node.inputs]
        if isinstance(node.op, Concat):
            return list(node.op.parts(operands))
        assert isinstance(node.op, Formulaic)
        return [node.op.formula(operands, node.output.type)]


def _statements(layer: Layer) -> Iterator[WorkloadStatement]:
    result, name = layer.views[layer.outputs[0]], "copy"
    result_buffer = replace(result.buffer, name=result.storage)
    for node in layer.nodes[-1:]:
        name = identifier((node.origin[0].name if node.origin else "") or result.storage, "layer")
    computing = (node for node in layer.nodes[:-1] if not isinstance(node.op, Reshape | Transpose | Slice | Broadcast))
    origin = merge_origins(*(node.origin for node in (*computing, *layer.nodes[-1:])))
    if layer.procedure is not None:
        first = result_buffer.at(*[0] * len(result_buffer.shape))
        yield WorkloadStatement(name, (), first, Const(0, first.dtype), "", origin, layer.procedure)
    for formula in (stage.formula for stage in layer.stages):
        reduction, target = formula.reduction, result_buffer.at(*formula.indices)
        value, combiner = (reduction.term, reduction.combiner) if reduction else (formula.value, "")
        yield _tidied(WorkloadStatement(name, formula.all_axes, target, value, combiner, origin))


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
    """The statement without its dimensions of extent one, and with its subscripts simplified."""
    ranges = {name: (0, extent - 1) for name, extent in statement.axes}
    target, value = (scalar.map_indices(x, lambda i: simplify(i, ranges)) for x in (statement.target, statement.value))
    assert isinstance(target, Load)
    return replace(statement, axes=tuple(axis for axis in statement.axes if axis[1] > 1), target=target, value=value)
