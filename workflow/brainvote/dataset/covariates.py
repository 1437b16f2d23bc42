"""Covariates from the sample sheet: the configured ones, and those detected by name."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from brainvote.config.loading import list_used_groups
from brainvote.config.schema import check_name_safety
from brainvote.config.settings import Config
from brainvote.dataset.cells import (
    MISSING_VALUE_CODES,
    NumberParser,
    detect_missing_codes,
    is_blank,
    normalize_label,
    parse_column,
    parse_number,
    strip_censoring_signs,
)
from brainvote.dataset.cohort import Cohort, apply_missing_policy
from brainvote.dataset.column_roles import (
    ColumnRole,
    classify_column,
    find_column_with_role,
    get_column_rank,
)
from brainvote.dataset.scan import Scan
from brainvote.utils.errors import InputError, collect_errors, format_list
from brainvote.utils.typing import FloatArray, IntArray

# Total intracranial volume. VBM estimates it if the sample sheet has no such column.
TIV_COLUMN = "tiv"
_COVARIATE_ROLES = [role for role in ColumnRole if role is not ColumnRole.FAMILY]
_BASELINE_ROLES = (ColumnRole.AGE, ColumnRole.SEX, ColumnRole.EDUCATION)
_SEX_INITIALS = {"male": "m", "man": "m", "female": "f", "woman": "f"}
_MAX_ABSOLUTE_VALUE = 1e16
# An age or head size is implausible at this ratio to the median and this z-score among the others.
_IMPLAUSIBLE_RATIO = 5
_IMPLAUSIBLE_Z_SCORE = 6
# More such ages are a distinct age group.
_MAX_IMPLAUSIBLE_AGE_FRACTION = 0.05


@dataclass(frozen=True)
class Covariate:
    """A sample sheet column: categorical if it has `levels`, otherwise numeric."""

    name: str
    levels: list[str] = field(default_factory=list)

    @property
    def role(self) -> ColumnRole | None:
        """The role that the name suggests."""
        return classify_column(self.name)

    @classmethod
    def from_cells(cls, name: str, cells: Iterable[str]) -> "Covariate":
        """Return a categorical column with a level for each value among the non-blank `cells`."""
        # Each level is named by its most frequent spelling.
        counts, normalize_level = Counter(sorted(cells)), cls(name).normalize_level
        spellings = {normalize_level(cell): cell for cell, _ in reversed(counts.most_common())}
        return cls(name, [spellings[key] for key in sorted(spellings)])

    def get_cells(self, scans: Sequence[Scan]) -> list[str]:
        """Return the cell of each of `scans` in this column."""
        return [scan.cells[self.name.casefold()] for scan in scans]

    def normalize_level(self, cell: str) -> str:
        """Normalize a level for comparison: in a sex column, M equals male."""
        key = normalize_label(cell)
        return _SEX_INITIALS[key] if key in _SEX_INITIALS and self.role is ColumnRole.SEX else key

    def get_level_indices(self, cells: Sequence[str]) -> IntArray:
        """Return the index in `levels` of each of `cells`, or −1 for an unknown level."""
        level_indices = {
            self.normalize_level(level): index for index, level in enumerate(self.levels)
        }
        return np.array(
            [level_indices.get(self.normalize_level(cell), -1) for cell in cells], np.int64
        )

    def encode(self, cells: Sequence[str]) -> FloatArray:
        """Encode `cells` as columns of a design matrix.

        Returns
        -------
        FloatArray of shape (cell_count, term_count)
            One indicator column for each level, or one numeric column. A blank or invalid cell
            is 0 in every indicator, or NaN.
        """
        if self.levels:
            level_indices = self.get_level_indices(cells)
            return (level_indices[:, None] == np.arange(len(self.levels))).astype(float)
        numbers = parse_column(strip_censoring_signs(cells))[0]
        return np.where(np.abs(numbers) > _MAX_ABSOLUTE_VALUE, np.nan, numbers)[:, None]

    def compute_values(self, scans: Sequence[Scan]) -> FloatArray:
        """Return each scan's number or level index, or NaN if it has none."""
        cells = self.get_cells(scans)
        if not self.levels:
            return self.encode(cells)[:, 0]
        level_indices = self.get_level_indices(cells)
        return np.where(level_indices < 0, np.nan, level_indices)


