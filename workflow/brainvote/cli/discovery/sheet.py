"""Join the participants and the selected files into the drafted sample sheet."""

import csv
import io
from collections import defaultdict
from collections.abc import Sequence

from brainvote.cli.discovery.participants import (
    ID_COLUMN,
    VISIT_COLUMN,
    DraftNotes,
    ParticipantTable,
    SheetRow,
    find_first_session,
)
from brainvote.cli.discovery.scan_matching import MAX_EXAM_INTERVAL_DAYS, SubjectSession
from brainvote.cli.discovery.sources import ImagingSource
from brainvote.dataset.cells import is_blank, parse_number
from brainvote.utils.errors import format_list

SAMPLE_SHEET_FILENAME = "participants.tsv"
VISIT_AGE_COLUMN = "AGE_AT_VISIT"


def format_scan(scan: SubjectSession) -> str:
    """Return the subject's id, followed by a slash and the session if there is one."""
    return "/".join(filter(None, scan))


def assign_missing_sessions(
    participants: ParticipantTable, sources: Sequence[ImagingSource], notes: DraftNotes
) -> None:
    """Assign the files whose paths have no session to their subject's first session.

    The candidates are the sessions of the subject's other files, or else the listed sessions.
    """
    imaged_sessions = defaultdict(set)
    for subject_id, session in (scan for source in sources for scan in source.scans if scan[1]):
        imaged_sessions[subject_id].add(session)
    for source in sources:
        new_scans, assumed_scans = {}, []
        subjects_with_sessions = {subject_id for subject_id, session in source.scans if session}
        for subject_id, _ in (
            scan for scan in source.scans if scan[0] not in subjects_with_sessions
        ):
            if sessions := imaged_sessions[subject_id] or participants.list_sessions(subject_id):
                new_scans[subject_id, ""] = scan = subject_id, find_first_session(sessions)
                assumed_scans += [format_scan(scan)] if len(sessions) > 1 else []
        source.rename_scans(new_scans)
        if assumed_scans:
            notes.required_edits.append(
                f"The paths for `{source.stage}` name no visit, so each is taken as its subject's "
                f"first: {format_list(assumed_scans)}. If one is later, correct its visit and "
                "its label."
            )


def build_sheet_rows(
    participants: ParticipantTable,
    sources: Sequence[ImagingSource],
    label_column: str,
    notes: DraftNotes,
) -> tuple[list[SheetRow], list[str]]:
    """Build the sample sheet, with one row for each scan.

    Returns
    -------
    rows : list of SheetRow
    keep_columns : list of str
        A yes/no column `has_<stage>` for each stage whose images some scans lack.
    """
    scans = sorted({scan for source in sources for scan in source.scans}) or [
        (row[ID_COLUMN], session)
        for row in participants.subjects.values()
        for session in participants.list_sessions(row[ID_COLUMN]) or [""]
    ]
    _record_subject_mismatches(participants, scans, notes)
    unlabeled_scans = _record_session_mismatches(participants, scans, label_column, notes)

    rows, has_visits = [], any(session for _, session in scans)
    for scan in scans:
        id_cells = {ID_COLUMN: scan[0]} | ({VISIT_COLUMN: scan[1]} if has_visits else {})
        cells = participants.get_row(*scan)
        cells[label_column] = "" if scan in unlabeled_scans else cells.get(label_column, "")
        rows.append(
            id_cells
            | {name: cells[name] for name in cells if name not in (ID_COLUMN, VISIT_COLUMN)}
        )
    if participants.is_adni:
        _add_visit_ages(rows, notes)
    keep_columns = []
    for source in (source for source in sources if source.scans):
        source_cells = [source.scans.get(scan) for scan in scans]
        if None in source_cells:
            keep_columns.append(f"has_{source.stage}")
            notes.detections.append(
                f"{source_cells.count(None)} of {len(source_cells)} scans have no images for "
                f"`{source.stage}`, so `keep` excludes them."
            )
        for row, scan_cells in zip(rows, source_cells, strict=True):
            row |= scan_cells or {}
            if None in source_cells:
                row[keep_columns[-1]] = "no" if scan_cells is None else "yes"
    return rows, keep_columns


