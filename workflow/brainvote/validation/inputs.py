"""The input check, which validates a study's config, data and directory before any job starts."""

import os
import shutil
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from brainvote.config.loading import resolve_config
from brainvote.config.schema import Schema, load_schema
from brainvote.config.settings import Config
from brainvote.dataset.clusters import Clusters, Dependence, assign_cluster_ids, find_clusters
from brainvote.dataset.cohort import Cohort
from brainvote.dataset.covariates import Covariates, check_covariates
from brainvote.dataset.sample_sheet import Contrast, check_class_sizes, make_contrasts, read_cohort
from brainvote.dataset.scan import Scan
from brainvote.dataset.stratification import LEAVE_SITE_OUT, assign_site_folds
from brainvote.experiment.presets import RF_AUC_COR_LABEL, SELECTION_METHODS
from brainvote.features.audit import audit_stage_images
from brainvote.features.derived_groups import (
    DerivedGroup,
    ValidatedAtlas,
    find_derived_groups,
    validate_atlas,
    validate_group_atlas,
)
from brainvote.features.registry import SOURCES, get_source_entry
from brainvote.features.sources import ValidatedGroup, check_feature_groups
from brainvote.imaging.tbss.validation import ValidatedTbssInputs, check_tbss_inputs
from brainvote.imaging.vbm.validation import ValidatedVbmInputs, check_vbm_inputs
from brainvote.models.registry import MODELS, list_configurable_models
from brainvote.utils.errors import InputError, collect_errors, format_list, prefix_errors

# RF-AUC-Cor correlates every pair of features, and fits a forest for each feature and each K.
MAX_RANKED_FEATURE_COUNT = 5000
_MIN_SUBJECTS_PER_TERM = 4
# Snakemake deletes a job's outputs before it runs the job, so these may contain no input.
_OUTPUT_DIRECTORY_NAMES = ("features", "figures", "importance", "tables", "tbss", "vbm", "work")
_ENSEMBLE_WORK_DIRECTORY = Path("results/work/ensemble")


@dataclass
class Study:
    """The validated input of a study.

    Attributes
    ----------
    config
        Resolved config.
    cohort
        The scans that remain after all exclusions.
    contrasts
        The classes and scans of each contrast.
    groups
        The groups that are read from the user's files.
    imaging_groups
        The groups that jobs derive from the images of `tbss` or `vbm`.
    tbss, vbm
        Inputs of the imaging stages; empty for a stage that does not run.
    covariates
        Confounds, sites and the covariates of the evaluation.
    clusters
        The dependences between subjects that the sheet and the user's feature files show.
    site_folds
        Each scan's leave-site-out fold, by name of the contrasts that have such folds.
    importance_atlas
        The atlas in `importance.atlas`, or `None` if none is used.
    """

    config: Config
    cohort: Cohort
    contrasts: list[Contrast] = field(default_factory=list)
    groups: dict[str, ValidatedGroup] = field(default_factory=dict)
    imaging_groups: dict[str, DerivedGroup] = field(default_factory=dict)
    tbss: ValidatedTbssInputs = field(default_factory=ValidatedTbssInputs)
    vbm: ValidatedVbmInputs = field(default_factory=ValidatedVbmInputs)
    covariates: Covariates = field(default_factory=Covariates)
    clusters: Clusters = field(default_factory=Clusters)
    site_folds: dict[str, list[int]] = field(default_factory=dict)
    importance_atlas: ValidatedAtlas | None = None

    def list_protocols(self, contrast: Contrast) -> list[str]:
        """Return the configured protocols, and leave-site-out if `contrast` has site folds."""
        site_protocols = [LEAVE_SITE_OUT] if contrast.name in self.site_folds else []
        return self.config["evaluation"]["protocols"] + site_protocols

    def list_cluster_ids(self, contrast: Contrast) -> list[str]:
        """Return the cluster of each scan of `contrast`, named by its lowest subject id."""
        return assign_cluster_ids([scan.id for scan in contrast.scans], self.clusters.list_links())

    def list_measures(self, stage: str) -> list[str]:
        """Return the measures that groups take from `stage`, which runs only if there are any."""
        return sorted(
            {group.measure for group in self.imaging_groups.values() if group.stage == stage}
        )

    def is_voxelwise(self, name: str) -> bool:
        """Return whether the features of the group `name` are voxels."""
        return get_source_entry(self.config["groups"][name]).is_voxelwise

    def list_input_paths(self) -> list[Path]:
        """Return the user's files that the study reads, without duplicates."""
        paths = [self.cohort.sheet.path, *self.tbss.list_input_paths()]
        paths += self.vbm.list_input_paths()
        paths += [path for group in self.groups.values() for path in group.files]
        paths += [path for group in self.imaging_groups.values() for path in group.files]
        paths += self.importance_atlas.files if self.importance_atlas else []
        return list(dict.fromkeys(paths))


