"""Config resolution and its error messages."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from brainvote.validation.inputs import check_study

MINIMAL_CONFIG = """
samples: participants.tsv
contrasts: [[HC, AD]]
groups:
  FA: {table: fa.csv}
ensemble:
"""


def write_config(text):
    Path("config.yaml").write_text(text)


def test_defaults_match_the_documentation(study):
    write_config(MINIMAL_CONFIG)
    config = check_study().config
    assert config["columns"] == {"id": "participant_id", "label": "diagnosis"}
    assert config["missing"] == "stop"
    assert config["ensemble"] == {
        "groups": ["FA"],
        "models": ["svm", "forest", "mlp"],
        "balancing": ["weights", "none", "iht"],
        "repeats": 10,
    }
    assert config["evaluation"] == {
        **{"protocols": ["nested", "paper"], "folds": 10},
        **{"inner_folds": 5, "seed": 0, "permutations": 0, "cluster_rescans": True},
    }
    assert config["models"]["svm"]["C"] == [0.01, 0.1, 1, 10, 100]


def test_selection_study_alone_has_its_own_defaults(study):
    write_config(MINIMAL_CONFIG.replace("ensemble", "selection"))
    config = check_study().config
    assert "ensemble" not in config
    assert config["selection"] == {
        "groups": ["FA"],
        "k": [0, 1, 2, 3, 4, 5],
        "methods": ["rf-auc-cor", "all-features", "pca", "svm", "knn-rfe-pca"],
        "balancing": ["weights", "none"],
        "t_test": {"smoothing": 8, "p": 0.001, "fraction": 0.05, "voxels": 300},
        "repeats": 5,
    }


def test_explicit_repeats_apply_to_both_studies(study):
    write_config(MINIMAL_CONFIG + "selection:\nevaluation: {repeats: 3}")
    config = check_study().config
    assert config["ensemble"]["repeats"] == config["selection"]["repeats"] == 3


def test_letter_case_and_types_are_coerced(study):
    text = MINIMAL_CONFIG.replace("[[HC, AD]]", "[HC, AD]").replace("samples", "Samples")
    write_config(text + "  models: [MLP, SVM]\n  balancing: IHT\nmodels: {svm: {c: 1e-3}}\nkeep:\n")
    config = check_study(overrides={"evaluation": {"folds": "3"}}).config
    assert config["contrasts"] == [["HC", "AD"]]
    assert config["ensemble"]["models"] == ["svm", "mlp"]
    assert config["ensemble"]["balancing"] == ["iht"]
    assert config["models"]["svm"]["C"] == [0.001]
    assert config["evaluation"]["folds"] == 3


def test_ids_and_labels_are_not_parsed_as_numbers_or_booleans(study):
    study.sheet["participant_id"] = study.table["participant_id"] = [
        f"{index:03}" for index in range(24)
    ]
    study.sheet["diagnosis"] = study.sheet["diagnosis"].map({"HC": "No", "AD": "Yes"})
    study.write()
    write_config(MINIMAL_CONFIG.replace("HC, AD", "No, Yes") + "exclude: [007, 010]")
    validated = check_study()
    assert validated.contrasts[0].name == "No-vs-Yes"
    assert validated.cohort.exclusions == {"named in `exclude`": ["007", "010"]}


def test_explicit_config_file_replaces_the_default(study):
    Path("other.yaml").write_text(MINIMAL_CONFIG.replace("FA:", "mine:"))
    config = check_study([Path("other.yaml")]).config
    assert list(config["groups"]) == ["mine"]
    assert config["evaluation"]["folds"] == 10


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            MINIMAL_CONFIG + "evaluaton: {}",
            "`evaluaton` is not a known key. Did you mean 'evaluation'?",
        ),
        (MINIMAL_CONFIG + "evaluation: {fold: 3}", "Did you mean 'folds'?"),
        (
            MINIMAL_CONFIG + "evaluation: {folds: 1}",
            "`evaluation.folds` is 1. Give a whole number from 2",
        ),
        (MINIMAL_CONFIG + "evaluation: {folds: 2.5}", "`evaluation.folds` is 2.5"),
        (MINIMAL_CONFIG + "evaluation: 3", "`evaluation` is"),
        (MINIMAL_CONFIG + "  models: [forrest]", "Did you mean 'forest'?"),
        (MINIMAL_CONFIG + "  groups: [FA, FB]", "names 'FB', which is not in `groups`"),
        (MINIMAL_CONFIG + "selection: {groups: [FB]}", "`selection.groups` names 'FB'"),
        (MINIMAL_CONFIG + "selection: {methods: [rf-auc]}", "Did you mean 'rf-auc-cor'?"),
        (MINIMAL_CONFIG + "selection: {k: [1, -1]}", "an item of `selection.k` is -1. Give a list"),
        (MINIMAL_CONFIG + "selection: {k: [1, 1]}", "List each value once"),
        (MINIMAL_CONFIG + "selection: yes", "`selection: {}` takes its defaults"),
        (
            MINIMAL_CONFIG + "models: {svm: {C: [1, -1]}}",
            "an item of `models.svm.C` is -1.0. Give a list",
        ),
        (MINIMAL_CONFIG + "models: {svm: {C: [nan]}}", "an item of `models.svm.C` is 'nan'"),
        (MINIMAL_CONFIG + "models: {svm: {degree: [], gamma: []}}", "at least one degree or gamma"),
        (MINIMAL_CONFIG + "samples: again.tsv", "`samples` is given twice"),
        (MINIMAL_CONFIG + "keep: {age: {minimum: 60}}", "Did you mean 'min'?"),
        (MINIMAL_CONFIG.replace("ensemble:", ""), "Add `ensemble: {}`, `selection: {}` or both"),
        (MINIMAL_CONFIG.replace("samples", "sample"), "`samples` is missing"),
        (MINIMAL_CONFIG.replace("HC, AD", "[HC]"), "of 2 to 8 classes"),
        (MINIMAL_CONFIG.replace("HC, AD", "AD, ad"), "repeats the class 'AD'"),
        (MINIMAL_CONFIG.replace("table: fa.csv", "maps: a.nii"), "needs `mask` too"),
        (
            MINIMAL_CONFIG.replace("{table: fa.csv}", "fa.csv"),
            "`groups.FA` is 'fa.csv'. Give one source",
        ),
        (
            MINIMAL_CONFIG.replace("table: fa.csv", "maps: {id}.nii"),
            "put paths that contain {braces} in quotes",
        ),
        (MINIMAL_CONFIG.replace("FA:", "../FA:"), "`groups` has '../FA'"),
        (MINIMAL_CONFIG.replace("FA:", "Concatenation:"), "Rename that group"),
        ("", "contains no settings"),
    ],
)
def test_invalid_config_is_reported(study, text, expected):
    write_config(text)
    assert expected in study.get_validation_error()


def test_more_than_six_groups_require_explicit_configurations(study):
    study.config["groups"] = {name: {"table": "fa.csv"} for name in "ABCDEFG"}
    assert "List the subsets in `ensemble.configurations`" in study.write().get_validation_error()


def test_only_rf_auc_cor_limits_the_feature_count(study):
    wide_table = pd.DataFrame(
        np.random.default_rng(0).normal(size=(24, 4989)).round(2), study.subject_ids
    )
    wide_table.add_prefix("v").to_csv("wide.csv", index_label="participant_id")
    study.config["groups"]["wide"] = {"table": "wide.csv"}
    study.config["selection"] = {}
    message = study.write().get_validation_error()
    assert "5,001 features (FA: 12; wide: 4,989)" in message
    assert "leave rf-auc-cor out of `selection.methods`" in message
    for selection in ({"methods": ["pca", "svm"]}, {"groups": ["wide"]}):
        study.config["selection"] = selection
        study.write()
        assert check_study().groups["wide"].feature_count == 4989


def test_input_in_an_output_directory_is_rejected(study):
    Path("results/features").mkdir(parents=True)
    Path("results/features/FA.tsv").write_text(Path("fa.csv").read_text())
    study.config["groups"]["FA"]["table"] = "results/features/FA.tsv"
    assert "Move the input elsewhere" in study.write().get_validation_error()
