"""Tests of `brainvote init` on the directory layouts of real pipelines.

The config is read as a run reads it, and each of its paths must resolve to that scan's file.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from brainvote.cli.main import main
from brainvote.config.loading import resolve_config
from brainvote.dataset.cohort import find_scan_files
from brainvote.dataset.sample_sheet import read_cohort
from brainvote.validation.inputs import check_study, load_config_schema
from studies import SHAPE, require_shared_data, save_image

SUBJECT_IDS = [f"sub-{number:02}" for number in range(1, 9)]
LABELS = dict(zip(SUBJECT_IDS, ["AD", "CN"] * 4, strict=True))


@pytest.fixture
def dataset_directory(tmp_path):
    return tmp_path / "my data"


@pytest.fixture
def run_init(tmp_path, monkeypatch, capsys):
    """Return a function that runs the command, enters the study and returns the output."""

    def run(*flags, expected_status=0, study_directory=tmp_path / "study"):
        with pytest.raises(SystemExit) as exit_info:
            main(["init", str(study_directory), *map(str, flags)])
        output = "".join(capsys.readouterr())
        assert exit_info.value.code == expected_status, output
        if expected_status == 0:
            monkeypatch.chdir(study_directory)
        return output

    return run


def write_file(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def create_empty_files(directory, *patterns, subject_ids=SUBJECT_IDS):
    """Create a file for each pattern and subject, with the subject's id substituted for @."""
    for pattern in patterns:
        for subject_id in subject_ids:
            write_file(directory / pattern.replace("@", subject_id))


def write_participants(directory, labels=LABELS):
    rows = [f"{subject_id}\t70\t{label}\n" for subject_id, label in labels.items()]
    write_file(directory / "participants.tsv", "participant_id\tage\tdiagnosis\n" + "".join(rows))


def read_drafted_study():
    errors = []
    config = resolve_config([], {}, errors, load_config_schema())
    scans = read_cohort(config, errors).scans
    assert errors == []
    return config, scans


def resolve_scan_paths(pattern, scans, directory):
    paths_by_key, _ = find_scan_files(pattern, scans)
    return {
        str(scan): str(paths_by_key[scan.key].relative_to(directory))
        for scan in scans
        if scan.key in paths_by_key
    }


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in [directory, *directory.rglob("*")]}


