"""How the classes differ in their covariates, and how well those predict the class."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import stats

from brainvote.evaluation.statistics import compute_fold_scores
from brainvote.evaluation.tables import build_summary_table
from brainvote.experiment.definition import Configuration
from brainvote.preprocessing.features import PreprocessedFeatures
from brainvote.splits import OuterSplits
from brainvote.tasks.base import FitRequest
from brainvote.tasks.classification import couple_pairwise_logits
from brainvote.utils.typing import FloatArray, IntArray

ALL_COVARIATES_LABEL = "all together"
_DEMOGRAPHICS_COLUMNS = ["variable", "level", "class", "people", "mean", "sd", "p", "smd"]
_CONFOUNDS_COLUMNS = ["variable", "metric", "mean", "sd", "ci_low", "ci_high"]


def build_demographics_table(
    covariates: Mapping[str, FloatArray],
    levels: Mapping[str, Sequence[str]],
    class_names: Sequence[str],
    splits: OuterSplits,
) -> pd.DataFrame:
    """Summarize each covariate by class, from each subject's first scan in that class.

    Parameters
    ----------
    covariates : each of shape (scan_count, term_count)
        One column of numbers, or an indicator for each level.
    levels
        The levels of each covariate; empty for a number.

    Returns
    -------
    DataFrame
        A level's `mean` is its proportion. `p` is from a one-way ANOVA or a chi-squared test.
        `smd` is the standardized mean difference, the same in the rows of all classes.
    """
    subject_indices = np.unique(splits.subject_ids, return_inverse=True)[1]
    first_scans = np.unique([subject_indices, splits.labels], axis=1, return_index=True)[1]
    rows = []
    for name, terms in covariates.items():
        is_known = (
            terms[first_scans].any(axis=1) if levels[name] else ~np.isnan(terms[first_scans, 0])
        )
        values, labels = terms[first_scans[is_known]], splits.labels[first_scans[is_known]]
        compute_p_value = _compute_chi_squared_p_value if levels[name] else _compute_anova_p_value
        p_value = compute_p_value(values, labels)
        for level, term in zip(levels[name] or [""], values.T, strict=True):
            samples = [pd.Series(term[labels == label]) for label in range(len(class_names))]
            smd = _compute_standardized_difference(samples, is_proportion=bool(level))
            for class_name, series in zip(class_names, samples, strict=True):
                count, sd = (series.sum(), np.nan) if level else (len(series), series.std())
                rows.append((name, level, class_name, int(count), series.mean(), sd, p_value, smd))
    return pd.DataFrame(rows, columns=_DEMOGRAPHICS_COLUMNS)


def build_confounds_table(
    covariates: Mapping[str, FloatArray], splits: OuterSplits
) -> pd.DataFrame:
    """Score each covariate, and all together, as a classifier on the study's outer folds."""
    if not covariates:
        return pd.DataFrame(columns=_CONFOUNDS_COLUMNS)
    if len(covariates) > 1:
        covariates = {**covariates, ALL_COVARIATES_LABEL: np.hstack(list(covariates.values()))}
    predictions = np.array(
        [_cross_validate_covariates(terms, splits) for terms in covariates.values()]
    )
    configurations = [Configuration(name, ()) for name in covariates]
    table = build_summary_table(compute_fold_scores(predictions, splits), configurations, splits)
    return table.rename(columns={"configuration": "variable"})[_CONFOUNDS_COLUMNS]


def _cross_validate_covariates(terms: FloatArray, splits: OuterSplits) -> FloatArray:
    """Return the test predictions of a ridge logistic regression (C = 1) on standardized terms."""
    from sklearn.linear_model import LogisticRegression  # Only needed if there are covariates.

    model = LogisticRegression(solver="newton-cholesky", tol=1e-10)
    features = PreprocessedFeatures(terms, splits)
    predictions = np.empty((*splits.test_fold_indices.shape, splits.class_count))
    for split_index, (repeat, _) in enumerate(splits.repeat_fold_pairs):
        values, mask = features.standardize(split_index).values, splits.test_masks[split_index]
        labels = splits.labels[~mask]
        request = FitRequest(
            np.flatnonzero(~mask), labels, np.ones(len(labels)), np.flatnonzero(mask), 0
        )
        logits = []
        for pair in splits.task.decompose(request):
            model.fit(values[pair.training_indices], pair.labels)
            logits.append(values[mask] @ model.coef_[0] + model.intercept_[0])
        predictions[repeat, mask] = couple_pairwise_logits(np.array(logits))
    return predictions


def _compute_standardized_difference(samples: Sequence[pd.Series], is_proportion: bool) -> float:
    """Return the largest of the pairs' differences in pooled SDs: later class minus earlier."""
    differences = []
    for first, second in combinations(samples, 2):
        ddof = 0 if is_proportion else 1
        difference = np.float64(second.mean() - first.mean())
        deviation = np.sqrt((first.var(ddof=ddof) + second.var(ddof=ddof)) / 2)
        with np.errstate(divide="ignore"):
            differences.append(difference and difference / deviation)
    return float(max(filter(pd.notna, differences), key=abs, default=np.nan))


def _compute_anova_p_value(values: FloatArray, labels: IntArray) -> float:
    samples = [values[labels == label, 0] for label in np.unique(labels)]
    if len(samples) < 2:
        return np.nan
    # SciPy warns about constant or single-subject classes, and returns 0 or NaN for them.
    with warnings.catch_warnings(action="ignore"):
        return float(stats.f_oneway(*samples).pvalue)


def _compute_chi_squared_p_value(indicators: FloatArray, labels: IntArray) -> float:
    counts = (labels == np.unique(labels)[:, None]) @ indicators[:, indicators.any(axis=0)]
    if min(counts.shape) < 2:
        return np.nan
    return float(stats.chi2_contingency(counts, correction=False).pvalue)
