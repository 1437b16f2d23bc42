"""The ridge family against scikit-learn, and through every stage of the workflow."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from brainvote.models.ridge import RidgeFamily
from brainvote.preprocessing.features import PreprocessedFeatures
from brainvote.splits import InnerSplits
from predicting import predict_sheet
from studies import make_splits, read_result_table, run_snakemake


@pytest.mark.parametrize("feature_count", [1, 6, 400])
def test_decision_values_match_scikit_learn(feature_count):
    labels = (np.arange(60) % 3 == 0).astype(int)
    values = np.random.default_rng(0).normal(size=(60, feature_count)) + 0.5 * labels[:, None]
    splits = make_splits(labels)
    request = InnerSplits.from_outer_splits(splits, "nested", "weights", 3, 0).make_refit_request(
        splits, 0
    )
    features = PreprocessedFeatures(values.astype(np.float32), splits)
    candidates = RidgeFamily.list_candidates({"C": [100, 0.01, 1]})
    (actual,) = RidgeFamily(features).predict_candidates(0, candidates, [request])

    scaled = features.transform(0, request.training_indices).astype(np.float64)
    for candidate, outputs in zip(candidates, actual, strict=True):
        model = LogisticRegression(C=candidate["C"] / feature_count, solver="newton-cg", tol=1e-10)
        model.fit(scaled[request.training_indices], request.labels, request.weights)
        expected = model.decision_function(scaled[request.test_indices])
        np.testing.assert_allclose(outputs, expected, atol=1e-4)


def test_constant_features_give_the_prior_log_odds():
    splits = make_splits((np.arange(40) % 4 == 0).astype(int), None, 2)
    request = InnerSplits.from_outer_splits(splits, "nested", "none", 2, 0).make_refit_request(
        splits, 0
    )
    family = RidgeFamily(PreprocessedFeatures(np.ones((40, 3), np.float32), splits))
    (outputs,) = family.predict_candidates(0, [{"C": 1}], [request])
    np.testing.assert_allclose(outputs, np.log(1 / 3), atol=1e-6)


@pytest.mark.slow
def test_ridge_runs_through_permutations_importance_and_predict(study, tmp_path_factory):
    study.config["ensemble"] = {"models": ["ridge"], "balancing": ["none"]}
    study.config["evaluation"] |= {"protocols": ["nested"], "permutations": 19}
    # Age separates the classes of this study, so no label could be permuted conditionally on it.
    study.config |= {"final_models": True, "covariates": []}
    run_snakemake(study.write().directory)

    assert set(read_result_table(study.directory, "choices")["model"]) == {"ridge"}
    p_values = read_result_table(study.directory, "permutations").set_index("metric")["p"]
    assert p_values["auc"] == 0.05
    groups = pd.read_csv(study.directory / "results/importance/groups.tsv", sep="\t")
    assert json.loads(groups["models"][0]) == {"ridge": 6}
    assert "a ridge logistic regression" in (study.directory / "results/report.html").read_text()
    predictions = predict_sheet(study.directory, study.sheet, tmp_path_factory.mktemp("prediction"))
    assert (predictions["predicted"] == study.sheet["diagnosis"]).mean() > 0.9
