"""Tests of TBSS input validation, derived measures and tensor fitting."""

import shutil

import numpy as np
import pytest
from dipy.core.gradients import gradient_table
from dipy.reconst.dti import axial_diffusivity, fractional_anisotropy, radial_diffusivity
from dipy.sims.voxel import single_tensor

from brains import AFFINE, BRAIN, X, Y, Z, add_diffusion, make_fa_map
from brainvote.imaging.tbss.diffusion import derive_measure, read_gradients, read_measure
from brainvote.imaging.tbss.tensors import estimate_brain_mask, fit_eigenvalues
from brainvote.pipeline.imaging_plan import TbssPlan
from brainvote.utils.errors import InputError
from brainvote.validation.inputs import check_study
from studies import save_image


@pytest.fixture
def dti_study(study):
    return add_diffusion(study)


def test_input_check_reports_all_errors_together(dti_study):
    (dti_study.directory / "dti/sub-01_RD.nii.gz").unlink()
    save_image("dti/sub-02_FA.nii.gz", 1000 * make_fa_map(), AFFINE)
    save_image("dti/sub-03_RD.nii.gz", 0.8 * BRAIN, AFFINE)
    save_image("dti/sub-04_RD.nii.gz", np.ones((5, 5, 5)), AFFINE)
    save_image("dti/sub-05_RD.nii.gz", np.where(make_fa_map() > 0.5, np.nan, 1e-3), AFFINE)
    shutil.copy("dti/sub-06_FA.nii.gz", "dti/sub-07_FA.nii.gz")
    dti_study.config["groups"]["MD"] = {"tbss": "MD"}
    dti_study.config["tbss"]["skeleton"] = "missing.nii.gz"
    message = dti_study.write().get_validation_error()
    for expected in [
        "sub-01 has no dti/sub-01_RD.nii.gz",
        "dti/sub-02_FA.nii.gz is not FA",
        "The units of RD are inconsistent",
        "unlike sub-03 (dti/sub-03_RD.nii.gz, 0.8)",
        "dti/sub-04_RD.nii.gz does not match the grid of dti/sub-04_FA.nii.gz",
        "Scan sub-05: dti/sub-05_RD.nii.gz has",
        "different subjects have identical data: sub-06",
        "Group MD: `tbss` names 'MD'",
        "`tbss.skeleton`: missing.nii.gz does not exist",
    ]:
        assert expected in message


def test_scan_with_missing_map_is_dropped_and_unused_map_is_not_required(dti_study):
    (dti_study.directory / "dti/sub-01_RD.nii.gz").unlink()
    dti_study.config["missing"] = "drop"
    dti_study.config["tbss"]["maps"]["MO"] = "missing/{participant_id}.nii"
    dti_study.write()
    assert check_study().cohort.exclusions == {"dropped: no data in tbss.maps": ["sub-01"]}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"maps": None}, "`tbss: FA` needs images"),
        ({"maps": {"RD": "dti/{participant_id}_RD.nii.gz"}}, "`tbss.maps` has no FA"),
        ({"maps": {"FA": "dti/{subject}.nii", "RD": "x"}}, "subject"),
        ({"maps": {"FA": "dti/sub-00_FA.nii.gz", "RD": "dti/sub-00_RD.nii.gz"}}, "is the image of"),
        ({"maps": dict.fromkeys(("FA", "RD"), "{participant_id}.nii")}, "one path for FA and RD"),
        ({"accept": ["sub-99"]}, "`tbss.accept` names 'sub-99'"),
        ({"tube_mask": "dti/sub-00_FA.nii.gz"}, "has non-integer values"),
        ({"skeleton": "dti/sub-00_FA.nii.gz", "threshold": 0.9}, "no voxel exceeds"),
        ({"aligned": "perhaps"}, "Give true or false"),
        (
            {"aligned": False, "skeleton": "dti/sub-00_FA.nii.gz"},
            "requires the matching `template`",
        ),
        ({"aligned": False, "template": "dti/sub-00_FA.nii.gz"}, "a partial brain"),
        ({"dwi": {"image": "a.nii"}}, "`tbss.dwi.bval` is missing"),
        (
            {"engine": "FSL"},
            "FSLDIR is not set. Set it to FSL's installation directory, "
            "or set `tbss: {engine: builtin}`",
        ),
    ],
)
def test_invalid_settings_are_rejected(dti_study, monkeypatch, settings, expected):
    monkeypatch.delenv("FSLDIR", raising=False)
    dti_study.config["tbss"] |= settings
    assert expected in dti_study.write().get_validation_error()


