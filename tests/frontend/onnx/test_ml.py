"""The operators of `ai.onnx.ml`, in the forms that scikit-learn's exporter does not write."""

import itertools

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array

from tests.frontend.onnx.models import assert_agrees, assert_all_agree, floats, one_node, parse, problems_of
from tests.frontend.onnx.models import onnx_runtime as session
from tilewright.frontend.onnx.importer import import_model
from tilewright.graph.evaluator import evaluate

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
EDGES = [-np.inf, -1.5, -0.0, 0.0, 1e-45, 1.0, 2.0, np.inf, np.nan]
"""Thresholds and features are drawn from the same few numbers, so that they are often equal."""


def ml_node(op_type, inputs, outputs=1, version=3, **attributes):
    model, arrays = one_node(op_type, inputs, outputs=outputs, domain="ai.onnx.ml", **attributes)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", version))
    return model, arrays


def listed_trees(random, prefix, targets, trees=19, lowest=-1.0):
    """Trees of 1, 3 or 7 nodes, whose ids are not their positions."""
    nodes, votes = [], []
    for tree in range(trees):
        count = int(random.choice([1, 3, 7]))
        for p in range(count):
            is_leaf = p >= count // 2
            test = "LEAF" if is_leaf else str(random.choice(MODES)), int(random.integers(3)), random.choice(EDGES)
            nodes.append(
                (tree, 2 * p, *test, int(random.integers(2)), *([0, 0] if is_leaf else [4 * p + 2, 4 * p + 4]))
            )
            votes += [(tree, 2 * p, target, random.uniform(lowest, 1) / trees) for target in targets if is_leaf]
    names = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids falsenodeids"
    columns = [f"nodes_{x}" for x in names.split()] + [
        f"{prefix}_{x}" for x in ("treeids", "nodeids", "ids", "weights")
    ]
    return dict(zip(columns, map(list, [*zip(*nodes, strict=True), *zip(*votes, strict=True)]), strict=True))


def test_every_test_and_aggregate_of_a_regression_forest():
    random, trials = np.random.default_rng(0), []
    for aggregate, dtype in itertools.product(["SUM", "AVERAGE", "MIN", "MAX"], [np.float32, np.float64]):
        trees = listed_trees(random, "target", [0, 2])
        options = {"n_targets": 3, "aggregate_function": aggregate, "base_values": [1.0, 0.0, 3.0]}
        trials.append(
            ml_node("TreeEnsembleRegressor", [random.choice(EDGES, (700, 3)).astype(dtype)], **trees, **options)
        )
    assert_all_agree(trials)


@pytest.mark.parametrize(
    ("classes", "targets", "lowest", "base", "transform"),
    [
        *[(3, [0, 1, 2], -1.0, [0.1, 0.0, -0.1], transform) for transform in TRANSFORMS],
        (3, [0, 1, 2], 0.0, [], "PROBIT"),
        (2, [0], 0.0, [], "NONE"),
        (2, [0], -1.0, [], "NONE"),
        (2, [0], -1.0, [], "LOGISTIC"),
        (2, [0], -1.0, [0.05], "LOGISTIC"),
    ],
)
def test_a_classification_forest(classes, targets, lowest, base, transform):
    random = np.random.default_rng(1)
    options = {"classlabels_int64s": [5, 3, 9][:classes], "post_transform": transform, "base_values": base or None}
    trees = listed_trees(random, "class", targets, lowest=lowest)
    x = random.integers(-2, 3, (50, 3))
    assert_agrees(*ml_node("TreeEnsembleClassifier", [x], 2, **trees, **options), tolerance=1e-4)


