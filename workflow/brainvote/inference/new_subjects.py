"""Input of `brainvote predict`: the config, sample sheet and feature files of new subjects."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np

from brainvote.config.loading import resolve_config
from brainvote.config.schema import Schema
from brainvote.config.settings import Config
from brainvote.config.yaml_reader import read_config_file
from brainvote.dataset.cells import (
    MISSING_VALUE_CODES,
    detect_outlying_codes,
    is_blank,
    is_blank_id,
    normalize_label,
    normalize_text,
    parse_number,
)
from brainvote.dataset.cohort import REQUIRE_ALL_ROWS, Cohort, find_scan_files
from brainvote.dataset.column_roles import find_column_with_role
from brainvote.dataset.covariates import Covariate, check_numeric_column
from brainvote.dataset.sample_sheet import (
    check_identifiers,
    drop_duplicate_rows,
    get_canonical_class_names,
)
from brainvote.dataset.scan import SCAN_ROLES, Scan, list_placeholders
from brainvote.dataset.stratification import NO_SITE
from brainvote.dataset.table_reader import Table, open_table, read_rows
from brainvote.features.registry import (
    COVARIATE_SOURCES_KEY,
    get_source_name,
    is_file_based,
    load_file_source,
)
from brainvote.features.sources import read_new_subject_features
from brainvote.inference.model_file import ConfoundEncoding, ModelFile
from brainvote.utils.errors import (
    InputError,
    collect_errors,
    format_list,
    format_suggestion,
    prefix_errors,
)
from brainvote.utils.typing import FloatArray, IntArray

# The keys outside `groups` that `--sources` may set. They locate files or name columns and labels,
# and affect no feature. Each `FileSource` lists the overridable keys of its groups.
_OVERRIDABLE_KEY_PATTERNS = (
    *("columns/*", "classes/*"),
    *("tbss/maps/*", "tbss/dwi/*", "vbm/t1", "vbm/maps/*"),
    *(f"vbm/spm/{key}" for key in ("runner", "path", "runtime", "program")),
)
_MODEL_CONFIG_PATH = Path("model-config.json")


@dataclass(frozen=True)
class PredictionRequest:
    """The absolute paths that were passed to `brainvote predict`.

    Attributes
    ----------
    sheet
        Sample sheet of the new subjects.
    study
        Study directory, or `None` if a model file was passed.
    sources
        Config file of `--sources`, or `None`.
    """

    sheet: Path
    study: Path | None
    sources: Path | None

    @property
    def search_directories(self) -> list[Path]:
        """The base directories for relative paths, in order of precedence."""
        return list(dict.fromkeys(filter(None, [self.sheet.parent, self.study])))


def resolve_prediction_config(
    model: ModelFile, request: PredictionRequest, schema: Schema
) -> Config:
    """Merge the config stored in `model` with the overrides in `request.sources`.

    The result is validated against `schema`, the config's completed schema. The stored config is
    also written to the working directory.

    Raises
    ------
    InputError
        If the overrides are invalid, or change a setting that affects the features.
    """
    stored: dict[str, Any] = model.config | {"samples": str(request.sheet), "selection": {}}
    stored.pop(COVARIATE_SOURCES_KEY, None)
    if request.study and any(role.startswith("dartel/") for role in model.reference_files):
        stored["vbm"] = stored["vbm"] | {"spm": _read_spm_settings(request.study, schema)}
    if request.study and (request.study / "config.yaml").is_file():
        stored["groups"] = _replace_sheet_paths(stored["groups"], request.study, request.sheet)
    _MODEL_CONFIG_PATH.write_text(json.dumps(stored, ensure_ascii=False), encoding="utf-8")
    errors: list[str] = []
    config = model_config = resolve_config([_MODEL_CONFIG_PATH], {}, errors, schema)
    if request.sources and not errors:
        _require_known_groups(request.sources, list(model_config["groups"]))
        config = resolve_config([_MODEL_CONFIG_PATH, request.sources], {}, errors, schema)
        # An invalid setting also changes values derived from it, which the user did not set.
        if not errors:
            errors += _check_overridden_keys(config, model_config, request.sources)
    if errors:
        raise InputError(*errors)
    # An internal policy, which the schema does not offer.
    return cast(Config, config | {"missing": REQUIRE_ALL_ROWS})


def _check_overridden_keys(config: Config, model_config: Config, sources_path: Path) -> list[str]:
    """Return an error for each key that differs from `model_config` and is not overridable."""
    changed = set(_iter_leaf_values(config)) - set(_iter_leaf_values(model_config))
    group_keys = {
        f"groups/{name}/{key}"
        for name, settings in model_config["groups"].items()
        if is_file_based(settings)
        for key in load_file_source(settings).overridable_keys
    }
    return [
        f"{sources_path} sets `{key.replace('/', '.')}`, which the study has fixed. Set only the "
        "paths of the new subjects' files, `columns`, `classes` and `vbm.spm`."
        for key, _ in sorted(changed)
        if key not in group_keys
        and not any(fnmatchcase(key, pattern) for pattern in _OVERRIDABLE_KEY_PATTERNS)
    ]


def _iter_leaf_values(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the slash-separated key and the `repr` of each value that is not a mapping."""
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _iter_leaf_values(value, f"{prefix}{key}/")
        else:
            yield prefix + key, repr(value)


