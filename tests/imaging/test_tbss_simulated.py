"""End-to-end tests of TBSS from native space, on the cohort of `brainvote simulate dti`."""

import re
import subprocess
import sys

import nibabel
import numpy as np
import pandas as pd
import pytest
import yaml
from nibabel import affines, orientations
from scipy.stats import ttest_ind

from brainvote.cli.simulation import LESION_CENTERS_MM, LESION_RADIUS_MM
from brainvote.features.group import FeatureGroup
from brainvote.imaging.core import mni
from brainvote.imaging.core.pose import Pose
from brainvote.imaging.core.resampling import resample_volume
from brainvote.imaging.core.volume import Volume
from brainvote.imaging.tbss.diffusion import EIGENVALUE_NAMES, read_measure
from brainvote.imaging.tbss.skeleton import build_lower_cingulum_mask
from brainvote.pipeline.steps.tbss import register_scan
from studies import read_result_table, require_shared_data, run_snakemake

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("simulated dti")]


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """Simulate a study, and run it as far as the summary table."""
    study_directory = tmp_path_factory.mktemp("dti")
    command = [
        sys.executable,
        "-c",
        "from brainvote.cli.main import main; main()",
        "simulate",
        "dti",
    ]
    subprocess.run([*command, study_directory, "--people=6", "--voxel-size=4"], check=True)
    config = yaml.safe_load((study_directory / "config.yaml").read_text())
    config["ensemble"] |= {"groups": ["RD"], "models": ["svm"]}
    config["evaluation"]["protocols"] = ["nested"]
    (study_directory / "config.yaml").write_text(yaml.safe_dump(config))
    run_snakemake(study_directory, "results/tables/summary.tsv")
    return study_directory


def get_eigenvalue_paths(study_directory):
    return {name: str(study_directory / f"dti/sub-001_{name}.nii.gz") for name in EIGENVALUE_NAMES}


def read_auc(study_directory):
    return read_result_table(study_directory, "summary").query("metric == 'auc'").iloc[0]


def test_study_detects_and_localizes_simulated_lesion(study_directory):
    assert read_auc(study_directory)["mean"] > 0.9
    rd = FeatureGroup.load(study_directory / "results/work/features/RD.npz")
    t_statistics = ttest_ind(rd.values[1::2], rd.values[::2]).statistic
    peak_coordinates = affines.apply_affine(rd.affine, rd.voxels[np.argsort(-t_statistics)[:10]])
    distances = np.linalg.norm(peak_coordinates[:, None] - LESION_CENTERS_MM, axis=2).min(axis=1)
    assert np.median(distances) < LESION_RADIUS_MM


def test_warps_have_positive_jacobian_and_high_fit(study_directory):
    quality = pd.read_csv(study_directory / "results/tbss/quality.tsv", sep="\t")
    assert len(quality) == 12
    assert quality["least_jacobian"].min() > 0
    assert quality["fit"].min() > 0.9


def test_registration_is_invariant_to_axis_order(study_directory, tmp_path):
    files = {}
    for name, path in get_eigenvalue_paths(study_directory).items():
        files[name] = str(tmp_path / f"{name}.nii")
        nibabel.load(path).as_reoriented(orientations.axcodes2ornt("SPR")).to_filename(files[name])
    outputs = [tmp_path / name for name in ("FA.nii.gz", "warp.npz", "outcome.npz")]
    register_scan(study_directory / "template.nii.gz", *outputs, "builtin", files)
    aligned = Volume.read(study_directory / "results/work/tbss/scans/sub-001_FA.nii.gz")
    np.testing.assert_array_equal(Volume.read(outputs[0]).values, aligned.values)


def test_pose_detects_anterior_posterior_flip(study_directory):
    fa, template = (
        read_measure("FA", get_eigenvalue_paths(study_directory)),
        Volume.read(study_directory / "template.nii.gz"),
    )
    assert not Pose.estimate(fa, template).misoriented
    assert Pose.estimate(fa.with_values(fa.values[:, ::-1]), template).misoriented


def test_only_deleted_warp_is_recomputed(study_directory):
    (study_directory / "results/work/tbss/scans/sub-003_warp.npz").unlink()
    (study_directory / "results/work/tbss/projected/RD.npz").unlink()
    output = run_snakemake(study_directory, "results/work/tbss/projected/RD.npz", "--dry-run")
    planned_scans = re.findall(r"log: logs/register_scan/(.+)\.log", output.stdout + output.stderr)
    assert planned_scans == ["sub-003"]


def test_tube_mask_overlaps_lower_cingulum_of_jhu_atlas():
    labels = Volume.read(require_shared_data("templates") / "JHU-WhiteMatter-labels-1mm.nii.gz")
    brain = resample_volume(mni.load_tissue_map("gm"), labels.grid)
    tube_mask = build_lower_cingulum_mask(brain.with_values(brain.values > 0.1)).values > 0
    assert tube_mask[np.isin(labels.values, (37, 38))].mean() > 0.7
    assert np.isin(labels.values[tube_mask], (0, 37, 38)).mean() > 0.97


def test_real_scan_correlates_with_enigma_template_as_well_as_with_fsl(tmp_path):
    template_directory = require_shared_data("enigma-dti") / "template"
    outputs = [tmp_path / name for name in ("FA.nii.gz", "warp.npz", "outcome.npz")]
    files = {"FA": str(require_shared_data("dti-native") / "000025_FA.nii.gz")}
    register_scan(template_directory / "ENIGMA_DTI_FA.nii.gz", *outputs, "builtin", files)
    brain_mask = nibabel.load(template_directory / "ENIGMA_DTI_FA_mask.nii.gz").get_fdata() > 0
    images = (
        Volume.read(path).values[brain_mask]
        for path in (outputs[0], template_directory / "ENIGMA_DTI_FA.nii.gz")
    )
    assert np.corrcoef(*images)[0, 1] > 0.717 - 0.005
