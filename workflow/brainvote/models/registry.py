"""The protocol and the registry of model families.

This module imports no solver and is not part of any code hash, so a new entry reruns no job.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal, Protocol

from brainvote.tasks.base import FitRequest
from brainvote.tasks.registry import CLASSIFICATION
from brainvote.utils.typing import FloatArray

if TYPE_CHECKING:
    from brainvote.preprocessing.features import FittedSteps, PreprocessedFeatures

Hyperparameters = Mapping[str, Any]
ParameterGrid = Mapping[str, Sequence[Any]]


class ModelFamily(Protocol):
    """Fits the models of one family to the subproblems of a task."""

    def __init__(self, features: Any) -> None:
        """Bind a `GramProvider` or `PreprocessedFeatures`, as the entry's `input_kind` says."""

    @staticmethod
    def list_candidates(grid: ParameterGrid) -> list[Hyperparameters]:
        """Return every point of `grid`, simplest first: the order breaks ties."""

    def predict_candidates(
        self,
        split_index: int,
        candidates: Sequence[Hyperparameters],
        requests: Sequence[FitRequest],
    ) -> list[FloatArray]:
        """Fit every candidate for every request, as one batch.

        Parameters
        ----------
        split_index
            The outer split whose training scans impute and standardize the features.

        Returns
        -------
        list of FloatArray of shape (candidate_count, test_count)
            The raw outputs for each request. In classification, higher means label 1.
        """

    def fit_final(
        self, features: "PreprocessedFeatures", parameters: Hyperparameters, request: FitRequest
    ) -> "FittedSteps":
        """Fit one model on the full-data split; return the steps that give its raw output."""


@dataclass(frozen=True)
class ModelEntry:
    """A registered model family.

    Attributes
    ----------
    class_path
        Its `ModelFamily`, as `module:Class`.
    display_name, description
        Its name in a legend, and in a sentence.
    input_kind
        Whether Gram matrices suffice, or it needs the features themselves.
    task_names
        The keys of `TASKS` that it supports.
    has_grid
        Whether the config has its grid under `models`, so that `ensemble.models` may list it.
    """

    class_path: str
    display_name: str
    description: str
    input_kind: Literal["gram", "features"]
    task_names: tuple[str, ...] = (CLASSIFICATION,)
    has_grid: bool = True

    def load_class(self) -> type[ModelFamily]:
        """Import and return the family's class."""
        return resolve_name(self.class_path)


# The order breaks ties between families.
MODELS = {
    "svm": ModelEntry("brainvote.models.svm:SvmFamily", "SVM", "a support vector machine", "gram"),
    "forest": ModelEntry(
        "brainvote.models.forest:ForestFamily", "Random forest", "a random forest", "features"
    ),
    "mlp": ModelEntry("brainvote.models.mlp:MlpFamily", "MLP", "a multilayer perceptron", "gram"),
    "ridge": ModelEntry(
        "brainvote.models.ridge:RidgeFamily", "Ridge", "a ridge logistic regression", "gram"
    ),
    "knn": ModelEntry(
        "brainvote.models.neighbors:KnnFamily",
        "k-NN",
        "k-nearest neighbours",
        "features",
        has_grid=False,
    ),
}


def list_configurable_models(task_name: str = CLASSIFICATION) -> list[str]:
    """Return the families that a config may list for a task."""
    return [
        name for name, entry in MODELS.items() if entry.has_grid and task_name in entry.task_names
    ]
