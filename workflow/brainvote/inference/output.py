"""The output of `brainvote predict`: its two tables and its console summary."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from brainvote.inference.batch import InferenceBatch, concatenate_prediction_tables
from brainvote.inference.external_validation import build_validation_table
from brainvote.inference.model_file import ModelFile, TrainedModel
from brainvote.tasks.metrics import METRIC_NAMES
from brainvote.utils.errors import format_list
from brainvote.utils.io import write_atomically

_PREDICTIONS_HEADER_PREFIX = b"id\tvisit\tcontrast\tconfiguration\tprobability"
_VALIDATION_HEADER_PREFIX = b"study\tcontrast\tconfiguration\tmetric\tvalue"


def format_prediction_summary(trained_model: TrainedModel, table: pd.DataFrame) -> Iterator[str]:
    """Yield the lines that report the best configuration's predictions and the flagged scans."""
    best_rows = table[table["best"]]
    counts = (
        f"{(best_rows['predicted'] == name).sum()} {name}" for name in trained_model.class_names
    )
    yield (
        f"\n{trained_model.contrast}, {trained_model.study} study: its best configuration, "
        f"{trained_model.best_configuration} "
        f"({trained_model.member_descriptions[trained_model.best_configuration]}), predicts "
        f"{', '.join(counts)}."
    )
    flagged = best_rows[best_rows["flag"] != ""]
    lines = [
        f"{'/'.join(filter(None, [row.id, row.visit]))}: {row.flag}" for row in flagged.itertuples()
    ]
    if lines:
        yield f"Flagged as unreliable: {len(lines)} of {len(best_rows)} scans."
        yield "  " + format_list(lines, "\n  ")


def format_validation_summary(table: pd.DataFrame) -> Iterator[str]:
    """Yield the lines that report a table from `build_validation_table`."""
    best_rows = table[table["best"]]
    first_row = best_rows.iloc[0]
    yield (
        f"Validation on {first_row['people']} new subjects ({first_row['scans']} scans), "
        "95% intervals:"
    )
    yield f"  {first_row['configuration']:<19}{'observed':<21}expected ({first_row['protocol']})"
    for row in best_rows.itertuples():
        observed = _format_estimate(row.value, row.ci_low, row.ci_high)
        expected = _format_estimate(row.expected, row.expected_low, row.expected_high)
        yield f"  {row.metric:<19}{observed:<21}{expected}"
    other_scores = table[~table["best"]].groupby("configuration", sort=False)["value"]
    if len(other_scores):
        yield f"  {'other configurations':<21}" + "  ".join(METRIC_NAMES)
    for label, values in other_scores:
        cells = (
            f"{value:<{len(name)}.2f}" for name, value in zip(METRIC_NAMES, values, strict=True)
        )
        yield f"  {label:<21}" + "  ".join(cells)


def _format_estimate(value: float, low: float, high: float) -> str:
    return f"{value:.2f} ({low:.2f} to {high:.2f})"


@dataclass(frozen=True)
class PredictionOutputs:
    """The output paths, which all derive from the value of `--out`."""

    predictions_path: Path

    @property
    def validation_path(self) -> Path:
        return self.predictions_path.parent / f"{self.predictions_path.stem}-validation.tsv"

    @property
    def work_directory(self) -> Path:
        return self.predictions_path.parent / f"{self.predictions_path.name}.work"

    def check_output_paths(self, sheet_path: Path, study_directory: Path | None) -> list[str]:
        """Return an error message for each path that must not be written.

        Only an empty file or an earlier output may be replaced, which protects all inputs.
        """
        header_prefixes = {
            self.predictions_path: _PREDICTIONS_HEADER_PREFIX,
            self.validation_path: _VALIDATION_HEADER_PREFIX,
        }
        errors = [
            f"{path} would be overwritten, but it is an input or another file that this command "
            "did not write. Pass a different --out."
            for path, prefix in header_prefixes.items()
            if path.exists()
            and (
                path.resolve() == sheet_path.resolve() or not _is_empty_or_has_prefix(path, prefix)
            )
        ]
        if study_directory and self.predictions_path.resolve().is_relative_to(
            (study_directory / "results").resolve()
        ):
            errors.append(
                f"{self.predictions_path} is in the study's results/. Pass a different --out."
            )
        return errors

    def write(
        self, model: ModelFile, batch: InferenceBatch, training_subject_ids: Collection[str]
    ) -> list[str]:
        """Predict `batch`, write the tables, and return the lines of the summary.

        The subjects in `training_subject_ids` are predicted, but excluded from the validation.
        """
        subject_ids = np.array([scan.id for scan in batch.scans])
        labels = np.array(
            ["" if scan.id in training_subject_ids else scan.label for scan in batch.scans]
        )
        lines: list[str] = []
        predictions, validations = [], []
        for trained_model in model.trained_models:
            probabilities = batch.predict_probabilities(trained_model)
            predictions.append(batch.build_table(trained_model, probabilities))
            lines += format_prediction_summary(trained_model, predictions[-1])
            is_labeled = np.isin(labels, trained_model.class_names)
            missing_classes = [name for name in trained_model.class_names if name not in labels]
            if not missing_classes:
                labeled_probabilities = {
                    label: values[is_labeled] for label, values in probabilities.items()
                }
                class_indices = np.array(
                    [trained_model.class_names.index(label) for label in labels[is_labeled]]
                )
                validations.append(
                    build_validation_table(
                        trained_model, labeled_probabilities, subject_ids[is_labeled], class_indices
                    )
                )
                lines += format_validation_summary(validations[-1])
            elif any(scan.label for scan in batch.scans):
                lines.append(
                    "No validation: no new subject has the label "
                    f"{format_list(missing_classes, ' or ')}."
                )
        known_labels = {
            "",
            *(name for trained_model in model.trained_models for name in trained_model.class_names),
        }
        if unknown_labels := sorted(set(labels.tolist()) - known_labels):
            lines.append(
                "\nThese labels are in no contrast and were not validated: "
                f"{format_list(unknown_labels)}."
            )

        self.validation_path.unlink(missing_ok=True)
        _write_prediction_table(concatenate_prediction_tables(predictions), self.predictions_path)
        lines.append(f"\nPredictions, for research and not for diagnosis: {self.predictions_path}")
        if validations:
            _write_prediction_table(pd.concat(validations), self.validation_path)
            lines.append(f"Validation: {self.validation_path}")
        return lines


def _is_empty_or_has_prefix(path: Path, prefix: bytes) -> bool:
    """Return whether `path` is a file that starts with `prefix`, or is empty, as from `mktemp`."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(prefix)) in (prefix, b"")


def _write_prediction_table(table: pd.DataFrame, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        table.to_csv(temporary_path, sep="\t", index=False, lineterminator="\n")
