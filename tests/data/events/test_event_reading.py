"""Reading and writing label and prediction files."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seld_data.errors import SeldError
from seld_data.events import FORMS, Events, write_events
from seld_data.events.reading import read_labels, read_predictions
from seld_data.events.spans import build_spans, format_spans_csv
from seld_trainer.accdoa import Targets

CLEAN = "0,1,2,-170,5,150\n0,3,0,20,-10,80\n7,1,2,100,0,220\n"


TABLE = [[0, 1, 2, -170, 5, 1.5], [0, 3, 0, 20, -10, 0.8], [7, 1, 2, 100, 0, 2.2]]


VARIANTS = {
    "clean": CLEAN,
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons": CLEAN.replace(",", ",0;"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", ", "),
    "floats": CLEAN.replace(",", ".0,"),
    "empty rows and cells": "\n,,,,,,,\n" + CLEAN.replace("\n", ",,\n\n"),
    "title": "Kitchen, take 2\n\n" + CLEAN,
    "unsorted": "".join(reversed(CLEAN.splitlines(True))),
    "0 to 360": CLEAN.replace("-170", "190"),
    "header": "Session 4\nFRAME,Class,Source ID,Azimuth (deg),elevation,Distance\n" + CLEAN,
    "reordered": "ele;azi;notes;class;frame;dist (m);track\n5;-170;a, b;Male_Speech;0;1,5;2\n"
    "-10;20;;telephone;0;0,8;0\n0;100;;1;7;2,2;2",
}


rows = st.tuples(*(st.integers(*span) for span in [(0, 50), (0, 12), (0, 3), (-179, 179), (-89, 89), (95, 600)]))


@pytest.mark.parametrize("variant", VARIANTS)
def test_file_variants_are_equivalent(write_csv, variant):
    np.testing.assert_allclose(read_labels(write_csv(VARIANTS[variant])).table, TABLE)
    np.testing.assert_allclose(read_predictions([write_csv(VARIANTS[variant])])[0].table, TABLE)


@pytest.mark.parametrize("text", ["", "\n\n", "frame,class,azimuth,elevation\n", ",,,\n"])
def test_empty_files(write_csv, text):
    assert len(read_labels(write_csv(text))) == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "9,13,0,0,0,100\n", "line 4: class 13 is outside 0 to 12"),
        (CLEAN + "9,1,0,0,91,100\n", "line 4: the elevation 91"),
        (CLEAN + "9,1,0,400,0,100\n", "line 4: the azimuth 400"),
        (CLEAN + "-1,1,0,0,0,100\n", "line 4: the frame -1"),
        (CLEAN + "0.5,1,0,0,0,100\n", "line 4: the frame 0.5"),
        (CLEAN + "1e12,1,0,0,0,100\n", "48 hours"),
        (CLEAN + "9,1,0\n", "line 4: 3 columns"),
        (CLEAN + "9,1,0,left,0,100\n", "line 4: .*'left' is not a number"),
        (CLEAN + "9,1,0,nan,0,100\n", "line 4: the azimuth nan"),
        (CLEAN + '9,1,0,0,0,"1,220"\n', "thousands separator"),
        (CLEAN + "#REF!,1,0,0,0,100\n", "line 4: .*not a number"),
        ("0,1,0,10,0,20\n", 'metres or centimetres.*distance_unit = "m"'),
        ("0,1,0,0.6,-0.7,0.2\n", "a system's output"),
        ("start,end,class,azimuth\n0,1,door,5\n", "azimuth lack elevation"),
        ("start,end,class,azi,ele\n0,1,cat,5,0\n", "'cat' is not one of the classes"),
        ("start,end,class,azi,ele\n2,1,door,5,0\n", "line 2: start=2 and end=1"),
        ("just some notes\n", "no rows of events"),
    ],
)
def test_errors_name_file_line_and_cause(write_csv, text, message):
    with pytest.raises(SeldError, match=rf"a\.csv.*{message}"):
        read_labels(write_csv(text))


def test_ambiguous_columns_are_rejected_until_resolved(write_csv):
    ambiguous = write_csv("3,1,10,20,80\n")
    with pytest.raises(SeldError, match=r"two ways.*pred_columns=.frame,class,azimuth,elevation,distance_cm"):
        read_predictions([ambiguous])
    assert read_predictions([ambiguous], columns="frame,class,source,azimuth,elevation")[0].azimuth == [20]
    assert read_predictions([ambiguous, write_csv("3,1,-10,20,180\n", "b.csv")])[0].azimuth == [10]


def test_event_lists_cover_overlapped_frames(write_csv):
    text = "sound_event_recording,start_time,end_time,ele,azi,dist\nknock,0.3,0.6,10,-20,2\ndoor,1:00.25,60.31,0,0,1\n"
    events = read_labels(write_csv(text))
    assert events.frame.tolist() == [3, 4, 5, 602, 603]
    assert events.table[0].tolist() == [3, 12, 0, -20, 10, 2]


@given(st.lists(rows, min_size=1, max_size=20), st.sampled_from([form for form in FORMS if "2025" not in form]))
def test_every_form_round_trips(tmp_path_factory, table, form):
    events = Events.of(*(np.array([*table, (51, 0, 0, -120, -5, 200)]) / [1, 1, 1, 1, 1, 100]).T)
    path = tmp_path_factory.getbasetemp() / "round.csv"
    write_events(path, events, form)
    kept = [0, 1, 3, 4, 5] if form.endswith("2024") else [0, 1, 3, 4]
    np.testing.assert_allclose(read_predictions([path])[0].table[:, kept], events.table[:, kept], atol=0.05)


def test_spans_average_across_180_degrees_and_escape_formulas(tmp_path):
    table = np.array([[0, 0, 0, 179, 0, 1], [0, 0, 0, 0, 0, 1], [1, 0, 0, -179, 0, 1], [30, 0, 0, 179, 0, 1]])
    listed = build_spans(Events.of(*table.T), np.ones(4), ["=cmd()"])
    assert [(s.start, s.end, abs(s.azimuth)) for s in listed] == [(0, 0.2, 180), (0, 0.1, 0), (3, 3.1, 179)]
    (tmp_path / "a.csv").write_text(format_spans_csv(listed))
    assert (tmp_path / "a.csv").read_text().splitlines()[1].startswith("'=cmd()")
    assert read_labels(tmp_path / "a.csv", ["=cmd()"]).frame.tolist() == [0, 0, 1, 30]


@pytest.mark.slow
def test_all_real_labels_give_targets(reference):
    paths, dropped = sorted((reference / "data/starss22").rglob("*.csv")), 0
    assert len(paths) == 121
    for path in paths:
        events = read_labels(path)
        targets, dense = Targets(events), np.zeros((events.end, 3, 4, 13), np.float32)
        targets.fill(dense, 0)
        rows = np.loadtxt(path, delimiter=",")
        assert dense[:, :, :3].any(2).sum() + targets.dropped == len(rows)
        assert targets.dropped == (np.unique(rows[:, :2], axis=0, return_counts=True)[1] - 3).clip(0).sum()
        dropped += targets.dropped
    assert dropped > 0
