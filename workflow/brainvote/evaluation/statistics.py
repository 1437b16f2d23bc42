"""Fold scores, and the tests and intervals that allow for their overlapping training sets."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from brainvote.splits import OuterSplits
from brainvote.tasks.base import SIGNIFICANCE_LEVEL, AdjustedMetric, Metric
from brainvote.utils.typing import FloatArray

# Mathematically equal scores can differ in their last bits, which would break ties.
SCORE_DECIMALS = 10
# A null score that equals the observed one mathematically must count as reaching it.
_SCORE_TOLERANCE = 1e-9


def compute_fold_scores(
    predictions: FloatArray, splits: OuterSplits, metrics: Sequence[Metric] = ()
) -> FloatArray:
    """Score every test fold. By an `AdjustedMetric`, each fold has the score of its whole repeat.

    Parameters
    ----------
    predictions : shape (configuration_count, repeat_count, scan_count, output_count)
    metrics
        By default, those of the task.

    Returns
    -------
    FloatArray of shape (metric_count, configuration_count, split_count)
    """
    scores = []
    for metric in metrics or splits.task.metrics:
        if isinstance(metric, AdjustedMetric):
            repeats = predictions.swapaxes(0, 1)[:, :, None]
            pooled = np.hstack([metric.compute(repeat, splits.labels, None) for repeat in repeats])
            scores.append(pooled.repeat(splits.fold_count, axis=1))
        else:
            folds = [
                metric.compute(predictions[:, repeat, mask][:, None], splits.labels[mask], None)
                for (repeat, _), mask in zip(
                    splits.repeat_fold_pairs, splits.test_masks, strict=True
                )
            ]
            scores.append(np.hstack(folds))
    return np.array(scores)


def compute_pseudo_values(
    predictions: FloatArray, splits: OuterSplits, metric: Metric
) -> FloatArray:
    """Return each fold's delete-one-fold jackknife pseudo-value of its repeat's pooled score.

    Pseudo-values vary as fold scores do, so the same tests apply. They are centered on the pooled
    score, and may lie outside the metric's bounds.

    Parameters
    ----------
    predictions : shape (configuration_count, repeat_count, scan_count, output_count)

    Returns
    -------
    FloatArray of shape (configuration_count, split_count)
    """
    values, fold_count = [], splits.fold_count
    for repeat, fold_indices in enumerate(splits.test_fold_indices):
        # No scan is in the last of these folds, so that row scores the whole repeat.
        weights = (fold_indices != np.arange(fold_count + 1)[:, None]).astype(np.float64)
        scores = metric.compute(predictions[:, [repeat]], splits.labels, weights)
        deviations = scores[:, :-1] - scores[:, :-1].mean(axis=1, keepdims=True)
        values.append(scores[:, -1:] - (fold_count - 1) * deviations)
    return np.hstack(values)


def compute_corrected_standard_error(scores: FloatArray, fold_count: int) -> FloatArray:
    """Return the standard error of the mean over the last axis (Nadeau and Bengio 2003).

    The ratio of test to training scans is taken as 1 / (`fold_count` − 1).
    """
    return np.sqrt((1 / scores.shape[-1] + 1 / (fold_count - 1)) * scores.var(axis=-1, ddof=1))


def compute_corrected_interval(
    scores: FloatArray, fold_count: int
) -> tuple[FloatArray, FloatArray]:
    """Return the ends of the 95% interval of the mean over the last axis, without clipping."""
    quantile = stats.t.isf(SIGNIFICANCE_LEVEL / 2, scores.shape[-1] - 1)
    margin = quantile * compute_corrected_standard_error(scores, fold_count)
    return scores.mean(axis=-1) - margin, scores.mean(axis=-1) + margin


def run_corrected_t_test(first: FloatArray, second: FloatArray, fold_count: int) -> FloatArray:
    """Test whether `first` exceeds `second`, both of shape (pair_count, split_count).

    Returns the one-tailed p-value of each pair; 0.5 where the scores are identical.
    """
    differences = first.round(SCORE_DECIMALS) - second.round(SCORE_DECIMALS)
    mean = differences.mean(axis=-1)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = mean / compute_corrected_standard_error(differences, fold_count)
    return stats.t.sf(np.where(mean == 0, 0, ratio), differences.shape[-1] - 1)


def run_mann_whitney_test(first: FloatArray, second: FloatArray) -> FloatArray:
    """Run the ensemble paper's one-tailed test; the shapes are those of `run_corrected_t_test`."""
    first, second = first.round(SCORE_DECIMALS), second.round(SCORE_DECIMALS)
    has_ties = (np.diff(np.sort(np.hstack([first, second]))) == 0).any(axis=1)
    p_values = np.empty(len(first))
    # SciPy chooses its exact method for a whole batch, and only if no pair has a tie.
    for mask in (has_ties, ~has_ties):
        if mask.any():
            result = stats.mannwhitneyu(first[mask], second[mask], alternative="greater", axis=1)
            p_values[mask] = result.pvalue
    return np.nan_to_num(p_values, nan=1)


def adjust_benjamini_hochberg(p_values: FloatArray) -> FloatArray:
    """Return the q-values that control the false discovery rate."""
    return stats.false_discovery_control(p_values) if len(p_values) else p_values


def compute_permutation_p_values(
    observed: FloatArray, null: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Compute p-values for scores of which higher is better.

    The observed labels count as one permutation, so no p-value is 0.

    Parameters
    ----------
    observed : shape (..., configuration_count)
    null : shape (permutation_count, ..., configuration_count)

    Returns
    -------
    uncorrected, corrected : shape (..., configuration_count)
        Against the configuration's own null scores, and against the maximum over all
        configurations, which controls the family-wise error rate (Westfall and Young 1993).
    """
    uncorrected, corrected = (
        (1 + (scores >= observed - _SCORE_TOLERANCE).sum(axis=0)) / (1 + len(null))
        for scores in (null, null.max(axis=-1, keepdims=True))
    )
    return uncorrected, corrected
