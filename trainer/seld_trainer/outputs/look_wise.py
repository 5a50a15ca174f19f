"""The output of `seld detect`, whose size does not depend on the number of classes."""

import numpy as np
from numpy.typing import ArrayLike

from seld_data.events import Events
from seld_data.geometry import to_angles
from seld_trainer.outputs.base import Output


class LookWise(Output):
    """One source per look. The network returns (batch, step, look, 5): x, y, z, confidence and class index."""

    required_methods = ("decode",)  # it is never trained

    def decode(self, activations: np.ndarray, threshold: ArrayLike) -> tuple[Events, np.ndarray]:
        labels, confidence = activations[..., 4].round().astype(int), activations[..., 3]
        frame, look = np.nonzero(confidence > np.broadcast_to(threshold, self.shapes.classes)[labels])
        order = np.lexsort((labels[frame, look], frame))  # the row order of Events
        frame, look = frame[order], look[order]
        angles, distance = to_angles(activations[frame, look, :3].astype(np.float64)), np.full(len(frame), np.nan)
        events = Events.of(frame, labels[frame, look], np.zeros(len(frame)), *angles, distance)
        return events, confidence[frame, look].astype(np.float64)
