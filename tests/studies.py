"""Test studies: as the directories that users create, and as the arrays that learning takes."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.metrics import roc_auc_score

from brainvote.bundle import SNAKEFILE
from brainvote.experiment.combiners import combine_predictions
from brainvote.experiment.execution import cross_validate_experiment
from brainvote.experiment.presets import build_ensemble
from brainvote.features.group import FeatureGroup
from brainvote.features.sources import read_source_features
from brainvote.model_selection.undersampling import TuningSettings
from brainvote.selection.pool import FeaturePool
from brainvote.splits import CovariateTerms, InnerSplits, OuterSplits
from brainvote.utils.errors import InputError
from brainvote.validation.inputs import check_study

REPOSITORY_ROOT = Path(__file__).parents[1]
SMALL_GRIDS = {
    "svm": {"C": [0.1, 10], "degree": [1], "gamma": [1]},
    "forest": {"trees": [10, 30]},
    "mlp": {"activation": ["relu"], "layers": [1], "units": [8]},
}
AFFINE = np.diag([2.0, 2.0, 2.0, 1.0])
SHAPE = (6, 7, 8)


def require_shared_data(name):
    """Return the path of a dataset beside the repository, or skip the test if it is absent."""
    path = REPOSITORY_ROOT.parent / "shared/data" / name
    if not path.exists():
        pytest.skip(f"{name} is not redistributable, and is absent from ../shared/data")
    return path


def save_image(path, volume, affine=AFFINE):
    nibabel.save(nibabel.Nifti1Image(np.asarray(volume, np.float32), affine), path)


class StudyDirectory:
    """14 controls and 10 patients, with a table of 12 features that are higher in patients."""

    def __init__(self, directory):
        self.directory = directory
        self.subject_ids = [f"sub-{index:02}" for index in range(24)]
        labels = ["HC"] * 14 + ["AD"] * 10
        self.sheet = pd.DataFrame(
            {"participant_id": self.subject_ids, "diagnosis": labels, "age": range(55, 79)}
        )
        self.values = np.random.default_rng(0).normal(size=(24, 12)).round(4)
        self.values[14:] += 1
        self.table = pd.DataFrame(
            self.values, columns=[f"f{index}" for index in range(12)], dtype=object
        )
        self.table.insert(0, "participant_id", self.subject_ids)
        self.config = {
            "samples": "participants.tsv",
            "contrasts": [["HC", "AD"]],
            "groups": {"FA": {"table": "fa.csv"}},
            "ensemble": {},
            "evaluation": {"folds": 3, "repeats": 2, "inner_folds": 3},
        }
        self.write()

    def write(self):
        """Write `sheet`, `table` and `config` to the directory, and return the study."""
        self.sheet.to_csv(self.directory / "participants.tsv", sep="\t", index=False)
        self.table.to_csv(self.directory / "fa.csv", index=False)
        (self.directory / "config.yaml").write_text(yaml.safe_dump(self.config, sort_keys=False))
        return self

    def add_maps(self, suffix=".nii.gz"):
        """Add the group MD: one image for each scan, and a mask."""
        self.mask = np.zeros(SHAPE, bool)
        self.mask[1:4, 2:6, 1:6] = True
        self.volumes = np.random.default_rng(1).normal(size=(24, *SHAPE)).astype(np.float32)
        self.volumes[14:] += 0.3
        save_image(self.directory / "mask.nii.gz", self.mask)
        for subject_id, volume in zip(self.subject_ids, self.volumes, strict=True):
            save_image(self.directory / f"{subject_id}{suffix}", volume)
        self.config["groups"]["MD"] = {"maps": "{participant_id}" + suffix, "mask": "mask.nii.gz"}
        return self.write()

    def read_feature_group(self, name="FA"):
        """Validate the study in the working directory, and read one of its groups."""
        checked = check_study()
        scans = checked.cohort.scans
        source = checked.groups[name].source
        return read_source_features(source, checked.config["columns"], scans).to_feature_group(
            scans
        )

    def get_validation_error(self):
        """Return the message with which the study in the working directory is rejected."""
        with pytest.raises(InputError) as error_info:
            check_study()
        return str(error_info.value)


def run_snakemake(directory, *flags, check=True):
    """Run the workflow in `directory`; with `check`, assert that it succeeds."""
    command = [sys.executable, "-m", "snakemake", "-s", SNAKEFILE, "-d", directory, "-c2", *flags]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert not check or process.returncode == 0, process.stderr
    return process


def read_result_table(directory, name):
    path = directory / f"results/tables/{name}.tsv"
    return pd.read_csv(path, sep="\t", dtype={"id": str})


def make_splits(labels, subject_indices=None, fold_count=4, repeat_count=1, seed=0):
    """Draw outer folds. By default each scan is a subject; a scan's visit is its index."""
    subject_indices = np.arange(len(labels)) if subject_indices is None else subject_indices
    subject_ids = np.array([f"p{subject:04}" for subject in subject_indices])
    scans = OuterSplits.from_scans(
        subject_ids, np.arange(len(subject_ids)).astype(str), np.array(labels)
    )
    return scans.draw_folds(fold_count, repeat_count, seed)


