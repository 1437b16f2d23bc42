"""Image headers: orientation, spatial units, data offset, MGH and Analyze, on every route."""

import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest

import brains
from brainvote.cli.main import main
from brainvote.features.atlas import load_atlas
from brainvote.imaging.core.header import Orientation
from brainvote.imaging.core.volume import Volume, open_image
from brainvote.utils.errors import InputError
from brainvote.utils.io import get_file_signature
from brainvote.validation.inputs import check_study
from brainvote.validation.overview import build_overview, format_overview
from brainvote.validation.provenance import list_input_files
from studies import AFFINE, SHAPE, require_shared_data

MODELS_DIRECTORY = Path(__file__).parents[1] / "models"
MIRROR = np.diag([-1, 1, 1, 1])
VALUES = np.random.default_rng(0).random(SHAPE, np.float32)
# The function that adds each route's images to a study, and the path pattern of some of them.
ROUTES = {
    "maps": (lambda study: study.add_maps(), "{}.nii.gz"),
    "tbss": (brains.add_diffusion, "dti/{}_RD.nii.gz"),
    "vbm": (brains.add_grey_matter, "mri/mwp1{}.nii"),
}


def remove_orientation(path):
    original = nibabel.load(path, mmap=False)
    image = nibabel.Nifti1Image(original.get_fdata(dtype=np.float32), None)
    image.header.set_zooms(original.header.get_zooms())
    image.to_filename(path)


def flip_qform(path):
    original = nibabel.load(path, mmap=False)
    image = nibabel.Nifti1Image(original.get_fdata(dtype=np.float32), original.affine)
    image.header.set_qform(MIRROR @ original.affine, code="scanner")
    image.to_filename(path)


def list_study_errors():
    with pytest.raises(InputError) as error_info:
        check_study()
    return error_info.value.messages


def run_dry_prediction(directory):
    paths = [directory / "model.npz", directory / "new.tsv", "--out", directory / "out.tsv"]
    main(["predict", *map(str, paths), "-n"])


@pytest.mark.parametrize("route", ROUTES)
def test_each_orientation_fault_gives_one_error_with_its_files(study, route):
    add_images, pattern = ROUTES[route]
    add_images(study)
    paths = [pattern.format(f"sub-0{number}") for number in range(4)]
    for edit_header, path in zip([flip_qform] * 2 + [remove_orientation] * 2, paths, strict=True):
        edit_header(path)
    conflict_error, missing_error = list_study_errors()
    assert f"opposite handedness in {paths[0]}, {paths[1]}, so" in conflict_error
    assert f"mirrored against the others: {paths[2]}, {paths[3]}." in missing_error


@pytest.mark.parametrize("route", ROUTES)
def test_cohort_without_orientation_is_reported_once(study, route):
    ROUTES[route][0](study)
    for path in study.directory.rglob("*.nii*"):
        remove_orientation(path)
    assert format_overview(build_overview(check_study())).count("orientation in its header") == 1


def test_qform_and_sform_of_equal_handedness_may_differ(tmp_path):
    image = nibabel.Nifti1Image(VALUES, AFFINE)
    image.header.set_qform(np.diag([-2, -2, 2, 1]) + 30 * np.eye(4, k=3), code="scanner")
    image.to_filename(tmp_path / "a.nii")
    opened = open_image(tmp_path / "a.nii")
    assert opened.orientation == Orientation.KNOWN
    np.testing.assert_array_equal(opened.grid.affine, AFFINE)


@pytest.mark.parametrize(
    ("edit_header", "expected"),
    [(flip_qform, "handedness in mask.nii.gz"), (remove_orientation, "mask has no orientation")],
)
def test_faulty_mask_header_gives_one_error(study, edit_header, expected):
    study.add_maps()
    edit_header("mask.nii.gz")
    (error,) = list_study_errors()
    assert expected in error


def test_conflicting_atlas_header_adds_note(study):
    brains.add_atlas(study)
    flip_qform("atlas.nii.gz")
    (note,) = load_atlas("atlas.nii.gz", open_image(Path("atlas.nii.gz")).grid, brains.BRAIN).notes
    assert "opposite handedness, and the sform is used" in note


@pytest.mark.parametrize(
    ("model_name", "image_name", "edit_header", "expected"),
    [
        ("adjusted", "maps/new-2.nii.gz", flip_qform, "opposite handedness"),
        ("tbss-registration", "dti/new-2_FA.nii.gz", remove_orientation, "no orientation in 1 of"),
        ("vbm-builtin", "anat/new-1_T1w.nii.gz", flip_qform, "opposite handedness"),
    ],
)
def test_predict_rejects_invalid_orientations(
    tmp_path, capsys, model_name, image_name, edit_header, expected
):
    directory = shutil.copytree(MODELS_DIRECTORY / f"format-1-{model_name}", tmp_path / "model")
    edit_header(directory / image_name)
    with pytest.raises(SystemExit) as exit_info:
        run_dry_prediction(directory)
    message = f"{exit_info.value.code}{capsys.readouterr().err}"
    assert expected in message
    assert image_name in message