def load_config_schema() -> Schema:
    """Load the config's schema, and complete it from the registries.

    The `config` package cannot import the registries, so the schema file refers to them by
    markers:

    - `oneOfFrom: sources` becomes a `oneOf` that requires one key of `SOURCES`, and appends an
      example of each source to the description.
    - `enumFrom: models` and `enumFrom: selection_methods` become an `enum` in the order of the
      registry, by which `resolve_config` sorts the user's list.
    """
    schema = deepcopy(load_schema("config"))
    _expand_registry_markers(schema)
    return schema


def _expand_registry_markers(schema: Schema) -> None:
    """Replace the markers in `schema` and its subschemas, in place."""
    if registry_name := schema.pop("enumFrom", None):
        enums = {"models": list_configurable_models(), "selection_methods": list(SELECTION_METHODS)}
        schema["enum"] = enums[registry_name]
    if schema.pop("oneOfFrom", None) == "sources":
        *examples, last_example = (entry.example for entry in SOURCES.values())
        schema["oneOf"] = [{"required": [name]} for name in SOURCES]
        schema["description"] += f": {', '.join(examples)} or {last_example}"
    for subschema in schema.values():
        if isinstance(subschema, dict):
            _expand_registry_markers(subschema)


def check_study(files: Sequence[Path] = (), overrides: Mapping[str, Any] | None = None) -> Study:
    """Read and validate the study in the working directory.

    Parameters
    ----------
    files
        Config files, of which later ones take precedence; by default config.yaml.
    overrides
        Settings that take precedence over all files.

    Raises
    ------
    InputError
        With all errors that were detected.
    """
    errors: list[str] = []
    with collect_errors(errors):
        config = resolve_config(files, overrides or {}, errors, load_config_schema())
        cohort = read_cohort(config, errors)
        study = Study(config, cohort)
        present_classes = {scan.label for scan in cohort.scans}
        if cohort.scans:
            _require_writable_directories()
            study.groups = check_feature_groups(config, cohort, errors)
            errors += _check_disk_space(study)
            _check_imaging(study, errors)
            study.importance_atlas = _check_importance_atlas(study, errors)
            study.covariates = _check_covariates(study, errors)
            study.clusters = _find_clusters(study)
        study.contrasts = make_contrasts(config, cohort.scans, errors)
        evaluation = config["evaluation"]
        for contrast in study.contrasts:
            if present_classes.issuperset(contrast.classes):
                cluster_ids = study.list_cluster_ids(contrast)
                errors += check_class_sizes(
                    contrast, cluster_ids, evaluation["folds"], evaluation["inner_folds"]
                )
        errors += _check_confounds(study)
        errors += _check_ranked_feature_count(study)
        errors += _check_input_paths(study)
    if errors:
        raise InputError(*errors)
    study.site_folds = _assign_contrast_site_folds(study)
    return study


