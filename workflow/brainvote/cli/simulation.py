"""Simulated DTI and T1 cohorts for `brainvote simulate`, derived from the MNI tissue maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from nibabel import affines, eulerangles
from scipy.ndimage import binary_fill_holes, distance_transform_edt, gaussian_filter

from brainvote.imaging.core import mni
from brainvote.imaging.core.resampling import Warp, compute_bounding_grid, resample_antialiased
from brainvote.imaging.core.volume import Volume, VoxelGrid, save_volume
from brainvote.imaging.tbss.diffusion import derive_measure
from brainvote.utils.typing import FloatArray

_FIELD_OF_VIEW_MM = np.array([200, 240, 210])
_FIELD_OF_VIEW_CENTER_MM = np.array([0, -18, 5])
_DISPLACEMENT_SPACING_MM = 8


@dataclass(frozen=True)
class SubjectAnatomy:
    """The head shape and the head position of one simulated subject.

    Attributes
    ----------
    grid
        The voxel grid of the subject's scan.
    displacement_field : shape (x, y, z, 3)
        Nonlinear displacements on a coarse grid, in voxels of that grid.
    scanner_to_mni : shape (4, 4)
        Maps the displaced scanner coordinates to MNI coordinates, both in mm.
    """

    grid: VoxelGrid
    displacement_field: FloatArray
    scanner_to_mni: FloatArray

    @classmethod
    def sample(cls, rng: np.random.Generator, voxel_size: float, variability: float = 1) -> Self:
        """Draw a random anatomy, with a head rotation of about 5° around each axis.

        At a `variability` of 1, the head's dimensions vary by 3% and its shape by 2 mm.
        """
        noise = rng.normal(size=(*_make_centered_grid(_DISPLACEMENT_SPACING_MM).shape, 3))
        displacements = gaussian_filter(noise, (1.5, 1.5, 1.5, 0), mode="wrap")
        rotation = eulerangles.euler2mat(*np.radians(rng.normal(0, 5, 3)))
        # ICBM152 is larger than most heads.
        linear = np.diag(rng.normal(1.06, 0.03 * variability, 3)) @ rotation
        return cls(
            _make_centered_grid(voxel_size),
            (
                displacements * 1.2 * variability / _DISPLACEMENT_SPACING_MM / displacements.std()
            ).astype(np.float32),
            affines.from_matvec(linear, _FIELD_OF_VIEW_CENTER_MM + rng.normal(0, 3, 3)),
        )

    def warp_to_native(self, mni_volume: Volume) -> Volume:
        """Resample `mni_volume` from MNI space to the subject's scan."""
        field_affine = _make_centered_grid(_DISPLACEMENT_SPACING_MM).affine
        field_to_volume = np.linalg.inv(mni_volume.affine) @ self.scanner_to_mni @ field_affine
        return Warp(
            field_affine, self.displacement_field, field_to_volume, np.array(np.nan)
        ).resample(mni_volume, self.grid)


def _make_centered_grid(spacing: float) -> VoxelGrid:
    """Return an isotropic grid that covers the field of view and is centred on the origin."""
    shape = np.ceil(_FIELD_OF_VIEW_MM / spacing).astype(int)
    axes = np.diag([-spacing, spacing, spacing])
    return VoxelGrid(tuple(shape.tolist()), affines.from_matvec(axes, -axes @ (shape - 1) / 2))


def write_simulated_sheet(
    study_directory: Path, classes: Sequence[str], subjects_per_class: int
) -> list[tuple[str, str]]:
    """Write participants.tsv, with `classes` interleaved; return each row's id and label."""
    rows = [
        (f"sub-{index + 1:03}", label)
        for index, label in enumerate([*classes] * subjects_per_class)
    ]
    study_directory.mkdir(parents=True, exist_ok=True)
    lines = ["\t".join(row) + "\n" for row in [("participant_id", "diagnosis"), *rows]]
    (study_directory / "participants.tsv").write_text("".join(lines), encoding="utf-8")
    return rows


# Posterior to the splenium in each hemisphere, in MNI coordinates.
LESION_CENTERS_MM = ((-26, -52, 24), (26, -52, 24))
LESION_RADIUS_MM = 14
# In mm²/s.
_GM_DIFFUSIVITY = 0.85e-3
_CSF_DIFFUSIVITY = 2.5e-3
_FIBER_AXIAL_DIFFUSIVITY = 1.5e-3
_FIBER_RADIAL_DIFFUSIVITY = 0.4e-3


