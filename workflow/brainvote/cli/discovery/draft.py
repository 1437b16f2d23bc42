"""Draft a study's config and sample sheet from the contents of a dataset."""

import json
import re
from collections.abc import Mapping, Sequence
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from brainvote.cli.discovery.directories import (
    format_dicom_hint,
    list_dataset_files,
    record_unusable_directories,
)
from brainvote.cli.discovery.participants import (
    BASELINE_SUFFIX_PATTERN,
    ID_COLUMN,
    VISIT_COLUMN,
    DraftNotes,
    ParticipantTable,
    SheetRow,
    infer_control_class,
    read_participants,
    rename_columns,
)
from brainvote.cli.discovery.scan_matching import ScanMatcher
from brainvote.cli.discovery.series import ID_PLACEHOLDER, VISIT_PLACEHOLDER, find_series
from brainvote.cli.discovery.sheet import (
    SAMPLE_SHEET_FILENAME,
    assign_missing_sessions,
    build_sheet_rows,
    escape_formula,
    format_sample_sheet,
    format_scan,
)
from brainvote.cli.discovery.sources import (
    KINDS_BY_STAGE,
    Dataset,
    ImagingSource,
    build_source,
    describe_series,
    find_precomputed_tbss,
    select_series,
)
from brainvote.config.schema import load_schema
from brainvote.dataset.cells import is_blank, normalize_label
from brainvote.dataset.column_roles import ColumnRole, classify_column, get_column_rank
from brainvote.dataset.stratification import compute_majority_labels
from brainvote.utils.errors import InputError, format_list

CONFIG_FILENAME = "config.yaml"
_MIN_SUBJECTS_PER_CLASS = 3
_MAX_ENSEMBLE_GROUP_COUNT = 6
_IMAGE_STAGES = {"tbss", "vbm"}
_RECOGNIZED_NAMES = (
    "sub-01_T1w, sub-01_dwi, sub-01_FA, mwp1sub-01, ADNI_002_S_0295_MR_MPRAGE_..._I45108, "
    "all_FA_skeletonised, catROI_sub-01.xml or sub-01/stats/aseg.stats"
)


def infer_class_merges(rows: Sequence[SheetRow], label_column: str) -> dict[str, list[str]]:
    """Return `classes` for labels such as "MCI to Dementia", which older ADNIMERGE files have."""
    merges: dict[str, list[str]] = {}
    labels = {row[label_column] for row in rows}
    for label in sorted(labels):
        if match := re.fullmatch(r"(?:NL|MCI|Dementia) to (NL|MCI|Dementia)", label):
            merges.setdefault(match[1], sorted(labels & {match[1]})).append(label)
    return merges


def count_subjects_by_class(rows: Sequence[SheetRow], label_column: str) -> dict[str, int]:
    """Return the number of distinct subjects in each class, largest class first."""
    spellings: dict[str, str] = {}
    subjects_by_class: dict[str, set[str]] = {}
    for row in rows:
        if not is_blank(cell := row.get(label_column, "")):
            subjects_by_class.setdefault(
                spellings.setdefault(normalize_label(cell), cell), set()
            ).add(row[ID_COLUMN])
    return {
        name: len(subjects_by_class[name])
        for name in sorted(
            subjects_by_class, key=lambda name: (-len(subjects_by_class[name]), name)
        )
    }


