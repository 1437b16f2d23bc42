"""The model file: everything needed for prediction, as JSON and plain arrays in one `.npz`.

Users keep these files, so each release must read every format up to `MODEL_FORMAT_VERSION`.
"""

import hashlib
import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from brainvote.features.group import FeatureLayout
from brainvote.inference.predictor import Predictor
from brainvote.inference.serialization import deserialize_predictor, serialize_predictor
from brainvote.utils.errors import InputError
from brainvote.utils.io import write_atomically
from brainvote.utils.serialization import RecordSchema
from brainvote.utils.typing import FloatArray

MODEL_FORMAT_VERSION = 1
# A row with fewer distinct values could be recovered from its hash, or occur in two subjects.
_MIN_DISTINCT_VALUE_COUNT = 10
_CORRUPT_FILE_ERRORS = (OSError, EOFError, ValueError, LookupError, TypeError, RuntimeError)


@dataclass(frozen=True)
class ConfoundEncoding:
    """The encoding of a confound column: categorical if it has `levels`, otherwise numeric.

    `signed` is true if the column had a negative value in training.
    """

    name: str
    levels: list[str]
    signed: bool


@dataclass(frozen=True)
class TrainedModel:
    """The final models of one study for one contrast.

    Attributes
    ----------
    member_descriptions
        Description of the members of each configuration.
    expected_scores
        By configuration and metric: the cross-validated score under `protocol`, and the lower and
        upper bounds of its confidence interval.
    """

    study: str
    contrast: str
    class_names: list[str]
    best_configuration: str
    member_descriptions: dict[str, str]
    protocol: str
    expected_scores: dict[str, dict[str, list[float]]]
    predictor: Predictor


@dataclass(frozen=True)
class ModelFile:
    """The contents of a model file.

    Attributes
    ----------
    config
        The part of the study's config that describes how to read the subjects' files.
    median_template_correlations
        By imaging stage: the median correlation of the training scans with the template.
    scan_hashes
        Hashes of the training scans' data.
    reference_files
        By role: the contents of each file that the study derived from its cohort.
    """

    package_version: str
    config: dict[str, Any]
    confounds: list[ConfoundEncoding]
    uses_vbm_tiv: bool
    site_names: list[str]
    median_template_correlations: dict[str, float]
    scan_hashes: list[str]
    trained_models: list[TrainedModel]
    feature_layouts: dict[str, FeatureLayout]
    reference_files: dict[str, bytes]

    def save(self, path: Path) -> None:
        """Write the model file to `path`, atomically."""
        arrays: dict[str, Any] = {"format": np.array(MODEL_FORMAT_VERSION)}
        for index, model in enumerate(self.trained_models):
            arrays |= {
                f"trained/{index}/{key}": array
                for key, array in serialize_predictor(model.predictor).items()
            }
        for index, layout in enumerate(self.feature_layouts.values()):
            stored_values = FEATURE_LAYOUT_SCHEMA.encode(layout)
            arrays |= {f"layouts/{index}/{key}": array for key, array in stored_values.items()}
        for index, content in enumerate(self.reference_files.values()):
            arrays[f"references/{index}"] = np.frombuffer(content, np.uint8)
        metadata = MODEL_FILE_SCHEMA.encode(self) | {
            "confounds": list(map(CONFOUND_SCHEMA.encode, self.confounds)),
            "trained": [
                TRAINED_MODEL_SCHEMA.encode(model) | {"predictor": None}
                for model in self.trained_models
            ],
            "layouts": list(self.feature_layouts),
            "references": list(self.reference_files),
        }
        with write_atomically(path) as temporary_path:
            np.savez_compressed(
                temporary_path, allow_pickle=False, about=json.dumps(metadata), **arrays
            )

    @classmethod
    def load(cls, path: Path) -> "ModelFile":
        """Read the model file at `path`.

        Raises
        ------
        InputError
            If the file is corrupt, or its format is newer than `MODEL_FORMAT_VERSION`.
        """
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                if (format_version := int(archive["format"])) <= MODEL_FORMAT_VERSION:
                    return cls._from_arrays(dict(archive))
        except (*_CORRUPT_FILE_ERRORS, BadZipFile, zlib.error) as error:
            raise InputError(
                f"{path} is damaged, or is not a model file. Copy it again; or delete it, and run "
                "its study with `final_models: true`."
            ) from error
        raise InputError(
            f"{path} has the format {format_version}, and this brainvote reads up to "
            f"{MODEL_FORMAT_VERSION}. Upgrade brainvote."
        )

    @staticmethod
    def _from_arrays(arrays: dict[str, NDArray[Any]]) -> "ModelFile":
        """Decode the arrays of a model file."""

        def select_arrays(prefix: str) -> dict[str, NDArray[Any]]:
            return {key[len(prefix) :]: arrays[key] for key in arrays if key.startswith(prefix)}

        metadata = json.loads(str(arrays["about"]))
        metadata["confounds"] = [CONFOUND_SCHEMA.decode(values) for values in metadata["confounds"]]
        metadata["trained"] = [
            TRAINED_MODEL_SCHEMA.decode(
                values | {"predictor": deserialize_predictor(select_arrays(f"trained/{index}/"))}
            )
            for index, values in enumerate(metadata["trained"])
        ]
        metadata["layouts"] = {
            name: FEATURE_LAYOUT_SCHEMA.decode(select_arrays(f"layouts/{index}/"))
            for index, name in enumerate(metadata["layouts"])
        }
        metadata["references"] = {
            role: arrays[f"references/{index}"].tobytes()
            for index, role in enumerate(metadata["references"])
        }
        return MODEL_FILE_SCHEMA.decode(metadata)


# These records have no type tag: their key in the file gives their type. The stored names are the
# file format, and never follow a Python rename.
FEATURE_LAYOUT_SCHEMA = RecordSchema(
    FeatureLayout, ("names", "signed", "voxels", "shape", "affine")
)
CONFOUND_SCHEMA = RecordSchema(ConfoundEncoding, ("name", "levels", "signed"))
TRAINED_MODEL_SCHEMA = RecordSchema(
    TrainedModel,
    ("study", "contrast", "classes", "winner", "members", "protocol", "expected", "predictor"),
)
MODEL_FILE_SCHEMA = RecordSchema(
    ModelFile,
    (
        *("release", "config", "confounds", "measures_head", "sites"),
        *("usual_fits", "fingerprints", "trained", "layouts", "references"),
    ),
)


def hash_feature_row(row: FloatArray) -> list[str]:
    """Hash the features of one scan in one group.

    Parameters
    ----------
    row : shape (feature_count,)
        Feature values.

    Returns
    -------
    list of str
        One SHA-256 digest, or none if `row` has too few distinct values to identify a scan.
    """
    is_identifying = len(np.unique(row)) >= _MIN_DISTINCT_VALUE_COUNT
    return [hashlib.sha256(row.astype("<f4").tobytes()).hexdigest()] if is_identifying else []
