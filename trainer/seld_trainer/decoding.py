"""From multi-ACCDOA output, shaped (frame, track, axis, class), to events. Axes are x, y, z and any distance."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from seld_data.events import Events
from seld_data.geometry import compute_angle, to_angles
from seld_data.units import TRACKS

_SAME_SOURCE_DEGREES = 15
_PERMUTATIONS = np.array(list(itertools.permutations(range(TRACKS))))


def compute_activity(output: np.ndarray) -> np.ndarray:
    """The length of each vector, as (frame, track, class)."""
    return np.sqrt(np.square(output[:, :, :3]).sum(2))


def merge_tracks(output: np.ndarray, threshold: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Replace the active tracks of a class that lie within 15 degrees of each other by their mean.

    Returns the output with the mean in the first of those tracks and zeros in the rest, and (frame, track, class)
    booleans that say which tracks are then sources.
    """
    active = compute_activity(output) > threshold
    frame, label = np.nonzero(active.sum(1) > 1)
    tracks, is_active = output[frame, :, :, label], active[frame, :, label]
    next_track = np.roll(np.arange(TRACKS), -1)
    angles = compute_angle(tracks[..., :3], tracks[:, next_track, :3])
    close = is_active & is_active[:, next_track] & (angles < _SAME_SOURCE_DEGREES)
    in_cluster = close | np.roll(close, 1, 1)  # two close pairs merge all three tracks
    mean = (tracks * in_cluster[..., None]).sum(1, keepdims=True) / in_cluster.sum(1).clip(1)[:, None, None]
    cluster_head = in_cluster & (in_cluster.cumsum(1) == 1)
    merged = output.copy()
    merged[frame, :, :, label] = np.where(in_cluster[..., None], mean * cluster_head[..., None], tracks)
    active[frame, :, label] = cluster_head | (is_active & ~in_cluster)
    return merged, active


def decode(output: np.ndarray, threshold: ArrayLike) -> tuple[Events, np.ndarray]:
    """Decode a recording's output into events.

    Args:
        output: (label frame, 3, axes, class), with 3 axes, or 4 with a distance in metres.
        threshold: The length above which a vector is a source. It is one number, or one for each class.

    Returns:
        The events, and the length of each row's vector, which serves as its confidence.
    """
    merged, active = merge_tracks(output, threshold)
    frame, label, track = np.nonzero(active.transpose(0, 2, 1))
    values = merged[frame, track, :, label].astype(np.float64)
    distance = values[:, 3].clip(0) if output.shape[2] > 3 else np.full(len(frame), np.nan)
    events = Events.of(frame, label, np.zeros(len(frame)), *to_angles(values[:, :3]), distance)
    return events, np.linalg.norm(values[:, :3], axis=1)


def average_outputs(outputs: Sequence[np.ndarray], threshold: ArrayLike) -> np.ndarray:
    """The mean of several outputs, after matching tracks.

    A model fills unused tracks with copies, and one may copy source A where another copies B. Copies are
    therefore merged first; otherwise their mean would be a third source between A and B.
    """
    if len(outputs) == 1:
        return outputs[0]
    axes = min(output.shape[2] for output in outputs)
    total = np.zeros_like(outputs[0][:, :, :axes])
    weight = np.zeros_like(total[:, :, 0])
    for output in outputs:
        tracks, _ = merge_tracks(output[:, :, :axes], threshold)
        agreement = np.einsum("fsac,ftac->fstc", total[:, :, :3], tracks[:, :, :3])
        best = agreement[:, np.arange(TRACKS), _PERMUTATIONS].sum(2).argmax(1)
        tracks = np.take_along_axis(tracks, _PERMUTATIONS[best].transpose(0, 2, 1)[:, :, None], 1)
        tracks[:, :, 3:] *= compute_activity(tracks)[:, :, None]  # distances are weighted by each model's activity
        total, weight = total + tracks, weight + compute_activity(tracks)
    total[:, :, :3] /= len(outputs)
    total[:, :, 3:] /= weight.clip(1e-6)[:, :, None]
    return total
