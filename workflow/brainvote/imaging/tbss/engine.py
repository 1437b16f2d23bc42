"""The interface of a TBSS engine."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from brainvote.imaging.core.pose import Pose
from brainvote.imaging.core.volume import Volume
from brainvote.utils.io import ArrayRecord
from brainvote.utils.typing import BoolArray, FloatArray


@dataclass(frozen=True)
class RegistrationDiagnostics(ArrayRecord):
    """The quality metrics of one scan that only its registration job can compute.

    Attributes
    ----------
    misoriented : shape ()
        See `Pose.misoriented`.
    min_jacobian : shape ()
        Minimum Jacobian determinant of the warp; NaN with FSL, which reports none.
    """

    misoriented: BoolArray
    min_jacobian: FloatArray


class TbssEngine(Protocol):
    """The functions that the modules `builtin` and `fsl` implement. Images are in LAS order."""

    def register_fa(
        self, fa: Volume, template: Volume, pose: Pose, warp_path: Path
    ) -> tuple[Volume, float]:
        """Erode an FA map, register it to a template, and save the warp.

        Parameters
        ----------
        fa, template
            The moving and the fixed image.
        pose
            The initial alignment.
        warp_path
            Output file for the warp, in the engine's own format.

        Returns
        -------
        aligned_fa
            The eroded FA map on the grid of `template`.
        min_jacobian
            Minimum Jacobian determinant of the warp; NaN if the engine reports none.
        """

    def compute_skeleton(self, mean_fa: Volume) -> Volume:
        """Return `mean_fa` on its ridges, and 0 elsewhere."""

    def compute_distance_map(
        self, skeleton: Volume, brain_mask: Volume, threshold: float
    ) -> tuple[Volume, Volume]:
        """Threshold the skeleton, and compute the distance map that limits the projection search.

        Parameters
        ----------
        skeleton
            Mean FA on the skeleton.
        brain_mask
            The common mask of the cohort.
        threshold
            Minimum mean FA of a skeleton voxel.

        Returns
        -------
        skeleton_mask
            The thresholded skeleton.
        distances
            Distance in mm to the nearest voxel in `skeleton_mask` or outside `brain_mask`.
        """


def load_tbss_engine(name: str) -> TbssEngine:
    """Import the engine `name`, which is "builtin" or "fsl".

    The import is dynamic, so that a job neither loads nor depends on the other engine.
    """
    module: Any = import_module(f"brainvote.imaging.tbss.{name}")
    return module
