from pathlib import Path

import numpy as np
import pytest
from nibabel.affines import from_matvec
from scipy.special import softmax
from sklearn.svm import SVC

from brainvote.evaluation.importance import (
    FirmImportance,
    compute_fold_agreement,
    compute_top_frequencies,
)
from brainvote.experiment.execution import cross_validate_pipeline
from brainvote.experiment.presets import build_ensemble
from studies import (
    SMALL_GRIDS,
    make_inner_splits,
    make_pool,
    make_splits,
    make_suppressor_features,
    save_image,
    with_covariates,
)

INFORMATIVE, SUPPRESSOR, FEATURE_COUNT = slice(0, 8), slice(8, 16), 64
LABELS = np.arange(120) % 2
GRIDS = {**SMALL_GRIDS, "svm": {"C": [10], "degree": [1], "gamma": []}, "forest": {"trees": [60]}}


def compute_model_importance(model_name, values, splits):
    [pipeline] = build_ensemble(["A"], {model_name: GRIDS[model_name]}).pipelines
    pool = make_pool({"A": values}, splits)
    predictions = cross_validate_pipeline(pipeline, pool, splits, make_inner_splits(pool, splits))
    return FirmImportance.compute(values, predictions[pipeline.key].inner_predictions, splits)


@pytest.mark.parametrize("model_name", ["svm", "forest", "mlp"])
@pytest.mark.parametrize("seed", range(3))
def test_importance_peaks_in_informative_region_not_in_suppressor(model_name, seed):
    values, splits = make_suppressor_features(LABELS, seed), make_splits(LABELS)
    firm = compute_model_importance(model_name, values, splits)
    magnitudes = np.abs(firm.signed_importance)
    assert set(np.argsort(-magnitudes)[:8]) == set(range(8))
    assert (firm.signed_importance[INFORMATIVE] < 0).all()
    # A forest cancels little of the shared noise, so its output does follow it in part.
    max_ratio = 0.8 if model_name == "forest" else 0.5
    assert magnitudes[SUPPRESSOR].mean() < max_ratio * magnitudes[INFORMATIVE].mean()

    weights = np.abs(SVC(kernel="linear").fit(values, LABELS).coef_[0])
    assert weights[SUPPRESSOR].mean() > 0.5 * weights[INFORMATIVE].mean()


@pytest.mark.parametrize("seed", range(3))
def test_quadratic_term_detects_variance_difference(seed):
    values = (
        np.random.default_rng(seed).normal(size=(len(LABELS), FEATURE_COUNT)).astype(np.float32)
    )
    values[LABELS == 1, INFORMATIVE] *= 3
    splits = make_splits(LABELS)
    firm = compute_model_importance("forest", values, splits)
    assert np.abs(firm.signed_importance).argmax() < 8
    assert (
        np.abs(firm.signed_importance[INFORMATIVE]).mean()
        > 2 * np.abs(firm.signed_importance[8:]).mean()
    )
    assert firm.quadratic_fraction[INFORMATIVE].mean() > 0.7
    assert (firm.quadratic_coefficients[1, INFORMATIVE] > 0).all()


def compute_reference_firm(values, inner_predictions, subject_indices):
    """Return the weighted SD of a fitted parabola by fold and feature, pooled over class pairs."""
    magnitudes = np.zeros((len(inner_predictions), values.shape[1]))
    tail_count = int(np.ceil(0.02 * len(values)))
    for fold, feature in np.ndindex(magnitudes.shape):
        column = values[:, feature].astype(float)
        column = np.where(np.isnan(column), np.nanmedian(column), column)
        column = np.clip(column, *np.sort(column)[[tail_count, -1 - tail_count]])
        tuning_mask = ~np.isnan(inner_predictions[fold, :, 0])
        weights = np.array(
            [1 / np.sum(subject_indices == subject) for subject in subject_indices[tuning_mask]]
        )
        design = np.vander(column[tuning_mask] - column.mean(), 3)
        variances = []
        for first, second in zip(*np.triu_indices(inner_predictions.shape[2], 1), strict=True):
            log_odds = np.log(
                inner_predictions[fold, tuning_mask, second]
                / inner_predictions[fold, tuning_mask, first]
            )
            root_weights = np.sqrt(weights)
            fitted = (
                design
                @ np.linalg.lstsq(
                    design * root_weights[:, None], log_odds * root_weights, rcond=1e-9
                )[0]
            )
            variances.append(np.cov(fitted, aweights=weights, ddof=0))
        magnitudes[fold, feature] = np.sqrt(np.mean(variances))
    return magnitudes


