"""SALSA (Nguyen et al., 2022): log spectrograms, and a direction cue in each bin that one source dominates.

The cue comes from the principal eigenvector of the bin's spatial covariance. docs/features.md gives the definition.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from seld_data.features.swaps import FULL_SALSA_SIZE, get_full_salsa_wavelengths
from seld_pipeline.audio.chunked import ChunkedExtractor

_COVARIANCE_RADIUS = 3  # frames on each side
_UNGROUPED_BINS = 192  # above these, eight bins make one band
_MIN_SNR = 1.5  # of a bin's magnitude to its noise floor
_MIN_EIGENVALUE_RATIO = 5  # of the first eigenvalue to the second
_FALL, _RISE, _SLOW_RISE = 0.98, 1.02, 1.002  # of the noise floor, per frame
_FAST_FRAMES = 3  # after this many frames above its floor, a bin's floor rises slowly
_MIN_FLOOR = 1e-6


class Salsa(ChunkedExtractor):
    """For FOA. The cue is the unit vector (y, z, x) towards the source."""

    cue_bins = 191  # up to 9 kHz
    _floor: np.ndarray | None = None

    def compute_direction_cue(self, vectors: np.ndarray, bins: np.ndarray) -> np.ndarray:
        """From (count, channel) eigenvectors whose first element is real and positive, (count, channel - 1) cues."""
        parts = vectors[:, 1:].real
        return parts / np.linalg.norm(parts, axis=1, keepdims=True).clip(1e-20)

    def compute_chunk(self, samples: np.ndarray, row_count: int) -> np.ndarray:
        hop, size, channels = self.variant.hop, FULL_SALSA_SIZE, samples.shape[1]
        first = (self.context_rows - _COVARIANCE_RADIUS) * hop - size // 2
        frames = sliding_window_view(samples[first:], size, axis=0)[::hop][: row_count + 2 * _COVARIANCE_RADIUS]
        spectra = np.fft.rfft(frames * np.hanning(size + 1)[:-1])[..., 1:]  # (frame, channel, bin), without 0 Hz
        power = np.abs(spectra) ** 2

        rows = np.zeros((row_count, *self.variant.shape), np.float32)
        center_power = power[_COVARIANCE_RADIUS:-_COVARIANCE_RADIUS]
        center_power[..., -1] = 0  # as in the authors' code, the last band leaves out the highest bin
        bands = center_power[..., _UNGROUPED_BINS:].reshape(row_count, channels, -1, 8).mean(3)
        rows[:, :channels] = 10 * np.log10(np.concatenate([center_power[..., :_UNGROUPED_BINS], bands], 2).clip(1e-10))

        recent = sliding_window_view(power[_COVARIANCE_RADIUS - 2 : -_COVARIANCE_RADIUS, 0, : self.cue_bins], 3, axis=0)
        times, bins = np.nonzero(self._detect_above_noise_floor(np.sqrt(recent.mean(2))))
        windows = sliding_window_view(spectra, 2 * _COVARIANCE_RADIUS + 1, axis=0)
        neighborhoods = windows[times, :, bins]  # (count, channel, frame)
        values, vectors = np.linalg.eigh(neighborhoods @ neighborhoods.conj().mT)
        dominant = values[:, -1] > _MIN_EIGENVALUE_RATIO * values[:, -2]
        principal, times, bins = vectors[dominant, :, -1], times[dominant], bins[dominant]
        rows[times, channels:, bins] = self.compute_direction_cue(principal * principal[:, :1].conj(), bins)
        return rows

    def _detect_above_noise_floor(self, levels: np.ndarray) -> np.ndarray:
        """A mask of the (frame, bin) `levels` that exceed a noise floor, which is tracked across chunks."""
        if self._floor is None:
            self._floor, self._frames_above = levels[:5].mean(0) / 2, np.zeros(levels.shape[1], int)
        floor, floors = self._floor, np.empty_like(levels)
        for frame, level in enumerate(levels):
            above = level > floor
            self._frames_above = (self._frames_above + 1) * above
            factor = np.where(above, np.where(self._frames_above > _FAST_FRAMES, _SLOW_RISE, _RISE), _FALL)
            floors[frame] = floor = np.maximum(floor * factor, _MIN_FLOOR)
        self._floor = floor
        return levels > _MIN_SNR * floors


class SalsaMic(Salsa):
    """For microphone arrays. The cue is each capsule's phase against the first, as a path difference in meters."""

    cue_bins = 84  # up to 4 kHz, above which the phases alias

    def compute_direction_cue(self, vectors: np.ndarray, bins: np.ndarray) -> np.ndarray:
        return np.angle(vectors[:, 1:] + 0.0) * get_full_salsa_wavelengths()[bins, None] / (2 * np.pi)
