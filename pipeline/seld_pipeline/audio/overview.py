"""A low-resolution spectrogram of any audio file, for the background of plots."""

import numpy as np

from seld_data.spectrograms import MAX_COLUMNS, Spectrogram, TimeRange, compute_bin_frequencies, resolve_time_range
from seld_data.units import SAMPLE_RATE
from seld_pipeline.audio.containers import open_reader
from seld_pipeline.audio.files import align_chunk_lengths, open_audio, to_float
from seld_pipeline.audio.filters import build_mel_filters

_WINDOW, _BANDS = 1_024, 64


def compute_overview_spectrogram(path: str, time_range: TimeRange | None = None) -> Spectrogram:
    """The first channel's mel spectrogram. Each column has the maximum of its frames."""
    with open_reader(path) as reader:
        channels = reader.channels
    file, filters = open_audio(path, count=channels), build_mel_filters(_BANDS, _WINDOW)
    time_range = resolve_time_range(time_range, file.samples / SAMPLE_RATE)
    frame_count = file.samples // _WINDOW
    first_frame, stop_frame = (min(int(seconds * SAMPLE_RATE / _WINDOW), frame_count) for seconds in time_range)
    power, position = np.zeros((min(MAX_COLUMNS, stop_frame - first_frame), _BANDS)), 0
    for chunk in align_chunk_lengths(file.iter_chunks(), _WINDOW):
        frames = chunk[: len(chunk) // _WINDOW * _WINDOW, 0].reshape(-1, _WINDOW)
        indices = np.arange(max(position, first_frame), min(position + len(frames), stop_frame))
        mel_power = abs(np.fft.rfft(to_float(frames[indices - position]) * np.hanning(_WINDOW))) ** 2 @ filters
        np.maximum.at(power, (indices - first_frame) * len(power) // (stop_frame - first_frame), mel_power)
        if (position := position + len(frames)) >= stop_frame:
            break
    return Spectrogram(10 * np.log10(power.T + 1e-10), compute_bin_frequencies("mel", _BANDS), time_range)
