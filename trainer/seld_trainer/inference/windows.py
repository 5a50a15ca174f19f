"""Sliding-window prediction over a source of features."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from seld_data.units import LABEL_HOP, LABEL_RATE
from seld_trainer.inference.concurrency import map_concurrently
from seld_trainer.models.inputs import Batch, InputLayout, to_device
from seld_trainer.models.seld_model import SeldModel
from seld_trainer.models.swapping import ChannelSwapper

_CPU_BATCH_VALUES, _GPU_BATCH_VALUES = 2_000_000, 8_000_000  # input values in one batch of windows
_MAX_CPU_BATCH_SIZE = 16  # amortizes the steps of a recurrent layer; more windows only take more memory
_MIN_BATCH_SIZE = 3  # the pretrained detector takes 14% less time than with single windows


class FeatureSource(Protocol):
    """The features of one recording. Frames are the unit of `ModelConfig.clip`."""

    label_frame_count: int

    def read_window(self, start_frame: int, frame_count: int) -> dict[str, Tensor]:
        """Return each feature as (row, ...). A window that extends beyond the recording is padded."""


class RowArray(Protocol):
    """A NumPy array of (row, ...), or an object that reads such rows from storage when it is sliced."""

    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


class ArraySource:
    """A `FeatureSource` over one `RowArray` per feature. A visual feature that `arrays` lacks reads as zeros."""

    def __init__(self, layout: InputLayout, arrays: Mapping[str, RowArray]) -> None:
        self.layout, self.arrays = layout, arrays
        name = layout.audio[0]
        self.label_frame_count = len(arrays[name]) * layout.variants[name].hop // LABEL_HOP

    def read_window(self, start_frame: int, frame_count: int) -> dict[str, Tensor]:
        window = {}
        for name in self.layout.features:
            read_rows = self.read_audio_rows if name in self.layout.audio else self.read_visual_rows
            window[name] = torch.from_numpy(read_rows(name, start_frame, self.layout.count_rows(name, frame_count)))
        return window

    def read_audio_rows(self, name: str, start_frame: int, row_count: int) -> np.ndarray:
        """Pads with the first or last row, or with zeros for a waveform."""
        start = self.layout.count_rows(name, start_frame)
        rows = self.arrays[name][max(0, start) : start + row_count]
        if len(rows) == row_count:
            return rows
        indices = np.arange(row_count) - max(0, -start)
        padded = rows.take(indices, 0, mode="clip")
        if self.layout.features[name].is_zero_in_silence:
            padded[(indices < 0) | (indices >= len(rows))] = 0
        return padded

    def read_visual_rows(self, name: str, start_frame: int, row_count: int) -> np.ndarray:
        """Takes the video frame at the start of each label frame, and zeros after the end of the video."""
        variant = self.layout.variants[name]
        rows = np.zeros((row_count, *variant.shape), np.float32)
        if name in self.arrays:
            seconds = (start_frame / self.layout.rows_per_label + np.arange(row_count)).clip(0) / LABEL_RATE
            indices = (seconds * variant.rate + 1e-6).astype(int)
            stored = self.arrays[name][indices[0] : indices[-1] + 1]
            offsets = indices[indices - indices[0] < len(stored)] - indices[0]
            rows[: len(offsets)] = stored[offsets]
        return rows


@dataclass(frozen=True)
class WindowPlan:
    """The positions of the windows. Window k gives the label frames from `k * hop` to `(k + 1) * hop`."""

    hop: int  # in label frames
    margin: int  # the frames of a window that precede its first kept label frame
    clip: int  # the frames of a window
    rows_per_label: int

    def get_start_frame(self, window_index: int) -> int:
        return window_index * self.hop * self.rows_per_label - self.margin

    def list_kept_output_steps(self, step_count: int) -> list[int]:
        """Return, of a window's `step_count` output steps, the one at the center of each kept label frame."""
        centers = (self.margin + frame * self.rows_per_label + self.rows_per_label // 2 for frame in range(self.hop))
        return [center * step_count // self.clip for center in centers]


def plan_sliding_windows(model: SeldModel) -> WindowPlan:
    """Windows of `config.clip` frames start every `config.inference.hop` seconds. The central hop of each is kept."""
    layout, clip = model.layout, model.config.clip
    max_hop = clip // layout.rows_per_label
    hop = min(round(model.config.inference.hop * LABEL_RATE) or max_hop, max_hop)
    margin = (clip - hop * layout.rows_per_label) // 2
    return WindowPlan(hop, margin - margin % layout.alignment, clip, layout.rows_per_label)


def predict_activations(model: SeldModel, source: FeatureSource, rotations: int | None = None) -> np.ndarray:
    """Return the smoothed activations of a whole recording as (label frame, ...). Puts the model in eval mode.

    `rotations` overrides `config.inference.rotations`.
    """
    plan, smoothing = plan_sliding_windows(model), model.config.inference.smoothing
    window_indices = range(math.ceil(source.label_frame_count / plan.hop))
    activations = predict_windows(model, source, plan, window_indices, rotations)[: source.label_frame_count]
    return model.output_format.smooth(activations, smoothing * LABEL_RATE) if smoothing else activations


def predict_windows(
    model: SeldModel, source: FeatureSource, plan: WindowPlan, window_indices: range, rotations: int | None = None
) -> np.ndarray:
    """Return the kept activations of consecutive windows as (label frame, ...), without smoothing."""
    if model.training:
        model.eval()
    layout, rotations = model.layout, rotations or model.config.inference.rotations
    window_size = sum(layout.rows[name] * math.prod(layout.variants[name].shape) for name in layout.audio)
    cpu_batch_size = min(_MAX_CPU_BATCH_SIZE, _CPU_BATCH_VALUES // window_size)
    batch_size = max(
        _MIN_BATCH_SIZE, cpu_batch_size if model.device.type == "cpu" else _GPU_BATCH_VALUES // window_size
    )
    thresholds = model.thresholds.cpu().numpy()

    def read_batch(indices: Iterable[int]) -> Batch:
        windows = [source.read_window(plan.get_start_frame(index), plan.clip) for index in indices]
        return {name: torch.stack([window[name] for window in windows]) for name in layout.features}

    @torch.inference_mode()
    def predict_batch(batch: Batch) -> np.ndarray:
        views = [
            view[:, plan.list_kept_output_steps(view.shape[1])].flatten(0, 1).cpu().numpy()
            for view in iter_rotated_activations(model, to_device(batch, model.device), rotations)
        ]
        return model.output_format.average(views, thresholds) if len(views) > 1 else views[0]

    groups = list(itertools.batched(window_indices, batch_size))
    return np.concatenate(list(map_concurrently(predict_batch, map(read_batch, groups), len(groups), [model])))


def iter_rotated_activations(model: SeldModel, batch: Batch, rotations: int) -> Iterator[Tensor]:
    """Yield the activations of the batch, then those of channel-swapped copies, each rotated back."""
    yield model.compute_activations(batch)
    if rotations == 1:
        return
    swapper, clip_count = ChannelSwapper(model.config.format, model.layout.features), len(batch[model.layout.audio[0]])
    stride = 3 if swapper.count % 3 else 1  # spreads a few rotations over the different kinds of symmetry
    for rotation in range(1, min(rotations, swapper.count)):
        index = torch.full((clip_count,), rotation * stride % swapper.count, device=model.device)
        activations = model.compute_activations(swapper(batch, index))
        yield model.output_format.rotate(activations, swapper.select_symmetries(index).matrix.mT)
