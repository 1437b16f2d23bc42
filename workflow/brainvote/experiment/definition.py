"""An experiment as data: its pipelines, the per-fold choices among them, and its configurations."""

from dataclasses import dataclass
from typing import Literal

from brainvote.models.registry import MODELS, ParameterGrid
from brainvote.selection.registry import SELECTORS

CombinationRule = Literal["vote", "concatenation", "weighted", "stacked", "method", "fixed-k"]

# Each class wraps `PreprocessedFeatures` and provides the same interface.
TRANSFORMER_CLASS_PATHS = {"pca": "brainvote.preprocessing.pca:PrincipalComponents"}


@dataclass(frozen=True)
class Pipeline:
    """Feature groups, an optional selector and transformer, and a model family with its grid.

    Attributes
    ----------
    group_label, method
        Together they identify the pipeline, in paths and in `choices.tsv`.
    group_names
        The groups whose features are concatenated.
    model_name, selector_name, transformer_name
        Keys of `MODELS`, `SELECTORS` and `TRANSFORMER_CLASS_PATHS`.
    selector_candidates
        The values of the selector's parameter. Each also gives a *variant* with that value fixed.
    is_screened
        Whether each tuning set uses only the features that pass the pool's masks.
    """

    group_label: str
    method: str
    group_names: tuple[str, ...]
    model_name: str
    grid: ParameterGrid
    selector_name: str | None = None
    selector_candidates: tuple[int, ...] = ()
    transformer_name: str | None = None
    is_screened: bool = False

    @property
    def key(self) -> str:
        """The key of its predictions."""
        return self.get_key(self.method)

    @property
    def variant_labels(self) -> list[str]:
        """The label of each selector candidate, such as `rf-auc-cor-k2`."""
        name = SELECTORS[self.selector_name].parameter_name if self.selector_name else None
        return [f"{self.method}-{name}{value}" for value in self.selector_candidates]

    @property
    def has_column_subsets(self) -> bool:
        """Whether its features can differ between tuning sets."""
        return self.is_screened or self.selector_name is not None

    def get_key(self, label: str) -> str:
        """Return the key of the predictions of `method` or of one of `variant_labels`."""
        return f"{self.group_label}/{label}"

    @property
    def can_use_stored_gram_matrices(self) -> bool:
        """Whether its groups' stored Gram matrices suffice to cross-validate it."""
        is_plain = not (self.has_column_subsets or self.transformer_name)
        return is_plain and MODELS[self.model_name].input_kind == "gram"

    def list_selector_modules(self) -> list[str]:
        """Return the module of its selector, if it has one, for a job's code hash."""
        name = self.selector_name
        return [SELECTORS[name].class_path.partition(":")[0]] if name else []

    def list_modules(self) -> list[str]:
        """Return the modules that running it imports by name, for a job's code hash."""
        class_paths = [MODELS[self.model_name].class_path]
        if self.transformer_name:
            class_paths.append(TRANSFORMER_CLASS_PATHS[self.transformer_name])
        return [path.partition(":")[0] for path in class_paths] + self.list_selector_modules()


@dataclass(frozen=True)
class Choice:
    """A classifier that takes, in each tuning set, the predictions with the lowest inner loss.

    `keys` lists the competing predictions; the first wins a tie.
    """

    name: str
    keys: tuple[str, ...]


@dataclass(frozen=True)
class Configuration:
    """One row of the results: a combination of classifiers.

    Attributes
    ----------
    label, members, rule
        Its name, its feature groups and its kind, as in `summary.tsv`.
    classifier_names
        The `Choice` names whose predictions it combines.
    description
        A noun phrase for the report.
    """

    label: str
    members: tuple[str, ...]
    rule: CombinationRule = "vote"
    classifier_names: tuple[str, ...] = ()
    description: str = ""

    @property
    def has_fitted_combiner(self) -> bool:
        """Whether the combination is learned from the inner predictions."""
        return self.rule in ("weighted", "stacked")

    @property
    def is_competing(self) -> bool:
        """Whether it can be the best configuration. Variants only show a selector's behavior."""
        return self.rule != "fixed-k"


@dataclass(frozen=True)
class Experiment:
    """Everything that one study fits and compares."""

    pipelines: tuple[Pipeline, ...]
    choices: tuple[Choice, ...]
    configurations: tuple[Configuration, ...]

    @property
    def is_screened(self) -> bool:
        """Whether any pipeline uses the masks of the univariate screens."""
        return any(pipeline.is_screened for pipeline in self.pipelines)

    def get_pipeline(self, group_label: str, method: str) -> Pipeline:
        """Return the pipeline with this `group_label` and `method`."""
        return {(item.group_label, item.method): item for item in self.pipelines}[
            group_label, method
        ]

    def list_modules(self) -> list[str]:
        """Return the modules that running all pipelines imports by name."""
        return sorted({name for pipeline in self.pipelines for name in pipeline.list_modules()})
