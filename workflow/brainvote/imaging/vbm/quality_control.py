"""Quality control metrics of T1 scans and of precomputed maps, and tissue volumes."""

import csv
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from brainvote.imaging.quality_control import QualityMetrics
from brainvote.utils.typing import BoolArray, FloatArray, StrArray

# Wide enough for a small, badly atrophied brain and for a large young one.
_TISSUE_VOLUME_RANGES_ML = {"gm_ml": (300, 1200), "wm_ml": (180, 1000)}


@dataclass(frozen=True)
class T1QualityMetrics(QualityMetrics):
    """Quality control metrics of a cohort's T1 scans.

    Attributes
    ----------
    volumes : shape (scan_count, 3)
        Grey matter, white matter and CSF volumes, in ml.
    stripped : shape (scan_count,)
        Whether each input scan was skull-stripped.
    """

    STAGE = "vbm"
    MAX_FIT_BELOW_MEDIAN = 0.15

    volumes: FloatArray
    stripped: BoolArray

    def get_tissue_volumes(self) -> dict[str, FloatArray]:
        """Return each tissue volume and the total intracranial volume in ml, by column name."""
        columns = [*self.volumes.T, self.volumes.sum(axis=1)]
        return dict(zip(("gm_ml", "wm_ml", "csf_ml", "tiv_ml"), np.round(columns, 2), strict=True))

    def get_measurements(self) -> dict[str, NDArray[Any]]:
        """Return the columns of the quality control table, including the tissue volumes."""
        return super().get_measurements() | self.get_tissue_volumes()

    def list_qc_failures(self, limits: Mapping[str, float]) -> list[list[str]]:
        """List the failed checks of each scan, including implausible tissue volumes."""
        failures, volumes = super().list_qc_failures(limits), self.get_tissue_volumes()
        for (column, (min_ml, max_ml)), tissue in zip(
            _TISSUE_VOLUME_RANGES_ML.items(), ("grey", "white"), strict=True
        ):
            for scan_failures, volume_ml in zip(failures, volumes[column], strict=True):
                if not min_ml <= volume_ml <= max_ml:
                    scan_failures.append(
                        f"has {volume_ml:,.0f} ml of {tissue} matter, "
                        f"outside the range {min_ml} to {max_ml:,} ml"
                    )
        return failures


@dataclass(frozen=True)
class MapQualityMetrics(QualityMetrics):
    """Quality control metrics of precomputed maps; the cohort mean serves as the template."""

    STAGE = "vbm"
    MAX_FIT_BELOW_MEDIAN = 0.25


def read_intracranial_volumes(
    table_path: Path, subject_ids: StrArray, visits: StrArray
) -> FloatArray:
    """Read the total intracranial volume of each scan from the VBM stage's table.

    Parameters
    ----------
    table_path
        Path of `tissue_volumes.tsv`.
    subject_ids, visits : shape (scan_count,)
        Identifiers of the scans to read.

    Returns
    -------
    FloatArray of shape (scan_count, 1)
        Volumes in ml.
    """
    with table_path.open(encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file, delimiter="\t")
        tiv_by_scan = {(row["id"], row["visit"]): float(row["tiv_ml"]) for row in rows}
    return np.array(
        [[tiv_by_scan[key]] for key in zip(subject_ids.tolist(), visits.tolist(), strict=True)]
    )