def infer_contrasts(class_sizes: dict[str, int], notes: DraftNotes) -> list[list[str]]:
    """Pair the control class with every other class that is large enough.

    Parameters
    ----------
    class_sizes
        The number of subjects in each class, largest class first.
    notes
        Receives the inferences and the required edits.
    """
    if class_sizes:
        notes.detections.append(
            f"Subjects: {format_list(f'{name} {count}' for name, count in class_sizes.items())}."
        )
    if len(class_sizes) < 2:
        notes.required_edits.append(
            "Under `contrasts`, list the control class, then the patient class."
        )
        return []
    reference = infer_control_class(list(class_sizes))
    if reference:
        notes.detections.append(f"'{reference}' matches a control label, so it is the reference.")
    else:
        reference = next(iter(class_sizes))
        notes.required_edits.append(
            f"No class matches a control label, so the largest, '{reference}', is the reference. "
            "Confirm `contrasts`."
        )
    positive_classes = [name for name in class_sizes if name != reference]
    # A very small class would reduce the fold count of every contrast.
    min_class_size = min(_get_evaluation_default("folds"), class_sizes[positive_classes[0]])
    if small_classes := [name for name in positive_classes if class_sizes[name] < min_class_size]:
        notes.detections.append(f"Too few subjects for a contrast: {format_list(small_classes)}.")
    return [[reference, name] for name in positive_classes if name not in small_classes]


def list_stratum_sizes(
    rows: Sequence[SheetRow], label_column: str, contrast: list[str]
) -> list[int]:
    """Count the subjects of each class in `contrast` as the folds do: each in one class only."""
    indices = {normalize_label(name): index for index, name in enumerate(contrast)}
    rows = [row for row in rows if normalize_label(row[label_column]) in indices]
    _, first_rows, subject_indices = np.unique(
        [row[ID_COLUMN] for row in rows], return_index=True, return_inverse=True
    )
    labels = np.array([indices[normalize_label(row[label_column])] for row in rows])
    strata = compute_majority_labels(subject_indices, labels)[first_rows]
    return np.bincount(strata, minlength=len(contrast)).tolist()


def choose_fold_counts(class_sizes: Sequence[int], notes: DraftNotes) -> dict[str, int]:
    """Return the default `folds` and `inner_folds`, reduced to fit the smallest class."""
    fold_count = _get_evaluation_default("folds")
    min_class_size = min(class_sizes, default=fold_count)
    if min_class_size < _MIN_SUBJECTS_PER_CLASS:
        notes.required_edits.append(
            f"Each class of a contrast requires at least {_MIN_SUBJECTS_PER_CLASS} subjects."
        )
    elif min_class_size < fold_count:
        fold_count = min_class_size
        notes.detections.append(f"The smallest class allows only {fold_count} folds.")
    return {
        "folds": fold_count,
        "inner_folds": min(_get_evaluation_default("inner_folds"), fold_count - 1),
    }


def _get_evaluation_default(key: str) -> int:
    """Return the schema's default for `evaluation.<key>`."""
    return load_schema("config")["properties"]["evaluation"]["properties"][key]["default"]


def find_covariate_columns(
    rows: Sequence[SheetRow], is_adni: bool, notes: DraftNotes
) -> tuple[dict[str, str], set[str]]:
    """Find the columns of site, age and sex.

    Parameters
    ----------
    rows
        The rows that the study analyses.
    is_adni
        Whether the sheet is ADNI's, whose columns are known well enough to enable them.
    notes
        Receives the proposal.

    Returns
    -------
    columns_by_role : dict of str to str
    enabled_columns : set of str
        Those to configure; the config has the others in comments.
    """
    header = dict.fromkeys(name for row in rows for name in row)
    columns_by_role, enabled_columns, incomplete_columns = {}, set(), []
    for role in (ColumnRole.SITE, ColumnRole.AGE, ColumnRole.SEX):
        if names := [name for name in header if classify_column(name) is role]:
            name = min(names, key=lambda name: get_column_rank(name) or 0)
            cells = {row.get(name, "") for row in rows}
            columns_by_role[str(role)] = name
            if any(map(is_blank, cells)):
                incomplete_columns.append(name)
            elif is_adni and len(cells) > 1:
                enabled_columns.add(name)
    for is_enabled, heading in ((True, "Set"), (False, "Proposed in comments")):
        if descriptions := [
            f"'{name}' as the {role}"
            for role, name in columns_by_role.items()
            if (name in enabled_columns) == is_enabled
        ]:
            notes.detections.append(
                f"{heading}, under `columns.site` or `confounds`: {format_list(descriptions)}."
            )
    if is_adni and incomplete_columns:
        notes.detections.append(
            f"Some scans have no {format_list(incomplete_columns, ' or ')}. To adjust the features "
            "for it, also set `missing: drop`."
        )
    return columns_by_role, enabled_columns