def with_covariates(splits, confounds=None, sites=None):
    confounds = splits.confounds if confounds is None else np.column_stack([confounds])
    return replace(
        splits, confounds=confounds, site_indices=splits.site_indices if sites is None else sites
    )


def make_covariates(**columns):
    """Encode arrays of numbers or of strings. All but `site` belong to the baseline model."""
    blocks = {
        name: values[:, None] == np.unique(values) if values.dtype.kind == "U" else values[:, None]
        for name, values in columns.items()
    }
    names = np.repeat(list(blocks), [block.shape[1] for block in blocks.values()])
    return CovariateTerms(np.hstack(list(blocks.values()), dtype=float), names, names != "site")


def compute_mean_scores(probabilities, splits):
    """Return the mean fold AUC, by scikit-learn, and the accuracy of the first repeat."""
    labels, first_repeat = splits.labels, probabilities[0]
    aucs = [
        roc_auc_score(labels[test_mask], first_repeat[test_mask]) for test_mask in splits.test_masks
    ]
    return np.mean(aucs), np.mean((first_repeat > 0.5) == labels)


def list_scans(splits):
    """Return the scans of `splits` in the form that `FeatureGroup.from_rows` takes."""
    keys = zip(splits.subject_ids, splits.visits, strict=True)
    return [{"id": subject_id, "visit": visit} for subject_id, visit in keys]


def make_feature_group(values, splits):
    """Wrap an array of shape (scan_count, feature_count), keeping its column order."""
    names = np.array([f"{index:05}" for index in range(values.shape[1])])
    return FeatureGroup.from_rows(list_scans(splits), names, values)


def make_pool(groups, splits):
    """Pool the arrays in `groups`, without masks."""
    feature_groups = {name: make_feature_group(values, splits) for name, values in groups.items()}
    return FeaturePool.from_groups(feature_groups, [], splits)


def make_suppressor_features(labels, seed):
    """Return 64 features. The first 16 share noise, and the first 8 are lower in class 1."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(len(labels), 64))
    values[:, :16] = 0.5 * values[:, :16] + rng.normal(size=(len(labels), 1))
    values[:, :8] -= 1.5 * labels[:, None]
    return values.astype(np.float32)


def make_inner_splits(pool, splits, protocol="nested", balancing="none"):
    """Draw three inner folds in each tuning set, with seed 0."""
    if protocol == "paper":
        return InnerSplits.from_outer_splits(splits, protocol, balancing, 3, 0)
    return TuningSettings(balancing, 3, 0).make_inner_splits(pool.values, splits)


def cross_validate_ensemble(groups, splits, protocol="nested", balancing="none", grids=SMALL_GRIDS):
    """Return the test probabilities of each ensemble configuration, and of each pipeline.

    The shape is (repeat_count, scan_count) for two classes; more classes add a last axis.
    """
    experiment, pool = build_ensemble(list(groups), grids), make_pool(groups, splits)
    inner_splits = make_inner_splits(pool, splits, protocol, balancing)
    predictions = cross_validate_experiment(experiment, pool, splits, inner_splits)
    results = combine_predictions(experiment, predictions, splits, inner_splits)
    results |= {key.replace("/", " "): item.test_predictions for key, item in predictions.items()}
    return {
        name: probabilities[..., 1] if splits.class_count == 2 else probabilities
        for name, probabilities in results.items()
    }


def stack_binary_probabilities(positive_probabilities):
    """Add a last axis that holds the probabilities of both classes."""
    return np.stack([1 - np.asarray(positive_probabilities), positive_probabilities], axis=-1)
