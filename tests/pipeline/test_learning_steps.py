"""The steps around the learning packages, each called as a function on files."""

import json
from dataclasses import replace

import nibabel
import numpy as np
import pandas as pd
import pytest
from nibabel.affines import apply_affine, from_matvec

from brains import add_atlas, add_grey_matter
from brainvote.experiment.execution import cross_validate_experiment
from brainvote.experiment.presets import build_ensemble
from brainvote.features.atlas import Atlas
from brainvote.features.group import FeatureGroup
from brainvote.imaging.core.volume import VoxelGrid
from brainvote.model_selection.search import load_predictions, save_predictions
from brainvote.pipeline.plan import Plan
from brainvote.pipeline.step import encode_settings
from brainvote.pipeline.steps import experiment as steps
from brainvote.pipeline.steps.importance import (
    ExplainedBranch,
    ExplainedGroup,
    _get_importance_settings,
    compute_importance,
)
from brainvote.pipeline.steps.report import concatenate_tables
from brainvote.splits import OuterSplits
from brainvote.validation.inputs import check_study
from studies import (
    SMALL_GRIDS,
    list_scans,
    make_feature_group,
    make_inner_splits,
    make_pool,
    make_splits,
    make_suppressor_features,
    save_image,
    with_covariates,
)


@pytest.mark.parametrize(("balancing", "is_harmonized"), [("iht", False), ("weights", True)])
def test_jobs_equal_in_process_cross_validation(tmp_path, balancing, is_harmonized):
    """Permutations run in one process, and must repeat the workflow's procedure exactly."""
    rng = np.random.default_rng(0)
    groups = {name: rng.normal(size=(40, 50)).astype(np.float32) for name in "AB"}
    splits = make_splits((np.arange(40) < 16).astype(int))
    if is_harmonized:
        splits = with_covariates(splits, rng.normal(size=40), np.arange(40) % 2)
    experiment, pool = build_ensemble(list(groups), SMALL_GRIDS), make_pool(groups, splits)
    inner_splits = make_inner_splits(pool, splits, balancing=balancing)
    expected = cross_validate_experiment(experiment, pool, splits, inner_splits)

    outer_path, inner_path = tmp_path / "outer.npz", tmp_path / "inner.npz"
    group_paths = [tmp_path / f"{name}.npz" for name in groups]
    splits.save(outer_path)
    for path, values in zip(group_paths, groups.values(), strict=True):
        make_feature_group(values, splits).save(path)
        steps.compute_gram_matrices(path, outer_path, path.with_suffix(".npy"))
    if balancing == "iht":
        steps.undersample_folds(outer_path, group_paths, inner_path, 3, 0)
    else:
        steps.make_inner_splits(outer_path, inner_path, "nested", balancing, 3, 0)
    for pipeline in experiment.pipelines:
        suffix = ".npy" if pipeline.can_use_stored_gram_matrices else ".npz"
        inputs = [tmp_path / f"{name}{suffix}" for name in pipeline.group_names]
        output = tmp_path / "predictions.npz"
        steps.cross_validate(inputs, [], None, outer_path, inner_path, output, pipeline)
        actual = load_predictions([output])[pipeline.key]
        for name, array in vars(expected[pipeline.key]).items():
            np.testing.assert_array_equal(getattr(actual, name), array, f"{pipeline.key} {name}")


def test_undersample_cohort_removes_controls_that_resemble_patients(tmp_path):
    splits = make_splits(np.repeat([0, 1], [24, 20]))
    values = np.random.default_rng(0).normal(size=(44, 30))
    values[20:] += 3
    splits.save(full_path := tmp_path / "full.npz")
    make_feature_group(values, splits).save(group_path := tmp_path / "A.npz")
    steps.undersample_cohort(full_path, [group_path], output := tmp_path / "balanced.npz", 3, 0)
    removed_ids = set(splits.subject_ids) - set(OuterSplits.load(output).subject_ids)
    assert removed_ids == set(splits.subject_ids[20:24])


def test_concatenate_tables_merges_columns_of_different_contrasts(tmp_path):
    parts = [tmp_path / name / "predictions.tsv" for name in "ab"]
    texts = ["id\tp\n007\t0.1\n", "id\tp_A\tp_B\n008\t0.2\t0.8\n"]
    for part, text in zip(parts, texts, strict=True):
        part.parent.mkdir()
        part.write_text(text)
    concatenate_tables(parts, [output := tmp_path / "predictions.tsv"], [])
    assert output.read_text() == "id\tp\tp_A\tp_B\n007\t0.1\t\t\n008\t\t0.2\t0.8\n"


