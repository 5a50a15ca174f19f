"""The features that come from an STFT. docs/features.md defines them."""

import math
from functools import cache

import numpy as np

from seld_data.features.swaps import SALSA_BINS, SALSA_PHASE_BINS, get_capsule_dipole_weights, get_salsa_wavelengths
from seld_data.tagger import spectrogram
from seld_pipeline.audio.arrays import Array, ArrayBackend
from seld_pipeline.audio.blocks import LONG, SHORT, Block, Stft, compute_phase, to_decibels
from seld_pipeline.audio.cues import PLANE_WAVE_NORM, compute_bin_directions
from seld_pipeline.audio.filters import FilterGroups, apply_filter_groups, split_filter_bank, to_mel
from seld_pipeline.extractor import Extractor

_TAGGER_STFT = Stft(spectrogram.WINDOW_SIZE, spectrogram.FFT_SIZE, spectrogram.HOP)
_EPSILON = 1e-18
_SHADOW_BIN = 80  # 1,875 Hz, above which a plane wave's levels give its direction better than its phases do
_ENERGY_WEIGHTS = np.array([1, 1 / 3, 1 / 3, 1 / 3], np.float32)


class Mel(Extractor):
    peak: Array = None

    def __call__(self, block: Block) -> Array:
        self.arrays, xp = block.arrays, block.arrays.xp
        levels = to_decibels(to_mel(block.get_spectrum(LONG).power, self.settings["bands"], self.arrays), self.arrays)
        peak = xp.amax(levels, (1, 2))
        self.peak = peak if self.peak is None else xp.maximum(peak, self.peak)
        return levels

    def compute_level_floor(self, peak: Array) -> Array:
        """From (..., channel) peaks in dB to 80 dB below each, or for stereo, below the higher of the two."""
        if self.settings.get("array") == "stereo":
            peak = self.arrays.xp.maximum(peak[..., :1], peak[..., 1:])
        return peak - 80

    def postprocess_rows(self, rows: np.ndarray) -> np.ndarray:
        """Raise the levels to the floor of the whole recording."""
        floor = self.arrays.to_numpy(self.compute_level_floor(self.peak), rows.dtype.name)[:, None]
        if (floor >= 0).any():
            return np.maximum(rows, floor)
        # Negative floats are ordered inversely to their bit patterns, and integers compare 30x faster than float16.
        bits = f"u{rows.itemsize}"
        return np.minimum(rows.view(bits), floor.view(bits)).view(rows.dtype)


class Intensity(Extractor):
    def __call__(self, block: Block) -> Array:
        arrays, spectrum = block.arrays, block.get_spectrum(LONG)
        values = spectrum.values
        energy = arrays.to_device(_ENERGY_WEIGHTS) @ spectrum.power.reshape(4, -1)
        energy += 1e-8
        intensity = arrays.get_real_part(values[1:] * values[0].conj())
        intensity /= energy.reshape(values.shape[1:])
        return to_mel(intensity, self.settings["bands"], arrays)


class Piv(Extractor):
    def __call__(self, block: Block) -> Array:
        if "array" in self.settings:
            return to_mel(compute_bin_directions(block, self.settings["array"]), self.settings["bands"], block.arrays)
        weights = block.arrays.to_device(np.vstack([np.full(4, 0.5), get_capsule_dipole_weights()]), "complex64")
        capsules = block.get_spectrum(LONG).values
        values = (weights @ capsules.reshape(4, -1)).reshape(capsules.shape)
        magnitude = abs(values)
        scale = PLANE_WAVE_NORM / (magnitude[0] * (magnitude[1:] ** 2).sum(0) ** 0.5 + 1e-8)
        directions = (values[1:] * values[0].conj()).imag * scale  # (yzx, frame, bin)
        if self.settings["shadow"]:
            directions[..., _SHADOW_BIN:] = _compute_directions_from_levels(block)
        return to_mel(directions, self.settings["bands"], block.arrays)


