"""Backward compatibility and validation of model files.

Never regenerate a fixture in models/: add a directory for each new format.
"""

import shutil
from dataclasses import fields, make_dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from brainvote.features.atlas import Atlas
from brainvote.imaging.tbss.skeleton import SKELETON_IMAGE_NAMES, Skeleton
from brainvote.inference import serialization
from brainvote.inference.model_file import (
    CONFOUND_SCHEMA,
    FEATURE_LAYOUT_SCHEMA,
    MODEL_FILE_SCHEMA,
    MODEL_FORMAT_VERSION,
    TRAINED_MODEL_SCHEMA,
    ModelFile,
)
from brainvote.utils.serialization import RecordSchema
from predicting import get_prediction_error, predict_sheet, run_predict_command

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "models"


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(
        FIXTURE_DIRECTORY / f"format-{MODEL_FORMAT_VERSION}", tmp_path / "new subjects"
    )


@pytest.fixture
def sheet(directory):
    return pd.read_csv(directory / "new.tsv", sep="\t")


@pytest.mark.parametrize("format_version", range(1, MODEL_FORMAT_VERSION + 1))
def test_model_of_each_format_reproduces_its_predictions(format_version, tmp_path):
    directory = shutil.copytree(FIXTURE_DIRECTORY / f"format-{format_version}", tmp_path / "copy")
    predict_sheet(directory / "model.npz", pd.read_csv(directory / "new.tsv", sep="\t"), directory)
    predictions, expected = (
        pd.read_csv(directory / name, sep="\t") for name in ("out.tsv", "expected.tsv")
    )
    pd.testing.assert_frame_equal(predictions[expected.columns], expected, atol=1e-5)


def test_current_fixture_covers_every_tag_and_round_trips(directory):
    ModelFile.load(directory / "model.npz").save(directory / "again.npz")
    with np.load(directory / "model.npz") as original, np.load(directory / "again.npz") as resaved:
        np.testing.assert_equal(dict(resaved), dict(original))
        layouts = "".join(str(original[name]) for name in original if name.endswith("/layout"))
    assert [tag for tag in serialization.SCHEMAS_BY_TAG if f'"{tag}"' not in layouts] == []


def test_each_stored_dataclass_has_one_stored_name_per_field():
    untagged_schemas = [
        MODEL_FILE_SCHEMA,
        TRAINED_MODEL_SCHEMA,
        FEATURE_LAYOUT_SCHEMA,
        CONFOUND_SCHEMA,
    ]
    schemas = [*serialization.SCHEMAS_BY_TAG.values(), *untagged_schemas]
    stored_names = {schema.record_type: schema.stored_names for schema in schemas}
    assert len(stored_names) == len(schemas)
    stored_names |= {Atlas: Atlas.get_stored_names(), Skeleton: SKELETON_IMAGE_NAMES}
    for record_type, names in stored_names.items():
        assert len(names) == len(set(names)) == len(fields(record_type)), record_type


def test_stored_names_are_independent_of_field_names():
    record_type = make_dataclass("Renamed", ["first", "second"])
    schema = RecordSchema(record_type, ("a", "b"))
    assert schema.encode(record_type(1, 2)) == {"a": 1, "b": 2}
    assert schema.decode({"b": 2, "a": 1}) == record_type(1, 2)
    for stored_values in ({"a": 1}, {"a": 1, "b": 2, "c": 3}):
        with pytest.raises(ValueError, match="Expected the fields"):
            schema.decode(stored_values)


def test_newer_format_and_corrupt_file_are_rejected(directory, sheet, capsys):
    path = directory / "model.npz"
    valid_content = path.read_bytes()
    for content in (
        b"",
        b"some text",
        valid_content[:-50],
        valid_content[:900] + b"junk" + valid_content[904:],
    ):
        path.write_bytes(content)
        assert "is damaged" in get_prediction_error(path, sheet, directory, capsys)
    np.savez(path, format=MODEL_FORMAT_VERSION, about=np.array([{}], object))
    assert "is damaged" in get_prediction_error(path, sheet, directory, capsys)
    np.savez(path, format=MODEL_FORMAT_VERSION + 1)
    assert "Upgrade brainvote" in get_prediction_error(path, sheet, directory, capsys)


@pytest.mark.parametrize("name", ["new.tsv", "tracts.csv", "model.npz", "config.yaml", "."])
def test_inputs_are_never_overwritten(directory, sheet, name, capsys):
    before = {path: path.read_bytes() for path in directory.iterdir()}
    assert (
        run_predict_command(directory / "model.npz", sheet, directory, "--out", directory / name)
        == 1
    )
    assert "would be overwritten" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in directory.iterdir()} == before


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("tbss: {threshold: 0.3}", "`tbss.threshold`, which the study has fixed"),
        ("groups: {tract: {table: tracts.csv}}", "Did you mean 'tracts'?"),
    ],
)
def test_sources_cannot_override_training_settings(directory, sheet, capsys, text, expected):
    sources = directory / "sources.yaml"
    sources.write_text(text)
    assert expected in get_prediction_error(
        directory / "model.npz", sheet, directory, capsys, "--sources", sources
    )


def test_blank_source_path_is_reported_under_its_key(directory, sheet, capsys):
    sources = directory / "sources.yaml"
    sources.write_text("groups: {scores: {table: , missing_values: [-4]}}")
    message = get_prediction_error(
        directory / "model.npz", sheet, directory, capsys, "--sources", sources
    )
    assert "`groups.scores`" in message
    assert "has fixed" not in message


def test_scan_with_many_missing_features_is_flagged(directory, sheet):
    tracts = pd.read_csv(directory / "tracts.csv", index_col="participant_id")
    few_missing_id, many_missing_id = sheet["participant_id"][:2]
    feature_count = tracts.shape[1]
    tracts.loc[few_missing_id, "tract0"] = np.nan
    tracts.loc[many_missing_id, "tract1":] = np.nan
    tracts.to_csv(directory / "tracts.csv")
    flags = predict_sheet(directory / "model.npz", sheet, directory).groupby("id")["flag"].sum()
    assert (
        f"lacks {feature_count - 1} of the {feature_count} features in tracts"
        in flags[many_missing_id]
    )
    assert "lacks" not in flags[few_missing_id]


def test_missing_code_detection_uses_training_data_not_the_batch(directory, sheet):
    """Scores were never negative in training, and tracts were."""
    scores, tracts = (pd.read_csv(directory / name) for name in ("scores.csv", "tracts.csv"))
    tracts.assign(tract0=[-1, 2, 2.1, 2.2, 2.1, 2]).to_csv(directory / "tracts.csv", index=False)
    predictions = []
    for cell, subject_count in ((np.nan, 1), (-4, 1), (-4, 6)):
        scores.assign(memory=[cell, *scores["memory"][1:]]).to_csv(
            directory / "scores.csv", index=False
        )
        table = predict_sheet(directory / "model.npz", sheet[:subject_count], directory)
        predictions.append(table[table["id"] == sheet["participant_id"][0]].to_csv(index=False))
    assert predictions[0] == predictions[1] == predictions[2]
