"""Hungarian matching of predictions to references, per frame and class.

Integer-degree labels put many pairs at exactly 20 degrees, where rounding decides a hit. So each year's angle is
computed by the same formula as in that year's official scorer.
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize import linear_sum_assignment

from seld_data.events import Events, fold_azimuth_to_front

Angle = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of two broadcastable (..., 2) arrays of azimuth and elevation


def compute_angle_2023(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The great-circle angle. Like the others, it takes and returns degrees."""
    a, b = a * np.pi / 180, b * np.pi / 180
    horizontal = np.cos(a[..., 1]) * np.cos(b[..., 1]) * np.cos(np.abs(a[..., 0] - b[..., 0]))
    return np.arccos((np.sin(a[..., 1]) * np.sin(b[..., 1]) + horizontal).clip(-1, 1)) * 180 / np.pi


def compute_angle_2024(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The official vectors are normalized with 1e-10 under the root, which widens every angle a little."""
    return np.arccos(np.cos(np.radians(compute_angle_2023(a, b))) / (1 + 1e-10)) * 180 / np.pi


def compute_angle_2025(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The difference of the azimuths, once both are folded to the front. The elevation is ignored."""
    return np.abs(fold_azimuth_to_front(a[..., 0]) - fold_azimuth_to_front(b[..., 0]))


ANGLES: dict[str, Angle] = {"2023": compute_angle_2023, "2024": compute_angle_2024, "2025": compute_angle_2025}


def group_by_frame_and_class(events: Events, class_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each frame and class that has rows: its index (frame * class_count + class), first row and row count."""
    cell = events.frame * class_count + events.label
    first = np.flatnonzero(np.diff(cell, prepend=-1))
    return cell[first], first, np.diff(first, append=len(cell))


def match_events(reference: Events, prediction: Events, class_count: int, angle: Angle) -> tuple[np.ndarray, ...]:
    """The rows of each matched pair, in the reference and the prediction, and the angle between them."""
    (ref_cell, ref_first, ref_count), (pred_cell, pred_first, pred_count) = (
        group_by_frame_and_class(events, class_count) for events in (reference, prediction)
    )
    pred_index = pred_cell.searchsorted(ref_cell)
    in_ref = np.flatnonzero(np.append(pred_cell, -1)[pred_index] == ref_cell)  # the cells that both sides have
    in_pred = pred_index[in_ref]
    ref_angles, pred_angles = (events.table[:, 3:5] for events in (reference, prediction))
    sizes = ref_count[in_ref] << 16 | pred_count[in_pred]
    pairs = [(np.empty(0, int), np.empty(0, int), np.empty(0))]
    for size in np.unique(sizes):  # all cells with the same numbers of rows are handled in one array
        refs, preds = divmod(size, 1 << 16)
        ref_rows = ref_first[in_ref[sizes == size], None] + np.arange(refs)
        pred_rows = pred_first[in_pred[sizes == size], None] + np.arange(preds)
        costs = angle(ref_angles[ref_rows][:, :, None], pred_angles[pred_rows][:, None])
        if min(refs, preds) == 1:
            flat = costs.reshape(len(costs), -1)  # ties go to the first index, regardless of rounding
            rows, columns = np.divmod((flat < flat.min(1, keepdims=True) + 1e-9).argmax(1)[:, None], preds)
        else:
            rows, columns = np.array([linear_sum_assignment(cost) for cost in costs]).transpose(1, 0, 2)
        cell = np.arange(len(costs))[:, None]
        pairs.append(
            (ref_rows[cell, rows].ravel(), pred_rows[cell, columns].ravel(), costs[cell, rows, columns].ravel())
        )
    return tuple(np.concatenate(column) for column in zip(*pairs, strict=True))
