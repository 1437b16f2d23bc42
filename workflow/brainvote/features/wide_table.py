"""A feature table as one row for each scan, whether its file is wide, long or FreeSurfer's."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from brainvote.dataset.cells import normalize_label, parse_number
from brainvote.dataset.scan import Scan, ScanKey
from brainvote.dataset.table_reader import Table
from brainvote.features.source_data import RowMatcher, match_scan_names
from brainvote.utils.errors import InputError, collect_errors, format_list

# The first cell that asegstats2table and aparcstats2table write.
FREESURFER_HEADER_PATTERN = re.compile(
    r"Measure:\w+|[lr]h\.[\w.+-]+\."
    r"(thickness(std)?|area|volume|meancurv|gauscurv|foldind|curvind)(\.\w+)?",
    re.IGNORECASE,
)
MAX_LONG_ROW_COUNT = 10_000_000
_VISIT_COLUMN_PATTERN = re.compile(
    r"vis(it|code)|ses(sion|$|_)|time_?point|wave|event|date|follow_?up|month", re.IGNORECASE
)
_MAX_ROW_ERROR_COUNT = 100
_MAX_REPORTED_ERROR_COUNT = 3


class ScanRow(NamedTuple):
    """The cells of one scan. `cell_line_numbers` is empty if all are on line `line_number`."""

    scan: Scan
    line_number: int
    cells: list[str]
    cell_line_numbers: Sequence[int] = ()


class _LongCell(NamedTuple):
    """One value of a table that has several rows for each scan."""

    scan: Scan
    column_name: str
    text: str
    line_number: int


class WideTable:
    """The rows of `table` that belong to `scans`, with one row for each scan.

    Parameters
    ----------
    table
        The opened file.
    columns
        The names of its id and visit columns, by role.
    scans
        Scans that rows may match.
    pivot
        The group's `pivot`, if the table is long.
    is_sample_sheet
        Whether `scans` were read from this table, so that each is matched only to its own row.

    Attributes
    ----------
    column_names
        The name of each cell of a row.
    key_indices
        The indices of the id and visit columns.
    is_freesurfer
        Whether asegstats2table or aparcstats2table wrote the file.
    errors, unmatched_names
        Complete once `iter_rows` is exhausted.
    """

    def __init__(
        self,
        table: Table,
        columns: Mapping[str, str],
        scans: Sequence[Scan],
        pivot: Mapping[str, list[str]] | None = None,
        is_sample_sheet: bool = False,
    ) -> None:
        self.path, self.column_names = table.path, table.header
        self.is_freesurfer = bool(FREESURFER_HEADER_PATTERN.fullmatch(columns["id"]))
        self.errors = table.check_duplicate_columns()
        self.unmatched_names: list[str] = []
        self._table = replace(table, max_row_count=MAX_LONG_ROW_COUNT) if pivot else table
        self._scans, self._is_sample_sheet = scans, is_sample_sheet
        self._has_visit_column = columns.get("visit", "") in table
        self._matcher = None
        self.key_indices = [table.get_column_index(columns["id"], "`columns.id`")]
        if self._has_visit_column or not self.is_freesurfer:
            self._matcher = RowMatcher(table, columns, scans)
            self.key_indices = self._matcher.key_column_indices
        self._reshaped_rows: list[ScanRow] | None = None
        if pivot:
            self._reshape(self._iter_long_cells(pivot), pivot["columns"])
        elif self.is_freesurfer and any(_match_subject_directories(table.header, scans)):
            self._reshape(self._iter_transposed_cells(), [])

    def iter_rows(self, min_cell_count: int) -> Iterator[ScanRow]:
        """Yield the first row of each scan. Its `cells` are empty if they are too few or many."""
        if self._reshaped_rows is not None:
            yield from self._reshaped_rows
            return
        line_numbers: dict[Scan, list[int]] = defaultdict(list)
        for row in self._iter_matched_rows():
            if self._is_sample_sheet and row.line_number != row.scan.line_number:
                continue
            line_numbers[row.scan].append(row.line_number)
            if len(line_numbers[row.scan]) == 1:
                is_valid = self._check_row_length(row.line_number, row.cells, min_cell_count)
                yield row if is_valid else row._replace(cells=[])
        if repeats := {scan: lines for scan, lines in line_numbers.items() if len(lines) > 1}:
            is_systematic = 2 * len(repeats) >= len(line_numbers)
            raise InputError(*self.errors, self._format_repeat_error(repeats, [], is_systematic))

    def _iter_matched_rows(self) -> Iterator[ScanRow]:
        """Yield each row of the file that belongs to a scan."""
        if self._matcher is None:
            rows = list(self._table.iter_rows())
            names = ["".join(cells[self.key_indices[0] :][:1]) for _, cells in rows]
            scans = _match_subject_directories(names, self._scans)
            self.unmatched_names = [n for n, scan in zip(names, scans, strict=True) if not scan]
            yield from (ScanRow(scan, *row) for scan, row in zip(scans, rows, strict=True) if scan)
            return
        for line_number, cells in self._table.iter_rows():
            if scan := self._matcher.find_scan(cells):
                yield ScanRow(scan, line_number, cells)
            elif [name := self._matcher.format_scan_name(cells)] != self.unmatched_names[-1:]:
                self.unmatched_names.append(name)

    def _check_row_length(self, line_number: int, cells: list[str], min_cell_count: int) -> bool:
        """Return whether the number of `cells` fits the header, and otherwise add an error."""
        if len(cells) >= min_cell_count and not any(cells[len(self._table.header) :]):
            return True
        self.errors.append(self._table.format_row_length_error(line_number, cells))
        if len(self.errors) > _MAX_ROW_ERROR_COUNT:
            raise InputError(
                *self.errors[:_MAX_REPORTED_ERROR_COUNT], f"{self.path} has many more such errors."
            )
        return False

    def _iter_long_cells(self, pivot: Mapping[str, list[str]]) -> Iterator[_LongCell]:
        """Yield the cells in `pivot.values`, each named by its row's cells in `pivot.columns`."""
        errors: list[str] = []
        indices: dict[str, list[int]] = {"columns": [], "values": []}
        for key, key_indices in indices.items():
            for name in pivot[key]:
                with collect_errors(errors):
                    key_indices.append(self._table.get_column_index(name, f"`pivot.{key}`"))
        all_indices = [*self.key_indices, *indices["columns"], *indices["values"]]
        if len(set(all_indices)) < len(all_indices):
            errors.append("`pivot` names a column twice, or the id or visit column. Remove it.")
        if errors:
            raise InputError(*errors)
        has_prefix, header = len(indices["values"]) > 1, self._table.header
        format_name = cache(_format_pivoted_name)
        for scan, line_number, cells, _ in self._iter_matched_rows():
            if self._check_row_length(line_number, cells, max(all_indices) + 1):
                name = format_name(*(cells[index] for index in indices["columns"]))
                if not name:
                    raise InputError(
                        f"{self.path}, row {line_number} ({scan}) has an empty cell in "
                        f"{format_list(pivot['columns'], ' or ')}. Fill it in, or delete the row."
                    )
                for index in indices["values"]:
                    column_name = f"{header[index]}_{name}" if has_prefix else name
                    yield _LongCell(scan, column_name, cells[index], line_number)

    def _iter_transposed_cells(self) -> Iterator[_LongCell]:
        """Yield the cells of a table that FreeSurfer wrote with --transpose."""
        header = self._table.header
        scans = _match_subject_directories(header, self._scans)
        self.unmatched_names = [name for name, scan in zip(header, scans, strict=True) if not scan]
        for line_number, cells in self._table.iter_rows():
            if self._check_row_length(line_number, cells, len(header)):
                for scan, text in zip(scans, cells, strict=False):
                    if scan:
                        yield _LongCell(scan, cells[self.key_indices[0]], text, line_number)

    def _reshape(self, long_cells: Iterable[_LongCell], pivot_columns: Sequence[str]) -> None:
        """Collect `long_cells` into one row for each scan, with empty cells for absent values."""
        names: list[str] = []
        indices: dict[str, int] = {}
        rows: dict[ScanKey, tuple[Scan, list[str], list[int]]] = {}
        repeats: dict[Scan, list[int]] = {}
        for scan, name, text, line_number in long_cells:
            index = indices.setdefault(name.casefold(), len(names))
            if index == len(names):
                names.append(name)
            # One spelling, whatever the order of the rows.
            names[index] = min(names[index], name)
            _, cells, line_numbers = rows.setdefault((scan.id, scan.visit), (scan, [], []))
            cells += [""] * (len(names) - len(cells))
            line_numbers += [0] * (len(names) - len(line_numbers))
            if line_numbers[index]:
                repeats.setdefault(scan, [line_numbers[index], line_number])
            cells[index], line_numbers[index] = text, line_number
        if repeats:
            is_systematic = bool(pivot_columns) and 2 * len(repeats) >= len(rows)
            raise InputError(self._format_repeat_error(repeats, pivot_columns, is_systematic))
        self.column_names, self.key_indices = names, []
        self._reshaped_rows = [
            ScanRow(scan, min(filter(None, lines)), cells + [""] * (len(names) - len(cells)), lines)
            for scan, cells, lines in rows.values()
        ]

    def _format_repeat_error(
        self, repeats: Mapping[Scan, list[int]], pivot_columns: Sequence[str], is_systematic: bool
    ) -> str:
        """Return one error for all `repeats`, with the config key that distinguishes the rows."""
        line_set, header = set(next(iter(repeats.values()))), self._table.header
        rows = [cells for number, cells in self._table.iter_rows() if number in line_set]
        columns = {
            name: [cells[index] if index < len(cells) else "" for cells in rows]
            for index, name in enumerate(header)
            if name
        }
        columns = {name: cells for name, cells in columns.items() if len(set(cells)) > 1}
        visit_names = [
            name
            for name, cells in columns.items()
            if _VISIT_COLUMN_PATTERN.search(name) and len(set(cells)) == len(cells)
        ]
        if visit_names and not self._has_visit_column:
            hint = (
                f"If those rows are visits, set `columns.visit` to {visit_names[0]}, and give the "
                "sample sheet that column too; otherwise keep one row for each scan."
            )
        elif is_systematic and pivot_columns:
            hint = (
                f"Those rows agree in {format_list(pivot_columns)}. Add the column that "
                "distinguishes them to `pivot.columns`, or set `columns.visit` if they are visits."
            )
        elif is_systematic and (pivot := _suggest_pivot(columns)):
            hint = (
                f"If it is a long table, add `pivot: {pivot}` to the group; if those rows are "
                "visits, set `columns.visit`."
            )
        else:
            hint = "Keep one row for each scan, or set `columns.visit` if those rows are visits."
        descriptions = [
            f"{scan} (rows {format_list(lines[:3])}{', …' * (len(lines) > 3)})"
            for scan, lines in repeats.items()
        ]
        if is_systematic and len(descriptions) > 1:
            descriptions = [f"{len(repeats):,} scans, such as {descriptions[0]}"]
        return f"{self.path} repeats {format_list(descriptions)}. {hint}"


