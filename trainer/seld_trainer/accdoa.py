"""Multi-ACCDOA targets, and the loss of auxiliary duplicating permutation-invariant training (ADPIT).

Outputs and targets are (..., frame, track, axis, class). A target's tracks hold the sources of a class in file
order, then zeros; its axes are x, y, z and distance in metres, which is NaN for a source without one.
"""

import itertools
from functools import cache

import numpy as np
import torch
from torch import Tensor

from seld_data.events import Events
from seld_data.units import TRACKS


class Targets:
    """A recording's labels, indexed for slicing into dense targets. `dropped` counts the rows beyond three tracks."""

    def __init__(self, events: Events) -> None:
        track = events.track
        kept = events[track < TRACKS]
        self.dropped = len(events) - len(kept)
        self._indices = np.stack([kept.frame, track[track < TRACKS], kept.label]).astype(np.int32)
        self._values = np.column_stack([kept.vectors, kept.distance]).astype(np.float32)

    def fill(self, out: np.ndarray, start: int) -> None:
        """Write frames from `start` into zeros shaped (frame, track, 4, class)."""
        first, last = self._indices[0].searchsorted(np.array([start, start + len(out)], np.int32))
        frame, track, label = self._indices[:, first:last]
        out[frame - start, track, :, label] = self._values[first:last]


def find_active_tracks(target: Tensor) -> Tensor:
    """Whether each track holds a source, as (..., track, class) booleans."""
    return target[..., :3, :].square().sum(-2) > 0.5


@cache
def _get_adpit_assignments(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the 13 assignments of the first n sources to three tracks that use each source at least once.

    The results are one-hot (assignment, track * source) rows, and n as (assignment, 1).
    """
    assignments = [row for row in itertools.product(range(TRACKS), repeat=TRACKS) if len(set(row)) == max(row) + 1]
    sources = torch.tensor(assignments, device=device)
    return torch.nn.functional.one_hot(sources).flatten(1).float(), sources.amax(1, keepdim=True) + 1


def adpit_loss(output: Tensor, target: Tensor) -> Tensor:
    """The mean squared error under the best assignment of sources to tracks, chosen for each frame and class.

    Args:
        output: (..., frame, 3, axes, class), with 3 axes, or 4 with distance.
        target: (..., frame, 3, 4, class). A distance that is NaN adds nothing to the loss.

    Returns:
        The mean over all frames and classes, as a tensor with no axes.
    """
    axes = output.shape[-2]
    output, target = output.float(), target[..., :axes, :]
    errors = output.unsqueeze(-3) - target.nan_to_num().unsqueeze(-4)
    if axes > 3:
        errors = errors * ~target.isnan().unsqueeze(-4)
    # `errors` is (..., track, source, axis, class), and `costs` is (..., assignment, class).
    assignments, required_counts = _get_adpit_assignments(output.device)
    costs = assignments @ errors.square().sum(-2).flatten(-3, -2)
    sources = find_active_tracks(target).sum(-2, keepdim=True).clamp(min=1)
    return costs.masked_fill(required_counts != sources, torch.inf).min(-2).values.mean() / (TRACKS * axes)


def activity_loss(output: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy on the vectors' lengths, averaged over tracks. The arguments are as for `adpit_loss`.

    The trainer adds it to the loss, times the recipe's `activity_weight`. Detection converges much faster with it than
    with squared error alone.
    """
    length = output[..., :3, :].float().square().sum(-2).add(1e-12).sqrt().mean(-2).clamp(max=1 - 1e-6)
    return -torch.where(find_active_tracks(target)[..., 0, :], length, 1 - length).log().mean()


def rotate(vectors: Tensor, matrices: Tensor) -> Tensor:
    """Multiply the directions of (batch, frame, track, axis, class) by (batch, 3, 3) matrices. Keeps distances."""
    return torch.cat([matrices[:, None, None] @ vectors[..., :3, :], vectors[..., 3:, :]], -2)
