"""Runs the audio extractors on a batch of windows, with only operations that torch can export to ONNX.

ONNX has no complex numbers, so spectra are pairs of real tensors and the FFT is a matrix product. Extractors treat
frames independently, so the windows of a batch are laid end to end on the frame axis.
"""

import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seld_pipeline.audio.arrays import Array, TorchArrays
from seld_pipeline.audio.blocks import MARGIN, Block


@dataclass(eq=False)
class ComplexPair:
    """The part of a complex tensor's interface that the extractors use."""

    real: Tensor
    imag: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.real.shape

    def reshape(self, *shape: Any) -> "ComplexPair":
        return ComplexPair(self.real.reshape(*shape), self.imag.reshape(*shape))

    def conj(self) -> "ComplexPair":
        return ComplexPair(self.real, -self.imag)

    def __len__(self) -> int:
        return len(self.real)

    def __getitem__(self, index: Any) -> "ComplexPair":
        return ComplexPair(self.real[index], self.imag[index])

    def __abs__(self) -> Tensor:
        return (self.real.square() + self.imag.square()).sqrt()

    def __eq__(self, number: Any) -> Any:
        return (self.real == number) & (self.imag == 0)

    def __add__(self, real: Tensor) -> "ComplexPair":
        return ComplexPair(self.real + real, self.imag)

    def __mul__(self, other: "ComplexPair | Tensor") -> "ComplexPair":
        if isinstance(other, Tensor):
            return ComplexPair(self.real * other, self.imag * other)
        return ComplexPair(
            self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real
        )

    def __rmatmul__(self, real: Tensor) -> "ComplexPair":
        return ComplexPair(real @ self.real, real @ self.imag)


class TracedArrays(TorchArrays):
    """Run the extractors once before tracing them, so that the constants which they cache are real tensors."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))

    def to_device(self, values: np.ndarray, dtype: str | None = "float32") -> Array:
        return super().to_device(values, "float32")  # real weights of a spectrum are requested as complex

    def has_values_below(self, values: Array, limit: float) -> bool:
        return True  # a graph cannot branch on its data

    def rfft(self, frames: Array) -> Array:
        return ComplexPair(*(frames @ part for part in _build_dft_matrices(frames.shape[-1], inverse=False)))

    def irfft(self, spectra: Array) -> Array:
        real, imaginary = _build_dft_matrices(2 * (spectra.shape[-1] - 1), inverse=True)
        return spectra.real @ real + spectra.imag @ imaginary


@cache
def _build_dft_matrices(size: int, inverse: bool) -> list[Tensor]:
    """The matrices that produce, or for the inverse consume, the real and the imaginary parts of a spectrum."""
    if inverse:
        matrices = [np.fft.irfft(unit * np.eye(size // 2 + 1)) for unit in (1, 1j)]
    else:
        spectra = np.fft.rfft(np.eye(size), norm="forward")
        matrices = [spectra.real, spectra.imag]
    return [torch.tensor(matrix, dtype=torch.float32) for matrix in matrices]


class WindowBatch(Block):
    """A `Block` of (channel, window, MARGIN + length + MARGIN) samples, all from the middle of a recording."""

    def __init__(self, arrays: TracedArrays, samples: Tensor) -> None:
        super().__init__(arrays, samples, 0, samples.shape[2] - 2 * MARGIN, sys.maxsize)

    def get_frames(self, width: int, hop: int, centered: bool = True) -> Array:
        offset = MARGIN - width // 2 if centered else MARGIN
        return self.samples[:, :, offset:].unfold(2, width, hop)[:, :, : self.length // hop].flatten(1, 2)
