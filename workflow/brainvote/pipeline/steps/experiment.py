"""Steps of rules/experiment.smk: the splits, feature selection and model fitting."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from brainvote.experiment.definition import Experiment, Pipeline
from brainvote.pipeline import paths
from brainvote.pipeline.step import COHORT_IMAGE_RESOURCES, Resources, Settings, Wildcards, step
from brainvote.pipeline.steps.features import get_map_settings
from brainvote.selection.registry import SELECTORS
from brainvote.tasks.registry import TASKS

if TYPE_CHECKING:
    from brainvote.pipeline.plan import Plan
    from brainvote.splits import OuterSplits

LEARNING_RESOURCES = Resources(input_copy_count=8, minutes=10, fitting_minutes=20)


@dataclass(frozen=True)
class CovariateValues:
    """Each scan's number, or its level index if `is_categorical`; NaN where it is missing."""

    name: str
    values: list[float]
    is_categorical: bool


def get_cohort_name(wildcards: Wildcards) -> str:
    """Return the `{cohort}` whose outer splits a branch uses."""
    if wildcards.protocol == "leave-site-out":
        return "sites"
    is_undersampled = (wildcards.protocol, wildcards.balancing) == ("paper", "iht")
    return "undersampled" if is_undersampled else "everyone"


def get_splits_path(plan: Plan, wildcards: Wildcards) -> str:
    """Return the outer splits of a branch."""
    return paths.OUTER_SPLITS.format(
        study=wildcards.study, contrast=wildcards.contrast, cohort=get_cohort_name(wildcards)
    )


def get_pipeline_path(pattern: str, wildcards: Wildcards, pipeline: Pipeline) -> str:
    """Fill `pattern` for `pipeline` in the branch of `wildcards`."""
    keys = {key: getattr(wildcards, key) for key in paths.BRANCH_KEYS}
    # Selectors with their own job ignore class weights, so `weights` reuses the result of `none`.
    if pattern == paths.SUBSETS and wildcards.balancing == "weights":
        keys["balancing"] = "none"
    return pattern.format(**keys, group=pipeline.group_label, model=pipeline.method)


def has_selection_job(pipeline: Pipeline) -> bool:
    """Return whether the rule `select_features` runs the selector of `pipeline`."""
    return pipeline.selector_name is not None and SELECTORS[pipeline.selector_name].has_separate_job


def list_study_features(plan: Plan, wildcards: Wildcards) -> list[str]:
    """List the feature files of the study's groups."""
    return [paths.FEATURES.format(group=group) for group in plan.studies[wildcards.study]["groups"]]


def list_mask_paths(plan: Plan, wildcards: Wildcards) -> list[str]:
    """List the t-tests' masks on a branch's splits, or on the full cohort without a branch."""
    if not plan.experiments[wildcards.study].is_screened:
        return []
    cohort = get_cohort_name(wildcards) if hasattr(wildcards, "protocol") else "everyone"
    keys = {"study": wildcards.study, "contrast": wildcards.contrast, "cohort": cohort}
    groups = plan.t_test_region_groups + plan.t_test_voxel_groups
    return [paths.FEATURE_MASK.format(**keys, group=group) for group in groups]


def list_confound_volumes(plan: Plan, wildcards: Wildcards) -> list[str]:
    """List the table of tissue volumes if intracranial volume is a confound."""
    return [paths.TISSUE_VOLUMES] if plan.study.covariates.uses_vbm_tiv else []


def list_covariate_volumes(plan: Plan, wildcards: Wildcards) -> list[str]:
    """List the table of tissue volumes if the evaluation adjusts for intracranial volume."""
    return [paths.TISSUE_VOLUMES] if plan.study.covariates.evaluates_vbm_tiv else []


def list_study_near_duplicates(plan: Plan, wildcards: Wildcards) -> list[str]:
    """List the near-duplicate scans of the imaging stages that the study uses."""
    return plan.list_near_duplicate_paths(plan.studies[wildcards.study]["groups"])


def list_pipeline_features(plan: Plan, wildcards: Wildcards) -> list[str]:
    """List the Gram matrices of a pipeline's groups if they suffice, or else their features."""
    pipeline = _get_pipeline(plan, wildcards)
    pattern = paths.GRAM_MATRICES if pipeline.can_use_stored_gram_matrices else paths.FEATURES
    keys = {**wildcards, "cohort": get_cohort_name(wildcards)}
    return [pattern.format_map(keys | {"group": group}) for group in pipeline.group_names]


