"""ROC curves, calibration curves and misclassifications of the best configuration."""

from collections.abc import Sequence
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from brainvote.evaluation.bias_correction import (
    INTERVAL_QUANTILES,
    draw_bootstrap_weights,
    has_all_classes,
)
from brainvote.report.formatting import METRIC_DISPLAY_NAMES, render_template
from brainvote.report.plotting import (
    COLOR_PALETTE,
    FIGURE_WIDTH_INCHES,
    add_labeled_axes,
    embed_figure,
)
from brainvote.report.results import (
    ProtocolResults,
    ReportSection,
    ResultTables,
    extract_probabilities_and_labels,
    list_baselines,
    select_rows,
)
from brainvote.splits import OuterSplits
from brainvote.tasks.metrics import list_positive_classes
from brainvote.utils.typing import BoolArray, FloatArray

FALSE_POSITIVE_RATES = np.linspace(0, 1, 201)
# Where a curve is vertical at one of those rates, this shift selects its upper end.
_RATE_TOLERANCE = 1e-9
_BAND_RESAMPLE_COUNT = 300
_PANEL_SIZE_INCHES = 2.6
_MAX_BASELINE_COUNT = 5
_MAX_MISCLASSIFIED_ROW_COUNT = 10
_SUBJECTS_PER_BIN, _MAX_BIN_COUNT = 12, 10


