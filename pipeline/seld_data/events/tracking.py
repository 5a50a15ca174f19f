"""An online tracker, which links per-frame rows into events. Whole recordings and streams use the same one."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from seld_data.events.table import Events
from seld_data.units import LABEL_RATE

type _Vector = Sequence[float]  # x, y and z; NumPy is several times slower on three values
_ZERO: _Vector = (0.0, 0.0, 0.0)

# Chosen on the training fold of Replay and on simulated crossings.
_MAX_GAP_FRAMES = 20  # frames without a row within one event
_GATE_DEGREES = 35  # the largest angle between a row and its track's predicted direction
_DUPLICATE_DEGREES = 20  # an unmatched row this close to another of its class is the same source
_FORBIDDEN_COST = 1e9
_GAP_COST = 100  # square degrees per missed frame, so that the more recent of two tracks continues
_POSITION_GAIN, _VELOCITY_GAIN = 0.25, 0.02  # of the alpha-beta filter
_MIN_MOVE_DEGREES = 5  # from the last reported direction

# When one source passes another, a model reports only one of them. The other is occluded, and its track stays open.
_OCCLUSION_DEGREES, _MAX_OCCLUDED_FRAMES = 45, 40
_MERGE_DEGREES = 25  # within this angle, the rows of two sources of one class are biased, or merged into one
_MAX_BIAS_DEGREES = 20  # a larger residual shows that the source has changed its motion
_MIN_ESTABLISHED_ROWS = 10
_MIN_MOVING_SPEED = 0.6  # degrees per frame
_GATE_GROWTH_DEGREES = 3  # per frame, while a moving source is occluded and may change its speed


@dataclass(frozen=True)
class TrackUpdate:
    """The start, a move or the end of an event. An end has the event's mean direction, distance and confidence."""

    type: Literal["start", "move", "end"]
    id: int  # from 1, in the order of the events' starts
    label: str
    start: float  # of the event, in seconds
    time: float  # of this update, in seconds
    azimuth: float
    elevation: float
    distance_m: float | None
    confidence: float

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that `seld stream` prints, in which `label` is named "class"."""
        return {"class" if key == "label" else key: value for key, value in asdict(self).items()}


def round_measurements(
    azimuth: float, elevation: float, distance: float, confidence: float
) -> tuple[float, float, float | None, float]:
    """Round the values as they are reported. An unknown distance becomes None."""
    distance_m = round(distance, 2)
    return (
        round(azimuth, 1),
        round(elevation, 1),
        distance_m if distance_m > 0 else None,
        round(min(1.0, confidence), 2),
    )


def _compute_angle_degrees(a: _Vector, b: _Vector) -> float:
    """The angle between two unit vectors."""
    return math.degrees(math.acos(min(1.0, max(-1.0, math.sumprod(a, b)))))


def _add_scaled_vector(a: _Vector, scale: float, b: _Vector) -> _Vector:
    return a[0] + scale * b[0], a[1] + scale * b[1], a[2] + scale * b[2]


def _normalize_vector(vector: _Vector) -> _Vector:
    return _add_scaled_vector(_ZERO, 1 / math.hypot(*vector), vector)


def _solve_assignment(costs: list[list[float]]) -> dict[int, int]:
    """Return the column of each row that has an allowed one, for the least total of the (row, column) `costs`."""
    best = {row: line.index(min(line)) for row, line in enumerate(costs) if line and min(line) < _FORBIDDEN_COST}
    if len(set(best.values())) == len(best):
        return best
    from scipy.optimize import linear_sum_assignment  # takes 0.3 s to import

    pairs = zip(*linear_sum_assignment(costs), strict=True)
    return {row: column for row, column in pairs if costs[row][column] < _FORBIDDEN_COST}


class _Track:
    """The state of one open event. Its size is constant, however long the event lasts."""

    def __init__(self, id: int, label: int, frame: int, vector: _Vector) -> None:
        self.id, self.label = id, label
        self.first_frame = self.last_frame = self.expiry_frame = frame
        self.direction = self.reported_direction = vector
        self.velocity, self.gate_degrees = _ZERO, _GATE_DEGREES  # the velocity is per frame
        self.row_count, self.unwrapped_azimuth = 0, 0.0
        self.azimuth_sum = self.elevation_sum = self.distance_sum = self.confidence_sum = 0.0

    @property
    def is_moving(self) -> bool:
        return math.degrees(math.hypot(*self.velocity)) >= _MIN_MOVING_SPEED

    def predict_direction(self, frame: int) -> _Vector:
        return _normalize_vector(_add_scaled_vector(self.direction, frame - self.last_frame, self.velocity))

    def add_detection(self, frame: int, vector: _Vector, measurements: Sequence[float], is_merged: bool) -> None:
        """A merged row is biased by another source, so it does not correct the track's motion."""
        predicted, elapsed_frames = self.predict_direction(frame), max(1, frame - self.last_frame)
        is_biased = is_merged and _compute_angle_degrees(vector, predicted) < _MAX_BIAS_DEGREES
        residual = _ZERO if is_biased else _add_scaled_vector(vector, -1, predicted)
        self.direction = _normalize_vector(
            _add_scaled_vector(predicted, 1 - (1 - _POSITION_GAIN) ** elapsed_frames, residual)
        )
        velocity = _add_scaled_vector(self.velocity, _VELOCITY_GAIN / elapsed_frames, residual)
        self.velocity = _add_scaled_vector(velocity, -math.sumprod(velocity, self.direction), self.direction)
        self.last_frame, self.expiry_frame, self.gate_degrees = frame, frame + _MAX_GAP_FRAMES + 1, _GATE_DEGREES
        azimuth, elevation, distance, confidence = measurements
        self.unwrapped_azimuth += math.remainder(azimuth - self.unwrapped_azimuth, 360)
        self.row_count += 1
        self.azimuth_sum += confidence * self.unwrapped_azimuth
        self.elevation_sum += confidence * elevation
        self.distance_sum += distance
        self.confidence_sum += confidence

    def compute_mean_measurements(self) -> tuple[float, float, float, float]:
        """Return the azimuth, elevation, distance and confidence. The mean azimuth lies on the source's path."""
        weight = self.confidence_sum or 1.0
        azimuth, elevation = math.remainder(self.azimuth_sum / weight, 360), self.elevation_sum / weight
        return azimuth, elevation, self.distance_sum / self.row_count, self.confidence_sum / self.row_count

    def mark_occluded(self, frame: int) -> None:
        self.expiry_frame = min(frame + _MAX_GAP_FRAMES, self.last_frame + _MAX_OCCLUDED_FRAMES) + 1
        if self.is_moving:
            self.gate_degrees = _GATE_DEGREES + _GATE_GROWTH_DEGREES * (frame - self.last_frame)


