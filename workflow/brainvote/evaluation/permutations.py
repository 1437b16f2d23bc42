"""The permutation test: the whole nested experiment, rerun on conditionally permuted labels.

Labels are permuted so that their association with the covariates remains, by the conditional
permutation test of Berrett, Wang, Barber and Samworth (2020) on fitted propensities.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import pandas as pd

from brainvote.dataset.stratification import compute_majority_labels
from brainvote.evaluation.scoring import Scoring
from brainvote.evaluation.statistics import compute_fold_scores
from brainvote.evaluation.tables import build_permutations_table
from brainvote.experiment.combiners import combine_predictions
from brainvote.experiment.definition import Experiment
from brainvote.experiment.execution import cross_validate_experiment
from brainvote.model_selection.undersampling import TuningSettings
from brainvote.selection.pool import FeatureMask, FeaturePool
from brainvote.splits import CovariateTerms, OuterSplits, RandomStream, compute_balanced_weights
from brainvote.tasks.base import SIGNIFICANCE_LEVEL, Metric
from brainvote.tasks.logistic import compute_sigmoid
from brainvote.tasks.propensity import build_spline_design, fit_propensities
from brainvote.utils.io import ArrayRecord
from brainvote.utils.typing import FloatArray, IntArray, StrArray

# Each step proposes a swap to nearly every unit.
_SWAP_STEP_COUNT = 100
# A free permutation changes about half of the labels. With far fewer, the permuted labels keep a
# true effect, and a large p-value is no evidence against one.
_MIN_MOVED_SHARE = 0.25
_MIN_MOVED_SUBJECT_COUNT = 5


@dataclass(frozen=True)
class LabelPermuter:
    """Draws permutations of the labels of `splits`.

    A *unit* is a set of scans that share a label before and after, and units exchange labels
    within a *block*. A cluster with one label is a unit, whatever its number of scans, and its
    block is its site. Any other cluster is a block, whose units are its subjects; a subject with
    several labels keeps them.

    Attributes
    ----------
    unit_indices : shape (scan_count,)
    block_indices, initial_labels : shape (unit_count,)
        Every permutation starts from `initial_labels`, itself one permutation from the observed
        labels. That makes the observed and permuted labels exchangeable, however the chain mixes.
    log_propensities : shape (unit_count, class_count)
    """

    splits: OuterSplits
    seed: int
    unit_indices: IntArray
    block_indices: IntArray
    log_propensities: FloatArray
    initial_labels: IntArray

    @classmethod
    def fit(cls, splits: OuterSplits, covariates: CovariateTerms | None, seed: int) -> Self:
        """Find the units and blocks, and fit each unit's propensities to its mean covariates."""
        subjects = np.unique(splits.subject_ids, return_inverse=True)[1]
        clusters, labels = splits.subject_indices, splits.labels
        is_mixed, is_converter = (_has_several_labels(ids, labels) for ids in (clusters, subjects))
        _, first_scans, units = np.unique(
            [clusters, is_mixed * subjects, labels], axis=1, return_index=True, return_inverse=True
        )
        sites = compute_majority_labels(clusters, _find_site_indices(splits, covariates))
        keys = np.array([is_mixed, np.where(is_mixed, clusters, sites), is_converter * (units + 1)])
        blocks = np.unique(keys[:, first_scans], axis=1, return_inverse=True)[1]

        scan_design = build_spline_design(
            covariates.terms if covariates else np.empty((len(labels), 0))
        )
        design = np.zeros((len(blocks), scan_design.shape[1]))
        np.add.at(design, units, scan_design / np.bincount(units)[units, None])
        log_propensities = np.log(fit_propensities(design, labels[first_scans]))
        permuter = cls(splits, seed, units, blocks, log_propensities, labels[first_scans])
        rng = np.random.default_rng([seed, RandomStream.PERMUTATIONS, 0])
        return replace(permuter, initial_labels=permuter._swap_labels(rng))

    def permute_labels(self, permutation_index: int) -> OuterSplits:
        """Return `splits` with permuted labels, and new folds that are stratified by them."""
        rng = np.random.default_rng([self.seed, RandomStream.PERMUTATIONS, permutation_index + 1])
        permuted = replace(self.splits, labels=self._swap_labels(rng)[self.unit_indices])
        fold_seed = int(rng.integers(2**32))
        return permuted.draw_folds(self.splits.fold_count, self.splits.repeat_count, fold_seed)

    def _swap_labels(self, rng: np.random.Generator) -> IntArray:
        """Run the pairwise sampler: random pairs swap with the odds of the swapped labels."""
        labels, blocks, logs = self.initial_labels.copy(), self.block_indices, self.log_propensities
        for _ in range(_SWAP_STEP_COUNT):
            order = np.lexsort((rng.random(len(labels)), blocks))[rng.integers(2) :]
            pairs = order[: len(order) // 2 * 2].reshape(-1, 2)
            pairs = pairs[blocks[pairs[:, 0]] == blocks[pairs[:, 1]]]
            log_odds = (logs[pairs, labels[pairs[:, ::-1]]] - logs[pairs, labels[pairs]]).sum(1)
            pairs = pairs[rng.random(len(pairs)) < compute_sigmoid(log_odds)]
            labels[pairs] = labels[pairs[:, ::-1]]
        return labels


def _has_several_labels(group_indices: IntArray, labels: IntArray) -> IntArray:
    """Return 1 for each scan whose group has more than one label, and otherwise 0."""
    label_counts = np.bincount(np.unique([group_indices, labels], axis=1)[0])
    return (label_counts[group_indices] > 1).astype(np.int64)


def _find_site_indices(splits: OuterSplits, covariates: CovariateTerms | None) -> IntArray:
    """Return each scan's configured site, or its level of the covariate with the most levels.

    Conditioning on many levels exactly is more powerful than on their overfitted propensities.
    """
    if covariates is None or splits.has_sites or not len(covariates.names):
        return splits.site_indices + 1
    names, term_counts = np.unique(covariates.names, return_counts=True)
    if term_counts.max() == 1:
        return np.zeros(len(splits.labels), np.int64)
    indicators = covariates.terms[:, covariates.names == names[term_counts.argmax()]]
    return np.unique(np.nan_to_num(indicators), axis=0, return_inverse=True)[1]


@dataclass(frozen=True)
class NullDistribution(ArrayRecord):
    """Mean fold scores on permuted labels.

    Attributes
    ----------
    configuration_labels : shape (configuration_count,)
    mean_scores : shape (permutation_count, metric_count, configuration_count)
        By the metrics of `Scoring`, adjusted anew for each permutation's labels.
    moved_shares : shape (permutation_count,)
        The share of the labels that changed, under the weights of the adjusted metric, or with
        the classes weighted equally.
    moved_subject_counts : shape (permutation_count,)
    """

    configuration_labels: StrArray
    mean_scores: FloatArray
    moved_shares: FloatArray
    moved_subject_counts: IntArray

    @classmethod
    def from_permutations(
        cls,
        experiment: Experiment,
        pool: FeaturePool,
        scoring: Scoring,
        settings: TuningSettings,
        permutation_indices: Iterable[int],
        screen_features: Callable[[OuterSplits], Sequence[FeatureMask]] = lambda _: (),
    ) -> Self:
        """Run `experiment` under `nested` for each of `permutation_indices`.

        Parameters
        ----------
        pool
            The features of all groups, without masks.
        scoring
            Holds the observed labels, and the covariates on which the permutations condition.
        screen_features
            Runs the univariate screens on the permuted splits.
        """
        splits, adjusted, rows = scoring.splits, scoring.adjusted_metric, []
        permuter = LabelPermuter.fit(splits, scoring.covariates, settings.seed)
        weights = adjusted.weights if adjusted else compute_balanced_weights(splits.labels)
        for index in permutation_indices:
            permuted = permuter.permute_labels(index)
            inner_splits = settings.make_inner_splits(pool.values, permuted)
            screened = pool.apply_masks(screen_features(permuted))
            predictions = cross_validate_experiment(experiment, screened, permuted, inner_splits)
            combined = combine_predictions(experiment, predictions, permuted, inner_splits)
            metrics = Scoring(permuted, scoring.covariates).metrics
            scores = compute_fold_scores(np.array(list(combined.values())), permuted, metrics)
            is_moved = permuted.labels != splits.labels
            moved_count = len(np.unique(splits.subject_ids[is_moved]))
            rows.append((scores.mean(axis=2), np.average(is_moved, weights=weights), moved_count))
        labels = [configuration.label for configuration in experiment.configurations]
        return cls(np.array(labels), *map(np.array, zip(*rows, strict=True)))

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Join the permutations of several batches."""
        arrays = (
            np.concatenate([getattr(batch, item.name) for batch in batches])
            for item in fields(cls)[1:]
        )
        return cls(batches[0].configuration_labels, *arrays)

    @property
    def is_testable(self) -> bool:
        """Whether there are enough permutations to reject, and they move enough labels."""
        return bool(
            1 / (len(self.mean_scores) + 1) <= SIGNIFICANCE_LEVEL
            and self.moved_shares.mean() >= _MIN_MOVED_SHARE
            and self.moved_subject_counts.mean() >= _MIN_MOVED_SUBJECT_COUNT
        )

    def build_table(self, summary: pd.DataFrame, metrics: Sequence[Metric]) -> pd.DataFrame:
        """Return the rows of `permutations.tsv`, given the observed scores in `summary`."""
        labels = self.configuration_labels.tolist()
        return build_permutations_table(summary, labels, self.mean_scores, metrics).assign(
            moved=self.moved_shares.mean(), testable=self.is_testable
        )
