"""Which columns of a group are features: ids, visits, demographics and labels are not."""

import re
from collections.abc import Collection, Mapping
from enum import StrEnum
from functools import lru_cache

import numpy as np

from brainvote.dataset.cells import normalize_text
from brainvote.dataset.column_roles import ColumnRole, classify_column
from brainvote.dataset.scan import ScanKey
from brainvote.features.label_audit import detect_label_copies
from brainvote.features.value_audit import CohortValues
from brainvote.utils.errors import format_list
from brainvote.utils.typing import BoolArray


class ExclusionReason(StrEnum):
    """Why a column is no feature. The values are printed."""

    ID = "ids or counters"
    VISIT = "visits or dates"
    COMMENT = "comments or quality ratings"
    DEMOGRAPHIC = "demographics"
    TOTAL = "whole-head totals among thicknesses"
    LABEL = "labels or copies of the label"


class GroupContent(StrEnum):
    """Whether a group's features come from scans, from other assessments, or from both."""

    IMAGING = "imaging"
    CLINICAL = "clinical"
    MIXED = "mixed"


# These patterns match a whole name, in lower case and without separators.
_ID_PATTERN = re.compile(
    "(sub|subj|subject|participant|patient|person|pt|case|study|record|scan|mri?|image|img|series"
    "|session|visit|exam|file|src|srcsubject|nacc|loni|oasis|bids|fs|freesurfer)"
    "(u?ids?|no|nr|num|number|code|name|key)|[aegirsu]?id|guid|uuid|sub|subj|subject|participant"
    "|person|file|path|filepath|name"
)
_COUNTER_PATTERN = re.compile(
    r"(row|line|record|serial)?(index|idx|no|nr|num|number|counter)|row(id|names?)?|order|level0"
    r"|unnamed\d+"
)
# R names its column of row numbers X.
_COUNTER_NAMES = ("X", "#")
_VISIT_PATTERN = re.compile(
    r"(visit|session|ses|wave|timepoint|followup)(code|label|month|day|index)?|viscode2?|tp|run"
    "|eventname|(col|orig)prot|phase|mrdelay|delay|updatestamp|dob"
    "|(exam|scan|visit|mri?|acq|acquisition|study|run|birth|interview|user)?date(bl|time|of.*)?"
    "|(time|days?|weeks?|months?|years?)((since|from)?(bl|baseline))?"
)
# A column of words would otherwise be a categorical feature.
_COMMENT_PATTERN = re.compile("(remark|comment|note)s?|.*qc")
_LABEL_PATTERN = re.compile(
    "(dx|diag|diagnosis)(bl|baseline|group|change|code|num|label)?|(research|study|subject)?group"
    "|(class|label|target|outcome)(code|num|label)?|(is)?(patient|case|control)|casecontrol"
    "|affected|affectionstatus|(disease)?status|event|cens|censored"
)
# Demographics that `classify_column` does not make covariates by default.
_OTHER_DEMOGRAPHIC_PATTERN = re.compile(
    "hand|handedness(category|scores?)?|ses|race|ethnicity|pt(ethcat|raccat|marry|hand)"
    "|marital(status)?|bmi|(birthyear|yearofbirth|yob)|asf|age(sq|squared|2|c|cent(e?red))"
)
_TOTAL_PATTERN = re.compile(
    "(lh|rh|[lr])?(brainseg|mask|supratentorial|totalgr[ae]y|subcortgr[ae]y|cortex|totalbrain"
    "|wholebrain|(cerebral|cortical)whitematter)vol.*|tbv|wholebrain|(brain|total)?volume"
    "|(lh|rh|[lr])?(white)?surfarea(area)?"
)

# These patterns match one word of a name, or a whole name without its separators.
_CLINICAL_PATTERN = re.compile(
    "(nacc|mds|global|total)?(mmse|moca|cdr|adas|ravlt|cvlt|alsfrs|updrs|edss|panss|madrs|ybocs"
    "|ldeltotal|limmtotal|trabscor|digitscor|mpacc|ecog|hoehn).*"
    r"|(nacc)?(faq|gds|npiq?|hamd|hdrs|hama|bdi|ymrs|sans|saps|bprs|ados|adir|srs|scq|[fvp]?iq|fsiq"
    r"|dsst|bvrt|cesd|tmt[ab]?|wais|wasi|wms|bnt|mms|sdmt|pasat|phq|stai)(total|score|sum)?\d*"
    r"|memory|fluency|recall|cognition|cognitive|symptoms?|(disease|illness)duration"
    r"|age(at|of)?(onset|diagnosis)"
)
_LABORATORY_PATTERN = re.compile(r"apoe.*|abeta\d*|[pt]?tau\d*")
_ANATOMY_PATTERN = re.compile(
    ".*(hippo|amygd|thalam|caudate|putamen|pallid|accumbens|ventric|entorhinal|fusiform|cingul"
    "|frontal|temporal|parietal|occipital|insula|cuneus|cerebell|callos|cortex|cortic|brain"
    r"|thick|volume|suvr).*|.*vol|lh|rh|fa|md|rd|gm|wm|wmh|nwbv|roi\d*|tract|network"
)
_NODE_NUMBER_PATTERN = re.compile(r"(?<=[\W_])\d{1,9}$")
_WORD_PATTERN = re.compile(r"[^\W_]+")
# Text such as 2.5 mm or 3,1 ± 0,2, which is a misformatted measurement and no identifier.
_QUANTITY_PATTERN = re.compile(r"[^\w/]*\d*[.,]?\d+(\D*[23]?|\s*[±(].*)")
_MAX_NAME_LENGTH = 200

