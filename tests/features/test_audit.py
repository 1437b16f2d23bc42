"""The cohort audit: which columns are features, and which values refuse a study."""

import json
from itertools import product

import nibabel
import numpy as np
import pandas as pd
import pytest
from scipy.stats import fisher_exact

import brains
from brainvote.dataset.cells import detect_missing_codes
from brainvote.dataset.scan import Scan
from brainvote.features.audit import audit_group
from brainvote.features.group import FeatureLayout
from brainvote.features.label_audit import check_gaps_by_class
from brainvote.features.source_data import SourceData
from brainvote.features.sources import read_new_subject_features
from brainvote.features.value_audit import CohortValues, find_rounded_copies
from brainvote.imaging.core.volume import VoxelGrid
from brainvote.utils.errors import InputError
from brainvote.validation.inputs import check_study
from brainvote.validation.overview import build_overview, format_overview
from predicting import read_new_values
from studies import AFFINE, SHAPE, require_shared_data, save_image

IS_PATIENT = np.arange(24) >= 14
FEATURE_NAMES = [f"f{index}" for index in range(12)]


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture
def thickness_study(study, rng):
    study.table[FEATURE_NAMES] = rng.normal(2.5, 0.15, (24, 12)).round(3)
    return study.write()


def read_single_error(study):
    study.write()
    with pytest.raises(InputError) as error:
        check_study()
    (message,) = error.value.messages
    return message


def list_feature_names(study, **settings):
    study.config["groups"]["FA"] |= settings
    return study.write().read_feature_group().names.tolist()


def save_rounded_copy(source, target, dtype=np.int16):
    image = nibabel.load(source)
    copy = nibabel.Nifti1Image(image.get_fdata(), image.affine)
    copy.set_data_dtype(dtype)
    nibabel.save(copy, target)


def edit_image(path, function):
    image = nibabel.load(path)
    save_image(path, function(image.get_fdata().copy()), image.affine)


def test_metadata_columns_are_excluded_printed_and_absent_in_prediction(thickness_study, rng):
    study = thickness_study
    columns = {
        "ids or counters": {
            "IMAGEUID": rng.integers(10**5, 10**6, 24),
            "zeile": rng.permutation(24) + 100,
            "source": [f"/data/{index}/T1.nii" for index in range(24)],
        },
        "visits or dates": {
            "VISCODE": "bl",
            "EXAMDATE": [f"2020-01-{d + 1:02}" for d in range(24)],
        },
        "comments or quality ratings": {"remarks": ["checked", ""] * 12, "OVERALLQC": "Pass"},
        "demographics": {"Sex": ["F", "M"] * 12, "ICV": rng.normal(1.5e6, 1e5, 24)},
        "whole-head totals among thicknesses": {"BrainSegVol": rng.normal(1.1e6, 1e5, 24)},
        "labels or copies of the label": {
            "Diagnosis": study.sheet["diagnosis"],
            "krank": IS_PATIENT + 1,
            "arm": np.where(IS_PATIENT, "x", "y"),
        },
    }
    for group in columns.values():
        study.table = study.table.assign(**group)
    assert list_feature_names(study) == FEATURE_NAMES
    validated = check_study()
    text = format_overview(build_overview(validated))
    for reason, group in columns.items():
        assert f"{', '.join(sorted(group))} ({reason})" in text
    assert {"age", "Sex", "ICV"} == set(validated.covariates.evaluated_names)
    group = study.read_feature_group()
    new_values = read_new_subject_features(
        "FA",
        {"table": "fa.csv"},
        FeatureLayout.from_group(group),
        validated.config["columns"],
        validated.cohort,
    )
    np.testing.assert_array_equal(new_values, group.select_rows(group.ids, group.visits))


def test_listed_columns_are_features_but_globs_list_nothing(study):
    study.table = study.table.assign(Age=range(50, 74), Dx=IS_PATIENT * 1)
    assert list_feature_names(study, columns=["*"]) == FEATURE_NAMES
    assert list_feature_names(study, columns=["*", "Age", "Dx"]) == [*FEATURE_NAMES, "Age", "Dx"]


