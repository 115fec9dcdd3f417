"""Keeps the matrices that products and lookups read small: as the file has them, or compressed on request.

A matrix that a product reads and that a lookup reads transposed, as a language model's embedding is, is stored once.
"""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import ml_dtypes
import numpy as np

from tilewright.core.diagnostics import TilewrightError, notice
from tilewright.core.dtypes import Array, DType
from tilewright.graph.builder import Builder
from tilewright.graph.evaluator import evaluate
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.control import all_nodes
from tilewright.graph.ops.index_maps import Transpose
from tilewright.graph.ops.indexing import Gather
from tilewright.graph.ops.packed import NIBBLES, Unpack, pack_halves
from tilewright.graph.ops.quantized import Dequantize
from tilewright.graph.ops.reductions import Contract
from tilewright.graph.ops.rounded import BLOCK, RoundBlocks
from tilewright.graph.packed_matrix import is_exact_in, packed_matrix
from tilewright.optimize.contractions import fold_transposes
from tilewright.optimize.rewriter import Rewriter, everywhere, rewrite
from tilewright.quantize.noise import Noise
from tilewright.quantize.rounding import round_in_blocks
from tilewright.quantize.samples import Calibration, samples_for

WeightFormat = Literal["f16", "bf16", "int8", "int4"]

LEAST_COMPRESSED = 1024
"""Elements. A smaller matrix saves little, and is often one that matters much."""
LEAST_UNASKED = 1 << 16
"""From here on, a matrix is looked at without being asked: for a copy of it, and for 16 bits that hold it exactly."""
_LEAST_STEP = 16 << 20
_SAMPLE = (slice(None, None, 37), slice(None, None, 41))


@dataclass(eq=False)
class _Matrix:
    """With the axis that a product sums over, or that a lookup takes whole, as its rows."""

    values: Array
    name: str
    sources: set[Value] = field(default_factory=set)
    is_table: bool = False
    stored: tuple[Unpack | None, tuple[Value, ...]] | None = None


_Uses = dict[tuple[Value, int], _Matrix]
"""The matrix for each constant, and the axis of it that is read as the rows."""


