"""Conversion of a batch of feature rows to the dict of inputs that a network takes."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from seld_data.errors import SeldError
from seld_data.features import Feature
from seld_data.units import LABEL_HOP
from seld_trainer.models.config import ModelConfig

Batch = dict[str, Tensor]

NEPERS_PER_DB = math.log(10) / 20
_MIN_AMPLITUDE = 1e-12


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Move the batch to `device`. float16 becomes float32 after the transfer, which halves the bytes transferred."""
    moved = {name: values.to(device, non_blocking=device.type == "cuda") for name, values in batch.items()}
    return {name: values.float() if values.dtype == torch.float16 else values for name, values in moved.items()}


def normalize_clip_levels(feature: Feature, rows: Tensor) -> None:
    """Scale each clip of (clip, row, channel, bin) rows in place to a mean amplitude of 1, or 0 dB.

    The mean is over amplitudes, because quiet cells in dB may be clamped to the feature's floor. Spatial channels
    are ratios, so they are unchanged.
    """
    for kind, x in feature.split_by_channel_kind(rows):
        if kind == "db":
            amplitude = (x * NEPERS_PER_DB).exp_().mean((1, 2, 3), keepdim=True)
            x -= amplitude.clamp_(min=_MIN_AMPLITUDE).log_() / NEPERS_PER_DB
        elif kind in ("magnitude", "samples"):
            x /= x.abs().mean((1, 2, 3), keepdim=True).clamp_(min=_MIN_AMPLITUDE)


class InputLayout:
    """The number of rows of each feature in a clip, and their arrangement as network inputs.

    The first audio feature with (channel, bin) rows is stacked into "audio" with the others of its rate and bin count.
    Every other feature is a separate input.

    Attributes:
        features, variants, rows: Each feature, its variant and its row count per clip, by its key in a batch.
        audio, visual, stacked, separate: Batch keys. `stacked` and `separate` partition `audio`.
        hop: The samples per frame, where frames are the unit of `ModelConfig.clip`.
        alignment: A row of every audio feature starts at each frame that is a multiple of this.
    """

    def __init__(self, config: ModelConfig) -> None:
        self.class_count = len(config.classes)
        features = [config.variants[name].feature for name in config.features]
        self.features: Mapping[str, Feature] = {feature.cached_name: feature for feature in features}
        self.variants = {name: config.variants[name] for name in self.features}
        self.audio = [name for name, feature in self.features.items() if feature.source == "audio"]
        self.visual = [name for name in self.features if name not in self.audio]
        self.hop = self.variants[min(self.audio, key=lambda name: self.features[name].separate)].hop
        self.rows_per_label = LABEL_HOP // self.hop
        self.alignment = math.lcm(*(self.variants[name].hop for name in self.audio)) // self.hop
        self.clip, self.relative_level, self.visual_frames = config.clip, config.relative_level, config.visual_frames

        self.label_frames = math.ceil(config.clip / self.rows_per_label)
        self.rows = {name: self.count_rows(name, config.clip) for name in self.features}
        for name in self.audio:
            if config.clip * self.hop % self.variants[name].hop:
                raise SeldError(
                    f"clip={config.clip} is not a whole number of the rows of {name}. "
                    f"Use a multiple of {self.rows_per_label}."
                )

        grids = {
            name: (self.rows[name], self.variants[name].shape[1])
            for name in self.audio
            if len(self.variants[name].shape) == 2 and not self.features[name].separate
        }
        self.stacked = [name for name, grid in grids.items() if grid == next(iter(grids.values()))]
        self.separate = [name for name in self.audio if name not in self.stacked]

    @property
    def kinds(self) -> tuple[str, ...]:
        """The kind of each stacked channel, or "" where its feature declares none."""
        by_feature = (self.features[name].kinds or ("",) * self.variants[name].shape[0] for name in self.stacked)
        return tuple(kind for kinds in by_feature for kind in kinds)

    def count_rows(self, name: str, frame_count: int) -> int:
        """Return the number of rows that a feature has in a window of `frame_count` frames."""
        if name in self.audio:
            return frame_count * self.hop // self.variants[name].hop
        return math.ceil(frame_count / self.rows_per_label) if self.visual_frames == "all" else 1

    def make_example_batch(self, clip_count: int, device: torch.device | str = "cpu") -> Batch:
        """Return a batch of random rows from a fixed seed."""
        generator = torch.Generator().manual_seed(0)
        return {
            name: torch.rand(clip_count, self.rows[name], *variant.shape, generator=generator).to(device)
            for name, variant in self.variants.items()
        }

    def stack_features(self, batch: Mapping[str, Tensor], names: Sequence[str]) -> Tensor:
        """Concatenate features along the channel axis into a new tensor, and apply `relative_level`."""
        parts = [batch[name] for name in names]
        rows = torch.cat(parts, 2)
        if self.relative_level:
            for name, part in zip(names, rows.split([part.shape[2] for part in parts], 2), strict=True):
                normalize_clip_levels(self.features[name], part)
        return rows

    def build_network_inputs(
        self, batch: Mapping[str, Tensor], transform: Callable[[str, Tensor], Tensor] = lambda _, rows: rows
    ) -> Batch:
        """Return the network's inputs. `transform` is applied to the (clip, row, ...) rows of each."""
        inputs = {}
        if self.stacked:
            audio = transform("audio", self.stack_features(batch, self.stacked))
            inputs["audio"] = audio.transpose(1, 2).contiguous(memory_format=torch.channels_last)
        for name in self.separate + self.visual:
            rows = self.stack_features(batch, [name]) if self.relative_level and name in self.audio else batch[name]
            inputs |= self.features[name].inputs(transform(name, rows))
        return inputs
