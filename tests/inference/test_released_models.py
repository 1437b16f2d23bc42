"""Model files written by earlier releases load and predict unchanged. See models/README.md."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import spm_standin
from brainvote.cli.main import main
from brainvote.inference.model_file import ModelFile
from brainvote.inference.serialization import SCHEMAS_BY_TAG

MODELS_DIRECTORY = Path(__file__).parents[1] / "models"
MODEL_PATHS = sorted(MODELS_DIRECTORY.glob("*/model.npz"))
TOLERANCE = 1e-5
# Iterative registration can amplify rounding differences between platforms.
REGISTRATION_TOLERANCE = 1e-2


def read_arrays(model_path):
    with np.load(model_path, allow_pickle=False) as archive:
        return dict(archive)


def find_stored_values(key):
    """Return every string stored under the JSON key `key` in any fixture's predictors."""
    return {
        value
        for model_path in MODEL_PATHS
        for name, array in read_arrays(model_path).items()
        if name.endswith("/layout")
        for value in re.findall(rf'"{key}": "([^"]+)"', str(array))
    }


def assert_stored_predictions(fixture_name, output_directory, tolerance, *flags):
    """Run `brainvote predict` on the fixture's new.tsv, and compare with its expected.tsv."""
    fixture_directory = MODELS_DIRECTORY / fixture_name
    output_path = output_directory / "predictions.tsv"
    input_paths = [fixture_directory / "model.npz", fixture_directory / "new.tsv"]
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, ["predict", *input_paths, "--out", output_path, *flags])))
    assert exit_info.value.code == 0
    actual = pd.read_csv(output_path, sep="\t")
    expected = pd.read_csv(fixture_directory / "expected.tsv", sep="\t")
    pd.testing.assert_frame_equal(actual[expected.columns], expected, rtol=0, atol=tolerance)


def test_fixtures_contain_every_type_tag():
    assert find_stored_values("kind") == set(SCHEMAS_BY_TAG)


def test_fixtures_contain_every_format_1_model_family_and_selection_method():
    model_families = {"svm", "forest", "mlp"}
    selection_methods = {"rf-auc-cor", "all-features", "pca", "svm", "knn-rfe-pca"}
    assert find_stored_values("model") >= model_families | selection_methods


def test_fixtures_contain_every_format_1_imaging_reference():
    reference_keys = {
        key
        for model_path in MODEL_PATHS
        for key in json.loads(str(read_arrays(model_path)["about"]))["references"]
    }
    skeleton_suffixes = ["", "_mask", "_skeleton", "_skeleton_mask", "_skeleton_mask_dst"]
    assert reference_keys >= {
        *(f"tbss/mean_FA{suffix}.nii.gz" for suffix in skeleton_suffixes),
        *("tbss/tube_mask.nii.gz", "tbss/template", "atlas/tracts", "atlas/volumes"),
        *("vbm/mean", "vbm/grey", "vbm/brain"),
        *(f"dartel/Template_{number}.nii" for number in range(1, 7)),
    }


@pytest.mark.parametrize("model_path", MODEL_PATHS, ids=lambda path: path.parent.name)
def test_load_and_save_preserve_every_array(model_path, tmp_path):
    ModelFile.load(model_path).save(tmp_path / "model.npz")
    np.testing.assert_equal(read_arrays(tmp_path / "model.npz"), read_arrays(model_path))


@pytest.mark.parametrize(
    ("fixture_name", "tolerance"),
    [
        ("format-1-adjusted", TOLERANCE),
        ("format-1-unadjusted", TOLERANCE),
        pytest.param("format-1-aligned-maps", TOLERANCE, marks=pytest.mark.slow),
        pytest.param("format-1-tbss-registration", REGISTRATION_TOLERANCE, marks=pytest.mark.slow),
        pytest.param("format-1-vbm-builtin", REGISTRATION_TOLERANCE, marks=pytest.mark.slow),
    ],
)
def test_predictions_match_stored_predictions(fixture_name, tolerance, tmp_path):
    assert_stored_predictions(fixture_name, tmp_path, tolerance)


@pytest.mark.slow
def test_spm_predictions_match_stored_predictions(tmp_path):
    sources_path = tmp_path / "sources.yaml"
    sources_path.write_text(
        json.dumps({"vbm": {"spm": spm_standin.install_fake_spm(tmp_path / "spm")}})
    )
    assert_stored_predictions(
        "format-1-vbm-spm", tmp_path, REGISTRATION_TOLERANCE, "--sources", sources_path
    )
