"""Opening audio for prediction, with metadata that is consistent with how the training audio was read."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from seld_data.corpus.metadata import METADATA_FILE, SourceMetadata, merge_metadata, read_directory_metadata
from seld_data.errors import SeldError
from seld_data.metadata_settings import SETTINGS_ORIGIN
from seld_data.microphones import get_channel_count
from seld_data.settings import Settings
from seld_pipeline.audio.containers import open_reader
from seld_pipeline.audio.extract import convert_array_to_model_audio
from seld_pipeline.audio.files import EIGENMIKE, MAX_AMPLITUDE, AudioFile, get_track_name_order, open_audio
from seld_pipeline.reading import is_format_stated
from seld_trainer.models.config import ModelConfig

_MAX_CHANNELS = 256


@dataclass(frozen=True)
class AudioInput:
    """One recording at 24 kHz, in the model's channel order."""

    chunks: Iterable[np.ndarray]  # each is (sample, channel)
    sample_count: int
    verify_format: bool  # false if the user has declared the ACN order or the array
    file: AudioFile | None = None


def convert_to_float(samples: np.ndarray, max_channels: int = _MAX_CHANNELS) -> np.ndarray:
    """Validate (sample, channel) floats or 16- or 32-bit integers, and return them as float32."""
    if samples.ndim != 2 or samples.shape[1] > max_channels:
        raise SeldError(f"The samples must be shaped (sample, channel), not {samples.shape}. Transpose them.")
    if samples.dtype in (np.int16, np.int32):
        return samples.astype(np.float32) / -np.float32(np.iinfo(samples.dtype).min)
    if samples.dtype.kind != "f":
        raise SeldError(f"The samples must be floats from -1 to 1, int16 or int32, not {samples.dtype}.")
    if not -MAX_AMPLITUDE < samples.min(initial=0) <= samples.max(initial=0) < MAX_AMPLITUDE:
        raise SeldError("The audio has samples that are NaN or far outside -1 to 1. Scale them to that range.")
    return samples.astype(np.float32, copy=False)


class AudioOpener:
    """Opens audio for the models in `configs`, which are (name, config) pairs. `metadata` is from the settings."""

    def __init__(self, configs: Sequence[tuple[str, ModelConfig]], metadata: Settings) -> None:
        self._configs, self._metadata, self._format = configs, metadata, configs[0][1].format
        if metadata.get("order", "acn") != "acn" and self._format != "foa":
            raise SeldError(f"audio.order={metadata['order']} describes FOA audio, and the format is {self._format}.")
        if metadata.get("array", self._format) != self._format and self._format != "mic":
            raise SeldError(f"audio.array describes the microphones of mic audio, and the format is {self._format}.")

    def read_metadata(self, path: Path) -> SourceMetadata:
        """Return the metadata for `open_file`. Raises SeldError if the file's channels are ambiguous."""
        declared = {
            f"the {METADATA_FILE} of {path}": read_directory_metadata(path.parent),
            SETTINGS_ORIGIN: self._metadata,
        }
        metadata = SourceMetadata.from_mapping(merge_metadata(declared))
        channel_count = 0
        # Ambisonic track names determine the order and the channels. `open_file` reports an unreadable file.
        with suppress(SeldError), open_reader(os.path.abspath(path)) as reader:
            channel_count = 0 if get_track_name_order(str(path), reader.track_names) else reader.channels
        return self._resolve_source_metadata(metadata, str(path), channel_count)

    def open_file(self, path: Path, metadata: SourceMetadata) -> AudioInput:
        file = open_audio(os.path.abspath(path), *self._get_read_options(metadata))
        return AudioInput(file.iter_chunks(), file.samples, self._needs_format_check(metadata), file)

    def open_array(self, samples: np.ndarray, sample_rate: int | None) -> AudioInput:
        if not sample_rate or sample_rate < 0 or sample_rate % 1:
            raise SeldError("An array needs its sample rate in whole Hz, as in sample_rate=48000.")
        samples = convert_to_float(samples, max_channels=min(len(np.atleast_1d(samples)), _MAX_CHANNELS))
        read_options, verify_format = self.resolve_read_options("the array", samples.shape[1])
        samples = convert_array_to_model_audio(samples, sample_rate, *read_options)
        return AudioInput([samples], len(samples), verify_format)

    def resolve_read_options(self, source: str, channel_count: int) -> tuple[tuple[str, str, int], bool]:
        """For samples without a file, return the result of `_get_read_options` and `AudioInput.verify_format`."""
        metadata = self._resolve_source_metadata(SourceMetadata.from_mapping(self._metadata), source, channel_count)
        return self._get_read_options(metadata), self._needs_format_check(metadata)

    def _get_read_options(self, metadata: SourceMetadata) -> tuple[str, str, int]:
        """Return the order, the channel selection and the expected channel count."""
        order = (metadata.order or "") if self._format == "foa" else "acn"
        return order, metadata.channels or "", get_channel_count(metadata.array or self._format)

    def _needs_format_check(self, metadata: SourceMetadata) -> bool:
        return not is_format_stated(self._format, metadata)

    def _resolve_source_metadata(self, metadata: SourceMetadata, source: str, channel_count: int) -> SourceMetadata:
        """Fill in the models' array. `channel_count` is 0 if the order and the channels need no declaration."""
        array = metadata.array if self._format == "mic" else None
        for name, config in self._configs:
            if (array := array or config.microphone) != config.microphone:
                raise SeldError(f"The audio is from another array than {name} was trained on. Train on this array.")
            for reading in config.readings if channel_count else ():
                if reading["order"] != "acn" and not metadata.order:
                    raise SeldError(
                        f"{name} was trained on {reading['order']} files, so the order of {source} is unclear. State "
                        f"it with {_format_advice('order', reading['order'])} or {_format_advice('order', 'acn')}."
                    )
                if "channels" in reading and not metadata.channels:
                    _require_unambiguous_channels(reading["channels"], name, source, channel_count)
        is_default = array == self._format and not metadata.array == array == "mic"
        return replace(metadata, array=None if is_default else array)


def _require_unambiguous_channels(training_channels: str, model_name: str, source: str, channel_count: int) -> None:
    """Raise SeldError if the audio may need the channel selection that the training audio needed."""
    selected = [*map(int, training_channels.split(","))]
    in_standard_order = selected == sorted(selected) or training_channels == EIGENMIKE
    if channel_count < len(selected) or (channel_count == len(selected) and in_standard_order):
        return
    choices = []
    if max(selected) <= channel_count:
        choices.append(f"{_format_advice('channels', training_channels)} if it was recorded like those")
    if channel_count == len(selected):
        identity = ",".join(str(index + 1) for index in range(channel_count))
        choices.append(f"{_format_advice('channels', identity)} if it is already in the standard order")
    raise SeldError(
        f"{model_name} was trained on channels {training_channels} of its files, so how to read the {channel_count} "
        f"channels of {source} is unclear. State them with {', or '.join(choices) or 'the setting audio.channels'}."
    )


def _format_advice(key: str, value: str) -> str:
    return f'`settings={{"audio.{key}": "{value}"}}`'
