"""Read a dataset's participants and sessions, and infer its label column and control class."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from brainvote.dataset.cells import is_blank, normalize_label
from brainvote.dataset.table_reader import Table, open_table
from brainvote.utils.errors import InputError, format_list

ID_COLUMN, VISIT_COLUMN = "participant_id", "session_id"
SheetRow = dict[str, str]


@dataclass
class DraftNotes:
    """Messages about a draft: what was detected or inferred, and what the user must edit."""

    detections: list[str] = field(default_factory=list)
    required_edits: list[str] = field(default_factory=list)

    def format_lines(self) -> list[str]:
        """Return the headings and the notes, one line each even if a note has a line break."""
        notes_by_heading = {
            "Detected and inferred:": self.detections,
            "Required edits:": self.required_edits,
        }
        return [
            line
            for heading, notes in notes_by_heading.items()
            if notes
            for line in (
                heading,
                *(f"  - {_replace_nonprintable_characters(note)}" for note in notes),
            )
        ]


def _replace_nonprintable_characters(text: str) -> str:
    """Replace each non-printable character with a space."""
    return "".join(character if character.isprintable() else " " for character in text)


# In descending order of priority.
_LABEL_COLUMN_PATTERNS = (
    "^(diagnosis|dx)$",
    "diagnos|^dx",
    "group",
    "class|label",
    "disease|patholog|condition|status|cohort",
)
_CONTROL_LABEL_PATTERN = re.compile(
    r"hc|cn|nc|cu|ctr?l|(healthy|control|non.?demented).*|(.* )?normal( .*)?"
)
# These denote controls only in a column whose name matches _LABEL_COLUMN_PATTERNS.
_AMBIGUOUS_CONTROL_LABEL_PATTERN = re.compile(r"c|con|nl|hv|no|false|0\.0")
_MAX_CLASS_COUNT = 12
# As in ADNIMERGE's DX_bl and Clinica's diagnosis_sc.
BASELINE_SUFFIX_PATTERN = re.compile(r"[._ ](bl|sc|baseline)$", re.IGNORECASE)


def infer_label_column(rows: Sequence[Mapping[str, str]]) -> str | None:
    """Return the categorical column that most likely holds the diagnosis, or `None`."""
    cells_by_column = defaultdict(set)
    for row in rows:
        for name, cell in row.items():
            cells_by_column[name].add(cell)
    values_by_column = {
        name: {normalize_label(cell) for cell in cells if not is_blank(cell)}
        for name, cells in cells_by_column.items()
    }
    candidate_columns = [
        name for name in values_by_column if 2 <= len(values_by_column[name]) <= _MAX_CLASS_COUNT
    ]
    # A baseline diagnosis would mislabel the later visits of a subject who converts.
    categorical_columns = [
        name
        for name in candidate_columns
        if not BASELINE_SUFFIX_PATTERN.search(name)
        or BASELINE_SUFFIX_PATTERN.sub("", name) not in candidate_columns
    ]
    matching_columns = [
        name
        for pattern in _LABEL_COLUMN_PATTERNS
        for name in categorical_columns
        if re.search(pattern, name.casefold())
    ]
    columns_with_controls = [
        name
        for name in [*matching_columns, *categorical_columns]
        if any(map(_CONTROL_LABEL_PATTERN.fullmatch, values_by_column[name]))
    ]
    # A matching column name takes priority over a matching value such as "normal".
    candidates = (
        [name for name in columns_with_controls if name in matching_columns]
        + matching_columns
        + columns_with_controls
    )
    return next(iter(candidates), None)


def infer_control_class(classes: Sequence[str]) -> str | None:
    """Return the first of `classes` that matches a control label, or `None`."""
    matches = (
        name
        for pattern in (_CONTROL_LABEL_PATTERN, _AMBIGUOUS_CONTROL_LABEL_PATTERN)
        for name in classes
        if pattern.fullmatch(normalize_label(name))
    )
    return next(matches, None)


_ID_COLUMN_CANDIDATES = (
    ID_COLUMN,
    "ptid",
    "subject_id",
    "subject id",
    "subjectid",
    "subject",
    "participant",
    "id",
    "rid",
)
_ADNI_VISIT_COLUMNS = ("viscode2", "viscode")
_VISIT_COLUMN_PATTERN = re.compile(r"ses|vis|mri|scan|image|time", re.IGNORECASE)
BIDS_LABEL_PATTERN = r"[A-Za-z0-9+]+"
_BIDS_ENTITY_PATTERN = re.compile(rf"(?:sub|ses)-{BIDS_LABEL_PATTERN}")
_TABLE_SUFFIXES = (".tsv", ".csv", ".xlsx")
_SESSIONS_GLOB = "sub-*/sub-*_sessions.tsv"
_BASELINE_SESSION = "m0"
# ADNI's first scan is acquired at screening, and ADNIMERGE lists it under the baseline visit.
_SCREENING_SESSIONS = ("sc", "scmri")


def normalize_session(session: str) -> str:
    """Normalize a session for comparison: ses-M024 equals m24, and bl equals ses-M00."""
    label = re.sub(r"(?<!\d)0+(?=\d)", "", session.casefold().removeprefix("ses-"))
    return _BASELINE_SESSION if label in ("bl", "baseline") else label


def find_first_session(sessions: Collection[str]) -> str:
    """Return the baseline among `sessions`, or else the first in natural sort order."""

    def compute_sort_key(session: str) -> tuple[bool, str]:
        label = normalize_session(session)
        padded_label = re.sub(r"\d+", lambda match: match[0].zfill(12), label)
        return label not in (_BASELINE_SESSION, *_SCREENING_SESSIONS), padded_label

    return min(sorted(sessions), key=compute_sort_key)


@dataclass
class ParticipantTable:
    """The rows of a dataset's participant and session tables.

    Attributes
    ----------
    subjects
        Keyed by case-folded subject id.
    visits
        Keyed by case-folded subject id, then by case-folded session id.
    column_names
        The drafted sheet's names for `ID_COLUMN` and `VISIT_COLUMN`, which the rows use as keys.
    respelled_sessions
        For each listed session whose label is spelled differently in the paths: that spelling.
    """

    subjects: dict[str, SheetRow] = field(default_factory=dict)
    visits: dict[str, dict[str, SheetRow]] = field(default_factory=dict)
    column_names: dict[str, str] = field(
        default_factory=lambda: {ID_COLUMN: ID_COLUMN, VISIT_COLUMN: VISIT_COLUMN}
    )
    respelled_sessions: dict[str, str] = field(default_factory=dict)

    def get_row(self, subject_id: str, session: str) -> SheetRow:
        """Return the cells of one scan; an empty row if the subject is not listed.

        A session's cells, even empty ones, override the subject's, because a diagnosis can change.
        For an unlisted session, the cells that can change between sessions are empty.
        """
        subject_key = subject_id.casefold()
        visits = self.visits.get(subject_key, {})
        cells = visits.get(session.casefold()) or {
            name: cell if name in self._constant_columns else ""
            for row in visits.values()
            for name, cell in row.items()
        }
        return self.subjects.get(subject_key, {}) | cells

    @cached_property
    def _constant_columns(self) -> set[str]:
        """The columns, such as sex, that are seen never to change between a subject's sessions."""
        row_pairs = [pair for visits in self.visits.values() for pair in pairwise(visits.values())]
        names = {name for first_row, _ in row_pairs for name in first_row}
        return {
            name for name in names if all(old.get(name) == new.get(name) for old, new in row_pairs)
        }

    def get_visit_rows(self, subject_id: str) -> list[SheetRow]:
        """Return the session rows of one subject."""
        return list(self.visits.get(subject_id.casefold(), {}).values())

    def list_sessions(self, subject_id: str) -> list[str]:
        """List the sessions of one subject."""
        return [row[VISIT_COLUMN] for row in self.get_visit_rows(subject_id)]

    def find_session(self, subject_id: str, session: str) -> str | None:
        """Return the one listed session of `subject_id` that `session` denotes, or `None`."""
        if row := self.visits.get(subject_id.casefold(), {}).get(session.casefold()):
            return row[VISIT_COLUMN]
        label, sessions = normalize_session(session), self.list_sessions(subject_id)
        matches = [name for name in sessions if normalize_session(name) == label]
        if not matches and label in _SCREENING_SESSIONS:
            return self.find_session(subject_id, _BASELINE_SESSION)
        return matches[0] if len(matches) == 1 else None

    def list_visit_rows(self) -> list[SheetRow]:
        """Return the session rows of all subjects."""
        return [row for subject_visits in self.visits.values() for row in subject_visits.values()]

    def infer_label_column(self) -> str | None:
        """Return the result of `infer_label_column` for the subjects' and the sessions' rows."""
        return infer_label_column([*self.subjects.values(), *self.list_visit_rows()])

    @property
    def is_adni(self) -> bool:
        """Whether the id or the visit column has ADNI's name."""
        id_name, visit_name = (name.casefold() for name in self.column_names.values())
        return id_name == "ptid" or visit_name in _ADNI_VISIT_COLUMNS


