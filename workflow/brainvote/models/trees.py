"""Compiled growth of binary Gini trees, on features that are ranked once for all folds and trees.

All functions that numba links together are in this module, because its cache is invalidated only
by edits to a function's own file.

A *packed count* holds two counts in one integer, so that one addition updates both: the bootstrap
draws in its low 16 bits, and the draws of the positive class in its high 16 bits. *Query scans*
are the scans to predict.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic
from numpy import float32, int32, uint32, uint64

from brainvote.utils.jit import njit
from brainvote.utils.typing import BoolArray, FloatArray, IntArray

NODE_DTYPE = np.dtype(
    [("feature", np.int32), ("left", np.int32), ("threshold", np.float32), ("vote", np.float32)]
)
LEAF_MARKER = -1
_PENDING_MARKER = -2
MAX_BOOTSTRAP_SIZE = 2**15 - 1
# Features scored in parallel: enough to fill the vector units, few enough to stay in the CPU cache.
LANE_COUNT = 32
_RANK_BLOCK_VALUE_COUNT = 2**16

_compile_cached = njit(cache=True, nogil=True, error_model="numpy", _nrt=True)
# For helpers that allocate nothing: reference counting would cost more than their own work.
_compile_inline = njit(nogil=True, error_model="numpy", forceinline=True, _nrt=False)
TreeWorkspace = tuple[IntArray, IntArray, IntArray, IntArray, IntArray, FloatArray]


@intrinsic
def _emit_prefetch(_context: Any, ranks: Any, feature: Any, scan: Any) -> Any:
    """Prefetch `ranks[feature, scan]`; a randomly drawn feature is rarely in the CPU cache."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array = context.make_array(ranks)(context, builder, arguments[0])
        pointer = cgutils.get_item_pointer(context, builder, ranks, array, arguments[1:])
        int32_type = cgutils.int32_t
        function_type = ir.FunctionType(
            ir.VoidType(), [cgutils.voidptr_t, int32_type, int32_type, int32_type]
        )
        prefetch = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(
            prefetch,
            [
                builder.bitcast(pointer, cgutils.voidptr_t),
                int32_type(0),
                int32_type(3),
                int32_type(1),
            ],
        )

    return types.void(ranks, types.intp, types.intp), generate_code


@_compile_cached
def _hash_splitmix64(key: uint64, step: int) -> uint64:
    """Return the output of SplitMix64 at `step`, as a stateless source of random bits."""
    bits = key + uint64(step + 1) * uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
    return bits ^ (bits >> uint64(31))


@_compile_cached
def draw_bootstrap_counts(subject_weights: FloatArray, tree_count: int, key: uint64) -> IntArray:
    """Draw a weighted bootstrap of subjects for each tree.

    Parameters
    ----------
    subject_weights : shape (subject_count,)
        Proportional to the probability of drawing each subject.
    key
        The random key of the draws.

    Returns
    -------
    IntArray of shape (tree_count, subject_count)
        How often each tree draws each subject.
    """
    subject_count = len(subject_weights)
    cumulative_weights = np.cumsum(subject_weights)
    scale = subject_count / cumulative_weights[-1]
    # The first candidate subject for each integer part of a draw, which avoids a binary search.
    guide_table = np.empty(subject_count, np.int64)
    subject = 0
    for bucket in range(subject_count):
        while cumulative_weights[subject] * scale <= bucket:
            subject += 1
        guide_table[bucket] = subject
    bootstrap_counts = np.zeros((tree_count, subject_count), np.int32)
    for tree in range(tree_count):
        tree_key = _hash_splitmix64(key, tree)
        for step in range(subject_count):
            position = (_hash_splitmix64(tree_key, step) >> uint64(24)) * (subject_count / 2.0**40)
            subject = guide_table[int(position)]
            while cumulative_weights[subject] * scale <= position:
                subject += 1
            bootstrap_counts[tree, subject] += 1
    return bootstrap_counts


@_compile_cached
def _compute_gini_gain(packed_left: int32, packed_total: int32) -> float32:
    """Return a multiple of the decrease in Gini impurity from splitting off `packed_left`."""
    left_count, total_count = (
        float32(int32(packed_left & 0xFFFF)),
        float32(int32(packed_total & 0xFFFF)),
    )
    excess = (
        float32(int32(packed_left >> 16)) * total_count
        - float32(int32(packed_total >> 16)) * left_count
    )
    return excess * excess / max(left_count * (total_count - left_count), float32(1))


