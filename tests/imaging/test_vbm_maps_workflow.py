"""End-to-end test of the OASIS example on synthetic maps in the layout of its download."""

import runpy

import nibabel
import numpy as np
import pandas as pd
import pytest
import yaml

from brains import AFFINE, BRAIN, SHAPE, X, Y, Z, add_atlas
from brainvote.features.texture import compute_texture_features
from brainvote.imaging.core.volume import VoxelGrid
from brainvote.selection.pool import FeatureMask
from studies import (
    REPOSITORY_ROOT,
    SMALL_GRIDS,
    StudyDirectory,
    read_result_table,
    run_snakemake,
    save_image,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("vbm maps")]
SUBJECT_IDS = [
    f"OAS1_{number:04}_MR1" for number in (1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 14, 15)
]
DEMENTIA_RATINGS = ["", 0, 0, 0, 0, 0, 0, 0, 0.5, 1, 0.5, 1, 2, 0.5]


def write_oasis_download(directory):
    """Write the files that `fetch_oasis_vbm` downloads, and return the maps by subject ID.

    Patients have reduced grey matter in the left posterior inferior region.
    """
    rng, maps = np.random.default_rng(0), {}
    for subject_id, rating in zip(SUBJECT_IDS, DEMENTIA_RATINGS, strict=True):
        atrophy_mask = bool(rating) * (X < 10) * (Y < 12) * (Z < 10)
        maps[subject_id] = BRAIN * rng.uniform(0.2, 0.8, SHAPE) * (1 - 0.3 * atrophy_mask)
        (directory / subject_id).mkdir(parents=True)
        for tissue_number in (1, 2):
            filename = f"mwrc{tissue_number}{subject_id}_mpr_anon_fslswapdim_bet.nii.gz"
            save_image(directory / subject_id / filename, maps[subject_id], AFFINE)
    metadata = pd.DataFrame(
        {"ID": SUBJECT_IDS, "Age": [25, 40, *range(60, 72)], "CDR": DEMENTIA_RATINGS}
    )
    metadata.to_csv(directory / "oasis_cross-sectional.csv", index=False)
    (directory / "data_usage_agreement.txt").touch()
    return maps


@pytest.fixture(scope="module")
def completed_study(tmp_path_factory):
    directory, example_directory = (
        tmp_path_factory.mktemp("oasis"),
        REPOSITORY_ROOT / "examples/oasis-vbm",
    )
    study = StudyDirectory(directory)
    study.maps = write_oasis_download(directory / "data/oasis1")
    study.labels, study.names = add_atlas(study)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("NILEARN_DATA", str(directory / "data"))
        write_sample_sheet = runpy.run_path(example_directory / "prepare.py")["write_sample_sheet"]
        write_sample_sheet(directory / "participants.tsv", len(SUBJECT_IDS))
    config = yaml.safe_load((example_directory / "config.yaml").read_text())
    config["groups"]["volumes"]["atlas"] = "atlas.nii.gz"
    config["groups"]["grey voxels"] = {"voxels": "gm"}
    config["selection"] = {"k": [1], "methods": ["rf-auc-cor"], "balancing": ["none"]}
    config["selection"]["t_test"] = {"voxels": 5}
    config["evaluation"] = {"folds": 3, "inner_folds": 2, "repeats": 1, "protocols": ["nested"]}
    (directory / "config.yaml").write_text(yaml.safe_dump(config | {"models": SMALL_GRIDS}))
    run_snakemake(directory)
    return study


def read_features(study, group):
    return pd.read_csv(study.directory / f"results/features/{group}.tsv", sep="\t", index_col="id")


def test_regional_volumes_equal_sums_of_unsmoothed_maps_in_ml(completed_study):
    table = read_features(completed_study, "volumes")
    assert table.index.tolist() == SUBJECT_IDS[2:]
    for label, region_name in enumerate(completed_study.names, start=1):
        sums = [
            completed_study.maps[subject_id][completed_study.labels == label].sum()
            for subject_id in table.index
        ]
        np.testing.assert_allclose(table[region_name], np.array(sums) * 8 / 1000, rtol=1e-5)


def test_texture_is_computed_within_brain_mask(completed_study):
    mask = nibabel.load(completed_study.directory / "results/vbm/brain_mask.nii.gz").get_fdata()[
        ::-1
    ]
    np.testing.assert_array_equal(mask, BRAIN)
    gm = completed_study.maps[SUBJECT_IDS[5]].astype(np.float32)
    expected = compute_texture_features(gm, VoxelGrid(SHAPE, AFFINE), BRAIN, "a scan")
    np.testing.assert_allclose(
        read_features(completed_study, "texture").loc[SUBJECT_IDS[5]][1:].astype(float),
        expected,
        rtol=1e-5,
    )


def test_each_fold_retains_atrophied_region_and_selects_only_retained_features(completed_study):
    directory = completed_study.directory / "results/work/selection/NC-vs-AD/everyone/masks"
    feature_masks = {
        group: FeatureMask.load(directory / f"{group}.npz") for group in ("volumes", "grey voxels")
    }
    assert feature_masks["volumes"].masks[:, -1, 0].all()
    assert feature_masks["volumes"].masks.mean() < 0.5
    assert feature_masks["grey voxels"].masks.sum(axis=2).tolist() == [[5] * 3] * 5
    selected = read_result_table(completed_study.directory, "selected").query("group != 'texture'")
    assert len(selected)
    for row in selected.itertuples():
        assert (
            row.feature
            in feature_masks[row.group].feature_names[
                feature_masks[row.group].masks[row.fold - 1, -1]
            ]
        )


def test_report_shows_t_map_and_region_name(completed_study):
    html = (completed_study.directory / "results/report.html").read_text()
    assert "The t-map and the chosen regions" in html
    assert '<tr class="best"><td>back_low_L</td>' in html
    assert (completed_study.directory / "results/figures/t-map-NC-vs-AD-volumes.png").exists()
