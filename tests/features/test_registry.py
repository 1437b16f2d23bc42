"""The registry `SOURCES`, and everything that derives from it."""

import subprocess
import sys
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from brainvote.config.schema import load_schema
from brainvote.dataset.cohort import find_scan_files
from brainvote.dataset.scan import list_placeholders
from brainvote.features.group import FeatureLayout
from brainvote.features.registry import SOURCES, SourceEntry, select_stored_settings
from brainvote.features.source_data import SourceData
from brainvote.features.sources import read_source_features
from brainvote.inference.new_subjects import (
    PredictionRequest,
    read_new_cohort,
    read_new_groups,
    resolve_prediction_config,
)
from brainvote.utils import hashing
from brainvote.utils.errors import InputError
from brainvote.validation import inputs
from brainvote.validation.inputs import check_study, load_config_schema
from brainvote.validation.overview import build_overview


class VectorSource:
    """A `FileSource` that reads one text file for each scan, and multiplies it by `scale`."""

    path_keys = overridable_keys = ("vectors",)
    is_table = False

    def list_stored_keys(self, settings):
        return ("vectors", "scale")

    def describe_source(self, settings):
        return f"vectors in {settings['vectors']}"

    def list_sheet_columns(self, settings):
        return list_placeholders(settings["vectors"])

    def resolve_settings(self, name, settings, columns, cohort):
        return {}

    def read_features(self, settings, columns, scans):
        paths, missing_scans = find_scan_files(settings["vectors"], scans)
        data = SourceData(np.array(list("abc")), missing_scans=missing_scans)
        for scan in scans:
            if path := paths.get(scan.key):
                data.files.append(path)
                data.add_row(scan, np.loadtxt(path, np.float32) * settings["scale"], str(path))
        return data

    def read_new_features(self, settings, columns, scans, layout):
        return self.read_features(settings, columns, scans)


def write_vectors(directory, subject_ids, values):
    directory.mkdir(exist_ok=True)
    for subject_id, row in zip(subject_ids, values, strict=True):
        np.savetxt(directory / f"{subject_id}.txt", row)


@pytest.fixture
def vector_study(study, monkeypatch):
    """A study whose source was added by one class, one registry entry and its schema keys."""
    monkeypatch.setitem(SOURCES, "vectors", SourceEntry(__name__, "VectorSource", "{vectors: ...}"))
    schema = deepcopy(load_schema("config"))
    group_keys = schema["properties"]["groups"]["additionalProperties"]["properties"]
    group_keys |= {"vectors": {"type": "string"}, "scale": {"type": "number"}}
    monkeypatch.setattr(inputs, "load_schema", lambda name: schema)
    write_vectors(Path("vectors"), study.subject_ids, study.values[:, :3])
    study.config["groups"] = {"V": {"vectors": "vectors/{participant_id}.txt", "scale": 2}}
    return study.write()


def read_validation_error():
    with pytest.raises(InputError) as error:
        check_study()
    return str(error.value)


def test_added_source_is_validated_and_described(vector_study):
    validated = check_study()
    assert Path("vectors/sub-23.txt") in validated.list_input_paths()
    (description,) = build_overview(validated)["groups"]
    assert description["source"] == "vectors in vectors/{participant_id}.txt"
    assert (description["width"], description["first_names"]) == (3, "a, b, c")
    Path("vectors/sub-03.txt").unlink()
    assert "Group V: sub-03 has no vectors/sub-03.txt" in read_validation_error()
    vector_study.config["groups"]["V"]["vectors"] = "{participant}.txt"
    vector_study.write()
    assert "`vectors`" in read_validation_error()
    assert "Did you mean 'participant_id'?" in read_validation_error()
    vector_study.config["groups"]["V"]["table"] = "fa.csv"
    vector_study.write()
    assert "{voxels: GM} or {vectors: ...}" in read_validation_error()


def test_added_source_reads_new_subjects(vector_study):
    validated = check_study()
    config, scans = validated.config, validated.cohort.scans
    data = read_source_features(config["groups"]["V"], config["columns"], scans)
    model = SimpleNamespace(
        config={
            "contrasts": config["contrasts"],
            "groups": {"V": select_stored_settings(config["groups"]["V"])},
        },
        feature_layouts={"V": FeatureLayout.from_group(data.to_feature_group(scans))},
    )
    directory = Path("new").absolute()
    write_vectors(directory, ["a", "b"], [[1, 2, 3], [4, 5, 6]])
    request = PredictionRequest(directory / "sheet.tsv", None, directory / "sources.yaml")
    request.sheet.write_text("participant_id\nb\na\n")
    request.sources.write_text("groups: {V: {vectors: '{participant_id}.txt'}}")
    new_config, errors = resolve_prediction_config(model, request, load_config_schema()), []
    cohort = read_new_cohort(new_config, errors)
    groups = read_new_groups(model, new_config, cohort, request.search_directories, errors)
    assert errors == []
    assert groups["V"].tolist() == [[8, 10, 12], [2, 4, 6]]
    request.sources.write_text("groups: {V: {scale: 3}}")
    with pytest.raises(InputError, match=r"sets `groups\.V\.scale`"):
        resolve_prediction_config(model, request, load_config_schema())


@pytest.mark.parametrize(
    ("settings", "expected_keys"),
    [
        ({"table": "a.csv", "ignore": ["x"], "missing_values": [-1]}, ["missing_values", "table"]),
        ({"maps": "all.nii", "mask": "m.nii", "ids": "order.txt"}, ["ids", "maps", "mask"]),
        ({"maps": "all.nii", "mask": "m.nii", "ids": ["sub-01"]}, ["maps", "mask"]),
        ({"tbss": "FA"}, ["tbss"]),
        ({"regions": "GM", "atlas": "a.nii", "labels": "a.txt"}, ["regions"]),
        ({"texture": "GM", "levels": 8}, ["levels", "texture"]),
        ({"voxels": "GM", "smoothing": 4}, ["smoothing", "voxels"]),
    ],
)
def test_stored_settings_omit_subject_ids_and_embedded_files(settings, expected_keys):
    assert list(select_stored_settings(settings)) == expected_keys


def test_schema_declares_every_source_key():
    group_schema = load_config_schema()["properties"]["groups"]["additionalProperties"]
    assert set(SOURCES) <= set(group_schema["properties"])


def test_registry_imports_no_reader():
    code = "import sys, brainvote.features.registry; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"numpy", *(entry.module for entry in SOURCES.values())}.isdisjoint(modules)


def test_code_hash_excludes_registry(monkeypatch):
    inspected_modules, inspect_module = [], hashing._inspect_module

    def record_module(module):
        inspected_modules.append(module)
        return inspect_module(module)

    monkeypatch.setattr(hashing, "_inspect_module", record_module)
    hashing.compute_code_hash.__wrapped__("brainvote.features.sources")
    assert "brainvote.features.source_data" in inspected_modules
    assert {"brainvote.features.registry", "brainvote.features.maps"}.isdisjoint(inspected_modules)
