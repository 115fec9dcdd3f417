"""Finds the values that a model allows for each of its integer inputs.

An index may go as far as the table that it reads. Any other integer may span its type, unless that leads to something
that ONNX leaves open, such as a division by zero or a sum that overflows, on which runtimes may rightly differ.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilewright.api.model import CompiledModel
from tilewright.core import scalar
from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array, DType, Shape
from tilewright.core.scalar import Apply, Cast, Const, Expr, Operand
from tilewright.core.sizes import Dimension, at_sizes, bound
from tilewright.graph.evaluator import evaluate
from tilewright.graph.nodes import Graph, Node, Value, live_nodes
from tilewright.graph.ops.control import Control, Repeat
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.indexing import Check
from tilewright.graph.ops.reductions import Reduce
from tilewright.graph.ops.sizes import Measure

Bounds = tuple[int, int]

_MOST_TRIPS = 8
"""The limit for an integer that only says how often a loop runs."""
_MOST_EXTENTS = 8
"""An input of up to this many integers from which a size follows is taken to hold extents."""
_EXACT_IN_DOUBLE = 2.0**53
_WIDEST_ANGLE = 1024
"""Beyond this, the rounding of its argument alone moves a sine by a noticeable share of the tolerance."""


def draw_integers(generator: np.random.Generator, dtype: DType, shape: Shape, low: int, high: int) -> Array:
    """Uniform values. In a wide range, half are shifted right by a random count, so that every magnitude occurs."""
    values = np.asarray(generator.integers(low, high, shape, dtype.numpy, endpoint=True))
    if (bits := (high - low).bit_length()) > 8:
        shifts = np.where(generator.random(shape) < 0.5, generator.integers(0, bits, shape), 0).astype(dtype.numpy)
        values = np.asarray(np.clip(values >> shifts, low, high))
    if values.size > 2:
        values.flat[generator.choice(values.size, 2, replace=False)] = np.array([low, high], dtype.numpy)
    return values


def integer_ranges(model: CompiledModel, sizes: Mapping[str, int] | None = None) -> dict[str, Bounds]:
    """The range of each input that is not a float, by name, at the given run-time sizes."""
    ports, graph = model.interface.inputs, model.compilation.graph
    ranges = {x.name: (int(x.dtype.lowest), int(x.dtype.highest)) for x in ports if not x.dtype.is_float}
    if graph:
        found = _of_graph(graph, model.compilation.quantized, sizes or {})
        return {port.name: found[x] for port, x in zip(ports, graph.inputs, strict=False) if x in found}
    longest = max((bound(extent) for port in ports for extent in port.shape), default=0)
    for name, (low, high) in (
        symbol for function in model.compilation.program.functions for symbol in function.symbols
    ):
        # An integer that no array bounds counts steps. Loops that do not run would leave nothing to compare.
        high = high if high <= longest else max(low, _MOST_TRIPS)
        ranges[name] = min(max(low, 1), high), high
    return ranges


def _of_graph(graph: Graph, is_quantized: bool, sizes: Mapping[str, int]) -> dict[Value, Bounds]:
    if not (integers := [value for value in graph.inputs if not value.dtype.is_float]):
        return {}
    counts = [node.inputs[0] for node in graph.nodes if isinstance(node.op, Repeat)]
    plain = [node for node in graph.nodes if not node.op.has_effect]
    counting = {*counts, *(value for node in live_nodes(plain, counts) for value in node.inputs)}
    # Quantized arithmetic is proven not to overflow, and evaluating it would take the whole model.
    doubtful = [x for x in _fed_by(graph, integers) if (isinstance(x.op, Check) if is_quantized else _can_object(x))]
    tested = _only(graph, doubtful)
    # While one input is widened, the others hold a value that is known to pass.
    start = next((n for n in (1, 0, 2) if _accepts(tested, dict.fromkeys(integers, (n, n)), sizes)), None)
    if start is None:
        return dict.fromkeys(integers, (0, 1))
    ranges = {value: (min(start, int(value.dtype.highest)),) * 2 for value in integers}
    for value in integers:
        low, high = int(value.dtype.lowest), int(value.dtype.highest)
        if "mask" in value.name.lower() or value.dtype is DType.BOOL:
            # Exporters give attention masks an integer type, and nothing in the graph says that they are flags.
            low, high = 0, 1
        elif value in counting:
            low, high = 1, _MOST_TRIPS
        elif value.type.capacity <= _MOST_EXTENTS and (measured := _measured_from(graph, value)):
            # Far beyond its bound, the end of a slice would always select everything or nothing.
            low, high = 0, min(max(max(x.high, -x.low) for x in measured), high)
        own = _only(tested, [node for node in _fed_by(tested, [value]) if _can_object(node)])
        for side, end in ((1, high), (0, low)):
            ranges[value] = _widened(own, ranges, value, side, end, sizes)
    return ranges


def _widened(
    graph: Graph, ranges: Mapping[Value, Bounds], value: Value, side: int, end: int, sizes: Mapping[str, int]
) -> Bounds:
    """The range of `value` with one of its ends moved as far toward `end` as the graph allows."""
    low, high = ranges[value]

    def moved(distance: int) -> Bounds:
        return (low, max(min(high + distance, end), high)) if side else (min(max(low - distance, end), low), high)

    def fails(part: Graph, distance: int) -> bool:
        return not _accepts(part, {**ranges, value: moved(distance)}, sizes)

    if not fails(graph, 1 << 64):
        return moved(1 << 64)
    bits = bisect.bisect_left(range(62), True, key=lambda n: fails(graph, 1 << n))
    passing = (1 << bits) // 2
    # A check has an exact limit, such as the last row of a table, and what leads to it is quick to evaluate.
    checks = _only(graph, [node for node in graph.nodes if isinstance(node.op, Check)])
    if passing and fails(checks, 2 * passing):
        exact = passing + bisect.bisect_left(
            range(passing + 1, 2 * passing), True, key=functools.partial(fails, checks)
        )
        passing = passing if fails(graph, exact) else exact
    return moved(passing)


def _measured_from(graph: Graph, value: Value) -> list[Dimension]:
    return [node.op.dimension for node in _fed_by(graph, [value]) if isinstance(node.op, Measure)]


def _fed_by(graph: Graph, inputs: Sequence[Value]) -> list[Node]:
    reached, nodes = set(inputs), []
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            nodes.append(node)
    return nodes


def _only(graph: Graph, nodes: Sequence[Node]) -> Graph:
    outputs = tuple(value for node in nodes for value in (*node.outputs, *node.inputs))
    return replace(graph, nodes=live_nodes(graph.nodes, outputs), outputs=outputs)


def _can_object(node: Node) -> bool:
    if isinstance(node.op, Elementwise):
        return any(map(_is_partial, scalar.walk(node.op.expr)))
    return isinstance(node.op, Check | Control | Measure) or _is_integer_sum(node)


def _is_integer_sum(node: Node) -> bool:
    return isinstance(node.op, Reduce) and node.op.combiner in ("add", "mul") and node.output.dtype.is_integer


def _is_partial(expr: Expr) -> bool:
    match expr:
        case Cast(value, dtype):
            return value.dtype.is_float and dtype.is_integer
        case Apply("sin" | "cos" | "tan" | "mod" | "fmod"):
            return True
        case Apply("div" | "floor_div" | "shift_left" | "shift_right", (_, Const(value))) if value > 0:
            return False
        case Apply("div" | "floor_div" | "pow" | "shift_left" | "shift_right", _, dtype):
            return dtype.is_integer
    return False


def _accepts(graph: Graph, ranges: Mapping[Value, Bounds], sizes: Mapping[str, int]) -> bool:
    """Tries inputs that are drawn from the ranges, and inputs that are all at either end of them."""
    generator = np.random.default_rng(0)

    def values(x: Value, end: int | None) -> Array:
        shape = at_sizes(x.shape, sizes)
        if x not in ranges:
            return np.asarray(generator.standard_normal(shape), x.dtype.numpy)
        low, high = (min(n, int(x.dtype.highest)) for n in ranges[x])
        if end is not None:
            return np.full(shape, (low, high)[end], x.dtype.numpy)
        drawn = draw_integers(generator, x.dtype, shape, low, high)
        # Zero is the value that a divisor may not have, and a wide range would seldom give it.
        drawn.flat[:1] = min(max(0, low), high)
        return drawn

    for end in (1, 0, None) if graph.nodes else ():
        try:
            known = dict(zip(graph.outputs, evaluate(graph, [values(x, end) for x in graph.inputs]), strict=True))
        except TilewrightError:
            return False
        nodes = (node for node in graph.nodes if _can_object(node) and node.outputs[0] in known)
        with np.errstate(all="ignore"):
            if not all(_is_defined(node, known) for node in nodes if all(x in known for x in node.inputs)):
                return False
    return True


def _is_defined(node: Node, known: Mapping[Value, Array]) -> bool:
    def leaf(operand: Expr) -> Array:
        assert isinstance(operand, Operand)
        return known[node.inputs[operand.position]]

    if isinstance(node.op, Reduce):
        return _fits(node.op.evaluate(np.abs(known[node.inputs[0]].astype(np.float64)))[0], node.output.dtype)
    for part in filter(_is_partial, scalar.walk(node.op.expr)) if isinstance(node.op, Elementwise) else ():
        a, *rest = (np.asarray(scalar.evaluate(x, leaf), np.float64) for x in scalar.children(part))
        match part:
            case Cast():
                is_defined = _fits(a, part.dtype)
            case Apply("sin" | "cos" | "tan"):
                is_defined = bool((np.abs(a) <= _WIDEST_ANGLE).all())
            case Apply("pow"):
                is_defined = bool((rest[0] >= 0).all()) and _fits(a ** rest[0], part.dtype)
            case Apply("shift_left" | "shift_right"):
                is_defined = bool(((rest[0] >= 0) & (rest[0] < part.dtype.bits)).all())
            case _ if part.dtype.is_float:
                is_defined = bool((np.abs(a) <= _WIDEST_ANGLE * np.abs(rest[0])).all())
            case _:
                # The lowest integer has no quotient by -1. ONNX Runtime takes `fmod` of integers in double.
                is_exact = not isinstance(part, Apply) or part.function != "fmod" or _fits(a, part.dtype)
                is_defined = is_exact and not ((rest[0] == 0) | ((rest[0] < 0) & (a <= part.dtype.lowest))).any()
        if not is_defined:
            return False
    return True


def _fits(values: Array, dtype: DType) -> bool:
    return bool(((values >= dtype.lowest) & (values <= dtype.highest) & (np.abs(values) < _EXACT_IN_DOUBLE)).all())
