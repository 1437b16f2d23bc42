"""Measure the built-in VBM engine's agreement with manual labels and SPM, and its repeatability.

    python benchmarks/vbm_accuracy.py DATA [--half development|held-out]

DATA contains `oasis-t1` (MICCAI 2012 scans with Neuromorphometrics' labels), `t1-wholehead` and
`templates/aal.nii.gz`; SPM's maps are in `reference/spm` next to it. None of these may be
redistributed. The engine's constants were tuned on the development half, which shares no subject
with the held-out half.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
from nibabel import affines
from threadpoolctl import threadpool_limits

from brainvote.imaging.core.resampling import resample_volume
from brainvote.imaging.core.volume import Volume
from brainvote.imaging.vbm.normalization import normalize_t1
from brainvote.imaging.vbm.segmentation import TissueTemplate

LABELLED_SCANS = {
    "development": ["1000", "1001", "1003", "1023", "1110", "1119"],
    "held-out": ["1004", "1024", "1018", "1038", "1116", "1125"],
}
WHOLE_HEAD_SCANS = {"development": ["chris_t1", "mrtrix_sub-01_T1w"], "held-out": ["colin27_ch2"]}
RESCAN_PAIRS = [("1003", "1023"), ("1004", "1024"), ("1018", "1038")]
# Label value of each hippocampus in the AAL atlas and in the manual labels.
HIPPOCAMPUS_LABELS = {"left": (37, 48), "right": (38, 47)}


def compute_dice(first_mask, second_mask):
    """Compute the Dice coefficient of two boolean arrays."""
    return 2 * (first_mask & second_mask).sum() / (first_mask.sum() + second_mask.sum())


def compute_volume_ml(volume, weights=1):
    """Compute the weighted sum of a tissue map, in ml."""
    total = (volume.values * weights).sum(dtype=np.float64)
    return total * volume.grid.voxel_volume_ml


def evaluate_scan(path, template, reference_gm, reference_wm):
    """Normalize a scan, and return the result and its metrics against the reference masks."""
    start_time = time.process_time()
    result = normalize_t1(Volume.read(path), template)
    cpu_seconds = time.process_time() - start_time
    native_gm_ml = compute_volume_ml(result.native_maps["GM"])
    return result, {
        "gm_dice": compute_dice(result.native_maps["GM"].values > 0.5, reference_gm),
        "wm_dice": compute_dice(result.native_maps["WM"].values > 0.5, reference_wm),
        "gm_ml": native_gm_ml,
        "modulated_%": 100 * (compute_volume_ml(result.normalized_maps["GM"]) / native_gm_ml - 1),
        "fit": result.template_correlation,
        "least_jacobian": result.min_jacobian,
        "misoriented": result.is_misoriented,
        "stripped": result.is_skull_stripped,
        "cpu_s": cpu_seconds,
    }


def compare_with_manual_labels(data_directory, scan_name, template):
    """Return the metrics of an OASIS scan against its manual labels."""
    tissue_labels, region_labels = (
        Volume.read(data_directory / f"oasis-t1/{scan_name}_{suffix}.nii.gz")
        for suffix in ("classified", "glm")
    )
    path = data_directory / f"oasis-t1/{scan_name}_SS.nii.gz"
    result, row = evaluate_scan(
        path, template, tissue_labels.values == 2, tissue_labels.values == 3
    )
    atlas, gm = Volume.read(data_directory / "templates/aal.nii.gz"), result.normalized_maps["GM"]
    for side, (atlas_label, manual_label) in HIPPOCAMPUS_LABELS.items():
        region_weights = resample_volume(
            atlas.with_values(atlas.values == atlas_label), gm.grid
        ).values
        row[f"{side}_ml"] = compute_volume_ml(gm, region_weights)
        row[f"{side}_manual"] = compute_volume_ml(
            region_labels.with_values(region_labels.values == manual_label)
        )
    return row


def compare_with_spm(data_directory, scan_name, template):
    """Return the metrics of a whole-head scan against SPM's segmentation."""
    reference_directory = data_directory.resolve().parent / "reference/spm" / scan_name
    gm_mask, wm_mask = (
        Volume.read(reference_directory / f"c{number}.nii.gz").values > 0.5 for number in (1, 2)
    )
    return evaluate_scan(
        data_directory / f"t1-wholehead/{scan_name}.nii.gz", template, gm_mask, wm_mask
    )[1]


