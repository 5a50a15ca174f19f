import json

import numpy as np
import pytest

from seld_data.events import NO_EVENTS, Events
from seld_data.events.spans import build_spans, format_spans_csv, format_tracks_json
from seld_data.events.tracking import Tracker

CLASSES = ["speech", "music"]


def make_events(rows):
    """`rows` are (frame, class, azimuth)."""
    frame, label, azimuth = np.array(rows, float).T
    zeros = np.zeros(len(frame))
    return Events.of(frame, label, zeros, (azimuth + 180) % 360 - 180, zeros, zeros + np.nan)


def track_rows(rows):
    return build_spans(make_events(rows), np.ones(len(rows)), CLASSES)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("speeds", [(2, -2), (3, 0), (1.5, 0), (1, -1)], ids=str)
def test_crossing_sources_of_one_class_keep_their_ids(speeds, seed):
    """As in decoding, sources within 15 degrees give one row between them, and the row order is arbitrary."""
    generator, rows = np.random.default_rng(seed), []
    for frame in range(100):
        azimuths = 170 + np.array(speeds) * (frame - 50) + generator.normal(0, 2, 2)
        azimuths = [azimuths.mean()] if np.ptp(azimuths) < 15 else generator.permutation(azimuths)
        rows += [(frame, 0, azimuth) for azimuth in azimuths]
    spans = track_rows(rows)
    assert [(span.start, span.end) for span in spans] == [(0, 10), (0, 10)]
    moves = [np.diff(np.unwrap(span.trajectory[:, 1], period=360)).sum() for span in spans]
    assert sorted(moves) == pytest.approx(sorted(99 * speed for speed in speeds), abs=12)


def test_source_that_stops_beside_another_keeps_its_id():
    rows = [(frame, 0, azimuth) for frame in range(200) for azimuth in (0, max(22, 120 - 2 * frame))]
    assert [span.trajectory[-1, :2].tolist() for span in track_rows(rows)] == [[19.9, 0], [19.9, 22]]


def test_event_continues_across_a_short_gap_only():
    frames = [*range(10), *range(30, 40), *range(61, 70)]
    assert [(s.id, s.start, s.end) for s in track_rows([(f, 0, 30) for f in frames])] == [(1, 0, 4), (2, 6.1, 7)]


def test_other_classes_and_distant_directions_start_new_events():
    spans = track_rows([(0, 0, 0), (1, 1, 0), (2, 0, 90)])
    assert [(span.id, span.label, span.azimuth) for span in spans] == [
        (1, "speech", 0),
        (2, "music", 0),
        (3, "speech", 90),
    ]


def test_duplicate_row_joins_its_source():
    events = make_events([(0, 0, 30), (1, 0, 47), (1, 0, 30), (1, 0, 5), (2, 0, 30)])
    first, second = build_spans(events, np.array([0.9, 0.4, 0.9, 0.9, 0.9]), CLASSES)
    assert first.trajectory[:, :2].tolist() == [[0, 30], [0.1, 30], [0.2, 30]] and second.azimuth == 5


@pytest.mark.parametrize(("has_occluder", "expected_count"), [(True, 1), (False, 2)])
def test_moving_source_survives_occlusion_by_another_class(has_occluder, expected_count):
    rows = [(frame, 0, 2 * frame - 100) for frame in range(100) if not 35 < frame < 65]
    rows += [(frame, 1, 0 if has_occluder else 180) for frame in range(100)]
    assert sum(span.label == "speech" for span in track_rows(rows)) == expected_count


@pytest.mark.parametrize("seed", range(4))
def test_updates_do_not_depend_on_call_boundaries(seed):
    generator = np.random.default_rng(seed)
    rows = [
        (frame, source % 2, 90 * source + (source - 1) * frame)
        for source in range(4)
        for frame in np.flatnonzero(generator.random(20).repeat(10) < 0.6)
    ]
    events, results = make_events(rows), []
    for stops in ([200], [*np.unique(generator.integers(200, size=60)), 200]):
        tracker, updates = Tracker(CLASSES), []
        for start, stop in zip([0, *stops], stops, strict=False):
            part = events[(events.frame >= start) & (events.frame < stop)]
            updates += tracker.update_tracks(part, np.ones(len(part)), stop)
        results.append(updates + tracker.end_expired_tracks())
    assert results[0] == results[1]
    for event_id in {update.id for update in results[0]}:
        types = [update.type for update in results[0] if update.id == event_id]
        assert types == ["start", *["move"] * (len(types) - 2), "end"]


def test_output_files_have_ids_and_trajectories():
    spans = track_rows([(3, 0, 10), (4, 0, 20)])
    assert format_spans_csv(spans).split() == [
        "class,start,end,azimuth,elevation,distance_m,confidence,id",
        "speech,0.3,0.5,15.0,0.0,,1.0,1",
    ]
    [track] = json.loads(format_tracks_json(spans))
    assert (track["id"], track["trajectory"]["time"], track["trajectory"]["azimuth"]) == (1, [0.3, 0.4], [10, 20])
    assert json.loads(format_tracks_json(build_spans(NO_EVENTS, np.empty(0), CLASSES))) == []
