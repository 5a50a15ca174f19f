"""Direction-of-arrival estimation by voting on a spherical grid.

Each STFT bin is usually dominated by one source, and votes for the direction with the highest steered response power.
Only onset bins vote, because the direct sound arrives before its reflections. Directions are unit vectors: x front, y
left, z up.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import fft, ndimage

from seld_data.microphones import get_channel_count
from seld_data.steering import build_fibonacci_sphere, compute_plane_wave_responses, fold_ambiguous_directions
from seld_data.units import FORMATS, LABEL_HOP
from seld_pipeline.audio.files import align_chunk_lengths, to_float

_GRID_POINTS = 800  # about 7 degrees apart
_FFT_SIZE, _HOP = 384, 240  # of the STFT
_HOPS_PER_LABEL = LABEL_HOP // _HOP
_BAND = slice(5, 80)  # 300 Hz to 5 kHz, where recorders have their nominal directivity
_MIN_ONSET_RATIO = 3.0  # of a voting bin's power to its recent maximum
_ONSET_HISTORY = 3  # STFT frames
_SHARPNESS = 8  # the exponent of the fit in a vote's weight
_SEGMENT_FRAMES = 300  # label frames per segment
GRID = build_fibonacci_sphere(_GRID_POINTS)  # (point, xyz), spread evenly


@dataclass(frozen=True)
class Microphone:
    """A microphone array, identified by its name in `seld_data.microphones`."""

    name: str

    @property
    def format(self) -> str:
        return self.name if self.name in FORMATS else "mic"

    @property
    def channels(self) -> int:
        return get_channel_count(self.name)

    def fold_ambiguous_directions(self, directions: np.ndarray) -> np.ndarray:
        return fold_ambiguous_directions(self.name, directions)

    def normalize_spectra(self, spectra: np.ndarray) -> np.ndarray:
        """Scale (frequency, channel, ...) to unit norm over the channels. For capsules only the phase is kept."""
        if self.format == "foa":
            return spectra / (np.linalg.norm(spectra, axis=1, keepdims=True) + 1e-20)
        return spectra / (np.abs(spectra) * self.channels**0.5 + 1e-20)


@cache
def _compute_steering_vectors(microphone: Microphone) -> np.ndarray:
    """The conjugate of the microphone's response to a plane wave from each point, as real matrices.

    The shape is (frequency, real or imaginary output, interleaved real and imaginary channel, point). Real products
    make `compute_direction_votes` 11% faster than complex ones.
    """
    response = compute_plane_wave_responses(microphone.name, GRID, _FFT_SIZE)
    vectors = microphone.normalize_spectra(response[_BAND]).conj().astype(np.complex64)
    interleaved = np.stack([vectors, 1j * vectors], 2).reshape(len(vectors), -1, _GRID_POINTS)
    return np.stack([interleaved.real, interleaved.imag], 1)


@cache
def _compute_folded_grid_indices(microphone: Microphone) -> np.ndarray:
    """For each grid point, the index of its representative, so that ambiguous directions pool their votes."""
    return (microphone.fold_ambiguous_directions(GRID) @ GRID.T).argmax(1)


@cache
def compute_grid_gaussian(degrees: float) -> np.ndarray:
    """(point, point): a Gaussian of the angle between grid points, with a standard deviation of `degrees`."""
    values = np.exp((GRID @ GRID.T - 1) / np.radians(degrees) ** 2)
    return np.where(values > 1e-4, values, 0).astype(np.float32)


def iter_whole_frame_segments(chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Regroup (sample, channel) chunks into float32 segments of whole label frames, up to 30 s long."""
    size = _SEGMENT_FRAMES * LABEL_HOP
    for chunk in align_chunk_lengths(chunks, size):
        for start in range(0, len(chunk) - LABEL_HOP + 1, size):
            yield to_float(chunk[start : min(start + size, len(chunk) // LABEL_HOP * LABEL_HOP)])


def compute_direction_votes(samples: np.ndarray, microphone: Microphone) -> np.ndarray:
    """The (label frame, point) vote weights of (sample, channel) `samples`, a whole number of label frames.

    A bin's weight grows with its fit to a single plane wave.
    """
    frame_count = len(samples) // LABEL_HOP
    padded = np.pad(samples.T, [(0, 0), ((_FFT_SIZE - _HOP) // 2,) * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, _FFT_SIZE, 1)[:, ::_HOP]
    spectra = fft.rfft(windows * np.hanning(_FFT_SIZE).astype(np.float32))[..., _BAND].transpose(2, 0, 1)
    power = (np.abs(spectra) ** 2).sum(1)  # (frequency, time)
    recent = np.roll(ndimage.maximum_filter1d(power, _ONSET_HISTORY, origin=(_ONSET_HISTORY - 1) // 2), 1, 1)
    recent[:, 0] = np.inf
    onset_ratio = power / (recent + 1e-12)
    weights = np.zeros((frame_count, _GRID_POINTS), np.float32)
    for frequency, steering in enumerate(_compute_steering_vectors(microphone)):
        times = np.flatnonzero(onset_ratio[frequency] > _MIN_ONSET_RATIO)
        bins = microphone.normalize_spectra(spectra[frequency][None, :, times])[0]
        parts = np.ascontiguousarray(bins.T, np.complex64).view(np.float32) @ steering
        parts *= parts
        fits = np.add(parts[0], parts[1], out=parts[0])  # (bin, point)
        best = fits.argmax(1)
        fit = fits[np.arange(len(best)), best]
        votes = fit**_SHARPNESS * np.log(onset_ratio[frequency, times])
        np.add.at(weights, (times // _HOPS_PER_LABEL, _compute_folded_grid_indices(microphone)[best]), votes)
    return weights


def find_peak_directions(votes: np.ndarray) -> np.ndarray:
    """The (frame, xyz) center of the densest cluster in each row of (frame, point) votes, or 0 if it has none."""
    return (votes * compute_grid_gaussian(15)[(votes @ compute_grid_gaussian(12)).argmax(1)]) @ GRID
