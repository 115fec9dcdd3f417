"""What the passes share: one sweep over a graph that offers each node to a rule.

A rule looks back from its node through `Rewriter.producer`, and either declines with None or builds the values that
replace the node's results. The nodes that it builds are offered to the rule in turn, so each rewrite must make
progress. A replaced value keeps its identity, and with that its name.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.core.diagnostics import merge_origins
from tilewright.core.dtypes import Shape
from tilewright.core.scalar import Const, Expr, Operand
from tilewright.core.sizes import Undecided
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Graph, Node, Value, live_nodes
from tilewright.graph.ops.control import Control
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.optimize.expressions import Operands

Pass = Callable[[Graph], Graph]
Rule = Callable[["Rewriter", Node], Value | Sequence[Value] | None]

MAX_ORIGINS = 100
"""For one node. They are copied at each step of a chain that collapses, and into each layer that inlines the node."""


def everywhere(change: Pass) -> Pass:
    """Makes a pass apply to the bodies of branches and loops too, innermost first."""

    @functools.wraps(change)
    def nested(graph: Graph) -> Graph:
        nodes = (replace(n, op=n.op.map_bodies(nested)) if isinstance(n.op, Control) else n for n in graph.nodes)
        return change(replace(graph, nodes=tuple(nodes)))

    return nested


def rewrite(graph: Graph, *rules: Rule) -> Graph:
    """Replaces each node by what the first rule that accepts it builds, and drops what is then unused."""
    return Rewriter(graph).sweep(rules)


class Rewriter(Builder):
    """A builder that also knows the graph so far."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph
        self._pending = list(reversed(live_nodes(graph.nodes, graph.outputs)))
        self._uses = Counter([*graph.outputs, *(value for node in self._pending for value in node.inputs)])
        self._kept: list[Node] = []
        self._places: dict[Value, int] = {}
        self._replaced: dict[Value, Value] = {}

    def producer(self, value: Value) -> Node | None:
        return self._kept[self._places[value]] if value in self._places else None

    def place(self, value: Value) -> int:
        """Larger for a value that is computed later."""
        return self._places.get(value, -1)

    def uses(self, value: Value) -> int:
        """How often `value` is an input of a node that is still needed, or an output of the graph."""
        return self._uses[value]

    def is_private(self, value: Value) -> bool:
        """Whether `value` has one use only, so that replacing its user leaves it dead."""
        return self._uses[value] == 1

    def private_producer(self, value: Value) -> Node | None:
        return self.producer(value) if self.is_private(value) else None

    def absorb(self, *nodes: Node) -> None:
        """Credits the nodes that are built from here on with the origins of `nodes` too."""
        self.origin = merge_origins(*(node.origin for node in nodes), self.origin)[-MAX_ORIGINS:]

    def elementwise(self, expr: Expr, operands: Sequence[Value], shape: Shape) -> Value:
        """`expr` at `shape`, taking each operand that it uses once and no others."""
        used = Operands()
        expr = used.adopt(expr, operands)
        match expr:
            case Const(value, dtype):
                result = self.constant(value, dtype)
            case Operand():
                result = used.values[0]
            case _:
                result = self.add(Elementwise(expr), *used.values)
        padded = (1,) * (len(shape) - result.rank) + result.shape
        return self.reshape(result, shape) if padded == shape else self.broadcast(result, shape)

    def sweep(self, rules: Sequence[Rule]) -> Graph:
        while self._pending:
            node = self._pending.pop()
            if any(value in self._replaced for value in node.inputs):
                node = replace(node, inputs=tuple(map(self._current, node.inputs)))
            if not any(self._try(rule, node) for rule in rules):
                self._places.update(dict.fromkeys(node.outputs, len(self._kept)))
                self._kept.append(node)
        outputs = tuple(map(self._current, self._graph.outputs))
        return replace(self._graph, nodes=live_nodes(self._kept, outputs), outputs=outputs)

    def _current(self, value: Value) -> Value:
        while value in self._replaced:
            value = self._replaced[value]
        return value

    def _try(self, rule: Rule, node: Node) -> bool:
        # The prime tells a step on the way from the user's tensor of that name, which holds other numbers.
        self.nodes, self.origin, self.name = [], node.origin, node.outputs[0].name.rstrip("'") + "'"
        try:
            found = None if node.op.has_effect else rule(self, node)
        except Undecided:
            return False  # The rule holds for some sizes only, or needs a number.
        if found is None:
            return False
        results = [found] if isinstance(found, Value) else found
        built = live_nodes(self.nodes, results)
        fresh = {value for new in built for value in new.outputs}
        inherited: dict[Value, Value] = {}
        for old, result in zip(node.outputs, results, strict=True):
            if result in fresh and result not in inherited:
                inherited[result] = old
            else:
                self._replaced[old] = inherited.get(result, result)
                self._uses[self._replaced[old]] += self._uses.pop(old, 0)
        for new in reversed(built):
            inputs, outputs = (tuple(inherited.get(x, x) for x in values) for values in (new.inputs, new.outputs))
            self._uses.update(inputs)
            self._pending.append(Node(new.op, inputs, outputs, new.origin))
        self._release(node)
        return True

    def _release(self, node: Node) -> None:
        unused = list(node.inputs)
        while unused:
            self._uses[value := unused.pop()] -= 1
            producer = self.producer(value)
            if producer and not producer.op.has_effect and not any(self._uses[result] for result in producer.outputs):
                unused += producer.inputs