def _check_imaging(study: Study, errors: list[str]) -> None:
    """Validate the derived groups and the inputs of their stages, and store them in `study`."""
    study.imaging_groups = find_derived_groups(study.config, errors)
    if measures := study.list_measures("tbss"):
        study.tbss = check_tbss_inputs(study.config, study.cohort, measures, errors)
    if measures := study.list_measures("vbm"):
        study.vbm = check_vbm_inputs(study.config, study.cohort, measures, errors)
    for stage in ("tbss", "vbm"):
        with prefix_errors(f"`{stage}`", errors) as stage_errors:
            stage_errors += audit_stage_images(stage, getattr(study, stage), study.config)
        # No job needs the samples, which would enlarge the study's snapshot.
        getattr(study, stage).samples.clear()
    for name, group in study.imaging_groups.items():
        with prefix_errors(f"Group {name}", errors):
            grid = getattr(study, group.stage).grid
            study.imaging_groups[name] = validate_group_atlas(group, grid)


def _check_importance_atlas(study: Study, errors: list[str]) -> ValidatedAtlas | None:
    """Validate `importance.atlas`, if it is used, on the grid of every voxelwise group."""
    settings = study.config["importance"]
    if not (settings["enabled"] and "atlas" in settings):
        return None
    stages = {
        group.stage for name, group in study.imaging_groups.items() if study.is_voxelwise(name)
    }
    grids = [getattr(study, stage).grid for stage in sorted(stages)]
    grids += [group.grid for group in study.groups.values() if group.grid]
    atlas = ValidatedAtlas()
    with prefix_errors("`importance.atlas`", errors):
        for grid in grids:
            atlas = validate_atlas(settings, grid)
    return atlas


def _check_covariates(study: Study, errors: list[str]) -> Covariates:
    """Read the covariates, once the feature groups and the imaging stages are known."""
    feature_names = {name: group.feature_names for name, group in study.groups.items()}
    has_vbm_tiv = "t1" in study.config["vbm"] and bool(study.list_measures("vbm"))
    return check_covariates(study.config, study.cohort, feature_names, has_vbm_tiv, errors)


def _find_clusters(study: Study) -> Clusters:
    """Collect the families, and unless that is disabled the rescans, of the final cohort."""
    near_duplicates = [
        Dependence(f"near-duplicate values in {name}", group.near_duplicates)
        for name, group in study.groups.items()
    ]
    return find_clusters(
        study.cohort,
        study.config["columns"].get("family"),
        near_duplicates if study.config["evaluation"]["cluster_rescans"] else None,
    )


