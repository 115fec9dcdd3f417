"""Activations, normalizations and attention in the forms that exporters write, and their near misses."""

import math

import numpy as np
import pytest

from tests.optimize.graphs import Sketch, formula, kinds, run
from tilewright.core.dtypes import DType
from tilewright.core.scalar import Apply, Operand, Select, apply, clamp, select
from tilewright.graph.ops.composites import Normalize, Softmax

SLOPE = math.sqrt(2 / math.pi)


def stepwise(s, function, *inputs):
    """Adds one node for each step of `function`, as an exporter does."""
    done = {Operand(p, x.dtype): x for p, x in enumerate(inputs)}

    def build(expr):
        if expr not in done:
            match expr:
                case Apply(name, args):
                    done[expr] = s.apply(name, *map(build, args))
                case Select():
                    done[expr] = s.map(select, *map(build, (expr.condition, expr.then, expr.otherwise)))
                case _:
                    done[expr] = s.constant(expr.value, expr.dtype)
        return done[expr]

    return build(function(*list(done)))


def erf(x):
    return apply("erf", x)


def tanh(x):
    return apply("tanh", x)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (lambda x: x * (erf(x / 1.4142135) + 1) * 0.5, "gelu"),
        (lambda x: x * (0.5 * (erf(x / math.sqrt(2)) + 1)), "gelu"),
        (lambda x: (0.5 * x) * (1 + erf(x * 0.70710678)), "gelu"),
        (lambda x: x * (0.5 + 0.5 * erf(x * 0.70710678)), "gelu"),
        (lambda x: 0.5 * x * (1 + tanh(SLOPE * (x + 0.044715 * apply("pow", x, 3)))), "gelu_tanh"),
        (lambda x: x * 0.5 * (1 + tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), "gelu_tanh"),
        (lambda x: apply("sigmoid", x) * x, "silu"),
        (lambda x: x * apply("sigmoid", x * 1), "silu"),
        (lambda x: x * clamp(x + 3, 0, 6) / 6, "hard_swish"),
        (lambda x: x * (clamp(x + 3, 0, 6) * (1 / 6)), "hard_swish"),
        (lambda x: x * apply("max", 0, apply("min", 1, x * (1 / 6) + 0.5)), "hard_swish"),
    ],
)
def test_activations(written, expected):
    s = Sketch()
    x = s.apply("add", s.matmul(s.input(6, 4), s.weights(4, 8)), s.weights(8))
    graph = run(s.finish(stepwise(s, written, s.apply("mul", x, s.weights(8)))))
    assert kinds(graph) == "Contract Elementwise" and formula(graph) == f"{expected}(x0 + x1)"


def test_a_gated_unit_keeps_its_other_factor():
    s = Sketch()
    y = stepwise(s, lambda x, y: x * (y * 2) * apply("sigmoid", x), s.input(8), s.input(8))
    assert formula(run(s.finish(y))) == "(silu(x0) * x1) * 2.0"


@pytest.mark.parametrize(
    "written",
    [
        lambda x, y: 0.5 * x * (1 + erf(x / 1.4)),
        lambda x, y: 0.5 * x * (1 - erf(x / math.sqrt(2))),
        lambda x, y: 0.5 * y * (1 + erf(x / math.sqrt(2))),
        lambda x, y: 0.5 * x * (1 + tanh(SLOPE * (x + 0.044715 * x * x))),
        lambda x, y: x * apply("sigmoid", 1.702 * x),
        lambda x, y: x / apply("sigmoid", x),
        lambda x, y: x * clamp(0.2 * x + 0.5, 0, 1),
        lambda x, y: x * clamp(x + 3, -1, 6) / 6,
    ],
)
def test_near_misses_of_activations(written):
    s = Sketch()
    text = formula(run(s.finish(stepwise(s, written, s.input(32), s.input(32)))))
    assert not any(name in text for name in ("gelu", "silu", "swish"))


def mean(s, x, axes, count=None):
    return s.map(lambda total: total / (count or math.prod(x.shape[a] for a in axes)), s.reduce("add", x, axes))


def moments(s, x, axes, inner_axes=None, count=None):
    average = mean(s, x, inner_axes or axes)
    deviation = s.apply("sub", x, average)
    return average, deviation, mean(s, stepwise(s, lambda d: apply("pow", d, 2), deviation), axes, count)


@pytest.mark.parametrize("axes", [(2,), (1, 2), (1,)])
@pytest.mark.parametrize(
    "written",
    [
        lambda x, m, d, v, g, b: d / apply("sqrt", v + 1e-5) * g + b,
        lambda x, m, d, v, g, b: (x - m) * apply("pow", 1e-5 + v, -0.5) * g + b,
        lambda x, m, d, v, g, b: g * d / apply("pow", v + 1e-5, 0.5) + b,
        lambda x, m, d, v, g, b: x * (r := 1 / apply("sqrt", v + 1e-5) * g) + (b - m * r),  # Keras
    ],
)
def test_layer_normalization(written, axes):
    s = Sketch()
    x = s.apply("add", s.input(2, 3, 8), s.input(2, 3, 8))
    graph = run(s.finish(stepwise(s, written, x, *moments(s, x, axes), s.weights(8), s.weights(8))))
    assert kinds(graph) == "Elementwise Normalize Elementwise" and formula(graph) == "(x0 * x1) + x2"
    assert graph.nodes[1].op == Normalize(axes, float(np.float32(1e-5)))


