"""Lists the audio files, and their videos, that a model is to predict on."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from seld_data.channel_files import get_audio_stem, merge_channel_files
from seld_data.corpus.discovery import FileClassifier, get_starss_split
from seld_data.corpus.metadata import METADATA_FILE, read_directory_metadata
from seld_data.corpus.path_inference import parse_split_names, resolve_unique_value
from seld_data.corpus.source_files import DiscoveredFile, find_files, group_by_recording, list_files
from seld_data.errors import SeldError, format_truncated_list

log = logging.getLogger("seldkit")
_PARENT_LEVELS = 3  # number of parent directories whose names may indicate an input file's format or split


class PredictionInput(NamedTuple):
    name: str  # the stem of its output files
    audio: Path
    video: Path | None


def find_prediction_inputs(
    paths: Sequence[Path], format: str, video: Path | None, model_name: object
) -> list[PredictionInput]:
    """List the audio of `format` in `paths` (files or directories). `video` is a file, or a directory of videos."""
    explicit = {}
    for path in merge_channel_files([str(path) for path in paths if not path.is_dir()]):
        validate_audio_format(Path(path), format, model_name)
        absolute = os.path.abspath(path)
        explicit[absolute] = DiscoveredFile(absolute, "audio", get_audio_stem(path), os.path.dirname(absolute), ())
    listed = [f for f in list_files(filter(Path.is_dir, paths)) if f.kind in ("audio", "video", "labels")]
    videos = find_files(video, "video") if video and video.is_dir() else ()
    single_video = video if video and not video.is_dir() else None
    classifier = FileClassifier(listed, format, {})

    def get_role(file: DiscoveredFile) -> str:
        return format if file.path in explicit and file.kind == "audio" else classifier.get_role(file)

    files = {(file.path, file.kind): file for file in (*listed, *videos, *explicit.values())}
    all_groups = group_by_recording(files.values(), get_role).values()
    groups = [group for group in all_groups if format in group]
    if not groups:
        raise SeldError(f"There is no {format} audio in {format_truncated_list(paths)}, which is the model's format.")
    if skipped := [f.path for group in all_groups if format not in group for f in group.values() if f.kind == "audio"]:
        log.warning(f"Skipped audio files that are not {format}: {format_truncated_list(skipped, 3)}.")
    if single_video and len(groups) > 1:
        raise SeldError('One video cannot go with several recordings. Pass `video="DIR"`; files are paired by name.')

    stem_counts = Counter(get_audio_stem(group[format].path).casefold() for group in groups)
    inputs = []
    for group in groups:
        audio = Path(group[format].path)
        if not group[format].format_evidence:  # directories above the given one may still indicate a format
            validate_audio_format(audio, format, model_name)
        stem = get_audio_stem(audio)
        name = stem if stem_counts[stem.casefold()] == 1 else group[format].name
        paired_video = Path(group["video"].path) if "video" in group else None
        inputs.append(PredictionInput(name, audio, single_video or paired_video))
    return inputs


def find_format_evidence(audio: Path) -> dict[str, str]:
    """Map each format that the file's seldkit.toml, or else its name and parent directories, indicate to its origin."""
    file = _describe_audio_path(audio)
    if declared := read_directory_metadata(file.directory).get("format"):
        return {declared: f"its {METADATA_FILE}"}
    return file.format_evidence


def infer_file_split(file: DiscoveredFile) -> str:
    """The split of the file's innermost directory that names one, or else of its STARSS fold, or ""."""
    named = (splits for directory in reversed(file.directories) if len(splits := parse_split_names(directory)) == 1)
    return min(next(named, [get_starss_split(file)]))


def find_audio_split(audio: Path) -> str:
    """The split that the file's seldkit.toml, or else its parent directories or its name, indicate, or ""."""
    file = _describe_audio_path(audio)
    return read_directory_metadata(file.directory).get("split") or infer_file_split(file)


def _describe_audio_path(audio: Path) -> DiscoveredFile:
    path = Path(os.path.abspath(audio))
    return DiscoveredFile(str(path), "audio", path.stem, "", path.parent.parts[-_PARENT_LEVELS:])


def validate_audio_format(audio: Path, format: str, model_name: object) -> None:
    """Raise SeldError if the file's name, parent directories or seldkit.toml indicate a format other than `format`."""
    path, evidence = Path(os.path.abspath(audio)), find_format_evidence(audio)
    if (actual := resolve_unique_value("format", evidence, str(path))) not in ("", format):
        raise SeldError(
            f"{audio} is {actual} audio, according to {evidence[actual]}, but {model_name} takes {format}. "
            f'Use a {actual} model or, if that is wrong, put `format = "{format}"` in {path.parent / METADATA_FILE}.'
        )
