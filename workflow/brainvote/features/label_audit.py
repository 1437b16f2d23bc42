"""Checks of a cohort's values against its labels.

Only exact copies of the label are removed from the features. Any other finding is an error, since
selecting features by the labels of all subjects would leak them into the test sets.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import combinations
from math import lgamma
from typing import NamedTuple

import numpy as np

from brainvote.features.value_audit import CohortValues, format_listing_hint
from brainvote.utils.errors import format_list
from brainvote.utils.typing import BoolArray, FloatArray, IntArray

# The probability of a finding by chance, after Bonferroni correction for the number of columns.
_MAX_CHANCE_PROBABILITY = 1e-3
_MAX_CHANCE_COPY_PROBABILITY = 1e-2
_MIN_CLASS_SIZE = 5
# A difference of 0.3 in the rate of missing values alone gives an AUC of 0.65.
_MIN_RATE_DIFFERENCE = 0.3
_MIN_COUNT_RATE_DIFFERENCE = 0.8
_MAX_CODE_LEVEL_COUNT = 5
_MIN_CODE_ACCURACY = 0.9
_MAX_CODE_COLUMN_COUNT = 3
_MIN_STRONG_EFFECT_SIZE = 1.5
# The lower confidence limit of Cohen's d, which corresponds to an AUC of 0.999.
_MIN_COPY_EFFECT_SIZE = 4.5
_MIN_SIMILAR_COLUMN_COUNT = 2


def detect_label_copies(cohort_values: CohortValues) -> BoolArray:
    """Find the features that have one value in each class, and differ between classes.

    Returns
    -------
    BoolArray of shape (feature_count,)
        False where the cohort is so small that a feature could match by chance.
    """
    _, first_rows, labels = np.unique(
        [scan.label for scan in cohort_values.scans], return_index=True, return_inverse=True
    )
    level_counts = cohort_values.level_counts
    is_copy = (level_counts > 1) & (level_counts <= len(first_rows))
    values = cohort_values.values[:, is_copy]
    group_sizes = (values == values[0]).sum(axis=0)
    probabilities = 2 * np.exp(-_compute_log_binomials(len(labels), group_sizes))
    is_copy[is_copy.copy()] = (values == values[first_rows[labels]]).all(axis=0) & (
        probabilities * values.shape[1] < _MAX_CHANCE_COPY_PROBABILITY
    )
    return is_copy


def check_gaps_by_class(
    cohort_values: CohortValues,
    contrasts: Sequence[Sequence[str]],
    listed_columns: Collection[str] | None,
    errors: list[str],
) -> CohortValues:
    """Report the features whose missing or zero values follow the class.

    Parameters
    ----------
    cohort_values
        The features of a table, or a sample of the voxels of aligned maps.
    contrasts
        The classes of each contrast.
    listed_columns
        The columns in which the user accepts zeros by listing them; `None` for maps.
    errors
        Receives one error for all features.

    Returns
    -------
    CohortValues
        Without those features.
    """
    is_missing = np.isnan(cohort_values.values)
    is_zero = (cohort_values.values == 0) & ~cohort_values.match_names(listed_columns or ())
    is_zero &= ~cohort_values.is_count & (cohort_values.level_counts > _MAX_CODE_LEVEL_COUNT)
    is_zero &= not cohort_values.is_zero_inflated
    is_gap = is_missing | (is_zero & cohort_values.is_zero_implausible)
    # By column name.
    descriptions: dict[str, str] = {}
    for classes, rows in _iter_class_pairs(cohort_values, contrasts):
        is_flagged = _detect_rate_differences(is_gap, rows, _MIN_RATE_DIFFERENCE)
        # Where 0 could be a measurement, it must separate the classes.
        is_flagged |= _detect_rate_differences(is_zero, rows, 1)
        if not is_flagged.any():
            is_flagged = _detect_scattered_gaps(is_gap, rows)
        for index in np.flatnonzero(is_flagged).tolist():
            is_empty = is_missing[:, index] | is_zero[:, index]
            counts = " and ".join(
                f"{is_empty[class_rows].sum()} of {len(class_rows)} {name}"
                for name, class_rows in zip(classes, rows, strict=True)
            )
            state = "0" if is_zero[:, index].sum() > is_missing[:, index].sum() else "missing"
            descriptions.setdefault(cohort_values.names[index], f"{state} in {counts}")
    if descriptions:
        has_zero = bool(is_zero[:, cohort_values.match_names(descriptions)].any())
        errors.append(_format_gap_error(descriptions, listed_columns, has_zero))
    return cohort_values.drop_columns(descriptions)


def _format_gap_error(
    descriptions: dict[str, str], listed_columns: Collection[str] | None, has_zero: bool
) -> str:
    """Return the error for the features in `descriptions`, each with its counts by class."""
    if listed_columns is None:
        return (
            f"zeros follow the class, so a model would learn the processing: {len(descriptions):,} "
            f"of the sampled voxels differ, of which one is {next(iter(descriptions.values()))}. "
            "Process all classes alike, or give a `maps` group a mask that every map fills."
        )
    names_by_description: dict[str, list[str]] = {}
    for name, description in descriptions.items():
        names_by_description.setdefault(description, []).append(name)
    findings = (f"{format_list(names)} ({text})" for text, names in names_by_description.items())
    hint = format_listing_hint(list(descriptions), listed_columns)
    return (
        "missing or zero values follow the class, so a model would learn which values are absent: "
        f"{format_list(findings, '; ')}. Fill them in, merge columns that two software versions "
        "name differently, or list the columns under the group's `ignore`."
        + (f" If the zeros are measurements, {hint}." if has_zero else "")
    )


def check_label_proxies(
    cohort_values: CohortValues,
    contrasts: Sequence[Sequence[str]],
    listed_columns: Collection[str],
) -> list[str]:
    """Return an error for the unlisted columns that nearly reproduce the label.

    A disease changes related measures together, so a column must also stand out from the others.

    Parameters
    ----------
    cohort_values
        The features of a table.
    contrasts
        The classes of each contrast.
    listed_columns
        The columns that the user accepts by listing them.
    """
    cohort_values = cohort_values.drop_columns(listed_columns)
    descriptions: dict[str, str] = {}
    for classes, rows in _iter_class_pairs(cohort_values, contrasts) if cohort_values.names else ():
        statistics = _compute_class_statistics(cohort_values.values, rows)
        is_proxy = _detect_class_codes(cohort_values, rows, statistics.effect_sizes)
        best = int(statistics.effect_sizes.argmax())
        is_proxy[best] |= _is_noisy_copy(statistics, best)
        for name in cohort_values.list_names(is_proxy):
            descriptions.setdefault(name, f"{name} (for {classes[0]} and {classes[1]})")
    if not descriptions:
        return []
    return [
        f"the label is nearly reproduced by {format_list(descriptions.values())}, unlike by the "
        "other columns. List a column that derives from the diagnosis under the group's `ignore`; "
        f"otherwise {format_listing_hint(list(descriptions), listed_columns)}."
    ]


def _iter_class_pairs(
    cohort_values: CohortValues, contrasts: Sequence[Sequence[str]]
) -> Iterator[tuple[tuple[str, str], list[IntArray]]]:
    """Yield each pair of classes in a contrast, and the rows of each with one scan per subject."""
    first_rows: dict[str, dict[str, int]] = {}
    for row, scan in enumerate(cohort_values.scans):
        first_rows.setdefault(scan.label, {}).setdefault(scan.id, row)
    for pair in dict.fromkeys(pair for classes in contrasts for pair in combinations(classes, 2)):
        rows = [np.array(list(first_rows.get(name, {}).values())) for name in pair]
        if min(map(len, rows)) >= _MIN_CLASS_SIZE:
            yield pair, rows


def _compute_log_binomials(total: int, counts: IntArray) -> FloatArray:
    """Return the logarithm of `total` choose each of `counts`."""
    log_factorials = np.array([lgamma(count + 1) for count in range(total + 1)])
    return log_factorials[total] - log_factorials[counts] - log_factorials[total - counts]


def _detect_rate_differences(
    indicators: BoolArray, rows: Sequence[IntArray], min_difference: float
) -> BoolArray:
    """Find the columns whose rate differs between two classes by `min_difference`, significantly.

    The test doubles the hypergeometric probability of the table, which dominates a small p-value
    of Fisher's exact test.
    """
    sizes = list(map(len, rows))
    counts = [indicators[class_rows].sum(axis=0) for class_rows in rows]
    totals = counts[0] + counts[1]
    is_large = np.abs(counts[0] / sizes[0] - counts[1] / sizes[1]) >= min_difference
    if not is_large.any():
        return is_large
    # Columns with one pattern, such as the nodes of a missing tract, are one test.
    patterns = np.packbits(indicators[:, (totals > 0) & (totals < sum(sizes))], axis=0)
    test_count = len({pattern.tobytes() for pattern in patterns.T})
    log_probabilities = sum(map(_compute_log_binomials, sizes, counts))
    log_probabilities -= _compute_log_binomials(sum(sizes), totals)
    return is_large & (2 * np.exp(log_probabilities) * test_count < _MAX_CHANCE_PROBABILITY)


def _detect_scattered_gaps(is_gap: BoolArray, rows: Sequence[IntArray]) -> BoolArray:
    """If the number of gaps in a scan follows the class, find the columns that contribute."""
    gap_counts = is_gap.sum(axis=1)
    medians = [np.median(gap_counts[class_rows]) for class_rows in rows]
    is_above = gap_counts[:, None] > np.array([min(medians), np.mean(medians)])
    if not _detect_rate_differences(is_above, rows, _MIN_COUNT_RATE_DIFFERENCE).any():
        return np.zeros(is_gap.shape[1], bool)
    first, second = (is_gap[class_rows].mean(axis=0) for class_rows in rows)
    return np.asarray(first > second if medians[0] > medians[1] else second > first)


class _ClassStatistics(NamedTuple):
    """Of each column: its mean in two classes, their pooled SD, |Cohen's d| and its lower limit."""

    means: FloatArray
    sds: FloatArray
    effect_sizes: FloatArray
    lower_limits: FloatArray


