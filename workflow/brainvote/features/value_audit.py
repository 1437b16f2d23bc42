"""Checks of a cohort's values that use no label: codes, empty maps, mixed units and copies.

A check never changes the values that a model receives. It returns errors, and the values without
the cells that it names, so that later checks do not report the same cause again.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from brainvote.dataset.cells import (
    LONG_MISSING_VALUE_CODES,
    MISSING_VALUE_CODES,
    OUTLYING_MISSING_VALUE_CODES,
    detect_outlying_codes,
)
from brainvote.dataset.scan import Scan, ScanKey
from brainvote.utils.errors import format_list
from brainvote.utils.typing import BoolArray, FloatArray, IntArray

# The interquartile range of the standard normal distribution.
_NORMAL_IQR = 1.349
_MAX_COARSE_LEVEL_COUNT = 30
# Whole numbers with a lower quartile up to this are counts or scores, in which 0 is ordinary.
_MAX_COUNT_QUARTILE = 10
_MIN_ZERO_Z_SCORE = 4
_NEAR_ZERO_FRACTION = 0.4
_MAX_LISTED_CELL_COUNT = 5
_MAX_EXAMPLE_NAME_COUNT = 20
_MIN_MAP_CODE_RATIO = 10

# Voxels below this fraction of the 95th percentile are background, which software may mask or not.
_BACKGROUND_FRACTION = 0.1
_MIN_EXPECTED_VALUE_COUNT = 20
_MAX_TYPICAL_EMPTY_FRACTION = 0.1
_MIN_REMAINING_VALUE_RATIO = 0.7
_MIN_BRAIN_VOLUME_FRACTION = 0.4

# A scan's scale must differ by this factor, and by this many SDs of a feature's logarithm.
_MIN_SCAN_SCALE_RATIO, _MIN_SCAN_SCALE_Z_SCORE = 5, 6
_MIN_SCALE_FEATURE_COUNT = 3
# A single column, or values that approach 0, are weaker evidence.
_MIN_COLUMN_SCALE_RATIO, _MIN_COLUMN_SCALE_Z_SCORE = 300, 10
_MAX_SCALE_FEATURE_COUNT = 1024

_HASH_TABLE_COUNT, _HASH_BIT_COUNT = 16, 32
_MAX_HASHED_VALUE_COUNT = 1024
_MIN_COPY_LEVEL_COUNT = 8
_MIN_COPY_VALUE_COUNT = 30
_MIN_COPY_CORRELATION = 0.98
# Relative to the largest value. Rounding to 16 bits is coarser, and float32 arithmetic is finer.
_MIN_ROUNDING_ERROR = 1e-6


@dataclass(frozen=True)
class CohortValues:
    """The values that are audited, with statistics of each column.

    Attributes
    ----------
    scans
        The scan of each row.
    origins
        The file, and any row or volume, of each scan.
    names
        The column of each feature; all levels of a categorical column have its name.
    values : shape (scan_count, feature_count)
        NaN marks a missing value. Of an image, they are a sample of the voxels.
    """

    scans: Sequence[Scan]
    origins: Sequence[str]
    names: Sequence[str]
    values: FloatArray

    def drop_scans(self, is_dropped: BoolArray) -> Self:
        """Return the values without the rows in `is_dropped`, of shape (scan_count,)."""
        if not is_dropped.any():
            return self
        indices = np.flatnonzero(~is_dropped).tolist()
        scans, origins = [self.scans[i] for i in indices], [self.origins[i] for i in indices]
        return replace(self, scans=scans, origins=origins, values=self.values[indices])

    def drop_columns(self, names: Collection[str]) -> Self:
        """Return the values without the columns `names`."""
        if not names:
            return self
        indices = np.flatnonzero(~self.match_names(names)).tolist()
        return replace(self, names=[self.names[i] for i in indices], values=self.values[:, indices])

    def match_names(self, names: Collection[str]) -> BoolArray:
        """Return whether the column of each feature is in `names`."""
        name_set = set(names)
        return np.array([name in name_set for name in self.names], bool)

    def list_names(self, is_selected: BoolArray) -> list[str]:
        """Return the distinct columns of the features in `is_selected`."""
        return list(
            dict.fromkeys(self.names[index] for index in np.flatnonzero(is_selected).tolist())
        )

    def format_scans(self, is_selected: BoolArray) -> str:
        """Name the scans in `is_selected`, each with its origin."""
        indices = np.flatnonzero(is_selected).tolist()
        return format_list(f"{self.scans[index]} ({self.origins[index]})" for index in indices)

    def compute_quantiles(self, probability: float) -> FloatArray:
        """Return a quantile of each feature, ignoring NaN."""
        return _get_sorted_quantiles(self.sorted_values, probability)

    @cached_property
    def sorted_values(self) -> FloatArray:
        """`values` with each column in ascending order, and NaN last."""
        return np.sort(self.values, axis=0)

    @cached_property
    def medians(self) -> FloatArray:
        """The median of each feature."""
        return self.compute_quantiles(0.5)

    @cached_property
    def level_counts(self) -> IntArray:
        """The number of distinct values of each feature, without NaN."""
        increases = self.sorted_values[1:] > self.sorted_values[:-1]
        return increases.sum(axis=0) + ~np.isnan(self.sorted_values[0])

    @cached_property
    def is_whole(self) -> BoolArray:
        """Whether each feature has only whole numbers."""
        return np.asarray(~(np.abs(self.values - np.rint(self.values)) > 0).any(axis=0))

    @cached_property
    def is_coarse(self) -> BoolArray:
        """Whether each feature has few distinct values, as a rating scale has."""
        return self.level_counts <= min(_MAX_COARSE_LEVEL_COUNT, len(self.scans) // 2)

    @cached_property
    def sorted_magnitudes(self) -> FloatArray:
        """The absolute non-zero values of each column in ascending order, and NaN last."""
        return np.sort(np.where(self.values == 0, np.nan, np.abs(self.values)), axis=0)

    @cached_property
    def is_count(self) -> BoolArray:
        """Whether each feature holds small whole numbers, or has at most one non-zero value."""
        lowest, quartiles, highest = (
            _get_sorted_quantiles(self.sorted_magnitudes, probability)
            for probability in (0, 0.25, 1)
        )
        return ~(lowest < highest) | (self.is_whole & (quartiles <= _MAX_COUNT_QUARTILE))

    @cached_property
    def is_zero_implausible(self) -> BoolArray:
        """Whether 0 lies so far below each feature's other values that it is no measurement."""
        medians = _get_sorted_quantiles(self.sorted_magnitudes, 0.5)
        is_far = medians > _MIN_ZERO_Z_SCORE * _estimate_sd(self.sorted_magnitudes)
        return is_far & ~self.is_count & (self.sorted_values[0] >= 0) & (not self.is_zero_inflated)

    @cached_property
    def is_zero_inflated(self) -> bool:
        """Whether most features have both zeros and values near 0, as lesion loads have."""
        lowest, medians = (_get_sorted_quantiles(self.sorted_magnitudes, p) for p in (0, 0.5))
        is_inflated = (self.values == 0).any(axis=0) & (lowest < _NEAR_ZERO_FRACTION * medians)
        return bool(2 * (is_inflated & (self.sorted_values[0] >= 0)).sum() > len(self.names))