QSIRECON = "qsirecon-DSIStudio/@/dwi/@_acq-64_space-{}_model-{}_param-{}_dwimap.nii.gz"
QSIPREP = "@/dwi/@_space-T1w_desc-preproc_desc-{}_gqiscalar.nii.gz"
CLINICA = "subjects/@/dwi/dti_based_processing/{}_space/@_space-{}_{}.nii.gz"
CLINICA_GM = (
    "subjects/@/t1/spm/@_T1w_segm-graymatter_space-Ixi549Space_modulated-{}_probability.nii"
)
# For each pipeline: the files to select, by config key, and the files to skip.
LAYOUTS = {
    "raw": (
        {
            "vbm.t1": "@/anat/@_T1w.nii.gz",
            "tbss.dwi.image": "@/dwi/@_dwi.nii.gz",
            "tbss.dwi.bval": "@/dwi/@_dwi.bval",
            "tbss.dwi.bvec": "@/dwi/@_dwi.bvec",
        },
        ["@/anat/@_T2w.nii.gz", "derivatives/fmriprep/@/anat/@_desc-preproc_T1w.nii.gz"],
    ),
    "preprocessed": (
        {"tbss.dwi.image": "derivatives/qsiprep/@/dwi/@_space-ACPC_desc-preproc_dwi.nii.gz"},
        ["@/dwi/@_dwi.nii.gz"],
    ),
    "qsirecon": (
        {
            "tbss.maps.FA": QSIRECON.format("ACPC", "tensor", "fa"),
            "tbss.maps.LD": QSIRECON.format("ACPC", "tensor", "ad"),
        },
        [
            QSIRECON.format("ACPC", "gqi", "gfa"),
            QSIRECON.format("ACPC", "dki", "fa"),
            QSIRECON.format("MNI152NLin2009cAsym", "tensor", "fa"),
        ],
    ),
    "qsiprep": (
        {"tbss.maps.FA": QSIPREP.format("dti_fa"), "tbss.maps.RD": QSIPREP.format("rd")},
        [QSIPREP.format("gfa")],
    ),
    "clinica": (
        {
            "tbss.maps.FA": CLINICA.format("native", "b0", "FA"),
            "tbss.maps.MD": CLINICA.format("native", "b0", "MD"),
            "vbm.maps.GM": CLINICA_GM.format("on"),
        },
        [
            CLINICA.format("normalized", "MNI152Lin_res-1x1x1", "FA"),
            CLINICA.format("native", "b0", "DECFA"),
            CLINICA_GM.format("off"),
            CLINICA_GM.format("on_fwhm-8mm"),
        ],
    ),
    "dtifit": (
        {f"tbss.maps.{name}": f"@/dti_{name}.nii.gz" for name in ("FA", "MD", "L1", "L2", "L3")},
        ["@/dti_V1.nii.gz", "@/dti_MO.nii.gz", "mean_FA.nii.gz"],
    ),
    "cat12": (
        {"vbm.maps.GM": "mri/mwp1@_T1w.nii"},
        ["mri/smwp1@_T1w.nii", "mri/mwp2@_T1w.nii", "mri/wm@_T1w.nii", "@_T1w.nii"],
    ),
    "cat12-longitudinal": (
        {"vbm.maps.GM": "mri/mwmwp1r@_T1w.nii"},
        ["mri/mwp1avg_@_T1w.nii", "mri/s6mwmwp1r@_T1w.nii", "mri/mwmwp2r@_T1w.nii"],
    ),
    "cat12-realigned": ({"vbm.maps.GM": "mri/mwp1r@.nii"}, ["mri/m0wp1r@.nii", "mri/wp1r@.nii"]),
    "cat12-nonlinear": ({"vbm.maps.GM": "mri/m0wp1@.nii"}, ["mri/wp1@.nii", "@_T1w.nii"]),
    "dartel": ({"vbm.maps.GM": "mwrc1@.nii"}, ["rc1@.nii", "smwrc1@.nii", "u_rc1@_Template.nii"]),
    "fsl-vbm": (
        {"vbm.maps.GM": "struc/@_struc_GM_to_template_GM_mod.nii.gz"},
        ["struc/@_struc_GM_to_template_GM.nii.gz"],
    ),
    "qsiprep-mask": (
        {
            "tbss.dwi.image": "@/dwi/@_dir-AP_space-ACPC_desc-preproc_dwi.nii.gz",
            "tbss.dwi.bvec": "@/dwi/@_dir-AP_space-ACPC_desc-preproc_dwi.bvec",
            "tbss.dwi.mask": "@/dwi/@_dir-AP_space-ACPC_desc-brain_mask.nii.gz",
            "vbm.t1": "@/anat/@_space-ACPC_desc-preproc_T1w.nii.gz",
        },
        [
            "@/anat/@_space-ACPC_desc-brain_mask.nii.gz",
            "@/anat/@_space-MNI152NLin2009cAsym_desc-preproc_T1w.nii.gz",
        ],
    ),
    "inheritance": (
        {
            "tbss.dwi.image": "@/dwi/@_acq-b1+b2_run-1_dwi.nii.gz",
            "tbss.dwi.bval": "acq-b1+b2_dwi.bval",
            "tbss.dwi.bvec": "@/@_dwi.bvec",
        },
        ["dwi.bval", "dwi.bvec", "acq-other_run-1_dwi.bval"],
    ),
    "plus-labels": ({"vbm.t1": "@/ses-a+b/anat/@_ses-a+b_T1w.nii.gz"}, []),
    "spm": ({"vbm.maps.GM": "@/mwc1anat.nii"}, ["@/c1anat.nii", "@/wc1anat.nii"]),
}


@pytest.mark.parametrize(
    ("layout", "prefix"),
    [
        *((name, "sub-") for name in LAYOUTS),
        *(("dtifit", "0"), ("cat12", "OAS1_"), ("spm", "p."), ("raw", "sub-a+")),
        *(("cat12", "r"), ("cat12-realigned", "p"), ("cat12-longitudinal", "002_S_00")),
    ],
)
def test_init_finds_pipeline_outputs_without_modifying_dataset(
    dataset_directory, run_init, layout, prefix
):
    expected_patterns, skipped_patterns = LAYOUTS[layout]
    labels = {subject_id.replace("sub-", prefix): label for subject_id, label in LABELS.items()}
    create_empty_files(
        dataset_directory, *expected_patterns.values(), *skipped_patterns, subject_ids=labels
    )
    write_participants(dataset_directory, labels)
    modification_times = get_modification_times(dataset_directory)
    run_init("--from", dataset_directory)
    config, scans = read_drafted_study()
    assert get_modification_times(dataset_directory) == modification_times
    assert {scan.id: scan.label for scan in scans} == labels
    assert config["contrasts"] == [["CN", "AD"]]
    assert not config["tbss"]["aligned"]
    assert not [name for name in scans[0].cells if name.endswith("_path")]
    for config_key, pattern in expected_patterns.items():
        setting = config
        for key in config_key.split("."):
            setting = setting[key]
        assert resolve_scan_paths(setting, scans, dataset_directory) == {
            str(scan): pattern.replace("@", scan.id) for scan in scans
        }


