"""The last step of an SSD detector. A file has it as a custom operator, which TFLite Micro comes with."""

from __future__ import annotations

import math

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import apply, select
from tilewright.frontend.limits import check_table
from tilewright.frontend.tflite.operators.conversions import dequantized
from tilewright.frontend.tflite.registry import REAL, TfliteNode, operator
from tilewright.frontend.tflite.tensors import Tensor
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.detection import SuppressBoxes
from tilewright.graph.ops.indexing import Gather
from tilewright.graph.ops.selection import Rank


def _number(node: TfliteNode, name: str, default: float | None = None) -> float:
    value = node.option(name, default)
    expect(isinstance(value, int | float) and abs(value) < 2**31, f"it needs a number as its option {name!r}")
    return float(value)


def _corners(b: Builder, node: TfliteNode, encoded: Value, anchors: Value) -> Value:
    """Returns rows of (top, left, bottom, right). A box is encoded as its centre and size, relative to its anchor."""
    moves, sizes = (b.constant([_number(node, f"{x}_scale") for x in pair], DType.F32) for pair in ("yx", "hw"))
    offset, growth, centre, size = (b.part(x, 1, first, 2) for x in (encoded, anchors) for first in (0, 2))
    middle = b.map(lambda offset, scale, size, centre: offset / scale * size + centre, offset, moves, size, centre)
    half = b.map(lambda growth, scale, size: apply("exp", growth / scale) * size * 0.5, growth, sizes, size)
    return b.concat([b.apply("sub", middle, half), b.apply("add", middle, half)], 1)


def _suppressed(b: Builder, node: TfliteNode, corners: Value, scores: Value, most: int) -> tuple[Value, Value, Value]:
    """Returns the row of `scores` and the box of each survivor, followed by zeros, and how many there are."""
    least = np.nextafter(np.float32(_number(node, "nms_score_threshold")), np.float32(-np.inf))
    limits = b.constant(most, DType.I64), b.constant(_number(node, "nms_iou_threshold"), DType.F32), b.constant(least)
    images = (b.reshape(x, (1, *x.shape)) for x in (corners, scores))
    rows, count = b.add_many(SuppressBoxes(most), *images, *limits)
    category, box = (b.reshape(b.part(rows, 1, column, 1), rows.shape[:1]) for column in (1, 2))
    return category, box, count


def _best(b: Builder, scores: Value, count: int) -> Value:
    """Returns the places of the highest scores in each row."""
    return b.add(Rank(count, descending=True), b.reshape(scores, (*scores.shape, 1)))


@operator("TFLite_Detection_PostProcess", types=REAL)
def detect(b: Builder, node: TfliteNode, boxes: Tensor, classes: Tensor, anchors: Tensor) -> list[Value]:
    """The results are the boxes, their classes, their scores and their count. Entries past the count are zero."""
    most, known, each = (int(_number(node, x)) for x in ("max_detections", "num_classes", "max_classes_per_detection"))
    count = anchors.shape[anchors.axis(0)]
    fits = boxes.rank == classes.rank == 3 and boxes.shape[:2] == classes.shape[:2] == (1, count) and count > 0
    expect(fits and anchors.shape == (count, 4) and boxes.shape[2] >= 4, "its boxes, scores and anchors do not fit")
    expect(0 < known <= classes.shape[2] and most > 0, "its counts of classes and detections do not fit")
    expect(each == 1, "it gives several classes for each detection, which is not supported")
    check_table(most)
    encoded, scores, priors = (dequantized(b, x) if x.is_quantized else x.value for x in (boxes, classes, anchors))
    corners = _corners(b, node, b.reshape(encoded, boxes.shape[1:]), priors)
    scores = b.slice(b.reshape(scores, classes.shape[1:]), 1, -known, None)  # The first class may be the background.
    if _number(node, "use_regular_nms", 0):
        kept = min(int(_number(node, "detections_per_class", 100)), most, count)
        expect(kept > 0, "it keeps no detection for each class")
        category, box, found = _suppressed(b, node, corners, b.transpose(scores, (1, 0)), kept)
        score = b.add(Gather((None, None), box.shape), scores, box, category)
        keys = b.map(lambda x, i, n: select(i < n, x, -math.inf), score, b.positions(box.shape[0]), found)
        order = b.reshape(order := _best(b, b.reshape(keys, (1, *box.shape)), min(most, box.shape[0])), order.shape[1:])
        category, box, score = (b.take(x, order, 0) for x in (category, box, score))
        found = b.map(lambda n: apply("min", n, most), found)
    else:
        highest = b.reduce("max", scores, [1], keep=False)
        _, box, found = _suppressed(b, node, corners, b.reshape(highest, (1, count)), min(most, count))
        category, score = b.reshape(_best(b, b.take(scores, box, 0), 1), box.shape), b.take(highest, box, 0)

    def listed(rows: Value) -> Value:
        places = b.positions(rows.shape[0], 0, rows.rank)
        valid = b.map(lambda x, i, n: select(i < n, x, 0), b.cast(rows, DType.F32), places, found)
        padded = b.pad(valid, [(0, most - rows.shape[0]), *[(0, 0)] * (rows.rank - 1)])
        return b.reshape(padded, (1, *padded.shape))

    return [listed(b.take(corners, box, 0)), listed(category), listed(score), b.reshape(b.cast(found, DType.F32), [1])]
