"""The `table` source: features from one or more tables."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from glob import escape
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from brainvote.config.schema import check_name_safety
from brainvote.dataset.cells import (
    MISSING_VALUE_CODES,
    NumberParser,
    is_blank,
    normalize_text,
    parse_number,
    strip_censoring_sign,
)
from brainvote.dataset.cohort import Cohort
from brainvote.dataset.column_roles import classify_column
from brainvote.dataset.covariates import TIV_COLUMN, Covariate
from brainvote.dataset.scan import SUBJECT_COLUMN_PATTERN, Scan, ScanKey
from brainvote.dataset.table_reader import Table, is_workbook, iter_tables
from brainvote.features.categorical import (
    MAX_LEVEL_COUNT,
    format_indicator_name,
    parse_feature_names,
)
from brainvote.features.column_selection import ETIV_NAME, ColumnIndex, select_columns
from brainvote.features.group import FeatureLayout
from brainvote.features.source_data import (
    MAX_FEATURE_MAGNITUDE,
    SourceData,
    check_group_size,
    describe_missing_scans,
)
from brainvote.features.wide_table import FREESURFER_HEADER_PATTERN, ScanRow, WideTable
from brainvote.utils.errors import InputError, collect_errors, format_list
from brainvote.utils.typing import FloatArray, IntArray

# The headers that pandas and R write above row numbers, which often correlate with the label.
_INDEX_COLUMN_PATTERN = re.compile(r"|Unnamed: \d+|\.\.\.1")
_MAX_REPORTED_CELL_COUNT = 3
# Two files may round a shared column, such as eTIV, differently.
_SHARED_COLUMN_TOLERANCE = 1e-4
# Set by `resolve_settings`, and no config key: whether each file of `table` is the sample sheet.
_IS_SAMPLE_SHEET_KEY = "is_sample_sheet"


class TableSource:
    """The `FileSource` with the key `table`."""

    path_keys = ("table",)
    overridable_keys = ("table", "worksheet", "id_column", "missing_values")
    is_table = True

    def list_stored_keys(self, settings: Mapping[str, Any]) -> Sequence[str]:
        """Omit `columns`, `ignore` and `categorical`, which the feature layout implies."""
        return (*self.overridable_keys, "pivot")

    def describe_source(self, settings: Mapping[str, Any]) -> str:
        """Return the path and any worksheet of each file."""
        return ", ".join(
            f"{file.path} ({file.worksheet})" if file.worksheet else str(file.path)
            for file in _list_files(settings)
        )

    def list_sheet_columns(self, settings: Mapping[str, Any]) -> list[str]:
        """Return no columns, since `table` is not a pattern."""
        return []

    def resolve_settings(
        self, name: str, settings: Mapping[str, Any], columns: Mapping[str, str], cohort: Cohort
    ) -> dict[str, Any]:
        """Choose among several worksheets of a workbook, and recognize the sample sheet."""
        worksheets, is_sample_sheet, sheet = [], [], cohort.sheet
        errors: list[str] = []
        for file in _list_files(settings):
            with collect_errors(errors):
                _require_same_id_kind(file, columns, cohort)
                tables = file.open_tables(columns)
                table = _choose_worksheet(tables, name, settings.get("columns", []))
                worksheets.append(table.worksheet_name if len(tables) > 1 else file.worksheet)
                is_sample_sheet.append(
                    table.path.samefile(sheet.path)
                    and table.worksheet_index == sheet.worksheet_index
                )
        if errors:
            raise InputError(*errors)
        resolved: dict[str, Any] = {}
        if worksheets != [file.worksheet for file in _list_files(settings)]:
            resolved["worksheet"] = worksheets if len(worksheets) > 1 else worksheets[0]
        if any(is_sample_sheet):
            resolved[_IS_SAMPLE_SHEET_KEY] = is_sample_sheet
        return resolved

    def read_features(
        self, settings: Mapping[str, Any], columns: Mapping[str, str], scans: Sequence[Scan]
    ) -> SourceData:
        """Read the rows of `scans`. The values in other rows are not validated."""
        tables = _open_wide_tables(settings, columns, scans)
        if "worksheet" in settings and not any(is_workbook(table.path) for table in tables):
            raise InputError(f"`worksheet` is set, but {tables[0].path} is no workbook. Remove it.")
        reader = _TableReader(tables, ColumnIndex(), settings, scans)
        index, data = reader.index, reader.data
        if not index.names:
            return reader.read_columns([], set())
        etiv_indices = {reader.etiv_index} if reader.etiv_index is not None else set()
        opt_in_indices = etiv_indices | {
            i for i, name in enumerate(index.names) if _INDEX_COLUMN_PATTERN.fullmatch(name)
        }
        selection = select_columns(
            index, _expand_value_names(settings), opt_in_indices, reader.origin, data.errors
        )
        categorical_indices, _ = index.match_patterns(
            settings.get("categorical", []), "categorical", reader.origin, data.errors
        )
        data.listed_columns = {index.names[i] for i in selection.listed_indices}
        indices = [i for i in selection.indices if i not in reader.key_indices]
        if not indices:
            error = f"{reader.origin} has no feature columns. Add or list some."
            raise InputError(*data.errors or [error])
        reader.read_columns(indices, categorical_indices)
        if etiv_indices - selection.listed_indices - selection.ignored_indices:
            data.offered_columns.append(TIV_COLUMN)
        data.errors += check_name_safety(
            data.feature_names.tolist(), f"{reader.origin} has the column"
        )
        return data

    def read_new_features(
        self,
        settings: Mapping[str, Any],
        columns: Mapping[str, str],
        scans: Sequence[Scan],
        layout: FeatureLayout,
    ) -> SourceData:
        """Read the columns and levels in `layout`. The values in other columns are not validated.

        Without `missing_values`, `MISSING_VALUE_CODES` are read as NaN in the features that had no
        negative value in training.
        """
        tables = _open_wide_tables(settings, columns, scans)
        header = {name.casefold() for table in tables for name in table.column_names}
        levels = parse_feature_names(
            layout.feature_names.tolist(), lambda name: name.casefold() in header
        )
        reader = _TableReader(tables, ColumnIndex(list(levels)), settings, scans)
        present_indices = {index for indices in reader.file_indices for index in indices}
        absent_names = [name for i, name in enumerate(levels) if i not in present_indices]
        is_unrelated = bool(header) and len(absent_names) == len(levels)
        # In a long table, a feature without rows is a missing value.
        if is_unrelated or (absent_names and "pivot" not in settings):
            reader.data.errors.append(
                f"{reader.origin} lacks the study's features {format_list(absent_names)}. Add "
                "them, with empty cells where a value is unknown."
            )
        if is_unrelated:
            raise InputError(*reader.data.errors)
        categorical_indices = {i for i, name in enumerate(levels) if levels[name]}
        data = reader.read_columns(range(len(levels)), categorical_indices, levels)
        if "missing_values" not in settings:
            _replace_missing_value_codes(data, layout)
        return data


class _TableFile(NamedTuple):
    """One file of a group's `table`. `worksheet` and `id_column` are empty by default."""

    path: Path
    worksheet: str
    id_column: str
    is_sample_sheet: bool

    def open_tables(self, columns: Mapping[str, str]) -> list[Table]:
        """Open each worksheet that has the id column, or the text file."""
        tables = iter_tables(
            self.path.expanduser(),
            self.id_column or columns["id"],
            worksheet=self.worksheet,
            id_pattern=None if self.id_column else FREESURFER_HEADER_PATTERN,
            id_key="the group's `id_column`",
        )
        return list(tables)


