"""The cohort: a study's scans, their files, and the scans that were excluded."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path

from brainvote.dataset.scan import Scan, ScanKey, list_placeholders
from brainvote.dataset.table_reader import Table
from brainvote.utils.errors import InputError, collect_errors, format_list, prefix_errors

# The missing-data policy for prediction, where there is no config that could exclude a row.
REQUIRE_ALL_ROWS = "every row"


@dataclass
class Cohort:
    """The scans of a study.

    Attributes
    ----------
    sheet
        The sample sheet.
    scans
        The scans that have not been excluded.
    exclusions
        Names of the excluded scans, by reason.
    missing_codes
        By lower-case column name: the numeric codes that were read as blank cells.
    column_origins
        By lower-case column name: the file of each column that `add_column` added.
    """

    sheet: Table
    scans: list[Scan]
    exclusions: dict[str, list[str]] = field(default_factory=dict)
    missing_codes: dict[str, list[str]] = field(default_factory=dict)
    column_origins: dict[str, str] = field(default_factory=dict)

    def add_column(
        self, name: str, cells: Mapping[ScanKey, str], origin: str, overwrite: bool = False
    ) -> bool:
        """Add a column from another file, to be read as a covariate like the sheet's own.

        Parameters
        ----------
        name
            The column's name, from which its role is detected.
        cells
            The text of each scan's cell. An absent scan's cell is blank.
        origin
            The file that messages name.
        overwrite
            Whether to replace an existing column of that name.

        Returns
        -------
        bool
            Whether it was added.
        """
        if name not in self.sheet:
            self.sheet = replace(self.sheet, header=[*self.sheet.header, name])
        elif not overwrite:
            return False
        self.column_origins[name.casefold()] = origin
        self.scans = [
            replace(scan, cells={**scan.cells, name.casefold(): cells.get(scan.key, "")})
            for scan in self.scans
        ]
        return True

    def get_column_origin(self, name: str) -> str:
        """Return the file that holds the column `name`."""
        return self.column_origins.get(name.casefold(), str(self.sheet.path))

    def format_cell_location(self, name: str, scan: Scan) -> str:
        """Name `scan` in a message on the column `name`, with its row if that is in the sheet."""
        is_added = name.casefold() in self.column_origins
        return str(scan) if is_added else f"row {scan.line_number} ({scan})"

    def exclude_scans(self, reason: str, predicate: Callable[[Scan], bool]) -> None:
        """Exclude the scans that satisfy `predicate`, recording them under `reason`."""
        remaining_scans = []
        for scan in self.scans:
            if predicate(scan):
                self.exclusions.setdefault(reason, []).append(
                    str(scan) or f"row {scan.line_number}"
                )
            else:
                remaining_scans.append(scan)
        self.scans = remaining_scans


def find_scan_files(
    pattern: str, scans: Sequence[Scan]
) -> tuple[dict[ScanKey, Path], dict[ScanKey, str]]:
    """Expand the path `pattern` for each of `scans`.

    Returns
    -------
    paths
        By scan key: the path of each file that exists.
    missing_scans
        By scan key: a description of what is missing, for each other scan.
    """
    paths, missing_scans = {}, {}
    for scan in scans:
        name = scan.expand_pattern(pattern)
        if name is None:
            missing_scans[scan.key] = f"{scan} has an empty cell where {pattern} needs one"
            continue
        # Path.expanduser raises on an id such as ~1.
        path = Path(os.path.expanduser(name))  # noqa: PTH111
        try:
            if path.exists():
                paths[scan.key] = path
            else:
                missing_scans[scan.key] = f"{scan} has no {path}"
        except OSError as error:
            raise InputError(
                f"{path} ({scan}) cannot be accessed: {error.strerror}. Check the path and its "
                "directories' permissions."
            ) from error
    return paths, missing_scans


def apply_missing_policy(
    missing_scans: Mapping[ScanKey, str], policy: str, cohort: Cohort, errors: list[str]
) -> set[ScanKey]:
    """Decide whether scans with missing data are dropped or reported as an error.

    Parameters
    ----------
    missing_scans
        By scan key: a description of what is missing.
    policy
        The config's `missing`, or `REQUIRE_ALL_ROWS`.
    cohort
        Not modified. If all of its scans are missing, that is an error under any policy.
    errors
        Receives the error.

    Returns
    -------
    set of ScanKey
        The scans for the caller to exclude.
    """
    is_all_missing = all(scan.key in missing_scans for scan in cohort.scans)
    if not missing_scans or (policy == "drop" and not is_all_missing):
        return set(missing_scans)
    hint = "list those scans under `exclude`, or set `missing: drop`"
    if policy == REQUIRE_ALL_ROWS:
        hint = "remove those rows from the sheet"
    if is_all_missing:
        hint = "check the path and the ids, since no scan was found"
    if all(subject_id.isdigit() for subject_id, _ in missing_scans):
        hint += ". Excel turns the id 007 into 7 unless its column is formatted as text"
    errors.append(f"{format_list(missing_scans.values(), '; ')}. Add the data, or {hint}.")
    return set()


def collect_scan_files(
    config_key: str, patterns: Mapping[str, str], policy: str, cohort: Cohort, errors: list[str]
) -> dict[Scan, dict[str, str]]:
    """Find the files of each scan, and apply the missing-data policy to incomplete scans.

    Parameters
    ----------
    config_key
        The key that holds `patterns`, for error messages.
    patterns
        Path patterns, by file role.
    policy, errors
        As in `apply_missing_policy`.
    cohort
        Dropped scans are excluded from it.

    Returns
    -------
    dict
        For each scan that has all of its files: their paths, by role.

    Raises
    ------
    InputError
        If a pattern names an unknown column, or two patterns are equal.
    """
    key_errors: list[str] = []
    for pattern in patterns.values():
        for column in list_placeholders(pattern):
            with collect_errors(key_errors):
                cohort.sheet.get_column_index(column, f"`{config_key}`")
    for first, second in combinations(patterns, 2):
        if patterns[first] == patterns[second]:
            key_errors.append(
                f"`{config_key}` gives one path for {first} and {second}. Use distinct paths."
            )
    if key_errors:
        raise InputError(*key_errors)
    paths = {}
    missing_scans: dict[ScanKey, str] = {}
    for name, pattern in patterns.items():
        paths[name], pattern_missing_scans = find_scan_files(pattern, cohort.scans)
        missing_scans = pattern_missing_scans | missing_scans
    with prefix_errors(f"`{config_key}`", errors) as key_errors:
        dropped_keys = apply_missing_policy(
            dict(sorted(missing_scans.items())), policy, cohort, key_errors
        )
    cohort.exclude_scans(f"dropped: no data in {config_key}", lambda scan: scan.key in dropped_keys)
    return {
        scan: {name: str(paths[name][scan.key]) for name in patterns}
        for scan in cohort.scans
        if scan.key not in missing_scans
    }


def format_shared_image_error(path: object, scans: Sequence[Scan]) -> str:
    """Return the error for several `scans` whose image has the same `path`."""
    return (
        f"{path} is the image of {format_list(scans)}. Each scan needs its own file: put the id "
        "and visit columns in the path, each in {braces}."
    )


def check_duplicate_scans(digests: Mapping[Scan, str], origins: Mapping[Scan, str]) -> list[str]:
    """Return errors for scans with identical data, which would leak between folds.

    Parameters
    ----------
    digests
        Digest of each scan's data.
    origins
        Where each scan's data was read from, such as its path.
    """
    scans_by_digest: dict[str, list[Scan]] = {}
    for scan, digest in digests.items():
        scans_by_digest.setdefault(digest, []).append(scan)
    errors = []
    for duplicates in scans_by_digest.values():
        if len(duplicates) > 1 and len({origins[scan] for scan in duplicates}) == 1:
            errors.append(format_shared_image_error(origins[duplicates[0]], duplicates))
        elif len({scan.id for scan in duplicates}) > 1:
            description = format_list(f"{scan} ({origins[scan]})" for scan in duplicates)
            errors.append(
                f"different subjects have identical data: {description}. Replace the copy, or "
                "list it under `exclude`."
            )
    return errors
