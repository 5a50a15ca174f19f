"""Splits a recording into short blocks, whose spectra fit in the CPU cache and are shared between features."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from seld_data.units import CHANNELS
from seld_pipeline.audio.arrays import Array, ArrayBackend

MARGIN = 1_200  # samples on each side of a block: half the widest frame


class Stft(NamedTuple):
    window: int
    size: int
    hop: int


LONG = Stft(window=960, size=1024, hop=480)
SHORT = Stft(window=512, size=512, hop=240)


@cache
def _make_hann_window(stft: Stft, arrays: ArrayBackend) -> Array:
    """A periodic Hann window, padded to the FFT size, and scaled to undo any normalization by `ArrayBackend.rfft`."""
    window = np.pad(np.hanning(stft.window + 1)[:-1], (stft.size - stft.window) // 2)
    return arrays.to_device(window * stft.size if arrays.is_rfft_normalized else window)


@dataclass
class Spectrum:
    """A complex STFT with its magnitude and power, each shaped (channel, frame, bin)."""

    values: Array

    @cached_property
    def magnitude(self) -> Array:
        return abs(self.values)

    @cached_property
    def power(self) -> Array:
        power = self.values.real**2
        power += self.values.imag**2
        return power


def to_decibels(power: Array, arrays: ArrayBackend) -> Array:
    return arrays.log(power.clip(min=1e-10)) * (10 / math.log(10))


def compute_phase(values: Array, arrays: ArrayBackend) -> Array:
    """In radians. Adding zero turns -0 into 0, so that silence has the phase 0 rather than pi."""
    return arrays.xp.atan2(arrays.make_contiguous(values.imag), values.real + 0.0)


@dataclass
class Block:
    """Samples `start` to `start + length` of a recording of `total` samples."""

    arrays: ArrayBackend
    samples: Array  # (channel, MARGIN + length + MARGIN or one more), zero outside the recording
    start: int
    length: int
    total: int

    def __post_init__(self) -> None:
        self._spectra: dict[Stft, Spectrum] = {}

    def get_frames(self, width: int, hop: int, centered: bool = True) -> Array:
        """A (channel, frame, sample) view of the frames whose center (or start, unless `centered`) is in this block.

        The whole recording has `total // hop` frames.
        """
        first = -(-self.start // hop)
        count = min(-(-(self.start + self.length) // hop), self.total // hop) - first
        offset = MARGIN + first * hop - self.start - (width // 2 if centered else 0)
        return self.arrays.view_frames(self.samples, offset, count, width, hop)

    def get_spectrum(self, stft: Stft) -> Spectrum:
        if stft not in self._spectra:
            frames = self.get_frames(stft.size, stft.hop) * _make_hann_window(stft, self.arrays)
            self._spectra[stft] = Spectrum(self.arrays.rfft(frames))
        return self._spectra[stft]


def iter_blocks(chunks: Iterable[np.ndarray], sample_count: int, arrays: ArrayBackend) -> Iterator[Block]:
    """Regroup (sample, channel) chunks of any size into equal blocks. Each is valid until the next is requested."""
    source = (arrays.transpose_chunk(chunk) for chunk in chunks if len(chunk))
    filled = MARGIN
    pending: Array = next(source)  # (channel, sample): read, but not yet copied to the buffer
    xp, count = arrays.xp, max(1, round(sample_count / arrays.block_samples * min(len(pending) / CHANNELS, 1)))
    buffer = xp.zeros((len(pending), -(-sample_count // count) + 2 * MARGIN), dtype=xp.float32, device=arrays.device)
    for start, stop in pairwise(sample_count * index // count for index in range(count + 1)):
        size = stop - start
        end = size + 2 * MARGIN
        while filled < end:
            pending = pending if pending is not None and pending.shape[1] else next(source, None)
            if pending is None:
                buffer[:, filled:end] = 0
                break
            part, pending = pending[:, : end - filled], pending[:, end - filled :]
            target = buffer[:, filled : filled + part.shape[1]]
            target[:] = part
            if part.dtype == xp.int16:
                target *= 2**-15
            filled += part.shape[1]
        yield Block(arrays, buffer, start, size, sample_count)
        buffer[:, : 2 * MARGIN] = xp.asarray(buffer[:, size:end], copy=True)
        filled = 2 * MARGIN
