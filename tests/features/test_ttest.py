"""The voxelwise t-test that selects regions."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_ind
from statsmodels.regression.linear_model import WLS

from brainvote.features import ttest
from brainvote.features.ttest import RegionSelection, iter_t_maps, select_regions_by_ttest
from studies import make_splits

# Six regions of 100 voxels, after 100 voxels in none.
REGIONS = np.repeat(np.arange(7), 100)


def make_cohort(effect=3.0):
    """Simulate 40 subjects with two scans; one converts. Regions 2, 4 and, barely, 5 differ."""
    subject_indices = np.repeat(np.arange(40), 2)
    labels = (np.arange(80) > 48).astype(int)
    values = np.random.default_rng(0).normal(5, size=(80, 700)).astype(np.float32)
    values[labels == 1, 200:260] -= effect
    values[labels == 1, 400:405] += effect
    values[labels == 1, 500:503] += effect
    return values, make_splits(labels, subject_indices, repeat_count=2)


def select_regions(values, splits, regions=REGIONS, region_count=6, **settings):
    return select_regions_by_ttest(
        values.__getitem__,
        splits.subject_indices,
        splits.labels,
        splits.training_masks,
        regions,
        region_count,
        **settings,
    )


def compute_t_maps(values, subject_indices, labels, training_mask):
    return np.array(
        [t for t, _ in iter_t_maps(values.__getitem__, subject_indices, labels, training_mask, 700)]
    )


def run_scipy_ttest(values, subject_indices, labels, training_mask):
    classes = []
    for label in (1, 0):
        class_mask = training_mask & (labels == label)
        means = [
            values[class_mask & (subject_indices == index)].mean(0, float)
            for index in np.unique(subject_indices[class_mask])
        ]
        classes.append(means)
    return ttest_ind(*classes)


def test_t_maps_match_scipy_on_subject_class_means(tmp_path):
    values, splits = make_cohort()
    select_regions(values, splits).save(tmp_path / "selection.npz")
    selection = RegionSelection.load(tmp_path / "selection.npz")
    t_maps = compute_t_maps(values, splits.subject_indices, splits.labels, splits.training_masks)
    for set_index, training_mask in enumerate(splits.training_masks):
        expected = run_scipy_ttest(values, splits.subject_indices, splits.labels, training_mask)
        np.testing.assert_allclose(t_maps[set_index], expected.statistic, atol=1e-5)
        fractions = (expected.pvalue < 0.001).reshape(7, 100).mean(axis=1)[1:]
        np.testing.assert_array_equal(selection.fractions[set_index], fractions)
        np.testing.assert_array_equal(selection.chosen[set_index], fractions >= 0.05)
    np.testing.assert_allclose(selection.t, expected.statistic, atol=1e-5)
    np.testing.assert_array_equal(np.abs(selection.t) > selection.critical, expected.pvalue < 0.001)
    assert selection.chosen[-1].tolist() == [False, True, False, True, False, False]


def test_training_set_may_contain_subset_of_subject_scans():
    values, splits = make_cohort()
    training_masks = np.random.default_rng(1).random((3, 80)) < 0.6
    for t, training_mask in zip(
        compute_t_maps(values, splits.subject_indices, splits.labels, training_masks),
        training_masks,
        strict=True,
    ):
        expected = run_scipy_ttest(
            values, splits.subject_indices, splits.labels, training_mask
        ).statistic
        np.testing.assert_allclose(t, expected, atol=1e-5)


@pytest.mark.parametrize("change", ["label", 1e12, np.nan])
def test_t_map_is_bitwise_independent_of_held_out_scans(change):
    values, splits = make_cohort()
    # With this range of magnitudes, any other summation order would round differently.
    values **= 8
    before = compute_t_maps(values, splits.subject_indices, splits.labels, splits.training_masks)
    for set_index, test_mask in enumerate(splits.test_masks):
        changed, labels = values.copy(), splits.labels.copy()
        if change == "label":
            labels[np.flatnonzero(test_mask)[::3]] ^= 1
        else:
            changed[test_mask] *= change
        after = compute_t_maps(changed, splits.subject_indices, labels, splits.training_masks)
        np.testing.assert_array_equal(after[set_index], before[set_index])
        assert (after[-1] != before[-1]).any()


def test_memory_limit_adds_passes_without_changing_result(monkeypatch):
    values, splits = make_cohort()
    arguments = splits.subject_indices, splits.labels, splits.training_masks
    read_indices = []

    def compute_and_count_reads():
        t_maps = iter_t_maps(
            lambda scan: read_indices.append(scan) or values[scan], *arguments, 700
        )
        return np.array([t for t, _ in t_maps])

    expected = compute_and_count_reads()
    assert sorted(read_indices) == list(range(80))
    monkeypatch.setattr(ttest, "_MAX_ACCUMULATOR_BYTES", 5 * 32 * 700)
    np.testing.assert_array_equal(compute_and_count_reads(), expected)
    assert len(read_indices) == 3 * 80


def test_best_region_is_selected_if_none_qualifies():
    values, splits = make_cohort()
    assert (select_regions(values, splits, min_fraction=0.9).chosen == (np.arange(6) == 1)).all()
    values, splits = make_cohort(effect=0)
    values[splits.labels == 1, 300:400] += 0.5
    selection = select_regions(values, splits, p=1e-12)
    assert not selection.fractions.any()
    assert (selection.chosen == (np.arange(6) == 2)).all()


def test_constant_voxels_and_empty_regions_are_never_significant():
    values, splits = make_cohort()
    values[:, :100], values[:, 100:200] = 0, 0.1
    selection = select_regions(values, splits, region_count=7, min_fraction=0)
    assert not selection.t[:200].any()
    assert (selection.chosen == (np.arange(7) < 6)).all()


def test_training_set_with_single_class_is_rejected():
    values, splits = make_cohort()
    with pytest.raises(ValueError, match="both classes"):
        compute_t_maps(values, splits.subject_indices, splits.labels, splits.labels[None] == 0)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_glm_matches_statsmodels_on_subject_class_means(is_weighted):
    values, splits = make_cohort()
    rng, labels = np.random.default_rng(1), splits.labels
    sites = np.eye(3)[splits.subject_indices % 3]
    covariates = np.column_stack(
        [rng.normal(70, 8, 80) + 8 * labels, rng.normal(1.5e6, 1e5, 80), sites]
    )
    values += (0.1 * covariates[:, :1] + sites @ rng.normal(size=(3, 700))).astype(np.float32)
    weights = rng.exponential(size=80) if is_weighted else np.ones(80)
    results = iter_t_maps(
        values.__getitem__,
        splits.subject_indices,
        labels,
        splits.training_masks,
        700,
        covariates,
        weights,
    )
    for (t, degrees_of_freedom), mask in zip(results, splits.training_masks, strict=True):
        table = pd.DataFrame(np.column_stack([weights, labels, covariates, values[:, 198:202]]))
        means = table[mask].groupby((2 * splits.subject_indices + labels)[mask]).mean().to_numpy()
        fits = [WLS(column, means[:, 1:7], means[:, 0]).fit() for column in means[:, 7:].T]
        np.testing.assert_allclose(t[198:202], [fit.tvalues[0] for fit in fits], atol=1e-4)
        assert degrees_of_freedom == fits[0].df_resid


def test_glm_finds_nothing_if_site_determines_class():
    values, splits = make_cohort()
    selection = select_regions(values, splits, covariates=np.eye(2)[splits.labels])
    assert not selection.t.any()
    assert (selection.chosen.sum(axis=1) == 1).all()
