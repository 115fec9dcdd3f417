"""What scikit-learn's exporter writes, against ONNX Runtime on the file as it was written."""

import warnings

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn import (
    cluster,
    compose,
    decomposition,
    ensemble,
    feature_selection,
    impute,
    linear_model,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.pipeline import make_pipeline

import tilewright as tw
from tests.frontend.onnx.models import onnx_runtime, problems_of
from tests.frontend.onnx.node_cases import run_together
from tests.harness import assert_close
from tilewright.frontend.onnx.importer import import_model
from tilewright.frontend.onnx.maps import without_maps
from tilewright.graph.evaluator import evaluate

_random = np.random.default_rng(0)
X = np.c_[_random.standard_normal((150, 4)), _random.integers(0, 4, 150)].astype(np.float32)
HOLES = np.where(_random.random(X.shape) < 0.1, np.nan, X)
AMOUNT = X[:, 0] + X[:, 1] * X[:, 2]
TWO, THREE = np.where(AMOUNT > 0, 7, 2), np.digitize(AMOUNT, [-0.5, 0.5])
WORDS = np.array(["low", 'so "so"', "größer"])[THREE]
UNSEEN = slice(120, None)

_columns = compose.make_column_transformer(
    (preprocessing.RobustScaler(), [0, 1]),
    (preprocessing.OneHotEncoder(), [4]),
    (preprocessing.OrdinalEncoder(), [4]),
    (preprocessing.Binarizer(), [2, 3]),
)
ESTIMATORS = {
    "linear regression": (linear_model.LinearRegression(), X, np.c_[AMOUNT, -AMOUNT]),
    "logistic regression": (make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()), X, WORDS),
    "imputer": (make_pipeline(impute.SimpleImputer(), linear_model.LogisticRegression()), HOLES, TWO),
    "columns": (make_pipeline(_columns, linear_model.Ridge()), X, AMOUNT),
    "linear SVC": (svm.LinearSVC(), X, TWO),
    "SVC": (make_pipeline(decomposition.PCA(3), svm.SVC(kernel="poly")), X, TWO),
    "SVC with probabilities": (svm.SVC(probability=True, random_state=0), X, THREE),
    "SVR": (make_pipeline(preprocessing.MinMaxScaler(), preprocessing.Normalizer(), svm.SVR()), X, AMOUNT),
    "one-class SVM": (svm.OneClassSVM(kernel="sigmoid"), X, None),
    "tree": (tree.DecisionTreeClassifier(random_state=0), X, TWO),
    "random forest": (ensemble.RandomForestClassifier(20, max_depth=5, random_state=0), HOLES, WORDS),
    "extra trees": (ensemble.ExtraTreesRegressor(5, random_state=0), X, np.c_[AMOUNT, THREE]),
    "boosting, two classes": (ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0), X, TWO),
    "boosting, three classes": (ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0), X, THREE),
    "boosting, regression": (ensemble.GradientBoostingRegressor(n_estimators=5, random_state=0), X, AMOUNT),
    "neighbours": (neighbors.KNeighborsClassifier(), X, WORDS),
    "naive Bayes": (make_pipeline(feature_selection.SelectKBest(k=3), naive_bayes.GaussianNB()), X, THREE),
    "perceptron": (neural_network.MLPClassifier((8,), max_iter=10, random_state=0), X, WORDS),
    "k-means": (cluster.KMeans(3, random_state=0), X, None),
}


def exported(estimator, x, y, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return to_onnx(estimator.fit(x[: UNSEEN.start], y if y is None else y[: UNSEEN.start]), x[:1], **options)


@pytest.fixture(scope="module")
def results():
    """For each estimator: the model, its graph and its inputs, and what one build of them all gives."""
    trials = {}
    for name, (estimator, x, y) in ESTIMATORS.items():
        model, inputs = exported(estimator, x, y), {"X": x[UNSEEN]}
        trials[name] = model, import_model(model, shapes={"X": x[UNSEEN].shape}), inputs
    compiled = run_together([trial[1:] for trial in trials.values()])
    return {name: (*trial, outputs) for (name, trial), outputs in zip(trials.items(), compiled, strict=True)}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_estimator_agrees_with_onnx_runtime(results, name):
    model, graph, inputs, compiled = results[name]
    words = {labels.output: labels.names for labels in graph.labels}
    for outputs in (compiled, evaluate(graph, [inputs["X"]])):
        for number, (actual, expected) in enumerate(zip(outputs, onnx_runtime(model).run(None, inputs), strict=True)):
            if isinstance(expected, list):
                expected = np.float32([[row[label] for label in sorted(row)] for row in expected])
            assert_close(np.array(words[number], object)[actual] if number in words else actual, expected, 2e-5)


def test_maps_and_text_are_explained(results, caplog):
    model, _, inputs, compiled = results["random forest"]
    import_model(model)
    assert caplog.text.count("'größer', 'low', 'so \"so\"'") == 2 and "list of maps" in caplog.text
    assert_close(compiled[1], onnx_runtime(without_maps(model)).run(None, inputs)[1])


def test_the_code_of_a_forest_does_not_grow_with_its_trees():
    small, large = (
        tw.compile(exported(ensemble.RandomForestRegressor(count, random_state=0), X, AMOUNT)) for count in (2, 40)
    )
    assert len(large.project.source.text) < len(small.project.source.text) + 100
    # A tree of 120 leaves has 119 splits of 16 bytes, and the trees share their leaves.
    assert large.report["weights_bytes"] < 40 * 120 * 16


def test_the_remedy_for_an_export_from_float64_rows():
    (problem,) = problems_of(exported(tree.DecisionTreeRegressor(), X.astype(np.float64), AMOUNT))
    assert "X[:1].astype(numpy.float32)" in problem


def test_the_exporters_own_operator_for_distances():
    model = exported(neighbors.KNeighborsRegressor(), X, AMOUNT, options={"optim": "cdist"})
    (y,) = evaluate(import_model(model, shapes={"X": X.shape}), [X])
    assert_close(y, onnx_runtime(model).run(None, {"X": X})[0])


def test_run_gives_text_labels_and_the_header_lists_them(results, tmp_path):
    model, _, inputs, _ = results["random forest"]
    compiled = tw.compile(model, inputs=inputs, name="net")
    assert compiled.run(inputs)["output_label"].tolist() == onnx_runtime(model).run(None, inputs)[0].tolist()
    compiled.save(tmp_path)
    assert "#define NET_OUTPUT_0_LABEL_COUNT 3" in (tmp_path / "net.h").read_text()
