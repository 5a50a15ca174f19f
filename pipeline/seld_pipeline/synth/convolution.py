"""Adds a filtered mono signal to (channel, sample) audio. Whatever falls outside that audio is dropped."""

import itertools

import numpy as np

from seld_pipeline.audio.arrays import get_array_backend

_FFT_BATCH_SAMPLES = 1 << 19  # larger batches leave the CPU cache, and take twice as long
_DELAY_BLOCK_SAMPLES = 12_000


def _add_samples_at(out: np.ndarray, start: int, block: np.ndarray) -> None:
    target = out[:, max(0, start) : max(0, start + block.shape[1])]
    target += block[:, max(0, -start) :][:, : target.shape[1]]


def add_convolved(out: np.ndarray, start: int, dry: np.ndarray, response: np.ndarray) -> None:
    """Add `dry`, convolved with each channel of `response`, from sample `start` on.

    This is overlap-add with the array backend's FFT, which avoids the slow import of `scipy.signal`.
    """
    arrays, tap_count = get_array_backend("cpu"), response.shape[1]
    size = 1 << max(1_024, tap_count + min(len(dry), 3 * tap_count // 2)).bit_length()
    hop = size - tap_count + 1
    offsets = range(0, len(dry), hop)
    blocks, filters = np.zeros((len(offsets), size), np.float32), np.zeros((len(response), size), np.float32)
    for block, offset in zip(blocks, offsets, strict=True):
        block[: min(hop, len(dry) - offset)] = dry[offset : offset + hop]
    filters[:, :tap_count] = response * size**2 if arrays.is_rfft_normalized else response
    spectra, filters = arrays.rfft(blocks)[:, None], arrays.rfft(filters)
    batch_size = max(1, _FFT_BATCH_SAMPLES // (size * len(response)))
    batches = (
        arrays.irfft(spectra[first : first + batch_size] * filters) for first in range(0, len(blocks), batch_size)
    )
    for offset, wet in zip(offsets, itertools.chain.from_iterable(batches), strict=True):
        _add_samples_at(out, start + offset, wet)


def add_delayed_copies(out: np.ndarray, start: int, dry: np.ndarray, delays: np.ndarray, gains: np.ndarray) -> None:
    """Add a copy of `dry` at `start` plus each of `delays`, scaled by its column of (channel, delay) `gains`."""
    max_delay = delays.max()
    padded = np.zeros(len(dry) + 2 * max_delay, np.float32)
    padded[max_delay:][: len(dry)] = dry
    shifted, gains = np.lib.stride_tricks.sliding_window_view(padded, len(dry) + max_delay), gains.astype(np.float32)
    for offset in range(0, shifted.shape[1], _DELAY_BLOCK_SAMPLES):
        _add_samples_at(
            out, start + offset, gains @ shifted[max_delay - delays, offset : offset + _DELAY_BLOCK_SAMPLES]
        )
