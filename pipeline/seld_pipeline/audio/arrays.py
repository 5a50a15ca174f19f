"""Array backends: the operations that differ between NumPy and torch, so that each extractor is written once.

The CPU uses NumPy, because importing torch takes as long as extracting hours of audio. On x86, OpenCV (optional)
replaces four slow NumPy routines: the FFT, the logarithm, transposition and conversion to float16.
"""

from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

Array = Any  # np.ndarray or torch.Tensor


class ArrayBackend:
    """The NumPy backend, and the base class of the others. `xp` is the array library."""

    xp: Any = np
    device: Any = "cpu"
    block_samples = 48_000  # for four or more channels; blocks with fewer channels are longer
    is_rfft_normalized = True  # whether `rfft` divides by the length; without that, NumPy computes in float64

    def to_device(self, values: np.ndarray, dtype: str | None = "float32") -> Array:
        return self.xp.asarray(np.ascontiguousarray(values, dtype), device=self.device)

    def to_numpy(self, values: Array, dtype: str) -> np.ndarray:
        return np.ascontiguousarray(values, dtype)

    def make_contiguous(self, values: Array) -> Array:
        return np.ascontiguousarray(values)

    def get_real_part(self, values: Array) -> Array:
        """The contiguous real part of complex64 values. Narrowing integers is faster than a strided copy."""
        return values.view("<i8").astype("<i4").view(np.float32)

    def has_values_below(self, values: Array, limit: float) -> bool:
        return bool(values.min() < limit)

    def view_frames(self, samples: Array, start: int, count: int, width: int, hop: int) -> Array:
        """A (channel, frame, sample) view of a contiguous (channel, sample) array."""
        channel_stride, sample_stride = samples.strides
        return np.ndarray(
            (len(samples), count, width),
            samples.dtype,
            samples,
            start * sample_stride,
            (channel_stride, hop * sample_stride, sample_stride),
        )

    def transpose_chunk(self, chunk: np.ndarray) -> Array:
        return self.to_device(chunk, None).T

    def log(self, values: Array) -> Array:
        """The natural logarithm of positive float32 values."""
        return self.xp.log(values)

    def rfft(self, frames: Array) -> Array:
        """The FFT of the last axis, scaled as `is_rfft_normalized` states."""
        return self.xp.fft.rfft(frames, norm="forward")

    def irfft(self, spectra: Array) -> Array:
        """The inverse FFT of the last axis. It may overwrite `spectra`."""
        return self.xp.fft.irfft(spectra)


class OpenCvArrays(ArrayBackend):
    """OpenCV's packed spectra omit the imaginary parts of the first and last bins, which are zero."""

    is_rfft_normalized = False  # scaling makes the FFT 14% slower

    def __init__(self) -> None:
        import cv2

        self.cv: Any = cv2

    def to_numpy(self, values: Array, dtype: str) -> np.ndarray:
        if dtype != "float16" or values.size <= 4:  # OpenCV may interpret up to 4 values as a scalar
            return super().to_numpy(values, dtype)
        return self.cv.multiply(values.reshape(1, -1), 1.0, dtype=self.cv.CV_16F).reshape(values.shape)

    def transpose_chunk(self, chunk: np.ndarray) -> Array:
        if chunk.dtype != np.int16:
            return super().transpose_chunk(chunk)
        if chunk.shape[1] == 2:  # transposition is not vectorized for two columns
            return np.concatenate(self.cv.split(chunk[None]))
        return self.cv.transpose(chunk)

    def log(self, values: Array) -> Array:
        return self.cv.log(values.reshape(1, -1)).reshape(values.shape) if values.size else values

    def rfft(self, frames: Array) -> Array:
        rows = frames.reshape(-1, frames.shape[-1])
        parts = np.empty((len(rows), rows.shape[1] + 2), np.float32)
        self.cv.dft(rows, parts[:, 1:-1], self.cv.DFT_ROWS)
        parts[:, 0] = parts[:, 1]
        parts[:, 1] = parts[:, -1] = 0
        return parts.view(np.complex64).reshape(*frames.shape[:-1], -1)

    def irfft(self, spectra: Array) -> Array:
        parts = spectra.reshape(-1, spectra.shape[-1]).view(np.float32)
        parts[:, 1] = parts[:, 0]
        rows = self.cv.idft(parts[:, 1:-1], flags=self.cv.DFT_ROWS | self.cv.DFT_SCALE)
        return rows.reshape(*spectra.shape[:-1], -1)


class TorchArrays(ArrayBackend):
    block_samples = 2_880_000

    def __init__(self, device: Any) -> None:
        import torch

        self.xp, self.device = torch, device

    def to_numpy(self, values: Array, dtype: str) -> np.ndarray:
        return values.to(getattr(self.xp, dtype)).contiguous().cpu().numpy()

    def make_contiguous(self, values: Array) -> Array:
        return values.contiguous()

    def get_real_part(self, values: Array) -> Array:
        return values.real.contiguous()

    def view_frames(self, samples: Array, start: int, count: int, width: int, hop: int) -> Array:
        return samples[:, start:].unfold(1, width, hop)[:, :count]


@cache
def get_array_backend(device: Any) -> ArrayBackend:
    """NumPy for "cpu"; torch for any other name, or for a torch.device."""
    if not (isinstance(device, str) and device == "cpu"):
        return TorchArrays(device)
    with suppress(ImportError):
        arrays = OpenCvArrays()
        if arrays.cv.getVersionMajor() >= 5 and arrays.cv.ipp.useIPP():  # has float16 and Intel's FFT
            return arrays
    return ArrayBackend()