@pytest.mark.parametrize(("unit", "mm_per_unit"), [("meter", 1e3), ("micron", 1e-3), ("mm", 1)])
def test_spatial_unit_is_converted_to_mm(tmp_path, unit, mm_per_unit):
    image = nibabel.Nifti1Image(VALUES, np.diag([1 / mm_per_unit] * 3 + [1]) @ brains.AFFINE)
    image.header.set_xyzt_units(unit, "sec")
    image.to_filename(tmp_path / "a.nii")
    np.testing.assert_allclose(open_image(tmp_path / "a.nii").grid.affine, brains.AFFINE, rtol=1e-6)


def test_impossible_spatial_unit_is_rejected(tmp_path):
    image = nibabel.Nifti1Image(VALUES, AFFINE)
    image.header.set_xyzt_units("meter")
    image.to_filename(tmp_path / "a.nii")
    with pytest.raises(InputError, match="in metres, which gives a field of view of 16,000 mm"):
        open_image(tmp_path / "a.nii")


@pytest.mark.parametrize("image_class", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_zero_vox_offset_means_end_of_header(tmp_path, image_class):
    image = image_class(VALUES, AFFINE)
    header_bytes = image.header.binaryblock
    assert image.header["vox_offset"] == 0
    (tmp_path / "a.nii").write_bytes(header_bytes + bytes(4) + VALUES.tobytes(order="F"))
    np.testing.assert_array_equal(Volume.read(tmp_path / "a.nii").values, VALUES[::-1])


@pytest.mark.parametrize("suffix", [".mgz", ".mgh"])
def test_mgh_maps_equal_nifti_maps(study, suffix):
    study.add_maps()
    for subject_id in study.subject_ids:
        image = nibabel.load(f"{subject_id}.nii.gz").as_reoriented([[0, -1], [2, 1], [1, -1]])
        nibabel.MGHImage(image.get_fdata(dtype=np.float32), image.affine).to_filename(
            subject_id + suffix
        )
    study.config["groups"]["MD"]["maps"] = "{participant_id}" + suffix
    group = study.write().read_feature_group("MD")
    np.testing.assert_array_equal(group.values, study.volumes[:, study.mask])
    Path(f"sub-01{suffix}").write_bytes(Path(f"sub-01{suffix}").read_bytes()[:60])
    assert f"sub-01{suffix} cannot be read as an image" in study.get_validation_error()


def test_mgh_without_ras_flag_has_no_orientation(tmp_path):
    content = bytearray(nibabel.MGHImage(VALUES, AFFINE).to_bytes())
    content[28:30] = bytes(2)
    (tmp_path / "a.mgh").write_bytes(content)
    assert open_image(tmp_path / "a.mgh").orientation == Orientation.MISSING


def test_analyze_mat_file_is_tracked(study):
    brains.add_diffusion(study).config["tbss"] = {"maps": {"FA": "{participant_id}.img"}}
    del study.config["groups"]["RD"]
    for subject_id in study.subject_ids:
        values = nibabel.load(f"dti/{subject_id}_FA.nii.gz").get_fdata()
        nibabel.Spm2AnalyzeImage(values, brains.AFFINE).to_filename(f"{subject_id}.img")
    study.write()
    before, signature = check_study(), get_file_signature("sub-03.img")
    assert Path("sub-03.mat") in list_input_files(before)

    nibabel.Spm2AnalyzeImage(values, MIRROR @ brains.AFFINE).to_filename("mirrored.img")
    Path("mirrored.mat").replace("sub-03.mat")
    digests = check_study().tbss.digests
    assert [scan.id for scan in digests if digests[scan] != before.tbss.digests[scan]] == ["sub-03"]
    assert get_file_signature("sub-03.img") != signature

    Path("sub-03.mat").write_text("1 0 0 0\n0 1 0 0\n0 0 1 0\n0 0 0 1\n")
    assert "export it and sub-03.hdr and sub-03.mat again" in study.get_validation_error()
    Path("sub-03.mat").unlink()
    assert "mirrored against the others: sub-03.img" in study.get_validation_error()


@pytest.mark.parametrize("name", ["dti-native", "dwi-raw", "gm-maps", "oasis-t1", "t1-wholehead"])
def test_real_scans_have_an_orientation(name):
    paths = require_shared_data(name).glob("*.nii.gz")
    assert {open_image(path).orientation for path in paths} == {Orientation.KNOWN}
