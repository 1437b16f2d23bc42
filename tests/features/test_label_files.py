"""Atlas label files: their layouts, and the choice among the files beside a label image."""

import csv
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from brains import AFFINE, BRAIN, add_atlas, add_grey_matter
from brainvote.features.atlas import load_atlas, read_region_names
from brainvote.imaging.core.volume import VoxelGrid
from brainvote.utils.errors import InputError
from brainvote.validation.inputs import check_study
from studies import require_shared_data

GRID = VoxelGrid(BRAIN.shape, AFFINE)
PROSE = "An atlas\n--------\nSegmented by hand, in 20 brains.\n"
WORDS = st.sampled_from(["Left", "Right", "Insula", "CA1", "3rd-Ventricle", "FX/ST", "Noyau_caudé"])
NAMES_BY_VALUE = st.dictionaries(
    st.integers(1, 12) | st.integers(1, 9000),
    st.lists(WORDS, min_size=1, max_size=3).map(" ".join),
    min_size=2,
    max_size=10,
)
COLUMN_NAMES = st.sampled_from(
    [("ROIid", "ROIname"), ("index", "name"), ("Label Number", "Label Name"), ("id", "label")]
)


@pytest.fixture(scope="module")
def label_path(tmp_path_factory):
    return tmp_path_factory.mktemp("labels") / "labels.txt"


def read_atlas_names():
    return load_atlas("atlas.nii.gz", GRID, BRAIN).atlas.names.tolist()


@given(
    names=NAMES_BY_VALUE,
    column_names=COLUMN_NAMES,
    column_order=st.permutations(range(4)),
    separator=st.sampled_from("\t,;| "),
    row_number_header=st.sampled_from([None, "", "Unnamed: 0", "#", False]),
    first_row_number=st.sampled_from([0, 1]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC]),
)
def test_table_with_header_round_trips(
    label_path,
    names,
    column_names,
    column_order,
    separator,
    row_number_header,
    first_row_number,
    quoting,
):
    table = pd.DataFrame(names.items(), columns=column_names).assign(ROIabbr="abc", red=255)
    table.index += first_row_number
    table.iloc[:, column_order].to_csv(
        label_path,
        sep=separator,
        index=row_number_header is not None,
        index_label=row_number_header,
        quoting=quoting,
    )
    assert read_region_names(label_path, list(names)) == names


@given(
    names=NAMES_BY_VALUE,
    separator=st.sampled_from(["\t", ",", ";", " ", "   "]),
    first_row_number=st.sampled_from([None, 0, 1]),
    colour=st.sampled_from([(), (220, 20, 10, 0)]),
)
def test_list_without_header_round_trips(label_path, names, separator, first_row_number, colour):
    rows = [(*entry, *colour) for entry in names.items()]
    if first_row_number is not None:
        rows = [(number, *row) for number, row in enumerate(rows, first_row_number)]
    label_path.write_text("".join(separator.join(map(str, row)) + "\n" for row in rows), "utf-8")
    assert read_region_names(label_path, list(names)) == names


@given(st.lists(st.sampled_from([*'01\n\t,; "#', "2", "id", "name", "Left", "n/a"]), max_size=30))
def test_arbitrary_text_gives_names_or_input_error(label_path, tokens):
    label_path.write_text("".join(tokens))
    try:
        assert read_region_names(label_path, [1, 2]).keys() & {1, 2}
    except InputError as error:
        assert str(label_path) in error.messages[0]


@pytest.mark.parametrize(
    "text",
    [
        "ROIid;ROIabbr;ROIname;ROIcolor\n1;lIns;Insula;203 142 203\n2;lAmy;Amygdala;1 2 3\n",
        "index,ROIid,ROIname\n1,2,Amygdala\n2,1,Insula\n",
        "index\tname\tregion_id\n1\tInsula\t2\n2\tAmygdala\t2\n",
        ",title,key\n1,Amygdala,2\n0,Insula,1\n",
        "1,2001,Insula\n2,2002,Amygdala\n",
        "1,Insula,2\n2,Amygdala,1\n",
        '1 255 0 0 1 1 1 "Insula"\n2 0 255 0 1 1 1 "Amygdala"\n',
    ],
)
def test_voxel_values_are_told_from_other_numbers(label_path, text):
    label_path.write_text(text)
    assert read_region_names(label_path, [1, 2]) == {1: "Insula", 2: "Amygdala"}