def _list_files(settings: Mapping[str, Any]) -> list[_TableFile]:
    """Pair each path in `table` with its settings, which are one for all files or a list."""
    paths = [settings["table"]] if isinstance(settings["table"], str) else settings["table"]
    options = []
    for key, default in (("worksheet", ""), ("id_column", ""), (_IS_SAMPLE_SHEET_KEY, False)):
        value = settings.get(key, default)
        options.append(value if isinstance(value, list) else [value] * len(paths))
        if len(options[-1]) != len(paths):
            raise InputError(
                f"`{key}` lists {len(value)} names for {len(paths)} files in `table`. Give one "
                "name for all files, or one for each."
            )
    return [_TableFile(Path(path), *rest) for path, *rest in zip(paths, *options, strict=True)]


def _require_same_id_kind(file: _TableFile, columns: Mapping[str, str], cohort: Cohort) -> None:
    """Raise `InputError` if `file` has only the ids of another sheet column, such as ADNI's RID."""
    names = [
        name
        for name in cohort.sheet.header
        if SUBJECT_COLUMN_PATTERN.fullmatch(name.casefold())
        and name.casefold() != columns["id"].casefold()
        and file.id_column.casefold() in ("", name.casefold())
    ]
    if names and not file.id_column:
        with suppress(InputError):
            file.open_tables(columns)
            return
    for name in names:
        try:
            table = file._replace(id_column=name).open_tables(columns)[0]
        except InputError:
            continue
        index = table.get_column_index(name, "`id_column`")
        ids = {normalize_text(cells[index]) for _, cells in table.iter_rows() if cells[index:]}
        if ids.isdisjoint(scan.key[0] for scan in cohort.scans) and not ids.isdisjoint(
            normalize_text(scan.cells[name.casefold()]) for scan in cohort.scans
        ):
            raise InputError(
                f"{table.path} identifies subjects by {name}, and the study by {columns['id']}. "
                f"Set `columns.id` to {name}, which {cohort.sheet.path} has too; paths may still "
                f"contain {{{columns['id']}}}."
            )


