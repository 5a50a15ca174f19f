"""The base extractor for features that are computed on NumPy chunks of a recording, with context on both sides."""

import math

import numpy as np

from seld_data.features import Feature, Variant
from seld_data.row_buffer import RowBuffer
from seld_data.units import SAMPLE_RATE
from seld_pipeline.audio.blocks import MARGIN, Block
from seld_pipeline.custom_features import cast_finite_rows, run_custom_compute
from seld_pipeline.extractor import Extractor


class ChunkedExtractor(Extractor):
    """Regroups blocks into chunks of `Feature.piece` seconds, with the same boundaries on every device and executor."""

    def __init__(self, variant: Variant, feature: Feature) -> None:
        super().__init__(variant, feature)
        self.chunk_rows = max(1, round(feature.piece * SAMPLE_RATE / variant.hop))
        self.context_rows = math.ceil(round(feature.context * SAMPLE_RATE) / variant.hop)
        self._samples = RowBuffer()  # (sample, channel), with silence as the context beyond both ends
        self._emitted_rows = 0

    def get_delay_samples(self) -> int:
        return (self.chunk_rows + self.context_rows) * self.variant.hop

    def compute_chunk(self, samples: np.ndarray, row_count: int) -> np.ndarray:
        """Compute `row_count` rows from (sample, channel) `samples`, excluding the rows of the context."""
        shape = (row_count + 2 * self.context_rows, *self.variant.shape)
        return run_custom_compute(self.feature, samples, shape, spare_rows=1)[self.context_rows :][:row_count]

    def compute_rows(self, block: Block, dtype: str) -> np.ndarray:
        self.device, hop = block.arrays.device, self.variant.hop
        samples = block.arrays.to_numpy(block.samples[:, MARGIN : MARGIN + block.length].T, "float32").copy()
        silence = np.zeros((self.context_rows * hop, samples.shape[1]), np.float32)
        if block.start == 0:
            self._samples.append_rows(silence)
        self._samples.append_rows(samples)
        if block.start + block.length == block.total:
            self._samples.append_rows(silence)
        parts = [np.empty((0, *self.variant.shape), dtype)]
        while row_count := min(self.chunk_rows, block.total // hop - self._emitted_rows):
            stop = (self._emitted_rows + row_count + 2 * self.context_rows) * hop
            if len(self._samples) < stop:
                break
            rows = self.compute_chunk(self._samples[self._emitted_rows * hop : stop].copy(), row_count)
            parts.append(cast_finite_rows(self.name, rows, dtype))
            self._emitted_rows += row_count
            self._samples.discard_rows_before(self._emitted_rows * hop)
        return np.concatenate(parts)
