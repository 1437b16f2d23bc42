"""The `maps` source."""

import os
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
from nibabel.processing import resample_from_to

from brainvote.imaging.core.volume import open_image, read_mask
from brainvote.validation.inputs import check_study
from studies import AFFINE, SHAPE, require_shared_data, save_image


def translate_affine(offset_mm):
    return AFFINE + np.pad([[offset_mm]], ((0, 3), (3, 0)))


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".hdr", ".img"])
def test_image_formats_yield_masked_values(study, suffix):
    group = study.add_maps(suffix).read_feature_group("MD")
    np.testing.assert_array_equal(group.values, study.volumes[:, study.mask])
    np.testing.assert_array_equal(group.voxels, np.argwhere(study.mask))
    np.testing.assert_array_equal(group.affine, AFFINE)


@pytest.mark.parametrize(
    "image_class", [nibabel.Nifti1Image, nibabel.Nifti2Image, nibabel.Spm2AnalyzeImage]
)
def test_scaled_big_endian_integers_match_nibabel(tmp_path, image_class):
    header = image_class.header_class(endianness=">")
    header.set_data_dtype(np.int16)
    image_class(np.random.default_rng(0).random(SHAPE), AFFINE, header).to_filename(
        tmp_path / "a.img" if image_class is nibabel.Spm2AnalyzeImage else tmp_path / "a.nii"
    )
    path = next(path for path in tmp_path.iterdir() if path.suffix in (".img", ".nii"))
    expected = nibabel.load(path).get_fdata().ravel(order="F")
    np.testing.assert_allclose(open_image(path).read_voxels(slice(None))[0], expected, rtol=1e-6)


def test_enigma_skeleton_mask_matches_nibabel():
    path = require_shared_data("enigma-dti/template/ENIGMA_DTI_FA_skeleton_mask.nii.gz")
    np.testing.assert_array_equal(read_mask(open_image(path)), nibabel.load(path).get_fdata() > 0)


@pytest.mark.parametrize("id_format", ["lines", "header", "table", "inline"])
def test_4d_volumes_are_matched_by_ids(study, id_format):
    study.add_maps()
    order = np.random.default_rng(0).permutation(24)
    stack = np.concatenate([np.full((1, *SHAPE), np.nan), study.volumes[order]])
    save_image("all.nii.gz", np.moveaxis(stack, 0, -1))
    ids = ["other-subject", *(study.subject_ids[index] for index in order)]
    lines = {
        "header": ["participant_id", *ids],
        "table": [f"x,{i}" for i in ["participant_id", *ids]],
    }
    Path("order.txt").write_text("\n".join(lines.get(id_format, ids)))
    study.config["groups"]["MD"] |= {
        "maps": "all.nii.gz",
        "ids": ids if id_format == "inline" else "order.txt",
    }
    np.testing.assert_array_equal(
        study.write().read_feature_group("MD").values, study.volumes[:, study.mask]
    )


def test_4d_image_requires_one_id_per_volume(study):
    study.add_maps()
    save_image("all.nii", np.moveaxis(study.volumes, 0, -1))
    study.config["groups"]["MD"]["maps"] = "all.nii"
    assert (
        "all.nii has 24 volumes. Give one image for each scan"
        in study.write().get_validation_error()
    )
    study.config["groups"]["MD"]["ids"] = [*study.subject_ids[:22], "sub-00"]
    message = study.write().get_validation_error()
    assert "has 24 volumes, but `ids` lists 23 scans" in message
    assert "`ids` repeats sub-00" in message
    assert "sub-22 is not in `ids`" in message


def test_values_are_invariant_to_axis_order(study):
    study.add_maps()
    nibabel.load("sub-03.nii.gz").as_reoriented([[2, -1], [0, 1], [1, -1]]).to_filename("t.nii.gz")
    Path("t.nii.gz").replace("sub-03.nii.gz")
    np.testing.assert_array_equal(
        study.read_feature_group("MD").values, study.volumes[:, study.mask]
    )


def test_nan_is_rejected_only_inside_mask(study):
    study.add_maps()
    save_image("sub-03.nii.gz", np.where(study.mask, study.volumes[3], np.nan))
    assert np.isfinite(study.read_feature_group("MD").values).all()
    study.volumes[4, 2, 3, 1:4] = np.nan
    save_image("sub-04.nii.gz", study.volumes[4])
    assert (
        "sub-04.nii.gz (sub-04) has 3 NaN or infinite voxels inside the mask"
        in study.get_validation_error()
    )