def read_participants(
    dataset_directory: Path | None,
    files: Sequence[Path],
    sheet_path: Path | None,
    notes: DraftNotes,
) -> ParticipantTable:
    """Read the participants, with the id and the visit under their BIDS column names.

    Parameters
    ----------
    dataset_directory
        Searched for the nearest participant table that has labels, unless `sheet_path` is given.
    files
        The dataset's files, relative to `dataset_directory`.
    sheet_path
        The table to read.
    notes
        Receives the path of the table that was read.
    """
    entities = {name for file in files for name in _BIDS_ENTITY_PATTERN.findall(str(file))}
    paths = (
        [sheet_path]
        if sheet_path
        else _find_participant_tables(dataset_directory)
        if dataset_directory
        else []
    )
    tables = {path: _read_participant_table(path, dataset_directory, entities) for path in paths}
    if not tables:
        return ParticipantTable()
    path = next((path for path in tables if tables[path].infer_label_column()), next(iter(tables)))
    notes.detections.append(f"{len(tables[path].subjects)} subjects are listed in {path}.")
    if respellings := [" as ".join(pair) for pair in tables[path].respelled_sessions.items()]:
        notes.detections.append(
            f"Sessions are spelled as in the paths: {format_list(respellings)}."
        )
    return tables[path]


