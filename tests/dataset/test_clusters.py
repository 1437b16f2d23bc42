"""Families and near-duplicate scans stay together in every split."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from brains import add_grey_matter
from brainvote.dataset.clusters import assign_cluster_ids
from brainvote.dataset.stratification import check_fold_counts, compute_majority_labels
from brainvote.features.duplicates import find_near_duplicates, sample_feature_indices
from brainvote.pipeline.plan import Plan
from brainvote.pipeline.steps.experiment import make_outer_splits
from brainvote.pipeline.steps.features import find_tbss_near_duplicates, find_vbm_near_duplicates
from brainvote.splits import InnerSplits, OuterSplits, RandomStream, assign_folds
from brainvote.utils.errors import JobError
from brainvote.validation.inputs import check_study
from brainvote.validation.overview import build_overview, format_overview
from steps import run_step
from studies import (
    REPOSITORY_ROOT,
    make_feature_group,
    make_splits,
    require_shared_data,
    save_image,
)


def make_study_splits(cohort="everyone", near_duplicates=()):
    path = Path("splits.npz")
    run_step(make_outer_splits, cohort, volumes=[], near_duplicates=near_duplicates, splits=[path])
    return OuterSplits.load(path)


def list_clusters(study):
    study.write()
    dependences = check_study().clusters.dependences
    return {dependence.reason: dependence.subject_ids for dependence in dependences}


def find_row_pairs(values, subject_indices=None):
    indices = range(len(values)) if subject_indices is None else subject_indices
    sampled = np.asarray(values, np.float32)[:, sample_feature_indices(values.shape[1])]
    pairs = find_near_duplicates(sampled, [f"{index:05}" for index in indices])
    return [list(map(int, pair)) for pair in pairs]


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), min_size=1, max_size=12))
def test_clusters_equal_scipy_connected_components(edges):
    ids = [f"{index:02}" for index in range(12)]
    graph = coo_array((np.ones(len(edges)), tuple(np.transpose(edges))), shape=(12, 12))
    components = connected_components(graph, directed=False)[1].tolist()
    actual = assign_cluster_ids(ids, [[ids[first], ids[second]] for first, second in edges])
    assert actual == [ids[components.index(component)] for component in components]


@pytest.mark.parametrize("name", ["Family_ID", "kin"])
def test_families_and_rescans_are_joined_in_every_split(study, name):
    study.sheet[name] = ["a", "A", "b", "b", "-4", "-4", *[""] * 17, "b"]
    study.sheet["site"] = ["north", "south"] * 12
    study.config["columns"] = {"site": "site"} | ({"family": name} if name == "kin" else {})
    study.table.iloc[2, 1:] = study.values[1] + 0.001
    assert list_clusters(study) == {
        f"the family column {name}": [["sub-00", "sub-01"], ["sub-02", "sub-03", "sub-23"]],
        "near-duplicate values in FA": [["sub-01", "sub-02"]],
    }
    assert (
        f"Grouped by the family column {name}: 5 participants in 2 clusters that no split "
        "separates (sub-00, sub-01; sub-02, sub-03, sub-23)"
    ) in format_overview(build_overview(check_study()))
    members = [0, 1, 2, 3, 23]
    for cohort in ("everyone", "sites"):
        splits = make_study_splits(cohort)
        assert np.flatnonzero(splits.subject_indices == 0).tolist() == members
        inner_splits = InnerSplits.from_outer_splits(splits, "nested", "none", 3, 0)
        for fold_indices in (splits.test_fold_indices, inner_splits.inner_fold_indices):
            assert not np.ptp(fold_indices[:, members], axis=1).any()
        assert (
            splits.select_scans(np.arange(24) > 1).subject_indices[[0, 1, -1]].tolist() == [0] * 3
        )


def test_study_without_clusters_has_the_folds_of_its_subjects(study):
    assert list_clusters(study) == {}
    splits = make_study_splits()
    rng = np.random.default_rng([0, RandomStream.OUTER_FOLDS, 0])
    expected = assign_folds(np.arange(24), splits.labels, 3, rng)
    np.testing.assert_array_equal(splits.test_fold_indices[0], expected)

    subject_indices, labels = np.arange(90) // 3, np.random.default_rng(0).integers(0, 3, 90)
    rng = np.random.default_rng([0, RandomStream.OUTER_FOLDS, 0])
    expected = assign_folds(
        subject_indices, compute_majority_labels(subject_indices, labels), 4, rng
    )
    np.testing.assert_array_equal(
        make_splits(labels, subject_indices).test_fold_indices, [expected]
    )


def test_detected_family_column_of_categories_is_ignored_and_reported(study):
    study.sheet["family"] = ["yes"] * 4 + ["no"] * 20
    assert list_clusters(study) == {}
    assert "family: 'no', 'yes' is not read as a family" in check_study().clusters.notes[0]
    study.sheet["family"] = [*"aabbccdd", *["none"] * 16]
    assert len(list_clusters(study)["the family column family"]) == 4
    study.config["columns"] = {"family": "participant_id"}
    assert list_clusters(study) == {}


def test_ids_with_a_rescan_suffix_are_grouped_unless_disabled(study):
    ids = [
        "s1_MR1",
        "s1_MR2",
        "s2",
        "s2_ses-02",
        "s11_MR1",
        "x_scan1",
        "x_scan2",
        *study.subject_ids[7:],
    ]
    study.sheet["participant_id"] = study.table["participant_id"] = ids
    assert list_clusters(study) == {"a rescan suffix in the id": [ids[:2], ids[2:4]]}
    study.table.iloc[9, 1:] = study.values[8] + 0.001
    study.config["evaluation"]["cluster_rescans"] = False
    assert list_clusters(study) == {}


def test_class_size_counts_clusters(study):
    study.sheet["family_id"] = [*range(14), *"aaabbbccdd"]
    assert (
        "'AD' has too few independent subjects (4 of 10, since"
        in study.write().get_validation_error()
    )


@given(st.integers(2, 3), st.integers(8, 30), st.integers(0, 999))
def test_accepted_mixed_families_put_every_class_in_every_fold(class_count, cluster_count, seed):
    rng = np.random.default_rng(seed)
    clusters = np.repeat(np.arange(cluster_count), rng.integers(1, 4, cluster_count))
    subjects, labels = np.arange(len(clusters)), rng.integers(0, class_count, len(clusters))
    errors = check_fold_counts(subjects, clusters, labels, "abc"[:class_count], 3, 3)
    if class_count == 2:
        counts = [len(set(clusters[labels == label])) for label in range(2)]
        assert len(errors) == sum(count < 5 for count in counts)
    if not errors:
        splits = replace(make_splits(labels), subject_indices=clusters).draw_folds(3, 1, seed)
        inner_splits = InnerSplits.from_outer_splits(splits, "nested", "none", 3, seed)
        for fold_indices in (*splits.test_fold_indices, *inner_splits.inner_fold_indices):
            for fold in range(3):
                assert len(set(labels[fold_indices == fold])) == class_count


def test_rescans_are_found_despite_scales_gaps_and_repeat_visits():
    rng = np.random.default_rng(0)
    subjects = rng.normal(size=(80, 600)) + rng.normal(size=(80, 1))
    rows = [*range(80), 3, 3, 40, *range(50, 60)]
    values = (subjects[rows] + 0.2 * rng.normal(size=(93, 600))) * rng.lognormal(0, 3, 600)
    values[rng.random(values.shape) < 0.02] = np.nan
    values[:, :50] = 0
    pairs = find_row_pairs(values, [*range(83), *range(50, 60)])
    assert pairs == [[3, 80], [3, 81], [40, 82], [80, 81]]


@pytest.mark.parametrize("shape", [(16, 3), (24, 12), (60, 12), (200, 12), (200, 60)])
def test_independent_subjects_are_not_grouped(shape):
    rng = np.random.default_rng(0)
    noise, index = rng.normal(size=shape), np.arange(shape[0])[:, None]
    factors = rng.normal(size=(shape[0], 2)) @ rng.normal(size=(2, shape[1]))
    tables = {
        "one factor": factors[:, :1] + 0.1 * noise,
        "two factors": factors + 0.01 * noise,
        "binary": factors + noise > 0,
        "ratings": np.digitize(factors + noise, [-1, 0, 1]),
        "zero-inflated": np.maximum(factors + noise + 0.5, 0),
        "separated classes": noise + 5 * (index < shape[0] // 4),
        "unequal noise": noise * rng.lognormal(0, 1, index.shape),
        "outliers": noise + 2 * rng.standard_t(3, index.shape),
        "shared gaps": np.where((index < 2) & (np.arange(shape[1]) > 1), np.nan, noise),
    }
    assert {name: find_row_pairs(values) for name, values in tables.items()} == {
        name: [] for name in tables
    }
    visits = np.repeat(tables["two factors"], 5, axis=0)
    visits += 0.001 * rng.normal(size=visits.shape)
    assert find_row_pairs(visits, np.repeat(index, 5)) == []


@pytest.mark.parametrize("name", ["fa", "md", "rd", "ad", "means"])
def test_demo_has_no_near_duplicates(name):
    table = pd.read_csv(REPOSITORY_ROOT / f"examples/als-tracts/{name}.csv", index_col=0)
    assert find_row_pairs(table.to_numpy()) == []


def test_near_duplicates_in_fcon1000_agree_in_demographics():
    """Some subjects are in this cohort twice. The search sees neither sex, age nor head size."""
    table = pd.read_csv(require_shared_data("fcon1000") / "fcon1000.csv")
    first, second = np.transpose(find_row_pairs(table.filter(like="thickness").to_numpy()))
    for name, tolerance in {"sex": 0, "age": 2, "eTIV": 40_000}.items():
        np.testing.assert_allclose(table[name][first], table[name][second], 0, tolerance)


def test_jobs_find_rescans_in_skeletons_and_grey_matter(study):
    values = np.random.default_rng(0).normal(size=(24, 1000))
    values[20] = values[2] + 0.2 * np.random.default_rng(1).normal(size=1000)
    splits, path = make_splits(np.arange(24) % 2), Path("near_duplicates.json")
    make_feature_group(values, splits).save(Path("FA.npz"))
    find_tbss_near_duplicates(Path("FA.npz"), path)
    assert json.loads(path.read_text())["subject_ids"] == [["p0002", "p0020"]]

    maps = [Path(f"{index}.nii") for index in range(24)]
    for map_path, row in zip([Path("mask.nii"), *maps], [np.ones(1000), *values], strict=True):
        save_image(map_path, row.reshape(10, 10, 10))
    find_vbm_near_duplicates(
        maps, Path("mask.nii"), path, [{"id": name} for name in study.subject_ids]
    )
    assert json.loads(path.read_text())["subject_ids"] == [["sub-02", "sub-20"]]


def test_splits_join_the_clusters_that_jobs_find(study):
    add_grey_matter(study)
    study.sheet = study.sheet.assign(site=["a", "b"] * 12, family_id=["x", "x", *[""] * 22])
    study.config["columns"] = {"site": "site"}
    study.write()
    plan = Plan(check_study())
    assert plan.list_near_duplicate_paths(plan.config["groups"]) == [
        "results/work/vbm/near_duplicates.json"
    ]
    path = Path("near_duplicates.json")
    path.write_text(json.dumps({"subject_ids": [["sub-01", "sub-02"]]}))
    for cohort in ("everyone", "sites"):
        splits = make_study_splits(cohort, [path])
        assert splits.subject_indices[:4].tolist() == [0, 0, 0, 1]
        assert not np.ptp(splits.test_fold_indices[:, :3], axis=1).any()

    path.write_text(json.dumps({"subject_ids": [study.subject_ids[14:]]}))
    for cohort, expected in {"everyone": "1 of 10", "sites": "leave-site-out fold"}.items():
        with pytest.raises(JobError, match=f"sub-14, sub-15.*{expected}"):
            make_study_splits(cohort, [path])


def test_relative_at_another_site_does_not_rename_the_site_fold(study):
    study.sheet = study.sheet.assign(site=["a", "b"] * 12, family=["F1", "F1", *[""] * 22])
    study.config["columns"] = {"site": "site"}
    study.write()
    assert sorted(build_overview(check_study())["contrasts"][0]["site_folds"]) == [["a"], ["b"]]
