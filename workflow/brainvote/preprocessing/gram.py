"""Gram matrices: the inner products between scans, which are the input of the SVM and the MLP."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from brainvote.preprocessing.scaling import (
    Standardizer,
    compute_column_medians,
    impute_missing_values,
    list_column_blocks,
)
from brainvote.utils.io import write_atomically
from brainvote.utils.typing import BoolArray, FloatArray

_MAX_BATCH_PRODUCT_COUNT = 2**23


def choose_gram_dtype(values: FloatArray) -> type[np.floating[Any]]:
    """Return the precision of the Gram matrix of `values`, of shape (scan_count, feature_count).

    With fewer features than scans the matrix is singular, and float32 error stalls the SVM solver.
    """
    return np.float64 if values.shape[1] < len(values) else np.float32


def compute_inner_products(
    values: FloatArray, training_masks: BoolArray, has_missing: BoolArray
) -> FloatArray:
    """Compute the inner products of all scans, imputed and standardized by each training set.

    Parameters
    ----------
    values : shape (scan_count, feature_count)
    training_masks : shape (split_count, scan_count)
    has_missing : shape (feature_count,)
        Whether each feature has a missing value.

    Returns
    -------
    FloatArray of shape (split_count, scan_count, scan_count)
    """
    products = np.zeros((len(training_masks), len(values), len(values)))
    for columns in list_column_blocks(values):
        # Fetching a block from memory costs more than scaling it, so the splits share a fetch.
        block = np.ascontiguousarray(values[:, columns])
        needs_imputation = has_missing[columns].any()
        for total, training_mask in zip(products, training_masks, strict=True):
            imputed = (
                impute_missing_values(block, compute_column_medians(block[training_mask]))
                if needs_imputation
                else block
            )
            scaled = Standardizer.fit(imputed[training_mask]).apply(imputed)
            scaled = scaled.astype(choose_gram_dtype(values), copy=False)
            total += scaled @ scaled.T
    return products


def save_gram_matrices(values: FloatArray, training_masks: BoolArray, path: Path) -> None:
    """Write the result of `compute_inner_products` to a `.npy` file, one record for each split.

    The splits are computed in batches, to bound the memory use.
    """
    record_dtype = np.dtype(
        [("feature_count", np.int64), ("products", choose_gram_dtype(values), (len(values),) * 2)]
    )
    header = {"descr": record_dtype.descr, "fortran_order": False, "shape": (len(training_masks),)}
    has_missing = np.isnan(values.min(axis=0))
    batch_size = max(1, _MAX_BATCH_PRODUCT_COUNT // len(values) ** 2)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, len(training_masks), batch_size):
            for products in compute_inner_products(
                values, training_masks[start : start + batch_size], has_missing
            ):
                file.write(np.array((values.shape[1], products), record_dtype).tobytes())


def combine_gram_matrices(group_records: Sequence[Any], split_index: int) -> FloatArray:
    """Return one split's Gram matrix for a concatenation of groups, divided by its feature count.

    Parameters
    ----------
    group_records
        For each group, the array that `save_gram_matrices` wrote.

    Returns
    -------
    FloatArray of shape (scan_count, scan_count)
    """
    products: Any = sum(
        records["products"][split_index].astype(np.float64) for records in group_records
    )
    return products / sum(records["feature_count"][split_index] for records in group_records)
