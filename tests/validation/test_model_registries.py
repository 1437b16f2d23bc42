"""The parts of the input check that derive from the registries of models and selection methods."""

import subprocess
import sys
from dataclasses import replace

import pytest

from brainvote.experiment.presets import SELECTION_METHODS
from brainvote.models.registry import MODELS
from brainvote.utils.errors import InputError
from brainvote.validation.inputs import check_study, estimate_gram_bytes


@pytest.mark.parametrize(
    ("registry", "study_name", "key"),
    [(MODELS, "ensemble", "models"), (SELECTION_METHODS, "selection", "methods")],
)
def test_registered_name_is_accepted_and_sorted_in_registry_order(
    study, monkeypatch, registry, study_name, key
):
    overrides = {study_name: {key: ["added", "svm"]}}
    with pytest.raises(InputError, match="'added'"):
        check_study([], overrides)
    monkeypatch.setitem(registry, "added", registry["svm"])
    assert check_study([], overrides).config[study_name][key] == ["svm", "added"]


def test_model_without_grid_is_rejected(study):
    with pytest.raises(InputError, match="'knn'"):
        check_study([], {"ensemble": {"models": ["knn"]}})


@pytest.mark.parametrize(
    ("input_kind", "has_sites", "expected_bytes"),
    [("gram", False, 7 * 24**2 * 8), ("gram", True, 7 * 24**2 * 8), ("features", False, 0)],
)
def test_gram_estimate_follows_input_kind(
    study, monkeypatch, input_kind, has_sites, expected_bytes
):
    monkeypatch.setitem(MODELS, "added", replace(MODELS["svm"], input_kind=input_kind))
    validated = check_study([], {"ensemble": {"models": ["forest", "added"]}})
    validated.config["columns"] |= {"site": "site"} if has_sites else {}
    scans = validated.cohort.scans
    assert estimate_gram_bytes(validated.config, scans, {"FA": 12}) == expected_bytes


def test_input_check_imports_no_solver():
    code = "import sys, brainvote.validation.inputs; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"numba", "sklearn", "scipy.stats", "pandas", "nilearn"}.isdisjoint(modules)
