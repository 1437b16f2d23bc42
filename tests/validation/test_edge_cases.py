"""Failure modes that users of other tools have reported, and that no other test covers."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from brains import AFFINE, Z, add_grey_matter
from brainvote.bundle import PROFILE_DIRECTORY
from brainvote.imaging.tbss.fsl import check_fsl_installation
from brainvote.imaging.vbm.quality_control import MapQualityMetrics
from brainvote.model_selection.undersampling import select_by_margin
from brainvote.pipeline.plan import Plan
from brainvote.pipeline.steps.references import compute_map_quality
from brainvote.pipeline.workflow import build_step_resources
from brainvote.validation.inputs import check_study
from studies import save_image


def test_zeroed_slices_fail_quality_control(study):
    maps = add_grey_matter(study)
    save_image("mri/mwp1sub-03.nii", maps[3] * (Z % 2), AFFINE)
    paths = [Path(f"mri/mwp1{subject_id}.nii") for subject_id in study.subject_ids[:8]]
    compute_map_quality(
        paths, Path("review.npz"), [{"id": path.stem, "visit": ""} for path in paths]
    )
    assert list(MapQualityMetrics.load(Path("review.npz")).describe_failed_scans({})) == [3]


def test_fsl_version_is_read_from_installation(tmp_path, monkeypatch):
    for name in ("bin/fslmaths", "bin/tbss_skeleton", "bin/distancemap", "etc/fslversion"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("6.0.7:abc\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("FSLDIR", str(tmp_path))
    assert check_fsl_installation(aligned=True) == "6.0.7"


@pytest.mark.parametrize("name", ["slurm", "cluster-generic"])
def test_cluster_profile_sets_latency_wait_and_memory_per_node(study, name):
    text = (PROFILE_DIRECTORY / name / "config.yaml").read_text()
    profile = yaml.safe_load(text)
    assert profile["latency-wait"] >= 60
    assert profile["rerun-incomplete"]
    assert "per_cpu" not in text
    assert set(build_step_resources(Plan(check_study()), "cross_validate")) == {"mem_mb", "runtime"}


@pytest.mark.parametrize("classes", [["HC", "AD"], [1, 2], [2, 1]])
def test_undersampling_balances_classes_for_any_label_coding(study, classes):
    ids = [f"p{number:04}" for number in range(92)]
    study.sheet = pd.DataFrame({"participant_id": ids, "diagnosis": np.repeat(classes, [49, 43])})
    study.table = pd.DataFrame({"participant_id": ids, "f": np.random.default_rng(0).random(92)})
    study.config["contrasts"] = [classes]
    study.write()
    labels = np.array(check_study().contrasts[0].labels)
    margins = np.ones(92)
    selected = select_by_margin(margins, np.arange(92), labels, 10, np.random.default_rng(0))
    assert pd.Series(np.repeat(classes, [49, 43])[selected]).value_counts().tolist() == [43, 43]
