"""A corpus: its recordings, their files, splits and rooms, and its classes."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from seld_data.channel_files import get_audio_stem
from seld_data.corpus.metadata import SourceMetadata, merge_metadata
from seld_data.errors import SeldError
from seld_data.metadata_settings import SETTINGS_ORIGIN
from seld_data.storage.tables import normalize_name


def strip_clip_suffix(name: str) -> str:
    """The recording that a clip was cut from, if the clip is named as in the 2025 task. Other names are unchanged."""
    return re.sub(r"_deg\d+_start\d+$", "", name)


@dataclass(frozen=True)
class Recording:
    """One scene. Paths are absolute, and empty where there is no such file."""

    id: str
    split: str
    fold: str = ""
    room: str = ""
    foa: str = ""
    mic: str = ""
    labels: str = ""
    video: str = ""
    stereo: str = ""
    source: str = field(default="", compare=False)  # the directory or manifest that lists it
    metadata: SourceMetadata = field(default_factory=SourceMetadata)

    def get_path(self, kind: str, format: str) -> str:
        """The "audio", "labels" or "video" file."""
        return getattr(self, format if kind == "audio" else kind)

    @property
    def table_key(self) -> str:
        """The audio's path without its suffix, which selects its rows in a label table that lists several files."""
        path = self.foa or self.mic or self.stereo or self.labels
        return os.path.join(os.path.dirname(path), get_audio_stem(path))

    @property
    def room_key(self) -> tuple[str, str, str]:
        """Room numbers restart in every source, and in every synthetic fold."""
        return self.source, self.fold, normalize_name(self.room)

    @property
    def room_spellings(self) -> tuple[str, str, str]:
        """Three increasingly qualified names of the room, such as "4", "fold3_room4" and "starss/fold3_room4"."""
        in_fold = f"fold{self.fold}_room{self.room}" if self.fold else self.room
        return self.room, in_fold, f"{os.path.basename(self.source)}/{in_fold}"

    @property
    def session_key(self) -> tuple[str, str]:
        """Equal for clips cut from one recording, which are not independent."""
        return self.source, strip_clip_suffix(self.id)


@dataclass(frozen=True)
class Corpus:
    recordings: tuple[Recording, ...]
    classes: tuple[str, ...]
    classes_assumed: bool = field(default=False, compare=False)  # no class list was found, so they are STARSS's
    notes: tuple[str, ...] = field(default=(), compare=False)  # about skipped files

    def filter_by_format(self, format: str) -> "Corpus":
        """Drop the "eval" recordings that have no audio in `format`. In other splits, that is an error later."""
        kept = (r for r in self.recordings if r.split != "eval" or r.get_path("audio", format))
        return replace(self, recordings=tuple(kept))


def apply_metadata(corpus: Corpus, metadata: Mapping[str, Mapping[str, object]]) -> Corpus:
    """Add `metadata`, keyed by source, to the recordings. It must agree with the metadata that they already have."""

    def add_source_metadata(recording: Recording) -> Recording:
        if not (given := metadata.get(recording.source)):
            return recording
        merged = merge_metadata({recording.source: recording.metadata.known_fields, SETTINGS_ORIGIN: given})
        return replace(recording, metadata=SourceMetadata.from_mapping(merged))

    return replace(corpus, recordings=tuple(map(add_source_metadata, corpus.recordings)))


def get_common_microphone(recordings: Iterable[Recording], format: str) -> str:
    """Return the name of the microphone that all recordings share in `format`; see `seld_data.microphones`."""
    if format != "mic":
        return format
    arrays = {recording.metadata.array or "mic": recording for recording in recordings if recording.mic}
    if "stereo" in arrays:
        raise SeldError('audio.array gives the positions of microphones. For stereo, use `format="stereo"`.')
    if len(arrays) > 1:
        raise SeldError(
            f"{' and '.join(recording.mic for recording in arrays.values())} are from different arrays, and a model "
            "supports only one. Set the same `array` for both, or use separate caches."
        )
    return next(iter(arrays), "mic")


def get_room_names(recordings: Iterable[Recording]) -> dict[str, str]:
    """Map each recording id to the shortest unique name of its room, or to "" if it has no room."""
    listed = list(recordings)
    rooms = {recording.room_key: (*recording.room_spellings, "/".join(recording.room_key)) for recording in listed}
    name_counts = Counter(name for spellings in rooms.values() for name in {*spellings})
    return {r.id: r.room and next(name for name in rooms[r.room_key] if name_counts[name] == 1) for r in listed}
