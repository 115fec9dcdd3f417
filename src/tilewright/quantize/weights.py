"""Keeps matrices of weights small: as the file has them, or compressed on request."""

from __future__ import annotations

import functools
import gc
import math
from collections.abc import Iterator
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
from tilewright.quantize.matrices import (
    SAMPLE,
    Matrix,
    Uses,
    find_matrices,
    matrix_inputs,
    replace_matrices,
    with_matrix,
)
from tilewright.quantize.noise import Noise
from tilewright.quantize.rounding import round_in_blocks
from tilewright.quantize.samples import Calibration, samples_for

WeightFormat = Literal["f16", "bf16", "int8", "int4"]

LEAST_COMPRESSED = 1024
"""Elements. A smaller matrix saves little, and is often one that matters much."""
LEAST_UNASKED = 1 << 16
"""Elements. A matrix this large is searched for a copy of itself, and for 16 bits that hold it exactly."""
_LEAST_STEP = 16 << 20


def packing_steps(graph: Graph, has_caches: bool) -> Iterator[Graph]:
    """Packs what loses nothing by it. The last graph is the result. Only a processor with caches gains by 16 bits.

    Each step packs a part of the matrices, whose first forms are freed if the caller keeps no earlier graph.
    """
    uses = find_matrices(graph, LEAST_UNASKED)
    step = max(sum(matrix.values.nbytes for matrix in set(uses.values())) // 4, _LEAST_STEP)
    while uses:
        part = _take_matrices(uses, step)
        graph = replace_matrices(graph, part, functools.partial(_lossless, has_caches))
        part.clear()
        yield graph
        if uses:
            gc.collect()  # The importer and the passes leave cycles that hold earlier graphs.
    yield _keep_quantized(graph)


def _take_matrices(uses: Uses, least_bytes: int) -> Uses:
    """Removes and returns all uses of the first matrices."""
    taken = set[Matrix]()
    for matrix in dict.fromkeys(uses.values()):
        if least_bytes > 0:
            taken.add(matrix)
            least_bytes -= matrix.values.nbytes
    return {use: uses.pop(use) for use in list(uses) if uses[use] in taken}


def compress_weights(
    graph: Graph, wanted: WeightFormat, samples: Calibration | None, rounds_rows: bool = False
) -> tuple[Graph, dict[str, Any]]:
    """Returns the graph and its error report, which covers each matrix, and with `samples` each output.

    With `rounds_rows`, what the matrices multiply is rounded to 8 bits as the model runs.
    """
    layers: list[dict[str, Any]] = []

    def form(builder: Builder, matrix: Matrix) -> Value | None:
        if not math.isfinite(signal := float(np.einsum("ij,ij->", matrix.values, matrix.values))):
            return _lossless(True, builder, matrix)
        # A table is an input of every later layer, so it keeps more bits.
        value, kind, noise = _compressed(builder, matrix, "int8" if wanted == "int4" and matrix.is_table else wanted)
        layers.append({"name": matrix.name, "format": kind, "snr_db": round(Noise(signal, noise).snr_db, 1)})
        return value

    wide = widen_weights(graph)
    packed = _keep_quantized(replace_matrices(wide, find_matrices(wide, LEAST_COMPRESSED), form))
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
    for position, _ in matrix_inputs(node):
        matrix, rows = (rewriter.producer(node.inputs[p]) for p in (position, 1 - position))
        own, other = (op.right, op.left) if position else (op.left, op.right)
        is_packed = matrix and isinstance(matrix.op, Unpack) and len(matrix.inputs) > 1
        suits = other[-1] == own[0] and node.inputs[position].shape[0] % BLOCK == 0
        if is_packed and suits and not (rows and isinstance(rows.op, RoundBlocks)):
            inputs = [x if p == position else rewriter.add(RoundBlocks(), x) for p, x in enumerate(node.inputs)]
            return rewriter.add(op, *inputs)
    return None


def _lossless(has_caches: bool, builder: Builder, matrix: Matrix) -> Value | None:
    """Returns the matrix in 16 bits if those hold it exactly, or as one constant if the model has it twice."""
    values = matrix.values
    if has_caches and len(values) % 2 == 0 and all(_is_bfloat16(x) for x in (values[SAMPLE], values)):
        return builder.add(Unpack(), builder.constant(pack_halves(values), name=matrix.name))
    if has_caches and all(is_exact_in(x, np.float16) for x in (values[SAMPLE], values)):
        return builder.add(Unpack(), builder.constant(values, DType.F16, matrix.name))
    return builder.constant(values, name=matrix.name) if len(matrix.sources) > 1 else None


def _is_bfloat16(values: Array) -> bool:
    return not np.bitwise_or.reduce(values.view(np.uint32), None) & 0xFFFF and bool(np.isfinite(values).all())


def _compressed(builder: Builder, matrix: Matrix, kind: str) -> tuple[Value, str, float]:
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
    for position, axis in matrix_inputs(node):
        source = rewriter.private_producer(node.inputs[position])
        if not source or not isinstance(source.op, Dequantize) or source.output.dtype is not DType.F32:
            continue
        arrays = (np.atleast_2d(x.constant) for x in source.inputs if x.constant is not None)
        q, scale, zero = (x.T if axis else x for x in arrays)
        if q.dtype.itemsize == len(scale) == len(zero) == 1 and q.size:
            scale, zero = (np.broadcast_to(x, (1, q.shape[1])) for x in (scale, zero))
            rewriter.absorb(source)
            matrix = packed_matrix(rewriter, q, scale, zero, len(q), source.inputs[0].name)
            return with_matrix(rewriter, node, position, axis, matrix)
    return None


def _lookup_by_columns(rewriter: Rewriter, node: Node) -> Value | None:
    view = rewriter.producer(node.inputs[0]) if isinstance(node.op, Gather) and any(matrix_inputs(node)) else None
    unpack = view and isinstance(view.op, Transpose) and rewriter.producer(view.inputs[0])
    return with_matrix(rewriter, node, 0, 1, unpack.output) if unpack and isinstance(unpack.op, Unpack) else None


def widen_weights(graph: Graph) -> Graph:
    """The graph with each packed matrix as a constant of float32."""

    def rule(rewriter: Rewriter, node: Node) -> Value | None:
        stored = [x.constant for x in node.inputs if x.constant is not None]
        is_packed = isinstance(node.op, Unpack) and len(stored) == len(node.inputs)
        return rewriter.constant(node.op.evaluate(*stored)[0], name=node.inputs[0].name) if is_packed else None

    has_packed = any(isinstance(node.op, Unpack) for node in all_nodes(graph))
    return everywhere(lambda part: rewrite(part, rule))(graph) if has_packed else graph
