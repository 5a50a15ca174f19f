"""Augmentation of whole batches on the training device, with torch's random generator for that device.

A batch holds each feature as (clip, row, ...). `recipes/augmentation_rules.py` has already checked that every feature
supports the enabled augmentations.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from seld_data.features import Feature
from seld_data.units import TRACKS
from seld_trainer.accdoa import find_active_tracks
from seld_trainer.models.inputs import NEPERS_PER_DB, Batch
from seld_trainer.models.swapping import ChannelSwapper
from seld_trainer.recipes.augmentation_rules import find_level_feature, needs_levels_for_mixing
from seld_trainer.recipes.sections import AugmentationSettings

_EQUALIZER_POINTS = 6


class Augmenter:
    def __init__(
        self, settings: AugmentationSettings, format: str, features: Mapping[str, Feature], device: torch.device
    ) -> None:
        self.settings, self.features, self.device = settings, features, device
        self.swapper = ChannelSwapper(format, features)

    def _iter_channel_groups(self, batch: Batch) -> Iterator[tuple[str, Tensor]]:
        """Yield the kind and a (clip, row, channel, bin) view of each run of channels that are of one kind."""
        for name, feature in self.features.items():
            yield from feature.split_by_channel_kind(batch[name])

    def _sample_signed_uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, device=self.device) * 2 - 1

    def augment_scenes(self, batch: Batch) -> Batch:
        """Apply the augmentations that precede standardization. The batch may be modified in place."""
        settings, batch_size = self.settings, len(batch["target"])
        if settings.swap:
            batch = self.swapper(batch, torch.randint(self.swapper.count, (batch_size,), device=self.device))
        if settings.frequency_shift:
            self._shift_frequencies(batch)
        if settings.gain or settings.equalise:
            self._apply_random_equalizer(batch)
        if mix_count := round(settings.mix * batch_size):
            self._mix_scenes(batch, mix_count)
        return batch

    def _shift_frequencies(self, batch: Batch) -> None:
        max_shift, batch_size = self.settings.frequency_shift, len(batch["target"])
        shifts = torch.randint(-max_shift, max_shift + 1, (batch_size, 1, 1, 1), device=self.device)
        for kind, x in self._iter_channel_groups(batch):
            if kind != "lags":
                bins = (torch.arange(x.shape[3], device=self.device) - shifts).clamp(0, x.shape[3] - 1)
                x.copy_(x.gather(3, bins.expand_as(x)))

    def _apply_random_equalizer(self, batch: Batch) -> None:
        """Apply one smooth gain curve to all channels of a clip, which leaves the spatial features unchanged."""
        batch_size = len(batch["target"])
        points = self.settings.gain * self._sample_signed_uniform(batch_size, 1, 1)
        points = points + self.settings.equalise * self._sample_signed_uniform(batch_size, 1, _EQUALIZER_POINTS)
        for kind, x in self._iter_channel_groups(batch):
            curve = torch.nn.functional.interpolate(points, x.shape[3], mode="linear", align_corners=True)[:, None]
            if kind == "db":
                x += curve
            elif kind in ("magnitude", "samples"):  # samples require equalise=0, so their curve is flat
                x *= (curve * NEPERS_PER_DB).exp()

    def _mix_scenes(self, batch: Batch, clip_count: int) -> None:
        """Add the next clip to each of the first `clip_count` clips, and merge their labels."""
        partners = torch.arange(1, clip_count + 1, device=self.device) % len(batch["target"])
        fractions: dict[str, dict[tuple[int, int], Tensor]] = {}  # by feature: the partner's fraction of the power
        # Levels are mixed first, because spatial features follow the louder clip in each bin.
        for name, feature in sorted(self.features.items(), key=lambda item: needs_levels_for_mixing(item[1])):
            rows = batch[name]
            if needs_levels_for_mixing(feature) and (levels := find_level_feature(feature, self.features.values())):
                [fraction] = fractions[levels.name].values()
                fractions[name] = {(rows.shape[1], rows.shape[-1]): fraction}
            feature.mix(rows[:clip_count], rows[partners], fractions.setdefault(name, {}))
        sources = torch.cat([batch["target"][:clip_count], batch["target"][partners]], 2)
        order = (~find_active_tracks(sources)).byte().argsort(dim=2, stable=True)[:, :, :TRACKS, None]
        batch["target"][:clip_count] = sources.take_along_dim(order, 2)

    def apply_mixup(self, batch: Batch, weight: Tensor) -> None:
        """Interpolate each clip's features in place towards the next clip's, by the 0-D `weight`.

        Labels are unchanged. A feature that cannot be interpolated, such as person boxes, gets the union of both clips.
        """
        for name, feature in self.features.items():
            rows = batch[name]
            next_rows = torch.cat([rows[1:], rows[:1]])
            if feature.can_blend:
                rows.lerp_(next_rows, weight)
            else:
                feature.mix(rows, next_rows, {})

    def apply_time_frequency_masks(self, audio: Tensor) -> None:
        """In (clip, row, channel, bin), set one random time range and one frequency range to each clip's mean."""
        for axis, max_width in ((1, self.settings.time_mask), (3, self.settings.frequency_mask)):
            if max_width:
                width, center = torch.rand(2, len(audio), 1, device=self.device)
                offsets = torch.linspace(0, 1, audio.shape[axis], device=self.device) - center
                mask = (offsets.abs() < width * max_width / 2).float()
                audio.lerp_(audio.mean(1, keepdim=True), mask[:, :, None, None] if axis == 1 else mask[:, None, None])
