"""The result of reading a file-based source, and the matching of its records to scans by id."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from brainvote.dataset.cells import normalize_text
from brainvote.dataset.scan import Scan, ScanKey, make_scan_key
from brainvote.dataset.table_reader import Table
from brainvote.features.group import FeatureGroup
from brainvote.utils.errors import InputError, find_closest_match, format_list
from brainvote.utils.typing import FloatArray, IntArray, StrArray

if TYPE_CHECKING:  # A job that reads a table starts faster without nibabel.
    from brainvote.imaging.core.volume import VoxelGrid

MAX_GROUP_VALUE_COUNT = 1_000_000_000
# Squares of larger values, summed over a cohort, overflow float32.
MAX_FEATURE_MAGNITUDE = 1e16
# Fuzzy matching is slow, so it is limited to a few scans and a bounded list of candidates.
_MAX_SUGGESTION_COUNT = 3
_MAX_SUGGESTION_CANDIDATES = 20_000


@dataclass
class SourceData:
    """The values and errors that a source yields for the requested scans.

    Each scan is in `rows`, is in `missing_scans`, or is named in `errors`.

    Attributes
    ----------
    feature_names : shape (feature_count,)
    voxels : shape (feature_count, 3)
        Index of each feature on `grid`; empty unless the features are voxels.
    grid
        `None` unless the features are voxels.
    rows
        Each scan's float32 values, of shape (feature_count,).
    origins
        The file and row or volume of each scan in `rows`, for error messages.
    missing_scans
        A message for each scan that has no data.
    files
        The user's files that were read.
    errors
        Errors that did not prevent reading the remaining data.
    notes
        Warnings for the user.
    listed_columns
        The columns that the group's `columns` lists by name, rather than by a glob pattern.
    indicator_columns
        By feature name: the categorical column of which that feature encodes one level.
    invalid_columns
        By column name: a description of its cells that are no numbers. They hold 0 in `rows`.
    column_cells
        By column name and scan: the non-blank cells of each text column, and of each column that
        could be a covariate, whether or not it is a feature.
    offered_columns
        The keys of `column_cells` that are added to the cohort, as if the sample sheet had them.
    """

    feature_names: StrArray
    voxels: IntArray = field(default_factory=lambda: np.empty((0, 3), np.int64))
    grid: "VoxelGrid | None" = None
    rows: dict[ScanKey, FloatArray] = field(default_factory=dict)
    origins: dict[ScanKey, str] = field(default_factory=dict)
    missing_scans: dict[ScanKey, str] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    listed_columns: set[str] = field(default_factory=set)
    indicator_columns: dict[str, str] = field(default_factory=dict)
    invalid_columns: dict[str, str] = field(default_factory=dict)
    column_cells: dict[str, dict[ScanKey, str]] = field(default_factory=dict)
    offered_columns: list[str] = field(default_factory=list)

    def add_row(self, scan: Scan, values: FloatArray, origin: str) -> None:
        """Store the `values` of `scan`, of shape (feature_count,), and their `origin`."""
        self.rows[scan.key], self.origins[scan.key] = values, origin

    def get_column_names(self) -> list[str]:
        """Return the name of the source's column that each feature comes from."""
        return [self.indicator_columns.get(name, name) for name in self.feature_names.tolist()]

    def drop_columns(self, names: Iterable[str], scans: Sequence[Scan]) -> None:
        """Remove the features and errors of the columns `names` from the rows of `scans`."""
        dropped_names = set(names)
        is_kept = np.array([name not in dropped_names for name in self.get_column_names()], bool)
        self.feature_names = np.array(self.feature_names[is_kept].tolist(), str)
        self.rows = {key: row[is_kept] for key, row in self.rows.items()}
        for name in dropped_names:
            self.invalid_columns.pop(name, None)
        self.mark_empty_rows_missing(scans)

    def mark_empty_rows_missing(self, scans: Sequence[Scan]) -> None:
        """Move those of `scans` whose values are all NaN from `rows` to `missing_scans`."""
        for scan in scans:
            if scan.key in self.rows and np.isnan(self.rows[scan.key]).all():
                origin = self.origins.pop(scan.key)
                self.missing_scans[scan.key] = f"{scan} has no values in {origin}"
                del self.rows[scan.key]

    def list_errors(self) -> list[str]:
        """Return `errors`, and one more error for all `invalid_columns`."""
        if not self.invalid_columns:
            return list(self.errors)
        return [
            *self.errors,
            f"{format_list(self.invalid_columns.values(), '; ')}. Features must be finite numbers: "
            "correct or empty those cells, or list the column under the group's `ignore` or "
            "`categorical`.",
        ]

    def to_feature_group(self, scans: Sequence[Scan]) -> FeatureGroup:
        """Stack the rows in the order of `scans`; raise `InputError` on any error or gap."""
        if errors := [*self.list_errors(), *self.missing_scans.values()]:
            raise InputError(*errors)
        return FeatureGroup(
            ids=np.array([scan.id for scan in scans]),
            visits=np.array([scan.visit for scan in scans]),
            names=self.feature_names,
            values=np.array([self.rows[scan.key] for scan in scans], np.float32),
            voxels=self.voxels,
            shape=np.array(self.grid.shape if self.grid else (), np.int64),
            affine=self.grid.affine if self.grid else np.empty((0, 4)),
        )


