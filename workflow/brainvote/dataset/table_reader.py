"""Reading of delimited text files and Excel or OpenDocument workbooks as rows of strings."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import TextIO

from charset_normalizer import from_path
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from brainvote.dataset.cells import normalize_text
from brainvote.dataset.column_roles import find_column_with_role
from brainvote.utils.errors import InputError, format_list, format_suggestion
from brainvote.utils.io import get_file_signature

NumberedRow = tuple[int, list[str]]

MAX_CELL_COUNT = 20_000_000
_WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xls", ".ods"}
_WORKBOOK_SIZE_HINT = "Delete any stray cells beyond the table, or save it as 'CSV UTF-8'."
MAX_ROW_COUNT = 1_000_000
MAX_LINE_LENGTH = 50_000_000
_SEPARATORS = "\t,;|"
_MAX_TITLE_ROW_COUNT = 30
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# Detection holds the file in memory, so a larger one is streamed as UTF-8.
_MAX_DETECTED_BYTES = 100_000_000


class _CsvParseError(InputError):
    """The file cannot be parsed with the given separator."""


@dataclass(frozen=True)
class Table:
    """A table whose header row has been located. Column lookup ignores letter case."""

    path: Path
    separator: str
    header_line_number: int
    header: list[str]
    worksheet_index: int = 0
    worksheet_name: str = ""
    id_column: str = ""
    max_row_count: int | None = None

    @cached_property
    def _column_indices(self) -> dict[str, int]:
        return {name.casefold(): index for index, name in enumerate(self.header) if name}

    def __contains__(self, name: str) -> bool:
        return name.casefold() in self._column_indices

    def get_column_index(self, name: str, referrer: str) -> int:
        """Return the index of the column `name`.

        Raises
        ------
        InputError
            If it is absent. The message says that `referrer`, such as a config key, names it.
        """
        if name not in self:
            column = find_column_with_role(name, self.header)
            hint = format_suggestion(column or name, filter(None, self.header))
            raise InputError(f"{self.path} has no column '{name}', which {referrer} names. {hint}")
        return self._column_indices[name.casefold()]

    def check_duplicate_columns(self) -> list[str]:
        """Return an error if any column name is repeated."""
        counts = Counter(name.casefold() for name in self.header if name)
        names = [self.header[self._column_indices[name]] for name in counts if counts[name] > 1]
        message = (
            f"{self.path} repeats the column {format_list(names)}. Rename or delete the copies."
        )
        return [message] if names else []

    def iter_rows(self) -> Iterator[NumberedRow]:
        """Iterate over the non-empty rows below the header, with their line numbers."""
        rows = read_rows(self.path, self.separator, self.worksheet_index, self.max_row_count)
        return (row for row in rows if row[0] > self.header_line_number)

    def format_row_length_error(self, line_number: int, cells: Sequence[str]) -> str:
        """Return the error for a row whose number of `cells` differs from the header's."""
        return (
            f"{self.path}, row {line_number} has {len(cells):,} cells under a header of "
            f"{len(self.header):,}. Add or remove cells, and quote any that contain the separator."
        )


def open_table(path: Path, id_column: str) -> Table:
    """Return the first result of `iter_tables`."""
    return next(iter_tables(path, id_column))


def iter_tables(
    path: Path,
    id_column: str,
    *,
    worksheet: str = "",
    id_pattern: re.Pattern[str] | None = None,
    id_key: str = "`columns.id`",
) -> Iterator[Table]:
    """Yield the table in a text file, or in each visible worksheet that has one.

    The header is the first row with the id column and at least one other cell. Title rows may
    precede it.

    Parameters
    ----------
    path
        A delimited text file, whose separator is detected, or a workbook.
    id_column
        Name of the id column.
    worksheet
        If given, the only worksheet to read, even if it is hidden. A text file ignores it.
    id_pattern
        Matches other names of the id column. Under those, spaces may separate the cells.
    id_key
        The config key that sets `id_column`, for error messages.

    Raises
    ------
    InputError
        If the file is unreadable or has no such table.
    """
    layouts = [(separator, 0, "") for separator in _SEPARATORS + " " * bool(id_pattern)]
    if is_workbook(path):
        with translate_read_errors(path):
            layouts = [("", *item) for item in _list_worksheets(path, worksheet)]
    widest_row: list[str] = []
    has_table = False
    for separator, worksheet_index, worksheet_name in layouts:
        with suppress(_CsvParseError):
            for line_number, cells in islice(
                read_rows(path, separator, worksheet_index), _MAX_TITLE_ROW_COUNT
            ):
                id_names = list(filter(id_pattern.fullmatch, cells)) if id_pattern else []
                if separator != " ":
                    id_names[:0] = [c for c in cells if c.casefold() == id_column.casefold()]
                    widest_row = max(widest_row, cells, key=lambda row: sum(map(bool, row)))
                if id_names and sum(map(bool, cells)) > 1:
                    has_table = True
                    location = worksheet_index, worksheet_name
                    yield Table(path, separator, line_number, cells, *location, id_names[0])
                    break
        if has_table and separator:
            return
    if has_table:
        return
    if len(widest_row) < 2:
        raise InputError(
            f"{path} contains no table. Give it a header with '{id_column}' and at least one more "
            "column, separated by tabs, commas or semicolons."
        )
    raise InputError(
        f"{path} has no column '{id_column}'. Give the id column that name, or set {id_key} "
        f"in the config. {format_suggestion(id_column, filter(None, widest_row))}"
    )


