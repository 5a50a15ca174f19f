"""Validates parsed tables, whose columns are known, and converts them to `Events`.

Small files are converted in batches, because a corpus may have tens of thousands of them.
"""

from collections.abc import Sequence

import numpy as np

from seld_data.errors import SeldError
from seld_data.events.columns import MAX_ELEVATION
from seld_data.events.frames import LABEL_MS, find_overlapped_frames, resample_to_label_frames
from seld_data.events.parsing import ParsedTable
from seld_data.events.table import NO_EVENTS, Events
from seld_data.geometry import to_angles
from seld_data.settings import Interval, validate_values
from seld_data.units import MAX_FRAMES, MAX_HOURS, MAX_OVERLAP

_BATCH_ROWS = 50_000


def convert_tables(
    tables: list[ParsedTable], class_count: int, frame_ms: float, are_labels: bool, directions: bool = True
) -> list[Events]:
    """Return the events of each table. `tables` is consumed, which halves the peak memory."""
    validate_values({"frame_ms": frame_ms}, {"frame_ms": Interval(0.01, 60_000)})
    converted: list[Events] = []
    tables.reverse()
    while tables:
        batch = [tables.pop()]
        rows, columns = len(batch[0].values), batch[0].columns
        may_expand = "frame" not in (columns or ()) or frame_ms != LABEL_MS  # to many more rows
        while not may_expand and tables and tables[-1].columns == columns and rows < _BATCH_ROWS:
            batch.append(tables.pop())
            rows += len(batch[-1].values)
        if rows:
            converted += _TableBatch(batch, are_labels, directions).to_events(class_count, frame_ms)
        else:
            converted += [NO_EVENTS] * len(batch)
    return converted


