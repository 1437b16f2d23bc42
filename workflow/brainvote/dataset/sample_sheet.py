"""Reading, filtering and validating the sample sheet, and building the contrasts from it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path

import numpy as np

from brainvote.config.schema import iter_schema_errors, load_schema
from brainvote.config.settings import Config, ValueRange
from brainvote.dataset.cells import (
    NumberParser,
    is_blank,
    is_blank_id,
    normalize_label,
    normalize_text,
    strip_censoring_signs,
)
from brainvote.dataset.cohort import Cohort
from brainvote.dataset.covariates import Covariate, clear_missing_codes
from brainvote.dataset.scan import SCAN_ROLES, SUBJECT_COLUMN_PATTERN, Scan
from brainvote.dataset.stratification import check_fold_counts, compute_majority_labels
from brainvote.dataset.table_reader import open_table
from brainvote.utils.errors import InputError, collect_errors, format_list, format_suggestion

MAX_SCAN_COUNT = 10_000
MAX_SHEET_BYTES = 100_000_000
_RANGE_SYNTAX_HINT = "Write a range as {min: 60, max: 90}."


def read_cohort(config: Config, errors: list[str]) -> Cohort:
    """Read the sample sheet, and select the scans of the study.

    Parameters
    ----------
    config
        The resolved config.
    errors
        Receives the errors that do not prevent further checks.

    Returns
    -------
    Cohort
        The scans that pass the filters and belong to a contrast, sorted by id and visit.

    Raises
    ------
    InputError
        If the sheet is unreadable, lacks a required column, or exceeds a size limit.
    """
    cohort = _read_sample_sheet(config, errors)
    clear_missing_codes(config, cohort, cohort.sheet.header)
    labels = {normalize_label(scan.label) for scan in cohort.scans}
    errors += _check_unknown_ids(cohort, "exclude", config["exclude"])
    for stage in ("tbss", "vbm"):
        errors += _check_unknown_ids(cohort, f"{stage}.accept", config[stage]["accept"])
    cohort.exclude_scans("named in `exclude`", lambda scan: scan.is_listed_in(config["exclude"]))
    unfiltered_scans = cohort.scans
    for column, condition in config["keep"].items():
        with collect_errors(errors):
            _apply_keep_filter(cohort, unfiltered_scans, column, condition)
    cohort.exclude_scans("no label", lambda scan: is_blank(scan.label))
    labelled_scans = cohort.scans
    _assign_classes(cohort, config, labels, errors)
    drop_duplicate_rows(cohort, labelled_scans, errors)
    if len(cohort.scans) > MAX_SCAN_COUNT:
        raise InputError(
            f"{cohort.sheet.path} gives {len(cohort.scans):,} scans and the limit is "
            f"{MAX_SCAN_COUNT:,}. Filter it with `keep`."
        )
    check_identifiers(cohort, [role for role in config["columns"] if role in SCAN_ROLES], errors)
    errors += check_subject_id_column(cohort, config["columns"]["id"])
    return cohort


def drop_duplicate_rows(cohort: Cohort, labelled_scans: list[Scan], errors: list[str]) -> None:
    """Keep one row for each scan of `cohort`, and report those repeated in `labelled_scans`."""
    line_numbers = defaultdict(list)
    for scan in labelled_scans:
        line_numbers[scan.key].append(scan.line_number)
    scans_by_key = {scan.key: scan for scan in cohort.scans}
    duplicates = [
        f"{scan} (rows {format_list(line_numbers[key])})"
        for key, scan in scans_by_key.items()
        if len(line_numbers[key]) > 1 and scan.id
    ]
    if duplicates:
        errors.append(
            f"{cohort.sheet.path} repeats {format_list(duplicates)}. Keep one row for each scan; "
            "if a subject has several, `columns.visit` must distinguish them."
        )
    cohort.scans = [scan for scan in cohort.scans if scans_by_key[scan.key] is scan or not scan.id]


def check_identifiers(cohort: Cohort, roles: list[str], errors: list[str]) -> None:
    """Validate each scan's cells in `roles` against the schema, and drop rows without an id."""
    schema = load_schema("samples")
    for scan in cohort.scans:
        cells = {role: getattr(scan, role) for role in roles}
        row = {
            role: "" if (is_blank_id if role == "id" else is_blank)(cell) else cell
            for role, cell in cells.items()
        }
        errors += [
            f"{cohort.sheet.path}, row {scan.line_number}: {message}"
            for _, message in iter_schema_errors(row, schema)
        ]
    cohort.scans = [scan for scan in cohort.scans if not is_blank_id(scan.id)]


