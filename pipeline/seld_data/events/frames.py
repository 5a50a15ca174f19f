"""Converts times in seconds, and frames of other lengths, to 100 ms label frames."""

import numpy as np

from seld_data.errors import SeldError
from seld_data.events.parsing import MAX_ROWS
from seld_data.events.table import Events
from seld_data.units import LABEL_RATE

LABEL_MS = 1000 / LABEL_RATE


def find_overlapped_frames(start: np.ndarray, end: np.ndarray, origin: object) -> tuple[np.ndarray, np.ndarray]:
    """Return (event indices, frame indices) of every label frame that an event overlaps. Times are in seconds."""
    first = np.floor((start * LABEL_RATE).round(6))
    lengths = (np.ceil((end * LABEL_RATE).round(6)) - first).astype(np.int64).clip(1)  # a point is in one frame
    if lengths.sum() > MAX_ROWS:
        raise SeldError(
            f"{origin}: the events cover {lengths.sum():,} frames in all, and the limit is {MAX_ROWS:,}. "
            "Check that the times are in seconds, or split the recording."
        )
    rows = np.repeat(np.arange(len(first)), lengths)
    return rows, first[rows] + np.arange(len(rows)) - (lengths.cumsum() - lengths)[rows]


def resample_to_label_frames(events: Events, frame_ms: float, origin: object) -> Events:
    """Resample events from frames of `frame_ms` milliseconds to label frames.

    A class is active in every label frame that it overlaps. Its sources there are copied from one original frame:
    of those with the most sources, the nearest to the center of the label frame.
    """
    if frame_ms == LABEL_MS or not len(events):
        return events
    start = events.frame * frame_ms / 1000
    rows, frame = find_overlapped_frames(start, start + frame_ms / 1000, origin)
    original, label = events.frame[rows], events.label[rows]
    center_offset = np.abs((original + 0.5) * frame_ms - (frame + 0.5) * LABEL_MS)
    order = np.lexsort((center_offset, -events.track[rows], label, frame))
    is_first = (np.diff(frame[order], prepend=-1) != 0) | (np.diff(label[order], prepend=-1) != 0)
    selected_frame = original[order][is_first][is_first.cumsum() - 1]
    kept = np.sort(order[original[order] == selected_frame])
    selected = events[rows[kept]]
    return Events.of(frame[kept], *selected.table.T[1:], onscreen=selected.onscreen)