def _get_sorted_quantiles(sorted_values: FloatArray, probability: float) -> FloatArray:
    """Return the nearest-rank quantile of each sorted column, ignoring its trailing NaN."""
    last_indices = np.maximum((~np.isnan(sorted_values)).sum(axis=0) - 1, 0)
    indices = np.rint(probability * last_indices).astype(np.int64)
    return np.take_along_axis(sorted_values, indices[None], axis=0)[0]


def _estimate_sd(sorted_values: FloatArray) -> FloatArray:
    """Estimate the SD of each sorted column from its interquartile range."""
    lower, upper = (_get_sorted_quantiles(sorted_values, quartile) for quartile in (0.25, 0.75))
    return (upper - lower) / _NORMAL_IQR


def _compute_medians(values: FloatArray) -> FloatArray:
    """Return the nearest-rank median of each column, ignoring NaN; faster than `np.nanmedian`."""
    return _get_sorted_quantiles(np.sort(values, axis=0), 0.5)


def check_missing_value_codes(
    cohort_values: CohortValues,
    declared_codes: Sequence[float],
    suspects_negatives: bool,
    errors: list[str],
) -> CohortValues:
    """Report the cells of a table that probably encode a missing value.

    The user must decide: inferring it from all rows would let one subject change another's values.

    Parameters
    ----------
    cohort_values
        The table's features.
    declared_codes
        The group's `missing_values`, which the suggested setting keeps.
    suspects_negatives
        Whether a negative code need not be an outlier, if its column has no other negative value.
    errors
        Receives one error for all cells.

    Returns
    -------
    CohortValues
        With NaN in those cells.
    """
    values = cohort_values.values
    is_code = np.zeros(values.shape, bool)
    for index in np.flatnonzero(np.isin(values, OUTLYING_MISSING_VALUE_CODES).any(axis=0)).tolist():
        is_code[:, index] = detect_outlying_codes(values[:, index])
    if suspects_negatives:
        is_code |= _detect_negative_codes(values)
    if not is_code.any():
        return cohort_values
    codes = sorted(map(int, np.unique(values[is_code])), key=abs)
    code_texts = (f"{code:.10g}" for code in [*declared_codes, *codes])
    setting = f"`missing_values: [{', '.join(code_texts)}]`"
    is_plausible = np.isin(values, codes) & ~is_code
    if others := cohort_values.list_names(np.asarray(is_plausible.any(axis=0))):
        setting += f", which would also empty plausible cells in {format_list(others)}"
    descriptions = (
        _describe_cells(cohort_values, index, is_code[:, index])
        for index in np.flatnonzero(is_code.any(axis=0)).tolist()
    )
    errors.append(
        f"{format_list(descriptions, '; ')}. Such numbers often stand for a missing value. If they "
        f"do, empty those cells or give the group {setting}; if they are measurements, "
        "`missing_values: []`."
    )
    return replace(cohort_values, values=np.where(is_code, np.nan, values))