def _find_participant_tables(dataset_directory: Path) -> list[Path]:
    """List the participant tables in the directory, then above `derivatives` or TBSS's `stats`."""
    dataset_roots = [
        directory.parent
        for directory in (dataset_directory, *dataset_directory.parents)
        if directory.name == "derivatives"
    ]
    dataset_roots += [dataset_directory.parent] if dataset_directory.name == "stats" else []
    candidates = [
        path
        for directory in (dataset_directory, *dataset_roots)
        for stem in ("participants", "ADNIMERGE", "ADNIMERGE_[0-9]*")
        for suffix in _TABLE_SUFFIXES
        for path in sorted(directory.glob(stem + suffix))
    ]
    return list(filter(Path.is_file, candidates))


def _read_participant_table(
    path: Path, dataset_directory: Path | None, entities: set[str]
) -> ParticipantTable:
    """Read a participant table, and the BIDS session tables beside it or else in the dataset."""
    participants, rows = ParticipantTable(), []
    if _has_data_columns(path):
        table, id_column = _open_participant_table(path)
        rows = _read_table_rows(table, id_column, ID_COLUMN)
        participants.column_names[ID_COLUMN] = table.header[table.get_column_index(id_column, "")]
        if visit_column := _find_visit_column(path, rows):
            participants.column_names[VISIT_COLUMN] = visit_column
            rows = [rename_columns(row, {visit_column: VISIT_COLUMN}) for row in rows]
    sessions_paths = sorted(path.parent.glob(_SESSIONS_GLOB))
    if participants.is_adni:
        # Its rows are the visits already, under other ids than those of BIDS directories.
        sessions_paths = []
    elif dataset_directory and not sessions_paths and not any(VISIT_COLUMN in row for row in rows):
        sessions_paths = sorted(dataset_directory.glob(_SESSIONS_GLOB))
    for sessions_path in filter(_has_data_columns, sessions_paths):
        table = open_table(sessions_path, VISIT_COLUMN)
        for row in _read_table_rows(table, VISIT_COLUMN, VISIT_COLUMN):
            rows.append(row | {ID_COLUMN: sessions_path.parent.name})
    # ADNI's ids and visit codes stay as they are, since its other tables join on them.
    if not participants.is_adni:
        _normalize_bids_labels(rows, entities, participants)
    for column, name in participants.column_names.items():
        if name.casefold() == column:
            participants.column_names[column] = column
    for row in rows:
        subject_key = row[ID_COLUMN].casefold()
        has_visit = bool(row.get(VISIT_COLUMN))
        participants.subjects.setdefault(
            subject_key, {ID_COLUMN: row[ID_COLUMN]} if has_visit else row
        )
        if has_visit:
            visits = participants.visits.setdefault(subject_key, {})
            visits.setdefault(row[VISIT_COLUMN].casefold(), {}).update(row)
    return participants


