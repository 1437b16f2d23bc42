"""The `freesurfer` and `cat12` sources, and FreeSurfer's own tables."""

import re
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from brainvote.dataset.scan import Scan
from brainvote.features.cat12 import read_roi_file
from brainvote.features.freesurfer import read_stats_file
from brainvote.features.sources import read_source_features
from brainvote.utils.errors import InputError
from brainvote.validation.inputs import check_study
from predicting import predict_sheet, read_new_values
from studies import require_shared_data, run_snakemake

STRUCTURES = ["Left-Thalamus", *(f"Left-Nucleus{number}" for number in range(11))]
GYRI = ["G_and_S_paracentral", *(f"gyrus{number}" for number in range(5))]
TIVS = np.random.default_rng(0).normal(1.5e6, 1e5, 24).round(3)
FREESURFER_GROUP = {"freesurfer": "fs/{participant_id}"}
CAT12_GROUP = {"cat12": "label/catROI_{participant_id}.xml"}
NAMED_VALUES = st.dictionaries(
    st.text("abcdefgh-_&", min_size=1, max_size=8), st.floats(-1e9, 1e9), min_size=1, max_size=8
)


def format_aseg(values, tiv=1.5e6, tiv_names="EstimatedTotalIntraCranialVol, eTIV"):
    lines = [
        "# Measure Cortex, CortexVol Total cortical gray matter volume, 527104.25, mm^3",
        f"# Measure {tiv_names}, Intracranial Volume, {tiv}, mm^3",
        f"# NRows {len(values)} ",
        "# ColHeaders  Index SegId NVoxels Volume_mm3 StructName normMean",
        *(f"  1  10  77  {value}  {name}   84.79 " for name, value in values.items()),
    ]
    return "\n".join(lines) + "\n"


def format_aparc(values):
    rows = (f"{name}  2201  {value * 500}  3811  {value}\n" for name, value in values.items())
    return "# ColHeaders StructName NumVert SurfArea GrayVol ThickAvg\n" + "".join(rows)


def format_roi_file(values, separator=";", prolog=""):
    names = "".join(f"<item>{escape(name)}</item>" for name in values)
    vector = separator.join(map(str, values.values()))
    data = f"<Vcsf>[{';'.join('0' * len(values))}]</Vcsf><Vgm>[{vector}]</Vgm>"
    atlas = f"<neuromorphometrics><names>{names}</names><data>{data}</data></neuromorphometrics>"
    return f'<?xml version="1.0" encoding="utf-8"?>{prolog}<S>{atlas}</S>'


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def replace_text(path, old, new):
    assert old in Path(path).read_text()
    write_file(path, Path(path).read_text().replace(old, new))


def configure_group(study, settings, **options):
    study.config["groups"] = {"FA": settings | options}
    return study.write()


def read_study_tivs():
    return [float(scan.cells["tiv"]) for scan in check_study().cohort.scans]


def read_real_source(settings, subject_ids):
    scans = [Scan(name, cells={"id": name}) for name in subject_ids]
    data = read_source_features(settings, {"id": "id", "label": "diagnosis"}, scans)
    return pd.DataFrame(data.to_feature_group(scans).values, columns=data.feature_names), data


@pytest.fixture
def freesurfer_study(study):
    """Alternates the names of FreeSurfer 7 with those of older versions."""
    study.values += 10
    for index, (subject_id, row) in enumerate(zip(study.subject_ids, study.values, strict=True)):
        texts = {"aseg": format_aseg(dict(zip(STRUCTURES, row, strict=True)), TIVS[index])}
        for hemisphere, values in (("lh", row[:6]), ("rh", row[6:])):
            texts[f"{hemisphere}.aparc"] = format_aparc(dict(zip(GYRI, values, strict=True)))
        for name, text in texts.items():
            if index % 2:
                text = text.replace("Thalamus", "Thalamus-Proper").replace("G_and_S", "G&S")
                text = text.replace("EstimatedTotalIntraCranialVol, eTIV", "IntraCranialVol, ICV")
            write_file(f"fs/{subject_id}/stats/{name}.stats", text)
    return configure_group(study, FREESURFER_GROUP)


