"""The files of each scan in the TBSS and VBM stages of a checked study."""

import hashlib
from pathlib import Path
from typing import Any, ClassVar

from brainvote.config.loading import get_section
from brainvote.dataset.scan import Scan
from brainvote.imaging.core.validation import ValidatedScans
from brainvote.imaging.core.volume import has_brainvote_signature
from brainvote.imaging.tbss.diffusion import EIGENVALUE_NAMES, get_required_maps
from brainvote.imaging.tbss.skeleton import SKELETON_IMAGE_NAMES, get_skeleton_image_path
from brainvote.imaging.vbm.outputs import VBM_MAP_NAMES
from brainvote.imaging.vbm.spm_installation import DARTEL_TEMPLATE_FILENAMES, resolve_spm_path
from brainvote.pipeline import paths
from brainvote.pipeline.step import FileParameter
from brainvote.utils.disk_cache import compute_files_digest
from brainvote.utils.io import encode_file_name
from brainvote.validation.inputs import Study

_TEMPLATE_SUBJECT_COUNT = 8


class StagePlan:
    """What the two imaging stages have in common.

    Attributes
    ----------
    scans
        The cohort's scans in order, keyed by the value of the `{scan}` wildcard.
    measures
        The measures that feature groups use. The stage runs only if there are any.
    image_kind
        What quality control inspects: "dti", "t1" or "maps".
    """

    name: ClassVar[str]
    image_kind: str

    def __init__(self, study: Study) -> None:
        self.config = get_section(study.config, self.name)
        self._inputs: ValidatedScans = getattr(study, self.name)
        self.engine_version = self._inputs.engine_version
        self.measures = study.list_measures(self.name)
        self.scans = {_get_scan_stem(scan): scan for scan in study.cohort.scans}
        self.quality_metrics_path = paths.QUALITY_METRICS.format(stage=self.name)
        self.quality_table_path = paths.QUALITY_TABLE.format(stage=self.name)

    def expand_scans(self, pattern: str, **wildcards: str) -> list[str]:
        """Format `pattern` for each scan."""
        return [pattern.format(scan=stem, **wildcards) for stem in self.scans]

    def list_scan_ids(self) -> list[dict[str, str]]:
        """List the `id` and `visit` of each scan."""
        return [{"id": scan.id, "visit": scan.visit} for scan in self.scans.values()]

    def get_user_files(self, stem: str) -> dict[str, FileParameter]:
        """Return the files that the user gave for the scan `stem`, by role."""
        scan = self.scans[stem]
        return {
            role: FileParameter.from_path(path, self._inputs.digests[scan][role])
            for role, path in self._inputs.files[scan].items()
        }

    def get_quality_limits(self) -> dict[str, float]:
        """Return the configured thresholds of quality control."""
        return {key: self.config[key] for key in ("min_fit", "max_loss") if key in self.config}

    def list_targets(self) -> list[str]:
        """List the stage's final outputs."""
        return [self.quality_table_path] if self.measures else []

    def list_stale_outputs(self) -> list[Path]:
        """List earlier results that describe another cohort and that no job will replace."""
        page_path = paths.QUALITY_PAGE.format(stage=self.name)
        return [] if self.measures else [Path(self.quality_table_path), Path(page_path)]

    def get_report_metadata(self) -> dict[str, Any]:
        """Return what the report needs to describe the stage."""
        return self.config | {
            "kind": self.image_kind,
            "version": self.engine_version,
            "review": self.quality_metrics_path,
            "limits": self.get_quality_limits(),
        }


