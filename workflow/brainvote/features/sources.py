"""Read and validate the groups of any file-based source."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from brainvote.config.loading import list_used_groups
from brainvote.config.settings import Config
from brainvote.dataset.cohort import (
    REQUIRE_ALL_ROWS,
    Cohort,
    apply_missing_policy,
    check_duplicate_scans,
)
from brainvote.dataset.scan import Scan, ScanKey
from brainvote.features.audit import audit_group, audit_new_subjects
from brainvote.features.column_audit import GroupContent
from brainvote.features.duplicates import find_near_duplicates, sample_feature_indices
from brainvote.features.group import FeatureLayout
from brainvote.features.registry import (
    get_source_entry,
    get_source_name,
    is_file_based,
    load_file_source,
)
from brainvote.features.source_data import SourceData
from brainvote.utils.errors import InputError, collect_errors, format_list
from brainvote.utils.typing import FloatArray

if TYPE_CHECKING:  # A job that reads a table starts faster without nibabel.
    from brainvote.imaging.core.volume import VoxelGrid

# Two subjects can have a few equal clinical scores by chance, but not this many equal values.
_MIN_DISTINCT_VALUES_FOR_DUPLICATE = 10
# Public tables hold a few people under two ids. Once clustered, so few cannot move a result.
_MAX_CLUSTERED_DUPLICATE_FRACTION = 0.002
# Set by the check, and no config key: the columns that the audit excluded. Jobs see no labels.
_EXCLUDED_COLUMNS_KEY = "excluded_columns"


@dataclass(frozen=True)
class ValidatedGroup:
    """The metadata of a file-based group, which is known before its job runs.

    Attributes
    ----------
    source
        The group's settings for `read_source_features`.
    feature_count
        Number of features.
    feature_name_preview
        The first feature names as text; empty for voxels.
    missing_count
        Number of NaN values.
    files
        The user's files that were read.
    notes
        Warnings for the user.
    layout_digest
        SHA-256 of the feature names and the affine.
    row_digests
        SHA-256 of each scan's values.
    grid
        Grid of the voxels, or `None` for other features.
    feature_names
        The columns that give the features; empty for voxels.
    added_columns
        The columns, such as `tiv`, that the source added to the cohort.
    content
        The value of the features' `GroupContent`.
    near_duplicates
        The pairs of subject ids whose scans are near-duplicates.
    """

    source: Mapping[str, Any]
    feature_count: int
    feature_name_preview: str
    missing_count: int
    files: list[Path]
    notes: list[str]
    layout_digest: str
    row_digests: dict[ScanKey, str]
    grid: "VoxelGrid | None"
    feature_names: list[str]
    added_columns: list[str]
    content: str
    near_duplicates: list[list[str]] = field(default_factory=list)

    def compute_fingerprint(self, scans: Sequence[Scan]) -> str:
        """Hash the values of `scans`, independently of how their files encode them."""
        text = self.layout_digest + "".join(self.row_digests[scan.key] for scan in scans)
        return hashlib.sha256(text.encode()).hexdigest()


def read_source_features(
    source: Mapping[str, Any], columns: Mapping[str, str], scans: Sequence[Scan]
) -> SourceData:
    """Read the group with the settings `source`, without the columns that its audit excluded."""
    data = load_file_source(source).read_features(source, columns, scans)
    if _EXCLUDED_COLUMNS_KEY in source:
        data.drop_columns(source[_EXCLUDED_COLUMNS_KEY], scans)
    return data


def read_new_subject_features(
    name: str,
    settings: Mapping[str, Any],
    layout: FeatureLayout,
    columns: Mapping[str, str],
    cohort: Cohort,
    covariate_names: Sequence[str] = (),
) -> FloatArray:
    """Read one file-based group of a trained model for new subjects.

    Parameters
    ----------
    name, settings
        The group's name and its section of the config.
    layout
        The group's features in training.
    columns
        The config's `columns`.
    cohort
        The new scans.
    covariate_names
        Columns that the study took from this source. Those that it has are set in `cohort`, and
        replace the sheet's, whose unit may differ.

    Returns
    -------
    FloatArray of shape (scan_count, feature_count)
        Columns are in the order of `layout`.

    Raises
    ------
    InputError
        If a file is invalid, or a scan or a feature is missing.
    """
    settings = _resolve_settings(name, settings, columns, cohort)
    data = load_file_source(settings).read_new_features(settings, columns, cohort.scans, layout)
    audit_new_subjects(data, settings, cohort.scans)
    _add_source_columns(settings, data, covariate_names, cohort, overwrite=True)
    apply_missing_policy(data.missing_scans, REQUIRE_ALL_ROWS, cohort, data.errors)
    if errors := data.list_errors():
        raise InputError(*errors)
    group = data.to_feature_group(cohort.scans)
    return group.select_rows(group.ids, group.visits)


def check_feature_groups(
    config: Config, cohort: Cohort, errors: list[str]
) -> dict[str, ValidatedGroup]:
    """Read, validate and audit the file-based groups that a study uses.

    Parameters
    ----------
    config
        Resolved config. Each group gains the settings of `FileSource.resolve_settings`.
    cohort
        Gains the columns that the sources offer. Under `missing: drop`, the scans that any group
        lacks are excluded from it in place.
    errors
        Receives the errors of all groups.

    Returns
    -------
    dict of str to ValidatedGroup
        The groups that could be read, by name.
    """
    groups = {}
    dropped_keys: dict[str, set[ScanKey]] = {}
    # Groups that share files, such as FreeSurfer's directories, would repeat each error.
    group_names_by_error: dict[str, dict[str, None]] = defaultdict(dict)
    for name in list_used_groups(config):
        settings = config["groups"][name]
        if not is_file_based(settings):
            continue
        group_errors: list[str] = []
        with collect_errors(group_errors):
            settings = _resolve_settings(name, settings, config["columns"], cohort)
            config["groups"][name] = settings
            data = read_source_features(settings, config["columns"], cohort.scans)
            audit = audit_group(data, settings, config, cohort.scans)
            if audit.excluded_columns:
                settings = settings | {_EXCLUDED_COLUMNS_KEY: list(audit.excluded_columns)}
            added_columns = _add_source_columns(settings, data, data.offered_columns, cohort)
            groups[name] = _summarize_source_data(settings, data, added_columns, audit.content)
            if config["evaluation"]["cluster_rescans"] and data.rows and not data.list_errors():
                pairs = _find_near_duplicate_rows(data, cohort.scans)
                groups[name] = replace(groups[name], near_duplicates=pairs)
            group_errors += data.list_errors()
            may_cluster = config["evaluation"]["cluster_rescans"]
            group_errors += _check_duplicate_rows(data, groups[name], cohort.scans, may_cluster)
            dropped_keys[name] = apply_missing_policy(
                data.missing_scans, config["missing"], cohort, group_errors
            )
        for message in group_errors:
            group_names_by_error[message][name] = None
    errors += [
        f"Group{'s' * (len(names) > 1)} {format_list(names)}: {message}"
        for message, names in group_names_by_error.items()
    ]
    for name, keys in dropped_keys.items():
        cohort.exclude_scans(
            f"dropped: no data in {name}",
            lambda scan, keys=keys: scan.key in keys,  # type: ignore[misc]
        )
    return groups


def _resolve_settings(
    name: str, settings: Mapping[str, Any], columns: Mapping[str, str], cohort: Cohort
) -> dict[str, Any]:
    """Complete the group's `settings`; raise `InputError` if a pattern names an absent column."""
    source = load_file_source(settings)
    for column in source.list_sheet_columns(settings):
        cohort.sheet.get_column_index(column, f"`{get_source_name(settings)}`")
    return {**settings, **source.resolve_settings(name, settings, columns, cohort)}


