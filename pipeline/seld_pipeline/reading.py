"""A recording's audio and labels, read as its source's metadata specifies."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from seld_data.corpus.metadata import SourceMetadata, read_directory_metadata
from seld_data.corpus.recordings import Recording
from seld_data.errors import SeldError
from seld_data.events import Events
from seld_data.events.parsing import TableParser
from seld_data.events.reading import read_label_batch
from seld_data.microphones import get_channel_count
from seld_data.units import LABEL_HOP, LABEL_RATE, SAMPLE_RATE
from seld_pipeline.audio.files import AudioFile, open_audio


def open_recording_audio(recording: Recording, format: str, listed_as: str = "", default_order: str = "") -> AudioFile:
    """Open the recording's file of `format`.

    Args:
        listed_as: The format that the corpus was loaded for, if it may differ from `format`.
        default_order: The FOA channel order if the metadata has none. With "", the file's header decides.
    """
    path, metadata = recording.get_path("audio", format), recording.metadata
    channels = metadata.channels
    if listed_as not in ("", format) and recording.get_path("audio", listed_as):  # `metadata` is of the other file
        channels = read_directory_metadata(os.path.dirname(path)).get("channels")
    order = (metadata.order or default_order) if format == "foa" else "acn"
    channel_count = get_channel_count(metadata.array if metadata.array and format == "mic" else format)
    return open_audio(path, order, channels or "", channel_count)


def is_format_stated(format: str, metadata: SourceMetadata) -> bool:
    """Whether the user has stated the ACN order or the array, which overrides the evidence of the signal."""
    return metadata.order == "acn" if format == "foa" else bool(metadata.array)


def read_recording_labels(
    recording: Recording, classes: Sequence[str], directions: bool = True, stereo: bool = False
) -> Events:
    """Read the label file. Without `directions` its rows need none, and for `stereo` they need no elevation."""
    return next(iter_recording_labels([recording], classes, directions, stereo))


def iter_recording_labels(
    recordings: Iterable[Recording], classes: Sequence[str], directions: bool = True, stereo: bool = False
) -> Iterator[Events]:
    """`read_recording_labels` for each of `recordings`. Neighbors with equal metadata are read as one batch."""
    for metadata, group in itertools.groupby(recordings, lambda recording: recording.metadata):
        indices = metadata.list_class_indices(len(classes))
        parser = TableParser([classes[index] for index in indices], metadata.columns or "", directions)
        files = [(Path(recording.labels), recording.table_key) for recording in group]
        for events in read_label_batch(parser, files, metadata.distance_unit or "", metadata.frame_ms or 100.0, stereo):
            yield events.map_classes(indices) if metadata.class_indices else events


def reject_label_overrun(recording: Recording, events: Events, sample_count: int) -> None:
    """Raise SeldError if the labels end more than the allowed overrun after the audio's `sample_count`."""
    overrun_frames = recording.metadata.get_key_settings("labels", "")["overrun"] * LABEL_RATE
    if events.end > sample_count // LABEL_HOP + 1 + overrun_frames:
        raise SeldError(
            f"{recording.labels} has labels past the end of the audio: to {events.end / LABEL_RATE:g} s of "
            f"{sample_count / SAMPLE_RATE:.1f} s. Check the pairing. If the labels' frames are not 100 ms long, state "
            "`frame_ms` in seldkit.toml; if the audio was cut, allow it with `settings={'labels.overrun': 'SECONDS'}`."
        )
