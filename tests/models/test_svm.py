import numpy as np
import pytest
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from brainvote.estimators import GramSVC
from brainvote.models import svm
from brainvote.preprocessing.features import StoredGramProvider
from brainvote.preprocessing.gram import save_gram_matrices
from brainvote.splits import InnerSplits, compute_balanced_weights
from brainvote.tasks.base import FitRequest
from studies import make_splits

GRID = {"C": [0.01, 0.1, 1, 10, 100], "degree": [1, 2, 3], "gamma": [0.1, 1, 10]}


def make_reference_svc(parameters, feature_count, class_weight):
    return SVC(
        C=parameters["C"],
        kernel=parameters["kernel"],
        degree=parameters.get("degree", 1),
        gamma=parameters.get("gamma", 1) / feature_count,
        coef0=1,
        tol=1e-7,
        class_weight=class_weight,
    )


def make_cohort(feature_count):
    rng = np.random.default_rng(feature_count)
    labels = (np.arange(60) % 3 == 0).astype(int)
    values = rng.normal(size=(60, feature_count)) + 2 / np.sqrt(feature_count) * labels[:, None]
    return (values * rng.uniform(1e-4, 50, feature_count)).astype(np.float32), labels


@pytest.mark.parametrize("feature_count", [8, 5000])
@pytest.mark.parametrize("balancing", ["none", "weights"])
def test_family_matches_svc_on_concatenation_with_missing_values(
    tmp_path, feature_count, balancing
):
    values, labels = make_cohort(feature_count)
    values[np.random.default_rng(0).random(values.shape) < 0.05] = np.nan
    splits = make_splits(labels)
    paths = [tmp_path / "narrow.npy", tmp_path / "wide.npy"]
    for path, part in zip(paths, np.split(values, [feature_count // 4], axis=1), strict=True):
        save_gram_matrices(part, splits.training_masks, path)
    inner_splits = InnerSplits.from_outer_splits(splits, "nested", balancing, 3, 0)
    requests = [
        inner_splits.make_inner_requests(splits, 1)[0],
        inner_splits.make_refit_request(splits, 1),
    ]
    family = svm.SvmFamily(StoredGramProvider(paths, splits))
    candidates = family.list_candidates(GRID)

    scaler = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    scaled = scaler.fit(values[splits.training_masks[1]].astype(float)).transform(
        values.astype(float)
    )
    assert len(candidates) == 30
    for request, outputs in zip(
        requests, family.predict_candidates(1, candidates, requests), strict=True
    ):
        for parameters, actual in zip(candidates, outputs, strict=True):
            model = make_reference_svc(
                parameters, feature_count, "balanced" if balancing == "weights" else None
            )
            expected = model.fit(
                scaled[request.training_indices], request.labels
            ).decision_function(scaled[request.test_indices])
            np.testing.assert_allclose(actual, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    "parameters",
    [{"kernel": "poly", "degree": 2, "C": 1}, {"kernel": "rbf", "gamma": 0.5, "C": 10}],
)
def test_estimator_matches_svc(parameters):
    values, labels = make_cohort(40)
    reference = make_pipeline(StandardScaler(), make_reference_svc(parameters, 40, None))
    np.testing.assert_allclose(
        GramSVC(**parameters).fit(values[:45], labels[:45]).decision_function(values[45:]),
        reference.fit(values[:45], labels[:45]).decision_function(values[45:]),
        atol=1e-4,
    )


@pytest.mark.parametrize("seed", range(8))
def test_regularization_path_matches_svc_on_overlapping_duplicate_scans(seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(150) % (2 + seed % 2) == 0
    values = (rng.normal(size=(150, 2)) + labels[:, None]).round(seed % 3)
    gram = values @ values.T / 2
    kernel = svm.apply_kernel(gram, gram.diagonal(), gram.diagonal(), {"kernel": "rbf", "gamma": 1})
    request = FitRequest(
        np.arange(150), labels.astype(int), compute_balanced_weights(labels.astype(int)), None, 0
    )
    for cost, coefficients, intercept in zip(
        GRID["C"], *svm.solve_svm(kernel, request, GRID["C"]), strict=True
    ):
        reference = SVC(C=cost, kernel="precomputed", class_weight="balanced", tol=1e-7).fit(
            kernel, labels
        )
        np.testing.assert_allclose(
            kernel @ coefficients + intercept, reference.decision_function(kernel), atol=2e-3
        )


def test_feature_constant_in_training_is_ignored():
    values, labels = make_cohort(8)
    values[:45, 0] = 0.1
    model = GramSVC(kernel="rbf").fit(values[:45], labels[:45])
    before = model.decision_function(values[45:])
    values[45:, 0] = 1e6
    np.testing.assert_array_equal(model.decision_function(values[45:]), before)
