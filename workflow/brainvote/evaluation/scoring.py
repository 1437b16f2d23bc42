"""The metrics of a branch, adjusted for its covariates, and the conclusion that they support."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from brainvote.evaluation.bias_correction import count_subjects_per_class
from brainvote.splits import CovariateTerms, OuterSplits
from brainvote.tasks.base import SIGNIFICANCE_LEVEL, AdjustedMetric, Metric
from brainvote.utils.typing import BoolArray

# With fewer effective clusters in a class, the weights are too uneven for the interval to hold.
MIN_EFFECTIVE_SIZE = 10
# With fewer, the weights match nothing, and the adjusted score estimates nothing.
_MIN_ESTIMABLE_SIZE = 2
# A covariate is named as a cause of poor overlap if, by itself, it leaves less than this share.
_MIN_RETAINED_SHARE = 0.5


@dataclass(frozen=True)
class Scoring:
    """How the predictions on `splits` are scored.

    Attributes
    ----------
    covariates
        The covariates of the scans of `splits`, or `None` to adjust for nothing.
    """

    splits: OuterSplits
    covariates: CovariateTerms | None = None

    @property
    def covariate_names(self) -> list[str]:
        return list(dict.fromkeys(self.covariates.names.tolist())) if self.covariates else []

    @cached_property
    def adjusted_metric(self) -> AdjustedMetric | None:
        """The primary metric adjusted for all covariates, if there are any."""
        if self.covariates is None or not self.covariate_names:
            return None
        splits = self.splits
        return splits.task.make_adjusted_metric(
            self.covariates.terms, splits.labels, splits.subject_indices
        )

    @property
    def metrics(self) -> list[Metric]:
        """The metrics in the order of the result tables: the adjusted one, then the task's."""
        return [*filter(None, [self.adjusted_metric]), *self.splits.task.metrics]

    @property
    def headline_metric(self) -> Metric:
        """The metric on which the conclusion rests."""
        return self.adjusted_metric or self.splits.task.primary_metric

    @property
    def selection_metric(self) -> Metric:
        """The metric that selects the best configuration; unadjusted if overlap is lacking."""
        return self.headline_metric if self.has_overlap else self.splits.task.primary_metric

    @property
    def effective_size(self) -> float:
        """The effective number of clusters of the smallest class; NaN without covariates."""
        return float(self.adjusted_metric.effective_sizes.min()) if self.adjusted_metric else np.nan

    @property
    def has_overlap(self) -> bool:
        """Whether the classes overlap enough in the covariates to be compared."""
        return self.adjusted_metric is None or round(self.effective_size) >= MIN_EFFECTIVE_SIZE

    def get_metric_index(self, metric: Metric) -> int:
        """Return the position of `metric` in `metrics`."""
        return [item.name for item in self.metrics].index(metric.name)

    def restrict_covariates(self, is_kept: BoolArray) -> "Scoring":
        """Return the scoring that adjusts only for the terms in the mask `is_kept`."""
        if (full := self.covariates) is None:
            return self
        kept = CovariateTerms(
            full.terms[:, is_kept], full.names[is_kept], full.is_baseline[is_kept]
        )
        return Scoring(self.splits, kept)

    def describe_missing_overlap(self, class_names: Sequence[str]) -> str:
        """Return why the adjusted metric cannot be tested, or "" if it can."""
        if self.has_overlap or self.covariates is None or self.adjusted_metric is None:
            return ""
        label = int(self.adjusted_metric.effective_sizes.argmin())
        sizes, names = count_subjects_per_class(self.splits), self.covariate_names
        causes = [
            name
            for name in names
            if self.restrict_covariates(self.covariates.names == name).effective_size
            < _MIN_RETAINED_SHARE * sizes.min()
        ]
        if causes:
            reason = f"The classes overlap too little in {', '.join(causes)}"
        else:
            reason = f"The cohort is too small to match the classes in {', '.join(names)}"
        return (
            f"{reason}: after weighting, the {sizes[label]} independent participants of class "
            f"{class_names[label]} count as {self.effective_size:.1f}, and a test needs "
            f"{MIN_EFFECTIVE_SIZE}."
        )


def build_conclusions_table(
    winners: pd.DataFrame,
    summary: pd.DataFrame,
    scoring: Scoring,
    class_names: Sequence[str],
    is_replication: bool,
) -> pd.DataFrame:
    """Return one row: the best configuration's headline score, and whether it is above chance.

    The bias-corrected interval allows for the selection, and the configuration's own interval in
    `summary` for the variance of training. Both must exclude chance.

    Parameters
    ----------
    is_replication
        Whether the branch follows the `paper` protocol, which tunes on its test scans.
    """
    metric, label = scoring.headline_metric, winners["configuration"].iloc[0]
    estimates = winners.set_index("metric")[["corrected", "ci_low", "ci_high"]]
    estimate, low, high = estimates.loc[metric.name]
    unadjusted_name = scoring.splits.task.primary_metric.name
    unadjusted, unadjusted_low, unadjusted_high = estimates.loc[unadjusted_name]
    summary_row = summary.set_index(["configuration", "metric"]).loc[label, metric.name]
    chance_level = metric.get_chance_level(count_subjects_per_class(scoring.splits))

    def exceeds_chance(*limits: float) -> bool:
        return all(metric.direction * (limit - chance_level) > 0 for limit in limits)

    if is_replication:
        answer, note = "untestable", "The paper protocol tunes on the participants that it tests."
    elif note := scoring.describe_missing_overlap(class_names):
        answer = "untestable"
    elif not exceeds_chance(low, high):
        answer = "no"
    elif not exceeds_chance(summary_row["ci_low"], summary_row["ci_high"]):
        answer, note = "no", f"The interval of configuration {label} by itself includes chance."
    else:
        answer = "yes"
    if scoring.effective_size < _MIN_ESTIMABLE_SIZE:
        estimate = low = high = np.nan
    row = {
        "configuration": label,
        "metric": metric.name,
        "estimate": estimate,
        "ci_low": low,
        "ci_high": high,
        "above_chance": answer,
        "adjusted_for": ", ".join(scoring.covariate_names),
        f"unadjusted_{unadjusted_name}": unadjusted,
        "unadjusted_ci_low": unadjusted_low,
        "unadjusted_ci_high": unadjusted_high,
        "effective_sample_size": scoring.effective_size,
        "note": note,
        "permutation_test": "",
        "permutation_p": np.nan,
    }
    return pd.DataFrame([row])


def apply_permutation_test(conclusions: pd.DataFrame, permutations: pd.DataFrame) -> pd.DataFrame:
    """Enter the best configuration's corrected p-value in the one row of `conclusions`.

    A test that fails to reject turns `yes` into `no`, unless it is untestable itself.
    """
    row = conclusions.iloc[0].to_dict()
    test = permutations.set_index(["configuration", "metric"]).loc[
        row["configuration"], row["metric"]
    ]
    row["permutation_p"] = test["p_corrected"]
    if test["testable"]:
        row["permutation_test"] = "yes" if test["p_corrected"] <= SIGNIFICANCE_LEVEL else "no"
    else:
        row["permutation_test"] = "untestable"
    if (row["above_chance"], row["permutation_test"]) == ("yes", "no"):
        row |= {"above_chance": "no", "note": "The permutation test does not reject chance."}
    return pd.DataFrame([row])
