"""Rewrites float operations as integer ones, node by node, as a `Recipe` says.

    %x = Dequantize(%q, 0.05, -128)
    %a = Conv(%x, @w)                        %a = Conv<accumulator=i32, pad_value=-128>(%q, @w8)
    %b = Elementwise<x0 + x1>(%a, @b)   ->   %y = Elementwise<i8(clamp(requantize(x0, 9, x1, x2, 14)))>(%a, @m, @o)
    %y = Quantize(%b, 0.1, 4)

An operation without an integer form stays in floating point, between conversions.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tilewright.core.diagnostics import Origins, merge_origins
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, Operand, children
from tilewright.core.sizes import fixed_part, is_fixed
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Graph, Node, TensorType, Value, live_nodes
from tilewright.graph.ops.composites import Normalize, Softmax
from tilewright.graph.ops.control import Branch, Control, Repeat
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.indexing import Gather, Scatter
from tilewright.graph.ops.quantized import Dequantize, Quantize
from tilewright.graph.ops.reductions import Accumulate, Contract, Reduce
from tilewright.graph.ops.selection import Rank
from tilewright.graph.ops.sizes import Positions, Sizes
from tilewright.graph.ops.windows import Conv, Pool
from tilewright.quantize import reductions
from tilewright.quantize.elements import convert_element, tabulate, whole_numbers
from tilewright.quantize.moves import move, moved_inputs
from tilewright.quantize.precisions import Precision
from tilewright.quantize.prepare import touches_floats
from tilewright.quantize.products import Product, by_side, multiply_accumulate, weight_grid, with_weights
from tilewright.quantize.ranges import activation_grid, fixed_point_grid
from tilewright.quantize.recipe import Recipe
from tilewright.quantize.requantize import integers, look_up, ordered, requantize, settled
from tilewright.quantize.scaled import (
    Grid,
    Lookup,
    NoIntegerForm,
    Scaled,
    binary_grid,
    constant_grid,
    reach_of,
    with_headroom,
)

Held = Value | Scaled | Lookup
"""What stands for a tensor of the old graph in the new one."""


@dataclass(slots=True)
class Trace:
    """What conversion did, for the error report."""

    rounded: dict[Value, tuple[Value, Grid, Origins]] = field(default_factory=dict)
    """The narrowest integers of each tensor of the float graph that was rounded to a grid."""
    refused: list[tuple[Node, str]] = field(default_factory=list)
    """The nodes that had no integer form, and why."""


def convert(graph: Graph, recipe: Recipe) -> tuple[Graph, Trace]:
    converter = _Converter(recipe, Trace())
    converter.run(graph, graph.inputs)
    outputs = tuple(converter.as_declared(value) for value in graph.outputs)
    return replace(graph, nodes=live_nodes(converter.builder.nodes, outputs), outputs=outputs), converter.trace


class _Converter:
    def __init__(self, recipe: Recipe, trace: Trace) -> None:
        self.recipe, self.trace, self.builder = recipe, trace, Builder()
        self.held: dict[Value, Held] = {}
        self._floats: dict[Value, Value] = {}
        self._operands: dict[tuple[Value, Precision, int], Scaled] = {}
        self._unbuilt: dict[Value, Origins] = {}
        """The nodes that so far have changed only a tensor's description."""

    def run(self, graph: Graph, inputs: Sequence[Held]) -> None:
        self.held.update(zip(graph.inputs, inputs, strict=True))
        for value in graph.inputs:
            self._store(value)
        for node in graph.nodes:
            self._enter(node)
            results = None
            if node in self.recipe.nodes and touches_floats(node):
                try:
                    results = self._convert(node)
                except NoIntegerForm as reason:
                    self.trace.refused.append((node, str(reason)))
            self.held.update(zip(node.outputs, results or self._copy(node), strict=True))
            for value in node.outputs:
                self._finish(value)

    def _holder(self, value: Value) -> Held:
        return self.held.get(value, value)

    def _convert_on(self, op: Quantize | Dequantize, x: Value, grid: Grid, real: DType) -> Value:
        scale = self.builder.constant(grid.scale, real.arithmetic, "scale")
        return self.builder.add(op, x, scale, self.builder.constant(grid.zero_point, grid.dtype, "zero_point"))

    def _enter(self, node: Node) -> None:
        fused = node.inputs if isinstance(node.op, Elementwise | Quantize) else ()
        self.builder.origin = merge_origins(*(self._unbuilt.get(value, ()) for value in fused), node.origin)
        self.builder.name = node.outputs[0].name

    def _finish(self, value: Value) -> None:
        held = self.held[value]
        if isinstance(held, Scaled):
            self.held[value] = held = replace(held, seen=self.recipe.seen(value))
        self._store(value)
        if isinstance(held := self.held[value], Lookup) or (isinstance(held, Scaled) and not held.grid()):
            self._unbuilt[value] = self.builder.origin

    def _store(self, value: Value) -> None:
        grid, held = self.recipe.grids.get(value), self.held[value]
        own = held.grid() if isinstance(held, Scaled) else None
        if grid is None or (isinstance(held, Scaled) and held.is_constant):
            return
        if own and own.dtype.bits <= grid.dtype.bits and own.dtype.bits < 32:
            return
        if isinstance(held, Value):
            self._floats[value] = held
        with contextlib.suppress(NoIntegerForm):
            self.held[value] = self._round(value, grid)

    def _round(self, value: Value, grid: Grid) -> Scaled:
        held = self._holder(value)
        with self.builder.naming(value.name):
            if isinstance(held, Value) and held.constant is None:
                result = Scaled.on(grid, self._convert_on(Quantize(), held, grid, held.dtype))
            elif isinstance(held, Lookup):
                result = look_up(self.builder, held, grid)
            else:
                result = requantize(self.builder, self.scaled(value), grid)
        earlier = self.trace.rounded.get(value)
        if not result.is_constant and (earlier is None or earlier[1].dtype.bits > grid.dtype.bits):
            self.trace.rounded[value] = integers(result), grid, earlier[2] if earlier else self.builder.origin
        return replace(result, seen=self.recipe.seen(value))

    def scaled(self, value: Value) -> Scaled:
        held = self._holder(value)
        if isinstance(held, Lookup):
            return replace(look_up(self.builder, held), seen=self.recipe.seen(value))
        if isinstance(held, Scaled):
            return held
        if held.constant is not None:
            return Scaled.constant(held.constant)
        if (seen := self.recipe.seen(value)) is None:
            raise NoIntegerForm("the range of its input is not known")
        self._floats[value] = held
        self.held[value] = result = self._round(value, fixed_point_grid(seen, Precision.FX32))
        return result

    def as_declared(self, value: Value) -> Value:
        """The tensor in the type that the old graph gives it."""
        held = self._holder(value)
        if isinstance(held, Value):
            return held
        if value not in self._floats:
            with self.builder.naming(value.name):
                self._floats[value] = self._as_floats(self.scaled(value), value.type)
        return self._floats[value]

    def _as_floats(self, x: Scaled, wanted: TensorType) -> Value:
        if x.is_constant:
            values = np.broadcast_to(x.values(), fixed_part(wanted.shape)).copy()
            return self.builder.broadcast(self.builder.constant(values, wanted.dtype), wanted.shape)
        x = settled(self.builder, x)
        return self.builder.cast(self._convert_on(Dequantize(), integers(x), x.own_grid, wanted.dtype), wanted.dtype)

    def _copy(self, node: Node) -> Sequence[Held]:
        inputs = tuple(map(self.as_declared, node.inputs))
        self.builder.nodes.append(replace(node, inputs=inputs))
        return node.outputs

    def _convert(self, node: Node) -> Sequence[Held] | None:
        builder, op, first = self.builder, node.op, node.inputs[0] if node.inputs else node.outputs[0]
        if isinstance(op, Quantize | Dequantize):
            return self._conversion(node)
        if any(value.type.size == 0 for value in node.inputs):
            raise NoIntegerForm("one of its inputs is empty")
        if moved := moved_inputs(node):
            return [self._move(node, moved)]
        match op:
            case Elementwise():
                return [self._element(node, op)]
            case Conv() | Contract():
                return [self._product(node, Product(op, (first.shape, node.inputs[1].shape)))]
            case Sizes() | Positions():
                return [whole_numbers(builder, op)]
            case Reduce(combiner="add"):
                count = math.prod(first.shape[axis] for axis in op.axes)
                return [reductions.summed(builder, op, self.scaled(first), count)]
            case Pool(combiner="add"):
                return [reductions.summed(builder, op, self.scaled(first), math.prod(op.window.kernel))]
            case Accumulate(combiner="add"):
                return [reductions.summed(builder, op, self.scaled(first), first.shape[op.axis])]
            case Scatter(combiner="add"):
                data, updates = map(self.scaled, node.inputs[:2])
                indices = list(map(self.as_declared, node.inputs[2:]))
                return [reductions.scatter_add(builder, op, data, updates, indices)]
            case Softmax():
                return [reductions.softmax(builder, op, self.scaled(first))]
            case Normalize():
                return [reductions.normalize(builder, op, self.scaled(first))]
            case Rank():
                return [builder.add(op, integers(ordered(builder, self.scaled(first))))]
            case Branch() | Repeat():
                return self._control(node, op)
        raise NoIntegerForm("the operation has no integer form")

    def _conversion(self, node: Node) -> Sequence[Held] | None:
        grid, source = constant_grid(node), node.inputs[0]
        if grid is None:
            raise NoIntegerForm("its scale is computed at run time")
        if isinstance(node.op, Dequantize):
            return [Scaled.on(grid, self.as_declared(source))]
        if isinstance(self._holder(source), Value):
            return None
        return [integers(self._round(source, grid))]

    def _element(self, node: Node, op: Elementwise) -> Held:
        sources = [x for x in children(op.expr) or (op.expr,) if isinstance(x, Const | Operand)]
        held = [self._holder(value) for value in node.inputs]
        if table := tabulate(op, held):
            return table
        args = [
            self.builder.constant(x.value, x.dtype) if isinstance(x, Const) else node.inputs[x.position]
            for x in sources
        ]
        converted = {x: self.scaled(x) if x.dtype.is_float else self.as_declared(x) for x in dict.fromkeys(args)}
        return convert_element(self.builder, op.expr, [converted[x] for x in args], self.recipe.seen(node.output))

    def _move(self, node: Node, moved: Sequence[Value]) -> Scaled:
        parts, wanted = [self.scaled(value) for value in moved], self.recipe.grids.get(node.output)
        if isinstance(node.op, Gather) and not parts[0].terms and is_fixed(parts[0].shape):
            table = np.broadcast_to(parts[0].offset, parts[0].shape)
            indexed = tuple(axis for axis, source in enumerate(node.op.axes) if source is None)
            grid = weight_grid(table, indexed, self.recipe.precisions.get(node, Precision.FX32), 2**30)
            parts = [Scaled.on(grid, self.builder.constant(grid.nearest(table), name=moved[0].name))]
        elif len(parts) > 1 and wanted and wanted.is_uniform and not all(x.is_on(wanted) for x in parts if x.terms):
            parts = [self._round(value, wanted) for value in moved]
        return move(self.builder, node.op, parts, [self.as_declared(x) for x in node.inputs[len(moved) :]], wanted)

    def _operand(
        self, value: Value, product: Product, side: int, precision: Precision, bits: int, folds: bool
    ) -> Scaled:
        """An operand of at most `bits` bits. With `folds`, the weights take in a scale for each channel."""
        x = self.scaled(value)
        if len(x.terms) == 1 and x.terms[0].value.dtype.bits <= 16:
            x = settled(self.builder, x)
        grid, widest = x.grid(), precision.dtype.bits
        if grid and grid.dtype.is_signed and grid.dtype.bits <= widest and x.terms[0].reach <= 2 ** (bits - 1):
            channels = folds and product.across(side, grid.scale) is not None and bool(grid.scale.all())
            if product.takes(side, replace(grid, scale=np.ones(())) if channels else grid):
                return x
        if (value, precision, bits) not in self._operands:
            if (seen := self.recipe.seen(value)) is None:
                wide = precision.between_layers.dtype
                grid = binary_grid(reach_of(x.bounds()) * (1 + 2.0**-14), min(bits, wide.bits) - 1, wide)
            elif precision is Precision.INT8 and folds and value in self.recipe.operand_grids:
                grid = self.recipe.operand_grids[value]
            elif precision.dtype.bits == 8:
                grid = activation_grid(self.recipe.statistics[value], precision, self.recipe.method)
            else:
                grid = fixed_point_grid(seen, precision, bits)
            rounded = self._round(value, grid)
            if bits < grid.dtype.bits:
                span = float(grid.scale) * 2 ** (bits - 1)
                rounded = requantize(self.builder, rounded.clamped(-span, span), grid)
            self._operands[value, precision, bits] = rounded
        return self._operands[value, precision, bits]

    def _product(self, node: Node, product: Product) -> Scaled:
        precision = self.recipe.precisions.get(node, Precision.FX16)
        # The top 31 bits of a sum's proven range are enough, unless the result is itself to have 32.
        needed = reach_of(with_headroom(self.recipe.seen(node.output))) if precision is Precision.FX32 else math.inf
        # The two operands and the count of products share the 63 bits of the widest sum.
        spare = 63 - product.depth.bit_length()
        for side in (1, 0):
            held = self._holder(node.inputs[side])
            is_known = isinstance(held, Value) and held.constant is not None
            if not is_fixed(product.shapes[side]) or not (is_known or (isinstance(held, Scaled) and held.is_constant)):
                continue
            other = node.inputs[1 - side]
            x = self._operand(other, product, 1 - side, precision, 32, folds=True)
            own = held.grid() if isinstance(held, Scaled) and product.takes(1 - side, x.own_grid) else None
            if isinstance(held, Scaled) and own and own.dtype.bits <= 16 and product.takes(side, own):
                return multiply_accumulate(self.builder, product, by_side(side, held, x), needed)
            weights = held.constant if isinstance(held, Value) else self.scaled(node.inputs[side]).values()
            assert weights is not None
            statistics = self.recipe.statistics.get(other)
            mean = statistics.mean if statistics else None
            full = np.broadcast_to(weights, product.shapes[side])
            return with_weights(self.builder, product, side, full, x, precision, mean, needed)
        a, b = (self._operand(node.inputs[side], product, side, precision, spare // 2, folds=False) for side in (0, 1))
        return multiply_accumulate(self.builder, product, (a, b), needed)

    def _control(self, node: Node, op: Control) -> Sequence[Held]:
        """Floats enter a body as they are held, and are carried and leave it in 32-bit fixed point."""
        carried = op.carried if isinstance(op, Repeat) else 0
        grids: list[Grid | None] = []
        for position, value in enumerate(node.outputs):
            related = [value, *(body.outputs[position] for body in op.bodies())]
            related += [op.bodies()[0].inputs[position]] if 1 <= position <= carried else []
            ends = [end for x in related for end in self.recipe.seen(x) or ()]
            if value.dtype.is_float and not ends:
                raise NoIntegerForm("the range of its result is not known")
            grids.append(fixed_point_grid((min(ends), max(ends)), Precision.FX32) if value.dtype.is_float else None)
        given: list[Scaled | Value] = []
        for position, value in enumerate(node.inputs):
            if not value.dtype.is_float:
                given.append(self.as_declared(value))
            elif 1 <= position <= carried and (grid := grids[position]):
                given.append(Scaled.of(integers(self._round(value, grid)), grid.scale, -(2**31), 2**31 - 1))
            else:
                given.append(settled(self.builder, self.scaled(value)))
        arguments = [x if isinstance(x, Value) else integers(x) for x in given]

        def convert_body(body: Graph) -> Graph:
            inner = _Converter(self.recipe, self.trace)
            lead = list(body.inputs[: len(body.inputs) - len(given) + 1])
            fresh, held = [], list[Held]()
            for old, x, argument in zip(body.inputs[len(lead) :], given[1:], arguments[1:], strict=True):
                fresh.append(new := Value(old.name, argument.type))
                if isinstance(x, Scaled):
                    x = replace(x, terms=(replace(x.terms[0], value=new),), seen=self.recipe.seen(old))
                held.append(x if isinstance(x, Scaled) else new)
            inner.run(body, [*lead, *held])
            outputs = tuple(
                integers(inner._round(value, grid)) if grid else inner.as_declared(value)
                for value, grid in zip(body.outputs, grids, strict=True)
            )
            return Graph((*lead, *fresh), live_nodes(inner.builder.nodes, outputs), outputs)

        results = self.builder.add_many(op.map_bodies(convert_body), *arguments)
        return [Scaled.on(grid, value) if grid else value for value, grid in zip(results, grids, strict=True)]
