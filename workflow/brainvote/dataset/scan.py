"""A scan: one row of the sample sheet."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from brainvote.dataset.cells import is_blank, normalize_text

ScanKey = tuple[str, str]

# The keys of the config's `columns` that are attributes of a `Scan`.
SCAN_ROLES = ("id", "visit", "label")

# Lower-case names of columns that usually identify subjects.
SUBJECT_COLUMN_PATTERN = re.compile(
    r"(subject|subj|participant|patient|person)[ _.-]?(id)?|ptid|rid"
)
_PLACEHOLDER_PATTERN = re.compile(r"\{([^{}]*)\}")


def make_scan_key(subject_id: str, visit: str) -> ScanKey:
    """Return the key that joins a scan to its table row or volume: normalized text, not numbers."""
    return normalize_text(subject_id), normalize_text(visit)


@dataclass(frozen=True)
class Scan:
    """One row of the sample sheet.

    Attributes
    ----------
    id, visit, label
        The cells with these roles. `visit` is empty if the study has no visit column.
    line_number
        Line of the row in the sheet.
    cells
        All cells of the row, by lower-case column name.
    """

    id: str
    visit: str = ""
    label: str = ""
    line_number: int = 0
    cells: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def key(self) -> ScanKey:
        """The normalized id and visit."""
        return make_scan_key(self.id, self.visit)

    @property
    def aliases(self) -> set[str]:
        """The normalized names that select only this scan in `exclude` or `ids`."""
        subject_id, visit = self.key
        return {f"{subject_id}/{visit}", f"{subject_id}_{visit}"} if visit else {subject_id}

    def is_listed_in(self, names: Iterable[str]) -> bool:
        """Return whether `names`, such as `exclude`, contains this scan or its subject."""
        return not {self.key[0], *self.aliases}.isdisjoint(map(normalize_text, names))

    def __str__(self) -> str:
        return f"{self.id}/{self.visit}" if self.visit else self.id

    def expand_pattern(self, pattern: str) -> str | None:
        """Replace each {column} in `pattern` with its cell; return `None` if one is blank."""
        cells = (self.cells[name.casefold()] for name in list_placeholders(pattern))
        # The id NA is no missing value.
        if any(is_blank(cell) and cell.casefold() != self.key[0] for cell in cells):
            return None
        return _PLACEHOLDER_PATTERN.sub(
            lambda match: self.cells[match[1].strip().casefold()], pattern
        )


def list_placeholders(pattern: str) -> list[str]:
    """List the column names that `pattern` contains in braces."""
    return [name.strip() for name in _PLACEHOLDER_PATTERN.findall(pattern)]
