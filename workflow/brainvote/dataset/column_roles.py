"""Recognition of covariate and family columns by the names that cohorts use."""

import re
from collections.abc import Iterable
from enum import StrEnum

from brainvote.dataset.cells import normalize_text


class ColumnRole(StrEnum):
    """What a column measures or identifies."""

    AGE = "age"
    SEX = "sex"
    EDUCATION = "education"
    HEAD_SIZE = "head size"
    SITE = "site"
    FAMILY = "family"


_OWNER = "(subject|subj|participant|patient|pt|demo|nacc)?"
_SCAN = "(scan|scanning|mri?|imaging|acquisition)"
_VISIT = "(visit|session|interview|exam|assessment|current|chronological)"
_BASELINE = "(baseline|bl|entry|enroll?ment|inclusion|init)"
_YEARS = "(years?|yrs?|y)"
_AGE_UNIT = f"((in)?({_YEARS}|months?|mos?|weeks?|days?))?"
_EDUCATION = (
    f"({_OWNER}|ssaga)({_YEARS}(of|in)?|levelof|highest)?(edu|educ|educat|education(al)?|schooling)"
    f"((in)?{_YEARS}|level|attainment)?|yoe|yearsofschool"
)
_HEAD_SIZE = (
    "(fs|freesurfer|aseg|cat|cat12|spm)?(estimated|segmented)?(total)?"
    "([est]?(tiv|icv)|intracranialvol(ume)?(etiv)?|head(size|volume))(vol|volume)?"
    "((in)?(mm3|cm3|ml|cc|l))?"
)
_IDENTIFIER = "(id|name|code|no|nr|num|number|key|label)"


def _build_age_pattern(occasion: str) -> str:
    """Return the pattern of an age at `occasion`, which may precede or follow the word."""
    return f"{_OWNER}({occasion}age|age{_AGE_UNIT}(at)?(timeof)?{occasion}){_AGE_UNIT}"


# Each pattern matches a whole name without its separators, so `stage` and `age_at_onset` match
# none. Of several columns with one role, an earlier pattern marks the better covariate.
_ROLE_PATTERNS = [
    (role, re.compile(pattern))
    for role, pattern in (
        (ColumnRole.AGE, _build_age_pattern(_SCAN)),
        (ColumnRole.AGE, _build_age_pattern(_VISIT)),
        (ColumnRole.AGE, f"{_OWNER}age{_AGE_UNIT}"),
        (ColumnRole.AGE, _build_age_pattern(_BASELINE)),
        (ColumnRole.AGE, "age(group|range|band|bin|category)"),
        (ColumnRole.SEX, f"{_OWNER}(biological|birth)?sex((assigned)?atbirth|code|id|mf|v2)?"),
        (ColumnRole.SEX, f"{_OWNER}gender(code|id|mf)?|m/f|f/m|(sex|gender|is)?(fe)?male"),
        (ColumnRole.EDUCATION, _EDUCATION),
        (ColumnRole.HEAD_SIZE, _HEAD_SIZE),
        (ColumnRole.HEAD_SIZE, _HEAD_SIZE + _BASELINE),
        (
            ColumnRole.SITE,
            f"({_SCAN}|study|recruitment|assessment)?(site|center|centre|institution|hospital)"
            f"{_IDENTIFIER}?|siteidl|naccadc",
        ),
        (
            ColumnRole.SITE,
            f"{_SCAN}?scanner({_IDENTIFIER}|serial(number)?|model|type|manufacturer|vendor)?"
            "|(mriinfo)?(deviceserialnumber|manufacturer(s?modelname)?)|stationname"
            "|(magnetic)?fieldstrength|fldstreng",
        ),
        (
            ColumnRole.FAMILY,
            f"(rel)?(family|pedigree|household|sibship|twinpair){_IDENTIFIER}?"
            "|(fam|pair|mother|father)(id|no|nr|number)|fid",
        ),
    )
]
# A coding such as (1=M, 2=F) or [M/F], which is not part of the name.
_CODING_PATTERN = re.compile(r"(?<=\w)\s*[(\[].*[=/].*[)\]]$")
_SEPARATOR_PATTERN = re.compile(r"[^\w/]|_")
_MAX_NAME_LENGTH = 200


def classify_column(name: str) -> ColumnRole | None:
    """Return the role that a column's `name` suggests, or `None`.

    Letter case and separators are ignored: `AgeAtScan` equals `AGE_AT_SCAN`.
    """
    rank = get_column_rank(name)
    return None if rank is None else _ROLE_PATTERNS[rank][0]


def find_column_with_role(name: str, header: Iterable[str]) -> str | None:
    """Return the preferred column in `header` that has the role of `name`, or `None`."""
    role = classify_column(name)
    columns = [column for column in header if role and classify_column(column) is role]
    return min(columns, key=lambda column: get_column_rank(column) or 0, default=None)


def get_column_rank(name: str) -> int | None:
    """Return a number that is lower for the preferred name of a role, or `None` without a role."""
    if len(name) > _MAX_NAME_LENGTH:
        return None
    key = _SEPARATOR_PATTERN.sub("", _CODING_PATTERN.sub("", normalize_text(name)))
    ranks = (rank for rank, (_, pattern) in enumerate(_ROLE_PATTERNS) if pattern.fullmatch(key))
    return next(ranks, None)
