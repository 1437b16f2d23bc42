"""Parse file names, and group the files into series: one pipeline's output across all scans."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from brainvote.cli.discovery.participants import BIDS_LABEL_PATTERN, ID_COLUMN, VISIT_COLUMN
from brainvote.cli.discovery.scan_matching import (
    ACQUISITION_ENTITY_PATTERN,
    ADNI_ID_PATTERN,
    DATE_PATTERN,
    ScanMatch,
    ScanMatcher,
    SubjectSession,
    compile_token_pattern,
)

ID_PLACEHOLDER, VISIT_PLACEHOLDER = f"{{{ID_COLUMN}}}", f"{{{VISIT_COLUMN}}}"
STEM_PLACEHOLDER = "{stem}"
NIFTI_EXTENSION_PATTERN = r"\.nii(?:\.gz)?$"
TISSUE_KINDS = ("tissue", "altered_tissue")

_CLINICA_TISSUE_PATTERN = rf"segm-(?P<token>graymatter)_space-{BIDS_LABEL_PATTERN}_modulated-"
# In descending order of priority; each pattern ends where the extension starts.
_IMAGE_NAME_PATTERNS = (
    # CAT12's mwp1, m0wp1 and longitudinal mwmwp1r; VBM8's mwrp1 and m0wrp1; SPM's mwc1 and mwrc1.
    ("tissue", r"^(?P<token>m0?w(mw)?r?[cp]1).*"),
    ("tissue", _CLINICA_TISSUE_PATTERN + "on_probability"),
    # FSL-VBM.
    ("tissue", r"(?P<token>(_struc)?_GM_to_template_GM_mod)"),
    # QSIRecon's param-fa_dwimap, QSIPrep's mdp-fa_dwimap and desc-dti_fa_gqiscalar, Clinica's and
    # dtifit's _FA, MRtrix's and DIPY's fa.
    (
        "dti",
        r"(?i)(?:^|(?<=[_.-]))(?P<token>(?:(?<=desc-)dti_)?(?P<measure>fa|md|rd|ad|ld|l[123]))"
        r"(_(dwimap|gqiscalar|diffmodel|mdp|dwi))?",
    ),
    # Smoothed, as in smwp1 and s8mwc1, or unmodulated, as in wp1.
    ("altered_tissue", r"^(?P<token>(s\d*_?((m0?)?w)+|w)r?[cp]1).*"),
    ("altered_tissue", _CLINICA_TISSUE_PATTERN + r"(on|off)(_fwhm-\w+)?_probability"),
    ("dwi", r"^sub-.*_(?P<token>(?P<measure>dwi))"),
    ("t1", r"^sub-.*_(?P<token>(?P<measure>T1))w"),
    # ADNI names its masks and its normalised images after the same sequences.
    (
        "t1",
        rf"(?i)^(?P<token>ADNI)_{ADNI_ID_PATTERN}_MR_(?!.*(mask|normali[sz]ed))"
        r".*(MPR|MP[-_]?RAGE|SPGR|T1).*_I\d+",
    ),
)
_FILENAME_PATTERNS = [
    *(
        (kind, re.compile(rf"{pattern}(?P<extension>{NIFTI_EXTENSION_PATTERN})"))
        for kind, pattern in _IMAGE_NAME_PATTERNS
    ),
    ("cat12", re.compile(r"^(?P<token>cat(?P<measure>ROIs?)_).*(?P<extension>\.xml)$")),
]
# FreeSurfer's names, FastSurfer's, and those of FreeSurfer 5's DKT atlas.
_STATS_FILENAME_PATTERN = re.compile(
    r"((?P<segmentation>aseg)(\.VINN|\+DKT)?|(?P<hemisphere>[lr]h)\.aparc(\.DKTatlas)?(\.mapped|40)?)"
    r"\.stats"
)
_COHORT_IMAGE_PATTERN = re.compile(r"(all|mean)_")
# SPM and CAT12 prefix a letter for each earlier step, such as r for realignment.
_MAX_STEP_PREFIX_LENGTH = 3
_STEM_PATTERN = re.compile(
    rf"{re.escape(ID_PLACEHOLDER)}(_{re.escape(VISIT_PLACEHOLDER)})?({ACQUISITION_ENTITY_PATTERN})*"
)
# ADNI's downloads are ID/SEQUENCE/DATE_TIME/IMAGE/ADNI_ID_MR_SEQUENCE_TIMESTAMP_SERIES_IMAGE.nii.
_ADNI_RUN_PATTERN = re.compile(
    rf"(?<=/)[^/{{}}]+/{DATE_PATTERN}[\d_.]*/[IS]\d+|_MR_[^/]*_I\d+|{DATE_PATTERN}[\d_.]*"
    r"|(?<![^\W_])[IS]\d{4,}(?![^\W_])"
)
_STANDARD_SPACE_PATTERN = re.compile(r"space-(MNI|FMRIB|Ixi|ICBM|template)", re.IGNORECASE)
# Any other space than these, and the names that FSL, ANTs and the HCP give to registered images.
_NON_NATIVE_SPACE_PATTERN = re.compile(
    r"space-(?!(T[12]w|ACPC|anat|orig|native|fsnative|individual|scanner|subject|session|b0|dwi)_)"
    r"|(?<![a-z])(tpl-|mni|icbm|talairach|warped|normali[sz]ed)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ParsedName:
    """A recognised name, split into `prefix`, `token`, `suffix` and `extension`.

    Attributes
    ----------
    kind
        "dti", "dwi", "tissue", "altered_tissue", "t1", "cat12" or "freesurfer".
    measure
        The canonical name of the measure, such as "FA" or "GM".
    token
        The substring that distinguishes the measures of one scan, such as "fa" or "mwp1".
    step_prefix
        The letters between a leading `token` and the subject's id, such as the r of mwp1rsub-01.
    """

    kind: str
    measure: str
    prefix: str
    token: str = ""
    suffix: str = ""
    extension: str = ""
    step_prefix: str = ""

    @property
    def variant(self) -> str:
        """The part of the name that denotes the processing, and is the same for all measures."""
        return self.token * (self.kind in TISSUE_KINDS) + self.step_prefix

    @property
    def base_name(self) -> str:
        """The name without its token, extension and outer separators."""
        return (self.prefix + self.suffix).strip("_.-")


@dataclass(frozen=True)
class ScanFile:
    """A file or directory of one scan.

    Attributes
    ----------
    path
        Relative to the dataset directory.
    template
        `path` with placeholders for the run's stem, the subject and the session.
    """

    path: Path
    template: str


@dataclass
class Run:
    """The files of one acquisition.

    Attributes
    ----------
    stem
        The BIDS entities that identify the run, with placeholders for the subject and the session.
    files
        By measure.
    """

    match: ScanMatch
    stem: str
    files: dict[str, ScanFile] = field(default_factory=dict)


@dataclass
class Series:
    """The runs of one kind whose paths share a pattern.

    Attributes
    ----------
    pattern
        A template that is the same for all measures, extensions and runs.
    variant
        As in `ParsedName`.
    """

    kind: str
    pattern: str
    variant: str
    runs: list[Run] = field(default_factory=list)

    @property
    def subject_ids(self) -> set[str]:
        """The subjects that have a run."""
        return {run.match.scan[0] for run in self.runs}

    @property
    def is_in_standard_space(self) -> bool:
        """Whether a `space-` entity names a template or, for a T1 scan, the path suggests one."""
        pattern = _NON_NATIVE_SPACE_PATTERN if self.kind == "t1" else _STANDARD_SPACE_PATTERN
        return bool(pattern.search(self.pattern))


def parse_path(path: Path, matcher: ScanMatcher) -> tuple[Path, ParsedName] | None:
    """Parse `path` by the conventions of BIDS, ADNI and common pipelines; `None` if none matches.

    Returns
    -------
    Path
        `path`, or the subject's directory for a stats file of FreeSurfer.
    ParsedName
        The name of that file or directory.
    """
    if path.parent.name == "stats" and (match := _STATS_FILENAME_PATTERN.fullmatch(path.name)):
        directory = path.parent.parent
        measure = match["segmentation"] or match["hemisphere"]
        return directory, ParsedName("freesurfer", measure, directory.name)
    if _COHORT_IMAGE_PATTERN.match(path.name):
        return None
    for kind, pattern in _FILENAME_PATTERNS:
        if match := pattern.search(path.name):
            measure = match.groupdict().get("measure", "T1" if kind == "t1" else "GM").upper()
            start, end = match.span("token")
            suffix = path.name[end : match.start("extension")]
            # Axial diffusivity is LD here, since AD is a diagnosis.
            measure = "LD" if measure == "AD" else measure
            name = ParsedName(
                kind, measure, path.name[:start], match["token"], suffix, match["extension"]
            )
            return path, name if start else _split_step_prefix(name, matcher)
    return None


def _split_step_prefix(name: ParsedName, matcher: ScanMatcher) -> ParsedName:
    """Move the lower-case letters that precede the subject's id from `suffix` to `step_prefix`."""
    for length in range(_MAX_STEP_PREFIX_LENGTH + 1):
        step_prefix, suffix = name.suffix[:length], name.suffix[length:]
        if re.fullmatch("[a-z]*", step_prefix) and matcher.starts_with_subject(suffix):
            return replace(name, step_prefix=step_prefix, suffix=suffix)
    return name


