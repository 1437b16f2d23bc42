"""Tests of the built-in VBM engine on phantoms and, if available, on real scans."""

import numpy as np
import pandas as pd
import pytest
from nibabel import affines
from scipy.ndimage import gaussian_filter

from brainvote.cli.simulation import HIPPOCAMPUS_CENTERS_MM, HIPPOCAMPUS_RADIUS_MM, write_t1_cohort
from brainvote.imaging.core import mni
from brainvote.imaging.core.resampling import Warp
from brainvote.imaging.core.volume import Volume, VoxelGrid
from brainvote.imaging.vbm.normalization import modulate_tissue_maps, normalize_t1
from brainvote.imaging.vbm.preprocessing import rescale_intensities
from brainvote.imaging.vbm.segmentation import TissueTemplate, segment_tissues
from brainvote.imaging.vbm.validation import list_t1_errors
from studies import require_shared_data

PHANTOM_VOXEL_SIZE_MM = 4
MIN_TEMPLATE_CORRELATION = 0.7


def compute_volume_ml(volume):
    return volume.values.sum(dtype=np.float64) * abs(np.linalg.det(volume.affine)) / 1000


def compute_dice(first_mask, second_mask):
    return 2 * (first_mask & second_mask).sum() / (first_mask.sum() + second_mask.sum())


def compute_voxel_coordinates(grid):
    return affines.apply_affine(grid.affine, np.moveaxis(np.indices(grid.shape), 0, -1))


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "template.npz"
    TissueTemplate.from_icbm152().save(path)
    return TissueTemplate.load(path)


@pytest.fixture(scope="module")
def cohort_directories(tmp_path_factory):
    """Directories of the same three simulated subjects, without and with atrophy."""
    directories = [tmp_path_factory.mktemp("cohort") for _ in range(2)]
    for effect, directory in enumerate(directories):
        write_t1_cohort(directory, 1, effect, 0, PHANTOM_VOXEL_SIZE_MM)
    return directories


@pytest.fixture(scope="module")
def head_scan(cohort_directories):
    return Volume.read(cohort_directories[0] / "anat/sub-003_T1w.nii.gz")


@pytest.fixture(scope="module")
def normalized_scan(head_scan, template):
    return normalize_t1(head_scan, template, 3)


def test_normalize_t1_segments_and_normalizes_whole_head(head_scan, normalized_scan):
    assert normalized_scan.template_correlation > MIN_TEMPLATE_CORRELATION
    assert normalized_scan.min_jacobian > 0
    assert not normalized_scan.is_skull_stripped and not normalized_scan.is_misoriented
    assert normalized_scan.corrected_t1.grid.describe_mismatch(head_scan.grid) is None
    assert list(normalized_scan.normalized_maps) == ["GM", "WM", "CSF", "T1"]
    assert all(
        volume.grid.describe_mismatch(mni.make_mni_grid(3)) is None
        for volume in normalized_scan.normalized_maps.values()
    )
    assert sum(volume.values for volume in normalized_scan.native_maps.values()).max() < 1.001
    for tissue in ("GM", "WM"):
        native_ml = compute_volume_ml(normalized_scan.native_maps[tissue])
        assert compute_volume_ml(normalized_scan.normalized_maps[tissue]) == pytest.approx(
            native_ml, rel=0.01
        )
    wm_mask = normalized_scan.normalized_maps["WM"].values > 0.7
    assert np.median(normalized_scan.normalized_maps["T1"].values[wm_mask]) == pytest.approx(
        1, abs=0.05
    )


def test_normalize_t1_is_invariant_to_origin_and_intensity_scale(
    head_scan, template, normalized_scan
):
    translated_affine = affines.from_matvec(np.eye(3), [90, -120, 0]) @ head_scan.affine
    result = normalize_t1(Volume(head_scan.values * 100, translated_affine), template, 3)
    expected_ml = compute_volume_ml(normalized_scan.native_maps["GM"])
    assert compute_volume_ml(result.native_maps["GM"]) == pytest.approx(expected_ml, rel=0.002)


