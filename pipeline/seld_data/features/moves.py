"""The channel swap of each clip in a batch, as tensors on the batch's device."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from seld_data.geometry import Symmetry, get_symmetries

Tensor = Any  # a torch.Tensor; this package does not import torch


@dataclass(frozen=True)
class Moves:
    """One symmetry of the microphone for each clip. Pass the same `tables` for every batch on one device."""

    microphone: str  # "foa", "mic", "stereo" or an array's positions
    index: Tensor  # (clip,): each clip's index in `get_symmetries(microphone)`
    tables: dict[Hashable, Tensor] = field(default_factory=dict)

    def table(self, key: Hashable, value: Callable[[Symmetry], ArrayLike]) -> Tensor:
        """`value` of every symmetry, as float32 (symmetry, ...). It is computed once, and cached under `key`."""
        if key not in self.tables:
            values = np.array([value(symmetry) for symmetry in get_symmetries(self.microphone)], np.float32)
            self.tables[key] = self.index.float().new_tensor(values)
        return self.tables[key]

    def gather_symmetry_values(self, key: Hashable, value: Callable[[Symmetry], ArrayLike]) -> Tensor:
        """`value` of each clip's symmetry, as float32 (clip, ...)."""
        return self.table(key, value)[self.index]

    @property
    def channels(self) -> Tensor:
        """(clip, channel, channel): the signed permutation that takes the audio channels to the swapped ones."""
        return self.gather_symmetry_values("channels", lambda symmetry: symmetry.get_channel_matrix(self.microphone))

    @property
    def matrix(self) -> Tensor:
        """(clip, 3, 3): takes a direction (x, y, z) before the move to the direction after it."""
        return self.gather_symmetry_values("matrix", lambda symmetry: symmetry.matrix)
