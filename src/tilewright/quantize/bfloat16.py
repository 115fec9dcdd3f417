"""`--quantize bf16`: convolutions and products take bfloat16 operands. Their sums, and all else, stay float32.

%y = Conv(%x, %w)      =>      %y = Conv<accumulator=f32>(bf16(%x), bf16(%w))
"""

from __future__ import annotations

import contextlib
import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.dtypes import Array, DType, convert
from tilewright.core.sizes import typical
from tilewright.graph.evaluator import evaluate
from tilewright.graph.nodes import Graph, Node, Value
from tilewright.graph.ops.control import all_nodes
from tilewright.graph.ops.reductions import Contract
from tilewright.graph.ops.windows import Conv
from tilewright.optimize.rewriter import Rewriter, everywhere, rewrite
from tilewright.quantize.errors import Rounded, announce_poor_outputs, error_report
from tilewright.quantize.options import QuantizeOptions
from tilewright.quantize.post_training import layer_name
from tilewright.quantize.precisions import Precision
from tilewright.quantize.samples import Calibration, samples_for

LEAST_DEPTH = 16
"""A shorter sum gains less than it costs to convert its operands."""
MEASURED_SAMPLES = 8


def _suits(node: Node) -> bool:
    """Whether it is a float32 layer with weights, whose sum can be cut into pairs of neighbouring inputs."""
    if not isinstance(node.op, Conv | Contract) or any(x.dtype is not DType.F32 for x in node.inputs):
        return False
    if sum(x.constant is not None for x in node.inputs) != 1:
        return False
    if isinstance(node.op, Conv):
        summed = list(node.inputs[1].shape[1:])
    else:
        extents = node.op.extents(*(x.shape for x in node.inputs))
        summed = [extent for label, extent in extents.items() if label not in node.op.result]
    return math.prod(map(typical, summed)) >= LEAST_DEPTH and summed[0] % 2 == 0


def to_bfloat16(graph: Graph, options: QuantizeOptions, samples: Calibration | None) -> tuple[Graph, dict[str, Any]]:
    """Returns the graph and its error report, which is measured on `samples` or else on a random input."""
    options.check_names(origin.name for node in all_nodes(graph) for origin in node.origin)

    def is_chosen(node: Node) -> bool:
        return _suits(node) and options.override(origin.name for origin in node.origin) is not Precision.FLOAT

    def narrowed(rewriter: Rewriter, node: Node) -> Value | None:
        if not is_chosen(node):
            return None
        assert isinstance(node.op, Conv | Contract)
        operands = (
            rewriter.cast(x, DType.BF16)
            if x.constant is None
            else rewriter.constant(convert(x.constant, DType.BF16), name=x.name)
            for x in node.inputs
        )
        return rewriter.add(replace(node.op, accumulator=DType.F32), *operands)

    result = everywhere(lambda block: rewrite(block, narrowed))(graph)
    # A rewritten node keeps its result, so both graphs know a layer by the same value.
    layers = [Rounded(layer_name(x), x.output, x.output, None) for x in all_nodes(graph) if is_chosen(x)]
    given = [] if samples is None else list(itertools.islice(samples_for(graph, samples), MEASURED_SAMPLES))
    errors = error_report(graph, result, layers, given or _random_samples(graph))
    if given:
        announce_poor_outputs(errors, graph)
    about = {"precision": options.precision.value, "method": "nearest", "calibration_samples": len(given)}
    return result, {**about, **errors, "widened": {}, "left_in_float": []}


def _random_samples(graph: Graph) -> list[list[Array]]:
    """One sample, or none if the model refuses it. Integers may be indices or masks, so they are all 1 or all 0."""
    random = np.random.default_rng(0)
    for integer in (1, 0):
        shapes = (tuple(map(typical, x.shape)) for x in graph.inputs)
        sample = [
            convert(random.standard_normal(shape) if x.dtype.is_float else np.full(shape, integer), x.dtype)
            for x, shape in zip(graph.inputs, shapes, strict=True)
        ]
        if all(x.dtype.is_float for x in graph.inputs):
            return [sample]
        with contextlib.suppress(TilewrightError):
            evaluate(graph, sample)
            return [sample]
    return []