def generate_study_draft(
    study_directory: Path, dataset_directory: Path | None = None, sheet_path: Path | None = None
) -> tuple[dict[str, str], DraftNotes]:
    """Draft the files of a study, without writing any.

    Parameters
    ----------
    study_directory
        The resolved directory that will contain the files.
    dataset_directory
        The resolved directory to search for images and participants; `None` for a blank study.
    sheet_path
        A table of subjects, to use instead of the dataset's.

    Returns
    -------
    contents_by_name : dict of str to str
        The text of each file, with the config last.
    notes : DraftNotes
    """
    notes = DraftNotes()
    files = list_dataset_files(dataset_directory, notes) if dataset_directory else []
    participants = read_participants(dataset_directory, files, sheet_path, notes)
    sources = []
    if dataset_directory:
        path_prefix = _get_path_prefix(study_directory, dataset_directory)
        sources = _find_sources(Dataset(dataset_directory, path_prefix, files), participants, notes)
    if not sources:
        notes.required_edits.append("Under `groups`, specify your tables or images.")
    assign_missing_sessions(participants, sources, notes)
    label_column = _choose_label_column(participants, notes)
    rows, keep_columns = build_sheet_rows(participants, sources, label_column, notes)

    class_merges = infer_class_merges(rows, label_column)
    class_names = {label: name for name, labels in class_merges.items() for label in labels}
    kept_rows = [
        row | {label_column: class_names.get(row[label_column], escape_formula(row[label_column]))}
        for row in rows
        if all(row[column] == "yes" for column in keep_columns)
    ]
    contrasts = infer_contrasts(count_subjects_by_class(kept_rows, label_column), notes)
    stratum_sizes = [
        size for pair in contrasts for size in list_stratum_sizes(kept_rows, label_column, pair)
    ]
    evaluation = choose_fold_counts(stratum_sizes, notes)
    contrast_labels = {normalize_label(name) for pair in contrasts for name in pair}
    covariates, enabled_covariates = find_covariate_columns(
        [row for row in kept_rows if normalize_label(row[label_column]) in contrast_labels],
        participants.is_adni,
        notes,
    )
    column_names = participants.column_names
    ensemble_groups = [name for item in sources if item.stage != "vbm" for name in item.groups]
    config = _render_config(
        column_names,
        notes=notes.format_lines(),
        label_column=label_column,
        has_visits=any(VISIT_COLUMN in row for row in rows),
        covariates=covariates,
        enabled_covariates=enabled_covariates,
        keep_columns=keep_columns,
        class_merges=class_merges,
        contrasts=contrasts or [["HC", "AD"]],
        sources={source.stage: source for source in sources},
        ensemble_groups=ensemble_groups[:_MAX_ENSEMBLE_GROUP_COUNT],
        evaluation=evaluation,
    )
    contents_by_name = {
        name: "".join(f"{format_scan(scan)}\n" for scan in scans)
        for source in sources
        for name, scans in source.volume_orders.items()
    }
    contents_by_name[SAMPLE_SHEET_FILENAME] = format_sample_sheet(
        [rename_columns(row, column_names) for row in rows], [column_names[ID_COLUMN], label_column]
    )
    contents_by_name[CONFIG_FILENAME] = config
    return contents_by_name, notes


