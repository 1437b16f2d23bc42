"""The grid search of one model family, and the held-out predictions that it produces."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Self

import numpy as np

from brainvote.models.registry import Hyperparameters, ModelFamily, ParameterGrid
from brainvote.splits import InnerSplits, OuterSplits
from brainvote.tasks.base import Calibrator, FitRequest, find_first_minimum
from brainvote.utils.io import write_atomically
from brainvote.utils.typing import FloatArray, IntArray, StrArray


@dataclass(frozen=True)
class Predictions:
    """The held-out predictions of one tuned model; all that later steps need of it.

    Attributes
    ----------
    parameters : shape (tuning_count,)
        The selected hyperparameters, as JSON.
    inner_losses : shape (tuning_count,)
        The tuning loss of `inner_predictions`.
    inner_predictions : shape (tuning_count, scan_count, output_count)
        NaN outside the tuning set.
    test_predictions : shape (repeat_count, scan_count, output_count)
    cpu_seconds : shape ()
        The time over all folds, or NaN if it was not measured.
    """

    parameters: StrArray
    inner_losses: FloatArray
    inner_predictions: FloatArray
    test_predictions: FloatArray
    cpu_seconds: FloatArray = field(default_factory=lambda: np.array(np.nan))

    @classmethod
    def gather(
        cls,
        alternatives: Sequence["Predictions"],
        selected_indices: IntArray,
        splits: OuterSplits,
        inner_splits: InnerSplits,
    ) -> Self:
        """Take, for each tuning set, the alternative at `selected_indices`."""
        selected = [alternatives[index] for index in selected_indices]
        test_predictions = np.empty_like(alternatives[0].test_predictions)
        for (repeat, _), mask, tuning_index in zip(
            splits.repeat_fold_pairs,
            splits.test_masks,
            inner_splits.tuning_index_by_split,
            strict=True,
        ):
            test_predictions[repeat, mask] = selected[tuning_index].test_predictions[repeat, mask]
        return cls(
            np.array([item.parameters[index] for index, item in enumerate(selected)]),
            np.array([item.inner_losses[index] for index, item in enumerate(selected)]),
            np.array([item.inner_predictions[index] for index, item in enumerate(selected)]),
            test_predictions,
            np.array(np.mean([item.cpu_seconds for item in selected])),
        )


def save_predictions(path: Path, predictions: Mapping[str, Predictions]) -> None:
    """Store named predictions in one `.npz` file."""
    arrays = {
        f"{index}.{name}": array
        for index, item in enumerate(predictions.values())
        for name, array in vars(item).items()
    }
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, allow_pickle=False, keys=list(predictions), **arrays)


def load_predictions(paths: Sequence[Path]) -> dict[str, Predictions]:
    """Load and merge files written by `save_predictions`."""
    predictions = {}
    for path in paths:
        with np.load(path, allow_pickle=False) as archive:
            for index, key in enumerate(archive["keys"].tolist()):
                arrays = (archive[f"{index}.{item.name}"] for item in fields(Predictions))
                predictions[key] = Predictions(*arrays)
    return predictions


@dataclass(frozen=True)
class TuningResult:
    """The best candidate of one tuning set.

    `inner_predictions` has shape (scan_count, output_count), with NaN outside the tuning set.
    """

    parameters: Hyperparameters
    calibrator: Calibrator
    inner_loss: float
    inner_predictions: FloatArray


def tune_hyperparameters(
    family: ModelFamily,
    grid: ParameterGrid,
    splits: OuterSplits,
    inner_splits: InnerSplits,
    tuning_index: int,
    fold_families: Sequence[ModelFamily] = (),
) -> TuningResult:
    """Select the point of `grid` whose calibrated inner predictions have the lowest loss.

    `fold_families` replace `family` if each inner fold has its own features.
    """
    task, candidates = splits.task, family.list_candidates(grid)
    requests = inner_splits.make_inner_requests(splits, tuning_index)
    split_index = int(inner_splits.split_index_by_tuning[tuning_index])

    def predict_held_out(batch: Sequence[FitRequest]) -> list[FloatArray]:
        if not fold_families:
            return family.predict_candidates(split_index, candidates, batch)
        return [
            fold_family.predict_candidates(split_index, candidates, [request])[0]
            for fold_family, request in zip(fold_families, batch, strict=True)
        ]

    outputs = [
        np.hstack(predict_held_out(batch))
        for batch in zip(*map(task.decompose, requests), strict=True)
    ]
    held_out_indices = np.concatenate([request.test_indices for request in requests])
    labels = splits.labels[held_out_indices]
    weights = inner_splits.compute_score_weights(splits.labels, tuning_index)[held_out_indices]
    predictions, calibrators = task.calibrate(np.array(outputs), labels, weights)
    losses = task.compute_loss(predictions, labels, weights)
    best = int(find_first_minimum(losses))
    inner_predictions = np.full((len(splits.labels), task.output_count), np.nan)
    inner_predictions[held_out_indices] = predictions[best]
    return TuningResult(candidates[best], calibrators[best], float(losses[best]), inner_predictions)


def run_grid_search(
    get_family: Callable[[int], ModelFamily],
    grid: ParameterGrid,
    splits: OuterSplits,
    inner_splits: InnerSplits,
    list_fold_families: Callable[[int], Sequence[ModelFamily]] = lambda _: (),
) -> Predictions:
    """Tune on each tuning set, then refit and predict on each outer split that uses it.

    Parameters
    ----------
    get_family
        Takes the index of a tuning set, and returns the family bound to that set's features.
    list_fold_families
        Takes the same index, and returns `fold_families` of `tune_hyperparameters`.
    """
    task, results = splits.task, []
    test_predictions = np.full((*splits.test_fold_indices.shape, task.output_count), np.nan)
    for tuning_index in range(inner_splits.tuning_count):
        family = get_family(tuning_index)
        result = tune_hyperparameters(
            family, grid, splits, inner_splits, tuning_index, list_fold_families(tuning_index)
        )
        results.append(result)
        for split_index in inner_splits.list_split_indices(tuning_index):
            request = inner_splits.make_refit_request(splits, split_index)
            outputs = np.vstack(
                [
                    family.predict_candidates(split_index, [result.parameters], [subproblem])[0]
                    for subproblem in task.decompose(request)
                ]
            )
            repeat, _ = splits.repeat_fold_pairs[split_index]
            test_predictions[repeat, request.test_indices] = result.calibrator.predict(outputs)
    if not np.isfinite(test_predictions).all():
        raise FloatingPointError(
            "Some predictions are not finite. Look for extreme feature values."
        )
    return Predictions(
        parameters=np.array([json.dumps(result.parameters) for result in results]),
        inner_losses=np.array([result.inner_loss for result in results]),
        inner_predictions=np.array([result.inner_predictions for result in results]),
        test_predictions=test_predictions,
    )
