"""The features of new scans, and a trained model's predictions and flags for them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from brainvote.dataset.scan import Scan
from brainvote.inference.model_file import TrainedModel
from brainvote.tasks.classification import Classification
from brainvote.tasks.metrics import predict_labels
from brainvote.utils.typing import FloatArray, IntArray

# Missing values are imputed by the training median, so the outlier score cannot reveal them.
_MISSING_FRACTION_THRESHOLD = 0.25
# In SDs of the features. The RMS over the training scans is at most 1, the features' own SD.
_MAX_CONFOUND_CORRECTION = 3


@dataclass(frozen=True)
class InferenceBatch:
    """The scans to predict.

    Attributes
    ----------
    groups : each of shape (scan_count, feature_count)
    confounds, site_indices
        As in `OuterSplits`.
    qc_failures
        For each scan, a verb phrase for each quality check that it fails.
    """

    scans: list[Scan]
    groups: dict[str, FloatArray]
    confounds: FloatArray
    site_indices: IntArray
    qc_failures: list[list[str]]

    def predict_probabilities(self, model: TrainedModel) -> dict[str, FloatArray]:
        """Return shape (scan_count, class_count) for each configuration label."""
        return model.predictor.predict(self.groups, self.confounds, self.site_indices)

    def list_flags(self, model: TrainedModel) -> list[list[str]]:
        """Return, for each scan, the reasons why its predictions are unreliable."""
        flags = []
        for index, failures in enumerate(self.qc_failures):
            scan_flags = []
            for name, detector in model.predictor.outlier_detectors.items():
                values = self.groups[name][[index]]
                if not detector.compute_outlier_scores(values)[0] <= 1:
                    scan_flags.append(f"far from the training data in {name}")
                is_missing = detector.get_missing_mask(values)[0]
                if is_missing.any() and is_missing.mean() >= _MISSING_FRACTION_THRESHOLD:
                    scan_flags.append(
                        f"lacks {is_missing.sum():,} of the {len(is_missing):,} features in {name}"
                    )
            correction = model.predictor.compute_confound_correction(self.confounds[index])
            if correction > _MAX_CONFOUND_CORRECTION:
                scan_flags.append("its confounds are far from the training data")
            flags.append(
                scan_flags + [f"fails quality control: it {failure}" for failure in failures]
            )
        return flags

    def build_table(
        self, model: TrainedModel, probabilities: Mapping[str, FloatArray]
    ) -> pd.DataFrame:
        """Return a row for each scan and configuration, from `predict_probabilities`."""
        values = np.stack(list(probabilities.values()), axis=1)
        table = pd.DataFrame(
            [
                (scan.id, scan.visit, model.contrast, label)
                for scan in self.scans
                for label in probabilities
            ],
            columns=["id", "visit", "contrast", "configuration"],
        )
        return table.assign(
            **Classification.build_prediction_columns(values, model.class_names)
        ).assign(
            predicted=np.array(model.class_names)[predict_labels(values).ravel()],
            best=table["configuration"] == model.best_configuration,
            flag=np.repeat(
                ["; ".join(scan_flags) for scan_flags in self.list_flags(model)], len(probabilities)
            ),
            study=model.study,
            members=table["configuration"].map(model.member_descriptions),
        )


def concatenate_prediction_tables(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate the tables of several contrasts, with all probabilities before `predicted`."""
    trailing_columns = list(tables[0].loc[:, "predicted":])
    table = pd.concat(tables)
    return table[[*(name for name in table if name not in trailing_columns), *trailing_columns]]
