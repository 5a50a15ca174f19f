"""Activity-coupled Cartesian direction of arrival (ACCDOA).

A vector points at a source, and its length is the source's activity.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from seld_data.errors import SeldError
from seld_data.events import Events
from seld_data.units import TRACKS
from seld_trainer import accdoa, decoding
from seld_trainer.outputs.base import Output, describe_prediction
from seld_trainer.outputs.smoothing import smooth_class_activity


class MultiAccdoa(Output):
    """Three tracks for each class, trained with the ADPIT loss. The network returns (batch, step, 3, axes, classes).

    A subclass whose `activations` have that shape inherits decoding, ensembles and rotations, whatever its network
    returns.
    """

    def loss(self, prediction: Any, target: Any) -> Tensor:
        return accdoa.adpit_loss(self.activations(prediction), target)

    def activations(self, prediction: Any) -> Tensor:
        vectors, expected = super().activations(prediction), (self.tracks, self.shapes.axes, self.shapes.classes)
        if vectors.shape[2:] != expected:
            raise SeldError(
                f"The network returned {describe_prediction(vectors)}, but the output {type(self).__name__} takes "
                f"(batch, step, tracks, axes, classes), of which the last three are {expected}."
            )
        return vectors

    def decode(self, activations: np.ndarray, threshold: ArrayLike) -> tuple[Events, np.ndarray]:
        return decoding.decode(activations, threshold)

    def average(self, activations: Sequence[np.ndarray], threshold: ArrayLike) -> np.ndarray:
        return decoding.average_outputs(activations, threshold)

    def rotate(self, activations: Tensor, matrices: Tensor) -> Tensor:
        return accdoa.rotate(activations, matrices)

    def smooth(self, activations: np.ndarray, frames: float) -> np.ndarray:
        return smooth_class_activity(activations, frames)

    def activity_loss(self, prediction: Any, labels: Tensor) -> Tensor:
        return accdoa.activity_loss(self.activations(prediction), labels)


class Accdoa(MultiAccdoa):
    """One vector for each class, trained by squared error. The network returns (batch, step, 1, axes, classes).

    Where sources of one class overlap, only the first in the label file is a target.
    """

    tracks = 1

    def targets(self, labels: Tensor) -> Tensor:
        return labels[:, :, :1, : self.shapes.axes]

    def loss(self, prediction: Any, target: Any) -> Tensor:
        errors = self.activations(prediction)[:, :, :1] - target.nan_to_num()
        return torch.where(target.isnan(), 0, errors).square().mean()

    def activations(self, prediction: Any) -> Tensor:
        """As multi-ACCDOA with three equal tracks, which decoding merges into one."""
        return super().activations(prediction).expand(-1, -1, TRACKS, -1, -1)
