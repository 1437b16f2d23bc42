"""The selection study's section and figures, for one contrast and balancing."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from brainvote.evaluation.importance_tables import format_voxel_coordinates
from brainvote.experiment.definition import Configuration
from brainvote.experiment.presets import RF_AUC_COR_LABEL, format_fixed_k_label
from brainvote.report.formatting import (
    METRIC_HEADINGS,
    PRIMARY_METRIC,
    PROTOCOL_NAMES,
    render_template,
)
from brainvote.report.performance import render_misclassifications
from brainvote.report.plotting import (
    COLOR_PALETTE,
    FIGURE_WIDTH_INCHES,
    add_labeled_axes,
    add_top_legend,
    embed_figure,
)
from brainvote.report.results import ReportSection, ResultTables, select_rows
from brainvote.tasks.metrics import ADJUSTED_AUC_NAME
from brainvote.utils.typing import FloatArray

_THRESHOLD_METRIC_NAMES = ("accuracy", "recall", "balanced_accuracy")
_PROTOCOL_STYLES = {"nested": (COLOR_PALETTE[0], -0.13), "paper": (COLOR_PALETTE[1], 0.13)}


def plot_method_scores(section: ReportSection, methods: Sequence[Configuration]) -> Figure:
    """Plot the main metrics of each of `methods`, with intervals, under each protocol."""
    labels = [configuration.label for configuration in methods]
    height = 1.1 + 0.38 * len(labels)
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, height))
    metric_names = *section.primary.tables.auc_names, *_THRESHOLD_METRIC_NAMES
    spacing = 8.2 / len(metric_names)
    panels = [
        add_labeled_axes(
            figure,
            (1 + spacing * index, 0.5, spacing - 0.35, height - 0.85),
            METRIC_HEADINGS[metric],
        )
        for index, metric in enumerate(metric_names)
    ]
    for axes, metric in zip(panels, metric_names, strict=True):
        for protocol, results in section.protocol_results.items():
            if metric not in results.tables.metric_names:
                continue
            positions, means, ci_lows, ci_highs = _collect_interval_estimates(
                section, protocol, labels, metric
            )
            color = _PROTOCOL_STYLES[protocol][0]
            axes.hlines(positions, ci_lows, ci_highs, color=color, linewidth=1.2)
            axes.plot(means, positions, "o", color=color, ms=4, label=PROTOCOL_NAMES[protocol])
        axes.axvline(section.primary.majority_class_scores[metric], color="0.6", linestyle=":")
        axes.set(ylim=(len(labels) - 0.5, -0.5), yticks=[])
        axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
    panels[0].set_yticks(range(len(labels)), labels)
    add_top_legend(panels[metric_names.index(PRIMARY_METRIC.name)])
    return figure


def plot_selector_curves(section: ReportSection) -> Figure:
    """Plot RF-AUC-Cor's test score against K, and its out-of-bag AUC against the subset size."""
    prefix_length = len(format_fixed_k_label(0)) - 1
    k_by_label = {
        configuration.label: configuration.label[prefix_length:]
        for configuration in section.configurations
        if configuration.rule == "fixed-k"
    }
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, 3.5))
    _draw_score_by_k(
        add_labeled_axes(
            figure,
            (0.65, 0.5, 3, 2.65),
            "K",
            f"Test {PRIMARY_METRIC.display_name}, with 95% interval",
        ),
        section,
        k_by_label,
    )
    axes = add_labeled_axes(
        figure, (4.45, 0.5, 3.65, 2.65), "Features in the subset", "Out-of-bag AUC"
    )
    _draw_auc_by_subset_size(axes, section, k_by_label)
    return figure


def _draw_auc_by_subset_size(
    axes: Axes, section: ReportSection, k_by_label: dict[str, str]
) -> None:
    """Draw the out-of-bag AUC against the subset size, with one line for each K."""
    # A sequential colormap, because K is ordinal and the palette already encodes the protocols.
    colors = colormaps["viridis"](np.linspace(0, 0.9, len(k_by_label)))
    for (label, k), color in zip(k_by_label.items(), colors, strict=True):
        rows = select_rows(section.primary.tables.subsets, configuration=label)
        marker = "o" if len(rows) == 1 else ""
        axes.plot(rows["size"], rows["oob_auc"], marker=marker, lw=1.1, color=color, label=k)
    axes.locator_params("y", nbins=4, steps=[1, 2, 5, 10])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.grid(axis="y", color="0.92")
    axes.legend(title="K", loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8, labelspacing=0.3)


