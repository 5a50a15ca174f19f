"""Sliding-window prediction, one window at a time, on features that are still being computed."""

import math
from dataclasses import replace

import numpy as np

from seld_data.errors import SeldError
from seld_data.row_buffer import RowBuffer
from seld_data.units import LABEL_RATE
from seld_trainer.inference.windows import FeatureSource, plan_sliding_windows, predict_windows
from seld_trainer.models.seld_model import SeldModel

_SMOOTHING_DEVIATIONS = 3  # the radius of `Output.smooth`, in units of its `frames`
_MAX_LOOKAHEAD_FRAMES = 2  # label frames of context after the kept ones, in a window that `latency` has shifted


class ActivationStream:
    """Gives the activations of `predict_activations`, or with `latency`, an earlier approximation of them.

    A `latency` first reduces the future frames that smoothing uses. If that is not enough, it keeps frames closer to
    the end of each window, and runs windows more often.

    Args:
        model: An audio-only model.
        feature_delay: The seconds by which features trail the audio.
        latency: The upper limit of `latency_seconds`, or None.

    Attributes:
        latency_seconds: The longest time from the start of a label frame until its activations are returned.
        frame_count: The number of label frames returned so far.
    """

    def __init__(self, model: SeldModel, feature_delay: float, latency: float | None) -> None:
        self._model, self._plan = model, plan_sliding_windows(model)
        self._smoothing = model.config.inference.smoothing * LABEL_RATE
        self._past_frames = self._future_frames = math.ceil(_SMOOTHING_DEVIATIONS * self._smoothing)
        if latency is not None:
            self._fit_windows_to_latency(latency, feature_delay)
        window_frames = (self._plan.clip - self._plan.margin) / self._plan.rows_per_label
        self.latency_seconds = round(feature_delay + (window_frames + self._future_frames) / LABEL_RATE, 6)
        self.frame_count = self._window_count = 0
        self._unsmoothed = RowBuffer()

    def _fit_windows_to_latency(self, latency: float, feature_delay: float) -> None:
        plan = self._plan
        window_frames = plan.clip / plan.rows_per_label
        minimum = feature_delay + (1 + window_frames % 1) / LABEL_RATE
        if not minimum - 1e-9 <= latency < math.inf:
            raise SeldError(
                f"`latency={latency}` is out of range. With this model's features and this sample rate, it must be a "
                f"number of seconds from {math.ceil(round(minimum * 100, 6)) / 100}."
            )
        allowed_frames = (latency - feature_delay) * LABEL_RATE + 1e-6
        spare_frames = allowed_frames - (window_frames - plan.margin / plan.rows_per_label)
        self._future_frames = min(self._future_frames, max(0, math.floor(spare_frames)))
        if spare_frames < 0:
            margin_frames = math.ceil(window_frames - allowed_frames)
            remaining_frames = math.floor(window_frames) - margin_frames
            hop = min(plan.hop, remaining_frames - min(remaining_frames // 2, _MAX_LOOKAHEAD_FRAMES))
            self._plan = replace(plan, hop=hop, margin=margin_frames * plan.rows_per_label)

    def get_next_window(self) -> range:
        """Return the frames, in the unit of `ModelConfig.clip`, that `predict_next_window` will read."""
        start_frame = self._plan.get_start_frame(self._window_count)
        return range(start_frame, start_frame + self._plan.clip)

    def predict_next_window(self, source: FeatureSource) -> np.ndarray:
        """Return the (label frame, ...) activations that the next window completes, which may be none."""
        self._predict_pending_windows(source, self._window_count + 1)
        return self._emit_smoothed_activations(len(self._unsmoothed) - self._future_frames, len(self._unsmoothed))

    def predict_remaining_windows(self, source: FeatureSource) -> np.ndarray:
        """Return the remaining activations, once `source` has the end of the recording."""
        self._predict_pending_windows(source, math.ceil(source.label_frame_count / self._plan.hop))
        return self._emit_smoothed_activations(source.label_frame_count, source.label_frame_count)

    def _predict_pending_windows(self, source: FeatureSource, window_count: int) -> None:
        if indices := range(self._window_count, window_count):
            self._unsmoothed.append_rows(predict_windows(self._model, source, self._plan, indices))
            self._window_count = window_count

    def _emit_smoothed_activations(self, stop: int, context_stop: int) -> np.ndarray:
        start, self.frame_count = self.frame_count, max(self.frame_count, stop)
        context_start = max(0, start - self._past_frames)
        self._unsmoothed.discard_rows_before(context_start)
        activations = self._unsmoothed[context_start:context_stop]
        if self._smoothing:
            activations = self._model.output_format.smooth(activations, self._smoothing)
        return activations[start - context_start : self.frame_count - context_start]
