"""The base of the sources that read each scan's regional statistics from files of its own."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import isnan
from pathlib import Path
from typing import Any

import numpy as np

from brainvote.config.schema import check_name_safety
from brainvote.dataset.cohort import Cohort, find_scan_files
from brainvote.dataset.covariates import TIV_COLUMN
from brainvote.dataset.scan import Scan, list_placeholders
from brainvote.features.column_selection import ETIV_NAME, ColumnIndex, select_columns
from brainvote.features.group import FeatureLayout
from brainvote.features.source_data import MAX_FEATURE_MAGNITUDE, SourceData, check_group_size
from brainvote.utils.errors import InputError, collect_errors, format_list

# A scan may lack a small region, but one that lacks many comes from another atlas or version.
_MIN_REGION_FRACTION = 0.75


class MissingStatisticsError(Exception):
    """A scan's directory lacks a file. The message is a noun phrase that names it."""


@dataclass
class RegionStatistics:
    """The statistics of one scan.

    Attributes
    ----------
    regions
        Value of each region; NaN if the file marks it as undefined.
    totals
        Whole-brain values, which are features only if `columns` lists them by name.
    tiv
        Total intracranial volume in the unit of the file, or `None` if it has none.
    files
        The files that were read.
    """

    regions: dict[str, float] = field(default_factory=dict)
    totals: dict[str, float] = field(default_factory=dict)
    tiv: float | None = None
    files: list[Path] = field(default_factory=list)


class RegionStatisticsSource(ABC):
    """A `FileSource` whose key `source_key` is a path pattern with one match for each scan."""

    source_key: str
    path_keys: Sequence[str]
    overridable_keys: Sequence[str]
    is_table = False

    @abstractmethod
    def read_statistics(self, path: Path, settings: Mapping[str, Any]) -> RegionStatistics:
        """Read one scan's statistics from `path`, its expansion of the pattern.

        Raises
        ------
        MissingStatisticsError
            If a required file is absent.
        InputError
            If a file is invalid.
        """

    def resolve_settings(
        self, name: str, settings: Mapping[str, Any], columns: Mapping[str, str], cohort: Cohort
    ) -> dict[str, Any]:
        """Return no further settings."""
        return {}

    def list_sheet_columns(self, settings: Mapping[str, Any]) -> list[str]:
        """Return the placeholders in the path pattern."""
        return list_placeholders(settings[self.source_key])

    def read_features(
        self, settings: Mapping[str, Any], columns: Mapping[str, str], scans: Sequence[Scan]
    ) -> SourceData:
        """Read the regions that have a value in any of `scans`."""
        data, pattern = SourceData(np.empty(0, str)), settings[self.source_key]
        statistics = self._read_scans(settings, scans, data)
        if not statistics:
            return data
        region_sets = Counter(tuple(item.regions) for item in statistics.values())
        _reject_incomplete_scans(statistics, region_sets.most_common(1)[0][0], "most scans", data)
        defined_names = {
            name: None
            for item in statistics.values()
            for name, value in item.regions.items()
            if not isnan(value)
        }
        names = [name for regions in region_sets for name in regions]
        names += [name for item in statistics.values() for name in item.totals]
        index = ColumnIndex(list(dict.fromkeys(names)))
        opt_in_indices = {i for i, name in enumerate(index.names) if name not in defined_names}
        selection = select_columns(index, settings, opt_in_indices, pattern, data.errors)
        if not selection.indices:
            raise InputError(*data.errors or [f"{pattern} has no region with a value. Check it."])
        data.listed_columns = {index.names[i] for i in selection.listed_indices}
        if TIV_COLUMN in data.column_cells and ETIV_NAME not in data.listed_columns:
            data.offered_columns.append(TIV_COLUMN)
        names = [index.names[i] for i in selection.indices]
        data.errors += check_name_safety(names, f"{pattern} has the region")
        check_group_size(Path(pattern), len(scans), len(names))
        _add_rows(statistics, names, data)
        return data

    def read_new_features(
        self,
        settings: Mapping[str, Any],
        columns: Mapping[str, str],
        scans: Sequence[Scan],
        layout: FeatureLayout,
    ) -> SourceData:
        """Read the regions in `layout`. A few absent regions are missing values."""
        data, names = SourceData(np.empty(0, str)), layout.feature_names.tolist()
        statistics = self._read_scans(settings, scans, data)
        _reject_incomplete_scans(statistics, names, "the study", data)
        _add_rows(statistics, names, data)
        return data

    def _read_scans(
        self, settings: Mapping[str, Any], scans: Sequence[Scan], data: SourceData
    ) -> dict[Scan, RegionStatistics]:
        """Read each scan's files, adding their TIV, missing scans and errors to `data`."""
        paths, data.missing_scans = find_scan_files(settings[self.source_key], scans)
        scans_by_path = defaultdict(list)
        for scan in scans:
            if scan.key in paths:
                scans_by_path[paths[scan.key]].append(scan)
        for path, path_scans in scans_by_path.items():
            if len(path_scans) > 1:
                raise InputError(
                    f"`{self.source_key}` gives {path} for {format_list(path_scans)}. Each scan "
                    "needs its own path: put the id and visit columns in it, each in {braces}."
                )
        statistics = {}
        # One cause, such as a misspelled atlas, gives the same error for every file.
        paths_by_error = defaultdict(list)
        for path, (scan,) in scans_by_path.items():
            errors: list[str] = []
            try:
                with collect_errors(errors):
                    statistics[scan] = self.read_statistics(path, settings)
            except MissingStatisticsError as error:
                data.missing_scans[scan.key] = f"{scan} has no {error}"
            for message in errors:
                paths_by_error[message.replace(str(path), "")].append((path, message))
        for (_, message), *others in paths_by_error.values():
            suffix = f" Likewise {format_list(path for path, _ in others)}." if others else ""
            data.errors.append(message + suffix)
        data.files += [path for item in statistics.values() for path in item.files]
        if tivs := {scan.key: repr(item.tiv) for scan, item in statistics.items() if item.tiv}:
            data.column_cells[TIV_COLUMN] = tivs
        return statistics


