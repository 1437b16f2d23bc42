"""Added value: whether the imaging score improves a model of the covariates alone.

The imaging score enters each training set through its inner held-out values, so no imaging model
is refitted.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from brainvote.evaluation.bias_correction import (
    INTERVAL_QUANTILES,
    count_subjects_per_class,
    score_out_of_bag,
    select_in_resamples,
)
from brainvote.evaluation.scoring import Scoring
from brainvote.evaluation.statistics import SCORE_DECIMALS
from brainvote.experiment.combiners import build_log_odds_design, fit_combiner, resolve_choice
from brainvote.experiment.definition import Experiment
from brainvote.model_selection.search import Predictions
from brainvote.splits import InnerSplits, OuterSplits
from brainvote.tasks.classification import (
    binarize_pair_labels,
    couple_pairwise_logits,
    list_class_pairs,
)
from brainvote.tasks.logistic import fit_logistic_regression
from brainvote.tasks.propensity import build_spline_design
from brainvote.utils.typing import FloatArray

_COLUMNS = [
    *("configuration", "metric", "baseline", "combined", "difference", "ci_low", "ci_high", "p"),
    *("baseline_covariates", "adjusted_for", "adds_value"),
]


def build_added_value_table(
    experiment: Experiment,
    predictions: Mapping[str, Predictions],
    test_predictions: Mapping[str, FloatArray],
    best_label: str,
    scoring: Scoring,
    inner_splits: InnerSplits,
) -> pd.DataFrame:
    """Return the best configuration's added value in one row, or none if it is undefined.

    Covariates outside the baseline model adjust both scores, so that reading them from the scans
    adds nothing. The difference is corrected for the selection of the configuration.

    Parameters
    ----------
    predictions
        The merged results of `cross_validate_pipeline` for all pipelines.
    test_predictions
        The result of `combine_predictions`.
    """
    splits, covariates = scoring.splits, scoring.covariates
    if covariates is None or not covariates.is_baseline.any():
        return pd.DataFrame(columns=_COLUMNS)
    remainder = scoring.restrict_covariates(~covariates.is_baseline)
    if not remainder.has_overlap:
        return pd.DataFrame(columns=_COLUMNS)
    labels = [item.label for item in experiment.configurations if item.is_competing]
    values = np.array([test_predictions[label] for label in labels])
    inner_values = _combine_inner_predictions(experiment, predictions, splits, inner_splits)
    baseline, combined = cross_validate_added_value(
        covariates.terms[:, covariates.is_baseline], values, inner_values, splits
    )
    estimates = estimate_added_value(
        baseline, combined, labels.index(best_label), remainder, int(inner_splits.seed)
    )
    names = (
        ", ".join(part.covariate_names)
        for part in (scoring.restrict_covariates(covariates.is_baseline), remainder)
    )
    *_, ci_low, _, _ = estimates
    answer = "yes" if ci_low > 0 else "no"
    row = (best_label, remainder.headline_metric.name, *estimates, *names, answer)
    return pd.DataFrame([row], columns=_COLUMNS)


def cross_validate_added_value(
    terms: FloatArray,
    test_predictions: FloatArray,
    inner_predictions: FloatArray,
    splits: OuterSplits,
) -> tuple[FloatArray, FloatArray]:
    """Cross-validate a ridge logistic regression (C = 1) without and with the imaging log odds.

    Parameters
    ----------
    terms : shape (scan_count, term_count)
        The baseline covariates. Numbers enter as splines, so that an imaging score cannot gain by
        a curved function of them.
    test_predictions : shape (configuration_count, repeat_count, scan_count, class_count)
    inner_predictions : shape (configuration_count, split_count, scan_count, class_count)
        Held-out values of each split's training scans.

    Returns
    -------
    baseline : shape (1, repeat_count, scan_count, class_count)
    combined : shape (configuration_count, repeat_count, scan_count, class_count)
    """
    results = np.empty((1 + len(test_predictions), *test_predictions.shape[1:]))
    for split_index, (repeat, _) in enumerate(splits.repeat_fold_pairs):
        is_test = splits.test_masks[split_index]
        design = build_spline_design(terms, ~is_test)
        penalty = np.append(np.ones(design.shape[1] + 1), 0)
        imaging = np.where(
            is_test[:, None], test_predictions[:, repeat], inner_predictions[:, split_index]
        )
        # Constant probabilities have log odds of 0, which leaves the baseline model.
        imaging = np.concatenate([np.ones_like(imaging[:1]), imaging])
        log_odds = np.array([build_log_odds_design(values[None]) for values in imaging])
        logits = []
        for pair_index, pair in enumerate(list_class_pairs(splits.class_count)):
            designs = np.dstack([np.tile(design, (len(imaging), 1, 1)), log_odds[:, pair_index]])
            is_in_pair, labels = binarize_pair_labels(splits.labels[~is_test], pair)
            coefficients = fit_logistic_regression(
                designs[:, ~is_test][:, is_in_pair], labels, np.ones(len(labels)), penalty
            )
            logits.append((designs[:, is_test] @ coefficients[..., None])[..., 0])
        results[:, repeat, is_test] = couple_pairwise_logits(np.array(logits))
    return results[:1], results[1:]


def estimate_added_value(
    baseline: FloatArray, combined: FloatArray, best_index: int, scoring: Scoring, seed: int
) -> Sequence[float]:
    """Compare the results of `cross_validate_added_value` on the same out-of-bag clusters.

    Cross-validation scores uninformative covariates below chance, and noise would lift that score
    towards chance. The baseline therefore counts as at least chance.

    Returns
    -------
    baseline, combined, difference, ci_low, ci_high, p
        `p` is one-tailed: the share of resamples in which imaging adds nothing.
    """
    splits, metric = scoring.splits, scoring.headline_metric
    labels, chance_level = splits.labels, metric.get_chance_level(count_subjects_per_class(splits))
    best_indices, out_of_bag = select_in_resamples(combined, splits, metric, seed)
    resampled = score_out_of_bag(combined, labels, metric, best_indices, out_of_bag)
    best = combined[[best_index]]
    selection_bias = np.mean(metric.compute(best, labels, out_of_bag)[0] - resampled)
    combined_score = metric.compute(best, labels, None).item() - selection_bias
    baseline_score = metric.compute(baseline, labels, None).item()
    resampled_baseline = metric.compute(baseline, labels, out_of_bag)[0]
    if baseline_score < chance_level:
        baseline_score, resampled_baseline = chance_level, np.full_like(resampled, chance_level)
    differences = resampled - resampled_baseline
    difference = combined_score - baseline_score
    low, high = np.quantile(differences, INTERVAL_QUANTILES)
    p_value = (1 + (differences.round(SCORE_DECIMALS) <= 0).sum()) / (1 + len(differences))
    interval = min(low, difference), max(high, difference)
    return [baseline_score, combined_score, difference, *interval, p_value]


def _combine_inner_predictions(
    experiment: Experiment,
    predictions: Mapping[str, Predictions],
    splits: OuterSplits,
    inner_splits: InnerSplits,
) -> FloatArray:
    """Return the `inner_predictions` of `cross_validate_added_value`, for those that compete."""
    classifiers = {
        choice.name: resolve_choice(choice, predictions, splits, inner_splits).inner_predictions
        for choice in experiment.choices
    }
    configurations = [item for item in experiment.configurations if item.is_competing]
    shape = len(configurations), inner_splits.tuning_count, len(splits.labels), splits.class_count
    combined = np.full(shape, np.nan)
    for rows, configuration in zip(combined, configurations, strict=True):
        for index, row in enumerate(rows):
            members = [classifiers[name][index] for name in configuration.classifier_names]
            combiner = fit_combiner(configuration, members, splits.labels, inner_splits, index)
            mask = inner_splits.get_tuning_mask(index)
            row[mask] = combiner.apply(np.array(members)[:, mask])
    return combined[:, inner_splits.tuning_index_by_split]
