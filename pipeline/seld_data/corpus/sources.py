"""Loads sources, which are directories or manifests, as one corpus."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from seld_data.corpus.classes import (
    CLASSES_FILE,
    STARSS_CLASSES,
    find_class_lists,
    find_parent_class_lists,
    has_placeholder_names,
    is_class_prefix,
    make_placeholder_names,
    map_class_indices,
    merge_class_lists,
    resolve_consistent_classes,
    validate_class_names,
)
from seld_data.corpus.discovery import find_recordings
from seld_data.corpus.manifest import read_manifest
from seld_data.corpus.metadata import METADATA_FILE, SourceMetadata
from seld_data.corpus.recordings import Corpus, Recording
from seld_data.corpus.source_files import AUDIO_SUFFIXES
from seld_data.errors import SeldError
from seld_data.provenance import hash_json
from seld_data.storage.paths import PathCodec
from seld_data.storage.protected_writer import ESTIMATED_DIRECTORY, find_prediction_files, has_file_changed, read_ledger

_TAU_NIGENS_2021_FOLDS = {*zip("123456", ["train", "train", "train", "train", "val", "test"], strict=True)}
_TAU_NIGENS_2021_CLASS_COUNT = 12


def load_corpus(
    sources: Sequence[Path | str],
    format: str = "foa",
    classes: Sequence[str] | None = None,
    folds: Mapping[str, str] | None = None,
) -> Corpus:
    """List the recordings of directories and manifests, with their metadata. No audio is opened.

    `format` is the default for audio with no evidence of its format. `classes` overrides the sources' class lists,
    and `folds` maps folds to splits.
    """
    paths = [Path(source) for source in sources]
    for path in paths:
        if not path.exists():
            raise SeldError(f"There is no directory or manifest {path}.")
        if path.suffix.lower() in AUDIO_SUFFIXES and not path.is_dir():
            raise SeldError(f"{path} is an audio file; a source is a directory or a manifest. Pass its directory.")
    directories = [path for path in paths if path.is_dir()]
    manifests = {path: read_manifest(path) for path in paths if not path.is_dir()}
    recordings, notes = find_recordings(directories, format, folds or {})
    parts = {}
    for directory in directories:
        members = tuple(recording for recording in recordings if recording.source == os.path.abspath(directory))
        parts[directory] = Corpus(members, ()) if classes else _find_source_classes(directory, members)
    for path, manifest in manifests.items():
        _reject_predictions_as_labels(path, manifest.recordings)
        _reject_stale_estimated_labels(manifest.recordings)
        parts[path] = manifest
    if not any(part.recordings for part in parts.values()):
        raise SeldError(" ".join([f"There are no recordings (audio files) in {', '.join(map(str, paths))}.", *notes]))
    merged = tuple(classes or _merge_source_classes(parts))
    recordings = [r for part in parts.values() for r in (part.recordings if classes else _remap_classes(part, merged))]
    return Corpus(
        tuple(sorted(_make_ids_unique(recordings), key=lambda recording: recording.id)),
        merged,
        not classes and all(part.classes_assumed for part in parts.values() if part.classes),
        tuple(notes),
    )


def _find_source_classes(directory: Path, recordings: tuple[Recording, ...]) -> Corpus:
    """Return the directory as a corpus. It has no classes if it has neither a class list nor labels."""
    label_directories = {os.path.dirname(recording.labels) for recording in recordings if recording.labels}
    if (lists := find_class_lists(directory, label_directories)) or not label_directories:
        return Corpus(recordings, resolve_consistent_classes(lists))
    for file, names in find_parent_class_lists(directory).items():
        if names != STARSS_CLASSES:
            raise SeldError(
                f"{directory} has no class list, and {file} may or may not apply to it. Copy the correct "
                f'{CLASSES_FILE} into it, or put the line `classes = "{file}"` in its {METADATA_FILE}.'
            )
    if {(r.fold, r.split) for r in recordings if r.split != "eval"} == _TAU_NIGENS_2021_FOLDS:
        return Corpus(recordings, make_placeholder_names(_TAU_NIGENS_2021_CLASS_COUNT))
    return Corpus(recordings, STARSS_CLASSES, classes_assumed=True)


def _merge_source_classes(sources: Mapping[Path, Corpus]) -> tuple[str, ...]:
    """Merge the sources' class lists by name. A source without names allows only lists that extend its own."""
    merged = merge_class_lists(part.classes for part in sources.values() if not part.classes_assumed) or STARSS_CLASSES
    for path, part in sources.items():
        is_mixed = has_placeholder_names(part.classes) and not has_placeholder_names(merged)
        if is_mixed or (part.classes_assumed and not is_class_prefix(part.classes, merged)):
            raise SeldError(
                f"{path} does not name its classes, so they cannot be merged with the different class lists of the "
                f"other sources. List its classes, in index order, in a {CLASSES_FILE} in its directory."
            )
    return validate_class_names(merged, "The union of the sources")