def test_normalize_t1_localizes_simulated_hippocampal_atrophy(
    cohort_directories, template, normalized_scan
):
    patient = normalize_t1(
        Volume.read(cohort_directories[1] / "anat/sub-003_T1w.nii.gz"), template, 3
    )
    control_gm, patient_gm = normalized_scan.normalized_maps["GM"], patient.normalized_maps["GM"]
    distances = np.min(
        [
            np.linalg.norm(compute_voxel_coordinates(control_gm.grid) - center, axis=-1)
            for center in HIPPOCAMPUS_CENTERS_MM
        ],
        0,
    )
    hippocampus_mask, distant_mask = (
        distances < HIPPOCAMPUS_RADIUS_MM,
        distances > 3 * HIPPOCAMPUS_RADIUS_MM,
    )
    assert (
        patient_gm.values[hippocampus_mask].sum() < 0.9 * control_gm.values[hippocampus_mask].sum()
    )
    assert patient_gm.values[distant_mask].sum() == pytest.approx(
        control_gm.values[distant_mask].sum(), rel=0.01
    )


def test_simulated_atrophy_increases_with_severity(cohort_directories):
    sheet = pd.read_csv(cohort_directories[0] / "participants.tsv", sep="\t")
    intensity_loss = {}
    for subject_id, label in sheet.to_numpy():
        baseline, atrophied = (
            Volume.read(directory / f"anat/{subject_id}_T1w.nii.gz")
            for directory in cohort_directories
        )
        intensity_loss[label] = 1 - compute_volume_ml(atrophied) / compute_volume_ml(baseline)
    assert 0 == intensity_loss["NC"] < intensity_loss["MCI"] < intensity_loss["AD"]


def test_normalize_t1_detects_wrong_header_orientation(head_scan, template):
    rotated = Volume(head_scan.values, np.diag([-1, -1, 1, 1]) @ head_scan.affine)
    assert normalize_t1(rotated, template, 3).is_misoriented


def test_normalize_t1_yields_low_correlation_for_noise(head_scan, template):
    result = normalize_t1(
        head_scan.with_values(np.random.default_rng(0).random(head_scan.grid.shape)), template, 3
    )
    assert result.template_correlation < MIN_TEMPLATE_CORRELATION
    assert all(np.isfinite(volume.values).all() for volume in result.normalized_maps.values())


def test_segment_tissues_removes_bias_field(template):
    grid = mni.make_mni_grid(3)
    to_template = Warp.from_grids(grid, template.grid)
    true_labels = np.argmax(
        [to_template.resample(prior, grid).values for prior in template.priors], axis=0
    )
    brain_mask = to_template.resample(template.make_volume(template.depth), grid).values > 0
    gain = np.exp(compute_voxel_coordinates(grid) @ [0.002, -0.002, 0.003])
    noise = np.random.default_rng(0).normal(0, 0.03, grid.shape)
    scan = Volume((np.array([0.6, 1, 0.2])[true_labels] + noise) * gain * brain_mask, grid.affine)
    segmentation = segment_tissues(scan, template, to_template, is_skull_stripped=True)
    wm_mask = brain_mask & (true_labels == 1)
    assert scan.values[wm_mask].std() > 0.1
    assert segmentation.corrected_t1.values[wm_mask].std() < 0.04
    assert (
        compute_dice(segmentation.tissue_maps[0].values > 0.5, brain_mask & (true_labels == 0))
        > 0.98
    )


@pytest.fixture
def warp():
    """A random warp from a 2 mm template to a 1 mm scan whose anatomy is 10% smaller."""
    noise = np.random.default_rng(0).normal(size=(30, 30, 30, 3))
    field = gaussian_filter(noise, (4, 4, 4, 0), mode="wrap")
    field = (0.6 * field / field.std()).astype(np.float32)
    return Warp(np.diag([2.0, 2, 2, 1]), field, np.diag([1.8, 1.8, 1.8, 1]), np.array(np.nan))


