"""Steps of rules/evaluation.smk: demographics, the result tables and the permutation test."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from brainvote.experiment.definition import Experiment
from brainvote.pipeline import paths
from brainvote.pipeline.step import Settings, Wildcards, step
from brainvote.pipeline.steps.experiment import (
    LEARNING_RESOURCES,
    get_inner_settings,
    get_pipeline_path,
    has_selection_job,
    list_experiment_modules,
    list_task_modules,
)

if TYPE_CHECKING:
    from brainvote.pipeline.plan import Plan

# Fixed, so that increasing `permutations` keeps the finished batches.
_PERMUTATION_BATCH_SIZE = 20


@dataclass(frozen=True)
class CovariateColumn:
    """A column of the sample sheet. `levels` is empty for a numeric one."""

    name: str
    levels: list[str]
    cells: list[str]


@dataclass(frozen=True)
class RegionScreen:
    """The files of a group whose regions a t-test selects; `maps` has one for each scan."""

    maps: list[Path]
    atlas: Path
    brain_mask: Path


@dataclass(frozen=True)
class Screens:
    """The t-tests that each permutation repeats. `scans` lists the cohort's IDs and visits."""

    t_test: dict[str, float]
    voxel_groups: list[str]
    region_groups: dict[str, RegionScreen]
    scans: list[dict[str, str]]


def list_described_volumes(plan: Plan, wildcards: Wildcards) -> list[str]:
    """List the table of tissue volumes, unless the sample sheet has its own TIV column."""
    has_tiv = any(column.name.casefold() == "tiv" for column in plan.study.covariates.demographics)
    return [paths.TISSUE_VOLUMES] if plan.vbm.engine and not has_tiv else []


def list_prediction_paths(plan: Plan, wildcards: Wildcards) -> list[str]:
    """List the predictions of every pipeline in a branch."""
    pipelines = plan.experiments[wildcards.study].pipelines
    return [get_pipeline_path(paths.PREDICTIONS, wildcards, pipeline) for pipeline in pipelines]


def list_subset_paths(plan: Plan, wildcards: Wildcards) -> list[str]:
    """List the stored selector results of a branch."""
    pipelines = filter(has_selection_job, plan.experiments[wildcards.study].pipelines)
    return [get_pipeline_path(paths.SUBSETS, wildcards, pipeline) for pipeline in pipelines]


def list_null_score_paths(plan: Plan, wildcards: Wildcards) -> list[str]:
    """List the batches of permutations."""
    starts = range(0, plan.config["evaluation"]["permutations"], _PERMUTATION_BATCH_SIZE)
    return [paths.NULL_SCORES.format(**wildcards, batch=batch) for batch in range(len(starts))]


def list_t_test_inputs(plan: Plan, wildcards: Wildcards) -> list[str]:
    """List the job outputs that the study's region t-tests read."""
    return [
        path
        for name in plan.t_test_region_groups
        if plan.experiments[wildcards.study].is_screened
        for path in (
            *plan.vbm.list_computed_maps(plan.study.imaging_groups[name].measure),
            paths.ATLAS.format(group=name),
            paths.BRAIN_MASK,
        )
    ]


def _get_branch(plan: Plan, wildcards: Wildcards, **keys: str) -> dict[str, str]:
    """Return the leading cells of a branch's rows."""
    return {**wildcards, **keys, "contrast": plan.contrasts[wildcards.contrast].name}


def _get_demographics_settings(plan: Plan, wildcards: Wildcards) -> Settings:
    contrast = plan.contrasts[wildcards.contrast]
    return {
        "branch": _get_branch(plan, wildcards, protocol="nested", balancing="none"),
        "class_names": contrast.classes,
        "columns": [
            CovariateColumn(column.name, column.levels, column.get_cells(contrast.scans))
            for column in plan.study.covariates.demographics
        ],
    }


@step(_get_demographics_settings, code_roots=list_task_modules)
def describe_classes(
    splits: Path,
    volumes: Path | None,
    tables: list[Path],
    branch: dict[str, str],
    class_names: list[str],
    columns: list[CovariateColumn],
) -> None:
    """Write one contrast's demographics, and the scores of a model of them alone."""
    from brainvote.dataset.covariates import TIV_COLUMN, Covariate
    from brainvote.evaluation.demographics import build_confounds_table, build_demographics_table
    from brainvote.evaluation.tables import write_result_tables
    from brainvote.splits import OuterSplits

    outer = OuterSplits.load(splits)
    levels = {column.name: column.levels for column in columns}
    values = {
        column.name: Covariate(column.name, column.levels).encode(column.cells)
        for column in columns
    }
    if volumes:
        from brainvote.imaging.vbm.quality_control import read_intracranial_volumes

        levels[TIV_COLUMN] = []
        values[TIV_COLUMN] = read_intracranial_volumes(volumes, outer.subject_ids, outer.visits)
    results = {
        "demographics": build_demographics_table(values, levels, class_names, outer),
        "confounds": build_confounds_table(values, outer),
    }
    write_result_tables(results, branch, tables)


