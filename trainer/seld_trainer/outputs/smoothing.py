"""Temporal smoothing of a source's class that preserves its onset and offset.

On short windows the predicted class of an unfamiliar sound fluctuates, and each change costs a false positive and a
false negative. Each frame therefore keeps its total activity in a direction, but distributes it over the classes in
proportion to their time-averaged activity in that direction.
"""

import numpy as np

from seld_trainer.decoding import compute_activity

_CONCENTRATION = 10  # two vectors 21 degrees apart have a similarity of 0.5
_RAW_WEIGHT = 0.3  # of the unsmoothed activity, so that a brief event can interrupt a long one
_PAIRS_PER_BLOCK = 2**18  # class pairs, summed over the frames of a block


def smooth_class_activity(output: np.ndarray, frames: float) -> np.ndarray:
    """Change the vectors' lengths in a recording's multi-ACCDOA output, (label frame, track, axis, class).

    `frames` is the standard deviation of the Gaussian window over time. Directions and distances are unchanged.
    """
    vectors = np.take_along_axis(output[:, :, :3], compute_activity(output).argmax(1)[:, None, None], 1)[:, 0]
    averaged = _apply_gaussian_filter(vectors, min(frames, len(output)))
    smoothed, step = output.copy(), max(1, _PAIRS_PER_BLOCK // output.shape[3] ** 2)
    for first in range(0, len(output), step):
        span = slice(first, first + step)
        current, context = (
            _compute_directional_activity(vectors[span], others[span]) for others in (vectors, averaged)
        )
        target = current.sum(2).clip(max=1) * context.diagonal(0, 1, 2) / context.sum(2)  # (frame, class)
        smoothed[span, :, :3] *= (_RAW_WEIGHT + (1 - _RAW_WEIGHT) * target / current.diagonal(0, 1, 2))[:, None, None]
    return smoothed


def _apply_gaussian_filter(values: np.ndarray, deviation: float) -> np.ndarray:
    """Filter along the first axis, mirrored at both ends. SciPy's filter would add 0.2 s to each command's start."""
    radius = int(3 * deviation + 0.5)
    kernel = np.exp(-0.5 * np.square(np.arange(-radius, radius + 1) / deviation))
    padded = np.pad(values.T, [(0, 0), (0, 0), (radius, radius)], "symmetric")  # each series is filtered in one call
    filtered = np.convolve(padded.ravel(), (kernel / kernel.sum()).astype(values.dtype), "same")
    return filtered.reshape(padded.shape)[..., radius : radius + len(values)].T


def _compute_directional_activity(vectors: np.ndarray, others: np.ndarray) -> np.ndarray:
    """From two (frame, xyz, class) to (frame, i, j): how active class j of `others` is in the direction of class i."""
    norms, other_norms = (np.linalg.norm(each, axis=1, keepdims=True) + 1e-9 for each in (vectors, others))
    return np.exp(_CONCENTRATION * ((vectors / norms).swapaxes(1, 2) @ (others / other_norms) - 1)) * other_norms