def _normalize_bids_labels(
    rows: Sequence[SheetRow], entities: set[str], participants: ParticipantTable
) -> None:
    """Give the ids and sessions in `rows` the BIDS prefix and zero padding of the `entities`."""
    spellings = {name.casefold(): name for name in sorted(entities)}
    sessions_by_label: dict[str, list[str]] = {}
    for name in spellings.values():
        if name.startswith("ses-"):
            sessions_by_label.setdefault(normalize_session(name), []).append(name)
    for column, prefix in ((ID_COLUMN, "sub-"), (VISIT_COLUMN, "ses-")):
        listed_keys = {row.get(column, "").casefold() for row in rows}
        for row in (row for row in rows if row.get(column)):
            cell = row[column]
            spelling = spellings.get(cell.casefold()) or spellings.get((prefix + cell).casefold())
            if spelling is None and column == VISIT_COLUMN:
                matches = sessions_by_label.get(normalize_session(cell), [])
                if len(matches) == 1 and matches[0].casefold() not in listed_keys:
                    spelling = participants.respelled_sessions[cell] = matches[0]
            if spelling and spelling != cell:
                row[column] = spelling
                participants.column_names[column] = column


def rename_columns(row: SheetRow, new_names: Mapping[str, str]) -> SheetRow:
    """Return `row` with the columns in `new_names` renamed, in the same order."""
    return {new_names.get(name, name): cell for name, cell in row.items()}


def _has_data_columns(path: Path) -> bool:
    """Return False for a TSV file that has only an id column, which BIDS allows."""
    return not path.is_file() or path.suffix != ".tsv" or b"\t" in path.read_bytes()


def _open_participant_table(path: Path) -> tuple[Table, str]:
    """Open a table by the first known id column that it has; return both."""
    errors = []
    for name in _ID_COLUMN_CANDIDATES:
        try:
            return open_table(path, name), name
        except InputError as error:
            errors.append(error)
    if "`columns.id`" not in str(errors[0]):
        raise errors[0]
    raise InputError(
        f"{path} has no id column. Name it one of: {format_list(_ID_COLUMN_CANDIDATES)}."
    )


def _read_table_rows(table: Table, key_column: str, new_key_column: str) -> list[SheetRow]:
    """Return the rows that have a key, with `key_column` renamed to `new_key_column`."""
    new_names = {key_column: new_key_column, VISIT_COLUMN: VISIT_COLUMN}
    header = [new_names.get(name.casefold(), name) for name in table.header]
    rows = []
    for line_number, cells in table.iter_rows():
        if any(cells[len(header) :]):
            raise InputError(table.format_row_length_error(line_number, cells))
        padded_cells = zip(header, cells + [""] * len(header), strict=False)
        rows.append({name: cell for name, cell in padded_cells if name})
    return [row for row in rows if row[new_key_column]]


def _find_visit_column(path: Path, rows: Sequence[SheetRow]) -> str | None:
    """Return BIDS's or ADNI's visit column or, if ids repeat, one that distinguishes their rows."""

    def has_unique_rows(*columns: str) -> bool:
        return len({tuple(row[name].casefold() for name in columns) for row in rows}) == len(rows)

    header = list(rows[0]) if rows else []
    candidates = [name for key in _ADNI_VISIT_COLUMNS for name in header if name.casefold() == key]
    if VISIT_COLUMN in header:
        candidates = [VISIT_COLUMN]
    elif has_unique_rows(ID_COLUMN):
        return next(iter(candidates), None)
    candidates = candidates or list(filter(_VISIT_COLUMN_PATTERN.search, header))
    visit_column = next((name for name in candidates if has_unique_rows(ID_COLUMN, name)), None)
    if visit_column is None:
        keys = (ID_COLUMN, *candidates[:1])
        counts = Counter("/".join(row[name] for name in keys) for row in rows)
        duplicates = [name for name, count in counts.items() if count > 1]
        raise InputError(
            f"{path} has duplicate ids: {format_list(duplicates)}. Keep one row for each "
            f"subject, or distinguish their rows in a column {VISIT_COLUMN}."
        )
    return visit_column
