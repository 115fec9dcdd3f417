"""Checks an ensemble of decision trees, and packs it into the tables of `WalkForest`.

Every kind of test becomes "is the key above k?". With k for the key of t:

    x <= t    k                     x == t       above k: false; else above k - 1: true; else false
    x <  t    k - 1                 x in a set   a binary search over such bounds
    x >  t    k, links exchanged
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilewright.core.dtypes import Array, DType
from tilewright.frontend.limits import check_table
from tilewright.graph.builder import Builder
from tilewright.graph.nodes import Value, expect
from tilewright.graph.ops.estimators import KEY_TYPES, WalkForest, ordered_keys
from tilewright.tree.formula import identity


class Mode(enum.IntEnum):
    """The test of a split, numbered as in the operator TreeEnsemble."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6


@dataclass(frozen=True, slots=True)
class Splits:
    """The inner nodes, as arrays with an entry for each. A link is the number of a split, or `~number` of a leaf."""

    modes: Array
    features: Array
    thresholds: Array
    missing_is_true: Array
    if_true: Array
    if_false: Array
    members: Mapping[int, Array] = field(default_factory=dict)
    """The set of each split whose mode is BRANCH_MEMBER."""


@dataclass(frozen=True, slots=True)
class Votes:
    """What the leaves add to the outputs, as arrays with an entry for each vote. A leaf may have any number."""

    leaves: Array
    targets: Array
    weights: Array


@dataclass(frozen=True, slots=True)
class Forest:
    roots: Array
    splits: Splits
    leaf_count: int
    votes: Votes
    outputs: int


def forest_scores(b: Builder, x: Value, forest: Forest, combiner: str) -> Value:
    """`[rows, outputs]`. An output without any vote has the combiner's identity."""
    _check(forest, x.shape[1])
    targets, weights, leaf_rows = _leaf_tables(forest, x.dtype, combiner)
    table = _split_table(forest.splits, x.dtype)
    roots = forest.roots.copy()
    for links in (table[:, 2:], roots):
        links[links < 0] = ~leaf_rows[~links[links < 0]]
    tested, table[:, 0] = np.unique(table[:, 0], return_inverse=True)
    name = b.name.removesuffix(".part")
    tables = (
        b.constant(np.stack(np.divmod(tested, 2), 1), DType.I32, f"{name}.columns"),
        b.constant(table, KEY_TYPES[x.dtype], f"{name}.splits"),
        b.constant(roots, DType.I32, f"{name}.roots"),
        b.constant(targets, DType.I32, f"{name}.targets"),
        b.constant(weights, x.dtype, f"{name}.votes"),
    )
    return b.add(WalkForest(combiner, forest.outputs), x, *tables)


def _within(values: Array, start: int, stop: int) -> bool:
    return bool(((values >= start) & (values < stop)).all())


def _check(forest: Forest, features: int) -> None:
    splits = forest.splits
    count, highest = len(splits.modes), splits.features.max(initial=0)
    expect(len(forest.roots) > 0, "it has no trees")
    expect(highest < features, f"a tree reads feature {highest}, but the input has {features} features")
    expect(_within(splits.features, 0, features), "a tree reads a feature with a negative number")
    expect(_within(splits.modes, 0, len(Mode)), "a node has an unknown mode")
    expect(_within(forest.votes.targets, 0, forest.outputs), f"a leaf votes for none of the {forest.outputs} outputs")
    children = np.stack([splits.if_true, splits.if_false], 1)
    linked = _within(children, -forest.leaf_count, count) and _within(forest.roots, -forest.leaf_count, count)
    expect(linked, "a tree refers to a node that does not exist")
    # Splits without parents are removed level by level. What is left is in a cycle, and a walk would never end.
    parents = np.bincount(children[children >= 0], minlength=count)
    level = np.flatnonzero(parents == 0)
    while level.size:
        below = children[level]
        reached, times = np.unique(below[below >= 0], return_counts=True)
        parents[reached] -= times
        level = reached[parents[reached] == 0]
    expect(not parents.any(), "a tree has a cycle")