def check_subject_id_column(cohort: Cohort, id_column: str) -> list[str]:
    """Return errors if `id_column` seems to identify scans rather than subjects.

    Scans of one subject could then be in both the training set and the test set.
    """
    errors = []
    for column in filter(
        lambda name: SUBJECT_COLUMN_PATTERN.fullmatch(name.casefold()), cohort.sheet.header
    ):
        ids_by_value = defaultdict(set)
        for scan in cohort.scans:
            ids_by_value[scan.cells[column.casefold()]].add(scan.id)
        shared_values = [
            cell for cell in ids_by_value if len(ids_by_value[cell]) > 1 and not is_blank(cell)
        ]
        # A column with few distinct values, such as patient: yes or no, is not an identifier.
        if shared_values and len(ids_by_value) > 4:
            ids = sorted(ids_by_value[shared_values[0]])
            errors.append(
                f"{cohort.sheet.path}: {format_list(ids)} differ in "
                f"'{id_column}' but share the {column} '{shared_values[0]}'. To keep each subject "
                f"in one fold, set `columns: {{id: {column}, visit: {id_column}}}`; if that column "
                "does not identify subjects, rename it."
            )
    return errors


def _read_sample_sheet(config: Config, errors: list[str]) -> Cohort:
    """Return a cohort with one scan for each row of the sample sheet."""
    sheet = open_table(Path(config["samples"]).expanduser(), config["columns"]["id"])
    if (size := sheet.path.stat().st_size) > MAX_SHEET_BYTES:
        raise InputError(
            f"{sheet.path} has {size / 1e6:,.0f} MB, and a sample sheet's limit is "
            f"{MAX_SHEET_BYTES / 1e6:g} MB. Keep only the study's rows, and features in their own "
            "table."
        )
    errors += sheet.check_duplicate_columns()
    column_indices: dict[str, int] = {}
    column_errors: list[str] = []
    for role, name in config["columns"].items():
        with collect_errors(column_errors):
            column_indices[role] = sheet.get_column_index(name, f"`columns.{role}`")
    if column_errors:
        raise InputError(*column_errors)
    names = [name.casefold() for name in sheet.header]
    scans = []
    for line_number, cells in list(sheet.iter_rows()):
        if any(cells[len(names) :]):
            errors.append(sheet.format_row_length_error(line_number, cells))
        cells = (cells + [""] * len(names))[: len(names)]
        role_cells = {
            role: cells[index] for role, index in column_indices.items() if role in SCAN_ROLES
        }
        scans.append(
            Scan(**role_cells, line_number=line_number, cells=dict(zip(names, cells, strict=True)))
        )
    # Choose one spelling of each id, independently of the row order.
    scans.sort(key=lambda scan: (scan.key, scan.id))
    spellings: dict[str, str] = {}
    return Cohort(
        sheet, [replace(scan, id=spellings.setdefault(scan.key[0], scan.id)) for scan in scans]
    )


def _check_unknown_ids(cohort: Cohort, config_key: str, names: list[str]) -> list[str]:
    """Return an error for each of `names` that is neither a subject nor a scan of `cohort`."""
    if not names:
        return []
    known_names = {name for scan in cohort.scans for name in (scan.key[0], *scan.aliases)}
    return [
        f"`{config_key}` names '{name}', which is not in {cohort.sheet.path}. "
        + format_suggestion(name, [text for scan in cohort.scans for text in (scan.id, str(scan))])
        for name in names
        if normalize_text(name) not in known_names
    ]


def _apply_keep_filter(
    cohort: Cohort, unfiltered_scans: list[Scan], column: str, condition: list[str] | ValueRange
) -> None:
    """Exclude the scans whose cell in `column` is outside the list or range `condition`."""
    path = cohort.sheet.path
    cohort.sheet.get_column_index(column, "`keep`")
    cells = {scan.line_number: scan.cells[column.casefold()] for scan in unfiltered_scans}
    if isinstance(condition, list):
        present_values = set(map(normalize_label, cells.values()))
        errors = [
            f"`keep` selects {column} '{value}', which no row of {path} has. "
            + (
                _RANGE_SYNTAX_HINT
                if set("<>") & set(value)
                else format_suggestion(value, sorted(cells.values()))
            )
            for value in condition
            if normalize_label(value) not in present_values
        ]
        keys = set(map(normalize_label, condition))
        selected_lines = {
            line_number for line_number, cell in cells.items() if normalize_label(cell) in keys
        }
    else:
        parser, errors, selected_lines = NumberParser(), [], set()
        bounds = strip_censoring_signs(Covariate(column).get_cells(cohort.scans))
        for scan, bound in zip(cohort.scans, bounds, strict=True):
            (number,), text = parser.parse_row(scan.line_number, [bound])
            if text:
                errors.append(
                    f"{path}, row {scan.line_number} ({scan}): {column} is "
                    f"'{cells[scan.line_number]}', but "
                    "`keep` gives it a range. Write a number, or leave it empty."
                )
            if condition.get("min", -inf) <= number <= condition.get("max", inf):
                selected_lines.add(scan.line_number)
        errors += parser.check_decimal_separator(path)
    if errors:
        raise InputError(*errors)
    cohort.exclude_scans(
        f"filtered by `keep` on {column}", lambda scan: scan.line_number not in selected_lines
    )


