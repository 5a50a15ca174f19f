"""Matches recordings to existing estimated label files, and decides which files are up to date.

A recording's id changes when another of the same name is added, so recordings are identified by their audio. The label
directory's ledger records the inputs of each file, and the metadata that was stated for them.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from seld_data.corpus.recordings import Corpus, Recording
from seld_data.corpus.sources import hash_recorder_settings
from seld_data.errors import SeldError
from seld_data.metadata_settings import require_restated_settings
from seld_data.provenance import Provenance, hash_json
from seld_data.settings import Settings
from seld_data.storage.paths import PathCodec
from seld_data.storage.protected_writer import LedgerEntry, ProtectedWriter, build_input_file_record, read_ledger
from seld_data.units import FORMATS
from seld_pipeline.audio.files import read_header_channel_order
from seld_pipeline.reading import read_recording_labels


@dataclass(frozen=True)
class LocalizationJob:
    """A recording, its estimated label file, and the file's ledger entry."""

    recording: Recording
    path: Path  # of the estimated labels
    origin: Provenance
    details: dict[str, Any]
    kept: bool  # the file is up to date
    corrected: bool  # the file is kept and has user edits


def plan_jobs(
    corpus: Corpus, directory: Path, format: str, stated: Settings, writer: ProtectedWriter
) -> list[LocalizationJob]:
    """Assign a file in `directory` to each recording that has annotations or was located before.

    `stated` is the metadata in this call's settings. Unless `writer.force` is set, raises if a correction would be
    replaced or omitted from the manifest.
    """
    codec = PathCodec(directory.parent)
    ledger = read_ledger(directory)
    history = {directory / name: entries[-1] for name, entries in ledger.items() if entries and entries[-1].details}
    entries = {path: entry for path, entry in history.items() if path.is_file()}
    audio = {r: build_input_file_record(f, codec) for r in corpus.recordings if (f := r.get_path("audio", format))}
    paths = _match_label_files(audio, entries, codec)
    # Settings are also remembered for a label file that has been removed in order to measure it again.
    known = {r: history[path].details for r, path in (_match_label_files(audio, history, codec) | paths).items()}
    known_by_source = {recording.source: details for recording, details in known.items()}
    for path in sorted(entries.keys() - paths.values()):
        if not writer.force and writer.get_provenance(path) is None:
            raise SeldError(
                f"{path} has your corrections, but its audio {entries[path].details['inputs']['audio']['path']} is "
                "not in the sources. Restore the audio, or move that label file away."
            )
    jobs, used_names = [], {path.name.casefold() for path in paths.values()}
    for recording in audio:
        if recording in paths:
            path, entry = paths[recording], entries[paths[recording]]
        elif recording.labels:
            names = (f"{recording.id}-{n}.csv" if n > 1 else f"{recording.id}.csv" for n in count(1))
            path, entry = directory / next(name for name in names if name.casefold() not in used_names), None
            used_names.add(path.name.casefold())
        else:
            continue
        previous = known.get(recording) or known_by_source.get(recording.source, {})
        overridden = recording.metadata.known_fields | stated
        inherited = {name: value for name, value in previous.get("stated", {}).items() if name not in overridden}
        if inherited and previous["inputs"]["audio"]["digest"] != audio[recording]["digest"]:
            require_restated_settings(inherited, stated, recording.get_path("audio", format))
        inputs = {
            "audio": audio[recording],
            "marks": build_input_file_record(recording.labels, codec) if recording.labels else None,
        }
        details = {"inputs": inputs, "stated": inherited | {name: v for name, v in stated.items() if v != ""}}
        updated = replace(recording, metadata=recording.metadata.fill_missing(inherited))
        jobs.append(_plan_localization_job(updated, details, corpus.classes, format, path, entry, writer))
    return jobs


def _match_label_files(
    audio: dict[Recording, dict[str, Any]], entries: dict[Path, LedgerEntry], codec: PathCodec
) -> dict[Recording, Path]:
    """Match recordings to label files by audio path, and then by audio digest, which finds moved files."""
    paths: dict[Recording, Path] = {}
    for key in ("path", "digest"):
        matched = {*paths.values()}
        values = {path: entry.details["inputs"]["audio"][key] for path, entry in entries.items() if path not in matched}
        unmatched = {codec.decode(value) if key == "path" else value: path for path, value in values.items()}
        for recording, record in audio.items():
            identifiers = [recording.get_path("audio", name) for name in FORMATS] if key == "path" else [record[key]]
            if recording not in paths and (matches := unmatched.keys() & identifiers):
                paths[recording] = unmatched.pop(min(matches))
    return paths


def _plan_localization_job(
    recording: Recording,
    details: dict[str, Any],
    classes: Sequence[str],
    format: str,
    path: Path,
    entry: LedgerEntry | None,
    writer: ProtectedWriter,
) -> LocalizationJob:
    """`entry` is the latest ledger entry of `path`, or None if the recording has no file yet."""
    previous, metadata = entry.details if entry else {}, recording.metadata
    audio, annotations = details["inputs"]["audio"], details["inputs"]["marks"] or previous["inputs"]["marks"]
    if not recording.labels and recording.split == "eval":  # inferred only because its annotations were deleted
        recording = replace(recording, split=previous["split"])
    read_options = metadata.channels, metadata.columns, metadata.distance_unit, metadata.frame_ms
    origin = Provenance(
        settings=hash_recorder_settings(recording, format),
        data=hash_json(audio["digest"], annotations["digest"], read_options),
    )
    details = previous | details | {"inputs": {"audio": audio, "marks": annotations}}
    details |= {"format": format, "split": recording.split, "classes": [*classes]}
    details["rows"] = _hash_label_rows(recording, classes, origin.settings, audio["digest"])
    if format == "foa" and not metadata.order:
        with suppress(SeldError):  # the job reports an unreadable file
            details["header_order"] = read_header_channel_order(recording.foa, metadata.channels or "") or "acn"
    if entry is None:
        return LocalizationJob(recording, path, origin, details, kept=False, corrected=False)
    has_same_inputs = entry.origin == origin or (details["rows"] and details["rows"] == previous.get("rows"))
    has_same_inputs = has_same_inputs and details.get("header_order", "acn") == previous.get("header_order", "acn")
    # Appending classes does not invalidate the file's class indices.
    is_current = bool(has_same_inputs) and previous["classes"] == [*classes[: len(previous["classes"])]]
    corrected = writer.get_provenance(path) is None
    changed = "its annotations, audio, recorder or class list have changed since it was measured"
    if not is_current and not recording.labels:
        raise SeldError(f"{path} has no annotation file, and {changed}. Restore the annotations, or move it away.")
    if not is_current and corrected and not writer.force:
        raise SeldError(
            f"{path} has your corrections, but {changed} from {recording.labels}. Move it away to measure that "
            "recording again, or use `force=True`, which measures all again and keeps corrected files as NAME.bak."
        )
    kept = is_current and not (writer.force and recording.labels)
    return LocalizationJob(recording, path, origin, details, kept, kept and corrected)


def _hash_label_rows(recording: Recording, classes: Sequence[str], *context: str) -> str:
    """Hash only this recording's annotations, since a table may serve several. Returns "" if they cannot be read."""
    with suppress(SeldError):
        if recording.labels:
            rows = read_recording_labels(recording, classes, directions=False).table.tolist()
            return hash_json(rows, recording.metadata.channels, context)
    return ""
