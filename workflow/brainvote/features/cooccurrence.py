"""Numba kernels that compute the co-occurrence matrices of the texture features.

They operate on flattened, padded slices, so that each neighbour is at a fixed offset. The mask is
run-length encoded as (start, stop) pairs along rows, so that no loop tests mask membership. Indices
are unsigned, since numba's check for negative indices prevents vectorization.
"""

import numpy as np
from numba import uint16, uint64
from numba.cpython.unsafe.numbers import trailing_zeros

from brainvote.utils.jit import njit
from brainvote.utils.typing import FloatArray, IntArray

# Three levels, each of which may be 0 for the background, must fit in one 16-bit code.
MAX_LEVEL_COUNT = 39
# Runs are short, so loops round them up to whole SIMD vectors; the next run overwrites the excess.
VECTOR_PADDING = 64
_CODE_BATCH_SIZE = 2048


@njit(cache=True, nogil=True)
def find_mask_runs(mask: IntArray) -> IntArray:
    """Run-length encode a flat uint8 `mask` whose first and last elements are 0.

    Returns
    -------
    IntArray of shape (run_count, 2)
        The start and stop index of each run.
    """
    edges = np.empty(len(mask), np.int32)
    edge_count, previous_byte, byte_bits = 0, uint64(0), uint64(8)
    # Compare eight voxels at a time with their predecessors.
    words = mask[: len(mask) & -8].view(np.uint64)
    for word_index in range(len(words)):
        changes = words[word_index] ^ (words[word_index] << byte_bits | previous_byte)
        previous_byte = words[word_index] >> uint64(56)
        while changes:
            edges[edge_count] = 8 * word_index + np.int64(trailing_zeros(changes) // byte_bits)
            changes &= changes - uint64(1)
            edge_count += 1
    for index in range(8 * len(words), len(mask)):
        if mask[index] != mask[index - 1]:
            edges[edge_count] = index
            edge_count += 1
    return edges[:edge_count].astype(np.int64).reshape(-1, 2)


@njit(cache=True, nogil=True)
def gather_values_and_gradients(
    image: FloatArray, width: int, runs: IntArray, values: FloatArray, gradients: FloatArray
) -> bool:
    """Gather the value and the 3 × 3 Sobel magnitude of each voxel in `runs`.

    Parameters
    ----------
    image
        Flattened float32 slices.
    width
        Length of a row of `image`.
    runs : shape (run_count, 2)
        Result of `find_mask_runs`.
    values, gradients : shape (voxel_count + `VECTOR_PADDING`,)
        Output buffers.

    Returns
    -------
    bool
        Whether everything written, including the padding of each run, is finite.
    """
    one, two, row = uint64(1), np.float32(2), uint64(width)
    output_start, is_finite = 0, True
    for run in range(len(runs)):
        start, stop = runs[run, 0], runs[run, 1]
        padded_length = min(_round_up_to_multiple(stop - start, 32), len(image) - width - 1 - start)
        for offset in range(padded_length):
            index = uint64(start + offset)
            a, b, c = image[index - row - one], image[index - row], image[index - row + one]
            d, e, f = image[index - one], image[index], image[index + one]
            g, h, i = image[index + row - one], image[index + row], image[index + row + one]
            # In this order of summation, a mirrored image has the same rounding errors.
            horizontal = ((c - a) + (i - g)) + two * (f - d)
            vertical = ((g - a) + (i - c)) + two * (h - b)
            gradient = np.sqrt(horizontal * horizontal + vertical * vertical)
            output_index = uint64(output_start + offset)
            values[output_index], gradients[output_index] = e, gradient
            is_finite &= abs(e) + gradient < np.float32(np.inf)
        output_start += stop - start
    return is_finite


@njit(cache=True, nogil=True)
def extract_tail_values(
    values: FloatArray, threshold: float, sign: float, block_size: int
) -> FloatArray:
    """Return the elements of `sign * values` that exceed `threshold`.

    Most blocks of `block_size` elements have none, and are skipped after a vectorized test.
    `block_size` is a parameter because a constant loop would be unrolled instead of vectorized.
    """
    tail = np.empty(len(values), np.float32)
    factor, limit = np.float32(sign), np.float32(threshold)
    tail_count = uint64(0)
    for start in range(0, len(values), block_size):
        offsets = range(min(block_size, len(values) - start))
        has_tail_value = np.int32(0)
        for offset in offsets:
            has_tail_value |= np.int32(factor * values[uint64(start + offset)] > limit)
        if has_tail_value:
            for offset in offsets:
                value = factor * values[uint64(start + offset)]
                tail[tail_count] = value
                tail_count += uint64(value > limit)
    return tail[:tail_count]


@njit(cache=True, nogil=True, error_model="numpy")
def quantize_values(values: FloatArray, low: float, high: float, level_count: int) -> IntArray:
    """Map 1D `values` to the uint8 levels 1 to `level_count`, in equal bins from `low` to `high`.

    Values outside this range are clipped to the first or last level.
    """
    levels = np.empty(len(values), np.uint8)
    for index in range(len(values)):
        scaled = level_count * (values[index] - low) / (high - low)
        levels[index] = np.int32(min(max(scaled, 0.0), level_count - 1.0)) + 1
    return levels


@njit(cache=True, nogil=True)
def pack_slices(
    levels: IntArray, runs: IntArray, row_count: int, column_count: int, margin: int
) -> tuple[IntArray, IntArray, int]:
    """Stack the slices, each cropped to its masked rows, into one flat, zero-padded image.

    Parameters
    ----------
    levels : shape (voxel_count,)
        Level of each voxel in `runs`.
    runs : shape (run_count, 2)
        Result of `find_mask_runs`.
    row_count, column_count
        Shape of a slice.
    margin
        Largest in-plane offset that must not reach another row or slice.

    Returns
    -------
    packed_image
        Flat uint8 levels, with 0 for the background.
    packed_runs : shape (run_count, 2)
        The runs in `packed_image`.
    width
        Length of a row of `packed_image`.
    """
    rows, lengths = runs[:, 0] // column_count, runs[:, 1] - runs[:, 0]
    start_columns = runs[:, 0] - rows * column_count
    min_column = start_columns.min() - margin
    width = (start_columns + lengths).max() - min_column
    packed_runs, packed_row = np.empty_like(runs), 0
    for run in range(len(runs)):
        if run:
            is_same_slice = rows[run] // row_count == rows[run - 1] // row_count
            packed_row += rows[run] - rows[run - 1] if is_same_slice else margin + 1
        packed_runs[run, 0] = packed_row * width + start_columns[run] - min_column
        packed_runs[run, 1] = packed_runs[run, 0] + lengths[run]
    packed_image = np.zeros((packed_row + margin + 2) * width + VECTOR_PADDING, np.uint8)
    input_start = 0
    for run in range(len(runs)):
        start = packed_runs[run, 0]
        for offset in range(lengths[run]):
            packed_image[uint64(start + offset)] = levels[uint64(input_start + offset)]
        input_start += lengths[run]
    return packed_image, packed_runs, width


@njit(cache=True, nogil=True)
def count_level_triples(
    image: IntArray, runs: IntArray, near_offset: int, far_offset: int, level_count: int
) -> IntArray:
    """Count the co-occurring levels of each voxel in `runs` and of two of its neighbours.

    Counting dominates the run time, and one histogram of triples gives three of pairs.

    Parameters
    ----------
    image, runs
        Results of `pack_slices`.
    near_offset, far_offset
        Positive offsets of the two neighbours in `image`.
    level_count
        Number of levels, excluding the background.

    Returns
    -------
    IntArray of shape (3, level_count, level_count)
        Counts of the pairs (voxel, near), (voxel, far) and (near, far).
    """
    base = level_count + 1
    # The 16-bit counts fit in the L1 cache, and are flushed to the totals before they overflow.
    partial_counts, total_counts = np.zeros(base**3, np.uint16), np.zeros(base**3, np.uint32)
    codes = np.empty(_CODE_BATCH_SIZE + (runs[:, 1] - runs[:, 0]).max() + VECTOR_PADDING, np.uint16)
    buffered_count = unflushed_count = 0
    for run in range(len(runs)):
        start, stop = runs[run, 0], runs[run, 1]
        for offset in range(_round_up_to_multiple(stop - start, VECTOR_PADDING)):
            index = uint64(start + offset)
            pair_code = uint16(image[index] * uint16(base) + image[index + uint64(near_offset)])
            far_level = image[index + uint64(far_offset)]
            codes[uint64(buffered_count + offset)] = pair_code * uint16(base) + far_level
        buffered_count += stop - start
        if buffered_count > _CODE_BATCH_SIZE or run == len(runs) - 1:
            if unflushed_count + buffered_count >= 2**16:
                _accumulate_and_reset(partial_counts, total_counts)
                unflushed_count = 0
            for offset in range(buffered_count):
                partial_counts[codes[offset]] += 1
            unflushed_count, buffered_count = unflushed_count + buffered_count, 0
    _accumulate_and_reset(partial_counts, total_counts)
    return _compute_pair_marginals(total_counts, base)


@njit(cache=True, nogil=True)
def _accumulate_and_reset(source: IntArray, target: IntArray) -> None:
    """Add `source` to `target`, and set `source` to 0."""
    for index in range(len(source)):
        target[index] += source[index]
        source[index] = 0


@njit(cache=True, nogil=True)
def _compute_pair_marginals(triple_counts: IntArray, base: int) -> IntArray:
    """Sum a flat histogram of `base`**3 triples along each axis, and drop the level 0."""
    histogram = triple_counts.reshape(base, base, base)
    pair_counts = np.zeros((3, base, base), np.uint32)
    for level in range(base):
        for near in range(base):
            total = np.uint32(0)
            for far in range(base - 1):
                count = histogram[level, near, far + 1]
                total = np.uint32(total + count)
                pair_counts[1, level, far + 1] += count
                pair_counts[2, near, far + 1] += count
            pair_counts[0, level, near] = total + histogram[level, near, 0]
    return pair_counts[:, 1:, 1:]


@njit(cache=True, nogil=True)
def count_joint_levels(first: IntArray, second: IntArray, level_count: int) -> IntArray:
    """Return the joint histogram, of shape (level_count, level_count), of two arrays of levels."""
    counts = np.zeros((level_count + 1, level_count + 1), np.uint32)
    for index in range(len(first)):
        counts[first[index], second[index]] += 1
    return counts[1:, 1:]


@njit(cache=True, nogil=True)
def _round_up_to_multiple(count: int, block_size: int) -> int:
    """Round `count` up to a multiple of `block_size`, which must be a power of two."""
    return (count + block_size - 1) & -block_size
