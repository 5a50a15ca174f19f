"""Computes each recording's (field, class) array of counts. The metrics are functions of their sum.

The unit of counting is one class in one second (2023) or in one frame (2024 and 2025).
"""

from collections.abc import Sequence

import numpy as np

from seld_data.events import Events
from seld_data.units import LABEL_RATE, MAX_OVERLAP
from seld_trainer.scoring.matching import ANGLES, group_by_frame_and_class, match_events

FIELDS = (
    REFERENCES,
    HITS,  # matches within the angle and distance thresholds
    FAR,  # the other matches
    SURPLUS,  # predictions beyond the number of references
    MISSED,  # references beyond the number of predictions
    ANGLE,  # the errors of all matches, summed: in degrees,
    DISTANCE,  # in metres,
    RELATIVE,  # and as a fraction of the reference's distance
    WITH_DISTANCE,  # matches whose reference has a distance, which are the only ones in those two sums
    ERRORS,  # substitutions, deletions and insertions, which are pooled over classes
    ONSCREEN,  # matches whose on-screen flag is correct; this field and the next exist only if flags are scored
    ONSCREEN_HITS,  # hits whose flag is correct
) = range(12)
_THRESHOLD_DEGREES = 20
_BATCH_ROWS = 50_000


def compute_metric_counts(
    pairs: Sequence[tuple[Events, Events]], class_count: int, year: str, with_onscreen: bool = False
) -> np.ndarray:
    """Count the errors of each recording's (reference, prediction). With `with_onscreen`, also score on-screen flags.

    Returns:
        (2, recording, field, class): first over the official span, then over all frames. The official scorers stop
        at the index of the last labelled frame, rounded up to whole units, so later false positives are not counted.
    """
    unit_frames = LABEL_RATE if year == "2023" else 1
    counts = np.zeros((2, len(pairs), len(FIELDS) if with_onscreen else ONSCREEN, class_count))
    # Short recordings are concatenated and counted together, since there may be tens of thousands of them.
    batch_indices = np.cumsum([len(reference) + len(prediction) for reference, prediction in pairs]) // _BATCH_ROWS
    for batch in np.unique(batch_indices):
        members = np.flatnonzero(batch_indices == batch)
        references, predictions = ([pairs[index][side] for index in members.tolist()] for side in (0, 1))
        ends = np.array([[events.end for events in side] for side in (references, predictions)])
        stride = int(ends.max()) // unit_frames + 1  # time units reserved for each recording
        reference, prediction = (
            concatenate_events(side, stride * unit_frames, with_onscreen) for side in (references, predictions)
        )
        units, fields = _count_errors_per_time_and_class(reference, prediction, class_count, year, unit_frames)
        recording, time = np.divmod(units // class_count, stride)
        is_official = time < -(-(ends[0] - 1) // unit_frames)[recording]
        bin_index, size = recording * class_count + units % class_count, len(members) * class_count
        for target, weights in zip(counts, (np.where(is_official, fields, 0), fields), strict=True):
            sums = np.array([np.bincount(bin_index, field, size) for field in weights])
            target[members] = sums.reshape(len(fields), len(members), class_count).swapaxes(0, 1)
    return counts


def concatenate_events(recordings: Sequence[Events], stride_frames: int, with_onscreen: bool = False) -> Events:
    """Concatenate recordings on one time axis, on which recording i starts at i * `stride_frames`."""
    table = np.concatenate([events.table for events in recordings], dtype=float)
    table[:, 0] += np.repeat(np.arange(len(recordings)) * stride_frames, [len(events) for events in recordings])
    onscreen = [events.onscreen for events in recordings if events.onscreen is not None]
    return Events(table, np.concatenate([np.empty(0), *onscreen]) if with_onscreen else None)


def _count_errors_per_time_and_class(
    reference: Events, prediction: Events, class_count: int, year: str, unit_frames: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each active unit, as (frame // unit_frames) * class_count + class, and the (field, unit) counts."""
    sides = []
    for events in (reference, prediction):
        cell, _, rows = group_by_frame_and_class(events, class_count)
        sides.append((cell // class_count // unit_frames * class_count + cell % class_count, rows))
    units = np.sort(np.concatenate([unit for unit, _ in sides]), kind="stable")
    units = units[np.diff(units, prepend=-1) > 0]  # several times faster than np.unique on nearly sorted numbers
    ref_counts, pred_counts = np.zeros((2, len(units)), int)
    for max_counts, (unit, rows) in zip((ref_counts, pred_counts), sides, strict=True):
        np.maximum.at(max_counts, np.searchsorted(units, unit), rows)

    ref_rows, pred_rows, angles = match_events(reference, prediction, class_count, ANGLES[year])
    unit = np.searchsorted(units, (reference.frame // unit_frames * class_count + reference.label)[ref_rows])
    fields = np.zeros((len(FIELDS) if reference.onscreen is not None else ONSCREEN, len(units)))
    if year == "2023":  # a track counts once per second, by its mean angle
        tracks, track = np.unique(unit * MAX_OVERLAP + reference.track[ref_rows], return_inverse=True)
        unit, angles = tracks // MAX_OVERLAP, np.bincount(track, angles) / np.bincount(track)
        far = angles > _THRESHOLD_DEGREES
    else:
        # A missing predicted distance counts as 0, the value that the official scorer reads in an exported file.
        errors = np.abs(reference.distance[ref_rows] - np.nan_to_num(prediction.distance[pred_rows]))
        relative = errors / (reference.distance[ref_rows] + np.finfo(float).eps)
        far = (angles > _THRESHOLD_DEGREES) | (relative > 1)
        is_known = ~np.isnan(reference.distance[ref_rows])
        for field, values in ((DISTANCE, errors), (RELATIVE, relative), (WITH_DISTANCE, is_known)):
            fields[field] = np.bincount(unit, np.where(is_known, values, 0), len(units))
        if reference.onscreen is not None and prediction.onscreen is not None:
            agree = reference.onscreen[ref_rows] == prediction.onscreen[pred_rows]
            fields[ONSCREEN:] = [np.bincount(unit, values, len(units)) for values in (agree, agree & ~far)]
    fields[HITS], fields[FAR], fields[ANGLE] = (np.bincount(unit, values, len(units)) for values in (~far, far, angles))
    # Where both sides are active but never in the same frame, the official scorer counts each prediction as a miss.
    is_disjoint = (ref_counts > 0) & (pred_counts > 0) & (fields[HITS] + fields[FAR] == 0)
    fields[REFERENCES] = ref_counts
    fields[SURPLUS] = np.where(is_disjoint, 0, (pred_counts - ref_counts).clip(0))
    fields[MISSED] = np.where(is_disjoint, pred_counts, (ref_counts - pred_counts).clip(0))

    # Substitutions, deletions and insertions together are the larger of the false positives and negatives.
    _, first, time_index = np.unique(units // class_count, return_index=True, return_inverse=True)
    false_counts = np.bincount(time_index, fields[SURPLUS] + fields[FAR]), np.bincount(time_index, fields[MISSED])
    fields[ERRORS, first] = np.maximum(*false_counts)
    return units, fields
