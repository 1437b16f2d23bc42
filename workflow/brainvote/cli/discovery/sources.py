"""Select the files for each stage, and express them as config settings and groups."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from brainvote.cli.discovery.participants import DraftNotes, SheetRow
from brainvote.cli.discovery.scan_matching import ScanMatcher, SubjectSession
from brainvote.cli.discovery.series import (
    NIFTI_EXTENSION_PATTERN,
    STEM_PLACEHOLDER,
    TISSUE_KINDS,
    ParsedName,
    Run,
    ScanFile,
    Series,
    build_template,
    fill_template,
)
from brainvote.imaging.tbss.diffusion import (
    DERIVED_MEASURES,
    EIGENVALUE_NAMES,
    get_required_maps,
    list_available_measures,
)
from brainvote.imaging.vbm.validation import list_filename_warnings
from brainvote.utils.errors import InputError, format_list
from brainvote.utils.xml_reader import read_xml

# For each stage, the kinds of series that it accepts, in descending order of preference.
KINDS_BY_STAGE = {
    "tbss": ("dti", "dwi"),
    "vbm": ("tissue", "t1", "altered_tissue"),
    "freesurfer": ("freesurfer",),
    "cat12": ("cat12",),
}
_KIND_DESCRIPTIONS = {
    "dti": "diffusion maps",
    "dwi": "diffusion scans",
    "tissue": "grey-matter maps",
    "altered_tissue": "smoothed or unmodulated grey-matter maps",
    "t1": "T1 scans",
    "freesurfer": "FreeSurfer directories",
    "cat12": "CAT12 ROI files",
}
_MAX_SKIPPED_NOTE_COUNT = 5
# By measure of the series: the group's name, and the preferred atlas.
_CAT12_GROUPS = {"ROI": ("rois", "neuromorphometrics"), "ROIS": ("surface_rois", "aparc_DK40")}
# The suffixes that replace the image's in the name of its brain mask: QSIPrep's and Clinica's.
_DWI_MASK_SUFFIXES = ("desc-brain_mask", "brainmask")


@dataclass(frozen=True)
class Dataset:
    """A directory of imaging data.

    Attributes
    ----------
    directory
        The resolved directory.
    path_prefix
        The directory, as written in the config.
    files
        Relative to `directory`.
    """

    directory: Path
    path_prefix: Path
    files: Sequence[Path]


@dataclass
class ImagingSource:
    """The files selected for one stage.

    Attributes
    ----------
    stage
        A key of `KINDS_BY_STAGE`.
    scans
        The scans that have these files, each with the cells that its sheet row requires.
    settings, groups
        The config's section for the stage, and its entries under `groups`.
    volume_orders
        By the name of the file that will list them: the scans of a 4D image, in order.
    directories
        The dataset's directories that belong to the source as a whole.
    """

    stage: str
    scans: dict[SubjectSession, SheetRow]
    settings: dict[str, Any] = field(default_factory=dict)
    groups: dict[str, dict[str, str]] = field(default_factory=dict)
    volume_orders: dict[str, list[SubjectSession]] = field(default_factory=dict)
    directories: list[Path] = field(default_factory=list)

    def rename_scans(self, new_scans: Mapping[SubjectSession, SubjectSession]) -> None:
        """Replace each scan that is a key of `new_scans` with its value."""
        self.scans = {new_scans.get(scan, scan): cells for scan, cells in self.scans.items()}
        for scans in self.volume_orders.values():
            scans[:] = [new_scans.get(scan, scan) for scan in scans]


def select_series(stage: str, all_series: Sequence[Series], notes: DraftNotes) -> Series | None:
    """Return the best series for `stage`, with only its complete runs; `None` if none is usable.

    `notes` receives the skipped series.
    """
    kinds, candidates, skipped_notes = KINDS_BY_STAGE[stage], [], []
    for series in (series for series in all_series if series.kind in kinds):
        complete_series = _select_complete_runs(series)
        if series.kind == "t1" and series.is_in_standard_space:
            reason = "the path suggests a standard space, and VBM measures volumes in native space"
        elif not complete_series.runs:
            reason = (
                "FA or the eigenvalues are missing" if stage == "tbss" else "they are incomplete"
            )
        else:
            candidates.append(complete_series)
            continue
        skipped_notes.append(f"{describe_series(series)}: {reason}")
    max_scan_count = max(map(_count_scans, candidates), default=0)
    candidates.sort(key=lambda series: _compute_series_sort_key(series, kinds, max_scan_count))
    skipped_notes += map(describe_series, candidates[1:])
    notes.detections += [f"Skipped {text}." for text in skipped_notes[:_MAX_SKIPPED_NOTE_COUNT]]
    if other_notes := skipped_notes[_MAX_SKIPPED_NOTE_COUNT:]:
        notes.detections.append(f"Also skipped {format_list(other_notes, '; ')}.")
    return next(iter(candidates), None)


def _select_complete_runs(series: Series) -> Series:
    """Return `series` with the runs that have all required measures, and only those measures."""
    measures = _list_required_measures(series)
    runs = [
        replace(run, files={name: run.files[name] for name in measures})
        for run in series.runs
        if measures and set(measures) <= set(run.files)
    ]
    return replace(series, runs=runs)


def _list_required_measures(series: Series) -> list[str]:
    """List the measures that most runs have: requiring a rare one would exclude most scans."""
    counts = Counter(name for run in series.runs for name in run.files)
    common_measures = sorted(name for name in counts if 2 * counts[name] > len(series.runs))
    if series.kind == "freesurfer" and not {"lh", "rh"} <= set(common_measures):
        return [name for name in common_measures if name == "aseg"]
    if series.kind != "dti":
        return common_measures
    available_measures = list_available_measures(common_measures)
    required_maps = {
        map_name
        for name in DERIVED_MEASURES
        if name in available_measures
        for map_name in get_required_maps(name, common_measures)
    }
    return (
        [name for name in (*DERIVED_MEASURES, *EIGENVALUE_NAMES) if name in required_maps]
        if "FA" in available_measures
        else []
    )


def _count_scans(series: Series) -> int:
    """Count the scans of `series`, each of which may have several runs."""
    return len({run.match.scan for run in series.runs})


def _get_example_path(series: Series) -> Path:
    """Return the path of the first measure of the first run."""
    return next(iter(series.runs[0].files.values())).path


def _list_tissue_warnings(series: Series) -> list[str]:
    """List the warnings about the processing of tissue maps that their names indicate."""
    is_tissue = series.kind in TISSUE_KINDS
    return list_filename_warnings("GM", [str(_get_example_path(series))]) if is_tissue else []


def _compute_series_sort_key(
    series: Series, kinds: Sequence[str], max_scan_count: int
) -> tuple[Any, ...]:
    """Return a key that sorts the best series first, and a trial run on few subjects last."""
    scan_count, pattern = _count_scans(series), series.pattern.casefold()
    has_sessions = any(run.match.scan[1] for run in series.runs)
    return (
        2 * scan_count <= max_scan_count,
        kinds.index(series.kind),
        len(_list_tissue_warnings(series)),
        series.kind in ("dti", "dwi") and series.is_in_standard_space,
        # Prefer preprocessed diffusion scans, but raw T1 scans.
        ("preproc" in pattern) != (series.kind == "dwi") and series.kind != "dti",
        # A longitudinal stream also writes a template for each subject, which is no scan.
        "avg_" in pattern or (series.kind == "freesurfer" and not has_sessions),
        # Its time points depend on the subject's later scans, which a new subject lacks.
        ".long." in pattern,
        -len(series.runs[0].files),
        "model-" in pattern and "model-tensor" not in pattern and "model-dti" not in pattern,
        -scan_count,
        pattern,
    )


def describe_series(series: Series) -> str:
    """Describe a series by its kind, an example path and its number of scans."""
    description = _KIND_DESCRIPTIONS[series.kind]
    return f"{description} like {_get_example_path(series)} ({_count_scans(series)} found)"


def build_source(stage: str, series: Series, dataset: Dataset, notes: DraftNotes) -> ImagingSource:
    """Express a result of `select_series` as settings and groups.

    `notes` receives the selection and the required edits.
    """
    notes.detections.append(f"Selected {describe_series(series)}.")
    runs, measures = series.runs, list(series.runs[0].files)
    if series.kind == "dwi":
        runs = _add_diffusion_sidecars(runs, dataset, notes)
    elif series.kind == "freesurfer":
        runs = [replace(run, files={"": run.files[measures[0]]}) for run in runs]
    paths, scans = _build_path_patterns(stage, runs, dataset.path_prefix, notes)
    source = ImagingSource(stage, scans)
    if series.kind == "dti":
        source.settings = {"maps": paths}
        available_measures = list_available_measures(paths)
        source.groups = {
            name: {"tbss": name} for name in DERIVED_MEASURES if name in available_measures
        }
        if series.is_in_standard_space:
            source.settings["aligned"] = True
            notes.detections.append(
                "The file names indicate a standard space, so `aligned` is true."
            )
    elif series.kind == "dwi":
        source.settings = {"dwi": paths}
        source.groups = {name: {"tbss": name} for name in DERIVED_MEASURES}
        notes.required_edits.append(
            "brainvote does not correct diffusion scans for motion and eddy currents. Make sure "
            "that `tbss.dwi` specifies corrected scans, with their gradients and any `mask`."
        )
    elif stage == "vbm":
        source.settings = {"t1": paths["T1"]} if series.kind == "t1" else {"maps": paths}
        source.groups = {"volumes": {"regions": "GM"}, "texture": {"texture": "GM"}}
        notes.detections += _list_tissue_warnings(series)
        if series.kind == "altered_tissue":
            notes.required_edits.append(
                "`vbm.maps` specifies smoothed or unmodulated maps. Replace them with modulated, "
                "unsmoothed ones, such as mwp1 or mwc1, if you have those."
            )
    elif stage == "freesurfer":
        if "aseg" in measures:
            source.groups["aseg"] = {"freesurfer": paths[""], "measure": "volume"}
        if "lh" in measures:
            source.groups["thickness"] = {"freesurfer": paths[""], "measure": "thickness"}
    else:
        for measure, path in paths.items():
            name, default_atlas = _CAT12_GROUPS[measure]
            example_path = dataset.directory / runs[0].files[measure].path
            source.groups[name] = {
                "cat12": path,
                "atlas": _select_atlas(example_path, default_atlas),
            }
    return source


def _select_atlas(path: Path, default_atlas: str) -> str:
    """Return `default_atlas` unless the CAT12 file at `path` has only others."""
    atlases = []
    # The input check reports an unreadable file.
    with suppress(InputError):
        atlases = [element.tag for element in read_xml(path) if element.find("names") is not None]
    return atlases[0] if atlases and default_atlas not in atlases else default_atlas


def _build_path_patterns(
    stage: str, runs: Sequence[Run], path_prefix: Path, notes: DraftNotes
) -> tuple[dict[str, str], dict[SubjectSession, SheetRow]]:
    """Return a path pattern for each measure of `runs`, and the cells that each scan requires.

    A sheet column holds the stems if only they vary, or else the whole paths. Its cell is empty if
    a scan has several runs.
    """
    stem_column, stems = f"{stage}_file", {run.stem for run in runs}
    stem = runs[0].stem if len(stems) == 1 else f"{{{stem_column}}}"
    patterns, columns = {}, {}
    for measure, example in runs[0].files.items():
        if all(_is_template_match(run, measure, example.template) for run in runs):
            patterns[measure] = str(path_prefix / example.template.replace(STEM_PLACEHOLDER, stem))
            if len(stems) > 1 and STEM_PLACEHOLDER in example.template:
                columns[stem_column] = [fill_template(run.stem, run.match.scan) for run in runs]
        else:
            column = "_".join(filter(None, (stage, measure, "path")))
            patterns[measure] = f"{{{column}}}"
            columns[column] = [str(path_prefix / run.files[measure].path) for run in runs]
    if path_columns := [name for name in columns if name != stem_column]:
        notes.detections.append(
            f"No single pattern matches those paths, so the sheet has them in "
            f"{format_list(path_columns)}."
        )
    indices_by_scan = defaultdict(list)
    for index, run in enumerate(runs):
        indices_by_scan[run.match.scan].append(index)
    if ambiguous_indices := [indices for indices in indices_by_scan.values() if indices[1:]]:
        cells = next(iter(columns.values()))
        choices = (" or ".join(cells[index] for index in indices) for indices in ambiguous_indices)
        notes.required_edits.append(
            "Some scans have several runs, and none was selected. In the sheet, fill the empty "
            f"cells of {format_list(columns)}, choosing {format_list(choices, '; ')}."
        )
    return patterns, {
        scan: {name: "" if indices[1:] else cells[indices[0]] for name, cells in columns.items()}
        for scan, indices in indices_by_scan.items()
    }


def _is_template_match(run: Run, measure: str, template: str) -> bool:
    """Return whether `template`, filled from the sheet, gives the path of one file of `run`."""
    path = str(run.files[measure].path)
    filled_template = fill_template(template.replace(STEM_PLACEHOLDER, run.stem), run.match.scan)
    return filled_template == path and set("{}").isdisjoint(path)


def _add_diffusion_sidecars(runs: Sequence[Run], dataset: Dataset, notes: DraftNotes) -> list[Run]:
    """Return `runs` with the files of `tbss.dwi`: image, gradients and, if all have one, mask."""
    names_by_directory = defaultdict(list)
    for path in dataset.files:
        names_by_directory[path.parent].append(path.name)
    new_runs, images_without_gradients = [], []
    for run in runs:
        image_path = run.files["DWI"].path
        base_name = re.sub(NIFTI_EXTENSION_PATTERN, "", image_path.name)
        paths = {}
        for role in ("bval", "bvec"):
            sidecar_path = _find_inherited_file(image_path, base_name, role, names_by_directory)
            paths[role] = sidecar_path or image_path.with_name(f"{base_name}.{role}")
            images_without_gradients += [] if sidecar_path else [image_path]
        for name in names_by_directory[image_path.parent]:
            if re.sub(NIFTI_EXTENSION_PATTERN, "", name) in (
                base_name.removesuffix("desc-preproc_dwi") + suffix for suffix in _DWI_MASK_SUFFIXES
            ):
                paths["mask"] = image_path.with_name(name)
        files = {role: _build_sidecar_file(path, run) for role, path in paths.items()}
        new_runs.append(replace(run, files={"image": run.files["DWI"], **files}))
    if images_without_gradients:
        notes.required_edits.append(
            f"No .bval and .bvec apply to {format_list(dict.fromkeys(images_without_gradients))}. "
            "Add them, or correct `tbss.dwi`."
        )
    unmasked_paths = [run.files["image"].path for run in new_runs if "mask" not in run.files]
    if 0 < len(unmasked_paths) < len(runs):
        notes.detections.append(f"`mask` is omitted, since {format_list(unmasked_paths)} has none.")
        for run in new_runs:
            run.files.pop("mask", None)
    return new_runs


def _find_inherited_file(
    image_path: Path,
    base_name: str,
    extension: str,
    names_by_directory: Mapping[Path, Collection[str]],
) -> Path | None:
    """Return the nearest file whose entities the image has, by BIDS's inheritance principle."""
    entities = set(base_name.split("_"))
    for directory in image_path.parents:
        names = names_by_directory.get(directory, ())
        candidates = [
            name
            for name in names
            if name.endswith(f"dwi.{extension}")
            and entities.issuperset(name.removesuffix(f".{extension}").split("_"))
        ]
        if candidates:
            return directory / max(candidates, key=lambda name: name.count("_"))
        # Motion correction rotates the gradients, so a derivative never inherits the raw ones.
        if "dataset_description.json" in names or directory.name == "derivatives":
            break
    return None


