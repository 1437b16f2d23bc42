"""Classification: one-vs-one decomposition, Platt scaling, pairwise coupling and the log loss.

A contrast of two classes is the special case of a single pair.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from math import isqrt
from typing import ClassVar, Self

import numpy as np

from brainvote.dataset.stratification import compute_majority_labels
from brainvote.tasks.base import AdjustedMetric, FitRequest, Metric
from brainvote.tasks.logistic import fit_logistic_regression
from brainvote.tasks.metrics import AUC, CLASSIFICATION_METRICS, make_adjusted_auc
from brainvote.utils.typing import BoolArray, FloatArray, IntArray

ClassPair = tuple[int, int]

# A negative slope would invert a model's ranking because of noise in the inner folds.
MIN_CALIBRATION_SLOPE = 0.01
# Outputs with a smaller range hold only solver error, which a free slope would amplify.
_MIN_OUTPUT_RANGE = 1e-3


@dataclass(frozen=True)
class PlattCalibrator:
    """One sigmoid for each row of outputs. `slopes` and `intercepts` have shape (row_count,)."""

    slopes: FloatArray
    intercepts: FloatArray

    @classmethod
    def fit(cls, outputs: FloatArray, labels: IntArray, weights: FloatArray) -> Self:
        """Fit the sigmoids with Platt's smoothed targets.

        Parameters
        ----------
        outputs : shape (row_count, scan_count)
            Held-out decision values.
        labels, weights : shape (scan_count,)
            Binary labels and sample weights.
        """
        negatives, positives = np.bincount(labels, weights)
        targets = np.where(labels, (positives + 1) / (positives + 2), 1 / (negatives + 2))
        design = np.stack([outputs, np.ones_like(outputs)], axis=2)
        slopes, intercepts = fit_logistic_regression(design, targets, weights, np.zeros(2)).T
        is_clamped = slopes < MIN_CALIBRATION_SLOPE
        is_clamped |= np.ptp(outputs, axis=1) < _MIN_OUTPUT_RANGE
        if is_clamped.any():
            slopes[is_clamped] = MIN_CALIBRATION_SLOPE
            intercepts[is_clamped] = fit_logistic_regression(
                design[is_clamped, :, 1:],
                targets,
                weights,
                np.zeros(1),
                MIN_CALIBRATION_SLOPE * outputs[is_clamped],
            )[:, 0]
        return cls(slopes, intercepts)

    def compute_logits(self, outputs: FloatArray) -> FloatArray:
        """Return the log odds of `outputs`, which has shape (row_count, scan_count)."""
        return self.slopes[:, None] * outputs + self.intercepts[:, None]

    def predict(self, outputs: FloatArray) -> FloatArray:
        """Return shape (scan_count, class_count), given one row of `outputs` per class pair."""
        return couple_pairwise_logits(self.compute_logits(outputs))


class Classification:
    """The `Task` whose labels are class indices and whose predictions are class probabilities."""

    metrics: ClassVar[Sequence[Metric]] = CLASSIFICATION_METRICS
    primary_metric: ClassVar[Metric] = AUC

    def __init__(self, labels: IntArray) -> None:
        self.output_count = int(labels.max()) + 1
        self._pairs = list_class_pairs(self.output_count)

    @staticmethod
    def read_targets(cells: Sequence[str], class_names: Sequence[str]) -> IntArray:
        """Return the index of each cell in `class_names`."""
        return np.array([class_names.index(cell) for cell in cells], np.int64)

    def get_strata(self, subject_indices: IntArray, labels: IntArray) -> IntArray:
        """Return the most frequent label of each scan's subject."""
        return compute_majority_labels(subject_indices, labels)

    @staticmethod
    def make_adjusted_metric(
        terms: FloatArray, labels: IntArray, cluster_indices: IntArray
    ) -> AdjustedMetric:
        """Return the AUC under the overlap weights of `terms`."""
        return make_adjusted_auc(terms, labels, cluster_indices)

    def decompose(self, request: FitRequest) -> list[FitRequest]:
        """Return one binary request for each pair of classes."""
        return [make_pair_request(request, pair) for pair in self._pairs]

    def calibrate(
        self, outputs: FloatArray, labels: IntArray, weights: FloatArray
    ) -> tuple[FloatArray, list[PlattCalibrator]]:
        """Fit a sigmoid for each pair and candidate; see `Task.calibrate`."""
        by_pair, logits = [], []
        for pair, pair_outputs in zip(self._pairs, outputs, strict=True):
            is_in_pair, pair_labels = binarize_pair_labels(labels, pair)
            by_pair.append(
                PlattCalibrator.fit(pair_outputs[:, is_in_pair], pair_labels, weights[is_in_pair])
            )
            logits.append(by_pair[-1].compute_logits(pair_outputs))
        slopes = np.transpose([calibrator.slopes for calibrator in by_pair])
        intercepts = np.transpose([calibrator.intercepts for calibrator in by_pair])
        by_candidate = list(map(PlattCalibrator, slopes, intercepts))
        return couple_pairwise_logits(np.array(logits)), by_candidate

    def compute_loss(
        self, predictions: FloatArray, labels: IntArray, weights: FloatArray
    ) -> FloatArray:
        """Return the weighted log loss."""
        return compute_multiclass_log_loss(predictions, labels, weights)

    def undo_balancing(self, predictions: FloatArray, training_labels: IntArray) -> FloatArray:
        """Replace the equal class priors by the class frequencies, by Bayes' rule."""
        joint = predictions * np.bincount(training_labels, minlength=self.output_count)
        return joint / joint.sum(axis=-1, keepdims=True)

    @staticmethod
    def build_prediction_columns(
        predictions: FloatArray, class_names: Sequence[str]
    ) -> dict[str, FloatArray]:
        """Return the positive class's probability or, with more classes, a column for each."""
        if len(class_names) == 2:
            return {"probability": predictions[..., 1].ravel()}
        return {
            f"probability_{name}": predictions[..., index].ravel()
            for index, name in enumerate(class_names)
        }