class _TableBatch:
    """Tables with the same columns, concatenated into one array. With `directions`, every row needs one."""

    def __init__(self, tables: Sequence[ParsedTable], are_labels: bool, directions: bool) -> None:
        self.tables, self.are_labels, self.directions = tables, are_labels, directions
        values = np.concatenate([table.values for table in tables]) if len(tables) > 1 else tables[0].values
        self.column = dict(zip(tables[0].columns or (), values.T, strict=True))
        self.starts = np.cumsum([0, *(len(table.values) for table in tables)])
        self.nan_column = np.broadcast_to(np.nan, len(values))

    def _validate_rows(self, is_valid: np.ndarray, message: str, *columns: np.ndarray) -> None:
        """Raise SeldError for the first invalid row. Its values in `columns` fill the fields of `message`."""
        if not is_valid.all():
            row = int(is_valid.argmin())
            index = int(self.starts[:-1].searchsorted(row, "right")) - 1
            table, reason = self.tables[index], message.format(*(f"{column[row]:g}" for column in columns))
            raise SeldError(f"{table.path}, line {table.lines[row - self.starts[index]]}: {reason}.")

    def to_events(self, class_count: int, frame_ms: float) -> list[Events]:
        label, onscreen = self.column["class"], self.column.get("onscreen")
        message = f"class {{}} is outside 0 to {class_count - 1}. Correct it, or supply your class list"
        self._validate_rows((label == np.floor(label)) & (label >= 0) & (label < class_count), message, label)
        if onscreen is not None:
            self._validate_rows((onscreen == 0) | (onscreen == 1), "onscreen must be 0 or 1")
        source = self.column.get("source", self.nan_column)
        source = np.where(np.isfinite(source), source, 0)
        columns = [label, source, *self._read_azimuth_and_elevation(), self._read_distances_in_meters()]
        path = self.tables[0].path
        if "frame" not in self.column:
            if not self.directions and "source" not in self.column:
                columns[1] = np.arange(len(label))  # without directions, only the row index identifies an event
            rows, frame = find_overlapped_frames(*self._read_start_and_end_times(), path)
            row_onscreen = None if onscreen is None else onscreen[rows]
            events = Events.of(frame, *(values[rows] for values in columns), onscreen=row_onscreen)
        else:
            # Offset each file's frames past those of the previous file, so that one sort covers the batch.
            frame = self._read_frame_indices(frame_ms)
            shift = np.repeat(np.arange(len(self.tables)) * (frame.max() + 1), np.diff(self.starts))
            events = Events.of(frame + shift, *columns, onscreen=onscreen)
            events = resample_to_label_frames(events, frame_ms, path)
        track = events.track
        if len(self.tables) > 1:
            events.table[:, 0] -= shift
        if len(track) and track.max() >= MAX_OVERLAP:
            row = track.argmax()
            path = self.tables[int(self.starts[:-1].searchsorted(row, "right")) - 1].path
            raise SeldError(f"{path}: frame {events.frame[row]} has more than {MAX_OVERLAP} sources of one class.")
        return [events[start:end] for start, end in zip(self.starts[:-1], [*self.starts[1:-1], None], strict=True)]

    def _read_azimuth_and_elevation(self) -> tuple[np.ndarray, np.ndarray]:
        column = self.column
        if {*"xyz"} <= {*column} and not {"azimuth", "elevation"} <= {*column}:
            vectors = np.column_stack([column[axis] for axis in "xyz"])
            self._validate_rows(np.isfinite(vectors).all(1) & vectors.any(1), "the vector has no direction")
            return to_angles(vectors)
        azimuth = column.get("azimuth", self.nan_column)
        elevation = column.get("elevation", np.zeros(len(azimuth)) if self.directions else self.nan_column)
        is_omitted = (np.isnan(azimuth) | np.isnan(elevation)) & (not self.directions)
        self._validate_rows((np.abs(azimuth) <= 360) | is_omitted, "the azimuth {} is outside -360 to 360", azimuth)
        is_in_range = np.abs(elevation) <= (90 if self.are_labels else MAX_ELEVATION)
        self._validate_rows(is_in_range | is_omitted, "the elevation {} is outside -90 to 90", elevation)
        past_pole = np.abs(elevation) > 90  # equivalent to the opposite azimuth
        azimuth = np.where(past_pole, azimuth - np.copysign(180, azimuth), azimuth)
        azimuth = np.where(np.abs(azimuth) > 180, azimuth - np.copysign(360, azimuth), azimuth)
        return azimuth, np.where(past_pole, np.copysign(180, elevation) - elevation, elevation)

    def _read_distances_in_meters(self) -> np.ndarray:
        column = self.column
        meters = column["distance_cm"] / 100 if "distance_cm" in column else column.get("distance_m", self.nan_column)
        self._validate_rows(~np.isinf(meters), "the distance is infinite")
        if not self.are_labels:
            return meters
        message = "the distance is {} cm. Check whether it is in metres, or has a thousands separator"
        self._validate_rows(~((meters > 0) & (meters < 0.1) & (meters.round(2) != meters)), message, meters * 100)
        return np.where(meters > 0, meters, np.nan)

    def _read_frame_indices(self, frame_ms: float) -> np.ndarray:
        frame, limit = self.column["frame"], round(MAX_FRAMES * LABEL_MS / frame_ms)
        message = (
            f"the frame {{}} is not an integer from 0 to {limit} ({MAX_HOURS} hours). "
            "Times in seconds need a header with start and end"
        )
        self._validate_rows((frame == np.floor(frame)) & (frame >= 0) & (frame < limit), message, frame)
        return frame

    def _read_start_and_end_times(self) -> tuple[np.ndarray, np.ndarray]:
        start, end = self.column["start"], self.column["end"]
        if {"file", "file_offset"} <= {*self.column}:  # Raven's times run through a sequence of files
            start, end = self.column["file_offset"], self.column["file_offset"] + (end - start)
        message = f"start={{}} and end={{}} must satisfy 0 <= start <= end <= {MAX_HOURS} hours"
        self._validate_rows((start >= 0) & (end >= start) & (end <= MAX_HOURS * 3600), message, start, end)
        return start, end