def _remap_classes(source: Corpus, merged_classes: Sequence[str]) -> Sequence[Recording]:
    """Return the recordings of one source, with the index in `merged_classes` of each class of their label files."""
    indices = map_class_indices(source.classes, merged_classes)
    if not indices or indices == list(range(len(merged_classes))):
        return source.recordings

    def remap_class_indices(recording: Recording) -> Recording:
        mapped = " ".join(str(indices[index]) for index in recording.metadata.list_class_indices(len(indices)))
        return replace(
            recording, metadata=SourceMetadata.from_mapping(recording.metadata.known_fields | {"class_indices": mapped})
        )

    return [remap_class_indices(recording) if recording.labels else recording for recording in source.recordings]


def _reject_predictions_as_labels(manifest: Path, recordings: Sequence[Recording]) -> None:
    labels = {recording.labels for recording in recordings} - {""}
    if predicted := labels & find_prediction_files({os.path.dirname(path) for path in labels}):
        raise SeldError(
            f"{manifest} gives {min(predicted)} as labels, but seldkit wrote predictions there. "
            "To use predictions as labels on purpose, copy them to another directory."
        )


def hash_recorder_settings(recording: Recording, format: str) -> str:
    """Hash the channel order or the array, on which directions estimated from `format` depend."""
    metadata = recording.metadata
    return hash_json(format, (metadata.order or "acn") if format == "foa" else (metadata.array or "mic"))


def _reject_stale_estimated_labels(recordings: Sequence[Recording]) -> None:
    """Raise SeldError for labels from `seldkit.locate` whose input labels, audio or recorder settings have changed."""
    estimated = {Path(r.labels): r for r in recordings if os.path.dirname(r.labels).endswith(ESTIMATED_DIRECTORY)}
    ledgers = {directory: read_ledger(directory) for directory in {path.parent for path in estimated}}
    for path, recording in estimated.items():
        if (entries := ledgers[path.parent].get(path.name)) and (details := entries[-1].details):
            codec = PathCodec(path.parents[1])
            changed = [codec.decode(f["path"]) for f in details["inputs"].values() if has_file_changed(f, codec)]
            if entries[-1].origin.settings != hash_recorder_settings(recording, details["format"]):
                changed.append("The recorder's channel order or array")
            if changed:
                raise SeldError(f"{changed[0]} has changed since {path} was estimated, so run `seldkit.locate` again.")


def _make_ids_unique(recordings: list[Recording]) -> list[Recording]:
    """Prefix the source's name to ids that occur in several sources."""
    counts = Counter(recording.id.casefold() for recording in recordings)
    named = [r if counts[r.id.casefold()] == 1 else replace(r, id=f"{Path(r.source).stem}-{r.id}") for r in recordings]
    seen: set[object] = set()
    for recording, original in zip(named, recordings, strict=True):
        keys = {recording.id.casefold(), (original.id, original.foa, original.mic, original.stereo)}
        if keys & seen:
            raise SeldError(f"{original.id} is listed twice, in {original.source}. Rename or remove one.")
        seen |= keys
    return named