def _check_confounds(study: Study) -> list[str]:
    """Return an error for each contrast that has too few subjects per confound term."""
    covariates, errors = study.covariates, []
    term_counts = {
        confound.name: max(len(confound.levels) - 1, 1) for confound in covariates.confounds
    }
    total_term_count = sum(term_counts.values())
    breakdown = format_list(f"{name}: {count}" for name, count in term_counts.items())
    for contrast in study.contrasts:
        subject_count = len({scan.id for scan in contrast.scans})
        if subject_count and total_term_count > max(subject_count // _MIN_SUBJECTS_PER_TERM, 1):
            errors.append(
                f"{contrast.name} has {subject_count} subjects, too few to regress out "
                f"{total_term_count} terms ({breakdown}). List fewer `confounds` or merge their "
                "categories; give a site as `columns.site`."
            )
    return errors


def _check_ranked_feature_count(study: Study) -> list[str]:
    """Return an error if RF-AUC-Cor would rank more than `MAX_RANKED_FEATURE_COUNT` features."""
    selection = study.config.get("selection")
    if not selection or RF_AUC_COR_LABEL not in selection["methods"]:
        return []
    groups: Mapping[str, ValidatedGroup | DerivedGroup] = {**study.groups, **study.imaging_groups}
    feature_counts = {
        name: groups[name].feature_count for name in selection["groups"] if name in groups
    }
    max_voxel_count = selection["t_test"]["voxels"]
    for name in filter(study.is_voxelwise, feature_counts):
        feature_counts[name] = min(feature_counts[name] or max_voxel_count, max_voxel_count)
    total_count = sum(feature_counts.values())
    if total_count <= MAX_RANKED_FEATURE_COUNT:
        return []
    breakdown = format_list((f"{name}: {count:,}" for name, count in feature_counts.items()), "; ")
    return [
        f"The selection study has {total_count:,} features ({breakdown}), and RF-AUC-Cor takes at "
        f"most {MAX_RANKED_FEATURE_COUNT:,}, since it compares every pair. List fewer or smaller "
        "groups in `selection.groups`, such as means over regions, or leave rf-auc-cor out of "
        "`selection.methods`."
    ]


def _assign_contrast_site_folds(study: Study) -> dict[str, list[int]]:
    """Return each scan's leave-site-out fold, for the contrasts that have enough sites."""
    site, inner_fold_count = study.covariates.site, study.config["evaluation"]["inner_folds"]
    if not site:
        return {}
    site_folds = {}
    for contrast in study.contrasts:
        subject_ids = [scan.id for scan in contrast.scans]
        site_indices = site.get_level_indices(site.get_cells(contrast.scans))
        labels = np.array(contrast.labels)
        cluster_ids = study.list_cluster_ids(contrast)
        folds = assign_site_folds(subject_ids, labels, site_indices, inner_fold_count, cluster_ids)
        if folds is not None:
            site_folds[contrast.name] = folds.tolist()
    return site_folds


def _check_input_paths(study: Study) -> list[str]:
    """Return an error if an input file is in a directory that a run overwrites."""
    output_directories = {Path("results", name).resolve() for name in _OUTPUT_DIRECTORY_NAMES}
    paths = [
        path
        for path in study.list_input_paths()
        if output_directories.intersection(path.resolve().parents)
    ]
    if not paths:
        return []
    return [
        f"{format_list(paths)}: a run overwrites this part of results/. Move the input elsewhere."
    ]


def _require_writable_directories() -> None:
    """Raise `InputError` if a directory that a run writes to is read-only."""
    for name in (".snakemake", "logs", "results"):
        directory = _find_existing_ancestor(Path(name))
        if not os.access(directory, os.W_OK):
            raise InputError(
                f"{directory.absolute()} is read-only, and a run writes there. Grant write "
                "permission, or move config.yaml to a writable directory and update its paths."
            )


def estimate_gram_bytes(
    config: Config, scans: Sequence[Scan], feature_counts: Mapping[str, int]
) -> int:
    """Return a lower bound on the size of the Gram matrices that the ensemble study stores.

    Parameters
    ----------
    config
        Resolved config.
    scans
        The cohort's scans.
    feature_counts
        Number of features by group. An absent group is assumed to have at least as many features
        as scans, and so to be stored in single precision.
    """
    ensemble = config.get("ensemble")
    if not ensemble or all(MODELS[name].input_kind != "gram" for name in ensemble["models"]):
        return 0
    # The additional split trains on all scans.
    split_count = config["evaluation"]["folds"] * ensemble["repeats"] + 1
    matrix_sizes = [len(contrast.scans) for contrast in make_contrasts(config, scans, [])]
    return sum(
        split_count * size**2 * (8 if feature_counts.get(name, size) < size else 4)
        for size in matrix_sizes
        for name in ensemble["groups"]
    )


def _check_disk_space(study: Study) -> list[str]:
    """Return an error if the Gram matrices would not fit on the file system of results/."""
    feature_counts = {name: group.feature_count for name, group in study.groups.items()}
    required_bytes = estimate_gram_bytes(study.config, study.cohort.scans, feature_counts)
    available_bytes = shutil.disk_usage(_find_existing_ancestor(_ENSEMBLE_WORK_DIRECTORY)).free
    if required_bytes > available_bytes:
        # The matrices of an earlier run are reused or overwritten.
        stored_paths = _ENSEMBLE_WORK_DIRECTORY.glob("*/*/grams/*.npy")
        available_bytes += sum(path.stat().st_size for path in stored_paths)
    if required_bytes <= available_bytes:
        return []
    return [
        "The ensemble stores a scans × scans Gram matrix for each group, contrast, fold and "
        f"repeat: {required_bytes / 1e6:,.0f} MB, and results/ has {available_bytes / 1e6:,.0f} MB "
        "available. Free disk space, or lower `evaluation.repeats` or `evaluation.folds`."
    ]


def _find_existing_ancestor(path: Path) -> Path:
    """Return `path` if it exists, or else its nearest existing ancestor."""
    return next(filter(Path.exists, [path, *path.parents]))