def write_dti_cohort(
    study_directory: Path, subjects_per_class: int, effect_size: float, seed: int, voxel_size: float
) -> None:
    """Write a sample sheet and native-space eigenvalue maps, with lesions in the class AD.

    At an `effect_size` of 1, radial diffusivity increases by 50% at the lesion centres. See
    `write_simulated_study` for the parameters.
    """
    axial, radial, fiber_density = _simulate_control_diffusivity(voxel_size)
    coordinates = _compute_world_coordinates(fiber_density.grid)
    lesion_distances = np.min(
        [np.linalg.norm(coordinates - center, axis=-1) for center in LESION_CENTERS_MM], axis=0
    )
    lesion_weights = np.exp(-((lesion_distances / LESION_RADIUS_MM) ** 2)) * fiber_density.values
    rows = write_simulated_sheet(study_directory, ("HC", "AD"), subjects_per_class)
    for index, (subject_id, label) in enumerate(rows):
        rng = np.random.default_rng([seed, index])
        anatomy = SubjectAnatomy.sample(rng, voxel_size)
        radial_increase = (
            0.5 * effect_size * (label == "AD") * rng.uniform(0.6, 1.4) * lesion_weights
        )
        variation = gaussian_filter(rng.normal(size=lesion_weights.shape), 6 / voxel_size)
        subject_radial = radial * (
            1 + radial_increase + 0.04 * variation / variation.std() * fiber_density.values
        )
        brain_mask = anatomy.warp_to_native(fiber_density.with_values(axial > 0)).values > 0.5
        noise_free = [
            anatomy.warp_to_native(fiber_density.with_values(eigenvalue_map)).values
            for eigenvalue_map in (axial, subject_radial, subject_radial)
        ]
        eigenvalues = np.sort(
            noise_free * rng.normal(1, 0.04, (3, *brain_mask.shape)) * brain_mask, axis=0
        )
        for name, values in zip(("L3", "L2", "L1"), eigenvalues, strict=True):
            save_volume(
                study_directory / f"dti/{subject_id}_{name}.nii.gz",
                Volume(values, anatomy.grid.affine),
            )


def write_fa_template(path: Path, voxel_size: float) -> None:
    """Write the FA map of a control in MNI space, with voxels of `voxel_size` mm."""
    axial, radial, fiber_density = _simulate_control_diffusivity(voxel_size)
    save_volume(path, fiber_density.with_values(derive_measure("FA", [axial, radial, radial])))


def _simulate_control_diffusivity(voxel_size: float) -> tuple[FloatArray, FloatArray, Volume]:
    """Return axial diffusivity, radial diffusivity and fibre density, which peaks in tracts."""
    tissue_maps = mni.load_tissue_map("wm"), mni.load_tissue_map("gm")
    grid = compute_bounding_grid(tissue_maps[1], voxel_size, margin=10)
    wm_probability, gm_probability = (
        resample_antialiased(tissue_map, grid).values for tissue_map in tissue_maps
    )
    fiber_density = wm_probability * (0.4 + 0.6 * gaussian_filter(wm_probability, 4 / voxel_size))
    brain_mask = binary_fill_holes(
        gaussian_filter(wm_probability + gm_probability, 2 / voxel_size) > 0.3
    )
    csf_fraction = np.clip(1 - wm_probability - gm_probability, 0, 1)
    isotropic_diffusivity = (
        1 - fiber_density - csf_fraction
    ) * _GM_DIFFUSIVITY + csf_fraction * _CSF_DIFFUSIVITY
    axial, radial = (
        brain_mask * (fiber_density * fiber_diffusivity + isotropic_diffusivity)
        for fiber_diffusivity in (_FIBER_AXIAL_DIFFUSIVITY, _FIBER_RADIAL_DIFFUSIVITY)
    )
    return 1.06 * axial, 0.97 * radial, Volume(fiber_density, grid.affine)


# The head, body and tail of each hippocampus, in MNI mm.
HIPPOCAMPUS_CENTERS_MM = tuple(
    (side * x, y, z)
    for side in (-1, 1)
    for x, y, z in ((26, -13, -20), (29, -24, -13), (26, -34, -5))
)
HIPPOCAMPUS_RADIUS_MM = 9
# The fraction of hippocampal grey matter that CSF replaces, at an `effect_size` of 1.
_ATROPHY_FRACTION_BY_CLASS = {"NC": 0.0, "MCI": 0.4, "AD": 0.7}
# Lower than in real brains, so that 12 subjects per class suffice to separate the classes.
_T1_ANATOMICAL_VARIABILITY = 0.3
_GM_INTENSITY, _WM_INTENSITY, _CSF_INTENSITY = 620, 1000, 200
# Each layer's outer distance from the brain in mm, and its intensity: CSF, bone and scalp.
_EXTRACEREBRAL_LAYERS = ((2, _CSF_INTENSITY), (8, 70), (14, 900))
_NOISE_STANDARD_DEVIATION = 25
_ATROPHY_TRANSITION_WIDTH = 0.05


