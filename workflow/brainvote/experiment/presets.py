"""The ensemble study and the selection study, as presets of `Experiment`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from brainvote.config.loading import CONCATENATION, MAX_EXHAUSTIVE_GROUP_COUNT
from brainvote.experiment.definition import (
    Choice,
    CombinationRule,
    Configuration,
    Experiment,
    Pipeline,
)
from brainvote.models.registry import ParameterGrid
from brainvote.selection.registry import SELECTORS

RF_AUC_COR_LABEL = "rf-auc-cor"


@dataclass(frozen=True)
class SelectionMethod:
    """A value of `selection.methods`: the parts of its pipeline, and a phrase for the report."""

    description: str
    model_name: str
    selector_name: str | None = None
    transformer_name: str | None = None


# The tables and the report keep this order.
SELECTION_METHODS = {
    RF_AUC_COR_LABEL: SelectionMethod("a forest on RF-AUC-Cor's subset", "forest", "rf-auc-cor"),
    "all-features": SelectionMethod("a forest on all features", "forest"),
    "pca": SelectionMethod("a forest on principal components", "forest", transformer_name="pca"),
    "svm": SelectionMethod("a support-vector machine", "svm"),
    "knn-rfe-pca": SelectionMethod("nearest neighbours after RFE and PCA", "knn", "rfe", "pca"),
}


def build_experiment(config: Mapping[str, Any], study_name: str) -> Experiment:
    """Build the experiment of the section `study_name` of a resolved config."""
    section = config[study_name]
    grids = {
        name: {key: sorted(set(values)) for key, values in sorted(grid.items())}
        for name, grid in config["models"].items()
    }
    if study_name == "ensemble":
        selected_grids = {name: grids[name] for name in section["models"]}
        return build_ensemble(section["groups"], selected_grids, section.get("configurations"))
    return build_selection(section["groups"], section["methods"], grids, section)


def build_ensemble(
    group_names: Sequence[str],
    grids: Mapping[str, ParameterGrid],
    listed_votes: Sequence[Sequence[str]] | None = None,
) -> Experiment:
    """Build the ensemble study: the best family for each group, and their combinations.

    Parameters
    ----------
    grids
        The grid of each competing family, in the order that breaks ties.
    listed_votes
        The subsets of `group_names` that vote; by default, all subsets.
    """
    pipelines: list[Pipeline] = []
    choices = []
    for label in list_classifier_groups(group_names):
        members = tuple(group_names) if label == CONCATENATION else (label,)
        competitors = [Pipeline(label, name, members, name, grid) for name, grid in grids.items()]
        pipelines += competitors
        choices.append(Choice(label, tuple(pipeline.key for pipeline in competitors)))
    configurations = list_ensemble_configurations(group_names, listed_votes)
    return Experiment(tuple(pipelines), tuple(choices), tuple(configurations))


def build_selection(
    group_names: Sequence[str],
    method_names: Sequence[str],
    grids: Mapping[str, ParameterGrid],
    selector_candidates: Mapping[str, Sequence[int]],
) -> Experiment:
    """Build the selection study: each method on the pooled, screened features.

    Parameters
    ----------
    method_names
        Keys of `SELECTION_METHODS`.
    grids
        The grid of each family that has one.
    selector_candidates
        The values of each selector parameter, such as `{"k": [0, 1, 2]}`.
    """
    pipelines, choices = [], []
    for name in method_names:
        method = SELECTION_METHODS[name]
        parameter_name = method.selector_name and SELECTORS[method.selector_name].parameter_name
        pipeline = Pipeline(
            group_label=group_names[0] if len(group_names) == 1 else CONCATENATION,
            method=name,
            group_names=tuple(group_names),
            model_name=method.model_name,
            grid=grids.get(method.model_name, {}),
            selector_name=method.selector_name,
            selector_candidates=tuple(
                selector_candidates[parameter_name] if parameter_name else ()
            ),
            transformer_name=method.transformer_name,
            is_screened=True,
        )
        pipelines.append(pipeline)
        choices += [
            Choice(label, (pipeline.get_key(label),)) for label in (name, *pipeline.variant_labels)
        ]
    configurations = list_method_configurations([choice.name for choice in choices], group_names)
    return Experiment(tuple(pipelines), tuple(choices), tuple(configurations))


def list_classifier_groups(group_names: Sequence[str]) -> list[str]:
    """Return the groups that get a classifier in the ensemble, their concatenation included."""
    return [*group_names, CONCATENATION] if len(group_names) > 1 else list(group_names)


def list_ensemble_configurations(
    group_names: Sequence[str], listed_votes: Sequence[Sequence[str]] | None = None
) -> list[Configuration]:
    """Return the vote of every subset, the concatenation, the weighted vote and the stack.

    The labels are those of the ensemble paper; four groups give 18 configurations. With
    `listed_votes`, only those subsets and the single groups vote.
    """
    group_count = len(group_names)
    # The paper orders its single groups FA, MD, RD, LD, but its subsets FA, LD, MD, RD.
    subset_order = (
        [group_names[index] for index in (0, 3, 1, 2)] if group_count == 4 else group_names
    )
    requested = [frozenset([name]) for name in group_names] + list(
        map(frozenset, listed_votes or ())
    )
    configurations = []
    for size in range(1, group_count + 1):
        subsets: Iterable[tuple[str, ...]] = (
            combinations(subset_order if 1 < size < group_count else group_names, size)
            if group_count <= MAX_EXHAUSTIVE_GROUP_COUNT
            else (
                tuple(name for name in group_names if name in subset)
                for subset in dict.fromkeys(requested)
                if len(subset) == size
            )
        )
        configurations += [
            _make_ensemble_configuration(f"{size}-{number}", members, "vote")
            for number, members in enumerate(subsets, start=1)
            if listed_votes is None or frozenset(members) in requested
        ]
    if group_count > 1:
        configurations += [
            _make_ensemble_configuration(f"{group_count + 1}-1", group_names, "concatenation"),
            _make_ensemble_configuration(f"{group_count + 2}-1", group_names, "weighted"),
            _make_ensemble_configuration(f"{group_count + 2}-2", group_names, "stacked"),
        ]
    return configurations


def list_method_configurations(
    labels: Sequence[str], group_names: Sequence[str]
) -> list[Configuration]:
    """Return the configuration of each method, or of each variant such as `rf-auc-cor-k2`."""
    configurations = []
    for label in labels:
        is_method = label in SELECTION_METHODS
        method = SELECTION_METHODS[label if is_method else label.rpartition("-")[0]]
        rule: CombinationRule = "method" if is_method else "fixed-k"
        configurations.append(
            Configuration(label, tuple(group_names), rule, (label,), method.description)
        )
    return configurations


def format_fixed_k_label(k: int) -> str:
    """Return the label of RF-AUC-Cor's variant with a fixed K."""
    return f"{RF_AUC_COR_LABEL}-k{k}"


def _make_ensemble_configuration(
    label: str, members: Sequence[str], rule: CombinationRule
) -> Configuration:
    names = ", ".join(members)
    description = {
        "vote": f"the vote of {names}" if len(members) > 1 else f"{names} alone",
        "concatenation": f"the concatenation of {names}",
        "weighted": f"the weighted vote of {names}",
        "stacked": f"the stack of {names}",
    }[rule]
    classifier_names = (CONCATENATION,) if rule == "concatenation" else tuple(members)
    return Configuration(label, tuple(members), rule, classifier_names, description)