def compute_roc_curves(
    probabilities: FloatArray, is_positive: BoolArray, weights: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Compute a weighted ROC curve of each repeat's pooled test folds, and average the repeats.

    Parameters
    ----------
    probabilities : shape (repeat_count, scan_count)
        The held-out probabilities of one class.
    is_positive : shape (scan_count,)
    weights : shape (curve_count, scan_count)
        Each row must give weight to both positive and negative scans.

    Returns
    -------
    sensitivities : shape (curve_count, len(FALSE_POSITIVE_RATES))
    areas : shape (curve_count,)
    """
    # Curves that are shifted apart along the x axis can be interpolated in one call.
    offsets = 2 * np.arange(len(weights))[:, None]
    queries = offsets + FALSE_POSITIVE_RATES + _RATE_TOLERANCE
    class_weights = np.stack([weights * ~is_positive, weights * is_positive])
    class_weights /= class_weights.sum(axis=-1, keepdims=True)
    sensitivities, areas = np.zeros(queries.shape), np.zeros(len(weights))
    for values in probabilities:
        order = np.argsort(-values)
        is_last_tie = np.append(np.diff(values[order]) != 0, True)
        rates = class_weights[..., order].cumsum(axis=-1)[..., is_last_tie]
        false_rates, true_rates = np.pad(rates, [(0, 0), (0, 0), (1, 0)])
        sensitivities += np.interp(queries, (offsets + false_rates).ravel(), true_rates.ravel())
        areas += np.trapezoid(true_rates, false_rates)
    return sensitivities / len(probabilities), areas / len(probabilities)


class RocCurves:
    """The ROC curves of one branch, weighted like the adjusted AUC if the branch has one."""

    def __init__(self, tables: ResultTables, classes: Sequence[str]) -> None:
        self._predictions, self._classes = tables.predictions, classes
        scans = tables.scans
        self._scan_index = pd.MultiIndex.from_frame(scans[["id", "visit"]])
        self._splits = OuterSplits.from_scans(
            scans["id"].to_numpy(str),
            scans["visit"].to_numpy(str),
            scans["label"].map(list(classes).index).to_numpy(int),
            scans["cluster"].to_numpy(),
        )
        self._weights = np.ones((1, len(scans)))
        if tables.has_adjusted_score:
            self._weights *= scans["overlap_weight"].to_numpy()

    def compute_curve(
        self, label: str, class_index: int, is_weighted: bool = True
    ) -> tuple[FloatArray, float]:
        """Return a configuration's sensitivity at `FALSE_POSITIVE_RATES`, and the curve's area."""
        weights = self._weights if is_weighted else np.ones_like(self._weights)
        sensitivities, areas = self._compute_curves(label, class_index, weights)
        return sensitivities[0], areas[0]

    def compute_band(self, label: str, class_index: int) -> FloatArray:
        """Return the curve's pointwise 95% limits, of shape (2, len(FALSE_POSITIVE_RATES))."""
        counts = draw_bootstrap_weights(
            self._splits, np.random.default_rng(0), _BAND_RESAMPLE_COUNT
        )
        weights = self._weights * counts[has_all_classes(counts, self._splits)]
        sensitivities, _ = self._compute_curves(label, class_index, weights)
        return np.quantile(sensitivities, INTERVAL_QUANTILES, axis=0)

    def _compute_curves(
        self, label: str, class_index: int, weights: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        rows = select_rows(self._predictions, configuration=label)
        scan_indices = self._scan_index.get_indexer(pd.MultiIndex.from_frame(rows[["id", "visit"]]))
        values, _ = extract_probabilities_and_labels(rows, self._classes)
        probabilities = np.empty((rows["repeat"].max(), len(self._scan_index)))
        probabilities[rows["repeat"] - 1, scan_indices] = values[:, class_index]
        return compute_roc_curves(probabilities, self._splits.labels == class_index, weights)


def compute_calibration_curve(
    probability: FloatArray, is_positive: BoolArray, bin_count: int
) -> FloatArray:
    """Compute a calibration curve over quantile bins.

    Parameters
    ----------
    probability, is_positive : shape (row_count,)
        Each row's predicted probability of one class, and whether that is its true class.
    bin_count
        The number of bins; empty ones are omitted.

    Returns
    -------
    FloatArray of shape (2, nonempty_bin_count)
        The mean predicted probability and the observed fraction of positives.
    """
    bin_indices = np.quantile(probability, np.arange(1, bin_count) / bin_count).searchsorted(
        probability
    )
    counts = np.bincount(bin_indices)
    sums = np.array([np.bincount(bin_indices, values) for values in (probability, is_positive)])
    return sums[:, counts > 0] / counts[counts > 0]


def plot_roc_and_calibration(section: ReportSection, protocol: str) -> Figure:
    """Plot the best configuration's ROC and calibration curves under `protocol`.

    With more than two classes, each class is plotted against the rest. With two, the unadjusted ROC
    curve and those of the best baselines are added.
    """
    results, classes = section.protocol_results[protocol], section.classes
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, 3.3))
    roc_axes = _add_unit_square_axes(figure, 0.6, "1 − specificity", "Sensitivity")
    calibration_axes = _add_unit_square_axes(
        figure, 3.9, "Calibrated probability", "Observed proportion"
    )
    curves, label = RocCurves(results.tables, classes), results.best_label
    probabilities, labels = extract_probabilities_and_labels(
        results.best_predictions, classes, "calibrated_probability"
    )
    bin_count = int(
        np.clip(results.best_predictions["id"].nunique() // _SUBJECTS_PER_BIN, 3, _MAX_BIN_COUNT)
    )
    for class_index, color in zip(
        list_positive_classes(len(classes)), ("black", *COLOR_PALETTE), strict=False
    ):
        name = classes[class_index] if len(classes) > 2 else label
        band = curves.compute_band(label, class_index)
        roc_axes.fill_between(FALSE_POSITIVE_RATES, *band, color=color, alpha=0.12, lw=0)
        _draw_roc_curve(roc_axes, curves.compute_curve(label, class_index), name, color=color, lw=2)
        points = compute_calibration_curve(
            probabilities[:, class_index], labels == class_index, bin_count
        )
        calibration_axes.plot(*points, "o-", color=color, markersize=4, clip_on=False)
    if len(classes) == 2:
        if results.tables.has_adjusted_score:
            curve = curves.compute_curve(label, 1, is_weighted=False)
            _draw_roc_curve(roc_axes, curve, f"{label}, unadjusted", color="black", lw=1.1, ls="--")
        _draw_baseline_roc_curves(roc_axes, curves, section, results)
    figure.legend(
        loc="center left",
        bbox_to_anchor=(6.6 / FIGURE_WIDTH_INCHES, 0.55),
        title=f"Curve ({METRIC_DISPLAY_NAMES[results.tables.auc_names[0]]})",
        alignment="left",
        fontsize=8 if len(classes) <= 6 else 6,
    )
    return figure


def _draw_baseline_roc_curves(
    axes: Axes, curves: RocCurves, section: ReportSection, results: ProtocolResults
) -> None:
    """Draw the ROC curves of the best-scoring baselines of a two-class contrast."""
    baselines = [
        baseline
        for baseline in list_baselines(section.configurations)
        if baseline.label != results.best_label
    ]
    metric_name = results.tables.auc_names[0]
    baselines.sort(key=lambda baseline: -results.get_mean_score(baseline.label, metric_name))
    for baseline, color in zip(baselines[:_MAX_BASELINE_COUNT], COLOR_PALETTE, strict=False):
        name = (
            baseline.label
            if baseline.rule == "method"
            else f"{baseline.label} {baseline.classifier_names[0]}"
        )
        _draw_roc_curve(axes, curves.compute_curve(baseline.label, 1), name, color=color, lw=1.1)


def _draw_roc_curve(axes: Axes, curve: tuple[FloatArray, float], name: str, **style: Any) -> None:
    """Draw the result of `RocCurves.compute_curve`, starting at the origin."""
    sensitivities, area = curve
    # Matplotlib omits labels that start with an underscore from the legend; the space prevents it.
    label = fill(f" {name} ({area:.2f})", 24, subsequent_indent=" ")
    axes.plot([0, *FALSE_POSITIVE_RATES], [0, *sensitivities], label=label, clip_on=False, **style)


def _add_unit_square_axes(figure: Figure, left: float, x_label: str, y_label: str) -> Axes:
    """Add axes from 0 to 1 with a dotted diagonal, `left` inches from the figure's left edge."""
    axes = add_labeled_axes(
        figure, (left, 0.55, _PANEL_SIZE_INCHES, _PANEL_SIZE_INCHES), x_label, y_label
    )
    axes.set(xlim=(0, 1), ylim=(0, 1), xticks=(0, 0.5, 1), yticks=(0, 0.5, 1))
    axes.plot([0, 1], [0, 1], color="0.6", linestyle=":")
    return axes


def render_misclassifications(section: ReportSection, figure_directory: Path) -> Markup:
    """Render the best configuration's curves, confusion matrix and misclassified subjects."""
    primary, subjects = section.primary, section.primary.misclassified_subjects
    figure = plot_roc_and_calibration(section, primary.protocol)
    name = primary.protocol if section.study == "ensemble" else section.study
    return render_template(
        "misclassifications.html",
        section=section,
        primary=primary,
        figure=embed_figure(figure, section.get_figure_stem(figure_directory, name, "roc")),
        subjects=subjects[:_MAX_MISCLASSIFIED_ROW_COUNT].to_dict("records"),
        always_wrong_count=int(np.sum(subjects["wrong"] == subjects["tests"])),
    )


def build_misclassified_table(sections: Sequence[ReportSection]) -> pd.DataFrame:
    """Build misclassified.tsv: the subjects misclassified by each best configuration."""
    parts = []
    for section in sections:
        keys = {
            "study": section.study,
            "contrast": section.contrast,
            "protocol": section.primary.protocol,
            "balancing": section.balancing,
            "configuration": section.primary.best_label,
        }
        subjects = section.primary.misclassified_subjects
        parts.append(subjects.assign(**keys)[[*keys, *subjects]])
    return pd.concat(parts)