class Tracker:
    """Assigns each row to the open event of its class whose predicted direction is nearest, or else to a new event.

    Attributes:
        row_ids: The event id of each row in the last call of `update_tracks`.
    """

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes, self._ids = classes, itertools.count(1)
        self._tracks: list[_Track] = []
        self.row_ids: list[int] = []

    def update_tracks(self, events: Events, confidence: np.ndarray, frame_count: int) -> list[TrackUpdate]:
        """Process all further rows before frame `frame_count`. How the frames are split into calls has no effect."""
        updates: list[TrackUpdate] = []
        self.row_ids = []
        frames, labels, vectors = events.frame.tolist(), events.label.tolist(), events.vectors.tolist()
        measurements = np.column_stack([events.table[:, 3:], confidence]).tolist()
        for frame, group in itertools.groupby(range(len(frames)), frames.__getitem__):
            updates += self.end_expired_tracks(frame)
            rows = list(group)
            tracks = self._assign_detections_to_tracks(frame, [labels[i] for i in rows], [vectors[i] for i in rows])
            for row, track in zip(rows, tracks, strict=True):
                is_merged = self._update_occlusions(frame, track, vectors[row], tracks)
                track.add_detection(frame, vectors[row], measurements[row], is_merged)
                self.row_ids.append(track.id)
                is_new = track.row_count == 1
                if is_new or _compute_angle_degrees(track.direction, track.reported_direction) >= _MIN_MOVE_DEGREES:
                    track.reported_direction = track.direction
                    update_type = "start" if is_new else "move"
                    updates.append(self._build_track_update(update_type, track, frame, measurements[row]))
        return updates + self.end_expired_tracks(frame_count)

    def end_expired_tracks(self, frame: float = math.inf) -> list[TrackUpdate]:
        """End the events that no row at or after `frame` can continue. By default, end all."""
        updates = []
        for track in sorted((t for t in self._tracks if t.expiry_frame < frame), key=lambda t: t.expiry_frame):
            self._tracks.remove(track)
            means = track.compute_mean_measurements()
            updates.append(self._build_track_update("end", track, track.last_frame + 1, means))
        return updates

    def _build_track_update(self, type: Any, track: _Track, frame: int, values: Sequence[float]) -> TrackUpdate:
        start, time = track.first_frame / LABEL_RATE, frame / LABEL_RATE
        return TrackUpdate(type, track.id, self._classes[track.label], start, time, *round_measurements(*values))

    def _assign_detections_to_tracks(self, frame: int, labels: list[int], vectors: list[_Vector]) -> list[_Track]:
        """Return the track of each row of one frame, by the assignment of least total cost."""
        costs = [[_FORBIDDEN_COST] * len(self._tracks) for _ in labels]
        for (row, label), (column, track) in itertools.product(enumerate(labels), enumerate(self._tracks)):
            if track.label == label:
                degrees = _compute_angle_degrees(vectors[row], track.predict_direction(frame))
                if degrees <= track.gate_degrees:
                    costs[row][column] = degrees**2 + _GAP_COST * (frame - track.last_frame)
        matches = {row: self._tracks[column] for row, column in _solve_assignment(costs).items()}
        for row, label in enumerate(labels):
            if row in matches:
                continue
            originals = (
                track
                for other_row, track in matches.items()
                if track.label == label
                and _compute_angle_degrees(vectors[other_row], vectors[row]) < _DUPLICATE_DEGREES
            )
            matches[row] = next(originals, None) or self._start_track(label, frame, vectors[row])
        return [matches[row] for row in range(len(labels))]

    def _start_track(self, label: int, frame: int, vector: _Vector) -> _Track:
        self._tracks.append(_Track(next(self._ids), label, frame, vector))
        return self._tracks[-1]

    def _update_occlusions(self, frame: int, track: _Track, vector: _Vector, matched: list[_Track]) -> bool:
        """Mark the unmatched tracks that the row `vector` of `track` occludes. Returns whether the row is merged."""
        is_merged = False
        for other in self._tracks:
            is_established = min(track.row_count, other.row_count) >= _MIN_ESTABLISHED_ROWS
            if is_established and other is not track and (track.is_moving or other.is_moving):
                degrees = _compute_angle_degrees(vector, other.predict_direction(frame))
                if degrees < _OCCLUSION_DEGREES and other not in matched:
                    other.mark_occluded(frame)
                is_merged |= degrees < _MERGE_DEGREES and other.label == track.label
        return is_merged
