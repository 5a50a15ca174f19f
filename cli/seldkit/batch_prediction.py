"""Prediction on files and directories of audio, with the results written to files."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from seld_data.corpus.classes import CLASSES_FILE, format_classes_file, read_directory_classes
from seld_data.corpus.metadata import SourceMetadata
from seld_data.corpus.prediction_inputs import PredictionInput, find_audio_split, find_prediction_inputs
from seld_data.errors import SeldError
from seld_data.events import format_dcase_csv
from seld_data.events.spans import format_spans_csv, format_tracks_json
from seld_data.progress import create_progress_bar
from seld_data.provenance import Provenance, hash_file_xxh3, hash_json
from seld_data.settings import Settings
from seld_data.spectrograms import TimeRange, resolve_time_range
from seld_data.storage.protected_writer import PREDICTIONS, ProtectedWriter, back_up_file
from seld_data.storage.saved_model import resolve_model_path
from seld_pipeline.threads import limit_to_one_thread
from seld_trainer.runs.lookup import find_default_run
from seld_trainer.runs.record import open_run_if_trained
from seld_trainer.runs.results import build_model_provenance, build_provenance
from seldkit.arguments import StrPath, StrPaths, to_optional_path, to_paths

if TYPE_CHECKING:
    from seldkit.audio_input import AudioInput
    from seldkit.prediction import Prediction, Predictor

type _RecordingResult = tuple[AudioInput, Prediction, Provenance]

log = logging.getLogger("seldkit")
_LEDGER_KINDS = {
    ".csv": PREDICTIONS,
    ".events.csv": PREDICTIONS,
    ".tracks.json": PREDICTIONS,
    ".png": "picture",
    ".overlay.mp4": PREDICTIONS,
}


class PredictionFailed(SeldError):
    """Some recordings could not be predicted. The files of the others are in `written`."""

    def __init__(self, messages: Sequence[str], written: list[Path]) -> None:
        super().__init__("\n".join(messages))
        self.messages, self.written = messages, written


def predict(
    runs: StrPaths | None,
    audio: StrPaths,
    out: StrPath,
    *,
    video: StrPath | None = None,
    picture: bool = False,
    picture_range: TimeRange | None = None,
    overlay: bool = False,
    settings: Settings | None = None,
    detector_weights: StrPath | None = None,
    resnet_weights: StrPath | None = None,
    tagger_weights: StrPath | None = None,
    trust_code: bool = False,
    force: bool = False,
    device: str = "auto",
) -> list[Path]:
    """Detect the events in audio files, and write the DCASE file NAME.csv, NAME.events.csv and NAME.tracks.json.

    Args:
        runs: A run, or several as an ensemble. With None, the default run.
        audio: Files, or directories of them.
        out: The output directory.
        video: The 360-degree video of one recording, or a directory of videos, which pair with the audio by name.
        picture: Also plot each recording's spectrogram and events, as NAME.png.
        picture_range: The start and end in seconds of the part to plot. It implies `picture`.
        overlay: Also draw the events over each video, as NAME.overlay.mp4.
        settings: Inference settings such as {"threshold": 0.4}, and input metadata such as {"audio.order": "fuma"}.
        detector_weights: For an audio-visual run, the person detector's weights file.
        resnet_weights: For an audio-visual run, the ResNet-18 weights file.
        tagger_weights: For a swift-pretrained run, the file mn10_as_mAP_471.pt, to use instead of the download.
        trust_code: Whether to import custom code that the runs name and that is not trusted yet.
        force: Replace the results of another run or recording, and edited files, which are kept as NAME.bak.
        device: "cpu", "cuda", "cuda:N", "mps", or "auto", which is a CUDA GPU if there is one.

    Returns:
        The files written.

    Raises:
        SeldError: Lists every recording that failed, after all the others are written.
    """
    paths = [*map(resolve_model_path, to_paths(runs or ()))] or [find_default_run().path]
    records = [record for path in paths if (record := open_run_if_trained(path))]
    from seldkit.prediction import Predictor  # imports torch, so a wrong run path is reported first

    predictor = Predictor(
        *paths,
        settings=settings,
        detector_weights=detector_weights,
        resnet_weights=resnet_weights,
        tagger_weights=tagger_weights,
        trust_code=trust_code,
        device=device,
    )
    if records:
        provenance = build_provenance(records, predictor.settings, None)
    else:  # a saved pretrained detector
        provenance = build_model_provenance(predictor.ensemble.models[0], predictor.settings)
    writer = PredictionWriter(predictor, Path(out), provenance, picture, picture_range, overlay, force)
    return writer.write_predictions(audio, video, paths[0])


@dataclass
class PredictionWriter:
    """Predicts on recordings, and writes their files through a `ProtectedWriter`. `predict` documents the options."""

    predictor: "Predictor"
    directory: Path
    provenance: Provenance
    picture: bool
    picture_range: TimeRange | None
    overlay: bool
    force: bool

    def __post_init__(self) -> None:
        self.picture_range = self.picture_range and resolve_time_range(self.picture_range)
        enabled = {".png": self.picture or self.picture_range, ".overlay.mp4": self.overlay}
        self.suffixes = [suffix for suffix in _LEDGER_KINDS if enabled.get(suffix, True)]
        self.writers = {kind: ProtectedWriter(kind, self.force) for kind in _LEDGER_KINDS.values()}
        self.written: list[Path] = []
        self._has_classes_file = read_directory_classes(self.directory) == tuple(self.predictor.classes)

    def write_predictions(self, audio: StrPaths, video: StrPath | None, model_name: object) -> list[Path]:
        """Return the files written. `model_name` identifies the predictor in error messages."""
        inputs = find_prediction_inputs(to_paths(audio), self.predictor.format, to_optional_path(video), model_name)
        metadata = {recording: self.predictor.opener.read_metadata(recording.audio) for recording in inputs}
        self.validate_inputs(metadata)
        from seld_trainer.inference.concurrency import map_concurrently

        def predict_or_return_error(recording: PredictionInput) -> _RecordingResult | SeldError:
            try:
                return self.predict_recording_result(recording, metadata[recording])
            except SeldError as error:
                return error

        failures = []
        results = map_concurrently(predict_or_return_error, inputs, len(inputs), self.predictor.ensemble.models)
        with limit_to_one_thread(), closing(results):  # otherwise each worker would lift the limit for the others
            for recording in create_progress_bar("predicting", "file", len(inputs), iterable=inputs):
                result = next(results)
                self.remove_outputs(recording.name)
                try:
                    if isinstance(result, SeldError):
                        raise result
                    self.write_output_files(recording, result)
                except SeldError as error:
                    failures.append(str(error))
        if failures:
            raise PredictionFailed([*dict.fromkeys(failures)], self.written)
        return self.written

    def validate_inputs(self, inputs: Mapping[PredictionInput, SourceMetadata]) -> None:
        """Raise any error that concerns the whole call, before a file is written or removed."""
        if not any(recording.video for recording in inputs):
            self.predictor.require_audio_only()
        self.predictor.resolve_variants()
        if not self._has_classes_file:
            self.writers[PREDICTIONS].require_overwritable([self.directory / CLASSES_FILE], self.provenance)
        for recording, metadata in inputs.items():
            name, video = recording.name, recording.video
            if existing := [suffix for suffix in self.suffixes if (self.directory / f"{name}{suffix}").exists()]:
                provenance = self._build_provenance(recording, metadata)
                for suffix in existing:
                    self.writers[_LEDGER_KINDS[suffix]].require_overwritable(
                        [self.directory / f"{name}{suffix}"], provenance
                    )
            if ".overlay.mp4" in self.suffixes and not video:
                raise SeldError(f'`overlay=True` needs the video of {name}. Pass it as `video="FILE"`.')
            if self.predictor.visual_models and not video:
                log.warning(f"{name} has no video; its visual features are set to zero.")

    def _build_provenance(self, recording: PredictionInput, metadata: SourceMetadata) -> Provenance:
        digests = [hash_file_xxh3(path) for path in (recording.audio, recording.video) if path]
        read_settings = metadata.get_key_settings("audio", self.predictor.format)
        data, split = hash_json(digests, read_settings), find_audio_split(recording.audio)
        return replace(self.provenance, data=data, recording=digests[0], split=split)

    def remove_outputs(self, name: str) -> None:
        for suffix, kind in _LEDGER_KINDS.items():
            path = self.directory / f"{name}{suffix}"
            if (previous := self.writers[kind].get_provenance(path)) and not previous.recording:
                back_up_file(path)  # its ledger entry does not show that it is from this recording
            self.writers[kind].remove_if_unmodified(path)

    def predict_recording_result(self, recording: PredictionInput, metadata: SourceMetadata) -> _RecordingResult:
        """Writes nothing, so several threads may call it at once."""
        audio = self.predictor.opener.open_file(recording.audio, metadata)
        prediction = self.predictor.predict_recording(audio, recording.video)
        return audio, prediction, self._build_provenance(recording, metadata)

    def write_output_files(self, recording: PredictionInput, result: _RecordingResult) -> None:
        (audio, prediction, provenance), writer = result, self.writers[PREDICTIONS]
        files = {suffix: self.directory / f"{recording.name}{suffix}" for suffix in self.suffixes}
        if not self._has_classes_file:
            writer.write_text(self.directory / CLASSES_FILE, format_classes_file(prediction.classes), self.provenance)
            self._has_classes_file = True
        writer.write_text(files[".csv"], format_dcase_csv(prediction.events), provenance)
        spans = prediction.spans
        writer.write_text(files[".events.csv"], format_spans_csv(spans), provenance)
        writer.write_text(files[".tracks.json"], format_tracks_json(spans), provenance)
        if ".png" in files:
            from seld_pipeline.audio.overview import compute_overview_spectrogram
            from seld_trainer.report.pictures import plot_timeline, save_figure

            spectrogram = compute_overview_spectrogram(str(recording.audio), self.picture_range)
            figure = plot_timeline(recording.name, spectrogram, None, prediction.events, prediction.classes)
            save_figure(figure, files[".png"], writer.force, provenance)
        if ".overlay.mp4" in files:
            from seld_pipeline.visual.overlay import write_overlay

            assert audio.file
            with writer.write_file(files[".overlay.mp4"], provenance) as temporary_path:
                write_overlay(temporary_path, str(recording.video), audio.file, prediction.events, prediction.classes)
        self.written += files.values()
