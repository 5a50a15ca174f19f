"""Prediction on audio that arrives in chunks."""

import logging
from collections import deque

import numpy as np

from seld_data.errors import SeldError
from seld_data.events import NO_EVENTS, Events
from seld_data.events.tracking import Tracker, TrackUpdate
from seld_data.settings import Settings
from seld_data.units import LABEL_HOP, SAMPLE_RATE
from seld_pipeline.audio.extract import validate_sample_rate
from seld_pipeline.audio.fingerprinting import AudioFingerprinter
from seld_pipeline.audio.streaming import ChunkConverter, FeatureStream, measure_resampler_delay
from seld_pipeline.extractor import make_extractor
from seld_trainer.inference.streaming import ActivationStream
from seld_trainer.inference.windows import ArraySource
from seld_trainer.models.seld_model import SeldModel
from seldkit.arguments import StrPath
from seldkit.audio_input import convert_to_float
from seldkit.prediction import Predictor

log = logging.getLogger("seldkit")
_FORMAT_CHECK_SAMPLES = 10 * SAMPLE_RATE
_WARNING_INTERVAL_SECONDS = 60


class StreamingPredictor:
    """Detects the events in one stream of any length, in constant memory. The chunk sizes do not affect the result.

    Args:
        model: An audio-only run, saved model or `SeldModel`.
        sample_rate: The stream's sample rate in Hz.
        latency: An upper limit for `latency_seconds`. With None, the rows are those of `Predictor`.
        settings, tagger_weights, trust_code, device: As for `Predictor`.

    Attributes:
        latency_seconds: A frame's rows are returned at most this many seconds of audio after the frame's start.
        classes: The class names.
        confidence: (row,), the activity of each row that the last call returned.
        track_updates: A `TrackUpdate` for each event that started, moved or ended in the last call.
    """

    def __init__(
        self,
        model: StrPath | SeldModel,
        sample_rate: int,
        *,
        latency: float | None = None,
        settings: Settings | None = None,
        tagger_weights: StrPath | None = None,
        trust_code: bool = False,
        device: str = "auto",
    ) -> None:
        validate_sample_rate(sample_rate)
        self._predictor = Predictor(
            model, settings=settings, tagger_weights=tagger_weights, trust_code=trust_code, device=device
        )
        if self._predictor.visual_models:
            raise SeldError(f"{self._predictor.visual_models[0]} needs video, and a stream has only audio.")
        [loaded_model] = self._predictor.ensemble.models
        self._layout, self._sample_rate, self.classes = loaded_model.layout, sample_rate, self._predictor.classes
        self._features = FeatureStream([make_extractor(*pair) for pair in self._predictor.resolve_variants()])
        feature_delay = self._features.delay_samples / SAMPLE_RATE + measure_resampler_delay(int(sample_rate))
        self._activations = ActivationStream(loaded_model, feature_delay, latency)
        self._tracker = Tracker(self.classes)
        self.latency_seconds = self._activations.latency_seconds
        self.confidence = np.empty(0)
        self.track_updates: list[TrackUpdate] = []
        self._converter: ChunkConverter | None = None
        self._unverified: list[np.ndarray] | None = None  # the first seconds, if their format must be verified
        self._input_count = self._next_warning_index = 0
        self._is_flushed = False

    def process_chunk(self, samples: np.ndarray) -> Events:
        """Add audio, and return the rows that it completes, with frames counted from the start of the stream.

        Args:
            samples: (sample, channel), of any length: floats from -1 to 1, or 16- or 32-bit integers. NaN and
                infinite samples are replaced by zeros, with a warning.
        """
        if self._is_flushed:
            raise SeldError("flush_buffer has ended this stream. Create another StreamingPredictor.")
        samples = convert_to_float(self._zero_non_finite_samples(np.asarray(samples)))
        self._converter = self._converter or self._create_chunk_converter(samples.shape[1])
        converted = self._converter.convert_chunk(samples)
        self._input_count += len(samples)
        self._append_samples(converted)
        return self._decode_activations(self._predict_complete_windows())

    def flush_buffer(self) -> Events:
        """End the stream, and return the remaining rows. `track_updates` then ends every open event."""
        self.confidence, self.track_updates = np.empty(0), []
        was_flushed, self._is_flushed = self._is_flushed, True
        sample_count = int(self._input_count * SAMPLE_RATE // self._sample_rate)
        if was_flushed or not self._converter or sample_count < LABEL_HOP:
            return NO_EVENTS
        empty_chunk = np.empty((0, self._converter.channel_count), np.float32)
        self._append_samples(self._converter.convert_chunk(empty_chunk, is_last=True))
        self._verify_audio_format()
        parts = self._predict_complete_windows()
        self._features.compute_remaining_rows(sample_count)
        parts.append(self._activations.predict_remaining_windows(ArraySource(self._layout, self._features.buffers)))
        events = self._decode_activations(parts)
        self.track_updates += self._tracker.end_expired_tracks()
        return events

    def _zero_non_finite_samples(self, samples: np.ndarray) -> np.ndarray:
        if samples.dtype.kind != "f" or np.isfinite(samples).all():
            return samples
        if self._input_count >= self._next_warning_index:
            self._next_warning_index = self._input_count + _WARNING_INTERVAL_SECONDS * self._sample_rate
            seconds = self._input_count / self._sample_rate
            log.warning(f"The stream has NaN or infinite samples after {seconds:.1f} s. They are replaced by zeros.")
        return np.nan_to_num(samples, posinf=0, neginf=0)

    def _create_chunk_converter(self, channel_count: int) -> ChunkConverter:
        read_options, verify_format = self._predictor.opener.resolve_read_options("the stream", channel_count)
        self._unverified = [] if verify_format else None
        return ChunkConverter(self._sample_rate, channel_count, *read_options)

    def _append_samples(self, samples: np.ndarray) -> None:
        self._features.append_samples(samples)
        if self._unverified is not None:
            self._unverified.append(samples)
            if self._input_count * SAMPLE_RATE > _FORMAT_CHECK_SAMPLES * self._sample_rate:
                self._verify_audio_format()

    def _verify_audio_format(self) -> None:
        chunks, self._unverified = self._unverified, None
        fingerprinter = AudioFingerprinter(self._predictor.format)
        deque(fingerprinter.process_chunks(chunks or []), maxlen=0)
        if mismatch := fingerprinter.describe_format_mismatch(self._predictor.format_advice):
            raise SeldError(f"The stream {mismatch}")

    def _predict_complete_windows(self) -> list[np.ndarray]:
        parts = []
        while self._features.compute_rows_before(self._activations.get_next_window().stop * self._layout.hop):
            parts.append(self._activations.predict_next_window(ArraySource(self._layout, self._features.buffers)))
            for name, buffer in self._features.buffers.items():
                buffer.discard_rows_before(self._layout.count_rows(name, self._activations.get_next_window().start))
        return parts

    def _decode_activations(self, parts: list[np.ndarray]) -> Events:
        """`parts` are the most recent activations. Sets `confidence` and `track_updates`."""
        if not any(map(len, parts)):
            self.confidence, self.track_updates = np.empty(0), []
            return NO_EVENTS
        activations, frame_count = np.concatenate(parts), self._activations.frame_count
        ensemble = self._predictor.ensemble
        events, self.confidence = ensemble.decode_events(activations, ensemble.thresholds)
        events.table[:, 0] += frame_count - len(activations)
        self.track_updates = self._tracker.update_tracks(events, self.confidence, frame_count)
        return events
