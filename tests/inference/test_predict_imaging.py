"""`brainvote predict` on images, processed with the study's skeleton, masks and atlases."""

import numpy as np
import pytest

from brains import AFFINE, BRAIN, SHAPE, Z, add_atlas, add_diffusion, add_grey_matter, make_fa_map
from predicting import (
    assert_features_equal,
    compute_max_probability_difference,
    get_prediction_error,
    predict_sheet,
    train_without_first_fold,
)
from studies import SMALL_GRIDS, StudyDirectory, save_image

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("predict imaging")]


@pytest.fixture(scope="module")
def holdout(tmp_path_factory):
    """The skeleton and VBM's mask are given. All scans cover the same voxels."""
    study = add_diffusion(StudyDirectory(tmp_path_factory.mktemp("whole")))
    add_grey_matter(study)
    add_atlas(study)
    save_image(study.directory / "skeleton.nii.gz", make_fa_map() > 0.55, AFFINE)
    save_image(study.directory / "brain.nii.gz", BRAIN, AFFINE)
    study.config["tbss"]["skeleton"] = "skeleton.nii.gz"
    study.config["vbm"]["mask"] = "brain.nii.gz"
    study.config["groups"] = {
        "FA": {"tbss": "FA"},
        "tract RD": {"regions": "RD", "atlas": "atlas.nii.gz"},
        "volumes": {"regions": "GM"},
        "texture": {"texture": "GM", "levels": 8},
        "grey": {"voxels": "GM", "smoothing": 4},
    }
    study.config["ensemble"] = {"models": ["svm"], "balancing": ["none"]}
    study.config["models"] = SMALL_GRIDS
    return train_without_first_fold(study, tmp_path_factory.mktemp("trained") / "Anna's study")


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("Bea's scans")


@pytest.fixture(scope="module")
def cohort_predictions(holdout, output_directory):
    return predict_sheet(holdout.trained_directory, holdout.study.sheet, output_directory)


def test_predictions_match_cross_validation_fold(holdout, cohort_predictions):
    actual = cohort_predictions[cohort_predictions["id"].isin(holdout.test_sheet["participant_id"])]
    assert compute_max_probability_difference(actual, holdout.expected) < 1e-4
    assert not cohort_predictions["flag"].str.contains("quality").any()


def test_training_scans_reproduce_study_features(holdout, cohort_predictions, output_directory):
    assert_features_equal(
        holdout.trained_directory, output_directory, holdout.study.config["groups"]
    )


def test_corrupted_scan_is_flagged_and_does_not_affect_other_scan(
    holdout, cohort_predictions, output_directory
):
    """A batch of two has no reliable median, so each scan must be compared with the study."""
    sheet = holdout.test_sheet[["participant_id"]][:2]
    intact_id, corrupted_id = sheet["participant_id"]
    for directory, name in (
        ("dti", "{}_FA.nii.gz"),
        ("dti", "{}_RD.nii.gz"),
        ("mri", "mwp1{}.nii"),
    ):
        (output_directory / directory).mkdir(exist_ok=True)
        for path in (
            f"{directory}/{name.format(subject)}" for subject in (intact_id, corrupted_id)
        ):
            (output_directory / path).write_bytes((holdout.trained_directory / path).read_bytes())
    save_image(
        output_directory / f"dti/{corrupted_id}_FA.nii.gz",
        make_fa_map() * (abs(Z - 14) > 1),
        AFFINE,
    )
    noise = np.random.default_rng(0).uniform(0.2, 0.8, SHAPE)
    save_image(output_directory / f"mri/mwp1{corrupted_id}.nii", noise, AFFINE)
    actual = predict_sheet(holdout.trained_directory, sheet, output_directory)
    after, before = (
        table[table["id"] == intact_id].to_numpy() for table in (actual, cohort_predictions)
    )
    np.testing.assert_array_equal(after, before)
    flag = actual["flag"].iloc[-1]
    assert f"lacks {np.count_nonzero(BRAIN & (abs(Z - 14) <= 1)):,} voxels" in flag
    assert "where the cohort's median is" in flag
    assert "far from the training data in FA" in flag


def test_maps_on_different_grid_are_rejected_before_any_job(holdout, tmp_path, capsys):
    (tmp_path / "mri").mkdir()
    save_image(tmp_path / "mri/mwp1new.nii", BRAIN[1:] * 0.5, AFFINE)
    sheet = holdout.test_sheet[:1].assign(participant_id="new")
    message = get_prediction_error(holdout.trained_directory, sheet, tmp_path, capsys)
    assert "off the study's grid" in message
    assert "new_FA.nii.gz" in message
    assert not (tmp_path / "out.tsv.work/logs").exists()
