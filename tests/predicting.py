"""Run `brainvote predict` in this process, and compare it with a cross-validation fold."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

# It binds sys.stdout on import, so that must not first happen under a capture fixture.
import snakemake.shell  # noqa: F401
import yaml

from brainvote.cli.main import main
from brainvote.features.group import FeatureGroup, FeatureLayout
from brainvote.features.sources import read_source_features
from brainvote.inference import new_subjects
from brainvote.inference.model_file import ConfoundEncoding
from brainvote.pipeline.steps.inference import select_stored_config
from brainvote.utils.errors import InputError
from brainvote.validation.inputs import check_study, load_config_schema
from studies import run_snakemake


def run_predict_command(study_path, sheet, directory, *flags):
    """Write `sheet` to `directory`, predict it into out.tsv there, and return the exit status."""
    sheet.to_csv(directory / "new.tsv", sep="\t", index=False)
    arguments = [
        "predict",
        study_path,
        directory / "new.tsv",
        "--out",
        directory / "out.tsv",
        *flags,
    ]
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    return exit_info.value.code


def predict_sheet(study_path, sheet, directory, *flags):
    """Assert that the command succeeds, and return its predictions."""
    assert run_predict_command(study_path, sheet, directory, *flags) == 0
    return pd.read_csv(directory / "out.tsv", sep="\t", keep_default_na=False)


def get_prediction_error(study_path, sheet, directory, capsys, *flags):
    """Assert that the command fails without output, and return its standard error."""
    assert run_predict_command(study_path, sheet, directory, *flags) == 1
    assert not (directory / "out.tsv").exists()
    return capsys.readouterr().err


def train_without_first_fold(study, trained_directory, **overrides):
    """Cross-validate `study`, and train a copy that excludes its first fold's test subjects."""
    study.config["evaluation"] |= {"repeats": 1, "folds": 3, "protocols": ["nested"]}
    shutil.copytree(study.write().directory, trained_directory)
    balancing = study.config["ensemble"]["balancing"][0]
    table = f"results/work/ensemble/HC-vs-AD/nested/{balancing}/predictions.tsv"
    run_snakemake(study.directory, table)
    expected = pd.read_csv(study.directory / table, sep="\t").query("fold == 1")
    test_sheet = study.sheet[study.sheet["participant_id"].isin(expected["id"])]
    config = study.config | {"exclude": test_sheet["participant_id"].tolist()} | overrides
    (trained_directory / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    run_snakemake(trained_directory, "results/model.npz")
    return SimpleNamespace(
        study=study, trained_directory=trained_directory, test_sheet=test_sheet, expected=expected
    )


def compute_max_probability_difference(actual, expected):
    merged = actual.merge(expected, on=["id", "configuration"])
    assert len(merged) == len(actual) == len(expected)
    return (merged["probability_x"] - merged["probability_y"]).abs().max()


def assert_features_equal(study_path, directory, groups):
    """Compare the features of the scans that are in both the study and the prediction."""
    for name in groups:
        expected, actual = (
            FeatureGroup.load(root / f"results/work/features/{name}.npz")
            for root in (study_path, directory / "out.tsv.work")
        )
        is_shared = np.isin(expected.ids, actual.ids)
        scans = expected.ids[is_shared], expected.visits[is_shared]
        assert is_shared.any()
        np.testing.assert_array_equal(
            actual.select_rows(*scans), expected.select_rows(*scans), err_msg=name
        )


def read_new_values(sheet, change_files=lambda: None):
    """Read the features and confounds of `sheet` as prediction would, without training a model.

    The study in the working directory has one group. `change_files` runs after it is read.
    """
    study = check_study()
    ((name, group),), scans = study.groups.items(), study.cohort.scans
    data = read_source_features(group.source, study.config["columns"], scans)
    layout = FeatureLayout.from_group(data.to_feature_group(scans))
    model = SimpleNamespace(
        config=select_stored_config(study),
        feature_layouts={name: layout},
        reference_files={},
        confounds=[ConfoundEncoding(c.name, c.levels, False) for c in study.covariates.confounds],
    )
    change_files()
    request = new_subjects.PredictionRequest(Path("new.tsv").absolute(), Path.cwd(), None)
    sheet.to_csv(request.sheet, sep="\t", index=False)
    config = new_subjects.resolve_prediction_config(model, request, load_config_schema())
    errors = []
    cohort = new_subjects.read_new_cohort(config, errors)
    groups = new_subjects.read_new_groups(model, config, cohort, request.search_directories, errors)
    confounds = new_subjects.encode_confounds(model, cohort, errors)
    if errors:
        raise InputError(*errors)
    subject_ids = [scan.id for scan in cohort.scans]
    return pd.DataFrame(groups[name], subject_ids, layout.feature_names), confounds
