"""The metrics of classification, vectorized over configurations and resamples.

With two classes they are those of the positive class. With more, they are macro-averaged
one-vs-rest.
"""

from collections.abc import Callable
from functools import partial
from math import erfc, sqrt

import numpy as np

from brainvote.tasks.base import AdjustedMetric, Metric
from brainvote.tasks.propensity import compute_effective_sizes, compute_overlap_weights
from brainvote.utils.typing import BoolArray, FloatArray, IntArray

_Z_CRITICAL = 1.959964


def list_positive_classes(class_count: int) -> list[int]:
    """Return the classes over which a one-vs-rest metric is averaged."""
    return [1] if class_count == 2 else list(range(class_count))


def predict_labels(probabilities: FloatArray) -> IntArray:
    """Return the most probable class along the last axis; the first on a tie."""
    return probabilities.argmax(axis=-1)


def encode_predicted_labels(probabilities: FloatArray) -> FloatArray:
    """Return the one-hot encoding of the predicted labels, in the shape of `probabilities`."""
    return np.eye(probabilities.shape[-1])[predict_labels(probabilities)]


def compute_confusion_metrics(
    frequencies: FloatArray, labels: IntArray, weights: FloatArray
) -> dict[str, FloatArray]:
    """Compute the metrics of the weighted confusion matrix.

    Parameters
    ----------
    frequencies : shape (..., scan_count, class_count)
        How often each scan is predicted to be of each class.
    labels : shape (scan_count,)
    weights : shape (..., scan_count)

    Returns
    -------
    dict of FloatArray of shape (...,)
        By metric name. Precision is 0 for a class that is never predicted.
    """
    class_count = frequencies.shape[-1]
    confusion = np.eye(class_count)[labels].T @ (frequencies * weights[..., None])
    correct, actual, predicted = confusion.diagonal(0, -2, -1), confusion.sum(-1), confusion.sum(-2)
    total, classes = actual.sum(-1, keepdims=True), list_positive_classes(class_count)
    return {
        "accuracy": (correct / total).sum(-1),
        "precision": (correct / np.where(correct > 0, predicted, 1))[..., classes].mean(-1),
        "recall": (correct / actual)[..., classes].mean(-1),
        "specificity": (1 - (predicted - correct) / (total - actual))[..., classes].mean(-1),
        "balanced_accuracy": (correct / actual).mean(-1),
    }


def compute_auc(values: FloatArray, is_positive: BoolArray) -> FloatArray:
    """Return the AUC along the last axis of `values` from the Mann–Whitney U; a tie counts ½."""
    from scipy.stats import rankdata  # Fitting jobs import this module and compute no metric.

    mean_rank = rankdata(values, axis=-1)[..., is_positive].mean(axis=-1)
    return (mean_rank - (is_positive.sum() + 1) / 2) / (~is_positive).sum()


def compute_weighted_aucs(
    probabilities: FloatArray, labels: IntArray, weights: FloatArray | None
) -> FloatArray:
    """Compute the macro-averaged AUC; see `Metric.compute` for the shapes."""
    classes = list_positive_classes(probabilities.shape[-1])
    if weights is None:
        by_class = [compute_auc(probabilities[..., label], labels == label) for label in classes]
        return np.mean(by_class, axis=0).mean(axis=1, keepdims=True)
    aucs = np.zeros((len(probabilities), len(weights)))
    # Single precision is faster, and exact for integer weights.
    dtype: type[np.floating] = np.float64 if (weights % 1).any() else np.float32
    for label in classes:
        is_positive = labels == label
        positive_weights = weights[:, is_positive].astype(dtype)
        negative_weights = weights[:, ~is_positive]
        pair_weights = positive_weights.sum(axis=1, dtype=np.float64) * negative_weights.sum(axis=1)
        for row, repeats in zip(aucs, probabilities[..., label], strict=True):
            # 2 for a concordant pair and 1 for a tie.
            counts = np.zeros((is_positive.sum(), (~is_positive).sum()), dtype)
            for values in repeats:
                counts += values[is_positive, None] > values[~is_positive]
                counts += values[is_positive, None] >= values[~is_positive]
            concordance = np.einsum("ij,ij->i", positive_weights @ counts, negative_weights)
            row += concordance / 2 / pair_weights
    return np.minimum(aucs / (len(classes) * probabilities.shape[1]), 1)