def test_group_without_remaining_feature_is_refused(study):
    study.config["groups"]["FA"] = {"table": "participants.tsv"}
    assert "no feature remains without age (demographics); diagnosis" in read_single_error(study)
    assert list_feature_names(study, columns=["age"]) == ["age"]


def test_brain_measures_with_suggestive_names_remain_features(study, rng):
    names = ["Left-choroid", "dId_L", "L_Id", "TP", "CC_Mid", "AverageFA", "tau_entorhinal"]
    study.table[names] = rng.normal(0.5, 0.02, (24, len(names)))
    study.table[["BrainSegVol", "x1"]] = rng.normal(1.1e6, 1e5, (24, 2)).round()
    assert list_feature_names(study) == [*FEATURE_NAMES, *names, "BrainSegVol", "x1"]


def test_clinical_scores_among_brain_measures_are_refused_unless_listed(study, rng):
    study.table["MMSE_total"] = rng.integers(20, 31, 24)
    study.table["CDR"] = IS_PATIENT * rng.choice([0.5, 1], 24)
    assert "scores MMSE_total, CDR are mixed with brain measures" in read_single_error(study)
    assert len(list_feature_names(study, columns=["*", "MMSE_total", "CDR"])) == 14
    assert build_overview(check_study())["groups"][0]["content"] == "mixed"


def test_clinical_scores_alone_are_allowed_and_described(study, rng):
    scores = pd.DataFrame(rng.integers(5, 31, (24, 3)), columns=["MMSE", "ADAS13", "IST"])
    scores.assign(participant_id=study.subject_ids).to_csv("scores.csv", index=False)
    study.config["groups"]["scores"] = {"table": "scores.csv"}
    study.write()
    overview = json.loads(json.dumps(build_overview(check_study())))
    assert [group["content"] for group in overview["groups"]] == ["imaging", "clinical"]
    assert "clinical variables, not imaging" in format_overview(overview)


@pytest.mark.parametrize("kind", ["noise", "error", "stages", "blank", "words"])
def test_near_copy_of_label_is_refused_and_never_dropped(study, rng, kind):
    is_first, is_even = np.arange(24) == 0, np.arange(24) % 2
    study.table["x7"] = {
        "noise": IS_PATIENT + rng.normal(0, 0.1, 24),
        "error": (IS_PATIENT ^ is_first) * 1,
        "stages": IS_PATIENT * (1 + is_even),
        "blank": np.where(is_first, np.nan, IS_PATIENT),
        "words": np.array(["none", "mild", "severe"])[IS_PATIENT * (1 + is_even)],
    }[kind]
    assert "nearly reproduced by x7 (for HC and AD)" in read_single_error(study)
    assert list_feature_names(study, columns=["*", "x7"])[-1].startswith("x7")


def test_focal_effect_in_one_measure_passes(thickness_study):
    thickness_study.table.loc[IS_PATIENT, "f3"] -= 1.6
    assert list_feature_names(thickness_study) == FEATURE_NAMES


@pytest.mark.parametrize(("gap", "state"), [(np.nan, "missing"), (0, "0")])
def test_gaps_that_follow_the_class_are_refused(thickness_study, gap, state):
    study = thickness_study
    study.table.loc[IS_PATIENT, "f1"] = gap
    study.table.loc[~IS_PATIENT, "f2"] = gap
    message = read_single_error(study)
    assert f"f1 ({state} in 0 of 14 HC and 10 of 10 AD)" in message
    assert f"f2 ({state} in 14 of 14 HC and 0 of 10 AD)" in message
    assert len(list_feature_names(study, ignore=["f1", "f2"])) == 10


def test_scattered_gaps_that_follow_the_class_are_refused(study):
    for row in range(14, 24):
        study.table.iloc[row, [row - 13, row - 12]] = np.nan
    assert "missing or zero values follow the class" in read_single_error(study)


def test_gap_significance_agrees_with_fisher_test():
    scans = [Scan(str(index), label="AB"[index >= 20]) for index in range(40)]
    for first_count, second_count in product((0, 2, 5), range(21)):
        values = np.arange(1.0, 41)[:, None]
        values[:first_count] = values[20 : 20 + second_count] = np.nan
        errors = []
        check_gaps_by_class(CohortValues(scans, [""] * 40, ["x"], values), ["AB"], (), errors)
        table = [[count, 20 - count] for count in (first_count, second_count)]
        p_value = fisher_exact(table).pvalue
        if not 1e-3 < p_value < 1.2e-3:
            assert bool(errors) == (p_value < 1e-3)