def _draw_score_by_k(axes: Axes, section: ReportSection, k_by_label: dict[str, str]) -> None:
    """Draw the test score and its interval against K, for each protocol and adjusted."""
    for protocol in section.protocol_results:
        positions, means, ci_lows, ci_highs = _collect_interval_estimates(
            section, protocol, list(k_by_label), PRIMARY_METRIC.name
        )
        color = _PROTOCOL_STYLES[protocol][0]
        axes.vlines(positions, ci_lows, ci_highs, color=color, linewidth=1.2)
        axes.plot(positions, means, "o-", color=color, ms=4, label=PROTOCOL_NAMES[protocol])
    if section.primary.tables.has_adjusted_score:
        means = [section.primary.get_mean_score(label, ADJUSTED_AUC_NAME) for label in k_by_label]
        axes.plot(means, "v-", color="black", ms=4, label="nested, adjusted")
    axes.set_xticks(range(len(k_by_label)), k_by_label.values())
    axes.set(xlim=(-0.5, len(k_by_label) - 0.5))
    axes.locator_params("y", nbins=4, steps=[1, 2, 5, 10])
    axes.grid(axis="y", color="0.92")
    add_top_legend(axes)


def _collect_interval_estimates(
    section: ReportSection, protocol: str, labels: Sequence[str], metric: str
) -> FloatArray:
    """Return shape (4, label_count): axis positions, means, lower limits and upper limits."""
    offset = _PROTOCOL_STYLES[protocol][1] if section.optimism else 0
    rows = [section.protocol_results[protocol].summary[label, metric] for label in labels]
    return np.array(
        [
            (index + offset, row["mean"], row["ci_low"], row["ci_high"])
            for index, row in enumerate(rows)
        ]
    ).T


def render_selection_section(section: ReportSection, figure_directory: Path) -> Markup:
    """Render a selection section, and save its figures in `figure_directory`."""
    methods = [
        configuration for configuration in section.configurations if configuration.rule == "method"
    ]
    figures = {"methods": plot_method_scores(section, methods)}
    selector = {}
    if methods[0].label == RF_AUC_COR_LABEL:
        figures["selector"] = plot_selector_curves(section)
        selector = _summarize_selector(section)
    data_uris = {
        name: embed_figure(figure, section.get_figure_stem(figure_directory, name))
        for name, figure in figures.items()
    }
    return render_template(
        "selection.html",
        section=section,
        methods=methods,
        figures=data_uris,
        selector=selector,
        misclassifications=render_misclassifications(section, figure_directory),
    )


def with_voxel_coordinates(tables: ResultTables, feature_paths: Mapping[str, str]) -> ResultTables:
    """Return `tables` with each selected voxel named by its coordinates in mm.

    `feature_paths` maps the name of each voxelwise group to its feature file.
    """
    selected = tables.selected.copy()
    for group, path in feature_paths.items():
        if len(rows := select_rows(selected, group=group)):
            with np.load(path) as archive:
                voxels = archive["voxels"][pd.Index(archive["names"]).get_indexer(rows["feature"])]
                selected.loc[rows.index, "feature"] = format_voxel_coordinates(
                    voxels, archive["affine"]
                )
    return replace(tables, selected=selected)


def compute_selection_frequencies(tables: ResultTables) -> pd.DataFrame:
    """Return the `frequency` of each feature in the folds' tuned subsets, in descending order."""
    rows = select_rows(tables.selected, configuration=RF_AUC_COR_LABEL)
    features = rows.groupby(["group", "feature"])["oob_auc"].agg(folds="size", oob_auc="mean")
    features["frequency"] = features["folds"] / (rows["position"] == 1).sum()
    return features.reset_index().sort_values(
        ["frequency", "oob_auc"], ascending=False, kind="stable"
    )


def _summarize_selector(section: ReportSection) -> dict[str, Any]:
    """Summarise the subsets and the values of K that RF-AUC-Cor selected."""
    tables = section.primary.tables
    choices = pd.DataFrame(
        map(json.loads, select_rows(tables.choices, model=RF_AUC_COR_LABEL)["parameters"])
    )
    paper_features = set()
    if section.optimism:
        paper_frequencies = compute_selection_frequencies(section.protocol_results["paper"].tables)
        paper_features = set(
            zip(paper_frequencies["group"], paper_frequencies["feature"], strict=True)
        )
    return {
        "features": compute_selection_frequencies(tables).to_dict("records"),
        "paper_features": paper_features,
        "subset_sizes": choices["features"].tolist(),
        "median_size": choices["features"].median(),
        "max_candidate_count": tables.subsets["size"].max(),
        "has_varying_candidate_count": tables.subsets["folds"].nunique() > 1,
        "k_counts": Counter(choices["k"]).most_common(),
    }