def report_invariance(path, template, original_gm_ml):
    """Print how the GM volume changes with the origin, axis order and intensity scale."""
    image = nibabel.load(path)
    values = image.get_fdata(dtype=np.float32)
    translated_affine = affines.from_matvec(np.eye(3), [90, -120, 0]) @ image.affine
    variants = {
        "origin 150 mm off": nibabel.Nifti1Image(values, translated_affine),
        "another axis order": image.as_reoriented(np.array([[2, -1], [0, 1], [1, -1]])),
        "intensities × 100": nibabel.Nifti1Image(values * 100, image.affine),
    }
    with tempfile.TemporaryDirectory() as directory:
        for description, variant in variants.items():
            nibabel.save(variant, variant_path := Path(directory) / "copy.nii")
            gm_ml = compute_volume_ml(
                normalize_t1(Volume.read(variant_path), template).native_maps["GM"]
            )
            change_percent = 100 * (gm_ml / original_gm_ml - 1)
            print(f"{path.name}, {description}: grey matter {change_percent:+.3f}%")


def report_accuracy(data_directory, half, template):
    """Print the results of one half of the data, and return its table of OASIS scans."""
    oasis_table, spm_table = (
        pd.DataFrame.from_dict(
            {name: evaluate(data_directory, name, template) for name in names}, "index"
        )
        for evaluate, names in (
            (compare_with_manual_labels, LABELLED_SCANS[half]),
            (compare_with_spm, WHOLE_HEAD_SCANS[half]),
        )
    )
    print(f"\n{half}, against manual labels:\n{oasis_table.round(3).to_string()}")
    print(f"\n{half}, against SPM:\n{spm_table.round(3).to_string()}\n")
    gm_dice, wm_dice = oasis_table.gm_dice.mean(), oasis_table.wm_dice.mean()
    print(f"Mean Dice: grey {gm_dice:.3f}, white {wm_dice:.3f}")
    for pair in RESCAN_PAIRS:
        if pair[0] in oasis_table.index:
            gm_ml = oasis_table.gm_ml[list(pair)]
            difference = np.ptp(gm_ml) / gm_ml.mean()
            print(f"{' and '.join(pair)}: grey matter differs by {difference:.2%}")
    report_hippocampi(oasis_table)
    oasis_name, head_name = oasis_table.index[-1], spm_table.index[-1]
    report_invariance(
        data_directory / f"oasis-t1/{oasis_name}_SS.nii.gz", template, oasis_table.gm_ml[oasis_name]
    )
    report_invariance(
        data_directory / f"t1-wholehead/{head_name}.nii.gz", template, spm_table.gm_ml[head_name]
    )
    return oasis_table


def report_hippocampi(table):
    """Print the correlation of automatic with manual hippocampal volumes."""
    total_r = (table.left_ml + table.right_ml).corr(table.left_manual + table.right_manual)
    left_r, right_r = (
        table[f"{side}_ml"].corr(table[f"{side}_manual"]) for side in HIPPOCAMPUS_LABELS
    )
    print(
        f"Hippocampi, {len(table)} scans: "
        f"r = {total_r:.2f} (left {left_r:.2f}, right {right_r:.2f})"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--half", choices=list(LABELLED_SCANS))
    arguments = parser.parse_args()
    template = TissueTemplate.from_icbm152()
    halves = [arguments.half] if arguments.half else list(LABELLED_SCANS)
    tables = [report_accuracy(arguments.data, half, template) for half in halves]
    if not arguments.half:
        report_hippocampi(pd.concat(tables))
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