def list_pipeline_subsets(plan: Plan, wildcards: Wildcards) -> list[str]:
    """List the stored result of a pipeline's selector, if that has its own job."""
    pipeline = _get_pipeline(plan, wildcards)
    path = get_pipeline_path(paths.SUBSETS, wildcards, pipeline)
    return [path] if has_selection_job(pipeline) else []


def list_task_modules(plan: Plan, wildcards: Wildcards) -> list[str]:
    """List the module of the task, which `OuterSplits` imports by name."""
    return [TASKS[plan.task_name].class_path.partition(":")[0]]


def list_experiment_modules(plan: Plan, wildcards: Wildcards) -> list[str]:
    """List the modules that running the study's whole experiment imports by name."""
    return list_task_modules(plan, wildcards) + plan.experiments[wildcards.study].list_modules()


def get_inner_settings(plan: Plan, wildcards: Wildcards) -> Settings:
    """Return the number of inner folds and the seed."""
    evaluation = plan.config["evaluation"]
    return {"inner_fold_count": evaluation["inner_folds"], "seed": evaluation["seed"]}


def _get_pipeline(plan: Plan, wildcards: Wildcards) -> Pipeline:
    return plan.experiments[wildcards.study].get_pipeline(wildcards.group, wildcards.model)


def _get_split_settings(plan: Plan, wildcards: Wildcards) -> Settings:
    import numpy as np

    from brainvote.dataset.stratification import NO_SITE

    contrast, evaluation = plan.contrasts[wildcards.contrast], plan.config["evaluation"]
    scans, covariates = contrast.scans, plan.study.covariates
    by_site = wildcards.cohort == "sites"
    # The mean of a held-out site is unknown, so leave-site-out removes no site means.
    site = None if by_site else covariates.site
    sites = site.get_level_indices(site.get_cells(scans)) if site else [NO_SITE] * len(scans)
    terms = [confound.encode(confound.get_cells(scans)) for confound in covariates.confounds]
    searches_images = bool(list_study_near_duplicates(plan, wildcards))
    return {
        "task_name": plan.task_name,
        "cluster_ids": plan.study.list_cluster_ids(contrast),
        # Needed only to check the clusters that the input check could not know.
        "inner_fold_count": evaluation["inner_folds"] if searches_images else None,
        "subject_ids": [scan.id for scan in scans],
        "visits": [scan.visit for scan in scans],
        "target_cells": [scan.label for scan in scans],
        "class_names": contrast.classes,
        "confounds": np.hstack([np.empty((len(scans), 0)), *terms]).tolist(),
        "site_indices": list(map(int, sites)),
        "folds": plan.study.site_folds[contrast.name] if by_site else evaluation["folds"],
        "repeat_count": 1 if by_site else plan.studies[wildcards.study]["repeats"],
        "seed": evaluation["seed"],
    }


@step(_get_split_settings, code_roots=list_task_modules)
def make_outer_splits(
    volumes: Path | None,
    near_duplicates: list[Path],
    splits: Path,
    task_name: str,
    cluster_ids: list[str],
    inner_fold_count: int | None,
    subject_ids: list[str],
    visits: list[str],
    target_cells: list[str],
    class_names: list[str],
    confounds: list[list[float]],
    site_indices: list[int],
    folds: int | list[int],
    repeat_count: int,
    seed: int,
) -> None:
    """Draw a contrast's outer folds, or take each scan's fold from the list `folds`.

    Scans with equal `cluster_ids`, and the subjects in the files `near_duplicates`, stay together.
    """
    import numpy as np

    from brainvote.dataset.clusters import assign_cluster_ids
    from brainvote.dataset.stratification import compute_majority_labels
    from brainvote.splits import OuterSplits

    labels = TASKS[task_name].load_class().read_targets(target_cells, class_names)
    image_links = [
        ids for path in near_duplicates for ids in json.loads(path.read_bytes())["subject_ids"]
    ]
    links = [*zip(subject_ids, cluster_ids, strict=True), *image_links]
    clusters = np.array(assign_cluster_ids(subject_ids, links))
    scans = OuterSplits.from_scans(np.array(subject_ids), np.array(visits), labels, clusters)
    terms = [np.array(confounds)]
    if volumes:
        from brainvote.imaging.vbm.quality_control import read_intracranial_volumes

        terms.append(read_intracranial_volumes(volumes, scans.subject_ids, scans.visits))
    scans = replace(
        scans,
        confounds=np.hstack(terms),
        site_indices=np.array(site_indices),
        task_name=np.array(task_name),
    )
    if isinstance(folds, list):
        site_folds = compute_majority_labels(scans.subject_indices, np.array(folds))
        scans = replace(scans, test_fold_indices=site_folds[None])
    else:
        scans = scans.draw_folds(folds, repeat_count, seed)
    if image_links and inner_fold_count:
        _require_feasible_folds(scans, class_names, folds, inner_fold_count, image_links)
    scans.save(splits)