@pytest.mark.parametrize(
    "pattern", ["@/dwi/@_FA.nii.gz", "fits/@/dti_FA.nii.gz", "@_FA.nii", "@/fa.nii"]
)
def test_init_infers_subjects_from_paths_without_sheet(dataset_directory, run_init, pattern):
    subject_ids = ["ann", "bob", "cy"]
    create_empty_files(dataset_directory, pattern, subject_ids=subject_ids)
    assert "give each scan a row with its diagnosis" in run_init(dataset_directory)
    assert Path("participants.tsv").read_text().split() == [
        "participant_id",
        "diagnosis",
        *subject_ids,
    ]
    assert pattern.replace("@", "{participant_id}") in Path("config.yaml").read_text()


def test_init_on_derivatives_uses_parent_sheet_and_session_labels(dataset_directory, run_init):
    write_participants(dataset_directory)
    write_file(
        dataset_directory / "sub-02/sub-02_sessions.tsv",
        "session_id\tdiagnosis\nses-a\tCN\nses-b\tAD\n",
    )
    write_file(
        dataset_directory / "sub-04/sub-04_sessions.tsv",
        "session_id\tdiagnosis\nses-a\tCN\nses-b\tn/a\n",
    )
    write_file(dataset_directory / "sub-06/sub-06_sessions.tsv", "session_id\nses-a\n")
    derivatives_directory = dataset_directory / "derivatives/dti"
    create_empty_files(derivatives_directory, "@/ses-a/@_ses-a_FA.nii.gz")
    create_empty_files(
        derivatives_directory,
        "@/ses-b/@_ses-b_FA.nii.gz",
        subject_ids=["sub-01", "sub-02", "sub-04"],
    )
    run_init(derivatives_directory)
    config, scans = read_drafted_study()
    expected = {f"{subject_id}/ses-a": label for subject_id, label in LABELS.items()}
    expected |= {"sub-01/ses-b": "AD", "sub-02/ses-b": "AD"}
    assert {str(scan): scan.label for scan in scans} == expected
    scan_paths = resolve_scan_paths(config["tbss"]["maps"]["FA"], scans, derivatives_directory)
    assert scan_paths["sub-02/ses-b"] == "sub-02/ses-b/sub-02_ses-b_FA.nii.gz"


@pytest.mark.parametrize("pattern", ["@/ses-01/@_ses-01_run-01_FA.nii", "@_run-01_FA.nii"])
def test_init_accepts_ids_without_bids_prefixes(dataset_directory, run_init, pattern):
    rows = [f"{subject_id[4:]}\t01\t{label}\n" for subject_id, label in LABELS.items()]
    write_file(dataset_directory / "participants.tsv", "subject\tsession_id\tDX\n" + "".join(rows))
    create_empty_files(dataset_directory, pattern)
    run_init(dataset_directory)
    assert {scan.id: scan.label for scan in read_drafted_study()[1]} == LABELS


def test_init_selects_no_run_if_scan_has_several(dataset_directory, run_init):
    write_participants(dataset_directory)
    create_empty_files(dataset_directory, "@/anat/@_run-1_T1w.nii.gz", subject_ids=SUBJECT_IDS[:2])
    create_empty_files(dataset_directory, "@/anat/@_run-2_T1w.nii.gz", subject_ids=SUBJECT_IDS[1:3])
    create_empty_files(dataset_directory, "@/anat/@_T1w.nii.gz", subject_ids=SUBJECT_IDS[3:])
    assert "sub-02_run-1 or sub-02_run-2" in run_init(dataset_directory)
    config, scans = read_drafted_study()
    scan_paths = resolve_scan_paths(config["vbm"]["t1"], scans, dataset_directory)
    assert [scan.id for scan in scans if scan.id not in scan_paths] == ["sub-02"]
    assert scan_paths["sub-03"] == "sub-03/anat/sub-03_run-2_T1w.nii.gz"
    assert scan_paths["sub-04"] == "sub-04/anat/sub-04_T1w.nii.gz"