@dataclass(frozen=True)
class Covariates:
    """The covariates of a study.

    Attributes
    ----------
    confounds
        Columns to regress out.
    site
        The site column, if the config names one.
    demographics
        Columns that the report compares between classes.
    uses_vbm_tiv
        Whether the intracranial volume that VBM estimates is a further confound.
    evaluated
        Columns that the evaluation adjusts for. They enter no model of the features.
    evaluates_vbm_tiv
        Whether the evaluation also adjusts for VBM's intracranial volume, as `TIV_COLUMN`.
    baseline_names
        The evaluated covariates that form added value's baseline model.
    notes
        Sentences on the cells and columns that were not read as written.
    """

    confounds: list[Covariate] = field(default_factory=list)
    site: Covariate | None = None
    demographics: list[Covariate] = field(default_factory=list)
    uses_vbm_tiv: bool = False
    evaluated: list[Covariate] = field(default_factory=list)
    evaluates_vbm_tiv: bool = False
    baseline_names: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def evaluated_names(self) -> list[str]:
        """The names of all covariates that the evaluation adjusts for."""
        names = [covariate.name for covariate in self.evaluated]
        return [*names, TIV_COLUMN] if self.evaluates_vbm_tiv else names


def check_covariates(
    config: Config,
    cohort: Cohort,
    feature_names: Mapping[str, Sequence[str]],
    has_vbm_tiv: bool,
    errors: list[str],
) -> Covariates:
    """Read and validate the configured covariates, and detect the others.

    Parameters
    ----------
    config
        The resolved config.
    cohort
        Under `missing: drop`, scans without a confound or site value are excluded from it.
    feature_names
        The feature names of each group that is read from a table.
    has_vbm_tiv
        Whether the VBM stage estimates the intracranial volume.
    errors
        Receives the errors.
    """
    clear_missing_codes(config, cohort, cohort.column_origins)
    uses_vbm_tiv = (
        TIV_COLUMN in map(str.casefold, config["confounds"]) and TIV_COLUMN not in cohort.sheet
    )
    tiv_errors = _check_regressed_features([TIV_COLUMN], feature_names) if uses_vbm_tiv else []
    if uses_vbm_tiv and not has_vbm_tiv and not tiv_errors:
        tiv_errors = _check_tiv_source(config, cohort, feature_names)
    errors += tiv_errors
    confound_names = [
        name for name in config["confounds"] if not (uses_vbm_tiv and name.casefold() == TIV_COLUMN)
    ]
    confound_names = _resolve_columns(confound_names, "confounds", config, cohort, errors)
    site_names = list(filter(None, [config["columns"].get("site")]))
    errors += _check_regressed_features(confound_names, feature_names)
    _require_column_values([*confound_names, *site_names], config["missing"], cohort, errors)
    confounds = _read_configured_covariates(confound_names, config, cohort, errors)
    sites = _read_configured_covariates(site_names, config, cohort, errors)
    configured = _remove_repeats([*confounds, *sites])

    # Under a `covariates` list, detected columns are only described, so their errors are ignored.
    is_default = "covariates" not in config
    notes: list[str] = []
    detected = _detect_covariates(
        configured, config, cohort, feature_names, notes, errors if is_default else []
    )
    evaluated = [*configured, *detected]
    has_head_size = any(covariate.role is ColumnRole.HEAD_SIZE for covariate in evaluated)
    evaluates_vbm_tiv = uses_vbm_tiv or (has_vbm_tiv and not has_head_size)
    if not is_default:
        names, evaluates_vbm_tiv = _resolve_role_names(config, cohort, evaluated, has_vbm_tiv)
        names = _resolve_columns(names, "covariates", config, cohort, errors)
        evaluated = _read_configured_covariates(names, config, cohort, errors)
        for covariate in evaluated:
            errors += _check_listed_covariate(covariate, cohort)
        notes = _describe_unevaluated_confounds(configured, evaluated)
    for covariate in _remove_repeats([*configured, *evaluated]):
        notes += _describe_altered_cells(covariate, cohort)
        notes += _describe_sex_levels(covariate, cohort)
        errors += _check_implausible_values(covariate, cohort)

    covariates = Covariates(
        confounds=confounds,
        site=next(iter(sites), None),
        demographics=_remove_repeats([*configured, *evaluated, *detected]),
        uses_vbm_tiv=uses_vbm_tiv,
        evaluated=evaluated,
        evaluates_vbm_tiv=evaluates_vbm_tiv,
        notes=notes,
    )
    baseline_names = [
        covariate.name
        for covariate in evaluated
        if is_default and covariate.role in _BASELINE_ROLES
    ]
    return replace(covariates, baseline_names=baseline_names or covariates.evaluated_names)