@step(
    lambda plan, wildcards: {
        "branch": _get_branch(plan, wildcards),
        "class_names": plan.contrasts[wildcards.contrast].classes,
        "experiment": plan.experiments[wildcards.study],
    },
    code_roots=list_task_modules,
)
def evaluate_branch(
    predictions: list[Path],
    subsets: list[Path],
    splits: Path,
    inner_splits: Path,
    covariates: Path,
    tables: list[Path],
    branch: dict[str, str],
    class_names: list[str],
    experiment: Experiment,
) -> None:
    """Write one branch's rows of each result table."""
    from brainvote.evaluation.comparison import evaluate_experiment
    from brainvote.evaluation.tables import write_result_tables
    from brainvote.model_selection.search import load_predictions
    from brainvote.selection.pool import FeatureSubsets
    from brainvote.splits import CovariateTerms, InnerSplits, OuterSplits

    results = evaluate_experiment(
        experiment,
        load_predictions(predictions),
        {path.stem: FeatureSubsets.load(path) for path in subsets},
        class_names,
        OuterSplits.load(splits),
        InnerSplits.load(inner_splits),
        CovariateTerms.load(covariates),
        is_replication=branch["protocol"] == "paper",
    )
    write_result_tables(results, branch, tables)


def _get_permutation_settings(plan: Plan, wildcards: Wildcards) -> Settings:
    start = int(wildcards.batch) * _PERMUTATION_BATCH_SIZE
    stop = min(start + _PERMUTATION_BATCH_SIZE, plan.config["evaluation"]["permutations"])
    experiment = plan.experiments[wildcards.study]
    return {
        **get_inner_settings(plan, wildcards),
        "experiment": experiment,
        "balancing": wildcards.balancing,
        "permutation_indices": list(range(start, stop)),
        "screens": _get_screen_settings(plan)
        if experiment.is_screened
        else Screens({}, [], {}, []),
    }


def _get_screen_settings(plan: Plan) -> Settings:
    """Return the fields of `Screens`. The maps may be the user's files."""
    region_groups = {
        name: {
            "maps": plan.vbm.list_maps(plan.study.imaging_groups[name].measure),
            "atlas": paths.ATLAS.format(group=name),
            "brain_mask": paths.BRAIN_MASK,
        }
        for name in plan.t_test_region_groups
    }
    return {
        "t_test": plan.config["selection"]["t_test"],
        "voxel_groups": plan.t_test_voxel_groups,
        "region_groups": region_groups,
        "scans": plan.vbm.list_scan_ids() if region_groups else [],
    }


@step(
    _get_permutation_settings,
    resources=replace(LEARNING_RESOURCES, fitting_minutes=200),
    code_roots=list_experiment_modules,
)
def run_permutations(
    groups: list[Path],
    splits: Path,
    covariates: Path,
    null_scores: Path,
    experiment: Experiment,
    balancing: str,
    inner_fold_count: int,
    seed: int,
    permutation_indices: list[int],
    screens: Screens,
) -> None:
    """Run the nested experiment, t-tests included, on a batch of permutations."""
    from contextlib import ExitStack
    from tempfile import TemporaryFile

    from brainvote.evaluation.permutations import NullDistribution
    from brainvote.evaluation.scoring import Scoring
    from brainvote.features.atlas import Atlas
    from brainvote.features.group import FeatureGroup
    from brainvote.imaging.core.volume import Volume
    from brainvote.model_selection.undersampling import TuningSettings
    from brainvote.selection.pool import FeatureMask, FeaturePool
    from brainvote.selection.univariate import RegionTTest, select_voxels_per_split
    from brainvote.splits import CovariateTerms, OuterSplits

    outer = OuterSplits.load(splits)
    voxel_groups = {
        path.stem: FeatureGroup.load(path) for path in groups if path.stem in screens.voxel_groups
    }
    region_tests = {
        name: RegionTTest(
            outer.select_paths(files.maps, screens.scans),
            Volume.read(files.brain_mask),
            Atlas.load(files.atlas),
            screens.t_test,
        )
        for name, files in screens.region_groups.items()
    }

    def screen_features(permuted: OuterSplits) -> list[FeatureMask]:
        masks = [
            test.select_regions(name, permuted, inner_fold_count, seed)[0]
            for name, test in region_tests.items()
        ]
        return masks + [
            select_voxels_per_split(
                name, group, permuted, int(screens.t_test["voxels"]), inner_fold_count, seed
            )
            for name, group in voxel_groups.items()
        ]

    with ExitStack() as stack:
        for region_test in region_tests.values():
            region_test.cache_smoothed_maps(stack.enter_context(TemporaryFile()))
        NullDistribution.from_permutations(
            experiment,
            FeaturePool.load(groups, [], outer),
            Scoring(outer, CovariateTerms.load(covariates)),
            TuningSettings(balancing, inner_fold_count, seed),
            permutation_indices,
            screen_features,
        ).save(null_scores)


@step(
    lambda plan, wildcards: {"branch": _get_branch(plan, wildcards, protocol="nested")},
    code_roots=list_task_modules,
)
def compute_p_values(
    summary: Path,
    untested_conclusions: Path,
    splits: Path,
    covariates: Path,
    batches: list[Path],
    tables: list[Path],
    branch: dict[str, str],
) -> None:
    """Compare the scores with their permutation distribution, and update the conclusion."""
    import pandas as pd

    from brainvote.evaluation.permutations import NullDistribution
    from brainvote.evaluation.scoring import Scoring, apply_permutation_test
    from brainvote.evaluation.tables import write_result_tables
    from brainvote.splits import CovariateTerms, OuterSplits

    null = NullDistribution.concatenate([NullDistribution.load(path) for path in batches])
    metrics = Scoring(OuterSplits.load(splits), CovariateTerms.load(covariates)).metrics
    permutations = null.build_table(pd.read_csv(summary, sep="\t"), metrics)
    untested = pd.read_csv(untested_conclusions, sep="\t", dtype=str, keep_default_na=False)
    conclusions = apply_permutation_test(untested.drop(columns=list(branch)), permutations)
    write_result_tables({"permutations": permutations, "conclusions": conclusions}, branch, tables)