def compute_newcombe_interval(
    auc: float, class_sizes: IntArray | FloatArray
) -> tuple[float, float]:
    """Return Newcombe's (2006) 95% interval of `auc`, given the subject count of each class."""
    minority_count, rest_count = class_sizes.min(), class_sizes.sum() - class_sizes.min()
    grid = np.append(np.linspace(0, 1, 10_001), auc)
    mean_size = (minority_count + rest_count) / 2
    inflation = 1 + (mean_size - 1) * ((1 - grid) / (2 - grid) + grid / (1 + grid))
    limit = _Z_CRITICAL**2 * grid * (1 - grid) * inflation / (minority_count * rest_count)
    accepted = grid[(auc - grid) ** 2 <= limit]
    return float(accepted.min()), float(accepted.max())


def _compute_confusion_metric(
    name: str, probabilities: FloatArray, labels: IntArray, weights: FloatArray | None
) -> FloatArray:
    """Compute one of `compute_confusion_metrics`, with the shapes of `Metric.compute`."""
    frequencies = encode_predicted_labels(probabilities).mean(axis=1, keepdims=True)
    weights = np.ones((1, len(labels))) if weights is None else weights
    return compute_confusion_metrics(frequencies, labels, weights)[name]


def _compute_wilson_interval(name: str, rate: float, class_sizes: IntArray) -> tuple[float, float]:
    """Return the Wilson interval of a rate, at the subject count of its denominator."""
    from statsmodels.stats.proportion import proportion_confint

    if name == "accuracy":
        size = class_sizes.sum()
    elif len(class_sizes) == 2 and name != "balanced_accuracy":
        size = class_sizes[int(name != "specificity")]
    else:
        # The size at which one rate has the variance of the mean of the classes' rates.
        size = len(class_sizes) ** 2 / (1 / class_sizes).sum()
    low, high = proportion_confint(rate * size, size, erfc(_Z_CRITICAL / sqrt(2)), "wilson")
    return max(0, low), min(1, high)


def _make_confusion_metric(
    name: str, get_chance_level: Callable[[IntArray], float] = lambda _: np.nan
) -> Metric:
    return Metric(
        name,
        "sensitivity" if name == "recall" else name.replace("_", " "),
        partial(_compute_confusion_metric, name),
        partial(_compute_wilson_interval, name),
        get_chance_level,
    )


AUC = Metric("auc", "AUC", compute_weighted_aucs, compute_newcombe_interval, lambda _: 0.5)
CLASSIFICATION_METRICS = (
    _make_confusion_metric("accuracy", lambda sizes: sizes.max() / sizes.sum()),
    _make_confusion_metric("precision"),
    _make_confusion_metric("recall"),
    _make_confusion_metric("specificity"),
    _make_confusion_metric("balanced_accuracy", lambda sizes: 1 / len(sizes)),
    AUC,
)
METRIC_NAMES = tuple(metric.name for metric in CLASSIFICATION_METRICS)
ADJUSTED_AUC_NAME = "adjusted_auc"


def make_adjusted_auc(
    terms: FloatArray, labels: IntArray, cluster_indices: IntArray
) -> AdjustedMetric:
    """Return the AUC to expect between classes that are matched in their covariates.

    Parameters
    ----------
    terms : shape (scan_count, term_count)
        The covariates, as `compute_overlap_weights` takes them.
    labels, cluster_indices : shape (scan_count,)
    """
    overlap_weights = compute_overlap_weights(terms, labels)
    sizes = compute_effective_sizes(overlap_weights, labels, cluster_indices)

    def compute_adjusted_aucs(
        probabilities: FloatArray, labels: IntArray, weights: FloatArray | None
    ) -> FloatArray:
        weights = overlap_weights[None] if weights is None else weights * overlap_weights
        return compute_weighted_aucs(probabilities, labels, weights)

    return AdjustedMetric(
        ADJUSTED_AUC_NAME,
        "adjusted AUC",
        compute_adjusted_aucs,
        lambda auc, _: compute_newcombe_interval(auc, sizes),
        AUC.get_chance_level,
        weights=overlap_weights,
        effective_sizes=sizes,
    )


def compute_metrics(probabilities: FloatArray, labels: IntArray) -> FloatArray:
    """Score shape (configuration_count, scan_count, class_count) by every metric.

    Returns
    -------
    FloatArray of shape (metric_count, configuration_count)
    """
    repeats = probabilities[:, None]
    return np.array(
        [metric.compute(repeats, labels, None)[:, 0] for metric in CLASSIFICATION_METRICS]
    )