def check_numeric_column(name: str, cohort: Cohort) -> list[str]:
    """Return an error for each cell in the column `name` that is neither blank nor a number."""
    column = Covariate(name)
    errors = [
        f"{cohort.format_cell_location(name, scan)} has '{cell}': write a number"
        for scan, cell in _list_invalid_cells(column, cohort)
    ]
    return errors or _check_decimal_separator(column, cohort)


def clear_missing_codes(config: Config, cohort: Cohort, names: Iterable[str]) -> None:
    """Blank the missing-value codes in the covariates and `keep` ranges among `names`."""
    range_columns = [
        name for name, condition in config["keep"].items() if isinstance(condition, dict)
    ]
    used_columns = [*config["confounds"], *config.get("covariates", []), *range_columns]
    used_columns.append(config["columns"].get("site", ""))
    for name in map(str.casefold, filter(None, names)):
        if name in map(str.casefold, used_columns) or classify_column(name) in _COVARIATE_ROLES:
            column = Covariate(name)
            cells = column.get_cells(cohort.scans)
            numbers, text_indices = parse_column(strip_censoring_signs(cells))
            is_code = np.isin(numbers, MISSING_VALUE_CODES)
            # In a text column, such as Male and Female, a code is unambiguous.
            if not (text_indices and np.isnan(numbers[~is_code]).all()):
                # Sites have arbitrary numbers, such as 99.
                is_site = column.role == ColumnRole.SITE or name == used_columns[-1].casefold()
                is_code = detect_missing_codes(numbers) & ~(is_site & (numbers > 0))
            for index in np.flatnonzero(is_code).tolist():
                scan = cohort.scans[index]
                cohort.scans[index] = replace(scan, cells={**scan.cells, name: ""})
                cohort.missing_codes[name] = sorted(
                    {*cohort.missing_codes.get(name, []), cells[index]}
                )


def _read_column(name: str, config: Config, cohort: Cohort) -> Covariate:
    """Read a column as categories or as numbers, without validating its cells.

    Sex and site are categories even if they are coded as numbers. Any other column is numeric if
    at least half of its cells are, so that one typo does not make age categorical.
    """
    column = Covariate(name)
    cells = [cell for cell in column.get_cells(cohort.scans) if not is_blank(cell)]
    is_site = name.casefold() == config["columns"].get("site", "").casefold()
    if not is_site and column.role not in (ColumnRole.SEX, ColumnRole.SITE):
        # Cells such as <65 and >65 alone are categories.
        has_plain_number = len(parse_column(cells)[1]) < len(cells)
        if has_plain_number and 2 * len(_list_invalid_cells(column, cohort)) <= len(cells):
            return column
    return Covariate.from_cells(name, cells)


def _list_invalid_cells(covariate: Covariate, cohort: Cohort) -> list[tuple[Scan, str]]:
    """List the scans and cells that are not blank, and yet have no number or level."""
    cells, values = covariate.get_cells(cohort.scans), covariate.compute_values(cohort.scans)
    return [
        (cohort.scans[index], cells[index])
        for index in np.flatnonzero(np.isnan(values)).tolist()
        if not is_blank(cells[index])
    ]


