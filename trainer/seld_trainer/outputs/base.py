"""The base class of output formats.

    training:    labels --targets--> target;  loss(prediction, target)
    prediction:  prediction --activations--> one row per label frame --decode--> events

A *prediction* is whatever the network returns: a tensor, a tuple or a dict. Its *steps* span the clip evenly.
*Labels* are (batch, step, 3 tracks, 4 axes, class), after augmentation. The tracks hold the sources of a class and
then zeros. The axes are a unit vector x, y, z and the distance in metres, which is NaN if it is unknown.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

from seld_data.errors import SeldError
from seld_data.events import Events
from seld_data.units import TRACKS
from seld_trainer.shapes import Shapes


def describe_prediction(prediction: Any) -> str:
    """Describe a prediction's shape or type, for error messages."""
    return (
        f"the shape {tuple(prediction.shape)}" if isinstance(prediction, Tensor) else f"a {type(prediction).__name__}"
    )


class Output(nn.Module):
    """How a network's prediction is trained, and how it becomes events.

    A subclass defines `loss` and `decode`, and `activations` too if the network does not return one tensor. The other
    methods are optional. It is built as `Class(shapes, **output_options)`. Any parameters or buffers that it has
    are trained, saved and moved to the device with the network's.
    """

    tracks = TRACKS  # becomes `shapes.tracks`, from which the built-in networks size their last layer
    required_methods: tuple[str, ...] = ("loss", "decode")

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.shapes = shapes

    def targets(self, labels: Tensor) -> Any:
        """The target of `loss`, from (batch, step, 3, 4, class) `labels`. The default returns `labels`."""
        return labels

    def loss(self, prediction: Any, target: Any) -> Tensor:
        """The scalar loss for the network's `prediction` and a result of `targets`."""
        raise NotImplementedError

    def activations(self, prediction: Any) -> Tensor:
        """The part of the prediction that `decode` reads, as one (batch, step, ...) tensor."""
        if not isinstance(prediction, Tensor) or prediction.ndim < 2:
            raise SeldError(
                f"The network returned {describe_prediction(prediction)}, but the output {type(self).__name__} takes "
                "one tensor that starts with the axes (batch, step). Return that, or set `output` in the recipe to a "
                "subclass whose `activations` and `loss` methods take what the network returns."
            )
        return prediction

    def decode(self, activations: np.ndarray, threshold: ArrayLike) -> tuple[Events, np.ndarray]:
        """The events of a recording and a confidence for each row, from its (label frame, ...) activations.

        `threshold` is one number, or one for each class.
        """
        raise NotImplementedError

    def average(self, activations: Sequence[np.ndarray], threshold: ArrayLike) -> np.ndarray:
        """One (label frame, ...) array from several. Ensembles and `rotations` need this."""
        raise NotImplementedError

    def rotate(self, activations: Tensor, matrices: Tensor) -> Tensor:
        """The activations with each clip's directions multiplied by its (3, 3) matrix. `rotations` needs this."""
        raise NotImplementedError

    def smooth(self, activations: np.ndarray, frames: float) -> np.ndarray:
        """The (label frame, ...) activations, smoothed over about `frames` label frames. `smoothing` needs this."""
        raise NotImplementedError

    def activity_loss(self, prediction: Any, labels: Tensor) -> Tensor:
        """A loss on detection alone, which is added to `loss` if the recipe has an `activity_weight`."""
        raise NotImplementedError

    def require_methods(self, purpose: str, *methods: str) -> None:
        """Raise SeldError unless the subclass defines these methods. `purpose` names the setting that needs them."""
        if missing := [name for name in methods if getattr(type(self), name) is getattr(Output, name)]:
            raise SeldError(
                f"The output {type(self).__name__} does not define {' or '.join(missing)}, which {purpose} needs. "
                "Define it as seldkit.Output describes, or subclass seldkit.MultiAccdoa."
            )
