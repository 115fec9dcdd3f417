"""Folds explicit padding into the window that reads it.

%p = Pad<(0, 0), (0, 0), (0, 1), (0, 1)>(%x)
%y = Conv<3x3>(%p, @w)                            ->       %y = Conv<3x3 pads 0,1 0,1>(%x, @w)

Then it drops the taps of a kernel that meet nothing but padding, as most do once an image has shrunk to a pixel or two.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tilewright.core.scalar import Apply, Const, Expr
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.index_maps import Pad
from tilewright.graph.ops.windows import Conv, Pool, Window
from tilewright.optimize.rewriter import Rewriter, everywhere, rewrite
from tilewright.tree.formula import identity


@everywhere
def fold_padding(graph: Graph) -> Graph:
    return rewrite(graph, _into_window, _drop_idle_taps)


def _into_window(rewriter: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, Conv | Pool):
        return None
    pad = rewriter.producer(node.inputs[0])
    if not pad or not isinstance(pad.op, Pad) or any(map(any, pad.op.pads[:2])) or not pad.inputs[0].type.size:
        return None
    source, fill, old = pad.inputs[0], pad.op.value, node.op.window
    window = replace(old, pads=tuple((a + c, b + d) for (a, b), (c, d) in zip(old.pads, pad.op.pads[2:], strict=True)))
    op = replace(node.op, window=window)
    match op:
        case Conv() if fill == op.pad_value:
            pass
        case Conv() if source.dtype.is_integer and not any(map(any, old.pads)):
            op = replace(op, pad_value=fill)
        case Pool(_, combiner) if fill == identity(combiner, source.dtype).value:
            pass
        # Keras pads with zeros between a ReLU and a max pool, where a zero never wins.
        case Pool(_, "max") if fill == 0 and _always_meets_input(window) and _is_rectified(rewriter.producer(source)):
            pass
        case _:
            return None
    rewriter.absorb(pad)
    return rewriter.add(op, source, *node.inputs[1:])


def _drop_idle_taps(rewriter: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, Conv) or node.op.pad_value or node.inputs[1].constant is None:
        return None
    (data, kernel), window = node.inputs, node.op.window
    pads = list(window.pads)
    for p, (extent, count) in enumerate(zip(data.shape[2:], node.output.shape[2:], strict=True)):
        (before, after), step, taps = pads[p], window.dilations[p], window.kernel[p]
        travel = (count - 1) * window.strides[p]
        first = max((before - travel + step - 1) // step, 0)
        last = min((before + extent - 1) // step, taps - 1)
        trimmed = before - first * step, max(after - (taps - 1 - last) * step, 0)
        # A pad cannot be negative, and without the dropped taps the window must not fit once more.
        room = extent + sum(trimmed) - (last - first) * step - 1
        if first <= last and trimmed[0] >= 0 and room // window.strides[p] == count - 1:
            kernel, pads[p] = rewriter.slice(kernel, 2 + p, first, last + 1), trimmed
    if kernel is node.inputs[1] or not np.isfinite(node.inputs[1].constant).all():
        return None
    narrow = replace(window, kernel=kernel.shape[2:], pads=tuple(pads))
    return rewriter.add(replace(node.op, window=narrow), data, kernel)


def _always_meets_input(window: Window) -> bool:
    return max(window.dilations) == 1 and all(max(p) < k for p, k in zip(window.pads, window.kernel, strict=True))


def _is_rectified(node: Node | None) -> bool:
    return node is not None and isinstance(node.op, Elementwise) and _is_never_negative(node.op.expr)


def _is_never_negative(expr: Expr) -> bool:
    match expr:
        case Const(value):
            return value >= 0
        case Apply("max", args):
            return any(map(_is_never_negative, args))
        case Apply("min", args):
            return all(map(_is_never_negative, args))
    return False