def find_series(files: Sequence[Path], matcher: ScanMatcher) -> list[Series]:
    """Group the recognised paths among `files` by their kind and their path pattern."""
    parsed_paths = [parsed for path in files if (parsed := parse_path(path, matcher))]
    # A base name, such as dti in dti_FA, is an id only if it occurs in a single directory.
    directories_by_name = defaultdict(set)
    for path, name in parsed_paths:
        directories_by_name[name.kind, name.variant, name.base_name].add(path.parent)
    series_by_pattern: dict[tuple[str, str], Series] = {}
    runs_by_name: dict[tuple[Path, ParsedName], Run] = {}
    for path, name in parsed_paths:
        directories = directories_by_name[name.kind, name.variant, name.base_name]
        fallback_id = (
            name.base_name
            if name.base_name and len(directories) == 1
            else _find_distinguishing_directory(path, directories)
        )
        match = matcher.match_path(str(path.parent / f"{name.prefix} {name.suffix}"), fallback_id)
        if not match.scan[0]:
            continue
        run_name = replace(name, measure="", token=name.variant, step_prefix="", extension="")
        if (run := runs_by_name.get((path.parent, run_name))) is None:
            pattern, stem = build_template(path.parent, run_name, match)
            if re.fullmatch(ADNI_ID_PATTERN, match.subject_token):
                pattern = _ADNI_RUN_PATTERN.sub("*", pattern)
            # FreeSurfer's sub-01 beside sub-01_ses-a is a longitudinal template, not another run.
            if name.kind == "freesurfer" and VISIT_PLACEHOLDER in stem:
                pattern += VISIT_PLACEHOLDER
            run = runs_by_name[path.parent, run_name] = Run(match, stem)
            series = Series(name.kind, pattern, name.variant)
            series_by_pattern.setdefault((name.kind, pattern), series).runs.append(run)
        run.files[name.measure] = ScanFile(path, build_template(path.parent, name, match)[0])
    return _merge_partial_series(series_by_pattern.values())