def _require_known_groups(sources_path: Path, group_names: list[str]) -> None:
    """Raise `InputError` if the overrides name a group that is not in `group_names`."""
    groups = read_config_file(sources_path).get("groups")
    if errors := [
        f"{sources_path} names the group '{name}', which the model lacks. "
        f"{format_suggestion(name, group_names)}"
        for name in (map(str, groups) if isinstance(groups, dict) else ())
        if name not in group_names
    ]:
        raise InputError(*errors)


def _replace_sheet_paths(
    groups: Mapping[str, Any], study_directory: Path, sheet_path: Path
) -> dict[str, Any]:
    """Point the groups that were read from the study's sample sheet to `sheet_path`."""
    study_config = read_config_file(study_directory / "config.yaml")
    study_sheet_path = study_directory / str(study_config.get("samples"))

    def redirect_path(path: str) -> str:
        return str(sheet_path) if study_directory / path == study_sheet_path else path

    redirected = dict(groups)
    for name, settings in groups.items():
        key = get_source_name(settings)
        if is_file_based(settings):
            redirected[name] = settings | {key: _map_paths(redirect_path, settings[key])}
    return redirected


def _map_paths(function: Callable[[str], str], value: str | list[str]) -> str | list[str]:
    """Apply `function` to a path, or to each of a list of paths."""
    return function(value) if isinstance(value, str) else list(map(function, value))


def _read_spm_settings(study_directory: Path, schema: Schema) -> dict[str, str]:
    """Read the study's `vbm.spm` without `templates`, and resolve its relative paths."""
    spm = resolve_config([study_directory / "config.yaml"], {}, [], schema)["vbm"]["spm"]
    return {
        key: str(study_directory / value)
        if key != "runner" and (study_directory / value).exists()
        else value
        for key, value in cast(dict[str, str], spm).items()
        if key != "templates"
    }


def resolve_relative_paths(
    settings: dict[str, Any], keys: Sequence[str], cohort: Cohort, directories: Sequence[Path]
) -> None:
    """Prefix the relative paths of one source with the first directory that has any of its files.

    All paths get the same directory, so a subject's missing file is an error and is never
    replaced by a file from another directory.

    Parameters
    ----------
    settings
        Config section, modified in place.
    keys
        Keys of `settings` that may hold a path, a path pattern or a list of paths.
    cohort
        Scans whose cells fill the patterns.
    directories
        Candidates in order of precedence. The first is used if none has a file.
    """
    values = {key: settings[key] for key in keys if isinstance(settings.get(key), str | list)}
    valid_patterns = [
        pattern
        for value in values.values()
        for pattern in ([value] if isinstance(value, str) else value)
        if not Path(pattern).expanduser().is_absolute()
        and all(column in cohort.sheet for column in list_placeholders(pattern))
    ]
    matches = (
        directory
        for directory in directories
        if any(
            find_scan_files(str(directory / pattern), cohort.scans)[0] for pattern in valid_patterns
        )
    )
    directory = next(matches, directories[0])

    def resolve_path(pattern: str) -> str:
        return pattern if Path(pattern).expanduser().is_absolute() else str(directory / pattern)

    settings |= {key: _map_paths(resolve_path, value) for key, value in values.items()}


