"""Small synthetic images on a common grid, and functions that add them to a test study."""

import numpy as np
from nibabel.affines import from_matvec

from studies import save_image

SHAPE = (30, 34, 28)
# RAS order, so that every step must reorient the images to LAS.
AFFINE = from_matvec(2.0 * np.eye(3), [-29, -33, -27])
X, Y, Z = np.indices(SHAPE)
BRAIN = ((X - 14.5) / 13) ** 2 + ((Y - 16.5) / 15) ** 2 + ((Z - 13.5) / 12) ** 2 < 1


def make_fa_map(shift=0.0):
    """Return FA with a sheet-like tract in each hemisphere, moved right by `shift` voxels."""
    ridges = sum(np.exp(-(((X - center - shift) / 1.5) ** 2)) for center in (9, 20))
    return BRAIN * (0.1 + 0.5 * ridges)


def add_diffusion(study):
    """Add aligned FA and RD maps, with higher RD in the left hemisphere of patients."""
    rng = np.random.default_rng(2)
    (study.directory / "dti").mkdir()
    for subject_id, label in zip(study.subject_ids, study.sheet["diagnosis"], strict=True):
        fa = make_fa_map(rng.uniform(-0.6, 0.6)) * rng.normal(1, 0.02, SHAPE)
        rd = 1e-3 * BRAIN * (1 - fa) * (1 + 0.2 * (label == "AD") * (X < 15))
        save_image(study.directory / f"dti/{subject_id}_FA.nii.gz", fa, AFFINE)
        save_image(study.directory / f"dti/{subject_id}_RD.nii.gz", rd, AFFINE)
    maps = {name: f"dti/{{participant_id}}_{name}.nii.gz" for name in ("FA", "RD")}
    study.config["tbss"] = {"maps": maps, "aligned": True}
    study.config["groups"] = {"FA": {"tbss": "FA"}, "RD": {"tbss": "rd"}}
    return study.write()


def add_atlas(study):
    """Add an atlas with four regions per hemisphere, and return its labels and region names."""
    labels = BRAIN * (1 + 4 * (X >= 15) + 2 * (Y >= 17) + (Z >= 14))
    save_image(study.directory / "atlas.nii.gz", labels, AFFINE)
    quadrants = ["back_low", "back_high", "front_low", "front_high"]
    names = [f"{quadrant}_{hemisphere}" for hemisphere in "LR" for quadrant in quadrants]
    lines = [f"{label} {name}\n" for label, name in enumerate(names, start=1)]
    (study.directory / "atlas.nii.txt").write_text("".join(lines))
    return labels, names


def add_grey_matter(study, loss=0.15):
    """Add and return modulated maps; patients lose the fraction `loss` within `back_low_L`."""
    rng = np.random.default_rng(3)
    (study.directory / "mri").mkdir()
    atrophy_mask = (X < 12) & (Y < 14) & (Z < 11)
    maps = []
    for subject_id, label in zip(study.subject_ids, study.sheet["diagnosis"], strict=True):
        values = BRAIN * rng.uniform(0.2, 0.8, SHAPE) * (1 - loss * (label == "AD") * atrophy_mask)
        save_image(study.directory / f"mri/mwp1{subject_id}.nii", values, AFFINE)
        maps.append(values)
    study.config["vbm"] = {"maps": {"GM": "mri/mwp1{participant_id}.nii"}}
    study.config["groups"] = {"volumes": {"regions": "GM"}}
    study.write()
    return np.array(maps)