@pytest.mark.parametrize(("factor", "count"), [(1000, 1), (10, 11), (1e-3, 5)])
def test_scans_on_another_scale_are_refused(thickness_study, factor, count):
    study = thickness_study
    study.table.iloc[24 - count :, 1:] *= factor
    message = read_single_error(study)
    assert [name for name in study.subject_ids if name in message] == study.subject_ids[-count:]
    assert f"times {'larger' if factor > 1 else 'smaller'} than" in message
    study.config["exclude"] = study.subject_ids[-count:]
    if count < 10:
        assert list_feature_names(study) == FEATURE_NAMES


def test_column_in_two_units_is_refused(study, rng):
    study.table["hippocampus"] = rng.normal(4, 0.4, 24) * np.where(np.arange(24) % 8, 1000, 1)
    message = read_single_error(study)
    assert "values in hippocampus of sub-00 (fa.csv, row 2), sub-08" in message


def test_stray_duplicate_row_of_large_table_is_clustered(study, rng):
    subject_ids = [f"s{index:04}" for index in range(1000)]
    study.sheet = pd.DataFrame({"participant_id": subject_ids, "diagnosis": ["HC", "AD"] * 500})
    study.table = pd.DataFrame(rng.normal(size=(1000, 10))).add_prefix("f")
    study.table.iloc[8] = study.table.iloc[2]
    study.table["participant_id"] = subject_ids
    study.write()
    group = check_study().groups["FA"]
    assert group.near_duplicates == [["s0002", "s0008"]]
    assert "identical data: s0002 (fa.csv, row 4), s0008" in group.notes[0]
    study.config["evaluation"]["cluster_rescans"] = False
    assert "identical data" in read_single_error(study)


def test_row_of_zeros_is_refused(thickness_study):
    thickness_study.table.iloc[4, 1:] = 0
    assert "sub-04 (fa.csv, row 6) are mostly empty" in read_single_error(thickness_study)


def test_codes_are_refused_by_cell_in_study_and_prediction(study):
    validated, layout = check_study(), FeatureLayout.from_group(study.read_feature_group())
    study.table["f1"] = [20, 999, *range(8, 30)]
    study.table.loc[2, "f0"] = -999
    study.table["f2"] = [999, *range(700, 1390, 30)]
    message = read_single_error(study)
    assert (
        "f0 has -999 for sub-02 (fa.csv, row 4); f1 has 999 for sub-01 (fa.csv, row 3)." in message
    )
    assert "`missing_values: [-999, 999]`, which would also empty plausible cells in f2" in message
    with pytest.raises(InputError, match="f1 has 999 for sub-01"):
        read_new_subject_features(
            "FA", {"table": "fa.csv"}, layout, validated.config["columns"], validated.cohort
        )
    study.config["groups"]["FA"]["missing_values"] = [-999]
    assert "`missing_values: [-999, 999]`" in read_single_error(study)
    for codes, missing_count in (([-999, 999], 3), ([], 0)):
        study.config["groups"]["FA"]["missing_values"] = codes
        assert np.isnan(study.write().read_feature_group().values).sum() == missing_count


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([999, 99, *range(60, 90)], [0]),
        ([99, *range(8, 21)], [0]),
        ([-999, -4, 999, *range(60, 90)], [0, 1, 2]),
        ([999, *range(500, 2000, 100)], []),
        ([99, 1, 1, 2, 2, 3, 4, 9, 30], []),
    ],
    ids=["age", "education", "several codes", "volumes", "skewed counts"],
)
def test_outlying_codes_are_detected_by_cell(column, expected):
    assert np.flatnonzero(detect_missing_codes(np.array(column, float))).tolist() == expected


def test_age_of_999_is_missing_but_site_99_is_not(study):
    study.sheet.loc[3, "age"] = 999
    study.sheet["site"] = [1, 2, 99] * 8
    study.config |= {"confounds": ["age"], "columns": {"site": "site"}}
    assert "sub-03 has no age in participants.tsv, row 5 (999 means" in read_single_error(study)