def read_new_cohort(config: Config, errors: list[str]) -> Cohort:
    """Read the new subjects' sample sheet, in which every row is used and labels are optional.

    Parameters
    ----------
    config
        Result of `resolve_prediction_config`. `columns.visit` is removed from it if the sheet has
        no such column.
    errors
        Receives the errors of individual rows.

    Returns
    -------
    Cohort
        The scans in sheet order, with known labels mapped to the study's class names.
    """
    columns = config["columns"]
    sheet = _open_sheet(Path(config["samples"]), columns["id"])
    errors += sheet.check_duplicate_columns()
    if columns.get("visit", "") not in sheet:
        columns.pop("visit", None)
    header = [name.casefold() for name in sheet.header]
    class_names = _map_labels_to_classes(config)
    canonical_ids: dict[str, str] = {}
    scans = []
    for line_number, row in sheet.iter_rows():
        if any(row[len(header) :]):
            errors.append(sheet.format_row_length_error(line_number, row))
        cells = dict(zip(header, row + [""] * len(header), strict=False))
        subject_id, visit, label = (
            cells.get(columns[role].casefold(), "") if role in columns else ""
            for role in ("id", "visit", "label")
        )
        subject_id = canonical_ids.setdefault(normalize_text(subject_id), subject_id)
        label = "" if is_blank(label) else class_names.get(normalize_label(label), label)
        scans.append(Scan(subject_id, visit, label, line_number, cells))
    cohort = Cohort(sheet, scans)
    drop_duplicate_rows(cohort, scans, errors)
    # Labels are optional and are written to no table, so a placeholder exempts them from the check.
    placeholder_cohort = Cohort(sheet, [replace(scan, label="any") for scan in cohort.scans])
    check_identifiers(placeholder_cohort, [role for role in columns if role in SCAN_ROLES], errors)
    cohort.scans = [scan for scan in cohort.scans if not is_blank_id(scan.id)]
    if not cohort.scans:
        raise InputError(*errors, f"{sheet.path} has no subjects. Add a row for each new scan.")
    return cohort


def _open_sheet(path: Path, id_column: str) -> Table:
    """Open a sample sheet, which may consist of `id_column` alone."""
    try:
        return open_table(path, id_column)
    except InputError:
        for line_number, cells in islice(read_rows(path, "\t"), 1):
            if [cell.casefold() for cell in cells] == [id_column.casefold()]:
                return Table(path, "\t", line_number, cells)
        raise


def _map_labels_to_classes(config: Config) -> dict[str, str]:
    """Map each normalized label of `contrasts` and `classes` to its class name."""
    class_names = get_canonical_class_names(config)
    return class_names | {
        normalize_label(label): class_names.get(normalize_label(name), name)
        for name, labels in config["classes"].items()
        for label in labels
    }


def read_new_groups(
    model: ModelFile, config: Config, cohort: Cohort, directories: Sequence[Path], errors: list[str]
) -> dict[str, FloatArray]:
    """Read the model's file-based groups for the new subjects.

    Parameters
    ----------
    model
        Gives the feature layout of each group.
    config
        Result of `resolve_prediction_config`. The groups' paths are resolved in place.
    cohort
        The new scans. It gains the confound columns that the study took from a group's source.
    directories
        Base directories for relative paths, in order of precedence.
    errors
        Receives the errors of all groups.

    Returns
    -------
    dict of str to FloatArray of shape (scan_count, feature_count)
        The values of each group that has no error.
    """
    groups = {}
    for name, settings in config["groups"].items():
        if is_file_based(settings):
            with prefix_errors(f"Group {name}", errors):
                source = load_file_source(settings)
                # Only the source key lists paths; a list in `ids` names scans.
                path_keys = [
                    key
                    for key in source.path_keys
                    if key == get_source_name(settings) or isinstance(settings.get(key), str)
                ]
                resolve_relative_paths(settings, path_keys, cohort, directories)
                covariate_names = model.config.get(COVARIATE_SOURCES_KEY, {}).get(name, [])
                groups[name] = read_new_subject_features(
                    name,
                    settings,
                    model.feature_layouts[name],
                    config["columns"],
                    cohort,
                    covariate_names,
                )
    return groups


