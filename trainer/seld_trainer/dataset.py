"""The cache as a torch Dataset, for custom training loops."""

from collections.abc import Sequence

from torch import Tensor
from torch.utils.data import Dataset

from seld_data.cache import Cache
from seld_data.errors import SeldError
from seld_data.features import add_companions
from seld_data.units import LABEL_RATE
from seld_trainer.data.clips import ClipReader, CropSampler
from seld_trainer.models.config import ModelConfig
from seld_trainer.models.inputs import InputLayout
from seld_trainer.recipes.recipe import Recipe


class SeldDataset(Dataset[dict[str, Tensor]]):
    """Clips that together cover every frame of the recordings. Safe in DataLoader workers.

    An item is a dict of float32 tensors. It holds each audio feature as (row, ...) at its own rate, such as
    (row, channel, bin), not standardized. Each visual feature has one row for each label frame, and "yolox" comes as
    its "boxes". If all the recordings are labeled, "target" is (label frame, track, axis, class), as
    `seld_trainer.accdoa` describes it.

    Args:
        cache: The result of `open_cache`.
        recordings: The recordings to crop, such as `cache.split("train")`.
        features: The names of cached features, at least one of them audio.
        seconds: The length of a clip, which is rounded to whole label frames of 0.1 s.
        seed: The seed that, with the epoch, determines the crop positions.
    """

    def __init__(
        self, cache: Cache, recordings: Sequence[str], features: Sequence[str], seconds: float = 5.0, seed: int = 0
    ) -> None:
        audio = [name for name in features if cache.get_variant(name).source == "audio"]
        if not audio or not recordings or round(seconds * LABEL_RATE) < 1:
            raise SeldError("A SeldDataset needs a recording, an audio feature, and clips of at least 0.1 seconds.")
        visual = [name for name in features if name not in audio]
        recipe = Recipe.from_flat_dict({cache.format: audio, "visual": visual, "visual_frames": "all"})
        recipe = recipe.apply_overrides({"clip": round(seconds * LABEL_RATE) * recipe.get_rows_per_label(cache.format)})
        cache.verify(recordings, [*add_companions(list(features)), "labels"])
        labeled = all(cache.source(recording, "labels") for recording in recordings)
        layout = InputLayout(ModelConfig.from_recipe(recipe, cache.format, cache.classes, False, cache.get_variant))
        self._reader = ClipReader(cache, layout, recordings if labeled else ())
        self._sampler = CropSampler(self._reader, recordings, seed)
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Resample `crops`, which lists each clip's recording and first row.

        Args:
            epoch: The epoch number, from 0. Each gives different crop positions.
        """
        self.crops = self._sampler.sample_epoch_crops(epoch)

    def __len__(self) -> int:
        return len(self.crops)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {name: values[0].float() for name, values in self._reader.read_batch([self.crops[index]]).items()}
