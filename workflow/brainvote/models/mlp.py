"""The multilayer perceptron, trained in the span of its training scans.

Gradient descent only adds multiples of training scans to a first-layer unit's weights. The network
therefore stores those multiples and reads the features through their Gram matrix, so the cost of
a step does not depend on the feature count.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from math import sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from brainvote.models.registry import Hyperparameters, ParameterGrid
from brainvote.preprocessing.features import FittedSteps, GramProvider, PreprocessedFeatures
from brainvote.tasks.base import FitRequest
from brainvote.utils.typing import FloatArray, IntArray

_EPOCH_COUNT = 40
_LEARNING_RATE = 0.04
_FIRST_LAYER_LEARNING_RATE = 0.05
_FIRST_LAYER_INIT_SCALE = 0.4
_BETA_1, _BETA_2, _EPSILON = 0.9, 0.99, 1e-12


@dataclass(frozen=True)
class MlpBatch:
    """Networks of one architecture, stacked along axis 0 of every array.

    `weights[0]` holds the dual coefficients, of shape (network_count, training_count, unit_count).
    """

    activation: str
    weights: list[FloatArray]
    biases: list[FloatArray]

    def compute_activations(self, first_layer_sums: FloatArray) -> list[FloatArray]:
        """Return the activations of each hidden layer, followed by the logits."""
        layers: list[FloatArray] = [first_layer_sums + self.biases[0]]
        for weights, bias in zip(self.weights[1:], self.biases[1:], strict=True):
            if self.activation == "relu":
                np.maximum(layers[-1], 0, out=layers[-1])
            else:
                np.tanh(layers[-1], out=layers[-1])
            layers.append(layers[-1] @ weights + bias)
        return layers

    def compute_logits(self, gram: FloatArray) -> FloatArray:
        """Map `gram` of shape (..., scan_count, training_count) to (network_count, scan_count)."""
        return self.compute_activations(gram.astype(np.float64) @ self.weights[0])[-1][..., 0]


def train_mlp_batch(
    gram: FloatArray, labels: IntArray, weights: FloatArray, parameters: Hyperparameters, seed: int
) -> MlpBatch:
    """Train a batch of networks on the log loss, by full-batch Adam.

    Parameters
    ----------
    gram : shape (network_count, training_count, training_count)
    labels, weights : shape (network_count, training_count)
        Binary labels and sample weights. A scan of weight 0 is ignored.
    parameters
        `activation`, `layers` and `units`.
    """
    network_count, scan_count = weights.shape
    unit_count = parameters["units"]
    layer_sizes = [unit_count] * parameters["layers"] + [1]
    shapes = [*pairwise(layer_sizes), *((1, size) for size in layer_sizes)]
    gram = gram.astype(np.float32, copy=False)
    targets = labels.astype(np.float32)[..., None]
    fractions = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)[:, None, :]

    # All parameters but the first layer's weights share one buffer, so Adam is a single update.
    dense, gradient, mean, variance = np.zeros(
        (4, network_count * sum(rows * columns for rows, columns in shapes)), np.float32
    )
    dense_weights, biases = _split_parameter_buffer(dense, network_count, shapes)
    weight_gradients, bias_gradients = _split_parameter_buffer(gradient, network_count, shapes)
    rng = np.random.default_rng(seed)
    for array in dense_weights:
        array[:] = rng.uniform(-1, 1, array.shape) * np.sqrt(6 / sum(array.shape[1:]))
    biases[0][:] = rng.uniform(-1, 1, biases[0].shape) * _FIRST_LAYER_INIT_SCALE
    dual = rng.standard_normal((network_count, scan_count, unit_count), np.float32)
    dual *= fractions.mT > 0
    dual *= _FIRST_LAYER_INIT_SCALE / (np.sqrt(fractions @ (gram @ dual) ** 2) + _EPSILON)
    networks = MlpBatch(parameters["activation"], [dual, *dense_weights], biases)

    sums = gram @ dual
    dual_mean = np.zeros_like(dual)
    dual_variance = np.zeros((network_count, 1, unit_count), np.float32)
    ones = np.ones((1, scan_count), np.float32)
    for epoch in range(1, _EPOCH_COUNT + 1):
        layers = networks.compute_activations(sums)
        error = (np.tanh(layers[-1] / 2) / 2 + 0.5 - targets) * fractions.mT
        for depth in reversed(range(len(dense_weights))):
            inputs, transposed = layers[depth], dense_weights[depth].mT
            np.matmul(inputs.mT, error, out=weight_gradients[depth])
            np.matmul(ones, error, out=bias_gradients[depth + 1])
            error = error * transposed if error.shape[2] == 1 else error @ transposed
            error *= inputs > 0 if networks.activation == "relu" else 1 - inputs * inputs
        np.matmul(ones, error, out=bias_gradients[0])

        correction = sqrt(1 - _BETA_2**epoch)
        mean += (1 - _BETA_1) * (gradient - mean)
        variance += (1 - _BETA_2) * (gradient * gradient - variance)
        step_size = correction / (1 - _BETA_1**epoch) * _LEARNING_RATE
        dense -= step_size * mean / (np.sqrt(variance) + _EPSILON)

        # Adam's per-weight step size would leave the span. A per-unit step size stays in it,
        # and is normalized by the change that the step causes in that unit's sums.
        dual_mean += (1 - _BETA_1) * (error - dual_mean)
        shift = gram @ dual_mean
        dual_variance += (1 - _BETA_2) * (fractions @ (shift * shift) - dual_variance)
        rate = correction * _FIRST_LAYER_LEARNING_RATE / (np.sqrt(dual_variance) + _EPSILON)
        dual -= rate * dual_mean
        shift *= rate
        sums -= shift
    return networks


@dataclass(frozen=True)
class MlpHead:
    """A fitted network after its first layer's weights."""

    activation: str
    weights: list[FloatArray]
    biases: list[FloatArray]

    def apply(self, values: FloatArray) -> FloatArray:
        """Return the logit for each row of first-layer sums, shape (scan_count, unit_count)."""
        network = MlpBatch(self.activation, [np.empty(0), *self.weights], self.biases)
        return network.compute_activations(values[None])[-1][0, :, 0]


