"""The screens adjust for confounds, and no inner fold is scored on features that it selected."""

from dataclasses import replace

import numpy as np
import pytest

from brainvote.experiment.execution import cross_validate_experiment, fit_final_pipeline
from brainvote.experiment.presets import build_selection
from brainvote.features.atlas import Atlas
from brainvote.imaging.core.volume import Volume
from brainvote.selection.pool import FeaturePool, FeatureSubsets
from brainvote.selection.univariate import RegionTTest, select_voxels_per_split
from brainvote.splits import InnerSplits
from studies import (
    SMALL_GRIDS,
    make_feature_group,
    make_inner_splits,
    make_splits,
    save_image,
    with_covariates,
)

LABELS = np.arange(80) % 2
AGES = np.random.default_rng(0).normal(size=80) + 1.5 * LABELS


def make_screened_pool(values, splits, voxel_count):
    group = make_feature_group(values.astype(np.float32), splits)
    mask = select_voxels_per_split("A", group, splits, voxel_count, 3, 0)
    return FeaturePool.from_groups({"A": group}, [mask], splits)


@pytest.mark.parametrize(
    ("method", "feature_count", "balancing"),
    [
        ("rf-auc-cor", 40, "none"),
        ("knn-rfe-pca", 40, "weights"),
        ("rf-auc-cor", 500, "iht"),
        ("svm", 500, "none"),
    ],
)
def test_noise_gives_inner_loss_at_chance_and_probabilities_near_prior(
    method, feature_count, balancing
):
    """Of 500 features the screen keeps 40; of 40, only the selector removes any."""
    experiment, splits = (
        build_selection(["A"], [method], SMALL_GRIDS, {"k": [0]}),
        make_splits(LABELS),
    )
    losses, deviations = [], []
    for seed in range(4):
        values = np.random.default_rng(seed).normal(size=(80, feature_count))
        pool = make_screened_pool(values, splits, 40)
        inner_splits = make_inner_splits(pool, splits, balancing=balancing)
        result = cross_validate_experiment(experiment, pool, splits, inner_splits)[f"A/{method}"]
        losses.append(result.inner_losses)
        deviations.append(np.abs(result.test_predictions - 0.5))
    assert np.mean(losses) == pytest.approx(np.log(2), abs=0.025)
    assert np.mean(deviations) < 0.07


def test_final_model_selects_within_inner_folds_but_paper_does_not():
    splits = make_splits(LABELS)
    pool = make_screened_pool(np.random.default_rng(0).normal(size=(80, 500)), splits, 40)
    [pipeline] = build_selection(["A"], ["svm"], SMALL_GRIDS, {}).pipelines
    final_loss, paper_loss = (
        fit_final_pipeline(pipeline, pool, splits, inner_splits)[1].inner_loss
        for inner_splits in (
            InnerSplits.from_outer_splits(splits, "nested", "none", 3, 0, is_final=True),
            InnerSplits.from_outer_splits(splits, "paper", "none", 3, 0),
        )
    )
    assert final_loss > 0.62
    assert paper_loss < 0.4


@pytest.mark.parametrize("balancing", ["none", "iht"])
def test_inner_fold_does_not_affect_its_mask_or_subset(balancing):
    splits = make_splits((np.arange(80) % 3 == 0).astype(int))
    values = np.random.default_rng(0).normal(size=(80, 100))
    inner_splits = make_inner_splits(
        make_screened_pool(values, splits, 20), splits, "nested", balancing
    )
    changed = np.where((inner_splits.inner_fold_indices[0] == 1)[:, None], -values, values)
    pools = [make_screened_pool(item, splits, 20) for item in (values, changed)]
    is_equal = (pools[0].masks[0] == pools[1].masks[0]).all(axis=1)
    assert is_equal.tolist() == [False, True, False, False]
    before, after = (
        FeatureSubsets.from_pool(pool, "rf-auc-cor", [0], splits, inner_splits).get_columns(0, 0)
        for pool in pools
    )
    assert [len(columns) for columns in before.by_fold] == [len(before.whole)] * 3
    size = min(len(before.whole), len(after.whole))
    assert before.by_fold[1][:size].tolist() == after.by_fold[1][:size].tolist()


def test_test_subjects_do_not_affect_adjusted_voxel_masks():
    splits = with_covariates(make_splits(LABELS), AGES, np.arange(80) // 40)
    values, test_mask = np.random.default_rng(0).normal(size=(80, 100)), splits.test_masks[0]
    changed = with_covariates(splits, AGES + 9 * test_mask, splits.site_indices + test_mask)
    changed = replace(changed, labels=LABELS ^ test_mask)
    before = make_screened_pool(values, splits, 20).masks
    after = make_screened_pool(values + 50 * test_mask[:, None], changed, 20).masks
    np.testing.assert_array_equal(after[0], before[0])
    assert (after[1] != before[1]).any()


def test_voxel_screen_prefers_true_effect_to_nonlinear_effect_of_age():
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 2
    ages, values = rng.normal(size=400) + 1.5 * labels, rng.normal(size=(400, 40))
    values[:, :5] += 0.6 * labels[:, None]
    values[:, 5:] = 0.1 * values[:, 5:] + np.tanh(ages - 0.75)[:, None]
    masks = make_screened_pool(values, with_covariates(make_splits(labels), ages), 5).masks
    assert masks[:-1, :, :5].mean() > 0.9


def test_region_test_adjusts_for_age_except_under_paper(tmp_path):
    """Region 1 has an effect that age hides, region 2 follows age, and region 3 is noise."""
    save_image(tmp_path / "regions.nii", np.repeat([1, 2, 3], 16).reshape(3, 4, 4))
    regions = Volume.read(tmp_path / "regions.nii")
    maps = np.random.default_rng(1).normal(size=(80, 3, 4, 4))
    maps[:, 0] += (2 * AGES - 2 * np.diff(np.bincount(LABELS, AGES)) / 40 * LABELS)[:, None, None]
    maps[:, 1] += 2 * AGES[:, None, None]
    paths = [tmp_path / f"{index}.nii" for index in range(80)]
    for path, volume in zip(paths, maps, strict=True):
        save_image(path, volume)
    test = RegionTTest(
        paths,
        regions,
        Atlas(regions.values.astype(int), regions.affine, np.array(["effect", "age", "noise"])),
        {"smoothing": 0, "p": 0.001, "fraction": 0.25},
    )
    mask, result = test.select_regions("A", with_covariates(make_splits(LABELS), AGES), 3, 0)
    assert mask.masks.shape == (6, 4, 3)
    assert (mask.masks[:-1] == [True, False, False]).all()
    assert (mask.masks[-1] == [False, True, False]).all()
    assert result.chosen.tolist() == [[True, False, False]] * 5
    assert result.fractions[-1].tolist() == [1, 0, 0]