@pytest.fixture
def cat12_study(study):
    study.values += 10
    for subject_id, row, tiv in zip(study.subject_ids, study.values, TIVS / 1000, strict=True):
        values = dict(zip(STRUCTURES, row, strict=True)) | {"lunknown": "NaN"}
        write_file(f"label/catROI_{subject_id}.xml", format_roi_file(values))
        write_file(
            f"report/cat_{subject_id}.xml",
            "<S><subjectratings><vol_TIV>1.04</vol_TIV></subjectratings>"
            f"<subjectmeasures><vol_TIV>{tiv}</vol_TIV></subjectmeasures><catlog>\b</catlog></S>",
        )
    return configure_group(study, CAT12_GROUP)


def test_segmentation_names_are_unified_across_versions(freesurfer_study):
    group = freesurfer_study.read_feature_group()
    assert group.names.tolist() == STRUCTURES
    np.testing.assert_allclose(group.values, freesurfer_study.values, rtol=1e-6)
    assert read_study_tivs() == TIVS.tolist()


def test_totals_are_features_only_if_listed_by_name(freesurfer_study):
    columns = ["Left-Thalamus-Proper", "*1*", "CortexVol"]
    group = configure_group(
        freesurfer_study, FREESURFER_GROUP, columns=columns
    ).read_feature_group()
    assert group.names.tolist() == ["Left-Thalamus", "Left-Nucleus1", "Left-Nucleus10", "CortexVol"]


@pytest.mark.parametrize(("measure", "scale"), [("thickness", 1), ("area", 500)])
def test_parcellation_gives_both_hemispheres(freesurfer_study, measure, scale):
    group = configure_group(
        freesurfer_study, FREESURFER_GROUP, measure=measure
    ).read_feature_group()
    assert group.names.tolist() == [f"{side}h_{name}_{measure}" for side in "lr" for name in GYRI]
    np.testing.assert_allclose(group.values, freesurfer_study.values * scale, rtol=1e-6)
    assert read_study_tivs() == TIVS.tolist()


def test_fastsurfer_files_are_read_but_parcellations_are_not_mixed(freesurfer_study):
    study = configure_group(freesurfer_study, FREESURFER_GROUP, measure="thickness")
    for path in Path("fs").glob("*/stats/*"):
        name = path.name.replace("aparc", "aparc.DKTatlas.mapped").replace("aseg", "aseg+DKT")
        path.rename(path.with_name(name))
    np.testing.assert_allclose(study.read_feature_group().values, study.values, rtol=1e-6)
    assert read_study_tivs() == TIVS.tolist()
    for path in Path("fs/sub-00/stats").glob("?h.*"):
        path.rename(path.with_name(f"{path.name[:2]}.aparc.stats"))
    assert "sub-01 has no fs/sub-01/stats/lh.aparc.stats" in study.get_validation_error()


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("NRows 12", "NRows 45", "aseg.stats has 12 rows, but declares 45"),
        ("Nucleus3   84.79", "Nucleus3", "line 9 has 5 values for 6 columns"),
        ("Nucleus3", "Nucleus2", "line 9 repeats the region Left-Nucleus2"),
        ("527104.25", "inf", "line 1 has ' inf', which is not a finite number"),
        ("Volume_mm3", "Area_mm2", "has no table with the column Volume_mm3"),
        ("Nucleus", "Other", "many of the 12 regions of most scans are absent"),
    ],
)
def test_invalid_stats_file_gives_one_error(freesurfer_study, old, new, expected):
    freesurfer_study.config["confounds"] = ["tiv"]
    replace_text("fs/sub-03/stats/aseg.stats", old, new)
    message = freesurfer_study.write().get_validation_error()
    assert "1 error" in message and "fs/sub-03/stats/aseg.stats" in message and expected in message


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"freesurfer": "fs"}, "Each scan needs its own path"),
        ({"freesurfer": "fs/{participant_id}/stats/aseg.stats"}, "the subject's directory"),
        ({"measure": "depth"}, "Give volume, thickness or area"),
        ({"parcellation": "a2009s"}, "no scan has lh.a2009s.stats"),
        ({"atlas": "aal"}, "`atlas` only with `regions` or `cat12`"),
    ],
)
def test_invalid_freesurfer_settings_give_one_error(freesurfer_study, options, expected):
    message = configure_group(freesurfer_study, FREESURFER_GROUP, **options).get_validation_error()
    assert "1 error" in message and expected in message


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"columns": ["*", "eTIV"]}, "has eTIV among its features and `confounds` lists tiv"),
        ({"freesurfer": "absent/{participant_id}"}, "no scan was found"),
        ({"freesurfer": "fs/{subject}"}, "no column 'subject'"),
    ],
)
def test_unavailable_tiv_gives_only_the_error_of_its_cause(freesurfer_study, options, expected):
    freesurfer_study.config["confounds"] = ["tiv"]
    message = configure_group(freesurfer_study, FREESURFER_GROUP, **options).get_validation_error()
    assert "1 error" in message
    assert expected in message