def test_whitespace_in_names_is_normalized(label_path):
    label_path.write_text("1,Left\u00a0Insula\n", "utf-8")
    assert read_region_names(label_path) == {1: "Left Insula"}


def test_row_numbers_without_voxel_values_are_rejected(label_path):
    pd.DataFrame({"name": ["Frontal", "Insula", "Amygdala"]}).to_csv(label_path)
    with pytest.raises(InputError, match=r"numbers its rows from 0 \('Frontal'\) to 2"):
        read_region_names(label_path, [1, 2, 3])
    pd.DataFrame({"name": ["Background", "Insula", "Amygdala"]}).to_csv(label_path)
    assert read_region_names(label_path, [1, 2, 3])[2] == "Amygdala"


def test_xml_entities_are_not_expanded(tmp_path):
    path = tmp_path / "atlas.xml"
    path.write_text('<!DOCTYPE a [<!ENTITY e "Insula">]><a><label index="1">&e;</label></a>')
    with pytest.raises(InputError, match="entit"):
        read_region_names(path)


def test_file_that_names_most_regions_is_selected(study):
    _, names = add_atlas(study)
    Path("atlas.csv").write_text("author,year\nsomeone,2020\n")
    assert read_atlas_names() == names
    Path("atlas.nii.txt").write_text(PROSE + "".join(f"{value} - part\n" for value in range(1, 9)))
    rows = [f"{value};abbr{value};{name}\n" for value, name in enumerate(names, start=1)]
    Path("atlas.csv").write_text("".join(["ROIid;ROIabbr;ROIname\n", *rows]))
    assert read_atlas_names() == names


def test_description_alone_leaves_regions_numbered(study):
    add_atlas(study)
    Path("atlas.nii.txt").write_text(PROSE)
    loaded = load_atlas("atlas.nii.gz", GRID, BRAIN)
    assert loaded.atlas.names[0] == "region_1"
    assert "no labels in atlas.nii.txt" in loaded.notes[0]
    Path("atlas.nii.txt").write_text("1 Insula\n")
    with pytest.raises(InputError, match=r"atlas\.nii\.txt lacks most of the values"):
        read_atlas_names()


def test_edit_of_unused_label_file_invalidates_cached_selection(study):
    add_grey_matter(study)
    add_atlas(study)
    study.config["groups"]["volumes"]["atlas"] = "atlas.nii.gz"
    study.write()
    Path("atlas.tsv").write_text(PROSE)
    assert check_study().imaging_groups["volumes"].files[-1] == Path("atlas.nii.txt")
    labels_text = Path("atlas.nii.txt").read_text()
    Path("atlas.tsv").write_text(labels_text)
    assert check_study().imaging_groups["volumes"].files[-1] == Path("atlas.tsv")


@pytest.mark.parametrize(
    ("name", "row_count", "value", "expected"),
    [
        ("templates/aal.nii.txt", 116, 37, "Hippocampus_L"),
        ("templates/JHU-WhiteMatter-labels-1mm.nii.txt", 49, 1, "Middle_cerebellar_peduncle"),
        ("atlas-cerebra/CerebrA.txt", 102, 99, "Left_Hippocampus"),
        ("enigma-dti/template/ENIGMA_look_up_table.txt", 46, 3, "GCC"),
    ],
)
def test_real_label_files_are_read(name, row_count, value, expected):
    names = read_region_names(require_shared_data(name))
    assert (len(names), names[value]) == (row_count, expected)
