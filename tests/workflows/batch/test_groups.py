from pathlib import Path

import pytest

from napari_o2p.workflows.batch.groups import Grouping
from napari_o2p.workflows.batch.sources import ImageSource

SOURCES = [
    ImageSource(Path("/study/day1/A01_2uM.ome.tif"), directory="day1"),
    ImageSource(Path("/study/day1/B02_10uM.tif"), directory="day1"),
    ImageSource(Path("/study/day2/B02_10uM.tif"), directory="day2"),
]
TABLE = "file,group\nA01_2uM.ome.tif,2 µM\nB02_10uM.tif,contrôle\n"


def assign_groups(**rule):
    groups, notes = Grouping(**rule).assign_groups(SOURCES)
    return [groups[source] for source in SOURCES], notes


@pytest.fixture
def read_table(tmp_path):
    def write_and_read(content):
        path = tmp_path / "groups.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return assign_groups(table_path=path)

    return write_and_read


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (None, ["day1", "day1", "day2"]),
        (r"^[A-H]\d+", ["A01", "B02", "B02"]),
        (r"_(\d+uM)", ["2uM", "10uM", "10uM"]),
        (r"(day\d)/.*_(\d+uM)", ["day1 2uM", "day1 10uM", "day2 10uM"]),
    ],
)
def test_groups_from_subdirectory_or_pattern(pattern, expected):
    assert assign_groups(pattern=pattern) == (expected, [])


def test_images_without_a_group_are_named():
    groups, (note,) = assign_groups(pattern="B02")
    assert groups == ["", "B02", "B02"] and "day1/A01_2uM.ome.tif" in note
    with pytest.raises(ValueError, match="gives no group"):
        assign_groups(pattern="C03")
    with pytest.raises(ValueError, match="not a regular expression"):
        assign_groups(pattern="*.tif")


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        TABLE.encode("utf-8-sig"),
        TABLE.replace(",", ";").replace("\n", "\r\n").encode("cp1252"),
        TABLE.replace(",", "\t").encode("utf-16"),
        TABLE.replace("\n", "\r"),
        "sep=;\nPlate 1, second run\n\n" + TABLE.replace(",", ";") + ";\n;\n",
        TABLE.removeprefix("file,group\n"),
        'Notes,Condition,Image\n"a, b",2 µM , a01_2um\nc,contrôle,B02_10uM\nd,other,C03\n',
        "day1\\A01_2uM.ome.tif,2 µM\n/study/day1/B02_10uM.tif,contrôle\nday2/B02_10uM,contrôle",
    ],
)
def test_table_as_spreadsheets_save_it(read_table, content):
    assert read_table(content) == (["2 µM", "contrôle", "contrôle"], [])


def test_similar_group_names_get_a_note(read_table):
    groups, (note,) = read_table("A01_2uM,control\nB02_10uM,Control.\n")
    assert groups == ["control", "Control.", "Control."] and "check their spelling" in note


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE + "day2/B02_10uM.tif,treated\n", "Row 4 .* day2/B02_10uM.tif"),
        ("file,dose,operator\nA01_2uM,2,x\n", "heading 'group'"),
        ("file,group\nother.tif,a\n", "names none of the images"),
        ("file,group,dose\nA01_2uM,,2\n", "gives no group"),
        ("", "names none of the images"),
    ],
)
def test_ambiguous_table_is_refused(read_table, content, message):
    with pytest.raises(ValueError, match=message):
        read_table(content)