def _check_decimal_separator(covariate: Covariate, cohort: Cohort) -> list[str]:
    """Return an error if the commas in a numeric column could separate thousands."""
    parser, cells = NumberParser(), covariate.get_cells(cohort.scans)
    if any("," in cell for cell in cells):
        for scan, cell in zip(cohort.scans, strip_censoring_signs(cells), strict=True):
            parser.parse_row(scan.line_number, [cell])
    return parser.check_decimal_separator(covariate.name)


def _remove_repeats(covariates: Iterable[Covariate]) -> list[Covariate]:
    """Keep the first covariate of each name."""
    by_name: dict[str, Covariate] = {}
    for covariate in covariates:
        by_name.setdefault(covariate.name.casefold(), covariate)
    return list(by_name.values())


def _read_configured_covariates(
    names: Sequence[str], config: Config, cohort: Cohort, errors: list[str]
) -> list[Covariate]:
    """Read the columns that the config names, for which any invalid cell is an error."""
    covariates = [_read_column(name, config, cohort) for name in names]
    for covariate in covariates:
        name, origin = covariate.name, cohort.get_column_origin(covariate.name)
        if not covariate.levels and (cell_errors := check_numeric_column(name, cohort)):
            errors.append(f"{origin}: {name} is numeric, but {format_list(cell_errors, '; ')}.")
        codings = {parse_number(level) is None for level in covariate.levels}
        if covariate.role is ColumnRole.SEX and len(codings) > 1:
            errors.append(
                f"{origin}: {name} mixes numbers and words ({format_list(covariate.levels)}), so "
                "its levels are ambiguous. Use one coding."
            )
        errors += _check_covariate_names(covariate, cohort)
    return covariates


def _check_tiv_source(
    config: Config, cohort: Cohort, feature_names: Mapping[str, Sequence[str]]
) -> list[str]:
    """Return the error that nothing provides `TIV_COLUMN`, unless its group was unreadable."""
    if any(
        config["groups"][name].keys() & {"freesurfer", "cat12"} and not feature_names.get(name)
        for name in list_used_groups(config)
    ):
        return []
    column = find_column_with_role(TIV_COLUMN, cohort.sheet.header)
    hint = f"write {column} in its place" if column else f"add a column {TIV_COLUMN} to the sheet"
    return [
        f"`confounds` names {TIV_COLUMN}, which VBM measures only where a group takes its maps "
        "from `vbm.t1`, and which no group read from FreeSurfer's or CAT12's files. Add such a "
        f"group, or {hint}."
    ]


def _check_regressed_features(
    confound_names: Sequence[str], feature_names: Mapping[str, Sequence[str]]
) -> list[str]:
    """Return an error for each group with a feature that would be regressed on itself.

    Two names of one measure, such as ICV and tiv, count as equal.
    """

    def get_measure(name: str) -> str:
        role = classify_column(name)
        return (
            role if role and role in (*_BASELINE_ROLES, ColumnRole.HEAD_SIZE) else name.casefold()
        )

    errors = []
    for group_name, names in feature_names.items() if confound_names else ():
        features = {get_measure(name): name for name in names}
        if regressed_names := [name for name in confound_names if get_measure(name) in features]:
            listed = format_list(regressed_names)
            errors.append(
                f"Group {group_name} has "
                f"{format_list(features[get_measure(name)] for name in regressed_names)} among its "
                f"features and `confounds` lists {listed}, so a feature would be regressed on "
                "itself. Remove it from the group or from `confounds`. To test whether imaging "
                f"adds to it, set `covariates: [{listed}]`."
            )
    return errors