def indexed_trees(dtype, **changes):
    """A chain of the comparisons, and a tree that tests for membership."""
    return {
        "tree_roots": [0, 6],
        "n_targets": 2,
        "nodes_modes": from_array(np.uint8([5, 1, 3, 4, 2, 0, 6, 6])),
        "nodes_featureids": [0, 1, 1, 2, 2, 0, 1, 2],
        "nodes_splits": from_array(dtype([1, -1.5, 1, 2, 2, -1.5, 0, 0])),
        "nodes_missing_value_tracks_true": [0, 1, 0, 1, 0, 1, 1, 0],
        "nodes_truenodeids": [1, 1, 2, 3, 4, 5, 7, 7],
        "nodes_trueleafs": [0, 1, 1, 1, 1, 1, 0, 1],
        "nodes_falsenodeids": [0, 2, 3, 4, 5, 9, 6, 8],
        "nodes_falseleafs": [1, 0, 0, 0, 0, 1, 1, 1],
        "membership_values": from_array(dtype([2, 40, 0, np.nan, 1, np.nan])),
        "leaf_targetids": [0, 1] * 5,
        "leaf_weights": from_array(np.arange(1, 11, dtype=dtype)),
    } | changes


def test_the_tree_ensemble_of_opset_5():
    # ONNX Runtime drops the fraction of a feature before it looks in a set, which the specification does not.
    x = np.array(list(itertools.product([edge for edge in EDGES if not 0 < edge < 1], repeat=3)))
    trials = [
        ml_node("TreeEnsemble", [x.astype(dtype)], version=5, **indexed_trees(dtype, **changes))
        for dtype in (np.float32, np.float64)
        for changes in ({}, {"aggregate_function": 0}, {"aggregate_function": 2})
    ]
    assert_all_agree(trials)


def test_transforms_follow_the_specification_where_onnx_runtime_does_not():
    """It exchanges the numbers of SOFTMAX and LOGISTIC, and leaves a single target as it is."""
    x = floats(4, 3).round()
    for targets, transform in ((2, 1), (2, 2), (1, 2)):
        trees = indexed_trees(np.float32, n_targets=targets, leaf_targetids=[0, targets - 1] * 5)
        model, inputs = ml_node("TreeEnsemble", [x], version=5, **trees)
        powers = np.exp(session(model).run(None, inputs)[0])
        model, _ = ml_node("TreeEnsemble", [x], version=5, post_transform=transform, **trees)
        expected = powers / (powers.sum(1, keepdims=True) if transform == 1 else 1 + powers)
        np.testing.assert_allclose(evaluate(import_model(model), [x])[0], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"nodes_falsenodeids": [0, 2, 3, 1, 5, 9, 6, 8]}, "has a cycle"),
        ({"nodes_falsenodeids": [0, 2, 3, 4, 8, 9, 6, 8]}, "does not exist"),
        ({"nodes_falsenodeids": [10, 2, 3, 4, 5, 9, 6, 8]}, "does not exist"),
        ({"tree_roots": [-1]}, "does not exist"),
        ({"nodes_featureids": [3] * 8}, "reads feature 3, but the input has 3"),
        ({"nodes_featureids": [0] * 7}, "has 7 entries, but 8 are needed"),
        ({"n_targets": 1}, "none of the 1 outputs"),
        ({"membership_values": None}, "a set"),
    ],
)
def test_a_damaged_forest_is_refused(changes, words):
    model, _ = ml_node("TreeEnsemble", [floats(1, 3)], version=5, **indexed_trees(np.float32, **changes))
    assert words in problems_of(model)[0]


def test_linear_models_and_support_vector_machines():
    x, weights = floats(9, 3), floats(60).tolist()
    machine = {"support_vectors": weights[:18], "kernel_params": [0.5, 0.25, 3.0], "classlabels_ints": [4, 1, 2, 8]}
    machine |= {"vectors_per_class": [1, 2, 2, 1], "coefficients": weights[20:38], "rho": weights[40:46]}
    two_targets = {"targets": 2, "coefficients": weights[:6]}
    one_score = {"coefficients": weights[:3], "intercepts": [0.5], "classlabels_ints": [4, 1]}
    assert_all_agree(
        [
            *(ml_node("SVMClassifier", [x], 2, kernel_type=kind, **machine) for kind in ("LINEAR", "POLY", "SIGMOID")),
            ml_node("SVMClassifier", [x], 2, kernel_type="RBF", prob_a=weights[:6], prob_b=weights[6:12], **machine),
            ml_node("SVMRegressor", [x], coefficients=weights[:3], rho=[0.2], kernel_params=[0.0] * 3, one_class=1),
            ml_node("LinearClassifier", [x], 2, **one_score),
            *(ml_node("LinearRegressor", [x], post_transform=transform, **two_targets) for transform in TRANSFORMS),
        ],
        compiled=4,
    )


