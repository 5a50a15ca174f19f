"""Prediction on one recording, given as a file or an array. No cache is involved."""

import copy
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from seld_data.corpus.prediction_inputs import validate_audio_format
from seld_data.devices import validate_device_name
from seld_data.display import Table, TableDisplayMixin
from seld_data.errors import SeldError
from seld_data.events import Events
from seld_data.events.spans import Span, build_spans
from seld_data.features import Variant, configure_feature, is_feature_setting
from seld_data.metadata_settings import split_metadata_settings
from seld_data.migrations.variants import adopt_stored_code_hash
from seld_data.settings import Settings
from seld_pipeline.audio.arrays import get_array_backend
from seld_pipeline.audio.extract import iter_audio_feature_rows
from seld_pipeline.audio.fingerprinting import AudioFingerprinter
from seld_pipeline.extractor import Extractor, make_extractor, resolve_variant
from seld_pipeline.spooling import RowSpool, RowStream, spool_feature_rows
from seld_pipeline.threads import limit_to_one_thread
from seld_trainer.inference.concurrency import iter_until_canceled
from seld_trainer.inference.ensemble import Ensemble
from seld_trainer.inference.windows import ArraySource, RowArray
from seld_trainer.models.seld_model import SeldModel
from seld_trainer.runs.loading import load_model
from seldkit.arguments import StrPath, to_optional_path
from seldkit.audio_input import AudioInput, AudioOpener


@dataclass(frozen=True, repr=False)
class Prediction(TableDisplayMixin):
    """The events detected in one recording. It displays as the table of its `spans`."""

    events: Events  # one row for each source in each 100 ms frame
    confidence: np.ndarray  # (row,): the activity of each
    classes: Sequence[str]

    @property
    def spans(self) -> list[Span]:
        """The events merged over consecutive frames, with start and end in seconds."""
        return build_spans(self.events, self.confidence, self.classes)

    def to_tables(self) -> list[Table]:
        return self.spans.to_tables()  # type: ignore[attr-defined]


