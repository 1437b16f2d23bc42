"""Parsing of table cells as missing values, numbers and labels."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from brainvote.utils.typing import BoolArray, FloatArray

# Numbers that conventionally encode a missing value, as -1 and -4 do in ADNI's tables.
MISSING_VALUE_CODES = (-1, -4, -9, -99, -999, -9999)
# A measurement rarely equals one of these exactly, so any outlier that does is a code.
LONG_MISSING_VALUE_CODES = tuple(
    sign * code for code in (777, 888, 999, 7777, 8888, 9999, 99999, 999999) for sign in (1, -1)
)
OUTLYING_MISSING_VALUE_CODES = (-9, 88, -88, 99, -99, *LONG_MISSING_VALUE_CODES)
_MIN_LONG_CODE_Z_SCORE = 6
# How many times a short code must exceed the other values; the more skewed they are, the more.
_SHORT_CODE_RATIO_RANGE = (3, 10)
_MIN_CODE_Z_SCORE = 4
_MIN_VALID_VALUE_COUNT = 5
_MISSING_VALUE_TOKENS = {"", "n/a", "na", "nan", "#n/a", "<na>", "null", "."}
_AMBIGUOUS_COMMA_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
# Thousands separators that cannot be decimal marks: 1,234.5 or 1.234,5 or 1 234.
_DIGIT_GROUPING_PATTERN = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<mark>[,.\s])\d{3}((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?"
)
_NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_CENSORED_NUMBER_PATTERN = re.compile(r"(?:[<>]=?|[≤≥])\s*(\d[\d.,]*)|(\d[\d.,]*)\s*\+")
# The soft hyphen, zero-width space, word joiner and byte-order mark, which come with pasted text.
_INVISIBLE_CHARACTERS = dict.fromkeys((0xAD, 0x200B, 0x2060, 0xFEFF))


def normalize_text(text: str) -> str:
    """Normalize the letter case, whitespace and Unicode form of `text`, for comparison."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text.translate(_INVISIBLE_CHARACTERS))
    return " ".join(text.casefold().split())


def is_blank(cell: str) -> bool:
    """Return whether `cell` is empty or a missing-value token such as n/a."""
    return cell.casefold() in _MISSING_VALUE_TOKENS


def is_blank_id(cell: str) -> bool:
    """Return whether an id is blank. Letters alone, as in the initials NA, are a valid id."""
    return is_blank(cell) and not cell.isalpha()


def parse_number(cell: str) -> float | None:
    """Parse a number with a decimal point or comma; return NaN if blank, `None` if not numeric."""
    if is_blank(cell):
        return np.nan
    cell = cell.replace("−", "-")
    return float(cell.replace(",", ".")) if _NUMBER_PATTERN.fullmatch(cell) else None


def strip_censoring_sign(cell: str) -> str:
    """Return the bound of a censored number such as 89+ or >89, and any other `cell` unchanged."""
    match = _CENSORED_NUMBER_PATTERN.fullmatch(cell)
    return match[1] or match[2] if match else cell


def strip_censoring_signs(cells: Sequence[str]) -> list[str]:
    """Apply `strip_censoring_sign` to each of `cells`."""
    return list(map(strip_censoring_sign, cells))


def normalize_label(cell: str) -> str:
    """Normalize a label for comparison: AD equals ad, and 1 equals 1.0 and 1,0."""
    cell = normalize_text(cell)
    number = None if is_blank(cell) else parse_number(cell)
    return cell if number is None else repr(number)


def _strip_thousands_separators(cell: str) -> str:
    """Remove the thousands separators of `cell`, if they cannot be decimal marks."""
    match = _DIGIT_GROUPING_PATTERN.fullmatch(cell)
    if match and not _NUMBER_PATTERN.fullmatch(cell):
        return cell.replace(match["mark"], "")
    return cell


def parse_column(cells: Sequence[str]) -> tuple[FloatArray, list[int]]:
    """Parse the `cells` of one column, as `NumberParser.parse_row` does a row.

    The points in 1.407.914 separate thousands, unless another cell has a single point.
    """
    if all(cell.count(".") != 1 or is_blank(cell) for cell in cells):
        cells = list(map(_strip_thousands_separators, cells))
    return NumberParser().parse_row(0, cells)