class TbssPlan(StagePlan):
    """The TBSS stage. `references` holds the template, skeleton and masks that the user gave."""

    name = "tbss"
    image_kind = "dti"

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self.references = {
            role: FileParameter.from_path(reference.path, reference.digest)
            for role, reference in study.tbss.references.items()
        }
        self.uses_fsl = self.config["engine"] == "fsl"
        self.fits_tensors = "dwi" in self.config
        self.registers_scans = not self.config["aligned"]
        self.warp_pattern = paths.WARP_STEM + (".nii.gz" if self.uses_fsl else ".npz")
        self.eigenvalue_patterns = [
            paths.EIGENVALUE.replace("{eigenvalue}", name) for name in EIGENVALUE_NAMES
        ]
        self.skeleton_paths = [
            str(get_skeleton_image_path(Path(paths.TBSS_DIRECTORY), name))
            for name in SKELETON_IMAGE_NAMES
        ]

    def select_if_registered(self, pattern: str) -> list[str]:
        """Return `[pattern]`, or no paths if the user's maps are already aligned."""
        return [pattern] if self.registers_scans else []

    def list_registration_outputs(self, pattern: str) -> list[str]:
        """Format `pattern` for each scan, unless the user's maps are already aligned."""
        return self.expand_scans(pattern) if self.registers_scans else []

    def list_eigenvalue_paths(self, *stems: str) -> list[str]:
        """List the eigenvalue maps of the scans `stems`, if jobs fit them."""
        patterns = self.eigenvalue_patterns if self.fits_tensors else []
        return [pattern.format(scan=stem) for stem in stems for pattern in patterns]

    def list_aligned_fa_paths(self, *stems: str) -> list[str]:
        """List the job outputs from which the aligned FA of the scans `stems` is read."""
        if self.registers_scans:
            return [paths.ALIGNED_FA.format(scan=stem) for stem in stems]
        return self.list_eigenvalue_paths(*stems)

    def get_native_maps(self, stem: str, measure: str) -> dict[str, FileParameter | str]:
        """Return the native-space maps from which one scan's `measure` is computed."""
        if self.fits_tensors:
            return dict(zip(EIGENVALUE_NAMES, self.list_eigenvalue_paths(stem), strict=True))
        user_files = self.get_user_files(stem)
        names = get_required_maps(measure, self._inputs.files[self.scans[stem]])
        return {name: user_files[name] for name in names}

    def get_aligned_maps(self, stem: str) -> dict[str, FileParameter | str]:
        """Return the maps from which one scan's FA in template space is computed."""
        if self.registers_scans:
            return {"FA": paths.ALIGNED_FA.format(scan=stem)}
        return self.get_native_maps(stem, "FA")

    def list_scan_maps(self, measure: str) -> list[dict[str, Any]]:
        """List each scan's `ScanMaps`. FA is aligned; other measures are warped on projection."""
        return [
            {
                "id": scan.id,
                "visit": scan.visit,
                "files": self.get_aligned_maps(stem)
                if measure == "FA"
                else self.get_native_maps(stem, measure),
            }
            for stem, scan in self.scans.items()
        ]

    def select_template_scans(self) -> list[str]:
        """Return the first scan of the subjects whose IDs have the lowest hashes.

        An added subject rarely changes this set, so the template rarely changes.
        """
        first_stems = {scan.key[0]: stem for stem, scan in reversed(self.scans.items())}
        subject_ids = sorted(first_stems, key=lambda text: hashlib.sha256(text.encode()).digest())
        return [first_stems[subject_id] for subject_id in subject_ids[:_TEMPLATE_SUBJECT_COUNT]]

    def list_targets(self) -> list[str]:
        return [*super().list_targets(), paths.SCAN_ORDER] if self.measures else []

    def list_stale_outputs(self) -> list[Path]:
        if self.measures:
            return []
        stacks = Path().glob(paths.SKELETON_STACK.format(measure="*"))
        # FSL gives its own results the same names.
        images = list(filter(has_brainvote_signature, [*map(Path, self.skeleton_paths), *stacks]))
        tables = [Path(paths.SCAN_ORDER)] if images else []
        return [*images, *tables, *super().list_stale_outputs()]

    def get_report_metadata(self) -> dict[str, Any]:
        return super().get_report_metadata() | {
            "folder": paths.TBSS_DIRECTORY,
            "template_scans": [str(self.scans[stem]) for stem in self.select_template_scans()],
        }


class VbmPlan(StagePlan):
    """The VBM stage. `engine` is None unless jobs compute the tissue maps from T1 scans."""

    name = "vbm"

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self.engine = self.config["engine"] if "t1" in self.config and self.measures else None
        self.image_kind = "t1" if self.engine else "maps"
        self.map_patterns = [paths.TISSUE_MAP.replace("{measure}", name) for name in VBM_MAP_NAMES]
        self.user_masks = [
            FileParameter.from_path(path, study.vbm.mask_digest) for path in study.vbm.mask_paths
        ]
        builds_templates = "templates" not in self.config["spm"]
        # The scans from which DARTEL builds its templates, with the index of each.
        self.dartel_indices = (
            {stem: index for index, stem in enumerate(self.scans)} if builds_templates else {}
        )

    def list_computed_maps(self, measure: str) -> list[str]:
        """List each scan's map of `measure` if jobs compute them, and otherwise nothing."""
        return self.expand_scans(paths.TISSUE_MAP, measure=measure) if self.engine else []

    def list_maps(self, measure: str) -> list[FileParameter] | list[str]:
        """List each scan's map of `measure`, whether computed or given by the user."""
        if self.engine:
            return self.list_computed_maps(measure)
        return [self.get_user_files(stem)[measure] for stem in self.scans]

    def get_spm_settings(self) -> FileParameter:
        """Return `vbm.spm`. Its runner and templates affect results, but its paths do not."""
        spm = self.config["spm"]
        template_paths = [
            resolve_spm_path(spm, "templates") / name
            for name in DARTEL_TEMPLATE_FILENAMES
            if spm.get("templates")
        ]
        digest = spm["runner"] + compute_files_digest(template_paths)
        return FileParameter(spm, digest, template_paths)

    def get_quality_limits(self) -> dict[str, float]:
        return super().get_quality_limits() if self.engine else {}

    def list_stale_outputs(self) -> list[Path]:
        # The maps of current scans are expensive, so they are kept even while VBM is unused.
        current_maps = {
            path for pattern in self.map_patterns for path in self.expand_scans(pattern)
        }
        existing_maps = Path().glob(paths.TISSUE_MAP.format(scan="*", measure="*"))
        images = [path for path in existing_maps if str(path) not in current_maps]
        if not self.measures:
            images += map(Path, (paths.MEAN_GM, paths.GM_MASK, paths.BRAIN_MASK))
        tables = [] if self.engine else [Path(paths.TISSUE_VOLUMES)]
        return [*filter(has_brainvote_signature, images), *tables, *super().list_stale_outputs()]


def _get_scan_stem(scan: Scan) -> str:
    return "@".join(encode_file_name(part) for part in (scan.id, scan.visit) if part)
