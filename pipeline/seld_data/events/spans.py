"""Merges per-frame events into spans, each with an id, a start and end time, and a trajectory."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from seld_data.display import Table, TableDisplayMixin
from seld_data.events.table import Events
from seld_data.events.tracking import Tracker, round_measurements
from seld_data.storage.tables import format_csv
from seld_data.units import LABEL_RATE

_FIELDS = ("label", "start", "end", "azimuth", "elevation", "distance_m", "confidence", "id")
_HEADER = ("class", *_FIELDS[1:])
_TRAJECTORY_COLUMNS = ("time", "azimuth", "elevation", "distance_m", "confidence")


@dataclass(frozen=True)
class Span:
    """One event, in seconds and degrees. Its direction is the mean along its path, so 179 and -179 give 180.

    Attributes:
        id: Unique in the recording, from 1, in the order of the events' starts.
        trajectory: (row, 5), one row per 100 ms frame in which the event was detected: the frame's start time, the
            azimuth, the elevation, the distance in metres or NaN, and the confidence.
    """

    label: str
    start: float
    end: float
    azimuth: float
    elevation: float
    distance_m: float | None
    confidence: float
    id: int
    trajectory: np.ndarray = field(repr=False, compare=False)


class Spans(TableDisplayMixin, list[Span]):
    """A list of `Span` that is displayed as a table."""

    def to_tables(self) -> list[Table]:
        return [Table([_HEADER, *(["-" if cell is None else cell for cell in _list_cells(span)] for span in self)])]


def _list_cells(span: Span) -> list[object]:
    return [getattr(span, name) for name in _FIELDS]


def build_spans(events: Events, confidence: np.ndarray, classes: Sequence[str]) -> Spans:
    """Link the rows of a whole recording with a `Tracker`.

    Args:
        events: The frames of one recording.
        confidence: (rows,), the activity of each row, by which its direction is weighted.
        classes: The names of the classes.
    """
    tracker = Tracker(classes)
    updates = tracker.update_tracks(events, confidence, events.end) + tracker.end_expired_tracks()
    ends = sorted((update for update in updates if update.type == "end"), key=lambda update: update.id)
    points = np.column_stack([events.frame / LABEL_RATE, events.table[:, 3:], confidence.clip(max=1)])
    ids = np.array(tracker.row_ids, int)
    rows = np.lexsort((-confidence, events.frame, ids))
    rows = rows[np.unique((ids * events.end + events.frame)[rows], return_index=True)[1]]  # drop weaker duplicates
    trajectories = np.split(points[rows], np.bincount(ids[rows]).cumsum()[1:-1])
    return Spans(
        Span(end.label, end.start, end.time, end.azimuth, end.elevation, end.distance_m, end.confidence, end.id, points)
        for end, points in zip(ends, trajectories, strict=False)  # without rows, `split` gives one empty trajectory
    )


def format_spans_csv(spans: Sequence[Span]) -> str:
    """Return CSV text with a header and one row per span."""
    return format_csv([_HEADER, *map(_list_cells, spans)])


def format_tracks_json(spans: Sequence[Span]) -> str:
    """Return a JSON list with one span on each line. Its trajectory is a list of values for each column."""
    lines = []
    for span in spans:
        points = [(time, *round_measurements(*values)) for time, *values in span.trajectory.tolist()]
        trajectory = dict(zip(_TRAJECTORY_COLUMNS, zip(*points, strict=True), strict=True))
        lines.append(json.dumps(dict(zip(_HEADER, _list_cells(span), strict=True)) | {"trajectory": trajectory}))
    return "[" + ",\n".join(lines) + "]\n"