def _compute_class_statistics(values: FloatArray, rows: Sequence[IntArray]) -> _ClassStatistics:
    """Compare the `rows` of two classes in each column, ignoring NaN."""
    counts, means, squares = [], [], []
    for class_rows in rows:
        class_values = values[class_rows]
        counts.append(np.maximum((~np.isnan(class_values)).sum(axis=0), 1))
        means.append(np.nansum(class_values, axis=0, dtype=float) / counts[-1])
        squares.append(np.nansum((class_values - means[-1]) ** 2, axis=0))
    total_counts, differences = counts[0] + counts[1], np.abs(means[0] - means[1])
    sds = np.sqrt((squares[0] + squares[1]) / np.maximum(total_counts - 2, 1))
    # The floor keeps d finite for a column that is constant in each class.
    effect_sizes = differences / np.maximum(sds, 1e-3 * differences + np.finfo(float).tiny)
    effect_sizes[np.minimum(*counts) < _MIN_CLASS_SIZE] = 0
    errors = np.sqrt(1 / counts[0] + 1 / counts[1] + effect_sizes**2 / (2 * total_counts))
    return _ClassStatistics(np.array(means), sds, effect_sizes, effect_sizes - 2 * errors)


def _is_noisy_copy(statistics: _ClassStatistics, index: int) -> bool:
    """Return whether the column `index` alone separates the classes, and is unlike the others."""
    means, sds, effect_sizes, lower_limits = statistics
    if (
        lower_limits[index] <= _MIN_COPY_EFFECT_SIZE
        or np.count_nonzero(effect_sizes >= effect_sizes[index] / 2) > 1
    ):
        return False
    # With a focal effect, a measure has the mean and SD of several others in one class.
    distances = np.abs(means[:, index, None] - means).min(axis=0)
    is_similar = (distances < 2 * sds) & (sds < 2 * sds[index]) & (sds[index] < 2 * sds)
    is_code_step = abs(np.ptp(means[:, index]) - 1) < sds[index]
    return bool(is_code_step or is_similar.sum() <= _MIN_SIMILAR_COLUMN_COUNT)