def test_init_reports_subjects_without_images_or_rows(dataset_directory, run_init):
    write_participants(dataset_directory, LABELS | {"sub-unscanned": "AD"})
    create_empty_files(
        dataset_directory,
        "@_FA.nii.gz",
        "mwp1@.nii",
        subject_ids=[*SUBJECT_IDS[1:], "sub-unlisted"],
    )
    create_empty_files(dataset_directory, "mwp1@.nii", subject_ids=SUBJECT_IDS[:1])
    output = run_init(dataset_directory)
    assert "have no images: sub-unscanned" in output
    assert "no label in participants.tsv: sub-unlisted" in output
    assert "1 of 9 scans have no images for `tbss`" in output
    config, scans = read_drafted_study()
    assert [scan.id for scan in scans] == SUBJECT_IDS[1:]
    assert (config["evaluation"]["folds"], config["evaluation"]["inner_folds"]) == (3, 2)


@pytest.mark.parametrize("extension", [".nii.gz", ".nii"])
def test_init_recovers_volume_order_of_precomputed_tbss(dataset_directory, run_init, extension):
    # As `ls` sorts S_FA_to_target and S_to_target_MD, byte by byte.
    orders = {
        "FA": ["s10", "s1", "s1_b", "s2", "s3", "s4"],
        "MD": ["s10", "s1_b", "s1", "s2", "s3", "s4"],
    }
    voxel_values = {name: index + 1 for index, name in enumerate(sorted(orders["FA"]))}
    write_participants(
        dataset_directory, {name: ["HC", "AD"][index % 2] for name, index in voxel_values.items()}
    )
    create_empty_files(
        dataset_directory,
        "FA/@_FA.nii.gz",
        "FA/@_FA_mask.nii.gz",
        "FA/@_to_target_MD.nii.gz",
        subject_ids=voxel_values,
    )
    (dataset_directory / "FA/s1_FA.nii.gz").rename(dataset_directory / f"FA/s1_FA{extension}")
    write_file(dataset_directory / f"FA/s2_FA{extension}")
    (dataset_directory / "stats").mkdir()
    save_image(dataset_directory / f"stats/mean_FA_skeleton_mask{extension}", np.ones(SHAPE))
    for measure, order in orders.items():
        stack = np.stack([np.full(SHAPE, voxel_values[name]) for name in order], axis=-1)
        suffix = extension if measure == "FA" else ".nii.gz"
        save_image(dataset_directory / f"stats/all_{measure}_skeletonised{suffix}", stack)
    run_init(dataset_directory / "stats")
    study = check_study()
    for measure, order in orders.items():
        assert Path(study.config["groups"][measure]["ids"]).read_text().split() == order
    assert study.groups["MD"].feature_count == np.prod(SHAPE)


def test_init_writes_no_volume_order_without_fa_directory(dataset_directory, run_init):
    write_participants(dataset_directory)
    write_file(dataset_directory / "all_FA_skeletonised.nii.gz")
    assert "in order_FA.txt" in run_init(dataset_directory)
    assert not Path("order_FA.txt").exists()


@pytest.mark.parametrize(
    ("sheet_name", "label", "contrasts", "scan_count"),
    [
        ("ds000030_participants.tsv", "diagnosis", ["CONTROL", "SCHZ", "BIPOLAR", "ADHD"], 272),
        ("ds004504_participants.tsv", "Group", ["C", "A", "F"], 88),
        ("oasis_longitudinal.csv", "Group", ["Nondemented", "Demented", "Converted"], 373),
    ],
)
def test_init_infers_label_and_contrasts_of_real_sheets(
    dataset_directory, run_init, sheet_name, label, contrasts, scan_count
):
    source = require_shared_data(f"sheets/{sheet_name}")
    rows = [line.replace(",", "\t").split("\t") for line in source.read_text().splitlines()[1:]]
    names = [row[1] if "oasis" in sheet_name else row[0] for row in rows]
    create_empty_files(dataset_directory, "mri/mwp1@.nii", subject_ids=names)
    run_init(dataset_directory, "--sheet", shutil.copy(source, dataset_directory))
    config, scans = read_drafted_study()
    assert config["columns"]["label"] == label
    assert config["contrasts"] == [[contrasts[0], name] for name in contrasts[1:]]
    assert (
        len(set(resolve_scan_paths(config["vbm"]["maps"]["GM"], scans, dataset_directory).values()))
        == scan_count
    )