def _detect_negative_codes(values: FloatArray) -> BoolArray:
    """Find `MISSING_VALUE_CODES` in the columns that have no other negative value."""
    is_code = np.isin(values, MISSING_VALUE_CODES)
    if (values == -2).any():  # The table has signed whole numbers, which pass through -1 and 0.
        is_code &= ~((values == -1) & (values == 0).any(axis=0))
    is_ternary = (np.isin(values, (-1, 0, 1)) | np.isnan(values)).all(axis=0)
    return is_code & ~is_ternary & ~((values < 0) & ~is_code).any(axis=0)


def _describe_cells(cohort_values: CohortValues, index: int, is_selected: BoolArray) -> str:
    """Name the feature `index`, and the values and scans of its first selected cells."""
    rows = np.flatnonzero(is_selected).tolist()
    cells = ", ".join(
        f"{cohort_values.values[row, index]:g} for {cohort_values.scans[row]} "
        f"({cohort_values.origins[row]})"
        for row in rows[:_MAX_LISTED_CELL_COUNT]
    )
    omitted_count = len(rows) - _MAX_LISTED_CELL_COUNT
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return f"{cohort_values.names[index]} has {cells}{suffix}"


def check_map_codes(
    cohort_values: CohortValues, extremes: FloatArray, errors: list[str]
) -> CohortValues:
    """Report the maps whose lowest or highest value is a code far outside the cohort's range.

    Parameters
    ----------
    cohort_values
        A sample of each map's voxels.
    extremes : shape (scan_count, 2)
        The minimum and maximum of all voxels of each map.
    errors
        Receives one error for all maps.

    Returns
    -------
    CohortValues
        Without those maps.
    """
    is_code = np.isin(extremes, LONG_MISSING_VALUE_CODES)
    for row in np.flatnonzero(is_code.any(axis=1)):
        sample = cohort_values.values[row]
        max_magnitude = np.abs(sample[~np.isin(sample, extremes[row, is_code[row]])]).max(initial=0)
        is_code[row] &= np.abs(extremes[row]) > _MIN_MAP_CODE_RATIO * max_magnitude
    has_code = np.asarray(is_code.any(axis=1))
    if has_code.any():
        codes = format_list(map(int, np.unique(extremes[is_code])), " or ")
        errors.append(
            f"voxels of {cohort_values.format_scans(has_code)} hold {codes}, which often stands "
            "for a missing value. Repair those maps, or list the scans under `exclude`."
        )
    return cohort_values.drop_scans(has_code)