def _detect_class_codes(
    cohort_values: CohortValues, rows: Sequence[IntArray], effect_sizes: FloatArray
) -> BoolArray:
    """Find the columns with few levels that predict the class, unless many such columns do."""
    is_code = cohort_values.is_coarse & (cohort_values.level_counts <= _MAX_CODE_LEVEL_COUNT)
    values = cohort_values.values[:, is_code]
    # Whether each scan's level is more frequent in the second class than in the first.
    predictions = np.zeros(values.shape, bool)
    level = cohort_values.sorted_values[0, is_code]
    for _ in range(_MAX_CODE_LEVEL_COUNT):
        has_level = values == level
        first, second = (has_level[class_rows].mean(axis=0) for class_rows in rows)
        predictions |= has_level & (second > first)
        level = np.where(values > level, values, np.inf).min(axis=0)
    is_code[is_code.copy()] = _detect_rate_differences(
        predictions, rows, 2 * _MIN_CODE_ACCURACY - 1 - 1e-9
    )
    max_count, min_effect_size = _MAX_CODE_COLUMN_COUNT, _MIN_STRONG_EFFECT_SIZE
    if cohort_values.is_coarse.mean() > 0.5:  # Being discrete does not set the column apart.
        max_count = 1
        min_effect_size = min(min_effect_size, effect_sizes[is_code].max(initial=0) / 3)
    is_strong = is_code | (cohort_values.is_coarse & (effect_sizes > min_effect_size))
    return is_code & (len(cohort_values.list_names(is_strong)) <= max_count)
