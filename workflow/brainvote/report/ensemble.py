"""The ensemble study's section and figures, for one contrast and balancing."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from markupsafe import Markup
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from brainvote.experiment.definition import Configuration
from brainvote.report.formatting import (
    CHANCE_LEVEL,
    METRIC_HEADINGS,
    PRIMARY_METRIC,
    PROTOCOL_NAMES,
    render_template,
)
from brainvote.report.performance import plot_roc_and_calibration, render_misclassifications
from brainvote.report.plotting import (
    COLOR_PALETTE,
    FIGURE_WIDTH_INCHES,
    add_labeled_axes,
    add_top_legend,
    create_canvas,
    draw_colorbar,
    draw_image,
    embed_figure,
)
from brainvote.report.results import ReportSection, ResultTables, select_rows
from brainvote.tasks.base import SIGNIFICANCE_LEVEL

# More labels than this do not fit along an axis.
MAX_AXIS_LABEL_COUNT = 20
# These precede the AUC in the figures of Lella et al. (2021).
_THRESHOLD_METRIC_NAMES = ("accuracy", "precision", "recall")


def plot_configuration_scores(
    tables: ResultTables, configurations: Sequence[Configuration]
) -> Figure:
    """Plot the mean scores against the configuration, as in Lella et al. (2021).

    `tables` holds the results of one protocol, in the order of `configurations`.
    """
    figure, axes = _create_configuration_axes(configurations, "Mean over test folds")
    metric_names = *_THRESHOLD_METRIC_NAMES, *reversed(tables.auc_names)
    colors = *COLOR_PALETTE[:4], "black"
    for metric, color, marker in zip(metric_names, colors, "os^Dv", strict=False):
        means = select_rows(tables.summary, metric=metric)["mean"].to_numpy()
        axes.plot(means, color=color, marker=marker, markersize=4, label=METRIC_HEADINGS[metric])
    add_top_legend(axes)
    return figure


def plot_protocol_comparison(
    tables: ResultTables, configurations: Sequence[Configuration]
) -> Figure:
    """Plot each configuration's unadjusted AUC under both protocols, which `tables` holds."""
    figure, axes = _create_configuration_axes(
        configurations, f"{METRIC_HEADINGS[PRIMARY_METRIC.name]}, with 95% interval"
    )
    for protocol, color, offset in (
        ("nested", COLOR_PALETTE[0], -0.13),
        ("paper", COLOR_PALETTE[1], 0.13),
    ):
        rows = select_rows(tables.summary, protocol=protocol, metric=PRIMARY_METRIC.name)
        positions = np.arange(len(rows)) + offset
        axes.vlines(positions, rows["ci_low"], rows["ci_high"], color=color, linewidth=1.2)
        label = PROTOCOL_NAMES[protocol]
        axes.plot(positions, rows["mean"], "o", color=color, markersize=4, label=label)
    axes.axhline(CHANCE_LEVEL, color="0.6", linestyle=":")
    add_top_legend(axes)
    return figure


def plot_p_value_heatmaps(
    tables: ResultTables, configurations: Sequence[Configuration], test_name: str
) -> Figure:
    """Plot the corrected p-values of "row beats column" for four metrics.

    Parameters
    ----------
    tables
        The results of one protocol.
    configurations
        Of these, the `MAX_AXIS_LABEL_COUNT` with the best scores are shown.
    test_name
        A value of the comparisons table's column `test`.
    """
    summary = select_rows(tables.summary, metric=tables.selection_metric_name)
    scores = summary.set_index("configuration")["mean"]
    best_labels = (PRIMARY_METRIC.direction * scores).nlargest(MAX_AXIS_LABEL_COUNT).index
    labels = [
        configuration.label
        for configuration in configurations
        if configuration.label in best_labels
    ]
    panel_size = min(3.55, 0.4 * len(labels))
    cell_size, panel_spacing = panel_size / len(labels), panel_size + 0.3
    figure, canvas = create_canvas(FIGURE_WIDTH_INCHES, 2 * panel_spacing + 0.45)
    margin = (FIGURE_WIDTH_INCHES - 0.4) / 2 - panel_spacing + 0.15
    colormap = colormaps["RdBu"].with_extremes(bad="white")
    for index, metric in enumerate([*_THRESHOLD_METRIC_NAMES, tables.selection_metric_name]):
        left, bottom = margin + panel_spacing * (index % 2), 0.45 + panel_spacing * (index < 2)
        rows = select_rows(tables.comparisons, metric=metric, test=test_name)
        q_values = (
            rows.pivot(index="better", columns="worse", values="q").loc[labels, labels].to_numpy()
        )
        draw_image(canvas, colormap(q_values)[..., :3], (left, bottom, panel_size, panel_size))
        cell_x = left + cell_size * (np.arange(len(labels)) + 0.5)
        cell_y = bottom + panel_size - cell_size * (np.arange(len(labels)) + 0.5)
        better, worse = np.nonzero(q_values < SIGNIFICANCE_LEVEL)
        canvas.plot(cell_x[worse], cell_y[better], "o", color="white", markersize=2.5)
        canvas.text(
            left + panel_size / 2,
            bottom + panel_size + 0.06,
            METRIC_HEADINGS[metric],
            ha="center",
            size=10,
        )
        for x, y, label in zip(cell_x, cell_y, labels, strict=True):
            if index % 2 == 0:
                canvas.text(left - 0.05, y, label, size=7, ha="right", va="center")
            if index >= 2:
                canvas.text(x, bottom - 0.05, label, size=7, ha="center", va="top", rotation=90)
    colorbar_bounds = margin + 2 * panel_spacing - 0.1, 0.45 + panel_size / 2, 0.15, panel_spacing
    draw_colorbar(
        canvas,
        colormap(np.linspace(0, 1, 64))[:, :3],
        colorbar_bounds,
        (0, 0.5, 1),
        "Corrected p-value",
    )
    return figure


