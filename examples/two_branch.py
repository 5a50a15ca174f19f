"""A network with two branches, and its own loss. From this directory, run: seld train --model two_branch.toml

One branch detects classes from the spectrograms, and the other estimates a direction for each class. The loss is a
cross-entropy on detection, plus a cosine distance on the directions of the classes that are active.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seldkit import MultiAccdoa, Shapes


class Branch(nn.Module):
    """A small CRNN, from (batch, channel, frame, bin) to (batch, label frame, outputs)."""

    def __init__(self, shapes: Shapes, channels: int, width: int, outputs: int) -> None:
        super().__init__()
        patch = (shapes.rows_per_label, 4)
        self.conv = nn.Sequential(nn.Conv2d(channels, width, patch, patch), nn.BatchNorm2d(width), nn.ReLU())
        self.gru = nn.GRU(width * (shapes.bins // 4), 2 * width, batch_first=True, bidirectional=True)
        self.head = nn.Linear(4 * width, outputs)

    def forward(self, audio: Tensor) -> Tensor:
        steps = self.conv(audio).transpose(1, 2).flatten(2)  # (batch, label frame, width * bin / 4)
        return self.head(self.gru(steps)[0])


class TwoBranch(nn.Module):
    """The recipe's `network`. Its arguments after `shapes` are the recipe's `options`."""

    def __init__(self, shapes: Shapes, width: int = 16) -> None:
        super().__init__()
        self.spectrograms = [channel for channel, kind in enumerate(shapes.kinds) if kind == "db"]
        self.detect = Branch(shapes, len(self.spectrograms), width, shapes.classes)
        self.locate = Branch(shapes, shapes.channels, width, 3 * shapes.classes)

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        audio = inputs["audio"]  # (batch, channel, frame, bin), standardized
        return {
            "logits": self.detect(audio[:, self.spectrograms]),  # (batch, step, class)
            "directions": F.normalize(self.locate(audio).unflatten(2, (3, -1)), dim=2),  # (batch, step, xyz, class)
        }


class DetectAndLocate(MultiAccdoa):
    """The recipe's `output`. It inherits decoding, ensembles and rotations, since its activations are multi-ACCDOA."""

    def __init__(self, shapes: Shapes, direction_weight: float = 1.0) -> None:
        super().__init__(shapes)
        self.direction_weight = direction_weight

    def targets(self, labels: Tensor) -> Tensor:
        """From (batch, step, track, axis, class), the direction of each class's first source, or zeros."""
        return labels[:, :, 0, :3]

    def loss(self, prediction: dict[str, Tensor], target: Tensor) -> Tensor:
        active = (target.norm(dim=2) > 0.5).float()  # (batch, step, class)
        detection = F.binary_cross_entropy_with_logits(prediction["logits"], active)
        cosine = (prediction["directions"] * target).sum(2)
        return detection + self.direction_weight * ((1 - cosine) * active).mean()

    def activations(self, prediction: dict[str, Tensor]) -> Tensor:
        """(batch, step, track, xyz, class). The three tracks are equal, so decoding merges them into one."""
        vectors = prediction["logits"].sigmoid()[:, :, None] * prediction["directions"]
        return torch.stack([vectors] * 3, 2)