def test_rms_normalization():
    s = Sketch()
    x = s.apply("sub", s.input(3, 8), s.weights(8))
    y = stepwise(s, lambda x, v: x * (1 / apply("sqrt", v + 0.25)), x, mean(s, s.apply("mul", x, x), [1]))
    assert run(s.finish(y)).nodes[-1].op == Normalize((1,), 0.25, center=False)


@pytest.mark.parametrize(
    ("written", "changes"),
    [
        (lambda x, m, d, v: d / (apply("sqrt", v) + 0.1), {}),
        (lambda x, m, d, v: x / apply("sqrt", v + 0.1), {}),
        (lambda x, m, d, v: d / (v + 0.1), {}),
        (lambda x, m, d, v: d / apply("sqrt", v + 0.1), {"count": 7}),
    ],
)
def test_near_misses_of_normalization(written, changes):
    s = Sketch()
    x = s.input(3, 8)
    assert "Normalize" not in kinds(run(s.finish(stepwise(s, written, x, *moments(s, x, (1,), **changes)))))


def test_a_mean_along_another_axis_is_no_part_of_the_normalization():
    s = Sketch()
    x = s.input(8, 8)
    y = stepwise(s, lambda m, d, v: d / apply("sqrt", v + 0.25), *moments(s, x, (1,), inner_axes=(0,)))
    assert run(s.finish(y)).nodes[-1].op == Normalize((1,), 0.25, center=False)


@pytest.mark.parametrize(
    ("peak_axis", "log", "found"), [(1, False, True), (1, True, True), (0, False, False), (None, False, False)]
)
def test_softmax(peak_axis, log, found):
    s = Sketch()
    x = s.input(5, 5)
    shifted = x if peak_axis is None else s.apply("sub", x, s.reduce("max", x, [peak_axis]))
    powers = s.apply("exp", shifted)
    total = s.reduce("add", powers, [1])
    y = s.apply("sub", shifted, s.apply("log", total)) if log else s.apply("div", powers, total)
    assert ([node.op for node in run(s.finish(y)).nodes] == [Softmax(1, log)]) == found


def attention(s, score, mask=None, scale=1, axis=3, guard=False, key_heads=2):
    q, k, v = s.input(1, 2, 5, 4), s.input(1, key_heads, 6, 4), s.input(1, 2, 6, 3)
    q, k = (s.map(lambda x: x * scale, x) for x in (q, s.transpose(k, (0, 1, 3, 2))))
    weights = s.add(Softmax(axis), stepwise(s, score, s.matmul(q, k), mask or s.input(1, 1, 1, 6)))
    if guard:
        weights = stepwise(s, lambda p: select(apply("ne", p, p), 0, p), weights)
    return s.matmul(weights, v), weights


@pytest.mark.parametrize(
    ("score", "scale"),
    [(lambda x, mask: x / 2 + mask, 1), (lambda x, mask: mask + x, 0.5**0.5), (lambda x, mask: x * 0.5, 1)],
)
def test_attention(score, scale):
    s = Sketch()
    graph = run(s.finish(attention(s, score, scale=scale)[0]))
    assert kinds(graph) == ("Attention" if scale == 1 else "Elementwise Elementwise Attention")
    assert graph.nodes[-1].op.scale * scale**2 == pytest.approx(0.5)


def test_attention_with_a_guard_gives_zeros_for_masked_rows_and_keeps_other_nans():
    s = Sketch()
    mask = s.input(5, 6)
    graph = s.finish(attention(s, lambda x, mask: x + mask, mask, guard=True)[0])
    inputs = [s.random.standard_normal(x.shape, np.float32) for x in graph.inputs]
    inputs[0][2] = -np.inf
    inputs[3][0, 0, 1, :2] = np.nan, np.inf
    assert "Attention" in kinds(run(graph, inputs=inputs))


@pytest.mark.parametrize(
    "build",
    [
        lambda s: attention(s, lambda x, mask: x + mask),  # the weights are an output too
        lambda s: attention(s, lambda x, mask: x + mask, axis=2)[:1],
        lambda s: attention(s, lambda x, mask: x * mask)[:1],
        lambda s: attention(s, lambda x, mask: x + tanh(x))[:1],
        lambda s: attention(s, lambda x, mask: select(mask, x, -1e9), s.input(5, 6, dtype=DType.BOOL))[:1],
    ],
)
def test_near_misses_of_attention(build):
    s = Sketch()
    assert "Attention" not in kinds(run(s.finish(*build(s))))


def test_a_mask_in_the_scores_own_expression_is_not_multiplied_out():
    s = Sketch()
    q, k, v, keep, bias = s.input(5, 4), s.input(4, 6), s.input(6, 3), s.input(6), s.input(5, 6)
    scores = s.map(lambda x, keep, bias: x + bias + (1 - keep) * -1e9, s.matmul(q, k), keep, bias)
    graph = s.finish(s.matmul(s.add(Softmax(1), scores), v))
    inputs = [s.random.standard_normal(x.shape, np.float32) for x in graph.inputs]
    inputs[3] = np.float32([1, 1, 1, 1, 0, 0])
    assert "Attention" in kinds(run(graph, inputs=inputs))