def write_t1_cohort(
    study_directory: Path, subjects_per_class: int, effect_size: float, seed: int, voxel_size: float
) -> None:
    """Write a sample sheet and whole-head T1 scans, with hippocampal atrophy in MCI and AD.

    See `write_simulated_study` for the parameters.
    """
    phantom = _HeadPhantom.from_mni_template(voxel_size)
    rows = write_simulated_sheet(
        study_directory, tuple(_ATROPHY_FRACTION_BY_CLASS), subjects_per_class
    )
    for index, (subject_id, label) in enumerate(rows):
        rng = np.random.default_rng([seed, index])
        anatomy = SubjectAnatomy.sample(rng, voxel_size, _T1_ANATOMICAL_VARIABILITY)
        atrophy_fraction = effect_size * _ATROPHY_FRACTION_BY_CLASS[label] * rng.uniform(0.8, 1.2)
        scan = _simulate_acquisition(
            anatomy.warp_to_native(phantom.simulate_atrophy(atrophy_fraction, rng)), rng
        )
        save_volume(study_directory / f"anat/{subject_id}_T1w.nii.gz", scan, np.int16)


@dataclass(frozen=True)
class _HeadPhantom:
    """A T1-weighted head in MNI space.

    Hippocampal atrophy proceeds from superior to inferior, as when the temporal horns widen.
    `atrophy_thresholds` holds the atrophy fraction at which each hippocampal voxel becomes CSF,
    and infinity elsewhere.
    """

    intensity_volume: Volume
    gm_probability: FloatArray
    atrophy_thresholds: FloatArray

    @classmethod
    def from_mni_template(cls, voxel_size: float) -> Self:
        """Build the phantom from the MNI tissue maps, and surround it with CSF, bone and scalp."""
        tissue_maps = mni.load_tissue_map("gm"), mni.load_tissue_map("wm")
        grid = compute_bounding_grid(
            tissue_maps[0], voxel_size, margin=_EXTRACEREBRAL_LAYERS[-1][0] + voxel_size
        )
        gm_probability, wm_probability = (
            resample_antialiased(tissue_map, grid).values for tissue_map in tissue_maps
        )
        brain_mask = binary_fill_holes(
            gaussian_filter(gm_probability + wm_probability, 2 / voxel_size) > 0.4
        )
        distance = distance_transform_edt(~brain_mask, voxel_size)
        background = np.zeros(grid.shape)
        for outer_distance, layer_intensity in reversed(_EXTRACEREBRAL_LAYERS):
            background += np.clip((outer_distance - distance) / voxel_size + 1, 0, 1) * (
                layer_intensity - background
            )
        intensities = (
            gm_probability * _GM_INTENSITY
            + wm_probability * _WM_INTENSITY
            + np.clip(1 - gm_probability - wm_probability, 0, 1) * background
        )
        return cls(
            Volume(intensities, grid.affine),
            gm_probability,
            _compute_atrophy_thresholds(grid, gm_probability),
        )

    def simulate_atrophy(self, atrophy_fraction: float, rng: np.random.Generator) -> Volume:
        """Return the head with hippocampal atrophy, and a smooth 4% variation of grey matter."""
        variation = gaussian_filter(
            rng.normal(size=self.gm_probability.shape), 6 / self.intensity_volume.grid.spacing
        )
        atrophy_weights = np.clip(
            (atrophy_fraction - self.atrophy_thresholds) / _ATROPHY_TRANSITION_WIDTH, 0, 1
        )
        gm_loss = (
            atrophy_weights + (1 - atrophy_weights) * 0.04 * variation / variation.std()
        ) * self.gm_probability
        return self.intensity_volume.with_values(
            self.intensity_volume.values - gm_loss * (_GM_INTENSITY - _CSF_INTENSITY)
        )