def _record_subject_mismatches(
    participants: ParticipantTable, scans: Sequence[SubjectSession], notes: DraftNotes
) -> None:
    """Record the listed subjects without images, and the subjects with images but no row."""
    scanned_subjects = {subject_id.casefold(): subject_id for subject_id, _ in scans}
    if unscanned_ids := [
        row[ID_COLUMN] for key, row in participants.subjects.items() if key not in scanned_subjects
    ]:
        notes.detections.append(
            f"Excluded because they have no images: {format_list(unscanned_ids)}."
        )
    unlisted_ids = [
        subject_id
        for key, subject_id in scanned_subjects.items()
        if key not in participants.subjects
    ]
    if unlisted_ids and participants.subjects:
        notes.required_edits.append(
            "These subjects have images but were not listed, so they have no label in "
            f"{SAMPLE_SHEET_FILENAME}: {format_list(unlisted_ids)}."
        )


def _record_session_mismatches(
    participants: ParticipantTable,
    scans: Sequence[SubjectSession],
    label_column: str,
    notes: DraftNotes,
) -> set[SubjectSession]:
    """Record the sessions that are only listed or only imaged; return those without a label."""
    scan_set = set(scans)
    if unscanned_sessions := [
        f"{subject_id}/{session}"
        for subject_id in dict.fromkeys(subject_id for subject_id, _ in scans)
        for session in participants.list_sessions(subject_id)
        if (subject_id, session) not in scan_set
    ]:
        notes.detections.append(
            f"These listed sessions have no images: {format_list(unscanned_sessions)}."
        )
    unlisted_scans = [
        scan
        for scan in scans
        if participants.visits
        and scan[0].casefold() in participants.subjects
        and scan[1] not in participants.list_sessions(scan[0])
    ]
    # Where each session has its own label, the subject's could be out of date.
    unlabeled_scans = [
        scan
        for scan in unlisted_scans
        if any(label_column in row for row in participants.get_visit_rows(scan[0]))
    ]
    if unlabeled_scans:
        hint = (
            " ADNI's files match by a visit code, an image id, or a date within "
            f"{MAX_EXAM_INTERVAL_DAYS} days of an EXAMDATE written as YYYY-MM-DD."
        )
        notes.required_edits.append(
            "These scans match no listed session, so they have no label: "
            f"{format_list(map(format_scan, unlabeled_scans))}. To use them, fill their "
            f"{label_column} in {SAMPLE_SHEET_FILENAME}.{hint if participants.is_adni else ''}"
        )
    if other_scans := sorted(set(unlisted_scans) - set(unlabeled_scans)):
        notes.detections.append(
            "These scans match no listed session, so they have their subject's label: "
            f"{format_list(map(format_scan, other_scans))}."
        )
    return set(unlabeled_scans)


def _add_visit_ages(rows: Sequence[SheetRow], notes: DraftNotes) -> None:
    """Add `VISIT_AGE_COLUMN` if `rows` have later visits: ADNIMERGE's AGE is that at baseline."""
    age_cells = [row.get("AGE", "") for row in rows]
    # The R package writes a dot.
    interval_cells = [row.get("Years_bl", row.get("Years.bl", "")) for row in rows]
    ages, intervals = (
        [parse_number(cell) if not is_blank(cell) else None for cell in cells]
        for cells in (age_cells, interval_cells)
    )
    if any(ages) and any(intervals) and not any(VISIT_AGE_COLUMN in row for row in rows):
        notes.detections.append(f"AGE is the age at baseline; {VISIT_AGE_COLUMN} adds Years_bl.")
        # A sheet that mixes decimal marks cannot serve as a feature table.
        decimal_mark = "," if any("," in cell for cell in (*age_cells, *interval_cells)) else "."
        for row, age, interval in zip(rows, ages, intervals, strict=True):
            cell = f"{age + interval:.1f}" if age and age > 0 and interval is not None else ""
            row[VISIT_AGE_COLUMN] = cell.replace(".", decimal_mark)


def format_sample_sheet(rows: Sequence[SheetRow], default_header: Sequence[str]) -> str:
    """Return `rows` as TSV, or only `default_header` if there are none."""
    header = dict.fromkeys([name for row in rows for name in row] or default_header)
    buffer = io.StringIO()
    table = [list(header), *([row.get(name, "") for name in header] for row in rows)]
    csv.writer(buffer, delimiter="\t", lineterminator="\n").writerows(
        map(escape_formula, cells) for cells in table
    )
    return buffer.getvalue()


def escape_formula(cell: str) -> str:
    """Prefix a quote to a cell that a spreadsheet would evaluate: users edit this sheet."""
    is_formula = len(cell) > 1 and cell[0] in "=+-@" and parse_number(cell) is None
    return f"'{cell}" if is_formula else cell
