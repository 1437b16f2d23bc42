"""Confounds, sites and demographics read from the sample sheet."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from brainvote.dataset.column_roles import ColumnRole, classify_column
from brainvote.dataset.covariates import Covariate, check_covariates
from brainvote.evaluation.demographics import build_demographics_table
from brainvote.experiment.presets import list_ensemble_configurations
from brainvote.pipeline.steps.experiment import make_covariate_terms
from brainvote.splits import CovariateTerms
from brainvote.validation.inputs import check_study
from steps import run_step
from studies import make_splits


def test_columns_accept_any_letter_case_and_decimal_comma(study):
    study.sheet["Sex"] = ["F", "m ", "M", "f"] * 6
    study.sheet["age"] = [f"{age},5" for age in study.sheet["age"]]
    study.config["confounds"] = ["AGE", "sex"]
    study.write()
    validated = check_study()
    age, sex = (
        covariate.encode(covariate.get_cells(validated.cohort.scans))
        for covariate in validated.covariates.confounds
    )
    assert age[:2].tolist() == [[55.5], [56.5]]
    assert sex[:4].tolist() == [[1, 0], [0, 1], [0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("role", "names"),
    [
        (ColumnRole.AGE, "AgeAtScan|AGE_AT_SCAN|Age (years)|interview_age|Age_in_Yrs|AGE|age_bl"),
        (ColumnRole.SEX, "PTGENDER|M/F|Sex|gender|male|Sex (1=M, 2=F)|sex_at_birth"),
        (ColumnRole.EDUCATION, "PTEDUCAT|Educ|EDUC|Years of education|education_years|SSAGA_Educ"),
        (ColumnRole.HEAD_SIZE, "ICV|eTIV|tiv|IntraCranialVol|EstimatedTotalIntraCranialVol|ICV_bl"),
        (ColumnRole.HEAD_SIZE, "ICV (mm³)|TIV [ml]|head size"),
        (ColumnRole.SITE, "SITE_ID|site|scanner|ScannerSerialNumber|Centre|site_id_l|FLDSTRENG"),
        (ColumnRole.FAMILY, "Family_ID|familyID|FID|rel_family_id|Mother_ID|family"),
        (None, "age_at_onset|AgeAtDiagnosis|Age (at death)|onset_age|agedem|brain_age|age_sq"),
        (None, "stage|image|dosage|average|page|language|Image ID|percentage"),
        (None, "parental_education|family_history|onset_site|BrainSegVol-to-eTIV|TBV|MF|active|"),
    ],
)
def test_column_names_are_classified(role, names):
    assert {name: classify_column(name) for name in names.split("|")} == dict.fromkeys(
        names.split("|"), role
    )


def read_covariates(study, **columns):
    study.sheet = study.sheet.assign(**columns)
    study.write()
    return check_study().covariates


def test_default_covariates_are_confounds_site_and_one_detected_column_of_each_role(study):
    study.config["confounds"] = ["motion"]
    covariates = read_covariates(
        study,
        motion=range(24),
        age_bl=range(50, 74),
        AgeAtScan=range(60, 84),
        age_at_onset=range(24),
        PTGENDER=[1, 2] * 12,
        ICV=range(1400, 1424),
        SITE_ID=[1, 2, 3] * 8,
        manufacturer=["GE", "GE", "Siemens"] * 8,
        scanner=["a"] * 6 + ["b"] * 12 + ["a"] * 6,
    )
    assert covariates.evaluated_names == [
        *("motion", "AgeAtScan", "PTGENDER", "ICV", "SITE_ID", "scanner")
    ]
    assert covariates.baseline_names == ["AgeAtScan", "PTGENDER"]
    assert [column.levels for column in covariates.evaluated[2:5]] == [["1", "2"], [], [*"123"]]
    assert (covariates.site, len(covariates.confounds), covariates.notes) == (None, 1, [])


def test_covariates_key_replaces_the_defaults_and_sets_the_baseline(study):
    study.sheet = study.sheet.rename(columns={"age": "AgeAtScan"})
    study.config["covariates"] = ["age", "mmse"]
    covariates = read_covariates(study, MMSE=range(24), sex=["F", "M"] * 12)
    assert covariates.evaluated_names == covariates.baseline_names == ["AgeAtScan", "MMSE"]

    study.config |= {"covariates": [], "confounds": ["sex"]}
    covariates = read_covariates(study)
    assert covariates.evaluated_names == covariates.baseline_names == []
    assert [column.name for column in covariates.demographics] == ["sex", "AgeAtScan"]
    assert "`covariates` omits sex" in covariates.notes[0]


def test_baseline_is_every_covariate_without_age_sex_or_education(study):
    del study.sheet["age"]
    assert read_covariates(study, site=["a", "b"] * 12).baseline_names == ["site"]


def test_invalid_cell_of_a_detected_column_is_missing_and_reported(study):
    study.sheet["age"] = study.sheet["age"].mask(study.sheet["age"] == 60)
    sexes = ["F", "M"] * 11 + ["2", "F"]
    covariates = read_covariates(study, PTGENDER=sexes, educ=["12"] * 23 + ["many"], notes="x")
    assert covariates.confounds == []
    assert [column.name for column in covariates.demographics] == ["age", "PTGENDER", "educ"]
    assert covariates.evaluated == covariates.demographics
    scans = check_study().cohort.scans
    missing = [np.isnan(column.compute_values(scans)) for column in covariates.evaluated]
    assert np.nonzero(missing)[1].tolist() == [5, 22, 23]
    assert covariates.notes == [
        "age is missing for sub-05.",
        "PTGENDER: '2' in row 24 (sub-22) is invalid, and is read as missing.",
        "educ: 'many' in row 25 (sub-23) is invalid, and is read as missing.",
    ]


def test_unusable_detected_column_is_reported(study):
    covariates = read_covariates(study, educ=[""] * 14 + ["12"] * 10, scanner=range(24))
    assert covariates.evaluated_names == ["age"]
    assert covariates.notes == [
        "educ is not a covariate: it has no value in the class HC.",
        "scanner is not a covariate: it has 24 categories for 24 subjects.",
    ]


@pytest.mark.parametrize("cell", ["89+", ">89", ">= 89"])
@pytest.mark.parametrize("key", ["confounds", "covariates", "exclude"])
def test_censored_age_is_read_as_its_bound(study, key, cell):
    study.config |= {key: [] if key == "exclude" else ["age"], "keep": {"age": {"min": 50}}}
    covariates = read_covariates(study, age=[*range(55, 78), cell])
    (age,) = covariates.evaluated
    assert age.compute_values(check_study().cohort.scans).tolist() == [*range(55, 78), 89]
    assert covariates.notes == [f"age: '{cell}' is read as 89."]


def test_censored_assay_is_read_as_its_bound_in_covariates_and_keep(study):
    study.config["covariates"] = ["ABETA"]
    covariates = read_covariates(study, ABETA=[*range(900, 923), ">1700"])
    assert covariates.evaluated[0].compute_values(check_study().cohort.scans)[-1] == 1700
    assert covariates.notes == ["ABETA: '>1700' is read as 1700."]
    study.config["keep"] = {"ABETA": {"max": 980}}
    study.write()
    assert check_study().cohort.exclusions == {"filtered by `keep` on ABETA": ["sub-23"]}


@pytest.mark.parametrize("separator", [".", ",", " "])
def test_head_size_with_thousands_separators_is_detected(study, separator):
    volumes = range(1_400_001, 1_400_025)
    cells = [f"{volume:,}".replace(",", separator) for volume in volumes]
    _, icv = read_covariates(study, ICV=cells).evaluated
    assert icv.compute_values(check_study().cohort.scans).tolist() == list(volumes)


@pytest.mark.parametrize("confounds", [[], ["age"]])
@pytest.mark.parametrize("age", [752, 7.5, 0])
def test_age_on_another_scale_is_refused(study, confounds, age):
    study.config["confounds"] = confounds
    study.sheet["age"] = [*map(str, range(55, 78)), str(age)]
    assert f"age has '{age}' in row 25 (sub-23)" in study.write().get_validation_error()
    study.config["exclude"] = ["sub-23"]
    assert read_covariates(study).evaluated_names == ["age"]


def test_head_sizes_in_two_units_are_refused(study):
    study.sheet["ICV"] = [*range(1400, 1412), *range(1_400_000, 1_520_000, 10_000)]
    assert "ICV has '1400' in row 2 (sub-00)" in study.write().get_validation_error()


@pytest.mark.parametrize(
    "ages", [range(2, 96, 4), [*range(6, 10), *range(60, 80)], range(-11, 13), [70] * 24]
)
def test_lifespan_and_centered_ages_are_accepted(study, ages):
    assert read_covariates(study, age=ages).evaluated_names == ["age"]


def test_third_category_of_sex_is_reported(study):
    (note,) = read_covariates(study, sex=[*["Female", "Male"] * 11, "Femal", "Male"]).notes
    assert "3 categories (Female: 11, Femal: 1, Male: 12)" in note


def test_site_codes_in_confounds_are_encoded_like_names(study):
    study.config["confounds"] = ["site"]
    terms = []
    for prefix in ("", "S"):
        (site,) = read_covariates(study, site=[f"{prefix}{code}" for code in "123" * 8]).confounds
        terms.append(site.encode(site.get_cells(check_study().cohort.scans)))
    np.testing.assert_array_equal(terms, [np.tile(np.eye(3), (8, 1))] * 2)


def test_label_and_listed_feature_are_not_detected(study):
    study.sheet = study.sheet.rename(columns={"diagnosis": "sex"})
    study.config["columns"] = {"label": "sex"}
    study.config["groups"]["size"] = {"table": "participants.tsv", "columns": ["eTIV"]}
    covariates = read_covariates(study, eTIV=range(1400, 1424), ICV=range(1500, 1524))
    assert covariates.evaluated_names == ["age"]
    assert "ICV is not a covariate: a group lists eTIV as a feature." in covariates.notes


def test_confound_that_is_a_feature_is_refused(study):
    study.config["groups"]["demographics"] = {"table": "participants.tsv", "columns": ["age"]}
    study.config["confounds"] = ["AGE"]
    assert "set `covariates: [age]`" in study.write().get_validation_error()
    study.config["covariates"] = study.config.pop("confounds")
    assert read_covariates(study).baseline_names == ["age"]


@pytest.mark.parametrize(
    ("confound", "expected"), [("sex", "Did you mean 'PTGENDER'?"), ("tiv", "write ICV in its")]
)
def test_absent_confound_suggests_the_column_of_its_role(study, confound, expected):
    study.sheet = study.sheet.assign(PTGENDER=["F", "M"] * 12, ICV=range(1400, 1424))
    study.config["confounds"] = [confound]
    assert expected in study.write().get_validation_error()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("aeg", "no column 'aeg', which `covariates` names"),
        ("diagnosis", "`covariates` names 'diagnosis', which is the label column"),
        ("score", "row 2 (sub-00) has 'refused'"),
        ("comment", "it has 24 categories for 24 subjects"),
    ],
)
def test_invalid_listed_covariate_is_refused(study, name, expected):
    comments = [f"seen {index}" for index in range(24)]
    study.sheet = study.sheet.assign(score=["refused", *range(23)], comment=comments)
    study.config["covariates"] = [name]
    assert expected in study.write().get_validation_error()


def test_added_column_is_detected_and_named_by_its_origin(study):
    validated = check_study()
    cohort = validated.cohort
    cells = {scan.key: str(1400 + index) for index, scan in enumerate(cohort.scans[1:])}
    cells[cohort.scans[1].key] = "-999"
    assert cohort.add_column("eTIV", cells, "aseg.tsv")
    assert not cohort.add_column("AGE", cells, "aseg.tsv")
    covariates = check_covariates(validated.config, cohort, {}, True, errors := [])
    assert (covariates.evaluated_names, errors) == (["age", "eTIV"], [])
    assert covariates.notes == ["eTIV is missing for sub-00, sub-01 (-999 means missing)."]
    check_covariates(validated.config | {"confounds": ["etiv"]}, cohort, {}, False, errors)
    assert "sub-00 has no eTIV in aseg.tsv (" in errors[0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, ["age", "tiv"]), ({"covariates": ["TIV"]}, ["tiv"]), ({"covariates": ["age"]}, ["age"])],
)
def test_head_size_from_vbm_is_a_covariate(study, settings, expected):
    validated = check_study()
    covariates = check_covariates(validated.config | settings, validated.cohort, {}, True, [])
    assert (covariates.evaluated_names, covariates.uses_vbm_tiv) == (expected, False)


def test_step_writes_a_term_for_each_number_and_level(study, tmp_path):
    read_covariates(study, sex=["", *"MF" * 11, "M"], site=[1, 1, 2, 2] * 6)
    run_step(make_covariate_terms, volumes=[], covariates=[path := tmp_path / "terms.npz"])
    record = CovariateTerms.load(path)
    assert record.names.tolist() == ["age", "sex", "sex", "site", "site"]
    assert record.is_baseline.tolist() == [True, True, True, False, False]
    expected = [[55, 0, 0, 1, 0], [56, 0, 1, 1, 0], [57, 1, 0, 0, 1]]
    assert record.select_scans(np.arange(24) < 3).terms.tolist() == expected

    study.config["covariates"] = []
    study.write()
    run_step(make_covariate_terms, volumes=[], covariates=[path])
    assert CovariateTerms.load(path).terms.shape == (24, 0)


@pytest.mark.parametrize(
    ("confound", "cell", "expected"),
    [
        ("aeg", "60", "no column 'aeg', which `confounds` names"),
        ("age", "old", "row 3 (sub-01) has 'old'"),
        ("age", "n/a", "sub-01 has no age in participants.tsv, row 3"),
        ("Diagnosis", "60", "which is the label column"),
        ("tiv", "60", "VBM measures only where"),
        ("town", "60", "too few to regress out 11 terms"),
    ],
)
def test_invalid_confound_is_reported(study, confound, cell, expected):
    study.sheet = study.sheet.astype(str).assign(town=list("abcdefghijkl") * 2)
    study.sheet.loc[1, "age"] = cell
    study.config["confounds"] = [confound]
    assert expected in study.write().get_validation_error()


def test_scan_without_site_is_dropped(study):
    study.sheet["site"] = ["", *["a", "b"] * 11, "a"]
    study.config |= {"columns": {"site": "site"}, "missing": "drop"}
    study.write()
    validated = check_study()
    assert validated.cohort.exclusions == {"dropped: no site": ["sub-00"]}
    assert validated.site_folds == {"HC-vs-AD": [0, 1] * 11 + [0]}


def test_demographics_table_matches_scipy():
    rng = np.random.default_rng(0)
    labels, sex = np.arange(60) % 3, Covariate("sex", ["F", "M"])
    sheet = pd.DataFrame({"age": rng.normal(70, 8, 60), "sex": rng.choice(["F", "M"], 60)})
    columns = {"age": sheet[["age"]].to_numpy(), "sex": sex.encode(sheet["sex"])}
    table = build_demographics_table(
        columns, {"age": [], "sex": sex.levels}, "abc", make_splits(labels)
    )
    ages = sheet["age"].groupby(labels)
    np.testing.assert_allclose(table[["mean", "sd"]][:3], ages.agg(["mean", "std"]))
    counts = pd.crosstab(sheet["sex"], labels)
    assert table["people"][3:].tolist() == counts.to_numpy().ravel().tolist()
    expected = stats.f_oneway(*ages.agg(list)).pvalue, stats.chi2_contingency(counts).pvalue
    assert table["p"].unique().tolist() == pytest.approx(expected)


def test_listed_configurations_keep_published_labels_or_are_numbered():
    def list_multi_group_configurations(groups, subsets):
        configurations = list_ensemble_configurations(groups, subsets)
        return {
            configuration.label: "".join(configuration.members)
            for configuration in configurations
            if len(configuration.members) > 1
        }

    assert list_multi_group_configurations(list("FMRL"), [list("RMF")]) == {
        "3-3": "FMR",
        **dict.fromkeys(["5-1", "6-1", "6-2"], "FMRL"),
    }
    assert list_multi_group_configurations(
        list("ABCDEFG"), [list("GA"), list("BCD"), list("BC"), list("AG")]
    ) == {
        **{"2-1": "AG", "2-2": "BC", "3-1": "BCD"},
        **dict.fromkeys(["8-1", "9-1", "9-2"], "ABCDEFG"),
    }
