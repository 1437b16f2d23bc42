"""The step that ranks and maps each group's features, from its classifier's stored predictions."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from brainvote.experiment.definition import Choice
from brainvote.pipeline import paths
from brainvote.pipeline.step import FileParameter, Settings, Wildcards, step
from brainvote.pipeline.steps.experiment import get_pipeline_path, get_splits_path

if TYPE_CHECKING:
    import pandas as pd

    from brainvote.evaluation.importance_tables import FeatureLocations
    from brainvote.features.group import FeatureGroup
    from brainvote.pipeline.plan import Plan

_MEAN_IMAGE_PATHS = {"tbss": Path(paths.MEAN_FA), "vbm": Path(paths.MEAN_GM)}


@dataclass(frozen=True)
class ExplainedBranch:
    """A branch in which a group is explained.

    Attributes
    ----------
    keys
        The leading cells of its rows.
    choices
        The classifiers that use the group, by the label of their own configuration.
    winners
        The table that names the one to explain, if there are several.
    """

    keys: dict[str, str]
    class_names: list[str]
    splits: Path
    inner_splits: Path
    predictions: list[Path]
    choices: dict[str, Choice]
    winners: Path | None


@dataclass(frozen=True)
class ExplainedGroup:
    """A feature group, the source and name of its regions, and its stage's mean image."""

    name: str
    features: Path
    mean_image: Path | None
    regions: dict[str, Any]
    atlas_name: str
    branches: list[ExplainedBranch]


def list_importance_inputs(plan: Plan, wildcards: Wildcards) -> list[str]:
    """List the files that the settings of `compute_importance` refer to."""
    files: list[Path | None] = []
    for group in _list_explained_groups(plan):
        files += [group.features, group.mean_image, group.regions.get("placed")]
        for branch in group.branches:
            files += [branch.splits, branch.inner_splits, *branch.predictions, branch.winners]
    return list(dict.fromkeys(map(str, filter(None, files))))


def _get_importance_settings(plan: Plan, wildcards: Wildcards) -> Settings:
    section, atlas = plan.config["importance"], plan.study.importance_atlas
    source = {key: section[key] for key in ("atlas", "labels") if key in section}
    return {
        "groups": _list_explained_groups(plan),
        "atlas": FileParameter(source, atlas.atlas_digest, atlas.files) if atlas else {},
    }


def _list_explained_groups(plan: Plan) -> list[ExplainedGroup]:
    from brainvote.config.loading import list_used_groups

    groups, is_enabled = [], plan.config["importance"]["enabled"]
    for name in sorted(list_used_groups(plan.config)) if is_enabled else []:
        imaging_group = plan.study.imaging_groups.get(name)
        stage = imaging_group.stage if imaging_group else ""
        branches = [
            _describe_branch(plan, name, keys)
            for keys in plan.iter_primary_branches()
            if name in plan.studies[keys["study"]]["groups"]
        ]
        features, mean_image = Path(paths.FEATURES.format(group=name)), _MEAN_IMAGE_PATHS.get(stage)
        regions, atlas_name = _find_importance_regions(plan, name, stage)
        groups.append(ExplainedGroup(name, features, mean_image, regions, atlas_name, branches))
    return groups


def _find_importance_regions(plan: Plan, name: str, stage: str) -> tuple[dict[str, Any], str]:
    """Return the regions that are a group's features or that pool its voxels, and their name."""
    section, region_groups = plan.config["importance"], plan.list_imaging_groups("regions", stage)
    if not plan.study.is_voxelwise(name):
        return {"placed": paths.ATLAS.format(group=name)} if name in region_groups else {}, ""
    if "atlas" in section:
        return {"guide": plan.list_atlas_targets(stage, section)}, section["atlas"]
    for region_group in region_groups:
        if "atlas" in (source := plan.study.imaging_groups[region_group].source):
            return {"placed": paths.ATLAS.format(group=region_group)}, source["atlas"]
    return {}, "20 mm cubes"


def _describe_branch(plan: Plan, group_name: str, keys: dict[str, str]) -> ExplainedBranch:
    """Describe the group's own classifiers or, if it has none, those of the pooled groups."""
    experiment, wildcards = plan.experiments[keys["study"]], SimpleNamespace(**keys)
    pipelines = [
        pipeline for pipeline in experiment.pipelines if pipeline.group_label == group_name
    ]
    pipelines = pipelines or list(experiment.pipelines)
    pipeline_keys = {pipeline.key for pipeline in pipelines}
    choices = {
        configuration.label: choice
        for configuration in experiment.configurations
        for choice in experiment.choices
        if configuration.classifier_names == (choice.name,) and choice.keys[0] in pipeline_keys
    }
    contrast = plan.contrasts[keys["contrast"]]
    return ExplainedBranch(
        keys | {"contrast": contrast.name},
        contrast.classes,
        Path(get_splits_path(plan, wildcards)),
        Path(paths.INNER_SPLITS.format(**keys)),
        [Path(get_pipeline_path(paths.PREDICTIONS, wildcards, pipeline)) for pipeline in pipelines],
        choices,
        Path(paths.BRANCH_TABLE.format(**keys, table="winners")) if len(choices) > 1 else None,
    )


