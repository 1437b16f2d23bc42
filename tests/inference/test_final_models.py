"""A final model trained on a fold's training subjects reproduces that fold's predictions."""

import numpy as np
import pytest

from brainvote.experiment.combiners import combine_predictions
from brainvote.experiment.execution import cross_validate_experiment
from brainvote.experiment.presets import SELECTION_METHODS, build_ensemble, build_selection
from brainvote.inference.predictor import OutlierDetector, Predictor
from brainvote.inference.serialization import deserialize_predictor, serialize_predictor
from brainvote.model_selection.undersampling import TuningSettings
from studies import SMALL_GRIDS, make_pool, make_splits, with_covariates

CASES = [("none", 2, False), ("iht", 2, False), ("weights", 3, True)]


def make_cohort(class_count, is_adjusted):
    rng = np.random.default_rng(0)
    subject_indices = np.repeat(np.arange(42), 2)
    labels = np.minimum(subject_indices % (class_count + 1), class_count - 1)
    groups = {name: rng.normal(size=(84, 15)) + 0.5 * labels[:, None] for name in "AB"}
    groups["A"][rng.random((84, 15)) < 0.1] = np.nan
    groups["B"] = groups["B"].round()
    splits = make_splits(labels, subject_indices, fold_count=3)
    if is_adjusted:
        splits = with_covariates(splits, rng.normal(size=84), subject_indices // 20)
    return {name: values.astype(np.float32) for name, values in groups.items()}, splits


def assert_final_model_matches_fold(experiment, balancing, groups, splits):
    settings, pool = TuningSettings(balancing, 3, 0), make_pool(groups, splits)
    inner_splits = settings.make_inner_splits(pool.values, splits)
    predictions = cross_validate_experiment(experiment, pool, splits, inner_splits)
    expected = combine_predictions(experiment, predictions, splits, inner_splits)

    test_mask = splits.test_masks[1]
    training_splits = splits.select_scans(~test_mask).draw_folds(3, 1, 0)
    pool = make_pool({name: values[~test_mask] for name, values in groups.items()}, training_splits)
    inner_splits = settings.make_inner_splits(pool.values, training_splits, is_final=True)
    predictor = Predictor.fit(experiment, pool, training_splits, inner_splits)
    predictor = deserialize_predictor(serialize_predictor(predictor))

    def predict_scans(scans):
        features = {name: values[scans] for name, values in groups.items()}
        return predictor.predict(features, splits.confounds[scans], splits.site_indices[scans])

    batch, single = predict_scans(test_mask), predict_scans(np.flatnonzero(test_mask)[-1:])
    assert batch.keys() == {label for label in expected if "-k" not in label}
    for label, actual in batch.items():
        np.testing.assert_allclose(actual, expected[label][0, test_mask], atol=1e-4, err_msg=label)
        np.testing.assert_array_equal(single[label], actual[-1:])


@pytest.mark.parametrize("model_names", [["svm"], ["forest"], ["mlp"], list(SMALL_GRIDS)])
@pytest.mark.parametrize(("balancing", "class_count", "is_adjusted"), CASES)
def test_final_ensemble_reproduces_fold_predictions(
    model_names, balancing, class_count, is_adjusted
):
    groups, splits = make_cohort(class_count, is_adjusted)
    experiment = build_ensemble(list(groups), {name: SMALL_GRIDS[name] for name in model_names})
    assert_final_model_matches_fold(experiment, balancing, groups, splits)


@pytest.mark.parametrize(("balancing", "class_count", "is_adjusted"), CASES)
def test_final_selection_methods_reproduce_fold_predictions(balancing, class_count, is_adjusted):
    groups, splits = make_cohort(class_count, is_adjusted)
    experiment = build_selection(list(groups), list(SELECTION_METHODS), SMALL_GRIDS, {"k": [0, 2]})
    assert_final_model_matches_fold(experiment, balancing, groups, splits)


@pytest.mark.parametrize("feature_count", [1, 12, 2000])
def test_outlier_detector_flags_only_distant_scans(feature_count):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(560, feature_count)) + rng.normal(0, 0.3, (560, 1))
    detector = OutlierDetector.fit(values[:60])
    assert np.mean(detector.compute_outlier_scores(values[60:]) > 1) < 0.03
    assert (detector.compute_outlier_scores(values[60:] + 10) > 1).all()


def test_feature_missing_in_all_training_scans_is_not_counted_as_missing():
    detector = OutlierDetector.fit(np.array([[1, np.nan, 4], [2, np.nan, 6], [3, np.nan, 5]]))
    assert detector.get_missing_mask(np.array([[2, np.nan, np.nan]])).tolist() == [[False, True]]
