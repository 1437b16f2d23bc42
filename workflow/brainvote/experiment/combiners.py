"""From the predictions of each pipeline to those of each configuration. No model is refitted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from brainvote.experiment.definition import Choice, Configuration, Experiment
from brainvote.model_selection.search import Predictions
from brainvote.splits import InnerSplits, OuterSplits
from brainvote.tasks.base import find_first_minimum
from brainvote.tasks.classification import (
    binarize_pair_labels,
    compute_multiclass_log_loss,
    couple_pairwise_logits,
    list_class_pairs,
)
from brainvote.tasks.logistic import fit_logistic_regression
from brainvote.utils.typing import FloatArray, IntArray

_MIN_STACKING_PROBABILITY = 1e-6


@dataclass(frozen=True)
class VotingCombiner:
    """The weighted mean of the members' probabilities.

    With equal `weights`, this is equation 4 of the ensemble paper.
    """

    weights: FloatArray

    @classmethod
    def fit(cls, members: FloatArray, labels: IntArray, weights: FloatArray) -> Self:
        """Weight each member by its reduction of the log loss of the class prior.

        If no member reduces it, the weights are equal.

        Parameters
        ----------
        members : shape (member_count, scan_count, class_count)
            Inner held-out probabilities.
        labels, weights : shape (scan_count,)
        """
        prior = np.broadcast_to(np.bincount(labels, weights) / weights.sum(), members.shape[1:])
        prior_loss = compute_multiclass_log_loss(prior, labels, weights)
        gains = np.maximum(prior_loss - compute_multiclass_log_loss(members, labels, weights), 0)
        return cls(gains if gains.any() else np.ones(len(members)))

    def apply(self, members: FloatArray) -> FloatArray:
        """Average shape (member_count, ...) over axis 0."""
        return np.average(members, axis=0, weights=self.weights)


@dataclass(frozen=True)
class StackingCombiner:
    """For each pair of classes, a ridge logistic regression (C = 1) on the members' log odds."""

    coefficients: FloatArray

    @classmethod
    def fit(cls, members: FloatArray, labels: IntArray, weights: FloatArray) -> Self:
        """Fit the regressions; the parameters are those of `VotingCombiner.fit`."""
        penalty, coefficients = np.append(np.ones(len(members)), 0), []
        pairs = list_class_pairs(members.shape[-1])
        for pair, design in zip(pairs, build_log_odds_design(members), strict=True):
            mask, pair_labels = binarize_pair_labels(labels, pair)
            coefficients += [
                *fit_logistic_regression(design[None, mask], pair_labels, weights[mask], penalty)
            ]
        return cls(np.array(coefficients))

    def apply(self, members: FloatArray) -> FloatArray:
        """Map shape (member_count, scan_count, class_count) to (scan_count, class_count)."""
        logits = (build_log_odds_design(members) * self.coefficients[:, None]).sum(axis=-1)
        return couple_pairwise_logits(logits)


Combiner = VotingCombiner | StackingCombiner


def fit_combiner(
    configuration: Configuration,
    inner_predictions: Sequence[FloatArray],
    labels: IntArray,
    inner_splits: InnerSplits,
    tuning_index: int,
) -> Combiner:
    """Fit a configuration's combiner on one tuning set.

    Parameters
    ----------
    inner_predictions : shape (member_count, scan_count, output_count)
    labels : shape (scan_count,)
    """
    if not configuration.has_fitted_combiner:
        return VotingCombiner(np.ones(len(inner_predictions)))
    mask = inner_splits.get_tuning_mask(tuning_index)
    combiner_class = VotingCombiner if configuration.rule == "weighted" else StackingCombiner
    weights = inner_splits.compute_score_weights(labels, tuning_index)[mask]
    return combiner_class.fit(np.array(inner_predictions)[:, mask], labels[mask], weights)


def find_best_alternatives(choice: Choice, predictions: Mapping[str, Predictions]) -> IntArray:
    """Return, for each tuning set, the index in `choice.keys` with the lowest inner loss."""
    return find_first_minimum(np.array([predictions[key].inner_losses for key in choice.keys]))


def resolve_choice(
    choice: Choice,
    predictions: Mapping[str, Predictions],
    splits: OuterSplits,
    inner_splits: InnerSplits,
) -> Predictions:
    """Return the predictions of the best alternative of each tuning set."""
    alternatives = [predictions[key] for key in choice.keys]
    best_indices = find_best_alternatives(choice, predictions)
    return Predictions.gather(alternatives, best_indices, splits, inner_splits)


def combine_predictions(
    experiment: Experiment,
    predictions: Mapping[str, Predictions],
    splits: OuterSplits,
    inner_splits: InnerSplits,
) -> dict[str, FloatArray]:
    """Resolve the experiment's choices, and combine them into its configurations.

    Parameters
    ----------
    predictions
        The merged results of `cross_validate_pipeline` for all pipelines.

    Returns
    -------
    dict of FloatArray of shape (repeat_count, scan_count, output_count)
        The test predictions, by configuration label.
    """
    classifiers = {
        choice.name: resolve_choice(choice, predictions, splits, inner_splits)
        for choice in experiment.choices
    }
    return {
        configuration.label: _combine_members(
            configuration,
            [classifiers[name] for name in configuration.classifier_names],
            splits,
            inner_splits,
        )
        for configuration in experiment.configurations
    }


def _combine_members(
    configuration: Configuration,
    members: Sequence[Predictions],
    splits: OuterSplits,
    inner_splits: InnerSplits,
) -> FloatArray:
    """Return the test predictions of one configuration."""
    test_predictions = np.array([member.test_predictions for member in members])
    if not configuration.has_fitted_combiner:
        return VotingCombiner(np.ones(len(members))).apply(test_predictions)
    combined = np.empty(test_predictions.shape[1:])
    for tuning_index in range(inner_splits.tuning_count):
        inner = [member.inner_predictions[tuning_index] for member in members]
        combiner = fit_combiner(configuration, inner, splits.labels, inner_splits, tuning_index)
        for split_index in inner_splits.list_split_indices(tuning_index):
            repeat, mask = splits.repeat_fold_pairs[split_index][0], splits.test_masks[split_index]
            combined[repeat, mask] = combiner.apply(test_predictions[:, repeat, mask])
    return combined


def build_log_odds_design(members: FloatArray) -> FloatArray:
    """Return shape (pair_count, scan_count, member_count + 1), with a last column of ones."""
    logs = np.log(np.maximum(members, _MIN_STACKING_PROBABILITY)).T
    log_odds = np.array(
        [logs[second] - logs[first] for first, second in list_class_pairs(len(logs))]
    )
    return np.pad(log_odds, [(0, 0), (0, 0), (0, 1)], constant_values=1)
