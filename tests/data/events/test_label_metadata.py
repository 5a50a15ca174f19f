"""Distance units, frame lengths and file columns of label files."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seld_data.errors import SeldError
from seld_data.events import Events, format_dcase_csv
from seld_data.events.reading import infer_distance_unit, read_label_files, read_labels, read_predictions
from seld_data.events.spans import build_spans

NAMED = "frame,class,source,azimuth,elevation,distance"


def format_distance_rows(*distances):
    return "".join(f"{frame},0,0,40,10,{distance}\n" for frame, distance in enumerate(distances))


@pytest.mark.parametrize(
    ("values", "unit", "metres"),
    [((2.35, 0.9), "m", (2.35, 0.9)), ((2, 3, 12), "m", (2, 3, 12)), ((150, 25, 300), "cm", (1.5, 0.25, 3))],
)
def test_only_plausible_unit_is_inferred(write_csv, values, unit, metres):
    path = write_csv(format_distance_rows(*values))
    assert infer_distance_unit(path) == unit
    assert tuple(read_labels(path).distance) == tuple(read_labels(path, distance_unit=unit).distance) == metres
    wrong = "cm" if unit == "m" else "m"
    for statement in ({"distance_unit": wrong}, {"columns": f"{NAMED}_{wrong}"}):
        with pytest.raises(SeldError, match=f'implausible.*distance_unit = "{unit}"'):
            read_labels(path, **statement)
    with pytest.raises(SeldError, match="implausible"):
        read_labels(write_csv(f"{NAMED}_{wrong}\n" + format_distance_rows(*values)))


def test_ambiguous_unit_is_resolved_by_argument_or_sibling_files(write_csv):
    ambiguous = write_csv(format_distance_rows(18, 22))
    assert [
        infer_distance_unit(p)
        for p in (ambiguous, write_csv(format_distance_rows(0), "b.csv"), write_csv("0,0,0,1,1\n", "c.csv"))
    ] == [
        "?",
        "",
        "",
    ]
    assert read_labels(ambiguous, distance_unit="cm").distance[0] == 0.18
    assert read_label_files([ambiguous, write_csv(format_distance_rows(2.5), "m.csv")], "a")[0].distance[0] == 18
    with pytest.raises(SeldError, match="metres or centimetres"):
        read_label_files(
            [ambiguous, write_csv(format_distance_rows(2.5), "m.csv"), write_csv(format_distance_rows(250), "cm.csv")],
            "a",
        )
    assert read_labels(write_csv(f"{NAMED}_m\n" + format_distance_rows(180)), distance_unit="m").distance[0] == 180


def test_position_norm_is_distance_if_unit_is_given(write_csv):
    path = write_csv("frame,class,x,y,z\n0,0,0,1.5,0\n")
    assert np.isnan(read_labels(path).distance[0])
    assert read_labels(path, distance_unit="m").table[0, 3:].tolist() == [90, 0, 1.5]
    assert np.isnan(read_labels(write_csv("frame,class,x,y,z\n0,0,0,1,0\n"), distance_unit="m").distance[0])


@pytest.mark.parametrize("row", ["0,0,0,0.7,0.7,0.1", "0,0,0,1,0,0", "0,0,0,0.7,0.7,0.1,1.5"])
def test_system_output_is_read_as_labels_only_with_declared_columns(write_csv, row):
    with pytest.raises(SeldError, match="not read as labels"):
        read_labels(write_csv(row), distance_unit="m")
    columns = "frame,class,source,x,y,z" + (",distance_m" if row.count(",") == 6 else "")
    assert len(read_labels(write_csv(row), columns=columns)) == 1


@pytest.mark.parametrize("column", ["file", "Filename", "recording", "audio_file"])
def test_multi_file_table_is_filtered_by_recording(write_csv, column):
    text = f"{column},start,end,class,azi,ele\n#1.wav,0,0.1,0,10,0\nfoa\\B.WAV,0,0.1,0,20,0\nc,0,0.1,other,30,0\n"
    assert read_labels(write_csv(text, "b.csv")).azimuth.tolist() == [20]
    assert read_labels(write_csv(text), recording="#1").azimuth.tolist() == [10]
    assert read_predictions([write_csv(text, "b.csv")])[0].azimuth.tolist() == [20]
    for more, message in (("", "none is a"), (",1,2,0,0,0\n", "some do not"), ("x/a,0,1,0,0,0\ny/a,0,1,0,0,0", "both")):
        with pytest.raises(SeldError, match=message):
            read_labels(write_csv(text + more))


def test_special_characters_in_class_names(write_csv):
    text = "class,start,end,azi,ele\n# a comment\n#1,0,0.1,10,0\nTu\u0308r,0,0.1,20,0\n"
    assert read_labels(write_csv(text), ["#1", "Tür"]).label.tolist() == [0, 1]
    with pytest.raises(SeldError, match="line 5"):
        read_labels(write_csv(text + "#1,,,,\n"), ["#1", "Tür"])
    with pytest.raises(SeldError, match="line 2: the start '#REF!'"):
        read_labels(write_csv("0\t1\tdoor\n#REF!\t2\tdoor\n", "a.txt"), directions=False)


def test_elevation_past_pole_is_reflected(write_csv):
    events = read_predictions([write_csv("0,0,0,150,10\n1,0,0,-20,-95\n")])[0]
    assert events.table[:, 3:5].tolist() == [[150, 10], [160, -85]]
    for elevation in (96, 250):
        with pytest.raises(SeldError, match="two ways"):
            read_predictions([write_csv(f"0,0,0,20,45\n1,0,0,20,{elevation}\n")])
    with pytest.raises(SeldError, match=r"b\.csv, line 2: the elevation 140"):
        read_predictions([write_csv("0,0,-5,0\n"), write_csv("0,0,5,0\n1,0,5,140\n", "b.csv")])


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 1), st.integers(-90, 90)), min_size=1, max_size=12))
def test_other_frame_lengths_give_same_events(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "frames.csv"

    def read(repeats, frame_ms):
        path.write_text("".join(f"{f * repeats + i},{c},{a},0\n" for f, c, a in rows for i in range(repeats)))
        return read_labels(path, frame_ms=frame_ms).table

    np.testing.assert_array_equal(read(5, 20), read(1, 100))
    np.testing.assert_array_equal(read(1, 200), read(2, 100))


def test_large_files_use_bounded_memory_or_are_rejected(write_csv):
    text = "".join(f"{frame},1,0,-120,10,150\n" for frame in range(100_000))
    path = write_csv(f"{NAMED}\n{text}")
    tracemalloc.start()
    try:
        assert len(read_labels(path)) == 100_000
        assert tracemalloc.get_traced_memory()[1] < 15 * len(text)
    finally:
        tracemalloc.stop()
    with pytest.raises(SeldError, match="the limit is 5,000,000"):
        read_labels(write_csv("start,end,class,azi,ele\n" + "0,172800,0,0,0\n" * 11))


def test_2025_form(write_csv):
    events = Events.of(*np.array([[1, 2, 0, 150, 30, 0.2], [0, 1, 0, -100, 0, 0.25]]).T, onscreen=np.array([1, 0]))
    text = format_dcase_csv(events, "2025")
    assert text == "frame,class,source,azimuth,distance,onscreen\n0,1,0,-80,25,0\n1,2,0,30,20,1\n"
    read = read_labels(write_csv(text))
    assert (read.table[1].tolist(), read.onscreen.tolist()) == ([1, 2, 0, 30, 0, 0.2], [0, 1])
    in_metres = write_csv(text.replace(",25,", ",2.5,").replace(",20,", ",2,"))
    with pytest.raises(SeldError, match="look like metres"):
        read_predictions([in_metres])
    assert read_predictions([in_metres], distance_unit="m")[0].distance.tolist() == [2.5, 2]
    assert read_labels(write_csv("frame,class,azimuth\n0,0,5\n"), stereo=True).elevation.tolist() == [0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "0.100000\t0.300000\tmale speech\n\\\t100.0\t900.0\n0,200000\t0,300000\tMale Speech\n"),
        ("a.csv", "class,start,end\n1,0.1,0.3\n1,0.2,0.3\n"),
        ("a.csv", "0.1,0.3,1\n0.2,0.3,1\n"),
    ],
)
def test_labels_without_directions(write_csv, name, text):
    events = read_labels(write_csv(text, name), directions=False)
    assert events.table[:, :3].tolist() == [[1, 1, 0], [2, 1, 0], [2, 1, 1]]
    assert np.isnan(events.table[:, 3:]).all()
    with pytest.raises(SeldError, match=r"seldkit\.locate"):
        read_labels(write_csv(text, name))


def test_events_and_spans_display_as_tables():
    events = Events.of(np.arange(30), *np.zeros((4, 30)), np.full(30, np.nan))
    assert repr(events).splitlines()[1].split() == ["0", "0", "0", "0", "0", "-"]
    assert "The first 20 of 30 rows" in events._repr_html_()
    assert "<td>&lt;b&gt;</td><td>0.0</td><td>3.0</td>" in build_spans(events, np.ones(30), ["<b>"])._repr_html_()