def _compute_directions_from_levels(block: Block) -> Array:
    """(yzx, frame, bin) from `_SHADOW_BIN` up: the capsules' axes, weighted by their powers.

    The phases between capsules wrap there, but the sphere shades the capsules that face away from a source.
    """
    power = block.get_spectrum(LONG).power[..., _SHADOW_BIN:]
    fractions = power / (power.sum(0) + _EPSILON)
    weights = block.arrays.to_device(get_capsule_dipole_weights())
    vectors = (weights @ fractions.reshape(4, -1)).reshape(3, *power.shape[1:])
    return vectors * (PLANE_WAVE_NORM / ((vectors**2).sum(0) ** 0.5 + 1e-3))


class Gcc(Extractor):
    def __call__(self, block: Block) -> Array:
        arrays, spectrum = block.arrays, block.get_spectrum(LONG)
        has_zeros = arrays.has_values_below(spectrum.magnitude, _EPSILON)
        unit = spectrum.values * (1 / (spectrum.magnitude.clip(min=_EPSILON) if has_zeros else spectrum.magnitude))
        parts = []
        for channel in range(len(unit) - 1):  # against all later ones
            cross = unit[channel + 1 :] * unit[channel].conj()
            if has_zeros:
                cross += cross == 0
            lags = arrays.irfft(cross)
            parts.append(arrays.xp.concatenate([lags[..., -32:], lags[..., :32]], 2))
        return arrays.xp.concatenate(parts)


class Magnitude(Extractor):
    def __call__(self, block: Block) -> Array:
        return block.get_spectrum(SHORT).magnitude


class Ipd(Extractor):
    def __call__(self, block: Block) -> Array:
        phases = compute_phase(block.get_spectrum(SHORT).values, block.arrays)
        difference = phases[1:] - phases[0]
        difference -= block.arrays.xp.floor(difference * (0.5 / math.pi)) * (2 * math.pi)
        return difference


class SalsaLite(Extractor):
    def __call__(self, block: Block) -> Array:
        arrays, spectrum = block.arrays, block.get_spectrum(LONG)
        levels = to_decibels(spectrum.power[..., SALSA_BINS], arrays)
        low, meters = spectrum.values[..., SALSA_BINS][..., :SALSA_PHASE_BINS], arrays.xp.zeros_like(levels[1:])
        meters_per_radian = arrays.to_device(get_salsa_wavelengths()[:SALSA_PHASE_BINS] / (2 * np.pi))
        meters[..., :SALSA_PHASE_BINS] = compute_phase(low[1:] * low[0].conj(), arrays) * meters_per_radian
        return arrays.xp.concatenate([levels, meters])


class Waveform(Extractor):
    def __call__(self, block: Block) -> Array:
        """Row k holds the samples from k * hop on. Adding zero copies them out of the block's reused buffer."""
        return block.get_frames(self.variant.hop, self.variant.hop, centered=False) + 0.0


class Covariance(Extractor):
    def get_stft(self, block: Block) -> Array:
        return block.get_spectrum(_TAGGER_STFT).values

    def __call__(self, block: Block) -> Array:
        """Channel i * n + j holds the real plus the imaginary part of X[i] * conj(X[j]), for n audio channels."""
        channels = spectrogram.select_covariance_channels(self.settings.get("array", "foa"))
        values = self.get_stft(block)[channels]
        arrays, conjugates, filters = block.arrays, values.conj(), _group_tagger_filters(block.arrays)
        # Re((1 - i) z) = Re(z) + Im(z). One row of the matrix at a time fits in the CPU cache.
        rows = (arrays.get_real_part(channel * (1 - 1j) * conjugates) for channel in values)
        return arrays.xp.concatenate([apply_filter_groups(row, filters, arrays) for row in rows])


@cache
def _group_tagger_filters(arrays: ArrayBackend) -> FilterGroups:
    return split_filter_bank(spectrogram.build_tagger_filters(), arrays)