def _build_sidecar_file(path: Path, run: Run) -> ScanFile:
    """Return a file that accompanies `run`, whose name may have fewer entities than the run's."""
    template, stem = build_template(path.parent, ParsedName("", "", path.name), run.match)
    return ScanFile(
        path, template if stem == run.stem else template.replace(STEM_PLACEHOLDER, stem)
    )


_SKELETON_STACK_PATTERN = re.compile(rf"all_(?P<measure>.+)_skeletonised{NIFTI_EXTENSION_PATTERN}")
_SKELETON_MASK_NAME = "mean_FA_skeleton_mask"


def find_precomputed_tbss(
    dataset: Dataset, matcher: ScanMatcher, notes: DraftNotes
) -> ImagingSource | None:
    """Return the skeleton stacks of a completed FSL TBSS run, or `None` if there is none.

    `notes` receives the selection and the required edits.

    Raises
    ------
    InputError
        If `dataset` contains several runs.
    """
    stacks: dict[Path, dict[str, Path]] = defaultdict(dict)
    for path in dataset.files:
        if match := _SKELETON_STACK_PATTERN.match(path.name):
            stacks[path.parent][match["measure"]] = path
    run_directories = [directory for directory in stacks if "FA" in stacks[directory]]
    if not run_directories:
        return None
    if len(run_directories) > 1:
        raise InputError(
            f"{dataset.directory} contains several TBSS runs: {format_list(run_directories)}. "
            "Specify one of them."
        )
    (run_directory,) = run_directories
    stats_directory, stack_paths = dataset.directory / run_directory, stacks[run_directory]
    notes.detections.append(
        f"Selected the precomputed TBSS run in {stats_directory}: {format_list(stack_paths)}."
    )
    names = {
        match[1]
        for path in stats_directory.parent.glob("FA/*_FA.nii*")
        if (match := re.match(rf"([^.].*)(?<!_to_target)_FA{NIFTI_EXTENSION_PATTERN}", path.name))
    }
    scans = {name: matcher.match_path(name, name).scan for name in sorted(names)}
    source = ImagingSource("tbss", {scan: {} for scan in scans.values()})
    source.directories = [run_directory, *(run_directory.parent / name for name in stack_paths)]
    mask_path = run_directory / f"{_SKELETON_MASK_NAME}.nii"
    mask_path = mask_path if mask_path in dataset.files else mask_path.with_suffix(".nii.gz")
    for measure, stack_path in stack_paths.items():
        order_filename = f"order_{measure}.txt"
        source.groups["LD" if measure == "AD" else measure] = {
            "maps": str(dataset.path_prefix / stack_path),
            "mask": str(dataset.path_prefix / mask_path),
            "ids": order_filename,
        }
        # FSL sorts the names with their suffixes, so the order of s1 and s1_b varies by measure.
        sort_suffix = "_FA_to_target" if measure == "FA" else f"_to_target_{measure}"
        if volume_order := sorted(scans, key=lambda name: name + sort_suffix):
            source.volume_orders[order_filename] = [scans[name] for name in volume_order]
    if not scans:
        order_filenames = format_list(group["ids"] for group in source.groups.values())
        notes.required_edits.append(
            f"{stats_directory.parent / 'FA'} has no FA maps from which to infer the volume order. "
            f"List the ids in that order, one per line, in {order_filenames}."
        )
    return source