def _compute_atrophy_thresholds(grid: VoxelGrid, gm_probability: FloatArray) -> FloatArray:
    """Return the cumulative fraction of hippocampal grey matter at each voxel, superior first."""
    coordinates = _compute_world_coordinates(grid)
    distances = np.min(
        [np.linalg.norm(coordinates - center, axis=-1) for center in HIPPOCAMPUS_CENTERS_MM], axis=0
    )
    hippocampus_mask = distances < HIPPOCAMPUS_RADIUS_MM
    _, y, z = coordinates[hippocampus_mask].T
    _, center_y, center_z = np.array(HIPPOCAMPUS_CENTERS_MM).T
    heights = z - np.polyval(np.polyfit(center_y, center_z, 1), y)
    volumes = gm_probability[hippocampus_mask]
    thresholds = np.full(grid.shape, np.inf)
    descending_order = np.argsort(-heights, kind="stable")
    thresholds[hippocampus_mask] = (
        np.cumsum(volumes[descending_order])[np.argsort(descending_order)] / volumes.sum()
    )
    return thresholds


def _simulate_acquisition(head: Volume, rng: np.random.Generator) -> Volume:
    """Apply a scanner gain, a bias field of about 10% at the brain's edge, and Rician noise."""
    coordinates = _compute_world_coordinates(head.grid) / 80
    bias = np.exp(coordinates @ rng.normal(0, 0.07, 3) + coordinates**2 @ rng.normal(0, 0.05, 3))
    real, imaginary = rng.normal(0, _NOISE_STANDARD_DEVIATION, (2, *head.grid.shape))
    magnitude = np.hypot(head.values * bias + real, imaginary)
    return head.with_values(np.round(magnitude * rng.uniform(0.8, 1.2)))


def _compute_world_coordinates(grid: VoxelGrid) -> FloatArray:
    """Return the coordinates of every voxel in mm, with shape (x, y, z, 3)."""
    return affines.apply_affine(grid.affine, np.moveaxis(np.indices(grid.shape), 0, -1))


_DTI_CONFIG = """\
# Simulated diffusion maps. The patients' white matter is damaged behind the splenium.
samples: participants.tsv
contrasts:
  - [HC, AD]

tbss:
  maps:
    L1: "dti/{participant_id}_L1.nii.gz"
    L2: "dti/{participant_id}_L2.nii.gz"
    L3: "dti/{participant_id}_L3.nii.gz"
  # If omitted, a 1 mm template is built from the cohort, which takes several minutes.
  template: template.nii.gz

groups:
  FA: {tbss: FA}
  MD: {tbss: MD}
  RD: {tbss: RD}
  LD: {tbss: LD}

ensemble:
  balancing: [none]
"""
_T1_CONFIG = """\
# Simulated T1 scans. The hippocampi shrink from NC through MCI to AD.
samples: participants.tsv
contrasts:
  - [NC, AD]
  - [NC, MCI]
  - [MCI, AD]

vbm:
  t1: "anat/{participant_id}_T1w.nii.gz"
  voxel_size: 2

groups:
  # Add `atlas: aal`, or a label image, for named regions instead of cubes.
  volumes: {regions: GM}
  texture: {texture: GM}

selection:
  k: [0, 1, 2]
  balancing: [none]
"""
_EVALUATION_CONFIG_TEMPLATE = """
evaluation:
  folds: {folds}
  inner_folds: {inner_folds}
  repeats: 3
"""


def write_simulated_study(
    kind: str,
    study_directory: Path,
    subjects_per_class: int,
    effect_size: float,
    seed: int,
    voxel_size: float,
) -> None:
    """Write a simulated cohort, then its config, so that a config marks a complete study.

    Parameters
    ----------
    kind
        "dti" or "t1".
    study_directory
        The output directory, which is created if necessary.
    subjects_per_class
        The number of subjects in each class; each has one scan.
    effect_size
        Scales the differences between the classes. At 0, they do not differ.
    seed
        Seeds one random generator for each subject.
    voxel_size
        The edge length of a voxel, in mm.
    """
    if kind == "dti":
        write_dti_cohort(study_directory, subjects_per_class, effect_size, seed, voxel_size)
        write_fa_template(study_directory / "template.nii.gz", voxel_size)
    else:
        write_t1_cohort(study_directory, subjects_per_class, effect_size, seed, voxel_size)
    config = _DTI_CONFIG if kind == "dti" else _T1_CONFIG
    config += _EVALUATION_CONFIG_TEMPLATE.format(
        folds=min(subjects_per_class, 4), inner_folds=3 if subjects_per_class > 3 else 2
    )
    (study_directory / "config.yaml").write_text(config, encoding="utf-8")