def _resolve_role_names(
    config: Config, cohort: Cohort, defaults: Sequence[Covariate], has_vbm_tiv: bool
) -> tuple[list[str], bool]:
    """Return the columns in `covariates`, and whether it lists VBM's intracranial volume.

    A name that the sheet lacks, such as age, stands for the column of that role in `defaults`.
    """
    aliases = {str(column.role): column.name for column in reversed(defaults) if column.role}
    aliases[TIV_COLUMN] = aliases.get(ColumnRole.HEAD_SIZE, TIV_COLUMN)
    names, lists_vbm_tiv = [], False
    for name in config["covariates"]:
        if name in cohort.sheet:
            names.append(name)
        elif has_vbm_tiv and name.casefold() == TIV_COLUMN:
            lists_vbm_tiv = True
        else:
            names.append(aliases.get(name.casefold(), name))
    return names, lists_vbm_tiv


def _check_listed_covariate(covariate: Covariate, cohort: Cohort) -> list[str]:
    """Return an error if a column in `covariates` cannot be adjusted for."""
    reason = _explain_unusable_column(covariate, cohort)
    return [f"`covariates` names {covariate.name}, but {reason}. Remove it."] if reason else []


def _explain_unusable_column(covariate: Covariate, cohort: Cohort) -> str:
    """Return why the classes cannot be matched in `covariate`, or an empty string."""
    subject_count = len({scan.id for scan in cohort.scans})
    if len(covariate.levels) > max(subject_count // 2, 2):
        return f"it has {len(covariate.levels)} categories for {subject_count} subjects"
    values = covariate.compute_values(cohort.scans)
    known = {scan.label for scan, value in zip(cohort.scans, values, strict=True) if value == value}
    if empty_classes := sorted({scan.label for scan in cohort.scans} - known):
        return f"it has no value in the class {format_list(empty_classes)}"
    return ""


def _detect_covariates(
    configured: Sequence[Covariate],
    config: Config,
    cohort: Cohort,
    feature_names: Mapping[str, Sequence[str]],
    notes: list[str],
    errors: list[str],
) -> list[Covariate]:
    """Detect one column for each role that `configured` lacks, and each further site column.

    `notes` receives the reason for each column that has such a name and is unusable.
    """
    reserved_names = {name.casefold() for name in config["columns"].values()}
    reserved_names |= set(map(str.casefold, config["confounds"]))
    listed_roles = {
        classify_column(name): name
        for group_name, names in feature_names.items()
        if "columns" in config["groups"][group_name]
        for name in names
    }
    names = [name for name in cohort.sheet.header if name.casefold() not in reserved_names]
    roles = {name: classify_column(name) for name in sorted(names, key=str.casefold)}
    detected: list[Covariate] = []
    for role in _COVARIATE_ROLES:
        if role is not ColumnRole.SITE and any(covariate.role is role for covariate in configured):
            continue
        role_names = [name for name in roles if roles[name] is role]
        if role in listed_roles:
            # Another column of this role, such as ICV beside eTIV, would be the same measure.
            reason = f"a group lists {listed_roles[role]} as a feature"
            notes += [f"{name} is not a covariate: {reason}." for name in role_names]
            continue
        candidates = _read_detected_columns(role_names, config, cohort, notes)
        candidates.sort(key=lambda covariate: _rank_candidate(covariate, cohort))
        if role is ColumnRole.SITE:
            for candidate in candidates:
                if not _is_redundant(candidate, [*configured, *detected], cohort):
                    detected.append(candidate)
        else:
            detected += candidates[:1]
    for covariate in detected:
        if not covariate.levels:
            origin = cohort.get_column_origin(covariate.name)
            errors += [f"{origin}: {text}" for text in _check_decimal_separator(covariate, cohort)]
    return detected


def _read_detected_columns(
    names: Sequence[str], config: Config, cohort: Cohort, notes: list[str]
) -> list[Covariate]:
    """Read the usable columns among `names`, adding the reason for each other one to `notes`."""
    covariates = []
    for name in names:
        covariate = _remove_invalid_levels(_read_column(name, config, cohort), cohort)
        cell_count = sum(not is_blank(cell) for cell in covariate.get_cells(cohort.scans))
        invalid_cells = _list_invalid_cells(covariate, cohort)
        if _check_covariate_names(covariate, cohort):
            reason = "its name is unsafe in a spreadsheet"
        elif invalid_cells and 2 * len(invalid_cells) >= cell_count:
            reason = f"half or more of its cells are invalid, such as '{invalid_cells[0][1]}'"
        else:
            reason = _explain_unusable_column(covariate, cohort)
        if reason:
            notes.append(f"{name} is not a covariate: {reason}.")
        else:
            covariates.append(covariate)
    return covariates


def _remove_invalid_levels(covariate: Covariate, cohort: Cohort) -> Covariate:
    """Remove the levels that are unsafe in a table, and those in the rarer coding of a sex."""
    levels = [level for level in covariate.levels if not check_name_safety([level], "")]
    if covariate.role is ColumnRole.SEX:
        cells = [cell for cell in covariate.get_cells(cohort.scans) if not is_blank(cell)]
        is_text = 2 * sum(parse_number(cell) is None for cell in cells) >= len(cells)
        levels = [level for level in levels if (parse_number(level) is None) == is_text]
    return replace(covariate, levels=levels)


def _rank_candidate(covariate: Covariate, cohort: Cohort) -> tuple[bool, bool, int, int]:
    """Order the columns of one role: mostly known before not, numbers before ranges, then name."""
    missing_count = int(np.isnan(covariate.compute_values(cohort.scans)).sum())
    is_sparse = 4 * missing_count > len(cohort.scans)
    return is_sparse, bool(covariate.levels), get_column_rank(covariate.name) or 0, missing_count


def _is_redundant(site: Covariate, others: Sequence[Covariate], cohort: Cohort) -> bool:
    """Return whether `site` is constant, or follows from one of the categorical `others`."""
    site_indices = site.get_level_indices(site.get_cells(cohort.scans))
    partitions = [np.zeros_like(site_indices)] + [
        other.get_level_indices(other.get_cells(cohort.scans))
        for other in others
        if other.levels and other.role in (ColumnRole.SITE, None)
    ]
    return any(
        np.unique([partition, site_indices], axis=1).shape[1] == len(np.unique(partition))
        for partition in partitions
    )


def _describe_unevaluated_confounds(
    configured: Sequence[Covariate], evaluated: Sequence[Covariate]
) -> list[str]:
    """Return a note on the confounds and the site that `covariates` omits."""
    keys = {covariate.name.casefold() for covariate in evaluated}
    names = [covariate.name for covariate in configured if covariate.name.casefold() not in keys]
    note = (
        f"`covariates` omits {format_list(names)}, so the AUC is not adjusted for it. Regression "
        "alone can leave a confound in the features."
    )
    return [note] if names else []


def _describe_altered_cells(covariate: Covariate, cohort: Cohort) -> list[str]:
    """Return notes on the cells of `covariate` that are censored, invalid or blank."""
    name, cells = covariate.name, covariate.get_cells(cohort.scans)
    notes = []
    bounds = zip(cells, strip_censoring_signs(cells), strict=True)
    censored = sorted({f"'{cell}' is read as {bound}" for cell, bound in bounds if cell != bound})
    if censored and not covariate.levels:
        notes.append(f"{name}: {format_list(censored)}.")
    if invalid_cells := _list_invalid_cells(covariate, cohort):
        descriptions = (
            f"'{cell}' in {cohort.format_cell_location(name, scan)}" for scan, cell in invalid_cells
        )
        notes.append(f"{name}: {format_list(descriptions)} is invalid, and is read as missing.")
    if scans := [scan for scan, cell in zip(cohort.scans, cells, strict=True) if is_blank(cell)]:
        notes.append(
            f"{name} is missing for {format_list(scans)}{_format_code_note(name, cohort)}."
        )
    return notes


def _describe_sex_levels(covariate: Covariate, cohort: Cohort) -> list[str]:
    """Return a note if a sex column has over two levels, of which one may be a misspelling."""
    if covariate.role is not ColumnRole.SEX or len(covariate.levels) <= 2:
        return []
    counts = covariate.encode(covariate.get_cells(cohort.scans)).sum(axis=0)
    levels = (f"{name}: {count:.0f}" for name, count in zip(covariate.levels, counts, strict=True))
    return [
        f"{covariate.name} is adjusted for as {len(counts)} categories ({format_list(levels)}). "
        "Correct any that is a misspelling or means missing."
    ]


def _check_implausible_values(covariate: Covariate, cohort: Cohort) -> list[str]:
    """Return an error for outlying ages or head sizes, whose leverage cancels the adjustment."""
    if covariate.levels or covariate.role not in (ColumnRole.AGE, ColumnRole.HEAD_SIZE):
        return []
    values = covariate.compute_values(cohort.scans)
    known_values = np.sort(values[~np.isnan(values)])
    # Ratios are meaningless in a centered column.
    if not len(known_values) or known_values[0] < 0:
        return []
    median = known_values[len(known_values) // 2]
    is_typical = (values <= median * _IMPLAUSIBLE_RATIO) & (values >= median / _IMPLAUSIBLE_RATIO)
    typical_values = values[is_typical]
    is_far = np.abs(values - typical_values.mean()) > _IMPLAUSIBLE_Z_SCORE * typical_values.std()
    indices = np.flatnonzero(is_far & ~is_typical).tolist()
    is_age_group = covariate.role is ColumnRole.AGE and len(indices) > max(
        _MAX_IMPLAUSIBLE_AGE_FRACTION * len(known_values), 1
    )
    if not indices or is_age_group:
        return []
    name, cells = covariate.name, covariate.get_cells(cohort.scans)
    descriptions = (
        f"'{cells[index]}' in {cohort.format_cell_location(name, cohort.scans[index])}"
        for index in indices
    )
    return [
        f"{cohort.get_column_origin(name)}: {name} has {format_list(descriptions)}, whereas its "
        f"median is {median:,.7g}. Such outliers would cancel the adjustment for {name}. Correct "
        "the decimal mark or unit, or list those scans under `exclude`."
    ]


def _format_code_note(name: str, cohort: Cohort) -> str:
    """Return a parenthesis with the missing-value codes of the column `name`, if it had any."""
    codes = format_list(cohort.missing_codes.get(name.casefold(), []), " or ")
    return f" ({codes} means missing)" if codes else ""


def _check_covariate_names(covariate: Covariate, cohort: Cohort) -> list[str]:
    """Return errors for a column name or levels that are unsafe in the result tables."""
    origin, name = cohort.get_column_origin(covariate.name), covariate.name
    return check_name_safety([name], f"{origin} has the column") + check_name_safety(
        covariate.levels, f"{origin}: {name} has the value"
    )


def _resolve_columns(
    names: Sequence[str], config_key: str, config: Config, cohort: Cohort, errors: list[str]
) -> list[str]:
    """Return the sheet's spellings of `names`, none of which may be the id or label column."""
    columns = []
    for name in names:
        with collect_errors(errors):
            column = cohort.sheet.header[cohort.sheet.get_column_index(name, f"`{config_key}`")]
            for role in ("id", "label"):
                if column.casefold() == config["columns"][role].casefold():
                    raise InputError(
                        f"`{config_key}` names '{column}', which is the {role} column. Remove it."
                    )
            columns.append(column)
    return list(dict.fromkeys(columns))


def _require_column_values(
    names: Sequence[str], policy: str, cohort: Cohort, errors: list[str]
) -> None:
    """Apply the missing-data policy to scans with a blank cell in any column in `names`."""
    for name in names:
        origin, code_note = cohort.get_column_origin(name), _format_code_note(name, cohort)
        missing_scans = {}
        for scan in cohort.scans:
            if is_blank(scan.cells[name.casefold()]):
                row = (
                    "" if name.casefold() in cohort.column_origins else f", row {scan.line_number}"
                )
                missing_scans[scan.key] = f"{scan} has no {name} in {origin}{row}{code_note}"
        dropped_keys = apply_missing_policy(missing_scans, policy, cohort, errors)
        cohort.exclude_scans(
            f"dropped: no {name}",
            lambda scan, keys=dropped_keys: scan.key in keys,  # type: ignore[misc]
        )
