"""Workflow tests of TBSS on maps that are already aligned."""

import re
from collections import Counter

import nibabel
import numpy as np
import pandas as pd
import pytest

from brains import AFFINE, BRAIN, X, Z, add_atlas, add_diffusion, make_fa_map
from studies import StudyDirectory, run_snakemake, save_image

pytestmark = pytest.mark.xdist_group("tbss")


def load_ras_values(path):
    """Load an image in RAS order, which is the order of the arrays in `brains`."""
    return nibabel.as_closest_canonical(nibabel.load(path)).get_fdata()


@pytest.fixture(scope="module")
def completed_study(tmp_path_factory):
    """Run a study in which the tracts of sub-00 are shifted right, and its RD rises leftwards."""
    study = add_diffusion(StudyDirectory(tmp_path_factory.mktemp("Anna's tbss")))
    save_image(study.directory / "dti/sub-00_FA.nii.gz", make_fa_map(1), AFFINE)
    save_image(study.directory / "dti/sub-00_RD.nii.gz", BRAIN * (1e-3 - 1e-5 * X), AFFINE)
    add_atlas(study)
    study.config["groups"]["tract RD"] = {"regions": "RD", "atlas": "atlas.nii.gz"}
    study.config["ensemble"] = {"models": ["svm"], "balancing": ["none"]}
    study.config["evaluation"]["protocols"] = ["nested"]
    study.config["tbss"]["accept"] = ["SUB-00"]
    run_snakemake(study.write().directory)
    return study


def test_non_fa_measures_are_sampled_at_fa_maximum(completed_study):
    directory = completed_study.directory / "results/tbss"
    scan_ids = pd.read_csv(directory / "scans.tsv", sep="\t")["id"].tolist()
    assert scan_ids == completed_study.subject_ids
    skeleton_mask = load_ras_values(directory / "mean_FA_skeleton_mask.nii.gz")
    assert skeleton_mask[:, 17, 14].nonzero()[0].tolist() == [9, 20]
    fa, rd = (
        load_ras_values(directory / f"all_{name}_skeletonised.nii.gz")[..., 0]
        for name in ("FA", "RD")
    )
    assert fa[9, 17, 14] == pytest.approx(make_fa_map(1)[10, 17, 14])
    assert rd[9, 17, 14] == pytest.approx(1e-3 - 1e-5 * 10)


def test_tract_means_match_exported_skeleton(completed_study):
    table = pd.read_csv(completed_study.directory / "results/features/tract RD.tsv", sep="\t")
    rd = load_ras_values(completed_study.directory / "results/tbss/all_RD_skeletonised.nii.gz")
    region = (load_ras_values(completed_study.directory / "atlas.nii.gz") == 1) & (rd[..., 0] > 0)
    np.testing.assert_allclose(table["back_low_L"], rd[region].mean(axis=0), rtol=1e-5)


def test_report_shows_every_scan_in_ascending_order_of_fit(completed_study):
    page = (completed_study.directory / "results/report.html").read_text()
    thumbnail_ids = re.findall(r'<img src="data:image/jpeg[^"]+" alt="([^"]+)"', page)
    assert sorted(thumbnail_ids) == completed_study.subject_ids
    assert thumbnail_ids[0] == "sub-00"
    assert "The skeleton over the mean FA" in page
    assert "the mean FA gives the direction" in page


def test_changing_qc_threshold_reruns_no_imaging_job(completed_study):
    output = run_snakemake(
        completed_study.directory, "--dry-run", "--config", "tbss={min_fit: 0.4}"
    )
    jobs = Counter(re.findall(r"^(?:local)?rule (\w+):", output.stdout + output.stderr, re.M))
    assert set(jobs) == {"check_scan_quality", "write_report", "all"}


def test_scan_with_missing_slices_fails_qc_before_features_are_updated(completed_study):
    features = completed_study.directory / "results/work/features/FA.npz"
    original_bytes = features.read_bytes()
    save_image(
        completed_study.directory / "dti/sub-05_FA.nii.gz",
        make_fa_map() * (abs(Z - 14) > 1),
        AFFINE,
    )
    process = run_snakemake(completed_study.directory, "--keep-going", check=False)
    assert process.returncode != 0
    assert "1 of 24 scans failed quality control" in process.stderr
    missing_count = np.count_nonzero(BRAIN & (abs(Z - 14) <= 1))
    assert re.search(rf"sub-05 .*lacks {missing_count:,} voxels", process.stderr)
    assert "It lacks" in (completed_study.directory / "results/tbss/quality.html").read_text()
    assert features.read_bytes() == original_bytes
