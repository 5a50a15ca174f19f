"""Filter banks equal to librosa's, reimplemented because importing librosa takes seconds in each worker."""

from functools import cache

import numpy as np

from seld_data.spectrograms import VQT_FREQUENCIES, compute_mel_edges
from seld_data.units import SAMPLE_RATE
from seld_pipeline.audio.arrays import Array, ArrayBackend

FilterGroups = list[tuple[slice, slice, Array]]  # each group's bands, the bins that they cover, and (bin, band) weights

_BAND_STEP = 8
_MIN_GROUP_PRODUCTS = 600  # multiplications per frame; a smaller group does not repay the call overhead


def build_mel_filters(band_count: int, fft_size: int) -> np.ndarray:
    """Slaney's triangles of equal area, as (bin, band)."""
    edges = compute_mel_edges(band_count)
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    frequencies = np.fft.rfftfreq(fft_size, 1 / SAMPLE_RATE)[:, None]
    return (
        np.minimum((frequencies - low) / (peak - low), (high - frequencies) / (high - peak)).clip(0) * 2 / (high - low)
    )


@cache
def _build_mel_filter_groups(bands: int, bins: int, arrays: ArrayBackend) -> FilterGroups:
    return split_filter_bank(build_mel_filters(bands, 2 * (bins - 1)), arrays)


def split_filter_bank(filters: np.ndarray, arrays: ArrayBackend) -> FilterGroups:
    """Split a (bin, band) filter bank into groups of neighboring bands, which skips most of its zeros."""
    bands, groups, first = filters.shape[1], [], 0
    for stop in (*range(_BAND_STEP, bands, _BAND_STEP), bands):
        used = np.flatnonzero(filters[:, first:stop].any(1))
        if stop == bands or len(used) * (stop - first) >= _MIN_GROUP_PRODUCTS:
            group, span, first = slice(first, stop), slice(used[0], used[-1] + 1), stop
            groups.append((group, span, arrays.to_device(filters[span, group].T).T))
    return groups


def to_mel(values: Array, bands: int, arrays: ArrayBackend) -> Array:
    """Apply the mel filters to the last axis."""
    return apply_filter_groups(values, _build_mel_filter_groups(bands, values.shape[-1], arrays), arrays)


def apply_filter_groups(values: Array, groups: FilterGroups, arrays: ArrayBackend) -> Array:
    bands = groups[-1][0].stop
    rows = arrays.make_contiguous(values).reshape(-1, values.shape[-1])
    out = arrays.xp.empty((rows.shape[0], bands), dtype=rows.dtype, device=arrays.device)
    for group, span, filters in groups:
        arrays.xp.matmul(rows[:, span], filters, out=out[:, group])
    return out.reshape(*values.shape[:-1], bands)


def build_vqt_kernels(hop: int) -> list[np.ndarray]:
    """Per octave from the lowest, the (sample, bin) complex kernels that give `librosa.vqt` at the full rate.

    librosa halves the rate after each octave while the hop stays whole, and drops the weakest 1% of each
    filter's spectrum. Both shape its result by more than 2%, so both are folded into the kernels.
    """
    per_octave, frequencies = 8, VQT_FREQUENCIES
    ratio = 2 ** (2 / per_octave)
    lengths = (ratio + 1) / (ratio - 1) * SAMPLE_RATE / (frequencies + 24.7 / 0.108)
    octaves = []
    for octave, bins in enumerate(np.arange(64).reshape(-1, per_octave)):
        stride = min(2 ** (7 - octave), hop & -hop)
        size = 2 ** int(np.ceil(np.log2(lengths[bins].max() / stride)))
        decimated = np.stack(
            [_build_wavelet(frequencies[b] * stride / SAMPLE_RATE, lengths[b] / stride, size) for b in bins], 1
        )
        # Upsample each decimated tap to the full rate with the resampler's low-pass filter.
        half_width = min(size * stride // 2, 1_024)
        offsets = np.arange(-half_width, half_width)[:, None] / stride - (np.arange(size) - size // 2)
        band = 1 if stride == 1 else 0.955
        lowpass = band * np.sinc(band * offsets) * np.cos(np.pi / 2 * (offsets / 32).clip(-1, 1)) ** 2
        octaves.append(lowpass @ decimated / np.sqrt(lengths[bins]))
    return octaves


def _build_wavelet(cycles_per_sample: float, length: float, size: int) -> np.ndarray:
    times = np.arange(-length // 2, length // 2)
    window = np.hanning(len(times) + 1)[:-1]
    wave = np.exp(2j * np.pi * cycles_per_sample * times) * window * length / window.sum()
    before = (size - len(wave)) // 2
    spectrum = np.fft.fft(np.pad(wave, (before, size - len(wave) - before)))[: size // 2 + 1] / size
    ranked = np.sort(np.abs(spectrum))
    threshold = ranked[np.searchsorted(ranked.cumsum(), 0.01 * ranked.sum())]
    return np.fft.fft(spectrum * (np.abs(spectrum) >= threshold), size)
