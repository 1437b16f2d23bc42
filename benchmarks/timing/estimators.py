"""The scikit-learn estimators. A classifier is fitted on 90% of the scans and predicts the rest."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from brainvote.estimators import ForestClassifier, GramSVC, RFAUCCor, SpanMLPClassifier
from brainvote.utils.typing import FloatArray, IntArray
from cohort import SCAN_COUNT, VOXEL_COUNT
from timing import selection
from timing.harness import BenchmarkContext, Comparison, measure_function, time_fastest_call
from timing.libraries import ClassLoader, make_library_baselines

TREE_COUNT = 100


def compare_classifiers(values: FloatArray, labels: IntArray) -> Iterator[Comparison]:
    """Time the forest, the SVM and the MLP on `values` of shape (scan_count, feature_count)."""
    test_count, size_label = len(values) // 10, "{:,} × {:,}".format(*values.shape)

    def fit_and_predict(model: Any) -> IntArray:
        return model.fit(values[test_count:], labels[test_count:]).predict(values[:test_count])

    def time_with_scaler(model: Any) -> float:
        return time_fastest_call(partial(fit_and_predict, make_pipeline(StandardScaler(), model)))

    def time_forest(load_class: ClassLoader) -> float:
        forest = load_class("ensemble.RandomForestClassifier")(TREE_COUNT, n_jobs=1)
        return time_fastest_call(partial(fit_and_predict, forest))

    def time_svm(load_class: ClassLoader) -> float:
        return time_with_scaler(load_class("svm.SVC")(gamma="auto"))

    forest_baselines = make_library_baselines(time_forest)
    mlp_baselines = {"scikit-learn": lambda: time_with_scaler(MLPClassifier((32,)))}
    for name, estimator, baselines in [
        (f"forest of {TREE_COUNT} trees", ForestClassifier(TREE_COUNT), forest_baselines),
        ("RBF SVM", GramSVC(kernel="rbf"), make_library_baselines(time_svm)),
        ("MLP", SpanMLPClassifier(), mlp_baselines),
    ]:
        usage = measure_function(partial(fit_and_predict, estimator))
        yield Comparison(name, f"`{type(estimator).__name__}`", size_label, usage, baselines)


def run_benchmark(context: BenchmarkContext) -> Iterator[Comparison]:
    """Time the classifiers at the sizes of both papers, and the selector."""
    rng = context.make_rng()
    labels: IntArray = rng.choice(2, SCAN_COUNT * context.scale)
    values = rng.standard_normal((len(labels), VOXEL_COUNT), np.float32)
    values[:, : VOXEL_COUNT // 50] += 0.5 * labels[:, None]
    yield from compare_classifiers(values, labels)

    values, labels = selection.simulate_table(context)
    yield from compare_classifiers(values, labels)
    k_values = selection.list_k_values(context)
    selector = RFAUCCor(k_values)
    usage = measure_function(lambda: selector.fit(values, labels))
    baselines = make_library_baselines(
        partial(selection.time_selector_forests, values, labels, selector.orders_), "†"
    )
    size_label = "{:,} × {:,}".format(*values.shape) + f", {len(k_values)} K"
    yield Comparison("RF-AUC-Cor", "`RFAUCCor`", size_label, usage, baselines)
