"""The outcome of each reference row, grouped by overlap, movement and event length."""

import numpy as np

from seld_data.display import Table
from seld_data.events import Events
from seld_data.geometry import compute_angle
from seld_data.units import LABEL_RATE
from seld_trainer.scoring.matching import ANGLES, match_events
from seld_trainer.scoring.scores import Scores

_HIT_DEGREES = 20
# For each condition: the lower bound of each group after the first, and the names of the groups.
_CONDITIONS = {
    "overlap": ((2, 3), ("1 source", "2 sources", "3 or more sources")),
    "movement": ((10,), ("static", "moving")),
    "event length": ((1, 3, 10), ("under 1 s", "1 to 3 s", "3 to 10 s", "10 s or more")),
}


def measure_overlap_movement_duration(reference: Events) -> np.ndarray:
    """Return (row, 3): the source count of the row's frame, and the movement in degrees and the seconds of its event.

    An event's movement is its largest angle from its start.
    """
    conditions, vectors = np.empty((len(reference), 3)), reference.vectors
    conditions[:, 0] = np.bincount(reference.frame)[reference.frame]
    for rows in reference.group_rows_by_event():
        conditions[rows, 1:] = compute_angle(vectors[rows], vectors[rows[0]]).max(), len(rows) / LABEL_RATE
    return conditions


def build_error_breakdown_table(scores: Scores) -> Table:
    """For each group of reference rows: the fractions that are hit, mislocated and missed, and the mean angle."""
    conditions, errors = [np.empty((0, 3))], [np.empty(0)]
    for name, reference in scores.references.items():
        if len(reference):
            rows, _, angles = match_events(
                reference, scores.predictions[name], len(scores.classes), ANGLES[scores.year]
            )
            conditions.append(measure_overlap_movement_duration(reference))
            errors.append(np.full(len(reference), np.nan))  # NaN for a row without a match
            errors[-1][rows] = angles
    table = Table([["condition", "group", "seconds", "hit", "mislocated", "missed", "mean error"]])
    all_angles = np.concatenate(errors)
    for (condition, (bounds, groups)), values in zip(_CONDITIONS.items(), np.concatenate(conditions).T, strict=True):
        for index, group in enumerate(groups):
            angles = all_angles[np.digitize(values, bounds) == index]
            if len(angles):
                outcomes = angles <= _HIT_DEGREES, angles > _HIT_DEGREES, np.isnan(angles)
                mean = "-" if np.isnan(angles).all() else f"{np.nanmean(angles):.1f}°"
                seconds = f"{len(angles) / LABEL_RATE:,.1f}"
                table.append([condition, group, seconds, *(f"{rows.mean():.0%}" for rows in outcomes), mean])
    return table