def packing_steps(graph: Graph, has_caches: bool) -> Iterator[Graph]:
    """Packs what loses nothing by it. The last graph is the result. Only a processor with caches gains by 16 bits.

    Each step packs a part of the matrices, whose first forms are freed if the caller keeps no earlier graph.
    """
    uses = _matrices(graph, LEAST_UNASKED)
    step = max(sum(matrix.values.nbytes for matrix in set(uses.values())) // 4, _LEAST_STEP)
    while uses:
        part = _take_matrices(uses, step)
        graph = _pack(graph, part, None, has_caches)[0]
        part.clear()
        yield graph
        if uses:
            gc.collect()  # The importer and the passes leave cycles that hold earlier graphs.
    yield _keep_quantized(graph)


def _take_matrices(uses: _Uses, least_bytes: int) -> _Uses:
    """Removes and returns all uses of the first matrices."""
    taken = set[_Matrix]()
    for matrix in dict.fromkeys(uses.values()):
        if least_bytes > 0:
            taken.add(matrix)
            least_bytes -= matrix.values.nbytes
    return {use: uses.pop(use) for use in list(uses) if uses[use] in taken}


def _pack(
    graph: Graph, uses: _Uses, wanted: WeightFormat | None, has_caches: bool
) -> tuple[Graph, list[dict[str, Any]]]:
    """Also gives the error of each matrix that was rounded."""
    rounded = []
    for matrix in dict.fromkeys(uses.values()):
        builder, signal = Builder(), float(np.einsum("ij,ij->", matrix.values, matrix.values)) if wanted else 0
        if wanted and math.isfinite(signal):
            # A table is an input of every later layer, so it keeps more bits.
            value, kind, noise = _compressed(
                builder, matrix, "int8" if wanted == "int4" and matrix.is_table else wanted
            )
            rounded.append({"name": matrix.name, "format": kind, "snr_db": round(Noise(signal, noise).snr_db, 1)})
        elif has_caches and (exact := _exact_in_16_bits(builder, matrix)):
            value = exact
        elif len(matrix.sources) > 1:
            value = builder.constant(matrix.values, name=matrix.name)
        else:
            continue
        unpack = builder.nodes[-1] if builder.nodes else None
        matrix.stored = (unpack.op, unpack.inputs) if unpack and isinstance(unpack.op, Unpack) else (None, (value,))

    def rule(rewriter: Rewriter, node: Node) -> Value | None:
        for position, axis in _reads(node):
            if (matrix := uses.get((node.inputs[position], axis))) and matrix.stored:
                unpack, parts = matrix.stored
                value = rewriter.add(unpack, *parts) if unpack else parts[0]
                return _reading(rewriter, node, position, axis, value)
        return None

    if any(matrix.stored for matrix in uses.values()):
        graph = everywhere(lambda part: rewrite(part, rule))(graph)
    return graph, rounded


def compress_weights(
    graph: Graph, wanted: WeightFormat, samples: Calibration | None, rounds_rows: bool = False
) -> tuple[Graph, dict[str, Any]]:
    """Also gives the error report: of each matrix, and with `samples` of each output.

    With `rounds_rows`, what the matrices multiply is rounded to 8 bits as the model runs.
    """
    wide = widen_weights(graph)
    packed, layers = _pack(wide, _matrices(wide, LEAST_COMPRESSED), wanted, True)
    packed = _keep_quantized(packed)
    packed = everywhere(lambda part: rewrite(part, _round_rows))(packed) if rounds_rows else packed
    if not layers:
        what = (
            f"the model has no float32 matrix of {LEAST_COMPRESSED:,} weights or more that a product or a lookup reads"
        )
        raise TilewrightError(what, "--weights", "Leave it out, or use --quantize.", "docs/weights.md")
    noises = [Noise() for _ in graph.outputs]
    for arrays in samples_for(graph, samples) if samples is not None else ():
        for noise, *pair in zip(noises, evaluate(graph, arrays), evaluate(packed, arrays), strict=True):
            noise.add(*pair)
    named = zip(graph.output_names, noises, strict=False) if samples is not None else ()
    outputs = [{"name": name, "snr_db": round(noise.snr_db, 1)} for name, noise in named]
    worst = min(outputs or layers, key=lambda entry: entry["snr_db"])
    notice(f"The weights are now {wanted}. The lowest signal to noise is {worst['snr_db']} dB, of {worst['name']!r}.")
    return packed, {
        "format": f"{wanted} weights{' and int8 activations' if rounds_rows else ''}",
        "layers": layers,
        "outputs": outputs,
    }


def _round_rows(rewriter: Rewriter, node: Node) -> Value | None:
    if not isinstance(op := node.op, Contract):
        return None
    for position, _ in _reads(node):
        matrix, rows = (rewriter.producer(node.inputs[p]) for p in (position, 1 - position))
        own, other = (op.right, op.left) if position else (op.left, op.right)
        is_packed = matrix and isinstance(matrix.op, Unpack) and len(matrix.inputs) > 1
        suits = other[-1] == own[0] and node.inputs[position].shape[0] % BLOCK == 0
        if is_packed and suits and not (rows and isinstance(rows.op, RoundBlocks)):
            inputs = [x if p == position else rewriter.add(RoundBlocks(), x) for p, x in enumerate(node.inputs)]
            return rewriter.add(op, *inputs)
    return None


def _reads(node: Node) -> Iterator[tuple[int, int]]:
    """The inputs that the node reads as matrices of weights, each with the axis that becomes its rows."""
    match node.op:
        case Gather((None, int())) if node.inputs[0].rank == 2:
            yield 0, 1
        case Contract(left, right, result):
            for position, (own, other) in enumerate([(left, right), (right, left)]):
                summed = [p for p, label in enumerate(own) if label in other and label not in result]
                if len(own) == 2 and len(summed) == 1 and own[1 - summed[0]] not in other:
                    yield position, summed[0]


def _reading(rewriter: Rewriter, node: Node, position: int, axis: int, matrix: Value) -> Value:
    """The node with `matrix` in place of that input, whose `axis` it has as its rows."""
    op = node.op
    if axis and isinstance(op, Gather):
        op = replace(op, axes=op.axes[::-1])
    elif axis and isinstance(op, Contract):
        op = replace(op, right=op.right[::-1]) if position else replace(op, left=op.left[::-1])
    return rewriter.add(op, *node.inputs[:position], matrix, *node.inputs[position + 1 :])


def _matrices(graph: Graph, least: int) -> _Uses:
    uses: _Uses = {}
    alike: dict[object, list[_Matrix]] = {}
    for node in all_nodes(graph):
        for position, axis in _reads(node):
            value = node.inputs[position]
            if value.constant is None or value.dtype is not DType.F32 or value.type.size < least:
                continue
            if (value, axis) not in uses:
                values = value.constant.T if axis else value.constant
                others = alike.setdefault((values.shape, values[_SAMPLE].tobytes()), [])
                if not (matrix := next((x for x in others if np.array_equal(x.values, values)), None)):
                    others.append(matrix := _Matrix(values, value.name))
                uses[value, axis] = matrix
            uses[value, axis].sources.add(value)
            if isinstance(node.op, Gather):
                uses[value, axis].is_table = True
    return uses


def _exact_in_16_bits(builder: Builder, matrix: _Matrix) -> Value | None:
    values = matrix.values
    if len(values) % 2 == 0 and all(_is_bfloat16(x) for x in (values[_SAMPLE], values)):
        return builder.add(Unpack(), builder.constant(pack_halves(values), name=matrix.name))
    if all(is_exact_in(x, np.float16) for x in (values[_SAMPLE], values)):
        return builder.add(Unpack(), builder.constant(values, DType.F16, matrix.name))
    return None


def _is_bfloat16(values: Array) -> bool:
    return not np.bitwise_or.reduce(values.view(np.uint32), None) & 0xFFFF and bool(np.isfinite(values).all())


def _compressed(builder: Builder, matrix: _Matrix, kind: str) -> tuple[Value, str, float]:
    """The matrix, the format that it got, and the sum of its squared errors."""
    values, rows = matrix.values, len(matrix.values)
    if kind.startswith("int"):
        block = math.gcd(rows, BLOCK) if rows % NIBBLES == 0 else rows
        bits = 4 if kind == "int4" and rows % NIBBLES == 0 else 8
        q, scale, zero, noise = round_in_blocks(values, bits, block)
        return packed_matrix(builder, q, scale, zero, block, matrix.name), f"int{bits}", noise
    with np.errstate(over="ignore"):
        narrow = values.astype(ml_dtypes.bfloat16 if kind == "bf16" and rows % 2 == 0 else np.float16)
    if not np.isfinite(wide := narrow.astype(np.float32)).all():
        return builder.constant(values, name=matrix.name), "f32", 0
    stored = narrow if narrow.dtype == np.float16 else pack_halves(wide)
    wide -= values
    value = builder.add(Unpack(), builder.constant(stored, name=matrix.name))
    return value, "f16" if stored is narrow else "bf16", float(np.einsum("ij,ij->", wide, wide))


def _keep_quantized(graph: Graph) -> Graph:
    """In a model whose activations are all float, packs the weights that a Dequantize would widen."""
    conversions = [node for node in all_nodes(graph) if isinstance(node.op, Dequantize)]
    if conversions and all(x.constant is not None for node in conversions for x in node.inputs):
        graph = everywhere(lambda part: rewrite(part, _pack_dequantized))(graph)
    has_packed = any(isinstance(node.op, Unpack) for node in all_nodes(graph))
    return everywhere(lambda part: rewrite(part, _lookup_by_columns))(fold_transposes(graph)) if has_packed else graph


def _pack_dequantized(rewriter: Rewriter, node: Node) -> Value | None:
    for position, axis in _reads(node):
        source = rewriter.private_producer(node.inputs[position])
        if not source or not isinstance(source.op, Dequantize) or source.output.dtype is not DType.F32:
            continue
        arrays = (np.atleast_2d(x.constant) for x in source.inputs if x.constant is not None)
        q, scale, zero = (x.T if axis else x for x in arrays)
        if q.dtype.itemsize == len(scale) == len(zero) == 1 and q.size:
            scale, zero = (np.broadcast_to(x, (1, q.shape[1])) for x in (scale, zero))
            rewriter.absorb(source)
            matrix = packed_matrix(rewriter, q, scale, zero, len(q), source.inputs[0].name)
            return _reading(rewriter, node, position, axis, matrix)
    return None


def _lookup_by_columns(rewriter: Rewriter, node: Node) -> Value | None:
    view = rewriter.producer(node.inputs[0]) if isinstance(node.op, Gather) and any(_reads(node)) else None
    unpack = view and isinstance(view.op, Transpose) and rewriter.producer(view.inputs[0])
    return _reading(rewriter, node, 0, 1, unpack.output) if unpack and isinstance(unpack.op, Unpack) else None


def widen_weights(graph: Graph) -> Graph:
    """The graph with each packed matrix as a constant of float32."""

    def rule(rewriter: Rewriter, node: Node) -> Value | None:
        stored = [x.constant for x in node.inputs if x.constant is not None]
        is_packed = isinstance(node.op, Unpack) and len(stored) == len(node.inputs)
        return rewriter.constant(node.op.evaluate(*stored)[0], name=node.inputs[0].name) if is_packed else None

    has_packed = any(isinstance(node.op, Unpack) for node in all_nodes(graph))
    return everywhere(lambda part: rewrite(part, rule))(graph) if has_packed else graph