@step(_get_importance_settings)
def compute_importance(
    directory: Path, groups: list[ExplainedGroup], atlas: dict[str, str]
) -> None:
    """Write the importance tables and maps of all groups. `atlas` is the user's, if any."""
    import numpy as np

    from brainvote.evaluation.importance_tables import (
        IMPORTANCE_KEY_COLUMNS,
        IMPORTANCE_TABLE_COLUMNS,
        get_importance_background_path,
        get_importance_table_path,
    )
    from brainvote.features.group import FeatureGroup
    from brainvote.imaging.core.volume import Volume, save_volume
    from brainvote.utils.io import write_tsv

    rows: dict[str, list[Any]] = {name: [] for name in IMPORTANCE_TABLE_COLUMNS}
    for group in groups:
        features = FeatureGroup.load(group.features)
        locations = _locate_features(features, group.regions | atlas)
        if locations:
            background = (
                Volume.read(group.mean_image)
                if group.mean_image
                else locations.to_volume(np.nan_to_num(features.values).mean(axis=0))
            )
            save_volume(get_importance_background_path(directory, group.name), background)
        for branch in group.branches:
            key_cells = [*(branch.keys[key] for key in IMPORTANCE_KEY_COLUMNS), group.name]
            for name, table in _compute_branch_importance(
                group, branch, features, locations, directory
            ).items():
                cells = table[IMPORTANCE_TABLE_COLUMNS[name][1:]].itertuples(index=False)
                rows[name] += [[*key_cells, *map(_format_cell, row)] for row in cells]
    for name, columns in IMPORTANCE_TABLE_COLUMNS.items():
        write_tsv(
            get_importance_table_path(directory, name),
            [*IMPORTANCE_KEY_COLUMNS, *columns],
            rows[name],
        )


def _compute_branch_importance(
    group: ExplainedGroup,
    branch: ExplainedBranch,
    features: FeatureGroup,
    locations: FeatureLocations | None,
    directory: Path,
) -> dict[str, pd.DataFrame]:
    """Save the maps of one group in one branch, and return its tables."""
    import pandas as pd

    from brainvote.evaluation import importance_tables
    from brainvote.evaluation.importance import FirmImportance, compute_top_frequencies
    from brainvote.experiment.combiners import find_best_alternatives, resolve_choice
    from brainvote.imaging.core.volume import save_volume
    from brainvote.model_selection.search import load_predictions
    from brainvote.splits import InnerSplits, OuterSplits

    outer, inner = OuterSplits.load(branch.splits), InnerSplits.load(branch.inner_splits)
    label = (
        pd.read_csv(branch.winners, sep="\t")["configuration"][0]
        if branch.winners
        else next(iter(branch.choices))
    )
    choice, predictions = branch.choices[label], load_predictions(branch.predictions)
    best_indices = find_best_alternatives(choice, predictions)[inner.tuning_index_by_split]
    fold_counts = Counter(choice.keys[index].rpartition("/")[2] for index in best_indices)
    firm = FirmImportance.compute(
        features.select_rows(outer.subject_ids, outer.visits),
        resolve_choice(choice, predictions, outer, inner).inner_predictions,
        outer,
        inner.matching_weights,
    )
    stability, class_names = compute_top_frequencies(firm.magnitudes), branch.class_names
    tables = {
        "features": importance_tables.build_feature_importance_table(
            firm, stability, features, class_names
        )
    }
    if locations:
        maps = {"importance": firm.signed_importance, "stability": stability}
        for kind in maps if len(firm.magnitudes) > 1 else ["importance"]:
            path = importance_tables.get_importance_map_path(
                directory, branch.keys["study"], branch.keys["contrast"], group.name, kind
            )
            save_volume(path, locations.to_volume(maps[kind]))
        if locations.feature_indices_by_region:
            tables["regions"] = importance_tables.build_region_importance_table(
                firm, locations, class_names
            )
    atlas_name = group.atlas_name if "regions" in tables else ""
    tables["groups"] = importance_tables.build_group_importance_table(firm, fold_counts, atlas_name)
    return tables


def _locate_features(features: FeatureGroup, source: dict[str, Any]) -> FeatureLocations | None:
    """Return the voxels of each feature, or `None` if the features have no location."""
    from brainvote.evaluation.importance_tables import FeatureLocations
    from brainvote.features.atlas import Atlas

    if len(features.voxels):
        return FeatureLocations.from_voxels(features, source)
    if "placed" in source:
        return FeatureLocations.from_regions(features, Atlas.load(Path(source["placed"])))
    return None


def _format_cell(cell: Any) -> Any:
    """Round a number to five significant digits."""
    return f"{cell:.5g}" if isinstance(cell, float) and cell == cell else cell