def test_aligned_maps_on_different_grids_are_rejected(dti_study):
    shifted = AFFINE + np.eye(4, k=3) * 4
    save_image("dti/sub-08_FA.nii.gz", make_fa_map(), shifted)
    save_image("dti/sub-08_RD.nii.gz", 1e-3 * BRAIN, shifted)
    expected = "do not match the cohort's grid: dti/sub-08_FA.nii.gz (offset by up to 4 mm)"
    assert expected in dti_study.get_validation_error()


def test_reference_image_inside_results_directory_is_rejected(dti_study):
    (dti_study.directory / "results/tbss").mkdir(parents=True)
    save_image("results/tbss/tube_mask.nii.gz", BRAIN, AFFINE)
    dti_study.config["tbss"]["tube_mask"] = "results/tbss/tube_mask.nii.gz"
    assert "a run overwrites" in dti_study.write().get_validation_error()


def test_template_scan_selection_ignores_labels_and_unselected_subjects(dti_study):
    selected = TbssPlan(check_study()).select_template_scans()
    dti_study.sheet["diagnosis"] = dti_study.sheet["diagnosis"].to_numpy()[::-1]
    dti_study.config["exclude"] = [
        subject_id for subject_id in dti_study.subject_ids if subject_id not in selected
    ][:3]
    dti_study.write()
    assert len(selected) == 8
    assert TbssPlan(check_study()).select_template_scans() == selected


def test_read_measure_replaces_nan_and_clips_fa_at_one(tmp_path):
    save_image(tmp_path / "fa.nii", np.where(BRAIN, 2 * make_fa_map(), np.nan), AFFINE)
    fa = read_measure("FA", {"FA": str(tmp_path / "fa.nii")}).values
    np.testing.assert_allclose(fa[::-1], np.minimum(2 * make_fa_map(), 1), rtol=1e-6)


def test_derived_measures_match_dipy_for_any_eigenvalue_order():
    shuffled = np.random.default_rng(0).uniform(1e-4, 2e-3, (50, 3))
    ordered = np.sort(shuffled)[:, ::-1]
    for name, expected in {
        "FA": fractional_anisotropy(ordered),
        "MD": ordered.mean(axis=1),
        "RD": radial_diffusivity(ordered),
        "LD": axial_diffusivity(ordered),
    }.items():
        np.testing.assert_allclose(derive_measure(name, list(shuffled.T)), expected)


@pytest.fixture
def gradients(tmp_path):
    directions = np.random.default_rng(0).normal(size=(13, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    b_values = np.array([0] + [1000] * 12)
    np.savetxt(tmp_path / "a.bval", b_values[None])
    np.savetxt(tmp_path / "a.bvec", directions.T)
    return b_values, directions


def test_tensor_fit_recovers_simulated_eigenvalues(tmp_path, gradients):
    expected = np.array([1.6e-3, 0.5e-3, 0.3e-3])
    signal = single_tensor(gradient_table(gradients[0], bvecs=gradients[1]), S0=900, evals=expected)
    save_image(tmp_path / "a.nii", BRAIN[..., None] * signal, AFFINE)
    files = {"image": "a.nii", "bval": "a.bval", "bvec": "a.bvec"}
    fitted = fit_eigenvalues({name: str(tmp_path / path) for name, path in files.items()})
    np.testing.assert_allclose(
        [volume.values[15, 17, 14] for volume in fitted], expected, rtol=1e-4
    )
    assert fitted[0].values[0, 0, 0] == 0


def test_read_gradients_accepts_columns_and_rejects_wrong_volume_count(tmp_path, gradients):
    paths = tmp_path / "a.bval", tmp_path / "a.bvec"
    np.savetxt(paths[0], gradients[0])
    np.savetxt(paths[1], gradients[1])
    np.testing.assert_allclose(read_gradients(*paths, 13)[1][1:], gradients[1][1:])
    with pytest.raises(InputError, match="for 14 volumes"):
        read_gradients(*paths, 14)


def test_b_values_in_si_units_are_rejected(tmp_path, gradients):
    np.savetxt(tmp_path / "a.bval", 1e6 * gradients[0])
    with pytest.raises(InputError, match="Give b in s/mm²"):
        read_gradients(tmp_path / "a.bval", tmp_path / "a.bvec", 13)


def test_estimated_mask_includes_low_signal_brainstem():
    brainstem = BRAIN & (abs(X - 14.5) < 5) & (abs(Y - 16.5) < 5) & (Z < 16)
    signal = 1000 * BRAIN * (1 - 0.7 * brainstem) + np.random.default_rng(0).uniform(
        0, 40, BRAIN.shape
    )
    mask = estimate_brain_mask(signal, signal / 3, np.full(3, 5))
    assert mask[brainstem & (Z >= 9)].all()
    assert mask[~BRAIN].mean() < 0.01