def check_empty_scans(
    cohort_values: CohortValues, is_voxelwise: bool, errors: list[str]
) -> CohortValues:
    """Report the scans that are 0 in most features in which the typical scan is not.

    If `is_voxelwise`, the maps must be aligned. Returns the values without those scans.
    """
    if is_voxelwise:
        is_expected = _detect_foreground(np.abs(cohort_values.medians)) & ~cohort_values.is_count
    else:
        is_expected = cohort_values.is_zero_implausible & (cohort_values.medians > 0)
    if is_expected.sum() < (
        _MIN_EXPECTED_VALUE_COUNT if is_voxelwise else _MIN_SCALE_FEATURE_COUNT
    ):
        return cohort_values
    fractions = (cohort_values.values[:, is_expected] == 0).mean(axis=1)
    # In sparse data such as lesion maps, any scan may be mostly 0.
    is_sparse = np.median(fractions) > _MAX_TYPICAL_EMPTY_FRACTION
    is_empty = (fractions > 0.5) & ~is_sparse
    if not is_voxelwise:
        is_empty &= (cohort_values.values == 0).mean(axis=1) > 0.9
    elif partial_count := (fractions[~is_empty] > 2 * _MAX_TYPICAL_EMPTY_FRACTION).sum():
        # Thresholding leaves maps of any fullness, of which the emptier have the lower values.
        magnitudes = np.abs(cohort_values.values[:, is_expected])
        typical_sums = (magnitudes > 0) @ magnitudes[~is_empty].mean(axis=0)
        is_empty &= magnitudes.sum(axis=1) >= _MIN_REMAINING_VALUE_RATIO * typical_sums
        is_empty &= is_empty.sum() >= partial_count
    if is_empty.any():
        errors.append(
            _format_empty_error(
                cohort_values.format_scans(is_empty),
                f"{fractions[is_empty].min():.0%} or more of the "
                f"{'voxels' if is_voxelwise else 'features'} that other scans fill are 0",
            )
        )
    return cohort_values.drop_scans(is_empty)


def drop_background_voxels(cohort_values: CohortValues) -> CohortValues:
    """Return the sample of aligned maps without the voxels whose non-zero values are small."""
    medians = np.nan_to_num(_get_sorted_quantiles(cohort_values.sorted_magnitudes, 0.5))
    return cohort_values.drop_columns(cohort_values.list_names(~_detect_foreground(medians)))


def _detect_foreground(magnitudes: FloatArray) -> BoolArray:
    """Find the voxels whose typical `magnitudes` lie above the background."""
    peak = np.quantile(magnitudes[magnitudes > 0], 0.95) if magnitudes.any() else 0
    return np.asarray(magnitudes > _BACKGROUND_FRACTION * peak)


def check_brain_volumes(
    cohort_values: CohortValues, volumes_ml: FloatArray, errors: list[str]
) -> CohortValues:
    """Report the unaligned maps that are mostly empty, and return the values without them.

    `volumes_ml`, of shape (scan_count,), is the volume of each map's non-zero voxels.
    """
    median_ml = np.median(volumes_ml)
    is_empty = volumes_ml < _MIN_BRAIN_VOLUME_FRACTION * median_ml
    if is_empty.any():
        errors.append(
            _format_empty_error(
                cohort_values.format_scans(is_empty),
                f"at most {volumes_ml[is_empty].max():,.0f} ml are not 0, against a median of "
                f"{median_ml:,.0f} ml",
            )
        )
    return cohort_values.drop_scans(is_empty)


def _format_empty_error(scans: str, evidence: str) -> str:
    """Return the error for the mostly empty `scans`."""
    return (
        f"the data of {scans} are mostly empty: {evidence}. Process those scans again, or list "
        "them under `exclude`."
    )