def test_init_escapes_labels_and_formula_cells(dataset_directory, run_init):
    special_label = 'a: "b" #c {d}'
    write_participants(
        dataset_directory, dict(zip(SUBJECT_IDS, ["007", special_label] * 4, strict=True))
    )
    sheet = dataset_directory / "participants.tsv"
    sheet.write_text(sheet.read_text().replace("\t70\t", "\t=1+1\t"))
    create_empty_files(dataset_directory, "@_FA.nii.gz")
    assert "No class matches a control label" in run_init(dataset_directory)
    config, scans = read_drafted_study()
    assert config["contrasts"] == [["007", special_label]]
    assert scans[0].cells["age"] == "'=1+1"


def test_blank_study_requires_only_subjects_and_features(run_init):
    run_init()
    with Path("participants.tsv").open("a") as sheet:
        sheet.writelines(f"p{index}\t{['HC', 'AD'][index % 2]}\n" for index in range(20))
    write_file(
        Path("scores.csv"),
        "participant_id,x\n" + "".join(f"p{index},{index}\n" for index in range(20)),
    )
    assert len(check_study().cohort.scans) == 20


def test_init_rejects_invalid_paths_without_writing(dataset_directory, run_init, tmp_path):
    write_participants(dataset_directory)
    write_file(tmp_path / "study/config.yaml", "mine")
    (tmp_path / "empty").mkdir()
    modification_times = get_modification_times(tmp_path)
    assert "already contains config.yaml" in run_init(dataset_directory, expected_status=2)
    assert "never modified" in run_init(
        dataset_directory,
        expected_status=2,
        study_directory=dataset_directory / "derivatives/brainvote",
    )
    assert "is not a directory" in run_init(dataset_directory / "absent", expected_status=2)
    assert "has no participants.tsv" in run_init(tmp_path / "empty", expected_status=2)
    assert "does not exist" in run_init("--sheet", tmp_path / "absent.tsv", expected_status=2)
    assert get_modification_times(tmp_path) == modification_times


def test_init_accepts_class_labels_with_plus_sign(dataset_directory, run_init):
    write_participants(dataset_directory, dict(zip(SUBJECT_IDS, ["CN", "+ve"] * 4, strict=True)))
    create_empty_files(dataset_directory, "@_FA.nii.gz")
    run_init(dataset_directory)
    assert len(read_drafted_study()[1]) == 8


def test_init_distinguishes_id_from_id_with_plus_sign(dataset_directory, run_init):
    write_participants(dataset_directory)
    create_empty_files(dataset_directory, "@_FA.nii.gz", subject_ids=[*SUBJECT_IDS, "sub-01+2"])
    assert "no label in participants.tsv: sub-01+2" in run_init(dataset_directory)


@pytest.mark.parametrize(
    "patterns",
    [
        ["@/anat/@_T1w.nii", "@/anat/@_T1w.nii.gz"],
        ["@/anat/@_run-1_T1w.nii", "@/anat/@_T1w.nii.gz"],
        ["AD/mwp1@.nii", "CN/mwp1@.nii"],
        [f"mri/mwp1@-Guys-{number}-T1.nii" for number in range(8)],
    ],
)
def test_init_puts_paths_in_sheet_if_no_pattern_matches(dataset_directory, run_init, patterns):
    expected = {
        subject_id: patterns[index % len(patterns)].replace("@", subject_id)
        for index, subject_id in enumerate(SUBJECT_IDS)
    }
    for path in expected.values():
        write_file(dataset_directory / path)
    write_participants(dataset_directory)
    assert "the sheet has them in vbm_" in run_init(dataset_directory)
    config, scans = read_drafted_study()
    pattern = config["vbm"].get("t1") or config["vbm"]["maps"]["GM"]
    assert resolve_scan_paths(pattern, scans, dataset_directory) == expected


def test_derivative_does_not_inherit_raw_gradients(dataset_directory, run_init):
    write_participants(dataset_directory)
    create_empty_files(
        dataset_directory, "dwi.bval", "dwi.bvec", "derivatives/eddy/@/@_desc-preproc_dwi.nii.gz"
    )
    assert "No .bval and .bvec apply to derivatives/eddy/sub-01/" in run_init(dataset_directory)
    assert "derivatives/eddy" in read_drafted_study()[0]["tbss"]["dwi"]["bvec"]