def test_prediction_reads_excluded_age_as_confound_and_refuses_its_code(study):
    study.table["Age"], study.config["confounds"] = study.sheet.pop("age"), ["Age"]
    study.write()

    def write_code():
        study.table.loc[3, "Age"] = 999
        study.write()

    with pytest.raises(InputError, match=r"has no Age in .*sub-03"):
        read_new_values(study.sheet, write_code)


MAP_FAULTS = {
    "times larger than": lambda values: values * 1000,
    "are mostly empty": lambda values: values * (np.arange(SHAPE[2]) < 2),
    "hold -9999": lambda values: np.where(values == values[2, 3, 4], -9999, values),
}


@pytest.mark.parametrize("expected", MAP_FAULTS)
def test_faulty_map_is_refused_by_name(study, expected):
    study.add_maps()
    edit_image("sub-05.nii.gz", MAP_FAULTS[expected])
    message = read_single_error(study)
    assert "sub-05 (sub-05.nii.gz)" in message
    assert expected in message


def test_map_zeros_that_follow_the_class_are_refused(study):
    study.add_maps()
    for subject_id in study.subject_ids[14:]:
        edit_image(f"{subject_id}.nii.gz", lambda values: values * (np.arange(SHAPE[2]) > 1))
    assert "0 in 0 of 14 HC and 10 of 10 AD" in read_single_error(study)


@pytest.mark.parametrize("dtype", [np.int16, np.uint8])
def test_rounded_map_is_refused_and_rescan_is_not(study, rng, dtype):
    study.add_maps()
    save_rounded_copy("sub-02.nii.gz", "sub-20.nii.gz", dtype)
    message = read_single_error(study)
    assert "apart from rounding: sub-02 (sub-02.nii.gz), sub-20 (sub-20.nii.gz)" in message
    save_image("sub-20.nii.gz", study.volumes[2] + rng.normal(0, 0.02, SHAPE))
    assert check_study().groups["MD"].near_duplicates == [["sub-02", "sub-20"]]


def test_rounded_copies_are_found_in_large_cohort(rng):
    values = rng.uniform(0.2, 0.8, 1024) + rng.normal(0, 0.05, (1000, 1024))
    values[500:510] = values[:10].round(2)
    values[510:520] = (values[10:20] * 1000).round()
    assert find_rounded_copies(values.astype(np.float32)) == [(i, 500 + i) for i in range(20)]


@pytest.mark.parametrize("is_aligned", [True, False])
def test_tbss_inputs_are_audited(study, is_aligned):
    brains.add_diffusion(study)
    study.config["tbss"]["aligned"] = is_aligned
    for name in ("FA", "RD"):
        save_rounded_copy(f"dti/sub-01_{name}.nii.gz", f"dti/sub-17_{name}.nii.gz")
        edit_image(f"dti/sub-05_{name}.nii.gz", lambda values: values * (brains.Z < 10))
    message = study.write().get_validation_error()
    assert "2 errors" in message
    assert "rounding: sub-01 (dti/sub-01_FA.nii.gz), sub-17 (dti/sub-17_FA.nii.gz)" in message
    assert "sub-05 (dti/sub-05_FA.nii.gz) are mostly empty" in message
    study.config["tbss"]["accept"], study.config["exclude"] = ["sub-05"], ["sub-17"]
    study.write()
    assert len(check_study().cohort.scans) == 23


def test_vbm_maps_are_audited_from_the_cache(study, monkeypatch):
    brains.add_grey_matter(study)
    save_rounded_copy("mri/mwp1sub-01.nii", "mri/mwp1sub-07.nii", np.uint8)
    edit_image("mri/mwp1sub-02.nii", lambda values: values * 20)
    edit_image("mri/mwp1sub-03.nii", lambda values: values * (brains.Z < 10))
    for subject_id in study.subject_ids[14:]:
        edit_image(f"mri/mwp1{subject_id}.nii", lambda values: values * (brains.Z > 5))
    message = study.get_validation_error()
    assert "4 errors" in message
    assert "rounding: sub-01 (mri/mwp1sub-01.nii), sub-07" in message
    assert "sub-02 (mri/mwp1sub-02.nii) are about" in message
    assert "sub-03 (mri/mwp1sub-03.nii) are mostly empty" in message
    assert "zeros follow the class" in message
    monkeypatch.delattr("brainvote.imaging.core.volume.Volume.from_image")
    assert study.get_validation_error() == message


