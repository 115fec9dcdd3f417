"""RNN, GRU and LSTM. One product gives the inputs' part of every step, and a loop holds only the recurrence."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, apply, clamp, select
from tilewright.frontend.bodies import for_each, row_at
from tilewright.frontend.decompositions import gates
from tilewright.frontend.onnx.node import OnnxNode
from tilewright.frontend.onnx.operators.activations import ACTIVATIONS
from tilewright.frontend.onnx.operators.gathers import checked_lengths, reverse_prefixes
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect, expect_same

_FUNCTIONS: dict[str, Callable[..., Expr]] = {name.lower(): function for name, function in ACTIVATIONS.items()} | {
    "tanh": lambda x: apply("tanh", x),
    "sigmoid": lambda x: apply("sigmoid", x),
    "affine": lambda x, alpha, beta: x * alpha + beta,
    "scaledtanh": lambda x, alpha, beta: alpha * apply("tanh", x * beta),
}
_DEFAULTS = {"leakyrelu": {"alpha": 0.01}, "hardsigmoid": {"alpha": 0.2, "beta": 0.5}, "affine": {"beta": 0.0}}

Activation = Callable[[Expr], Expr]
Product = Callable[[Builder, Value, Value], Value]
"""Multiplies rows by weights that have one row for each result."""


@dataclass(frozen=True, slots=True)
class Cell:
    """The parameters of one direction."""

    node: OnnxNode
    kind: str
    product: Product
    weights: Value
    bias: Value
    """The recurrence's own bias. Only a GRU that resets after its product cannot add it beforehand."""
    peepholes: Value | None
    functions: Sequence[Activation]

    def clipped(self, x: Expr) -> Expr:
        return clamp(x, -self.node.number("clip"), self.node.number("clip")) if "clip" in self.node.attributes else x


def _product(b: Builder, state: Value, weights: Value) -> Value:
    rows = "tm"[3 - state.rank :]
    return b.contract(f"{rows}k,nk->{rows}n", state, weights)


def _rnn_step(b: Builder, cell: Cell, given: Value, hidden: Value) -> list[Value]:
    return [b.map(lambda x, y: cell.functions[0](cell.clipped(x + y)), cell.product(b, hidden, cell.weights), given)]


def _gru_step(b: Builder, cell: Cell, given: Value, hidden: Value) -> list[Value]:
    (f, g), size = cell.functions, hidden.shape[1]
    for_gates, for_candidate = b.slice(given, 1, 0, 2 * size), b.slice(given, 1, 2 * size, None)
    products = cell.product(b, hidden, b.slice(cell.weights, 0, 0, 2 * size))
    update, reset = gates(b, b.map(lambda x, y: f(cell.clipped(x + y)), products, for_gates), 2)
    weights = b.slice(cell.weights, 0, 2 * size, None)
    if cell.node.flag("linear_before_reset"):
        bias = b.slice(cell.bias, 0, 2 * size, None)
        recurrent = b.map(lambda x, bias, reset: (x + bias) * reset, cell.product(b, hidden, weights), bias, reset)
    else:
        recurrent = cell.product(b, b.apply("mul", reset, hidden), weights)
    mixed = b.map(lambda x, y, z, h: (1 - z) * g(cell.clipped(x + y)) + z * h, recurrent, for_candidate, update, hidden)
    return [mixed]


def _lstm_step(b: Builder, cell: Cell, given: Value, hidden: Value, memory: Value) -> list[Value]:
    f, g, h = cell.functions
    sums = gates(b, b.apply("add", cell.product(b, hidden, cell.weights), given), 4)

    def peeping(gate: int, memory: Value) -> Value:
        if cell.peepholes is None:
            return sums[gate]
        return b.map(lambda x, weight, c: x + weight * c, sums[gate], gates(b, cell.peepholes, 3)[gate], memory)

    def remembered(write: Expr, keep: Expr, candidate: Expr, memory: Expr) -> Expr:
        write = f(cell.clipped(write))
        keep = 1 - write if cell.node.flag("input_forget") else f(cell.clipped(keep))
        return keep * memory + write * g(cell.clipped(candidate))

    memory = b.map(remembered, peeping(0, memory), peeping(2, memory), sums[3], memory)
    return [b.map(lambda read, memory: f(cell.clipped(read)) * h(memory), peeping(1, memory), memory), memory]


_KINDS: dict[str, tuple[int, tuple[str, ...], Callable[..., list[Value]]]] = {
    "RNN": (1, ("Tanh",), _rnn_step),
    "GRU": (3, ("Sigmoid", "Tanh"), _gru_step),
    "LSTM": (4, ("Sigmoid", "Tanh", "Tanh"), _lstm_step),
}
"""The number of gates, the default activations and the step."""