def _require_feasible_folds(
    splits: OuterSplits,
    class_names: list[str],
    folds: int | list[int],
    inner_fold_count: int,
    image_links: list[list[str]],
) -> None:
    """Raise `JobError` if the clusters in `image_links` leave a class too small for `folds`."""
    import numpy as np

    from brainvote.dataset.stratification import (
        check_fold_counts,
        count_clusters,
        has_feasible_site_folds,
    )
    from brainvote.utils.errors import JobError, format_list

    subjects = np.unique(splits.subject_ids, return_inverse=True)[1]
    clusters, labels = splits.subject_indices, splits.subject_strata
    if isinstance(folds, int):
        errors = check_fold_counts(subjects, clusters, labels, class_names, folds, inner_fold_count)
    else:
        shape = max(folds) + 1, len(class_names)
        counts = count_clusters(clusters, splits.test_fold_indices[0], labels, shape)
        is_feasible = has_feasible_site_folds(counts, inner_fold_count)
        errors = [] if is_feasible else ["a leave-site-out fold has too few subjects of a class."]
    if errors:
        pairs = format_list(map(format_list, image_links), "; ")
        raise JobError(
            f"Near-duplicate scans stay in one fold ({pairs}), so {' '.join(errors)} Give each "
            "subject one id and set `columns.visit`; if these are different subjects, set "
            "`evaluation.cluster_rescans: false`."
        )


def _get_covariate_settings(plan: Plan, wildcards: Wildcards) -> Settings:
    scans, covariates = plan.contrasts[wildcards.contrast].scans, plan.study.covariates
    return {
        "subject_ids": [scan.id for scan in scans],
        "visits": [scan.visit for scan in scans],
        "columns": [
            CovariateValues(column.name, column.compute_values(scans).tolist(), bool(column.levels))
            for column in covariates.evaluated
        ],
        "volume_name": covariates.evaluated_names[-1] if covariates.evaluates_vbm_tiv else "",
        "baseline_names": covariates.baseline_names,
    }


@step(_get_covariate_settings)
def make_covariate_terms(
    volumes: Path | None,
    covariates: Path,
    subject_ids: list[str],
    visits: list[str],
    columns: list[CovariateValues],
    volume_name: str,
    baseline_names: list[str],
) -> None:
    """Encode the covariates that the evaluation adjusts for, with the levels that occur."""
    import numpy as np

    from brainvote.splits import CovariateTerms

    terms = {}
    for column in columns:
        values = np.array(column.values)[:, None]
        is_level = column.is_categorical
        terms[column.name] = values == np.unique(values[~np.isnan(values)]) if is_level else values
    if volumes:
        from brainvote.imaging.vbm.quality_control import read_intracranial_volumes

        ids = np.array(subject_ids)
        terms[volume_name] = read_intracranial_volumes(volumes, ids, np.array(visits))
    names = np.array([name for name, block in terms.items() for _ in block.T], str)
    matrix = np.hstack([np.empty((len(subject_ids), 0)), *terms.values()])
    CovariateTerms(matrix, names, np.isin(names, baseline_names)).save(covariates)


@step(get_inner_settings, code_roots=list_task_modules)
def undersample_cohort(
    full_splits: Path, groups: list[Path], splits: Path, inner_fold_count: int, seed: int
) -> None:
    """Undersample the whole cohort once, as the paper does, and draw folds from the rest."""
    from brainvote.features.group import load_feature_matrix
    from brainvote.model_selection.undersampling import TuningSettings
    from brainvote.splits import OuterSplits

    outer = OuterSplits.load(full_splits)
    values = load_feature_matrix(groups, outer.subject_ids, outer.visits)
    settings = TuningSettings("iht", inner_fold_count, seed)
    (fit_mask,) = settings.make_inner_splits(values, outer, is_final=True).fit_mask
    outer.select_scans(fit_mask).draw_folds(outer.fold_count, outer.repeat_count, seed).save(splits)