# The probability that measurements in a counter's range would all differ is below this.
_MAX_DISTINCT_PROBABILITY = 1e-6
_MIN_ID_SUBJECT_COUNT = 5
_THICKNESS_RANGE_MM = (1, 6)
_MIN_THICKNESS_COUNT = 5
_MIN_THICKNESS_FRACTION = 0.9
# No region's volume in mm³ is as large.
_MIN_TOTAL_VOLUME = 200_000
# Test scores are whole numbers below this, and most volumes in mm³ are above it.
_MAX_SCORE = 300


def find_excluded_columns(
    cohort_values: CohortValues,
    label_column: str,
    listed_columns: Collection[str],
    text_columns: Mapping[str, Mapping[ScanKey, str]],
) -> dict[str, ExclusionReason]:
    """Find the columns that are no features. Labels are used only to find their exact copies.

    Parameters
    ----------
    cohort_values
        All candidate columns.
    label_column
        The config's `columns.label`.
    listed_columns
        The columns that the user listed by name, which are never excluded.
    text_columns
        The cells of the columns that are neither numeric nor categorical.

    Returns
    -------
    dict
        The reason for each excluded column.
    """
    names = cohort_values.names
    is_label_copy = detect_label_copies(cohort_values)
    is_counter = _detect_counters(cohort_values)
    # A categorical column is a copy only if each of its levels is.
    inexact_names = {
        name for name, is_copy in zip(names, is_label_copy, strict=True) if not is_copy
    }
    reasons = {}
    for index, name in enumerate(names):
        if name in listed_columns:
            continue
        if name.casefold() == label_column.casefold():
            reasons[name] = ExclusionReason.LABEL
        elif reason := _classify_name(
            _strip_node_number(name), bool(cohort_values.is_whole[index])
        ):
            reasons[name] = reason
        elif is_counter[index] or _is_text_identifier(text_columns.get(name, {})):
            reasons[name] = ExclusionReason.ID
        elif name not in inexact_names:
            reasons[name] = ExclusionReason.LABEL
    is_remaining = np.array([name not in reasons for name in names], bool)
    for index in np.flatnonzero(_detect_totals(cohort_values, is_remaining)).tolist():
        if names[index] not in listed_columns:
            reasons[names[index]] = ExclusionReason.TOTAL
    return reasons


def format_exclusions(reasons: Mapping[str, ExclusionReason]) -> str:
    """Format the result of `find_excluded_columns`, such as "Age, Sex (demographics)"."""
    return "; ".join(
        f"{format_list(name for name in sorted(reasons) if reasons[name] == reason)} ({reason})"
        for reason in ExclusionReason
        if reason in reasons.values()
    )


def classify_group(cohort_values: CohortValues) -> tuple[GroupContent, list[str]]:
    """Return what a group's features measure, and the names of its clinical scores.

    A column of unknown name beside clinical ones is taken for a further score, unless most
    columns have the continuous values of measurements.
    """
    names = cohort_values.names
    is_clinical = np.array([_is_clinical(_strip_node_number(name)) for name in names], bool)
    if not is_clinical.any():
        return GroupContent.IMAGING, []
    is_measurement = ~is_clinical & ~cohort_values.is_coarse
    is_measurement &= ~cohort_values.is_whole | (cohort_values.medians > _MAX_SCORE)
    has_brain_measure = is_measurement.mean() > 0.5 or any(
        _has_word(name, _ANATOMY_PATTERN) or classify_column(name) == ColumnRole.HEAD_SIZE
        for name in names
    )
    content = GroupContent.MIXED if has_brain_measure else GroupContent.CLINICAL
    clinical_names = cohort_values.list_names(is_clinical)
    return content, [name for name in clinical_names if _has_word(name, _CLINICAL_PATTERN)]


def _strip_node_number(name: str) -> str:
    """Give the numbered nodes of a tract one name, which is then classified once."""
    return _NODE_NUMBER_PATTERN.sub("0", name)