def _leaf_tables(forest: Forest, dtype: DType, combiner: str) -> tuple[Array, Array, Array]:
    """The targets and the weights of the distinct leaves, and the row of each leaf among them."""
    votes, no_vote = forest.votes, identity(combiner, dtype).value
    counted = np.flatnonzero(votes.weights != no_vote)
    order = counted[np.argsort(votes.leaves[counted], kind="stable")]
    leaves = votes.leaves[order]
    counts = np.bincount(leaves, minlength=forest.leaf_count)
    width = max(int(counts.max()), 1)
    check_table(forest.leaf_count * width)
    slots = np.arange(len(order)) - (np.cumsum(counts) - counts)[leaves]
    rows = np.zeros(forest.leaf_count, [("targets", np.int32, (width,)), ("weights", dtype.numpy, (width,))])
    # Unused slots go to different outputs, so that their additions do not wait for each other.
    rows["targets"], rows["weights"] = np.arange(width) % forest.outputs, no_vote
    rows["targets"][leaves, slots], rows["weights"][leaves, slots] = votes.targets[order], votes.weights[order]
    _, first, leaf_rows = np.unique(rows.view(f"V{rows.itemsize}"), return_index=True, return_inverse=True)
    return np.ascontiguousarray(rows["targets"][first]), np.ascontiguousarray(rows["weights"][first]), leaf_rows


def _bounds(thresholds: Array, dtype: DType) -> tuple[Array, Array]:
    """The highest keys of numbers that are below each threshold, and of those that are not above it."""
    with np.errstate(over="ignore"):
        rounded = thresholds.astype(dtype.numpy)
    keys = ordered_keys(rounded).astype(np.int64)
    return keys - (rounded >= thresholds), keys - (rounded > thresholds)


def _split_table(splits: Splits, dtype: DType) -> Array:
    """The rows of `WalkForest`, with `2 * feature + whether NaN is high` in place of the column."""
    modes, (below, up_to) = splits.modes, _bounds(splits.thresholds, dtype)
    # No number compares true with a threshold of NaN, whose key is below them all.
    true_is_high = np.isin(modes, (Mode.BRANCH_GTE, Mode.BRANCH_GT)) & ~np.isnan(splits.thresholds)
    columns = (
        2 * splits.features + (splits.missing_is_true == true_is_high),
        np.where(np.isin(modes, (Mode.BRANCH_LT, Mode.BRANCH_GTE)), below, up_to),
        np.where(true_is_high, splits.if_false, splits.if_true),
        np.where(true_is_high, splits.if_true, splits.if_false),
    )
    table, added = np.stack(columns, 1), list[Sequence[int]]()
    for split in np.flatnonzero(modes >= Mode.BRANCH_EQ).tolist():
        table[split] = _search_set(splits, split, dtype, added)
    # A forest of single leaves gets one unused split, since a table cannot be empty.
    rows = added if added or len(table) else [(0, 0, -1, -1)]
    return np.concatenate([table, np.array(rows, np.int64).reshape(-1, 4)])


def _search_set(splits: Splits, split: int, dtype: DType, added: list[Sequence[int]]) -> Sequence[int]:
    """The first row of a test for equality or membership. Its other rows are appended to `added`."""
    inside, outside = int(splits.if_true[split]), int(splits.if_false[split])
    missing = inside if splits.missing_is_true[split] else outside
    if splits.modes[split] == Mode.BRANCH_NEQ:
        inside, outside, missing = outside, inside, inside
    members = splits.members.get(split, splits.thresholds[split : split + 1])
    below, up_to = _bounds(np.unique(members[~np.isnan(members)]), dtype)
    # Keys fall between bounds, and each interval has its link. The last one holds only NaN.
    bounds = np.stack([below, up_to], 1).reshape(-1).tolist()
    links = [outside, *[inside, outside] * len(below)]
    if missing != outside or not bounds:
        bounds.append(ordered_keys(np.array([np.inf], dtype.numpy)).item())
        links.append(missing)

    def row(start: int, stop: int) -> Sequence[int]:
        middle = (start + stop) // 2
        return 2 * int(splits.features[split]) + 1, bounds[middle], link(start, middle), link(middle + 1, stop)

    def link(start: int, stop: int) -> int:
        if start == stop:
            return links[start]
        added.append(row(start, stop))
        return len(splits.modes) + len(added) - 1

    return row(0, len(bounds))
