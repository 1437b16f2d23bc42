"""Prediction for new subjects: check their input before any job, and collect the jobs' outputs.

New scans pass through the study's own imaging rules, with the cohort's references held fixed.
"""

import csv
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from brainvote.config.loading import get_section
from brainvote.dataset.cells import normalize_text
from brainvote.features.derived_groups import find_derived_groups
from brainvote.features.group import FeatureGroup, FeatureLayout
from brainvote.features.registry import load_source
from brainvote.imaging.core.validation import ValidatedScans
from brainvote.imaging.core.volume import open_image
from brainvote.imaging.quality_control import QualityMetrics
from brainvote.imaging.tbss.skeleton import get_skeleton_image_path
from brainvote.imaging.tbss.validation import check_tbss_inputs
from brainvote.imaging.vbm.quality_control import read_intracranial_volumes
from brainvote.imaging.vbm.validation import check_vbm_inputs
from brainvote.inference.batch import InferenceBatch
from brainvote.inference.model_file import ModelFile, hash_feature_row
from brainvote.inference.new_subjects import (
    PredictionRequest,
    encode_confounds,
    encode_sites,
    read_new_cohort,
    read_new_groups,
    resolve_prediction_config,
    resolve_relative_paths,
)
from brainvote.pipeline import paths
from brainvote.pipeline.plan import Plan
from brainvote.pipeline.steps.inference import get_new_quality_path, get_reference_paths
from brainvote.report.quality import QUALITY_METRICS_BY_KIND
from brainvote.utils.errors import InputError, format_list
from brainvote.utils.io import write_atomically
from brainvote.utils.typing import FloatArray, IntArray
from brainvote.validation.inputs import Study, load_config_schema

# `create_dartel_template` still runs, and copies the templates from here to its output directory.
_DARTEL_SOURCE_DIRECTORY = "dartel"


@dataclass(frozen=True)
class PredictionInputs:
    """The checked input of new subjects.

    Attributes
    ----------
    study
        The new scans, in the form that the imaging rules take.
    groups
        Arrays of shape (scan_count, feature_count) for the groups that need no job.
    confounds : shape (scan_count, term_count)
    site_indices : shape (scan_count,)
    """

    model: ModelFile
    study: Study
    groups: dict[str, FloatArray]
    confounds: FloatArray
    site_indices: IntArray

    def get_source_paths(self) -> dict[str, str]:
        """Return the path or pattern from which each group or imaging stage is read."""
        config = self.study.config
        source_paths = {}
        for name in self.groups:
            settings = config["groups"][name]
            source_paths[name] = load_source(settings).describe_source(settings)
        for stage in (group.stage for group in self.study.imaging_groups.values()):
            section = get_section(config, stage)
            value = next(section[key] for key in ("maps", "dwi", "t1") if key in section)
            source_paths[stage] = value if isinstance(value, str) else next(iter(value.values()))
        return source_paths

    def load_batch(self) -> InferenceBatch:
        """Combine this input with the outputs of the jobs that ran in the working directory."""
        scans = self.study.cohort.scans
        ids, visits = (
            np.array([scan.id for scan in scans]),
            np.array([scan.visit for scan in scans]),
        )
        groups = dict(self.groups)
        for name in self.study.imaging_groups:
            group = FeatureGroup.load(Path(paths.FEATURES.format(group=name)))
            expected_names = self.model.feature_layouts[name].feature_names
            if not np.array_equal(FeatureLayout.from_group(group).feature_names, expected_names):
                raise InputError(
                    f"Group {name}: this version of brainvote computes different features than "
                    f"{self.model.package_version}, which trained the model. Predict with that "
                    "version."
                )
            groups[name] = group.select_rows(ids, visits)
        confounds = [self.confounds]
        if self.model.uses_vbm_tiv:
            confounds.append(read_intracranial_volumes(Path(paths.TISSUE_VOLUMES), ids, visits))
        qc_failures = self._list_qc_failures()
        return InferenceBatch(scans, groups, np.hstack(confounds), self.site_indices, qc_failures)

    def find_overlap_by_data(self, batch: InferenceBatch) -> set[str]:
        """Return the IDs of the subjects with an image or a feature row in the training data."""
        training_hashes, subject_ids = set(self.model.scan_hashes), set()
        for index, scan in enumerate(batch.scans):
            rows = (values[index] for values in batch.groups.values())
            hashes = [digest for row in rows for digest in hash_feature_row(row)]
            for stage in (self.study.tbss, self.study.vbm):
                hashes += stage.digests.get(scan, {}).values()
            if training_hashes.intersection(hashes):
                subject_ids.add(scan.id)
        return subject_ids

    def find_overlap_by_id(self, study_directory: Path | None) -> set[str]:
        """Return the IDs that also occur in the study's results. The model file holds no IDs."""
        folds_path = study_directory and study_directory / paths.get_table_path("folds")
        if not (folds_path and folds_path.is_file()):
            return set()
        with folds_path.open(encoding="utf-8", newline="") as file:
            rows = csv.DictReader(file, delimiter="\t")
            training_ids = {normalize_text(row["id"]) for row in rows}
        return {scan.id for scan in self.study.cohort.scans if scan.key[0] in training_ids}

    def _list_qc_failures(self) -> list[list[str]]:
        """List, for each scan, the quality checks that it would have failed in the study."""
        qc_failures: list[list[str]] = [[] for _ in self.study.cohort.scans]
        for stage in Plan(self.study).stages.values():
            metrics_path = Path(get_new_quality_path(stage))
            metrics = QUALITY_METRICS_BY_KIND[stage.image_kind].load(metrics_path)
            median_correlation = self.model.median_template_correlations[stage.name]
            for index, scan_failures in enumerate(qc_failures):
                scan_metrics = _extract_scan_metrics(metrics, index, median_correlation)
                scan_failures += scan_metrics.list_qc_failures(stage.get_quality_limits())[0]
        return qc_failures


