"""The layers that keep state in variable tensors: SVDF and LSTM."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, apply, cast, clamp
from tilewright.frontend.bodies import for_each, row_at
from tilewright.frontend.decompositions import gates
from tilewright.frontend.tflite.fixed_point import sigmoid_of_halves
from tilewright.frontend.tflite.linear import Linear, by_channel, weight_scales
from tilewright.frontend.tflite.operators.conversions import dequantized
from tilewright.frontend.tflite.registry import FLOAT, REAL, TfliteNode, operator
from tilewright.frontend.tflite.requantization import Destination, Sums, activated, multiplied, requantized
from tilewright.frontend.tflite.tensors import Tensor
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.reductions import Contract

_DENSE = Contract("mk", "nk", "mn")
_TANH = 4
"""The number of that activation in the schema."""
_GATES = (0, 1, 3, 2)
"""A file has the input, forget, cell and output gates. Here the three with a sigmoid come first."""
_HALVES = Destination.whole(DType.I16)


@operator("SVDF", types=(*FLOAT, DType.I8))
def svdf(
    b: Builder,
    node: TfliteNode,
    x: Tensor,
    features: Tensor,
    times: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
) -> Value:
    """Each filter keeps its last outputs, and each unit weighs those of `rank` filters."""
    for tensor in (x, features, times):
        tensor.expect_rank(2)
    (filters, memory), batch, rank = times.shape, x.shape[0], node.option("rank")
    expect(state is not None and rank > 0 and filters % rank == 0 and memory > 0, "its rank or its state does not fit")
    assert state
    newest = Linear(_DENSE, x, features, None, weight_scales(features, 0))
    if x.is_quantized:
        factor = x.scale * features.scale / state.scale
        expect(state.is_quantized, f"its state cannot be {state.dtype.value}")
        latest = requantized(b, newest.sums(b), factor, Destination.whole(state.dtype), node.rounding)
        if zero := state.zero_point:
            node.note_departure("saturates the state before it adds the zero point, so that large values wrap")
            latest = b.map(lambda x: x + zero, latest)
    else:
        latest = newest.in_float(b, node.option("asymmetric_quantize_inputs"))
        times = Tensor(dequantized(b, times)) if times.is_quantized else times
    older = b.slice(b.reshape(state.value, (batch, filters, memory)), 2, 1, None)
    history = b.concat([older, b.reshape(latest, (batch, filters, 1))], 2)
    node.frame.write_variable(state.variable, state.holding(b.reshape(history, state.shape)))

    units = (filters // rank, rank * memory)
    operands = state.holding(b.reshape(history, (batch, *units))), times.holding(b.reshape(times.value, units))
    layer = Linear(Contract("mnk", "nk", "mn"), *operands, by_channel(b, bias, units[0]))
    if not x.is_quantized:
        return activated(b, node, layer.in_float(b))
    # With integers, TFLite Micro leaves the activation to the range of the output.
    factor = state.scale * times.scale / node.output.scale
    return requantized(b, layer.sums(b), factor, Destination.of(node.output), node.rounding)


@dataclass(frozen=True, slots=True)
class _Cell:
    """One step of an LSTM. The weights and the bias of its four gates are joined."""

    node: TfliteNode
    weights: Sequence[Tensor]
    recurrent: Sequence[Tensor]
    biases: Sequence[Tensor]

    def step(self, b: Builder, x: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Value, Value]:
        """Returns the next hidden state and the next cell state."""
        bias = b.concat([x.value for x in self.biases], 0)
        layers = self._layer(b, x, self.weights, bias), self._layer(b, hidden, self.recurrent, None)
        return self._in_integers(b, layers, hidden, cell) if x.is_quantized else self._in_float(b, layers, cell)

    def _layer(self, b: Builder, x: Tensor, parts: Sequence[Tensor], bias: Value | None) -> Linear:
        scales = np.repeat([part.scale for part in parts], parts[0].shape[0]) if parts[0].is_quantized else None
        return Linear(_DENSE, x, Tensor(b.concat([part.value for part in parts], 0)), bias, scales)

    def _in_float(self, b: Builder, layers: Sequence[Linear], cell: Tensor) -> tuple[Value, Value]:
        total = b.apply("add", *(x.in_float(b, self.node.option("asymmetric_quantize_inputs")) for x in layers))
        taken, kept, shown, candidate = gates(b, total, 4)
        limit = self.node.option("cell_clip")

        def updated(old: Expr, taken: Expr, kept: Expr, candidate: Expr) -> Expr:
            new = apply("sigmoid", kept) * old + apply("sigmoid", taken) * apply("tanh", candidate)
            return clamp(new, -limit, limit) if limit > 0 else new

        new = b.map(updated, cell.value, taken, kept, candidate)
        return b.map(lambda new, shown: apply("sigmoid", shown) * apply("tanh", new), new, shown), new

    def _in_integers(self, b: Builder, layers: Sequence[Linear], hidden: Tensor, cell: Tensor) -> tuple[Value, Value]:
        """The gates' sums are in Q12, and the gates in Q15."""
        power, limit = round(math.log2(cell.scale)) + 12, self.node.option("cell_clip")
        expect(
            cell.dtype is DType.I16 and abs(power) <= 12, "its cell state must be int16, with a scale of 2**-24 to 1"
        )

        def in_q12(layer: Linear) -> Value:
            assert layer.scales is not None
            factor, is_wide = layer.x.scale * layer.scales * 4096, layer.x.dtype is DType.I16
            return requantized(b, layer.sums(b, is_wide), factor, _HALVES, self.node.rounding, is_wide)

        def product(x: Expr, y: Expr, factor: float) -> Expr:
            return clamp(multiplied(cast(x, DType.I32) * cast(y, DType.I32), factor), _HALVES.low, _HALVES.high)

        def updated(old: Expr, taken: Expr, kept: Expr, candidate: Expr) -> Expr:
            new = product(kept, old, 2.0**-15) + product(taken, candidate, 2.0**-30 / cell.scale)
            most = int(min(limit / cell.scale, _HALVES.high)) if limit > 0 else None
            return _HALVES.finish(new) if most is None else cast(clamp(new, -most, most), DType.I16)

        total = b.map(lambda x, y: _HALVES.finish(cast(x, DType.I32) + cast(y, DType.I32)), *map(in_q12, layers))
        size = cell.shape[1]
        taken, kept, shown = gates(b, sigmoid_of_halves(b, b.slice(total, 1, 0, 3 * size), 3, 0, is_tanh=False), 3)
        candidate = sigmoid_of_halves(b, b.slice(total, 1, 3 * size, None), 3, 0, is_tanh=True)
        new = b.map(updated, cell.value, taken, kept, candidate)
        squashed = sigmoid_of_halves(b, new, 3 << max(power, 0), max(-power, 0), is_tanh=True)
        products = Sums(
            b.map(lambda x, y: cast(x, DType.I32) * cast(y, DType.I32), squashed, shown), -(1 << 30), 1 << 30
        )
        return requantized(b, products, 2.0**-30 / hidden.scale, Destination.of(hidden), self.node.rounding), new


