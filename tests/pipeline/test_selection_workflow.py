"""An end-to-end run of the selection study: three contrasts from one sheet."""

import pandas as pd
import pytest

from studies import SMALL_GRIDS, StudyDirectory, read_result_table, run_snakemake

CONTRASTS = [["NC", "AD"], ["NC", "MCI"], ["MCI", "AD"]]
NAMES = ["-vs-".join(classes) for classes in CONTRASTS]
CONFIGURATIONS = ["rf-auc-cor", "rf-auc-cor-k0", "rf-auc-cor-k1", "knn-rfe-pca"]

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("selection")]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """AD differs from NC in f3 alone, and MCI in f10 alone."""
    study = StudyDirectory(tmp_path_factory.mktemp("selection"))
    diagnosis = study.sheet["diagnosis"] = pd.Series(["NC", "MCI", "AD"] * 8)
    study.table.loc[diagnosis == "AD", "f3"] += 20
    study.table.loc[diagnosis == "MCI", "f10"] += 20
    del study.config["ensemble"]
    study.config |= {
        "contrasts": CONTRASTS,
        "selection": {"k": [1, 0], "methods": ["knn-rfe-pca", "rf-auc-cor"], "balancing": ["none"]},
        "models": SMALL_GRIDS,
        "evaluation": {"protocols": ["nested"], "folds": 4, "repeats": 1, "inner_folds": 3},
    }
    run_snakemake(study.write().directory)
    return study


def test_each_configuration_tests_each_subject_of_its_contrast_once(finished):
    labels = finished.sheet.set_index("participant_id")["diagnosis"]
    branches = read_result_table(finished.directory, "predictions").groupby(
        ["study", "contrast", "configuration"], sort=False
    )
    assert [key for key, _ in branches] == [
        ("selection", name, label) for name in NAMES for label in CONFIGURATIONS
    ]
    for (_, name, label), rows in branches:
        classes = CONTRASTS[NAMES.index(name)]
        tested_labels = rows.set_index("id")["label"].sort_index()
        assert list(tested_labels.items()) == list(labels[labels.isin(classes)].items())
        if label == "rf-auc-cor":
            assert ((rows["probability"] > 0.5) == (rows["label"] == classes[1])).all()


def test_each_contrast_selects_its_own_feature(finished):
    features = (
        read_result_table(finished.directory, "selected").groupby("contrast")["feature"].agg(set)
    )
    assert (features["NC-vs-AD"], features["NC-vs-MCI"]) == ({"f3"}, {"f10"})
    assert features["MCI-vs-AD"] <= {"f3", "f10"}


def test_report_has_a_conclusion_and_figures_for_each_contrast(finished):
    results = finished.directory / "results"
    page = (results / "report.html").read_text()
    for reference, positive in CONTRASTS:
        assert f"Can these scans tell {positive} from {reference}?" in page
    assert page.count("What RF-AUC-Cor selected") == 3
    assert {path.stem for path in results.glob("figures/*.svg")} == {
        f"{name}_none_{figure}"
        for name in NAMES
        for figure in ("methods", "selector", "selection_roc")
    }
    timings = pd.read_csv(results / "timings.tsv", sep="\t")
    assert timings.query("seconds > 0")["configuration"].tolist() == CONFIGURATIONS * 3