def draw_inner_predictions(values, splits, rng):
    logits = np.nan_to_num(values[:, :3]) @ rng.normal(size=(3, splits.class_count))
    inner_predictions = softmax(
        logits + rng.normal(size=(splits.full_data_split_index, *logits.shape)), axis=-1
    )
    inner_predictions[splits.test_masks] = np.nan
    return inner_predictions


@pytest.mark.parametrize("class_count", [2, 4])
def test_importance_matches_reference_on_degenerate_features(class_count):
    rng = np.random.default_rng(class_count)
    subject_indices = np.sort(np.append(np.arange(40), rng.integers(0, 40, 30)))
    values = 0.5 * rng.normal(size=(70, 9))
    values[:, 3] = rng.integers(0, 2, 70)
    values[:, 4] = 7
    values[:, 5] = 1e3 + rng.exponential(size=70)
    values[::9, 6] = np.nan
    values[0, 7] = 1e3
    values, splits = (
        values.astype(np.float32),
        make_splits(subject_indices % class_count, subject_indices),
    )
    inner_predictions = draw_inner_predictions(values, splits, rng)
    actual = FirmImportance.compute(values, inner_predictions, splits).magnitudes
    np.testing.assert_allclose(
        actual, compute_reference_firm(values, inner_predictions, subject_indices), atol=1e-3
    )


def test_linear_term_equals_haufe_pattern():
    rng = np.random.default_rng(0)
    values = rng.choice([-1.0, 1.0], size=(60, 6)).astype(np.float32)
    values[:30, 1] = values[:30, 0]
    weights = rng.normal(size=6)
    inner_predictions = softmax(np.outer(values @ weights, [0, 1]), axis=-1)[None]
    pattern = np.cov(values.T, ddof=0) @ weights / values.std(axis=0)
    actual = FirmImportance.compute(
        values, inner_predictions, make_splits(LABELS[:60])
    ).signed_importance
    np.testing.assert_allclose(actual, pattern, atol=1e-4)


def test_adjustment_removes_importance_due_to_confound():
    rng = np.random.default_rng(0)
    age, values = rng.normal(size=120), rng.normal(size=(120, 5)).astype(np.float32)
    values[:, 0] += 3 * age
    inner_predictions, splits = softmax(np.outer(age, [0, 1]), axis=-1)[None], make_splits(LABELS)
    assert FirmImportance.compute(values, inner_predictions, splits).signed_importance[0] > 0.8
    assert (
        abs(
            FirmImportance.compute(
                values, inner_predictions, with_covariates(splits, age)
            ).signed_importance[0]
        )
        < 0.25
    )


def test_stability_counts_top_folds_and_correlates_maps():
    magnitudes = np.random.default_rng(0).random((6, 200)) + np.linspace(0, 1, 200)
    ranks = (-magnitudes).argsort(axis=1).argsort(axis=1)
    np.testing.assert_allclose(compute_top_frequencies(magnitudes), (ranks < 10).mean(axis=0))
    assert compute_fold_agreement(magnitudes) == pytest.approx(
        np.corrcoef(magnitudes)[np.triu_indices(6, 1)].mean()
    )
    assert np.isnan(
        [compute_fold_agreement(magnitudes[:1]), *compute_top_frequencies(magnitudes[:1])]
    ).all()
    assert not compute_top_frequencies(np.zeros((3, 9))).any()


def test_invalid_atlas_is_rejected_before_any_job(study):
    study.add_maps()
    study.config["importance"] = {"atlas": "absent.nii.gz"}
    assert "`importance.atlas`: absent.nii.gz" in study.write().get_validation_error()

    save_image("distant.nii.gz", np.ones((4, 4, 4)), from_matvec(np.eye(3), [500, 0, 0]))
    study.config["importance"] = {"atlas": "distant.nii.gz"}
    assert "does not overlap the maps" in study.write().get_validation_error()

    Path("results/importance").mkdir(parents=True)
    Path("mask.nii.gz").rename("results/importance/mask.nii.gz")
    study.config["groups"]["MD"]["mask"] = "results/importance/mask.nii.gz"
    assert "a run overwrites this part of results/" in study.write().get_validation_error()
