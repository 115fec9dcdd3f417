"""The tree ensembles of `ai.onnx.ml`: its two spellings of a forest, and what is done with the votes."""

from __future__ import annotations

import numpy as np

from tilewright.core.dtypes import Array, DType
from tilewright.core.scalar import apply, select
from tilewright.frontend.onnx.forests import Forest, Mode, Splits, Votes, forest_scores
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
    transformed,
)
from tilewright.frontend.onnx.registry import operator
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.tree.formula import identity

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
"""The ways to combine votes, in the order in which TreeEnsemble numbers them."""
_LEAF = -1
_MODES = {"LEAF": _LEAF, **{mode.name: mode.value for mode in Mode if mode is not Mode.BRANCH_MEMBER}}


def _column(node: OnnxNode, name: str, length: int, dtype: DType = DType.I64) -> Array:
    values = numbers(node, name, dtype)
    expect(values.size == length, f"the attribute {name!r} has {values.size} entries, but {length} are needed")
    return values


def _missing_is_true(node: OnnxNode, length: int) -> Array:
    name = "nodes_missing_value_tracks_true"
    return _column(node, name, length) != 0 if node.attributes.get(name) else np.zeros(length, bool)


def _listed_forest(node: OnnxNode, prefix: str, outputs: int) -> Forest:
    """The older spelling, in which splits and leaves are one list, and each is known by its tree and an id in it."""
    words = node.attributes.get("nodes_modes", ())
    unknown = sorted(set(words) - _MODES.keys())
    expect(not unknown, f"the mode {''.join(unknown[:1])!r} is not one of {', '.join(_MODES)}")
    expect(len(words) > 0, "it has no trees")
    count, modes = len(words), np.fromiter(map(_MODES.__getitem__, words), np.int64)
    trees, ids = _column(node, "nodes_treeids", count), _column(node, "nodes_nodeids", count)
    is_split = modes != _LEAF
    links = np.where(is_split, np.cumsum(is_split) - 1, -np.cumsum(~is_split))

    def key(trees: Array, ids: Array) -> Array:
        expect(bool(((trees | ids) >> 31 == 0).all()), "the id of a tree or a node is negative or too large")
        return np.asarray(trees << 31 | ids)

    keys, places = np.unique(key(trees, ids), return_index=True)
    expect(len(keys) == count, "two nodes of a tree have the same id")

    def link(trees: Array, ids: Array) -> Array:
        wanted = key(trees, ids)
        found = np.minimum(np.searchsorted(keys, wanted), count - 1)
        expect(bool((keys[found] == wanted).all()), "a tree refers to a node that does not exist")
        return np.asarray(links[places[found]])

    splits = Splits(
        modes[is_split],
        _column(node, "nodes_featureids", count)[is_split],
        _column(node, "nodes_values", count, DType.F64)[is_split],
        _missing_is_true(node, count)[is_split],
        link(trees[is_split], _column(node, "nodes_truenodeids", count)[is_split]),
        link(trees[is_split], _column(node, "nodes_falsenodeids", count)[is_split]),
    )
    targets = numbers(node, f"{prefix}_ids", DType.I64)
    voters = link(*(_column(node, f"{prefix}_{name}", len(targets)) for name in ("treeids", "nodeids")))
    weights = _column(node, f"{prefix}_weights", len(targets), DType.F64)
    # Old converters also wrote weights for splits, which never count.
    votes = Votes(~voters[voters < 0], targets[voters < 0], weights[voters < 0])
    roots = links[np.sort(np.unique(trees, return_index=True)[1])]
    return Forest(roots, splits, count - len(splits.modes), votes, outputs)