def encode_confounds(model: ModelFile, cohort: Cohort, errors: list[str]) -> FloatArray:
    """Encode the confound columns of the sheet as in training, adding invalid cells to `errors`.

    Returns
    -------
    FloatArray of shape (scan_count, term_count)
    """
    terms: list[FloatArray] = [np.empty((len(cohort.scans), 0))]
    source_columns = {
        name for names in model.config.get(COVARIATE_SOURCES_KEY, {}).values() for name in names
    }
    # A group that could not be read has an error already, and has added none of its columns.
    unread_columns = {name for name in source_columns if errors and name not in cohort.sheet}
    for confound in (item for item in model.confounds if item.name not in unread_columns):
        with collect_errors(errors):
            terms.append(_encode_confound(confound, cohort, errors))
    return np.hstack(terms)


def encode_sites(model: ModelFile, config: Config, cohort: Cohort, errors: list[str]) -> IntArray:
    """Encode the site column of the sheet, adding empty and unknown sites to `errors`.

    Returns
    -------
    IntArray of shape (scan_count,)
        Indices into `model.site_names`, or `NO_SITE` throughout if the model has no sites.
    """
    if model.site_names:
        with collect_errors(errors):
            site = Covariate(config["columns"]["site"], model.site_names)
            hint = (
                "Only the study's own sites can be harmonised: correct the name, remove those "
                "rows, or train a model without `columns.site`."
            )
            return site.get_level_indices(_read_covariate_cells(site, cohort, hint, errors))
    return np.full(len(cohort.scans), NO_SITE)


def _encode_confound(confound: ConfoundEncoding, cohort: Cohort, errors: list[str]) -> FloatArray:
    """Encode one confound as an array of shape (scan_count, term_count)."""
    covariate = Covariate(confound.name, confound.levels)
    missing_codes: list[int] = []
    if not confound.levels and covariate.name in cohort.sheet:
        numbers = covariate.encode(covariate.get_cells(cohort.scans))[:, 0]
        missing_codes += map(int, numbers[detect_outlying_codes(numbers)])
        missing_codes += () if confound.signed else MISSING_VALUE_CODES
    hint = "Correct the cell, or remove the row."
    cells = _read_covariate_cells(covariate, cohort, hint, errors, missing_codes)
    if not covariate.levels and (cell_errors := check_numeric_column(covariate.name, cohort)):
        raise InputError(
            f"{cohort.sheet.path}: {covariate.name} needs numbers, but "
            f"{format_list(cell_errors, '; ')}."
        )
    return covariate.encode(cells)


def _read_covariate_cells(
    covariate: Covariate,
    cohort: Cohort,
    hint: str,
    errors: list[str],
    missing_codes: Sequence[int] = (),
) -> list[str]:
    """Return each scan's cell, adding missing values and unknown levels to `errors`."""
    path = cohort.get_column_origin(covariate.name)
    if covariate.name not in cohort.sheet:
        column = find_column_with_role(covariate.name, cohort.sheet.header)
        raise InputError(
            f"{path} has no column '{covariate.name}', and the models adjust for it. Add it"
            + (f", or rename {column} if that has the same meaning and unit." if column else ".")
        )
    cells = covariate.get_cells(cohort.scans)
    level_indices = covariate.get_level_indices(cells)
    blank_rows, unknown_levels = [], []
    for scan, cell, level_index in zip(cohort.scans, cells, level_indices, strict=True):
        if is_blank(cell) or parse_number(cell) in missing_codes:
            blank_rows.append(cohort.format_cell_location(covariate.name, scan))
        elif covariate.levels and level_index < 0:
            unknown_levels.append(
                f"'{cell}' in {cohort.format_cell_location(covariate.name, scan)}"
            )
    if blank_rows:
        errors.append(
            f"{path} has no {covariate.name} in {format_list(blank_rows)}, and the models adjust "
            "for it. Fill it in, or remove the row."
        )
    if unknown_levels:
        errors.append(
            f"{path}: {covariate.name} is {format_list(unknown_levels)}, but the study knows only "
            f"{format_list(covariate.levels)}. {hint}"
        )
    return cells