def _add_source_columns(
    settings: Mapping[str, Any],
    data: SourceData,
    names: Sequence[str],
    cohort: Cohort,
    overwrite: bool = False,
) -> list[str]:
    """Add the columns `names` of `data` to `cohort`, and return those that were added."""
    origin = load_file_source(settings).describe_source(settings)
    cells_by_name = {name.casefold(): cells for name, cells in data.column_cells.items()}
    # These scans are dropped or reported already, so a placeholder avoids a second error.
    unread_keys = [scan.key for scan in cohort.scans if scan.key not in data.rows]
    added_names = []
    for name in names:
        if cells := cells_by_name.get(name.casefold()):
            cells = dict.fromkeys(unread_keys, next(iter(cells.values()))) | cells
            if cohort.add_column(name, cells, origin, overwrite):
                added_names.append(name)
    return added_names


def _summarize_source_data(
    settings: Mapping[str, Any], data: SourceData, added_columns: list[str], content: GroupContent
) -> ValidatedGroup:
    """Reduce `data` to its metadata and digests."""
    layout = data.feature_names.tobytes() + (data.grid.affine.tobytes() if data.grid else b"")
    is_voxelwise = get_source_entry(settings).is_voxelwise
    return ValidatedGroup(
        source=settings,
        feature_count=len(data.feature_names),
        feature_name_preview="" if is_voxelwise else format_list(data.feature_names),
        missing_count=sum(int(np.isnan(row).sum()) for row in data.rows.values()),
        files=data.files,
        notes=data.notes,
        layout_digest=hashlib.sha256(layout).hexdigest(),
        row_digests={key: hashlib.sha256(row.data).hexdigest() for key, row in data.rows.items()},
        grid=data.grid,
        feature_names=[] if is_voxelwise else list(dict.fromkeys(data.get_column_names())),
        added_columns=added_columns,
        content=content.value,
    )