def list_class_pairs(class_count: int) -> list[ClassPair]:
    """Return all pairs of class indices, in lexicographic order."""
    return list(combinations(range(class_count), 2))


def binarize_pair_labels(labels: IntArray, pair: ClassPair) -> tuple[BoolArray, IntArray]:
    """Return the mask of the scans of `pair`, and their labels: 1 for its second class."""
    is_in_pair = (labels == pair[0]) | (labels == pair[1])
    return is_in_pair, (labels[is_in_pair] == pair[1]).astype(np.int64)


def make_pair_request(request: FitRequest, pair: ClassPair) -> FitRequest:
    """Restrict the training scans to `pair`. The test scans may be of any class."""
    is_in_pair, labels = binarize_pair_labels(request.labels, pair)
    return replace(
        request,
        training_indices=request.training_indices[is_in_pair],
        labels=labels,
        weights=request.weights[is_in_pair],
    )


def couple_pairwise_logits(logits: FloatArray) -> FloatArray:
    """Combine pairwise log odds into probabilities (Price, Knerr, Personnaz and Dreyfus 1994).

    Parameters
    ----------
    logits : shape (pair_count, ...)
        Log odds of each pair's second class.

    Returns
    -------
    FloatArray of shape (..., class_count)
        With two classes, the sigmoid and its complement.
    """
    class_count = (1 + isqrt(1 + 8 * len(logits))) // 2
    negative_logs = np.zeros((class_count, *logits.shape[1:]))
    for (first, second), log_odds in zip(list_class_pairs(class_count), logits, strict=True):
        negative_logs[first] = np.logaddexp(negative_logs[first], log_odds)
        negative_logs[second] = np.logaddexp(negative_logs[second], -log_odds)
    unnormalized = np.exp(negative_logs.min(axis=0) - negative_logs)
    return np.moveaxis(unnormalized / unnormalized.sum(axis=0), 0, -1)


def compute_multiclass_log_loss(
    probabilities: FloatArray, labels: IntArray, weights: FloatArray
) -> FloatArray:
    """Return the weighted mean log loss of shape (..., scan_count, class_count) over the scans."""
    likelihoods = probabilities[..., np.arange(len(labels)), labels]
    return -np.log(np.maximum(likelihoods, np.finfo(float).tiny)) @ weights / weights.sum()
