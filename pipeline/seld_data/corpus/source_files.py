"""Lists the files below a directory and groups them by recording, for caching, prediction and scoring."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from seld_data.channel_files import get_audio_stem, merge_channel_files
from seld_data.corpus.path_inference import parse_format_names, parse_split_names
from seld_data.errors import SeldError
from seld_data.label_tables import is_event_list_file
from seld_data.storage.protected_writer import find_prediction_files
from seld_data.units import FORMATS

_LOSSY = (".ogg", ".oga", ".opus", ".mp3", ".m4a", ".aac")
_RARE = (".sph", ".nist", ".sf", ".ircam", ".voc", ".paf", ".pvf", ".avr", ".svx", ".8svx", ".sd2", ".mka", ".wv")
_COMMON = (".wav", ".wave", ".bwf", ".amb", ".rf64", ".w64", ".flac", ".caf", ".aif", ".aiff", ".aifc", ".au", ".snd")
AUDIO_SUFFIXES = (*_COMMON, *_RARE, *_LOSSY)
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mkv", ".webm", ".mov", ".avi", ".mpg", ".mpeg", ".mts", ".wmv", ".insv", ".360")
_KINDS = {
    **dict.fromkeys(AUDIO_SUFFIXES, "audio"),
    **dict.fromkeys(VIDEO_SUFFIXES, "video"),
    **dict.fromkeys((".csv", ".tsv"), "labels"),
    ".txt": "text",  # "labels" if it is an event list
    **dict.fromkeys((".wma", ".ape", ".xlsx", ".xls", ".ods", ".jams", ".textgrid"), "unsupported"),
}
_FORMAT_SUFFIX = re.compile(rf"(?:^|[-_.])({'|'.join(FORMATS)})$", re.IGNORECASE)
_ROLE = re.compile(
    rf"(?<![a-z])({'|'.join(FORMATS)}|audio|wavs?|videos?|metadata|labels?|annotations?|dev)(?![a-z\d])", re.IGNORECASE
)
RAVEN_SUFFIX = re.compile(r"(\.table\.\d+)?\.selections$|\.birdnet\.selection\.table$", re.IGNORECASE)

RecordingFiles = dict[str, "DiscoveredFile"]  # one recording's files, keyed by role: a format, "labels" or "video"
RoleGetter = Callable[["DiscoveredFile"], str]


def parse_number_after(word: str, name: str) -> str:
    """The number after a word in a name, such as "3" for "fold" in fold3_room4_mix001, or ""."""
    match = re.search(rf"(?<![a-z]){word}[-_]?(\d+)", name, re.IGNORECASE)
    return str(int(match[1])) if match else ""


@dataclass(frozen=True)
class DiscoveredFile:
    path: str
    kind: str  # "audio", "video", "labels", "predictions", "text" or "unsupported"
    name: str  # without its suffix
    source: str
    directories: tuple[str, ...]  # from the source down to the file

    def parse_number_after(self, word: str) -> str:
        return parse_number_after(word, self.name)

    @property
    def splits(self) -> set[str]:
        """The splits that the names of its directories mention."""
        return {split for directory in self.directories for split in parse_split_names(directory)}

    @property
    def directory(self) -> str:
        return self.path.rpartition(os.sep)[0] or os.sep

    @property
    def format_evidence(self) -> dict[str, str]:
        """Maps each format that its name or directories mention to where it is mentioned."""
        evidence = {format: f"the directory {f}" for f in self.directories for format in parse_format_names(f)}
        tag = _FORMAT_SUFFIX.search(self.path.rpartition(os.sep)[2].rpartition(".")[0])
        return evidence | ({tag[1].lower(): "its name"} if tag else {})


def _is_cache_or_run(files: list[str]) -> bool:
    """Other programs write a run.json too, so that file alone does not identify a run."""
    is_run = "run.json" in files and not {".lock", "progress.json", "best.pt"}.isdisjoint(files)
    return is_run or "seldkit-cache.json" in files


def walk_directory(top: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each directory from the absolute path `top` down, with its sorted file names.

    Symbolic links are followed, except in cycles. Hidden entries, __MACOSX, caches and runs are skipped.
    """
    if not os.path.isdir(top):
        raise SeldError(f"There is no directory {top}.")

    def raise_listing_error(error: OSError) -> None:
        raise SeldError(f"Cannot list {error.filename}: {error.strerror}.")

    ancestors = {top: {os.path.realpath(top)}}
    for directory, children, files in os.walk(top, onerror=raise_listing_error, followlinks=True):
        if directory != top and _is_cache_or_run(files):
            children.clear()
            continue
        visible = [child for child in children if not child.startswith((".", "__MACOSX"))]
        real = {child: os.path.realpath(os.path.join(directory, child)) for child in visible}
        children[:] = sorted(child for child in real if real[child] not in ancestors[directory])
        ancestors |= {os.path.join(directory, child): ancestors[directory] | {real[child]} for child in children}
        yield directory, sorted(file for file in files if not file.startswith("."))