@step(get_inner_settings, resources=LEARNING_RESOURCES, code_roots=list_task_modules)
def undersample_folds(
    splits: Path, groups: list[Path], inner_splits: Path, inner_fold_count: int, seed: int
) -> None:
    """Undersample each split's training scans, then draw its inner folds."""
    from brainvote.features.group import load_feature_matrix
    from brainvote.model_selection.undersampling import TuningSettings
    from brainvote.splits import OuterSplits

    outer = OuterSplits.load(splits)
    values = load_feature_matrix(groups, outer.subject_ids, outer.visits)
    TuningSettings("iht", inner_fold_count, seed).make_inner_splits(values, outer).save(
        inner_splits
    )


@step(
    lambda plan, wildcards: {
        **get_inner_settings(plan, wildcards),
        "protocol": wildcards.protocol,
        "balancing": wildcards.balancing,
    },
    code_roots=list_task_modules,
)
def make_inner_splits(
    splits: Path,
    inner_splits: Path,
    protocol: str,
    balancing: str,
    inner_fold_count: int,
    seed: int,
) -> None:
    """Draw the inner folds of one protocol and balancing."""
    from brainvote.splits import InnerSplits, OuterSplits

    outer = OuterSplits.load(splits)
    InnerSplits.from_outer_splits(outer, protocol, balancing, inner_fold_count, seed).save(
        inner_splits
    )


@step()
def compute_gram_matrices(group: Path, splits: Path, grams: Path) -> None:
    """Compute one group's Gram matrix for each split."""
    from brainvote.features.group import load_feature_matrix
    from brainvote.preprocessing.gram import save_gram_matrices
    from brainvote.splits import OuterSplits

    outer = OuterSplits.load(splits)
    values = load_feature_matrix([group], outer.subject_ids, outer.visits)
    save_gram_matrices(values, outer.training_masks, grams)


@step(
    lambda plan, wildcards: {
        **get_map_settings(plan, wildcards),
        **get_inner_settings(plan, wildcards),
        "group_name": wildcards.group,
        "t_test": {
            key: plan.config["selection"]["t_test"][key] for key in ("smoothing", "p", "fraction")
        },
    },
    resources=COHORT_IMAGE_RESOURCES,
    code_roots=list_task_modules,
)
def select_regions(
    maps: list[Path],
    brain_mask: Path,
    atlas: Path,
    splits: Path,
    feature_mask: Path,
    t_map: Path,
    group_name: str,
    scans: list[dict[str, str]],
    t_test: dict[str, float],
    inner_fold_count: int,
    seed: int,
) -> None:
    """Select a group's regions by a t-test on each outer and inner training set."""
    from tempfile import TemporaryFile

    import numpy as np

    from brainvote.features.atlas import Atlas, RegionSelectionMap
    from brainvote.imaging.core.volume import Volume
    from brainvote.selection.univariate import RegionTTest
    from brainvote.splits import OuterSplits

    brain, regions, outer = Volume.read(brain_mask), Atlas.load(atlas), OuterSplits.load(splits)
    region_test = RegionTTest(outer.select_paths(maps, scans), brain, regions, t_test)
    with TemporaryFile(dir=feature_mask.parent) as cache_file:
        region_test.cache_smoothed_maps(cache_file)
        mask, result = region_test.select_regions(group_name, outer, inner_fold_count, seed)
    mask.save(feature_mask)
    t_values = np.zeros(regions.regions.size, np.float32)
    t_values[region_test.voxel_indices] = result.t
    RegionSelectionMap(
        backdrop=region_test.map_sum,
        t=t_values.reshape(regions.regions.shape, order="F"),
        regions=regions.regions,
        affine=brain.affine,
        names=regions.names,
        chosen=result.chosen,
        fractions=result.fractions[-1],
        critical=result.critical,
    ).save(t_map)


