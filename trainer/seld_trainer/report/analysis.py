"""Error analysis: class confusions, and localization error by direction."""

import numpy as np

from seld_data.events import Events
from seld_trainer.scoring.matching import ANGLES, match_events
from seld_trainer.scoring.metrics import compute_average_metrics
from seld_trainer.scoring.scores import Scores

AZIMUTH_EDGES, ELEVATION_EDGES = np.linspace(-180, 180, 13), np.linspace(-90, 90, 7)
_CONFUSION_DEGREES = 30


def _zero_class_indices(events: Events) -> Events:
    return Events(events.table * [1, 0, 1, 1, 1, 1])


def compute_confusion_matrix(scores: Scores) -> np.ndarray:
    """The number of frames for each (reference class, predicted class), where the last index means "none".

    Rows are first matched within their class. Of the rest, two that lie within 30 degrees count as a confusion.
    """
    class_count = len(scores.classes)
    table = np.zeros((class_count + 1, class_count + 1), int)
    for name, reference in scores.references.items():
        prediction = scores.predictions[name]
        for view, max_angle in ((lambda events: events, 181), (_zero_class_indices, _CONFUSION_DEGREES)):
            *rows, angles = match_events(view(reference), view(prediction), class_count, ANGLES[scores.year])
            ref_rows, pred_rows = (side[angles < max_angle] for side in rows)
            np.add.at(table, (reference.label[ref_rows], prediction.label[pred_rows]), 1)
            reference = Events(np.delete(reference.table, ref_rows, 0))
            prediction = Events(np.delete(prediction.table, pred_rows, 0))
        np.add.at(table[:, class_count], reference.label, 1)
        np.add.at(table[class_count], prediction.label, 1)
    return table


def build_truncated_confusion_matrix(scores: Scores, max_classes: int) -> tuple[list[str], np.ndarray]:
    """The row names and the matrix, with all but the `max_classes` most frequent classes merged as "(other)"."""
    table, names = compute_confusion_matrix(scores), [*scores.classes, "(none)"]
    if len(scores.classes) <= max_classes:
        return names, table
    kept = np.sort(np.argsort(-(table.sum(0) + table.sum(1))[:-1], kind="stable")[:max_classes])
    row_indices = np.full(len(table), max_classes)
    row_indices[kept], row_indices[-1] = np.arange(max_classes), max_classes + 1
    merged = np.zeros((max_classes + 2, max_classes + 2), int)
    np.add.at(merged, (row_indices[:, None], row_indices), table)
    return [*(names[index] for index in kept), "(other)", "(none)"], merged


def compute_error_by_direction(scores: Scores) -> np.ndarray:
    """The mean angle of matches by the reference's (elevation, azimuth); NaN where there is none."""
    sums = np.zeros((2, len(ELEVATION_EDGES) - 1, len(AZIMUTH_EDGES) - 1))
    for name, reference in scores.references.items():
        rows, _, angles = match_events(reference, scores.predictions[name], len(scores.classes), ANGLES[scores.year])
        directions = reference.elevation[rows], reference.azimuth[rows]
        sums += [np.histogram2d(*directions, (ELEVATION_EDGES, AZIMUTH_EDGES), weights=w)[0] for w in (angles, None)]
    return sums[0] / np.where(sums[1], sums[1], np.nan)


def find_worst_recordings(scores: Scores, count: int) -> dict[str, float]:
    """The `count` recordings with the highest micro-averaged SELD error over their whole length, and that error."""
    errors = compute_average_metrics(scores.counts["whole"], scores.year, "micro")["SELD"]
    ranked = sorted(zip(scores.references, errors.tolist(), strict=True), key=lambda pair: -pair[1])
    non_empty = [(name, error) for name, error in ranked if scores.references[name] or scores.predictions[name]]
    return dict(non_empty[:count])