DISTRIBUTIONS = {
    "normal": lambda z, rng: z,
    "thickness": lambda z, rng: (2.5 - 0.15 * z).round(3),
    "volume": lambda z, rng: (rng.uniform(300, 9000, z.shape[1]) * (1 + 0.1 * z)).round(),
    "skewed": lambda z, rng: np.exp(z * rng.uniform(0.3, 1.2)),
    "counts": lambda z, rng: rng.poisson(np.exp(0.5 * z + rng.uniform(-1, 2))),
    "ratings": lambda z, rng: np.clip(z + 1, 0, 4).round(),
    "binary": lambda z, rng: z > 1,
    "censored": lambda z, rng: np.maximum(z, 0),
    "zero-inflated": lambda z, rng: np.exp(0.5 * z) * (rng.random(z.shape) < rng.uniform(0.3, 0.9)),
    "incomplete": lambda z, rng: np.where(rng.random(z.shape) < 0.15, np.nan, 100 + 10 * z),
}


def simulate_clean_group(seed):
    """Return a table or maps whose classes differ by up to 4 SD, and their scans."""
    rng = np.random.default_rng(seed)
    distribution = list(DISTRIBUTIONS)[seed % len(DISTRIBUTIONS)]
    labels = np.repeat(np.arange(3), [*rng.choice([8, 15, 30, 100], 2), rng.choice([0, 0, 20])])
    is_voxelwise = seed // len(DISTRIBUTIONS) % 4 == 3 and distribution != "incomplete"
    feature_count = 500 if is_voxelwise else rng.choice([5, 12, 70, 300])
    loading = rng.choice([0, 0.5, 0.8])
    scores = np.sqrt(1 - loading**2) * rng.normal(size=(len(labels), feature_count))
    scores += loading * rng.normal(size=(len(labels), 1))
    affected_count = max(round(feature_count * rng.choice([0.1, 0.5, 1])), 3)
    scores[:, :affected_count] += rng.choice([0, 1, 2, 3, 4]) * labels[:, None] / labels.max()
    scans = [Scan(f"s{index}", label="ABC"[label]) for index, label in enumerate(labels)]
    data = SourceData(np.array([f"m{index}" for index in range(feature_count)]))
    data.grid = VoxelGrid(SHAPE, AFFINE) if is_voxelwise else None
    for scan, row in zip(scans, DISTRIBUTIONS[distribution](scores, rng), strict=True):
        data.add_row(scan, row.astype(np.float32), scan.id)
    return data, scans


def list_false_alarms(seeds):
    config = {"contrasts": [["A", "B", "C"]], "columns": {"label": "diagnosis"}}
    alarms = {}
    for seed in seeds:
        data, scans = simulate_clean_group(seed)
        audit_group(data, {"table": ""}, config, scans)
        alarms |= {seed: data.errors} if data.errors else {}
    return alarms


def test_200_clean_cohorts_pass():
    assert list_false_alarms(range(200)) == {}


@pytest.mark.parametrize(
    ("name", "id_column", "label", "classes", "expected"),
    [
        ("oasis-thickness/thickness.csv", "subject", "cdr", ["0", "1"], "scores mmse are mixed"),
        ("oasis-hippocampus/oasis2_progression.csv", "ID", "event", ["0", "1"], "cdr0, mmse are"),
    ],
)
def test_real_table_is_refused_only_for_its_scores(
    study, name, id_column, label, classes, expected
):
    path = str(require_shared_data(name))
    study.config |= {"samples": path, "contrasts": [classes], "groups": {"FA": {"table": path}}}
    study.config["columns"] = {"id": id_column, "label": label}
    assert expected in read_single_error(study)
    assert len(list_feature_names(study, ignore=["cdr*", "mmse"])) in (3, 32)