def read_rows(
    path: Path, separator: str, worksheet_index: int = 0, max_row_count: int | None = None
) -> Iterator[NumberedRow]:
    """Yield the line number and whitespace-stripped cells of each non-empty row of `path`.

    `separator` applies to a text file, and `worksheet_index` to a workbook. `max_row_count`
    defaults to `MAX_ROW_COUNT`.
    """
    max_row_count = max_row_count or MAX_ROW_COUNT
    rows = (
        iter_workbook_rows(path, worksheet_index)
        if is_workbook(path)
        else _iter_csv_rows(path, separator)
    )
    with translate_read_errors(path):
        for line_number, raw_cells in rows:
            cells = list(map(str.strip, raw_cells))
            if any(cells):
                if line_number > max_row_count:
                    raise InputError(
                        f"{path} exceeds the limit of {max_row_count:,} rows. Keep only the "
                        "rows of the study."
                    )
                yield line_number, cells


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert errors from reading `path` to `InputError`."""
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(
            f"{path} does not exist. Relative paths start from the study directory."
        ) from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or .xlsx.") from error
    except (OSError, CalamineError) as error:
        raise InputError(f"{path} cannot be read ({error}). Check it, or save it again.") from error


@lru_cache(maxsize=256)
def _detect_encoding(path: Path, signature: str) -> str:
    """Return the text encoding of `path`. The file's `signature` only keys the cache."""
    if path.stat().st_size > _MAX_DETECTED_BYTES:
        return "utf_8_sig"
    # Without sampled chunks nothing is guessed from the text: the first valid encoding is used.
    match = from_path(
        path, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None:
        raise InputError(
            f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as 'CSV UTF-8' or .xlsx."
        )
    return "utf_8_sig" if match.encoding == "utf_8" else match.encoding


def _iter_csv_rows(path: Path, separator: str) -> Iterator[NumberedRow]:
    """Yield each row of a delimited text file, with the line number at which it starts."""
    encoding = _detect_encoding(path, get_file_signature(path, include_ctime=True))
    with path.open(encoding=encoding, newline="") as file:
        lines = _iter_lines(path, file)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        line_number = 1
        try:
            for cells in reader:
                # Two unpaired quotes, such as ditto marks, merge the rows between them into a cell.
                merged_separator_count = (reader.line_num - line_number) * (len(cells) - 1)
                if merged_separator_count > 1 and any(
                    cell.count(separator) == merged_separator_count for cell in cells
                ):
                    raise csv.Error(f"a quoted cell extends to row {reader.line_num}")
                yield line_number, cells
                line_number = reader.line_num + 1
        except csv.Error as error:
            raise _CsvParseError(
                f"{path}, row {line_number}: {error}. Check for an unpaired quote."
            ) from error


def _iter_lines(path: Path, file: TextIO) -> Iterator[str]:
    """Yield the lines of `file`, enforcing `MAX_LINE_LENGTH`."""
    for text in iter(partial(file.readline, MAX_LINE_LENGTH + 1), ""):
        if len(text) > MAX_LINE_LENGTH:
            raise InputError(
                f"{path} has a row over the limit of {MAX_LINE_LENGTH:,} characters. Use fewer "
                "features."
            )
        yield text


def is_workbook(path: Path) -> bool:
    """Return whether `path` has the suffix of an Excel or OpenDocument workbook."""
    return path.suffix.lower() in _WORKBOOK_SUFFIXES


def _list_worksheets(path: Path, name: str) -> list[tuple[int, str]]:
    """List the index and name of the worksheet `name`, or by default of each visible one."""
    sheets = [
        (index, sheet)
        for index, sheet in enumerate(_open_workbook(path).sheets_metadata)
        if sheet.typ == SheetTypeEnum.WorkSheet
    ]
    if not name:
        return [(i, sheet.name) for i, sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    for index, sheet in sheets:
        if normalize_text(sheet.name) == normalize_text(name):
            return [(index, sheet.name)]
    raise InputError(
        f"{path} has no worksheet '{name}'. Set the group's `worksheet` to one of: "
        f"{format_list(sheet.name for _, sheet in sheets)}."
    )


def iter_workbook_rows(path: Path, index: int) -> Iterator[NumberedRow]:
    """Yield the row number and the cells, as strings, of each row of worksheet `index`."""
    try:
        sheet = _open_workbook(path).get_sheet_by_index(index, load_merged_cells=False)
    except CalamineError as error:
        raise InputError(f"{path} cannot be read ({error}). {_WORKBOOK_SIZE_HINT}") from error
    row_count, column_count = (last + 1 for last in sheet.end or (0, 0))
    if row_count * column_count > MAX_CELL_COUNT:
        raise InputError(
            f"{path}: the sheet '{sheet.name}' reaches row {row_count:,} and column "
            f"{column_count:,}, and the limit is {MAX_CELL_COUNT:,} cells. {_WORKBOOK_SIZE_HINT}"
        )
    for line_number, cells in enumerate(sheet.to_python(skip_empty_area=False), start=1):
        # A workbook stores the id 17 as the float 17.0.
        texts = [
            str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell) for cell in cells
        ]
        yield line_number, texts


def _open_workbook(path: Path) -> CalamineWorkbook:
    with path.open("rb") as file:
        return CalamineWorkbook.from_filelike(file)
