"""Tuning, selection and importance do not reward a configured confound or site."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss, roc_auc_score

from brainvote.evaluation.importance import FirmImportance
from brainvote.experiment.combiners import fit_combiner
from brainvote.experiment.execution import cross_validate_experiment
from brainvote.experiment.presets import build_ensemble
from brainvote.model_selection.undersampling import TuningSettings
from brainvote.selection.pool import FeatureSubsets
from brainvote.selection.rf_auc_cor import OutOfBagScorer
from brainvote.splits import InnerSplits, compute_matching_weights
from studies import SMALL_GRIDS, make_pool, make_splits, stack_binary_probabilities, with_covariates

LABELS = (np.arange(240) % 3 == 0).astype(int)
AGES = np.random.default_rng(0).normal(size=240) + 1.5 * LABELS
SPLITS = with_covariates(make_splits(LABELS), AGES)


def make_weighted_and_unweighted_splits():
    weighted = InnerSplits.from_outer_splits(SPLITS, "nested", "weights", 3, 0)
    return weighted, replace(weighted, matching_weights=1.0 * (weighted.matching_weights > 0))


def make_features(effect):
    """Return 3 features that the diagnosis shifts, and 9 that grow exponentially with age."""
    values = np.random.default_rng(1).normal(size=(240, 12))
    values[:, :3] += effect * LABELS[:, None]
    values[:, 3:] = 0.05 * values[:, 3:] + np.exp(1.5 * AGES)[:, None]
    return values.astype(np.float32)


@pytest.mark.parametrize("balancing", ["none", "weights"])
def test_score_weights_match_classes_and_keep_totals_of_balancing(balancing):
    sites = (np.arange(240) % 4 + LABELS * (np.arange(240) % 5 == 0)) // 2
    splits = with_covariates(SPLITS, AGES, sites)
    inner_splits = InnerSplits.from_outer_splits(splits, "nested", balancing, 3, 0)
    weights = inner_splits.compute_score_weights(LABELS, 0)
    assert not weights[splits.test_masks[0]].any()
    expected_totals = [120, 60] if balancing == "none" else [90, 90]
    assert np.bincount(LABELS, weights) == pytest.approx(expected_totals)
    for term in (AGES, AGES**2, sites == 0):
        means = np.bincount(LABELS, weights * term) / expected_totals
        assert means[0] == pytest.approx(means[1], abs=0.01)


def test_paper_protocol_is_unweighted_but_final_models_are_weighted():
    paper = InnerSplits.from_outer_splits(SPLITS, "paper", "none", 3, 0)
    final = TuningSettings("none", 3, 0).make_inner_splits(make_features(0), SPLITS, is_final=True)
    assert (paper.matching_weights == 1).all()
    assert final.matching_weights.shape == (1, 240)
    assert final.matching_weights.std() > 0.5


@pytest.mark.parametrize("covariates", [{"confounds": AGES + 50 * LABELS}, {"sites": LABELS}])
def test_separated_classes_fall_back_to_unit_weights(covariates):
    splits = with_covariates(make_splits(LABELS), **covariates)
    assert compute_matching_weights(splits, np.ones(240, bool)) == pytest.approx(1, abs=0.1)


def test_forest_that_reads_age_is_tuned_and_calibrated_at_chance():
    pool = make_pool({"A": make_features(0)}, SPLITS)
    experiment = build_ensemble(["A"], {"forest": SMALL_GRIDS["forest"]})
    inner_splits, unweighted_splits = make_weighted_and_unweighted_splits()
    weighted, unweighted = (
        cross_validate_experiment(experiment, pool, SPLITS, item)["A/forest"]
        for item in (inner_splits, unweighted_splits)
    )
    assert unweighted.inner_losses.mean() < 0.66
    assert weighted.inner_losses.mean() == pytest.approx(np.log(2), abs=0.02)
    assert weighted.test_predictions[..., 1].std() < unweighted.test_predictions[..., 1].std() / 2
    mask, weights = SPLITS.training_masks[0], inner_splits.compute_score_weights(LABELS, 0)
    expected = log_loss(
        LABELS[mask], weighted.inner_predictions[0, mask], sample_weight=weights[mask]
    )
    assert weighted.inner_losses[0] == pytest.approx(expected)


@pytest.mark.parametrize("label", ["4-1", "4-2"])
def test_fitted_combiners_prefer_true_effect_to_age(label):
    configurations = build_ensemble(["A", "B"], SMALL_GRIDS).configurations
    configuration = next(item for item in configurations if item.label == label)
    logits = [1.5 * (AGES - 0.75), 0.8 * (make_features(0.8)[:, 0] - 0.4)]
    members = stack_binary_probabilities(1 / (1 + np.exp(-np.array(logits))))
    # The first member favors class 1, and the second class 0, by the same amount.
    disagreement = stack_binary_probabilities([[0.8], [0.2]])
    weighted, unweighted = (
        fit_combiner(configuration, members, LABELS, item, 0).apply(disagreement)[0, 1]
        for item in make_weighted_and_unweighted_splits()
    )
    assert weighted < min(0.35, unweighted - 0.15)


def test_out_of_bag_auc_matches_weighted_scikit_learn():
    """Every tree reads the binary feature correctly, so the votes equal it."""
    rng = np.random.default_rng(0)
    fit_mask, weights = np.arange(240) < 120, rng.exponential(size=240)
    values = np.where(fit_mask, LABELS, rng.integers(2, size=240)).astype(np.float32)
    scorer = OutOfBagScorer(values[:, None], LABELS, np.arange(240), fit_mask, 50, 0, weights)
    expected = roc_auc_score(LABELS, values, sample_weight=weights)
    assert scorer.score_single_features()[0] == pytest.approx(expected)
    assert scorer.score_prefixes(np.arange(1))[0] == pytest.approx(expected)


def test_selector_does_not_score_features_for_following_age():
    pool = make_pool({"A": make_features(1)}, SPLITS)
    weighted, unweighted = (
        FeatureSubsets.from_pool(pool, "rf-auc-cor", [0], SPLITS, item).feature_scores
        for item in make_weighted_and_unweighted_splits()
    )
    assert unweighted[:, 3:].mean() > 0.62
    assert weighted[:, 3:].mean() == pytest.approx(0.5, abs=0.07)


def test_importance_weights_equal_repeated_scans():
    rng = np.random.default_rng(0)
    values, counts = rng.choice([-1.0, 0, 1], (240, 4)).astype(np.float32), rng.integers(1, 4, 240)
    predictions = softmax(np.outer(values[:, 0] + values[:, 1] ** 2 + counts, [0, 1]), axis=-1)
    actual = FirmImportance.compute(values, predictions[None], make_splits(LABELS), counts[None])
    rows = np.repeat(np.arange(240), counts)
    expected = FirmImportance.compute(
        values[rows], predictions[None, rows], make_splits(LABELS[rows])
    )
    np.testing.assert_allclose(actual.magnitudes, expected.magnitudes, atol=1e-4)