@step(
    lambda plan, wildcards: {
        "group_name": wildcards.group,
        "voxel_count": plan.config["selection"]["t_test"]["voxels"],
        **get_inner_settings(plan, wildcards),
    },
    code_roots=list_task_modules,
)
def select_voxels(
    group: Path,
    splits: Path,
    feature_mask: Path,
    group_name: str,
    voxel_count: int,
    inner_fold_count: int,
    seed: int,
) -> None:
    """Select a group's voxels by a t-test on each outer and inner training set."""
    from brainvote.features.group import FeatureGroup
    from brainvote.selection.univariate import select_voxels_per_split
    from brainvote.splits import OuterSplits

    features, outer = FeatureGroup.load(group), OuterSplits.load(splits)
    mask = select_voxels_per_split(group_name, features, outer, voxel_count, inner_fold_count, seed)
    mask.save(feature_mask)


@step(
    lambda plan, wildcards: {
        "selector_name": _get_pipeline(plan, wildcards).selector_name,
        "candidates": _get_pipeline(plan, wildcards).selector_candidates,
    },
    resources=replace(LEARNING_RESOURCES, fitting_minutes=40),
    code_roots=lambda plan, wildcards: _get_pipeline(plan, wildcards).list_selector_modules(),
)
def select_features(
    groups: list[Path],
    masks: list[Path],
    splits: Path,
    inner_splits: Path,
    subsets: Path,
    selector_name: str,
    candidates: list[int],
) -> None:
    """Run a selector for every tuning set and every candidate."""
    from brainvote.selection.pool import FeaturePool, FeatureSubsets
    from brainvote.splits import InnerSplits, OuterSplits

    outer, inner = OuterSplits.load(splits), InnerSplits.load(inner_splits)
    pool = FeaturePool.load(groups, masks, outer)
    FeatureSubsets.from_pool(pool, selector_name, candidates, outer, inner).save(subsets)


@step(
    lambda plan, wildcards: {"pipeline": _get_pipeline(plan, wildcards)},
    resources=LEARNING_RESOURCES,
    code_roots=lambda plan, wildcards: (
        list_task_modules(plan, wildcards) + _get_pipeline(plan, wildcards).list_modules()
    ),
)
def cross_validate(
    features: list[Path],
    masks: list[Path],
    subsets: Path | None,
    splits: Path,
    inner_splits: Path,
    predictions: Path,
    pipeline: Pipeline,
) -> None:
    """Tune and test one pipeline over all folds."""
    from brainvote.experiment.execution import cross_validate_pipeline
    from brainvote.model_selection.search import save_predictions
    from brainvote.preprocessing.features import StoredGramProvider
    from brainvote.selection.pool import FeaturePool, FeatureSubsets
    from brainvote.splits import InnerSplits, OuterSplits

    outer = OuterSplits.load(splits)
    results = cross_validate_pipeline(
        pipeline,
        StoredGramProvider(features, outer)
        if pipeline.can_use_stored_gram_matrices
        else FeaturePool.load(features, masks, outer),
        outer,
        InnerSplits.load(inner_splits),
        FeatureSubsets.load(subsets) if subsets else None,
    )
    save_predictions(predictions, results)


@step(
    lambda plan, wildcards: {
        **get_inner_settings(plan, wildcards),
        "experiment": plan.experiments[wildcards.study],
        "balancing": plan.studies[wildcards.study]["balancing"][0],
    },
    resources=replace(LEARNING_RESOURCES, fitting_minutes=0, minutes_per_100_scans=20),
    code_roots=list_experiment_modules,
)
def train_models(
    groups: list[Path],
    masks: list[Path],
    splits: Path,
    predictor: Path,
    experiment: Experiment,
    balancing: str,
    inner_fold_count: int,
    seed: int,
) -> None:
    """Train one study's final models for one contrast, with the report's first balancing."""
    import numpy as np

    from brainvote.inference.predictor import Predictor
    from brainvote.inference.serialization import serialize_predictor
    from brainvote.model_selection.undersampling import TuningSettings
    from brainvote.selection.pool import FeaturePool
    from brainvote.splits import OuterSplits
    from brainvote.utils.io import write_atomically

    outer = OuterSplits.load(splits)
    pool = FeaturePool.load(groups, masks, outer)
    settings = TuningSettings(balancing, inner_fold_count, seed)
    inner = settings.make_inner_splits(pool.values, outer, is_final=True)
    arrays = serialize_predictor(Predictor.fit(experiment, pool, outer, inner))
    with write_atomically(predictor) as temporary_path:
        np.savez(temporary_path, allow_pickle=False, **arrays)
