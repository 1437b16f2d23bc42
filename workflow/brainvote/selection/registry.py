"""The protocol and the registry of feature selectors.

This module imports no solver and is not part of any code hash, so a new entry reruns no job.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Protocol

from brainvote.tasks.base import FitRequest
from brainvote.utils.typing import FloatArray, IntArray

if TYPE_CHECKING:
    from brainvote.preprocessing.features import PreprocessedFeatures


@dataclass(frozen=True)
class SelectionResult:
    """The subsets that a selector found on one tuning set: one for each candidate.

    A selector without a parameter has one candidate. Scores that it does not compute are NaN.

    Attributes
    ----------
    feature_scores : shape (feature_count,)
        The score of each feature by itself.
    feature_orders, prefix_scores : shape (candidate_count, feature_count)
        The feature at each position, and the score of the prefix that ends there.
    subset_sizes : shape (candidate_count,)
        The length of the selected prefix.
    best_candidate_index
        The candidate with the best subset.
    cpu_seconds : shape (1 + candidate_count,)
        The time of the work that the candidates share, then that of each candidate.
    """

    feature_scores: FloatArray
    feature_orders: IntArray
    prefix_scores: FloatArray
    subset_sizes: IntArray
    best_candidate_index: int
    cpu_seconds: FloatArray


class Selector(Protocol):
    """Selects features on one tuning set."""

    def select_features(
        self,
        features: "PreprocessedFeatures",
        split_index: int,
        request: FitRequest,
        tuning_labels: IntArray,
        matching_weights: FloatArray,
        candidates: Sequence[int],
        subset_sizes: IntArray | None,
    ) -> SelectionResult:
        """Select a subset of `features` for each candidate.

        Parameters
        ----------
        split_index
            The outer split whose training scans impute and standardize the features.
        request
            Its training scans may be fitted on. Its test scans are the whole tuning set, which
            includes the scans that undersampling removed.
        tuning_labels : shape (len(request.test_indices),)
        matching_weights : shape (scan_count,)
            Under these, the classes match in the confounds and sites; see `InnerSplits`.
        candidates
            The values of the selector's parameter, in ascending order; empty if it has none.
        subset_sizes : shape (candidate_count,), or None
            Given when the selection is repeated without an inner fold: the sizes selected on the
            whole tuning set. A selector whose search for a size is slow may take these instead.
        """


@dataclass(frozen=True)
class SelectorEntry:
    """A registered selector.

    Attributes
    ----------
    class_path
        Its `Selector`, as `module:Class`.
    parameter_name
        The key of the config's `selection` section that lists its candidates, if it has any.
    has_separate_job
        Whether it is slow enough for a job whose result several branches share. Such a selector
        must ignore `request.weights`.
    """

    class_path: str
    parameter_name: str | None = None
    has_separate_job: bool = False

    def load_class(self) -> type[Selector]:
        """Import and return the selector's class."""
        return resolve_name(self.class_path)


SELECTORS = {
    "rf-auc-cor": SelectorEntry(
        "brainvote.selection.rf_auc_cor:RfAucCorSelector", "k", has_separate_job=True
    ),
    "rfe": SelectorEntry("brainvote.selection.rfe:RfeSelector"),
}