def _assign_classes(
    cohort: Cohort, config: Config, sheet_labels: set[str], errors: list[str]
) -> None:
    """Label each scan with its canonical class name, and exclude scans that are in no contrast."""
    class_by_label: dict[str, str] = {}
    for name, labels in config["classes"].items():
        for label in labels:
            if class_by_label.setdefault(normalize_label(label), name) != name:
                errors.append(f"`classes` puts '{label}' in two classes. Keep it in one.")
    contrast_classes = get_canonical_class_names(config)

    def get_class_name(scan: Scan) -> str:
        name = class_by_label.get(normalize_label(scan.label), scan.label)
        return contrast_classes.get(normalize_label(name), name)

    cohort.scans = [replace(scan, label=get_class_name(scan)) for scan in cohort.scans]
    counts = Counter(scan.label for scan in cohort.scans)
    unused_labels = sorted(counts.keys() - contrast_classes.values())
    # An absent label is harmless, unless it is a misspelling of a label that is now unused.
    errors += [
        f"`classes` names '{label}', which no row has. {format_suggestion(label, unused_labels)}"
        for labels in config["classes"].values()
        for label in labels
        if unused_labels and normalize_label(label) not in sheet_labels
    ]
    filter_note = " after `keep` and `exclude`" if config["keep"] or config["exclude"] else ""
    errors += [
        f"`contrasts` names '{name}', which `classes` has renamed. Use '{class_by_label[key]}'."
        if key in class_by_label and normalize_label(class_by_label[key]) != key
        else f"`contrasts` names the class '{name}', which no row of {cohort.sheet.path} has"
        f"{filter_note} in the column '{config['columns']['label']}'. "
        f"{format_suggestion(name, sorted(counts))}"
        for key, name in contrast_classes.items()
        if name not in counts
    ]
    if unused_labels:
        summary = format_list(f"{name}: {counts[name]}" for name in unused_labels)
        reason = f"in no contrast ({summary})"
        cohort.exclude_scans(
            reason, lambda scan: normalize_label(scan.label) not in contrast_classes
        )


def get_canonical_class_names(config: Config) -> dict[str, str]:
    """Map each normalized class name to its first spelling in `contrasts`."""
    spellings: dict[str, str] = {}
    for names in config["contrasts"]:
        for name in names:
            spellings.setdefault(normalize_label(name), name)
    return spellings


@dataclass(frozen=True)
class Contrast:
    """Two or more classes, with the reference class first, and their scans."""

    classes: list[str]
    scans: list[Scan]

    @property
    def name(self) -> str:
        """The class names, joined as in HC-vs-AD."""
        return "-vs-".join(self.classes)

    @property
    def labels(self) -> list[int]:
        """The index in `classes` of each scan."""
        return [self.classes.index(scan.label) for scan in self.scans]


def make_contrasts(config: Config, scans: Sequence[Scan], errors: list[str]) -> list[Contrast]:
    """Build each configured contrast from `scans`; report invalid ones in `errors` instead."""
    spellings = get_canonical_class_names(config)
    contrasts: dict[str, Contrast] = {}
    for names in config["contrasts"]:
        classes = [spellings[normalize_label(name)] for name in names]
        contrast = Contrast(classes, [scan for scan in scans if scan.label in classes])
        if repeated := [name for name in classes if classes.count(name) > 1]:
            errors.append(f"`contrasts` repeats the class '{repeated[0]}'. List each class once.")
        elif contrast.name in contrasts:
            errors.append(f"`contrasts` lists {contrast.name} twice. Keep one.")
        else:
            contrasts[contrast.name] = contrast
    return list(contrasts.values())


def check_class_sizes(
    contrast: Contrast, cluster_ids: Sequence[str], folds: int, inner_folds: int
) -> list[str]:
    """Return an error for each class with too few clusters for every outer and inner fold.

    `cluster_ids`, of shape (scan_count,), names the cluster of each of the contrast's scans.
    """
    ids = np.array([scan.id for scan in contrast.scans], str)
    subject_indices = np.unique(ids, return_inverse=True)[1]
    cluster_indices = np.unique(np.array(cluster_ids, str), return_inverse=True)[1]
    labels = compute_majority_labels(subject_indices, np.array(contrast.labels, int))
    errors = check_fold_counts(
        subject_indices, cluster_indices, labels, contrast.classes, folds, inner_folds
    )
    return [f"{contrast.name}: {message}" for message in errors]