def test_importance_outputs_locate_informative_voxels_and_region(tmp_path):
    grid = VoxelGrid((4, 4, 4), from_matvec(np.diag([-10.0, 10, 10]), [15, -15, -15]))
    splits = make_splits(np.arange(120) % 2)
    voxels, values = np.argwhere(np.ones(grid.shape)), make_suppressor_features(splits.labels, 0)
    # FeaturePool sorts a table's columns by name, so these names are deliberately unsorted.
    names = np.array(["z informative", "suppressor", *(f"other {index}" for index in range(6))])
    atlas = Atlas(np.arange(64).reshape(grid.shape) // 8 + 1, grid.affine, names)
    atlas.save(atlas_path := tmp_path / "atlas.npz")
    scans, region_means = list_scans(splits), values.reshape(-1, 8, 8).mean(2)
    FeatureGroup.from_voxel_rows(scans, voxels, grid, values).save(tmp_path / "voxels.npz")
    FeatureGroup.from_rows(scans, names, region_means).save(tmp_path / "means.npz")
    save_image(mean_path := tmp_path / "mean.nii.gz", np.ones(grid.shape), grid.affine)

    pool = make_pool({"A": values}, splits)
    inner_splits = make_inner_splits(pool, splits)
    experiment = build_ensemble(["A"], {"svm": {"C": [10], "degree": [1], "gamma": []}})
    best = cross_validate_experiment(experiment, pool, splits, inner_splits)["A/svm"]
    inverted = replace(
        best,
        inner_losses=best.inner_losses + 1,
        inner_predictions=best.inner_predictions[..., ::-1],
    )
    save_predictions(tmp_path / "predictions.npz", {"A/svm": inverted, "A/mlp": best})
    splits.save(tmp_path / "outer.npz")
    inner_splits.save(tmp_path / "inner.npz")
    branch = ExplainedBranch(
        keys={"study": "ensemble", "contrast": "c", "protocol": "nested", "balancing": "none"},
        class_names=["HC", "AD"],
        splits=tmp_path / "outer.npz",
        inner_splits=tmp_path / "inner.npz",
        predictions=[tmp_path / "predictions.npz"],
        choices={"1-1": replace(experiment.choices[0], keys=("A/svm", "A/mlp"))},
        winners=None,
    )
    groups = [
        ExplainedGroup(
            name, tmp_path / f"{name}.npz", mean_path, {"placed": atlas_path}, "custom", [branch]
        )
        for name in ("voxels", "means")
    ]
    compute_importance(tmp_path / "out", groups, {})

    for group in groups:
        image = nibabel.load(tmp_path / f"out/ensemble/c/{group.name}_importance.nii.gz")
        assert set(np.argsort(image.get_fdata().ravel())[:8]) == set(range(8))
        np.testing.assert_array_equal(image.affine, grid.affine)
    stability = nibabel.load(tmp_path / "out/ensemble/c/means_stability.nii.gz").get_fdata()
    assert stability.ravel()[:8].tolist() == [1] * 8
    group_table, features, regions = (
        pd.read_csv(tmp_path / f"out/{name}.tsv", sep="\t")
        for name in ("groups", "features", "regions")
    )
    assert list(map(json.loads, group_table["models"])) == [{"mlp": 4}] * 2
    top = regions.iloc[0]
    assert (top["region"], top["voxels"], top["high_suggests"]) == ("z informative", 8, "HC")
    assert top[["x", "y", "z"]].tolist() in apply_affine(grid.affine, voxels[:8]).tolist()
    peak = "({x:g}, {y:g}, {z:g}) mm".format(**top)
    assert features.query("rank == 1")["feature"].tolist() == [peak, "z informative"]


def test_importance_atlas_falls_back_to_region_group_then_cubes(study):
    def get_settings():
        study.write()
        return _get_importance_settings(Plan(check_study()), None)

    def get_atlas_name():
        return next(group.atlas_name for group in get_settings()["groups"] if group.name == "grey")

    add_grey_matter(study)
    labels, _ = add_atlas(study)
    study.config["groups"]["grey"] = {"voxels": "GM"}
    assert get_atlas_name() == "20 mm cubes"
    study.config["groups"]["volumes"]["atlas"] = "atlas.nii.gz"
    assert get_atlas_name() == "atlas.nii.gz"

    affine = nibabel.load("atlas.nii.gz").affine
    save_image("halves.nii.gz", (labels + 3) // 4, affine)
    study.config["importance"] = {"atlas": "halves.nii.gz"}
    assert get_atlas_name() == "halves.nii.gz"
    fingerprint = encode_settings(get_settings()).fingerprint
    save_image("halves.nii.gz", (labels + 1) // 2, affine)
    assert encode_settings(get_settings()).fingerprint != fingerprint

    study.config["importance"]["enabled"] = False
    assert get_settings()["groups"] == []
