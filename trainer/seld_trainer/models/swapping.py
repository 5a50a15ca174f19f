"""Channel swapping on features: computes the features of a mirrored, rotated or flipped scene."""

from collections.abc import Hashable, Mapping

from torch import Tensor

from seld_data.features import Feature, Moves
from seld_data.geometry import get_symmetries
from seld_trainer.accdoa import rotate
from seld_trainer.models.inputs import Batch


class ChannelSwapper:
    """Applies one of the microphone's `count` symmetries to each clip. An instance serves one device."""

    def __init__(self, format: str, features: Mapping[str, Feature]) -> None:
        self.microphone = next((f.settings["array"] for f in features.values() if "array" in f.settings), format)
        self.features, self.count = features, len(get_symmetries(self.microphone))
        self._tables: dict[Hashable, Tensor] = {}

    def select_symmetries(self, index: Tensor) -> Moves:
        """Return the symmetries at `index`, which is (clip,)."""
        return Moves(self.microphone, index, self._tables)

    def __call__(self, batch: Batch, index: Tensor) -> Batch:
        """Return a new batch with transformed features and, if present, a transformed "target"."""
        moves = self.select_symmetries(index)
        swapped = {name: feature.swapped(batch[name], moves) for name, feature in self.features.items()}
        if "target" in batch:
            swapped["target"] = rotate(batch["target"], moves.matrix)
        return batch | swapped
