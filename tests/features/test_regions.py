"""Atlases, their label files, and groups derived from precomputed VBM maps."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from nilearn.maskers import NiftiLabelsMasker
from scipy.stats import ttest_ind

from brains import AFFINE, BRAIN, Z, add_atlas, add_grey_matter
from brainvote.features.atlas import (
    build_cube_atlas,
    compute_region_volumes,
    load_atlas,
    read_region_names,
)
from brainvote.features.ttest import select_voxels_by_ttest
from brainvote.imaging.core.volume import Volume, VoxelGrid
from brainvote.imaging.vbm.quality_control import MapQualityMetrics
from brainvote.pipeline.steps.references import compute_map_quality
from brainvote.utils.errors import InputError
from brainvote.validation.inputs import check_study
from brainvote.validation.overview import build_overview, format_overview
from studies import make_splits, require_shared_data, save_image

GRID = VoxelGrid(BRAIN.shape, AFFINE)


def test_aal_volumes_match_nilearn():
    path, aal = (
        require_shared_data("gm-maps") / "sub-01.nii.gz",
        require_shared_data("templates") / "aal.nii.gz",
    )
    grey = Volume.read(path)
    atlas = load_atlas(str(aal), grey.grid, np.ones(grey.values.shape, bool)).atlas
    volumes = compute_region_volumes(grey.values, atlas.regions, len(atlas.names), grey.grid)
    sums = NiftiLabelsMasker(aal, strategy="sum", standardize=None).fit_transform(path).ravel()
    np.testing.assert_allclose(volumes, sums * 8 / 1000, rtol=1e-4)
    assert atlas.names[36] == "Hippocampus_L"


@pytest.mark.parametrize(
    "text",
    [
        "1 Left_a 2001\r\n2 Right_a 2002\r\n",
        "index\tname\n0\tbackground\n1\tLeft_a\n2\tRight_a\n",
        "My atlas\n\nName;Index\nLeft_a;1\nRight_a;2\n",
        "# comment\n1  Left_a  220 20 10 0\n2  Right_a  20 220 10 0\n",
    ],
)
def test_common_label_file_formats_are_parsed(tmp_path, text):
    (tmp_path / "names.txt").write_text(text, newline="")
    names = read_region_names(tmp_path / "names.txt")
    assert (names[1], names[2]) == ("Left_a", "Right_a")


def test_mirrored_atlas_adds_note(study):
    labels, _ = add_atlas(study)
    assert not load_atlas("atlas.nii.gz", GRID, BRAIN).notes
    save_image("atlas.nii.gz", labels[::-1], AFFINE)
    assert "named left lie to the right" in load_atlas("atlas.nii.gz", GRID, BRAIN).notes[0]


@pytest.mark.parametrize(
    ("scale", "shift", "expected"),
    [(0.3, 0, "holds fractions"), (1, 200, "does not overlap the maps")],
)
def test_invalid_atlas_fails_input_check(study, scale, shift, expected):
    add_grey_matter(study)
    labels, _ = add_atlas(study)
    save_image("atlas.nii.gz", scale * labels, AFFINE + np.eye(4, k=3) * shift)
    study.config["groups"]["volumes"]["atlas"] = "atlas.nii.gz"
    assert expected in study.write().get_validation_error()


def test_unknown_atlas_name_gets_suggestion():
    with pytest.raises(InputError, match="Did you mean 'aal'"):
        load_atlas("aall", GRID, BRAIN)


def test_cube_atlas_is_symmetric():
    atlas = build_cube_atlas(GRID, BRAIN)
    sizes = dict(zip(atlas.names, np.bincount(atlas.regions.ravel())[1:], strict=True))
    assert (
        sizes["L_x-10_y+10_z+10"] == sizes["R_x+10_y+10_z+10"] == BRAIN[15:25, 17:27, 14:24].sum()
    )


def test_nan_is_rejected_only_inside_mask(study):
    maps = add_grey_matter(study)
    save_image("mri/mwp1sub-01.nii", np.where(BRAIN, maps[1], np.nan), AFFINE)
    assert len(check_study().cohort.scans) == 24
    maps[2, 14:16, 17, 14] = np.nan
    save_image("mri/mwp1sub-02.nii", maps[2], AFFINE)
    message = study.get_validation_error()
    assert "(sub-02) has 2 NaN or infinite voxels inside the mask" in message
    assert "sub-01" not in message


def test_all_map_errors_are_reported_together(study):
    maps = add_grey_matter(study)
    save_image("mri/mwp1sub-01.nii", 255 * maps[1], AFFINE)
    save_image("mri/mwp1sub-02.nii", maps[2][1:], AFFINE)
    shutil.copy("mri/mwp1sub-03.nii", "mri/mwp1sub-04.nii")
    study.config["groups"]["texture"] = {"texture": "T1"}
    message = study.write().get_validation_error()
    for expected in [
        "mwp1sub-01.nii is not a tissue map",
        "off the cohort's grid: mri/mwp1sub-02.nii",
        "identical data: sub-03",
        "Group texture: `texture` names 'T1'",
    ]:
        assert expected in message


@pytest.mark.parametrize(
    ("prefix", "expected"), [("smwc1", "smoothed"), ("wp1", "unmodulated"), ("m0wrp1", "head size")]
)
def test_maps_without_native_volumes_add_note(study, prefix, expected):
    add_grey_matter(study)
    assert "According to their filenames" not in format_overview(build_overview(check_study()))
    for path in list(study.directory.glob("mri/*")):
        path.rename(path.with_name(path.name.replace("mwp1", prefix)))
    study.config["vbm"]["maps"]["GM"] = f"mri/{prefix}{{participant_id}}.nii"
    study.write()
    assert expected in format_overview(build_overview(check_study()))


@pytest.mark.parametrize(
    ("smoothed_count", "expected"),
    [(24, "the GM maps are smoothed"), (2, "2 of the 24 GM maps, such as mri/smwp1sub-00.nii,")],
)
def test_smoothed_maps_whose_paths_are_sheet_cells_add_note(study, smoothed_count, expected):
    add_grey_matter(study)
    paths = sorted(Path("mri").glob("mwp1*"))
    paths[:smoothed_count] = [
        path.rename(path.with_name(f"s{path.name}")) for path in paths[:smoothed_count]
    ]
    study.sheet["gm_path"] = paths
    study.config["vbm"]["maps"]["GM"] = "{gm_path}"
    study.write()
    assert expected in format_overview(build_overview(check_study()))


def test_voxel_selection_matches_scipy_on_training_scans():
    splits = make_splits([0] * 12 + [1] * 8)
    values = np.random.default_rng(0).normal(size=(20, 200)).astype(np.float32)
    selection_masks = select_voxels_by_ttest(
        values, splits.subject_indices, splits.labels, splits.training_masks, 7
    )
    for training_mask, selected_voxels in zip(splits.training_masks, selection_masks, strict=True):
        t = ttest_ind(
            *(values[training_mask & (splits.labels == label)] for label in (0, 1))
        ).statistic
        assert set(np.flatnonzero(selected_voxels)) == set(np.argsort(-abs(t))[:7])


def test_truncated_map_fails_quality_control(study):
    maps = add_grey_matter(study)
    save_image("mri/mwp1sub-07.nii", maps[7] * (Z < 12), AFFINE)
    paths = [Path(f"mri/mwp1{subject_id}.nii") for subject_id in study.subject_ids]
    compute_map_quality(
        paths,
        Path("review.npz"),
        [{"id": subject_id, "visit": ""} for subject_id in study.subject_ids],
    )
    assert list(MapQualityMetrics.load(Path("review.npz")).describe_failed_scans({})) == [7]
