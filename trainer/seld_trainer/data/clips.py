"""Reading clips from the cache, and sampling their positions."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from seld_data.cache import Cache
from seld_data.units import LABEL_HOP, TRACKS
from seld_trainer.accdoa import Targets
from seld_trainer.data.cache_source import open_cache_source
from seld_trainer.models.inputs import Batch, InputLayout

Crop = tuple[str, int]  # a recording and a start frame, in the unit of `ModelConfig.clip`


class ClipReader:
    """Reads batches, which hold each feature as (clip, row, ...), not standardized and padded as by `ArraySource`.

    If `labeled` lists the recordings, a batch also holds "target", which is (clip, label frame, track, axis, class).
    """

    def __init__(self, cache: Cache, layout: InputLayout, labeled: Sequence[str] = ()) -> None:
        self.cache, self.layout, self.pin_memory = cache, layout, False
        self.targets = {recording: Targets(cache.labels(recording)) for recording in labeled}
        self.row_counts = layout.rows | ({"target": layout.label_frames} if labeled else {})

    def count_label_frames(self, recording: str) -> int:
        name = self.layout.audio[0]
        return self.cache.rows(recording, name) * self.layout.variants[name].hop // LABEL_HOP

    def read_batch(self, crops: Sequence[Crop]) -> Batch:
        return {name: self.read_rows(name, crops, row_count) for name, row_count in self.row_counts.items()}

    def read_rows(self, name: str, crops: Sequence[Crop], row_count: int) -> Tensor:
        """Return (clip, row, ...) of a feature or "target". Labels and visual features have a row per label frame."""
        shape, dtype = self.get_row_shape_and_dtype(name)
        clips = torch.empty(len(crops), row_count, *shape, dtype=dtype, pin_memory=self.pin_memory)
        for rows, (recording, start) in zip(clips.numpy(), crops, strict=True):
            if name == "target":
                rows.fill(0)
                self.targets[recording].fill(rows, start // self.layout.rows_per_label)
            elif name in self.layout.audio:
                self._read_audio_into(rows, name, recording, start)
            else:
                rows[:] = open_cache_source(self.cache, recording, self.layout).read_visual_rows(name, start, row_count)
        return clips

    def get_row_shape_and_dtype(self, name: str) -> tuple[Sequence[int], torch.dtype]:
        if name == "target":
            return (TRACKS, 4, self.layout.class_count), torch.float32
        variant = self.layout.variants[name]
        return variant.shape, getattr(torch, variant.dtype) if name in self.layout.audio else torch.float32

    def _read_audio_into(self, rows: np.ndarray, name: str, recording: str, start_frame: int) -> None:
        """Reads directly into the batch, which saves the copy that `ArraySource.read_window` would need."""
        array, start = self.cache.get_array_layout(recording, name), self.layout.count_rows(name, start_frame)
        end = min(len(rows), array.shape[0] - start)
        with self.cache.wrap_read_errors(recording, name):
            array.read_into(rows[:end], start)
        rows[end:] = 0 if self.layout.features[name].is_zero_in_silence else rows[end - 1]


class CropSampler:
    """Random crops in epochs. Each epoch tiles every recording from a random offset, and so covers every frame.

    The crops of a step depend only on the seed and the step, which makes resuming exact.
    """

    def __init__(self, reader: ClipReader, recordings: Sequence[str], seed: int) -> None:
        self._seed, self._rows_per_label = seed, reader.layout.rows_per_label
        self._span = reader.layout.clip // self._rows_per_label  # in label frames
        self._frame_counts = {recording: reader.count_label_frames(recording) for recording in recordings}
        self.epoch_size = sum(map(self._count_crops, self._frame_counts.values()))

    def _count_crops(self, frame_count: int) -> int:
        """A recording longer than a clip gets one extra crop, so that both ends are covered at any offset."""
        return math.ceil(frame_count / self._span) + (1 if frame_count > self._span else 0)

    def sample_epoch_crops(self, epoch: int) -> list[Crop]:
        rng = np.random.default_rng([self._seed, 0, epoch])
        crops = []
        for recording, frame_count in self._frame_counts.items():
            starts = np.arange(self._count_crops(frame_count)) * self._span - rng.integers(self._span)
            starts = starts.clip(0, max(0, frame_count - self._span)) * self._rows_per_label
            crops += [(recording, start) for start in starts.tolist()]
        return [crops[index] for index in rng.permutation(len(crops))]

    def iter_batches(self, batch_size: int, first_step: int = 0) -> Iterator[list[Crop]]:
        epoch, offset = divmod(first_step * batch_size, self.epoch_size)
        queue = self.sample_epoch_crops(epoch)[offset:]
        while True:
            while len(queue) < batch_size:
                epoch += 1
                queue += self.sample_epoch_crops(epoch)
            yield queue[:batch_size]
            del queue[:batch_size]
