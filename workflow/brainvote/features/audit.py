"""The cohort audit: the checks that each kind of input passes, in their order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from brainvote.config.settings import Config
from brainvote.dataset.sample_sheet import make_contrasts
from brainvote.dataset.scan import Scan
from brainvote.features.column_audit import (
    ExclusionReason,
    GroupContent,
    classify_group,
    find_excluded_columns,
    format_exclusions,
)
from brainvote.features.label_audit import check_gaps_by_class, check_label_proxies
from brainvote.features.registry import load_file_source
from brainvote.features.source_data import SourceData
from brainvote.features.value_audit import (
    CohortValues,
    check_brain_volumes,
    check_column_scales,
    check_empty_scans,
    check_map_codes,
    check_missing_value_codes,
    check_rounded_copies,
    check_scan_scales,
    drop_background_voxels,
    format_listing_hint,
)
from brainvote.utils.errors import InputError, format_list
from brainvote.utils.typing import FloatArray

if TYPE_CHECKING:  # A job that reads a table starts faster without nibabel.
    from brainvote.imaging.core.validation import ValidatedScans

_CONTENT_NOTES = {
    GroupContent.CLINICAL: "These features are clinical variables, not imaging.",
    GroupContent.MIXED: "These features combine clinical variables with brain measures.",
}


@dataclass(frozen=True)
class GroupAudit:
    """What the audit of one group found, apart from errors.

    Attributes
    ----------
    excluded_columns
        The reason for each column that is no feature.
    content
        What the remaining features measure.
    """

    excluded_columns: dict[str, ExclusionReason] = field(default_factory=dict)
    content: GroupContent = GroupContent.IMAGING


def audit_group(
    data: SourceData, settings: Mapping[str, Any], config: Config, scans: Sequence[Scan]
) -> GroupAudit:
    """Audit a file-based group of a study.

    Parameters
    ----------
    data
        Modified in place: it loses the columns that are no features, offers the demographics among
        them to the cohort, and receives the errors and notes.
    settings
        The group's section of the config.
    config
        Resolved config.
    scans
        The cohort's scans, with their labels.

    Raises
    ------
    InputError
        If no feature remains.
    """
    if not data.rows:
        return GroupAudit()
    contrasts = _list_contrast_classes(config, scans)
    if data.grid:
        voxels = _check_maps(_collect_values(data, scans), _list_rows(data, scans), data.errors)
        if voxels.scans:
            _compare_maps(voxels, contrasts, data.errors)
            data.errors += check_rounded_copies([voxels])
        return GroupAudit()

    excluded_columns = _exclude_columns(data, config["columns"]["label"], scans)
    if not data.rows:
        return GroupAudit(excluded_columns)
    errors, listed_columns = data.errors, data.listed_columns
    features = _collect_values(data, scans).drop_columns(data.invalid_columns)
    content, clinical_names = classify_group(features)
    clinical_names = [name for name in clinical_names if name not in listed_columns]
    if content == GroupContent.MIXED and clinical_names:
        errors.append(
            f"the clinical scores {format_list(clinical_names)} are mixed with brain measures, so "
            "the result would not be that of imaging. List such columns under the group's "
            "`ignore`, and give them their own group if needed. To keep the mixture, "
            f"{format_listing_hint(clinical_names, listed_columns)}."
        )
        features = features.drop_columns(clinical_names)
    elif content != GroupContent.IMAGING:
        data.notes.append(_CONTENT_NOTES[content])
    if features.names:
        features = _check_table(features, settings, errors)
        features = check_scan_scales(features, errors)
        features = check_column_scales(features, listed_columns, errors)
        features = check_gaps_by_class(features, contrasts, listed_columns, errors)
        errors += check_label_proxies(features, contrasts, listed_columns)
    return GroupAudit(excluded_columns, content)


def audit_new_subjects(
    data: SourceData, settings: Mapping[str, Any], scans: Sequence[Scan]
) -> None:
    """Add errors for missing-value codes and mostly empty scans to the `data` of new subjects.

    The model's feature layout already omits the columns that its study excluded.
    """
    if data.rows and data.grid:
        _check_maps(_collect_values(data, scans), _list_rows(data, scans), data.errors)
    elif data.rows:
        # The reader has replaced the negative codes, wherever the study had no negative value.
        _check_table(_collect_values(data, scans), settings, data.errors, is_new=True)


def audit_stage_images(stage: str, inputs: "ValidatedScans", config: Config) -> list[str]:
    """Audit the inputs of an imaging stage, from the voxel samples of their cached inspections.

    Parameters
    ----------
    stage
        "tbss" or "vbm".
    inputs
        The stage's validated scans.
    config
        Resolved config.

    Returns
    -------
    list of str
        Error messages.
    """
    settings: Mapping[str, Any] = config["tbss"] if stage == "tbss" else config["vbm"]
    contrasts = _list_contrast_classes(config, list(inputs.samples))
    errors: list[str] = []
    image_names = next(iter(inputs.samples.values()), ())
    images = {name: _collect_samples(inputs, name) for name in image_names}
    skipped_scans = {scan for scan in inputs.samples if scan.is_listed_in(settings["accept"])}
    for name, voxels in images.items():
        voxels = voxels.drop_scans(np.array([scan in skipped_scans for scan in voxels.scans]))
        if "maps" not in settings or not voxels.scans:
            break
        if settings.get("aligned", True):
            passed = _check_maps(voxels, list(voxels.values), errors)
        else:
            volumes_ml = [inputs.brain_volumes_ml[scan] for scan in voxels.scans]
            passed = check_brain_volumes(voxels, np.array(volumes_ml), errors)
        # TBSS checks its units itself, and drops the voxels that any scan lacks. T1 has no unit.
        if stage == "vbm" and name != "T1" and passed.scans:
            passed = _compare_maps(passed, contrasts, errors)
        # A scan's other maps would repeat its error.
        skipped_scans |= set(voxels.scans) - set(passed.scans)
    return errors + check_rounded_copies(list(images.values()))


def _collect_samples(inputs: "ValidatedScans", image_name: str) -> CohortValues:
    """Stack the voxel samples of each scan's image `image_name`."""
    scans = list(inputs.samples)
    values = np.array([inputs.samples[scan][image_name] for scan in scans])
    origins = [inputs.files[scan][image_name] for scan in scans]
    return CohortValues(scans, origins, list(map(str, range(values.shape[1]))), values)