def _activations(node: OnnxNode, default: Sequence[str]) -> list[Activation]:
    """Each function takes the next of the alphas and the betas, if it has such a parameter."""
    pending: dict[str, Iterator[float]] = {
        x: iter(node.attributes.get(f"activation_{x}", ())) for x in ("alpha", "beta")
    }

    def bound(name: str) -> Activation:
        expect(name in _FUNCTIONS, f"{name!r} is not an activation")
        wanted = [x for x in pending if x in inspect.signature(_FUNCTIONS[name]).parameters]
        given = {x: next(pending[x], _DEFAULTS.get(name, {}).get(x, 1.0)) for x in wanted}
        return lambda x: _FUNCTIONS[name](x, **given)

    functions = [bound(name.lower()) for name in node.attributes.get("activations") or default]
    expect(len(functions) >= len(default), f"it takes {len(default)} activations")
    return functions


@operator(*_KINDS)
def recurrent(b: Builder, node: OnnxNode, *operands: Value | None) -> list[Value]:
    return recurrent_layer(b, node, node.op_type, operands, lambda direction: (_product, _product))


def recurrent_layer(
    b: Builder,
    node: OnnxNode,
    kind: str,
    operands: Sequence[Value | None],
    products: Callable[[Value], tuple[Product, Product]],
) -> list[Value]:
    """`products` gives, for the index of a direction, how it multiplies the input and the hidden state."""
    (parts, defaults, _), dtype = _KINDS[kind], next(filter(None, operands)).dtype
    widened = [b.cast(x, x.dtype.arithmetic) if x and x.dtype.is_float else x for x in operands] + [None] * 8
    x, weights, recurrence, bias, lengths, hidden, memory, peepholes = widened[:8]
    assert x and weights and recurrence
    backward = node.lookup("direction", {"forward": [False], "reverse": [True], "bidirectional": [False, True]})
    expect(x.rank == recurrence.rank == 3, "the input and the weights must have 3 axes")
    swap = (1, 0, 2) if node.flag("layout") else (0, 1, 2)
    x, hidden, memory = b.transpose(x, swap), hidden and b.transpose(hidden, swap), memory and b.transpose(memory, swap)
    (steps, batch, width), size, count = x.shape, node.integer("hidden_size", recurrence.shape[2]), len(backward)
    for name, value, shape in (
        ("W", weights, (count, parts * size, width)),
        ("R", recurrence, (count, parts * size, size)),
        ("B", bias, (count, 2 * parts * size)),
        ("initial_h", hidden, (count, batch, size)),
        ("initial_c", memory, (count, batch, size)),
        ("P", peepholes, (count, 3 * size)),
    ):
        expect_same(value.shape if value else shape, shape, f"{name} must have the shape {list(shape)}")
    lengths = lengths and checked_lengths(b, lengths, batch, steps)
    if lengths and lengths.constant is not None and all(n == steps for n in lengths.constant.tolist()):
        lengths = None
    functions, zero, results = _activations(node, defaults * count), b.constant(0, x.dtype), []
    for p, back in enumerate(backward):
        side = b.constant(p, DType.I64)
        biases = gates(b, row_at(b, bias, side) if bias else b.broadcast(zero, [2 * parts * size]), 2)
        own = functions[p * len(defaults) : (p + 1) * len(defaults)]
        of_input, of_state = products(side)
        peeps = peepholes and row_at(b, peepholes, side)
        cell = Cell(node, kind, of_state, row_at(b, recurrence, side), biases[1], peeps, own)
        given = of_input(b, x, row_at(b, weights, side))
        if bias:
            early = 2 * size if node.flag("linear_before_reset") else parts * size
            hoisted = b.pad(b.slice(biases[1], 0, 0, early), [(0, parts * size - early)])
            given = b.apply("add", given, b.apply("add", biases[0], hoisted))
        initial = (hidden, memory) if kind == "LSTM" else (hidden,)
        state = [row_at(b, part, side) if part else b.broadcast(zero, (batch, size)) for part in initial]
        results.append(_direction(b, cell, given, state, lengths, back))
    *finals, sequence = zip(*results, strict=True)
    outputs = [b.stack(sequence, 1), *(b.transpose(b.stack(final, 0), swap) for final in finals)]
    if node.flag("layout"):
        outputs[0] = b.transpose(outputs[0], (2, 0, 1, 3))
    return [b.cast(output, dtype) for output in outputs]


def _direction(
    b: Builder, cell: Cell, given: Value, state: Sequence[Value], lengths: Value | None, backward: bool
) -> list[Value]:
    """The last state, and then the hidden state of every step."""

    def in_order(x: Value) -> Value:
        if backward and lengths:
            return reverse_prefixes(b, x, lengths, 0, 1)
        return b.slice(x, 0, None, None, -1) if backward else x

    def step(b: Builder, t: Value, state: Sequence[Value]) -> list[Value]:
        new = _KINDS[cell.kind][2](b, cell, row_at(b, ordered, t), *state)
        if lengths is None:
            return [*new, new[0]]
        active = b.apply("lt", t, b.reshape(b.cast(lengths, DType.I64), (lengths.type.size, 1)))
        kept = [b.map(select, active, *pair) for pair in zip(new, state, strict=True)]
        return [*kept, b.map(lambda active, hidden: select(active, hidden, 0), active, new[0])]

    ordered = in_order(given)
    *finals, sequence = for_each(b, given.shape[0], state, step)
    return [*finals, in_order(sequence)]
