from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_classification, make_moons
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from brainvote.estimators import SpanMLPClassifier
from brainvote.models import mlp
from studies import REPOSITORY_ROOT


def load_tract_dataset():
    directory = REPOSITORY_ROOT / "examples/als-tracts"
    values = pd.read_csv(directory / "fa.csv", index_col=0).iloc[:, ::4]
    return values.fillna(values.median()).to_numpy(), pd.read_csv(directory / "subjects.csv")[
        "class"
    ]


def make_wide_dataset():
    rng = np.random.default_rng(4)
    labels = np.arange(90) % 2
    values = rng.normal(size=(90, 1000))
    values[:, :50] += 0.5 * labels[:, None]
    return values, labels


DATASETS = {
    "tracts": load_tract_dataset,
    "wide": make_wide_dataset,
    "moons": lambda: make_moons(200, noise=0.3, random_state=5),
    "clusters": lambda: make_classification(200, 30, n_informative=6, random_state=5),
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("dataset_name", DATASETS)
def test_held_out_auc_is_not_below_scikit_learn(dataset_name):
    values, labels = DATASETS[dataset_name]()
    gains = np.zeros((4, 3))
    architectures = product(["relu", "tanh"], [1, 2])
    for (index, (activation, layers)), seed in product(enumerate(architectures), range(3)):
        splitter = StratifiedKFold(4, shuffle=True, random_state=seed)
        model = SpanMLPClassifier(activation=activation, layers=layers, random_state=seed)
        reference = MLPClassifier((32,) * layers, activation, random_state=seed)
        actual_auc, reference_auc = (
            cross_val_score(estimator, values, labels, cv=splitter, scoring="roc_auc").mean()
            for estimator in (model, make_pipeline(StandardScaler(), reference))
        )
        gains[index, seed] = actual_auc - reference_auc
    assert gains.mean() >= 0
    assert gains.mean(axis=1).min() > -0.03


def test_dual_coefficients_equal_network_on_features():
    values, labels = make_wide_dataset()
    model = SpanMLPClassifier(activation="tanh", random_state=0).fit(values[:60], labels[:60])
    scaled = StandardScaler().fit(values[:60]).transform(values)
    (dual_coefficients, output), (hidden_bias, output_bias) = (
        model.network_.weights,
        model.network_.biases,
    )
    first_layer = scaled[:60].T @ dual_coefficients[0] / values.shape[1]
    logits = np.tanh(scaled @ first_layer + hidden_bias[0]) @ output[0] + output_bias[0]
    np.testing.assert_allclose(
        model.predict_proba(values)[:, 1:], 1 / (1 + np.exp(-logits)), atol=1e-4
    )


def test_zero_weight_scans_do_not_affect_training():
    values, labels = make_wide_dataset()
    weights = (np.arange(90) < 70)[None].astype(float)

    def train_and_predict(values, labels):
        gram = values @ values.T / 1000
        parameters = {"activation": "relu", "layers": 2, "units": 8}
        return mlp.train_mlp_batch(gram[None], labels[None], weights, parameters, 0).compute_logits(
            gram[:70]
        )

    before = train_and_predict(values, labels)
    values[70:], labels[70:] = 3 * values[70:], 1 - labels[70:]
    np.testing.assert_array_equal(train_and_predict(values, labels), before)


def test_class_weights_raise_minority_recall():
    values, labels = make_classification(
        900, 2, n_redundant=0, weights=[0.9], class_sep=0.4, random_state=1
    )
    recall = {
        weight: SpanMLPClassifier(class_weight=weight, random_state=0)
        .fit(values[:400], labels[:400])
        .predict(values[400:][labels[400:] == 1])
        .mean()
        for weight in (None, "balanced")
    }
    assert recall["balanced"] > recall[None] + 0.15