def _create_configuration_axes(
    configurations: Sequence[Configuration], y_label: str
) -> tuple[Figure, Axes]:
    """Create a figure whose x axis lists `configurations`."""
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, 3.6))
    is_crowded = len(configurations) > MAX_AXIS_LABEL_COUNT
    axes = add_labeled_axes(
        figure,
        (0.65, 0.6, FIGURE_WIDTH_INCHES - 0.8, 2.65),
        "Configuration",
        y_label,
        x_label_offset=0.4,
    )
    axes.set(xlim=(-0.6, len(configurations) - 0.4), xticks=[])
    # Text artists render several times faster than as many tick labels.
    style = {"size": 6, "rotation": 90} if is_crowded else {}
    for index, configuration in enumerate(configurations):
        transform = axes.get_xaxis_transform()
        axes.text(
            index, -0.025, configuration.label, style, transform=transform, ha="center", va="top"
        )
    axes.locator_params("y", nbins=5)
    axes.grid(axis="y", color="0.92")
    return figure, axes


def render_ensemble_section(section: ReportSection, figure_directory: Path) -> Markup:
    """Render an ensemble section, and save its figures in `figure_directory`."""
    figures_by_protocol = {
        protocol: _embed_protocol_figures(section, protocol, figure_directory)
        for protocol in section.protocol_results
    }
    protocol_figure = ""
    if section.optimism:
        figure = plot_protocol_comparison(section.tables, section.configurations)
        protocol_figure = embed_figure(
            figure, section.get_figure_stem(figure_directory, "protocols")
        )
    return render_template(
        "ensemble.html",
        section=section,
        figures_by_protocol=figures_by_protocol,
        protocol_figure=protocol_figure,
        misclassifications=render_misclassifications(section, figure_directory),
        family_frequencies={
            protocol: _compute_family_frequencies(results.tables)
            for protocol, results in section.protocol_results.items()
        },
        max_label_count=MAX_AXIS_LABEL_COUNT,
    )


def _embed_protocol_figures(
    section: ReportSection, protocol: str, figure_directory: Path
) -> dict[str, str]:
    """Save the figures of one protocol, and return their data URIs by name."""
    tables, configurations = section.protocol_results[protocol].tables, section.configurations
    figures = {"scores": plot_configuration_scores(tables, configurations)}
    if protocol != section.primary.protocol:
        figures["roc"] = plot_roc_and_calibration(section, protocol)
    for test_name in tables.comparisons["test"].unique():
        figures[test_name] = plot_p_value_heatmaps(tables, configurations, test_name)
    return {
        name: embed_figure(figure, section.get_figure_stem(figure_directory, protocol, name))
        for name, figure in figures.items()
    }


def _compute_family_frequencies(tables: ResultTables) -> dict[str, dict[str, float]]:
    """Return, for each group, the fraction of folds that selected each model family."""
    frequencies: dict[str, dict[str, float]] = {}
    chosen = tables.choices.groupby(["group", "model"], sort=False)["chosen"].mean()
    for (group, model), frequency in chosen.items():
        frequencies.setdefault(group, {})[model] = frequency
    return frequencies
