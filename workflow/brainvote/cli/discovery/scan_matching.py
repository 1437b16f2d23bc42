"""Identify the subject and the session of a path, by BIDS entities, ADNI's names or listed ids."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date

from brainvote.cli.discovery.participants import (
    BIDS_LABEL_PATTERN,
    ID_COLUMN,
    VISIT_COLUMN,
    ParticipantTable,
    SheetRow,
    rename_columns,
)

SubjectSession = tuple[str, str]

ADNI_ID_PATTERN = r"\d{3}_S_\d{4,5}"
ACQUISITION_ENTITY_PATTERN = rf"_(?:task|acq|ce|rec|dir|run|echo|part)-{BIDS_LABEL_PATTERN}"
DATE_PATTERN = r"\d{4}-\d\d-\d\d"
# A plus sign is part of a BIDS label, so sub-01 is no token of sub-01+2.
_TOKEN_START, _TOKEN_END = r"(?<![^\W_])(?<!\+)", r"(?![^\W_]|\+)"
_UNLISTED_SUBJECT_PATTERNS = (
    re.compile(rf"sub-{BIDS_LABEL_PATTERN}"),
    re.compile(ADNI_ID_PATTERN),
)
_SESSION_PATTERN = re.compile(rf"{_TOKEN_START}ses-{BIDS_LABEL_PATTERN}")
# Clinica converts the PTID 002_S_0295 to sub-ADNI002S0295.
_BIDS_ADNI_ID_PATTERN = re.compile(r"sub-(?:ADNI)?(\d{3})S(\d{4,5})", re.IGNORECASE)
_ADNI_VISIT_PATTERN = re.compile(
    rf"{_TOKEN_START}(bl|sc|scmri|m\d\d\d?){_TOKEN_END}", re.IGNORECASE
)
_ADNI_IMAGE_ID_PATTERN = re.compile(rf"{_TOKEN_START}I(\d+){_TOKEN_END}")
# ADNIMERGE's name, and those in the tables of the Image and Data Archive.
_IMAGE_ID_COLUMNS = ("imageuid", "image data id", "image id", "imageid", "image_id")
_EXAM_DATE_COLUMN = "examdate"
# ADNI's clinical visits are at least six months apart, so this is at most half an interval.
MAX_EXAM_INTERVAL_DAYS = 90


@dataclass(frozen=True)
class ScanMatch:
    """The scan that a path belongs to.

    Attributes
    ----------
    scan
        The subject and the session, spelled as in the participant table if they are listed. The
        session is empty if the path does not determine it.
    subject_token, session_token
        The substrings of the path that name them; the second may be empty.
    """

    scan: SubjectSession
    subject_token: str
    session_token: str


def compile_token_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern that matches any of `tokens` between separators, longest first."""
    alternatives = "|".join(map(re.escape, sorted(filter(None, tokens), key=len, reverse=True)))
    return re.compile(rf"{_TOKEN_START}(?:{alternatives or '(?!)'}){_TOKEN_END}", re.IGNORECASE)


class ScanMatcher:
    """Matches paths to the subjects and sessions of a participant table."""

    def __init__(self, participants: ParticipantTable) -> None:
        self._participants = participants
        self._listed_subject_pattern = compile_token_pattern(
            row[ID_COLUMN] for row in participants.subjects.values()
        )

    def starts_with_subject(self, text: str) -> bool:
        """Return whether `text` starts with a listed id, a BIDS subject or an ADNI name."""
        patterns = (self._listed_subject_pattern, *_UNLISTED_SUBJECT_PATTERNS)
        return text.startswith("ADNI_") or any(pattern.match(text) for pattern in patterns)

    def find_subject_token(self, path: str) -> str:
        """Return the substring of `path` that names a subject, or an empty string."""
        for pattern in _UNLISTED_SUBJECT_PATTERNS:
            if match := pattern.search(path):
                # A listed id may extend beyond the match, as in sub-01_b.
                listed_match = self._listed_subject_pattern.match(path, match.start())
                return max(match[0], listed_match[0] if listed_match else "", key=len)
        match = self._listed_subject_pattern.search(path)
        return match[0] if match else ""

    def match_path(self, path: str, fallback_id: str) -> ScanMatch:
        """Return the scan of `path`, whose subject defaults to `fallback_id`."""
        subject_token = self.find_subject_token(path) or fallback_id
        candidate_ids = [subject_token]
        if match := _BIDS_ADNI_ID_PATTERN.fullmatch(subject_token):
            candidate_ids.append(f"{match[1]}_S_{match[2]}")
        rows = (self._participants.subjects.get(name.casefold()) for name in candidate_ids)
        subject_id = next((row[ID_COLUMN] for row in rows if row), subject_token)
        session, session_token = self._find_session(path, subject_id, subject_token)
        return ScanMatch((subject_id, session), subject_token, session_token)

    def _find_session(self, path: str, subject_id: str, subject_token: str) -> tuple[str, str]:
        """Return the session of `path`, and the token that names it."""
        is_adni = bool(re.fullmatch(ADNI_ID_PATTERN, subject_id))
        match = _SESSION_PATTERN.search(path)
        if not match and (session := self._find_session_by_image_id(path, subject_id)):
            return session, ""
        if not match:
            # The session 01 is neither the 01 of sub-01 nor that of run-01.
            text = re.sub(ACQUISITION_ENTITY_PATTERN, "_", path)
            pattern = compile_token_pattern(
                [subject_token, *self._participants.list_sessions(subject_id)]
            )
            matches = (m for m in pattern.finditer(text) if m[0].lower() != subject_token.lower())
            match = next(matches, _ADNI_VISIT_PATTERN.search(text) if is_adni else None)
        if match:
            return self._participants.find_session(subject_id, match[0]) or match[0], match[0]
        if is_adni and (match := re.search(DATE_PATTERN, path)):
            return self._find_session_by_date(match[0], subject_id) or match[0], ""
        return "", ""

    def _find_session_by_image_id(self, path: str, subject_id: str) -> str | None:
        """Return the listed session that has the last ADNI image id in `path`, such as I45108."""
        for image_id in _ADNI_IMAGE_ID_PATTERN.findall(path)[-1:]:
            for row in self._participants.get_visit_rows(subject_id):
                cells = self._get_cells_by_key(row)
                for column in _IMAGE_ID_COLUMNS:
                    if cells.get(column, "").removeprefix("I").removesuffix(".0") == image_id:
                        return row[VISIT_COLUMN]
        return None

    def _find_session_by_date(self, scan_date_text: str, subject_id: str) -> str | None:
        """Return the listed session whose exam date is nearest, within the maximum interval."""
        scan_date, intervals = _parse_date(scan_date_text), {}
        for row in self._participants.get_visit_rows(subject_id):
            exam_date = _parse_date(self._get_cells_by_key(row).get(_EXAM_DATE_COLUMN, ""))
            if scan_date and exam_date:
                intervals[row[VISIT_COLUMN]] = abs((exam_date - scan_date).days)
        session = min(sorted(intervals), key=intervals.__getitem__, default=None)
        return session if session and intervals[session] <= MAX_EXAM_INTERVAL_DAYS else None

    def _get_cells_by_key(self, row: SheetRow) -> SheetRow:
        """Return `row` under its table's column names, case-folded."""
        cells = rename_columns(row, self._participants.column_names)
        return {name.casefold(): cell for name, cell in cells.items()}


def _parse_date(text: str) -> date | None:
    """Parse a leading ISO date. Other formats are ambiguous between days and months."""
    try:
        return date.fromisoformat(text[:10])
    except ValueError:
        return None