def test_directory_that_two_groups_lack_gives_one_error(freesurfer_study):
    freesurfer_study.config["groups"]["cortex"] = FREESURFER_GROUP | {"measure": "thickness"}
    Path("fs/sub-03").rename("fs/sub-03.old")
    message = freesurfer_study.write().get_validation_error()
    assert "1 error" in message
    assert "Groups FA, cortex: sub-03 has no fs/sub-03." in message


def test_parcellation_that_no_scan_has_is_named_with_the_available_ones(freesurfer_study):
    study = configure_group(freesurfer_study, FREESURFER_GROUP, parcellation="Desikan")
    assert "lh.Desikan.stats. Their stats directories have: aparc." in study.get_validation_error()


def test_prediction_errors_name_the_cause_of_each_absent_confound(freesurfer_study):
    study = freesurfer_study
    study.config["confounds"] = ["age", "tiv"]
    study.write()
    with pytest.raises(InputError) as error_info:
        read_new_values(pd.DataFrame({"participant_id": ["new"], "AgeAtScan": [70]}))
    directory_error, age_error = error_info.value.messages
    assert "no scan was found" in directory_error
    assert "no column 'age', and the models adjust for it. Add it, or rename AgeAtScan" in age_error


def test_prediction_takes_tiv_from_where_the_study_did(freesurfer_study):
    study = freesurfer_study
    study.config["confounds"] = ["tiv"]
    study.write()
    values, confounds = read_new_values(study.sheet[:2].assign(tiv=1500))
    np.testing.assert_allclose(values[STRUCTURES], study.values[:2], rtol=1e-6)
    assert confounds.ravel().tolist() == TIVS[:2].tolist()
    study.sheet["tiv"] = TIVS / 1000
    study.write()
    with pytest.raises(InputError, match="no column 'tiv'"):
        read_new_values(study.sheet[:2].drop(columns="tiv"))


@pytest.mark.slow
def test_model_with_freesurfer_tiv_predicts(freesurfer_study, tmp_path_factory):
    study = freesurfer_study
    study.config |= {
        "confounds": ["tiv"],
        "final_models": True,
        "ensemble": {"models": ["svm"], "balancing": ["none"]},
    }
    study.config["evaluation"] |= {"repeats": 1, "protocols": ["nested"]}
    run_snakemake(study.write().directory, "results/model.npz")
    directory = tmp_path_factory.mktemp("new")
    text = Path("fs/sub-00/stats/aseg.stats").read_text()
    for name, tiv in {"a": TIVS[0], "b": TIVS[0], "c": TIVS[0] * 1.1}.items():
        write_file(directory / f"fs/{name}/stats/aseg.stats", text.replace(str(TIVS[0]), str(tiv)))
    table = predict_sheet(study.directory, pd.DataFrame({"participant_id": list("abc")}), directory)
    first, second, third = table["probability"]
    assert first == second != third and first < 0.5