def test_operators_that_prepare_features():
    x, whole = np.float32([[1, -4, 2], [0, 0, 0], [-1, -2, -3]]), np.array([[7, -1, 3], [3, 9, -1]])
    holes = np.float32([[np.nan, 1, 2], [3, 2, np.nan]])
    tensors = {"keys_tensor": from_array(np.int64([3, 9])), "values_tensor": from_array(np.float64([0.1, 2]))}
    assert_all_agree(
        [
            *(ml_node("Normalizer", [x], norm=norm) for norm in ("MAX", "L1", "L2")),
            ml_node("Scaler", [whole], offset=[0.5], scale=[2.0]),
            ml_node("Scaler", [x[0].astype(np.float64)], offset=[0.5, 1.0, 0.0], scale=[2.0, 1.0, 3.0]),
            ml_node("Binarizer", [x], threshold=1.0),
            ml_node("Imputer", [holes], imputed_value_floats=[5.0, 6.0, 7.0], replaced_value_float=np.nan),
            ml_node("Imputer", [whole], imputed_value_int64s=[5], replaced_value_int64=-1),
            ml_node("ArrayFeatureExtractor", [x[0], np.array([[2], [0]])]),
            ml_node("ArrayFeatureExtractor", [floats(2, 2, 3), np.array([2, 0])]),
            ml_node("FeatureVectorizer", [whole, whole], inputdimensions=[2, 5]),
            ml_node("OneHotEncoder", [x + 0.5], cats_int64s=[2, 0, -3]),
            ml_node("LabelEncoder", [whole], keys_int64s=[3, 7], values_floats=[0.5, 1.5], default_float=9.0),
            ml_node("LabelEncoder", [holes], version=4, keys_floats=[2.0, np.nan], values_int64s=[5, 6]),
            ml_node("LabelEncoder", [whole], version=4, default_tensor=from_array(np.float64([7])), **tensors),
        ],
        compiled=15,
    )


def test_an_unknown_category_ends_the_run_if_the_encoder_says_so():
    model, _ = ml_node("OneHotEncoder", [np.array([1])], cats_int64s=[1, 2], zeros=0)
    assert evaluate(import_model(model), [np.array([2])])[0].tolist() == [[0, 1]]
    with pytest.raises(Exception, match="none of the encoder's categories"):
        evaluate(import_model(model), [np.array([3])])


def with_ml(text):
    model = parse(text)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    return model


def test_text_is_moved_joined_and_encoded():
    model = with_ml(
        """(int64[4] x) => (string[6] joined, int64[6] codes) <string[2] more = {"b", "z"}> {
            words = ai.onnx.ml.CategoryMapper <cats_int64s = [1, 2], cats_strings = ["a", "b"]> (x)
            joined = Concat <axis = 0> (more, words)
            codes = ai.onnx.ml.LabelEncoder <keys_strings = ["z", "b"], values_int64s = [26, 2]> (joined)
        }"""
    )
    graph, x = import_model(model), np.array([2, 5, 1, 2])
    (indices, codes), expected = evaluate(graph, [x]), session(model).run(None, {"x": x})
    assert [graph.labels[0].names[i] for i in indices] == expected[0].tolist() and codes.tolist() == expected[
        1
    ].tolist()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('(string[1] x) => (int64[] y) { y = ai.onnx.ml.CategoryMapper <cats_strings = ["a"]> (x) }', "outside the"),
        ('(int64[1] x) => (float[] y) <string[1] s = {"1"}> { t = Gather (s, x)  y = Cast <to = 1> (t) }', "with text"),
    ],
)
def test_other_text_is_refused(text, words):
    (problem,) = problems_of(with_ml(text))
    assert words in problem


def test_a_scaler_before_a_linear_regressor():
    model = with_ml(
        """(float[4,2] x) => (float[4,1] y) {
            s = ai.onnx.ml.Scaler <offset = [0.25, -1.0], scale = [3.0, 0.5]> (x)
            y = ai.onnx.ml.LinearRegressor <coefficients = [2.0, -1.0], intercepts = [1.5]> (s)
        }"""
    )
    assert_agrees(model, {"x": floats(4, 2)})
