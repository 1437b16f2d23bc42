"""End-to-end tests from T1 scans to a report, on the cohort of `brainvote simulate t1`."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
import yaml
from nibabel import affines

import spm_standin
from brainvote.cli.main import main
from brainvote.cli.simulation import HIPPOCAMPUS_CENTERS_MM
from brainvote.features.atlas import RegionSelectionMap
from brainvote.imaging.core import mni
from brainvote.imaging.core.resampling import resample_volume
from brainvote.imaging.core.volume import Volume, VoxelGrid
from brainvote.imaging.vbm.normalization import align_grid_to_mni152
from brainvote.imaging.vbm.quality_control import T1QualityMetrics
from brainvote.utils.errors import InputError
from brainvote.validation.inputs import check_study
from studies import SMALL_GRIDS, read_result_table, run_snakemake, save_image

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("simulated t1")]


def edit_config(study_directory, **sections):
    config = yaml.safe_load((study_directory / "config.yaml").read_text())
    (study_directory / "config.yaml").write_text(yaml.safe_dump(config | sections))


@pytest.fixture(scope="module")
def simulated_study(tmp_path_factory):
    """The directory of a study with three controls and three patients."""
    study_directory = tmp_path_factory.mktemp("t1") / "Anna's scans"
    with pytest.raises(SystemExit, match="0"):
        main(
            ["simulate", "t1", str(study_directory), "--people=3", "--voxel-size=4", "--effect=1.4"]
        )
    edit_config(
        study_directory,
        contrasts=[["NC", "AD"]],
        vbm={"t1": "anat/{participant_id}_T1w.nii.gz", "voxel_size": 4},
        groups={"volumes": {"regions": "GM"}},
        selection={"methods": ["svm"], "balancing": ["none"], "t_test": {"p": 0.01}},
        evaluation={"folds": 3, "inner_folds": 2, "repeats": 1, "protocols": ["nested"]},
        models=SMALL_GRIDS,
    )
    return study_directory


@pytest.fixture
def study_copy(simulated_study, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(simulated_study, tmp_path / "a copy"))
    return tmp_path / "a copy"


@pytest.fixture(scope="module")
def completed_study(simulated_study, tmp_path_factory):
    study_directory = shutil.copytree(
        simulated_study, tmp_path_factory.mktemp("run") / "Anna's study"
    )
    run_snakemake(study_directory)
    return study_directory


def test_t_test_selects_hippocampi(completed_study):
    (path,) = completed_study.glob("results/work/selection/*/everyone/t-maps/volumes.npz")
    selection_map = RegionSelectionMap.load(path)
    voxels = (
        affines.apply_affine(np.linalg.inv(selection_map.affine), HIPPOCAMPUS_CENTERS_MM)
        .round()
        .astype(int)
    )
    assert np.median(selection_map.t[tuple(voxels.T)]) < -selection_map.critical
    assert selection_map.chosen[-1][selection_map.regions[tuple(voxels.T)] - 1].any()
    assert selection_map.chosen[-1].mean() < 0.1
    assert len(read_result_table(completed_study, "predictions")) == 6


def test_modulated_maps_sum_to_tissue_volumes(completed_study):
    table = pd.read_csv(completed_study / "results/vbm/tissue_volumes.tsv", sep="\t")
    assert table.columns.tolist() == ["id", "visit", "gm_ml", "wm_ml", "csf_ml", "tiv_ml"]
    np.testing.assert_allclose(table["tiv_ml"], table.iloc[:, 2:5].sum(axis=1), atol=0.02)
    for row in table.itertuples():
        gm = Volume.read(completed_study / f"results/vbm/maps/{row.id}_GM.nii.gz")
        assert gm.values.sum(dtype=float) * 4**3 / 1000 == pytest.approx(row.gm_ml, rel=0.01)


def test_report_shows_qc_image_for_each_scan(completed_study):
    html = (completed_study / "results/report.html").read_text()
    assert len(re.findall('<img src="data:image/jpeg', html)) == 6
    assert "Quality of the T1 scans" in html


def test_qc_reports_scans_with_low_fit_or_implausible_volume(completed_study):
    metrics = T1QualityMetrics.load(completed_study / "results/work/vbm/review.npz")
    metrics.fit[1], metrics.volumes[4, 0] = 0.3, 213
    failures = metrics.describe_failed_scans({"min_fit": 0.5})
    assert failures.keys() == {1, 4}
    assert "213 ml of grey matter" in failures[4]
    assert metrics.describe_failed_scans({"min_fit": 0.5}, [metrics.scan_names[1]]).keys() == {4}


def test_input_check_reports_invalid_scans_and_missing_spm(study_copy):
    scan = Volume.read(study_copy / "anat/sub-001_T1w.nii.gz")
    save_image("anat/sub-003_T1w.nii.gz", scan.values > 300, scan.affine)
    shutil.copy("anat/sub-001_T1w.nii.gz", "anat/sub-004_T1w.nii.gz")
    with pytest.raises(InputError) as exc_info:
        check_study(overrides={"vbm": {"engine": "spm", "spm": {"path": "nowhere"}}})
    for expected in ("sub-003_T1w.nii.gz looks like a mask", "identical data", "engine: builtin"):
        assert expected in str(exc_info.value)


def test_spm_rules_write_same_outputs_and_no_files_beside_scans(study_copy):
    vbm_settings = {"t1": "anat/{participant_id}_T1w.nii.gz", "voxel_size": 4, "engine": "spm"}
    edit_config(
        study_copy, vbm=vbm_settings | {"spm": spm_standin.install_fake_spm(study_copy / "spm")}
    )
    scan_paths = sorted(study_copy.glob("anat/*"))
    run_snakemake(study_copy, "results/vbm/maps/sub-003_GM.nii.gz")
    map_filenames = sorted(path.name for path in study_copy.glob("results/vbm/maps/*"))
    assert map_filenames == [f"sub-003_{name}.nii.gz" for name in ("CSF", "GM", "T1", "WM")]
    assert len(list(study_copy.glob("logs/segment_with_spm/*"))) == 6
    assert sorted(study_copy.glob("anat/*")) == scan_paths


def test_align_grid_to_mni152_compensates_for_smaller_brain():
    gm = mni.load_tissue_map("gm")
    scaled_gm = Volume(gm.values, np.diag([0.95, 0.93, 0.96, 1]) @ gm.affine)
    grid = VoxelGrid((61, 73, 61), mni.MNI_GRID.affine @ np.diag([3, 3, 3, 1]))
    voxels = affines.apply_affine(np.linalg.inv(grid.affine), [(-57, -20, -10), (0, 60, 20)])
    mni_coordinates = affines.apply_affine(
        align_grid_to_mni152(resample_volume(scaled_gm, grid)).affine, voxels
    )
    np.testing.assert_allclose(mni_coordinates, [(-60, -21.5, -10.4), (0, 64.5, 20.8)], atol=1)