def check_scan_scales(cohort_values: CohortValues, errors: list[str]) -> CohortValues:
    """Report the scans whose features are all on another scale, and return the others' values."""
    indices = np.flatnonzero(~cohort_values.is_count)
    if len(indices) < _MIN_SCALE_FEATURE_COUNT:
        return cohort_values
    step = -(-len(indices) // _MAX_SCALE_FEATURE_COUNT)
    logarithms = _compute_log_magnitudes(cohort_values.values[:, indices[::step]])
    is_signed = (cohort_values.sorted_values[0] < 0).mean() > 0.5
    is_weak = cohort_values.is_zero_inflated or (
        is_signed and len(indices) < _MIN_EXPECTED_VALUE_COUNT
    )
    min_ratio = _MIN_COLUMN_SCALE_RATIO if is_weak else _MIN_SCAN_SCALE_RATIO
    is_outlier, ratio = _detect_scale_outliers(logarithms, min_ratio, _MIN_SCAN_SCALE_Z_SCORE)
    if is_outlier.any():
        errors.append(_format_scale_error("values", cohort_values, is_outlier, ratio) + ".")
    return cohort_values.drop_scans(is_outlier)


def check_column_scales(
    cohort_values: CohortValues, listed_columns: Collection[str], errors: list[str]
) -> CohortValues:
    """Report the unlisted columns in which several scans have another unit; return the others."""
    magnitudes = cohort_values.sorted_magnitudes
    has_gap = (magnitudes[1:] > np.sqrt(_MIN_COLUMN_SCALE_RATIO) * magnitudes[:-1]).any(axis=0)
    has_gap &= (cohort_values.sorted_values[0] >= 0) & ~cohort_values.match_names(listed_columns)
    # The columns with one set of outliers share a cause.
    findings: dict[bytes, tuple[BoolArray, float, list[str]]] = {}
    has_gap &= ~cohort_values.is_coarse & (not cohort_values.is_zero_inflated)
    for index in np.flatnonzero(has_gap).tolist():
        is_outlier, ratio = _detect_scale_outliers(
            _compute_log_magnitudes(cohort_values.values[:, [index]]),
            _MIN_COLUMN_SCALE_RATIO,
            _MIN_COLUMN_SCALE_Z_SCORE,
        )
        if is_outlier.sum() > 1:
            finding = findings.setdefault(is_outlier.tobytes(), (is_outlier, ratio, []))
            finding[2].append(cohort_values.names[index])
    errors += [
        _format_scale_error(f"values in {format_list(names)}", cohort_values, is_outlier, ratio)
        + f"; if the values are right, {format_listing_hint(names, listed_columns)}."
        for is_outlier, ratio, names in findings.values()
    ]
    return cohort_values.drop_columns([name for *_, names in findings.values() for name in names])


def format_listing_hint(names: Sequence[str], listed_columns: Collection[str] = ()) -> str:
    """Return the advice to list the columns `names`, in a way that keeps the other features."""
    patterns = json.dumps(["*", *names[:_MAX_EXAMPLE_NAME_COUNT]], ensure_ascii=False)
    example = "" if listed_columns else f", as in `columns: {patterns}`"
    return f"name {'it' if len(names) == 1 else 'them'} in the group's `columns`{example}"


def _compute_log_magnitudes(values: FloatArray) -> FloatArray:
    """Return the logarithm of the absolute `values`, with NaN for 0 and for missing-value codes."""
    is_ignored = (values == 0) | np.isin(values, LONG_MISSING_VALUE_CODES)
    return np.log(np.where(is_ignored, np.nan, np.abs(values)))


def _detect_scale_outliers(
    logarithms: FloatArray, min_ratio: float, min_z_score: float
) -> tuple[BoolArray, float]:
    """Find the rows on another scale than the largest cluster of rows, and the largest factor.

    Rows are clustered at the gaps between their scales, so half of them may be outliers. Skewed
    features and class differences also change a scale, but by few SDs of a feature.
    """
    scales = _compute_medians((logarithms - _compute_medians(logarithms)).T)
    value_counts = (~np.isnan(logarithms)).sum(axis=1)
    rows = np.flatnonzero(value_counts >= min(_MIN_SCALE_FEATURE_COUNT, logarithms.shape[1]))
    rows = rows[np.argsort(scales[rows])]
    gap_indices = np.flatnonzero(np.diff(scales[rows]) > np.log(min_ratio) / 2) + 1
    main_rows, *other_clusters = sorted(np.split(rows, gap_indices), key=len, reverse=True)
    is_outlier, max_shift = np.zeros(len(logarithms), bool), 0.0

    def estimate_spread(cluster: IntArray) -> float:
        return float(_compute_medians(_estimate_sd(np.sort(logarithms[cluster], axis=0))))

    for cluster in other_clusters if len(main_rows) > 2 else ():
        shift = float(np.median(scales[cluster]) - np.median(scales[main_rows]))
        spread = max(estimate_spread(main_rows), estimate_spread(cluster))
        if abs(shift) > max(np.log(min_ratio), min_z_score * spread):
            is_outlier[cluster], max_shift = True, max(max_shift, shift, key=abs)
    return is_outlier, float(np.exp(max_shift))


def _format_scale_error(
    subject: str, cohort_values: CohortValues, is_outlier: BoolArray, ratio: float
) -> str:
    """Return the error for scans on another scale, without its full stop."""
    factor = float(f"{max(ratio, 1 / ratio):.2g}")
    return (
        f"the {subject} of {cohort_values.format_scans(is_outlier)} are about {factor:,g} times "
        f"{'larger' if ratio > 1 else 'smaller'} than those of the other scans. Convert all scans "
        "to one unit, or list those under `exclude`"
    )


def check_rounded_copies(images: Sequence[CohortValues]) -> list[str]:
    """Return an error for each pair of subjects of whom one has the other's image, rounded.

    Parameters
    ----------
    images
        The voxel samples of each kind of image. A pair is reported for its first kind only.
    """
    errors: dict[tuple[ScanKey, ScanKey], str] = {}
    for image in images:
        for pair in find_rounded_copies(image.values):
            first, second = (image.scans[index] for index in pair)
            if first.id != second.id:
                scans = image.format_scans(np.isin(np.arange(len(image.scans)), pair))
                errors.setdefault(
                    (first.key, second.key),
                    f"different subjects have the same image, apart from rounding: {scans}. "
                    "Replace the copy, or list it under `exclude`.",
                )
    return list(errors.values())


def find_rounded_copies(values: FloatArray) -> list[tuple[int, int]]:
    """Find the pairs of rows of which one is the other, rounded and possibly rescaled.

    Rounding never reverses the order of two voxels, whereas the noise of a rescan does. Candidates
    are adjacent when the rows are sorted by the signs of random projections (Charikar, 2002), so
    the time is O(n log n) in the number of rows.

    Parameters
    ----------
    values : shape (scan_count, voxel_count)
        Finite values of the same voxels of each image.

    Returns
    -------
    list of tuple of int
        The sorted pairs of row indices. Identical rows are omitted.
    """
    if len(values) < 2:
        return []
    nonzero_counts = np.count_nonzero(values, axis=0)
    sample = values[:, np.argsort(-nonzero_counts, kind="stable")[:_MAX_HASHED_VALUE_COUNT]]
    slopes = np.sign(np.diff(sample, axis=1)).astype(np.int8)
    sample = sample - sample.mean(axis=1, keepdims=True)
    sample /= np.maximum(np.abs(sample).mean(axis=1, keepdims=True), np.finfo(np.float32).tiny)
    sample -= sample.mean(axis=0)
    rng = np.random.default_rng(0)
    candidates: set[tuple[int, ...]] = set()
    for _ in range(_HASH_TABLE_COUNT):
        bits = sample @ rng.standard_normal((sample.shape[1], _HASH_BIT_COUNT), np.float32) > 0
        order = np.argsort(bits @ (1 << np.arange(_HASH_BIT_COUNT)), kind="stable")
        is_concordant = ~(slopes[order[1:]] * slopes[order[:-1]] < 0).any(axis=1)
        pairs = np.sort(np.column_stack([order[1:], order[:-1]])[is_concordant], axis=1)
        candidates.update(map(tuple, pairs.tolist()))
    return [(i, j) for i, j in sorted(candidates) if _is_rounded_copy(values[i], values[j])]


def _is_rounded_copy(first: FloatArray, second: FloatArray) -> bool:
    """Return whether two samples have one order, and are proportional up to a rounding error."""
    is_foreground = (first != 0) | (second != 0)
    first, second = first[is_foreground].astype(float), second[is_foreground].astype(float)
    if (
        np.count_nonzero(first != second) < max(_MIN_COPY_VALUE_COUNT, len(first) / 4)
        or min(len(np.unique(first)), len(np.unique(second))) < _MIN_COPY_LEVEL_COUNT
        or (np.diff(second[np.lexsort((second, first))]) < 0).any()
    ):
        return False
    residuals = second - np.polyval(np.polyfit(first, second, 1), first)
    return bool(
        np.abs(residuals).max() > _MIN_ROUNDING_ERROR * np.abs(second).max()
        and np.corrcoef(first, second)[0, 1] > _MIN_COPY_CORRELATION
    )