def find_files(root: Path, kind: str | None = None) -> Iterator[DiscoveredFile]:
    """Yield the files below `root` that have a known suffix, or only those of one `kind`."""
    top = os.path.abspath(root)
    for directory, names in walk_directory(top):
        directories, prefix = Path(directory).relative_to(top).parts, os.path.join(directory, "")
        paths = {prefix + name for name in names}
        audio_paths = [path for path in paths if path.lower().endswith(AUDIO_SUFFIXES)]
        for path in sorted([*merge_channel_files(audio_paths), *paths.difference(audio_paths)]):
            stem, suffix = os.path.splitext(path[len(prefix) :])
            file_kind, stem = _KINDS.get(suffix.lower()), stem if path in paths else get_audio_stem(path)
            if file_kind == "text" and is_event_list_file(path):
                file_kind = "labels"
            if file_kind == "labels":
                stem = RAVEN_SUFFIX.sub("", stem)
            if file_kind and kind in (None, file_kind):
                yield DiscoveredFile(path, file_kind, stem, top, directories)


def list_files(roots: Iterable[Path]) -> list[DiscoveredFile]:
    """List each file below `roots` once. Tables and videos that seldkit predicted get the kind "predictions"."""
    files = {file.path: file for root in roots for file in find_files(root)}.values()
    candidates = {file.path: file.directory for file in files if file.kind in ("labels", "video")}
    predicted = find_prediction_files({*candidates.values()}) & candidates.keys()
    return [replace(file, kind="predictions") if file.path in predicted else file for file in files]


def group_by_recording(files: Iterable[DiscoveredFile], get_role: RoleGetter) -> dict[str, RecordingFiles]:
    """Group files by case-folded recording name. A recording has one file for each value of `get_role`.

    A suffix such as _foa or _mic is removed if that pairs the file with another. If a name occurs more than once in
    a role, files are paired within their source and directory, which are then prefixed to the name.
    """
    listed = list(files)
    name_counts = Counter(_FORMAT_SUFFIX.sub("", name) for name in {file.name.casefold() for file in listed})
    by_name = defaultdict(list)
    for file in _rename_single_scene_files(listed):
        if (stem := _FORMAT_SUFFIX.sub("", file.name)) and stem != file.name and name_counts[stem.casefold()] > 1:
            file = replace(file, name=stem)
        by_name[file.name.casefold()].append(file)
    groups: dict[str, RecordingFiles] = {}
    for same_name in by_name.values():
        by_role = {get_role(file): file for file in same_name}
        distinct = [by_role] if len(by_role) == len(same_name) else _group_files_by_directory(same_name, get_role)
        for group in distinct:
            first = next(iter(group.values()))
            if groups.setdefault(first.name.casefold(), group) is not group:
                raise SeldError(f"Two recordings would be named {first.name}. Rename {first.path}.")
    return groups


def _strip_role_words(name: str) -> str:
    """Such as "train-sony" for "dev-train-sony", and "" for "metadata_dev"."""
    return re.sub(r"[\W_]+", "-", _ROLE.sub("", name)).strip("-")


def _rename_single_scene_files(files: list[DiscoveredFile]) -> Iterator[DiscoveredFile]:
    """Name the files of a single-scene directory, such as audio.wav and labels.csv, after that directory."""
    by_directory = defaultdict(list)
    for file in files:
        by_directory[file.source, file.directories].append(file)
    for (source, directories), group in by_directory.items():
        one_scene = len(group) <= len(FORMATS) + 2 and len({_strip_role_words(f.name).casefold() for f in group}) == 1
        if one_scene and len({_FORMAT_SUFFIX.sub("", f.name).casefold() or f.name for f in group}) > 1:
            group = [replace(file, name=(directories or [os.path.basename(source)])[-1]) for file in group]
        yield from group


def _drop_lossy_or_txt_duplicates(files: list[DiscoveredFile], get_role: RoleGetter) -> list[DiscoveredFile]:
    """Drop lossy audio beside a lossless file, and a .txt event list beside a table."""
    fallbacks = {file for file in files if file.path.lower().endswith((*_LOSSY, ".txt"))}
    preferred = {(get_role(f), _get_scene_location(f)) for f in files if f not in fallbacks} if fallbacks else set()
    return [f for f in files if f not in fallbacks or (get_role(f), _get_scene_location(f)) not in preferred]


def _get_scene_location(file: DiscoveredFile) -> tuple[str, ...]:
    """The components of the file's directory, without those that only name a role."""
    return tuple(filter(None, map(_strip_role_words, (*Path(file.source).parts, *file.directories))))


def _group_files_by_directory(files: list[DiscoveredFile], get_role: RoleGetter) -> list[RecordingFiles]:
    """Divide files that have the same name into recordings."""
    files = _drop_lossy_or_txt_duplicates(files, get_role)
    if len(by_role := {get_role(file): file for file in files}) == len(files):
        return [by_role]
    by_location = defaultdict(list)
    for file in files:
        by_location[_get_scene_location(file)].append(file)
    has_audio = any(file.kind == "audio" for file in files)
    for group in by_location.values():
        if len({*map(get_role, group)}) < len(group) or (has_audio and all(f.kind != "audio" for f in group)):
            duplicate_role = Counter(map(get_role, files)).most_common(1)[0][0]
            first, second, *_ = (file for file in files if get_role(file) == duplicate_role)
            raise SeldError(
                f"{first.path} and {second.path} are both the {duplicate_role} file of {first.name}, and their "
                "directories do not show which files go together. Rename or remove one."
            )
    shared = set.intersection(*map(set, by_location))
    prefixes = {location: [part for part in location if part not in shared] for location in by_location}
    return [
        {get_role(file): replace(file, name="-".join([*prefixes[location], file.name])) for file in group}
        for location, group in by_location.items()
    ]