class Predictor:
    """Detects the events in recordings: `Predictor("runs/swift-foa")("talk.wav").spans`.

    Args:
        *runs: A run or a `SeldModel`, or several of one format as an ensemble. A `SeldModel` is copied.
        settings: Inference settings such as {"threshold": 0.4}, and input metadata such as {"audio.order": "fuma"}.
        detector_weights, resnet_weights: For an audio-visual run, the weights files of its video features.
        tagger_weights: For a swift-pretrained run, the file mn10_as_mAP_471.pt, to use instead of the download.
        trust_code: Whether to import custom code that the runs name and that is not trusted yet.
        device: "cpu", "cuda", "cuda:N", "mps", or "auto", which is a CUDA GPU if there is one.
    """

    def __init__(
        self,
        *runs: StrPath | SeldModel,
        settings: Settings | None = None,
        detector_weights: StrPath | None = None,
        resnet_weights: StrPath | None = None,
        tagger_weights: StrPath | None = None,
        trust_code: bool = False,
        device: str = "auto",
    ) -> None:
        self._device_name = validate_device_name(device)
        metadata, self.settings = split_metadata_settings(settings or {})
        if fixed_keys := list(filter(is_feature_setting, self.settings)):
            raise SeldError(f"{', '.join(fixed_keys)} cannot change after training.")
        self._weights = {
            "detector_weights": detector_weights,
            "resnet_weights": resnet_weights,
            "tagger_weights": tagger_weights,
        }
        self._variants: list[tuple[Variant, str]] = []  # resolved on first use, which may download weights
        self._names = ["The model" if isinstance(run, SeldModel) else os.fspath(run) for run in runs]
        models = [
            copy.deepcopy(run) if isinstance(run, SeldModel) else load_model(run, trust_code=trust_code) for run in runs
        ]
        if len({model.config.format for model in models}) != 1:
            raise SeldError("Give one or more runs, all of one format.")
        self.format, self.classes = models[0].config.format, models[0].config.classes
        self.ensemble = Ensemble(models, self._names, self.settings, device)
        self._models = list(zip(self._names, models, strict=True))
        self.opener = AudioOpener([(name, model.config) for name, model in self._models], metadata)
        self.format_advice = "a run trained on {}"  # how the user selects another format
        self.visual_models = [name for name, model in self._models if model.layout.visual]

    def __call__(
        self, audio: StrPath | np.ndarray, video: StrPath | None = None, *, sample_rate: int | None = None
    ) -> Prediction:
        """Detect the events in one recording.

        Args:
            audio: A file, or samples shaped (sample, channel): floats from -1 to 1, or 16- or 32-bit integers.
            video: The recording's 360-degree video, for an audio-visual run.
            sample_rate: The array's sample rate in Hz. It is required for an array, and not allowed for a file.
        """
        if not video:
            self.require_audio_only()
        if not isinstance(audio, str | os.PathLike):
            return self.predict_recording(self.opener.open_array(np.asarray(audio), sample_rate), video)
        if sample_rate is not None:
            raise SeldError("A file states its own sample rate. Give sample_rate only with an array.")
        validate_audio_format(Path(audio), self.format, self._names[0])
        return self.predict_recording(self.opener.open_file(Path(audio), self.opener.read_metadata(Path(audio))), video)

    def require_audio_only(self) -> None:
        """Raise SeldError if a model needs video."""
        if self.visual_models:
            raise SeldError(f'{self.visual_models[0]} is audio-visual. Pass the recording\'s video as `video="FILE"`.')

    @limit_to_one_thread()  # idle BLAS threads would spin on the cores that torch needs
    def predict_recording(self, audio: AudioInput, video: StrPath | None) -> Prediction:
        """Detect the events in opened audio. Without `video`, visual features are zero."""
        fingerprinter = AudioFingerprinter(self.format)
        chunks = fingerprinter.process_chunks(audio.chunks) if audio.verify_format else audio.chunks
        chunks = iter_until_canceled(chunks)
        with ExitStack() as stack:
            rows = self._compute_audio_features(audio, chunks, stack)
            if video:
                rows |= self._compute_video_features(video, stack)
            sources = [
                ArraySource(layout, {name: rows[v.key] for name, v in layout.variants.items() if v.key in rows})
                for layout in (model.layout for model in self.ensemble.models)
            ]
            events, confidence = self.ensemble.predict_events(sources)
        deque(chunks, maxlen=0)  # the reader detects a truncated file at its end
        if mismatch := fingerprinter.describe_format_mismatch(self.format_advice):
            raise SeldError(f"{audio.file.path if audio.file else 'The array'} {mismatch}")
        return Prediction(events, confidence, self.classes)

    def _compute_audio_features(
        self, audio: AudioInput, chunks: Iterator[np.ndarray], stack: ExitStack
    ) -> dict[str, RowArray]:
        extractors = [make_extractor(v, weights) for v, weights in self.resolve_variants() if v.source == "audio"]
        # One core extracts faster than a CUDA context starts, so "auto" keeps audio features on the CPU.
        arrays = get_array_backend(self.ensemble.device if "cuda" in self._device_name else "cpu")
        blocks = stack.enter_context(closing(iter_audio_feature_rows(chunks, audio.sample_count, extractors, arrays)))
        is_single_feature = len(extractors) == len(self._models) == 1
        if is_single_feature and type(extractors[0]).postprocess_rows is Extractor.postprocess_rows:
            variant = extractors[0].variant
            return {variant.key: RowStream((block[0] for block in blocks), audio.sample_count // variant.hop)}
        return {**spool_feature_rows(blocks, extractors, stack, in_memory=audio.file is None)}

    def _compute_video_features(self, video: StrPath, stack: ExitStack) -> dict[str, RowSpool]:
        spools: dict[str, RowSpool] = {}
        variants = [(variant, weights) for variant, weights in self.resolve_variants() if variant.source == "video"]
        for rate in {variant.rate for variant, _ in variants}:
            from seld_pipeline.visual.extractors import iter_video_rows

            extractors = [make_extractor(variant, weights) for variant, weights in variants if variant.rate == rate]
            blocks = iter_video_rows(os.path.abspath(video), extractors, self.ensemble.device)
            spools |= spool_feature_rows(iter_until_canceled(blocks), extractors, stack)
        return spools

    def resolve_variants(self) -> list[tuple[Variant, str]]:
        """Return each distinct variant that the models read, with the path of its weights or ""."""
        if self._variants:
            return self._variants
        resolved = {}
        for model_name, model in self._models:
            settings = model.config.get_feature_settings()
            for name, expected in model.layout.variants.items():
                feature = configure_feature(name, settings)
                option = feature.weights_option
                variant, weights = resolve_variant(feature, settings, given=to_optional_path(self._weights.get(option)))
                variant = adopt_stored_code_hash(variant, [expected])
                if variant.key != expected.key:
                    advice = f'Pass those as `{option}="FILE"`' if option else "Restore the feature, or train again"
                    raise SeldError(f"{model_name} was trained with other {name} weights or code. {advice}.")
                resolved[variant.key] = variant, weights
        self._variants = list(resolved.values())
        return self._variants
