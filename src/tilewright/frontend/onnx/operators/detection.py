"""NonMaxSuppression and RoiAlign."""

from __future__ import annotations

import math

from tilewright.core.dtypes import DType
from tilewright.core.scalar import apply
from tilewright.core.sizes import smaller
from tilewright.frontend.onnx.measuring import trimmed
from tilewright.frontend.onnx.node import OnnxNode, single
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.detection import PoolRegions, SuppressBoxes
from tilewright.graph.ops.indexing import Check

_WIDEST_REGION = 65536
"""The limit in pixels. The time that a region takes grows with its size, also outside the image."""


@operator("NonMaxSuppression")
def non_max_suppression(
    b: Builder,
    node: OnnxNode,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least_score: Value | None = None,
) -> Value:
    expect(boxes.rank == 3 and boxes.shape[2] == 4, "the boxes must have the shape [batch, boxes, 4]")
    first, second = b.slice(boxes, 2, 0, 2), b.slice(boxes, 2, 2, 4)
    if node.flag("center_point_box"):
        ends = [
            b.map(lambda at, size: at - size / 2, first, second),
            b.map(lambda at, size: at + size / 2, first, second),
        ]
    else:
        ends = [b.apply("min", first, second), b.apply("max", first, second)]
    limits = [
        single(b, given, "a limit") if given and given.type.size else b.constant(default, dtype)
        for given, default, dtype in (
            (most, 0, DType.I64),
            (overlap, 0, DType.F32),
            (least_score, -math.inf, DType.F32),
        )
    ]
    bound = boxes.shape[1] if limits[0].constant is None else smaller(max(int(limits[0].constant), 0), boxes.shape[1])
    if bound == 0 or scores.type.size == 0:
        return b.full((0, 3), 0, DType.I64)
    rows, count = b.add_many(SuppressBoxes(bound), b.concat(ends, 2), scores, *limits)
    return trimmed(b, rows, 0, count, node.outputs[0])


@operator("RoiAlign")
def roi_align(b: Builder, node: OnnxNode, x: Value, rois: Value, batch_indices: Value) -> Value:
    expect(x.rank == 4 and rois.rank == 2 and rois.shape[1] == 4, "it takes images, and regions of 4 numbers each")
    centred = node.choice("coordinate_transformation_mode", "output_half_pixel", "half_pixel") == "half_pixel"
    wide, samples = x.dtype.arithmetic, node.integer("sampling_ratio")
    expect(samples <= _WIDEST_REGION, f"the sampling ratio is over the limit of {_WIDEST_REGION:,}")
    corners = b.map(lambda x: x * node.number("spatial_scale") - (0.5 if centred else 0), b.cast(rois, wide))
    starts = b.slice(corners, 1, 0, 2)
    sizes = b.map(lambda a, z: z - a if centred else apply("max", z - a, 1), starts, b.slice(corners, 1, 2, 4))
    sane = b.map(lambda size: apply("abs", size) <= _WIDEST_REGION, sizes)
    sizes = b.add(Check(f"a region is not finite, or is over the limit of {_WIDEST_REGION} pixels"), sizes, sane)
    bins = node.integer("output_height"), node.integer("output_width")
    pool = PoolRegions(bins, samples, node.choice("mode", "avg", "max") == "max")
    regions, owners = b.concat([starts, sizes], 1), b.checked_indices(batch_indices, x.shape[0])
    return b.cast(b.add(pool, b.cast(x, wide), regions, owners), x.dtype)