def _find_distinguishing_directory(path: Path, directories: set[Path]) -> str:
    """Return the first component of `path` below the common ancestor of `directories`."""
    common_depth = len(Path(os.path.commonpath(directories)).parts)
    return "".join(path.parent.parts[common_depth : common_depth + 1])


def build_template(directory: Path, name: ParsedName, match: ScanMatch) -> tuple[str, str]:
    """Return the `ScanFile.template` and the `Run.stem` of the file `name` in `directory`."""
    placeholders = {
        match.session_token.casefold(): VISIT_PLACEHOLDER,
        match.subject_token.casefold(): ID_PLACEHOLDER,
    }
    token_pattern = compile_token_pattern([match.subject_token, match.session_token])
    prefix, suffix, parent = (
        token_pattern.sub(lambda token: placeholders.get(token[0].casefold(), token[0]), text)
        for text in (name.prefix, name.suffix, str(directory))
    )
    filename = f"{prefix}{name.token}{name.step_prefix}{suffix}{name.extension}"
    stem_match = _STEM_PATTERN.search(filename)
    filename = filename.replace(stem_match[0], STEM_PLACEHOLDER, 1) if stem_match else filename
    return str(Path(parent, filename)), stem_match[0] if stem_match else ""


def fill_template(template: str, scan: SubjectSession) -> str:
    """Substitute the subject and the session of `scan` into `template`."""
    return template.replace(ID_PLACEHOLDER, scan[0]).replace(VISIT_PLACEHOLDER, scan[1])


def _merge_partial_series(all_series: Iterable[Series]) -> list[Series]:
    """Merge the series that are parts of one cohort.

    Those have either one file name in a directory for each site or class, or names with further
    text for each subject, as in IXI002-Guys-0828-T1.
    """
    merged_series = _merge_disjoint_series(all_series, lambda series: Path(series.pattern).name)
    return _merge_disjoint_series(
        merged_series, lambda series: id(series) if len(series.subject_ids) > 1 else None
    )


def _merge_disjoint_series(
    all_series: Iterable[Series], get_key: Callable[[Series], Hashable]
) -> list[Series]:
    """Merge the series of equal key and processing that have no subject in common."""
    groups: dict[Hashable, list[tuple[Series, set[str]]]] = defaultdict(list)
    for series in all_series:
        group = groups[series.kind, series.variant, series.is_in_standard_space, get_key(series)]
        new_ids = series.subject_ids
        for merged_series, subject_ids in group:
            if subject_ids.isdisjoint(new_ids):
                merged_series.runs += series.runs
                subject_ids |= new_ids
                break
        else:
            group.append((series, new_ids))
    return [series for group in groups.values() for series, _ in group]