def test_warp_inverse_restores_input(warp):
    scan_grid, target_grid = (
        VoxelGrid((54, 54, 54), np.eye(4)),
        VoxelGrid((30, 30, 30), warp.affine),
    )
    for ramp in np.indices(scan_grid.shape):
        warped = warp.resample(Volume(ramp, scan_grid.affine), target_grid)
        restored = warp.invert(scan_grid, target_grid).resample(warped, scan_grid)
        assert np.abs(restored.values - ramp)[10:-10, 10:-10, 10:-10].max() < 0.1


@pytest.mark.parametrize("voxel_size", [1, 1.5, 4])
def test_modulation_preserves_volume_of_thin_shell(warp, voxel_size):
    scan_grid = VoxelGrid((54, 54, 54), np.eye(4))
    shell = Volume(
        np.abs(np.linalg.norm(compute_voxel_coordinates(scan_grid) - 27, axis=-1) - 14) < 1,
        scan_grid.affine,
    )
    target_grid = VoxelGrid((int(60 / voxel_size),) * 3, np.diag([voxel_size] * 3 + [1]))
    modulated = modulate_tissue_maps({"GM": shell}, warp, target_grid)["GM"]
    assert compute_volume_ml(modulated) == pytest.approx(compute_volume_ml(shell), rel=0.01)


def test_ringing_below_mask_fill_value_is_treated_as_background(head_scan):
    masked = np.where(head_scan.values > 300, head_scan.values, 0)
    masked[:3] = -5
    assert list_t1_errors(head_scan.with_values(masked)) == []
    assert np.array_equal(rescale_intensities(head_scan.with_values(masked)).values > 0, masked > 0)


@pytest.mark.parametrize(
    ("corrupt_scan", "expected_message"),
    [
        (lambda head_scan: head_scan.with_values(head_scan.values * 0), "is empty"),
        (lambda head_scan: head_scan.with_values(head_scan.values * np.nan), "is empty"),
        (lambda head_scan: head_scan.with_values(head_scan.values > 300), "mask or a label"),
        (
            lambda head_scan: head_scan.with_values(
                np.indices(head_scan.grid.shape).sum(axis=0) // 5
            ),
            "label",
        ),
        (
            lambda head_scan: head_scan.with_values(head_scan.values[:, :, 20:30]),
            "too small for a brain",
        ),
        (
            lambda head_scan: head_scan.with_values(
                np.pad(head_scan.values[20:30, 20:30, 20:30], 20)
            ),
            "is blank",
        ),
        (lambda head_scan: Volume(head_scan.values, np.diag([0.001] * 3 + [1])), "voxel size"),
        (lambda head_scan: Volume(head_scan.values, np.diag([40] * 3 + [1])), "voxel size"),
    ],
)
def test_list_t1_errors_rejects_invalid_image(head_scan, corrupt_scan, expected_message):
    assert list_t1_errors(head_scan) == []
    (error,) = list_t1_errors(corrupt_scan(head_scan))
    assert expected_message in error


def test_segmentation_of_atrophied_brain_matches_manual_labels(template):
    directory = require_shared_data("oasis-t1")
    result = normalize_t1(Volume.read(directory / "1119_SS.nii.gz"), template, 2)
    manual_labels = Volume.read(directory / "1119_classified.nii.gz").values
    assert (
        result.is_skull_stripped
        and not result.is_misoriented
        and result.template_correlation > MIN_TEMPLATE_CORRELATION
    )
    assert compute_dice(result.native_maps["GM"].values > 0.5, manual_labels == 2) > 0.86
    assert compute_dice(result.native_maps["WM"].values > 0.5, manual_labels == 3) > 0.90


def test_segmentation_of_low_contrast_head_with_neck_matches_spm(template):
    directory, scan_name = require_shared_data("t1-wholehead"), "mrtrix_sub-01_T1w"
    spm_gm = Volume.read(require_shared_data("../reference/spm") / scan_name / "c1.nii.gz")
    result = normalize_t1(Volume.read(directory / f"{scan_name}.nii.gz"), template, 2)
    assert not result.is_skull_stripped
    assert compute_dice(result.native_maps["GM"].values > 0.5, spm_gm.values > 0.5) > 0.88
