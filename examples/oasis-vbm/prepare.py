"""Fetch the OASIS-1 grey matter maps with nilearn, and write the sample sheet next to this file."""

from pathlib import Path

import pandas as pd
from nilearn.datasets import fetch_oasis_vbm


def write_sample_sheet(path: Path, subject_count: int | None = None) -> None:
    """Fetch the maps and write their sample sheet.

    Subjects with a clinical dementia rating above 0 are labelled AD, and those with 0 NC. Subjects
    without a rating have no label.

    Parameters
    ----------
    path
        Output path of the tab-separated sample sheet.
    subject_count
        Number of subjects to fetch; all if None.
    """
    oasis = fetch_oasis_vbm(n_subjects=subject_count)
    metadata = oasis.ext_vars.set_index("id")
    # The parent directory of each map is named after the subject ID.
    map_paths = {Path(map_path).parent.name: map_path for map_path in oasis.gray_matter_maps}
    metadata = metadata.loc[list(map_paths)]
    dementia_rating = pd.to_numeric(metadata["cdr"], errors="coerce")
    sheet = pd.DataFrame(
        {
            "diagnosis": dementia_rating.dropna().gt(0).map({False: "NC", True: "AD"}),
            "age": metadata["age"],
            "grey_matter": pd.Series(map_paths),
        }
    )
    sheet.to_csv(path, sep="\t", index_label="participant_id")


if __name__ == "__main__":
    write_sample_sheet(Path(__file__).with_name("participants.tsv"))
