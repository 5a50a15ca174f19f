"""Training data on the device: resident if it fits in GPU memory, and otherwise prefetched from the cache."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from seld_data.units import LABEL_HOP
from seld_trainer.data.clips import ClipReader, Crop
from seld_trainer.models.inputs import Batch, to_device

_MAX_MEMORY_FRACTION = 0.4  # of free GPU memory; the network needs the rest
_PREFETCH_COUNT = 4


class ResidentClips:
    """The features and labels of all labeled recordings, concatenated as (label frame, row, ...) on the device.

    For the crops of a `CropSampler`, `gather_batch(read_batch(crops))` equals the reader's batch. Only the start
    indices are transferred at each step.
    """

    def __init__(self, reader: ClipReader, device: torch.device) -> None:
        self.reader, self.device, self._arrays = reader, device, {}
        frame_counts = _count_padded_label_frames(reader)
        *offsets, total = itertools.accumulate(frame_counts.values(), initial=0)
        self._offsets = dict(zip(frame_counts, offsets, strict=True))
        for name, rows_per_frame in _count_rows_per_label_frame(reader).items():
            shape, dtype = reader.get_row_shape_and_dtype(name)
            self._arrays[name] = torch.empty(total, rows_per_frame, *shape, dtype=dtype, device=device)
            for recording, frame_count in frame_counts.items():
                destination = self._arrays[name].narrow(0, self._offsets[recording], frame_count).flatten(0, 1)
                destination.copy_(reader.read_rows(name, [(recording, 0)], len(destination))[0])

    def read_batch(self, crops: Sequence[Crop]) -> Batch:
        starts = [self._offsets[recording] + start // self.reader.layout.rows_per_label for recording, start in crops]
        return {"start": torch.tensor(starts, pin_memory=self.device.type == "cuda")}

    def gather_batch(self, indices: Batch) -> Batch:
        frames = indices["start"][:, None] + torch.arange(self.reader.layout.label_frames, device=self.device)
        return {
            name: self._arrays[name][frames].flatten(1, 2)[:, :row_count].float()
            for name, row_count in self.reader.row_counts.items()
        }


def fits_on_gpu(reader: ClipReader, device: torch.device) -> bool:
    frame_bytes = 0
    for name, rows_per_frame in _count_rows_per_label_frame(reader).items():
        shape, dtype = reader.get_row_shape_and_dtype(name)
        frame_bytes += rows_per_frame * math.prod(shape) * dtype.itemsize
    total_bytes = frame_bytes * sum(_count_padded_label_frames(reader).values())
    return total_bytes < _MAX_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]


def _count_padded_label_frames(reader: ClipReader) -> dict[str, int]:
    """The extra label frame is for a clip that is not a whole number of label frames."""
    return {name: max(reader.count_label_frames(name) + 1, reader.layout.label_frames) for name in reader.targets}


def _count_rows_per_label_frame(reader: ClipReader) -> dict[str, int]:
    layout = reader.layout
    return {name: LABEL_HOP // layout.variants[name].hop if name in layout.audio else 1 for name in reader.row_counts}


def iter_device_batches(
    read_batch: Callable[[list[Crop]], Batch], crops: Iterator[list[Crop]], device: torch.device
) -> Iterator[Batch]:
    """Yield batches on the device. With CUDA, threads read the next batches and copy them on a side stream."""
    if device.type != "cuda":
        yield from (to_device(read_batch(batch), device) for batch in crops)
        return
    side_stream = torch.cuda.Stream(device)

    def fetch_batch(batch: list[Crop]) -> tuple[Batch, torch.cuda.Event]:
        with torch.cuda.stream(side_stream):
            return to_device(read_batch(batch), device), side_stream.record_event()

    with ThreadPoolExecutor(2) as pool:
        futures = deque(pool.submit(fetch_batch, next(crops)) for _ in range(_PREFETCH_COUNT))
        for batch in crops:
            futures.append(pool.submit(fetch_batch, batch))
            tensors, copied = futures.popleft().result()
            torch.cuda.current_stream().wait_event(copied)
            for values in tensors.values():
                values.record_stream(torch.cuda.current_stream())
            yield tensors