@_compile_cached
def _score_features_vectorized(
    ranks: IntArray,
    features: IntArray,
    scans: IntArray,
    packed_counts: IntArray,
    packed_total: int32,
    bins: IntArray,
    gains: FloatArray,
) -> None:
    """Write each feature's best gain to `gains`, one feature per SIMD lane; for large nodes."""
    last_lane = len(features) - 1
    for first_lane in range(0, len(features), 4):
        # Four features share the loads of each scan; unused lanes repeat the last feature.
        lane_features = (
            features[first_lane],
            features[min(first_lane + 1, last_lane)],
            features[min(first_lane + 2, last_lane)],
            features[min(first_lane + 3, last_lane)],
        )
        for position in range(len(scans)):
            scan, packed_count = scans[position], packed_counts[position]
            for offset in range(4):
                rank = uint64(ranks[lane_features[offset], scan])
                bins[rank * uint64(LANE_COUNT) + uint64(first_lane + offset)] += packed_count
    lane_count = uint64((len(features) + 7) // 8 * 8)
    packed_left = np.zeros(LANE_COUNT, np.int32)
    # Non-negative floats sort as their bits do, and an integer maximum vectorizes far better.
    best_gain_bits = np.zeros(LANE_COUNT, np.int32)
    for bin_rank in range(ranks.shape[1]):
        for lane in range(lane_count):
            index = uint64(bin_rank * LANE_COUNT) + lane
            packed_left[lane] += bins[index]
            bins[index] = 0
            best_gain_bits[lane] = max(
                best_gain_bits[lane],
                float32(_compute_gini_gain(packed_left[lane], packed_total)).view(int32),
            )
    for lane in range(lane_count):
        gains[lane] = int32(best_gain_bits[lane]).view(float32)


@_compile_inline
def _find_best_split(
    ranks: IntArray,
    feature: int,
    scans: IntArray,
    packed_counts: IntArray,
    packed_total: int32,
    bins: IntArray,
    occupied_bits: IntArray,
) -> tuple[float32, int]:
    """Return a feature's best gain and its last left rank, visiting only the node's ranks."""
    for index in range(len(scans)):
        rank = uint64(ranks[feature, scans[index]])
        bins[rank] += packed_counts[index]
        occupied_bits[rank >> uint64(6)] |= uint64(1) << (rank & uint64(63))
    packed_left = int32(0)
    best_gain, best_rank = float32(0), uint64(0)
    for word in range(len(occupied_bits)):
        bits = occupied_bits[word]
        occupied_bits[word] = 0
        while bits:
            rank = uint64(64 * word) + uint64(trailing_zeros(bits))
            bits &= bits - uint64(1)
            packed_left = int32(packed_left + bins[rank])
            bins[rank] = 0
            gain = _compute_gini_gain(packed_left, packed_total)
            best_rank = rank if gain > best_gain else best_rank
            best_gain = max(gain, best_gain)
    return best_gain, int(best_rank)


@_compile_cached
def _allocate_workspace(ranks: IntArray) -> TreeWorkspace:
    """Allocate the feature permutation, its swaps, two histograms, a bitset and the gains."""
    feature_count, scan_count = ranks.shape
    return (
        np.arange(feature_count).astype(np.uint32),
        np.empty(feature_count, np.uint32),
        np.zeros(scan_count * LANE_COUNT, np.int32),
        np.zeros(scan_count, np.int32),
        np.zeros(scan_count // 64 + 1, np.uint64),
        np.empty(LANE_COUNT, np.float32),
    )


@_compile_inline
def _draw_feature(
    feature_permutation: IntArray, swap_indices: IntArray, key: uint64, index: int
) -> int:
    """Return a node's random feature number `index`, by one Fisher–Yates step."""
    offset = (
        (_hash_splitmix64(key, index + 2) >> uint64(32)) * uint64(len(feature_permutation) - index)
    ) >> uint64(32)
    swap_indices[index] = index + int(offset)
    feature_permutation[index], feature_permutation[swap_indices[index]] = (
        feature_permutation[swap_indices[index]],
        feature_permutation[index],
    )
    return int(feature_permutation[index])


@_compile_inline
def _reset_permutation(
    feature_permutation: IntArray, swap_indices: IntArray, drawn_count: int
) -> None:
    """Restore the identity, so that a node's draws do not depend on the nodes grown before it."""
    for index in range(drawn_count):
        feature_permutation[index] = index
        feature_permutation[swap_indices[index]] = swap_indices[index]


@_compile_inline
def _choose_batch_size(ranks: IntArray, scans: IntArray) -> int:
    """Return how many features to score at once; a small node often needs only the first few."""
    return LANE_COUNT if 10 * len(scans) >= ranks.shape[1] else 4


@_compile_inline
def _compute_max_gain(packed_total: int32) -> float32:
    """Return the gain of a split into two pure nodes."""
    return _compute_gini_gain(int32((packed_total >> 16) * 0x10001), packed_total)


@_compile_inline
def _should_stop_search(
    tried_count: int, max_features: int, best_gain: float32, max_gain: float32
) -> bool:
    """Return whether to stop drawing; the search exceeds `max_features` while all gains are 0."""
    return bool((best_gain >= max_gain) | ((tried_count >= max_features) & (best_gain > 0)))


@_compile_inline
def _score_features(
    ranks: IntArray,
    features: IntArray,
    scans: IntArray,
    packed_counts: IntArray,
    packed_total: int32,
    workspace: TreeWorkspace,
) -> None:
    """Write each feature's best gain to the last array of `workspace`."""
    _, _, lane_bins, bins, occupied_bits, gains = workspace
    if len(features) >= 6:
        _score_features_vectorized(
            ranks, features, scans, packed_counts, packed_total, lane_bins, gains
        )
    else:
        for lane in range(len(features)):
            feature = int(features[lane])
            gains[lane] = _find_best_split(
                ranks, feature, scans, packed_counts, packed_total, bins, occupied_bits
            )[0]


@_compile_inline
def _choose_split_feature(
    ranks: IntArray,
    scans: IntArray,
    packed_counts: IntArray,
    packed_total: int32,
    max_features: int,
    key: uint64,
    workspace: TreeWorkspace,
) -> int:
    """Return the best randomly drawn feature, or `LEAF_MARKER` if no feature has a gain."""
    feature_permutation, swap_indices, _, _, _, gains = workspace
    feature_count, scan_count = ranks.shape
    max_gain = _compute_max_gain(packed_total)
    ranks_per_cache_line = 64 // ranks.itemsize
    best_gain, best_feature = float32(0), LEAF_MARKER
    drawn_count = 0
    while drawn_count < feature_count and not _should_stop_search(
        drawn_count, max_features, best_gain, max_gain
    ):
        batch_size = min(max(max_features - drawn_count, 1), _choose_batch_size(ranks, scans))
        for index in range(drawn_count, drawn_count + batch_size):
            feature = _draw_feature(feature_permutation, swap_indices, key, index)
            for scan in range(0, scan_count + ranks_per_cache_line - 1, ranks_per_cache_line):
                _emit_prefetch(ranks, feature, min(scan, scan_count - 1))
        features = feature_permutation[drawn_count : drawn_count + batch_size]
        drawn_count += batch_size
        _score_features(ranks, features, scans, packed_counts, packed_total, workspace)
        for lane in range(batch_size):
            if gains[lane] > best_gain:
                best_gain, best_feature = gains[lane], int(features[lane])
    _reset_permutation(feature_permutation, swap_indices, drawn_count)
    return best_feature


@_compile_inline
def _collect_in_bag_scans(
    training_indices: IntArray,
    labels: IntArray,
    bootstrap_counts: IntArray,
    scans: IntArray,
    packed_counts: IntArray,
) -> int:
    """Fill `scans` and `packed_counts` with one tree's in-bag scans, and return their number."""
    in_bag_count = 0
    for index in range(len(training_indices)):
        scans[in_bag_count] = training_indices[index]
        packed_counts[in_bag_count] = bootstrap_counts[index] * (1 + (labels[index] << 16))
        in_bag_count += bootstrap_counts[index] > 0
    return in_bag_count


@_compile_inline
def _compute_positive_fraction(packed_count: int32) -> float32:
    return float32((packed_count >> 16) / (packed_count & 0xFFFF))


@_compile_inline
def _compute_midpoint(low: float32, high: float32) -> float32:
    """Return a threshold between two training values; one in ranks would depend on test scans."""
    threshold = float32(low / 2 + high / 2)
    return threshold if threshold < high else low


@_compile_inline
def _partition_node(
    values: FloatArray,
    ranks: IntArray,
    feature: int,
    scans: IntArray,
    packed_counts: IntArray,
    packed_total: int32,
    query_scans: IntArray,
    workspace: TreeWorkspace,
) -> tuple[float32, np.int64, np.int64]:
    """Move the left child's scans to the front; return the threshold and both left counts."""
    split_rank = _find_best_split(
        ranks, feature, scans, packed_counts, packed_total, workspace[3], workspace[4]
    )[1]
    # The loop is branchless, because the processor cannot predict a scan's side.
    left_count, max_left_key, min_right_key = uint64(0), uint32(0), uint32(0xFFFFFFFF)
    for index in range(len(scans)):
        scan, packed_count = scans[index], packed_counts[index]
        rank = ranks[feature, scan]
        sort_key = uint32((uint32(rank) << uint32(16)) | scan)
        max_left_key = max(max_left_key, sort_key if rank <= split_rank else uint32(0))
        min_right_key = min(min_right_key, uint32(0xFFFFFFFF) if rank <= split_rank else sort_key)
        scans[index], packed_counts[index] = scans[left_count], packed_counts[left_count]
        scans[left_count], packed_counts[left_count] = scan, packed_count
        left_count += uint64(rank <= split_rank)
    threshold = _compute_midpoint(
        values[max_left_key & 0xFFFF, feature], values[min_right_key & 0xFFFF, feature]
    )
    left_query_count = uint64(0)
    for index in range(len(query_scans)):
        query_scan = query_scans[index]
        query_scans[index] = query_scans[left_query_count]
        query_scans[left_query_count] = query_scan
        left_query_count += uint64(values[query_scan, feature] <= threshold)
    return threshold, np.int64(left_count), np.int64(left_query_count)


@_compile_cached
def grow_trees(
    values: FloatArray,
    ranks: IntArray,
    training_indices: IntArray,
    labels: IntArray,
    bootstrap_counts: IntArray,
    query_indices: IntArray,
    max_features: int,
    key: uint64,
) -> FloatArray:
    """Grow one unpruned tree for each row of `bootstrap_counts`.

    Parameters
    ----------
    values : shape (scan_count, feature_count)
    ranks : shape (feature_count, scan_count)
        From `compute_feature_ranks`.
    training_indices, labels : shape (training_count,)
    bootstrap_counts : shape (tree_count, training_count)
    query_indices : shape (query_count,)
        Unless empty, only the nodes that these scans reach are split. Randomness is keyed by tree
        and path, so those nodes equal the nodes of a fully grown tree.
    max_features
        The number of random features to try at each node.
    key
        The random key of the feature sampling.

    Returns
    -------
    array of `NODE_DTYPE`, shape (node_count,)
        The first `tree_count` nodes are the roots.
    """
    tree_count, training_count = bootstrap_counts.shape
    workspace = _allocate_workspace(ranks)
    nodes = np.empty(2 * tree_count * training_count, NODE_DTYPE)
    node_count = tree_count
    scans, packed_counts = np.empty(training_count, np.uint32), np.empty(training_count, np.int32)
    query_scans = query_indices.astype(np.uint32)
    for tree in range(tree_count):
        in_bag_count = _collect_in_bag_scans(
            training_indices, labels, bootstrap_counts[tree], scans, packed_counts
        )
        stack: list[Any] = [
            (tree, 0, in_bag_count, 0, len(query_scans), _hash_splitmix64(key, tree))
        ]
        while stack:
            node_index, start, stop, query_start, query_stop, node_key = stack.pop()
            node_scans, node_counts = scans[start:stop], packed_counts[start:stop]
            packed_total = int32(node_counts.sum())
            node = nodes[node_index]
            node.feature, node.left, node.threshold, node.vote = (
                LEAF_MARKER,
                0,
                0,
                _compute_positive_fraction(packed_total),
            )
            if node.vote in (0, 1) or (len(query_indices) and query_start == query_stop):
                continue
            feature = _choose_split_feature(
                ranks, node_scans, node_counts, packed_total, max_features, node_key, workspace
            )
            if feature == LEAF_MARKER:
                continue
            threshold, left_count, left_query_count = _partition_node(
                values,
                ranks,
                feature,
                node_scans,
                node_counts,
                packed_total,
                query_scans[query_start:query_stop],
                workspace,
            )
            node.feature, node.left, node.threshold = feature, node_count, threshold
            stack.append(
                (
                    node_count,
                    start,
                    start + left_count,
                    query_start,
                    query_start + left_query_count,
                    _hash_splitmix64(node_key, 0),
                )
            )
            stack.append(
                (
                    node_count + 1,
                    start + left_count,
                    stop,
                    query_start + left_query_count,
                    query_stop,
                    _hash_splitmix64(node_key, 1),
                )
            )
            node_count += 2
    return nodes[:node_count].copy()


@_compile_cached
def compute_tree_votes(
    nodes: FloatArray, tree_count: int, values: FloatArray, scans: IntArray
) -> FloatArray:
    """Return the positive fraction of the leaf that each scan reaches in each tree.

    Parameters
    ----------
    nodes
        From `grow_trees`.
    values : shape (scan_count, feature_count)
    scans : shape (query_count,)
        The rows of `values` to predict.

    Returns
    -------
    FloatArray of shape (tree_count, query_count)
    """
    votes = np.empty((tree_count, len(scans)))
    for tree in range(tree_count):
        for index in range(len(scans)):
            node = nodes[tree]
            while node.feature != LEAF_MARKER:
                node = nodes[node.left + (values[scans[index], node.feature] > node.threshold)]
            votes[tree, index] = node.vote
    return votes


@_compile_cached
def sum_single_feature_votes(
    values: FloatArray,
    training_indices: IntArray,
    labels: IntArray,
    bootstrap_counts: IntArray,
    is_out_of_bag: BoolArray,
) -> FloatArray:
    """Sum the out-of-bag votes of a forest on each feature by itself.

    A fully grown tree on one feature predicts the positive fraction of the nearest in-bag value,
    whatever the order of its splits, so no tree is grown.

    Parameters
    ----------
    values, training_indices, labels, bootstrap_counts
        As in `grow_trees`.
    is_out_of_bag : shape (tree_count, scan_count)

    Returns
    -------
    FloatArray of shape (feature_count, scan_count)
    """
    scan_count, feature_count = values.shape
    packed_counts = np.zeros((len(bootstrap_counts), scan_count), np.int32)
    scans, in_bag_counts = (
        np.empty(len(training_indices), np.uint32),
        np.empty(len(training_indices), np.int32),
    )
    for tree in range(len(bootstrap_counts)):
        for index in range(
            _collect_in_bag_scans(
                training_indices, labels, bootstrap_counts[tree], scans, in_bag_counts
            )
        ):
            packed_counts[tree, scans[index]] = in_bag_counts[index]
    sums = np.zeros((feature_count, scan_count))
    # The distinct in-bag values in ascending order, and each scan's insertion index among them.
    distinct_values, packed_totals = (
        np.empty(scan_count + 1, np.float32),
        np.empty(scan_count + 1, np.int32),
    )
    insertion_indices = np.empty(scan_count, np.int64)
    for feature in range(feature_count):
        order = np.argsort(values[:, feature])
        column = values[:, feature][order]
        for tree in range(len(bootstrap_counts)):
            distinct_count, packed_total = 0, int32(0)
            for index in range(scan_count):
                insertion_indices[index] = distinct_count
                packed_total = int32(packed_total + packed_counts[tree, order[index]])
                distinct_values[distinct_count], packed_totals[distinct_count] = (
                    column[index],
                    packed_total,
                )
                is_last_tie = index + 1 == scan_count or column[index + 1] != column[index]
                distinct_count += is_last_tie & (packed_total != 0)
                packed_total = int32(0) if is_last_tie else packed_total
            for index in range(scan_count):
                low, high = (
                    max(insertion_indices[index] - 1, 0),
                    min(insertion_indices[index], distinct_count - 1),
                )
                nearest = (
                    low
                    if column[index]
                    <= _compute_midpoint(distinct_values[low], distinct_values[high])
                    else high
                )
                sums[feature, order[index]] += is_out_of_bag[
                    tree, order[index]
                ] * _compute_positive_fraction(packed_totals[nearest])
    return sums


@_compile_inline
def _choose_subset_split_features(
    ranks: IntArray,
    scans: IntArray,
    packed_counts: IntArray,
    packed_total: int32,
    first_subsets: IntArray,
    low: int,
    high: int,
    key: uint64,
    workspace: TreeWorkspace,
    search_state: tuple[IntArray, IntArray, FloatArray, IntArray, IntArray],
) -> None:
    """Run `_choose_split_feature` for the subsets in [`low`, `high`), scoring each feature once.

    Each subset takes the node's random features in order, and skips those that it does not contain.
    """
    feature_permutation, swap_indices, _, _, _, gains = workspace
    max_features, tried_counts, best_gains, best_features, batch = search_state
    max_gain, max_batch_size = _compute_max_gain(packed_total), _choose_batch_size(ranks, scans)
    for subset in range(uint64(low), uint64(high)):
        tried_counts[subset], best_gains[subset], best_features[subset] = 0, 0, LEAF_MARKER
    drawn_count = 0
    while low < high and drawn_count < len(feature_permutation):
        remaining_count = max(
            max_features[low] - tried_counts[low],
            max_features[high - 1] - tried_counts[high - 1],
            1,
        )
        batch_size = 0
        while batch_size < min(remaining_count, max_batch_size) and drawn_count < len(
            feature_permutation
        ):
            batch[batch_size] = _draw_feature(feature_permutation, swap_indices, key, drawn_count)
            batch_size += first_subsets[batch[batch_size]] < high
            drawn_count += 1
        _score_features(ranks, batch[:batch_size], scans, packed_counts, packed_total, workspace)
        for lane in range(batch_size):
            gain, feature = gains[lane], int32(batch[lane])
            for subset in range(uint64(max(low, first_subsets[feature])), uint64(high)):
                is_better = gain > best_gains[subset]
                is_better &= not _should_stop_search(
                    tried_counts[subset], max_features[subset], best_gains[subset], max_gain
                )
                best_gains[subset] = gain if is_better else best_gains[subset]
                best_features[subset] = feature if is_better else best_features[subset]
                tried_counts[subset] += 1
        while low < high and _should_stop_search(
            tried_counts[high - 1], max_features[high - 1], best_gains[high - 1], max_gain
        ):
            high -= 1
        while low < high and _should_stop_search(
            tried_counts[low], max_features[low], best_gains[low], max_gain
        ):
            low += 1
    _reset_permutation(feature_permutation, swap_indices, drawn_count)


@_compile_cached
def sum_nested_subset_votes(
    values: FloatArray,
    ranks: IntArray,
    training_indices: IntArray,
    labels: IntArray,
    bootstrap_counts: IntArray,
    is_out_of_bag: BoolArray,
    first_subsets: IntArray,
    max_features: IntArray,
    key: uint64,
) -> FloatArray:
    """Sum the out-of-bag votes of a forest on each of a sequence of nested feature subsets.

    One more feature seldom changes a node's split, so a node is grown once for each run of subsets
    that share the path to it.

    Parameters
    ----------
    values, ranks, training_indices, labels, bootstrap_counts, key
        As in `grow_trees`.
    is_out_of_bag : shape (tree_count, scan_count)
    first_subsets : shape (feature_count,)
        The index of the first subset that contains each feature.
    max_features : shape (subset_count,)
        The number of random features to try at each node.

    Returns
    -------
    FloatArray of shape (subset_count, scan_count)
    """
    subset_count, training_count = len(max_features), len(training_indices)
    workspace = _allocate_workspace(ranks)
    best_features = np.empty(subset_count, np.int32)
    search_state = (
        max_features,
        np.empty(subset_count, np.int32),
        np.empty(subset_count, np.float32),
        best_features,
        np.empty(LANE_COUNT, np.uint32),
    )
    # A difference array: a leaf adds its vote at the start of its run and subtracts it at the end.
    vote_deltas = np.zeros((subset_count + 1, len(values)))
    scans, packed_counts = np.empty(training_count, np.uint32), np.empty(training_count, np.int32)
    for tree in range(len(bootstrap_counts)):
        in_bag_count = _collect_in_bag_scans(
            training_indices, labels, bootstrap_counts[tree], scans, packed_counts
        )
        query_scans = np.flatnonzero(is_out_of_bag[tree]).astype(np.uint32)
        stack: list[Any] = [
            (
                _PENDING_MARKER,
                0,
                subset_count,
                0,
                in_bag_count,
                0,
                len(query_scans),
                _hash_splitmix64(key, tree),
            )
        ]
        while stack:
            feature, low, high, start, stop, query_start, query_stop, node_key = stack.pop()
            if query_start == query_stop:
                continue
            node_scans, node_counts = scans[start:stop], packed_counts[start:stop]
            packed_total = int32(node_counts.sum())
            positive_fraction = _compute_positive_fraction(packed_total)
            if feature == LEAF_MARKER or positive_fraction in (0, 1):
                for index in range(query_start, query_stop if positive_fraction else query_start):
                    vote_deltas[low, query_scans[index]] += positive_fraction
                    vote_deltas[high, query_scans[index]] -= positive_fraction
            elif feature == _PENDING_MARKER:
                _choose_subset_split_features(
                    ranks,
                    node_scans,
                    node_counts,
                    packed_total,
                    first_subsets,
                    low,
                    high,
                    node_key,
                    workspace,
                    search_state,
                )
                for end in range(low + 1, high + 1):
                    if end == high or best_features[end] != best_features[low]:
                        best_feature = np.int64(best_features[low])
                        stack.append(
                            (best_feature, low, end, start, stop, query_start, query_stop, node_key)
                        )
                        low = end
            else:
                _, left_count, left_query_count = _partition_node(
                    values,
                    ranks,
                    feature,
                    node_scans,
                    node_counts,
                    packed_total,
                    query_scans[query_start:query_stop],
                    workspace,
                )
                middle, query_middle = start + left_count, query_start + left_query_count
                keys = _hash_splitmix64(node_key, 0), _hash_splitmix64(node_key, 1)
                stack.append(
                    (_PENDING_MARKER, low, high, start, middle, query_start, query_middle, keys[0])
                )
                stack.append(
                    (_PENDING_MARKER, low, high, middle, stop, query_middle, query_stop, keys[1])
                )
    for subset in range(1, subset_count):
        for scan in range(len(values)):
            vote_deltas[subset, scan] += vote_deltas[subset - 1, scan]
    return vote_deltas[:subset_count]


def compute_feature_ranks(values: FloatArray) -> IntArray:
    """Rank the scans by each feature; equal values share a rank.

    Parameters
    ----------
    values : float32, shape (scan_count, feature_count)

    Returns
    -------
    IntArray of shape (feature_count, scan_count)
    """
    scan_count, feature_count = values.shape
    # Tree growth is memory-bound, so the narrowest integer type is the fastest.
    ranks = np.empty((feature_count, scan_count), np.uint8 if scan_count <= 256 else np.uint16)
    block_size = max(1, _RANK_BLOCK_VALUE_COUNT // scan_count)
    bits = values.view(np.int32)
    for start in range(0, feature_count, block_size):
        block = ranks[start : start + block_size]
        # Sorting keys that contain the scan index is several times faster than an argsort.
        keys = _build_sort_keys(bits, start, len(block))
        keys.sort(axis=1)
        _assign_dense_ranks(keys, block)
    return ranks


@njit(cache=True, nogil=True)
def _build_sort_keys(bits: IntArray, start: int, feature_count: int) -> IntArray:
    """Return integers that sort as the float32 `bits` do, with the scan in their low 16 bits."""
    keys = np.empty((feature_count, len(bits)), np.int64)
    for scan in range(len(bits)):
        for feature in range(feature_count):
            signed = bits[scan, start + feature]
            magnitude = signed & 0x7FFFFFFF
            keys[feature, scan] = ((-magnitude if signed < 0 else magnitude) << 16) | scan
    return keys


@njit(cache=True, nogil=True)
def _assign_dense_ranks(keys: IntArray, ranks: IntArray) -> None:
    """Write the dense rank of each of the sorted `keys` to its scan's entry of `ranks`."""
    for feature in range(len(keys)):
        rank, previous = 0, keys[feature, 0] >> 16
        for key in keys[feature]:
            rank += key >> 16 != previous
            previous = key >> 16
            ranks[feature, key & 0xFFFF] = rank
