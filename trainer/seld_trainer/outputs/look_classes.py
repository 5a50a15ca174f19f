"""The output of `swift-pretrained`: each of three looks has a direction, and a probability for every class."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seld_data.errors import SeldError
from seld_trainer.outputs.accdoa import MultiAccdoa
from seld_trainer.outputs.base import describe_prediction

_FULL_TARGET_COSINE, _ZERO_TARGET_COSINE = 0.92, 0.75  # of a look's angle to its source: 23 and 41 degrees
_DIRECTION_WEIGHT, _DISTANCE_WEIGHT = 1.0, 0.1
_SAME_SOURCE_COSINE = 0.966  # 15 degrees, within which decoding merges tracks


class LookClasses(MultiAccdoa):
    """The network returns {"logits": (batch, step, 3, class), "positions": (batch, step, 3, axes)}.

    A position is a unit vector and any distance. Each source is the target of the look nearest to it, so a look may
    have several classes. A source that is far from every look is no target, since it could only be mislocated.
    """

    def loss(self, prediction: Any, target: Any) -> Tensor:
        logits, positions = self._get_logits_and_positions(prediction)
        cosines = torch.einsum("bslx,bstxc->bsltc", positions[..., :3], target[:, :, :, :3])  # 0 without a source
        with torch.no_grad():
            proximity = ((cosines - _ZERO_TARGET_COSINE) / (_FULL_TARGET_COSINE - _ZERO_TARGET_COSINE)).clamp(0, 1)
            weights = proximity * (cosines == cosines.amax(2, keepdim=True))
        errors = _DIRECTION_WEIGHT * (2.001 - 2 * cosines).clamp(min=1e-3).sqrt()  # about the angle, in radians
        if self.shapes.axes > 3:
            distances = target[:, :, None, :, 3]  # NaN if unknown
            relative = (positions[..., 3, None, None] / distances.nan_to_num().clamp(min=0.1) - 1).abs()
            errors = errors + _DISTANCE_WEIGHT * relative * (distances > 0)
        detection = F.binary_cross_entropy_with_logits(logits, weights.amax(3), reduction="none")
        return (detection + (weights * errors).sum(3)).sum((2, 3)).mean()

    def activations(self, prediction: Any) -> Tensor:
        """As multi-ACCDOA, with one track per look.

        Looks that converge on one source divide its probability, since only the nearest is its target. Each of them
        therefore gets their sum.
        """
        logits, positions = self._get_logits_and_positions(prediction)
        directions = positions[..., :3]
        is_same_source = (directions @ directions.mT > _SAME_SOURCE_COSINE).to(logits.dtype)
        vectors = torch.einsum("bslm,bsmx,bsmc->bslxc", is_same_source, directions, logits.sigmoid())
        vectors = vectors / vectors.square().sum(3, keepdim=True).clamp(min=1).sqrt()
        return torch.cat([vectors, positions[..., 3:, None].expand(-1, -1, -1, -1, self.shapes.classes)], 3)

    def _get_logits_and_positions(self, prediction: Any) -> tuple[Tensor, Tensor]:
        if not isinstance(prediction, dict) or not {"logits", "positions"} <= prediction.keys():
            raise SeldError(
                f"The network returned {describe_prediction(prediction)}, but the output {type(self).__name__} takes "
                "a dict with 'logits' and 'positions'. Set `output` in the recipe to suit the network."
            )
        return prediction["logits"], prediction["positions"]
