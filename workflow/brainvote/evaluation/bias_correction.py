"""The expected score of the best configuration on unseen subjects.

The maximum of many scores is optimistic. The bootstrap bias correction of Tsamardinos, Greasidou
and Borboudakis (2018) selects the best configuration on a resample of subjects, and scores it on
the subjects that the resample omits.
"""

from collections.abc import Sequence

import numpy as np

from brainvote.splits import OuterSplits
from brainvote.tasks.base import Metric, find_first_minimum
from brainvote.utils.typing import BoolArray, FloatArray, IntArray

RESAMPLE_COUNT = 2000
INTERVAL_QUANTILES = (0.025, 0.975)


def estimate_bias_corrected_scores(
    predictions: FloatArray,
    splits: OuterSplits,
    seed: int,
    metrics: Sequence[Metric] = (),
    selection_metric: Metric | None = None,
) -> dict[str, list[float]]:
    """Return the corrected score and the ends of its 95% interval, by metric name.

    The parameters are those of `bootstrap_best_configuration`.
    """
    sizes, estimates = count_subjects_per_class(splits), {}
    resampled = bootstrap_best_configuration(predictions, splits, seed, metrics, selection_metric)
    for metric in metrics or splits.task.metrics:
        scores = resampled[metric.name]
        interval = np.quantile(scores, INTERVAL_QUANTILES)
        estimates[metric.name] = widen_interval(metric, scores.mean(), interval, sizes)
    return estimates


def compute_bootstrap_intervals(
    predictions: FloatArray, splits: OuterSplits, metric: Metric, seed: int
) -> FloatArray:
    """Return each configuration's 95% cluster-bootstrap interval, without bias correction.

    Parameters
    ----------
    predictions : shape (configuration_count, repeat_count, scan_count, output_count)

    Returns
    -------
    FloatArray of shape (configuration_count, 2)
    """
    weights = draw_bootstrap_weights(splits, np.random.default_rng(seed))
    scores = metric.compute(predictions, splits.labels, weights[has_all_classes(weights, splits)])
    return np.quantile(scores, INTERVAL_QUANTILES, axis=1).T


def widen_interval(
    metric: Metric, score: float, interval: FloatArray, class_sizes: IntArray
) -> list[float]:
    """Return `score` and the ends of `interval`, widened to the metric's closed-form interval.

    If a cohort is classified without error, all resamples and folds agree however small it is.
    """
    low, high = metric.compute_interval(score, class_sizes)
    lower_bound, upper_bound = metric.bounds
    return [
        score,
        max(min(interval[0], low), lower_bound),
        min(max(interval[1], high), upper_bound),
    ]


def select_in_resamples(
    predictions: FloatArray, splits: OuterSplits, metric: Metric, seed: int
) -> tuple[IntArray, FloatArray]:
    """Find the best configuration by `metric` in each bootstrap resample of the clusters.

    Resamples that lack a class, in the bag or out of it, are dropped.

    Parameters
    ----------
    predictions : shape (configuration_count, repeat_count, scan_count, output_count)

    Returns
    -------
    best_indices : shape (resample_count,)
    out_of_bag : shape (resample_count, scan_count)
        1 for the scans that the resample omits, and otherwise 0.
    """
    in_bag = draw_bootstrap_weights(splits, np.random.default_rng(seed))
    in_bag = in_bag[has_all_classes(in_bag == 0, splits) & has_all_classes(in_bag, splits)]
    scores = metric.compute(predictions, splits.labels, in_bag)
    return find_first_minimum(-metric.direction * scores), (in_bag == 0).astype(np.float64)


def score_out_of_bag(
    predictions: FloatArray,
    labels: IntArray,
    metric: Metric,
    best_indices: IntArray,
    out_of_bag: FloatArray,
) -> FloatArray:
    """Score each resample's best configuration, given the result of `select_in_resamples`."""
    scores = np.empty(len(best_indices))
    for index in np.unique(best_indices):
        is_best = best_indices == index
        scores[is_best] = metric.compute(predictions[[index]], labels, out_of_bag[is_best])[0]
    return scores


def bootstrap_best_configuration(
    predictions: FloatArray,
    splits: OuterSplits,
    seed: int,
    metrics: Sequence[Metric] = (),
    selection_metric: Metric | None = None,
) -> dict[str, FloatArray]:
    """Score the best configuration of each resample on its out-of-bag clusters.

    Parameters
    ----------
    predictions : shape (configuration_count, repeat_count, scan_count, output_count)
    metrics, selection_metric
        The metrics to report, and the one to select by. By default, those of the task.

    Returns
    -------
    dict of FloatArray of shape (resample_count,)
        By metric name.
    """
    task = splits.task
    selection = select_in_resamples(
        predictions, splits, selection_metric or task.primary_metric, seed
    )
    return {
        metric.name: score_out_of_bag(predictions, splits.labels, metric, *selection)
        for metric in metrics or task.metrics
    }


def has_all_classes(weights: FloatArray | BoolArray, splits: OuterSplits) -> BoolArray:
    """Return whether each row of shape (resample_count, scan_count) includes every class."""
    return np.asarray((weights @ np.eye(splits.class_count)[splits.labels]).all(axis=1))


def count_subjects_per_class(splits: OuterSplits) -> IntArray:
    """Return the number of independent subjects in each class: the clusters that have its scans."""
    return np.bincount(np.unique([splits.labels, splits.subject_indices], axis=1)[0])


def draw_bootstrap_weights(
    splits: OuterSplits, rng: np.random.Generator, resample_count: int = RESAMPLE_COUNT
) -> FloatArray:
    """Resample clusters within their strata.

    Returns
    -------
    FloatArray of shape (resample_count, scan_count)
        How often each scan's cluster was drawn.
    """
    strata = splits.strata[np.unique(splits.subject_indices, return_index=True)[1]]
    counts = np.zeros((resample_count, len(strata)))
    for stratum, size in zip(*np.unique(strata, return_counts=True), strict=True):
        counts[:, strata == stratum] = rng.multinomial(
            size, np.full(size, 1 / size), resample_count
        )
    return counts[:, splits.subject_indices]