def _match_subject_directories(names: Sequence[str], scans: Sequence[Scan]) -> list[Scan | None]:
    """Match the subject directories that FreeSurfer was given, as paths or longitudinal runs."""
    short_names = [name.rstrip("/").rpartition("/")[2].partition(".long.")[0] for name in names]
    matches = zip(*(match_scan_names(item, scans) for item in (names, short_names)), strict=True)
    return [exact_match or short_match for exact_match, short_match in matches]


def _format_pivoted_name(*cells: str) -> str:
    """Join a row's `cells` in `pivot.columns`, writing 7.0 as 7; return "" if one is empty."""
    parts = (re.sub(r"^(\d+)[.,]0+$", r"\1", " ".join(cell.split())) for cell in cells)
    return "_".join(parts) if all(cells) else ""


def _suggest_pivot(columns: Mapping[str, list[str]]) -> str | None:
    """Return a `pivot` as YAML for the varying `columns` of one scan's rows, or `None`."""
    key_names: list[str] = []
    keys: list[tuple[str, ...]] = []
    value_names = []
    for name, cells in columns.items():
        numbers = [parse_number(cell) for cell in cells]
        is_unique = bool(keys) and len(set(keys)) == len(keys)
        if not is_unique and not any(number and number % 1 > 0 for number in numbers):
            key_names.append(name)
            keys = list(zip(*(map(normalize_label, columns[n]) for n in key_names), strict=True))
        elif None not in numbers:
            value_names.append(name)
    if not (keys and value_names) or len(set(keys)) < len(keys):
        return None
    values = value_names[0] if len(value_names) == 1 else f"[{', '.join(value_names)}]"
    return f"{{columns: [{', '.join(key_names)}], values: {values}}}"