@operator("UNIDIRECTIONAL_SEQUENCE_LSTM", types=REAL)
def lstm(b: Builder, node: TfliteNode, x: Tensor, *operands: Tensor | None) -> Value:
    x.expect_rank(3)
    given = {number: tensor for number, tensor in enumerate(operands, 1) if tensor}
    is_plain = sorted(given) == [*range(1, 9), *range(12, 16), 18, 19] and not node.option("diagonal_recurrent_tensors")
    expect(
        is_plain, "it has coupled gates, peepholes, a projection or layer normalization, which TFLite Micro lacks too"
    )
    expect(node.option("fused_activation_function") == _TANH, "its activation must be tanh")
    weights, recurrent, biases = ([given[first + gate] for gate in _GATES] for first in (1, 5, 12))
    size, time = biases[0].value.type.size, 0 if node.option("time_major") else 1
    wanted = [(size, x.shape[2])] * 4 + [(size, size)] * 4 + [(size,)] * 4
    fits = [tensor.shape for tensor in (*weights, *recurrent, *biases)] == wanted and min(size, *x.shape) > 0
    expect(fits, f"its weights do not fit the input {x.value.type} and {size} units")
    expect(not any(tensor.zero_point for tensor in (*weights, *recurrent)), "its weights must have zero points of 0")
    layer, (hidden, cell) = _Cell(node, weights, recurrent, biases), (given[18], given[19])

    def step(b: Builder, t: Value, state: Sequence[Value]) -> list[Value]:
        after = layer.step(b, x.holding(row_at(b, x.value, t, time)), hidden.holding(state[0]), cell.holding(state[1]))
        return [*after, after[0]]

    first = [b.reshape(state.value, (x.shape[1 - time], size)) for state in (hidden, cell)]
    *last, outputs = for_each(b, x.shape[time], first, step)
    for state, value in zip((hidden, cell), last, strict=True):
        node.frame.write_variable(state.variable, state.holding(b.reshape(value, state.shape)))
    return b.transpose(outputs, (1, 0, 2)) if time else outputs