def check_prediction_inputs(model: ModelFile, request: PredictionRequest) -> PredictionInputs:
    """Check new subjects against `model`, and extract its references to the working directory.

    The working directory must not be the study's.

    Raises
    ------
    InputError
        With every error found.
    """
    errors: list[str] = []
    config = resolve_prediction_config(model, request, load_config_schema())
    cohort = read_new_cohort(config, errors)
    site_indices = encode_sites(model, config, cohort, errors)
    study = Study(config, cohort, imaging_groups=find_derived_groups(config, errors))
    # A valid config enables a study, but nothing is trained here.
    config["selection"]["groups"] = []
    groups = read_new_groups(model, config, cohort, request.search_directories, errors)
    confounds = encode_confounds(model, cohort, errors)
    for role, path in get_reference_paths(Plan(study), _DARTEL_SOURCE_DIRECTORY).items():
        _write_if_changed(Path(path), model.reference_files[role])
    _check_new_tbss_inputs(study, request.search_directories, errors)
    _check_new_vbm_inputs(study, request.search_directories, errors)
    if errors:
        raise InputError(*errors)
    return PredictionInputs(model, study, groups, confounds, site_indices)


def _check_new_tbss_inputs(study: Study, directories: Sequence[Path], errors: list[str]) -> None:
    """Point `tbss` at the extracted references, and set `study.tbss`."""
    if not (measures := study.list_measures("tbss")):
        return
    section = get_section(study.config, "tbss")
    skeleton_path = get_skeleton_image_path(Path(paths.TBSS_DIRECTORY), "mean_FA_skeleton")
    for patterns in (section.get("maps", {}), section.get("dwi", {})):
        resolve_relative_paths(patterns, list(patterns), study.cohort, directories)
    section["template"] = paths.FA_TEMPLATE
    if "skeleton" in section:
        section["skeleton"] = str(skeleton_path)
    study.tbss = check_tbss_inputs(study.config, study.cohort, measures, errors)
    if section["aligned"]:
        errors += _check_grids(study.tbss, skeleton_path)


def _check_new_vbm_inputs(study: Study, directories: Sequence[Path], errors: list[str]) -> None:
    """Point `vbm` at the extracted references, and set `study.vbm`."""
    if not (measures := study.list_measures("vbm")):
        return
    section, cohort = get_section(study.config, "vbm"), study.cohort
    resolve_relative_paths(section, ["t1"], cohort, directories)
    resolve_relative_paths(
        section.get("maps", {}), list(section.get("maps", {})), cohort, directories
    )
    for key in section["spm"].keys() - {"runner"}:
        if any((directory / section["spm"][key]).exists() for directory in directories):
            resolve_relative_paths(section["spm"], [key], cohort, directories)
    section["mask"] = paths.GM_MASK
    if Path(_DARTEL_SOURCE_DIRECTORY).is_dir():
        section["spm"]["templates"] = _DARTEL_SOURCE_DIRECTORY
    study.vbm = check_vbm_inputs(study.config, cohort, measures, errors)
    if "t1" not in section:
        errors += _check_grids(study.vbm, Path(paths.GM_MASK))


def _write_if_changed(path: Path, content: bytes) -> None:
    """Leave an identical file untouched, so that its dependent jobs do not rerun."""
    if not (path.is_file() and path.read_bytes() == content):
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)


def _check_grids(scans: ValidatedScans, reference_path: Path) -> list[str]:
    """Return an error that names the scans whose grid differs from the reference's, if any."""
    grid = open_image(reference_path).grid
    mismatches = []
    for scan, files in scans.files.items():
        path = Path(next(iter(files.values())))
        if mismatch := open_image(path).grid.describe_mismatch(grid):
            mismatches.append(f"{path} ({scan}; {mismatch})")
    if not mismatches:
        return []
    return [
        f"These images are off the study's grid: {format_list(mismatches)}. Resample them to it "
        "in the same way as the study's images."
    ]


def _extract_scan_metrics(
    metrics: QualityMetrics, index: int, median_correlation: float
) -> QualityMetrics:
    """Return one scan's metrics, plus two dummy rows that set the median `fit` to the study's."""
    fields = {name: values[[index] * 3] for name, values in vars(metrics).items()}
    fields["fit"] = np.array([metrics.fit[index], median_correlation, median_correlation])
    return replace(metrics, **fields)
