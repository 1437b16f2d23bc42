"""List a dataset's files, and report the directories from which nothing is used."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from brainvote.cli.discovery.participants import DraftNotes
from brainvote.cli.discovery.scan_matching import ScanMatcher
from brainvote.utils.errors import format_list

_SKIPPED_DIRECTORY_NAMES = {"sourcedata", "code", "figures", "work", "origdata"}
_FREESURFER_DIRECTORY_NAMES = {"mri", "surf", "label", "scripts", "tmp", "touch", "trash"}
_FREESURFER_TEMPLATE_PATTERN = re.compile(r"fsaverage.*|[lr]h\.EC_average|cvs_avg35.*")
_DICOM_SUFFIXES = (".dcm", ".ima")
_DATA_SUFFIXES = (
    *(".nii", ".nii.gz", ".img", ".mgz", ".mgh", ".mnc", ".mif", ".nrrd", ".gii", ".stats"),
    *_DICOM_SUFFIXES,
)


def list_dataset_files(directory: Path, notes: DraftNotes) -> list[Path]:
    """List each non-hidden file, relative to `directory`; enter linked directories only once.

    `notes` receives the directories that are unreadable, or are skipped because of their names.
    """
    files: list[Path] = []
    visited, skipped_directories = set(), []
    errors: list[OSError] = []
    for parent, subdirectories, names in os.walk(
        directory, onerror=errors.append, followlinks=True
    ):
        if (resolved_parent := Path(parent).resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(resolved_parent)
        relative_parent = Path(parent).relative_to(directory)
        skipped_names = _SKIPPED_DIRECTORY_NAMES.intersection(subdirectories)
        skipped_directories += [relative_parent / name for name in sorted(skipped_names)]
        # A finished FreeSurfer subject has hundreds of other files.
        if "stats" in subdirectories and os.path.exists(Path(parent, "stats/aseg.stats")):  # noqa: PTH110
            skipped_names |= _FREESURFER_DIRECTORY_NAMES
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if name[0] != "."
            and name not in skipped_names
            and not _FREESURFER_TEMPLATE_PATTERN.fullmatch(name)
        )
        files += (relative_parent / name for name in sorted(names) if name[0] != ".")
    # BIDS reserves these two names for other things than data.
    if skipped := [path for path in skipped_directories if path.name not in ("code", "figures")]:
        notes.detections.append(
            f"Not searched: {format_list(skipped)}. To use one, give it as the dataset."
        )
    if errors:
        descriptions = (f"{error.filename} ({error.strerror})" for error in errors)
        notes.required_edits.append(
            f"These directories cannot be read: {format_list(descriptions)}. If the study needs "
            "them, correct their permissions and draft it again."
        )
    return files


def record_unusable_directories(
    files: Sequence[Path],
    recognized_paths: Collection[Path],
    matcher: ScanMatcher,
    notes: DraftNotes,
) -> None:
    """Record each outermost directory that has imaging data or a subject's id, but nothing usable.

    Parameters
    ----------
    files
        The dataset's files.
    recognized_paths
        The files and whole directories that other notes report as selected or skipped.
    matcher
        Finds the subjects, whose directories of one name are reported together.
    notes
        Receives the note.
    """
    used_directories = {parent for path in recognized_paths for parent in path.parents} | {Path()}
    files_by_directory = defaultdict(list)
    for path in files:
        unused_parents = [parent for parent in path.parents if parent not in used_directories]
        if unused_parents and unused_parents[-1] not in recognized_paths:
            files_by_directory[unused_parents[-1]].append(path)
    directories_by_pattern = defaultdict(list)
    for directory, paths in files_by_directory.items():
        if matcher.find_subject_token(directory.name):
            directories_by_pattern[str(directory)].append(directory)
        elif any(path.name.casefold().endswith(_DATA_SUFFIXES) for path in paths):
            token = matcher.find_subject_token(str(directory))
            pattern = str(directory).replace(token, "*") if token else str(directory)
            directories_by_pattern[pattern].append(directory)
    if directories_by_pattern:
        descriptions = (
            f"{pattern} ({len(directories)} directories)" if directories[1:] else directories[0]
            for pattern, directories in directories_by_pattern.items()
        )
        unused_files = (path for paths in files_by_directory.values() for path in paths)
        notes.detections.append(
            f"No file has a recognised name in {format_list(descriptions)}."
            + format_dicom_hint(unused_files)
        )


def format_dicom_hint(files: Iterable[Path]) -> str:
    """Return a sentence on converting DICOM if `files` include any, or an empty string."""
    has_dicom = any(path.suffix.casefold() in _DICOM_SUFFIXES for path in files)
    return " Convert DICOM files to NIfTI first, such as with dcm2niix." if has_dicom else ""
