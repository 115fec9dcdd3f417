"""Linear models and support vector machines of `ai.onnx.ml`."""

from __future__ import annotations

import functools

import numpy as np

from tilewright.core.dtypes import DType
from tilewright.core.scalar import Expr, apply, cast, clamp, select
from tilewright.frontend.limits import check_table
from tilewright.frontend.onnx.node import OnnxNode
from tilewright.frontend.onnx.operands import Operand
from tilewright.frontend.onnx.operators.ml_scores import (
    TRANSFORMS,
    best_class,
    both_classes,
    class_count,
    class_labels,
    feature_rows,
    label_of,
    numbers,
    second_class_above,
    table,
    transformed,
)
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.estimators import CoupleClasses

_LEAST_PROBABILITY = 1e-7
"""LIBSVM keeps the probability of a pair of classes this far from 0 and 1."""


def _products(b: Builder, x: Value, rows: Value) -> Value:
    return b.matmul(x, b.transpose(rows, (1, 0)))


def _linear_scores(b: Builder, node: OnnxNode, x: Value, outputs: int, bias: str, biases: int) -> Value:
    scores = _products(b, x, table(b, node, "coefficients", outputs, x.shape[1]))
    return b.apply("add", scores, table(b, node, bias, biases)) if node.attributes.get(bias) else scores


@operator("ai.onnx.ml::LinearRegressor")
def linear_regressor(b: Builder, node: OnnxNode, x: Value) -> Value:
    targets = node.integer("targets")
    scores = _linear_scores(b, node, feature_rows(b, x), targets, "intercepts", targets)
    return transformed(b, scores, node.choice("post_transform", *TRANSFORMS))


@operator("ai.onnx.ml::LinearClassifier")
def linear_classifier(b: Builder, node: OnnxNode, x: Value) -> list[Operand]:
    x, labels, transform = feature_rows(b, x), class_labels(b, node), node.choice("post_transform", *TRANSFORMS)
    outputs = numbers(node, "intercepts").size or numbers(node, "coefficients").size // max(x.shape[1], 1)
    classes = class_count(labels)
    expect(outputs == classes or (outputs, classes) == (1, 2), f"{outputs} scores do not fit {classes} classes")
    scores = _linear_scores(b, node, x, outputs, "intercepts", outputs)
    if outputs == classes:
        return [label_of(b, labels, best_class(b, scores)), transformed(b, scores, transform)]
    pair = both_classes(b, scores, 1 if transform in ("NONE", "PROBIT") else 0)
    return [label_of(b, labels, second_class_above(b, scores, 0)), transformed(b, pair, transform)]


def _squared_distances(b: Builder, x: Value, points: Value) -> Value:
    """The differences are squared, since `x² - 2xp + p²` cancels for features that are far from zero."""
    terms = b.map(lambda x, p: (x - p) * (x - p), b.reshape(x, (*x.shape, 1)), b.transpose(points, (1, 0)))
    return b.reduce("add", terms, [1], keep=False)


@operator("com.microsoft::CDist")
def distances(b: Builder, node: OnnxNode, x: Value, points: Value) -> Value:
    """The exporter of scikit-learn writes this for nearest neighbours, if it is asked to."""
    expect(x.rank == points.rank == 2 and x.shape[1] == points.shape[1], "it takes two matrices of the same width")
    squares = _squared_distances(b, x, points)
    return squares if node.choice("metric", "sqeuclidean", "euclidean") == "sqeuclidean" else b.apply("sqrt", squares)


def _kernel(b: Builder, node: OnnxNode, x: Value, count: int) -> Value:
    """The kernel function of each row and each of the `count` support vectors."""
    vectors, kind = table(b, node, "support_vectors", count, x.shape[1]), node.text("kernel_type")
    parameters = node.attributes.get("kernel_params") or (0.0, 0.0, 0.0)
    expect(len(parameters) == 3, "the attribute 'kernel_params' must hold gamma, coef0 and the degree")
    gamma, offset, degree = parameters
    if node.choice("kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID") == "RBF":
        return b.map(lambda square: apply("exp", square * -gamma), _squared_distances(b, x, vectors))
    products = _products(b, x, vectors)
    if kind == "POLY":
        return b.map(lambda x: apply("pow", x * gamma + offset, degree), products)
    return b.map(lambda x: apply("tanh", x * gamma + offset), products) if kind == "SIGMOID" else products