def _find_near_duplicate_rows(data: SourceData, scans: Sequence[Scan]) -> list[list[str]]:
    """Return the pairs of subjects with near-duplicate rows, whatever a table's column order."""
    indices = sample_feature_indices(len(data.feature_names))
    if data.grid is None:
        indices = np.argsort(np.strings.lower(data.feature_names))[indices]
    scans = [scan for scan in scans if scan.key in data.rows]
    values = np.array([data.rows[scan.key][indices] for scan in scans])
    return find_near_duplicates(values, [scan.id for scan in scans])


def _check_duplicate_rows(
    data: SourceData, group: ValidatedGroup, scans: Sequence[Scan], may_cluster: bool
) -> list[str]:
    """Return errors for scans whose values are identical and unlikely to be so by chance.

    If `may_cluster`, the stray duplicates of a large table join `group.near_duplicates` instead.
    """
    digests = {scan: group.row_digests[scan.key] for scan in scans if scan.key in group.row_digests}
    counts = Counter(digests.values())
    if len(counts) == 1 and len(digests) > 1:
        return ["every scan has the same values, so no model can be fitted. Check its source."]
    is_voxelwise = get_source_entry(group.source).is_voxelwise
    duplicates = {
        scan: digest
        for scan, digest in digests.items()
        if counts[digest] > 1
        and (
            is_voxelwise
            or len(np.unique(data.rows[scan.key])) >= _MIN_DISTINCT_VALUES_FOR_DUPLICATE
        )
    }
    errors = check_duplicate_scans(
        duplicates, {scan: data.origins[scan.key] for scan in duplicates}
    )
    is_rare = len(duplicates) <= _MAX_CLUSTERED_DUPLICATE_FRACTION * len(digests)
    if not (errors and may_cluster and is_rare and load_file_source(group.source).is_table):
        return errors
    for digest in sorted(set(duplicates.values())):
        first_id, *other_ids = sorted({scan.id for scan in duplicates if digests[scan] == digest})
        pairs = ([first_id, other_id] for other_id in other_ids)
        group.near_duplicates.extend(pair for pair in pairs if pair not in group.near_duplicates)
    group.notes.extend(f"Kept in one cluster, though {error}" for error in errors)
    return []