def _choose_label_column(participants: ParticipantTable, notes: DraftNotes) -> str:
    """Return the inferred label column, or else the name of an empty one for the user to fill."""
    label_column = participants.infer_label_column()
    if not label_column:
        notes.required_edits.append(
            f"In {SAMPLE_SHEET_FILENAME}, give each scan a row with its diagnosis, or set another "
            "column as `columns.label`. If a table has the diagnoses, draft a new study with "
            "--sheet."
        )
        return "diagnosis"
    notes.detections.append(f"The inferred label column is '{label_column}'.")
    has_repeat_visits = any(len(visits) > 1 for visits in participants.visits.values())
    if has_repeat_visits and BASELINE_SUFFIX_PATTERN.search(label_column):
        notes.required_edits.append(
            f"'{label_column}' is the diagnosis at baseline, which may not hold at later visits. "
            "Give each visit its own, or `keep` only the baseline."
        )
    return label_column


def _get_path_prefix(study_directory: Path, dataset_directory: Path) -> Path:
    """Return the dataset directory as the config writes it: relative if the study contains it."""
    path_prefix = (
        dataset_directory.relative_to(study_directory)
        if dataset_directory.is_relative_to(study_directory)
        else dataset_directory
    )
    if set("{}") & set(str(path_prefix)):
        raise InputError(
            f"The path {path_prefix} contains braces, which denote columns in a config. Rename it."
        )
    return path_prefix


def _find_sources(
    dataset: Dataset, participants: ParticipantTable, notes: DraftNotes
) -> list[ImagingSource]:
    """Return at most one source for each stage, preferring a precomputed TBSS run."""
    matcher = ScanMatcher(participants)
    precomputed = find_precomputed_tbss(dataset, matcher, notes)
    run_directories = set(precomputed.directories if precomputed else ())
    files = [path for path in dataset.files if path.parent not in run_directories]
    all_series = find_series(files, matcher)
    series_by_stage = {
        stage: series
        for stage in KINDS_BY_STAGE
        if (series := select_series(stage, all_series, notes))
    }
    subject_counts = {stage: len(series.subject_ids) for stage, series in series_by_stage.items()}
    sources = [precomputed] if precomputed else []
    for stage, series in series_by_stage.items():
        # `keep` would reduce the cohort to the few subjects of a trial run.
        is_trial = any(
            2 * subject_counts[stage] <= count and {stage, other_stage} != _IMAGE_STAGES
            for other_stage, count in subject_counts.items()
        )
        if is_trial or (precomputed and stage == "tbss"):
            reason = ": they cover too few of the subjects" if is_trial else ""
            notes.detections.append(f"Skipped {describe_series(series)}{reason}.")
        else:
            sources.append(build_source(stage, series, dataset, notes))
    recognized_paths = run_directories | {
        file.path for series in all_series for run in series.runs for file in run.files.values()
    }
    record_unusable_directories(dataset.files, recognized_paths, matcher, notes)
    if not sources:
        description = f"no usable file named like {_RECOGNIZED_NAMES}.{format_dicom_hint(files)}"
        if not participants.subjects:
            raise InputError(
                f"{dataset.directory} has no {SAMPLE_SHEET_FILENAME}, and {description} Specify "
                "another directory, or omit it for a blank study.",
                *notes.detections,
                *notes.required_edits,
            )
        notes.required_edits.append(f"{dataset.directory} has {description}")
    return sources


def _render_config(column_names: Mapping[str, str], **context: Any) -> str:
    """Render config.yaml.jinja with the variables in `context`, and the sheet's `column_names`."""

    def format_pattern(value: object) -> str:
        text = json.dumps(value, ensure_ascii=False)
        for placeholder, column in ((ID_PLACEHOLDER, ID_COLUMN), (VISIT_PLACEHOLDER, VISIT_COLUMN)):
            name = json.dumps(column_names[column], ensure_ascii=False)[1:-1]
            text = text.replace(placeholder, f"{{{name}}}")
        return text

    environment = jinja2.Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    # JSON is a subset of YAML, and its quoting keeps any label or path a string.
    environment.filters["yaml"] = lambda value: json.dumps(value, ensure_ascii=False)
    environment.filters["pattern"] = format_pattern
    template = package_files(__package__).joinpath("config.yaml.jinja").read_text("utf-8")
    return environment.from_string(template).render(context, column_names=column_names)