@pytest.mark.parametrize(
    "pattern",
    [
        "@/anat/@_space-MNI152NLin2009cAsym_desc-preproc_T1w.nii.gz",
        "@/anat/@_space-OASIS30ANTs_T1w.nii.gz",
        "@/MNINonLinear/@_T1w.nii.gz",
    ],
)
def test_init_never_selects_t1_in_standard_space(dataset_directory, run_init, pattern):
    write_participants(dataset_directory)
    create_empty_files(dataset_directory, pattern)
    output = run_init(dataset_directory)
    assert "suggests a standard space" in output
    assert "has no usable file" in output
    assert "t1" not in read_drafted_study()[0]["vbm"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("s8mwp1@.nii", "maps are smoothed"),
        ("smwmwp1r@.nii", "maps are smoothed"),
        ("wrc1@.nii", "maps are unmodulated"),
        (CLINICA_GM.format("off"), "maps are unmodulated"),
        (CLINICA_GM.format("on_fwhm-8mm"), "maps are smoothed"),
        ("m0wp1@.nii", "template's head size"),
    ],
)
def test_init_notes_processing_of_selected_maps(dataset_directory, run_init, pattern, expected):
    write_participants(dataset_directory)
    create_empty_files(dataset_directory, pattern)
    assert expected in run_init(dataset_directory)
    config, scans = read_drafted_study()
    assert len(resolve_scan_paths(config["vbm"]["maps"]["GM"], scans, dataset_directory)) == 8


def test_init_reports_every_unusable_directory(dataset_directory, run_init, monkeypatch):
    write_participants(dataset_directory)
    create_empty_files(
        dataset_directory,
        "@/anat/@_T1w.nii.gz",
        "@/func/@_task-rest_bold.nii.gz",
        "derivatives/md/@_MD.nii.gz",
        "derivatives/other/@/brain.nii.gz",
        "dicom/@/1.dcm",
        "private/@_FA.nii.gz",
        "sourcedata/@.zip",
    )
    scan_directory = os.scandir

    # File permissions do not restrict the root user.
    def scan_public_directory(path):
        if str(path).endswith("private"):
            raise PermissionError(13, "Permission denied", path)
        return scan_directory(path)

    monkeypatch.setattr(os, "scandir", scan_public_directory)
    output = run_init(dataset_directory)
    assert "name in derivatives/other, dicom, */func (8 directories). Convert DICOM" in output
    assert "derivatives/md/sub-01_MD.nii.gz (8 found): FA or the eigenvalues" in output
    assert "private (Permission denied)" in output
    assert "Not searched: sourcedata" in output


def test_init_matches_sessions_despite_padding_and_reports_others(dataset_directory, run_init):
    write_participants(dataset_directory)
    for subject_id, label in (LABELS | {"sub-02": "AD"}).items():
        write_file(
            dataset_directory / f"{subject_id}/{subject_id}_sessions.tsv",
            f"session_id\tdiagnosis\nses-M0\t{LABELS[subject_id]}\nses-M6\t{label}\n",
        )
    create_empty_files(dataset_directory, "@/ses-M00/mwp1@_ses-M00.nii")
    create_empty_files(dataset_directory, "@/ses-M06/mwp1@_ses-M06.nii", subject_ids=["sub-02"])
    create_empty_files(dataset_directory, "@/ses-M60/mwp1@_ses-M60.nii", subject_ids=["sub-04"])
    output = run_init(dataset_directory)
    assert "ses-M6 as ses-M06" in output
    assert "so they have no label: sub-04/ses-M60." in output
    assert "listed sessions have no images: sub-01/ses-M06, sub-03/ses-M06" in output
    expected = {f"{subject_id}/ses-M00": label for subject_id, label in LABELS.items()}
    scans = read_drafted_study()[1]
    assert {str(scan): scan.label for scan in scans} == expected | {"sub-02/ses-M06": "AD"}


ADNI_IDS = [f"{2 + index // 8:03}_S_{index:04}" for index in range(16)]
# By VISCODE: EXAMDATE, Years_bl, and the last digit of IMAGEUID.
ADNI_VISITS = {
    "bl": ("2006-05-10", 0, 1),
    "m06": ("2006-11-02", 0.48, 2),
    "m24": ("2008-05-20", 2.03, 3),
}