def parse_statistic(text: str, location: str) -> float:
    """Parse a number or NaN; raise an `InputError` that names `location` for anything else."""
    try:
        value = float(text)
    except ValueError:
        value = np.inf
    if abs(value) > MAX_FEATURE_MAGNITUDE:
        raise InputError(
            f"{location} has '{text[:50]}', which is not a finite number. Restore the file, or "
            "list the scan under `exclude`."
        )
    return value


def _reject_incomplete_scans(
    statistics: dict[Scan, RegionStatistics],
    expected_names: Sequence[str],
    reference: str,
    data: SourceData,
) -> None:
    """Remove the scans that lack many `expected_names` of `reference`, and report them."""
    absent_names = {
        scan: [n for n in expected_names if n not in item.regions and n not in item.totals]
        for scan, item in statistics.items()
    }
    max_absent_count = (1 - _MIN_REGION_FRACTION) * len(expected_names)
    if scans := [scan for scan, names in absent_names.items() if len(names) > max_absent_count]:
        descriptions = (f"{scan} ({statistics[scan].files[0]})" for scan in scans)
        data.errors.append(
            f"{format_list(descriptions)}: many of the {len(expected_names):,} regions of "
            f"{reference} are absent, such as {format_list(absent_names[scans[0]][:3])}. Process "
            "all scans with the same program and version, or leave those out."
        )
    for scan in scans:
        del statistics[scan]


def _add_rows(
    statistics: Mapping[Scan, RegionStatistics], names: Sequence[str], data: SourceData
) -> None:
    """Store the values of `names` in `data`, with NaN for the regions that a scan lacks."""
    data.feature_names = np.array(names)
    for scan, item in statistics.items():
        values = item.totals | item.regions
        row = np.array([values.get(name, np.nan) for name in names], np.float32)
        data.add_row(scan, row, str(item.files[0]))
    data.mark_empty_rows_missing(list(statistics))