def check_group_size(path: Path, scan_count: int, feature_count: int) -> None:
    """Raise `InputError` if the group read from `path` exceeds `MAX_GROUP_VALUE_COUNT`."""
    if scan_count * feature_count > MAX_GROUP_VALUE_COUNT:
        raise InputError(
            f"{path} gives {feature_count:,} features for {scan_count:,} scans, and the limit is "
            f"{MAX_GROUP_VALUE_COUNT:,} values in a group. Use fewer features."
        )


class RowMatcher:
    """Match the rows of a table to scans by their id and visit columns.

    The visit column is optional if every subject has a single scan.

    Parameters
    ----------
    table
        Table whose rows are matched.
    columns
        The config's `columns`.
    scans
        Scans that rows may match.
    """

    def __init__(self, table: Table, columns: Mapping[str, str], scans: Sequence[Scan]) -> None:
        self.key_column_indices = [table.get_column_index(columns["id"], "`columns.id`")]
        has_repeat_visits = len({scan.id for scan in scans}) < len(scans)
        if "visit" in columns and (has_repeat_visits or columns["visit"] in table):
            try:
                visit_index = table.get_column_index(columns["visit"], "`columns.visit`")
            except InputError as error:
                raise InputError(
                    f"{error.messages[0]} Some subjects have several scans, so give the table "
                    "that column, or `keep` one visit."
                ) from error
            self.key_column_indices.append(visit_index)
        self._scans_by_key = {scan.key[: len(self.key_column_indices)]: scan for scan in scans}

    def format_scan_name(self, cells: Sequence[str]) -> str:
        """Return the id, or id/visit, in a row's `cells`."""
        return "/".join(self._get_key_cells(cells))

    def find_scan(self, cells: Sequence[str]) -> Scan | None:
        """Return the scan that a row's `cells` identify, or `None`."""
        key = make_scan_key(*[*self._get_key_cells(cells), ""][:2])
        return self._scans_by_key.get(key[: len(self.key_column_indices)])

    def _get_key_cells(self, cells: Sequence[str]) -> list[str]:
        """Return the id and visit cells, which are empty beyond the end of a short row."""
        return [cells[index] if index < len(cells) else "" for index in self.key_column_indices]


def match_scan_names(names: Sequence[str], scans: Sequence[Scan]) -> list[Scan | None]:
    """Return the scan, or `None`, for each name: sub-01, or sub-01/m12 with repeat visits."""
    scan_counts = Counter(scan.key[0] for scan in scans)
    scans_by_name = {scan.key[0]: scan for scan in scans if scan_counts[scan.key[0]] == 1}
    scans_by_name |= {alias: scan for scan in scans for alias in scan.aliases}
    return [scans_by_name.get(normalize_text(name)) for name in names]


def describe_missing_scans(
    origin: object,
    scans: Sequence[Scan],
    matched_keys: set[ScanKey],
    unmatched_names: Sequence[str],
) -> dict[ScanKey, str]:
    """Return a message for each scan that a source lacks.

    Parameters
    ----------
    origin
        Names the source in the messages.
    scans
        The requested scans.
    matched_keys
        Keys of the scans that the source has.
    unmatched_names
        Names in the source that match no scan. A similar one is suggested.
    """
    candidates = unmatched_names[:_MAX_SUGGESTION_CANDIDATES]
    messages = {}
    for index, scan in enumerate(scan for scan in scans if scan.key not in matched_keys):
        messages[scan.key] = f"{scan} is not in {origin}"
        if index < _MAX_SUGGESTION_COUNT and (
            similar_name := find_closest_match(str(scan), candidates, cutoff=0.5)
        ):
            messages[scan.key] += f" (which has '{similar_name}')"
    return messages
