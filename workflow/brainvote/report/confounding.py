"""The report's sections on confounding: covariate balance, adjustments and held-out sites."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup

from brainvote.report.formatting import render_template
from brainvote.report.results import (
    ReportSection,
    ResultTables,
    compute_scores,
    extract_probabilities_and_labels,
    select_rows,
)


class ConfoundingSummary:
    """How a contrast's classes differ in their covariates, and which of those were adjusted for.

    Attributes
    ----------
    covariates
        The columns that the AUC is adjusted for; none if only the `paper` protocol ran.
    removed_columns
        The columns whose effect was removed from the features: the confounds and the site.
    """

    def __init__(
        self, tables: ResultTables, contrast: Mapping[str, Any], overview: Mapping[str, Any]
    ) -> None:
        self.contrast = contrast
        self.site_column = overview["site"]
        self.regressed_columns = overview["confounds"]
        self.is_harmonized = bool(contrast["sites"])
        self.removed_columns = [*self.regressed_columns, *[self.site_column] * self.is_harmonized]
        is_nested = "nested" in overview["evaluation"]["protocols"]
        self.covariates = overview["covariates"] if is_nested else []
        self.demographics = select_rows(tables.demographics, contrast=contrast["name"])

    @property
    def unadjusted_columns(self) -> list[str]:
        """The described columns that the AUC is not adjusted for."""
        names = dict.fromkeys(self.demographics["variable"])
        return [name for name in names if name not in self.covariates]

    @property
    def largest_imbalance(self) -> dict[str, Any]:
        """The demographics row with the largest absolute `smd`; empty if there is none."""
        rows = self.demographics.dropna(subset="smd").to_dict("records")
        return max(rows, key=lambda row: abs(row["smd"]), default={})


def render_confounding(confounding: ConfoundingSummary, overview: Mapping[str, Any]) -> Markup:
    """Render the demographics table and the adjustments of one contrast."""
    variables: dict[str, dict[str, list[Any]]] = {}
    for row in confounding.demographics.to_dict("records"):
        variables.setdefault(row["variable"], {}).setdefault(row["level"], []).append(row)
    return render_template(
        "confounding.html",
        confounding=confounding,
        variables=variables,
        class_sizes=overview["classes"],
    )


def render_site_scores(sections: Sequence[ReportSection], contrast: Mapping[str, Any]) -> Markup:
    """Render the leave-site-out scores of `sections`, which belong to `contrast`."""
    site_folds = contrast["site_folds"]
    site_tables = [
        (section, _compute_site_scores(section, site_folds)) for section in sections if site_folds
    ]
    return render_template("site_scores.html", site_tables=site_tables)


def _compute_site_scores(
    section: ReportSection, site_folds: Sequence[Sequence[str]]
) -> list[dict[str, Any]]:
    """Score the best configuration on each fold of held-out sites."""
    rows = []
    predictions = select_rows(
        section.leave_site_out_tables.predictions, configuration=section.primary.best_label
    )
    for fold, fold_predictions in predictions.groupby("fold"):
        probabilities, labels = extract_probabilities_and_labels(fold_predictions, section.classes)
        scores = compute_scores(probabilities, labels)
        rows.append({"sites": site_folds[fold - 1], "scan_counts": np.bincount(labels), **scores})
    return rows