def _choose_worksheet(tables: Sequence[Table], group_name: str, patterns: Sequence[str]) -> Table:
    """Return the only table, the one named `group_name`, or the only one with all `patterns`."""
    if len(tables) == 1:
        return tables[0]
    matches = []
    for table in tables:
        if normalize_text(table.worksheet_name) == normalize_text(group_name):
            return table
        errors: list[str] = []
        ColumnIndex(table.header).match_patterns(patterns, "columns", "", errors)
        matches += [] if errors else [table]
    if len(matches) == 1:
        return matches[0]
    raise InputError(
        f"{tables[0].path} has several worksheets with the id column, and none has the group's "
        f"name. Set the group's `worksheet` to one of: "
        f"{format_list(table.worksheet_name for table in tables)}."
    )


def _open_wide_tables(
    settings: Mapping[str, Any], columns: Mapping[str, str], scans: Sequence[Scan]
) -> list[WideTable]:
    """Open the files of a group whose settings `resolve_settings` has completed."""
    tables = []
    errors: list[str] = []
    for file in _list_files(settings):
        with collect_errors(errors):
            table = file.open_tables(columns)[0]
            key_columns = {**columns, "id": table.id_column}
            pivot = settings.get("pivot")
            tables.append(WideTable(table, key_columns, scans, pivot, file.is_sample_sheet))
    if errors:
        raise InputError(*errors)
    return tables


