"""A snapshot of the validated study, for cluster jobs that parse the Snakefile again.

These jobs see the study as it was when the run started, and do not repeat the input check.
"""

import numpy as np

from brainvote.utils.io import STATE_DIRECTORY, write_atomically
from brainvote.utils.serialization import ObjectCodec
from brainvote.validation.inputs import Study

SNAPSHOT_PATH = STATE_DIRECTORY / "study.npz"


def save_study(study: Study) -> None:
    """Write `study` to `SNAPSHOT_PATH`."""
    with write_atomically(SNAPSHOT_PATH) as temporary_path:
        np.savez(temporary_path, allow_pickle=False, **ObjectCodec().serialize(study))


def load_study() -> Study:
    """Read the study at `SNAPSHOT_PATH`. Importing `Study` defines every class that it contains."""
    with np.load(SNAPSHOT_PATH, allow_pickle=False) as archive:
        return ObjectCodec().deserialize(archive)
