"""Gives some operations the form that suits a processor with caches. Quantization has seen them whole by now."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Const, apply, select
from tilewright.core.sizes import is_fixed
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.composites import Normalize
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.index_maps import Reshape
from tilewright.graph.ops.indexing import Check
from tilewright.graph.ops.reductions import Contract
from tilewright.graph.ops.windows import Conv, Pool, Window
from tilewright.optimize.rewriter import Rewriter, Rule, everywhere, rewrite
from tilewright.plan.neighbours import gate_weights, merge_siblings
from tilewright.tree.nodes import FloatMode, may_reorder

MANY_CHECKS = 1024
SEPARATE_GAIN = 2
"""A pool is separated if that divides its operations by more than this, which pays for the second pass."""


def choose_forms(graph: Graph, float_mode: FloatMode) -> Graph:
    rules: list[Rule] = [_widen_halves, _separate_pool, _check_once]
    rules += [_group_normalization, gate_weights] if may_reorder(float_mode) else []
    return everywhere(lambda block: rewrite(block, *rules))(merge_siblings(graph))


def _check_once(rewriter: Rewriter, node: Node) -> Value | None:
    """Checks the count of bad indices. Adding the zero that this passes on keeps the order, and copies nothing."""
    if not isinstance(node.op, Check) or node.output.dtype is not DType.I64 or not is_fixed(node.inputs[1].shape):
        return None
    indices, valid = node.inputs
    if valid.type.size < MANY_CHECKS or not (test := rewriter.producer(valid)) or not isinstance(test.op, Elementwise):
        return None
    failed = rewriter.add(Elementwise(select(test.op.expr, Const(0, indices.dtype), 1)), *test.inputs)
    passes = rewriter.map(lambda n: apply("eq", n, 0), rewriter.reduce("add", failed, range(valid.rank), keep=False))
    return rewriter.apply("add", indices, rewriter.add(node.op, rewriter.constant(0, indices.dtype), passes))


def _widen_halves(rewriter: Rewriter, node: Node) -> Value | None:
    """Converts float16 operands once, not at each of their uses. The sums are in float32 either way.

    The weights of a product stay narrow, since they are large and are converted a vector at a time.
    """
    if not isinstance(node.op, Conv | Contract) or node.output.dtype is not DType.F16:
        return None

    def widened(x: Value) -> Value:
        if x.constant is None:
            return rewriter.cast(x, DType.F32)
        return rewriter.constant(x.constant.astype(np.float32), name=x.name) if isinstance(node.op, Conv) else x

    op = node.op if isinstance(node.op, Conv) else replace(node.op, accumulator=DType.F32)
    return rewriter.cast(rewriter.add(op, *map(widened, node.inputs)), DType.F16)


def _group_normalization(rewriter: Rewriter, node: Node) -> Value | None:
    """Sums each channel over the image first, and then the channels of each group, so that the image keeps its layout.

    Reshape<1x64x56x56>(Normalize<2>(Reshape<1x8x25088>(%x)))
    """
    if not isinstance(node.op, Reshape) or node.output.rank < 3 or not node.output.type.size:
        return None
    tail = rewriter.private_producer(node.inputs[0])
    varying = [x for x in tail.inputs if x.constant is None] if tail and isinstance(tail.op, Elementwise) else []
    norm = rewriter.private_producer(varying[0]) if len(varying) == 1 else tail
    if not tail or not norm or not isinstance(norm.op, Normalize) or not norm.op.center:
        return None
    view, shape, grouped = rewriter.producer(norm.inputs[0]), node.output.shape, norm.output.shape
    if not view or not isinstance(view.op, Reshape) or view.inputs[0].shape != shape or tail.output.shape != grouped:
        return None
    if len(grouped) < 3 or norm.op.axes != tuple(range(2, len(grouped))) or grouped[0] != shape[0]:
        return None
    constants = {x: x.constant for x in tail.inputs if tail is not norm and x.constant is not None}
    if shape[1] % grouped[1] or any(math.prod(x.shape[2 - len(grouped) :]) > 1 for x in constants):
        return None
    rewriter.absorb(view, norm, tail)
    result = _normalized(rewriter, view.inputs[0], grouped[1], norm.op.epsilon)
    if tail is norm:
        return result
    by_channel = (*shape[:2], *[1] * (len(shape) - 2))
    spread = {
        x: np.broadcast_to(values, (*grouped[:2], *[1] * (len(grouped) - 2))).repeat(shape[1] // grouped[1], 1)
        for x, values in constants.items()
    }
    inputs = (
        rewriter.constant(spread[x].reshape(by_channel), name=x.name) if x in spread else result for x in tail.inputs
    )
    return rewriter.add(tail.op, *inputs)


def _normalized(rewriter: Rewriter, image: Value, groups: int, epsilon: float) -> Value:
    x = rewriter.cast(image, image.dtype.arithmetic)
    split, count = (x.shape[0], groups, x.shape[1] // groups), math.prod(x.shape[1:]) // groups

    def group_mean(values: Value) -> Value:
        """It has an entry for each channel."""
        sums = rewriter.reduce("add", values, range(2, x.rank))
        totals = rewriter.reduce("add", rewriter.reshape(sums, split), [2])
        return rewriter.map(lambda t: t / count, rewriter.reshape(rewriter.broadcast(totals, split), sums.shape))

    mean = group_mean(x)
    variance = group_mean(rewriter.map(lambda x, mean: (x - mean) * (x - mean), x, mean))
    scale = rewriter.map(lambda variance: 1 / apply("sqrt", variance + epsilon), variance)
    return rewriter.cast(rewriter.map(lambda x, mean, scale: (x - mean) * scale, x, mean, scale), image.dtype)


def _separate_pool(rewriter: Rewriter, node: Node) -> Value | None:
    """The maximum over 9x9 is that over 9x1 of those over 1x9. Sums are left alone, since their rounding would move."""
    if not isinstance(node.op, Pool) or node.op.combiner == "add":
        return None
    window = node.op.window
    rest = math.prod(window.kernel[:-1])
    if rest * window.kernel[-1] <= SEPARATE_GAIN * (rest + window.kernel[-1] * math.prod(window.strides[:-1])):
        return None

    def along(axes: range) -> Window:
        kernel, strides, dilations = (
            tuple(n if p in axes else 1 for p, n in enumerate(sizes))
            for sizes in (window.kernel, window.strides, window.dilations)
        )
        pads = tuple(pair if p in axes else (0, 0) for p, pair in enumerate(window.pads))
        return Window(kernel, strides, dilations, pads)

    last = len(window.kernel) - 1
    rows = rewriter.add(replace(node.op, window=along(range(last, last + 1))), node.inputs[0])
    return rewriter.add(replace(node.op, window=along(range(last))), rows)
