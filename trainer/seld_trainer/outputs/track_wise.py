"""The track-wise output of EINV2: each track has one class and one direction at a time."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seld_data.errors import SeldError
from seld_trainer.accdoa import find_active_tracks
from seld_trainer.outputs.accdoa import MultiAccdoa
from seld_trainer.outputs.base import describe_prediction
from seld_trainer.shapes import Shapes


class TrackWise(MultiAccdoa):
    """The network returns {"sed": (batch, step, 3, classes) logits, "doa": (batch, step, 3, axes)}.

    Each step is trained on the assignment of sources to tracks that has the least loss. Beyond three sources at
    once, those of the lowest classes are the targets.

    Args:
        coupled: If true, the loss is the squared error of each class's probability times the track's unit direction.
            If false, it is the original one: the mean of a cross-entropy on classes and a squared error on directions.
    """

    def __init__(self, shapes: Shapes, coupled: bool = True) -> None:
        super().__init__(shapes)
        self.coupled = coupled
        self.permutations: Tensor  # (assignment, track): the source index of each track
        self.register_buffer(
            "permutations", torch.tensor([*itertools.permutations(range(self.tracks))]), persistent=False
        )

    def targets(self, labels: Tensor) -> dict[str, Tensor]:
        """The form of the prediction, with "sed" one-hot. A track without a source is all zeros."""
        present = find_active_tracks(labels).mT.flatten(2)  # (batch, step, class * source)
        first = (~present).byte().argsort(dim=2, stable=True)[:, :, : self.tracks, None]
        positions = labels.permute(0, 1, 4, 2, 3).flatten(2, 3).take_along_dim(first, 2)
        classes = first // labels.shape[2] == torch.arange(self.shapes.classes, device=labels.device)
        active = present[..., None].take_along_dim(first, 2)
        return {"sed": (classes & active).float(), "doa": positions[..., : self.shapes.axes]}

    def loss(self, prediction: Any, target: Any) -> Tensor:
        # Every track against every source: the axes are (batch, step, track, source, ...).
        logits, positions = (part[:, :, :, None] for part in self._get_logits_and_positions(prediction))
        classes, target_positions = target["sed"][:, :, None], target["doa"][:, :, None]
        if self.coupled:
            vectors = _compute_accdoa_vectors(logits.sigmoid(), positions)
            costs = (vectors - _compute_accdoa_vectors(classes, target_positions)).square().mean((-2, -1))
        else:
            logits, classes = torch.broadcast_tensors(logits, classes)
            detection = F.binary_cross_entropy_with_logits(logits, classes, reduction="none")
            costs = (detection.mean(-1) + (positions[..., :3] - target_positions[..., :3]).square().mean(-1)) / 2
        if self.shapes.axes > 3:  # distance counts where there is a source and its label has one
            errors = (positions[..., 3] - target_positions[..., 3].nan_to_num()).square()
            costs = costs + errors * (target_positions[..., 3] > 0) / (3 * self.shapes.classes)
        tracks = torch.arange(self.tracks, device=costs.device)
        return costs[:, :, tracks, self.permutations].mean(3).amin(2).mean()

    def activations(self, prediction: Any) -> Tensor:
        """As multi-ACCDOA, in which each track is active for its likeliest class alone."""
        logits, positions = self._get_logits_and_positions(prediction)
        likeliest = torch.zeros_like(logits).scatter(3, logits.argmax(3, keepdim=True), 1.0)
        distances = positions[..., 3:, None] * likeliest[..., None, :]
        return torch.cat([_compute_accdoa_vectors(logits.sigmoid() * likeliest, positions), distances], 3)

    def activity_loss(self, prediction: Any, labels: Tensor) -> Tensor:
        """Cross-entropy on whether any track has the class."""
        logits = self._get_logits_and_positions(prediction)[0].amax(2)
        return F.binary_cross_entropy_with_logits(logits, find_active_tracks(labels)[:, :, 0].float())

    def _get_logits_and_positions(self, prediction: Any) -> tuple[Tensor, Tensor]:
        expected = {"sed": (self.tracks, self.shapes.classes), "doa": (self.tracks, self.shapes.axes)}
        parts = prediction if isinstance(prediction, dict) else {}
        if any(name not in parts or parts[name].shape[2:] != shape for name, shape in expected.items()):
            raise SeldError(
                f"The network returned {describe_prediction(prediction)}, but the output {type(self).__name__} takes "
                f"a dict whose 'sed' is (batch, step) + {expected['sed']} and whose 'doa' is (batch, step) + "
                f"{expected['doa']}."
            )
        return parts["sed"], parts["doa"]


def _compute_accdoa_vectors(activities: Tensor, positions: Tensor) -> Tensor:
    """ACCDOA vectors (..., xyz, class), from activities (..., class) and directions (..., axis) of any length."""
    return F.normalize(positions[..., :3], dim=-1, eps=1e-6)[..., None] * activities[..., None, :]