def test_affine_tolerates_rounding_but_not_translation(study):
    study.add_maps()
    save_image("sub-03.nii.gz", study.volumes[3], translate_affine(1e-5))
    np.testing.assert_array_equal(
        study.read_feature_group("MD").values, study.volumes[:, study.mask]
    )
    save_image("sub-03.nii.gz", study.volumes[3], translate_affine(2.0))
    expected = (
        "sub-03.nii.gz (sub-03) is off the grid of the mask mask.nii.gz: offset by up to 2 mm"
    )
    assert expected in study.get_validation_error()


def test_map_with_different_shape_is_rejected(study):
    study.add_maps()
    save_image("sub-00.nii.gz", np.ones((12, 14, 16)), np.eye(4))
    message = study.get_validation_error()
    assert "1 error" in message
    assert "12×14×16 voxels of 1×1×1 mm against 6×7×8 voxels of 2×2×2 mm" in message


def test_mask_with_different_voxel_size_is_resampled_by_nearest_neighbour(study):
    study.add_maps()
    fine_affine = np.diag([1.5, 1.5, 1.5, 1])
    for name, volume in zip(study.subject_ids, study.volumes, strict=True):
        save_image(f"{name}.nii.gz", volume, fine_affine)
    expected = resample_from_to(
        nibabel.load("mask.nii.gz"), (SHAPE, fine_affine), order=0
    ).get_fdata()
    np.testing.assert_array_equal(study.read_feature_group("MD").voxels, np.argwhere(expected))
    assert "was resampled" in check_study().groups["MD"].notes[0]
    save_image("mask.nii.gz", study.mask, translate_affine(500.0))
    assert "covers no voxel" in study.get_validation_error()


def test_mask_tolerates_rounding_but_not_fractions(study):
    study.add_maps()
    save_image("mask.nii.gz", study.mask + 1e-6)
    assert study.read_feature_group("MD").values.shape == (24, study.mask.sum())
    save_image("mask.nii.gz", study.mask * 0.4)
    assert "non-integer values" in study.get_validation_error()


def test_duplicate_image_across_subjects_is_rejected(study):
    study.add_maps()
    save_image("sub-20.nii.gz", study.volumes[3] * study.mask)
    assert "sub-03 (sub-03.nii.gz), sub-20 (sub-20.nii.gz)" in study.get_validation_error()
    study.config["groups"]["MD"]["maps"] = "sub-01.nii.gz"
    assert "sub-01.nii.gz is the image of sub-00, sub-01" in study.write().get_validation_error()


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".img"])
def test_corrupt_and_empty_images_are_reported(study, suffix):
    study.add_maps(suffix)
    Path(f"sub-01{suffix}").write_bytes(Path(f"sub-01{suffix}").read_bytes()[:-200])
    Path(f"sub-02{suffix}").write_text("not an image")
    save_image(f"sub-03{suffix}", np.zeros(SHAPE))
    message = study.get_validation_error()
    assert f"sub-01{suffix} cannot be read as an image" in message
    assert f"sub-02{suffix} cannot be read as an image" in message
    assert "(sub-03) is all zeros" in message


def test_flipped_bit_in_compressed_image_is_detected(study):
    study.add_maps()
    data = bytearray(Path("sub-01.nii.gz").read_bytes())
    data[-100] ^= 1
    Path("sub-01.nii.gz").write_bytes(data)
    assert "sub-01.nii.gz cannot be read as an image" in study.get_validation_error()


def test_replaced_image_with_unchanged_mtime_invalidates_cache(study):
    study.add_maps(".nii").read_feature_group("MD")
    save_image("new.nii", study.volumes[0] + 1)
    file_status = Path("sub-00.nii").stat()
    shutil.copyfile("new.nii", "sub-00.nii")
    os.utime("sub-00.nii", ns=(file_status.st_atime_ns, file_status.st_mtime_ns))
    np.testing.assert_array_equal(
        study.read_feature_group("MD").values[0], study.volumes[0][study.mask] + 1
    )


def test_unknown_pattern_column_gets_suggestion(study):
    study.add_maps().config["groups"]["MD"]["maps"] = "{participant}.nii.gz"
    assert (
        "which `maps` names. Did you mean 'participant_id'?" in study.write().get_validation_error()
    )
