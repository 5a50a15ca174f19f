"""Resampling and feature extraction for audio that arrives in chunks and whose length is unknown."""

import sys
from collections.abc import Sequence

import numpy as np
import soxr

from seld_data.errors import SeldError
from seld_data.row_buffer import RowBuffer
from seld_data.units import SAMPLE_RATE
from seld_pipeline.audio.arrays import get_array_backend
from seld_pipeline.audio.blocks import MARGIN, Block
from seld_pipeline.audio.files import SilentZFiller, convert_channels, validate_channel_selection
from seld_pipeline.extractor import Extractor
from seld_pipeline.threads import limit_to_one_thread

_PROBE_CHUNK_COUNT = 3_000  # of 1 ms each, which covers several of soxr's internal blocks at any supported rate


def measure_resampler_delay(sample_rate: int) -> float:
    """Return the longest time in seconds by which the resampled audio trails the input. soxr does not state it."""
    if sample_rate == SAMPLE_RATE:
        return 0.0
    resampler, chunk = soxr.ResampleStream(sample_rate, SAMPLE_RATE, 1), np.zeros(sample_rate // 1000, np.float32)
    output_counts = np.cumsum([0] + [len(resampler.resample_chunk(chunk)) for _ in range(_PROBE_CHUNK_COUNT)])
    chunk_end_times = np.arange(1, len(output_counts) + 1) * len(chunk) / sample_rate
    return float((chunk_end_times - output_counts / SAMPLE_RATE).max()) + 0.001


class ChunkConverter:
    """Converts chunks of `channel_count` channels to 24 kHz and the format's order. `open_audio` has the options."""

    def __init__(self, sample_rate: int, channel_count: int, order: str, channels: str, required_count: int) -> None:
        validate_channel_selection("The stream", channel_count, channels, required_count)
        self.channel_count, self._order, self._channels = channel_count, order, channels
        self._resampler = (
            None if sample_rate == SAMPLE_RATE else soxr.ResampleStream(sample_rate, SAMPLE_RATE, required_count)
        )
        self._z_filler = SilentZFiller(order)

    def convert_chunk(self, chunk: np.ndarray, is_last: bool = False) -> np.ndarray:
        """`chunk` is float32, (sample, channel). The result shares no memory with it, so the caller may reuse it."""
        if chunk.shape[1] != self.channel_count:
            raise SeldError(f"This chunk has {chunk.shape[1]} channels, and the first had {self.channel_count}.")
        chunk = np.array(convert_channels(chunk, self._order, self._channels), order="C")
        return self._z_filler.process_chunk(
            self._resampler.resample_chunk(chunk, is_last) if self._resampler else chunk
        )


class FeatureBuffer(RowBuffer):
    """The recent rows of one feature. They are postprocessed on reading, with the audio seen so far."""

    def __init__(self, extractor: Extractor) -> None:
        super().__init__()
        self.extractor = extractor

    def __getitem__(self, indices: slice) -> np.ndarray:
        return self.extractor.postprocess_rows(super().__getitem__(indices))


class FeatureStream:
    """Computes the rows of `extractors` on request, so that they do not depend on how the audio was chunked.

    Attributes:
        buffers: The rows of each extractor, by feature name. The caller discards those that it no longer needs.
        delay_samples: The rows before sample N can be computed once `N + delay_samples` samples have arrived.
    """

    def __init__(self, extractors: Sequence[Extractor]) -> None:
        self.buffers = {extractor.name: FeatureBuffer(extractor) for extractor in extractors}
        self.delay_samples = MARGIN + max(extractor.get_delay_samples() for extractor in extractors)
        self._samples = RowBuffer()  # starts with MARGIN samples of silence
        self._block_start = 0

    def append_samples(self, samples: np.ndarray) -> None:
        """`samples` are float32, (sample, channel), at 24 kHz."""
        if not len(self._samples):
            self._samples.append_rows(np.zeros((MARGIN, samples.shape[1]), np.float32))
        self._samples.append_rows(samples)

    def compute_rows_before(self, sample_index: int) -> bool:
        """Compute the rows before `sample_index`. Returns False, and does nothing, if more audio is needed."""
        if len(self._samples) - MARGIN < sample_index + self.delay_samples:
            return False
        self._process_block(sample_index + self.delay_samples - MARGIN, total=sys.maxsize)
        return True

    def compute_remaining_rows(self, sample_count: int) -> None:
        """End the recording after `sample_count` samples."""
        channel_count = self._samples[self._block_start :].shape[1]
        self._samples.append_rows(np.zeros((MARGIN + 1, channel_count), np.float32))
        self._process_block(sample_count, total=sample_count)

    def _process_block(self, stop: int, total: int) -> None:
        start, self._block_start = self._block_start, stop
        samples = np.ascontiguousarray(self._samples[start : stop + 2 * MARGIN].T)
        block = Block(get_array_backend("cpu"), samples, start, stop - start, total)
        with limit_to_one_thread():
            for buffer in self.buffers.values():
                buffer.append_rows(buffer.extractor.compute_rows(block, buffer.extractor.variant.dtype))
        self._samples.discard_rows_before(stop)