@pytest.mark.parametrize("separator", ["\t", " ", ","])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_freesurfer_table_is_read_as_written(study, separator, is_transposed):
    directories = [f"/data/{subject_id}.long.base/" for subject_id in study.subject_ids]
    table = pd.DataFrame(study.values + 10, directories, STRUCTURES)
    table["EstimatedTotalIntraCranialVol"] = TIVS
    table = table.T if is_transposed else table
    table.to_csv("aseg.txt", sep=separator, index_label="Measure:volume")
    group = configure_group(study, {"table": "aseg.txt"}).read_feature_group()
    assert group.names.tolist() == STRUCTURES
    np.testing.assert_allclose(group.values, study.values + 10, rtol=1e-6)
    assert read_study_tivs() == TIVS.tolist()


def test_freesurfer_table_of_another_version_is_predicted(study):
    table = pd.DataFrame(study.values + 10, study.subject_ids, STRUCTURES).assign(eTIV=TIVS)
    table.to_csv("aseg.txt", index_label="Measure:volume")
    study.config["confounds"] = ["tiv"]
    configure_group(study, {"table": "aseg.txt"})
    values, confounds = read_new_values(
        study.sheet, lambda: replace_text("aseg.txt", "Thalamus", "Thalamus-Proper")
    )
    np.testing.assert_allclose(values[STRUCTURES], study.values + 10, rtol=1e-6)
    assert confounds.ravel().tolist() == TIVS.tolist()


def test_cat12_gives_regions_and_tiv(cat12_study):
    cat12_study.config["confounds"] = ["tiv"]
    group = cat12_study.write().read_feature_group()
    assert group.names.tolist() == STRUCTURES
    np.testing.assert_allclose(group.values, cat12_study.values, rtol=1e-6)
    values, confounds = read_new_values(cat12_study.sheet)
    np.testing.assert_array_equal(values[STRUCTURES], group.values)
    assert confounds.ravel().tolist() == read_study_tivs() == (TIVS / 1000).tolist()


@pytest.mark.parametrize(
    ("key", "expected"), [("atlas", "neuromorphometrics"), ("measure", "Vcsf, Vgm")]
)
def test_unknown_cat12_element_gives_one_error(cat12_study, key, expected):
    message = configure_group(cat12_study, CAT12_GROUP, **{key: "other"}).get_validation_error()
    assert "1 error" in message and f"`{key}` to one of: {expected}." in message


@pytest.mark.parametrize("definition", ['"Hippocampus"', 'SYSTEM "name.txt"'])
def test_xml_entities_are_not_expanded(tmp_path, definition):
    (tmp_path / "name.txt").write_text("Hippocampus")
    text = format_roi_file({"NAME": 1}, prolog=f"<!DOCTYPE S [<!ENTITY name {definition}>]>")
    write_file(tmp_path / "roi.xml", text.replace("NAME", "&name;"))
    with pytest.raises(InputError, match="declares the XML entity 'name'"):
        read_roi_file(tmp_path / "roi.xml", "neuromorphometrics")


@given(
    values=NAMED_VALUES, separator=st.sampled_from("; "), newline=st.sampled_from(["\n", "\r\n"])
)
def test_parsers_return_the_written_values(tmp_path_factory, values, separator, newline):
    path = tmp_path_factory.mktemp("parser") / "file"
    path.write_text(format_aseg(values), newline=newline)
    assert read_stats_file(path, "Volume_mm3").regions == values
    path.write_text(format_roi_file(values, separator))
    assert read_roi_file(path, "Neuromorphometrics") == values


