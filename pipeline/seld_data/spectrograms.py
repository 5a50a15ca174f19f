"""The spectrogram behind a picture, and the frequencies of the built-in features' bins."""

import math
from typing import NamedTuple

import numpy as np

from seld_data.errors import SeldError
from seld_data.features.swaps import FULL_SALSA_SIZE, SALSA_BINS
from seld_data.units import SAMPLE_RATE

TimeRange = tuple[float, float]  # start and end, in seconds

MAX_COLUMNS = 1_500
VQT_FREQUENCIES = 440 * 2 ** (-45 / 12) * 2 ** (np.arange(64) / 8)  # eight per octave, from C1


class Spectrogram(NamedTuple):
    levels: np.ndarray  # (bin, column), in decibels
    frequencies: np.ndarray  # (bin,), in hertz
    time_range: TimeRange


def compute_mel_edges(band_count: int) -> np.ndarray:
    """Slaney's scale, in hertz: linear up to 1 kHz, which is mel 15, then logarithmic. Band i peaks at edge i + 1."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2000) / step, band_count + 2)
    return np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))


def compute_bin_frequencies(feature_name: str, bin_count: int) -> np.ndarray:
    """Return the center in hertz of each bin of a built-in feature's levels."""
    match feature_name:
        case "mel":
            return compute_mel_edges(bin_count)[1:-1]
        case "vqt":
            return VQT_FREQUENCIES
        case "salsa_lite":
            return np.fft.rfftfreq(1_024, 1 / SAMPLE_RATE)[SALSA_BINS]
        case "salsa" | "salsa_mic":  # each of the last eight bands is the mean of eight bins
            frequencies = np.fft.rfftfreq(FULL_SALSA_SIZE, 1 / SAMPLE_RATE)[1:]
            return np.concatenate([frequencies[:-64], frequencies[-64:].reshape(8, 8).mean(1)])
    return np.linspace(0, SAMPLE_RATE / 2, bin_count)


def resolve_time_range(time_range: TimeRange | None, duration: float = math.inf) -> TimeRange:
    """Validate `time_range`, and limit it to a recording of `duration`. None selects the whole recording."""
    start, end = time_range or (0, duration)
    if not (start >= 0 and end - start > 0.099):
        raise SeldError(f"A time range needs a start from 0 s and an end at least 0.1 s later, not {start} and {end}.")
    if duration - start <= 0.099:
        raise SeldError(f"The time range starts at {start:g} s, and the recording ends at {duration:g} s.")
    return start, min(end, duration)