class MlpFamily:
    """The `ModelFamily` of MLPs. All requests of a call are trained as one batch."""

    def __init__(self, features: GramProvider) -> None:
        self._features = features

    @staticmethod
    def list_candidates(grid: ParameterGrid) -> list[Hyperparameters]:
        points = product(sorted(grid["layers"]), sorted(grid["units"]), sorted(grid["activation"]))
        return [
            {"activation": activation, "layers": layers, "units": units}
            for layers, units, activation in points
        ]

    def predict_candidates(
        self,
        split_index: int,
        candidates: Sequence[Hyperparameters],
        requests: Sequence[FitRequest],
    ) -> list[FloatArray]:
        training_indices = _pad_rows([request.training_indices for request in requests])
        test_indices = _pad_rows([request.test_indices for request in requests])
        labels = _pad_rows([request.labels for request in requests])
        weights = _pad_rows([request.weights for request in requests])
        blocks = []
        for index, request in enumerate(requests):
            weights[index, len(request.weights) :] = 0
            gram = self._features.get_gram_matrix(split_index, request.training_indices)
            rows = np.concatenate([training_indices[index], test_indices[index]])
            blocks.append(gram[np.ix_(rows, training_indices[index])])
        training_grams, test_grams = np.split(np.array(blocks, np.float32), [labels.shape[1]], 1)
        batches = (
            train_mlp_batch(training_grams, labels, weights, candidate, requests[0].seed)
            for candidate in candidates
        )
        logits = np.array([batch.compute_logits(test_grams) for batch in batches])
        return [
            logits[:, index, : len(request.test_indices)] for index, request in enumerate(requests)
        ]

    def fit_final(
        self, features: PreprocessedFeatures, parameters: Hyperparameters, request: FitRequest
    ) -> FittedSteps:
        indices = request.training_indices
        gram = features.get_gram_matrix(features.outer_splits.full_data_split_index, indices)
        network = train_mlp_batch(
            gram[np.ix_(indices, indices)][None],
            request.labels[None],
            request.weights[None],
            parameters,
            request.seed,
        )
        steps = features.export_linear_steps(indices, network.weights[0][0], np.zeros(1))
        return [*steps, MlpHead(network.activation, network.weights[1:], network.biases)]


def _split_parameter_buffer(
    buffer: FloatArray, network_count: int, shapes: Sequence[tuple[int, int]]
) -> tuple[list[FloatArray], list[FloatArray]]:
    """Return views of `buffer` with the given shapes: the weights, then the biases."""
    ends = np.cumsum([network_count * rows * columns for rows, columns in shapes])
    views = [
        block.reshape(network_count, *shape)
        for block, shape in zip(np.split(buffer, ends[:-1]), shapes, strict=True)
    ]
    return views[: len(views) // 2], views[len(views) // 2 :]


def _pad_rows(rows: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Stack rows of unequal length, padding each by repeating its start."""
    length = max(map(len, rows))
    return np.array([np.resize(row, length) for row in rows])
