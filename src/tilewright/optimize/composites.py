"""Expands composite operations into the simpler ones that they stand for.

%y = Softmax<axis=1>(%x)       ->       %peak = Reduce<max>(%x);  %powers = Elementwise<exp(x0 - x1)>(%x, %peak) ...
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.composites import Composite
from tilewright.optimize.rewriter import Rewriter, everywhere, rewrite


def expand_composites(graph: Graph, which: Callable[[Node], bool] | None = None) -> Graph:
    """Expands the composite nodes that `which` accepts, or all of them, in nested graphs too."""

    def expand(rewriter: Rewriter, node: Node) -> Sequence[Value] | None:
        if isinstance(node.op, Composite) and (which is None or which(node)):
            return node.op.expand(rewriter, *node.inputs)
        return None

    return everywhere(lambda body: rewrite(body, expand))(graph)