def _split_words(name: str) -> list[str]:
    """Return the lower-case words of a column's `name`."""
    return _WORD_PATTERN.findall(normalize_text(name[:_MAX_NAME_LENGTH]))


def _has_word(name: str, pattern: re.Pattern[str]) -> bool:
    """Return whether `pattern` matches a word of `name`, or all its words together."""
    words = _split_words(name)
    return any(map(pattern.fullmatch, [*words, "".join(words)]))


@lru_cache
def _classify_name(name: str, is_whole: bool) -> ExclusionReason | None:
    """Return the reason that a column's `name` gives for excluding it, if any."""
    words = _split_words(name)
    key = "".join(words)
    if _LABEL_PATTERN.fullmatch(key):
        return ExclusionReason.LABEL
    if classify_column(name) or _OTHER_DEMOGRAPHIC_PATTERN.fullmatch(key):
        return ExclusionReason.DEMOGRAPHIC
    # Atlases have regions such as Id and tracts such as TP, whose values have decimals.
    if is_whole and (
        _ID_PATTERN.fullmatch(key)
        or _COUNTER_PATTERN.fullmatch(key)
        or words[-1:] == ["id"]
        or name in _COUNTER_NAMES
    ):
        return ExclusionReason.ID
    if _VISIT_PATTERN.fullmatch(key) and (is_whole or key != "tp"):
        return ExclusionReason.VISIT
    if is_whole and any(map(_COMMENT_PATTERN.fullmatch, words)):
        return ExclusionReason.COMMENT
    return None


@lru_cache
def _is_clinical(name: str) -> bool:
    """Return whether `name` is that of a score, a laboratory value or a demographic variable."""
    if _has_word(name, _CLINICAL_PATTERN) or _has_word(name, _LABORATORY_PATTERN):
        return not _has_word(name, _ANATOMY_PATTERN)
    return classify_column(name) in (ColumnRole.AGE, ColumnRole.SEX, ColumnRole.EDUCATION)


def _is_text_identifier(cells: Mapping[ScanKey, str]) -> bool:
    """Return whether the `cells` of a text column are ids, dates or paths."""
    texts = set(cells.values())
    return len(texts) >= max(_MIN_ID_SUBJECT_COUNT, len(cells) / 2) and not any(
        map(_QUANTITY_PATTERN.fullmatch, texts)
    )


def _detect_counters(cohort_values: CohortValues) -> BoolArray:
    """Find the columns that repeat the number in the id, or that number the rows."""
    scans, values = cohort_values.scans, cohort_values.values
    is_counter = cohort_values.is_whole & (cohort_values.level_counts == len(scans))
    # The birthday bound: n draws from R integers all differ with probability < exp(-n(n-1)/2R).
    ranges = cohort_values.compute_quantiles(1) - cohort_values.compute_quantiles(0) + 1
    is_counter &= len(scans) * (len(scans) - 1) > -2 * ranges * np.log(_MAX_DISTINCT_PROBABILITY)
    # Consecutive numbers are conclusive in smaller cohorts.
    if len(scans) >= 3 * _MIN_ID_SUBJECT_COUNT:
        is_counter |= (
            cohort_values.is_whole
            & (cohort_values.level_counts == len(scans))
            & (ranges == len(scans))
        )
    id_numbers = [re.findall(r"\d{1,15}", scan.id)[-1:] for scan in scans]
    if all(id_numbers) and len({numbers[0] for numbers in id_numbers}) >= _MIN_ID_SUBJECT_COUNT:
        is_counter |= (values == np.array(id_numbers, np.float32)).all(axis=0)
    # A group that consists of such columns holds ranks.
    return is_counter & (2 * is_counter.sum() <= len(is_counter))


def _detect_totals(cohort_values: CohortValues, is_candidate: BoolArray) -> BoolArray:
    """Find the whole-head totals among the candidates, if the others are cortical thicknesses."""
    medians = cohort_values.medians
    is_thickness = (medians >= _THICKNESS_RANGE_MM[0]) & (medians <= _THICKNESS_RANGE_MM[1])
    is_thickness &= is_candidate & ~cohort_values.is_whole
    if is_thickness.sum() < _MIN_THICKNESS_COUNT:
        return np.zeros_like(is_candidate)
    is_total = is_candidate & (medians > _MIN_TOTAL_VOLUME)
    for index in np.flatnonzero(is_candidate & ~is_thickness).tolist():
        key = "".join(_split_words(cohort_values.names[index]))
        is_total[index] |= bool(_TOTAL_PATTERN.fullmatch(key))
    thickness_fraction = is_thickness.sum() / (is_candidate & ~is_total).sum()
    return is_total & (thickness_fraction >= _MIN_THICKNESS_FRACTION)