def _list_contrast_classes(config: Config, scans: Sequence[Scan]) -> list[Sequence[str]]:
    """Return the class names of each contrast, as the labels of `scans` spell them."""
    return [contrast.classes for contrast in make_contrasts(config, scans, [])]


def _list_rows(data: SourceData, scans: Sequence[Scan]) -> list[FloatArray]:
    """Return the rows of those of `scans` that `data` has."""
    return [data.rows[scan.key] for scan in scans if scan.key in data.rows]


def _collect_values(data: SourceData, scans: Sequence[Scan]) -> CohortValues:
    """Stack the rows of `data`; of maps, only a sample of the voxels."""
    rows, scans = _list_rows(data, scans), [scan for scan in scans if scan.key in data.rows]
    if data.grid:
        from brainvote.imaging.core.validation import sample_voxel_indices

        indices = np.unique(sample_voxel_indices(len(data.feature_names)))
        rows, names = [row[indices] for row in rows], data.feature_names[indices].tolist()
    else:
        names = data.get_column_names()
    return CohortValues(scans, [data.origins[scan.key] for scan in scans], names, np.array(rows))


def _exclude_columns(
    data: SourceData, label_column: str, scans: Sequence[Scan]
) -> dict[str, ExclusionReason]:
    """Remove the columns that are no features from `data`, and return the reason for each."""
    candidates = _collect_values(data, scans)
    text_columns = {name: data.column_cells.get(name, {}) for name in data.invalid_columns}
    reasons = find_excluded_columns(candidates, label_column, data.listed_columns, text_columns)
    if set(candidates.names) <= reasons.keys():
        raise InputError(
            *data.errors,
            f"no feature remains without {format_exclusions(reasons)}. To use such columns, name "
            "them in the group's `columns`.",
        )
    listed_labels = [
        name for name in data.listed_columns if name.casefold() == label_column.casefold()
    ]
    data.errors += [
        f"`columns` lists the label column '{name}', which would leak the label into the "
        "features. Remove it."
        for name in listed_labels
    ]
    if reasons or listed_labels:
        data.drop_columns([*reasons, *listed_labels], scans)
    if names := [n for n in dict.fromkeys(data.indicator_columns.values()) if n not in reasons]:
        data.notes.append(
            f"Categorical columns give a feature for each level: {format_list(names)}."
        )
    if reasons:
        data.notes.append(
            f"Not features, unless `columns` names them: {format_exclusions(reasons)}."
        )
    data.offered_columns += [
        name
        for name, reason in reasons.items()
        if reason == ExclusionReason.DEMOGRAPHIC and name in data.column_cells
    ]
    return reasons


def _check_table(
    features: CohortValues, settings: Mapping[str, Any], errors: list[str], is_new: bool = False
) -> CohortValues:
    """Check named features for missing-value codes and empty rows; return what passes."""
    if load_file_source(settings).is_table and settings.get("missing_values") != []:
        is_declared = is_new or "missing_values" in settings
        features = check_missing_value_codes(
            features, settings.get("missing_values", []), not is_declared, errors
        )
    return check_empty_scans(features, False, errors)


def _check_maps(
    voxels: CohortValues, rows: Sequence[FloatArray], errors: list[str]
) -> CohortValues:
    """Check aligned maps, whose known values are `rows`, for codes and for empty maps."""
    voxels = check_map_codes(voxels, np.array([(row.min(), row.max()) for row in rows]), errors)
    return check_empty_scans(voxels, True, errors) if voxels.scans else voxels


def _compare_maps(
    voxels: CohortValues, contrasts: Sequence[Sequence[str]], errors: list[str]
) -> CohortValues:
    """Check aligned maps for mixed units and for zeros that follow the class."""
    voxels = check_scan_scales(drop_background_voxels(voxels), errors)
    return check_gaps_by_class(voxels, contrasts, None, errors)
