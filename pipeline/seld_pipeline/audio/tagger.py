"""The `tagger` feature: the frozen AudioSet tagger on one beam per look direction."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from seld_data.features import Feature, Variant
from seld_data.features.tagger import EMBEDDING_LAYERS, LOOK_COUNT, LOOK_FIELDS
from seld_data.tagger.beamformer import Beamformer
from seld_data.tagger.network import AudioTagger
from seld_data.tagger.spectrogram import FFT_SIZE, HOP, SEGMENT_FRAMES, WINDOW_SIZE
from seld_pipeline.audio.arrays import Array
from seld_pipeline.audio.blocks import Block
from seld_pipeline.audio.spectral import Covariance
from seld_pipeline.custom_features import cast_finite_rows

_POWER_FLOOR = 1e-5  # relative to the segment's mean power
_HANN = np.pad(np.hanning(WINDOW_SIZE + 1)[:-1], (FFT_SIZE - WINDOW_SIZE) // 2)
_DC_SPECTRUM = np.fft.rfft(_HANN / _HANN.sum())  # of a constant signal, relative to its first bin


@lru_cache(1)
def _load_networks(weights: str, digest: str, microphone: str, device: Any) -> tuple[Beamformer, AudioTagger]:
    """`digest` invalidates the `lru_cache` when the file changes."""
    with torch.random.fork_rng([]):  # initializing layers must not advance the caller's generator
        tagger = AudioTagger()
    tagger.load_released_weights(Path(weights))
    return Beamformer(microphone, LOOK_COUNT).to(device), tagger.eval().to(device)


class BeamTags(Covariance):
    """Regroups the covariance into segments of 2 s. The last segment is padded with silence."""

    def __init__(self, variant: Variant, feature: Feature) -> None:
        super().__init__(variant, feature)
        self._pending: list[Tensor] = []  # (frame, channel pair, band), from the start of the next segment
        self._emitted_rows = 0

    def get_stft(self, block: Block) -> Array:
        """Subtract each frame's windowed mean. The channels' DC offsets would otherwise form a plane wave."""
        values = super().get_stft(block)
        return values - values[..., :1] * block.arrays.to_device(_DC_SPECTRUM, "complex64")

    def get_delay_samples(self) -> int:
        return SEGMENT_FRAMES * HOP - self.variant.hop

    def compute_rows(self, block: Block, dtype: str) -> np.ndarray:
        covariance = torch.cat([*self._pending, torch.as_tensor(self(block)).transpose(0, 1)])
        is_last_block = block.start + block.length == block.total
        end = len(covariance) if is_last_block else len(covariance) - len(covariance) % SEGMENT_FRAMES
        self._pending = [covariance[end:]]
        parts = [np.empty((0, *self.variant.shape), np.float32)]
        for start in range(0, end, SEGMENT_FRAMES):
            parts.append(self._compute_segment_features(covariance[start : start + SEGMENT_FRAMES]).cpu().numpy())
        rows = np.concatenate(parts)[: block.total // self.variant.hop - self._emitted_rows]
        self._emitted_rows += len(rows)
        return cast_finite_rows(self.name, rows, dtype)

    @torch.inference_mode()
    def _compute_segment_features(self, covariance: Tensor) -> Tensor:
        """Map (frame, channel pair, band) to (row, look, value)."""
        microphone = self.settings.get("array", self.feature.formats[0])
        row_count = SEGMENT_FRAMES * HOP // self.variant.hop
        beamformer, tagger = _load_networks(self.weights, self.settings["weights"], microphone, covariance.device)
        padded = F.pad(covariance, (0, 0, 0, 0, 0, SEGMENT_FRAMES - len(covariance)))
        power, directions, strength = (values[0] for values in beamformer(padded[None]))
        maps, embeddings = tagger.normalize_power(power), []
        for index, layer in enumerate(tagger.features):
            maps = layer(maps)
            if index in EMBEDDING_LAYERS:
                embeddings.append(F.adaptive_avg_pool1d(maps.mean(2), row_count))
        fields = {  # each is (look, value, row)
            "direction": directions.mT,
            "strength": strength[:, None],
            "spectrum": (F.adaptive_avg_pool2d(power, (LOOK_FIELDS["spectrum"], row_count)) + _POWER_FLOOR).log(),
            "embedding": torch.cat(embeddings, 1),
            "logits": tagger.classifier(maps.mean((2, 3)))[..., None].expand(-1, -1, row_count),
        }
        return torch.cat([fields[name] for name in LOOK_FIELDS], 1).permute(2, 0, 1)