def _indexed_forest(node: OnnxNode) -> Forest:
    """The spelling of TreeEnsemble, with one list of splits and one of leaves, each known by its position."""
    modes, targets = numbers(node, "nodes_modes", DType.I64), numbers(node, "leaf_targetids", DType.I64)
    count, roots = len(modes), numbers(node, "tree_roots", DType.I64)

    def links(side: str) -> Array:
        ids = _column(node, f"nodes_{side}nodeids", count)
        expect(bool((ids >= 0).all()), "a tree refers to a node that does not exist")
        return np.where(_column(node, f"nodes_{side}leafs", count) != 0, ~ids, ids)

    values, owners = numbers(node, "membership_values", DType.F64), np.flatnonzero(modes == Mode.BRANCH_MEMBER)
    sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    expect(len(sets) >= len(owners), "'membership_values' must hold a set, ended by NaN, for each BRANCH_MEMBER")
    expect(bool((roots >= 0).all()), "a tree refers to a node that does not exist")
    splits = Splits(
        modes,
        _column(node, "nodes_featureids", count),
        _column(node, "nodes_splits", count, DType.F64),
        _missing_is_true(node, count),
        links("true"),
        links("false"),
        dict(zip(owners.tolist(), sets, strict=False)),
    )
    votes = Votes(np.arange(len(targets)), targets, _column(node, "leaf_weights", len(targets), DType.F64))
    return Forest(roots, splits, len(targets), votes, node.integer("n_targets", int(targets.max(initial=0)) + 1))


def _aggregated(b: Builder, x: Value, forest: Forest, aggregate: str) -> Value:
    rows = feature_rows(b, x, DType.F64 if x.dtype is DType.F64 else DType.F32)
    if aggregate in ("MIN", "MAX"):
        no_vote = identity(aggregate.lower(), rows.dtype)
        return b.map(lambda x: select(apply("eq", x, no_vote), 0, x), forest_scores(b, rows, forest, aggregate.lower()))
    sums = forest_scores(b, rows, forest, "add")
    return b.map(lambda x: x / len(forest.roots), sums) if aggregate == "AVERAGE" else sums


def _with_base(b: Builder, node: OnnxNode, scores: Value, base: Array) -> Value:
    expect(base.size in (0, 1, scores.shape[1]), f"{base.size} base values do not fit {scores.shape[1]} outputs")
    return b.apply("add", scores, b.constant(base, scores.dtype, f"{node.name}.base")) if base.any() else scores


@operator("ai.onnx.ml::TreeEnsemble")
def tree_ensemble(b: Builder, node: OnnxNode, x: Value) -> Value:
    aggregate, transform = node.integer("aggregate_function"), node.integer("post_transform")
    expect(aggregate in range(len(_AGGREGATES)), f"there is no aggregate function {aggregate}")
    expect(transform in range(len(TRANSFORMS)), f"there is no transform {transform}")
    scores = _aggregated(b, x, _indexed_forest(node), _AGGREGATES[aggregate])
    return b.cast(transformed(b, scores, TRANSFORMS[transform]), x.dtype)


@operator("ai.onnx.ml::TreeEnsembleRegressor")
def tree_regressor(b: Builder, node: OnnxNode, x: Value) -> Value:
    forest = _listed_forest(node, "target", node.integer("n_targets", 1))
    scores = _aggregated(b, x, forest, node.choice("aggregate_function", *_AGGREGATES))
    scores = _with_base(b, node, scores, numbers(node, "base_values", DType.F64))
    return b.cast(transformed(b, scores, node.choice("post_transform", *TRANSFORMS)), DType.F32)


@operator("ai.onnx.ml::TreeEnsembleClassifier")
def tree_classifier(b: Builder, node: OnnxNode, x: Value) -> list[Operand]:
    labels, transform = class_labels(b, node), node.choice("post_transform", *TRANSFORMS)
    forest, base = _listed_forest(node, "class", class_count(labels)), numbers(node, "base_values", DType.F64)
    scores, voted = _aggregated(b, x, forest, "SUM"), forest.votes.targets
    if forest.outputs == 2 and voted.size and (voted == voted[0]).all():
        # Exporters give a binary classifier only the score of its second class, under either number.
        column = int(voted[0])
        score = _with_base(b, node, b.slice(scores, 1, column, column + 1), base[[column]] if base.size == 2 else base)
        is_probability = transform in ("NONE", "PROBIT") and bool((forest.votes.weights >= 0).all())
        winner = second_class_above(b, score, 0.5 if is_probability else 0)
        scores = both_classes(b, score, 1 if is_probability else 0)
    else:
        scores = _with_base(b, node, scores, base)
        winner = best_class(b, scores)
    return [label_of(b, labels, winner), b.cast(transformed(b, scores, transform), DType.F32)]
