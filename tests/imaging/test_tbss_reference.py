"""Tests of the built-in engine against the outputs of FSL 6.0.0 and of ENIGMA's protocol."""

import nibabel
import numpy as np
import pandas as pd
import pytest

from brainvote.features.atlas import compute_region_means, load_atlas
from brainvote.imaging.core.volume import Volume
from brainvote.imaging.tbss import builtin
from brainvote.imaging.tbss.builtin import project_fa, project_measure
from brainvote.imaging.tbss.diffusion import erode_fa, read_measure
from brainvote.imaging.tbss.quality_control import FaAccumulator
from brainvote.imaging.tbss.skeleton import Skeleton, find_skeleton_voxels, read_custom_skeleton
from studies import require_shared_data


def load_reference(name):
    """Load FSL's image `name` as a volume, or as a list of volumes if it is 4D."""
    image = nibabel.load(require_shared_data("../reference/tbss") / f"{name}.nii.gz")
    values = image.get_fdata(dtype=np.float32)
    if values.ndim == 3:
        return Volume(values, image.affine)
    return [Volume(volume, image.affine) for volume in np.moveaxis(values, 3, 0)]


def assert_matches_reference(actual, name):
    np.testing.assert_array_equal(actual.values, load_reference(name).values)


def test_erosion_matches_fsl():
    fa = load_reference("in_native_FA")
    assert_matches_reference(fa.with_values(erode_fa(fa.values)), "preproc_FA")


def test_mean_and_common_mask_match_fsl():
    accumulator = FaAccumulator(load_reference("in_cohort_FA"))
    assert_matches_reference(accumulator.compute_common_mask(), "cohort_mask")
    assert_matches_reference(accumulator.compute_mean(), "cohort_mean_FA")


def test_skeleton_and_distance_map_match_fsl():
    skeleton = builtin.compute_skeleton(load_reference("in_mean_FA"))
    mask, distances = builtin.compute_distance_map(skeleton, load_reference("in_mean_FA_mask"), 0.2)
    assert_matches_reference(skeleton, "skeleton")
    assert_matches_reference(mask, "skeleton_mask")
    assert_matches_reference(distances, "skeleton_mask_dst")


@pytest.mark.parametrize(
    ("skeleton_name", "tube_name", "fa_name", "l1_name"),
    [
        ("skeleton", "in_tube_empty", "proj_FA", "proj_L1"),
        ("skeleton", "in_tube", "proj_FA_tube", "proj_L1_tube"),
        ("in_alt_skeleton", "in_tube_empty", "proj_FA_alt_skeleton", None),
    ],
)
def test_projection_matches_fsl(skeleton_name, tube_name, fa_name, l1_name):
    names = (
        "in_mean_FA",
        "in_mean_FA_mask",
        skeleton_name,
        "skeleton_mask",
        "skeleton_mask_dst",
        tube_name,
    )
    skeleton = Skeleton(*map(load_reference, names))
    voxels = tuple(find_skeleton_voxels(skeleton.mean_FA_skeleton, 0.2).T)
    for scan_index, (fa, source_indices) in enumerate(
        project_fa(skeleton, 0.2, load_reference("in_all_FA"))
    ):
        l1 = project_measure(
            load_reference("in_all_L1")[scan_index], None, skeleton.mean_FA_mask, source_indices
        )
        for values, name in [(fa, fa_name), (l1, l1_name)][: 1 + bool(l1_name)]:
            image = np.zeros(skeleton.mean_FA.values.shape, np.float32)
            image[voxels] = values
            np.testing.assert_array_equal(image, load_reference(name)[scan_index].values)


def test_fa_from_eigenvalues_matches_dtifit():
    files = {
        name: str(require_shared_data("dti-native") / f"000025_{name}.nii.gz")
        for name in ("FA", "L1", "L2", "L3")
    }
    expected = read_measure("FA", {"FA": files.pop("FA")})
    np.testing.assert_allclose(read_measure("FA", files).values, expected.values, atol=1e-4)


def test_tract_means_match_enigma():
    directory = require_shared_data("enigma-dti")
    skeleton = read_custom_skeleton(directory / "template/ENIGMA_DTI_FA_skeleton.nii.gz")
    assert 0.8 < skeleton.values.max() < 1
    atlas = load_atlas(
        str(directory / "template/JHU-WhiteMatter-labels-1mm.nii.gz"),
        skeleton.grid,
        skeleton.values > 0,
        directory / "template/ENIGMA_look_up_table.txt",
    ).atlas
    fa = Volume.read(directory / "example/Subject1_FA.nii.gz").values
    actual = pd.Series(compute_region_means(fa, atlas.regions, len(atlas.names)), atlas.names)
    expected = pd.read_csv(directory / "example/Subject1_ROIout.csv", index_col=0)["Average"].iloc[
        1:
    ]
    assert len(expected) == 46
    np.testing.assert_allclose(actual[expected.index], expected, atol=1e-5)
