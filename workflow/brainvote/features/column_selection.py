"""Lookup of a source's columns by name or glob pattern, across files and FreeSurfer versions."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import translate
from typing import Any

from brainvote.utils.errors import format_suggestion

ETIV_NAME = "eTIV"
# Spellings of FreeSurfer 5 and 6, and of asegstats2table, with those of FreeSurfer 7's stats files.
_FREESURFER_RENAMES = {
    r"(?<=Thalamus)-Proper\*?": "",
    "G&S_": "G_and_S_",
    "CorticalWhiteMatter": "CerebralWhiteMatter",
    "^(EstimatedTotal)?IntraCranialVol$": ETIV_NAME,
}
_RENAME_PATTERNS = [(re.compile(old, re.I), new) for old, new in _FREESURFER_RENAMES.items()]
_GLOB_CHARACTERS = frozenset("*?[")


def unify_freesurfer_name(name: str) -> str:
    """Return FreeSurfer 7's spelling of a region or measure; any other `name` is unchanged."""
    for pattern, replacement in _RENAME_PATTERNS:
        name = pattern.sub(replacement, name)
    return name


class ColumnIndex:
    """The columns of one or more files. Lookup ignores letter case and FreeSurfer's renames.

    Attributes
    ----------
    names
        The first spelling of each column.
    """

    def __init__(self, names: Sequence[str] = ()) -> None:
        self.names: list[str] = []
        self._exact_indices: dict[str, int] = {}
        self._unified_indices: dict[str, int] = {}
        self.add_columns(names)

    def add_columns(self, names: Sequence[str]) -> list[int]:
        """Add the columns of one file, and return the index of each.

        Two spellings of a region within one file stay two columns.
        """
        claimed_indices = {self._exact_indices.get(name.casefold()) for name in names}
        indices = []
        for name in names:
            index = self._exact_indices.get(name.casefold())
            if index is None:
                key = unify_freesurfer_name(name).casefold()
                index = self._unified_indices.setdefault(key, len(self.names))
                if index == len(self.names) or index in claimed_indices:
                    index = len(self.names)
                    self.names.append(name)
                self._exact_indices[name.casefold()] = index
                claimed_indices.add(index)
            indices.append(index)
        return indices

    def find_column(self, name: str) -> int | None:
        """Return the index of the column `name`, or `None`."""
        if (index := self._exact_indices.get(name.casefold())) is not None:
            return index
        return self._unified_indices.get(unify_freesurfer_name(name).casefold())

    def match_patterns(
        self, patterns: Iterable[str], key: str, origin: str, errors: list[str]
    ) -> tuple[set[int], set[int]]:
        """Find the columns that the names or glob `patterns` of the group's `key` select.

        A pattern that equals a column's name is no glob. One that selects nothing adds an error
        that names `origin` to `errors`.

        Returns
        -------
        matched_indices
            All selected columns.
        named_indices
            Those that are selected by name.
        """
        matched_indices: set[int] = set()
        named_indices: set[int] = set()
        for pattern in patterns:
            if (index := self.find_column(pattern)) is not None:
                named_indices.add(index)
            elif indices := self._match_glob(pattern):
                matched_indices |= indices
            else:
                errors.append(
                    f"{origin} has no column '{pattern}', which the group's `{key}` names. "
                    + format_suggestion(pattern, filter(None, self.names))
                )
        return matched_indices | named_indices, named_indices

    def _match_glob(self, pattern: str) -> set[int]:
        """Return the indices of the columns with a spelling that matches the glob `pattern`."""
        if _GLOB_CHARACTERS.isdisjoint(pattern):
            return set()
        match = re.compile(translate(pattern.casefold())).match
        return {index for name, index in self._exact_indices.items() if match(name)}


@dataclass(frozen=True)
class ColumnSelection:
    """The result of a group's `columns` and `ignore`, as indices into a `ColumnIndex`.

    Attributes
    ----------
    indices
        The selected columns, in ascending order.
    listed_indices
        Those that `columns` lists by name.
    ignored_indices
        The columns that `ignore` matches.
    """

    indices: list[int]
    listed_indices: set[int]
    ignored_indices: set[int]


def select_columns(
    columns: ColumnIndex,
    settings: Mapping[str, Any],
    opt_in_indices: set[int],
    origin: str,
    errors: list[str],
) -> ColumnSelection:
    """Apply a group's `columns` and `ignore`.

    Parameters
    ----------
    columns
        All columns of the source.
    settings
        The group's section of the config.
    opt_in_indices
        Columns that are selected only by name, and neither by default nor by a glob pattern.
    origin, errors
        As in `ColumnIndex.match_patterns`.
    """
    matched, listed = columns.match_patterns(settings.get("columns", []), "columns", origin, errors)
    ignored, _ = columns.match_patterns(settings.get("ignore", []), "ignore", origin, errors)
    candidates = matched if "columns" in settings else set(range(len(columns.names)))
    selected = (candidates - opt_in_indices | listed) - ignored
    return ColumnSelection(sorted(selected), listed - ignored, ignored)
