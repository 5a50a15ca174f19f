"""The variable-Q transform, as one matrix product per octave."""

from functools import cache

import numpy as np

from seld_data.errors import SeldError
from seld_pipeline.audio.arrays import Array, ArrayBackend
from seld_pipeline.audio.blocks import LONG, Block, to_decibels
from seld_pipeline.audio.filters import build_vqt_kernels
from seld_pipeline.extractor import Extractor


@cache
def _build_vqt_octave_matrices(hop: int, arrays: ArrayBackend) -> list[Array]:
    """For each octave, a (sample, 16) matrix: the real parts of its eight kernels, then their imaginary parts."""
    return [arrays.to_device(np.hstack([kernel.real, kernel.imag])) for kernel in build_vqt_kernels(hop)]


class Vqt(Extractor):
    emitted_rows = 0

    def get_delay_samples(self) -> int:
        if self.settings["hop"] != LONG.hop:
            raise SeldError("With vqt.hop=512 the rows drift from the other features', so the model cannot stream.")
        return 0

    def __call__(self, block: Block) -> Array:
        arrays, hop = block.arrays, self.settings["hop"]
        kernels = _build_vqt_octave_matrices(hop, arrays)
        max_width = max(map(len, kernels))
        frames = arrays.make_contiguous(block.get_frames(max_width, hop))
        parts = arrays.xp.stack(
            [frames[..., (max_width - len(k)) // 2 : (max_width + len(k)) // 2] @ k for k in kernels], 2
        )
        power = (parts[..., :8] ** 2 + parts[..., 8:] ** 2).reshape(*frames.shape[:2], 64)
        self.emitted_rows += power.shape[1]
        if block.start + block.length == block.total:  # at the paper's hop of 512, pad to the other features' length
            padding = np.zeros((len(power), block.total // LONG.hop - self.emitted_rows, 64))
            power = arrays.xp.concatenate([power, arrays.to_device(padding)], 1)
        return to_decibels(power, arrays)