def write_adnimerge(path, converter_label="Dementia"):
    """Write ADNIMERGE's main columns: odd subjects have dementia, and subject 0 converts at m24."""
    lines = ["RID,PTID,VISCODE,SITE,EXAMDATE,DX_bl,AGE,PTGENDER,MMSE,IMAGEUID,DX,Years_bl"]
    for index, subject_id in enumerate(ADNI_IDS):
        for visit, (exam_date, years, digit) in ADNI_VISITS.items():
            label = (
                converter_label if (index, visit) == (0, "m24") else ["CN", "Dementia"][index % 2]
            )
            cells = [
                index,
                subject_id,
                visit,
                int(subject_id[:3]),
                exam_date,
                ["CN", "AD"][index % 2],
            ]
            cells += [70 + index, ["Male", "Female"][index // 2 % 2], 29 - 8 * (index % 2)]
            lines.append(",".join(map(str, [*cells, f"40{index:02}{digit}", label, years])))
    write_file(path, "\n".join(lines))
    return path


def format_adni_path(subject_id, scan_date, image_id, sequence="MPR__GradWarp__N3__Scaled"):
    return (
        f"ADNI/{subject_id}/{sequence}/{scan_date}_08_20_30.0/I{image_id}/"
        f"ADNI_{subject_id}_MR_{sequence}_Br_20070319113623975_S1{image_id}_I{image_id}.nii"
    )


def test_init_matches_adni_downloads_to_visits(dataset_directory, run_init):
    write_adnimerge(dataset_directory / "ADNIMERGE_06Jan2024.csv", "MCI to Dementia")
    expected = {
        f"{subject_id}/bl": format_adni_path(subject_id, "2006-04-18", 7000 + index)
        for index, subject_id in enumerate(ADNI_IDS)
    }
    expected["002_S_0000/m24"] = format_adni_path("002_S_0000", "2008-06-01", 8000, "MT1__N3m")
    # The image id takes precedence over the date.
    expected["002_S_0002/m06"] = format_adni_path("002_S_0002", "2007-04-01", 40022)
    for path in (
        *expected.values(),
        format_adni_path("002_S_0004", "2011-01-01", 8001),
        format_adni_path("002_S_0006", "2006-04-18", 8002, "MPR__GradWarp__B1_Correction_Mask"),
    ):
        write_file(dataset_directory / path)
    output = run_init(dataset_directory)
    assert "so they have no label: 002_S_0004/2011-01-01." in output
    assert "002_S_0006/MPR__GradWarp__B1_Correction_Mask" in output
    config, scans = read_drafted_study()
    assert resolve_scan_paths(config["vbm"]["t1"], scans, dataset_directory) == expected
    assert config["columns"] == {"id": "PTID", "visit": "VISCODE", "label": "DX", "site": "SITE"}
    assert config["confounds"] == ["AGE_AT_VISIT", "PTGENDER"]
    assert [(scan.label, scan.cells["age_at_visit"]) for scan in scans[:2]] == [
        ("CN", "70.0"),
        ("Dementia", "72.0"),
    ]


@pytest.mark.parametrize(
    ("pattern", "visit", "label"),
    [
        (
            "sub-ADNI{compact_id}/ses-M024/sub-ADNI{compact_id}_ses-M024_T1w.nii.gz",
            "m24",
            "Dementia",
        ),
        (
            "mwp1ADNI_{id}_MR_MPRAGE_br_raw_20080520_1_S9{index}_I40{index:02}3.nii",
            "m24",
            "Dementia",
        ),
        ("mwp1{id}_m24.nii", "m24", "Dementia"),
        ("mwp1{id}_sc.nii", "bl", "CN"),
        ("mwp1{id}.nii", "bl", "CN"),
    ],
)
def test_init_takes_adnimerge_diagnosis_of_each_visit(
    dataset_directory, run_init, tmp_path, pattern, visit, label
):
    expected = {
        f"{name}/{visit}": pattern.format(id=name, compact_id=name.replace("_", ""), index=index)
        for index, name in enumerate(ADNI_IDS)
    }
    for path in expected.values():
        write_file(dataset_directory / path)
    output = run_init(dataset_directory, "--sheet", write_adnimerge(tmp_path / "merge.csv"))
    assert ("name no visit" in output) == (pattern == "mwp1{id}.nii")
    config, scans = read_drafted_study()
    setting = config["vbm"].get("t1") or config["vbm"]["maps"]["GM"]
    assert resolve_scan_paths(setting, scans, dataset_directory) == expected
    assert scans[0].label == label


def write_freesurfer_subject(directory, rng, aseg_name="aseg", parcellation="aparc"):
    """Write a subject's stats files, with random values."""
    volumes = rng.normal(4000, 300, 2).round(1)
    write_file(
        directory / f"stats/{aseg_name}.stats",
        f"# Measure EstimatedTotalIntraCranialVol, eTIV, Volume, {rng.normal(1.5e6, 1e5)}, mm^3\n"
        "# ColHeaders Volume_mm3 StructName\n"
        f"{volumes[0]} Left-Hippocampus\n{volumes[1]} Right-Hippocampus\n",
    )
    for hemisphere in ("lh", "rh"):
        write_file(
            directory / f"stats/{hemisphere}.{parcellation}.stats",
            f"# ColHeaders StructName ThickAvg\nentorhinal {rng.normal(3, 0.2):.3f}\n",
        )


def test_freesurfer_draft_with_adnimerge_passes_check(dataset_directory, run_init, tmp_path):
    rng = np.random.default_rng(0)
    for subject_id in ADNI_IDS:
        write_freesurfer_subject(dataset_directory / subject_id, rng)
        for visit in ("bl", "m24"):
            for suffix in ("", f".long.{subject_id}"):
                write_freesurfer_subject(dataset_directory / f"{subject_id}_{visit}{suffix}", rng)
    write_file(dataset_directory / "002_S_0001_m06/scripts/recon-all.error")
    write_file(dataset_directory / "fsaverage/mri/brain.mgz")
    output = run_init(dataset_directory, "--sheet", write_adnimerge(tmp_path / "merge.csv"))
    assert "No file has a recognised name in 002_S_0001_m06.\n" in output
    study = check_study()
    assert (
        study.config["groups"]["aseg"]["freesurfer"] == f"{dataset_directory}/{{PTID}}_{{VISCODE}}"
    )
    assert study.config["ensemble"]["groups"] == ["aseg", "thickness"]
    assert [study.groups[name].feature_count for name in ("aseg", "thickness")] == [2, 2]
    assert [scan.label for scan in study.cohort.scans].count("Dementia") == 17


def test_fastsurfer_draft_passes_check(dataset_directory, run_init):
    rng = np.random.default_rng(0)
    write_participants(dataset_directory)
    for subject_id in SUBJECT_IDS:
        directory = dataset_directory / "derivatives/fastsurfer" / subject_id
        write_freesurfer_subject(directory, rng, "aseg+DKT", "aparc.DKTatlas.mapped")
    run_init(dataset_directory)
    assert list(check_study().groups) == ["aseg", "thickness"]


def test_init_skips_freesurfer_trial_run(dataset_directory, run_init):
    write_participants(dataset_directory)
    create_empty_files(dataset_directory, "@/anat/@_T1w.nii.gz")
    create_empty_files(dataset_directory, "fs/@/stats/aseg.stats", subject_ids=SUBJECT_IDS[:2])
    assert "fs/sub-01 (2 found): they cover too few" in run_init(dataset_directory)
    assert len(read_drafted_study()[1]) == 8


def test_cat12_draft_uses_available_atlas_and_passes_check(dataset_directory, run_init):
    rng = np.random.default_rng(0)
    write_participants(dataset_directory)
    for subject_id in SUBJECT_IDS:
        for prefix, atlas, measure in (
            ("ROI", "lpba40", "Vgm"),
            ("ROIs", "aparc_DK40", "thickness"),
        ):
            write_file(
                dataset_directory / f"label/cat{prefix}_r{subject_id}_T1w.xml",
                f"<S><{atlas}><names><item>left</item><item>right</item></names><data><{measure}>"
                f"{rng.normal(3, 0.2, 2)}</{measure}></data></{atlas}></S>",
            )
    run_init(dataset_directory)
    groups = check_study().config["groups"]
    assert groups["rois"]["cat12"].endswith("label/catROI_r{participant_id}_T1w.xml")
    assert [group["atlas"] for group in groups.values()] == ["lpba40", "aparc_DK40"]


def test_visit_age_has_the_decimal_mark_of_the_sheet(dataset_directory, run_init):
    path = write_adnimerge(dataset_directory / "ADNIMERGE.csv")
    path.write_text(path.read_text().replace(",", ";").replace(".", ","))
    run_init(dataset_directory)
    _, scans = read_drafted_study()
    assert [scan.cells["age_at_visit"] for scan in scans[:3]] == ["70,0", "70,5", "72,0"]
