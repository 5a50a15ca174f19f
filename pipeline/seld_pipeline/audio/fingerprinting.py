"""Audio fingerprints and format mismatch detection, computed on the chunks that feature extraction reads.

`seld_data.corpus.audio_fingerprints` finds duplicates by fingerprint. To keep the overhead low there is no FFT: the
fingerprint is the envelope peaks of one narrow band, and the format check uses a few short snippets.
"""

from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from seld_data.corpus.audio_fingerprints import TICKS_PER_SECOND
from seld_data.units import CHANNELS, SAMPLE_RATE
from seld_pipeline.audio.files import align_chunk_lengths
from seld_pipeline.audio.format_check import SNIPPET_SAMPLES, diagnose_format_mismatch

VERSION = 1  # fingerprints of different versions are not comparable

_HOP = 120  # samples between values of the envelope
_WINDOW = np.hanning(13)  # the band filter's window at each hop, interpolated linearly
_CENTER_HZ = 280.0  # most sounds have energy here, lossy codecs preserve it, and capsules are nearly in phase
_PROMINENCE = 1.003  # a peak's height over the mean of its two neighbors, which a steady tone does not reach
_MAX_BUFFERED_HOPS = 12_000  # buffered before peak picking
_INITIAL_STRIDE = 10  # between retained snippets; doubles whenever they exceed _MAX_SNIPPETS
_MAX_SNIPPETS = 128


def _make_complex_sinusoids(frequencies: ArrayLike, samples: np.ndarray) -> np.ndarray:
    return np.exp(2j * np.pi / SAMPLE_RATE * np.multiply.outer(frequencies, samples))


@cache
def _build_band_filter_ramps(channels: int) -> np.ndarray:
    """(sample of a hop * channel, 4): a falling and a rising complex wave, the same for every channel."""
    rising = np.arange(_HOP) / _HOP
    ramps = np.column_stack([1 - rising, rising]) * _make_complex_sinusoids(_CENTER_HZ, np.arange(_HOP))[:, None]
    return np.repeat(ramps.astype(np.complex64).view(np.float32), channels, 0)


# The band filter as a weighted sum of the two ramps of twelve hops. Splitting it so takes a sixth of the arithmetic.
_TAPS = (
    np.column_stack([_WINDOW[:-1], _WINDOW[1:]])
    * _make_complex_sinusoids(_CENTER_HZ, _HOP * np.arange(len(_WINDOW) - 1))[:, None]
)
_TAPS = _TAPS.ravel().astype(np.complex64)


class AudioFingerprinter:
    """Analyzes one recording with the declared `format`. Exhaust `process_chunks` before reading the results."""

    def __init__(self, format: str) -> None:
        self.format = format
        self._buffer: list[np.ndarray] = []  # each is (hop, 4)
        self._hop_count = self._buffer_start = 0
        self._peaks = np.zeros(0, np.int32)
        self._snippets: list[np.ndarray] = []  # each is (snippet, sample, channel)
        self._stride = _INITIAL_STRIDE

    def process_chunks(self, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Analyze and yield the samples of `chunks`, which are (sample, channel) at 24 kHz, int16 or float."""
        for chunk in align_chunk_lengths(chunks, SNIPPET_SAMPLES):
            if len(chunk) >= SNIPPET_SAMPLES:
                self._analyze_samples(chunk)
            yield chunk

    def _analyze_samples(self, samples: np.ndarray) -> None:
        first = -(self._hop_count * _HOP // SNIPPET_SAMPLES) % self._stride
        snippets = samples.reshape(-1, SNIPPET_SAMPLES, samples.shape[1])[first :: self._stride]
        if len(snippets):
            self._snippets.append(snippets.copy())
        pressure = samples[:, :1] if self.format == "foa" else samples  # W, or the sum of the microphones
        hops = np.ascontiguousarray(pressure, np.float32).reshape(len(samples) // _HOP, -1)
        self._buffer.append(hops @ _build_band_filter_ramps(pressure.shape[1]))
        self._hop_count += len(hops)
        if self._hop_count - self._buffer_start > _MAX_BUFFERED_HOPS:
            self._detect_envelope_peaks()
        while self._hop_count * _HOP > _MAX_SNIPPETS * self._stride * SNIPPET_SAMPLES:
            self._snippets, self._stride = [np.concatenate(self._snippets)[::2]], 2 * self._stride

    def _detect_envelope_peaks(self) -> None:
        if self._hop_count - self._buffer_start <= len(_WINDOW):
            return
        buffered = np.concatenate(self._buffer)
        windows = np.lib.stride_tricks.sliding_window_view(buffered.view(np.complex64).ravel(), len(_TAPS))[::2]
        envelope = np.abs(np.ascontiguousarray(windows) @ _TAPS)
        slope = envelope[1:] - envelope[:-1]
        rise, bend = slope[:-1], slope[:-1] - slope[1:]
        peak_indices = ((rise > 0) & (bend >= rise) & (bend > (2 - 2 / _PROMINENCE) * envelope[1:-1])).nonzero()[0]
        hops = peak_indices + self._buffer_start + rise[peak_indices] / bend[peak_indices]  # parabolic interpolation
        self._peaks = np.concatenate([self._peaks, (hops * (_HOP * TICKS_PER_SECOND / SAMPLE_RATE)).astype(np.int32)])
        self._buffer, self._buffer_start = [buffered[len(rise) :]], self._buffer_start + len(rise)

    def get_fingerprint(self) -> np.ndarray:
        """The envelope's peak times, as a 1-D int32 array with about twenty values per second of sound."""
        self._detect_envelope_peaks()
        return self._peaks

    def describe_format_mismatch(self, format_advice: str = '`format="{}"`', allow_horizontal: bool = False) -> str:
        """The evidence that the audio is not in the declared format, to follow the file name in a message, or "".

        `format_advice` is a template for how the user selects another format. With `allow_horizontal`, a silent Z
        channel is no mismatch.
        """
        if not self._snippets or self._snippets[0].shape[2] != CHANNELS:
            return ""
        return diagnose_format_mismatch(np.concatenate(self._snippets), self.format, format_advice, allow_horizontal)
