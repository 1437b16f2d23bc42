"""Synthetic cohorts: a TBSS study on disk, and feature groups in memory."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from scipy.ndimage import gaussian_filter, gaussian_filter1d

from brainvote.imaging.core.volume import Volume, save_volume
from brainvote.selection.pool import FeaturePool
from brainvote.splits import OuterSplits
from brainvote.utils.typing import BoolArray, FloatArray, IntArray

# The size of the ensemble paper's cohort.
SCAN_COUNT, CONTROL_COUNT, VOXEL_COUNT = 92, 49, 90_000
GROUP_NAMES = ("FA", "MD", "RD", "LD")
CONTRAST_NAME = "HC-vs-AD"
_GRID_SHAPE = (182, 218, 182)


def write_sample_sheet(
    study_directory: Path,
    subject_ids: Sequence[str],
    is_patient: BoolArray,
    rng: np.random.Generator,
) -> None:
    """Write participants.tsv, with an age, a sex and a site that are independent of the scans."""
    columns = {
        "participant_id": subject_ids,
        "diagnosis": np.where(is_patient, "AD", "HC"),
        "age": rng.normal(72, 7, len(subject_ids)).round(1),
        "sex": rng.choice(["F", "M"], len(subject_ids)),
        "centre": rng.choice(["north", "south", "west"], len(subject_ids)),
    }
    pd.DataFrame(columns).to_csv(study_directory / "participants.tsv", sep="\t", index=False)


def update_config(study_directory: Path, **sections: object) -> None:
    """Replace the top-level `sections` of the study's config."""
    path = study_directory / "config.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | sections, sort_keys=False))


def write_tbss_study(study_directory: Path, scan_count: int, voxel_count: int, seed: int) -> None:
    """Write a skeletonised 1 mm map for each scan and group, a mask, a sample sheet and a config.

    The maps hold smooth noise, shared factors, and a weak effect in 2% of the voxels.
    """
    rng = np.random.default_rng(seed)
    is_patient = rng.permutation(scan_count) >= round(scan_count * CONTROL_COUNT / SCAN_COUNT)
    subject_ids = [f"sub-{index:04}" for index in range(scan_count)]
    write_sample_sheet(study_directory, subject_ids, is_patient, rng)

    # The zero crossings of a smooth field form thin surfaces, like a TBSS skeleton.
    field = np.full(_GRID_SHAPE, np.inf)
    interior = field[30:150, 30:190, 30:150]
    interior[:] = np.abs(gaussian_filter(rng.standard_normal(interior.shape), 6))
    mask = field <= np.partition(field.ravel(), voxel_count - 1)[voxel_count - 1]
    save_volume(study_directory / "mask.nii.gz", Volume(mask, np.eye(4)), np.uint8)

    factors = rng.standard_normal((scan_count, 10))
    severity = is_patient + 0.5 * rng.standard_normal(scan_count)
    image, voxel_indices = np.zeros(_GRID_SHAPE, np.float32, order="F"), np.nonzero(mask)
    for group, effect_size in zip(GROUP_NAMES, (-0.5, 0.4, 0.5, 0.2), strict=True):
        values = 2 * gaussian_filter1d(rng.standard_normal((scan_count, voxel_count)), 1.2, axis=1)
        values += 0.15 * factors @ rng.standard_normal((10, voxel_count))
        values[:, rng.random(voxel_count) < 0.02] += effect_size * severity[:, None]
        for subject_id, row in zip(subject_ids, 0.5 + 0.05 * values, strict=True):
            image[voxel_indices] = row
            save_volume(study_directory / f"{subject_id}_{group}.nii.gz", Volume(image, np.eye(4)))

    config = {
        "samples": "participants.tsv",
        "contrasts": [["HC", "AD"]],
        "groups": {
            group: {"maps": f"{{participant_id}}_{group}.nii.gz", "mask": "mask.nii.gz"}
            for group in GROUP_NAMES
        },
        "ensemble": {"balancing": ["none"]},
        "evaluation": {"protocols": ["nested"]},
    }
    (study_directory / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))


def format_work_path(study_directory: Path, pattern: str, study_name: str, **wildcards) -> Path:
    """Fill a pattern of `brainvote.pipeline.paths` for the nested protocol without balancing."""
    return study_directory / pattern.format(
        study=study_name, contrast=CONTRAST_NAME, protocol="nested", balancing="none", **wildcards
    )


def make_splits(labels: IntArray, fold_count: int, repeat_count: int, seed: int = 0) -> OuterSplits:
    """Return the outer splits of a cohort with one scan per subject."""
    ids = np.arange(len(labels)).astype(str)
    return OuterSplits.from_scans(ids, ids, labels).draw_folds(fold_count, repeat_count, seed)


def make_feature_pool(groups: Mapping[str, FloatArray], splits: OuterSplits) -> FeaturePool:
    """Concatenate `groups`, each of shape (scan_count, feature_count), without masks."""
    group_names = np.repeat(list(groups), [values.shape[1] for values in groups.values()])
    return FeaturePool(
        group_names,
        feature_names=np.arange(len(group_names)).astype(str),
        values=np.hstack(list(groups.values())),
        masks=np.broadcast_to(True, (len(splits.training_masks), len(group_names))),
    )
