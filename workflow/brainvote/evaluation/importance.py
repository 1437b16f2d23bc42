"""The feature importance ranking measure of Zien, Krämer, Sonnenburg and Rätsch (2009).

A feature's FIRM is the standard deviation of the classifier's expected output, given that feature.
Here the output is held-out log odds, and its expectation a regression on the feature and its
square. The linear part is the activation pattern of Haufe et al. (2014).
"""

from dataclasses import dataclass
from math import ceil
from typing import Self

import numpy as np

from brainvote.preprocessing.features import PreprocessedFeatures
from brainvote.preprocessing.scaling import Standardizer
from brainvote.splits import OuterSplits
from brainvote.utils.typing import FloatArray

_MIN_FIRM_PROBABILITY = 1e-6
_WINSORIZED_FRACTION = 0.02
# A smaller variance is float32 rounding error, as in the square of a binary feature.
_MIN_FIRM_VARIANCE = 1e-4
_FIRM_BLOCK_VALUE_COUNT = 2**17


@dataclass(frozen=True)
class FirmImportance:
    """The FIRM of each feature, for the model of each tuning set.

    Attributes
    ----------
    magnitudes : shape (tuning_count, feature_count)
        In log odds.
    linear_coefficients, quadratic_coefficients : shape (class_count, feature_count)
        The two terms of each class's output, averaged over the tuning sets.
    """

    magnitudes: FloatArray
    linear_coefficients: FloatArray
    quadratic_coefficients: FloatArray

    @classmethod
    def compute(
        cls,
        values: FloatArray,
        inner_predictions: FloatArray,
        splits: OuterSplits,
        matching_weights: FloatArray | float = 1,
    ) -> Self:
        """Regress a classifier's held-out log odds on each preprocessed feature and its square.

        Parameters
        ----------
        values : shape (scan_count, feature_count)
        inner_predictions : shape (tuning_count, scan_count, class_count)
            As in `Predictions`.
        matching_weights : scalar or shape (tuning_count, scan_count)
            As in `InnerSplits`.
        """
        features = PreprocessedFeatures(values, splits).transform(
            splits.full_data_split_index, np.arange(len(values))
        )
        weights, outputs = _compute_weighted_outputs(
            inner_predictions,
            matching_weights / np.bincount(splits.subject_indices)[splits.subject_indices],
        )
        magnitudes = np.empty((len(weights), values.shape[1]), np.float32)
        linear_coefficients, quadratic_coefficients = np.empty(
            (2, len(outputs), values.shape[1]), np.float32
        )
        block_size = max(_FIRM_BLOCK_VALUE_COUNT // max(weights.shape), 256)
        for start in range(0, values.shape[1], block_size):
            block = np.s_[:, start : start + block_size]
            linear, quadratic = _fit_quadratic_regression(
                _clip_and_standardize(features[block]), weights, outputs
            )
            magnitudes[block] = np.sqrt((linear**2 + quadratic**2).sum(axis=0))
            linear_coefficients[block], quadratic_coefficients[block] = (
                linear.mean(axis=1),
                quadratic.mean(axis=1),
            )
        return cls(magnitudes, linear_coefficients, quadratic_coefficients)

    @property
    def signed_importance(self) -> FloatArray:
        """The mean magnitude; positive where higher values favor the last class over the first."""
        return np.copysign(
            self.magnitudes.mean(axis=0), self.linear_coefficients[-1] - self.linear_coefficients[0]
        )

    @property
    def quadratic_fraction(self) -> FloatArray:
        """The fraction due to the quadratic term; near 1 where both extremes favor one class."""
        linear, quadratic = (
            np.square(coefficients).sum(axis=0)
            for coefficients in (self.linear_coefficients, self.quadratic_coefficients)
        )
        return quadratic / np.maximum(linear + quadratic, np.finfo(np.float32).tiny)


def _compute_weighted_outputs(
    inner_predictions: FloatArray, scan_weights: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return `scan_weights` normalized in each tuning set, and the weighted centered outputs.

    The shapes are (tuning_count, scan_count) and (class_count, tuning_count, scan_count). The
    squared outputs sum to the mean squared log odds over all pairs of classes.
    """
    weights = ~np.isnan(inner_predictions[..., 0]) * scan_weights
    weights /= weights.sum(axis=1, keepdims=True)
    logs = np.log(np.fmax(np.moveaxis(inner_predictions, -1, 0), _MIN_FIRM_PROBABILITY))
    logs -= logs.mean(axis=0)
    logs -= (logs * weights).sum(axis=-1, keepdims=True)
    outputs = logs * weights * np.sqrt(2 / (len(logs) - 1))
    return weights.astype(np.float32), outputs.astype(np.float32)


def _clip_and_standardize(features: FloatArray) -> FloatArray:
    """Winsorize and standardize, so that one outlier cannot dominate the quadratic term."""
    sorted_features, tail_count = (
        np.sort(features, axis=0),
        ceil(_WINSORIZED_FRACTION * len(features)),
    )
    clipped = np.clip(features, sorted_features[tail_count], sorted_features[-1 - tail_count])
    return Standardizer.fit(clipped).apply(clipped)


def _fit_quadratic_regression(
    feature: FloatArray, weights: FloatArray, outputs: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the orthonormal terms' coefficients: (class_count, tuning_count, feature_count)."""
    square = feature * feature
    moment_1, moment_2, moment_3, moment_4 = (
        weights @ power for power in (feature, square, square * feature, square * square)
    )
    inverse_deviation = _compute_inverse_sqrt(moment_2 - moment_1**2)
    projection = (moment_3 - moment_1 * moment_2) * inverse_deviation
    linear = (outputs @ feature) * inverse_deviation
    quadratic = outputs @ square - projection * linear
    return linear, quadratic * _compute_inverse_sqrt(moment_4 - moment_2**2 - projection**2)


def _compute_inverse_sqrt(variance: FloatArray) -> FloatArray:
    return (variance > _MIN_FIRM_VARIANCE) / np.sqrt(np.maximum(variance, _MIN_FIRM_VARIANCE))


def count_top_features(feature_count: int) -> int:
    """Return how many features count as top: 5%, but at least the lesser of five and 25%."""
    return max(ceil(feature_count / 20), min(5, ceil(feature_count / 4)))


def compute_top_frequencies(magnitudes: FloatArray) -> FloatArray:
    """Return the fraction of tuning sets in which each feature is among the top features.

    `magnitudes` has shape (tuning_count, feature_count). With one tuning set, the result is NaN.
    """
    if len(magnitudes) < 2:
        return np.full(magnitudes.shape[1], np.nan)
    cutoff_index = magnitudes.shape[1] - count_top_features(magnitudes.shape[1])
    return np.mean(
        [(row >= np.partition(row, cutoff_index)[cutoff_index]) & (row > 0) for row in magnitudes],
        axis=0,
    )


def compute_fold_agreement(magnitudes: FloatArray) -> float:
    """Return the mean correlation over all pairs of rows, without enumerating the pairs.

    `magnitudes` has shape (tuning_count, feature_count). With one tuning set, the result is NaN.
    """
    total, map_count = np.zeros(magnitudes.shape[1]), 0
    for row in magnitudes:
        centered = row - row.mean(dtype=np.float64)
        if norm := np.linalg.norm(centered):
            total, map_count = total + centered / norm, map_count + 1
    return (
        float((total @ total - map_count) / (map_count * (map_count - 1)))
        if map_count > 1
        else np.nan
    )
