"""The steps of object detection whose loops depend on data."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tilewright.core.dtypes import Array, DType
from tilewright.graph.nodes import TensorType, expect, expect_same
from tilewright.graph.ops.routines import LibraryOperation, RoutineCall


@dataclass(frozen=True)
class SuppressBoxes(LibraryOperation):
    """Greedy non-max suppression, for each image and class.

    inputs:   corners `[images, boxes, 4]` (two low coordinates, then two high), scores `[images, classes, boxes]`, and
              three scalars: the most boxes to keep for a class, the overlap threshold and the score threshold
    outputs:  rows of (image, class, box), best first within a class and followed by zeros; the number of rows
    """

    most: int
    """The bound on the boxes that are kept for a class."""
    input_names = "corners", "scores", "wanted", "most_overlap", "least_score"

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        corners, scores = inputs[0].shape, inputs[1].shape
        expect(len(scores) == 3, "the scores must have the shape [batch, classes, boxes]")
        expect_same(corners, (scores[0], scores[2], 4), "the boxes and the scores do not fit together")
        types = [tensor.dtype for tensor in inputs]
        expect(types == [DType.F32, DType.F32, DType.I64, DType.F32, DType.F32], "boxes and scores must be float32")
        return TensorType(DType.I64, (scores[0] * scores[1] * self.most, 3)), TensorType(DType.I64, ())

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        corners, scores, wanted, most_overlap, least_score = inputs
        rows, count = np.zeros((scores.shape[0] * scores.shape[1] * self.most, 3), np.int64), 0
        for image, category in np.ndindex(scores.shape[:2]):
            order = np.argsort(-scores[image, category], kind="stable")
            left = order[scores[image, category, order] > least_score]
            for _ in range(min(int(wanted), self.most)):
                if not left.size:
                    break
                rows[count], count = (image, category, left[0]), count + 1
                left = left[1:][~(_overlap(corners[image, left[0]], corners[image, left[1:]]) > most_overlap)]
        return rows, np.array(count, np.int64)

    def call(self, *inputs: TensorType) -> RoutineCall:
        shape = inputs[1].shape
        return RoutineCall(
            "tw::suppress_boxes", "detection.h", (*shape, self.most), (TensorType(DType.I32, shape[2:]),)
        )


def _overlap(box: Array, others: Array) -> Array:
    """Intersection over union."""
    with np.errstate(all="ignore"):
        shared = np.maximum(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0).prod(1)
        union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared
        return np.where(shared > 0, shared / union, 0)


@dataclass(frozen=True)
class PoolRegions(LibraryOperation):
    """RoI align: divides regions of images into bins, and combines bilinear samples of each bin.

    Takes images `[n, c, h, w]`, regions `[r, 4]` as (left, top, width, height) in pixels, and each region's image.
    """

    bins: tuple[int, int]
    samples: int
    """Along each side of a bin, or 0 for one in every pixel."""
    largest: bool
    """Whether a bin is the largest of its samples' weighted corners, as ONNX has it, and not their mean."""
    input_names = "images", "regions", "owners"

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        images, regions, owners = inputs
        fits = len(images.shape) == 4 and len(owners.shape) == 1 and regions.shape == (*owners.shape, 4)
        expect(
            fits and 0 not in images.shape[2:], "the images, the regions and their batch indices do not fit together"
        )
        expect(images.dtype is regions.dtype and images.dtype in (DType.F32, DType.F64), "it takes one float type")
        expect(min(self.bins) > 0 and self.samples >= 0, "the output size and the sampling ratio must be positive")
        return (TensorType(images.dtype, (owners.size, images.shape[1], *self.bins)),)

    def _taps(self, start: Array, size: Array, bins: int, extent: int) -> tuple[Array, Array]:
        """The pixels and weights `[bins, samples, 2]` along one axis."""
        real, step = start.dtype.type, size / start.dtype.type(bins)
        samples = self.samples or max(int(np.ceil(step)), 0)
        offsets = (np.arange(samples, dtype=real) + real(0.5)) * step / real(max(samples, 1))
        at = np.add.outer(start + np.arange(bins, dtype=real) * step, offsets)
        inside, at = (at >= -1) & (at <= extent), np.clip(at, 0, extent - 1)
        low = at.astype(np.int64)
        weights = np.stack([1 - (at - low), at - low], -1) * inside[..., None]
        return np.stack([low, np.minimum(low + 1, extent - 1)], -1), weights

    def evaluate(self, *inputs: Array) -> tuple[Array, ...]:
        images, regions, owners = inputs
        result = np.zeros((owners.size, images.shape[1], *self.bins), images.dtype)
        for pooled, (left, top, width, height), owner in zip(result, regions, owners, strict=True):
            rows, row_weights = self._taps(top, height, self.bins[0], images.shape[2])
            columns, column_weights = self._taps(left, width, self.bins[1], images.shape[3])
            if rows.size and columns.size:
                weights = np.multiply.outer(row_weights, column_weights)
                terms = np.where(weights == 0, 0, images[owner][:, rows][..., columns]) * weights
                taps = (2, 3, 5, 6)
                pooled[:] = terms.max(taps) if self.largest else terms.sum(taps) / (rows.shape[1] * columns.shape[1])
        return (result,)

    def call(self, *inputs: TensorType) -> RoutineCall:
        symbol = f"tw::pool_regions<tw::Pooling::{'largest' if self.largest else 'mean'}>"
        return RoutineCall(symbol, "detection.h", (inputs[2].size, *inputs[0].shape[1:], *self.bins, self.samples))