def _expand_value_names(settings: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return `columns` and `ignore`, with each of `pivot.values` as the glob of its features."""
    value_names = settings.get("pivot", {}).get("values", [])
    globs = {n.casefold(): f"{escape(n)}_*" if len(value_names) > 1 else "*" for n in value_names}
    return {
        key: [globs.get(name.casefold(), name) for name in settings[key]]
        for key in ("columns", "ignore")
        if key in settings
    }


class _TextCell(NamedTuple):
    """A cell that is no plain number. `bound` is the limit of a censored value, otherwise NaN."""

    text: str
    bound: float
    path: Path
    line_number: int
    scan: Scan

    def __str__(self) -> str:
        return f"'{self.text}' in row {self.line_number} ({self.scan})"


class _TableReader:
    """Merges the cells of a group's tables by scan and column, and parses them as features.

    Files may add columns, scans or both. A cell that several files have must agree.
    """

    def __init__(
        self,
        tables: Sequence[WideTable],
        index: ColumnIndex,
        settings: Mapping[str, Any],
        scans: Sequence[Scan],
    ) -> None:
        self.index, self._tables, self._scans = index, tables, scans
        self._missing_values = settings.get("missing_values", [])
        self.data = SourceData(np.empty(0, str), files=list(dict.fromkeys(t.path for t in tables)))
        self.origin = " + ".join(map(str, self.data.files))
        self.file_indices = [index.add_columns(table.column_names) for table in tables]
        self.key_indices = {
            indices[key_index]
            for table, indices in zip(tables, self.file_indices, strict=True)
            for key_index in table.key_indices
        }
        has_freesurfer_table = any(table.is_freesurfer for table in tables)
        self.etiv_index = index.find_column(ETIV_NAME) if has_freesurfer_table else None
        # The following are indexed by feature, before categorical columns are encoded.
        self._names: list[str] = []
        self._text_cells: dict[int, dict[ScanKey, _TextCell]] = defaultdict(dict)
        self._conflicts: dict[int, str] = {}

    def read_columns(
        self,
        indices: Sequence[int],
        categorical_indices: set[int],
        study_levels: Mapping[str, list[str]] | None = None,
    ) -> SourceData:
        """Read the columns `indices` into `data`, and return it.

        `categorical_indices` are categorical even if they hold numbers. `study_levels` fixes the
        type and the levels of every column; without it, they are inferred from the cells.
        """
        check_group_size(self._tables[0].path, len(self._scans), len(indices))
        self._names = [self.index.names[index] for index in indices]
        feature_indices = {index: feature_index for feature_index, index in enumerate(indices)}
        categorical = {feature_indices[i] for i in categorical_indices if i in feature_indices}
        targets = [
            {cell: feature_indices[i] for cell, i in enumerate(indices) if i in feature_indices}
            for indices in self.file_indices
        ]
        matched_keys = [
            self._read_table(table, column_indices, table_targets, categorical)
            for table, column_indices, table_targets in zip(
                self._tables, self.file_indices, targets, strict=True
            )
        ]
        self._mark_absent_scans([set(item.values()) for item in targets], matched_keys)
        if self._conflicts:
            self.data.errors.append(
                f"the files of `table` disagree on {format_list(self._conflicts.values(), '; ')}. "
                "Rename such columns, list them under `ignore`, or give each file its own group."
            )
        self._encode_columns(self._resolve_text_cells(categorical, study_levels))
        self.data.mark_empty_rows_missing(self._scans)
        return self.data

    def _read_table(
        self,
        table: WideTable,
        column_indices: Sequence[int],
        targets: Mapping[int, int],
        categorical: set[int],
    ) -> set[ScanKey]:
        """Merge the cells that `targets` maps to features, and return the keys of the scans."""
        cell_indices, feature_indices = list(targets), np.array(list(targets.values()), np.int64)
        forced_indices = [i for i, index in enumerate(targets.values()) if index in categorical]
        covariate_names = self._list_covariate_names(column_indices)
        parser, matched_keys = NumberParser(), set()
        for row in table.iter_rows(max(cell_indices, default=0) + 1):
            matched_keys.add(key := row.scan.key)
            if not row.cells:
                continue
            for cell_index, name in covariate_names:
                if cell_index < len(row.cells) and not self._is_missing(row.cells[cell_index]):
                    cells_by_scan = self.data.column_cells.setdefault(name, {})
                    cells_by_scan.setdefault(key, row.cells[cell_index])
            cells = [row.cells[index] for index in cell_indices]
            for index in forced_indices:
                cells[index] = ""
            values, text_indices = parser.parse_row(row.line_number, cells)
            overflow_indices = np.flatnonzero(np.abs(values) > MAX_FEATURE_MAGNITUDE).tolist()
            values[overflow_indices] = np.nan
            values[np.isin(values, self._missing_values)] = np.nan
            for index in (*forced_indices, *text_indices, *overflow_indices):
                cell_index = cell_indices[index]
                self._add_text_cell(table, row, cell_index, targets[cell_index], parser)
            if cell_indices:
                self._merge_values(table, row, feature_indices, values.astype(np.float32))
        self.data.errors += table.errors + parser.check_decimal_separator(table.path)
        return matched_keys

    def _list_covariate_names(self, column_indices: Sequence[int]) -> list[tuple[int, str]]:
        """List the cell index and name of each column of one file that could be a covariate."""
        names = [(i, self.index.names[index]) for i, index in enumerate(column_indices)]
        tiv_names = [(i, TIV_COLUMN) for i, c in enumerate(column_indices) if c == self.etiv_index]
        return tiv_names + [(index, name) for index, name in names if classify_column(name)]

    def _is_missing(self, text: str) -> bool:
        """Return whether a cell is blank or one of the group's `missing_values`."""
        return is_blank(text) or parse_number(text) in self._missing_values

    def _add_text_cell(
        self, table: WideTable, row: ScanRow, cell_index: int, index: int, parser: NumberParser
    ) -> None:
        """Record the cell `cell_index` of `row` as text in the feature `index`."""
        text, bound = row.cells[cell_index], np.nan
        if self._is_missing(text):
            return
        line_number = (
            row.cell_line_numbers[cell_index] if row.cell_line_numbers else row.line_number
        )
        if (bound_text := strip_censoring_sign(text)) != text:
            (bound,), _ = parser.parse_row(line_number, [bound_text])
        cell = _TextCell(text, bound, table.path, line_number, row.scan)
        first_cell = self._text_cells[index].setdefault(row.scan.key, cell)
        normalize_level = Covariate(self._names[index]).normalize_level
        if first_cell is not cell and normalize_level(first_cell.text) != normalize_level(text):
            self._conflicts.setdefault(index, f"{self._names[index]} of {row.scan}")

    def _merge_values(
        self, table: WideTable, row: ScanRow, indices: IntArray, values: FloatArray
    ) -> None:
        """Store `values` in the features `indices` of the row's scan, recording conflicts."""
        origin = str(table.path) + ("" if row.cell_line_numbers else f", row {row.line_number}")
        if (merged := self.data.rows.get(row.scan.key)) is None:
            merged = np.full(len(self._names), np.nan, np.float32)
            self.data.add_row(row.scan, merged, origin)
        else:
            previous = merged[indices]
            differs = np.abs(previous - values) > _SHARED_COLUMN_TOLERANCE * np.abs(values)
            for index in indices[differs].tolist():
                self._conflicts.setdefault(index, f"{self._names[index]} of {row.scan}")
            values = np.where(np.isnan(previous), values, previous)
        merged[indices] = values

    def _mark_absent_scans(
        self, features: Sequence[set[int]], matched_keys: Sequence[set[ScanKey]]
    ) -> None:
        """Mark the scans that a file lacks, unless other files give most of its features."""
        for table, table_features, keys in zip(self._tables, features, matched_keys, strict=True):
            absent_scans = []
            for scan in (scan for scan in self._scans if scan.key not in keys):
                others = [f for f, k in zip(features, matched_keys, strict=True) if scan.key in k]
                shared_count = len(table_features.intersection(set().union(*others)))
                if not others or 2 * shared_count < len(table_features):
                    absent_scans.append(scan)
            messages = describe_missing_scans(table.path, absent_scans, keys, table.unmatched_names)
            self.data.missing_scans = messages | self.data.missing_scans
        for key in self.data.missing_scans:
            self.data.rows.pop(key, None)
            for cells in self._text_cells.values():
                cells.pop(key, None)

    def _resolve_text_cells(
        self, categorical: set[int], study_levels: Mapping[str, list[str]] | None
    ) -> dict[int, list[str]]:
        """Treat each column with text as categorical, censored or invalid; return the levels."""
        levels, censored_names = {}, []
        for index in sorted({*self._text_cells, *categorical}):
            name, cells = self._names[index], self._text_cells[index]
            if study_levels is not None:
                levels[index] = study_levels[name]
            elif index in categorical or self._has_only_text(index):
                self.data.column_cells[name] = {key: cell.text for key, cell in cells.items()}
                column_levels = Covariate.from_cells(name, [c.text for c in cells.values()]).levels
                max_level_count = min(MAX_LEVEL_COUNT, max(len(cells) // 2, 1))
                if index in categorical or len(column_levels) <= max_level_count:
                    levels[index] = column_levels
            if levels.get(index):
                continue
            invalid_cells = []
            for key, cell in cells.items():
                is_censored = abs(cell.bound) <= MAX_FEATURE_MAGNITUDE
                self.data.rows[key][index] = cell.bound if is_censored else 0
                invalid_cells += [] if is_censored else [cell]
            if invalid_cells:
                self.data.invalid_columns[name] = _describe_cells(name, invalid_cells)
            elif cells:
                censored_names.append(f"{name} ({len(cells):,})")
        if censored_names:
            self.data.notes.append(
                f"Censored values are read as their limit in {format_list(censored_names)}."
            )
        return {index: column_levels for index, column_levels in levels.items() if column_levels}

    def _has_only_text(self, index: int) -> bool:
        """Return whether the feature `index` has no number other than a missing-value code."""
        values = np.array([row[index] for row in self.data.rows.values()])
        is_numeric = ~np.isnan(values) & ~np.isin(values, MISSING_VALUE_CODES)
        cells = self._text_cells[index].values()
        return not is_numeric.any() and all(parse_number(cell.text) is None for cell in cells)

    def _encode_columns(self, levels: Mapping[int, list[str]]) -> None:
        """Set the feature names, replacing each column in `levels` by its indicators."""
        data = self.data
        numeric_indices = [index for index in range(len(self._names)) if index not in levels]
        names = [self._names[index] for index in numeric_indices]
        blocks = []
        for index, column_levels in levels.items():
            covariate = Covariate(self._names[index], column_levels)
            cells = [self._text_cells[index].get(key) for key in data.rows]
            block = covariate.encode([cell.text if cell else "" for cell in cells])
            is_unknown = block.sum(axis=1) == 0
            block[is_unknown] = np.nan
            blocks.append(block.astype(np.float32))
            if unknown_cells := [
                cell
                for cell, unknown in zip(cells, is_unknown, strict=True)
                if cell and unknown and parse_number(cell.text) not in MISSING_VALUE_CODES
            ]:
                data.errors.append(
                    f"{_describe_cells(covariate.name, unknown_cells)}, but the study knows only "
                    f"{format_list(column_levels)}. Correct or empty those cells."
                )
            for level in column_levels:
                names.append(format_indicator_name(covariate.name, level))
                data.indicator_columns[names[-1]] = covariate.name
        data.feature_names = np.array(names, str)
        if blocks:
            for (key, row), indicators in zip(data.rows.items(), np.hstack(blocks), strict=True):
                data.rows[key] = np.concatenate([row[numeric_indices], indicators])


def _describe_cells(column_name: str, cells: Sequence[_TextCell]) -> str:
    """Name the file, the column and the first few of `cells`, and count the others."""
    examples = [cell for cell in cells if cell.path == cells[0].path][:_MAX_REPORTED_CELL_COUNT]
    omitted_count = len(cells) - len(examples)
    suffix = f" and {omitted_count:,} more" if omitted_count else ""
    return f"{cells[0].path}: column '{column_name}' has {format_list(examples)}{suffix}"


def _replace_missing_value_codes(data: SourceData, layout: FeatureLayout) -> None:
    """Set `MISSING_VALUE_CODES` to NaN in the features that were never negative in training."""
    signed_names = {name.casefold() for name in layout.feature_names[layout.has_negative_values]}
    is_unsigned = np.array([name.casefold() not in signed_names for name in data.feature_names])
    for row in data.rows.values():
        row[np.isin(row, MISSING_VALUE_CODES) & is_unsigned] = np.nan
