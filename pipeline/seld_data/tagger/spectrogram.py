"""The tagger's input representation, adapted from its 32 kHz audio to 24 kHz. The STFT bins are the same."""

from functools import cache

import numpy as np

from seld_data.microphones import get_capsule_positions, get_channel_count
from seld_data.units import SAMPLE_RATE

WINDOW_SIZE, FFT_SIZE, HOP = 600, 768, 240
TAGGER_BAND_COUNT = 128
BAND_COUNT = 118  # the tagger's bands below 12 kHz
SEGMENT_FRAMES = 200  # the tagger classifies 2 s at a time

_TAGGER_SAMPLE_RATE, _TOP_FREQUENCY, _PRE_EMPHASIS = 32_000, 15_000, 0.97
_MAX_CHANNELS = 6  # the covariance grows with the square of the channel count


@cache
def build_tagger_filters() -> np.ndarray:
    """Return (bin, band) weights for a power spectrum: Kaldi's mel triangles times the pre-emphasis response."""
    frequencies = np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE)[:, None]
    spacing = np.log1p(_TOP_FREQUENCY / 700) / (TAGGER_BAND_COUNT + 1)
    triangles = (1 - np.abs(np.log1p(frequencies / 700) / spacing - np.arange(1, BAND_COUNT + 1))).clip(0)
    return triangles * np.abs(1 - _PRE_EMPHASIS * np.exp(2j * np.pi * frequencies / _TAGGER_SAMPLE_RATE)) ** 2


def select_covariance_channels(microphone: str) -> list[int]:
    """Return the indices of the channels that the covariance includes: all, or six that are far apart."""
    if (channel_count := get_channel_count(microphone)) <= _MAX_CHANNELS:
        return list(range(channel_count))
    positions = get_capsule_positions(microphone)
    distances = np.linalg.norm(positions[:, None] - positions, axis=2).round(6)
    selected = [int(distances.max(1).argmax())]
    while len(selected) < _MAX_CHANNELS:
        selected.append(int(distances[selected].min(0).argmax()))
    return sorted(selected)
