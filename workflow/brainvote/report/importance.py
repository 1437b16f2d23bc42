"""The report's section on feature importance: the maps and rankings of results/importance."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from brainvote.evaluation.importance_tables import (
    get_importance_background_path,
    get_importance_map_path,
    get_importance_table_path,
)
from brainvote.imaging.core.volume import Volume
from brainvote.report.formatting import CHANCE_LEVEL, PRIMARY_METRIC, render_template
from brainvote.report.plotting import embed_figure, plot_brain_map
from brainvote.report.results import ReportSection, read_result_table, select_rows

_MAX_DISPLAYED_RANK = 10
_MIN_STABILITY = 0.75


@dataclass(frozen=True)
class GroupImportance:
    """The feature importance of one group in one section.

    Attributes
    ----------
    metadata
        The group's row of groups.tsv.
    fold_counts_by_model
        The number of folds that used each model, most frequent first.
    score
        Its classifier's summary row, for the metric that selected the best configuration.
    top_rows
        The top-ranked regions of a voxel group, or else features, each with a `name`.
    """

    section: ReportSection
    metadata: dict[str, Any]
    fold_counts_by_model: dict[str, int]
    score: dict[str, float]
    top_rows: list[dict[str, Any]]

    @property
    def may_be_noise(self) -> bool:
        """Whether the section's answer is no, or the classifier's own interval includes chance."""
        is_refuted = self.section.primary.tables.conclusion["above_chance"] == "no"
        return is_refuted or self.score["ci_low"] <= CHANCE_LEVEL

    @property
    def stable_names(self) -> list[str]:
        """The names of the `top_rows` that rank near the top in most folds."""
        return [row["name"] for row in self.top_rows if row["stability"] >= _MIN_STABILITY]


def read_group_importances(
    importance_directory: Path, sections: Sequence[ReportSection]
) -> Iterator[list[GroupImportance]]:
    """Yield the groups of each section that has any: by score, with possible noise last."""
    groups, features, regions = (
        read_result_table(get_importance_table_path(importance_directory, name))
        for name in ("groups", "features", "regions")
    )
    features = features[features["rank"] <= _MAX_DISPLAYED_RANK].rename(columns={"feature": "name"})
    regions = regions[regions["rank"] <= _MAX_DISPLAYED_RANK].rename(columns={"region": "name"})
    for section in sections:
        keys = {key: getattr(section, key) for key in ("study", "contrast", "balancing")}
        importances = []
        for metadata in select_rows(groups, **keys).to_dict("records"):
            rows = select_rows(
                regions if metadata["atlas"] else features, **keys, group=metadata["group"]
            )
            importances.append(_build_group_importance(section, metadata, rows.to_dict("records")))
        importances.sort(
            key=lambda item: (
                item.may_be_noise,
                -PRIMARY_METRIC.direction * item.score["mean"],
                -abs(item.top_rows[0]["importance"]),
            )
        )
        if importances:
            yield importances


def render_importance(
    importances: Sequence[GroupImportance], importance_directory: Path, figure_directory: Path
) -> Markup:
    """Render the importances of one section, and save their maps in `figure_directory`."""
    figures = [
        _embed_importance_map(item, importance_directory, figure_directory) for item in importances
    ]
    return render_template(
        "importance.html", section=importances[0].section, importances=importances, figures=figures
    )


def _build_group_importance(
    section: ReportSection, metadata: dict[str, Any], top_rows: list[dict[str, Any]]
) -> GroupImportance:
    """Combine a group's rankings with the score of the classifier that they explain."""
    primary = section.primary
    label = primary.best_label
    if section.study == "ensemble":
        label = next(
            configuration.label
            for configuration in section.configurations
            if configuration.members == (metadata["group"],)
        )
    fold_counts = dict(sorted(json.loads(metadata["models"]).items(), key=lambda item: -item[1]))
    score = primary.summary[label, primary.tables.selection_metric_name]
    return GroupImportance(section, metadata, fold_counts, score, top_rows)


def _embed_importance_map(
    group_importance: GroupImportance, importance_directory: Path, figure_directory: Path
) -> str:
    """Save a group's importance map and return its data URI; empty if there is no map."""
    section, metadata = group_importance.section, group_importance.metadata
    path = get_importance_map_path(
        importance_directory, section.study, section.contrast, metadata["group"], "importance"
    )
    if not path.exists():
        return ""
    importance = Volume.read(path)
    background = Volume.read(
        get_importance_background_path(importance_directory, metadata["group"])
    )
    # Count distinct values, because all voxels of a region have the same one.
    magnitudes = np.unique(np.abs(importance.values[importance.values != 0]))
    if not len(magnitudes):
        return ""
    threshold = magnitudes[-metadata["top"] - 1] if len(magnitudes) > metadata["top"] else 0
    outlines = np.zeros(background.values.shape, np.int8)
    figure = plot_brain_map(
        background.values,
        importance.values,
        outlines,
        background.grid,
        threshold,
        magnitudes[-1],
        "Importance, in log odds",
    )
    return embed_figure(
        figure,
        section.get_figure_stem(figure_directory, section.study, "importance", metadata["group"]),
    )