@operator("ai.onnx.ml::SVMRegressor")
def svm_regressor(b: Builder, node: OnnxNode, x: Value) -> Value:
    x, count = feature_rows(b, x), node.integer("n_supports")
    scores = _linear_scores(b, node, _kernel(b, node, x, count) if count else x, 1, "rho", 1)
    if node.flag("one_class"):
        return b.map(lambda x: cast(x > 0, x.dtype) * 2 - 1, scores)
    return transformed(b, scores, node.choice("post_transform", *TRANSFORMS))


def _pair_decisions(b: Builder, node: OnnxNode, x: Value, counts: tuple[int, ...]) -> Value:
    """The margin of class i over class j, for each i < j. Only the support vectors of those two take part."""
    classes, total = len(counts), sum(counts)
    kernel, coefficients = _kernel(b, node, x, total), table(b, node, "coefficients", classes - 1, total)
    if classes == 2:
        return b.apply("add", _products(b, kernel, coefficients), table(b, node, "rho", 1))
    # Each class has a column against each other class.
    sums = list(map(functools.partial(_products, b), b.split(kernel, 1, counts), b.split(coefficients, 1, counts)))
    joined, (i, j) = b.concat(sums, 1), np.triu_indices(classes, 1)
    sides = [b.take(joined, b.constant(at, DType.I32), 1) for at in (i * (classes - 1) + j - 1, j * (classes - 1) + i)]
    return b.map(lambda first, second, rho: first + second + rho, *sides, table(b, node, "rho", len(i)))


def _shares(b: Builder, pairs: Value, classes: int) -> Value:
    """`[rows, i, j]`: the share of class i against class j, from the shares for i < j. The diagonal is 0."""
    numbering, (i, j) = np.zeros((classes, classes), np.int32), np.triu_indices(classes, 1)
    numbering[i, j] = numbering[j, i] = np.arange(len(i))
    side = b.constant(np.sign(np.subtract.outer(range(classes), range(classes))), DType.I32, "side")
    spread = b.take(pairs, b.constant(numbering, name="pairs"), 1)
    return b.map(lambda share, side: select(side < 0, share, select(side > 0, 1 - share, 0)), spread, side)


def _probabilities(b: Builder, node: OnnxNode, decisions: Value, classes: int) -> Value:
    """Platt's scaling gives the probability of each pair, and coupling those of the classes."""

    def platt(margin: Expr, slope: Expr, offset: Expr) -> Expr:
        return clamp(apply("sigmoid", -(margin * slope + offset)), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)

    fitted = [table(b, node, name, decisions.shape[1]) for name in ("prob_a", "prob_b")]
    wins = _shares(b, b.map(platt, decisions, *fitted), classes)
    diagonal = b.reduce("add", b.apply("mul", wins, wins), [1])
    is_diagonal = b.constant(np.eye(classes), DType.BOOL, "diagonal")
    losses = b.transpose(wins, (0, 2, 1))
    form = b.map(lambda on, square, win, loss: select(on, square, -(win * loss)), is_diagonal, diagonal, wins, losses)
    return b.add(CoupleClasses(), form)


@operator("ai.onnx.ml::SVMClassifier")
def svm_classifier(b: Builder, node: OnnxNode, x: Value) -> list[Operand]:
    x, labels, transform = feature_rows(b, x), class_labels(b, node), node.choice("post_transform", *TRANSFORMS)
    classes, counts = class_count(labels), node.integers("vectors_per_class", ())
    if not any(counts):
        scores = _linear_scores(b, node, x, classes, "rho", 1)
        return [label_of(b, labels, best_class(b, scores)), transformed(b, scores, transform)]
    expect(len(counts) == classes > 1 and min(counts) >= 0, f"'vectors_per_class' does not fit {classes} classes")
    check_table(classes * classes)
    decisions = _pair_decisions(b, node, x, counts)
    wins = _shares(b, b.map(lambda margin: cast(margin > 0, DType.I32), decisions), classes)
    label = label_of(b, labels, best_class(b, b.reduce("add", wins, [2], keep=False)))
    if node.attributes.get("prob_a"):
        scores = _probabilities(b, node, decisions, classes)
    else:
        scores = both_classes(b, decisions, 0) if classes == 2 else decisions
    return [label, transformed(b, scores, transform)]