class NumberParser:
    """Parses the numbers of one table, and tracks whether its commas are ambiguous."""

    def __init__(self) -> None:
        self._first_comma_cell: tuple[int, str] | None = None
        self._has_decimal_point = self._has_decimal_comma = False

    def parse_row(self, line_number: int, cells: Sequence[str]) -> tuple[FloatArray, list[int]]:
        """Parse `cells`, which are on line `line_number` of the table.

        Returns
        -------
        numbers : shape (cell_count,)
            NaN for each blank or non-numeric cell.
        text_indices
            Indices of the non-numeric cells.
        """
        joined = "".join(cells)
        if "," in joined or len(joined.split(maxsplit=1)) > 1:
            cells = list(map(_strip_thousands_separators, cells))
            joined = "".join(cells)
        if "." in joined and not self._has_decimal_point:
            self._has_decimal_point = any(
                "." in cell and _NUMBER_PATTERN.fullmatch(cell.lstrip("−")) for cell in cells
            )
        if "," in joined and not self._has_decimal_comma:
            comma_cells = [cell for cell in cells if "," in cell and parse_number(cell) is not None]
            if comma_cells:
                self._first_comma_cell = self._first_comma_cell or (line_number, comma_cells[0])
                self._has_decimal_comma = not all(
                    map(_AMBIGUOUS_COMMA_PATTERN.fullmatch, comma_cells)
                )
        try:
            # float() would parse "inf" and the id 002_0295 as numbers.
            if "_" not in joined and "inf" not in joined.casefold():
                return np.array([cell or "nan" for cell in cells], np.float64), []
        except ValueError:
            pass
        numbers = [parse_number(cell) for cell in cells]
        text_indices = [index for index, number in enumerate(numbers) if number is None]
        return np.array(numbers, np.float64), text_indices

    def check_decimal_separator(self, path: object) -> list[str]:
        """Return an error naming `path` if the commas parsed so far could separate thousands."""
        if self._first_comma_cell is None or (
            self._has_decimal_comma and not self._has_decimal_point
        ):
            return []
        line_number, cell = self._first_comma_cell
        detail = ", and other numbers have a point" if self._has_decimal_point else ""
        return [
            f"{path}, row {line_number}: the comma in '{cell}' could mark decimals or thousands"
            f"{detail}. Use one decimal mark throughout, and no thousands separator."
        ]


def detect_missing_codes(column: FloatArray) -> BoolArray:
    """Find the values of a numeric column that probably encode a missing value.

    `MISSING_VALUE_CODES` count as such if they are the only negative values, and the lowest is an
    outlier with respect to the non-negative values. So do the cells of `detect_outlying_codes`.

    Parameters
    ----------
    column : shape (scan_count,)
        Values, with NaN for blank cells.

    Returns
    -------
    BoolArray of shape (scan_count,)
        True for each missing-value code.
    """
    is_outlying = detect_outlying_codes(column)
    column = np.where(is_outlying & (column > 0), np.nan, column)
    is_code, valid_values = np.isin(column, MISSING_VALUE_CODES), column[column >= 0].astype(float)
    if (
        not is_code.any()
        or len(valid_values) < _MIN_VALID_VALUE_COUNT
        or (column[~is_code] < 0).any()
        or np.isin(column[~np.isnan(column)], (-1, 0, 1)).all()
    ):
        return is_outlying
    distance = valid_values.mean() - column[is_code].min()
    return is_outlying | (is_code & (distance > _MIN_CODE_Z_SCORE * valid_values.std()))


def detect_outlying_codes(column: FloatArray) -> BoolArray:
    """Find the `OUTLYING_MISSING_VALUE_CODES` that lie far outside a column's other values.

    An age of 999 and a z-score of -999 are codes, whereas an age of 99 and a volume of 999 mm³ are
    measurements. `column` and the result have the shape (scan_count,).
    """
    is_code = np.isin(column, OUTLYING_MISSING_VALUE_CODES)
    others = column[~is_code & ~np.isnan(column)].astype(float)
    if not is_code.any() or len(others) < _MIN_VALID_VALUE_COUNT:
        return np.zeros_like(is_code)
    magnitudes = np.abs(others[others != 0]) if others.any() else np.ones(1)
    min_ratio = np.clip(magnitudes.max() / np.median(magnitudes), *_SHORT_CODE_RATIO_RANGE)
    is_far = np.where(
        np.isin(column, LONG_MISSING_VALUE_CODES),
        np.abs(column - others.mean()) > _MIN_LONG_CODE_Z_SCORE * others.std(),
        np.abs(column) > min_ratio * magnitudes.max(),
    )
    return is_code & is_far & ((column < others.min()) | (column > others.max()))
