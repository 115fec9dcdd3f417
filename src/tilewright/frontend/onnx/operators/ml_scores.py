"""What the estimators of `ai.onnx.ml` share: rows of features, transforms of scores, and class labels."""

from __future__ import annotations

import math

import numpy as np

from tilewright.core.diagnostics import notice, sample
from tilewright.core.dtypes import Array, DType
from tilewright.core.scalar import Expr, apply, cast, select
from tilewright.frontend.decompositions import place_of_extreme
from tilewright.frontend.onnx.node import OnnxNode
from tilewright.frontend.onnx.operands import Text
from tilewright.frontend.onnx.registry import operator
from tilewright.frontend.onnx.tensors import text_constant
from tilewright.frontend.onnx.text import recoded
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.composites import Softmax

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
"""The transforms of scores, in the order in which TreeEnsemble numbers them."""

_ZERO_SCORE = 1e-7
"""SOFTMAX_ZERO takes a score of no more than this magnitude for zero."""


def feature_rows(b: Builder, x: Value, dtype: DType = DType.F32) -> Value:
    """The input as `[rows, features]`. A vector is one row."""
    expect(x.rank in (1, 2), f"it takes rows of features, not {x.type}")
    return b.cast(b.reshape(x, (1, *x.shape)[-2:]), dtype)


def numbers(node: OnnxNode, name: str, dtype: DType = DType.F32) -> Array:
    """A list attribute, which may also be given as a tensor or as `NAME_as_tensor`. An absent one is empty."""
    given = node.attributes.get(f"{name}_as_tensor") or node.attributes.get(name, ())
    if isinstance(given, tuple):
        return np.fromiter(given, dtype.numpy, len(given))
    expect(isinstance(given, Value), f"the attribute {name!r} must hold numbers")
    return np.asarray(given.constant, dtype.numpy).reshape(-1)


def table(b: Builder, node: OnnxNode, name: str, *shape: int) -> Value:
    """A list attribute of floats as a constant of the shape that the node's other attributes and its input call for."""
    values, needed = numbers(node, name), math.prod(shape)
    expect(values.size == needed, f"the attribute {name!r} has {values.size} entries, but {needed} are needed")
    return b.constant(values.reshape(shape), name=f"{node.name}.{name}")


def _probit(p: Expr) -> Expr:
    """Uses Winitzki's approximation of the inverse error function, which ONNX's reference and ONNX Runtime both use."""
    x, a = 2 * p - 1, 0.147
    log = apply("log", (1 - x) * (1 + x))
    middle = 2 / (math.pi * a) + log / 2
    size = math.sqrt(2) * apply("sqrt", apply("sqrt", middle * middle - log / a) - middle)
    return select(x < 0, -size, size)


def transformed(b: Builder, scores: Value, transform: str) -> Value:
    """Scores `[rows, outputs]` after one of `TRANSFORMS`.

    This follows ONNX's specification where ONNX Runtime 1.32 does not: a transform also applies to a single target, and
    in TreeEnsemble 1 is SOFTMAX and 2 is LOGISTIC. scikit-learn's exporter writes neither form.
    """
    match transform:
        case "SOFTMAX":
            return b.add(Softmax(1), scores)
        case "LOGISTIC":
            return b.apply("sigmoid", scores)
        case "PROBIT":
            return b.map(_probit, scores)
        case "SOFTMAX_ZERO":
            kept = b.map(lambda x: select(apply("abs", x) <= _ZERO_SCORE, -math.inf, x), scores)
            return b.add(Softmax(1), kept)
    return scores


def both_classes(b: Builder, score: Value, total: int) -> Value:
    """`[total - score, score]` from the score of the second class. Probabilities have a total of 1, and margins 0."""
    return b.concat([b.map(lambda x: total - x if total else -x, score), score], 1)


def class_labels(b: Builder, node: OnnxNode) -> Value | Text:
    if words := node.attributes.get("classlabels_strings"):
        return text_constant(f"{node.name}.labels", words)
    labels = node.attributes.get("classlabels_ints") or node.attributes.get("classlabels_int64s")
    expect(bool(labels), "it has no class labels")
    return b.constant(labels, DType.I64, f"{node.name}.labels")


def class_count(labels: Value | Text) -> int:
    return (labels.value if isinstance(labels, Text) else labels).type.size


def best_class(b: Builder, scores: Value) -> Value:
    return b.reshape(place_of_extreme(b, scores, 1, "max"), scores.shape[:1])


def second_class_above(b: Builder, score: Value, threshold: float) -> Value:
    return b.reshape(b.map(lambda x: cast(x > threshold, DType.I64), score), score.shape[:1])


def label_of(b: Builder, labels: Value | Text, classes: Value) -> Value | Text:
    if isinstance(labels, Text):
        return Text(recoded(b, classes, labels.value), labels.names)
    return recoded(b, classes, labels)


@operator("ai.onnx.ml::ZipMap")
def zip_map(b: Builder, node: OnnxNode, x: Value) -> Value:
    labels = node.attributes.get("classlabels_strings") or node.integers("classlabels_int64s")
    expect(x.rank in (1, 2) and x.shape[-1] == len(labels), f"{len(labels)} labels do not fit {x.type}")
    notice(
        f"The model asks for {node.outputs[0]!r} as a list of maps. It is a tensor instead, with a column for each "
        f"class: {sample(labels)}."
    )
    return x