@given(
    values=NAMED_VALUES, start=st.integers(0, 400), length=st.integers(0, 400), noise=st.binary()
)
def test_damaged_file_is_parsed_or_rejected(tmp_path_factory, values, start, length, noise):
    path = tmp_path_factory.mktemp("parser") / "file"
    for text, read_regions in (
        (format_aseg(values), lambda: read_stats_file(path, "Volume_mm3").regions),
        (format_roi_file(values), lambda: read_roi_file(path, "neuromorphometrics")),
    ):
        path.write_bytes(text[:start].encode() + noise + text[start + length :].encode())
        try:
            assert not np.isinf(list(read_regions().values())).any()
        except InputError as error:
            assert str(path) in str(error)


@pytest.mark.parametrize("parcellation", ["aparc", "aparc.a2009s", "aparc.DKTatlas"])
@pytest.mark.parametrize(("measure", "column"), [("area", 2), ("volume", 3), ("thickness", 4)])
def test_real_parcellation_values_equal_those_in_the_files(parcellation, measure, column):
    directory = require_shared_data("formats") / "freesurfer"
    settings = {"freesurfer": f"{directory}/{{id}}", "measure": measure}
    frame, _ = read_real_source(settings | {"parcellation": parcellation}, ["sub-0001"])
    paths = sorted(directory.glob(f"sub-0001/stats/?h.{parcellation}.stats"))
    expected = np.concatenate([np.loadtxt(path, np.float32, usecols=column) for path in paths])
    np.testing.assert_array_equal(frame.iloc[0], expected)


def test_real_segmentation_values_equal_those_in_the_file():
    directory = require_shared_data("formats") / "freesurfer"
    frame, data = read_real_source({"freesurfer": f"{directory}/{{id}}"}, ["sub-0001"])
    expected = np.loadtxt(directory / "sub-0001/stats/aseg.stats", np.float32, usecols=3)
    np.testing.assert_array_equal(frame.iloc[0], expected)
    assert frame["Left-Thalamus"].item() == 7311.5
    assert list(data.column_cells["tiv"].values()) == ["1560838.764254"]


@pytest.mark.parametrize(
    ("prefix", "atlas", "measure"),
    [
        *(("catROI", atlas, "Vgm") for atlas in ("hammers", "lpba40", "neuromorphometrics")),
        *(("catROIs", f"aparc_{name}", "thickness") for name in ("DK40", "a2009s", "HCP_MMP1")),
    ],
)
def test_real_cat12_values_equal_those_in_the_files(prefix, atlas, measure):
    directory = require_shared_data("formats") / "cat12"
    paths = sorted(directory.glob(f"label/{prefix}_*.xml"))
    subject_ids = [path.stem.partition("_")[2] for path in paths]
    settings = {"cat12": f"{directory}/label/{prefix}_{{id}}.xml", "atlas": atlas}
    frame, data = read_real_source(settings, subject_ids)
    pattern = re.compile(rf"<{atlas}>.*?<{measure}>\[(.*?)\]", re.DOTALL)
    vectors = [re.split("[; ]", pattern.search(path.read_text())[1]) for path in paths]
    expected = pd.DataFrame(np.array(vectors, float)).dropna(axis=1, how="all")
    np.testing.assert_array_equal(frame, expected.astype(np.float32))
    assert list(data.column_cells["tiv"].values())[:2] == ["1444.90014648438", "1483.14111328125"]


def test_real_freesurfer_tables_equal_those_of_pandas():
    paths = sorted(require_shared_data("abide-freesurfer").glob("*table*.tsv"))
    expected = pd.concat([pd.read_csv(path, sep="\t", index_col=0) for path in paths], axis=1)
    frame, data = read_real_source({"table": list(map(str, paths))}, expected.index)
    tivs = expected.pop("IntraCranialVol")
    assert list(frame) == list(expected) and frame.shape == (1035, 124)
    np.testing.assert_allclose(frame, expected, rtol=1e-6)
    np.testing.assert_allclose(list(map(float, data.column_cells["tiv"].values())), tivs)
