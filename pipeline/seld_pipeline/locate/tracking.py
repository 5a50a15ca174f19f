"""Tracks each event's direction through the votes of `seld_pipeline.locate.steering`.

An event's track is the smooth path on the grid with the most votes. Where events overlap, the votes just before and
after the event are subtracted as background, and votes near other events' paths are masked.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import ndimage

from seld_pipeline.locate.steering import GRID, compute_grid_gaussian

_BLUR_DEGREES = 9.0  # the spread of votes
_ASSIGNMENT_DEGREES = 18.0  # votes within this angle of a path belong to its event
_NEIGHBORS = 13  # points reachable in one frame, including the current one
_STEP_COST = 0.4  # per 7 degrees of movement, relative to a frame's maximum density
_CONTEXT_FRAMES = 15  # before and after an event
_SMOOTHING_FRAMES = 3.0
_OVERLAP_WEIGHT = 0.15  # of a frame with several active events
_MIN_SUPPORT = 6.0  # the vote weight by which a path must lead every other direction for high confidence
_RIVAL_DEGREES = 30.0  # votes beyond about this angle from a path count for other directions
_SIMULTANEOUS_FRAMES = 3  # events whose starts and ends are this close cannot be distinguished


@dataclass(frozen=True)
class Track:
    directions: np.ndarray  # (frame, xyz), of any length
    warning: str  # the reason for low confidence, or ""


@cache
def _build_viterbi_transitions() -> tuple[np.ndarray, np.ndarray]:
    """Both (neighbor, point): the nearest points, and the cost of moving to each."""
    angles = np.degrees(np.arccos((GRID @ GRID.T).clip(-1, 1)))
    neighbors = angles.argsort(0)[:_NEIGHBORS]
    return neighbors, np.take_along_axis(angles, neighbors, 0) * np.float32(_STEP_COST / 7)


def _find_viterbi_path(scores: np.ndarray) -> np.ndarray:
    """Viterbi's algorithm: the point in each frame that maximizes the (frame, point) scores less the cost of moving."""
    neighbors, costs = _build_viterbi_transitions()
    totals = scores.copy()
    for frame in range(1, len(scores)):
        totals[frame] += (totals[frame - 1].take(neighbors) - costs).max(0)
    path = [totals[-1].argmax()]
    for total in totals[-2::-1]:
        candidates = neighbors[:, path[-1]]
        path.append(candidates[(total[candidates] - costs[:, path[-1]]).argmax()])
    return np.array(path[::-1])


def _refine_path_directions(path: np.ndarray, votes: np.ndarray) -> np.ndarray:
    """The vote-weighted mean direction near `path`, smoothed over time, for sub-grid resolution."""
    vectors = (votes * compute_grid_gaussian(12)[path]) @ GRID + 1e-3 * GRID[path]
    return ndimage.gaussian_filter1d(vectors, _SMOOTHING_FRAMES, axis=0, mode="constant")


def track_directions(votes: np.ndarray, spans: list[slice]) -> list[Track]:
    """Find the track of each event, given the (frame, point) votes and the frames that each event spans."""
    density = votes @ compute_grid_gaussian(_BLUR_DEGREES)
    density /= density.max(1, keepdims=True) + 3  # the peak approaches 1 in frames with many votes
    active = np.zeros(len(votes), int)
    for span in spans:
        active[span] += 1
    paths: dict[int, np.ndarray] = {}

    def compute_unassigned_mask(event: int) -> np.ndarray:
        span = spans[event]
        mask = np.ones_like(votes[span])
        for other, path in paths.items():
            start, stop = max(span.start, spans[other].start), min(span.stop, spans[other].stop)
            if other != event and start < stop:
                other_path = path[start - spans[other].start : stop - spans[other].start]
                proximity = compute_grid_gaussian(_ASSIGNMENT_DEGREES)[other_path]
                mask[start - span.start : stop - span.start] *= 1 - proximity
        return mask

    def update_event_path(event: int) -> None:
        span = spans[event]
        is_isolated = active[span, None] == 1
        background = np.concatenate(
            [density[max(0, span.start - _CONTEXT_FRAMES) : span.start], density[span.stop :][:_CONTEXT_FRAMES]]
        )
        residual = density[span] * compute_unassigned_mask(event) - background.sum(0) / max(1, len(background))
        paths[event] = _find_viterbi_path(np.where(is_isolated, density[span], _OVERLAP_WEIGHT * residual))

    order = sorted(range(len(spans)), key=lambda event: spans[event].stop - spans[event].start)
    for _ in range(2):  # the second pass masks the paths of all other events
        for event in order:
            if event not in paths or active[spans[event]].max() > 1:
                update_event_path(event)
    tracks, is_near = [], (compute_grid_gaussian(_ASSIGNMENT_DEGREES) > 0.5).astype(np.float32)
    edges = np.array([(span.start, span.stop) for span in spans])
    for event, span in enumerate(spans):
        event_weights = votes[span] * compute_unassigned_mask(event)
        support = (event_weights * is_near[paths[event]]).sum()
        # Reverberation spreads votes evenly, so only their densest other cluster competes with the path.
        distant_weights = event_weights * (compute_grid_gaussian(_RIVAL_DEGREES)[paths[event]] < 0.5)
        rival_support = (distant_weights.sum(0) @ is_near).max()
        warning = ""
        if support < _MIN_SUPPORT:
            warning = "too little direct sound"
        elif support < _MIN_SUPPORT + rival_support:
            warning = "as much sound comes from another direction"
        elif (np.abs(edges - edges[event]).max(1) <= _SIMULTANEOUS_FRAMES).sum() > 1 and active[span].min() > 1:
            warning = "starts and ends with another event, so the two may be exchanged"
        tracks.append(Track(_refine_path_directions(paths[event], event_weights), warning))
    return tracks
