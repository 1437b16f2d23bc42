"""Write a tiny BIDS dataset with simulated grey-matter maps, named as CAT12 names them."""

import sys
from pathlib import Path

import nibabel
import numpy as np

dataset_directory = Path(sys.argv[1])
rng = np.random.default_rng(0)
x, y, z = np.indices((30, 30, 30)) - 14.5
radius = np.sqrt(x**2 + y**2 + z**2)
grey_matter = (radius < 13) * (0.2 + 0.04 * radius)

rows = ["participant_id\tdiagnosis\n"]
for index, label in enumerate(["CN", "AD"] * 4):
    subject_id = f"sub-{index:02}"
    rows.append(f"{subject_id}\t{label}\n")
    values = (
        grey_matter * rng.normal(1, 0.02, grey_matter.shape) * (1 - 0.1 * (label == "AD") * (x < 0))
    )
    path = dataset_directory / f"derivatives/cat12/{subject_id}/anat/mwp1{subject_id}_T1w.nii"
    path.parent.mkdir(parents=True)
    nibabel.save(nibabel.Nifti1Image(values.astype(np.float32), np.diag([2, 2, 2, 1])), path)
(dataset_directory / "participants.tsv").write_text("".join(rows))
